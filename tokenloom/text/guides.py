"""Turns the guide of `SamplingParams` into the executor's."""

import json

from tokenloom.api.extensions import GuidedDecodingParams
from tokenloom.text.params import GUIDES, SamplingParams


def guided_decoding_params(params: SamplingParams) -> GuidedDecodingParams | None:
    """Returns the one guide that the params have, if any, in the form that a `Request` takes."""
    for name, kind in GUIDES.items():
        if (guide := getattr(params, name)) is None:
            continue
        if name == "guided_choice":
            guide = "start: " + " | ".join(map(lark_string, guide))
        try:
            return GuidedDecodingParams(kind, guide if isinstance(guide, str) else json.dumps(guide))
        except (TypeError, ValueError, RecursionError) as error:
            raise params.invalid(name, str(error)) from None
    return None


def lark_string(text: str) -> str:
    """Returns a text as a literal of Lark, whose escapes are JSON's."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
