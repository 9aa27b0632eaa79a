"""Spawned ranks come from a fork server, and are none the worse for it when it is missing or dies."""

import os
import signal
import sys
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest

import tokenloom as tl
from tokenloom.executor.launch import fork_servers

from helpers import (
    Gate,
    bits,
    fork_servers_of,
    is_gone,
    prompt_of,
    request,
    results_of,
    run,
    spread,
    wait_until,
)


def server_of(executor):
    """The one fork server that all the executor's ranks come from."""
    (server,) = {psutil.Process(pid).parent() for pid in executor.worker_pids}
    assert server in fork_servers_of(os.getpid())
    return server


def sampled(**options):
    return request(prompt_of(9), 20, top_k=30, seed=5, streaming=True, **options)


def kill_in_mid_stream(executor):
    """Returns the bits of a stream whose rank was killed after five tokens."""
    with Gate(5) as gate:
        request_id = executor.enqueue_request(sampled(logits_post_processor=gate))
        gate.wait()
        os.kill(pid := executor.worker_pids[0], signal.SIGKILL)
        wait_until(lambda: is_gone(pid))
    return bits(results_of(executor, request_id))


def test_starts_and_restarts_share_a_server_that_has_torch_and_numba_but_no_threads_or_mpi(tiny, solo):
    with tl.Executor(tiny) as one, tl.Executor(tiny, spread(2, 1)) as two:
        server = server_of(one)
        assert kill_in_mid_stream(one) == bits([run(solo, sampled(return_all_generated_tokens=True))])
        assert server_of(one) == server_of(two) == server
        assert server.num_threads() == 1
        libraries = " ".join(each.path for each in server.memory_maps())
        assert "libtorch" in libraries and "llvmlite" in libraries
        assert "mpi4py" not in libraries and "/dev/nvidia" not in libraries
        memory = server.memory_full_info()
        assert memory.rss - memory.uss > 200e6  # shared with its ranks


def test_a_rank_gets_the_callers_present_directory_umask_stderr_and_variables(tiny, tmp_path, monkeypatch, capfd):
    with tl.Executor(tiny) as executor:
        server = server_of(executor)
    monkeypatch.setattr(sys, "path", [str(Path(entry).resolve()) for entry in sys.path])
    monkeypatch.chdir(tmp_path)
    umask = os.umask(0o027)
    try:
        with tl.Executor(tiny) as executor:
            rank = psutil.Process(*executor.worker_pids)
            assert (rank.parent(), rank.cwd()) == (server, str(tmp_path))
            assert "Umask:\t0027" in Path(f"/proc/{rank.pid}/status").read_text()
            assert os.path.samestat(Path(f"/proc/{rank.pid}/fd/2").stat(), os.fstat(2))
    finally:
        os.umask(umask)
    monkeypatch.setenv("MPI4PY_LIBMPI", "libmpi-that-is-missing.so")
    with pytest.raises(tl.WorkerError, match="libmpi-that-is-missing"):
        tl.Executor(tiny, spread(2, 1))
    assert not is_gone(server.pid)


@pytest.mark.slow
def test_a_variable_that_imports_read_gets_a_new_server_which_ends_when_idle(tiny, monkeypatch):
    with tl.Executor(tiny) as executor:
        usual = server_of(executor)
    monkeypatch.setenv("TORCH_SHOW_CPP_STACKTRACES", "0")
    monkeypatch.setattr(fork_servers, "IDLE_S", 0.0)
    with tl.Executor(tiny) as executor:
        server = server_of(executor)
        assert server != usual and server.environ()["TORCH_SHOW_CPP_STACKTRACES"] == "0"
        assert run(executor, sampled()).is_final and not is_gone(server.pid)
    wait_until(lambda: is_gone(server.pid))


@pytest.mark.slow
def test_a_rank_outlives_its_server_and_a_restart_gets_another(tiny, monkeypatch, caplog):
    monkeypatch.setenv("TORCH_SHOW_CPP_STACKTRACES", "0")  # for a server that no other test's ranks come from
    monkeypatch.setattr(fork_servers, "IDLE_S", 1.0)
    with tl.Executor(tiny) as executor:
        (server := server_of(executor)).kill()
        wait_until(lambda: is_gone(server.pid))
        expected = bits(results_of(executor, executor.enqueue_request(sampled())))
        assert kill_in_mid_stream(executor) == expected
        assert server_of(executor) != server and "Rank 0 was killed or crashed" in caplog.text


@pytest.mark.slow
def test_a_rank_starts_afresh_if_something_has_started_a_thread_in_the_server(tiny, tmp_path, monkeypatch):
    code = "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()"
    (tmp_path / "sitecustomize.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    with tl.Executor(tiny) as executor:
        assert psutil.Process(*executor.worker_pids).ppid() == os.getpid()
        assert run(executor, sampled()).is_final


@pytest.mark.slow
def test_a_rank_starts_afresh_if_a_sandbox_forbids_what_a_server_needs(tiny, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", Mock(side_effect=PermissionError))
    with tl.Executor(tiny) as executor:
        assert psutil.Process(*executor.worker_pids).ppid() == os.getpid()
        assert run(executor, sampled()).is_final
