"""Head norms, RoPE and the cache write. In a block, one head's keys and its values are both [tokens, head size]."""

import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.cuda.functions import AS_WRITTEN, Block, Pointer, own_row
from tokenloom.kernels.interface import Attention, Batch, LayerCache


@triton.jit
def locate(
    blocks: Pointer, positions: Block, wanted: Block, first_block: Block, tokens_per_block: tl.constexpr
) -> Block:
    """The slots of a row's positions, counted from the start of the layer. `first_block` is where its head begins."""
    block = first_block + tl.load(blocks + positions // tokens_per_block, wanted, 0).to(tl.int64)
    return block * tokens_per_block + positions % tokens_per_block


def write_kv(qkv: Tensor, batch: Batch, attention: Attention, cache: LayerCache) -> None:
    group, pairs = attention.group, 0 if attention.rope is None else attention.rope.shape[2]
    block_heads, block_size = triton.next_power_of_2(group + 1), triton.next_power_of_2(attention.head_size)
    _write_kv[len(qkv), attention.num_kv_heads](
        *(qkv, qkv.stride(0), batch.positions, batch.rows, batch.block_table, batch.block_table.stride(0)),
        *(cache.keys, cache.values, cache.keys.shape[1], cache.tokens_per_block),
        *(attention.head_gains, attention.head_eps, batch.positions if batch.angles is None else batch.angles),
        *(attention.rope, pairs, group, attention.head_size, block_heads, block_size),
        num_warps=min(max(block_heads * block_size // 512, 1), 8),
        **AS_WRITTEN,
    )


@triton.jit(do_not_specialize=["blocks_per_row", "num_blocks"])
def _write_kv(
    qkv: Pointer,
    qkv_stride: int,
    positions: Pointer,
    rows: Pointer,
    block_table: Pointer,
    blocks_per_row: int,
    keys: Pointer,
    values: Pointer,
    num_blocks: int,
    tokens_per_block: tl.constexpr,
    gains: Pointer,
    eps: float,
    angles: Pointer,
    rope: Pointer,
    pairs: tl.constexpr,
    group: tl.constexpr,
    head_size: tl.constexpr,
    block_heads: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    """A program has one token's key and value of one KV head, and the queries that share them."""
    token, kv_head, num_kv_heads = own_row(0), own_row(1), tl.num_programs(1)
    position = tl.load(positions + token)
    if position < 0:
        return
    blocks = block_table + tl.load(rows + token).to(tl.int64) * blocks_per_row
    slot = locate(blocks, position, position >= 0, kv_head * num_blocks, tokens_per_block)

    member, i = tl.arange(0, block_heads)[:, None], tl.arange(0, block_size)[None, :]  # the key comes after the queries
    head = tl.where(member < group, kv_head * group + member, num_kv_heads * group + kv_head)
    heads, inside = qkv + token * qkv_stride + head * head_size, (member <= group) & (i < head_size)
    x = tl.load(heads + i, inside, 0.0).to(tl.float32)
    if gains is not None:
        own_gains = gains + tl.where(member < group, 0, head_size)
        scale = 1 / tl.sqrt_rn(tl.sum(x * x, 1)[:, None] / head_size + eps)
        x = x * scale * tl.load(own_gains + i, inside, 0.0)
    if rope is not None:
        turns, other = i < 2 * pairs, (i + pairs) % (2 * pairs)
        partner = tl.load(heads + other, inside & turns, 0.0).to(tl.float32)
        if gains is not None:
            partner = partner * scale * tl.load(own_gains + other, inside, 0.0)
        angle = rope + tl.load(angles + token).to(tl.int64) * 2 * pairs + i % pairs
        x = x * tl.load(angle, turns, 1.0) + tl.where(i < pairs, -partner, partner) * tl.load(angle + pairs, turns, 0.0)
    if gains is not None or rope is not None:
        tl.debug_barrier()  # every thread must have read its partner
        tl.store(heads + i, x, inside)
    tl.store(keys + slot * head_size + i + 0 * member, x, inside & (member == group))

    value = qkv + token * qkv_stride + (num_kv_heads * (group + 1) + kv_head) * head_size
    tl.store(values + slot * head_size + i, tl.load(value + i, i < head_size), i < head_size)
