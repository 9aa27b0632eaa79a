"""Gives adapters their slots on the ranks. A running request pins its own; the rest go least recently used first."""

from dataclasses import dataclass

from tokenloom.messages.adapter import Adapter
from tokenloom.messages.limits import NUM_ADAPTER_SLOTS
from tokenloom.messages.step import Step
from tokenloom.scheduler.state import Sequence


@dataclass(slots=True)
class Resident:
    """An adapter that has a slot."""

    slot: int
    num_bytes: int
    num_users: int = 0


class LoraSlots:
    """Decides which adapter each slot of the ranks' LoRA tables holds."""

    def __init__(self, max_bytes: int) -> None:
        self._changes: dict[int, Adapter | None] = {}  # for the next step
        self._residents: dict[str, Resident] = {}  # by identity, least recently used first
        self._free, self._free_bytes = list(reversed(range(NUM_ADAPTER_SLOTS))), max_bytes

    def has_room(self, adapter: Adapter) -> bool:
        """Whether the adapter has a slot, or could have one if all unused adapters were evicted."""
        if adapter.identity in self._residents:
            return True
        unused = [each.num_bytes for each in self._residents.values() if not each.num_users]
        return bool(self._free or unused) and adapter.num_bytes <= self._free_bytes + sum(unused)

    def take(self, adapter: Adapter) -> int:
        """Pins an adapter for which there is room, and returns its slot."""
        resident = self._residents.pop(adapter.identity, None) or self._load(adapter)
        self._residents[adapter.identity] = resident
        resident.num_users += 1
        return resident.slot

    def release(self, adapter: Adapter) -> None:
        self._residents[adapter.identity].num_users -= 1

    def add_to(self, step: Step, sequences: list[Sequence]) -> None:
        """Tells the ranks which slots have changed, and which each entry uses."""
        step.adapters, self._changes = self._changes, {}
        if self._residents and any(sequence.request.job.adapter for sequence in sequences):
            step.lora_slots = [sequence.request.lora_slot for sequence in sequences]

    def _load(self, adapter: Adapter) -> Resident:
        for identity in [identity for identity, each in self._residents.items() if not each.num_users]:
            if self._free and adapter.num_bytes <= self._free_bytes:
                break
            evicted = self._residents.pop(identity)
            self._free.append(evicted.slot)
            self._free_bytes += evicted.num_bytes
            self._changes[evicted.slot] = None
        resident = Resident(self._free.pop(), adapter.num_bytes)
        self._free_bytes -= adapter.num_bytes
        self._changes[resident.slot] = adapter
        return resident
