"""The fields in which OpenAI's and vLLM's clients give a guide. Servers and batch files both take them."""

from typing import Any, Literal

from msgspec import Struct

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.api.validation import refuse_if_set

Guide = tuple[str, str, Any]  # where in the body it is, the field of SamplingParams, and its value


class ResponseFormat(Struct):
    """Says what form a reply must have."""

    type: Literal["text", "json_object", "json_schema", "json", "regex"] | None = None
    json_schema: dict[str, Any] | None = None  # with a name and the schema, in a chat
    name: str | None = None  # Responses has both here
    schema: dict[str, Any] | None = None
    value: dict[str, Any] | str | None = None  # TGI's schema or regex

    def guides(self, where: str) -> list[Guide]:
        guide = next((each for each in (self.json_schema, self.schema, self.value) if each is not None), None)
        if self.type == "text" or (self.type is None and guide is None):
            return []
        if guide is None and self.type != "json_object":
            raise InvalidArgumentError(f"{where} has the type {self.type!r}, and no schema or value")
        if isinstance(guide, dict) and (self.type in ("json_schema", None) or guide is self.json_schema):
            guide = guide.get("schema", guide)  # some clients leave out the wrapper
        name = "guided_regex" if self.type == "regex" else "guided_json"
        return [(where, name, {"type": "object"} if guide is None else guide)]


class StructuredOutputs(Struct):
    """vLLM's one field for all kinds of guide."""

    json: dict[str, Any] | str | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: Any = None
    whitespace_pattern: Any = None
    disable_additional_properties: Any = None

    def guides(self) -> list[Guide]:
        refuse_if_set(
            self, ("structural_tag", "whitespace_pattern", "disable_additional_properties"), "structured_outputs."
        )
        given = {name: getattr(self, name) for name in ("json", "regex", "choice", "grammar")}
        guides = [(f"structured_outputs.{name}", f"guided_{name}", x) for name, x in given.items() if x is not None]
        if self.json_object:
            guides.append(("structured_outputs.json_object", "guided_json", {"type": "object"}))
        return guides


def only_guide(guides: list[Guide]) -> dict[str, Any]:
    """Returns the guide, if there is one, as a field of SamplingParams. It raises if there are more."""
    if len(guides) > 1:
        raise InvalidArgumentError(f"{guides[1][0]} does not go with {guides[0][0]}: a reply can follow one guide")
    return {name: value for _, name, value in guides}
