"""One rank's memory for the KV cache. The scheduler's `BlockPool` decides what each of its blocks holds."""

from torch import Tensor

from tokenloom.kernels.interface import Kernels, LayerCache
from tokenloom.kvcache.groups import place_layers
from tokenloom.messages.limits import CacheGroup, Limits
from tokenloom.models.cache import CacheSpec, PagedCache


def needs_of(specs: list[CacheSpec]) -> list[CacheGroup]:
    """Returns the kind of cache group that each layer needs."""
    return [CacheGroup(spec.window, spec.holds_encoder_input) for spec in specs]


class KvPool:
    """Holds the keys and the values, each [levels, kv heads, blocks, *block shape], and each layer's view of them."""

    def __init__(
        self, kernels: Kernels, specs: list[CacheSpec], limits: Limits, tokens_per_block: int, block_tables: Tensor
    ) -> None:
        shapes = {(spec.num_kv_heads, spec.head_size) for spec in specs}
        assert len(shapes) == 1, f"any block may serve any layer, so all need heads of one shape, not {shapes}"
        num_kv_heads, head_size = shapes.pop()
        places = place_layers(needs_of(specs), limits.cache_groups)
        num_levels = 1 + max(place.level for place in places)
        self._kernels = kernels
        self.keys, self.values = (
            kernels.zeros((num_levels, num_kv_heads, limits.num_blocks, *shape), kernels.dtype)
            for shape in kernels.kv_block_shapes(head_size, tokens_per_block)
        )
        self.caches = [
            PagedCache(LayerCache(self.keys[level], self.values[level], tokens_per_block), block_tables[group])
            for group, level in places
        ]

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
