"""Measures how much memory loading a model adds to a worker at its peak, over the weights' size. Linux only."""

import sys
import tempfile
from pathlib import Path

import tokenloom as tl
from tokenloom.models.checkpoint import Checkpoint

from gpu_shapes import SHAPES, write_checkpoint
from workloads import DEFAULT_MODEL, MIXTURE

MODELS = DEFAULT_MODEL, "distilbert/distilgpt2", "EleutherAI/pythia-70m", "google/flan-t5-base", MIXTURE


def peak_bytes(model: str) -> int:
    for _ in range(2):  # the first start may compile
        with tl.Executor(model, tl.ExecutorConfig(device="cpu")) as executor:
            status = Path(f"/proc/{executor.worker_pids[0]}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(SHAPES["tiny"], Path(folder), "cpu")
        interpreter = peak_bytes(folder)
    print(f"The interpreter and its libraries: {interpreter / 1e6:.0f} MB")
    for model in sys.argv[1:] or MODELS:
        stored = (tensor for _, tensor in Checkpoint(model).tensors.values())
        weights = sum(tensor.nbytes for tensor in stored if tensor.ndim < 4)  # not GPT-2's masks
        print(
            f"{model}: {(peak_bytes(model) - interpreter) / weights:.2f} times its {weights / 1e6:.0f} MB", flush=True
        )


if __name__ == "__main__":
    main()
