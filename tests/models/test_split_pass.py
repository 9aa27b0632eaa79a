"""The tokens whose logits nobody reads skip the tail of a pass, and that changes no bit."""

from collections import defaultdict

import pytest
import torch

import tokenloom as tl
from tokenloom.kernels.cpu.backend import CpuKernels
from tokenloom.kernels.cuda.backend import CudaKernels
from tokenloom.messages.events import Failed, Token
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.families import describe
from tokenloom.models.sharding import Shard
from tokenloom.workers import split_pass

from adapters import save_adapter
from helpers import Engine, assert_matches_reference, prompt_of, request, tiny_model, warnings_in
from selection import slow_except
from variants import BY_NAME, SHARED_KV, sample_request

NEVER = 10**6
CHANGES = BY_NAME | {"llama one-layer": {"num_hidden_layers": 1}}


def saved(folder, family="llama", **changes):
    tiny_model(family, **changes).save_pretrained(folder)
    return folder


def rows_of_products(monkeypatch, engine):
    """Makes passes eager, and returns a dict that gets the rows of each product, by block number and matrix key."""
    worker, rows, linear = engine.runner.worker, defaultdict(list), CpuKernels.linear
    blocks = worker._decoder.weights.blocks
    names = {id(each): (i - len(blocks), key) for i, own in enumerate(blocks) for key, each in own.matrices.items()}

    def counted(kernels, x, matrix, *others):
        rows[names.get(id(matrix))].append(len(x))
        linear(kernels, x, matrix, *others)

    monkeypatch.setattr(CpuKernels, "linear", counted)
    for passes in worker.graph_runners:
        passes.is_eager = True
    return rows


def split_and_whole(monkeypatch, folder, requests, **config):
    """Returns all events of the requests with passes that are split wherever they can be, and with whole ones."""
    outcomes = []
    for min_skipped in 1, NEVER:
        monkeypatch.setattr(split_pass, "MIN_SKIPPED", min_skipped)
        engine = Engine(folder, max_num_tokens=24, **config)
        for each in requests:
            engine.add(each)
        while engine.step():
            pass
        assert not any(isinstance(event, Failed) for event in engine.scheduler.events)
        assert sum(isinstance(event, Token) for event in engine.scheduler.events) > len(requests)
        outcomes.append(engine.scheduler.events)
    return outcomes


def test_only_sampled_tokens_go_beyond_the_last_keys_and_values(tmp_path, monkeypatch):
    engine = Engine(saved(tmp_path), max_num_tokens=32)
    rows = rows_of_products(monkeypatch, engine)
    assert_matches_reference(str(tmp_path), prompt_of(50), *engine.run(request(prompt_of(50), 2)))
    # A chunk that samples nothing, one that samples its last token, and a step that decodes.
    assert rows[-3, "out"] == [32, 18, 1]
    assert rows[-2, "qkv"] == [32, 18, 1, 1]
    assert rows[-2, "out"] == rows[-1, "up"] == rows[-1, "out"] == [1, 1]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"return_prompt_log_probs": True}, [20]),
        ({"return_context_logits": True}, [20]),
        ({"external_draft_tokens_config": tl.ExternalDraftTokensConfig([4, 5])}, [3]),
    ],
    ids=["scores", "logits", "draft"],
)
def test_tokens_whose_logits_are_read_take_the_tail(tmp_path, monkeypatch, options, expected):
    engine = Engine(saved(tmp_path))
    rows = rows_of_products(monkeypatch, engine)
    engine.add(request(prompt_of(20), 5, **options))
    engine.step()
    assert rows[-1, "up"] == expected


def test_layers_that_share_a_cache_run_for_sampled_tokens_alone(tmp_path, monkeypatch):
    engine = Engine(saved(tmp_path, "gemma4_text", **SHARED_KV | {"sliding_window": 32}))
    rows = rows_of_products(monkeypatch, engine)
    engine.run(request(prompt_of(20), 1))
    assert [rows[block, "qkv"] for block in (-12, -9, -6, -3)] == [[20], [20, 1], [1], [1]]


@pytest.mark.parametrize(
    ("family", "changes", "num_blocks"),
    [
        ("gptj", {}, 2),
        ("t5", {}, 3),
        ("lfm2", {"num_hidden_layers": 2, "layer_types": ["full_attention", "conv"]}, 1),
        ("nemotron_h", {"layers_block_type": ["full_attention", "linear_attention", "mlp"]}, 1),
        ("nemotron_h", {"layers_block_type": ["full_attention", "linear_attention"]}, 0),
    ],
)
def test_the_tail_starts_at_the_last_keys_or_after_the_last_state(tmp_path, family, changes, num_blocks):
    spec = describe(Checkpoint(str(saved(tmp_path, family, **changes))))
    assert len(Shard(spec).tail) == num_blocks
    assert spec.encoder or not Shard(spec, pp_size=2).tail


@pytest.mark.parametrize("name", slow_except(CHANGES, "llama one-layer", "gemma4_text 0", "deepseek_v3 0", "t5 0"))
def test_no_family_changes_a_bit(tmp_path, monkeypatch, name):
    draft = tl.ExternalDraftTokensConfig([4, 5, 6])
    requests = [
        sample_request(name, 3, 6),
        sample_request(name, 30, 3, top_p=0.9, seed=1),
        sample_request(name, 7, 3, return_prompt_log_probs=True),
        sample_request(name, 11, 5, external_draft_tokens_config=draft),
        sample_request(name, 9, 2, num_return_sequences=2, top_k=9, seed=2),
    ]
    split, whole = split_and_whole(monkeypatch, saved(tmp_path, name.split()[0], **CHANGES[name]), requests)
    assert split == whole


def test_each_kept_token_keeps_its_adapter(tmp_path, monkeypatch):
    adapters = [save_adapter(tiny_model(), tmp_path / str(i), i, r=2, target_modules="all-linear") for i in (1, 2)]
    configs = [adapters[0].config, None, adapters[1].config]
    requests = [request(prompt_of(7 + i), 3, lora_config=config) for i, config in enumerate(configs)]
    split, whole = split_and_whole(monkeypatch, saved(tmp_path / "model"), requests)
    assert split == whole


@pytest.mark.slow
@pytest.mark.gpu_or_simulated
def test_padded_tails_keep_the_bits_of_the_triton_kernels(tmp_path, monkeypatch, caplog):
    """Three prompts leave a tail of three tokens, in a bucket of four. The graphs' own check splits a step too."""
    device = "cuda" if torch.cuda.is_initialized() else "cpu"
    if device == "cpu":
        monkeypatch.setattr(CudaKernels, "capture", lambda _, launch: lambda: launch())
    folder, outcomes = saved(tmp_path, num_hidden_layers=1), []
    limits = {"max_seq_len": 16, "max_num_tokens": 16, "kv_cache_config": tl.KvCacheConfig(max_tokens=256)}
    for min_skipped in 8, NEVER:
        monkeypatch.setattr(split_pass, "MIN_SKIPPED_WITH_BUCKETS", min_skipped)
        engine = Engine(folder, device=device, kernels="cuda", batch_invariant=True, **limits)
        outcomes.append(list(map(engine.finish, [engine.add(request(prompt_of(n), 2)) for n in (3, 5, 6)])))
        assert engine.runner.worker._split_pass.tails[False].has_graphs == (min_skipped == 8)
    assert outcomes[0] == outcomes[1] and warnings_in(caplog) == []
    assert_matches_reference(str(folder), prompt_of(6), *outcomes[0][2])
