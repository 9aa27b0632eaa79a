"""What the operator has decided about a worker, and the model's files that follow from it."""

from dataclasses import dataclass, field
from pathlib import Path

from tokenloom.api.errors import ModelError
from tokenloom.api.model_info import ModelInfo
from tokenloom.messages.identity import ModelIdentity
from tokenloom.storage.identity import folder_of, pin_tokenizer
from tokenloom.text.prompts import continues_prompt

FRONTEND_FILES = "config.json", "tokenizer.json"


@dataclass(frozen=True)
class WorkerOptions:
    """Holds the settings that are Tokenloom's. Dynamo reads its own from the environment."""

    names: list[str]  # the model is registered under the first, and the others are its aliases
    tokenizer: str | None = None  # a folder or a hub id; None for the model's own
    adapters: dict[str, int] = field(default_factory=dict)  # task ids by name
    max_batch_size: int | None = None  # these two are hints for the router
    max_num_tokens: int | None = None
    drain_s: float = 30


def require_decoder(model: ModelInfo) -> None:
    """Raises unless the model continues its prompts, as Dynamo's routing and migration take for granted."""
    model.require_generation()
    if not continues_prompt(model):
        raise ModelError(f"{model.name} has an encoder, and Dynamo serves only models that continue their prompt")


def folder_for_frontend(model: ModelIdentity, tokenizer: str | None) -> Path:
    """Returns the folder from which Dynamo's frontend is to read the config, the tokenizer and the chat template."""
    source = pin_tokenizer(tokenizer) if tokenizer else model
    if source is None or source.gguf:
        raise ModelError("Dynamo's frontend reads no GGUF file: give --tokenizer the Hugging Face model or its folder")
    folder = folder_of(source).absolute()
    if missing := [name for name in FRONTEND_FILES if not (folder / name).is_file()]:
        raise ModelError(
            f"Dynamo's frontend needs {' and '.join(missing)}, which {source.name} lacks: "
            f"give --tokenizer a folder with {' and '.join(FRONTEND_FILES)}"
        )
    return folder
