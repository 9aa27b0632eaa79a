"""A tiny random model of each family, for the tests and for `benchmarks/same_bits.py`.

Little in their sizes divides evenly. torch and transformers are imported on first use, since they take seconds.
"""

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
SIZES = {
    **dict.fromkeys(["llama", "mistral", "qwen2"], LLAMA),
    **dict.fromkeys(["qwen3", "gemma2", "gemma3_text"], LLAMA | {"head_dim": 12}),
    "phi3": LLAMA | {"pad_token_id": 0},
    "gpt2": GPT,
    "gptj": GPT | {"rotary_dim": 6},
    "gpt_neox": PLAIN | {"intermediate_size": 70},
    "opt": PLAIN | {"ffn_dim": 70},
    "bloom": {"hidden_size": 48, "n_layer": 2, "n_head": 6},
    "t5": {"d_model": 40, "d_kv": 12, "d_ff": 70, "num_layers": 2, "num_heads": 3, "decoder_start_token_id": 0},
}


def auto_model(config):
    """Returns transformers' class for generating text with a model of this config."""
    import transformers

    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def tiny_model(family="llama", **changes):
    """Returns a model whose every parameter is random, norms and biases too, and the same at each call."""
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(
        family, **SIZES[family] | {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2} | changes
    )
    model = auto_model(config).from_config(config, attn_implementation="eager").eval()
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        parameter.data.normal_(float(is_gain), 0.2, generator=generator)
    return model
