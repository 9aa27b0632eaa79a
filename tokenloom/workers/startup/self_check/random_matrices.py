"""Random quantised matrices, with the kinds of scales that a checkpoint has."""

import torch
from torch import Tensor

from tokenloom.kernels.formats import BY_BLOCK, Scaling, StoredMatrix
from tokenloom.kernels.grids import FP8, Grid


def random_matrix(
    grid: Grid,
    scaling: Scaling,
    outputs: int,
    inputs: int,
    largest: float = 1.0,
    generator: torch.Generator | None = None,
) -> StoredMatrix:
    """Returns a matrix that uses every code but FP8's NaN. Its weights are at most about `largest`."""
    device = generator.device if generator else torch.device("cpu")
    codes = torch.randint(1 << grid.bits, (outputs, inputs), dtype=torch.uint8, device=device, generator=generator)
    if grid == FP8:
        codes.masked_fill_(codes & 127 == 127, 0)
    positive = torch.arange(min(127, 1 << grid.bits), dtype=torch.uint8, device="cpu")
    step = largest / float(grid.levels(positive).max())

    def field(name: str, most: float) -> Tensor | None:
        if (dtype := getattr(scaling, name)) is None:
            return None
        shape = outputs, -(-inputs // (scaling.block if name in BY_BLOCK else scaling.group))
        least = -most if dtype == torch.int8 else most / 4
        return torch.empty(shape, device=device).uniform_(least, most, generator=generator).to(dtype)

    return StoredMatrix(
        grid,
        codes,
        group=scaling.group,
        block=scaling.block,
        scales=field("scales", 127 if scaling.block else step),
        zeros=field("zeros", (1 << grid.bits) - 1),
        mins=field("mins", 255 if scaling.block else largest / 2),
        block_scales=field("block_scales", step / 127),
        block_mins=field("block_mins", largest / 2 / 255),
    )
