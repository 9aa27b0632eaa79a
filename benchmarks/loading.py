"""Measures the memory that a model adds to a worker, once loaded and at its peak, over the weights' size. Linux only.

Each argument is a model, such as a GGUF file. `gptq` and `fp8` stand for random checkpoints in those formats.
"""

import argparse
import copy
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file

import tokenloom as tl
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.text.prompts import request_for

from gpu_shapes import SHAPES, stand_ins, write_checkpoint
from workloads import DEFAULT_MODEL, MIXTURE

GROUP = 128
LABELS = {
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": False},
    "fp8": {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]},
}
MODELS = DEFAULT_MODEL, "distilbert/distilgpt2", "EleutherAI/pythia-70m", "google/flan-t5-base", MIXTURE, *LABELS


class Memory(NamedTuple):
    resident: int
    peak: int


def memory_of(model: str, quantization: Any = None) -> Memory:
    """Returns a worker's memory after one short request. Its KV cache takes memory only where it is written."""
    for _ in range(2):  # the first start may compile
        with tl.Executor(model, tl.ExecutorConfig(device="cpu", quantization=quantization)) as executor:
            executor.await_responses(executor.enqueue_request(request_for(executor.model_info, [5, 6, 7], 2)), 600)
            status = Path(f"/proc/{executor.worker_pids[0]}/status").read_text()
    return Memory(*(1024 * int(status.partition(field)[2].split()[0]) for field in ("VmRSS:", "VmHWM:")))


def stored_bytes(model: str) -> int:
    checkpoint = Checkpoint(model)
    if checkpoint.identity.gguf:
        return sum(file.size for file in checkpoint.identity.files)
    stored = (tensor for _, tensor in checkpoint.tensors.values())
    return sum(tensor.nbytes for tensor in stored if tensor.ndim < 4 or checkpoint.is_quantized)  # not GPT-2's masks


def write_quantized(method: str, folder: Path) -> None:
    """Writes half the layers of Llama-3.2-1B, with random codes and fewer tokens, as one file."""
    config, tensors = copy.deepcopy(SHAPES["1B"]), {}
    config.num_hidden_layers, config.vocab_size = 8, 32_000
    for name, like in stand_ins(config).items():
        if not name.endswith("_proj.weight"):
            tensors[name] = torch.full(like.shape, 0.01, dtype=torch.float16)
            continue
        module, (outputs, inputs) = name.removesuffix(".weight"), like.shape
        if method == "fp8":
            tensors[name] = torch.randint(0x70, like.shape, dtype=torch.uint8).view(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.full((outputs // GROUP, inputs // GROUP), 1e-5)
        else:
            tensors[f"{module}.qweight"] = torch.randint(2**31, (inputs // 8, outputs), dtype=torch.int32)
            tensors[f"{module}.qzeros"] = torch.randint(2**31, (inputs // GROUP, outputs // 8), dtype=torch.int32)
            tensors[f"{module}.scales"] = torch.full((inputs // GROUP, outputs), 1e-3, dtype=torch.float16)
    config.quantization_config = LABELS[method]
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--quantization")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(SHAPES["tiny"], Path(folder), "cpu")
        base = memory_of(folder)
    print(f"The interpreter and its libraries: {base.resident / 1e6:.0f} MB")
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            if name in LABELS:
                write_quantized(name, Path(folder))
            model = folder if name in LABELS else name
            size, memory = stored_bytes(model), memory_of(model, args.quantization)
        loaded, peak = (ours - theirs for ours, theirs in zip(memory, base, strict=True))
        multiples = f"{loaded / size:.2f} times its {size / 1e6:.0f} MB, and {peak / size:.2f} at the peak"
        print(f"{name}: {loaded / 1e6:.0f} MB, which is {multiples}", flush=True)


if __name__ == "__main__":
    main()
