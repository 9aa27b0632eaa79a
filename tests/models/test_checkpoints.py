"""Checkpoints as they are found in the wild load to the same model, or fail with one clear error."""

import inspect
import io
import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import tokenloom as tl
from tokenloom.models import spec_cache
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.workers.startup import resources

from helpers import Engine, assert_matches_reference, prompt_of, reference_model, request, tiny_model

PROMPT = prompt_of(21)


def generate(folder, prompt=PROMPT, **config):
    return Engine(folder, **config).run(request(prompt))


def edit_config(folder, remove=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in remove}))


def edit_weights(folder, edit):
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "a model")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_weights_are_exact_and_narrowing_must_be_asked_for(tiny, tmp_path, dtype):
    tiny_model().to(dtype).save_pretrained(tmp_path)
    assert_matches_reference(str(tmp_path), PROMPT, *generate(tmp_path))
    assert generate(tmp_path, dtype="float32") == generate(tmp_path)
    narrowed, whole = generate(tiny, dtype=dtype), generate(tiny)
    assert narrowed[1][0] != whole[1][0] == pytest.approx(narrowed[1][0], abs=0.2)


def test_shards_follow_their_index(tiny, tmp_path):
    tiny_model().save_pretrained(tmp_path, max_shard_size="50KB")
    save_file({"lm_head.weight": torch.zeros(101, 48)}, tmp_path / "consolidated.safetensors")
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    assert generate(tmp_path) == generate(tiny)
    (shard := next(tmp_path.glob("model-*.safetensors"))).unlink()
    with pytest.raises(tl.ModelError, match=shard.name):
        generate(tmp_path)


def test_pytorch_bin(tiny, folder):
    (folder / "model.safetensors").unlink()
    torch.save(tiny_model().state_dict(), folder / "pytorch_model.bin")
    assert generate(folder) == generate(tiny)


def test_eos_falls_back_to_the_config(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 7]}', encoding="utf-8-sig")
    assert Engine(folder).runner.limits.model.eos_token_ids == [2, 7]
    (folder / "generation_config.json").unlink()
    assert Engine(folder).runner.limits.model.eos_token_ids == [2]


def test_no_code_runs_from_a_checkpoint(folder, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (folder / "model.safetensors").unlink()
    torch.save({"x": Payload()}, folder / "pytorch_model.bin")
    with pytest.raises(tl.ModelError, match=r"pytorch_model\.bin without running code"):
        generate(folder)
    assert not (tmp_path / "ran").exists()


def test_tied_heads(tmp_path):
    model = tiny_model(tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    assert "lm_head.weight" not in load_file(tmp_path / "model.safetensors")
    without = generate(tmp_path)
    assert_matches_reference(model, PROMPT, *without)

    edit_config(tmp_path, tie_word_embeddings=False)
    with pytest.raises(tl.ModelError, match=r"has no tensor lm_head\.weight"):
        generate(tmp_path)

    edit_config(tmp_path, tie_word_embeddings=True)
    edit_weights(tmp_path, lambda weights: weights | {"lm_head.weight": weights["model.embed_tokens.weight"].clone()})
    assert generate(tmp_path) == without


LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "rope_theta": 500.0},
        {"rope_scaling": {"type": "llama3", "rope_type": "llama3", **LLAMA3}},
        {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
        {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500000.0}},
    ],
)
def test_rope_spellings(tiny, folder, rope):
    edit_config(folder, remove={"rope_parameters"} - rope.keys(), **rope)
    prompt = prompt_of(200)
    tokens, log_probs = generate(folder, prompt)
    assert_matches_reference(reference_model(str(folder)), prompt, tokens, log_probs)
    is_scaled = rope.get("rope_scaling", {}).get("type") != "dynamic"
    assert (log_probs != pytest.approx(generate(tiny, prompt)[1], abs=1e-3)) == is_scaled


