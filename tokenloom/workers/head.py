"""Turns some of a pass's hidden states into logits. Each rank computes its share of them, and rank 0 gathers all."""

from functools import partial

from torch import Tensor

from tokenloom.kernels.interface import Kernels
from tokenloom.kernels.transfer import upload
from tokenloom.messages.limits import MAX_DRAFT_TOKENS, Limits
from tokenloom.models.split import share
from tokenloom.models.stack import Decoder
from tokenloom.workers.distributed.communicator import Communicator
from tokenloom.workers.graph_runner import GraphRunner

NUM_SCORED_AT_ONCE = 48  # prompt positions whose logits exist at one time


def max_num_logits(limits: Limits) -> int:
    """Returns the most tokens that go through the head at one time."""
    return limits.num_rows + max(MAX_DRAFT_TOKENS, NUM_SCORED_AT_ONCE)


class Head:
    """Holds the buffers and the captures of a model's head."""

    def __init__(
        self, decoder: Decoder, kernels: Kernels, communicator: Communicator, limits: Limits, is_leader: bool
    ) -> None:
        self._decoder, self._device, self._communicator = decoder, kernels.device, communicator
        shard, vocab_size = decoder.shard, decoder.shard.spec.vocab_size
        num_logits = max_num_logits(limits) if shard.has_head else 1
        self._selected = kernels.activations(num_logits, decoder.hidden.shape[1])
        self._logits = kernels.zeros((num_logits, vocab_size if is_leader else 1))
        widest_share = -(-vocab_size // shard.tp_size) if shard.tp_size > 1 else 1
        self._in_transit = kernels.zeros((num_logits * widest_share,))  # one rank's logits, on their way to rank 0
        self._of_leading = GraphRunner(kernels, partial(self._launch, decoder.hidden))
        self._of_selected = GraphRunner(kernels, partial(self._launch, self._selected))

    @property
    def graph_runners(self) -> list[GraphRunner]:
        return [self._of_leading, self._of_selected]

    def capture_buckets(self, max_num_tokens: int) -> None:
        for passes in self.graph_runners:
            passes.capture_buckets(min(max_num_tokens, len(self._selected)))

    def logits_at(self, indexes: list[int]) -> Tensor:
        """Returns the logits of these rows of the decoder's `hidden`. Only rank 0 gets them, until its next call."""
        count = len(indexes)
        logits = self._logits[:count]
        if not indexes:
            return logits
        if indexes == list(range(count)):  # as in a step that only decodes
            self._of_leading.run(self._of_leading.padded(count))
        else:
            self._selected[:count] = self._decoder.hidden.index_select(0, upload(indexes, self._device))
            self._of_selected.run(self._of_selected.padded(count))
        self._gather(logits, count)
        return logits

    def close(self) -> None:
        for passes in self.graph_runners:
            passes.close()

    def _launch(self, hidden: Tensor, count: int) -> None:
        shard = self._decoder.shard
        out = self._transit_rows(count, shard.vocab) if shard.tp_rank else self._logits[:count, : len(shard.vocab)]
        self._decoder.logits(hidden[:count], out)

    def _gather(self, logits: Tensor, count: int) -> None:
        """Brings the other ranks' columns into rank 0's logits."""
        shard = self._decoder.shard
        if shard.tp_rank:
            self._communicator.send(self._transit_rows(count, shard.vocab), 0)
            return
        for tp_rank in range(1, shard.tp_size):
            columns = share(shard.spec.vocab_size, shard.tp_size, tp_rank)
            self._communicator.receive(received := self._transit_rows(count, columns), tp_rank)
            logits[:, columns.start : columns.stop] = received

    def _transit_rows(self, count: int, columns: range) -> Tensor:
        return self._in_transit[: count * len(columns)].view(count, -1)
