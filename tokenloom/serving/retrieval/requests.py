"""The bodies of calls to embed and to rerank."""

from typing import Any, ClassVar, Literal

from msgspec import Struct

from tokenloom.api.errors import InvalidArgumentError, UnsupportedError
from tokenloom.api.extensions import LoraConfig
from tokenloom.api.validation import Count, Positive
from tokenloom.serving.common.service import Service

MAX_INPUTS = 2048  # of one call, as OpenAI has it


class Body(Struct, kw_only=True):
    """What both calls have."""

    model: str | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Any = None

    UNBUILT: ClassVar[dict[str, Any]] = {"truncation_side": None}  # each with the only value that is obeyed

    def refuse_unbuilt(self) -> None:
        for name, default in self.UNBUILT.items():
            if (value := getattr(self, name)) not in (None, default):
                raise UnsupportedError(f"{name}={value!r:.100}: Tokenloom does not support this option")

    def adapter(self, service: Service) -> LoraConfig | None:
        """Returns the adapter that `model` names, or None if it names the model itself."""
        return service.lora_of(service.adapter_of(self.model))


class Embedding(Body):
    input: str | list[int | str | list[int]]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Positive | None = None
    normalize: bool | None = None
    prompt_name: str | None = None
    prompt: str | None = None
    add_special_tokens: Any = None
    embed_dtype: Any = None
    endianness: Any = None
    use_activation: Any = None

    UNBUILT: ClassVar = Body.UNBUILT | {
        "add_special_tokens": True,
        "embed_dtype": "float32",
        "endianness": "little",
        "use_activation": True,
    }

    def inputs(self) -> list[Any]:
        """Returns the texts, or the lists of token ids."""
        is_one = isinstance(self.input, str) or (self.input and all(isinstance(each, int) for each in self.input))
        return _counted("input", [self.input] if is_one else list(self.input))


class Document(Struct):
    text: str


class Reranking(Body):
    query: str
    documents: list[str | Document]
    top_n: Count | None = None  # 0 is all
    return_documents: bool | None = None
    max_tokens_per_doc: Positive | None = None
    use_activation: bool | None = None
    rank_fields: Any = None
    max_chunks_per_doc: Any = None

    UNBUILT: ClassVar = Body.UNBUILT | {"rank_fields": ["text"], "max_chunks_per_doc": 1}

    def texts(self) -> list[str]:
        return _counted("documents", [each if isinstance(each, str) else each.text for each in self.documents])


def _counted(field: str, inputs: list[Any]) -> list[Any]:
    if not 0 < len(inputs) <= MAX_INPUTS:
        raise InvalidArgumentError(f"{field} has {len(inputs)} entries; a call may have 1 to {MAX_INPUTS}")
    return inputs
