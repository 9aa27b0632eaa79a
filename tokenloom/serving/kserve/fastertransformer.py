"""The `fastertransformer` model, which takes token ids, and replies at each step with the whole batch so far."""

import math
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.serving.common.service import Service
from tokenloom.serving.kserve.forms import METRICS_LABEL, Form, Reply, check_words, fields, row_of, sampling_of
from tokenloom.serving.kserve.tensors import Array, Tensors
from tokenloom.text.generation import Delta, Generation, Update
from tokenloom.text.params import SamplingParams
from tokenloom.text.prompts import continues_prompt
from tokenloom.text.requests import Overrides

OPTIONS = [
    *fields("UINT32", "runtime_top_k beam_width start_id end_id top_p_reset_ids", optional=True),
    *fields("FP32", "runtime_top_p temperature repetition_penalty presence_penalty len_penalty", optional=True),
    *fields("FP32", "beam_search_diversity_rate top_p_decay top_p_min", optional=True),
    *fields("INT32", "min_length", optional=True),
    *fields("UINT64", "random_seed", optional=True),
    *fields("BOOL", "is_return_log_probs", optional=True),
]
WORD_LISTS = fields("INT32", "bad_words_list stop_words_list", (2, -1), optional=True)
SCORES = [*fields("FP32", "cum_log_probs", (-1,)), *fields("FP32", "output_log_probs", (-1, -1))]
LENGTHS = fields("INT32", "sequence_length", (-1,))

# Maps each sampling input to the field of SamplingConfig that it sets.
SAMPLING = {
    "runtime_top_k": "top_k",
    "runtime_top_p": "top_p",
    "len_penalty": "length_penalty",
    "random_seed": "seed",
    "min_length": "min_tokens",
    **{name: name for name in ("temperature", "repetition_penalty", "presence_penalty", "beam_search_diversity_rate")},
    **{name: name for name in ("top_p_decay", "top_p_min", "top_p_reset_ids")},
}


class InputNames(NamedTuple):
    """Holds a form's names for the three inputs that every form has."""

    ids: str
    lengths: str
    max_tokens: str


@dataclass
class Row:
    """Holds what one row has generated up to the step being replied, and the updates that have come ahead of that."""

    prompt: list[int]
    end_id: int
    beams: list[list[tuple[int, float]]] = field(default_factory=list)  # tokens with their log probs
    ahead: deque[Update] = field(default_factory=deque)
    is_finished: bool = False

    def advance(self, has_beams: bool) -> None:
        """Applies the row's next update, if it has one."""
        if self.ahead:
            update = self.ahead.popleft()
            if has_beams or not self.beams:
                self.beams = list(map(_tokens_with_log_probs, update.deltas))
            else:
                self.beams[0] += _tokens_with_log_probs(update.deltas[0])
            self.is_finished = update.is_final


def _tokens_with_log_probs(delta: Delta) -> list[tuple[int, float]]:
    return [(token, scores[token].logprob if scores else 0.0) for token, scores in delta.scored_tokens]


