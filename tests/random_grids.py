"""Random matrices in the layouts that quantised checkpoints have."""

import torch

from tokenloom.kernels.formats import WHOLE_ROW, Scaling
from tokenloom.kernels.grids import FP4, FP8, UINT4, UINT5, UINT6, UINT8
from tokenloom.workers.startup.self_check.random_matrices import random_matrix

__all__ = ["LAYOUTS", "random_matrix"]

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
