"""Gives common modules a `forward` with fewer calls, which in a decoding step take longer than the arithmetic.

An RMSNorm or a gated MLP gets one only if its own `forward` has been seen to compute the same, from tiny values to huge
ones. One with a clamp, a multiplier or any other twist keeps its own.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tokenloom.kernels.interface import Activation
from tokenloom.kernels.reference.backend import ACTIVATIONS, CPU
from tokenloom.models.transformers_impl.packed import GatedMlp, Packed

Shortcut = Callable[[Tensor], Tensor | None]  # returns None for an input that it does not take

MAGNITUDES = 1e-5, 1e-3, 1.0, 10.0, 1e4
PROJECTIONS = "gate_proj", "up_proj", "down_proj"
GATES = Activation.SILU, Activation.GELU_TANH, Activation.GELU


@torch.inference_mode()
def add_shortcuts(model: Any, packed: Packed) -> None:
    for module in model.modules():  # an MLP comes before its linear layers
        with suppress(TypeError, ValueError, RuntimeError):  # its forward needs other inputs
            if shortcut := _norm_shortcut(module) or _mlp_shortcut(module, packed):
                module.forward = partial(_forward, shortcut, module.forward)
        if _is_plain_linear(module, packed):
            module.forward = partial(packed.multiply, module.weight.name)


def _forward(shortcut: Shortcut, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = shortcut(*args) if len(args) == 1 and not kwargs else None
    return own(*args, **kwargs) if result is None else result


def _is_plain_linear(module: Any, packed: Packed) -> bool:
    return type(module) is nn.Linear and module.bias is None and getattr(module.weight, "name", None) in packed.matrices


def _norm_shortcut(module: nn.Module) -> Shortcut | None:
    weight, eps = getattr(module, "weight", None), getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not (type(module).__name__.endswith("RMSNorm") and isinstance(weight, Tensor) and weight.ndim == 1 and eps):
        return None
    x = _trial_rows(len(weight), weight.device)
    shortcuts = (partial(_rms_norm, gain, weight.new_tensor(eps)) for gain in (weight, 1 + weight))
    return next((each for each in shortcuts if _is_same(each(x), module(x))), None)


def _rms_norm(gain: Tensor, eps: Tensor, x: Tensor) -> Tensor:
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.addcmul(eps, length, length, value=1 / x.shape[-1]).rsqrt_().mul(x).mul_(gain)


def _mlp_shortcut(module: nn.Module, packed: Packed) -> Shortcut | None:
    """Tries the module with made-up results in place of its three products."""
    parts: list[Any] = [getattr(module, name, None) for name in PROJECTIONS]
    if not all(_is_plain_linear(part, packed) for part in parts):
        return None
    if len([*module.children()]) > len(parts) + 1 or [*module.parameters(), *module.buffers()]:
        return None
    (inner_size, size), device = parts[0].weight.shape, packed.kernels.device
    x, update = _trial_rows(size, device), _trial_rows(size, device, seed=1)
    inputs: dict[nn.Module, Tensor] = {}

    def product(part: nn.Module, result: Tensor, given: Tensor) -> Tensor:
        inputs[part] = given.clone()
        return result.clone()

    def inner_of(gate: Tensor, up: Tensor) -> Tensor | None:
        """Returns what the module gives its last product, if it does nothing else."""
        try:
            for part, result in zip(parts, (gate, up, update), strict=True):
                part.forward = partial(product, part, result)
            found = module(x), inputs.get(parts[0]), inputs.get(parts[1])
        finally:
            for part in parts:
                del part.forward
        return inputs.get(parts[2]) if all(map(_is_same, (update, x, x), found)) else None

    if (activation := gate_activation(inner_of, inner_size, device)) is None:
        return None
    return partial(packed.run_mlp, GatedMlp(tuple(part.weight.name for part in parts), activation))


def gate_activation(
    inner_of: Callable[[Tensor, Tensor], Tensor | None], width: int, device: torch.device = CPU
) -> Activation | None:
    """Returns the activation with which `inner_of(gate, up)` is `activation(gate) * up`, or None if there is none."""
    gate, up = _trial_rows(width, device), _trial_rows(width, device, seed=1)
    found = inner_of(gate, up)
    return next((each for each in GATES if _is_same(ACTIVATIONS[each](gate) * up, found)), None)


def _trial_rows(width: int, device: torch.device, seed: int = 0) -> Tensor:
    """Returns random values [1, rows, width], with a row of each magnitude."""
    values = torch.randn(1, len(MAGNITUDES), width, generator=torch.Generator().manual_seed(seed))
    return (values * torch.tensor(MAGNITUDES)[:, None]).to(device)


def _is_same(expected: Tensor, found: Any) -> bool:
    if not (isinstance(found, Tensor) and found.shape == expected.shape):
        return False
    return bool(((found - expected).norm(dim=-1) <= 1e-6 * expected.norm(dim=-1)).all())
