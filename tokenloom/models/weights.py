"""Reads a rank's shard of a decoder's weights tensor by tensor, and packs it for a back end."""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from tokenloom.api.errors import ModelError
from tokenloom.kernels.interface import Activation, Kernels, Matrix, Norm
from tokenloom.models.checkpoint import DTYPES, Checkpoint
from tokenloom.models.sharding import Shard

Axis = tuple[int, range]  # its whole length, and the run of it that this rank holds


@dataclass(frozen=True)
class LayerWeights:
    attention_norm: Norm
    qkv: Matrix
    attention_out: Matrix
    mlp_norm: Norm
    mlp_in: Matrix
    mlp_out: Matrix


@dataclass(frozen=True)
class DecoderWeights:
    """Only the first stage has the embeddings, and only the last the final norm and the head."""

    embedding: Matrix | None
    positions: Matrix | None
    layers: list[LayerWeights]
    final_norm: Norm | None
    head: Matrix | None


class WeightLoader:
    def __init__(self, checkpoint: Checkpoint, shard: Shard, kernels: Kernels, dtype: torch.dtype | None) -> None:
        """Without a `dtype`, each matrix keeps its stored type."""
        self._checkpoint, self._shard, self._spec, self._kernels = checkpoint, shard, shard.spec, kernels
        self._dtype, self._hidden = dtype, _whole(shard.spec.hidden_size)

    def num_bytes(self) -> int:
        """Of the whole model."""
        return self._spec.num_matrix_weights * (self._dtype or self._checkpoint.dtype).itemsize

    def load(self) -> DecoderWeights:
        shard, names = self._shard, self._spec.names
        positions = None
        if names.positions and shard.is_first_stage:
            positions = self._pack(
                self._read(f"{names.positions}.weight", _whole(self._spec.max_positions), self._hidden)
            )
        embedding, head = self._embedding_and_head()
        layers = [self._layer(number) for number in shard.layers]
        final_norm = self._norm(names.final_norm) if shard.is_last_stage else None
        return DecoderWeights(embedding, positions, layers, final_norm, head)

    def _embedding_and_head(self) -> tuple[Matrix | None, Matrix | None]:
        shard, vocab = self._shard, (self._spec.vocab_size, self._shard.vocab)
        names = [f"{self._spec.names.embedding}.weight", f"{self._spec.names.head}.weight"]
        if self._spec.tied_head:
            names = [name for name in names if self._find(name)] or names
        first = self._read(names[0], vocab, self._hidden) if shard.is_first_stage else None
        last = self._read(names[-1], vocab, self._hidden) if shard.is_last_stage else None
        embedding = None if first is None else self._pack(first)
        # Like transformers, trust a saved head that differs over a config that calls it tied.
        if self._spec.tied_head and not (first is None or last is None) and (len(names) == 1 or first.equal(last)):
            return embedding, embedding
        return embedding, None if last is None else self._pack(last)

    def _layer(self, number: int) -> LayerWeights:
        spec, shard, names, size = self._spec, self._shard, self._spec.names, self._spec.head_size
        queries, keys = (
            (count * size, range(heads.start * size, heads.stop * size))
            for count, heads in [(spec.num_heads, shard.heads), (spec.num_kv_heads, shard.kv_heads)]
        )
        inner, gated = (spec.mlp_size, shard.mlp), len(names.mlp_in) == 2
        adds_bias = shard.part == 0  # where the parts' outputs are summed, one brings the bias

        def linear(
            modules: tuple[str, ...], outputs: list[Axis], inputs: Axis, has_bias: bool
        ) -> tuple[Tensor, Tensor | None]:
            return self._stack([module.format(number) for module in modules], outputs, inputs, has_bias)

        attention_out = linear((names.attention_out,), [self._hidden], queries, spec.attention_bias and adds_bias)
        mlp_in = linear(names.mlp_in, [inner] * (1 + gated), self._hidden, spec.mlp_bias)
        return LayerWeights(
            attention_norm=self._norm(names.attention_norm.format(number)),
            qkv=self._pack(*linear(names.qkv, [queries, keys, keys], self._hidden, spec.attention_bias)),
            attention_out=self._pack(*attention_out),
            mlp_norm=self._norm(names.mlp_norm.format(number)),
            mlp_in=self._pack(*mlp_in, spec.activation, gated),
            mlp_out=self._pack(*linear((names.mlp_out,), [self._hidden], inner, spec.mlp_bias and adds_bias)),
        )

    def _stack(
        self, modules: list[str], outputs: list[Axis], inputs: Axis, has_bias: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Several outputs as one matrix, from a module each, or from one that has them end to end."""
        if len(modules) < len(outputs):
            *starts, total = accumulate((size for size, _ in outputs), initial=0)
            runs = zip(starts, outputs, strict=True)
            outputs = [(total, range(start + held.start, start + held.stop)) for start, (_, held) in runs]
            modules = modules * len(outputs)
        parts = list(zip(modules, outputs, strict=True))
        if self._spec.names.transposed:
            weight = torch.cat([self._read(f"{module}.weight", inputs, axis).T for module, axis in parts])
        else:
            weight = torch.cat([self._read(f"{module}.weight", axis, inputs) for module, axis in parts])
        return weight, torch.cat([self._read(f"{module}.bias", axis) for module, axis in parts]) if has_bias else None

    def _pack(
        self, weight: Tensor, bias: Tensor | None = None, activation: Activation = Activation.NONE, gated: bool = False
    ) -> Matrix:
        return self._kernels.pack(weight.to(self._dtype or weight.dtype), bias, activation, gated)

    def _norm(self, module: str) -> Norm:
        spec = self._spec

        def vector(name: str) -> Tensor:
            return self._read(f"{module}.{name}", self._hidden).to(self._kernels.device, torch.float32, copy=True)

        return Norm(vector("weight"), vector("bias") if spec.layer_norm else None, spec.norm_eps, spec.layer_norm)

    def _find(self, name: str) -> str | None:
        return next((key for key in (self._spec.names.prefix + name, name) if key in self._checkpoint.tensors), None)

    def _read(self, name: str, *axes: Axis) -> Tensor:
        """The kernels trust their shapes, so this is where a checkpoint is held to its config."""
        model, shape = self._checkpoint.name, [size for size, _ in axes]
        if (key := self._find(name)) is None:
            raise ModelError(f"{model} has no tensor {name}")
        _, stored = self._checkpoint.tensors[key]
        if list(stored.shape) != shape:
            raise ModelError(f"{key} in {model} has the shape {list(stored.shape)}; its config implies {shape}")
        if stored.dtype not in DTYPES:
            raise ModelError(f"{key} in {model} is {stored.dtype}; weights must be float32, float16 or bfloat16")
        return self._checkpoint.read(key, tuple(slice(held.start, held.stop) for _, held in axes))


def _whole(size: int) -> Axis:
    return size, range(size)
