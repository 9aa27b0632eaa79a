"""A server as its operator meets it: keys, defaults, limits, hang-ups, lost workers and signals."""

import asyncio
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

import tokenloom as tl
from tokenloom.serving.common import call
from tokenloom.serving.common.service import Service
from tokenloom.serving.common.settings import Settings
from tokenloom.serving.kserve.config import FasterTransformerConfig
from tokenloom.serving.server import PROTOCOLS, NetworkServer

from helpers import DEADLINE_S, DISTILGPT2, wait_until
from jobs import MPICH
from kserve_calls import column, connect, gpt_inputs, infer, stream
from servers import PROMPT, Server, greedy, serve, serve_as_command, tokenizer

EITHER_WAY = [serve, pytest.param(serve_as_command, marks=pytest.mark.slow)]
LONG = {"prompt": PROMPT, "max_tokens": 1000, "ignore_eos": True, "temperature": 0}
CONFIG = """
name: "transformer"  # as in FasterTransformer's first back end
backend: "transformer"
input [{ name: "INPUT_ID", data_type: TYPE_UINT32, dims: [-1] }]
instance_group [{ count: 1, kind: KIND_CPU }]
parameters { key: "candidate_num" value: { string_value: "50" } }
parameters { key: "probability_threshold" value: { string_value: "0.0" } }
parameters { key: "temperature" value: { string_value: "0.1" } }
parameters { key: "tensor_para_size" value: { string_value: "2" } }
parameters { key: "layer_para_size" value: { string_value: "1" } }
"""


@pytest.fixture(scope="module", params=EITHER_WAY)
def guarded(request, tmp_path_factory):
    """Yields a server with a key, defaults and tight limits. As a command it has the two ranks of its config."""
    (config := tmp_path_factory.mktemp("triton") / "config.pbtxt").write_text(CONFIG)
    options = "--api-key", "sesame", "--triton-config", config, "--temperature", 1, "--max-restarts", 1
    with request.param(
        DISTILGPT2, *options, "--max-batch-size", 2, "--max-queue-size", 10, "--max-body-bytes", 50_000
    ) as server:
        server.headers = {"authorization": "Bearer sesame"}
        if server.process:
            assert_is_live_but_not_ready(server)
        yield server.wait_until_ready()


def assert_is_live_but_not_ready(server):
    routes = "/v2/health/live", "/v2/health/ready", "/health", "/v1/models"
    assert [server.get(route).status_code for route in routes] == [200, 503, 503, 503]


def open_call(server, body, route="/v1/completions"):
    host, port = server.http.split(":")
    client, data = socket.create_connection((host, port)), json.dumps(body)
    head = "".join(
        f"{name}: {x}\r\n" for name, x in (server.headers | {"host": host, "content-length": len(data)}).items()
    )
    client.sendall(f"POST {route} HTTP/1.1\r\n{head}\r\n{data}".encode())
    return client


def test_the_old_form_samples_each_row_by_the_servers_defaults(guarded):
    given = gpt_inputs([PROMPT] * 10, 12)
    old = {"INPUT_ID": given["input_ids"][:, None], "REQUEST_INPUT_LEN": given["input_lengths"]}
    rows = infer(guarded, "transformer", old | {"REQUEST_OUTPUT_LEN": given["request_output_len"]}).as_numpy("OUTPUT0")
    texts = {tokenizer().decode(row[0]) for row in rows}
    assert (rows.shape, rows.dtype) == ((10, 1, 17), np.uint32) and len(texts) > 5  # two may agree by chance
    assert all(text.startswith(PROMPT) for text in texts)
    assert len(guarded.ranks()) == (2 if guarded.process else 1)


def test_defaults_fill_only_what_is_unset(guarded):
    def tgi(**parameters):
        return guarded.post("/generate", {"inputs": PROMPT, "parameters": {"max_new_tokens": 12} | parameters}).json()

    assert tgi(do_sample=False) == tgi(top_k=1) == {"generated_text": greedy()} != tgi(seed=1)
    assert tgi(seed=1) == tgi(seed=1, top_k=50)
    explicit = gpt_inputs([PROMPT], 12) | {"runtime_top_k": column(0, np.uint32, 1)}
    assert (
        tokenizer().decode(infer(guarded, "fastertransformer", explicit).as_numpy("output_ids")[0, 0])
        == PROMPT + greedy()
    )


