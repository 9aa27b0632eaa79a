"""`Settings`, which `tokenloom serve` makes from its flags."""

from dataclasses import dataclass, field
from typing import Any

from tokenloom.api.extensions import LoraConfig
from tokenloom.text.params import SamplingParams

MAX_BODY_BYTES, MAX_ROWS = 4 * 2**20, 256


@dataclass(frozen=True)
class Settings:
    """Holds what the operator has decided about a server."""

    name: str  # of the model, as OpenAI's and TGI's clients are told it
    tokenizer: str  # a folder or hub id
    fastertransformer_alias: str | None = None  # another name for the `fastertransformer` model
    defaults: dict[str, Any] = field(default_factory=dict)  # SamplingParams fields, for what a request leaves unset
    api_key: str | None = None
    max_queue_size: int | None = None
    max_body_bytes: int = MAX_BODY_BYTES
    max_rows: int = MAX_ROWS  # sequences and beams in one call
    adapters: dict[str, LoraConfig] = field(default_factory=dict)  # by name, each with its path

    def __post_init__(self) -> None:
        SamplingParams(**self.defaults)  # raises if a default is invalid
