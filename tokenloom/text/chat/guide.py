"""Builds the guide for a whole reply: free reasoning, and then valid calls, or an answer that is free or guided."""

from tokenloom.api.enums import GuideType
from tokenloom.api.extensions import GuidedDecodingParams
from tokenloom.text.chat.arguments import COLON, COMMA
from tokenloom.text.chat.formats import LLAMA_CALLS, CallFormat
from tokenloom.text.chat.lark import ANY_TEXT, Lark, Texts, first_tag
from tokenloom.text.chat.markup import Markup
from tokenloom.text.chat.request import Chat
from tokenloom.text.chat.schemas import ToolSchema
from tokenloom.text.guides import lark_string

NEWLINES = r"/\n{1,2}/?"
BLANKS = r"/\s{0,8}/"  # as many as the parser takes before an opener


class ReplyGuide:
    """Writes one reply's guide. `tools` are those whose calls it guides, and `answer` is the caller's own guide."""

    def __init__(
        self, lark: Lark, markup: Markup, chat: Chat, tools: dict[str, ToolSchema], answer: GuidedDecodingParams | None
    ) -> None:
        self._lark, self._markup, self._chat, self._answer = lark, markup, chat, answer
        self._calls = markup.calls if tools else None
        self._head = lark.literal(markup.before_content)  # the expression for the markup before an answer
        self._arguments = {name: self._calls.arguments.rule(lark, tool) for name, tool in tools.items() if self._calls}

    def build(self) -> GuidedDecodingParams:
        """Returns the guide. A reply may skip the reasoning, unless the prompt has already opened it."""
        lark, reasoning = self._lark, self._markup.reasoning
        if reasoning is None:
            return lark.to_guide(self._body())
        reasoned = f"{self._reasoning(reasoning.closer)} {self._body(gap='' if self._head else NEWLINES)}"
        if self._markup.is_in_reasoning:
            return lark.to_guide(reasoned)
        if lark.is_special(first_tag(reasoning.opener)):
            return lark.to_guide(f"{NEWLINES} {lark.literal(reasoning.opener)} {reasoned} | {self._body()}")
        opener = lark.terminal(f"{BLANKS} {lark_string(reasoning.opener)}")
        return lark.to_guide(f"{opener} {reasoned} | {self._body(free=f'{ANY_TEXT} & ~({opener} {ANY_TEXT})')}")

    def _reasoning(self, closer: str) -> str:
        """Returns the expression for reasoning and its closer. A call that the model only thinks of is text in it."""
        lark = self._lark
        if (max_tokens := self._chat.max_reasoning_tokens) is not None:
            return lark.tokens_until(closer, max_tokens)
        if special := lark.any_special(self._markup.tags - {first_tag(closer)}):
            return f"({lark.text_without(closer)} {special})* {lark.text_until(closer)}"
        return lark.text_until(closer)

    def _body(self, gap: str = "", free: str = ANY_TEXT) -> str:
        """Returns the expression for what follows the reasoning.

        Where the text is free, it must match the terminal `free`. Forced calls and a guided answer come after `gap`.
        """
        if self._calls and self._chat.mode == "required":
            bodies = [self._only_calls(self._calls)]
        elif self._answer:
            label = "the schema" if self._answer.guide_type == GuideType.JSON_SCHEMA else "the guide"
            bodies = [f"{self._head} {self._lark.part(label, self._answer)}"]
            bodies += [self._only_calls(self._calls)] if self._calls else []
        else:
            return self._lark.rule(*self._text_or_calls(free))
        return f"{gap} {self._lark.rule(*bodies)}"

    def _only_calls(self, calls: CallFormat) -> str:
        """Returns the expression for calls with no text around them."""
        lark = self._lark
        if calls is LLAMA_CALLS:  # in JSON's own terminals, since an answer in JSON may begin alike
            return rf'{self._python_tag()} "{{" "\"name\"" {COLON} {self._region(calls)}'
        region = f"{lark.literal(calls.opener)} {self._region(calls)}"
        if not self._allows_more_regions(calls):
            return region
        return f"({region} {NEWLINES})+" if calls.closer else f"({region})+"

    def _text_or_calls(self, free: str) -> list[str]:
        """Returns the expressions for a reply whose text is free until a call begins."""
        lark, calls = self._lark, self._calls
        if calls is LLAMA_CALLS:
            return self._text_or_bare_json(free)
        if calls is None or not calls.opener:  # gpt-oss tells an answer from a call by its head
            return [f"{self._head} {lark.terminal(free)}", *([self._region(calls)] if calls else [])]
        region, more = self._region(calls), ""
        if self._allows_more_regions(calls) and calls.closer:
            more = f"({lark.text_until(calls.opener)} {region})* {lark.text_without(calls.opener)}"
        elif self._allows_more_regions(calls):
            more = f"({lark.literal(calls.opener)} {region})*"
        text = lark.text_without(calls.opener, among=free)
        return [f"{self._head} {text}", f"{lark.text_until(calls.opener, Texts(free))} {region} {more}"]

    def _text_or_bare_json(self, free: str) -> list[str]:
        """Returns those expressions for Llama 3, whose answer may be JSON too unless it begins exactly as a call."""
        lark = self._lark

        def head(name: str) -> str:
            return lark.terminal(rf'{BLANKS} "{{\"name\"" {COLON} {name} {COMMA} "\"parameters\"" {COLON}')

        any_call = head(r'/"[^"]{1,128}"/')
        calls = (f'{head(lark_string(lark_string(name)))} {rule} "}}"' for name, rule in self._arguments.items())
        return [lark.terminal(f"{free} & ~({any_call} {ANY_TEXT})"), f"{self._python_tag()} {lark.rule(*calls)}"]

    def _python_tag(self) -> str:
        """Returns the expression for the token that Llama 3 may write before a call."""
        tag = self._lark.any_special(["<|python_tag|>"])
        return f"{tag}?" if tag else ""

    def _region(self, calls: CallFormat) -> str:
        """Returns the expression for what follows an opener: a call and the closer, or a list of calls."""
        lark = self._lark
        call = lark.rule(*(calls.rule(lark, name, rule) for name, rule in self._arguments.items()))
        if not calls.is_list:
            return f"{call} {lark.literal(calls.closer)}"
        more = f"({COMMA} {call})*" if self._chat.parallel_tool_calls else ""
        return f'" "? "[" {call} {more} "]"'

    def _allows_more_regions(self, calls: CallFormat) -> bool:
        return self._chat.parallel_tool_calls and not (calls.is_whole_reply or calls.is_list)
