"""One rank's memory for the KV cache. The scheduler's `BlockPool` decides what each of its blocks holds.

Any block may serve any cache group, so a level has room for the most heads and the widest head of any layer. Where
layers differ, as in Gemma 4, several with fewer or narrower heads lie side by side in one level.
"""

from collections import Counter
from math import lcm, prod
from typing import NamedTuple

from torch import Tensor

from tokenloom.kernels.interface import Kernels, LayerCache, block_shapes
from tokenloom.kvcache.groups import place_layers
from tokenloom.messages.limits import CacheGroup, Limits
from tokenloom.models.cache import CacheSpec, PagedCache


class Spot(NamedTuple):
    """Where a layer lies among the levels that a rank fills."""

    level: int  # counted through all cache groups
    first_head: int
    column: int  # how many narrow heads lie before its own, in the room of a wide one


def _spots_of(specs: list[CacheSpec]) -> list[Spot]:
    """Lets layers with equal specs fill a level before they take another."""
    most_heads = max((spec.num_kv_heads for spec in specs), default=0)
    widest = max((spec.head_size for spec in specs), default=0)
    spots, num_levels, open_levels, num_placed = [], 0, {}, Counter[CacheSpec]()
    for spec in specs:
        num_columns = widest // spec.head_size
        row, column = divmod(num_placed[spec] % (most_heads // spec.num_kv_heads * num_columns), num_columns)
        if row == column == 0:
            open_levels[spec], num_levels = num_levels, num_levels + 1
        spots.append(Spot(open_levels[spec], row * spec.num_kv_heads, column))
        num_placed[spec] += 1
    return spots


def needs_of(specs: list[CacheSpec]) -> list[CacheGroup]:
    """Returns the kind of cache group that each level needs."""
    by_level = {spot.level: spec for spot, spec in zip(_spots_of(specs), specs, strict=True)}
    return [CacheGroup(spec.window, spec.holds_encoder_input) for spec in by_level.values()]


def pool_block_shapes(kernels: Kernels, specs: list[CacheSpec], tokens_per_block: int) -> list[tuple[int, int]]:
    """Returns the shapes of a level's room for one head's keys and for its values. Any layer's block divides it."""
    shapes = [block_shapes(kernels, spec.head_size, spec.value_size, tokens_per_block) for spec in specs]
    result = []
    for half in zip(*shapes, strict=True):
        needed = max((spot.column + 1) * prod(shape) for spot, shape in zip(_spots_of(specs), half, strict=True))
        unit, (_, width) = lcm(*map(prod, half)), max(half, key=prod)
        result.append((-(-needed // unit) * unit // width, width))
    return result


def _view(level: Tensor, spot: Spot, num_heads: int, shape: tuple[int, int]) -> Tensor:
    """Returns one layer's keys or values [kv heads, blocks, *shape] from those of its level."""
    heads = level[spot.first_head : spot.first_head + num_heads]
    return heads.view(num_heads, level.shape[1], -1, *shape)[:, :, spot.column]


class KvPool:
    """Holds the keys and the values, each [levels, kv heads, blocks, *block shape], and each layer's view of them."""

    def __init__(
        self, kernels: Kernels, specs: list[CacheSpec], limits: Limits, tokens_per_block: int, block_tables: Tensor
    ) -> None:
        self._kernels, places = kernels, place_layers(needs_of(specs), limits.cache_groups)
        num_levels, num_heads = 1 + max(place.level for place in places), max(spec.num_kv_heads for spec in specs)
        self.keys, self.values = (
            kernels.zeros((num_levels, num_heads, limits.num_blocks, *shape), kernels.dtype)
            for shape in pool_block_shapes(kernels, specs, tokens_per_block)
        )
        self.caches = []
        for spec, spot in zip(specs, _spots_of(specs), strict=True):
            group, level = places[spot.level]
            shapes = block_shapes(kernels, spec.head_size, spec.value_size, tokens_per_block)
            keys, values = (
                _view(half[level], spot, spec.num_kv_heads, shape)
                for half, shape in zip((self.keys, self.values), shapes, strict=True)
            )
            self.caches.append(PagedCache(LayerCache(keys, values, tokens_per_block), block_tables[group]))

    @property
    def bytes_per_block(self) -> int:
        return self.keys[:, :, 0].nbytes + self.values[:, :, 0].nbytes

    def copy_blocks(self, copies: list[tuple[int, int]]) -> None:
        """Copies (source, target) blocks, in order."""
        self._kernels.copy_blocks(self.keys, copies)
        self._kernels.copy_blocks(self.values, copies)

    def clear(self, num_blocks: int) -> None:
        """Zeroes the first blocks."""
        self.keys[:, :, :num_blocks].zero_()
        self.values[:, :, :num_blocks].zero_()
