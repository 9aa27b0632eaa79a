"""Looks up a GGUF file's settings, checks their types, and notices those that nobody has asked for."""

import reprlib
from pathlib import Path
from typing import Any, TypeVar

from tokenloom.api.errors import ModelError

T = TypeVar("T")


class Metadata:
    """The keys of a file that start with one prefix, such as `llama.` or `tokenizer.`."""

    def __init__(self, path: Path, values: dict[str, Any], prefix: str = "") -> None:
        self.path, self._values, self._prefix = path, values, prefix
        self._asked: set[str] = set()

    def under(self, name: str) -> "Metadata":
        return Metadata(self.path, self._values, f"{self._prefix}{name}.")

    def names(self) -> list[str]:
        return [key.removeprefix(self._prefix) for key in self._values if key.startswith(self._prefix)]

    def peek(self, key: str) -> Any:
        """Returns a value of any type, or None. It does not count as asked for."""
        return self._values.get(self._prefix + key)

    def get(self, key: str, kind: type[T], default: T) -> T:
        return default if self.peek(key) is None else self.need(key, kind)

    def need(self, key: str, kind: type[T]) -> T:
        self._asked.add(key)
        if (value := self.peek(key)) is None:
            raise ModelError(f"{self.path} has no {self._prefix}{key}")
        if not isinstance(value, kind):
            raise self.invalid(key, f"expected a value of type {kind.__name__}")
        return value

    def size(self, key: str, default: int | None = None) -> int:
        """Returns an integer that must be positive."""
        if (size := self.need(key, int) if default is None else self.get(key, int, default)) < 1:
            raise self.invalid(key, "expected a positive number")
        return size

    def unasked(self) -> list[str]:
        return [key for key in self.names() if key not in self._asked]

    def invalid(self, key: str, reason: str) -> ModelError:
        return ModelError(f"{self.path} has {self._prefix}{key}={reprlib.repr(self.peek(key))}: {reason}")
