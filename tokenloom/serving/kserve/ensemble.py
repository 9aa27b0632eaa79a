"""FasterTransformer's `preprocessing` and `postprocessing` models, and the `ensemble` that generates between them."""

import csv
from collections.abc import AsyncIterator
from itertools import accumulate, chain

import numpy as np

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.serving.common.reply_size import NUMBER_BYTES, TOKEN_BYTES
from tokenloom.serving.common.service import Service
from tokenloom.serving.kserve.fastertransformer import LENGTHS, OPTIONS, SCORES, Batch, InputNames
from tokenloom.serving.kserve.forms import Form, Reply, fields
from tokenloom.serving.kserve.inference import Inference
from tokenloom.serving.kserve.tensors import Array, Tensors, of_texts, padded, texts_of
from tokenloom.serving.kserve.word_lists import MAX_WORDS_SIZE, check_words

MAX_LINE_LENGTH = 4 * MAX_WORDS_SIZE  # of CSV, which has room for its commas and quotes


async def _tokenize(service: Service, name: str, texts: Array) -> tuple[Array, Array]:
    """Returns the texts' token ids, padded with EOS, and their lengths."""
    service.check_rows(f"input {name!r}", len(texts))
    prompts = await service.encode(texts_of(name, texts), f"input {name!r}")
    size = len(prompts) * max(map(len, prompts))
    service.reply_limit.check(f"input {name!r}, padded to {size} ids", size * NUMBER_BYTES)
    fill = next(iter(service.model.eos_token_ids), 0)
    ids = await service.pacer.offload(size // 10, lambda: padded(prompts, fill, np.uint32))
    return ids, np.array([[len(prompt)] for prompt in prompts], np.uint32)


async def _word_lists(service: Service, name: str, lines: Array) -> Array:
    """Turns a line of CSV for each row into FasterTransformer's word lists, of the shape [rows, 2, n].

    A field is tokenized with its spaces, so "Hawks, Hawks" is two different words.
    """
    rows: list[list[str]] = []
    for line in texts_of(name, lines):
        await service.pacer.pause()
        rows.append(_words_in(name, line))
    check_words(name, rows)

    def tokenize() -> Array:
        words = [list(map(service.tokenizer.encode_plainly, row)) for row in rows]
        size = len(words) * 2 * max(sum(map(len, row)) for row in words)
        service.reply_limit.check(f"input {name!r}, padded to {size} numbers", size * NUMBER_BYTES)
        ids = padded([list(chain.from_iterable(row)) for row in words], 0, np.int32, 1)
        ends = padded([list(accumulate(map(len, filter(None, row)))) for row in words], -1, np.int32, ids.shape[1])
        return np.stack([ids, ends], axis=1)

    return await service.pacer.offload(sum(len(word) + 100 for row in rows for word in row), tokenize)


def _words_in(name: str, line: str) -> list[str]:
    if len(line) > MAX_LINE_LENGTH:
        raise InvalidArgumentError(
            f"input {name!r} has a line of {len(line)} characters; the limit is {MAX_LINE_LENGTH}"
        )
    try:
        words = [word for fields in csv.reader([line]) for word in fields if word]
    except csv.Error as error:
        raise InvalidArgumentError(f"input {name!r} is not a line of CSV: {error}") from None
    check_words(name, [words])
    return words


async def _detokenize(service: Service, name: str, ids: Array) -> Array:
    """Returns a flat array with the text of each row and beam. As in the original, prompt and padding stay in it."""
    rows = ids.reshape(-1, ids.shape[-1]) if ids.size else ids.flatten()
    service.check_rows(f"input {name!r}", len(rows))
    model = service.executor.model_info  # `service.model` would raise in a call that is still open during a drain
    if ids.shape[-1] > (limit := 2 * model.max_seq_len):  # the longest input, and then the longest output
        raise InvalidArgumentError(f"input {name!r} has rows of {ids.shape[-1]} ids, and the limit is {limit}")
    service.check_ids(f"input {name!r}", [int(rows.min()), int(rows.max())])
    return np.array([(await service.decode_prompt(row.tolist())).encode() for row in rows], object)


async def _preprocess(inference: Inference, given: Tensors) -> AsyncIterator[Reply]:
    service = inference.service
    ids, lengths = await _tokenize(service, "QUERY", given["QUERY"])
    outputs = {"INPUT_ID": ids, "REQUEST_INPUT_LEN": lengths, "REQUEST_OUTPUT_LEN": given["REQUEST_OUTPUT_LEN"]}
    for kind in "BAD_WORDS", "STOP_WORDS":
        lines = given.get(f"{kind}_DICT", of_texts([""] * len(ids)))
        outputs[f"{kind}_IDS"] = await _word_lists(service, f"{kind}_DICT", lines)
    yield Reply(outputs)


async def _postprocess(inference: Inference, given: Tensors) -> AsyncIterator[Reply]:
    service, size = inference.service, given["TOKENS_BATCH"].size
    service.reply_limit.check(f"input 'TOKENS_BATCH' of {size} ids", size * TOKEN_BYTES)
    yield Reply({"OUTPUT": await _detokenize(service, "TOKENS_BATCH", given["TOKENS_BATCH"])})


async def _run_ensemble(inference: Inference, given: Tensors) -> AsyncIterator[Reply]:
    """Tokenizes the inputs, generates, and adds the text to each reply."""
    service = inference.service
    ids, lengths = await _tokenize(service, "INPUT_0", given["INPUT_0"])
    inputs = given | {"INPUT_0": ids, "input_lengths": lengths}
    for name, target in ("INPUT_2", "bad_words_list"), ("INPUT_3", "stop_words_list"):
        if name in given:
            inputs[target] = await _word_lists(service, name, inputs.pop(name))
    async for outputs, is_final in Batch(inference, inputs, InputNames("INPUT_0", "input_lengths", "INPUT_1")).run():
        yield Reply(outputs | {"OUTPUT_0": await _detokenize(service, "INPUT_0", outputs["output_ids"])}, is_final)


PREPROCESSING = Form(
    [
        *fields("BYTES", "QUERY"),
        *fields("BYTES", "BAD_WORDS_DICT STOP_WORDS_DICT", optional=True),
        *fields("UINT32", "REQUEST_OUTPUT_LEN"),
    ],
    [
        *fields("UINT32", "INPUT_ID", (-1,)),
        *fields("UINT32", "REQUEST_INPUT_LEN REQUEST_OUTPUT_LEN"),
        *fields("INT32", "BAD_WORDS_IDS STOP_WORDS_IDS", (2, -1)),
    ],
    _preprocess,
)
POSTPROCESSING = Form(
    [
        *fields("UINT32", "TOKENS_BATCH", (-1, -1)),
        *fields("INT32", "RESPONSE_INPUT_LENGTHS sequence_length", (-1,), optional=True),
    ],
    fields("BYTES", "OUTPUT", (-1, -1)),
    _postprocess,
)
ENSEMBLE = Form(
    [
        *fields("BYTES", "INPUT_0"),
        *fields("UINT32", "INPUT_1"),
        *fields("BYTES", "INPUT_2 INPUT_3", optional=True),
        *OPTIONS,
    ],
    [*fields("BYTES", "OUTPUT_0", (-1, -1)), *LENGTHS, *SCORES],
    _run_ensemble,
)
