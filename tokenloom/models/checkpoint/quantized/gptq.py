"""GPTQ and AWQ, which store a matrix as [inputs, outputs] in words of 32 bits, with a zero point for each group."""

from functools import cached_property, partial

import torch
from torch import Tensor

from tokenloom.kernels.formats import FLOAT_FORMATS, WHOLE_ROW, StoredMatrix
from tokenloom.models.checkpoint.quantized.settings import Settings
from tokenloom.models.checkpoint.quantized.stored import (
    ALL,
    INTEGER_GRIDS,
    Layout,
    Parts,
    count_of,
    covering,
    unpack,
    unpack_rows,
)

AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # which nibble of a word has each of eight adjacent outputs


def gptq_layouts(settings: Settings) -> list[Layout]:
    """Returns the layout of a GPTQ config, and those that its field `dynamic` gives some modules."""
    field = "checkpoint_format" if settings.get("checkpoint_format") else "format"
    is_v1 = settings.choice(field, ["gptq", "gptq_v2"], "gptq") == "gptq"
    settings.choice("pack_dtype", ["int32"], "int32")
    settings.forbid("is_marlin_format", "only GPTQ's own layout is read")
    settings.forbid("rotation", "it needs the activations to be rotated")
    settings.forbid("adapter", "its corrections would be left out")
    dynamic = settings.within("dynamic")
    changes = [dynamic.within(pattern) for pattern, fields in dynamic.fields.items() if fields]
    variants = [settings, *(Settings(each.model, each.path, settings.fields | each.fields) for each in changes)]
    is_symmetric = all(each.get("sym", True) for each in variants)

    def layout(each: Settings) -> Layout:
        bits, group = each.choice("bits", [*INTEGER_GRIDS]), each.group("group_size", 128)
        if group != WHOLE_ROW and not each.get("static_groups"):
            each.forbid("desc_act", "with act-order, the inputs that share a scale are not adjacent")
        return partial(GptqMatrix, bits=bits, group=group, is_v1=is_v1, is_symmetric=is_symmetric)

    return list(map(layout, variants))


def awq_layouts(settings: Settings) -> list[Layout]:
    settings.choice("bits", [4], 4)
    for field in "version", "format", "checkpoint_format":
        settings.choice(field, ["gemm"], "gemm")
    if str(settings.get("backend")).lower() == "llm-awq":
        settings.refuse("backend", "only AutoAWQ's layout is read")
    return [partial(AwqMatrix, group=settings.group("group_size", 128))]


class _ByInput:
    """What the two share: `scales` [groups, outputs], and `qzeros` with adjacent outputs in a word."""

    def __init__(self, parts: Parts, shape: tuple[int, int], bits: int, group: int) -> None:
        self._parts, self.shape, self.format, self._group = parts, shape, INTEGER_GRIDS[bits], group
        self._num_groups = count_of(shape[1], group)
        parts.require("qzeros", [torch.int32], [self._num_groups, count_of(shape[0], 32 // bits)])
        parts.require("scales", FLOAT_FORMATS, [self._num_groups, shape[0]])

    def _scales(self, rows: range) -> Tensor:
        columns = slice(rows.start, rows.stop)
        return self._parts.read_as("scales", [self._num_groups, self.shape[0]], ALL, columns).T.contiguous()

    def _outputs(self, part: str, height: int, rows: range, order: tuple[int, ...] | None = None) -> Tensor:
        """Returns the codes [rows, height] of a part that has adjacent outputs in a word."""
        per_word = 32 // self.format.bits
        words, own = covering(rows, per_word)
        packed = self._parts.read_as(part, [height, count_of(self.shape[0], per_word)], ALL, words)
        return unpack_rows(packed.T, self.format.bits, order)[own]


class GptqMatrix(_ByInput):
    """A matrix whose `qweight` has adjacent inputs in a word."""

    def __init__(self, parts: Parts, bits: int, group: int, is_v1: bool, is_symmetric: bool) -> None:
        num_words, outputs = parts.describe("qweight", [torch.int32], ndim=2).shape
        super().__init__(parts, (outputs, num_words * 32 // bits), bits, group)
        self._is_v1, self._is_symmetric = is_v1, is_symmetric
        if parts.has("g_idx"):
            parts.describe("g_idx", [torch.int32, torch.int64], ndim=1)

    def read(self, rows: range, expert: int | None = None) -> StoredMatrix:
        zeros = self._zeros(rows) if self._needs_zeros else None
        values = unpack(self._parts.read("qweight", ALL, slice(rows.start, rows.stop)).T, self.format.bits)
        return StoredMatrix(self.format, values, self._scales(rows), zeros, self._group)

    @cached_property
    def _needs_zeros(self) -> bool:
        """Whether the zero points say anything. At the first read, it checks what the config has promised."""
        parts = self._parts
        parts.require_inputs_in_order("g_idx", self._group)
        if self._is_symmetric and (self._zeros(range(self.shape[0])) != self.format.middle).any():
            version = "gptq" if self._is_v1 else "gptq_v2"
            parts.mismatch(f"{parts.stem}qzeros does not fit sym=True and checkpoint_format={version!r}")
        return not self._is_symmetric

    def _zeros(self, rows: range) -> Tensor:
        """Version 1 stores one less than each zero point, and wraps around."""
        return (self._outputs("qzeros", self._num_groups, rows) + int(self._is_v1)) & ((1 << self.format.bits) - 1)


class AwqMatrix(_ByInput):
    """A matrix whose `qweight` has adjacent outputs in a word."""

    def __init__(self, parts: Parts, group: int) -> None:
        inputs, num_words = parts.describe("qweight", [torch.int32], ndim=2).shape
        super().__init__(parts, (8 * num_words, inputs), 4, group)

    def read(self, rows: range, expert: int | None = None) -> StoredMatrix:
        values = self._outputs("qweight", self.shape[1], rows, AWQ_PLACES)
        zeros = self._outputs("qzeros", self._num_groups, rows, AWQ_PLACES)
        return StoredMatrix(self.format, values, self._scales(rows), zeros, self._group)
