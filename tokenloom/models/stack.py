"""Runs a rank's layers. Every family uses this one stack, and so does an encoder."""

from collections.abc import Iterator
from itertools import islice, zip_longest
from typing import Protocol

import torch
from torch import Tensor

from tokenloom.kernels.interface import Batch, Kernels, Matrix
from tokenloom.models.blocks.base import EMBEDDINGS, Block, Buffer, BuildContext, ForwardPass
from tokenloom.models.cache import Cache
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

    def forward(self, batch: Batch, caches: list[Cache], combine: Combine, cross_batch: Batch | None = None) -> None:
        """Runs this rank's layers on a batch, and leaves the result in `residual` and `hidden`.

        `caches` has one cache for each of `Shard.cache_specs`. A decoder that has an encoder also needs `cross_batch`.
        """
        kernels, weights, shard, count = self._kernels, self.weights, self.shard, len(batch.tokens)
        updates = self._updates[: shard.tp_size * count].unflatten(0, (shard.tp_size, count))
        residual = Residual(kernels, self.residual[:count], self._normed[:count], updates, shard.tp_rank, combine)
        forward_pass = ForwardPass(kernels, batch, cross_batch, self._memory)
        for block in self._blocks:
            block.plan(forward_pass)

        if weights.embedding and EMBEDDINGS in self._memory:
            kernels.embed(batch.tokens, weights.embedding, shard.vocab, residual.update, shard.spec.embedding_scale)
            residual.set_update_aside(None, forward_pass.buffer(Buffer(EMBEDDINGS, shard.spec.hidden_size)))
        if weights.embedding and shard.is_first_stage:
            self._embed(forward_pass, weights.embedding, residual)
        blocks = self._blocks_with(caches)
        for number in shard.layers:
            layer = shard.spec.layers[number]
            run = _run_in_parallel if layer.is_parallel else _run_in_sequence
            run(list(islice(blocks, len(layer.blocks))), forward_pass, residual)
            if layer.scalar:
                residual.scale(weights.layer_scalars[number])

        normed = residual.read(weights.final_norm)
        if weights.project_out:
            kernels.linear(normed, weights.project_out, self._embedded[:count])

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

    def _blocks_with(self, caches: list[Cache]) -> Iterator[BlockAndCache]:
        """Pairs each block with its cache, or with None if it reads none."""
        assert len(caches) == len(self.shard.cache_specs)
        for block, index in zip(self._blocks, self.shard.cache_indexes, strict=True):
            yield block, None if index is None else caches[index]

    def _embed(self, forward_pass: ForwardPass, table: Matrix, residual: Residual) -> None:
        """Starts the residual as the embedding of the positions, and adds that of the tokens as its first update."""
        kernels, weights, shard, batch = self._kernels, self.weights, self.shard, forward_pass.batch
        # Without a table of positions, looking up an empty range of any table clears the residual.
        held = range(shard.spec.max_positions or 0 if weights.positions else 0)
        kernels.embed(batch.positions, weights.positions or table, held, residual.values)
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
