"""Clients that send too much, too slowly or not at all, or never read, over HTTP and gRPC."""

import json
import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import numpy as np
import pytest
import tritonclient.grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from tokenloom.serving.common import connection
from tokenloom.serving.kserve import grpc_transport

from helpers import DEADLINE_S, DISTILGPT2, ENDLESS, wait_until
from kserve_calls import column, gpt_inputs, infer, stream
from servers import PROMPT, greedy, is_closed, read_to_end, serve, serve_as_command

MODEL_INFER = "/inference.GRPCInferenceService/ModelInfer"
HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0"  # with an empty SETTINGS frame
SHORT = {"prompt": PROMPT, "max_tokens": 2}
LONG = {"prompt": PROMPT, "max_tokens": ENDLESS, "ignore_eos": True, "stream": True}


def post(body, route="/v1/completions", missing=0):
    """Returns the bytes of a request, whose head promises `missing` more."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return b"POST %b HTTP/1.1\r\ncontent-length: %d\r\n\r\n%b" % (route.encode(), len(data) + missing, data)


def status_of(client):
    return int(client.recv(2**16).split()[1])


def message_of(model, arrays):
    request = service_pb2.ModelInferRequest(model_name=model)
    for name, array in arrays.items():
        request.inputs.add(name=name, datatype="UINT32", shape=array.shape)
        request.raw_input_contents.append(array.tobytes())
    return request


def code_of(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as error:
        call(*arguments, timeout=DEADLINE_S, **options)
    return error.value.code().name


def silence(until):
    """Yields no message, and ends when the event is set."""
    until.wait(DEADLINE_S)
    yield from ()


@pytest.fixture(scope="module")
def impatient(wordy):
    with serve(wordy, "--client-timeout-seconds", 1) as server:
        yield server


@pytest.fixture(scope="module")
def small(wordy):
    """Yields a server with 9 HTTP connections, of which calls may hold 7, and 3 of gRPC."""
    limits = "--max-connections", 12, "--max-body-bytes", 200_000, "--max-upload-bytes", 500_000
    with serve(wordy, *limits, "--max-reply-bytes", 1_000_000) as server:
        yield server


def test_a_head_of_64_kib_is_answered_and_a_longer_one_gets_a_431(gpt2_server):
    def head(length):
        return b"GET /health HTTP/1.1\r\nconnection: close\r\nx: ".ljust(length - 4, b"a") + b"\r\n\r\n"

    many = b"GET /health HTTP/1.1\r\n" + b"x: a\r\n" * 257 + b"\r\n"
    for start, status in (head(2**16), 200), (head(2**16 + 1), 431), (b"GET /".ljust(2**16, b"a"), 431), (many, 431):
        with gpt2_server.connect(start) as client:
            assert status_of(client) == status


@pytest.mark.parametrize(
    "start", [b"GET /health HTTP/1.1\r\n", b"POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n1\r\na\r\n0\r\n"]
)
def test_a_header_or_trailer_of_100_mib_is_cut_off(gpt2_server, start):
    with gpt2_server.connect(start + b"x: ") as client, pytest.raises(ConnectionError):
        for _ in range(100):
            client.sendall(b"a" * 2**20)


def test_a_body_in_too_many_chunks_gets_a_413(gpt2_server, monkeypatch):
    monkeypatch.setattr(connection, "MAX_CHUNKS", 100)
    chunks = b"1\r\n \r\n" * (connection.MAX_CHUNKS + 1)
    with gpt2_server.connect(b"POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n" + chunks) as client:
        assert status_of(client) == 413


def test_a_body_in_many_small_chunks_is_parsed_over_many_turns_of_the_loop(gpt2_server, monkeypatch):
    def parse_next_turn(self, parse=connection.Connection._parse_next_turn):
        counts.append(self._chunks_this_turn)
        parse(self)

    counts, parts = [], json.JSONEncoder().iterencode(SHORT | {"other": [0] * 30_000})
    monkeypatch.setattr(connection.Connection, "_parse_next_turn", parse_next_turn)
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(part), part.encode()) for part in [*parts, ""])
    request = b"POST /v1/completions HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n" + chunks
    with gpt2_server.connect(request) as client:
        assert status_of(client) == 200
    assert sum(counts) > 25_000 and max(counts) < 3000


def test_the_kernel_takes_little_of_a_reply_so_that_slow_reading_shows(gpt2_server, monkeypatch):
    def on_message_begin(self, begin=connection.Connection.on_message_begin):
        marks.append(self.transport.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT))
        begin(self)

    marks = []
    monkeypatch.setattr(connection.Connection, "on_message_begin", on_message_begin)
    with gpt2_server.connect(b"GET /health HTTP/1.1\r\n\r\n") as client:
        assert (status_of(client), marks) == (200, [2**16])


def test_pipelined_requests_are_answered_up_to_a_limit(gpt2_server):
    probe, last = b"GET /health HTTP/1.1\r\n\r\n", b"GET /health HTTP/1.1\r\nconnection: close\r\n\r\n"
    assert read_to_end(gpt2_server.connect(probe * 31 + last)).count(b"200 OK") == 32
    assert read_to_end(gpt2_server.connect(probe * 1000)).count(b"200 OK") < 1000


def test_a_probe_is_answered_without_waiting_for_its_upload(gpt2_server):
    with gpt2_server.connect(b"GET /health HTTP/1.1\r\ncontent-length: 4000000\r\n\r\nabc") as client:
        assert status_of(client) == 200


def test_requests_that_stall_are_closed_at_the_deadline(impatient):
    starts = {
        b"": [],
        b"GET /health HTTP/1.1\r\nx: a": [b"408"],
        post(SHORT, missing=1): [b"408"],
        b"GET /health HTTP/1.1\r\ncontent-length: 9\r\n\r\n": [b"200"],
    }
    clients, before_handshake = list(map(impatient.connect, starts)), impatient.connect(to_grpc=True)
    with grpc.insecure_channel(impatient.grpc) as channel:
        done = threading.Event()
        assert code_of(channel.stream_unary(MODEL_INFER), silence(done)) == "DEADLINE_EXCEEDED"
        done.set()
    replies = [read_to_end(client).split(b"HTTP/1.1 ")[1:] for client in clients]
    assert [[reply[:3] for reply in each] for each in replies] == list(starts.values())
    read_to_end(before_handshake)


@pytest.mark.slow
def test_a_request_that_trickles_in_has_the_same_deadline(impatient):
    with impatient.connect(b"GET /health HTTP/1.1\r\nx: ") as client:
        wait_until(lambda: select.select([client], [], [], 0.2)[0] or not client.send(b"a"))
        assert status_of(client) == 408


@pytest.mark.slow
def test_a_reply_may_take_longer_than_the_deadline(impatient):
    with impatient.connect(post(LONG)) as client:
        for _ in range(3):  # each of these outlasts the deadline
            with impatient.connect() as idle:
                wait_until(lambda idle=idle: client.recv(2**20) and is_closed(idle))
        assert impatient.metric("running_requests") == 1
    impatient.wait_until_idle()


@pytest.mark.slow
def test_an_http_client_that_never_reads_loses_its_call(impatient):
    cancelled = impatient.metric("calls_total", outcome="cancelled")
    with impatient.connect() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.sendall(post(LONG | {"logprobs": 20}) + b"GET /health HTTP/1.1\r\n\r\n")
        wait_until(lambda: impatient.metric("calls_total", outcome="cancelled") == cancelled + 1)
    impatient.wait_until_idle()


@pytest.mark.slow
def test_a_grpc_client_that_never_reads_loses_its_call(impatient):
    cancelled = impatient.metric("calls_total", outcome="cancelled")
    with grpc.insecure_channel(impatient.grpc) as channel:
        request = message_of("fastertransformer", gpt_inputs([PROMPT], 16_000))
        responses = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(iter([request]), DEADLINE_S)
        wait_until(lambda: impatient.metric("calls_total", outcome="cancelled") == cancelled + 1)
        with pytest.raises(grpc.RpcError, match="has read no response for 1 s"):
            list(responses)
    impatient.wait_until_idle()


@pytest.mark.slow
def test_a_grpc_stream_whose_client_answers_no_pings_is_closed(impatient):
    fields = {b":method": b"POST", b":scheme": b"http", b":authority": b"a", b"te": b"trailers"}
    fields |= {b":path": b"/inference.GRPCInferenceService/ModelStreamInfer", b"content-type": b"application/grpc"}
    block = b"".join(b"\0%c%b%c%b" % (len(name), name, len(value), value) for name, value in fields.items())
    headers_frame = len(block).to_bytes(3) + b"\1\4\0\0\0\1" + block
    assert b"ping" in read_to_end(impatient.connect(HTTP2_PREFACE + headers_frame, to_grpc=True)).lower()


@pytest.mark.slow
def test_idle_connections_are_closed_and_grpc_queues_calls_past_a_connections_streams(wordy, monkeypatch):
    monkeypatch.setattr(connection, "IDLE_S", 1)
    monkeypatch.setattr(grpc_transport, "IDLE_S", 1)
    monkeypatch.setattr(grpc_transport, "MAX_STREAMS", 1)
    with serve(wordy) as server, grpc.insecure_channel(server.grpc) as channel:
        with server.connect(b"GET /health HTTP/1.1\r\n\r\n") as client:
            assert status_of(client) == 200
            client.sendall(b"\r\n")  # which begins no request
            assert read_to_end(client) == b""
        assert b"idle" in read_to_end(server.connect(HTTP2_PREFACE, to_grpc=True))

        stub, probe = service_pb2_grpc.GRPCInferenceServiceStub(channel), service_pb2.ServerLiveRequest()
        responses = stub.ModelStreamInfer(iter([message_of("fastertransformer", gpt_inputs([PROMPT], 16_000))]))
        next(responses)
        with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
            stub.ServerLive(probe, timeout=1)
        responses.cancel()
        assert stub.ServerLive(probe, timeout=DEADLINE_S).live


@pytest.mark.parametrize("start", [b"", b"GET /health HTTP/1.1\r\nx: a", post(SHORT, missing=1)])
def test_400_stalled_connections_give_way_to_real_ones(small, start):
    with ExitStack() as stack:
        stalled = [stack.enter_context(small.connect(start)) for _ in range(400)]
        assert small.get("/health").ok and small.post("/v1/completions", SHORT).ok
        wait_until(lambda: sum(map(is_closed, stalled)) >= 400 - 9)


def test_past_the_cap_on_calls_the_next_gets_a_429_and_probes_are_answered(small):
    with ExitStack() as stack:
        calls = [stack.enter_context(small.connect(post(LONG))) for _ in range(7)]
        assert list(map(status_of, calls)) == [200] * 7
        for _ in range(20):
            stack.enter_context(small.connect())
        refusal = small.post("/v1/completions", SHORT)
        assert refusal.status_code == 429 and "--max-connections" in refusal.json()["error"]["message"]
        assert small.get("/health").ok and small.get("/metrics").ok and not any(map(is_closed, calls))
    small.wait_until_idle()


def test_stalled_uploads_give_their_memory_to_a_real_one_but_running_calls_do_not(small):
    padding = {"padding": "a" * 190_000}
    with ExitStack() as stack:
        uploads = [stack.enter_context(small.connect(post(SHORT | padding, missing=1))) for _ in range(3)]
        (first,), _, _ = select.select(uploads, [], [], DEADLINE_S)
        assert status_of(first) == 429
        for _ in range(2):
            assert status_of(stack.enter_context(small.connect(post(LONG | padding)))) == 200
        refusal = small.post("/v1/completions", SHORT | padding)
        assert refusal.status_code == 429 and "--max-upload-bytes=500000" in refusal.text
        assert small.post("/v1/completions", SHORT).ok
    small.wait_until_idle()
    assert small.post("/v1/completions", SHORT | padding).ok


def test_grpc_closes_connections_past_its_share_and_takes_more_once_they_end(small):
    with ExitStack() as stack:
        clients = [stack.enter_context(small.connect(HTTP2_PREFACE, to_grpc=True)) for _ in range(20)]
        wait_until(lambda: sum(map(is_closed, clients)) >= 20 - 3, 5)  # sooner than the handshake's deadline
        assert small.get("/health").ok
    with grpc.insecure_channel(small.grpc) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        assert stub.ServerLive(service_pb2.ServerLiveRequest(), DEADLINE_S, wait_for_ready=True).live


def test_grpc_calls_that_send_nothing_give_way_to_a_real_one(small):
    with grpc.insecure_channel(small.grpc) as channel:
        stub, done = service_pb2_grpc.GRPCInferenceServiceStub(channel), threading.Event()
        streams = [stub.ModelStreamInfer(silence(done), DEADLINE_S) for _ in range(13)]
        assert wait_until(lambda: [x.code().name for x in streams if x.done()]) == ["RESOURCE_EXHAUSTED"]
        assert stub.ModelInfer(message_of("fastertransformer", gpt_inputs([PROMPT], 1)), DEADLINE_S).outputs
        done.set()


def test_grpc_limits_metadata_and_messages_in_both_directions(small):
    with grpc.insecure_channel(small.grpc) as channel:
        live, call = (channel.unary_unary(MODEL_INFER.replace("ModelInfer", x)) for x in ("ServerLive", "ModelInfer"))
        assert live(b"", DEADLINE_S, [("x", "a" * 60_000)])
        assert code_of(live, b"", metadata=[("x", "a" * 70_000)]) == "RESOURCE_EXHAUSTED"
        assert code_of(call, bytes(200_001), compression=grpc.Compression.Gzip) == "RESOURCE_EXHAUSTED"
        assert code_of(call, b"\x2a\x00" * 40_000) == "RESOURCE_EXHAUSTED"  # as many empty inputs
        assert code_of(call, b"\xff") == code_of(call, b"\xff" * 70_000) == "INVALID_ARGUMENT"
        longest_token = message_of("postprocessing", {"TOKENS_BATCH": np.full((1, 1, 40_000), 23193, np.uint32)})
        assert code_of(call, longest_token.SerializeToString()) == "RESOURCE_EXHAUSTED"


def test_calls_that_outlast_the_drain_get_their_protocols_own_errors(wordy):
    tgi = {"inputs": PROMPT, "parameters": {"max_new_tokens": ENDLESS}}
    triton = {"text_input": PROMPT, "max_tokens": ENDLESS, "min_tokens": ENDLESS, "stream": True}
    tensors = gpt_inputs([PROMPT], 16_000) | {"min_length": column(16_000, np.int32, 1)}
    message = "The server has shut down before the call ended"
    openai_error = {"message": message, "type": "server_error", "param": None, "code": "service_unavailable"}
    calls = [
        ("/v1/completions", LONG | {"stream": False}, 503, {"error": openai_error}),
        ("/v1/completions", LONG, 200, {"error": openai_error}),
        ("/generate", tgi, 503, {"error": message, "error_type": "healthcheck"}),
        ("/generate_stream", tgi, 200, {"error": message, "error_type": "healthcheck"}),
        ("/v2/models/ensemble/generate", triton, 503, {"error": message}),
        ("/v2/models/ensemble/generate_stream", triton, 200, {"error": message}),
    ]
    with serve(wordy, "--drain-seconds", 0.1) as server, ThreadPoolExecutor(8) as threads:
        upload = server.connect(post(SHORT, missing=1))
        replies = [threads.submit(server.post, route, body) for route, body, _, _ in calls]
        unary = threads.submit(infer, server, "fastertransformer", tensors, tritonclient.grpc)
        streamed = threads.submit(stream, server, ("fastertransformer", tensors))
        wait_until(lambda: server.metric("running_requests") == 8)
        server.start_draining().result(DEADLINE_S)
    for reply, (_, _, status, error) in zip(replies, calls, strict=True):
        last = reply.result().text.rpartition("data: ")[2]
        assert (reply.result().status_code, json.loads(last)) == (status, error)
    assert read_to_end(upload).startswith(b"HTTP/1.1 503")
    for error in unary.exception(), streamed.result()[-1]:
        assert isinstance(error, InferenceServerException)
        assert (error.status(), error.message()) == ("StatusCode.UNAVAILABLE", message)


@pytest.mark.slow
def test_300_idle_connections_under_a_limit_of_256_files_leave_room_for_a_restart():
    with serve_as_command(DISTILGPT2, max_open_files=256) as server, ExitStack() as stack:
        body = {"prompt": PROMPT, "max_tokens": 60, "temperature": 0, "ignore_eos": True, "stream": True}
        lines = server.wait_until_ready().post("/v1/completions", body, stream=True).iter_lines()
        texts = (json.loads(line.removeprefix(b"data: "))["choices"][0]["text"] for line in lines if b"{" in line)
        text, (rank,) = next(texts), server.ranks()
        rank.suspend()
        for _ in range(300):
            stack.enter_context(server.connect())
            stack.enter_context(server.connect(HTTP2_PREFACE, to_grpc=True))
        assert server.get("/health").ok
        rank.kill()
        wait_until(lambda: server.metric("restarts_total") == 1)
        assert (text + "".join(texts)).startswith(greedy(count=24))
        assert server.metric("generated_tokens_total") == 60
