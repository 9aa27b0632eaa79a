"""Measures what the largest calls cost a real server, whether it refuses or answers them.

Each case runs at one and ten times its size, on a new server of a tiny model that has GPT-2's tokenizer. It exits
non-zero if a case gets the wrong answer, or passes a cap on time, on the server's memory or on the wait for `/health`.
"""

import argparse
import http.client
import re
import resource
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
from door_cases import CASES, MIB, Address, Case, post

TOKENIZER = "distilbert/distilgpt2"
TEMPLATE = "{% for each in messages %}{{ each.role }}: {{ each.content }}\n{% endfor %}assistant:"
MAX_GROWTH_BYTES, MAX_TIME_S = 768 * MIB, 120
PROBE_EVERY_S = 0.002


@dataclass
class Cost:
    outcome: str = "past a cap"
    time_s: float = 0.0
    growth_bytes: int = 0
    wait_s: float = 0.0  # the longest for `/health`
    stall_s: float = 0.0  # the most of one such wait for which the server was computing, not waiting for a core


def save_model(folder: Path) -> None:
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.set_seed(0)
    config = transformers.LlamaConfig(**sizes, vocab_size=50257, eos_token_id=50256, max_position_embeddings=8192)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)


@contextmanager
def server(folder: Path) -> Iterator[tuple[psutil.Process, Address]]:
    options = "--port", "0", "--grpc-port", "0", "--threads", "1", "--client-timeout-seconds", "10"
    command = [sys.executable, "-m", "tokenloom", "serve", str(folder), *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            matches = (re.search(r"Serving HTTP on \S+:(\d+), gRPC on (\S+)", line) for line in process.stderr)
            port, grpc_address = next(filter(None, matches)).groups()
            rest = (line for line in process.stderr if " INFO " not in line)
            threading.Thread(target=sys.stderr.writelines, args=[rest], daemon=True).start()
            address = Address(int(port), grpc_address)
            post(address, "/v1/chat/completions", b'{"messages": [{"role": "user"}], "max_tokens": 1}')  # warms it up
            yield psutil.Process(process.pid), address
        finally:
            process.kill()


def measure(process: psutil.Process, address: Address, case: Case, size: int) -> Cost:
    """Runs a case on a thread, and watches the server meanwhile. A server that passes a cap is killed."""
    call, cost = case.prepare(size), Cost()
    probe = http.client.HTTPConnection("127.0.0.1", address.port, timeout=MAX_TIME_S)
    with ThreadPoolExecutor(1) as thread:
        bytes_before, started_s = process.memory_info().rss, time.perf_counter()
        outcome = thread.submit(call, address)
        while not outcome.done():
            cpu_s, probed_s = sum(process.cpu_times()[:2]), time.perf_counter()
            probe.request("GET", "/health")
            assert (reply := probe.getresponse()).read() == b"" and reply.status == 200
            wait_s, cpu_s = time.perf_counter() - probed_s, sum(process.cpu_times()[:2]) - cpu_s
            cost.wait_s, cost.stall_s = max(cost.wait_s, wait_s), max(cost.stall_s, min(wait_s, cpu_s))
            cost.time_s = time.perf_counter() - started_s
            cost.growth_bytes = max(cost.growth_bytes, process.memory_info().rss - bytes_before)
            if cost.growth_bytes > MAX_GROWTH_BYTES or cost.time_s > MAX_TIME_S:
                process.kill()
                return cost
            time.sleep(PROBE_EVERY_S)
    cost.outcome = outcome.result()
    return cost


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"(default: all of {', '.join(CASES)})")
    parser.add_argument("--max-stall-ms", type=float, default=150, help="(default: 150: three turns of the loop)")
    parser.add_argument("--trial", action="store_true", help="only the smaller size, and all on one server")
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    failed = []
    with tempfile.TemporaryDirectory() as folder, ExitStack() as servers:
        save_model(Path(folder))
        print(f"{'case':16}{'size':>5}{'seconds':>9}{'MB more':>9}{'wait, ms':>10}{'stall, ms':>11}  outcome")
        for count, name in enumerate(args.cases or CASES):
            if not (count and args.trial):
                servers.close()
                process, address = servers.enter_context(server(Path(folder)))
            for size in [1] if args.trial else [1, 10]:
                cost = measure(process, address, CASES[name], size)
                figures = f"{cost.time_s:9.2f}{cost.growth_bytes / 1e6:9.0f}"
                figures += f"{cost.wait_s * 1000:10.0f}{cost.stall_s * 1000:11.0f}"
                print(f"{name:16}{size:5}{figures}  {cost.outcome}", flush=True)
                if not re.match(CASES[name].expected, cost.outcome) or cost.stall_s * 1000 > args.max_stall_ms:
                    failed.append(f"{name} at size {size}")
                if cost.outcome == Cost.outcome:
                    break
    print(f"Past a cap, or wrongly answered: {', '.join(failed) or 'none'}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
