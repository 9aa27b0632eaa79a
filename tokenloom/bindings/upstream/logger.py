"""`tensorrt_llm.logger`, for a program's own messages. They go to stdout, as TensorRT-LLM's do."""

import logging
import os
import sys
from functools import partialmethod

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.bindings.upstream.refusals import Mirror

__all__ = ["logger", "set_level", "severity_map"]

severity_map = {
    "internal_error": logging.CRITICAL,
    "error": logging.ERROR,
    "warning": logging.WARNING,
    "info": logging.INFO,
    "verbose": logging.DEBUG,
    "debug": logging.DEBUG,
    "trace": logging.DEBUG,
}


class Logger(Mirror):
    """Prints the messages of `level` and above. TLLM_LOG_LEVEL, where it is set, outranks `set_level`."""

    def __init__(self) -> None:
        self._log = logging.Logger("TRT-LLM")  # outside the tree of loggers, so that a root handler repeats nothing
        self._log.addHandler(handler := logging.StreamHandler(sys.stdout))
        handler.setFormatter(logging.Formatter("[%(asctime)s] [TRT-LLM] [%(levelname).1s] %(message)s"))
        self._keys_seen: set[object] = set()
        self.set_level("warning")

    def set_level(self, min_severity: str) -> None:
        if min_severity not in severity_map:
            raise InvalidArgumentError(f"min_severity={min_severity!r}: expected one of {', '.join(severity_map)}")
        forced = os.environ.get("TLLM_LOG_LEVEL", "").lower()
        self.level = forced if forced in severity_map else min_severity

    def _print(self, level: int, *parts: object) -> None:
        if level >= severity_map[self.level]:
            self._log.log(level, " ".join(map(str, parts)))

    def _print_once(self, level: int, *parts: object, key: object) -> None:
        if key not in self._keys_seen:
            self._keys_seen.add(key)
            self._print(level, *parts)

    critical = fatal = partialmethod(_print, logging.CRITICAL)
    error = partialmethod(_print, logging.ERROR)
    warning = partialmethod(_print, logging.WARNING)
    info = partialmethod(_print, logging.INFO)
    debug = partialmethod(_print, logging.DEBUG)
    error_once = partialmethod(_print_once, logging.ERROR)
    warning_once = partialmethod(_print_once, logging.WARNING)
    info_once = partialmethod(_print_once, logging.INFO)
    debug_once = partialmethod(_print_once, logging.DEBUG)


logger = Logger()
set_level = logger.set_level
