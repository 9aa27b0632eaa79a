"""`tokenloom serve` as a real process, on ports of the system's choosing."""

import functools
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import requests
import torch
import transformers
from prometheus_client.parser import text_string_to_metric_families

from helpers import DEADLINE_S, DISTILGPT2, reference_model, wait_until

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


class Server:
    def __init__(self, process, log):
        self.process, self._log, self.headers = process, log, {}
        self.url, self.grpc = wait_until(lambda: re.search(r"HTTP on (\S+), gRPC on (\S+)", self.log)).groups()
        self.http = self.url.removeprefix("http://")

    @property
    def log(self):
        return self._log.read_text()

    def get(self, route):
        return requests.get(self.url + route, headers=self.headers, timeout=DEADLINE_S)

    def post(self, route, body=None, **options):
        return requests.post(self.url + route, json=body, **{"headers": self.headers, "timeout": DEADLINE_S} | options)

    def wait_until_ready(self):
        wait_until(lambda: self.get("/health").ok, 200)
        return self

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples if sample.name == f"tokenloom_{name}")
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def wait_until_idle(self, timeout_s=DEADLINE_S):
        names = "running_requests", "queued_requests", "kv_cache_used_blocks"
        wait_until(lambda: not any(map(self.metric, names)), timeout_s)


@contextmanager
def serve(model, *options):
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder) / "log").open("w") as stderr:
        command = [Path(sys.executable).with_name("tokenloom"), "serve", model, "--port", 0, "--grpc-port", 0, *options]
        with subprocess.Popen(list(map(str, command)), stderr=stderr) as process:
            try:
                yield (server := Server(process, log))
            finally:
                process.kill()
        assert "Traceback" not in server.log, server.log
