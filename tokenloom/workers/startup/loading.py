"""Turns a model's name and a config into a rank that is loaded, sized for its machine and warmed up.

Whatever can fail on one rank alone runs under `ProcessGroup.together`, so the ranks either all come up or all raise.
"""

from typing import NamedTuple

import torch
from msgspec.structs import replace

from tokenloom.api.config import ExecutorConfig, KvCacheConfig, ParallelConfig
from tokenloom.api.enums import ModelType
from tokenloom.api.errors import ModelError
from tokenloom.api.model_info import ModelInfo
from tokenloom.messages.decoding import Decoding, OutputOptions, Pooling, Sampling, Stops
from tokenloom.messages.identity import ModelIdentity
from tokenloom.messages.limits import NUM_ADAPTER_SLOTS, Limits
from tokenloom.messages.reports import ReportProgress
from tokenloom.messages.sentinels import NO_SLOT
from tokenloom.messages.step import EncoderInput, RowStart, Step
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.lora.install import add_lora_tables
from tokenloom.models.pooling.pooler import Pooler
from tokenloom.models.sharding import Shard
from tokenloom.models.split import share
from tokenloom.workers.distributed.communicator import Communicator, HostCommunicator, StagedCommunicator
from tokenloom.workers.distributed.process_group import ProcessGroup
from tokenloom.workers.graph_runner import without_captures
from tokenloom.workers.model_worker import ModelWorker
from tokenloom.workers.runner import ModelRunner
from tokenloom.workers.startup import draft_model, resources, sizing
from tokenloom.workers.startup.agreement import agree_on_model
from tokenloom.workers.startup.backends import (
    Precision,
    check_precision,
    choose_precision,
    confirm_kernels,
    make_kernels,
)
from tokenloom.workers.startup.implementations import Implementation, choose_implementation
from tokenloom.workers.startup.pooling import find_abilities
from tokenloom.workers.startup.rank_device import RankDevice, open_rank_device
from tokenloom.workers.startup.self_check.graph_check import check_graphs
from tokenloom.workers.startup.self_check.inventory import list_trials

SMALLER_STEPS = "lower max_num_tokens or max_batch_size, or raise tensor_parallel_size"
SMALLER_POOL = "lower KvCacheConfig.free_gpu_memory_fraction"


class Inspected(NamedTuple):
    """All that must be known of a model before its kernels are chosen."""

    checkpoint: Checkpoint
    implementation: Implementation
    shard: Shard
    precision: Precision
    limits: Limits
    pooler: Pooler | None


def load_rank(
    source: ModelIdentity | str, config: ExecutorConfig, world: ProcessGroup, report: ReportProgress
) -> ModelRunner | ModelWorker:
    """Loads this rank. Rank 0 gets a runner, and every other rank a model worker with which to follow it."""
    tp_size, _ = (config.parallel_config or ParallelConfig()).sizes_in(world.size)
    world.arrange(tp_size)
    rank_device, cache = open_rank_device(config, world), config.kv_cache_config
    world.together(lambda: check_precision(config, rank_device))
    torch.set_num_threads(1)  # until the kernels are chosen

    identity = agree_on_model(source, config.revision, world, report)
    model = world.together(lambda: _inspect(Checkpoint(identity, report), config, world, rank_device, report))
    # The draft model goes first, so that its faults show early and the target sees what memory is left.
    draft = world.together(lambda: None if world.rank else _load_draft(identity, model, config, rank_device, report))
    worker = _load_worker(model, config, world, rank_device, report)

    @sizing.needing_memory("a step's buffers", SMALLER_STEPS, rank_device)
    def lead_or_follow() -> ModelRunner | ModelWorker:
        return worker if world.rank else ModelRunner(worker, config, rank_device.num_threads, draft, model.pooler)

    loaded = world.together(lead_or_follow)
    _prepare_kernels(loaded, world, rank_device, report)

    world.exchange(None, None)  # ranks that share a device measure it when all have taken theirs
    limits = sizing.with_adapters(worker.limits, model.shard.spec, config.peft_cache_config, rank_device)
    budget = sizing.pool_budget(cache, rank_device, limits)
    if draft:
        limits, budget = sizing.with_draft(limits, worker.pool, draft.limits, draft.pool, cache, budget)
    affordable = world.together(lambda: sizing.affordable_pool(worker.pool, cache, rank_device, limits, budget))
    pool_sizes = world.exchange(affordable, sizing.PoolSize)
    _allocate_pool(worker, world.together(lambda: sizing.with_pool(limits, config, pool_sizes)), cache, rank_device)
    world.together(lambda: _allocate_pool(draft, limits.draft, cache, rank_device) if draft and limits.draft else None)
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
    takes_adapters = limits.model.model_type == ModelType.DECODER_ONLY
    step.lora_slots = [NO_SLOT] * len(rows) if takes_adapters else []  # such a pass runs all that a plain one does
    step.state_copies = [(0, 0)] if limits.num_states else []
    if limits.has_encoder:
        step.encoder_rows, step.encoder_lengths = [0] * len(rows), [1] * len(rows)
        step.to_encode = [EncoderInput(0, [0] * min(num_tokens, limits.model.max_seq_len))]
    if not limits.model.can_generate:
        decoding.output.pooling = Pooling((0, 1))
        step.pool_instead_of_sampling()
    if isinstance(loaded, ModelWorker):
        loaded.run_unsampled(step)
    else:
        loaded.warm_up(step)


