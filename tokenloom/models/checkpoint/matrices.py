"""Puts a rank's matrices together from runs of a checkpoint's tensors, as floats or on their stored grids."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom.api.errors import ModelError
from tokenloom.kernels.formats import FLOAT32, StoredMatrix, WeightFormat
from tokenloom.kernels.quantizations import finer_format
from tokenloom.models.checkpoint.checkpoint import Checkpoint
from tokenloom.models.checkpoint.reader import Reader, common_dtype
from tokenloom.models.checkpoint.runs import Encoding, Run, Table, slabs
from tokenloom.models.matrix import FusedExperts, MatrixSetSpec, MatrixSpec
from tokenloom.models.spec import ModelSpec
from tokenloom.models.split import Axis, end_to_end, whole

logger = logging.getLogger("tokenloom")


class MatrixPlan(NamedTuple):
    """Says where one matrix comes from, and how it will be held. Making it reads a row of each quantised tensor."""

    matrix: MatrixSpec
    runs: list[Run]  # one for each of `matrix.outputs`
    encodings: list[Encoding | None]  # the grid that each run keeps, or None if it is handed over as floats
    dtype: torch.dtype  # of those floats
    format: WeightFormat | None  # what they are rounded to, if anything
    bias: str = "bias"  # the name of that parameter
    expert: Axis | None = None  # within a fused parameter

    @property
    def parts(self) -> list[tuple[Encoding | None, int]]:
        """The encoding and the number of stored outputs of each part that the kernels will be given."""
        pairs = [(encoding, run.shape[0]) for encoding, run in zip(self.encodings, self.runs, strict=True)]
        parts = [(key, sum(size for _, size in same)) for key, same in groupby(pairs, key=lambda pair: pair[0])]
        return [(parts[i][0], len(rows)) for i, rows in _reordered([size for _, size in parts], self.matrix.order)]


class MatrixReader:
    """Plans and reads matrices, for a rank that holds floats in `format`, or else in their stored types.

    `MatrixPlan.parts` tells the format and the scaling of a matrix before any weight is loaded.

    A quantised tensor keeps its grid, unless `format` asks for another. It is widened only where no kernel can take
    the grid: in a router, in a matrix that is applied backwards, and beside a gate or an expert with another grid.
    """

    def __init__(
        self, checkpoint: Checkpoint, spec: ModelSpec, format: WeightFormat | None, warns: bool = True
    ) -> None:
        self._model, self._spec, self._format = checkpoint.name, spec, format
        self._reader, self._has_warned = Reader(checkpoint, spec.names), not warns

    def plan(self, matrix: MatrixSpec) -> MatrixPlan:
        """Plans a layer's matrix, whose modules' names have the layer's number in them."""
        return self._settle([self._as_stored(matrix, self._spec.names.is_transposed and not matrix.is_table)])[0]

    def plan_set(self, matrices: MatrixSetSpec, number: int) -> list[MatrixPlan]:
        """Plans the members of a set in layer `number`. One kernel reads them all, so they get one format."""
        members, fused = [member.in_layer(number) for member in matrices.members], matrices.fused
        if fused is None or self._reader.find(first := members[0].outputs[0][0]):
            return self._settle([self._as_stored(each, self._spec.names.is_transposed) for each in members], True)
        fused = replace(fused, module=fused.module.format(number))
        if not self._reader.find(fused.module, fused.parameter):
            raise ModelError(f"{self._model} has no tensor {fused.module}.{fused.parameter} or {first}.weight")
        experts = zip(fused.experts.held, members, strict=True)
        return self._settle([self._fused_expert(fused, expert, member) for expert, member in experts], True)

    def plan_embedding_and_head(self, vocab: range) -> tuple[MatrixPlan, MatrixPlan]:
        """Plans the rows `vocab` of both tables. They are the same object if the checkpoint stores only one."""
        spec = self._spec
        modules = [spec.names.embedding, *filter(None, [spec.names.head])]
        if spec.tied_head:
            modules = [module for module in modules if self._reader.find(module)] or modules
        rows, width = Axis(spec.vocab_size, vocab), whole(spec.embedding_size or spec.hidden_size)
        plans = [self._as_stored(MatrixSpec([(module, rows)], width, is_table=True)) for module in modules]
        for i in range(0 if spec.tied_head else 1, len(plans)):
            plans[i] = plans[i]._replace(format=finer_format(self._format))
        plans = [self._settle([plan])[0] for plan in plans]
        return plans[0], plans[-1]

    def read(self, plan: MatrixPlan) -> list[StoredMatrix]:
        """Returns the parts of a matrix, in the kernels' order. There are several only if its runs differ in format."""
        matrix, first = plan.matrix, plan.runs[0]
        if matrix.is_table:
            dtype = plan.format.dtype if plan.format and not plan.format.is_quantized else None
            return [first.table() if plan.encodings[0] else StoredMatrix.from_floats(first.floats(dtype), plan.format)]
        by_encoding = groupby(zip(plan.encodings, plan.runs, strict=True), key=lambda pair: pair[0])
        parts = [self._joined(plan, [run for _, run in same], encoding) for encoding, same in by_encoding]
        if matrix.order is not None:
            parts = [_picked(parts[i], rows) for i, rows in _reordered([x.shape[0] for x in parts], matrix.order)]
        (_, size), *finer = matrix.formats_at_load(plan.format)
        if not finer or any(plan.encodings):
            return parts
        return [parts[0].cut(slice(size)), StoredMatrix.from_floats(parts[0].values[size:], finer[0][0])]

    def read_bias(self, plan: MatrixPlan) -> Tensor | None:
        if not plan.matrix.has_bias:
            return None
        leading = [plan.expert] if plan.expert else []
        runs = [self._reader.read(module, *leading, axis, parameter=plan.bias) for module, axis in plan.matrix.outputs]
        return plan.matrix.join([run.flatten() for run in runs])

    def _as_stored(self, matrix: MatrixSpec, is_transposed: bool = False) -> MatrixPlan:
        runs = [self._reader.run(*each, matrix.inputs, is_transposed=is_transposed) for each in matrix.outputs]
        return MatrixPlan(matrix, runs, [run.encoding for run in runs], runs[0].dtype, self._format)

    def _fused_expert(self, fused: FusedExperts, expert: int, matrix: MatrixSpec) -> MatrixPlan:
        count, (size, held) = len(matrix.outputs), matrix.outputs[0][1]  # a gate and an up projection are cut alike
        if fused.is_interleaved and count > 1:
            axes, order = [Axis(size, held).scaled(count)], torch.arange(count * len(held)).view(-1, count).T.flatten()
        else:
            axes, order = end_to_end([Axis(size, held)] * count), None
        own = Axis(fused.experts.size, range(expert, expert + 1))
        runs = [
            self._reader.run(fused.module, x, matrix.inputs, fused.parameter, own, fused.is_transposed) for x in axes
        ]
        matrix = replace(matrix, outputs=[(fused.module, axis) for axis in axes], order=order)
        encodings = [run.encoding for run in runs]
        return MatrixPlan(matrix, runs, encodings, runs[0].dtype, self._format, f"{fused.parameter}_bias", own)

    def _settle(self, plans: list[MatrixPlan], is_set: bool = False) -> list[MatrixPlan]:
        """Decides whether the runs of a matrix, or of a whole set, keep their grids, and the type of the others."""
        matrix, format = plans[0].matrix, plans[0].format
        stored = {encoding for plan in plans for encoding in plan.encodings}
        if matrix.at_least or matrix.is_reversed:
            keeps = False
        elif format and format.is_quantized:
            keeps = len(stored) == 1 and all(each and each.format in (format, self._format) for each in stored)
        else:
            keeps = len(stored) == 1 or not (matrix.gated or is_set)  # one kernel reads all runs of those two
            if not keeps:
                self._warn_of_widening(matrix)
        if not keeps:
            plans = [plan._replace(encodings=[None] * len(plan.runs)) for plan in plans]
        runs = (pair for plan in plans for pair in zip(plan.encodings, plan.runs, strict=True))
        dtype = common_dtype(run.dtype for encoding, run in runs if not encoding)
        return [plan._replace(dtype=dtype, format=None if matrix.at_least else format) for plan in plans]

    def _joined(self, plan: MatrixPlan, runs: list[Run], encoding: Encoding | None) -> StoredMatrix:
        if encoding:
            return StoredMatrix.joined([run.read(rows) for run in runs for rows in slabs(run.shape)])
        # Floats are mapped once, and joined only a slab at a time, as the kernels pack them.
        tables = (run.floats(plan.dtype) for run in runs)
        table = Table.joined([x if run.encoding else Table.of(x[:]) for run, x in zip(runs, tables, strict=True)])
        if plan.matrix.at_least == "float32":
            return StoredMatrix(FLOAT32, table[:], is_exact=True)
        if plan.matrix.is_reversed:
            return StoredMatrix.from_floats(table[:].T, plan.format)
        return StoredMatrix.from_floats(table, plan.format)

    def _warn_of_widening(self, matrix: MatrixSpec) -> None:
        if not self._has_warned:
            logger.warning(
                "%s has different formats among %s and the matrices that one kernel runs with it. Such matrices are "
                "held as floats, and take more memory than in the checkpoint",
                self._model,
                matrix.outputs[0][0],
            )
        self._has_warned = True


def _reordered(sizes: list[int], order: Tensor | None) -> Iterator[tuple[int, Tensor]]:
    """Orders the rows of parts that lie end to end. Yields each run from one part, as that part and its rows."""
    order, starts = torch.arange(sum(sizes)) if order is None else order, list(accumulate(sizes, initial=0))
    owners, counts = torch.bucketize(order, torch.tensor(starts[1:]), right=True).unique_consecutive(return_counts=True)
    for owner, rows in zip(owners.tolist(), order.split_with_sizes(counts.tolist()), strict=True):
        yield owner, rows - starts[owner]


def _picked(part: StoredMatrix, rows: Tensor) -> StoredMatrix:
    return part.map_rows(lambda tensor: tensor[rows])
