"""Describes how each family of models writes its reasoning and its tool calls.

One description gives both the guide for a reply and the response template with which transformers parses it.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tokenloom.text.chat.arguments import COLON, COMMA, Arguments, JsonArguments, TaggedArguments
from tokenloom.text.chat.lark import Lark
from tokenloom.text.guides import lark_string

Field = dict[str, Any]  # of a response template

NEWLINE = r'"\n"?'
NINE_CHARACTERS = "/[a-zA-Z0-9]{9}/"
NAMED_CALL = {"name": "{name}", "arguments": "{content}"}


@dataclass(frozen=True)
class ReasoningFormat:
    """Holds the markup around a model's reasoning, which comes before all else in a reply."""

    opener: str
    closer: str


@dataclass(frozen=True)
class CallFormat:
    """Says how calls are written. Between its opener and its closer lies one call, or a list of them."""

    opener: str
    closer: str
    rule: Callable[[Lark, str, str], str]  # the expression for one call, from a tool's name and that of its arguments
    example: str  # for a model that has to be told
    arguments: Arguments = field(default_factory=JsonArguments)
    json_head: str | None = None  # the pattern of what comes before JSON arguments, with the name as its group
    # Where the field differs from JSON between the opener and the closer. TOOL_NAMES stands for those of a chat.
    parsing: Field = field(default_factory=dict)
    is_list: bool = False
    is_whole_reply: bool = False  # no content comes with a call, and there is only one
    ends: tuple[str, ...] = ()  # the tokens with which a model ends a reply that has calls

    def to_field(self) -> Field:
        plain = {"open": self.opener, "close": self.closer, "content": "json", "content_args": {"allow_non_json": True}}
        kept = {key: x for key, x in plain.items() if x and f"{key}_pattern" not in self.parsing}
        return kept | self.parsing | {"repeats": True}


@dataclass(frozen=True)
class Format:
    """Describes the replies of one family, and the words by which its chat templates are known."""

    signs: tuple[str, ...]
    calls: CallFormat
    reasoning: ReasoningFormat | None = None  # None is `THINK_TAGS`, where the model has them
    before_content: str = ""
    fields: dict[str, Field] = field(default_factory=dict)  # those that do not follow from the above


def _json_call(name: str, arguments: str, more: str = "") -> str:
    return f'"{{" "\\"name\\"" {COLON} {_after_name_key(name, "arguments", arguments, more)}'


def _after_name_key(name: str, key: str, arguments: str, more: str = "") -> str:
    """Returns the rest of a call in JSON. Its terminals are those of any JSON, beside which it may have to run."""
    return f'{lark_string(lark_string(name))} {COMMA} "\\"{key}\\"" {COLON} {arguments} {more} "}}"'


def _mistral_call(lark: Lark, name: str, arguments: str) -> str:
    call_id = f"({lark.literal('[CALL_ID]')} {NINE_CHARACTERS})?" if lark.is_special("[CALL_ID]") else ""
    return f"{lark_string(name)} {call_id} {lark.literal('[ARGS]')} {arguments}"


def _harmony_call(lark: Lark, name: str, arguments: str) -> str:
    """Returns a call whose recipient comes before or after its channel, as gpt-oss writes both."""
    recipient, channel = f" to=functions.{name}", "<|channel|>commentary"
    kinds = "", " json", "<|constrain|>json", " <|constrain|>json"
    heads = [
        lark.literal(f"{x}{kind}<|message|>") for x in (recipient + channel, channel + recipient) for kind in kinds
    ]
    return f"({' | '.join(heads)}) {arguments}"


THINK_TAGS = ReasoningFormat("<think>", "</think>")
JSON_HEAD = r'"name": ?"([^"]*)", ?"(?:arguments|parameters)": ?'
JSON_EXAMPLE = '{"name": "TOOL", "arguments": {"KEY": "VALUE"}}'

