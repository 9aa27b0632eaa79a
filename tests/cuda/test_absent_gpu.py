"""What can be known of the CUDA path at full size without a GPU."""

import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tokenloom as tl
from tokenloom.models.families import FAMILIES
from tokenloom.workers.model_worker import ModelWorker, PassKind

from absent_gpu import AbsentDevice, TorchLaunches, absent_gpu, add_traffic, on_absent_device
from helpers import Engine, prompt_of, request, tiny_model
from selection import slow_except
from tiny_models import SIZES

pytestmark = pytest.mark.simulated  # for its driver, which says what the GPU is like

IN_FP8 = {"quantization": "fp8", "kv_cache_dtype": "fp8"}
# In a decoding step, for a layer that has more than attention and an MLP, which take 8.
LAUNCHES = {
    **dict.fromkeys(["gpt_oss", "granitemoe", "mixtral", "qwen3_moe"], 11),
    "ministral3": 9,
    "olmo2": 10,
    "olmo3": 10,
    "gemma4_unified_text": 11,
    "glm4_moe": 15,
    "qwen2_moe": 16,
    "gemma4_text": 19,
    "deepseek_v3": 22,
    "nemotron_h": 6,
    **dict.fromkeys(["lfm2", "qwen3_5_text"], 10),
    "lfm2_moe": 13,
    "granitemoehybrid": 16,
    **dict.fromkeys(["qwen3_5_moe_text", "qwen3_next"], 18),
}


@pytest.fixture
def launches(monkeypatch):
    """Records the name and the arguments of each kernel launch, and runs none."""
    seen = []

    def record(kernel, *args, grid, warmup, **kwargs):
        seen.append((kernel.fn.__name__, args))

    monkeypatch.setattr(triton.JITFunction, "run", record)
    return seen


@pytest.mark.parametrize("shape", slow_except(["8B", "30B-A3B", "0.8B-hybrid"], "8B"))
@pytest.mark.parametrize(
    "fields", [{}, {"batch_invariant": True}, {"quantization": "int8"}], ids=["default", "invariant", "int8"]
)
def test_nothing_is_compiled_after_warm_up(monkeypatch, fields, shape):
    assert_nothing_is_compiled_after_warm_up(monkeypatch, fields, shape)


@pytest.mark.slow
@pytest.mark.parametrize("fields", [{"quantization": "int4"}, IN_FP8], ids=["int4", "fp8"])
def test_nothing_is_compiled_after_warm_up_with_a_grid(monkeypatch, fields):
    assert_nothing_is_compiled_after_warm_up(monkeypatch, fields, "1B")


def assert_nothing_is_compiled_after_warm_up(monkeypatch, fields, shape):
    variants = set()

    def note_variant(kernel, *args, grid, warmup, **kwargs):
        """Triton compiles a kernel once for each specialization and set of options."""
        *_, bind = kernel.device_caches[triton.runtime.driver.active.get_current_device()]
        _, specialization, options = bind(*args, **kwargs)
        variants.add((kernel.fn.__name__, f"{specialization} {options}"))

    monkeypatch.setattr(triton.JITFunction, "run", note_variant)
    with absent_gpu(shape, num_layers=2) as (make_engine, _):
        engine = make_engine(**fields, kv_cache_config=tl.KvCacheConfig(max_tokens=100_003))
        when_ready = set(variants)
        add_traffic(engine)
        engine.add(request(prompt_of(70), 2, return_prompt_log_probs=True))
        engine.finish(1)
        engine.run(request(prompt_of(70)[:40], 2))  # reuses part of a block, which is copied
    assert "_copy_blocks" in dict(variants)
    assert variants - when_ready == set()


class Crossings(TorchDispatchMode):
    """Notes each operation on a host tensor. The meta device itself raises on anything that would wait for a value."""

    def __init__(self):
        super().__init__()
        self.on_host, self.blocking = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        devices = {x.device.type for x in tree_leaves((args, kwargs, result)) if torch.is_tensor(x)}
        if "cpu" in devices:
            self.on_host.append(operation)
        if len(devices) > 1 and not (kwargs or {}).get("non_blocking"):
            self.blocking.append(operation)
        return result


