"""Dynamo's real frontend with workers of ours behind it, each in a process of its own and all on loopback."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import requests
from prometheus_client.parser import text_string_to_metric_families

from helpers import DEADLINE_S, wait_until
from servers import free_ports

DYNAMO = Path(sys.prefix) / "dynamo"  # where `make test-slow` installs it
HOST = "127.0.0.1"
# Without a broker, each worker would publish its events on all interfaces.
BROKER = """
import sys, zmq
context = zmq.Context()
(inlet := context.socket(zmq.XSUB)).bind(sys.argv[1])
(outlet := context.socket(zmq.XPUB)).bind(sys.argv[2])
zmq.proxy(inlet, outlet)
"""


def get(port, path):
    with suppress(requests.ConnectionError):
        return requests.get(f"http://{HOST}:{port}{path}", timeout=DEADLINE_S)
    return None


def metric(port, name):
    families = text_string_to_metric_families(get(port, "/metrics").text)
    return sum(sample.value for family in families for sample in family.samples if sample.name == name)


class Worker(NamedTuple):
    process: subprocess.Popen
    log: Path

    @property
    def id(self):
        found = re.search(r"as Dynamo's worker (\d+)", self.log.read_text())
        assert found or self.process.poll() is None, self.log.read_text()
        return found and int(found[1])

    @property
    def cache_usage(self):
        port = re.search(r"system status server bound to: [\d.]+:(\d+)", self.log.read_text())[1]
        return metric(port, "dynamo_component_gpu_cache_usage_percent")


class Fleet(ExitStack):
    """Starts the frontend at once and workers on demand, and kills them all at its exit."""

    def __init__(self, folder, model, name, *options):
        super().__init__()
        assert (DYNAMO / "installed").exists(), "Dynamo is not installed: run `make test-slow`"
        self.name, self._folder = name, folder
        self.port, *broker_ports = free_ports(3)
        self._command, self._workers = ["serve", model, "--dynamo", "--threads", 1, *options], []
        inlet, outlet = (f"tcp://{HOST}:{port}" for port in broker_ports)
        inherited = {key: x for key, x in os.environ.items() if not key.startswith(("DYN_", "OTEL_", "NATS_", "ETCD_"))}
        self._environment = inherited | {
            "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(DYNAMO)])),
            "DYN_DISCOVERY_BACKEND": "file",
            "DYN_FILE_KV": str(folder / "discovery"),
            "DYN_EVENT_PLANE": "zmq",
            "DYN_ZMQ_BROKER_URL": f"xsub={inlet} , xpub={outlet}",
            "DYN_TCP_RPC_HOST": HOST,
            "DYN_TCP_RESPONSE_STREAM_HOST": HOST,
            "DYN_SYSTEM_HOST": HOST,
            "DYN_SELF_HOST_METADATA": "0",
            "DYN_GRACEFUL_SHUTDOWN_GRACE_PERIOD_SECS": "0",
            "OTEL_EXPORT_ENABLED": "0",
        }
        self._start("broker", sys.executable, "-c", BROKER, inlet, outlet)
        frontend = "--http-host", HOST, "--http-port", self.port, "--router-mode", "kv", "--migration-limit", 3
        self.frontend, _ = self._start("frontend", sys.executable, "-m", "dynamo.frontend", *frontend)

    def start_worker(self, *options, launcher=(), **variables):
        command = *launcher, Path(sys.executable).with_name("tokenloom"), *self._command, *options
        self._workers.append(
            Worker(*self._start(f"worker-{len(self._workers)}", *command, DYN_SYSTEM_PORT=0, **variables))
        )
        return self._workers[-1]

    def workers(self, count):
        """Returns the live workers, once there are at least so many and the frontend sends each its requests."""
        alive = [worker for worker in self._workers if worker.process.poll() is None]
        alive += [self.start_worker() for _ in range(count - len(alive))]
        wait_until(lambda: get(self.port, "/live") is not None)
        for worker in alive:
            wait_until(lambda worker=worker: worker.id and self.post(on=worker).ok)
        return alive

    def post(self, path="completions", *, on=None, **fields):
        """Sends a request, to the worker `on` if one is given, and asks to be told how it was routed."""
        nvext = {"extra_fields": ["worker_id", "timing"]} | ({"backend_instance_id": on.id} if on else {})
        body = {"model": self.name, "max_tokens": 1} | ({"prompt": "Hi"} if path == "completions" else {}) | fields
        body["nvext"] = nvext | fields.get("nvext", {})
        url = f"http://{HOST}:{self.port}/v1/{path}"
        return requests.post(url, json=body, stream=fields.get("stream"), timeout=DEADLINE_S)

    def complete(self, path="completions", **fields):
        response = self.post(path, **fields)
        assert response.ok, response.text
        return response.json()

    def stream(self, **fields):
        """Yields a completion's chunks. Closing it disconnects."""
        with self.post(stream=True, stream_options={"include_usage": True}, **fields) as response:
            assert response.ok, response.text
            for line in response.iter_lines():
                if line.startswith(b"data: {"):
                    yield json.loads(line.removeprefix(b"data: "))

    def listening_hosts(self):
        processes = [self.frontend, *(worker.process for worker in self._workers if worker.process.poll() is None)]
        sockets = [each for process in processes for each in psutil.Process(process.pid).net_connections()]
        return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}

    def _start(self, name, *command, **variables):
        environment = self._environment | {key: str(value) for key, value in variables.items()}
        output = self.enter_context((log := self._folder / f"{name}.log").open("w"))
        process = subprocess.Popen(list(map(str, command)), env=environment, stdout=output, stderr=output)
        self.enter_context(process)
        self.callback(process.kill)
        return process, log
