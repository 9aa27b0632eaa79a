"""Sends mixed requests to four models through the Python API, IPC and HTTP, while it kills ranks and updates weights.

It exits with 1 unless each request ends exactly once, with the outputs of its solo run, and nothing leaks. A block or a
recurrent state that does not come back fails an assertion in the scheduler, which shows here as one restart too many.
"""

import argparse
import asyncio
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import psutil
import transformers
import uvloop
from safetensors.torch import load_file

import tokenloom as tl

from soak_models import MODELS, SavedModel
from soak_traffic import WAYS_BY_KIND, Case, Way, serving
from toys import EOS

DEADLINE_S = 180
CROWD, FEW = 48, 3  # requests at once. A draft model drafts only for a few
SHARE_CANCELLED = 0.1
MOST_GROWTH = {"MB": 25, "threads": 4, "files": 4, "children": 0}  # pools of threads fill as they are needed
MUST_HAPPEN = ["pauses", "draft tokens accepted", "tool calls that ended", "kills under load"]

Solo = dict[tuple[Case, str], list[Any]]  # by case and way: its outputs with each version of the weights
Footprint = dict[str, int]


async def run_solo(saved: SavedModel, num_cases: int, rng: random.Random) -> Solo:
    """Draws the cases, and runs each alone, on a new executor for each version of the weights."""
    prefixes = [rng.choices(range(EOS), k=length) for length in (0, 0, 13, 32, 45)]
    cases = [Case.draw(kind, rng, prefixes, list(saved.adapters)) for kind in islice(cycle(WAYS_BY_KIND), num_cases)]
    solo: Solo = {(case, way): [] for case in cases for way in WAYS_BY_KIND[case.kind]}
    for version in saved.versions:
        async with serving(version, saved.solo_config(), saved.adapters) as (_, ways):
            for (case, way), outputs in solo.items():
                outputs.append(await asyncio.wait_for(ways[way](case, None), DEADLINE_S))
                assert (outputs[-1] is None) == (case.kind == "bad"), case
    return solo


class Soak:
    """Keeps one executor busy with random cases, disturbs it, and counts what happens."""

    def __init__(
        self, executor: tl.AsyncExecutor, ways: dict[str, Way], versions: list[Path], solo: Solo, rng: random.Random
    ) -> None:
        self._executor, self._ways, self._versions, self._solo, self._rng = executor, ways, versions, solo, rng
        self._num_updates_begun = self._num_open = 0
        self.counts, self.faults = Counter[str](), Counter[str]()

    async def run_round(self, num_requests: int, *, kills: bool) -> None:
        """Sends requests, most of them in a crowd, with one update and perhaps one kill. It ends once all is idle."""
        num_few = num_requests // 10
        await self._send(num_few, FEW)
        await self._send(num_requests - num_few, CROWD, lambda: self._disturb(kills))
        async with asyncio.timeout(DEADLINE_S):
            while (stats := self._executor.last_iteration_stats).num_active_requests or stats.num_queued_requests:
                await asyncio.sleep(0.01)
        self.faults["blocks lost"] += stats.kv_cache_stats.used_num_blocks

    async def _send(self, count: int, num_at_once: int, disturb: Callable[[], Awaitable[None]] | None = None) -> None:
        """Sends random cases, and calls `disturb` once half of them have gone."""
        picks, halfway = enumerate(self._rng.choices(list(self._solo), k=count)), asyncio.Event()

        async def send_in_turn() -> None:
            for number, (case, way) in picks:
                if number == count // 2:
                    halfway.set()
                await self._send_one(case, way)

        async with asyncio.TaskGroup() as senders:
            for _ in range(num_at_once):
                senders.create_task(send_in_turn())
            await halfway.wait()
            if disturb:
                await asyncio.wait_for(disturb(), DEADLINE_S)

    async def _send_one(self, case: Case, way: str) -> None:
        cancel_after_s = self._rng.random() / 10 if self._rng.random() < SHARE_CANCELLED else None
        first, self._num_open = self.counts["updates"], self._num_open + 1
        outputs = await asyncio.wait_for(self._ways[way](case, cancel_after_s), DEADLINE_S)
        self._num_open -= 1
        self.counts.update([way, case.kind if cancel_after_s is None else "cancelled"])
        await self._count_steps()
        # A request that overlaps an update may see the weights from before it or after, but never some of each.
        allowed = [self._solo[case, way][i % len(self._versions)] for i in range(first, self._num_updates_begun + 1)]
        if cancel_after_s is None and case.kind != "unseeded" and outputs not in allowed:
            self.faults[f"{case.kind} through {way} unlike its solo run"] += 1
        self.counts["tool calls that ended"] += case.kind == "tool call" and "tool_calls" in (outputs or ())

    async def _count_steps(self) -> None:
        for step in await self._executor.get_latest_iteration_stats():
            self.counts["pauses"] += step.inflight_batching_stats.num_paused_requests
            if drafts := step.specdec_stats:
                self.counts["draft tokens accepted"] += drafts.num_accepted_tokens
                self.counts["steps with the draft model"] += drafts.draft_overhead > 0

    async def _disturb(self, kills: bool) -> None:
        """Updates the weights. The first kill comes at once, and a later one before, during or after the update."""
        kill_after_s = self._rng.random() if self.counts["kills"] else 0
        await asyncio.gather(self._update(), *([self._kill(kill_after_s)] if kills else []))

    async def _update(self) -> None:
        await asyncio.sleep(self._rng.random() / 5)
        self._num_updates_begun += 1
        folder = self._versions[self._num_updates_begun % len(self._versions)]
        from_folder = self._rng.random() < 0.5
        await self._executor.update_weights(folder if from_folder else load_file(folder / "model.safetensors"))
        self.counts["updates"] += 1

    async def _kill(self, after_s: float) -> None:
        await asyncio.sleep(after_s)
        victim = self._rng.choice(self._executor.worker_pids)
        os.kill(victim, signal.SIGKILL)
        self.counts["kills"] += 1
        self.counts["kills under load"] += self._num_open > 0
        while victim in (pids := self._executor.worker_pids) or not pids:
            await asyncio.sleep(0.01)

    def footprints(self) -> dict[str, Footprint]:
        ranks = {f"rank {number}": pid for number, pid in enumerate(self._executor.worker_pids)}
        return {name: footprint(pid) for name, pid in ({"caller": os.getpid()} | ranks).items()}


