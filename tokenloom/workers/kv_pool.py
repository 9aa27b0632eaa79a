"""One rank's memory for the KV cache and the recurrent states. The scheduler's pools decide what each holds.

Any block may serve any cache group, so a level has room for the most heads and the widest head of any layer. Where
layers differ, as in Gemma 4, several with fewer or narrower heads lie side by side in one level.
"""

from collections import Counter
from collections.abc import Sequence
from math import lcm, prod
from typing import NamedTuple

from torch import Tensor

from tokenloom.kernels.interface import Kernels, LayerCache, block_shapes
from tokenloom.kvcache.groups import count_levels, place_layers
from tokenloom.messages.limits import CacheGroup, Limits
from tokenloom.models.cache import Cache, CacheSpec, PagedCache, StateSpec

STATE_ALIGNMENT = 16  # floats: a cache line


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
    if not shapes:
        return [(1, 1)] * 2
    result = []
    for half in zip(*shapes, strict=True):
        needed = max((spot.column + 1) * prod(shape) for spot, shape in zip(_spots_of(specs), half, strict=True))
        unit, (_, width) = lcm(*map(prod, half)), max(half, key=prod)
        result.append((-(-needed // unit) * unit // width, width))
    return result


def state_stride(size: int) -> int:
    """Returns the room that one layer's part of a state takes, in floats."""
    return max(1, -(-size // STATE_ALIGNMENT)) * STATE_ALIGNMENT


def _view(level: Tensor, spot: Spot, num_heads: int, shape: tuple[int, int]) -> Tensor:
    """Returns one layer's keys or values [kv heads, blocks, *shape] from those of its level."""
    heads = level[spot.first_head : spot.first_head + num_heads]
    return heads.view(num_heads, level.shape[1], -1, *shape)[:, :, spot.column]


class KvPool:
    """Holds the keys, the values and the states, and each layer's view of them.

    Keys and values are each [levels, kv heads, blocks, *block shape], and states [layers, states, size]. A pipeline
    stage may have no layer of either kind.
    """

    def __init__(
        self,
        kernels: Kernels,
        specs: Sequence[CacheSpec | StateSpec],
        limits: Limits,
        tokens_per_block: int,
        block_tables: Tensor,
    ) -> None:
        self._kernels = kernels
        kv_specs = [spec for spec in specs if isinstance(spec, CacheSpec)]
        paged = iter(self._allocate_blocks(kv_specs, limits, tokens_per_block, block_tables))
        sizes = [spec.size for spec in specs if isinstance(spec, StateSpec)]
        self.states = kernels.zeros((len(sizes), limits.num_states, state_stride(max(sizes, default=0))))
        states = (layer[:, :size] for layer, size in zip(self.states, sizes, strict=True))
        self.caches: list[Cache] = [next(paged) if isinstance(spec, CacheSpec) else next(states) for spec in specs]

    @property
    def bytes_per_block(self) -> int:
        return self.keys[:, :, 0].nbytes + self.values[:, :, 0].nbytes

    @property
    def bytes_per_state(self) -> int:
        return self.states[:, :1].nbytes

    def copy_blocks(self, copies: list[tuple[int, int]]) -> None:
        """Copies (source, target) blocks, in order."""
        if len(self.keys):
            self._kernels.copy_blocks(self.keys, copies)
            self._kernels.copy_blocks(self.values, copies)

    def copy_states(self, copies: list[tuple[int, int]]) -> None:
        """Copies (source, target) states, in order."""
        if len(self.states):
            self._kernels.copy_blocks(self.states[:, None], copies)

    def clear(self, num_blocks: int) -> None:
        """Zeroes the first blocks. A state is never read before it has been written."""
        self.keys[:, :, :num_blocks].zero_()
        self.values[:, :, :num_blocks].zero_()

    def _allocate_blocks(
        self, specs: list[CacheSpec], limits: Limits, tokens_per_block: int, block_tables: Tensor
    ) -> list[PagedCache]:
        kernels, places = self._kernels, place_layers(needs_of(specs), limits.cache_groups)
        num_heads = max((spec.num_kv_heads for spec in specs), default=0)
        self.keys, self.values = (
            kernels.zeros((count_levels(places), num_heads, limits.num_blocks, *shape), kernels.kv_dtype)
            for shape in pool_block_shapes(kernels, specs, tokens_per_block)
        )
        caches = []
        for spec, spot in zip(specs, _spots_of(specs), strict=True):
            group, level = places[spot.level]
            shapes = block_shapes(kernels, spec.head_size, spec.value_size, tokens_per_block)
            keys, values = (
                _view(half[level], spot, spec.num_kv_heads, shape)
                for half, shape in zip((self.keys, self.values), shapes, strict=True)
            )
            caches.append(PagedCache(LayerCache(keys, values, tokens_per_block), block_tables[group]))
        return caches
