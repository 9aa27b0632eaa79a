"""Samples a batch of rows, each with its own settings, in one kernel call."""

import math
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from tokenloom.kernels.interface import SEEN, Kernels, SamplingRow, SamplingTable
from tokenloom.kernels.transfer import download, upload
from tokenloom.messages.decoding import Decoding, OutputOptions, SampleExtras, Sampling
from tokenloom.messages.sentinels import NOT_YET_READ
from tokenloom.messages.step import RowFork, RowStart
from tokenloom.sampling.history import History
from tokenloom.sampling.masks import Cursor, make_masks
from tokenloom.sampling.vocab_rows import VocabRows

TOP_P = SamplingRow._fields.index("top_p")


class Samples(NamedTuple):
    """The token that each row of a batch has drawn."""

    tokens: list[int]
    log_probs: list[float]
    extras: dict[int, SampleExtras]  # by index, for the rows that want any


class PendingSamples:
    """Samples on their way from the device to the host. `wait` returns them."""

    def __init__(self, tensors: list[Tensor], with_extras: dict[int, Decoding], top_sizes: dict[int, int]) -> None:
        """Takes the draws, then any top log probs and tokens. Both dicts are by index into the batch."""
        self._download, self._with_extras, self._top_sizes = download(*tensors), with_extras, top_sizes

    def wait(self) -> Samples:
        words, *tops = self._download()
        numbers = words.numpy()  # whose views cost a fraction of torch's
        log_probs, top_k_log_masses = numbers[1:].view(np.float32).tolist()
        extras = {
            i: SampleExtras(top_k_log_mass=top_k_log_masses[i] if decoding.output.top_k_log_mass else 0.0)
            for i, decoding in self._with_extras.items()
        }
        for (i, k), top in zip(self._top_sizes.items(), _likeliest(*tops) if tops else (), strict=True):
            extras[i].top_tokens, extras[i].top_log_probs = top.top_tokens[:k], top.top_log_probs[:k]
        return Samples(numbers[0].tolist(), log_probs, extras)


