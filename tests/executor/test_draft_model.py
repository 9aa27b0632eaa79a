"""A draft model changes when tokens come, and never what they are."""

import math
import os
import shutil
import signal

import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import tokenloom as tl
from tokenloom.messages.events import Token

from gguf_files import write_gguf
from helpers import (
    DEADLINE_S,
    ENDLESS,
    Engine,
    assert_blocks_come_back,
    assert_matches_reference,
    bits,
    bits_alone,
    bits_together,
    mixed_requests,
    prompt_of,
    request,
    responses_of,
    results_of,
    run,
    spread,
    tiny_model,
)
from tiny_models import LLAMA, VOCAB
from toys import EOS, byte_tokenizer


def saved(model, folder, words=None):
    """Saves a model, with a tokenizer of these words if there are any."""
    model.save_pretrained(folder)
    if words:
        tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, words[0]))
        PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return str(folder)


def disturbed(model):
    """Returns the model with some noise in its weights, so that it agrees with the original more often than not."""
    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        parameter.data += 0.008 * torch.randn(parameter.shape, generator=generator)
    return model


def share_accepted(engine):
    """Returns the share of the tokens so far that came without a step of their own."""
    tokens = [event for event in engine.scheduler.events if isinstance(event, Token)]
    return sum(event.is_extra for event in tokens) / len(tokens)


def assert_drafts_change_nothing(model, draft, least_share=0.3, length=40, **config):
    plain, drafted = Engine(model, **config), Engine(model, draft_model=draft, **config)
    requests = [request(prompt_of(21), length), request(prompt_of(9), length, top_k=30, seed=5)]
    expected = list(map(plain.run, requests))
    assert list(map(drafted.run, requests)) == expected
    assert list(map(drafted.finish, list(map(drafted.add, requests)))) == expected
    assert share_accepted(drafted) >= least_share
    return drafted


WORDS = [f"w{i}" for i in range(VOCAB)]


@pytest.fixture(scope="module")
def near(tmp_path_factory):
    """Returns the folder of a draft model that is near the tiny one."""
    return saved(disturbed(tiny_model()), tmp_path_factory.mktemp("near"))


@pytest.fixture(scope="module")
def drafting(tiny, near):
    policy, tight = tl.SchedulerConfig(tl.CapacitySchedulerPolicy.MAX_UTILIZATION), tl.KvCacheConfig(max_tokens=320)
    with tl.Executor(tiny, tl.ExecutorConfig(3, policy, tight, draft_model=near)) as executor:
        yield executor


def test_every_bit_is_as_without_it_alone_and_in_a_batch(drafting, solo):
    requests = [
        *mixed_requests(),
        request(prompt_of(5), 60, top_k=9, seed=3, top_log_probs=2),
        request(prompt_of(150), 60, top_p=0.9, seed=3, num_return_sequences=2),
        request(prompt_of(8), 30, logits_post_processor=lambda *_: None),
    ]
    expected = bits_alone(solo, requests)
    assert bits_alone(drafting, requests) == bits_together(drafting, requests) == expected
    assert bits_together(drafting, requests[2:4]) == expected[2:4]  # one is checked at once, and one token by token
    assert_blocks_come_back(drafting)


def test_the_stats_count_what_was_drafted_and_accepted(drafting):
    drafting.get_latest_iteration_stats()
    result = run(drafting, request(prompt_of(9), 100, return_perf_metrics=True))
    metrics = result.request_perf_metrics.speculative_decoding
    assert result.decoding_iter == 100 - metrics.total_accepted_draft_tokens < 60 and 0.3 < metrics.acceptance_rate < 1
    stats = [each.specdec_stats for each in drafting.get_latest_iteration_stats() if each.specdec_stats]
    assert sum(each.num_draft_tokens for each in stats) == metrics.total_draft_tokens
    assert sum(each.num_accepted_tokens for each in stats) == metrics.total_accepted_draft_tokens
    assert all(0 < each.draft_overhead < 1 for each in stats)


def test_a_model_that_drafts_for_itself_is_always_right_when_sampling_too(tiny):
    engine, bias = Engine(tiny, draft_model=tiny), [float(i % 3) for i in range(VOCAB)]
    for options in {}, {"top_p": 0.9, "temperature": 1.5}, {"top_k": 7, "min_p": 0.1, "embedding_bias": bias}:
        engine.add(request(prompt_of(200), 80, seed=4, num_return_sequences=1 + bool(options), **options))
        num_before, lengths = engine.scheduler.tally.num_accepted, []
        while plan := engine.step():
            lengths.append(sum(plan.step.drafts.values()))
        assert engine.scheduler.tally.num_accepted - num_before == sum(lengths) > 55


