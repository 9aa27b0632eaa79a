"""GPT-J: attention and the MLP in parallel on one norm, and RoPE on neighbouring elements."""

from typing import Any

from tokenloom.models.blocks.attention import AttentionNames, AttentionSpec, Heads
from tokenloom.models.blocks.base import NormSpec
from tokenloom.models.blocks.mlp import MlpNames, MlpSpec, activation_of
from tokenloom.models.positions import Rope
from tokenloom.models.spec import LayerSpec, ModelSpec, StackNames

STACK = StackNames(prefix="transformer.", embedding="wte", final_norm="ln_f")
ATTENTION = AttentionNames(
    norm="h.{}.ln_1", qkv=("h.{}.attn.q_proj", "h.{}.attn.k_proj", "h.{}.attn.v_proj"), out="h.{}.attn.out_proj"
)
MLP = MlpNames(norm=None, up=("h.{}.mlp.fc_in",), out="h.{}.mlp.fc_out")


def describe(config: Any) -> ModelSpec:
    heads = Heads(config.n_head, config.n_head, config.n_embd // config.n_head)
    rope = Rope.plain(10_000, config.rotary_dim or heads.size, is_interleaved=True)
    attention = AttentionSpec(names=ATTENTION, hidden_size=config.n_embd, heads=heads, rope=rope)
    mlp = MlpSpec(
        names=MLP,
        hidden_size=config.n_embd,
        inner_size=config.n_inner or 4 * config.n_embd,
        activation=activation_of(config, "activation_function"),
        has_up_bias=True,
        has_out_bias=True,
    )
    return ModelSpec(
        names=STACK,
        vocab_size=config.vocab_size,
        max_positions=config.n_positions,
        hidden_size=config.n_embd,
        layers=(LayerSpec((attention, mlp), is_parallel=True),) * config.n_layer,
        norm=NormSpec(config.layer_norm_epsilon, centered=True),
        tied_head=config.tie_word_embeddings,
        has_head_bias=True,
    )
