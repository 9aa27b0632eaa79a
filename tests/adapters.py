"""Random adapters, as PEFT itself saves them."""

from typing import NamedTuple

import peft
import torch

import tokenloom as tl

KINDS = [
    {"r": 4, "target_modules": "all-linear"},
    {"r": 3, "target_modules": ["q_proj", "v_proj"], "lora_alpha": 5},
    {"r": 20, "target_modules": ["up_proj", "down_proj", "k_proj"], "use_rslora": True, "layers_to_transform": [0, 2]},
    {"r": 2, "target_modules": "all-linear", "rank_pattern": {"o_proj": 5}, "alpha_pattern": {"1.mlp.gate_proj": 1}},
]


class Saved(NamedTuple):
    config: tl.LoraConfig
    model: torch.nn.Module


def save_adapter(model, folder, task_id, **options):
    is_transposed = model.config.model_type == "gpt2"
    adapted = peft.get_peft_model(model, peft.LoraConfig(fan_in_fan_out=is_transposed, **options)).eval()
    generator = torch.Generator().manual_seed(task_id)
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(0, 0.1, generator=generator)
    adapted.save_pretrained(folder)
    return Saved(tl.LoraConfig(task_id, path=folder), adapted)


def as_tensorrt_llm(task_id, adapted, module_ids):
    """Converts a PEFT model's adapter to TensorRT-LLM's two tensors. `module_ids` maps a module's name to its id."""
    weights, config = [], []
    for name, module in adapted.named_modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            down, up = module.lora_A.default.weight, module.lora_B.default.weight * module.scaling["default"]
            if name.endswith("query_key_value"):
                up = up.view(adapted.config.num_attention_heads, 3, -1).transpose(0, 1)
            weights.append(torch.cat([down.flatten(), up.flatten()]).detach())
            layer = next(int(part) for part in name.split(".") if part.isdigit())
            config.append([module_ids[name.rpartition(".")[2]], layer, len(down)])
    return tl.LoraConfig(
        task_id, torch.nn.utils.rnn.pad_sequence(weights, True), torch.tensor(config, dtype=torch.int32)
    )
