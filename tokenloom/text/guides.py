"""Guides, as the text layer and the protocols write them for the executor."""

import json
from typing import Any

from tokenloom.api.extensions import GuidedDecodingParams
from tokenloom.messages.decoding import JSON_STYLE
from tokenloom.text.params import GUIDES, SamplingParams


def guided_decoding_params(params: SamplingParams) -> GuidedDecodingParams | None:
    """Returns the one guide that the params have, if any, in the form that a `Request` takes."""
    for name, kind in GUIDES.items():
        if (guide := getattr(params, name)) is not None:
            try:
                return GuidedDecodingParams(kind, guide if isinstance(guide, str) else json.dumps(guide))
            except (TypeError, ValueError, RecursionError) as error:
                raise params.invalid(name, str(error)) from None
    return None


def lark_json_object(schema: dict[str, Any]) -> str:
    """Returns the body of a Lark rule for a JSON object of this schema, spaced as all guided JSON is."""
    return f"%json {json.dumps({'type': 'object', 'x-guidance': JSON_STYLE, **schema})}"
