"""Embeds texts and scores pairs of them, for `LLM` and for the server."""

import asyncio
import operator
import reprlib
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from tokenloom.api.errors import InvalidArgumentError, InvalidRequestError, QueueFullError, ShutdownError
from tokenloom.api.extensions import LoraConfig
from tokenloom.api.model_info import ModelInfo
from tokenloom.api.pooling import PoolingConfig
from tokenloom.api.request import OutputConfig, Request
from tokenloom.api.response import Response
from tokenloom.executor.async_executor import AsyncExecutor
from tokenloom.executor.executor import Executor
from tokenloom.executor.loop_thread import wait_or_cancel
from tokenloom.executor.pooling import check_options
from tokenloom.text.pooled_inputs import Input, InputMaker
from tokenloom.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Floats: TypeAlias = "NDArray[np.float32]"
Texts = str | Sequence[str]
TextsOrIds = Texts | Sequence[int] | Sequence[Sequence[int]]

RETRY_S = 0.005
INPUTS_AT_ONCE = 2048  # in the executor, for one call of `LLM`'s
QUERY_PROMPTS, DOCUMENT_PROMPTS = ("query",), ("document", "passage", "corpus")  # by the names that checkpoints use


class PooledCall(NamedTuple):
    """Inputs that have been checked and tokenized, and what is to be made of them."""

    inputs: list[Input]
    options: PoolingConfig
    size: int  # of each input's vector
    lora: LoraConfig | None = None
    num_queries: int = 0  # so many of the first inputs are queries, if the others are to be scored by their cosines

    @property
    def num_tokens(self) -> int:
        return sum(len(each.tokens) for each in self.inputs)

    async def run(self, executor: AsyncExecutor, at_once: int = INPUTS_AT_ONCE) -> Floats:
        """Returns a row for each text or pair. If one fails, or this is cancelled, so are the rest."""
        import numpy as np

        rows = np.empty((len(self.inputs), self.size), np.float32)
        start, count = 0, at_once
        while start < len(rows):
            try:
                await self._run_some(executor, self.inputs[start : start + count], rows[start:])
                start, count = start + count, at_once
            except QueueFullError:
                if start == 0:
                    raise
                count = max(1, count // 2)  # a call that has been let in goes on with what room there is
                await asyncio.sleep(RETRY_S)
        if not self.num_queries:
            return rows
        queries, documents = rows[: self.num_queries], rows[self.num_queries :]
        cosines: Floats = (queries * documents).sum(axis=1, keepdims=True)
        return cosines

    def run_blocking(self, executor: Executor) -> Floats:
        return wait_or_cancel(executor.run_task(self.run))

    async def _run_some(self, executor: AsyncExecutor, inputs: list[Input], rows: Floats) -> None:
        """Enqueues these inputs as one call, and writes their vectors into the first of `rows`."""
        responses = asyncio.Queue[Response]()
        ids = await executor.enqueue_requests(
            map(self._request, inputs), respond=responses.put_nowait, as_one_call=True
        )
        unanswered = {request_id: i for i, request_id in enumerate(ids)}
        try:
            while unanswered:
                response = await responses.get()
                if (vector := response.result.pooled_output) is None:
                    raise ShutdownError("The executor has shut down, or the request has been cancelled")
                rows[unanswered.pop(response.request_id)] = vector
        finally:
            with suppress(ShutdownError):
                await asyncio.gather(*map(executor.cancel_request, unanswered))

    def _request(self, given: Input) -> Request:
        options = self.options
        if given.token_types or given.num_skipped:
            options = options.snapshot()
            options.token_type_ids, options.num_skipped_tokens = given.token_types, given.num_skipped
        output = OutputConfig(exclude_input_from_output=True)
        return Request(given.tokens, 1, output_config=output, lora_config=self.lora, pooling_config=options)


def plan_embedding(
    tokenizer: Tokenizer,
    model: ModelInfo,
    field: str,
    inputs: Sequence[Any],
    options: PoolingConfig,
    *,
    prompt_name: str | None = None,
    prompt: str | None = None,
    truncate: int | None = None,
    lora: LoraConfig | None = None,
) -> PooledCall:
    """Checks and tokenizes texts, or lists of token ids. `field` is what an error calls them."""
    if (info := model.require_pooling()).task != "embed":
        raise InvalidRequestError(
            f"{model.name} is a cross-encoder and gives no embeddings: use LLM.score or /v1/rerank"
        )
    check_options(options, info)
    if prompt is not None and (prompt_name is not None or not isinstance(prompt, str)):
        raise InvalidArgumentError(f"prompt={reprlib.repr(prompt)}: expected a text, and no prompt_name beside it")
    maker = InputMaker(tokenizer.tokenizer, model)
    if not inputs or isinstance(inputs[0], str):
        before = maker.prompt_named(prompt_name) if prompt is None else prompt
        made = maker.of_texts(field, _texts(field, inputs), before, truncate)
    elif prompt or prompt_name:
        raise InvalidArgumentError(
            f"{'prompt' if prompt else 'prompt_name'} goes with texts, and {field} has token ids"
        )
    else:
        made = maker.of_token_ids(field, [_ids(f"{field}[{i}]", each) for i, each in enumerate(inputs)], truncate)
    return PooledCall(made, options, options.dimensions or info.size, lora)


def plan_scoring(
    tokenizer: Tokenizer,
    model: ModelInfo,
    queries: Sequence[str],
    documents: Sequence[str],
    *,
    use_activation: bool = True,
    truncate: int | None = None,
    max_each: int | None = None,
    lora: LoraConfig | None = None,
) -> PooledCall:
    """Checks and tokenizes documents, with one query or one each. `max_each` cuts a document to so many tokens.

    A cross-encoder reads each pair. An embedding model reads each text alone, and the score is their cosine.
    """
    info, options = model.require_pooling(), PoolingConfig(use_activation=use_activation)
    check_options(options, info)
    if len(queries) not in (1, len(documents)):
        raise InvalidArgumentError(
            f"query has {len(queries)} texts for {len(documents)} documents: give one, or one each"
        )
    maker = InputMaker(tokenizer.tokenizer, model)
    if info.task == "score":
        pairs = maker.of_pairs("documents", queries, documents, maker.prompt_named(None), truncate, max_each)
        return PooledCall(pairs, options, info.size, lora)

    def prompt_among(names: tuple[str, ...]) -> str:
        return maker.prompt_named(next(filter(info.prompts.get, names), None))

    inputs = maker.of_texts("query", queries, prompt_among(QUERY_PROMPTS), truncate)
    inputs += maker.of_texts("documents", documents, prompt_among(DOCUMENT_PROMPTS), truncate, max_each)
    return PooledCall(inputs, PoolingConfig(normalize=True), info.size, lora, len(queries))


def embed(executor: Executor, tokenizer: Tokenizer, texts: Any, options: PoolingConfig, **settings: Any) -> Floats:
    """Does the work of `LLM.embed`."""
    texts = _listed("texts", texts)
    is_one = isinstance(texts, str) or (len(texts) > 0 and _is_token_id(texts[0]))
    call = plan_embedding(tokenizer, executor.model_info, "texts", [texts] if is_one else texts, options, **settings)
    rows = call.run_blocking(executor)
    return rows[0] if is_one else rows


def score(executor: Executor, tokenizer: Tokenizer, query: Any, documents: Any, **settings: Any) -> Any:
    """Does the work of `LLM.score`."""
    texts = _texts("query", query), _texts("documents", documents)
    rows = plan_scoring(tokenizer, executor.model_info, *texts, **settings).run_blocking(executor)
    scores = rows[:, 0] if rows.shape[1] == 1 else rows
    return scores[0] if isinstance(documents, str) else scores


def _is_token_id(value: Any) -> bool:
    """Whether a value is one integer. An array of several has `__index__` too."""
    return hasattr(value, "__index__") and not getattr(value, "ndim", 0)


def _listed(field: str, given: Any) -> Sequence[Any]:
    given = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(given, Sequence) or isinstance(given, bytes):
        raise InvalidArgumentError(f"{field}={reprlib.repr(given)}: expected a text or a list")
    return given


def _texts(field: str, given: Any) -> Sequence[str]:
    texts = [given] if isinstance(given, str) else _listed(field, given)
    for i, text in enumerate(texts):
        if not isinstance(text, str):
            raise InvalidArgumentError(f"{field}[{i}]={reprlib.repr(text)}: expected a text")
    return texts


def _ids(field: str, given: Any) -> list[int]:
    if not isinstance(given, str | bytes):
        with suppress(TypeError):
            return list(map(operator.index, given))
    raise InvalidArgumentError(f"{field}={reprlib.repr(given)}: expected all texts, or all lists of token ids")
