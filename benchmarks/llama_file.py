"""Writes a Llama or a Granite mixture as GGUF, for timing llama.cpp. The file has no vocabulary."""

from collections.abc import Iterator

import gguf
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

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
EXPERT_TENSORS = {"router.weight": ["gate_inp"], "gate_up_proj": ["gate_exps", "up_exps"], "down_proj": ["down_exps"]}


def convert(model: str, kind: str, path: str) -> None:
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    file, config = gguf.GGUFWriter(path, network.config.model_type), network.config
    for key, field in FIELDS.items():
        if hasattr(config, field):
            getattr(file, f"add_{key}")(getattr(config, field))
    file.add_rope_freq_base(config.rope_parameters["rope_theta"])
    file.add_tokenizer_model("none")
    for name, tensor in _tensors(network):
        held = gguf.GGMLQuantizationType["F32" if tensor.ndim == 1 or "gate_inp" in name else kind]
        file.add_tensor(name, gguf.quantize(tensor.detach().contiguous().numpy(), held), raw_dtype=held)
    for write in file.write_header_to_file, file.write_kv_data_to_file, file.write_tensors_to_file, file.close:
        write()


def _tensors(network: PreTrainedModel) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the tensors as llama.cpp takes them. They must be right, or its tokens would choose other experts."""
    config = network.config
    renamed = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    half_head = config.hidden_size // config.num_attention_heads // 2
    for name, tensor in network.named_parameters():
        if "block_sparse_moe" in name:
            parts = next(each for suffix, each in EXPERT_TENSORS.items() if name.endswith(suffix))
            for part, own in zip(parts, tensor.chunk(len(parts), dim=1), strict=True):
                yield f"blk.{name.split('.')[2]}.ffn_{part}.weight", own
        elif name.endswith(("q_proj.weight", "k_proj.weight")):  # its RoPE pairs adjacent elements
            yield (
                renamed.get_name(name, [".weight"]),
                tensor.unflatten(0, (-1, 2, half_head)).transpose(1, 2).flatten(0, 2),
            )
        else:
            yield renamed.get_name(name, [".weight"]), tensor
