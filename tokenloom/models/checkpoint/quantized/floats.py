"""The formats whose codes are small floats: fine-grained FP8, ModelOpt's FP8 and NVFP4, and gpt-oss's MXFP4."""

from functools import partial

import torch

from tokenloom.kernels.grids import FP4, FP8
from tokenloom.models.checkpoint.quantized.settings import Settings
from tokenloom.models.checkpoint.quantized.stored import Layout, Parts
from tokenloom.models.checkpoint.quantized.tiled import (
    E4M3,
    FLOATS,
    PER_CHANNEL,
    PER_TENSOR,
    POWERS_OF_TWO,
    Tile,
    TiledMatrix,
)

MXFP4_GROUP = 32
MODELOPT_FP8 = {"FP8": PER_TENSOR, "FP8_PER_CHANNEL_PER_TOKEN": PER_CHANNEL}
MODELOPT_ALGORITHMS = (*MODELOPT_FP8, "NVFP4", "W4A16_NVFP4")


def fp8_layouts(settings: Settings) -> list[Layout]:
    """Without a size of blocks, vLLM means a scale for each tensor, and transformers its default."""
    settings.choice("expert_dtype", ["fp8"], "fp8")
    settings.choice("fmt", ["e4m3"], "e4m3")
    tiles = [settings.tile("weight_block_size")] if settings.get("weight_block_size") else [PER_TENSOR, (128, 128)]
    return [partial(_fp8, tile=tile) for tile in tiles]


def modelopt_layouts(settings: Settings) -> list[Layout]:
    """Returns the layouts of a ModelOpt config. There are none if it quantises only the KV cache."""
    if settings.get("quantization"):
        settings = settings.within("quantization")
    if settings.get("quant_algo") is None:
        return []
    if settings.choice("quant_algo", [*MODELOPT_ALGORITHMS, "MIXED_PRECISION"]) != "MIXED_PRECISION":
        return [_modelopt_layout(settings)]
    layers = settings.within("quantized_layers")
    distinct = {str(fields): name for name, fields in layers.fields.items()}
    return [_modelopt_layout(layers.within(name)) for name in distinct.values()]


def mxfp4_layouts(settings: Settings) -> list[Layout]:
    return [_mxfp4]


def _modelopt_layout(settings: Settings) -> Layout:
    settings.forbid("pre_quant_scale", "it needs the activations to be scaled")
    if (algorithm := settings.choice("quant_algo", MODELOPT_ALGORITHMS)) in MODELOPT_FP8:
        return partial(_fp8, tile=MODELOPT_FP8[algorithm])
    return partial(_nvfp4, group=settings.group("group_size", 16))


def _fp8(parts: Parts, tile: Tile) -> TiledMatrix:
    """A module's weight, or fused experts' parameter. Despite its name, `scale_inv` multiplies."""
    codes = "weight" if parts.stem.endswith(".") else ""
    return TiledMatrix(
        parts=parts,
        format=FP8,
        shape=parts.describe(codes, E4M3, ndim=2 if codes else 3).shape,
        codes=codes,
        scales=f"{codes}_scale" if parts.has(f"{codes}_scale") else f"{codes}_scale_inv",
        tile=tile,
        scale_dtypes=FLOATS + POWERS_OF_TWO,
    )


def _nvfp4(parts: Parts, group: int) -> TiledMatrix:
    outputs, num_bytes = parts.describe("weight", [torch.uint8], ndim=2).shape
    return TiledMatrix(
        parts=parts,
        format=FP4,
        shape=(outputs, 2 * num_bytes),
        codes="weight",
        scales="weight_scale",
        tile=(1, group),
        scale_dtypes=E4M3,
        factor="weight_scale_2",
    )


def _mxfp4(parts: Parts) -> TiledMatrix:
    experts, outputs, num_groups, _ = parts.describe("_blocks", [torch.uint8], ndim=4).shape
    parts.require("_blocks", [torch.uint8], [experts, outputs, num_groups, MXFP4_GROUP // 2])
    return TiledMatrix(
        parts=parts,
        format=FP4,
        shape=(experts, outputs, num_groups * MXFP4_GROUP),
        codes="_blocks",
        scales="_scales",
        tile=(1, MXFP4_GROUP),
        scale_dtypes=POWERS_OF_TWO,
    )
