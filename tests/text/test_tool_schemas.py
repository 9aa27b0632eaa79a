"""Tools' schemas in each family's format: a guide allows their valid values, as a model writes them, and no others."""

import functools
import json
from enum import Enum
from typing import Any, Literal

import jsonschema
import pydantic
import pytest
from replies import Replies, summary, tool
from written import (
    CHAT,
    EVERY_KIND,
    FORMATS,
    NUMBER,
    PLACE,
    TEXT,
    glm,
    qwen,
    replies_for,
    reply_of,
)

import tokenloom as tl
from tokenloom.text.tokenizer import Tokenizer

from helpers import SMOL
from scripted import PLAIN_TAGS


@pytest.fixture(params=FORMATS)
def name(request):
    return request.param


@functools.cache
def smol():
    return Tokenizer.load(SMOL)


class Colour(Enum):
    RED, BLUE = "red", "blue"


class Node(pydantic.BaseModel):
    label: str
    children: list["Node"] = []


class Everything(pydantic.BaseModel):
    text: str
    short: pydantic.constr(min_length=2, max_length=4)
    code: pydantic.constr(pattern="^[A-Z]{2}$")
    maybe: str | None
    colour: Colour
    digit: Literal["1", "true"] | None = None
    either: int | str = 0
    small: pydantic.conint(ge=3, le=7)
    flag: bool
    tree: Node | None = None
    counts: dict[str, bool] = {}
    anything: Any = None
    pair: pydantic.conlist(bool, min_length=2, max_length=3)


@pytest.mark.parametrize("kind", EVERY_KIND[:2])
def test_whatever_the_guide_allows_is_read_as_valid_calls(name, kind):
    schemas = {"everything": Everything.model_json_schema(), "open": {"type": "object"}}
    tools = [{"type": "function", "function": {"name": x, "parameters": y, "strict": True}} for x, y in schemas.items()]
    replies = replies_for(name, kind, tools=tools, tool_choice="required")
    favoured = [*'"}]', "\n</parameter>", "</function>", "<tool_call|>", '<|"|>', "[/THINK]", "<channel|>", "<|end|>"]
    favoured += [each for each in PLAIN_TAGS if "/" in each]
    ended = list(filter(None, (replies.draw(seed, favoured) for seed in range(12))))
    assert len(ended) >= 4
    for tokens in ended:
        _, content, calls = summary(replies.read(tokens))
        assert calls and not content, replies.tokenizer.decode(tokens, False)
        for called, arguments in calls:
            jsonschema.validate(arguments, schemas[called])


def test_arguments_may_come_in_any_order_but_only_once(name):
    replies = replies_for(name, tools=[tool("pay", note=TEXT, to=PLACE, sum=NUMBER, required=["sum"])])
    call = "pay", {"sum": 9, "to": {"zip": 1, "town": "Bath"}, "note": "tea"}
    assert replies.allows(reply := reply_of(name, calls=[call])) and summary(replies.read(reply))[2] == [call]
    assert not replies.allows(reply.replace("note", "sum").replace("tea", "9"))
    wide = {f"k{i}": NUMBER for i in range(70)}
    replies = replies_for(name, tools=[tool("pay", **wide, required=["k66"])])
    assert [
        replies.allows(reply_of(name, calls=[("pay", dict.fromkeys(x, 1))])) for x in (["k3", "k66", "k69"], ["k3"])
    ] == [True, False]


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "string", "example": "a", "x-order": 1, "format": "path"}, "a/b"),
        ({"type": ["string", "integer"]}, "9 lives"),
        ({"type": ["string", "integer"]}, 9),
        ({"oneOf": [{"const": "a"}, {"const": "b"}]}, "b"),
        ({"allOf": [{"$ref": "#/properties/other/anyOf/0"}]}, "1"),
        ({"enum": ["a", None]}, "a"),
        ({"enum": ["a", None]}, None),
        ({"anyOf": [{"anyOf": [{"not": {}}, TEXT]}, {"type": "null"}]}, "161"),
        ({"type": ["string", "null"], "minLength": 1}, "hello"),
        ({"type": "array", "items": PLACE | {"type": ["object", "null"]}, "minItems": 1}, [{"zip": 1, "town": "a"}]),
        # These are invalid or cannot be enforced, and a tool that is neither strict nor forced may have them.
        ({"type": "float"}, 1.5),
        ({"type": "object", "properties": None, "required": None}, {}),
        ({"type": "number", "minimum": -1.797e308}, 1.5),
    ],
)
def test_values_are_written_as_the_model_would(name, schema, value):
    other = {"anyOf": [{"enum": ["1", "2"]}, NUMBER]}
    replies = replies_for(name, tools=[tool("pay", a=schema, other=other, never=False, required=["a"])])
    assert replies.allows(reply := reply_of(name, calls=[("pay", {"a": value})]))
    assert summary(replies.read(reply))[2] == [("pay", {"a": value})]


