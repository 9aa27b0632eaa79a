"""Runs the chat layer without a model: on a given reply, or on one that is drawn at random under the guide."""

import functools
import json
import random

import numpy as np

import tokenloom as tl
from tokenloom.api.model_info import ModelInfo
from tokenloom.executor.intake import guide_of
from tokenloom.messages.decoding import JSON_STYLE
from tokenloom.sampling import grammar_trial
from tokenloom.sampling.vocabulary import Vocabulary
from tokenloom.text.chat.prompt import prepare_chat
from tokenloom.text.chat.request import Chat
from tokenloom.text.stream import TextStream
from tokenloom.text.tokenizer import Tokenizer

HELLO = [{"role": "user", "content": "Hello"}]


def tool(name, strict=None, required=None, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required or properties)}
    return {
        "type": "function",
        "function": {"name": name, "parameters": parameters} | ({"strict": True} if strict else {}),
    }


@functools.cache
def _vocabulary(tokenizer):
    return Vocabulary(tokenizer.to_json(), ModelInfo(len(tokenizer.tokenizer), 0, [tokenizer.tokenizer.eos_token_id]))


class Replies:
    """Holds one prepared chat."""

    def __init__(self, tokenizer: Tokenizer, messages=HELLO, params=None, **keywords):
        self.tokenizer, self.params = tokenizer, params or tl.SamplingParams()
        self.prompt = prepare_chat(tokenizer, Chat.of(messages, keywords), self.params)
        self.text = tokenizer.decode_prompt(self.prompt.token_ids)

    @functools.cached_property
    def _start(self):
        vocabulary, guide = _vocabulary(self.tokenizer), guide_of(self.prompt.guide)
        grammar = grammar_trial.translate_and_try("composed", guide.text, JSON_STYLE, [])
        return grammar_trial.start(vocabulary.for_llguidance, grammar)

    def tokens_of(self, reply):
        """Returns a reply's tokens. A tuple in a list is text that the model spells, without any added token."""
        model = self.tokenizer.tokenizer.backend_tokenizer
        pieces = [reply] if isinstance(reply, str) else reply
        spelled = lambda text: [token for letter in text for token in model.encode(letter).ids]  # noqa: E731
        return [x for each in pieces for x in (spelled(each[0]) if isinstance(each, tuple) else model.encode(each).ids)]

    def allows(self, reply, with_masks=False):
        """Whether the guide lets the model say this, and then end. Making its masks too may exceed their limits."""
        matcher, tokens = self._start.deep_copy(), self.tokens_of(reply)
        if with_masks:
            return (
                all(matcher.compute_bitmask() and matcher.consume_token(x) for x in tokens) and matcher.is_accepting()
            )
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def draw(self, seed, favoured, max_tokens=2000):
        """Returns the tokens of a random reply that the guide allows, or None if it has not ended in time."""
        matcher, tokens, rng = self._start.deep_copy(), [], random.Random(seed)
        eos = self.tokenizer.tokenizer.eos_token_id
        favoured = [self.tokens_of(text) for text in favoured]
        while len(tokens) < max_tokens:
            allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8).nonzero()[0].tolist()
            assert not matcher.is_error(), (self.tokenizer.decode(tokens, False), matcher.get_error())
            if matcher.is_accepting() and (matcher.is_stopped() or rng.random() < 0.2):
                return tokens
            if not (allowed := [token for token in allowed if token != eos]):
                return tokens
            fitting = [each for each in favoured if each[0] in allowed and matcher.validate_tokens(each) == len(each)]
            drawn = rng.choice(fitting) if fitting and rng.random() < 0.5 else [rng.choice(allowed)]
            matcher.consume_tokens(drawn)
            tokens += drawn
        return None

    def read(self, reply, *, ends=True):
        """Returns the output for a reply's text or tokens. Unless it `ends`, it is cut short there."""
        tokens = reply if reply and isinstance(reply[0], int) else self.tokens_of(reply)
        stream, reader = TextStream(self.tokenizer, self.params), self.prompt.new_reader(0)
        for token in tokens:
            text = stream.add(token)
            reader.add(token, stream.offset, text)
            if stream.stop_string:
                break
        reader.finish(stream.finish(), self.prompt.end_ids[-1] if ends and not stream.stop_string else None)
        return tl.CompletionOutput(0, parts=reader.take())


def summary(output):
    calls = [(each["function"]["name"], json.loads(each["function"]["arguments"])) for each in output.tool_calls]
    return output.reasoning, output.content, calls
