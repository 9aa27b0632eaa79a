"""Each sampling option, against arithmetic done here on the model's raw logits."""

import math
from itertools import pairwise

import pytest
import torch

import tokenloom as tl

from helpers import VOCAB, bits_alone, bits_together, error_of, prompt_of, reference_logits, request, run

PROMPT = prompt_of(12)


def tokens_of(executor, max_tokens=20, prompt=PROMPT, **options):
    return run(executor, request(prompt, max_tokens, **options)).output_token_ids[0]


def bias(**by_token):
    values = torch.zeros(VOCAB)
    for name, value in by_token.items():
        values[int(name.removeprefix("t"))] = value
    return values


@pytest.mark.parametrize("num_ignored", [0, 5, 100])
def test_log_probs_follow_bias_temperature_and_penalties_in_that_order(executor, num_ignored):
    shift = torch.linspace(-1, 1, VOCAB)
    penalties = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": -0.3}
    options = {"temperature": 0.7, "top_k": 4, "seed": 1, "prompt_ignore_length": num_ignored}
    result = run(
        executor, request(PROMPT, 30, embedding_bias=shift, return_generation_logits=True, **penalties, **options)
    )
    tokens = result.output_token_ids[0]
    for step, logits in enumerate(result.generation_logits[0]):
        x, seen = (logits + shift) / 0.7, list({*PROMPT, *tokens[:step]})
        x[seen] = torch.where(x[seen] < 0, x[seen] * 1.3, x[seen] / 1.3)
        counts = torch.tensor(PROMPT[num_ignored:] + tokens[:step], dtype=torch.long).bincount(minlength=VOCAB)
        x += -0.4 * (counts > 0) + 0.3 * counts
        assert tokens[step] in x.topk(4).indices
        assert result.log_probs[0][step] == pytest.approx(float(x.log_softmax(0)[tokens[step]]), abs=1e-4)


def test_unseeded_requests_differ_and_sequence_i_uses_seed_plus_i(executor):
    unseeded = bits_together(executor, [request(PROMPT, 16, top_k=50)] * 10)
    assert len({tuple(tokens[0][0]) for tokens, _ in unseeded}) == 10

    for seed in 7, 2**64 - 2:
        first, again = bits_alone(executor, [request(PROMPT, 16, top_k=50, seed=seed, num_return_sequences=4)] * 2)
        assert first == again
        assert len({tuple(beams[0]) for beams in first[0].values()}) == 4
        assert all(first[0][i] == [tokens_of(executor, 16, top_k=50, seed=(seed + i) % 2**64)] for i in range(4))


def test_neutral_values_change_nothing(executor):
    neutral = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "no_repeat_ngram_size": 0}
    unset, given = bits_alone(executor, [request(PROMPT, top_k=9, seed=1, **each) for each in ({}, neutral)])
    assert unset == given


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 1e-40}, {"top_p": 1e-9}, {"min_p": 1}])
def test_extremes_that_are_greedy(executor, options):
    extreme, greedy = bits_alone(executor, [request(PROMPT, 20, **{"top_p": 1} | options), request(PROMPT, 20)])
    assert extreme == greedy


def test_extremes_that_filter_nothing(executor):
    filters = {"top_p": 1}, {"top_k": VOCAB + 1}, {"top_k": 2**31 - 1}
    requests = [request(PROMPT, 1500, temperature=50, seed=3, **each) for each in filters]
    first, *others = (tokens[0][0] for tokens, _ in bits_together(executor, requests))
    assert others == [first, first]
    assert len(set(first)) == VOCAB


def test_without_top_k_or_top_p_decoding_is_greedy_and_says_so_once(solo):
    with pytest.warns(UserWarning, match="greedy") as warnings:
        warm = [tokens_of(solo, temperature=5, seed=seed) for seed in (1, 2)]
    assert warm == [tokens_of(solo)] * 2
    assert len(warnings) == 1


