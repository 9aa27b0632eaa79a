"""The fields that vLLM and TGI add to OpenAI's calls, the corners of OpenAI's own schema, and offsets."""

import json
import logging
import re
import shutil
from pathlib import Path

import huggingface_hub
import openai
import pytest

from helpers import DEADLINE_S, DISTILGPT2, reference_logits
from lines import TEA, VERDICT, user
from servers import PROMPT, greedy, greedy_ids, serve, tokenizer

EOS = 50256


def complete(server, **fields):
    reply = server.post("/v1/completions", {"prompt": PROMPT, "max_tokens": 12, "temperature": 0} | fields)
    assert reply.ok, reply.text
    return reply.json()["choices"][0]


def chat(server, **fields):
    reply = server.post(
        "/v1/chat/completions", {"messages": user("Hello"), "max_tokens": 12, "temperature": 0} | fields
    )
    assert reply.ok, reply.text
    return reply.json()


def test_each_way_to_give_a_guide_is_obeyed(actor_server):
    choices = ['a "b"', "c|d\\", "é\x7f"]
    for fields, pattern in [
        ({"guided_choice": choices}, "|".join(map(re.escape, choices))),
        ({"structured_outputs": {"choice": choices[1:2]}}, r"c\|d\\"),
        ({"structured_outputs": {"regex": "[0-9]/{2}"}}, "[0-9]//"),
        ({"structured_outputs": {"grammar": 'root ::= "yes" | "no"'}}, "yes|no"),
        ({"structured_outputs": {"json": VERDICT}}, r'\{"wet": (true|false)\}'),
        ({"response_format": {"type": "json_object", "value": VERDICT}}, r'\{"wet": (true|false)\}'),
        ({"response_format": {"type": "json_schema", "json_schema": VERDICT}}, r'\{"wet": (true|false)\}'),
        ({"response_format": {"type": "json_object", "json_schema": {"schema": VERDICT}}}, r'\{"wet": (true|false)\}'),
        ({"response_format": {"schema": VERDICT}}, r'\{"wet": (true|false)\}'),
        ({"response_format": {"type": "regex", "value": "[0-9]/{2}"}}, "[0-9]//"),
    ]:
        assert re.fullmatch(pattern, complete(actor_server, max_tokens=30, **fields)["text"]), fields
        assert re.fullmatch(
            pattern,
            chat(actor_server, messages=user("Judge."), max_tokens=60, **fields)["choices"][0]["message"]["content"],
        )


def test_bad_words_allowed_ids_beams_and_truncation(gpt2_server):
    word, ids = greedy(count=1).strip(), tokenizer().encode(PROMPT)
    assert word not in complete(gpt2_server, bad_words=[word])["text"]
    assert set(complete(gpt2_server, allowed_token_ids=[5, 7], return_token_ids=True)["token_ids"]) <= {5, 7}
    assert complete(gpt2_server, allowed_token_ids=[5, 7], logit_bias={7: 99, 9: 100})["text"] == "(" * 12
    assert complete(gpt2_server, use_beam_search=True, n=3, max_tokens=5)["text"] == greedy(count=5, num_beams=3)
    for prompt in "long " * 2000 + PROMPT, [0] * 2000 + ids:
        assert (
            complete(gpt2_server, prompt=prompt, truncate_prompt_tokens=4, return_token_ids=True)["prompt_token_ids"]
            == ids[1:]
        )
    assert chat(gpt2_server, messages=user("long " * 2000), truncate_prompt_tokens=-1)["usage"]["prompt_tokens"] == 1012


def test_a_salt_keeps_cached_prefixes_apart(actor):
    with serve(actor) as server:

        def hit_ratio_after(**fields):
            chat(server, messages=user("x" * 500), max_tokens=1, **fields)
            server.wait_until_idle()
            return server.metric("kv_cache_hit_ratio")

        server.wait_until_ready()
        assert [hit_ratio_after(**each) for each in ({}, {"cache_salt": "a"}, {"cache_salt": "b"})] == [0, 0, 0]
        assert hit_ratio_after(cache_salt="a") > 0


def test_token_ids_and_the_prompts_log_probs(gpt2_server):
    ids = tokenizer().encode(PROMPT)
    choice = complete(gpt2_server, return_token_ids=True, prompt_logprobs=2, logprobs=0, echo=True)
    assert (choice["prompt_token_ids"], choice["token_ids"]) == (ids, greedy_ids(PROMPT, 12))
    assert {len(top) for top in choice["logprobs"]["top_logprobs"][1:]} == {1}
    expected, (first, *rest) = reference_logits(DISTILGPT2, ids).log_softmax(1), choice["prompt_logprobs"]
    for row, token, scores in zip(expected, ids[1:], rest, strict=False):
        wanted = {str(each): row[each].item() for each in (token, *row.topk(2).indices.tolist())}
        assert {each: x["logprob"] for each, x in scores.items()} == pytest.approx(wanted, abs=1e-3)
        assert scores[str(token)]["decoded_token"] == tokenizer().decode(token)
    assert (first, len(rest)) == (None, 4)

    whole = chat(gpt2_server, return_token_ids=True, prompt_logprobs=0)
    assert len(whole["prompt_logprobs"]) == len(whole["prompt_token_ids"]) == whole["usage"]["prompt_tokens"]
    body = {"messages": user("Hello"), "max_tokens": 12, "temperature": 0, "return_token_ids": True, "stream": True}
    chunks = list(map(json.loads, re.findall(r"data: (\{.*)\n", gpt2_server.post("/v1/chat/completions", body).text)))
    assert [x.get("prompt_token_ids") for x in chunks] == [whole["prompt_token_ids"]] + [None] * (len(chunks) - 1)
    assert [x for each in chunks for x in each["choices"][0]["token_ids"]] == whole["choices"][0]["token_ids"]


