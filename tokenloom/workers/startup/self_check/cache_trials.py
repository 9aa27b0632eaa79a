"""Trials of the kernels that use the KV cache: attention, and copies of blocks."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenloom.kernels.interface import PADDING, Attention, Batch, Kernels, LayerCache, block_shapes
from tokenloom.models.cache import CacheSpec
from tokenloom.workers.kv_pool import pool_block_shapes
from tokenloom.workers.startup.self_check.harness import Harness, given, unwritten

LENGTHS = (530, 39, 3)  # one for each sequence; attention splits the first over several programs
MAX_WINDOW = 300  # a wider window would hide no token here, and its size does not change the compiled kernel


class Scenario(NamedTuple):
    """One step of an attention trial, with the words that name it in an error message."""

    situation: str
    runs: dict[int, range]  # by row: positions
    num_padding: int = 0


# Some tokens of the first sequence come again, to show whether their bits depend on the step.
DECODER_SCENARIOS = (
    Scenario("in a prompt", {0: range(529)}),
    Scenario("in a mixed batch", {0: range(527, 528), 1: range(37), 2: range(1)}, num_padding=1),
    Scenario("in a decoding batch", {0: range(528, 529), 1: range(37, 38), 2: range(1, 2)}, num_padding=1),
    Scenario("after decoding", {0: range(520, 530), 1: range(38, 39), 2: range(2, 3)}),
)
ENCODER_SCENARIOS = (
    Scenario("on several encoder inputs", {row: range(length) for row, length in enumerate(LENGTHS)}),
    Scenario("on one encoder input", {1: range(LENGTHS[1])}),
)
CROSS_SCENARIOS = (
    Scenario("in a mixed batch", {0: range(21), 1: range(1), 2: range(3)}, num_padding=1),
    Scenario("in a decoding batch", {0: range(20, 21), 2: range(1, 2)}),
)
SCENARIOS = {"decoder": DECODER_SCENARIOS, "encoder": ENCODER_SCENARIOS, "cross": CROSS_SCENARIOS}


@dataclass(frozen=True)
class AttentionTrial:
    """Tries one kind of attention layer through a series of steps on the same cache."""

    role: Literal["decoder", "encoder", "cross"]
    num_heads: int
    num_kv_heads: int
    head_size: int
    tokens_per_block: int
    window: int | None = None
    soft_cap: float | None = None
    has_alibi: bool = False
    num_distances: int = 0
    num_rope_pairs: int = 0
    has_rope_positions: bool = False
    head_eps: float | None = None  # if heads are normed
    norms_values: bool = False
    has_sinks: bool = False
    is_read_only: bool = False
    latent_size: int = 0
    pool: tuple[CacheSpec, ...] = ()  # the caches that share its pool, if heads of other sizes set its strides

    @property
    def kernel(self) -> str:
        return "write_kv or attend (cross attention)" if self.role == "cross" else "write_and_attend"

    def run(self, harness: Harness) -> None:
        attention, num_heads = self._attention(harness), self.num_heads + self.num_kv_heads
        width = num_heads * self.head_size + (num_heads * self.latent_size or self.num_kv_heads * self.head_size)
        qkv = harness.random(len(LENGTHS), max(LENGTHS), width, dtype=harness.kernels.dtype)
        own, twin = (_Cache(harness, each, self, attention, qkv) for each in (harness.kernels, harness.twin))
        earlier: dict[tuple[int, int], tuple[Tensor, str]] = {}
        for situation, runs, num_padding in SCENARIOS[self.role]:
            tokens = [(row, position) for row, positions in runs.items() for position in positions]
            actual = own.attend(tokens, num_padding if harness.kernels.buckets else 0)
            harness.expect_close(actual, twin.attend(tokens, 0), situation, harness.kernels.kv_dtype)
            for token, result in zip(tokens, actual, strict=True) if harness.is_invariant else ():
                first, where = earlier.setdefault(token, (result, situation))
                if first is not result:
                    harness.expect_invariant(result, first, f"{situation} than {where}")

    def _attention(self, harness: Harness) -> Attention:
        """Makes a random layer, scaled so that its softmax is neither flat nor sharp enough for rounding to tip."""
        heads, size = self.num_heads, self.head_size
        angles = harness.random(max(LENGTHS) + 1, self.num_rope_pairs, scale=3)
        return Attention(
            *(heads, self.num_kv_heads, size),
            scale=(size + self.latent_size) ** -0.5,
            window=self.window,
            soft_cap=self.soft_cap,
            alibi_slopes=harness.random(heads, scale=0.1).abs() if self.has_alibi else None,
            distance_bias=harness.random(heads, self.num_distances) if self.num_distances else None,
            rope=torch.stack([angles.cos(), angles.sin()], dim=1) if self.num_rope_pairs else None,
            head_gains=None if self.head_eps is None else harness.random(2, size, scale=0.2) + 1,
            head_eps=self.head_eps or 0.0,
            norms_values=self.norms_values,
            sinks=harness.random(heads) + 2 if self.has_sinks else None,
            is_read_only=self.is_read_only,
            latent_size=self.latent_size,
        )


class _Cache:
    """One back end's cache. Its blocks are out of order, and NaN until they are written."""

    def __init__(
        self, harness: Harness, kernels: Kernels, trial: AttentionTrial, attention: Attention, qkv: Tensor
    ) -> None:
        self._harness, self._kernels, self._trial, self._attention, self._qkv = harness, kernels, trial, attention, qkv
        num_blocks = len(LENGTHS) * -(-max(LENGTHS) // trial.tokens_per_block)
        self._block_table = harness.ints(np.random.default_rng(0).permutation(num_blocks).reshape(len(LENGTHS), -1))
        shapes = block_shapes(kernels, trial.head_size, attention.value_size, trial.tokens_per_block)
        rooms = pool_block_shapes(kernels, list(trial.pool), trial.tokens_per_block) if trial.pool else shapes
        heads = trial.num_kv_heads, num_blocks
        keys, values = (
            kernels.zeros((*heads, *room), kernels.kv_dtype).fill_(torch.nan).view(*heads, -1, *shape)
            for room, shape in zip(rooms, shapes, strict=True)
        )
        self._layer = LayerCache(keys[:, :, -1], values[:, :, -1], trial.tokens_per_block)
        if trial.role == "cross" or trial.is_read_only:
            every_token = [(row, position) for row, length in enumerate(LENGTHS) for position in range(length)]
            kernels.write_kv(*self._inputs(every_token, 0), replace(attention, is_read_only=False), self._layer)

    def attend(self, tokens: list[tuple[int, int]], num_padding: int) -> Tensor:
        """Returns the result for each (row, position)."""
        kernels, attention, (qkv, batch) = self._kernels, self._attention, self._inputs(tokens, num_padding)
        out = unwritten(kernels, len(qkv), attention.num_heads * attention.value_size)
        if self._trial.role == "cross":
            numbers = self._harness.ints([*range(len(tokens)), *[PADDING] * num_padding])
            batch = kernels.plan(batch._replace(positions=numbers), attention)
            kernels.attend(qkv[:, : out.shape[1]], batch, attention, self._layer, out)
        else:
            kernels.write_and_attend(qkv, kernels.plan(batch, attention), attention, self._layer, out)
        return out[: len(tokens)]

    def _inputs(self, tokens: list[tuple[int, int]], num_padding: int) -> tuple[Tensor, Batch]:
        padded, trial = tokens + [(0, PADDING)] * num_padding, self._trial
        rows, positions = (self._harness.ints(column) for column in zip(*padded, strict=True))
        batch = Batch(torch.zeros_like(rows), positions, rows, self._block_table)
        if trial.role == "decoder":
            is_decoding = len(dict(tokens)) == len(tokens)
            batch = batch._replace(
                rope_positions=positions + 1 if trial.has_rope_positions else None, is_decoding=is_decoding
            )
        else:
            batch = batch._replace(lengths=self._harness.ints([LENGTHS[row] * (at >= 0) for row, at in padded]))
        return given(self._kernels, self._qkv[rows, positions]), batch


@dataclass(frozen=True)
class CopyTrial:
    """Tries a chain of block copies, whose order matters."""

    num_kv_heads: int
    head_size: int
    tokens_per_block: int

    @property
    def kernel(self) -> str:
        return "copy_blocks"

    def run(self, harness: Harness) -> None:
        for shape in set(harness.kernels.kv_block_shapes(self.head_size, self.tokens_per_block)):
            expected = harness.random(2, self.num_kv_heads, 6, *shape).to(harness.kernels.kv_dtype)
            actual = expected.clone()
            for kernels, pool in (harness.kernels, actual), (harness.twin, expected):
                kernels.copy_blocks(pool, [(0, 1), (1, 5), (4, 0), (2, 4)])
            harness.expect_equal(actual.float(), expected.float(), "in a chain of copies")
