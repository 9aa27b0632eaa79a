"""Writes the replies to completions and chat completions, whole or streamed."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import msgspec
from starlette.responses import Response

from tokenloom.api.errors import TokenloomError
from tokenloom.serving.common import web
from tokenloom.serving.common.call import ClientCall
from tokenloom.serving.common.errors import status_of
from tokenloom.serving.common.json_output import JsonArray
from tokenloom.serving.common.reply_size import token_bytes
from tokenloom.serving.common.service import Service
from tokenloom.serving.common.web import Json
from tokenloom.serving.openai.requests import Body, StreamOptions
from tokenloom.serving.openai.tool_calls import ToolCallParser, ToolCallPiece, join
from tokenloom.text.generation import Generation, Logprobs, likeliest
from tokenloom.text.params import SamplingParams
from tokenloom.text.requests import CHAT, NO_OVERRIDES

DONE = msgspec.Raw(b"[DONE]")
TOKENS_AT_ONCE = 32  # whose log probs are written between two pauses

ScoredTokens = list[tuple[int, Logprobs | None]]


def error_reply(error: TokenloomError) -> tuple[int, Json]:
    """Returns an error's status, and its body in OpenAI's form."""
    status = status_of(error)
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return status, {"error": {"message": str(error), "type": kind, "param": None, "code": status.name.lower()}}


@dataclass
class Choice:
    """Holds what has come for one choice and has not been sent. A reply that is not streamed holds all of it."""

    index: int
    offset: int = 0  # where its next token begins, among the spellings of all its tokens
    is_first: bool = True  # nothing of it has been sent
    texts: list[str] = field(default_factory=list)
    logprobs: defaultdict[str, JsonArray] = field(default_factory=lambda: defaultdict(JsonArray))
    calls: list[ToolCallPiece] = field(default_factory=list)
    finish_reason: str | None = None


class Reply(ABC):
    """Runs a call and writes its reply. A subclass gives the form of a choice's content and log probs.

    A stream sends a choice whenever it has grown, and a whole reply sends it once, so the two always agree.
    """

    id_prefix: str
    kinds: tuple[str, str]  # the "object" field of a whole reply, and that of a chunk
    logprob_keys: tuple[str, ...]  # the lists in a choice's log probs
    overrides = NO_OVERRIDES

    def __init__(
        self, service: Service, body: Body, params: SamplingParams, prompts: list[list[int]], only_echoes: bool = False
    ) -> None:
        self._service, self._body, self._params, self._prompts = service, body, params, prompts
        self.echoes: list[str] | None = None  # by prompt, the text to put before its choices
        self.parsers: list[ToolCallParser] = []  # one for each choice, if tools are offered
        self._adapter = body.model if body.model in service.settings.adapters else None
        self._only_echoes, self._num_generated = only_echoes, 0
        self._num_given = sum(map(len, prompts))
        self._choices: dict[int, Choice] = {}
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.kinds[bool(body.stream)],
            "created": int(time.time()),
            "model": self._adapter or service.settings.name,
        }

    def limit_size(self, length_field: str, echoed: Sequence[str | list[int]] = ()) -> None:
        """Raises if the reply could be too large. With no `max_tokens`, it ends before it is."""
        params, each = self._params, token_bytes(self._params.logprobs)
        echo_bytes = self._num_given * each + sum(len(x) for x in echoed if isinstance(x, str)) if echoed else 0
        asked = f"{length_field}={params.max_tokens} for {len(self._prompts)} prompts with n={params.n}"
        asked += f", {params.logprobs} top logprobs" * (params.logprobs is not None) + ", echo" * bool(echoed)
        step_bytes = len(self._prompts) * params.n * each
        params.max_tokens = self._service.reply_limit.max_tokens(
            asked, params.max_tokens, step_bytes, params.n * echo_bytes, max(1, params.min_tokens)
        )

    async def respond(self) -> Response:
        """Starts the generations, and returns the stream of chunks or the whole reply."""
        call = await self._service.start_call("openai", [await self._generation(each) for each in self._prompts])
        if self._body.stream:
            return web.event_stream(self._chunks(call), error_reply)
        async for _ in self._grow(call):
            pass
        choices = JsonArray()
        for index in sorted(self._choices):
            await self._service.pacer.pause()
            choices.extend([self._take(index)])
        return web.json_response(self._head | {"choices": choices, "usage": self._usage()})

    async def _generation(self, prompt: list[int]) -> Generation:
        make = partial(self._service.make_generation, prompt, self._params, self._adapter, overrides=self.overrides)
        return await self._service.pacer.offload(len(prompt) // 8 + len(self._params.logit_bias or ()), make)

    async def _chunks(self, call: ClientCall) -> AsyncIterator[Any]:
        options = self._body.stream_options or StreamOptions()
        async for choice in self._grow(call):
            if choice.texts or choice.logprobs or choice.calls or choice.finish_reason or choice.is_first:
                usage = (
                    {"usage": self._usage() if options.continuous_usage_stats else None}
                    if options.include_usage
                    else {}
                )
                yield self._head | {"choices": [self._take(choice.index)]} | usage
        if options.include_usage:
            yield self._head | {"choices": [], "usage": self._usage()}
        yield DONE

    async def _grow(self, call: ClientCall) -> AsyncIterator[Choice]:
        """Adds each delta to its choice and yields that, with the echo in front and the tool calls out of its text."""
        async for row, update in call:
            for delta in update.deltas:
                index, text, tokens = row * self._params.n + delta.index, "", ScoredTokens()
                if index not in self._choices:
                    self._choices[index] = Choice(index)
                    if self.echoes:
                        text = self.echoes[row]
                        tokens += zip(self._prompts[row], update.prompt_logprobs or [], strict=False)
                choice = self._choices[index]
                choice.finish_reason = "length" if self._only_echoes else delta.finish_reason
                if not self._only_echoes:
                    text += delta.text
                    tokens += (each for each in delta.scored_tokens if each[1])
                    self._num_generated += len(delta.scored_tokens)
                self._add_text(choice, text)
                async for some in self._service.pacer.slices(tokens, TOKENS_AT_ONCE):
                    for key, values in zip(self.logprob_keys, self._logprobs(choice, some), strict=True):
                        choice.logprobs[key].extend(values)
                yield choice

    def _add_text(self, choice: Choice, text: str) -> None:
        if self.parsers:
            parser = self.parsers[choice.index]
            text, calls = parser.feed(text, is_last=bool(choice.finish_reason))
            choice.calls += calls
            if choice.finish_reason == "stop" and parser.num_calls:
                choice.finish_reason = "tool_calls"
        if text:
            choice.texts.append(text)

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._num_given,
            "completion_tokens": self._num_generated,
            "total_tokens": self._num_given + self._num_generated,
        }

    def _take(self, index: int) -> Json:
        """Returns what has come for a choice, as it is sent, and leaves the choice empty."""
        choice = self._choices[index]
        self._choices[index] = Choice(index, choice.offset, is_first=False)
        logprobs = None if self._params.logprobs is None else {key: choice.logprobs[key] for key in self.logprob_keys}
        return {"index": index, **self._content(choice), "logprobs": logprobs, "finish_reason": choice.finish_reason}

    @abstractmethod
    def _content(self, choice: Choice) -> Json: ...

    @abstractmethod
    def _logprobs(self, choice: Choice, tokens: ScoredTokens) -> list[list[Any]]:
        """Returns what the choice's next tokens add to each of `logprob_keys`, and moves its offset past them."""


