"""Takes requests between waiting, running and ended, and gives and takes back all that a running one holds."""

from tokenloom.kvcache.cache import KvCache
from tokenloom.messages.events import BeamStep, Event, Failed, Started
from tokenloom.scheduler.beams import BeamSearch
from tokenloom.scheduler.capacity import Capacity
from tokenloom.scheduler.drafter import Drafter
from tokenloom.scheduler.encoder_inputs import EncoderInputs
from tokenloom.scheduler.plan import Tally
from tokenloom.scheduler.rows import Rows
from tokenloom.scheduler.state import RequestState, Sequence


class Lifecycle:
    """Keeps the open requests, and is the one place where their sequences start, pause and end.

    A request's results are sound unless they were NaN. Nothing that an unsound one has read or written is reused.
    """

    def __init__(
        self, cache: KvCache, capacity: Capacity, rows: Rows, encoder_inputs: EncoderInputs, drafter: Drafter | None
    ) -> None:
        self._cache, self._capacity, self._rows = cache, capacity, rows
        self._encoder_inputs, self._drafter = encoder_inputs, drafter
        self.requests: dict[int, RequestState] = {}
        self.wanting_metrics: set[RequestState] = set()  # of those that run
        self.events: list[Event] = []  # that the caller has yet to be sent
        self.tally = Tally()

    def add(self, request: RequestState) -> None:
        """Queues a new request, or fails it at once if it could never run."""
        if refusal := self._capacity.refusal(request):
            self.events.append(Failed(request.job.id, refusal))
        else:
            self.requests[request.job.id] = request
            self._capacity.update(request)

    def cancel(self, request: RequestState, sequence_index: int | None) -> None:
        """Ends a request, or one of its sequences, whether that is running, dormant or waiting to be forked."""
        if sequence_index is None or (request.job.decoding.beams and sequence_index == 0):
            self.end(request)
        elif running := [sequence for sequence in request.sequences if sequence.index == sequence_index]:
            self.finish(running[0])
        else:
            request.dormant.pop(sequence_index, None)
            for sequence in request.sequences:
                self._rows.set_followers(sequence, [index for index in sequence.followers if index != sequence_index])
            self._release_unused(request)

    def start(self, request: RequestState, wave: list[int], now_s: float) -> None:
        """Gives some of a request's dormant sequences their places in the batch."""
        job, was_running = request.job, bool(request.sequences)
        if job.decoding.beams:
            request.search = BeamSearch(job.decoding)
            self.events.append(BeamStep(job.id, 0, [], request.search.leaves, is_last=False))
        self._rows.wake(request, wave)
        if not was_running:
            self._encoder_inputs.open(request)
        self._capacity.update(request)
        if job.wants_metrics:
            self.wanting_metrics.add(request)
        if not request.has_started:
            request.has_started = True
            self.events.append(Started(job.id, now_s, request.num_cached_at_start))
            self.tally.num_started += 1
            self.tally.queue_time_s += now_s - job.arrival_s

    def pause_newest(self, request: RequestState) -> None:
        """Frees one place of a request's: that of the sequence which has the least to lose, or of its beams."""
        if leader := next((sequence for sequence in request.sequences if sequence.followers), None):
            request.dormant[leader.followers[-1]] = []
            self._rows.set_followers(leader, leader.followers[:-1])
            self._release_unused(request)
        else:
            self.pause(request, request.newest)
            self.tally.num_paused += not request.sequences

    def pause(self, request: RequestState, sequences: list[Sequence], *, is_sound: bool = True) -> None:
        """Queues running sequences again, to resume from their tokens. Beams start over."""
        for sequence in sequences.copy():
            request.dormant[sequence.index] = [] if request.search else sequence.tokens[len(request.job.prompt) :]
            self._close(sequence, is_sound)
        self._release_unused(request, is_sound)

    def finish(self, sequence: Sequence) -> None:
        """Ends one sequence, and with it the request if it was the last."""
        request = sequence.request
        request.longest_finished = max(request.longest_finished, len(sequence.tokens) - len(request.job.prompt))
        self._close(sequence)
        self._release_unused(request)

    def fail(self, request: RequestState, message: str, *, is_sound: bool = True) -> None:
        """Ends a request with an error."""
        self.events.append(Failed(request.job.id, message, is_refusal=is_sound))
        self.end(request, is_sound=is_sound)

    def end(self, request: RequestState, *, is_sound: bool = True) -> None:
        """Ends all of a request's sequences. It makes no event."""
        for sequence in request.sequences.copy():
            self._close(sequence, is_sound)
        request.dormant.clear()
        self._release_unused(request, is_sound)

    def _close(self, sequence: Sequence, is_sound: bool = True) -> None:
        """Takes back a sequence's row and blocks. Any that were to fork off it are dormant again."""
        self._rows.close(sequence, is_sound=is_sound)
        if self._drafter:
            self._drafter.close(sequence)
        sequence.request.sequences.remove(sequence)
        sequence.request.dormant |= {index: [] for index in sequence.followers}

    def _release_unused(self, request: RequestState, is_sound: bool = True) -> None:
        """Frees the places of a request that has lost sequences, and all else that it no longer needs."""
        if not request.sequences:
            request.search = None
            self.wanting_metrics.discard(request)
            self._encoder_inputs.close(request, is_sound)
            if not request.dormant:
                del self.requests[request.job.id]
                self.tally.num_completed += 1
                assert self.requests or self._is_all_free(), "the last request has left blocks or states held"
        self._capacity.update(request)

    def _is_all_free(self) -> bool:
        """Whether no block and no recurrent state is held, in the target's cache or the draft model's."""
        return self._cache.is_all_free and (self._drafter is None or self._drafter.cache.blocks.is_all_free)
