"""Chooses a rank's device, and works out its share of the cores and the memory."""

import socket
from dataclasses import dataclass

import torch

from tokenloom.api.config import ExecutorConfig, ParallelConfig
from tokenloom.api.errors import WorkerError
from tokenloom.workers.distributed.process_group import ProcessGroup
from tokenloom.workers.startup import resources

OLDEST_GPU = 8, 0  # Ampere
OLDEST_WITH_FP8 = 89  # Ada
CPU = torch.device("cpu")


@dataclass(frozen=True)
class RankDevice:
    """Describes where a rank runs, and what it shares with other ranks."""

    device: torch.device
    kernels: str
    num_threads: int
    num_sharers: int  # the ranks that take from the same memory, this one included
    has_own_device: bool  # whether no two ranks share a GPU; it is the same on all ranks
    is_one_host: bool

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def is_like_gpu(self) -> bool:
        """Says whether it is a GPU, or a host that stands in for one in Triton's interpreter or a simulator."""
        return self.is_gpu or self.kernels == "cuda"

    @property
    def has_fp8_units(self) -> bool:
        if self.device.type == "cuda":
            major, minor = torch.cuda.get_device_capability(self.device)
            return 10 * major + minor >= OLDEST_WITH_FP8
        if not self.is_like_gpu:
            return False
        from tokenloom.kernels.cuda.target import target

        return target().capability >= OLDEST_WITH_FP8

    def has_faulted(self) -> bool:
        """Waits for the device, and says whether a CUDA fault has spoilt the context, which then fails every call."""
        try:
            if self.is_gpu:
                torch.cuda.current_stream(self.device).synchronize()
        except RuntimeError:
            return True
        return False

    def free_memory(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0] if self.is_gpu else resources.free_memory()

    def gpu_memory_held(self) -> int:
        return torch.cuda.memory_reserved(self.device) if self.is_gpu else 0


def open_rank_device(config: ExecutorConfig, world: ProcessGroup) -> RankDevice:
    """Chooses this rank's device, and makes it and a new stream current on this thread. All ranks call it together."""
    name, cpus = socket.gethostname(), resources.allowed_cpus()
    hosts = world.exchange((name, cpus), tuple[str, set[int]])
    neighbours = [rank for rank, (where, _) in enumerate(hosts) if where == name]
    num_threads = max(1, resources.num_cores() // sum(not cpus.isdisjoint(hosts[rank][1]) for rank in neighbours))

    ids = (config.parallel_config or ParallelConfig()).device_ids
    index = ids[world.rank % len(ids)] if ids else None
    device = world.together(lambda: _open_device(config, index, neighbours.index(world.rank)))
    kernels = config.kernels or device.type
    # Ranks may number GPUs differently, so they compare UUIDs. Triton's interpreter has none, and uses `device_ids`.
    identity = str(torch.cuda.get_device_properties(device).uuid) if device != CPU else f"{name} {index}"
    others = world.exchange((device.type, identity), tuple[str, str])
    if len({kind for kind, _ in others}) > 1:
        raise WorkerError('Only some ranks have a GPU: give every rank one, or set device="cpu"')
    return RankDevice(
        device=device,
        kernels=kernels,
        num_threads=config.num_threads or num_threads,
        num_sharers=len(neighbours) if device == CPU else others.count((device.type, identity)),
        has_own_device=(device != CPU or kernels == "cuda") and len(set(others)) == world.size,
        is_one_host=len(neighbours) == world.size,
    )


def _open_device(config: ExecutorConfig, index: int | None, rank_on_host: int) -> torch.device:
    """Opens the device that the config asks for, or else the best there is. `index` comes from `device_ids`."""
    if config.device == "cpu" and config.kernels == "cuda":
        from tokenloom.kernels.cuda.target import runs_on_host

        if not runs_on_host():
            raise config.invalid("kernels", 'with device="cpu" they need Triton\'s interpreter: set TRITON_INTERPRET=1')
        return CPU
    if config.device == "cpu" or (config.device is None and config.kernels in ("cpu", "reference")):
        return CPU
    if not torch.cuda.is_available():
        if config.device is None and config.kernels is None:
            return CPU
        why = "torch finds no GPU" if torch.version.cuda else f"torch {torch.__version__} was built without CUDA"
        raise config.invalid("device" if config.device else "kernels", why)

    count, named = torch.cuda.device_count(), torch.device(config.device or "cuda").index
    device = torch.device("cuda", next(each for each in (index, named, rank_on_host % count) if each is not None))
    if device.index >= count:
        why = f"this process sees {count} GPU(s)"
        raise config.invalid("device", why) if index is None else WorkerError(f"device_ids holds {index}, and {why}")
    if config.kernels != "reference" and (capability := torch.cuda.get_device_capability(device)) < OLDEST_GPU:
        raise WorkerError(
            f"{torch.cuda.get_device_name(device)} has compute capability {capability[0]}.{capability[1]}, "
            'and the CUDA kernels need 8.0: set device="cpu", or device="cuda" with kernels="reference"'
        )
    torch.cuda.set_device(device)
    torch.cuda.set_stream(torch.cuda.Stream(device))  # the default stream cannot be captured
    return device
