"""Counts how large a call's reply can become, before anything is generated."""

from tokenloom.api.errors import InvalidArgumentError

TOKEN_BYTES = 8  # a token of text
NUMBER_BYTES = 32  # a number in a tensor, which is copied whole several times on its way out
LOGPROB_BYTES = 64  # a log prob in JSON, with the spelling of its token
MAX_REPEATS = 256  # a stream that repeats its whole output at each step may send this many times a reply's limit


def token_bytes(num_likeliest: int | None) -> int:
    """Returns what one token counts for: with no log prob, or with its own and those of this many likeliest tokens."""
    return TOKEN_BYTES + (0 if num_likeliest is None else LOGPROB_BYTES * (1 + num_likeliest))


class ReplyLimit:
    """Holds calls to `--max-reply-bytes`. Each check takes `asked`, the fields and values that decide the size."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes

    def check(self, asked: str, num_bytes: int, num_repeats: int = 1) -> None:
        """Raises if a reply of this size is too large, or a stream that sends it this many times."""
        if num_bytes > self._max_bytes:
            raise InvalidArgumentError(
                f"{asked}: the reply could take {num_bytes} bytes, and the limit is {self._max_bytes} "
                "(--max-reply-bytes)"
            )
        if num_bytes * num_repeats > MAX_REPEATS * self._max_bytes:
            raise InvalidArgumentError(
                f"{asked}: a stream repeats the whole output at each step, so it could take {num_bytes * num_repeats} "
                f"bytes, and the limit is {MAX_REPEATS * self._max_bytes} ({MAX_REPEATS} times --max-reply-bytes)"
            )

    def max_tokens(self, asked: str, given: int | None, step_bytes: int, echo_bytes: int = 0, least: int = 1) -> int:
        """Checks a reply that grows by `step_bytes` a step, and returns its most steps.

        Those are the `given` ones. A call that gives none gets as many as fit, which must be at least `least`.
        """
        self.check(asked, echo_bytes + step_bytes * (given or least))
        return given or (self._max_bytes - echo_bytes) // step_bytes
