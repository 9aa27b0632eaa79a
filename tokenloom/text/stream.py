"""Turns one sequence's tokens into text that never has to be taken back."""

from tokenloom.text.params import SamplingParams
from tokenloom.text.tokenizer import Tokenizer

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class TextStream:
    """Decodes one sequence token by token.

    It holds back the tokens of an unfinished character, and text that may turn out to begin a stop string.
    """

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams, *, starts_text: bool = False) -> None:
        """Begins an empty stream. With `starts_text` it continues no prompt, so a leading space is dropped."""
        self._starts_text = starts_text
        self._tokenizer, self._params, self._stops = tokenizer, params, params.stop_strings
        self._pending_tokens: list[int] = []
        self._num_taken = 0  # characters of the pending tokens that are whole, and have been passed on
        self._held_text = ""
        self._num_shown = 0  # characters of the held text already returned, where stop strings stay in the output
        self.num_tokens = 0
        self.stop_string: str | None = None  # the stop string that has matched, if one has

    def add(self, token: int) -> str:
        """Takes the next token, and returns the text that is now settled, which may be none."""
        self.num_tokens += 1
        if not self._params.detokenize:
            return ""
        self._pending_tokens.append(token)
        text = self._tokenizer.decode(self._pending_tokens, self._params.skip_special_tokens)
        whole = text.rstrip(INCOMPLETE)
        new_text, self._num_taken = whole[self._num_taken :], max(self._num_taken, len(whole))
        if whole == text:
            self._pending_tokens, self._num_taken = [], 0
        if new_text and self._starts_text:
            new_text, self._starts_text = new_text.removeprefix(" "), False
        return self._release(self._held_text + new_text)

    def finish(self) -> str:
        """Returns the text that is still held. The bytes of a character that the end has cut short are dropped."""
        return self._held_text[self._num_shown :]

    def _release(self, text: str) -> str:
        """Returns `text` up to a stop string, or up to what may begin one, and holds the rest back."""
        matches = [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches and self.num_tokens > self._params.min_tokens:
            end, start, self.stop_string = min(matches)
            self._held_text = ""
            return text[self._num_shown : end if self._params.include_stop_str_in_output else start]
        starts = (
            start
            for stop in self._stops
            for start in range(max(0, len(text) - len(stop) + 1), len(text))
            if stop.startswith(text[start:])
        )
        cut = min(starts, default=len(text))
        self._held_text = text[cut:]
        if not self._params.include_stop_str_in_output:
            return text[:cut]
        shown, self._num_shown = self._num_shown, len(self._held_text)
        return text[shown:]
