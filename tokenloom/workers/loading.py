"""From a model's name and a config to a rank that is sized for its machine and warmed up.

Whatever can fail on one rank alone runs under `World.together`, so the ranks either all come up or all raise.
"""

from itertools import count

import torch
from msgspec.structs import replace

from tokenloom.api.config import ExecutorConfig, ParallelConfig
from tokenloom.api.errors import ModelError
from tokenloom.api.model_info import ModelInfo
from tokenloom.kernels.outcomes import NO_SLOT
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.decoder import Decoder
from tokenloom.models.lora.install import add_banks
from tokenloom.models.sharding import Shard, share
from tokenloom.models.spec_cache import cached_spec
from tokenloom.models.weights import WeightLoader
from tokenloom.sampling.settings import Decoding, Sampling, Stops, Wanted
from tokenloom.workers import host, sizing
from tokenloom.workers.backends import Precision, choose_precision, confirm_kernels, make_kernels
from tokenloom.workers.links import HostLinks, Links, StagedLinks
from tokenloom.workers.runner import ModelRunner
from tokenloom.workers.seat import Seat, take_seat
from tokenloom.workers.self_check.graph_check import check_graphs
from tokenloom.workers.self_check.inventory import list_trials
from tokenloom.workers.stage import Stage
from tokenloom.workers.step import NUM_ADAPTER_SLOTS, Limits, Report, RowStart, Source, Step
from tokenloom.workers.world import World

SMALLER_STEPS = "lower max_num_tokens or max_batch_size, or raise tensor_parallel_size"


def load_rank(model: str, config: ExecutorConfig, world: World, report: Report) -> ModelRunner | Stage:
    """Rank 0 gets a runner, and every other rank a stage to follow it with."""
    num_parts, _ = (config.parallel_config or ParallelConfig()).sizes_in(world.size)
    world.arrange(num_parts)
    seat, cache = take_seat(config, world), config.kv_cache_config
    torch.set_num_threads(1)  # until the kernels are chosen

    checkpoint, shard, precision, limits = world.together(lambda: _inspect(model, config, world, seat, report))
    links = _make_links(config, seat, world, num_parts)
    trials = list_trials(shard, config, limits, links.num_addends(num_parts))
    name = confirm_kernels(config, seat, world, precision.activations, trials, report)
    limits = sizing.with_kernels(limits, name)
    kernels = world.together(lambda: make_kernels(name, config, seat, world, precision.activations))
    loader = WeightLoader(checkpoint, shard, kernels, precision.matrices)
    world.together(lambda: sizing.check_fit(model, loader.num_bytes() // world.size, seat))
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
        check_graphs(stage, seat, cache.tokens_per_block)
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
    step.stretched, step.copies = [False] * len(rows), [(0, 0)]
    step.slots = [] if limits.has_sources else [NO_SLOT] * len(rows)  # such a pass runs all that a plain one does
    if limits.has_sources:
        step.sources = [(limits.num_rows, 1)] * len(rows)
        step.encodes = [Source(limits.num_rows, [0] * min(num_tokens, limits.model.max_seq_len))]
    if isinstance(loaded, Stage):
        loaded.run_unsampled(step)
    else:
        loaded.queue(step)()


def _inspect(
    model: str, config: ExecutorConfig, world: World, seat: Seat, report: Report
) -> tuple[Checkpoint, Shard, Precision, Limits]:
    """Finds out all that can be known without reading a weight."""
    num_parts, num_stages = (config.parallel_config or ParallelConfig()).sizes_in(world.size)
    checkpoint = Checkpoint(model, report)
    spec, max_seq_len = sizing.within_config(cached_spec(checkpoint), config, model)
    shard = Shard(spec, num_parts, world.rank % num_parts, num_stages, num_stages - 1 - world.rank // num_parts)
    # The first check comes before a download that would be in vain.
    least = spec.num_matrix_weights * (1 if config.quantization else 2)
    sizing.check_fit(model, least // world.size, seat, "at least ")
    precision = choose_precision(config, seat, checkpoint)
    info = ModelInfo(
        spec.vocab_size,
        max_seq_len,
        checkpoint.eos_token_ids,
        str(seat.device),
        str(precision.activations).removeprefix("torch."),
        model,
        config.max_beam_width,
        spec.start_token_id,
    )
    return checkpoint, shard, precision, sizing.first_limits(shard, config, seat, info)


def _make_links(config: ExecutorConfig, seat: Seat, world: World, num_parts: int) -> Links:
    if world.size == 1 or not seat.is_like_gpu:
        return HostLinks(world)
    if not seat.has_own_device:
        return StagedLinks(world)
    from tokenloom.workers.nccl import NcclLinks

    return NcclLinks(world, seat, num_parts, in_rank_order=config.batch_invariant)
