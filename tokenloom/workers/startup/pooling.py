"""Decides whether a model gives embeddings or scores, and whether it can also generate."""

from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from tokenloom.api.errors import ModelError
from tokenloom.api.model_info import ModelInfo
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.checkpoint.reader import Reader
from tokenloom.models.pooling.pooler import Pooler
from tokenloom.models.pooling.reading import read_pooler
from tokenloom.models.spec import ModelSpec
from tokenloom.storage import layout
from tokenloom.workers.startup.implementations import Implementation


class Abilities(NamedTuple):
    """What can be asked of a model."""

    spec: ModelSpec  # without a head, if the checkpoint has none
    pooler: Pooler | None = None
    obstacle: str | None = None  # why it has no pooler, though it has a config for one

    def added_to(self, info: ModelInfo) -> ModelInfo:
        return structs.replace(
            info,
            is_encoder_only=self.spec.is_bidirectional,
            can_generate=self.spec.names.head is not None,
            pooling=self.pooler.info if self.pooler else None,
            pooling_obstacle=self.obstacle,
        )


def find_abilities(checkpoint: Checkpoint, implementation: Implementation) -> Abilities:
    """Reads a model's pooler, if it has one. A fault in that stops the start only of a model that cannot generate."""
    spec = implementation.spec
    if spec.encoder:
        return Abilities(spec, obstacle="it is an encoder-decoder model")
    if checkpoint.identity.gguf:
        return Abilities(spec, obstacle="it is a GGUF file, and pooling needs a folder of sentence-transformers")
    if not (spec.is_bidirectional or checkpoint.path_of(layout.MODULES)):
        return Abilities(spec)
    if implementation.name != "native":
        return Abilities(spec, obstacle="pooling needs a native model, and this one runs through transformers")
    if spec.names.head and not (spec.tied_head or Reader(checkpoint, spec.names).find(spec.names.head)):
        spec = replace(spec, names=replace(spec.names, head=None))
    try:
        return Abilities(spec, read_pooler(checkpoint, spec))
    except ModelError as error:
        if spec.names.head is None:
            raise ModelError(f"{checkpoint.name} cannot be pooled: {error}") from None
        return Abilities(spec, obstacle=str(error))
