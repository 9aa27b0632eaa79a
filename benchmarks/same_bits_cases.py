"""The models, settings and requests on which `same_bits.py` compares two trees. It uses only released public names."""

import random
import sys
from pathlib import Path
from typing import Any, NamedTuple

import tokenloom as tl

from trees import THIS_TREE

sys.path.append(str(THIS_TREE / "tests"))
from tiny_models import VOCAB, tiny_model

WINDOW = {"sliding_window": 7}  # the longest sequence is 20 times this
LONG_ROPE_BORDER = 40  # some prompts are past it, some sequences cross it, and some end before it
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "original_max_position_embeddings": LONG_ROPE_BORDER,
    "short_factor": [1.0, 1.1, 1.2, 1.3],
    "long_factor": [2.0, 3.0, 4.0, 5.0],
}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": WINDOW,
    "qwen2": WINDOW | {"use_sliding_window": True, "max_window_layers": 1},
    "qwen3": {},
    "phi3": {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": LONG_ROPE_BORDER},
    "gemma2": WINDOW | {"attn_logit_softcapping": 0.7, "final_logit_softcapping": 2.0},
    "gemma3_text": WINDOW | {"sliding_window_pattern": 3, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gptj": {},
    "gpt_neox": {},
    "opt": {"do_layer_norm_before": False, "word_embed_proj_dim": 20},
    "bloom": {},
    "t5": {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    "granite": {"residual_multiplier": 0.3, "logits_scaling": 2.0},
    "smollm3": {"no_rope_layer_interval": 2},
    "olmo3": WINDOW,
    "ministral3": {},
    "qwen2_moe": {"mlp_only_layers": [1]},
    "gpt_oss": WINDOW | {"swiglu_limit": 0.8},
    "deepseek_v3": {},
    "lfm2": {},
    "qwen3_next": {},
    "nemotron_h": {},
    "gemma4_text": WINDOW
    | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 22},
}
ADAPTERS = [{"r": 4, "target_modules": "all-linear"}, {"r": 3, "target_modules": ["q_proj", "v_proj"]}]


class Case(NamedTuple):
    family: str
    settings: dict[str, Any] | None = None  # fields of `ExecutorConfig`
    has_adapters: bool = False
    tp_size: int = 1
    pp_size: int = 1


CASES = {
    **{family: Case(family) for family in FAMILIES},
    "int8": Case("llama", {"quantization": "int8"}),
    "int8-experts": Case("gpt_oss", {"quantization": "int8"}),
    "int8-t5": Case("t5", {"quantization": "int8"}),
    "bfloat16": Case("qwen3", {"dtype": "bfloat16"}),
    "drafts": Case("gemma3_text", {"prompt_lookup_tokens": 3}),
    "lora": Case("llama", has_adapters=True),
    "tp2": Case("llama", has_adapters=True, tp_size=2),
    "tp2-int8": Case("gpt2", {"quantization": "int8"}, tp_size=2),
    "tp2-experts": Case("deepseek_v3", tp_size=2),
    "tp2-t5": Case("t5", tp_size=2),
    "pp2": Case("llama", has_adapters=True, pp_size=2),
    "pp2-gemma3": Case("gemma3_text", pp_size=2),
}


def save_checkpoint(case: Case, folder: Path) -> None:
    """Saves the case's model in `folder`, and its adapters in folders inside that."""
    import transformers

    transformers.logging.disable_progress_bar()
    tiny_model(case.family, **FAMILIES[case.family]).save_pretrained(folder)
    for task_id, options in enumerate(ADAPTERS if case.has_adapters else []):
        import peft
        import torch

        adapted = peft.get_peft_model(tiny_model(case.family, **FAMILIES[case.family]), peft.LoraConfig(**options))
        generator = torch.Generator().manual_seed(task_id)
        for parameter in filter(lambda each: each.requires_grad, adapted.parameters()):
            parameter.data.normal_(0, 0.1, generator=generator)
        adapted.save_pretrained(folder / f"adapter-{task_id}")


def config_for(case: Case) -> tl.ExecutorConfig:
    """Returns settings under which long prompts are chunked, and the pool is too small for all the requests."""
    return tl.ExecutorConfig(
        max_beam_width=3,
        max_num_tokens=48,
        scheduler_config=tl.SchedulerConfig(tl.CapacitySchedulerPolicy.MAX_UTILIZATION),
        kv_cache_config=tl.KvCacheConfig(max_tokens=208, tokens_per_block=8),
        parallel_config=tl.ParallelConfig(tensor_parallel_size=case.tp_size, pipeline_parallel_size=case.pp_size),
        iter_stats_max_iterations=-1,
        device="cpu",
        **case.settings or {},
    )


def requests_for(case: Case, checkpoint: Path) -> dict[str, tl.Request]:
    text = random.Random(0).choices(range(3, VOCAB), k=200)
    penalties = {"repetition_penalty": 1.4, "frequency_penalty": 0.2, "no_repeat_ngram_size": 3}
    kinds = {  # prompt, max_tokens, sampling
        "one token": (text[:1], 60, {}),
        "short": (text[100:109], 12, {}),
        "long": (text[:90], 50, {}),
        "shared prefix": (text[:53], 40, {"top_k": 20, "temperature": 1.3, "seed": 1}),
        "repetitive": (text[110:115] * 6, 40, {}),
        "penalties": (text[120:136], 70, {"top_p": 0.95, "seed": 2, **penalties}),
        "three samples": (text[140:160], 30, {"top_p": 0.9, "min_p": 0.01, "seed": 3, "num_return_sequences": 3}),
        "beams": (text[160:190], 18, {"beam_width": 3, "repetition_penalty": 1.2}),
        "scored prompt": (text[:45], 4, {}),
    }
    requests = {}
    for i, (name, (prompt, max_tokens, sampling)) in enumerate(kinds.items()):
        output = tl.OutputConfig(return_log_probs=True, exclude_input_from_output=True)
        if name == "scored prompt":
            output.return_prompt_log_probs, output.top_log_probs = True, 5
        requests[name] = request = tl.Request(prompt, max_tokens, False, tl.SamplingConfig(**sampling), output)
        if case.family == "t5":
            request.encoder_input_token_ids = text[: [1, 16, 45, 45][i % 4]]
        if case.has_adapters and (task_id := i % 3) < len(ADAPTERS):
            request.lora_config = tl.LoraConfig(task_id, path=checkpoint / f"adapter-{task_id}")
    return requests
