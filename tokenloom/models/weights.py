"""Loads a rank's shard of a model tensor by tensor, and packs it for a back end."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from tokenloom.api.errors import ModelError
from tokenloom.kernels.formats import FLOAT32, FLOAT_FORMATS, StoredMatrix, WeightFormat, Weights
from tokenloom.kernels.interface import Kernels, Matrix, MatrixSet, Norm
from tokenloom.models.blocks.base import BlockSpec, BlockWeights, TensorSpec
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.checkpoint.reader import Reader
from tokenloom.models.matrix import FusedExperts, MatrixSetSpec, MatrixSpec
from tokenloom.models.sharding import Shard
from tokenloom.models.split import Axis, whole


@dataclass
class StackWeights:
    """A rank's loaded weights. Only the first stage has what precedes the layers, and only the last what follows."""

    blocks: list[BlockWeights]  # one for each of `Shard.blocks`
    layer_scalars: dict[int, Tensor] = field(default_factory=dict)  # by the layer's number, each [1, 1]
    embedding: Matrix | None = None  # a later stage has it too, if its blocks read the tokens' embeddings
    positions: Matrix | None = None
    project_in: Matrix | None = None
    embedding_norm: Norm | None = None
    final_norm: Norm | None = None
    project_out: Matrix | None = None
    head: Matrix | None = None
    encoder: "StackWeights | None" = None


