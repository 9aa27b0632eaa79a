"""Trials of the kernels that treat each token on its own: embeddings, linear layers and norms."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from tokenloom.kernels.interface import Activation, Kernels, Matrix, Norm
from tokenloom.kernels.lora_table import WIDTH, LoraTable
from tokenloom.messages.limits import NUM_ADAPTER_SLOTS
from tokenloom.messages.sentinels import NO_SLOT
from tokenloom.workers.startup.self_check.bench import Bench, given, unwritten

ADAPTER_RANKS = {0: 20, 1: 1, NUM_ADAPTER_SLOTS - 1: 70}  # by slot


@dataclass(frozen=True)
class EmbedTrial:
    row_counts: tuple[int, ...]
    held: range
    width: int
    is_int8: bool
    scale: float = 1.0
    to_float32: bool = False

    @property
    def kernel(self) -> str:
        return f"embed ({len(self.held)} x {self.width})"

    def run(self, bench: Bench) -> None:
        weight = bench.random(len(self.held), self.width, dtype=bench.kernels.dtype)
        ids = np.linspace(self.held.stop, self.held.start - 1, max(self.row_counts)).round()  # the ends are not held
        ids[-1] = self.held.stop - 1

        def run(kernels: Kernels, rows: slice) -> Tensor:
            out = unwritten(kernels, len(ids[rows]), self.width, torch.float32 if self.to_float32 else None)
            kernels.embed(bench.ints(ids[rows]), tables[kernels], self.held, out, self.scale)
            return out

        tables = {each: (each.pack_int8 if self.is_int8 else each.pack)(weight) for each in (bench.kernels, bench.twin)}
        bench.compare_rows(self.row_counts, run)


@dataclass(frozen=True)
class LinearTrial:
    row_counts: tuple[int, ...]
    outputs: int  # after the gate
    inputs: int
    is_int8: bool
    has_bias: bool = False
    activation: Activation = Activation.NONE
    gated: bool = False
    soft_cap: float = 0.0
    logits_stride: int | None = None  # of the head, which writes float32
    max_rank: int = 0  # of its bank, if it is tried with adapters

    @property
    def kernel(self) -> str:
        return f"linear ({self.inputs} to {self.outputs}{', with low-rank updates' if self.max_rank else ''})"

    def run(self, bench: Bench) -> None:
        most, dtype, matrices = max(self.row_counts), bench.kernels.dtype, self._matrices(bench)
        x = bench.random(most, self.inputs, scale=max(1, self.soft_cap / 2), dtype=dtype)  # so that a cap bites
        slots = np.resize([*ADAPTER_RANKS, NO_SLOT], most)[::-1]

        def run(kernels: Kernels, rows: slice, is_adapted: bool = self.max_rank > 0) -> Tensor:
            if self.logits_stride:
                out = kernels.zeros((len(x[rows]), self.logits_stride)).fill_(torch.nan)[:, : self.outputs]
            else:
                out = unwritten(kernels, len(x[rows]), self.outputs)
            own_slots = bench.ints(slots[rows]) if is_adapted else None
            kernels.linear(given(kernels, x[rows]), matrices[kernels], out, own_slots)
            return out

        result = bench.compare_rows(self.row_counts, run)
        if self.max_rank and bench.is_invariant:
            plain, rows = run(bench.kernels, slice(0, most), False), bench.ints(slots) == NO_SLOT
            bench.expect_invariant(result[rows], plain[rows], "beside rows with adapters")

    def _matrices(self, bench: Bench) -> dict[Kernels, Matrix]:
        height, scale, dtype = self.outputs * (1 + self.gated), self.inputs**-0.5, bench.kernels.dtype
        weight = bench.random(height, self.inputs, scale=scale, dtype=dtype)
        bias = bench.random(height, scale=0.5) if self.has_bias else None
        factors = {}
        for slot, wanted in ADAPTER_RANKS.items() if self.max_rank else ():
            rank = min(wanted, self.max_rank)
            down, up = bench.random(rank, self.inputs, scale=scale), bench.random(height, rank, scale=rank**-0.5)
            up[: height // 2, : rank // 2] = 0  # as in a matrix that is several modules
            factors[slot] = down.cpu(), up.cpu()

        def pack(kernels: Kernels) -> Matrix:
            matrix = (kernels.pack_int8 if self.is_int8 else kernels.pack)(weight, bias, self.activation, self.gated)
            bank = LoraTable(kernels.zeros((NUM_ADAPTER_SLOTS, WIDTH), torch.int64), self.max_rank)
            for slot, (down, up) in factors.items():
                bank.put(slot, len(down), kernels.pack_lora(down, up))
            return replace(matrix, soft_cap=self.soft_cap, bank=bank if factors else None)

        return {kernels: pack(kernels) for kernels in (bench.kernels, bench.twin)}


@dataclass(frozen=True)
class NormKind:
    eps: float
    centered: bool
    has_bias: bool
    replaces_residual: bool

    def make(self, bench: Bench, width: int) -> Norm:
        bias = bench.random(width, scale=0.5) if self.has_bias else None
        return Norm(bench.random(width, scale=0.5) + 1, bias, self.eps, self.centered, self.replaces_residual)


@dataclass(frozen=True)
class NormTrial:
    row_counts: tuple[int, ...]
    width: int
    num_updates: int
    kind: NormKind | None
    update_kind: NormKind | None = None

    @property
    def kernel(self) -> str:
        return "add_norm"

    def run(self, bench: Bench) -> None:
        most, width, dtype = max(self.row_counts), self.width, bench.kernels.dtype
        norm, update_norm = (kind.make(bench, width) if kind else None for kind in (self.kind, self.update_kind))
        residual = bench.random(most, width, dtype=dtype) + 0.5  # a mean, for a centred norm to remove
        updates = bench.random(self.num_updates, most, width, dtype=dtype)

        def run(kernels: Kernels, rows: slice) -> Tensor:
            summed = given(kernels, residual[rows], torch.float32)
            out, addends = unwritten(kernels, len(summed), width), None
            if self.num_updates:
                addends = given(kernels, updates[:, rows].flatten(0, 1)).unflatten(0, (self.num_updates, -1))
            kernels.add_norm(addends, summed, norm, out, update_norm)
            return torch.cat([out.float(), summed.float()], dim=1)

        bench.compare_rows(self.row_counts, run)