def test_adapters_and_prompt_lookup_go_with_it(tiny, near, tiny_adapters):
    plain, drafted = Engine(tiny), Engine(tiny, draft_model=near, prompt_lookup_tokens=8)
    adapted = request(prompt_of(9), 60, lora_config=tiny_adapters[0][0])
    repeating = request(prompt_of(12), 80, embedding_bias=[0.0] * 98 + [9.0] * 3, top_k=2, seed=1)
    for each in adapted, repeating:
        assert drafted.run(each) == plain.run(each)
    assert share_accepted(drafted) > 0.3


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_5_text", {}),
        ("gemma3_text", {"sliding_window": 8, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}),
        pytest.param("mistral", {"sliding_window": 8}, marks=pytest.mark.slow),
        pytest.param("deepseek_v3", {}, marks=pytest.mark.slow),
        pytest.param("nemotron_h", {}, marks=pytest.mark.slow),
    ],
)
def test_other_kinds_of_layer_in_both_models(family, changes, tmp_path):
    model = saved(tiny_model(family, **changes), tmp_path / "model")
    assert_drafts_change_nothing(model, model, least_share=0.6)
    assert_drafts_change_nothing(model, saved(disturbed(tiny_model(family, **changes)), tmp_path / "draft"), 0.1)


def test_it_stands_back_at_its_longest_sequence_and_at_long_ropes_border(tiny, tmp_path):
    short = saved(tiny_model(max_position_embeddings=40), tmp_path / "short")
    assert share_accepted(assert_drafts_change_nothing(tiny, short, 0.1, length=100)) < 0.3
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "rope_theta": 1e4}
    model = tiny_model("phi3", max_position_embeddings=256, original_max_position_embeddings=40, rope_parameters=rope)
    model = saved(model, tmp_path / "long-rope")
    assert share_accepted(assert_drafts_change_nothing(model, model, 0.1, length=100)) < 0.3


def test_a_draft_model_that_gives_nan_harms_no_request(tiny, tmp_path):
    (spoilt := tiny_model()).model.norm.weight.data[0] = math.nan
    assert not share_accepted(assert_drafts_change_nothing(tiny, saved(spoilt, tmp_path), least_share=0))


def test_either_vocabulary_may_be_padded(tmp_path):
    (padded := tiny_model()).resize_token_embeddings(128, mean_resizing=False)
    plain, padded = saved(tiny_model(), tmp_path / "plain", WORDS), saved(padded, tmp_path / "padded", WORDS)
    assert_drafts_change_nothing(plain, padded)
    beyond_the_draft = request([127, 5, 110], 30, top_k=100, seed=1, repetition_penalty=1.2)
    assert assert_drafts_change_nothing(padded, plain).run(beyond_the_draft) == Engine(padded).run(beyond_the_draft)


def test_quantization_applies_to_both(tiny):
    assert_drafts_change_nothing(tiny, tiny, least_share=0.6, quantization="int8")


@pytest.mark.slow
def test_a_gguf_file_drafts_for_a_folder_and_the_other_way_round(tmp_path):
    folder = saved(write_gguf(file := tmp_path / "model.gguf"), tmp_path / "folder")
    assert_drafts_change_nothing(folder, file, quantization="int8")
    assert_drafts_change_nothing(file, folder)


@pytest.mark.slow
def test_either_model_may_run_through_transformers(tiny, tmp_path):
    sizes = {"vocab_size": VOCAB, "num_key_value_heads": 3, "pad_token_id": 0}
    other = saved(AutoModelForCausalLM.from_config(AutoConfig.for_model("olmo", **LLAMA | sizes)), tmp_path)
    assert assert_drafts_change_nothing(tiny, other, least_share=0).runner.limits.draft.model.model_impl != "native"
    tokens, log_probs = (engine := Engine(other, draft_model=other)).run(request(prompt_of(9), 40))
    assert_matches_reference(other, prompt_of(9), tokens, log_probs)
    assert share_accepted(engine) > 0.5


