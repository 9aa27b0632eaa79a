"""Blocks that the package does not know run through all of it, and ranks cut any block at its weights' groups."""

from dataclasses import replace

import pytest
import torch
import toy_family
from threaded_ranks import sharded_logits

import tokenloom as tl
from tokenloom.kernels.formats import INT8
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.families import describe
from tokenloom.models.sharding import Shard

from adapters import save_adapter
from helpers import Engine, assert_matches_reference, prompt_of, reference_logits, request, tiny_model
from variants import run_across_ranks, sample_request

PROMPT = prompt_of(37)


@pytest.fixture(scope="module")
def saved_toy(tmp_path_factory):
    (model := toy_family.toy_model()).save_pretrained(folder := tmp_path_factory.mktemp("toy"))
    return model, folder


@pytest.fixture
def toy(saved_toy, monkeypatch, tmp_path):
    """The toy family's torch model and its checkpoint, with the family registered."""
    toy_family.register(monkeypatch, tmp_path / "specs")
    return saved_toy


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_new_blocks_match_torch_with_and_without_an_adapter(toy, tmp_path, kernels):
    model, folder = toy
    engine = Engine(folder, kernels=kernels)
    assert_matches_reference(model, PROMPT, *engine.run(request(PROMPT)))
    config, adapted = save_adapter(toy_family.toy_model(), tmp_path / "adapter", 1, target_modules="all-linear")
    assert_matches_reference(adapted, PROMPT, *engine.run(request(PROMPT, lora_config=config)))


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_new_blocks_give_the_same_bits_alone_chunked_crowded_and_reused(toy, quantization):
    model, folder = toy
    requests = [request(PROMPT, 12, top_p=0.9, seed=1), request(PROMPT[:18], 6, beam_width=3), request(PROMPT[5:])]
    config = {"quantization": quantization, "max_beam_width": 3}
    alone = Engine(folder, kv_cache_config=tl.KvCacheConfig(enable_block_reuse=False), **config)
    expected = list(map(alone.run, requests))
    crowded = Engine(folder, max_num_tokens=13, num_threads=3, **config)
    for _ in range(2):
        assert list(map(crowded.finish, list(map(crowded.add, requests)))) == expected
    assert crowded.scheduler.cache.stats().reused_blocks > 0
    tokens, log_probs = expected[-1]
    exact = reference_logits(model, PROMPT[5:])[-1].log_softmax(0)[tokens[0]].item()
    assert log_probs[0] == pytest.approx(exact, abs=0.2 if quantization else 1e-3)


@pytest.mark.parametrize(("tp_size", "pp_size"), [(2, 1), (1, 3), (2, 2)])
def test_new_blocks_divide_among_ranks(toy, tp_size, pp_size):
    model, folder = toy
    logits = sharded_logits(folder, describe(Checkpoint(str(folder))), PROMPT, tp_size, pp_size)
    torch.testing.assert_close(logits, reference_logits(model, PROMPT), atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("tp_size", "pp_size"), [(2, 1), (1, 2)])
def test_new_blocks_run_across_processes(saved_toy, tp_size, pp_size):
    model, folder = saved_toy
    ((first, reused, _),) = run_across_ranks(toy_family.__file__, tp_size, pp_size, [folder])
    assert_matches_reference(model, sample_request("toy").input_token_ids, *first)
    assert reused == first


@pytest.mark.slow
@pytest.mark.gpu_or_simulated
def test_new_blocks_pass_the_self_check_and_run_on_the_triton_kernels(toy):
    model, folder = toy
    device = "cuda" if torch.cuda.is_initialized() else "cpu"
    limits = {"max_seq_len": 64, "max_num_tokens": 16, "kv_cache_config": tl.KvCacheConfig(max_tokens=256)}
    engine = Engine(folder, device=device, kernels="cuda", batch_invariant=True, **limits)
    assert_matches_reference(model, PROMPT[:9], *engine.run(request(PROMPT[:9], 2)))


@pytest.mark.parametrize("num_kv_heads", [6, 1])
def test_ranks_that_cut_at_group_borders_hold_the_int8_weights_of_one_rank(tmp_path, num_kv_heads):
    """Even halves of 6 heads of 32, or of an MLP of 170, end inside a group of 64, and so are rounded differently."""
    tiny_model(head_dim=32, num_key_value_heads=num_kv_heads, intermediate_size=170).save_pretrained(tmp_path)
    spec = describe(Checkpoint(str(tmp_path)))
    grouped = replace(spec, scale_group=64)
    one, at_borders, evenly = (
        sharded_logits(tmp_path, each, PROMPT, tp_size, weight_format=INT8)
        for each, tp_size in [(spec, 1), (grouped, 2), (spec, 2)]
    )
    assert (at_borders - one).abs().max() < 1e-4 < 1e-2 < (evenly - one).abs().max()
    with pytest.raises(tl.InvalidArgumentError, match=r"tensor_parallel_size=4: .* 192 inputs .* groups of 64"):
        Shard(grouped, 4)
