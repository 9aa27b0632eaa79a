"""Rank 0's side of a step: it tells the other ranks, runs the last stage, and alone samples."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate

import msgspec
import numpy as np
from msgspec.structs import replace
from torch import Tensor

from tokenloom.api.config import ExecutorConfig
from tokenloom.kernels.transfer import download, upload
from tokenloom.messages.limits import Limits
from tokenloom.messages.step import PromptScores, RowFork, RowStart, Step, StepResult
from tokenloom.models.lora.reading import read_adapter
from tokenloom.models.spec import ModelSpec
from tokenloom.sampling.grammars import Grammars
from tokenloom.sampling.sampler import Sampler
from tokenloom.workers.model_worker import ModelWorker

Pending = Callable[[], StepResult]  # waits for the device


class ModelRunner:
    def __init__(self, worker: ModelWorker, spec: ModelSpec, config: ExecutorConfig, num_threads: int) -> None:
        self.worker, self._device = worker, worker.kernels.device
        self._sampler = Sampler(worker.kernels, worker.limits.num_rows, worker.limits.model.vocab_size, num_threads)
        guidance = config.guided_decoding_config
        self.compile = Grammars(worker.limits.model, guidance.tokenizer_str if guidance else None).compile
        self.read_adapter = partial(read_adapter, spec=spec, max_rank=config.peft_cache_config.max_adapter_size)

    @property
    def limits(self) -> Limits:
        return self.worker.limits

    def launch(self, step: Step) -> Pending:
        """Starts as much of a step as takes no waiting. Results must be asked for in the order of their launches."""
        world = self.worker.world
        sent = world.announce(msgspec.msgpack.encode(replace(step, row_changes=[])) if world.size > 1 else b"")

        def start() -> Pending:
            sent()
            return self.queue(step)

        return start() if self.limits.runs_ahead else lambda: start()()

    def queue(self, step: Step) -> Pending:
        """This rank's own work. Only a prompt's scores make it wait for the device."""
        encoded = self.worker.forward(step, self._sampler.drawn)
        read_encoded = download(*encoded.values()) if encoded else list
        for change in step.row_changes:
            match change:
                case RowStart(row, decoding, sequence_index, tokens):
                    self._sampler.start(row, decoding, sequence_index, tokens)
                case RowFork(source, row):
                    self._sampler.fork(source, row)
        scores = [(entry, self._score(step, entry, following)) for entry, following in step.scored]

        entries = step.sampled
        logits, after_drafts = self.worker.sampled_logits(step).tensor_split([len(entries)])
        wanted = [self._sampler.decodings[step.rows[entry]].output for entry in entries]
        shown = [i for i, each in enumerate(wanted) if each.callback or each.generation_logits]
        read_raw = download(logits[upload(shown, self._device)]) if shown else None
        now = [i for i, each in enumerate(wanted) if not each.callback]
        chosen = logits if len(now) == len(logits) else logits[upload(now, self._device)]
        read_draws = self._draw(step, [entries[i] for i in now], chosen)

        def finish() -> StepResult:
            raw = {entries[i]: _to_bytes(x) for i, x in zip(shown, read_raw()[0], strict=True)} if read_raw else {}
            result = read_draws(raw)
            if step.drafts:
                self._follow_drafts(step, after_drafts, result)
            result.prompt_scores = scores
            result.encoded = dict(zip(encoded, map(_to_bytes, read_encoded()), strict=True))
            result.deferred = {entries[i]: raw[entries[i]] for i in shown if wanted[i].callback}
            return result

        return finish

    def sample_deferred(self, step: Step, raw: dict[int, bytes], edited: dict[int, bytes]) -> StepResult:
        """Samples entries of an earlier step, whose rows have waited for a callback to edit their logits."""
        logits = upload([np.frombuffer(data, np.float32) for data in edited.values()], self._device, np.float32)
        return self._draw(step, list(edited), logits)(raw)

    def close(self) -> None:
        """Releases the other ranks. Every step that was launched must have been finished."""
        self.worker.world.announce(b"")()
        self.worker.close()

    def _follow_drafts(self, step: Step, logits: Tensor, result: StepResult) -> None:
        """Draws on, a position at a time, while the draws are what was drafted: just as without a draft, but sooner."""
        ends, latest = list(accumulate(step.counts)), result
        first_rows = dict(zip(step.drafts, accumulate(step.drafts.values(), initial=0), strict=False))
        for offset in range(max(step.drafts.values())):
            agreeing = [
                entry
                for entry, token in zip(latest.entries, latest.tokens, strict=True)
                if offset < (count := step.drafts.get(entry, 0)) and token == step.tokens[ends[entry] - count + offset]
            ]
            if not agreeing:
                return
            chosen = logits[upload([first_rows[entry] + offset for entry in agreeing], self._device)]
            result.extend(latest := self._draw(step, agreeing, chosen, offset + 1)({}))

    def _draw(
        self, step: Step, entries: list[int], logits: Tensor, num_accepted: int = 0
    ) -> Callable[[dict[int, bytes]], StepResult]:
        """The call that it returns takes the model's own logits by entry."""
        if not entries:
            return lambda _: StepResult([], [], [])
        firsts, counts = list(accumulate(step.counts, initial=0)), step.sure_counts
        rows = [step.rows[entry] for entry in entries]
        positions = [step.starts[entry] + counts[entry] + num_accepted for entry in entries]
        last_tokens = [step.tokens[firsts[entry] + counts[entry] + num_accepted - 1] for entry in entries]
        read = self._sampler.sample(logits, rows, positions, last_tokens)
        # Looked up now: by the time of the read, the next step may have given these rows to others.
        shown = [i for i, row in enumerate(rows) if self._sampler.decodings[row].output.generation_logits]

        def finish(raw: dict[int, bytes]) -> StepResult:
            samples = read()
            for i in shown:
                samples.extras[i].logits = raw[entries[i]]
            return StepResult(entries, *samples)

        return finish

    def _score(self, step: Step, entry: int, following: list[int]) -> PromptScores:
        wanted = self._sampler.decodings[step.rows[entry]].output
        scores, parts = PromptScores(step.starts[entry]), []
        for logits in self.worker.prompt_logits(step, entry):
            if wanted.context_logits:
                parts.append(_to_bytes(logits))
            if wanted.prompt_log_probs and (targets := following[len(scores.log_probs) :][: len(logits)]):
                log_probs, tops = self._sampler.score(logits[: len(targets)], targets, wanted.num_top)
                scores.log_probs += log_probs
                scores.tops += tops
        scores.logits = b"".join(parts)
        return scores


def _to_bytes(logits: Tensor) -> bytes:
    return logits.cpu().numpy().tobytes()
