"""What can be known of the CUDA path at full size without a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tokenloom as tl
from tokenloom.kernels.cuda import attention, linear, norm, paging, sampling
from tokenloom.workers.stage import Stage

from absent_gpu import AbsentSeat, absent_gpu, add_traffic

HERE = Path(__file__).parent
OLDEST_TRITON = Path(sys.prefix) / "oldest-triton"
SHARED_MEMORY = 101_376  # of the smallest GPUs since Ampere; an A100 has 166,912 bytes and an H100 232,448
KERNELS = {"_embed", "_multiply", "_finish", "_add_norm", "_write_kv", "_plan", "_attend", "_merge", "_sample"}


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("version", [triton.__version__, "3.6"])
def test_every_kernel_compiles_and_none_after_warm_up(version, capability):
    paths = [HERE.parent, HERE.parents[1] / "benchmarks"]
    if not triton.__version__.startswith(version):
        assert OLDEST_TRITON.is_dir(), "`make test` installs it"
        paths.append(OLDEST_TRITON)
    env = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(map(str, paths))}
    command = [sys.executable, HERE / "absent_gpu.py", str(capability)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=290)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["triton"].startswith(version)
    assert {kernel["name"] for kernel in report["built"]} == KERNELS | {"_log_softmax", "_shrink", "_expand"}
    assert [kernel for kernel in report["built"] if kernel["shared"] > SHARED_MEMORY or not kernel["bytes"]] == []
    assert report["late"] == []


@pytest.fixture
def launches(monkeypatch):
    """The name and the arguments of each kernel launch, which is all that happens of it."""
    seen = []

    def record(kernel, *args, grid, warmup, **kwargs):
        seen.append((kernel.fn.__name__, args))

    for module in attention, linear, norm, paging, sampling:
        for kernel in vars(module).values():
            if isinstance(kernel, triton.KernelInterface):
                monkeypatch.setattr(type(kernel), "run", record)
    return seen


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


@pytest.mark.parametrize("is_invariant", [False, True])
@pytest.mark.parametrize("size", [1, 512])
def test_the_captured_step_touches_no_host_tensor(launches, size, is_invariant):
    with absent_gpu("1B", num_layers=2) as (make_engine, _):
        passes = make_engine(batch_invariant=is_invariant).runner.stage._passes
    launches.clear()
    with Crossings() as crossings:
        passes.run(size)
    assert crossings.on_host == []
    assert {x.device.type for _, args in launches for x in args if torch.is_tensor(x)} == {"meta"}
    assert ("_merge" in dict(launches), "_multiply" in dict(launches)) == (size == 1, is_invariant)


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
                num_ahead += plan.step.runs_ahead
            if len(in_flight) == 2 or not plan:
                earlier, finish = in_flight.pop(0)
                engine.scheduler.commit(earlier, finish())
    assert (min(sizes), max(sizes), num_ahead) == (1, 8192, 19)


def test_the_pool_is_sized_from_free_gpu_memory(launches, monkeypatch):
    with absent_gpu("8B") as (make_engine, _):

        def tokens(**cache):
            return 16 * make_engine(kv_cache_config=tl.KvCacheConfig(**cache)).runner.limits.num_blocks

        spare = AbsentSeat.free - 2**30
        assert tokens() == pytest.approx(0.9 * spare / 2**17, abs=16)
        assert tokens(free_gpu_memory_fraction=0.25) == pytest.approx(0.25 * spare / 2**17, abs=16)
        with_adapters = make_engine(peft_cache_config=tl.PeftCacheConfig(device_cache_percent=0.3)).runner.limits
        assert 16 * with_adapters.num_blocks == pytest.approx(0.7 * spare / 2**17, abs=16)
        monkeypatch.setattr(AbsentSeat, "free", 15 * 10**9)
        with pytest.raises(tl.ModelError, match=r"at least 16.1GB, and 15.0GB is free.*tensor_parallel_size"):
            tokens()


def test_too_little_gpu_memory_names_the_sizes_and_the_setting(launches, monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError

    with absent_gpu("tiny") as (make_engine, _):
        monkeypatch.setattr(AbsentSeat, "free", 10**9)
        with pytest.raises(tl.ModelError, match=r"0.00B of the 1.00GB.*2.05kB.*free_gpu_memory_fraction"):
            make_engine()
        monkeypatch.setattr(Stage, "forward", run_out)
        with pytest.raises(tl.ModelError, match=r"8192 tokens, with 17.0GB held and 1.00GB free: lower max_num_tokens"):
            make_engine()