def _inspect(
    checkpoint: Checkpoint,
    config: ExecutorConfig,
    world: ProcessGroup,
    rank_device: RankDevice,
    report: ReportProgress,
) -> Inspected:
    """Inspects a model. Of a native one it reads no weights but those of its pooler."""
    tp_size, pp_size = (config.parallel_config or ParallelConfig()).sizes_in(world.size)
    model = checkpoint.name
    implementation = choose_implementation(checkpoint, config, world.size, rank_device, report)
    abilities = find_abilities(checkpoint, implementation)
    spec, max_seq_len = sizing.within_config(abilities.spec, config, model)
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
        commit=checkpoint.identity.commit,
        model_impl=implementation.name,
        batch_invariant=config.batch_invariant,
    )
    limits = sizing.first_limits(shard, config, rank_device, abilities.added_to(info))
    limits = replace(limits, identity=checkpoint.identity)
    return Inspected(checkpoint, implementation, shard, precision, limits, abilities.pooler)


def _load_draft(
    identity: ModelIdentity, target: Inspected, config: ExecutorConfig, rank_device: RankDevice, report: ReportProgress
) -> ModelWorker | None:
    """Loads the target's draft model, if it has one: all of it, with kernels of its own, as if no other rank ran."""
    if config.draft_model is None:
        return None
    world = ProcessGroup()
    with draft_model.naming_the_field(config):
        draft_model.refuse_encoder(target.limits)
        checkpoint = Checkpoint(agree_on_model(identity.draft or config.draft_model, None, world, report), report)
        own_config = draft_model.config_of_draft(config, checkpoint, rank_device)
        model = _inspect(checkpoint, own_config, world, rank_device, report)
        draft_model.refuse_encoder(model.limits)
        if identity.draft is None:  # or else this is a restart, which has found both as they were
            draft_model.require_same_tokenizer(model.limits, target.limits)
        model = model._replace(limits=sizing.as_draft(model.limits, target.limits))
        worker = _load_worker(model, own_config, world, rank_device, report)
        _prepare_kernels(worker, world, rank_device, report)
    return worker


def _load_worker(
    model: Inspected, config: ExecutorConfig, world: ProcessGroup, rank_device: RankDevice, report: ReportProgress
) -> ModelWorker:
    """Chooses the kernels, and loads this rank's weights. The worker's pool is still the smallest there is."""
    checkpoint, implementation, shard, precision, limits, _ = model
    tp_size, tokens_per_block = shard.tp_size, config.kv_cache_config.tokens_per_block
    communicator = _make_communicator(config, rank_device, world, tp_size)
    trials = list_trials(checkpoint, shard, config, limits, communicator.num_addends(tp_size))
    name = confirm_kernels(config, rank_device, world, precision.activations, trials, report)
    limits = sizing.with_kernels(limits, name)
    is_eager = implementation.is_eager
    kernels = world.together(lambda: make_kernels(name, config, rank_device, world, precision.activations, is_eager))
    num_bytes = implementation.num_bytes(precision.matrices)
    world.together(lambda: sizing.check_fit(checkpoint.name, num_bytes // world.size, rank_device))
    report(f"Loading {checkpoint.name}")

    @sizing.needing_memory("the weights and a step's buffers", SMALLER_STEPS, rank_device)
    def allocate() -> ModelWorker:
        decoder, encoder = implementation.load(shard, kernels, precision.matrices, limits, report)
        checkpoint.require_untouched()
        add_lora_tables(kernels, shard, decoder.weights, NUM_ADAPTER_SLOTS, config.peft_cache_config.max_adapter_size)
        for_steps = without_captures(kernels) if is_eager else kernels
        return ModelWorker(decoder, encoder, for_steps, world, communicator, limits, tokens_per_block)

    return world.together(allocate)


def _prepare_kernels(
    loaded: ModelRunner | ModelWorker, world: ProcessGroup, rank_device: RankDevice, report: ReportProgress
) -> None:
    """Warms a rank up."""
    report("Preparing kernels; the first run on a machine compiles them")
    most = loaded.limits.max_num_tokens
    with sizing.needing_memory(f"a step of {most} tokens", SMALLER_STEPS, rank_device, _error_within_step(world)):
        warm_up(loaded, 1, scored=True)
        if rank_device.is_gpu:  # torch keeps the memory that the largest step needs, so the pool cannot take it
            warm_up(loaded, most)
    resources.return_freed_memory()


def _allocate_pool(worker: ModelWorker, limits: Limits, config: KvCacheConfig, rank_device: RankDevice) -> None:
    """Gives a worker the pool of these limits, and captures its passes over that."""
    allocate = sizing.needing_memory("the KV cache", SMALLER_POOL, rank_device)(worker.allocate_pool)
    worker.world.together(lambda: allocate(limits))
    with sizing.needing_memory("the CUDA graphs", SMALLER_POOL, rank_device, _error_within_step(worker.world)):
        worker.capture_buckets()
        check_graphs(worker, rank_device, config.tokens_per_block)


def _error_within_step(world: ProcessGroup) -> type[Exception]:
    """Within a step the others wait for this rank, and only an error that is not one of ours ends them too."""
    return ModelError if world.size == 1 else MemoryError


def _make_communicator(
    config: ExecutorConfig, rank_device: RankDevice, world: ProcessGroup, tp_size: int
) -> Communicator:
    if world.size == 1 or not rank_device.is_like_gpu:
        return HostCommunicator(world)
    if not rank_device.has_own_device:
        return StagedCommunicator(world)
    from tokenloom.workers.distributed.nccl import NcclCommunicator

    return NcclCommunicator(world, rank_device, tp_size, in_rank_order=config.batch_invariant)
