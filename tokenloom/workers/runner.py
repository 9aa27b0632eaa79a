"""Rank 0's side of the model: it announces each step to the other ranks, runs its own share, and alone samples."""

from functools import partial

import numpy as np
from msgspec.structs import replace

from tokenloom.api.config import ExecutorConfig
from tokenloom.kernels.transfer import upload
from tokenloom.messages.limits import Limits
from tokenloom.messages.step import DraftStep, Guess, Step, StepResult
from tokenloom.models.lora.reading import read_adapter
from tokenloom.models.pooling.pooler import Pooler
from tokenloom.sampling.grammars import Grammars
from tokenloom.sampling.sampler import Sampler
from tokenloom.workers.announcements import announce
from tokenloom.workers.draft_runner import DraftRunner
from tokenloom.workers.model_worker import ModelWorker
from tokenloom.workers.samples_in_flight import SamplesInFlight
from tokenloom.workers.step_in_flight import StepInFlight


class ModelRunner:
    """Runs the batcher's steps on rank 0's model worker and sampler, and announces them to the other ranks."""

    def __init__(
        self,
        worker: ModelWorker,
        config: ExecutorConfig,
        num_threads: int,
        grammars: Grammars,
        draft: ModelWorker | None = None,
        pooler: Pooler | None = None,
    ) -> None:
        self.worker, self._pooler = worker, pooler
        vocab_size, max_lora_rank = worker.limits.model.vocab_size, config.peft_cache_config.max_adapter_size
        self._sampler = Sampler(worker.kernels, worker.limits.num_rows, vocab_size, num_threads)
        self._draft = DraftRunner(draft, self._sampler, vocab_size) if draft else None
        # `Preparation` calls these two on its threads.
        self.compile = grammars.compile
        self.read_adapter = partial(read_adapter, spec=worker.shard.spec, max_lora_rank=max_lora_rank)

    @property
    def limits(self) -> Limits:
        return self.worker.limits

    def launch(self, step: Step) -> StepInFlight:
        """Announces a step, and starts it at once if steps overlap. Steps must be waited for in this order."""
        wait_until_sent = announce(self.worker.world, replace(step, row_changes=[]))  # only the sampler reads those
        in_flight = StepInFlight(step, self.worker, self._sampler, self._pooler, wait_until_sent)
        if self.limits.can_overlap:
            in_flight.start()
        return in_flight

    def guess(self, draft_step: DraftStep) -> list[Guess]:
        """Runs a step of the draft model, and returns its guesses. The other ranks take no part."""
        assert self._draft is not None
        return self._draft.run(draft_step)

    def warm_up(self, step: Step) -> None:
        """Runs a step without announcing it, while the other ranks run the same of their own accord."""
        StepInFlight(step, self.worker, self._sampler, self._pooler, lambda: None).wait()

    def sample_deferred(self, step: Step, raw: dict[int, bytes], edited: dict[int, bytes]) -> StepResult:
        """Samples entries of an earlier step, whose rows have waited for a callback to edit their logits."""
        rows = [np.frombuffer(data, np.float32) for data in edited.values()]
        logits = upload(rows, self.worker.kernels.device, np.float32)
        return SamplesInFlight(self._sampler, step, list(edited), logits).wait(raw)

    def close(self) -> None:
        self.worker.close()
        if self._draft:
            self._draft.worker.close()
