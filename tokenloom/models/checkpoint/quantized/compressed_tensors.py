"""The layouts of the package compressed-tensors, which llm-compressor writes."""

from dataclasses import replace
from functools import partial

import torch

from tokenloom.kernels.grids import FP4, FP8, UINT8, Grid
from tokenloom.models.checkpoint.quantized.settings import Settings
from tokenloom.models.checkpoint.quantized.stored import INTEGER_GRIDS, Layout, Parts, count_of
from tokenloom.models.checkpoint.quantized.tiled import (
    E4M3,
    PER_CHANNEL,
    PER_TENSOR,
    POWERS_OF_TWO,
    Tile,
    TiledMatrix,
)

FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
)
ZEROS = "weight_zero_point"


def layouts(settings: Settings) -> list[Layout]:
    """Returns a layout for each config group that quantises weights."""
    settings.forbid("transform_config", "it needs the activations to be transformed")
    settings.forbid("moe_sparsity_config", "sparse weights are not read")
    if (sparsity := settings.within("sparsity_config")).get("format", "dense") != "dense":
        sparsity.refuse("format", "sparse weights are not read")
    groups = settings.within("config_groups")
    return [_layout(settings, group) for group in map(groups.within, groups.fields) if group.get("weights")]


def _layout(settings: Settings, group: Settings) -> Layout:
    format, weights = (group if group.get("format") else settings).choice("format", FORMATS), group.within("weights")
    if weights.get("actorder", False) not in (False, "weight", "static"):
        weights.refuse("actorder", "with act-order, the inputs that share a scale are not adjacent")
    is_packed, tile, is_symmetric = "pack" in format, _tile(weights), bool(weights.get("symmetric", True))
    kinds = {"pack-quantized": ["int"], "int-quantized": ["int"], "naive-quantized": ["int", "float"]}
    if weights.choice("type", kinds.get(format, ["float"]), "int") == "int":
        bits = weights.choice("num_bits", [*INTEGER_GRIDS], 8)
        layout = partial(_packed, grid=INTEGER_GRIDS[bits]) if is_packed else partial(_unpacked, grid=UINT8)
    else:
        weights.choice("num_bits", [4 if is_packed else 8], 8)
        weights.choice("symmetric", [True], True)
        layout = partial(_fp4, is_nvfp4=format.startswith("nvfp4")) if is_packed else partial(_unpacked, grid=FP8)
    return lambda parts: _with_zeros(layout(parts, tile), is_symmetric)


def _tile(weights: Settings) -> Tile:
    implied = "tensor" if weights.get("group_size") is None else "group"
    match weights.choice("strategy", ["tensor", "channel", "group", "tensor_group", "block"], implied):
        case "tensor":
            return PER_TENSOR
        case "channel":
            return PER_CHANNEL
        case "block":
            return weights.tile("block_structure")
    return 1, weights.group("group_size")


def _packed(parts: Parts, tile: Tile, grid: Grid) -> TiledMatrix:
    """Integers in words of 32 bits."""
    parts.describe("weight_packed", [torch.int32], ndim=2)
    parts.require("weight_shape", [torch.int64, torch.int32], [2])
    outputs, inputs = parts.read("weight_shape").flatten().tolist()
    parts.require("weight_packed", [torch.int32], [outputs, count_of(inputs, 32 // grid.bits)])
    shape = outputs, inputs
    return TiledMatrix(parts=parts, format=grid, shape=shape, codes="weight_packed", scales="weight_scale", tile=tile)


def _unpacked(parts: Parts, tile: Tile, grid: Grid) -> TiledMatrix:
    """A byte for each weight."""
    shape = parts.describe("weight", E4M3 if grid == FP8 else [torch.int8], ndim=2).shape
    return TiledMatrix(parts=parts, format=grid, shape=shape, codes="weight", scales="weight_scale", tile=tile)


def _fp4(parts: Parts, tile: Tile, is_nvfp4: bool) -> TiledMatrix:
    outputs, num_bytes = parts.describe("weight_packed", [torch.uint8], ndim=2).shape
    return TiledMatrix(
        parts=parts,
        format=FP4,
        shape=(outputs, 2 * num_bytes),
        codes="weight_packed",
        scales="weight_scale",
        tile=tile,
        scale_dtypes=E4M3 if is_nvfp4 else POWERS_OF_TWO,
        factor="weight_global_scale" if is_nvfp4 else None,
        is_divisor=True,
    )


def _with_zeros(matrix: TiledMatrix, is_symmetric: bool) -> TiledMatrix:
    """Adds the zero points that the config group implies. Early versions stored zeros even for symmetric weights."""
    parts = matrix.parts
    parts.require_inputs_in_order("weight_g_idx", matrix.tile[1])
    if is_symmetric and parts.has(ZEROS) and parts.read(ZEROS).float().any():
        parts.mismatch(f"{parts.stem}{ZEROS} does not fit symmetric=True")
    return matrix if is_symmetric else replace(matrix, zeros=ZEROS)
