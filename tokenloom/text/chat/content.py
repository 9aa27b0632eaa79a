"""The two forms of a message's content: one text, or a list of parts that each have a type."""

import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tokenloom.api.errors import InvalidArgumentError

Conversation = Sequence[Mapping[str, Any]]
Render = Callable[[Conversation, dict[str, Any]], str]  # takes the messages and the template's arguments

# As a part's type, or as a key of a part or of a message.
MEDIA = [form.format(kind) for kind in ("image", "video", "audio") for form in ("{}", "{}s", "{}_url", "input_{}")]
TOOL_ROLES = "tool", "ipython", "function"


def check_messages(messages: Conversation) -> None:
    """Raises InvalidArgumentError unless each message has a role, and none has an image, a video or a sound.

    A template would drop those, or write a placeholder that nothing fills.
    """
    if not messages or not all(isinstance(message, Mapping) and "role" in message for message in messages):
        raise InvalidArgumentError(f"messages={reprlib.repr(messages)}: expected a list of dicts with a role")
    for number, message in enumerate(messages):
        if kind := next((each for each in _kinds_in(message) if each in MEDIA), None):
            raise InvalidArgumentError(f"messages[{number}] has content of the type {kind!r}; only text is supported")


def in_parts(messages: Conversation) -> Conversation:
    """Returns the messages with each content that is a text made into a list of one part."""
    return [
        {**each, "content": [{"type": "text", "text": text}]} if isinstance(text := each.get("content"), str) else each
        for each in messages
    ]


def _kinds_in(message: Mapping[str, object]) -> Iterator[str]:
    """Yields the types of a message's parts, and the keys under which it or they hold something.

    A tool's result may be any data, so there only the types in a list count.
    """
    content, is_result = message.get("content"), message.get("role") in TOOL_ROLES
    if not isinstance(content, list | tuple):
        content = [] if is_result else [content]
    parts = [item for item in content if isinstance(item, Mapping)]
    yield from (kind for part in parts if isinstance(kind := part.get("type"), str))
    for fields in [message] if is_result else [message, *parts]:
        yield from (key for key in MEDIA if _is_given(fields.get(key)))


def _is_given(value: object) -> bool:
    """Whether a field holds something. An array of pixels has no truth value of its own."""
    return bool(value) if isinstance(value, str | list | tuple) else value is not None
