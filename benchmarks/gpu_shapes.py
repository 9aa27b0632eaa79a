"""Checkpoints with the shapes of real models and random weights, which need no network."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM


def _llama_3(
    layers: int, hidden: int, mlp: int, rope_factor: float, length: int = 131_072, **changes: object
) -> LlamaConfig:
    rope = {"rope_type": "llama3", "rope_theta": 500_000.0, "factor": rope_factor}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": length // 16}
    fields = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp, "rope_parameters": rope}
    fields |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128_256, "rms_norm_eps": 1e-5}
    return LlamaConfig(**fields | {"max_position_embeddings": length} | changes)


SHAPES = {
    "1B": _llama_3(16, 2048, 8192, 32.0, tie_word_embeddings=True),  # Llama-3.2-1B
    "8B": _llama_3(32, 4096, 14336, 8.0),  # Llama-3.1-8B
    "tiny": _llama_3(2, 32, 48, 8.0, 512, num_attention_heads=2, num_key_value_heads=1, vocab_size=512),
}


def stand_ins(config: LlamaConfig) -> dict[str, torch.Tensor]:
    """Returns the checkpoint's tensors on the meta device, where they take no memory."""
    with torch.device("meta"):
        return {name: weight.data.bfloat16() for name, weight in LlamaForCausalLM(config).named_parameters()}


def bytes_per_step(config: LlamaConfig) -> int:
    """Returns the bytes of weights that one stream reads for each token. An untied embedding does not count."""
    tensors = stand_ins(config)
    return sum(x.nbytes for name, x in tensors.items() if "embed" not in name or config.tie_word_embeddings)


def write_checkpoint(config: LlamaConfig, folder: Path, device: str) -> None:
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
