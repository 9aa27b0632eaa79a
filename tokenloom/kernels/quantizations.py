"""The formats that float weights can be rounded to as they are loaded."""

from tokenloom.kernels.formats import INT8, WeightFormat
from tokenloom.kernels.grids import FP8, UINT4, UINT6

QUANTIZATIONS: dict[str, WeightFormat] = {"int8": INT8, "int4": UINT4, "fp8": FP8}  # by `ExecutorConfig.quantization`


def head_format(format: WeightFormat | None) -> WeightFormat | None:
    """Returns the format for the head of a model whose other matrices have `format`.

    A head's errors go straight into the logits, so four bits are too few for it.
    """
    return UINT6 if format == UINT4 else format
