"""The routes that embed and rerank."""

import asyncio
import base64
import uuid
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenloom.api.errors import InvalidRequestError, TokenloomError
from tokenloom.api.pooling import PoolingConfig
from tokenloom.serving.common import web
from tokenloom.serving.common.json_output import JsonArray
from tokenloom.serving.common.service import Service
from tokenloom.serving.retrieval.requests import Embedding, Reranking
from tokenloom.text.embeddings import Floats, PooledCall, plan_embedding, plan_scoring

PROTOCOL = "retrieval"  # in the metrics
FLOAT_BYTES, BASE64_BYTES = 24, 6  # the most that one number takes in a reply
NUMBERS_AT_ONCE = 2**14  # are encoded between two pauses
CHARACTERS_AN_INPUT = 256  # tokenizing takes about this much longer for each text or pair, however short


def routes(service: Service) -> list[Route]:
    handlers: dict[str, web.Handler] = {"POST /v1/embeddings": _embed}
    handlers |= {f"POST {version}/rerank": _rerank for version in ("/v1", "/v2", "")}
    return web.routes(service, _error_reply, handlers)


async def _embed(service: Service, _: Request, data: bytes) -> Response:
    model, body = service.model, await web.read_json(service, data, Embedding, has_token_ids=True)
    body.refuse_unbuilt()
    lora, inputs = body.adapter(service), await service.pacer.offload(len(data) // 16, body.inputs)
    size, is_base64 = model.require_pooling().size, body.encoding_format == "base64"
    size = min(size, body.dimensions or size)
    num_bytes = len(inputs) * size * (BASE64_BYTES if is_base64 else FLOAT_BYTES)
    service.reply_limit.check(f"input has {len(inputs)} entries, for {size} dimensions each", num_bytes)
    options = PoolingConfig(body.dimensions, body.normalize)
    settings: dict[str, Any] = {"prompt_name": body.prompt_name, "prompt": body.prompt}
    settings |= {"truncate": body.truncate_prompt_tokens, "lora": lora}
    plan = partial(plan_embedding, service.tokenizer, model, "input", inputs, options, **settings)
    call = await service.pacer.offload(len(data) + CHARACTERS_AN_INPUT * len(inputs), plan)

    rows, entries = await _run(service, call), JsonArray()
    encode = _to_base64 if is_base64 else lambda row: row.tolist()
    async for some in service.pacer.slices(range(len(rows)), max(1, NUMBERS_AT_ONCE // size)):
        entries.extend([{"object": "embedding", "index": i, "embedding": encode(rows[i])} for i in some])
    return web.json_response({"object": "list", "data": entries, **_reply_head("embd", service, body.model, call)})


async def _rerank(service: Service, _: Request, data: bytes) -> Response:
    model, body = service.model, await web.read_json(service, data, Reranking)
    body.refuse_unbuilt()
    lora, texts, info = body.adapter(service), body.texts(), model.require_pooling()
    if info.task == "score" and info.size > 1:
        raise InvalidRequestError(f"{model.name} has {info.size} labels, and ranking needs a model with one score")
    truncate = body.truncate_prompt_tokens
    settings: dict[str, Any] = {
        "use_activation": body.use_activation is not False,
        "truncate": -1 if truncate is None and body.max_tokens_per_doc else truncate,
        "max_each": body.max_tokens_per_doc,
        "lora": lora,
    }
    plan = partial(plan_scoring, service.tokenizer, model, [body.query], texts, **settings)
    call = await service.pacer.offload(len(data) + CHARACTERS_AN_INPUT * len(texts), plan)

    scores = (await _run(service, call))[:, 0].tolist()
    best = sorted(range(len(texts)), key=lambda i: -scores[i])[: body.top_n or None]  # of equals, the earlier first
    results = [{"index": i, "relevance_score": scores[i]} for i in best]
    if body.return_documents is not False:
        results = [result | {"document": {"text": texts[i]}} for result, i in zip(results, best, strict=True)]
    return web.json_response({"results": results, **_reply_head("rerank", service, body.model, call)})


async def _run(service: Service, call: PooledCall) -> Floats:
    """Runs a call with up to `--max-rows` of its inputs in the executor at a time, and counts it in the metrics."""
    service.require_ready()
    settings, outcome = service.settings, "error"
    usage = service.open_usage(PROTOCOL, call.lora, call.num_tokens)
    try:
        rows = await call.run(service.executor, min(settings.max_rows, settings.max_queue_size or settings.max_rows))
        service.metrics.prompt_tokens.inc(call.num_tokens)
        outcome = "finished"
        return rows
    except asyncio.CancelledError:
        outcome = "cancelled"
        raise
    finally:
        usage.end(outcome)


def _reply_head(kind: str, service: Service, model: str | None, call: PooledCall) -> web.Json:
    """Returns the fields that both kinds of reply have. `kind` begins the id."""
    usage = dict.fromkeys(["prompt_tokens", "total_tokens"], call.num_tokens)
    return {"id": f"{kind}-{uuid.uuid4().hex}", "model": model or service.settings.name, "usage": usage}


def _to_base64(row: Floats) -> str:
    return base64.b64encode(row.astype("<f4").tobytes()).decode()


def _error_reply(error: TokenloomError) -> tuple[int, web.Json]:
    """Returns an error's status, and a body that has its message where OpenAI's clients look, and where Cohere's do."""
    status, body = web.openai_error_reply(error)
    return status, body | {"message": str(error)}
