"""The replies to OpenAI's two calls, whole and streamed."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import msgspec
from starlette.responses import Response

from tokenloom.api.errors import TokenloomError
from tokenloom.serving.common import web
from tokenloom.serving.common.call import ClientCall
from tokenloom.serving.common.errors import status_of
from tokenloom.serving.common.service import Service
from tokenloom.serving.common.web import Json
from tokenloom.serving.openai.requests import Body, StreamOptions
from tokenloom.serving.openai.tool_calls import ToolCallParser, ToolCallPiece, join
from tokenloom.text.generation import Logprobs, likeliest
from tokenloom.text.params import SamplingParams

DONE = msgspec.Raw(b"[DONE]")


def error_reply(error: TokenloomError) -> tuple[int, Json]:
    status = status_of(error)
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return status, {"error": {"message": str(error), "type": kind, "param": None, "code": status.name.lower()}}


@dataclass
class Piece:
    """What a step adds to a choice, or all of it."""

    index: int
    text: str = ""
    tokens: list[tuple[int, Logprobs | None]] = field(default_factory=list)  # only if log probs are asked for
    finish_reason: str | None = None
    offset: int = 0  # the characters of this choice before it
    is_first: bool = True
    calls: list[ToolCallPiece] = field(default_factory=list)


class Reply(ABC):
    """The same pieces make the chunks of a stream, and joined, a whole reply."""

    id_prefix: str
    kinds: tuple[str, str]  # of the whole, and of a chunk

    def __init__(
        self, service: Service, body: Body, params: SamplingParams, prompts: list[list[int]], only_echoes: bool = False
    ) -> None:
        self._service, self._body, self._params, self._prompts = service, body, params, prompts
        self.echoes: list[str] | None = None
        self.parsers: list[ToolCallParser] = []  # of tool calls, by choice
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
            return web.event_stream(self._chunks(call), error_reply)
        wholes = [Piece(index) for index in range(len(self._prompts) * self._params.n)]
        async for piece in self._pieces(call):
            whole = wholes[piece.index]
            whole.text, whole.finish_reason = whole.text + piece.text, piece.finish_reason
            whole.tokens += piece.tokens
            whole.calls += piece.calls
        size = sum(len(whole.tokens) for whole in wholes) * 20
        choices = await service.offload(size, lambda: list(map(self._choice, wholes)))
        return web.json_response(self._head | {"choices": choices, "usage": self._usage()})

    async def _chunks(self, call: ClientCall) -> AsyncIterator[Any]:
        options = self._body.stream_options or StreamOptions()
        async for piece in self._pieces(call):
            if piece.text or piece.tokens or piece.calls or piece.finish_reason or piece.is_first:
                usage = (
                    {"usage": self._usage() if options.continuous_usage_stats else None}
                    if options.include_usage
                    else {}
                )
                choice = await self._service.offload(len(piece.tokens) * 20, lambda: self._choice(piece))  # noqa: B023
                yield self._head | {"choices": [choice]} | usage
        if options.include_usage:
            yield self._head | {"choices": [], "usage": self._usage()}
        yield DONE

    async def _pieces(self, call: ClientCall) -> AsyncIterator[Piece]:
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

    @abstractmethod
    def _content(self, piece: Piece) -> Json: ...

    @abstractmethod
    def _logprobs(self, piece: Piece) -> Json: ...


class CompletionReply(Reply):
    id_prefix, kinds = "cmpl", ("text_completion", "text_completion")

    def _content(self, piece: Piece) -> Json:
        return {"text": piece.text}

    def _logprobs(self, piece: Piece) -> Json:
        spell = self._service.tokenizer.spell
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
            text = self._service.tokenizer.spell(token)
            is_whole = "\N{REPLACEMENT CHARACTER}" not in text
            return {"token": text, "logprob": scores[token].logprob, "bytes": list(text.encode()) if is_whole else None}

        return {
            "content": [
                entry(token, scores) | {"top_logprobs": [entry(each, scores) for each in likeliest(scores)]}
                for token, scores in piece.tokens
                if scores
            ]
        }
