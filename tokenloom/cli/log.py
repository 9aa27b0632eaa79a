"""Sends the log to stderr for the length of a command."""

import logging
import select
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TextIO

LEVELS = "debug", "info", "warning", "error"
LIBRARIES = "asyncio", "grpc", "uvicorn"  # below a warning, they would log what clients send


class ServerHandler(logging.StreamHandler[TextIO]):
    """Drops lines while stderr is full, and later says how many. A pipe that nobody reads must not stop the server."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(ServerFormatter())
        self._num_dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        if self._num_dropped and self._has_room():
            text = f"{self._num_dropped} lines of the log were dropped, since stderr was not being read"
            self._num_dropped = 0
            super().emit(logging.makeLogRecord({"levelname": "WARNING", "msg": text}))
        if self._has_room():
            super().emit(record)
        else:
            self._num_dropped += 1

    def _has_room(self) -> bool:
        with suppress(OSError, TypeError, ValueError):  # it is closed or no file, or has too high a number for `select`
            return bool(select.select([], [self.stream], [], 0)[1])
        return True


class ServerFormatter(logging.Formatter):
    """Begins each line with its time in UTC and its level, and leaves out what could quote a request."""

    default_time_format, default_msec_format = "%Y-%m-%dT%H:%M:%S", "%s.%03dZ"

    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")
        self.converter = time.gmtime

    def format(self, record: logging.LogRecord) -> str:
        record = logging.makeLogRecord(vars(record) | {"exc_text": None})  # another handler may have cached its own
        if record.name == "asyncio":  # it goes on with the reprs of a task, its arguments and its exception
            record.msg, record.args = record.getMessage().partition("\n")[0].partition("(")[0], None
        return super().format(record)

    def formatException(self, ei: Any) -> str:
        """Returns the frames and the class of an exception and of its causes, without their messages."""
        return "\n".join(_tracebacks(traceback.TracebackException(*ei)))


def _tracebacks(error: traceback.TracebackException) -> Iterator[str]:
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    for inner in filter(None, [cause, *(error.exceptions or ())]):
        yield from _tracebacks(inner)
    kind = getattr(error, "exc_type_str", None) or error.exc_type.__name__  # Python 3.13 has deprecated the second
    yield f"Traceback (most recent call last):\n{''.join(error.stack.format())}{kind}"


@contextmanager
def logging_to_stderr(level: str, *, is_server: bool) -> Iterator[None]:
    """Shows our log from this level up. A server's has times, and the warnings of the libraries that it runs on."""
    handler = ServerHandler() if is_server else logging.StreamHandler()
    own = logging.getLevelNamesMapping()[level.upper()]
    levels = {"tokenloom": own}
    if is_server:
        levels |= dict.fromkeys(LIBRARIES, max(own, logging.WARNING))
    with ExitStack() as stack:
        for name, least in levels.items():
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            stack.callback(logger.removeHandler, handler)
            logger.setLevel(least)
            logger.addHandler(handler)
        yield
