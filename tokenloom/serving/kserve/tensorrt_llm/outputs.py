"""The outputs that TensorRT-LLM's models share: log probs, logits, indices, counts and metrics."""

import time
from dataclasses import dataclass, field
from datetime import timedelta

import numpy as np

from tokenloom.api.response import RawLogits, Result
from tokenloom.api.stats import RequestPerfMetrics
from tokenloom.serving.kserve.forms import fields
from tokenloom.serving.kserve.tensorrt_llm.rows import Row
from tokenloom.serving.kserve.tensors import DTYPES, Array, Tensors, padded, stacked
from tokenloom.text.generation import Delta, Update

OUTPUTS = [
    *fields("FP32", "cum_log_probs", (-1,)),
    *fields("FP32", "output_log_probs", (-1, -1)),
    *fields("INT32", "batch_index sequence_index"),
    *fields("FP32", "context_logits", (-1, -1)),
    *fields("FP32", "generation_logits", (-1, -1, -1)),
    *fields("INT32", "num_input_tokens num_output_tokens"),
    *fields("INT32", "kv_cache_alloc_new_blocks kv_cache_reused_blocks kv_cache_alloc_total_blocks"),
    *fields("INT64", "arrival_time_ns first_scheduled_time_ns first_token_time_ns last_token_time_ns"),
    *fields("FP32", "acceptance_rate"),
    *fields("INT32", "total_accepted_draft_tokens total_draft_tokens"),
]
OUTPUT_DTYPES = {each.name: DTYPES[each.datatype] for each in OUTPUTS}


@dataclass
class Beam:
    """Holds one beam's tokens, with their text and log probs. A sequence that is sampled has one beam."""

    token_ids: list[int] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    cum_log_prob: float = 0.0

    def add(self, delta: Delta) -> None:
        self.token_ids += delta.token_ids
        self.texts.append(delta.text)
        self.log_probs += (scores[token].logprob for token, scores in zip(delta.token_ids, delta.logprobs, strict=True))
        self.cum_log_prob = delta.cumulative_logprob or 0.0


class Output:
    """Holds what one sequence or beam search has generated since its last reply."""

    def __init__(self, row: Row, sequence_index: int) -> None:
        self.row, self.sequence_index = row, sequence_index
        self.beams: list[Beam] = []
        self.is_finished = False
        self._logits: list[RawLogits] = []
        self._latest = Result()

    def add(self, update: Update) -> None:
        """Adds the sequence's next update. That of a beam search has the beams whole."""
        assert update.result is not None
        if self.row.has_beams or not self.beams:
            self.beams = [Beam() for _ in update.deltas]
        for beam, delta in zip(self.beams, update.deltas, strict=True):
            beam.add(delta)
        self.is_finished, self._latest = bool(update.deltas[0].finish_reason), update.result
        if update.result.raw_generation_logits is not None:
            self._logits.append(update.result.raw_generation_logits)

    def tensors(self) -> Tensors:
        """Returns the outputs that the row has asked for, without the batch dimension."""
        row, latest = self.row, self._latest
        numbers: dict[str, float] = {"batch_index": row.index, "sequence_index": self.sequence_index}
        if row.asks("return_num_input_tokens"):
            numbers["num_input_tokens"] = len(row.generation.prompt)
        if row.asks("return_num_output_tokens"):  # as upstream counts them, with the echo
            numbers["num_output_tokens"] = sum(len(row.echo) + len(beam.token_ids) for beam in self.beams)
        if latest.request_perf_metrics:
            numbers |= _numbers_of(latest.request_perf_metrics, self.is_finished)
        tensors: Tensors = {name: np.array([number], OUTPUT_DTYPES[name]) for name, number in numbers.items()}
        tensors["cum_log_probs"] = np.array([beam.cum_log_prob for beam in self.beams], np.float32)
        tensors["output_log_probs"] = padded([beam.log_probs for beam in self.beams], 0, np.float32)
        if latest.raw_context_logits is not None:
            tensors["context_logits"] = latest.raw_context_logits.to_array()
        if self._logits:
            tensors["generation_logits"] = self._generation_logits()
        return tensors

    def _generation_logits(self) -> Array:
        """Returns [steps, 1, vocab] on a stream, and otherwise [beams, max_tokens, vocab], as the executor does."""
        if self.row.has_beams or self.row.is_streamed:
            return self._logits[-1].to_array()
        steps = [step for logits in self._logits for step in logits.groups[0]]
        return RawLogits([steps], (1, self.row.generation.request.max_tokens, self._logits[0].shape[-1])).to_array()


def shared_tensors(outputs: list[Output]) -> Tensors:
    """Returns a reply's tensors, with an entry for each output. Where its row has not asked for one, that is zeros."""
    entries = [output.tensors() for output in outputs]
    return {name: stacked([entry.get(name) for entry in entries]) for name in set().union(*entries)}


def _numbers_of(metrics: RequestPerfMetrics, is_finished: bool) -> dict[str, float]:
    blocks, timing, drafts = metrics.kv_cache_metrics, metrics.timing_metrics, metrics.speculative_decoding
    # The executor notes only the end of a whole request, which may come after that of this sequence.
    last_token_ns = _ns(timing.last_token_time) or (time.monotonic_ns() if is_finished else 0)
    return {
        "kv_cache_alloc_new_blocks": blocks.num_new_allocated_blocks,
        "kv_cache_reused_blocks": blocks.num_reused_blocks,
        "kv_cache_alloc_total_blocks": blocks.num_total_allocated_blocks,
        "arrival_time_ns": _ns(timing.arrival_time),
        "first_scheduled_time_ns": _ns(timing.first_scheduled_time),
        "first_token_time_ns": _ns(timing.first_token_time),
        "last_token_time_ns": last_token_ns,
        "acceptance_rate": drafts.acceptance_rate,
        "total_accepted_draft_tokens": drafts.total_accepted_draft_tokens,
        "total_draft_tokens": drafts.total_draft_tokens,
    }


def _ns(moment: timedelta) -> int:
    return moment // timedelta(microseconds=1) * 1000
