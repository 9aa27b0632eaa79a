"""One model as a pipeline across two hosts, which are network namespaces that share nothing but TCP and files."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from helpers import DEADLINE_S, ENDLESS, wait_until
from hosts import two_hosts
from jobs import BIN, needs_open_mpi
from servers import PROMPT, START_S, serve

pytestmark = pytest.mark.slow

LINK_TIMEOUT_S = 3
GONE_S = 30  # far less than TCP's own patience, or than `stall_timeout_s`
LOST = "Rank {} has lost its network link to rank {}"
SCORED = {"prompt": PROMPT, "max_tokens": 24, "logprobs": 2, "ignore_eos": True}
BODIES = [
    SCORED | {"temperature": 0},
    SCORED | {"seed": 1, "n": 3, "top_p": 0.9, "repetition_penalty": 1.3},
    SCORED | {"seed": 2, "prompt": list(range(700)), "echo": True, "logprobs": 0},  # in two chunks
    SCORED | {"use_beam_search": True, "n": 2},
]
LONG = {"prompt": PROMPT, "max_tokens": ENDLESS, "ignore_eos": True}


@pytest.fixture
def hosts(tmp_path):
    with two_hosts(tmp_path) as hosts:
        yield hosts


@pytest.fixture(scope="module")
def one_ranks_choices(wordy):
    with serve(wordy) as server:
        return [server.post("/v1/completions", body).json()["choices"] for body in BODIES]


class Job:
    """Follows a command that runs on both hosts. Each rank logs to a file, since the launcher would use the link."""

    def __init__(self, hosts, folder, launcher):
        self.hosts, self.folder, self.launcher = hosts, folder, launcher

    def log(self, host):
        return path.read_text() if (path := self.folder / host.name).exists() else ""

    def wait_for_log(self, text):
        wait_until(lambda: text in self.log(self.hosts.near) or self.launcher.poll() is not None, START_S)
        assert self.launcher.poll() is None, self.log(self.hosts.near) + self.log(self.hosts.far)

    def call(self, route, body=None):
        """Returns the body of the reply from the server on rank 0's host."""
        command = [*self.hosts.near.enter, "curl", "--silent", "--noproxy", "*", f"127.0.0.1:8000{route}"]
        command += ["--data", json.dumps(body)] if body else []
        return subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_S).stdout

    def assert_ends_on_both_sides(self):
        near, far = self.hosts.near, self.hosts.far
        assert self.launcher.wait(GONE_S) != 0
        wait_until(lambda: not (near.processes() or far.processes()), GONE_S)
        assert LOST.format(0, 1) in self.log(near) and LOST.format(1, 0) in self.log(far)


@contextmanager
def launched(hosts, folder, kind, *command):
    settings = {"TOKENLOOM_LINK_TIMEOUT_S": str(LINK_TIMEOUT_S), "TMPDIR": str(folder)}
    logged = "sh", "-c", 'exec "$@" 2> "$0/$(hostname)"', folder
    command = list(map(str, [*hosts.launcher(kind), *logged, *command]))
    with subprocess.Popen(command, env=os.environ | settings, stdin=subprocess.DEVNULL) as launcher:
        try:
            yield Job(hosts, folder, launcher)
        finally:
            launcher.kill()


@contextmanager
def pipeline(hosts, folder, kind, model):
    options = "--pp", 2, "--port", 8000, "--threads", 1, "--kv-cache-tokens", 2 * ENDLESS
    with launched(hosts, folder, kind, BIN / "tokenloom", "serve", model, *options) as job:
        job.wait_for_log("Serving")
        yield job


def assert_gives_over_tcp(job, model, expected):
    """Checks the tokens and log probs, and that every token's hidden state has come through the cable."""
    before = job.hosts.near.bytes_received()
    with ThreadPoolExecutor(len(BODIES)) as threads:
        replies = list(threads.map(lambda body: json.loads(job.call("/v1/completions", body)), BODIES))
    assert [reply["choices"] for reply in replies] == expected
    hidden_size = json.loads(Path(model, "config.json").read_text())["hidden_size"]
    assert job.hosts.near.bytes_received() - before > len(BODIES[2]["prompt"]) * hidden_size * 4


def test_a_pipeline_gives_one_ranks_bits_and_a_cut_fails_its_open_calls(hosts, tmp_path, wordy, one_ranks_choices):
    with pipeline(hosts, tmp_path, "mpich", wordy) as job, ThreadPoolExecutor(2) as threads:
        assert_gives_over_tcp(job, wordy, one_ranks_choices)
        whole, streamed = (threads.submit(job.call, "/v1/completions", LONG | {"stream": x}) for x in (False, True))
        wait_until(lambda: f'vllm:num_requests_running{{model_name="{wordy}"}} 2' in job.call("/metrics"))
        received = hosts.near.bytes_received()
        wait_until(lambda: hosts.near.bytes_received() > received + 20_000)
        hosts.cut()
        first, *_, last = (json.loads(x.removeprefix("data: ")) for x in streamed.result().splitlines() if x)
        assert first["choices"]
        for reply in last, json.loads(whole.result()):
            assert reply["error"]["message"].startswith(LOST.format(0, 1))
        job.assert_ends_on_both_sides()


@needs_open_mpi
def test_an_idle_pipeline_outlasts_a_stopped_rank_and_ends_at_a_cut(hosts, tmp_path, wordy, one_ranks_choices):
    with pipeline(hosts, tmp_path, "open mpi", wordy) as job:
        (follower,) = (each for each in hosts.far.processes() if each.name() == "tokenloom")
        follower.suspend()  # no step or load is more silent than this
        time.sleep(2 * LINK_TIMEOUT_S)
        assert follower.status() == psutil.STATUS_STOPPED
        follower.resume()
        assert_gives_over_tcp(job, wordy, one_ranks_choices)
        hosts.cut()
        job.assert_ends_on_both_sides()


# Two executors in a row. The first one's load holds the GIL for long and then fails, and the second's never ends.
SLOW_LOADS = f"""
import ctypes, sys, time
import tokenloom as tl, tokenloom.workers.rank

def hold_the_gil(setup, world, report):
    ctypes.PyDLL(None).sleep({2 * LINK_TIMEOUT_S} * world.rank)
    world.exchange(None, None)
    raise tl.ModelError("planted")

def never_end(*_):
    print("Loading for ever", file=sys.stderr)
    time.sleep(1000)

tokenloom.workers.rank.load_model = hold_the_gil
try:
    tl.Executor("model")
except tl.ModelError:
    tokenloom.workers.rank.load_model = never_end
    tl.Executor("model")
"""


def test_a_long_load_is_left_alone_and_a_cut_ends_it(hosts, tmp_path):
    with launched(hosts, tmp_path, "mpich", sys.executable, "-c", SLOW_LOADS) as job:
        job.wait_for_log("Loading for ever")
        wait_until(lambda: "Loading for ever" in job.log(hosts.far))
        hosts.cut()
        job.assert_ends_on_both_sides()
