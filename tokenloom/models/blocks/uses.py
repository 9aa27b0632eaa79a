"""The ways in which a block calls kernels, as plain data, so that the start-up check can try them in just those ways.

A block's linear layers and its lookups by token are not among them: their `MatrixSpec`s say all.
"""

from typing import NamedTuple

from torch import Tensor

from tokenloom.kernels.interface import Activation, GatedNorm, Recurrence
from tokenloom.models.matrix import MatrixSpec
from tokenloom.models.router import RouterSpec


class AttentionUse(NamedTuple):
    """A call of the attention kernels."""

    num_heads: int  # of the queries; the KV heads and the window are those of the `CacheSpec`
    soft_cap: float | None = None
    has_alibi: bool = False
    num_distances: int = 0
    has_head_norms: bool = False
    norms_values: bool = False
    has_sinks: bool = False


class NormUse(NamedTuple):
    """A call of `add_norm` on activations."""

    width: int
    eps: float | None = None  # of an RMSNorm; None for a copy
    num_updates: int = 0
    to_float32: bool = False


class ScaleUse(NamedTuple):
    """A call of `scale`, with factors for each token."""

    width: int
    num_factors: int  # 1, or the width


class PositionLookupUse(NamedTuple):
    """A call of `embed` on a table that has a row for each position."""

    width: int


class ExpertsUse(NamedTuple):
    """A call of `route` and then of `mix_experts`, with any one expert's matrices."""

    router: RouterSpec
    held: range
    up: MatrixSpec
    down: MatrixSpec
    adds: bool


class ByHeadUse(NamedTuple):
    """A call of `linear_by_head`, with any one head's matrix."""

    num_heads: int
    matrix: MatrixSpec


class ConvolutionUse(NamedTuple):
    """A call of `convolve`."""

    width: int
    num_taps: int
    has_bias: bool
    activation: Activation

    @property
    def state_size(self) -> int:
        return (self.num_taps - 1) * self.width


class RecurrenceUse(NamedTuple):
    """A call of `recur`: a `Recurrence` without its weights."""

    num_heads: int
    num_key_heads: int
    key_size: int
    value_size: int
    is_delta: bool
    min_step: float
    max_step: float

    @property
    def state_size(self) -> int:
        return self.num_heads * self.value_size * self.key_size

    def build(self, rates: Tensor, step_bias: Tensor, skip: Tensor | None) -> Recurrence:
        return Recurrence(*self, rates, step_bias, skip)


class GatedNormUse(NamedTuple):
    """A call of `gated_norm`."""

    width: int
    group_size: int
    eps: float
    gates_first: bool

    def build(self, weight: Tensor) -> GatedNorm:
        return GatedNorm(weight, self.group_size, self.eps, self.gates_first)


RowUse = NormUse | ScaleUse | PositionLookupUse | ExpertsUse | ByHeadUse | ConvolutionUse | RecurrenceUse | GatedNormUse
