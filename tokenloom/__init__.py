"""An LLM executor with the Executor API of TensorRT-LLM. Importing it loads neither torch nor MPI."""

from tokenloom.api.errors import (
    InvalidArgumentError,
    ModelError,
    QueueFullError,
    RequestError,
    ShutdownError,
    TokenloomError,
    UnsupportedError,
    WorkerError,
)
from tokenloom.api.response import EndToken, ModelInfo
from tokenloom.bindings.executor import *  # noqa: F403
from tokenloom.bindings.executor import __all__ as _upstream_names
from tokenloom.executor.async_executor import AsyncExecutor

__version__ = "0.1.0"
__all__ = [
    "AsyncExecutor",
    "EndToken",
    "InvalidArgumentError",
    "ModelError",
    "ModelInfo",
    "QueueFullError",
    "RequestError",
    "ShutdownError",
    "TokenloomError",
    "UnsupportedError",
    "WorkerError",
]
__all__ += _upstream_names
