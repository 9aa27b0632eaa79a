"""Tells whether other weights are those of the running model, so that its limits and adapters still hold for them."""

import json

from tokenloom.api.errors import ModelError
from tokenloom.messages.limits import Limits, Outline
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.spec import ModelSpec

DTYPE = "the type that it computes in"


def outline_of(checkpoint: Checkpoint, spec: ModelSpec, limits: Limits) -> Outline:
    """Returns a model's outline, given the limits that it has before its pool is sized."""
    model = limits.model
    traits: dict[str, object] = {
        "vocab_size": model.vocab_size,
        "hidden_size": spec.hidden_size,
        "the number of layers": spec.num_layers,
    }
    for matrix in spec.named_matrices:
        traits[f"the shape of {' with '.join(matrix.modules)}"] = list(matrix.shape)
    traits |= {
        "the number of weights in matrices": spec.num_matrix_weights,
        "max_seq_len": model.max_seq_len,
        "the list of attention windows": limits.windows,
        "LongRoPE's border": limits.long_rope_after,
        "decoder_start_token_id": model.decoder_start_token_id,
        "can_generate": model.can_generate,
        "the pooling": model.pooling,
        "model_impl": model.model_impl,
        DTYPE: model.dtype,
    }
    return Outline(json.dumps(checkpoint.config), {name: str(value) for name, value in traits.items()})


def require_same_outline(name: str, new: Outline, running: Outline) -> None:
    """Raises ModelError, naming the first trait in which the weights `name` differ from the running model."""
    for trait, expected in running.traits.items():
        if (found := new.traits.get(trait)) != expected:
            message = f"{name} does not fit the running model: {trait} is {found}, not {expected}"
            if trait == DTYPE:
                message += f'. Start the executor with dtype="{expected}" to round them, or with "{found}"'
            raise ModelError(message)
