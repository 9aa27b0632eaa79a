"""The dense feed-forward block, with or without a gate. The ranks divide its inner width."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tokenloom.api.errors import ModelError
from tokenloom.kernels.interface import Activation
from tokenloom.models.blocks.base import Block, BlockNames, BlockSpec, BlockWeights, Buffer, BuildContext, ForwardPass
from tokenloom.models.cache import Cache
from tokenloom.models.matrix import LoraTarget, MatrixSpec, merged_outputs
from tokenloom.models.split import Split, whole

# By the names that transformers gives them.
ACTIVATIONS = {
    "linear": Activation.NONE,
    **dict.fromkeys(["silu", "swish"], Activation.SILU),
    **dict.fromkeys(["gelu", "gelu_python"], Activation.GELU),
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_accurate"], Activation.GELU_TANH),
    **dict.fromkeys(["gelu_pytorch_tanh", "gelu_python_tanh"], Activation.GELU_TANH),
    "quick_gelu": Activation.GELU_QUICK,
    "gelu_10": Activation.GELU_CLIPPED,
    "relu2": Activation.RELU_SQUARED,
    "relu6": Activation.RELU_6,
    "leaky_relu": Activation.RELU_LEAKY,
    **{name: Activation[name.upper()] for name in ("relu", "sigmoid", "tanh", "mish", "hardswish", "laplace")},
}

# TensorRT-LLM's LoRA module ids. Its mlp_h_to_4h is Hugging Face's gate_proj, and its mlp_gate is up_proj.
MLP_H_TO_4H, MLP_4H_TO_H, MLP_GATE = 5, 6, 7


def activation_of(config: Any, field: str) -> Activation:
    """Returns the activation that a field of the config names, or raises ModelError."""
    if (name := getattr(config, field)) not in ACTIVATIONS:
        raise ModelError(f"{field}={name!r} is not supported; these are: {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


@dataclass(frozen=True, kw_only=True)
class MlpNames(BlockNames):
    """The names of an MLP's modules in a checkpoint."""

    up: tuple[str, ...]  # the gate and then the up projection, or one module
    out: str


@dataclass(frozen=True, kw_only=True)
class MlpSpec(BlockSpec):
    """Describes `out(activation(up(x)))`, or with a gate `out(activation(gate(x)) * up(x))`."""

    names: MlpNames
    inner_size: int
    activation: Activation
    gated: bool = False
    has_up_bias: bool = False
    has_out_bias: bool = False

    def matrices(self, split: Split) -> dict[str, MatrixSpec]:
        size, hidden, inner = self.inner_size, whole(self.hidden_size), split.cut(self.inner_size)
        up_ids = {MLP_H_TO_4H: range(size)} | ({MLP_GATE: range(size, 2 * size)} if self.gated else {})
        return {
            "up": MatrixSpec(
                merged_outputs(self.names.up, [inner] * (1 + self.gated)),
                hidden,
                self.has_up_bias,
                self.activation,
                self.gated,
                lora=LoraTarget(up_ids),
            ),
            "out": MatrixSpec(
                [(self.names.out, hidden)],
                inner,
                self.has_out_bias and split.tp_rank == 0,  # the ranks' results are summed, so only one adds it
                lora=LoraTarget({MLP_4H_TO_H: hidden.held}),
            ),
        }

    def buffers(self, split: Split) -> list[Buffer]:
        return [Buffer("mlp_inner", len(split.cut(self.inner_size).held))]

    def build(self, weights: BlockWeights, context: BuildContext) -> Block:
        return MlpBlock(weights, *self.buffers(context.split))


class MlpBlock(Block):
    """Runs the MLP. The activation and the gate are part of the first matrix's kernel."""

    def __init__(self, weights: BlockWeights, inner: Buffer) -> None:
        super().__init__(weights)
        self._inner = inner

    def forward(self, x: Tensor, forward_pass: ForwardPass, cache: Cache) -> Tensor:
        forward_pass.linear(x, self.weights.matrices["up"], inner := forward_pass.buffer(self._inner))
        return inner
