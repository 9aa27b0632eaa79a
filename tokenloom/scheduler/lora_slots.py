"""The adapters that the ranks hold. A running request pins its own, and the rest go least recently used first."""

from dataclasses import dataclass

from tokenloom.messages.adapter import Adapter
from tokenloom.messages.limits import NUM_ADAPTER_SLOTS


@dataclass(slots=True)
class Resident:
    slot: int
    num_bytes: int
    num_users: int = 0


class LoraSlots:
    def __init__(self, max_bytes: int) -> None:
        self.changes: dict[int, Adapter | None] = {}  # for the next step
        self._residents: dict[str, Resident] = {}
        self._free, self._free_bytes = list(reversed(range(NUM_ADAPTER_SLOTS))), max_bytes

    def take(self, adapter: Adapter) -> int | None:
        """Its slot, or None while other requests leave no room."""
        resident = self._residents.pop(adapter.identity, None) or self._load(adapter)
        if resident is None:
            return None
        self._residents[adapter.identity] = resident
        resident.num_users += 1
        return resident.slot

    def release(self, adapter: Adapter) -> None:
        self._residents[adapter.identity].num_users -= 1

    def _load(self, adapter: Adapter) -> Resident | None:
        idle = {identity: each.num_bytes for identity, each in self._residents.items() if not each.num_users}
        if not (self._free or idle) or adapter.num_bytes > self._free_bytes + sum(idle.values()):
            return None
        for identity in idle:
            if self._free and adapter.num_bytes <= self._free_bytes:
                break
            evicted = self._residents.pop(identity)
            self._free.append(evicted.slot)
            self._free_bytes += evicted.num_bytes
            self.changes[evicted.slot] = None
        resident = Resident(self._free.pop(), adapter.num_bytes)
        self._free_bytes -= adapter.num_bytes
        self.changes[resident.slot] = adapter
        return resident