def footprint(pid: int) -> Footprint:
    """Returns what a process holds, but for pages of files, and the connections that clients keep open."""
    process = psutil.Process(pid)
    memory, states = process.memory_info(), [each.status for each in process.net_connections()]
    return {
        "MB": (memory.rss - memory.shared) // 10**6,
        "threads": process.num_threads(),
        "files": process.num_fds() - states.count(psutil.CONN_ESTABLISHED),
        "children": len(process.children(recursive=True)),
    }


async def soak_model(saved: SavedModel, options: argparse.Namespace) -> Counter[str]:
    """Soaks one model, prints what happened, and returns the faults."""
    rng, num_rounds = random.Random(options.seed), 2 * options.kills + 1
    solo, history = await run_solo(saved, options.cases, rng), []
    async with serving(saved.versions[0], saved.crowded_config(), saved.adapters) as (executor, ways):
        soak, started_s = Soak(executor, ways, saved.versions, solo, rng), time.monotonic()
        # The later rounds have no kills, so that a leak in the ranks has time to show.
        for number in range(num_rounds):
            await soak.run_round(len(range(number, options.requests, num_rounds)), kills=number < options.kills)
            history.append(soak.footprints())
    print(f"  {options.requests} requests in {time.monotonic() - started_s:.0f} s:", dict(+soak.counts))
    soak.faults["restarts that do not match the kills"] = abs(executor.num_restarts - options.kills)
    expected = MUST_HAPPEN + ["steps with the draft model"] * saved.model.has_draft_model
    soak.faults.update(f"no {name}" for name in expected if not soak.counts[name])
    for name, last in history[-1].items():
        first = history[0 if name == "caller" else options.kills][name]
        print(f"  {name}: from {first} to {last}", flush=True)
        soak.faults.update(f"{name}'s {key} grew" for key, most in MOST_GROWTH.items() if last[key] - first[key] > most)
    return +soak.faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--requests", type=int, default=25_000, help="for each model")
    parser.add_argument("--kills", type=int, default=12, help="for each model, which gets twice as many updates")
    parser.add_argument("--cases", type=int, default=200, help="how many different requests there are")
    parser.add_argument("--seed", type=int, default=0)
    options, faults = parser.parse_args(), {}
    transformers.logging.disable_progress_bar()
    for name in options.models:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            found = uvloop.run(soak_model(MODELS[name].save(Path(folder)), options))
        faults |= {f"{name}: {fault}": count for fault, count in found.items()}
    print("faults:", faults)
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
