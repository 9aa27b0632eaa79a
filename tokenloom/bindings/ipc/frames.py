"""The protocol's messages. They are public: a later release may add to them, and must not change what is here."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tokenloom.api.kv_events import KVCacheEvent
from tokenloom.api.pooling import PoolingInfo
from tokenloom.api.response import EndToken, TopLogProbs
from tokenloom.api.stats import IterationStats, RequestPerfMetrics

VERSION = 1
EXTENSIONS = ["incremental", "sparse_bias", "pooling"]
KV_EVENTS = "kv_events"  # an extension of those servers that have been told to send them

Index = Annotated[int, Meta(ge=0)]
Reason = Literal["not_finished", "end_id", "stop_words", "length", "timed_out", "cancelled"]
ErrorKind = Literal["protocol", "invalid", "unsupported", "overloaded", "unavailable"]


class Frame(Struct, tag_field="type", tag=str.lower, omit_defaults=True):
    """The base of all frames. On the wire, `type` is the class's name in lower case, unless it gives a tag."""


# Calls. Each gets one reply, in order. An unknown field is refused, so that no option is silently dropped.


class CallFrame(Frame, forbid_unknown_fields=True):
    pass


class Hello(Frame):
    version: int


class Guide(Struct, omit_defaults=True, forbid_unknown_fields=True):
    kind: Literal["json", "json_schema", "regex", "ebnf_grammar"]
    text: str | None = None


class Submission(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """One request of an `enqueue` call."""

    id: Index
    input_token_ids: list[int]
    max_tokens: int
    reply: Literal["tokens", "results", "final"] = "tokens"
    sampling: dict[str, bool | int | float | None] = {}
    output: dict[str, bool | int] = {}
    end_id: list[int] | None = None
    stop_words: list[list[int]] | None = None
    bad_words: list[list[int]] | None = None
    embedding_bias: list[float] | dict[int, float] | None = None
    return_all_generated_tokens: bool = False
    logits_post_processor_name: str | None = None
    priority: float = 0.5
    allotted_time_ms: float | None = None
    cache_salt_id: int | None = None
    encoder_input_token_ids: list[int] | None = None
    draft_tokens: list[int] | None = None
    guide: Guide | None = None
    lora_task_id: Index | None = None  # of an adapter that the server's own process has named
    incremental: bool = False  # its `result` events leave out the log probs that earlier ones have brought
    pooling: dict[str, bool | int | list[int] | None] | None = None  # the fields of a `PoolingConfig`


class Enqueue(CallFrame):
    requests: list[Submission]


class Cancel(CallFrame):
    id: Index
    sequence_index: Index | None = None


class GetTokenizer(CallFrame, tag="tokenizer"):
    pass


class GetStats(CallFrame, tag="stats"):
    pass


class GetHealth(CallFrame, tag="health"):
    pass


class Subscribe(CallFrame):
    """Asks for `kv_events` frames, from now until the connection ends."""


FromClient = Hello | Enqueue | Cancel | GetTokenizer | GetStats | GetHealth | Subscribe


# Replies.


class Welcome(Frame, tag="hello"):
    version: int
    release: str
    model: str
    device: str
    dtype: str
    vocab_size: int
    max_seq_len: int
    max_beam_width: int
    eos_token_ids: list[int]
    max_frame_bytes: int
    max_open_sequences: int
    decoder_start_token_id: int | None = None
    kernels: str | None = None
    commit: str | None = None
    extensions: list[str] = []  # what this server takes that the first release did not
    model_impl: str = "native"
    batch_invariant: bool = False
    is_encoder_only: bool = False
    can_generate: bool = True
    pooling: PoolingInfo | None = None
    pooling_obstacle: str | None = None
    adapters: dict[str, int] = {}  # task ids by name


class Ok(Frame):
    pass


class Tokenizer(Frame):
    json: str


class Stats(Frame):
    stats: IterationStats | None


class Health(Frame):
    healthy: bool


class Subscribed(Frame):
    tokens_per_block: int


class Error(Frame):
    kind: ErrorKind
    message: str


Reply = Welcome | Ok | Tokenizer | Stats | Health | Subscribed | Error


# Events. Each tells the client about one of its requests or about the KV cache, and comes between the replies.


class Token(Frame, gc=False):
    id: int
    token: int | None = None
    log_prob: float | None = None
    sequence_index: int = 0
    finish_reason: Reason = "not_finished"
    is_final: bool = False
    top_log_probs: list[tuple[int, float]] | None = None
    prompt_log_probs: list[float | None] | None = None


class Outcome(Frame, tag="result"):
    """The `result` event. The fields after `id` and `finish_reasons` are copied from `Result` unchanged."""

    id: int
    finish_reasons: list[Reason]
    output_token_ids: list[list[int]]
    end_tokens: list[EndToken | None]
    decoding_iter: int
    is_final: bool = False
    sequence_index: int = 0
    is_sequence_final: bool = False
    cum_log_probs: list[float] | None = None
    log_probs: list[list[float]] | None = None
    top_log_probs: list[list[TopLogProbs]] | None = None
    prompt_log_probs: list[float | None] | None = None
    prompt_top_log_probs: list[TopLogProbs | None] | None = None
    request_perf_metrics: RequestPerfMetrics | None = None
    pooled_output: list[float] | None = None
    avg_decoded_tokens_per_iter: float = 1.0


class Failed(Frame):
    id: int
    message: str
    is_refusal: bool = False  # the request is at fault, and not the model or the server


class KvEvents(Frame, tag=KV_EVENTS):
    events: list[KVCacheEvent]


FromServer: Any = Reply | Token | Outcome | Failed | KvEvents
