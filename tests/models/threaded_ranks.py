"""Runs the ranks of a decoder on threads and the torch kernels, which checks its sharding without starting MPI."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from tokenloom.kernels.interface import Batch, LayerCache, Sequences, block_shapes
from tokenloom.kernels.reference import ReferenceKernels
from tokenloom.messages.sentinels import NO_STATE
from tokenloom.models.cache import PagedCache, StateSpec
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.sharding import Shard
from tokenloom.models.stack import Stack
from tokenloom.models.weights import WeightLoader

from helpers import DEADLINE_S


def sharded_logits(folder, spec, prompt, tp_size, pp_size=1, weight_format=None):
    """Returns the logits at every position of a prompt. The stages run in turn, and the ranks of each together."""
    residual = None
    for pp_rank in range(pp_size):
        shards = [Shard(spec, tp_size, tp_rank, pp_size, pp_rank) for tp_rank in range(tp_size)]
        ranks = [_Rank(folder, shard, prompt, weight_format) for shard in shards]
        _run_stage(ranks, residual)
        residual = ranks[0].stack.residual
    return torch.cat([rank.logits() for rank in ranks], dim=1)


class _Rank:
    """One rank's stack, with caches in which a single block holds the whole prompt."""

    def __init__(self, folder, shard, prompt, weight_format):
        kernels, count = ReferenceKernels(), len(prompt)
        weights = WeightLoader(Checkpoint(str(folder)), shard, kernels, weight_format).load()
        self.stack = Stack(shard, weights, kernels, count, count)
        tokens, positions, rows = torch.tensor([prompt, range(count), [0] * count], dtype=torch.int32)
        spans = torch.tensor([[0], [count], [NO_STATE]], dtype=torch.int32)
        sequences = Sequences(*spans, targets=torch.full_like(tokens, NO_STATE))
        self.batch, self.caches = Batch(tokens, positions, rows, rows[:1, None], sequences=sequences), []
        for cache in shard.cache_specs:
            if isinstance(cache, StateSpec):
                self.caches.append(torch.zeros(1, cache.size))
                continue
            shapes = block_shapes(kernels, cache.head_size, cache.value_size, count)
            keys, values = (torch.zeros(cache.num_kv_heads, 1, *shape) for shape in shapes)
            self.caches.append(PagedCache(LayerCache(keys, values, count), self.batch.block_table))

    def logits(self):
        logits = torch.empty(len(self.batch.tokens), len(self.stack.shard.vocab))
        self.stack.logits(self.stack.hidden, logits)
        return logits


def _run_stage(ranks, residual):
    barrier, addends = threading.Barrier(len(ranks), timeout=DEADLINE_S), [None] * len(ranks)

    def run(tp_rank, rank):
        def exchange(updates):
            addends[tp_rank] = updates[tp_rank].clone()
            barrier.wait()
            updates.copy_(torch.stack(addends))
            barrier.wait()

        if residual is not None:
            rank.stack.residual.copy_(residual)
        rank.stack.forward(rank.batch, rank.caches, lambda updates: (lambda: exchange(updates), updates))

    with ThreadPoolExecutor(len(ranks)) as pool:
        list(pool.map(run, range(len(ranks)), ranks))