class CompletionReply(Reply):
    """Writes the reply of `/v1/completions`."""

    id_prefix, kinds = "cmpl", ("text_completion", "text_completion")
    logprob_keys = "tokens", "token_logprobs", "top_logprobs", "text_offset"

    def _content(self, choice: Choice) -> Json:
        return {"text": "".join(choice.texts)}

    def _logprobs(self, choice: Choice, tokens: ScoredTokens) -> list[list[Any]]:
        spell = self._service.tokenizer.spell
        texts = [spell(token) for token, _ in tokens]
        *offsets, choice.offset = accumulate(map(len, texts), initial=choice.offset)
        # Where two tokens are spelt alike, the likelier is written last and stays.
        tops: list[Any] = [
            scores
            and {spell(token): x.logprob for token, x in sorted(scores.items(), key=lambda each: each[1].logprob)}
            for _, scores in tokens
        ]
        return [texts, [scores and scores[token].logprob for token, scores in tokens], tops, offsets]


class ChatReply(Reply):
    """Writes the reply of `/v1/chat/completions`."""

    id_prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")
    logprob_keys = ("content",)
    overrides = CHAT

    def _content(self, choice: Choice) -> Json:
        message: Json = {"role": "assistant"} if choice.is_first else {}
        message["content"] = "".join(choice.texts) or (None if choice.calls else "")
        if choice.calls:
            message["tool_calls"] = (
                [call.to_delta() for call in choice.calls] if self._body.stream else join(choice.calls)
            )
        return {"delta" if self._body.stream else "message": message}

    def _logprobs(self, choice: Choice, tokens: ScoredTokens) -> list[list[Any]]:
        def entry(token: int, scores: Logprobs) -> Json:
            text = self._service.tokenizer.spell(token)
            is_whole = "\N{REPLACEMENT CHARACTER}" not in text
            return {"token": text, "logprob": scores[token].logprob, "bytes": list(text.encode()) if is_whole else None}

        content = [
            entry(token, scores) | {"top_logprobs": [entry(each, scores) for each in likeliest(scores)]}
            for token, scores in tokens
            if scores
        ]
        return [content]
