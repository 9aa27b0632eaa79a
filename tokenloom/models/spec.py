"""What tells one stack of layers from another. A family's file translates its config into this."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from tokenloom.api.errors import ModelError
from tokenloom.kernels.interface import Activation
from tokenloom.models.positions import Buckets, Rope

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
ATTENTION, MLP = frozenset({"qkv", "attention_out"}), frozenset({"mlp_in", "mlp_out"})


@dataclass(frozen=True)
class WeightNames:
    """Module names, without `.weight` or `.bias`. In those of a layer, `{}` is its number. None leaves a part out."""

    prefix: str  # which checkpoints of the bare model leave out
    embedding: str
    attention_norm: str
    qkv: tuple[str, ...]  # three modules, or one that holds all three
    attention_out: str
    mlp_norm: str | None  # without it, a parallel MLP reads what attention does
    mlp_in: tuple[str, ...]  # gate and up, or one module
    mlp_out: str
    final_norm: str | None
    head: str | None = "lm_head"
    positions: str | None = None
    embedding_norm: str | None = None
    projections: tuple[str, str] | None = None  # from the embedding's width to the layers', and back
    head_norms: tuple[str, str] | None = None  # of each query and each key
    update_norms: tuple[str, str] | None = None  # of what attention and the MLP add to the residual
    distance_bias: str | None = None
    cross: tuple[str, ...] = ()  # attention to an encoder: its norm, query, key, value and output
    aliases: dict[str, tuple[str, ...]] = field(default_factory=dict)  # other names that a module is saved under

    transposed: bool = False  # a layer's matrices are stored [inputs, outputs]
    qkv_by_head: bool = False  # one module has each head's query, key and value together
    first_position: int = 0  # the row of position 0


@dataclass(frozen=True)
class NormSpec:
    eps: float
    centered: bool = False  # LayerNorm, with a bias; or RMSNorm
    is_learned: bool = True
    gain_offset: float = 0.0  # added to the stored gains
    replaces_residual: bool = False  # within a layer
    comes_after: bool = False  # so the norm before a layer's attention is stored with the layer before


@dataclass(frozen=True)
class LayerSpec:
    scale: float
    rope: Rope | None = None
    window: int | None = None


@dataclass(frozen=True)
class ModelSpec:
    names: WeightNames
    vocab_size: int
    max_positions: int | None  # None where the weights set no limit
    hidden_size: int
    mlp_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    layers: tuple[LayerSpec, ...]
    activation: Activation
    norm: NormSpec
    tied_head: bool
    gated: bool = False
    biased: frozenset[str] = frozenset()  # the matrices that have a bias, by their field in `names`
    is_parallel: bool = False  # the MLP reads the residual as it was before attention
    embedding_size: int | None = None  # if it is projected
    embedding_scale: float = 1.0
    output_scale: float = 1.0
    attention_cap: float | None = None
    logit_cap: float | None = None
    alibi_slopes: Tensor | None = None
    buckets: Buckets | None = None
    encoder: "ModelSpec | None" = None  # the same stack with no head, run on the whole source at once
    start_token_id: int | None = None  # of a decoder that has an encoder

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise ModelError(f"num_key_value_heads={self.num_kv_heads} does not divide the {self.num_heads} heads")
        if any(layer.rope and 2 * len(layer.rope.frequencies) > self.head_size for layer in self.layers):
            raise ModelError(f"its RoPE is wider than its heads of {self.head_size}")

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def long_rope_after(self) -> int | None:
        """The length past which a sequence has other RoPE angles."""
        return next(
            (layer.rope.long_rope_after for layer in self.layers if layer.rope and layer.rope.long_rope_after), None
        )

    @property
    def max_reach(self) -> int | None:
        """The longest sequence that the model can take, with RoPE's scaling. None where the weights set no limit."""
        reach = min(layer.rope.reach if layer.rope else 0 for layer in self.layers)
        return max(self.max_positions, reach) if self.max_positions else None

    @property
    def widest_lora_module(self) -> int:
        """The largest sum of inputs and outputs among the modules that an adapter can change."""
        return self.hidden_size + max(self.mlp_size, (self.num_heads + 2 * self.num_kv_heads) * self.head_size)

    def with_windows(self, window_of: Callable[[int], int | None], max_seq_len: int) -> "ModelSpec":
        """Gives each layer the narrower of its own window and `window_of(its number)`, unless no sequence fills it."""
        layers = []
        for number, layer in enumerate(self.layers):
            windows = [each for each in (layer.window, window_of(number)) if each and each < max_seq_len]
            layers.append(replace(layer, window=min(windows, default=None)))
        return replace(self, layers=tuple(layers))

    @property
    def num_matrix_weights(self) -> int:
        attention = 2 * (self.num_heads + self.num_kv_heads) * self.head_size * (2 if self.names.cross else 1)
        layers = self.hidden_size * self.num_layers * (attention + (2 + self.gated) * self.mlp_size)
        num_tables = 0 if self.names.head is None else 1 if self.tied_head else 2
        tables = num_tables * self.vocab_size * (self.embedding_size or self.hidden_size)
        return layers + tables + (self.encoder.num_matrix_weights if self.encoder else 0)


def activation_of(config: Any, field: str) -> Activation:
    if (name := getattr(config, field)) not in ACTIVATIONS:
        raise ModelError(f"{field}={name!r} is not supported; these are: {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]
