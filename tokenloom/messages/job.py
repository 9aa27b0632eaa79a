"""A request as the ranks get it."""

from msgspec import Struct

from tokenloom.messages.adapter import Adapter, AdapterFile
from tokenloom.messages.decoding import Decoding


class Retention(Struct, array_like=True):
    """The priority of the blocks that begin in a range of positions."""

    start: int
    end: int
    priority: int
    duration_s: float | None


class Job(Struct, omit_defaults=True):
    """A request that has been checked, whether new or replayed."""

    id: int
    prompt: list[int]
    decoding: Decoding
    outputs: dict[int, list[int]]  # by unfinished sequence: its tokens so far
    call_id: int = 0  # the id of the first of the requests that share the batch as one
    encoder_input: list[int] = []
    draft: list[int] = []  # the caller's guess at the output
    lora_id: int | None = None  # the task id under which the caller knows the adapter
    adapter_file: AdapterFile | None = None
    adapter: Adapter | None = None  # which rank 0 reads from that
    arrival_s: float = 0.0
    priority: float = 0.5
    cache_salt: int | None = None
    retention: list[Retention] = []
    wants_metrics: bool = False
    has_scores: bool = False  # the caller has the prompt's scores already
    alone_until: int = 0  # it is suspected of crashing the ranks, and runs alone until its output is this long