class WeightLoader:
    """Reads what the shard's spec asks for, and no more of a tensor than the rank holds."""

    def __init__(self, checkpoint: Checkpoint, shard: Shard, kernels: Kernels, format: WeightFormat | None) -> None:
        """Prepares to load in `format`, or else in the stored types. A table of positions is never quantised."""
        self._checkpoint, self._shard, self._kernels, self._format = checkpoint, shard, kernels, format
        self._dtype = format.dtype if format and not format.is_quantized else None
        self._spec, self._names, self._reader = shard.spec, shard.spec.names, Reader(checkpoint, shard.spec.names)
        self._hidden = whole(shard.spec.hidden_size)
        self._tensors: dict[TensorSpec, Tensor] = {}

    def load(self, on_layer: Callable[[], None] = lambda: None) -> StackWeights:
        """Loads the shard, with its part of the encoder, and calls `on_layer` after each layer."""
        weights = self._load_stack(on_layer)
        weights.embedding, weights.head = self._embedding_and_head()
        if self._spec.encoder:
            loader = WeightLoader(self._checkpoint, self._shard.of_encoder(), self._kernels, self._format)
            weights.encoder = replace(loader._load_stack(on_layer), embedding=weights.embedding)
        return weights

    def _load_stack(self, on_layer: Callable[[], None]) -> StackWeights:
        """Loads all but the embedding and the head, which an encoder does not have of its own."""
        spec, shard, names, weights = self._spec, self._shard, self._names, StackWeights([])
        for number in shard.layers:
            weights.blocks += [self._block(block, number) for block in spec.layers[number].blocks]
            if scalar := spec.layers[number].scalar:
                weights.layer_scalars[number] = self._tensor(scalar, number)[None]
            on_layer()

        embedded = whole(spec.embedding_size or spec.hidden_size)
        if shard.is_first_stage:
            if names.positions and spec.max_positions:
                end = names.first_position + spec.max_positions
                rows = Axis(end, range(names.first_position, end))
                table = self._reader.table(names.positions, rows, self._hidden, self._dtype)
                weights.positions = self._kernels.pack(StoredMatrix.from_floats(table))
            if names.projections:
                weights.project_in = self._pack(self._reader.read(names.projections[0], self._hidden, embedded))
            if names.embedding_norm:
                weights.embedding_norm = replace(self._norm(names.embedding_norm), replaces_residual=True)
        if shard.is_last_stage:
            if names.final_norm:
                norm = self._norm(names.final_norm)
                weights.final_norm = replace(norm, weight=norm.weight * spec.output_scale)
            if names.projections:
                weights.project_out = self._pack(self._reader.read(names.projections[1], embedded, self._hidden))
        return weights

    def _embedding_and_head(self) -> tuple[Matrix | None, Matrix | None]:
        """Loads those of the two that this stage holds. A tied head shares the embedding's memory."""
        spec, shard, reader = self._spec, self._shard, self._reader
        assert self._names.head is not None
        modules, vocab = [self._names.embedding, self._names.head], Axis(spec.vocab_size, shard.vocab)
        if spec.tied_head:
            modules = [module for module in modules if reader.find(module)] or modules
        width = whole(spec.embedding_size or spec.hidden_size)
        first, last = (reader.table(module, vocab, width, self._dtype) for module in (modules[0], modules[-1]))
        embedding = self._pack(first) if shard.needs_embedding else None
        if not shard.is_last_stage:
            return embedding, None
        bias = reader.read(self._names.head, vocab, parameter="bias") if spec.has_head_bias else None
        # Like transformers, trust a saved head that differs over a config that calls it tied.
        is_shared = spec.tied_head and bias is None and (len(modules) == 1 or first.equals(last))
        head = embedding if embedding and is_shared else self._pack(last, bias)
        return embedding, replace(head, soft_cap=spec.logit_cap or 0.0)

    def _block(self, block: BlockSpec, number: int) -> BlockWeights:
        def norm(module: str | None) -> Norm | None:
            if module is None:
                return None
            return replace(self._norm(module.format(number)), replaces_residual=self._spec.norm.replaces_residual)

        split = self._shard.split
        return BlockWeights(
            norm=norm(block.names.norm),
            matrices={key: self._matrix(matrix.in_layer(number)) for key, matrix in block.matrices(split).items()},
            tensors={key: self._tensor(tensor, number) for key, tensor in block.tensors(split).items()},
            update_norm=norm(block.names.update_norm),
            joint_norm=norm(block.names.joint_norm),
            matrix_sets={key: self._matrix_set(each, number) for key, each in block.matrix_sets(split).items()},
        )

    def _matrix(self, matrix: MatrixSpec, dtype: torch.dtype | None = None) -> Matrix:
        read, inputs, outputs, bias = self._reader.read, matrix.inputs, matrix.outputs, None
        if matrix.is_table:
            return self._pack(self._reader.table(*outputs[0], inputs, self._dtype))
        if self._names.is_transposed:
            runs = [read(module, inputs, axis).T for module, axis in outputs]
        else:
            runs = [read(module, axis, inputs) for module, axis in outputs]
        if matrix.has_bias:
            bias = matrix.join([read(module, axis, parameter="bias") for module, axis in outputs])
        return self._pack_as(matrix, matrix.join(runs).to(dtype), bias)

    def _matrix_set(self, matrices: MatrixSetSpec, number: int) -> MatrixSet:
        """Loads a set member by member, so that no more than one is ever in memory twice."""
        members, fused = [member.in_layer(number) for member in matrices.members], matrices.fused
        if fused is None or self._reader.find(first := members[0].outputs[0][0]):
            # One kernel reads them all, so they need one type.
            dtype = self._reader.common_dtype(module for member in members for module, _ in member.outputs)
            return self._kernels.make_set([self._matrix(member, dtype) for member in members])
        fused = replace(fused, module=fused.module.format(number))
        if not self._reader.find(fused.module, fused.parameter):
            raise ModelError(
                f"{self._checkpoint.name} has no tensor {fused.module}.{fused.parameter} or {first}.weight"
            )
        experts = zip(fused.experts.held, members, strict=True)
        return self._kernels.make_set([self._fused_expert(fused, expert, member) for expert, member in experts])

    def _fused_expert(self, fused: FusedExperts, expert: int, matrix: MatrixSpec) -> Matrix:
        read, own = self._reader.read, Axis(fused.experts.size, range(expert, expert + 1))
        count, (size, held) = len(matrix.outputs), matrix.outputs[0][1]  # a gate and an up projection are cut alike

        def own_rows(rows: Tensor) -> Tensor:
            if fused.is_interleaved:
                parts = torch.unflatten(rows, 0, (size, count)).transpose(0, 1)
            else:
                parts = torch.unflatten(rows, 0, (count, size))
            return parts[:, held.start : held.stop].flatten(0, 1)

        outputs, bias = whole(count * size), None
        if fused.is_transposed:
            weight = read(fused.module, own, matrix.inputs, outputs, parameter=fused.parameter)[0].T
        else:
            weight = read(fused.module, own, outputs, matrix.inputs, parameter=fused.parameter)[0]
        if matrix.has_bias:
            bias = own_rows(read(fused.module, own, outputs, parameter=f"{fused.parameter}_bias")[0])
        return self._pack_as(matrix, own_rows(weight), bias)

    def _pack_as(self, matrix: MatrixSpec, weight: Tensor, bias: Tensor | None) -> Matrix:
        stored = StoredMatrix.from_floats(weight.T if matrix.is_reversed else weight, self._format)
        if matrix.at_least == "float32":
            stored = StoredMatrix(FLOAT32, weight, is_exact=True)
        elif matrix.at_least:
            stored = StoredMatrix(FLOAT_FORMATS[weight.dtype], weight)
        return replace(self._kernels.pack(stored, bias, matrix.activation, matrix.gated), gate_clamp=matrix.gate_clamp)

    def _pack(self, weight: Weights, bias: Tensor | None = None) -> Matrix:
        return self._kernels.pack(StoredMatrix.from_floats(weight, self._format), bias)

    def _tensor(self, tensor: TensorSpec, number: int) -> Tensor:
        """Loads a block's small tensor. Layers that name the same one share it, as T5's do their position biases."""
        tensor = tensor._replace(module=tensor.module.format(number))
        if tensor not in self._tensors:
            stored = self._reader.read(tensor.module, *tensor.axes, parameter=tensor.parameter)
            self._tensors[tensor] = self._floats(stored)
        return self._tensors[tensor]

    def _norm(self, module: str) -> Norm:
        kind, read, hidden = self._spec.norm, self._reader.read, self._hidden
        bias = self._floats(read(module, hidden, parameter="bias")) if kind.centered and kind.is_learned else None
        gain = self._floats(read(module, hidden) if kind.is_learned else torch.ones(hidden.size))
        return Norm(gain + kind.gain_offset, bias, kind.eps, kind.centered)

    def _floats(self, tensor: Tensor) -> Tensor:
        return tensor.contiguous().to(self._kernels.device, torch.float32, copy=True)
