"""Where recurrent states are saved, and what starts from them. The fake model checks every state that is read."""

from itertools import product

import pytest

import tokenloom as tl

from helpers import request
from simulation import Simulation

PROMPT = [0, 1, 1, 2, 0, 2, 1] * 3


def hybrid(spare_states=20, **config):
    return Simulation(spare_states=spare_states, **config)


def run(sim, prompt, max_tokens=1, **options):
    """Returns a request's output, and how many tokens were computed for it."""
    request_id = sim.add(request(prompt, max_tokens, **options))
    num_computed = sum(counts[request_id] for counts in iter(sim.step, {}))
    return sim.results[request_id][-1].output_token_ids[0], num_computed


def num_reused(sim, prompt, **options):
    return len(prompt) - run(sim, prompt, **options)[1]


def test_a_second_turn_goes_on_from_the_end_of_the_first():
    reply, _ = run(sim := hybrid(), PROMPT, 6)
    assert num_reused(sim, PROMPT + reply + [1, 1]) == len(PROMPT) + 5  # the last token was never computed


def test_a_second_turn_goes_on_from_a_step_that_was_in_flight_when_the_first_ended():
    reply, _ = run(hybrid(), PROMPT, 6)
    sim = hybrid(ahead=True)
    sim.add(request(PROMPT, 20, stop_words=[reply]))
    sim.launch()
    while sim.launch():
        sim.land()
    sim.drain()
    assert num_reused(sim, PROMPT + reply + [1, 1]) == len(PROMPT) + 6


@pytest.mark.parametrize("num_dropped", range(5))
def test_a_prompt_is_reused_when_its_last_tokens_and_the_reply_are_rewritten(num_dropped):
    run(sim := hybrid(), PROMPT, 6)
    kept = PROMPT[: len(PROMPT) - num_dropped]
    assert num_reused(sim, kept + [2, 2] * bool(num_dropped)) == 16


def test_a_shared_start_is_saved_where_a_second_prompt_parts_from_the_first():
    sim, system = hybrid(), PROMPT[:13]
    assert [num_reused(sim, system + [token] * 12) for token in range(3)] == [0, 0, 12]


def test_a_long_prompt_is_saved_at_a_few_even_intervals():
    sim, document = hybrid(num_blocks=250, block=16, max_num_tokens=700), PROMPT * 45
    run(sim, document)
    assert [num_reused(sim, document[:length] + [2] * 9) for length in (900, 600, 300, 200)] == [768, 512, 256, 0]


def test_another_salt_and_a_reset_cache_find_no_state():
    run(sim := hybrid(), PROMPT)
    assert num_reused(sim, PROMPT, cache_salt_id=1) == 0
    sim.scheduler.cache.reset()
    assert [num_reused(sim, PROMPT), num_reused(sim, PROMPT)] == [0, 16]


def test_saved_states_are_evicted_by_priority_and_then_by_age():
    sim, prompts = hybrid(spare_states=5, max_batch_size=3), [[a, b] * 5 for a in range(3) for b in range(3)]
    keep = tl.KvCacheRetentionConfig([tl.KvCacheRetentionConfig.TokenRangeRetentionConfig(0, None, 90)])
    run(sim, prompts[0], kv_cache_retention_config=keep)
    for prompt in prompts[1:]:
        run(sim, prompt)
    assert [num_reused(sim, [*prompts[i], 0]) for i in (-1, 0, 1)] == [10, 10, 0]


@pytest.mark.parametrize("spare_states", [0, 20])
def test_several_sequences_compute_their_prompt_once(spare_states):
    _, num_computed = run(hybrid(spare_states), PROMPT, 1, num_return_sequences=4)
    assert num_computed == len(PROMPT) + 3


@pytest.mark.parametrize(("spare_states", "num_steps"), [(0, 9), (2, 3), (20, 1)])
def test_a_draft_is_cut_to_the_spare_states(spare_states, num_steps):
    expected, _ = run(hybrid(), PROMPT, 9)
    sim = hybrid(spare_states)
    sim.add(request(PROMPT, 9, external_draft_tokens_config=tl.ExternalDraftTokensConfig(expected)))
    assert len(list(iter(sim.step, {}))) == num_steps
    assert sim.results[1][-1].output_token_ids == [expected]


def test_a_paused_sequence_resumes_from_its_state():
    sim = hybrid(max_batch_size=1)
    sim.add(request(PROMPT, 9))
    for _ in range(4):
        sim.step()
    sim.add(request([2], 1), alone_until=1)
    assert sum(counts[1] for counts in iter(sim.step, {})) == 5
    assert sim.paused_calls


def test_the_states_of_evicted_blocks_are_taken_before_fresh_ones():
    sim = hybrid(spare_states=100, num_blocks=8)
    for salt in range(1, 30):
        run(sim, PROMPT, cache_salt_id=salt)
    assert len(sim.model.states) <= 6


def test_a_small_cache_saves_few_states_even_behind_one_system_message():
    sim = hybrid(spare_states=100, num_blocks=40)
    for question in product(range(3), repeat=4):
        run(sim, PROMPT[:8] + list(question), 2)
    assert len(sim.model.states) <= 19


@pytest.mark.parametrize("config", [{}, {"ahead": True}, {"cache": {"enable_partial_reuse": False}}])
def test_a_second_turn_that_lacks_the_end_of_a_long_reply_computes_little_of_it(config):
    sim = hybrid(num_blocks=250, **config)
    reply, _ = run(sim, PROMPT, 400)
    kept = [PROMPT + reply[:length] + [(reply[length] + 1) % 3] * 2 for length in (398, 350, 200)]
    assert [num_reused(sim, each) for each in kept] == [384, 256, 16]


def test_chats_that_take_turns_keep_hitting_where_states_are_few():
    sim, chats = hybrid(spare_states=15, max_batch_size=3, num_blocks=900), [[i % 3, i // 3] * 3 for i in range(6)]
    for turn in range(5):
        for chat in chats:
            chat += [1] * 8
            reply, num_computed = run(sim, chat, 4)
            assert not turn or num_computed == 1 + 8 + 3
            chat += reply


@pytest.mark.parametrize("leak", ["block", "state", "draft block"])
def test_the_scheduler_notices_a_leak_when_its_last_request_ends(leak):
    scheduler = (sim := hybrid(draft={"num_blocks": 20})).scheduler
    run(sim, PROMPT)
    {
        "block": scheduler.cache.pool.allocate,
        "state": scheduler.cache.states.take,
        "draft block": scheduler.drafter.cache.blocks.pool.allocate,
    }[leak]()
    with pytest.raises(AssertionError, match="has left blocks or states held"):
        run(sim, PROMPT[:5])
