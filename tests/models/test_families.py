"""Every family and every switch against transformers, on every back end and across ranks."""

import functools
import os
import signal
from pathlib import Path

import pytest
import torch
import transformers
from threaded_ranks import sharded_logits

import tokenloom as tl
from tokenloom.kernels.reference import ACTIVATIONS as TWINS
from tokenloom.models.blocks.mlp import ACTIVATIONS
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.families import FAMILIES, WRAPPERS, describe
from tokenloom.models.positions import POSITIONS_AT_ONCE

import variants
from helpers import (
    Engine,
    Gate,
    assert_matches_reference,
    bits,
    bits_alone,
    prompt_of,
    reference_logits,
    request,
    results_of,
    tiny_model,
)
from selection import exhaustive_except, slow_except
from variants import BY_NAME, ONE_OF_EACH_KIND, VARIANTS, YARN, long_rope, run_across_ranks, sample_request

NAMES = list(BY_NAME)
FIRSTS = [f"{family} 0" for family in VARIANTS]
KINDS = [f"{family} 0" for family in ONE_OF_EACH_KIND]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A function from one of `NAMES` to transformers' model and its saved checkpoint."""
    root = tmp_path_factory.mktemp("families")

    @functools.cache
    def saved(name):
        (model := tiny_model(name.split()[0], **BY_NAME[name])).save_pretrained(root / name)
        return model, root / name

    return saved


def assert_right(model, sent, outcome):
    assert_matches_reference(model, sent.input_token_ids, *outcome, encoder_input=sent.encoder_input_token_ids)


def assert_beams_right(model, sent, beams):
    assert len(beams) > 1
    for tokens, log_probs in beams:
        theirs = reference_logits(model, sent.input_token_ids + tokens, sent.encoder_input_token_ids).log_softmax(1)
        assert log_probs == pytest.approx(theirs[range(-1 - len(tokens), -1), tokens].tolist(), abs=1e-3)


def test_every_family_has_variants_and_is_in_the_docs():
    table = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    assert (
        VARIANTS.keys() == FAMILIES.keys() | WRAPPERS.keys() == {each for each in VARIANTS if f"| `{each}` |" in table}
    )


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_are_transformers_own(name):
    x = torch.linspace(-15, 15, 301)
    torch.testing.assert_close(TWINS[ACTIVATIONS[name]](x), transformers.activations.ACT2FN[name](x))


@pytest.mark.parametrize("kernels", slow_except(["cpu", "reference"], "cpu"))
@pytest.mark.parametrize("name", NAMES)
def test_config_switches(models, name, kernels):
    (model, folder), sent = models(name), sample_request(name)
    assert_right(model, sent, Engine(folder, kernels=kernels).run(sent))


@pytest.mark.parametrize("name", [name for name in FIRSTS if "t5" not in name])
def test_every_decoder_divides_among_four_ranks(models, name):
    (model, folder), prompt = models(name), prompt_of(8)
    logits = sharded_logits(folder, describe(Checkpoint(str(folder))), prompt, tp_size=2, pp_size=2)
    torch.testing.assert_close(logits, reference_logits(model, prompt), atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("tensor", "pipeline"), [(2, 1), (1, 2)])
def test_config_switches_across_ranks(models, tensor, pipeline):
    names = [name for name in NAMES if pipeline == 1 or "t5" not in name]
    outcomes = run_across_ranks(variants.__file__, tensor, pipeline, [models(name)[1] for name in names])
    for name, (first, reused, beams) in zip(names, outcomes, strict=True):
        model, _ = models(name)
        assert_right(model, sample_request(name), first)
        assert reused == first
        assert_beams_right(model, sample_request(name), beams)


@pytest.mark.parametrize("name", slow_except(FIRSTS, *KINDS))
def test_bits_are_the_same_alone_chunked_crowded_and_reused_and_beams_are_right(models, name):
    model, folder = models(name)
    sampled, beams = sample_request(name, 40, 12, top_p=0.9, seed=1), sample_request(name, 18, 6, beam_width=3)
    alone = Engine(folder, max_beam_width=3, kv_cache_config=tl.KvCacheConfig(enable_block_reuse=False))
    expected = [alone.run(sampled), alone.run(beams)]
    crowded = Engine(folder, max_beam_width=3, max_num_tokens=13, num_threads=3)
    for _ in range(2):
        assert list(map(crowded.finish, [crowded.add(sampled), crowded.add(beams)])) == expected
    assert crowded.scheduler.cache.stats().reused_blocks > 0
    assert_beams_right(model, beams, expected[1])


