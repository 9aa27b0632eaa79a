"""Tools, reasoning and log probs of chat completions, with OpenAI's client and a model that says given replies."""

import json
from pathlib import Path

import jsonschema
import openai
import pydantic
import pytest
import requests
import transformers

from helpers import DEADLINE_S
from lines import DOUBT, PAY, TEA, TOOLS, VERDICT, WEATHER, function, user
from servers import serve

AS_VERDICT = {"type": "json_schema", "json_schema": {"name": "verdict", "schema": VERDICT}}


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, timeout=DEADLINE_S)


@pytest.fixture
def client(actor_server):
    with client_of(actor_server) as client:
        yield client


def summary(choice):
    calls = [(each.function.name, each.function.arguments) for each in choice.message.tool_calls or ()]
    reasoning = getattr(choice.message, "reasoning", "")
    return choice.finish_reason, reasoning, choice.message.content or "", calls


def chat(client, messages, **options):
    """Returns the reply, which must be the same streamed."""
    options = {"model": "tgi", "messages": user(messages) if isinstance(messages, str) else messages} | options
    options = {"temperature": 0, "max_tokens": 200} | options
    whole, state = client.chat.completions.create(**options), openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**options, stream=True):
        state.handle_chunk(chunk)
    assert summary(state.current_completion_snapshot.choices[0]) == summary(whole.choices[0])
    return whole


def said(client, messages, **options):
    return summary(chat(client, messages, **options).choices[0])


def prompt_of(server, folder, messages, **fields):
    reply = server.post(
        "/v1/chat/completions", {"messages": messages, "max_tokens": 1, "return_token_ids": True} | fields
    )
    assert reply.ok, reply.text
    return transformers.AutoTokenizer.from_pretrained(folder).decode(reply.json()["prompt_token_ids"])


def test_a_call_in_the_reasoning_is_not_made(client):
    assert said(client, "Pay Bo.", tools=TOOLS) == ("tool_calls", DOUBT, "", [("pay", '{"sum": 9}')])
    hidden = said(client, "Pay Bo.", tools=TOOLS, extra_body={"include_reasoning": False})
    assert hidden == ("tool_calls", "", "", [("pay", '{"sum": 9}')])


def test_a_stream_and_a_whole_reply_agree_at_every_length(client):
    usage = chat(client, "Is Oslo wet?", tools=TOOLS).usage
    for length in range(1, usage.completion_tokens, 3):
        reason, reasoning, content, calls = said(client, "Is Oslo wet?", tools=TOOLS, max_tokens=length)
        assert reason == "length" and "I must look.".startswith(reasoning) and "One moment.".startswith(content.strip())
        assert all(name == "weather" and '{"city": "Oslo"}'.startswith(text) for name, text in calls)
    assert said(client, "Is Oslo wet?", tools=TOOLS, stop="lo")[:2] == ("stop", "I must")
    assert said(client, "Is Oslo wet?", tools=TOOLS, stop="Os")[::3] == ("stop", [("weather", '{"city": "')])


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_several_calls_unless_they_are_switched_off(client, choice):
    both = [("weather", '{"city": "Rome"}'), ("pay", '{"sum": 2}')]
    assert said(client, "Do both.", tools=TOOLS, tool_choice=choice) == ("tool_calls", "", "", both)
    assert said(client, "Do both.", tools=TOOLS, tool_choice=choice, parallel_tool_calls=False)[3] == both[:1]


def test_a_call_is_valid_and_of_an_offered_tool_whatever_the_model_wants(client):
    post = function("post", zip={"enum": ["BA1", "BA2"]})
    post["function"]["strict"] = True
    allowed = {
        "type": "allowed_tools",
        "allowed_tools": {"mode": "required", "tools": [{"function": {"name": "post"}}]},
    }
    for asked, options in [
        ("Post it.", {"tools": [post]}),
        ("Steal.", {"tools": [post]}),
        ("Do both.", {"tools": [*TOOLS, post], "tool_choice": allowed}),
    ]:
        reason, *_, ((name, arguments),) = said(client, asked, **options)
        assert (reason, name) == ("tool_calls", "post")
        jsonschema.validate(json.loads(arguments), post["function"]["parameters"])


def test_a_response_format_leaves_room_for_reasoning_and_for_calls(client):
    for tools in TOOLS, None:
        assert said(client, "Judge.", tools=tools, response_format=AS_VERDICT) == (
            "stop",
            "Free {text} here.",
            '{"wet": true}',
            [],
        )
    assert said(client, "Pay Bo.", tools=TOOLS, response_format=AS_VERDICT)[3] == [("pay", '{"sum": 9}')]
    jsonschema.validate(json.loads(said(client, "Price?", tools=TOOLS, response_format=AS_VERDICT)[2]), VERDICT)


def test_reasoning_can_be_switched_off_or_limited(client):
    assert said(client, "Judge.", reasoning_effort="none") == ("stop", "", "No thought.", [])
    _, reasoning, content, _ = said(
        client, "Judge.", response_format=AS_VERDICT, extra_body={"thinking_token_budget": 2}
    )
    assert reasoning and "Free {text".startswith(reasoning) and "wet" in json.loads(content)


