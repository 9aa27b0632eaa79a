"""What Tokenloom raises. Each is a RuntimeError, as TensorRT-LLM's failed checks are."""


class TokenloomError(RuntimeError):
    pass


class InvalidArgumentError(TokenloomError, ValueError):
    """A value is outside its range, or does not go with another."""


class UnsupportedError(InvalidArgumentError):
    """An option that would change results is not built."""


class ModelError(TokenloomError):
    """The model cannot be found, read or held in memory."""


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


def summary_of(error: BaseException) -> str:
    """Returns an error's class and first line. A compiler's ends with the reason, so its last line is taken."""
    while error.__cause__:
        error = error.__cause__
    lines = str(error).strip().splitlines() or ["no message"]
    return f"{type(error).__name__}: {lines[-1 if 'Compil' in type(error).__name__ else 0]}"


def from_rank(rank: int, kind: str, message: str) -> TokenloomError:
    """Rebuilds what a rank raised, from the name of its class."""
    ours: type[TokenloomError] | None = globals().get(kind)
    return ours(message) if ours else WorkerError(f"Rank {rank} raised {kind}: {message}")
