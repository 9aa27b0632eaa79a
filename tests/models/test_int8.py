"""Whole models on int8 weights."""

import math

import pytest

from tokenloom.kernels.cpu.backend import CpuKernels

from helpers import SMOL, Engine, mixed_requests, prompt_of, reference_logits, request, tiny_model
from perplexity import TEXT
from servers import tokenizer


@pytest.fixture(params=[16, 8])
def activation_bits(request, monkeypatch):
    """Both formats run on any CPU, though each picks one."""
    monkeypatch.setattr(CpuKernels, "in_quads", request.param == 8)
    return request.param


@pytest.mark.parametrize("family", ["llama", "gpt2", "opt", "t5"])
def test_the_cpu_kernels_agree_with_the_rounded_weights(tmp_path, family, activation_bits):
    tiny_model(family, **{"word_embed_proj_dim": 24} if family == "opt" else {}).save_pretrained(tmp_path)
    asked = request([0], encoder_input_token_ids=prompt_of(20)) if family == "t5" else request(prompt_of(20))
    ours, rounded, exact = (
        Engine(tmp_path, kernels=kernels, quantization=quantization).run(asked)
        for kernels, quantization in [("cpu", "int8"), ("reference", "int8"), ("cpu", None)]
    )
    if activation_bits == 16:  # the other format rounds rotated weights
        assert ours[0] == rounded[0] and ours[1] == pytest.approx(rounded[1], abs=2e-3)
    assert 0 < abs(ours[1][0] - exact[1][0]) < 0.2


def test_bits_are_the_same_alone_and_crowded(tiny, activation_bits):
    alone = Engine(tiny, quantization="int8", max_beam_width=3, num_threads=1)
    crowded = Engine(tiny, quantization="int8", max_beam_width=3, num_threads=3, max_num_tokens=23)
    requests = [each for each in mixed_requests() if not each.sampling_config.num_return_sequences]
    assert list(map(crowded.finish, list(map(crowded.add, requests)))) == list(map(alone.run, requests))


@pytest.mark.slow
def test_perplexity_rises_by_under_a_hundredth(activation_bits):
    ids, engine = tokenizer(SMOL).encode(TEXT)[:1000], Engine(SMOL, quantization="int8")
    engine.run(request(ids, 1, return_prompt_log_probs=True))
    scores = [x for event in engine.scheduler.events if hasattr(event, "scores") for x in event.scores.log_probs]
    exact = reference_logits(SMOL, ids).log_softmax(1)[range(len(ids) - 1), ids[1:]]
    assert len(scores) == len(exact) and math.exp(exact.mean() - sum(scores) / len(scores)) < 1.01
