"""The soak's requests, and the three ways of sending one: the Python API, IPC and HTTP.

A way returns a request's outputs, or None for a refusal. It asserts that the request has exactly one ending.
"""

import asyncio
import json
import random
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import jsonschema

import tokenloom as tl
from tokenloom.executor.base import ExecutorBase
from tokenloom.serving.common.service import Service
from tokenloom.serving.common.settings import Settings
from tokenloom.serving.server import NetworkServer

from schemas import SCHEMAS, SMALL, record
from toys import EOS

SHARE_ADAPTED = 0.25  # with many more, requests would wait for a slot and never for blocks
ALL_WAYS = "API", "IPC", "HTTP"
WAYS_BY_KIND = {
    **dict.fromkeys(["greedy", "sampled", "unseeded", "several", "guided", "bad"], ALL_WAYS),
    "beams": ("API", "IPC"),  # OpenAI's protocol cannot stream them
    "tool call": ("HTTP",),
}
TOOL_SCHEMAS = {"add": record(x=SMALL, y=SMALL), "go": record(to={"enum": ["東京", "Oslo"]})}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": x}} for name, x in TOOL_SCHEMAS.items()]


@dataclass(frozen=True, eq=False)
class Case:
    kind: str
    prompt: list[int]
    params: dict[str, Any]
    adapter: str | None

    @classmethod
    def draw(cls, kind: str, rng: random.Random, prefixes: list[list[int]], adapters: list[str]) -> "Case":
        prompt = rng.choice(prefixes) + rng.choices(range(EOS), k=rng.randint(1, 12))
        sampling = {"seed": rng.randrange(99), "top_p": 0.9, "repetition_penalty": rng.choice([1, 1.3])}
        params = {
            "greedy": {"temperature": 0},
            "sampled": sampling,
            "unseeded": {"top_k": 20},
            "several": sampling | {"n": 3},
            "beams": {"beam_width": 3, "n": 2},
            "guided": sampling | rng.choice([{"guided_json": rng.choice(SCHEMAS)}, {"guided_regex": "(ab|c){2,30}"}]),
            "tool call": sampling | {"max_tokens": rng.choice([40, 100, 100])},
            "bad": rng.choice([{"stop_token_ids": [999]}, {"guided_json": {"type": "wug"}}]),
        }[kind]
        adapter = rng.choice(adapters) if rng.random() < SHARE_ADAPTED else None
        return cls(kind, prompt, {"max_tokens": rng.randint(1, 20)} | params, adapter)


Way = Callable[[Case, float | None], Awaitable[Any]]  # takes the time after which to cancel


class ThroughExecutor:
    """Sends a case through the Python API, or through the IPC client, which has the same methods."""

    def __init__(self, executor: ExecutorBase, service: Service) -> None:
        self._executor, self._service = executor, service
        self.num_late_responses = 0

    async def __call__(self, case: Case, cancel_after_s: float | None) -> Any:
        params = tl.SamplingParams(logprobs=0, **case.params)
        request = self._service.make_generation(case.prompt, params, case.adapter).request
        request.return_all_generated_tokens, responses, ended = True, list[tl.Response](), asyncio.Event()

        def respond(response: tl.Response) -> None:
            self.num_late_responses += ended.is_set()
            responses.append(response)
            if response.is_last:
                ended.set()

        (request_id,) = await self._executor.enqueue_requests([request], respond=respond)
        if cancel_after_s is not None:
            await asyncio.sleep(cancel_after_s)
            await self._executor.cancel_request(request_id)
        await ended.wait()
        if responses[-1].has_error():
            assert case.kind == "bad", responses[-1].error_msg
            return None
        results = [response.result for response in responses if response.result.is_sequence_final]
        return sorted((each.sequence_index, each.output_token_ids, each.log_probs) for each in results)


class ThroughHttp:
    """Sends a case as a streamed completion or chat, and hangs up to cancel it."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    async def __call__(self, case: Case, cancel_after_s: float | None) -> Any:
        send = self._call_tool if case.kind == "tool call" else self._complete
        try:
            return await asyncio.wait_for(send(case), cancel_after_s)
        except TimeoutError:
            return None

    async def _complete(self, case: Case) -> Any:
        return await self._stream("/v1/completions", case, {"prompt": case.prompt, "logprobs": 0})

    async def _call_tool(self, case: Case) -> Any:
        """Returns the tool's name, its arguments and the finish reason. A call that has ended must fit its schema."""
        messages = [{"role": "user", "content": "".join(chr(ord("a") + token % 26) for token in case.prompt)}]
        body = {"messages": messages, "tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
        choices = await self._stream("/v1/chat/completions", case, body)
        pieces = [call["function"] for choice in choices for call in choice["delta"].get("tool_calls") or ()]
        name, arguments = ("".join(piece.get(key) or "" for piece in pieces) for key in ("name", "arguments"))
        if (reason := choices[-1]["finish_reason"]) == "tool_calls":
            jsonschema.validate(json.loads(arguments), TOOL_SCHEMAS[name])
        return name, arguments, reason

    async def _stream(self, path: str, case: Case, body: dict[str, Any]) -> Any:
        """Returns the choices of all the reply's events, by their index."""
        async with self._session.post(path, json={"model": case.adapter, "stream": True} | case.params | body) as reply:
            if reply.status == 400 and case.kind == "bad":
                return None
            assert reply.status == 200, await reply.text()
            *events, last = (await reply.read()).split(b"\n\n")[:-1]
        assert last == b"data: [DONE]", last
        choices = [json.loads(event.removeprefix(b"data: "))["choices"][0] for event in events]
        assert sum(bool(choice["finish_reason"]) for choice in choices) == case.params.get("n", 1)
        return sorted(choices, key=lambda choice: choice["index"])


@asynccontextmanager
async def serving(
    folder: Path, config: tl.ExecutorConfig, adapters: dict[str, tl.LoraConfig]
) -> AsyncIterator[tuple[tl.AsyncExecutor, dict[str, Way]]]:
    """Starts an executor with its servers on loopback, and yields it with each way to it, by name."""
    async with AsyncExitStack() as stack:
        enter, socket = stack.enter_async_context, folder.parent / "socket"
        executor = await enter(tl.AsyncExecutor(folder, config))
        await (service := Service(executor, Settings("tiny", str(folder), adapters=adapters))).start()
        (address,) = (await enter(NetworkServer(service, "127.0.0.1", 0, None))).addresses
        await enter(tl.IpcServer(executor, socket))
        api, ipc = (ThroughExecutor(client, service) for client in (executor, await enter(tl.IpcClient(socket))))
        http = ThroughHttp(await enter(aiohttp.ClientSession(address.split()[-1])))
        yield executor, dict(zip(ALL_WAYS, (api, ipc, http), strict=True))
    assert not api.num_late_responses + ipc.num_late_responses, "a request got a response after its last"
