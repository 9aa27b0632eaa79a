"""One rank's share of a step. It owns the tensors; the scheduler owns the numbers that index them."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import accumulate, chain, repeat

import msgspec
import torch
from torch import Tensor

from tokenloom.kernels.interface import Batch, Kernels, LayerCache
from tokenloom.models.decoder import Decoder
from tokenloom.models.sharding import share
from tokenloom.workers.step import Limits, Step
from tokenloom.workers.world import World

NUM_CAPTURES = 64  # forward passes kept, by token count
NUM_SCORED_AT_ONCE = 48  # prompt positions whose logits exist at one time


class Stage:
    def __init__(self, decoder: Decoder, kernels: Kernels, world: World, limits: Limits, tokens_per_block: int) -> None:
        self.limits, self.kernels, self.world = limits, kernels, world
        self._decoder, self._shard, shard, spec = decoder, decoder.shard, decoder.shard, decoder.shard.spec
        self.keys, self.values = (
            kernels.zeros((len(shard.layers), len(shard.kv_heads), limits.num_blocks, *shape))
            for shape in kernels.kv_block_shapes(spec.head_size, tokens_per_block)
        )
        self._caches = [LayerCache(*layer, tokens_per_block) for layer in zip(self.keys, self.values, strict=True)]
        blocks_per_row = -(-limits.model.max_seq_len // tokens_per_block)
        self._block_table = kernels.zeros((limits.num_rows, blocks_per_row), torch.int32)
        self._inputs = kernels.zeros((3, limits.max_num_tokens), torch.int32)  # tokens, positions, rows
        self._forward_of = lru_cache(NUM_CAPTURES)(self._capture)

        num_logits = max(limits.num_rows, NUM_SCORED_AT_ONCE)
        self._selected = kernels.activations(num_logits, spec.hidden_size)
        self._logits = kernels.zeros((num_logits, spec.vocab_size))
        self._in_transit = kernels.zeros((num_logits * spec.vocab_size,))

    def follow(self) -> None:
        """The life of every rank but 0: runs the steps that rank 0 announces, up to an empty message."""
        while message := self.world.listen():
            self.run_unsampled(msgspec.msgpack.decode(message, type=Step))

    def run_unsampled(self, step: Step) -> None:
        self.forward(step)
        if self._shard.is_last_stage:
            for entry, _ in step.scored:
                for _ in self.prompt_logits(step, entry):
                    pass
            self.sampled_logits(step)

    def forward(self, step: Step) -> None:
        for source, target in step.copies:
            self.keys[:, :, target], self.values[:, :, target] = self.keys[:, :, source], self.values[:, :, source]
        block_table = self._block_table.numpy()
        for row, first, blocks in step.new_blocks:
            block_table[row, first : first + len(blocks)] = blocks

        positions, rows, num_tokens = step.starts, step.rows, len(step.tokens)
        if num_tokens > len(rows):
            spans = zip(step.starts, step.counts, strict=True)
            positions = list(chain.from_iterable(range(start, start + count) for start, count in spans))
            rows = list(chain.from_iterable(map(repeat, step.rows, step.counts)))
        self._inputs.numpy()[:, :num_tokens] = step.tokens, positions, rows

        forward, shard, world = self._forward_of(num_tokens), self._shard, self.world
        if not shard.is_first_stage:
            world.receive(self._decoder.residual[:num_tokens], world.rank + shard.num_parts)
        forward()
        if not shard.is_last_stage:
            world.send(self._decoder.residual[:num_tokens], world.rank - shard.num_parts)

    def prompt_logits(self, step: Step, entry: int) -> Iterator[Tensor]:
        """Those of every token of an entry, a few at a time."""
        first = sum(step.counts[:entry])
        indexes = list(range(first, first + step.counts[entry]))
        for start in range(0, len(indexes), NUM_SCORED_AT_ONCE):
            yield self._logits_at(indexes[start : start + NUM_SCORED_AT_ONCE])

    def sampled_logits(self, step: Step) -> Tensor:
        ends = list(accumulate(step.counts))
        return self._logits_at([ends[entry] - 1 for entry in step.sampled])

    def _capture(self, num_tokens: int) -> Callable[[], None]:
        tokens, positions, rows = self._inputs[:, :num_tokens]
        batch = Batch(tokens, positions, rows, self._block_table)
        return self.kernels.capture(partial(self._decoder.forward, batch, self._caches, self.world.all_gather))

    def _logits_at(self, indexes: list[int]) -> Tensor:
        """Of these tokens of the batch: whole on rank 0 alone, and valid until the next call."""
        shard, count = self._shard, len(indexes)
        selected, logits = self._selected[:count], self._logits[:count]
        if not indexes:
            return logits

        def in_transit(columns: range) -> Tensor:
            return self._in_transit[: count * len(columns)].view(count, -1)

        selected.copy_(self._decoder.hidden.index_select(0, torch.tensor(indexes)))
        if shard.part:
            self._decoder.logits(selected, in_transit(shard.vocab))
            self.world.send(in_transit(shard.vocab), 0)
            return logits
        self._decoder.logits(selected, logits[:, : len(shard.vocab)])
        for part in range(1, shard.num_parts):
            columns = share(shard.spec.vocab_size, shard.num_parts, part)
            self.world.receive(in_transit(columns), part)
            logits[:, columns.start : columns.stop] = in_transit(columns)
        return logits
