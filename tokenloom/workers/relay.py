"""Takes the warnings of a spawned rank to its caller, since nobody reads the log of the rank's own process."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tokenloom.messages.reports import Notice

logger = logging.getLogger("tokenloom")


@contextmanager
def relaying_warnings(send: Callable[[Notice], None]) -> Iterator[None]:
    """Sends every warning that Tokenloom logs to `send`, for the length of the `with` block."""

    class Relay(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            send(Notice(record.getMessage()))

    logger.addHandler(relay := Relay(logging.WARNING))
    try:
        yield
    finally:
        logger.removeHandler(relay)
