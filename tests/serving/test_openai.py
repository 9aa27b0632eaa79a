"""OpenAI's own client against a real server."""

import json
import re

import openai
import pytest

from helpers import DEADLINE_S, DISTILGPT2, reference_logits
from servers import PROMPT, greedy, greedy_ids, tokenizer

VOCAB, EOS = 50257, 50256


@pytest.fixture
def client(gpt2_server):
    with openai.OpenAI(base_url=f"{gpt2_server.url}/v1", api_key="none", max_retries=0, timeout=DEADLINE_S) as client:
        yield client


def complete(client, prompt=PROMPT, **options):
    return client.completions.create(model=DISTILGPT2, prompt=prompt, **{"max_tokens": 12, "temperature": 0} | options)


def text_of(client, **options):
    return complete(client, **options).choices[0].text


def test_greedy_text_is_transformers_in_every_form_of_prompt(client):
    ids = tokenizer().encode(PROMPT)
    assert [model.id for model in client.models.list()] == [DISTILGPT2]
    reply = complete(client)
    assert (reply.object, reply.choices[0].text, reply.choices[0].finish_reason) == (
        "text_completion",
        greedy(),
        "length",
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (5, 12, 17)
    assert text_of(client, prompt=ids, echo=True) == PROMPT + greedy()
    assert "".join(chunk.choices[0].text for chunk in complete(client, stream=True)) == greedy()
    for prompts in ["Hello", PROMPT], [tokenizer().encode("Hello"), ids]:
        choices = complete(client, prompts, n=2).choices
        assert [(each.index, each.text) for each in choices] == list(enumerate([greedy("Hello")] * 2 + [greedy()] * 2))


def test_chat(client):
    expected = greedy("system: Be brief.\nuser: Where is\nParis?\nassistant:", 9)
    parts = [{"type": "text", "text": text} for text in ("Where is", "Paris?")]
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    options = {"model": DISTILGPT2, "messages": messages, "temperature": 0, "max_completion_tokens": 9, "stop": None}
    (choice,) = client.chat.completions.create(**options, logprobs=True, top_logprobs=2).choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected)
    assert b"".join(bytes(each.bytes) for each in choice.logprobs.content).decode() == expected
    assert all(
        len(each.top_logprobs) == 2 and each.top_logprobs[0].token == each.token for each in choice.logprobs.content
    )

    usage = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = client.chat.completions.create(
        **options, stream=True, stream_options=usage, extra_body={"ignore_eos": True}
    )
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant"] + [None] * 8
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
    assert [chunk.usage.completion_tokens for chunk in (*chunks, last)] == [*range(1, 10), 9]
    assert (last.object, last.choices) == ("chat.completion.chunk", [])


def test_echo_scores_a_prompt_as_lm_eval_needs(client):
    ids = tokenizer().encode(PROMPT) + greedy_ids(PROMPT, 3)
    scores = complete(client, [ids], echo=True, logprobs=1, max_tokens=1, logit_bias={EOS: 100}).choices[0].logprobs
    expected = reference_logits(DISTILGPT2, ids).log_softmax(1)[range(7), ids[1:]].tolist()
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    assert scores.token_logprobs[1:-1] == pytest.approx(expected, abs=1e-3)
    assert (scores.tokens[-1], scores.text_offset[:3]) == ("<|endoftext|>", [0, 3, 11])
    is_greedy = [
        x == max(top.values()) for x, top in zip(scores.token_logprobs[1:], scores.top_logprobs[1:], strict=True)
    ]
    assert not is_greedy[0] and is_greedy[4:] == [True] * 4
    reply = complete(client, ids, echo=True, logprobs=0, max_tokens=0)
    assert (reply.choices[0].logprobs.token_logprobs, reply.usage.completion_tokens) == (scores.token_logprobs[:-1], 0)


def test_seeds_repeat_and_eos_can_be_ignored(client):
    texts = [[each.text for each in complete(client, temperature=1, n=3, seed=seed).choices] for seed in (7, 7, -7)]
    assert texts[0] == texts[1] != texts[2] and len(set(texts[0])) == 3
    for ignore_eos, ending in (False, ("stop", 1)), (True, ("length", 12)):
        reply = complete(client, logit_bias={EOS: 100}, extra_body={"ignore_eos": ignore_eos})
        assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ending


def test_neutral_penalties_change_nothing(client):
    assert text_of(client, presence_penalty=0, frequency_penalty=0, extra_body={"repetition_penalty": 1}) == greedy()


def test_only_the_repetition_penalty_counts_the_prompt(client):
    def first(**options):
        return (
            complete(client, "no no no no no no", max_tokens=1, logprobs=5, **options)
            .choices[0]
            .logprobs.top_logprobs[0]
        )

    assert first(frequency_penalty=2, presence_penalty=2) == first()
    assert " no" in first().keys() - first(extra_body={"repetition_penalty": 2})


def test_log_probs_are_the_models_in_strict_json(gpt2_server):
    body = {"prompt": PROMPT, "max_tokens": 2, "top_p": 0.01, "logprobs": 5}
    scores = json.loads(gpt2_server.post("/v1/completions", body).text, parse_constant=pytest.fail)["choices"][0][
        "logprobs"
    ]
    expected = reference_logits(DISTILGPT2, tokenizer().encode(PROMPT))[-1].log_softmax(0).topk(5).values.tolist()
    assert sorted(scores["top_logprobs"][0].values(), reverse=True) == pytest.approx(expected, abs=1e-3)


