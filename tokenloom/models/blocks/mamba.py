"""Mamba-2, the recurrent block of Nemotron-H and Granite 4."""

from dataclasses import dataclass
from typing import Any

from tokenloom.api.errors import ModelError
from tokenloom.models.blocks.recurrent import Part, RecurrentSpec
from tokenloom.models.split import Axis, end_to_end


def step_limits_of(config: Any) -> tuple[float, float]:
    """Returns the least step and the largest, or raises ModelError."""
    limits = config.time_step_limit
    if limits is None or len(limits) != 2 or not limits[0] <= limits[1]:
        raise ModelError(f"time_step_limit={limits!r} must be two numbers, the lower first")
    return float(limits[0]), float(limits[1])


@dataclass(frozen=True, kw_only=True)
class MambaSpec(RecurrentSpec):
    """Describes a recurrence that adds each token's value to its state, under the token's key."""

    @property
    def is_delta(self) -> bool:
        return False

    def projections(self, part: Part) -> list[tuple[str, Axis]]:
        gate, values, keys, queries, steps = end_to_end([part.values, part.values, part.keys, part.keys, part.heads])
        return [(f"{self.names.owner}.in_proj", run) for run in (queries, keys, values, gate, steps)]

    def channels(self, part: Part) -> list[Axis]:
        return end_to_end([part.values, part.keys, part.keys])[::-1]
