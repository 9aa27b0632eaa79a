"""Passes tensors between ranks that each have a GPU. Under Triton's interpreter Gloo stands in for NCCL."""

import socket
import tempfile
from collections.abc import Callable
from typing import Any

from torch import Tensor, distributed

from tokenloom.workers.distributed.communicator import span
from tokenloom.workers.distributed.process_group import ProcessGroup
from tokenloom.workers.startup.rank_device import RankDevice


class NcclCommunicator:
    """Implements `Communicator` with back ends of `torch.distributed` that it makes itself.

    It leaves the default process group alone, so a launched program such as a trainer may have one of its own.
    """

    def __init__(self, world: ProcessGroup, rank_device: RankDevice, tp_size: int, *, in_rank_order: bool) -> None:
        """Joins the other ranks. With `in_rank_order`, `combine` gathers the addends instead of reducing them.

        That keeps the bits, since an all-reduce over more than two ranks adds in an order that depends on the batch.
        """
        stage, self._tp_rank = divmod(world.rank, tp_size)
        self._gathers = in_rank_order and tp_size > 2
        self._folder = (
            tempfile.TemporaryDirectory(prefix="tokenloom-") if rank_device.is_one_host and not world.rank else None
        )
        store = self._open_store(world, rank_device.is_one_host)

        def join(name: str, rank: int, size: int) -> Any:
            backend = distributed.ProcessGroupNCCL if rank_device.is_gpu else distributed.ProcessGroupGloo
            return backend(distributed.PrefixStore(name, store), rank, size)  # type: ignore[call-arg]

        self._all = join("all", world.rank, world.size)
        self._stage = join(f"stage {stage}", self._tp_rank, tp_size) if 1 < tp_size < world.size else self._all

    def combine(self, addends: Tensor) -> tuple[Callable[[], object], Tensor]:
        mine = span(addends).chunk(len(addends))[self._tp_rank]
        if self._gathers:
            return lambda: self._stage._allgather_base(span(addends), mine).wait(), addends
        return lambda: self._stage.allreduce([mine]).wait(), addends[self._tp_rank, None]

    def num_addends(self, tp_size: int) -> int:
        return tp_size if self._gathers else 1

    def broadcast(self, tensor: Tensor) -> None:
        self._all.broadcast(span(tensor), 0).wait()

    def send(self, tensor: Tensor, rank: int) -> None:
        self._all.send([span(tensor)], rank, 0).wait()

    def receive(self, tensor: Tensor, rank: int) -> None:
        self._all.recv([span(tensor)], rank, 0).wait()

    def close(self) -> None:
        if self._stage is not self._all:
            self._stage.shutdown()
        self._all.shutdown()
        del self._stage, self._all  # and with them the store, which writes to its file as it goes
        if self._folder:
            self._folder.cleanup()

    def _open_store(self, world: ProcessGroup, is_one_host: bool) -> distributed.Store:
        """Opens the store through which the ranks find each other: a file on one host, or else a port of rank 0."""
        if is_one_host:
            folder = world.exchange(self._folder.name if self._folder else "", str)[0]
            return distributed.FileStore(f"{folder}/store", world.size)
        name = socket.gethostname()
        server = None if world.rank else distributed.TCPStore(name, 0, world.size, True, wait_for_workers=False)
        name, port = world.exchange((name, server.port if server else 0), tuple[str, int])[0]
        return server or distributed.TCPStore(name, port, world.size)
