"""What a caller needs to know about the loaded model."""

from msgspec import Struct

from tokenloom.api.enums import ModelType
from tokenloom.api.errors import InvalidRequestError
from tokenloom.api.pooling import PoolingInfo


class ModelInfo(Struct, frozen=True):
    """Describes a loaded model: its limits, how it runs, and what it can be asked for."""

    vocab_size: int
    max_seq_len: int  # prompt and output together: the least of what the model, the config and the KV cache allow
    eos_token_ids: list[int]
    device: str = "cpu"  # rank 0's
    dtype: str = "float32"  # of the activations
    name: str = ""  # the hub id, or the absolute path of the folder or the file; with its tag, if it has one
    max_beam_width: int = 1
    decoder_start_token_id: int | None = None  # the decoder's whole prompt, if the model has an encoder
    kernels: str = "cpu"  # "cpu", "cuda" or "reference"; the last also after a failed self-check
    commit: str | None = None  # of a hub model; None for a folder or a file
    model_impl: str = "native"  # or "transformers", if its modelling code runs the model
    batch_invariant: bool = False  # as the config has it
    is_encoder_only: bool = False
    can_generate: bool = True  # an encoder cannot, nor can a decoder that was saved without its head
    pooling: PoolingInfo | None = None  # of a model that gives embeddings or scores
    pooling_obstacle: str | None = None  # why a model that has a sentence-transformers config gives none

    @property
    def is_reproducible(self) -> bool:
        """Whether a greedy or seeded request is promised the same bits in any batch."""
        is_invariant = self.batch_invariant or self.kernels == self.device == "cpu"
        return is_invariant and self.model_impl == "native"

    @property
    def model_type(self) -> ModelType:
        if self.is_encoder_only:
            return ModelType.ENCODER_ONLY
        return ModelType.DECODER_ONLY if self.decoder_start_token_id is None else ModelType.ENCODER_DECODER

    def require_generation(self) -> None:
        """Raises InvalidRequestError if the model cannot generate text."""
        if not self.can_generate:
            why = "it is an encoder (ModelType.ENCODER_ONLY)" if self.is_encoder_only else "it has no lm_head"
            scores = self.pooling and self.pooling.task == "score"
            ways = "scores: use LLM.score, /v1/rerank" if scores else "embeddings: use LLM.embed, /v1/embeddings"
            raise InvalidRequestError(
                f"{self.name} cannot generate text, since {why}. It gives {ways} or Request.pooling_config"
            )

    def require_pooling(self) -> PoolingInfo:
        """Returns `pooling`, or raises InvalidRequestError if the model gives neither embeddings nor scores."""
        if self.pooling is None:
            why = self.pooling_obstacle or "it has no modules.json of sentence-transformers to say how it is pooled"
            raise InvalidRequestError(f"{self.name} gives no embeddings or scores: {why}")
        return self.pooling
