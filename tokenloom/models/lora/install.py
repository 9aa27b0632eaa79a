"""Puts a rank's share of an adapter into a slot beside its weights."""

from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenloom.kernels.interface import Kernels
from tokenloom.kernels.lora_table import WIDTH, LoraTable
from tokenloom.messages.adapter import Adapter
from tokenloom.models.layout import Layout, layer_layouts
from tokenloom.models.sharding import Shard
from tokenloom.models.weights import StackWeights

MATRICES = "qkv", "attention_out", "mlp_in", "mlp_out"
MODULES_PER_MATRIX = 3  # queries, keys and values may each bring the largest rank to their one matrix


def add_lora_tables(kernels: Kernels, weights: StackWeights, num_slots: int, max_rank: int) -> None:
    tables = kernels.zeros((len(weights.layers), len(MATRICES), num_slots, WIDTH), torch.int64)
    for i, layer in enumerate(weights.layers):
        banks = zip(MATRICES, (LoraTable(table, MODULES_PER_MATRIX * max_rank) for table in tables[i]), strict=True)
        matrices: dict[str, Any] = {field: replace(getattr(layer, field), bank=bank) for field, bank in banks}
        weights.layers[i] = replace(layer, **matrices)


def install(kernels: Kernels, shard: Shard, weights: StackWeights, slot: int, adapter: Adapter | None) -> None:
    for number, layer in zip(shard.layers, weights.layers, strict=True):
        for field, layout in layer_layouts(shard, number).items():
            factors = adapter and _factors(layout, adapter)
            rank, packed = (len(factors[0]), kernels.pack_lora(*factors)) if factors else (0, ())
            getattr(layer, field).bank.put(slot, rank, packed)


def _factors(layout: Layout, adapter: Adapter) -> tuple[Tensor, Tensor] | None:
    """The updates of a matrix's modules as one pair, whose rank is the sum of theirs.

    Parts that divide the inputs each multiply their own, and their outputs are summed anyway.
    """
    updates = [(module, update) for module in layout.modules for update in adapter.updates.get(module, ())]
    if not updates:
        return None
    *starts, rank = accumulate((update.rank for _, update in updates), initial=0)
    ups = {module: torch.zeros(size, rank) for module, size in layout.modules.items()}
    for start, (module, update) in zip(starts, updates, strict=True):
        ups[module][:, start : start + update.rank] = _floats(update.up).view(-1, update.rank)
    down, inputs = torch.cat([_floats(update.down) for _, update in updates]).view(rank, -1), layout.inputs[1]
    up = layout.join([ups[module][held.start : held.stop] for module, (_, held) in layout.runs])
    return down[:, inputs.start : inputs.stop], up


def _floats(data: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, np.float32).copy())
