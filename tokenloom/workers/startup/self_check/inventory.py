"""Lists how a rank's share of a model will use each kernel, before its weights are loaded.

The trials have the very types and constants that the `Stack` will use, so Triton compiles only what serving needs.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

from tokenloom.api.config import ExecutorConfig
from tokenloom.kernels.quantizations import QUANTIZATIONS
from tokenloom.messages.limits import Limits
from tokenloom.models.blocks.base import EMBEDDINGS, BlockSpec
from tokenloom.models.blocks.uses import (
    ByHeadUse,
    ConvolutionUse,
    ExpertsUse,
    GatedNormUse,
    NormUse,
    PositionLookupUse,
    RecurrenceUse,
    RowUse,
    ScaleUse,
)
from tokenloom.models.cache import CacheSpec, StateSpec
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.checkpoint.runs import Encoding
from tokenloom.models.lora.install import max_merged_rank
from tokenloom.models.matrix import MatrixSpec
from tokenloom.models.sharding import Shard
from tokenloom.models.split import whole
from tokenloom.workers.head import max_num_logits
from tokenloom.workers.startup.self_check.cache_trials import MAX_WINDOW, AttentionTrial, CopyTrial
from tokenloom.workers.startup.self_check.encodings import Encodings, Part
from tokenloom.workers.startup.self_check.harness import Trial
from tokenloom.workers.startup.self_check.logit_trials import LogSoftmaxTrial, SampleTrial, TopKTrial
from tokenloom.workers.startup.self_check.row_trials import EmbedTrial, LinearTrial, NormKind, NormTrial, ScaleTrial
from tokenloom.workers.startup.self_check.set_trials import ByHeadTrial, ExpertsTrial, RouteTrial
from tokenloom.workers.startup.self_check.state_trials import (
    ConvolutionTrial,
    GatedNormTrial,
    RecurrenceTrial,
    StateCopyTrial,
)

ROW_COUNTS = (1, 17, 200, 600)  # one for each of the kernels among which a linear layer chooses


def list_trials(
    checkpoint: Checkpoint, shard: Shard, config: ExecutorConfig, limits: Limits, num_addends: int
) -> Iterator[Trial]:
    """Yields one trial for each distinct use of a kernel on this rank. It does no work until one is asked for.

    `num_addends` is how many addends of an update the communicator leaves for the next norm to sum.
    """
    max_seq_len, format = limits.model.max_seq_len, QUANTIZATIONS.get(config.quantization or "")
    tables = Encodings(checkpoint, shard, format).of_embedding_and_head()

    def stack_of(own: Shard, most_rows: int) -> _StackTrials:
        encodings = Encodings(checkpoint, own, format)
        return _StackTrials(own, config, _row_counts(most_rows), num_addends, max_seq_len, encodings, *tables)

    stacks = [stack_of(shard, limits.max_num_tokens)]
    if shard.spec.encoder:
        stacks.append(stack_of(shard.of_encoder(), max(limits.max_num_tokens, max_seq_len)))
    trials = [trial for stack in stacks for trial in stack.trials()]
    tokens_per_block = config.kv_cache_config.tokens_per_block
    trials += [StateCopyTrial(cache.size) for cache in shard.cache_specs if isinstance(cache, StateSpec)]
    for cache in shard.kv_specs:
        trials += [
            CopyTrial(cache.num_kv_heads, size, tokens_per_block) for size in (cache.head_size, cache.value_size)
        ]
    if shard.has_head:
        trials.append(stacks[0].head(min(limits.max_num_tokens, max_num_logits(limits))))
    if shard.has_head and not shard.tp_rank:
        trials += [kind(shard.spec.vocab_size) for kind in (SampleTrial, LogSoftmaxTrial, TopKTrial)]
    yield from dict.fromkeys(trials)


def _row_counts(most: int) -> tuple[int, ...]:
    return tuple(sorted({min(count, most) for count in ROW_COUNTS}))


class _Update(NamedTuple):
    """An update that waits to be added to the residual."""

    num_addends: int
    norm: NormKind | None = None


NO_UPDATE = _Update(0)


@dataclass(frozen=True)
class _StackTrials:
    """Lists the trials of one stack: a decoder, or an encoder."""

    shard: Shard
    config: ExecutorConfig
    row_counts: tuple[int, ...]
    num_addends: int
    max_seq_len: int
    encodings: Encodings
    embedding_encoding: Encoding | None
    head_encoding: Encoding | None

    def trials(self) -> list[Trial]:
        uses = ((use, block, number) for number, block in self.shard.blocks for use in block.row_uses(self.shard.split))
        others = (trial for each in uses for trial in self._trials_of(*each))
        return [*self._embeddings(), *self._norms(), *self._matrices(), *self._attentions(), *others]

    def head(self, most_rows: int) -> Trial:
        shard, spec = self.shard, self.shard.spec
        return LinearTrial(
            *(_row_counts(most_rows), len(shard.vocab), spec.embedding_size or spec.hidden_size, self.head_encoding),
            has_bias=spec.has_head_bias,
            soft_cap=spec.logit_cap or 0.0,
            logits_stride=len(shard.vocab) if shard.tp_rank else spec.vocab_size,
        )

    def _linear_of(self, matrix: MatrixSpec, number: int = 0) -> LinearTrial:
        (encoding, _), *later_parts = self.encodings.of_parts(matrix, number)
        return self._linear(matrix, encoding, tuple(later_parts))

    def _member_of(self, member: MatrixSpec, block: BlockSpec, number: int) -> LinearTrial:
        return self._linear(member, self.encodings.of_member(member, block, number))

    def _linear(self, matrix: MatrixSpec, encoding: Encoding | None, later_parts: tuple[Part, ...] = ()) -> LinearTrial:
        num_rows, inputs = matrix.shape
        return LinearTrial(
            *(self.row_counts, num_rows // (1 + matrix.gated), inputs, encoding, matrix.has_bias),
            activation=matrix.activation,
            gated=matrix.gated,
            gate_clamp=matrix.gate_clamp,
            to_float32=bool(matrix.at_least),
            is_exact=matrix.at_least == "float32",
            later_parts=later_parts,
        )

    def _embeddings(self) -> Iterator[Trial]:
        spec, encoding = self.shard.spec, self.embedding_encoding
        width = spec.embedding_size or spec.hidden_size
        if self.shard.needs_embedding:
            yield EmbedTrial(self.row_counts, self.shard.vocab, width, encoding, spec.embedding_scale)
        if not self.shard.is_first_stage:
            return
        # Without a table of positions, the same call clears the residual through the tokens' table.
        has_table = spec.num_position_rows > 0
        held = range(spec.num_position_rows or len(self.shard.vocab))
        yield EmbedTrial(self.row_counts, held, spec.hidden_size, None if has_table else encoding, to_float32=True)

    def _norms(self) -> Iterator[Trial]:
        """Follows the residual through the stack, since each norm's kernel also adds the update that came before it."""
        shard, spec, names = self.shard, self.shard.spec, self.shard.spec.names
        has_bias = spec.norm.centered and spec.norm.is_learned
        kind = NormKind(spec.norm.eps, spec.norm.centered, has_bias, spec.norm.replaces_residual)

        def read(norm: NormKind | None, update: _Update) -> Trial:
            return NormTrial(self.row_counts, spec.hidden_size, update.num_addends, norm, update.norm)

        def update_of(block: BlockSpec) -> _Update:
            return _Update(self.num_addends, kind if block.names.update_norm else None)

        def aside(norm: NormKind | None, update: _Update) -> Trial:
            return NormTrial(self.row_counts, spec.hidden_size, update.num_addends, norm, update.norm, True)

        all_but_one = _Update(self.num_addends - 1)  # the first addend is what the others are added to
        if any(buffer.name == EMBEDDINGS for _, block in shard.blocks for buffer in block.buffers(shard.split)):
            yield aside(None, all_but_one)
        pending = _Update(self.num_addends) if shard.is_first_stage else NO_UPDATE
        if shard.is_first_stage and names.embedding_norm:
            yield read(replace(kind, replaces_residual=True), pending)
            pending = NO_UPDATE
        for layer in (spec.layers[number] for number in shard.layers):
            for i, (block, following) in enumerate(zip_longest(layer.blocks, layer.blocks[1:])):
                if i == 0 or block.names.norm or not layer.is_parallel:
                    yield read(kind if block.names.norm else None, pending)
                pending = NO_UPDATE if layer.is_parallel else update_of(block)
                if following and following.names.joint_norm:
                    yield aside(pending.norm, all_but_one)
                    pending = NO_UPDATE
                elif block.names.joint_norm:
                    yield aside(kind, pending)
                    pending = _Update(1)
            if layer.is_parallel:
                yield from (read(None, update_of(block)) for block in layer.blocks[:-1])
                pending = update_of(layer.blocks[-1])
            if layer.scalar:
                yield from (read(None, pending), ScaleTrial(self.row_counts, spec.hidden_size, None))
                pending = NO_UPDATE
        has_final_norm = shard.is_last_stage and names.final_norm
        yield read(replace(kind, replaces_residual=False) if has_final_norm else None, pending)

    def _matrices(self) -> Iterator[Trial]:
        shard, spec = self.shard, self.shard.spec
        # The warm-up compiles adapters' kernels for the smallest step and the largest.
        ends, max_lora_rank = (self.row_counts[0], self.row_counts[-1]), self.config.peft_cache_config.max_adapter_size

        def adapted(matrix: MatrixSpec, trial: LinearTrial) -> Iterator[Trial]:
            if matrix.lora and not (spec.is_bidirectional or spec.encoder):
                yield replace(trial, row_counts=ends, max_lora_rank=max_merged_rank(matrix, max_lora_rank))

        for number, block in shard.blocks:
            for matrix in block.matrices(shard.split).values():
                trial = self._linear_of(matrix, number)
                if matrix.is_table:
                    yield EmbedTrial(self.row_counts, range(matrix.shape[0]), matrix.shape[1], trial.encoding)
                else:
                    yield from (trial, *adapted(matrix, trial))
            for first in (each.members[0] for each in block.matrix_sets(shard.split).values() if each.members[0].lora):
                yield from adapted(first, self._member_of(first, block, number))
        if spec.names.projections and spec.embedding_size:
            inward, outward = spec.names.projections
            hidden, embedded = whole(spec.hidden_size), whole(spec.embedding_size)
            if shard.is_first_stage:
                yield self._linear_of(MatrixSpec([(inward, hidden)], embedded))
            if shard.is_last_stage:
                yield self._linear_of(MatrixSpec([(outward, embedded)], hidden))

    def _attentions(self) -> Iterator[Trial]:
        shard, spec = self.shard, self.shard.spec
        is_mixed = len({cache.head_size for cache in shard.kv_specs}) > 1
        for _, block in shard.blocks:
            use, cache = block.attention_use(shard.split), block.cache_spec(shard.split)
            if use is None or not isinstance(cache, CacheSpec):
                continue
            yield AttentionTrial(
                "cross" if cache.holds_encoder_input else "encoder" if spec.is_bidirectional else "decoder",
                use.num_heads,
                cache.num_kv_heads,
                cache.head_size,
                self.config.kv_cache_config.tokens_per_block,
                window=cache.window and min(cache.window, MAX_WINDOW),
                soft_cap=use.soft_cap,
                has_alibi=use.has_alibi,
                num_distances=use.num_distances,
                num_rope_pairs=len(block.rope.frequencies) if block.rope else 0,
                has_rope_positions=bool(spec.long_rope_after),
                head_eps=spec.norm.eps if use.has_head_norms else None,
                norms_values=use.norms_values,
                has_sinks=use.has_sinks,
                is_read_only=cache.owner is not None,
                latent_size=cache.latent_size,
                pool=tuple(shard.kv_specs) if is_mixed else (),
            )

    def _trials_of(self, use: RowUse, block: BlockSpec, number: int) -> Iterator[Trial]:
        counts, member_of = self.row_counts, partial(self._member_of, block=block, number=number)
        match use:
            case NormUse(width, eps, num_updates, to_float32):
                kind = None if eps is None else NormKind(eps)
                yield NormTrial(counts, width, num_updates, kind, on_activations=True, to_float32=to_float32)
            case ScaleUse(width, num_factors):
                yield ScaleTrial(counts, width, num_factors)
            case PositionLookupUse(width):
                yield EmbedTrial(counts, range(self.max_seq_len), width, None)
            case ExpertsUse(router, held, up, down, adds):
                yield RouteTrial(counts, router, held)
                yield ExpertsTrial(member_of(up), member_of(down), router, held, adds)
            case ByHeadUse(num_heads, matrix):
                yield ByHeadTrial(member_of(matrix), num_heads)
            case ConvolutionUse():
                yield ConvolutionTrial(use)
            case RecurrenceUse():
                yield RecurrenceTrial(use)
            case GatedNormUse():
                yield GatedNormTrial(counts, use)
