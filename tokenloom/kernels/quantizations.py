"""The formats that float weights can be rounded to as they are loaded."""

from tokenloom.kernels.formats import INT8, WeightFormat
from tokenloom.kernels.grids import FP8, UINT4, UINT6

QUANTIZATIONS: dict[str, WeightFormat] = {"int8": INT8, "int4": UINT4, "fp8": FP8}  # by `ExecutorConfig.quantization`


def finer_format(format: WeightFormat | None) -> WeightFormat | None:
    """Returns the format for the head and for attention's values, in a model whose other matrices have `format`.

    They are a small share of the weights, but in four bits the values alone would cause a third of the error.
    """
    return UINT6 if format == UINT4 else format
