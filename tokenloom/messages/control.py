"""Control calls: requests that the ranks carry out between two steps, with a reply to the caller.

To add one, define its request here and add it to `ControlRequest`. Then give it a case in `ModelHolder` and in
`Batcher`, which mypy will ask for, and a method on the executors.
"""

from typing import TypeAlias

from tokenloom.messages.base import Message
from tokenloom.messages.identity import ModelIdentity


class ResetPrefixCache(Message):
    """Makes sure that nothing computed so far is reused."""


class CheckWeights(Message):
    """Fails unless the ranks could wake up with this model. It changes nothing."""

    model: ModelIdentity
    is_strict: bool = False  # a tensor that the model has no place for is an error too


class Sleep(Message):
    """Gives back the memory of the weights and the KV cache. No request may be open."""


class WakeUp(Message):
    """Loads a model into sleeping ranks, within the limits that they had. If that fails, they sleep on."""

    model: ModelIdentity


ControlRequest: TypeAlias = ResetPrefixCache | CheckWeights | Sleep | WakeUp


class Control(Message):
    """Carries a control request from the caller to rank 0."""

    call_id: int
    request: ControlRequest


class ControlDone(Message):
    """Tells the caller that all ranks have carried out a control request, or that none has."""

    call_id: int
    failure: tuple[str, str] | None = None  # the name of an error class, and a message
