"""What a caller needs to know about the loaded model."""

from msgspec import Struct

from tokenloom.api.enums import ModelType


class ModelInfo(Struct, frozen=True):
    vocab_size: int
    max_seq_len: int  # prompt and output together: the least of what the model, the config and the KV cache allow
    eos_token_ids: list[int]
    device: str = "cpu"  # rank 0's
    dtype: str = "float32"  # of the activations
    name: str = ""  # the hub id, or the folder's absolute path
    max_beam_width: int = 1
    decoder_start_token_id: int | None = None  # the decoder's whole prompt, if the model has an encoder
    kernels: str = "cpu"  # "cpu", "cuda" or "reference"; the last also after a failed self-check
    commit: str | None = None  # of a hub model; None for a folder

    @property
    def model_type(self) -> ModelType:
        return ModelType.DECODER_ONLY if self.decoder_start_token_id is None else ModelType.ENCODER_DECODER
