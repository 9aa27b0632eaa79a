"""Checks a request against the model, fills in its defaults and makes a job of it."""

import secrets
import time
import warnings
from datetime import timedelta
from itertools import chain

from tokenloom.api.config import ExecutorConfig
from tokenloom.api.errors import InvalidRequestError, RequestError
from tokenloom.api.extensions import GuidedDecodingParams
from tokenloom.api.request import KvCacheRetentionConfig, Request, SamplingConfig
from tokenloom.api.validation import describe_bad_token_id
from tokenloom.executor.bias import sparse_bias
from tokenloom.executor.lora_registry import LoraRegistry, RegisteredAdapter
from tokenloom.executor.pooling import pooling_of
from tokenloom.messages.decoding import Beams, Bias, Decoding, Guide, OutputOptions, Pooling, Sampling, Stops
from tokenloom.messages.job import Job, Retention
from tokenloom.messages.limits import Limits

MIN_TEMPERATURE = 1e-5  # a lower temperature is taken for 0: it would overflow the logits and pick the same token
LAST_POSITION = 2**31
MAX_GUIDE_BYTES = 2**18
MAX_COMPOSED_GUIDE_BYTES = 2**20  # a chat's guide takes three or four times as much as its tools' schemas


class Intake:
    """Turns the requests of one executor into jobs for its scheduler."""

    def __init__(self, config: ExecutorConfig, limits: Limits) -> None:
        self._config, self._limits = config, limits
        self._warned: set[str] = set()
        self._adapters = LoraRegistry(limits.adapter_host_bytes)

    def register_adapter(self, request: Request) -> RegisteredAdapter | None:
        """Registers the request's LoRA adapter, if any, and returns it. Hold it while the request is open."""
        if request.lora_config and (self._limits.has_encoder or self._limits.model.is_encoder_only):
            raise RequestError("lora_config is set, and a model with an encoder takes no adapters")
        return self._adapters.register(request.lora_config) if request.lora_config else None

    def make_job(
        self, request_id: int, request: Request, has_callback: bool, adapter: RegisteredAdapter | None = None
    ) -> Job:
        """Validates a request and returns its job. A RequestError from here becomes the request's error response."""
        pooling = pooling_of(request, self._limits.model)
        max_len = self._max_len(request, pooling)
        self._check(request, max_len)
        self._warn_of_ignored(request.sampling_config)
        prompt, sampling, output = request.input_token_ids, request.sampling_config, request.output_config
        beams, bias = _beams(sampling), sparse_bias(request.embedding_bias, self._limits.model.vocab_size)
        decoding = Decoding(
            prompt_len=len(prompt),
            stops=self._stops(request, max_len),
            sampling=_sampling(sampling, request.bad_words or [], bias),
            output=self._output_options(request, has_callback, pooling),
            beams=beams,
            guide=guide_of(request.guided_decoding_params),
        )
        return Job(
            id=request_id,
            prompt=prompt,
            decoding=decoding,
            outputs={index: [] for index in range(1 if beams else num_returned(request))},
            call_id=request_id,
            encoder_input=request.encoder_input_token_ids or [],
            draft=_draft(request),
            lora_id=request.lora_config.task_id if request.lora_config else None,
            adapter_file=adapter.file if adapter else None,
            arrival_s=time.monotonic(),
            priority=request.priority,
            cache_salt=request.cache_salt_id,
            retention=_retention(request.kv_cache_retention_config, len(prompt)),
            wants_metrics=output.return_perf_metrics,
        )

    def _max_len(self, request: Request, pooling: Pooling | None) -> int:
        """Returns the most tokens that the request's prompt and output may have together.

        A sequence's last token is never computed, so a prompt that is only pooled or scored may fill the model.
        """
        is_scored = request.output_config.return_prompt_log_probs and request.sampling_config.beam_width == 1
        may_fill = pooling is not None or (is_scored and request.max_tokens == 1)
        return self._limits.model.max_seq_len + (1 if may_fill else 0)

    def _stops(self, request: Request, max_len: int) -> Stops:
        words: dict[int, list[list[int]]] = {}
        for *start, last in request.stop_words or []:
            words.setdefault(last, []).append(start)
        wanted_len = len(request.input_token_ids) + request.max_tokens
        return Stops(min(wanted_len, max_len), frozenset(self._end_ids(request)), words)

    def _output_options(self, request: Request, has_callback: bool, pooling: Pooling | None) -> OutputOptions:
        output, has_beams = request.output_config, request.sampling_config.beam_width > 1
        return OutputOptions(
            num_top=output.top_log_probs,
            generation_logits=output.return_generation_logits and not (has_beams and request.streaming),
            context_logits=output.return_context_logits,
            prompt_log_probs=output.return_prompt_log_probs,
            top_k_log_mass=self._config.normalize_log_probs and output.return_log_probs and not has_beams,
            encoder_output=output.return_encoder_output,
            callback=has_callback,
            pooling=pooling,
        )

    def _check(self, request: Request, max_len: int) -> None:
        """Raises RequestError if a length, the beam width or a token id is beyond what this executor takes."""
        limits, length = self._limits, len(request.input_token_ids)
        if length >= max_len:
            raise RequestError(
                f"Prompt length ({length}) exceeds maximum input length ({limits.model.max_seq_len - 1}), "
                "which the model, max_seq_len and the size of the KV cache set"
            )
        if length > limits.max_num_tokens and not self._config.enable_chunked_context:
            raise RequestError(
                f"Prompt length ({length}) exceeds max_num_tokens={limits.max_num_tokens}, "
                "and enable_chunked_context is off"
            )
        self._check_encoder_input(request)
        if (width := request.sampling_config.beam_width) > self._config.max_beam_width:
            raise RequestError(f"beam_width={width} is more than max_beam_width={self._config.max_beam_width}")
        for field, ids in {
            "input_token_ids": request.input_token_ids,
            "encoder_input_token_ids": request.encoder_input_token_ids,
            "external_draft_tokens_config": _draft(request),
            "end_id": self._end_ids(request),
            "stop_words": list(chain.from_iterable(request.stop_words or [])),
            "bad_words": list(chain.from_iterable(request.bad_words or [])),
            "top_p_reset_ids": [request.sampling_config.top_p_reset_ids or 0],
        }.items():
            if fault := describe_bad_token_id(ids, limits.model.vocab_size):
                raise RequestError(f"{field} {fault}")

    def _end_ids(self, request: Request) -> list[int]:
        """Returns the tokens that end the request. A guided one gets defaults, so it can end where its grammar does."""
        if (ids := _given_end_ids(request)) or not request.guided_decoding_params:
            return ids
        guidance = self._config.guided_decoding_config
        if ids := (guidance.stop_token_ids if guidance else None) or self._limits.model.eos_token_ids:
            return ids
        raise RequestError("guided_decoding_params needs an end_id, since this model names no EOS token")

    def _check_encoder_input(self, request: Request) -> None:
        limits, length = self._limits, len(request.encoder_input_token_ids or [])
        wants_output = request.output_config.return_encoder_output and not limits.model.is_encoder_only
        if not limits.has_encoder and (length or wants_output):
            name = "encoder_input_token_ids" if length else "return_encoder_output"
            raise RequestError(f"{name} is set, and this model has no encoder")
        if limits.has_encoder and not length:
            raise RequestError(
                "encoder_input_token_ids is empty: this model takes its input there, and in input_token_ids the start "
                f"of its output, which is usually [{limits.model.decoder_start_token_id}]"
            )
        if length > limits.model.max_seq_len:
            raise RequestError(
                f"encoder_input_token_ids has {length} tokens; max_seq_len and the size of the KV cache allow "
                f"{limits.model.max_seq_len}"
            )

    def _warn_of_ignored(self, config: SamplingConfig) -> None:
        """Warns of sampling options that will have no effect, once for each kind."""
        samples = (config.top_k or 0) > 1 or (config.top_p or 1) < 1
        is_shaped = config.temperature not in (None, 0, 1) or config.min_p
        if config.beam_width > 1 and (samples or config.min_p):
            message = "Beam search does not sample, so it ignores top_k, top_p and min_p"
        elif config.beam_width == 1 and _is_greedy_by_default(config) and is_shaped:
            message = "Without top_k or top_p, decoding is greedy whatever temperature and min_p say; top_p=1 samples"
        else:
            return
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=1)


