"""The routes of OpenAI's protocol."""

import time
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenloom.api.errors import UnsupportedError
from tokenloom.serving.common import web
from tokenloom.serving.common.service import Service
from tokenloom.serving.openai.replies import ChatReply, CompletionReply, error_reply
from tokenloom.serving.openai.requests import Chat, Completion
from tokenloom.serving.openai.tools import ToolOffer

STARTED_S = int(time.time())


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
    body = web.parse(data, Completion)
    only_echoes = bool(body.echo) and body.max_tokens == 0
    scores = {"logprobs": body.logprobs, "prompt_logprobs": body.logprobs if body.echo else None}
    params, given = body.to_params(service, **scores, **{"max_tokens": 1} if only_echoes else {}), body.prompts()
    service.check_rows("prompt, times n,", len(given) * params.n)
    prompts: Any = await service.encode(given) if isinstance(given[0], str) else given
    for prompt in prompts:
        service.check_prompt("prompt", prompt, "max_tokens", params.max_tokens)
    reply = CompletionReply(service, body, params, prompts, only_echoes=only_echoes)
    if body.echo:
        decode = service.tokenizer.decode_prompt
        reply.echoes = await service.offload(len(data), lambda: [x if isinstance(x, str) else decode(x) for x in given])
    return await reply.respond()


async def _chat(service: Service, _: Request, data: bytes) -> Response:
    body = web.parse(data, Chat)
    if body.functions:
        raise UnsupportedError("functions are not supported: give them as tools")
    length_field = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    max_tokens, logprobs = getattr(body, length_field), body.top_logprobs or 0 if body.logprobs else None
    params = body.to_params(service, max_tokens=None, logprobs=logprobs)
    service.check_rows("n", params.n)
    messages, switches = [each.for_template() for each in body.messages], body.chat_template_kwargs or {}
    offer = ToolOffer.of(body.tools or [], body.tool_choice, service.tokenizer, params)
    arguments: web.Json = {**switches, "tools": offer.for_template() if offer else None}
    prompt = await service.offload(len(data), lambda: service.tokenizer.encode_chat(messages, **arguments))
    service.check_prompt("messages", prompt, length_field, max_tokens)
    params.max_tokens = max_tokens
    reply = ChatReply(service, body, params, [prompt])
    reply.parsers = [offer.new_parser() for _ in range(params.n)] if offer else []
    return await reply.respond()
