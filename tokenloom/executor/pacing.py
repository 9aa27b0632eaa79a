"""Lets long work on an event loop take turns with the rest."""

import asyncio
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

TURN_S = 0.005


async def paced_map(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Returns the function's value for each item, and lets other tasks run every few milliseconds."""
    values, turn_ends_s = [], time.monotonic() + TURN_S
    for item in items:
        if time.monotonic() > turn_ends_s:
            await asyncio.sleep(0)
            turn_ends_s = time.monotonic() + TURN_S
        values.append(function(item))
    return values
