"""What the loader needs of a tensor that a checkpoint stores quantised, whatever its layout in the file."""

from typing import Protocol

from tokenloom.kernels.formats import StoredMatrix, WeightFormat


class EncodedTensor(Protocol):
    """A quantised matrix, or one matrix of every expert. `Checkpoint.encoded` has them by their names as floats."""

    @property
    def shape(self) -> tuple[int, ...]:
        """[outputs, inputs] or [experts, outputs, inputs], even where the family stores floats transposed."""

    @property
    def format(self) -> WeightFormat: ...

    def read(self, rows: range, expert: int | None = None) -> StoredMatrix:
        """Returns adjacent outputs, at least one, with all their inputs. Every call gives the same scaling."""
