"""Every pair of features works, or is refused by name. `features.py` lists them.

A set-up's executor has all its features on at once, and gets a request for each pair of a request's features. Every log
prob is compared with transformers'. The bits are compared with those of a plain executor, which has only the features
that change the arithmetic, and is fed one request at a time.

No tolerance is promised where activations are rounded, as they are by default beside most weight formats. So there the
bits are compared with the default, and the log probs come from the plain executor with float32 activations.
"""

import functools
import os
import random
import re
import signal
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import pytest

import tokenloom as tl
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.spec_cache import cached_spec

from features import (
    FEATURES,
    FORMATS,
    IMPOSSIBLE,
    OF_REQUESTS,
    OF_SCHEDULING,
    REFUSED,
    SET_UPS,
    go_together,
    pairs_in,
)
from helpers import Engine, assert_blocks_come_back, bits, request, results_of, run, wait_until
from pair_models import Model, save_model
from pair_references import TOKENIZER, expected_log_probs, expected_vector, prompt_for
from pooled_models import assert_close
from retrained import saved

MANUAL = Path(__file__).parents[2] / "docs" / "executor.md"
NUM_NEW, TOP_K = 16, 3
# These requests also run with the executor to themselves. A crowded step may have no room for drafts.
ENCORES = [set(), {"a guide"}, {"a guide", "an external draft"}, {"pooling"}]


class Run(NamedTuple):
    """What an executor has made of a set-up's requests."""

    results: list  # of pairs: a request's features, and its results
    stats: list

    @property
    def batches(self):
        return [each.inflight_batching_stats for each in self.stats]

    @property
    def drafts(self):
        return [each.specdec_stats for each in self.stats if each.specdec_stats]

    def steps_saved(self, *features, within=NUM_NEW):
        """Returns how many of the first tokens of the last request with these features needed no step of their own."""
        return within - dict(self.results)[frozenset(features)][within - 1].decoding_iter


def settings_of(features):
    return {name: value for each in features for name, value in (FEATURES[each].settings or {}).items()}


def fields_of(features, model, **fields):
    """Returns the fields of an `ExecutorConfig` that has these features, and no reuse unless that is among them."""
    fields |= {"max_beam_width": 2, "num_threads": 1, "iter_stats_max_iterations": -1}
    fields |= {"tokens_per_block": 4, "enable_block_reuse": False}
    # Reading the model's own tokenizer would cost each start of rank 0 seconds, to import transformers.
    fields["guided_decoding_config"] = tl.GuidedDecodingConfig(
        tl.GuidedDecodingConfig.GuidedDecodingBackend.LLGUIDANCE, tokenizer_str=TOKENIZER.backend_tokenizer.to_str()
    )
    fields |= settings_of(features - OF_REQUESTS.keys())
    for field, kind in ("kv_cache_config", tl.KvCacheConfig), ("parallel_config", tl.ParallelConfig):
        fields[field] = kind(**{name: fields.pop(name) for name in kind.__struct_fields__ if name in fields})
    return fields | {"draft_model": str(model.path) if "a draft model" in features else None}


def request_with(features, model, is_t5=False):
    prompt, options = prompt_for(features - {"an external draft"}), settings_of(features & OF_REQUESTS.keys())
    options["lora_config"] = model.adapter if "an adapter" in features else None
    if "pooling" in features:
        return request(prompt, 1, return_log_probs=False, **options)
    options = {"top_k": TOP_K, "seed": 1, "encoder_input_token_ids": prompt[:6] if is_t5 else None} | options
    return request(prompt, NUM_NEW, streaming=True, **options)


def requests_of(set_up, model):
    """Returns a request for every pair of the features, for each alone and for none, each by its features."""
    own = sorted(set_up & OF_REQUESTS.keys())
    chosen = [frozenset(each) for size in range(3) for each in combinations(own, size) if go_together(*each)]
    chosen = [each for each in chosen if "pooling" in each or "an encoder" not in set_up]
    random.Random(str(sorted(set_up))).shuffle(chosen)  # so that a restart meets other ones in each set-up
    return {each: request_with(each, model, "T5" in set_up) for each in chosen}


def send(executor, requests):
    """Enqueues requests together, and returns their ids by their features."""
    return dict(zip(requests, executor.enqueue_requests(requests.values()), strict=True))


def collect(executor, ids):
    return [(features, results_of(executor, request_id)) for features, request_id in ids.items()]


