"""An adapter as plain data, for the caller, the scheduler and the wire."""

from pathlib import Path

from msgspec import Struct

PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")


class AdapterFile(Struct, frozen=True):
    """A PEFT folder, or the file in which the caller has put TensorRT-LLM's tensors."""

    path: str
    is_peft: bool
    identity: str  # changes when the content does, so cached prefixes and slots go by it

    @classmethod
    def of_folder(cls, folder: Path) -> "AdapterFile":
        files = [(folder / name).stat() for name in (PEFT_CONFIG, *PEFT_WEIGHTS) if (folder / name).is_file()]
        return cls(str(folder), True, repr([folder, *((each.st_size, each.st_mtime_ns) for each in files)]))


class Update(Struct):
    """Adds `up @ down` to one stored module's weight."""

    lora_rank: int
    down: bytes  # [LoRA rank, inputs] float32
    up: bytes  # [outputs, LoRA rank] float32, scaled


class Adapter(Struct):
    """A LoRA adapter that rank 0 has read and checked."""

    identity: str
    updates: dict[str, list[Update]]  # by the module's name, without the model's prefix
    num_bytes: int
