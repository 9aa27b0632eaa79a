"""The `LLM` of `tensorrt_llm`: Tokenloom's own, with TensorRT-LLM's keywords and defaults."""

import inspect
import json
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from tokenloom.api.config import ExecutorConfig
from tokenloom.api.errors import ModelError, RequestError, unknown_keyword
from tokenloom.api.extensions import LoraConfig
from tokenloom.bindings.upstream.llm_options import NO_EFFECT, TRANSLATED, llm_keywords
from tokenloom.bindings.upstream.llm_results import RequestOutput
from tokenloom.bindings.upstream.refusals import Mirror, drop_unless_set
from tokenloom.bindings.upstream.sampling_params import SamplingParams
from tokenloom.executor.async_executor import ModelPath
from tokenloom.executor.executor import Executor
from tokenloom.executor.launch import peers
from tokenloom.text import llm as text_llm
from tokenloom.text import params as text_params
from tokenloom.text.chat.request import Chat
from tokenloom.text.result import GenerationResult
from tokenloom.text.tokenizer import Tokenizer

__all__ = ["LLM", "LoRARequest", "RequestError"]

REFUSED_IN_CALLS = "prompt_adapter_request", "disaggregated_params", "queries"
NO_EFFECT_IN_CALLS = "kv_cache_retention_config", "scheduling_params", "trace_headers"


@dataclass
class LoRARequest:
    """Names the adapter of a request."""

    lora_name: str
    lora_int_id: int
    lora_path: str = ""


class LLM(text_llm.LLM, Mirror):
    """Runs a model with its tokenizer.

    TensorRT-LLM's programs never ask for their rank. So under a launcher, a rank other than the leader leaves the
    program where it would first generate, and from there on only serves.
    """

    def __init__(
        self,
        model: ModelPath,
        executor_config: Any = None,
        *,
        skip_tokenizer_init: bool = False,
        **keywords: Any,
    ) -> None:
        if not (executor_config is None or isinstance(executor_config, ExecutorConfig)):
            executor_config, keywords["tokenizer"] = None, executor_config  # which is TensorRT-LLM's second argument
        keywords = llm_keywords(keywords | ({"tokenizer": _NoTokenizer()} if skip_tokenizer_init else {}))
        own = inspect.signature(text_llm.LLM).parameters
        config = (executor_config or ExecutorConfig(text_llm.DEFAULT_MAX_BEAM_WIDTH)).with_keywords(
            {name: keywords.pop(name) for name in list(keywords) if name not in own}, [*own, *TRANSLATED, *NO_EFFECT]
        )
        if not (config.parallel_config and config.parallel_config.participant_ids):
            peers.summons.begin()
        self._join = partial(Executor, model)  # for a later executor, whose model and config the leader decides
        super().__init__(model, config, **keywords)

    @property
    def tokenizer(self) -> Any:
        return None if isinstance(self.codec, _NoTokenizer) else super().tokenizer

    def generate(  # type: ignore[override]
        self,
        inputs: Any = None,
        sampling_params: Any = None,
        use_tqdm: bool = True,
        lora_request: Any = None,
        **keywords: Any,
    ) -> Any:
        inputs, params = keywords.pop("prompts", inputs), _with_call_keywords(sampling_params, keywords)
        return super().generate(inputs, params, use_tqdm, lora_request=lora_request)

    def generate_async(  # type: ignore[override]
        self, inputs: Any = None, sampling_params: Any = None, third: Any = None, **keywords: Any
    ) -> GenerationResult:
        """Starts a generation. The third argument is `lora_request` in TensorRT-LLM, and `streaming` in Tokenloom."""
        is_switch = isinstance(third, int)
        streaming = keywords.pop("streaming", is_switch and bool(third))
        lora = keywords.pop("lora_request", None if is_switch else third)
        inputs, params = keywords.pop("prompt", inputs), _with_call_keywords(sampling_params, keywords)
        return super().generate_async(inputs, params, streaming, lora_request=lora)

    def get_stats(self, timeout: float | None = None) -> list[dict[str, Any]]:
        """Returns the stats of the steps since the last call, with TensorRT-LLM's keys."""
        peers.summons.leave_unless_leader(self._join)
        return [json.loads(each.to_json_str()) for each in self.executor.get_latest_iteration_stats()]

    def _start(self, prompt: Any, params: Any, streaming: bool, lora: Any) -> tuple[GenerationResult, Future[None]]:
        peers.summons.leave_unless_leader(self._join)
        if isinstance(lora, LoRARequest):
            lora = LoraConfig(lora.lora_int_id, path=lora.lora_path or None)
        if isinstance(params, text_params.SamplingParams):
            return super()._start(prompt, params, streaming, lora)
        params = SamplingParams.copy_of("sampling_params", params or SamplingParams())
        if streaming and params.picks_best:
            raise params.invalid("best_of", "the best samples are not known until the end, so they cannot be streamed")
        params.detokenize &= self.tokenizer is not None
        given = prompt if isinstance(prompt, Chat) else text_llm.text_or_ids(prompt)
        generation = self._generation_of(self._tokens_of(given, params), params.for_text_layer(), streaming, lora)
        params.complete(generation.request, self.codec)
        generation.keeps_results = True
        text = given if isinstance(given, str) else None
        return self._enqueue(generation, partial(RequestOutput, prompt=text, sampling_params=params))

    def _tokens_of(self, prompt: str | Sequence[int] | Chat, params: SamplingParams) -> Sequence[int] | Chat:
        if isinstance(prompt, Chat):
            if params.truncate_prompt_tokens:
                raise params.invalid("truncate_prompt_tokens", "it would cut a chat's template")
            return prompt
        if isinstance(prompt, str):
            prompt = self.codec.encode(prompt, add_special_tokens=params.add_special_tokens)
        return prompt[-params.truncate_prompt_tokens :] if params.truncate_prompt_tokens else prompt


class _NoTokenizer(Tokenizer):
    """Stands in for the tokenizer that `skip_tokenizer_init` leaves out."""

    def __init__(self) -> None:
        self.special_ids = set()

    def __getattr__(self, name: str) -> NoReturn:
        raise ModelError("skip_tokenizer_init=True: without a tokenizer, prompts and words must be token ids")


def _with_call_keywords(params: Any, keywords: dict[str, Any]) -> Any:
    """Checks the keywords that only TensorRT-LLM's calls have, and returns the params with the call's cache salts."""
    drop_unless_set(keywords, REFUSED_IN_CALLS)
    known = "inputs", "sampling_params", "lora_request", "streaming", "use_tqdm", "cache_salt", *NO_EFFECT_IN_CALLS
    if unknown := keywords.keys() - {"cache_salt", *NO_EFFECT_IN_CALLS}:
        raise unknown_keyword(name := min(unknown), keywords[name], known)
    salts = keywords.get("cache_salt")
    if lists := [each for each in (params, salts) if isinstance(each, list | tuple)]:
        pairs = text_llm.for_each("sampling_params", params, lists[0]), text_llm.for_each("cache_salt", salts, lists[0])
        return list(map(_salted, *pairs))
    return _salted(params, salts)


def _salted(params: Any, salt: str | None) -> Any:
    if salt is None:
        return params
    kind = type(params) if isinstance(params, text_params.SamplingParams) else SamplingParams
    params = kind.copy_of("sampling_params", params or SamplingParams())
    params.cache_salt = salt
    return params
