"""Checks that the scheduler leaves no room unused, by counts of its own that share nothing and need the most."""

from collections import Counter


def check_use(sim, plan):
    """Fails if, after a step has been planned, requests wait that had room or should have been given some."""
    limits, requests = sim.limits, sim.scheduler.requests.values()
    running = [request for request in requests if request.sequences]
    sequences = [sequence for request in running for sequence in request.sequences]
    num_tokens = sum(plan.step.sure_counts) + sum(len(each.tokens) for each in plan.step.to_encode) if plan else 0
    if num_tokens >= limits.max_num_tokens or any(each.num_scheduled < each.context_len for each in sequences):
        return  # the step is full, or a prompt has the first claim on it
    if plan and plan.step.encoder_rows and plan.num_decoding < len(plan.sequences):
        return  # a cached encoder input counts against the step too
    if running and (sim.scheduler.capacity.is_static or any(request.is_suspect for request in requests)):
        return

    pinned = {request.job.adapter.identity for request in running if request.job.adapter}
    waiting = [request for request in requests if request.dormant]
    next_of_call = {}
    for request in sorted(waiting, key=lambda request: (-request.job.priority, request.job.id)):
        next_of_call.setdefault(request.job.call_id, request)
    lacks_slot = len(pinned) == limits.adapter_device_bytes and any(
        request.job.adapter and request.job.adapter.identity not in pinned for request in next_of_call.values()
    )
    # Nothing overtakes a request that lacks blocks or rows, so there is unused room only if each of these would fit.
    ready = [
        request for request in next_of_call.values() if request.sequences or not (request.job.adapter and lacks_slot)
    ]
    if not ready or (lacks_slot and all(request.job.adapter for request in ready)):
        return
    assert not all(_has_room(sim, running, request) for request in next_of_call.values()), (
        "requests wait beside free room"
    )

    places = Counter()
    for request in running:
        places[request.job.call_id] += _places(request)
    top = max(request.job.priority for request in requests)
    if any(not places[request.job.call_id] and request.job.priority == top for request in ready):
        share = max(1, limits.max_batch_size // 16)
        hoarders = [request for request in running if places[request.job.call_id] > share]
        assert not hoarders or any(request.awaits_callback for request in hoarders), "a call keeps another out"


def _places(request):
    return 1 if request.search else sum(1 + len(sequence.followers) for sequence in request.sequences)


def _has_room(sim, running, newcomer):
    limits, places = sim.limits, Counter({request: _places(request) for request in running})
    places[newcomer] += 1
    num_rows = num_blocks = 0
    for request, count in places.items():
        job, blocks_for = request.job, sim.scheduler.cache.num_blocks_for
        rows = count * (job.decoding.beams.width if job.decoding.beams else 1)
        num_rows += rows
        num_blocks += rows * (
            len(limits.windows) * blocks_for(job.decoding.stops.max_len - 1) + blocks_for(len(job.encoder_input))
        )
    max_rows = min(limits.num_rows, limits.max_num_tokens)
    return places.total() <= limits.max_batch_size and num_rows <= max_rows and num_blocks <= limits.num_blocks
