"""`ModelRunnerCpp` and `ModelRunner` of `tensorrt_llm.runtime`, which take a batch of ids and return padded tensors."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, Self

from tokenloom.api.config import ExecutorConfig, KvCacheConfig, ParallelConfig
from tokenloom.api.enums import ModelType
from tokenloom.api.errors import InvalidArgumentError, ShutdownError
from tokenloom.api.extensions import LoraConfig
from tokenloom.api.request import Request
from tokenloom.api.response import Response, Result
from tokenloom.bindings.upstream import utils
from tokenloom.bindings.upstream.refusals import Mirror, drop_unless_set, unsupported
from tokenloom.bindings.upstream.runner_call import RunnerCall, SamplingConfig
from tokenloom.executor.async_executor import ModelPath
from tokenloom.executor.executor import Executor
from tokenloom.text.llm import DEFAULT_MAX_BEAM_WIDTH

__all__ = ["PYTHON_BINDINGS", "ModelRunner", "ModelRunnerCpp", "SamplingConfig"]

PYTHON_BINDINGS = True

# The keywords of `from_dir`, besides its own parameters and the fields of ExecutorConfig.
KV_CACHE_FIELDS = {
    "max_attention_window_size": "max_attention_window",
    "sink_token_length": "sink_token_length",
    "kv_cache_free_gpu_memory_fraction": "free_gpu_memory_fraction",
    "cross_kv_cache_fraction": "cross_kv_cache_fraction",
    "max_tokens_in_paged_kv_cache": "max_tokens",
    "kv_cache_enable_block_reuse": "enable_block_reuse",
}
NO_EFFECT = (
    *("rank", "is_orchestrator_mode", "stream", "use_runtime_defaults"),
    *("multi_block_mode", "enable_context_fmha_fp32_acc", "cuda_graph_mode"),
    "enable_chunked_context",  # it is always on, or else a long prompt would need a larger max_num_tokens
)
REFUSED = (
    *("debug_mode", "medusa_choices", "lookahead_config", "use_variable_beam_width_search"),
    *("eagle_choices", "eagle_posterior_threshold", "eagle_use_dynamic_tree", "eagle_dynamic_tree_max_top_k"),
)


class ModelRunnerCpp(Mirror):
    """Generates for a batch of token ids on an `Executor`, which is its attribute `session`. `from_dir` makes one."""

    def __init__(
        self,
        executor: Executor,
        config: ExecutorConfig,
        max_input_len: int | None,
        max_output_len: int | None,
        adapters: list[LoraConfig],
        gather_context_logits: bool,
    ) -> None:
        model = executor.model_info
        self.session, self._config, self._adapters = executor, config, adapters
        self.max_batch_size, self.max_beam_width = config.max_batch_size, config.max_beam_width
        self.max_input_len = max_input_len or model.max_seq_len
        self.max_seq_len = model.max_seq_len
        if max_output_len and model.model_type is not ModelType.ENCODER_DECODER:
            self.max_seq_len = min(self.max_seq_len, self.max_input_len + max_output_len)
        self.max_sequence_length = self.max_seq_len
        self.vocab_size = self.vocab_size_padded = model.vocab_size
        self.dtype = utils.str_dtype_to_torch(model.dtype)
        self.mapping = SimpleNamespace(rank=utils.mpi_rank(), world_size=utils.mpi_world_size())
        self.gather_context_logits = gather_context_logits
        self.gather_generation_logits = config.gather_generation_logits

    @classmethod
    def from_dir(
        cls,
        engine_dir: ModelPath,
        *,
        max_input_len: int | None = None,
        max_output_len: int | None = None,
        lora_dir: ModelPath | Sequence[ModelPath] | None = None,
        lora_ckpt_source: str = "hf",
        is_enc_dec: bool = False,
        gather_context_logits: bool | None = None,
        **keywords: Any,
    ) -> Self:
        """Starts a Hugging Face model. It takes TensorRT-LLM's keywords, and those of `LLM` that set up an executor.

        An engine had to be built to return context logits. Here they come with generation logits, or on request.
        """
        if lora_dir and lora_ckpt_source != "hf":
            raise unsupported("lora_ckpt_source", lora_ckpt_source)
        for name, length in ("max_input_len", max_input_len), ("max_output_len", max_output_len):
            if length is not None and length < 1:
                raise InvalidArgumentError(f"{name}={length}: expected a positive number")
        folders = [lora_dir] if isinstance(lora_dir, str | os.PathLike) else lora_dir or []
        adapters = [LoraConfig(uid, path=folder) for uid, folder in enumerate(folders)]
        config = _executor_config(keywords)
        executor = Executor(engine_dir, ModelType.ENCODER_DECODER if is_enc_dec else None, config)
        gathers = config.gather_generation_logits if gather_context_logits is None else gather_context_logits
        return cls(executor, config, max_input_len, max_output_len, adapters, gathers)

    def generate(self, batch_input_ids: Sequence[Any], **keywords: Any) -> Any:
        """Returns int32 [batch, sequences, max_seq_len]: each prompt and its output, padded with `end_id`.

        With `return_dict` that is the dict's `output_ids`, and with `streaming` a generator yields it at each step.
        Under a launcher, the ranks but the leader get `[]`.
        """
        if not self.session.can_enqueue_requests() and utils.mpi_rank():
            return []
        from tokenloom.bindings.upstream.runner_outputs import RunnerOutputs  # which imports torch

        gathered = {"output_generation_logits": True} if self.gather_generation_logits else {}
        keywords = {"output_context_logits": self.gather_context_logits} | keywords | gathered
        call = RunnerCall.of(batch_input_ids, keywords)
        requests = call.requests(self._adapters)
        self._check(call, requests)
        outputs = RunnerOutputs(call, requests, self._width(requests))
        if call.streaming:
            return (outputs.add(results).tensors() for results in self._steps(requests))
        for results in self._steps(requests):
            outputs.add(results)
        return outputs.tensors()

    def _width(self, requests: list[Request]) -> int:
        """Returns the length to which sequences are padded."""
        return self.max_seq_len

    def _check(self, call: RunnerCall, requests: list[Request]) -> None:
        """Raises if a call asks for more than the runner was made for."""
        longest_input = max(len(each.encoder_input_token_ids or each.input_token_ids) for each in requests)
        if longest_input > self.max_input_len:
            raise InvalidArgumentError(f"An input has {longest_input} tokens, and max_input_len={self.max_input_len}")
        if (longest := _longest_sequence(requests)) > self.max_seq_len:
            raise call.invalid("max_new_tokens", f"that makes {longest} tokens, and max_seq_len={self.max_seq_len}")
        asked, windows = call.max_attention_window_size, self._config.kv_cache_config.max_attention_window
        if asked is not None and _cutting(asked, longest) != _cutting(windows, longest):
            raise call.invalid("max_attention_window_size", "give it to from_dir, since it holds for all requests")

    def _steps(self, requests: list[Request]) -> Iterator[dict[int, Result]]:
        """Enqueues the requests, and yields the next result of each open one by its row. Leaving early cancels them."""
        ids = dict(enumerate(self.session.enqueue_requests(requests)))
        unread = {row: deque[Response]() for row in ids}
        try:
            while unread:
                waiting = [row for row, responses in unread.items() if not responses]
                for row, ready in zip(waiting, self.session.await_responses([ids[x] for x in waiting]), strict=True):
                    unread[row] += ready
                results = {row: responses.popleft().result for row, responses in unread.items()}
                unread = {row: responses for row, responses in unread.items() if not results[row].is_final}
                yield results
        finally:
            with suppress(ShutdownError):
                for row in unread:
                    self.session.cancel_request(ids[row])
                    self.session.await_responses(ids[row], 0.0)


class ModelRunner(ModelRunnerCpp):
    """Stands for TensorRT-LLM's Python session, which has other defaults, and pads to a call's longest sequence."""

    def generate(
        self,
        batch_input_ids: Sequence[Any],
        position_ids: Sequence[Any] | None = None,
        sampling_config: SamplingConfig | None = None,
        **keywords: Any,
    ) -> Any:
        base = sampling_config or SamplingConfig()
        outputs = super().generate(batch_input_ids, position_ids=position_ids, sampling_config=base, **keywords)
        is_follower = isinstance(outputs, list)
        return iter([None]) if is_follower and keywords.get("streaming") else outputs  # programs expect a step on each

    def _width(self, requests: list[Request]) -> int:
        return _longest_sequence(requests)


def _executor_config(keywords: dict[str, Any]) -> ExecutorConfig:
    drop_unless_set(keywords, REFUSED)
    given = {name: value for name, value in keywords.items() if value is not None and name not in NO_EFFECT}
    cache = KvCacheConfig(**{field: given.pop(name) for name, field in KV_CACHE_FIELDS.items() if name in given})
    config = ExecutorConfig(
        DEFAULT_MAX_BEAM_WIDTH,
        kv_cache_config=cache,
        parallel_config=ParallelConfig(device_ids=given.pop("device_ids", None)),
    )
    config.logits_post_processor_map = given.pop("logits_processor_map", None)
    parameters = "max_input_len", "max_output_len", "lora_dir", "is_enc_dec", "device_ids", "logits_processor_map"
    return config.with_keywords(given, [*parameters, *KV_CACHE_FIELDS, *NO_EFFECT])


def _longest_sequence(requests: list[Request]) -> int:
    return max(len(each.input_token_ids) + each.max_tokens for each in requests)


def _cutting(windows: int | list[int] | None, length: int) -> list[int]:
    """Returns the layers' attention windows, or `[]` if none of them cuts a sequence of this length short."""
    sizes = [min(each, length) for each in ([windows] if isinstance(windows, int) else windows or [])]
    return sizes if any(size < length for size in sizes) else []
