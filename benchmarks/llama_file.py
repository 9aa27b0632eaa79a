"""Writes a Llama or a Granite mixture as GGUF, with its vocabulary and chat template, as llama.cpp's converter does."""

import json
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import torch
from transformers import AutoConfig, AutoTokenizer

from tokenloom.models.checkpoint import Checkpoint

# By GGUF's key: the field of the config. A model leaves out those that it lacks.
FIELDS = {
    "vocab_size": "vocab_size",
    "context_length": "max_position_embeddings",
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "head_count": "num_attention_heads",
    "head_count_kv": "num_key_value_heads",
    "layer_norm_rms_eps": "rms_norm_eps",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "embedding_scale": "embedding_multiplier",
    "attention_scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
EXPERT_TENSORS = {"router": ["gate_inp"], "input_linear": ["gate_exps", "up_exps"], "output_linear": ["down_exps"]}
PRE_TOKENIZERS = {"llama": "smollm", "granitemoe": "refact"}  # llama.cpp's names for those of SmolLM2 and Granite
MIXES = "Q4_0", "Q4_K_M"  # llama.cpp's quantiser chooses a type for each tensor
QUANTIZER, QUANTIZER_TIMEOUT_S = "llama-quantize", 3600


def convert(model: str, kind: str, path: str) -> None:
    """Writes a model with its matrices in one of MIXES, or in a type that the gguf package writes, such as F16."""
    if kind not in MIXES:
        return _write(model, kind, path)
    try:
        _write(model, "F16", floats := f"{path}.F16")
        quantize(floats, kind, path)
    finally:
        Path(floats).unlink(missing_ok=True)


def quantize(source: str, kind: str, path: str) -> None:
    """Runs llama.cpp's quantiser: its program if that is on the PATH, and else that of llama-cpp-python."""
    if shutil.which(QUANTIZER):
        subprocess.run([QUANTIZER, source, path, kind], check=True, capture_output=True, timeout=QUANTIZER_TIMEOUT_S)
        return
    import llama_cpp

    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = gguf.LlamaFileType[f"MOSTLY_{kind}"]
    if llama_cpp.llama_model_quantize(source.encode(), path.encode(), options):
        raise RuntimeError(f"llama.cpp could not quantise {source} to {kind}")


def add_vocabulary(file: gguf.GGUFWriter, tokenizer: Any, size: int, pre_tokenizer: str) -> None:
    """Adds a byte-level BPE tokenizer of transformers, padded to `size` tokens."""
    tokens, types = [f"[PAD{number}]" for number in range(size)], [gguf.TokenType.UNUSED] * size
    for token, number in tokenizer.get_vocab().items():
        tokens[number], types[number] = token, gguf.TokenType.NORMAL
    for number, added in tokenizer.added_tokens_decoder.items():
        types[number] = gguf.TokenType.CONTROL if added.special else gguf.TokenType.USER_DEFINED
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre(pre_tokenizer)
    file.add_token_list(tokens)
    file.add_token_types(types)
    file.add_token_merges(list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])))
    for role in "bos", "eos", "unk", "pad":
        if (number := getattr(tokenizer, f"{role}_token_id")) is not None:
            getattr(file, f"add_{role}_token_id")(number)
    file.add_add_bos_token(tokenizer.encode("") == [tokenizer.bos_token_id])
    if tokenizer.chat_template:
        file.add_chat_template(tokenizer.chat_template)


def in_pairs(tensor: torch.Tensor, head_size: int) -> torch.Tensor:
    """Reorders the rows of queries or keys for a RoPE that pairs adjacent elements, as in llama.cpp's Llama."""
    return tensor.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)


def _write(model: str, kind: str, path: str) -> None:
    config, checkpoint = AutoConfig.from_pretrained(model), Checkpoint(model)
    file = gguf.GGUFWriter(path, config.model_type, use_temp_file=True)  # so that one tensor at a time is in memory
    for key, field in FIELDS.items():
        if hasattr(config, field):
            getattr(file, f"add_{key}")(getattr(config, field))
    file.add_rope_freq_base(config.rope_parameters["rope_theta"])
    file.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"])
    add_vocabulary(file, AutoTokenizer.from_pretrained(model), config.vocab_size, PRE_TOKENIZERS[config.model_type])
    for name, tensor in _tensors(checkpoint, config):
        held = gguf.GGMLQuantizationType["F32" if tensor.ndim == 1 or "gate_inp" in name else kind]
        file.add_tensor(name, gguf.quantize(tensor.float().contiguous().numpy(), held), raw_dtype=held)
    for write in file.write_header_to_file, file.write_kv_data_to_file, file.write_tensors_to_file, file.close:
        write()


def _tensors(checkpoint: Checkpoint, config: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the tensors as llama.cpp takes them."""
    renamed = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name in checkpoint.tensors:
        tensor = checkpoint.read(name, ())
        if "block_sparse_moe" in name:
            _, _, layer, _, module, *_ = name.split(".")
            parts = EXPERT_TENSORS[module]
            for part, own in zip(parts, tensor.chunk(len(parts), dim=1), strict=True):
                yield f"blk.{layer}.ffn_{part}.weight", own
        elif name.endswith(("q_proj.weight", "k_proj.weight")):
            yield (
                renamed.get_name(name, [".weight"]),
                in_pairs(tensor, config.hidden_size // config.num_attention_heads),
            )
        else:
            yield renamed.get_name(name, [".weight"]), tensor
