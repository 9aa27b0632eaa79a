"""Routing, and the experts one after another. Finding an expert's tokens waits for the device."""

import torch
from torch import Tensor

from tokenloom.kernels.interface import NO_EXPERT, PADDING, Kernels, MatrixSet, Router, Routing


def route(logits: Tensor, router: Router, positions: Tensor) -> Routing:
    scores = logits.sigmoid() if router.uses_sigmoid else logits.softmax(1)
    merits = scores if router.uses_sigmoid else logits
    if router.choice_bias is not None:
        merits = merits + router.choice_bias
    merits = merits.masked_fill(merits.isnan(), -torch.inf)
    if router.top_groups < router.num_groups:
        groups = merits.unflatten(1, (router.num_groups, -1))
        kept = _best(groups.topk(2).values.sum(2), router.top_groups)
        is_out = torch.ones_like(groups[..., 0], dtype=torch.bool).scatter(1, kept, False)
        merits = groups.masked_fill(is_out[..., None], -torch.inf).flatten(1)

    chosen = _best(merits, router.top_k).sort().values
    weights = scores.gather(1, chosen)
    if router.normalizes:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    if router.factors is not None:
        weights *= router.factors[chosen]
    is_own = (router.held.start <= chosen) & (chosen < router.held.stop) & (positions != PADDING)[:, None]
    return Routing(torch.where(is_own, chosen - router.held.start, NO_EXPERT).int(), weights)


def _best(merits: Tensor, count: int) -> Tensor:
    return merits.sort(dim=1, descending=True, stable=True).indices[:, :count]


def mix_experts(
    kernels: Kernels, x: Tensor, routing: Routing, up: MatrixSet, down: MatrixSet, out: Tensor, adds: bool
) -> None:
    total = out.float() if adds else torch.zeros_like(out, dtype=torch.float32)
    experts, pairs = routing.experts.flatten().sort(stable=True)
    numbers, counts = (each.tolist() for each in experts.unique_consecutive(return_counts=True))
    for expert, own in zip(numbers, pairs.split(counts), strict=True):
        if expert != NO_EXPERT:
            tokens, (width, depth) = own // routing.experts.shape[1], down.members[expert].shape
            kernels.linear(x[tokens], up.members[expert], inner := x.new_empty(len(own), depth))
            kernels.linear(inner, down.members[expert], result := x.new_empty(len(own), width))
            total[tokens] += result * routing.weights.flatten()[own, None]
    out.copy_(total)
