"""A mixture of experts: a router chooses a few of many MLPs for each token, and their results are summed.

The ranks divide either the experts or each one's inner width. Either way every rank routes every token, and its own
experts give its addend of the update, so no token travels between ranks.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.kernels.interface import Activation, GateClamp, Norm, Router
from tokenloom.models.blocks.base import (
    Block,
    BlockNames,
    BlockSpec,
    BlockWeights,
    Buffer,
    BuildContext,
    ForwardPass,
    TensorSpec,
)
from tokenloom.models.blocks.mlp import MlpSpec
from tokenloom.models.blocks.uses import ExpertsUse, NormUse, RowUse, ScaleUse
from tokenloom.models.cache import Cache
from tokenloom.models.matrix import BY_NAME_ONLY, FusedExperts, MatrixSetSpec, MatrixSpec
from tokenloom.models.router import RouterSpec
from tokenloom.models.split import Axis, Split, share, whole

# Slices give every rank the same work whichever experts are chosen, but a narrower one makes a poor product.
MIN_SLICE = 128


@dataclass(frozen=True, kw_only=True)
class ExpertsNames(BlockNames):
    """The names of the modules of a mixture of experts in a checkpoint."""

    router: str
    router_owner: str | None = None  # the module with the router's other parameters, if it is not `router` itself
    choice_bias: str | None = "e_score_correction_bias"  # that parameter, in a router that uses the sigmoid
    # It has either a module for each expert, by number, or fused parameters, such as `gate_up_proj` and `down_proj`.
    experts: str
    parts: tuple[str, ...] = "gate_proj", "up_proj", "down_proj"  # of one expert's module; two if it has no gate
    is_transposed: bool = False  # the fused parameters are, and their gate and up outputs alternate
    shared_gate: str | None = None  # its sigmoid multiplies the shared expert's result
    # If set, `norm` is None, since the experts and the router each norm the residual for themselves. The experts use
    # this module, and the router its parameter `scale` over the root of the hidden size.
    own_norm: str | None = None


class Buffers(NamedTuple):
    logits: Buffer
    router_input: Buffer  # if it differs from the experts'
    shared_inner: Buffer
    shared_gate: Buffer


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec(BlockSpec):
    """Describes routed experts, and perhaps a shared one that every token takes. It cannot be in a parallel layer."""

    names: ExpertsNames
    router: RouterSpec
    inner_size: int
    eps: float  # of its own norms
    activation: Activation = Activation.NONE
    gate_clamp: GateClamp | None = None
    has_bias: bool = False  # in the router and in the experts
    routes_in_float32: bool = False
    shared: MlpSpec | None = None

    @property
    def outer_size(self) -> int:
        """The width of a routed expert's input and of its result."""
        return self.hidden_size

    def matrices(self, split: Split) -> dict[str, MatrixSpec]:
        names, hidden = self.names, whole(self.hidden_size)
        router = MatrixSpec([(names.router, whole(self.router.num_experts))], hidden, self.has_bias)
        matrices = {"router": replace(router, at_least="float32" if self.routes_in_float32 else "floats")}
        if self.shared:
            matrices |= {key: replace(each, lora=BY_NAME_ONLY) for key, each in self.shared.matrices(split).items()}
        if names.shared_gate:
            gate = MatrixSpec([(names.shared_gate, whole(1))], hidden, activation=Activation.SIGMOID)
            matrices["shared_gate"] = replace(gate, lora=BY_NAME_ONLY)
        return matrices

    def matrix_sets(self, split: Split) -> dict[str, MatrixSetSpec]:
        names, hidden, (experts, inner) = self.names, whole(self.outer_size), self._cut(split)
        ups, downs, gated = [], [], len(names.parts) == 3
        for expert in experts.held:
            *inward, down = (f"{names.experts}.{expert}.{part}" for part in names.parts)
            up = MatrixSpec([(module, inner) for module in inward], hidden, self.has_bias, self.activation, gated)
            ups.append(replace(up, gate_clamp=self.gate_clamp))
            # The results of an expert's slices are summed, so only the first adds the bias.
            downs.append(MatrixSpec([(down, hidden)], inner, self.has_bias and inner.held.start == 0))
        fused = FusedExperts(names.experts, "down_proj", experts, names.is_transposed)
        fused_up = replace(fused, parameter="gate_up_proj" if gated else "up_proj", is_interleaved=names.is_transposed)
        return {"up": MatrixSetSpec(ups, fused_up), "down": MatrixSetSpec(downs, fused)}

    def tensors(self, split: Split) -> dict[str, TensorSpec]:
        names, by_expert, by_feature = self.names, (whole(self.router.num_experts),), (whole(self.hidden_size),)
        owner, tensors = names.router_owner or names.router, {}
        if self.router.uses_sigmoid and names.choice_bias:
            tensors["choice_bias"] = TensorSpec(owner, by_expert, names.choice_bias)
        if self.router.has_learned_factors:
            tensors["factors"] = TensorSpec(owner, by_expert, "per_expert_scale")
        if names.own_norm:
            tensors["gains"] = TensorSpec(names.own_norm, by_feature)
            tensors["router_gains"] = TensorSpec(owner, by_feature, "scale")
        return tensors

    def buffers(self, split: Split) -> list[Buffer]:
        width = self.hidden_size if self.names.own_norm or self.routes_in_float32 else 1
        return [
            Buffer("router_logits", self.router.num_experts, torch.float32),
            Buffer("router_input", width, torch.float32 if self.routes_in_float32 else None),
            Buffer("mlp_inner", self._shared_width(split) or 1),
            Buffer("shared_gate", 1),
        ]

    def row_uses(self, split: Split) -> list[RowUse]:
        (experts, _), (up, down) = self._cut(split), (each.members[0] for each in self.matrix_sets(split).values())
        uses: list[RowUse] = [ExpertsUse(self.router, experts.held, up, down, adds=bool(self.shared))]
        if self.names.own_norm:
            uses.append(NormUse(self.hidden_size, self.eps))
        if self.routes_in_float32:
            uses.append(NormUse(self.hidden_size, to_float32=True))
        if self.names.shared_gate:
            uses.append(ScaleUse(self._shared_width(split), 1))
        return uses

    def check_tp_size(self, tp_size: int) -> None:
        if tp_size > max(self.router.num_experts, self.inner_size):
            experts = f"{self.router.num_experts} experts of width {self.inner_size}"
            raise InvalidArgumentError(f"tensor_parallel_size={tp_size}: the model has {experts}")

    def build(self, weights: BlockWeights, context: BuildContext) -> Block:
        tensors, norms = weights.tensors, None
        if self.names.own_norm:
            router_gains = tensors["router_gains"] * self.hidden_size**-0.5
            norms = context.rms_norm(router_gains, self.eps), context.rms_norm(tensors["gains"], self.eps)
        return ExpertsBlock(weights, self._router(weights, context), norms, Buffers(*self.buffers(context.split)))

    def _router(self, weights: BlockWeights, context: BuildContext) -> Router:
        (experts, _), tensors, device = self._cut(context.split), weights.tensors, context.kernels.device
        no_bias = torch.zeros(self.router.num_experts, device=device) if self.router.uses_sigmoid else None
        return self.router.build(experts.held, device, tensors.get("choice_bias", no_bias), tensors.get("factors"))

    def _cut(self, split: Split) -> tuple[Axis, Axis]:
        """Returns a rank's experts, and its run of each one's inner width."""
        count = self.router.num_experts
        if self.inner_size >= MIN_SLICE * split.tp_size or count < split.tp_size:
            return whole(count), split.cut(self.inner_size)
        return Axis(count, share(count, split.tp_size, split.tp_rank)), whole(self.inner_size)

    def _shared_width(self, split: Split) -> int:
        return len(split.cut(self.shared.inner_size).held) if self.shared else 0


