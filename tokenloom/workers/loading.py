"""From a model's name and a config to a rank that is sized for its machine and warmed up.

Whatever can fail on one rank alone runs under `World.together`, so the ranks either all come up or all raise.
"""

import os
from itertools import count

import torch
from msgspec.structs import replace

from tokenloom.api.config import ExecutorConfig, ParallelConfig
from tokenloom.api.errors import ModelError, WorkerError
from tokenloom.api.model_info import ModelInfo
from tokenloom.kernels.interface import Kernels
from tokenloom.kernels.outcomes import NO_SLOT
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.decoder import Decoder
from tokenloom.models.lora.install import add_banks
from tokenloom.models.sharding import Shard, share
from tokenloom.models.spec_cache import cached_spec
from tokenloom.models.weights import WeightLoader
from tokenloom.sampling.settings import Decoding, Sampling, Stops, Wanted
from tokenloom.workers import host, sizing
from tokenloom.workers.links import HostLinks, Links, StagedLinks
from tokenloom.workers.runner import ModelRunner
from tokenloom.workers.seat import Seat, take_seat
from tokenloom.workers.stage import Stage
from tokenloom.workers.step import NUM_ADAPTER_SLOTS, Limits, Report, RowStart, Source, Step
from tokenloom.workers.world import World

SMALLER_STEPS = "lower max_num_tokens or max_batch_size, or raise tensor_parallel_size"


