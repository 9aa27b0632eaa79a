"""OpenAI's models, completions and chat completions."""

import time
import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenloom.api.errors import TokenloomError, UnsupportedError
from tokenloom.bindings.serving import web
from tokenloom.bindings.serving.call import Call
from tokenloom.bindings.serving.errors import status_of
from tokenloom.bindings.serving.openai_requests import Body, Chat, Completion, StreamOptions
from tokenloom.bindings.serving.service import Service
from tokenloom.bindings.serving.tool_calls import CallPiece, Parser, join
from tokenloom.bindings.serving.tools import Offer
from tokenloom.bindings.text.generation import Logprobs, likeliest
from tokenloom.bindings.text.params import SamplingParams

DONE = msgspec.Raw(b"[DONE]")
STARTED_S = int(time.time())

Json = dict[str, Any]


def routes(service: Service) -> list[Route]:
    handlers: dict[str, web.Handler] = {
        "GET /v1/models": _models,
        "POST /v1/completions": _complete,
        "POST /v1/chat/completions": _chat,
    }
    return web.routes(service, _explain, handlers)


def _explain(error: TokenloomError) -> tuple[int, Json]:
    status = status_of(error)
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return status, {"error": {"message": str(error), "type": kind, "param": None, "code": status.name.lower()}}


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
        decode = service.codec.decode_prompt
        reply.echoes = await service.compute(len(data), lambda: [x if isinstance(x, str) else decode(x) for x in given])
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
    offer = Offer.of(body.tools or [], body.tool_choice, service.codec, params)
    arguments: Json = {**switches, "tools": offer.for_template() if offer else None}
    prompt = await service.compute(len(data), lambda: service.codec.encode_chat(messages, **arguments))
    service.check_prompt("messages", prompt, length_field, max_tokens)
    params.max_tokens = max_tokens
    reply = ChatReply(service, body, params, [prompt])
    reply.parsers = [offer.new_parser() for _ in range(params.n)] if offer else []
    return await reply.respond()


@dataclass
class Piece:
    """What a step adds to a choice, or all of it."""

    index: int
    text: str = ""
    tokens: list[tuple[int, Logprobs | None]] = field(default_factory=list)  # only if log probs are asked for
    finish_reason: str | None = None
    offset: int = 0  # the characters of this choice before it
    is_first: bool = True
    calls: list[CallPiece] = field(default_factory=list)