def test_log_probs_are_the_models_and_precede_the_filters(executor, tiny):
    expected = reference_logits(tiny, PROMPT)[-1].log_softmax(0).topk(5).values.tolist()
    result = run(executor, request(PROMPT, 1, top_p=0.01, top_log_probs=5))
    assert list(result.top_log_probs[0][0].values()) == pytest.approx(expected, abs=1e-3)
    assert result.log_probs == [[pytest.approx(expected[0], abs=1e-3)]]
    two_left = run(executor, request(PROMPT, 1, top_log_probs=5, bad_words=[[token] for token in range(2, VOCAB)]))
    assert two_left.top_log_probs[0][0].keys() == {0, 1}


def test_top_p_decays_to_its_floor_and_resets(executor):
    def ranks(**options):
        result = run(executor, request(PROMPT, 300, temperature=20, top_p=1, seed=1, top_log_probs=VOCAB, **options))
        tokens = result.output_token_ids[0]
        return tokens, [list(top).index(token) for token, top in zip(tokens, result.top_log_probs[0], strict=True)]

    tokens, decayed = ranks(top_p_decay=1e-9)
    assert decayed[0] > 0 == max(decayed[1:])
    assert 0 < max(ranks(top_p_decay=1e-9, top_p_min=0.1)[1][1:]) <= 10
    assert max(ranks(top_p_decay=1e-9, top_k=50)[1][1:]) > 10

    reset_id = tokens[1]
    tokens, after_reset = ranks(top_p_decay=1e-9, top_p_reset_ids=reset_id)
    assert {token for token, rank in zip(tokens, after_reset[1:], strict=False) if rank} == {reset_id}


def test_min_tokens_counts_only_the_output(executor):
    eager = {"prompt": prompt_of(20), "end_id": 2, "embedding_bias": bias(t2=100)}
    assert [len(tokens_of(executor, min_tokens=n, **eager)) for n in (None, 0, 1, 10)] == [0, 0, 1, 10]


def test_bad_words_see_the_prompt(executor):
    a, b = tokens_of(executor, 2)
    assert a not in tokens_of(executor, bad_words=[[a]])
    assert tokens_of(executor, bad_words=[[PROMPT[-1], a]])[0] != a
    first, second = tokens_of(executor, 2, bad_words=[[a, b], [0, a]])
    assert (first, second != b) == (a, True)


@pytest.mark.parametrize("beam_width", [1, 3])
def test_no_ngram_repeats_prompt_included(executor, beam_width):
    loopy = {"prompt": [5, 6, 5], "embedding_bias": bias(t5=30, t6=20), "beam_width": beam_width}
    assert tokens_of(executor, 4, **loopy) == [5] * 4
    pairs = list(pairwise([5, 6, 5, *tokens_of(executor, 60, no_repeat_ngram_size=2, **loopy)]))
    assert len(set(pairs)) == len(pairs)
    assert len({5, 6, *tokens_of(executor, 60, no_repeat_ngram_size=1, **loopy)}) == 62


@pytest.mark.parametrize("options", [{}, {"top_p": 0.9, "temperature": 0.1}])
def test_the_largest_bias_forces_its_token(executor, options):
    assert tokens_of(executor, 5, embedding_bias=bias(t42=torch.finfo(torch.float32).max), **options) == [42] * 5


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (torch.ones(1), "embedding bias shape is not as expected"),
        (bias(t3=math.nan), "embedding_bias[3]=nan"),
        (bias(t4=math.inf).bfloat16(), "embedding_bias[4]=inf"),
        ("text", "vector of numbers"),
        ([-math.inf] * VOCAB, "No token can be chosen"),
    ],
)
@pytest.mark.parametrize("beam_width", [1, 2])
def test_a_bad_bias_gets_an_error_response(executor, values, message, beam_width):
    assert message in error_of(
        executor, tl.Request(PROMPT, 3, False, tl.SamplingConfig(beam_width), embedding_bias=values)
    )
