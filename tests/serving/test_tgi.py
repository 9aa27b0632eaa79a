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


@pytest.mark.parametrize(
    "parameters",
    [
        *[{name: 0} for name in ("temperature", "repetition_penalty", "top_k", "top_p", "max_new_tokens", "truncate")],
        *[{name: 6} for name in ("frequency_penalty", "best_of", "top_n_tokens")],
        *[
            {"inputs": ""},
            {"inputs": "word " * 1024},
            {"best_of": 2},
            {"seed": -1},
            {"seed": 2**64},
            {"truncate": 1024},
        ],
        *[{"stop": list("abcde")}, {"typical_p": 0.5}, {"watermark": True}, {"adapter_id": "x"}, {"top_k": 2**40}],
        {"grammar": {"type": "yacc", "value": "a"}},
    ],
    ids=lambda parameters: str(parameters)[:30],
)
def test_bad_parameters_are_named(gpt2_server, parameters):
    reply, streamed = generate(gpt2_server, **parameters), generate(gpt2_server, "/generate_stream", **parameters)
    assert (reply.status_code, reply.json()["error_type"]) == (422, "validation")
    assert next(iter(parameters)) in reply.json()["error"]
    assert (streamed.status_code, json.loads(streamed.text.removeprefix("data:"))["error_type"]) == (200, "validation")
