"""The optional inputs that TensorRT-LLM's models share, in their older and newer spellings, and those refused."""

from tokenloom.serving.kserve.forms import fields

COUNTS = "top_k beam_width num_return_sequences min_length min_tokens"
FACTORS = (
    "top_p temperature length_penalty repetition_penalty presence_penalty frequency_penalty beam_search_diversity_rate"
)
SEEDS = "random_seed seed"
RANGES = [f"retention_token_range_{part}" for part in ("starts", "ends", "priorities", "durations_ms")]

# Maps each sampling input to the field of SamplingConfig that it sets.
SAMPLING = {
    **{name: name for name in f"{COUNTS} {FACTORS} {SEEDS}".split()},
    **{name: name for name in ("min_p", "early_stopping", "no_repeat_ngram_size", "prompt_ignore_length")},
    **{f"runtime_{name}": name for name in ("top_k", "top_p", "top_p_min", "top_p_decay", "top_p_reset_ids")},
    "len_penalty": "length_penalty",
    "min_length": "min_tokens",
    "random_seed": "seed",
}

# A model's metadata lists these in order, so a new one goes last.
OPTIONS = [
    *fields("INT32", f"{COUNTS} end_id pad_id", optional=True),
    *fields("FP32", FACTORS, optional=True),
    *fields("UINT64", SEEDS, optional=True),
    *fields("BOOL", "stream exclude_input_in_output return_log_probs", optional=True),
    *fields("BOOL", "return_context_logits return_generation_logits streaming early_stopping", optional=True),
    *fields("BOOL", "return_perf_metrics return_kv_cache_reuse_stats", optional=True),
    *fields("BOOL", "return_num_input_tokens return_num_output_tokens", optional=True),
    *fields("INT32", "runtime_top_k runtime_top_p_reset_ids no_repeat_ngram_size prompt_ignore_length", optional=True),
    *fields("FP32", "runtime_top_p runtime_top_p_min runtime_top_p_decay len_penalty min_p", optional=True),
    *fields("BYTES", "guided_decoding_guide_type guided_decoding_guide", optional=True),
    *fields("UINT64", "lora_task_id", optional=True),
    *fields("FP16", "lora_weights", (-1, -1), optional=True),
    *fields("INT32", "lora_config", (-1, 3), optional=True),
    *fields("INT32", " ".join(RANGES), (-1,), optional=True),
    *fields("INT32", "retention_decode_priority retention_decode_duration_ms", optional=True),
]

_UNBUILT_FEATURES = {
    "prompt tuning": "prompt_embedding_table prompt_vocab_size prompt_table_extra_id prompt_table_extra_ids",
    "models of images or sound": (
        "image_input image_bytes_input image_url_input image_sizes_input video_bytes_input multimodal_embedding "
        "multimodal_hashes multimodal_item_runs mrope_rotary_cos_sin mrope_position_deltas cross_attention_mask "
        "skip_cross_attn_blocks encoder_input_features encoder_output_lengths"
    ),
    "lookahead decoding": "lookahead_window_size lookahead_ngram_size lookahead_verification_set_size",
    "check of drafts by their logits": "draft_logits use_draft_logits",
    "disaggregated serving": "context_phase_params",
}
UNBUILT = {name: feature for feature, names in _UNBUILT_FEATURES.items() for name in names.split()}

# Maps the fields of a `Request` to the inputs that fill them, where an error would otherwise name the field.
INPUT_OF_FIELD = {
    "guided_decoding_params": "guided_decoding_guide",
    "external_draft_tokens_config": "draft_input_ids",
}
