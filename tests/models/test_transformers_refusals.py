"""A model that runs through transformers is never silently wrong: what a packed row cannot do is refused by name.

Most of the planted faults would not show in a few short sequences.
"""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.arcee import modeling_arcee as arcee

import tokenloom as tl

from any_tiny_model import MAX_POSITIONS, any_tiny_model
from helpers import Engine, assert_matches_reference, prompt_of, request, warnings_in

FAR = 200  # a position that only long sequences reach


def saved(folder, model_type="arcee", **changes):
    any_tiny_model(model_type, **changes).save_pretrained(folder)
    return folder


def assert_refused(folder, reason, **config):
    with pytest.raises(tl.ModelError, match=f"model_type=.*cannot run through transformers, because .*{reason}"):
        Engine(folder, model_impl="transformers", **config)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    edit(tensors := {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()})
    save_file(tensors, folder / "model.safetensors")


def wrap(patch, owner, name, wrapper):
    """Replaces a function with `wrapper`, which gets the original first."""
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def convolution(patch):
    wrap(patch, arcee.ArceeMLP, "forward", lambda real, mlp, x: real(mlp, x + 0.1 * x.roll(1, 1).tril(-1)))


def expert_with_a_capacity(patch):
    def forward(real, mlp, x):
        is_chosen = x[..., :1] > 0
        return real(mlp, x) * (torch.where(is_chosen, is_chosen.cumsum(1), (~is_chosen).cumsum(1)) <= 21)

    wrap(patch, arcee.ArceeMLP, "forward", forward)


def rope_by_the_longest_position(patch):
    def forward(real, rope, x, position_ids):
        return real(rope, x, position_ids / (1 + (position_ids.max() > FAR)))

    wrap(patch, arcee.ArceeRotaryEmbedding, "forward", forward)


def scaling_by_count(limit):
    def forward(real, attention, hidden_states, **given):
        cache = given.get("cache", given.get("past_key_values"))
        places = torch.arange(hidden_states.shape[1]) + (0 if cache is None else cache.get_seq_length())
        return real(attention, hidden_states=hidden_states * (1 + (places > limit))[:, None], **given)

    return lambda patch: wrap(patch, arcee.ArceeAttention, "forward", forward)


def masking(pattern):
    def plant(patch):
        wrap(patch, arcee, "create_causal_mask", lambda real, **given: real(**given, **pattern))

    return plant


def bias_in_the_mask(patch):
    def create(real, **given):
        return None if (mask := real(**given)) is None else mask.sub_(torch.arange(mask.shape[-1]) / 100)

    wrap(patch, arcee, "create_causal_mask", create)


def new_option(patch):
    wrap(patch, arcee.ArceeAttention, "forward", lambda real, *args, **kwargs: real(*args, **kwargs, top_keys=FAR))


def other_arithmetic_in_its_own_attention(patch):
    def attend(real, module, query, *args, **kwargs):
        return real(module, 1.01 * query, *args, **kwargs)

    wrap(patch, arcee, "eager_attention_forward", attend)


