"""Results of long streams: each shows the whole history as plain lists, and none holds a copy of it."""

import copy
import json
import pickle

import msgspec
import pytest
import torch

import tokenloom as tl
from tokenloom.api.history import MAX_COPIED

from helpers import VOCAB, error_of, prompt_of, request, results_of, run

LENGTH = MAX_COPIED + 20
SCORES = {"top_log_probs": 2, "return_prompt_log_probs": True, "return_context_logits": True}


@pytest.fixture(scope="module")
def streamed(solo):
    return results_of(solo, solo.enqueue_request(request(prompt_of(LENGTH), LENGTH, streaming=True, **SCORES)))


def test_every_result_has_the_whole_history_so_far(solo, streamed):
    whole = run(solo, request(prompt_of(LENGTH), LENGTH, **SCORES))
    for length, result in enumerate(streamed, 1):
        assert result.log_probs == [whole.log_probs[0][:length]]
        assert result.top_log_probs == [whole.top_log_probs[0][:length]]
        assert result.log_probs_from(-1) == ([whole.log_probs[0][length - 1]], [whole.top_log_probs[0][length - 1]])
        assert (result.prompt_log_probs, result.prompt_top_log_probs) == (
            whole.prompt_log_probs,
            whole.prompt_top_log_probs,
        )
    assert torch._C._data_address(streamed[0].context_logits) == torch._C._data_address(streamed[-1].context_logits)
    assert torch.equal(streamed[0].context_logits, whole.context_logits)


def test_a_long_history_is_a_plain_list_wherever_it_shows(streamed):
    result = copy.copy(streamed[-2])
    result.context_logits = None
    fields = {name: getattr(result, name) for name in tl.Result.__struct_fields__}
    assert {type(x) for x in (result.log_probs, result.log_probs[0], result.prompt_log_probs)} == {list}
    assert json.loads(json.dumps(result.log_probs)) == result.log_probs
    assert result == tl.Result(**fields) == pickle.loads(pickle.dumps(result)) == copy.deepcopy(result)
    assert repr(result) == repr(tl.Result(**fields)) and b"Snapshot" not in pickle.dumps(result)
    result.log_probs[0].clear()
    assert len(streamed[-3].log_probs[0]) == LENGTH - 2
    result.log_probs = [[0.0]]
    assert (result.log_probs, result.log_probs_from(0)[0]) == ([[0.0]], [0.0])


def test_a_sequences_last_result_has_lists_of_its_own(solo):
    asked = request(prompt_of(LENGTH), LENGTH, return_prompt_log_probs=True, num_return_sequences=2)
    first, second = results_of(solo, solo.enqueue_request(asked))
    assert msgspec.to_builtins(first)["prompt_log_probs"] == second.prompt_log_probs
    first.prompt_log_probs.pop(0)
    assert (len(first.prompt_log_probs), len(second.prompt_log_probs)) == (LENGTH - 1, LENGTH)


def test_a_bias_by_token_id_is_the_same_as_its_vector(executor):
    entries = {7: 3.0, 50: -torch.inf, 9: 2.5}
    vector = [entries.get(token, 0.0) for token in range(VOCAB)]
    forms = entries, vector, torch.tensor(vector, dtype=torch.bfloat16), torch.tensor(vector).numpy(), None
    *same, plain = (run(executor, request(prompt_of(5), top_p=1, seed=1, embedding_bias=x)).log_probs for x in forms)
    assert all(each == same[0] != plain for each in same)


@pytest.mark.parametrize(
    ("bias", "message"),
    [({VOCAB: 1.0}, f"holds {VOCAB}"), ({3: torch.nan}, r"embedding_bias[3]=nan"), ({"3": 1.0}, "dict of them by id")],
)
def test_a_bad_bias_by_token_id_is_refused(executor, bias, message):
    assert message in error_of(executor, request(prompt_of(5), embedding_bias=bias))
