"""Gated DeltaNet, the recurrent block of Qwen 3.5 and Qwen3-Next."""

from dataclasses import dataclass

from tokenloom.models.blocks.recurrent import Part, RecurrentSpec
from tokenloom.models.split import Axis, end_to_end, interleaved


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec(RecurrentSpec):
    """Describes a recurrence that corrects what its state holds for a key, towards the token's value."""

    is_by_key_head: bool = False  # Qwen3-Next stores all that belongs to one key head together, in two modules

    @property
    def is_delta(self) -> bool:
        return True

    def projections(self, part: Part) -> list[tuple[str, Axis]]:
        prefix = f"{self.names.owner}.in_proj_"
        if not self.is_by_key_head:
            others = [(f"{prefix}z", part.values), (f"{prefix}a", part.heads), (f"{prefix}b", part.heads)]
            return [(f"{prefix}qkv", run) for run in self.channels(part)] + others
        heads_each = self.num_heads // self.num_key_heads
        qkvz = interleaved(part.key_heads, [self.key_size] * 2 + [heads_each * self.value_size] * 2)
        strengths, steps = interleaved(part.key_heads, [heads_each] * 2)
        vectors = [(f"{prefix}qkvz", run) for runs in qkvz for run in runs]
        return vectors + [(f"{prefix}ba", run) for run in steps + strengths]

    def channels(self, part: Part) -> list[Axis]:
        return end_to_end([part.keys, part.keys, part.values])
