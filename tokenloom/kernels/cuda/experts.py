"""Chooses each token's experts, lists each expert's tokens, and sums their results, all without the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.cuda.functions import Block, Pointer, await_inputs, logistic, own_row
from tokenloom.kernels.cuda.grouped import Groups
from tokenloom.kernels.cuda.target import launch_options
from tokenloom.kernels.interface import NO_EXPERT, Router, Routing

NONE = tl.constexpr(NO_EXPERT)
PAIR_BLOCK, ROW_BLOCK = 1024, 1024


def route(logits: Tensor, router: Router, positions: Tensor) -> Routing:
    (num_tokens, num_experts), top_k = logits.shape, router.top_k
    routing = Routing(*(logits.new_empty((num_tokens, top_k), dtype=each) for each in (torch.int32, torch.float32)))
    _route[(num_tokens,)](
        *(logits, logits.stride(0), positions, *routing, router.held.start, router.held.stop),
        *(router.factors, router.choice_bias, num_experts, top_k, router.uses_sigmoid, router.normalizes),
        *(router.num_groups, router.top_groups, triton.next_power_of_2(router.num_groups)),
        triton.next_power_of_2(num_experts),
        num_warps=1,
        **launch_options(),
    )
    return routing


@triton.jit(do_not_specialize=["first_held", "end_held"])
def _route(
    logits: Pointer,
    stride: int,
    positions: Pointer,
    experts: Pointer,
    weights: Pointer,
    first_held: int,
    end_held: int,
    factors: Pointer,
    choice_bias: Pointer,
    num_experts: tl.constexpr,
    top_k: tl.constexpr,
    uses_sigmoid: tl.constexpr,
    normalizes: tl.constexpr,
    num_groups: tl.constexpr,
    top_groups: tl.constexpr,
    group_block: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Routes one token. Its choice depends on its own logits alone, so no batch can change it."""
    await_inputs(is_light=True)
    token, i = own_row(0), tl.arange(0, block)
    x = tl.load(logits + token * stride + i, i < num_experts, -float("inf"))
    scores = logistic(x) if uses_sigmoid else tl.exp(x - tl.max(x))
    merits = scores if uses_sigmoid else x
    if choice_bias is not None:
        merits += tl.load(choice_bias + i, i < num_experts, 0.0)
    merits = _without_nan(merits)
    if top_groups < num_groups:
        is_kept = _in_best_groups(merits, num_experts // num_groups, num_groups, top_groups, group_block)
        merits = tl.where(is_kept, merits, -float("inf"))
    is_chosen = _best(merits, i < num_experts, top_k)

    if normalizes:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0)) + 1e-20
    elif not uses_sigmoid:
        scores /= tl.sum(scores)
    if factors is not None:
        scores *= tl.load(factors + i, i < num_experts, 0.0)
    is_own = (i >= first_held) & (i < end_held) & (tl.load(positions + token) >= 0)
    places = token * top_k + tl.cumsum(is_chosen.to(tl.int32)) - 1
    tl.store(experts + places, tl.where(is_own, i - first_held, NONE), is_chosen)
    tl.store(weights + places, scores, is_chosen)


@triton.jit
def _without_nan(x: Block) -> Block:
    return tl.where(x == x, x, -float("inf"))


@triton.jit
def _best(merits: Block, exists: Block, count: tl.constexpr) -> Block:
    """Returns which are the `count` largest merits. The first of equals goes first."""
    i, is_free = tl.arange(0, merits.shape[0]), exists
    for _ in tl.static_range(count):
        best = tl.max(tl.where(is_free, merits, -float("inf")))
        is_free &= i != tl.min(tl.where(is_free & (merits == best), i, merits.shape[0]))
    return exists & ~is_free


@triton.jit
def _in_best_groups(
    merits: Block, size: tl.constexpr, num_groups: tl.constexpr, top_groups: tl.constexpr, block: tl.constexpr
) -> Block:
    """Returns which experts are in the groups whose best two have the largest sums."""
    group, i = tl.arange(0, block), tl.arange(0, merits.shape[0])
    group_merits = tl.zeros((block,), tl.float32)
    for each in range(num_groups):
        best_two = tl.sum(tl.where(_best(merits, i // size == each, 2), merits, 0.0))
        group_merits = tl.where(group == each, best_two, group_merits)
    is_kept = _best(_without_nan(group_merits), group < num_groups, top_groups)
    return tl.max(((i[:, None] // size == group[None, :]) & is_kept[None, :]).to(tl.int32), 1) > 0


def group(routing: Routing, num_experts: int) -> Groups:
    chosen = routing.experts
    groups = Groups(chosen.new_empty(num_experts), chosen.new_empty((num_experts, len(chosen))))
    _group[(num_experts,)](chosen, chosen.numel(), *groups, len(chosen), PAIR_BLOCK, **launch_options())
    return groups


@triton.jit(do_not_specialize=["num_pairs", "num_tokens"])
def _group(
    experts: Pointer, num_pairs: int, counts: Pointer, pairs: Pointer, num_tokens: int, block: tl.constexpr
) -> None:
    """Lists one expert's pairs."""
    await_inputs(is_light=True)
    count, own_pairs = 0, pairs + own_row(0) * num_tokens
    for start in range(0, num_pairs, block):
        pair = start + tl.arange(0, block)
        is_own = tl.load(experts + pair, pair < num_pairs, NONE) == tl.program_id(0)
        tl.store(own_pairs + count + tl.cumsum(is_own.to(tl.int32)) - 1, pair, is_own)
        count += tl.sum(is_own.to(tl.int32))
    tl.store(counts + own_row(0), count)


def collect(results: Tensor, routing: Routing, out: Tensor, adds: bool) -> None:
    """Sums the weighted results [pairs, width] of each token's experts, in order."""
    _collect[len(out), triton.cdiv(out.shape[1], ROW_BLOCK)](
        *(results, results.stride(0), *routing, out, out.stride(0), out.shape[1]),
        *(routing.experts.shape[1], adds, ROW_BLOCK),
        **launch_options(),
    )


@triton.jit
def _collect(
    results: Pointer,
    stride: int,
    experts: Pointer,
    weights: Pointer,
    out: Pointer,
    out_stride: int,
    width: int,
    top_k: tl.constexpr,
    adds: tl.constexpr,
    block: tl.constexpr,
) -> None:
    await_inputs()
    token, i = own_row(0), tl.program_id(1) * block + tl.arange(0, block)
    own_out = out + token * out_stride + i
    total = tl.load(own_out, i < width, 0.0).to(tl.float32) if adds else tl.zeros((block,), tl.float32)
    for j in tl.static_range(top_k):
        pair = token * top_k + j
        num_read = tl.where(tl.load(experts + pair) == NONE, 0, width)
        total += tl.load(results + pair * stride + i, i < num_read, 0.0).to(tl.float32) * tl.load(weights + pair)
    tl.store(own_out, total, i < width)
