"""Checkpoints with the shapes of real models and random weights, which need no network."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedConfig, Qwen3_5TextConfig, Qwen3MoeConfig


def _llama_3(
    layers: int, hidden: int, mlp: int, rope_factor: float, length: int = 131_072, **changes: object
) -> LlamaConfig:
    rope = {"rope_type": "llama3", "rope_theta": 500_000.0, "factor": rope_factor}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": length // 16}
    fields = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp, "rope_parameters": rope}
    fields |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128_256, "rms_norm_eps": 1e-5}
    return LlamaConfig(**fields | {"max_position_embeddings": length} | changes)


def _qwen_3_moe(layers: int, **changes: object) -> Qwen3MoeConfig:
    fields = {"num_hidden_layers": layers, "hidden_size": 2048, "moe_intermediate_size": 768, "vocab_size": 151_936}
    fields |= {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True, "max_position_embeddings": 40_960}
    fields |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    return Qwen3MoeConfig(**fields | changes, rope_parameters={"rope_type": "default", "rope_theta": 1e6})


def qwen_3_5(layers: int, **changes: object) -> Qwen3_5TextConfig:
    fields = {"num_hidden_layers": layers, "hidden_size": 1024, "intermediate_size": 3584, "tie_word_embeddings": True}
    fields |= {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
    return Qwen3_5TextConfig(**fields | changes)


TINY = {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 512}
TINY_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "max_position_embeddings": 512}
TINY_HYBRID = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 16, "max_position_embeddings": 512}
TINY_HYBRID |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "full_attention_interval": 2}
TINY_HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 8}
SHAPES = {
    "1B": _llama_3(16, 2048, 8192, 32.0, tie_word_embeddings=True),  # Llama-3.2-1B
    "8B": _llama_3(32, 4096, 14336, 8.0),  # Llama-3.1-8B
    "30B-A3B": _qwen_3_moe(8),  # Qwen3-30B-A3B, with 8 of its 48 layers
    "0.8B-hybrid": qwen_3_5(24),  # Qwen3.5-0.8B
    "tiny": _llama_3(2, 32, 48, 8.0, 512, **TINY),
    "tiny mixture": _qwen_3_moe(2, hidden_size=32, head_dim=16, **TINY, **TINY_EXPERTS),
    "tiny hybrid": qwen_3_5(2, **TINY, **TINY_HYBRID),
}


def stand_ins(config: PreTrainedConfig) -> dict[str, torch.Tensor]:
    """Returns the checkpoint's tensors on the meta device, where they take no memory."""
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(config)
    return {name: weight.data.bfloat16() for name, weight in network.named_parameters()}


def bytes_per_step(config: PreTrainedConfig) -> int:
    """Returns the bytes of weights that one stream reads for each token.

    An untied embedding does not count, and of a tensor [experts, outputs, inputs] only the chosen experts do.
    """
    read = {name: x for name, x in stand_ins(config).items() if "embed" not in name or config.tie_word_embeddings}
    return sum((x[: config.num_experts_per_tok] if ".experts." in name else x).nbytes for name, x in read.items())


def write_checkpoint(config: PreTrainedConfig, folder: Path, device: str) -> None:
    config.save_pretrained(folder)
    generator, files = torch.Generator(device).manual_seed(0), {}
    for number, (name, like) in enumerate(stand_ins(config).items()):
        weight = torch.empty_like(like, device=device).normal_(float(like.ndim == 1), 0.02, generator=generator)
        files[name] = f"model-{number:05}.safetensors"
        save_file({name: weight.cpu()}, folder / files[name], {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def write_adapter(config: LlamaConfig, folder: Path, rank: int, seed: int) -> None:
    """Writes a LoRA adapter for every linear layer, in PEFT's format."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, like in stand_ins(config).items():
        if name.endswith("_proj.weight"):
            for factor, shape in {"A": (rank, like.shape[1]), "B": (like.shape[0], rank)}.items():
                key = f"base_model.model.{name.removesuffix('.weight')}.lora_{factor}.weight"
                tensors[key] = torch.empty(shape).normal_(0, 0.01, generator=generator).bfloat16()
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