def test_the_key_guards_http_and_grpc_but_not_the_probes(guarded, monkeypatch):
    connections = psutil.Process(guarded.process and guarded.process.pid).net_connections()
    listening = [each.laddr.ip for each in connections if each.status == "LISTEN"]
    assert listening and all(address.endswith("127.0.0.1") for address in listening)
    assert len(listening) == 2 or not guarded.process  # this process may hold other servers too
    for headers in {}, {"authorization": "Bearer sesam"}, {"authorization": "sesame"}:
        monkeypatch.setattr(guarded, "headers", headers)
        assert {guarded.get(route).status_code for route in ("/v1/models", "/info", "/v2", "/metrics")} == {401}
        assert {guarded.post(route, LONG).status_code for route in ("/", "/v1/completions", "/v2/models/a/infer")} == {
            401
        }
        assert guarded.get("/health").ok and guarded.get("/v2/health/ready").ok
        with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
            infer(guarded, "fastertransformer", gpt_inputs([PROMPT], 1), tritonclient.grpc)
        assert "UNAUTHENTICATED" in str(stream(guarded)[0])
    with connect(guarded, tritonclient.grpc) as client:
        assert client.is_server_ready()


def test_bodies_past_the_limit_are_refused(guarded):
    for data in b" " * 50_001, iter([b" " * 30_000] * 2):
        reply = guarded.post("/v1/completions", data=data)
        assert reply.status_code == 413 and "50000" in reply.json()["error"]["message"]
    with pytest.raises(InferenceServerException, match="RESOURCE_EXHAUSTED"):
        infer(guarded, "postprocessing", {"TOKENS_BATCH": np.zeros((1, 1, 13_000), np.uint32)}, tritonclient.grpc)


def test_the_surplus_is_refused_and_hang_ups_free_everything(guarded):
    cancelled = guarded.metric("calls_total", outcome="cancelled")
    with ExitStack() as stack:
        for count, is_streamed in enumerate([True, False], 1):
            stack.enter_context(open_call(guarded, LONG | {"stream": is_streamed}))
            wait_until(lambda count=count: guarded.metric("running_requests") == count)
        for i in range(50):
            stack.enter_context(open_call(guarded, LONG | {"stream": i % 2 == 0}))
        wait_until(lambda: guarded.metric("queued_requests") == 10)
        assert guarded.post("/v1/completions", LONG).status_code == 429
        assert guarded.post("/generate", {"inputs": "a"}).json()["error_type"] == "overloaded"
        with pytest.raises(InferenceServerException, match="RESOURCE_EXHAUSTED"):
            infer(guarded, "fastertransformer", gpt_inputs([PROMPT], 1), tritonclient.grpc)
        assert guarded.metric("kv_cache_used_blocks") > 0
    guarded.wait_until_idle()
    assert guarded.metric("calls_total", outcome="cancelled") == cancelled + 12
    assert guarded.post("/v1/completions", LONG | {"max_tokens": 12}).json()["choices"][0]["text"] == greedy()
    assert guarded.metric("time_to_first_token_seconds_count") > 0 < guarded.metric("time_per_token_seconds_sum")


def test_a_stream_survives_a_dead_rank_and_ends_in_an_error_if_the_restart_dies_too(guarded):
    def kill_ranks():
        with suppress(psutil.NoSuchProcess):
            for rank in guarded.ranks()[-1:]:
                rank.kill()

    lines = guarded.post("/v1/completions", LONG | {"stream": True}, stream=True).iter_lines()
    events = (json.loads(line.removeprefix(b"data: ")) for line in lines if line)
    text = next(events)["choices"][0]["text"]
    guarded.ranks()[-1].kill()
    wait_until(lambda: guarded.metric("restarts_total") == 1)
    num_made = guarded.metric("generated_tokens_total")
    wait_until(lambda: guarded.metric("generated_tokens_total") > num_made + 24)
    with ThreadPoolExecutor(1) as thread:
        rest = thread.submit(list, events)
        wait_until(lambda: kill_ranks() or rest.done())
    *chunks, last = rest.result()
    assert (text + "".join(chunk["choices"][0]["text"] for chunk in chunks)).startswith(greedy(count=24))
    assert re.search("killed.*max_restarts=1", last["error"]["message"])
    if guarded.process:
        assert guarded.process.wait(DEADLINE_S) == 1


