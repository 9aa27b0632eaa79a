"""Says which part of a model a rank holds."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.models.blocks.base import EMBEDDINGS, BlockSpec
from tokenloom.models.cache import CacheSpec, StateSpec
from tokenloom.models.spec import ModelSpec
from tokenloom.models.split import Split, share


@dataclass(frozen=True)
class Shard:
    """One rank's part of a model.

    A pipeline stage has a run of the layers. Its tensor-parallel ranks divide the vocabulary, and each block in the way
    that the block chooses.
    """

    spec: ModelSpec
    tp_size: int = 1
    tp_rank: int = 0
    pp_size: int = 1
    pp_rank: int = 0

    def __post_init__(self) -> None:
        spec = self.spec
        for block in spec.blocks:
            block.check_tp_size(self.tp_size)
        if spec.scale_group > 1:
            self._check_whole_groups()
        if self.pp_size > spec.num_layers:
            raise InvalidArgumentError(f"pipeline_parallel_size={self.pp_size}: the model has {spec.num_layers} layers")
        if self.pp_size > (most := self._last_start + 1):
            raise InvalidArgumentError(
                f"pipeline_parallel_size={self.pp_size}: the layers from {self._last_start} on share their KV caches "
                f"(num_kv_shared_layers), so they must be in one stage, and the model takes at most {most}"
            )
        if self.pp_size > 1 and spec.encoder:
            raise InvalidArgumentError(f"pipeline_parallel_size={self.pp_size}: a model with an encoder takes only 1")

    def _check_whole_groups(self) -> None:
        """Refuses a layout in which a rank would get no inputs of a matrix, or part of a group that shares a scale."""
        group = self.spec.scale_group
        splits = [Split(self.tp_size, tp_rank, group) for tp_rank in range(self.tp_size)]
        for block, split in product(self.spec.blocks, splits):
            for size, held in (matrix.inputs for matrix in block.all_matrices(split) if not matrix.is_table):
                if not held or held.start % group:
                    raise InvalidArgumentError(
                        f"tensor_parallel_size={self.tp_size}: a matrix's {size} inputs cannot be divided among "
                        f"that many ranks in whole groups of {group}"
                    )

    def of_encoder(self) -> "Shard":
        """Returns the same rank's part of the model's encoder."""
        assert self.spec.encoder is not None
        return replace(self, spec=self.spec.encoder)

    @property
    def split(self) -> Split:
        return Split(self.tp_size, self.tp_rank, self.spec.scale_group)

    @property
    def is_first_stage(self) -> bool:
        return self.pp_rank == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pp_rank == self.pp_size - 1

    @property
    def has_head(self) -> bool:
        """Whether this rank computes logits."""
        return self.is_last_stage and self.spec.names.head is not None

    @property
    def layers(self) -> range:
        """The numbers of this rank's layers."""
        num_layers, start = self.spec.num_layers, self._last_start
        if share(num_layers, self.pp_size, self.pp_size - 1).start <= start:
            return share(num_layers, self.pp_size, self.pp_rank)
        return range(start, num_layers) if self.is_last_stage else share(start, self.pp_size - 1, self.pp_rank)

    @cached_property
    def _last_start(self) -> int:
        """The latest layer at which the last stage can start. It must have all whose caches other layers read."""
        caches = (block.cache_spec(Split()) for block in self.spec.blocks)
        owners = (cache.owner for cache in caches if isinstance(cache, CacheSpec) and cache.owner is not None)
        return min(owners, default=self.spec.num_layers - 1)

    @property
    def blocks(self) -> list[tuple[int, BlockSpec]]:
        """This rank's blocks in the order in which they run, each with the number of its layer."""
        return [(number, block) for number in self.layers for block in self.spec.layers[number].blocks]

    @property
    def cache_specs(self) -> list[CacheSpec | StateSpec]:
        """What this rank's blocks keep from one step to the next, in the order in which they run."""
        return self._caches[0]

    @property
    def kv_specs(self) -> list[CacheSpec]:
        """Those of `cache_specs` that are keys and values."""
        return [spec for spec in self.cache_specs if isinstance(spec, CacheSpec)]

    @property
    def cache_indexes(self) -> list[int | None]:
        """For each of `blocks`, which of `cache_specs` it reads, if any."""
        return self._caches[1]

    @cached_property
    def _caches(self) -> tuple[list[CacheSpec | StateSpec], list[int | None]]:
        specs: list[CacheSpec | StateSpec] = []
        indexes: list[int | None] = []
        by_layer: dict[int, int] = {}
        for number, block in self.blocks:
            if (cache := block.cache_spec(self.split)) is None:
                indexes.append(None)
            elif self.spec.is_bidirectional and specs:  # a layer's keys are spent once it has run, so all share a room
                indexes.append(0)
            elif isinstance(cache, StateSpec) or cache.owner is None:
                indexes.append(len(specs))
                by_layer.setdefault(number, len(specs))
                specs.append(cache)
            else:  # the owner must keep all that this block reads
                indexes.append(index := by_layer[cache.owner])
                kept = specs[index]
                assert isinstance(kept, CacheSpec)
                specs[index] = replace(kept, window=kept.window and cache.window and max(kept.window, cache.window))
        return specs, indexes

    @cached_property
    def tail(self) -> range:
        """The indexes of the last `blocks`, which a token needs only for its own logits. There may be none.

        The first may keep keys and values, since `Block.write_cache` can store those of the other tokens. A recurrent
        block cannot run a token twice, so the tail starts after it. It never starts between blocks that run together.
        """
        blocks, start = self.blocks, 0
        for index, (_, block) in enumerate(blocks):
            if isinstance(cache := block.cache_spec(self.split), StateSpec):
                start = index + 1
            elif cache and cache.is_written:
                start = index

        def can_start_at(index: int) -> bool:
            number, block = blocks[index]
            is_within_layer = index > 0 and blocks[index - 1][0] == number
            return not (is_within_layer and (self.spec.layers[number].is_parallel or block.names.joint_norm))

        starts = filter(can_start_at, range(start, len(blocks)) if self.is_last_stage else ())
        return range(next(starts, len(blocks)), len(blocks))

    @property
    def needs_embedding(self) -> bool:
        """Whether this rank looks tokens up in the embedding."""
        buffers = (buffer for _, block in self.blocks for buffer in block.buffers(self.split))
        return self.is_first_stage or any(buffer.name == EMBEDDINGS for buffer in buffers)

    @property
    def vocab(self) -> range:
        """The token ids for which this rank holds the embedding and the head."""
        return share(self.spec.vocab_size, self.tp_size, self.tp_rank)