def test_stop_strings_off_token_borders(client):
    first, second, third = (tokenizer().decode(token) for token in greedy_ids(PROMPT, 3))
    for stop in first[1:-1], first[-2:] + second[:1]:
        chunks = [chunk.choices[0] for chunk in complete(client, stop=[stop], stream=True)]
        assert "".join(each.text for each in chunks) == text_of(client, stop=stop) == greedy().partition(stop)[0]
        assert chunks[-1].finish_reason == "stop"
    chunks = [chunk.choices[0] for chunk in complete(client, stop=second + third + "\0", max_tokens=3, stream=True)]
    assert [(each.text, each.finish_reason) for each in chunks] == [(first, None), (second + third, "length")]


def test_stream_endings(gpt2_server):
    body = {
        "prompt": PROMPT,
        "n": 2,
        "seed": 3,
        "max_tokens": 6,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    *events, done = re.findall(r"data: (.*)\n\n", gpt2_server.post("/v1/completions", body | {"ignore_eos": True}).text)
    *chunks, last = map(json.loads, events)
    assert sorted(c["choices"][0]["index"] for c in chunks if c["choices"][0]["finish_reason"]) == [0, 1]
    assert {chunk["usage"] for chunk in chunks} == {None} and len({chunk["id"] for chunk in chunks}) == 1
    assert last["usage"].pop("prompt_tokens_details")["cached_tokens"] < 5  # by what earlier tests have left
    assert (last["choices"], last["usage"], done) == (
        [],
        {"prompt_tokens": 5, "completion_tokens": 12, "total_tokens": 17},
        "[DONE]",
    )


BAD = [
    {"repetition_penalty": 0},
    {"temperature": -1},
    {"temperature": "hot"},
    {"top_p": -1},
    {"allowed_token_ids": [VOCAB]},
    {"allowed_token_ids": []},
    {"bad_words": ["a"] * 1025},
    {"cache_salt": ""},
    {"guided_choice": []},
    {"guided_regex": "a", "response_format": {"type": "json_object"}},
    {"structured_outputs": {"structural_tag": "{}"}},
    {"logits_processors": ["a.b"]},
    {"truncate_prompt_tokens": 0},
    {"truncation_side": "right", "truncate_prompt_tokens": 2},
    {"use_beam_search": True},
    {"prompt_logprobs": 1},
    {"frequency_penalty": 3},
    {"seed": 2**64},
    {"n": 0},
    {"n": 257},
    {"max_tokens": 0},
    {"max_tokens": 1020},
    {"logprobs": 21},
    {"best_of": 3},
    {"suffix": "x"},
    {"stop": ["x"] * 65},
    {"stop": [""]},
    {"stop_token_ids": [VOCAB]},
    {"stop_token_ids": [0] * 1025},
    {"logit_bias": {VOCAB: 1}},
    {"logit_bias": {-5: 1}},
    {"response_format": {"type": "json_schema"}},
    *[{"prompt": prompt} for prompt in ([], [[]], [VOCAB], [-5], [1, "a"], [10**30], "long " * 1024)],
    *[{"messages": x} for x in ([], "hi", [{"content": "hi"}], [{"role": "user", "content": [{"type": "image_url"}]}])],
    *[
        fields | {"messages": [{"role": "user", "content": "hi"}]}
        for fields in (
            {"tools": [{}]},
            {"tools": [{"type": "custom", "custom": {"name": "a"}}]},
            {"tools": [{"function": {"name": "a", "parameters": {"type": "string"}, "strict": True}}]},
            {"tool_choice": "required"},
            {"chat_template": "{{ 1 }}"},
            {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
            {"chat_template_kwargs": {"eos_token": "<|endoftext|>"}},
            {"continue_final_message": True, "add_generation_prompt": True},
            {"functions": [{"name": "a"}]},
        )
    ],
]


def test_bad_input_gets_a_400_that_names_it_and_harms_no_stream(gpt2_server, client):
    beside = complete(client, max_tokens=60, stream=True)
    for fields in BAD:
        route = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
        reply = gpt2_server.post(route, {"prompt": PROMPT, "stream": True} | fields)
        assert reply.status_code == 400 and next(iter(fields)) in reply.json()["error"]["message"], (fields, reply.text)
    for body in (
        b'{"prompt": "a", "top_p": NaN}',
        b'{"prompt": "a", "temperature": 1e999}',
        b"[" * 99_999,
        b'{"prompt": "\\ud800"}',
        b"\xff",
    ):
        reply = gpt2_server.post("/v1/completions", data=body)
        assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")
    huge = gpt2_server.post("/v1/completions", {"prompt": ["a"] * 256, "guided_json": {"const": "a" * 10**6}})
    assert huge.status_code == 400 and "the limit is 262144" in huge.text
    clash = {"messages": [{"role": "user", "content": "hi"}], "chat_template_kwargs": {"messages": True, "self": True}}
    assert gpt2_server.post("/v1/chat/completions", clash).status_code == 400
    with pytest.raises(openai.NotFoundError, match="gpt-9"):
        client.completions.create(model="gpt-9", prompt="a")
    assert "".join(chunk.choices[0].text for chunk in beside) == greedy(count=60)
