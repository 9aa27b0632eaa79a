"""Every reply that has a field for it says how much of its prompt the KV cache had."""

import json
import uuid

import pytest

from servers import serve

IDS = list(range(100, 170))


@pytest.fixture
def fresh():
    """Returns the fields of a call that no earlier test's blocks can serve."""
    return {"cache_salt": uuid.uuid4().hex, "temperature": 0}


def last_event(reply, containing):
    return json.loads([line for line in reply.text.splitlines() if containing in line][-1].removeprefix("data: "))


def test_completions_count_each_prompt_once(gpt2_server, fresh):
    def usage(prompt, **fields):
        reply = gpt2_server.post("/v1/completions", fresh | {"prompt": prompt, "max_tokens": 1} | fields).json()
        return reply["usage"]["prompt_tokens"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    before = gpt2_server.metric("cached_prompt_tokens_total")
    assert usage(IDS, n=3, temperature=1) == (70, 0)  # what its sequences share among themselves is no hit
    assert usage(IDS, n=3, temperature=1) == (70, 69)  # the last token runs, for its logits
    assert usage([[*IDS[:40], 1, 2], [7, 8], [*IDS[:64], 1]]) == (42 + 2 + 65, 40 + 64)
    assert usage(IDS, use_beam_search=True, n=2) == (70, 69)
    assert usage(IDS, echo=True, logprobs=0) == (70, 0)  # scoring computes all of it
    assert gpt2_server.metric("cached_prompt_tokens_total") - before == 69 + 104 + 69


def test_chats_in_every_protocol_streamed_or_not(gpt2_server, fresh):
    messages = [{"role": "user", "content": "Is it raining?"}]
    body, post = fresh | {"messages": messages, "max_tokens": 1}, gpt2_server.post
    cold = post("/v1/messages", body).json()["usage"]
    assert cold["cache_read_input_tokens"] == 0 < (cached := cold["input_tokens"] - 1)

    streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
    for reply in post("/v1/chat/completions", body).json(), last_event(post("/v1/chat/completions", streamed), "usage"):
        assert reply["usage"]["prompt_tokens_details"] == {"cached_tokens": cached}
    events = post("/v1/messages", body | {"stream": True})
    start, end = last_event(events, '"message_start"')["message"], last_event(events, '"message_delta"')
    for reply in post("/v1/messages", body).json(), start, end:
        assert (reply["usage"]["input_tokens"], reply["usage"]["cache_read_input_tokens"]) == (1, cached)
    usage = post("/v1/responses", fresh | {"input": messages, "max_output_tokens": 1}).json()["usage"]
    assert (usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]) == (cached + 1, cached)


@pytest.mark.slow
def test_an_encoders_input_is_cached_whole_or_not_at_all():
    with serve("google-t5/t5-small") as server:
        replies = [server.post("/v1/completions", {"prompt": x, "max_tokens": 1}).json() for x in (IDS, IDS, IDS[:-1])]
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 70, 0]
