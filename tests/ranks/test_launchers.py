"""Real jobs under MPICH's and Open MPI's launchers, and spawning from unfriendly environments."""

import json
import os
import sys
from pathlib import Path

import psutil
import pytest

import tokenloom as tl
from tokenloom.executor.launch import spawn
from tokenloom.workers.distributed.launcher import current_launch

from helpers import is_gone, run, spread, wait_until
from jobs import BIN, MPICH, OPEN_MPI, job, needs_open_mpi

EXAMPLES = Path(__file__).parents[2] / "examples"
slow_open_mpi = [needs_open_mpi, pytest.mark.slow]
either_launcher = pytest.mark.parametrize(
    "launcher",
    [pytest.param(MPICH, id="mpich"), pytest.param(OPEN_MPI, id="open mpi", marks=slow_open_mpi)],
)


def script(launcher, num_ranks, code, *arguments):
    prelude = "import json, os, sys, time; import tokenloom as tl; from tokenloom.workers.distributed import launcher\n"
    prelude += "rank = launcher.current_launch().rank; say = lambda *x: os.write(1, json.dumps(x).encode() + b'\\n')\n"
    status, out, err = job(*launcher, "-n", num_ranks, sys.executable, "-c", prelude + code, *arguments)
    return status, sorted(json.loads(line) for line in out.splitlines() if line.startswith("[")), err


def tokens_of(executor, prompt, max_tokens=8, **options):
    return run(executor, tl.Request(prompt, max_tokens, **options)).output_token_ids[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "arguments"), [(MPICH, ["--pp", 2]), pytest.param(OPEN_MPI, [], marks=needs_open_mpi)]
)
def test_the_example_job_on_more_ranks_than_cores(tiny, executor, launcher, arguments):
    status, out, err = job(
        *launcher, "-n", 4 if arguments else 3, sys.executable, EXAMPLES / "mpi_job.py", tiny, *arguments
    )
    assert (status, out.splitlines()) == (0, [str(tokens_of(executor, [1, 2, token])) for token in (3, 4, 5)]), err


@pytest.mark.slow
def test_the_leader_drafts_for_the_job(tiny, executor):
    code = """
with tl.Executor(sys.argv[1], tl.ExecutorConfig(draft_model=sys.argv[1])) as executor:
    if executor.can_enqueue_requests():
        result = executor.await_responses(executor.enqueue_request(tl.Request([1, 2, 3], 30)), 90.0)[0].result
        say(result.output_token_ids[0], result.decoding_iter < 15)
"""
    status, said, err = script(MPICH, 2, code, tiny)
    assert (status, said) == (0, [[tokens_of(executor, [1, 2, 3], 30), True]]), err


@pytest.mark.slow
@either_launcher
def test_participants_a_callback_on_the_leader_alone_and_no_shutdown(tiny, executor, launcher):
    """Rank 2 leads, rank 0 follows although its script ends at once, and rank 1 takes no part."""
    code = """
def ban(request_id, logits, *rest):
    logits[..., :50] = -1e9

config = tl.ExecutorConfig(parallel_config=tl.ParallelConfig(participant_ids=[2, 0], device_ids=[0, 1]))
if rank == 2:
    config.logits_post_processor_map = {"ban": ban}
executor = tl.Executor(sys.argv[1], tl.ModelType.DECODER_ONLY, config)
try:
    time.sleep(rank)
    request_id = executor.enqueue_request(tl.Request([1], 8, logits_post_processor_name="ban"))
    (tokens,) = executor.await_responses(request_id)[0].result.output_token_ids
    say(rank, executor.can_enqueue_requests(), tokens, executor.worker_pids[0] == os.getpid())
    executor.enqueue_request(tl.Request([1], 30_000))
except tl.WorkerError as error:
    say(rank, executor.can_enqueue_requests(), "Only the leader" in str(error))
"""
    expected = tokens_of(executor, [1], bad_words=[[token] for token in range(50)])
    status, said, err = script(launcher, 3, code, tiny)
    assert (status, said) == (0, [[0, False, True], [1, False, True], [2, True, expected, True]]), err


@pytest.mark.slow
def test_sizes_that_disagree_with_the_world_raise_on_every_rank(tiny):
    code = """
try:
    tl.Executor(sys.argv[1], tl.ExecutorConfig(parallel_config=tl.ParallelConfig(tensor_parallel_size=2)))
except tl.InvalidArgumentError as error:
    say(str(error))
"""
    message = "tensor_parallel_size=2 and pipeline_parallel_size=1 make 2 ranks, and there are 3"
    assert script(MPICH, 3, code, tiny)[:2] == (0, [[message]] * 3)


