"""Defines what every kind of block provides, and what the stack gives it in return.

A block reads the normed residual and computes an update to it. The stack applies the norms and sums the ranks' updates;
all that happens in between belongs to the block. (A block of a layer has nothing to do with a block of the KV cache.)

A kind of block is two classes. Its `BlockSpec` is plain data that a family makes from a config, and that answers all
questions which come up before a weight is read. Its `Block` holds one rank's weights and calls the kernels.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from tokenloom.kernels.interface import Batch, Kernels, Matrix, MatrixSet, Norm
from tokenloom.models.blocks.uses import AttentionUse, RowUse
from tokenloom.models.cache import Cache, CacheSpec, StateSpec
from tokenloom.models.matrix import MatrixSetSpec, MatrixSpec
from tokenloom.models.positions import Rope, RopeTable
from tokenloom.models.split import Axis, Split

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class BlockNames:
    """The names of a block's modules in a checkpoint, without `.weight` or `.bias`. `{}` is the layer's number."""

    norm: str | None  # of the block's input
    update_norm: str | None = None  # of its update, before that is added to the residual
    # If set, the block runs beside the one before it. Their normed updates are summed, and get this norm too.
    joint_norm: str | None = None


@dataclass(frozen=True)
class NormSpec:
    """The kind of norm that a model uses throughout."""

    eps: float
    centered: bool = False  # LayerNorm, which has a bias, and not RMSNorm
    is_learned: bool = True
    gain_offset: float = 0.0  # added to the stored gains
    replaces_residual: bool = False  # a block's update is added to its normed input, not to the residual before it


class TensorSpec(NamedTuple):
    """A small stored tensor that is not a linear layer's, such as a gain. It is loaded as float32."""

    module: str
    axes: tuple[Axis, ...]
    parameter: str = "weight"


class Buffer(NamedTuple):
    """Room for activations [tokens, width].

    All buffers of one name share their memory, so the blocks of a parallel layer must use different names.
    """

    name: str
    width: int
    dtype: torch.dtype | None = None  # if it is not the activations' type


# The tokens' scaled embeddings. The stack fills this on every stage in which a block lists it.
EMBEDDINGS = "embeddings"


@dataclass(frozen=True)
class BlockWeights:
    """One rank's loaded weights of a block, under the keys that its spec gave them."""

    norm: Norm | None
    matrices: dict[str, Matrix]
    tensors: dict[str, Tensor]
    update_norm: Norm | None
    joint_norm: Norm | None
    matrix_sets: dict[str, MatrixSet]


class Memo:
    """Holds values that several blocks need and only the first should make."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Returns the value under `key`, and calls `make` for it if there is none yet."""
        if key not in self._values:
            self._values[key] = make()
        value: T = self._values[key]
        return value


@dataclass(frozen=True)
class BuildContext:
    """What the blocks of one stack are built with, besides their own weights."""

    kernels: Kernels
    split: Split
    norm: NormSpec
    max_seq_len: int
    long_rope_after: int | None
    shared: Memo = field(default_factory=Memo)  # for what outlives a pass, such as a table of biases
    rope_tables: dict[Rope, RopeTable] = field(default_factory=dict)

    def rope_table(self, rope: Rope) -> Tensor:
        """Returns the table of angles on the device. Blocks with the same `rope` share it."""
        if rope not in self.rope_tables:
            self.rope_tables[rope] = RopeTable(rope, self.kernels, self.max_seq_len, self.long_rope_after)
        return self.rope_tables[rope].angles

    def rms_norm(self, gains: Tensor, eps: float | None = None) -> Norm:
        """Returns an RMSNorm with these stored gains, by default with the model's epsilon."""
        return Norm(gains + self.norm.gain_offset, None, self.norm.eps if eps is None else eps, centered=False)


