"""Saves a tiny model that has some features, and gives transformers the weights that the ranks will hold of it."""

import copy
import json
import re
from pathlib import Path
from typing import NamedTuple

import gguf
import torch
from safetensors.torch import load, save_file

import tokenloom as tl
from tokenloom.kernels.quantizations import QUANTIZATIONS, finer_format

from adapters import save_adapter
from features import AT_LOAD, FAMILIES, OF_FAMILIES, STORED
from gguf_files import write_gguf
from llama_file import add_vocabulary
from pair_references import narrow_to_window
from pooled_models import pooling, save_pooled, tiny_encoder
from quantizers import QUANTIZERS
from tiny_models import SIZES, tiny_model
from toys import EOS, byte_tokenizer

TOKENS = {"vocab_size": EOS + 4, "eos_token_id": EOS}
# Every matrix has whole groups of 32 inputs on each of two ranks.
WIDTHS = {
    **dict.fromkeys(["hidden_size", "d_model", "intermediate_size", "d_ff", "moe_intermediate_size"], 64),
    **dict.fromkeys(["shared_expert_intermediate_size", "q_lora_rank", "kv_lora_rank"], 64),
    **dict.fromkeys(["head_dim", "v_head_dim", "d_kv", "qk_nope_head_dim", "linear_value_head_dim"], 32),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_heads"], 2),
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "qk_rope_head_dim": 8,
}
IN_INT4 = {"GPTQ", "AWQ", "compressed-tensors"}
GGUF_MODELS = {"llama": "llama", "qwen3_moe": "qwen 3 with experts"}
GGUF_LACKS = {"deepseek_v3": "deepseek2", "qwen3_5_moe_text": "qwen35moe", "t5": "t5", "bert": "bert"}

# What rounding at load does, by a tensor's name: routers and tables of positions stay, and tied embeddings are heads.
STAYS_FLOATS = re.compile(r"\.gate\.|relative_attention|position_emb|token_type|pooler")
HAS_MORE_BITS = re.compile(r"lm_head|^shared\.|\.(v_proj|SelfAttention\.v|value)\.")


class Model(NamedTuple):
    path: Path
    reference: torch.nn.Module
    adapter: tl.LoraConfig | None = None
    adapted: torch.nn.Module | None = None


def family_of(features):
    return next(family for family, traits in FAMILIES.items() if traits >= features & OF_FAMILIES.keys())


def save_model(folder, features, noise=0.0):
    """Saves the model of a set-up. With `noise`, it is a near one, as from before a step of training."""
    folder.mkdir()
    path, reference = _save_gguf(folder, features) if "GGUF" in features else _save_folder(folder, features, noise)
    if features & STORED.keys() and (at_load := features & AT_LOAD.keys()):
        _round_again(reference, *at_load, has_int4=not features.isdisjoint(IN_INT4))
    if "a window" in features:
        narrow_to_window(reference)
    if "an adapter" not in features:
        return Model(path, reference)
    linear = [name for name, module in reference.named_modules() if isinstance(module, torch.nn.Linear)]
    targets = [name for name in linear if "layer" in name]
    return Model(path, reference, *save_adapter(copy.deepcopy(reference), folder / "lora", 1, target_modules=targets))


def _save_gguf(folder, features):
    path, family = folder / "model.gguf", family_of(features)
    if "pooling" in features:
        save_pooled(folder, tiny_model(), pooling("lasttoken"))
        (folder / "model.safetensors").unlink()
    if family in GGUF_LACKS:  # only its header is read
        file = gguf.GGUFWriter(path, GGUF_LACKS[family])
        for write in file.write_header_to_file, file.write_kv_data_to_file, file.write_tensors_to_file, file.close:
            write()
        return path, None

    def add_tokenizer(file):
        add_vocabulary(file, byte_tokenizer(), TOKENS["vocab_size"], "gpt-2")

    types = [["Q8_0"]] if features & AT_LOAD.keys() else []  # then every matrix is rounded again
    return path, write_gguf(path, GGUF_MODELS[family], *types, edit=add_tokenizer, intermediate_size=256, **TOKENS)


def _save_folder(folder, features, noise):
    if (family := family_of(features)) == "bert":
        model = tiny_encoder(hidden_size=64, intermediate_size=64, **TOKENS)
    else:
        model = tiny_model(family, **{name: size for name, size in WIDTHS.items() if name in SIZES[family]} | TOKENS)
    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        parameter.data += noise * torch.randn(parameter.shape, generator=generator)
    save_pooled(folder, model, *[pooling("lasttoken")] * ("pooling" in features))
    byte_tokenizer().save_pretrained(folder)
    if features.isdisjoint([*AT_LOAD, *QUANTIZERS]):
        return folder, model
    (format,) = features & QUANTIZERS.keys() or features & AT_LOAD.keys()
    held = _quantize(folder, format) if format in QUANTIZERS else _prepare_for_rounding(folder, QUANTIZATIONS[format])
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return folder, type(model).from_pretrained(None, config=model.config, state_dict=held, **options)


def _quantize(folder, format):
    """Rewrites the layers' matrices in a format of checkpoint, and returns the floats that the files then encode."""
    (quantize, label), floats, stored = QUANTIZERS[format], load((folder / "model.safetensors").read_bytes()), {}
    for name, weight in list(floats.items()):
        if "layer" in name and weight.ndim == 2 and weight.shape[0] % 8 == weight.shape[1] % 32 == 0:
            floats[name], parts = quantize(weight)
            stored |= {name.removesuffix("weight") + part: tensor.contiguous() for part, tensor in parts.items()}
        else:
            stored[name] = weight
    save_file(stored, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": label}))
    return floats


def _prepare_for_rounding(folder, format):
    """Returns the floats that rounding at load will make of a folder's.

    Ranks round their own parts, in their own groups. So it first gives every run of 16 weights, along either axis, the
    same least and greatest. Then all groups have one scale, and a weight is rounded alike wherever the cuts fall.
    """
    stored, held = load((folder / "model.safetensors").read_bytes()), {}
    for name, weight in stored.items():
        if weight.ndim == 2 and not STAYS_FLOATS.search(name):
            diagonal = (torch.arange(weight.shape[0])[:, None] + torch.arange(weight.shape[1])) % 16
            weight.clamp_(-0.3, 0.3).masked_fill_(diagonal == 0, 0.3).masked_fill_(diagonal == 1, -0.3)
            held[name] = _rounded(name, weight, format)
    save_file(stored, folder / "model.safetensors")
    return stored | held


def _round_again(reference, quantization, has_int4):
    """Rounds a quantised model's floats as one rank does. Layers that have the format already stay as they are."""
    for name, weight in reference.named_parameters():
        if weight.ndim == 2 and not (has_int4 and quantization == "int4" and "layer" in name):
            weight.data = _rounded(name, weight.data, QUANTIZATIONS[quantization])


def _rounded(name, weight, format):
    own = finer_format(format) if HAS_MORE_BITS.search(name) else format
    return own.dequantize(own.quantize(weight, own.default_group))