class ExpertsBlock(Block):
    """Routes the tokens, and sums the results of their experts and of the shared one."""

    def __init__(
        self, weights: BlockWeights, router: Router, norms: tuple[Norm, Norm] | None, buffers: Buffers
    ) -> None:
        super().__init__(weights)
        self._router, self._norms, self._buffers = router, norms, buffers

    def forward(self, x: Tensor, forward_pass: ForwardPass, cache: Cache) -> Tensor:
        """Computes the router's logits, and returns the experts' input."""
        router_input = x
        if self._norms:
            forward_pass.normalize(x, self._norms[0], router_input := forward_pass.buffer(self._buffers.router_input))
            forward_pass.normalize(x, self._norms[1], x)
        elif self._buffers.router_input.dtype:
            forward_pass.normalize(x, None, router_input := forward_pass.buffer(self._buffers.router_input))
        forward_pass.linear(router_input, self.weights.matrices["router"], forward_pass.buffer(self._buffers.logits))
        return x

    def project(self, inner: Tensor, forward_pass: ForwardPass, update: Tensor) -> None:
        if has_shared := "out" in self.weights.matrices:
            self._run_shared(inner, forward_pass, update)
        self._run_routed(inner, forward_pass, update, adds=has_shared)

    def _run_routed(self, x: Tensor, forward_pass: ForwardPass, update: Tensor, adds: bool) -> None:
        kernels, experts = forward_pass.kernels, self.weights.matrix_sets
        routing = kernels.route(forward_pass.buffer(self._buffers.logits), self._router, forward_pass.batch.positions)
        kernels.mix_experts(x, routing, experts["up"], experts["down"], update, adds)

    def _run_shared(self, x: Tensor, forward_pass: ForwardPass, update: Tensor) -> None:
        matrices = self.weights.matrices
        forward_pass.linear(x, matrices["up"], inner := forward_pass.buffer(self._buffers.shared_inner))
        if "shared_gate" in matrices:
            forward_pass.linear(x, matrices["shared_gate"], gate := forward_pass.buffer(self._buffers.shared_gate))
            forward_pass.kernels.scale(inner, gate)
        forward_pass.linear(inner, matrices["out"], update)
