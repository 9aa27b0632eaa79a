"""TensorRT-LLM's `ensemble` and `tensorrt_llm_bls` models, which take text and return text."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from tokenloom.api.errors import UnsupportedError
from tokenloom.serving.common.reply_size import NUMBER_BYTES, TOKEN_BYTES
from tokenloom.serving.common.service import Service
from tokenloom.serving.common.web import Json
from tokenloom.serving.kserve.forms import METRICS_LABEL, Form, Reply, check_words, fields, row_of, sampling_of
from tokenloom.serving.kserve.tensors import Tensors, of_texts, padded, texts_of
from tokenloom.text.generation import Delta, Generation
from tokenloom.text.params import SamplingParams
from tokenloom.text.prompts import continues_prompt
from tokenloom.text.requests import Overrides

COUNTS = "top_k beam_width num_return_sequences min_length min_tokens"
FACTORS = (
    "top_p temperature length_penalty repetition_penalty presence_penalty frequency_penalty beam_search_diversity_rate"
)
SEEDS = "random_seed seed"
LOGITS = "return_context_logits return_generation_logits"
SAMPLING = {name: name for name in f"{COUNTS} {FACTORS} {SEEDS}".split()}  # SamplingConfig has these inputs' names


@dataclass
class Output:
    """Holds what one sequence or beam has generated since its last reply."""

    row: int
    sequence: int
    texts: list[str]
    log_probs: list[float] = field(default_factory=list)
    cum_log_prob: float = 0.0

    def add(self, delta: Delta) -> None:
        self.texts.append(delta.text)
        self.cum_log_prob = delta.cumulative_logprob or 0.0
        self.log_probs += (scores[token].logprob for token, scores in zip(delta.token_ids, delta.logprobs, strict=True))


async def _run(service: Service, given: Tensors, is_decoupled: bool) -> AsyncIterator[Reply]:
    """Runs the rows, and yields the replies.

    A decoupled call gets a reply for each finished sequence, or with `stream` for each step of it. Any other call gets
    one reply with all sequences.
    """
    service.check_rows("input 'text_input'", len(given["text_input"]))
    texts = texts_of("text_input", given["text_input"])
    stop_words, bad_words = (_word_lists(given, name) for name in ("stop_words", "bad_words"))
    options, generations = [row_of(given, row) for row in range(len(texts))], []
    for row, prompt in enumerate(await service.encode(texts, "input 'text_input'")):
        size = sum(len(word) + 400 for word in stop_words[row] + bad_words[row]) + len(prompt) // 8
        make = partial(_generation, service, options[row], prompt, stop_words[row], bad_words[row])
        generations.append(await service.pacer.offload(size, make))
    service.check_rows(
        "input 'text_input', times its beams,", sum(max(g.params.n, g.params.beam_width) for g in generations)
    )
    is_streamed = [is_decoupled and bool(each.get("stream")) for each in options]
    echoes = [
        "" if streams or values.get("exclude_input_in_output") or not continues_prompt(service.model) else text
        for text, values, streams in zip(texts, options, is_streamed, strict=True)
    ]
    _check_size(service, [each.params for each in generations], echoes, options)
    growing: dict[tuple[int, int], Output] = {}
    finished: list[Output] = []
    num_open = sum(1 if each.params.beam_width > 1 else each.params.n for each in generations)

    async for row, update in await service.start_call(METRICS_LABEL, generations):
        has_beams = generations[row].params.beam_width > 1
        outputs = []
        for delta in update.deltas:
            output = growing.pop((row, delta.index), None) or Output(
                row, 0 if has_beams else delta.index, [echoes[row]]
            )
            output.add(delta)
            if is_streamed[row] or delta.finish_reason:
                outputs.append(output)
            elif not has_beams:
                growing[row, delta.index] = output
        num_open -= bool(update.deltas and update.deltas[0].finish_reason)
        if outputs and is_decoupled:
            yield Reply(_tensors([outputs]), is_final=not num_open)
        else:
            finished += outputs
    if not is_decoupled:
        by_sequence: dict[tuple[int, int], list[Output]] = {}
        for output in sorted(finished, key=lambda each: (each.row, each.sequence)):
            by_sequence.setdefault((output.row, output.sequence), []).append(output)
        size = sum(len(output.log_probs) for output in finished) // 10
        yield Reply(await service.pacer.offload(size, partial(_tensors, list(by_sequence.values()))))


def _word_lists(given: Tensors, name: str) -> list[list[str]]:
    """Returns each row's stop words or bad words."""
    rows = range(len(given["text_input"]))
    words = [list(filter(None, texts_of(name, given[name][row : row + 1]))) if name in given else [] for row in rows]
    check_words(name, words)
    return words


