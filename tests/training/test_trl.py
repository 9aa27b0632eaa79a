"""TRL's GRPO trainer, with Tokenloom's rollouts."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import DEADLINE_S, tiny_model
from pooled_models import tiny_tokenizer
from retrained import saved

pytestmark = pytest.mark.slow

END = 3
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}


def output_of(program, model):
    """Runs a program with TRL and its dependencies, which `make test-slow` installs beside the environment."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(sys.prefix, "trl"))]))
    env = os.environ | QUIET | {"PYTHONPATH": path}
    done = subprocess.run([sys.executable, program, model], env=env, capture_output=True, timeout=3 * DEADLINE_S)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tokenizer, folder = tiny_tokenizer(), tmp_path_factory.mktemp("policy")
    template = "{{ messages[0].content }}{% if add_generation_prompt %}?{% endif %}"
    type(tokenizer)(tokenizer.vocab, do_lower_case=False, eos_token="[SEP]", chat_template=template).save_pretrained(
        folder
    )
    return saved(tiny_model(eos_token_id=END), folder)


@pytest.fixture(scope="module")
def outcomes(model):
    return json.loads(output_of(Path(__file__).with_name("run_grpo.py"), model).splitlines()[-1])


def test_five_steps_run_twice_give_the_same_rollouts_and_losses(outcomes):
    first, second = outcomes["first"], outcomes["second"]
    assert len(first["calls"]) == len(set(first["losses"])) == 5
    assert (first["calls"], first["losses"]) == (second["calls"], second["losses"])


@pytest.mark.parametrize("name", ["first", "lora on chats"])
def test_log_probs_are_those_of_the_policy_at_each_step(outcomes, name):
    assert len(outcomes[name]["errors"]) >= 3 and max(outcomes[name]["errors"]) < 1e-3


def test_a_completion_has_its_end_token_unless_it_was_cut_short(outcomes):
    completions = [tokens for call in outcomes["first"]["calls"] for tokens in call["completion_ids"]]
    ended = [tokens for tokens in completions if tokens[-1] == END]
    assert ended and all(len(tokens) == 30 for tokens in completions if tokens not in ended)


def test_no_two_completions_share_their_noise(outcomes):
    calls = outcomes["first"]["calls"] + outcomes["other seed"]["calls"]
    starts = [tuple(tokens[:8]) for call in calls for tokens in call["completion_ids"] if len(tokens) >= 8]
    assert len(set(starts)) == len(starts) > 50


def test_generation_kwargs_are_obeyed_or_refused(outcomes):
    (call,) = outcomes["constrained"]["calls"]
    assert all(len(tokens) == 30 and not {9, 10} & set(tokens) for tokens in call["completion_ids"])
    assert "generation_kwargs has typical_p=0.5" in outcomes["refused"]


def test_the_example(model):
    assert output_of(Path(__file__).parents[2] / "examples" / "grpo.py", model).count("'reward'") == 5
