"""The kernel interface on a GPU. Under Triton's interpreter the same code runs on the CPU, graphs apart."""

from collections.abc import Callable

import torch
from torch import Tensor

from tokenloom.kernels import int8
from tokenloom.kernels.cuda import attention as attending
from tokenloom.kernels.cuda import linear, paging, sampling
from tokenloom.kernels.cuda.graphs import BUCKETS, Graphs
from tokenloom.kernels.cuda.low_rank import add_low_rank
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


class CudaKernels:
    buckets: tuple[int, ...] = BUCKETS

    def __init__(
        self, device: torch.device, dtype: torch.dtype, *, batch_invariant: bool = False, use_graphs: bool = True
    ) -> None:
        self.device, self.dtype, self._is_invariant = device, dtype, batch_invariant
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
        held = weight[:].to(self.device, self.dtype, copy=True).contiguous()
        return Matrix(held, self._floats(bias), activation, gated)

    def pack_int8(
        self, weight: Weights, bias: Tensor | None = None, activation: Activation = Activation.NONE, gated: bool = False
    ) -> Matrix:
        starts = range(0, weight.shape[0], ROWS_QUANTIZED_AT_ONCE)
        slabs = (int8.quantize(weight[i : i + ROWS_QUANTIZED_AT_ONCE].to(self.device)) for i in starts)
        integers, scales = map(torch.cat, zip(*slabs, strict=True))
        return Matrix(integers.flatten(1), self._floats(bias), activation, gated, scales=self._floats(scales))

    def pack_low_rank(self, down: Tensor, up: Tensor) -> tuple[Tensor, ...]:
        return down.contiguous().to(self.device, copy=True), up.T.contiguous().to(self.device, copy=True)

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        return self._graphs.capture(launch) if self._graphs else launch

    def call(self, function: Callable[[], object]) -> None:
        function()

    def close(self) -> None:
        if self._graphs:
            self._graphs.close()

    def embed(self, ids: Tensor, table: Matrix, held: range, out: Tensor, scale: float = 1.0) -> None:
        linear.embed(ids, table, held, out, scale)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, slots: Tensor | None = None) -> None:
        sums = out.new_empty(len(x), len(matrix.weights)) if matrix.gated else out
        needs_triton = self._is_invariant or (x.is_cpu and out.dtype != x.dtype)  # torch widens on a GPU only
        if needs_triton or matrix.scales is not None:
            linear.multiply_in_order(x, matrix, sums)
        else:
            linear.multiply_with_cublas(x, matrix.weights, sums)
        if matrix.bank and slots is not None:
            add_low_rank(x, slots, matrix.bank, sums)
        if matrix.gated or matrix.activation or matrix.soft_cap or matrix.bias is not None:
            linear.finish(sums, matrix, out)

    def add_norm(self, updates: Tensor | None, residual: Tensor, norm: Norm | None, out: Tensor) -> None:
        add_norm(updates, residual, norm, out)

    def plan(self, batch: Batch, attention: Attention) -> Batch:
        return batch._replace(plan=attending.plan(batch, attention, self.dtype))

    def write_kv(self, qkv: Tensor, batch: Batch, attention: Attention, cache: LayerCache) -> None:
        paging.write_kv(qkv, batch, attention, cache)

    def attend(self, qkv: Tensor, batch: Batch, attention: Attention, cache: LayerCache, out: Tensor) -> None:
        attending.attend(qkv, batch, attention, cache, out)

    def write_and_attend(self, qkv: Tensor, batch: Batch, attention: Attention, cache: LayerCache, out: Tensor) -> None:
        self.write_kv(qkv, batch, attention, cache)
        self.attend(qkv, batch, attention, cache, out)

    def copy_blocks(self, pool: Tensor, copies: list[tuple[int, int]]) -> None:
        for source, target in copies:
            pool[:, :, target] = pool[:, :, source]

    def sample(self, logits: Tensor, rows: Tensor, positions: Tensor, table: SamplingTable) -> Draws:
        sampling.sample(logits, rows, positions, table, draws := Draws.blank(len(rows), self.device))
        return draws

    def log_softmax(self, logits: Tensor) -> None:
        sampling.log_softmax(logits)

    def top_k(self, values: Tensor, k: int) -> tuple[Tensor, Tensor]:
        return sampling.top_k(values, k)

    def _floats(self, tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.to(self.device, torch.float32, copy=True).contiguous()
