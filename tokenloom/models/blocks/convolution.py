"""Short causal convolutions: the one that precedes a recurrence, and LFM2's block, which has nothing else."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom.api.errors import ModelError
from tokenloom.kernels.interface import Activation, Convolution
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
from tokenloom.models.blocks.uses import ConvolutionUse, RowUse, ScaleUse
from tokenloom.models.cache import Cache, StateSpec
from tokenloom.models.matrix import BY_NAME_ONLY, MatrixSpec, merged_outputs
from tokenloom.models.split import Axis, Split, whole


@dataclass(frozen=True)
class Taps:
    """A depthwise convolution. Its methods take the runs of its channels that a rank holds, in the kernels' order."""

    module: str
    count: int
    has_bias: bool = False
    activation: Activation = Activation.NONE

    def __post_init__(self) -> None:
        if self.count < 1:
            raise ModelError(f"its convolution has {self.count} taps")

    def tensors(self, runs: list[Axis]) -> dict[str, TensorSpec]:
        weights = {
            f"taps {i}": TensorSpec(self.module, (run, whole(1), whole(self.count))) for i, run in enumerate(runs)
        }
        biases = {f"tap bias {i}": TensorSpec(self.module, (run,), "bias") for i, run in enumerate(runs)}
        return weights | biases if self.has_bias else weights

    def use(self, runs: list[Axis]) -> ConvolutionUse:
        return ConvolutionUse(sum(len(run.held) for run in runs), self.count, self.has_bias, self.activation)

    def build(self, runs: list[Axis], tensors: dict[str, Tensor]) -> Convolution:
        def joined(name: str) -> Tensor:
            return torch.cat([tensors[f"{name} {i}"] for i in range(len(runs))])

        weights = joined("taps")[:, 0].T.contiguous()
        return Convolution(weights, joined("tap bias") if self.has_bias else None, self.activation)


@dataclass(frozen=True, kw_only=True)
class ShortConvolutionNames(BlockNames):
    """The names of a short convolution's linear modules in a checkpoint."""

    projection: str
    out: str


@dataclass(frozen=True, kw_only=True)
class ShortConvolutionSpec(BlockSpec):
    """Describes `out(C * convolution(B * x))`, where one projection gives B, C and x. The ranks divide the channels."""

    names: ShortConvolutionNames
    taps: Taps
    has_bias: bool = False  # in both linear modules

    def matrices(self, split: Split) -> dict[str, MatrixSpec]:
        names, hidden, channels = self.names, whole(self.hidden_size), split.cut(self.hidden_size)
        outputs = merged_outputs((names.projection,), [channels] * 3)
        return {
            "in": MatrixSpec(outputs, hidden, self.has_bias, lora=BY_NAME_ONLY),
            "out": MatrixSpec([(names.out, hidden)], channels, self.has_bias and split.tp_rank == 0, lora=BY_NAME_ONLY),
        }

    def tensors(self, split: Split) -> dict[str, TensorSpec]:
        return self.taps.tensors([split.cut(self.hidden_size)])

    def buffers(self, split: Split) -> list[Buffer]:
        width = self._use(split).width
        return [Buffer("projected", 3 * width), Buffer("convolved", width)]

    def cache_spec(self, split: Split) -> StateSpec:
        return StateSpec(self._use(split).state_size)

    def row_uses(self, split: Split) -> list[RowUse]:
        use = self._use(split)
        return [use, ScaleUse(use.width, use.width)]

    def build(self, weights: BlockWeights, context: BuildContext) -> Block:
        convolution = self.taps.build([context.split.cut(self.hidden_size)], weights.tensors)
        return ShortConvolutionBlock(weights, convolution, *self.buffers(context.split))

    def _use(self, split: Split) -> ConvolutionUse:
        return self.taps.use([split.cut(self.hidden_size)])


class ShortConvolutionBlock(Block):
    """Gates the input, convolves it over the last few positions, and gates the result."""

    def __init__(self, weights: BlockWeights, convolution: Convolution, projected: Buffer, convolved: Buffer) -> None:
        super().__init__(weights)
        self._convolution, self._projected, self._convolved = convolution, projected, convolved

    def forward(self, x: Tensor, forward_pass: ForwardPass, cache: Cache) -> Tensor:
        assert isinstance(cache, Tensor)
        kernels, convolved = forward_pass.kernels, forward_pass.buffer(self._convolved)
        forward_pass.linear(x, self.weights.matrices["in"], projected := forward_pass.buffer(self._projected))
        gate_in, gate_out, inputs = projected.chunk(3, dim=1)
        kernels.scale(inputs, gate_in)
        kernels.convolve(inputs, forward_pass.batch, self._convolution, cache, convolved)
        kernels.scale(convolved, gate_out)
        return convolved
