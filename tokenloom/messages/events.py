"""What happens to a request. The scheduler emits these, and the caller makes results of them."""

from msgspec import Struct

from tokenloom.api.enums import FinishReason
from tokenloom.api.stats import KvCacheMetrics
from tokenloom.messages.base import Message
from tokenloom.messages.decoding import SampleExtras
from tokenloom.messages.step import PromptScores

ROOT = -1  # the parent of a search's first nodes


class BeamNode(Struct, array_like=True):
    """One token in the tree of a beam search. Nodes are numbered in the order in which they are made."""

    parent: int
    token: int
    log_prob: float
    reason: FinishReason | None = None  # of a finished hypothesis
    extras: SampleExtras | None = None


class Started(Message):
    """Says that a request has been admitted for the first time."""

    request_id: int
    time_s: float
    num_cached_tokens: int = 0  # of its prompt, or of its encoder input


class Token(Message, gc=False):
    """Carries a sequence's next token, and why the sequence has ended if it has."""

    request_id: int
    sequence_index: int
    token: int
    log_prob: float
    reason: FinishReason | None = None
    extras: SampleExtras | None = None
    is_extra: bool = False  # it is a further token of one step, which a right draft has gained


class Drafted(Message):
    """Says how many guessed tokens a step checks for a request that wants perf metrics."""

    request_id: int
    count: int


class BeamStep(Message):
    """Carries the nodes that one step has added to a beam search, and the paths that are still alive.

    Step 0 has no nodes, and begins a search. A search that was paused or replayed begins again.
    """

    request_id: int
    step: int
    nodes: list[BeamNode]
    leaves: list[int]
    is_last: bool


class Scores(Message):
    """Carries the logits or log probs of a chunk of the prompt."""

    request_id: int
    scores: PromptScores


class Encoded(Message):
    """Carries the encoder's output to a request that has asked for it."""

    request_id: int
    output: bytes  # [encoder input's tokens, hidden size] float32


class Pooled(Message, gc=False):
    """Ends a request with its embedding or its scores."""

    request_id: int
    output: bytes  # float32


class Blocks(Message):
    """Carries a request's use of the KV cache so far, for its perf metrics."""

    request_id: int
    metrics: KvCacheMetrics


class Failed(Message):
    """Ends a request with an error."""

    request_id: int
    message: str
    is_refusal: bool = True  # the request is at fault, and not the model


Event = Started | Token | Drafted | BeamStep | Scores | Encoded | Pooled | Blocks | Failed