@dataclass(frozen=True)
class ForwardPass:
    """What the blocks of one stack run with, for one batch."""

    kernels: Kernels
    batch: Batch
    cross_batch: Batch | None  # the same tokens, with the rows and lengths of their encoder inputs
    memory: dict[str, Tensor]  # by `Buffer.name`, large enough for any batch
    shared: Memo = field(default_factory=Memo)  # for what depends on this batch, such as attention's plan

    def buffer(self, buffer: Buffer) -> Tensor:
        """Returns the buffer's rows for this batch."""
        return self.shared.once(buffer, lambda: self.memory[buffer.name][: len(self.batch.tokens), : buffer.width])

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        """Applies a matrix, with each token's LoRA adapter if it is a LoRA target."""
        self.kernels.linear(x, matrix, out, self.batch.lora_slots)

    def normalize(self, x: Tensor, norm: Norm | None, out: Tensor) -> None:
        """Writes the norm of x to `out`, which may be x. Without a norm, it copies."""
        self.kernels.add_norm(None, x, norm, out)


@dataclass(frozen=True, kw_only=True)
class BlockSpec(ABC):
    """Describes a block of the whole model. A method that takes a `Split` answers for that rank's part of it."""

    names: BlockNames
    hidden_size: int
    rope: Rope | None = None  # of a block that rotates by position, which sets limits to the model's length

    @abstractmethod
    def matrices(self, split: Split) -> dict[str, MatrixSpec]:
        """Returns the linear layers to load, by keys of the block's choice. `Block.project` applies "out"."""

    @abstractmethod
    def buffers(self, split: Split) -> list[Buffer]:
        """Returns the buffers that a forward pass writes."""

    @abstractmethod
    def build(self, weights: BlockWeights, context: BuildContext) -> "Block":
        """Makes the block that runs on these weights."""

    def matrix_sets(self, split: Split) -> dict[str, MatrixSetSpec]:
        """Returns the sets of matrices to load, such as one for each expert."""
        return {}

    def all_matrices(self, split: Split) -> list[MatrixSpec]:
        """Returns the `matrices` and the members of the `matrix_sets`."""
        members = (member for each in self.matrix_sets(split).values() for member in each.members)
        return [*self.matrices(split).values(), *members]

    def tensors(self, split: Split) -> dict[str, TensorSpec]:
        """Returns the tensors to load besides the linear layers and the norms in `names`."""
        return {}

    def cache_spec(self, split: Split) -> CacheSpec | StateSpec | None:
        """Returns what the block keeps from one step to the next, if anything."""
        return None

    def attention_use(self, split: Split) -> AttentionUse | None:
        """Returns how the block calls the attention kernels on its cache, if it does."""
        return None

    def row_uses(self, split: Split) -> list[RowUse]:
        """Returns how the block calls the other kernels, apart from those that apply its `matrices`."""
        return []

    def check_tp_size(self, tp_size: int) -> None:  # noqa: B027
        """Raises InvalidArgumentError if the block cannot be divided among this many ranks."""

    def with_window(self, window: int | None, max_seq_len: int) -> "BlockSpec":
        """Returns the block limited to the latest `window` positions. One that has no window returns itself."""
        return self


class Block(ABC):
    """Runs one rank's part of a block.

    Its methods only call kernels on the pass's buffers, and never look at a value, so that a back end can capture them.
    """

    def __init__(self, weights: BlockWeights) -> None:
        self.weights = weights

    def plan(self, forward_pass: ForwardPass) -> None:  # noqa: B027
        """Prepares what depends on the batch alone. The stack calls this on every block before the first one runs."""

    @abstractmethod
    def forward(self, x: Tensor, forward_pass: ForwardPass, cache: Cache) -> Tensor:
        """Computes the block's inner activations from the normed residual x [tokens, hidden size]."""

    def write_cache(self, x: Tensor, forward_pass: ForwardPass, cache: Cache) -> None:
        """Stores the keys and values that `forward` would, and need do no more. It must leave x as it is.

        The stack calls this on the last block that has keys and values, and then `forward` for only some of the tokens.
        """
        self.forward(x, forward_pass, cache)

    def project(self, inner: Tensor, forward_pass: ForwardPass, update: Tensor) -> None:
        """Turns the result of `forward` into this rank's addend of the update [tokens, hidden size].

        It is apart from `forward` because, in a parallel layer, every block reads the residual before any writes to it.
        """
        forward_pass.linear(inner, self.weights.matrices["out"], update)

    def store_encoder_output(self, encoded: Tensor, forward_pass: ForwardPass, cache: Cache) -> None:  # noqa: B027
        """Caches what the block needs of the encoder's output [tokens, hidden size]. The pass is the encoder's."""