def _check_size(service: Service, rows: list[SamplingParams], echoes: list[str], options: list[Json]) -> None:
    """Raises if the reply could be too large. Its log probs are padded to the most beams and steps of any row."""
    num_steps, width = max(row.max_tokens or 0 for row in rows), max(row.beam_width for row in rows)
    num_sequences = sum(1 if row.beam_width > 1 else row.n for row in rows)
    text_bytes = sum(
        row.n * (len(echo) + (row.max_tokens or 0) * TOKEN_BYTES) for row, echo in zip(rows, echoes, strict=True)
    )
    streams_beams = any(row.beam_width > 1 and values.get("stream") for row, values in zip(rows, options, strict=True))
    service.reply_limit.check(
        f"max_tokens={num_steps} for {num_sequences} sequences with beam_width={width}",
        text_bytes + num_sequences * width * num_steps * NUMBER_BYTES,
        (num_steps + 1) // 2 if streams_beams else 1,  # the beams are half their length on average
    )


def _generation(
    service: Service, values: Json, prompt: list[int], stop_words: list[str], bad_words: list[str]
) -> Generation:
    """Checks one row's inputs, and returns its generation. Its sampling inputs mean what SamplingConfig's fields do."""
    service.check_prompt("input 'text_input'", prompt, "max_tokens", values["max_tokens"])
    for name in LOGITS.split():
        if values.get(name):
            raise UnsupportedError(f"input {name!r}: logits are not sent")

    sampling = sampling_of(service, values, SAMPLING)
    params = SamplingParams(
        max_tokens=values["max_tokens"],
        beam_width=sampling.beam_width,
        n=sampling.num_return_sequences or sampling.beam_width,
        stop=stop_words,
        bad_words=bad_words,
        include_stop_str_in_output=True,
        logprobs=0,
    )
    overrides = Overrides(sampling, end_id=values.get("end_id"))
    return service.make_generation(prompt, params, overrides=overrides, streams_beams=bool(values.get("stream")))


def _tensors(sequences: list[list[Output]]) -> Tensors:
    """Returns the output tensors for a list of sequences, each of which is a list of its beams."""
    width, outputs = max(map(len, sequences)), [output for beams in sequences for output in beams]
    steps = max(len(output.log_probs) for output in outputs)
    by_beam = ([beam.log_probs for beam in beams] + [[]] * (width - len(beams)) for beams in sequences)
    return {
        "text_output": of_texts(["".join(output.texts) for output in outputs]),
        "cum_log_probs": padded([[beam.cum_log_prob for beam in beams] for beams in sequences], 0, np.float32),
        "output_log_probs": np.stack([padded(beams, 0, np.float32, steps) for beams in by_beam]),
        "batch_index": np.array([[beams[0].row] for beams in sequences], np.int32),
        "sequence_index": np.array([[beams[0].sequence] for beams in sequences], np.int32),
    }


FORM = Form(
    [
        *fields("BYTES", "text_input"),
        *fields("INT32", "max_tokens"),
        *fields("BYTES", "bad_words stop_words", (-1,), optional=True),
        *fields("INT32", f"{COUNTS} end_id pad_id", optional=True),
        *fields("FP32", FACTORS, optional=True),
        *fields("UINT64", SEEDS, optional=True),
        *fields("BOOL", f"stream exclude_input_in_output return_log_probs {LOGITS}", optional=True),
    ],
    [
        *fields("BYTES", "text_output", (-1,)),
        *fields("FP32", "cum_log_probs", (-1,)),
        *fields("FP32", "output_log_probs", (-1, -1)),
        *fields("INT32", "batch_index sequence_index"),
    ],
    _run,
)
