"""JSON schemas whose every value is short, so that even a random model ends."""

from typing import Any


def record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def some(items: Any, fewest: int = 1, most: int = 3) -> dict[str, Any]:
    return {"type": "array", "items": items, "minItems": fewest, "maxItems": most}


WORD, SMALL = {"type": "string", "maxLength": 12}, {"type": "integer", "minimum": -5, "maximum": 999}
ADDRESS = record(street=WORD, code={"type": "string", "pattern": "^[A-Z]{2}[0-9]{3}$"})
PERSON = record(name=WORD, age=SMALL, is_member={"type": "boolean"}, homes=some(ADDRESS, 1, 2))
SCHEMAS = [
    PERSON,
    record(größe=SMALL, 名前={"enum": ["東京", "Zürich", "🦊"]}),
    record(word={"type": "string", "pattern": "^[а-яё]{3,6}$"}, mark={"const": 'é "\\ \n'}),  # noqa: RUF001
    {"$defs": {"point": record(x=SMALL, y=SMALL)}, **some({"$ref": "#/$defs/point"})},
    record(value={"anyOf": [SMALL, WORD, {"type": "null"}, some({"type": "boolean"})]}),
    some(some(some(SMALL, 0, 2), 0, 2), 1, 2),
    record(first=WORD, second=WORD, third=SMALL) | {"required": ["second"]},
    {"type": "array", "prefixItems": [{"type": "string", "format": "date"}, SMALL], "items": False, "minItems": 2},
    record(a=record(b=record(c=record(d={"type": "string", "minLength": 2, "maxLength": 2})))),
    {"type": "integer", "minimum": 10, "maximum": 5000, "multipleOf": 7},
]
