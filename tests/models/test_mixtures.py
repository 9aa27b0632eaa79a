"""What is peculiar to experts, latent attention, Gemma 4 and multimodal models. `test_families.py` has the rest."""

import json

import pytest
import safetensors.torch
import torch
from threaded_ranks import sharded_logits

import tokenloom as tl
from tokenloom.cli.checkup import examine
from tokenloom.kernels.cpu.backend import CpuKernels
from tokenloom.models.checkpoint import Checkpoint, files
from tokenloom.models.checkpoint.reader import stored_dtype
from tokenloom.models.families import WRAPPERS, describe
from tokenloom.models.sharding import Shard
from tokenloom.models.split import Split

from adapters import save_adapter
from helpers import Engine, assert_matches_reference, error_of, prompt_of, reference_logits, request, tiny_model
from selection import slow_except
from variants import SHARED_KV, VARIANTS

MIXTURES = ["mixtral", "qwen2_moe", "qwen3_moe", "granitemoe", "glm4_moe", "gpt_oss", "deepseek_v3", "gemma4_text"]
PROMPT = prompt_of(21)


def saved(folder, family, **changes):
    (model := tiny_model(family, **VARIANTS[family][0] | changes)).save_pretrained(folder)
    return model


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    safetensors.torch.save_file(edit(safetensors.torch.load(path.read_bytes())), path)


def spec_of(folder):
    return describe(Checkpoint(str(folder)))


@pytest.mark.parametrize("family", [*MIXTURES, *WRAPPERS])
def test_both_layouts_on_disk_give_the_same_bits(tmp_path, family):
    model = saved(tmp_path / "published", family)
    model.save_pretrained(tmp_path / "in memory", save_original_format=False)
    published, in_memory = (Engine(tmp_path / each).run(request(PROMPT)) for each in ("published", "in memory"))
    assert published == in_memory


@pytest.mark.parametrize(("inner_size", "held"), [(70, 2), (520, 5)], ids=["whole experts", "slices"])
@pytest.mark.parametrize("is_published", [True, False])
def test_ranks_divide_either_layout(tmp_path, inner_size, held, is_published):
    model = tiny_model("mixtral", intermediate_size=inner_size)
    model.save_pretrained(tmp_path, save_original_format=is_published)
    spec = spec_of(tmp_path)
    assert min(len(spec.blocks[1].matrix_sets(Split(2, rank))["up"].members) for rank in (0, 1)) == held
    logits = sharded_logits(tmp_path, spec, PROMPT, tp_size=2, pp_size=1)
    torch.testing.assert_close(logits, reference_logits(model, PROMPT), atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
def test_where_all_experts_tie_the_first_are_chosen_in_any_batch(tmp_path, family):
    """The others are NaN, so any use of one would show."""
    model = tiny_model(family)
    for name, tensor in model.state_dict().items():
        if ".gate." in name:
            tensor.zero_()
        elif ".experts." in name:
            tensor[model.config.num_experts_per_tok :] = torch.nan
    model.save_pretrained(tmp_path)
    alone, crowded = Engine(tmp_path).run(request(PROMPT)), Engine(tmp_path, max_num_tokens=13)
    ids = [crowded.add(request(prompt)) for prompt in (prompt_of(5), PROMPT, prompt_of(30))]
    assert list(map(crowded.finish, ids))[1] == alone and all(x < 0 for x in alone[1])


def test_a_missing_expert_is_named(tmp_path):
    saved(tmp_path, "mixtral")
    edit_tensors(tmp_path, lambda tensors: {name: x for name, x in tensors.items() if "experts.3.w2" not in name})
    with pytest.raises(tl.ModelError, match=r"experts\.3\.w2"):
        Engine(tmp_path)


def test_experts_may_be_stored_in_different_types(tmp_path):
    (model := saved(tmp_path, "mixtral")).bfloat16().float().save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda each: {name: x.bfloat16() if "experts.0." in name else x for name, x in each.items()})
    assert_matches_reference(model, PROMPT, *Engine(tmp_path).run(request(PROMPT)))


@pytest.mark.parametrize("family", ["glm4_moe", "deepseek_v3"])
def test_float32_routers_do_not_widen_a_model_even_in_its_layer_for_drafts(tmp_path, family):
    def as_published(tensors):
        tensors |= {
            name.replace("layers.2.", "layers.3."): x.clone() for name, x in tensors.items() if "layers.2." in name
        }
        return {name: x if ".gate." in name else x.bfloat16() for name, x in tensors.items()}

    saved(tmp_path, family)
    edit_tensors(tmp_path, as_published)
    assert stored_dtype(Checkpoint(str(tmp_path)), spec_of(tmp_path)) == torch.bfloat16


