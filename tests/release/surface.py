"""Describes what a release offers to Python programs and on the command line, as plain JSON values.

`record_samples.py` stores these descriptions of a release, and the tests make them again of today's code.
"""

import argparse
import dataclasses
import dis
import enum
import inspect
import re
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import msgspec

from tokenloom.bindings.cli import main
from tokenloom.bindings.upstream import install_alias

# Members of public classes that only Tokenloom's own folders use. They are not recorded, so they may change.
OWN_USE = {
    *("load_meter", "require_generation", "require_pooling", "refuse_native_only", "with_keywords"),
    *("SIZES", "as_fields", "asks_for_logprobs", "complete", "for_text_layer", "picks_best"),
}
FLOAT_TOLERANCE = 1e-3  # log probs have the same bits only on one type of machine


# Triton's lists of tensors and of extensions, and IPC's extensions, which may have gained entries at their ends.
GROWING_LISTS = r"^/(GET /v2|ServerMetadata|ModelMetadata|ModelConfig).*/(inputs?|outputs?)$|/extensions$"


def losses(released, today, where="", tolerance=FLOAT_TOLERANCE):
    """Lists what `today` lacks or has changed of `released`. A dict may have gained keys."""
    if re.search(GROWING_LISTS, where) and isinstance(released, list) and isinstance(today, list):
        today = today[: len(released)]
    if isinstance(released, dict) and isinstance(today, dict):
        gone = [f"{where}/{key} is gone" for key in released if key not in today]
        pairs = [(key, value, today[key]) for key, value in released.items() if key in today]
    elif isinstance(released, list) and isinstance(today, list) and len(released) == len(today):
        gone, pairs = [], zip(range(len(today)), released, today, strict=True)
    elif released == today or (type(released) is type(today) is float and abs(released - today) <= tolerance):
        return []
    else:
        return [f"{where} was {released!r} and is {today!r}"]
    return gone + [loss for key, old, new in pairs for loss in losses(old, new, f"{where}/{key}", tolerance)]


def describe_value(value):
    """Returns a value's class and all that can be read from it: its fields, and its public properties."""
    kind = type(value)
    if isinstance(value, enum.Enum):
        return f"{kind.__name__}.{value.name}"
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, BaseException):
        return {"class": kind.__name__, "args": describe_value(value.args)}
    if fields := field_names(kind):
        # Sorted, because reading `context_logits` turns `raw_context_logits` into a tensor too.
        names = sorted([*fields, *(name for name, x in inspect.getmembers(kind) if isinstance(x, property))])
        return {"class": kind.__name__} | {name: _read(value, name) for name in names if _is_public(name)}
    if isinstance(value, dict):
        return {"items": describe_value(list(value.items()))}
    if isinstance(value, list | tuple):
        return [describe_value(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else repr(value)


def _is_public(member):
    return not member.startswith("_") and member not in OWN_USE


def _read(value, name):
    try:
        return describe_value(getattr(value, name))
    except RuntimeError as error:  # as a response does when asked for the half that it lacks
        return describe_value(error)


def field_names(kind):
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return getattr(kind, "__struct_fields__", None) or getattr(kind, "_fields", ())


@contextmanager
def tensorrt_llm_alias():
    """Lets `tensorrt_llm` be imported for a while, as `tokenloom run` does."""
    with mock.patch.object(sys, "meta_path", list(sys.meta_path)):
        install_alias()
        try:
            yield
        finally:
            for name in [name for name in sys.modules if name.partition(".")[0] == "tensorrt_llm"]:
                del sys.modules[name]


def describe_name(value):
    """Describes a class with its members, a function with its parameters, or a constant."""
    if inspect.isclass(value):
        return _describe_class(value)
    if inspect.isfunction(value) or inspect.ismethod(value):
        is_async = inspect.iscoroutinefunction(value)
        return _describe_parameters(value) | {"is_async": is_async}
    if isinstance(value, property):
        return {"can_be_set": True} if value.fset else {}
    return {"value": value} if type(value) in (int, float, str) else {}


def _describe_class(kind):
    if issubclass(kind, enum.Enum):
        return {"values": {name: member.value for name, member in kind.__members__.items()}}
    ours = [base for base in kind.__mro__ if base.__module__.startswith("tokenloom")]
    protocols = "__enter__", "__aenter__", "__iter__", "__aiter__", "__await__"
    names = {name for base in ours for name in vars(base) if _is_public(name) or name in protocols}
    described = {"members": {name: describe_name(getattr(kind, name)) for name in sorted(names - {*field_names(kind)})}}
    if issubclass(kind, BaseException):
        return described | {"caught_by": {base.__name__: True for base in kind.__mro__[1:-2]}}
    if issubclass(kind, msgspec.Struct):
        return described | _describe_fields(kind)
    constructors = [base.__init__ for base in ours if inspect.isfunction(base.__init__)]
    stored = [
        step.argval for init in constructors for step in dis.get_instructions(init) if step.opname == "STORE_ATTR"
    ]
    for name in sorted(stored):
        if _is_public(name):
            described["members"].setdefault(name, {})
    is_namespace = issubclass(kind, SimpleNamespace) and not constructors  # which takes any keyword
    return described if is_namespace else described | _describe_parameters(kind)


def _describe_fields(kind):
    fields = {}
    for position, field in enumerate(msgspec.structs.fields(kind)):
        fields[field.name] = f"at {position}"
        if not field.required:
            default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
            fields[field.name] += f" = {_default_text(default)}"
    return {"fields": fields, "required": [field.name for field in msgspec.structs.fields(kind) if field.required]}


def _describe_parameters(function):
    parameters, required = {}, []
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        is_variadic = each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        name = each.kind.description if is_variadic else each.name
        parameters[name] = each.kind.description + (f" at {position}" if each.kind <= each.VAR_POSITIONAL else "")
        if each.default is not each.empty:
            parameters[name] += f" = {_default_text(each.default)}"
        elif not is_variadic:
            required.append(name)
    return {"parameters": parameters, "required": required}


def _default_text(default):
    """A struct's own defaults are described with its class, so that it can gain fields."""
    return f"{type(default).__name__}()" if isinstance(default, msgspec.Struct) else repr(default)


class _ParserBuilt(Exception):
    pass


def describe_commands():
    """Describes every command and flag, from the parser that the installed script's `main` builds."""

    def stop(parser, *_):
        raise _ParserBuilt(parser)

    with mock.patch.object(argparse.ArgumentParser, "parse_args", stop), mock.patch.object(sys, "argv", ["tokenloom"]):
        try:
            main()
        except _ParserBuilt as built:
            return _describe_parser(built.args[0])
    raise AssertionError("main() returned without parsing its arguments")


def _describe_parser(parser):
    described = {"required": [flag for action in parser._actions if action.required for flag in action.option_strings]}
    for action in parser._actions:
        if isinstance(action.choices, dict):
            described |= {name: _describe_parser(command) for name, command in action.choices.items()}
            continue
        names = action.option_strings or [f"argument {parser._get_positional_actions().index(action)}"]
        facts = {"action": type(action).__name__, "nargs": action.nargs, "default": action.default}
        described |= dict.fromkeys(names, facts | {"choices": dict.fromkeys(action.choices or (), True)})
    return described
