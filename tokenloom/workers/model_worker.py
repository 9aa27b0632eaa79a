"""Runs one rank's share of a step. It owns the tensors; the scheduler owns the numbers that index them.

Nothing here reads from the device, and only the installing of a new adapter waits for it.
"""

import logging
from collections.abc import Iterator
from functools import partial
from itertools import accumulate, product
from operator import add
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom.kernels.interface import Kernels
from tokenloom.kernels.transfer import upload
from tokenloom.messages.adapter import Adapter
from tokenloom.messages.limits import Limits
from tokenloom.messages.sentinels import NOT_YET_READ
from tokenloom.messages.step import Step
from tokenloom.models.lora.install import install
from tokenloom.models.stack import Decoder, Stack
from tokenloom.workers.distributed.communicator import Communicator
from tokenloom.workers.distributed.process_group import ProcessGroup
from tokenloom.workers.encoding import Encoding
from tokenloom.workers.graph_runner import GraphRunner
from tokenloom.workers.head import NUM_SCORED_AT_ONCE, Head
from tokenloom.workers.inputs import Inputs
from tokenloom.workers.kv_pool import KvPool
from tokenloom.workers.split_pass import SplitPass

logger = logging.getLogger("tokenloom")


class PassKind(NamedTuple):
    """What decides which kernels a forward pass calls. Steps of one kind can share a capture."""

    is_adapted: bool  # some sequence has a LoRA adapter
    is_decoding: bool  # each sequence has one token