# In place of a model, ranks that only wait for each other in every step.
NO_MODEL = f"""
sys.path.append({str(EXAMPLES.parent / "benchmarks")!r})
import stub_rank, tokenloom.workers.rank

class Stub(stub_rank.StubRunner):
    def __init__(self, setup, world, report):
        super().__init__(setup, world, report)
        self.meet = lambda: world.exchange(None, None)
    def launch(self, step):
        self.meet()
        return super().launch(step)
    def follow(self):
        while True:
            self.meet()

tokenloom.workers.rank.load_model = Stub
"""


@pytest.mark.parametrize(
    ("launcher", "how", "has_model"),
    [
        (MPICH, "SIGKILL", False),
        pytest.param(MPICH, "SIGSTOP", False, marks=pytest.mark.slow),
        pytest.param(MPICH, "SIGKILL", True, marks=pytest.mark.slow),
        pytest.param(MPICH, "SIGSTOP", True, marks=pytest.mark.slow),
        pytest.param(OPEN_MPI, "SIGKILL", True, marks=slow_open_mpi),
    ],
)
def test_a_lost_rank_ends_a_launched_job_non_zero(tiny, launcher, how, has_model):
    code = f"""
import signal
{"" if has_model else NO_MODEL}
with tl.Executor(sys.argv[1], tl.ExecutorConfig(stall_timeout_s=3)) as executor:
    if executor.can_enqueue_requests():
        say(*executor.worker_pids)
        while True:
            for _ in executor.stream(tl.Request([1], 30_000)):
                os.kill(executor.worker_pids[1], signal.{how})
"""
    status, (pids,), err = script(launcher, 2, code, tiny)
    assert status != 0
    assert how == "SIGKILL" or "has not answered for stall_timeout_s=3" in err
    wait_until(lambda: all(map(is_gone, pids)), timeout_s=15)


def test_the_cause_of_an_abort_is_shown_though_the_launcher_is_slow_to_read_it():
    code = """
import subprocess
from mpi4py import MPI
from tokenloom.workers.distributed.failed_exit import abort_job
if not rank:
    subprocess.run(f"kill -STOP {os.getppid()}; (sleep 0.05; kill -CONT {os.getppid()}) &", shell=True)
    print("the cause", file=sys.stderr)
    abort_job(MPI)
time.sleep(100)
"""
    status, _, err = script(MPICH, 2, code)
    assert status != 0 and "the cause" in err


ANOTHER_EXECUTOR, FOR_EVER = "tl.Executor(sys.argv[1])", "time.sleep(1000)"
ENDINGS = {  # what rank 1 does after the first executor, what rank 0 does, and what the job then says
    "an exception": ("raise ValueError('planted')", ANOTHER_EXECUTOR, "ValueError: planted"),
    "an exception while rank 0 is busy": ("raise ValueError('planted')", FOR_EVER, "ValueError: planted"),
    "sys.exit": ("sys.exit('planted')", FOR_EVER, "planted"),
    "SystemExit": ("raise SystemExit(3)", ANOTHER_EXECUTOR, "Rank 1 has exited"),
    "the script's end": ("pass", ANOTHER_EXECUTOR, "Rank 1 has exited"),
    "os._exit": ("os._exit(3)", ANOTHER_EXECUTOR, ""),
}
# Ranks that load nothing, and have nothing to follow.
IDLE = NO_MODEL + "Stub.follow = lambda self: None\n"


@either_launcher
@pytest.mark.parametrize(
    "ending", [pytest.param(name, marks=[] if name == "an exception" else [pytest.mark.slow]) for name in ENDINGS]
)
def test_a_rank_that_ends_between_two_executors_ends_the_job_non_zero(tiny, launcher, ending):
    leaving, staying, message = ENDINGS[ending]
    code = f"{IDLE}tl.Executor(sys.argv[1]).shutdown()\nif rank:\n    {leaving}\nelse:\n    {staying}"
    status, _, err = script(launcher, 2, code, tiny)
    assert status != 0 and message in err, err


@pytest.mark.slow
@either_launcher
@pytest.mark.parametrize("leaving", ["raise ValueError", "sys.exit(3)"])
def test_a_rank_that_fails_before_the_first_executor_ends_the_job_non_zero(tiny, launcher, leaving):
    assert script(launcher, 2, f"{IDLE}if rank:\n    {leaving}\n{ANOTHER_EXECUTOR}", tiny)[0] != 0


@pytest.mark.slow
@either_launcher
def test_a_follower_that_fails_while_the_leader_serves_ends_the_job_with_its_status(tiny, launcher):
    code = f"{NO_MODEL}executor = {ANOTHER_EXECUTOR}\nsys.exit(3) if rank else {FOR_EVER}"
    assert script(launcher, 2, code, tiny)[0] == 3


