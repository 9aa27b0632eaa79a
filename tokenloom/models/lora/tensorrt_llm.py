"""Reads an adapter that is given as TensorRT-LLM's two tensors.

A row of `config` is a module id, a layer and a LoRA rank. That row of `weights` is A, then B with its scale applied.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tokenloom.api.errors import ModelError
from tokenloom.models.matrix import LoraTarget, MatrixSpec

OF_EXPERTS = range(13, 18)  # the module ids moe_h_to_4h, moe_4h_to_h, moe_gate, moe_router and mlp_router


def read(path: Path, layers: list[list[MatrixSpec]]) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yields the name, A and B of each stored module that the adapter changes. `layers` has each layer's matrices.

    A module id may stand for several stored modules, or for a part of one.
    """
    with path.open("rb") as file:
        weights, config = torch.from_numpy(np.load(file)), np.load(file).tolist()
    by_layer = [_by_module_id(matrices) for matrices in layers]
    taken: list[tuple[MatrixSpec, range]] = []
    for row, (module_id, layer, lora_rank, *is_dora) in zip(weights, config, strict=True):
        where = f"config has the row {[module_id, layer, lora_rank, *is_dora]}"
        if any(is_dora):
            raise ModelError(f"{where}: DoRA is not supported")
        if module_id in OF_EXPERTS:
            raise ModelError(f"{where}: LoRA on experts or on their router is not supported")
        if not any(module_id in ids for ids in by_layer) or not 0 <= layer < len(layers) or lora_rank < 1:
            known = sorted({each for ids in by_layer for each in ids})
            raise ModelError(f"{where}; this model has the module ids {known} and {len(layers)} layers")
        if module_id not in by_layer[layer]:
            raise ModelError(f"{where}; that layer has the module ids {sorted(by_layer[layer])}")
        matrix, target = by_layer[layer][module_id]
        outputs = target.module_ids[module_id]
        if any(other is matrix and run.start < outputs.stop and outputs.start < run.stop for other, run in taken):
            raise ModelError(f"{where}, and an earlier one for the same outputs")
        taken.append((matrix, outputs))
        up_start, end = lora_rank * matrix.inputs.size, lora_rank * (matrix.inputs.size + len(outputs))
        if len(row) < end or row[end:].any():
            raise ModelError(f"the adapter is for another model: {where}, which here takes {end} weights")

        sizes = matrix.modules
        padding = 0, 0, outputs.start, sum(sizes.values()) - outputs.stop
        up = functional.pad(row[up_start:end].view(-1, lora_rank), padding)  # [all of the matrix's outputs, LoRA rank]
        if target.stored_order is not None:
            up = up[target.stored_order]
        for module, own_up in zip(sizes, up.split(list(sizes.values())), strict=True):
            if own_up.any() or len(sizes) == 1:
                yield module, row[:up_start].view(lora_rank, -1), own_up


def _by_module_id(matrices: list[MatrixSpec]) -> dict[int, tuple[MatrixSpec, LoraTarget]]:
    return {module_id: (each, each.lora) for each in matrices if each.lora for module_id in each.lora.module_ids}
