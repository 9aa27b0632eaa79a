"""The messages between the scheduler and the model runner.

A running sequence keeps one row, and the runner keeps state by row, so a step carries only what has changed.
"""

from msgspec import Struct

from tokenloom.messages.adapter import Adapter
from tokenloom.messages.decoding import Decoding, SampleExtras


class RowStart(Struct, array_like=True, tag=True):
    row: int
    decoding: Decoding
    sequence_index: int
    tokens: list[int]


class RowFork(Struct, array_like=True, tag=True):
    source: int
    row: int


class Source(Struct, array_like=True):
    """An encoder's input."""

    row: int  # of the block table, after those of the sequences
    tokens: list[int]
    wanted_by: int | None = None  # the request that is to get the encoder's output


class Step(Struct, array_like=True, tag=True):
    """A ragged batch: entry i runs counts[i] tokens of row rows[i], from position starts[i]."""

    rows: list[int]
    starts: list[int]
    counts: list[int]
    tokens: list[int]
    sampled: list[int]  # the entries that reach the end of their sequence
    scored: list[tuple[int, list[int]]] = []  # entries whose prompt scores are wanted, with the tokens that follow
    row_changes: list[RowStart | RowFork] = []  # in order
    new_blocks: list[tuple[int, int, list[int]]] = []  # (row, first index, blocks)
    copies: list[tuple[int, int]] = []  # (source block, target block), in order
    has_unread_tokens: bool = False  # some of the tokens are NOT_YET_READ
    stretched: list[bool] = []  # by entry, in a model that stretches
    sources: list[tuple[int, int]] = []  # by entry, in a model with an encoder: (row, length)
    encodes: list[Source] = []  # after the copies, and before the batch
    drafts: dict[int, int] = {}  # by sampled entry: how many of its last tokens are guesses
    adapters: dict[int, Adapter | None] = {}  # the slots that change before it runs
    slots: list[int] = []  # by entry, if any has an adapter

    @property
    def sure_counts(self) -> list[int]:
        return [count - self.drafts.get(i, 0) for i, count in enumerate(self.counts)] if self.drafts else self.counts


class PromptScores(Struct):
    """What the model made of the prompt positions from `start` on."""

    start: int
    logits: bytes = b""  # [positions, vocab] float32
    log_probs: list[float] = []  # of the token after each position
    tops: list[SampleExtras] = []


class StepResult(Struct):
    """By entry of the step. Those that went to a callback have their logits here in place of a sample."""

    entries: list[int]
    tokens: list[int]
    log_probs: list[float]
    extras: dict[int, SampleExtras] = {}  # by index into `entries`
    prompt_scores: list[tuple[int, PromptScores]] = []
    deferred: dict[int, bytes] = {}
    encoder_outputs: dict[int, bytes] = {}  # by request
    num_extra: int = 0  # so many of the last samples repeat an entry: each follows a token that its draft had right

    def extend(self, extra: "StepResult") -> None:
        self.extras |= {len(self.entries) + i: extras for i, extras in extra.extras.items()}
        self.entries = self.entries + extra.entries
        self.tokens += extra.tokens
        self.log_probs += extra.log_probs
        self.num_extra += len(extra.entries)
