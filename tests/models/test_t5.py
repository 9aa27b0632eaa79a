"""Encoder-decoder models through the public API."""

import io
import os
import signal
import sys

import pytest
import torch

import tokenloom as tl
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.families import describe
from tokenloom.models.sharding import Shard

from helpers import (
    VOCAB,
    Engine,
    Gate,
    assert_blocks_come_back,
    assert_matches_reference,
    bits,
    bits_alone,
    error_of,
    mixed_requests,
    prompt_of,
    reference_model,
    request,
    results_of,
    run,
    tiny_model,
)

SENTENCES = [
    "translate English to German: The house is wonderful, and the garden is small.",
    "translate English to French: Where is the nearest station?",
    "summarize: The tide rises twice a day because the Moon pulls harder on the near side of the Earth than on the far "
    "side. Sailors have kept tables of it for centuries, and a harbour that dries at low water teaches patience.",
]


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    folder = tmp_path_factory.mktemp("t5")
    tiny_model("t5").save_pretrained(folder)
    return str(folder)


def with_encoder_inputs(requests):
    for i, each in enumerate(requests):
        each.encoder_input_token_ids = prompt_of([1, 16, 45, 45][i % 4])
    return requests


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google/flan-t5-small", "google-t5/t5-small"])
def test_real_checkpoints_give_transformers_text(name):
    with tl.LLM(name) as llm:
        assert llm.executor.model_info.model_type == tl.ModelType.ENCODER_DECODER
        for width in 1, 4:
            results = llm.generate(SENTENCES, tl.SamplingParams(max_tokens=30, temperature=0, beam_width=width))
            for sentence, result in zip(SENTENCES, results, strict=True):
                ids, options = llm.tokenizer(sentence).input_ids, {"early_stopping": True} if width > 1 else {}
                (theirs,) = reference_model(name).generate(
                    torch.tensor([ids]), max_new_tokens=30, num_beams=width, **options
                )
                (output,) = result.outputs
                assert (result.prompt_token_ids, output.token_ids) == (ids, [x for x in theirs[1:].tolist() if x != 1])
                assert output.text == llm.tokenizer.decode(theirs, True, clean_up_tokenization_spaces=False)
        with pytest.raises(tl.InvalidArgumentError, match="prompt_logprobs"):
            llm.generate("Hello", tl.SamplingParams(prompt_logprobs=1))


def test_requests_of_every_kind_share_a_batch_a_tight_pool_and_a_restart(t5, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with tl.Executor(t5, tl.ModelType.ENCODER_DECODER, tl.ExecutorConfig(max_beam_width=4)) as executor:
        assert "Layers:   0%" in terminal.getvalue() and "0/4" in terminal.getvalue()
        expected = bits_alone(executor, with_encoder_inputs(mixed_requests()))
        encoder_input = prompt_of(45)
        result = run(executor, request([0], encoder_input_token_ids=encoder_input, return_encoder_output=True))
        assert_matches_reference(t5, [0], result.output_token_ids[0], result.log_probs[0], encoder_input)
        theirs = reference_model(t5).encoder(torch.tensor([encoder_input])).last_hidden_state[0]
        torch.testing.assert_close(result.encoder_output, theirs, atol=1e-4, rtol=0)
        assert "encoder_input_token_ids is empty" in error_of(executor, request([0]))
        assert "has 2049 tokens" in error_of(executor, request([0], encoder_input_token_ids=[5] * 2049))
        assert f"encoder_input_token_ids holds {VOCAB}" in error_of(
            executor, request([0], encoder_input_token_ids=[VOCAB])
        )

    config = tl.ExecutorConfig(max_beam_width=4, max_num_tokens=13)
    config.scheduler_config = tl.SchedulerConfig(tl.CapacitySchedulerPolicy.MAX_UTILIZATION)
    config.kv_cache_config = tl.KvCacheConfig(max_tokens=256, cross_kv_cache_fraction=0.5)
    with tl.Executor(t5, config) as executor, Gate(5) as gate:
        requests = with_encoder_inputs(mixed_requests())
        requests[0].logits_post_processor = gate
        ids = executor.enqueue_requests(requests)
        gate.wait()
        os.kill(executor.worker_pids[0], signal.SIGKILL)
        gate.opened.set()
        assert [bits(results_of(executor, each)) for each in ids] == expected
        assert_blocks_come_back(executor)


def test_the_encoder_runs_once_for_all_beams_and_not_again_for_a_cached_input(t5):
    engine, encoder_input = Engine(t5, max_beam_width=4), prompt_of(45)

    def encoded(**options):
        engine.add(request([0], 3, **{"encoder_input_token_ids": encoder_input} | options))
        plans = list(iter(engine.step, None))
        assert len({row for plan in plans for row in plan.step.encoder_rows}) == 1
        return [len(each.tokens) for plan in plans for each in plan.step.to_encode]

    assert (encoded(beam_width=4), encoded(), encoded(cache_salt_id=1)) == ([45], [], [45])
    assert encoded(encoder_input_token_ids=encoder_input[:32]) == [32]


def test_what_does_not_go_with_a_model_is_refused_by_name(t5, executor):
    assert "no encoder" in error_of(executor, request([5], encoder_input_token_ids=[5]))
    assert "return_encoder_output" in error_of(executor, request([5], return_encoder_output=True))
    with pytest.raises(
        tl.InvalidArgumentError, match=r"model_type=ModelType\.DECODER_ONLY.*is ModelType\.ENCODER_DECODER"
    ):
        tl.Executor(t5, tl.ModelType.DECODER_ONLY)
    with pytest.raises(tl.InvalidArgumentError, match="max_attention_window"):
        Engine(t5, kv_cache_config=tl.KvCacheConfig(max_attention_window=9))
    with pytest.raises(tl.InvalidArgumentError, match="pipeline_parallel_size=2"):
        Shard(describe(Checkpoint(t5)), pp_size=2)
