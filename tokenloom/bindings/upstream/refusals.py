"""What a program is told when it asks for a part of TensorRT-LLM that Tokenloom does not have."""

import reprlib
from collections.abc import Iterable
from typing import Any

from tokenloom.api.errors import UnsupportedError

GUIDE = "See Tokenloom's porting guide, docs/porting.md"


def not_mirrored(name: str) -> str:
    return f"Tokenloom does not mirror {name}. {GUIDE}"


def unsupported(name: str, value: object, why: str = "Tokenloom does not support this option") -> UnsupportedError:
    return UnsupportedError(f"{name}={reprlib.repr(value)}: {why}. {GUIDE}")


def drop_unless_set(keywords: dict[str, Any], names: Iterable[str]) -> None:
    """Removes the keywords of features that are not built, or raises UnsupportedError if one is turned on."""
    for name in names:
        value = keywords.pop(name, None)
        is_off = value is None or (isinstance(value, int | list | dict) and not value)
        if not is_off:
            raise unsupported(name, value)


class Mirror:
    """The base of a class that has only some of its original's attributes, and says so when asked for another."""

    def __getattr__(self, name: str) -> Any:
        if hasattr(type(self), name) or name.startswith("_"):
            return super().__getattribute__(name)  # a property has raised, or it was never public
        raise AttributeError(not_mirrored(f"{type(self).__name__}.{name}"))
