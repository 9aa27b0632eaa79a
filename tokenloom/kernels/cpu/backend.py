"""The kernel interface on Numba: each call becomes an operation for the thread pool."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from tokenloom.kernels.cpu import attention as paged
from tokenloom.kernels.cpu import embedding, experts, linear, lora, paging, quantized, routing, sampling
from tokenloom.kernels.cpu.bfloat16 import PAIRED_BFLOAT16
from tokenloom.kernels.cpu.byte_vectors import HAS_VNNI
from tokenloom.kernels.cpu.convolution import SLAB, convolve
from tokenloom.kernels.cpu.formats import FORMATS
from tokenloom.kernels.cpu.gated_norm import gated_norm
from tokenloom.kernels.cpu.jit import Operator
from tokenloom.kernels.cpu.norm import add_norm
from tokenloom.kernels.cpu.recurrence import recur, scratch_size
from tokenloom.kernels.cpu.scaling import scale
from tokenloom.kernels.cpu.thread_pool import ROW, Operation, Program, ThreadPool
from tokenloom.kernels.cpu.tile import PANEL, TILE_ROWS
from tokenloom.kernels.formats import INT8, StoredMatrix, find_support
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
from tokenloom.kernels.mapped_memory import Arena, lazy_zeros

CACHE_LINE = 16  # floats


def _stride(width: int) -> int:
    """Returns a row stride, in floats, of an odd number of cache lines.

    Such rows fall into different cache sets, which matters because a tile reads a dozen rows at once.
    """
    return (-(-width // CACHE_LINE) | 1) * CACHE_LINE


class CpuKernels:
    """The back end for CPUs. `interface.Kernels` describes its methods."""

    device, dtype, kv_dtype = torch.device("cpu"), torch.float32, torch.float32
    buckets: tuple[int, ...] = ()
    in_quads = HAS_VNNI  # whether weights quantised at load are multiplied by 8-bit activations, not 16-bit ones

    def __init__(self, num_threads: int, lingers: bool = False, activation_dtype: str | None = None) -> None:
        self._activation_dtype = activation_dtype
        self._pool, self._arena, self._adapter_arena = ThreadPool(num_threads, lingers), Arena(2**28), Arena(2**23)
        self._captured: list[Operation | Callable[[], object]] | None = None
        self._scratches: dict[tuple[int, ...], Tensor] = {}
        self._intermediates: dict[str, Tensor] = {}

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        return lazy_zeros(shape, dtype)

    def activations(self, num_tokens: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        return lazy_zeros((num_tokens, _stride(width)))[:, :width]

    def kv_block_shapes(self, head_size: int, tokens_per_block: int) -> tuple[tuple[int, int], tuple[int, int]]:
        return paging.block_shapes(head_size, tokens_per_block)

    def pack(
        self,
        stored: StoredMatrix,
        bias: Tensor | None = None,
        activation: Activation = Activation.NONE,
        gated: bool = False,
    ) -> Matrix:
        stored = self._in_own_format(stored)
        weights, scales = find_support(FORMATS, stored, "cpu").pack(self._arena.zeros, stored, gated)
        bias = linear.pack_bias(bias, gated)
        return Matrix(
            stored.format, stored.shape, weights, bias, activation, gated, scales=scales, scaling=stored.final_scaling
        )

    def make_set(self, members: list[Matrix]) -> MatrixSet:
        return MatrixSet(members, experts.addresses_of(members))

    def pack_lora(self, down: Tensor, up: Tensor) -> tuple[Tensor, ...]:
        return lora.pack(self._adapter_arena.zeros, down, up)

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        """Records the operations of `launch`. Those between two host calls are replayed as one program."""
        captured: list[Operation | Callable[[], object]] = []
        self._captured = captured
        try:
            launch()
        finally:
            self._captured = None
        calls: list[Callable[[], None]] = []
        for is_host, run in groupby(captured, key=callable):
            items: list[Any] = list(run)
            calls += items if is_host else [partial(self._pool.run, Program(items))]

        def replay() -> None:
            for call in calls:
                call()

        return replay

    def call(self, function: Callable[[], object]) -> None:
        if self._captured is None:
            function()
        else:
            self._captured.append(function)

    def close(self) -> None:
        pass

    def embed(self, ids: Tensor, table: Matrix, held: range, out: Tensor, scale: float = 1.0) -> None:
        self._launch(embedding.embed(FORMATS[table.format].embed(table), ids, table, held, out, scale))

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, lora_slots: Tensor | None = None) -> None:
        addends = None
        if matrix.lora_table and lora_slots is not None:
            addends = self._intermediate("addends", len(x), -(-out.shape[1] * (1 + matrix.gated) // PANEL) * PANEL)
            scratch = self._scratch(TILE_ROWS, _stride(lora.scratch_width(x.shape[1], matrix.lora_table)))
            self._launch(lora.compute_updates(x, lora_slots, matrix.lora_table, addends, scratch))
        for part, columns in matrix.runs():
            (operator, inputs, _), own = self._product(part, x), None if addends is None else addends[:, columns]
            self._launch(linear.linear(operator, inputs, part, out[:, columns], self._pool.size, lora_slots, own))

    def linear_by_head(self, x: Tensor, matrices: MatrixSet, out: Tensor, lora_slots: Tensor | None = None) -> None:
        linear_head_by_head(self, x, matrices, out, lora_slots)

    def route(self, logits: Tensor, router: Router, positions: Tensor) -> Routing:
        chosen, weights = self._intermediate("routing", 2, len(logits) * router.top_k).unflatten(1, (len(logits), -1))
        result = Routing(chosen.view(torch.int32), weights)
        scratch = self._scratch(routing.SCRATCH_ROWS, _stride(logits.shape[1]))
        self._launch(routing.route(logits, router, positions, result, scratch))
        return result

    def mix_experts(self, x: Tensor, routing: Routing, up: MatrixSet, down: MatrixSet, out: Tensor, adds: bool) -> None:
        num_pairs, num_experts, band_rows = routing.experts.numel(), len(up.members), linear.rows_per_band(x[0].nbytes)
        words = self._intermediate("sorting", 1, sum(experts.Sorting.sizes(num_pairs, num_experts, band_rows)))
        sort, sorting = experts.sort(routing, num_experts, band_rows, words[0].view(torch.int32))
        by_pair = self._intermediate("by pair", num_pairs, x.shape[1])  # the experts' inputs, and then their results
        inner = self._intermediate("inner", num_pairs, down.members[0].shape[1])
        self._launch(sort)
        self._launch(experts.spread(x, routing, sorting, by_pair))
        self._multiply_groups(by_pair, up, sorting, inner)
        self._multiply_groups(inner, down, sorting, by_pair)
        self._launch(experts.collect(by_pair, routing, sorting, out, adds))

    def scale(self, x: Tensor, factors: Tensor) -> None:
        self._launch(scale(x, factors))

    def add_norm(
        self, updates: Tensor | None, residual: Tensor, norm: Norm | None, out: Tensor, update_norm: Norm | None = None
    ) -> None:
        if update_norm and updates is not None:
            self._launch(add_norm(updates[1:] if len(updates) > 1 else None, updates[0], update_norm, out))
            updates = out[None]
        self._launch(add_norm(updates, residual, norm, out))

    def plan(self, batch: Batch, attention: Attention) -> Batch:
        return batch

    def write_kv(self, qkv: Tensor, batch: Batch, attention: Attention, cache: LayerCache) -> None:
        self._launch(paging.write_kv(qkv, batch, attention, cache))

    def attend(self, qkv: Tensor, batch: Batch, attention: Attention, cache: LayerCache, out: Tensor) -> None:
        scratch = self._scratch(paged.QUERIES_AT_ONCE, _stride(paged.scratch_width(batch, cache)))
        panels = self._scratch(attention.latent_size, PANEL) if attention.latent_size else None
        self._launch(paged.attend(qkv, batch, attention, cache, out, scratch, panels))

    def write_and_attend(self, qkv: Tensor, batch: Batch, attention: Attention, cache: LayerCache, out: Tensor) -> None:
        self.write_kv(qkv, batch, attention, cache)
        self.attend(qkv, batch, attention, cache, out)

    def convolve(self, x: Tensor, batch: Batch, convolution: Convolution, states: Tensor, out: Tensor) -> None:
        assert batch.sequences is not None
        scratch = self._scratch(len(convolution.weights), SLAB)
        self._launch(convolve(x, batch.sequences, convolution, states, out, scratch))

    def recur(
        self, qkv: Tensor, gates: Tensor, batch: Batch, recurrence: Recurrence, states: Tensor, out: Tensor
    ) -> None:
        assert batch.sequences is not None
        scratch = self._scratch(scratch_size(recurrence))
        self._launch(recur(qkv, gates, batch.sequences, recurrence, states, out, scratch))

    def gated_norm(self, x: Tensor, gate: Tensor, norm: GatedNorm) -> None:
        self._launch(gated_norm(x, gate, norm))

    def copy_blocks(self, pool: Tensor, copies: list[tuple[int, int]]) -> None:
        for source, target in copies:
            pool[:, :, target] = pool[:, :, source]

    def sample(self, logits: Tensor, rows: Tensor, positions: Tensor, table: SamplingTable) -> Draws:
        draws = Draws.blank(len(rows), self.device)
        self._launch(sampling.sample(logits, rows, positions, table, self._scratch(2, logits.shape[1]), draws))
        return draws

    def log_softmax(self, logits: Tensor) -> None:
        self._launch(sampling.log_softmax(logits, self._scratch(logits.shape[1])))

    def top_k(self, values: Tensor, k: int) -> tuple[Tensor, Tensor]:
        shape = len(values), min(k, values.shape[1])
        best, columns = torch.empty(shape), torch.empty(shape, dtype=torch.int32)
        self._launch(sampling.top_k(values, best, columns))
        return best, columns

    def _in_own_format(self, stored: StoredMatrix) -> StoredMatrix:
        """Returns the matrix in the format that suits these activations, perhaps one that only this back end has."""
        if stored.format == INT8 and self._activation_dtype:  # its own operators take only integers
            return quantized.as_grid(stored)
        if stored.format == INT8 and self.in_quads and not stored.is_encoded:  # stored integers must keep their grid
            return replace(stored, format=quantized.ROTATED_INT8)
        if self._activation_dtype == "bfloat16" and not (stored.format.is_quantized or stored.is_exact):
            return replace(stored, format=PAIRED_BFLOAT16)
        return stored

    def _product(self, matrix: Matrix, x: Tensor) -> tuple[Operator, Tensor, int]:
        """Returns a matrix's product operator, x as that reads it, and the distance between two tokens' words in it."""
        operator, rounding = FORMATS[matrix.format].product(matrix, self._activation_dtype)
        if not rounding:
            return operator, x, x.stride(0)
        rounded = self._intermediate("rounded", *rounding.shape_for(x))
        self._launch(rounding.operation(x, rounded))
        return operator, rounded, rounding.words or rounded.stride(0)

    def _multiply_groups(self, x: Tensor, matrices: MatrixSet, sorting: experts.Sorting, out: Tensor) -> None:
        """Multiplies each pair's row of x by its expert's matrix."""
        first, num_threads = matrices.members[0], self._pool.size
        operator, x, row_words = self._product(first, x)
        product = linear.linear(operator, x, first, out, 1, None, None)
        frames = self._scratch(2 * ROW).view(torch.int64)
        self._launch(experts.multiply(product, row_words * x.itemsize, matrices, sorting, num_threads, frames))

    def _launch(self, operation: Operation) -> None:
        """Runs an operation now, or records it if a capture is in progress."""
        if self._captured is None:
            self._pool.run(Program([operation]))
        else:
            self._captured.append(operation)

    def _intermediate(self, purpose: str, count: int, width: int) -> Tensor:
        """Returns a buffer that one operation fills for the next. A capture keeps its buffer alive if this grows."""
        if len(self._intermediates.get(purpose, ())) < (size := count * _stride(width)):
            self._intermediates[purpose] = lazy_zeros((2 * size,))
        return self._intermediates[purpose][:size].view(count, -1)[:, :width]

    def _scratch(self, *shape: int) -> Tensor:
        """Returns working memory [threads, *shape], shared by all operations that ask for this shape."""
        if shape not in self._scratches:
            self._scratches[shape] = lazy_zeros((self._pool.size, *shape))
        return self._scratches[shape]
