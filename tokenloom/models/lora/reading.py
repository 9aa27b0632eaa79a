"""Reads an adapter, and holds it to the model: the kernels trust its shapes."""

from collections import defaultdict
from pathlib import Path

from torch import Tensor

from tokenloom.api.errors import ModelError
from tokenloom.messages.adapter import Adapter, AdapterFile, Update
from tokenloom.models.layout import Layout, layer_layouts
from tokenloom.models.lora import peft, tensorrt_llm
from tokenloom.models.sharding import Shard
from tokenloom.models.spec import ModelSpec


def read_adapter(file: AdapterFile, spec: ModelSpec, max_rank: int) -> Adapter:
    layers = [layer_layouts(Shard(spec), number) for number in range(spec.num_layers)]
    layouts = [layout for layer in layers for layout in layer.values()]
    shapes = {module: [size, layout.inputs[0]] for layout in layouts for module, size in layout.modules.items()}
    if not file.is_peft:
        pairs = tensorrt_llm.read(Path(file.path), spec, layers)
    elif AdapterFile.of_folder(Path(file.path)) == file:
        pairs = peft.read(Path(file.path))
    else:
        raise ModelError("the adapter's files have changed since its path was given: give the path again")

    updates = defaultdict[str, list[Update]](list)
    for name, down, up in pairs:
        module, rank = name.removeprefix(spec.names.prefix), len(down)
        if module not in shapes:
            raise ModelError(
                f"the adapter changes {name}, which is not a linear module of one of this model's layers: "
                "it is for another model, or adapts an embedding or the head, which is not supported"
            )
        if (shape := [len(up), down.shape[1]]) != shapes[module]:
            raise ModelError(
                f"the adapter is for another model: its {name} is {shape}, and here it is {shapes[module]}"
            )
        if rank > max_rank:
            raise ModelError(f"the adapter's {name} has rank {rank}, and PeftCacheConfig.max_adapter_size={max_rank}")
        if not (down.isfinite().all() and up.isfinite().all()):
            raise ModelError(f"the adapter's {name} holds NaN or infinity")
        updates[module].append(Update(rank, _to_bytes(down), _to_bytes(up)))
    if not updates:
        raise ModelError("the adapter has no weights")
    return Adapter(file.identity, dict(updates), sum(_installed_bytes(layout, updates) for layout in layouts))


def _installed_bytes(layout: Layout, updates: dict[str, list[Update]]) -> int:
    """A matrix holds its modules' updates as one, zeros and all."""
    rank = sum(update.rank for module in layout.modules for update in updates.get(module, ()))
    return 4 * rank * (layout.inputs[0] + sum(layout.modules.values()))


def _to_bytes(matrix: Tensor) -> bytes:
    return matrix.float().numpy().tobytes()
