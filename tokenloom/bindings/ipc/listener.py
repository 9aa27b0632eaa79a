"""Creates and removes the server's socket file."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tokenloom.api.errors import InvalidArgumentError

BACKLOG = 1024


@contextmanager
def listening(path: Path) -> Iterator[socket.socket]:
    """Listens at the path for the length of a `with`, and then removes the file.

    Only its owner can connect: the file's mode is set before `listen`, and until then all connections are refused.
    """
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            _remove_if_stale(path)
            listener.bind(str(path))
        except OSError as error:
            raise InvalidArgumentError(f"Cannot listen on {path}: {error.strerror or error}") from None
        path, ours = path.absolute(), path.stat()
        try:
            path.chmod(0o600)
            listener.listen(BACKLOG)
            yield listener
        finally:
            with suppress(FileNotFoundError):
                if os.path.samestat(path.stat(), ours):  # a successor may have taken the name
                    path.unlink()


def _remove_if_stale(path: Path) -> None:
    """Removes a socket file at which nobody listens. Raises OSError if anything else is at the path."""
    if not os.path.lexists(path):
        return None
    if not path.is_socket():
        raise OSError("it exists, and is not a socket")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except ConnectionRefusedError:
            return path.unlink()
        except BlockingIOError:  # its queue is full
            pass
    raise OSError("another server is listening there")
