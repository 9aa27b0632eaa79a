"""Writes the replies to completions and chat completions, whole or streamed."""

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
    """Returns an error's status, and its body in OpenAI's form."""
    status = status_of(error)
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return status, {"error": {"message": str(error), "type": kind, "param": None, "code": status.name.lower()}}


@dataclass
class Piece:
    """Holds what one step adds to one choice. For a reply that is not streamed, it holds the whole choice."""

    index: int
    text: str = ""
    tokens: list[tuple[int, Logprobs | None]] = field(default_factory=list)  # only if log probs are asked for
    finish_reason: str | None = None
    offset: int = 0  # how many characters of this choice came before it
    is_first: bool = True
    calls: list[ToolCallPiece] = field(default_factory=list)


class Reply(ABC):
    """Runs a call and writes its reply. A subclass gives the form of a choice's content and log probs.

    A stream has a chunk for each piece, and a whole reply joins the same pieces, so the two always agree.
    """

    id_prefix: str
    kinds: tuple[str, str]  # the "object" field of a whole reply, and that of a chunk

    def __init__(
        self, service: Service, body: Body, params: SamplingParams, prompts: list[list[int]], only_echoes: bool = False
    ) -> None:
        self._service, self._body, self._params, self._prompts = service, body, params, prompts
        self.echoes: list[str] | None = None  # by prompt, the text to put before its choices
        self.parsers: list[ToolCallParser] = []  # one for each choice, if tools are offered
        self._adapter = body.model if body.model in service.settings.adapters else None
        self._only_echoes, self._num_generated = only_echoes, 0
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.kinds[bool(body.stream)],
            "created": int(time.time()),
            "model": self._adapter or service.settings.name,
        }

    async def respond(self) -> Response:
        """Starts the generations, and returns the stream of chunks or the whole reply."""
        service = self._service
        call = await service.start_call(
            "openai", [service.make_generation(x, self._params, self._adapter) for x in self._prompts]
        )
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
        """Yields a piece for each delta, with the echo put in front and the tool calls taken out of its text."""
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
    """Writes the reply of `/v1/completions`."""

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
    """Writes the reply of `/v1/chat/completions`."""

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
