"""Chooses each token's experts. A token's choice depends on its own logits alone, so no batch can change it."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tokenloom.kernels.cpu.functions import exp, largest
from tokenloom.kernels.cpu.jit import Floats, Ints, Longs, Operator, arguments, function, given, inline
from tokenloom.kernels.cpu.simd import LANES, lane_sum, load_first, splat, store
from tokenloom.kernels.cpu.thread_pool import Operation
from tokenloom.kernels.interface import NO_EXPERT, PADDING, Router, Routing

TOKENS_PER_PIECE = 16
SCRATCH_ROWS = 3  # the scores, the merits by which experts are chosen, and those of the groups


class Route(NamedTuple):
    logits: Floats
    logit_stride: int
    positions: Ints
    num_tokens: int
    num_experts: int
    experts: Ints
    weights: Floats
    top_k: int
    first_held: int
    num_held: int
    uses_sigmoid: bool
    normalizes: bool
    factors: Floats
    choice_bias: Floats
    num_groups: int
    top_groups: int
    scratch: Floats  # [threads, SCRATCH_ROWS, the experts padded to whole vectors]
    scratch_stride: int


def route(logits: Tensor, router: Router, positions: Tensor, routing: Routing, scratch: Tensor) -> Operation:
    operands = Route(
        logits=logits,
        logit_stride=logits.stride(0),
        positions=positions,
        num_tokens=len(logits),
        num_experts=logits.shape[1],
        experts=routing.experts,
        weights=routing.weights,
        top_k=router.top_k,
        first_held=router.held.start,
        num_held=len(router.held),
        uses_sigmoid=router.uses_sigmoid,
        normalizes=router.normalizes,
        factors=router.factors,
        choice_bias=router.choice_bias,
        num_groups=router.num_groups,
        top_groups=router.top_groups,
        scratch=scratch,
        scratch_stride=scratch.stride(1),
    )
    return Operation(_route, -(-len(logits) // TOKENS_PER_PIECE), operands)


@Operator
def _route(frame: Longs, piece: int, thread: int) -> None:
    a = arguments(frame, Route)
    scores = a.scratch + thread * SCRATCH_ROWS * a.scratch_stride
    merits = scores + a.scratch_stride
    for token in range(piece * TOKENS_PER_PIECE, min(a.num_tokens, (piece + 1) * TOKENS_PER_PIECE)):
        logits = a.logits + token * a.logit_stride
        divisor = _score(a, logits, scores)
        for i in range(a.num_experts):
            merit = scores[i] if a.uses_sigmoid else logits[i]
            merit = merit + a.choice_bias[i] if given(a.choice_bias) else merit
            merits[i] = -math.inf if math.isnan(merit) else merit
        if a.top_groups < a.num_groups:
            _keep_best_groups(a, merits, merits + a.scratch_stride)
        _take_best(merits, a.num_experts, a.top_k)
        _write_choice(a, token, scores, merits, divisor)


@inline
def _score(a: Route, logits: Floats, scores: Floats) -> np.float32:
    """Writes each expert's score times some divisor, and returns that."""
    peak, total = largest(logits, a.num_experts), splat(0.0)
    for i in range(0, a.num_experts, LANES):
        x = load_first(logits + i, a.num_experts - i, -math.inf)
        score = 1.0 / (1.0 + exp(0.0 - x)) if a.uses_sigmoid else exp(x - peak)
        store(scores + i, score)
        total = total + score
    return np.float32(1) if a.uses_sigmoid else lane_sum(total)


@function
def _take_best(merits: Floats, size: int, count: int) -> None:
    """Marks the `count` largest merits as taken, by making them NaN. The first of equals goes first."""
    for _ in range(count):
        best, i = largest(merits, size), 0
        while merits[i] != best:
            i += 1
        merits[i] = math.nan


@inline
def _keep_best_groups(a: Route, merits: Floats, group_merits: Floats) -> None:
    size = a.num_experts // a.num_groups
    for group in range(a.num_groups):
        first = second = np.float32(-math.inf)
        for i in range(group * size, (group + 1) * size):
            first, second = max(first, merits[i]), max(second, min(first, merits[i]))
        group_merits[group] = -math.inf if math.isnan(first + second) else first + second
    _take_best(group_merits, a.num_groups, a.top_groups)
    for group in range(a.num_groups):
        if not math.isnan(group_merits[group]):
            for i in range(group * size, (group + 1) * size):
                merits[i] = -math.inf


@inline
def _write_choice(a: Route, token: int, scores: Floats, merits: Floats, divisor: float) -> None:
    experts, weights = a.experts + token * a.top_k, a.weights + token * a.top_k
    count, total = 0, np.float32(0)
    for i in range(a.num_experts):
        if math.isnan(merits[i]):
            experts[count], count, total = i, count + 1, total + scores[i]
    for j in range(a.top_k):
        i = experts[j]
        weight = scores[i] / (total + np.float32(1e-20) if a.normalizes else divisor)
        weights[j] = weight * a.factors[i] if given(a.factors) else weight
        is_own = 0 <= i - a.first_held < a.num_held and a.positions[token] != PADDING
        experts[j] = i - a.first_held if is_own else NO_EXPERT
