"""The reply of `/tokenize`: each token with the bytes of the input that it stands for."""

from itertools import accumulate, pairwise

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.serving.common.json_output import JsonArray
from tokenloom.serving.common.service import Service
from tokenloom.serving.tgi.replies import TOKENS_AT_ONCE
from tokenloom.text.tokenizer import Tokenizer

Spans = list[tuple[int, tuple[int, int]]]  # each token, with the start and end of its characters


async def tokens_of(service: Service, text: str) -> JsonArray:
    """Returns a text's tokens in TGI's form, whose offsets count bytes of UTF-8."""
    limit, tokens = service.max_counted, JsonArray()

    def tokenize() -> tuple[Spans, dict[int, int]]:
        if service.gauge.exceeds(text, limit) or len(spans := _spans(service.tokenizer, text)) > limit:
            raise InvalidArgumentError(f"`inputs` has over {limit} tokens, which is the limit of /tokenize")
        return spans, _byte_offsets(text, spans)

    spans, in_bytes = await service.pacer.offload(len(text), tokenize)
    async for some in service.pacer.slices(spans, TOKENS_AT_ONCE):
        tokens.extend([{"id": x, "text": text[a:b], "start": in_bytes[a], "stop": in_bytes[b]} for x, (a, b) in some])
    return tokens


def _spans(tokenizer: Tokenizer, text: str) -> Spans:
    """Returns a text's spans. As in TGI, they are empty if the tokenizer is written in Python and keeps no offsets."""
    if getattr(tokenizer.tokenizer, "is_fast", False):
        return tokenizer.spans(text)
    return [(token, (0, 0)) for token in tokenizer.encode(text)]


def _byte_offsets(text: str, spans: Spans) -> dict[int, int]:
    """Returns the offset in bytes for each offset in characters that the spans have."""
    borders = sorted({0, *(border for _, span in spans for border in span)})
    lengths = (len(text[start:stop].encode()) for start, stop in pairwise(borders))
    return dict(zip(borders, accumulate(lengths, initial=0), strict=True))
