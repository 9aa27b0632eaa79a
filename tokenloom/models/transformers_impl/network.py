"""Calls transformers' model, with a function of ours in its attention interface."""

import inspect
import re
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from tokenloom.models.transformers_impl.refusal import Refusal
from tokenloom.models.transformers_impl.weights import Weight, stand_in

IMPLEMENTATION = "tokenloom"
NO_INTERFACE = "its attention does not use transformers' attention interface"


class Mixer(Protocol):
    """Answers the calls that one forward pass makes to the attention interface."""

    def mask(self, **request: Any) -> Tensor | None:
        """Returns what the model passes to `attend` in place of the mask that it has asked for."""

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Tensor:
        """Returns [1, tokens, heads, value size], from tensors [1, heads, tokens, size]."""


# Not an argument of the forward pass, since some models do not pass their keywords on to attention.
_mixer = ContextVar[Mixer]("mixer")


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    return _mixer.get().attend(module, query, key, value, attention_mask, **options), None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, lambda **request: _mixer.get().mask(**request))


def layer_of(path: str) -> str:
    """Returns a module's path as far as the number of its layer, with the dot after it, or all of it if it has none."""
    match = re.match(r".*?\.\d+\.", path)
    return match[0] if match else path


class _BodyDone(BaseException):
    """Ends a forward pass before the head. It carries the body's output."""


class Network:
    """transformers' model, in two parts: the body, which runs on all tokens, and what follows it, which runs on few."""

    def __init__(self, model: Any) -> None:
        if not model._can_set_attn_implementation():
            raise Refusal(NO_INTERFACE)
        model.set_attn_implementation(IMPLEMENTATION)
        self.model, self.weights = model, stand_in(model)
        self.paths: dict[nn.Module, str] = {module: path for path, module in model.named_modules()}
        self.has_experts = any("expert" in weight.name for weight in self.weights)
        self.embedding, self.head = map(_weight_of, (model.get_input_embeddings(), model.get_output_embeddings()))
        self._cache_keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        self._body: Any = None
        self._output_class: Callable[..., Any] = dict

    @torch.inference_mode()
    def own_logits(self, ids: Tensor) -> Tensor:
        """Returns the logits of `ids` [sequences, tokens] with transformers' own attention and cache.

        The last token takes a pass of its own, since a model may decode in another way than it reads a prompt.
        """
        self.model.set_attn_implementation("eager")
        outputs = [self.model(input_ids=ids[:, :-1], use_cache=True, return_dict=True)]
        cache = {self._cache_keyword: getattr(outputs[0], self._cache_keyword)}
        outputs.append(self.model(input_ids=ids[:, -1:], use_cache=True, return_dict=True, **cache))
        self.model.set_attn_implementation(IMPLEMENTATION)
        return torch.cat([output.logits for output in outputs], dim=1)

    def find_body(self, attention: str) -> str:
        """Takes the innermost whole model around the module at this path as the body, and returns its path."""
        parts = attention.split(".")
        around = (self.model.get_submodule(".".join(parts[:end])) for end in range(len(parts), 0, -1))
        self._body = next((module for module in around if isinstance(module, PreTrainedModel)), None)
        if self._body is None:
            raise Refusal("its head cannot be told from its layers")
        return self.paths[self._body]

    @torch.inference_mode()
    def run(self, ids: Tensor, mixer: Mixer, positions: Tensor | None = None, cache: Any = None) -> Tensor:
        """Returns the logits of the whole model for one row of `ids`, as [1, tokens, vocabulary]."""
        options = {} if positions is None else {"position_ids": positions.long()[None]}
        options |= {} if cache is None else {self._cache_keyword: cache}
        token = _mixer.set(mixer)
        try:
            output = self.model(input_ids=ids.long()[None], use_cache=cache is not None, return_dict=True, **options)
        finally:
            _mixer.reset(token)
        return cast(Tensor, output.logits)

    def hidden(self, tokens: Tensor, positions: Tensor, mixer: Mixer) -> Tensor:
        """Runs a packed row as far as the body's end, and returns [tokens, hidden size]."""

        def stop(_: nn.Module, __: Any, output: Any) -> None:
            raise _BodyDone(output)

        try:
            with self._body.register_forward_hook(stop):
                self.run(tokens, mixer, positions)
        except _BodyDone as done:
            (output,) = done.args
            self._output_class, hidden = type(output), output.last_hidden_state
            if hidden.shape[:-1] == (1, len(tokens)):
                return cast(Tensor, hidden[0])
        raise Refusal("its head cannot be told from its layers")

    def logits(self, hidden: Tensor) -> Tensor:
        """Runs all that follows the body, such as a scale or a soft cap, on some rows of what `hidden` has returned."""
        self._body.forward = lambda *_, **__: self._output_class(last_hidden_state=hidden.float()[None])
        try:
            zeros = hidden.new_zeros(len(hidden), dtype=torch.long)
            return self.run(zeros, _NoLayers(), zeros)[0]
        finally:
            del self._body.forward


def _weight_of(module: nn.Module | None) -> Weight | None:
    weight = getattr(module, "weight", None)
    return weight if isinstance(weight, Weight) else None


class _NoLayers:
    """The mixer of a pass that skips the body. A wrapper may still ask for masks."""

    def mask(self, **_: Any) -> None:
        return None

    def attend(self, *_: Any, **__: Any) -> Tensor:
        raise Refusal("it has attention outside its decoder")
