"""Builds a tiny random model of any of transformers' types, by shrinking the sizes that its default config has."""

import copy
import dataclasses

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCAB = 101
MAX_WEIGHTS = 5_000_000
MAX_POSITIONS, WINDOW = 256, 24  # the window is longer than the sequences that are compared at load

# By size: the names that configs have for it.
SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size "
    "pronunciation_vocab_size shape_vocab_size",
    MAX_POSITIONS: "max_position_embeddings n_positions max_seq_len max_target_positions",
    64: "hidden_size d_model n_embd emb_dim embed_dim embedding_size word_embed_proj_dim input_embedding_size "
    "output_embedding_size lru_width attention_hidden_size embedding_dim out_hidden_size vision_output_dim "
    "projector_input_dim projector_output_dim ext_pw_out_channel depthwise_separable_out_channel nemo_conv_channels",
    48: "intermediate_size ffn_dim n_inner dff d_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size shared_intermediate_size prefix_dense_intermediate_size dim_ff",
    WINDOW: "sliding_window sliding_window_size window_size attention_window_size moe_intermediate_size "
    "shared_expert_intermediate_size expert_ffn_hidden_size moe_shared_expert_intermediate_size "
    "shared_experts_intermediate_size",
    16: "head_dim kv_channels d_head dim_head global_head_dim q_lora_rank kv_lora_rank qk_nope_head_dim swa_head_dim "
    "linear_key_head_dim linear_value_head_dim index_head_dim mamba_d_state ssm_state_size state_size mamba_d_head "
    "mamba_head_dim mamba_chunk_size chunk_size linear_head_dim",
    12: "v_head_dim",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts qk_rope_head_dim rotary_dim mamba_n_heads "
    "hidden_size_per_layer_input laurel_rank mamba_num_heads",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_attention_heads n_head n_heads "
    "num_heads attention_heads decoder_attention_heads encoder_attention_heads linear_num_value_heads zero_expert_num "
    "linear_num_heads swa_num_attention_heads num_blocks",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts n_group linear_num_key_heads depth "
    "swa_num_key_value_heads kv_n_heads moe_top_k",
    1: "topk_group first_k_dense_replace n_groups mamba_n_groups",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}
# What the sizes above leave wrong, by type.
LINEAR_THEN_FULL = {"layer_types": ["linear_attention", "full_attention"] * 2}
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 16}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
CHANGES = {
    "bailing_hybrid": {"layer_group_size": 2},
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {
        "encoder_hash_byte_group_vocab": VOCAB,
        "num_hidden_layers": 4,
        "encoder_config": {"hidden_size_global": 64},
        "decoder_config": {"hidden_size_global": 64},
    },
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 24},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 64}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1, "initializer_range": 0.1},
    "dots1": {"n_shared_experts": 1, "max_window_layers": 2},
    "emu3": {
        "vocabulary_map": {"<image>": 3, "<|extra_200|>": 4},
        "vq_config": {"base_channels": 32, "codebook_size": 32},
    },
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": LINEAR_THEN_FULL,
    "inkling2_loop_text": {"loop_layer_index_start": 1, "loop_layer_index_end": 3, "n_layers_per_attn_res_block": 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": LINEAR_THEN_FULL,
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": INDEXER | {"indexer_compress_ratio": 4},
    "reformer": {"axial_pos_shape": (16, 16), "axial_pos_embds_dim": (32, 32), "attn_layers": ["local"] * 2},
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text", "glm4v_text"), MROPE),
    "xlstm": {"hidden_size": 256, "embedding_dim": 256},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2, "attention_hidden_size": 128},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def causal_types():
    return sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def wrapper_types():
    """Returns the multimodal types that transformers does not also list as causal."""
    return sorted({*modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES} - {*causal_types()})


def auto_class(config):
    is_wrapper = config.get_text_config() is not config
    if is_wrapper and config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def any_tiny_config(model_type, **changes):
    kind = transformers.CONFIG_MAPPING[model_type]
    return kind(**_shrunk(kind, CHANGES.get(model_type, {}) | changes))


def any_tiny_model(model_type, **changes):
    """Returns a model whose weights are large enough that a mistake shows, and the same at each call."""
    config = any_tiny_config(model_type, **changes)

    def build():
        plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
        return auto_class(config).from_config(config, dtype=torch.float32, **plain).eval()

    with torch.device("meta"):
        if (count := sum(weight.numel() for weight in build().parameters())) > MAX_WEIGHTS:
            raise ValueError(f"it still has {count} weights")
    torch.manual_seed(0)
    model = build()
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and parameter.requires_grad:
            is_gain = name.endswith(("weight", "scale")) and (parameter.ndim == 1 or "norm" in name.split(".")[-2])
            parameter.data.normal_(float(is_gain), 0.2)
    return model


def _shrunk(kind, changes):
    """Returns the arguments that make a config class tiny."""
    names = {field.name for field in dataclasses.fields(kind)}
    fields = {name: SIZE_OF[name] for name in names & SIZE_OF.keys()}
    fields |= {name: i for i, name in enumerate(("pad_token_id", "bos_token_id", "eos_token_id")) if name in names}
    fields |= {name: is_on for name, is_on in (("is_decoder", True), ("is_encoder_decoder", False)) if name in names}
    if "kv_lora_rank" in names:  # latent attention has as many KV heads as query heads, and a RoPE of its own size
        fields |= {name: size for name, size in (("num_key_value_heads", 4), ("head_dim", 8)) if name in names}
    if "layer_types" in names and "layer_types" not in changes and len(kinds := _layer_types(kind)) > 1:
        count = changes.get("num_hidden_layers", SIZE_OF["num_hidden_layers"])
        fields["layer_types"] = (kinds * count)[:count]  # the first few layers alone may all be of one type
    for name in kind.sub_configs:
        if (part := getattr(kind(), name, None)) is not None:
            if other := changes.get(name, {}).get("model_type"):
                part = transformers.CONFIG_MAPPING[other]()
            own = _shrunk(type(part), CHANGES.get(part.model_type, {}) | changes.get(name, {}))
            fields[name] = own | ({"model_type": part.model_type} if part.model_type else {})
    parts = fields.keys() & kind.sub_configs
    return copy.deepcopy(fields | {name: value for name, value in changes.items() if name not in parts})


def _layer_types(kind):
    return list(dict.fromkeys(kind().layer_types or ()))
