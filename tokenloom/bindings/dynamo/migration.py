"""Tells a migrated request's prompt from the tokens that its earlier workers have generated.

When a worker dies, Dynamo sends the request to another with the output so far appended to the prompt, and with
`max_tokens` and `min_tokens` lowered to match. Draws, bans and the repetition penalty go by a sequence's tokens and
their positions, so they stay the same. The presence and frequency penalties count only the output, and Dynamo does not
say where that begins.

It does hand on one thing: the trace link that a worker has put on a chunk. So a worker leaves the prompt's length
there, as a bookmark for its successor.
"""

from tokenloom.api.errors import UnsupportedError
from tokenloom.bindings.dynamo.protocol import DynamoRequest, TraceLink

BOOKMARK_TRACE_ID = b"tokenloom:prompt".hex()


def bookmark(prompt_len: int) -> TraceLink:
    return TraceLink(BOOKMARK_TRACE_ID, f"{prompt_len:016x}")


def original_prompt_len(request: DynamoRequest) -> int:
    """Returns how many of a request's tokens the client has sent. Raises if it is migrated and cannot go on alike."""
    if (link := request.migration_link) is None:
        return len(request.token_ids)
    sampling = request.sampling_options
    if sampling.guided_decoding or sampling.n > 1:  # Dynamo 1.6 migrates neither
        raise UnsupportedError("The request has lost its worker, and another cannot continue a guide or n > 1")
    if link.trace_id == BOOKMARK_TRACE_ID:
        return int(link.span_id, 16)
    # The link is a real one, from a worker of another engine.
    if sampling.presence_penalty or sampling.frequency_penalty or request.output_options.prompt_logprobs is not None:
        raise UnsupportedError(
            "The request has lost its worker, and Dynamo has not said where its prompt ends, "
            "which presence_penalty, frequency_penalty and prompt_logprobs depend on"
        )
    return len(request.token_ids)
