"""The messages between the scheduler and the model runner.

A running sequence keeps one row, and the runner keeps state by row, so a step carries only what has changed.
"""

from collections.abc import Callable
from concurrent.futures import Future

from msgspec import Struct

from tokenloom.messages.adapter import Adapter
from tokenloom.messages.decoding import Decoding, SampleExtras


class RowStart(Struct, array_like=True, tag=True):
    """Gives a row to a sequence that has these tokens so far."""

    row: int
    decoding: Decoding
    sequence_index: int
    tokens: list[int]


class RowFork(Struct, array_like=True, tag=True):
    """Gives a row to a beam that starts as a copy of another."""

    parent: int
    row: int


class NewBlocks(Struct, array_like=True, gc=False):
    """Sets a stretch of one row of one cache group's block table."""

    group: int
    row: int
    first: int  # the index in the row of the first of these
    blocks: list[int]


class EncoderInput(Struct, array_like=True):
    """Tokens for the encoder to run over, once for a request."""

    row: int  # of the block table of the encoder input's cache group
    tokens: list[int]
    wanted_by: int | None = None  # the request that is to get the encoder's output


class Step(Struct, array_like=True, tag=True):
    """A ragged batch: entry i runs counts[i] tokens of row rows[i], from position starts[i]."""

    rows: list[int]
    starts: list[int]
    counts: list[int]
    tokens: list[int]
    sampled: list[int]  # the entries that reach the end of their sequence, unless they are pooled
    scored: list[tuple[int, list[int]]] = []  # entries whose prompt scores are wanted, with the tokens that follow
    drafts: dict[int, int] = {}  # by sampled entry: how many of its last tokens are guesses
    has_unread_tokens: bool = False  # some of the tokens are NOT_YET_READ
    kept_states: dict[int, int] = {}  # by index into `tokens`: where to keep the recurrent state that follows it
    pooled: dict[int, tuple[int, int]] = {}  # by entry: the start and stop of its tokens whose hidden states are pooled

    # What happens before the batch runs. Each list is in order.
    row_changes: list[RowStart | RowFork] = []
    adapters: dict[int, Adapter | None] = {}  # by LoRA slot: its new adapter, or None to empty it
    copies: list[tuple[int, int]] = []  # (source block, target block)
    state_copies: list[tuple[int, int]] = []  # (source state, target state)
    new_blocks: list[NewBlocks] = []
    to_encode: list[EncoderInput] = []

    # Metadata by entry. A list is empty where the model or the step has no use for it.
    lora_slots: list[int] = []
    long_rope: list[bool] = []  # whether the sequence has LongRoPE's long angles
    encoder_rows: list[int] = []  # the row of the encoder input that the sequence attends to
    encoder_lengths: list[int] = []  # and its length
    states: list[int] = []  # the recurrent state that it goes on from, and that its sure tokens advance
    token_types: list[list[int]] = []  # those of an encoder's text; an empty list is all zeros

    @property
    def sure_counts(self) -> list[int]:
        """By entry, the number of tokens that are not guesses."""
        return [count - self.drafts.get(i, 0) for i, count in enumerate(self.counts)] if self.drafts else self.counts

    def pool_instead_of_sampling(self) -> None:
        """Makes a made-up step one that a model without a head can run."""
        self.pooled = {entry: (self.counts[entry] - 1, self.counts[entry]) for entry in self.sampled}
        self.sampled, self.scored, self.token_types = [], [], [[] for _ in self.rows]


class DraftStep(Struct):
    """A step of the draft model, over rows and blocks of its own."""

    step: Step
    target_rows: list[int]  # by sampled entry: its sequence's row in the target, whose sampling it imitates


class Guess(Struct, gc=False):
    """A token that the draft model has drawn, or a sentinel if it could draw none."""

    token: int
    log_prob: float


class PromptScores(Struct):
    """Holds the logits or log probs of the prompt's positions from `start` on."""

    start: int
    logits: bytes = b""  # [positions, vocab] float32
    log_probs: list[float] = []  # of the token after each position
    tops: list[SampleExtras] = []


class Postponed(Struct):
    """An entry that has its logits, and waits for a slow mask. `sample` may be called once that is done."""

    entry: int
    mask: Future[None]
    sample: Callable[[], "StepResult"]


class StepResult(Struct):
    """The tokens that a step sampled, each with its entry, and whatever else its requests asked for."""

    entries: list[int]
    tokens: list[int]
    log_probs: list[float]
    extras: dict[int, SampleExtras] = {}  # by index into `entries`
    prompt_scores: list[tuple[int, PromptScores]] = []
    deferred: dict[int, bytes] = {}  # by entry: the logits that a callback must see before they are sampled
    postponed: list[Postponed] = []
    encoder_outputs: dict[int, bytes] = {}  # by request
    num_extra: int = 0  # so many of the last samples repeat an entry: each follows a token that its draft had right
    pooled: dict[int, bytes | None] = {}  # by entry: its vector in float32, or None if that is not finite
    hidden_states: dict[int, bytes] = {}  # by pooled entry, for the requests that want an encoder's output

    def select(self, indexes: list[int]) -> "StepResult":
        """Returns some of the samples, with their extras."""
        entries, tokens = [self.entries[i] for i in indexes], [self.tokens[i] for i in indexes]
        extras = {new: self.extras[i] for new, i in enumerate(indexes) if i in self.extras}
        return StepResult(entries, tokens, [self.log_probs[i] for i in indexes], extras)

    def extend(self, extra: "StepResult") -> None:
        """Appends the samples that followed accepted draft tokens."""
        self.extras |= {len(self.entries) + i: extras for i, extras in extra.extras.items()}
        self.entries = self.entries + extra.entries
        self.tokens += extra.tokens
        self.log_probs += extra.log_probs
        self.num_extra += len(extra.entries)
