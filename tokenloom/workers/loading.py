"""From a model's name and a config to a runner that is sized for this machine and warmed up."""

import math
from collections.abc import Callable

import torch
from tqdm import tqdm

from tokenloom.api.config import ExecutorConfig, KvCacheConfig
from tokenloom.api.errors import ModelError
from tokenloom.api.model_info import ModelInfo
from tokenloom.kernels.interface import Kernels
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.decoder import Decoder
from tokenloom.models.families import describe
from tokenloom.models.spec import DecoderSpec
from tokenloom.models.weights import WeightLoader
from tokenloom.workers import host
from tokenloom.workers.runner import ModelRunner
from tokenloom.workers.step import Limits

DEFAULT_MAX_BATCH_SIZE = 256
DEFAULT_MAX_NUM_TOKENS = 512  # enough to keep the cores busy, and few enough that streams do not stall for long
DEFAULT_MEMORY_FRACTION = 0.5  # a worker shares the host's memory with its caller and everything else


def load_runner(model: str, config: ExecutorConfig, report: Callable[[str], None]) -> ModelRunner:
    num_threads = config.num_threads or host.num_cores()
    checkpoint = Checkpoint(model, report)
    spec = describe(checkpoint)
    if (config.max_seq_len or 0) > spec.max_positions:
        raise config.invalid("max_seq_len", f"{model} has only {spec.max_positions} positions")
    _check_fit(model, 2 * spec.num_matrix_weights, "at least ")  # before a download that would be in vain

    # Beside the CPU kernels torch only moves data, and a pool of its own would spin on their cores.
    torch.set_num_threads(num_threads if config.kernels == "reference" else 1)
    kernels = _make_kernels(config, num_threads)
    loader = WeightLoader(checkpoint, spec, kernels, getattr(torch, config.dtype) if config.dtype else None)
    _check_fit(model, loader.num_bytes())
    report(f"Loading {model}")
    weights = loader.load()

    limits = _limits(spec, config, kernels, checkpoint.eos_token_ids)
    cache_config = config.kv_cache_config
    decoder = Decoder(spec, weights, kernels, limits.max_num_tokens, limits.model.max_seq_len, cache_config.window_of)
    runner = ModelRunner(decoder, kernels, limits, cache_config.tokens_per_block)
    report("Preparing kernels; the first run on a machine compiles them")
    runner.warm_up()
    host.return_freed_memory()
    return runner


def _make_kernels(config: ExecutorConfig, num_threads: int) -> Kernels:
    if config.kernels == "reference":
        from tokenloom.kernels.reference import ReferenceKernels

        return ReferenceKernels()
    from tokenloom.kernels.cpu.backend import CpuKernels

    return CpuKernels(num_threads)


def _check_fit(model: str, num_bytes: int, qualifier: str = "") -> None:
    if num_bytes > (free := host.free_memory()):
        raise ModelError(
            f"{model} is too large for memory: "
            f"its weights take {qualifier}{_size(num_bytes)}, and {_size(free)} is free"
        )


def _limits(spec: DecoderSpec, config: ExecutorConfig, kernels: Kernels, eos_token_ids: list[int]) -> Limits:
    cache, block_size = config.kv_cache_config, config.kv_cache_config.tokens_per_block
    max_seq_len = config.max_seq_len or spec.max_positions
    max_batch_size = config.max_batch_size or DEFAULT_MAX_BATCH_SIZE
    max_num_tokens = config.max_num_tokens or (
        max(DEFAULT_MAX_NUM_TOKENS, config.max_beam_width) if config.enable_chunked_context else max_seq_len
    )
    num_rows = min(max_batch_size * config.max_beam_width, max(max_batch_size, max_num_tokens))

    floats_per_head = sum(map(math.prod, kernels.kv_block_shapes(spec.head_size, block_size)))
    num_blocks = _num_blocks(cache, 4 * spec.num_layers * spec.num_kv_heads * floats_per_head)
    if cache.max_tokens is None:
        num_blocks = min(num_blocks, max(num_rows, DEFAULT_MAX_BATCH_SIZE) * math.ceil(max_seq_len / block_size))

    window = max(cache.window_of(layer) or 0 for layer in range(spec.num_layers)) or None
    slides = window is not None and Limits.window_blocks(window, max_num_tokens, block_size) <= num_blocks
    if not slides and num_blocks * block_size < max_seq_len:
        if config.fail_fast_on_attention_window_too_large:
            why = f"the KV cache holds {num_blocks * block_size} tokens, and a sequence may have {max_seq_len}"
            raise config.invalid("fail_fast_on_attention_window_too_large", why)
        max_seq_len = num_blocks * block_size
    model = ModelInfo(spec.vocab_size, max_seq_len, eos_token_ids)
    return Limits(model, max_batch_size, max_num_tokens, num_rows, num_blocks, window)


def _num_blocks(config: KvCacheConfig, bytes_per_block: int) -> int:
    """The smallest of the sizes that are set. Only `max_tokens` alone may go past the default share of memory."""
    fraction = config.free_gpu_memory_fraction or (0.9 if config.max_tokens else DEFAULT_MEMORY_FRACTION)
    budget = min(int(host.free_memory() * fraction), config.max_gpu_total_bytes or 2**63)
    if budget < bytes_per_block:
        raise ModelError(
            f"The KV cache may take {_size(budget)}, and one block needs {_size(bytes_per_block)}: free some memory, "
            "or raise KvCacheConfig.free_gpu_memory_fraction or max_gpu_total_bytes"
        )
    return min(budget // bytes_per_block, math.ceil((config.max_tokens or 2**31) / config.tokens_per_block))


def _size(num_bytes: int) -> str:
    return tqdm.format_sizeof(num_bytes, "B")
