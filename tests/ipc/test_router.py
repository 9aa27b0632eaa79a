"""TGI's real clients, through the Rust router and `tokenloom serve`, to real workers."""

import json
import re
import select
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import psutil
import pytest
import requests
import text_generation
import torch
import transformers

from helpers import DEADLINE_S, SMOL, ranks_under, reference_model, wait_until
from ipc_calls import Bare
from routers import needs_cargo, router_on, socket_path, started
from servers import serve

PROMPT = "Le café 聪明 😊 means"
pytestmark = needs_cargo


def serve_as_command(path, *options):
    return started(Path(sys.executable).with_name("tokenloom"), "serve", SMOL, "--ipc", path, *options)


def health(url):
    return requests.get(f"{url}/health", timeout=DEADLINE_S).status_code


@contextmanager
def router_before(start_server):
    """Starts the router, and then the server that `start_server(path)` gives, and yields them once they are ready."""
    with ExitStack() as exits:
        path = exits.enter_context(socket_path())
        url = exits.enter_context(router_on(path, "--max-concurrent-requests", 3))
        assert health(url) == 503
        server = exits.enter_context(start_server(path))
        wait_until(lambda: health(url) == 200, 200)
        yield SimpleNamespace(url=url, path=path, server=server, exits=exits)


@pytest.fixture(scope="module")
def stack():
    """Yields the router, with a server in this process behind it."""
    with router_before(lambda path: serve(SMOL, "--ipc", path, ports=())) as stack:
        yield stack


@contextmanager
def beside(stack, *options, max_files=None):
    """Yields another router of the same server, with these options."""
    with router_on(stack.path, *options, max_files=max_files) as url:
        wait_until(lambda: health(url) == 200)
        yield SimpleNamespace(url=url, path=stack.path)


@pytest.fixture
def command_stack():
    """Yields the router, with `tokenloom serve` as a real process behind it."""
    with router_before(lambda path: serve_as_command(path, "--max-restarts", 0)) as stack:
        yield stack


@pytest.fixture(scope="module")
def greedy():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    ids = tokenizer(PROMPT, return_tensors="pt").input_ids
    tokens = reference_model(SMOL).generate(ids, max_new_tokens=20, do_sample=False)[0]
    with torch.no_grad():
        log_probs = reference_model(SMOL)(tokens[None]).logits[0, :-1].log_softmax(1).gather(1, tokens[1:, None])
    return SimpleNamespace(
        text=tokenizer.decode(tokens[ids.shape[1] :]), ids=tokens.tolist(), log_probs=log_probs[:, 0].tolist()
    )


def post(stack, route="/generate", inputs=PROMPT, **parameters):
    return requests.post(stack.url + route, json={"inputs": inputs, "parameters": parameters}, timeout=DEADLINE_S)


def connect(stack, sent=b""):
    client = socket.create_connection(("127.0.0.1", stack.url.rpartition(":")[2]), DEADLINE_S)
    client.sendall(sent)
    return client


def head(length, route="/generate"):
    return f"POST {route} HTTP/1.1\r\nHost: x\r\nContent-Length: {length}\r\n\r\n".encode()


def read_until_closed(client):
    received = b""
    with suppress(ConnectionResetError):
        while data := client.recv(2**16):
            received += data
    return received


def num_running(stack):
    client = Bare(stack.path)
    stats = client.call("stats")["stats"]
    client.close()
    if stats is None:  # no step has run yet
        return 0, 0
    return stats["num_active_requests"], stats["kv_cache_stats"]["used_num_blocks"]


def test_tgis_own_client(stack, greedy):
    client = text_generation.Client(stack.url, timeout=DEADLINE_S)
    reply = client.generate(PROMPT, decoder_input_details=True, top_n_tokens=2)
    every = reply.details.prefill + reply.details.tokens
    assert (reply.generated_text, reply.details.finish_reason) == (greedy.text, "length")
    assert [token.id for token in every] == greedy.ids and every[0].logprob is None
    assert [token.logprob for token in every[1:]] == pytest.approx(greedy.log_probs, abs=1e-3)
    assert [[token.id for token in top][:1] for top in reply.details.top_tokens] == [[id] for id in greedy.ids[-20:]]

    events = list(client.generate_stream(PROMPT))
    assert "".join(event.token.text for event in events) == events[-1].generated_text == greedy.text
    assert [event.details and event.details.generated_tokens for event in events] == [None] * 19 + [20]
    with pytest.raises(text_generation.errors.ValidationError, match="max_new_tokens"):
        list(client.generate_stream(PROMPT, max_new_tokens=9000))


def test_the_hubs_client(stack, greedy):
    client, options = huggingface_hub.InferenceClient(stack.url, timeout=DEADLINE_S), {"max_new_tokens": 20}
    assert client.text_generation(PROMPT, return_full_text=False, **options) == greedy.text
    assert client.text_generation(PROMPT, **options) == PROMPT + greedy.text
    assert "".join(client.text_generation(PROMPT, stream=True, **options)) == greedy.text
    with pytest.raises(huggingface_hub.errors.ValidationError, match="top_p"):
        client.text_generation(PROMPT, top_p=1.0)


