"""Lays a step's metadata out by token or by sequence, in the fixed buffers from which a captured pass reads it.

To give the kernels something new, add a list by entry to `Step`, a field to `FIELDS` and its values to `_values`.
"""

from itertools import accumulate, chain, pairwise, repeat

import numpy as np
import torch
from torch import Tensor

from tokenloom.kernels.interface import PADDING, Batch, Kernels, Sequences
from tokenloom.kernels.transfer import upload
from tokenloom.messages.limits import Limits
from tokenloom.messages.sentinels import NO_SLOT, NO_STATE
from tokenloom.messages.step import Step
from tokenloom.models.positions import TypedPositions

# Each field that a batch may have, with the value that pads it to a bucket.
FIELDS = {
    "tokens": 0,
    "positions": PADDING,
    "rows": 0,
    "lora_slots": NO_SLOT,
    "rope_positions": 0,
    "position_rows": 0,
    "lengths": 0,
    "encoder_order": PADDING,
    "encoder_rows": 0,
    "encoder_lengths": 0,
    "state_targets": NO_STATE,
    "firsts": 0,
    "counts": 0,
    "state_sources": NO_STATE,
}
BY_SEQUENCE = "firsts", "counts", "state_sources"  # the others are by token
ALIGNMENT = 4  # int32s. Triton compiles a kernel anew for a tensor that does not start at a multiple of 16 bytes