def num_returned(request: Request) -> int:
    """Returns how many sequences or beams a request gets back.

    `SamplingConfig.num_return_sequences` comes first. The older field of `Request` counts only if it is above 1.
    """
    older = request.num_return_sequences if request.num_return_sequences > 1 else None
    return request.sampling_config.num_return_sequences or older or request.sampling_config.beam_width


def _given_end_ids(request: Request) -> list[int]:
    """Returns `end_id` as a list. As in TensorRT-LLM, -1 means that there is none."""
    if request.end_id is None or request.end_id == -1:
        return []
    return request.end_id if isinstance(request.end_id, list) else [request.end_id]


def guide_of(params: GuidedDecodingParams | None) -> Guide | None:
    """Validates the text of a guide, and returns it in the form that rank 0 takes."""
    if params is None:
        return None
    try:
        size = len((params.guide or "").encode())
    except UnicodeEncodeError as error:
        raise InvalidRequestError(
            f"guided_decoding_params holds {error.object[error.start]!a}, which is no character"
        ) from None
    guide = Guide(params.guide_type, params.guide or "")
    if size > (limit := MAX_COMPOSED_GUIDE_BYTES if guide.is_composed else MAX_GUIDE_BYTES):
        raise InvalidRequestError(f"guided_decoding_params: the guide has {size} bytes, and the limit is {limit}")
    return guide


