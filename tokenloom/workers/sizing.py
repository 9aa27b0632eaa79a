"""How much a rank takes on: whether the weights fit, and the size of the batch and of the KV pool."""

import math

from tqdm import tqdm

from tokenloom.api.config import ExecutorConfig, KvCacheConfig
from tokenloom.api.errors import ModelError
from tokenloom.api.model_info import ModelInfo
from tokenloom.kernels.interface import Kernels
from tokenloom.models.sharding import Shard
from tokenloom.workers import host
from tokenloom.workers.step import Limits

DEFAULT_MAX_BATCH_SIZE = 256
DEFAULT_MAX_NUM_TOKENS = 512  # enough to keep the cores busy, and few enough that streams do not stall for long
DEFAULT_MEMORY_FRACTION = 0.5  # a worker shares the host's memory with its caller and everything else


def check_fit(model: str, num_bytes: int, qualifier: str = "") -> None:
    if num_bytes > (free := host.free_memory()):
        raise ModelError(
            f"{model} is too large for memory: "
            f"its weights take {qualifier}{_size(num_bytes)}, and {_size(free)} is free"
        )


def choose_limits(shard: Shard, config: ExecutorConfig, num_blocks: int, eos_token_ids: list[int]) -> Limits:
    """`num_blocks` is what every rank can afford."""
    spec = shard.spec
    cache, block_size = config.kv_cache_config, config.kv_cache_config.tokens_per_block
    max_seq_len = config.max_seq_len or spec.max_positions
    max_batch_size = config.max_batch_size or DEFAULT_MAX_BATCH_SIZE
    max_num_tokens = config.max_num_tokens or (
        max(DEFAULT_MAX_NUM_TOKENS, config.max_beam_width) if config.enable_chunked_context else max_seq_len
    )
    num_rows = min(max_batch_size * config.max_beam_width, max(max_batch_size, max_num_tokens))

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
    return Limits(model, max_batch_size, max_num_tokens, num_rows, num_blocks, window, shard.num_stages)


def affordable_blocks(shard: Shard, config: KvCacheConfig, kernels: Kernels, num_ranks_on_host: int) -> int:
    """The smallest of the sizes that are set. Only `max_tokens` alone may go past the default share of memory."""
    floats_per_head = sum(map(math.prod, kernels.kv_block_shapes(shard.spec.head_size, config.tokens_per_block)))
    bytes_per_block = 4 * len(shard.layers) * len(shard.kv_heads) * floats_per_head
    fraction = config.free_gpu_memory_fraction or (0.9 if config.max_tokens else DEFAULT_MEMORY_FRACTION)
    budget = min(int(host.free_memory() * fraction / num_ranks_on_host), config.max_gpu_total_bytes or 2**63)
    if budget < bytes_per_block:
        raise ModelError(
            f"The KV cache may take {_size(budget)}, and one block needs {_size(bytes_per_block)}: free some memory, "
            "or raise KvCacheConfig.free_gpu_memory_fraction or max_gpu_total_bytes"
        )
    return min(budget // bytes_per_block, math.ceil((config.max_tokens or 2**31) / config.tokens_per_block))


def _size(num_bytes: int) -> str:
    return tqdm.format_sizeof(num_bytes, "B")
