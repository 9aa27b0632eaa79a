"""Pools one text's hidden states, and takes the result through the layers that follow.

It runs on the host, in float64, on one text at a time and without BLAS. So no sum depends on the batch or the threads.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenloom.api.pooling import PoolingInfo, PoolingMode
from tokenloom.messages.decoding import Pooling

Vector = NDArray[np.float64]
Layer = Callable[[Vector], Vector]

MIN_LENGTH = 1e-12  # a shorter vector is divided by this, as torch does


def _identity(x: Vector) -> Vector:
    return x


def _sigmoid(x: Vector) -> Vector:
    return np.asarray(1 / (1 + np.exp(-x)))


def _gelu(x: Vector) -> Vector:
    return np.array([each * math.erfc(-each / math.sqrt(2)) / 2 for each in x])


# By the names of torch's classes.
ACTIVATIONS: dict[str, Layer] = {
    "Identity": _identity,
    "Tanh": np.tanh,
    "Sigmoid": _sigmoid,
    "ReLU": lambda x: np.maximum(x, 0),
    "GELU": _gelu,
    "SiLU": lambda x: x * _sigmoid(x),
}


def normalize(x: Vector) -> Vector:
    return x / max(math.sqrt((x * x).sum()), MIN_LENGTH)


@dataclass(frozen=True)
class Dense:
    """A linear layer and its activation."""

    weight: NDArray[np.float32]  # [outputs, inputs]
    bias: NDArray[np.float32] | None
    activation: Layer = _identity

    def __call__(self, x: Vector) -> Vector:
        product: Vector = (self.weight * x).sum(axis=1)
        return self.activation(product if self.bias is None else product + self.bias)


@dataclass(frozen=True)
class Pooler:
    """All that follows a model's last norm on the way to a vector."""

    info: PoolingInfo
    layers: tuple[Layer, ...] = ()  # without a last Normalize, over which a request has the say
    activation: Layer = _identity  # of a cross-encoder's logits
    input_scale: float = 1.0  # undoes a scale of the logits that is part of the last norm's weights

    def __call__(self, hidden: NDArray[np.float32], pooling: Pooling) -> bytes | None:
        """Returns the vector of `hidden` [the tokens of `pooling.span`, width] in float32, or None if not finite."""
        with np.errstate(all="ignore"):
            x = np.concatenate([_pool(mode, hidden, pooling.num_skipped) for mode in self.info.modes])
            x *= self.input_scale
            is_finite = np.isfinite(x).all()  # an activation could hide an infinity
            for layer in self.layers:
                x = layer(x)
            x = (self.activation(x) if pooling.activates else x)[: pooling.dimensions]
            vector = (normalize(x) if pooling.normalizes else x).astype(np.float32)
        return vector.tobytes() if is_finite and np.isfinite(vector).all() else None


def _pool(mode: PoolingMode, hidden: NDArray[np.float32], num_skipped: int) -> Vector:
    rows = hidden[num_skipped:]
    match mode:
        case "cls" | "lasttoken":
            pooled = rows[0 if mode == "cls" else -1]
        case "max":
            pooled = rows.max(axis=0)
        case "mean" | "mean_sqrt_len_tokens":
            pooled = rows.sum(axis=0, dtype=np.float64) / (len(rows) if mode == "mean" else math.sqrt(len(rows)))
        case "weightedmean":
            weights = np.arange(num_skipped, len(hidden)) + 1.0
            pooled = (rows * weights[:, None]).sum(axis=0) / weights.sum()
    return np.asarray(pooled, np.float64)
