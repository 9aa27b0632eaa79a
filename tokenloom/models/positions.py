"""The ways in which attention learns where a token stands: RoPE, ALiBi and T5's buckets."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tokenloom.api.errors import ModelError

# Dynamic scaling only sets in past max_position_embeddings, which no sequence here may reach.
ROPE_KINDS = "default", "dynamic", "linear", "llama3", "yarn", "longrope"


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Tensor  # [pairs] float32
    magnitude: float = 1.0
    is_interleaved: bool = False  # the checkpoint pairs neighbours; loading reorders them into halves
    long_frequencies: Tensor | None = None  # LongRoPE's, for all of a sequence longer than `long_rope_after`
    long_rope_after: int | None = None
    reach: int = 0  # the length that its scaling is for, which a config often does not give as its own

    @classmethod
    def plain(cls, theta: float, size: int, is_interleaved: bool = False) -> "Rope":
        return cls(1.0 / theta ** (torch.arange(0, size, 2).float() / size), is_interleaved=is_interleaved)

    @classmethod
    def of(cls, config: Any, head_size: int, *, is_partial: bool = False, layer_type: str | None = None) -> "Rope":
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        given = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
        if (kind := given["rope_type"]) not in ROPE_KINDS:
            raise ModelError(f"rope_type={kind!r} is not supported; these are: {', '.join(ROPE_KINDS)}")
        if kind == "default":
            share = given.get("partial_rotary_factor", 1.0) if is_partial else 1.0
            return cls.plain(given["rope_theta"], int(head_size * share))
        frequencies, magnitude = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
        if kind != "longrope":
            unscaled = given.get("original_max_position_embeddings") or config.max_position_embeddings
            return cls(
                frequencies, magnitude, reach=int(unscaled * (given.get("factor") or 1)) * (kind in ("linear", "yarn"))
            )
        length = given["original_max_position_embeddings"]
        long_frequencies, _ = ROPE_INIT_FUNCTIONS[kind](config, seq_len=length + 1, layer_type=layer_type)
        return cls(frequencies, magnitude, long_frequencies=long_frequencies, long_rope_after=length)

    def table(self, num_positions: int, long_rope_after: int | None) -> Tensor:
        """[positions, 2, pairs]. In a model that stretches, a long sequence's rows follow those of a short one."""
        if long_rope_after is None:
            return self._rows(self.frequencies, num_positions)
        long = self.frequencies if self.long_frequencies is None else self.long_frequencies
        return torch.cat([self._rows(self.frequencies, long_rope_after), self._rows(long, num_positions)])

    def _rows(self, frequencies: Tensor, count: int) -> Tensor:
        """Angles round to float32, as in training; float64 keeps the rest independent of the table's length."""
        angles = (torch.arange(count, dtype=torch.float32)[:, None] * frequencies).double()
        return (torch.stack([angles.cos(), angles.sin()], dim=1) * self.magnitude).float()


def alibi_slopes(num_heads: int) -> Tensor:
    """A geometric series for the largest power of two, then every other slope of the next for the heads left over."""
    whole = 2 ** (num_heads.bit_length() - 1)
    steps = torch.cat([torch.arange(1, whole + 1), torch.arange(num_heads - whole) + 0.5])
    return torch.exp2(-8 * steps / whole)


@dataclass(frozen=True)
class Buckets:
    """Each short distance has a learned bias of its own, and longer ones share them on a logarithmic scale."""

    count: int
    max_distance: int
    looks_ahead: bool  # half of them are then for keys after the query

    def by_distance(self) -> Tensor:
        """For keys from `max_distance` after the query to as many before it."""
        signed = torch.arange(-self.max_distance, self.max_distance + 1)
        count, distance = self.count // 2 if self.looks_ahead else self.count, signed.abs()
        exact = count // 2
        spread = torch.log(distance.clamp(min=exact) / exact) / math.log(self.max_distance / exact) * (count - exact)
        bucket = torch.where(distance < exact, distance, (exact + spread.long()).clamp(max=count - 1))
        return bucket + count * (signed < 0) * self.looks_ahead
