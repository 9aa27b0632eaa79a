"""tritonclient, called as FasterTransformer's scripts call it."""

import numpy as np
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import np_to_triton_dtype

from helpers import DEADLINE_S
from servers import tokenizer

EOS = 50256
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
