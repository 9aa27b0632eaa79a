"""Does the work of `tokenloom check`: it compares a model with transformers and with itself, and times it."""

import logging
import random
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tokenloom.api.config import ExecutorConfig
from tokenloom.api.errors import ModelError
from tokenloom.api.model_info import ModelInfo
from tokenloom.api.request import OutputConfig, Request, SamplingConfig
from tokenloom.executor.executor import Executor
from tokenloom.messages.identity import ModelIdentity
from tokenloom.text.prompts import request_for

if TYPE_CHECKING:
    from torch import Tensor, nn

logger = logging.getLogger("tokenloom")

FLOAT32_LIMIT = 1e-3
PROMPT_LENGTHS = (300, 1, 17, 64)  # the first is longer than one split of attention on a GPU
NUM_NEW = 24
BATCH_SIZE, NUM_TIMED = 16, 64


class Scored(NamedTuple):
    """Holds a finished request's tokens, prompt included, and the log probs that we gave them."""

    encoder_input: list[int] | None
    tokens: list[int]
    log_probs: list[float]  # of the last tokens: the output, and the prompt too if it was scored


@dataclass(frozen=True)
class Findings:
    """Holds what `examine` has found."""

    device: str
    dtype: str
    error: float  # the largest, in log probs, against transformers in float32
    limit: float
    unstable: list[str]  # the ways of running a request that changed its bits
    single_speed: float  # tokens a second
    batch_speed: float
    kernels: str
    model_impl: str

    @property
    def is_right(self) -> bool:
        return self.error <= self.limit

    @property
    def promises_bits(self) -> bool:
        return _has_invariant_mode(self.kernels, self.model_impl)

    @property
    def has_passed(self) -> bool:
        return self.is_right and not (self.unstable and self.promises_bits)


def examine(model: str, config: ExecutorConfig) -> Findings | None:
    """Checks that the model is right and reproducible here, and times it. Ranks that only follow return None.

    Prompts are random token ids, so no tokenizer is needed.
    """
    gguf_file = _inspect_weights(model, config.revision)
    if gguf_file and not config.activation_dtype and config.dtype in (None, "float32"):
        config = config.snapshot()
        config.activation_dtype = "float32"  # or they would be rounded to integers beside quantised weights
    with Executor(model, config) as executor:
        info = executor.model_info
        if is_leader := executor.can_enqueue_requests():
            scored = _run(executor, _requests(info, salt=0, scores_prompt=True))
            speeds = _speed(executor, 1), _speed(executor, BATCH_SIZE)

    invariant = config.snapshot()
    invariant.revision, invariant.max_num_tokens = info.commit, max(PROMPT_LENGTHS)
    invariant.batch_invariant = _has_invariant_mode(info.kernels, info.model_impl)
    invariant.model_impl = "native" if info.model_impl == "native" else "transformers"
    with Executor(model, invariant) as executor:
        if not is_leader:
            return None
        alone = [_run(executor, [request])[0] for request in _requests(info, salt=1)]
        # In reverse order the longest prompt comes last, gets only part of the first step, and so is chunked.
        others = {"crowded or chunked": _requests(info, salt=2), "reused": _requests(info, salt=1)}
        unstable = [way for way, requests in others.items() if _run(executor, requests[::-1])[::-1] != alone]

    logger.info("Running transformers")
    error, limit = compare(gguf_file or _folder(info), config.dtype or info.dtype, info.device, scored + alone)
    return Findings(info.device, info.dtype, error, limit, unstable, *speeds, info.kernels, info.model_impl)


def _inspect_weights(model: str, revision: str | None) -> str | None:
    """Returns the first file of a GGUF model, or None. It refuses any other checkpoint that is quantised."""
    from tokenloom.storage.identity import folder_of, is_labelled_quantized, pin  # which imports the hub's client

    if (identity := pin(model, revision, logger.info)).gguf:
        return str(folder_of(identity) / identity.gguf)
    if is_labelled_quantized(identity):
        raise ModelError(
            f"{model} is quantised, so transformers cannot give the log probs to compare with: "
            "check the model that it was made from"
        )
    return None


def _folder(info: ModelInfo) -> str:
    """Returns the folder of the loaded model, so that transformers reads the same commit."""
    from tokenloom.storage.identity import folder_of  # which imports the hub's client

    return str(folder_of(ModelIdentity(info.name, info.commit)))


