"""What a tiny Gemma 3 holds of the KV cache, whose sliding layers keep only their window."""

import pytest

import tokenloom as tl

from helpers import Engine, assert_matches_reference, prompt_of, request, tiny_model

WINDOW, BLOCK = 64, 16
LENGTH = 16 * WINDOW


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Has five sliding layers to each full one, like the real ones."""
    model = tiny_model("gemma3_text", num_hidden_layers=6, sliding_window=WINDOW, max_position_embeddings=2 * LENGTH)
    model.save_pretrained(folder := tmp_path_factory.mktemp("gemma3"))
    return model, folder


@pytest.mark.parametrize("prompt_len", [LENGTH - 8, LENGTH - 4 * WINDOW])
def test_sixteen_windows_take_under_a_third_of_the_memory_of_keeping_all(gemma, prompt_len):
    model, folder = gemma
    engine = Engine(folder, kv_cache_config=tl.KvCacheConfig(enable_block_reuse=False))
    request_id, most_used = engine.add(request(prompt_of(prompt_len), LENGTH - prompt_len)), 0
    while engine.step():
        most_used = max(most_used, engine.scheduler.cache.stats().used_num_blocks)
    assert_matches_reference(model, prompt_of(prompt_len), *engine.finish(request_id))
    assert most_used < LENGTH / BLOCK / 3

    # The tensors agree. Each [level, block] that was ever written is one layer's room for one block of tokens.
    keeping_all = model.config.num_hidden_layers * LENGTH // BLOCK
    written = engine.runner.worker.pool.keys[:, :, :keeping_all].transpose(1, 2).flatten(2).any(2)
    assert written.sum() < keeping_all / 3


def test_a_pool_of_a_third_holds_such_a_sequence_and_reuses_it_with_the_same_bits(gemma):
    _, folder = gemma
    sent = request(prompt_of(LENGTH - 8), 8)
    small = Engine(folder, kv_cache_config=tl.KvCacheConfig(max_tokens=LENGTH // 3 // BLOCK * BLOCK))
    assert small.runner.limits.model.max_seq_len >= LENGTH
    assert small.run(sent) == small.run(sent) == Engine(folder, enable_chunked_context=False).run(sent)
    assert small.scheduler.cache.stats().reused_blocks == LENGTH // BLOCK


@pytest.mark.parametrize(("may_chunk", "num_groups"), [(True, 7), (False, 1)])
def test_padding_never_takes_the_room_that_keeping_all_would_have_had(tmp_path, may_chunk, num_groups):
    """Like Gemma 3 1B, this has 22 sliding layers and 4 full ones, so its groups have room for 28."""
    model = tiny_model("gemma3_text", num_hidden_layers=26, sliding_window=WINDOW, max_position_embeddings=LENGTH)
    model.save_pretrained(tmp_path)
    length, pool = 4 * WINDOW, Engine(tmp_path).runner.worker.pool
    bytes_per_layer_block = pool.bytes_per_block // len(pool.keys)
    keeping_all = 26 * length // BLOCK * bytes_per_layer_block
    engine = Engine(
        tmp_path,
        max_seq_len=length,
        enable_chunked_context=may_chunk,
        fail_fast_on_attention_window_too_large=True,
        kv_cache_config=tl.KvCacheConfig(max_gpu_total_bytes=keeping_all),
    )
    assert len(engine.runner.limits.cache_groups) == num_groups
    prompt = prompt_of(length - 4)
    assert_matches_reference(model, prompt, *engine.run(request(prompt, 4)))
