"""Each family's reasoning and calls: what its guide allows, and what is read from a reply, whole or cut anywhere."""

import functools
import json
import sys
from enum import Enum
from pathlib import Path
from typing import Any, Literal

import jsonschema
import pydantic
import pytest
from replies import HELLO, Replies, summary, tool

import tokenloom as tl
from tokenloom.text.tokenizer import Tokenizer

from helpers import SMOL
from scripted import PLAIN_TAGS, SPECIAL_TAGS, train_tokenizer

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
TOOLS = [tool("pay", note=TEXT, sum=NUMBER, tags={"type": "array", "items": TEXT}, required=["sum"]), tool("pay_all")]
PLACE = {"type": "object", "properties": {"town": TEXT, "zip": NUMBER}}
PAY_9 = ("pay", {"sum": 9})
CHAT = "{{ tools | tojson if tools }}{% for m in messages %}{{ m.content }}{% endfor %}"


def qwen(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def bare(value):
    return value if isinstance(value, str) else json.dumps(value)


def qwen_3_5(name, arguments):
    values = "".join(f"<parameter={key}>\n{bare(value)}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"


def glm(name, arguments):
    values = "".join(f"<arg_key>{key}</arg_key><arg_value>{bare(x)}</arg_value>" for key, x in arguments.items())
    return f"<tool_call>{name}{values}</tool_call>"


def gemma(name, arguments):
    def written(value):
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{written(each)}" for key, each in value.items()) + "}"
        if isinstance(value, list):
            return f"[{','.join(map(written, value))}]"
        return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)

    return f"<|tool_call>call:{name}{written(arguments)}<tool_call|>"


def harmony(name, arguments):
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{json.dumps(arguments)}"


def llama(name, arguments):
    return json.dumps({"name": name, "parameters": arguments})


def mistral(name, arguments):
    return f"[TOOL_CALLS]{name}[ARGS]{json.dumps(arguments)}"


def each_of(write, between=""):
    return lambda calls: between.join(write(*call) for call in calls)


def mistral_list(calls):
    return "[TOOL_CALLS]" + json.dumps([{"name": name, "arguments": each} for name, each in calls])


THINK = "<think>\n{}\n</think>\n\n"
# What a template must mention, how reasoning is written, and how calls are.
FORMATS = {
    "qwen": ("<tool_call> <think>", THINK, each_of(qwen, "\n")),
    "qwen 3.5": ("<tool_call> <parameter= <think>", THINK, each_of(qwen_3_5, "\n")),
    "glm": ("<tool_call> <arg_key> <think>", "\n<think>{}</think>\n", each_of(glm)),
    "llama": ('<|start_header_id|> "parameters"', None, each_of(llama)),
    "mistral": ("[TOOL_CALLS] [ARGS] [THINK]", "[THINK]{}[/THINK]", each_of(mistral)),
    "mistral list": ("[TOOL_CALLS]", None, mistral_list),
    "gemma": ("<|tool_call>", "<|channel>thought\n{}\n<channel|>", each_of(gemma)),
    "gpt-oss": (
        "<|channel|> <|message|>",
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        each_of(harmony),
    ),
}
ONE_CALL, FINAL = ("llama", "gpt-oss"), "<|channel|>final<|message|>"
ALL_TAGS = SPECIAL_TAGS + PLAIN_TAGS
OTHER_MARKUP = (
    '{"name": "pay", "parameters": {',
    '{"name": "pay_all", "parameters": {',
    "to=functions.",
    "<why>",
    "</why>",
    "@call(",
)
TAG_KINDS = {"usual": (SPECIAL_TAGS, PLAIN_TAGS), "all special": (ALL_TAGS, []), "no tokens": ([], [])}
EVERY_KIND = [kind if kind == "usual" else pytest.param(kind, marks=pytest.mark.slow) for kind in TAG_KINDS]


