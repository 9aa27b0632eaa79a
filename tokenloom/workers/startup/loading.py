"""Turns a model's name and a config into a rank that is loaded, sized for its machine and warmed up.

Whatever can fail on one rank alone runs under `ProcessGroup.together`, so the ranks either all come up or all raise.
"""

from typing import NamedTuple

import torch
from msgspec.structs import replace

from tokenloom.api.config import ExecutorConfig, KvCacheConfig, ParallelConfig
from tokenloom.api.enums import ModelType
from tokenloom.api.errors import ModelError, TokenloomError, summary_of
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
from tokenloom.sampling.grammars import Grammars
from tokenloom.storage.identity import find_again, folder_of
from tokenloom.workers.distributed.communicator import Communicator, HostCommunicator, StagedCommunicator
from tokenloom.workers.distributed.process_group import ProcessGroup
from tokenloom.workers.graph_runner import without_captures
from tokenloom.workers.model_worker import ModelWorker
from tokenloom.workers.runner import ModelRunner
from tokenloom.workers.startup import draft_model, resources, sizing
from tokenloom.workers.startup.agreement import agree_on_model, finding_files
from tokenloom.workers.startup.backends import (
    Precision,
    check_precision,
    choose_precision,
    confirm_kernels,
    make_kernels,
)
from tokenloom.workers.startup.implementations import Implementation, choose_implementation
from tokenloom.workers.startup.outline import outline_of, require_same_outline
from tokenloom.workers.startup.pooling import find_abilities
from tokenloom.workers.startup.rank_device import RankDevice, open_rank_device
from tokenloom.workers.startup.self_check.graph_check import check_graphs
from tokenloom.workers.startup.self_check.inventory import list_trials

SMALLER_STEPS = "lower max_num_tokens or max_batch_size, or raise tensor_parallel_size"
SMALLER_POOL = "lower KvCacheConfig.free_gpu_memory_fraction"

Loaded = ModelRunner | ModelWorker  # rank 0 gets a runner, and every other rank a model worker with which to follow it


class Inspected(NamedTuple):
    """All that must be known of a model before its kernels are chosen."""

    checkpoint: Checkpoint
    implementation: Implementation
    shard: Shard
    precision: Precision
    limits: Limits
    pooler: Pooler | None


