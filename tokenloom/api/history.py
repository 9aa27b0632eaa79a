"""Lets every result of a stream show the whole history so far, though none of them holds a copy of it."""

from typing import Any, Generic, TypeVar

T = TypeVar("T")

MAX_COPIED = 256  # a shorter history is simply copied


class History(list[T]):
    """A list that only grows, such as a sequence's log probs. It keeps the copy that was last asked for."""

    _copied: tuple[int, list[Any]] = -1, []

    def so_far(self, is_last: bool, *, in_list: bool = False) -> Any:
        """Returns the history up to now, for a result's field: a copy if it is short, and else a `Snapshot`.

        A sequence's last result always gets a copy. `in_list` wraps the value in a list, for a field that is by beam.
        """
        if len(self) > MAX_COPIED and not is_last:
            return Snapshot(self, len(self), in_list)
        return [self.copy()] if in_list else self.copy()

    def copy_up_to(self, length: int) -> list[list[T]]:
        """Returns a copy of the first `length` items, wrapped in a list. Asking again gives the same objects."""
        if (copied := self._copied)[0] != length:
            copied = self._copied = length, [self[:length]]
        return copied[1]


class Snapshot(Generic[T]):
    """Stands for the start of a history in a result's field, and compares, prints and pickles as a list of that."""

    __slots__ = "history", "in_list", "length"

    def __init__(self, history: History[T], length: int, in_list: bool) -> None:
        self.history, self.length, self.in_list = history, length, in_list

    def to_list(self) -> list[Any]:
        copies = self.history.copy_up_to(self.length)
        return copies if self.in_list else copies[0]

    def __eq__(self, other: object) -> bool:
        return self.to_list() == (other.to_list() if isinstance(other, Snapshot) else other)

    def __repr__(self) -> str:
        return repr(self.to_list())

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.to_list(),)


class HistoryField:
    """Takes the place of a struct's field that may hold a `Snapshot`, so that reading it always gives plain lists."""

    def __init__(self, slot: Any) -> None:
        self._read, self._write = slot.__get__, slot.__set__

    @classmethod
    def install(cls, struct: type, name: str) -> "HistoryField":
        setattr(struct, name, field := cls(getattr(struct, name)))
        return field

    def __get__(self, owner: object, _: type | None = None) -> Any:
        if owner is None:
            return self
        value = self._read(owner)
        return value.to_list() if isinstance(value, Snapshot) else value

    def __set__(self, owner: object, value: object) -> None:
        self._write(owner, value)

    def tail(self, owner: object, beam: int, start: int) -> list[Any] | None:
        """Returns `owner.field[beam][start:]`, in a time that does not depend on what comes before."""
        value = self._read(owner)
        if isinstance(value, Snapshot):
            return value.history[max(0, value.length + start) if start < 0 else start : value.length]
        return None if value is None else value[beam][start:]
