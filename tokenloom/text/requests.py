"""The request builder. Every way in for text makes the executor's request here, from a prompt and SamplingParams."""

import hashlib
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from tokenloom.api.extensions import ExternalDraftTokensConfig, GuidedDecodingParams, LoraConfig
from tokenloom.api.model_info import ModelInfo
from tokenloom.api.request import KvCacheRetentionConfig, OutputConfig, Request, SamplingConfig
from tokenloom.api.validation import FLOAT32_MAX, describe_bad_token_id
from tokenloom.executor.intake import MIN_TEMPERATURE
from tokenloom.messages.decoding import ends_with
from tokenloom.text.chat.prompt import ChatPrompt
from tokenloom.text.guides import guided_decoding_params
from tokenloom.text.params import SamplingParams
from tokenloom.text.prompts import continues_prompt, decoder_input, request_for
from tokenloom.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Overrides:
    """Holds what a protocol states in the executor's own terms, because SamplingParams has no words for it.

    Each field that is not None takes the place of what the params or the model would give.
    """

    sampling_config: SamplingConfig | None = None
    start_id: int | None = None  # the decoder's first token, where the model has an encoder
    end_id: int | None = None
    bad_words: list[list[int]] | None = None
    stop_words: list[list[int]] | None = None
    chat: ChatPrompt | None = None  # which brings its own guide, and further tokens that count as EOS
    decoder_input: list[int] | None = None  # all the decoder's first tokens, in place of `start_id`
    embedding_bias: Any = None
    guide: GuidedDecodingParams | None = None
    lora: LoraConfig | None = None
    draft: ExternalDraftTokensConfig | None = None
    retention: KvCacheRetentionConfig | None = None
    output_config: OutputConfig | None = None  # it must exclude the input; each update then has its `result`


NO_OVERRIDES = Overrides()


def make_request(
    tokenizer: Tokenizer,
    model: ModelInfo,
    prompt: list[int],
    params: SamplingParams,
    *,
    streaming: bool,
    lora: LoraConfig | None = None,
    overrides: Overrides = NO_OVERRIDES,
) -> Request:
    """Returns the executor's request for a prompt.

    One with stop strings is streamed even if `streaming` is false, since the caller matches those as the text comes.
    A beam search gets them as stop words instead.
    """
    if params.prompt_logprobs is not None and not continues_prompt(model):
        raise params.invalid("prompt_logprobs", "the prompt goes to an encoder, which predicts nothing")
    has_beams = params.beam_width > 1
    chat, bias = overrides.chat, overrides.embedding_bias
    eos_ids = _chat_eos_ids(chat, model) if chat else model.eos_token_ids
    request = request_for(
        model,
        prompt,
        params.max_tokens or model.max_seq_len,
        start_id=overrides.start_id,
        streaming=streaming or (bool(params.stop) and not has_beams),
        sampling_config=overrides.sampling_config or _sampling_config(params, len(decoder_input(model, prompt))),
        output_config=overrides.output_config or _output_config(params),
        end_id=_end_ids(params, eos_ids) if overrides.end_id is None else overrides.end_id,
        bad_words=_bad_words(tokenizer, params) if overrides.bad_words is None else overrides.bad_words,
        stop_words=overrides.stop_words,
        embedding_bias=_bias(params, model.vocab_size) if bias is None else bias,
        guided_decoding_params=chat.guide if chat else overrides.guide or guided_decoding_params(params),
        lora_config=overrides.lora or lora,
        external_draft_tokens_config=overrides.draft,
        kv_cache_retention_config=overrides.retention,
        cache_salt_id=_salt_id(params.cache_salt),
    )
    if overrides.decoder_input:
        request = replace(request, input_token_ids=overrides.decoder_input)
    if has_beams and overrides.stop_words is None:
        request.stop_words = _stop_words(tokenizer, params.stop_strings, request.input_token_ids)
    return request


def _output_config(params: SamplingParams) -> OutputConfig:
    return OutputConfig(
        exclude_input_from_output=True,
        return_log_probs=params.logprobs is not None,
        return_prompt_log_probs=params.prompt_logprobs is not None,
        top_log_probs=max(params.logprobs or 0, params.prompt_logprobs or 0),
    )


def _chat_eos_ids(chat: ChatPrompt, model: ModelInfo) -> list[int]:
    """Returns the model's EOS ids, and those that end a turn, as far as the model can write them."""
    return list(dict.fromkeys([*model.eos_token_ids, *(token for token in chat.end_ids if token < model.vocab_size)]))


def _end_ids(params: SamplingParams, eos_ids: list[int]) -> list[int]:
    return ([] if params.ignore_eos else eos_ids) + (params.stop_token_ids or [])


def _bad_words(tokenizer: Tokenizer, params: SamplingParams) -> list[list[int]]:
    return [ids for word in params.bad_words or [] for ids in tokenizer.spellings(word)]


def _bias(params: SamplingParams, vocab_size: int) -> Any:
    """Returns the embedding bias: a dict by token id, or a vector if only some tokens are allowed."""
    for name in "logit_bias", "allowed_token_ids":
        if fault := describe_bad_token_id(getattr(params, name), vocab_size):
            raise params.invalid(name, f"it {fault}")
    if params.allowed_token_ids is None:
        return params.logit_bias or None
    import numpy as np

    bias, given = np.full(vocab_size, -np.inf, np.float32), params.logit_bias or {}
    bias[params.allowed_token_ids] = 0
    bias[list(given)] += np.array(list(given.values()), np.float32)
    return bias


def _salt_id(salt: str | None) -> int | None:
    return None if salt is None else int.from_bytes(hashlib.sha256(salt.encode(errors="surrogatepass")).digest()[:8])


def _stop_words(tokenizer: Tokenizer, stops: list[str], prompt: list[int]) -> list[list[int]]:
    """Returns the usual tokens of each stop string, for a beam search.

    The worker ranks the beams, and it sees tokens, not text. A word whose start is the end of the prompt is left out,
    because the worker would match it across the border between prompt and output.
    """
    words = [ids for stop in stops for ids in tokenizer.spellings(stop) if stop in tokenizer.decode(ids, False)]
    return [ids for ids in words if not any(ends_with(prompt, ids[:length]) for length in range(1, len(ids)))]


def _sampling_config(params: SamplingParams, prompt_len: int) -> SamplingConfig:
    # The executor subtracts penalties after dividing by the temperature, and vLLM before.
    divisor = params.temperature if params.temperature >= MIN_TEMPERATURE else 1.0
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
