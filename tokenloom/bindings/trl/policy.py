"""Reads a trainer's model as (name, tensor) pairs under transformers' names, with PEFT's adapters merged in."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

from tokenloom.api.errors import UnsupportedError


def named_tensors(model: Any) -> Iterable[tuple[str, Any]]:
    """Returns the model's weights, and leaves the model as it is. Adapters are merged one module at a time."""
    if not hasattr(model, "get_base_model"):
        return model.state_dict().items()  # type: ignore[no-any-return]
    if model.active_peft_config.is_prompt_learning:
        raise UnsupportedError(
            f"peft_type={model.active_peft_config.peft_type.value}: it cannot be merged into weights"
        )
    return _merged_tensors(model.get_base_model(), "")


def _merged_tensors(module: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper, TrainableTokensWrapper

    if isinstance(module, ModulesToSaveWrapper):
        module = module.modules_to_save[module.active_adapters[0]]
    elif isinstance(module, TrainableTokensWrapper):
        module = module.token_adapter
    if isinstance(module, BaseTunerLayer):
        module = copy.deepcopy(module)  # merging and unmerging the original would round its weights
    while isinstance(module, BaseTunerLayer):
        module.merge()
        module = module.base_layer  # type: ignore[attr-defined]
    for name, tensor in *module.named_parameters(recurse=False), *module.named_buffers(recurse=False):
        if name not in module._non_persistent_buffers_set:
            yield prefix + name, tensor
    for name, child in module.named_children():
        yield from _merged_tensors(child, f"{prefix}{name}.")
