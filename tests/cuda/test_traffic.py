"""What the kernels read, and how they share the work out, as the simulator records it."""

import pytest
import torch

from tokenloom.kernels.cuda.backend import CudaKernels
from tokenloom.kernels.interface import Activation, Attention, Batch, LayerCache, Routing

import ptxsim
from absent_gpu import TorchLaunches
from helpers import Engine, prompt_of, request, tiny_model
from twins import ints, stored

pytestmark = [pytest.mark.simulated, pytest.mark.slow]
MULTIPROCESSORS = 132  # of an H100


@pytest.mark.parametrize(
    ("is_invariant", "num_prompt_tokens"), [(False, 0), (True, 0), (False, 50)], ids=["default", "invariant", "mixed"]
)
def test_a_long_context_among_short_streams_keeps_every_multiprocessor_busy(is_invariant, num_prompt_tokens):
    """Row 0 has 32k positions, 40 rows are short, and the last may bring a prompt."""
    kernels = CudaKernels(torch.device("cpu"), torch.bfloat16, batch_invariant=is_invariant)
    attention, num_long = Attention(16, 8, 32, 0.1), 32_768 // 16  # blocks
    step = [(0, 32_767), *((row, 20 + row) for row in range(1, 41)), *((41, p) for p in range(num_prompt_tokens))]
    table = torch.zeros(42, num_long, dtype=torch.int32)
    table[0], table[1:, :4] = torch.arange(num_long), num_long + torch.arange(41 * 4).view(41, 4)
    cache = LayerCache(*kernels.zeros((2, 8, num_long + 41 * 4, 16, 32), torch.bfloat16), 16)
    rows, positions = map(ints, zip(*step, strict=True))
    batch = kernels.plan(Batch(rows, positions, rows, table, is_decoding=not num_prompt_tokens), attention)
    qkv, out = kernels.activations(len(step), 32 * 32), kernels.activations(len(step), 16 * 32)
    with ptxsim.record() as launches:
        kernels.write_and_attend(qkv, batch, attention, cache, out)

    long_keys = cache.keys[:, :num_long]
    shares = max((sum(map(launch.bytes_read, long_keys)) for launch in launches), key=lambda each: each.sum())
    assert shares.sum() == long_keys.nbytes
    assert shares.max() <= long_keys.nbytes / MULTIPROCESSORS  # so at least that many programs have a share


@pytest.mark.parametrize("is_invariant", [False, True])
def test_a_step_reads_each_chosen_expert_once_and_no_other(is_invariant):
    kernels = CudaKernels(torch.device("cpu"), torch.bfloat16, batch_invariant=is_invariant)
    up = kernels.make_set([kernels.pack(stored(torch.zeros(128, 256)), None, Activation.SILU, True)] * 6)
    down = kernels.make_set([kernels.pack(stored(torch.zeros(256, 64)))] * 6)
    routing, x = Routing(ints([[0, 2], [2, 5], [0, 2]]), torch.ones(3, 2)), kernels.activations(3, 256)
    with ptxsim.record() as launches:
        kernels.mix_experts(x, routing, up, down, kernels.activations(3, 256), adds=False)

    for matrices in up, down:
        reads = [
            sum(each.bytes_read(x.weights).sum() for each in launches) / x.weights.nbytes for x in matrices.members
        ]
        assert reads == [1, 0, 1, 0, 0, 1]


def test_greedy_sampling_reads_the_logits_at_most_twice(tmp_path):
    vocab_size, num_rows = 9011, 3
    tiny_model(vocab_size=vocab_size, num_hidden_layers=1, num_key_value_heads=1).save_pretrained(tmp_path)
    engine = Engine(tmp_path, device="cpu", kernels="cuda")
    for i in range(num_rows):
        engine.add(request(prompt_of(2, seed=i), 2))
    with ptxsim.record() as launches, TorchLaunches() as by_torch:
        engine.step()

    logits = next(launch.arguments["logits"] for launch in launches if "logits" in launch.arguments)
    assert logits.shape == (num_rows, vocab_size)
    bytes_read = sum(launch.bytes_read(logits).sum() for launch in launches)
    assert logits.nbytes <= bytes_read <= 2 * logits.nbytes
    storages = {x.untyped_storage().data_ptr() for tensors in by_torch.seen for x in tensors}
    assert logits.untyped_storage().data_ptr() not in storages
