"""The ways in which attention learns where a token stands: RoPE, ALiBi, T5's buckets and BERT's tables."""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tokenloom.api.errors import ModelError
from tokenloom.kernels.interface import Kernels

POSITIONS_AT_ONCE = 1024  # of a RoPE table
# Dynamic scaling sets in only past max_position_embeddings, which no sequence may exceed, so it needs no code.
ROPE_KINDS = "default", "dynamic", "linear", "llama3", "yarn", "longrope", "proportional"


@dataclass(frozen=True, eq=False)
class Rope:
    """A rotary position embedding. Layers that share one object share its table of angles."""

    frequencies: Tensor  # [pairs] float32
    magnitude: float = 1.0
    is_interleaved: bool = False  # the checkpoint pairs neighbours; loading reorders them into halves
    long_frequencies: Tensor | None = None  # LongRoPE's, for all of a sequence longer than `long_rope_after`
    long_rope_after: int | None = None
    scaled_length: int = 0  # the length that scaling extends it to, which may exceed max_position_embeddings

    @classmethod
    def plain(cls, theta: float, size: int, is_interleaved: bool = False) -> "Rope":
        """Returns unscaled RoPE on the first `size` elements of each head."""
        return cls(1.0 / theta ** (torch.arange(0, size, 2).float() / size), is_interleaved=is_interleaved)

    @classmethod
    def of(cls, config: Any, head_size: int, *, is_partial: bool = False, layer_type: str | None = None) -> "Rope":
        """Returns the RoPE that a config describes. `is_partial` says that the family may rotate part of a head."""
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        given = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
        if (kind := given["rope_type"]) not in ROPE_KINDS:
            raise ModelError(f"rope_type={kind!r} is not supported; these are: {', '.join(ROPE_KINDS)}")
        if kind == "default":
            fraction = given.get("partial_rotary_factor", 1.0) if is_partial else 1.0
            return cls.plain(given["rope_theta"], int(head_size * fraction))
        frequencies, magnitude = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
        if kind != "longrope":
            unscaled = given.get("original_max_position_embeddings") or config.max_position_embeddings
            scaled_length = int(unscaled * (given.get("factor") or 1)) if kind in ("linear", "yarn") else 0
            return cls(frequencies, magnitude, scaled_length=scaled_length)
        length = given["original_max_position_embeddings"]
        long_frequencies, _ = ROPE_INIT_FUNCTIONS[kind](config, seq_len=length + 1, layer_type=layer_type)
        if long_frequencies.equal(frequencies):  # as a GGUF file has Llama 3's scaling
            return cls(frequencies, magnitude)
        return cls(frequencies, magnitude, long_frequencies=long_frequencies, long_rope_after=length)

    def rows(self, positions: range, is_long: bool) -> Tensor:
        """Returns the cosines and sines of these positions, as [positions, 2, pairs].

        The angles are rounded to float32, as in training. Their cosines and sines are taken in float64, so that the
        bits do not depend on how many are computed at once.
        """
        frequencies = self.long_frequencies if is_long and self.long_frequencies is not None else self.frequencies
        angles = (torch.arange(positions.start, positions.stop, dtype=torch.float32)[:, None] * frequencies).double()
        return (torch.stack([angles.cos(), angles.sin()], dim=1) * self.magnitude).float()


class RopeTable:
    """The cosines and sines of every position, as `angles` [positions, 2, pairs].

    With LongRoPE, the first `long_rope_after` rows are for short sequences, and the rows for long ones follow.

    On a CPU the rows are written as sequences reach them, and take no memory before. A whole table can be a tenth of a
    small quantised model.
    """

    def __init__(self, rope: Rope, kernels: Kernels, num_positions: int, long_rope_after: int | None) -> None:
        lengths = [num_positions] if long_rope_after is None else [long_rope_after, num_positions]
        self.angles = kernels.zeros((sum(lengths), 2, len(rope.frequencies)))
        self._rope, self._parts, self._num_written = rope, self.angles.split_with_sizes(lengths), 0
        self.reach(1 if kernels.device.type == "cpu" else max(lengths))

    def reach(self, length: int) -> None:
        """Writes the rows that sequences of this length need, unless they are written already."""
        for start in range(self._num_written, length, POSITIONS_AT_ONCE):
            self._num_written = stop = start + POSITIONS_AT_ONCE
            for is_long, part in enumerate(self._parts):
                if positions := range(len(part))[start:stop]:
                    part[start:stop] = self._rope.rows(positions, bool(is_long))


def alibi_slopes(num_heads: int) -> Tensor:
    """Returns each head's ALiBi slope.

    The largest power of two of heads get a geometric series. The rest get every other slope of the next such series.
    """
    whole = 2 ** (num_heads.bit_length() - 1)
    steps = torch.cat([torch.arange(1, whole + 1), torch.arange(num_heads - whole) + 0.5])
    return torch.exp2(-8 * steps / whole)


@dataclass(frozen=True)
class Buckets:
    """T5's buckets of distances, each with a learned bias: one for each short distance, then on a logarithmic scale."""

    count: int
    max_distance: int
    is_bidirectional: bool  # half of them are then for keys after the query

    def by_distance(self) -> Tensor:
        """Returns the bucket of each key, from `max_distance` positions after the query to as many before it."""
        signed = torch.arange(-self.max_distance, self.max_distance + 1)
        count, distance = self.count // 2 if self.is_bidirectional else self.count, signed.abs()
        exact = count // 2
        spread = torch.log(distance.clamp(min=exact) / exact) / math.log(self.max_distance / exact) * (count - exact)
        bucket = torch.where(distance < exact, distance, (exact + spread.long()).clamp(max=count - 1))
        return bucket + count * (signed < 0) * self.is_bidirectional


@dataclass(frozen=True)
class TypedPositions:
    """BERT's learned positions and token types, as one table of every sum of the two, so that one lookup gives both."""

    module: str  # of the token types
    num_types: int
    num_positions: int  # in the stored table
    padding_id: int | None = None  # RoBERTa gives this token its id as its position, and counts the others on from it

    @property
    def num_rows(self) -> int:
        return self.num_types * self.num_positions

    def table(self, positions: Tensor, types: Tensor) -> Tensor:
        """Returns the table [rows, hidden size] in float32, given the two stored ones."""
        return (types.float()[:, None] + positions.float()).flatten(0, 1)

    def rows_of(self, tokens: list[int], types: list[int]) -> list[int]:
        """Returns the row of each token of one text. `types` may be empty, for all zeros."""
        if (padding := self.padding_id) is None:
            rows = list(range(len(tokens)))
        else:
            counts = accumulate(token != padding for token in tokens)
            rows = [padding + count * (token != padding) for token, count in zip(tokens, counts, strict=True)]
        return [row + kind * self.num_positions for row, kind in zip(rows, types, strict=True)] if types else rows
