"""Runs the experts that a batch has chosen, each on all its tokens at once.

A pair is a token and one of its experts. The pairs are sorted by expert, and each gets a copy of its token's row, so an
expert's rows are adjacent. They are divided into bands as in `linear`, and the format's own product operator multiplies
each band. So a row has the bits that a plain linear layer would give it.

A capture fixes the number of pieces, so there are enough for the most bands that any routing can have. The spare ones
return at once.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom.kernels.cpu.functions import copy
from tokenloom.kernels.cpu.jit import (
    Address,
    Floats,
    Ints,
    Longs,
    Operator,
    arguments,
    call_operator,
    to_frame,
)
from tokenloom.kernels.cpu.linear import Linear
from tokenloom.kernels.cpu.simd import LANES, fma, load_first, splat, store_first
from tokenloom.kernels.cpu.thread_pool import Operation
from tokenloom.kernels.interface import NO_EXPERT, Matrix, MatrixSet, Routing

TOKENS_PER_PIECE = 8
PIECES_PER_THREAD = 8
EXPERT, FIRST_ROW, NUM_ROWS, BAND_FIELDS = range(4)  # of a band; a spare one has no rows
ADDRESSES = 3  # of a member: its weights, scales and bias

# The words of a `Linear` frame that differ from band to band. The scales and the bias follow the weights.
FRAME_WORDS = len(Linear._fields)
X, OUT, WEIGHTS, HEIGHT, BAND_ROWS = map(Linear._fields.index, ("x", "out", "weights", "num_rows", "band_rows"))
assert Linear._fields[WEIGHTS : WEIGHTS + ADDRESSES] == ("weights", "scales", "bias")


def addresses_of(members: list[Matrix]) -> Tensor:
    """Returns the table [members, ADDRESSES] through which the operators find a set's matrices."""
    tensors = ((each.weights, each.scales, each.bias) for each in members)
    return torch.tensor([[0 if tensor is None else tensor.data_ptr() for tensor in own] for own in tensors])


