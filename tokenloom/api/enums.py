"""TensorRT-LLM's enums, with its numbering."""

from enum import Enum, IntEnum


class Named(IntEnum):
    """Converts to its number and prints as its name, as a bound C++ enum does."""

    __str__ = Enum.__str__
    __format__ = Enum.__format__


class ModelType(Named):
    DECODER_ONLY = 0
    ENCODER_ONLY = 1
    ENCODER_DECODER = 2


class BatchingType(Named):
    STATIC = 0
    INFLIGHT = 1


class CapacitySchedulerPolicy(Named):
    MAX_UTILIZATION = 0
    GUARANTEED_NO_EVICT = 1
    STATIC_BATCH = 2


class ContextChunkingPolicy(Named):
    FIRST_COME_FIRST_SERVED = 0
    EQUAL_PROGRESS = 1


class CommunicationType(Named):
    MPI = 0


class CommunicationMode(Named):
    LEADER = 0
    ORCHESTRATOR = 1


class FinishReason(Named):
    NOT_FINISHED = 0
    END_ID = 1
    STOP_WORDS = 2
    LENGTH = 3
    TIMED_OUT = 4
    CANCELLED = 5


class RequestStage(Named):
    QUEUED = 0
    ENCODER_IN_PROGRESS = 1
    CONTEXT_IN_PROGRESS = 2
    GENERATION_IN_PROGRESS = 3
    GENERATION_COMPLETE = 4


class RequestType(Named):
    REQUEST_TYPE_CONTEXT_AND_GENERATION = 0
    REQUEST_TYPE_CONTEXT_ONLY = 1
    REQUEST_TYPE_GENERATION_ONLY = 2


class KvCacheTransferMode(Named):
    DRAM = 0
    GDS = 1
    POSIX_DEBUG_FALLBACK = 2


class GuideType(Named):
    JSON = 0
    JSON_SCHEMA = 1
    REGEX = 2
    EBNF_GRAMMAR = 3
    STRUCTURAL_TAG = 4


class GuidedDecodingBackend(Named):
    XGRAMMAR = 0
    LLGUIDANCE = 1
