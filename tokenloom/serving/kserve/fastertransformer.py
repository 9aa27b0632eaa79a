"""The `fastertransformer` model, which takes token ids, and replies at each step with the whole batch so far."""

import math
from collections import deque
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import numpy as np

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.serving.common.reply_size import NUMBER_BYTES
from tokenloom.serving.kserve.forms import Form, Reply, fields, row_of, sampling_of
from tokenloom.serving.kserve.inference import Inference
from tokenloom.serving.kserve.tensors import Tensors
from tokenloom.serving.kserve.word_lists import WORD_LISTS, Words, read_word_lists
from tokenloom.text.generation import Generation, Update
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


class Outputs:
    """Holds a batch's output tensors, in the shapes that they will have at the end, and writes each step into them.

    As in FasterTransformer, rows are padded with their end id, and a sequence's length counts the input's padding.
    """

    def __init__(self, shape: tuple[int, int], echo_width: int, num_steps: int, has_scores: bool) -> None:
        self._ids = np.empty((*shape, echo_width + num_steps), np.uint32 if echo_width else np.int32)
        self._log_probs = np.zeros((*shape, num_steps), np.float32) if has_scores else None
        self._num_made, self._prompt_lengths = np.zeros(shape, np.int32), np.zeros(shape, np.int32)
        self._echo_width = echo_width
        self._starts, self._end_ids = [0] * shape[0], [0] * shape[0]

    def begin(self, row: int, prompt: list[int], end_id: int) -> None:
        start = len(prompt) if self._echo_width else 0
        self._ids[row], self._ids[row, :, :start] = end_id, prompt[:start]
        self._starts[row], self._end_ids[row], self._prompt_lengths[row] = start, end_id, len(prompt)

    def add(self, row: int, update: Update) -> None:
        """Writes a row's next update. That of a beam search has the beams whole."""
        start, has_beams = self._starts[row], self._ids.shape[1] > 1
        for beam, delta in enumerate(update.deltas):
            tokens, before = delta.scored_tokens, int(self._num_made[row, beam])
            first = 0 if has_beams else before
            self._num_made[row, beam] = last = first + len(tokens)
            self._ids[row, beam, start + first : start + last] = [token for token, _ in tokens]
            self._ids[row, beam, start + last : start + before] = self._end_ids[row]
            if self._log_probs is not None:
                self._log_probs[row, beam, first:last] = [x[token].logprob if x else 0.0 for token, x in tokens]
                self._log_probs[row, beam, last:before] = 0.0

    def so_far(self) -> Tensors:
        """Returns the tensors. They are good until the next update."""
        tensors: Tensors = {
            "output_ids": self._ids,
            "sequence_length": self._num_made + self._echo_width,
            "response_input_lengths": self._prompt_lengths,
        }
        if self._log_probs is not None:
            tensors |= {"cum_log_probs": self._log_probs.sum(2), "output_log_probs": self._log_probs}
        return tensors


class Batch:
    """Runs the rows of one call, and replies as FasterTransformer does."""

    def __init__(self, inference: Inference, given: Tensors, names: InputNames) -> None:
        self._inference, self._service, self._given, self._names = inference, inference.service, given, names
        self._is_decoupled = inference.is_decoupled
        ids, first = given[names.ids], row_of(given, 0) if len(given[names.ids]) else {}
        self._beam_width, self._has_scores = first.get("beam_width") or 1, bool(first.get("is_return_log_probs"))
        self._service.check_rows(f"input {names.ids!r}, times beam_width,", len(ids) * self._beam_width)
        self._ids = ids.reshape(len(ids), ids.size // len(ids))

    async def run(self) -> AsyncIterator[Reply]:
        """Yields a reply for each step, or for the last alone if the call is not decoupled.

        Each row is a request of its own and may run ahead, so a step is replied once every unfinished row has made it.
        """
        generations, outputs = await self._prepare()
        ahead = {row: deque[Update]() for row in range(len(generations))}  # of the unfinished rows
        num_awaited = len(ahead)  # rows that have not made the next step
        async for index, update in await self._inference.start(generations):
            num_awaited -= not ahead[index]
            ahead[index].append(update)
            while ahead and not num_awaited:
                for row in list(ahead):
                    await self._service.pacer.pause()
                    outputs.add(row, step := ahead[row].popleft())
                    if step.is_final:
                        del ahead[row]
                num_awaited = sum(not updates for updates in ahead.values())
                if self._is_decoupled or not ahead:
                    yield Reply(outputs.so_far(), is_final=not ahead)

    async def _prepare(self) -> tuple[list[Generation], Outputs]:
        """Checks the inputs and the size of the reply, and returns the rows' generations and their outputs."""
        pacer, rows, generations = self._service.pacer, range(len(self._ids)), []
        bad_words = await read_word_lists(self._service, self._given, "bad_words_list", len(rows))
        stop_words = await read_word_lists(self._service, self._given, "stop_words_list", len(rows))
        for row in rows:
            await pacer.pause()
            generations.append(self._generation(row, bad_words[row], stop_words[row]))
        outputs = self._new_outputs(max(generation.request.max_tokens for generation in generations))
        eos = next(iter(self._service.model.eos_token_ids), 0)
        for row, generation in enumerate(generations):
            await pacer.pause()
            outputs.begin(row, generation.prompt, row_of(self._given, row).get("end_id", eos))
        return generations, outputs

    def _new_outputs(self, num_steps: int) -> Outputs:
        num_rows, width = self._ids.shape
        echo_width = width if continues_prompt(self._service.model) else 0
        self._service.reply_limit.check(
            f"{self._names.max_tokens}={num_steps} for {num_rows} rows of {width} ids, beam_width={self._beam_width}",
            num_rows * self._beam_width * (echo_width + num_steps * (1 + self._has_scores)) * NUMBER_BYTES,
            num_steps if self._is_decoupled else 1,
        )
        return Outputs((num_rows, self._beam_width), echo_width, num_steps, self._has_scores)

    def _generation(self, row: int, bad_words: Words, stop_words: Words) -> Generation:
        """Checks one row's inputs, and returns its generation."""
        service, (ids_name, length_name, max_tokens_name) = self._service, self._names
        values = row_of(self._given, row)
        if not 0 <= (length := values[length_name]) <= self._ids.shape[1]:
            raise InvalidArgumentError(f"input {length_name!r} holds {length}, and a row has {self._ids.shape[1]} ids")
        service.check_length(f"input {ids_name!r}", length)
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
            bad_words=bad_words,
            stop_words=stop_words,
        )
        params = SamplingParams(
            max_tokens=values[max_tokens_name],
            beam_width=self._beam_width,
            logprobs=0 if self._has_scores else None,
            detokenize=False,
        )
        return service.make_generation(prompt, params, overrides=overrides, streams_beams=self._is_decoupled)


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


def _run_gpt(inference: Inference, given: Tensors) -> AsyncIterator[Reply]:
    return Batch(inference, given, InputNames("input_ids", "input_lengths", "request_output_len")).run()


def _run_t5(inference: Inference, given: Tensors) -> AsyncIterator[Reply]:
    return Batch(inference, given, InputNames("input_ids", "sequence_length", "max_output_len")).run()


async def _run_old(inference: Inference, given: Tensors) -> AsyncIterator[Reply]:
    """Runs the form of FasterTransformer's first back end, whose only output is the ids."""
    batch = Batch(inference, given, InputNames("INPUT_ID", "REQUEST_INPUT_LEN", "REQUEST_OUTPUT_LEN"))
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
