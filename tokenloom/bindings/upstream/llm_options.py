"""The keywords of `tensorrt_llm.LLM` and the configs that they take, put into those of Tokenloom's `LLM`."""

import os
from types import SimpleNamespace
from typing import Any, ClassVar, Literal

from msgspec.structs import asdict

from tokenloom.api import config as executor_api
from tokenloom.api.compatibility import DynamicBatchConfig, ExtendedRuntimePerfKnobConfig
from tokenloom.api.config import SchedulerConfig
from tokenloom.api.enums import BatchingType, CapacitySchedulerPolicy, ContextChunkingPolicy
from tokenloom.api.extensions import PeftCacheConfig
from tokenloom.api.request import KvCacheRetentionConfig
from tokenloom.api.validation import Positive, Validated
from tokenloom.bindings.upstream.refusals import drop_unless_set, unsupported
from tokenloom.bindings.upstream.sampling_params import in_turn

__all__ = [
    "BatchingType",
    "BuildConfig",
    "CapacitySchedulerPolicy",
    "ContextChunkingPolicy",
    "CudaGraphConfig",
    "DraftTargetDecodingConfig",
    "DynamicBatchConfig",
    "ExtendedRuntimePerfKnobConfig",
    "KvCacheConfig",
    "KvCacheRetentionConfig",
    "NGramDecodingConfig",
    "SchedulerConfig",
]

NO_EFFECT = (
    *("trust_remote_code", "tokenizer_mode", "guided_decoding_backend", "max_input_len", "enable_chunked_prefill"),
    *("gpus_per_node", "moe_tensor_parallel_size", "moe_expert_parallel_size", "enable_attention_dp"),
    *("enable_lora", "max_loras", "max_cpu_loras", "num_postprocess_workers", "postprocess_tokenizer_dir"),
    *("cuda_graph_config", "attn_backend", "moe_config", "sampler_type", "disable_overlap_scheduler"),
    *("enable_autotuner", "torch_compile_config", "allreduce_strategy", "stream_interval", "print_iter_log"),
    *("enable_iter_perf_stats", "enable_iter_req_stats", "return_perf_metrics", "orchestrator_type"),
    *("enable_tqdm", "workspace", "fast_build", "enable_build_cache", "embedding_parallel_mode"),
)
REFUSED = (
    *("quant_config", "calib_config", "sparse_attention_config", "kv_connector_config", "cp_config"),
    *("enable_prompt_adapter", "auto_parallel", "reasoning_parser", "mpi_session", "checkpoint_loader"),
)
ONLY = {"context_parallel_size": 1, "load_format": "auto"}
TRANSLATED = (
    *("build_config", "lora_config", "max_lora_rank", "speculative_config", "batched_logits_processor"),
    *("skip_tokenizer_init", "tokenizer_revision"),
)


class KvCacheConfig(executor_api.KvCacheConfig):
    """Has the fields of the executor's KvCacheConfig, and the cache's types."""

    dtype: Literal["auto", "fp8"] = "auto"
    mamba_ssm_cache_dtype: Literal["auto", "float32"] = "auto"


class BuildConfig(SimpleNamespace):
    """Holds an engine's settings. Its sizes stand for the `LLM`'s, and the rest only tuned TensorRT."""

    SIZES: ClassVar = "max_batch_size", "max_num_tokens", "max_seq_len", "max_beam_width"

    def __init__(self, **settings: Any) -> None:
        super().__init__(**dict.fromkeys(self.SIZES) | {"plugin_config": SimpleNamespace()} | settings)


class CudaGraphConfig(SimpleNamespace):
    """Has no effect, since Tokenloom chooses its graphs itself."""


class LoraConfig(SimpleNamespace):
    """Sets the largest LoRA rank. Its other settings have no effect, since each request names its adapter's folder."""

    max_lora_rank: int | None = None


class NGramDecodingConfig(SimpleNamespace):
    """Turns on prompt lookup, with drafts of up to `max_draft_len` tokens. The rest is Tokenloom's to tune."""

    max_draft_len: int = 4


class DraftTargetDecodingConfig(Validated):
    """Names a draft model. Tokenloom chooses the length of its drafts."""

    max_draft_len: Positive | None = None
    speculative_model_dir: Any = None

    _renamed: ClassVar = {"speculative_model": "speculative_model_dir"}


def llm_keywords(keywords: dict[str, Any]) -> dict[str, Any]:
    """Returns the keywords in the terms of Tokenloom's `LLM`. Those that it has too, and unknown ones, pass through."""
    given = {name: value for name, value in keywords.items() if value is not None and name not in NO_EFFECT}
    drop_unless_set(given, REFUSED)
    for name, allowed in (ONLY | {"tokenizer_revision": given.get("revision")}).items():
        if (value := given.pop(name, allowed)) != allowed:
            raise unsupported(name, value, f"only {allowed!r} is supported here")
    for name in "dtype", "kv_cache_dtype":
        if given.get(name) == "auto":
            del given[name]

    build = given.pop("build_config", None)
    given = {name: size for name in BuildConfig.SIZES if (size := getattr(build, name, None))} | given
    if processor := given.pop("batched_logits_processor", None):
        given["logits_post_processor_batched"] = in_turn([processor])
    if lora_rank := given.pop("max_lora_rank", getattr(given.pop("lora_config", None), "max_lora_rank", None)):
        given["peft_cache_config"] = PeftCacheConfig.copy_of(
            "peft_cache_config", given.get("peft_cache_config", PeftCacheConfig())
        )
        given["peft_cache_config"].max_adapter_size = lora_rank
    cache, drafts = _cache_fields(given.pop("kv_cache_config", None)), given.pop("speculative_config", None)
    return given | cache | _draft_fields(drafts)


def _cache_fields(config: Any) -> dict[str, Any]:
    config = KvCacheConfig(**config) if isinstance(config, dict) else config
    if not isinstance(config, KvCacheConfig):
        return {"kv_cache_config": config} if config else {}
    fields = {name: x for name, x in asdict(config).items() if name in executor_api.KvCacheConfig.__struct_fields__}
    narrowed = {} if config.dtype == "auto" else {"kv_cache_dtype": config.dtype}
    return {"kv_cache_config": executor_api.KvCacheConfig(**fields)} | narrowed


def _draft_fields(config: Any) -> dict[str, Any]:
    if isinstance(config, NGramDecodingConfig):
        return {"prompt_lookup_tokens": config.max_draft_len}
    if isinstance(config, DraftTargetDecodingConfig) and config.speculative_model_dir:
        return {"draft_model": os.fspath(config.speculative_model_dir)}
    if config is not None:
        why = "expected an NGramDecodingConfig, or a DraftTargetDecodingConfig that names a model"
        raise unsupported("speculative_config", config, why)
    return {}
