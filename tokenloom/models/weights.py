"""Loads a rank's shard of a stack of layers tensor by tensor, and packs it for a back end."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenloom.kernels.interface import Activation, Kernels, Matrix, Norm
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.layout import Layout, cross_layouts, layer_layouts
from tokenloom.models.reader import Reader, whole
from tokenloom.models.sharding import Shard

Linear = tuple[Tensor, Tensor | None]  # [outputs, inputs], and its bias


@dataclass(frozen=True)
class CrossWeights:
    norm: Norm
    query: Matrix
    keys_and_values: Matrix
    out: Matrix


@dataclass(frozen=True)
class LayerWeights:
    attention_norm: Norm | None
    qkv: Matrix
    head_gains: Tensor | None
    attention_out: Matrix
    attention_update_norm: Norm | None
    cross: CrossWeights | None
    mlp_norm: Norm | None
    mlp_in: Matrix
    mlp_out: Matrix
    mlp_update_norm: Norm | None


@dataclass
class StackWeights:
    """Only the first stage has what comes before the layers, and only the last what comes after."""

    layers: list[LayerWeights]
    embedding: Matrix | None = None
    positions: Matrix | None = None
    project_in: Matrix | None = None
    embedding_norm: Norm | None = None
    distance_bias: Tensor | None = None
    final_norm: Norm | None = None
    project_out: Matrix | None = None
    head: Matrix | None = None
    encoder: "StackWeights | None" = None


class WeightLoader:
    def __init__(self, checkpoint: Checkpoint, shard: Shard, kernels: Kernels, dtype: torch.dtype | None) -> None:
        """Without a `dtype`, each matrix keeps its stored type. With int8, a table of positions does."""
        self._checkpoint, self._shard, self._kernels, self._held = checkpoint, shard, kernels, dtype
        self._dtype, self._packer = (None, kernels.pack_int8) if dtype == torch.int8 else (dtype, kernels.pack)
        self._spec, self._names, self._reader = shard.spec, shard.spec.names, Reader(checkpoint, shard.spec.names)
        self._hidden = whole(shard.spec.hidden_size)

    def num_bytes(self) -> int:
        """Of the whole model."""
        return self._spec.num_matrix_weights * (self._held or self._checkpoint.dtype).itemsize

    def load(self, on_layer: Callable[[], None] = lambda: None) -> StackWeights:
        weights = self._load_stack(on_layer)
        weights.embedding, weights.head = self._embedding_and_head()
        if self._spec.encoder:
            loader = WeightLoader(self._checkpoint, self._shard.of_encoder(), self._kernels, self._held)
            weights.encoder = replace(loader._load_stack(on_layer), embedding=weights.embedding)
        return weights

    def _load_stack(self, on_layer: Callable[[], None]) -> StackWeights:
        spec, shard, names, weights = self._spec, self._shard, self._names, StackWeights([])
        for number in shard.layers:
            weights.layers.append(self._layer(number))
            on_layer()
        if names.distance_bias and spec.buckets:
            biases = self._reader.read(names.distance_bias, whole(spec.buckets.count), (spec.num_heads, shard.heads))
            weights.distance_bias = self._floats(biases[spec.buckets.by_distance()].T)

        narrow = whole(spec.embedding_size or spec.hidden_size)
        if shard.is_first_stage:
            if names.positions and spec.max_positions:
                end = names.first_position + spec.max_positions
                rows = end, range(names.first_position, end)
                weights.positions = self._kernels.pack(
                    self._reader.table(names.positions, rows, self._hidden, self._dtype)
                )
            if names.projections:
                weights.project_in = self._pack(self._reader.read(names.projections[0], self._hidden, narrow))
            if names.embedding_norm:
                weights.embedding_norm = replace(self._norm(names.embedding_norm), replaces_residual=True)
        if shard.is_last_stage:
            if names.final_norm:
                norm = self._norm(names.final_norm)
                weights.final_norm = replace(norm, weight=norm.weight * spec.output_scale)
            if names.projections:
                weights.project_out = self._pack(self._reader.read(names.projections[1], narrow, self._hidden))
        return weights

    def _embedding_and_head(self) -> tuple[Matrix | None, Matrix | None]:
        spec, shard, reader = self._spec, self._shard, self._reader
        assert self._names.head is not None
        modules, vocab = [self._names.embedding, self._names.head], (spec.vocab_size, shard.vocab)
        if spec.tied_head:
            modules = [module for module in modules if reader.find(module)] or modules
        width = whole(spec.embedding_size or spec.hidden_size)
        first, last = (reader.table(module, vocab, width, self._dtype) for module in (modules[0], modules[-1]))
        embedding = self._packer(first) if shard.is_first_stage else None
        if not shard.is_last_stage:
            return embedding, None
        bias = reader.read(self._names.head, vocab, part="bias") if "head" in spec.biased else None
        # Like transformers, trust a saved head that differs over a config that calls it tied.
        is_shared = spec.tied_head and bias is None and (len(modules) == 1 or first.equals(last))
        head = embedding if embedding and is_shared else self._packer(last, bias)
        return embedding, replace(head, soft_cap=spec.logit_cap or 0.0)

    def _layer(self, number: int) -> LayerWeights:
        spec, names, layouts = self._spec, self._names, layer_layouts(self._shard, number)

        def norm(module: str | None, layer: int = number) -> Norm | None:
            if module is None or layer < 0:
                return None
            return replace(self._norm(module.format(layer)), replaces_residual=spec.norm.replaces_residual)

        def matrix(field: str, activation: Activation = Activation.NONE, gated: bool = False) -> Matrix:
            """Where the parts' outputs are summed, only one brings the bias."""
            has_bias = field in spec.biased and not (field.endswith("_out") and self._shard.tp_rank)
            return self._pack(*self._read(layouts[field], has_bias), activation, gated)

        gains = [self._gain(module.format(number), spec.head_size) for module in names.head_norms or ()]
        after_attention, after_mlp = names.update_norms or (None, None)
        return LayerWeights(
            attention_norm=norm(names.attention_norm, number - spec.norm.comes_after),
            qkv=matrix("qkv"),
            head_gains=torch.stack(gains) if gains else None,
            attention_out=matrix("attention_out"),
            attention_update_norm=norm(after_attention),
            cross=self._cross(number) if names.cross else None,
            mlp_norm=norm(names.mlp_norm),
            mlp_in=matrix("mlp_in", spec.activation, spec.gated),
            mlp_out=matrix("mlp_out"),
            mlp_update_norm=norm(after_mlp),
        )

    def _cross(self, number: int) -> CrossWeights:
        matrices = (self._pack(*self._read(layout)) for layout in cross_layouts(self._shard, number))
        return CrossWeights(self._norm(self._names.cross[0].format(number)), *matrices)

    def _read(self, layout: Layout, has_bias: bool = False) -> Linear:
        read, inputs, is_transposed = self._reader.read, layout.inputs, self._names.transposed
        weights = [read(name, inputs, run).T if is_transposed else read(name, run, inputs) for name, run in layout.runs]
        bias = layout.join([read(name, run, part="bias") for name, run in layout.runs]) if has_bias else None
        return layout.join(weights), bias

    def _pack(
        self, weight: Tensor, bias: Tensor | None = None, activation: Activation = Activation.NONE, gated: bool = False
    ) -> Matrix:
        return self._packer(weight.to(self._dtype or weight.dtype), bias, activation, gated)

    def _norm(self, module: str) -> Norm:
        kind = self._spec.norm
        has_bias = kind.centered and kind.is_learned
        bias = self._floats(self._reader.read(module, self._hidden, part="bias")) if has_bias else None
        return Norm(self._gain(module, self._spec.hidden_size), bias, kind.eps, kind.centered)

    def _gain(self, module: str, size: int) -> Tensor:
        kind = self._spec.norm
        return (
            self._floats(self._reader.read(module, whole(size)) if kind.is_learned else torch.ones(size))
            + kind.gain_offset
        )

    def _floats(self, tensor: Tensor) -> Tensor:
        return tensor.contiguous().to(self._kernels.device, torch.float32, copy=True)
