"""Models with recurrent layers: every switch against transformers at length, and the same bits whatever happens."""

import functools
import json
import os
import signal

import pytest
import safetensors.torch
import torch
from msgspec.structs import replace

import tokenloom as tl
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.checkpoint.reader import stored_dtype
from tokenloom.models.families import describe

from adapters import save_adapter
from helpers import (
    Engine,
    Gate,
    assert_blocks_come_back,
    assert_matches_reference,
    bits,
    bits_alone,
    bits_together,
    mixed_requests,
    prompt_of,
    reference_logits,
    request,
    results_of,
    run,
    spread,
    tiny_model,
    warnings_in,
)
from selection import exhaustive_unless, slow_except
from variants import HYBRIDS

NAMES = [f"{family} {i}" for family, each in HYBRIDS.items() for i in range(len(each))]
ONE_OF_EACH_BLOCK = ["lfm2 0", "qwen3_next 0", "nemotron_h 0"]
NO_REUSE = tl.KvCacheConfig(enable_block_reuse=False)
OVERCOMMITTING = tl.SchedulerConfig(tl.CapacitySchedulerPolicy.MAX_UTILIZATION)


def model_of(name):
    family, index = name.split()
    return tiny_model(family, **HYBRIDS[family][int(index)])


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A function from one of `NAMES` to its saved checkpoint."""
    root = tmp_path_factory.mktemp("hybrids")

    @functools.cache
    def saved(name):
        model_of(name).save_pretrained(root / name)
        return str(root / name)

    return saved


def sampled(prompt, max_tokens=20, seed=1, **options):
    return request(prompt, max_tokens, top_p=0.95, seed=seed, **options)


def with_draft(sent, tokens):
    return replace(sent, external_draft_tokens_config=tl.ExternalDraftTokensConfig(tokens))


def assert_right(model, sent, tokens, log_probs):
    theirs = reference_logits(model, sent.input_token_ids + tokens).log_softmax(1)
    assert log_probs == pytest.approx(theirs[range(-1 - len(tokens), -1), tokens].tolist(), abs=1e-3)


@pytest.mark.parametrize("name", slow_except(NAMES, *ONE_OF_EACH_BLOCK))
def test_300_tokens_of_a_prompt_and_300_of_decoding_are_right(folders, name):
    """They are sampled, since a tiny model's greedy tokens soon repeat."""
    sent = sampled(prompt_of(300), 300)
    assert_right(model_of(name), sent, *Engine(folders(name), max_num_tokens=128).run(sent))


@pytest.mark.parametrize("name", slow_except(NAMES, *ONE_OF_EACH_BLOCK))
def test_bits_are_the_same_crowded_chunked_reused_paused_and_drafted(folders, name):
    requests = [sampled(prompt_of(length), 40, seed) for seed, length in enumerate([1, 2, 37, 37, 70])]
    requests.append(request(prompt_of(18), 9, beam_width=3))
    engine = functools.partial(Engine, folders(name), max_beam_width=3)
    expected = list(map(engine(kv_cache_config=NO_REUSE, num_threads=1).run, requests))

    def together(engine, requests):
        return list(map(engine.finish, list(map(engine.add, requests))))

    for max_num_tokens, block in (3, 1), (7, 5), (512, 16):
        crowded = engine(max_num_tokens=max_num_tokens, kv_cache_config=tl.KvCacheConfig(tokens_per_block=block))
        assert together(crowded, requests) == together(crowded, requests) == expected
        assert crowded.scheduler.cache.stats().reused_blocks > 0

    for num_right in 40, 7, 0:
        drafts = [[*tokens[:num_right], 3, 3] for tokens, _ in expected[:-1]]
        assert together(crowded, list(map(with_draft, requests, drafts))) == expected[:-1]
    assert crowded.scheduler.tally.num_accepted > 150

    for reuses in True, False:
        cache = tl.KvCacheConfig(reuses, max_tokens=128, tokens_per_block=4)
        tight = engine(kv_cache_config=cache, scheduler_config=OVERCOMMITTING, prompt_lookup_tokens=3)
        assert together(tight, requests) == expected and tight.scheduler.tally.num_paused


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tp_size", "pp_size"),
    [
        *(pytest.param(name, 2, 1, marks=exhaustive_unless(name.endswith(" 0"))) for name in NAMES),
        *((name, 1, 2) for name in ("lfm2 0", "qwen3_5_text 3", "nemotron_h 3")),
        ("granitemoehybrid 0", 2, 2),
    ],
)
def test_ranks_are_right_and_keep_their_bits_through_a_restart(folders, name, tp_size, pp_size):
    config = spread(tp_size, pp_size, device="cpu", max_beam_width=3, max_num_tokens=50)
    long, others = sampled(prompt_of(150), 150), [sampled(prompt_of(21), num_return_sequences=3), mixed_requests()[-1]]
    with tl.Executor(folders(name), config) as executor:
        expected = bits_alone(executor, [long, *others])
        (tokens,), ((log_probs,), _) = (each[0] for each in expected[0])
        assert_right(model_of(name), long, tokens, log_probs)
        assert bits_together(executor, [with_draft(long, [*tokens[:9], 3]), *others]) == expected
        with Gate(num_free=5) as gate:
            request_id = executor.enqueue_request(replace(long, logits_post_processor=gate))
            gate.wait()
            os.kill(pid := executor.worker_pids[-1], signal.SIGKILL)
        assert bits(results_of(executor, request_id)) == expected[0] and pid not in executor.worker_pids


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_every_kind_of_request_keeps_its_bits_in_a_crowd_and_through_a_restart(folders, name):
    config = tl.ExecutorConfig(3, OVERCOMMITTING, tl.KvCacheConfig(max_tokens=320), max_num_tokens=29, device="cpu")
    with tl.Executor(folders(name), config) as executor:
        expected, (pid,) = bits_alone(executor, mixed_requests()), executor.worker_pids
        with Gate(num_free=15) as gate:
            requests = mixed_requests()
            requests[0].logits_post_processor = gate
            ids = executor.enqueue_requests(requests)
            gate.wait()
            os.kill(pid, signal.SIGKILL)
        assert [bits(results_of(executor, each)) for each in ids] == expected
        assert_blocks_come_back(executor)


