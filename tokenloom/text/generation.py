"""Follows one request through an AsyncExecutor, and turns its results into text and log probs."""

import math
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

from tokenloom.api.enums import FinishReason
from tokenloom.api.request import Request
from tokenloom.api.response import Result, TopLogProbs
from tokenloom.executor.async_executor import AsyncExecutor
from tokenloom.executor.pacing import paced_map
from tokenloom.text.chat.parts import Part, text_of
from tokenloom.text.chat.reader import ReplyReader
from tokenloom.text.params import SamplingParams
from tokenloom.text.prompts import prompt_of, starts_new_text
from tokenloom.text.requests import Overrides
from tokenloom.text.stream import TextStream
from tokenloom.text.tokenizer import Tokenizer

FINISH_REASONS = {
    FinishReason.END_ID: "stop",
    FinishReason.STOP_WORDS: "stop",
    FinishReason.LENGTH: "length",
    FinishReason.TIMED_OUT: "timeout",
    FinishReason.CANCELLED: "cancelled",
}


class Logprob(NamedTuple):
    """A token's log prob, and its place among the likeliest tokens."""

    logprob: float
    rank: int | None  # from 1; None for a chosen token that is not among the likeliest asked for


Logprobs = dict[int, Logprob]  # by token id, the chosen one first


@dataclass
class Delta:
    """Holds what one result adds to one output. A beam can change anywhere, so its delta is the whole output."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[Logprobs]
    cumulative_logprob: float | None
    finish_reason: str | None
    stop_reason: str | int | None
    end_token: int | None = None  # the EOS or stop token that ended it, which `token_ids` leaves out
    end_logprobs: Logprobs | None = None
    offsets: list[int] = field(default_factory=list)  # where each of `scored_tokens` begins in the output's text
    parts: list[Part] | None = None  # the text of a chat's reply, read into content, reasoning and calls
    ends_in_calls: bool = False
    num_reasoning_tokens: int = 0  # in the whole output so far

    @property
    def scored_tokens(self) -> list[tuple[int, Logprobs | None]]:
        """Returns the new tokens and the end token, if any, each with its log probs if those were asked for."""
        tokens = list(zip_longest(self.token_ids, self.logprobs))
        return tokens if self.end_token is None else [*tokens, (self.end_token, self.end_logprobs)]


@dataclass
class Update:
    """Holds one result of the executor in the text layer's terms, with a delta for each output that it changes."""

    deltas: list[Delta] = field(default_factory=list)
    prompt_logprobs: list[Logprobs | None] | None = None
    is_final: bool = False
    result: Result | None = None  # for its logits and metrics, if the generation `keeps_results`


class _Output(NamedTuple):
    """Holds the state that turns one sequence's tokens into text, and a chat's text into its parts."""

    stream: TextStream
    reader: ReplyReader | None


