"""Reads quantised checkpoints in the safetensors format, and maps their matrices onto the grids of the kernels.

A config names the layouts that matrices may have, and each matrix's own tensors show which of those it has. So the
lists of modules to take or to leave out, whose names follow the writer's version of transformers, are not needed.
"""

from tokenloom.models.checkpoint.quantized.schemes import find_matrices, find_scheme, unlabelled_codes
from tokenloom.models.checkpoint.quantized.stored import Scheme

__all__ = ["Scheme", "find_matrices", "find_scheme", "unlabelled_codes"]
