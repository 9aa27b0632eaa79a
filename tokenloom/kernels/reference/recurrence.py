"""The kernels of recurrent layers. Finding the sequences waits for the device, and a prompt goes token by token."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom.kernels.interface import UNIT_EPS, Convolution, GatedNorm, Recurrence, Sequences
from tokenloom.kernels.transfer import upload
from tokenloom.messages.sentinels import NO_STATE

# Takes some sequences' states and the index of each one's next token. Returns their new states and the tokens' results.
Advance = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def convolve(x: Tensor, sequences: Sequences, convolution: Convolution, states: Tensor) -> Tensor:
    """Returns the convolution before its activation."""
    num_taps, width = convolution.weights.shape

    def advance(history: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        window = torch.cat([history, x[tokens, None].float()], dim=1)
        return window[:, 1:], (window * convolution.weights).sum(1)

    result = _scan(advance, sequences, states.view(len(states), num_taps - 1, width), x.shape)
    return result if convolution.bias is None else result + convolution.bias


def recur(qkv: Tensor, gates: Tensor, sequences: Sequences, rule: Recurrence, states: Tensor) -> Tensor:
    num_heads, key_width = rule.num_heads, rule.num_key_heads * rule.key_size
    queries, keys, values = qkv.float().tensor_split([key_width, 2 * key_width], dim=1)
    queries, keys = (
        each.unflatten(1, (rule.num_key_heads, -1)).repeat_interleave(num_heads // rule.num_key_heads, dim=1)
        for each in (queries, keys)
    )
    values, gates = values.unflatten(1, (num_heads, -1)), gates.float()
    steps = functional.softplus(gates[:, :num_heads] + rule.step_bias).clamp(rule.min_step, rule.max_step)
    decays, strengths = (-rule.rates * steps).exp(), gates[:, num_heads:].sigmoid() if rule.is_delta else steps
    if rule.is_delta:
        queries, keys = _unit(queries) * rule.key_size**-0.5, _unit(keys)

    def advance(state: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        state, key = state * decays[tokens, :, None, None], keys[tokens, :, None]
        written = values[tokens] - (state * key).sum(3) if rule.is_delta else values[tokens]
        state = state + (written * strengths[tokens, :, None])[..., None] * key
        return state, (state * queries[tokens, :, None]).sum(3)

    result = _scan(advance, sequences, states.unflatten(1, (num_heads, rule.value_size, rule.key_size)), values.shape)
    return (result if rule.skip is None else result + rule.skip[:, None] * values).flatten(1)


def gated_norm(x: Tensor, gate: Tensor, norm: GatedNorm) -> Tensor:
    x, gate = x.float(), functional.silu(gate.float())
    groups = (x * gate if norm.gates_first else x).unflatten(1, (-1, norm.group_size))
    normed = functional.rms_norm(groups, [norm.group_size], eps=norm.eps).flatten(1) * norm.weight
    return normed if norm.gates_first else normed * gate


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + UNIT_EPS).rsqrt()


def _scan(advance: Advance, sequences: Sequences, states: Tensor, shape: torch.Size) -> Tensor:
    """Takes all sequences through their tokens together, keeps the states that are wanted, and returns the results."""
    result, targets = states.new_zeros(shape), sequences.targets.tolist()
    # The longest go first, so that those still running are always the leading ones.
    spans = sorted(torch.stack([sequences.counts, sequences.firsts, sequences.sources], 1).tolist(), reverse=True)
    _, firsts, sources = upload(spans, states.device).unbind(1)
    state = states[sources]
    state[sources == NO_STATE] = 0
    for offset in range(spans[0][0]):
        spans = [span for span in spans if span[0] > offset]
        tokens = firsts[: len(spans)] + offset
        state, result[tokens] = advance(state[: len(spans)], tokens)
        wanted = [(i, targets[first + offset]) for i, (_, first, _) in enumerate(spans)]
        if kept := [each for each in wanted if each[1] != NO_STATE]:
            own, numbers = upload(kept, states.device).unbind(1)
            states[numbers] = state[own]
    return result
