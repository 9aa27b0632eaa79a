"""A tiny random model of each family, for the tests and for `benchmarks/same_bits.py`.

Little in their sizes divides evenly. torch and transformers are imported on first use, since they take seconds.
"""

import copy

VOCAB = 101

LLAMA = {
    "hidden_size": 48,
    "intermediate_size": 70,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "max_position_embeddings": 32768,
}
GPT = {"n_embd": 40, "n_layer": 2, "n_head": 4, "n_positions": 256}
PLAIN = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "max_position_embeddings": 256}
MOE = LLAMA | {"num_experts_per_tok": 3, "moe_intermediate_size": 22}
GROUPED_MOE = MOE | {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "first_k_dense_replace": 1}
LATENT = {"q_lora_rank": 14, "kv_lora_rank": 20, "qk_rope_head_dim": 6, "qk_nope_head_dim": 10, "v_head_dim": 12}
GEMMA_4 = {
    "head_dim": 12,
    "global_head_dim": 24,
    "hidden_size_per_layer_input": 10,
    "vocab_size_per_layer_input": VOCAB,
}
DELTA_NET = {
    "head_dim": 16,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 7,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}
DELTA_NET_MOE = DELTA_NET | MOE | {"num_experts": 7, "shared_expert_intermediate_size": 30}
LFM_2 = LLAMA | {"layer_types": ["conv", "full_attention", "conv"]}
NEMOTRON_H = {
    **{key: value for key, value in MOE.items() if key != "num_hidden_layers"},
    "layers_block_type": ["linear_attention", "mlp", "full_attention", "linear_attention", "moe"],
    "head_dim": 12,
    "mamba_num_heads": 6,
    "mamba_head_dim": 7,
    "n_groups": 3,
    "ssm_state_size": 10,
    "chunk_size": 16,
    "n_routed_experts": 7,
    "moe_shared_expert_intermediate_size": 30,
}
GRANITE_4 = {
    "layer_types": DELTA_NET["layer_types"],
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "shared_intermediate_size": 30,
    "mamba_n_heads": 4,
    "mamba_d_state": 10,
    "mamba_chunk_size": 16,
}
SIZES = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "granite", "olmo2", "olmo3"], LLAMA),
    **dict.fromkeys(["qwen3", "gemma", "gemma2", "gemma3_text", "ministral", "ministral3"], LLAMA | {"head_dim": 12}),
    **dict.fromkeys(["phi3", "smollm3"], LLAMA | {"pad_token_id": 0}),
    **dict.fromkeys(["mixtral", "granitemoe"], LLAMA | {"num_local_experts": 5, "num_experts_per_tok": 2}),
    "gpt_oss": LLAMA | {"num_local_experts": 5, "num_experts_per_tok": 2, "head_dim": 12},
    "qwen2_moe": MOE | {"num_experts": 7, "shared_expert_intermediate_size": 30},
    "qwen3_moe": MOE | {"num_experts": 7, "head_dim": 12},
    "glm4_moe": GROUPED_MOE | {"head_dim": 12},
    "deepseek_v3": GROUPED_MOE | LATENT | {"num_key_value_heads": 6},
    "gemma4_text": LLAMA | GEMMA_4,
    "gemma4_unified_text": LLAMA | {"head_dim": 12, "global_head_dim": 24},
    "lfm2": LFM_2 | {"block_multiple_of": 10},
    "lfm2_moe": LFM_2 | MOE | {"num_experts": 7, "num_dense_layers": 1},
    "qwen3_5_text": LLAMA | DELTA_NET,
    **dict.fromkeys(["qwen3_5_moe_text", "qwen3_next"], DELTA_NET_MOE),
    "nemotron_h": NEMOTRON_H,
    "granitemoehybrid": LLAMA | GRANITE_4,
    "gpt2": GPT,
    "gptj": GPT | {"rotary_dim": 6},
    "gpt_neox": PLAIN | {"intermediate_size": 70},
    "opt": PLAIN | {"ffn_dim": 70},
    "bloom": {"hidden_size": 48, "n_layer": 2, "n_head": 6},
    "t5": {"d_model": 40, "d_kv": 12, "d_ff": 70, "num_layers": 2, "num_heads": 3, "decoder_start_token_id": 0},
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
EMBEDDER = {"patch_size": 2, "mm_embed_dim": 48, "mm_posemb_size": 4, "output_proj_dims": 48}  # in place of a tower
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 48}
TOWERS = {"gemma4_unified": EMBEDDER, "qwen3_5": QWEN_TOWER, "qwen3_5_moe": QWEN_TOWER}
# By a multimodal model's type: its decoder's, and its vision tower's.
WRAPPED = {
    "gemma3": ("gemma3_text", "siglip_vision_model"),
    "gemma4": ("gemma4_text", "gemma4_vision"),
    "gemma4_unified": ("gemma4_unified_text", "gemma4_unified_vision"),
    "mistral3": ("ministral3", "pixtral"),
    "llava": ("llama", "clip_vision_model"),
    "idefics3": ("llama", "idefics3_vision"),
    "qwen3_5": ("qwen3_5_text", "qwen3_5_vision"),
    "qwen3_5_moe": ("qwen3_5_moe_text", "qwen3_5_moe_vision"),
}


def tiny_config(family, **changes):
    """Returns a family's config. For a multimodal one, the changes are its decoder's, and `outer` has its own."""
    import transformers

    if family not in WRAPPED:
        defaults = SIZES[family] | {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2}
        return transformers.AutoConfig.for_model(family, **copy.deepcopy(defaults | changes))
    (decoder, tower), outer = WRAPPED[family], changes.pop("outer", {})
    text = tiny_config(changes.pop("decoder", decoder), **changes)
    vision = transformers.AutoConfig.for_model(tower, **TOWERS.get(family, TOWER))
    return transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision, **outer)


def auto_model(config):
    """Returns transformers' class for generating text with a model of this config."""
    import transformers

    if config.model_type in WRAPPED:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def tiny_model(family="llama", **changes):
    """Returns a model whose every parameter is random, norms and biases too, and the same at each call."""
    import torch

    config = tiny_config(family, **changes)
    model = auto_model(config).from_config(config, attn_implementation="eager", experts_implementation="eager").eval()
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith(("weight", "scale"))
        parameter.data.normal_(float(is_gain), 0.2, generator=generator)
        if name.endswith("A_log"):  # heads that remember for hundreds of tokens, beside ones that forget at once
            parameter.data += torch.linspace(-6, 1, len(parameter))
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "e_score_correction_bias", "expert_bias")):
            buffer.normal_(float(name.endswith("scalar")), 0.2, generator=generator)
    return model
