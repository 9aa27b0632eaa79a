"""Updates in a job under a launcher, whose program may use torch.distributed itself."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch

import tokenloom as tl

from helpers import request, run, spread, tiny_model
from jobs import MPICH, job
from retrained import retrained, saved

pytestmark = pytest.mark.slow

PRELUDE = """
import json, os, sys, tokenloom as tl
from tokenloom.executor.launch import peers

def log_probs(executor):
    sent = tl.Request([1, 2, 3], 3, output_config=tl.OutputConfig(return_log_probs=True))
    return executor.await_responses(executor.enqueue_request(sent), 150.0)[0].result.log_probs[0]
"""

# Temporary files lie below the working folder, and each rank has its own. So rank 1 cannot see rank 0's.
ON_TWO_HOSTS = """
import tempfile
from tokenloom.executor import updates
from tokenloom.workers.startup import sharing
from safetensors.torch import load_file

os.chdir(sys.argv[3 + peers.rank()])
updates.MAX_COPIED_BYTES = sharing.PIECE_BYTES = 10_000
with tl.Executor(sys.argv[1]) as executor:
    tempfile.tempdir = "/proc/self/cwd"
    if executor.can_enqueue_requests():
        said = []
        for source in load_file(sys.argv[2] + "/model.safetensors"), sys.argv[1], sys.argv[2]:
            executor.update_weights(source)
            said.append(log_probs(executor))
        executor.sleep()
        executor.wake_up()
        print(json.dumps([*said, log_probs(executor)]))
"""

BESIDE_A_TRAINER = """
import ptxsim, torch
from torch import distributed

if sys.argv[3] == "cpu":
    ptxsim.install()
distributed.init_process_group("gloo", f"file://{sys.argv[4]}", rank=peers.rank(), world_size=2)
config = tl.ExecutorConfig(device=sys.argv[3], kernels="cuda", max_num_tokens=8)
config.kv_cache_config, config.parallel_config = tl.KvCacheConfig(max_tokens=64), tl.ParallelConfig(device_ids=[0, 1])
with tl.Executor(sys.argv[1], config) as executor:
    distributed.all_reduce(total := torch.tensor(1 + peers.rank()))
    if executor.can_enqueue_requests():
        executor.update_weights(sys.argv[2])
        found = log_probs(executor)
    distributed.all_reduce(total)
distributed.all_reduce(total)
if peers.rank() == 0:
    print(json.dumps([found, total.item()]))
distributed.destroy_process_group()
"""


def on_two_ranks(code, *arguments):
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1] / "cuda")}
    status, out, err = job(*MPICH, "-n", 2, sys.executable, "-c", PRELUDE + code, *arguments, env=env)
    assert status == 0, err
    return json.loads(out)


def log_probs_of(model):
    with tl.Executor(model, spread(2, 1, device="cpu")) as executor:
        return run(executor, request([1, 2, 3], 3)).log_probs[0]


def test_an_update_reaches_a_host_that_does_not_see_the_callers_files(tiny, tmp_path):
    new, hosts = saved(retrained(), tmp_path / "new"), [tmp_path / "0", tmp_path / "1"]
    for host in hosts:
        host.mkdir()
    before, after = log_probs_of(tiny), log_probs_of(new)
    assert on_two_ranks(ON_TWO_HOSTS, tiny, new, *hosts) == [after, before, after, after]
    assert [list(host.iterdir()) for host in hosts] == [[], []]


@pytest.mark.gpu_or_simulated
def test_the_program_has_its_own_process_group_beside_the_ranks(tmp_path):
    if torch.cuda.is_initialized() and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    model = tiny_model(num_hidden_layers=1, num_key_value_heads=2)
    old, new = saved(model, tmp_path / "old"), saved(retrained(model), tmp_path / "new")
    device = "cuda" if torch.cuda.is_initialized() else "cpu"
    found, total = on_two_ranks(BESIDE_A_TRAINER, old, new, device, tmp_path / "store")
    assert total == 12 and found == pytest.approx(log_probs_of(new), abs=1e-3)
