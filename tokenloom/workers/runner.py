"""Rank 0's side of a step: it tells the other ranks, runs the last stage, and alone samples."""

from itertools import accumulate

import msgspec
import torch
from torch import Tensor

from tokenloom.sampling.sampler import Sampler, from_bytes, to_bytes
from tokenloom.workers.stage import Stage
from tokenloom.workers.step import PromptScores, RowFork, RowStart, Step, StepResult


class ModelRunner:
    """`launch` may run ahead by a step for each pipeline stage. `forward` and `sample` follow in the same order."""

    def __init__(self, stage: Stage) -> None:
        self.stage, self.limits = stage, stage.limits
        self._sampler = Sampler(stage.kernels, stage.limits.num_rows, stage.limits.model.vocab_size)

    def launch(self, step: Step) -> None:
        if self.stage.world.size > 1:
            self.stage.world.announce(msgspec.msgpack.encode(msgspec.structs.replace(step, row_changes=[])))

    def forward(self, step: Step) -> None:
        self.stage.forward(step)

    def sample(self, step: Step) -> StepResult:
        for change in step.row_changes:
            match change:
                case RowStart(row, decoding, sequence_index, tokens):
                    self._sampler.start(row, decoding, sequence_index, tokens)
                case RowFork(source, row):
                    self._sampler.fork(source, row)
        scores = [(entry, self._score(step, entry, following)) for entry, following in step.scored]

        logits, entries = self.stage.sampled_logits(step), step.sampled
        wanted = [self._sampler.decodings[step.rows[entry]].wanted for entry in entries]
        raw = {
            entries[i]: to_bytes(logits[i]) for i, each in enumerate(wanted) if each.callback or each.generation_logits
        }
        now = [i for i, each in enumerate(wanted) if not each.callback]
        result = self._draw(step, [entries[i] for i in now], logits if len(now) == len(logits) else logits[now], raw)
        result.prompt_scores = scores
        result.deferred = {entry: raw[entry] for entry, each in zip(entries, wanted, strict=True) if each.callback}
        return result

    def sample_deferred(self, step: Step, raw: dict[int, bytes], edited: dict[int, bytes]) -> StepResult:
        """Samples entries of an earlier step, whose rows have waited for a callback to edit their logits."""
        logits = torch.stack([from_bytes(data) for data in edited.values()]) if edited else torch.empty(0)
        return self._draw(step, list(edited), logits, raw)

    def close(self) -> None:
        """Releases the other ranks. Every step that was launched must have been run."""
        self.stage.world.announce(b"")
        self.stage.world.flush()

    def _draw(self, step: Step, entries: list[int], logits: Tensor, raw: dict[int, bytes]) -> StepResult:
        if not entries:
            return StepResult([], [], [])
        ends, rows = list(accumulate(step.counts)), [step.rows[entry] for entry in entries]
        positions = [step.starts[entry] + step.counts[entry] for entry in entries]
        samples = self._sampler.sample(logits, rows, positions, [step.tokens[ends[entry] - 1] for entry in entries])
        for i, details in samples.details.items():
            if self._sampler.decodings[rows[i]].wanted.generation_logits:
                details.logits = raw[entries[i]]
        return StepResult(entries, *samples)

    def _score(self, step: Step, entry: int, following: list[int]) -> PromptScores:
        wanted = self._sampler.decodings[step.rows[entry]].wanted
        scores, parts = PromptScores(step.starts[entry]), []
        for logits in self.stage.prompt_logits(step, entry):
            if wanted.context_logits:
                parts.append(to_bytes(logits))
            if wanted.prompt_log_probs and (targets := following[len(scores.log_probs) :][: len(logits)]):
                log_probs, tops = self._sampler.score(logits[: len(targets)], targets, wanted.num_top)
                scores.log_probs += log_probs
                scores.tops += tops
        scores.logits = b"".join(parts)
        return scores
