"""GPT-J: attention and the MLP side by side on one norm, and RoPE on neighbouring elements."""

from typing import Any

from tokenloom.models.positions import Rope
from tokenloom.models.spec import MLP, LayerSpec, ModelSpec, NormSpec, WeightNames, activation_of

NAMES = WeightNames(
    prefix="transformer.",
    embedding="wte",
    attention_norm="h.{}.ln_1",
    qkv=("h.{}.attn.q_proj", "h.{}.attn.k_proj", "h.{}.attn.v_proj"),
    attention_out="h.{}.attn.out_proj",
    mlp_norm=None,
    mlp_in=("h.{}.mlp.fc_in",),
    mlp_out="h.{}.mlp.fc_out",
    final_norm="ln_f",
)


def describe(config: Any) -> ModelSpec:
    head_size = config.n_embd // config.n_head
    rope = Rope.plain(10_000, config.rotary_dim or head_size, is_interleaved=True)
    return ModelSpec(
        names=NAMES,
        vocab_size=config.vocab_size,
        max_positions=config.n_positions,
        hidden_size=config.n_embd,
        mlp_size=config.n_inner or 4 * config.n_embd,
        num_heads=config.n_head,
        num_kv_heads=config.n_head,
        head_size=head_size,
        layers=(LayerSpec(head_size**-0.5, rope),) * config.n_layer,
        activation=activation_of(config, "activation_function"),
        norm=NormSpec(config.layer_norm_epsilon, centered=True),
        tied_head=config.tie_word_embeddings,
        biased=MLP | {"head"},
        is_parallel=True,
    )
