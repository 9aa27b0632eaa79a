"""Parks the rows that have their logits but cannot be sampled yet, so that the other rows' steps go on.

A row waits either for a callback in the caller to edit its logits, or for a thread to make its guide's mask.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from itertools import count
from typing import Protocol

from tokenloom.messages.channel import Channel
from tokenloom.messages.commands import EditedLogits
from tokenloom.messages.reports import LogitsRow, LogitsToEdit
from tokenloom.messages.step import Postponed, Step, StepResult
from tokenloom.scheduler.plan import Plan
from tokenloom.scheduler.state import CLOSED

# The samples of rows that have waited, with the plan whose entries they are.
LateSamples = tuple[Plan, StepResult]


class DeferredSampler(Protocol):
    """What parking needs of the model runner."""

    def sample_deferred(self, step: Step, raw: dict[int, bytes], edited: dict[int, bytes]) -> StepResult: ...


class Parking:
    """Keeps each parked row until the mail that it waits for has come, and then samples it."""

    def __init__(
        self, sampler: Callable[[], DeferredSampler], channel: Channel, tell: Callable[[Future[None]], None]
    ) -> None:
        """Takes a call that returns the present runner, and one that tells the batcher of a finished mask."""
        self._sampler, self._channel, self._tell = sampler, channel, tell
        self._for_callbacks: dict[int, tuple[Plan, dict[int, bytes]]] = {}  # by ticket, with the logits by entry
        self._for_masks: dict[Future[None], tuple[Plan, Postponed]] = {}
        self._tickets = count()

    def park(self, plan: Plan, result: StepResult) -> None:
        """Parks the rows that a result has left unsampled."""
        for row in result.postponed:
            self._wait_for_mask(plan, row)
        if result.deferred and (logits := _still_open(plan, result.deferred)):
            self._send_to_callbacks(plan, logits)

    def sample_edited(self, answer: EditedLogits) -> LateSamples | None:
        """Samples the rows whose logits the callbacks have returned, or returns None if all have been closed."""
        plan, raw = self._for_callbacks.pop(answer.ticket)
        if not (edited := _still_open(plan, answer.logits)):
            return None
        return plan, self._sampler().sample_deferred(plan.step, raw, edited)

    def sample_masked(self, mask: Future[None]) -> LateSamples | None:
        """Samples the row whose mask has been made, or returns None if it has been closed."""
        plan, row = self._for_masks.pop(mask)
        if plan.sequences[row.entry].row == CLOSED:
            return None
        mask.result()  # raises what its thread has raised
        return plan, row.sample()

    def cancel_unwanted_masks(self) -> None:
        """Cancels the masks of rows that have ended or been paused, or their work could pile up without bound."""
        for mask, (plan, row) in self._for_masks.items():
            if plan.sequences[row.entry].row == CLOSED:
                mask.cancel()

    def close(self) -> None:
        for mask in self._for_masks:
            mask.cancel()

    def _wait_for_mask(self, plan: Plan, row: Postponed) -> None:
        loop = asyncio.get_running_loop()

        def tell_from_thread(mask: Future[None]) -> None:
            with suppress(RuntimeError):  # the loop has closed in the meantime
                loop.call_soon_threadsafe(self._tell, mask)

        self._for_masks[row.mask] = plan, row
        row.mask.add_done_callback(tell_from_thread)

    def _send_to_callbacks(self, plan: Plan, logits: dict[int, bytes]) -> None:
        ticket, sequences = next(self._tickets), plan.sequences
        self._for_callbacks[ticket] = plan, logits
        rows = [LogitsRow(i, sequences[i].request.job.id, sequences[i].index, data) for i, data in logits.items()]
        self._channel.send(LogitsToEdit(ticket, rows))


def _still_open(plan: Plan, logits: dict[int, bytes]) -> dict[int, bytes]:
    """Returns the logits of the entries whose sequences have neither ended nor been paused."""
    return {entry: data for entry, data in logits.items() if plan.sequences[entry].row != CLOSED}
