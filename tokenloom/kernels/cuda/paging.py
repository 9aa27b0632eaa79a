"""Head norms, RoPE and writes to the cache. In a block, one head's keys and its values are both [tokens, head size]."""

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.cuda.functions import Block, Bundle, Pointer, await_inputs, own_row, sum_in_pairs, to_fp8
from tokenloom.kernels.cuda.target import launch_options
from tokenloom.kernels.interface import Attention, Batch, LayerCache
from tokenloom.kernels.transfer import upload

COPY_BLOCK = 1024
QUERY, KEY = tl.constexpr(0), tl.constexpr(1)  # the rows of `Attention.head_gains`


@triton.jit
def find_blocks(blocks: Pointer, positions: Block, wanted: Block, tokens_per_block: tl.constexpr) -> Block:
    """Looks a row's positions up in its block table. Unsigned, the division takes one instruction."""
    return tl.load(blocks + positions.to(tl.uint32) // tokens_per_block, wanted, 0)


@triton.jit
def locate(block: Block, position: Block, tokens_per_block: tl.constexpr, block_rows: tl.constexpr) -> Block:
    """Returns the row of a position's key or value, counted from the start of its head."""
    return (block.to(tl.uint32) * block_rows + position.to(tl.uint32) % tokens_per_block).to(tl.int64)


def pool_of(cache: LayerCache) -> tuple[object, ...]:
    """Returns a kernel's arguments for the cache: the keys, the values, and their strides in rows of either."""
    keys, values, tokens_per_block = cache
    head_rows, block_rows = (stride // keys.shape[3] for stride in keys.stride()[:2])
    assert (head_rows * values.shape[3], block_rows * values.shape[3]) == values.stride()[:2]
    return keys, values, head_rows, block_rows, tokens_per_block


@triton.jit
def load_rotated(
    heads: Pointer,  # [n, 1]: where each head starts
    is_real: Block,  # [n, 1]
    kind: tl.constexpr,  # QUERY or KEY
    gains: Pointer,
    eps: float,
    rope: Pointer,
    rope_position: Block,  # the token's row of `rope`
    pairs: tl.constexpr,
    head_size: tl.constexpr,
    block_size: tl.constexpr,
) -> Block:
    """Loads heads of one token [n, block size], normed and rotated. They get the same bits in any kernel."""
    i = tl.arange(0, block_size)[None, :]
    x = tl.load(heads + i, is_real & (i < head_size), 0.0).to(tl.float32)
    if gains is not None:
        own_gains = gains + kind * head_size
        scale = 1 / tl.sqrt_rn(sum_in_pairs(x * x) / head_size + eps)
        x = x * scale * tl.load(own_gains + i, i < head_size, 0.0)
    if rope is not None:
        turns, other = i < 2 * pairs, (i + pairs) % (2 * pairs)
        partner = tl.load(heads + other, is_real & turns, 0.0).to(tl.float32)
        if gains is not None:
            partner = partner * scale * tl.load(own_gains + other, turns, 0.0)
        cosines = rope + rope_position.to(tl.int64) * 2 * pairs + i % pairs
        cos, sin = tl.load(cosines, turns, 1.0), tl.load(cosines + pairs, turns, 0.0)
        x = x * cos + tl.where(i < pairs, -partner, partner) * sin
    return x.to(heads.dtype.element_ty)


@triton.jit
def store_token(
    key: Block,  # [1, block size]
    value_at: Pointer,  # [1, 1]
    pool: Bundle,  # one head's keys and values
    blocks: Pointer,
    position: Block,
    is_wanted: Block,
    eps: float,
    norms_values: tl.constexpr,
    tokens_per_block: tl.constexpr,
    block_rows: tl.constexpr,
    head_size: tl.constexpr,
    value_size: tl.constexpr,
) -> None:
    """Writes one head's key and value of one token to the cache."""
    keys, values = pool
    i, j = tl.arange(0, key.shape[1])[None, :], tl.arange(0, triton.next_power_of_2(value_size))[None, :]
    row = locate(find_blocks(blocks, position, is_wanted, tokens_per_block), position, tokens_per_block, block_rows)
    is_inside = j < tl.where(is_wanted, value_size, 0)
    value = tl.load(value_at + j, is_inside, 0.0)
    if norms_values:
        value = value.to(tl.float32)
        value *= 1 / tl.sqrt_rn(sum_in_pairs(value * value) / value_size + eps)
    if keys.dtype.element_ty.is_fp8():
        key, value = to_fp8(key), to_fp8(value)
    tl.store(keys + row * head_size + i, key, i < tl.where(is_wanted, head_size, 0))
    tl.store(values + row * value_size + j, value, is_inside)


def rotation_of(attention: Attention, batch: Batch) -> tuple[object, ...]:
    """Returns a kernel's arguments for `load_rotated` and `store_token`, from `gains` to `stores`."""
    rope_positions = batch.positions if batch.rope_positions is None else batch.rope_positions
    pairs = 0 if attention.rope is None else attention.rope.shape[2]
    rotation = attention.head_gains, attention.head_eps, attention.rope, rope_positions, pairs
    return *rotation, attention.norms_values, not attention.is_read_only


def write_kv(qkv: Tensor, batch: Batch, attention: Attention, cache: LayerCache) -> None:
    block_heads, block_size = triton.next_power_of_2(attention.group), triton.next_power_of_2(attention.head_size)
    _write_kv[len(qkv), attention.num_kv_heads](
        *(qkv, qkv.stride(0), batch.positions, batch.rows, batch.block_table, batch.block_table.stride(0)),
        *(*pool_of(cache), *rotation_of(attention, batch)),
        *(attention.group, attention.head_size, attention.value_size, block_heads, block_size),
        num_warps=min(max(block_heads * block_size // 512, 1), 8),
        **launch_options(),
    )


@triton.jit(do_not_specialize=["blocks_per_row", "head_rows"])
def _write_kv(
    qkv: Pointer,
    qkv_stride: int,
    positions: Pointer,
    rows: Pointer,
    block_table: Pointer,
    blocks_per_row: int,
    keys: Pointer,
    values: Pointer,
    head_rows: int,
    block_rows: tl.constexpr,
    tokens_per_block: tl.constexpr,
    gains: Pointer,
    eps: float,
    rope: Pointer,
    rope_positions: Pointer,
    pairs: tl.constexpr,
    norms_values: tl.constexpr,
    stores: tl.constexpr,  # or else it only rotates the queries
    group: tl.constexpr,
    head_size: tl.constexpr,
    value_size: tl.constexpr,
    block_heads: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    """Rotates and stores one token's key and value for one KV head, and rotates the queries that share them."""
    await_inputs()
    token, kv_head, num_kv_heads = own_row(0), own_row(1), tl.num_programs(1)
    position, rope_position = tl.load(positions + token), tl.load(rope_positions + token)
    if position < 0:
        return
    blocks = block_table + tl.load(rows + token).to(tl.int64) * blocks_per_row
    pool = keys + kv_head * head_rows * head_size, values + kv_head * head_rows * value_size

    member, i = tl.arange(0, block_heads)[:, None], tl.arange(0, block_size)[None, :]
    own = qkv + token * qkv_stride
    queries_at = own + (kv_head * group + member) * head_size
    key_at = own + (num_kv_heads * group + kv_head) * head_size + tl.zeros((1, 1), tl.int32)
    queries = load_rotated(
        queries_at, member < group, QUERY, gains, eps, rope, rope_position, pairs, head_size, block_size
    )
    if stores:
        key = load_rotated(key_at, True, KEY, gains, eps, rope, rope_position, pairs, head_size, block_size)
        store_token(
            *(key, key_at + num_kv_heads * head_size, pool, blocks, position, True),
            *(eps, norms_values, tokens_per_block, block_rows, head_size, value_size),
        )
    if gains is not None or rope is not None:
        tl.debug_barrier()  # every thread must have read its partner
        tl.store(queries_at + i, queries, (member < group) & (i < head_size))
        if stores:
            tl.store(key_at + i, key, i < head_size)


def copy_blocks(pool: Tensor, copies: list[tuple[int, int]]) -> None:
    num_layers, num_heads, num_blocks, *_ = pool.shape
    size, pairs = pool.stride(2), upload(copies, pool.device, np.int32)
    _copy_blocks[num_layers * num_heads, triton.cdiv(size, COPY_BLOCK)](
        pool, num_blocks, size, pairs, len(copies), COPY_BLOCK, **launch_options()
    )


@triton.jit(do_not_specialize=["num_blocks", "num_copies"])
def _copy_blocks(
    pool: Pointer, num_blocks: int, size: int, pairs: Pointer, num_copies: int, block: tl.constexpr
) -> None:
    """Copies the same few elements of every block of one head, so that one program can make the copies in order."""
    await_inputs()
    i = tl.program_id(1) * block + tl.arange(0, block)
    first_block = own_row(0) * num_blocks
    for copy in range(num_copies):
        source, target = first_block + tl.load(pairs + 2 * copy), first_block + tl.load(pairs + 2 * copy + 1)
        tl.store(pool + target * size + i, tl.load(pool + source * size + i, i < size), i < size)
        tl.debug_barrier()