FAULTS = {
    "convolution": (convolution, "mixes tokens outside its attention"),
    "capacity": (expert_with_a_capacity, "depends on the other tokens of its step"),
    "longest position": (rope_by_the_longest_position, "depends on the other tokens of its step"),
    "counted positions": (scaling_by_count(FAR), f"near position {MAX_POSITIONS - 2} it does not follow position_ids"),
    "a long row": (scaling_by_count(2 * MAX_POSITIONS), "depends on its place in the step"),
    "chunks": (masking({"and_mask_function": lambda _, __, q, k: q // FAR == k // FAR}), "nor a sliding window"),
    "first keys": (masking({"and_mask_function": lambda _, __, q, k: (k < 4) | (q - k < FAR)}), "nor a sliding window"),
    "prefix": (masking({"or_mask_function": lambda _, __, q, k: k < 3}), "not causal"),
    "bias": (bias_in_the_mask, "adds a bias"),
    "option": (new_option, "takes top_keys"),
    "arithmetic": (other_arithmetic_in_its_own_attention, "differ from transformers' own by 0.0"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault(tmp_path, monkeypatch, fault):
    plant, reason = FAULTS[fault]
    plant(monkeypatch)
    assert_refused(saved(tmp_path), reason)


@pytest.mark.parametrize("config", [{"quantization": "int8"}, {"dtype": "bfloat16"}], ids=str)
def test_rounding_hides_no_fault(tmp_path, monkeypatch, config):
    other_arithmetic_in_its_own_attention(monkeypatch)
    assert_refused(saved(tmp_path), "differ from transformers' own", **config)


def test_a_window_that_only_the_mask_has_is_obeyed(tmp_path, monkeypatch):
    masking({"and_mask_function": lambda _, __, query, key: query - key < 100})(monkeypatch)
    engine, prompt = Engine(saved(tmp_path), max_num_tokens=64), prompt_of(FAR)
    assert engine.runner.limits.windows == (100,)
    assert_matches_reference(any_tiny_model("arcee"), prompt, *engine.run(request(prompt)))


@pytest.mark.parametrize(
    ("model_type", "changes", "reason"),
    [
        ("jamba", {}, "not plain attention: linear_attention"),
        ("deepseek_v32", {}, "not plain attention: indexed_attention"),
        ("rwkv", {}, "does not use transformers' attention interface"),
        ("bloom", {}, "does not use transformers' attention interface"),
        ("falcon", {"alibi": True}, "mask"),
        ("doge", {}, "mask of its own"),
        ("bert", {"is_decoder": False}, "it is an encoder"),
        ("electra", {"is_decoder": False}, "not causal"),
        ("roberta", {}, "does not number its positions as position_ids does"),
        ("marian", {}, "ignores position_ids"),
        ("dory", {"recurrent_kv_cache_mode": "last_loop", "layer_types": ["full_attention"] * 4}, "differ from"),
    ],
)
def test_an_architecture(tmp_path, model_type, changes, reason):
    assert_refused(saved(tmp_path, model_type, **changes), reason)


LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 8,
    "long_factor": [3.0] * 8,
    "original_max_position_embeddings": 100,
}


@pytest.mark.parametrize(
    ("model_type", "changes", "cause"),
    [
        ("arcee", {"rope_parameters": LONG_ROPE}, "LongRoPE"),
        ("llama4_text", {"attention_chunk_size": 100, "floor_scale": 120}, "chunked attention"),
        ("llama4_text", {"floor_scale": 100}, "attn_temperature_tuning"),
    ],
)
def test_sequences_end_at_a_border(tmp_path, caplog, model_type, changes, cause):
    engine, prompt = Engine(saved(tmp_path, model_type, **changes), max_num_tokens=140), prompt_of(92)
    assert engine.runner.limits.model.max_seq_len == 100
    assert [text for text in warnings_in(caplog) if text.startswith("max_seq_len is 100") and cause in text]
    engine.add(request(prompt_of(80)))  # so that the next lies past the border in its row
    assert_matches_reference(any_tiny_model(model_type, **changes), prompt, *engine.run(request(prompt)))
    with pytest.raises(tl.InvalidArgumentError, match=f"max_seq_len=101: .* has {cause} past 100 positions"):
        Engine(tmp_path, max_seq_len=101)


def test_dynamic_rope_never_sets_in(tmp_path):
    changes = {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}}
    engine, prompt = Engine(saved(tmp_path, **changes)), prompt_of(MAX_POSITIONS - 8)
    assert_matches_reference(any_tiny_model("arcee", **changes), prompt, *engine.run(request(prompt)))
    with pytest.raises(tl.InvalidArgumentError, match=f"max_seq_len=300: .* has only {MAX_POSITIONS} positions"):
        Engine(tmp_path, max_seq_len=300)


UP = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda f: edit_tensors(f, lambda x: x.pop(f"{UP}.weight")), f"no tensor {UP}.weight"),
        (lambda f: edit_tensors(f, lambda x: x.update({f"{UP}.bias": torch.ones(48)})), f"tensor {UP}.bias, for which"),
        (lambda f: edit_tensors(f, lambda x: x.update({f"{UP}.weight": torch.ones(48, 64).char()})), "torch.int8"),
        (lambda f: edit_config(f, vocab_size=102), r"shape \[101, 64\].*\[102, 64\]"),
        (lambda f: edit_config(f, num_hidden_layers=3), "tensor model.layers.3.*, for which"),
        (lambda f: edit_config(f, quantization_config={"quant_method": "awq"}), "quantised.*awq"),
        (lambda f: edit_config(f, is_causal=False), "is_causal=False"),
        (lambda f: edit_config(f, model_type="bart", is_encoder_decoder=True), "is_encoder_decoder=True"),
        (lambda f: edit_config(f, model_type="vit"), "not a causal language model"),
        (lambda f: edit_config(f, model_type=["arcee"]), "does not have that architecture"),
    ],
)
def test_a_checkpoint_that_does_not_fit(tmp_path, damage, reason):
    damage(saved(tmp_path))
    assert_refused(tmp_path, reason)


def test_a_missing_expert_is_named(tmp_path):
    name = "model.layers.1.mlp.experts.1.up_proj.weight"
    edit_tensors(saved(tmp_path, "olmoe"), lambda tensors: tensors.pop(name))
    assert_refused(tmp_path, f"no tensor {name}")


def test_what_changes_no_result_is_left_unread(tmp_path):
    unread = {"mtp.fc.weight": torch.ones(64, 128), "model.layers.0.self_attn.masked_bias": torch.tensor(-1e4)}
    edit_tensors(saved(tmp_path), lambda tensors: tensors.update(unread))
    edit_config(tmp_path, return_dict=False)
    assert_matches_reference(any_tiny_model("arcee"), [5, 6], *Engine(tmp_path).run(request([5, 6])))


def test_a_model_that_is_too_large_is_refused_before_its_weights_are_read(tmp_path):
    edit_config(saved(tmp_path), intermediate_size=10**10)
    (tmp_path / "model.safetensors").write_bytes(b"")
    with pytest.raises(tl.ModelError, match="too large for memory"):
        Engine(tmp_path)


def test_int8_is_refused_where_it_would_miss_most_weights(tmp_path):
    assert_refused(saved(tmp_path, "dbrx"), "quantization='int8' cannot reach.*experts", quantization="int8")


def test_no_code_is_run_from_a_checkpoint(tmp_path):
    marker = tmp_path / "was run"
    (saved(tmp_path) / "own.py").write_text(f"open({str(marker)!r}, 'w')")
    edit_config(tmp_path, auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    assert_matches_reference(any_tiny_model("arcee"), [5, 6], *Engine(tmp_path).run(request([5, 6])))
    edit_config(tmp_path, model_type="own")
    assert_refused(tmp_path, r"no code is run from a checkpoint \(auto_map\)")
    assert not marker.exists()
