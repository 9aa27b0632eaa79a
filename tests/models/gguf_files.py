"""Writes tiny GGUF files with the gguf package, by the conventions of llama.cpp's converter."""

import collections
import itertools
import math

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from llama_file import add_vocabulary, in_pairs
from tiny_models import tiny_model
from toys import EOS, byte_tokenizer

MIXED = ("Q4_K", "Q6_K", "Q5_0", "Q8_0", "Q5_K", "F16", "Q4_0", "Q5_1", "Q4_K", "BF16", "Q4_1")  # taken in turn
SPREAD = 0.06  # of the weights
TEMPLATE = "{% for each in messages %}{{ each.role }}: {{ each.content }}{{ eos_token }}{% endfor %}"
# The gguf package cannot round to a K type, but any bytes make a block. These are its float16 fields, by their offsets.
K_FACTORS = {Type.Q4_K: {0: 4e-4, 2: 3e-3}, Type.Q5_K: {0: 2e-4, 2: 3e-3}, Type.Q6_K: {208: 4e-5}}

# Two ranks cut the MLP within a block of 256.
SIZES = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 2, "max_position_embeddings": 128}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2, "rms_norm_eps": 1e-3}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
SCALED = {"rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 16}
LLAMA_3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = SCALED | {"rope_type": "yarn"}
TEMPERED = YARN | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.75}
LONG_ROPE |= {"short_factor": [1 + i / 10 for i in range(12)], "long_factor": [2.0 + i for i in range(12)]}
GEMMA = {"head_dim": 64, "query_pre_attn_scalar": 64, "sliding_window": 8}
GEMMA_3_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
}
# By name: GGUF's architecture, transformers' model type, and the changes to its config.
MODELS = {
    "llama": ("llama", "llama", {}),
    "llama 3": ("llama", "llama", {"rope_parameters": LLAMA_3, "head_dim": 64, "tie_word_embeddings": True}),
    "llama with biases": ("llama", "llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("llama", "mistral", {"sliding_window": None, "head_dim": 64}),
    "mixtral": ("llama", "mixtral", {"num_local_experts": 3, "intermediate_size": 256}),
    "ministral 3": ("mistral3", "ministral3", {"rope_parameters": TEMPERED, "head_dim": 32}),
    "qwen 2": ("qwen2", "qwen2", {"rope_parameters": YARN}),
    "qwen 2 with experts": ("qwen2moe", "qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 512}),
    "qwen 3": ("qwen3", "qwen3", {"head_dim": 64}),
    "qwen 3 with experts": ("qwen3moe", "qwen3_moe", EXPERTS | {"head_dim": 64, "norm_topk_prob": True}),
    "phi 3": ("phi3", "phi3", {"sliding_window": 8}),
    "phi 3 with longrope": ("phi3", "phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 24}),
    "gemma": ("gemma", "gemma", {"head_dim": 64}),
    "gemma 2": ("gemma2", "gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma 3": ("gemma3", "gemma3_text", GEMMA | {"num_hidden_layers": 6, "rope_parameters": GEMMA_3_ROPES}),
}
# By GGUF's key, as the gguf package's writer calls it: the field of the config.
FIELDS = {
    "context_length": "max_position_embeddings",
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "head_count": "num_attention_heads",
    "head_count_kv": "num_key_value_heads",
    "key_length": "head_dim",
    "value_length": "head_dim",
    "layer_norm_rms_eps": "rms_norm_eps",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}
ROPE_FIELDS = {
    "rope_freq_base": "rope_theta",
    "rope_scaling_orig_ctx_len": "original_max_position_embeddings",
    "rope_scaling_yarn_log_mul": "mscale_all_dim",
    "attn_temperature_scale": "llama_4_scaling_beta",
}


def write_gguf(path, name="llama", types=MIXED, edit=lambda file: None, max_tensors=0, **changes):
    """Writes one of MODELS, and returns transformers' model with the weights that the file encodes.

    The matrices take `types` in turn. `edit` gets the writer last. With `max_tensors`, the file is split.
    """
    architecture, model_type, own = MODELS[name]
    model = tiny_model(model_type, **SIZES | own | changes).requires_grad_(False)
    file = gguf.GGUFWriter(path, architecture, split_max_tensors=max_tensors)
    _add_settings(file, model.config)
    turns, rng = itertools.cycle(types), np.random.default_rng(0)
    chosen = collections.defaultdict(lambda: Type[next(turns)])
    for stored, tensor in _tensors(model, architecture):
        is_matrix = tensor.ndim > 1 and "gate_inp" not in stored
        if tensor.ndim > 1:
            tensor *= SPREAD / tensor.std()
        # As in llama.cpp's mixes, a gate and its up projection have one type.
        held = chosen[stored.replace("ffn_gate", "ffn_up")] if is_matrix else Type.F32
        data = encode(tensor.numpy(), held, rng)
        tensor.copy_(torch.from_numpy(gguf.dequantize(data, held)))
        if architecture in ("llama", "mistral3") and stored.split(".")[-2] in ("attn_q", "attn_k"):
            data = in_pairs(torch.from_numpy(data), model.config.head_dim or 32).contiguous().numpy()
        if architecture.startswith("gemma") and stored.endswith("norm.weight"):
            tensor -= 1
            data = tensor.numpy() + 1
        file.add_tensor(stored, data.squeeze(0) if "inp_shexp" in stored else data, raw_dtype=held)
    edit(file)
    for write in file.write_header_to_file, file.write_kv_data_to_file, file.write_tensors_to_file, file.close:
        write()
    return model


def encode(weights, held, rng):
    """Returns the weights in a type, or for a K type random blocks of their shape."""
    if held not in K_FACTORS:
        return gguf.quantize(np.ascontiguousarray(weights), held)
    size, num_bytes = gguf.GGML_QUANT_SIZES[held]
    blocks = rng.integers(0, 256, (weights.size // size, num_bytes), dtype=np.uint8)
    for offset, factor in K_FACTORS[held].items():
        blocks.view(np.float16)[:, offset // 2] = factor * rng.uniform(0.8, 1.2, len(blocks))
    return blocks.reshape(*weights.shape[:-1], -1)


def _add_settings(file, config):
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    for fields, get in (FIELDS, lambda field: getattr(config, field, None)), (ROPE_FIELDS, rope.get):
        for key, field in fields.items():
            if get(field):
                getattr(file, f"add_{key}")(get(field))
    file.add_vocab_size(config.vocab_size)
    file.add_tokenizer_model("none")
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    file.add_rope_dimension_count(int(head_size * rope.get("partial_rotary_factor", 1)))
    if local := config.rope_parameters.get("sliding_attention"):
        file.add_rope_freq_base_swa(local["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        file.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        file.add_rope_scaling_factor(rope["factor"])
    elif rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** (-torch.arange(0, head_size, 2) / head_size)
        file.add_tensor("rope_freqs.weight", (plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0]).numpy())
    elif rope["rope_type"] == "longrope":
        unscaled = rope["original_max_position_embeddings"]
        file.add_rope_scaling_attn_factors(math.sqrt(math.log(config.max_position_embeddings, unscaled)))
        for kind in "long", "short":
            file.add_tensor(f"rope_factors_{kind}.weight", np.float32(rope[f"{kind}_factor"]))


def _tensors(model, architecture):
    """Yields GGUF's name for each of a model's tensors, with a view of it."""
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    renamed = gguf.TensorNameMap(number, model.config.num_hidden_layers)
    for name, tensor in model.named_parameters():
        if ".experts." in name:
            parts = ["gate", "up"] if name.endswith("gate_up_proj") else ["down"]
            for part, own in zip(parts, tensor.data.chunk(len(parts), dim=1), strict=True):
                yield f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight", own
        else:
            yield renamed.get_name(name, [".weight", ".bias"]), tensor.data


def write_with_tokenizer(path, edit=lambda file: None, template=TEMPLATE, **options):
    """Writes a Llama of one layer whose tokens are bytes, with a chat template."""
    (tokenizer := byte_tokenizer()).chat_template = template

    def add(file):
        add_vocabulary(file, tokenizer, EOS + 4, "gpt-2")
        edit(file)

    return write_gguf(path, edit=add, vocab_size=EOS + 4, num_hidden_layers=1, **options)
