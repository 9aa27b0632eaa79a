"""Checks a request for an embedding or for scores, and says how the ranks are to pool it."""

from msgspec import structs

from tokenloom.api.errors import InvalidRequestError
from tokenloom.api.model_info import ModelInfo
from tokenloom.api.pooling import PoolingConfig, PoolingInfo
from tokenloom.api.request import Request
from tokenloom.messages.decoding import Pooling

# These shape or report tokens, so a request that makes none must leave them unset.
GENERATION_FIELDS = (
    *("bad_words", "stop_words", "embedding_bias", "external_draft_tokens_config", "guided_decoding_params"),
    *("logits_post_processor", "logits_post_processor_name", "encoder_input_token_ids"),
)
GENERATION_OUTPUTS = (
    *("return_log_probs", "return_context_logits", "return_generation_logits"),
    *("top_log_probs", "return_prompt_log_probs"),
)


def pooling_of(request: Request, model: ModelInfo) -> Pooling | None:
    """Returns how a request is pooled, or None if it generates. It raises if the model cannot do as it asks."""
    wants_hidden = model.is_encoder_only and request.output_config.return_encoder_output
    if request.pooling_config is None and not wants_hidden:
        model.require_generation()
        return None
    info, config = model.require_pooling(), request.pooling_config or PoolingConfig()
    length, skipped = len(request.input_token_ids), config.num_skipped_tokens
    _refuse_generation_options(request)
    check_options(config, info)
    if length > model.max_seq_len:
        raise InvalidRequestError(f"input_token_ids has {length} tokens, and this model takes {model.max_seq_len}")
    if skipped >= length:
        raise InvalidRequestError(f"num_skipped_tokens={skipped} leaves none of the {length} tokens to pool")
    if (types := config.token_type_ids) is not None and len(types) != length:
        raise InvalidRequestError(f"token_type_ids has {len(types)} entries for {length} tokens")
    if (highest := max(types or [0])) >= info.num_token_types:
        raise InvalidRequestError(
            f"token_type_ids holds {highest}; token types run from 0 to {info.num_token_types - 1}"
        )

    normalizes = info.normalizes if config.normalize is None else config.normalize
    pooling = Pooling((0, length), skipped, config.dimensions, normalizes, config.use_activation)
    pooling.token_types = types if types and highest else []
    if wants_hidden or info.modes not in (("cls",), ("lasttoken",)):
        return pooling
    position = skipped if info.modes == ("cls",) else length - 1  # all other tokens can leave the pass early
    return structs.replace(pooling, span=(position, position + 1), num_skipped=0)


def check_options(config: PoolingConfig, info: PoolingInfo) -> None:
    """Raises InvalidRequestError for an option that does not suit the model, whatever the text."""
    if info.task == "score" and (config.dimensions or config.normalize):
        name = "dimensions" if config.dimensions else "normalize"
        raise InvalidRequestError(f"{name}={getattr(config, name)}: it is for embeddings, and this model gives scores")
    if info.task == "embed" and not config.use_activation:
        raise InvalidRequestError(
            "use_activation=False: it is for a cross-encoder's scores, and this model gives embeddings"
        )
    if (config.dimensions or 0) > info.size:
        raise InvalidRequestError(f"dimensions={config.dimensions}: this model's embeddings have {info.size}")


def _refuse_generation_options(request: Request) -> None:
    sampling = request.sampling_config
    counts = {
        "max_tokens": request.max_tokens,
        "beam_width": sampling.beam_width,
        "num_return_sequences": max(request.num_return_sequences, sampling.num_return_sequences or 1),
    }
    given = [f"{name}={count}" for name, count in counts.items() if count != 1]
    given += [name for name in GENERATION_FIELDS if getattr(request, name) is not None]
    given += [name for name in GENERATION_OUTPUTS if getattr(request.output_config, name)]
    if given:
        raise InvalidRequestError(f"{given[0]} is for generating, and a pooled request makes no tokens")
