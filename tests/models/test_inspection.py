"""Inspecting a model can mean running it, so a rank does that once for an update."""

import weakref

from msgspec.structs import replace

import tokenloom as tl
from tokenloom.executor.updates import WeightUpdate
from tokenloom.messages.commands import Setup
from tokenloom.messages.control import CheckWeights, Sleep, WakeUp
from tokenloom.workers.distributed.process_group import ProcessGroup
from tokenloom.workers.holder import ModelHolder
from tokenloom.workers.startup import loading


def test_an_update_is_inspected_once_and_no_inspection_is_kept_through_a_sleep(tiny, monkeypatch):
    holder = ModelHolder(Setup(str(tiny), tl.ExecutorConfig(device="cpu")), ProcessGroup(), lambda *_: None)
    updates = [WeightUpdate(tiny) for _ in range(2)]
    inspected = []

    def inspect_model(checkpoint, *args, real=loading.inspect_model, **options):
        inspected.append(weakref.ref(checkpoint))
        return real(checkpoint, *args, **options)

    monkeypatch.setattr(loading, "inspect_model", inspect_model)
    first, second = (replace(holder.limits.identity, update=each.identity()) for each in updates)
    for asked in CheckWeights(first), Sleep(), WakeUp(first):
        holder.control(asked)
    assert len(inspected) == 1
    for asked in CheckWeights(first), Sleep(), CheckWeights(second):
        holder.control(asked)
        assert inspected[-1]() is None