def test_a_stalled_reader_and_a_megabyte_of_text_hold_nobody_up(gpt2_server):
    with open_call(gpt2_server, LONG | {"stream": True, "logprobs": 20}), ThreadPoolExecutor(1) as thread:
        huge = thread.submit(gpt2_server.post, "/v1/completions", {"prompt": "many words " * 100_000})
        assert gpt2_server.get("/health").ok
        assert gpt2_server.post("/v1/completions", LONG | {"max_tokens": 12}).json()["choices"][0]["text"] == greedy()
        assert huge.result().status_code == 400 and "prompt has over 1024 tokens" in huge.result().text
    gpt2_server.wait_until_idle()


def test_a_call_that_is_read_late_waits_for_its_reader_and_loses_nothing(executor, monkeypatch):
    async def read_late(core):
        await (service := Service(core, Settings("tiny", DISTILGPT2))).start()
        params = tl.SamplingParams(max_tokens=200, ignore_eos=True)
        updates = await service.start_call("test", [service.make_generation([5], params)])
        while core.last_iteration_stats.num_active_requests:
            await asyncio.sleep(0.01)
        num_ready = service.metrics.registry.get_sample_value(
            "tokenloom_generated_tokens_total", {"model_name": "tiny"}
        )
        return num_ready, len([update async for update in updates])

    monkeypatch.setattr(call, "MAX_UNREAD", 50)
    num_ready, num_read = executor.run_task(read_late).result(DEADLINE_S)
    assert num_ready <= 51 and num_read == 200


async def test_a_server_is_live_before_its_model_is_ready(tiny):
    async with NetworkServer(Service(tl.AsyncExecutor(tiny), Settings("tiny", tiny)), "127.0.0.1", 0, None) as server:
        await asyncio.to_thread(assert_is_live_but_not_ready, Server(server.addresses[0].removeprefix("HTTP on "), ""))


UNDER_MPIEXEC = pytest.param(partial(serve_as_command, launcher=[*MPICH, "-n", 2]), marks=pytest.mark.slow, id="mpich")


@pytest.mark.parametrize("start", [*EITHER_WAY, UNDER_MPIEXEC])
def test_draining_lets_open_calls_finish(start):
    with start(DISTILGPT2) as server, ThreadPoolExecutor(3) as threads:
        server.wait_until_ready()
        over_http = threads.submit(server.post, "/v1/completions", LONG | {"max_tokens": 30})
        over_grpc = threads.submit(stream, server, ("fastertransformer", gpt_inputs([PROMPT], 30)))
        wait_until(lambda: server.metric("running_requests") == 2)
        server.start_draining()
        assert (over_http.result().json()["choices"][0]["text"], len(over_grpc.result())) == (greedy(count=30), 30)
        if server.process:
            assert server.process.wait(DEADLINE_S) == 0


def test_the_manuals_example_of_a_new_protocol_works(wordy, monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/serving.md").read_text(), re.DOTALL)
    exec(code, example := {})
    monkeypatch.setattr("tokenloom.serving.server.PROTOCOLS", [*PROTOCOLS, example["routes"]])
    with serve(wordy, "--temperature", 0) as server:
        (choice,) = server.post("/v1/completions", {"prompt": PROMPT, "max_tokens": 5}).json()["choices"]
        assert server.post("/continue", {"text": PROMPT, "length": 5}).json() == {"text": choice["text"]}
        assert "length=0" in server.post("/continue", {"text": PROMPT, "length": 0}).json()["error"]
        assert server.metric("calls_total", protocol="example") == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "neither a name"),
        ('name: "a', "not a config.pbtxt"),
        (CONFIG.replace('"2"', '"${tp}"'), "tensor_para_size"),
    ],
)
def test_a_bad_triton_config_names_its_fault(tmp_path, text, message):
    (path := tmp_path / "config.pbtxt").write_text(text)
    with pytest.raises(tl.InvalidArgumentError, match=message):
        FasterTransformerConfig.read(path)
    path.write_text(CONFIG, encoding="utf-8-sig", newline="\r\n")
    assert FasterTransformerConfig.read(path) == ("transformer", 2, 1, {"top_k": 50, "temperature": 0.1})
