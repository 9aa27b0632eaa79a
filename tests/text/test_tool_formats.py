"""Each family's reasoning and calls: what its guide allows, and what is read from a reply, whole or cut anywhere."""

import json

import pytest
from replies import HELLO, Replies, summary
from written import (
    ALL_TAGS,
    EVERY_KIND,
    FORMATS,
    ONE_CALL,
    PAY_9,
    TAG_KINDS,
    TEXT,
    TOOLS,
    assert_is_read_whole_and_cut,
    llama,
    qwen,
    replies_for,
    reply_of,
)

import tokenloom as tl
from tokenloom.text.tokenizer import Tokenizer

from scripted import train_tokenizer


@pytest.fixture(params=FORMATS)
def name(request):
    return request.param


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


def test_llamas_answer_may_be_json_with_a_name():
    for params, answer in (None, '{"name": "Bob", "age": 3}'), (tl.SamplingParams(guided_json={}), llama("Bob", {})):
        assert_is_read_whole_and_cut(replies_for("llama", params=params), answer, ("", answer, []))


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
