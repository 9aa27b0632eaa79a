"""The ways in which a block calls kernels, as plain data, so that the start-up check can try them in just those ways.

A block's linear layers and its lookups by token are not among them: their `MatrixSpec`s say all.
"""

from typing import NamedTuple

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


RowUse = NormUse | ScaleUse | PositionLookupUse | ExpertsUse | ByHeadUse
