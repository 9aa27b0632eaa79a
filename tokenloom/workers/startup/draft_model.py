"""Decides how a draft model is loaded, and whether it suits its target."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tokenizers import Tokenizer

from tokenloom.api.config import ExecutorConfig, KvCacheConfig
from tokenloom.api.errors import ModelError, TokenloomError
from tokenloom.messages.identity import ModelIdentity
from tokenloom.messages.limits import Limits
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.storage import layout
from tokenloom.storage.identity import folder_of
from tokenloom.workers.startup.rank_device import RankDevice

HOST_MAX_SEQUENCES, GPU_MAX_SEQUENCES = 4, 32  # in a step that gets guesses
HOST_CHUNK, GPU_CHUNK = 128, 2048  # the tokens by which it catches up in one step of the target


@contextmanager
def naming_the_field(config: ExecutorConfig) -> Iterator[None]:
    """Has any error of ours say that it is about the draft model."""
    try:
        yield
    except TokenloomError as error:
        raise type(error)(f"ExecutorConfig.draft_model={config.draft_model!r}: {error}") from None


def config_of_draft(config: ExecutorConfig, checkpoint: Checkpoint, rank_device: RankDevice) -> ExecutorConfig:
    """Returns a config with the target's device and types, but with none of the settings that are about one model.

    A draft model is rounded as its target is, so that it stays as cheap beside it, unless it is quantised already.
    """
    return ExecutorConfig(
        kv_cache_config=KvCacheConfig(tokens_per_block=config.kv_cache_config.tokens_per_block),
        max_batch_size=GPU_MAX_SEQUENCES if rank_device.is_gpu else HOST_MAX_SEQUENCES,
        max_num_tokens=GPU_CHUNK if rank_device.is_gpu else HOST_CHUNK,
        device=config.device,
        dtype=config.dtype,
        kernels=config.kernels,
        quantization=None if checkpoint.is_quantized else config.quantization,
        activation_dtype=config.activation_dtype,
        kv_cache_dtype=config.kv_cache_dtype,
    )


def refuse_encoder(limits: Limits) -> None:
    if limits.has_encoder:
        raise ModelError(f"{limits.model.name} has an encoder, and only decoders can draft or be drafted for")
    if not limits.model.can_generate:
        why = "is an encoder" if limits.model.is_encoder_only else "has no lm_head"
        raise ModelError(f"{limits.model.name} {why}, so it can neither draft nor be drafted for")


def require_same_tokenizer(draft: Limits, target: Limits) -> None:
    """Raises ModelError if an id stands for different texts in the two models.

    Added tokens may differ, as they do between a base model and its chat model, and so may the padding after them.
    Where a model has no tokenizer, only the sizes can be compared.
    """
    assert draft.identity is not None and target.identity is not None
    ours, theirs = _ordinary_tokens(draft.identity), _ordinary_tokens(target.identity)
    if shared := sorted(ours.keys() & theirs.keys()):
        differences = (f"token {i} is {ours[i]!r}, not {theirs[i]!r}" for i in shared if ours[i] != theirs[i])
        difference = next(differences, None)
    else:
        sizes = draft.model.vocab_size, target.model.vocab_size
        difference = "its vocabulary has {} tokens, not {}".format(*sizes) if sizes[0] != sizes[1] else None
    if difference:
        raise ModelError(f"it needs the tokenizer of {target.model.name}, but {difference}")


def _ordinary_tokens(identity: ModelIdentity) -> dict[int, str]:
    """Returns the text of each token that has not been added, by id, or nothing if the model has no tokenizer."""
    with suppress(Exception):  # a model needs no tokenizer, and one that cannot be read is reported where it is used
        folder = folder_of(identity)
        if identity.gguf:
            from tokenloom.storage.gguf.tokens import ordinary_tokens  # which imports the gguf package

            return ordinary_tokens(folder / identity.gguf)
        if (path := folder / "tokenizer.json").is_file():
            tokenizer = Tokenizer.from_file(str(path))
            return _without(tokenizer.get_vocab(), set(tokenizer.get_added_tokens_decoder()))
        if identity.commit or layout.has_vocabulary(folder):
            from tokenloom.storage.tokenizer import load_tokenizer  # which takes seconds

            loaded = load_tokenizer(identity)
            return _without(loaded.get_vocab(), set(loaded.added_tokens_decoder))
    return {}


def _without(vocabulary: dict[str, int], added: set[int]) -> dict[int, str]:
    return {token: text for text, token in vocabulary.items() if token not in added}
