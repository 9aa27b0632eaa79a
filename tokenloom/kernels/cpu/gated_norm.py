"""The norm and the gate that follow a recurrence."""

import math
from typing import NamedTuple

from torch import Tensor

from tokenloom.kernels.cpu.functions import activate, sum_of_squares
from tokenloom.kernels.cpu.jit import Floats, Longs, Operator, arguments, function
from tokenloom.kernels.cpu.simd import LANES, load_first, store_first
from tokenloom.kernels.cpu.thread_pool import Operation
from tokenloom.kernels.interface import Activation, GatedNorm

ROWS_PER_PIECE = 8
SILU = int(Activation.SILU)


class NormWithGate(NamedTuple):
    x: Floats
    x_stride: int
    gate: Floats
    gate_stride: int
    num_rows: int
    width: int
    weight: Floats
    group_size: int
    eps: float
    gates_first: bool


def gated_norm(x: Tensor, gate: Tensor, norm: GatedNorm) -> Operation:
    operands = NormWithGate(x, x.stride(0), gate, gate.stride(0), len(x), x.shape[1], **vars(norm))
    return Operation(_gated_norm, -(-len(x) // ROWS_PER_PIECE), operands)


@Operator
def _gated_norm(frame: Longs, piece: int, _: int) -> None:
    a = arguments(frame, NormWithGate)
    for row in range(piece * ROWS_PER_PIECE, min(a.num_rows, (piece + 1) * ROWS_PER_PIECE)):
        x, gate = a.x + row * a.x_stride, a.gate + row * a.gate_stride
        if a.gates_first:
            _apply_gate(x, gate, a.width)
        for start in range(0, a.width, a.group_size):
            scale = 1 / math.sqrt(sum_of_squares(x + start, a.group_size) / a.group_size + a.eps)
            for i in range(start, start + a.group_size, LANES):
                n = start + a.group_size - i
                store_first(x + i, n, load_first(x + i, n, 0.0) * scale * load_first(a.weight + i, n, 0.0))
        if not a.gates_first:
            _apply_gate(x, gate, a.width)


@function
def _apply_gate(x: Floats, gate: Floats, width: int) -> None:
    for i in range(0, width, LANES):
        n = width - i
        store_first(x + i, n, load_first(x + i, n, 0.0) * activate(load_first(gate + i, n, 0.0), SILU))
