"""When the draft model runs and how far, over the fake models. `test_state_machine.py` pairs it with all else."""

import pytest

import tokenloom as tl
from tokenloom.scheduler.drafts import LONG_LOOKUP
from tokenloom.scheduler.prompt_lookup import PromptLookup

from helpers import request
from simulation import Simulation

PROMPT = [0, 1, 1, 0, 2] * 8


def simulation(error_rate=0.0, **options):
    sim = Simulation(**{"num_blocks": 400, "max_batch_size": 16, "draft": {"num_blocks": 200}} | options)
    sim.draft_model.error_rate = error_rate
    return sim


def draft_lengths(sim):
    """Runs until idle, and returns how many guesses each step had."""
    lengths = []
    while plan := sim.launch():
        lengths.append(sum(plan.step.drafts.values()))
        sim.land()
        sim.audit()
    return lengths


def num_drafted_tokens(sim):
    """Returns how many tokens the draft model has computed since the last call."""
    steps, sim.draft_model.steps = sim.draft_model.steps, []
    return sum(len(step.tokens) for step in steps)


def test_drafts_grow_while_they_are_right_and_all_but_stop_when_they_are_wrong():
    right, wrong = simulation(), simulation(error_rate=1.0)
    for sim in right, wrong:
        sim.add(request([0, 1], 300))
    lengths = draft_lengths(right)
    assert lengths[1] <= 5 and lengths[-2] == 11 and len(lengths) < 35
    late = draft_lengths(wrong)[100:]
    assert max(late) == 1 and sum(late) < 30
    assert right.results[1][0].log_probs == wrong.results[1][0].log_probs


def test_a_draft_ends_at_a_guess_that_the_draft_model_doubts():
    num_wasted = []
    for is_honest in False, True:
        (sim := simulation(error_rate=0.3)).draft_model.is_honest = is_honest
        sim.add(request([0, 1], 300))
        lengths = draft_lengths(sim)
        num_wasted.append(sum(lengths) + len(lengths) - 300)
    assert num_wasted[1] < 0.6 * num_wasted[0]


def test_it_computes_nothing_for_a_large_batch_and_catches_up_in_chunks_when_that_has_shrunk():
    sim = simulation(max_num_tokens=640)
    for max_tokens in [20] * 14 + [22, 100]:
        sim.add(request(PROMPT, max_tokens))
    for _ in range(20):
        sim.step()
    assert not sim.draft_model.steps
    for _ in range(3):  # the sequence that has two tokens left is not worth it
        assert max(sim.step().values()) == 1
        assert [step.counts for step in sim.draft_model.steps] == [[16]]
        sim.draft_model.steps.clear()
    assert sim.step()[16] > 1


def test_it_computes_nothing_for_a_short_answer_to_a_long_prompt():
    (sim := simulation()).add(request(PROMPT, 4))
    sim.drain()
    assert not sim.draft_model.steps


def test_a_sequence_that_is_not_worth_it_leaves_the_blocks_to_one_that_is():
    sim = simulation(max_num_tokens=640, draft={"num_blocks": 110})
    sim.add(request(PROMPT * 10, 20))
    sim.add(request(PROMPT[::-1], 100))
    for _ in range(5):
        sim.step()
    assert sim.step()[2] > 1


def test_its_guesses_and_looked_up_ones_share_the_tokens_that_are_cheap(monkeypatch):
    monkeypatch.setattr(PromptLookup, "draft", lambda _, tokens, limit: [0] * limit * (tokens[0] == 2))
    sim = simulation(prompt_lookup_tokens=8)
    for first in 1, 2:
        sim.add(request([first, 0], 300))
    sim.step()
    for _ in range(30):
        step = sim.launch().step
        sim.land()
        assert len(step.tokens) <= 12 and step.drafts[0] and step.drafts[1] >= LONG_LOOKUP


@pytest.mark.parametrize("is_recurrent", [False, True])
def test_right_guesses_are_computed_once_unless_a_state_must_be_taken_through_them(is_recurrent):
    (sim := simulation(draft={"is_recurrent": is_recurrent})).add(request([0, 1], 100))
    sim.drain()
    assert num_drafted_tokens(sim) > 150 if is_recurrent else num_drafted_tokens(sim) <= 100


def test_its_prefixes_are_reused_within_one_salt_and_until_a_reset():
    sim = simulation()

    def cost_of(**options):
        sim.add(request(PROMPT, 12, **options))
        sim.drain()
        return num_drafted_tokens(sim)

    assert cost_of() > len(PROMPT) > 12 >= cost_of()
    assert cost_of(cache_salt_id=1) > len(PROMPT)
    sim.scheduler.reset_prefix_cache()
    assert cost_of() > len(PROMPT)


def test_it_leaves_a_sequence_that_is_too_long_for_it_or_gives_it_nan():
    short, spoilt = simulation(draft={"max_seq_len": 20}), simulation()
    spoilt.draft_model.nan_rate = 1.0
    for sim in short, spoilt:
        sim.add(request([0, 1] * 4, 60))
    lengths = draft_lengths(short)
    assert lengths[1] and not any(lengths[-45:])
    assert not any(draft_lengths(spoilt)) and len(spoilt.draft_model.steps) == 1
    assert not spoilt.scheduler.drafter.cache.blocks.pool.tree.roots
    assert short.results[1][0].log_probs == spoilt.results[1][0].log_probs


def test_the_callers_draft_goes_first_and_the_model_takes_over_where_it_ends():
    (plain := Simulation()).add(request([0, 1], 40))
    plain.drain()
    given = tl.ExternalDraftTokensConfig(plain.results[1][0].output_token_ids[0][:20])
    (sim := simulation(max_num_tokens=8)).add(request([0, 1], 40, external_draft_tokens_config=given))
    assert [sim.step()[1] for _ in range(3)] == [8, 8, 6] and not sim.draft_model.steps
    assert any(draft_lengths(sim))


def test_steps_overlap_only_while_it_stands_back():
    sim = simulation(ahead=True)
    for max_tokens in [6] * 7 + [50]:
        sim.add(request([0, 1], max_tokens))
    plans = [sim.launch()]
    while sim.in_flight:  # as the batcher does
        if plans[-1].can_be_overlapped and (plan := sim.launch()):
            plans.append(plan)
        sim.land()
        if not sim.in_flight and (plan := sim.launch()):
            plans.append(plan)
    assert all(plan.step.has_unread_tokens for plan in plans[1:7])
    assert all(plan.step.drafts and not plan.step.has_unread_tokens for plan in plans[7:-1]) and len(plans) < 20
