"""Reads the fields of a config of quantisation, and refuses by name those that ask for what is not built."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from tokenloom.api.errors import ModelError
from tokenloom.kernels.formats import WHOLE_ROW
from tokenloom.kernels.grids import MIN_GROUP

T = TypeVar("T")


@dataclass(frozen=True)
class Settings:
    """One JSON object of such a config. A null counts as a missing field."""

    model: str
    path: str  # what an error writes before the name of a field
    fields: dict[str, Any]

    def get(self, name: str, default: Any = None) -> Any:
        return default if self.fields.get(name) is None else self.fields[name]

    def choice(self, name: str, options: Sequence[T], default: T | None = None) -> T:
        """Returns a field that must have one of these values. The case of letters does not matter."""
        by_text, text = {str(option).lower(): option for option in options}, str(self.get(name, default)).lower()
        if text not in by_text:
            self.refuse(name, f"it must be {' or '.join(map(repr, options))}")
        return by_text[text]

    def group(self, name: str, default: int | None = None) -> int:
        """Returns a field that says how many inputs share a scale, where -1 means all."""
        size = self.get(name, default)
        if size != -1 and not _is_multiple(size, MIN_GROUP):
            self.refuse(name, f"it must be -1 or a multiple of {MIN_GROUP}")
        return WHOLE_ROW if size == -1 else int(size)

    def tile(self, name: str) -> tuple[int, int]:
        """Returns a field that says how many outputs and how many inputs share a scale."""
        sizes = self.get(name)
        if not (isinstance(sizes, list) and len(sizes) == 2 and all(map(_is_multiple, sizes, (1, MIN_GROUP)))):
            self.refuse(name, f"it must be two sizes, of which the second is a multiple of {MIN_GROUP}")
        return sizes[0], sizes[1]

    def within(self, name: str) -> "Settings":
        """Returns a field that is an object itself, or an empty one."""
        if not isinstance(fields := self.get(name, {}), dict):
            self.refuse(name, "it must be an object")
        return Settings(self.model, f"{self.path}{name}.", fields)

    def forbid(self, name: str, why: str) -> None:
        if self.get(name):
            self.refuse(name, why)

    def refuse(self, name: str, why: str) -> NoReturn:
        value = repr(self.get(name))
        shown = value if len(value) < 60 else f"{value[:57]}..."
        raise ModelError(f"{self.model} is quantised with {self.path}{name}={shown}, which is not supported: {why}")


def _is_multiple(size: Any, unit: int) -> bool:
    return type(size) is int and size > 0 and size % unit == 0
