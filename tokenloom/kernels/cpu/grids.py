"""Linear layers and embeddings on weights that lie on a grid, as `grid_layout` packs them.

A product unpacks a little of one panel at a time, and multiplies many rows by it while it is in L1. The rows are
either 8-bit integers, or floats, for which the weights are widened exactly.
"""

import numpy as np

from tokenloom.kernels.cpu.embedding import Embed
from tokenloom.kernels.cpu.grid_layout import STEP, STEP_VECTORS, Layout, lies_in_bytes, middle_of
from tokenloom.kernels.cpu.grid_reading import find_step, prefetch_bytes, read_scales, unpack, widen
from tokenloom.kernels.cpu.grid_tile import HEIGHT, TRAILER, multiply_span
from tokenloom.kernels.cpu.jit import Bytes, Floats, Ints, Longs, Operator, arguments, inline, spliced, view_as
from tokenloom.kernels.cpu.linear import Linear, finish, panels_of, rows_of, tile_of
from tokenloom.kernels.cpu.rounding import Product, in_spans
from tokenloom.kernels.cpu.simd import LANES, load, splat, store
from tokenloom.kernels.cpu.tile import PANEL, TILE_ROWS, multiply_tile, prefetch, stack_vectors
from tokenloom.kernels.grids import FP4, GRIDS, UINT4, UINT5, UINT6, UINT8, Grid

RUN_ROWS = 96  # how many rows' sums are kept at once
RUN_VECTORS = 2 * RUN_ROWS
WIDENED = 4 * STEP  # how many inputs' weights are widened at once
WIDENED_VECTORS, STEP_AS_FLOATS = 2 * WIDENED, 2 * STEP
STEPS_AHEAD = 16  # how far ahead the codes are prefetched


def _integer_product(grid: Grid, span: int) -> Product:
    """Makes the product for one grid and span, in whose operator both are constants.

    Where the CPU cannot multiply eight bits, a code is two digits of four, and each is multiplied in turn.
    """
    digit, num_digits = (UINT4, 2) if grid.bits == 8 and not lies_in_bytes(grid) else (grid, 1)
    index, digit_bytes, row_words = GRIDS.index(digit), STEP * PANEL * digit.bits // 8, span // 4 + TRAILER
    middle = float(sum(middle_of(digit) * 16**i for i in range(num_digits)))

    def linear_integers(frame: Longs, piece: int, _: int) -> None:
        a = arguments(frame, Linear)
        g, codes, num_steps = arguments(a.layout, Layout), view_as(a.weights, np.uint8), -(-a.depth // STEP)
        sums, scales = stack_vectors(RUN_VECTORS), stack_vectors(4)
        unpacked = view_as(stack_vectors(STEP_VECTORS), np.uint8)
        first_row, num_rows = rows_of(a, piece)
        share = -(-g.panel_bytes // num_steps)
        for first in range(first_row, first_row + num_rows, RUN_ROWS):
            count = min(RUN_ROWS, first_row + num_rows - first)
            for panel in range(*panels_of(a, piece)):
                record = view_as(a.scales, np.uint8) + panel * g.panel_bytes
                x = view_as(a.x, np.int32) + first * row_words
                for i in range(2 * count):
                    store(sums + i * LANES, splat(0.0))
                for step in range(num_steps):
                    number = panel * num_steps + step
                    prefetch_bytes(find_step(g, codes, a.plane_step, number + STEPS_AHEAD), num_digits * digit_bytes)
                    prefetch(record + g.panel_bytes + step * share)
                    packed = find_step(g, codes, a.plane_step, number)
                    unpack(index, packed, unpacked)
                    for at in range(0, STEP, span):
                        read_scales(g, record, min(step * STEP + at, a.depth - 1), np.float32(middle), scales)
                        _multiply_rows(span, row_words, count, sums, x, unpacked + at * PANEL, scales)
                        if num_digits == 2:
                            unpack(index, packed + digit_bytes, unpacked)
                            _for_upper_digit(scales)
                            _multiply_rows(span, row_words, count, sums, x, unpacked, scales)
                        x = x + a.x_stride
                finish(a, sums, first, count, panel)

    return Product(Operator(linear_integers), in_spans(span, middle_of(digit)))


@spliced
def _multiply_rows(
    span: int, row_words: int, count: int, sums: Floats, x: Ints, weights: Bytes, scales: Floats
) -> None:
    row = 0
    while row + HEIGHT <= count:
        multiply_span(HEIGHT, span, sums + row * PANEL, x + row * row_words, weights, scales)
        row += HEIGHT
    while row < count:
        multiply_span(1, span, sums + row * PANEL, x + row * row_words, weights, scales)
        row += 1


@inline
def _for_upper_digit(scales: Floats) -> None:
    """Makes the factors 16 times as large, and drops the offsets, which the lower digit has added."""
    for at in range(0, PANEL, LANES):
        store(scales + at, load(scales + at) * 16)
        store(scales + PANEL + at, splat(0.0))


INTEGER_PRODUCTS = {
    (grid, span): _integer_product(grid, span)
    for grid, span in [(UINT4, 32), (UINT5, 32), (UINT6, 16), (UINT8, 32), (FP4, 32), (FP4, 16)]
}


@Operator
def linear_floats(frame: Longs, piece: int, _: int) -> None:
    a = arguments(frame, Linear)
    g, codes, num_steps = arguments(a.layout, Layout), view_as(a.weights, np.uint8), -(-a.depth // STEP)
    sums, w = stack_vectors(RUN_VECTORS), stack_vectors(WIDENED_VECTORS)
    first_row, num_rows = rows_of(a, piece)
    for first in range(first_row, first_row + num_rows, RUN_ROWS):
        count = min(RUN_ROWS, first_row + num_rows - first)
        num_tiles = -(-count // TILE_ROWS)
        for panel in range(*panels_of(a, piece)):
            record = view_as(a.scales, np.uint8) + panel * g.panel_bytes
            for start in range(0, a.depth, WIDENED):
                depth = min(WIDENED, a.depth - start)
                for k in range(start, start + depth, STEP):
                    number = panel * num_steps + k // STEP
                    prefetch_bytes(find_step(g, codes, a.plane_step, number + STEPS_AHEAD), g.step_bytes)
                    widen(g, find_step(g, codes, a.plane_step, number), record, k, a.depth, w + (k - start) * PANEL)
                for tile in range(num_tiles):
                    row, height = tile_of(0, count, num_tiles, tile)
                    x, out = a.x + ((first + row) * a.x_stride + start), sums + row * PANEL
                    multiply_tile(height, out, PANEL, x, a.x_stride, w, w + LANES, depth, start > 0, (PANEL, 0))
            finish(a, sums, first, count, panel)


@Operator
def embed(frame: Longs, token: int, _: int) -> None:
    a = arguments(frame, Embed)
    g, index, out = arguments(a.layout, Layout), a.ids[token] - a.first_id, a.out + token * a.out_stride
    if not 0 <= index < a.num_ids:
        for k in range(a.width):
            out[k] = 0.0
        return
    (panel, column), num_steps, w = divmod(index, PANEL), -(-a.width // STEP), stack_vectors(STEP_AS_FLOATS)
    record = view_as(a.scales, np.uint8) + panel * g.panel_bytes
    for start in range(0, a.width, STEP):
        step = find_step(g, view_as(a.weights, np.uint8), a.plane_step, panel * num_steps + start // STEP)
        widen(g, step, record, start, a.width, w)
        for k in range(min(STEP, a.width - start)):
            out[start + k] = w[k * PANEL + column] * a.scale