@functools.cache
def codec(kind="usual", think=True):
    texts = [write([("pay", {"note": "a b", "sum": 9, "tags": ["x"]})]) for _, _, write in FORMATS.values()]
    special, plain = ([tag for tag in tags if think or "think>" not in tag] for tags in TAG_KINDS[kind])
    return Tokenizer(train_tokenizer(texts, special, plain))


@functools.cache
def smol():
    return Tokenizer.load(SMOL)


def replies_for(name, kind="usual", ending="", **keywords):
    signs, reasoning, _ = FORMATS[name]
    template = f"{{# {signs} #}}{CHAT}{'<|end|><|start|>assistant' * (name == 'gpt-oss')}{ending}"
    return Replies(codec(kind, bool(reasoning)), **{"tools": TOOLS, "chat_template": template} | keywords)


def reply_of(name, reasoning="", content="", calls=()):
    _, thought, write = FORMATS[name]
    head = FINAL if name == "gpt-oss" and content else ""
    return (thought.format(reasoning) if reasoning else "") + head + content + (write(calls) if calls else "")


@pytest.fixture(params=FORMATS)
def name(request):
    return request.param


def num_alike(one, other):
    return next((i for i, (x, y) in enumerate(zip(one, other, strict=False)) if x != y), min(len(one), len(other)))


def assert_is_read_whole_and_cut(replies, reply, expected):
    assert replies.allows(reply)
    whole = replies.read(tokens := replies.tokens_of(reply))
    assert summary(whole) == expected
    for length in range(1, len(tokens)):
        cut = replies.read(tokens[:length], ends=False)
        for call, full in zip(cut.tool_calls, whole.tool_calls, strict=False):
            assert call["function"]["name"] == full["function"]["name"]
            assert full["function"]["arguments"].startswith(call["function"]["arguments"])
        assert len(cut.tool_calls) <= len(whole.tool_calls)
        for so_far, full in (cut.reasoning, whole.reasoning), (cut.content, whole.content):
            more = so_far[num_alike(so_far, full) :].strip()  # the start of a tag is still text
            assert any(tag.startswith(more) and tag != more for tag in [*ALL_TAGS, *OTHER_MARKUP]), length


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_reasoning_content_and_calls_come_apart(name, kind):
    reasoning = "Nine,\n\nI think. 🫖" if FORMATS[name][1] else ""
    calls = [("pay", {"note": ' a "b"\n\\ é {', "sum": -9, "tags": ["x}", "9"]}), ("pay_all", {}), PAY_9]
    for some in [calls[:1], calls[1:2]] if name in ONE_CALL else [calls]:
        content = "" if name in ONE_CALL else "Let me pay < 10."
        replies = replies_for(name, kind)
        assert_is_read_whole_and_cut(replies, reply_of(name, reasoning, content, some), (reasoning, content, some))
    assert_is_read_whole_and_cut(replies, reply_of(name, reasoning, "No: {a}\n"), (reasoning, "No: {a}\n", []))


@pytest.mark.parametrize("kind", EVERY_KIND)
@pytest.mark.parametrize("name", [name for name in FORMATS if FORMATS[name][1]])
def test_a_call_that_is_only_thought_of_is_reasoning(name, kind):
    reasoning = f"Perhaps {FORMATS[name][2]([('pay', {'sum': 900})])}? No."
    reply = reply_of(name, reasoning, calls=[PAY_9])
    assert_is_read_whole_and_cut(replies_for(name, kind), reply, (reasoning, "", [PAY_9]))