class Reply:
    """The same pieces make the chunks of a stream, and joined, a whole reply."""

    id_prefix: str
    kinds: tuple[str, str]  # of the whole, and of a chunk

    def __init__(
        self, service: Service, body: Body, params: SamplingParams, prompts: list[list[int]], only_echoes: bool = False
    ) -> None:
        self._service, self._body, self._params, self._prompts = service, body, params, prompts
        self.echoes: list[str] | None = None
        self.parsers: list[Parser] = []  # of tool calls, by choice
        self._adapter = body.model if body.model in service.settings.adapters else None
        self._only_echoes, self._num_generated = only_echoes, 0
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.kinds[bool(body.stream)],
            "created": int(time.time()),
            "model": self._adapter or service.settings.name,
        }

    async def respond(self) -> Response:
        service = self._service
        call = await service.call("openai", [service.generation(x, self._params, self._adapter) for x in self._prompts])
        if self._body.stream:
            return web.event_stream(self._chunks(call), _explain)
        wholes = [Piece(index) for index in range(len(self._prompts) * self._params.n)]
        async for piece in self._pieces(call):
            whole = wholes[piece.index]
            whole.text, whole.finish_reason = whole.text + piece.text, piece.finish_reason
            whole.tokens += piece.tokens
            whole.calls += piece.calls
        size = sum(len(whole.tokens) for whole in wholes) * 20
        choices = await service.compute(size, lambda: list(map(self._choice, wholes)))
        return web.json_response(self._head | {"choices": choices, "usage": self._usage()})

    async def _chunks(self, call: Call) -> AsyncIterator[Any]:
        options = self._body.stream_options or StreamOptions()
        async for piece in self._pieces(call):
            if piece.text or piece.tokens or piece.calls or piece.finish_reason or piece.is_first:
                usage = (
                    {"usage": self._usage() if options.continuous_usage_stats else None}
                    if options.include_usage
                    else {}
                )
                choice = await self._service.compute(len(piece.tokens) * 20, lambda: self._choice(piece))  # noqa: B023
                yield self._head | {"choices": [choice]} | usage
        if options.include_usage:
            yield self._head | {"choices": [], "usage": self._usage()}
        yield DONE

    async def _pieces(self, call: Call) -> AsyncIterator[Piece]:
        lengths: dict[int, int] = {}
        async for row, update in call:
            for delta in update.deltas:
                index = row * self._params.n + delta.index
                piece = Piece(index, "", [], "length", lengths.get(index, 0), is_first=index not in lengths)
                if self.echoes and piece.is_first:
                    piece.text = self.echoes[row]
                    piece.tokens += zip(self._prompts[row], update.prompt_logprobs or [], strict=False)
                if not self._only_echoes:
                    piece.text, piece.finish_reason = piece.text + delta.text, delta.finish_reason
                    piece.tokens += (each for each in delta.scored_tokens if each[1])
                    self._num_generated += len(delta.scored_tokens)
                if self.parsers:
                    piece.text, piece.calls = self.parsers[index].feed(piece.text, is_last=bool(piece.finish_reason))
                    if piece.finish_reason == "stop" and self.parsers[index].num_calls:
                        piece.finish_reason = "tool_calls"
                lengths[index] = piece.offset + len(piece.text)
                yield piece

    def _usage(self) -> Json:
        given = sum(map(len, self._prompts))
        return {
            "prompt_tokens": given,
            "completion_tokens": self._num_generated,
            "total_tokens": given + self._num_generated,
        }

    def _choice(self, piece: Piece) -> Json:
        logprobs = None if self._params.logprobs is None else self._logprobs(piece)
        return {
            "index": piece.index,
            **self._content(piece),
            "logprobs": logprobs,
            "finish_reason": piece.finish_reason,
        }

    def _content(self, piece: Piece) -> Json:
        raise NotImplementedError

    def _logprobs(self, piece: Piece) -> Json:
        raise NotImplementedError


class CompletionReply(Reply):
    id_prefix, kinds = "cmpl", ("text_completion", "text_completion")

    def _content(self, piece: Piece) -> Json:
        return {"text": piece.text}

    def _logprobs(self, piece: Piece) -> Json:
        spell = self._service.codec.spell
        texts = [spell(token) for token, _ in piece.tokens]
        return {
            "tokens": texts,
            "token_logprobs": [scores and scores[token].logprob for token, scores in piece.tokens],
            # Where two tokens are spelt alike, the likelier is written last and stays.
            "top_logprobs": [
                scores
                and {spell(token): x.logprob for token, x in sorted(scores.items(), key=lambda each: each[1].logprob)}
                for _, scores in piece.tokens
            ],
            "text_offset": list(accumulate(map(len, texts), initial=piece.offset))[:-1],
        }


class ChatReply(Reply):
    id_prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def _content(self, piece: Piece) -> Json:
        message: Json = {"role": "assistant"} if piece.is_first else {}
        message["content"] = piece.text or (None if piece.calls else "")
        if piece.calls:
            message["tool_calls"] = (
                [call.to_delta() for call in piece.calls] if self._body.stream else join(piece.calls)
            )
        return {"delta" if self._body.stream else "message": message}

    def _logprobs(self, piece: Piece) -> Json:
        def entry(token: int, scores: Logprobs) -> Json:
            text = self._service.codec.spell(token)
            is_whole = "\N{REPLACEMENT CHARACTER}" not in text
            return {"token": text, "logprob": scores[token].logprob, "bytes": list(text.encode()) if is_whole else None}

        return {
            "content": [
                entry(token, scores) | {"top_logprobs": [entry(each, scores) for each in likeliest(scores)]}
                for token, scores in piece.tokens
                if scores
            ]
        }