@pytest.mark.slow
def test_a_guide_rules_out_guesses_that_break_it(tmp_path):
    folder = saved(tiny_model(vocab_size=EOS + 1, eos_token_id=EOS), tmp_path)
    byte_tokenizer().save_pretrained(folder)
    guide = tl.GuidedDecodingParams(tl.GuidedDecodingParams.GuideType.REGEX, "[ -~]{60}")
    guided, engine = request(prompt_of(9), 70, guided_decoding_params=guide), Engine(folder, draft_model=folder)
    assert engine.run(guided) == Engine(folder).run(guided)
    assert 0 < share_accepted(engine) < 0.6


def test_both_caches_together_keep_to_the_memory_that_is_allowed(tiny):
    cache = tl.KvCacheConfig(max_gpu_total_bytes=2**22)
    plain, drafted = (Engine(tiny, kv_cache_config=cache, draft_model=each).runner.limits for each in (None, tiny))
    assert plain.num_blocks - 1 <= drafted.num_blocks + drafted.draft.num_blocks <= plain.num_blocks
    assert drafted.draft.num_blocks == plain.num_blocks // 8


def test_the_states_of_a_hybrid_draft_model_count_towards_its_share(tiny, tmp_path):
    hybrid = saved(tiny_model("qwen3_5_text"), tmp_path)
    state_bytes = Engine(hybrid).runner.worker.pool.bytes_per_state
    cache = tl.KvCacheConfig(max_gpu_total_bytes=64 * state_bytes)
    pool = assert_drafts_change_nothing(tiny, hybrid, 0, kv_cache_config=cache).runner._draft.worker.pool
    assert pool.keys.nbytes + pool.values.nbytes + pool.states.nbytes <= cache.max_gpu_total_bytes // 8


def test_what_cannot_draft_is_refused_by_name(tiny, tmp_path):
    worded, t5 = saved(tiny_model(), tmp_path / "worded", WORDS), saved(tiny_model("t5"), tmp_path / "t5")
    for model, draft, why in [
        (
            worded,
            saved(tiny_model(), tmp_path / "other", WORDS[::-1]),
            "the tokenizer of .* token 0 is 'w100', not 'w0'",
        ),
        (tiny, saved(tiny_model(vocab_size=90), tmp_path / "small"), "its vocabulary has 90 tokens, not 101"),
        (tiny, tmp_path / "absent", "absent"),
        (tiny, t5, "t5 has an encoder"),
        (t5, tiny, "t5 has an encoder"),
    ]:
        with pytest.raises(tl.ModelError, match=f"ExecutorConfig.draft_model='{draft}': .*{why}"):
            Engine(model, draft_model=draft)


@pytest.mark.slow
def test_a_restart_loads_the_same_draft_model_or_names_it(tiny, near, solo, tmp_path, monkeypatch):
    shutil.copytree(near, tmp_path / "draft")
    monkeypatch.chdir(tmp_path)
    with tl.Executor(tiny, tl.ExecutorConfig(draft_model="draft")) as executor:
        monkeypatch.chdir(tiny)
        request_id = executor.enqueue_request(sent := request(prompt_of(9), 600, top_k=5, seed=1, streaming=True))
        first = [response.result for response in executor.await_responses(request_id, DEADLINE_S)]
        os.kill(executor.worker_pids[0], signal.SIGKILL)
        assert bits(first + results_of(executor, request_id)) == bits_alone(solo, [sent])[0]
        assert run(executor, request(prompt_of(9), 100)).decoding_iter < 60

        request_id = executor.enqueue_request(request(prompt_of(9), ENDLESS))
        saved(tiny_model(), tmp_path / "draft")
        os.kill(executor.worker_pids[0], signal.SIGKILL)
        message = responses_of(executor, request_id)[-1].error_msg
        assert "draft_model" in message and "have changed" in message


@pytest.mark.slow
@pytest.mark.parametrize(("tp_size", "pp_size"), [(2, 1), (1, 2)])
def test_rank_0_drafts_for_all_ranks(tiny, near, tp_size, pp_size):
    requests = mixed_requests()
    with tl.Executor(tiny, spread(tp_size, pp_size, max_beam_width=3)) as plain:
        expected = bits_alone(plain, requests)
    with tl.Executor(tiny, spread(tp_size, pp_size, max_beam_width=3, draft_model=near)) as executor:
        assert bits_alone(executor, requests) == bits_together(executor, requests) == expected
        assert run(executor, request(prompt_of(9), 100)).decoding_iter < 60
    with pytest.raises(tl.ModelError, match="draft_model"):
        tl.Executor(tiny, spread(tp_size, pp_size, draft_model=f"{near}/absent"))
