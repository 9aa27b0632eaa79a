"""How each family writes its reasoning and its calls, for the tests of the chat layer's guides and reader."""

import functools
import json

import pytest
from replies import Replies, summary, tool

from tokenloom.text.tokenizer import Tokenizer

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


def replies_for(name, kind="usual", ending="", **keywords):
    signs, reasoning, _ = FORMATS[name]
    template = f"{{# {signs} #}}{CHAT}{'<|end|><|start|>assistant' * (name == 'gpt-oss')}{ending}"
    return Replies(codec(kind, bool(reasoning)), **{"tools": TOOLS, "chat_template": template} | keywords)


def reply_of(name, reasoning="", content="", calls=()):
    _, thought, write = FORMATS[name]
    head = FINAL if name == "gpt-oss" and content else ""
    return (thought.format(reasoning) if reasoning else "") + head + content + (write(calls) if calls else "")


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
