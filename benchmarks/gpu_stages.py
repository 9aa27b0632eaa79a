"""Runs one stage of `gpu.py`, as `gpu_stages.py NAME[:SHAPE] MODELS`. A stage prints its figures as lines of JSON."""

import gc
import sys
from pathlib import Path

import gpu_checks
import gpu_speeds
import gpu_tuning
from gpu_setting import DEVICE, IS_GPU
from gpu_shapes import SHAPES, write_checkpoint

STAGES = gpu_checks.STAGES | gpu_speeds.STAGES | gpu_tuning.STAGES


def main() -> None:
    gc.freeze()
    (name, _, shape), models = sys.argv[1].partition(":"), Path(sys.argv[2])
    if not shape:
        return STAGES[name]()
    folder = models / (shape := shape if IS_GPU else "tiny")
    if not (folder / "model.safetensors.index.json").exists():
        write_checkpoint(SHAPES[shape], folder, DEVICE.type)
    return STAGES[name](str(folder))


if __name__ == "__main__":
    main()
