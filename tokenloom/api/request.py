"""A request and its configs. Fields are in TensorRT-LLM's positional order; later additions come last."""

import math
from datetime import timedelta
from itertools import pairwise
from typing import Annotated, Any, ClassVar

from msgspec import Meta, field

from tokenloom.api.compatibility import (
    AdditionalModelOutput,
    ContextPhaseParams,
    EagleConfig,
    LookaheadDecodingConfig,
    MropeConfig,
    MultimodalInput,
    PromptTuningConfig,
)
from tokenloom.api.config import BeamWidth
from tokenloom.api.enums import KvCacheTransferMode, RequestType
from tokenloom.api.extensions import (
    ExternalDraftTokensConfig,
    GuidedDecodingParams,
    LoraConfig,
    SpeculativeDecodingConfig,
)
from tokenloom.api.pooling import PoolingConfig
from tokenloom.api.validation import (
    Count,
    Factor,
    Finite,
    NonNegative,
    Positive,
    PositiveShare,
    RetentionPriority,
    Share,
    Validated,
)

DEFAULT_RETENTION_PRIORITY = 35

Tokens = Annotated[list[int], Meta(min_length=1)]
NumSequences = Annotated[int, Meta(ge=1, le=1024)]
NumTopLogProbs = Annotated[int, Meta(ge=0, le=1024)]


class SamplingConfig(Validated):
    """Sets how a request's tokens are chosen. With neither `top_k` nor `top_p`, decoding is greedy."""

    beam_width: BeamWidth = 1
    top_k: Count | None = None
    top_p: PositiveShare | None = None
    top_p_min: PositiveShare | None = None
    top_p_reset_ids: Count | None = None
    top_p_decay: PositiveShare | None = None
    seed: int | None = None
    temperature: NonNegative | None = None
    min_tokens: Count | None = None
    beam_search_diversity_rate: NonNegative | None = None
    repetition_penalty: Factor | None = None
    presence_penalty: Finite | None = None
    frequency_penalty: Finite | None = None
    length_penalty: NonNegative | None = None
    early_stopping: Count | bool | None = None
    no_repeat_ngram_size: Count | None = None
    num_return_sequences: NumSequences | None = None
    min_p: Share | None = None
    beam_width_array: list[BeamWidth] | None = None
    prompt_ignore_length: Count | None = None

    _renamed: ClassVar = {"random_seed": "seed", "min_length": "min_tokens"}
    _unbuilt = ("beam_width_array",)

    def __post_init__(self) -> None:
        self._check_uint64("seed")
        if 1 < self.beam_width < (self.num_return_sequences or 1):
            raise self.invalid("num_return_sequences", f"more than beam_width={self.beam_width}")


class OutputConfig(Validated):
    """Chooses what a request's results hold beside its tokens."""

    return_log_probs: bool = False
    return_context_logits: bool = False
    return_generation_logits: bool = False
    exclude_input_from_output: bool = False
    return_encoder_output: bool = False
    return_perf_metrics: bool = False
    additional_model_outputs: list[AdditionalModelOutput] | None = None
    top_log_probs: NumTopLogProbs = 0
    return_prompt_log_probs: bool = False

    _unbuilt = ("additional_model_outputs",)


class TokenRangeRetentionConfig(Validated):
    """Gives the KV blocks of a range of the prompt a priority. Those of lower priority are evicted first."""

    token_start: Count
    token_end: Count | None = None  # exclusive; None runs to the end of the prompt
    priority: RetentionPriority = DEFAULT_RETENTION_PRIORITY
    duration_ms: timedelta | None = None

    def __post_init__(self) -> None:
        if self.token_end is not None and self.token_end <= self.token_start:
            raise self.invalid("token_end", f"not after token_start={self.token_start}")


class KvCacheRetentionConfig(Validated):
    """Sets the priorities with which a request's KV blocks are kept for reuse."""

    token_range_retention_configs: list[TokenRangeRetentionConfig] = field(default_factory=list)
    decode_retention_priority: RetentionPriority = DEFAULT_RETENTION_PRIORITY
    decode_duration_ms: timedelta | None = None
    transfer_mode: KvCacheTransferMode = KvCacheTransferMode.DRAM
    directory: str | None = None

    def __post_init__(self) -> None:
        ranges = sorted(self.token_range_retention_configs, key=lambda tokens: tokens.token_start)
        if any((first.token_end or math.inf) > second.token_start for first, second in pairwise(ranges)):
            raise self.invalid("token_range_retention_configs", "the ranges overlap")


