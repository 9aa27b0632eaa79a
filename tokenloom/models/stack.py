"""Runs a rank's layers. Every family uses this one stack, and so does an encoder."""

from itertools import zip_longest
from typing import Protocol

import torch
from torch import Tensor

from tokenloom.kernels.interface import Batch, Kernels, Matrix
from tokenloom.models.blocks.base import EMBEDDINGS, Block, Buffer, BuildContext, ForwardPass
from tokenloom.models.cache import Cache, CacheSpec
from tokenloom.models.residual import Combine, Residual
from tokenloom.models.sharding import Shard
from tokenloom.models.weights import StackWeights

BlockAndCache = tuple[Block, Cache]
ASIDE = "update_aside"  # the buffer in which an update waits for the next block's, to be normed with it


class Decoder(Protocol):
    """What a model worker runs: a `Stack`, whose methods these are, or transformers' modelling code."""

    shard: Shard
    weights: StackWeights
    residual: Tensor
    hidden: Tensor

    def reach(self, length: int) -> None: ...

    def forward(
        self, batch: Batch, caches: list[Cache], combine: Combine, cross_batch: Batch | None = None
    ) -> None: ...

    def logits(self, hidden: Tensor, out: Tensor) -> None: ...


class Stack:
    """The forward pass of one rank: the embedding, the blocks of each layer, the final norm and the head.

    It only calls kernels, on buffers that are made once, and never looks at a value, so a back end can capture it.
    """

    def __init__(
        self, shard: Shard, weights: StackWeights, kernels: Kernels, max_num_tokens: int, max_seq_len: int
    ) -> None:
        self.shard, self.weights, self._kernels = shard, weights, kernels
        spec, split, block_specs = shard.spec, shard.split, [block for _, block in shard.blocks]
        context = BuildContext(kernels, split, spec.norm, max_seq_len, spec.long_rope_after)
        self._blocks = [block.build(own, context) for block, own in zip(block_specs, weights.blocks, strict=True)]
        self._rope_tables = list(context.rope_tables.values())

        buffers = [buffer for block in block_specs for buffer in block.buffers(split)]
        buffers += [Buffer(ASIDE, spec.hidden_size) for block in block_specs if block.names.joint_norm]
        self._memory = {
            name: kernels.activations(max_num_tokens, width, dtype) for name, width, dtype in _widest_by_name(buffers)
        }
        self.residual = kernels.activations(max_num_tokens, spec.hidden_size, torch.float32)  # goes to the next stage
        self._normed = kernels.activations(max_num_tokens, spec.hidden_size)
        self._updates = kernels.activations(shard.tp_size * max_num_tokens, spec.hidden_size)
        self._embedded = kernels.activations(max_num_tokens, spec.embedding_size or 1)  # for a projected embedding
        self.hidden = self._embedded if weights.project_out else self._normed  # the last stage's input to the head

    def reach(self, length: int) -> None:
        """Gets ready for passes whose sequences have up to this length. No capture does that."""
        for table in self._rope_tables:
            table.reach(length)

    def forward(self, batch: Batch, caches: list[Cache], combine: Combine, cross_batch: Batch | None = None) -> None:
        """Runs this rank's layers on a batch, and leaves the result in `residual` and `hidden`.

        `caches` has one cache for each of `Shard.cache_specs`. A decoder that has an encoder also needs `cross_batch`.
        """
        forward_pass, residual = self._start(self._blocks, batch, cross_batch, combine)
        self._embed(forward_pass, residual)
        self._run(range(len(self._blocks)), caches, forward_pass, residual)
        self._finish(residual)

    @property
    def has_tail(self) -> bool:
        """Whether `forward` can be done in two parts, of which the second takes only some of the tokens."""
        return bool(self.shard.tail)

    def forward_trunk(self, batch: Batch, caches: list[Cache], combine: Combine, cross_batch: Batch | None) -> None:
        """Does `forward` until all caches are written, and leaves the input of the blocks of `Shard.tail`."""
        end = self.shard.tail.start
        forward_pass, residual = self._start(self._blocks[: end + 1], batch, cross_batch, combine)
        self._embed(forward_pass, residual)
        self._run(range(end), caches, forward_pass, residual)
        (block, cache), (_, block_spec) = self._blocks_with(caches)[end], self.shard.blocks[end]
        x = residual.read(block.weights.norm)
        if isinstance(spec := block_spec.cache_spec(self.shard.split), CacheSpec) and spec.is_written:
            block.write_cache(x, forward_pass, cache)

    def keep(self, indexes: Tensor) -> None:
        """Moves what the trunk has left of these tokens to the front, where the tail will find it. No capture does."""
        for carried in self.residual, self._normed, self._memory.get(EMBEDDINGS):
            if carried is not None:
                carried[: len(indexes)] = carried.index_select(0, indexes)

    def forward_tail(self, batch: Batch, caches: list[Cache], combine: Combine, cross_batch: Batch | None) -> None:
        """Does the rest of `forward` for a batch of the tokens that were kept. Each meets the same kernels as there."""
        tail = self.shard.tail
        forward_pass, residual = self._start(self._blocks[tail.start :], batch, cross_batch, combine)
        residual.resume()
        self._run(tail, caches, forward_pass, residual)
        self._finish(residual)

    def store_encoder_output(self, encoder: "Stack", batch: Batch, caches: list[Cache]) -> None:
        """Lets each block cache what it needs of the output that the encoder has just computed for this batch."""
        # Only the encoder's buffers are long enough.
        forward_pass = ForwardPass(self._kernels, batch, None, encoder._memory)
        encoded = encoder.hidden[: len(batch.tokens)]
        for block, cache in self._blocks_with(caches):
            block.store_encoder_output(encoded, forward_pass, cache)

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        """Computes the logits of this rank's run of the vocabulary."""
        assert self.weights.head is not None
        self._kernels.linear(hidden, self.weights.head, out)

    def _blocks_with(self, caches: list[Cache]) -> list[BlockAndCache]:
        """Pairs each block with its cache, or with None if it reads none."""
        assert len(caches) == len(self.shard.cache_specs)
        pairs = zip(self._blocks, self.shard.cache_indexes, strict=True)
        return [(block, None if index is None else caches[index]) for block, index in pairs]

    def _start(
        self, blocks: list[Block], batch: Batch, cross_batch: Batch | None, combine: Combine
    ) -> tuple[ForwardPass, Residual]:
        """Cuts the buffers to a batch's size, and lets the blocks that will run prepare for it."""
        kernels, shard, count = self._kernels, self.shard, len(batch.tokens)
        updates = self._updates[: shard.tp_size * count].unflatten(0, (shard.tp_size, count))
        residual = Residual(kernels, self.residual[:count], self._normed[:count], updates, shard.tp_rank, combine)
        forward_pass = ForwardPass(kernels, batch, cross_batch, self._memory)
        for block in blocks:
            block.plan(forward_pass)
        return forward_pass, residual

    def _run(self, indexes: range, caches: list[Cache], forward_pass: ForwardPass, residual: Residual) -> None:
        """Runs the blocks with these indexes, layer by layer."""
        blocks, end = self._blocks_with(caches), 0
        for number in self.shard.layers:
            layer = self.shard.spec.layers[number]
            start, end = end, end + len(layer.blocks)
            run = _run_in_parallel if layer.is_parallel else _run_in_sequence
            run(blocks[max(start, indexes.start) : min(end, indexes.stop)], forward_pass, residual)
            if layer.scalar and end - 1 in indexes:
                residual.scale(self.weights.layer_scalars[number])

    def _finish(self, residual: Residual) -> None:
        normed = residual.read(self.weights.final_norm)
        if self.weights.project_out:
            self._kernels.linear(normed, self.weights.project_out, self._embedded[: len(normed)])

    def _embed(self, forward_pass: ForwardPass, residual: Residual) -> None:
        """Looks the tokens up for the blocks that read their embeddings, and on the first stage for the residual."""
        shard, table = self.shard, self.weights.embedding
        if table and EMBEDDINGS in self._memory:
            tokens = forward_pass.batch.tokens
            self._kernels.embed(tokens, table, shard.vocab, residual.update, shard.spec.embedding_scale)
            residual.set_update_aside(None, forward_pass.buffer(Buffer(EMBEDDINGS, shard.spec.hidden_size)))
        if table and shard.is_first_stage:
            self._start_residual(forward_pass, table, residual)

    def _start_residual(self, forward_pass: ForwardPass, table: Matrix, residual: Residual) -> None:
        """Starts the residual as the embedding of the positions, and adds that of the tokens as its first update."""
        kernels, weights, shard, batch = self._kernels, self.weights, self.shard, forward_pass.batch
        # Without a table of positions, looking up an empty range of any table clears the residual.
        held = range(shard.spec.num_position_rows)
        rows = batch.positions if batch.position_rows is None else batch.position_rows
        kernels.embed(rows, weights.positions or table, held, residual.values)
        if weights.project_in:
            kernels.embed(batch.tokens, table, shard.vocab, embedded := self._embedded[: len(batch.tokens)])
            forward_pass.linear(embedded, weights.project_in, residual.update)
        else:
            kernels.embed(batch.tokens, table, shard.vocab, residual.update, shard.spec.embedding_scale)
        residual.add_update()
        if weights.embedding_norm:
            residual.read(weights.embedding_norm)


