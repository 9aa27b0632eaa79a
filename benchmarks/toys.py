"""Random adapters, and a tiny model that has a tokenizer."""

from pathlib import Path

import peft
import tokenizers
import torch
import transformers

import tokenloom as tl

EOS = 256


def byte_tokenizer() -> transformers.PreTrainedTokenizerFast:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def save_tiny_model(folder: Path) -> torch.nn.Module:
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**sizes, vocab_size=EOS + 1, eos_token_id=EOS, initializer_range=0.2)
    (model := transformers.LlamaForCausalLM(config)).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model


def save_adapters(
    model: torch.nn.Module, folder: Path, count: int, rank: int, modules: str | list[str] = "all-linear"
) -> list[tl.LoraConfig]:
    """Saves `count` random LoRA adapters, and returns the configs that name them."""
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules=modules))
    for task_id in range(count):
        for parameter in filter(lambda each: each.requires_grad, adapted.parameters()):
            parameter.data.normal_(0, 0.5 / max(parameter.shape) ** 0.5)
        adapted.save_pretrained(folder / f"adapter-{task_id}")
    return [tl.LoraConfig(task_id, path=folder / f"adapter-{task_id}") for task_id in range(count)]
