"""Weights as 8-bit integers, with a scale for each group of one output's inputs."""

import torch
from torch import Tensor
from torch.nn import functional

GROUP = 64


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """From [outputs, inputs] to int8 [outputs, groups, GROUP], padded with zeros, and bfloat16 [outputs, groups]."""
    groups = functional.pad(weight.float(), (0, -weight.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    scales = (groups.abs().amax(2) / 127).clamp(min=torch.finfo(torch.bfloat16).tiny).bfloat16()
    return (groups / scales[..., None]).round_().clamp_(-128, 127).to(torch.int8), scales


def dequantize(integers: Tensor, scales: Tensor, depth: int) -> Tensor:
    return (integers * scales[..., None].float()).flatten(1)[:, :depth]
