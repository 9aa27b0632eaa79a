"""Pooling, which turns a text's hidden states into one vector: an embedding, or a cross-encoder's scores."""

from typing import Literal

from msgspec import Struct

from tokenloom.api.validation import Count, Positive, Validated

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


class PoolingConfig(Validated):
    """Makes a request ask for `Result.pooled_output` in place of tokens. The defaults do as the checkpoint says."""

    dimensions: Positive | None = None  # keeps the first of an embedding's numbers, before it is normalised
    normalize: bool | None = None  # whether an embedding is scaled to a length of 1
    use_activation: bool = True  # without it, scores are the classifier's logits
    token_type_ids: list[Count] | None = None  # by token: which text of a pair it belongs to
    num_skipped_tokens: Count = 0  # the model reads these first tokens, and pooling leaves them out


class PoolingInfo(Struct, frozen=True):
    """Describes the vector that a model makes of a text, and how its checkpoint wants texts to be prepared."""

    task: Literal["embed", "score"]
    modes: tuple[PoolingMode, ...]  # their results are joined end to end
    size: int  # of the vector
    normalizes: bool = False
    num_token_types: int = 1
    max_text_len: int | None = None  # in tokens; None leaves it to the tokenizer
    lowers_case: bool = False
    prompts: dict[str, str] = {}  # by name: words to put before a text
    default_prompt_name: str | None = None
    pools_prompt: bool = True
    uses_chat_template: bool = False  # a text is then a user's message, and a prompt the system's
