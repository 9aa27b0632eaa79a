"""What comes back from the executor."""

from itertools import accumulate
from typing import TYPE_CHECKING, Any, ClassVar

from msgspec import Struct, StructMeta, field

from tokenloom.api.enums import FinishReason
from tokenloom.api.errors import InvalidRequestError, RequestError, TokenloomError
from tokenloom.api.history import HistoryField
from tokenloom.api.stats import RequestPerfMetrics

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

TopLogProbs = dict[int, float]  # token id: log prob, likeliest first


class EndToken(Struct):
    """The end token that stopped a sequence, which `output_token_ids` leaves out."""

    token_id: int
    log_prob: float
    top_log_probs: TopLogProbs | None = None


class RawLogits(Struct):
    """Holds float32 logits or hidden states as bytes, so that a caller who never reads them never imports torch."""

    groups: list[list[bytes]]  # the tensor is cut into one equal share a group; what a group leaves unfilled is zero
    shape: tuple[int, ...]

    def to_array(self) -> "NDArray[np.float32]":
        """Returns the values without torch, whose import takes seconds."""
        import numpy as np

        zeros = np.zeros(self.shape, np.float32)  # whose pages take no memory until they are written
        self._fill(zeros)
        return zeros

    def to_tensor(self) -> "Tensor":
        import torch

        return torch.from_numpy(self.to_array())

    def _fill(self, array: "NDArray[np.float32]") -> None:
        import numpy as np

        shares = np.split(array.reshape(-1).view(np.uint8), len(self.groups))
        for share, group in zip(shares, self.groups, strict=True):
            for piece, end in zip(group, accumulate(map(len, group)), strict=True):
                share.data[end - len(piece) : end] = piece


class SharedLogits(RawLogits):
    """Holds what every result of a request shows. Their tensors share memory, until one of them is written to."""

    original: Any = None

    def to_tensor(self) -> "Tensor":
        import torch

        if self.original is None:  # torch can copy on write only the memory that it owns
            original = torch.empty(self.shape, dtype=torch.float32, device="cpu")
            self._fill(original.numpy())
            self.original = original
        return self.original._lazy_clone()  # type: ignore[no-any-return]

    def __reduce__(self) -> tuple[Any, ...]:
        return RawLogits, (self.groups, self.shape)


def _lazy_tensor(raw_field: str) -> Any:
    """Returns a property that turns the `RawLogits` in a result's field into a tensor when it is first read."""

    def read(result: "Result") -> "Tensor | None":
        if isinstance(raw := getattr(result, raw_field), RawLogits):
            setattr(result, raw_field, raw.to_tensor())
        return getattr(result, raw_field)  # type: ignore[no-any-return]

    return property(read, lambda result, tensor: setattr(result, raw_field, tensor))


class Result(Struct):
    """Holds what one sequence of a request has generated. Lists are indexed by beam, then by token."""

    is_final: bool = False
    output_token_ids: list[list[int]] = field(default_factory=list)
    finish_reasons: list[FinishReason] = field(default_factory=list)
    sequence_index: int = 0
    is_sequence_final: bool = False
    decoding_iter: int = 0
    end_tokens: list[EndToken | None] = field(default_factory=list)
    avg_decoded_tokens_per_iter: float = 1.0
    cum_log_probs: list[float] | None = None
    log_probs: list[list[float]] | None = None
    top_log_probs: list[list[TopLogProbs]] | None = None
    prompt_log_probs: list[float | None] | None = None  # by prompt token; nothing predicts the first
    prompt_top_log_probs: list[TopLogProbs | None] | None = None
    request_perf_metrics: RequestPerfMetrics | None = None
    raw_encoder_output: Any = None
    context_phase_params: Any = None
    additional_outputs: tuple[Any, ...] = ()
    raw_context_logits: Any = None
    raw_generation_logits: Any = None
    pooled_output: list[float] | None = None  # the embedding or the scores that `Request.pooling_config` asks for

    encoder_output = _lazy_tensor("raw_encoder_output")  # [encoder input, hidden size]
    context_logits = _lazy_tensor("raw_context_logits")  # [prompt, vocab]
    # [beam, max_tokens, vocab], or when streamed [steps, beam, vocab]
    generation_logits = _lazy_tensor("raw_generation_logits")

    def log_probs_from(self, start: int, beam: int = 0) -> tuple[list[float] | None, list[TopLogProbs] | None]:
        """Returns `log_probs[beam][start:]` and `top_log_probs[beam][start:]`, without building the whole history."""
        return _log_probs.tail(self, beam, start), _top_log_probs.tail(self, beam, start)


_log_probs = HistoryField.install(Result, "log_probs")
_top_log_probs = HistoryField.install(Result, "top_log_probs")
HistoryField.install(Result, "prompt_log_probs")
HistoryField.install(Result, "prompt_top_log_probs")


class NextToken(Struct, gc=False):
    """Stores the commonest result, one more token and nothing else. Its `Result` is built each time it is read.

    A `Result` is five objects that the garbage collector tracks. Keeping thousands of them sets off full collections.
    """

    token: int
    sequence_index: int
    decoding_iter: int
    avg_decoded_tokens_per_iter: float = 1.0

    is_final: ClassVar = False

    def to_result(self) -> Result:
        reasons, per_iter = [FinishReason.NOT_FINISHED], self.avg_decoded_tokens_per_iter
        return Result(False, [[self.token]], reasons, self.sequence_index, False, self.decoding_iter, [None], per_iter)


class Refusal(str):
    """Marks an error message as the request's own fault, so that reading its result raises `InvalidRequestError`."""


class _ResponseMeta(StructMeta):
    def __call__(
        cls,
        request_id: int,
        outcome: Result | NextToken | str | None = None,
        client_id: int | None = None,
        *,
        result: Result | None = None,
        error_msg: str | None = None,
    ) -> Any:
        """Builds a response. TensorRT-LLM's keywords `result` and `error_msg` are other names for `outcome`."""
        return super().__call__(request_id, outcome or result or error_msg or "", client_id)


class Response(Struct, gc=False, metaclass=_ResponseMeta):
    """Holds either a result or an error message for one request. Reading the one that it lacks raises."""

    request_id: int
    _outcome: Result | NextToken | str
    client_id: int | None = None

    def has_error(self) -> bool:
        return isinstance(self._outcome, str)

    @property
    def error_msg(self) -> str:
        if not isinstance(self._outcome, str):
            raise TokenloomError(f"The response to request {self.request_id} has no error")
        return str(self._outcome)

    @property
    def result(self) -> Result:
        if isinstance(self._outcome, str):
            raise (InvalidRequestError if isinstance(self._outcome, Refusal) else RequestError)(self._outcome)
        return self._outcome.to_result() if isinstance(self._outcome, NextToken) else self._outcome

    @property
    def is_last(self) -> bool:
        """Whether this is its request's last response: an error, or a final result."""
        return isinstance(self._outcome, str) or self._outcome.is_final

    def __repr__(self) -> str:
        outcome = self.error_msg if self.has_error() else self.result
        return f"Response({self.request_id}, {outcome!r}, client_id={self.client_id})"
