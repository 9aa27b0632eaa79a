"""Trials of the kernels that treat each token on its own: embeddings, linear layers, norms and scaling."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenloom.kernels.formats import StoredMatrix
from tokenloom.kernels.grids import FP8, Grid
from tokenloom.kernels.interface import Activation, GateClamp, Kernels, Matrix, Norm
from tokenloom.kernels.lora_table import WIDTH, LoraTable
from tokenloom.messages.limits import NUM_ADAPTER_SLOTS
from tokenloom.messages.sentinels import NO_SLOT
from tokenloom.models.checkpoint.runs import Encoding
from tokenloom.workers.startup.self_check.encodings import Part
from tokenloom.workers.startup.self_check.harness import Harness, given, unwritten
from tokenloom.workers.startup.self_check.random_matrices import random_matrix

LORA_RANKS = {0: 20, 1: 1, NUM_ADAPTER_SLOTS - 1: 70}  # by LoRA slot
FP8_GROUP = 128  # the fewest inputs that share a scale when they are rounded to FP8


def _random_weights(
    harness: Harness, encoding: Encoding | None, outputs: int, inputs: int, scale: float, dtype: torch.dtype
) -> StoredMatrix:
    """Returns weights that are about `scale` in size."""
    format, scaling = encoding or (None, None)
    if scaling and isinstance(format, Grid):
        return random_matrix(format, scaling, outputs, inputs, 5 * scale, harness.generator)
    return StoredMatrix.from_floats(harness.random(outputs, inputs, scale=scale, dtype=dtype), format)


@dataclass(frozen=True)
class EmbedTrial:
    """Tries the lookup in one embedding table."""

    row_counts: tuple[int, ...]
    held: range
    width: int
    encoding: Encoding | None  # as `Encodings` gives it
    scale: float = 1.0
    to_float32: bool = False

    @property
    def kernel(self) -> str:
        return f"embed ({len(self.held)} x {self.width})"

    def run(self, harness: Harness) -> None:
        stored = _random_weights(harness, self.encoding, len(self.held), self.width, 1.0, harness.kernels.dtype)
        ids = np.linspace(self.held.stop, self.held.start - 1, max(self.row_counts)).round()  # the ends are not held
        ids[-1] = self.held.stop - 1

        def run(kernels: Kernels, rows: slice) -> Tensor:
            out = unwritten(kernels, len(ids[rows]), self.width, torch.float32 if self.to_float32 else None)
            kernels.embed(harness.ints(ids[rows]), tables[kernels], self.held, out, self.scale)
            return out

        tables = {each: each.pack(stored) for each in (harness.kernels, harness.twin)}
        harness.compare_rows(self.row_counts, run)


class RandomLayer(NamedTuple):
    """The weights of a `LinearTrial`, before a back end packs them."""

    parts: list[tuple[StoredMatrix, Tensor | None]]  # each with its bias
    lora_factors: dict[int, tuple[Tensor, Tensor]]  # by LoRA slot: down and up


@dataclass(frozen=True)
class LinearTrial:
    """Tries one linear layer at several row counts."""

    row_counts: tuple[int, ...]
    outputs: int  # after the gate
    inputs: int
    encoding: Encoding | None  # as `Encodings` gives it
    has_bias: bool = False
    activation: Activation = Activation.NONE
    gated: bool = False
    soft_cap: float = 0.0
    logits_stride: int | None = None  # set for the output layer, which writes float32 logits
    max_lora_rank: int = 0  # set if the layer is tried with adapters
    gate_clamp: GateClamp | None = None
    to_float32: bool = False
    is_exact: bool = False  # the weights and the input are float32
    later_parts: tuple[Part, ...] = ()  # the last outputs, if they have other encodings

    @property
    def kernel(self) -> str:
        return f"linear ({self.inputs} to {self.outputs}{', with LoRA updates' if self.max_lora_rank else ''})"

    def run(self, harness: Harness) -> None:
        most, dtype, layer = max(self.row_counts), self._dtype(harness), self.make(harness)
        matrices = {kernels: self.pack(kernels, layer) for kernels in (harness.kernels, harness.twin)}
        x = self.random_inputs(harness, most)
        lora_slots = np.resize([*LORA_RANKS, NO_SLOT], most)[::-1]

        def run(kernels: Kernels, rows: slice, is_adapted: bool = self.max_lora_rank > 0) -> Tensor:
            if self.logits_stride:
                out = kernels.zeros((len(x[rows]), self.logits_stride)).fill_(torch.nan)[:, : self.outputs]
            else:
                out = unwritten(kernels, len(x[rows]), self.outputs, torch.float32 if self.to_float32 else None)
            own_slots = harness.ints(lora_slots[rows]) if is_adapted else None
            kernels.linear(given(kernels, x[rows], dtype if self.is_exact else None), matrices[kernels], out, own_slots)
            return out

        result = harness.compare_rows(self.row_counts, run)
        if self.max_lora_rank and harness.is_invariant:
            plain, rows = run(harness.kernels, slice(0, most), False), harness.ints(lora_slots) == NO_SLOT
            harness.expect_invariant(result[rows], plain[rows], "beside rows with adapters")

    def random_inputs(self, harness: Harness, count: int) -> Tensor:
        """Returns rows for this layer. Those of FP8 weights lose nothing if the kernel scales and rounds them."""
        size = max(1, self.soft_cap / 2)  # large enough to be capped
        if not self.has_fp8:
            return harness.random(count, self.inputs, scale=size, dtype=self._dtype(harness))
        top, num_groups = torch.finfo(torch.float8_e4m3fn).max, -(-self.inputs // FP8_GROUP)
        levels = harness.random(count, num_groups, FP8_GROUP, scale=top / 4).round().clamp(-top, top)
        levels[..., 0] = top
        scales = (harness.random(count, num_groups, 1).clamp(-1, 1) + math.log2(4 * size / top)).round().exp2()
        return (levels.to(torch.float8_e4m3fn).float() * scales).flatten(1)[:, : self.inputs].to(self._dtype(harness))

    @property
    def has_fp8(self) -> bool:
        return any(encoding and encoding.format == FP8 for encoding in (self.encoding, *dict(self.later_parts)))

    def make(self, harness: Harness) -> RandomLayer:
        height, scale = self.outputs * (1 + self.gated), self.inputs**-0.5
        gain = max(1, self.gate_clamp.limit / 2) if self.gate_clamp else 1  # large enough to be clamped
        sizes = [(self.encoding, height - sum(size for _, size in self.later_parts)), *self.later_parts]
        parts = [
            (
                _random_weights(harness, encoding, size, self.inputs, scale * gain, self._dtype(harness)),
                harness.random(size, scale=0.5) if self.has_bias else None,
            )
            for encoding, size in sizes
        ]
        factors = {}
        for slot, wanted in LORA_RANKS.items() if self.max_lora_rank else ():
            lora_rank = min(wanted, self.max_lora_rank)
            down = harness.random(lora_rank, self.inputs, scale=scale)
            up = harness.random(height, lora_rank, scale=lora_rank**-0.5)
            up[: height // 2, : lora_rank // 2] = 0  # as in a matrix that joins several modules
            factors[slot] = down.cpu(), up.cpu()
        return RandomLayer(parts, factors)

    def pack(self, kernels: Kernels, layer: RandomLayer) -> Matrix:
        parts = ((replace(stored, is_exact=self.is_exact), bias) for stored, bias in layer.parts)
        matrix, lora_table = Matrix.stacked([kernels.pack(*part, self.activation, self.gated) for part in parts]), None
        if layer.lora_factors:
            lora_table = LoraTable(kernels.zeros((NUM_ADAPTER_SLOTS, WIDTH), torch.int64), self.max_lora_rank)
            for slot, (down, up) in layer.lora_factors.items():
                lora_table.put(slot, len(down), kernels.pack_lora(down, up))
        return replace(matrix, soft_cap=self.soft_cap, gate_clamp=self.gate_clamp, lora_table=lora_table)

    def _dtype(self, harness: Harness) -> torch.dtype:
        return torch.float32 if self.is_exact else harness.kernels.dtype


@dataclass(frozen=True)
class NormKind:
    """The options of a `Norm`, without its weights."""

    eps: float
    centered: bool = False
    has_bias: bool = False
    replaces_residual: bool = False

    def make(self, harness: Harness, width: int) -> Norm:
        bias = harness.random(width, scale=0.5) if self.has_bias else None
        return Norm(harness.random(width, scale=0.5) + 1, bias, self.eps, self.centered, self.replaces_residual)


@dataclass(frozen=True)
class NormTrial:
    """Tries one way in which the model calls `add_norm`."""

    row_counts: tuple[int, ...]
    width: int
    num_updates: int
    kind: NormKind | None
    update_kind: NormKind | None = None
    on_activations: bool = False  # they take the place of the float32 residual
    to_float32: bool = False

    @property
    def kernel(self) -> str:
        return "add_norm"

    def run(self, harness: Harness) -> None:
        most, width, dtype = max(self.row_counts), self.width, harness.kernels.dtype
        norm, update_norm = (kind.make(harness, width) if kind else None for kind in (self.kind, self.update_kind))
        residual = harness.random(most, width, dtype=dtype) + 0.5  # a mean, for a centred norm to remove
        updates = harness.random(self.num_updates, most, width, dtype=dtype)

        def run(kernels: Kernels, rows: slice) -> Tensor:
            summed = given(kernels, residual[rows], None if self.on_activations else torch.float32)
            out, addends = unwritten(kernels, len(summed), width, torch.float32 if self.to_float32 else None), None
            if self.num_updates:
                addends = given(kernels, updates[:, rows].flatten(0, 1)).unflatten(0, (self.num_updates, -1))
            kernels.add_norm(addends, summed, norm, out, update_norm)
            return torch.cat([out.float(), summed.float()], dim=1)

        harness.compare_rows(self.row_counts, run)


@dataclass(frozen=True)
class ScaleTrial:
    """Tries one way in which the model calls `scale`."""

    row_counts: tuple[int, ...]
    width: int
    num_factors: int | None  # of each token's activations; None for one factor of the whole residual

    @property
    def kernel(self) -> str:
        return "scale"

    def run(self, harness: Harness) -> None:
        most, dtype = max(self.row_counts), harness.kernels.dtype
        x, factors = (harness.random(most, width, dtype=dtype) for width in (self.width, self.num_factors or 1))

        def run(kernels: Kernels, rows: slice) -> Tensor:
            scaled = given(kernels, x[rows], None if self.num_factors else torch.float32)
            kernels.scale(scaled, given(kernels, factors[rows]) if self.num_factors else factors[:1].float())
            return scaled

        harness.compare_rows(self.row_counts, run)
