"""The soak's requests, and the three ways of sending one. Each way gives the outputs, or None for a refusal."""

import asyncio
import json
import random
from collections import Counter
from dataclasses import dataclass
from typing import Any

import aiohttp

import tokenloom as tl
from tokenloom.executor.base import ExecutorBase
from tokenloom.serving.common.service import Service

from schemas import SCHEMAS
from toys import EOS

KINDS = "greedy", "sampled", "several", "beams", "guided", "bad"


@dataclass(frozen=True, eq=False)
class Case:
    kind: str
    prompt: list[int]
    params: dict[str, Any]
    adapter: str | None

    @classmethod
    def draw(cls, rng: random.Random, prefixes: list[list[int]], adapters: list[str]) -> "Case":
        kind, prompt = rng.choice(KINDS), rng.choice(prefixes) + rng.choices(range(EOS), k=rng.randint(1, 12))
        sampling = {"seed": rng.randrange(99), "top_p": 0.9, "repetition_penalty": rng.choice([1, 1.3])}
        params = {
            "greedy": {"temperature": 0},
            "sampled": sampling,
            "several": sampling | {"n": 3},
            "beams": {"beam_width": 3, "n": 2},
            "guided": sampling | rng.choice([{"guided_json": rng.choice(SCHEMAS)}, {"guided_regex": "(ab|c){2,30}"}]),
            "bad": rng.choice([{"stop_token_ids": [999]}, {"guided_json": {"type": "wug"}}]),
        }[kind]
        return cls(
            kind, prompt, params | {"max_tokens": rng.randint(1, 20), "logprobs": 0}, rng.choice([None, *adapters])
        )


class ThroughExecutor:
    """Sends a case through the Python API, or through the IPC client, which has the same methods."""

    def __init__(self, executor: ExecutorBase, service: Service) -> None:
        self._executor, self._service = executor, service
        self.faults = Counter[str]()

    async def __call__(self, case: Case, cancel_after_s: float | None) -> Any:
        request = self._service.make_generation(case.prompt, tl.SamplingParams(**case.params), case.adapter).request
        request.return_all_generated_tokens, responses, ended = True, list[tl.Response](), asyncio.Event()

        def respond(response: tl.Response) -> None:
            self.faults["a response after the last"] += ended.is_set()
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
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    async def __call__(self, case: Case, cancel_after_s: float | None) -> Any:
        """Sends a case as a streamed completion, and hangs up to cancel it."""
        try:
            return await asyncio.wait_for(self._stream(case), cancel_after_s)
        except TimeoutError:
            return None

    async def _stream(self, case: Case) -> Any:
        body = {"model": case.adapter, "prompt": case.prompt, "stream": True, **case.params}
        async with self._session.post("/v1/completions", json=body) as reply:
            if reply.status == 400 and case.kind == "bad":
                return None
            *events, last = (await reply.read()).split(b"\n\n")[:-1]
        assert last == b"data: [DONE]", last
        choices = [json.loads(event.removeprefix(b"data: "))["choices"][0] for event in events]
        assert sum(bool(choice["finish_reason"]) for choice in choices) == case.params.get("n", 1)
        return sorted(choices, key=lambda choice: choice["index"])
