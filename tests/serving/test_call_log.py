"""The id and the line of each call, in every protocol, and the periodic line."""

import asyncio
import logging
import re
import uuid

import grpc
import pytest
import tritonclient.grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

import tokenloom as tl
from tokenloom.serving.common.throughput_log import log_throughput

from helpers import DEADLINE_S, DISTILGPT2, wait_until
from kserve_calls import connect, gpt_inputs, infer, prepared, stream
from servers import Server, fields_of, read_to_end, tokenizer

SECRET = "swordfish"
CHAT = {"messages": [{"role": "user", "content": SECRET}], "max_tokens": 3, "ignore_eos": True}
TGI = {"inputs": SECRET, "parameters": {"max_new_tokens": 3}}
LONG = {"prompt": SECRET, "max_tokens": 1000, "ignore_eos": True}


@pytest.fixture
def line_of(caplog):
    """Returns a function that waits for the fields of a call's one line. Nothing that is logged may have the secret."""

    def lines_of(call_id):
        return [fields for each in caplog.messages if (fields := fields_of(each)).get("id") == call_id]

    def line_of(call_id):
        (fields,) = wait_until(lambda: lines_of(call_id))
        return fields

    caplog.set_level(logging.DEBUG, "tokenloom")
    yield line_of
    messages = [record.getMessage() for record in caplog.get_records("call")]
    assert messages and not [each for each in messages if SECRET in each or not each.isprintable()]


@pytest.fixture
def named(gpt2_server):
    """Returns the shared server as a client that sends an id, and the id."""
    server = Server(gpt2_server.url, gpt2_server.grpc)
    server.headers = {"x-request-id": (call_id := f"mine-{uuid.uuid4()}")}
    return server, call_id


def outcome_of(line):
    return line["status"], line["outcome"], line.get("error")


def assert_counts_three_tokens(line, status):
    assert outcome_of(line) == (status, "finished", None) and line["model"] == DISTILGPT2
    assert 0 <= int(line["cached_tokens"]) < int(line["prompt_tokens"]) and line["generated_tokens"] == "3"
    assert 0 <= float(line["queue_ms"]) <= float(line["first_token_ms"]) <= float(line["total_ms"])


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/completions", LONG | {"max_tokens": 3}),
        ("/v1/chat/completions", CHAT | {"stream": True}),
        ("/v1/responses", {"input": SECRET, "max_output_tokens": 3, "ignore_eos": True}),
        ("/v1/messages", CHAT),
        ("/generate_stream", TGI),
        ("/v2/models/ensemble/generate", {"text_input": SECRET, "max_tokens": 3}),
    ],
)
def test_a_call_over_http_has_its_id_and_its_line(named, line_of, route, body):
    server, call_id = named
    assert server.post(f"{route}?q={SECRET}", body).headers["x-request-id"] == call_id
    assert_counts_three_tokens(line := line_of(call_id), "200")
    assert line["route"] == "POST " + route.replace("ensemble", "{name}")


def test_a_call_over_grpc_has_its_line_and_so_has_each_request_of_a_stream(named, line_of):
    server, call_id = named
    infer(server, "fastertransformer", given := gpt_inputs([SECRET], 3), tritonclient.grpc)
    assert_counts_three_tokens(line := line_of(call_id), "OK")
    assert (line["route"], int(line["prompt_tokens"])) == ("gRPC ModelInfer", len(tokenizer().encode(SECRET)))
    server.headers = {"x-request-id": "a-stream"}
    stream(server, ("fastertransformer", given), (SECRET, given))
    assert_counts_three_tokens(line_of("a-stream/1"), "OK")
    assert outcome_of(line_of("a-stream/2")) == ("NOT_FOUND", "error", "NotFoundError")
    assert outcome_of(line_of("a-stream")) == ("OK", "finished", None)


def test_grpc_echoes_or_makes_the_id_even_for_a_refusal(gpt2_server, line_of):
    with grpc.insecure_channel(gpt2_server.grpc) as channel:
        describe = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelMetadata
        for metadata, pattern in ([("x-request-id", "given")], "given"), ([], "[0-9a-f]{32}"):
            call = describe.future(service_pb2.ModelMetadataRequest(name=SECRET), DEADLINE_S, metadata)
            assert re.fullmatch(pattern, call_id := dict(call.initial_metadata())["x-request-id"])
            assert call.code().name == line_of(call_id)["status"] == "NOT_FOUND"


