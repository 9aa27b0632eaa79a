"""Starts servers for the tests, on loopback ports that the system chooses, and gives the text to expect of them."""

import argparse
import asyncio
import functools
import io
import json
import logging
import re
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import requests
import torch
import transformers
import uvloop
from prometheus_client.parser import text_string_to_metric_families

import tokenloom as tl
from tokenloom.cli import serve as serve_command

from helpers import DEADLINE_S, DISTILGPT2, ranks_under, reference_model, wait_until

ANY_PORTS = "--port", 0, "--grpc-port", 0
ADDRESSES = re.compile(r"HTTP on (\S+), gRPC on (\S+)")
THREAD_NAME = "test servers"
START_S = 200

PROMPT = "The weather today is very"
TEMPLATE = "{% for each in messages %}{{ each.role }}: {{ each.content }}\n{% endfor %}assistant:"
TOOL_TEMPLATE = (
    "{{ tools | tojson if tools }}{% for each in messages %}{{ each.role }}: {{ each.content }}"
    "{% for call in each.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{% endfor %}"
)


@functools.cache
def tokenizer(model=DISTILGPT2):
    return transformers.AutoTokenizer.from_pretrained(model)


@functools.cache
def greedy_ids(prompt, count, model=DISTILGPT2, **options):
    ids = tokenizer(model).encode(prompt)
    (row,) = reference_model(model).generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False, **options)
    return row[1 if "t5" in model else len(ids) :].tolist()


def greedy(prompt=PROMPT, count=12, **options):
    return tokenizer().decode(greedy_ids(prompt, count, **options))


def free_ports(count):
    """Returns so many different ports of loopback that nothing listens on."""
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Server:
    """Calls a running server, whose `process` is None unless it has one of its own.

    `ranks()` returns its ranks' processes, and `start_draining()` does what SIGTERM does. With a process of its own,
    `log()` returns what it has logged.
    """

    def __init__(self, url, grpc, ranks=None, start_draining=None, process=None, log=None):
        self.url, self.http, self.grpc = url, url.removeprefix("http://"), grpc
        self.ranks, self.start_draining, self.process, self.headers = ranks, start_draining, process, {}
        self.log = log

    def get(self, route):
        return requests.get(self.url + route, headers=self.headers, timeout=DEADLINE_S)

    def post(self, route, body=None, **options):
        return requests.post(self.url + route, json=body, **{"headers": self.headers, "timeout": DEADLINE_S} | options)

    def connect(self, start=b"", *, to_grpc=False):
        """Returns a socket that has sent `start`, or as much of it as the server took."""
        host, port = (self.grpc if to_grpc else self.http).split(":")
        client = socket.create_connection((host, port), DEADLINE_S)
        with suppress(ConnectionError):
            client.sendall(start)
        return client

    def wait_until_ready(self):
        wait_until(lambda: self.get("/health").ok, START_S)
        return self

    def samples(self):
        return [each for family in text_string_to_metric_families(self.get("/metrics").text) for each in family.samples]

    def metric(self, name, **labels):
        samples = (sample for sample in self.samples() if sample.name == f"tokenloom_{name}")
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def wait_until_idle(self, timeout_s=DEADLINE_S):
        names = "running_requests", "queued_requests", "kv_cache_used_blocks"
        wait_until(lambda: not any(map(self.metric, names)), timeout_s)


def fields_of(line):
    """Returns the fields of a line of the log, by name."""
    pairs = re.findall(r'(\w+)=("(?:[^"\\]|\\.)*"|\S+)', line)
    return {name: json.loads(value) if value.startswith('"') else value for name, value in pairs}


def read_to_end(client):
    """Returns all that a socket receives until the server closes it."""
    chunks = []
    with client, suppress(ConnectionError):
        while chunk := client.recv(2**20):
            chunks.append(chunk)
    return b"".join(chunks)


def is_closed(client):
    """Whether the server has closed a socket. What it has sent is dropped."""
    client.setblocking(False)
    try:
        while client.recv(2**20):
            pass
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


@contextmanager
def serve_as_command(model, *options, max_open_files=None, launcher=()):
    """Runs `tokenloom serve` as a real process. Its imports take seconds, so most tests use `serve`."""
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder) / "log").open("w") as stderr:
        command = [*launcher, Path(sys.executable).with_name("tokenloom"), "serve", model, *ANY_PORTS, *options]
        if max_open_files:
            command = ["sh", "-c", f'ulimit -n {max_open_files} && exec "$@"', "sh", *command]
        with subprocess.Popen(list(map(str, command)), stderr=stderr) as process:
            try:
                addresses = wait_until(lambda: ADDRESSES.search(log.read_text()))
                ranks = functools.partial(ranks_under, process.pid)
                yield Server(*addresses.groups(), ranks, process.terminate, process, log.read_text)
            finally:
                process.kill()
        assert "Traceback" not in log.read_text(), log.read_text()


@contextmanager
def serve(model, *options, ports=ANY_PORTS):
    """Serves one rank as `tokenloom serve` does with these options, but on a thread of this process."""
    serve_command.add_arguments(parser := argparse.ArgumentParser())
    parser.set_defaults(tp=1, pp=1, error=parser.error)
    args = parser.parse_args(list(map(str, [model, *ports, *options])))
    config, settings = serve_command.configure(args)
    exits = AsyncExitStack()

    async def start():
        exits.push_async_callback((executor := tl.AsyncExecutor(args.model, config)).shutdown)
        first, *_ = await exits.enter_async_context(serve_command.open_servers(args, executor, settings))
        addresses = ADDRESSES.search(", ".join(first.addresses)).groups() if ports else ("", "")
        return Server(
            *addresses,
            ranks=lambda: list(map(psutil.Process, executor.worker_pids)),
            start_draining=lambda: _run_on_server_loop(first.drain(args.drain_seconds)),
        )

    with _no_tracebacks():
        try:
            yield _run_on_server_loop(start()).result(START_S)
        finally:
            _run_on_server_loop(exits.aclose()).result(DEADLINE_S)


def _run_on_server_loop(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, _server_loop())


@functools.cache
def _server_loop():
    """Returns the loop of all the servers in this process. They share it because gRPC supports only one at a time."""
    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, name=THREAD_NAME, daemon=True).start()
    return loop


@contextmanager
def _no_tracebacks():
    """Fails if an exception is logged on the servers' thread, as uvicorn, gRPC and asyncio do with unhandled ones."""
    handler = logging.StreamHandler(log := io.StringIO())
    handler.addFilter(lambda record: record.threadName == THREAD_NAME)
    logging.getLogger().addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)
    assert "Traceback" not in log.getvalue(), log.getvalue()
