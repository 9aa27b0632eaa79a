"""Shows the progress of a start to the caller."""

import logging
from typing import Any

from tokenloom.messages.reports import Progress

logger = logging.getLogger("tokenloom")


class ProgressDisplay:
    """Writes a progress report to the log, or, if it has a count, to a bar that only a terminal shows."""

    def __init__(self) -> None:
        self._bar: Any = None

    def show(self, progress: Progress) -> None:
        if not progress.total:
            self.close()
            logger.info("%s", progress.text)
            return
        if self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(desc=progress.text, total=progress.total, leave=False, disable=None)
        self._bar.update(progress.done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
