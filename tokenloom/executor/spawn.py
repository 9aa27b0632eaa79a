"""Starts and stops the processes of the ranks. Nothing of the caller's program runs in them."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

RANK_MODULE = "tokenloom.executor.rank"
POLL_S = 0.005


class RankProcesses:
    def __init__(self, socket_path: Path) -> None:
        command = [sys.executable, "-P", "-m", RANK_MODULE, str(socket_path), str(os.getpid())]
        # A session of their own keeps the terminal's Ctrl-C for the caller, and lets one signal reach them all.
        self._process = subprocess.Popen(command, env=_environment(), stdin=subprocess.DEVNULL, start_new_session=True)

    async def wait(self) -> str:
        """How they ended. Polls, because asyncio's child watchers belong to the caller's event loop policy."""
        while (code := self._process.poll()) is None:
            await asyncio.sleep(POLL_S)
        return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"

    async def kill(self) -> None:
        """A rank holds nothing that would need saving."""
        if self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        await self.wait()


def _environment() -> dict[str, str]:
    """Ranks import from where the caller does, less its script's folder, whose files could shadow a library."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    own = {Path.cwd(), Path(script).resolve().parent if script else None} - {Path(__file__).resolve().parents[2]}
    paths = [str(path) for entry in sys.path if (path := Path(entry).resolve()) not in own]
    # NumPy's BLAS is never used, and would start a spinning thread for each core.
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths), "OPENBLAS_NUM_THREADS": "1"}
