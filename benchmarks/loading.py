"""Measures the memory that a model adds to a worker, once loaded and at its peak, over the weights' size. Linux only.

Each argument is a model. `gptq` and `fp8` stand for random checkpoints in those formats. What is taken off is a worker
with a tiny model of floats, and then one with a tiny model in the same format, which has loaded that format's code.
"""

import argparse
import copy
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoTokenizer

import tokenloom as tl
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.text.prompts import request_for

import llama_file
from engines import gguf_file
from gpu_shapes import SHAPES, stand_ins, write_checkpoint
from workloads import DEFAULT_MODEL, MIXTURE

GROUP = 128
LABELS = {
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": False},
    "fp8": {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]},
}
MODELS = DEFAULT_MODEL, "distilbert/distilgpt2", "EleutherAI/pythia-70m", "google/flan-t5-base", MIXTURE, *LABELS
HALF_1B = {"num_hidden_layers": 8, "vocab_size": 32_000}
TINY = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 256}


class Memory(NamedTuple):
    resident: int
    peak: int
    stored: int  # the size of the model's weights


def memory_of(model: str, quantization: Any = None) -> Memory:
    """Returns a worker's memory after one short request. Its KV cache takes memory only where it is written."""
    for _ in range(2):  # the first start may compile
        with tl.Executor(model, tl.ExecutorConfig(device="cpu", quantization=quantization)) as executor:
            executor.await_responses(executor.enqueue_request(request_for(executor.model_info, [5, 6, 7], 2)), 600)
            status = Path(f"/proc/{executor.worker_pids[0]}/status").read_text()
    resident, peak = (1024 * int(status.partition(field)[2].split()[0]) for field in ("VmRSS:", "VmHWM:"))
    return Memory(resident, peak, stored_bytes(model))


def stored_bytes(model: str) -> int:
    checkpoint = Checkpoint(model)
    if checkpoint.identity.gguf:
        return sum(file.size for file in checkpoint.identity.files)
    stored = (tensor for _, tensor in checkpoint.tensors.values())
    return sum(tensor.nbytes for tensor in stored if tensor.ndim < 4 or checkpoint.is_quantized)  # not GPT-2's masks


def write_quantized(method: str, folder: Path, **sizes: int) -> None:
    """Writes Llama-3.2-1B with these sizes changed and random codes, as one file."""
    config, tensors = copy.deepcopy(SHAPES["1B"]), {}
    config.update(sizes)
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


def memory_of_random(method: str, quantization: Any, **sizes: int) -> Memory:
    with tempfile.TemporaryDirectory() as folder:
        write_quantized(method, Path(folder), **sizes)
        return memory_of(folder, quantization)


def memory_of_tiny_gguf(model: str, kind: str, quantization: Any) -> Memory:
    """Measures a tiny file with a model's tokenizer. It has rows that fill blocks of 256, and rows that do not."""
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(AutoConfig.from_pretrained(model, hidden_size=32, head_dim=16, **TINY), Path(folder), "cpu")
        AutoTokenizer.from_pretrained(model).save_pretrained(folder)
        llama_file.convert(folder, kind, path := f"{folder}/tiny.gguf")
        return memory_of(path, quantization)


def growth(memory: Memory, base: Memory) -> str:
    loaded, peak, stored = (ours - theirs for ours, theirs in zip(memory, base, strict=True))
    return f"{loaded / stored:.2f} times its size, and {peak / stored:.2f} at the peak"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--quantization")
    parser.add_argument("--gguf", metavar="KIND", help="convert each model, which must be a Llama, such as to Q4_K_M")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(SHAPES["tiny"], Path(folder), "cpu")
        base = memory_of(folder)
    print(f"The interpreter and its libraries: {base.resident / 1e6:.0f} MB")
    for name in args.models:
        if name in LABELS:
            own_base = memory_of_random(name, args.quantization, hidden_size=GROUP, vocab_size=512, **TINY)
            memory = memory_of_random(name, args.quantization, **HALF_1B)
        elif args.gguf:
            own_base = memory_of_tiny_gguf(name, args.gguf, args.quantization)
            memory = memory_of(gguf_file(name, args.gguf), args.quantization)
        else:
            own_base, memory = None, memory_of(name, args.quantization)
        print(f"{name}, {memory.stored / 1e6:.0f} MB: {growth(memory, base)}", flush=True)
        if own_base:
            code = own_base.resident - own_base.stored - base.resident
            print(f"  less the {code / 1e6:.0f} MB of its format's code: {growth(memory, own_base)}", flush=True)


if __name__ == "__main__":
    main()
