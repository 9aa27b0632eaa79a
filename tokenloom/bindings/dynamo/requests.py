"""Turns Dynamo's requests into the executor's."""

from dataclasses import dataclass
from typing import Any

from tokenloom.api.errors import InvalidArgumentError, UnsupportedError
from tokenloom.api.extensions import LoraConfig
from tokenloom.api.model_info import ModelInfo
from tokenloom.api.request import Request
from tokenloom.bindings.dynamo.migration import original_prompt_len
from tokenloom.bindings.dynamo.protocol import DynamoRequest, GuidedDecoding
from tokenloom.text.generation_config import FIELDS
from tokenloom.text.params import SamplingParams
from tokenloom.text.requests import Overrides, make_request
from tokenloom.text.tokenizer import Tokenizer

SAMPLING_FIELDS = *FIELDS, "presence_penalty", "frequency_penalty"


@dataclass(frozen=True)
class RequestBuilder:
    """Makes the requests of one worker."""

    tokenizer: Tokenizer
    model: ModelInfo
    defaults: dict[str, Any]  # fields of SamplingParams, for what a request leaves unset
    adapters: dict[str, int]  # task ids by name

    def build(self, given: DynamoRequest) -> Request:
        """Returns the executor's request, or raises InvalidArgumentError with the name of the field at fault."""
        _refuse_unbuilt(given)
        request = make_request(
            self.tokenizer,
            self.model,
            given.token_ids,
            self._params(given),
            streaming=True,
            lora=self._adapter(given),
            overrides=Overrides(bad_words=given.extra_args.sampling_options.bad_words_token_ids),
        )
        request.sampling_config.prompt_ignore_length = original_prompt_len(given)
        request.priority += given.routing.priority
        return request

    def _params(self, given: DynamoRequest) -> SamplingParams:
        sampling, stops, guide = given.sampling_options, given.stop_conditions, given.sampling_options.guided_decoding
        chosen = {name: value for name in SAMPLING_FIELDS if (value := getattr(sampling, name)) is not None}
        end_ids = stops.stop_token_ids + stops.stop_token_ids_visible + stops.stop_token_ids_hidden
        return SamplingParams(
            max_tokens=stops.max_tokens,
            min_tokens=stops.min_tokens,
            ignore_eos=stops.ignore_eos,
            stop_token_ids=end_ids + ([] if stops.ignore_eos else given.eos_token_ids),
            n=sampling.n,
            seed=sampling.seed and sampling.seed % 2**64,  # Dynamo's is signed
            logprobs=given.output_options.logprobs,
            prompt_logprobs=given.output_options.prompt_logprobs,
            allowed_token_ids=given.extra_args.sampling_options.allowed_token_ids,
            cache_salt=given.cache_salt,
            **self.defaults | chosen | (_guide_fields(guide) if guide else {}),
        )

    def _adapter(self, given: DynamoRequest) -> LoraConfig | None:
        if (name := given.routing.lora_name) and name not in self.adapters:
            raise InvalidArgumentError(f"lora_name={name!r}: this worker has no such adapter")
        task_id = self.adapters.get(name or given.model)
        return None if task_id is None else LoraConfig(task_id)


def _guide_fields(guide: GuidedDecoding) -> dict[str, Any]:
    return {
        "guided_json": guide.json,
        "guided_regex": guide.regex,
        "guided_choice": guide.choice,
        "guided_grammar": guide.grammar,
    }


def _refuse_unbuilt(given: DynamoRequest) -> None:
    """Raises for the fields of which only some values are obeyed."""
    sampling = given.sampling_options
    if sampling.best_of not in (None, sampling.n):
        raise UnsupportedError(f"best_of={sampling.best_of}: it must equal n={sampling.n}")
    if sampling.use_beam_search:
        raise UnsupportedError("use_beam_search=True: Tokenloom's worker does not search beams")
    if sampling.guided_decoding and (given.require_reasoning or given.extra_args.reasoning_ended is False):
        raise UnsupportedError("require_reasoning: a guide holds from the first token, so turn thinking off")
    if "routed_experts" in given.extra_args.nvext.extra_fields:
        raise UnsupportedError("nvext.extra_fields has 'routed_experts', which Tokenloom's worker does not report")
