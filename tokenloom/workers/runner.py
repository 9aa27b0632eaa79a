"""Runs steps on one rank. It owns every tensor; the scheduler owns the numbers that index them."""

from collections.abc import Callable
from functools import lru_cache, partial
from itertools import accumulate, chain, repeat

import torch
from torch import Tensor

from tokenloom.kernels.interface import Batch, Kernels, LayerCache
from tokenloom.models.decoder import Decoder
from tokenloom.sampling.sampler import Sampler, from_bytes, to_bytes
from tokenloom.sampling.settings import Decoding, Details, Sampling, Stops, Wanted
from tokenloom.workers.step import Limits, PromptScores, RowFork, RowStart, Step, StepResult

NUM_CAPTURES = 64  # forward passes kept, by token count
NUM_SCORED_AT_ONCE = 48  # prompt positions whose logits exist at one time


class ModelRunner:
    def __init__(self, decoder: Decoder, kernels: Kernels, limits: Limits, tokens_per_block: int) -> None:
        spec = decoder.spec
        self.limits, self._decoder, self._kernels = limits, decoder, kernels
        self.keys, self.values = (
            kernels.zeros((spec.num_layers, spec.num_kv_heads, limits.num_blocks, *shape))
            for shape in kernels.kv_block_shapes(spec.head_size, tokens_per_block)
        )
        self._caches = [LayerCache(*layer, tokens_per_block) for layer in zip(self.keys, self.values, strict=True)]
        blocks_per_row = -(-limits.model.max_seq_len // tokens_per_block)
        self._block_table = kernels.zeros((limits.num_rows, blocks_per_row), torch.int32)
        self._inputs = kernels.zeros((3, limits.max_num_tokens), torch.int32)  # tokens, positions, rows
        self._forward_of = lru_cache(NUM_CAPTURES)(self._capture)

        num_logits = max(limits.num_rows, NUM_SCORED_AT_ONCE)
        self._selected = kernels.activations(num_logits, spec.hidden_size)
        self._logits = kernels.zeros((num_logits, spec.vocab_size))
        self._sampler = Sampler(kernels, limits.num_rows, spec.vocab_size)

    def warm_up(self) -> None:
        """Runs every kernel once, so that none compiles during a request. The block it writes is not yet in use."""
        decoding = Decoding(1, Stops(2), Sampling(), Wanted(num_top=1, prompt_log_probs=True))
        step = Step([0], [0], [1], [0], [0], [(0, [0])], [RowStart(0, decoding, 0, [0])], [(0, 0, [0])])
        self.forward(step)
        self.sample(step)

    def forward(self, step: Step) -> None:
        for source, target in step.copies:
            self.keys[:, :, target], self.values[:, :, target] = self.keys[:, :, source], self.values[:, :, source]
        block_table = self._block_table.numpy()
        for row, first, blocks in step.new_blocks:
            block_table[row, first : first + len(blocks)] = blocks

        positions, rows = step.starts, step.rows
        if len(step.tokens) > len(rows):
            spans = zip(step.starts, step.counts, strict=True)
            positions = list(chain.from_iterable(range(start, start + count) for start, count in spans))
            rows = list(chain.from_iterable(map(repeat, step.rows, step.counts)))
        self._inputs.numpy()[:, : len(step.tokens)] = step.tokens, positions, rows
        self._forward_of(len(step.tokens))()

    def sample(self, step: Step) -> StepResult:
        """The second phase of a step, on what `forward` left."""
        for change in step.row_changes:
            match change:
                case RowStart(row, decoding, sequence_index, tokens):
                    self._sampler.start(row, decoding, sequence_index, tokens)
                case RowFork(source, row):
                    self._sampler.fork(source, row)
        ends = list(accumulate(step.counts))
        scores = [(entry, self._score(step, entry, ends[entry], following)) for entry, following in step.scored]

        wanted = {entry: self._sampler.decodings[step.rows[entry]].wanted for entry in step.sampled}
        now = [entry for entry in step.sampled if not wanted[entry].callback]
        later = [entry for entry in step.sampled if wanted[entry].callback]
        logits = self._logits_at([ends[entry] - 1 for entry in now + later])
        deferred = dict(zip(later, map(to_bytes, logits[len(now) :]), strict=True)) if later else {}
        raw = {i: to_bytes(logits[i]) for i, entry in enumerate(now) if wanted[entry].generation_logits}

        result = self._draw(step, now, logits[: len(now)], raw)
        result.prompt_scores, result.deferred = scores, deferred
        return result

    def sample_deferred(self, step: Step, raw: dict[int, bytes], edited: dict[int, bytes]) -> StepResult:
        """Samples entries of an earlier step, whose rows have waited for a callback to edit their logits."""
        logits = self._logits[: len(edited)]
        for row, data in zip(logits, edited.values(), strict=True):
            row.copy_(from_bytes(data))
        decodings = self._sampler.decodings
        kept = {i: raw[entry] for i, entry in enumerate(edited) if decodings[step.rows[entry]].wanted.generation_logits}
        return self._draw(step, list(edited), logits, kept)

    def _capture(self, num_tokens: int) -> Callable[[], None]:
        tokens, positions, rows = self._inputs[:, :num_tokens]
        batch = Batch(tokens, positions, rows, self._block_table)
        return self._kernels.capture(partial(self._decoder.forward, batch, self._caches))

    def _logits_at(self, indexes: list[int]) -> Tensor:
        """The logits of these tokens of the batch, valid until the next call."""
        selected, logits = self._selected[: len(indexes)], self._logits[: len(indexes)]
        if indexes:
            selected.copy_(self._decoder.hidden.index_select(0, torch.tensor(indexes)))
            self._decoder.logits(selected, logits)
        return logits

    def _draw(self, step: Step, entries: list[int], logits: Tensor, raw: dict[int, bytes]) -> StepResult:
        if not entries:
            return StepResult([], [], [])
        ends = list(accumulate(step.counts))
        samples = self._sampler.sample(
            logits,
            rows=[step.rows[entry] for entry in entries],
            positions=[step.starts[entry] + step.counts[entry] for entry in entries],
            last_tokens=[step.tokens[ends[entry] - 1] for entry in entries],
        )
        for i, data in raw.items():
            samples.details.setdefault(i, Details()).logits = data
        return StepResult(entries, *samples)

    def _score(self, step: Step, entry: int, end: int, following: list[int]) -> PromptScores:
        wanted = self._sampler.decodings[step.rows[entry]].wanted
        first, scores, parts = end - step.counts[entry], PromptScores(step.starts[entry]), []
        for start in range(first, end, NUM_SCORED_AT_ONCE):
            logits = self._logits_at(list(range(start, min(end, start + NUM_SCORED_AT_ONCE))))
            if wanted.context_logits:
                parts.append(to_bytes(logits))
            if wanted.prompt_log_probs and (targets := following[start - first :][: len(logits)]):
                log_probs, tops = self._sampler.score(logits[: len(targets)], targets, wanted.num_top)
                scores.log_probs += log_probs
                scores.tops += tops
        scores.logits = b"".join(parts)
        return scores
