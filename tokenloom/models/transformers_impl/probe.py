"""Finds out how a model calls attention, and checks that nothing else in it looks beyond a single token.

Here attention returns each token's own value. All that the model computes for a token must then follow from its id and
its position, whatever else is in the row. That takes only a few tokens to try, even at the last positions, where a
comparison of whole sequences would take hours.
"""

import functools
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from tokenloom.models.transformers_impl.attention import AttentionCall
from tokenloom.models.transformers_impl.masks import window_of
from tokenloom.models.transformers_impl.network import NO_INTERFACE, Network
from tokenloom.models.transformers_impl.products import Products, watching_products
from tokenloom.models.transformers_impl.refusal import Refusal

NUM_TOKENS = 8  # at each end of a sequence
NUM_COPIES = 24  # of one token, which would overflow an expert that has a capacity
FAR_IN_THE_ROW = 2**20  # past the end of any step
TOLERANCE = 1e-3  # of a token's features, as a share of their norm

HONOURED = {"scaling", "softcap", "s_aux", "sliding_window", "is_causal"}
OF_NO_EFFECT = {"position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep"}


class Findings(NamedTuple):
    calls: list[AttentionCall]
    body: str  # the path of the module that has the layers
    hidden_size: int  # of the body's output
    vocab_size: int
    products: Products


def probe(network: Network, max_seq_len: int) -> Findings:
    """Returns how the model attends in sequences of up to this length, or raises Refusal."""
    last = max(1, max_seq_len - 1)  # a sequence's last token is never computed
    count = min(NUM_TOKENS, last)
    tokens = _tokens(network, 2 * count)
    positions = torch.cat([torch.arange(count), torch.arange(last - count, last)])

    # First as transformers generates: alone, and at the position that a cache tells the model.
    first, final = _Recorder(network, max_seq_len), _Recorder(network)
    first.run(tokens[:count], cache=_EmptyCache(0))
    final.run(tokens[count:], cache=_EmptyCache(last - count))
    # Then as a step runs them.
    order = torch.tensor(random.Random(0).sample(range(2 * count), 2 * count) + [0] * NUM_COPIES)
    body = network.find_body(first.calls[0].module)
    with watching_products(network.weights, len(order)) as products:
        hidden_size = (packed := _Recorder(network)).run_as_step(tokens[order], positions[order])

    if not first.calls == final.calls == packed.calls:
        raise Refusal("the options of its attention depend on the tokens or their positions")
    alone = map(torch.cat, zip(first.features, final.features, strict=True))
    is_changed = torch.stack([_differs(a[order], b) for a, b in zip(alone, packed.features, strict=True)]).any(0)
    changed, of_copies = order[is_changed].unique(), is_changed[order == 0]
    # Rounding may decide a near tie between experts the other way for one token, but then for all its copies.
    if len(changed) > network.has_experts or of_copies.any() != of_copies.all():
        raise Refusal(_cause(network, tokens, positions, first, changed))
    # A model that counts a row's tokens adds those of its cache, so a long cache stands in for a long row.
    (far := _Recorder(network)).run(tokens[:count], positions[:count], _EmptyCache(FAR_IN_THE_ROW))
    if any(_differs(a, b).any() for a, b in zip(first.features, far.features, strict=True)):
        raise Refusal("a token's result depends on its place in the step, and not only on position_ids")
    return Findings(first.calls, body, hidden_size, first.features[-1].shape[1], products)


def _tokens(network: Network, count: int) -> Tensor:
    """Returns random ids, and among them the special ones, which a model may treat in a way of their own."""
    text = network.model.config.get_text_config()
    ids = random.Random(0).choices(range(text.vocab_size), k=count)
    special = (getattr(text, f"{kind}_token_id", None) for kind in ("pad", "eos", "bos"))
    for i, each in zip(range(1, count, 2), special, strict=False):
        ids[i] = each if isinstance(each, int) and 0 <= each < text.vocab_size else ids[i]
    return torch.tensor(ids)


def _differs(expected: Tensor, found: Tensor) -> Tensor:
    """Returns for each token whether its features differ by more than rounding does. NaN differs."""
    expected, found = (each.nan_to_num(torch.nan, 0, 0) for each in (expected, found))  # a banned token's logit
    is_close: Tensor = (found - expected).norm(dim=1) <= TOLERANCE * expected.norm(dim=1)
    return ~is_close


