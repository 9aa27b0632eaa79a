"""OpenAI's Responses and Anthropic's Messages, each with its own client."""

import json

import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from helpers import DEADLINE_S, DISTILGPT2
from lines import TOOLS, VERDICT, user
from servers import greedy, serve

RESPONSE_TOOLS = [{"type": "function", **each["function"]} for each in TOOLS]
MESSAGE_TOOLS = [
    {"name": x["name"], "description": x["description"], "input_schema": x["parameters"]}
    for x in (each["function"] for each in TOOLS)
]


class Verdict(pydantic.BaseModel):
    wet: bool


def clients_of(server, key="none"):
    options = {"api_key": key, "max_retries": 0, "timeout": DEADLINE_S}
    return openai.OpenAI(base_url=f"{server.url}/v1", **options), anthropic.Anthropic(base_url=server.url, **options)


@pytest.fixture
def responses(actor_server):
    with clients_of(actor_server)[0] as client:
        yield client.responses


@pytest.fixture
def messages(actor_server):
    with clients_of(actor_server)[1] as client:
        yield client.messages


def respond(responses, given, **options):
    """Returns the response, which must be the same streamed. Both must fit the client's own types."""
    options = {"model": "tgi", "input": given, "temperature": 0} | options
    whole = Response.model_validate(responses.create(**options).to_dict())
    with responses.stream(**options) as stream:
        list(stream)  # its helper checks that each event has an item and a part to go to
    events = [
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(x.to_dict())
        for x in responses.create(**options, stream=True)
    ]
    assert [each.sequence_number for each in events] == list(range(len(events)))
    assert (events[0].type, events[0].response.output, events[-1].type) == (
        "response.created",
        [],
        f"response.{whole.status}",
    )
    texts = [
        "".join(x.delta for x in events if "delta" in x.type and x.output_index == i) for i in range(len(whole.output))
    ]
    assert texts == [text for _, text in items(whole)] and items(events[-1].response) == items(whole)
    return whole


def items(response):
    return [(getattr(x, "name", x.type), getattr(x, "arguments", None) or x.content[0].text) for x in response.output]


def send(messages, given, **options):
    """Returns the message, which must be the same streamed."""
    options = {"model": "tgi", "messages": given, "max_tokens": 200, "extra_body": {"temperature": 0}} | options
    whole = anthropic.types.Message.model_validate(messages.create(**options).to_dict())
    with messages.stream(**options) as stream:
        streamed = stream.get_final_message()
    assert (blocks(streamed), streamed.stop_reason) == (blocks(whole), whole.stop_reason)
    assert (whole_input(streamed), streamed.usage.output_tokens) == (whole_input(whole), whole.usage.output_tokens)
    return whole


def whole_input(message):
    """Returns the length of a message's prompt, which Anthropic gives in parts."""
    usage = message.usage
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def blocks(message):
    return [(x.name, x.input) if x.type == "tool_use" else (x.type, getattr(x, x.type)) for x in message.content]


def test_chat_responses_and_messages_give_the_same_greedy_text(gpt2_server):
    (client, other), expected = (
        clients_of(gpt2_server),
        greedy("system: Be brief.\nuser: Where is Paris?\nassistant:", 20),
    )
    asked, system = user("Where is Paris?"), {"role": "system", "content": "Be brief."}
    chat = client.chat.completions.create(model=DISTILGPT2, messages=[system, *asked], temperature=0, max_tokens=20)
    response = respond(client.responses, "Where is Paris?", instructions="Be brief.", max_output_tokens=20)
    message = send(other.messages, asked, system=[{"type": "text", "text": "Be brief."}], max_tokens=20)
    assert chat.choices[0].message.content == response.output_text == message.content[0].text == expected
    assert (response.status, response.incomplete_details.reason, message.stop_reason) == (
        "incomplete",
        "max_output_tokens",
        "max_tokens",
    )
    counted = other.messages.count_tokens(model=DISTILGPT2, messages=asked, system="Be brief.")
    assert {response.usage.input_tokens, whole_input(message), counted.input_tokens} == {chat.usage.prompt_tokens}
    assert response.usage.output_tokens == message.usage.output_tokens == 20


def test_a_loop_of_two_turns_gives_one_prompt_through_responses_messages_and_chat(actor_server, responses, messages):
    first = respond(responses, given := user("Is Oslo wet?"), tools=RESPONSE_TOOLS)
    assert items(first) == [("reasoning", "I must look."), ("message", "One moment."), ("weather", '{"city": "Oslo"}')]
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens
    result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "Rain in Oslo"}
    response = respond(responses, [*given, *(x.to_dict() for x in first.output), result], tools=RESPONSE_TOOLS)
    assert (response.status, items(response)) == (
        "completed",
        [("reasoning", "It rains."), ("message", "Yes, take a coat.")],
    )

    first = send(messages, given, tools=MESSAGE_TOOLS, thinking={"type": "enabled", "budget_tokens": 1024})
    assert blocks(first) == [("thinking", "I must look."), ("text", "One moment."), ("weather", {"city": "Oslo"})]
    result = {
        "type": "tool_result",
        "tool_use_id": first.content[2].id,
        "content": [{"type": "text", "text": "Rain in Oslo"}],
    }
    message = send(
        messages, [*given, {"role": "assistant", "content": first.content}, *user([result])], tools=MESSAGE_TOOLS
    )
    assert (first.stop_reason, message.stop_reason) == ("tool_use", "end_turn")
    assert blocks(message) == [("thinking", "It rains."), ("text", "Yes, take a coat.")]

    def chat(given):
        return actor_server.post("/v1/chat/completions", {"messages": given, "tools": TOOLS, "temperature": 0}).json()

    last = chat([*given, chat(given)["choices"][0]["message"], {"role": "tool", "content": "Rain in Oslo"}])
    assert response.usage.input_tokens == whole_input(message) == last["usage"]["prompt_tokens"]


