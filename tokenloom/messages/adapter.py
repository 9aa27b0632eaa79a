"""An adapter as plain data, for the caller, the scheduler and the wire."""

from msgspec import Struct

from tokenloom.messages.identity import Fingerprint

PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")


class AdapterFile(Struct, frozen=True):
    """A PEFT folder, or the file in which the caller has put TensorRT-LLM's tensors."""

    path: str
    is_peft: bool
    identity: str  # changes when the content does, so cached prefixes and slots go by it
    files: tuple[Fingerprint, ...] = ()  # of a PEFT folder


class LoraUpdate(Struct):
    """Adds `up @ down` to one stored module's weight."""

    lora_rank: int
    down: bytes  # [LoRA rank, inputs] float32
    up: bytes  # [outputs, LoRA rank] float32, scaled


class Adapter(Struct):
    """A LoRA adapter that rank 0 has read and checked."""

    identity: str
    updates: dict[str, list[LoraUpdate]]  # by the module's name, without the model's prefix
    num_bytes: int
