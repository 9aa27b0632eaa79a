"""The stages of `gpu.py` that check a GPU: its kernels, its graphs, and the promises."""

import os
import shutil
import subprocess
import sys
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
from quantized_twins import ON_FP8_UNITS, WIDENED, WITH_FP8

import tokenloom as tl
from tokenloom.cli.checkup import Scored, compare, examine

import twin_cases
from gpu_setting import DEVICE, DTYPE, IS_GPU, Worker, config_of, has_fp8_units, prompts_of, say
from workloads import Workload


def job(model: str) -> None:
    """Checks that requests join a batch in a spawned worker, and stream tokens that transformers agrees with."""
    workload, started_s = Workload(16, 300, 32) if IS_GPU else Workload(2, 9, 3), time.perf_counter()
    with tl.Executor(model, config_of()) as executor:
        say({"seconds to start": round(time.perf_counter() - started_s, 1)})
        prompts, output = prompts_of(workload, executor.model_info.vocab_size), tl.OutputConfig(return_log_probs=True)
        started_s, scored = time.perf_counter(), []
        ids = executor.enqueue_requests(
            tl.Request(prompt, workload.max_tokens, streaming=True, output_config=output) for prompt in prompts
        )
        for prompt, request_id in zip(prompts, ids, strict=True):
            results = []
            while not (results and results[-1].is_final):
                results += [response.result for response in executor.await_responses(request_id)]
            tokens = [token for result in results for token in result.output_token_ids[0]]
            scored.append(Scored(None, prompt + tokens, results[-1].log_probs[0]))
        count = sum(len(each.log_probs) for each in scored)
        say({"tokens streamed": count, "seconds to stream them": round(time.perf_counter() - started_s, 3)})
        info = executor.model_info
    error, limit = compare(model, info.dtype, info.device, scored)
    say({"error": error, "limit": limit})
    assert count == workload.num_requests * workload.max_tokens and error <= limit


def promises(model: str) -> None:
    """Does what `tokenloom check` does.

    Without a GPU it examines the CPU kernels, as the simulator would take minutes.
    """
    findings = examine(model, config_of() if IS_GPU else tl.ExecutorConfig(device="cpu"))
    say(asdict(findings))
    assert findings.has_passed


def replays(model: str) -> None:
    """Checks that graphs and overlap change no bit, even with the host far ahead, and no step compiles or waits."""
    import triton

    workload, compiled = Workload(40, 250, 4) if IS_GPU else Workload(2, 2, 2), []
    expected = Worker(model, TOKENLOOM_CUDA_GRAPHS="0", TOKENLOOM_OVERLAP="0").run(workload)
    same = {"graphs alone": Worker(model, TOKENLOOM_OVERLAP="0").run(workload) == expected}
    worker = Worker(model)
    same["graphs and overlap"] = worker.run(workload) == expected
    say(same)
    if IS_GPU:
        same["a delayed stream"] = worker.run(workload, lambda: torch.cuda._sleep(20_000_000)) == expected
        workers = worker, Worker(model, is_invariant=False)
        triton.knobs.runtime.jit_cache_hook = lambda **launch: compiled.append(launch["repr"])
        torch.cuda.set_sync_debug_mode("error")
        for each in workers:
            each.run(workload._replace(num_requests=200, prompt_len=45))
    say(same | {"compiled after warm-up": compiled})
    assert all(same.values()) and not compiled


def kernels(checks: dict[str, object] = twin_cases.CHECKS | WIDENED | ON_FP8_UNITS) -> None:
    from tokenloom.kernels.cuda.backend import CudaKernels

    failures, names = {}, list(checks) if IS_GPU else ["linear, few rows", "sample 7", "product, FP8 blocks"]
    names = [name for name in names if name not in ON_FP8_UNITS or has_fp8_units()]
    for number, name in enumerate(names, 1):
        torch.manual_seed(0)
        try:
            checks[name](CudaKernels(DEVICE, DTYPE, batch_invariant=True, **WITH_FP8 if name in ON_FP8_UNITS else {}))
        except Exception as error:
            failures[name] = f"{type(error).__name__}: {error}"[-600:]
        say({"checked": f"{number} of {len(names)}", "failures": failures})
    assert not failures


def sanitizer() -> None:
    """Runs the kernels under compute-sanitizer.

    torch's caching allocator is off, so that a read past a tensor shows.
    """
    if not (IS_GPU and (tool := shutil.which("compute-sanitizer"))):
        return say({"skipped": "needs a GPU and compute-sanitizer"})
    stage = [sys.executable, Path(__file__).with_name("gpu_stages.py"), "small_kernels", "."]
    env, report = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, []
    with subprocess.Popen(
        [tool, "--error-exitcode", "1", *stage], env=env, stdout=subprocess.PIPE, text=True
    ) as process:
        for line in process.stdout:
            if line.startswith("{"):
                print(line, end="", flush=True)
            elif line.startswith("=====") and len(report) < 40:
                say({"report": (report := [*report, line.strip()])})
    assert process.returncode == 0
    return None


STAGES = {stage.__name__: stage for stage in (job, promises, replays, kernels, sanitizer)}
STAGES["small_kernels"] = partial(kernels, twin_cases.IN_ANY_TYPE | twin_cases.IN_FLOAT32 | WIDENED | ON_FP8_UNITS)