def _has_invariant_mode(kernels: str, model_impl: str) -> bool:
    """Whether the same bits in any batch can be promised. Where torch computes, they cannot, and need not."""
    return kernels != "reference" and model_impl == "native"


def _request(info: ModelInfo, length: int, seed: int, max_tokens: int, **fields: Any) -> Request:
    prompt = random.Random(seed).choices(range(info.vocab_size), k=min(length, info.max_seq_len // 2))
    return request_for(info, prompt, max_tokens, **fields)


def _requests(info: ModelInfo, salt: int, scores_prompt: bool = False) -> list[Request]:
    """Returns the same greedy and seeded requests each time. They reuse cached blocks only under the same `salt`."""
    output = OutputConfig(return_log_probs=True, return_prompt_log_probs=scores_prompt)
    samplings = SamplingConfig(), SamplingConfig(top_p=0.9, seed=7)
    return [
        _request(info, length, i, NUM_NEW, sampling_config=samplings[i % 2], output_config=output, cache_salt_id=salt)
        for i, length in enumerate(PROMPT_LENGTHS)
    ]


def _run(executor: Executor, requests: list[Request]) -> list[Scored]:
    scored = []
    for request, (final,) in zip(requests, executor.await_responses(executor.enqueue_requests(requests)), strict=True):
        result = final.result
        known = [x for x in result.prompt_log_probs or [] if x is not None] + (result.log_probs or [[]])[0]
        scored.append(Scored(request.encoder_input_token_ids, result.output_token_ids[0], known))
    return scored


def _speed(executor: Executor, num_streams: int) -> float:
    """Returns how many tokens a second are generated for this many requests at once."""
    requests = [_request(executor.model_info, 8, 100 * num_streams + i, NUM_TIMED) for i in range(num_streams)]
    started_s, num_given = time.perf_counter(), sum(len(request.input_token_ids) for request in requests)
    return (sum(len(each.tokens) for each in _run(executor, requests)) - num_given) / (time.perf_counter() - started_s)


def compare(model: str, dtype: str, device: str, scored: list[Scored]) -> tuple[float, float]:
    """Returns our largest error in log probs and its limit, which in 16 bits is twice transformers' own error."""
    import torch

    exact = _transformers_log_probs(model, "float32", device, scored)
    error = (torch.tensor([x for each in scored for x in each.log_probs]) - exact).abs().max().item()
    if dtype == "float32":
        return error, FLOAT32_LIMIT
    return error, 2 * (_transformers_log_probs(model, dtype, device, scored) - exact).abs().max().item()


def _transformers_log_probs(model: str, dtype: str, device: str, scored: list[Scored]) -> "Tensor":
    """Returns the log probs that transformers gives our tokens.

    It does not generate its own, since a near tie would lead the two texts apart.
    """
    import torch

    reference = _reference_model(model, dtype, has_encoder=bool(scored[0].encoder_input))
    if device != "cpu":
        torch.cuda.empty_cache()
        if 1.1 * sum(weight.nbytes for weight in reference.parameters()) > torch.cuda.mem_get_info(device)[0]:
            device = "cpu"
    reference.to(device)
    parts = []
    with torch.inference_mode():
        for encoder_input, tokens, log_probs in scored:
            ids = torch.tensor(tokens, device=device)
            output = (
                reference(ids.new_tensor([encoder_input]), decoder_input_ids=ids[None])
                if encoder_input
                else reference(ids[None])
            )
            theirs = output.logits[0, :-1].float().log_softmax(1).gather(1, ids[1:, None])
            parts.append(theirs[-len(log_probs) :, 0].cpu())
    return torch.cat(parts)


def _reference_model(model: str, dtype: str, has_encoder: bool) -> "nn.Module":
    import transformers

    options: dict[str, Any] = {"attn_implementation": "eager", "experts_implementation": "eager"}
    if Path(model).is_file():
        from tokenloom.cli.gguf_reference import load_reference  # which needs the extra "gguf"

        return load_reference(Path(model), dtype, **options)
    config = transformers.AutoConfig.from_pretrained(model, trust_remote_code=False)
    is_multimodal = hasattr(config, "text_config") and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    decoder = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    kind = transformers.AutoModelForSeq2SeqLM if has_encoder else decoder
    reference: nn.Module = kind.from_pretrained(model, dtype=dtype, trust_remote_code=False, **options)
    return reference
