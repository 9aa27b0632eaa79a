"""Counts the tokens and times of calls that reach the executor, for their replies, their records and the metrics."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tokenloom.executor.load_meter import Start
from tokenloom.serving.common.call_record import current_record
from tokenloom.serving.common.metrics import Metrics
from tokenloom.text.generation import Generation, Update


class Accounts:
    """Holds a server's metrics, and knows to which call each open request belongs."""

    def __init__(self, metrics: Metrics) -> None:
        self.metrics = metrics
        self.by_request: dict[int, Usage] = {}

    def note_start(self, start: Start) -> None:
        self.metrics.queue_time.observe(start.queue_s)
        if usage := self.by_request.get(start.request_id):
            usage.note_start(start)


class Usage:
    """Counts what the current call uses. `protocol` labels it in the metrics."""

    def __init__(self, accounts: Accounts, protocol: str, model: str, num_prompt_tokens: int) -> None:
        self._accounts, self._metrics, self._protocol = accounts, accounts.metrics, protocol
        self._record = record = current_record()
        record.model, record.observe_latency = model, self._metrics.call_latency.observe
        record.prompt_tokens += num_prompt_tokens
        self._enqueued_s = time.monotonic()
        self._latest_s: dict[int, dict[int, float]] = {}  # when each sequence had its last token, by generation
        self.num_cached_tokens = 0  # of the prompts that have started. Each counts once, however many sequences it has

    @contextmanager
    def following(self, request_ids: Iterable[int]) -> Iterator[None]:
        """Has `note_start` called as each of these requests starts. Enter it with no await after enqueueing them."""
        own = dict.fromkeys(request_ids, self)
        self._accounts.by_request |= own
        try:
            yield
        finally:
            for request_id in own:
                del self._accounts.by_request[request_id]

    def note_start(self, start: Start) -> None:
        self.num_cached_tokens += start.num_cached_tokens
        self._metrics.prompt_tokens.inc(start.num_prompt_tokens)
        self._metrics.cached_tokens.inc(start.num_cached_tokens)
        self._record.cached_tokens += start.num_cached_tokens
        self._record.queue_s = max(self._record.queue_s or 0.0, start.queue_s)

    def note_update(self, index: int, generation: Generation, update: Update) -> None:
        """Counts the new tokens of the call's generation with this index, and the time that they took."""
        if not update.deltas:
            return
        metrics, now_s, sequence = self._metrics, time.monotonic(), update.deltas[0].index
        latest_s = self._latest_s.setdefault(index, {})
        histogram = metrics.next_token if sequence in latest_s else metrics.first_token
        histogram.observe(now_s - latest_s.get(sequence, self._enqueued_s))
        latest_s[sequence] = now_s
        are_repeated = generation.params.beam_width > 1 and not update.is_final  # streamed beams come whole each time
        count = 0 if are_repeated else sum(len(x.token_ids) + (x.end_token is not None) for x in update.deltas)
        metrics.generated_tokens.inc(count)
        self._record.note_tokens(count)

    def end(self, outcome: str) -> None:
        self._metrics.count_call(self._protocol, outcome)
