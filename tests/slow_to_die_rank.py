"""A stuck rank that, as rank 1, pauses between two of its descriptors as it dies, as any can on a busy machine."""

import os
from pathlib import Path

from tokenloom.workers import spawned_rank

import stuck_rank

if __name__ == "__main__":
    if os.environ["PMI_RANK"] == "1":
        # mpiexec leaves gaps below its own descriptor. The first is kept for the connection, and this takes the next.
        with Path(os.devnull).open():
            os.posix_fallocate(os.memfd_create("slow to free"), 0, 2**28)
    spawned_rank.main(stuck_rank.load)
