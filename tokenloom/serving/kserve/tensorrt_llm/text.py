"""TensorRT-LLM's `ensemble` and `tensorrt_llm_bls` models, which take text and return text."""

import math
from collections import defaultdict
from collections.abc import AsyncIterator
from functools import partial

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.serving.common.reply_size import TOKEN_BYTES
from tokenloom.serving.common.service import Service
from tokenloom.serving.kserve.forms import Form, Reply, fields
from tokenloom.serving.kserve.inference import Inference
from tokenloom.serving.kserve.tensorrt_llm.batch import check_reply_size, naming_inputs, run_rows
from tokenloom.serving.kserve.tensorrt_llm.inputs import OPTIONS, UNBUILT
from tokenloom.serving.kserve.tensorrt_llm.outputs import OUTPUTS, Output
from tokenloom.serving.kserve.tensorrt_llm.rows import Row, rows_of
from tokenloom.serving.kserve.tensors import Tensors, of_texts, texts_of
from tokenloom.serving.kserve.word_lists import check_words
from tokenloom.text.prompts import continues_prompt, decoder_input
from tokenloom.text.requests import Overrides

WORD_INPUTS = "stop_words", "bad_words", "embedding_bias_words"


async def _run(inference: Inference, given: Tensors) -> AsyncIterator[Reply]:
    service, rows = inference.service, await rows_of(inference, given, "text_input")
    for name in WORD_INPUTS:
        check_words(name, [_words(row, name) for row in rows])
    texts = texts_of("text_input", given["text_input"])
    starts = ["".join(row.texts("decoder_text_input")) for row in rows]  # of the outputs, for a model with an encoder
    with naming_inputs():
        for row, prompt, start in zip(rows, await service.encode(texts, "input 'text_input'"), starts, strict=True):
            start_ids = await service.tokenize(start, "input 'decoder_text_input'", None, is_bare=True) if start else []
            size = sum(len(word) + 400 for name in WORD_INPUTS for word in _words(row, name)) + len(prompt) // 8
            await service.pacer.offload(size, partial(_prepare, service, row, prompt, start_ids))
        continued = texts if continues_prompt(service.model) else starts
        echoes = [text if row.is_echoed else "" for row, text in zip(rows, continued, strict=True)]
        size = sum(row.num_returned * (len(echoes[row.index]) + row.values["max_tokens"] * TOKEN_BYTES) for row in rows)
        check_reply_size(service, rows, "max_tokens", size)
        async for reply in run_rows(inference, rows, partial(_tensors, echoes)):
            yield reply


def _words(row: Row, name: str) -> list[str]:
    """Returns a row's words, without the empty ones that pad it."""
    return list(filter(None, row.texts(name)))


def _prepare(service: Service, row: Row, prompt: list[int], start_ids: list[int]) -> None:
    """Checks the inputs that only these models have, and makes the row's generation."""
    service.check_prompt("input 'text_input'", prompt, "max_tokens", row.values["max_tokens"])
    if start_ids:
        first = decoder_input(service.model, [])
        start_ids = start_ids if start_ids[:1] == first else first + start_ids
        row.check_decoder_input("decoder_text_input", start_ids, "max_tokens")
    row.prepare(
        prompt,
        Overrides(decoder_input=start_ids, embedding_bias=_bias(service, row)),
        max_tokens=row.values["max_tokens"],
        stop=_words(row, "stop_words"),
        bad_words=_words(row, "bad_words"),
        include_stop_str_in_output=True,
    )


def _bias(service: Service, row: Row) -> dict[int, float] | None:
    """Returns the bias by token id. Each word adds its weight to every one of its tokens."""
    words, weights = row.texts("embedding_bias_words"), row.array("embedding_bias_weights")
    if not (any(words) or weights.any()):
        return None
    if len(words) != len(weights):
        raise InvalidArgumentError(
            f"input 'embedding_bias_words' has {len(words)} words, and 'embedding_bias_weights' {len(weights)} weights"
        )
    bias = defaultdict[int, float](float)
    for word, weight in zip(words, weights.tolist(), strict=True):
        if not weight < math.inf:
            raise InvalidArgumentError(
                f"input 'embedding_bias_weights' holds {weight}; expected a finite number or -inf"
            )
        for token in service.tokenizer.encode_plainly(word) if word else ():
            bias[token] += weight
    return dict(bias)


def _tensors(echoes: list[str], outputs: list[Output]) -> Tensors:
    texts = [echoes[output.row.index] + "".join(beam.texts) for output in outputs for beam in output.beams]
    return {"text_output": of_texts(texts)}


FORM = Form(
    [
        *fields("BYTES", "text_input"),
        *fields("INT32", "max_tokens"),
        *fields("BYTES", "bad_words stop_words", (-1,), optional=True),
        *OPTIONS,
        *fields("BYTES", "decoder_text_input", optional=True),
        *fields("BYTES", "embedding_bias_words", (-1,), optional=True),
        *fields("FP32", "embedding_bias_weights", (-1,), optional=True),
        *fields("INT32", "num_draft_tokens", optional=True),
    ],
    [*fields("BYTES", "text_output", (-1,)), *OUTPUTS],
    _run,
    UNBUILT,
)
