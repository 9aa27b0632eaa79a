"""Every causal model type of transformers is within 1e-3 of it, or is refused by name."""

from collections import Counter

import pytest

from any_tiny_model import causal_types, wrapper_types
from model_types import NATIVE, NOT_BUILT, REFUSED, THROUGH_TRANSFORMERS, WRONG, try_type

MIN_RUNNING = 80


def assert_right_or_refused_by_name(outcomes):
    assert {name: outcome for name, outcome in outcomes.items() if outcome.kind == WRONG} == {}
    refusals = {name: outcome.detail for name, outcome in outcomes.items() if outcome.kind == REFUSED}
    assert {name: text for name, text in refusals.items() if f"model_type={name!r}" not in text} == {}
    return Counter(outcome.kind for outcome in outcomes.values())


@pytest.mark.parametrize(
    "model_type",
    [
        "gpt_bigcode",  # learned positions
        "falcon",  # a linear layer with a forward of its own
        "vaultgemma",  # soft caps
        "granite_swa",  # sinks
        "deepseek_v2",  # experts, and values that are narrower than keys
        "gemma3n_text",  # layers that share keys and values
        "hrm_text",  # layers that run several times
    ],
)
def test_one_of_each_kind_runs(model_type):
    assert try_type(model_type).kind == THROUGH_TRANSFORMERS


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
def test_every_causal_type():
    outcomes = {name: try_type(name) for name in causal_types()}
    counts = assert_right_or_refused_by_name(outcomes)
    assert counts[NATIVE] + counts[THROUGH_TRANSFORMERS] >= MIN_RUNNING
    assert counts[NOT_BUILT] <= len(outcomes) / 10
    natives = [name for name, outcome in outcomes.items() if outcome.kind == NATIVE]
    assert_right_or_refused_by_name({name: try_type(name, THROUGH_TRANSFORMERS) for name in natives})


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
def test_every_multimodal_type():
    assert assert_right_or_refused_by_name({name: try_type(name) for name in wrapper_types()})[THROUGH_TRANSFORMERS]
