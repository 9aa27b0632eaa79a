"""Writes the replies to completions and chat completions, whole or streamed."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
from starlette.responses import Response

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.serving.common import web
from tokenloom.serving.common.call import ClientCall
from tokenloom.serving.common.json_output import JsonArray
from tokenloom.serving.common.reply_size import TOKEN_BYTES, token_bytes
from tokenloom.serving.common.service import Service
from tokenloom.serving.common.web import Json
from tokenloom.serving.openai.requests import ChatCompletion, Completion, StreamOptions
from tokenloom.text.chat.parts import Part, as_tool_call, calls_of, text_of
from tokenloom.text.detokenizer import EchoOffsets
from tokenloom.text.generation import Delta, Logprobs, Update, likeliest
from tokenloom.text.params import SamplingParams
from tokenloom.text.requests import NO_OVERRIDES, Overrides
from tokenloom.version import __version__

DONE = msgspec.Raw(b"[DONE]")
TOKENS_AT_ONCE = 32  # whose log probs are written between two pauses


class ScoredToken(NamedTuple):
    id: int
    scores: Logprobs | None
    offset: int  # in the choice's text


@dataclass
class Choice:
    """Holds what has come for one choice and has not been sent. A reply that is not streamed holds all of it."""

    index: int
    num_calls_sent: int = 0  # that have begun
    is_first: bool = True  # nothing of it has been sent
    parts: list[Part] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)  # if they are asked for
    logprobs: defaultdict[str, JsonArray] = field(default_factory=lambda: defaultdict(JsonArray))
    finish_reason: str | None = None

    @property
    def has_news(self) -> bool:
        return bool(self.parts or self.token_ids or self.logprobs or self.finish_reason or self.is_first)


class Reply(ABC):
    """Runs a call and writes its reply. A subclass gives the form of a choice's content and log probs.

    A stream sends a choice whenever it has grown, and a whole reply sends it once, so the two always agree.
    """

    id_prefix: str
    kinds: tuple[str, str]  # the "object" field of a whole reply, and that of a chunk
    logprob_keys: tuple[str, ...]  # the lists in a choice's log probs
    _call: ClientCall  # once `respond` has started it

    def __init__(
        self,
        service: Service,
        body: Completion | ChatCompletion,
        params: SamplingParams,
        prompts: list[list[int]],
        overrides: Overrides = NO_OVERRIDES,
    ) -> None:
        if body.prompt_logprobs is not None and body.stream:
            raise InvalidArgumentError("prompt_logprobs does not go with stream")
        self._service, self._body, self._params, self._prompts = service, body, params, prompts
        self._overrides, self._adapter = overrides, service.adapter_of(body.model)
        self._num_given, self._num_generated = sum(map(len, prompts)), 0
        self._choices: dict[int, Choice] = {}
        self._prompt_logprobs: dict[int, JsonArray] = {}  # by prompt
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.kinds[bool(body.stream)],
            "created": int(time.time()),
            "model": self._adapter or service.settings.name,
            "system_fingerprint": f"tokenloom-{__version__}",  # TGI's client requires one
        }

    def limit_size(self, length_field: str, echoed: Sequence[str | list[int]] = ()) -> None:
        """Raises if the reply could be too large. With no `max_tokens`, it ends before it is."""
        params, body, id_bytes = self._params, self._body, TOKEN_BYTES * bool(self._body.return_token_ids)
        each = token_bytes(params.logprobs)
        given_bytes = self._num_given * each + sum(len(x) for x in echoed if isinstance(x, str)) if echoed else 0
        given_bytes += self._num_given * (id_bytes + token_bytes(body.prompt_logprobs) - TOKEN_BYTES)
        asked = f"{length_field}={params.max_tokens} for {len(self._prompts)} prompts with n={params.n}"
        asked += f", {params.logprobs} top logprobs" * (params.logprobs is not None) + ", echo" * bool(echoed)
        asked += f", prompt_logprobs={body.prompt_logprobs}" * (body.prompt_logprobs is not None)
        step_bytes = len(self._prompts) * params.n * (each + id_bytes)
        params.max_tokens = self._service.reply_limit.max_tokens(
            asked, params.max_tokens, step_bytes, params.n * given_bytes, max(1, params.min_tokens)
        )

    async def respond(self) -> Response:
        """Starts the generations, and returns the stream of chunks or the whole reply."""
        build = self._service.build_generation
        generations = [await build(each, self._params, self._adapter, self._overrides) for each in self._prompts]
        self._call = await self._service.start_call("openai", generations)
        del generations  # so that each goes when it ends
        if self._body.stream:
            return web.event_stream(self._chunks(), web.openai_error_reply)
        async for _ in self._growing_choices():
            pass
        choices = JsonArray()
        for index in sorted(self._choices):
            await self._service.pacer.pause()
            choices.extend([self._take_news(index)])
        return web.json_response(self._head | {"choices": choices, "usage": self._usage()} | self._top_level_fields())

    async def _chunks(self) -> AsyncIterator[Any]:
        options, first_only = self._body.stream_options or StreamOptions(), self._top_level_fields()
        async for choice in self._growing_choices():
            if choice.has_news:
                usage = (
                    {"usage": self._usage() if options.continuous_usage_stats else None}
                    if options.include_usage
                    else {}
                )
                yield self._head | {"choices": [self._take_news(choice.index)]} | usage | first_only
                first_only = {}
        if options.include_usage:
            yield self._head | {"choices": [], "usage": self._usage()}
        yield DONE

    async def _growing_choices(self) -> AsyncIterator[Choice]:
        """Adds each delta to its choice, and then yields that choice."""
        async for row, update in self._call:
            if self._body.prompt_logprobs is not None and row not in self._prompt_logprobs:
                await self._score_prompt(row, update)
            for delta in update.deltas:
                if (index := row * self._params.n + delta.index) not in self._choices:
                    self._choices[index] = Choice(index)
                    await self._begin(self._choices[index], row, update)
                await self._add(self._choices[index], row, delta)
                yield self._choices[index]

    async def _begin(self, choice: Choice, row: int, update: Update) -> None:  # noqa: B027
        """Adds what comes before a choice's first token."""

    async def _add(self, choice: Choice, row: int, delta: Delta, first_offset: int = 0) -> None:
        scored = delta.scored_tokens
        self._num_generated += len(scored)
        choice.finish_reason = "tool_calls" if delta.ends_in_calls else delta.finish_reason
        choice.parts += [Part("content", delta.text)] * bool(delta.text) if delta.parts is None else delta.parts
        if self._body.return_token_ids:
            choice.token_ids += (token for token, _ in scored)
        if self._params.logprobs is not None:
            tokens = [ScoredToken(*each, first_offset + x) for each, x in zip(scored, delta.offsets, strict=True)]
            async for some in self._service.pacer.slices(tokens, TOKENS_AT_ONCE):
                self._add_logprobs(choice, some)

    def _add_logprobs(self, choice: Choice, tokens: list[ScoredToken]) -> None:
        for key, values in zip(self.logprob_keys, self._logprobs(tokens), strict=True):
            choice.logprobs[key].extend(values)

    async def _score_prompt(self, row: int, update: Update) -> None:
        """Writes a prompt's log probs in vLLM's form."""

        def entry(scores: Logprobs) -> Json:
            kept = _keep_likeliest(scores, self._body.prompt_logprobs or 0)
            return {str(x): {**each._asdict(), "decoded_token": self._spell(x)} for x, each in kept.items()}

        entries = self._prompt_logprobs[row] = JsonArray()
        async for some in self._service.pacer.slices(update.prompt_logprobs or [], TOKENS_AT_ONCE):
            entries.extend([scores and entry(scores) for scores in some])

    def _prompt_fields(self, row: int) -> Json:
        """Returns what the body asks to know about a prompt."""
        ids = {"prompt_token_ids": self._prompts[row]} if self._body.return_token_ids else {}
        return ids | ({"prompt_logprobs": self._prompt_logprobs[row]} if row in self._prompt_logprobs else {})

    def _spell(self, token: int) -> str:
        """Returns a token's text. As with OpenAI, one that is no whole characters has its bytes written out."""
        if self._body.return_tokens_as_token_ids:
            return f"token_id:{token}"
        try:
            return (data := self._service.tokenizer.bytes_of(token)).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._num_given,
            "completion_tokens": self._num_generated,
            "total_tokens": self._num_given + self._num_generated,
            "prompt_tokens_details": {"cached_tokens": self._call.usage.num_cached_tokens},
        }

    def _take_news(self, index: int) -> Json:
        """Returns what has come for a choice, as it is sent, and leaves the choice empty."""
        choice = self._choices[index]
        num_calls = max((part.call.number + 1 for part in choice.parts if part.call), default=choice.num_calls_sent)
        self._choices[index] = Choice(index, num_calls, is_first=False)
        logprobs = None if self._params.logprobs is None else {key: choice.logprobs[key] for key in self.logprob_keys}
        taken = {"index": index, **self._content(choice), "logprobs": logprobs, "finish_reason": choice.finish_reason}
        return taken | {"token_ids": choice.token_ids} if self._body.return_token_ids else taken

    def _top_level_fields(self) -> Json:
        """Returns further fields of the whole reply, or of the first chunk."""
        return {}

    @abstractmethod
    def _content(self, choice: Choice) -> Json: ...

    @abstractmethod
    def _logprobs(self, tokens: list[ScoredToken]) -> list[list[Any]]:
        """Returns what a choice's next tokens add to each of `logprob_keys`."""


