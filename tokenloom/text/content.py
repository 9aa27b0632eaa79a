"""The two forms of a message's content: one text, or a list of parts that each have a type."""

from collections.abc import Mapping

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.text.chat import Conversation

# As a part's type, or as a key of a part or of a message.
MEDIA = [form.format(kind) for kind in ("image", "video", "audio") for form in ("{}", "{}s", "{}_url", "input_{}")]


def refuse_media(messages: Conversation) -> None:
    """Raises InvalidArgumentError if a message has an image, a video or a sound.

    A template would drop it, or write a placeholder that nothing fills.
    """
    for number, message in enumerate(messages):
        content = message.get("content")
        for part in message, *(content if isinstance(content, list | tuple) else [content]):
            fields = part if isinstance(part, Mapping) else {}
            if kind := next((x for x in MEDIA if fields.get("type") == x or _is_given(fields.get(x))), None):
                raise InvalidArgumentError(
                    f"messages[{number}] has content of the type {kind!r}; only text is supported"
                )


def in_parts(messages: Conversation) -> Conversation:
    """Returns the messages with each content that is a text made into a list of one part."""
    return [
        {**each, "content": [{"type": "text", "text": text}]} if isinstance(text := each.get("content"), str) else each
        for each in messages
    ]


def _is_given(value: object) -> bool:
    """Whether a field holds something. An array of pixels has no truth value of its own."""
    return bool(value) if isinstance(value, str | list | tuple) else value is not None
