"""The errors that only a server raises, and the HTTP status of every error."""

from http import HTTPStatus

from tokenloom.api.errors import InvalidArgumentError, QueueFullError, ShutdownError, TokenloomError, WorkerError


class NotFoundError(TokenloomError):
    """The call names a model that this server does not have."""


class ContextLengthError(InvalidArgumentError):
    """A prompt does not fit the model, alone or with its output. Clients know this error by its last sentence."""

    def __init__(self, why: str, max_seq_len: int) -> None:
        super().__init__(f"{why}. This model's maximum context length is {max_seq_len} tokens")


class UnauthorizedError(TokenloomError):
    """The call lacks the server's API key."""

    def __init__(self) -> None:
        super().__init__('This server needs its API key, as "Authorization: Bearer KEY" or "x-api-key: KEY"')


class TooLargeError(TokenloomError):
    """The call's body is over `--max-body-bytes`, or holds too many values."""


class TimedOutError(TokenloomError):
    """The client has taken over `--client-timeout-seconds` to send its request or to read."""


STATUSES = {
    InvalidArgumentError: HTTPStatus.BAD_REQUEST,
    UnauthorizedError: HTTPStatus.UNAUTHORIZED,
    NotFoundError: HTTPStatus.NOT_FOUND,
    TimedOutError: HTTPStatus.REQUEST_TIMEOUT,
    TooLargeError: HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    QueueFullError: HTTPStatus.TOO_MANY_REQUESTS,
    WorkerError: HTTPStatus.SERVICE_UNAVAILABLE,
    ShutdownError: HTTPStatus.SERVICE_UNAVAILABLE,
}


def status_of(error: Exception) -> HTTPStatus:
    return next((x for kind, x in STATUSES.items() if isinstance(error, kind)), HTTPStatus.INTERNAL_SERVER_ERROR)
