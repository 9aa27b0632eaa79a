"""`Row`, which reads one row of a call's inputs and makes its generation."""

from dataclasses import replace
from datetime import timedelta
from typing import Any

import numpy as np

from tokenloom.api.enums import GuideType
from tokenloom.api.errors import InvalidArgumentError, UnsupportedError
from tokenloom.api.extensions import GuidedDecodingParams, LoraConfig
from tokenloom.api.request import (
    DEFAULT_RETENTION_PRIORITY,
    KvCacheRetentionConfig,
    OutputConfig,
    TokenRangeRetentionConfig,
)
from tokenloom.serving.kserve.adapters import AdapterTensors
from tokenloom.serving.kserve.forms import row_of, sampling_of
from tokenloom.serving.kserve.inference import Inference
from tokenloom.serving.kserve.tensorrt_llm.inputs import RANGES, SAMPLING
from tokenloom.serving.kserve.tensors import Array, Tensors, texts_of
from tokenloom.text.generation import Generation
from tokenloom.text.params import SamplingParams
from tokenloom.text.prompts import continues_prompt
from tokenloom.text.requests import Overrides

GUIDE_TYPES = {name: GuideType[name.upper()] for name in ("json", "json_schema", "regex", "ebnf_grammar")}
MAX_RANGES = 64  # of retention, in a row
ZERO_IS_UNSET = "beam_width", "num_return_sequences"


