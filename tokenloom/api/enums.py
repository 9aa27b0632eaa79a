"""TensorRT-LLM's enums, with its numbering."""

from enum import Enum, IntEnum


class NamedIntEnum(IntEnum):
    """An enum that converts to its number and prints as its name, as TensorRT-LLM's C++ enums do in Python."""

    __str__ = Enum.__str__
    __format__ = Enum.__format__


class ModelType(NamedIntEnum):
    DECODER_ONLY = 0
    ENCODER_ONLY = 1
    ENCODER_DECODER = 2


class BatchingType(NamedIntEnum):
    STATIC = 0
    INFLIGHT = 1


class CapacitySchedulerPolicy(NamedIntEnum):
    MAX_UTILIZATION = 0
    GUARANTEED_NO_EVICT = 1
    STATIC_BATCH = 2


class ContextChunkingPolicy(NamedIntEnum):
    FIRST_COME_FIRST_SERVED = 0
    EQUAL_PROGRESS = 1


class CommunicationType(NamedIntEnum):
    MPI = 0


class CommunicationMode(NamedIntEnum):
    LEADER = 0
    ORCHESTRATOR = 1


class FinishReason(NamedIntEnum):
    NOT_FINISHED = 0
    END_ID = 1
    STOP_WORDS = 2
    LENGTH = 3
    TIMED_OUT = 4
    CANCELLED = 5


class RequestStage(NamedIntEnum):
    QUEUED = 0
    ENCODER_IN_PROGRESS = 1
    CONTEXT_IN_PROGRESS = 2
    GENERATION_IN_PROGRESS = 3
    GENERATION_COMPLETE = 4


class RequestType(NamedIntEnum):
    REQUEST_TYPE_CONTEXT_AND_GENERATION = 0
    REQUEST_TYPE_CONTEXT_ONLY = 1
    REQUEST_TYPE_GENERATION_ONLY = 2


class KvCacheTransferMode(NamedIntEnum):
    DRAM = 0
    GDS = 1
    POSIX_DEBUG_FALLBACK = 2


class GuideType(NamedIntEnum):
    JSON = 0
    JSON_SCHEMA = 1
    REGEX = 2
    EBNF_GRAMMAR = 3
    STRUCTURAL_TAG = 4


class GuidedDecodingBackend(NamedIntEnum):
    XGRAMMAR = 0
    LLGUIDANCE = 1
