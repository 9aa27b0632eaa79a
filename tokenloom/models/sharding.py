"""Which part of a model a rank holds."""

from dataclasses import dataclass, replace

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.models.spec import DecoderSpec


def share(size: int, num_parts: int, part: int) -> range:
    """One of `num_parts` runs of range(size), whose lengths differ by one at most."""
    return range(size * part // num_parts, size * (part + 1) // num_parts)


@dataclass(frozen=True)
class Shard:
    """A pipeline stage has a run of the layers. Its parts divide their heads and MLPs, and the vocabulary."""

    spec: DecoderSpec
    num_parts: int = 1
    part: int = 0
    num_stages: int = 1
    stage: int = 0

    def __post_init__(self) -> None:
        spec = self.spec
        if self.num_parts > spec.num_heads:
            raise InvalidArgumentError(f"tensor_parallel_size={self.num_parts}: the model has {spec.num_heads} heads")
        if self.num_stages > spec.num_layers:
            raise InvalidArgumentError(
                f"pipeline_parallel_size={self.num_stages}: the model has {spec.num_layers} layers"
            )
        if self.num_stages > 1 and spec.encoder:
            raise InvalidArgumentError(
                f"pipeline_parallel_size={self.num_stages}: a model with an encoder takes only 1"
            )

    def of_encoder(self) -> "Shard":
        assert self.spec.encoder is not None
        return replace(self, spec=self.spec.encoder)

    @property
    def is_first_stage(self) -> bool:
        return self.stage == 0

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.num_stages - 1

    @property
    def layers(self) -> range:
        return share(self.spec.num_layers, self.num_stages, self.stage)

    @property
    def vocab(self) -> range:
        return share(self.spec.vocab_size, self.num_parts, self.part)

    @property
    def mlp(self) -> range:
        return share(self.spec.mlp_size, self.num_parts, self.part)

    @property
    def kv_heads(self) -> range:
        """With more parts than KV heads, each part has a copy of one."""
        count = self.spec.num_kv_heads
        if self.num_parts <= count:
            return share(count, self.num_parts, self.part)
        head = next(head for head in range(count) if self.part in share(self.num_parts, count, head))
        return range(head, head + 1)

    @property
    def heads(self) -> range:
        """The query heads of its KV heads. Parts that have the same KV head divide them."""
        group, kv_heads = self.spec.num_heads // self.spec.num_kv_heads, self.kv_heads
        heads = range(kv_heads.start * group, kv_heads.stop * group)
        if self.num_parts <= self.spec.num_kv_heads:
            return heads
        sharers = share(self.num_parts, self.spec.num_kv_heads, kv_heads.start)
        mine = share(group, len(sharers), sharers.index(self.part))
        return heads[mine.start : mine.stop]
