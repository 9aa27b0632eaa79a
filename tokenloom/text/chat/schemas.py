"""Reads a tool's JSON schema, for the rules that guide its arguments."""

import json
import re
from collections import defaultdict
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from tokenloom.api.enums import GuideType
from tokenloom.api.errors import InvalidArgumentError
from tokenloom.api.extensions import GuidedDecodingParams
from tokenloom.text.chat.lark import Lark, Texts
from tokenloom.text.chat.request import Tool
from tokenloom.text.guides import lark_string

Schema = dict[str, Any]

OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
# JSON Schema's keywords that constrain a value. Any other is an annotation.
KEYWORDS = {
    *OBJECT_KEYWORDS,
    *BOUNDS,
    *("$ref", "$dynamicRef", "$recursiveRef", "allOf", "anyOf", "oneOf", "not", "if", "then", "else", "enum", "const"),
    *("multipleOf", "minLength", "maxLength", "pattern", "format"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "minItems", "maxItems", "uniqueItems"),
    *("contains", "minContains", "maxContains", "patternProperties", "propertyNames", "unevaluatedProperties"),
    *("minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"),
}
FOR_ANY_TYPE = {"$ref", "allOf", "anyOf", "oneOf", "not", "if", "enum", "const"}
NEVER: Schema = {"not": {}}  # zod's branch for a value that is left out
MAX_BRANCHES = 64
ENFORCED_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
LARGEST_BOUND = 2**62  # that llguidance can enforce
# Models differ in how they space and escape JSON, and each should keep its habits.
STYLE = {"item_separator": ", ?", "key_separator": ": ?", "json_allow_general_unicode_escapes": True}
POINTER = re.compile(r'"\$ref": ("#(?:[^"\\]|\\.)*")')  # in a schema's JSON