KvCacheRetentionConfig.TokenRangeRetentionConfig = TokenRangeRetentionConfig  # type: ignore[attr-defined]


class Request(Validated):
    """Holds a prompt as token ids, and all that decides what is generated from it."""

    input_token_ids: Tokens
    max_tokens: Annotated[int, Meta(ge=1)]
    streaming: bool = False
    sampling_config: SamplingConfig = field(default_factory=SamplingConfig)
    output_config: OutputConfig = field(default_factory=OutputConfig)
    end_id: int | list[int] | None = None
    pad_id: int | None = None
    bad_words: list[Tokens] | None = None
    stop_words: list[Tokens] | None = None
    embedding_bias: Any = None  # [vocab], or a dict by token id
    external_draft_tokens_config: ExternalDraftTokensConfig | None = None
    prompt_tuning_config: PromptTuningConfig | None = None
    lora_config: LoraConfig | None = None
    logits_post_processor_name: str | None = None
    encoder_input_token_ids: list[int] | None = None

    position_ids: list[int] | None = None
    multimodal_input: MultimodalInput | None = None
    multimodal_embedding: Any = None
    mrope_config: MropeConfig | None = None
    lookahead_config: LookaheadDecodingConfig | None = None
    kv_cache_retention_config: KvCacheRetentionConfig | None = None
    logits_post_processor: Any = None
    client_id: int | None = None
    return_all_generated_tokens: bool = False
    priority: Finite = 0.5
    request_type: RequestType = RequestType.REQUEST_TYPE_CONTEXT_AND_GENERATION
    context_phase_params: ContextPhaseParams | None = None
    encoder_input_features: Any = None
    encoder_output_length: Positive | None = None
    cross_attention_mask: Any = None
    num_return_sequences: NumSequences = 1
    eagle_config: EagleConfig | None = None
    skip_cross_attn_blocks: Any = None
    guided_decoding_params: GuidedDecodingParams | None = None
    language_adapter_uid: int | None = None
    allotted_time_ms: timedelta | NonNegative | None = None  # a plain number is milliseconds
    cache_salt_id: int | None = None
    pooling_config: PoolingConfig | None = None

    BATCHED_POST_PROCESSOR_NAME: ClassVar = "batched"

    _renamed: ClassVar = {
        "max_new_tokens": "max_tokens",
        "type": "request_type",
        "speculative_decoding_config": "external_draft_tokens_config",
    }
    _read_only = ("input_token_ids", "max_tokens")
    _unbuilt = (
        "prompt_tuning_config",
        "multimodal_input",
        "multimodal_embedding",
        "mrope_config",
        "lookahead_config",
        "request_type",
        "context_phase_params",
        "encoder_input_features",
        "encoder_output_length",
        "cross_attention_mask",
        "eagle_config",
        "skip_cross_attn_blocks",
    )

    def __post_init__(self) -> None:
        self._check_uint64("cache_salt_id")
        beam_width = self.sampling_config.beam_width
        if getattr(self.embedding_bias, "ndim", 1) != 1:
            raise self.invalid("embedding_bias", f"expected one dimension, not {self.embedding_bias.ndim}")
        if self.logits_post_processor is not None and not callable(self.logits_post_processor):
            raise self.invalid("logits_post_processor", "expected a callable")
        if self.logits_post_processor is not None and self.logits_post_processor_name is not None:
            raise self.invalid("logits_post_processor_name", "give either this or logits_post_processor")
        for name in "guided_decoding_params", "external_draft_tokens_config":
            if getattr(self, name) and beam_width > 1:
                raise self.invalid(name, f"does not go with beam_width={beam_width}")
        if 1 < beam_width < self.num_return_sequences:
            raise self.invalid("num_return_sequences", f"more than beam_width={beam_width}")

    def refuse_unbuilt(self) -> None:
        super().refuse_unbuilt()
        extensions = self.external_draft_tokens_config, self.guided_decoding_params
        for nested in self.sampling_config, self.output_config, *extensions:
            if nested:
                nested.refuse_unbuilt()
        if self.language_adapter_uid is not None:
            raise self.unsupported("language_adapter_uid")
        if self.position_ids and self.position_ids != list(range(len(self.input_token_ids))):
            raise self.unsupported("position_ids")

    @classmethod
    def _convert(cls, name: str, value: Any) -> Any:
        return super()._convert(name, value.as_draft() if isinstance(value, SpeculativeDecodingConfig) else value)
