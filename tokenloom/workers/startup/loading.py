"""Turns a model's name and a config into a rank that is loaded, sized for its machine and warmed up.

Whatever can fail on one rank alone runs under `ProcessGroup.together`, so the ranks either all come up or all raise.
"""

from functools import partial

import torch
from msgspec.structs import replace

from tokenloom.api.config import ExecutorConfig, ParallelConfig
from tokenloom.api.errors import ModelError
from tokenloom.api.model_info import ModelInfo
from tokenloom.messages.decoding import Decoding, OutputOptions, Sampling, Stops
from tokenloom.messages.identity import ModelIdentity
from tokenloom.messages.limits import NUM_ADAPTER_SLOTS, Limits
from tokenloom.messages.reports import ReportProgress
from tokenloom.messages.sentinels import NO_SLOT
from tokenloom.messages.step import EncoderInput, RowStart, Step
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.lora.install import add_lora_tables
from tokenloom.models.sharding import Shard
from tokenloom.models.split import share
from tokenloom.workers.distributed.communicator import Communicator, HostCommunicator, StagedCommunicator
from tokenloom.workers.distributed.process_group import ProcessGroup
from tokenloom.workers.graph_runner import without_captures
from tokenloom.workers.model_worker import ModelWorker
from tokenloom.workers.runner import ModelRunner
from tokenloom.workers.startup import resources, sizing
from tokenloom.workers.startup.agreement import agree_on_model
from tokenloom.workers.startup.backends import Precision, choose_precision, confirm_kernels, make_kernels
from tokenloom.workers.startup.implementations import Implementation, choose_implementation
from tokenloom.workers.startup.rank_device import RankDevice, open_rank_device
from tokenloom.workers.startup.self_check.graph_check import check_graphs
from tokenloom.workers.startup.self_check.inventory import list_trials

SMALLER_STEPS = "lower max_num_tokens or max_batch_size, or raise tensor_parallel_size"


