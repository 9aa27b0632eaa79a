"""Each protocol's rule for when decoding is greedy, on the same settings."""

import pytest

from tokenloom.text import greedy


def samples_in_kserve(given):
    fields = greedy.apply_kserve_rule(given)
    return any(fields.get(name) is not None for name in ("top_k", "top_p"))


def samples_by(rule, given):
    return rule(given).get("temperature") != 0


@pytest.mark.parametrize(
    ("given", "kserve", "djl", "tgi", "command_line"),
    [
        ({}, False, False, False, False),
        ({"temperature": 1}, False, False, False, True),
        ({"temperature": 0.5}, False, False, True, True),
        ({"top_k": 5}, True, True, True, True),
        ({"top_p": 0.5}, True, True, True, True),
        ({"min_p": 0.1}, False, False, False, True),
    ],
)
def test_which_settings_sample(given, kserve, djl, tgi, command_line):
    rules = greedy.apply_djl_rule, greedy.apply_tgi_rule, greedy.apply_command_line_rule
    assert samples_in_kserve(given) == kserve
    assert [samples_by(rule, given) for rule in rules] == [djl, tgi, command_line]


def test_a_filter_of_0_is_off_in_kserve_and_djl():
    given = {"top_k": 0, "top_p": 0.0}
    assert not samples_in_kserve(given) and not samples_by(greedy.apply_djl_rule, given)


@pytest.mark.parametrize("rule", [greedy.apply_djl_rule, greedy.apply_tgi_rule])
def test_do_sample_samples_and_is_not_passed_on(rule):
    assert rule({"do_sample": True}) == {}


def test_do_sample_false_is_greedy_in_djl_whatever_the_filters():
    assert not samples_by(greedy.apply_djl_rule, {"do_sample": False, "top_k": 5, "top_p": 1.0})
