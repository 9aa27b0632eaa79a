"""tritonclient, called as FasterTransformer's and TensorRT-LLM's scripts call it."""

import json

import numpy as np
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from helpers import DEADLINE_S
from servers import PROMPT, tokenizer

EOS = 50256
UINT64 = "seed", "random_seed", "lora_task_id", "prompt_table_extra_id", "prompt_table_extra_ids"
WAYS = "grpc", "grpc stream", "http", "generate", "generate_stream"
either_protocol = {"argnames": "module", "argvalues": [tritonclient.http, tritonclient.grpc], "ids": ["http", "grpc"]}


def column(value, dtype, num_rows=None):
    return np.array([value] * num_rows if num_rows else value, dtype).reshape(-1, 1)


def gpt_inputs(prompts, count, model=None):
    rows = [(tokenizer(model) if model else tokenizer()).encode(prompt) for prompt in prompts]
    return {
        "input_ids": np.array(
            [row + [0 if model else EOS] * (max(map(len, rows)) - len(row)) for row in rows], np.uint32
        ),
        "sequence_length" if model else "input_lengths": column(list(map(len, rows)), np.uint32),
        "max_output_len" if model else "request_output_len": column(count, np.uint32, len(rows)),
    }


def prepared(module, arrays, **options):
    inputs = [module.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)) for name, array in arrays.items()]
    return [each.set_data_from_numpy(array, **options) for each, array in zip(inputs, arrays.values(), strict=True)]


def connect(server, module):
    return module.InferenceServerClient(server.http if module is tritonclient.http else server.grpc)


def infer(server, model, arrays, module=tritonclient.http):
    with connect(server, module) as client:
        return client.infer(model, prepared(module, arrays), headers=dict(server.headers))


def stream(server, *calls):
    """Sends each (model, arrays), half-closes at once, and returns the results and errors in their order."""
    replies = []
    with connect(server, tritonclient.grpc) as client:
        client.start_stream(lambda result, error: replies.append(error or result), DEADLINE_S, server.headers)
        for number, (model, arrays) in enumerate(calls, 1):
            client.async_stream_infer(model, prepared(tritonclient.grpc, arrays), request_id=str(number))
    return replies


def is_final(result):
    return result.get_response().parameters["triton_final_response"].bool_param


def one_row(**values):
    """Returns a batch of one row, with the datatype that TensorRT-LLM's config gives each input."""

    def array(name, value):
        if isinstance(value, np.ndarray):
            return value[np.newaxis]
        kind = np.array(value).dtype.kind
        dtype = np.uint64 if name in UINT64 else {"b": bool, "i": np.int32, "f": np.float32, "U": object}[kind]
        return np.array(value, dtype, ndmin=1)[np.newaxis]

    return {name: array(name, value) for name, value in values.items()}


def client_inputs(prompt=PROMPT, count=8, **changes):
    """Returns the values that `inflight_batcher_llm_client.py` always sends, at its defaults."""
    ids = tokenizer().encode(prompt)
    lengths = {"input_ids": ids, "input_lengths": len(ids), "request_output_len": count}
    sampling = {"beam_width": 1, "temperature": 1.0, "runtime_top_k": 1, "runtime_top_p": 0.0}
    return lengths | sampling | {"streaming": False, "end_id": EOS, "pad_id": EOS} | changes


def call(server, way, model, values):
    """Sends one row in one of the `WAYS`, and returns the only reply's outputs as flat lists. A refusal raises."""
    if way.startswith("generate"):
        body = {name: x.tolist() if isinstance(x, np.ndarray) else x for name, x in values.items()}
        reply = server.post(f"/v2/models/{model}/{way}", body)
        if not reply.ok:
            raise InferenceServerException(reply.json()["error"], str(reply.status_code))
        outputs = json.loads(reply.text.removeprefix("data: "))
        return {name: x if isinstance(x, list) else [x] for name, x in outputs.items()}
    if way == "grpc stream":
        (result,) = stream(server, (model, one_row(**values)))
        if isinstance(result, Exception):
            raise result
    else:
        result = infer(server, model, one_row(**values), getattr(tritonclient, way))
    names = [x["name"] for x in result.get_response()["outputs"]] if way == "http" else output_names(result)
    flat = {name: result.as_numpy(name).ravel().tolist() for name in names}
    return {name: [x.decode() if isinstance(x, bytes) else x for x in values] for name, values in flat.items()}


def output_names(result):
    return [each.name for each in result.get_response().outputs]
