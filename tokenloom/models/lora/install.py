"""Puts a rank's share of an adapter into a LoRA slot beside its weights."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenloom.kernels.interface import Kernels
from tokenloom.kernels.lora_table import WIDTH, LoraTable
from tokenloom.messages.adapter import Adapter
from tokenloom.models.matrix import MatrixSpec
from tokenloom.models.sharding import Shard
from tokenloom.models.weights import StackWeights

MODULES_PER_MATRIX = 3  # queries, keys and values. One that has fewer gets as much room, and so the same kernels


def max_merged_rank(matrix: MatrixSpec, max_lora_rank: int) -> int:
    """Returns the largest LoRA rank of a matrix's update, in which each of its modules may have one of its own."""
    return max(MODULES_PER_MATRIX, len(matrix.modules)) * max_lora_rank


def add_lora_tables(kernels: Kernels, shard: Shard, weights: StackWeights, num_slots: int, max_lora_rank: int) -> None:
    """Gives every matrix that adapters may change an empty table of LoRA slots."""
    targets = list(_targets(shard, weights))
    tables = kernels.zeros((len(targets), num_slots, WIDTH), torch.int64)
    for (spec, matrices, key), table in zip(targets, tables, strict=True):
        matrices[key] = replace(matrices[key], lora_table=LoraTable(table, max_merged_rank(spec, max_lora_rank)))


def install(kernels: Kernels, shard: Shard, weights: StackWeights, slot: int, adapter: Adapter | None) -> None:
    """Fills one slot of every LoRA table with the adapter's update, or empties the slot if `adapter` is None."""
    for spec, matrices, key in _targets(shard, weights):
        factors, table = adapter and _factors(spec, adapter), matrices[key].lora_table
        assert table is not None
        lora_rank, packed = (len(factors[0]), kernels.pack_lora(*factors)) if factors else (0, ())
        table.put(slot, lora_rank, packed)


def _targets(shard: Shard, weights: StackWeights) -> Iterator[tuple[MatrixSpec, Any, str | int]]:
    """Yields the spec of each matrix that adapters may change, with the dict or list that holds it, and its key."""
    for (number, block), loaded in zip(shard.blocks, weights.blocks, strict=True):
        for key, spec in block.matrices(shard.split).items():
            if spec.lora:
                yield spec.in_layer(number), loaded.matrices, key
        for key, matrices in block.matrix_sets(shard.split).items():
            for i, spec in enumerate(matrices.members):
                if spec.lora:
                    yield spec.in_layer(number), loaded.matrix_sets[key].members, i


def _factors(matrix: MatrixSpec, adapter: Adapter) -> tuple[Tensor, Tensor] | None:
    """Merges the updates of a matrix's modules into one pair (down, up), whose LoRA rank is the sum of theirs.

    Where ranks divide the matrix's inputs, each takes its own columns of `down`, since their outputs are summed anyway.
    """
    updates = [(module, update) for module in matrix.modules for update in adapter.updates.get(module, ())]
    if not updates:
        return None
    *starts, lora_rank = accumulate((update.lora_rank for _, update in updates), initial=0)
    ups = {module: torch.zeros(size, lora_rank) for module, size in matrix.modules.items()}
    for start, (module, update) in zip(starts, updates, strict=True):
        ups[module][:, start : start + update.lora_rank] = _floats(update.up).view(-1, update.lora_rank)
    down, inputs = torch.cat([_floats(update.down) for _, update in updates]).view(lora_rank, -1), matrix.inputs.held
    up = matrix.join([ups[module][axis.held.start : axis.held.stop] for module, axis in matrix.outputs])
    down = down[:, inputs.start : inputs.stop]
    return (up.T, down.T) if matrix.is_reversed else (down, up)


def _floats(data: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, np.float32).copy())
