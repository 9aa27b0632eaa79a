"""Runs agent frameworks as they come against a server, and prints how each loop ended. It runs in their environment.

Its arguments are the server's URL, the model's name and the question.
"""

import asyncio
import json
import sys

import agents
import langchain.agents
import langchain_openai
import litellm
import pydantic_ai

URL, MODEL, QUESTION = sys.argv[1:]
SETTINGS = {"temperature": 0, "max_tokens": 200}
asked = []


def weather(city: str) -> str:
    """Get the weather in a city."""
    asked.append(city)
    return f"Rain in {city}"


def agents_sdk():
    settings = agents.ModelSettings(**SETTINGS)
    agent = agents.Agent("Forecaster", model=MODEL, tools=[agents.function_tool(weather)], model_settings=settings)
    return agents.Runner.run_sync(agent, QUESTION).final_output


def agents_sdk_streamed():
    async def run():
        agent = agents.Agent("Forecaster", model=MODEL, tools=[agents.function_tool(weather)])
        result = agents.Runner.run_streamed(
            agent, QUESTION, run_config=agents.RunConfig(model_settings=agents.ModelSettings(**SETTINGS))
        )
        async for _ in result.stream_events():
            pass
        return result.final_output

    return asyncio.get_event_loop().run_until_complete(run())


def langchain_agent(**options):
    agent = langchain.agents.create_agent(langchain_openai.ChatOpenAI(model=MODEL, **SETTINGS, **options), [weather])
    return agent.invoke({"messages": [{"role": "user", "content": QUESTION}]})["messages"][-1].text


def pydantic_agent(provider):
    return pydantic_ai.Agent(f"{provider}:{MODEL}", tools=[weather], model_settings=SETTINGS).run_sync(QUESTION).output


def litellm_with_a_long_prompt():
    try:
        litellm.completion(f"openai/{MODEL}", [{"role": "user", "content": "long " * 20_000}], api_base=f"{URL}/v1")
    except litellm.BadRequestError as error:
        return type(error).__name__


RUNS = {
    "Agents SDK": agents_sdk,
    "Agents SDK, streamed": agents_sdk_streamed,
    "LangChain": langchain_agent,
    "LangChain, streamed": lambda: langchain_agent(streaming=True),
    "LangChain, Responses": lambda: langchain_agent(use_responses_api=True),
    "pydantic-ai": lambda: pydantic_agent("openai-chat"),
    "pydantic-ai, Responses": lambda: pydantic_agent("openai-responses"),
    "pydantic-ai, Messages": lambda: pydantic_agent("anthropic"),
    "LiteLLM": litellm_with_a_long_prompt,
}
outcomes = {}
for name, run in RUNS.items():
    asked.clear()
    outcomes[name] = run(), list(asked)
print(json.dumps(outcomes))
