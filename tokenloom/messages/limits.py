"""What a loaded model can take. The ranks work it out as they start, and the caller and the scheduler keep to it."""

from msgspec import Struct

from tokenloom.api.model_info import ModelInfo
from tokenloom.messages.identity import ModelIdentity

MAX_DRAFT_TOKENS = 64  # in one step
NUM_ADAPTER_SLOTS = 32
STATES_PER_DRAFT_ROW = 2  # in a draft model with recurrent layers


class CacheGroup(Struct, frozen=True):
    """Layers that need the same positions of the KV cache, and so share a block table."""

    window: int | None = None  # how many of the latest positions they read; None for all
    holds_encoder_input: bool = False  # the positions are those of the encoder's input, not of the sequence


class Outline(Struct, frozen=True):
    """What the running model and any update of its weights have in common."""

    config: str  # as JSON. It serves weights that come without one
    traits: dict[str, str]  # by the words that an error uses for each


class Limits(Struct, frozen=True):
    """The sizes that the ranks' buffers and KV pool were made for."""

    model: ModelInfo
    max_batch_size: int
    max_num_tokens: int  # in one step
    num_rows: int  # how many sequences can run at once
    num_blocks: int  # in the pool. A block serves one cache group at a time
    cache_groups: tuple[CacheGroup, ...] = (CacheGroup(),)  # widest window first, and the encoder input's last
    pp_size: int = 1  # pipeline stages, which is how many steps it takes to keep them all busy
    can_overlap: bool = False  # a step may be launched before the tokens of the last have been read
    max_chunk: int | None = None  # the most tokens of one sequence in one step
    long_rope_after: int | None = None  # a longer sequence has other RoPE angles, from its first token on
    gpu_memory: int = 0  # bytes that rank 0 holds
    num_cheap_tokens: int = MAX_DRAFT_TOKENS  # up to this many, a step mostly waits for the weights
    adapter_host_bytes: int = 2**30
    adapter_device_bytes: int = 2**30
    identity: ModelIdentity | None = None  # None only where a stand-in takes the place of a model
    num_states: int = 0  # in a model with recurrent layers: one for each row, and some to spare
    num_free_tokens: int = MAX_DRAFT_TOKENS  # up to this many, a step takes hardly longer than one of a single token
    draft: "Limits | None" = None  # of the draft model, on rank 0
    outline: Outline | None = None  # None only for a stand-in
    folder: str = ""  # of the identity's files. The caller would have to import the hub's client to find it

    @property
    def has_encoder(self) -> bool:
        return self.model.decoder_start_token_id is not None

    @property
    def windows(self) -> tuple[int | None, ...]:
        """The window of each cache group in which a sequence has blocks, widest first."""
        return tuple(group.window for group in self.cache_groups if not group.holds_encoder_input)
