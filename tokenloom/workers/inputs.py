"""A step's numbers, in the fixed buffers on the device from which a captured pass reads them."""

from itertools import chain, repeat

import numpy as np
import torch

from tokenloom.kernels.interface import PADDING, Batch, Kernels
from tokenloom.kernels.transfer import upload
from tokenloom.messages.limits import Limits
from tokenloom.messages.sentinels import NO_SLOT
from tokenloom.messages.step import Step


class Inputs:
    """Tokens, positions and rows; then a stretching model's angles, or the positions, rows and lengths of sources."""

    def __init__(self, kernels: Kernels, limits: Limits, tokens_per_block: int) -> None:
        self._device, self._stretch_after, self._has_sources = kernels.device, limits.stretch_after, limits.has_encoder
        shape = (1 + limits.has_encoder) * limits.num_rows, -(-limits.model.max_seq_len // tokens_per_block)
        self.block_table = kernels.zeros(shape, torch.int32)
        self._columns = kernels.zeros((6, limits.max_num_tokens), torch.int32)
        self._slots = kernels.zeros((limits.max_num_tokens,), torch.int32).fill_(NO_SLOT)

    def update_blocks(self, step: Step) -> None:
        if step.new_blocks:
            width = self.block_table.shape[1]
            # A row may have changed hands within the step, and a dict lets the later entry win.
            new = {i: block for row, at, blocks in step.new_blocks for i, block in enumerate(blocks, row * width + at)}
            places, blocks = upload([list(new), list(new.values())], self._device)
            self.block_table.view(-1).index_copy_(0, places, blocks.int())

    def fill(self, step: Step, size: int) -> None:
        """The padding is written anew each step: a stale position would corrupt its row."""
        count, positions = len(step.tokens), step.starts
        if count > len(step.rows):
            spans = zip(step.starts, step.counts, strict=True)
            positions = list(chain.from_iterable(range(start, start + length) for start, length in spans))

        def by_token(by_entry: list[int]) -> list[int]:
            return list(chain.from_iterable(map(repeat, by_entry, step.counts))) if count > len(by_entry) else by_entry

        columns = [(step.tokens, 0), (positions, PADDING), (by_token(step.rows), 0)]
        if self._stretch_after:
            offsets = by_token([self._stretch_after * is_long for is_long in step.stretched])
            columns.append(([position + offset for position, offset in zip(positions, offsets, strict=True)], 0))
        if self._has_sources:
            # Numbered through, the beams of one source look like one sequence, and share each read of its blocks.
            columns.append((list(range(count)), PADDING))
            columns += [(by_token([source[i] for source in step.sources]), 0) for i in range(2)]
        padded = [values + [spare] * (size - count) for values, spare in columns]
        self._columns[: len(padded), :size].copy_(upload(padded, self._device, np.int32))
        if step.slots:
            self._slots[:size].copy_(upload(by_token(step.slots) + [NO_SLOT] * (size - count), self._device, np.int32))

    def batch(self, size: int, is_adapted: bool = False, is_decoding: bool = False) -> Batch:
        tokens, positions, rows, stretched, *_ = self._columns[:, :size]
        angles, slots = stretched if self._stretch_after else None, self._slots[:size] if is_adapted else None
        return Batch(tokens, positions, rows, self.block_table, None, angles, slots, is_decoding)

    def sources(self, size: int) -> Batch | None:
        tokens, _, _, positions, rows, lengths = self._columns[:, :size]
        return Batch(tokens, positions, rows, self.block_table, lengths) if self._has_sources else None
