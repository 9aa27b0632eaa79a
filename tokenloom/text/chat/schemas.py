"""Reads a tool's JSON schema, for the rules that guide its arguments."""

import json
from typing import Any

from tokenloom.api.enums import GuideType
from tokenloom.api.errors import InvalidArgumentError
from tokenloom.api.extensions import GuidedDecodingParams
from tokenloom.text.chat.lark import Lark
from tokenloom.text.chat.request import Tool
from tokenloom.text.guides import lark_string

Schema = dict[str, Any]

ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "nullable", "$schema", "$comment"}
DEFINITIONS = {"$defs", "definitions"}
OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
ENFORCED_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
# Models differ in how they space and escape JSON, and each should keep its habits.
STYLE = {"item_separator": ", ?", "key_separator": ": ?", "json_allow_general_unicode_escapes": True}


class ToolSchema:
    """Holds a tool's schema, and answers questions about the schemas within it."""

    def __init__(self, tool: Tool) -> None:
        self._tool, self.label = tool, f"the tool {tool.name!r}"
        self._document: Schema = _without_prose(tool.parameters)
        self.root: Schema = {"type": "object"} | self.resolve(self._document or {"properties": {}})
        if self.root["type"] != "object":
            raise InvalidArgumentError(f"tools: {self.label} has type={self.root['type']!r:.100}; expected 'object'")
        if "properties" in self.root and self.is_plain_object(self.root):
            # A function has no use for arguments that it does not declare.
            self.root = {"additionalProperties": False} | self.root | {"properties": self.properties(self.root)}

    def resolve(self, schema: Any) -> Schema:
        """Returns a schema's keywords that constrain, after following a `$ref` that stands alone."""
        seen = []
        while isinstance(schema, dict):
            kept = {key: value for key, value in schema.items() if key not in ANNOTATIONS | DEFINITIONS}
            if kept.keys() != {"$ref"} or kept in seen or (schema := self._look_up(kept["$ref"])) is None:
                return kept
            seen.append(kept)
        return {} if schema is True else {"allOf": [schema]}  # which is left to llguidance to obey or refuse

    def is_plain_object(self, schema: Schema) -> bool:
        """Whether a schema says no more than which keys an object has, and what their values are."""
        required = schema.get("required", [])
        return (
            schema.get("type") == "object"
            and schema.keys() <= OBJECT_KEYWORDS
            and isinstance(schema.get("properties", {}), dict)
            and isinstance(required, list)
            and all(isinstance(key, str) for key in required)
        )

    def properties(self, schema: Schema) -> dict[str, Any]:
        """Returns the schema of each key that a plain object names."""
        declared = schema.get("properties", {})
        others = schema.get("additionalProperties", True)
        return {**declared, **{key: others for key in schema.get("required", []) if key not in declared}}

    def plain_root(self) -> Schema:
        """Returns the schema of the arguments as a plain object, for a syntax that can enforce no more of it."""
        plain = {key: value for key, value in self.root.items() if key in OBJECT_KEYWORDS}
        if not self.is_plain_object(plain):
            raise InvalidArgumentError(f"tools: {self.label} has invalid 'properties' or 'required'")
        if self._tool.is_strict and (others := sorted(self.root.keys() - plain.keys())):
            raise InvalidArgumentError(f"tools: {self.label} is strict, and this model's calls cannot enforce {others}")
        return plain

    def alternatives(self, schema: Any) -> list[Schema]:
        """Returns the schemas of which a value must match any one."""
        resolved = self.resolve(schema)
        if resolved.keys() == {"anyOf"} and isinstance(resolved["anyOf"], list) and resolved["anyOf"]:
            return [self.resolve(each) for each in resolved["anyOf"]]
        if isinstance(kinds := resolved.get("type"), list) and kinds and resolved.keys() <= {"type", "enum"}:
            return [narrowed for kind in kinds if (narrowed := _of_type(resolved, kind))] or [resolved]
        return [resolved]

    def alternatives_of(self, key: str) -> list[Schema]:
        """Returns the alternatives for the value of one argument."""
        declared = self.root.get("properties")
        is_declared = isinstance(declared, dict) and key in declared
        return self.alternatives(
            self.root["properties"][key] if is_declared else self.root.get("additionalProperties", True)
        )

    def as_json(self, lark: Lark, schema: Schema) -> str:
        """Returns the expression for a value of one of the schemas within the tool's, written as JSON."""
        text = json.dumps(schema, ensure_ascii=False)
        if '"$ref": "#' in text:  # it becomes a document of its own, so the tool's moves into it
            document = schema | {"$defs": {"tool": self._document}}
            text = json.dumps(document, ensure_ascii=False).replace('"$ref": "#', '"$ref": "#/$defs/tool')
        style = STYLE | {"lenient": not self._tool.is_strict}
        return lark.part(self.label, GuidedDecodingParams(GuideType.JSON_SCHEMA, text), style)

    def _look_up(self, pointer: Any) -> Any:
        if not (isinstance(pointer, str) and pointer.startswith("#")):
            return None
        found: Any = self._document
        for key in pointer.split("/")[1:]:
            found = found.get(key) if isinstance(found, dict) else None
        return found


def bare_texts(schema: Schema) -> str | None:
    """Returns a Lark terminal for a schema's strings without quotes, or None if it needs JSON to be enforced."""
    keywords = schema.keys() - {"type"}
    if schema.get("type", "string") != "string":
        return None
    if keywords in ({"enum"}, {"const"}):
        choices = schema.get("enum", [schema.get("const")])
        is_text = isinstance(choices, list) and choices and all(isinstance(each, str) for each in choices)
        return f"({' | '.join(map(lark_string, choices))})" if is_text else None
    if str(schema.get("format")) not in ENFORCED_FORMATS:
        keywords.discard("format")
    least, most = schema.get("minLength", 0), schema.get("maxLength", "")
    if "type" in schema and keywords <= {"minLength", "maxLength"} and f"{least}{most}".isdecimal():
        return f"/(?s:.{{{least},{most}}})/"
    return None


def _of_type(schema: Schema, kind: Any) -> Schema | None:
    """Returns the part of a schema with several types that has one of them, or None if no value is left."""
    if not isinstance(choices := schema.get("enum"), list):
        return schema | {"type": kind}
    is_text, is_null = kind == "string", kind == "null"
    left = [each for each in choices if isinstance(each, str) == is_text and (each is None) == is_null]
    return {"type": kind, "enum": left} if left else None


def _without_prose(schema: Any) -> Any:
    """Returns a schema without its titles and descriptions, which are most of its size."""
    if isinstance(schema, list):
        return [_without_prose(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: value if key in ("const", "enum") else _without_prose(value)
        for key, value in schema.items()
        if not (key in ("title", "description") and isinstance(value, str))
    }
