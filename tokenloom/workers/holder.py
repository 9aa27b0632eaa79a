"""Holds a rank's model for the rank's whole life: loads it, lets it go for a sleep, and loads it or its update again.

Waking up is the same code as starting, so new weights give the bits of a new executor by construction.
"""

import gc
from contextlib import suppress
from types import NoneType
from typing import assert_never

import torch

from tokenloom.api.errors import TokenloomError, from_rank, kind_of
from tokenloom.messages.commands import Reload, Setup
from tokenloom.messages.control import CheckWeights, ControlRequest, ResetPrefixCache, Sleep, WakeUp
from tokenloom.messages.identity import ModelIdentity
from tokenloom.messages.reports import ReportProgress
from tokenloom.messages.step import Step
from tokenloom.workers.announcements import announce, listen
from tokenloom.workers.distributed.process_group import ProcessGroup
from tokenloom.workers.model_worker import ModelWorker
from tokenloom.workers.runner import ModelRunner
from tokenloom.workers.startup import resources
from tokenloom.workers.startup.loading import RankLoader


class ModelHolder:
    """Owns rank 0's runner or another rank's model worker, and carries out control requests on it."""

    def __init__(self, setup: Setup, world: ProcessGroup, report: ReportProgress) -> None:
        self._world, self._loader = world, RankLoader(setup.config, world)
        self._loaded: ModelRunner | ModelWorker | None = None
        if not isinstance(setup, Reload):
            self._loaded = self._loader.load(setup.model, report)
            self.limits = self._loaded.limits
        elif setup.is_asleep:
            self.limits = setup.limits
        else:
            self._loaded = self._loader.load(setup.identity, report, setup.limits)
            self.limits = self._loaded.limits

    @property
    def runner(self) -> ModelRunner:
        """Rank 0's runner. The caller sends no job while the ranks sleep."""
        assert isinstance(self._loaded, ModelRunner)
        return self._loaded

    def control(self, request: ControlRequest) -> None:
        """Has every rank carry out a control request, and returns when all have. No step may be in flight."""
        announce(self._world, request)()
        self._carry_out(request)

    def close(self) -> None:
        """Lets the other ranks go, and frees the model. No step may be in flight."""
        announce(self._world, None)()
        self._close()

    def follow(self) -> None:
        """Does what rank 0 announces, until it announces the end. This is the main loop of every other rank."""
        while (announcement := listen(self._world)) is not None:
            if isinstance(announcement, Step):
                assert isinstance(self._loaded, ModelWorker)
                self._loaded.run_unsampled(announcement)
            else:
                with suppress(TokenloomError):  # all ranks raise it, and rank 0 tells the caller
                    self._carry_out(announcement)
        self._close()

    def _carry_out(self, request: ControlRequest) -> None:
        match request:
            case ResetPrefixCache():
                pass  # a rank does not know which of its blocks are cached: the scheduler does
            case CheckWeights(model, is_strict):
                is_awake = self._loaded is not None
                self._world.from_leader(lambda: self._loader.check(model, self.limits, is_strict, is_awake), NoneType)
            case Sleep():
                self._unload()
                self._give_back_memory()
            case WakeUp(model):
                self._wake_up(model)
            case _:
                assert_never(request)
        self._world.exchange(None, None)

    def _wake_up(self, model: ModelIdentity) -> None:
        try:
            self._loaded = self._loader.load_again(model, self.limits)
            return
        except TokenloomError as error:
            # A new error takes this one's place, because its traceback keeps all that was loaded in memory.
            failure = from_rank(self._world.rank, kind_of(error), str(error))
        self._give_back_memory(has_garbage=True)
        raise failure

    def _unload(self) -> None:
        if self._loaded:
            self._loaded.close()
            self._loaded = None

    def _give_back_memory(self, has_garbage: bool = False) -> None:
        # A native model is freed as it is dropped. A collection would copy the pages shared with the fork server.
        if has_garbage or self.limits.model.model_impl != "native":
            gc.unfreeze()
            gc.collect()
        torch.cuda.empty_cache()
        resources.return_freed_memory()

    def _close(self) -> None:
        self._unload()  # first, since NCCL cannot shut down while a graph holds a call of its own
        self._loader.close()