def test_a_second_turn_computes_only_what_is_new(folders):
    engine, chat = Engine(folders("qwen3_5_text 0")), prompt_of(100)
    reply, _ = engine.run(sampled(chat))
    second = sampled(chat + reply + prompt_of(9))
    request_id = engine.add(second)
    assert engine.step().step.counts == [10]
    assert engine.finish(request_id) == Engine(folders("qwen3_5_text 0")).run(second)


def test_prompt_log_probs_are_right_beside_a_cached_prompt(folders):
    prompt, config = prompt_of(60), tl.ExecutorConfig(device="cpu", max_num_tokens=25)
    theirs = reference_logits(model_of("granitemoehybrid 0"), prompt).log_softmax(1)[range(59), prompt[1:]]
    with tl.Executor(folders("granitemoehybrid 0"), config) as executor:
        for _ in range(2):
            result = run(executor, request(prompt, 1, return_prompt_log_probs=True))
            assert result.prompt_log_probs[1:] == pytest.approx(theirs.tolist(), abs=1e-3)


def test_states_and_blocks_share_one_budget(folders):
    def engine(budget, **config):
        return Engine(folders("qwen3_5_text 2"), kv_cache_config=tl.KvCacheConfig(max_gpu_total_bytes=budget), **config)

    requests = [sampled(prompt_of(5), 5, seed) for seed in range(12)]
    expected = list(map(engine(0).run, requests))
    for budget in 3_000_000, 300_000, 70_000:
        small = engine(budget)
        pool, limits = small.runner.worker.pool, small.runner.limits
        assert budget - pool.bytes_per_block < pool.keys.nbytes + pool.values.nbytes + pool.states.nbytes <= budget
        assert limits.max_batch_size == limits.num_rows <= limits.num_states == pool.states.shape[1]
        assert list(map(small.finish, list(map(small.add, requests)))) == expected
    assert limits.num_rows == 1
    refusal = engine(70_000, max_beam_width=16).run(request(prompt_of(5), 2, beam_width=2))
    assert refusal.startswith("beam_width=2 needs as many recurrent states")
    with pytest.raises(tl.ModelError, match=r"one block and one recurrent state need .*max_gpu_total_bytes"):
        engine(20_000)


def test_a_window_applies_to_the_attention_layers(folders):
    cache, sent = tl.KvCacheConfig(max_attention_window=9, tokens_per_block=4), sampled(prompt_of(50))
    model, tokens, log_probs = (
        model_of("lfm2 0"),
        *(engine := Engine(folders("lfm2 0"), kv_cache_config=cache)).run(sent),
    )
    sees = torch.ones(70, 70).tril().triu(-8).log()[None, None]
    with torch.no_grad():
        masks = {"full_attention": sees, "conv": None}
        logits = model(torch.tensor([sent.input_token_ids + tokens]), attention_mask=masks, use_cache=False).logits[0]
    assert log_probs == pytest.approx(logits.log_softmax(1)[range(49, 69), tokens].tolist(), abs=1e-3)
    assert engine.run(sent) == (tokens, log_probs)