def test_a_loop_of_two_turns(client, actor_server, actor):
    messages = user("Is Oslo wet?")
    (first,) = chat(client, messages, tools=TOOLS).choices
    assert summary(first) == ("tool_calls", "I must look.", "One moment.", [("weather", '{"city": "Oslo"}')])
    messages += (
        first.message.model_dump(),
        {"role": "tool", "tool_call_id": first.message.tool_calls[0].id, "content": "Rain in Oslo"},
    )
    assert said(client, messages, tools=TOOLS) == ("stop", "It rains.", "Yes, take a coat.", [])
    shown = '<think>I must look.</think>One moment.<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}'
    assert shown in prompt_of(actor_server, actor, messages)


def test_the_template_sees_the_clients_json_key_for_key(actor_server, actor):
    tools = [PAY, {"function": {"parameters": {}, "strict": False, "name": "a", "x-own": 1.5}, "type": "function"}]
    messages = [{"role": "assistant", "content": "Yes", "reasoning_content": "Hm."}, *user("Go")]
    template = transformers.AutoTokenizer.from_pretrained(actor).apply_chat_template
    expected = template(messages, tools=tools, add_generation_prompt=True, tokenize=False)
    assert prompt_of(actor_server, actor, messages, tools=tools) == expected and "<think>Hm." in expected
    messages[0] = {"role": "assistant", "content": [{"type": "refusal", "refusal": "Yes"}], "reasoning": "Hm."}
    assert prompt_of(actor_server, actor, messages, tools=tools) == expected
    assert prompt_of(actor_server, actor, messages[::-1], continue_final_message=True).endswith("</think>Yes")


def test_a_template_that_wants_ids_of_nine_characters_takes_ours_and_any_other(actor, tmp_path):
    check = (
        "{% for m in messages %}{% set ids = (m.tool_calls or []) | map(attribute='id') | list %}"
        "{% for id in ids + [m.tool_call_id or 'a' * 9] if id | length != 9 or not id.isalnum() %}"
        "{{ raise_exception('Bad id') }}{% endfor %}{% endfor %}"
    )
    (template := tmp_path / "own.jinja").write_bytes(
        f"\ufeff{check}{Path(actor, 'chat_template.jinja').read_text()}".replace("\n", "\r\n").encode()
    )
    with serve(actor, "--chat-template", template) as server, client_of(server.wait_until_ready()) as client:
        (call,) = chat(client, "Pay Bo.", tools=TOOLS).choices[0].message.tool_calls
        assert len(call.id) == 9 and call.id.isalnum()
        for call_id in call.id, "call_from_elsewhere":
            past = {"role": "assistant", "tool_calls": [call.model_dump() | {"id": call_id}]}
            messages = [*user("Pay Bo."), past, {"role": "tool", "tool_call_id": call_id, "content": "Rain in Oslo"}]
            assert said(client, messages, tools=TOOLS)[2] == "Yes, take a coat."


class Upload(pydantic.BaseModel):
    key: pydantic.UUID4
    path: Path
    data: bytes
    tags: set[str]


def test_what_a_tool_cannot_enforce_is_let_through_unless_it_is_strict(client, actor):
    closers = transformers.AutoTokenizer.from_pretrained(actor).convert_tokens_to_ids([*'"]}'])
    bias = dict(zip(closers, (100, 95, 90), strict=True))  # so that each value ends at once

    def forced(parameters, strict):
        tool = {"type": "function", "function": {"name": "upload", "parameters": parameters, "strict": strict}}
        options = {"parallel_tool_calls": False, "reasoning_effort": "none", "logit_bias": bias}
        return said(client, "Price?", tools=[WEATHER, tool], tool_choice=tool, **options)

    schema, ahead = Upload.model_json_schema(), function("a", key={"type": "string", "pattern": "(?=a)b"})
    assert json.loads(forced(schema, False)[3][0][1]).keys() == Upload.model_fields.keys()
    assert forced(ahead["function"]["parameters"], False)[0] == "tool_calls"
    for parameters, strict, why in [
        (schema, True, "uniqueItems"),
        (ahead["function"]["parameters"], True, "look-ahead"),
        ({"properties": {"a": {"type": "wug"}}}, False, "wug"),
    ]:
        with pytest.raises(openai.BadRequestError, match=f"(?s)the tool .{{1,2}}upload.*{why}"):
            forced(parameters, strict)
    del schema["properties"]["tags"]["uniqueItems"]
    assert forced(schema, True)[0] == "tool_calls"


def test_the_bytes_of_log_probs_join_up_to_the_text(client):
    (choice,) = chat(client, "Price?", logprobs=True, top_logprobs=20).choices
    *entries, end = choice.logprobs.content
    assert b"".join(bytes(each.bytes) for each in entries).decode() == choice.message.content == TEA
    assert (
        all(top.bytes or not top.token for each in entries for top in each.top_logprobs) and end.token == "<|im_end|>"
    )


def test_a_preflight_is_answered_for_the_origins_that_the_flag_names(actor_server, gpt2_server):
    def allowed_origin(server, origin):
        headers = {
            "origin": origin,
            "access-control-request-method": "POST",
            "access-control-request-headers": "authorization",
        }
        reply = requests.options(f"{server.url}/v1/chat/completions", headers=headers, timeout=DEADLINE_S)
        return reply.ok and reply.headers["access-control-allow-origin"]

    assert allowed_origin(actor_server, "http://page.test") == "http://page.test"
    assert not allowed_origin(actor_server, "http://other.test") and not allowed_origin(gpt2_server, "http://page.test")
