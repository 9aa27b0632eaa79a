"""Beam search inside the in-flight batch. Its ranking is checked against transformers with the real models."""

from itertools import pairwise

import pytest
import torch

from tokenloom import FinishReason

from helpers import (
    Gate,
    assert_blocks_come_back,
    bits,
    bits_alone,
    bits_together,
    error_of,
    prompt_of,
    reference_logits,
    request,
    results_of,
    run,
)

PROMPT = prompt_of(14)


def test_widths_mix_in_a_batch(executor, solo):
    requests = [request(PROMPT, 20, beam_width=width) for width in (1, 2, 4, 16)]
    assert "beam_width=17 is more than max_beam_width=16" in error_of(executor, request(PROMPT, beam_width=17))
    assert bits_together(executor, requests) == bits_alone(solo, requests)
    assert max(s.inflight_batching_stats.num_gen_requests for s in executor.get_latest_iteration_stats()) == 4


def test_each_beam_has_its_own_history_logits_and_penalties(executor, tiny):
    options = {"presence_penalty": 1.5, "return_generation_logits": True, "top_log_probs": 2}
    result = run(executor, request(PROMPT, 25, beam_width=4, **options))
    for beam, tokens in enumerate(result.output_token_ids):
        logits = reference_logits(tiny, PROMPT + tokens)[len(PROMPT) - 1 : -1]
        torch.testing.assert_close(result.generation_logits[beam], logits, atol=1e-3, rtol=0)
        for step in range(25):
            logits[step, list({*PROMPT, *tokens[:step]})] -= 1.5
        log_probs = logits.log_softmax(-1)
        assert result.log_probs[beam] == pytest.approx(log_probs[range(25), tokens].tolist(), abs=1e-3)
        assert [list(top) for top in result.top_log_probs[beam]] == log_probs.topk(2).indices.tolist()
    assert result.cum_log_probs == sorted(result.cum_log_probs, reverse=True)


def test_streamed_beams_are_whole(executor):
    streamed = list(executor.stream(request(PROMPT, 12, beam_width=2)))
    assert [[len(beam) for beam in result.output_token_ids] for result in streamed] == [[n, n] for n in range(1, 13)]
    leaders = [result.output_token_ids[0] for result in streamed]
    assert any(later[:-1] != earlier for earlier, later in pairwise(leaders)), "the lead should change"
    assert bits(streamed) == bits([run(executor, request(PROMPT, 12, beam_width=2))])


def test_a_wide_search_ends_in_time_and_frees_its_blocks(executor):
    stops = {"end_id": list(range(20, 26)), "stop_words": [[token] for token in range(40, 46)]}
    result = run(executor, request(PROMPT, 8, beam_width=16, early_stopping=2, length_penalty=1, **stops))
    assert result.decoding_iter <= 8
    assert len(result.output_token_ids) == 16
    assert len({len(beam) for beam in result.output_token_ids}) > 2
    assert {FinishReason.END_ID, FinishReason.STOP_WORDS} <= set(result.finish_reasons)
    assert_blocks_come_back(executor)


def test_the_diversity_rate_ranks_by_parent_and_leaves_the_scores_alone(executor):
    first, second = executor.stream(request(PROMPT, 2, beam_width=3, beam_search_diversity_rate=100))
    assert [beam[0] for beam in second.output_token_ids] == first.output_token_ids[2] * 3
    assert second.cum_log_probs == pytest.approx([sum(log_probs) for log_probs in second.log_probs])


def test_num_return_sequences_keeps_the_best(executor):
    every, best = (run(executor, request(PROMPT, beam_width=4, num_return_sequences=n)) for n in (None, 2))
    assert best.output_token_ids == every.output_token_ids[:2]


def test_a_cancel_gives_the_beams_so_far(executor):
    with Gate(num_free=3) as gate:
        request_id = executor.enqueue_request(request(PROMPT, beam_width=3, logits_post_processor=gate))
        gate.wait()
        executor.cancel_request(request_id)
    (result,) = results_of(executor, request_id)
    assert result.finish_reasons == [FinishReason.CANCELLED] * 3
    assert result.output_token_ids == run(executor, request(PROMPT, 3, beam_width=3)).output_token_ids
    assert_blocks_come_back(executor)
