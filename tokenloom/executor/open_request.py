"""What the executor hands to delivery for each new request, and delivery keeps until its last response."""

import asyncio
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenloom.api.response import Refusal
from tokenloom.executor.base import Respond
from tokenloom.executor.callbacks import Processor, ProcessorCall
from tokenloom.executor.lora_registry import RegisteredAdapter
from tokenloom.executor.suspicion import Suspicion
from tokenloom.executor.transcript import Transcript
from tokenloom.messages.reports import LogitsRow


@dataclass(slots=True)
class OpenRequest:
    """Holds what delivery knows of a request that has not had its last response."""

    client_id: int | None
    respond: Respond
    transcript: Transcript
    processor: Processor | None
    allotted_s: float | None
    adapter: RegisteredAdapter | None  # held so that its temporary file lasts as long as the request
    id: int = 0
    timer: asyncio.TimerHandle | None = None  # ends it after `allotted_s`
    is_running: bool = False  # the present ranks have admitted it. It stays so through a pause
    suspicion: Suspicion = field(default_factory=Suspicion)

    def processor_call(self, sequence_index: int, rows: list[LogitsRow]) -> ProcessorCall | None:
        """Returns the call of its processor on a sequence's logits, or None if that sequence has ended."""
        if not (self.processor and (ids := self.transcript.ids_of(sequence_index))):
            return None
        entries, logits = [row.entry for row in rows], bytearray().join(row.logits for row in rows)
        return ProcessorCall(self.processor, self.id, self.client_id, ids, entries, logits)


class RefusedRequest(NamedTuple):
    """A request that gets an id, and at once an error response."""

    client_id: int | None
    respond: Respond
    refusal: Refusal
