"""Takes a checkpoint from its config to a decoder that steps can run, with every check on the way."""

import logging
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from tokenloom.api.config import ExecutorConfig
from tokenloom.kernels.formats import FLOAT32, FLOAT_FORMATS, WeightFormat
from tokenloom.kernels.interface import Kernels
from tokenloom.kernels.quantizations import finer_format
from tokenloom.kernels.reference import ReferenceKernels
from tokenloom.messages.reports import ReportProgress
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.checkpoint.quantized import unlabelled_codes
from tokenloom.models.checkpoint.runs import bytes_per_weight
from tokenloom.models.sharding import Shard
from tokenloom.models.transformers_impl.architecture import Architecture
from tokenloom.models.transformers_impl.comparison import Comparison
from tokenloom.models.transformers_impl.decoder import TransformersDecoder
from tokenloom.models.transformers_impl.description import describe
from tokenloom.models.transformers_impl.experts import Experts
from tokenloom.models.transformers_impl.network import Network, layer_of
from tokenloom.models.transformers_impl.packed import Packed
from tokenloom.models.transformers_impl.probe import probe
from tokenloom.models.transformers_impl.reading import read_model, stored_dtype
from tokenloom.models.transformers_impl.refusal import Refusal, naming_the_model
from tokenloom.models.transformers_impl.shortcuts import add_shortcuts
from tokenloom.models.transformers_impl.weights import Use, Weight, is_router

logger = logging.getLogger("tokenloom")

MIN_PROBED_LENGTH = 32  # the comparison's sequences are shorter, so their windows are known too
MAX_UNPACKED_SHARE = 0.1  # of the weights, in a model that is to be quantised


