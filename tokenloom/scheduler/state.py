"""The scheduler's records of a request and its sequences."""

from dataclasses import dataclass, field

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
    candidates: SampleExtras | None = None  # of a beam, until its siblings have theirs
    lookup: PromptLookup | None = None


@dataclass(slots=True, eq=False)
class EncoderRow:
    """Where a running request's encoder input lies in the cache."""

    row: int
    table: BlockTable
    is_cached: bool  # an earlier request has left it there, so it needs no encoding
    is_sent: bool = False  # a step has told the ranks of it


@dataclass(slots=True, eq=False)
class RequestState:
    """A request from its arrival to its end, whether it waits or runs."""

    job: Job
    owner: Owner
    dormant: dict[int, list[int]]  # the outputs of the unfinished sequences that have no row
    stop_tokens: frozenset[int] = frozenset()  # `Stops.last_tokens`, against which every new token is checked
    width: int = 1  # how many of its sequences run at once
    sequences: list[Sequence] = field(default_factory=list)
    followers: list[int] = field(default_factory=list)  # dormant ones that fork off once the prompt is computed
    search: BeamSearch | None = None
    encoder_row: EncoderRow | None = None  # while it runs
    lora_slot: int = NO_SLOT  # of its adapter, while it runs
    longest_finished: int = 0  # in generated tokens
    num_accepted: int = 0  # draft tokens
    needs_scores: bool = False  # its prompt's logits or log probs have yet to be sent
    may_draft: bool = False
    can_overlap: bool = False
    has_started: bool = False
    has_reused: bool = False
    may_reuse: bool = True  # until cached blocks are suspected of having given it a NaN

    @property
    def queue_key(self) -> tuple[float, int]:
        return -self.job.priority, self.job.id

    @property
    def batch_size(self) -> int:
        """What it counts for against `max_batch_size`: beams count once, sampled sequences each."""
        return 1 if self.job.decoding.beams else self.width

    @property
    def num_generated(self) -> int:
        """The length of its longest output so far."""
        running = (len(sequence.tokens) - len(self.job.prompt) for sequence in self.sequences)
        return max(self.longest_finished, *running, *map(len, self.dormant.values()), 0)

    @property
    def is_in_flight(self) -> bool:
        """Whether a step or a callback still owes one of its sequences a result."""
        return any(s.num_computed < s.num_scheduled or s.num_scheduled >= len(s.tokens) for s in self.sequences)
