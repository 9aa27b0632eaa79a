"""Finds out how each of a rank's matrices will be encoded, without loading it."""

from tokenloom.kernels.formats import WeightFormat
from tokenloom.kernels.quantizations import finer_format
from tokenloom.models.blocks.base import BlockSpec
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.checkpoint.matrices import MatrixPlan, MatrixReader
from tokenloom.models.checkpoint.runs import Encoding
from tokenloom.models.matrix import MatrixSpec
from tokenloom.models.sharding import Shard

Part = tuple[Encoding | None, int]  # adjacent outputs that have one encoding, and their number


class Encodings:
    """Gives None for floats, and an encoding without a scaling for floats that are rounded at load.

    Only a quantised checkpoint is looked at, since its layers may differ, and so may the parts of one matrix.
    """

    def __init__(self, checkpoint: Checkpoint, shard: Shard, format: WeightFormat | None) -> None:
        self._shard, self._format = shard, format
        self._reader = MatrixReader(checkpoint, shard.spec, format, warns=False) if checkpoint.is_quantized else None

    def of_parts(self, matrix: MatrixSpec, number: int = 0) -> list[Part]:
        """Returns the parts of a matrix in layer `number`."""
        if self._reader:
            return _parts_of(self._reader.plan(matrix.in_layer(number)))
        return _rounded(matrix, None if matrix.at_least else self._format)

    def of_member(self, member: MatrixSpec, block: BlockSpec, number: int) -> Encoding | None:
        """Returns the encoding of the block's set that has this first member."""
        if not self._reader:
            return _at_load(self._format)
        sets = block.matrix_sets(self._shard.split).values()
        matrices = next(each for each in sets if each.members[0].outputs == member.outputs)
        return _parts_of(self._reader.plan_set(matrices, number)[0])[0][0]

    def of_embedding_and_head(self) -> tuple[Encoding | None, Encoding | None]:
        if self._reader:
            embedding, head = (
                _parts_of(plan)[0][0] for plan in self._reader.plan_embedding_and_head(self._shard.vocab)
            )
            return embedding, head
        head = _at_load(finer_format(self._format))
        return head if self._shard.spec.tied_head else _at_load(self._format), head


def _parts_of(plan: MatrixPlan) -> list[Part]:
    return plan.parts if any(plan.encodings) else _rounded(plan.matrix, plan.format)


def _rounded(matrix: MatrixSpec, format: WeightFormat | None) -> list[Part]:
    return [(_at_load(own), size) for own, size in matrix.formats_at_load(format)]


def _at_load(format: WeightFormat | None) -> Encoding | None:
    return Encoding(format, None) if format and format.is_quantized else None
