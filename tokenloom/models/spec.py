"""What tells one decoder from another. A family's file translates its config into this."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tokenloom.api.errors import ModelError
from tokenloom.kernels.interface import Activation

ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_python": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_fast": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "relu": Activation.RELU,
}


@dataclass(frozen=True)
class WeightNames:
    """Module names, without `.weight` or `.bias`. In those of a layer, `{}` is its number."""

    prefix: str  # which checkpoints of the bare model leave out
    embedding: str
    attention_norm: str
    qkv: tuple[str, ...]  # three modules, or one that holds all three
    attention_out: str
    mlp_norm: str
    mlp_in: tuple[str, ...]  # gate and up, or up alone
    mlp_out: str
    final_norm: str
    positions: str | None = None
    head: str = "lm_head"
    transposed: bool = False  # a layer's matrices are stored [inputs, outputs]


@dataclass(frozen=True)
class Rope:
    frequencies: Tensor  # [pairs] float32
    magnitude: float = 1.0

    def table(self, num_positions: int) -> Tensor:
        """[positions, 2, pairs]. Angles round to float32, as in training; float64 keeps the rest length-independent."""
        angles = (torch.arange(num_positions, dtype=torch.float32)[:, None] * self.frequencies).double()
        return (torch.stack([angles.cos(), angles.sin()], dim=1) * self.magnitude).float()


@dataclass(frozen=True)
class DecoderSpec:
    names: WeightNames
    vocab_size: int
    max_positions: int
    hidden_size: int
    mlp_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    attention_scales: tuple[float, ...]  # by layer
    activation: Activation
    norm_eps: float
    layer_norm: bool  # or RMSNorm
    attention_bias: bool
    mlp_bias: bool
    tied_head: bool
    rope: Rope | None = None

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise ModelError(f"num_key_value_heads={self.num_kv_heads} does not divide the {self.num_heads} heads")

    @property
    def num_layers(self) -> int:
        return len(self.attention_scales)

    @property
    def num_matrix_weights(self) -> int:
        attention = 2 * (self.num_heads + self.num_kv_heads) * self.head_size
        mlp = (len(self.names.mlp_in) + 1) * self.mlp_size
        return self.hidden_size * (self.num_layers * (attention + mlp) + (1 if self.tied_head else 2) * self.vocab_size)


def activation_of(config: Any, field: str) -> Activation:
    if (name := getattr(config, field)) not in ACTIVATIONS:
        raise ModelError(f"{field}={name!r} is not supported; these are: {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def rope_of(config: Any, head_size: int) -> Rope:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    # Dynamic scaling only sets in past max_position_embeddings, which no sequence here may reach.
    kinds = "default", "dynamic", "linear", "llama3", "yarn"
    kind = config.rope_parameters["rope_type"]
    if kind not in kinds:
        raise ModelError(f"rope_type={kind!r} is not supported; these are: {', '.join(kinds)}")
    if kind == "default":
        return Rope(1.0 / config.rope_parameters["rope_theta"] ** (torch.arange(0, head_size, 2).float() / head_size))
    return Rope(*ROPE_INIT_FUNCTIONS[kind](config))