class Row:
    """Holds one row of a call: its inputs, and after `prepare` its generation."""

    generation: Generation

    def __init__(self, inference: Inference, given: Tensors, index: int) -> None:
        self._service, self._given, self.index = inference.service, given, index
        self.values = {name: x for name, x in row_of(given, index).items() if x or name not in ZERO_IS_UNSET}
        self.sampling = sampling_of(self._service, self.values, SAMPLING)
        self.has_beams = self.sampling.beam_width > 1
        self.num_returned = self.sampling.num_return_sequences or self.sampling.beam_width  # beams, or else sequences
        self.is_streamed = inference.is_decoupled and self.asks("stream", "streaming")
        self.is_echoed = not (self.is_streamed or self.asks("exclude_input_in_output"))
        self.sent_adapter = self._sent_adapter()
        self._lora = self._find_lora(inference)

    @property
    def num_sequences(self) -> int:
        """Returns how many entries the row has in a reply. The beams of a search share one."""
        return 1 if self.has_beams else self.num_returned

    @property
    def echo(self) -> list[int]:
        """Returns the ids that a reply puts before the output."""
        return self.generation.request.input_token_ids if self.is_echoed else []

    def asks(self, *names: str) -> bool:
        """Whether any of these flags is on."""
        return any(map(self.values.get, names))

    def array(self, name: str) -> Array:
        """Returns the row's part of an input as a vector, which is empty if the input is absent."""
        return self._given[name][self.index : self.index + 1].ravel() if name in self._given else np.empty(0)

    def texts(self, name: str) -> list[str]:
        return texts_of(name, self.array(name))

    def check_decoder_input(self, name: str, ids: list[int], length_name: str) -> None:
        """Raises unless the model has a decoder of its own, with room for these ids and the output."""
        model, max_tokens = self._service.model, self.values[length_name]
        if continues_prompt(model):
            raise InvalidArgumentError(f"input {name!r} is given, and this model has no encoder")
        if len(ids) + max_tokens > model.max_seq_len:
            raise InvalidArgumentError(
                f"input {name!r} has {len(ids)} tokens and {length_name}={max_tokens}; "
                f"together they may be {model.max_seq_len}"
            )
        self._service.check_ids(f"input {name!r}", ids)

    def prepare(self, prompt: list[int], overrides: Overrides, **param_fields: Any) -> None:
        """Makes the generation. The arguments say what the model's own inputs do, and this adds the shared options."""
        if self.has_beams and self.is_streamed and self.asks("return_generation_logits"):
            raise UnsupportedError("input 'return_generation_logits' does not go with streamed beams")
        if (end_id := self.values.get("end_id", overrides.end_id)) not in (None, -1):
            self._service.check_ids("input 'end_id'", [end_id])
        output_config = OutputConfig(
            exclude_input_from_output=True,
            return_log_probs=True,
            return_context_logits=self.asks("return_context_logits"),
            return_generation_logits=self.asks("return_generation_logits"),
            return_perf_metrics=self.asks("return_perf_metrics", "return_kv_cache_reuse_stats"),
        )
        overrides = replace(
            overrides,
            sampling_config=self.sampling,
            output_config=output_config,
            end_id=end_id,
            guide=self._guide(),
            lora=self._lora,
            retention=self._retention(),
        )
        params = SamplingParams(beam_width=self.sampling.beam_width, n=self.num_returned, logprobs=0, **param_fields)
        self.generation = self._service.make_generation(
            prompt, params, overrides=overrides, streams_beams=self.is_streamed
        )

    def _guide(self) -> GuidedDecodingParams | None:
        kind, guide = ("".join(self.texts(name)) for name in ("guided_decoding_guide_type", "guided_decoding_guide"))
        if not (kind or guide):
            return None
        if kind not in GUIDE_TYPES:
            raise InvalidArgumentError(
                f"input 'guided_decoding_guide_type' holds {kind!r:.100}; expected one of {', '.join(GUIDE_TYPES)}"
            )
        if bool(guide) == (kind == "json"):
            raise InvalidArgumentError(
                f"input 'guided_decoding_guide' holds {guide!r:.100}, and the guided_decoding_guide_type {kind!r} "
                + ("takes no guide; 'json_schema' does" if guide else "needs a guide")
            )
        return GuidedDecodingParams(GUIDE_TYPES[kind], guide or None)

    def _sent_adapter(self) -> AdapterTensors | None:
        names = "lora_weights", "lora_config"
        if not any(self.array(name).size for name in names):
            return None
        if missing := [name for name in ("lora_task_id", *names) if name not in self._given]:
            raise InvalidArgumentError(
                f"input {missing[0]!r} is missing: lora_task_id, {' and '.join(names)} go together"
            )
        weights, config = (self._given[name] for name in names)
        if not (weights.ndim == config.ndim == 3 and weights.shape[1] == config.shape[1]):
            raise InvalidArgumentError(
                f"inputs 'lora_weights' and 'lora_config' have the shapes {list(weights.shape)} and "
                f"{list(config.shape)}, and must have [rows, modules, n] and [rows, modules, 3]"
            )
        return AdapterTensors(weights[self.index], config[self.index])

    def _find_lora(self, inference: Inference) -> LoraConfig | None:
        task_id = self.values.get("lora_task_id", 0)
        if not (task_id or self.sent_adapter or 0 in inference.state.adapters):  # clients mean none by an unused 0
            return None
        return inference.state.adapters.lora_of(self._service.settings, task_id, self.sent_adapter)

    def _retention(self) -> KvCacheRetentionConfig | None:
        """Returns the priorities with which the row's KV blocks are kept. An end or a duration of -1 is none."""
        if not any(name.startswith("retention_") for name in self._given):
            return None
        starts, ends, priorities, durations = map(self.array, RANGES)
        if len(starts) > MAX_RANGES:
            raise InvalidArgumentError(f"input {RANGES[0]!r} has {len(starts)} ranges; the limit is {MAX_RANGES}")
        columns = starts, ends, priorities, durations if RANGES[3] in self._given else np.full(len(starts), -1)
        for name, column in zip(RANGES, columns, strict=True):
            if len(column) != len(starts):
                raise InvalidArgumentError(f"input {name!r} has {len(column)} values, and {RANGES[0]!r} {len(starts)}")
        try:
            ranges = [
                TokenRangeRetentionConfig(start, None if end == -1 else end, priority, _duration(ms))
                for start, end, priority, ms in zip(*(column.tolist() for column in columns), strict=True)
            ]
            priority = self.values.get("retention_decode_priority", DEFAULT_RETENTION_PRIORITY)
            duration = _duration(self.values.get("retention_decode_duration_ms", -1))
            return KvCacheRetentionConfig(ranges, priority, duration)
        except InvalidArgumentError as error:
            names = ", ".join(repr(name) for name in self._given if name.startswith("retention_"))
            raise InvalidArgumentError(f"inputs {names}: {error}") from None


def _duration(ms: int) -> timedelta | None:
    if ms < -1:
        raise InvalidArgumentError(f"a duration is {ms} ms; expected 0 or more, or -1 for none")
    return None if ms == -1 else timedelta(milliseconds=ms)


async def rows_of(inference: Inference, given: Tensors, first_input: str) -> list[Row]:
    """Returns a call's rows, or raises if they ask for too many sequences and beams."""
    service, rows = inference.service, []
    service.check_rows(f"input {first_input!r}", len(given[first_input]))
    for index in range(len(given[first_input])):
        await service.pacer.pause()
        rows.append(Row(inference, given, index))
    count = sum(max(row.num_returned, row.sampling.beam_width) for row in rows)
    service.check_rows(f"input {first_input!r}, times beam_width or num_return_sequences,", count)
    return rows
