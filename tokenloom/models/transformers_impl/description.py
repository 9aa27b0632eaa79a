"""Describes a probed model as a `ModelSpec`, from which start-up sizes the cache, checks kernels and fits adapters."""

from dataclasses import dataclass, replace
from itertools import groupby

from tokenloom.models.blocks.attention import ATTN_DENSE, ATTN_K, ATTN_Q, ATTN_V, narrower_window
from tokenloom.models.blocks.base import Block, BlockNames, BlockSpec, BlockWeights, Buffer, BuildContext, NormSpec
from tokenloom.models.blocks.mlp import MLP_4H_TO_H, MLP_GATE, MLP_H_TO_4H
from tokenloom.models.blocks.uses import AttentionUse, ExpertsUse, RowUse
from tokenloom.models.cache import CacheSpec
from tokenloom.models.matrix import BY_NAME_ONLY, LoraTarget, MatrixSpec
from tokenloom.models.spec import LayerSpec, ModelSpec, StackNames
from tokenloom.models.split import Split, whole
from tokenloom.models.transformers_impl.attention import AttentionCall
from tokenloom.models.transformers_impl.experts import Experts
from tokenloom.models.transformers_impl.network import Network, layer_of
from tokenloom.models.transformers_impl.probe import Findings
from tokenloom.models.transformers_impl.weights import Use, Weight

# TensorRT-LLM's LoRA module ids, for the layers that name their modules as Llama does.
ATTENTION_IDS = {"q_proj": ATTN_Q, "k_proj": ATTN_K, "v_proj": ATTN_V, "o_proj": ATTN_DENSE}
MLP_IDS = {"gate_proj": MLP_H_TO_4H, "up_proj": MLP_GATE, "down_proj": MLP_4H_TO_H}


@dataclass(frozen=True, kw_only=True)
class CallSpec(BlockSpec):
    """One call to the attention interface. It lists its layer's experts, and if it is the first its matrices."""

    call: AttentionCall
    listed: tuple[MatrixSpec, ...]
    experts: tuple[ExpertsUse, ...]

    def matrices(self, split: Split) -> dict[str, MatrixSpec]:
        return {matrix.outputs[0][0]: matrix for matrix in self.listed}

    def buffers(self, split: Split) -> list[Buffer]:
        return []

    def cache_spec(self, split: Split) -> CacheSpec:
        return self.call.cache_spec

    def attention_use(self, split: Split) -> AttentionUse:
        return AttentionUse(self.call.num_heads, self.call.soft_cap, has_sinks=bool(self.call.sinks))

    def row_uses(self, split: Split) -> list[RowUse]:
        return list(self.experts)

    def with_window(self, window: int | None, max_seq_len: int) -> "CallSpec":
        return replace(self, call=replace(self.call, window=narrower_window(self.call.window, window, max_seq_len)))

    def build(self, weights: BlockWeights, context: BuildContext) -> Block:
        raise TypeError("transformers' code runs this block, and not a stack")


def describe(
    network: Network,
    findings: Findings,
    weights: list[Weight],
    experts: list[Experts],
    unread: list[Weight],
    limit: int | None,
) -> ModelSpec:
    """Returns the spec of a model that packs `weights` and `experts`, and whose sequences may have `limit` tokens."""
    embedding, head, hidden_size = network.embedding, network.head, findings.hidden_size
    inner = [matrix for weight in weights if weight not in (embedding, head) for matrix in weight.experts or [weight]]
    paths = [layer_of(call.module) for call in findings.calls]
    by_layer: dict[str, list[MatrixSpec]] = {path: [] for path in paths}
    names = {weight.name for weight in weights}
    for weight in inner:
        layer = layer_of(weight.name)
        lora = _lora_target(weight, findings, names) if layer in by_layer else None
        by_layer[layer if layer in by_layer else paths[0]].append(_matrix_spec(weight, lora))

    def block(call: AttentionCall) -> CallSpec:
        listed = tuple(by_layer.pop(layer := layer_of(call.module), ()))
        uses = tuple(each.use for each in experts if layer_of(each.up.name) == layer)
        return CallSpec(names=BlockNames(norm=None), hidden_size=hidden_size, call=call, listed=listed, experts=uses)

    layers = groupby(findings.calls, key=lambda call: layer_of(call.module))
    return ModelSpec(
        # Matrices have their whole paths as names, and so no prefix.
        names=StackNames(prefix="", embedding="", final_norm=None, unread=frozenset(each.name for each in unread)),
        vocab_size=findings.vocab_size,
        max_positions=limit,
        hidden_size=hidden_size,
        layers=tuple(LayerSpec(tuple(map(block, calls))) for _, calls in layers),
        norm=NormSpec(eps=0.0),
        tied_head=head is embedding,
    )


def _matrix_spec(weight: Weight, lora: LoraTarget | None) -> MatrixSpec:
    outputs, inputs = weight.matrix_shape
    return MatrixSpec([(weight.name, whole(outputs))], whole(inputs), lora=lora, is_table=weight.uses == {Use.LOOKUP})


def _lora_target(weight: Weight, findings: Findings, names: set[str]) -> LoraTarget | None:
    """Lets adapters change a matrix of a layer if it takes one row for each token, which a routed expert does not."""
    if not findings.products.is_by_token.get(weight) or "experts" in weight.name.split("."):
        return None
    parent, _, name = weight.name.rpartition(".")
    for ids, module in (ATTENTION_IDS, "self_attn"), (MLP_IDS, "mlp"):
        is_like_llama = {f"{parent}.{each}" for each in ids} <= names
        if name in ids and parent == layer_of(parent) + module and is_like_llama:
            return LoraTarget({ids[name]: range(weight.matrix_shape[0])})
    return BY_NAME_ONLY
