"""Trials of the kernels that take logits: sampling, and the ranking behind scores and beams."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tokenloom.kernels.interface import SEEN, Kernels, SamplingRow, SamplingTable
from tokenloom.kernels.transfer import upload
from tokenloom.workers.startup.self_check.harness import Harness, MismatchError

SETTINGS = {
    "greedily": SamplingRow(top_k=1),
    "from the whole vocabulary": SamplingRow(),
    "with top-k": SamplingRow(temperature=2, top_k=10),
    "with top-p": SamplingRow(temperature=2, top_p=0.3),
    "with every setting": SamplingRow(1.5, 50, 0.9, 0.001, 1.3, 0.5, 0.25, counts_row=1, bias_row=1),
}
NUM_DRAWS = 4  # for each of the settings
SPREAD = 3.0  # the standard deviation of the logits
TOP_P_SLACK = 1e-3


@dataclass(frozen=True)
class SampleTrial:
    """Tries the sampler with each of `SETTINGS`."""

    vocab_size: int

    @property
    def kernel(self) -> str:
        return "sample"

    def run(self, harness: Harness) -> None:
        names, size = [*SETTINGS] * NUM_DRAWS, self.vocab_size
        logits = harness.random(len(names), size, scale=SPREAD)
        counts, biases = (
            harness.random(2, size).abs().floor() + SEEN * (harness.random(2, size) > 0),
            harness.random(2, size),
        )
        counts[0] = biases[0] = 0
        seeds = upload(np.random.default_rng(0).integers(-(2**63), 2**63, len(names)), harness.device)

        def draw(kernels: Kernels, first: int = 0, slack: int = 0) -> tuple[Tensor, ...]:
            """Samples the rows from `first` on. Returns the parts of `Draws`, and then all log probs."""
            settings = upload([_widened(SETTINGS[name], slack) for name in names], harness.device, np.float32)
            table = SamplingTable(settings, seeds, counts, biases, harness.ints([0] * len(names)))
            rows, log_probs = harness.ints(range(first, len(names))), logits[first:].clone()
            parts = kernels.sample(log_probs, rows, rows + 7, table).split()
            harness.expect_equal(table.drawn[first:], parts[0], "in the tokens that it leaves for the next step")
            return *parts, log_probs

        tokens, chosen, masses, log_probs = actual = draw(harness.kernels)
        expected, *near = (draw(harness.twin, slack=slack) for slack in (0, -1, 1))
        harness.expect_close(log_probs, expected[3], "in its log probs", torch.float32)
        # Rounding may put the token at a boundary on either side of it.
        allowed = torch.stack([each[0] for each in (expected, *near)], dim=1).tolist()
        for name, token, theirs in zip(names, tokens.tolist(), allowed, strict=True):
            if token not in theirs:
                raise MismatchError(f"differs from its torch twin {name}: it drew token {token}, not {theirs[0]}")
        own = log_probs.gather(1, tokens.long()[:, None]).T
        harness.expect_close(chosen[None], own, "in the log probs of its tokens", torch.float32)
        if not ((near[0][2] - 1e-3 <= masses) & (masses <= near[1][2] + 1e-3)).all():
            raise MismatchError("differs from its torch twin in the mass that top-k keeps")
        for alone, among in (
            zip(draw(harness.kernels, len(names) - 1), actual, strict=True) if harness.is_invariant else ()
        ):
            harness.expect_invariant(alone, among[-1:], "alone than among others")


def _widened(settings: SamplingRow, slack: int) -> SamplingRow:
    """Returns settings that keep a little more of the vocabulary, or a little less."""
    return settings._replace(
        top_k=settings.top_k + slack * (settings.top_k > 1),
        top_p=settings.top_p + slack * TOP_P_SLACK * (settings.top_p < 1),
        min_p=settings.min_p * (1 - slack * TOP_P_SLACK),
    )


@dataclass(frozen=True)
class LogSoftmaxTrial:
    vocab_size: int

    @property
    def kernel(self) -> str:
        return "log_softmax"

    def run(self, harness: Harness) -> None:
        logits = harness.random(3, self.vocab_size, scale=SPREAD)

        def run(kernels: Kernels, rows: slice) -> Tensor:
            kernels.log_softmax(log_probs := logits[rows].clone())
            return log_probs

        harness.compare_rows((1, len(logits)), run, torch.float32)


@dataclass(frozen=True)
class TopKTrial:
    vocab_size: int

    @property
    def kernel(self) -> str:
        return "top_k"

    def run(self, harness: Harness) -> None:
        values = harness.random(3, self.vocab_size, scale=SPREAD).round() - 0.5  # with many ties
        for actual, expected in zip(harness.kernels.top_k(values, 8), harness.twin.top_k(values, 8), strict=True):
            harness.expect_equal(actual, expected, "in the best tokens")
