"""What a loaded model can take. The ranks work it out as they start, and the caller and the scheduler keep to it."""

from msgspec import Struct

from tokenloom.api.model_info import ModelInfo

MAX_DRAFT_TOKENS = 64  # in one step


NUM_ADAPTER_SLOTS = 32


class Limits(Struct, frozen=True):
    """What a loaded runner can take."""

    model: ModelInfo
    max_batch_size: int
    max_num_tokens: int
    num_rows: int
    num_blocks: int
    window: int | None = None  # the widest attention window, if every layer has one
    pp_size: int = 1  # how many steps it takes to keep them all busy
    can_overlap: bool = False  # a step may be launched before the tokens of the last have been read
    gpu_memory: int = 0  # bytes that rank 0 holds
    stretch_after: int | None = None  # a longer sequence has other RoPE angles, from its first token on
    num_cheap_tokens: int = MAX_DRAFT_TOKENS  # up to this many, a step mostly waits for the weights
    adapter_host_bytes: int = 2**30
    adapter_device_bytes: int = 2**30

    @property
    def has_encoder(self) -> bool:
        return self.model.decoder_start_token_id is not None

    @staticmethod
    def window_blocks(window: int, max_num_tokens: int, tokens_per_block: int) -> int:
        """The most blocks that a sliding sequence holds: its window and a chunk, which is no longer than that."""
        return -(-(window - 1 + min(window, max_num_tokens)) // tokens_per_block) + 1
