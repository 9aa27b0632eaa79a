"""What a caller needs to know about the loaded model."""

from msgspec import Struct

from tokenloom.api.enums import ModelType


class ModelInfo(Struct, frozen=True):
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

    @property
    def is_reproducible(self) -> bool:
        """Whether a greedy or seeded request is promised the same bits in any batch."""
        is_invariant = self.batch_invariant or self.kernels == self.device == "cpu"
        return is_invariant and self.model_impl == "native"

    @property
    def model_type(self) -> ModelType:
        return ModelType.DECODER_ONLY if self.decoder_start_token_id is None else ModelType.ENCODER_DECODER
