"""What happens to a request. The scheduler emits these, and the caller makes results of them."""

from msgspec import Struct

from tokenloom.api.enums import FinishReason
from tokenloom.api.stats import KvCacheMetrics
from tokenloom.messages.base import Message
from tokenloom.messages.decoding import SampleExtras
from tokenloom.messages.step import PromptScores

ROOT = -1


class BeamNode(Struct, array_like=True):
    """Nodes are numbered in the order in which they are made."""

    parent: int
    token: int
    log_prob: float
    reason: FinishReason | None = None  # of a finished hypothesis
    extras: SampleExtras | None = None


class Started(Message):
    request_id: int
    time_s: float


class Token(Message, gc=False):
    request_id: int
    sequence_index: int
    token: int
    log_prob: float
    reason: FinishReason | None = None
    extras: SampleExtras | None = None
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
