"""The base of every config and request: a struct that checks each value against its annotation as it is set."""

import reprlib
from collections.abc import Collection
from functools import cache
from typing import Annotated, Any, ClassVar, Self

import msgspec
from msgspec import Meta

from tokenloom.api.errors import InvalidArgumentError, UnsupportedError

INT32_MAX = 2**31 - 1
FLOAT32_MAX = 3.4028234e38

# The bounds also refuse NaN and infinity, and whatever the kernels' 32 bits cannot hold.
Positive = Annotated[int, Meta(ge=1, le=INT32_MAX)]
Count = Annotated[int, Meta(ge=0, le=INT32_MAX)]
Size = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Finite = Annotated[float, Meta(ge=-FLOAT32_MAX, le=FLOAT32_MAX)]
NonNegative = Annotated[float, Meta(ge=0, le=FLOAT32_MAX)]
Factor = Annotated[float, Meta(ge=1 / FLOAT32_MAX, le=FLOAT32_MAX)]
Share = Annotated[float, Meta(ge=0, le=1)]
PositiveShare = Annotated[float, Meta(gt=0, le=1)]
ProperShare = Annotated[float, Meta(gt=0, lt=1)]
RetentionPriority = Annotated[int, Meta(ge=0, le=100)]


def describe_bad_token_id(ids: Collection[int] | None, vocab_size: int) -> str | None:
    """Returns the end of an error message, "holds 999; ...", if an id is outside the vocabulary, or else None."""
    for token in (min(ids), max(ids)) if ids else ():
        if not 0 <= token < vocab_size:
            return f"holds {token}; token ids run from 0 to {vocab_size - 1}"
    return None


def refuse_if_set(body: msgspec.Struct, names: tuple[str, ...], prefix: str = "") -> None:
    """Raises if one of the fields is set to anything but false or empty."""
    for name in names:
        if value := getattr(body, name):
            raise UnsupportedError(f"{prefix}{name}={value!r:.100} is not supported")


class _ValidatedMeta(msgspec.StructMeta):
    def __call__(cls: Any, *args: Any, **kwargs: Any) -> Any:
        """Builds a struct: it gives every argument its current name, and converts each to its field's type."""
        names = cls._positional_names(args)
        if len(args) > len(names):
            raise TypeError(f"{cls.__name__}() takes at most {len(names)} positional arguments, not {len(args)}")
        for name, value in zip(names, args, strict=False):
            if name in kwargs:
                raise TypeError(f"{cls.__name__}() got two values for {name!r}")
            kwargs[name] = value
        for old, new in cls._renamed.items():
            if old in kwargs and (value := kwargs.pop(old)) is not None and kwargs.get(new) is None:
                kwargs[new] = value
        cls._modernize(kwargs)
        return super().__call__(**{name: cls._convert(name, value) for name, value in kwargs.items()})


class Validated(msgspec.Struct, metaclass=_ValidatedMeta):
    """A struct that checks each value against its annotation, when it is constructed and at every assignment.

    A subclass puts rules that span fields in `__post_init__`, which runs at both those times.
    """

    _renamed: ClassVar[dict[str, str]] = {}  # maps a field's older name to its current one
    _read_only: ClassVar[tuple[str, ...]] = ()
    _unbuilt: ClassVar[tuple[str, ...]] = ()  # options that are not built: `refuse_unbuilt` raises if one is set

    def __post_init__(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if name not in self._renamed:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self, self._renamed[name])

    def __setattr__(self, name: str, value: Any) -> None:
        name = self._renamed.get(name, name)
        if name in self._read_only:
            raise AttributeError(f"{type(self).__name__}.{name} is read-only")
        previous = getattr(self, name)
        super().__setattr__(name, self._convert(name, value) if name in self.__struct_fields__ else value)
        try:
            self.__post_init__()
        except InvalidArgumentError:
            super().__setattr__(name, previous)
            raise

    @classmethod
    def copy_of(cls, argument: str, value: object) -> Self:
        """Returns a snapshot of `value`, or raises an error that names `argument` if it is not of this class."""
        if not isinstance(value, cls):
            raise InvalidArgumentError(f"{argument}={reprlib.repr(value)}: expected {cls.__name__}")
        return value.snapshot()

    def refuse_unbuilt(self) -> None:
        """Raises `UnsupportedError` if an option that is not built is set.

        Executors call this, and constructors do not, since some programs only pass such options around.
        """
        for name in self._unbuilt:
            value = getattr(self, name)
            is_off = value is None or (isinstance(value, int | list) and not value)
            if not is_off:
                raise self.unsupported(name)

    def snapshot(self) -> Self:
        """Returns a copy with lists and nested configs of its own, so later changes miss it. Tensors are shared."""
        values = {name: getattr(self, name) for name in self.__struct_fields__}
        copies = {name: x.snapshot() if isinstance(x, Validated) else x for name, x in values.items()}
        return type(self)(**{name: x for name, x in copies.items() if x is not _fields(type(self))[name].default})

    def invalid(self, name: str, why: str) -> InvalidArgumentError:
        """Returns an error that names a field and its value, for the caller to raise."""
        return InvalidArgumentError(f"{type(self).__name__}.{name}={reprlib.repr(getattr(self, name))}: {why}")

    def unsupported(self, name: str) -> UnsupportedError:
        """Returns the error for a field whose value needs a feature that is not built."""
        value = reprlib.repr(getattr(self, name))
        return UnsupportedError(f"{type(self).__name__}.{name}={value}: Tokenloom does not support this option")

    def _check_uint64(self, *names: str) -> None:
        for name in names:
            if not 0 <= (getattr(self, name) or 0) < 2**64:
                raise self.invalid(name, "expected a number from 0 to 2**64 - 1")

    @classmethod
    def _positional_names(cls, args: tuple[Any, ...]) -> tuple[str, ...]:
        """Returns the names of the positional arguments. A class whose order has changed over time overrides it."""
        return cls.__struct_fields__

    @classmethod
    def _modernize(cls, kwargs: dict[str, Any]) -> None:
        """Rewrites older keyword arguments in place, where an entry in `_renamed` is not enough."""

    @classmethod
    def _convert(cls, name: str, value: Any) -> Any:
        """Returns `value` as the field's type, or raises an error that names the field."""
        if (field := _fields(cls).get(name)) is None:
            raise TypeError(f"{cls.__name__}() got an unexpected keyword argument {name!r}")
        if value is None and field.default_factory is not msgspec.NODEFAULT:
            return field.default_factory()
        try:
            try:
                return msgspec.convert(value, field.type)
            except msgspec.ValidationError:
                plain = _plain(value)
                return msgspec.convert(bool(plain) if field.type is bool and plain in (0, 1) else plain, field.type)
        except msgspec.ValidationError as error:
            raise InvalidArgumentError(f"{cls.__name__}.{name}={reprlib.repr(value)}: {error}") from None


@cache
def _fields(cls: type[Validated]) -> dict[str, msgspec.structs.FieldInfo]:
    return {field.name: field for field in msgspec.structs.fields(cls)}


def _plain(value: Any) -> Any:
    """Turns ranges, and NumPy's and torch's arrays and scalars, into Python's own lists and numbers."""
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