class TransformersModel:
    """A checkpoint that runs through transformers. Call `examine`, and then `load`."""

    def __init__(self, checkpoint: Checkpoint, config: ExecutorConfig) -> None:
        """Reads only the config."""
        self._checkpoint, self._config = checkpoint, config
        with self._naming_the_model():
            if method := checkpoint.quant_method:
                raise Refusal(f"it is quantised ({method}), and only a native family can read such weights")
            self._architecture = Architecture.of(checkpoint.config)
            self._limit = self._longest_sequence()
        self.num_weights = self._architecture.num_weights

    def examine(self, default_seq_len: int, report: ReportProgress) -> None:
        """Reads the weights, probes the model, and sets `spec`. It computes with torch on the host."""
        self.stored_dtype = stored_dtype(self._checkpoint)
        longest = max(self._config.max_seq_len or self._limit or default_seq_len, MIN_PROBED_LENGTH)
        length = min(longest, self._limit or longest)
        report(f"Checking how transformers runs {self._checkpoint.name}")
        with self._naming_the_model():
            if reason := unlabelled_codes(self._checkpoint):
                raise Refusal(reason)
            self._network = network = Network(read_model(self._checkpoint, self._architecture))
            self._findings = findings = probe(network, length)
            self._comparison = Comparison(network, findings, length, self._config.kv_cache_config.tokens_per_block)
            layers = {layer_of(call.module) for call in findings.calls}
            self._to_pack, self._to_keep, unread = _sorted_by_fate(network, findings.body, layers)
            self._check_quantization(layers)
            for weight in unread:
                weight.drop()
            self._experts = list(filter(None, map(Experts.of, network.model.modules())))
            grouped = {weight for each in self._experts for weight in (each.up, each.down)}
            self._to_pack_singly = [weight for weight in self._to_pack if weight not in grouped]
            self.spec = describe(network, findings, self._to_pack_singly, self._experts, unread, self._limit)

    def num_bytes(self, format: WeightFormat | None) -> int:
        """Returns the memory that the weights take once loaded."""
        packed = int(bytes_per_weight(format or FLOAT_FORMATS[self.stored_dtype]) * _count(self._to_pack))
        return packed + 4 * _count([*self._to_keep, *self._network.model.parameters()])

    def load(
        self,
        shard: Shard,
        kernels: Kernels,
        format: WeightFormat | None,
        max_num_tokens: int,
        on_progress: Callable[[int, int], None],
    ) -> TransformersDecoder:
        """Packs the matrices in `format`, or else in their stored types, and compares the result with transformers."""
        multiplies_float32 = kernels.dtype == torch.float32 and self._config.activation_dtype != "bfloat16"
        is_exact = multiplies_float32 and format in (None, FLOAT32, FLOAT_FORMATS[self.stored_dtype])
        with self._naming_the_model():
            if not is_exact:  # rounding would hide a small fault, so the comparison comes before it
                self._comparison.require_same(ReferenceKernels())
            packed = self._pack(kernels, format, on_progress)
            if is_exact:
                self._comparison.require_same(kernels)
            else:
                self._comparison.require_numbers(kernels)
        return TransformersDecoder(shard, self._network, packed, max_num_tokens)

    def _pack(self, kernels: Kernels, format: WeightFormat | None, on_progress: Callable[[int, int], None]) -> Packed:
        """Moves every weight out of the mapped files, one at a time."""
        network, to_pack = self._network, set(self._to_pack)
        followers = {
            first.name: [each.name for each in others if each in to_pack]
            for first, others in self._findings.products.followers.items()
        }
        packed = Packed(kernels, network.head.name if network.head else None, followers)
        finer = [each for each in self._to_pack_singly if each is network.head or each.name.endswith("v_proj")]
        formats = dict.fromkeys(finer, finer_format(format))
        jobs = [partial(each.pack, packed, formats.get(each, format)) for each in self._to_pack_singly]
        jobs += [partial(each.pack, kernels, format) for each in self._experts]
        for done, job in enumerate(jobs, 1):
            job()
            on_progress(done, len(jobs))
        for weight in self._to_keep:
            weight.keep_on(kernels.device)
        for tensor in chain(network.model.parameters(), network.model.buffers()):
            tensor.data = tensor.data.to(kernels.device, copy=True)
        add_shortcuts(network.model.get_submodule(self._findings.body), packed)
        return packed

    def _longest_sequence(self) -> int | None:
        """Returns the model's own limit, or a border before it."""
        if (border := self._architecture.border) is None:
            return self._architecture.max_positions
        why = f"{self._checkpoint.name} has {border.cause} past {border.length} positions, which needs a native family"
        if self._config.max_seq_len is None:
            logger.warning("max_seq_len is %d, because %s", border.length, why)
        elif self._config.max_seq_len > border.length:
            raise self._config.invalid("max_seq_len", why)
        return border.length

    def _check_quantization(self, layers: set[str]) -> None:
        """Refuses to quantise a model that would leave more than a few of its matrices to torch, in float32."""
        left: dict[str, Weight | Tensor] = {each.name: each for each in self._to_keep if each.uses - {Use.LOOKUP}}
        parameters = ((name, each) for name, each in self._network.model.named_parameters() if layer_of(name) in layers)
        left |= {name: each for name, each in parameters if each.ndim > 1 and not is_router(name)}
        if self._config.quantization and _count(left.values()) > MAX_UNPACKED_SHARE * self.num_weights:
            largest = max(left, key=lambda name: left[name].shape.numel())
            raise Refusal(f"quantization={self._config.quantization!r} cannot reach matrices such as {largest}")

    def _naming_the_model(self) -> AbstractContextManager[None]:
        return naming_the_model(self._checkpoint.name, self._checkpoint.config.get("model_type"))


def _sorted_by_fate(network: Network, body: str, layers: set[str]) -> tuple[list[Weight], list[Weight], list[Weight]]:
    """Returns the weights to pack, those to leave to torch, and those that text never needs, such as a tower's."""
    to_pack, to_keep, unread = list[Weight](), list[Weight](), list[Weight]()
    num_tokens = network.embedding.shape[0] if network.embedding else None
    for weight in network.weights:
        if not weight.uses and "expert" in weight.name and weight.name.startswith(f"{body}."):
            (to_keep if weight.experts else to_pack).append(weight)  # no token has chosen it yet
        elif not weight.uses:
            (to_keep if layer_of(weight.name) in layers else unread).append(weight)
        elif weight.uses == {Use.LOOKUP}:  # a table of positions is never quantised
            (to_pack if weight.shape[0] == num_tokens else to_keep).append(weight)
        else:
            is_plain = weight.uses <= {Use.PRODUCT, Use.LOOKUP} or weight.uses == {Use.TRANSPOSED_PRODUCT}
            (to_pack if is_plain else to_keep).append(weight)
    return to_pack, to_keep, unread


def _count(weights: Iterable[Weight | Tensor]) -> int:
    return sum(weight.shape.numel() for weight in weights)