def run_with_everything(set_up, first, model, requests):
    """Starts an executor with all the set-up's features on the `first` model, and sends it the requests at once."""
    with tl.Executor(first.path, tl.ExecutorConfig(**fields_of(set_up, first))) as executor:
        if "weight updates" in set_up:
            run(executor, next(iter(requests.values())))  # which leaves the old weights' prefix in the cache
            executor.update_weights(model.path)
        if "sleep" in set_up:
            executor.sleep()
            executor.wake_up()
        executor.get_latest_iteration_stats()
        ids, pids = send(executor, requests), executor.worker_pids
        if "restarts" in set_up:
            wait_until(lambda: executor.get_num_responses_ready([*ids.values()][len(ids) // 3]))
            os.kill(pids[-1], signal.SIGKILL)
        results = collect(executor, ids)
        for features in filter(ENCORES.__contains__, requests):
            results += collect(executor, send(executor, {features: requests[features]}))
        outcome = Run(results, executor.get_latest_iteration_stats())
        assert (executor.worker_pids != pids) == ("restarts" in set_up)
        run(executor, next(iter(requests.values())))  # for new stats
        assert_blocks_come_back(executor)
    assert [each for each in set_up if FEATURES[each].shows and not FEATURES[each].shows(outcome)] == []
    return results


def plain_executor(set_up, model, **fields):
    """Returns an executor that has only the features that change the arithmetic."""
    return tl.Executor(model.path, tl.ExecutorConfig(**fields_of(set_up - OF_SCHEDULING.keys(), model, **fields)))


def assert_same_bits_alone(all_results, executor, requests):
    def bits_in(results):
        return results[-1].pooled_output or bits(results)

    @functools.cache
    def bits_alone(features):
        return bits_in(results_of(executor, executor.enqueue_request(requests[features])))

    for features, results in all_results:
        assert bits_in(results) == bits_alone(features - {"an external draft"}), features


def assert_like_transformers(all_results, model, requests):
    for features, results in all_results:
        sent = requests[features]
        reference = model.adapted if sent.lora_config else model.reference
        if "pooling" in features:
            assert_close(results[-1].pooled_output, expected_vector(reference, sent))
            continue
        tokens, log_probs = bits(results)
        sequences = [each for index in tokens for each in zip(tokens[index], log_probs[index][0], strict=True)]
        assert len(sequences) == (2 if features & {"beams", "several sequences"} else 1), features
        for output, found in sequences:
            expected = expected_log_probs(reference, sent, output)
            assert found == pytest.approx(expected[range(NUM_NEW), output].tolist(), abs=1e-3), features
            assert all(map(float.__gt__, found, (expected.topk(TOP_K).values[:, -1] - 1e-3).tolist())), features


def models_of(set_up, folder):
    """Returns the model that an executor starts on, and the one that it answers with."""
    model = save_model(folder / "model", set_up)
    if "weight updates" not in set_up:
        return model, model
    if "GGUF" in set_up:  # an update cannot be such a file
        model.reference.lm_head.weight.neg_()
        return model, Model(saved(model.reference, folder / "floats"), *model[1:])
    return save_model(folder / "first", set_up - {"an adapter"}, noise=0.002), model


@pytest.mark.slow
@pytest.mark.parametrize("name", SET_UPS)
def test_a_set_up_is_right_and_keeps_its_bits(name, tmp_path):
    first, model = models_of(set_up := SET_UPS[name], tmp_path)
    for each in first, model:  # or else every rank would import transformers to read the config, which takes seconds
        cached_spec(Checkpoint(str(each.path)))
    requests = requests_of(set_up, model)
    results = run_with_everything(set_up, first, model, requests)
    if "transformers' code" not in set_up:  # which promises no bits
        with plain_executor(set_up, model) as executor:
            assert_same_bits_alone(results, executor, requests)
        if set_up & (FORMATS.keys() - {"FP8"}):  # beside these, activations are rounded unless float32 is asked for
            with plain_executor(set_up, model, activation_dtype="float32") as executor:
                results = collect(executor, send(executor, requests))
    assert_like_transformers(results, model, requests)


def test_every_pair_is_in_a_set_up_or_is_refused_or_cannot_exist():
    tried = set()
    for set_up in SET_UPS.values():  # one that compares no bits counts only for the feature that is the cause
        tried |= {pair for pair in pairs_in(set_up) if "transformers' code" not in set_up - pair}
    assert sorted(map(sorted, pairs_in(FEATURES) - tried - REFUSED - IMPOSSIBLE)) == []
    assert pairs_in(FEATURES) >= REFUSED | IMPOSSIBLE and tried.isdisjoint(IMPOSSIBLE)


def test_the_manual_lists_just_the_pairs_that_are_refused():
    table = MANUAL.read_text().lower().partition("| feature | is refused with |")[2].partition("\n\n")[0]
    rows = [line.split(" | ") for line in table.splitlines()[2:]]
    listed = {frozenset([one.lstrip("| "), other]) for one, others, _ in rows for other in others.split(", ")}
    assert listed == {frozenset(map(str.lower, pair)) for pair in REFUSED}


def refusal_of(pair):
    marks = [pytest.mark.slow] * (pair == {"T5", "pipeline stages"})  # it takes ranks to refuse
    return pytest.param(pair, id=" with ".join(sorted(pair)), marks=marks)


@pytest.mark.parametrize("pair", [refusal_of(pair) for pair in sorted(REFUSED, key=sorted)])
def test_a_refusal_names_both_features(pair, tmp_path):
    model = save_model(tmp_path / "model", pair)
    fields = fields_of(pair, model, kernels="reference")
    with pytest.raises(tl.TokenloomError) as refusal:
        if pair & {"tensor parallelism", "pipeline stages"}:
            tl.Executor(model.path, tl.ExecutorConfig(**fields)).shutdown()
        else:
            Engine(model.path, **fields).add(request_with(pair, model, "T5" in pair))
    message = str(refusal.value).replace(str(tmp_path), "")
    assert all(FEATURES[each].word and re.search(FEATURES[each].word, message) for each in pair), message
