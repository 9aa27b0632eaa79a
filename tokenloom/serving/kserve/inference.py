"""`Inference`, one request to a model, and the state that a server's inferences share over HTTP and gRPC."""

from collections import defaultdict
from weakref import WeakKeyDictionary

from tokenloom.serving.common.call import ClientCall
from tokenloom.serving.common.service import Service
from tokenloom.serving.kserve.adapters import ClientAdapters
from tokenloom.serving.kserve.statistics import ModelStatistics, PhaseTimer
from tokenloom.serving.kserve.stops import Sender, Stop, Stops
from tokenloom.text.generation import Generation

METRICS_LABEL = "triton"  # this protocol's name in `/metrics`, after Triton Inference Server


class ServerState:
    """Holds what this protocol remembers from one call to the next."""

    def __init__(self) -> None:
        self.statistics = defaultdict[str, ModelStatistics](ModelStatistics)  # by model
        self.stops, self.adapters = Stops(), ClientAdapters()

    @staticmethod
    def of(service: Service) -> "ServerState":
        return _states.get(service) or _states.setdefault(service, ServerState())


_states = WeakKeyDictionary[Service, ServerState]()


class Inference:
    """Holds all that a form needs to answer a request, beside its tensors.

    Decoupled is Triton's word for a call that may get many replies. Any other gets exactly one.
    """

    def __init__(self, service: Service, request_id: str, sender: Sender, *, is_decoupled: bool) -> None:
        self.service, self.id, self.sender, self.is_decoupled = service, request_id, sender, is_decoupled
        self.state, self.stop, self.timer = ServerState.of(service), Stop(request_id, sender), PhaseTimer()

    async def start(self, generations: list[Generation]) -> ClientCall:
        """Enqueues the generations, and returns the stream of their updates."""
        self.timer.end_phase("compute_input")
        return await self.service.start_call(METRICS_LABEL, generations)