class CompletionReply(Reply):
    """Writes the reply of `/v1/completions`."""

    id_prefix, kinds = "cmpl", ("text_completion", "text_completion")
    logprob_keys = "tokens", "token_logprobs", "top_logprobs", "text_offset"
    echoes: Sequence[str] = ()  # by prompt, the text to put before its choices
    only_echoes = False

    async def _begin(self, choice: Choice, row: int, update: Update) -> None:
        if not self.echoes:
            return
        choice.parts.append(Part("content", self.echoes[row]))
        if self._params.logprobs is not None:
            offsets = EchoOffsets(self._service.tokenizer, self.echoes[row])
            scored = list(zip(self._prompts[row], update.prompt_logprobs or [], strict=False))
            async for some in self._service.pacer.slices(scored, TOKENS_AT_ONCE):
                self._add_logprobs(choice, [ScoredToken(x, scores, offsets.of_next(x)) for x, scores in some])

    async def _add(self, choice: Choice, row: int, delta: Delta, first_offset: int = 0) -> None:
        if self.only_echoes:
            choice.finish_reason = "length"
        else:
            await super()._add(choice, row, delta, len(self.echoes[row]) if self.echoes else 0)

    def _content(self, choice: Choice) -> Json:
        of_prompt = self._prompt_fields(choice.index // self._params.n) if choice.is_first else {}
        return {"text": text_of(choice.parts, "content")} | of_prompt

    def _logprobs(self, tokens: list[ScoredToken]) -> list[list[Any]]:
        def tops(scores: Logprobs) -> Json:
            # Where two tokens have the same bytes, the likelier is written last and stays.
            kept = _keep_likeliest(scores, self._params.logprobs or 0).items()
            return {self._spell(token): x.logprob for token, x in sorted(kept, key=lambda each: each[1].logprob)}

        return [
            [self._spell(token.id) for token in tokens],
            [token.scores and token.scores[token.id].logprob for token in tokens],
            [token.scores and tops(token.scores) for token in tokens],
            [token.offset for token in tokens],
        ]


class ChatReply(Reply):
    """Writes the reply of `/v1/chat/completions`."""

    id_prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")
    logprob_keys = ("content",)
    shows_reasoning = True

    def _top_level_fields(self) -> Json:
        return self._prompt_fields(0)

    def _content(self, choice: Choice) -> Json:
        message: Json = {"role": "assistant"} if choice.is_first else {}
        calls, reasoning = calls_of(choice.parts), text_of(choice.parts, "reasoning")
        message["content"] = text_of(choice.parts, "content") or (None if calls or reasoning else "")
        if reasoning and self.shows_reasoning:
            message["reasoning"] = message["reasoning_content"] = reasoning  # vLLM's name, and most others'
        if calls and not self._body.stream:
            message["tool_calls"] = [as_tool_call(*each) for each in calls]
        elif calls:  # only a call's first piece has its id and name
            message["tool_calls"] = [
                {"index": call.number}
                | (
                    {"function": {"arguments": text}}
                    if call.number < choice.num_calls_sent
                    else as_tool_call(call, text)
                )
                for call, text in calls
            ]
        return {"delta" if self._body.stream else "message": message}

    def _logprobs(self, tokens: list[ScoredToken]) -> list[list[Any]]:
        def entry(token: int, scores: Logprobs) -> Json:
            data = self._service.tokenizer.bytes_of(token)
            return {"token": self._spell(token), "logprob": scores[token].logprob, "bytes": list(data)}

        content = [
            entry(token, scores) | {"top_logprobs": [entry(each, scores) for each in likeliest(scores)]}
            for token, scores, _ in tokens
            if scores
        ]
        return [content]


def _keep_likeliest(scores: Logprobs, count: int) -> Logprobs:
    """Returns the log probs of the chosen token, which is the first, and of the `count` likeliest."""
    return {token: x for i, (token, x) in enumerate(scores.items()) if i == 0 or (x.rank or 0) <= count}
