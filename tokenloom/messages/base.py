"""The base class of all that is sent over a channel."""

from msgspec import Struct


class Message(Struct, array_like=True, tag=True):
    """Is sent as a MessagePack array that starts with the name of its class."""
