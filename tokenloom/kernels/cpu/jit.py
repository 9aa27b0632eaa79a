"""How kernels are compiled, cached and handed their arguments.

An operator is a C function `(frame, piece, thread)`. The frame holds its arguments, one 64-bit word each, and
`arguments` reads them back as a NamedTuple whose annotations give their types.
"""

import hashlib
import operator
import struct
from collections.abc import Callable
from functools import cached_property
from typing import Annotated, Any

import numba
from llvmlite import ir
from numba import types
from numba.core.ccallback import CFunc
from numba.extending import intrinsic, lower_builtin, type_callable
from torch import Tensor

from tokenloom.kernels.cpu.compiled_cache import CompiledCache

# A tensor (or None) where an operator is launched; a pointer to its first element inside the operator.
Floats = Annotated[Any, types.CPointer(types.float32)]
Ints = Annotated[Any, types.CPointer(types.int32)]
Longs = Annotated[Any, types.CPointer(types.int64)]
Address = Annotated[Any, types.int64]  # the same pointer as a number, for an operator that only passes it on

# No fastmath: the compiler may not reorder or fuse what the source spells out.
_OPTIONS = {"error_model": "numpy", "_nrt": False}
function = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
inline = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, **_OPTIONS)
# Inlined before typing. Use it for functions between an operator and a tile: Numba would otherwise optimise the tile's
# large loop again in every caller above it, which makes compiling slow.
spliced = numba.njit(inline="always", **_OPTIONS)

_FRAME = types.CPointer(types.int64)
_OPERATOR = types.void(_FRAME, types.intp, types.intp)


def compile_c_function(body: Callable[..., None], signature: Any) -> Any:
    """Compiles `body` as a C function, or loads it from the disk cache."""
    compiled: Any = CFunc(body, (signature.args, signature.return_type), locals={}, options=dict(_OPTIONS))
    compiled._cache = CompiledCache(body)  # where `numba.cfunc(cache=True)` would put Numba's own
    compiled.compile()
    return compiled


class Operator:
    """Decorates `body(frame, piece, thread)`, which does one of the independent pieces of an operation.

    A body that is a closure needs a `variant`, whose repr tells it from the others of its code.
    """

    def __init__(self, body: Callable[[Longs, int, int], None], variant: object = None) -> None:
        if variant:  # the name is the key in the disk cache, and the symbol in the compiled code
            body.__qualname__ = f"{body.__name__}_{hashlib.sha256(repr(variant).encode()).hexdigest()[:16]}"
        self._body = body
        OPERATORS.append(self)

    @cached_property
    def compiled(self) -> Any:
        return compile_c_function(self._body, _OPERATOR)


OPERATORS: list[Operator] = []  # all that have been defined, so that the fork server can load them for its ranks


def to_frame(values: tuple[Any, ...]) -> list[int]:
    """Encodes a NamedTuple of arguments as 64-bit words. A tensor becomes its address, and None becomes 0."""
    words = []
    for value, kind in zip(values, type(values).__annotations__.values(), strict=True):
        if kind is float:
            words.append(struct.unpack("I", struct.pack("f", value))[0])
        else:
            words.append(value.data_ptr() if isinstance(value, Tensor) else int(value or 0))
    return words


@intrinsic
def arguments(_: Any, frame: Any, tuple_class: Any) -> Any:
    """Decodes a frame that `to_frame` wrote. A field annotated `float` is a float32."""
    scalars = {int: types.int64, bool: types.int64, float: types.float32}
    kinds = [scalars.get(kind) or kind.__metadata__[0] for kind in tuple_class.instance_class.__annotations__.values()]
    result = types.BaseTuple.from_types(kinds, tuple_class.instance_class)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        words = (builder.gep(args[0], [ir.IntType(64)(i)]) for i in range(len(kinds)))
        pointers = (context.get_value_type(kind).as_pointer() for kind in kinds)
        fields = [builder.load(builder.bitcast(word, pointer)) for word, pointer in zip(words, pointers, strict=True)]
        return context.make_tuple(builder, result, fields)

    return result(frame, tuple_class), emit


@intrinsic
def call_operator(_: Any, address: Any, frame: Any, piece: Any, thread: Any) -> Any:
    """Calls the compiled operator at `address`."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [arg.type for arg in args[1:]])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])

    return types.void(types.int64, *_OPERATOR.args), emit


@intrinsic
def given(_: Any, pointer: Any) -> Any:
    """Whether the argument was a tensor rather than None."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.icmp_unsigned("!=", args[0], args[0].type(None))

    return types.boolean(pointer), emit


@intrinsic
def view_as(_: Any, pointer: Any, dtype: Any) -> Any:
    """Casts a pointer or an integer address to a pointer to `dtype`."""
    result = types.CPointer(dtype.dtype)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        convert = builder.inttoptr if isinstance(pointer, types.Integer) else builder.bitcast
        return convert(args[0], context.get_value_type(result))

    return result(pointer, dtype), emit


@type_callable(operator.add)
def _type_pointer_add(_: Any) -> Any:
    return lambda a, b: a if isinstance(a, types.CPointer) and isinstance(b, types.Integer) else None


@lower_builtin(operator.add, types.CPointer, types.Integer)
def _pointer_add(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(args[0], [context.cast(builder, args[1], signature.args[1], types.intp)])
