"""Loads a rank's shard of a model tensor by tensor, and packs it for a back end."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from tokenloom.kernels.formats import StoredMatrix, WeightFormat
from tokenloom.kernels.interface import Kernels, Matrix, MatrixSet, Norm
from tokenloom.models.blocks.base import BlockSpec, BlockWeights, TensorSpec
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.checkpoint.matrices import MatrixPlan, MatrixReader
from tokenloom.models.checkpoint.reader import Reader
from tokenloom.models.matrix import MatrixSetSpec, MatrixSpec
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
        """Prepares to load in `format`, or else as the weights are stored. A table of positions is never quantised."""
        self._checkpoint, self._shard, self._kernels, self._format = checkpoint, shard, kernels, format
        self._dtype = format.dtype if format and not format.is_quantized else None
        self._spec, self._names, self._reader = shard.spec, shard.spec.names, Reader(checkpoint, shard.spec.names)
        self._matrices, self._hidden = MatrixReader(checkpoint, shard.spec, format), whole(shard.spec.hidden_size)
        self._tensors: dict[TensorSpec, Tensor] = {}

    def load(self, on_layer: Callable[[], None] = lambda: None) -> StackWeights:
        """Loads the shard, with its part of the encoder, and calls `on_layer` after each layer."""
        weights = self._load_stack(on_layer)
        weights.embedding, weights.head = self._embedding_and_head()
        if self._spec.encoder:
            loader = type(self)(self._checkpoint, self._shard.of_encoder(), self._kernels, self._format)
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
            weights.positions = self._positions()
            if names.projections:
                weights.project_in = self._matrix(MatrixSpec([(names.projections[0], self._hidden)], embedded))
            if names.embedding_norm:
                weights.embedding_norm = replace(self._norm(names.embedding_norm), replaces_residual=True)
        if shard.is_last_stage:
            if names.final_norm:
                norm = self._norm(names.final_norm)
                weights.final_norm = replace(norm, weight=norm.weight * spec.output_scale)
            if names.projections:
                weights.project_out = self._matrix(MatrixSpec([(names.projections[1], embedded)], self._hidden))
        return weights

    def _positions(self) -> Matrix | None:
        """Loads the table of learned positions, if the model has one."""
        spec, names = self._spec, self._names
        if names.positions and (typed := spec.typed_positions):
            stored = (names.positions, typed.num_positions), (typed.module, typed.num_types)
            sums = typed.table(*(self._reader.read(name, whole(size), self._hidden) for name, size in stored))
            # On a GPU, the table has the type of the activations.
            return self._kernels.pack(StoredMatrix.from_floats(sums.to(self._kernels.dtype)))
        if names.positions and spec.max_positions:
            end = names.first_position + spec.max_positions
            rows = Axis(end, range(names.first_position, end))
            table = self._reader.run(names.positions, rows, self._hidden).floats(self._dtype)
            return self._kernels.pack(StoredMatrix.from_floats(table))
        return None

    def _embedding_and_head(self) -> tuple[Matrix | None, Matrix | None]:
        """Loads those of the two that this stage holds. A tied head shares the embedding's memory."""
        spec, shard = self._spec, self._shard
        first, last = self._matrices.plan_embedding_and_head(shard.vocab)
        embedding = self._load(first) if shard.needs_embedding else None
        if not shard.is_last_stage or self._names.head is None:
            return embedding, None
        vocab = Axis(spec.vocab_size, shard.vocab)
        bias = self._reader.read(self._names.head, vocab, parameter="bias") if spec.has_head_bias else None
        head = embedding if embedding and bias is None and self._is_tied(first, last) else self._head(last, bias)
        return embedding, replace(head, soft_cap=spec.logit_cap or 0.0)

    def _is_tied(self, embedding: MatrixPlan, head: MatrixPlan) -> bool:
        """Whether the head is the embedding. Like transformers, it trusts a saved head that differs over the config."""
        return self._spec.tied_head and (embedding is head or embedding.runs[0].floats().equals(head.runs[0].floats()))

    def _head(self, plan: MatrixPlan, bias: Tensor | None) -> Matrix:
        return self._kernels.pack(self._matrices.read(plan)[0], bias)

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

    def _matrix(self, matrix: MatrixSpec) -> Matrix:
        return self._load(self._matrices.plan(matrix))

    def _matrix_set(self, matrices: MatrixSetSpec, number: int) -> MatrixSet:
        """Loads a set member by member, so that no more than one is ever in memory twice."""
        return self._kernels.make_set([self._load(plan) for plan in self._matrices.plan_set(matrices, number)])

    def _load(self, plan: MatrixPlan) -> Matrix:
        matrix, parts, bias = plan.matrix, self._matrices.read(plan), self._matrices.read_bias(plan)
        biases = [None] * len(parts) if bias is None else bias.split_with_sizes([part.shape[0] for part in parts])
        packed = [
            self._kernels.pack(*pair, matrix.activation, matrix.gated) for pair in zip(parts, biases, strict=True)
        ]
        return Matrix.stacked(packed) if packed[1:] else replace(packed[0], gate_clamp=matrix.gate_clamp)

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
