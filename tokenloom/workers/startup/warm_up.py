"""Runs made-up steps on a rank that has just loaded, so that no kernel compiles during a request."""

from tokenloom.api.enums import ModelType
from tokenloom.api.errors import ModelError
from tokenloom.messages.decoding import Decoding, OutputOptions, Pooling, Sampling, Stops
from tokenloom.messages.limits import Limits
from tokenloom.messages.reports import ReportProgress
from tokenloom.messages.sentinels import NO_SLOT
from tokenloom.messages.step import EncoderInput, RowStart, Step
from tokenloom.models.split import share
from tokenloom.workers.distributed.process_group import ProcessGroup
from tokenloom.workers.model_worker import ModelWorker
from tokenloom.workers.runner import ModelRunner
from tokenloom.workers.startup import resources, sizing
from tokenloom.workers.startup.rank_device import RankDevice

Loaded = ModelRunner | ModelWorker  # rank 0 gets a runner, and every other rank a model worker with which to follow it


def warm_up(loaded: Loaded, world: ProcessGroup, rank_device: RankDevice, report: ReportProgress) -> None:
    """Runs the smallest step, and on a GPU the largest too. All ranks call it together."""
    report("Preparing kernels; the first run on a machine compiles them")
    most = loaded.limits.max_num_tokens
    with sizing.needing_memory(f"a step of {most} tokens", sizing.SMALLER_STEPS, rank_device, error_within_step(world)):
        _run_made_up_step(loaded, 1, scored=True)
        if rank_device.is_gpu:  # torch keeps the memory that the largest step needs, so the pool cannot take it
            _run_made_up_step(loaded, most)
    resources.return_freed_memory()


def error_within_step(world: ProcessGroup) -> type[Exception]:
    """Returns the type of error for running out of memory within a step.

    There the other ranks are waiting for this one, and only an error that is not one of ours ends them too.
    """
    return ModelError if world.size == 1 else MemoryError


def _run_made_up_step(loaded: Loaded, num_tokens: int, *, scored: bool = False) -> None:
    step = _made_up_step(loaded.limits, num_tokens, scored)
    if isinstance(loaded, ModelWorker):
        loaded.run_unsampled(step)
    else:
        loaded.warm_up(step)


def _made_up_step(limits: Limits, num_tokens: int, scored: bool) -> Step:
    """Returns a step of this size that calls every kernel which the model has. Every row writes to block 0."""
    rows = list(range(min(num_tokens, limits.num_rows)))
    counts = [min(len(share(num_tokens, len(rows), row)), limits.model.max_seq_len) for row in rows]
    decoding = Decoding(1, Stops(2), Sampling(), OutputOptions(num_top=1, prompt_log_probs=scored))
    starts = [RowStart(row, decoding, 0, [0]) for row in rows]
    step = Step(rows, [0] * len(rows), counts, [0] * sum(counts), sampled=rows, row_changes=[*starts])
    step.scored = [(0, [0])] if scored else []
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
    return step
