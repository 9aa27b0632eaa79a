"""`Settings`, which `tokenloom serve` makes from its flags, and the limits that HTTP and gRPC share."""

from dataclasses import dataclass, field
from typing import Any

from tokenloom.api.extensions import LoraConfig
from tokenloom.text.params import SamplingParams

MAX_HEAD_BYTES = 2**16  # of HTTP's request line and headers, and of gRPC's metadata
IDLE_S = 75  # longer than clients keep an idle connection, so that it is they who close it


@dataclass(frozen=True)
class Settings:
    """Holds what the operator has decided about a server."""

    name: str  # of the model, as OpenAI's and TGI's clients are told it, and as the metrics and the log have it
    tokenizer: str | None  # a folder or hub id; None for the model's own
    fastertransformer_alias: str | None = None  # another name for the `fastertransformer` model
    defaults: dict[str, Any] = field(default_factory=dict)  # SamplingParams fields, for what a request leaves unset
    api_key: str | None = None
    max_queue_size: int | None = None
    max_body_bytes: int = 4 * 2**20
    max_rows: int = 256  # sequences and beams in one call
    adapters: dict[str, LoraConfig] = field(default_factory=dict)  # by name, each with its path
    max_upload_bytes: int = 256 * 2**20  # of the bodies of one port's open calls together
    max_reply_bytes: int = 80 * 2**20  # as `reply_size.py` counts them
    max_connections: int = 8192  # of HTTP and gRPC together
    client_timeout_seconds: float = 60  # to send a request, or to read more of a reply
    parse_special_tokens: bool = False  # in a chat's messages
    chat_template: str | None = None  # the text of one that replaces the model's
    generation_config: str | None = None  # "auto" for the checkpoint's sampling defaults, or a path to others
    allowed_origins: tuple[str, ...] = ()  # of the web pages that may call the server
    aliases: tuple[str, ...] = ()  # further names by which a call may ask for the model
    source: str | None = None  # the model's hub id or path, if that is not its name
    public_metrics: bool = False  # whether `/metrics` answers without the key

    def __post_init__(self) -> None:
        SamplingParams(**self.defaults)  # raises if a default is invalid

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.aliases

    @property
    def task_ids(self) -> dict[str, int]:
        """Gives each adapter's task id, by its name."""
        return {name: adapter.task_id for name, adapter in self.adapters.items()}