@pytest.mark.slow
@either_launcher
def test_a_caught_exit_and_an_early_success_leave_the_job_alone(tiny, launcher):
    code = f"""{IDLE}
try:
    sys.exit(3)
except SystemExit as caught:
    assert caught.code == 3
for _ in range(2):
    tl.Executor(sys.argv[1]).shutdown()
if rank:
    sys.exit(0)
time.sleep(1)
say("done")
"""
    assert script(launcher, 2, code, tiny) == (0, [["done"]], "")


def test_mpiexec_with_a_pmi_port_makes_one_job_of_two_ranks(tiny):
    code = f"{IDLE}with {ANOTHER_EXECUTOR} as each: say(rank, each.can_enqueue_requests(), each.worker_pids)"
    status, said, err = script([*MPICH, "-pmi-port"], 2, code, tiny)
    assert (status, [each[:2] for each in said]) == (0, [[0, True], [1, False]]), err
    assert said[0][2] == said[1][2] and len(said[0][2]) == 2


@needs_open_mpi
def test_a_library_that_is_not_the_launchers_is_refused(tiny):
    wrong = os.environ | {"MPI4PY_LIBMPI": "libmpi.so.40"}
    status, _, err = job(*MPICH, "-n", 2, sys.executable, EXAMPLES / "mpi_job.py", tiny, env=wrong)
    assert status != 0
    assert "The launcher started 2 ranks, but Open MPI sees 1" in err


@pytest.mark.slow
def test_run_spawns_ranks_from_inside_a_job_of_one_with_nothing_activated(tiny, executor):
    environment = os.environ | {"PATH": "/usr/bin:/bin"}
    command = BIN / "tokenloom", "run", "--tp", 2, EXAMPLES / "trtllm_program.py", tiny
    status, out, err = job(*MPICH, "-n", 1, *command, env=environment)
    assert (status, out) == (0, f"{[tokens_of(executor, [1, 2, 3, 4], 10)]}\n"), err


@either_launcher
def test_spawning_inside_a_slurm_allocation(tiny, executor, monkeypatch, launcher):
    leftovers = {"SLURM_JOB_ID": "1", "SLURM_NTASKS": "4", "SLURM_PROCID": "0", "PMIX_RANK": "0", "PMI_RANK": "1"}
    for name, value in (leftovers | {"PMI_SIZE": "4", "PMI_FD": "999"}).items():
        monkeypatch.setenv(name, value)
    assert current_launch() is None
    monkeypatch.setattr(spawn, "_find_mpiexec", lambda: str(launcher[0]))
    with tl.Executor(tiny, spread(3, 1)) as spawned:
        assert tokens_of(spawned, [1, 2]) == tokens_of(executor, [1, 2])
    assert all(map(is_gone, spawned.worker_pids))


def test_one_rank_needs_no_mpi_and_more_say_how_to_get_it(tiny, executor, monkeypatch):
    assert not [each.path for each in psutil.Process(*executor.worker_pids).memory_maps() if "mpi4py" in each.path]
    monkeypatch.setattr(spawn.shutil, "which", lambda *_, **__: None)
    with pytest.raises(tl.WorkerError, match=r"pip install .tokenloom\[mpich"):
        tl.Executor(tiny, spread(2, 1))
    with pytest.raises(tl.InvalidArgumentError, match=r"participant_ids=\[0, 1\].*mpirun"):
        tl.Executor(tiny, tl.ExecutorConfig(parallel_config=tl.ParallelConfig(participant_ids=[0, 1])))


LONG_ANNOUNCEMENT = """
import pathlib, traceback
from unittest import mock
from tokenloom.workers.distributed.process_group import ProcessGroup
world, heard = ProcessGroup(launcher.current_launch()), pathlib.Path(sys.argv[1])
sys.excepthook = lambda *error: (traceback.print_exception(*error), world.abort())
if rank:
    heard.write_bytes(world.listen())
else:
    from tokenloom.messages.step import Step
    from tokenloom.workers.runner import ModelRunner

    def forward(*_):  # as a rank does while it waits for NCCL: it makes no MPI call
        say(any(heard.exists() or time.sleep(0.01) for _ in range(3000)))
        sys.exit()
    runner = ModelRunner.__new__(ModelRunner)
    runner.worker, runner._sampler, runner._pooler = mock.Mock(world=world, forward=forward), mock.Mock(), None
    runner.launch(Step([0], [0], [8192], [100_000] * 8192, [])).wait()
"""


@pytest.mark.slow
def test_a_long_step_reaches_the_other_ranks_before_rank_0_waits_for_its_device(tmp_path, monkeypatch):
    monkeypatch.setenv("MPIR_CVAR_CH4_CMA_ENABLE", "0")  # as between hosts, the receiver cannot fetch it alone
    status, said, err = script(MPICH, 2, LONG_ANNOUNCEMENT, tmp_path / "heard")
    assert (status, said) == (0, [[True]]), err
