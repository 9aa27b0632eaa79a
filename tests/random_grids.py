"""Random matrices in the layouts that quantised checkpoints have."""

import torch

from tokenloom.kernels.formats import BY_BLOCK, WHOLE_ROW, Scaling, StoredMatrix
from tokenloom.kernels.grids import FP4, FP8, UINT4, UINT5, UINT6, UINT8

HALF, BYTE = torch.float16, torch.uint8
K_TYPE = Scaling(32, 256, scales=BYTE, mins=BYTE, block_scales=HALF, block_mins=HALF)

LAYOUTS = {
    "Q4_0": (UINT4, Scaling(32, scales=HALF)),
    "Q5_0": (UINT5, Scaling(32, scales=HALF)),
    "Q5_1": (UINT5, Scaling(32, scales=HALF, mins=HALF)),
    "Q8_0": (UINT8, Scaling(32, scales=HALF)),
    "Q4_K": (UINT4, K_TYPE),
    "Q5_K": (UINT5, K_TYPE),
    "Q6_K": (UINT6, Scaling(16, 256, scales=torch.int8, block_scales=HALF)),
    "int4 head": (UINT6, K_TYPE),
    "AWQ": (UINT4, Scaling(128, scales=HALF, zeros=BYTE)),
    "GPTQ by row": (UINT4, Scaling(WHOLE_ROW, scales=HALF, zeros=BYTE)),
    "GPTQ 8": (UINT8, Scaling(64, scales=HALF, zeros=BYTE)),
    "W4A16": (UINT4, Scaling(128, scales=torch.bfloat16)),
    "W8A8": (UINT8, Scaling(WHOLE_ROW, scales=torch.float32)),
    "FP8 by row": (FP8, Scaling(WHOLE_ROW, scales=torch.float32)),
    "FP8 blocks": (FP8, Scaling(128, scales=torch.float32)),
    "NVFP4": (FP4, Scaling(16, WHOLE_ROW, scales=torch.float8_e4m3fn, block_scales=torch.float32)),
    "MXFP4": (FP4, Scaling(32, scales=torch.float8_e8m0fnu)),
}


def random_matrix(format, scaling, outputs, inputs):
    """Returns a matrix that uses every code but FP8's NaN. Its weights are at most about 1."""
    codes = torch.randint(1 << format.bits, (outputs, inputs), dtype=BYTE)
    if format == FP8:
        codes[codes & 127 == 127] = 0
    step = 1 / format.levels(torch.arange(min(127, 1 << format.bits), dtype=BYTE)).max().item()

    def field(name, largest):
        if (dtype := getattr(scaling, name)) is None:
            return None
        shape = outputs, -(-inputs // (scaling.block if name in BY_BLOCK else scaling.group))
        return torch.empty(shape).uniform_(-largest if dtype == torch.int8 else largest / 4, largest).to(dtype)

    return StoredMatrix(
        format,
        codes,
        group=scaling.group,
        block=scaling.block,
        scales=field("scales", 127 if scaling.block else step),
        zeros=field("zeros", (1 << format.bits) - 1),
        mins=field("mins", 255 if scaling.block else 0.5),
        block_scales=field("block_scales", step / 127),
        block_mins=field("block_mins", 0.5 / 255),
    )
