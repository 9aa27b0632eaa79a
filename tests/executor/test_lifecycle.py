"""Starting and ending, from every kind of program, with no process left behind."""

import asyncio
import contextlib
import gc
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import tokenloom as tl
from tokenloom.executor.launch import spawn
from tokenloom.executor.open_request import OpenRequest

from helpers import (
    DEADLINE_S,
    ENDLESS,
    assert_blocks_come_back,
    fork_servers_of,
    is_gone,
    prompt_of,
    request,
    stuck_ranks,
    wait_until,
)


@contextlib.contextmanager
def program(*arguments, **options):
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("name", ["/no/such/folder", "HuggingFaceTB/SmolLM2-135M-Instrukt"])
def test_a_wrong_model_name_gets_one_clear_error(name, capfd):
    def processes():
        return set(psutil.Process().children(recursive=True)) - set(fork_servers_of(os.getpid()))

    before = processes()
    with pytest.raises(tl.ModelError, match=f"File does not exist: {name}"):
        tl.Executor(name, tl.ModelType.DECODER_ONLY, tl.ExecutorConfig())
    assert "Traceback" not in capfd.readouterr().err
    assert processes() <= before


def test_a_length_past_the_models_is_refused(tiny):
    with pytest.raises(tl.InvalidArgumentError, match=r"max_seq_len=40000.*32768"):
        tl.Executor(tiny, tl.ExecutorConfig(max_seq_len=40_000))


def test_a_rank_killed_while_it_loads(tmp_path, monkeypatch):
    monkeypatch.setattr(spawn, "RANK_MODULE", "stuck_rank")
    with ThreadPoolExecutor(1) as threads:
        starting = threads.submit(tl.Executor, tmp_path)
        os.kill(*stuck_ranks(tmp_path, 1), signal.SIGKILL)
        with pytest.raises(tl.WorkerError, match="Rank 0 was killed by SIGKILL"):
            starting.result(DEADLINE_S)


def test_shutdown_wakes_waiters_and_later_calls_raise(tiny):
    with tl.Executor(tiny) as executor, ThreadPoolExecutor(2) as threads:
        request_id = executor.enqueue_request(request(prompt_of(5), ENDLESS))
        for_one = threads.submit(executor.await_responses, request_id)
        time.sleep(0.2)  # first in line for the one response
        for_any = threads.submit(executor.await_responses)
        time.sleep(0.2)
        unending = executor.run_task(lambda _: asyncio.sleep(3600))
        executor.shutdown()
        assert unending.cancelled()
        assert for_one.result(DEADLINE_S)[0].result.finish_reasons == [tl.FinishReason.CANCELLED]
        assert for_any.result(DEADLINE_S) == []
    assert is_gone(*executor.worker_pids)
    assert not executor.can_enqueue_requests()
    for call in (
        lambda: executor.enqueue_request(request([1])),
        lambda: executor.cancel_request(1),
        executor.await_responses,
        executor.get_num_responses_ready,
        executor.get_latest_iteration_stats,
        executor.get_latest_request_stats,
    ):
        with pytest.raises(tl.ShutdownError):
            call()


def test_a_dropped_executor_ends_its_worker(tiny):
    (pid,) = tl.Executor(tiny).worker_pids
    gc.collect()
    wait_until(lambda: is_gone(pid))


SCRIPT = """
import asyncio, os, subprocess, sys
import tokenloom as tl

print("user code")
policy = asyncio.get_event_loop_policy()

async def notebook_cell():
    parallel = tl.ParallelConfig(tensor_parallel_size=int(sys.argv[2]))
    return tl.Executor(sys.argv[1], tl.ExecutorConfig(parallel_config=parallel))

executor = asyncio.run(notebook_cell())
if os.fork() == 0:
    try:
        executor.enqueue_request(tl.Request([1], 3))
    except tl.TokenloomError as error:
        sys.exit("fork" not in str(error))
assert os.wait()[1] == 0
assert len(executor.await_responses(executor.enqueue_request(tl.Request([1], 3)))[0].result.output_token_ids[0]) == 4
assert asyncio.get_event_loop_policy() is policy and not {"torch", "mpi4py"} & set(sys.modules)
bystander = subprocess.Popen(["sleep", "100"], stdout=subprocess.DEVNULL)
executor.enqueue_request(tl.Request([1], 30_000))
print(*executor.worker_pids, bystander.pid)
"""