class Batch:
    """Runs the rows of one call, and lays their tokens out as FasterTransformer does."""

    def __init__(self, service: Service, given: Tensors, names: InputNames, is_decoupled: bool) -> None:
        self._service, self._given, self._names, self._is_decoupled = service, given, names, is_decoupled
        ids, first = given[names.ids], row_of(given, 0) if len(given[names.ids]) else {}
        self._beam_width, self._has_scores = first.get("beam_width") or 1, bool(first.get("is_return_log_probs"))
        service.check_rows(f"input {names.ids!r}, times beam_width,", len(ids) * self._beam_width)
        self._ids = ids.reshape(len(ids), ids.size // len(ids))
        self._echoes = continues_prompt(service.model)
        self._rows: list[Row] = []
        self._generations = [self._add_row(row, row_of(given, row)) for row in range(len(ids))]
        self._num_steps = max(generation.request.max_tokens for generation in self._generations)

    async def run(self) -> AsyncIterator[Reply]:
        """Yields a reply for each step, or for the last alone if the call is not decoupled.

        Each row is a request of its own and may run ahead, so a step is replied once every unfinished row has made it.
        """
        async for index, update in await self._service.start_call(METRICS_LABEL, self._generations):
            self._rows[index].ahead.append(update)
            while any(row.ahead for row in self._rows) and all(row.ahead or row.is_finished for row in self._rows):
                for row in self._rows:
                    row.advance(self._beam_width > 1)
                if (is_final := all(row.is_finished for row in self._rows)) or self._is_decoupled:
                    size = len(self._rows) * self._beam_width * self._num_steps // 10
                    yield Reply(await self._service.offload(size, self._outputs), is_final)

    def _add_row(self, row: int, values: dict[str, Any]) -> Generation:
        """Checks one row's inputs, adds its `Row`, and returns its generation."""
        service, (ids_name, length_name, max_tokens_name), model = self._service, self._names, self._service.model
        if not 0 <= (length := values[length_name]) <= self._ids.shape[1]:
            raise InvalidArgumentError(f"input {length_name!r} holds {length}, and a row has {self._ids.shape[1]} ids")
        prompt = self._ids[row, :length].tolist()
        service.check_prompt(f"input {ids_name!r}", prompt, max_tokens_name, values[max_tokens_name])
        for name in {"end_id", "start_id"} & values.keys():
            service.check_ids(f"input {name!r}", [values[name]])

        in_range = {name: _in_range(name, values[name]) for name in SAMPLING if name in values}
        sampling = sampling_of(service, in_range, SAMPLING)
        sampling.beam_width = self._beam_width
        overrides = Overrides(
            sampling,
            start_id=values.get("start_id"),
            end_id=values.get("end_id"),
            bad_words=self._words("bad_words_list", row),
            stop_words=self._words("stop_words_list", row),
        )
        params = SamplingParams(
            max_tokens=values[max_tokens_name],
            beam_width=self._beam_width,
            logprobs=0 if self._has_scores else None,
            detokenize=False,
        )
        self._rows.append(Row(prompt, values.get("end_id", next(iter(model.eos_token_ids), 0))))
        return service.make_generation(prompt, params, overrides=overrides, streams_beams=self._is_decoupled)

    def _words(self, name: str, row: int) -> list[list[int]]:
        """Returns one row's bad words or stop words, as lists of ids.

        The input has the shape [rows, 2, n]. A row's first line has the words' ids end to end. Its second has the
        offset at which each word ends, padded with -1.
        """
        if name not in self._given:
            return []
        if (planes := self._given[name][row]).ndim != 2 or len(planes) != 2:
            raise InvalidArgumentError(
                f"input {name!r} has the shape {list(self._given[name].shape)}, not [rows, 2, n]"
            )
        ids, ends = planes[0].tolist(), [end for end in planes[1].astype(np.int32).tolist() if end >= 0]
        if ends != sorted(ends) or max(ends, default=0) > len(ids):
            raise InvalidArgumentError(f"input {name!r} has the offsets {ends!r:.100} for {len(ids)} ids")
        self._service.check_ids(f"input {name!r}", ids[: max(ends, default=0)])
        check_words(name, words := [ids[start:end] for start, end in pairwise([0, *ends]) if start < end])
        return words

    def _outputs(self) -> Tensors:
        """Returns the output tensors so far, padded to the shapes that they will have at the end.

        As in FasterTransformer, a sequence's length counts the input's padding.
        """
        shape, input_width = (len(self._rows), self._beam_width), self._ids.shape[1] if self._echoes else 0
        ids = np.empty((*shape, input_width + self._num_steps), np.uint32 if self._echoes else np.int32)
        lengths, log_probs = np.full(shape, input_width, np.int32), np.zeros((*shape, self._num_steps), np.float32)
        for i, row in enumerate(self._rows):
            start = len(row.prompt) if self._echoes else 0
            ids[i], ids[i, :, :start] = row.end_id, row.prompt[:start]
            for beam, steps in enumerate(row.beams):
                ids[i, beam, start : start + len(steps)], log_probs[i, beam, : len(steps)] = zip(*steps, strict=True)
                lengths[i, beam] += len(steps)
        prompt_lengths: Array = np.array([[len(row.prompt)] * self._beam_width for row in self._rows], np.int32)
        outputs = {"output_ids": ids, "sequence_length": lengths, "response_input_lengths": prompt_lengths}
        return outputs | (
            {"cum_log_probs": log_probs.sum(2), "output_log_probs": log_probs} if self._has_scores else {}
        )


def _in_range(name: str, value: Any) -> Any:
    """Returns an option's value as FasterTransformer uses it: that replaces some values that are out of range.

    NaN and infinity are left as they are, for SamplingConfig to refuse.
    """
    if not math.isfinite(value):
        return value
    if name == "runtime_top_k":
        return min(value, 2**31 - 1)
    if name == "runtime_top_p":
        return min(max(value, 0.0), 1.0)
    if name in ("top_p_decay", "top_p_min") and not 0 < value <= 1:
        return 1.0 if name == "top_p_decay" else 0.5
    return value


def _run_gpt(service: Service, given: Tensors, is_decoupled: bool) -> AsyncIterator[Reply]:
    return Batch(service, given, InputNames("input_ids", "input_lengths", "request_output_len"), is_decoupled).run()


def _run_t5(service: Service, given: Tensors, is_decoupled: bool) -> AsyncIterator[Reply]:
    return Batch(service, given, InputNames("input_ids", "sequence_length", "max_output_len"), is_decoupled).run()


async def _run_old(service: Service, given: Tensors, is_decoupled: bool) -> AsyncIterator[Reply]:
    """Runs the form of FasterTransformer's first back end, whose only output is the ids."""
    batch = Batch(service, given, InputNames("INPUT_ID", "REQUEST_INPUT_LEN", "REQUEST_OUTPUT_LEN"), is_decoupled)
    async for outputs, is_final in batch.run():
        yield Reply({"OUTPUT0": outputs["output_ids"].astype(np.uint32)}, is_final)


GPT = Form(
    [
        *fields("UINT32", "input_ids", (-1,)),
        *fields("UINT32", "input_lengths request_output_len"),
        *OPTIONS,
        *WORD_LISTS,
    ],
    [*fields("UINT32", "output_ids", (-1, -1)), *LENGTHS, *fields("INT32", "response_input_lengths", (-1,)), *SCORES],
    _run_gpt,
)
T5 = Form(
    [*fields("UINT32", "input_ids", (-1,)), *fields("UINT32", "sequence_length max_output_len"), *OPTIONS, *WORD_LISTS],
    [*fields("INT32", "output_ids", (-1, -1)), *LENGTHS, *SCORES],
    _run_t5,
)
OLD = Form(
    [*fields("UINT32", "INPUT_ID", (-1, -1)), *fields("UINT32", "REQUEST_INPUT_LEN REQUEST_OUTPUT_LEN")],
    fields("UINT32", "OUTPUT0", (-1, -1)),
    _run_old,
)
