"""Keeps responses until a caller takes them."""

from itertools import chain

from tokenloom.api.response import Response
from tokenloom.executor.waiting import ANY, Waiters


class Outbox:
    """Keeps the responses that `await_responses` has yet to take, by request id."""

    def __init__(self) -> None:
        self.last_id = 0  # the highest request id that has been given out
        self.failure: str | None = None  # why no more requests can be answered
        self._open: set[int] = set()
        self._ready: dict[int, list[Response]] = {}
        self._num_ready = 0
        self._waiters = Waiters()

    def expect(self, request_id: int) -> None:
        """Notes that a request's responses will come here, so that `wait_for` waits for them."""
        self._open.add(request_id)

    def put(self, response: Response) -> None:
        request_id = response.request_id
        if ready := self._ready.get(request_id):
            ready.append(response)
        else:
            self._ready[request_id] = [response]
            self._waiters.wake(request_id)
        if not self._num_ready:
            self._waiters.wake(ANY)
        self._num_ready += 1
        if response.is_last:
            self._open.discard(request_id)

    def num_ready(self, request_id: int | None) -> int:
        return self._num_ready if request_id is None else len(self._ready.get(request_id, ()))

    async def take_all(self, deadline: float | None) -> list[Response]:
        """Waits for any response, or for the deadline, and takes all that are ready."""
        await self._waiters.wait(ANY, lambda: self._num_ready, deadline)
        ready, self._ready, self._num_ready = self._ready, {}, 0
        return list(chain.from_iterable(ready.values()))

    async def wait_for(self, request_id: int, deadline: float | None) -> None:
        """Waits until a request has a response or can get no more, or until the deadline."""
        await self._waiters.wait(
            request_id, lambda: request_id in self._ready or request_id not in self._open, deadline
        )

    def take(self, request_id: int) -> list[Response]:
        """Takes a request's ready responses. An id that is finished or unknown gets an error response."""
        responses = self._ready.pop(request_id, [])
        self._num_ready -= len(responses)
        if responses or request_id in self._open:
            return responses
        if 0 < request_id <= self.last_id:
            return [Response(request_id, f"ReqId {request_id} has already been processed and was terminated.")]
        return [Response(request_id, f"ReqId {request_id} was never issued by this executor.")]

    def discard(self, request_id: int) -> None:
        """Forgets a request, and the responses that it has had."""
        self._open.discard(request_id)
        self._num_ready -= len(self._ready.pop(request_id, ()))

    def close(self) -> None:
        """Ends every wait, now and later. Responses that are ready can still be taken."""
        self._waiters.close()