@pytest.mark.parametrize("kind", EVERY_KIND[:2])
def test_markup_in_an_argument_is_text(name, kind):
    """A model can only spell a special token there, and may write any other as it likes."""
    own_end = {"qwen 3.5": "</parameter>", "glm": "</arg_value>" * (kind == "usual")}.get(name)
    own = reply_of(name, "Hm" * bool(FORMATS[name][1]), calls=[PAY_9])
    tags = [tag for tag in [*ALL_TAGS, "</function>", "<parameter=sum>", "</parameter>"] if tag in own] or ["{name}"]
    in_text, in_list = " ".join(tag for tag in tags if tag != own_end), "".join(tags)
    call = "pay", {"note": in_text, "sum": 9, "tags": [in_list]}
    before, between, rest = reply_of(name, calls=[("pay", {"note": "@", "sum": 9, "tags": ["@"]})]).split("@")
    special, replies = TAG_KINDS[kind][0], replies_for(name, kind)

    def written(text, between):
        return [x for tag in tags if tag in text for x in ((tag,) if tag in special else tag, between)][:-1]

    for pieces in [((in_text,),), ((in_list,),)], [written(in_text, " "), written(in_list, "")]:
        assert_is_read_whole_and_cut(replies, [before, *pieces[0], between, *pieces[1], rest], ("", "", [call]))


def test_only_valid_calls_of_offered_tools_are_allowed(name):
    replies = replies_for(name)
    for call in ("steal", {"sum": 9}), ("pay", {}), ("pay", {"sum": "nine"}), ("pay", {"sum": 9, "zip": 1}):
        assert not replies.allows(reply_of(name, calls=[call])), call
    one, two = (reply_of(name, calls=[PAY_9] * count) for count in (1, 2))
    only_all = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    assert replies.allows(one) and not replies_for(name, tool_choice=only_all).allows(one)
    for choice in "auto", "required", TOOLS[0]:
        several, single = (replies_for(name, tool_choice=choice, parallel_tool_calls=x) for x in (True, False))
        assert (several.allows(two), single.allows(one), single.allows(two)) == (name not in ONE_CALL, True, False)
        assert several.allows(reply_of(name, content="No.")) == (choice == "auto")


@pytest.mark.parametrize("tools", [TOOLS, []])
def test_a_guide_starts_after_the_reasoning_and_leaves_room_for_calls(name, tools):
    schema = {"type": "object", "properties": {"name": TEXT}, "required": ["name"]}
    replies = replies_for(name, tools=tools, params=tl.SamplingParams(guided_json=schema))
    reasoning, answer = "Hm." if FORMATS[name][1] else "", '{"name": "<think> <tool_call>"}'
    if not (reasoning or tools):
        assert replies.prompt.guide.guide == json.dumps(schema)
        return
    assert_is_read_whole_and_cut(replies, reply_of(name, reasoning, answer), (reasoning, answer, []))
    assert replies.allows(reply_of(name, reasoning, calls=[PAY_9])) == bool(tools)
    assert not any(replies.allows(reply_of(name, reasoning, text)) for text in ("No.", "{}"))


@pytest.mark.parametrize("name", ["qwen", "gemma"])
def test_the_prompt_may_have_opened_or_closed_the_reasoning(name):
    opener, closer = FORMATS[name][1].split("{}")
    params = tl.SamplingParams(guided_regex="yes")
    opened, closed = (replies_for(name, ending=x, tools=[], params=params) for x in (opener, opener + closer))
    assert_is_read_whole_and_cut(opened, f"Hm.{closer}yes", ("Hm.", "yes", []))
    assert not opened.allows("yes") and closed.prompt.guide.guide == "yes"
    for said, reply, reasoning in (f"{opener}Hm", f", so.{closer}yes", ", so."), (f"{opener}Hm{closer}A", "yes", ""):
        messages = [*HELLO, {"role": "assistant", "content": said}]
        continued = replies_for(name, messages=messages, tools=[], continue_final_message=True)
        assert summary(continued.read(reply)) == (reasoning, "yes", [])


def test_special_tags_are_read_however_the_text_shows_them_or_lags_behind(name):
    reasoning = "Hm" if FORMATS[name][1] else ""
    content = "" if name in ONE_CALL else "Hm"
    for options in {"skip_special_tokens": False}, {"stop": ["Hmx", "9}x", "m" + "x" * 9]}:
        replies = replies_for(name, "all special", params=tl.SamplingParams(**options))
        assert summary(replies.read(reply_of(name, reasoning, content, [PAY_9]))) == (reasoning, content, [PAY_9])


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


