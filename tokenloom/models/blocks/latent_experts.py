"""Nemotron's experts that work on a narrower projection of the residual, which they all share."""

from dataclasses import dataclass

from torch import Tensor

from tokenloom.kernels.interface import Router
from tokenloom.models.blocks.base import Block, BlockWeights, Buffer, BuildContext, ForwardPass
from tokenloom.models.blocks.experts import Buffers, ExpertsBlock, ExpertsSpec
from tokenloom.models.blocks.uses import ExpertsUse, NormUse, RowUse
from tokenloom.models.matrix import BY_NAME_ONLY, MatrixSpec
from tokenloom.models.split import Split, whole


@dataclass(frozen=True, kw_only=True)
class LatentExpertsSpec(ExpertsSpec):
    """Describes routed experts between two projections. The router and the shared expert read the residual itself."""

    projections: tuple[str, str]  # to the experts' width, and back
    latent_size: int
    has_projection_bias: bool = False

    @property
    def outer_size(self) -> int:
        return self.latent_size

    def matrices(self, split: Split) -> dict[str, MatrixSpec]:
        """Every rank has both projections whole. The second is linear, so it may take each rank's addend apart."""
        (narrow, widen), hidden, latent = self.projections, whole(self.hidden_size), whole(self.latent_size)
        has_bias = self.has_projection_bias
        return super().matrices(split) | {
            "narrow": MatrixSpec([(narrow, latent)], hidden, has_bias, lora=BY_NAME_ONLY),
            "widen": MatrixSpec([(widen, hidden)], latent, has_bias and split.tp_rank == 0, lora=BY_NAME_ONLY),
        }

    def buffers(self, split: Split) -> list[Buffer]:
        latents = Buffer("expert_inputs", self.latent_size), Buffer("expert_results", self.latent_size)
        return [*super().buffers(split), *latents, Buffer("widened", self.hidden_size)]

    def row_uses(self, split: Split) -> list[RowUse]:
        uses = (use._replace(adds=False) if isinstance(use, ExpertsUse) else use for use in super().row_uses(split))
        return [*uses, NormUse(self.hidden_size, num_updates=1)]

    def build(self, weights: BlockWeights, context: BuildContext) -> Block:
        buffers = self.buffers(context.split)
        return LatentExpertsBlock(weights, self._router(weights, context), Buffers(*buffers[:-3]), buffers[-3:])


class LatentExpertsBlock(ExpertsBlock):
    """Narrows the tokens for their experts, and widens the experts' sum."""

    def __init__(self, weights: BlockWeights, router: Router, buffers: Buffers, own_buffers: list[Buffer]) -> None:
        super().__init__(weights, router, None, buffers)
        self._own_buffers = own_buffers

    def _run_routed(self, x: Tensor, forward_pass: ForwardPass, update: Tensor, adds: bool) -> None:
        matrices, (inputs, results, widened) = self.weights.matrices, map(forward_pass.buffer, self._own_buffers)
        forward_pass.linear(x, matrices["narrow"], inputs)
        super()._run_routed(inputs, forward_pass, results, adds=False)
        forward_pass.linear(results, matrices["widen"], widened if adds else update)
        if adds:
            forward_pass.kernels.add_norm(widened[None], update, None, widened)