@pytest.mark.parametrize(
    ("route", "body", "status", "error"),
    [
        ("/v1/completions", LONG | {"model": SECRET}, 404, "NotFoundError"),
        ("/v1/messages", CHAT | {"guided_regex": f"({SECRET}"}, 400, "InvalidRequestError"),
        ("/v1/embeddings", {"input": SECRET}, 400, "InvalidRequestError"),
        ("/generate_stream", {"inputs": [SECRET]}, 200, "InvalidArgumentError"),
        ("/generate_stream", TGI | {"parameters": {"adapter_id": SECRET}}, 200, "InvalidArgumentError"),
        ("/tokenize", {"prompt": "a", "model": SECRET}, 404, "NotFoundError"),
        (f"/v2/models/{SECRET}/generate", {}, 404, "NotFoundError"),
        (f"/{SECRET}%0A", {}, 404, None),
        ("/metrics", {}, 405, None),
    ],
)
def test_a_refusal_is_logged_without_its_message(gpt2_server, line_of, route, body, status, error):
    reply = gpt2_server.post(route, body)
    assert outcome_of(line_of(reply.headers["x-request-id"])) == (str(status), "error", error)


@pytest.mark.parametrize(
    ("rest", "status"),
    [(b"a: b\r\n" * 300, "431"), (b"b\1d\r\n", "400"), (b"transfer-encoding: chunked\r\n\r\nzz\r\n", "400")],
)
def test_so_is_one_that_the_connection_makes(gpt2_server, line_of, rest, status):
    reply = read_to_end(gpt2_server.connect(b"POST /generate HTTP/1.1\r\nx-request-id: raw\r\nhost: a\r\n" + rest))
    assert b"\r\nx-request-id: raw\r\n" in reply and outcome_of(line_of("raw")) == (status, "error", None)


def test_a_client_that_hangs_up(named, line_of):
    server, call_id = named
    server.post("/v1/completions", LONG | {"stream": True}, stream=True).close()
    assert outcome_of(line := line_of(call_id)) == ("200", "cancelled", None)
    assert 0 < int(line["generated_tokens"]) < 1000
    server.connect(b"POST /generate HTTP/1.1\r\nx-request-id: early\r\ncontent-length: 9\r\n\r\n{").close()
    assert outcome_of(line_of("early")) == ("499", "cancelled", None)
    server.wait_until_idle()


def test_a_client_that_cancels_over_grpc(gpt2_server, named, line_of):
    server, call_id = named
    with connect(server, tritonclient.grpc) as client:
        inputs = prepared(tritonclient.grpc, gpt_inputs([SECRET], 1000))
        call = client.async_infer("fastertransformer", inputs, lambda **_: None, headers=server.headers)
        wait_until(lambda: gpt2_server.metric("running_requests"))
        call.cancel()
        assert outcome_of(line_of(call_id)) == ("CANCELLED", "cancelled", None)
    server.wait_until_idle()


@pytest.mark.parametrize(
    ("given", "is_echoed"), [('a" status=1 \\n %s', True), ("a" * 257, False), ("a\tb", False), ("é\x85", False)]
)
def test_an_id_stays_text_or_is_replaced(gpt2_server, line_of, given, is_echoed):
    call_id = gpt2_server.post("/tokenize", TGI, headers={"x-request-id": given}).headers["x-request-id"]
    assert call_id == given if is_echoed else re.fullmatch("[0-9a-f]{32}", call_id)
    assert line_of(call_id)["status"] == "200"


def test_probes_and_scrapes_show_only_in_the_debug_log(gpt2_server, line_of, caplog):
    for route in "/health", "/metrics":
        line_of(call_id := gpt2_server.get(route).headers["x-request-id"])
        assert [each.levelname for each in caplog.records if call_id in each.getMessage()] == ["DEBUG"]


def test_the_periodic_line_tells_of_work_and_then_falls_silent(executor, caplog):
    def lines():
        return [fields_of(each) for each in caplog.messages if each.startswith("load ")]

    async def work_and_rest(core):
        logging_task = asyncio.create_task(log_throughput(core, 0.01))
        async for _ in core.stream(tl.Request([1, 2, 3], 10_000)):
            if any(float(line["generated_tokens_per_s"]) for line in lines()):
                break
        while not (lines()[-1]["running"] == "0" and lines()[-1]["generated_tokens_per_s"] == "0.0"):
            await asyncio.sleep(0.01)
        count = len(lines())
        await asyncio.sleep(0.05)
        logging_task.cancel()
        return count

    caplog.set_level(logging.INFO, "tokenloom")
    assert executor.run_task(work_and_rest).result(DEADLINE_S) == len(lines())
    assert any(line["running"] == "1" for line in lines()) and any(float(x["prompt_tokens_per_s"]) for x in lines())
