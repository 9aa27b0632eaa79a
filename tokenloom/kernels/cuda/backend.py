"""The kernel interface on a GPU. In a simulator or Triton's interpreter the same code runs on the CPU, graphs apart."""

from collections.abc import Callable

import torch
from torch import Tensor

from tokenloom.kernels import int8
from tokenloom.kernels.cuda import linear, lora, paging, ranking, sampling
from tokenloom.kernels.cuda.attention import attend
from tokenloom.kernels.cuda.attention_plan import plan
from tokenloom.kernels.cuda.embedding import embed
from tokenloom.kernels.cuda.graphs import BUCKETS, Graphs
from tokenloom.kernels.cuda.linear_tiles import FEW, MANY, tile_for
from tokenloom.kernels.cuda.norm import add_norm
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
from tokenloom.kernels.mapped_memory import lazy_zeros

ALIGNMENT = 16  # elements: Triton vectorises what it can divide by this
ROWS_QUANTIZED_AT_ONCE = 8192


def _has_ending(matrix: Matrix) -> bool:
    """Whether anything is done to the sums after the product."""
    return bool(matrix.gated or matrix.activation or matrix.soft_cap or matrix.bias is not None)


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
        return self.zeros((num_tokens, -(-width // ALIGNMENT) * ALIGNMENT), dtype or self.dtype)[:, :width]

    def kv_block_shapes(self, head_size: int, tokens_per_block: int) -> tuple[tuple[int, int], tuple[int, int]]:
        return (tokens_per_block, head_size), (tokens_per_block, head_size)

    def pack(
        self, weight: Weights, bias: Tensor | None = None, activation: Activation = Activation.NONE, gated: bool = False
    ) -> Matrix:
        held = self.activations(weight.shape[0], weight.shape[1]).copy_(weight[:])
        return Matrix(held, self._floats(bias), activation, gated)

    def pack_int8(
        self, weight: Weights, bias: Tensor | None = None, activation: Activation = Activation.NONE, gated: bool = False
    ) -> Matrix:
        starts = range(0, weight.shape[0], ROWS_QUANTIZED_AT_ONCE)
        slabs = (int8.quantize(weight[i : i + ROWS_QUANTIZED_AT_ONCE].to(self.device)) for i in starts)
        integers, scales = map(torch.cat, zip(*slabs, strict=True))
        return Matrix(integers.flatten(1), self._floats(bias), activation, gated, scales=self._floats(scales))

    def pack_lora(self, down: Tensor, up: Tensor) -> tuple[Tensor, ...]:
        return lora.pack(down, up, self.device, self.dtype)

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
        """Without adapters our own product does the whole layer. Otherwise the sums pass through memory."""
        bank, takes_cublas = None if slots is None else matrix.bank, self._takes_cublas(x, matrix, out)
        if not (takes_cublas or bank):
            linear.multiply(x, matrix, out, tile_for(x, matrix, out, self.is_invariant))
            return
        sums = out.new_empty(len(x), len(matrix.weights)) if matrix.gated else out
        if takes_cublas:
            linear.multiply_with_cublas(x, matrix, sums)
        else:
            bare = Matrix(matrix.weights, None, Activation.NONE, gated=False, scales=matrix.scales)
            linear.multiply(x, bare, sums, tile_for(x, bare, sums, self.is_invariant))
        if bank and slots is not None:
            lora.add_low_rank(x, slots, bank, sums)
        if _has_ending(matrix):
            linear.finish(sums, matrix, out)

    def add_norm(
        self, updates: Tensor | None, residual: Tensor, norm: Norm | None, out: Tensor, update_norm: Norm | None = None
    ) -> None:
        add_norm(updates, residual, norm, out, update_norm)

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

    def _takes_cublas(self, x: Tensor, matrix: Matrix, out: Tensor) -> bool:
        """Widening int8 weights for it pays only over many rows. So does a second launch for a bias or the like."""
        if self.is_invariant or (x.is_cpu and out.dtype != x.dtype):  # torch gives a wider product on a GPU only
            return False
        is_plain = matrix.scales is None and (matrix.gated or not _has_ending(matrix))
        return len(x) > (FEW if is_plain else MANY)

    def _floats(self, tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.to(self.device, torch.float32, copy=True).contiguous()
