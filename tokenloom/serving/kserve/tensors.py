"""Converts between KServe's tensors and NumPy arrays. An array of the datatype BYTES holds `bytes` objects."""

import math
import struct
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.serving.common.json_output import JsonArray
from tokenloom.serving.common.pacing import Pacer

Array = NDArray[Any]
Tensors = dict[str, Array]

# The datatypes that some model here takes, each with its values' Python type.
ELEMENTS = {"BOOL": bool, "INT32": int, "UINT32": int, "UINT64": int, "FP16": float, "FP32": float, "BYTES": str}
# NumPy's type for each datatype. tritonclient has this table too, but HTTP is served without that package.
DTYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    "BYTES": np.object_,
    **{f"{kind}{bits}": np.dtype(f"{kind.lower()}{bits}").type for kind in ("INT", "UINT") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}").type for bits in (16, 32, 64)},
}
DATATYPES = {np.dtype(dtype): datatype for datatype, dtype in DTYPES.items()}
MAX_DIMS = 4
MAX_TEXTS = 2**15  # in one input
VALUES_AT_ONCE = 2**14  # that one call converts, since it holds the GIL


def datatype_of(array: Array) -> str:
    return DATATYPES[array.dtype]


def from_bytes(name: str, datatype: str, shape: Sequence[int], data: bytes) -> Array:
    """Returns the array for an input's raw bytes."""
    dtype = _dtype(name, datatype)
    try:
        flat = (
            np.array(list(islice(_texts_in(data), MAX_TEXTS + 1)), dtype)
            if dtype is np.object_
            else np.frombuffer(data, dtype)
        )
    except (ValueError, struct.error):
        raise InvalidArgumentError(
            f"input {name!r:.100} has {len(data)} bytes, which are no {datatype} values"
        ) from None
    return _shaped(name, flat, shape)


def from_values(name: str, datatype: str, shape: Sequence[int], values: Any) -> Array:
    """Returns the array for one value, or for lists of values nested to any depth."""
    return from_flat_values(name, datatype, shape, _flattened(values)[0])


def row_from_values(name: str, datatype: str, dims: Sequence[int], values: Any) -> Array:
    """Returns a batch of one row. A row that is a matrix has `dims`, or else the width of its innermost lists."""
    flat, widths = _flattened(values)
    if len(dims) != 2:
        return from_flat_values(name, datatype, (1, len(flat)), flat)
    if len(widths) > 1:
        raise InvalidArgumentError(f"input {name!r} has lists of {min(widths)} and of {max(widths)} values")
    width = len(flat) // dims[0] if dims[0] > 0 else dims[1] if dims[1] > 0 else max(widths, default=1)
    return from_flat_values(name, datatype, (1, len(flat) // width if width else max(dims[0], 0), width), flat)


def _flattened(values: Any) -> tuple[list[Any], set[int]]:
    """Returns the values in nested lists, and the lengths that the innermost lists have."""
    flat, widths = [values], set[int]()
    while flat and all(isinstance(each, list) for each in flat):
        flat, widths = [item for each in flat for item in each], set(map(len, flat))
    return flat, widths


def from_flat_values(name: str, datatype: str, shape: Sequence[int], flat: Sequence[Any]) -> Array:
    array = np.empty(len(flat), _dtype(name, datatype))
    for start in range(0, len(flat), VALUES_AT_ONCE):
        some = flat[start : start + VALUES_AT_ONCE]
        try:
            if not (datatype == "BYTES" and all(isinstance(each, bytes) for each in some)):
                some = msgspec.convert(some, list[ELEMENTS[datatype]])  # type: ignore[valid-type]
            with np.errstate(over="ignore"):
                array[start : start + len(some)] = (
                    [each.encode() for each in some] if isinstance(some[0], str) else some
                )
        except (msgspec.ValidationError, OverflowError) as error:
            raise InvalidArgumentError(f"input {name!r:.100} is not {datatype}: {error}") from None
    return _shaped(name, array, shape)


def to_bytes(array: Array) -> bytes:
    if array.dtype == object:
        return b"".join(part for text in array.flat for part in (struct.pack("<I", len(text)), text))
    return array.tobytes()


def to_values(array: Array) -> list[Any]:
    return [each.decode() if isinstance(each, bytes) else each for each in array.flatten().tolist()]


async def to_json(pacer: Pacer, array: Array) -> JsonArray:
    """Returns an array's values as a flat list in JSON."""
    values, flat = JsonArray(), array.ravel()
    step = 1 if array.dtype == object else VALUES_AT_ONCE
    for start in range(0, len(flat), step):
        await pacer.pause()
        values.extend(to_values(flat[start : start + step]))
    return values


def texts_of(name: str, array: Array) -> list[str]:
    try:
        return to_values(array)
    except UnicodeDecodeError as error:
        raise InvalidArgumentError(f"input {name!r} is not UTF-8: {error}") from None


def of_texts(texts: Sequence[str]) -> Array:
    return np.array([text.encode() for text in texts], object)


def padded(rows: Sequence[Sequence[float]], fill: float, dtype: Any, width: int = 0) -> Array:
    """Returns the rows as a matrix that is at least `width` wide, with `fill` after the end of each."""
    array = np.full((len(rows), max(width, *map(len, rows))), fill, dtype)
    for target, row in zip(array, rows, strict=True):
        target[: len(row)] = row
    return array


def stacked(arrays: Sequence[Array | None], fill: float = 0) -> Array:
    """Stacks arrays, each padded with `fill` to the largest size along every axis. A None is all padding."""
    given = [array for array in arrays if array is not None]
    if len(arrays) == 1:
        return given[0][np.newaxis]
    shape = map(max, zip(*(array.shape for array in given), strict=True))
    batch = np.full((len(arrays), *shape), fill, given[0].dtype)
    for index, array in enumerate(arrays):
        if array is not None:
            batch[index][tuple(slice(size) for size in array.shape)] = array
    return batch


def _texts_in(data: bytes) -> Iterator[bytes]:
    """Yields the texts of a raw BYTES tensor, each of which follows its length."""
    at = 0
    while at < len(data):
        (length,) = struct.unpack_from("<I", data, at)
        yield struct.unpack_from(f"{length}s", data, at + 4)[0]
        at += 4 + length


def _dtype(name: str, datatype: str) -> Any:
    if datatype not in ELEMENTS:
        raise InvalidArgumentError(f"input {name!r:.100} has the datatype {datatype!r:.100}, which no model here takes")
    return DTYPES[datatype]


def _shaped(name: str, flat: Array, shape: Sequence[int]) -> Array:
    if flat.dtype == object and len(flat) > MAX_TEXTS:
        raise InvalidArgumentError(f"input {name!r:.100} has over {MAX_TEXTS} texts, which is the limit")
    if not (0 < len(shape) <= MAX_DIMS and all(0 <= size < 2**15 + len(flat) for size in shape)):
        raise InvalidArgumentError(f"input {name!r:.100} cannot have the shape {list(shape[:20])!r:.100}")
    if math.prod(shape) != len(flat):
        raise InvalidArgumentError(f"input {name!r:.100} has {len(flat)} values for the shape {list(shape)}")
    return flat.reshape(shape)