class Inputs:
    """Holds the named fields of the batch, and a block table for each cache group."""

    def __init__(
        self, kernels: Kernels, limits: Limits, tokens_per_block: int, typed_positions: TypedPositions | None = None
    ) -> None:
        self._device, self._long_rope_after = kernels.device, limits.long_rope_after
        self._num_rows, self._typed_positions = limits.num_rows, typed_positions
        names = ["tokens", "positions", "rows"]
        names += ["rope_positions"] if limits.long_rope_after else []
        names += ["position_rows"] if typed_positions else []
        names += ["lengths"] if limits.model.is_encoder_only else []
        names += ["encoder_order", "encoder_rows", "encoder_lengths"] if limits.has_encoder else []
        names += [*BY_SEQUENCE, "state_targets"] if limits.num_states else []
        names += ["lora_slots"]  # last, because a step without adapters leaves it out of the upload
        self._buffer = kernels.zeros((len(names), _aligned(limits.max_num_tokens)), torch.int32)
        self._fields: dict[str, Tensor] = dict(zip(names, self._buffer, strict=True))
        self._fields["lora_slots"].fill_(NO_SLOT)
        self._padding = upload([[FIELDS[name]] for name in names], self._device, np.int32)
        width = -(-limits.model.max_seq_len // tokens_per_block)
        self.block_tables = kernels.zeros((len(limits.cache_groups), _aligned(limits.num_rows), width), torch.int32)

    def update_blocks(self, step: Step) -> None:
        """Writes the step's new blocks into the block tables."""
        if not step.new_blocks:
            return
        _, num_rows, width = self.block_tables.shape
        # A row may have changed hands within the step, and a dict lets the later entry win.
        by_place: dict[int, int] = {}
        for new in step.new_blocks:
            by_place.update(enumerate(new.blocks, (new.group * num_rows + new.row) * width + new.first))
        places, blocks = upload([list(by_place), list(by_place.values())], self._device)
        self.block_tables.view(-1).index_copy_(0, places, blocks.int())

    def fill(self, step: Step, size: int) -> None:
        """Writes the step's fields for `size` tokens, in one upload.

        The padding is written anew each step, since a stale position would corrupt its row's cache.
        """
        values = self._values(step)
        padded = [values[name] + [FIELDS[name]] * (size - len(values[name])) for name in self._fields if name in values]
        self._buffer[: len(padded), :size].copy_(upload(padded, self._device, np.int32))

    def keep(self, indexes: Tensor, size: int) -> None:
        """Makes a batch of only these tokens, padded to `size`. Its fields by sequence are no longer valid."""
        kept = self._buffer.index_select(1, indexes)
        if "encoder_order" in self._fields:  # it must count on without a gap
            kept[list(self._fields).index("encoder_order")] = self.field("encoder_order", len(indexes))
        self._buffer[:, : len(indexes)] = kept
        if size > len(indexes):
            self._buffer[:, len(indexes) : size] = self._padding

    def field(self, name: str, size: int) -> Tensor:
        return self._fields[name][:size]

    def batch(self, size: int, is_adapted: bool, is_decoding: bool) -> Batch:
        """Returns the first `size` tokens as the kernels take them. A layer swaps in its own group's block table."""
        return Batch(
            tokens=self.field("tokens", size),
            positions=self.field("positions", size),
            rows=self.field("rows", size),
            block_table=self.block_tables[0],
            lengths=self.field("lengths", size) if "lengths" in self._fields else None,
            rope_positions=self.field("rope_positions", size) if self._long_rope_after else None,
            lora_slots=self.field("lora_slots", size) if is_adapted else None,
            is_decoding=is_decoding,
            sequences=self._sequences(size) if "firsts" in self._fields else None,
            position_rows=self.field("position_rows", size) if self._typed_positions else None,
        )

    def cross_batch(self, size: int) -> Batch | None:
        """Returns the same tokens as cross-attention sees them, in a model with an encoder."""
        if "encoder_rows" not in self._fields:
            return None
        return Batch(
            tokens=self.field("tokens", size),
            positions=self.field("encoder_order", size),
            rows=self.field("encoder_rows", size),
            block_table=self.block_tables[-1],
            lengths=self.field("encoder_lengths", size),
        )

    def _sequences(self, size: int) -> Sequences:
        firsts, counts, sources = (self.field(name, min(size, self._num_rows)) for name in BY_SEQUENCE)
        return Sequences(firsts, counts, sources, self.field("state_targets", size))

    def _values(self, step: Step) -> dict[str, list[int]]:
        """Returns the values of each field that this model and this step use."""
        is_ragged = len(step.tokens) > len(step.rows)

        def spread(by_entry: list[int]) -> list[int]:
            return list(chain.from_iterable(map(repeat, by_entry, step.counts))) if is_ragged else by_entry

        def count_from(starts: list[int]) -> list[int]:
            if not is_ragged:
                return starts
            spans = zip(starts, step.counts, strict=True)
            return list(chain.from_iterable(range(start, start + count) for start, count in spans))

        values = {"tokens": step.tokens, "positions": count_from(step.starts), "rows": spread(step.rows)}
        if step.lora_slots:
            values["lora_slots"] = spread(step.lora_slots)
        if border := self._long_rope_after:  # in the RoPE table, the long angles follow the short ones
            entries = zip(step.starts, step.long_rope, strict=True)
            values["rope_positions"] = count_from([start + border * is_long for start, is_long in entries])
        if typed := self._typed_positions:
            texts = (step.tokens[start:stop] for start, stop in pairwise(accumulate(step.counts, initial=0)))
            values["position_rows"] = list(chain.from_iterable(map(typed.rows_of, texts, step.token_types)))
        if "lengths" in self._fields:
            values["lengths"] = spread(step.counts)
        if "encoder_rows" in self._fields:
            # Numbered through, the beams of one request look like one sequence, and share each read of its blocks.
            values["encoder_order"] = list(range(len(step.tokens)))
            values["encoder_rows"] = spread(step.encoder_rows)
            values["encoder_lengths"] = spread(step.encoder_lengths)
        if "firsts" in self._fields:
            values |= _states_of(step)
        return values


def _states_of(step: Step) -> dict[str, list[int]]:
    """Returns the fields of recurrent layers. A made-up step that names no states starts from zeros."""
    *firsts, num_tokens = accumulate(step.counts, initial=0)
    targets = [NO_STATE] * num_tokens
    for first, count, state in zip(firsts, step.sure_counts, step.states, strict=False):
        targets[first + count - 1] = state
    for index, state in step.kept_states.items():
        targets[index] = state
    sources = [state if start else NO_STATE for start, state in zip(step.starts, step.states, strict=False)]
    return {"firsts": firsts, "counts": step.counts, "state_sources": sources, "state_targets": targets}


def _aligned(count: int) -> int:
    return -(-count // ALIGNMENT) * ALIGNMENT
