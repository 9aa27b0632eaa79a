"""The kernel interface on a GPU. Under Triton's interpreter the same code runs on the CPU, graphs apart."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from tokenloom.kernels import int8
from tokenloom.kernels.cuda import linear, low_rank, paging, ranking, sampling
from tokenloom.kernels.cuda.attention import attend
from tokenloom.kernels.cuda.attention_plan import plan
from tokenloom.kernels.cuda.embedding import embed
from tokenloom.kernels.cuda.graphs import BUCKETS, Graphs
from tokenloom.kernels.cuda.norm import add_norm
from tokenloom.kernels.host_memory import lazy_zeros
from tokenloom.kernels.interface import (
    Activation,
    Attention,
    Batch,
    Draws,
    LayerCache,
    Matrix,
    Norm,
    SamplingTable,
    Weights,
)

ALIGNMENT = 16  # elements: Triton vectorises what it can divide by this
ROWS_QUANTIZED_AT_ONCE = 8192
MAX_TRITON_ROWS = 16
MAX_INT8_ROWS = 256
WIDENED_BYTES = 2**28


class CudaKernels:
    buckets: tuple[int, ...] = BUCKETS

    def __init__(
        self, device: torch.device, dtype: torch.dtype, *, batch_invariant: bool = False, use_graphs: bool = True
    ) -> None:
        self.device, self.dtype, self.is_invariant = device, dtype, batch_invariant
        self._graphs = Graphs() if use_graphs and device.type == "cuda" else None

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        if self.device.type == "cpu":
            return lazy_zeros(shape, dtype)
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def activations(self, num_tokens: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.zeros((num_tokens, _aligned(width)), dtype or self.dtype)[:, :width]

    def kv_block_shapes(self, head_size: int, tokens_per_block: int) -> tuple[tuple[int, int], tuple[int, int]]:
        return (tokens_per_block, head_size), (tokens_per_block, head_size)

    def pack(
        self, weight: Weights, bias: Tensor | None = None, activation: Activation = Activation.NONE, gated: bool = False
    ) -> Matrix:
        held = self.activations(*weight.shape).copy_(weight[:])
        return Matrix(held, self._floats(bias), activation, gated)

    def pack_int8(
        self, weight: Weights, bias: Tensor | None = None, activation: Activation = Activation.NONE, gated: bool = False
    ) -> Matrix:
        starts = range(0, weight.shape[0], ROWS_QUANTIZED_AT_ONCE)
        slabs = (int8.quantize(weight[i : i + ROWS_QUANTIZED_AT_ONCE].to(self.device)) for i in starts)
        integers, scales = map(torch.cat, zip(*slabs, strict=True))
        return Matrix(integers.flatten(1), self._floats(bias), activation, gated, scales=self._floats(scales))

    def pack_low_rank(self, down: Tensor, up: Tensor) -> tuple[Tensor, ...]:
        return low_rank.pack(down, up, self.device, self.dtype)

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        if self._graphs:
            return self._graphs.capture(launch)
        if self.device.type != "cpu":  # so that a step compiles nothing; a simulated one would only waste the time
            launch()
        return launch

    def call(self, function: Callable[[], object]) -> None:
        function()

    def close(self) -> None:
        if self._graphs:
            self._graphs.close()

    def embed(self, ids: Tensor, table: Matrix, held: range, out: Tensor, scale: float = 1.0) -> None:
        embed(ids, table, held, out, scale)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, slots: Tensor | None = None) -> None:
        """Few rows take one Triton kernel. Many take cuBLAS, unless their bits must not depend on the batch."""
        is_adapted, is_int8 = matrix.bank is not None and slots is not None, matrix.scales is not None
        is_widened = is_int8 and len(x) > MAX_INT8_ROWS
        # torch gives a product a wider type on a GPU only.
        needs_triton = self.is_invariant or (x.is_cpu and out.dtype != x.dtype) or (is_int8 and not is_widened)
        in_triton = needs_triton or len(x) <= MAX_TRITON_ROWS
        if in_triton and not (is_adapted or is_widened):
            return linear.multiply(x, matrix, out)

        sums = out.new_empty(len(x), len(matrix.weights)) if matrix.gated else out
        bare = Matrix(matrix.weights, None, Activation.NONE, gated=False, scales=matrix.scales)
        for part, columns in self._widened(bare, x) if is_widened else [(bare, slice(None))]:
            if in_triton:
                linear.multiply(x, part, sums[:, columns])
            else:
                linear.multiply_with_cublas(x, part.weights, sums[:, columns])
        if matrix.bank and slots is not None:
            low_rank.add_low_rank(x, slots, matrix.bank, sums)
        if matrix.gated or matrix.activation or matrix.soft_cap or matrix.bias is not None:
            linear.finish(sums, matrix, out)
        return None

    def _widened(self, matrix: Matrix, x: Tensor) -> Iterator[tuple[Matrix, slice]]:
        """Yields runs of an int8 matrix's rows in the activations' type, each valid until the next."""
        height, depth = len(matrix.weights), x.shape[1]
        step = max(1, WIDENED_BYTES // (depth * x.itemsize) // 256) * 256
        room = x.new_empty((min(step, height), _aligned(depth)))[:, :depth]
        for start in range(0, height, step):
            embed(None, matrix, range(-start, height - start), rows := room[: height - start])
            yield Matrix(rows, None, Activation.NONE, gated=False), slice(start, start + step)

    def add_norm(self, updates: Tensor | None, residual: Tensor, norm: Norm | None, out: Tensor) -> None:
        add_norm(updates, residual, norm, out)

    def plan(self, batch: Batch, attention: Attention) -> Batch:
        return batch._replace(plan=plan(batch, attention, self.dtype, self.is_invariant))

    def write_kv(self, qkv: Tensor, batch: Batch, attention: Attention, cache: LayerCache) -> None:
        paging.write_kv(qkv, batch, attention, cache)

    def attend(self, qkv: Tensor, batch: Batch, attention: Attention, cache: LayerCache, out: Tensor) -> None:
        for work in batch.plan:
            attend(qkv, batch, attention, cache, out, work, writes=False)

    def write_and_attend(self, qkv: Tensor, batch: Batch, attention: Attention, cache: LayerCache, out: Tensor) -> None:
        """In a run, a token sees keys that other programs write, so those need a kernel of their own."""
        if batch.is_decoding:
            attend(qkv, batch, attention, cache, out, *batch.plan, writes=True)
        else:
            self.write_kv(qkv, batch, attention, cache)
            self.attend(qkv, batch, attention, cache, out)

    def copy_blocks(self, pool: Tensor, copies: list[tuple[int, int]]) -> None:
        paging.copy_blocks(pool, copies)

    def sample(self, logits: Tensor, rows: Tensor, positions: Tensor, table: SamplingTable) -> Draws:
        sampling.sample(logits, rows, positions, table, draws := Draws(rows.new_empty((3, len(rows)))))
        return draws

    def log_softmax(self, logits: Tensor) -> None:
        ranking.log_softmax(logits)

    def top_k(self, values: Tensor, k: int) -> tuple[Tensor, Tensor]:
        return ranking.top_k(values, k)

    def _floats(self, tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.to(self.device, torch.float32, copy=True).contiguous()


def _aligned(width: int) -> int:
    return -(-width // ALIGNMENT) * ALIGNMENT
