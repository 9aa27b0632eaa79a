"""The families' own chat templates, against our descriptions of what they write."""

import json
import sys
from pathlib import Path

import pytest
from replies import HELLO, Replies, tool
from written import NUMBER, TEXT, assert_is_read_whole_and_cut, num_alike

from tokenloom.text.tokenizer import Tokenizer

from scripted import PLAIN_TAGS, train_tokenizer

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
