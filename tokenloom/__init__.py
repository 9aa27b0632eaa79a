"""An LLM executor with the Executor API of TensorRT-LLM. Importing it loads neither torch nor MPI."""

from tokenloom.api.errors import (
    InvalidArgumentError,
    InvalidRequestError,
    ModelError,
    QueueFullError,
    RequestError,
    ShutdownError,
    TokenloomError,
    UnsupportedError,
    WorkerError,
)
from tokenloom.api.model_info import ModelInfo
from tokenloom.api.pooling import PoolingConfig, PoolingInfo
from tokenloom.api.response import EndToken
from tokenloom.bindings.executor import *  # noqa: F403
from tokenloom.bindings.executor import __all__ as _upstream_names
from tokenloom.bindings.ipc.client import IpcClient
from tokenloom.bindings.ipc.server import IpcServer
from tokenloom.executor.async_executor import AsyncExecutor
from tokenloom.moved import alias_moved_modules as _alias_moved_modules
from tokenloom.text.generation import Logprob
from tokenloom.text.llm import LLM
from tokenloom.text.params import SamplingParams
from tokenloom.text.result import CompletionOutput, GenerationResult
from tokenloom.version import __version__ as __version__

__all__ = [
    "LLM",
    "AsyncExecutor",
    "CompletionOutput",
    "EndToken",
    "GenerationResult",
    "InvalidArgumentError",
    "InvalidRequestError",
    "IpcClient",
    "IpcServer",
    "Logprob",
    "ModelError",
    "ModelInfo",
    "PoolingConfig",
    "PoolingInfo",
    "QueueFullError",
    "RequestError",
    "SamplingParams",
    "ShutdownError",
    "TokenloomError",
    "UnsupportedError",
    "WorkerError",
]
__all__ += _upstream_names

_alias_moved_modules()
