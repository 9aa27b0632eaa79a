"""Finds the LoRA adapter of a `lora_task_id`: one of the operator's, or one that a client has sent as tensors."""

from typing import NamedTuple

from cachetools import LRUCache

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.api.extensions import LoraConfig
from tokenloom.serving.common.settings import Settings
from tokenloom.serving.kserve.tensors import Array

# The executor forgets its oldest adapters when its cache of 1 GiB is full. So clients' adapters take turns at a few
# task ids there, and cannot push out the operator's. Each request brings its own tensors, so none gets another's.
MAX_KEPT, MAX_ADAPTER_BYTES = 16, 2**24
UPLOAD_ID, *KEPT_IDS = range(2**63, 2**63 + 1 + MAX_KEPT)


class AdapterTensors(NamedTuple):
    """Holds an adapter in TensorRT-LLM's form."""

    weights: Array
    config: Array


class ClientAdapters:
    """Keeps the adapters that clients have sent, by task id, and forgets the least recently used."""

    def __init__(self) -> None:
        self._kept = LRUCache[int, LoraConfig](MAX_KEPT)

    def __contains__(self, task_id: int) -> bool:
        return task_id in self._kept

    def lora_of(self, settings: Settings, task_id: int, sent: AdapterTensors | None) -> LoraConfig:
        """Returns what a request takes for this task id, and for the tensors that have come with it, if any."""
        if any(adapter.task_id == task_id for adapter in settings.adapters.values()):
            if sent:
                raise InvalidArgumentError(
                    f"input 'lora_task_id' holds {task_id}, which is one of the server's own adapters: "
                    "send lora_weights under another id"
                )
            return LoraConfig(task_id)
        if sent and (num_bytes := sum(each.nbytes for each in sent)) > MAX_ADAPTER_BYTES:
            raise InvalidArgumentError(
                f"input 'lora_weights' has {num_bytes} bytes with its config, and the limit is {MAX_ADAPTER_BYTES}"
            )
        if not (sent or task_id in self._kept):
            raise InvalidArgumentError(
                f"input 'lora_task_id' holds {task_id}, which is not in the cache: send lora_weights and lora_config"
            )
        return LoraConfig(UPLOAD_ID, *sent) if sent else self._kept[task_id]

    def keep(self, task_id: int, tensors: AdapterTensors) -> None:
        """Keeps copies of the tensors, since a view would hold on to the whole message."""
        if task_id in self._kept:
            executor_id = self._kept[task_id].task_id
        elif len(self._kept) == MAX_KEPT:
            executor_id = self._kept.popitem()[1].task_id
        else:
            executor_id = KEPT_IDS[len(self._kept)]
        self._kept[task_id] = LoraConfig(executor_id, *(each.copy() for each in tensors))
