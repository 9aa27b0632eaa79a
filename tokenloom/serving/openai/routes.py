"""The routes of OpenAI's protocol."""

import time

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.serving.common import web
from tokenloom.serving.common.chats import BlockReply, read_chat
from tokenloom.serving.common.service import Service
from tokenloom.serving.openai import tokenizing
from tokenloom.serving.openai.replies import ChatReply, CompletionReply
from tokenloom.serving.openai.requests import ChatCompletion, Completion
from tokenloom.serving.openai.response_events import ResponseWriter
from tokenloom.serving.openai.response_requests import ResponseBody
from tokenloom.text.params import SamplingParams
from tokenloom.text.requests import Overrides

STARTED_S = int(time.time())
# Each prompt's request has all of these, so they are limited for all prompts together.
MAX_BIASES, MAX_BAD_WORDS, MAX_MASKED_TOKENS = 2**18, 2**14, 2**23


def routes(service: Service) -> list[Route]:
    handlers: dict[str, web.Handler] = {
        "GET /v1/models": _models,
        "GET /v1/models/{name:path}": _model,
        "POST /v1/completions": _complete,
        "POST /v1/chat/completions": _chat,
        "POST /v1/responses": _respond,
        "POST /detokenize": tokenizing.detokenize,
    }
    return web.routes(service, web.openai_error_reply, handlers)


async def _models(service: Service, *_: object) -> Response:
    models = [_describe(service, name) for name in (*service.settings.names, *service.settings.adapters)]
    return web.json_response({"object": "list", "data": models})


async def _model(service: Service, request: Request, _: bytes) -> Response:
    is_known = service.adapter_of(name := request.path_params["name"]) or name in service.settings.names
    return web.json_response(_describe(service, name if is_known else service.settings.name))


def _describe(service: Service, name: str) -> web.Json:
    return {
        "id": name,
        **({"parent": service.settings.name} if name in service.settings.adapters else {}),
        "object": "model",
        "created": STARTED_S,
        "owned_by": "tokenloom",
        "max_model_len": service.model.max_seq_len,
    }


async def _complete(service: Service, _: Request, data: bytes) -> Response:
    body = await web.read_json(service, data, Completion, has_token_ids=True)
    only_echoes = bool(body.echo) and body.max_tokens == 0
    counts = [x for x in (body.prompt_logprobs, body.logprobs if body.echo else None) if x is not None]
    decided = {"logprobs": body.logprobs, "prompt_logprobs": max(counts, default=None)}
    if only_echoes:  # the executor takes a prompt that fills the model only to score it
        decided |= {"max_tokens": 1, "prompt_logprobs": max(counts, default=0)}
    params, given = await service.pacer.offload(
        len(data) // 16, lambda: (body.to_params(service, **decided), body.prompts())
    )
    _check_width(service, params, len(given))
    prompts = [await _tokens_of(service, body, each, params, only_echoes) for each in given]
    reply = CompletionReply(service, body, params, prompts)
    if body.truncate_prompt_tokens:
        given = prompts
    reply.limit_size("max_tokens", given if body.echo else [])
    if body.echo:
        reply.echoes = [x if isinstance(x, str) else await service.decode_prompt(x) for x in given]
        reply.only_echoes = only_echoes
    return await reply.respond()


def _check_width(service: Service, params: SamplingParams, num_prompts: int) -> None:
    service.check_rows("prompt, times n,", num_prompts * params.n)
    for what, count, limit in [
        ("logit_bias", len(params.logit_bias or ()), MAX_BIASES),
        ("bad_words", len(params.bad_words or ()), MAX_BAD_WORDS),
        (
            "allowed_token_ids, as a mask of the vocabulary",
            service.model.vocab_size * bool(params.allowed_token_ids),
            MAX_MASKED_TOKENS,
        ),
    ]:
        if num_prompts * count > limit:
            raise InvalidArgumentError(
                f"{what}, times the prompts, has {num_prompts * count} entries; the limit is {limit}"
            )


async def _tokens_of(
    service: Service, body: Completion, given: str | list[int], params: SamplingParams, only_echoes: bool
) -> list[int]:
    """Returns a prompt's tokens, once they are seen to fit. An empty text is the start of a document."""
    num_kept = body.num_kept(service, params.max_tokens)
    if isinstance(given, str):
        prompt = await service.tokenize(given, "prompt", num_kept, is_bare=body.add_special_tokens is False)
        prompt = prompt or service.tokenizer.start_of_document
    else:
        await service.pacer.pause()
        prompt = given[-num_kept:] if num_kept else given
    if only_echoes and len(prompt) == service.model.max_seq_len:
        service.check_ids("prompt", prompt)
    else:
        service.check_prompt("prompt", prompt, "max_tokens", params.max_tokens)
    return prompt


async def _chat(service: Service, _: Request, data: bytes) -> Response:
    body, params, prompt = await read_chat(service, data, ChatCompletion)
    length_field, max_tokens = body.length_limit()
    service.check_prompt("messages", prompt.token_ids, length_field, max_tokens)
    params.max_tokens = max_tokens
    reply = ChatReply(service, body, params, [prompt.token_ids], Overrides(chat=prompt))
    reply.shows_reasoning = body.include_reasoning is not False
    reply.limit_size(length_field)
    return await reply.respond()


async def _respond(service: Service, _: Request, data: bytes) -> Response:
    body, params, prompt = await read_chat(service, data, ResponseBody)
    reply = BlockReply(service, body, params, prompt)
    await reply.start("openai", body.length_limit()[1])
    writer = ResponseWriter(body, params, reply)
    if body.stream:
        return web.event_stream(writer.events(), writer.error_event, are_named=True)
    async for _event in writer.events():
        pass
    return web.json_response(writer.response)
