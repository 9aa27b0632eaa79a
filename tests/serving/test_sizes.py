"""The limits on a prompt's length, on what a body holds and on a reply's size, in every protocol."""

import asyncio
import json
import random
import subprocess
import sys
import threading
from pathlib import Path

import msgspec
import numpy as np
import pytest
import tokenizers
import transformers
from tritonclient.utils import InferenceServerException

import tokenloom as tl
from tokenloom.serving.common import json_output
from tokenloom.serving.common.json_input import parse
from tokenloom.serving.common.lengths import LengthGauge
from tokenloom.serving.common.pacing import Pacer
from tokenloom.serving.common.reply_size import ReplyLimit, token_bytes
from tokenloom.serving.common.settings import Settings
from tokenloom.serving.openai.requests import Completion
from tokenloom.text.tokenizer import Tokenizer

from helpers import DEADLINE_S, SMOL
from kserve_calls import column, gpt_inputs, infer, stream
from servers import PROMPT, greedy, serve, tokenizer

HUGE = "many words " * 380_000  # nearly 4 MiB
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def tokenized(monkeypatch):
    """Returns a list that gets the length of every text which is tokenized in this process."""
    lengths = []
    for name in "encode", "encode_plainly", "spans":

        def spy(self, text, method=getattr(Tokenizer, name)):  # noqa: B008
            lengths.append(len(text))
            return method(self, text)

        monkeypatch.setattr(Tokenizer, name, spy)
    return lengths


@pytest.fixture(scope="module")
def terse(wordy):
    """Yields a server whose replies may have 100 tokens."""
    with serve(wordy, "--max-reply-bytes", 800) as server:
        yield server


