"""From a model's name and a config to a rank that is sized for its machine and warmed up.

Whatever can fail runs under `World.together`, so the ranks either all come up or all raise.
"""

import socket
from collections.abc import Callable

import torch

from tokenloom.api.config import ExecutorConfig, ParallelConfig
from tokenloom.kernels.interface import Kernels
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.decoder import Decoder
from tokenloom.models.families import describe
from tokenloom.models.sharding import Shard
from tokenloom.models.weights import WeightLoader
from tokenloom.sampling.settings import Decoding, Sampling, Stops, Wanted
from tokenloom.workers import host, sizing
from tokenloom.workers.runner import ModelRunner
from tokenloom.workers.stage import Stage
from tokenloom.workers.step import RowStart, Step
from tokenloom.workers.world import World


def load_rank(model: str, config: ExecutorConfig, world: World, report: Callable[[str], None]) -> ModelRunner | Stage:
    """Rank 0 gets a runner, and every other rank a stage to follow it with."""
    num_parts, num_stages = (config.parallel_config or ParallelConfig()).sizes_in(world.size)
    world.arrange(num_parts)
    num_neighbours, num_threads = _share_host(world)
    num_threads = config.num_threads or num_threads
    # Beside the CPU kernels torch only moves data, and a pool of its own would spin on their cores.
    torch.set_num_threads(num_threads if config.kernels == "reference" else 1)

    def inspect() -> tuple[Shard, Kernels, WeightLoader, list[int]]:
        checkpoint = Checkpoint(model, report)
        spec = describe(checkpoint)
        if (config.max_seq_len or 0) > spec.max_positions:
            raise config.invalid("max_seq_len", f"{model} has only {spec.max_positions} positions")
        shard = Shard(spec, num_parts, world.rank % num_parts, num_stages, num_stages - 1 - world.rank // num_parts)
        # The first check comes before a download that would be in vain.
        sizing.check_fit(model, 2 * spec.num_matrix_weights * num_neighbours // world.size, "at least ")
        kernels = _make_kernels(config, num_threads)
        loader = WeightLoader(checkpoint, shard, kernels, getattr(torch, config.dtype) if config.dtype else None)
        sizing.check_fit(model, loader.num_bytes() * num_neighbours // world.size)
        return shard, kernels, loader, checkpoint.eos_token_ids

    shard, kernels, loader, eos_token_ids = world.together(inspect)
    report(f"Loading {model}")
    weights, cache = world.together(loader.load), config.kv_cache_config
    num_blocks = world.together(lambda: sizing.affordable_blocks(shard, cache, kernels, num_neighbours))
    limits = sizing.choose_limits(shard, config, min(world.exchange(num_blocks, int)), eos_token_ids)

    def allocate() -> ModelRunner | Stage:
        decoder = Decoder(shard, weights, kernels, limits.max_num_tokens, limits.model.max_seq_len, cache.window_of)
        stage = Stage(decoder, kernels, world, limits, cache.tokens_per_block)
        return stage if world.rank else ModelRunner(stage)

    loaded = world.together(allocate)
    report("Preparing kernels; the first run on a machine compiles them")
    _warm_up(loaded)
    host.return_freed_memory()
    return loaded


def _share_host(world: World) -> tuple[int, int]:
    """How many ranks this host has, and this rank's share of the cores that its launcher has left it."""
    name, cpus = socket.gethostname(), host.allowed_cpus()
    neighbours = [theirs for where, theirs in world.exchange((name, cpus), tuple[str, set[int]]) if where == name]
    return len(neighbours), max(1, host.num_cores() // sum(not cpus.isdisjoint(theirs) for theirs in neighbours))


def _make_kernels(config: ExecutorConfig, num_threads: int) -> Kernels:
    if config.kernels == "reference":
        from tokenloom.kernels.reference import ReferenceKernels

        return ReferenceKernels()
    from tokenloom.kernels.cpu.backend import CpuKernels

    return CpuKernels(num_threads)


def _warm_up(loaded: ModelRunner | Stage) -> None:
    """Runs every kernel once, so that none compiles during a request. The block that it writes is not yet in use."""
    decoding = Decoding(1, Stops(2), Sampling(), Wanted(num_top=1, prompt_log_probs=True))
    step = Step([0], [0], [1], [0], [0], [(0, [0])], [RowStart(0, decoding, 0, [0])], [(0, 0, [0])])
    if isinstance(loaded, Stage):
        loaded.run_unsampled(step)
    else:
        loaded.forward(step)
        loaded.sample(step)
