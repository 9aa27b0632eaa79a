"""The soak's four tiny models, each with a KV cache so small that requests are paused and prefixes evicted."""

import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tokenloom as tl

from toys import EOS, byte_tokenizer, save_adapters

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from retrained import retrained
from tiny_models import tiny_model

NUM_VERSIONS, NUM_ADAPTERS = 2, 5
# It shows only the tools' names, since each byte of a prompt is a token.
TEMPLATE = (
    "{% for tool in tools %}{{ tool.function.name }} {% endfor %}{% for each in messages %}{{ each.content }}"
    "{% for call in each.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{% endfor %}"
)


@dataclass(frozen=True)
class SoakModel:
    family: str
    sizes: dict[str, Any] = field(default_factory=dict)
    arithmetic: dict[str, Any] = field(default_factory=dict)  # the fields of `ExecutorConfig` that change the bits
    adapted_modules: str | list[str] = "all-linear"
    has_draft_model: bool = False

    def save(self, folder: Path) -> "SavedModel":
        """Saves each version of the weights, and some adapters."""
        model = tiny_model(self.family, vocab_size=EOS + 1, eos_token_id=EOS, **self.sizes)
        versions = [folder / f"version-{number}" for number in range(NUM_VERSIONS)]
        for number, version in enumerate(versions):
            retrained(model, seed=number).save_pretrained(version)
            byte_tokenizer().save_pretrained(version)
            (version / "chat_template.jinja").write_text(TEMPLATE)
        adapters = save_adapters(model, folder, NUM_ADAPTERS, rank=2, modules=self.adapted_modules)
        return SavedModel(self, versions, {f"a{each.task_id}": each for each in adapters})


@dataclass(frozen=True)
class SavedModel:
    model: SoakModel
    versions: list[Path]
    adapters: dict[str, tl.LoraConfig]

    def solo_config(self) -> tl.ExecutorConfig:
        """Returns the config for the runs that all others are compared with. It has no reuse, pauses or drafts."""
        no_reuse = tl.KvCacheConfig(enable_block_reuse=False)
        return tl.ExecutorConfig(max_beam_width=3, kv_cache_config=no_reuse, **self.model.arithmetic)

    def crowded_config(self) -> tl.ExecutorConfig:
        return tl.ExecutorConfig(
            max_beam_width=3,
            max_num_tokens=96,
            prompt_lookup_tokens=3,
            # It guesses well for the first version of the weights, and badly for the others.
            draft_model=str(self.versions[0]) if self.model.has_draft_model else None,
            scheduler_config=tl.SchedulerConfig(tl.CapacitySchedulerPolicy.MAX_UTILIZATION),
            kv_cache_config=tl.KvCacheConfig(max_tokens=320, tokens_per_block=8),
            peft_cache_config=tl.PeftCacheConfig(num_device_module_layer=16),  # too few for all the adapters
            iter_stats_max_iterations=200,
            **self.model.arithmetic,
        )


MODELS = {
    "dense": SoakModel(
        "llama", arithmetic={"parallel_config": tl.ParallelConfig(tensor_parallel_size=2)}, has_draft_model=True
    ),
    "experts": SoakModel(  # with latent attention
        "deepseek_v3",
        arithmetic={"parallel_config": tl.ParallelConfig(pipeline_parallel_size=2)},
        adapted_modules=["q_b_proj", "kv_a_proj_with_mqa", "o_proj"],
    ),
    "hybrid": SoakModel("qwen3_5_text", has_draft_model=True),
    "4-bit": SoakModel(  # with sliding windows
        "gemma3_text",
        {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
        {"quantization": "int4"},
        has_draft_model=True,
    ),
}
