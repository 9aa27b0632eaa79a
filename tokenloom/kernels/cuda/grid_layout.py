"""How the codes and scales of a grid lie in a GPU's memory. Both keep their stored size.

A step is a run of inputs within one scale group, which one product on the tensor cores takes. Codes of 8 bits lie in
order. Narrower ones lie in spans of four steps, as 16-bit words:

    word k of a span:   | step 3, input k | step 2, input k | step 1, input k | step 0, input k |

So a span is loaded as if it were one step of 16-bit weights, and a shift and a mask make any of its steps, with no
weight changing threads. The fifth and sixth bits follow a row's words, laid out likewise in bytes.

A row's scales lie in 32-bit words, since Triton fetches nothing narrower ahead of time. Where they lie in a word, and
where a fifth bit lies in its byte, repeats every PERIOD inputs. So a tile's shifts are constants. With others, Triton
would send the widened weights through shared memory.
"""

from dataclasses import dataclass, replace
from functools import cache
from math import gcd

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv

from tokenloom.kernels.formats import BY_BLOCK, BY_GROUP, WHOLE_ROW, Scaling, StoredMatrix
from tokenloom.kernels.grids import FP8, Grid
from tokenloom.kernels.interface import Kernels, Matrix

PACKED_AT_ONCE = 2**24  # weights
PERIOD = 128  # inputs
ROW_ALIGNMENT = 16  # bytes
FLOAT_BY_ROW = Scaling(WHOLE_ROW, scales=torch.float32)


@dataclass(frozen=True)
class Field:
    """Where one kind of scale lies among a row's words."""

    dtype: str  # torch's name for it
    bits: int
    num_inputs: int  # that share one; 0 for the whole row
    per_word: int
    first_word: int
    first_bit: int  # of each word; the bits before it are another field's


@dataclass(frozen=True)  # Triton takes a named tuple apart, and leaves this a constant
class Layout:
    """All that the kernels must know to read a matrix. They are compiled for it."""

    bits: int
    middle: int  # 0 if the codes are floats
    depth: int
    step: int
    span: int
    high_start: int  # the byte of a row at which the fifth and sixth bits start
    num_words: int  # of a row's scales
    scales: Field
    zeros: Field | None = None
    mins: Field | None = None
    block_scales: Field | None = None
    block_mins: Field | None = None


def layout_of(matrix: Matrix) -> Layout | None:
    """Returns the layout of a packed matrix, or None if its format is not a grid."""
    return _layout(matrix.format, matrix.scaling, matrix.shape[1]) if matrix.scaling else None


@cache
def _layout(grid: Grid, scaling: Scaling, depth: int) -> Layout:
    if grid.bits == 8:
        step = span = gcd(scaling.group, 64)
    else:  # a shorter step is slower, and is taken only for fifth bits or to save padding
        is_short = grid.bits == 5 or -depth % PERIOD >= max(PERIOD // 2, depth // 32)
        step = gcd(scaling.group, 16 if is_short else 32)
        span = 4 * step
    fields, num_words = _place_fields(scaling, depth)
    return Layout(grid.bits, grid.middle, depth, step, span, cdiv(depth, span) * span // 2, num_words, **fields)


def _place_fields(scaling: Scaling, depth: int) -> tuple[dict[str, Field], int]:
    """Returns the fields by name, and how many words they take. One shares the words of the last if there is room."""
    fields: dict[str, Field] = {}
    num_words, last = 0, None
    for name in *BY_GROUP, *BY_BLOCK:
        if dtype := getattr(scaling, name):
            size, bits = scaling.group if name in BY_GROUP else scaling.block, 8 * dtype.itemsize
            per_word = min(32 // bits, cdiv(PERIOD, size))
            field = Field(str(dtype).removeprefix("torch."), bits, size * (size < depth), per_word, num_words, 0)
            num_used = last.first_bit + last.bits * last.per_word if last else 32
            is_alike = last and (last.num_inputs, last.per_word) == (field.num_inputs, per_word)
            if last and is_alike and num_used + bits * per_word <= 32:
                field = replace(field, first_word=last.first_word, first_bit=num_used)
            else:
                num_words += cdiv(depth, size * per_word)
            fields[name] = last = field
    return fields, num_words


def pack(kernels: Kernels, stored: StoredMatrix) -> tuple[Tensor, Tensor, Scaling | None]:
    """Returns the codes as uint8 [outputs, bytes], the scales as int32 [outputs, words], and their scaling."""
    height, depth = stored.shape
    slab_height, packed = max(1, PACKED_AT_ONCE // depth), list[Tensor]()
    for i, slab in enumerate(stored.slabs(slab_height)):
        slab = _with_float_rows(slab.encoded(kernels.device))
        scaling = slab.scaling
        assert scaling
        layout = _layout(slab.format, scaling, depth)
        parts = _pack_codes(slab.values[:], layout), _pack_scales(slab, layout)
        packed = packed or [part.new_empty((height, part.shape[1])) for part in parts]
        for whole, part in zip(packed, parts, strict=True):
            whole[i * slab_height : (i + 1) * slab_height] = part
    return packed[0], packed[1], scaling


def _with_float_rows(stored: StoredMatrix) -> StoredMatrix:
    """Gives FP8 weights that have one scale a row the float32 that torch's product wants. It fills the same word."""
    if stored.format != FP8 or stored.group != WHOLE_ROW:
        return stored
    return replace(stored, scales=FP8.affine(stored)[0], block=0, block_scales=None)


def _pack_codes(codes: Tensor, layout: Layout) -> Tensor:
    if layout.bits == 8:
        return _padded(codes, ROW_ALIGNMENT)
    steps = torch.unflatten(_padded(codes, layout.span), 1, (-1, layout.step))
    # A word's low byte has the first two steps, and its high byte the other two.
    planes = [torch.unflatten(_merged(steps & 15, 4), 1, (-1, 2)).transpose(2, 3)]
    if layout.bits > 4:
        planes.append(_merged(steps >> 4, layout.bits - 4))
    return torch.cat([plane.flatten(1) for plane in planes], 1)


def _merged(steps: Tensor, bits: int) -> Tensor:
    """Merges each run of steps [outputs, steps, step] that fills a byte, with the first in the lowest bits."""
    runs = torch.unflatten(functional.pad(steps, (0, 0, 0, -steps.shape[1] % (8 // bits))), 1, (-1, 8 // bits))
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=steps.device)
    return (runs << shifts[:, None]).sum(2, dtype=torch.uint8)


def _pack_scales(stored: StoredMatrix, layout: Layout) -> Tensor:
    assert stored.scales is not None
    words = stored.scales.new_zeros((stored.shape[0], layout.num_words, 4), dtype=torch.uint8)
    for name in *BY_GROUP, *BY_BLOCK:
        if field := getattr(layout, name):
            scales, size = getattr(stored, name), field.per_word * field.bits // 8
            rows = _padded(scales.new_empty(scales.shape).copy_(scales).view(torch.uint8), size)  # from any strides
            own = torch.unflatten(rows, 1, (-1, size))
            words.narrow(1, field.first_word, own.shape[1]).narrow(2, field.first_bit // 8, size).copy_(own)
    return words.flatten(1).view(torch.int32)


def _padded(rows: Tensor, unit: int) -> Tensor:
    return functional.pad(rows, (0, -rows.shape[1] % unit))
