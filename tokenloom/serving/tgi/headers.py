"""The headers in which TGI reports a call's size and times. None holds a client's text."""

import time
from contextlib import suppress
from dataclasses import dataclass, field

from tokenloom.api.errors import WorkerError
from tokenloom.serving.common.service import Service


@dataclass
class Times:
    """Holds the moments that divide a call's time, as readings of `time.monotonic()`."""

    received_s: float = field(default_factory=time.monotonic)
    queued_s: float = 0.0
    first_token_s: float = 0.0  # the executor does not say when it starts a request, so this stands for that


def of_reply(service: Service, inputs: str, times: Times, num_prompt: int, num_generated: int) -> dict[str, str]:
    """Returns the headers of a whole reply, which has just been generated."""
    now_s = time.monotonic()
    total_s, inference_s = now_s - times.received_s, now_s - times.first_token_s
    seconds = {
        "x-total-time": total_s,
        "x-validation-time": times.queued_s - times.received_s,
        "x-queue-time": times.first_token_s - times.queued_s,
        "x-inference-time": inference_s,
        "x-time-per-token": inference_s / num_generated,
    }
    return {
        "x-compute-type": _compute_type(service),
        "x-compute-characters": str(len(inputs)),
        "x-compute-time": f"{total_s:.6f}",
        "x-prompt-tokens": str(num_prompt),
        "x-generated-tokens": str(num_generated),
        **{name: str(int(1000 * each)) for name, each in seconds.items()},
    }


def of_stream(service: Service, inputs: str | None) -> dict[str, str]:
    """Returns the headers of a stream, as far as there is a model and a readable body."""
    headers = {"x-accel-buffering": "no"}  # or nginx would hold the events back
    with suppress(WorkerError):
        service.require_ready()
        headers["x-compute-type"] = _compute_type(service)
    return headers if inputs is None else headers | {"x-compute-characters": str(len(inputs))}


def _compute_type(service: Service) -> str:
    # Not `service.model`, which raises while the server drains, when replies are still being finished.
    return service.executor.model_info.device.partition(":")[0]
