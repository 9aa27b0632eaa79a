"""Sampling in plain torch: it sorts the whole vocabulary, for many rows at once."""

import torch
from torch import Tensor

from tokenloom.kernels.interface import GOLDEN, MIX_1, MIX_2, Draws, SamplingRow, SamplingTable
from tokenloom.messages.sentinels import ALL_BANNED, NOT_A_NUMBER

LARGEST = torch.finfo(torch.float32).max
MAX_LOGITS = 2**22  # per pass: sorting them and making their noise takes about twenty times their memory

Columns = dict[str, Tensor]  # by field of `SamplingRow`: [rows, 1]


def sample(logits: Tensor, rows: Tensor, positions: Tensor, table: SamplingTable) -> Draws:
    draws, count = Draws.blank(len(rows), logits.device), _rows_at_once(logits)
    for start in range(0, len(rows), count):
        part = slice(start, start + count)
        results = _sample_rows(logits[part], rows[part], positions[part], table)
        for column, values in zip(draws.split(), results, strict=True):
            column[part] = values[:, 0]
    table.drawn[rows] = draws.split()[0]
    return draws


def top_k(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    parts = values.split(_rows_at_once(values))
    columns = torch.cat([part.argsort(dim=1, descending=True, stable=True)[:, :k].int() for part in parts])
    return values.gather(1, columns.long()), columns


def _rows_at_once(logits: Tensor) -> int:
    return max(1, MAX_LOGITS // logits.shape[1])


def _sample_rows(logits: Tensor, rows: Tensor, positions: Tensor, table: SamplingTable) -> tuple[Tensor, ...]:
    """Returns the parts of `Draws`, each [rows, 1]. A row with a NaN or with no allowed token keeps its logits."""
    settings = dict(zip(SamplingRow._fields, table.settings[rows].split(1, dim=1), strict=True))
    x = _adjust(logits, settings, table)
    peaks, tokens = x.max(1, keepdim=True)
    log_probs = x.log_softmax(1)
    top_k_log_masses = log_probs.gather(1, tokens)

    is_greedy = settings["top_k"] == 1
    if not is_greedy.all():  # this waits for the device, but it may skip most of the work
        is_kept, log_masses = _filter(log_probs.exp(), settings)
        scores = log_probs + _gumbel_noise(table.seeds[rows], positions, x.shape[1])
        tokens = tokens.where(is_greedy, scores.masked_fill_(~is_kept, -torch.inf).argmax(1, keepdim=True))
        top_k_log_masses = top_k_log_masses.where(is_greedy, log_masses)

    is_drawn, failures = peaks.isfinite(), torch.where(peaks.isnan(), NOT_A_NUMBER, ALL_BANNED)
    logits.copy_(log_probs.where(is_drawn, logits))
    chosen = log_probs.gather(1, tokens)
    return tokens.where(is_drawn, failures), chosen.where(is_drawn, 0), top_k_log_masses.where(is_drawn, 0)


def _adjust(logits: Tensor, settings: Columns, table: SamplingTable) -> Tensor:
    """Returns the logits after the bias, the temperature and the penalties."""

    def own_rows(of: Tensor, index: Tensor) -> Tensor:
        return of[index[:, 0].long()].where(index > 0, 0)

    x = (logits.clamp(max=LARGEST) + own_rows(table.biases, settings["bias_row"])) / settings["temperature"]
    counts, repetition = own_rows(table.counts, settings["counts_row"]), settings["repetition_penalty"]
    x = torch.where(counts > 0, torch.where(x < 0, x * repetition, x / repetition), x)
    x = torch.where(counts >= 1, x - settings["presence_penalty"] - settings["frequency_penalty"] * counts.floor(), x)
    return x.clamp(max=LARGEST)


def _filter(probs: Tensor, settings: Columns) -> tuple[Tensor, Tensor]:
    """Returns which tokens stay in the draw, and the log of the mass that top-k left to top-p."""
    ranked, size, k, p = probs.sort(descending=True).values, probs.shape[1], settings["top_k"], settings["top_p"]
    kth = ranked.gather(1, k.where(k > 0, size).clamp(max=size).long() - 1)
    is_kept = ranked >= kth.maximum(settings["min_p"] * ranked[:, :1])
    mass = ranked.where(is_kept, 0).sum(1, keepdim=True)
    is_kept &= (ranked.cumsum(1) - ranked < p * mass) | (p >= 1)
    return probs >= ranked.where(is_kept, torch.inf).amin(1, keepdim=True), mass.log().where(k > 0, 0)


def _gumbel_noise(seeds: Tensor, positions: Tensor, vocab_size: int) -> Tensor:
    """Returns every token's noise for each seed and position, as float64 [rows, vocab]."""
    keys = _mix(_mix(seeds) + (positions.long() + 1) * _signed(GOLDEN))
    bits = _mix(keys[:, None] + torch.arange(1, vocab_size + 1, device=seeds.device) * _signed(GOLDEN))
    uniform = (_shifted(bits, 12).double() + 0.5) * 2.0**-52
    return uniform.neg_().log1p_().neg_().log_().neg_()


# torch has no arithmetic on uint64. Sums and products of int64 wrap round to the same bits.


def _mix(z: Tensor) -> Tensor:
    z = (z ^ _shifted(z, 30)) * _signed(MIX_1)
    z = (z ^ _shifted(z, 27)) * _signed(MIX_2)
    return z ^ _shifted(z, 31)


def _shifted(z: Tensor, count: int) -> Tensor:
    return (z >> count) & ((1 << 64 - count) - 1)


def _signed(bits: int) -> int:
    return (bits + 2**63) % 2**64 - 2**63