@pytest.mark.slow
@pytest.mark.parametrize("name", FIRSTS)
def test_bits_are_the_same_after_a_restart(models, name):
    with tl.Executor(str(models(name)[1]), tl.ExecutorConfig(device="cpu")) as executor:
        sent = sample_request(name, 30, 12, top_p=0.9, seed=1, streaming=True)
        expected, (pid,) = bits_alone(executor, [sent]), executor.worker_pids
        with Gate(num_free=5) as gate:
            sent.logits_post_processor = gate
            request_id = executor.enqueue_request(sent)
            gate.wait()
            os.kill(pid, signal.SIGKILL)
        assert [bits(results_of(executor, request_id))] == expected and executor.worker_pids != [pid]


@pytest.mark.slow
@pytest.mark.gpu_or_simulated
@pytest.mark.parametrize("name", exhaustive_except(FIRSTS, *KINDS))
def test_the_triton_kernels(tmp_path, name):
    """The second run takes the first's blocks, so it is chunked otherwise."""
    family = name.split()[0]
    model, sent = tiny_model(family, **VARIANTS[family][0]), sample_request(name, 9, 2)
    model.save_pretrained(tmp_path)
    device = "cuda" if torch.cuda.is_initialized() else "cpu"
    limits = {"max_seq_len": 64, "max_num_tokens": 16, "kv_cache_config": tl.KvCacheConfig(max_tokens=256)}
    engine = Engine(tmp_path, device=device, kernels="cuda", batch_invariant=True, **limits)
    assert_right(model, sent, outcome := engine.run(sent))
    sent = sample_request(name, 9, 1)
    assert engine.run(sent) == (outcome[0][:1], outcome[1][:1])


@pytest.mark.parametrize(
    "policy", [tl.CapacitySchedulerPolicy.GUARANTEED_NO_EVICT, tl.CapacitySchedulerPolicy.MAX_UTILIZATION]
)
def test_a_sequence_that_grows_past_longropes_length_is_computed_anew(tmp_path, policy):
    """Each token must be what transformers makes of all the tokens before it, taken as one prompt."""
    model, prompt = tiny_model("phi3", **long_rope(4, 24)), prompt_of(20)
    model.save_pretrained(tmp_path)
    cache = tl.KvCacheConfig(max_tokens=128, tokens_per_block=4)
    engine = Engine(tmp_path, max_beam_width=3, kv_cache_config=cache, scheduler_config=tl.SchedulerConfig(policy))
    ids = [engine.add(request(prompt, 9, **options)) for options in ({}, {"beam_width": 3}, {}, {})]
    greedy, beams, *again = map(engine.finish, ids)
    assert again == [greedy, greedy]
    for tokens, log_probs in greedy, *beams:
        theirs = [
            reference_logits(model, prompt + tokens[:i])[-1].log_softmax(0)[x].item() for i, x in enumerate(tokens)
        ]
        assert log_probs == pytest.approx(theirs, abs=1e-3)
    assert_matches_reference(model, prompt + greedy[0], *engine.run(request(prompt + greedy[0])))


@pytest.mark.parametrize("length", [POSITIONS_AT_ONCE - 4, 2 * POSITIONS_AT_ONCE - 4])
def test_ropes_table_grows_with_the_sequences(tmp_path, length):
    """The first sequence outgrows a part of the short angles as it decodes, and the second a part of the long ones."""
    model = tiny_model("phi3", **long_rope(4, 1500) | {"max_position_embeddings": 4000})
    model.save_pretrained(tmp_path)
    assert_matches_reference(model, prompt_of(length), *Engine(tmp_path).run(request(prompt_of(length), end_id=[])))


def test_a_model_with_no_limit_of_its_own_takes_any_max_seq_len(models):
    model, folder = models("bloom 0")
    assert Engine(folder).runner.limits.model.max_seq_len == 2048
    sent = sample_request("bloom", 2100, 2)
    assert_right(model, sent, Engine(folder, max_seq_len=3000).run(sent))


def test_scaled_rope_reaches_past_max_position_embeddings_when_asked(tmp_path):
    model = tiny_model("qwen2", max_position_embeddings=16, rope_parameters=dict(YARN))
    model.save_pretrained(tmp_path)
    assert_right(model, sent := sample_request("qwen2", 50), Engine(tmp_path, max_seq_len=64).run(sent))
    with pytest.raises(tl.InvalidArgumentError, match="only 64 positions"):
        Engine(tmp_path, max_seq_len=65)
