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
    ready = [request for request in next_of_call.values() if not (request.job.adapter and lacks_slot)]
    if not ready:
        return
    held = Counter({request: _places(request) for request in running})
    assert not all(_has_room(sim, held, request) for request in next_of_call.values()), "requests wait beside free room"

    share, places, within_shares = max(1, limits.max_batch_size // 16), Counter(), Counter()
    for request in sim.scheduler.capacity.running:
        within_shares[request] = max(0, min(held[request], share - places[request.job.call_id]))
        places[request.job.call_id] += held[request]
    top = max(request.job.priority for request in requests)
    has_newcomer = any(not places[request.job.call_id] and request.job.priority == top for request in ready)
    if has_newcomer and all(_has_room(sim, within_shares, request) for request in next_of_call.values()):
        assert any(request.awaits_callback for request in running), "a call keeps another out"


def _places(request):
    return 1 if request.search else sum(1 + len(sequence.followers) for sequence in request.sequences)


def _has_room(sim, held, newcomer):
    limits, places = sim.limits, held + Counter([newcomer])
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
