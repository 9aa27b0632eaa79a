"""Describes a model's architecture as plain data. A family translates a config into a `ModelSpec`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import prod

from tokenloom.models.blocks.base import BlockSpec, NormSpec, TensorSpec
from tokenloom.models.cache import StateSpec
from tokenloom.models.matrix import MatrixSpec
from tokenloom.models.positions import TypedPositions
from tokenloom.models.split import Split


@dataclass(frozen=True)
class StackNames:
    """The names of the modules outside the layers, without `.weight` or `.bias`. None means that there is none."""

    prefix: str  # of every name, though a checkpoint of the model without its head leaves it out
    embedding: str
    final_norm: str | None
    head: str | None = "lm_head"
    positions: str | None = None
    embedding_norm: str | None = None
    projections: tuple[str, str] | None = None  # from the embedding's width to the layers', and back
    aliases: dict[str, tuple[str, ...]] = field(default_factory=dict)  # other names that a module is saved under
    other_prefixes: tuple[str, ...] = ()
    renamings: tuple[tuple[str, str], ...] = ()  # parts of a tensor's name, each with another spelling
    unread: frozenset[str] = frozenset()  # stored modules that are never run, such as a vision tower
    is_transposed: bool = False  # the layers' matrices are stored as [inputs, outputs]
    first_position: int = 0  # the row of `positions` that belongs to position 0

    @property
    def prefixes(self) -> tuple[str, ...]:
        """All that may stand before a module's name, with the likeliest first."""
        return self.prefix, *self.other_prefixes, ""

    def is_unread(self, name: str) -> bool:
        dotted = f".{name}."
        return any(f".{module}." in dotted for module in self.unread)


@dataclass(frozen=True)
class LayerSpec:
    """A layer is a sequence of blocks: usually a mixer, such as attention, and then a feed-forward block."""

    blocks: tuple[BlockSpec, ...]
    # In a parallel layer all blocks read the layer's input, and one that has no norm shares that of the block before.
    is_parallel: bool = False
    scalar: TensorSpec | None = None  # multiplies the residual after the last block


@dataclass(frozen=True)
class ModelSpec:
    """A stack of layers, with the embedding before it and the head after it."""

    names: StackNames
    vocab_size: int
    max_positions: int | None  # None where the weights set no limit
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    norm: NormSpec
    tied_head: bool
    has_head_bias: bool = False
    embedding_size: int | None = None  # if it is projected to the hidden size
    embedding_scale: float = 1.0
    output_scale: float = 1.0  # of the final norm's result
    logit_cap: float | None = None
    # Ranks cut a matrix's inputs only at multiples of this, which stored scales require. It is 1 for float weights,
    # even if they are quantised at load, since each rank then makes groups of its own part.
    scale_group: int = 1
    encoder: "ModelSpec | None" = None  # a stack with no head, which takes a whole encoder input at once
    start_token_id: int | None = None  # of a decoder that has an encoder
    is_bidirectional: bool = False  # a token sees all of its text, as in an encoder
    typed_positions: TypedPositions | None = None
    classifier: tuple[str, str] | None = None  # the two linear layers that a cross-encoder's checkpoint adds

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def blocks(self) -> list[BlockSpec]:
        """The blocks of all layers, in the order in which they run."""
        return [block for layer in self.layers for block in layer.blocks]

    @property
    def num_position_rows(self) -> int:
        """The length of the table of learned positions, or 0 if there is none."""
        if self.typed_positions:
            return self.typed_positions.num_rows
        return (self.max_positions or 0) if self.names.positions else 0

    @property
    def is_recurrent(self) -> bool:
        """Whether some block keeps a recurrent state."""
        return any(isinstance(block.cache_spec(Split()), StateSpec) for block in self.blocks)

    @property
    def long_rope_after(self) -> int | None:
        """The length past which LongRoPE gives all of a sequence other angles, or None in a model without it."""
        lengths = (block.rope.long_rope_after for block in self.blocks if block.rope)
        return next(filter(None, lengths), None)

    @property
    def max_scaled_positions(self) -> int | None:
        """The longest sequence that the model can take with RoPE's scaling, or None where the weights set no limit."""
        scaled = min((block.rope.scaled_length for block in self.blocks if block.rope), default=0)
        return max(self.max_positions, scaled) if self.max_positions else None

    @property
    def widest_lora_module(self) -> int:
        """The largest sum of inputs and outputs among the modules that an adapter can change, or 0 if there is none."""
        targets = [(matrix.inputs.size, matrix.lora.module_ids) for matrix in self._matrices() if matrix.lora]
        return max((inputs + len(outputs) for inputs, ids in targets for outputs in ids.values()), default=0)

    @property
    def named_matrices(self) -> list[MatrixSpec]:
        """The whole matrices of all layers, under their modules' own names. Members of sets are left out."""
        return [
            matrix.in_layer(number)
            for number, layer in enumerate(self.layers)
            for block in layer.blocks
            for matrix in block.matrices(Split()).values()
        ]

    @property
    def routers(self) -> set[str]:
        """The names of the modules that choose experts."""
        return {module for matrix in self.named_matrices if matrix.at_least for module in matrix.modules}

    @property
    def num_matrix_weights(self) -> int:
        """The number of weights in the layers' matrices, the embedding and the head, those of an encoder included."""
        num_tables = 1 if self.tied_head or self.names.head is None else 2
        tables = num_tables * self.vocab_size * (self.embedding_size or self.hidden_size)
        matrices = self._matrices() + (self.encoder._matrices() if self.encoder else [])
        return tables + sum(prod(matrix.shape) for matrix in matrices)

    def with_windows(self, window_of: Callable[[int], int | None], max_seq_len: int) -> "ModelSpec":
        """Returns the model with the attention of each layer limited to the window `window_of(the layer's number)`."""
        layers = (
            replace(layer, blocks=tuple(block.with_window(window_of(number), max_seq_len) for block in layer.blocks))
            for number, layer in enumerate(self.layers)
        )
        return replace(self, layers=tuple(layers))

    def with_scale_group(self, size: int) -> "ModelSpec":
        return replace(self, scale_group=size, encoder=self.encoder and self.encoder.with_scale_group(size))

    def _matrices(self) -> list[MatrixSpec]:
        return [matrix for block in self.blocks for matrix in block.all_matrices(Split())]
