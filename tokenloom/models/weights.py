"""Reads a decoder's weights tensor by tensor, and packs them for a back end."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom.api.errors import ModelError
from tokenloom.kernels.interface import Activation, Kernels, Matrix, Norm
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.spec import DecoderSpec

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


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
    embedding: Matrix
    positions: Matrix | None
    layers: list[LayerWeights]
    final_norm: Norm
    head: Matrix


class WeightLoader:
    def __init__(self, checkpoint: Checkpoint, spec: DecoderSpec, kernels: Kernels, dtype: torch.dtype | None) -> None:
        """Matrices keep their stored type, unless `dtype` asks for 16 bits: widening them would change no result."""
        self._checkpoint, self._spec, self._kernels = checkpoint, spec, kernels
        self._narrow_to = None if dtype == torch.float32 else dtype

    def num_bytes(self) -> int:
        stored = max((tensor for _, tensor in self._checkpoint.tensors.values()), key=Tensor.numel, default=None)
        return self._spec.num_matrix_weights * (2 if self._narrow_to or stored is None else stored.dtype.itemsize)

    def load(self) -> DecoderWeights:
        spec, names = self._spec, self._spec.names
        embedding, head = self._embedding_and_head()
        return DecoderWeights(
            embedding=embedding,
            positions=self._pack(self._table(names.positions, spec.max_positions)) if names.positions else None,
            layers=[self._layer(number) for number in range(spec.num_layers)],
            final_norm=self._norm(names.final_norm),
            head=head,
        )

    def _embedding_and_head(self) -> tuple[Matrix, Matrix]:
        modules = [self._spec.names.embedding, self._spec.names.head]
        if self._spec.tied_head:
            modules = [module for module in modules if self._find(f"{module}.weight")] or modules
        first, last = (self._table(module, self._spec.vocab_size) for module in (modules[0], modules[-1]))
        embedding = self._pack(first)
        # Like transformers, trust a saved head that differs over a config that calls it tied.
        return embedding, embedding if len(modules) == 1 or torch.equal(first, last) else self._pack(last)

    def _layer(self, number: int) -> LayerWeights:
        spec, names = self._spec, self._spec.names
        hidden, inner, gated = spec.hidden_size, spec.mlp_size, len(names.mlp_in) == 2
        queries, keys = spec.num_heads * spec.head_size, spec.num_kv_heads * spec.head_size

        def linear(
            modules: tuple[str, ...], outputs: list[int], inputs: int, has_bias: bool
        ) -> tuple[Tensor, Tensor | None]:
            """One matrix from one module, or from one module for each part of the outputs."""
            sizes = outputs if len(modules) > 1 else [sum(outputs)]
            parts = [(module.format(number), size) for module, size in zip(modules, sizes, strict=True)]
            weight = torch.cat([self._matrix(module, size, inputs) for module, size in parts])
            return weight, torch.cat([self._read(f"{m}.bias", size) for m, size in parts]) if has_bias else None

        return LayerWeights(
            attention_norm=self._norm(names.attention_norm.format(number)),
            qkv=self._pack(*linear(names.qkv, [queries, keys, keys], hidden, spec.attention_bias)),
            attention_out=self._pack(*linear((names.attention_out,), [hidden], queries, spec.attention_bias)),
            mlp_norm=self._norm(names.mlp_norm.format(number)),
            mlp_in=self._pack(
                *linear(names.mlp_in, [inner] * (1 + gated), hidden, spec.mlp_bias), spec.activation, gated
            ),
            mlp_out=self._pack(*linear((names.mlp_out,), [hidden], inner, spec.mlp_bias)),
        )

    def _pack(
        self, weight: Tensor, bias: Tensor | None = None, activation: Activation = Activation.NONE, gated: bool = False
    ) -> Matrix:
        return self._kernels.pack(weight.to(self._narrow_to or weight.dtype), bias, activation, gated)

    def _norm(self, module: str) -> Norm:
        spec = self._spec
        weight = self._read(f"{module}.weight", spec.hidden_size).float().clone()
        bias = self._read(f"{module}.bias", spec.hidden_size).float().clone() if spec.layer_norm else None
        return Norm(weight, bias, spec.norm_eps, centered=spec.layer_norm)

    def _table(self, module: str, num_entries: int) -> Tensor:
        return self._read(f"{module}.weight", num_entries, self._spec.hidden_size)

    def _matrix(self, module: str, outputs: int, inputs: int) -> Tensor:
        if self._spec.names.transposed:
            return self._read(f"{module}.weight", inputs, outputs).T
        return self._read(f"{module}.weight", outputs, inputs)

    def _find(self, name: str) -> str | None:
        return next((key for key in (self._spec.names.prefix + name, name) if key in self._checkpoint.tensors), None)

    def _read(self, name: str, *shape: int) -> Tensor:
        """The kernels trust their shapes, so this is where a checkpoint is held to its config."""
        model = self._checkpoint.name
        if (key := self._find(name)) is None:
            raise ModelError(f"{model} has no tensor {name}")
        _, stored = self._checkpoint.tensors[key]
        if stored.shape != shape:
            raise ModelError(f"{key} in {model} has the shape {list(stored.shape)}; its config implies {list(shape)}")
        if stored.dtype not in DTYPES:
            raise ModelError(f"{key} in {model} is {stored.dtype}; weights must be float32, float16 or bfloat16")
        return self._checkpoint.read(key)