class ModelWorker:
    """Holds a rank's layers, KV pool and captured passes, and exchanges activations with the other ranks."""

    def __init__(
        self,
        decoder: Decoder,
        encoder: Stack | None,
        kernels: Kernels,
        world: ProcessGroup,
        communicator: Communicator,
        limits: Limits,
        tokens_per_block: int,
    ) -> None:
        shard, spec = decoder.shard, decoder.shard.spec
        self.kernels, self.world, self.shard = kernels, world, shard
        self._decoder, self._encoder, self._communicator = decoder, encoder, communicator
        self._tokens_per_block = tokens_per_block
        self._inputs = Inputs(kernels, limits, tokens_per_block, spec.typed_positions)
        self._hidden_counts: list[int] = []  # by entry of the last step: how many of its tokens `hidden` holds
        self._head = Head(decoder, kernels, communicator, limits, is_leader=world.rank == 0)
        self._passes: dict[PassKind, GraphRunner] = {}
        self._split_pass: SplitPass | None = None
        self._encoding: Encoding | None = None
        self.allocate_pool(limits)

    def allocate_pool(self, limits: Limits) -> None:
        """Replaces the pool, and with it whatever was captured."""
        kernels, self.limits = self.kernels, limits
        self._close_passes()
        self.pool = KvPool(kernels, self.shard.cache_specs, limits, self._tokens_per_block, self._inputs.block_tables)
        kinds = map(PassKind._make, product((False, True), repeat=2))
        self._passes = {kind: GraphRunner(kernels, partial(self._launch, kind)) for kind in kinds}
        self._has_adapted_captures = False
        # Passes run whole until `capture_buckets`, so that the warm-up takes all the memory that a step may need.
        self._split_pass = None
        shared = self._decoder, kernels, self._communicator.combine, self.pool.caches
        self._encoding = Encoding(self._encoder, *shared) if self._encoder else None

    @property
    def graph_runners(self) -> list[GraphRunner]:
        of_split_pass = self._split_pass.graph_runners if self._split_pass else []
        return [*self._passes.values(), *of_split_pass, *self._head.graph_runners]

    @property
    def residual(self) -> Tensor:
        """The residual after the last pass: of each token, or after a split pass of those that took the tail."""
        return self._decoder.residual

    def capture_buckets(self, is_adapted: bool = False) -> None:
        """Captures the passes of every bucket. All ranks call this together."""
        most = self.limits.max_num_tokens
        self._inputs.fill(Step([], [], [], [], []), most)
        self._passes[PassKind(is_adapted, is_decoding=False)].capture_buckets(most)
        if not self.limits.model.is_encoder_only:
            self._passes[PassKind(is_adapted, is_decoding=True)].capture_buckets(min(most, self.limits.num_rows))
        if isinstance(stack := self._decoder, Stack) and stack.has_tail:
            shared = self.kernels, self._inputs, self.pool.caches, self._communicator.combine
            self._split_pass = self._split_pass or SplitPass(stack, *shared)
            self._split_pass.capture_buckets(self.limits, is_adapted)
        if self.shard.has_head and not is_adapted:
            self._head.capture_buckets(most)
        if self.kernels.buckets:
            self.drop_graphs_on(next((passes.failure for passes in self.graph_runners if passes.failure), None))

    def drop_graphs_on(self, failure: str | None) -> None:
        """Makes all ranks run their steps eagerly from now on, if any has a failure. They call this together."""
        if (cause := self.world.first_failure(failure)) is None:
            return
        if not self.world.rank:
            logger.warning("Steps run without CUDA graphs, which is slower, because %s", cause)
        for passes in self.graph_runners:
            passes.is_eager, passes.has_graphs, passes.failure = True, False, None
        self.kernels.close()

    def clear_blocks(self, num_blocks: int) -> None:
        """Leaves the first blocks of the pool, and the block tables, as they were before any step."""
        self.pool.clear(num_blocks)
        self._inputs.block_tables.zero_()

    def close(self) -> None:
        """Frees the captures. The weights and the pool then go as soon as this worker is dropped."""
        self._close_passes()
        self._head.close()
        self.kernels.close()

    def run_unsampled(self, step: Step) -> None:
        """Runs a step on a rank other than 0, and sends rank 0 this rank's share of the logits."""
        self.forward(step)
        if self.shard.is_last_stage:
            for entry, _ in step.scored:
                for _ in self.prompt_logits(step, entry):  # computing them is what sends them
                    pass
            self.sampled_logits(step)

    def forward(self, step: Step, drawn: Tensor | None = None, min_skipped: int | None = None) -> dict[int, Tensor]:
        """Queues a step's forward pass, and returns the encoder outputs that requests have asked for.

        Rank 0 passes `drawn`, the token that each row sampled last, which stands in for each NOT_YET_READ. A check may
        pass `min_skipped`, in place of the back end's own number of tokens for which a pass is split.
        """
        self._apply_changes(step)
        encoded = self._encoding.run(step.to_encode) if self._encoding else {}

        shard, num_tokens, split_pass = self.shard, len(step.tokens), self._split_pass
        tail_counts = split_pass.tail_counts(step, min_skipped) if split_pass else None
        self._hidden_counts = tail_counts or step.counts
        passes = self._passes_for(step, is_split=bool(tail_counts))
        size = passes.padded(num_tokens)
        self._inputs.fill(step, size)
        if step.has_unread_tokens:
            self._fill_unread_tokens(num_tokens, drawn)

        if not shard.is_first_stage:
            self._communicator.receive(self._decoder.residual[:num_tokens], self.world.rank + shard.tp_size)
        passes.run(size)
        if split_pass and tail_counts:
            split_pass.run_tail(step, tail_counts)
        if not shard.is_last_stage:
            self._communicator.send(self._decoder.residual[:num_tokens], self.world.rank - shard.tp_size)
        return encoded

    def prompt_logits(self, step: Step, entry: int) -> Iterator[Tensor]:
        """Yields the logits of every token of an entry, a few tokens at a time."""
        first = sum(self._hidden_counts[:entry])
        indexes = list(range(first, first + step.counts[entry]))
        for start in range(0, len(indexes), NUM_SCORED_AT_ONCE):
            yield self._head.logits_at(indexes[start : start + NUM_SCORED_AT_ONCE])

    def sampled_logits(self, step: Step) -> Tensor:
        """Returns the logits of each sampled entry's last sure token, and then those of each draft token."""
        ends, drafts = list(accumulate(self._hidden_counts)), step.drafts
        guessed = [i for entry, count in drafts.items() for i in range(ends[entry] - count, ends[entry])]
        return self._head.logits_at([ends[entry] - 1 - drafts.get(entry, 0) for entry in step.sampled] + guessed)

    def pooled_hidden(self, step: Step) -> Tensor:
        """Returns a copy of the hidden states that the step's pooled entries need, one entry's after another's."""
        firsts, indexes = list(accumulate(self._hidden_counts, initial=0)), list[int]()
        for entry, (start, stop) in step.pooled.items():
            is_whole = self._hidden_counts[entry] == step.counts[entry]  # or a tail has kept just these tokens
            first = firsts[entry] + (start if is_whole else 0)
            indexes += range(first, first + stop - start)
        return self._decoder.hidden.index_select(0, upload(indexes, self.kernels.device))

    def _apply_changes(self, step: Step) -> None:
        """Brings the adapters, the pool and the tables to the state in which the step's pass is to find them."""
        if step.adapters:
            self._install(step.adapters)
        if step.copies:
            self.pool.copy_blocks(step.copies)
        if step.state_copies:
            self.pool.copy_states(step.state_copies)
        self._inputs.update_blocks(step)
        self._decoder.reach(max(map(add, step.starts, step.counts), default=0))

    def _passes_for(self, step: Step, is_split: bool) -> GraphRunner:
        """Returns the captures that can run a step: those of whole passes of its kind, or of trunks."""
        is_adapted = bool(step.lora_slots)
        if is_split and self._split_pass:
            return self._split_pass.trunks[is_adapted]
        is_decoding = len(step.tokens) == len(step.rows) and not self.limits.model.is_encoder_only
        return self._passes[PassKind(is_adapted, is_decoding)]

    def _fill_unread_tokens(self, num_tokens: int, drawn: Tensor | None) -> None:
        """Replaces each NOT_YET_READ, on the device, with the token that its row drew on rank 0."""
        tokens, rows = self._inputs.field("tokens", num_tokens), self._inputs.field("rows", num_tokens)
        if drawn is not None:
            torch.where(tokens == NOT_YET_READ, drawn.index_select(0, rows), tokens, out=tokens)
        if self.shard.tp_size > 1:
            self._communicator.broadcast(tokens)

    def _close_passes(self) -> None:
        for passes in *self._passes.values(), *(self._split_pass.graph_runners if self._split_pass else ()):
            passes.close()
        if self._encoding:
            self._encoding.close()

    def _install(self, adapters: dict[int, Adapter | None]) -> None:
        """Empties and fills LoRA slots."""
        if not self._has_adapted_captures:  # they are made only now, since most executors never see an adapter
            self._has_adapted_captures = True
            self.capture_buckets(is_adapted=True)
        for slot, adapter in sorted(adapters.items(), key=lambda change: change[1] is not None):
            install(self.kernels, self.shard, self._decoder.weights, slot, adapter)

    def _launch(self, kind: PassKind, size: int) -> None:
        batch = self._inputs.batch(size, *kind)
        self._decoder.forward(batch, self.pool.caches, self._communicator.combine, self._inputs.cross_batch(size))
