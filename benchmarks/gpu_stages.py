"""Runs one stage of `gpu.py`, as `gpu_stages.py NAME[:SHAPE] MODELS`. A stage prints its figures as lines of JSON."""

import gc
import logging
import sys
from pathlib import Path

import gpu_checks
import gpu_speeds
import gpu_tuning
from gpu_setting import DEVICE, IS_GPU, say
from gpu_shapes import SHAPES, write_checkpoint

STAGES = gpu_checks.STAGES | gpu_speeds.STAGES | gpu_tuning.STAGES


class Warnings(logging.Handler):
    """Puts the executor's warnings among the figures. One means that graphs were dropped, or that a worker died."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.texts: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.texts.append(record.getMessage())
        say({"warnings": self.texts})


def run_stage(stage: str, models: Path) -> None:
    name, _, shape = stage.partition(":")
    if not shape:
        return STAGES[name]()
    if not IS_GPU:
        shape = {"30B-A3B": "tiny mixture", "0.8B-hybrid": "tiny hybrid"}.get(shape, "tiny")
    folder = models / shape
    if not (folder / "model.safetensors.index.json").exists():
        write_checkpoint(SHAPES[shape], folder, DEVICE.type)
    return STAGES[name](str(folder))


def main() -> int:
    gc.freeze()
    logging.getLogger("tokenloom").addHandler(warnings := Warnings())
    run_stage(sys.argv[1], Path(sys.argv[2]))
    return int(bool(warnings.texts))


if __name__ == "__main__":
    sys.exit(main())
