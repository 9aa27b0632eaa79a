"""Lists how a rank's share of a model will use each kernel, before any weight is read.

Types and constants are those of `WeightLoader` and `Stack`, so that Triton compiles only what serving needs.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tokenloom.api.config import ExecutorConfig
from tokenloom.messages.limits import Limits
from tokenloom.models.lora.install import MODULES_PER_MATRIX
from tokenloom.models.sharding import Shard
from tokenloom.workers.model_worker import max_num_logits
from tokenloom.workers.startup.self_check.bench import Trial
from tokenloom.workers.startup.self_check.cache_trials import MAX_WINDOW, AttentionTrial, CopyTrial
from tokenloom.workers.startup.self_check.logit_trials import LogSoftmaxTrial, SampleTrial, TopKTrial
from tokenloom.workers.startup.self_check.row_trials import EmbedTrial, LinearTrial, NormKind, NormTrial

ROW_COUNTS = (1, 17, 200, 600)  # one for each way in which a product is made


def list_trials(shard: Shard, config: ExecutorConfig, limits: Limits, num_addends: int) -> list[Trial]:
    """`num_addends` is how many updates the links leave for a norm to add."""
    stacks = [_Stack(shard, config, _row_counts(limits.max_num_tokens), num_addends)]
    if shard.spec.encoder:
        most = max(limits.max_num_tokens, limits.model.max_seq_len)
        stacks.append(_Stack(shard.of_encoder(), config, _row_counts(most), num_addends))
    trials = [trial for stack in stacks for trial in stack.trials()]
    trials.append(CopyTrial(len(shard.kv_heads), shard.spec.head_size, config.kv_cache_config.tokens_per_block))
    if shard.is_last_stage:
        trials.append(stacks[0].head(min(limits.max_num_tokens, max_num_logits(limits))))
    if shard.is_last_stage and not shard.tp_rank:
        trials += [kind(shard.spec.vocab_size) for kind in (SampleTrial, LogSoftmaxTrial, TopKTrial)]
    return list(dict.fromkeys(trials))


def _row_counts(most: int) -> tuple[int, ...]:
    return tuple(sorted({min(count, most) for count in ROW_COUNTS}))


@dataclass(frozen=True)
class _Stack:
    """A decoder's layers, or an encoder's."""

    shard: Shard
    config: ExecutorConfig
    row_counts: tuple[int, ...]
    num_addends: int

    def trials(self) -> list[Trial]:
        return [*self._embeddings(), *self._norms(), *self._matrices(), *self._attentions()]

    def head(self, most_rows: int) -> Trial:
        shard, spec = self.shard, self.shard.spec
        return replace(
            self._linear(len(shard.vocab), spec.embedding_size or spec.hidden_size, "head"),
            row_counts=_row_counts(most_rows),
            soft_cap=spec.logit_cap or 0.0,
            logits_stride=len(shard.vocab) if shard.tp_rank else spec.vocab_size,
        )

    def _linear(self, outputs: int, inputs: int, field: str = "") -> LinearTrial:
        has_bias = field in self.shard.spec.biased and not (field.endswith("_out") and self.shard.tp_rank)
        return LinearTrial(self.row_counts, outputs, inputs, bool(self.config.quantization), has_bias)

    def _embeddings(self) -> Iterator[Trial]:
        spec, is_int8 = self.shard.spec, bool(self.config.quantization)
        if not self.shard.is_first_stage:
            return
        width = spec.embedding_size or spec.hidden_size
        yield EmbedTrial(self.row_counts, self.shard.vocab, width, is_int8, spec.embedding_scale)
        # Without a table of positions, the same call clears the residual through the tokens' table.
        has_table = bool(spec.names.positions and spec.max_positions)
        held = range(spec.max_positions or 0) if has_table else range(len(self.shard.vocab))
        yield EmbedTrial(self.row_counts, held, spec.hidden_size, is_int8 and not has_table, to_float32=True)

    def _norms(self) -> Iterator[Trial]:
        shard, spec, names, addends = self.shard, self.shard.spec, self.shard.spec.names, self.num_addends
        has_bias = spec.norm.centered and spec.norm.is_learned
        within = NormKind(spec.norm.eps, spec.norm.centered, has_bias, spec.norm.replaces_residual)
        of_sublayers = within if names.update_norms else None

        def trial(num_updates: int, kind: NormKind | None, update_kind: NormKind | None = None) -> Trial:
            return NormTrial(self.row_counts, spec.hidden_size, num_updates, kind, update_kind)

        if shard.is_first_stage and names.embedding_norm:
            yield trial(addends, replace(within, replaces_residual=True))
        first_norm = None if shard.is_first_stage and spec.norm.comes_after else within
        yield trial(addends if shard.is_first_stage and not names.embedding_norm else 0, first_norm)
        if spec.is_parallel:
            yield from [trial(0, within)] if names.mlp_norm else []
            yield trial(addends, None)
        yield trial(addends, within, of_sublayers)
        is_final = shard.is_last_stage and names.final_norm
        yield trial(addends, replace(within, replaces_residual=False) if is_final else None, of_sublayers)

    def _matrices(self) -> Iterator[Trial]:
        shard, spec, hidden = self.shard, self.shard.spec, self.shard.spec.hidden_size
        queries, keys = len(shard.heads) * spec.head_size, len(shard.kv_heads) * spec.head_size
        in_layer = [
            self._linear(queries + 2 * keys, hidden, "qkv"),
            self._linear(hidden, queries, "attention_out"),
            replace(self._linear(len(shard.mlp), hidden, "mlp_in"), activation=spec.activation, gated=spec.gated),
            self._linear(hidden, len(shard.mlp), "mlp_out"),
        ]
        yield from in_layer
        if spec.names.head and not spec.encoder:
            # The warm-up compiles adapters' kernels for the smallest step and the largest.
            ends = self.row_counts[0], self.row_counts[-1]
            max_rank = MODULES_PER_MATRIX * self.config.peft_cache_config.max_adapter_size
            yield from (replace(trial, row_counts=ends, max_rank=max_rank) for trial in in_layer)
        if spec.names.cross:
            yield from (self._linear(queries, hidden), self._linear(2 * keys, hidden), self._linear(hidden, queries))
        if spec.names.projections and spec.embedding_size:
            yield from [self._linear(hidden, spec.embedding_size)] if shard.is_first_stage else []
            yield from [self._linear(spec.embedding_size, hidden)] if shard.is_last_stage else []

    def _attentions(self) -> Iterator[Trial]:
        shard, spec = self.shard, self.shard.spec
        sizes = len(shard.heads), len(shard.kv_heads), spec.head_size, self.config.kv_cache_config.tokens_per_block
        for layer in (spec.layers[number] for number in shard.layers):
            yield AttentionTrial(
                "decoder" if spec.names.head else "encoder",
                *sizes,
                window=layer.window and min(layer.window, MAX_WINDOW),
                soft_cap=spec.attention_cap,
                has_alibi=spec.alibi_slopes is not None,
                num_distances=2 * spec.buckets.max_distance + 1 if spec.buckets else 0,
                num_rope_pairs=len(layer.rope.frequencies) if layer.rope else 0,
                has_angles=bool(spec.long_rope_after),
                head_eps=spec.norm.eps if spec.names.head_norms else None,
            )
        if spec.names.cross:
            yield AttentionTrial("cross", *sizes)