class Generation:
    """Holds one prompt's request, and the state that turns its results into text.

    `LLM` and every protocol make one for each prompt, enqueue its `request`, and then read its `updates`.
    """

    def __init__(self, tokenizer: Tokenizer, request: Request, params: SamplingParams, overrides: Overrides) -> None:
        """Takes a request that `make_request` has built, with the params and overrides that it was built from."""
        self.request, self.params, self.prompt = request, params, prompt_of(request)
        # A new text loses its leading space, unless it is guided: a guide counts every space.
        starts_text = starts_new_text(request) and not request.guided_decoding_params
        self._new_stream = partial(TextStream, tokenizer, params, starts_text=starts_text)
        self._chat = overrides.chat if params.detokenize else None
        self._outputs: dict[int, _Output] = {}
        self._prompt_logprobs: list[Logprobs | None] | None = None
        self.keeps_results = overrides.output_config is not None
        self._cancel: Callable[[], Awaitable[None]] | None = None  # once the request has been enqueued
        self._is_stopped = False

    async def stop(self) -> None:
        """Ends the generation with what it has so far, even before it is enqueued. Its finish reason is "stop"."""
        self._is_stopped = True
        if self._cancel:
            await self._cancel()

    async def updates(self, executor: AsyncExecutor, request_id: int) -> AsyncIterator[Update]:
        """Yields an update for each result of the enqueued request, or raises RequestError if it fails.

        The worker knows no stop strings, so a sequence whose text has reached one is cancelled from here.
        """
        self._cancel = partial(executor.cancel_request, request_id)
        if self._is_stopped:
            await self._cancel()
        while True:
            responses = deque(await executor.await_responses(request_id))
            while responses:  # each is dropped as it is read, since freeing a million log probs at once takes long
                result = responses.popleft().result
                update = Update(await self._deltas(result), await self._score_prompt(result), result.is_final)
                update.result = result if self.keeps_results else None
                if update.deltas and update.deltas[0].finish_reason and not result.is_sequence_final:
                    await executor.cancel_request(request_id, result.sequence_index)
                yield update
                if update.is_final:
                    return

    async def _deltas(self, result: Result) -> list[Delta]:
        """Returns a delta for each beam, or one for the result's sequence unless a stop string has ended that."""
        if self.params.beam_width > 1:
            beams = range(len(result.output_token_ids))
            deltas = [await self._delta(beam, self._new_output(beam), result, beam) for beam in beams]
            if not result.is_final:  # a beam that has ended may still give way to a better one
                for delta in deltas:
                    delta.finish_reason = delta.stop_reason = None
            return deltas
        index = result.sequence_index
        if (output := self._outputs.get(index)) is None:
            output = self._outputs[index] = self._new_output(index)
        return [] if output.stream.stop_string else [await self._delta(index, output, result, 0)]

    def _new_output(self, index: int) -> _Output:
        return _Output(self._new_stream(), self._chat.new_reader(index) if self._chat else None)

    async def _delta(self, index: int, output: _Output, result: Result, beam: int) -> Delta:
        """Feeds one sequence's new tokens to its text stream, up to a stop string, and returns what they add."""
        stream, reader = output
        offsets: list[int] = []

        def add(token: int) -> str:
            if stream.stop_string:
                return ""
            text = stream.add(token)
            offsets.append(stream.offset)
            if reader:
                reader.add(token, stream.offset, text)
            return text

        num_earlier, new_tokens = stream.num_tokens, result.output_token_ids[beam]
        text = "".join(await paced_map(add, new_tokens))
        tokens = new_tokens[: len(offsets)]  # those after a stop string are dropped
        delta = Delta(index, text, tokens, [], None, None, None, offsets=offsets)
        if stream.stop_string or result.finish_reasons[beam]:
            self._finish(delta, output, result, beam)
        if reader:
            self._add_parts(delta, reader)
        if result.cum_log_probs:
            log_probs, tops = result.log_probs_from(num_earlier, beam)
            assert log_probs is not None
            delta.cumulative_logprob = result.cum_log_probs[beam] - math.fsum(log_probs[len(tokens) :])
            delta.logprobs = await _rank_all(tokens, log_probs, tops, self.params.logprobs)
        return delta

    def _finish(self, delta: Delta, output: _Output, result: Result, beam: int) -> None:
        """Completes an output's last delta: why it has ended, the text that was held back, and its end token."""
        stream, held_text = output.stream, ""
        if stream.stop_string:
            delta.finish_reason, delta.stop_reason = "stop", stream.stop_string
        else:
            reason = FINISH_REASONS[result.finish_reasons[beam]]
            delta.finish_reason = "stop" if reason == "cancelled" and self._is_stopped else reason
            held_text = stream.finish()
            delta.text += held_text
            if end := result.end_tokens[beam]:
                delta.end_token = end.token_id
                delta.stop_reason = end.token_id if end.token_id in (self.params.stop_token_ids or ()) else None
                delta.offsets.append(stream.length)
                if result.cum_log_probs:
                    delta.end_logprobs = _ranked(end.token_id, end.log_prob, end.top_log_probs, self.params.logprobs)
        if output.reader:
            output.reader.finish(held_text, delta.end_token)

    def _add_parts(self, delta: Delta, reader: ReplyReader) -> None:
        """Adds the content, reasoning and calls that a chat's reader has found since the last delta."""
        delta.parts, delta.num_reasoning_tokens = reader.take(), reader.num_reasoning_tokens
        delta.ends_in_calls = delta.finish_reason == "stop" and reader.ends_in_calls
        if self._chat and self._chat.reading.guides_answer:  # a guided output's text is what matches the guide
            delta.text = text_of(delta.parts, "content")

    async def _score_prompt(self, result: Result) -> list[Logprobs | None] | None:
        """Returns the prompt's log probs, which are converted once, from the first result that has them."""
        if self._prompt_logprobs is None and result.prompt_log_probs:
            log_probs, tops = result.prompt_log_probs, result.prompt_top_log_probs
            prompt = self.request.input_token_ids[: len(log_probs)]
            rest = await _rank_all(prompt[1:], log_probs[1:], tops and tops[1:], self.params.prompt_logprobs)
            self._prompt_logprobs = [None, *rest]
        return self._prompt_logprobs


def likeliest(scores: Logprobs) -> list[int]:
    """Returns the likeliest tokens, best first. The chosen token is left out unless it is among them."""
    return [token for _, token in sorted((each.rank, token) for token, each in scores.items() if each.rank)]


async def _rank_all(
    tokens: list[int], log_probs: list[Any], tops: list[Any] | None, count: int | None
) -> list[Logprobs]:
    return await paced_map(
        lambda i: _ranked(tokens[i], log_probs[i], tops[i] if tops else None, count), range(len(tokens))
    )


def _ranked(token: int, log_prob: float, top: TopLogProbs | None, count: int | None) -> Logprobs:
    """Returns the log probs of the chosen token and of the `count` likeliest, in vLLM's form."""
    best = list((top or {}).items())[:count]
    return {token: Logprob(log_prob, None)} | {each: Logprob(x, rank) for rank, (each, x) in enumerate(best, 1)}