@pytest.mark.parametrize(
    ("shape", "is_invariant"), [("1B", False), ("1B", True), ("30B-A3B", False), ("0.8B-hybrid", False)]
)
@pytest.mark.parametrize(("size", "is_decoding"), [(1, True), (512, False)])
def test_the_captured_step_touches_no_host_tensor(launches, size, is_decoding, shape, is_invariant):
    with absent_gpu(shape, num_layers=2) as (make_engine, _):
        passes = make_engine(batch_invariant=is_invariant).runner.worker._passes[PassKind(False, is_decoding)]
    launches.clear()
    with Crossings() as crossings:
        passes.run(size)
    assert crossings.on_host == []
    assert {x.device.type for _, args in launches for x in args if torch.is_tensor(x)} == {"meta"}
    assert ("_recur" in dict(launches)) == (shape == "0.8B-hybrid")
    assert ("_write_kv" in dict(launches)) != is_decoding
    assert ("_multiply" in dict(launches)) == (is_invariant or size == 1 or shape == "0.8B-hybrid")  # its gate
    assert ("_multiply_groups" in dict(launches)) == (shape == "30B-A3B")


@pytest.mark.parametrize("shape", slow_except(["1B", "30B-A3B", "0.8B-hybrid"], "1B"))
def test_the_captured_trunk_and_tail_touch_no_host_tensor(launches, shape):
    with absent_gpu(shape, num_layers=2) as (make_engine, _):
        split_pass = make_engine().runner.worker._split_pass
    assert (split_pass.trunks[False].padded(1), split_pass.tails[False].padded(3)) == (512, 4)
    for passes, size in (split_pass.trunks[False], 512), (split_pass.tails[False], 4):
        launches.clear()
        with Crossings() as crossings:
            passes.run(size)
        assert crossings.on_host == [] and "_write_kv" in dict(launches)
        assert {x.device.type for _, args in launches for x in args if torch.is_tensor(x)} == {"meta"}


@pytest.mark.slow
def test_an_fp8_step_stays_on_the_device_and_its_pool_holds_twice_the_tokens(launches):
    with absent_gpu("1B", num_layers=1) as (make_engine, _):
        cache = tl.KvCacheConfig(max_gpu_total_bytes=2**30)
        plain, in_fp8 = (make_engine(**fields, kv_cache_config=cache).runner for fields in ({}, IN_FP8))
    assert in_fp8.limits.num_blocks == 2 * plain.limits.num_blocks
    for size, num_of_our_own in (1, 4), (256, 0):  # torch's own product takes the many rows
        launches.clear()
        with on_absent_device(), Crossings() as crossings:
            in_fp8.worker._passes[PassKind(False, True)].run(size)
        names = [name for name, _ in launches]
        assert (crossings.on_host, names.count("_round_inputs"), names.count("_multiply")) == ([], 4, num_of_our_own)


def launches_of_decode_steps(engine, launches):
    """Yields the number of launches in decoding steps of several sizes, with those of torch and cuBLAS."""
    for num_streams in 1, 16, 40, 256:
        for i in range(num_streams):
            last = engine.add(request(prompt_of(3, seed=i), 2))
        engine.step()
        launches.clear()
        with TorchLaunches() as by_torch:
            assert len(engine.step().step.tokens) == num_streams
        yield len(launches) + len(by_torch.seen)
        engine.finish(last)


@pytest.mark.parametrize("is_invariant", slow_except([False, True], False))
def test_a_decode_layer_is_at_most_8_launches(launches, is_invariant):
    def count(num_layers):
        with absent_gpu("8B", num_layers) as (make_engine, _):
            return list(launches_of_decode_steps(make_engine(batch_invariant=is_invariant), launches))

    for of_one, of_two in zip(count(1), count(2), strict=True):
        assert 0 < of_two - of_one <= 8


