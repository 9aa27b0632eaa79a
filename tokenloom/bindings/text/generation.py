"""One prompt's way through an AsyncExecutor: the request that it becomes, and the text that comes of its results."""

import math
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from tokenloom.api.checked import FLOAT32_MAX
from tokenloom.api.enums import FinishReason
from tokenloom.api.model_info import ModelInfo
from tokenloom.api.request import OutputConfig, Request, SamplingConfig
from tokenloom.api.response import Result, TopLogProbs
from tokenloom.bindings.text.codec import Codec
from tokenloom.bindings.text.params import SamplingParams
from tokenloom.bindings.text.stream import TextStream
from tokenloom.executor.async_executor import AsyncExecutor
from tokenloom.executor.intake import COLDEST
from tokenloom.sampling.settings import ends_with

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


@dataclass
class Update:
    deltas: list[Delta] = field(default_factory=list)
    prompt_logprobs: list[Logprobs | None] | None = None
    is_final: bool = False


class Generation:
    def __init__(
        self, codec: Codec, model: ModelInfo, prompt: list[int], params: SamplingParams, *, streaming: bool
    ) -> None:
        self.params, source, start = params, None, model.decoder_start_token_id
        if start is not None:
            if params.prompt_logprobs is not None:
                raise params.invalid("prompt_logprobs", "the prompt goes to an encoder, which predicts nothing")
            source, prompt = prompt, [start]
        self._new_stream = partial(TextStream, codec, params, starts_text=start is not None)
        self._streams: dict[int, TextStream] = {}
        self._prompt_logprobs: list[Logprobs | None] | None = None
        has_beams = params.beam_width > 1
        self.request = Request(
            prompt,
            params.max_tokens or model.max_seq_len,
            encoder_input_token_ids=source,
            streaming=streaming or (bool(params.stop) and not has_beams),
            sampling_config=_sampling_config(params, len(prompt)),
            output_config=OutputConfig(
                exclude_input_from_output=True,
                return_log_probs=params.logprobs is not None,
                return_prompt_log_probs=params.prompt_logprobs is not None,
                top_log_probs=max(params.logprobs or 0, params.prompt_logprobs or 0),
            ),
            end_id=([] if params.ignore_eos else model.eos_token_ids) + (params.stop_token_ids or []),
            bad_words=[ids for word in params.bad_words or [] for ids in codec.spellings(word)],
        )
        self.prompt = self.request.encoder_input_token_ids or self.request.input_token_ids
        if has_beams:
            self.request.stop_words = _stop_words(codec, params.stop_strings, self.request.input_token_ids)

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
            if (end := result.end_tokens[beam]) and end.token_id in (self.params.stop_token_ids or ()):
                delta.stop_reason = end.token_id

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


def _stop_words(codec: Codec, stops: list[str], prompt: list[int]) -> list[list[int]]:
    """A search ranks its hypotheses in the worker, which can only know a stop string by its usual tokens.

    Those that the prompt has begun are left out: the worker would match them across its end.
    """
    words = [ids for stop in stops for ids in codec.spellings(stop) if stop in codec.decode(ids, False)]
    return [ids for ids in words if not any(ends_with(prompt, ids[:length]) for length in range(1, len(ids)))]


def _ranked(token: int, log_prob: float, top: TopLogProbs | None, count: int | None) -> Logprobs:
    likeliest = list((top or {}).items())[:count]
    return {token: Logprob(log_prob, None)} | {each: Logprob(x, rank) for rank, (each, x) in enumerate(likeliest, 1)}


def _sampling_config(params: SamplingParams, prompt_len: int) -> SamplingConfig:
    # The executor subtracts penalties after dividing by the temperature, and vLLM before.
    divisor = params.temperature if params.temperature >= COLDEST else 1.0
    presence, frequency = (
        max(-FLOAT32_MAX, min(FLOAT32_MAX, penalty / divisor))
        for penalty in (params.presence_penalty, params.frequency_penalty)
    )
    return SamplingConfig(
        beam_width=params.beam_width,
        top_k=max(0, params.top_k),
        top_p=params.top_p,
        min_p=params.min_p,
        seed=params.seed,
        temperature=params.temperature,
        min_tokens=params.min_tokens,
        repetition_penalty=params.repetition_penalty,
        presence_penalty=presence,
        frequency_penalty=frequency,
        prompt_ignore_length=prompt_len,
        length_penalty=params.length_penalty,
        num_return_sequences=params.n,
    )
