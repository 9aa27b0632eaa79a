"""Keeps the residual of a forward pass, to which every block adds its update."""

from collections.abc import Callable

from torch import Tensor

from tokenloom.kernels.interface import Kernels, Norm

# Takes the ranks' addends [tp size, tokens, width], of which this rank fills its own. Returns the call that exchanges
# them among the ranks, and the addends to sum once that call has run.
Combine = Callable[[Tensor], tuple[Callable[[], object], Tensor]]


class Residual:
    """Adds updates to the residual and reads it through norms.

    An update is not added at once: it waits for the next `read`, whose one kernel both adds and norms.
    """

    def __init__(
        self, kernels: Kernels, values: Tensor, normed: Tensor, updates: Tensor, tp_rank: int, combine: Combine
    ) -> None:
        self._kernels = kernels
        self.values, self.normed = values, normed  # [tokens, hidden size]; `normed` is the result of the latest `read`
        self.update = updates[tp_rank]  # where this rank writes its addend of the next update
        self._exchange: Callable[[], object] | None
        self._exchange, self._addends = combine(updates) if len(updates) > 1 else (None, updates)
        self._pending: Tensor | None = None
        self._pending_norm: Norm | None = None
        self._is_read = False

    def resume(self) -> None:
        """Goes on from an earlier pass, which ended with the `read` that comes next. That one then runs no kernel."""
        self._is_read = True

    def add_update(self, norm: Norm | None = None) -> None:
        """Adds the sum of all ranks' `update`, or a norm of it. Every rank sums in one order, so all get equal bits."""
        self._pending, self._pending_norm = self._exchanged(), norm

    def set_update_aside(self, norm: Norm | None, aside: Tensor) -> None:
        """Writes the sum of all ranks' `update`, or a norm of it, to `aside`, and does not add it."""
        addends = self._exchanged()
        self._kernels.add_norm(addends[1:] if len(addends) > 1 else None, addends[0], norm, aside)

    def add_joint_update(self, norm: Norm | None, aside: Tensor, joint_norm: Norm) -> None:
        """Does as `add_update`, but joins the update with the one in `aside`, and adds the `joint_norm` of the two."""
        self._kernels.add_norm(self._exchanged(), aside, joint_norm, self.normed, norm)
        self._pending = self.normed[None]

    def scale(self, factor: Tensor) -> None:
        """Multiplies the residual, with all its updates, by a factor [1, 1]."""
        self.read(None)
        self._kernels.scale(self.values, factor)

    def read(self, norm: Norm | None) -> Tensor:
        """Returns the normed residual, or a copy of it if there is no norm. The next call overwrites the result."""
        if not self._is_read:
            self._kernels.add_norm(self._pending, self.values, norm, self.normed, self._pending_norm)
        self._pending, self._pending_norm, self._is_read = None, None, False
        return self.normed

    def _exchanged(self) -> Tensor:
        if self._exchange:
            self._kernels.call(self._exchange)
        return self._addends
