"""Runs a forward pass in two parts, so that the tokens whose logits nobody reads leave it once all caches are written.

The trunk takes every token. The wanted ones are then moved to the front of the buffers, where they are an ordinary
smaller batch, and the tail takes only those. Only the last stage does this, and each of its ranks decides from the step
alone, so they agree on their collectives.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate

from tokenloom.kernels.interface import Kernels
from tokenloom.kernels.transfer import upload
from tokenloom.messages.limits import Limits
from tokenloom.messages.step import Step
from tokenloom.models.cache import Cache
from tokenloom.models.residual import Combine
from tokenloom.models.stack import Stack
from tokenloom.workers.graph_runner import GraphRunner
from tokenloom.workers.inputs import Inputs

MIN_SKIPPED = 8  # with fewer tokens, a layer's time goes into reading its weights
MIN_SKIPPED_WITH_BUCKETS = 500  # a GPU needs more tokens to be busy, and each smaller bucket would cost another graph


def min_skipped_on(kernels: Kernels) -> int:
    """Returns how many of a step's tokens must be able to skip the tail for its pass to be split."""
    return MIN_SKIPPED_WITH_BUCKETS if kernels.buckets else MIN_SKIPPED


class SplitPass:
    """Holds the captured trunks and tails of a stack. Each dict is keyed by whether the step has adapters."""

    def __init__(self, stack: Stack, kernels: Kernels, inputs: Inputs, caches: list[Cache], combine: Combine) -> None:
        self._stack, self._device, self._inputs = stack, kernels.device, inputs
        self._min_skipped = min_skipped_on(kernels)

        def launch(part: Callable[..., None], is_adapted: bool, size: int) -> None:
            part(inputs.batch(size, is_adapted, is_decoding=False), caches, combine, inputs.cross_batch(size))

        self.trunks, self.tails = (
            {is_adapted: GraphRunner(kernels, partial(launch, part, is_adapted)) for is_adapted in (False, True)}
            for part in (stack.forward_trunk, stack.forward_tail)
        )

    @property
    def graph_runners(self) -> list[GraphRunner]:
        return [*self.trunks.values(), *self.tails.values()]

    def capture_buckets(self, limits: Limits, is_adapted: bool) -> None:
        """Captures the trunks that are large enough to be run, and the tails of up to a token for each row."""
        if limits.max_num_tokens >= self._min_skipped:
            self.trunks[is_adapted].capture_buckets(limits.max_num_tokens, self._min_skipped)
            self.tails[is_adapted].capture_buckets(min(limits.max_num_tokens, limits.num_rows))

    def tail_counts(self, step: Step, min_skipped: int | None = None) -> list[int] | None:
        """Returns how many of each entry's tokens go through the tail, or None if the step is to run whole."""
        most = len(step.tokens) - (min_skipped or self._min_skipped)
        if len(step.sampled) > most:  # as in every step that only decodes
            return None
        counts = [0] * len(step.counts)
        for entry in step.sampled:
            counts[entry] = 1 + step.drafts.get(entry, 0)
        for entry, _ in step.scored:
            counts[entry] = step.counts[entry]
        for entry, (start, stop) in step.pooled.items():
            counts[entry] = stop - start
        return counts if sum(counts) <= most else None

    def run_tail(self, step: Step, counts: list[int]) -> None:
        """Finishes a step whose trunk has run. The stack's `hidden` then starts with the tokens that `counts` name."""
        ends = list(accumulate(step.counts))
        for entry, (_, stop) in step.pooled.items():  # the tokens of any other entry are its last
            ends[entry] += stop - step.counts[entry]
        spans = zip(ends, counts, strict=True)
        if not (wanted := [index for end, count in spans for index in range(end - count, end)]):
            return
        tails, indexes = self.tails[bool(step.lora_slots)], upload(wanted, self._device)
        self._inputs.keep(indexes, size := tails.padded(len(wanted)))
        self._stack.keep(indexes)
        tails.run(size)
