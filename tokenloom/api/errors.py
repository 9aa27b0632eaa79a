"""What Tokenloom raises. Each is a RuntimeError, as TensorRT-LLM's failed checks are."""

import difflib
import reprlib
from collections.abc import Iterable


class TokenloomError(RuntimeError):
    """The base of every error that Tokenloom raises."""


class InvalidArgumentError(TokenloomError, ValueError):
    """A value is outside its range, or does not go with another."""


class UnsupportedError(InvalidArgumentError):
    """An option that would change results is not built."""


class ModelError(TokenloomError):
    """The model cannot be found, read or held in memory."""


class FilesChangedError(ModelError):
    """A file no longer holds what it held when the model or adapter was first loaded."""


class WorkerError(TokenloomError):
    """A worker process did not start, or is lost for good."""


class QueueFullError(TokenloomError):
    """`max_queue_size` requests are waiting already."""


class ShutdownError(TokenloomError):
    """The executor has been shut down."""


class RequestError(TokenloomError):
    """A request ended in an error response."""


class InvalidRequestError(RequestError, InvalidArgumentError):
    """A request ended in an error response because of what it asked for."""


def unknown_keyword(name: str, value: object, known: Iterable[str]) -> InvalidArgumentError:
    """Returns the error for a keyword that is not among those `known`. It names the nearest that is."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0)[0]
    return InvalidArgumentError(f"{name}={reprlib.repr(value)}: there is no such keyword. The nearest is {nearest}")


def summary_of(error: BaseException) -> str:
    """Returns the class and first line of an error's root cause. For a compiler's error it takes the last line."""
    while error.__cause__:
        error = error.__cause__
    lines = str(error).strip().splitlines() or ["no message"]
    # A compiler quotes the source first, and ends with the reason.
    return f"{type(error).__name__}: {lines[-1 if 'Compil' in type(error).__name__ else 0]}"


def kind_of(error: Exception) -> str:
    """Returns the name by which `from_rank` rebuilds an error: that of its nearest class here, or else of its own."""
    return next((kind for kind in type(error).__mro__ if kind.__module__ == __name__), type(error)).__name__


def from_rank(rank: int, kind: str, message: str) -> TokenloomError:
    """Rebuilds what a rank raised, from the name of its class."""
    ours: type[TokenloomError] | None = globals().get(kind)
    return ours(message) if ours else WorkerError(f"Rank {rank} raised {kind}: {message}")
