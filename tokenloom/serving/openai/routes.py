"""The routes of OpenAI's protocol."""

import time
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenloom.api.errors import InvalidArgumentError, UnsupportedError
from tokenloom.serving.common import web
from tokenloom.serving.common.json_input import ValueBudget
from tokenloom.serving.common.service import Service
from tokenloom.serving.openai.replies import ChatReply, CompletionReply, error_reply
from tokenloom.serving.openai.requests import Chat, Completion
from tokenloom.serving.openai.tools import ToolOffer
from tokenloom.text.params import SamplingParams

STARTED_S = int(time.time())
MAX_BIASES = 2**18  # entries of `logit_bias` times prompts, since each prompt's request has them all


def routes(service: Service) -> list[Route]:
    handlers: dict[str, web.Handler] = {
        "GET /v1/models": _models,
        "POST /v1/completions": _complete,
        "POST /v1/chat/completions": _chat,
    }
    return web.routes(service, error_reply, handlers)


async def _models(service: Service, *_: object) -> Response:
    model = {
        "object": "model",
        "created": STARTED_S,
        "owned_by": "tokenloom",
        "max_model_len": service.model.max_seq_len,
    }
    base = service.settings.name
    adapters = [{"id": name, "parent": base, **model} for name in service.settings.adapters]
    return web.json_response({"object": "list", "data": [{"id": base, **model}, *adapters]})


async def _complete(service: Service, _: Request, data: bytes) -> Response:
    body = await web.read_json(service, data, Completion, has_token_ids=True)
    only_echoes = bool(body.echo) and body.max_tokens == 0
    decided = {"logprobs": body.logprobs, "prompt_logprobs": body.logprobs if body.echo else None}
    decided |= {"max_tokens": 1} if only_echoes else {}
    params, given = await service.pacer.offload(
        len(data) // 16, lambda: (body.to_params(service, **decided), body.prompts())
    )
    service.check_rows("prompt, times n,", len(given) * params.n)
    if (num_biases := len(given) * len(params.logit_bias or ())) > MAX_BIASES:
        raise InvalidArgumentError(
            f"logit_bias, times the prompts, has {num_biases} entries; the limit is {MAX_BIASES}"
        )
    prompts: Any = await service.encode(given) if isinstance(given[0], str) else given
    for prompt in prompts:
        await service.pacer.pause()
        service.check_prompt("prompt", prompt, "max_tokens", params.max_tokens)
    reply = CompletionReply(service, body, params, prompts, only_echoes=only_echoes)
    reply.limit_size("max_tokens", given if body.echo else [])
    if body.echo:
        reply.echoes = [x if isinstance(x, str) else await service.decode_prompt(x) for x in given]
    return await reply.respond()


async def _chat(service: Service, _: Request, data: bytes) -> Response:
    budget = ValueBudget()  # the arguments of past tool calls are JSON too
    body = await web.read_json(service, data, Chat, budget=budget)
    if body.functions:
        raise UnsupportedError("functions are not supported: give them as tools")
    length_field = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    max_tokens, logprobs = getattr(body, length_field), body.top_logprobs or 0 if body.logprobs else None

    def read() -> tuple[SamplingParams, ToolOffer | None, list[web.Json], web.Json]:
        params = body.to_params(service, max_tokens=None, logprobs=logprobs)
        service.check_rows("n", params.n)
        offer = ToolOffer.of(body.tools or [], body.tool_choice, service.tokenizer, params)
        arguments = {**(body.chat_template_kwargs or {}), "tools": offer.for_template() if offer else None}
        return params, offer, [each.for_template(budget) for each in body.messages], arguments

    params, offer, messages, arguments = await service.pacer.offload(len(data) // 4, read)
    prompt = await service.encode_chat(messages, arguments, len(data))
    service.check_prompt("messages", prompt, length_field, max_tokens)
    params.max_tokens = max_tokens
    reply = ChatReply(service, body, params, [prompt])
    reply.limit_size(length_field)
    reply.parsers = [offer.new_parser() for _ in range(params.n)] if offer else []
    return await reply.respond()
