"""One request's way through an AsyncExecutor, and the text that comes of its results."""

import math
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

from tokenloom.api.enums import FinishReason
from tokenloom.api.extensions import LoraConfig
from tokenloom.api.model_info import ModelInfo
from tokenloom.api.response import Result, TopLogProbs
from tokenloom.executor.async_executor import AsyncExecutor
from tokenloom.text.params import SamplingParams
from tokenloom.text.prompts import continues_prompt, prompt_of
from tokenloom.text.requests import NO_OVERRIDES, Overrides, make_request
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
    logprob: float
    rank: int | None  # from 1; None for a chosen token that is not among the likeliest asked for


Logprobs = dict[int, Logprob]  # by token id, the chosen one first


@dataclass
class Delta:
    """What one result adds to one output. A beam's replaces the output whole."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[Logprobs]
    cumulative_logprob: float | None
    finish_reason: str | None
    stop_reason: str | int | None
    end_token: int | None = None  # which `token_ids` leaves out
    end_logprobs: Logprobs | None = None

    @property
    def scored_tokens(self) -> list[tuple[int, Logprobs | None]]:
        """The end token too, each with its log probs if those were asked for."""
        tokens = list(zip_longest(self.token_ids, self.logprobs))
        return tokens if self.end_token is None else [*tokens, (self.end_token, self.end_logprobs)]


@dataclass
class Update:
    deltas: list[Delta] = field(default_factory=list)
    prompt_logprobs: list[Logprobs | None] | None = None
    is_final: bool = False


class Generation:
    def __init__(
        self,
        tokenizer: Tokenizer,
        model: ModelInfo,
        prompt: list[int],
        params: SamplingParams,
        *,
        streaming: bool,
        lora: LoraConfig | None = None,
        overrides: Overrides = NO_OVERRIDES,
    ) -> None:
        request = make_request(tokenizer, model, prompt, params, streaming=streaming, lora=lora, overrides=overrides)
        self.request, self.params, self.prompt = request, params, prompt_of(request)
        self._new_stream = partial(TextStream, tokenizer, params, starts_text=not continues_prompt(model))
        self._streams: dict[int, TextStream] = {}
        self._prompt_logprobs: list[Logprobs | None] | None = None

    async def updates(self, executor: AsyncExecutor, request_id: int) -> AsyncIterator[Update]:
        """Follows the enqueued request to its end. Raises RequestError if it fails."""
        while True:
            for response in await executor.await_responses(request_id):
                result = response.result
                update = Update(self._deltas(result), self._score_prompt(result), result.is_final)
                if update.deltas and update.deltas[0].finish_reason and not result.is_sequence_final:
                    await executor.cancel_request(request_id, result.sequence_index)
                yield update
                if update.is_final:
                    return

    def _deltas(self, result: Result) -> list[Delta]:
        if self.params.beam_width > 1:
            beams = range(len(result.output_token_ids))
            deltas = [self._delta(beam, self._new_stream(), result, beam) for beam in beams]
            for delta in [] if result.is_final else deltas:
                delta.finish_reason = delta.stop_reason = None
            return deltas
        index = result.sequence_index
        stream = self._streams.get(index) or self._streams.setdefault(index, self._new_stream())
        return [] if stream.stop_string else [self._delta(index, stream, result, 0)]

    def _delta(self, index: int, stream: TextStream, result: Result, beam: int) -> Delta:
        first, text = stream.num_tokens, ""
        for token in result.output_token_ids[beam]:
            text += stream.add(token)
            if stream.stop_string:
                break
        tokens = result.output_token_ids[beam][: stream.num_tokens - first]
        delta = Delta(index, text, tokens, [], None, FINISH_REASONS.get(result.finish_reasons[beam]), None)

        if stream.stop_string:
            delta.finish_reason, delta.stop_reason = "stop", stream.stop_string
        elif delta.finish_reason:
            delta.text += stream.finish()
            if end := result.end_tokens[beam]:
                delta.end_token = end.token_id
                delta.stop_reason = end.token_id if end.token_id in (self.params.stop_token_ids or ()) else None
                if result.log_probs:
                    delta.end_logprobs = _ranked(end.token_id, end.log_prob, end.top_log_probs, self.params.logprobs)

        if result.log_probs and result.cum_log_probs:
            log_probs, tops = result.log_probs[beam], result.top_log_probs
            delta.cumulative_logprob = result.cum_log_probs[beam] - math.fsum(log_probs[stream.num_tokens :])
            delta.logprobs = [
                _ranked(token, log_probs[i], tops[beam][i] if tops else None, self.params.logprobs)
                for i, token in enumerate(tokens, first)
            ]
        return delta

    def _score_prompt(self, result: Result) -> list[Logprobs | None] | None:
        if self._prompt_logprobs is None and result.prompt_log_probs:
            prompt, tops, count = self.request.input_token_ids, result.prompt_top_log_probs, self.params.prompt_logprobs
            self._prompt_logprobs = [
                None if log_prob is None else _ranked(prompt[i], log_prob, tops[i] if tops else None, count)
                for i, log_prob in enumerate(result.prompt_log_probs)
            ]
        return self._prompt_logprobs


def likeliest(scores: Logprobs) -> list[int]:
    """The tokens that have a rank, best first."""
    return [token for _, token in sorted((each.rank, token) for token, each in scores.items() if each.rank)]


def _ranked(token: int, log_prob: float, top: TopLogProbs | None, count: int | None) -> Logprobs:
    best = list((top or {}).items())[:count]
    return {token: Logprob(log_prob, None)} | {each: Logprob(x, rank) for rank, (each, x) in enumerate(best, 1)}
