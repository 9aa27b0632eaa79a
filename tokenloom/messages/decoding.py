"""How one request is decoded, with every default filled in. Plain data, for the wire."""

from typing import Any

from msgspec import Struct

from tokenloom.api.enums import FinishReason, GuideType

# Free whitespace would let a model pad for ever. A schema's "x-guidance" overrides this.
JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Bias(Struct, array_like=True):
    """What is added to some tokens' logits."""

    tokens: bytes  # int32
    values: bytes  # float32


class Sampling(Struct, omit_defaults=True, gc=False):
    """The settings by which a token is drawn from the logits."""

    seed: int = 0
    temperature: float = 1.0
    top_k: int = 1  # 0 keeps all; 1 is greedy
    top_p: float = 1.0
    top_p_decay: float = 1.0
    top_p_min: float = 1e-6
    top_p_reset_id: int | None = None
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    prompt_ignore_length: int = 0
    min_tokens: int = 0
    no_repeat_ngram_size: int = 0
    bad_words: list[list[int]] = []
    bias: Bias | None = None

    @property
    def has_penalties(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0

    @property
    def reads_tokens(self) -> bool:
        """Whether the host must know the last token to set up the next draw. Penalties are counted on the device."""
        return bool(self.no_repeat_ngram_size or self.top_p_decay != 1 or any(word[1:] for word in self.bad_words))


class Stops(Struct, omit_defaults=True, gc=False):
    """The conditions that end a sequence."""

    max_len: int  # prompt and output
    end_ids: frozenset[int] = frozenset()
    words: dict[int, list[list[int]]] = {}  # by last token: what comes before it

    @property
    def last_tokens(self) -> frozenset[int]:
        """The only tokens that can end a sequence before `max_len`."""
        return self.end_ids.union(self.words) if self.words else self.end_ids

    def reason(self, tokens: list[int], token: int) -> FinishReason | None:
        """Returns why the sequence ends if `token` follows `tokens`, or None if it goes on."""
        if token in self.end_ids:
            return FinishReason.END_ID
        if token in self.words and any(ends_with(tokens, start) for start in self.words[token]):
            return FinishReason.STOP_WORDS
        return FinishReason.LENGTH if len(tokens) + 1 >= self.max_len else None


class Beams(Struct, omit_defaults=True):
    """The settings of a beam search."""

    width: int
    length_penalty: float = 0.0
    diversity_rate: float = 0.0
    early_stopping: int = 1


class Pooling(Struct, omit_defaults=True, gc=False):
    """How a request's hidden states become its one vector. Such a request samples nothing."""

    span: tuple[int, int]  # the start and the stop of the positions whose hidden states are needed
    num_skipped: int = 0  # of those, so many at the start are not pooled
    dimensions: int | None = None
    normalizes: bool = False
    activates: bool = True
    token_types: list[int] = []  # by token, unless all are 0


class OutputOptions(Struct, omit_defaults=True):
    """What the request wants besides its tokens and their log probs."""

    num_top: int = 0
    generation_logits: bool = False
    context_logits: bool = False
    prompt_log_probs: bool = False
    top_k_log_mass: bool = False  # the log of the top-k tokens' total probability, to normalize log probs
    encoder_output: bool = False
    callback: bool = False  # its logits go to the caller before they are sampled
    pooling: Pooling | None = None

    @property
    def prompt_scores(self) -> bool:
        return self.context_logits or self.prompt_log_probs


class Guide(Struct, frozen=True):
    """A JSON schema, regular expression or grammar that the output must match."""

    kind: GuideType
    text: str

    @property
    def is_composed(self) -> bool:
        """Whether it is the guide of a chat's reply, which is JSON with a grammar and the guides that are its parts."""
        return self.kind == GuideType.EBNF_GRAMMAR and self.text.startswith('{"frame"')


class Decoding(Struct, omit_defaults=True):
    """All that the sampler and the scheduler need to know of how a request's tokens are chosen."""

    prompt_len: int
    stops: Stops
    sampling: Sampling
    output: OutputOptions
    beams: Beams | None = None
    guide: Guide | None = None
    grammar: Any = None  # the guide's compiled `Grammar`, which rank 0 adds and never sends

    @property
    def allows_drafts(self) -> bool:
        """Whether one step may sample several of a sequence's tokens."""
        return not (self.beams or self.output.callback or self.output.generation_logits or self.output.pooling)

    @property
    def num_candidates(self) -> int:
        """How many of a row's best tokens are needed. A beam's must include `width` that do not end it."""
        for_beams = self.beams.width + len(self.stops.end_ids) + len(self.stops.words) if self.beams else 0
        return max(self.output.num_top, for_beams)


class SampleExtras(Struct, omit_defaults=True):
    """The optional part of one row's sample."""

    top_tokens: list[int] = []  # likeliest first; banned tokens are left out
    top_log_probs: list[float] = []
    top_k_log_mass: float = 0.0
    logits: bytes | None = None  # [vocab] float32, as the model gave them


def ends_with(tokens: list[int], tail: list[int]) -> bool:
    return not tail or tokens[-len(tail) :] == tail
