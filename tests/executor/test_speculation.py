"""Drafts change when tokens come, and never what they are."""

import pytest

import tokenloom as tl
from tokenloom.scheduler.prompt_lookup import PromptLookup

from helpers import (
    assert_blocks_come_back,
    bits,
    bits_alone,
    bits_together,
    error_of,
    mixed_requests,
    prompt_of,
    request,
    results_of,
    run,
)


def drafted(prompt, max_tokens, tokens, **options):
    draft = tl.ExternalDraftTokensConfig(tokens)
    return request(prompt, max_tokens, external_draft_tokens_config=draft, return_perf_metrics=True, **options)


def test_four_draft_tokens_two_right_give_three_in_one_iteration(executor):
    first, second, third = run(executor, request(prompt_of(9), 3)).output_token_ids[0]
    draft = [first, second, (third + 1) % 100, 5]
    results = results_of(executor, executor.enqueue_request(drafted(prompt_of(9), 5, draft, streaming=True)))
    assert [result.decoding_iter for result in results] == [1, 1, 1, 2, 3]
    assert [result.avg_decoded_tokens_per_iter for result in results] == [1, 2, 3, 2, 5 / 3]
    assert results[-1].request_perf_metrics.speculative_decoding == tl.SpeculativeDecodingMetrics(0.5, 2, 4)
    (stats,) = [each.specdec_stats for each in executor.get_latest_iteration_stats() if each.specdec_stats]
    assert (stats.num_draft_tokens, stats.num_accepted_tokens, stats.acceptance_length) == (4, 2, 3)


def test_the_average_of_tokens_an_iteration_counts_drafts_and_the_end_token(executor):
    tokens = run(executor, request(prompt_of(9), 6, no_repeat_ngram_size=1)).output_token_ids[0]
    draft = {"external_draft_tokens_config": tl.ExternalDraftTokensConfig(tokens[:3]), "no_repeat_ngram_size": 1}
    assert run(executor, request(prompt_of(9), 6, end_id=tokens[4], **draft)).avg_decoded_tokens_per_iter == 5 / 2
    bare = executor.stream(request(prompt_of(9), 5, streaming=True, return_log_probs=False, **draft))
    assert [result.avg_decoded_tokens_per_iter for result in bare] == [1, 2, 3, 4, 5 / 2]
    assert run(executor, request(prompt_of(9), 6, beam_width=2)).avg_decoded_tokens_per_iter == 1


def test_right_and_half_right_drafts_leave_every_bit_as_it_is(executor, solo):
    plain = [each for each in mixed_requests() if each.sampling_config.beam_width == 1]
    plain.append(request(prompt_of(5), 100, top_k=9, seed=3, top_log_probs=2))
    expected = bits_alone(solo, plain)
    for num_right in 1000, 7:
        for each, (tokens, _) in zip(plain, expected, strict=True):
            each.external_draft_tokens_config = tl.ExternalDraftTokensConfig([*tokens[0][0][:num_right], 3, 3, 3])
        assert bits_together(executor, plain) == expected
    assert_blocks_come_back(executor)


def test_a_draft_stops_at_an_end_a_stop_word_and_the_length(executor):
    tokens = run(executor, request(prompt_of(9), 30, no_repeat_ngram_size=1)).output_token_ids[0]
    for options, count in ({"end_id": tokens[4]}, 4), ({"stop_words": [tokens[5:7]]}, 7), ({}, 20):
        result = run(executor, drafted(prompt_of(9), 20, tokens, no_repeat_ngram_size=1, **options))
        assert (result.output_token_ids, result.decoding_iter) == ([tokens[:count]], 1)


def test_prompt_lookup_saves_steps_and_changes_no_bit(tiny, solo):
    repeating = request(prompt_of(12), 80, embedding_bias=[0.0] * 98 + [9.0] * 3, top_k=2, seed=1)
    requests, tight = [repeating, *mixed_requests()], tl.KvCacheConfig(max_tokens=320)
    policy = tl.SchedulerConfig(tl.CapacitySchedulerPolicy.MAX_UTILIZATION)
    with tl.Executor(tiny, tl.ExecutorConfig(3, policy, tight, prompt_lookup_tokens=8)) as executor:
        expected = bits_alone(solo, requests)
        assert bits_alone(executor, requests) == bits_together(executor, requests) == expected
        result = run(executor, repeating)
        assert bits([result]) == expected[0] and result.decoding_iter < 70


def test_lookup_lengthens_a_draft_that_holds_and_backs_off_from_one_that_fails():
    lookup, text = PromptLookup(), list(range(40))
    assert [lookup.draft(text + text[:length], 8) for length in (1, 2, 4, 20)] == [[], [2], [4, 5, 6], text[20:28]]
    lookup, tokens, drafts = PromptLookup(), [], []
    for other in range(10, 60):
        tokens += [other, 1, 2]
        drafts += lookup.draft(tokens, 8)
    assert len(drafts) == 1


def test_what_a_draft_cannot_be(executor):
    assert "external_draft_tokens_config holds 101" in error_of(executor, drafted([1], 4, [101]))
    with pytest.raises(tl.InvalidArgumentError, match="beam_width=2"):
        drafted([1], 4, [1], beam_width=2)
    with pytest.raises(tl.UnsupportedError, match="logits"):
        executor.enqueue_request(request([1], external_draft_tokens_config=tl.ExternalDraftTokensConfig([1], [[0.0]])))
