"""Turns a model's name and a config into a rank that is loaded, sized for its machine and warmed up.

Whatever can fail on one rank alone runs under `ProcessGroup.together`, so the ranks either all come up or all raise.
"""

from functools import partial

import torch
from msgspec.structs import replace

from tokenloom.api.config import ExecutorConfig, KvCacheConfig, ParallelConfig
from tokenloom.api.errors import ModelError, TokenloomError, summary_of
from tokenloom.messages.identity import ModelIdentity
from tokenloom.messages.limits import NUM_ADAPTER_SLOTS, Limits
from tokenloom.messages.reports import ReportProgress
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.lora.install import add_lora_tables
from tokenloom.sampling.grammars import Grammars
from tokenloom.storage.identity import find_again
from tokenloom.workers.distributed.communicator import Communicator, HostCommunicator, StagedCommunicator
from tokenloom.workers.distributed.process_group import ProcessGroup
from tokenloom.workers.graph_runner import without_captures
from tokenloom.workers.model_worker import ModelWorker
from tokenloom.workers.runner import ModelRunner
from tokenloom.workers.startup import draft_model, sizing
from tokenloom.workers.startup.agreement import agree_on_model, finding_files
from tokenloom.workers.startup.backends import (
    check_precision,
    confirm_kernels,
    make_kernels,
)
from tokenloom.workers.startup.inspection import Inspected, as_running_model, inspect_model
from tokenloom.workers.startup.rank_device import RankDevice, open_rank_device
from tokenloom.workers.startup.self_check.graph_check import check_graphs
from tokenloom.workers.startup.self_check.inventory import list_trials
from tokenloom.workers.startup.warm_up import Loaded, error_within_step, warm_up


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
        self._loaded_from = ""  # the name of the files that were loaded last
        self._checked_update: Inspected | None = None  # what `check` has found of the update that is to be loaded next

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

    def check(self, identity: ModelIdentity, limits: Limits, is_strict: bool, is_awake: bool) -> None:
        """Raises what `load_again` would for a fault in the model's files, and loads nothing. Rank 0 alone calls it.

        An update to a rank that is awake is loaded at once, so its inspection is kept for that. On the transformers
        way it runs the model, which takes long. No other is kept, since it would hold memory through a sleep.
        """
        self._checked_update = None
        if self._grammars:
            self._grammars.finish_loading()  # both may import transformers, which two threads must not do at once
        num_threads = torch.get_num_threads()
        try:
            if identity.draft:
                find_again(identity.draft)
            checkpoint = Checkpoint(identity.update or find_again(identity))
            model = inspect_model(checkpoint, self._config, self._world, self._device, _ignore, must_fit=False)
            running = as_running_model(model, identity, limits)
            running.implementation.check(model.shard.spec, model.precision.matrices, is_strict)
            if is_awake and identity.update and identity.update.name != self._loaded_from:
                self._checked_update = model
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
            model = world.together(lambda: self._inspect(files, report))
            if first:
                model = world.together(lambda: as_running_model(model, identity, first))
            # The draft model goes first, so that its faults show early and the target sees what memory is left.
            draft = world.together(lambda: None if world.rank else _load_draft(identity, model, config, device, report))
            worker = _load_worker(model, config, world, device, self._communicator, report)
        self._loaded_from = files.name

        @sizing.needing_memory("a step's buffers", sizing.SMALLER_STEPS, device)
        def lead_or_follow() -> Loaded:
            if world.rank:
                return worker
            tokenizer = config.guided_decoding_config and config.guided_decoding_config.tokenizer_str
            self._grammars = self._grammars or Grammars(worker.limits.model, tokenizer or None)
            self._grammars.identity = worker.limits.identity
            return ModelRunner(worker, config, device.num_threads, self._grammars, draft, model.pooler)

        loaded = world.together(lead_or_follow)
        warm_up(loaded, world, device, report)
        return loaded, worker, draft

    def _inspect(self, files: ModelIdentity, report: ReportProgress) -> Inspected:
        """Inspects the model in these files, unless `check` has just done so."""
        checked, self._checked_update = self._checked_update, None
        if checked and checked.checkpoint.identity == files:
            return checked
        return inspect_model(Checkpoint(files, report), self._config, self._world, self._device, report)

    def _allocate_pools(self, worker: ModelWorker, draft: ModelWorker | None, limits: Limits) -> None:
        allocate = partial(_allocate_pool, config=self._config.kv_cache_config, rank_device=self._device)
        allocate(worker, limits)
        self._world.together(lambda: allocate(draft, limits.draft) if draft and limits.draft else None)
        worker.limits = replace(worker.limits, gpu_memory=self._device.gpu_memory_held())


def _ignore(*_: object) -> None:
    """Drops a report of progress. Only that of the start is shown to the user."""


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
        model = inspect_model(checkpoint, own_config, world, rank_device, report)
        draft_model.refuse_encoder(model.limits)
        if identity.draft is None:  # or else this is a restart, which has found both as they were
            draft_model.require_same_tokenizer(model.limits, target.limits)
        model = model._replace(limits=sizing.as_draft(model.limits, target.limits))
        worker = _load_worker(model, own_config, world, rank_device, HostCommunicator(world), report)
        warm_up(worker, world, rank_device, report)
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

    @sizing.needing_memory("the weights and a step's buffers", sizing.SMALLER_STEPS, rank_device)
    def allocate() -> ModelWorker:
        decoder, encoder = implementation.load(shard, kernels, precision.matrices, limits, report)
        checkpoint.require_untouched()
        add_lora_tables(kernels, shard, decoder.weights, NUM_ADAPTER_SLOTS, config.peft_cache_config.max_adapter_size)
        for_steps = without_captures(kernels) if is_eager else kernels
        return ModelWorker(decoder, encoder, for_steps, world, communicator, limits, tokens_per_block)

    return world.together(allocate)


def _allocate_pool(worker: ModelWorker, limits: Limits, config: KvCacheConfig, rank_device: RankDevice) -> None:
    """Gives a worker the pool of these limits, and captures its passes over that."""
    allocate = sizing.needing_memory("the KV cache", sizing.SMALLER_POOL, rank_device)(worker.allocate_pool)
    worker.world.together(lambda: allocate(limits))
    with sizing.needing_memory("the CUDA graphs", sizing.SMALLER_POOL, rank_device, error_within_step(worker.world)):
        worker.capture_buckets()
        check_graphs(worker, rank_device, config.tokens_per_block)


def _make_communicator(
    config: ExecutorConfig, rank_device: RankDevice, world: ProcessGroup, tp_size: int
) -> Communicator:
    if world.size == 1 or not rank_device.is_like_gpu:
        return HostCommunicator(world)
    if not rank_device.has_own_device:
        return StagedCommunicator(world)
    from tokenloom.workers.distributed.nccl import NcclCommunicator

    return NcclCommunicator(world, rank_device, tp_size, in_rank_order=config.batch_invariant)