def test_old_gpt2_names_and_mask_buffers(tmp_path):
    tiny_model("gpt2").save_pretrained(tmp_path)
    expected = generate(tmp_path)
    masks = {"h.0.attn.bias": torch.ones(1, 1, 256, 256, dtype=torch.uint8), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    edit_weights(tmp_path, lambda old: {name.removeprefix("transformer."): old[name] for name in old} | masks)
    assert generate(tmp_path) == expected


UNUSABLE_SPECS = {
    "empty": b"",
    "of another type": pickle.dumps({"layers": 3}),
    "of a class that is gone": b"ctokenloom.models.spec\nGone\n.",
    "of a module that is gone": b"ctokenloom.models.gone\nSpec\n.",
}


@pytest.mark.parametrize("content", UNUSABLE_SPECS.values(), ids=UNUSABLE_SPECS)
def test_a_cached_spec_that_cannot_be_used_is_rebuilt(tiny, tmp_path, monkeypatch, content):
    monkeypatch.setattr(spec_cache, "FOLDER", tmp_path)
    spec_cache.cached_spec(Checkpoint(tiny))
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(content)
    assert spec_cache.cached_spec(Checkpoint(tiny)).num_layers == 3
    monkeypatch.delattr(spec_cache, "describe")
    assert spec_cache.cached_spec(Checkpoint(tiny)).num_layers == 3


def test_a_cached_spec_with_one_wrong_number_is_rebuilt(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(spec_cache, "FOLDER", tmp_path)
    vocab_size = spec_cache.cached_spec(Checkpoint(tiny)).vocab_size
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes().replace(bytes([*pickle.BININT1, vocab_size]), bytes([*pickle.BININT1, 7])))
    assert spec_cache.cached_spec(Checkpoint(tiny)).vocab_size == vocab_size


def test_the_cache_of_specs_is_named_after_the_source_of_every_class_in_a_spec(tiny):
    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            found = super().find_class(module, name)
            assert not module.startswith("tokenloom") or Path(inspect.getfile(found)) in spec_cache.SOURCES
            return found

    Recorder(io.BytesIO(pickle.dumps(spec_cache.cached_spec(Checkpoint(tiny))))).load()


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: edit_config(f, model_type="mamba"), "model_type='mamba'.*not plain attention: linear_attention"),
        (lambda f: edit_config(f, rope_scaling={"rope_type": "spiral", "factor": 2.0}), "spiral"),
        (lambda f: edit_config(f, hidden_act="prelu"), "hidden_act='prelu'"),
        (lambda f: edit_config(f, add_cross_attention=True), "add_cross_attention=True"),
        (lambda f: edit_config(f, use_bidirectional_attention=True), "use_bidirectional_attention=True"),
        (lambda f: edit_config(f, is_causal=False), "is_causal=False"),
        (lambda f: edit_config(f, quantization_config={"quant_method": "awq"}), "quantised.*awq"),
        (lambda f: edit_config(f, num_key_value_heads=4), "num_key_value_heads=4"),
        (lambda f: edit_config(f, vocab_size=102), r"shape \[101, 48\].*\[102, 48\]"),
        (lambda f: edit_config(f, intermediate_size=10**10), r"too large for memory.*8\.64TB"),
        (lambda f: truncate(f / "model.safetensors"), r"model\.safetensors: it is truncated"),
        (lambda f: truncate(f / "config.json"), r"config\.json: it is truncated"),
        (lambda f: (f / "model.safetensors").unlink(), r"has no model\.safetensors"),
        (lambda f: (f / "config.json").unlink(), r"File does not exist.*config\.json"),
        (lambda f: (f / "rank0.engine").touch(), "TensorRT engine.*Hugging Face model"),
        (lambda f: (f / "config.json").rename(f / "config.ini"), "FasterTransformer.*Hugging Face model"),
    ],
)
def test_a_bad_checkpoint_gets_one_clear_error(folder, damage, message):
    damage(folder)
    with pytest.raises(tl.ModelError, match=message):
        generate(folder)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/app",
            {
                "pod/memory.max": "10000000",
                "pod/memory.current": "9000000",
                "pod/memory.stat": "anon 5\ninactive_file 2000000",
                "pod/app/memory.max": "max",
                "pod/app/memory.current": "1",
                "pod/cpu.max": "50000 100000",
            },
        ),
        (
            "0::/app",
            {
                "app/memory.max": "max",
                "app/memory.high": "4000000",
                "app/memory.current": "1000000",
                "app/cpu.max": "50000 100000",
            },
        ),
        (
            "4:memory:/not/mounted\n3:cpu,cpuacct:/",
            {
                "memory/memory.limit_in_bytes": "4000000",
                "memory/memory.usage_in_bytes": "1000000",
                "cpu/cpu.cfs_quota_us": "100000",
                "cpu/cpu.cfs_period_us": "100000",
            },
        ),
    ],
    ids=["v2", "v2 memory.high", "v1"],
)
def test_cgroup_limits_size_the_cache(tiny, tmp_path, monkeypatch, membership, files):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(resources, "CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "MEMBERSHIP", tmp_path / "membership")
    assert (resources.free_memory(), resources.num_cores()) == (3_000_000, 1)

    def pool_bytes(**cache):
        runner = Engine(tiny, kv_cache_config=tl.KvCacheConfig(**cache)).runner
        return runner.worker.pool.keys.nbytes + runner.worker.pool.values.nbytes

    assert 1_470_000 < pool_bytes() <= 1_500_000
    assert 270_000 < pool_bytes(free_gpu_memory_fraction=0.1, max_tokens=10**6) <= 300_000
    assert 170_000 < pool_bytes(max_gpu_total_bytes=200_000) <= 200_000
    with pytest.raises(tl.ModelError, match="max_gpu_total_bytes"):
        pool_bytes(max_gpu_total_bytes=100)
