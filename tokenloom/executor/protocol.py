"""What passes between the caller's process and the ranks. Private: both ends are always the same release."""

from msgspec import Struct

from tokenloom.api.config import ExecutorConfig
from tokenloom.api.enums import FinishReason
from tokenloom.api.kv_events import KVCacheEventData
from tokenloom.api.stats import IterationStats, KvCacheMetrics, RequestStatsPerIteration
from tokenloom.kvcache.cache import Retention
from tokenloom.models.lora.adapter import Adapter, AdapterFile
from tokenloom.sampling.beams import BeamNode
from tokenloom.sampling.settings import Decoding, Details
from tokenloom.workers.step import Limits, PromptScores


class Message(Struct, array_like=True, tag=True):
    pass


# To the ranks.


class Setup(Message):
    model: str
    config: ExecutorConfig


class Job(Struct, omit_defaults=True):
    """A request that has been checked, whether new or replayed."""

    id: int
    prompt: list[int]
    decoding: Decoding
    outputs: dict[int, list[int]]  # by unfinished sequence: its tokens so far
    source: list[int] = []  # the encoder's input
    draft: list[int] = []  # the caller's guess at the output
    adapter_file: AdapterFile | None = None
    adapter: Adapter | None = None  # which rank 0 reads from that
    arrival_s: float = 0.0
    priority: float = 0.5
    cache_salt: int | None = None
    retention: list[Retention] = []
    wants_metrics: bool = False
    has_scores: bool = False  # the caller has the prompt's scores already
    alone: bool = False  # suspected of crashing a worker


class Enqueue(Message):
    jobs: list[Job]


class Cancel(Message):
    request_id: int
    sequence_index: int | None = None


class EditedLogits(Message):
    ticket: int
    logits: dict[int, bytes]  # by entry


class Ping(Message):
    pass


Command = Enqueue | Cancel | EditedLogits | Ping


# What happens to a request.


class Started(Message):
    request_id: int
    time_s: float


class Token(Message, gc=False):
    request_id: int
    sequence_index: int
    token: int
    log_prob: float
    reason: FinishReason | None = None
    details: Details | None = None
    is_extra: bool = False  # it comes of the same step as the last, which a draft had right


class Drafted(Message):
    request_id: int
    count: int


class BeamStep(Message):
    """Step 0 has no nodes, and begins a search. One that was paused or replayed begins again."""

    request_id: int
    step: int
    nodes: list[BeamNode]
    leaves: list[int]
    is_last: bool


class Scores(Message):
    request_id: int
    scores: PromptScores


class Encoded(Message):
    request_id: int
    output: bytes  # [source tokens, hidden size] float32


class Blocks(Message):
    request_id: int
    metrics: KvCacheMetrics


class Failed(Message):
    request_id: int
    message: str
    is_refusal: bool = True


Event = Started | Token | Drafted | BeamStep | Scores | Encoded | Blocks | Failed


# From the ranks.


class Hello(Message):
    rank: int
    pid: int


class Progress(Message):
    text: str
    done: int = 0
    total: int = 0


class Notice(Message):
    """A warning for the caller's log."""

    text: str


class Ready(Message):
    limits: Limits
    pids: list[int]


class Fatal(Message):
    kind: str  # the name of an error class
    message: str


class Outputs(Message):
    iter: int
    time_s: float
    events: list[Event]
    cache_events: list[KVCacheEventData] = []
    stats: IterationStats | None = None
    request_stats: RequestStatsPerIteration | None = None


class LogitsRow(Struct, array_like=True):
    entry: int
    request_id: int
    sequence_index: int
    logits: bytes


class LogitsToEdit(Message):
    """The beams of a request are adjacent, best first."""

    ticket: int
    rows: list[LogitsRow]


class Pong(Message):
    pass


Report = Hello | Progress | Notice | Ready | Fatal | Outputs | LogitsToEdit | Pong
