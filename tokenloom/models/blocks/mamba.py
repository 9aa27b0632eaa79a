"""Mamba-2, the recurrent block of Nemotron-H and Granite 4."""

from dataclasses import dataclass

from tokenloom.models.blocks.recurrent import Part, RecurrentSpec
from tokenloom.models.split import Axis, end_to_end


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
