"""What a request can bring beside its prompt: a draft, a guide and an adapter, with their executor settings."""

import os
from typing import Annotated, Any

from msgspec import Meta

from tokenloom.api.enums import GuidedDecodingBackend, GuideType
from tokenloom.api.validation import Count, Positive, PositiveShare, Share, Size, Validated


class ExternalDraftTokensConfig(Validated):
    """Holds the caller's guess at the start of the output, which the model checks in one step."""

    tokens: list[int]
    logits: Any = None
    acceptance_threshold: PositiveShare | None = None
    fast_logits: bool | None = None

    _unbuilt = ("logits", "fast_logits")


class SpeculativeDecodingConfig(Validated):
    """An executor setting that also takes the arguments of `ExternalDraftTokensConfig`, which once had this name."""

    fast_logits: bool = False
    tokens: list[int] | None = None
    logits: Any = None
    acceptance_threshold: PositiveShare | None = None

    _unbuilt = ("fast_logits",)

    @classmethod
    def _positional_names(cls, args: tuple[Any, ...]) -> tuple[str, ...]:
        return cls.__struct_fields__[0 if args and isinstance(args[0], bool) else 1 :]

    def as_draft(self) -> ExternalDraftTokensConfig:
        return ExternalDraftTokensConfig(self.tokens or [], self.logits, self.acceptance_threshold)


class GuidedDecodingConfig(Validated):
    """Gives guides a tokenizer or stop tokens other than the model's own."""

    backend: GuidedDecodingBackend
    encoded_vocab: list[str] | None = None
    tokenizer_str: str | None = None
    stop_token_ids: list[int] | None = None


class GuidedDecodingParams(Validated):
    """Holds a request's guide: the JSON schema, regex or grammar that its output must match."""

    guide_type: GuideType
    guide: str | None = None

    def __post_init__(self) -> None:
        if self.guide is None and self.guide_type != GuideType.JSON:
            raise self.invalid("guide", f"{self.guide_type} needs a guide")

    def refuse_unbuilt(self) -> None:
        if self.guide_type == GuideType.STRUCTURAL_TAG:
            raise self.unsupported("guide_type")


GuidedDecodingConfig.GuidedDecodingBackend = GuidedDecodingBackend  # type: ignore[attr-defined]
GuidedDecodingParams.GuideType = GuideType  # type: ignore[attr-defined]


class LoraConfig(Validated):
    """Names a request's LoRA adapter by `task_id`. Its first use also gives the tensors or a folder."""

    task_id: int
    weights: Any = None
    config: Any = None
    path: Any = None  # a folder that PEFT has saved

    def __post_init__(self) -> None:
        self._check_uint64("task_id")
        if (self.weights is None) != (self.config is None):
            raise self.invalid("config", "weights and config go together")
        if self.path is not None and not isinstance(self.path, str | os.PathLike):
            raise self.invalid("path", "expected a folder")
        if self.path is not None and self.weights is not None:
            raise self.invalid("path", "give either this or weights")


class PeftCacheConfig(Validated):
    """Limits the size and number of the LoRA adapters that an executor holds."""

    num_host_module_layer: Count = 0
    num_device_module_layer: Count = 0
    optimal_adapter_size: Positive = 8
    max_adapter_size: Annotated[int, Meta(ge=1, le=4096)] = 64
    num_put_workers: Count = 1
    num_ensure_workers: Count = 1
    num_copy_streams: Count = 1
    max_pages_per_block_host: Count = 24
    max_pages_per_block_device: Count = 8
    device_cache_percent: Share | None = None
    host_cache_size: Size | None = None
    lora_prefetch_dir: str | None = None

    _unbuilt = ("lora_prefetch_dir",)
