"""A float for each token of the vocabulary, kept only for the sampler's rows that need one."""

from torch import Tensor

from tokenloom.kernels.interface import Kernels


class VocabRows:
    """Lends rows of one table to the sampler's rows.

    The table doubles when it is full, and never shrinks. Its first row is nobody's, so that 0 can mean none.
    """

    def __init__(self, kernels: Kernels, num_rows: int, vocab_size: int) -> None:
        self._kernels, self._max_size = kernels, num_rows + 1
        self.table = kernels.zeros((1, vocab_size))
        self.index: dict[int, int] = {}  # by the sampler's row: its row of the table
        self._free: list[int] = []

    def of(self, row: int) -> Tensor:
        return self.table[self.index[row]]

    def assign(self, row: int, is_needed: bool) -> int:
        """Gives a sampler's row that changes hands a row of the table, if it needs one, and returns its index or 0.

        The row still has the values of its last user.
        """
        if row in self.index:
            self._free.append(self.index.pop(row))
        if not is_needed:
            return 0
        if not self._free:
            self._grow()
        self.index[row] = self._free.pop()
        return self.index[row]

    def _grow(self) -> None:
        old = self.table
        self.table = self._kernels.zeros((min(2 * len(old), self._max_size), old.shape[1]))
        self.table[: len(old)] = old
        self._free = list(reversed(range(len(old), len(self.table))))
