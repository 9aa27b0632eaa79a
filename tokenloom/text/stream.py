"""Turns one sequence's tokens into text that never has to be taken back."""

from tokenloom.text.detokenizer import Detokenizer
from tokenloom.text.params import SamplingParams
from tokenloom.text.stop_strings import StopStrings
from tokenloom.text.tokenizer import Tokenizer


class TextStream:
    """Decodes one sequence token by token.

    It holds back the tokens of an unfinished character, and text that may turn out to begin a stop string.
    """

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams, *, starts_text: bool = False) -> None:
        """Begins an empty stream. With `starts_text` it continues no prompt, so a leading space is dropped."""
        self._params = params
        self._detokenizer = Detokenizer(tokenizer, params.skip_special_tokens, starts_text=starts_text)
        self._stops = StopStrings.of(tuple(params.stop_strings)) if params.stop else None
        self._held_text = ""
        self._num_searched = 0  # characters of the held text in which no stop string ends
        self._num_shown = 0  # characters of the held text already returned, where stop strings stay in the output
        self.num_tokens = 0
        self.stop_string: str | None = None  # the stop string that has matched, if one has

    @property
    def offset(self) -> int:
        """Returns where the last token begins in the whole text, of which some may still be held."""
        return self._detokenizer.offset

    @property
    def length(self) -> int:
        """Returns the length of the whole text."""
        return self._detokenizer.length

    def add(self, token: int) -> str:
        """Takes the next token, and returns the text that is now settled, which may be none."""
        self.num_tokens += 1
        if not self._params.detokenize:
            return ""
        new_text = self._detokenizer.add(token)
        return self._release(self._stops, self._held_text + new_text) if self._stops else new_text

    def finish(self) -> str:
        """Returns the text that is still held. The bytes of a character that the end has cut short are dropped."""
        return self._held_text[self._num_shown :]

    def _release(self, stops: StopStrings, text: str) -> str:
        """Returns `text` up to a stop string, or up to what may begin one, and holds the rest back."""
        may_stop, shows_stops = self.num_tokens > self._params.min_tokens, self._params.include_stop_str_in_output
        if may_stop and (match := stops.first_match(text, self._num_searched)):
            (self.stop_string, end), self._held_text = match, ""
            return text[self._num_shown : end if shows_stops else end - len(self.stop_string)]
        cut = stops.first_unfinished(text)
        self._held_text = text[cut:]
        self._num_searched = len(self._held_text) if may_stop else 0
        if not shows_stops:
            return text[:cut]
        shown, self._num_shown = self._num_shown, len(self._held_text)
        return text[shown:]
