"""The executor's request for a prompt and its SamplingParams."""

import json
from array import array

from tokenloom.api.extensions import GuidedDecodingParams, LoraConfig
from tokenloom.api.model_info import ModelInfo
from tokenloom.api.request import OutputConfig, Request, SamplingConfig
from tokenloom.api.validation import FLOAT32_MAX, describe_bad_token_id
from tokenloom.executor.intake import COLDEST
from tokenloom.messages.decoding import ends_with
from tokenloom.text.params import GUIDES, SamplingParams
from tokenloom.text.tokenizer import Codec


def make_request(
    codec: Codec, model: ModelInfo, prompt: list[int], params: SamplingParams, streaming: bool, lora: LoraConfig | None
) -> Request:
    source, has_beams = None, params.beam_width > 1
    if model.decoder_start_token_id is not None:
        if params.prompt_logprobs is not None:
            raise params.invalid("prompt_logprobs", "the prompt goes to an encoder, which predicts nothing")
        source, prompt = prompt, [model.decoder_start_token_id]
    request = Request(
        prompt,
        params.max_tokens or model.max_seq_len,
        streaming=streaming or (bool(params.stop) and not has_beams),
        sampling_config=_sampling_config(params, len(prompt)),
        output_config=OutputConfig(
            exclude_input_from_output=True,
            return_log_probs=params.logprobs is not None,
            return_prompt_log_probs=params.prompt_logprobs is not None,
            top_log_probs=max(params.logprobs or 0, params.prompt_logprobs or 0),
        ),
        end_id=([] if params.ignore_eos else model.eos_token_ids) + (params.stop_token_ids or []),
        bad_words=[ids for word in params.bad_words or [] for ids in codec.spellings(word)],
        embedding_bias=_bias(params, model.vocab_size),
        encoder_input_token_ids=source,
        guided_decoding_params=_guide(params),
        lora_config=lora,
    )
    if has_beams:
        request.stop_words = _stop_words(codec, params.stop_strings, request.input_token_ids)
    return request


def _guide(params: SamplingParams) -> GuidedDecodingParams | None:
    for name, kind in GUIDES.items():
        if (guide := getattr(params, name)) is not None:
            try:
                return GuidedDecodingParams(kind, guide if isinstance(guide, str) else json.dumps(guide))
            except (TypeError, ValueError, RecursionError) as error:
                raise params.invalid(name, str(error)) from None
    return None


def _bias(params: SamplingParams, vocab_size: int) -> "array[float] | None":
    if not params.logit_bias:
        return None
    if fault := describe_bad_token_id(params.logit_bias, vocab_size):
        raise params.invalid("logit_bias", f"it {fault}")
    bias = array("f", bytes(4 * vocab_size))
    for token, value in params.logit_bias.items():
        bias[token] = value
    return bias


def _stop_words(codec: Codec, stops: list[str], prompt: list[int]) -> list[list[int]]:
    """A search ranks its hypotheses in the worker, which can only know a stop string by its usual tokens.

    Those that the prompt has begun are left out: the worker would match them across its end.
    """
    words = [ids for stop in stops for ids in codec.spellings(stop) if stop in codec.decode(ids, False)]
    return [ids for ids in words if not any(ends_with(prompt, ids[:length]) for length in range(1, len(ids)))]


def _sampling_config(params: SamplingParams, prompt_len: int) -> SamplingConfig:
    # The executor subtracts penalties after dividing by the temperature, and vLLM before.
    divisor = params.temperature if params.temperature >= COLDEST else 1.0
    presence, frequency = (
        max(-FLOAT32_MAX, min(FLOAT32_MAX, penalty / divisor))
        for penalty in (params.presence_penalty, params.frequency_penalty)
    )
    return SamplingConfig(
        beam_width=params.beam_width,
        top_k=max(0, params.top_k),
        top_p=params.top_p,
        min_p=params.min_p,
        seed=params.seed,
        temperature=params.temperature,
        min_tokens=params.min_tokens,
        repetition_penalty=params.repetition_penalty,
        presence_penalty=presence,
        frequency_penalty=frequency,
        prompt_ignore_length=prompt_len,
        length_penalty=params.length_penalty,
        num_return_sequences=params.n,
    )
