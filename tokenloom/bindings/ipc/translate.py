"""Converts between the API's requests, results and errors, and the protocol's frames."""

import operator
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, cast, get_args

from tokenloom.api.enums import FinishReason, GuideType
from tokenloom.api.errors import (
    InvalidArgumentError,
    QueueFullError,
    TokenloomError,
    UnsupportedError,
    WorkerError,
)
from tokenloom.api.extensions import ExternalDraftTokensConfig, GuidedDecodingParams, LoraConfig
from tokenloom.api.model_info import ModelInfo
from tokenloom.api.pooling import PoolingConfig
from tokenloom.api.request import OutputConfig, Request, SamplingConfig
from tokenloom.api.response import Refusal, Result
from tokenloom.api.validation import Validated
from tokenloom.bindings.ipc.frames import Error, ErrorKind, Failed, Guide, Outcome, Reason, Submission, Token, Welcome
from tokenloom.bindings.ipc.framing import ProtocolError

MAX_WORD_TOKENS = 4096
ERRORS: dict[ErrorKind, type[TokenloomError]] = {
    "protocol": ProtocolError,
    "unsupported": UnsupportedError,
    "invalid": InvalidArgumentError,
    "overloaded": QueueFullError,
    "unavailable": WorkerError,
}
NO_KV_EVENTS = (
    "This server sends no KV cache events, since they would show other clients' tokens: "
    "start it with --kv-events, or give IpcServer kv_events=True"
)
REASONS: dict[FinishReason, Reason] = dict(zip(FinishReason, get_args(Reason), strict=True))
REASONS_BY_NAME = {name: reason for reason, name in REASONS.items()}

_REQUEST_FIELDS = [name for name in Submission.__struct_fields__ if name in Request.__struct_fields__]
_MODEL_FIELDS = [name for name in Welcome.__struct_fields__ if name in ModelInfo.__struct_fields__]
_RESULT_FIELDS = Outcome.__struct_fields__[2:]
_read_result = operator.attrgetter(*_RESULT_FIELDS)
_read_before_log_probs = operator.attrgetter(*_RESULT_FIELDS[: _RESULT_FIELDS.index("log_probs")])


def to_welcome(model: ModelInfo, **of_server: Any) -> Welcome:
    """Returns the reply to a hello. The keywords are its fields that describe the server, and not the model."""
    return Welcome(model=model.name, **{name: getattr(model, name) for name in _MODEL_FIELDS}, **of_server)


def to_model_info(welcome: Welcome) -> ModelInfo:
    fields = {name: getattr(welcome, name) for name in _MODEL_FIELDS}
    fields["kernels"] = welcome.kernels or welcome.device.partition(":")[0]  # an older server does not say
    return ModelInfo(name=welcome.model, **fields)


def to_error(error: TokenloomError) -> Error:
    return Error(next((name for name, kind in ERRORS.items() if isinstance(error, kind)), "unavailable"), str(error))


def to_message(failed: Failed) -> str:
    """Returns the error message of a response, marked as the server's own was."""
    return Refusal(failed.message) if failed.is_refusal else failed.message


def to_request(given: Submission) -> Request:
    """Returns the request that a client has submitted, or raises if it asks for what IPC cannot carry."""
    for name in "bad_words", "stop_words":  # every step tries them all, and would keep the other clients waiting
        if (count := sum(map(len, getattr(given, name) or ()))) > MAX_WORD_TOKENS:
            raise InvalidArgumentError(f"{name} has {count} tokens in all; the limit is {MAX_WORD_TOKENS}")
    sampling, output = (
        _config_from(SamplingConfig, "sampling", given.sampling),
        _config_from(OutputConfig, "output", given.output),
    )
    fields = {name: getattr(given, name) for name in _REQUEST_FIELDS}
    if given.draft_tokens:
        fields["external_draft_tokens_config"] = ExternalDraftTokensConfig(given.draft_tokens)
    if given.guide:
        fields["guided_decoding_params"] = GuidedDecodingParams(GuideType[given.guide.kind.upper()], given.guide.text)
    if given.lora_task_id is not None:
        fields["lora_config"] = LoraConfig(given.lora_task_id)
    if given.pooling is not None:
        if given.reply == "tokens":
            raise InvalidArgumentError('pooling gives no tokens, so it needs reply="results" or "final"')
        fields["pooling_config"] = _config_from(PoolingConfig, "pooling", given.pooling)
    request = Request(**fields, streaming=given.reply != "final", sampling_config=sampling, output_config=output)
    for name in "return_context_logits", "return_generation_logits", "return_encoder_output":
        if getattr(output, name):
            raise UnsupportedError(f"output.{name}=True: tensors are not sent over IPC")
    if given.reply == "tokens" and (sampling.beam_width > 1 or given.return_all_generated_tokens):
        name = f"beam_width={sampling.beam_width}" if sampling.beam_width > 1 else "return_all_generated_tokens=True"
        raise InvalidArgumentError(f'{name}: that gives whole sequences, so it needs reply="results" or "final"')
    return request


