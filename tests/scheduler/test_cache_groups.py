"""How layers are sorted into cache groups, and what sequences hold and reuse in them."""

from datetime import timedelta

import pytest

import tokenloom as tl
from tokenloom.kvcache.groups import form_groups, place_layers
from tokenloom.messages.limits import CacheGroup

from helpers import request
from simulation import Simulation

Range = tl.KvCacheRetentionConfig.TokenRangeRetentionConfig
FULL, SLIDING, CROSS = CacheGroup(), CacheGroup(512), CacheGroup(holds_encoder_input=True)


def gemma3(num_layers):
    return [SLIDING if (number + 1) % 6 else FULL for number in range(num_layers)]


def num_reused(sim, prompt):
    request_id = sim.add(request(prompt, 1))
    num_computed = sum(counts[request_id] for counts in iter(sim.step, {}))
    return len(prompt) - num_computed


@pytest.mark.parametrize(
    ("stages", "expected", "num_levels"),
    [
        ([[FULL] * 32], [FULL], 32),
        ([[SLIDING] * 32], [SLIDING], 32),
        ([[SLIDING, FULL] * 13], [FULL, SLIDING], 13),
        ([gemma3(26)], [FULL] + [SLIDING] * 6, 4),
        ([gemma3(48)], [FULL] + [SLIDING] * 5, 8),
        ([gemma3(62)], [FULL] + [SLIDING] * 6, 10),
        ([gemma3(6)[:3], gemma3(6)[3:]], [FULL] + [SLIDING] * 3, 1),
        ([[FULL, CROSS] * 6], [FULL, CROSS], 6),
        ([[CacheGroup(n) for n in range(1, 13)]], [CacheGroup(n) for n in range(12, 0, -1)], 1),
    ],
)
def test_every_layer_gets_a_place_of_its_own_in_a_group_that_meets_its_need(stages, expected, num_levels):
    groups = form_groups(stages)
    assert list(groups) == expected
    for needs in stages:
        places = place_layers(needs, groups)
        assert [groups[place.group] for place in places] == needs
        assert len(set(places)) == len(needs)
        assert 1 + max(place.level for place in places) == num_levels


def test_sliding_groups_hold_only_their_window():
    sim = Simulation(windows=(None, 8, 8))
    sim.add(request([0, 1] * 50, 30))
    while sim.step():
        for sequence in (each for running in sim.scheduler.capacity.running for each in running.sequences):
            full, *sliding = sequence.table.groups
            assert len(full.held) == -(-sequence.num_computed // 4)
            assert all(len(group.held) <= 3 for group in sliding)


def test_what_the_windows_save_admits_more_requests():
    def num_running(windows):
        sim = Simulation(num_blocks=50, windows=windows, cache={"enable_block_reuse": False})
        for _ in range(8):
            sim.add(request([0], 100))
        return len(sim.step())

    assert (num_running((None,)), num_running((None, 8, 8, 8, 8, 8))) == (2, 6)


def test_any_prefix_is_reused_while_the_pool_has_room():
    sim, prompt = Simulation(windows=(None, 8)), [0, 1] * 20
    assert [num_reused(sim, each) for each in (prompt, prompt, [*prompt[:18], 2, 2])] == [0, 39, 18]


def test_a_long_prefix_outlives_the_blocks_that_have_left_its_windows():
    sim, prompt = Simulation(num_blocks=10, windows=(None, 8)), [0, 1] * 24
    assert [num_reused(sim, each) for each in (prompt, [*prompt, 2])] == [0, 48]
    # Its start has lost them, so that is computed again, and then has them back.
    assert [num_reused(sim, prompt[:5]) for _ in range(2)] == [0, 4]


@pytest.mark.parametrize("windows", [(None,), (None, 8, 8)])
def test_a_shared_prefix_outlives_what_followed_it(windows):
    sim, shared = Simulation(num_blocks=16, windows=windows), [0] * 12
    num_reused(sim, shared + [1] * 28)
    num_reused(sim, [2] * 48)
    assert num_reused(sim, [*shared, 2, 2]) == 12


@pytest.mark.parametrize("windows", [(None,), (None, 8, 8)])
@pytest.mark.parametrize(("idle_s", "expected"), [(9, 12), (11, 0)])
def test_a_priority_lasts_from_the_end_of_its_request_and_not_from_leaving_a_window(windows, idle_s, expected):
    sim, shared = Simulation(num_blocks=16, windows=windows), [0] * 12
    keep = tl.KvCacheRetentionConfig([Range(0, 12, 80, timedelta(seconds=10))])
    sim.add(request(shared + [1] * 20, 4, kv_cache_retention_config=keep))
    while sim.step():
        sim.now_s += 100 * bool(sim.scheduler.requests)
    sim.now_s += idle_s
    for token in 1, 2:
        num_reused(sim, [token] * 48)
    assert num_reused(sim, [*shared, 2, 2]) == expected
