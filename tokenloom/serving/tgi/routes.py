"""The routes of Hugging Face's Text Generation Inference."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from http import HTTPStatus
from importlib import import_module

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenloom.api.errors import InvalidArgumentError, TokenloomError
from tokenloom.serving.common import web
from tokenloom.serving.common.errors import status_of
from tokenloom.serving.common.json_output import JsonArray
from tokenloom.serving.common.reply_size import token_bytes
from tokenloom.serving.common.service import Service
from tokenloom.serving.common.web import Json
from tokenloom.serving.tgi.requests import MAX_BEST_OF, MAX_STOP_SEQUENCES, Body
from tokenloom.text.generation import Delta, Logprobs, likeliest
from tokenloom.text.params import SamplingParams
from tokenloom.text.prompts import continues_prompt

TOKENS_AT_ONCE = 512  # that are written between two pauses
ERRORS = {
    HTTPStatus.BAD_REQUEST: (422, "validation"),
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: (413, "validation"),
    HTTPStatus.UNAUTHORIZED: (401, "unauthorized"),
    HTTPStatus.TOO_MANY_REQUESTS: (429, "overloaded"),
    HTTPStatus.SERVICE_UNAVAILABLE: (503, "healthcheck"),
}


def routes(service: Service) -> list[Route]:
    handlers: dict[str, web.Handler] = {
        "POST /": _inference_api,
        "POST /generate": _generate,
        "POST /generate_stream": _generate_stream,
        "POST /tokenize": _tokenize,
        "GET /info": _info,
    }
    probes: dict[str, web.Handler] = dict.fromkeys(["GET /", "GET /health", "GET /ping"], _health)
    return web.routes(service, _error_reply, handlers) + web.routes(service, _error_reply, probes, is_keyless=True)


def _error_reply(error: TokenloomError) -> tuple[int, Json]:
    """Returns an error's status and body as TGI gives them. Its clients choose their exception by `error_type`."""
    status, kind = ERRORS.get(status_of(error), (424, "generation"))
    return status, {"error": f"{'Input validation error: ' * (status == 422)}{error}", "error_type": kind}


async def _health(service: Service, *_: object) -> Response:
    unhealthy = {"error": "unhealthy", "error_type": "healthcheck"}
    return Response() if await service.is_ready() else web.json_response(unhealthy, 503)


async def _info(service: Service, *_: object) -> Response:
    model = service.model
    info = {
        "model_id": service.settings.name,
        "model_pipeline_tag": "text-generation" if continues_prompt(model) else "text2text-generation",
        "max_concurrent_requests": service.settings.max_queue_size,
        "max_best_of": MAX_BEST_OF,
        "max_stop_sequences": MAX_STOP_SEQUENCES,
        "max_input_tokens": model.max_seq_len - 1,
        "max_total_tokens": model.max_seq_len,
        "router": "tokenloom",
        "version": import_module("tokenloom").__version__,
    }
    return web.json_response(info)


async def _tokenize(service: Service, _: Request, data: bytes) -> Response:
    limit = service.max_counted
    text, tokens = (await web.read_json(service, data, Body)).inputs, JsonArray()

    def tokenize() -> list[tuple[int, tuple[int, int]]]:
        if service.gauge.exceeds(text, limit) or len(spans := service.tokenizer.spans(text)) > limit:
            raise InvalidArgumentError(f"`inputs` has over {limit} tokens, which is the limit of /tokenize")
        return spans

    async for spans in service.pacer.slices(await service.pacer.offload(len(text), tokenize), TOKENS_AT_ONCE):
        tokens.extend([{"id": x, "text": text[a:b], "start": a, "stop": b} for x, (a, b) in spans])
    return web.json_response(tokens)


async def _generate(service: Service, _: Request, data: bytes) -> Response:
    return web.json_response(await _whole_reply(service, await web.read_json(service, data, Body)))


async def _generate_stream(service: Service, _: Request, data: bytes) -> Response:
    """Streams an event for each token. As in TGI, even a refusal is an event under status 200."""

    async def events() -> AsyncIterator[Json]:
        async for event in _events(service, await web.read_json(service, data, Body)):
            yield event

    return web.event_stream(events(), _error_reply)