def test_a_file_is_not_opened_for_each_of_its_many_experts(tmp_path, monkeypatch):
    tiny_model("qwen3_moe", num_experts=64).save_pretrained(tmp_path)
    opened = []
    monkeypatch.setattr(files, "safe_open", lambda *args: opened.append(args) or safetensors.safe_open(*args))
    Engine(tmp_path)
    assert 1 < len(opened) <= files.MAPPINGS_PER_SAFETENSORS + 1


@pytest.mark.parametrize("family", WRAPPERS)
def test_the_towers_are_not_read(tmp_path, family, monkeypatch):
    saved(tmp_path, family)
    names, read = [], Checkpoint.read
    monkeypatch.setattr(Checkpoint, "read", lambda self, name, part: names.append(name) or read(self, name, part))
    Engine(tmp_path)
    of_towers = {name for name in Checkpoint(str(tmp_path)).tensors if "vision" in name or "visual" in name}
    assert names and of_towers and of_towers.isdisjoint(names)


def test_latent_attention_caches_only_the_latent_and_the_rotary_key(tmp_path):
    config = saved(tmp_path, "deepseek_v3").config
    pool = Engine(tmp_path, kernels="reference").runner.worker.pool
    per_token = config.num_hidden_layers * (config.kv_lora_rank + config.qk_rope_head_dim)
    assert pool.bytes_per_block == 16 * 4 * per_token


def test_layers_that_share_a_cache_take_no_memory_of_their_own(tmp_path):
    def bytes_per_block(name, **changes):
        saved(tmp_path / name, "gemma4_text", **changes)
        return Engine(tmp_path / name).runner.worker.pool.bytes_per_block

    owners = {"num_hidden_layers": 5, "layer_types": SHARED_KV["layer_types"][:5], "num_kv_shared_layers": 0}
    assert bytes_per_block("shared") == bytes_per_block("owners", **owners)


@pytest.mark.parametrize("family", slow_except(MIXTURES, "gpt_oss", "deepseek_v3"))
def test_int8_agrees_with_the_rounded_weights(tmp_path, family, monkeypatch):
    """The unrounded weights are no yardstick, since rounding may send a token to other experts."""
    monkeypatch.setattr(CpuKernels, "in_quads", False)
    saved(tmp_path, family)
    ours, twin = (Engine(tmp_path, kernels=x, quantization="int8").run(request(PROMPT)) for x in ("cpu", "reference"))
    torch.testing.assert_close(ours, twin, atol=0.01, rtol=0)
    assert ours != Engine(tmp_path).run(request(PROMPT))


@pytest.mark.parametrize("in_quads", [False, True])
@pytest.mark.parametrize("family", slow_except(MIXTURES, "deepseek_v3"))
def test_int8_has_the_same_bits_in_any_batch(tmp_path, family, in_quads, monkeypatch):
    monkeypatch.setattr(CpuKernels, "in_quads", in_quads)
    saved(tmp_path, family)
    alone = Engine(tmp_path, quantization="int8").run(request(PROMPT))
    crowded = Engine(tmp_path, quantization="int8", max_num_tokens=13)
    ids = [crowded.add(request(prompt)) for prompt in (prompt_of(5), PROMPT)]
    assert list(map(crowded.finish, ids))[1] == alone


def dense_modules(model):
    """Returns the names of the linear modules in a model's layers, those of its towers too, but for its routers."""
    linear = (name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear))
    return [name for name in linear if ".layers." in name and "router" not in name]


@pytest.mark.parametrize(
    "family",
    slow_except([*MIXTURES, *WRAPPERS, "granite", "olmo2", "ministral3"], "qwen2_moe", "deepseek_v3", "gemma4_text"),
)
def test_lora_on_attention_and_dense_mlps(tmp_path, family):
    model = saved(tmp_path, family)
    config, adapted = save_adapter(model, tmp_path / "adapter", 1, r=3, target_modules=dense_modules(model))
    engine = Engine(tmp_path)
    plain = engine.run(request(PROMPT))
    ids = [engine.add(request(PROMPT, lora_config=each)) for each in (config, None)]
    with_adapter, beside = map(engine.finish, ids)
    assert_matches_reference(adapted, PROMPT, *with_adapter)
    assert beside == plain != with_adapter