def _run_in_sequence(blocks: list[BlockAndCache], forward_pass: ForwardPass, residual: Residual) -> None:
    """Runs a layer in which each block sees the updates of those before it, except one that it is joined with."""
    aside = Buffer(ASIDE, residual.values.shape[1])
    for (block, cache), following in zip_longest(blocks, blocks[1:]):
        weights = block.weights
        block.project(block.forward(residual.read(weights.norm), forward_pass, cache), forward_pass, residual.update)
        if following and following[0].weights.joint_norm:
            residual.set_update_aside(weights.update_norm, forward_pass.buffer(aside))
        elif weights.joint_norm:
            residual.add_joint_update(weights.update_norm, forward_pass.buffer(aside), weights.joint_norm)
        else:
            residual.add_update(weights.update_norm)


def _run_in_parallel(blocks: list[BlockAndCache], forward_pass: ForwardPass, residual: Residual) -> None:
    """Runs a layer in which every block reads the residual before any adds to it."""
    inners = []
    for i, (block, cache) in enumerate(blocks):
        x = residual.read(block.weights.norm) if i == 0 or block.weights.norm else residual.normed
        inners.append(block.forward(x, forward_pass, cache))
    for i, ((block, _), inner) in enumerate(zip(blocks, inners, strict=True)):
        if i:
            residual.read(None)  # adds the update of the block before, whose room this one needs
        block.project(inner, forward_pass, residual.update)
        residual.add_update(block.weights.update_norm)


def _widest_by_name(buffers: list[Buffer]) -> list[Buffer]:
    return list({buffer.name: buffer for buffer in sorted(buffers, key=lambda each: each.width)}.values())
