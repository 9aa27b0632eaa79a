"""Runs a TGI call, and writes its events or its whole reply."""

import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.serving.common.json_output import JsonArray
from tokenloom.serving.common.reply_size import token_bytes
from tokenloom.serving.common.service import Service
from tokenloom.serving.common.web import Json
from tokenloom.serving.tgi import headers
from tokenloom.serving.tgi.requests import Body
from tokenloom.text.generation import Delta, Logprobs, likeliest
from tokenloom.text.params import SamplingParams
from tokenloom.text.prompts import decoder_input

TOKENS_AT_ONCE = 512  # that are written between two pauses


@dataclass
class Sequence:
    """Holds what one sequence has generated so far, under TGI's names."""

    texts: list[str]
    seed: int | None
    input_length: int
    finish_reason: str | None = None
    generated_tokens: int = 0
    sum_of_logprobs: float = 0.0
    prefill: JsonArray = field(default_factory=JsonArray)
    tokens: JsonArray = field(default_factory=JsonArray)
    top_tokens: JsonArray = field(default_factory=JsonArray)

    @property
    def generated_text(self) -> str:
        return "".join(self.texts)

    def add(self, delta: Delta, max_new_tokens: int) -> None:
        """Adds the delta's one token. The end token counts as one, and as in TGI the length comes before it."""
        ((token, scores),) = delta.scored_tokens
        self.texts.append(delta.text)
        self.generated_tokens += 1
        self.sum_of_logprobs += scores[token].logprob if scores else 0.0
        if delta.finish_reason == "length" or self.generated_tokens == max_new_tokens:
            self.finish_reason = "length"
        elif delta.finish_reason:
            self.finish_reason = "stop_sequence" if delta.end_token is None else "eos_token"

    def to_json(self, *names: str) -> Json:
        names = ("finish_reason", "generated_tokens", "seed", "input_length", *names)
        return {name: getattr(self, name) for name in names if name != "top_tokens" or self.top_tokens.parts}


async def whole_reply(service: Service, body: Body) -> tuple[Json, dict[str, str]]:
    """Runs the call to its end, and returns its reply and headers.

    Of `best_of` sequences, the reply is the one with the highest mean log prob.
    """
    times = headers.Times()
    has_details, finished = body.parameters.details or body.parameters.decoder_input_details, []
    async for sequence, token, top_tokens in _steps(service, body, times, is_streamed=False):
        if has_details:
            sequence.tokens.extend([token])
            sequence.top_tokens.extend([top_tokens] if top_tokens else [])
        if sequence.finish_reason:
            finished.append(sequence)
    best, *others = sorted(finished, key=lambda sequence: -sequence.sum_of_logprobs / sequence.generated_tokens)
    reply: Json = {"generated_text": best.generated_text}
    if has_details:
        reply["details"] = best.to_json(*(names := ("prefill", "tokens", "top_tokens")))
        if others:
            reply["details"]["best_of_sequences"] = [other.to_json("generated_text", *names) for other in others]
    return reply, headers.of_reply(service, body.inputs, times, best.input_length, best.generated_tokens)


async def events(service: Service, body: Body) -> AsyncIterator[Json]:
    """Runs the call, and yields TGI's event for each token."""
    async for sequence, token, top_tokens in _steps(service, body, headers.Times(), is_streamed=True):
        is_last = sequence.finish_reason is not None
        yield {
            "index": sequence.generated_tokens,
            "token": token,
            **({"top_tokens": top_tokens} if top_tokens else {}),
            "generated_text": sequence.generated_text if is_last else None,
            "details": sequence.to_json() if is_last and body.parameters.details else None,
        }


async def _steps(
    service: Service, body: Body, times: headers.Times, *, is_streamed: bool
) -> AsyncIterator[tuple[Sequence, Json, list[Json]]]:
    """Runs the call, and yields a sequence each time that it grows, with its new token and the likeliest ones."""
    given, params = body.parameters, body.parameters.to_params(service, is_streamed=is_streamed)
    if not body.inputs:
        raise InvalidArgumentError("`inputs` cannot be empty")
    (prompt,) = await service.encode([body.inputs], "`inputs`", keep_last=given.truncate)
    service.check_prompt("`inputs`", prompt, "`max_new_tokens`", given.max_new_tokens)
    echo = body.inputs if given.return_full_text else ""
    prefill = decoder_input(service.model, prompt) if given.decoder_input_details else []
    params.max_tokens = max_tokens = min(
        _most_tokens_in_reply(service, params, len(prefill), echo), service.room_after(prompt)
    )
    seeds = [params.seed + i if params.temperature and params.seed is not None else None for i in range(params.n)]
    sequences = [Sequence([echo], seed, len(prompt)) for seed in seeds]

    generation = service.make_generation(prompt, params, given.adapter_id)
    times.queued_s = time.monotonic()
    call = await service.start_call("tgi", [generation])
    times.first_token_s = time.monotonic()
    async for _, update in call:
        for delta in update.deltas:
            sequence, ((token, scores),) = sequences[delta.index], delta.scored_tokens
            if prefill and not sequence.generated_tokens:
                # After an encoder, the decoder's whole input is its start token, which nothing predicts.
                scored = list(zip(prefill, update.prompt_logprobs or [None], strict=True))
                async for some in service.pacer.slices(scored, TOKENS_AT_ONCE):
                    sequence.prefill.extend([_token(service, *each) for each in some])
            sequence.add(delta, max_tokens)
            top_tokens = [_token(service, each, scores) for each in likeliest(scores or {})]
            yield sequence, _token(service, token, scores, delta.text), top_tokens


def _most_tokens_in_reply(service: Service, params: SamplingParams, num_prefill: int, echo: str) -> int:
    """Returns `max_new_tokens`, or raises if the reply could be too large. With none, it returns as many as fit."""
    asked = f"`max_new_tokens`={params.max_tokens} with `best_of`={params.n} and `top_n_tokens`={params.logprobs}"
    echo_bytes = len(echo) + num_prefill * token_bytes(0)
    step_bytes = params.n * token_bytes(params.logprobs)
    return service.reply_limit.max_tokens(asked, params.max_tokens, step_bytes, params.n * echo_bytes)


def _token(service: Service, token: int, scores: Logprobs | None, text: str | None = None) -> Json:
    is_special = token in service.tokenizer.special_ids
    text = service.tokenizer.spell(token) if text is None or is_special else text
    return {"id": token, "text": text, "logprob": scores and scores[token].logprob, "special": is_special}