def test_info_and_bodies_that_are_no_requests(stack):
    info = requests.get(f"{stack.url}/info", timeout=DEADLINE_S).json()
    assert (info["model_id"], info["max_total_tokens"], info["max_concurrent_requests"]) == (SMOL, 8192, 3)
    assert re.fullmatch("[0-9a-f]{40}", info["model_sha"])
    for body, status in (b"{", 422), (b"[" * 9999, 422), (b" " * (2**21 + 1), 413):
        reply = requests.post(stack.url, data=body, timeout=DEADLINE_S)
        assert (reply.status_code, reply.json()["error_type"]) == (status, "validation")


def test_clients_that_hang_up_free_their_places_and_blocks(stack):
    body = json.dumps({"inputs": "1, 2, 3,", "parameters": {"max_new_tokens": 8000}})
    with ExitStack() as connections:
        for route in "/generate", "/generate_stream", "/":
            connections.enter_context(connect(stack, head(len(body), route) + body.encode()))
        wait_until(lambda: num_running(stack)[0] == 3)
        assert post(stack).json() == {"error": "Model is overloaded", "error_type": "overloaded"}
    wait_until(lambda: num_running(stack) == (0, 0), 20)
    assert post(stack, max_new_tokens=1).status_code == 200


def test_a_head_that_is_too_large_gets_431(stack):
    def status(headers):
        return requests.get(f"{stack.url}/health", headers=headers, timeout=DEADLINE_S).status_code

    assert [status({"Cookie": "x" * size}) for size in (60_000, 66_000)] == [200, 431]
    assert [status({f"x-{i}": "x" for i in range(count)}) for count in (200, 300)] == [200, 431]


def test_a_prompt_that_is_far_too_long_is_refused_from_its_start(stack):
    reply = post(stack, inputs="1 " * 1_000_000)
    counted = re.search(r"less than 8192 tokens. Given: at least (\d+)", reply.json()["error"])
    assert reply.status_code == 422 and 8192 < int(counted[1]) < 100_000


@pytest.mark.slow
def test_long_texts_that_fit_or_are_truncated_keep_their_tokens(stack):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    for inputs, kept in (("#" * 80 + "\n") * 750, None), (f"{PROMPT} 12345\n\n  " * 30_000, 40), ("聪明" * 50_000, 9):
        reply = post(stack, inputs=inputs, truncate=kept, max_new_tokens=1, decoder_input_details=True).json()
        assert [token["id"] for token in reply["details"]["prefill"]] == tokenizer.encode(inputs)[-(kept or 0) :]


def test_a_reply_of_many_chunks_is_whole(stack):
    inputs = "Some words. " * 20_000
    reply = post(stack, "/", inputs, truncate=3, max_new_tokens=1)
    assert reply.json()[0]["generated_text"].startswith(inputs)
    assert (reply.headers["Content-Type"], reply.headers["Content-Length"]) == (
        "application/json",
        str(len(reply.content)),
    )


def most_held_by_kernel(client, num_bytes):
    """Reads this much of a reply, a little at a time, and returns the most bytes that the server's socket has held."""
    ports, most = [f"{address[1]:04X}" for address in (client.getpeername(), client.getsockname())], 0
    while num_bytes > 0:
        data = client.recv(2**15)
        assert data
        num_bytes -= len(data)
        rows = map(str.split, Path("/proc/net/tcp").read_text().splitlines())
        queues = next(row[4] for row in rows if [row[1][-4:], row[2][-4:]] == ports)
        most = max(most, int(queues.partition(":")[0], 16))
    return most


def test_the_kernel_takes_little_of_a_reply_so_that_slow_reading_shows(stack):
    body = json.dumps({"inputs": "Some words. " * 100_000, "parameters": {"truncate": 3, "max_new_tokens": 1}})
    with connect(stack, head(len(body), "/") + body.encode()) as client:
        assert most_held_by_kernel(client, 500_000) < 2**18


@pytest.fixture(scope="module")
def narrow(stack):
    """Yields a router with small limits on size. Its open files leave room for 8 connections."""
    with beside(stack, "--max-reply-bytes", 5 * 72, "--max-upload-bytes", 100_000, max_files=40) as router:
        yield router


def test_a_reply_that_could_be_too_large_is_refused_before_it_is_generated(narrow):
    assert post(narrow, details=True).json()["details"]["generated_tokens"] == 5
    assert post(narrow, max_new_tokens=5).status_code == 200
    for more in {"max_new_tokens": 6}, {"top_n_tokens": 1}, {"best_of": 2}, {"decoder_input_details": True}:
        reply = post(narrow, **{"max_new_tokens": 5, "do_sample": True} | more)
        assert reply.status_code == 422 and "the reply must take at most 360 bytes" in reply.json()["error"]