class Sorting(NamedTuple):
    """The pairs of a batch, sorted by expert. It is also the arguments of the operator that sorts them."""

    experts: Ints  # [pairs]
    num_pairs: int
    num_experts: int
    band_rows: int  # the most that a band has
    max_bands: int
    ends: Ints  # [experts]: working memory
    rows: Ints  # [pairs]: the row of each pair that has an expert here
    bands: Ints  # [max bands, BAND_FIELDS]

    @classmethod
    def sizes(cls, num_pairs: int, num_experts: int, band_rows: int) -> list[int]:
        """Returns how many words the last three fields take."""
        return [num_experts, num_pairs, BAND_FIELDS * (min(num_experts, num_pairs) + num_pairs // band_rows)]


def sort(routing: Routing, num_experts: int, band_rows: int, words: Tensor) -> tuple[Operation, Sorting]:
    """Returns the operation that sorts the pairs into `words`, which has room for `Sorting.sizes`, and its result."""
    num_pairs = routing.experts.numel()
    ends, rows, bands = words.split_with_sizes(Sorting.sizes(num_pairs, num_experts, band_rows))
    sorting = Sorting(routing.experts, num_pairs, num_experts, band_rows, len(bands) // BAND_FIELDS, ends, rows, bands)
    return Operation(_sort, 1, sorting), sorting


@Operator
def _sort(frame: Longs, _piece: int, _thread: int) -> None:
    a = arguments(frame, Sorting)
    for expert in range(a.num_experts):
        a.ends[expert] = 0
    for pair in range(a.num_pairs):
        if a.experts[pair] != NO_EXPERT:
            a.ends[a.experts[pair]] += 1

    start = num_bands = 0
    for expert in range(a.num_experts):
        count, a.ends[expert] = a.ends[expert], start
        num_own = -(-count // a.band_rows)
        for i in range(num_own):
            band, first = a.bands + (num_bands + i) * BAND_FIELDS, i * count // num_own
            band[EXPERT], band[FIRST_ROW], band[NUM_ROWS] = expert, start + first, (i + 1) * count // num_own - first
        start, num_bands = start + count, num_bands + num_own
    for spare in range(num_bands, a.max_bands):
        a.bands[spare * BAND_FIELDS + NUM_ROWS] = 0

    for pair in range(a.num_pairs):
        if a.experts[pair] != NO_EXPERT:
            a.rows[pair] = a.ends[a.experts[pair]]
            a.ends[a.experts[pair]] += 1


class Pairs(NamedTuple):
    """The arguments of the operators that go from the tokens' rows to the pairs' rows, and back."""

    by_token: Floats
    token_stride: int
    by_pair: Floats
    pair_stride: int
    num_tokens: int
    width: int
    top_k: int
    experts: Ints
    weights: Floats
    rows: Ints
    adds: bool


def _over_pairs(
    operator: Operator, by_token: Tensor, by_pair: Tensor, routing: Routing, sorting: Sorting, adds: bool
) -> Operation:
    (num_tokens, width), top_k = by_token.shape, routing.experts.shape[1]
    buffers = by_token, by_token.stride(0), by_pair, by_pair.stride(0)
    operands = Pairs(*buffers, num_tokens, width, top_k, *routing, sorting.rows, adds)
    return Operation(operator, -(-num_tokens // TOKENS_PER_PIECE), operands)


def spread(x: Tensor, routing: Routing, sorting: Sorting, out: Tensor) -> Operation:
    """Returns the operation that copies each token's row to those of its pairs."""
    return _over_pairs(_spread, x, out, routing, sorting, adds=False)


def collect(results: Tensor, routing: Routing, sorting: Sorting, out: Tensor, adds: bool) -> Operation:
    """Returns the operation that sums the weighted results of each token's pairs, in order."""
    return _over_pairs(_collect, out, results, routing, sorting, adds)


@Operator
def _spread(frame: Longs, piece: int, _: int) -> None:
    a = arguments(frame, Pairs)
    for pair in range(piece * TOKENS_PER_PIECE * a.top_k, min(a.num_tokens, (piece + 1) * TOKENS_PER_PIECE) * a.top_k):
        if a.experts[pair] != NO_EXPERT:
            copy(a.by_token + pair // a.top_k * a.token_stride, a.by_pair + a.rows[pair] * a.pair_stride, a.width)


@Operator
def _collect(frame: Longs, piece: int, _: int) -> None:
    a = arguments(frame, Pairs)
    for token in range(piece * TOKENS_PER_PIECE, min(a.num_tokens, (piece + 1) * TOKENS_PER_PIECE)):
        out = a.by_token + token * a.token_stride
        for i in range(0, a.width, LANES):
            total = load_first(out + i, a.width - i, 0.0) if a.adds else splat(0.0)
            for pair in range(token * a.top_k, (token + 1) * a.top_k):
                if a.experts[pair] != NO_EXPERT:
                    result = load_first(a.by_pair + (a.rows[pair] * a.pair_stride + i), a.width - i, 0.0)
                    total = fma(result, a.weights[pair], total)
            store_first(out + i, a.width - i, total)


class Grouped(NamedTuple):
    product: int  # the address of the format's product operator
    template: Longs  # its frame
    x: Address
    x_row_bytes: int
    out: Address
    out_row_bytes: int
    addresses: Longs
    bands: Ints
    pieces_per_band: int
    frames: Longs  # [threads, frame stride]
    frame_stride: int


def multiply(
    product: Operation, x_row_bytes: int, matrices: MatrixSet, sorting: Sorting, num_threads: int, frames: Tensor
) -> Operation:
    """Returns the grouped product, given the plain `product` of all the pairs' rows with any member of the set."""
    plain = product.arguments
    assert isinstance(plain, Linear)
    num_likely = min(sorting.num_experts, sorting.num_pairs)
    pieces_per_band = min(plain.num_panels, -(-PIECES_PER_THREAD * num_threads // num_likely))
    operands = Grouped(
        product=product.operator.compiled.address,
        template=torch.tensor(to_frame(plain._replace(num_threads=1, pieces_per_band=pieces_per_band))),
        x=plain.x,
        x_row_bytes=x_row_bytes,
        out=plain.out,
        out_row_bytes=plain.out_stride * plain.out.itemsize,
        addresses=matrices.joined,
        bands=sorting.bands,
        pieces_per_band=pieces_per_band,
        frames=frames,
        frame_stride=frames.stride(0),
    )
    return Operation(_multiply, sorting.max_bands * pieces_per_band, operands)


@Operator
def _multiply(frame: Longs, piece: int, thread: int) -> None:
    a = arguments(frame, Grouped)
    band = a.bands + piece // a.pieces_per_band * BAND_FIELDS
    if not band[NUM_ROWS]:
        return
    own = a.frames + thread * a.frame_stride
    for i in range(FRAME_WORDS):
        own[i] = a.template[i]
    for i in range(ADDRESSES):
        own[WEIGHTS + i] = a.addresses[band[EXPERT] * ADDRESSES + i]
    own[X], own[OUT] = a.x + band[FIRST_ROW] * a.x_row_bytes, a.out + band[FIRST_ROW] * a.out_row_bytes
    own[HEIGHT] = own[BAND_ROWS] = band[NUM_ROWS]
    call_operator(a.product, own, piece % a.pieces_per_band, thread)
