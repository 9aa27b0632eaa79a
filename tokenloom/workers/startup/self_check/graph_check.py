"""Compares replayed graphs with eager passes, on the real model and a few made-up sequences."""

from msgspec.structs import replace
from torch import Tensor

from tokenloom.api.errors import summary_of
from tokenloom.messages.limits import Limits
from tokenloom.messages.step import EncoderInput, NewBlocks, Step
from tokenloom.workers.model_worker import ModelWorker
from tokenloom.workers.split_pass import min_skipped_on
from tokenloom.workers.startup.rank_device import RankDevice
from tokenloom.workers.startup.self_check.harness import relative_error, tolerance_of

MAX_SEQUENCES, MAX_LENGTH = 3, 7
SPLIT_STEP = "a step whose pass is split"


def check_graphs(worker: ModelWorker, rank_device: RankDevice, tokens_per_block: int) -> None:
    """Checks the graphs, and makes all ranks drop theirs if any finds a difference. All call it before serving."""
    if not worker.kernels.buckets:  # a CPU's captures are plain lists of the same operations
        return
    if not any(worker.world.exchange(any(passes.has_graphs for passes in worker.graph_runners), bool)):
        return
    # The made-up prompts are too short to be split unasked. Every stage must come to the same steps.
    splits = worker.limits.max_num_tokens >= min_skipped_on(worker.kernels)
    steps, num_blocks = _made_up_steps(worker.limits, tokens_per_block, splits)
    try:
        # Graphs go first: after the eager passes, one that did nothing would find the right results in place.
        replayed, eager = (_run(worker, steps, num_blocks, is_eager) for is_eager in (False, True))
        errors = {what: relative_error(replayed[what], eager[what]) for what in eager}
    except RuntimeError as error:
        if not rank_device.has_faulted():
            raise
        # Not an error of ours, so that it also ends the ranks that are waiting for this one.
        raise RuntimeError(
            f"A CUDA fault came in the check of the graphs ({summary_of(error)}): "
            'set TOKENLOOM_CUDA_GRAPHS=0, or kernels="reference" with device="cuda"'
        ) from error
    tolerance = tolerance_of(worker.kernels.dtype)
    failures = (
        f"a replayed graph differs from an eager pass in {what}: a row is off by {error:.2g} of its norm"
        for what, error in errors.items()
        if not error <= tolerance
    )
    worker.drop_graphs_on(next(failures, None))


def _made_up_steps(limits: Limits, tokens_per_block: int, splits: bool) -> tuple[dict[str, Step], int]:
    """Returns steps that fit the smallest pool, and how many of its first blocks they use."""
    num_groups = len(limits.windows)
    most = (limits.num_blocks - limits.has_encoder) // num_groups
    count = min(MAX_SEQUENCES, limits.num_rows, limits.max_num_tokens, most)
    if not count:
        return {}, 0
    room = limits.num_blocks // (count * num_groups + limits.has_encoder) * tokens_per_block
    length = min(MAX_LENGTH, room, limits.max_num_tokens // count, limits.model.max_seq_len)
    rows, width = list(range(count)), -(-length // tokens_per_block)
    tokens = [(3 + 7 * i) % limits.model.vocab_size for i in range(count * length)]

    prompts = Step(rows, [0] * count, [length] * count, tokens, rows)
    decoding = Step(rows, [length - 1] * count, [1] * count, tokens[:count], rows)  # other last tokens
    table_rows = [(group, row) for group in range(num_groups) for row in rows] + [(num_groups, 0)] * limits.has_encoder
    for i, (group, row) in enumerate(table_rows):
        prompts.new_blocks.append(NewBlocks(group, row, 0, list(range(i * width, (i + 1) * width))))
    prompts.long_rope = decoding.long_rope = [False] * count
    prompts.states = decoding.states = rows if limits.num_states else []
    if limits.has_encoder:
        prompts.to_encode = [EncoderInput(0, tokens[:length])]
        prompts.encoder_rows = decoding.encoder_rows = [0] * count
        prompts.encoder_lengths = decoding.encoder_lengths = [length] * count
    steps = {"a step of prompts": prompts}
    if not limits.model.is_encoder_only:
        steps["a decoding step"] = decoding
    for step in () if limits.model.can_generate else steps.values():
        step.pool_instead_of_sampling()
    if splits:
        steps[SPLIT_STEP] = replace(prompts, tokens=tokens[::-1])
    return steps, len(table_rows) * width


def _run(worker: ModelWorker, steps: dict[str, Step], num_blocks: int, is_eager: bool) -> dict[str, Tensor]:
    """Returns what this rank holds after each step. The sampler takes no part, and the cache is left empty."""
    for passes in worker.graph_runners:
        passes.is_eager = is_eager
    results = {}
    for name, step in steps.items():
        worker.forward(step, min_skipped=1 if name == SPLIT_STEP else len(step.tokens))
        # A tail's padding leaves garbage.
        count = len((step.sampled or step.pooled) if name == SPLIT_STEP else step.tokens)
        # A model may well give NaN, as long as it does so both ways.
        results[f"the residual of {name}"] = worker.residual[:count].nan_to_num(0, 0, 0)
        if worker.shard.has_head:
            logits = worker.sampled_logits(step)
            if not worker.world.rank:
                results[f"the logits of {name}"] = logits.nan_to_num(0, 0, 0)
    worker.clear_blocks(num_blocks)
    for passes in worker.graph_runners:
        passes.is_eager = False
    return results
