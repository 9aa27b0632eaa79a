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
from tokenloom.api.response import EndToken
from tokenloom.bindings.executor import *  # noqa: F403
from tokenloom.bindings.executor import __all__ as _upstream_names
from tokenloom.bindings.ipc.client import IpcClient
from tokenloom.bindings.ipc.server import IpcServer
from tokenloom.bindings.text.generation import Logprob
from tokenloom.bindings.text.llm import LLM
from tokenloom.bindings.text.params import SamplingParams
from tokenloom.bindings.text.result import CompletionOutput, GenerationResult
from tokenloom.executor.async_executor import AsyncExecutor

__version__ = "0.1.0"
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
    "QueueFullError",
    "RequestError",
    "SamplingParams",
    "ShutdownError",
    "TokenloomError",
    "UnsupportedError",
    "WorkerError",
]
__all__ += _upstream_names
