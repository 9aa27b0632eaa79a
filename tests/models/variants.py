"""A tiny model for each family and each switch of its config.

As a program under mpirun, `variants.py TP PP FOLDER...` runs each in one set of processes.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import tokenloom as tl
from tokenloom.workers.announcements import announce, listen
from tokenloom.workers.distributed.launcher import current_launch
from tokenloom.workers.distributed.process_group import ProcessGroup

from helpers import Engine, prompt_of, request

WINDOW = {"sliding_window": 7}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 100.0}
MIXED = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
MULTIPLIERS = {
    "embedding_multiplier": 3,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.3,
    "logits_scaling": 2.5,
}
TEMPERED = {"rope_parameters": YARN | {"original_max_position_embeddings": 6, "llama_4_scaling_beta": 0.4}}
GEMMA_4_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 22}
# For comparing errors in 16 bits, which a near tie in a router would otherwise decide.
TAKING_ALL_EXPERTS = {
    **{family: {"num_local_experts": 3, "num_experts_per_tok": 3} for family in ("mixtral", "granitemoe", "gpt_oss")},
    **{family: {"num_experts": 3} for family in ("qwen2_moe", "qwen3_moe")},
    **{family: {"n_routed_experts": 3, "n_group": 1, "topk_group": 1} for family in ("glm4_moe", "deepseek_v3")},
    **{family: {"num_experts": 3} for family in ("lfm2_moe", "qwen3_5_moe_text", "qwen3_5_moe", "qwen3_next")},
    "nemotron_h": {"n_routed_experts": 3},
    "granitemoehybrid": {"num_local_experts": 3, "num_experts_per_tok": 3},
    "gemma4_text": GEMMA_4_EXPERTS | {"num_experts": 3, "top_k_experts": 3},
}
SHARED_KV = WINDOW | {
    "num_hidden_layers": 7,
    "layer_types": [
        "sliding_attention",
        "full_attention",
        "sliding_attention",
        *["sliding_attention", "full_attention"] * 2,
    ],
    "num_kv_shared_layers": 2,
}


def long_rope(pairs, length, **more):
    factors = {"short_factor": [1 + i / 9 for i in range(pairs)], "long_factor": [2.0 + i for i in range(pairs)]}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": length, **factors, **more}
    return {"rope_parameters": rope, "original_max_position_embeddings": length}


# Models that keep a recurrent state. The first of a family has the most of what is peculiar to it.
HYBRIDS = {
    "lfm2": [
        {"conv_bias": True, "conv_L_cache": 5, "block_ffn_dim_multiplier": 1.5, "norm_eps": 0.1},
        {"block_auto_adjust_ff_dim": False, "tie_word_embeddings": False, "rope_parameters": YARN},
        {"layer_types": ["conv"] * 3, "conv_L_cache": 1},
        {"layer_types": None, "full_attn_idxs": [0], "conv_L_cache": 2},
    ],
    "lfm2_moe": [{"routed_scaling_factor": 2.5}, {"use_expert_bias": False, "norm_topk_prob": False}],
    "qwen3_5_text": [
        {"attention_bias": True, "rms_norm_eps": 0.1, "tie_word_embeddings": True},
        {"linear_num_key_heads": 1, "linear_conv_kernel_dim": 2, "hidden_act": "gelu", "num_key_value_heads": 1},
        {
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
            "linear_key_head_dim": 32,
            "linear_value_head_dim": 40,
        },
        {"layer_types": None, "full_attention_interval": 3, "rope_parameters": YARN | {"partial_rotary_factor": 0.5}},
    ],
    "qwen3_5_moe_text": [{}],
    "qwen3_next": [
        {"mlp_only_layers": [1], "attention_bias": True},
        {"norm_topk_prob": False, "decoder_sparse_step": 2, "linear_num_key_heads": 1},
    ],
    "qwen3_5": [{}],
    "qwen3_5_moe": [{"outer": {"tie_word_embeddings": True}}],
    "nemotron_h": [
        {"moe_latent_size": 20, "mlp_bias": True, "use_bias": True, "time_step_limit": (0.3, 1.0)},
        {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "routed_scaling_factor": 2.5, "n_groups": 1},
        {"use_conv_bias": False, "conv_kernel": 3, "mamba_hidden_act": "gelu", "mlp_hidden_act": "silu"},
        # The first of two stages keeps nothing from step to step.
        {"layers_block_type": ["mlp", "moe", "linear_attention", "full_attention"], "moe_intermediate_size": 520},
    ],
    "granitemoehybrid": [
        MULTIPLIERS | {"attention_bias": True, "mamba_proj_bias": True, "rms_norm_eps": 0.1},
        {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_n_groups": 2, "tie_word_embeddings": True},
        {"layer_types": None, "mamba_conv_bias": False, "mamba_expand": 1, "time_step_limit": (0.0, 0.8)},
    ],
}
# The first of a family has the most of what is peculiar to it.
# Between them, these have each kind of mixer and feed-forward block. The exhaustive suite has the other families too.
ONE_OF_EACH_KIND = ["llama", "bloom", "t5", "gpt_oss", "deepseek_v3", "gemma4_text", "lfm2", "qwen3_next", "nemotron_h"]
VARIANTS = {
    "llama": [
        {"attention_bias": True, "mlp_bias": True, "head_dim": 20, "hidden_act": "gelu"},
        {},
        {"num_key_value_heads": 1, "tie_word_embeddings": True},
        {"rope_parameters": YARN},
    ],
    "gpt2": [
        {"scale_attn_by_inverse_layer_idx": True, "n_inner": 50, "activation_function": "relu"},
        {"reorder_and_upcast_attn": True},
        {"scale_attn_weights": False, "tie_word_embeddings": False},
    ],
    "gptj": [{}, {"rotary_dim": 10, "n_inner": 50, "tie_word_embeddings": True, "layer_norm_epsilon": 0.1}],
    "gpt_neox": [
        {},
        {"use_parallel_residual": False, "attention_bias": False, "tie_word_embeddings": True, "rotary_pct": 1.0},
        {"rope_scaling": {"rope_type": "linear", "factor": 3.0}, "rotary_pct": 0.5, "rotary_emb_base": 100},
    ],
    "opt": [
        {"do_layer_norm_before": False, "word_embed_proj_dim": 20},
        {},
        {"_remove_final_layer_norm": True, "enable_bias": False, "tie_word_embeddings": False},
        {"layer_norm_elementwise_affine": False, "activation_function": "gelu"},
    ],
    "bloom": [
        {"apply_residual_connection_post_layernorm": True},
        {"n_head": 4, "tie_word_embeddings": False},
        {"slow_but_exact": True, "pretraining_tp": 2},
    ],
    "mistral": [WINDOW | {"head_dim": 12}, {"sliding_window": None}],
    "qwen2": [WINDOW | {"use_sliding_window": True, "max_window_layers": 1}, WINDOW | {"rope_parameters": YARN}],
    "qwen3": [WINDOW | {"use_sliding_window": True, "max_window_layers": 2, "attention_bias": True}, {}],
    "phi3": [WINDOW | long_rope(3, 8, partial_rotary_factor=0.75), long_rope(4, 100, attention_factor=1.3), {}],
    "gemma": [{}, {"attention_bias": True, "tie_word_embeddings": False}],
    "gemma2": [
        WINDOW | {"attn_logit_softcapping": 0.7, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 5},
        {"attn_logit_softcapping": None, "final_logit_softcapping": None, "attention_bias": True},
    ],
    "gemma3_text": [
        WINDOW | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        WINDOW | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.7, "tie_word_embeddings": False},
    ],
    "granite": [MULTIPLIERS | {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1}, {}],
    "smollm3": [
        WINDOW | {"no_rope_layer_interval": 2, "use_sliding_window": True, "attention_bias": True, "mlp_bias": True},
        {"no_rope_layers": [0, 1, 1], "tie_word_embeddings": False},
    ],
    "olmo2": [{"attention_bias": True, "rms_norm_eps": 0.1}, {"num_key_value_heads": 1, "rope_parameters": YARN}],
    "olmo3": [MIXED | {"rope_scaling": YARN}, {"num_key_value_heads": 6, "tie_word_embeddings": True}],
    "ministral": [MIXED, WINDOW],
    "ministral3": [TEMPERED | WINDOW, {}],
    # Experts of 520 are wide enough for two ranks to take a slice of each.
    "mixtral": [WINDOW | {"hidden_act": "gelu"}, {"intermediate_size": 520, "num_experts_per_tok": 5}],
    "qwen2_moe": [
        WINDOW | {"use_sliding_window": True, "mlp_only_layers": [1]},
        {"norm_topk_prob": True, "decoder_sparse_step": 2, "qkv_bias": False},
    ],
    "qwen3_moe": [
        WINDOW | {"use_sliding_window": True, "norm_topk_prob": True, "attention_bias": True, "mlp_only_layers": [0]},
        {"num_experts_per_tok": 1},
        {"num_experts": 0},
    ],
    "granitemoe": [
        MULTIPLIERS | {"attention_bias": True, "tie_word_embeddings": True},
        {"num_local_experts": 1, "num_experts_per_tok": 1},
    ],
    "glm4_moe": [
        {"use_qk_norm": True, "attention_bias": True, "routed_scaling_factor": 2.5, "n_shared_experts": 2},
        {"n_group": 1, "topk_group": 1, "norm_topk_prob": False, "partial_rotary_factor": 1.0},
    ],
    "gpt_oss": [
        WINDOW | {"swiglu_limit": 0.8, "swiglu_alpha": 1.2},
        {"attention_bias": False, "intermediate_size": 520, "rope_parameters": {"rope_type": "default"}},
    ],
    "deepseek_v3": [
        {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}, "attention_bias": True, "rms_norm_eps": 0.1},
        {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False, "first_k_dense_replace": 0},
        {"n_shared_experts": 0, "kv_lora_rank": 70, "qk_rope_head_dim": 40, "topk_group": 1},
    ],
    "gemma4_text": [
        SHARED_KV | GEMMA_4_EXPERTS | {"use_double_wide_mlp": True, "final_logit_softcapping": 2.0},
        WINDOW | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
        SHARED_KV | {"attention_bias": True, "global_head_dim": 20, "tie_word_embeddings": False, "rms_norm_eps": 0.1},
    ],
    "gemma4_unified_text": [WINDOW | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}],
    "gemma3": [WINDOW | {"final_logit_softcapping": 2.0}],
    "gemma4": [SHARED_KV | {"final_logit_softcapping": 2.0, "use_bidirectional_attention": "vision"}],
    "gemma4_unified": [SHARED_KV | {"final_logit_softcapping": 2.0, "use_double_wide_mlp": True}],
    "mistral3": [TEMPERED, {"decoder": "mistral", "outer": {"tie_word_embeddings": False}}],
    "llava": [{}, {"decoder": "granite", "tie_word_embeddings": True, **MULTIPLIERS}],
    "idefics3": [{}],
    **HYBRIDS,
    "t5": [
        {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_decoder_layers": 3},
        {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 9},
        {"feed_forward_proj": "gated-silu", "num_layers": 3, "num_decoder_layers": 1},
    ],
}
BY_NAME = {f"{family} {i}": changes for family, each in VARIANTS.items() for i, changes in enumerate(each)}


def sample_request(name, length=21, max_tokens=8, **options):
    source = {"encoder_input_token_ids": prompt_of(length + 2)} if "t5" in name else {}
    return request(prompt_of(length), max_tokens, **source, **options)


def run_across_ranks(program, tp_size, pp_size, folders):
    """Runs a program that calls `main` under MPI. For each folder, returns a greedy run, its repeat, and two beams."""
    job = [Path(sys.executable).with_name("mpiexec"), "-n", tp_size * pp_size, sys.executable, program]
    command = list(map(str, [*job, tp_size, pp_size, *folders]))
    tests = Path(__file__).parents[1]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [tests.parent, tests]))}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    return list(map(json.loads, done.stdout.splitlines()))


def main():
    world, (tensor, pipeline, *folders) = ProcessGroup(current_launch()), sys.argv[1:]
    parallel = tl.ParallelConfig(tensor_parallel_size=int(tensor), pipeline_parallel_size=int(pipeline))
    for folder in folders:
        engine = Engine(folder, world, parallel_config=parallel, max_num_tokens=16, max_beam_width=2)
        if world.rank:
            while step := listen(world):
                engine.runner.run_unsampled(step)
        else:
            name = folder.rpartition("/")[2]
            print(json.dumps([engine.run(sample_request(name, beam_width=width)) for width in (1, 1, 2)]))
            announce(world, None)()


if __name__ == "__main__":
    main()
