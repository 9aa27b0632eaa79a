"""The kernel interface in plain torch. It needs neither Triton nor a compiler, and its bits depend on the batch."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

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
from tokenloom.kernels.reference import experts, sampling
from tokenloom.kernels.reference.attention import Plan, attend, indexable, write_kv
from tokenloom.kernels.reference.formats import FORMATS, slab_rows
from tokenloom.kernels.reference.recurrence import convolve, gated_norm, recur
from tokenloom.kernels.transfer import upload
from tokenloom.messages.sentinels import NO_SLOT

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.NONE: lambda x: x,
    Activation.SILU: functional.silu,
    Activation.GELU: functional.gelu,
    Activation.GELU_TANH: partial(functional.gelu, approximate="tanh"),
    Activation.RELU: functional.relu,
    Activation.GELU_QUICK: lambda x: x * torch.sigmoid(1.702 * x),
    Activation.GELU_CLIPPED: lambda x: functional.gelu(x).clamp(max=10),
    Activation.RELU_SQUARED: lambda x: functional.relu(x).square(),
    Activation.RELU_6: functional.relu6,
    Activation.RELU_LEAKY: functional.leaky_relu,
    Activation.SIGMOID: torch.sigmoid,
    Activation.TANH: torch.tanh,
    Activation.MISH: functional.mish,
    Activation.HARDSWISH: functional.hardswish,
    Activation.LAPLACE: lambda x: torch.special.ndtr((x - 0.707107) / 0.282095),
}
CPU = torch.device("cpu")


class ReferenceKernels:
    """The back end in plain torch. `interface.Kernels` describes its methods."""

    buckets: tuple[int, ...] = ()

    def __init__(
        self, device: torch.device = CPU, dtype: torch.dtype = torch.float32, kv_dtype: torch.dtype | None = None
    ) -> None:
        self.device, self.dtype, self.kv_dtype = device, dtype, kv_dtype or dtype
        self._planned_slots: Tensor | None = None
        self._planned_rows: dict[int, Tensor] = {}

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        return lazy_zeros(shape, dtype) if self.device == CPU else torch.zeros(shape, dtype=dtype, device=self.device)

    def activations(self, num_tokens: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.zeros((num_tokens, width), dtype or self.dtype)

    def kv_block_shapes(self, head_size: int, tokens_per_block: int) -> tuple[tuple[int, int], tuple[int, int]]:
        return (tokens_per_block, head_size), (tokens_per_block, head_size)

    def pack(
        self,
        stored: StoredMatrix,
        bias: Tensor | None = None,
        activation: Activation = Activation.NONE,
        gated: bool = False,
    ) -> Matrix:
        format, weights, scales = find_support(FORMATS, stored, "reference").pack(stored, self.device, self.dtype)
        bias = None if bias is None else self._own(bias)
        scaling = stored.final_scaling if format.is_quantized else None
        return Matrix(format, stored.shape, weights, bias, activation, gated, scales=scales, scaling=scaling)

    def make_set(self, members: list[Matrix]) -> MatrixSet:
        return MatrixSet(members)

    def pack_lora(self, down: Tensor, up: Tensor) -> tuple[Tensor, ...]:
        return self._own(down, self.dtype), self._own(up, self.dtype)

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        return launch

    def call(self, function: Callable[[], object]) -> None:
        function()

    def close(self) -> None:
        pass

    def embed(self, ids: Tensor, table: Matrix, held: range, out: Tensor, scale: float = 1.0) -> None:
        is_held = (held.start <= ids) & (ids < held.stop)
        rows = FORMATS[table.format].read_rows(table, (ids - held.start) * is_held, out.shape[1], torch.float32)
        out.copy_(torch.where(is_held[:, None], rows * scale, 0))

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, lora_slots: Tensor | None = None) -> None:
        products = [_multiply(x, part, out.dtype) for part, _ in matrix.runs()]
        y, activate = torch.cat(products, 1) if matrix.parts else products[0], ACTIVATIONS[matrix.activation]
        if matrix.lora_table and lora_slots is not None:
            rows_by_slot = self._planned_rows if lora_slots is self._planned_slots else _rows_by_slot(lora_slots)
            for slot, rows in rows_by_slot.items():
                if factors := matrix.lora_table.held.get(slot):
                    y.index_add_(0, rows, x[rows] @ factors[0].T @ factors[1].T)
        for part, columns in matrix.runs():
            if part.bias is not None:
                y[:, columns] += part.bias
        if matrix.gate_clamp:
            (gate, up), (limit, slope) = y.chunk(2, dim=1), matrix.gate_clamp
            gate = gate.clamp(max=limit)
            y = (up.clamp(-limit, limit) + 1) * gate * torch.sigmoid(slope * gate)
        elif matrix.gated:
            gate, up = y.chunk(2, dim=1)
            y = activate(gate) * up
        else:
            y = activate(y)
        if matrix.soft_cap:
            y.div_(matrix.soft_cap).tanh_().mul_(matrix.soft_cap)
        out.copy_(y)

    def linear_by_head(self, x: Tensor, matrices: MatrixSet, out: Tensor, lora_slots: Tensor | None = None) -> None:
        linear_head_by_head(self, x, matrices, out, lora_slots)

    def route(self, logits: Tensor, router: Router, positions: Tensor) -> Routing:
        return experts.route(logits, router, positions)

    def mix_experts(self, x: Tensor, routing: Routing, up: MatrixSet, down: MatrixSet, out: Tensor, adds: bool) -> None:
        experts.mix_experts(self, x, routing, up, down, out, adds)

    def scale(self, x: Tensor, factors: Tensor) -> None:
        x.mul_(factors)

    def add_norm(
        self, updates: Tensor | None, residual: Tensor, norm: Norm | None, out: Tensor, update_norm: Norm | None = None
    ) -> None:
        if update_norm and updates is not None:
            updates = _normalize(reduce(torch.add, updates.float()), update_norm)[None]
        summed = residual.float()
        for update in () if updates is None else updates:
            summed += update
        normed = _normalize(summed, norm) if norm else summed
        residual.copy_(normed if norm and norm.replaces_residual else summed)
        out.copy_(normed)

    def plan(self, batch: Batch, attention: Attention) -> Batch:
        """Plans attention and finds each adapter's rows, so that no layer has to wait for the device."""
        if batch.lora_slots is not None:
            self._planned_slots, self._planned_rows = batch.lora_slots, _rows_by_slot(batch.lora_slots)
        return batch._replace(plan=Plan(batch))

    def write_kv(self, qkv: Tensor, batch: Batch, attention: Attention, cache: LayerCache) -> None:
        write_kv(qkv, batch, attention, cache)

    def attend(self, qkv: Tensor, batch: Batch, attention: Attention, cache: LayerCache, out: Tensor) -> None:
        attend(qkv, batch, attention, cache, out)

    def write_and_attend(self, qkv: Tensor, batch: Batch, attention: Attention, cache: LayerCache, out: Tensor) -> None:
        self.write_kv(qkv, batch, attention, cache)
        self.attend(qkv, batch, attention, cache, out)

    def convolve(self, x: Tensor, batch: Batch, convolution: Convolution, states: Tensor, out: Tensor) -> None:
        assert batch.sequences is not None
        out.copy_(ACTIVATIONS[convolution.activation](convolve(x, batch.sequences, convolution, states)))

    def recur(
        self, qkv: Tensor, gates: Tensor, batch: Batch, recurrence: Recurrence, states: Tensor, out: Tensor
    ) -> None:
        assert batch.sequences is not None
        out.copy_(recur(qkv, gates, batch.sequences, recurrence, states))

    def gated_norm(self, x: Tensor, gate: Tensor, norm: GatedNorm) -> None:
        x.copy_(gated_norm(x, gate, norm))

    def copy_blocks(self, pool: Tensor, copies: list[tuple[int, int]]) -> None:
        origins: dict[int, int] = {}  # by target: the block whose present content it ends up with
        for source, target in copies:
            origins[target] = origins.get(source, source)
        targets, sources = upload([list(origins), list(origins.values())], self.device)
        for layer in indexable(pool):  # one layer at a time, to keep the temporary copy small
            layer[:, targets] = layer[:, sources]

    def sample(self, logits: Tensor, rows: Tensor, positions: Tensor, table: SamplingTable) -> Draws:
        return sampling.sample(logits, rows, positions, table)

    def log_softmax(self, logits: Tensor) -> None:
        logits.copy_(logits.log_softmax(1))

    def top_k(self, values: Tensor, k: int) -> tuple[Tensor, Tensor]:
        return sampling.top_k(values, k)

    def _own(self, tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return tensor.to(self.device, dtype, copy=True).contiguous()


def _multiply(x: Tensor, matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """Returns x @ weights.T in this type, which is that of x or a wider one."""
    if not x.is_cuda:  # only on a GPU can torch give a product a wider type than its factors have
        x = x.to(dtype)

    def times(weights: Tensor) -> Tensor:
        return torch.mm(x, weights.T) if x.dtype == dtype else torch.mm(x, weights.T, out_dtype=dtype)

    if not matrix.format.is_quantized and matrix.weights.dtype == x.dtype:  # nothing to convert
        return times(matrix.weights)
    read_rows, depth = FORMATS[matrix.format].read_rows, x.shape[1]
    slabs = (slice(start, start + slab_rows(depth)) for start in range(0, len(matrix.weights), slab_rows(depth)))
    return torch.cat([times(read_rows(matrix, rows, depth, x.dtype)) for rows in slabs], dim=1)


def _rows_by_slot(lora_slots: Tensor) -> dict[int, Tensor]:
    on_host = np.array(lora_slots.tolist())
    in_use = set(on_host.tolist()) - {NO_SLOT}
    return {slot: upload(np.flatnonzero(on_host == slot), lora_slots.device) for slot in in_use}


def _normalize(x: Tensor, norm: Norm) -> Tensor:
    if norm.centered:
        return functional.layer_norm(x, norm.weight.shape, norm.weight, norm.bias, norm.eps)
    x = functional.rms_norm(x, norm.weight.shape, norm.weight, norm.eps)
    return x if norm.bias is None else x + norm.bias
