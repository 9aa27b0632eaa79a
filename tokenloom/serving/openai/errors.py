"""Errors in OpenAI's form."""

from tokenloom.api.errors import TokenloomError
from tokenloom.serving.common.errors import ContextLengthError, status_of
from tokenloom.serving.common.web import Json


def error_reply(error: TokenloomError) -> tuple[int, Json]:
    """Returns an error's status and its body."""
    status = status_of(error)
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    code = "context_length_exceeded" if isinstance(error, ContextLengthError) else status.name.lower()
    return status, {"error": {"message": str(error), "type": kind, "param": None, "code": code}}
