"""Passes tensors between ranks that each have a GPU. Under Triton's interpreter Gloo stands in for NCCL."""

import socket
import tempfile
from collections.abc import Callable
from functools import partial

from torch import Tensor, distributed

from tokenloom.api.errors import WorkerError
from tokenloom.workers.distributed.communicator import span
from tokenloom.workers.distributed.process_group import ProcessGroup
from tokenloom.workers.startup.rank_device import RankDevice


class NcclCommunicator:
    """Implements `Communicator` with `torch.distributed`."""

    def __init__(self, world: ProcessGroup, rank_device: RankDevice, tp_size: int, *, in_rank_order: bool) -> None:
        """Joins the other ranks. With `in_rank_order`, `combine` gathers the addends instead of reducing them.

        That keeps the bits, since an all-reduce over more than two ranks adds in an order that depends on the batch.
        """
        if any(world.exchange(distributed.is_initialized(), bool)):
            raise WorkerError("The ranks need torch.distributed, which this program or another executor is using")
        self._tp_rank, self._gathers = world.rank % tp_size, in_rank_order and tp_size > 2
        self._folder = (
            tempfile.TemporaryDirectory(prefix="tokenloom-") if rank_device.is_one_host and not world.rank else None
        )
        distributed.init_process_group(
            "nccl" if rank_device.is_gpu else "gloo",
            store=self._open_store(world, rank_device.is_one_host),
            rank=world.rank,
            world_size=world.size,
            device_id=rank_device.device if rank_device.is_gpu else None,
        )
        self._stage = distributed.new_subgroups(tp_size)[0] if 1 < tp_size < world.size else None

    def combine(self, addends: Tensor) -> tuple[Callable[[], object], Tensor]:
        mine = span(addends).chunk(len(addends))[self._tp_rank]
        if self._gathers:
            return partial(distributed.all_gather_into_tensor, span(addends), mine, self._stage), addends
        return partial(distributed.all_reduce, mine, group=self._stage), addends[self._tp_rank, None]

    def num_addends(self, tp_size: int) -> int:
        return tp_size if self._gathers else 1

    def broadcast(self, tensor: Tensor) -> None:
        distributed.broadcast(span(tensor), 0)

    def send(self, tensor: Tensor, rank: int) -> None:
        distributed.send(span(tensor), rank)

    def receive(self, tensor: Tensor, rank: int) -> None:
        distributed.recv(span(tensor), rank)

    def close(self) -> None:
        distributed.destroy_process_group()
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
