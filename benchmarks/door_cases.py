"""The calls that `door_costs.py` measures. Where a limit bounds a case, its tenfold size is just under that."""

import http.client
import json
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from typing import Any, NamedTuple

import grpc
import numpy as np
from tritonclient.grpc import service_pb2

MIB = 2**20
TENTH = 4 * MIB // 10 - 100  # of the largest body
DEADLINE_S = 120
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


class Address(NamedTuple):
    port: int
    grpc: str


Call = Callable[[Address], str]  # returns its outcome


class Case(NamedTuple):
    prepare: Callable[[int], Call]  # takes the size
    expected: str  # a pattern for the start of the outcome


def post(address: Address, route: str, data: bytes) -> str:
    with closing(http.client.HTTPConnection("127.0.0.1", address.port, timeout=DEADLINE_S)) as connection:
        connection.request("POST", route, data)
        reply = connection.getresponse()
        return f"{reply.status}, {sum(map(len, iter(lambda: reply.read(MIB), b''))) / 1e6:.1f} MB"


def posting(route: str, body_of: Callable[[int], Any]) -> Callable[[int], Call]:
    def prepare(size: int) -> Call:
        data = json.dumps(body_of(size), separators=(",", ":")).encode()
        return lambda address: post(address, route, data)

    return prepare


def inferring(message_of: Callable[[int], bytes]) -> Callable[[int], Call]:
    def infer(address: Address, data: bytes) -> str:
        with grpc.insecure_channel(address.grpc, [("grpc.max_receive_message_length", -1)]) as channel:
            try:
                reply = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(data, DEADLINE_S)
            except grpc.RpcError as error:
                return error.code().name
            return f"OK, {len(reply) / 1e6:.1f} MB"

    def prepare(size: int) -> Call:
        data = message_of(size)
        return lambda address: infer(address, data)

    return prepare


def huge_header(size: int) -> Call:
    """Sends a header of 100 MiB."""

    def call(address: Address) -> str:
        with socket.create_connection(("127.0.0.1", address.port), DEADLINE_S) as client, suppress(ConnectionError):
            client.sendall(b"GET /health HTTP/1.1\r\nx: ")
            for _ in range(100 * size):
                client.sendall(b"a" * MIB)
            return "taken"
        return "closed"

    return call


def stalled(size: int) -> Call:
    """Opens 400 connections that stall in their heads, or at the end of an upload of 4 MiB, until they are closed."""
    upload = b" HTTP/1.1\r\ncontent-length: %d\r\n\r\n%b" % (4 * MIB, bytes(4 * MIB - 1))
    starts = [b"GET /health HTTP/1.1\r\nx: a", b"GET /health" + upload, b"POST /generate" + upload]

    def call(address: Address) -> str:
        with ExitStack() as stack:
            clients = []
            for i in range(400 * size):
                clients.append(stack.enter_context(socket.create_connection(("127.0.0.1", address.port), DEADLINE_S)))
                clients[-1].sendall(starts[i % 3])
            for client in clients:
                with suppress(ConnectionError):
                    while client.recv(MIB):
                        pass
        return "closed"

    return call


def short_behind_long(size: int) -> Call:
    """Sends six prompts of 4 MiB, and then one of 5,000 characters, which is too long to tokenize on the loop."""
    long, short = (json.dumps({"prompt": words(x), "max_tokens": 1}).encode() for x in (10 * TENTH, 5000))

    def call(address: Address) -> str:
        with ThreadPoolExecutor(6 * size) as threads:
            refusals = [threads.submit(post, address, COMPLETIONS, long) for _ in range(6 * size)]
            refusals[0].result()
            started_s = time.perf_counter()
            return f"{post(address, COMPLETIONS, short)[:3]} after {time.perf_counter() - started_s:.2f} s"

    return call


def words(length: int) -> str:
    return "a b c d " * (length // 8)


def chat(content: str, **fields: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": content}], **fields}


def scored_chat(max_tokens: int) -> dict[str, Any]:
    return chat("Hi", n=256, max_tokens=max_tokens, logprobs=True, top_logprobs=20)


def padded_batch(size: int) -> bytes:
    """Returns a FasterTransformer call whose 16 beams repeat rows that are nearly all padding."""
    request = service_pb2.ModelInferRequest(model_name="fastertransformer")
    columns = {"input_lengths": 1, "request_output_len": 2, "beam_width": 16}
    arrays = {"input_ids": np.ones((16, 800 * size))} | {name: np.full((16, 1), x) for name, x in columns.items()}
    for name, array in arrays.items():
        request.inputs.add(name=name, datatype="UINT32", shape=array.shape)
        request.raw_input_contents.append(array.astype(np.uint32).tobytes())
    return request.SerializeToString()


def token_batch(size: int) -> dict[str, Any]:
    tensor = {"name": "TOKENS_BATCH", "datatype": "UINT32", "shape": [25 * size, 1, 8000]}
    return {"inputs": [tensor | {"data": [7] * (200_000 * size)}]}


def lm_eval(size: int) -> dict[str, Any]:
    return {"prompt": [list(range(1000, 1512))] * 6 * size, "echo": True, "logprobs": 1, "max_tokens": 1}


CASES = {
    "header": Case(huge_header, "closed"),
    "stalled": Case(stalled, "closed"),
    "prompt": Case(posting(COMPLETIONS, lambda size: {"prompt": words(size * TENTH)}), "400"),
    "one_word": Case(posting(COMPLETIONS, lambda size: {"prompt": "=" * (size + 2) * (TENTH * 10 // 12)}), "400"),
    "chat_prompt": Case(posting(CHAT, lambda size: chat(words(size * TENTH))), "400"),
    "truncate": Case(
        posting(
            "/generate",
            lambda size: {"inputs": words(size * TENTH), "parameters": {"truncate": 500, "max_new_tokens": 1}},
        ),
        "200",
    ),
    "tokenize": Case(posting("/tokenize", lambda size: {"inputs": words(size * TENTH)}), "422"),
    "short_prompt": Case(short_behind_long, "200"),
    "many_numbers": Case(posting(COMPLETIONS, lambda size: {"prompt": [7] * (size * TENTH // 2)}), "400"),
    "many_arrays": Case(posting(COMPLETIONS, lambda size: {"prompt": [[]] * (size * TENTH // 3)}), "413"),
    "many_fields": Case(inferring(lambda size: b"\x2a\x00" * (size * TENTH // 2)), "RESOURCE_EXHAUSTED"),
    "huge_reply": Case(posting(CHAT, lambda size: scored_chat(320 * size)), "400"),
    "largest_reply": Case(posting(CHAT, lambda size: scored_chat(24 * size)), "200"),
    "echo": Case(posting(COMPLETIONS, lm_eval), "200"),
    "padded_tensors": Case(inferring(padded_batch), "OK"),
    "postprocessing": Case(posting("/v2/models/postprocessing/infer", token_batch), "200"),
}
