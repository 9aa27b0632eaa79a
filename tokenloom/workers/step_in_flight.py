"""A step on rank 0, from its launch until its result is read.

All work is first queued on the device and read back later, so that a GPU can be given the next step in between.
"""

from collections.abc import Callable, Iterator
from itertools import accumulate

import numpy as np
from torch import Tensor

from tokenloom.kernels.transfer import download, upload
from tokenloom.messages.step import PromptScores, Step, StepResult
from tokenloom.models.pooling.pooler import Pooler
from tokenloom.sampling.sampler import Sampler, select_rows
from tokenloom.workers.model_worker import ModelWorker
from tokenloom.workers.samples_in_flight import DraftCheck, SamplesInFlight


class StepInFlight:
    """A step that the other ranks have been told of. `wait` returns its result."""

    def __init__(
        self,
        step: Step,
        worker: ModelWorker,
        sampler: Sampler,
        pooler: Pooler | None,
        wait_until_sent: Callable[[], None],
    ) -> None:
        self._step, self._worker, self._sampler, self._pooler = step, worker, sampler, pooler
        self._wait_until_sent = wait_until_sent
        self._has_started = False

    def start(self) -> None:
        """Queues the forward pass and the sampling. It waits for the device only if a prompt's scores are wanted."""
        step, worker, sampler = self._step, self._worker, self._sampler
        self._has_started = True
        self._wait_until_sent()
        self._encoder_outputs = _Downloads(worker.forward(step, sampler.drawn))
        sampler.change_rows(step.row_changes)
        self._prompt_scores = [(entry, x) for entry, following in step.scored for x in self._score(entry, following)]
        self._pooled = _HiddenStates(step, worker, sampler) if step.pooled else None
        logits, draft_logits = worker.sampled_logits(step).tensor_split([len(step.sampled)])
        self._start_sampling(logits)
        self._draft_check = DraftCheck(sampler, step, draft_logits) if step.drafts else None

    def wait(self) -> StepResult:
        """Returns the step's result, after starting the step if that has not been done."""
        if not self._has_started:
            self.start()
        raw = self._raw_logits.wait()
        result = self._samples.wait(raw)
        if self._draft_check:
            self._draft_check.extend(result)
        result.prompt_scores, result.encoder_outputs = self._prompt_scores, self._encoder_outputs.wait()
        result.deferred = {entry: raw[entry] for entry in self._deferred}
        if self._pooled and self._pooler:
            self._pooled.pool_into(result, self._pooler)
        return result

    def _start_sampling(self, logits: Tensor) -> None:
        """Takes the logits of the sampled entries, and queues the draws of those that have no callback."""
        step, entries = self._step, self._step.sampled
        options = [self._sampler.decodings[step.rows[entry]].output for entry in entries]
        # The sampler overwrites the logits, so those that the caller is to see are copied first.
        shown = [i for i, each in enumerate(options) if each.callback or each.generation_logits]
        copies = logits[upload(shown, logits.device)] if shown else ()
        self._raw_logits = _Downloads({entries[i]: row for i, row in zip(shown, copies, strict=True)})
        self._deferred = [entries[i] for i in shown if options[i].callback]
        now = [i for i, each in enumerate(options) if not each.callback]
        self._samples = SamplesInFlight(self._sampler, step, [entries[i] for i in now], select_rows(logits, now))

    def _score(self, entry: int, following: list[int]) -> Iterator[PromptScores]:
        """Yields the logits or log probs that a request wants for this step's chunk of its prompt, part by part."""
        step, num_done = self._step, 0
        options = self._sampler.decodings[step.rows[entry]].output
        for logits in self._worker.prompt_logits(step, entry):
            scores = PromptScores(step.starts[entry] + num_done, _to_bytes(logits) if options.context_logits else b"")
            if options.prompt_log_probs and (targets := following[num_done : num_done + len(logits)]):
                scores.log_probs, scores.tops = self._sampler.score(logits[: len(targets)], targets, options.num_top)
            num_done += len(logits)
            yield scores


class _HiddenStates:
    """The hidden states of a step's pooled entries, on their way to the host."""

    def __init__(self, step: Step, worker: ModelWorker, sampler: Sampler) -> None:
        # Looked up now: by the time of the wait, the next step may have given these rows to others.
        self._options = {entry: sampler.decodings[step.rows[entry]].output for entry in step.pooled}
        self._ends = list(accumulate(stop - start for start, stop in step.pooled.values()))
        self._wait = download(worker.pooled_hidden(step))

    def pool_into(self, result: StepResult, pooler: Pooler) -> None:
        """Adds each entry's vector to a result, and its hidden states if its request wants them."""
        (hidden,) = self._wait()
        texts = np.split(hidden.float().numpy(), self._ends[:-1])
        for (entry, options), text in zip(self._options.items(), texts, strict=True):
            assert options.pooling is not None
            result.pooled[entry] = pooler(text, options.pooling)
            if options.encoder_output:
                result.hidden_states[entry] = text.tobytes()


class _Downloads:
    """Tensors on their way to the host. `wait` returns their bytes, under the same keys."""

    def __init__(self, tensors: dict[int, Tensor]) -> None:
        self._keys = list(tensors)
        self._wait = download(*tensors.values()) if tensors else None

    def wait(self) -> dict[int, bytes]:
        return dict(zip(self._keys, map(_to_bytes, self._wait()), strict=True)) if self._wait else {}


def _to_bytes(tensor: Tensor) -> bytes:
    return tensor.cpu().numpy().tobytes()
