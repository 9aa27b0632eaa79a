"""Prefix reuse, windows and cache events, on a real model."""

import time
from datetime import timedelta

import pytest
import torch
import transformers

import tokenloom as tl
from tokenloom import kv_cache

from helpers import Engine, assert_matches_reference, bits, prompt_of, request, run, tiny_model


def blocks_reused(executor, solo, prompt, **options):
    sent = request(prompt, return_perf_metrics=True, **options)
    result = run(executor, sent)
    assert bits([result]) == bits([run(solo, sent)])
    return result.request_perf_metrics.kv_cache_metrics.num_reused_blocks


@pytest.mark.parametrize(("length", "expected"), [(15, 1), (16, 1), (17, 1), (32, 2)])
def test_a_prompt_sent_twice(executor, solo, length, expected):
    sent_twice = [blocks_reused(executor, solo, prompt_of(length), cache_salt_id=length) for _ in range(2)]
    assert sent_twice == [0, expected]


def test_an_equal_block_after_a_different_one_is_no_hit(executor, solo):
    tail = prompt_of(17)
    assert [blocks_reused(executor, solo, [token] * 16 + tail, cache_salt_id=1) for token in (3, 4, 3)] == [0, 0, 2]


def test_only_computed_blocks_are_reused(tiny):
    engine, sent = Engine(tiny, max_num_tokens=16), request(prompt_of(64))
    cancelled = engine.add(sent)
    engine.step()
    engine.scheduler.cancel(cancelled)
    assert engine.run(sent) == Engine(tiny).run(sent)
    assert engine.scheduler.cache.stats().reused_blocks == 1


def test_context_logits_are_whole_under_reuse(executor, solo):
    run(executor, request(prompt_of(40)))
    logits, expected = (
        run(each, request(prompt_of(40), return_context_logits=True)).context_logits for each in (executor, solo)
    )
    assert logits.shape == (40, 101)
    assert torch.equal(logits, expected)


def test_nan_in_one_requests_cache_fails_only_that_request(tiny):
    prefix = prompt_of(32)
    sharer, later = request([*prefix, 5]), request([*prefix, 6])
    strangers = [request(prompt_of(length), 20) for length in (3, 18, 40)]
    engine = Engine(tiny, kv_cache_config=tl.KvCacheConfig(max_tokens=128))
    victim = engine.add(request([*prefix, 7], 20))
    engine.step()
    blocks = engine.scheduler.requests[victim].sequences[0].table.held
    engine.runner.worker.pool.keys[:, :, blocks] = engine.runner.worker.pool.values[:, :, blocks] = torch.nan

    clean = Engine(tiny)
    assert engine.run(sharer) == clean.run(sharer)
    assert "NaN" in engine.finish(victim)
    assert [engine.run(each) for each in (*strangers, later)] == [clean.run(each) for each in (*strangers, later)]


def test_a_follow_up_reuses_one_full_and_one_partial_block(executor):
    options = {"cache_salt_id": 99, "return_perf_metrics": True, "exclude_input_from_output": False}
    first = run(executor, request(prompt_of(12), 12, **options))
    cold = first.request_perf_metrics.kv_cache_metrics
    assert (cold.num_total_allocated_blocks, cold.num_missed_blocks, cold.kv_cache_hit_rate) == (2, 1, 0.0)
    warm = run(
        executor, request(first.output_token_ids[0] + [1, 2], 1, **options)
    ).request_perf_metrics.kv_cache_metrics
    assert (warm, warm.kv_cache_hit_rate) == (tl.KvCacheMetrics(0, 0, 2, 0), 1.0)


@pytest.mark.parametrize(("windows", "max_tokens"), [([20], 64), ([20, 32768], None)])
def test_attention_windows_match_a_sliding_model(tiny, windows, max_tokens):
    """Ministral is Llama with a window in the layers that ask for one. The first case outgrows its pool."""
    llama = tiny_model()
    kinds = ["sliding_attention" if windows[layer % len(windows)] == 20 else "full_attention" for layer in range(3)]
    config = llama.config.to_dict() | {"sliding_window": 20, "layer_types": kinds}
    del config["model_type"]
    sliding = transformers.MinistralForCausalLM(transformers.MinistralConfig(**config)).eval()
    sliding.load_state_dict(llama.state_dict())
    engine = Engine(tiny, kv_cache_config=tl.KvCacheConfig(max_attention_window=windows, max_tokens=max_tokens))
    tokens, log_probs = engine.run(request(prompt_of(90), 60))
    assert len(tokens) == 60
    assert_matches_reference(sliding, prompt_of(90), tokens, log_probs)


def test_events(tiny, executor):
    with pytest.raises(RuntimeError, match="event_buffer_max_size"):
        executor.get_kv_cache_event_manager().get_latest_events(1)

    cache = tl.KvCacheConfig(max_tokens=64, event_buffer_max_size=100)
    with tl.Executor(tiny, tl.ExecutorConfig(kv_cache_config=cache)) as executor:
        manager = executor.get_kv_cache_event_manager()
        (created,) = manager.get_latest_events()
        assert (created.event_id, created.data) == (0, kv_cache.KVCacheCreatedData([4]))
        started_s = time.monotonic()
        assert manager.get_latest_events(100) == manager.get_latest_events(timedelta(milliseconds=100)) == []
        for bad in "100", float("nan"):
            with pytest.raises(tl.InvalidArgumentError, match=f"timeout={bad!r}"):
                manager.get_latest_events(bad)
        assert time.monotonic() - started_s > 0.19

        result = run(executor, request(prompt_of(20), 20, return_perf_metrics=True, exclude_input_from_output=False))
        assert result.request_perf_metrics.last_iter == 19
        stored = [event.data for event in manager.get_latest_events(0)]
        assert [each.parent_hash for each in stored] == [None] + [each.blocks[-1].block_hash for each in stored[:-1]]
        blocks = [block for each in stored for block in each.blocks]
        assert [token.token_id for block in blocks for token in block.tokens] == result.output_token_ids[0][:-1]

        keep = tl.KvCacheRetentionConfig([tl.KvCacheRetentionConfig.TokenRangeRetentionConfig(0, 16, 90)])
        run(executor, request(prompt_of(20)[:17], 1, kv_cache_retention_config=keep))
        (updated,) = [event.data for event in manager.get_latest_events(0)]
        assert updated == kv_cache.KVCacheUpdatedData(blocks[0].block_hash, kv_cache.KVCacheEventDiffInt(35, 90))

        run(executor, request([0] * 48, 1))
        removed = [e.data.block_hashes for e in manager.get_latest_events(0) if hasattr(e.data, "block_hashes")]
        assert removed == [[blocks[2].block_hash], [blocks[1].block_hash]]