def word_piece_tokenizer():
    """Returns a tokenizer that drops blanks, makes one token of any word over 100 letters, and has one of 3,000."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece({"[UNK]": 0, ".": 1, "a": 2, "##a": 3, "=": 4}))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.add_tokens(["=" * 3000])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/completions", {"prompt": HUGE}),
        ("/v1/completions", {"prompt": [HUGE[:16_000]] * 256}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": HUGE}]}),
        ("/generate", {"inputs": HUGE}),
        ("/v2/models/ensemble/generate", {"INPUT_0": HUGE, "INPUT_1": 1}),
        ("/v2/models/preprocessing/generate", {"QUERY": HUGE, "REQUEST_OUTPUT_LEN": 1}),
        ("/v2/models/preprocessing/generate", {"QUERY": "a", "REQUEST_OUTPUT_LEN": 1, "BAD_WORDS_DICT": HUGE}),
        ("/v2/models/tensorrt_llm_bls/generate", {"text_input": HUGE, "max_tokens": 1}),
        ("/v2/models/tensorrt_llm_bls/generate", {"text_input": "a", "max_tokens": 1, "bad_words": HUGE}),
    ],
    ids=lambda each: each if isinstance(each, str) else list(each)[-1],
)
def test_a_text_of_4_mib_is_refused_before_it_is_tokenized(gpt2_server, tokenized, route, body):
    reply = gpt2_server.post(route, body)
    assert reply.status_code in (400, 422) and list(body)[-1 if len(body) == 3 else 0] in reply.text
    assert sum(tokenized) < 50_000


def test_truncate_takes_the_end_of_4_mib_and_tokenizes_little_more(gpt2_server, tokenized):
    body = {"inputs": f"{HUGE}\n{PROMPT}", "parameters": {"truncate": 5, "max_new_tokens": 12}}
    assert gpt2_server.post("/generate", body).json() == {"generated_text": greedy()}
    assert sum(tokenized) < 50_000


def test_tokenize_counts_past_the_models_length_up_to_its_own_limit(gpt2_server, monkeypatch):
    monkeypatch.setattr("tokenloom.serving.common.service.MAX_COUNTED", 4001)
    tokens = gpt2_server.post("/tokenize", {"inputs": HUGE[:22_000]}).json()
    assert [token["id"] for token in tokens] == tokenizer().encode(HUGE[:22_000], verbose=False)
    for text in HUGE[:22_011], HUGE:
        reply = gpt2_server.post("/tokenize", {"inputs": text})
        assert reply.status_code == 422 and "over 4001 tokens" in reply.json()["error"]


@pytest.mark.parametrize(
    "load",
    [
        tokenizer,
        word_piece_tokenizer,
        pytest.param(lambda: tokenizer("google-t5/t5-small"), marks=pytest.mark.slow, id="t5"),
        pytest.param(lambda: tokenizer(SMOL), marks=pytest.mark.slow, id="smol"),
    ],
)
def test_no_prompt_that_fits_is_refused_and_a_tail_has_the_same_last_tokens(load):
    gauge, rng = LengthGauge(wrapped := Tokenizer(load())), random.Random(0)
    parts = ["=" * 3000, " " * 2000, "a" * 900, "\N{TEAPOT}" * 40, " a" * 300, "1234567" * 30, "\n"]
    for text in "=" * 90_000, " " * 20_000 + "a", " ".join(rng.choices(parts, k=50)):
        ids = wrapped.encode_plainly(text)
        assert not gauge.exceeds(text, len(ids))
    assert wrapped.encode_plainly(gauge.tail(text * 2, 100))[-100:] == ids[-100:]
    assert gauge.exceeds(" a" * 10**6, 1000)


async def test_short_work_does_not_wait_for_long_work():
    pacer, release = Pacer(), threading.Event()
    long = [asyncio.ensure_future(pacer.offload(4 * 2**20, lambda: release.wait(DEADLINE_S))) for _ in range(6)]
    await asyncio.sleep(0)
    assert await asyncio.wait_for(pacer.offload(10_000, lambda: "short"), DEADLINE_S / 2) == "short"
    release.set()
    await asyncio.gather(*long)


async def test_paced_tasks_take_turns_with_each_other_and_with_the_loop(monkeypatch):
    async def work(name):
        for _ in range(5):
            await pacer.pause()
            order.append(name)

    monkeypatch.setattr("tokenloom.serving.common.pacing.SLICE_S", -1)
    pacer, order = Pacer(), []
    await asyncio.wait_for(asyncio.gather(work("a"), work("b")), DEADLINE_S)
    assert "aaa" not in (text := "".join(order)) and "bbb" not in text


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        (
            "/v1/chat/completions",
            {"messages": HELLO, "n": 256, "max_tokens": 320, "logprobs": True, "top_logprobs": 20},
            "max_tokens=320",
        ),
        ("/v1/completions", {"prompt": [[5] * 1000] * 64, "echo": True, "logprobs": 20, "stream": True}, "echo"),
        ("/v1/completions", {"prompt": ["a"] * 256, "logit_bias": dict.fromkeys(range(1025), 1)}, "logit_bias"),
    ],
    ids=["chat", "echo", "biases"],
)
def test_a_call_whose_reply_could_be_huge_is_refused_before_it_runs(gpt2_server, route, body, field):
    num_calls, reply = gpt2_server.metric("calls_total"), gpt2_server.post(route, body)
    assert reply.status_code == 400 and field in reply.text and "the limit is" in reply.text
    assert ("--max-reply-bytes" in reply.text) == (field != "logit_bias")
    assert gpt2_server.metric("calls_total") == num_calls


@pytest.mark.parametrize(("num_prompts", "length"), [(64, 8000), (256, 2048)])
def test_the_default_limit_holds_a_batch_of_lm_eval(num_prompts, length):
    limit, each = ReplyLimit(Settings("model", None).max_reply_bytes), token_bytes(1)
    assert limit.max_tokens("echo", 1, num_prompts * each, num_prompts * length * each) == 1


def test_a_call_without_max_tokens_ends_at_the_replys_limit(terse):
    reply = terse.post("/v1/chat/completions", {"messages": HELLO, "n": 4, "ignore_eos": True}).json()
    assert ({x["finish_reason"] for x in reply["choices"]}, reply["usage"]["completion_tokens"]) == ({"length"}, 100)
    details = terse.post("/generate", {"inputs": PROMPT, "parameters": {"details": True}}).json()["details"]
    assert (details["finish_reason"], len(details["tokens"])) == ("length", 11)
    assert terse.post("/v1/chat/completions", {"messages": HELLO, "min_tokens": 101}).status_code == 400


def test_every_protocol_counts_its_reply_with_its_echoes_and_padding(terse):
    bls = "/v2/models/tensorrt_llm_bls/generate"
    for route, fits, change in [
        ("/v1/completions", {"prompt": "a", "max_tokens": 100}, {"max_tokens": 101}),
        ("/v1/completions", {"prompt": "=" * 640, "max_tokens": 1, "n": 2}, {"echo": True}),
        ("/generate", {"inputs": "a", "parameters": {"max_new_tokens": 11}}, {"parameters": {"max_new_tokens": 12}}),
        (bls, {"text_input": "a", "max_tokens": 15}, {"num_return_sequences": 2, "top_k": 9}),
        ("/v2/models/preprocessing/generate", {"QUERY": "a", "REQUEST_OUTPUT_LEN": 1}, {"QUERY": " a" * 26}),
    ]:
        assert terse.post(route, fits).ok and "the limit is 800" in terse.post(route, fits | change).text

    given = gpt_inputs(["a"], 20)
    assert infer(terse, "fastertransformer", given).as_numpy("output_ids").shape == (1, 1, 21)
    with pytest.raises(InferenceServerException, match=r"request_output_len=20 .* the limit is 800"):
        infer(terse, "fastertransformer", given | {"input_ids": np.ones((1, 6), np.uint32)})


def test_a_stream_of_cumulative_tensors_is_limited_as_a_whole(gpt2_server):
    (error,) = stream(
        gpt2_server, ("fastertransformer", gpt_inputs(["a"], 1023) | {"input_ids": np.ones((1, 700_000), np.uint32)})
    )
    assert "request_output_len=1023" in str(error) and "repeats the whole output" in str(error)


def test_tritons_words_texts_rows_and_ids_are_limited(gpt2_server):
    rows = {"text_input": column("a", object, 17), "max_tokens": column(1, np.int32, 17)}
    for model, given, message in [
        ("ensemble", rows | {"bad_words": np.full((17, 1000), "a", object)}, "17000 words in its rows together"),
        ("ensemble", rows | {"stop_words": np.full((17, 2000), "", object)}, "over 32768 texts"),
        ("postprocessing", {"TOKENS_BATCH": np.ones((1, 1, 2049), np.uint32)}, "rows of 2049 ids"),
    ]:
        with pytest.raises(InferenceServerException, match=message):
            infer(gpt2_server, model, given)
    body = {"text_input": "a", "max_tokens": 1, "id": "a" * 1025}
    assert "id has 1025 characters" in gpt2_server.post("/v2/models/ensemble/generate", body).text


def test_json_with_too_many_values_gets_a_413_but_text_that_looks_like_it_does_not(gpt2_server):
    for values, what in ([[]] * 2**16, "arrays and objects"), (["a"] * 2**17, "strings"), ([0] * 2**18, "values"):
        body = {"messages": HELLO, "max_tokens": 1}
        reply = gpt2_server.post("/v1/chat/completions", body | {"other": values})
        assert reply.status_code == 413 and what in reply.json()["error"]["message"]
        assert gpt2_server.post("/v1/chat/completions", body | {"other": json.dumps(values) + "\\"}).ok


def test_a_chat_and_the_arguments_of_its_past_calls_share_one_limit_on_values(gpt2_server):
    def post(num_calls, other):
        calls = [{"function": {"name": "f", "arguments": json.dumps([[]] * 10_000)}}] * num_calls
        body = {"messages": [{"role": "assistant", "tool_calls": calls}], "max_tokens": 1, "other": other}
        return gpt2_server.post("/v1/chat/completions", body).status_code

    assert [post(1, []), post(7, []), post(1, [[]] * 60_000)] == [200, 413, 413]


def test_a_batch_of_many_token_ids_is_read_as_a_small_one_is():
    def read(rest, count):
        try:
            return parse(b'{"prompt": [%b], %b}' % (b",".join([b"7"] * count), rest), Completion, has_token_ids=True)
        except tl.InvalidArgumentError:
            return None

    for rest in (
        b'"logit_bias": {"5": 1}, "top_p": 1, "seed": 18446744073709551615',
        '"stop": "\\ud83e\\uded6é"'.encode(),
    ):
        assert read(rest, 40_000) == msgspec.structs.replace(read(rest, 1), prompt=[7] * 40_000)
    for rest in b'"top_p": NaN', b'"top_p": 1e999', b'"stop": "\\ud800"', b'"stop": "\xff"', b'"n": 1.5', b'"n": ':
        assert read(rest, 40_000) is read(rest, 1) is None


def test_json_that_is_encoded_bit_by_bit_is_the_same_json():
    outer, inner, values = json_output.JsonArray(), json_output.JsonArray(), ["\0", "a" * 50_000, *range(9000)]
    for start in range(0, len(values), 7):
        inner.extend(values[start : start + 7])
    outer.extend([])
    outer.extend([inner, {"empty": json_output.JsonArray()}])
    outer.extend([inner])
    assert json.loads(b"".join(json_output.encode({"a": outer}))) == {"a": [values, {"empty": []}, values]}


@pytest.mark.slow
def test_the_benchmark_of_these_costs_runs():
    script = Path(__file__).parents[2] / "benchmarks/door_costs.py"
    command = [sys.executable, script, "--trial", "--max-stall-ms", "inf"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=3 * DEADLINE_S)
    assert done.returncode == 0, done.stdout + done.stderr
