"""How calls share the batch: none can keep the others out, and none waits beside free room."""

import pytest

import tokenloom as tl

from helpers import request
from simulation import Simulation

Policy = tl.CapacitySchedulerPolicy
ROOMY = {"num_blocks": 4000, "max_batch_size": 64, "max_num_tokens": 128}


def add_call(sim, requests):
    call_id = len(sim.results) + 1
    return [sim.add(each, call_id=call_id) for each in requests]


def steps_until_answered(sim, request_id):
    count = 0
    while request_id in sim.transcripts:
        assert sim.step()
        count += 1
    return count


def outputs(results):
    return {result.sequence_index: (result.output_token_ids, result.log_probs) for result in results}


@pytest.mark.parametrize("policy", [Policy.GUARANTEED_NO_EVICT, Policy.MAX_UTILIZATION])
def test_an_ended_sequence_frees_its_place(policy):
    sim = Simulation(max_batch_size=8, policy=policy)
    wide = sim.add(request([0], 20, num_return_sequences=8))
    sim.step(), sim.step()
    for index in range(7):
        sim.cancel(wide, index)
    newcomers = [sim.add(request([1], 5)) for _ in range(7)]
    assert sim.step() == dict.fromkeys([wide, *newcomers], 1)


def test_a_sequence_that_waits_takes_the_place_of_a_sibling_and_shares_its_prompt():
    sim = Simulation(max_batch_size=2, cache={"enable_block_reuse": False})
    wide = sim.add(request([0] * 17, 20, num_return_sequences=3))
    sim.step(), sim.step()
    sim.cancel(wide, 1)
    assert sim.step() == {wide: 2}
    assert sim.scheduler.cache.pool.num_used == 4 + 2


def test_a_call_that_is_alone_takes_the_whole_batch():
    sim = Simulation(**ROOMY)
    wide = sim.add(request([0], 20, num_return_sequences=200))
    assert [sim.step()[wide] for _ in range(3)] == [1, 64, 64]


@pytest.mark.parametrize("policy", [Policy.GUARANTEED_NO_EVICT, Policy.MAX_UTILIZATION])
@pytest.mark.parametrize(
    ("call", "limits"),
    [
        pytest.param([request([0], 12, num_return_sequences=12)], {}, id="places"),
        pytest.param([request([0, 1, i % 3], 12) for i in range(12)], {}, id="places, by prompts"),
        pytest.param([request([0], 12, num_return_sequences=12)], {"num_blocks": 14}, id="blocks"),
        pytest.param([request([0], 12, num_return_sequences=12)], {"max_num_tokens": 6}, id="tokens"),
        pytest.param([request([i % 3], 12, beam_width=3) for i in range(8)], {"max_num_tokens": 15}, id="beams"),
    ],
)
def test_wide_calls_give_way_and_their_outputs_do_not_change(policy, call, limits):
    sim, alone = Simulation(policy=policy, **{"num_blocks": 500} | limits), Simulation(**ROOMY)
    ids = [add_call(sim, call) for _ in range(3)]
    for _ in range(4):
        sim.step()
    assert steps_until_answered(sim, sim.add(request([2], 3))) <= 4
    expected = add_call(alone, call)
    sim.drain(), alone.drain()
    for each in ids:
        assert [outputs(sim.results[i]) for i in each] == [outputs(alone.results[i]) for i in expected]


def test_a_newcomer_gets_its_whole_share_and_the_lender_gets_it_back():
    sim = Simulation(**ROOMY)
    wide = sim.add(request([0], 40, num_return_sequences=64))
    sim.step(), sim.step()
    second = sim.add(request([1], 3, num_return_sequences=10))
    assert [dict(sim.step()) for _ in range(2)] == [{wide: 60, second: 1}, {wide: 60, second: 4}]
    steps_until_answered(sim, second)
    assert sim.step()[wide] == 64


def test_calls_of_long_prompts_take_turns():
    sim = Simulation(max_num_tokens=4, num_blocks=4000, max_batch_size=256, cache={"enable_block_reuse": False})
    for _ in range(2):
        add_call(sim, [request([0] * 40, 1)] * 50)
    sim.step()
    assert steps_until_answered(sim, sim.add(request([1], 1))) <= 3 * 40 // 4


def test_requests_within_their_share_start_whole_and_in_order():
    sim = Simulation(**ROOMY)
    ids = [sim.add(request([0], 5, num_return_sequences=4)) for _ in range(20)]
    sim.step()
    assert sim.step() == dict.fromkeys(ids[:16], 4)


def test_nothing_is_taken_from_a_call_of_higher_priority():
    sim = Simulation(max_batch_size=2)
    wide = sim.add(request([0], 5, num_return_sequences=2, priority=0.9))
    sim.step()
    sim.add(request([1], 1))
    assert sim.step() == {wide: 2}


def test_a_request_that_lacks_a_lora_slot_holds_up_only_those_that_need_one():
    sim = Simulation()
    a, b, _, _, plain = (sim.add(request([0], 5), adapter=name) for name in ("a", "b", "c", "a", None))
    assert sim.step().keys() == {a, b, plain}
    sim.drain()


def test_a_wide_request_lets_go_of_a_lora_slot_between_its_waves():
    sim = Simulation(max_batch_size=4, num_adapters=1)
    sim.add(request([0], 5, num_return_sequences=100), adapter="a")
    sim.step()
    assert steps_until_answered(sim, sim.add(request([1], 1), adapter="b")) <= 12


def test_nothing_is_paused_for_a_request_that_could_not_start_even_then():
    sim = Simulation(num_blocks=100, max_batch_size=16)
    sim.add(request([0], 200))
    wide = sim.add(request([1], 14, num_return_sequences=10))
    sim.step()
    sim.add(request([2], 240))
    assert steps_until_answered(sim, wide) == 14


def test_suspects_run_alone_for_a_token_each_and_then_batch_again():
    sim = Simulation()
    innocent, first, second = sim.add(request([0], 9)), *(sim.add(request([1], 9), alone_until=1) for _ in range(2))
    assert [set(sim.step()) for _ in range(3)] == [{first}, {second}, {innocent, first, second}]
