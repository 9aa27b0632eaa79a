"""The kernel interface on a GPU. Apart from graphs, it also runs on the CPU, in a simulator or Triton's interpreter."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from tokenloom.kernels.cuda import experts, fp8, grouped, linear, lora, paging, ranking, sampling
from tokenloom.kernels.cuda.attention import attend
from tokenloom.kernels.cuda.attention_plan import MAX_FUSED_HEAD, plan
from tokenloom.kernels.cuda.convolution import convolve
from tokenloom.kernels.cuda.formats import FORMATS
from tokenloom.kernels.cuda.gated_norm import gated_norm
from tokenloom.kernels.cuda.graphs import BUCKETS, Graphs
from tokenloom.kernels.cuda.linear_tiles import FEW, MANY, SOME, tile_for
from tokenloom.kernels.cuda.norm import add_norm
from tokenloom.kernels.cuda.recurrence import recur
from tokenloom.kernels.cuda.scaling import scale
from tokenloom.kernels.formats import StoredMatrix, find_support
from tokenloom.kernels.heads import linear_head_by_head
from tokenloom.kernels.interface import (
    Activation,
    Attention,
    Batch,
    Convolution,
    Draws,
    GatedNorm,
    LayerCache,
    Matrix,
    MatrixSet,
    Norm,
    Recurrence,
    Router,
    Routing,
    SamplingTable,
)
from tokenloom.kernels.mapped_memory import lazy_zeros

ALIGNMENT = 16  # elements: Triton vectorises loads only if it knows that strides are multiples of this


def _aligned(width: int) -> int:
    return -(-width // ALIGNMENT) * ALIGNMENT


def _has_epilogue(matrix: Matrix) -> bool:
    """Whether a bias, an activation, a gate or a cap follows the product."""
    return bool(matrix.gated or matrix.activation or matrix.soft_cap or matrix.bias is not None)


class CudaKernels:
    """The back end for NVIDIA GPUs. `interface.Kernels` describes its methods."""

    buckets: tuple[int, ...] = BUCKETS

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        *,
        kv_dtype: torch.dtype | None = None,
        rounds_to_fp8: bool = False,
        batch_invariant: bool = False,
        use_graphs: bool = True,
    ) -> None:
        """With `rounds_to_fp8`, FP8 weights meet FP8 activations. That and an FP8 cache need sm_89 or later."""
        self.device, self.dtype, self.kv_dtype = device, dtype, kv_dtype or dtype
        self.rounds_to_fp8, self.is_invariant = rounds_to_fp8, batch_invariant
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
        self,
        stored: StoredMatrix,
        bias: Tensor | None = None,
        activation: Activation = Activation.NONE,
        gated: bool = False,
    ) -> Matrix:
        weights, scales, scaling = find_support(FORMATS, stored, "cuda").pack(self, stored)
        bias = self._floats(bias)
        return Matrix(stored.format, stored.shape, weights, bias, activation, gated, scales=scales, scaling=scaling)

    def make_set(self, members: list[Matrix]) -> MatrixSet:
        return grouped.join(members)

    def pack_lora(self, down: Tensor, up: Tensor) -> tuple[Tensor, ...]:
        return lora.pack(down, up, self.device, self.dtype)

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        if self._graphs:
            return self._graphs.capture(launch)
        if self.device.type != "cpu":  # compile now and not during a step; the simulator is too slow for this
            launch()
        return launch

    def call(self, function: Callable[[], object]) -> None:
        function()

    def close(self) -> None:
        if self._graphs:
            self._graphs.close()

    def embed(self, ids: Tensor, table: Matrix, held: range, out: Tensor, scale: float = 1.0) -> None:
        FORMATS[table.format].embed(ids, table, held, out, scale)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, lora_slots: Tensor | None = None) -> None:
        """Runs the whole layer in one kernel if it can. With cuBLAS or LoRA, the sums pass through memory."""
        lora_table = None if lora_slots is None else matrix.lora_table
        if not (lora_table or any(self._uses_cublas(x, part, out) for part, _ in matrix.runs())):
            for part, columns in matrix.runs():
                self._multiply(x, part, out[:, columns])
            return
        sums = out.new_empty(len(x), matrix.shape[0]) if matrix.gated else out
        for part, columns in matrix.runs():
            self._write_sums(x, part, sums[:, columns])
        if lora_table and lora_slots is not None:
            lora.add_updates(x, lora_slots, lora_table, sums)
        for part, columns in matrix.runs():
            if _has_epilogue(part):
                linear.finish(sums[:, columns], part, out[:, columns])

    def linear_by_head(self, x: Tensor, matrices: MatrixSet, out: Tensor, lora_slots: Tensor | None = None) -> None:
        """Takes one launch for all heads, unless the batch has adapters, whose kernels take one matrix."""
        if lora_slots is not None and matrices.members[0].lora_table:
            linear_head_by_head(self, x, matrices, out, lora_slots)
        else:
            self._multiply_groups(x, matrices, out, len(x), None)

    def route(self, logits: Tensor, router: Router, positions: Tensor) -> Routing:
        return experts.route(logits, router, positions)

    def mix_experts(self, x: Tensor, routing: Routing, up: MatrixSet, down: MatrixSet, out: Tensor, adds: bool) -> None:
        num_pairs, groups = routing.experts.numel(), experts.group(routing, len(up.members))
        results, inner = (x.new_empty((num_pairs, _aligned(width)))[:, :width] for width in down.members[0].shape)
        height = min(len(x), 2 * -(-num_pairs // len(up.members)))  # few experts get more than twice their share
        self._multiply_groups(x, up, inner, height, groups)
        self._multiply_groups(inner, down, results, height, groups)
        experts.collect(results, routing, out, adds)

    def scale(self, x: Tensor, factors: Tensor) -> None:
        scale(x, factors)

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
        """Uses one kernel for decoding. A prompt's tokens see each other's keys, so those must be written first."""
        if batch.is_decoding and not attention.latent_size and attention.head_size <= MAX_FUSED_HEAD:
            attend(qkv, batch, attention, cache, out, *batch.plan, writes=True)
        else:
            self.write_kv(qkv, batch, attention, cache)
            self.attend(qkv, batch, attention, cache, out)

    def convolve(self, x: Tensor, batch: Batch, convolution: Convolution, states: Tensor, out: Tensor) -> None:
        assert batch.sequences is not None
        convolve(x, batch.sequences, convolution, states, out, batch.is_decoding)

    def recur(
        self, qkv: Tensor, gates: Tensor, batch: Batch, recurrence: Recurrence, states: Tensor, out: Tensor
    ) -> None:
        assert batch.sequences is not None
        recur(qkv, gates, batch.sequences, recurrence, states, out)

    def gated_norm(self, x: Tensor, gate: Tensor, norm: GatedNorm) -> None:
        gated_norm(x, gate, norm)

    def copy_blocks(self, pool: Tensor, copies: list[tuple[int, int]]) -> None:
        paging.copy_blocks(pool, copies)

    def sample(self, logits: Tensor, rows: Tensor, positions: Tensor, table: SamplingTable) -> Draws:
        sampling.sample(logits, rows, positions, table, draws := Draws(rows.new_empty((3, len(rows)))))
        return draws

    def log_softmax(self, logits: Tensor) -> None:
        ranking.log_softmax(logits)

    def top_k(self, values: Tensor, k: int) -> tuple[Tensor, Tensor]:
        return ranking.top_k(values, k)

    def _multiply(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        """Runs our own product, with its epilogue."""
        inputs = self._inputs(x, matrix, out)
        tile = tile_for(FORMATS[matrix.format].tiles, inputs.values, matrix, out, self.is_invariant)
        linear.multiply(inputs, matrix, out, tile)

    def _write_sums(self, x: Tensor, matrix: Matrix, sums: Tensor) -> None:
        """Runs the fastest product, without the epilogue."""
        if not self._uses_cublas(x, matrix, sums):
            self._multiply(x, replace(matrix, bias=None, activation=Activation.NONE, gated=False, soft_cap=0.0), sums)
        elif self._rounds(x, matrix, sums):
            fp8.multiply_with_torch(fp8.round_inputs(x, matrix), matrix, sums)
        else:
            linear.multiply_with_cublas(x, matrix, sums, FORMATS[matrix.format].embed)

    def _multiply_groups(
        self, x: Tensor, matrices: MatrixSet, out: Tensor, height: int, groups: grouped.Groups | None
    ) -> None:
        """Runs a grouped product, with the tile that suits `height` rows for each matrix."""
        first = matrices.members[0]
        inputs = self._inputs(x, first, out)
        own_x, own_out = inputs.values[: min(height, MANY)], out[:, : first.shape[0] // (1 + first.gated)]
        tile = tile_for(FORMATS[first.format].tiles, own_x, first, own_out, self.is_invariant)
        grouped.multiply(inputs, matrices, out, tile, groups)

    def _inputs(self, x: Tensor, matrix: Matrix, out: Tensor) -> fp8.Inputs:
        return fp8.round_inputs(x, matrix) if self._rounds(x, matrix, out) else fp8.Inputs(x)

    def _rounds(self, x: Tensor, matrix: Matrix, out: Tensor) -> bool:
        """Whether x is rounded to FP8 for this product. It is not for a wider result, such as the logits."""
        return self.rounds_to_fp8 and fp8.can_multiply(matrix) and out.dtype == x.dtype

    def _uses_cublas(self, x: Tensor, matrix: Matrix, out: Tensor) -> bool:
        """Whether cuBLAS, or for FP8 torch's own kernel, should compute this product.

        It is faster for many rows. The threshold is higher where it needs another launch, to dequantise the weights or
        for an epilogue.
        """
        if self.is_invariant or (x.is_cpu and out.dtype != x.dtype):  # torch gives a wider product on a GPU only
            return False
        needs_no_launch = matrix.gated or not _has_epilogue(matrix)
        if self._rounds(x, matrix, out):
            return fp8.suits_torch(matrix, out) and len(x) > (SOME if needs_no_launch else MANY)
        return len(x) > (FEW if needs_no_launch and not matrix.format.is_quantized else MANY)

    def _floats(self, tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.to(self.device, torch.float32, copy=True).contiguous()