@pytest.mark.parametrize("name", ["qwen 3.5", "glm", "gemma"])
@pytest.mark.parametrize(("least", "most"), [(0, 100), (1, 255), (3, 10_000), (1, None)])
def test_a_strings_length_is_kept_with_a_real_vocabulary(name, least, most):
    tools = [tool("pay", note=TEXT | {"minLength": least, "maxLength": most})]
    replies = Replies(smol(), tools=tools, chat_template=f"{{# {FORMATS[name][0]} #}}{CHAT}")
    for length in 0, 11, 100, 101, 255, 256:
        call = "pay", {"note": ("<body> Tea " * 40)[:length]}
        is_allowed = replies.allows(reply := reply_of(name, calls=[call]), with_masks=True)
        assert is_allowed == (least <= length <= (most or length)), length
        assert summary(replies.read(reply))[2] == [call]


@pytest.mark.parametrize(
    "root",
    [
        {
            "type": "object",
            "$ref": "#/$defs/both",
            "$defs": {"both": tool("", a=TEXT, b=NUMBER)["function"]["parameters"]},
        },
        {"allOf": [{"properties": {"a": TEXT}, "required": ["a"]}, {"properties": {"b": NUMBER}, "required": ["b"]}]},
        {"anyOf": [{"properties": {"a": TEXT, "b": NUMBER}, "required": ["a"]}, {"required": ["a", "c"]}]},
    ],
)
def test_the_arguments_may_be_described_by_other_schemas(name, root):
    replies, call = replies_for(name, tools=[{"name": "pay", "parameters": root}]), ("pay", {"a": "123", "b": 4})
    reply = reply_of(name, calls=[call])
    if name == "gemma" and "$ref" not in root:  # which then has to write JSON
        reply = f"<|tool_call>call:pay{json.dumps(call[1])}<tool_call|>"
    assert replies.allows(reply) and summary(replies.read(reply))[2] == [call]
    assert not replies.allows(reply_of(name, calls=[("pay", {})]))


def test_128_tools_of_ten_arguments_fit_a_guide():
    def arguments(i):
        return {f"key_{i}_{j}": {"type": "integer", "maximum": 10 * i + j} for j in range(10)}

    replies = replies_for(
        "qwen", tools=[tool(f"tool_{i}", required=[f"key_{i}_0"], **arguments(i)) for i in range(128)]
    )
    assert replies.allows(qwen("tool_99", {"key_99_0": 990})) and not replies.allows(qwen("tool_99", {"key_99_0": 991}))


def test_a_schema_that_would_make_a_huge_guide_is_refused_early():
    lists = {
        f"k{i}": {"type": "array", "items": {"$ref": "#/properties/big"}, "maxItems": i, "uniqueItems": False}
        for i in range(2000)
    }
    with pytest.raises(tl.InvalidArgumentError, match=r"tools.*too large"):
        replies_for("qwen", tools=[tool("pay", big={"enum": list(range(20_000))}, **lists)])


def test_a_number_that_no_float_holds_stays_json():
    output = replies_for("glm", tools=[tool("pay", sum={"type": "number"})]).read(glm("pay", {"sum": "1e999"}))
    assert json.loads(output.tool_calls[0]["function"]["arguments"], parse_constant=pytest.fail)["sum"] > 1e308
