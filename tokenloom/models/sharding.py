"""Which part of a model a rank holds."""

from dataclasses import dataclass, replace

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.models.cache import CacheSpec
from tokenloom.models.spec import ModelSpec


def share(size: int, count: int, index: int) -> range:
    """Returns one of `count` runs of range(size), whose lengths differ by one at most."""
    return range(size * index // count, size * (index + 1) // count)


@dataclass(frozen=True)
class Shard:
    """A pipeline stage has a run of the layers. Its parts divide their heads and MLPs, and the vocabulary."""

    spec: ModelSpec
    tp_size: int = 1
    tp_rank: int = 0
    pp_size: int = 1
    pp_rank: int = 0

    def __post_init__(self) -> None:
        spec = self.spec
        if self.tp_size > spec.num_heads:
            raise InvalidArgumentError(f"tensor_parallel_size={self.tp_size}: the model has {spec.num_heads} heads")
        if self.pp_size > spec.num_layers:
            raise InvalidArgumentError(f"pipeline_parallel_size={self.pp_size}: the model has {spec.num_layers} layers")
        if self.pp_size > 1 and spec.encoder:
            raise InvalidArgumentError(f"pipeline_parallel_size={self.pp_size}: a model with an encoder takes only 1")

    def of_encoder(self) -> "Shard":
        assert self.spec.encoder is not None
        return replace(self, spec=self.spec.encoder)

    @property
    def is_first_stage(self) -> bool:
        return self.pp_rank == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pp_rank == self.pp_size - 1

    @property
    def layers(self) -> range:
        return share(self.spec.num_layers, self.pp_size, self.pp_rank)

    @property
    def cache_specs(self) -> list[CacheSpec]:
        """What this rank's layers need of the KV cache, in the order in which they run."""
        spec, specs = self.spec, []
        for number in self.layers:
            specs.append(CacheSpec(len(self.kv_heads), spec.head_size, spec.layers[number].window))
            if spec.names.cross:
                specs.append(CacheSpec(len(self.kv_heads), spec.head_size, holds_encoder_input=True))
        return specs

    @property
    def vocab(self) -> range:
        return share(self.spec.vocab_size, self.tp_size, self.tp_rank)

    @property
    def mlp(self) -> range:
        return share(self.spec.mlp_size, self.tp_size, self.tp_rank)

    @property
    def kv_heads(self) -> range:
        """With more parts than KV heads, each part has a copy of one."""
        count = self.spec.num_kv_heads
        if self.tp_size <= count:
            return share(count, self.tp_size, self.tp_rank)
        head = next(head for head in range(count) if self.tp_rank in share(self.tp_size, count, head))
        return range(head, head + 1)

    @property
    def heads(self) -> range:
        """The query heads of its KV heads. Parts that have the same KV head divide them."""
        group, kv_heads = self.spec.num_heads // self.spec.num_kv_heads, self.kv_heads
        heads = range(kv_heads.start * group, kv_heads.stop * group)
        if self.tp_size <= self.spec.num_kv_heads:
            return heads
        sharers = share(self.tp_size, self.spec.num_kv_heads, kv_heads.start)
        mine = share(group, len(sharers), sharers.index(self.tp_rank))
        return heads[mine.start : mine.stop]
