"""Answers the entries of a batch in order. A bad one is reported with its number, and the rest go on."""

import logging
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Protocol

import msgspec
from tqdm import tqdm

from tokenloom.cli.batch.entries import Answer, Entry, Record
from tokenloom.cli.batch.output import Output
from tokenloom.text.llm import PROGRESS_DELAY_S

logger = logging.getLogger("tokenloom")

MAX_IN_FLIGHT = 1024


class Answerer(Protocol):
    def start(self, entry: Entry) -> Callable[[], Answer]: ...

    def error_in(self, record: Record) -> str | None: ...


def answer_all(entries: list[Entry], answerer: Answerer, output: Output) -> int:
    """Writes a line for each entry that has none yet, and returns the exit status, which is 1 if any has failed."""

    def has_failed(entry: Entry, record: Record) -> bool:
        if error := answerer.error_in(record):
            tqdm.write(f"line {entry.number}: {error}", file=sys.stderr)
        return bool(error)

    failures = [has_failed(entries[i], msgspec.json.decode(line)) for i, line in enumerate(output.kept_lines())]
    if failures:
        logger.info("Going on after the %d answers of an unfinished run", len(failures))
    started_s, num_tokens, rest = time.perf_counter(), 0, entries[len(failures) :]
    answers = tqdm(
        _answers(rest, answerer), initial=len(failures), total=len(entries), unit="prompt", delay=PROGRESS_DELAY_S
    )
    for answer, entry in zip(answers, rest, strict=True):
        output.write(msgspec.json.encode(answer.record) + b"\n", is_repeatable=answer.is_repeatable)
        failures.append(has_failed(entry, answer.record))
        num_tokens += answer.num_tokens
    speed = num_tokens / (time.perf_counter() - started_s)
    print(f"{failures.count(False)} answered, {sum(failures)} failed: {speed:.1f} tokens/s", file=sys.stderr)
    return int(any(failures))


def _answers(entries: list[Entry], answerer: Answerer) -> Iterator[Answer]:
    """Yields the answers in order, while up to MAX_IN_FLIGHT later entries are being generated."""
    in_flight = deque[Callable[[], Answer]]()
    for entry in entries:
        in_flight.append(answerer.start(entry))
        if len(in_flight) > MAX_IN_FLIGHT:
            yield in_flight.popleft()()
    while in_flight:
        yield in_flight.popleft()()