# Qwen 2 and 3, and the many that follow them. A model that knows no tools is told to write this.
QWEN_CALLS = CallFormat(
    "<tool_call>",
    "</tool_call>",
    lambda lark, name, arguments: f"{NEWLINE} {_json_call(name, arguments)} {NEWLINE}",
    f"<tool_call>\n{JSON_EXAMPLE}\n</tool_call>",
    json_head=JSON_HEAD,
)
QWEN_3_5_ARGUMENTS = TaggedArguments("<parameter=", ">", "", "</parameter>", padding="\n")
QWEN_3_5_CALLS = CallFormat(
    "<tool_call>",
    "</tool_call>",
    lambda lark, name, arguments: (
        f'{NEWLINE} {lark_string(f"<function={name}>")} {NEWLINE} {arguments} "</function>" {NEWLINE}'
    ),
    "<tool_call>\n<function=TOOL>\n<parameter=KEY>\nVALUE\n</parameter>\n</function>\n</tool_call>",
    QWEN_3_5_ARGUMENTS,
    parsing={
        "open_pattern": r"<tool_call>\s{0,8}<function=(?P<name>[^>\n]{1,128})>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": QWEN_3_5_ARGUMENTS.pattern},
        "transform": NAMED_CALL,
    },
)
GLM_ARGUMENTS = TaggedArguments("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
GLM_CALLS = CallFormat(
    "<tool_call>",
    "</tool_call>",
    lambda lark, name, arguments: f"{lark_string(name)} {NEWLINE} {arguments}",
    "<tool_call>TOOL<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>",
    GLM_ARGUMENTS,
    parsing={
        "open_pattern": r"<tool_call>(?P<name>[\w.:-]{1,128})",
        "content": "xml-inline",
        "content_args": {"tag_pattern": GLM_ARGUMENTS.pattern},
        "transform": NAMED_CALL,
    },
    ends=("<|observation|>",),
)
LLAMA_CALLS = CallFormat(
    '{"name":',
    "",
    lambda lark, name, arguments: _after_name_key(name, "parameters", arguments),
    '{"name": "TOOL", "parameters": {"KEY": "VALUE"}}',
    json_head=JSON_HEAD,
    parsing={"open_pattern": r'\A\s{0,8}(?:<\|python_tag\|>)?(?=\{"name": ?"(?:TOOL_NAMES)", ?"parameters": ?\{)'},
    is_whole_reply=True,
    ends=("<|eom_id|>",),
)
MISTRAL_CALLS = CallFormat(
    "[TOOL_CALLS]",
    "",
    _mistral_call,
    '[TOOL_CALLS]TOOL[ARGS]{"KEY": "VALUE"}',
    json_head=r"\A([\w.:-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]",
    parsing={"close_pattern": r"(?=\[TOOL_CALLS\])"},
)
MISTRAL_LIST_CALLS = CallFormat(  # until 2025
    "[TOOL_CALLS]",
    "",
    lambda lark, name, x: _json_call(name, x, more=rf'({COMMA} "\"id\"" {COLON} "\"" {NINE_CHARACTERS} "\"")?'),
    f"[TOOL_CALLS][{JSON_EXAMPLE}]",
    json_head=JSON_HEAD,
    is_list=True,
)
GEMMA_CALLS = CallFormat(
    "<|tool_call>",
    "<tool_call|>",
    lambda lark, name, arguments: f"{lark_string(f'call:{name}')} {arguments}",
    '<|tool_call>call:TOOL{KEY:<|"|>VALUE<|"|>}<tool_call|>',
    JsonArguments('<|"|>'),
    parsing={
        "open_pattern": r"<\|tool_call>call:(?P<name>[\w.:-]{1,128})",
        "content_args": {"allow_non_json": True, "unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        "transform": NAMED_CALL,
    },
    ends=("<|tool_response>",),
)

# gpt-oss writes messages, each on a channel. The header of the first is begun by the prompt.
HEADER = r"(?:<\|start\|>assistant)?"
HARMONY_CALLS = CallFormat(
    "",
    "",
    _harmony_call,
    ' to=functions.TOOL<|channel|>commentary json<|message|>{"KEY": "VALUE"}',
    json_head=r"(?s)\A([\w.:-]+).{0,64}?<\|message\|>",
    parsing={
        "open_pattern": rf"(?:\A|<\|start\|>assistant|{HEADER}<\|channel\|>\w{{1,16}}) to=functions\.",
        "close_pattern": r"<\|call\|>|<\|end\|>",
    },
    is_whole_reply=True,
    ends=("<|call|>",),
)
HARMONY_FIELDS: dict[str, Field] = {
    "reasoning_content": {"open_pattern": rf"{HEADER}<\|channel\|>analysis<\|message\|>", "close": "<|end|>"},
    "content": {
        "close_pattern": rf"{HEADER}<\|channel\|>(?:final|commentary)(?: ?<\|constrain\|>\w{{1,16}})?<\|message\|>"
        r"|<\|end\|>"
    },
}

FORMATS = (  # the first whose signs are all in a chat template is the template's
    Format(("<tool_call>", "<parameter="), QWEN_3_5_CALLS),
    Format(("<tool_call>", "<arg_key>"), GLM_CALLS),
    Format(("<|tool_call>",), GEMMA_CALLS, ReasoningFormat("<|channel>thought\n", "<channel|>")),
    Format(
        ("<|channel|>", "<|message|>"),
        HARMONY_CALLS,
        ReasoningFormat("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        "<|channel|>final<|message|>",
        HARMONY_FIELDS,
    ),
    Format(("[TOOL_CALLS]", "[ARGS]", "[THINK]"), MISTRAL_CALLS, ReasoningFormat("[THINK]", "[/THINK]")),
    Format(("[TOOL_CALLS]", "[ARGS]"), MISTRAL_CALLS),
    Format(("[TOOL_CALLS]",), MISTRAL_LIST_CALLS),
    Format(("<tool_call>",), QWEN_CALLS),
    Format(("<|start_header_id|>", '"parameters"'), LLAMA_CALLS),
)


def format_of(chat_template: str) -> Format | None:
    source = re.sub(r'\\(?=")', "", chat_template)
    return next((each for each in FORMATS if all(sign in source for sign in each.signs)), None)