@pytest.mark.parametrize("family", slow_except(sorted(FAMILIES.keys() - {"t5"}), "gemma3_text"))
def test_a_decode_layer_of_any_family_is_few_launches(launches, family, tmp_path):
    """T5 is left out, because its layers attend twice."""

    def count(num_layers):
        changes = {"num_hidden_layers": num_layers}
        for field in {"layer_types", "layers_block_type"} & SIZES[family].keys():  # a hybrid's first layer is recurrent
            changes[field] = SIZES[family][field][:1] * num_layers
        tiny_model(family, **changes).save_pretrained(folder := tmp_path / str(num_layers))
        with on_absent_device():
            return list(launches_of_decode_steps(Engine(folder, max_num_tokens=1024), launches))

    for of_one, of_two in zip(count(1), count(2), strict=True):
        assert 0 < of_two - of_one <= LAUNCHES.get(family, 8)


def test_a_step_is_queued_without_a_wait_and_read_back_once(launches):
    with absent_gpu("1B", num_layers=1) as (make_engine, read_backs):
        engine, in_flight, sizes, num_ahead = make_engine(), [], set(), 0
        add_traffic(engine)
        while (plan := engine.scheduler.schedule(0.0)) or in_flight:
            if plan:
                read_backs.clear()
                with Crossings() as crossings:
                    in_flight.append((plan, engine.runner.launch(plan.step)))
                assert (crossings.blocking, len(read_backs)) == ([], bool(plan.step.sampled))
                sizes.add(len(plan.step.tokens))
                num_ahead += plan.step.has_unread_tokens
            if len(in_flight) == 2 or not plan:
                earlier, launched = in_flight.pop(0)
                engine.scheduler.commit(earlier, launched.wait())
    assert (min(sizes), max(sizes), num_ahead) == (1, 8192, 19)


@pytest.mark.slow
def test_the_pool_is_sized_from_free_gpu_memory(launches, monkeypatch):
    with absent_gpu("8B") as (make_engine, _):

        def tokens(**cache):
            return 16 * make_engine(kv_cache_config=tl.KvCacheConfig(**cache)).runner.limits.num_blocks

        spare = AbsentDevice.free - 2**30
        assert tokens() == pytest.approx(0.9 * spare / 2**17, abs=16)
        assert tokens(free_gpu_memory_fraction=0.25) == pytest.approx(0.25 * spare / 2**17, abs=16)
        with_adapters = make_engine(peft_cache_config=tl.PeftCacheConfig(device_cache_percent=0.3)).runner.limits
        assert 16 * with_adapters.num_blocks == pytest.approx(0.7 * spare / 2**17, abs=16)
        monkeypatch.setattr(AbsentDevice, "free", 15 * 10**9)
        with pytest.raises(tl.ModelError, match=r"at least 16.1GB, and 15.0GB is free.*tensor_parallel_size"):
            tokens()


def test_too_little_gpu_memory_names_the_sizes_and_the_setting(launches, monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError

    with absent_gpu("tiny") as (make_engine, _):
        monkeypatch.setattr(AbsentDevice, "free", 10**9)
        with pytest.raises(tl.ModelError, match=r"0.00B of the 1.00GB.*2.05kB.*free_gpu_memory_fraction"):
            make_engine()
        monkeypatch.setattr(ModelWorker, "forward", run_out)
        with pytest.raises(tl.ModelError, match=r"8192 tokens, with 17.0GB held and 1.00GB free: lower max_num_tokens"):
            make_engine()


@pytest.mark.slow
def test_a_draft_model_stands_back_from_many_streams_and_a_draft_is_checked_without_a_wait(launches, tiny):
    with on_absent_device() as read_backs:  # whose zeros make every guess right
        engine = Engine(tiny, draft_model=tiny, max_seq_len=128)
        for i in range(33):
            engine.add(request(prompt_of(3, seed=i), 3 if i else 100))
        read_backs.clear()
        assert all(engine.step().can_be_overlapped for _ in range(3)) and len(read_backs) == 3
        plan = engine.scheduler.schedule(0.0)
        while plan.draft_step:
            engine.scheduler.commit_draft(plan, engine.runner.guess(plan.draft_step))
        read_backs.clear()
        with Crossings() as crossings:
            in_flight = engine.runner.launch(plan.step)
        assert (crossings.blocking, len(read_backs), plan.can_be_overlapped) == ([], 2, False)
        assert in_flight.wait().num_extra == plan.step.drafts[0] > 3 and len(read_backs) == 2
