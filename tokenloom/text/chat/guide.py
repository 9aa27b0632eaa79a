"""Builds the guide for a whole reply: free reasoning, and then valid calls, or an answer that is free or guided."""

from tokenloom.api.enums import GuideType
from tokenloom.api.extensions import GuidedDecodingParams
from tokenloom.text.chat.formats import CallFormat
from tokenloom.text.chat.lark import ANY_TEXT, Lark, first_tag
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
        self._lark, self._markup, self._chat, self._tools, self._answer = lark, markup, chat, tools, answer

    def build(self) -> GuidedDecodingParams:
        lark, reasoning = self._lark, self._markup.reasoning
        if reasoning is None:
            return lark.to_guide(self._body(ANY_TEXT))
        reasoned = f"{self._reasoning(reasoning.closer)} {self._body(ANY_TEXT, after_reasoning=True)}"
        if self._markup.is_in_reasoning:
            return lark.to_guide(reasoned)
        if lark.is_special(first_tag(reasoning.opener)):
            return lark.to_guide(f"{NEWLINES} {lark.literal(reasoning.opener)} {reasoned} | {self._body(ANY_TEXT)}")
        opener = lark.terminal(f"{BLANKS} {lark_string(reasoning.opener)}")
        return lark.to_guide(f"{opener} {reasoned} | {self._body(f'{ANY_TEXT} & ~({opener} {ANY_TEXT})')}")

    def _reasoning(self, closer: str) -> str:
        """Returns the expression for reasoning and its closer. A call that the model only thinks of is text in it."""
        lark = self._lark
        if (max_tokens := self._chat.max_reasoning_tokens) is not None:
            return lark.tokens_until(closer, max_tokens)
        special = lark.any_special(self._markup.tags - {first_tag(closer)})
        return (f"({lark.text_without(closer)} {special})* " if special else "") + lark.text_until(closer)

    def _body(self, texts: str, after_reasoning: bool = False) -> str:
        """Returns the expression for all that follows the reasoning. Free text at its start is among `texts`."""
        lark, calls = self._lark, self._markup.calls if self._tools else None
        head = lark.literal(self._markup.before_content)
        gap = NEWLINES * (after_reasoning and not head)
        if calls and self._chat.mode == "required":
            return lark.rule(f"{gap} {self._calls(calls, self._opener(calls))}")
        if self._answer:
            label = "the schema" if self._answer.guide_type == GuideType.JSON_SCHEMA else "the guide"
            answer = f"{gap} {head} {lark.part(label, self._answer)}"
            return lark.rule(answer, *[f"{gap} {self._calls(calls, self._opener(calls))}"] if calls else [])
        if calls is None:
            return lark.rule(f"{head} {lark.terminal(texts)}")
        if not calls.is_whole_reply:
            answer = f"{head} {lark.text_without(calls.opener, among=texts)}"
            return lark.rule(answer, self._calls(calls, lark.text_until(calls.opener, texts), among_text=True))
        if not calls.opener:  # the head of an answer tells it from a call
            return lark.rule(f"{head} {lark.terminal(texts)}", self._calls(calls, ""))
        opener = lark.terminal(f'{BLANKS} {lark_string(calls.opener)} " "?')
        answer = lark.terminal(f"{texts} & ~({opener} {ANY_TEXT})")
        return lark.rule(answer, self._calls(calls, f"{self._python_tag()} {opener}"))

    def _opener(self, calls: CallFormat) -> str:
        """Returns the expression for the opener of a call that no free text comes before."""
        if calls.opener.startswith("{"):  # in JSON's own terminals, since an answer in JSON may begin alike
            return rf'{self._python_tag()} "{{" "\"name\"" /: ?/'
        return self._lark.literal(calls.opener)

    def _python_tag(self) -> str:
        """Returns the expression for the token that Llama 3 may write before a call."""
        tag = self._lark.any_special(["<|python_tag|>"])
        return tag and f"{tag}?"

    def _calls(self, calls: CallFormat, first_opener: str, among_text: bool = False) -> str:
        """Returns the expression for one or more calls. With `among_text`, free text may follow each."""
        lark, several = self._lark, self._chat.parallel_tool_calls and not calls.is_whole_reply
        call = lark.rule(*(calls.rule(lark, x, calls.arguments.rule(lark, tool)) for x, tool in self._tools.items()))
        if calls.is_list:
            return f'{first_opener} " "? "[" {call} {f"(/, ?/ {call})*" * several} "]"'
        closed = f"{call} {lark.literal(calls.closer)}"
        if not several:
            return f"{first_opener} {closed}"
        if among_text and calls.closer:
            return (
                f"{first_opener} {closed} ({lark.text_until(calls.opener)} {closed})* {lark.text_without(calls.opener)}"
            )
        gap = NEWLINES * bool(calls.closer)
        return f"{first_opener} {closed} {gap} ({lark.literal(calls.opener)} {closed} {gap})*"
