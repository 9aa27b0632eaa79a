"""Trials of the kernels of recurrent layers."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from tokenloom.kernels.interface import Batch, Convolution, Kernels, Sequences
from tokenloom.messages.sentinels import NO_STATE
from tokenloom.models.blocks.uses import ConvolutionUse, GatedNormUse, RecurrenceUse
from tokenloom.workers.kv_pool import state_stride
from tokenloom.workers.startup.self_check.harness import Harness, given, unwritten

# A step has so many tokens of each of four sequences: one that is new, two that go on, and one that only pads.
COUNTS = (35, 1, 3, 0)
SOURCES = (NO_STATE, 1, 2, NO_STATE)
# By token. Each sequence ends in its own state, but the third has two draft tokens, and the first saves one on its way.
TARGETS = {1: 3, 34: 0, 35: 1, 36: 2, 37: 4, 38: 5}
NUM_STATES = 7  # the last must stay as it is

# Runs a kernel on these rows of its inputs, with this batch and these states, and returns its output.
Run = Callable[[Kernels, slice, Batch, Tensor], Tensor]


def _batch(harness: Harness, counts: tuple[int, ...], sources: tuple[int, ...], targets: list[int]) -> Batch:
    *firsts, num_tokens = accumulate(counts, initial=0)
    unused = harness.ints([0] * num_tokens)
    sequences = Sequences(*map(harness.ints, (firsts, counts, sources, targets)))
    return Batch(unused, unused, unused, unused[None], is_decoding=max(counts) == 1, sequences=sequences)


def _compare(harness: Harness, run: Run, state_size: int) -> None:
    """Compares a step's outputs and states with the twin's, and then with those of one token at a time."""
    kernels, num_tokens = harness.kernels, sum(COUNTS)
    before = harness.random(NUM_STATES, state_stride(state_size)).to(kernels.dtype).float()
    before[0] = torch.nan  # a new sequence must not read what its state held

    def step(kernels: Kernels) -> tuple[Tensor, Tensor]:
        batch = _batch(harness, COUNTS, SOURCES, [TARGETS.get(token, NO_STATE) for token in range(num_tokens)])
        states = before.clone()[:, :state_size]
        return run(kernels, slice(num_tokens), batch, states), states

    (out, states), (expected_out, expected_states) = step(kernels), step(harness.twin)
    harness.expect_close(out, expected_out, "in its results")
    if state_size:
        harness.expect_close(states, expected_states, "in its states")

    # The third sequence again, as it would decode.
    stepwise, first = before.clone()[:, :state_size], sum(COUNTS[:2])
    for token in range(first, num_tokens):
        alone = run(kernels, slice(token, token + 1), _batch(harness, (1,), (2,), [2]), stepwise)
        harness.expect_close(alone, expected_out[token : token + 1], "in decoding")
        harness.expect_invariant(alone[0], out[token], "in decoding than in a prompt")
        harness.expect_invariant(stepwise[2], states[TARGETS[token]], "of its state in decoding than in a prompt")


@dataclass(frozen=True)
class ConvolutionTrial:
    """Tries one convolution on new sequences, on ones that go on, and on a draft."""

    use: ConvolutionUse

    @property
    def kernel(self) -> str:
        return "convolve"

    def run(self, harness: Harness) -> None:
        width, num_taps, has_bias, activation = self.use
        x = harness.random(sum(COUNTS), width, dtype=harness.kernels.dtype)
        weights, bias = harness.random(num_taps, width, scale=0.5), harness.random(width) if has_bias else None

        def run(kernels: Kernels, rows: slice, batch: Batch, states: Tensor) -> Tensor:
            out = unwritten(kernels, len(batch.tokens), width)
            kernels.convolve(given(kernels, x[rows]), batch, Convolution(weights, bias, activation), states, out)
            return out

        _compare(harness, run, self.use.state_size)


@dataclass(frozen=True)
class RecurrenceTrial:
    """Tries one recurrence on new sequences, on ones that go on, and on a draft."""

    use: RecurrenceUse

    @property
    def kernel(self) -> str:
        return "recur"

    def run(self, harness: Harness) -> None:
        use, dtype, random = self.use, harness.kernels.dtype, harness.random
        width = use.num_heads * use.value_size
        qkv = random(sum(COUNTS), 2 * use.num_key_heads * use.key_size + width, dtype=dtype)
        gates = random(sum(COUNTS), (1 + use.is_delta) * use.num_heads, scale=3, dtype=dtype)
        skip = None if use.is_delta else random(use.num_heads)
        recurrence = use.build(random(use.num_heads).exp(), random(use.num_heads) - 2, skip)

        def run(kernels: Kernels, rows: slice, batch: Batch, states: Tensor) -> Tensor:
            out = unwritten(kernels, len(batch.tokens), width)
            kernels.recur(given(kernels, qkv[rows]), given(kernels, gates[rows]), batch, recurrence, states, out)
            return out

        _compare(harness, run, use.state_size)


@dataclass(frozen=True)
class GatedNormTrial:
    """Tries one gated norm."""

    row_counts: tuple[int, ...]
    use: GatedNormUse

    @property
    def kernel(self) -> str:
        return "gated_norm"

    def run(self, harness: Harness) -> None:
        x, gate = harness.random(2, max(self.row_counts), self.use.width, dtype=harness.kernels.dtype)
        norm = self.use.build(harness.random(self.use.width, scale=0.2) + 1)

        def run(kernels: Kernels, rows: slice) -> Tensor:
            kernels.gated_norm(own := given(kernels, x[rows]), given(kernels, gate[rows]), norm)
            return own

        harness.compare_rows(self.row_counts, run)


@dataclass(frozen=True)
class StateCopyTrial:
    """Tries the copying of states, in a chain."""

    state_size: int

    @property
    def kernel(self) -> str:
        return "copy_blocks"

    def run(self, harness: Harness) -> None:
        states = harness.random(2, 1, 3, state_stride(self.state_size))
        expected = states[:, :, [0, 0, 0]]
        harness.kernels.copy_blocks(states, [(0, 2), (2, 1)])
        harness.expect_equal(states, expected, "on states")
