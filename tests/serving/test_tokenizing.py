"""vLLM's `/tokenize`, which shares its path with TGI's, and `/detokenize`."""

import pytest

from tokenloom.serving.common import service

from servers import tokenizer

TEXT = " é 🦜 ok<|endoftext|>"
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}]


def test_a_prompt_goes_to_tokens_and_back(gpt2_server):
    ids = tokenizer().encode(TEXT)
    expected = {"count": len(ids), "max_model_len": 1024, "tokens": ids, "token_strs": None}
    assert gpt2_server.post("/tokenize", {"prompt": TEXT, "messages": None}).json() == expected
    spelled = gpt2_server.post("/tokenize", {"prompt": TEXT, "return_token_strs": True}).json()
    assert spelled == expected | {"token_strs": tokenizer().tokenize(TEXT)}
    assert gpt2_server.post("/detokenize", {"tokens": ids}).json() == {"prompt": TEXT}
    assert gpt2_server.post("/tokenize", {"prompt": TEXT, "truncate_prompt_tokens": 2}).json()["tokens"] == ids[-2:]
    assert gpt2_server.post("/tokenize", {"prompt": ""}).json()["tokens"] == []
    assert gpt2_server.post("/detokenize", {"tokens": []}).json() == {"prompt": ""}
    assert gpt2_server.post("/tokenize", {"prompt": "a " * 2000}).json()["count"] == 2001  # more than the model takes


@pytest.mark.parametrize("fields", [{}, {"add_generation_prompt": False}, {"continue_final_message": True}])
def test_a_chat_gets_the_tokens_that_its_completion_starts_from(actor_server, fields):
    body = {"messages": CHAT, "tools": [{"type": "function", "function": {"name": "ping"}}]} | fields
    completion = actor_server.post("/v1/chat/completions", body | {"max_tokens": 1, "return_token_ids": True}).json()
    assert actor_server.post("/tokenize", body).json()["tokens"] == completion["prompt_token_ids"]


def test_any_other_body_is_tgis(gpt2_server):
    assert [x["text"] for x in gpt2_server.post("/tokenize", {"inputs": "Hi", "prompt": "other"}).json()] == ["Hi"]
    for data in b"{}", b"[", b"[]", b'{"inputs": 1}':
        refusal = gpt2_server.post("/tokenize", data=data)
        assert (refusal.status_code, refusal.json()["error_type"]) == (422, "validation")


@pytest.mark.parametrize(
    ("route", "body", "status", "message"),
    [
        ("/tokenize", {"prompt": [1]}, 400, "$.prompt"),
        ("/tokenize", {"prompt": "a", "model": "other"}, 404, "model='other'"),
        ("/tokenize", {"prompt": "a " * 2100}, 400, "prompt has over 2048 tokens"),
        ("/tokenize", {"messages": [{"role": "user", "content": "a " * 2100}]}, 400, "messages has over 2048 tokens"),
        ("/tokenize", {"messages": CHAT, "chat_template": "{{ 1 }}"}, 400, "chat_template"),
        ("/detokenize", {"tokens": [1, 50257]}, 400, "50257"),
        ("/detokenize", {"tokens": [-1]}, 400, "-1"),
        ("/detokenize", {"tokens": [1] * 2049}, 400, "tokens has 2049 entries"),
        ("/detokenize", {"tokens": [1], "model": "other"}, 404, "model='other'"),
    ],
)
def test_a_bad_body_gets_openais_error(gpt2_server, monkeypatch, route, body, status, message):
    monkeypatch.setattr(service, "MAX_COUNTED", 0)
    refusal = gpt2_server.post(route, body)
    assert refusal.status_code == status and message in refusal.json()["error"]["message"]
