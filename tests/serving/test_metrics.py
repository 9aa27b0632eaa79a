"""What routers and dashboards read: gauges, histograms, names and the version, also during a drain."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
import requests
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

import tokenloom as tl

from adapters import save_adapter
from helpers import DEADLINE_S, ENDLESS, tiny_model, wait_until
from kserve_calls import connect, gpt_inputs, infer
from servers import PROMPT, serve

NAME = 'the "big" one'
SHORT = {"prompt": PROMPT, "max_tokens": 3, "ignore_eos": True}
LONG = SHORT | {"max_tokens": ENDLESS, "stream": True}


@pytest.fixture(scope="module")
def server(wordy, tmp_path_factory):
    """Yields a server with names, adapters and a key, which runs one request at a time. The last test drains it."""
    adapter = save_adapter(tiny_model(vocab_size=50304), tmp_path_factory.mktemp("lora"), 1, target_modules=["q_proj"])
    options = ["--served-model-name", NAME, "alias", "--api-key", "sesame", "--public-metrics"]
    options += [f"--lora={name}={adapter.config.path}" for name in ("a", "b")]
    with serve(wordy, *options, "--max-batch-size", 1, "--kv-cache-tokens", 2**15) as server:
        server.headers = {"authorization": "Bearer sesame"}
        yield server


def as_the_gateway_reads(server):
    samples = {each.name.removeprefix("vllm:"): each for each in server.samples() if each.name.startswith("vllm:")}
    adapters = samples["lora_requests_info"]
    assert adapters.value == pytest.approx(time.time(), abs=DEADLINE_S) and int(adapters.labels["max_lora"]) > 0
    return {
        "running": (samples["num_requests_running"].value, adapters.labels["running_lora_adapters"]),
        "waiting": (samples["num_requests_waiting"].value, adapters.labels["waiting_lora_adapters"]),
        "usage": samples["kv_cache_usage_perc"].value,
        "cache": tuple(int(samples["cache_config_info"].labels[name]) for name in ("block_size", "num_gpu_blocks")),
    }


@contextmanager
def waiting_call(server, body):
    """Sends a call without waiting for its reply, and hangs up at the end."""
    data = requests.Request("POST", server.url, json=body).prepare().body
    head = f"POST /v1/completions HTTP/1.1\r\nhost: a\r\nx-api-key: sesame\r\ncontent-length: {len(data)}\r\n\r\n"
    with server.connect(head.encode() + data):
        yield


def test_the_model_answers_to_its_served_names_alone(server, wordy):
    assert [each["id"] for each in server.get("/v1/models").json()["data"]] == [NAME, "alias", "a", "b"]
    assert (server.get("/v1/models/alias").json()["id"], server.get("/info").json()["model_id"]) == ("alias", NAME)
    assert {server.post("/v1/completions", SHORT | {"model": x}).json()["model"] for x in (NAME, "alias")} == {NAME}
    assert server.post("/v1/completions", SHORT | {"model": wordy}).status_code == 404
    ours = [each for each in server.samples() if each.name.startswith(("tokenloom_", "vllm:"))]
    assert {each.labels["model_name"] for each in ours} == {NAME}


def test_the_flag_opens_the_metrics_and_nothing_else(server, monkeypatch):
    assert server.get("/version").json() == {"version": tl.__version__}
    monkeypatch.setattr(server, "headers", {})
    assert [server.get(route).status_code for route in ("/metrics", "/version", "/v1/models")] == [200, 401, 401]


def test_the_histograms_count_each_request_and_each_call(server):
    def totals():
        names = "queue_time", "time_to_first_token", "call_latency"
        return [server.metric(f"{name}_seconds_{part}") for part in ("count", "sum") for name in names]

    before = totals()
    assert server.post("/v1/completions", SHORT | {"prompt": ["One", "Two"]}).ok
    *counts, queue_s, first_token_s, call_s = (new - old for new, old in zip(totals(), before, strict=True))
    assert counts == [2, 2, 1] and 0 < queue_s < first_token_s < 2 * call_s


def test_the_gateways_gauges_are_true_at_once_under_load_and_through_a_restart(server):
    block_size = tl.KvCacheConfig().tokens_per_block
    idle = {"running": (0, ""), "waiting": (0, ""), "usage": 0, "cache": (block_size, 2**15 // block_size)}
    assert as_the_gateway_reads(server) == idle
    with ExitStack() as calls:
        calls.enter_context(server.post("/v1/completions", LONG | {"model": "a"}, stream=True))
        (rank,) = server.ranks()
        rank.suspend()  # as in a long step, no stats come
        calls.enter_context(waiting_call(server, LONG | {"model": "b"}))
        wait_until(lambda: as_the_gateway_reads(server)["waiting"] == (1, "b"))
        busy = as_the_gateway_reads(server)
        assert busy["running"] == (1, "a")
        assert 0 < busy["usage"] == server.metric("kv_cache_used_blocks") / server.metric("kv_cache_blocks")
        rank.kill()
        wait_until(lambda: as_the_gateway_reads(server) == idle | {"waiting": (2, "a,b")})
    wait_until(lambda: server.metric("restarts_total") and server.post("/v1/completions", SHORT).ok)
    wait_until(lambda: as_the_gateway_reads(server) == idle)


def test_a_drain_refuses_new_calls_and_answers_liveness_and_metrics(server):
    with server.post("/v1/completions", LONG, stream=True), connect(server, tritonclient.grpc) as client:
        drained = server.start_draining()
        wait_until(lambda: server.get("/health").status_code == 503)
        assert server.get("/v2/health/live").ok and server.metric("running_requests") == 1
        assert client.is_server_live() and not client.is_server_ready()
        for route, body in ("/v1/completions", SHORT), ("/generate_stream", {"inputs": PROMPT}):
            refusal = server.post(route, body)
            assert (refusal.status_code, refusal.headers["connection"]) == (503, "close")
        with pytest.raises(InferenceServerException, match="UNAVAILABLE"):
            infer(server, "fastertransformer", gpt_inputs([PROMPT], 1), tritonclient.grpc)
        assert not drained.done()
    drained.result(DEADLINE_S)


@pytest.mark.slow
def test_a_server_that_has_run_nothing_knows_its_cache_and_counts_paused_requests_as_waiting(wordy):
    with serve(wordy, "--kv-cache-tokens", 1024) as server, ThreadPoolExecutor(1) as thread:
        block_size, num_blocks = as_the_gateway_reads(server)["cache"]
        assert block_size * num_blocks == 1024
        both = thread.submit(server.post, "/v1/completions", SHORT | {"prompt": ["One", "Two"], "max_tokens": 1000})
        seen = set()
        while not both.done():
            gauges = as_the_gateway_reads(server)
            seen.add((gauges["running"][0], gauges["waiting"][0]))
        assert both.result().ok and {(2, 0), (1, 1)} <= seen
