"""Encoders and pooled decoders on the CUDA back end, in the simulator."""

import pytest
import torch

import tokenloom as tl
from tokenloom.kernels.cuda.backend import CudaKernels
from tokenloom.workers import split_pass

import planted_rank
from helpers import Engine, prompt_of, results_of, spread, warnings_in
from pooled_models import (
    assert_close,
    hidden_states,
    logits_of,
    pooled,
    save_decoder,
    save_pooled,
    tiny_encoder,
    vectors_alone,
    vectors_of,
)

pytestmark = [pytest.mark.slow, pytest.mark.simulated]

ON_HOST = {"device": "cpu", "kernels": "cuda", "max_num_tokens": 48, "max_batch_size": 4}
SMALL = {"num_attention_heads": 2, "hidden_size": 32}
PROMPTS = [prompt_of(length) for length in (19, 1, 40, 5)]


def test_a_cross_encoder_is_right_with_graphs_and_a_tail_and_has_the_same_bits(tmp_path, monkeypatch, caplog):
    planted_rank.simulate_by_default(monkeypatch.setattr)
    monkeypatch.setattr(CudaKernels, "capture", lambda _, launch: lambda: launch())
    monkeypatch.setattr(split_pass, "MIN_SKIPPED_WITH_BUCKETS", 16)
    engine = Engine(
        save_pooled(tmp_path, model := tiny_encoder(num_labels=1, **SMALL)), **ON_HOST, batch_invariant=True
    )
    assert warnings_in(caplog) == [] and any(passes.has_graphs for passes in engine.runner.worker.graph_runners)
    pairs = [(prompt, [int(i > 2) for i in range(len(prompt))]) for prompt in PROMPTS]
    requests = [pooled(tokens, token_type_ids=types, use_activation=False) for tokens, types in pairs]
    assert_close(together := vectors_of(engine, requests), torch.stack([logits_of(model, *pair) for pair in pairs]))
    assert vectors_alone(engine, requests) == together


def test_bfloat16_is_within_twice_the_error_of_transformers(tmp_path):
    model = tiny_encoder("roberta", **SMALL).bfloat16()
    ours = torch.tensor(vectors_of(Engine(save_pooled(tmp_path, model), **ON_HOST), map(pooled, PROMPTS)))
    theirs, exact = (
        torch.stack([hidden_states(model.to(dtype), prompt).float().mean(0) for prompt in PROMPTS])
        for dtype in (torch.bfloat16, torch.float32)
    )
    assert (ours - exact).abs().max() <= 2 * (theirs - exact).abs().max()


def test_steps_overlap_in_a_worker(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenloom.executor.launch.spawn.RANK_MODULE", "simulated_rank")
    folder, model = save_decoder(tmp_path, num_hidden_layers=1, num_key_value_heads=1, max_position_embeddings=64)
    with tl.Executor(folder, spread(1, 1, **ON_HOST)) as executor:
        ours = [
            results_of(executor, each)[-1].pooled_output for each in executor.enqueue_requests(map(pooled, PROMPTS))
        ]
    assert_close(ours, torch.stack([hidden_states(model, prompt)[-1] for prompt in PROMPTS]))
