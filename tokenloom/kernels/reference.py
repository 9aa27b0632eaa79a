"""The obvious torch version of every kernel: what the tuned ones are tested against."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from tokenloom.kernels import int8
from tokenloom.kernels.host import HostKernels
from tokenloom.kernels.host_memory import lazy_zeros
from tokenloom.kernels.interface import (
    GOLDEN,
    MIX_1,
    MIX_2,
    Activation,
    Attention,
    Batch,
    Draws,
    Knobs,
    LayerCache,
    Matrix,
    Norm,
    SamplingTable,
    Weights,
)
from tokenloom.kernels.outcomes import ALL_BANNED, NOT_A_NUMBER

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.NONE: lambda x: x,
    Activation.SILU: functional.silu,
    Activation.GELU: functional.gelu,
    Activation.GELU_TANH: partial(functional.gelu, approximate="tanh"),
    Activation.RELU: functional.relu,
    Activation.GELU_QUICK: lambda x: x * torch.sigmoid(1.702 * x),
    Activation.GELU_CLIPPED: lambda x: functional.gelu(x).clamp(max=10),
    Activation.RELU_SQUARED: lambda x: functional.relu(x).square(),
    Activation.RELU_6: functional.relu6,
    Activation.RELU_LEAKY: functional.leaky_relu,
    Activation.SIGMOID: torch.sigmoid,
    Activation.TANH: torch.tanh,
    Activation.MISH: functional.mish,
    Activation.HARDSWISH: functional.hardswish,
    Activation.LAPLACE: lambda x: torch.special.ndtr((x - 0.707107) / 0.282095),
}
LARGEST = torch.finfo(torch.float32).max


class ReferenceKernels(HostKernels):
    def activations(self, num_tokens: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        return lazy_zeros((num_tokens, width))

    def kv_block_shapes(self, head_size: int, tokens_per_block: int) -> tuple[tuple[int, int], tuple[int, int]]:
        return (tokens_per_block, head_size), (tokens_per_block, head_size)

    def pack(
        self, weight: Weights, bias: Tensor | None = None, activation: Activation = Activation.NONE, gated: bool = False
    ) -> Matrix:
        return Matrix(weight[:].clone(), None if bias is None else bias.float().clone(), activation, gated)

    def pack_int8(
        self, weight: Weights, bias: Tensor | None = None, activation: Activation = Activation.NONE, gated: bool = False
    ) -> Matrix:
        return self.pack(int8.dequantize(*int8.quantize(weight[:]), weight.shape[1]), bias, activation, gated)

    def pack_low_rank(self, down: Tensor, up: Tensor) -> tuple[Tensor, ...]:
        return down, up

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        return launch

    def call(self, function: Callable[[], object]) -> None:
        function()

    def embed(self, ids: Tensor, table: Matrix, held: range, out: Tensor, scale: float = 1.0) -> None:
        is_held = (held.start <= ids) & (ids < held.stop)
        out.copy_(torch.where(is_held[:, None], table.weights[(ids - held.start) * is_held].float() * scale, 0))

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, slots: Tensor | None = None) -> None:
        y, activate = functional.linear(x, matrix.weights.float(), matrix.bias), ACTIVATIONS[matrix.activation]
        for slot, factors in matrix.bank.held.items() if matrix.bank and slots is not None else ():
            if factors:
                y[slots == slot] += x[slots == slot] @ factors[0].T @ factors[1].T
        if matrix.gated:
            gate, up = y.chunk(2, dim=1)
            out.copy_(activate(gate) * up)
        else:
            out.copy_(activate(y))
        if matrix.soft_cap:
            out.copy_(matrix.soft_cap * torch.tanh(out / matrix.soft_cap))

    def add_norm(self, updates: Tensor | None, residual: Tensor, norm: Norm | None, out: Tensor) -> None:
        for update in () if updates is None else updates:
            residual += update
        out.copy_(_normalize(residual, norm) if norm else residual)
        if norm and norm.replaces_residual:
            residual.copy_(out)

    def write_kv(self, qkv: Tensor, batch: Batch, attention: Attention, cache: LayerCache) -> None:
        queries, keys, values = _split_heads(qkv, attention)
        if attention.head_gains is not None:
            for x, gain in zip((queries, keys), attention.head_gains, strict=True):
                x.copy_(_normalize(x, Norm(gain, None, attention.head_eps, centered=False)))
        if attention.rope is not None:
            cos, sin = attention.rope[batch.positions if batch.angles is None else batch.angles, :, None].unbind(1)
            pairs = cos.shape[-1]
            for x in queries, keys:
                a, b = x[..., :pairs], x[..., pairs : 2 * pairs]
                x[..., : 2 * pairs] = torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)
        blocks = batch.block_table[batch.rows, batch.positions // cache.tokens_per_block]
        slots = batch.positions % cache.tokens_per_block
        cache.keys[:, blocks, slots] = keys.transpose(0, 1)
        cache.values[:, blocks, slots] = values.transpose(0, 1)

    def attend(self, qkv: Tensor, batch: Batch, attention: Attention, cache: LayerCache, out: Tensor) -> None:
        queries = qkv.unflatten(1, (-1, attention.head_size))[:, : attention.num_heads]
        for row in batch.rows.unique().tolist():
            mine = batch.rows == row
            positions = batch.positions[mine]
            window, ends = attention.window or 2**30, positions + 1 if batch.lengths is None else batch.lengths[mine]
            seen = torch.arange(max(0, int(positions[0]) + 1 - window), int(ends[-1]))
            blocks, slots = batch.block_table[row, seen // cache.tokens_per_block], seen % cache.tokens_per_block
            keys, values = (x[:, blocks, slots].repeat_interleave(attention.group, 0) for x in cache[:2])

            scores = torch.einsum("qhd,hkd->hqk", queries[mine], keys) * attention.scale
            distances = positions[:, None] - seen
            if attention.soft_cap:
                scores = attention.soft_cap * torch.tanh(scores / attention.soft_cap)
            if attention.alibi_slopes is not None:
                scores -= attention.alibi_slopes[:, None, None] * distances
            if attention.distance_bias is not None:
                furthest = attention.distance_bias.shape[1] // 2
                scores += attention.distance_bias[:, furthest + distances.clamp(-furthest, furthest)]
            scores.masked_fill_((seen >= ends[:, None]) | (distances >= window), -torch.inf)
            out[mine] = torch.einsum("hqk,hkd->qhd", scores.softmax(-1), values).flatten(1)

    def sample(self, logits: Tensor, rows: Tensor, positions: Tensor, table: SamplingTable) -> Draws:
        draws = Draws.blank(len(rows), self.device)
        tokens, log_probs, top_k_log_masses = draws.split()
        for i, (row, position) in enumerate(zip(rows.tolist(), positions.tolist(), strict=True)):
            knobs = Knobs(*table.knobs[row].tolist())
            x = _adjust(logits[i], knobs, table.counts[int(knobs.counts_row)], table.biases[int(knobs.bias_row)])
            if x.isnan().any() or x.max() == -torch.inf:
                tokens[i] = NOT_A_NUMBER if x.isnan().any() else ALL_BANNED
                continue
            logits[i] = x.log_softmax(0)
            if knobs.top_k == 1:
                token, top_k_log_mass = int(x.argmax()), logits[i].max()
            else:
                kept, top_k_log_mass = _filter(logits[i].exp(), knobs)
                noise = _gumbel_noise(int(table.seeds[row]), position, len(x))
                token = int((logits[i] + noise).masked_fill(~kept, -torch.inf).argmax())
            tokens[i], log_probs[i], top_k_log_masses[i] = token, logits[i, token], top_k_log_mass
        table.drawn[rows] = tokens
        return draws

    def log_softmax(self, logits: Tensor) -> None:
        logits.copy_(logits.log_softmax(1))

    def top_k(self, values: Tensor, k: int) -> tuple[Tensor, Tensor]:
        ranked, columns = values.sort(dim=1, descending=True, stable=True)
        return ranked[:, :k], columns[:, :k].int()


def _normalize(x: Tensor, norm: Norm) -> Tensor:
    x = x - x.mean(-1, keepdim=True) if norm.centered else x
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight
    return x if norm.bias is None else x + norm.bias


def _split_heads(qkv: Tensor, attention: Attention) -> tuple[Tensor, ...]:
    heads = qkv.unflatten(1, (-1, attention.head_size))
    return tuple(heads.split([attention.num_heads, attention.num_kv_heads, attention.num_kv_heads], dim=1))


def _adjust(x: Tensor, knobs: Knobs, counts: Tensor, bias: Tensor) -> Tensor:
    x = x.clamp(max=LARGEST)
    x = (x + bias if knobs.bias_row else x) / knobs.temperature
    if knobs.counts_row:
        x = torch.where(counts > 0, torch.where(x < 0, x * knobs.repetition_penalty, x / knobs.repetition_penalty), x)
        x = torch.where(counts >= 1, x - knobs.presence_penalty - knobs.frequency_penalty * counts.floor(), x)
    return x.clamp(max=LARGEST)


def _filter(probs: Tensor, knobs: Knobs) -> tuple[Tensor, Tensor]:
    """Which tokens stay in the draw, and the log of the mass that top-k left to top-p."""
    ranked = probs.sort(descending=True).values
    ranked = ranked[ranked >= knobs.min_p * ranked[0]]
    top_k_log_mass = torch.tensor(0.0)
    if knobs.top_k:
        ranked = ranked[ranked >= ranked[: int(knobs.top_k)][-1]]
        top_k_log_mass = ranked.sum().log()
    if knobs.top_p < 1:
        ranked = ranked[ranked.cumsum(0) - ranked < knobs.top_p * ranked.sum()]
    return probs >= ranked[-1], top_k_log_mass


def _mix(z: NDArray[np.uint64]) -> NDArray[np.uint64]:
    z = (z ^ (z >> np.uint64(30))) * np.uint64(MIX_1)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(MIX_2)
    return z ^ (z >> np.uint64(31))


def _gumbel_noise(seed: int, position: int, vocab_size: int) -> Tensor:
    key = _mix(_mix(np.array([seed]).view(np.uint64)) + np.uint64(GOLDEN * (position + 1) % 2**64))
    bits = _mix(key + np.uint64(GOLDEN) * np.arange(1, vocab_size + 1, dtype=np.uint64))
    uniform = ((bits >> np.uint64(12)) + 0.5) * 2.0**-52
    return torch.from_numpy(-np.log(-np.log1p(-uniform)))
