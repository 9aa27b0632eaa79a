"""Describes what a block asks of the KV cache, and what it is given."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from tokenloom.kernels.interface import LayerCache


@dataclass(frozen=True)
class CacheSpec:
    """The keys and values that one block of a layer keeps on one rank."""

    num_kv_heads: int
    head_size: int
    window: int | None = None  # how many of the latest positions are read; None for all
    holds_encoder_input: bool = False  # they are made once from the encoder's output, not from the generated tokens
    latent_size: int = 0  # of the values, in latent attention
    owner: int | None = None  # an earlier layer, if the block only reads that one's cache

    @property
    def value_size(self) -> int:
        return self.latent_size or self.head_size

    @property
    def is_written(self) -> bool:
        """Whether the block adds a step's tokens to the cache, and does not only read it."""
        return self.owner is None and not self.holds_encoder_input


@dataclass(frozen=True)
class StateSpec:
    """The recurrent state that one block of a layer keeps for a sequence on one rank."""

    size: int  # in float32s


class PagedCache(NamedTuple):
    """The memory that meets one `CacheSpec`, and the block table that leads into it."""

    layer: LayerCache
    block_table: Tensor


# What a block runs with: its keys and values, its part of every recurrent state [states, size], or nothing.
Cache = PagedCache | Tensor | None
