"""The bans that follow from a sequence's tokens, against their definitions."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tokenloom.messages.decoding import Decoding, OutputOptions, Sampling, Stops
from tokenloom.sampling.history import History

words = st.lists(st.integers(0, 2), min_size=1, max_size=3)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(st.integers(0, 2), min_size=1, max_size=30), st.integers(0, 5), st.lists(words, max_size=4))
def test_bans_are_those_of_the_definition(tokens, size, bad_words):
    history = History(
        Decoding(1, Stops(99), Sampling(no_repeat_ngram_size=size, bad_words=bad_words), OutputOptions()), []
    )
    for length, token in enumerate(tokens, 1):
        history = history.fork()
        history.append(token)
        so_far = tokens[:length]
        banned = [*bad_words, *(so_far[i : i + size] for i in range(length - size + 1) if size)]
        assert set(history.banned()) == {word[-1] for word in banned if so_far[length - len(word) + 1 :] == word[:-1]}
