"""TensorRT-LLM's two tensors. A row of `config` is module id, layer and rank; one of `weights` is A, then B scaled."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tokenloom.api.errors import ModelError
from tokenloom.models.layout import Layout
from tokenloom.models.spec import ModelSpec


def read(path: Path, spec: ModelSpec, layers: list[dict[str, Layout]]) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each stored module's name, A and B. An id may stand for several modules, or for a part of one."""
    with np.load(path) as arrays:
        weights, config = torch.from_numpy(arrays["weights"]), arrays["config"].tolist()
    places, taken = _places(spec), set[tuple[int, str, int]]()
    for row, (module_id, layer, rank, *is_dora) in zip(weights, config, strict=True):
        where = f"config has the row {[module_id, layer, rank, *is_dora]}"
        if any(is_dora):
            raise ModelError(f"{where}: DoRA is not supported")
        if module_id not in places or not 0 <= layer < len(layers) or rank < 1:
            raise ModelError(f"{where}; this model has the module ids {list(places)} and {len(layers)} layers")
        field, start, size = places[module_id]
        parts = {(layer, field, at) for name, at, _ in places.values() if name == field and start <= at < start + size}
        if not taken.isdisjoint(parts):
            raise ModelError(f"{where}, and an earlier one for the same outputs")
        taken |= parts
        layout = layers[layer][field]
        split, end = rank * layout.inputs[0], rank * (layout.inputs[0] + size)
        if len(row) < end or row[end:].any():
            raise ModelError(f"the adapter is for another model: {where}, which here takes {end} weights")

        sizes = layout.modules
        up = functional.pad(row[split:end].view(size, rank), (0, 0, start, sum(sizes.values()) - start - size))
        if field == "qkv" and spec.names.qkv_by_head:
            up = up.view(3, -1, spec.head_size, rank).transpose(0, 1).flatten(0, 2)
        for module, part in zip(sizes, up.split(list(sizes.values())), strict=True):
            if part.any() or len(sizes) == 1:
                yield module, row[:split].view(rank, -1), part


def _places(spec: ModelSpec) -> dict[int, tuple[str, int, int]]:
    """By module id: the matrix, and the first and the number of its outputs."""
    queries, keys = spec.num_heads * spec.head_size, spec.num_kv_heads * spec.head_size
    places = {
        0: ("qkv", 0, queries + 2 * keys),
        1: ("qkv", 0, queries),
        2: ("qkv", queries, keys),
        3: ("qkv", queries + keys, keys),
        4: ("attention_out", 0, spec.hidden_size),
        5: ("mlp_in", 0, spec.mlp_size),  # mlp_h_to_4h, which is Hugging Face's gate_proj
        6: ("mlp_out", 0, spec.hidden_size),
    }
    return places | ({7: ("mlp_in", spec.mlp_size, spec.mlp_size)} if spec.gated else {})  # mlp_gate, its up_proj
