"""A rank that never finishes loading. It needs no torch, and touches a file named after its pid when it has begun."""

import os
import threading
from pathlib import Path

from tokenloom.workers import spawned_rank


def load(setup, *_):
    Path(setup.model, str(os.getpid())).touch()
    threading.Event().wait()


if __name__ == "__main__":
    spawned_rank.main(load)
