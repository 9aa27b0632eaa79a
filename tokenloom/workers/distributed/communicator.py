"""Defines how tensors pass between ranks, and implements that over MPI. `nccl.py` does it over NCCL."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from tokenloom.workers.distributed.process_group import ProcessGroup


class Communicator(Protocol):
    """Moves tensors between the ranks of one executor."""

    def combine(self, addends: Tensor) -> tuple[Callable[[], object], Tensor]:
        """Prepares to sum the partial results of the tensor-parallel ranks of this pipeline stage.

        `addends` is [tp_size, tokens, width], and each rank fills the slice of its own `tp_rank`. It returns the call
        that does the exchange, and the slices whose sum is the total once that call has run.
        """

    def num_addends(self, tp_size: int) -> int:
        """Returns how many slices `combine` leaves to be added up."""

    def broadcast(self, tensor: Tensor) -> None:
        """Copies rank 0's tensor into that of every other rank."""

    def send(self, tensor: Tensor, rank: int) -> None: ...

    def receive(self, tensor: Tensor, rank: int) -> None: ...

    def close(self) -> None: ...


class HostCommunicator:
    """Passes tensors in host memory straight through MPI."""

    def __init__(self, world: ProcessGroup) -> None:
        self._world = world

    def combine(self, addends: Tensor) -> tuple[Callable[[], object], Tensor]:
        return self._world.all_gather(_bytes(addends)), addends

    def num_addends(self, tp_size: int) -> int:
        return tp_size

    def broadcast(self, tensor: Tensor) -> None:
        self._world.broadcast(_bytes(tensor))

    def send(self, tensor: Tensor, rank: int) -> None:
        self._world.send(_bytes(tensor), rank)

    def receive(self, tensor: Tensor, rank: int) -> None:
        self._world.receive(_bytes(tensor), rank)

    def close(self) -> None:
        pass


class StagedCommunicator(HostCommunicator):
    """Passes GPU tensors through a host copy, since NCCL refuses ranks that share a GPU. No graph can capture it."""

    def combine(self, addends: Tensor) -> tuple[Callable[[], object], Tensor]:
        return lambda: _staged(addends, lambda data: self._world.all_gather(data)()), addends

    def broadcast(self, tensor: Tensor) -> None:
        _staged(tensor, self._world.broadcast)

    def send(self, tensor: Tensor, rank: int) -> None:
        self._world.send(_bytes(span(tensor).cpu()), rank)

    def receive(self, tensor: Tensor, rank: int) -> None:
        _staged(tensor, lambda data: self._world.receive(data, rank))


def span(tensor: Tensor) -> Tensor:
    """Returns a flat view of all the memory under a tensor, including the padding of its rows."""
    return tensor.as_strided((len(tensor) * tensor.stride(0),), (1,))


def _bytes(tensor: Tensor) -> Any:
    return span(tensor).view(torch.uint8).numpy()


def _staged(tensor: Tensor, operation: Callable[[Any], None]) -> None:
    """Runs an MPI operation on a host copy of a tensor, and copies the result back."""
    copy = span(tensor).to("cpu", copy=True)
    operation(_bytes(copy))
    span(tensor).copy_(copy)