async def _inference_api(service: Service, _: Request, data: bytes) -> Response:
    """Answers `POST /` as Hugging Face's inference API does: with a stream, or with an array of one reply.

    By default it echoes the input, unless the model has an encoder.
    """
    body = await web.read_json(service, data, Body)
    if body.parameters.return_full_text is None:
        body.parameters.return_full_text = continues_prompt(service.model)
    if body.stream:
        return web.event_stream(_events(service, body), _error_reply)
    return web.json_response([await _whole_reply(service, body)])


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

    def add(self, delta: Delta, max_new_tokens: int | None) -> None:
        """Adds the delta's one token. The end token counts as one."""
        ((token, scores),) = delta.scored_tokens
        self.texts.append(delta.text)
        self.generated_tokens += 1
        self.sum_of_logprobs += scores[token].logprob if scores else 0.0
        if delta.finish_reason == "length" or self.generated_tokens == max_new_tokens:
            self.finish_reason = "length"
        elif delta.finish_reason:
            self.finish_reason = "stop_sequence" if delta.end_token is None else "eos_token"

    def to_json(self, *names: str) -> Json:
        names = ("finish_reason", "generated_tokens", "seed", *names)
        return {name: getattr(self, name) for name in names if name != "top_tokens" or self.top_tokens.parts}


async def _whole_reply(service: Service, body: Body) -> Json:
    """Runs the call to its end. Of `best_of` sequences, the reply is the one with the highest mean log prob."""
    has_details, finished = body.parameters.details or body.parameters.decoder_input_details, []
    async for sequence, token, top_tokens in _steps(service, body, is_streamed=False):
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
    return reply


async def _events(service: Service, body: Body) -> AsyncIterator[Json]:
    """Runs the call, and yields TGI's event for each token."""
    async for sequence, token, top_tokens in _steps(service, body, is_streamed=True):
        is_last = sequence.finish_reason is not None
        yield {
            "index": sequence.generated_tokens,
            "token": token,
            **({"top_tokens": top_tokens} if top_tokens else {}),
            "generated_text": sequence.generated_text if is_last else None,
            "details": sequence.to_json("input_length") if is_last and body.parameters.details else None,
        }


async def _steps(
    service: Service, body: Body, *, is_streamed: bool
) -> AsyncIterator[tuple[Sequence, Json, list[Json]]]:
    """Runs the call, and yields a sequence each time that it grows, with its new token and the likeliest ones."""
    given, params = body.parameters, body.parameters.to_params(service, is_streamed=is_streamed)
    (prompt,) = await service.encode([body.inputs], "`inputs`", keep_last=given.truncate)
    service.check_prompt("`inputs`", prompt, "`max_new_tokens`", given.max_new_tokens)
    echo = body.inputs if given.return_full_text else ""
    _limit_size(service, params, prompt, echo)
    seeds = [params.seed + i if params.temperature and params.seed is not None else None for i in range(params.n)]
    sequences = [Sequence([echo], seed, len(prompt)) for seed in seeds]

    async for _, update in await service.start_call("tgi", [service.make_generation(prompt, params, given.adapter_id)]):
        for delta in update.deltas:
            sequence, ((token, scores),) = sequences[delta.index], delta.scored_tokens
            if update.prompt_logprobs and not sequence.generated_tokens:
                scored = list(zip(prompt, update.prompt_logprobs, strict=True))
                async for some in service.pacer.slices(scored, TOKENS_AT_ONCE):
                    sequence.prefill.extend([_token(service, *each) for each in some])
            sequence.add(delta, given.max_new_tokens)
            top_tokens = [_token(service, each, scores) for each in likeliest(scores or {})]
            yield sequence, _token(service, token, scores, delta.text), top_tokens


def _limit_size(service: Service, params: SamplingParams, prompt: list[int], echo: str) -> None:
    """Raises if the reply could be too large. With no `max_new_tokens`, it ends before it is."""
    asked = f"`max_new_tokens`={params.max_tokens} with `best_of`={params.n} and `top_n_tokens`={params.logprobs}"
    echo_bytes = len(echo) + (0 if params.prompt_logprobs is None else len(prompt) * token_bytes(0))
    step_bytes = params.n * token_bytes(params.logprobs)
    params.max_tokens = service.reply_limit.max_tokens(asked, params.max_tokens, step_bytes, params.n * echo_bytes)


def _token(service: Service, token: int, scores: Logprobs | None, text: str | None = None) -> Json:
    is_special = token in service.tokenizer.special_ids
    text = service.tokenizer.spell(token) if text is None or is_special else text
    return {"id": token, "text": text, "logprob": scores and scores[token].logprob, "special": is_special}
