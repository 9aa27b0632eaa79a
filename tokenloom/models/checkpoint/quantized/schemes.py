"""Tells from a config how a checkpoint is quantised, and finds the matrices that are."""

import re
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tokenloom.api.errors import ModelError
from tokenloom.models.checkpoint.encoded import EncodedTensor
from tokenloom.models.checkpoint.quantized import compressed_tensors, floats, gptq
from tokenloom.models.checkpoint.quantized.settings import Settings
from tokenloom.models.checkpoint.quantized.stored import Layout, Mislabelled, Parts, Scheme, Source
from tokenloom.storage.layout import MODELOPT_CONFIG, quantization_in

METHODS: dict[str, Callable[[Settings], list[Layout]]] = {
    "awq": gptq.awq_layouts,
    "compressed-tensors": compressed_tensors.layouts,
    "fp8": floats.fp8_layouts,
    "gptq": gptq.gptq_layouts,
    "modelopt": floats.modelopt_layouts,
    "mxfp4": floats.mxfp4_layouts,
}
# Each of these matches a tensor's name, and its one group is the stem of the matrix that the tensor belongs to.
PACKED = re.compile(r"(.*\.)(?:qweight|weight_packed)|(.*_proj)_blocks")
SCALES = re.compile(r"(.*\.)(?:qzeros|weight_scale|weight_scale_inv)|(.*_proj)_(?:scales|scale_inv)")
WEIGHTS = re.compile(r"(.*\.)weight|(.*_proj)")
INPUT_SCALES = re.compile(r".*\.(?:(?:act|act_fn|activation|activation_fn|gelu_impl)\.scales|pre_quant_scale)")


def find_scheme(model: str, config: dict[str, Any], modelopt_config: Callable[[], dict[str, Any]]) -> Scheme | None:
    """Returns how the weights are quantised, or None if they are floats. It refuses by name what is not supported."""
    if found := quantization_in(config):
        settings = Settings(model, "", dict([found])).within(found[0])
        unnamed = "compressed-tensors" if found[0] == "compression_config" else None  # as its early versions wrote it
        method = settings.choice("quant_method", [*METHODS], "modelopt" if settings.get("quant_algo") else unnamed)
        if layouts := METHODS[method](settings):
            return Scheme(method, layouts)
    if layouts := floats.modelopt_layouts(Settings(model, f"{MODELOPT_CONFIG}'s ", modelopt_config())):
        return Scheme("modelopt", layouts)
    return None


def find_matrices(source: Source, scheme: Scheme | None) -> dict[str, EncodedTensor]:
    """Checks the quantised matrices against the scheme, and returns them by the names that floats would have."""
    if scheme is None:
        if reason := unlabelled_codes(source):
            raise ModelError(f"{source.name} cannot be read, because {reason}")
        return {}
    if scales := next(filter(INPUT_SCALES.fullmatch, source.tensors), None):
        raise ModelError(f"{source.name} is quantised with scaled activations ({scales}), which is not supported")
    matches = (_match_codes(name, tensor) or SCALES.fullmatch(name) for name, (_, tensor) in source.tensors.items())
    if not (stems := dict.fromkeys(match[1] or match[2] for match in matches if match)):
        Parts(source, "", scheme.method).mismatch("it has no quantised tensors")
    matrices = {stem: _matrix(Parts(source, stem, scheme.method), scheme.layouts) for stem in stems}
    return {f"{stem}weight" if stem.endswith(".") else stem: matrix for stem, matrix in matrices.items()}


def unlabelled_codes(source: Source) -> str | None:
    """For a checkpoint whose config names no scheme, says which tensor is quantised all the same, if one is."""
    for name, (_, tensor) in source.tensors.items():
        if _match_codes(name, tensor):
            return f"its {name} is quantised ({tensor.dtype}), but no quantization_config says how"
    return None


def _match_codes(name: str, tensor: Tensor) -> re.Match[str] | None:
    """Matches a tensor that holds a matrix's codes, as its name or else its type shows."""
    return PACKED.fullmatch(name) or (WEIGHTS.fullmatch(name) if tensor.ndim > 1 and tensor.itemsize == 1 else None)


def _matrix(parts: Parts, layouts: list[Layout]) -> EncodedTensor:
    """Returns a matrix in the first layout that its tensors fit. If there is none, it blames the first."""
    errors = []
    for layout in layouts:
        try:
            return layout(parts)
        except Mislabelled as error:
            errors.append(error)
    others = ". Nor does that matrix fit any other layout that the config allows" if errors[1:] else ""
    raise ModelError(f"{errors[0]}{others}")