def load_rank(
    source: ModelIdentity | str, config: ExecutorConfig, world: ProcessGroup, report: ReportProgress
) -> ModelRunner | ModelWorker:
    """Loads this rank. Rank 0 gets a runner, and every other rank a model worker with which to follow it."""
    tp_size, _ = (config.parallel_config or ParallelConfig()).sizes_in(world.size)
    world.arrange(tp_size)
    rank_device, cache = open_rank_device(config, world), config.kv_cache_config
    torch.set_num_threads(1)  # until the kernels are chosen

    identity = agree_on_model(source, config.revision, world, report)
    model, inspect = identity.name, partial(_inspect, identity, config, world, rank_device, report)
    checkpoint, implementation, shard, precision, limits = world.together(inspect)
    communicator = _make_communicator(config, rank_device, world, tp_size)
    trials = list_trials(shard, config, limits, communicator.num_addends(tp_size))
    name = confirm_kernels(config, rank_device, world, precision.activations, trials, report)
    limits = sizing.with_kernels(limits, name)
    is_eager = implementation.is_eager
    kernels = world.together(lambda: make_kernels(name, config, rank_device, world, precision.activations, is_eager))
    num_bytes = implementation.num_bytes(precision.matrices)
    world.together(lambda: sizing.check_fit(model, num_bytes // world.size, rank_device))
    report(f"Loading {model}")

    @sizing.needing_memory("the weights and a step's buffers", SMALLER_STEPS, rank_device)
    def allocate() -> tuple[ModelWorker, ModelRunner | ModelWorker]:
        decoder, encoder = implementation.load(shard, kernels, precision.matrices, limits, report)
        checkpoint.require_untouched()
        add_lora_tables(kernels, shard, decoder.weights, NUM_ADAPTER_SLOTS, config.peft_cache_config.max_adapter_size)
        for_steps = without_captures(kernels) if is_eager else kernels
        worker = ModelWorker(decoder, encoder, for_steps, world, communicator, limits, cache.tokens_per_block)
        return worker, worker if world.rank else ModelRunner(worker, config, rank_device.num_threads)

    worker, loaded = world.together(allocate)
    report("Preparing kernels; the first run on a machine compiles them")
    # Within a step the others wait for this rank, and only an error that is not one of ours ends them too.
    alone = ModelError if world.size == 1 else MemoryError
    with sizing.needing_memory(f"a step of {limits.max_num_tokens} tokens", SMALLER_STEPS, rank_device, alone):
        warm_up(loaded, 1, scored=True)
        if rank_device.is_gpu:  # torch keeps the memory that the largest step needs, so the pool cannot take it
            warm_up(loaded, limits.max_num_tokens)
    resources.return_freed_memory()

    world.exchange(None, None)  # ranks that share a device measure it when all have taken theirs
    limits = sizing.with_adapters(limits, shard.spec, config.peft_cache_config, rank_device)
    affordable = world.together(lambda: sizing.affordable_pool(worker.pool, cache, rank_device, limits))
    pool_sizes = world.exchange(affordable, sizing.PoolSize)
    smaller_pool = "lower KvCacheConfig.free_gpu_memory_fraction"
    allocate_pool = sizing.needing_memory("the KV cache", smaller_pool, rank_device)(worker.allocate_pool)
    world.together(lambda: allocate_pool(sizing.with_pool(limits, config, pool_sizes)))
    with sizing.needing_memory("the CUDA graphs", smaller_pool, rank_device, alone):
        worker.capture_buckets()
        check_graphs(worker, rank_device, cache.tokens_per_block)
    worker.limits = replace(worker.limits, gpu_memory=rank_device.gpu_memory_held())
    return loaded


def warm_up(loaded: ModelRunner | ModelWorker, num_tokens: int, *, scored: bool = False) -> None:
    """Runs a made-up step of this size, so that no kernel compiles during a request. Every row writes to block 0."""
    limits = loaded.limits
    rows = list(range(min(num_tokens, limits.num_rows)))
    counts = [min(len(share(num_tokens, len(rows), row)), limits.model.max_seq_len) for row in rows]
    decoding = Decoding(1, Stops(2), Sampling(), OutputOptions(num_top=1, prompt_log_probs=scored))
    starts = [RowStart(row, decoding, 0, [0]) for row in rows]
    step = Step(rows, [0] * len(rows), counts, [0] * sum(counts), rows, [(0, [0])] * scored, row_changes=[*starts])
    step.long_rope, step.copies = [False] * len(rows), [(0, 0)]
    step.lora_slots = [] if limits.has_encoder else [NO_SLOT] * len(rows)  # such a pass runs all that a plain one does
    step.state_copies = [(0, 0)] if limits.num_states else []
    if limits.has_encoder:
        step.encoder_rows, step.encoder_lengths = [0] * len(rows), [1] * len(rows)
        step.to_encode = [EncoderInput(0, [0] * min(num_tokens, limits.model.max_seq_len))]
    if isinstance(loaded, ModelWorker):
        loaded.run_unsampled(step)
    else:
        loaded.warm_up(step)


def _inspect(
    identity: ModelIdentity,
    config: ExecutorConfig,
    world: ProcessGroup,
    rank_device: RankDevice,
    report: ReportProgress,
) -> tuple[Checkpoint, Implementation, Shard, Precision, Limits]:
    """Finds out all that must be known before the kernels are chosen. For a native model it reads no weight."""
    tp_size, pp_size = (config.parallel_config or ParallelConfig()).sizes_in(world.size)
    model, checkpoint = identity.name, Checkpoint(identity, report)
    implementation = choose_implementation(checkpoint, config, world.size, rank_device, report)
    spec, max_seq_len = sizing.within_config(implementation.spec, config, model)
    shard = Shard(spec, tp_size, world.rank % tp_size, pp_size, pp_size - 1 - world.rank // tp_size)
    precision = choose_precision(config, rank_device, implementation.stored_dtype())
    info = ModelInfo(
        spec.vocab_size,
        max_seq_len,
        checkpoint.eos_token_ids,
        str(rank_device.device),
        str(precision.activations).removeprefix("torch."),
        model,
        config.max_beam_width,
        spec.start_token_id,
        commit=identity.commit,
        model_impl=implementation.name,
        batch_invariant=config.batch_invariant,
    )
    limits = sizing.first_limits(shard, config, rank_device, info)
    return checkpoint, implementation, shard, precision, replace(limits, identity=checkpoint.identity)


def _make_communicator(
    config: ExecutorConfig, rank_device: RankDevice, world: ProcessGroup, tp_size: int
) -> Communicator:
    if world.size == 1 or not rank_device.is_like_gpu:
        return HostCommunicator(world)
    if not rank_device.has_own_device:
        return StagedCommunicator(world)
    from tokenloom.workers.distributed.nccl import NcclCommunicator

    return NcclCommunicator(world, rank_device, tp_size, in_rank_order=config.batch_invariant)
