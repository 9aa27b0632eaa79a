"""Finds what is wrong with a checkpoint's tensors, by going through a load that reads and packs no matrix."""

import torch
from torch import Tensor

from tokenloom.api.errors import ModelError
from tokenloom.kernels.formats import FLOAT32, WeightFormat
from tokenloom.kernels.interface import Activation, Matrix, MatrixSet
from tokenloom.kernels.reference import ReferenceKernels
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.checkpoint.matrices import MatrixPlan
from tokenloom.models.matrix import MatrixSetSpec
from tokenloom.models.sharding import Shard
from tokenloom.models.spec import ModelSpec
from tokenloom.models.weights import WeightLoader

HEADS = frozenset({"lm_head", "pooler", "cls", "classifier"})  # which a model that gives vectors may not run
NO_MATRIX = Matrix(FLOAT32, (0, 0), torch.empty(0), None, Activation.NONE, gated=False)


def check_weights(checkpoint: Checkpoint, spec: ModelSpec, format: WeightFormat | None, is_strict: bool) -> None:
    """Raises ModelError for a missing or misshapen tensor, and if `is_strict` for one that the model does not read."""
    _DryLoader(checkpoint, Shard(spec), ReferenceKernels(), format).load()
    if is_strict and (strays := [name for name in checkpoint.tensors if _is_stray(name, checkpoint, spec)]):
        raise ModelError(f"{checkpoint.name} has the tensor {min(strays)}, for which the model has no place")


def _is_stray(name: str, checkpoint: Checkpoint, spec: ModelSpec) -> bool:
    """Whether a tensor is a module's weight or bias that the model does not read. A stored mask is neither."""
    module, _, parameter = name.rpartition(".")
    is_parameter = parameter in ("weight", "bias") and f"{module}.weight" in checkpoint.tensors
    is_alias = any(module.endswith(aliases) for aliases in spec.names.aliases.values())
    is_spare_head = spec.names.head is None and not HEADS.isdisjoint(name.split("."))
    is_spare = is_alias or is_spare_head or spec.names.is_unread(name)
    return is_parameter and name not in checkpoint.used and not is_spare


class _DryLoader(WeightLoader):
    """Plans each matrix, which checks its tensors, and leaves it at that."""

    def _load(self, plan: MatrixPlan) -> Matrix:
        self._matrices.read_bias(plan)
        return NO_MATRIX

    def _matrix_set(self, matrices: MatrixSetSpec, number: int) -> MatrixSet:
        return MatrixSet([self._load(plan) for plan in self._matrices.plan_set(matrices, number)])

    def _is_tied(self, embedding: MatrixPlan, head: MatrixPlan) -> bool:
        return False

    def _head(self, plan: MatrixPlan, bias: Tensor | None) -> Matrix:
        return NO_MATRIX
