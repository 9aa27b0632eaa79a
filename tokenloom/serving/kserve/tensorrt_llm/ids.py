"""TensorRT-LLM's `tensorrt_llm` model, which takes token ids and returns token ids."""

from collections.abc import AsyncIterator
from functools import partial

import numpy as np

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.api.extensions import ExternalDraftTokensConfig
from tokenloom.serving.common.reply_size import NUMBER_BYTES
from tokenloom.serving.common.service import Service
from tokenloom.serving.kserve.forms import Form, Reply, fields
from tokenloom.serving.kserve.inference import Inference
from tokenloom.serving.kserve.tensorrt_llm.batch import check_reply_size, naming_inputs, run_rows
from tokenloom.serving.kserve.tensorrt_llm.inputs import OPTIONS, UNBUILT
from tokenloom.serving.kserve.tensorrt_llm.outputs import OUTPUTS, Output
from tokenloom.serving.kserve.tensorrt_llm.rows import Row, rows_of
from tokenloom.serving.kserve.tensors import Array, Tensors, padded, stacked
from tokenloom.serving.kserve.word_lists import WORD_LISTS, Words, read_word_lists
from tokenloom.text.requests import Overrides

NO_TOKEN = -1  # pads `output_ids`, and as an `end_id` never stops


async def _run(inference: Inference, given: Tensors) -> AsyncIterator[Reply]:
    if "stop" in given and given["stop"].any():
        yield _stop(inference, given["stop"])
        return
    service, rows = inference.service, await rows_of(inference, given, "input_ids")
    bad_words = await read_word_lists(service, given, "bad_words_list", len(rows))
    stop_words = await read_word_lists(service, given, "stop_words_list", len(rows))
    with naming_inputs():
        for row, bad, stop in zip(rows, bad_words, stop_words, strict=True):
            size = len(row.array("input_ids")) // 8 + len(bad) + len(stop)
            await service.pacer.offload(size, partial(_prepare, service, row, bad, stop))
        check_reply_size(service, rows, "request_output_len", _num_ids(rows) * NUMBER_BYTES)
        async for reply in run_rows(inference, rows, _tensors):
            yield reply


def _stop(inference: Inference, flags: Array) -> Reply:
    """Ends the requests that have this one's id, and returns its own reply, which is empty. Its ids are dummies."""
    if not inference.id:
        raise InvalidArgumentError("input 'stop' is true, and the request has no id to say which one to stop")
    if flags.size > 1:
        raise InvalidArgumentError(f"input 'stop' has {flags.size} rows; it stops a whole request, and must have one")
    inference.state.stops.trigger_soon(inference.id, inference.sender)
    return Reply({})


def _prepare(service: Service, row: Row, bad_words: Words, stop_words: Words) -> None:
    """Checks the inputs that only this model has, and makes the row's generation."""
    prompt, max_tokens = _ids(service, row, "input_ids", "input_lengths"), row.values["request_output_len"]
    service.check_prompt("input 'input_ids'", prompt, "request_output_len", max_tokens)
    if decoder_input := _ids(service, row, "decoder_input_ids", "decoder_input_lengths"):
        row.check_decoder_input("decoder_input_ids", decoder_input, "request_output_len")
    service.check_ids("input 'draft_input_ids'", draft := _ids(service, row, "draft_input_ids"))
    overrides = Overrides(
        end_id=NO_TOKEN,
        bad_words=bad_words,
        stop_words=stop_words,
        decoder_input=decoder_input,
        embedding_bias=bias if len(bias := row.array("embedding_bias")) else None,
        draft=ExternalDraftTokensConfig(draft) if draft else None,
    )
    row.prepare(prompt, overrides, max_tokens=max_tokens, detokenize=False)


def _ids(service: Service, row: Row, name: str, length_name: str = "") -> list[int]:
    """Returns a row's ids, without the padding after the length that the input `length_name` may give."""
    ids = row.array(name)
    if not 0 <= (length := row.values.get(length_name, len(ids))) <= len(ids):
        raise InvalidArgumentError(f"input {length_name!r} holds {length}, and a row of {name!r} has {len(ids)} ids")
    if length:
        service.check_length(f"input {name!r}", length)
    return list(ids[:length].tolist())


def _num_ids(rows: list[Row]) -> int:
    """Returns the most numbers that `output_ids` can have, with its padding."""
    longest = max(len(row.echo) + row.generation.request.max_tokens for row in rows)
    return sum(row.num_sequences for row in rows) * max(row.sampling.beam_width for row in rows) * longest


def _tensors(outputs: list[Output]) -> Tensors:
    sequences = [[output.row.echo + beam.token_ids for beam in output.beams] for output in outputs]
    return {
        "output_ids": stacked([padded(beams, NO_TOKEN, np.int32) for beams in sequences], NO_TOKEN),
        "sequence_length": padded([list(map(len, beams)) for beams in sequences], 0, np.int32),
    }


FORM = Form(
    [
        *fields("INT32", "input_ids", (-1,)),
        *fields("INT32", "request_output_len"),
        *fields("INT32", "input_lengths decoder_input_lengths", optional=True),
        *fields("INT32", "decoder_input_ids draft_input_ids", (-1,), optional=True),
        *fields("FP32", "draft_acceptance_threshold", optional=True),
        *fields("FP32", "embedding_bias", (-1,), optional=True),
        *fields("BOOL", "stop", optional=True),
        *WORD_LISTS,
        *OPTIONS,
    ],
    [*fields("INT32", "output_ids", (-1, -1)), *fields("INT32", "sequence_length", (-1,)), *OUTPUTS],
    _run,
    UNBUILT,
)
