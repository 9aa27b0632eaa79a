"""Reads an adapter in either form, and checks it against the model, because the kernels trust its shapes."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from torch import Tensor

from tokenloom.api.errors import FilesChangedError, ModelError
from tokenloom.messages.adapter import Adapter, AdapterFile, LoraUpdate
from tokenloom.models.lora import peft, tensorrt_llm
from tokenloom.models.matrix import MatrixSpec
from tokenloom.models.spec import ModelSpec
from tokenloom.models.split import Split
from tokenloom.storage import fingerprints
from tokenloom.storage.adapters import peft_files

# Parts of the names that PEFT gives to experts and routers, in any layout.
MIXTURE_MODULES = {"experts", "block_sparse_moe", "router"}


def read_adapter(file: AdapterFile, spec: ModelSpec, max_lora_rank: int) -> Adapter:
    """Returns an adapter's updates by module, whole and not yet divided among ranks, or raises ModelError."""
    path, layers = Path(file.path), [_lora_targets(spec, number) for number in range(spec.num_layers)]
    check = partial(_checked, identity=file.identity, spec=spec, layers=layers, max_lora_rank=max_lora_rank)
    if not file.is_peft:
        return check(tensorrt_llm.read(path, layers))
    try:
        with fingerprints.unchanged(path, file.files, peft_files(path)):
            return check(peft.read(path))
    except FilesChangedError as error:
        raise ModelError(f"the adapter's files have changed since its path was given: {error}") from None


def _checked(
    pairs: Iterable[tuple[str, Tensor, Tensor]],
    identity: str,
    spec: ModelSpec,
    layers: list[list[MatrixSpec]],
    max_lora_rank: int,
) -> Adapter:
    """Makes an adapter of each module's name, A and B, or raises ModelError if they do not suit the model."""
    matrices = [matrix for layer in layers for matrix in layer]
    shapes = {module: [size, matrix.inputs.size] for matrix in matrices for module, size in matrix.modules.items()}

    updates, routers = defaultdict[str, list[LoraUpdate]](list), spec.routers
    for name, down, up in pairs:
        if spec.names.is_unread(name):
            continue
        module = next(name.removeprefix(prefix) for prefix in spec.names.prefixes if name.startswith(prefix))
        lora_rank = len(down)
        if module not in shapes and (module in routers or MIXTURE_MODULES & {*name.split(".")}):
            raise ModelError(f"the adapter changes {name}, and LoRA on experts or on their router is not supported")
        if module not in shapes:
            raise ModelError(
                f"the adapter changes {name}, which is not a linear module of one of this model's layers: "
                "it is for another model, or adapts an embedding or the head, which is not supported"
            )
        if (shape := [len(up), down.shape[1]]) != shapes[module]:
            raise ModelError(
                f"the adapter is for another model: its {name} is {shape}, and here it is {shapes[module]}"
            )
        if lora_rank > max_lora_rank:
            raise ModelError(
                f"the adapter's {name} has rank {lora_rank}, and PeftCacheConfig.max_adapter_size={max_lora_rank}"
            )
        if not (down.isfinite().all() and up.isfinite().all()):
            raise ModelError(f"the adapter's {name} holds NaN or infinity")
        updates[module].append(LoraUpdate(lora_rank, _to_bytes(down), _to_bytes(up)))
    if not updates:
        raise ModelError("the adapter has no weights")
    return Adapter(identity, dict(updates), sum(_installed_bytes(matrix, updates) for matrix in matrices))


def _lora_targets(spec: ModelSpec, number: int) -> list[MatrixSpec]:
    """Returns the whole matrices of one layer that adapters may change."""
    matrices = (matrix for block in spec.layers[number].blocks for matrix in block.all_matrices(Split()))
    return [matrix.in_layer(number) for matrix in matrices if matrix.lora]


def _installed_bytes(matrix: MatrixSpec, updates: dict[str, list[LoraUpdate]]) -> int:
    """Returns the memory of a matrix's updates once they are merged into one, which includes the zeros between them."""
    lora_rank = sum(update.lora_rank for module in matrix.modules for update in updates.get(module, ()))
    return 4 * lora_rank * sum(matrix.shape)


def _to_bytes(matrix: Tensor) -> bytes:
    return matrix.float().numpy().tobytes()