def test_offsets_point_into_the_text(gpt2_server):
    for prompt in TEA, tokenizer().encode(TEA):
        choice = complete(gpt2_server, prompt=prompt, echo=True, logprobs=20, max_tokens=2)
        scores = choice["logprobs"]
        assert scores["text_offset"][:7] == [0, 3, 4, 4, 5, 11, 16] and scores["tokens"][2:5] == [
            "bytes:\\xab",
            "bytes:\\x96",
            " costs",
        ]
        assert all(
            choice["text"].startswith(x, at)
            for x, at in zip(scores["tokens"][4:], scores["text_offset"][4:], strict=True)
        )
        assert all(len(top) >= 20 for top in scores["top_logprobs"][1:])  # though many are halves of characters

    texts = [tokenizer().decode(token) for token in greedy_ids(PROMPT, 3)]
    body = {"prompt": PROMPT, "echo": True, "logprobs": 0, "max_tokens": 3, "temperature": 0, "stream": True}
    events = re.findall(
        r"data: (\{.*)\n", gpt2_server.post("/v1/completions", body | {"stop": "".join(texts) + "\0"}).text
    )
    offsets = [x for event in events for x in json.loads(event)["choices"][0]["logprobs"]["text_offset"]]
    assert offsets[-3:] == [len(PROMPT + "".join(texts[:count])) for count in range(3)]


@pytest.mark.slow
def test_a_prompt_that_fills_the_model_can_be_scored(gpt2_server):
    ids = list(range(1024))
    scores = complete(gpt2_server, prompt=ids, echo=True, max_tokens=0, logprobs=1)["logprobs"]["token_logprobs"]
    expected = reference_logits(DISTILGPT2, ids).log_softmax(1)[range(1023), ids[1:]].tolist()
    assert len(scores) == 1024 and scores[1:] == pytest.approx(expected, abs=1e-3)


def test_it_can_be_scored_with_a_cache_that_holds_no_more(wordy):
    with serve(wordy, "--max-seq-len", 64, "--kv-cache-tokens", 64) as server:
        options = {"echo": True, "logprobs": 1, "max_tokens": 0}
        for _ in range(2):
            assert len(complete(server.wait_until_ready(), prompt=[5] * 64, **options)["logprobs"]["tokens"]) == 64
        for fields in {"prompt": [5] * 65}, {"prompt": [5] * 64, "max_tokens": 1}:
            assert server.post("/v1/completions", options | fields).status_code == 400


def test_the_corners_of_openais_schema(gpt2_server):
    client = openai.OpenAI(base_url=f"{gpt2_server.url}/v1", api_key="none", max_retries=0, timeout=DEADLINE_S)
    assert client.models.retrieve(DISTILGPT2) == client.models.list().data[0]
    with pytest.raises(openai.NotFoundError, match="gpt-9"):
        client.models.retrieve("gpt-9")
    assert complete(gpt2_server, temperature=1, top_p=0)["text"] == greedy()
    assert {complete(gpt2_server, prompt=prompt)["text"] for prompt in ("", None, [""], [EOS])} == {
        greedy("<|endoftext|>")
    }
    for options in {"messages": user("long " * 1020)}, {"messages": user("long " * 9000)}, {"max_tokens": 1020}:
        with pytest.raises(openai.BadRequestError, match="maximum context length is 1024") as caught:
            client.chat.completions.create(**{"model": DISTILGPT2, "messages": user("Hello")} | options)
        assert caught.value.code == "context_length_exceeded"


def test_hugging_faces_clients_reach_the_base_model(gpt2_server):
    import text_generation

    expected = chat(gpt2_server)["choices"][0]["message"]["content"]
    hub = huggingface_hub.InferenceClient(gpt2_server.url, timeout=DEADLINE_S)
    assert hub.chat_completion(user("Hello"), max_tokens=12, temperature=0).choices[0].message.content == expected
    reply = text_generation.Client(gpt2_server.url, timeout=DEADLINE_S).chat(
        user("Hello"), max_tokens=12, temperature=0
    )
    assert reply.choices[0].message.content == expected
    assert chat(gpt2_server, model="dummy")["model"] == DISTILGPT2


@pytest.mark.parametrize("flags", [[], ["--generation-config"], ["--generation-config", "auto", "--top-k", 3]])
def test_the_checkpoints_sampling_defaults_apply_with_the_flag_or_are_logged_once(wordy, tmp_path, caplog, flags):
    folder = shutil.copytree(wordy, tmp_path / "model")
    Path(folder, "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 1, "temperature": 0.7}))
    with caplog.at_level(logging.INFO, "tokenloom"), serve(folder, *flags) as server:
        texts = [complete(server.wait_until_ready(), temperature=None, seed=1, **x)["text"] for x in ({}, {"top_k": 1})]
    assert (texts[0] == texts[1]) == (len(flags) == 1)
    assert caplog.text.count("(temperature=0.7, top_k=1) go unused") == (not flags)
