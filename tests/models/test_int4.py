"""Whole models that are rounded to four bits at load, and with each `activation_dtype`."""

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM

import tokenloom as tl
from tokenloom.kernels.cpu import simd, tile
from tokenloom.kernels.grids import UINT4, UINT6

from helpers import (
    SMOL,
    Engine,
    assert_within_twice_the_error_of_transformers,
    mixed_requests,
    prompt_of,
    request,
    tiny_model,
)
from perplexity import TEXT
from selection import slow_except
from servers import tokenizer


@pytest.fixture
def with_bfloat16(monkeypatch):
    """Lifts the refusal. Without the instruction, the kernels compute the same sums in another way."""
    assert tile.HAS_BFLOAT16 == simd.HAS_BFLOAT16  # the kernels have taken their copy
    monkeypatch.setattr(simd, "HAS_BFLOAT16", True)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "gptj"])
def test_the_values_have_six_bits_however_they_are_stored(tmp_path, family):
    (model := tiny_model(family)).save_pretrained(tmp_path)
    config = model.config
    num_kv_heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    engine, exact = Engine(tmp_path, quantization="int4"), Engine(tmp_path)
    weights = engine.runner.worker._decoder.weights
    qkv = weights.blocks[0].matrices["qkv"]
    assert [part.format for part in qkv.parts] == [UINT4, UINT6]
    assert qkv.parts[1].shape[0] == num_kv_heads * config.hidden_size // config.num_attention_heads
    ours, expected = (each.run(request(prompt_of(20), 1))[1][0] for each in (engine, exact))
    assert 0 < abs(ours - expected) < 1


@pytest.mark.parametrize(
    "types",
    slow_except(
        [("int4", None), ("int4", "float32"), ("int4", "bfloat16"), ("int8", "float32"), (None, "bfloat16")],
        ("int4", None),
        (None, "bfloat16"),
    ),
)
def test_bits_are_the_same_alone_and_crowded(tiny, with_bfloat16, types):
    fields = {"quantization": types[0], "activation_dtype": types[1], "max_beam_width": 3}
    alone, crowded = Engine(tiny, num_threads=1, **fields), Engine(tiny, num_threads=3, max_num_tokens=23, **fields)
    requests = [each for each in mixed_requests() if not each.sampling_config.num_return_sequences]
    assert list(map(crowded.finish, list(map(crowded.add, requests)))) == list(map(alone.run, requests))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_bfloat16_activations_err_at_most_twice_as_much_as_transformers(tmp_path, with_bfloat16, family):
    tiny_model(family).bfloat16().save_pretrained(tmp_path)
    requests = [request(prompt_of(30, seed), 12) for seed in range(4)]
    engine, exact = Engine(tmp_path, activation_dtype="bfloat16"), Engine(tmp_path)
    outcomes = list(map(engine.run, requests))
    assert outcomes != list(map(exact.run, requests))
    assert_within_twice_the_error_of_transformers(tmp_path, "bfloat16", requests, outcomes)


def test_a_model_that_runs_through_transformers_takes_bfloat16_activations(tmp_path, with_bfloat16):
    tiny_model().bfloat16().save_pretrained(tmp_path)
    requests = [request(prompt_of(30, seed), 12) for seed in range(4)]
    engine = Engine(tmp_path, activation_dtype="bfloat16", model_impl="transformers")
    assert_within_twice_the_error_of_transformers(tmp_path, "bfloat16", requests, list(map(engine.run, requests)))


@pytest.mark.parametrize(
    ("has_units", "fields", "message"),
    [(False, {}, "needs AVX-512 BF16"), (True, {"dtype": "float16"}, "dtype is 'float16'")],
)
def test_bfloat16_activations_are_refused_where_they_cannot_be_had(tiny, monkeypatch, has_units, fields, message):
    monkeypatch.setattr(simd, "HAS_BFLOAT16", has_units)
    with pytest.raises(tl.InvalidArgumentError, match=f"activation_dtype='bfloat16'.*{message}"):
        Engine(tiny, activation_dtype="bfloat16", **fields)


@pytest.mark.parametrize("num_kv_heads", [1, 4])
def test_the_layers_take_no_more_bytes_than_in_q4_k_m(tmp_path, num_kv_heads):
    """That mix has Q6_K for the values and the down projection of half its layers. Llama 2's shape suits it best."""
    sizes = {"hidden_size": 512, "intermediate_size": 1280, "num_attention_heads": 4, "head_dim": 128}
    (model := tiny_model(num_hidden_layers=2, num_key_value_heads=num_kv_heads, **sizes)).save_pretrained(tmp_path)
    blocks = Engine(tmp_path, quantization="int4").runner.worker._decoder.weights.blocks
    parts = [part for block in blocks for matrix in block.matrices.values() for part, _ in matrix.runs()]
    theirs = 0
    for name, weight in model.model.layers.named_parameters():
        is_finer = name in ("0.self_attn.v_proj.weight", "0.mlp.down_proj.weight")
        count, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType["Q6_K" if is_finer else "Q4_K"]]
        theirs += weight.numel() // count * size * (weight.ndim == 2)
    assert sum(part.weights.nbytes + part.scales.nbytes for part in parts) <= theirs


@pytest.mark.slow
def test_perplexity_is_no_worse_than_that_of_q4_0():
    ids, engine = tokenizer(SMOL).encode(TEXT)[:1000], Engine(SMOL, quantization="int4")
    engine.run(request(ids, 1, return_prompt_log_probs=True))
    scores = [x for event in engine.scheduler.events if hasattr(event, "scores") for x in event.scores.log_probs]
    network = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).requires_grad_(False)
    for weight in (each for each in network.model.layers.parameters() if each.ndim == 2):
        kind = gguf.GGMLQuantizationType.Q4_0
        weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)))
    tokens = torch.tensor([ids])
    assert len(scores) == len(ids) - 1 and -sum(scores) / len(scores) <= network(tokens, labels=tokens).loss