def test_llamas_answer_may_be_json_with_a_name():
    for params, answer in (None, '{"name": "Bob", "age": 3}'), (tl.SamplingParams(guided_json={}), llama("Bob", {})):
        assert_is_read_whole_and_cut(replies_for("llama", params=params), answer, ("", answer, []))


def test_a_number_that_no_float_holds_stays_json():
    output = replies_for("glm", tools=[tool("pay", sum={"type": "number"})]).read(glm("pay", {"sum": "1e999"}))
    assert json.loads(output.tool_calls[0]["function"]["arguments"], parse_constant=pytest.fail)["sum"] > 1e308


def test_a_tag_in_the_users_message_opens_no_reasoning():
    messages = [{"role": "user", "content": "What is <think>?"}, {"role": "assistant", "content": "It is"}]
    assert replies_for("qwen", messages=messages, continue_final_message=True).read(" a tag.").content == " a tag."


def test_reasoning_is_streamed_although_a_checkpoints_description_would_wait_for_its_end():
    tokenizer = Tokenizer(train_tokenizer(["a"]))
    waiting = {"open_pattern": r"(?:<think>)?(?=[\s\S]*?</think>)", "close": "</think>"}
    tokenizer.tokenizer.response_template = {
        "start_anchor": "assistant\n",
        "fields": {"thinking": waiting, "content": {}},
    }
    assert summary(Replies(tokenizer).read("<think>So far", ends=False)) == ("So far", "", [])