def to_submission(request_id: int, request: Request, server: Welcome) -> Submission:
    """Returns a request as the client sends it, or raises if it has an option that IPC cannot carry."""
    for name in "logits_post_processor", "kv_cache_retention_config":
        if getattr(request, name) is not None:
            raise UnsupportedError(f"Request.{name} is not sent over IPC")
    fields = {name: getattr(request, name) for name in _REQUEST_FIELDS}
    if request.external_draft_tokens_config:
        fields["draft_tokens"] = request.external_draft_tokens_config.tokens
    if guidance := request.guided_decoding_params:
        fields["guide"] = Guide(cast(Any, guidance.guide_type.name.lower()), guidance.guide)
    if lora := request.lora_config:
        if lora.path is not None or lora.weights is not None:
            raise UnsupportedError("LoraConfig.path and weights are not sent over IPC: give the task_id alone")
        fields["lora_task_id"] = lora.task_id
    if request.pooling_config:
        if "pooling" not in server.extensions:
            raise UnsupportedError("pooling_config is set, and this server's release gives no embeddings or scores")
        fields["pooling"] = _changed_fields(request.pooling_config)
    if isinstance(request.end_id, int):
        fields["end_id"] = [] if request.end_id == -1 else [request.end_id]
    if isinstance(request.allotted_time_ms, timedelta):
        fields["allotted_time_ms"] = max(0.0, 1000 * request.allotted_time_ms.total_seconds())
    if isinstance(bias := request.embedding_bias, Mapping):
        if "sparse_bias" not in server.extensions:
            raise UnsupportedError("embedding_bias is a dict, and this server's release takes only a vector")
        fields["embedding_bias"] = {operator.index(token): float(value) for token, value in bias.items()}
    elif bias is not None:
        fields["embedding_bias"] = list(map(float, bias.tolist() if hasattr(bias, "tolist") else bias))
    sampling, output = _changed_fields(request.sampling_config), _changed_fields(request.output_config)
    if request.num_return_sequences > 1:
        sampling.setdefault("num_return_sequences", request.num_return_sequences)
    fields["incremental"] = has_log_probs(request) and "incremental" in server.extensions
    reply = "results" if request.streaming else "final"
    return Submission(request_id, reply=reply, sampling=sampling, output=output, **fields)  # type: ignore[arg-type]


def has_log_probs(request: Request) -> bool:
    wanted = request.output_config
    return wanted.return_log_probs or wanted.top_log_probs > 0 or wanted.return_prompt_log_probs


def to_outcome(request_id: int, result: Result) -> Outcome:
    return Outcome(request_id, [REASONS[reason] for reason in result.finish_reasons], *_read_result(result))


def to_outcome_without_log_probs(request_id: int, result: Result) -> Outcome:
    outcome = Outcome(request_id, [REASONS[x] for x in result.finish_reasons], *_read_before_log_probs(result))
    outcome.request_perf_metrics, outcome.pooled_output = result.request_perf_metrics, result.pooled_output
    outcome.avg_decoded_tokens_per_iter = result.avg_decoded_tokens_per_iter
    return outcome


def to_result(outcome: Outcome) -> Result:
    fields = dict(zip(_RESULT_FIELDS, _read_result(outcome), strict=True))
    return Result(finish_reasons=[REASONS_BY_NAME[name] for name in outcome.finish_reasons], **fields)


def to_token(request_id: int, result: Result, *, is_first: bool) -> Token:
    """Returns the `token` event for a streamed result. The end token, which a result keeps apart, is its token too."""
    frame = Token(request_id, None, None, result.sequence_index, REASONS[result.finish_reasons[0]], result.is_final)
    if end := result.end_tokens[0]:
        frame.token, top = end.token_id, end.top_log_probs
        frame.log_prob = end.log_prob if result.cum_log_probs else None
    elif result.output_token_ids[0]:
        (frame.token,) = result.output_token_ids[0]
        log_probs, tops = result.log_probs_from(-1)
        frame.log_prob, top = log_probs[0] if log_probs else None, tops[0] if tops else None
    else:
        return frame
    frame.top_log_probs = list(top.items()) if top else None
    frame.prompt_log_probs = result.prompt_log_probs if is_first else None
    return frame


def _config_from(kind: Any, name: str, fields: dict[str, Any]) -> Any:
    """Returns a config of the class `kind` with these fields. `name` is the map's name in the frame."""
    if unknown := fields.keys() - set(kind.__struct_fields__):
        raise InvalidArgumentError(f"{name} has no field {min(unknown)[:100]!r}")
    return kind(**fields)


def _changed_fields(config: Validated) -> dict[str, Any]:
    """Returns the fields of a config that differ from their defaults."""
    pairs = zip(config.__struct_fields__, config.__struct_defaults__, strict=True)
    return {name: value for name, default in pairs if (value := getattr(config, name)) not in (default, [])}