class ToolSchema:
    """Holds a tool's schema, and answers questions about the schemas within it.

    A tool that is neither strict nor forced must not fail a chat, so an invalid part of its schema allows any value.
    """

    def __init__(self, tool: Tool, is_forced: bool) -> None:
        self._tool, self._label = tool, f"the tool {tool.name!r}"
        self._is_forgiving = not (tool.is_strict or is_forced)
        self._document: Schema = self._trimmed(tool.parameters)
        self.root: Schema = {"type": "object"} | self.resolve(self._document or {"properties": {}})
        if self.root["type"] != "object":
            self._refuse_unless_forgiving(f"has type={self.root['type']!r:.100}; expected 'object'")
            self.root["type"] = "object"
        if not is_plain_object(_only(OBJECT_KEYWORDS, self.root)):
            self._refuse_unless_forgiving("has invalid 'properties' or 'required'")
            self.root = {"type": "object"}

    def resolve(self, schema: Any) -> Schema:
        """Returns a schema's keywords that constrain, after following a lone `$ref`, or a lone `allOf` of one."""
        seen = []
        while isinstance(schema, dict):
            kept = _only(KEYWORDS, schema)
            match kept:
                case {"$ref": pointer} if kept.keys() <= {"$ref", "type"} and kept not in seen:
                    schema = self._look_up(pointer)
                case {"allOf": [only]} if len(kept) == 1:
                    schema = only
                case _:
                    return kept
            if schema is None:
                return kept
            seen.append(kept)
        return {} if schema is True else {"allOf": [schema]}  # which is left to llguidance to obey or refuse

    @cached_property
    def _plain_root(self) -> Schema:
        return self._flattened(self.root, depth=2)

    def plain_root(self) -> Schema:
        """Returns the schema of the arguments as a plain object, for a syntax that can enforce no more of it."""
        if self._tool.is_strict and (others := sorted(self.root.keys() - OBJECT_KEYWORDS)):
            why = f"this model's calls cannot enforce {others}"
            raise InvalidArgumentError(f"tools: {self._label} is strict, and {why}")
        return self._plain_root

    def _flattened(self, schema: Schema, depth: int) -> Schema:
        """Returns a plain object with the keys of a schema and of its branches, and the keys that all require."""
        plain: Schema = _only(OBJECT_KEYWORDS, schema) | {"type": "object"}
        plain = plain if is_plain_object(plain) else {"type": "object"}
        for keyword in ("allOf", "anyOf", "oneOf") if depth else ():
            if not isinstance(given := schema.get(keyword), list) or not given:
                continue
            branches = [self._flattened(self.resolve(each), depth - 1) for each in given[:MAX_BRANCHES]]
            values = defaultdict[str, list[Any]](list)
            for key, value in (item for branch in branches for item in branch.get("properties", {}).items()):
                values[key].append(value)
            is_all, required = keyword == "allOf", [set(branch.get("required", ())) for branch in branches]
            merged = {key: {"allOf" if is_all else "anyOf": each} for key, each in values.items()}
            if merged:
                plain["properties"] = merged | plain.get("properties", {})
            combine = set.union if is_all else set.intersection
            plain["required"] = sorted({*plain.get("required", ()), *combine(*required)})
        return {"additionalProperties": True} | plain if "patternProperties" in schema else plain

    def alternatives(self, schema: Any) -> list[Schema]:
        """Returns the schemas of which a value must match any one."""
        match resolved := self.resolve(schema):
            case {"anyOf": [_, *_] as several} if len(resolved) == 1:
                return [each for branch in several for each in self._branch_of_any(branch)]
            case {"oneOf": [_, *_] as several} if len(resolved) == 1:
                return each if _are_distinct(each := list(map(self.resolve, several))) else [resolved]
            case {"enum": [*choices]} if resolved.keys() <= {"type", "enum"} and _are_texts_and_null(choices):
                texts = {"enum": [each for each in choices if each is not None]}
                return [texts, {"type": "null"}] if "null" in str(resolved.get("type", "null")) else [texts]
            case {"type": [_, *_] as kinds} if not resolved.keys() & FOR_ANY_TYPE:
                return [{"type": kind} if kind in ("null", "boolean") else resolved | {"type": kind} for kind in kinds]
        return [resolved]

    def _branch_of_any(self, branch: Any) -> list[Schema]:
        """Returns a branch's own alternatives. Those behind a `$ref` stay together, since it may lead back here."""
        is_inline = isinstance(branch, dict) and branch.keys().isdisjoint({"$ref", "allOf"})
        return self.alternatives(branch) if is_inline else [self.resolve(branch)]

    def alternatives_of(self, key: str) -> list[Schema]:
        """Returns the alternatives for the value of one argument."""
        root = self._plain_root
        return self.alternatives(root.get("properties", {}).get(key, root.get("additionalProperties", True)))

    def as_json(self, lark: Lark, schema: Schema) -> str:
        """Returns the expression for a value of one of the schemas within the tool's, written as JSON."""
        guide = GuidedDecodingParams(GuideType.JSON_SCHEMA, self._as_document(schema))
        fallback = '{"type": "object"}' if schema is self.root else "{}"
        style = STYLE | {"lenient": not self._tool.is_strict}
        return lark.part(self._label, guide, style, fallback if self._is_forgiving else None)

    def _as_document(self, schema: Schema) -> str:
        """Returns the JSON of a schema, with those that it refers to as its own definitions."""
        pointers: dict[str, int] = {}
        targets: list[Any] = []

        def redirected(match: re.Match[str]) -> str:
            if match[1] not in pointers:
                if (target := self._look_up(json.loads(match[1]))) is None:
                    return match[0]
                pointers[match[1]] = len(targets)
                targets.append(_only(KEYWORDS, target) if isinstance(target, dict) else target)
            return f'"$ref": "#/$defs/{pointers[match[1]]}"'

        def moved(each: Any) -> Any:
            return json.loads(POINTER.sub(redirected, json.dumps(each)))

        document = moved(schema)
        definitions = {str(number): moved(target) for number, target in enumerate(targets)}  # which grows meanwhile
        return json.dumps(document | {"$defs": definitions} if definitions else document, ensure_ascii=False)

    def _look_up(self, pointer: Any) -> Any:
        if not (isinstance(pointer, str) and pointer.partition("/")[0] == "#"):
            return None
        found: Any = self._document
        for step in unquote(pointer).split("/")[1:]:
            members = dict(zip(map(str, range(len(found))), found, strict=True)) if isinstance(found, list) else found
            found = members.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(members, dict) else None
        return found

    def _refuse_unless_forgiving(self, why: str) -> None:
        if not self._is_forgiving:
            raise InvalidArgumentError(f"tools: {self._label} {why}")

    def _trimmed(self, schema: Any) -> Any:
        """Returns a schema without its prose, which is most of its size, and without keywords that say nothing."""
        if isinstance(schema, list):
            return [self._trimmed(each) for each in schema]
        if not isinstance(schema, dict):
            return schema

        def is_dropped(key: str, value: Any) -> bool:
            if key in BOUNDS and isinstance(value, int | float):
                return abs(value) > LARGEST_BOUND and not self._tool.is_strict
            return (value is None and key != "const") or (key in ("title", "description") and isinstance(value, str))

        kept = {key: value for key, value in schema.items() if not is_dropped(key, value)}
        if isinstance(branches := kept.get("anyOf"), list):
            kept["anyOf"] = [each for each in branches if each != NEVER] or branches
        return {key: value if key in ("const", "enum") else self._trimmed(value) for key, value in kept.items()}