class Sampler:
    """Keeps each row's sampling state on the device, and draws tokens for any batch of rows."""

    def __init__(self, kernels: Kernels, num_rows: int, vocab_size: int, num_threads: int) -> None:
        self._kernels, self._vocab_size, self._num_threads = kernels, vocab_size, num_threads
        self._settings = kernels.zeros((num_rows, len(SamplingRow._fields)))
        self._seeds = kernels.zeros((num_rows,), torch.int64)
        self._counts, self._biases = (VocabRows(kernels, num_rows, vocab_size) for _ in range(2))
        self.drawn = kernels.zeros((num_rows,), torch.int32)  # each row's last token, for a step that overlaps
        bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
        # [256, 8]: for each byte of a mask, the largest logit that each of its 8 tokens may keep.
        self._ceilings = self._upload(np.where(bits, np.inf, -np.inf), np.float32)
        self.decodings: dict[int, Decoding] = {}
        self._histories: dict[int, History | None] = {}
        self._cursors: dict[int, Cursor] = {}  # of the guided rows
        self._has_extras: dict[int, bool] = {}

    def change_rows(self, changes: list[RowStart | RowFork]) -> None:
        for change in changes:
            match change:
                case RowStart(row, decoding, sequence_index, tokens):
                    self.start(row, decoding, sequence_index, tokens)
                case RowFork(parent, row):
                    self.fork(parent, row)

    def start(self, row: int, decoding: Decoding, sequence_index: int, tokens: list[int]) -> None:
        """Gives a row to a sequence, new or resumed, that has these tokens so far."""
        sampling = decoding.sampling
        self._set_settings(row, sampling)
        self._seeds[row].fill_((sampling.seed + sequence_index + 2**63) % 2**64 - 2**63)  # wraps around as an int64
        if bias := sampling.bias:
            values = self._upload(np.frombuffer(bias.values, np.float32), np.float32)
            self._biases.of(row).zero_().index_copy_(0, self._upload(np.frombuffer(bias.tokens, np.int32)), values)
        if sampling.has_penalties:
            ids, num_ignored = self._upload(tokens), min(sampling.prompt_ignore_length, decoding.prompt_len)
            counts = self._counts.of(row).zero_().index_fill_(0, ids[:num_ignored], SEEN)
            _count(counts, ids[num_ignored:])

        self._assign(row, decoding, History(decoding, tokens) if History.is_needed(decoding) else None)
        if decoding.guide:
            self._cursors[row] = Cursor(decoding.grammar, decoding.stops.end_ids, tokens, decoding.prompt_len)

    def fork(self, parent: int, row: int) -> None:
        """Gives a row to a beam that has the same tokens so far as the one in the row `parent`."""
        decoding, history = self.decodings[parent], self._histories[parent]
        self._set_settings(row, decoding.sampling)
        self._seeds[row] = self._seeds[parent]
        for vocab_rows in self._counts, self._biases:
            if parent in vocab_rows.index:
                vocab_rows.of(row).copy_(vocab_rows.of(parent))
        self._assign(row, decoding, history and history.fork())

    def is_stateless(self, row: int) -> bool:
        """Whether a row's draws depend on no earlier token, so that one call of `sample` may make several."""
        return self._histories[row] is None and row not in self._cursors

    def make_masks(self, rows: list[int], positions: list[int], last_tokens: list[int]) -> dict[int, Future[None]]:
        """Makes the masks that `sample` needs. Returns, by index, a future for each that is too slow to wait for."""
        if not self._cursors:
            return {}
        guided = {i: self._cursors[row] for i, row in enumerate(rows) if row in self._cursors}
        for i, cursor in guided.items():
            cursor.move_to(positions[i], last_tokens[i])
        return make_masks(guided, self._num_threads) if guided else {}

    def sample(self, logits: Tensor, rows: list[int], positions: list[int], last_tokens: list[int]) -> PendingSamples:
        """Draws the token at positions[i], which follows last_tokens[i]. Overwrites the logits.

        It only queues the work, and never waits for the device.
        """
        if any(map(self._histories.get, rows)):
            self._apply_histories(logits, rows, positions, last_tokens)
        if self._cursors:
            self._apply_masks(logits, rows)
        tensors = [self._draw(logits, rows, positions, keeps_drawn=len(set(rows)) == len(rows))]

        with_extras = {i: self.decodings[row] for i, row in enumerate(rows) if self._has_extras[row]}
        if sizes := {i: k for i, decoding in with_extras.items() if (k := decoding.num_candidates)}:
            tensors += self._kernels.top_k(select_rows(logits, list(sizes)), max(sizes.values()))
        return PendingSamples(tensors, with_extras, sizes)

    def guess(self, logits: Tensor, rows: list[int], positions: list[int]) -> PendingSamples:
        """Draws from a draft model's logits with the rows' own noise and settings, and leaves the rows as they are.

        Models that agree then draw the same token. Bans and guides are left out, and penalties miss the latest tokens.
        """
        return PendingSamples([self._draw(logits, rows, positions, keeps_drawn=False)], {}, {})

    def score(self, logits: Tensor, next_tokens: list[int], num_top: int) -> tuple[list[float], list[SampleExtras]]:
        """Returns the model's log probs of the tokens that followed, and its best guesses. Overwrites the logits."""
        self._kernels.log_softmax(logits)
        chosen = logits.gather(1, self._upload(next_tokens)[:, None]).flatten()
        log_probs, *tops = download(chosen, *self._kernels.top_k(logits, num_top) if num_top else ())()
        return log_probs.tolist(), _likeliest(*tops) if tops else []

    def _draw(self, logits: Tensor, rows: list[int], positions: list[int], *, keeps_drawn: bool) -> Tensor:
        """Queues the draws. Unless it `keeps_drawn`, each gets a copy of its row, so that several can share one."""
        row_numbers, position_numbers = self._upload([rows, positions], np.int32).unbind()
        table = SamplingTable(self._settings, self._seeds, self._counts.table, self._biases.table, self.drawn)
        if not keeps_drawn:
            settings, seeds = (each.index_select(0, row_numbers) for each in (self._settings, self._seeds))
            table = table._replace(settings=settings, seeds=seeds, drawn=row_numbers.new_empty(len(rows)))
            row_numbers = self._upload(range(len(rows)), np.int32)
        return self._kernels.sample(logits, row_numbers, position_numbers, table).words

    def _set_settings(self, row: int, sampling: Sampling) -> None:
        settings = SamplingRow(
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            repetition_penalty=sampling.repetition_penalty,
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            counts_row=self._counts.assign(row, sampling.has_penalties),
            bias_row=self._biases.assign(row, sampling.bias is not None),
        )
        self._settings[row] = self._upload(settings, np.float32)

    def _assign(self, row: int, decoding: Decoding, history: History | None) -> None:
        self.decodings[row], self._histories[row] = decoding, history
        self._cursors.pop(row, None)
        self._has_extras[row] = decoding.beams is not None or decoding.output != OutputOptions()

    def _apply_histories(self, logits: Tensor, rows: list[int], positions: list[int], last_tokens: list[int]) -> None:
        """Brings each row's history up to its last token, and applies its bans, counts and top-p."""
        counted: list[tuple[int, int, int]] = []
        banned: list[int] = []
        top_ps: dict[int, float] = {}
        for i, row in enumerate(rows):
            if (history := self._histories[row]) is None:
                continue
            sampling = self.decodings[row].sampling
            if len(history.tokens) < positions[i]:
                history.append(last_tokens[i])
                if sampling.has_penalties:
                    counted.append((row, self._counts.index[row], last_tokens[i]))
            if sampling.top_p_decay != 1:
                top_ps[row] = history.top_p
            banned += [i * self._vocab_size + token for token in history.banned()]
        if counted:
            of_rows, counts_rows, tokens = self._upload(counted).unbind(1)
            # A row that has drawn no token is about to be closed, so what it counts does not matter.
            tokens = torch.where(tokens == NOT_YET_READ, self.drawn[of_rows].clamp(min=0), tokens)
            _count(self._counts.table.view(-1), counts_rows * self._vocab_size + tokens)
        if banned:
            logits.view(-1).index_fill_(0, self._upload(banned), -math.inf)
        if top_ps:
            values = self._upload(list(top_ps.values()), np.float32)
            self._settings[:, TOP_P].index_copy_(0, self._upload(list(top_ps)), values)

    def _apply_masks(self, logits: Tensor, rows: list[int]) -> None:
        """Bans what the guides forbid. It goes a row at a time, so that the row's ceilings stay in the CPU's cache."""
        masks: dict[int, Any] = {i: self._cursors[row].mask for i, row in enumerate(rows) if row in self._cursors}
        if not masks:
            return
        for i, mask in zip(masks, self._upload(list(masks.values()), np.int32), strict=True):
            logits[i].clamp_(max=self._ceilings.index_select(0, mask).view(-1)[: self._vocab_size])

    def _upload(self, values: ArrayLike, dtype: DTypeLike = np.int64) -> Tensor:
        return upload(values, self._kernels.device, dtype)


def select_rows(logits: Tensor, indexes: list[int]) -> Tensor:
    """Returns a copy of some rows. If `indexes` has all, which must then be in order, it returns the logits as is."""
    return logits if len(indexes) == len(logits) else logits[upload(indexes, logits.device)]


def _count(counts: Tensor, places: Tensor) -> None:
    counts.index_add_(0, places, counts.new_ones(len(places)))


def _likeliest(log_probs: Tensor, tokens: Tensor) -> list[SampleExtras]:
    """Returns each row's top tokens, without those that are banned."""
    rows = log_probs.tolist()
    counts = (sum(value > -math.inf for value in row) for row in rows)
    return [SampleExtras(ids[:n], row[:n]) for ids, row, n in zip(tokens.tolist(), rows, counts, strict=True)]
