"""Agent frameworks as they come, and the README's model, whose template knows no tools."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jsonschema
import openai
import pytest

from helpers import DEADLINE_S, SMOL
from lines import TOOLS, function, user
from servers import serve

pytestmark = pytest.mark.slow

QUIET = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_TELEMETRY": "False",
    "PYDANTIC_AI_NO_BANNER": "1",
}


def run_agents(server, model, question):
    """Returns each framework's last answer, and the cities for which it called its tool."""
    addresses = {"OPENAI_BASE_URL": f"{server.url}/v1", "ANTHROPIC_BASE_URL": server.url}
    environment = os.environ | QUIET | addresses | {"OPENAI_API_KEY": "none", "ANTHROPIC_API_KEY": "none"}
    command = [Path(sys.prefix, "agents/bin/python"), Path(__file__).with_name("run_agents.py"), server.url, model]
    done = subprocess.run([*command, question], env=environment, capture_output=True, text=True, timeout=4 * DEADLINE_S)
    assert done.returncode == 0, done.stderr
    outcomes = json.loads(done.stdout.splitlines()[-1])
    assert outcomes.pop("LiteLLM") == ["ContextWindowExceededError", []]
    return outcomes


@pytest.fixture(scope="module")
def smol():
    with serve(SMOL, "--temperature", 0) as server:
        yield server.wait_until_ready()


def test_each_framework_ends_a_loop_of_two_turns(actor_server):
    outcomes = run_agents(actor_server, "tgi", "Is Oslo wet?")
    assert outcomes == {name: ["Yes, take a coat.", ["Oslo"]] for name in outcomes} and len(outcomes) == 8


def test_each_framework_ends_a_loop_on_the_readmes_model(smol):
    outcomes = run_agents(smol, "tgi", "Use the weather tool with the city Oslo.")
    assert all(cities and cities[-1] in answer for answer, cities in outcomes.values()), outcomes


def test_50_of_50_calls_that_end_are_valid(smol):
    client = openai.OpenAI(base_url=f"{smol.url}/v1", api_key="none", max_retries=0, timeout=4 * DEADLINE_S)
    stops = {"type": "array", "items": {"type": "string"}, "minItems": 1, "maxItems": 3}
    tools = [
        *TOOLS,
        function("book", day={"type": "string", "format": "date"}, seat={"enum": ["aisle", "window"]}, stops=stops),
    ]
    schemas, ended = {each["function"]["name"]: each["function"]["parameters"] for each in tools}, []
    for question in "Is it raining in Oslo?", "Pay Bo nine.", "Book a window seat to Rome on 3 May 2027.", "Hello":
        options = {"tools": tools, "tool_choice": "required", "n": 16, "seed": 0, "temperature": 1, "max_tokens": 200}
        choices = client.chat.completions.create(model=SMOL, messages=user(question), **options).choices
        ended += [choice for choice in choices if choice.finish_reason != "length"]
    assert len(ended) >= 50 and {choice.finish_reason for choice in ended} == {"tool_calls"}
    for call in (call.function for choice in ended for call in choice.message.tool_calls):
        jsonschema.validate(json.loads(call.arguments), schemas[call.name], format_checker=jsonschema.FormatChecker())