def test_lora_on_the_keys_of_a_layer_that_makes_none_is_ignored(tmp_path):
    model = saved(tmp_path, "gemma4_text")
    config, adapted = save_adapter(model, tmp_path / "adapter", 1, target_modules=["k_proj"])
    path = tmp_path / "adapter" / "adapter_model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    unused = {name.replace("layers.0.", "layers.5."): x.clone() for name, x in tensors.items() if "layers.0." in name}
    assert unused.keys().isdisjoint(tensors)
    safetensors.torch.save_file(tensors | unused, path)
    assert_matches_reference(adapted, PROMPT, *Engine(tmp_path).run(request(PROMPT, lora_config=config)))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lora_on_experts_is_refused_by_name(tmp_path):
    saved(tmp_path, "qwen3_moe")
    fused = {"target_modules": [], "target_parameters": ["mlp.experts.down_proj"]}
    adapters = [save_adapter(tiny_model("qwen3_moe"), tmp_path / "fused", 1, **fused).config]
    for task_id, module in enumerate(["mlp.experts.0.up_proj", "mlp.gate"], 2):  # as PEFT saves them from modules
        config, _ = save_adapter(tiny_model("qwen3_moe"), tmp_path / module, task_id, target_modules=["q_proj"])
        path = tmp_path / module / "adapter_model.safetensors"
        tensors = safetensors.torch.load(path.read_bytes())
        renamed = {name.replace("self_attn.q_proj", module): x for name, x in tensors.items() if ".1." in name}
        safetensors.torch.save_file(renamed, path)
        adapters.append(config)
    with tl.Executor(str(tmp_path)) as executor:
        for config in adapters:
            assert "LoRA on experts or on their router" in error_of(executor, request(PROMPT, lora_config=config))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("mixtral", {"num_experts_per_tok": 6}, "num_experts_per_tok=6"),
        ("glm4_moe", {"n_group": 5}, "n_group=5"),
        ("glm4_moe", {"topk_group": 4}, "topk_group=4"),
        ("gpt_oss", {"quantization_config": {"quant_method": "mxfp4"}}, "quantised.*mxfp4"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention='all'"),
        ("gemma4_text", {"num_kv_shared_layers": 6}, "num_kv_shared_layers=6"),
        ("gemma4_text", {"vocab_size_per_layer_input": 50}, "vocab_size_per_layer_input=50"),
        ("llava", {"text_config": {"model_type": "mamba"}}, "text_config has model_type='mamba'"),
    ],
)
def test_a_switch_that_cannot_be_honoured_is_refused_by_name(tmp_path, family, changes, message):
    saved(tmp_path, family)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(tl.ModelError, match=message):
        Engine(tmp_path)


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3", "gemma4_text"])
def test_drafts_and_pauses_change_no_bit(tmp_path, family):
    saved(tmp_path, family)
    requests = [request(prompt_of(5, seed) * 4, 40) for seed in range(4)]
    expected = list(map(Engine(tmp_path).run, requests))
    tight = Engine(
        tmp_path,
        prompt_lookup_tokens=3,
        kv_cache_config=tl.KvCacheConfig(max_tokens=80, tokens_per_block=4),
        scheduler_config=tl.SchedulerConfig(tl.CapacitySchedulerPolicy.MAX_UTILIZATION),
    )
    assert list(map(tight.finish, [tight.add(each) for each in requests])) == expected


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3", "gemma4_text"])
def test_max_attention_window_is_a_mask(tmp_path, family):
    model, window = saved(tmp_path, family), 5
    engine = Engine(tmp_path, kv_cache_config=tl.KvCacheConfig(max_attention_window=[window], tokens_per_block=4))
    tokens, log_probs = engine.run(request(PROMPT))
    ids = torch.tensor([PROMPT + tokens[:-1]])
    distances = torch.arange(ids.shape[1])[:, None] - torch.arange(ids.shape[1])
    mask = torch.where((distances >= 0) & (distances < window), 0.0, -torch.inf)[None, None]
    theirs = model(ids, attention_mask=mask).logits[0, len(PROMPT) - 1 :].log_softmax(1)
    assert log_probs == pytest.approx(theirs[range(len(tokens)), tokens].tolist(), abs=1e-3)


def test_stages_do_not_part_a_layer_from_the_cache_that_it_reads(tmp_path):
    saved(tmp_path, "gemma4_text")
    spec = spec_of(tmp_path)
    assert Shard(spec, pp_size=3, pp_rank=2).layers == range(3, 7)
    with pytest.raises(tl.InvalidArgumentError, match=r"pipeline_parallel_size=5.*num_kv_shared_layers.*at most 4"):
        Shard(spec, pp_size=5)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["idefics3", "qwen3_moe"])
def test_the_checkup_takes_mixtures_and_multimodal_checkpoints(tmp_path, family):
    saved(tmp_path, family)
    assert examine(str(tmp_path), tl.ExecutorConfig(device="cpu")).has_passed
