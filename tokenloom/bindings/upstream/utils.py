"""The small functions that TensorRT-LLM's example programs import from all over it."""

from typing import TYPE_CHECKING, Any, NoReturn

from tokenloom.api.errors import InvalidArgumentError, UnsupportedError
from tokenloom.bindings import executor
from tokenloom.bindings.upstream.refusals import not_mirrored
from tokenloom.executor.launch import peers

if TYPE_CHECKING:
    import torch

__all__ = [
    "mpi_barrier",
    "mpi_broadcast",
    "mpi_rank",
    "mpi_world_size",
    "str_dtype_to_torch",
    "supports_inflight_batching",
]

mpi_rank, mpi_world_size = peers.rank, peers.world_size


def mpi_broadcast(obj: Any, root: int = 0) -> Any:
    return peers.broadcast(obj, root)


def mpi_barrier() -> None:
    peers.broadcast(None, 0)


def supports_inflight_batching(engine_dir: str) -> bool:
    """Returns True, since every model is batched in flight here."""
    return True


def get_engine_version(engine_dir: str) -> str:
    """Returns the version that is mirrored, since a model here was not built by any."""
    return executor.__version__


def str_dtype_to_torch(dtype: str) -> "torch.dtype":
    import torch

    found = getattr(torch, {"fp8": "float8_e4m3fn"}.get(dtype, dtype), None)
    if not isinstance(found, torch.dtype):
        raise InvalidArgumentError(f"dtype={dtype!r}: expected the name of a type, such as 'float16'")
    return found


def ppl(logits: "torch.Tensor", output_ids: "torch.Tensor") -> float:
    """Returns the perplexity of tokens, given the logits that predict each."""
    import torch

    return torch.nn.functional.cross_entropy(logits.flatten(0, -2), output_ids.flatten().long()).exp().item()


def make_context(*_: object, **__: object) -> NoReturn:
    """Raises, since it makes prompts for the first Qwen alone. It exists because programs import it for any model."""
    raise UnsupportedError(not_mirrored("tensorrt_llm.models.qwen.utils.make_context"))
