"""What Gated DeltaNet and Mamba-2 share: a projection, a short convolution, a recurrence, and a gated norm.

Mamba-2's C, B and x are called queries, keys and values here, and its groups key heads. The ranks divide the key heads.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from tokenloom.api.errors import InvalidArgumentError, ModelError
from tokenloom.kernels.interface import Convolution, GatedNorm, Recurrence
from tokenloom.models.blocks.base import (
    Block,
    BlockNames,
    BlockSpec,
    BlockWeights,
    Buffer,
    BuildContext,
    ForwardPass,
    TensorSpec,
)
from tokenloom.models.blocks.convolution import Taps
from tokenloom.models.blocks.uses import GatedNormUse, RecurrenceUse, RowUse
from tokenloom.models.cache import Cache, StateSpec
from tokenloom.models.matrix import BY_NAME_ONLY, MatrixSpec
from tokenloom.models.split import Axis, Split, whole


class Part(NamedTuple):
    """What one rank computes of a recurrent block."""

    key_heads: Axis
    heads: Axis
    keys: Axis  # the features of its queries, or of its keys
    values: Axis  # of its values, its gate and its results
    projected: Axis  # those of the results that it projects


@dataclass(frozen=True, kw_only=True)
class RecurrentNames(BlockNames):
    """The names of a recurrent block's modules in a checkpoint."""

    owner: str  # of the parameters `A_log` and `dt_bias`, and of the modules `norm` and `out_proj`


@dataclass(frozen=True, kw_only=True)
class RecurrentSpec(BlockSpec):
    """Describes a recurrent block, but for its rule and for how its checkpoint lays out the projection."""

    names: RecurrentNames
    num_heads: int
    num_key_heads: int
    key_size: int
    value_size: int
    taps: Taps
    eps: float
    has_bias: bool = False  # in both linear layers
    step_limits: tuple[float, float] = 0.0, math.inf

    def __post_init__(self) -> None:
        if self.num_key_heads < 1 or self.num_heads % self.num_key_heads:
            raise ModelError(f"its {self.num_heads} recurrent heads do not divide into {self.num_key_heads} groups")

    @property
    @abstractmethod
    def is_delta(self) -> bool:
        """Whether it has DeltaNet's rule and norm, and not Mamba-2's."""

    @abstractmethod
    def projections(self, part: Part) -> list[tuple[str, Axis]]:
        """Returns the stored outputs that give the queries, keys, values, the gate, the steps and any strengths."""

    @abstractmethod
    def channels(self, part: Part) -> list[Axis]:
        """Returns the convolution's channels for the queries, the keys and the values."""

    def part(self, split: Split) -> Part:
        """Returns a rank's part. The ranks that share a key head all compute it, and divide only its projection."""
        heads_each = self.num_heads // self.num_key_heads
        key_heads, projected = split.cut_groups(self.num_key_heads, heads_each * self.value_size)
        heads = key_heads.scaled(heads_each)
        return Part(key_heads, heads, key_heads.scaled(self.key_size), heads.scaled(self.value_size), projected)

    def matrices(self, split: Split) -> dict[str, MatrixSpec]:
        hidden, part = whole(self.hidden_size), self.part(split)
        out = [(f"{self.names.owner}.out_proj", hidden)]
        return {
            "in": MatrixSpec(self.projections(part), hidden, self.has_bias, lora=BY_NAME_ONLY),
            "out": MatrixSpec(out, part.projected, self.has_bias and split.tp_rank == 0, lora=BY_NAME_ONLY),
        }

    def tensors(self, split: Split) -> dict[str, TensorSpec]:
        owner, part = self.names.owner, self.part(split)
        by_head = ["A_log", "dt_bias"] if self.is_delta else ["A_log", "dt_bias", "D"]
        gains = TensorSpec(f"{owner}.norm", (whole(self.value_size) if self.is_delta else part.values,))
        tensors = {name: TensorSpec(owner, (part.heads,), name) for name in by_head}
        return tensors | {"gains": gains} | self.taps.tensors(self.channels(part))

    def buffers(self, split: Split) -> list[Buffer]:
        part = self.part(split)
        return [
            Buffer("projected", self.matrices(split)["in"].shape[0]),
            Buffer("convolved", self.taps.use(self.channels(part)).width),
            Buffer("recurred", len(part.values.held)),
        ]

    def cache_spec(self, split: Split) -> StateSpec:
        part = self.part(split)
        return StateSpec(self._recurrence_use(part).state_size + self.taps.use(self.channels(part)).state_size)

    def row_uses(self, split: Split) -> list[RowUse]:
        part = self.part(split)
        return [self.taps.use(self.channels(part)), self._recurrence_use(part), self._norm_use(part)]

    def check_tp_size(self, tp_size: int) -> None:
        if tp_size > self.num_heads:
            raise InvalidArgumentError(
                f"tensor_parallel_size={tp_size}: the model has {self.num_heads} recurrent heads"
            )

    def build(self, weights: BlockWeights, context: BuildContext) -> Block:
        part, tensors = self.part(context.split), weights.tensors
        rates = tensors["A_log"].double().exp().float()
        recurrence = self._recurrence_use(part).build(rates, tensors["dt_bias"], tensors.get("D"))
        gains = tensors["gains"].repeat(len(part.heads.held) if self.is_delta else 1)
        first = part.projected.held.start - part.values.held.start
        return RecurrentBlock(
            weights,
            self.taps.build(self.channels(part), tensors),
            recurrence,
            self._norm_use(part).build(gains),
            slice(first, first + len(part.projected.held)),
            self.buffers(context.split),
        )

    def _recurrence_use(self, part: Part) -> RecurrenceUse:
        counts = len(part.heads.held), len(part.key_heads.held)
        return RecurrenceUse(*counts, self.key_size, self.value_size, self.is_delta, *self.step_limits)

    def _norm_use(self, part: Part) -> GatedNormUse:
        """DeltaNet norms each head and then gates. Mamba-2 gates, and then norms all heads of a key head together."""
        heads_together = 1 if self.is_delta else self.num_heads // self.num_key_heads
        return GatedNormUse(len(part.values.held), heads_together * self.value_size, self.eps, not self.is_delta)


class RecurrentBlock(Block):
    """Takes each sequence's state through its tokens. A state has the recurrence's part, and then the convolution's."""

    def __init__(
        self,
        weights: BlockWeights,
        convolution: Convolution,
        recurrence: Recurrence,
        norm: GatedNorm,
        own_results: slice,
        buffers: list[Buffer],
    ) -> None:
        super().__init__(weights)
        self._convolution, self._recurrence, self._norm = convolution, recurrence, norm
        self._own_results, self._buffers = own_results, buffers

    def forward(self, x: Tensor, forward_pass: ForwardPass, cache: Cache) -> Tensor:
        assert isinstance(cache, Tensor)
        kernels, batch = forward_pass.kernels, forward_pass.batch
        projected, convolved, recurred = map(forward_pass.buffer, self._buffers)
        qkv, gate, gates = projected.tensor_split([convolved.shape[1], convolved.shape[1] + recurred.shape[1]], dim=1)
        matrices, history = cache.tensor_split([recurred.shape[1] * self._recurrence.key_size], dim=1)
        forward_pass.linear(x, self.weights.matrices["in"], projected)
        kernels.convolve(qkv, batch, self._convolution, history, convolved)
        kernels.recur(convolved, gates, batch, self._recurrence, matrices, recurred)
        kernels.gated_norm(recurred, gate, self._norm)
        return recurred[:, self._own_results]
