"""The routes of Anthropic's protocol, and its replies."""

import json
import uuid
from collections.abc import AsyncIterator
from http import HTTPStatus

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenloom.api.errors import InvalidArgumentError, TokenloomError
from tokenloom.serving.anthropic.requests import MessagesBody
from tokenloom.serving.common import web
from tokenloom.serving.common.chats import Block, BlockReply, read_chat
from tokenloom.serving.common.errors import ContextLengthError, status_of
from tokenloom.serving.common.service import Service
from tokenloom.serving.common.web import Json

ERROR_TYPES = {
    HTTPStatus.BAD_REQUEST: "invalid_request_error",
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.NOT_FOUND: "not_found_error",
    HTTPStatus.REQUEST_TIMEOUT: "timeout_error",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "request_too_large",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error",
    HTTPStatus.SERVICE_UNAVAILABLE: "overloaded_error",
}
# By the kind of a block: the type of its deltas, and the key of their text.
DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


def routes(service: Service) -> list[Route]:
    handlers: dict[str, web.Handler] = {"POST /v1/messages": _create, "POST /v1/messages/count_tokens": _count_tokens}
    return web.routes(service, _error_reply, handlers)


def _error_reply(error: TokenloomError) -> tuple[int, Json]:
    status = status_of(error)
    message = "prompt is too long: " * isinstance(error, ContextLengthError) + str(error)  # the words that clients seek
    return status, {"type": "error", "error": {"type": ERROR_TYPES.get(status, "api_error"), "message": message}}


async def _count_tokens(service: Service, _: Request, data: bytes) -> Response:
    *_rest, prompt = await read_chat(service, data, MessagesBody, max_length=service.max_counted)
    return web.json_response({"input_tokens": len(prompt.token_ids)})


async def _create(service: Service, _: Request, data: bytes) -> Response:
    body, params, prompt = await read_chat(service, data, MessagesBody)
    if body.max_tokens is None:
        raise InvalidArgumentError("max_tokens is required")
    # Clients must send a limit, and send one that suits Anthropic's models. The reply says if ours was reached first.
    room = service.room_after(prompt.token_ids)
    reply = BlockReply(service, body, params, prompt)
    await reply.start("anthropic", min(body.max_tokens, room))
    at_length = "max_tokens" if body.max_tokens <= room else "model_context_window_exceeded"
    if body.stream:
        return web.event_stream(_events(reply, at_length), _error_reply, are_named=True)
    content = [_content_block(block) async for step, block in reply.steps() if step == "stop"]
    return web.json_response(_message(reply) | {"content": content} | _ending(reply, at_length))


async def _events(reply: BlockReply, at_length: str) -> AsyncIterator[Json]:
    yield {"type": "message_start", "message": _message(reply)}
    async for step, block in reply.steps():
        if step == "start":
            yield {"type": "content_block_start", "index": block.index, "content_block": _content_block(block)}
        elif step == "grow":
            kind, key = DELTAS[block.kind]
            yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: block.texts[-1]}}
        else:
            yield {"type": "content_block_stop", "index": block.index}
    yield {"type": "message_delta", "delta": _ending(reply, at_length), "usage": _message(reply)["usage"]}
    yield {"type": "message_stop"}


def _message(reply: BlockReply) -> Json:
    return {
        "id": f"msg_{uuid.uuid4().hex}",
        "type": "message",
        "role": "assistant",
        "model": reply.model_name,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": {  # Anthropic's three counts of the input add up to the whole of it
            "input_tokens": reply.num_given - reply.num_cached,
            "cache_read_input_tokens": reply.num_cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": reply.num_generated,
        },
    }


def _ending(reply: BlockReply, at_length: str) -> Json:
    last = reply.last
    if last.finish_reason == "length":
        return {"stop_reason": at_length, "stop_sequence": None}
    if isinstance(last.stop_reason, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_reason}
    return {"stop_reason": "tool_use" if last.ends_in_calls else "end_turn", "stop_sequence": None}


def _content_block(block: Block) -> Json:
    if call := block.call:
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": _input_of(block.text)}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _input_of(arguments: str) -> Json | msgspec.Raw:
    """Returns a call's arguments as they were written, or none if they have been cut short."""
    try:
        json.loads(arguments)
    except (ValueError, RecursionError):
        return {}
    return msgspec.Raw(arguments.encode())