def test_a_checkpoints_own_description_comes_first():
    tokenizer = Tokenizer(train_tokenizer(["a"]))
    calls = {"open": "@call(", "close": ")@", "content": "json", "repeats": True}
    fields = {"thinking": {"open": "<why>", "close": "</why>"}, "content": {}, "tool_calls": calls}
    tokenizer.tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    replies, note = Replies(tokenizer, tools=TOOLS), {"note": ")@", "sum": 9}
    reply = f"<why>So.</why>Well, <tool_call>@call({json.dumps({'name': 'pay', 'arguments': note})})@"
    assert_is_read_whole_and_cut(replies, reply, ("So.", "Well, <tool_call>", [("pay", note)]))
    assert not replies.allows(reply.replace("pay", "steal"))

    calls |= {"content": "python-call-list", "transform_each": True, "repeats": False}
    calls["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}
    replies = Replies(tokenizer, tools=TOOLS)
    assert replies.prompt.guide is None
    assert summary(replies.read("@call([pay(sum='9'), pay_all()])@")) == ("", "", [PAY_9, ("pay_all", {})])
    assert summary(replies.read("@call([steal()])@ Hm")) == ("", "@call([steal()])@ Hm", [])
    assert summary(replies.read("@call([pay(])@ Hm"))[2] == []
    assert Replies(tokenizer, tools=TOOLS, tool_choice="required").allows(qwen(*PAY_9))


@pytest.mark.parametrize(
    ("text", "content", "names"),
    [
        ("a < b <tool> \n", "a < b <tool> \n", []),
        ("<tool_call>no JSON</tool_call> <tool_", "<tool_call>no JSON</tool_call> <tool_", []),
        ('<tool_call>{"name": "pay"}</tool_call>\n<tool_call>{"name": "pay", "arguments": "{}"}', "", ["pay"] * 2),
        ('So <tool_call>{"name": "pay"}</tool_call> done.\n<tool_call>{"na', 'So done.\n<tool_call>{"na', ["pay"]),
        (qwen("steal", {}), qwen("steal", {}), []),
    ],
)
def test_under_the_callers_own_grammar_what_is_no_call_stays_content(text, content, names):
    output = replies_for("qwen", params=tl.SamplingParams(guided_regex=".*")).read(text)
    assert (output.content, [call["function"]["name"] for call in output.tool_calls]) == (content, names)


# The models' own templates, as TRL ships them, with how many calls a message may have.
REAL_TEMPLATES = {
    **dict.fromkeys(["qwen2_5", "qwen3", "qwen3_thinking_2507", "qwen3_5_think", "qwen3_5_nothink", "qwen3_coder"], 2),
    **dict.fromkeys(["nemotron_3_nano", "glm4moe", "glm4_7", "glm5_3", "gemma4", "gemma4_v10"], 2),
    **dict.fromkeys(["mistral_7b_v0_3", "mistral_nemo", "mistral_medium_3_5"], 2),
    **dict.fromkeys(["llama3_1", "llama3_2", "gptoss"], 1),
}
TURN_ENDS = "<|im_end|>", "<|observation|>", "<|tool_response>", "<|eot_id|>", "<|call|>"


def real_template(name):
    (path,) = Path(sys.prefix).glob(f"agents/lib/*/site-packages/trl/chat_templates/{name}.jinja")
    template = path.read_text()
    tokenizer = Tokenizer(train_tokenizer([template], plain=[x for x in PLAIN_TAGS if x in template]))
    tokenizer.tokenizer.bos_token = "<|im_start|>"
    return tokenizer, template


@pytest.mark.slow
@pytest.mark.parametrize("real", REAL_TEMPLATES)
def test_what_a_real_template_writes_of_a_message_is_allowed_and_read_back(real):
    tokenizer, template = real_template(real)
    tools = [tool("pay", flag={"type": "boolean"}, note=TEXT, sum=NUMBER, tags={"type": "array", "items": TEXT})]
    tools[0]["function"]["description"] = "Pays."
    calls = [("pay", {"flag": True, "note": "a\n b", "sum": x, "tags": ["x"]}) for x in range(REAL_TEMPLATES[real])]
    written = [
        {"id": f"call_{x}", "function": {"name": "pay", "arguments": json.dumps(y)}} for x, (_, y) in enumerate(calls)
    ]
    messages = [*HELLO, {"role": "assistant", "content": None, "reasoning": "Hm.", "tool_calls": written}]
    messages += [{"role": "tool", "tool_call_id": each["id"], "content": "Paid"} for each in written]
    first, second = (Replies(tokenizer, x, tools=tools, chat_template=template) for x in (HELLO, messages))

    prompt, longer = (each.text.rpartition("Hello")[2] for each in (first, second))
    reply = longer[(common := num_alike(prompt, longer)) :]
    reply = reply[: min(reply.index(end) for end in TURN_ENDS if end in reply)]
    if common < len(prompt):  # the prompt has switched reasoning off
        reply = reply[min(reply.index(tag) for tag in ("<tool_call>", "<|tool_call>") if tag in reply) :]
    assert_is_read_whole_and_cut(first, reply, ("Hm." * ("Hm." in reply), "", calls))


@pytest.mark.slow
@pytest.mark.parametrize("real", [*REAL_TEMPLATES, "qwen3_coder_v2"])
def test_a_real_template_takes_bare_tools_several_calls_and_one_that_was_cut_short(real):
    texts = '{"town": "Bath"}', '{"town": "Rome"}', '{"town": "Os'
    calls = [{"id": f"call_{i}", "function": {"name": "pay", "arguments": text}} for i, text in enumerate(texts)]
    messages = [*HELLO, {"role": "assistant", "tool_calls": calls}]
    messages += [{"role": "tool", "tool_call_id": f"call_{i}", "content": f"Paid {i}"} for i in (1, 0, 2)]
    tokenizer, template = real_template(real)
    text = Replies(
        tokenizer, messages, tools=[{"type": "function", "function": {"name": "pay"}}], chat_template=template
    ).text
    assert all(each in text for each in ("Bath", "Rome", "Paid 0", "Paid 1", "Paid 2"))
