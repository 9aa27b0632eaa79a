"""Spawned MPI ranks in each layout: right, reproducible, and with every feature working."""

import math

import pytest
import torch

import tokenloom as tl
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.families import describe
from tokenloom.models.sharding import Shard
from tokenloom.models.spec_cache import cached_spec

from helpers import (
    ENDLESS,
    SMOL,
    assert_blocks_come_back,
    assert_matches_reference,
    bits_alone,
    bits_together,
    is_gone,
    mixed_requests,
    prompt_of,
    reference_logits,
    request,
    run,
    spread,
    tiny_model,
)

PROMPT = prompt_of(70)
LAYOUTS = [(2, 2), *(pytest.param(layout, marks=pytest.mark.slow) for layout in [(2, 1), (3, 1), (1, 2)])]


@pytest.fixture(scope="module", params=LAYOUTS, ids="tp{0[0]} pp{0[1]}".format)
def ranks(request, tiny):
    """The tiny model has 3 KV heads, 3 layers, an MLP of 70 and 101 tokens, so little divides evenly."""
    with tl.Executor(tiny, spread(*request.param, max_beam_width=4, max_num_tokens=64)) as executor:
        assert len(set(executor.worker_pids)) == math.prod(request.param)
        yield executor
    assert all(map(is_gone, executor.worker_pids))


def test_logits_match_transformers_over_an_odd_vocabulary(ranks, tiny):
    result = run(ranks, request(PROMPT, 20, return_context_logits=True))
    assert_matches_reference(tiny, PROMPT, result.output_token_ids[0], result.log_probs[0])
    torch.testing.assert_close(result.context_logits, reference_logits(tiny, PROMPT), atol=1e-3, rtol=0)


def test_adapters_match_peft_and_drafts_change_nothing(ranks, tiny_adapters):
    requests = [request(PROMPT, 9, lora_config=config) for config, _ in tiny_adapters]
    alone = bits_alone(ranks, requests)
    for each, (tokens, log_probs), (_, model) in zip(requests, alone, tiny_adapters, strict=True):
        assert_matches_reference(model, PROMPT, tokens[0][0], log_probs[0][0][0])
        each.external_draft_tokens_config = tl.ExternalDraftTokensConfig([*tokens[0][0][:4], 3, 3])
    assert bits_together(ranks, requests) == alone


def test_bits_are_the_same_alone_crowded_and_reused_and_tokens_are_one_ranks(ranks, solo):
    alone = bits_alone(ranks, mixed_requests())
    assert bits_together(ranks, mixed_requests()[::-1]) == alone[::-1]
    assert ranks.get_latest_iteration_stats()[-1].kv_cache_stats.reused_blocks > 0
    assert [tokens for tokens, _ in alone] == [tokens for tokens, _ in bits_alone(solo, mixed_requests())]


@pytest.mark.slow
def test_bits_at_tp3_are_the_same_chunked_paused_and_with_more_threads(tiny):
    with tl.Executor(tiny, spread(3, 1, max_beam_width=4)) as executor:
        expected = bits_alone(executor, mixed_requests())
    config = spread(3, 1, max_beam_width=4, max_num_tokens=13, num_threads=2)
    config.scheduler_config = tl.SchedulerConfig(tl.CapacitySchedulerPolicy.MAX_UTILIZATION)
    config.kv_cache_config = tl.KvCacheConfig(max_tokens=256)
    with tl.Executor(tiny, config) as executor:
        assert bits_together(executor, mixed_requests()) == expected
        assert any(stats.inflight_batching_stats.num_paused_requests for stats in executor.get_latest_iteration_stats())


def test_callbacks_and_cancel(ranks):
    def force(request_id, logits, ids, *_):
        logits[..., 100] = 1e9
        if len(ids[0]) == len(PROMPT) + 5:
            ranks.cancel_request(request_id)

    bystander = ranks.stream(request(PROMPT, ENDLESS))
    next(bystander)
    result = run(ranks, request(PROMPT, 50, logits_post_processor=force))
    assert (result.output_token_ids, result.finish_reasons) == ([[100] * 5], [tl.FinishReason.CANCELLED])
    bystander.close()
    assert_blocks_come_back(ranks)


@pytest.mark.parametrize(
    ("family", "changes", "layout"),
    [
        ("llama", {"num_key_value_heads": 2, "attention_bias": True, "mlp_bias": True}, (3, 1)),
        ("gpt2", {"n_head": 5}, (2, 2)),
    ],
    ids=["fewer KV heads than ranks", "fused, tied and with biases"],
)
def test_other_shapes(tmp_path, family, changes, layout):
    model = tiny_model(family, **changes)
    model.save_pretrained(tmp_path)
    cached_spec(Checkpoint(str(tmp_path)))  # or every rank would import transformers to read the config
    with tl.Executor(tmp_path, spread(*layout)) as executor:
        result = run(executor, request(PROMPT))
    assert_matches_reference(model, PROMPT, result.output_token_ids[0], result.log_probs[0])


@pytest.mark.slow
def test_a_real_models_three_kv_heads_over_two_ranks():
    prompt = [504, 3575, 282, 4649, 314]
    with tl.Executor(SMOL, spread(2, 1)) as executor:
        result = run(executor, request(prompt, 20))
    assert_matches_reference(SMOL, prompt, result.output_token_ids[0], result.log_probs[0])


def test_shards_cover_every_head_once_with_its_kv_head():
    spec = describe(Checkpoint(SMOL))
    for tp_size in range(1, 10):
        cuts = [spec.blocks[0].heads.cut(Shard(spec, tp_size, tp_rank).split) for tp_rank in range(tp_size)]
        assert [head for heads, _ in cuts for head in heads.held] == list(range(9))
        assert all({head // 3 for head in heads.held} == set(kv_heads.held) for heads, kv_heads in cuts)
    with pytest.raises(tl.InvalidArgumentError, match="tensor_parallel_size=10: the model has 9 heads"):
        Shard(spec, 10)
    with pytest.raises(tl.InvalidArgumentError, match="pipeline_parallel_size=31: the model has 30 layers"):
        Shard(spec, pp_size=31)