@pytest.mark.parametrize(("kind", "count"), [("file", 2), pytest.param("-c", 1, marks=pytest.mark.slow)])
def test_a_script_with_no_main_guard_and_no_shutdown(tiny, tmp_path, kind, count):
    """The script is named after a module that the worker imports, and must not be taken for it."""
    (tmp_path / "numba.py").write_text(SCRIPT)
    with program(
        *(["numba.py"] if kind == "file" else ["-uc", SCRIPT]),
        tiny,
        str(count),
        cwd=tmp_path,
        env=os.environ | {"PYTHONUNBUFFERED": "1"},
    ) as process:
        *lines, pids = process.communicate(timeout=DEADLINE_S)[0].splitlines()
    *workers, bystander = map(int, pids.split())
    assert (process.returncode, lines, all(map(is_gone, workers)), is_gone(bystander)) == (
        0,
        ["user code"],
        True,
        False,
    )
    psutil.Process(bystander).kill()


@pytest.mark.parametrize(
    ("state", "count"),
    [
        *[(state, 1) for state in ("importing", "loading", "busy")],
        *[pytest.param(state, 2, marks=pytest.mark.slow) for state in ("importing", "loading", "idle", "busy")],
    ],
)
def test_workers_and_their_fork_server_die_with_their_owner(tiny, tmp_path, state, count):
    work = f"executor.enqueue_request(tl.Request([1], {ENDLESS}))" if state == "busy" else "pass"
    config = f"tl.ExecutorConfig(parallel_config=tl.ParallelConfig(tensor_parallel_size={count}))"
    code, model = "import sys, time, tokenloom as tl; ", tiny
    if state == "loading":
        code += f"sys.path.append({str(Path(__file__).parents[1])!r}); "
        code, model = code + "tl.executor.launch.spawn.RANK_MODULE = 'stuck_rank'; ", str(tmp_path)
    code += f"executor = tl.Executor({model!r}, {config}); {work}; print('up'); time.sleep(100)"
    with program("-uc", code) as process:
        owner = psutil.Process(process.pid)
        if state == "importing":
            wait_until(lambda: fork_servers_of(owner.pid) and len(owner.children(recursive=True)) >= 2 * count)
        elif state == "loading":
            stuck_ranks(tmp_path, count)
        else:
            assert process.stdout.readline() == "up\n"
        family = owner.children(recursive=True)
    wait_until(lambda: all(is_gone(member.pid) for member in family), timeout_s=15)


@pytest.mark.parametrize("count", [500, pytest.param(10_000, marks=pytest.mark.slow)])
def test_many_requests_leave_no_record(tiny, count):
    """CPU time and memory are measured by the footprint benchmark; here, that nothing is kept."""
    with tl.Executor(tiny, tl.ExecutorConfig(kv_cache_config=tl.KvCacheConfig(max_tokens=4096))) as executor:
        requests = [tl.Request(prompt_of(3, i), 2, stop_words=[[5, 6]], allotted_time_ms=1e6) for i in range(count)]
        ids = executor.enqueue_requests(requests)
        for request_id in ids[::50]:
            executor.cancel_request(request_id)
        assert [len(responses) for responses in executor.await_responses(ids, DEADLINE_S)] == [1] * count
        assert_blocks_come_back(executor)
        gc.collect()
        assert sum(type(each) is OpenRequest for each in gc.get_objects()) < 10  # other executors may have a few
