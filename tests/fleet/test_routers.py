"""Two replicas behind vLLM's router, which the slow suite installs in an environment of its own."""

import itertools
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
import requests

from helpers import DEADLINE_S, wait_until
from servers import START_S, Server, fields_of, free_ports, serve, serve_as_command

ROUTER_PYTHON = Path(os.environ.get("TESTED_ROUTERS", Path(sys.prefix) / "routers")) / "bin" / "python"
ROUTER = os.environ.get("TESTED_ROUTER", "vllm_router")  # or "smg", if that is installed there too
NAME, NUM_CALLS = "fleet-model", 200

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not ROUTER_PYTHON.exists() and not os.environ.get("CI"), reason="`make test-slow` installs it"),
]


def call_of(number):
    """Returns a route and a body. Calls take turns in being chats, being streamed and sampling."""
    text = f"Call {number} asks about the weather"
    body = {"model": NAME, "max_tokens": 8, "stream": number % 4 >= 2, "temperature": number % 8 // 4, "seed": number}
    if number % 2:
        return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": text}]}
    return "/v1/completions", body | {"prompt": text}


def text_in(reply):
    """Returns the text of a whole reply, or of a stream that has come to its proper end."""
    assert reply.status_code == 200, reply.text
    if reply.headers["content-type"].startswith("text/event-stream"):
        *events, last = (line.removeprefix(b"data: ") for line in reply.content.splitlines() if line)
        assert last == b"[DONE]", last
        choices = [choice for event in events for choice in json.loads(event)["choices"]]
    else:
        choices = reply.json()["choices"]
    return "".join(x["text"] if "text" in x else (x.get("message") or x["delta"])["content"] for x in choices)


@contextmanager
def router_before(replicas, log):
    port, metrics_port = free_ports(2)
    command = [ROUTER_PYTHON, "-m", f"{ROUTER}.launch_router", "--policy", "round_robin"]
    command += ["--host", "127.0.0.1", "--port", port, "--prometheus-host", "127.0.0.1"]
    command += ["--prometheus-port", metrics_port, "--worker-urls", *(each.url for each in replicas)]
    # Nothing else of the environment, so that it finds no proxy and no collector of traces.
    settings = {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "OTEL_SDK_DISABLED": "true"}
    with (
        log.open("w") as output,
        subprocess.Popen(list(map(str, command)), env=settings, stdout=output, stderr=output) as process,
    ):
        router = Server(f"http://127.0.0.1:{port}", "")

        def reaches_all():
            assert process.poll() is None, log.read_text()
            with suppress(requests.ConnectionError):
                router.post(*call_of(0))
            return all(each.metric("calls_total") for each in replicas)

        try:
            wait_until(reaches_all, START_S)
            yield router
        finally:
            process.kill()


def test_calls_through_a_router_are_right_and_go_on_when_a_replica_is_drained(wordy, tmp_path):
    named = "--served-model-name", NAME, "--threads", 1
    options = "--drain-seconds", 2 * DEADLINE_S, "--log-level", "debug"
    with ExitStack() as stack:
        replicas = leaving, staying = [stack.enter_context(serve_as_command(wordy, *named, *options)) for _ in range(2)]
        with serve(wordy, *named) as alone:
            expected = [text_in(alone.post(*call_of(number))) for number in range(NUM_CALLS)]
        assert len(set(expected)) > NUM_CALLS // 4
        router = stack.enter_context(router_before([x.wait_until_ready() for x in replicas], tmp_path / "log"))
        threads, rounds = stack.enter_context(ThreadPoolExecutor(8)), itertools.count()

        def assert_all_are_right(midway=lambda: None):
            def text_of(number):
                if number == NUM_CALLS // 2:
                    midway()
                return text_in(router.post(*call_of(number), headers={"x-request-id": f"{name}-{number}"}))

            name = f"round-{next(rounds)}"
            assert list(threads.map(text_of, range(NUM_CALLS))) == expected

        def answered_by(replica, name):
            calls = (fields_of(line) for line in replica.log().splitlines() if " call " in line)
            return {x["id"] for x in calls if x["id"].startswith(name) and x["outcome"] == "finished"}

        assert_all_are_right()
        wait_until(lambda: sum(len(answered_by(each, "round-0")) for each in replicas) == NUM_CALLS)
        assert all(len(answered_by(each, "round-0")) > NUM_CALLS // 4 for each in replicas)

        # The replica's rank is held, so that an open stream keeps it draining while calls go on.
        held = {"model": NAME, "prompt": "Held", "max_tokens": 1000, "ignore_eos": True, "seed": 1, "stream": True}
        open_stream = leaving.post("/v1/completions", held, stream=True)

        (rank,) = leaving.ranks()
        rank.suspend()
        leaving.start_draining()
        wait_until(lambda: leaving.get("/health").status_code == 503)
        assert_all_are_right()
        assert leaving.get("/v2/health/live").ok and leaving.metric("running_requests") == 1
        assert "status=503" in leaving.log() and not answered_by(leaving, "round-1")
        assert_all_are_right(midway=rank.resume)  # the stream ends, and the replica exits
        assert text_in(open_stream) == text_in(staying.post("/v1/completions", held))
        assert leaving.process.wait(DEADLINE_S) == 0
        assert_all_are_right()
        assert "weather" not in leaving.log() + staying.log()
