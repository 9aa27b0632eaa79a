"""Guides, tool calls and adapters, through real clients."""

import json
import re
import subprocess
import sys

import huggingface_hub
import jsonschema
import openai
import pytest
import torch

import tokenloom as tl

from adapters import save_adapter
from helpers import DEADLINE_S, request, tiny_model
from schemas import PERSON, SCHEMAS, record
from servers import PROMPT, serve, tokenizer

ROUTE = {"$defs": SCHEMAS[3]["$defs"], **record(start={"$ref": "#/$defs/point"}, city=SCHEMAS[1])}
PARAMETERS = {"enrol": PERSON, "route": ROUTE, "ping": None}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": x}} for name, x in PARAMETERS.items()]
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    return save_adapter(tiny_model(vocab_size=50304), tmp_path_factory.mktemp("a=b"), 1, target_modules="all-linear")


@pytest.fixture(scope="module")
def server(wordy, adapter, tmp_path_factory):
    path = tmp_path_factory.mktemp("ipc") / "socket"
    options = "--lora", f"pirate={adapter.config.path}", "--ipc", path, "--prompt-lookup-tokens", 4
    with serve(wordy, *options) as server:
        server.socket = path
        yield server.wait_until_ready()


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, timeout=DEADLINE_S) as client:
        yield client


def chat(client, model, **options):
    """The choice, which must be the same streamed."""
    options = {"model": model, "messages": HELLO, "max_tokens": 400, "seed": 0} | options
    (whole,) = client.chat.completions.create(**options).choices
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**options, stream=True):
        state.handle_chunk(chunk)
    streamed, direct = (
        (
            x.finish_reason,
            x.message.content or "",
            [(y.function.name, y.function.arguments) for y in x.message.tool_calls or ()],
        )
        for x in (state.current_completion_snapshot.choices[0], whole)
    )
    assert streamed == direct
    return whole


def test_response_format(client, wordy):
    form = {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON, "strict": True}}
    jsonschema.validate(json.loads(chat(client, wordy, response_format=form).message.content), PERSON)
    any_object = chat(client, wordy, response_format={"type": "json_object"}, logit_bias={1: 12, 92: 12})
    assert isinstance(json.loads(any_object.message.content), dict)
    with pytest.raises(openai.BadRequestError, match="wug"):
        chat(client, wordy, response_format=form | {"json_schema": {"name": "x", "schema": {"type": "wug"}}})


def test_required_and_named_calls_follow_the_tools_schema(client, wordy):
    named = [{"type": "function", "function": {"name": name}} for name in PARAMETERS]
    for seed, choice in enumerate([*named, "required", "required"]):
        reply = chat(client, wordy, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, seed=seed)
        (call,) = reply.message.tool_calls
        assert (reply.finish_reason, reply.message.content, call.type) == ("tool_calls", None, "function")
        assert choice in ("required", {"type": "function", "function": {"name": call.function.name}})
        jsonschema.validate(json.loads(call.function.arguments), PARAMETERS[call.function.name] or {"const": {}})
    assert chat(client, wordy, tools=TOOLS, tool_choice="required", max_tokens=9).finish_reason == "length"
    assert not chat(client, wordy, tools=TOOLS, tool_choice="none", max_tokens=3).message.tool_calls
    with pytest.raises(openai.BadRequestError, match="tool_choice"):
        chat(client, wordy, tools=TOOLS[1:], tool_choice=named[0])


def test_auto_calls_are_parsed_and_go_back_into_the_template(client, wordy):
    """A guide makes the random model say what a trained one would."""
    calls = [{"name": "ping", "arguments": {}}, {"name": "route", "arguments": {"city": "Zürich"}}]
    said = "Let me see.\n" + "\n".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls)
    reply = chat(client, wordy, tools=TOOLS, extra_body={"guided_grammar": f"start: {json.dumps(said)}"})
    assert (reply.finish_reason, reply.message.content) == ("tool_calls", "Let me see.")
    found = [call.function for call in reply.message.tool_calls]
    assert [{"name": each.name, "arguments": json.loads(each.arguments)} for each in found] == calls

    answer = {"role": "tool", "tool_call_id": reply.message.tool_calls[0].id, "content": "pong"}
    usage = client.chat.completions.create(model=wordy, messages=[reply.message, answer], max_tokens=1).usage
    tagged = "".join(f"<tool_call>{json.dumps(call, ensure_ascii=False)}</tool_call>" for call in calls)
    assert usage.prompt_tokens == len(tokenizer().encode(f"assistant: Let me see.{tagged}tool: pong"))


def test_tgis_grammar(server):
    client = huggingface_hub.InferenceClient(server.url, timeout=DEADLINE_S)

    def generate(kind, value):
        return client.text_generation(
            "a", max_new_tokens=400, return_full_text=False, grammar={"type": kind, "value": value}
        )

    assert re.fullmatch("[0-9]{4}", generate("regex", "[0-9]{4}"))
    for kind, value in ("json", PERSON), ("json", json.dumps(PERSON)), ("json_schema", {"schema": PERSON}):
        jsonschema.validate(json.loads(generate(kind, value)), PERSON)
    with pytest.raises(huggingface_hub.errors.ValidationError, match="unclosed group"):
        generate("regex", "(")


async def test_an_adapter_goes_by_its_name_and_never_by_a_path(server, client, wordy, adapter):
    ids, path = tokenizer().encode(PROMPT), str(adapter.config.path)
    expected = adapter.model.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False)[0, len(ids) :].tolist()
    assert [model.id for model in client.models.list()] == [wordy, "pirate"]
    replies = [client.completions.create(model=x, prompt=ids, max_tokens=6, temperature=0) for x in ("pirate", wordy)]
    assert replies[0].model == "pirate"
    assert replies[0].choices[0].text == tokenizer().decode(expected) != replies[1].choices[0].text

    def tgi(name):
        return server.post("/generate", {"inputs": PROMPT, "parameters": {"adapter_id": name, "max_new_tokens": 6}})

    assert tgi("pirate").json() == {"generated_text": tokenizer().decode(expected)}
    assert (tgi(path).status_code, server.post("/v1/completions", {"model": path, "prompt": "a"}).status_code) == (
        422,
        404,
    )

    async with tl.IpcClient(server.socket) as ipc:

        async def tokens(**options):
            return [x async for result in ipc.stream(request(ids, 6, **options)) for x in result.output_token_ids[0]]

        draft = tl.ExternalDraftTokensConfig(expected)
        assert await tokens(lora_config=tl.LoraConfig(1), external_draft_tokens_config=draft) == expected
        assert tokenizer().decode(await tokens(guided_decoding_params=tl.GuidedDecodingParams(2, "yes"))) == "yes"
        with pytest.raises(tl.UnsupportedError, match="path"):
            await tokens(lora_config=adapter.config)


def test_a_bad_adapter_stops_the_start(wordy, tmp_path):
    message = re.escape(f"--lora a: {tmp_path} is not a folder with")
    with pytest.raises(tl.ModelError, match=message), serve(wordy, "--lora", f"a={tmp_path}"):
        pass


@pytest.mark.slow
def test_a_bad_adapter_ends_the_command_with_its_error(wordy, tmp_path):
    command = [sys.executable, "-m", "tokenloom", "serve", wordy, "--ipc", tmp_path / "s", "--lora", f"a={tmp_path}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_S)
    assert done.returncode == 1 and f"tokenloom: --lora a: {tmp_path} is not a folder with" in done.stderr
