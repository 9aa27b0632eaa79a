"""Takes rank 0's decisions to the other ranks: a step, a control request, or None, which tells them to stop."""

from collections.abc import Callable

import msgspec

from tokenloom.messages.control import ControlRequest
from tokenloom.messages.step import Step
from tokenloom.workers.distributed.process_group import ProcessGroup

Announcement = Step | ControlRequest | None

_decoder: msgspec.msgpack.Decoder[Announcement] = msgspec.msgpack.Decoder(Announcement)


def announce(world: ProcessGroup, announcement: Announcement) -> Callable[[], None]:
    """Starts sending to the other ranks, and returns the call that waits until the message has left."""
    return world.announce(msgspec.msgpack.encode(announcement) if world.size > 1 else b"")


def listen(world: ProcessGroup) -> Announcement:
    return _decoder.decode(world.listen())
