"""Every pair of features works, or is refused by name.

One executor has all its features on at once, and gets requests with every combination of a request's features. Their
bits are compared with those of a second executor, which has only the features that change the arithmetic, and is fed
one request at a time.
"""

import itertools
import os
import signal

import pytest

import tokenloom as tl

from adapters import save_adapter
from helpers import (
    Engine,
    assert_blocks_come_back,
    bits,
    bits_alone,
    error_of,
    prompt_of,
    request,
    results_of,
    spread,
    tiny_model,
)
from toys import EOS, byte_tokenizer

GUIDE = tl.GuidedDecodingParams(tl.GuidedDecodingParams.GuideType.REGEX, "(abcdefg[xy]){3,}")


def nudge(request_id, logits, ids, *_):
    logits[..., len(ids[0]) % 7 :: 7] += 2


def every_request(base, extras):
    shapes = [{"top_k": 3, "seed": 1}, {"top_k": 3, "seed": 2, "num_return_sequences": 2}, {"beam_width": 2}]
    for shape, *chosen in itertools.product(shapes, *([{}, extra] for extra in extras)):
        options = {name: value for each in (base, shape, *chosen) for name, value in each.items()}
        if not options.keys() >= {"beam_width", "guided_decoding_params"}:
            yield request(max_tokens=18, streaming=True, **options)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_all_features_at_once(tmp_path, family):
    (model := tiny_model(family, vocab_size=EOS + 1, eos_token_id=EOS)).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    extras, is_t5 = [{"guided_decoding_params": GUIDE}, {"logits_post_processor": nudge}], family == "t5"
    if not is_t5:
        extras.append({"lora_config": save_adapter(model, tmp_path / "lora", 1, target_modules="all-linear").config})
    base = {"prompt": [0], "encoder_input_token_ids": prompt_of(21)} if is_t5 else {"prompt": prompt_of(21)}
    requests = list(every_request(base, extras))

    arithmetic, window = {"max_beam_width": 2, "quantization": "int8"}, {"max_attention_window": None if is_t5 else 24}
    plain = tl.KvCacheConfig(enable_block_reuse=False, **window)
    with tl.Executor(tmp_path, spread(2, 1, kv_cache_config=plain, **arithmetic)) as executor:
        expected = bits_alone(executor, requests)
    _, exact = Engine(tmp_path, kernels="reference", kv_cache_config=plain).run(requests[1 - is_t5])
    assert expected[1 - is_t5][1][0][0][0][0] == pytest.approx(exact[0], abs=0.2)

    config = spread(2, 2 - is_t5, prompt_lookup_tokens=4, max_num_tokens=16, **arithmetic)
    config.kv_cache_config = tl.KvCacheConfig(max_tokens=120, tokens_per_block=4, **window)
    config.scheduler_config = tl.SchedulerConfig(tl.CapacitySchedulerPolicy.MAX_UTILIZATION)
    config.iter_stats_max_iterations = -1
    with tl.Executor(tmp_path, config) as executor:
        ids = executor.enqueue_requests(requests)
        outcomes = [bits(results_of(executor, each)) for each in ids[:3]]
        os.kill((pids := executor.worker_pids)[1], signal.SIGKILL)
        assert outcomes + [bits(results_of(executor, each)) for each in ids[len(outcomes) :]] == expected
        stats = executor.get_latest_iteration_stats()
        assert any(each.kv_cache_stats.reused_blocks for each in stats)
        assert any(each.inflight_batching_stats.num_paused_requests for each in stats)
        assert any(each.specdec_stats and each.specdec_stats.num_accepted_tokens for each in stats)
        results_of(executor, executor.enqueue_request(requests[0]))
        assert executor.worker_pids != pids
        assert_blocks_come_back(executor)
        if is_t5:
            assert "an encoder takes no adapters" in error_of(executor, request(**base, lora_config=tl.LoraConfig(1)))


def test_the_pairs_that_are_refused(tmp_path):
    for extra in {"guided_decoding_params": GUIDE}, {"external_draft_tokens_config": tl.ExternalDraftTokensConfig([1])}:
        with pytest.raises(tl.InvalidArgumentError, match=f"{next(iter(extra))}.*beam_width=2"):
            request([1], beam_width=2, **extra)
    tiny_model("t5").save_pretrained(tmp_path)
    with pytest.raises(tl.InvalidArgumentError, match=r"max_attention_window.*encoder"):
        Engine(tmp_path, kv_cache_config=tl.KvCacheConfig(max_attention_window=8))