def test_stalled_uploads_share_a_budget_that_small_requests_do_not_need(narrow):
    def status(num_blanks):
        body = b" " * num_blanks + json.dumps({"inputs": ""}).encode()
        return requests.post(narrow.url, data=body, timeout=DEADLINE_S).status_code

    assert status(150_000) == 422
    upload = head(10**6) + b" " * 150_000
    with connect(narrow, upload) as first, connect(narrow, upload) as second:
        refused, *_ = select.select([first, second], [], [], DEADLINE_S)[0]
        assert refused.recv(12) == b"HTTP/1.1 429"
        assert post(narrow, max_new_tokens=1).status_code == 200
    wait_until(lambda: status(150_000) == 422)


@pytest.mark.slow
def test_idle_and_stalled_connections_give_way_and_running_requests_do_not(stack):
    body = json.dumps({"inputs": "1, 2, 3,", "parameters": {"max_new_tokens": 8000}}).encode()
    with beside(stack, "--max-connections", 4) as router, ExitStack() as connections:
        for _ in range(3):
            connections.enter_context(connect(router, head(len(body)) + body))
        wait_until(lambda: num_running(stack)[0] == 3)
        stalled = [connections.enter_context(connect(router, sent)) for sent in (b"", b"GET /hea", head(9)) * 10]
        assert (health(router.url), post(router).status_code) == (200, 429)
        assert set(map(read_until_closed, stalled)) == {b""}
        assert num_running(stack)[0] == 3
    wait_until(lambda: num_running(stack) == (0, 0))


def test_connections_cannot_use_up_the_open_files(narrow):
    with ExitStack() as connections:
        for _ in range(100):
            connections.enter_context(connect(narrow))
        assert (health(narrow.url), post(narrow, max_new_tokens=1).status_code) == (200, 200)


@pytest.mark.slow
def test_a_client_that_is_late_or_never_reads_is_closed(stack):
    with beside(stack, "--client-timeout-seconds", 1) as router:
        with connect(router) as silent, connect(router, b"GET /hea") as in_head, connect(router, head(9)) as in_body:
            assert read_until_closed(silent) == read_until_closed(in_head) == b""
            assert read_until_closed(in_body).startswith(b"HTTP/1.1 408")
        with connect(router) as deaf, pytest.raises(ConnectionError):
            while True:
                deaf.sendall(b"GET /info HTTP/1.1\r\nHost: x\r\n\r\n" * 1000)
        reply = post(router, inputs="1, 2, 3,", max_new_tokens=100, details=True)
        assert reply.json()["details"]["generated_tokens"] == 100, "the time to generate is not the client's"


def test_the_router_connects_again_when_its_executor_comes_back(wordy):
    def start_server(path):
        return serve(wordy, "--ipc", path, ports=())

    with (
        ExitStack() as first,
        router_before(lambda path: nullcontext(first.enter_context(start_server(path)))) as stack,
    ):
        before = post(stack, max_new_tokens=3).json()["generated_text"]
        first.close()
        wait_until(lambda: health(stack.url) == 503)
        with start_server(stack.path):
            wait_until(lambda: health(stack.url) == 200)
            assert post(stack, max_new_tokens=3).json() == {"generated_text": before}


@pytest.mark.slow
def test_the_router_outlives_its_executor(command_stack, greedy):
    """Lost workers end the server with 1, a killed server ends its streams, and SIGTERM lets them finish."""
    stack = command_stack
    assert "LISTEN" not in [each.status for each in psutil.Process(stack.server.pid).net_connections("inet")]

    def interrupt(how, **parameters):
        with ThreadPoolExecutor(1) as thread:
            reply = thread.submit(post, stack, inputs="1, 2, 3,", **parameters)
            wait_until(lambda: reply.done() or num_running(stack)[0])
            how()
        return reply.result(), stack.server.wait(DEADLINE_S)

    def come_back():
        wait_until(lambda: health(stack.url) == 503)
        stack.server = stack.exits.enter_context(serve_as_command(stack.path))
        wait_until(lambda: health(stack.url) == 200, 200)
        assert post(stack, max_new_tokens=20).json() == {"generated_text": greedy.text}

    reply, status = interrupt(ranks_under(stack.server.pid)[0].kill)
    assert (reply.status_code, status) == (424, 1) and "Rank 0 was killed" in reply.json()["error"]
    come_back()
    reply, _ = interrupt(stack.server.kill)
    assert (reply.status_code, reply.json()["error_type"], stack.path.exists()) == (500, "incomplete_generation", True)
    come_back()
    reply, status = interrupt(lambda: stack.server.send_signal(signal.SIGTERM), max_new_tokens=60, details=True)
    assert (reply.json()["details"]["generated_tokens"], status, stack.path.exists()) == (60, 0, False)
