"""Finds out all that must be known of a model before its kernels are chosen and its weights are loaded."""

from typing import NamedTuple

from msgspec.structs import replace

from tokenloom.api.config import ExecutorConfig, ParallelConfig
from tokenloom.api.model_info import ModelInfo
from tokenloom.messages.identity import ModelIdentity
from tokenloom.messages.limits import Limits
from tokenloom.messages.reports import ReportProgress
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.pooling.pooler import Pooler
from tokenloom.models.sharding import Shard
from tokenloom.storage.identity import folder_of
from tokenloom.workers.distributed.process_group import ProcessGroup
from tokenloom.workers.startup import sizing
from tokenloom.workers.startup.backends import (
    Precision,
    choose_precision,
)
from tokenloom.workers.startup.implementations import Implementation, choose_implementation
from tokenloom.workers.startup.outline import outline_of, require_same_outline
from tokenloom.workers.startup.pooling import find_abilities
from tokenloom.workers.startup.rank_device import RankDevice


class Inspected(NamedTuple):
    """A model's files and the code that will run them, with this rank's part, types and first limits."""

    checkpoint: Checkpoint
    implementation: Implementation
    shard: Shard
    precision: Precision
    limits: Limits
    pooler: Pooler | None


def inspect_model(
    checkpoint: Checkpoint,
    config: ExecutorConfig,
    world: ProcessGroup,
    rank_device: RankDevice,
    report: ReportProgress,
    must_fit: bool = True,
) -> Inspected:
    """Describes a model for this rank. Of a native one it reads no weights but those of its pooler."""
    tp_size, pp_size = (config.parallel_config or ParallelConfig()).sizes_in(world.size)
    implementation = choose_implementation(checkpoint, config, world.size, rank_device, report, must_fit)
    abilities = find_abilities(checkpoint, implementation)
    spec, max_seq_len = sizing.within_config(abilities.spec, config, checkpoint.name)
    pp_rank = pp_size - 1 - world.rank // tp_size  # rank 0 is in the last stage
    shard = Shard(spec, tp_size, world.rank % tp_size, pp_size, pp_rank)
    precision = choose_precision(config, rank_device, implementation.stored_dtype())
    info = ModelInfo(
        spec.vocab_size,
        max_seq_len,
        checkpoint.eos_token_ids,
        str(rank_device.device),
        str(precision.activations).removeprefix("torch."),
        checkpoint.name,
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


def as_running_model(model: Inspected, identity: ModelIdentity, first: Limits) -> Inspected:
    """Makes sure that an update fits the model that the executor started with, and gives it that model's name."""
    if identity.update is None:
        return model
    assert model.limits.outline and first.outline
    require_same_outline(model.checkpoint.name, model.limits.outline, first.outline)
    info = replace(first.model, max_seq_len=model.limits.model.max_seq_len)
    limits = replace(model.limits, model=info, identity=identity, folder=first.folder, outline=first.outline)
    return model._replace(limits=limits)