def test_a_call_that_a_stop_string_cuts_is_incomplete(responses):
    *_, call = respond(responses, "Is Oslo wet?", tools=RESPONSE_TOOLS, extra_body={"stop": "Os"}).output
    assert (call.status, call.arguments) == ("incomplete", '{"city": "')


def test_tool_choices(responses, messages):
    pay = {"type": "function", "name": "pay"}
    for options, names in [
        ({"tool_choice": "required"}, ["weather", "pay"]),
        ({"parallel_tool_calls": False}, ["weather"]),
        ({"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [pay]}}, ["pay"]),
        ({"tool_choice": "none"}, ["message"]),
    ]:
        assert [
            name
            for name, _ in items(respond(responses, "Do both.", tools=RESPONSE_TOOLS, max_output_tokens=99, **options))
        ] == names
    for choice, names in [
        ({"type": "any"}, ["weather", "pay"]),
        ({"type": "tool", "name": "weather", "disable_parallel_tool_use": True}, ["weather"]),
        ({"type": "none"}, ["text"]),
    ]:
        assert [
            name for name, _ in blocks(send(messages, user("Do both."), tools=MESSAGE_TOOLS, tool_choice=choice))
        ] == names


def test_structured_output_comes_after_the_reasoning(responses, messages):
    assert responses.parse(model="tgi", input="Judge.", text_format=Verdict, temperature=0).output_parsed == Verdict(
        wet=True
    )
    as_verdict = {"type": "json_schema", "schema": VERDICT}
    assert "wet" in json.loads(respond(responses, "Price?", text={"format": as_verdict | {"name": "a"}}).output_text)
    judged, forced = (send(messages, user(x), output_config={"format": as_verdict}) for x in ("Judge.", "Price?"))
    assert blocks(judged) == [("thinking", "Free {text} here."), ("text", '{"wet": true}')]
    assert "wet" in json.loads(forced.content[0].text)


def test_reasoning_switches_prefills_and_stop_sequences(responses, messages):
    assert items(respond(responses, "Judge.", reasoning={"effort": "none"})) == [("message", "No thought.")]
    assert blocks(send(messages, user("Judge."), thinking={"type": "disabled"})) == [("text", "No thought.")]
    assert blocks(send(messages, user("Judge."), thinking={"type": "adaptive", "display": "omitted"})) == [
        ("text", '{"wet": true}')
    ]
    (thought,) = send(messages, user("Judge."), thinking={"type": "enabled", "budget_tokens": 2}).content
    assert "Free {text".startswith(thought.thinking)
    stopped = send(messages, [*user("Price?"), {"role": "assistant", "content": "Tea"}], stop_sequences=["nine"])
    assert (blocks(stopped), stopped.stop_reason, stopped.stop_sequence) == (
        [("text", " 🫖 costs ")],
        "stop_sequence",
        "nine",
    )


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
        ({"input": user([{"type": "input_image", "image_url": "data:,"}])}, "input_image"),
        ({"input": []}, "input"),
        ({"max_output_tokens": 5000}, "max_output_tokens=5000"),
        ({"extra_body": {"n": 2}}, "n=2"),
    ],
)
def test_responses_refuses_by_name(responses, options, named):
    with pytest.raises(openai.BadRequestError, match=named):
        responses.create(**{"model": "tgi", "input": "Hello", "stream": True} | options)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"messages": user([{"type": "image", "source": {}}])}, "image"),
        ({"messages": user([{"type": "tool_result", "content": [{"type": "document"}]}])}, "document"),
        ({"messages": []}, "messages"),
        ({"messages": user("x" * 5000)}, "prompt is too long"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        ({"tools": MESSAGE_TOOLS, "tool_choice": {"type": "tool", "name": "steal"}}, "steal"),
        ({"max_tokens": 0}, "max_tokens=0"),
    ],
)
def test_messages_refuses_by_name(messages, options, named):
    with pytest.raises(anthropic.BadRequestError, match=named) as caught:
        messages.create(**{"model": "tgi", "messages": user("Hello"), "max_tokens": 9, "stream": True} | options)
    assert caught.value.body["error"]["type"] == "invalid_request_error"


def test_the_key_the_end_of_the_context_and_errors_within_streams(actor):
    with serve(actor, "--api-key", "secret", "--max-seq-len", 2000, "--drain-seconds", 0) as server:
        (client, other), (_, stranger) = clients_of(server.wait_until_ready(), "secret"), clients_of(server)
        with pytest.raises(anthropic.AuthenticationError):
            send(stranger.messages, user("Price?"))
        assert other.messages.count_tokens(model="tgi", messages=user("x" * 9000)).input_tokens > 9000
        endless = {"model": "tgi", "extra_body": {"ignore_eos": True}}
        full = other.messages.create(messages=user("x" * 1980), max_tokens=4096, **endless)
        assert (full.stop_reason, whole_input(full) + full.usage.output_tokens) == (
            "model_context_window_exceeded",
            2000,
        )

        first = other.messages.create(messages=user("Price?"), max_tokens=1900, stream=True, **endless)
        second = client.responses.create(input="Price?", stream=True, **endless)
        server.start_draining()
        for stream, error in (first, anthropic.APIStatusError), (second, openai.APIError):
            with pytest.raises(error, match="shut"):
                list(stream)
