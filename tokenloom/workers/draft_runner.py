"""Runs the draft model. Rank 0 holds all of it, so the other ranks see only its guesses, as tokens of a step."""

import math

from tokenloom.messages.step import DraftStep, Guess
from tokenloom.sampling.sampler import Sampler
from tokenloom.workers.model_worker import ModelWorker


class DraftRunner:
    """Runs draft steps on the draft model's worker, and draws their guesses with the target's sampler."""

    def __init__(self, worker: ModelWorker, sampler: Sampler, vocab_size: int) -> None:
        """Takes the size of the target's vocabulary. Either model may have padded its own."""
        self.worker, self._sampler = worker, sampler
        self._num_shared = min(vocab_size, worker.limits.model.vocab_size)
        self._logits = worker.kernels.zeros((worker.limits.num_rows, vocab_size))

    def run(self, draft_step: DraftStep) -> list[Guess]:
        """Returns a guess for each sampled entry. It waits for the device, unless the step only catches up."""
        step, num_shared = draft_step.step, self._num_shared
        self.worker.forward(step)
        if not step.sampled:
            return []
        logits = self._logits[: len(step.sampled)]
        logits[:, :num_shared] = self.worker.sampled_logits(step)[:, :num_shared]
        logits[:, num_shared:] = -math.inf
        positions = [step.starts[entry] + step.counts[entry] for entry in step.sampled]
        tokens, log_probs, _ = self._sampler.guess(logits, draft_step.target_rows, positions).wait()
        return list(map(Guess, tokens, log_probs))
