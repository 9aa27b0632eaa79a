"""Samples a batch of rows, each with its own settings, in one kernel call."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom.kernels.interface import SEEN, Kernels, Knobs, SamplingTable
from tokenloom.sampling.history import History
from tokenloom.sampling.settings import Decoding, Details, Wanted

TOP_P = Knobs._fields.index("top_p")


class Samples(NamedTuple):
    tokens: list[int]
    log_probs: list[float]
    details: dict[int, Details]  # by index, for the rows that want any


class Sampler:
    def __init__(self, kernels: Kernels, num_rows: int, vocab_size: int) -> None:
        self._kernels = kernels
        self._table = SamplingTable(
            knobs=kernels.zeros((num_rows, len(Knobs._fields))),
            seeds=kernels.zeros((num_rows,), torch.int64),
            counts=kernels.zeros((num_rows, vocab_size)),
            biases=kernels.zeros((num_rows, vocab_size)),
        )
        self.decodings: dict[int, Decoding] = {}
        self._histories: dict[int, History | None] = {}
        self._has_details: dict[int, bool] = {}

    def start(self, row: int, decoding: Decoding, sequence_index: int, tokens: list[int]) -> None:
        """Gives a row to a sequence, new or resumed, that has these tokens so far."""
        sampling, table = decoding.sampling, self._table
        knobs = Knobs(
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            repetition_penalty=sampling.repetition_penalty,
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            has_counts=sampling.has_penalties,
            has_bias=sampling.bias is not None,
        )
        table.knobs[row] = torch.tensor(knobs)
        table.seeds[row] = (sampling.seed + sequence_index + 2**63) % 2**64 - 2**63
        if sampling.bias is not None:
            table.biases[row] = from_bytes(sampling.bias)
        if sampling.has_penalties:
            ids, num_ignored = torch.tensor(tokens), min(sampling.prompt_ignore_length, decoding.prompt_len)
            table.counts[row].zero_().index_fill_(0, ids[:num_ignored], SEEN)
            table.counts[row].index_add_(0, ids[num_ignored:], torch.ones(len(ids) - num_ignored))

        history = History(decoding) if History.is_needed(decoding) else None
        if history:
            for token in tokens:
                history.append(token)
        self._assign(row, decoding, history)

    def fork(self, source: int, row: int) -> None:
        decoding, history, table = self.decodings[source], self._histories[source], self._table
        table.knobs[row], table.seeds[row] = table.knobs[source], table.seeds[source]
        if decoding.sampling.has_penalties:
            table.counts[row] = table.counts[source]
        if decoding.sampling.bias is not None:
            table.biases[row] = table.biases[source]
        self._assign(row, decoding, history and history.fork())

    def sample(self, logits: Tensor, rows: list[int], positions: list[int], last_tokens: list[int]) -> Samples:
        """Draws the token at positions[i], which follows last_tokens[i]. Overwrites the logits."""
        if any(map(self._histories.get, rows)):
            self._apply_histories(logits, rows, positions, last_tokens)
        where = torch.tensor([rows, positions], dtype=torch.int32)
        draws = self._kernels.sample(logits, where[0], where[1], self._table)

        details = {i: Details() for i, row in enumerate(rows) if self._has_details[row]}
        for i, detail in details.items():
            if self.decodings[rows[i]].wanted.top_k_log_mass:
                detail.top_k_log_mass = float(draws.top_k_log_mass[i])
        if sizes := {i: k for i in details if (k := self.decodings[rows[i]].num_candidates)}:
            chosen = logits if len(sizes) == len(logits) else logits[list(sizes)]
            for (i, k), top in zip(sizes.items(), self._top(chosen, max(sizes.values())), strict=True):
                details[i].top_tokens, details[i].top_log_probs = top.top_tokens[:k], top.top_log_probs[:k]
        return Samples(draws.tokens.tolist(), draws.log_probs.tolist(), details)

    def score(self, logits: Tensor, next_tokens: list[int], num_top: int) -> tuple[list[float], list[Details]]:
        """The model's own log probs of the tokens that followed, and its best guesses. Overwrites the logits."""
        self._kernels.log_softmax(logits)
        log_probs = logits[range(len(logits)), next_tokens].tolist()
        return log_probs, self._top(logits, num_top) if num_top else []

    def _assign(self, row: int, decoding: Decoding, history: History | None) -> None:
        self.decodings[row], self._histories[row] = decoding, history
        self._has_details[row] = decoding.beams is not None or decoding.wanted != Wanted()

    def _apply_histories(self, logits: Tensor, rows: list[int], positions: list[int], last_tokens: list[int]) -> None:
        counted: list[tuple[int, int]] = []
        banned: list[tuple[int, int]] = []
        top_ps: dict[int, float] = {}
        for i, row in enumerate(rows):
            if (history := self._histories[row]) is None:
                continue
            sampling = self.decodings[row].sampling
            if len(history.tokens) < positions[i]:
                history.append(last_tokens[i])
                if sampling.has_penalties:
                    counted.append((row, last_tokens[i]))
            if sampling.top_p_decay != 1:
                top_ps[row] = history.top_p
            banned += [(i, token) for token in history.banned()]
        if counted:
            self._table.counts[torch.tensor(counted).unbind(1)] += 1
        if banned:
            logits[torch.tensor(banned).unbind(1)] = -math.inf
        if top_ps:
            self._table.knobs[list(top_ps), TOP_P] = torch.tensor(list(top_ps.values()))

    def _top(self, log_probs: Tensor, k: int) -> list[Details]:
        values, tokens = (part.tolist() for part in self._kernels.top_k(log_probs, k))
        counts = (sum(value > -math.inf for value in row) for row in values)
        return [Details(ids[:n], row[:n]) for ids, row, n in zip(tokens, values, counts, strict=True)]


def to_bytes(logits: Tensor) -> bytes:
    return logits.cpu().numpy().tobytes()


def from_bytes(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.float32)