def _draft(request: Request) -> list[int]:
    return request.external_draft_tokens_config.tokens if request.external_draft_tokens_config else []


def _is_greedy_by_default(config: SamplingConfig) -> bool:
    return not config.top_k and config.top_p is None


def _sampling(config: SamplingConfig, bad_words: list[list[int]], bias: Bias | None) -> Sampling:
    """Fills in the defaults of a sampling config. Every way of asking for greedy decoding becomes `top_k=1`."""
    temperature = 1.0 if config.temperature is None else config.temperature
    is_greedy = temperature < MIN_TEMPERATURE or _is_greedy_by_default(config) or config.beam_width > 1
    return Sampling(
        seed=secrets.randbits(64) if config.seed is None else config.seed,
        temperature=1.0 if temperature < MIN_TEMPERATURE else temperature,
        top_k=1 if is_greedy else config.top_k or 0,
        top_p=config.top_p or 1.0,
        top_p_decay=1.0 if is_greedy or config.top_k else config.top_p_decay or 1.0,
        top_p_min=config.top_p_min or 1e-6,
        top_p_reset_id=config.top_p_reset_ids,
        min_p=config.min_p or 0.0,
        repetition_penalty=config.repetition_penalty or 1.0,
        presence_penalty=config.presence_penalty or 0.0,
        frequency_penalty=config.frequency_penalty or 0.0,
        prompt_ignore_length=config.prompt_ignore_length or 0,
        min_tokens=config.min_tokens or 0,
        no_repeat_ngram_size=config.no_repeat_ngram_size or 0,
        bad_words=bad_words,
        bias=bias,
    )


def _beams(config: SamplingConfig) -> Beams | None:
    if config.beam_width == 1:
        return None
    early_stopping = 1 if config.early_stopping is None else int(config.early_stopping)
    return Beams(
        config.beam_width, config.length_penalty or 0.0, config.beam_search_diversity_rate or 0.0, early_stopping
    )


def _retention(config: KvCacheRetentionConfig | None, prompt_len: int) -> list[Retention]:
    """Returns the priorities of a request's blocks: those of its output, then of each range of its prompt."""

    def seconds(duration: timedelta | None) -> float | None:
        return None if duration is None else duration.total_seconds()

    if config is None:
        return []
    output = Retention(prompt_len, LAST_POSITION, config.decode_retention_priority, seconds(config.decode_duration_ms))
    return [output] + [
        Retention(tokens.token_start, tokens.token_end or prompt_len, tokens.priority, seconds(tokens.duration_ms))
        for tokens in config.token_range_retention_configs
    ]
