"""Compiles a job's grammar and reads its adapter before it is scheduled, on threads, so that no step waits."""

import asyncio
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from cachetools import LRUCache

from tokenloom.api.errors import TokenloomError
from tokenloom.messages.adapter import Adapter, AdapterFile
from tokenloom.messages.decoding import Guide
from tokenloom.messages.events import Failed
from tokenloom.messages.job import Job
from tokenloom.messages.limits import Limits

NUM_THREADS = 4
NUM_GRAMMARS = 64


class Preparer(Protocol):
    """What preparation needs of the model runner."""

    @property
    def compile(self) -> Callable[[Guide], Any]: ...
    @property
    def read_adapter(self) -> Callable[[AdapterFile], Adapter]: ...


class BackgroundCache:
    """An LRU cache that makes each missing value once, on threads of its own."""

    def __init__(self, make: Callable[[Any], Any], kept: LRUCache[Hashable, Any]) -> None:
        self._make, self._kept = make, kept
        self._making: dict[Hashable, asyncio.Future[Any]] = {}
        self.threads = ThreadPoolExecutor(NUM_THREADS, "tokenloom-prepare")

    def fetch(self, key: Hashable) -> asyncio.Future[Any]:
        """Returns the value as a future, which all who ask for it meanwhile share."""
        loop = asyncio.get_running_loop()
        if key in self._kept:
            (ready := loop.create_future()).set_result(self._kept[key])
            return ready
        if key not in self._making or self._making[key].cancelled():
            self._making[key] = loop.run_in_executor(self.threads, self._make, key)
            self._making[key].add_done_callback(partial(self._keep, key))
        return self._making[key]

    def _keep(self, key: Hashable, made: asyncio.Future[Any]) -> None:
        if self._making.get(key) is made:
            del self._making[key]
        if not (made.cancelled() or made.exception()) and self._kept.getsizeof(made.result()) <= self._kept.maxsize:
            self._kept[key] = made.result()


@dataclass
class Prepared:
    """Tells the batcher that a job has nothing more to wait for."""

    request_id: int


class Preparation:
    """Holds jobs back until their grammar and adapter are ready."""

    def __init__(self, preparer: Callable[[], Preparer], limits: Limits, tell: Callable[[Prepared], None]) -> None:
        """Takes a call that returns the present runner. Keeping the runner itself would keep its memory in a sleep."""
        self._tell = tell
        self._grammars = BackgroundCache(lambda guide: preparer().compile(guide), LRUCache(NUM_GRAMMARS))
        adapters = LRUCache[Hashable, Any](limits.adapter_host_bytes, lambda adapter: adapter.num_bytes)
        self._adapters = BackgroundCache(lambda file: preparer().read_adapter(file), adapters)
        self._waiting: dict[int, tuple[Job, dict[str, asyncio.Future[Any]]]] = {}

    def begin(self, job: Job) -> Job | Failed | None:
        """Returns the job if it is ready, its failure, or None if it must wait. `Prepared` then calls for `finish`."""
        needs = {}
        if job.decoding.guide:
            needs["guided_decoding_params"] = self._grammars.fetch(job.decoding.guide)
        if job.adapter_file:
            needs["lora_config"] = self._adapters.fetch(job.adapter_file)
        if all(need.done() for need in needs.values()):
            return _equip(job, needs)
        self._waiting[job.id] = job, needs
        asyncio.gather(*needs.values(), return_exceptions=True).add_done_callback(
            lambda _: self._tell(Prepared(job.id))
        )
        return None

    def finish(self, request_id: int) -> Job | Failed | None:
        """Returns a job that has waited, or its failure, or None if it was cancelled meanwhile."""
        return _equip(*self._waiting.pop(request_id)) if request_id in self._waiting else None

    def cancel(self, request_id: int, sequence_index: int | None) -> None:
        """Drops a waiting job, or one of its sequences, and any work that no other job waits for."""
        if request_id not in self._waiting:
            return
        job, needs = self._waiting[request_id]
        job.outputs = {i: tokens for i, tokens in job.outputs.items() if sequence_index not in (None, i)}
        if job.outputs:
            return
        del self._waiting[request_id]
        needs_of_others = (others.values() for _, others in self._waiting.values())
        for need in set(needs.values()).difference(*needs_of_others):
            need.cancel()  # or such work could pile up without bound

    def close(self) -> None:
        for cache in self._grammars, self._adapters:
            cache.threads.shutdown(wait=False, cancel_futures=True)


def _equip(job: Job, needs: dict[str, asyncio.Future[Any]]) -> Job | Failed:
    """Returns the job with its grammar and adapter, or the failure of either."""
    for field, need in needs.items():
        if error := need.exception():
            return Failed(job.id, f"{field}: {error if isinstance(error, TokenloomError) else repr(error)}")
    if job.decoding.guide:
        job.decoding.grammar = needs["guided_decoding_params"].result()
    if job.adapter_file:
        job.adapter = needs["lora_config"].result()
    return job