def _cause(network: Network, tokens: Tensor, positions: Tensor, first: "_Recorder", changed: Tensor) -> str:
    """Says why tokens have other results in a packed row, after one more pass that tells the causes apart."""
    count = len(tokens) // 2
    (given := _Recorder(network)).run(tokens[:count], positions[:count])
    if any(_differs(a, b).any() for a, b in zip(first.features, given.features, strict=True)):
        return "it does not number its positions as position_ids does"
    (later := _Recorder(network)).run(tokens[1:count], positions[1:count])
    if any(_differs(a[1:], b).any() for a, b in zip(first.features, later.features, strict=True)):
        return "it ignores position_ids, or mixes tokens outside its attention"
    if changed.min() >= count:
        return f"near position {int(positions[-1])} it does not follow position_ids: a lower max_seq_len may help"
    return "a token's result depends on the other tokens of its step"


class _EmptyCache(DynamicCache):
    """Tells a model that it has seen `length` tokens, and gives it back only the keys and values that it adds."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length, self.num_updates = length, 0

    def __getattr__(self, name: str) -> Any:
        if "state" in name and not name.startswith("_"):
            raise Refusal(f"it keeps a state besides its keys and values ({name})")
        raise AttributeError(name)

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return self._length

    get_query_offset = get_seq_length

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        self.num_updates += 1
        return keys, values


class _Recorder:
    """A mixer that mixes nothing. It notes each call, and what the model has computed for each token by then."""

    def __init__(self, network: Network, mask_length: int | None = None) -> None:
        """With `mask_length`, it also reads the window of each call in sequences of that length."""
        self._network, self._mask_length = network, mask_length
        self._masks: dict[Tensor, Callable[[], int | None]] = {}  # those given out, each with a call for its window
        self.calls: list[AttentionCall] = []
        self.features: list[Tensor] = []  # each [tokens, any]; the last is the logits

    def run(self, tokens: Tensor, positions: Tensor | None = None, cache: _EmptyCache | None = None) -> None:
        self._num_tokens = len(tokens)
        logits = self._network.run(tokens, self, positions, cache)
        if not self.calls or (cache is not None and cache.num_updates > len(self.calls)):
            raise Refusal(NO_INTERFACE)
        if logits.shape[:-1] != (1, len(tokens)):
            raise Refusal(f"it gives logits of the shape {list(logits.shape)} for {len(tokens)} tokens")
        self.features.append(logits[0])

    def run_as_step(self, tokens: Tensor, positions: Tensor) -> int:
        """Runs the body and then the head, and returns the width of what passes between them."""
        self._num_tokens = len(tokens)
        hidden = self._network.hidden(tokens, positions, self)
        self.features.append(self._network.logits(hidden))
        return hidden.shape[1]

    def mask(self, **request: Any) -> Tensor:
        mask, length = torch.zeros(1, 1, self._num_tokens, self._num_tokens), self._mask_length
        # Read only on use, since a model may ask for masks that none of its layers takes.
        self._masks[mask] = functools.cache(lambda: window_of(request["mask_function"], length) if length else None)
        return mask

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Tensor:
        _check_options(options)
        if any(part.ndim != 4 or (len(part), part.shape[2]) != (1, self._num_tokens) for part in (query, key, value)):
            raise Refusal("its attention has queries or keys that are not those of its tokens")
        (_, num_heads, _, key_size), (_, num_kv_heads, _, value_size) = query.shape, value.shape
        if key.shape[1] != num_kv_heads or num_heads % num_kv_heads:
            raise Refusal(f"it has {num_heads} query heads, {key.shape[1]} key heads and {num_kv_heads} value heads")
        scale, sinks = options.get("scaling"), options.get("s_aux")
        call = AttentionCall(
            self._network.paths[module],
            num_heads,
            num_kv_heads,
            key_size,
            value_size,
            scale=key_size**-0.5 if scale is None else float(scale),
            soft_cap=options.get("softcap"),
            sinks=None if sinks is None else tuple(sinks.view(num_heads).tolist()),
            window=self._window(mask, options.get("sliding_window")),
        )
        self.calls.append(call)
        self.features += [part[0].transpose(0, 1).flatten(1).clone() for part in (query, key, value)]
        return value.repeat_interleave(num_heads // num_kv_heads, dim=1).transpose(1, 2).contiguous()

    def _window(self, mask: Any, stated: Any) -> int | None:
        if mask is None:
            raise Refusal("its attention has no causal mask")
        if not isinstance(mask, Tensor) or mask not in self._masks or mask.any():
            raise Refusal("it makes an attention mask of its own, or adds a bias to one")
        window = self._masks[mask]()
        if self._mask_length and stated and stated < self._mask_length and window is None:
            raise Refusal(f"its attention is given sliding_window={stated}, and a mask without a window")
        return window


def _check_options(options: dict[str, Any]) -> None:
    """Refuses an option that is not known and not off, so that one which transformers adds later is not ignored."""
    if options.get("is_causal") is False:
        raise Refusal("its attention is not causal")
    for name, value in options.items():
        if name not in HONOURED | OF_NO_EFFECT and (isinstance(value, Tensor) or value):
            raise Refusal(f"its attention takes {name}, which the kernels do not have")
