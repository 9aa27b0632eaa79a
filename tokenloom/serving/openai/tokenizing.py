"""vLLM's `/tokenize`, of a prompt or a chat, and its `/detokenize`."""

from codecs import BOM_UTF8
from functools import partial
from typing import Annotated

import msgspec
from msgspec import Meta, Raw, Struct
from starlette.requests import Request
from starlette.responses import Response

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.serving.common import web
from tokenloom.serving.common.chats import read_chat
from tokenloom.serving.common.json_output import JsonArray
from tokenloom.serving.common.service import Service
from tokenloom.serving.openai.requests import ChatCompletion

TOKENS_AT_ONCE = 1024  # whose strings are written between two pauses
NULL = Raw(b"null")


class PromptToTokenize(Struct):
    prompt: str
    model: str | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=1)] | None = None  # keeps the last
    return_token_strs: bool | None = None


class ChatToTokenize(ChatCompletion, kw_only=True):
    return_token_strs: bool | None = None


class TokensToDecode(Struct):
    tokens: list[int]
    model: str | None = None


class _Texts(Struct):
    """Holds a body's texts, which it leaves undecoded."""

    inputs: Raw = NULL  # TGI's, which goes first
    messages: Raw = NULL
    prompt: Raw = NULL


async def text_field(service: Service, data: bytes) -> str | None:
    """Returns "messages" or "prompt" for a body of `/tokenize` in vLLM's shape, and None for any other.

    One with TGI's `inputs` is not in that shape, nor one that is unreadable.
    """
    try:
        read = partial(msgspec.json.decode, data.removeprefix(BOM_UTF8), type=_Texts)
        texts: _Texts = await service.pacer.offload(len(data) // 64, read)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
    field = next((name for name in texts.__struct_fields__ if getattr(texts, name) != NULL), None)
    return None if field == "inputs" else field


async def tokenize(service: Service, field: str, data: bytes) -> Response:
    """Lists the tokens that a completion of the prompt or the chat in this field would start from."""
    limit = service.max_counted
    body: PromptToTokenize | ChatToTokenize
    if field == "messages":
        body, _params, chat = await read_chat(service, data, ChatToTokenize, max_length=limit)
        tokens = chat.token_ids
    else:
        body = await web.read_json(service, data, PromptToTokenize)
        service.adapter_of(body.model)
        tokens = await service.pacer.offload(len(body.prompt), partial(_encode, service, body, limit))
    if len(tokens) > limit:
        raise _too_long(field, limit)
    strings = await _strings_of(service, tokens) if body.return_token_strs else None
    reply = {"count": len(tokens), "max_model_len": service.model.max_seq_len, "tokens": tokens, "token_strs": strings}
    return web.json_response(reply)


async def detokenize(service: Service, _: Request, data: bytes) -> Response:
    limit, body = service.max_counted, await web.read_json(service, data, TokensToDecode, has_token_ids=True)
    service.adapter_of(body.model)
    if len(body.tokens) > limit:
        raise InvalidArgumentError(f"tokens has {len(body.tokens)} entries, and the limit is {limit}")
    service.check_ids("tokens", body.tokens)
    return web.json_response({"prompt": await service.decode_prompt(body.tokens)})


def _encode(service: Service, body: PromptToTokenize, limit: int) -> list[int]:
    if service.gauge.exceeds(body.prompt, limit):
        raise _too_long("prompt", limit)
    tokens = service.tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens is not False)
    return tokens[-body.truncate_prompt_tokens :] if body.truncate_prompt_tokens else tokens


async def _strings_of(service: Service, tokens: list[int]) -> JsonArray:
    """Returns the tokens as the vocabulary spells them, such as "Ġthere"."""
    strings = JsonArray()
    async for some in service.pacer.slices(tokens, TOKENS_AT_ONCE):
        strings.extend(service.tokenizer.tokenizer.convert_ids_to_tokens(some))
    return strings


def _too_long(field: str, limit: int) -> InvalidArgumentError:
    return InvalidArgumentError(f"{field} has over {limit} tokens, which is the limit of /tokenize")
