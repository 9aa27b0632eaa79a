"""How tensors pass between ranks, and the two ways of doing that through MPI."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from tokenloom.workers.distributed.process_group import ProcessGroup


class Communicator(Protocol):
    def combine(self, parts: Tensor) -> tuple[Callable[[], object], Tensor]:
        """Takes [parts, tokens, width], of which this rank fills its own slice.

        Returns the call that shares it within the stage, and the slices that then add up to the sum of all.
        """

    def num_addends(self, tp_size: int) -> int:
        """How many slices `combine` returns."""

    def broadcast(self, tensor: Tensor) -> None:
        """From rank 0 to all ranks."""

    def send(self, tensor: Tensor, rank: int) -> None: ...

    def receive(self, tensor: Tensor, rank: int) -> None: ...

    def close(self) -> None: ...


class HostCommunicator:
    def __init__(self, world: ProcessGroup) -> None:
        self._world = world

    def combine(self, parts: Tensor) -> tuple[Callable[[], object], Tensor]:
        return self._world.all_gather(_bytes(parts)), parts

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
    """Through a copy on the host, for ranks that share a GPU: NCCL refuses those. No graph can capture this."""

    def combine(self, parts: Tensor) -> tuple[Callable[[], object], Tensor]:
        return lambda: _staged(parts, lambda data: self._world.all_gather(data)()), parts

    def broadcast(self, tensor: Tensor) -> None:
        _staged(tensor, self._world.broadcast)

    def send(self, tensor: Tensor, rank: int) -> None:
        self._world.send(_bytes(span(tensor).cpu()), rank)

    def receive(self, tensor: Tensor, rank: int) -> None:
        _staged(tensor, lambda data: self._world.receive(data, rank))


def span(tensor: Tensor) -> Tensor:
    """All that lies under a tensor, with the padding of its rows, as a vector."""
    return tensor.as_strided((len(tensor) * tensor.stride(0),), (1,))


def _bytes(tensor: Tensor) -> Any:
    return span(tensor).view(torch.uint8).numpy()


def _staged(tensor: Tensor, operation: Callable[[Any], None]) -> None:
    copy = span(tensor).to("cpu", copy=True)
    operation(_bytes(copy))
    span(tensor).copy_(copy)