@pytest.mark.parametrize(
    ("name", "modules"),
    [
        ("lfm2 0", ["in_proj", "out_proj", "q_proj"]),
        ("qwen3_5_text 0", "all-linear"),
        ("qwen3_next 1", ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj"]),
        ("nemotron_h 0", ["in_proj", "v_proj", "fc1_latent_proj", "fc2_latent_proj"]),
    ],
)
def test_adapters_change_recurrent_layers_and_share_no_state(folders, tmp_path, name, modules):
    adapter, prompt = save_adapter(model_of(name), tmp_path, 1, r=8, target_modules=modules), prompt_of(40)
    engine = Engine(folders(name), peft_cache_config=tl.PeftCacheConfig(max_adapter_size=8))
    assert_matches_reference(model_of(name), prompt, *engine.run(request(prompt)))
    assert_matches_reference(adapter.model, prompt, *engine.run(request(prompt, lora_config=adapter.config)))


@pytest.mark.parametrize("name", ONE_OF_EACH_BLOCK)
def test_int8_keeps_its_bits_under_chunking(folders, name):
    sent, engine = sampled(prompt_of(40)), functools.partial(Engine, folders(name), quantization="int8")
    assert engine().run(sent) == engine(max_num_tokens=7).run(sent) != Engine(folders(name)).run(sent)


@pytest.mark.parametrize("name", ["lfm2_moe 0", "qwen3_5_moe 0", "qwen3_next 0", "nemotron_h 0", "granitemoehybrid 0"])
def test_both_layouts_on_disk_give_the_same_bits(folders, tmp_path, name):
    model_of(name).save_pretrained(tmp_path, save_original_format=False)
    assert Engine(tmp_path).run(sent := request(prompt_of(9))) == Engine(folders(name)).run(sent)


@pytest.mark.parametrize(
    ("name", "removed", "added"),
    [
        ("nemotron_h 2", "layers_block_type", {"hybrid_override_pattern": "M-*ME", "time_step_limit": [0.0, 1e999]}),
        ("granitemoehybrid 0", "time_step_limit", {"layer_types": ["mamba", "attention", "mamba"]}),
        ("lfm2 0", "intermediate_size", {"block_ff_dim": 70}),
    ],
)
def test_configs_as_their_publishers_write_them(folders, tmp_path, name, removed, added):
    model_of(name).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config[removed]
    (tmp_path / "config.json").write_text(json.dumps(config | added))
    assert Engine(tmp_path).run(sent := request(prompt_of(9))) == Engine(folders(name)).run(sent)


def test_neither_the_taps_nor_the_head_for_further_tokens_decide_the_stored_type(tmp_path):
    model_of("qwen3_5 0").bfloat16().save_pretrained(tmp_path)
    tensors = safetensors.torch.load_file(path := tmp_path / "model.safetensors")
    taps = {name: tensor.float() for name, tensor in tensors.items() if "conv1d" in name}
    safetensors.torch.save_file(tensors | taps | {"mtp.fc.weight": torch.ones(48, 96)}, path)
    checkpoint = Checkpoint(str(tmp_path))
    assert stored_dtype(checkpoint, describe(checkpoint)) == torch.bfloat16


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("lfm2 0", {"layer_types": ["conv", "sliding_attention", "conv"]}, "layer_types has 'sliding_attention'"),
        ("qwen3_5_text 0", {"linear_num_key_heads": 4}, "6 recurrent heads do not divide into 4 groups"),
        ("qwen3_5_text 0", {"linear_conv_kernel_dim": 3}, r"conv1d.weight .* its config implies \[102, 1, 3\]"),
        ("nemotron_h 0", {"conv_kernel": 0}, "its convolution has 0 taps"),
        ("nemotron_h 0", {"time_step_limit": [0.0]}, r"time_step_limit=\[0.0\] must be two numbers"),
        ("nemotron_h 0", {"time_step_limit": [1.0, 0.1]}, "the lower first"),
        ("granitemoehybrid 0", {"time_step_limit": None}, "time_step_limit=None"),
        ("granitemoehybrid 0", {"mamba_d_state": None}, "mamba_d_state=None"),
        ("lfm2_moe 0", {"layer_types": None}, "layer_types=None"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, name, changes, message):
    model_of(name).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(tl.ModelError, match=message):
        Engine(tmp_path)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["lfm2 0", "qwen3_5_text 2", "qwen3_next 0", "nemotron_h 0", "granitemoehybrid 2"])
def test_on_a_gpu_with_graphs_and_overlap(folders, caplog, name, dtype):
    fields = {"device": "cuda", "kernels": "cuda", "dtype": dtype, "batch_invariant": True, "max_num_tokens": 64}
    config = tl.ExecutorConfig(3, OVERCOMMITTING, tl.KvCacheConfig(max_tokens=400), **fields)
    requests = [sampled(prompt_of(150), 150), *mixed_requests()]
    with tl.Executor(folders(name), config) as executor:
        expected = bits_alone(executor, requests)
        (tokens,), ((log_probs,), _) = (each[0] for each in expected[0])
        assert bits_together(executor, requests) == expected
        assert bits_alone(executor, [with_draft(requests[0], [*tokens[:9], 3])]) == expected[:1]
    assert not warnings_in(caplog)
    if dtype == "float32":
        assert_right(model_of(name), requests[0], tokens, log_probs)