def is_plain_object(schema: Schema) -> bool:
    """Whether a schema says no more than which keys an object has, and what their values are."""
    required = schema.get("required", [])
    return (
        schema.get("type") == "object"
        and schema.keys() <= OBJECT_KEYWORDS
        and isinstance(schema.get("properties", {}), dict)
        and isinstance(required, list)
        and all(isinstance(key, str) for key in required)
    )


def is_plain_array(schema: Schema) -> bool:
    """Whether a schema says no more than how many items an array has, and what they all are."""
    least, most = schema.get("minItems", 0), schema.get("maxItems", 2**16)
    return (
        schema.get("type") == "array"
        and schema.keys() <= {"type", "items", "minItems", "maxItems"}
        and isinstance(schema.get("items", {}), dict)
        and type(least) is type(most) is int
        and 0 <= least <= most <= 2**16
        and most > 1
    )


def members_of(schema: Schema) -> tuple[Schema, Schema, Any]:
    """Returns a plain object's required and optional keys with their schemas, and the schema of any other key.

    A function has no use for keys that it does not declare, so with `properties` there are none unless it says so.
    """
    declared, others = schema.get("properties", {}), schema.get("additionalProperties", "properties" not in schema)
    required = {key: declared.get(key, others or True) for key in schema.get("required", [])}
    optional = {key: each for key, each in declared.items() if key not in required and each is not False}
    return required, optional, True if others == {} else others


def bare_texts(schema: Schema) -> Texts | None:
    """Returns a schema's strings as texts without quotes, or None if it needs JSON to be enforced."""
    keywords = schema.keys() - {"type"}
    if schema.get("type", "string") != "string":
        return None
    if keywords in ({"enum"}, {"const"}):
        choices = schema.get("enum", [schema.get("const")])
        is_text = isinstance(choices, list) and choices and all(isinstance(each, str) for each in choices)
        return Texts(f"({' | '.join(map(lark_string, choices))})") if is_text else None
    if str(schema.get("format")) not in ENFORCED_FORMATS:
        keywords.discard("format")
    least, most = schema.get("minLength", 0), schema.get("maxLength")
    has_lengths = type(least) is int and least >= 0 and (most is None or (type(most) is int and most >= least))
    if "type" in schema and keywords <= {"minLength", "maxLength"} and has_lengths:
        return Texts(min_length=least, max_length=most if most is None or most < 2**24 else None)
    return None


def _only(keywords: set[str], schema: Schema) -> Schema:
    return {key: value for key, value in schema.items() if key in keywords}


def _are_distinct(schemas: list[Schema]) -> bool:
    """Whether no value matches two of the schemas, because each is another constant."""
    return len({json.dumps(each["const"]) for each in schemas if "const" in each}) == len(schemas)


def _are_texts_and_null(choices: list[Any]) -> bool:
    return {type(each) for each in choices} == {str, type(None)}
