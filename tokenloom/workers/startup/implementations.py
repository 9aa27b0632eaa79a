"""Chooses whose code runs a model, a native family's or transformers', and gives both one shape for loading."""

from collections.abc import Callable
from itertools import count
from typing import Protocol

import torch

from tokenloom.api.config import ExecutorConfig
from tokenloom.api.errors import InvalidArgumentError, ModelError
from tokenloom.kernels.formats import CUT_UNIT, WeightFormat
from tokenloom.kernels.interface import Kernels
from tokenloom.messages.limits import Limits
from tokenloom.messages.reports import ReportProgress
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.checkpoint.reader import loaded_bytes, stored_dtype
from tokenloom.models.families import FAMILIES
from tokenloom.models.families.multimodal import WRAPPERS
from tokenloom.models.sharding import Shard
from tokenloom.models.spec import ModelSpec
from tokenloom.models.spec_cache import cached_spec
from tokenloom.models.stack import Decoder, Stack
from tokenloom.models.weight_check import check_weights
from tokenloom.models.weights import WeightLoader
from tokenloom.storage.layout import is_encoder
from tokenloom.workers.startup import resources, sizing
from tokenloom.workers.startup.rank_device import RankDevice


class Implementation(Protocol):
    """A checkpoint, and the code that will run it."""

    name: str  # the value of `model_impl`
    is_eager: bool  # torch computes between the kernels, so a forward pass cannot be captured
    spec: ModelSpec

    def stored_dtype(self) -> torch.dtype:
        """Returns the narrowest type that holds the matrices as they are stored."""

    def num_bytes(self, format: WeightFormat | None) -> int:
        """Returns the memory that the whole model's matrices take once loaded."""

    def check(self, spec: ModelSpec, format: WeightFormat | None, is_strict: bool) -> None:
        """Raises ModelError for a missing or misshapen tensor, and if `is_strict` for one too many. It loads none.

        `spec` is the model as it will run, which for one that only gives embeddings has no head.
        """

    def load(
        self, shard: Shard, kernels: Kernels, format: WeightFormat | None, limits: Limits, report: ReportProgress
    ) -> tuple[Decoder, Stack | None]:
        """Loads a rank's decoder and its encoder, with their matrices in `format` or else in the stored types."""


def choose_implementation(
    checkpoint: Checkpoint,
    config: ExecutorConfig,
    num_ranks: int,
    rank_device: RankDevice,
    report: ReportProgress,
    must_fit: bool = True,
) -> Implementation:
    """Chooses by `model_impl`, and otherwise by the model's type alone. So no switch of a config changes the way."""
    least_bits = {None: 4 if checkpoint.is_quantized else 16, "int4": 4}.get(config.quantization, 8)

    def check_fit(num_weights: int) -> None:
        """Refuses a model before a download that would be in vain."""
        if must_fit:
            sizing.check_fit(checkpoint.name, num_weights * least_bits // 8 // num_ranks, rank_device, "at least ")

    if config.model_impl == "native" or (config.model_impl is None and _has_family(checkpoint)):
        return _Native(checkpoint, config, check_fit)
    return _ThroughTransformers(checkpoint, config, check_fit, num_ranks, rank_device.num_threads, report)


def _has_family(checkpoint: Checkpoint) -> bool:
    model_type, text = checkpoint.config.get("model_type"), checkpoint.config.get("text_config")
    if not isinstance(model_type, str):
        return False
    if model_type in WRAPPERS and isinstance(text, dict) and "model_type" in text:
        return str(text["model_type"]) in FAMILIES
    return model_type in FAMILIES or model_type in WRAPPERS or is_encoder(checkpoint.config)


class _Native:
    name, is_eager = "native", False

    def __init__(self, checkpoint: Checkpoint, config: ExecutorConfig, check_fit: Callable[[int], None]) -> None:
        self._checkpoint = checkpoint
        try:
            self.spec = cached_spec(checkpoint)
        except ModelError as error:
            if checkpoint.is_quantized or is_encoder(checkpoint.config) or "not supported" not in str(error):
                raise
            raise ModelError(f'{error}. It may run with model_impl="transformers"') from None
        if checkpoint.is_quantized:
            self.spec = self.spec.with_scale_group(CUT_UNIT)
        check_fit(self.spec.num_matrix_weights)

    def stored_dtype(self) -> torch.dtype:
        return stored_dtype(self._checkpoint, self.spec)

    def num_bytes(self, format: WeightFormat | None) -> int:
        return loaded_bytes(self._checkpoint, self.spec, format)

    def check(self, spec: ModelSpec, format: WeightFormat | None, is_strict: bool) -> None:
        check_weights(self._checkpoint, spec, format, is_strict)

    def load(
        self, shard: Shard, kernels: Kernels, format: WeightFormat | None, limits: Limits, report: ReportProgress
    ) -> tuple[Decoder, Stack | None]:
        num_layers, done = len(shard.layers) + (shard.spec.encoder.num_layers if shard.spec.encoder else 0), count(1)

        def after_layer() -> None:
            # A layer's small tensors land among its freed temporaries, so the heap would grow with every layer.
            resources.return_freed_memory()
            report("Layers", next(done), num_layers)

        weights = WeightLoader(self._checkpoint, shard, kernels, format).load(after_layer)
        sizes = limits.max_num_tokens, limits.model.max_seq_len
        encoder = None
        if weights.encoder:
            encoder = Stack(shard.of_encoder(), weights.encoder, kernels, max(sizes), max(sizes))
        return Stack(shard, weights, kernels, *sizes), encoder


class _ThroughTransformers:
    name, is_eager = "transformers", True

    def __init__(
        self,
        checkpoint: Checkpoint,
        config: ExecutorConfig,
        check_fit: Callable[[int], None],
        num_ranks: int,
        num_threads: int,
        report: ReportProgress,
    ) -> None:
        from tokenloom.models.transformers_impl.model import TransformersModel

        self._model = TransformersModel(checkpoint, config)
        reason = f"{checkpoint.name} (model_type={checkpoint.config['model_type']!r}) runs through transformers"
        config.refuse_native_only(reason)
        if num_ranks > 1:  # a launcher's ranks, with no size given
            raise InvalidArgumentError(f"tensor_parallel_size={num_ranks}: it needs a native model, and {reason}")
        check_fit(self._model.num_weights)
        torch.set_num_threads(num_threads)  # until the kernels are chosen
        self._model.examine(sizing.DEFAULT_MAX_SEQ_LEN, report)
        self.spec = self._model.spec

    def stored_dtype(self) -> torch.dtype:
        return self._model.stored_dtype

    def num_bytes(self, format: WeightFormat | None) -> int:
        return self._model.num_bytes(format)

    def check(self, spec: ModelSpec, format: WeightFormat | None, is_strict: bool) -> None:
        pass  # `examine` has built the model from the tensors

    def load(
        self, shard: Shard, kernels: Kernels, format: WeightFormat | None, limits: Limits, report: ReportProgress
    ) -> tuple[Decoder, Stack | None]:
        def after_matrix(done: int, total: int) -> None:
            resources.return_freed_memory()
            report("Matrices", done, total)

        return self._model.load(shard, kernels, format, limits.max_num_tokens, after_matrix), None
