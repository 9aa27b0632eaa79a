"""How an executor is set up. Fields are in TensorRT-LLM's positional order; Tokenloom's own come last."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from msgspec import Meta, field

from tokenloom.api.compatibility import (
    AdditionalModelOutput,
    CacheTransceiverConfig,
    DebugConfig,
    DecodingConfig,
    DynamicBatchConfig,
    ExtendedRuntimePerfKnobConfig,
)
from tokenloom.api.enums import (
    BatchingType,
    CapacitySchedulerPolicy,
    CommunicationMode,
    CommunicationType,
    ContextChunkingPolicy,
)
from tokenloom.api.errors import InvalidArgumentError, unknown_keyword
from tokenloom.api.extensions import GuidedDecodingConfig, PeftCacheConfig, SpeculativeDecodingConfig
from tokenloom.api.validation import Count, Positive, ProperShare, RetentionPriority, Share, Size, Validated

BeamWidth = Annotated[int, Meta(ge=1, le=1024)]
Windows = Annotated[list[Positive], Meta(min_length=1)]

PARALLEL_SIZES = "tensor_parallel_size", "pipeline_parallel_size"


class SchedulerConfig(Validated):
    """Chooses when requests are admitted to the batch, and how long prompts share a step."""

    capacity_scheduler_policy: CapacitySchedulerPolicy = CapacitySchedulerPolicy.GUARANTEED_NO_EVICT
    context_chunking_policy: ContextChunkingPolicy | None = None
    dynamic_batch_config: DynamicBatchConfig | None = None

    _renamed: ClassVar = {"policy": "capacity_scheduler_policy"}


class RuntimeDefaults(Validated):
    """Holds values for the fields of a `KvCacheConfig` that are left unset."""

    max_attention_window: Windows | None = None
    sink_token_length: Count | None = None


class KvCacheConfig(Validated):
    """Sets the size of the KV cache, and how its blocks are reused."""

    enable_block_reuse: bool = True
    max_tokens: Positive | None = None
    max_attention_window: Positive | Windows | None = None  # a list cycles over the layers
    sink_token_length: Count | None = None
    free_gpu_memory_fraction: ProperShare | None = None
    host_cache_size: Size | None = None
    onboard_blocks: bool = True
    cross_kv_cache_fraction: ProperShare | None = None
    secondary_offload_min_priority: RetentionPriority | None = None
    event_buffer_max_size: Size = 0
    enable_partial_reuse: bool = True
    copy_on_partial_reuse: bool = True
    use_uvm: bool = False
    attention_dp_events_gather_period_ms: Positive = 5
    runtime_defaults: RuntimeDefaults | None = None
    max_gpu_total_bytes: Size = 0
    tokens_per_block: Annotated[int, Meta(ge=1, le=1024)] = 16

    _unbuilt = ("sink_token_length",)

    def __post_init__(self) -> None:
        if self.runtime_defaults:
            self.fill_empty_fields_from_runtime_defaults(self.runtime_defaults)

    def fill_empty_fields_from_runtime_defaults(self, defaults: RuntimeDefaults) -> None:
        for name in defaults.__struct_fields__:
            if getattr(self, name) is None and getattr(defaults, name) is not None:
                setattr(self, name, getattr(defaults, name))

    def window_of(self, layer: int) -> int | None:
        """Returns how many of the latest tokens a layer may attend to, or None if this config sets no limit."""
        windows = self.max_attention_window
        return windows[layer % len(windows)] if isinstance(windows, list) else windows


class OrchestratorConfig(Validated):
    is_orchestrator: bool = True
    worker_executable_path: str = ""
    orch_leader_comm: Any = None
    spawn_processes: bool = True

    _unbuilt = ("orch_leader_comm",)

    def refuse_unbuilt(self) -> None:
        super().refuse_unbuilt()
        if not self.spawn_processes:
            raise self.unsupported("spawn_processes")


class ParallelConfig(Validated):
    """Sets how the model is split over ranks, and which devices they use."""

    communication_type: CommunicationType = CommunicationType.MPI
    communication_mode: CommunicationMode = CommunicationMode.LEADER
    device_ids: list[Count] | None = None
    participant_ids: list[Count] | None = None
    orchestrator_config: OrchestratorConfig | None = None
    num_nodes: Positive | None = None
    tensor_parallel_size: Positive | None = None
    pipeline_parallel_size: Positive | None = None

    def __post_init__(self) -> None:
        if self.participant_ids and len(set(self.participant_ids)) < len(self.participant_ids):
            raise self.invalid("participant_ids", "a rank is listed twice")

    def sizes_in(self, num_ranks: int) -> tuple[int, int]:
        """Returns `(tp_size, pp_size)` for this many ranks. An unset tensor size is whatever uses all of them."""
        pp_size = self.pipeline_parallel_size or 1
        tp_size = self.tensor_parallel_size or max(1, num_ranks // pp_size)
        if tp_size * pp_size != num_ranks:
            raise InvalidArgumentError(
                f"tensor_parallel_size={tp_size} and pipeline_parallel_size={pp_size} make {tp_size * pp_size} ranks, "
                f"and there are {num_ranks}"
            )
        return tp_size, pp_size

    def refuse_unbuilt(self) -> None:
        if self.orchestrator_config:
            self.orchestrator_config.refuse_unbuilt()


class LogitsPostProcessorConfig(Validated):
    """Holds the callbacks that a request can name, to change its logits before each token is sampled."""

    processor_map: dict[str, Any] | None = None
    processor_batched: Any = None
    replicate: bool = True

    def __post_init__(self) -> None:
        if not all(each is None or callable(each) for each in (self.processor_map or {}).values()):
            raise self.invalid("processor_map", "expected callables")
        if not (self.processor_batched is None or callable(self.processor_batched)):
            raise self.invalid("processor_batched", "expected a callable")


def _moved_field(owner: str, owner_class: Callable[[], Validated], name: str) -> Any:
    """Returns a property that forwards to `config.<owner>.<name>`, for a field that TensorRT-LLM has moved there."""

    def write(config: Validated, value: Any) -> None:
        updated = (getattr(config, owner) or owner_class()).snapshot()
        setattr(updated, name, value)
        setattr(config, owner, updated)

    return property(lambda config: getattr(getattr(config, owner), name, None), write)


class ExecutorConfig(Validated):
    """Holds all the settings of an executor. docs/porting.md lists those that have no effect."""

    max_beam_width: BeamWidth = 1
    scheduler_config: SchedulerConfig = field(default_factory=SchedulerConfig)
    kv_cache_config: KvCacheConfig = field(default_factory=KvCacheConfig)
    enable_chunked_context: bool = True
    normalize_log_probs: bool = False
    iter_stats_max_iterations: Annotated[int, Meta(ge=-1)] = 1000  # -1 keeps all
    request_stats_max_iterations: Annotated[int, Meta(ge=-1)] = 0
    batching_type: BatchingType = BatchingType.INFLIGHT
    max_batch_size: Positive | None = None
    max_num_tokens: Positive | None = None
    parallel_config: ParallelConfig | None = None
    peft_cache_config: PeftCacheConfig = field(default_factory=PeftCacheConfig)
    logits_post_processor_config: LogitsPostProcessorConfig | None = None
    decoding_config: DecodingConfig | None = None
    use_gpu_direct_storage: bool = False
    gpu_weights_percent: Share = 1.0
    max_queue_size: Count | None = None  # 0 is no limit
    extended_runtime_perf_knob_config: ExtendedRuntimePerfKnobConfig = field(
        default_factory=ExtendedRuntimePerfKnobConfig
    )
    debug_config: DebugConfig | None = None
    recv_poll_period_ms: Count = 0
    max_seq_idle_microseconds: Size = 180_000_000
    spec_dec_config: SpeculativeDecodingConfig | None = None
    guided_decoding_config: GuidedDecodingConfig | None = None
    additional_model_outputs: list[AdditionalModelOutput] | None = None
    cache_transceiver_config: CacheTransceiverConfig | None = None
    gather_generation_logits: bool = False
    mm_embedding_offloading: bool = False
    enable_trt_overlap: bool = False
    fail_fast_on_attention_window_too_large: bool = False

    device: str | None = None
    dtype: Literal["float32", "float16", "bfloat16"] | None = None
    kernels: Literal["reference", "cpu", "cuda"] | None = None
    quantization: Literal["int8", "int4", "fp8"] | None = None
    max_seq_len: Annotated[int, Meta(ge=2)] | None = None
    num_threads: Annotated[int, Meta(ge=1, le=1024)] | None = None
    batch_invariant: bool = False
    max_restarts: Count = 3
    stall_timeout_s: Annotated[float, Meta(gt=0)] = 300.0
    prompt_lookup_tokens: Count = 0
    revision: Annotated[str, Meta(min_length=1)] | None = None  # a hub model's branch, tag or commit
    model_impl: Literal["native", "transformers"] | None = None  # None is native wherever a model has a family
    activation_dtype: Literal["float32", "bfloat16"] | None = None  # None rounds them only beside quantised weights
    kv_cache_dtype: Literal["fp8"] | None = None  # None is the activations' type
    draft_model: Annotated[str, Meta(min_length=1)] | None = None  # a hub id, a folder or a GGUF file
    backend: str | None = None  # TensorRT-LLM's programs note theirs here

    _unbuilt = ("additional_model_outputs",)

    logits_post_processor_map = _moved_field("logits_post_processor_config", LogitsPostProcessorConfig, "processor_map")
    logits_post_processor_batched = _moved_field(
        "logits_post_processor_config", LogitsPostProcessorConfig, "processor_batched"
    )
    medusa_choices = _moved_field("decoding_config", DecodingConfig, "medusa_choices")
    decoding_mode = _moved_field("decoding_config", DecodingConfig, "decoding_mode")

    def with_keywords(self, keywords: Mapping[str, Any], other_names: Iterable[str] = ()) -> Self:
        """Returns a copy in which each keyword has set its field, or one of the two sizes of `parallel_config`.

        The error for an unknown keyword suggests the nearest of those and of `other_names`, which the caller takes.
        """
        config = self.snapshot()
        for name, value in keywords.items():
            if name in PARALLEL_SIZES:
                config.parallel_config = config.parallel_config or ParallelConfig()
                setattr(config.parallel_config, name, value)
            elif isinstance(getattr(ExecutorConfig, name, None), property) or name in self.__struct_fields__:
                setattr(config, name, value)
            else:
                raise unknown_keyword(name, value, [*self.__struct_fields__, *PARALLEL_SIZES, *other_names])
        return config

    def refuse_unbuilt(self) -> None:
        super().refuse_unbuilt()
        if self.batching_type == BatchingType.STATIC:
            raise self.unsupported("batching_type")
        if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", self.device or "cpu"):
            raise self.unsupported("device")
        if self.device not in (None, "cpu") and self.kernels == "cpu":
            raise self.invalid("kernels", f"they do not run on device={self.device!r}")
        if self.batch_invariant and self.kernels == "reference":
            raise self.invalid("batch_invariant", "the reference kernels are not batch invariant")
        for name in self.__struct_fields__:
            if isinstance(nested := getattr(self, name), Validated):
                nested.refuse_unbuilt()

    def refuse_native_only(self, reason: str) -> None:
        """Raises InvalidArgumentError for a setting that a model cannot have if it runs through transformers."""
        why = f"it needs a native model, and {reason}"
        if self.batch_invariant:
            raise self.invalid("batch_invariant", why)
        for name in PARALLEL_SIZES:
            if self.parallel_config and (getattr(self.parallel_config, name) or 1) > 1:
                raise self.parallel_config.invalid(name, why)

    @classmethod
    def _positional_names(cls, args: tuple[Any, ...]) -> tuple[str, ...]:
        """Tells the argument orders of TensorRT-LLM's releases apart by the types of the arguments."""
        names = cls.__struct_fields__
        ninth, tenth, _, _, thirteenth, fourteenth, fifteenth = (*args[8:15], *[None] * 7)[:7]
        if isinstance(ninth, ParallelConfig) or isinstance(tenth, PeftCacheConfig):  # early 0.10
            return (*names[:8], *names[10:12], "logits_post_processor_map", "medusa_choices", "decoding_mode")
        if isinstance(thirteenth, dict) or callable(fourteenth) or isinstance(fifteenth, DecodingConfig):  # 0.11
            callbacks = "logits_post_processor_map", "logits_post_processor_batched"
            return (*names[:12], *callbacks, "decoding_config", "gpu_weights_percent")
        return names

    @classmethod
    def _modernize(cls, kwargs: dict[str, Any]) -> None:
        callbacks = kwargs.pop("logits_post_processor_map", None), kwargs.pop("logits_post_processor_batched", None)
        if any(callbacks) and not kwargs.get("logits_post_processor_config"):
            kwargs["logits_post_processor_config"] = LogitsPostProcessorConfig(*callbacks)
        mode, choices = kwargs.pop("decoding_mode", None), kwargs.pop("medusa_choices", None)
        if (mode or choices) and not kwargs.get("decoding_config"):
            kwargs["decoding_config"] = DecodingConfig(mode, medusa_choices=choices)

    @classmethod
    def _convert(cls, name: str, value: Any) -> Any:
        if name in ("device", "dtype", "activation_dtype") and value is not None:
            value = str(value).removeprefix("torch.")  # torch's objects stand for their names
        if name == "draft_model" and isinstance(value, os.PathLike):
            value = os.fspath(value)
        return super()._convert(name, value)