def load_rank(model: str, config: ExecutorConfig, world: World, report: Report) -> ModelRunner | Stage:
    """Rank 0 gets a runner, and every other rank a stage to follow it with."""
    num_parts, num_stages = (config.parallel_config or ParallelConfig()).sizes_in(world.size)
    world.arrange(num_parts)
    seat, cache = take_seat(config, world), config.kv_cache_config
    # Beside our own kernels torch only moves data, and a pool of its own would spin on their cores.
    torch.set_num_threads(seat.num_threads if seat.kernels == "reference" else 1)

    def inspect() -> tuple[Shard, Kernels, WeightLoader, Limits]:
        checkpoint = Checkpoint(model, report)
        spec, max_seq_len = sizing.within_config(cached_spec(checkpoint), config, model)
        shard = Shard(spec, num_parts, world.rank % num_parts, num_stages, num_stages - 1 - world.rank // num_parts)
        # The first check comes before a download that would be in vain.
        least = spec.num_matrix_weights * (1 if config.quantization else 2)
        sizing.check_fit(model, least // world.size, seat, "at least ")
        kernels, weight_dtype = _make_kernels(config, seat, checkpoint, world)
        loader = WeightLoader(checkpoint, shard, kernels, torch.int8 if config.quantization else weight_dtype)
        sizing.check_fit(model, loader.num_bytes() // world.size, seat)
        dtype = str(kernels.dtype).removeprefix("torch.")
        info = ModelInfo(
            spec.vocab_size,
            max_seq_len,
            checkpoint.eos_token_ids,
            str(seat.device),
            dtype,
            model,
            config.max_beam_width,
            spec.start_token_id,
        )
        return shard, kernels, loader, sizing.first_limits(shard, config, seat, info)

    shard, kernels, loader, limits = world.together(inspect)
    links = _make_links(config, seat, world, num_parts)
    report(f"Loading {model}")

    @sizing.needing_memory("the weights and a step's buffers", SMALLER_STEPS, seat)
    def allocate() -> tuple[Stage, ModelRunner | Stage]:
        sizes = limits.max_num_tokens, limits.model.max_seq_len
        num_layers, done = len(shard.layers) + (shard.spec.encoder.num_layers if shard.spec.encoder else 0), count(1)
        weights = loader.load(lambda: report("Layers", next(done), num_layers))
        add_banks(kernels, weights, NUM_ADAPTER_SLOTS, config.peft_cache_config.max_adapter_size)
        encoder = None
        if weights.encoder:
            encoder = Decoder(shard.of_encoder(), weights.encoder, kernels, max(sizes), max(sizes))
        stage = Stage(
            Decoder(shard, weights, kernels, *sizes), encoder, kernels, world, links, limits, cache.tokens_per_block
        )
        return stage, stage if world.rank else ModelRunner(stage, shard.spec, config, seat.num_threads)

    stage, loaded = world.together(allocate)
    report("Preparing kernels; the first run on a machine compiles them")
    # Within a step the others wait for this rank, and only an error that is not one of ours ends them too.
    alone = ModelError if world.size == 1 else MemoryError
    with sizing.needing_memory(f"a step of {limits.max_num_tokens} tokens", SMALLER_STEPS, seat, alone):
        rehearse(loaded, 1, scored=True)
        if seat.is_gpu:  # torch keeps the memory that the largest step needs, so the pool cannot take it
            rehearse(loaded, limits.max_num_tokens)
    host.return_freed_memory()

    world.exchange(None, None)  # ranks that share a device measure it when all have taken theirs
    limits = sizing.with_adapters(limits, shard.spec, config.peft_cache_config, seat)
    affordable = world.together(lambda: sizing.affordable_blocks(shard, cache, kernels, seat, limits))
    num_blocks = min(world.exchange(affordable, int))
    smaller_pool = "lower KvCacheConfig.free_gpu_memory_fraction"
    allocate_pool = sizing.needing_memory("the KV cache", smaller_pool, seat)(stage.allocate_pool)
    world.together(lambda: allocate_pool(sizing.with_pool(limits, config, num_blocks)))
    with sizing.needing_memory("the CUDA graphs", smaller_pool, seat, alone):
        stage.capture_buckets()
    stage.limits = replace(stage.limits, gpu_memory=seat.gpu_memory_held())
    return loaded


def rehearse(loaded: ModelRunner | Stage, num_tokens: int, *, scored: bool = False) -> None:
    """Runs the kernels of such a step, so that none compiles during a request. Every row writes to block 0."""
    limits = loaded.limits
    rows = list(range(min(num_tokens, limits.num_rows)))
    counts = [min(len(share(num_tokens, len(rows), row)), limits.model.max_seq_len) for row in rows]
    decoding = Decoding(1, Stops(2), Sampling(), Wanted(num_top=1, prompt_log_probs=scored))
    starts = [RowStart(row, decoding, 0, [0]) for row in rows]
    step = Step(rows, [0] * len(rows), counts, [0] * sum(counts), rows, [(0, [0])] * scored, [*starts])
    step.stretched = [False] * len(rows)
    step.slots = [] if limits.has_sources else [NO_SLOT] * len(rows)  # such a pass runs all that a plain one does
    if limits.has_sources:
        step.sources = [(limits.num_rows, 1)] * len(rows)
        step.encodes = [Source(limits.num_rows, [0] * min(num_tokens, limits.model.max_seq_len))]
    if isinstance(loaded, Stage):
        loaded.run_unsampled(step)
    else:
        loaded.queue(step)()


def _make_kernels(
    config: ExecutorConfig, seat: Seat, checkpoint: Checkpoint, world: World
) -> tuple[Kernels, torch.dtype | None]:
    """With the type that matrices are to be held in, unless each may keep its own."""
    asked: torch.dtype | None = getattr(torch, config.dtype) if config.dtype else None
    if seat.kernels == "cuda":
        try:
            from tokenloom.kernels.cuda.backend import CudaKernels
            from tokenloom.kernels.cuda.target import INTERPRETER, target
        except ModuleNotFoundError as error:
            raise WorkerError(f"The CUDA kernels need Triton, which comes with torch on Linux ({error})") from None

        dtype = asked or checkpoint.dtype
        if dtype == torch.bfloat16 and target() is INTERPRETER:
            if asked:
                raise config.invalid("dtype", "Triton's interpreter cannot multiply it")
            dtype = torch.float32
        graphs = (seat.has_own_device or world.size == 1) and os.environ.get("TOKENLOOM_CUDA_GRAPHS") != "0"
        return CudaKernels(seat.device, dtype, batch_invariant=config.batch_invariant, use_graphs=graphs), dtype

    narrowed = None if asked == torch.float32 else asked  # the host widens in registers, so storing more gains nothing
    if seat.kernels == "reference":
        from tokenloom.kernels.reference import ReferenceKernels

        return ReferenceKernels(), narrowed
    from tokenloom.kernels.cpu.backend import CpuKernels

    return CpuKernels(seat.num_threads), narrowed


def _make_links(config: ExecutorConfig, seat: Seat, world: World, num_parts: int) -> Links:
    if world.size == 1 or seat.kernels != "cuda":
        return HostLinks(world)
    if not seat.has_own_device:
        return StagedLinks(world)
    from tokenloom.workers.nccl import NcclLinks

    return NcclLinks(world, seat, num_parts, in_rank_order=config.batch_invariant)
