"""Gives each call its id, gathers what becomes of it, and writes that as one line of the log.

Of all that a client sends, only the id reaches the line. So an error is told by its class, since its message may quote
the request, and a route by its pattern.
"""

import json
import logging
import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from http import HTTPStatus

from tokenloom.serving.common.errors import UnauthorizedError, status_of

logger = logging.getLogger("tokenloom.calls")

ID_HEADER = "x-request-id"
USABLE_ID = re.compile(r"[ -~]{1,256}")  # printable ASCII, which is safe in a header and in gRPC's metadata
PLAIN_VALUE = re.compile(r"[\w./:@+-]+", re.ASCII)
HUNG_UP = 499  # nginx's status for a client that left before it had one


def id_for(given: str | None) -> str:
    """Returns the id that a client has given, or a new one if it has given none that can be echoed."""
    return given if given and USABLE_ID.fullmatch(given) else uuid.uuid4().hex


@dataclass
class CallRecord:
    """Holds what the log says of one call. Whoever learns a part of that fills it in."""

    id: str = ""
    route: str = "unknown"
    is_routine: bool = False  # as a probe or a scrape is, which would drown the other lines
    status: int | str | None = None  # HTTP's, or the name of gRPC's
    error: str | None = None
    is_answered: bool = False  # to the end of its reply
    model: str | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    queue_s: float | None = None  # the longest of its requests' waits for a place in the batch
    first_token_s: float | None = None  # since the call came
    observe_latency: Callable[[float], None] | None = None  # is given the whole time of a call that ends well
    _received_s: float = field(default_factory=time.monotonic)
    _is_server_fault: bool = False
    _is_logged: bool = False

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._received_s

    def note_tokens(self, count: int) -> None:
        self.generated_tokens += count
        if self.first_token_s is None:
            self.first_token_s = self.elapsed_s

    def fail(self, error: Exception) -> None:
        self.error, self._is_server_fault = type(error).__name__, status_of(error) >= HTTPStatus.INTERNAL_SERVER_ERROR

    @contextmanager
    def as_current(self) -> Iterator["CallRecord"]:
        """Makes this the record of the code within and of the tasks that it starts, and logs it at the end."""
        token = _current.set(self)
        try:
            yield self
        except Exception as error:
            self.fail(error)
            raise
        finally:
            _current.reset(token)
            self.log()

    def log(self) -> None:
        """Writes the line, unless it has been written."""
        if self._is_logged:
            return
        self._is_logged, total_s, outcome = True, self.elapsed_s, self._outcome()
        if self.observe_latency and outcome == "finished":
            self.observe_latency(total_s)
        if not logger.isEnabledFor(level := self._level()):
            return
        fields = {"id": self.id, "route": self.route, "status": self.status, "outcome": outcome, "error": self.error}
        counts = {name: getattr(self, name) for name in ("prompt_tokens", "cached_tokens", "generated_tokens")}
        seconds = {"queue_ms": self.queue_s, "first_token_ms": self.first_token_s, "total_ms": total_s}
        times = {name: f"{1000 * each:.1f}" for name, each in seconds.items() if each is not None}
        pairs = (fields | {"model": self.model} | counts | times).items()
        logger.log(level, "call %s", " ".join(f"{name}={_quoted(str(x))}" for name, x in pairs if x is not None))

    def _outcome(self) -> str:
        if self.error or (isinstance(self.status, int) and HTTPStatus.BAD_REQUEST <= self.status != HUNG_UP):
            return "error"
        return "finished" if self.is_answered else "cancelled"

    def _level(self) -> int:
        if self.is_routine and self.error != UnauthorizedError.__name__:
            return logging.DEBUG
        return logging.WARNING if self._is_server_fault else logging.INFO


_current = ContextVar[CallRecord]("call")


def current_record() -> CallRecord:
    """Returns the record of the call that is being answered. Outside any, as for a batch file, nobody reads it."""
    return _current.get(None) or CallRecord()


def _quoted(value: str) -> str:
    return value if PLAIN_VALUE.fullmatch(value) else json.dumps(value)
