"""The scheduler's records of a request and its sequences."""

from dataclasses import dataclass, field
from itertools import takewhile

from tokenloom.kvcache.table import BlockTable, Owner
from tokenloom.messages.decoding import SampleExtras
from tokenloom.messages.job import Job
from tokenloom.messages.sentinels import NO_SLOT
from tokenloom.scheduler.beams import BeamSearch
from tokenloom.scheduler.prompt_lookup import PromptLookup

CLOSED = -1  # in place of the row of a sequence that has ended or been paused


@dataclass(slots=True, eq=False)
class Sequence:
    """A running sequence of tokens: one sample of a request, or one beam.

    Counts take the place of phases: num_computed <= num_scheduled <= len(tokens). Once all its tokens are scheduled it
    waits for a sample, which adds one more. Where steps overlap, that one is scheduled too while it is on its way.
    """

    request: "RequestState"
    index: int
    tokens: list[int]
    row: int  # or CLOSED, after which results still in flight are dropped
    table: BlockTable
    num_computed: int
    num_scheduled: int
    context_len: int  # how many tokens it had when it was given its row, or was rewound
    max_cached: int  # how many positions its table can come to hold. With more tokens it has ended, or is rewound
    followers: list[int] = field(default_factory=list)  # the indices of those that fork off once it has the prompt
    candidates: SampleExtras | None = None  # of a beam, until its siblings have theirs
    lookup: PromptLookup | None = None

    @property
    def is_in_flight(self) -> bool:
        """Whether a step, a callback or a mask still owes it a result."""
        return self.num_computed < self.num_scheduled or self.num_scheduled >= len(self.tokens)

    @property
    def can_lead(self) -> bool:
        """Whether it has, or will have, all that a new sequence needs to start at the prompt's last token."""
        prompt_len = len(self.request.job.prompt)
        if self.table.states:
            return self.num_scheduled < prompt_len or bool(self.followers)
        return self.num_computed < prompt_len or not any(group.num_dropped for group in self.table.groups)


@dataclass(slots=True, eq=False)
class EncoderRow:
    """Where a running request's encoder input lies in the cache."""

    row: int
    table: BlockTable
    is_cached: bool  # an earlier request has left it there, so it needs no encoding
    is_sent: bool = False  # a step has told the ranks of it


@dataclass(slots=True, eq=False)
class RequestState:
    """A request from its arrival to its end. It runs while it has sequences, and waits while any are dormant."""

    job: Job
    owner: Owner
    dormant: dict[int, list[int]]  # the outputs of the unfinished sequences that have no place in the batch
    stop_tokens: frozenset[int] = frozenset()  # `Stops.last_tokens`, against which every new token is checked
    sequences: list[Sequence] = field(default_factory=list)  # oldest first
    search: BeamSearch | None = None
    encoder_row: EncoderRow | None = None  # while it runs
    lora_slot: int = NO_SLOT  # of its adapter, while it runs
    longest_finished: int = 0  # in generated tokens
    num_accepted: int = 0  # draft tokens
    needs_scores: bool = False  # its prompt's logits or log probs have yet to be sent
    may_draft: bool = False  # from its own draft, or by prompt lookup
    can_overlap: bool = False
    is_queued: bool = False
    is_suspect: bool = False  # it may have crashed the ranks, and runs alone until `Job.alone_until`
    has_started: bool = False
    has_reused: bool = False
    may_reuse: bool = True  # until cached blocks are suspected of having given it a NaN

    @property
    def queue_key(self) -> tuple[bool, float, int]:
        return not self.is_suspect, -self.job.priority, self.job.id

    @property
    def batch_size(self) -> int:
        """How many places of `max_batch_size` it holds: one for a beam search, and else one for each sequence."""
        return 1 if self.search else sum(1 + len(sequence.followers) for sequence in self.sequences)

    @property
    def rows_per_place(self) -> int:
        return self.job.decoding.beams.width if self.job.decoding.beams else 1

    @property
    def num_input_tokens(self) -> int:
        return len(self.job.prompt) + len(self.job.encoder_input)

    @property
    def num_cached_at_start(self) -> int:
        """How many tokens of its prompt, or of its encoder input, the cache has had. Read it before its first step."""
        if self.encoder_row:
            return len(self.job.encoder_input) if self.encoder_row.is_cached else 0
        return self.sequences[0].num_computed

    @property
    def num_generated(self) -> int:
        """The length of its longest output so far."""
        running = (len(sequence.tokens) - len(self.job.prompt) for sequence in self.sequences)
        return max(self.longest_finished, *running, *map(len, self.dormant.values()), 0)

    @property
    def leader(self) -> Sequence | None:
        """A running sequence that new ones can fork off."""
        return next((each for each in self.sequences if each.can_lead), None)

    @property
    def newest(self) -> list[Sequence]:
        """What a pause takes first: the sequence that started last, or all beams, since they only step together."""
        return self.sequences if self.search else self.sequences[-1:]

    @property
    def is_in_flight(self) -> bool:
        return any(sequence.is_in_flight for sequence in self.sequences)

    @property
    def awaits_callback(self) -> bool:
        """Whether a callback has the logits of its `newest`. After a pause, it would be shown them again."""
        has_callback = self.job.decoding.output.callback
        return has_callback and any(each.num_computed >= len(each.tokens) for each in self.newest)

    def can_spare_newest(self, *, but: Sequence) -> bool:
        """Whether its `newest` can be paused without losing a result in flight, and without pausing `but`."""
        return not any(each is but or each.is_in_flight for each in self.newest)

    def next_to_wake(self) -> list[int]:
        """Returns the dormant sequences that would start together: new ones, or one that resumes from its output."""
        indices = sorted(self.dormant)
        return list(takewhile(lambda index: not self.dormant[index], indices)) or indices[:1]