class RankLoader:
    """Loads one rank's share of a model, as often as it is asked. All ranks make each call together, except `check`."""

    def __init__(self, config: ExecutorConfig, world: ProcessGroup) -> None:
        """Opens what outlives a load: the device, and the connections to the other ranks."""
        tp_size, _ = (config.parallel_config or ParallelConfig()).sizes_in(world.size)
        world.arrange(tp_size)
        self._config, self._world, self._device = config, world, open_rank_device(config, world)
        world.together(lambda: check_precision(config, self._device))
        self._communicator = _make_communicator(config, self._device, world, tp_size)
        self._grammars: Grammars | None = None  # kept, since its vocabulary takes seconds to load

    def load(self, source: ModelIdentity | str, report: ReportProgress, first: Limits | None = None) -> Loaded:
        """Loads a model, and sizes its pool by the memory that is free. A restart passes the `first` start's limits."""
        config, world, cache = self._config, self._world, self._config.kv_cache_config
        loaded, worker, draft = self._load_weights(source, report, first)
        world.exchange(None, None)  # ranks that share a device measure it when all have taken theirs
        limits = sizing.with_adapters(worker.limits, worker.shard.spec, config.peft_cache_config, self._device)
        budget = sizing.pool_budget(cache, self._device, limits)
        if draft:
            limits, budget = sizing.with_draft(limits, worker.pool, draft.limits, draft.pool, cache, budget)
        affordable = world.together(lambda: sizing.affordable_pool(worker.pool, cache, self._device, limits, budget))
        pool_sizes = world.exchange(affordable, sizing.PoolSize)
        self._allocate_pools(worker, draft, world.together(lambda: sizing.with_pool(limits, config, pool_sizes)))
        return loaded

    def load_again(self, identity: ModelIdentity, limits: Limits) -> Loaded:
        """Loads a model with the limits and the pool that the ranks had before they slept."""
        loaded, worker, draft = self._load_weights(identity, _ignore, limits)
        if (kernels := worker.limits.model.kernels) != limits.model.kernels:  # a new format has failed the self-check
            raise ModelError(f"The weights need the {kernels} kernels, and the executor runs on {limits.model.kernels}")
        self._allocate_pools(worker, draft, limits)
        return loaded

    def check(self, identity: ModelIdentity, limits: Limits, is_strict: bool) -> None:
        """Raises what `load_again` would for a fault in the model's files, and loads nothing. Rank 0 alone calls it."""
        if self._grammars:
            self._grammars.finish_loading()  # both may import transformers, which two threads must not do at once
        num_threads = torch.get_num_threads()
        try:
            if identity.draft:
                find_again(identity.draft)
            checkpoint = Checkpoint(identity.update or find_again(identity))
            model = _inspect(checkpoint, self._config, self._world, self._device, _ignore, must_fit=False)
            _with_identity(model, identity, limits).implementation.check(model.precision.matrices, is_strict)
        except TokenloomError:
            raise
        except Exception as error:  # nothing has been touched, so whatever is wrong with the files, the rank can go on
            raise ModelError(f"{(identity.update or identity).name} cannot be read: {summary_of(error)}") from None
        finally:
            torch.set_num_threads(num_threads)

    def close(self) -> None:
        self._communicator.close()

    def _load_weights(
        self, source: ModelIdentity | str, report: ReportProgress, first: Limits | None
    ) -> tuple[Loaded, ModelWorker, ModelWorker | None]:
        """Returns the warmed-up rank, its model worker and any draft model's, with the smallest pools there are."""
        config, world, device = self._config, self._world, self._device
        torch.set_num_threads(1)  # until the kernels are chosen
        with finding_files(source, config.revision, world, report) as (identity, files):
            model = world.together(lambda: _inspect(Checkpoint(files, report), config, world, device, report))
            if first:
                model = world.together(lambda: _with_identity(model, identity, first))
            # The draft model goes first, so that its faults show early and the target sees what memory is left.
            draft = world.together(lambda: None if world.rank else _load_draft(identity, model, config, device, report))
            worker = _load_worker(model, config, world, device, self._communicator, report)

        @sizing.needing_memory("a step's buffers", SMALLER_STEPS, device)
        def lead_or_follow() -> Loaded:
            if world.rank:
                return worker
            tokenizer = config.guided_decoding_config and config.guided_decoding_config.tokenizer_str
            self._grammars = self._grammars or Grammars(worker.limits.model, tokenizer or None, worker.limits.identity)
            return ModelRunner(worker, config, device.num_threads, self._grammars, draft, model.pooler)

        loaded = world.together(lead_or_follow)
        _prepare_kernels(loaded, world, device, report)
        return loaded, worker, draft

    def _allocate_pools(self, worker: ModelWorker, draft: ModelWorker | None, limits: Limits) -> None:
        shared = self._config.kv_cache_config, self._device
        _allocate_pool(worker, limits, *shared)
        self._world.together(lambda: _allocate_pool(draft, limits.draft, *shared) if draft and limits.draft else None)
        worker.limits = replace(worker.limits, gpu_memory=self._device.gpu_memory_held())


def warm_up(loaded: Loaded, num_tokens: int, *, scored: bool = False) -> None:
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
    must_fit: bool = True,
) -> Inspected:
    """Inspects a model. Of a native one it reads no weights but those of its pooler."""
    tp_size, pp_size = (config.parallel_config or ParallelConfig()).sizes_in(world.size)
    model = checkpoint.name
    implementation = choose_implementation(checkpoint, config, world.size, rank_device, report, must_fit)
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
    identity, outline = checkpoint.identity, outline_of(checkpoint, spec, limits)
    limits = replace(limits, identity=identity, folder=str(folder_of(identity).absolute()), outline=outline)
    return Inspected(checkpoint, implementation, shard, precision, limits, abilities.pooler)


def _ignore(*_: object) -> None:
    """Takes the progress of a load that follows the start, which nobody is shown."""


def _with_identity(model: Inspected, identity: ModelIdentity, first: Limits) -> Inspected:
    """Makes sure that an update fits the model that the executor started with, and gives it that model's name."""
    if identity.update is None:
        return model
    assert model.limits.outline and first.outline
    require_same_outline(model.checkpoint.name, model.limits.outline, first.outline)
    info = replace(first.model, max_seq_len=model.limits.model.max_seq_len)
    limits = replace(model.limits, model=info, identity=identity, folder=first.folder, outline=first.outline)
    return model._replace(limits=limits)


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
        worker = _load_worker(model, own_config, world, rank_device, HostCommunicator(world), report)
        _prepare_kernels(worker, world, rank_device, report)
    return worker


def _load_worker(
    model: Inspected,
    config: ExecutorConfig,
    world: ProcessGroup,
    rank_device: RankDevice,
    communicator: Communicator,
    report: ReportProgress,
) -> ModelWorker:
    """Chooses the kernels, and loads this rank's weights. The worker's pool is still the smallest there is."""
    checkpoint, implementation, shard, precision, limits, _ = model
    tp_size, tokens_per_block = shard.tp_size, config.kv_cache_config.tokens_per_block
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


def _prepare_kernels(loaded: Loaded, world: ProcessGroup, rank_device: RankDevice, report: ReportProgress) -> None:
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
