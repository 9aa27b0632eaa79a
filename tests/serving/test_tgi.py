"""TGI's real clients against a real server."""

import json

import huggingface_hub
import pytest
import text_generation

from helpers import DEADLINE_S, DISTILGPT2, reference_logits
from servers import PROMPT, greedy, greedy_ids, tokenizer


def generate(server, route="/generate", inputs=PROMPT, **parameters):
    return server.post(route, {"inputs": inputs, "parameters": {"max_new_tokens": 12} | parameters})


def test_tgis_own_client(gpt2_server):
    client, ids = (
        text_generation.Client(gpt2_server.url, timeout=DEADLINE_S),
        tokenizer().encode(PROMPT) + greedy_ids(PROMPT, 20),
    )
    reply = client.generate(PROMPT, decoder_input_details=True, top_n_tokens=2, repetition_penalty=1)
    every, expected = reply.details.prefill + reply.details.tokens, reference_logits(DISTILGPT2, ids).log_softmax(1)
    assert (reply.generated_text, reply.details.finish_reason, reply.details.seed) == (greedy(count=20), "length", None)
    assert [token.id for token in every] == ids and every[0].logprob is None
    assert [token.logprob for token in every[1:]] == pytest.approx(expected[range(24), ids[1:]].tolist(), abs=1e-3)
    assert [[token.id for token in top] for top in reply.details.top_tokens] == expected[4:-1].topk(2).indices.tolist()

    events = list(client.generate_stream(PROMPT, stop_sequences=[greedy(count=9) + "\0"]))
    assert [event.token.text for event in events] == [tokenizer().decode(token) for token in ids[5:]]
    assert [event.generated_text for event in events] == [None] * 19 + [greedy(count=20)]
    with pytest.raises(text_generation.errors.ValidationError, match="max_new_tokens"):
        list(client.generate_stream(PROMPT, max_new_tokens=9000))


def test_the_hubs_client(gpt2_server):
    client = huggingface_hub.InferenceClient(gpt2_server.url, timeout=DEADLINE_S)
    assert client.text_generation(PROMPT, max_new_tokens=12, return_full_text=False) == greedy()
    assert client.text_generation(PROMPT, max_new_tokens=12) == PROMPT + greedy()
    assert "".join(client.text_generation(PROMPT, max_new_tokens=12, stream=True)) == greedy()
    with pytest.raises(huggingface_hub.errors.ValidationError, match="top_p"):
        client.text_generation(PROMPT, top_p=1.0)


def test_endings_truncation_seeds_and_best_of(gpt2_server):
    stop = tokenizer().decode(greedy_ids(PROMPT, 1))[1:-1]
    reply = generate(gpt2_server, stop=[stop], details=True).json()
    assert (reply["generated_text"], reply["details"]["finish_reason"]) == (f" {stop}", "stop_sequence")
    assert generate(gpt2_server, inputs=f"Other words.\n{PROMPT}", truncate=5).json() == {"generated_text": greedy()}
    ending = generate(gpt2_server, inputs="Follow me on Twitter @john\n\nAll rights reserved.", details=True).json()
    assert (ending["generated_text"], ending["details"]["finish_reason"]) == ("", "eos_token")
    assert [(x["id"], x["text"], x["special"]) for x in ending["details"]["tokens"]] == [(50256, "<|endoftext|>", True)]

    first = generate(gpt2_server, temperature=1.5, details=True).json()
    assert generate(gpt2_server, temperature=1.5, details=True, seed=first["details"]["seed"]).json() == first
    best = generate(gpt2_server, do_sample=True, best_of=2, details=True).json()["details"]
    means = [
        sum(x["logprob"] for x in each["tokens"]) / len(each["tokens"]) for each in (best, *best["best_of_sequences"])
    ]
    assert len(means) == 2 and means[0] > means[1]


def test_the_other_routes(gpt2_server):
    assert [gpt2_server.get(route).status_code for route in ("/", "/health", "/ping")] == [200] * 3
    info = gpt2_server.get("/info").json()
    assert (info["model_id"], info["max_input_tokens"], info["max_total_tokens"]) == (DISTILGPT2, 1023, 1024)
    assert gpt2_server.post("/tokenize", {"inputs": "Hi there"}).json() == [
        {"id": 17250, "text": "Hi", "start": 0, "stop": 2},
        {"id": 612, "text": " there", "start": 2, "stop": 8},
    ]


def test_tokenize_gives_byte_offsets_and_whole_characters(gpt2_server):
    tokens = gpt2_server.post("/tokenize", {"inputs": "é 🦜 ok"}).json()
    spans = [("é", 0, 2), (" 🦜", 2, 7), ("🦜", 3, 7), ("🦜", 3, 7), (" ok", 7, 10)]
    assert [(token["text"], token["start"], token["stop"]) for token in tokens] == spans


def test_tokenize_gives_empty_spans_for_a_tokenizer_without_offsets(gpt2_server, monkeypatch):
    monkeypatch.setattr(type(tokenizer()), "is_fast", False)
    assert gpt2_server.post("/tokenize", {"inputs": "Hi"}).json() == [{"id": 17250, "text": "", "start": 0, "stop": 0}]


def test_a_reply_counts_its_tokens_in_headers(gpt2_server):
    headers = generate(gpt2_server).headers
    assert (headers["x-prompt-tokens"], headers["x-generated-tokens"]) == ("5", "12")
    assert float(headers["x-compute-time"]) > 0


def test_info_has_the_commit_the_workers_and_the_batch_size(gpt2_server):
    info = gpt2_server.get("/info").json()
    assert (len(info["model_sha"]), info["validation_workers"], info["max_client_batch_size"]) == (40, 3, 256)


@pytest.mark.parametrize("parameters", [{"top_p": 1}, {"seed": -1}], ids=["a rule", "a type"])
def test_a_bad_parameter_is_named_in_a_reply_or_an_event(gpt2_server, parameters):
    """`test_tgi_parity.py` has all the rules, and is skipped without cargo."""
    reply, streamed = generate(gpt2_server, **parameters), generate(gpt2_server, "/generate_stream", **parameters)
    assert (reply.status_code, reply.json()["error_type"]) == (422, "validation")
    assert next(iter(parameters)) in reply.json()["error"]
    assert (streamed.status_code, json.loads(streamed.text.removeprefix("data:"))) == (200, reply.json())
