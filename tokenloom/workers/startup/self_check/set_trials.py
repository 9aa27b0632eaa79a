"""Trials of the kernels that choose among a set of matrices: a token's experts, and each head's own matrix."""

from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np
import torch
from torch import Tensor

from tokenloom.kernels.interface import Kernels, MatrixSet, Router, Routing
from tokenloom.models.router import RouterSpec
from tokenloom.workers.startup.self_check.harness import Harness, given, unwritten
from tokenloom.workers.startup.self_check.row_trials import LinearTrial

NUM_DISTINCT = 7  # members of a set; the others repeat them, since a layer of experts can be very large


def _random_sets(harness: Harness, member: LinearTrial, count: int) -> dict[Kernels, MatrixSet]:
    layers = [member.make(harness) for _ in range(min(count, NUM_DISTINCT))]
    return {
        kernels: kernels.make_set(list(islice(cycle([member.pack(kernels, layer) for layer in layers]), count)))
        for kernels in (harness.kernels, harness.twin)
    }


def _random_router(harness: Harness, spec: RouterSpec, held: range) -> Router:
    # One bias for a whole group, or else two groups could have equal sums that round differently.
    run = spec.num_experts // spec.num_groups if spec.num_groups > 1 else 1
    choice_bias = harness.ints(np.arange(spec.num_experts) // run % 3) / 16 if spec.uses_sigmoid else None
    factors = harness.random(spec.num_experts, scale=0.2) + 1 if spec.has_learned_factors else None
    return spec.build(held, harness.device, choice_bias, factors)


@dataclass(frozen=True)
class RouteTrial:
    """Tries one router on logits with many ties."""

    row_counts: tuple[int, ...]
    router: RouterSpec
    held: range

    @property
    def kernel(self) -> str:
        return "route"

    def run(self, harness: Harness) -> None:
        most, router = max(self.row_counts), _random_router(harness, self.router, self.held)
        # On this grid, two experts or two groups either tie exactly, or differ by far more than rounding.
        logits = (harness.random(most, self.router.num_experts, scale=4).round().abs() / 4).clamp(max=2)

        def route(kernels: Kernels, rows: slice) -> Routing:
            own = given(kernels, logits[rows], torch.float32)
            return kernels.route(own, router, harness.ints(range(len(own))))

        harness.compare_rows(self.row_counts, lambda *args: route(*args).weights.clone(), torch.float32)
        actual, expected = (route(kernels, slice(most)).experts for kernels in (harness.kernels, harness.twin))
        harness.expect_equal(actual, expected, "in its choice of experts")


@dataclass(frozen=True)
class ExpertsTrial:
    """Tries the experts of one rank. Some of a token's experts may be another rank's."""

    up: LinearTrial
    down: LinearTrial
    router: RouterSpec
    held: range
    adds: bool

    @property
    def kernel(self) -> str:
        return f"mix_experts ({len(self.held)} of {self.up.inputs} to {self.up.outputs})"

    def run(self, harness: Harness) -> None:
        most, router = max(self.up.row_counts), _random_router(harness, self.router, self.held)
        ups, downs = (_random_sets(harness, each, len(self.held)) for each in (self.up, self.down))
        x, before = harness.random(2, most, self.up.inputs, dtype=harness.kernels.dtype)
        logits = harness.random(most, self.router.num_experts)
        logits[:, self.held.start] += 2  # a crowded expert takes several tiles
        routing = harness.twin.route(logits, router, harness.ints(np.arange(most)))

        def run(kernels: Kernels, rows: slice) -> Tensor:
            out = given(kernels, before[rows]) if self.adds else unwritten(kernels, len(x[rows]), x.shape[1])
            own = Routing(*(each[rows].clone() for each in routing))
            kernels.mix_experts(given(kernels, x[rows]), own, ups[kernels], downs[kernels], out, self.adds)
            return out

        is_coarse = harness.rounds_to_fp8 and (self.up.has_fp8 or self.down.has_fp8)
        harness.compare_rows(self.up.row_counts, run, torch.float8_e4m3fn if is_coarse else None)


@dataclass(frozen=True)
class ByHeadTrial:
    """Tries a linear layer in which each head has its own matrix."""

    member: LinearTrial
    num_heads: int

    @property
    def kernel(self) -> str:
        return f"linear_by_head ({self.member.inputs} to {self.member.outputs})"

    def run(self, harness: Harness) -> None:
        member, count, matrices = self.member, self.num_heads, _random_sets(harness, self.member, self.num_heads)
        x = member.random_inputs(harness, max(member.row_counts) * count).reshape(-1, count * member.inputs)

        def run(kernels: Kernels, rows: slice) -> Tensor:
            out = unwritten(kernels, len(x[rows]), count * member.outputs)
            kernels.linear_by_head(given(kernels, x[rows]), matrices[kernels], out)
            return out

        harness.compare_rows(member.row_counts, run)
