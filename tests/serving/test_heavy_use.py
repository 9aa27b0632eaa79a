"""A server full of the worst legal calls of each kind still answers a small request, and its health probe."""

import http.client
import json
import random
import select
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest

from helpers import DEADLINE_S, tiny_model, wait_until
from ipc_calls import Bare
from servers import TEMPLATE, serve
from toys import EOS, byte_tokenizer

LENGTH, ROWS, VOCAB = 2048, 256, 256
SMALL = {"prompt": "The tide", "max_tokens": 4, "seed": 1, "logprobs": 1}
# A small request waits for one long prompt of each call, and the count includes the steps that run while it and its
# reply are on their way. To wait for a sequence to end would take 2,000.
MAX_STEPS = 150


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Returns a model whose tokens are bytes, so that a full batch takes milliseconds."""
    folder = tmp_path_factory.mktemp("bytes")
    tiny_model(vocab_size=EOS + 1, eos_token_id=EOS, num_hidden_layers=1).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def worst_calls(rng):
    """Returns a route and a body for each kind of call, each as large as the limits allow in its own way."""

    def prompts(count, length):
        return [rng.choices(range(VOCAB), k=length) for _ in range(count)]

    def tensor(name, rows):
        return {"name": name, "datatype": "UINT32", "shape": [len(rows), len(rows[0])], "data": rows}

    endless = {"prompt": "Go", "max_tokens": LENGTH - 8, "ignore_eos": True}
    wide, bias = endless | {"n": ROWS}, dict.fromkeys(range(VOCAB), 1.0)
    chat = {"messages": [{"role": "user", "content": "Go"}], "n": ROWS, "ignore_eos": True}
    beams = {"input_ids": prompts(16, 4), "input_lengths": [[4]] * 16, "beam_width": [[16]] * 16}
    beams["request_output_len"] = [[LENGTH - 8]] * 16
    truncated = {"truncate": LENGTH // 2, "best_of": 2, "do_sample": True, "top_n_tokens": 5, "details": True}
    completions = [
        wide,
        wide
        | {
            "stop": ["=" * 990 + f"{i:010}" for i in range(64)],
            "logit_bias": {byte_tokenizer().encode("=")[0]: 100},
            "stream": True,
        },
        wide | {"guided_grammar": 'root ::= s\ns ::= s s | [a-z ] | ""', "min_tokens": LENGTH - 8},
        endless | {"prompt": prompts(ROWS, 4), "logit_bias": bias},
        endless | {"prompt": prompts(ROWS, LENGTH - 8), "max_tokens": 8},
        endless | {"prompt": prompts(200, LENGTH - 8), "max_tokens": 1, "echo": True, "logprobs": 1},
    ]
    return [
        *(("/v1/completions", body) for body in completions),
        ("/v1/chat/completions", chat | {"logprobs": True, "top_logprobs": 20}),
        ("/v2/models/fastertransformer/infer", {"inputs": [tensor(*each) for each in beams.items()]}),
        ("/generate", {"inputs": "many words " * 380_000, "parameters": truncated}),
    ]


@contextmanager
def probing(server):
    """Asks for `/health` again and again, and fails unless every answer is a 200."""
    is_done = threading.Event()

    def probe():
        while not is_done.wait(0.02):
            assert server.get("/health").status_code == 200

    with ThreadPoolExecutor(1) as pool:
        probes = pool.submit(probe)
        try:
            yield
        finally:
            is_done.set()
        probes.result(DEADLINE_S)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "pool"), [(1, ()), (2, ("--kv-cache-tokens", 40 * LENGTH))], ids=["roomy", "tight"])
def test_a_small_request_is_answered_within_a_few_steps(model, seed, pool):
    rng = random.Random(seed)
    calls = worst_calls(rng)
    rng.shuffle(calls)
    with ExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "socket"
        server = stack.enter_context(serve(model, "--max-seq-len", LENGTH, "--ipc", path, *pool))
        expected, counter = server.post("/v1/completions", SMALL).json()["choices"], Bare(path)

        def stats():
            return counter.call("stats")["stats"]

        def steps_for_small_request():
            before = stats()["iter"]
            assert server.post("/v1/completions", SMALL).json()["choices"] == expected
            return stats()["iter"] - before

        with probing(server), ExitStack() as clients:
            clients.enter_context(closing(Bare(path))).enqueue(
                max_tokens=LENGTH, reply="final", sampling={"top_p": 1.0, "num_return_sequences": 1024}
            )
            connections, waits = [], []
            for route, body in calls:
                connections.append(client := clients.enter_context(closing(http.client.HTTPConnection(server.http))))
                client.request("POST", route, json.dumps(body))
                waits.append(steps_for_small_request())
            wait_until(lambda: stats()["num_queued_requests"] > 2 * ROWS)
            waits += [steps_for_small_request() for _ in range(3)]
            answered = [each for each in connections if select.select([each.sock], [], [], 0)[0]]
            assert all(each.getresponse().status == 200 for each in answered) and len(answered) <= 3
        assert max(waits) <= MAX_STEPS, waits
        server.wait_until_idle()
