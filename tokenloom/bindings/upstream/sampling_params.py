"""The `SamplingParams` of `tensorrt_llm`, with what goes into it."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar

from msgspec import Meta

from tokenloom.api.config import BeamWidth
from tokenloom.api.request import NumSequences, NumTopLogProbs, Request
from tokenloom.api.validation import INT32_MAX, Count, Factor, Finite, NonNegative, Positive, Share, Validated
from tokenloom.bindings.upstream.refusals import drop_unless_set
from tokenloom.text import params as text_params
from tokenloom.text.greedy import apply_llmapi_rule
from tokenloom.text.params import Word
from tokenloom.text.tokenizer import Tokenizer

__all__ = ["BatchedLogitsProcessor", "GuidedDecodingParams", "LogitsProcessor", "SamplingParams"]

# Fields that go straight into the executor's configs, where they have TensorRT-LLM's meaning.
SAMPLING_FIELDS = (
    *("top_p_min", "top_p_reset_ids", "top_p_decay", "no_repeat_ngram_size", "presence_penalty", "frequency_penalty"),
    *("prompt_ignore_length", "length_penalty", "early_stopping", "beam_search_diversity_rate"),
)
OUTPUT_FIELDS = "return_context_logits", "return_generation_logits", "return_perf_metrics"
REFUSED = "beam_width_array", "return_encoder_output", "additional_model_outputs", "lookahead_config"


class LogitsProcessor:
    """The base of a callable that edits a request's logits in place. It is called as the executor's callbacks are."""


class BatchedLogitsProcessor:
    """The base of a callable that edits the logits of several requests in one call."""


class GuidedDecodingParams(Validated):
    """Holds one guide."""

    json: Any = None  # a schema: its text, a dict, or a pydantic model
    regex: str | None = None
    grammar: str | None = None
    json_object: bool = False
    structural_tag: str | None = None

    _unbuilt = ("structural_tag",)

    def as_fields(self) -> dict[str, Any]:
        """Returns the guides that are set, as fields of Tokenloom's SamplingParams."""
        self.refuse_unbuilt()
        if self.json_object and self.json is not None:
            raise self.invalid("json_object", "does not go with json")
        schema = self.json.model_json_schema() if hasattr(self.json, "model_json_schema") else self.json
        schema = {"type": "object"} if self.json_object else schema
        guides = {"guided_json": schema, "guided_regex": self.regex, "guided_grammar": self.grammar}
        return {name: guide for name, guide in guides.items() if guide is not None}


class SamplingParams(Validated):
    """Says how to sample, with TensorRT-LLM's names and defaults. It has the fields of Tokenloom's own too.

    With no temperature, top-k or top-p, decoding is greedy. Penalties count the prompt, and follow the temperature.
    """

    max_tokens: Annotated[int, Meta(ge=1)] | None = 32
    temperature: NonNegative | None = None
    top_k: Annotated[int, Meta(ge=-1, le=INT32_MAX)] | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    seed: int | None = None
    n: NumSequences = 1
    repetition_penalty: Factor | None = None
    presence_penalty: Finite | None = None
    frequency_penalty: Finite | None = None
    stop: Word | list[Word] | None = None
    stop_token_ids: list[int] | None = None
    bad_words: list[Word] | None = None
    min_tokens: Count | None = None
    ignore_eos: bool = False
    logprobs: NumTopLogProbs | bool | None = None
    prompt_logprobs: NumTopLogProbs | bool | None = None
    beam_width: BeamWidth = 1
    length_penalty: NonNegative | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    detokenize: bool = True
    logit_bias: dict[int, Finite] | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_grammar: str | None = None
    guided_choice: list[str] | None = None
    allowed_token_ids: list[int] | None = None
    cache_salt: Word | None = None

    end_id: int | None = None  # in the place of the model's EOS ids; -1 is none
    pad_id: int | None = None
    bad: Word | list[Word] | None = None  # banned as they are spelled, unlike `bad_words`
    bad_token_ids: list[int] | None = None
    embedding_bias: Any = None
    logits_processor: Any = None  # a callable, or a list of them
    apply_batched_logits_processor: bool = False
    best_of: NumSequences | None = None  # the beam width, or the samples of which the likeliest `n` are kept
    use_beam_search: bool = False
    top_p_min: Share | None = None
    top_p_reset_ids: Count | None = None
    top_p_decay: Share | None = None
    beam_search_diversity_rate: NonNegative | None = None
    early_stopping: Count | bool | None = None
    no_repeat_ngram_size: Count | None = None
    prompt_ignore_length: Count | None = None
    guided_decoding: GuidedDecodingParams | None = None
    return_log_probs: bool = False
    return_context_logits: bool = False
    return_generation_logits: bool = False
    return_perf_metrics: bool = False
    exclude_input_from_output: bool = True
    add_special_tokens: bool = True
    truncate_prompt_tokens: Positive | None = None  # keeps the last ones
    spaces_between_special_tokens: bool = True

    _renamed: ClassVar = {
        "max_new_tokens": "max_tokens",
        "random_seed": "seed",
        "min_length": "min_tokens",
        "num_return_sequences": "n",
    }

    def __post_init__(self) -> None:
        if not all(map(callable, self._processors)):
            raise self.invalid("logits_processor", "expected a callable, or a list of them")
        if not self.exclude_input_from_output:
            raise self.unsupported("exclude_input_from_output")
        if self.embedding_bias is not None and (self.logit_bias or self.allowed_token_ids):
            raise self.invalid("embedding_bias", "does not go with logit_bias or allowed_token_ids")

    @property
    def picks_best(self) -> bool:
        """Whether more samples are drawn than returned."""
        return not self.use_beam_search and self.beam_width == 1 and (self.best_of or 0) > self.n

    @property
    def asks_for_logprobs(self) -> bool:
        return self.return_log_probs or _count(self.logprobs) is not None

    def for_text_layer(self) -> text_params.SamplingParams:
        """Returns all that Tokenloom's own params can say. `complete` puts the rest into their request."""
        if self.best_of and self.best_of < self.n:
            raise self.invalid("best_of", f"less than n={self.n}")
        shared = (name for name in text_params.SamplingParams.__struct_fields__ if name not in SAMPLING_FIELDS)
        fields = {name: getattr(self, name) for name in shared}
        fields |= {"logprobs": _count(self.logprobs), "prompt_logprobs": _count(self.prompt_logprobs)}
        if self.use_beam_search:
            fields |= {"use_beam_search": True, "best_of": self.best_of or max(self.n, self.beam_width)}
        if self.picks_best:
            fields["n"] = self.best_of
        if self.picks_best or self.return_log_probs:
            fields["logprobs"] = fields["logprobs"] or 0
        for name, guide in (self.guided_decoding.as_fields() if self.guided_decoding else {}).items():
            if fields[name] is not None:
                raise self.invalid(name, "does not go with guided_decoding")
            fields[name] = guide
        return text_params.SamplingParams(**apply_llmapi_rule(fields))

    def complete(self, request: Request, tokenizer: Tokenizer) -> None:
        """Sets what `for_text_layer` has left out."""
        for config, names in (request.sampling_config, SAMPLING_FIELDS), (request.output_config, OUTPUT_FIELDS):
            for name in names:
                setattr(config, name, getattr(self, name))
        if self.end_id is not None and not self.ignore_eos:
            request.end_id = [token for token in (self.end_id, *(self.stop_token_ids or ())) if token != -1]
        words = [tokenizer.encode_plainly(x) for x in ([self.bad] if isinstance(self.bad, str) else self.bad or [])]
        request.bad_words = [*(request.bad_words or ()), *filter(None, words), *([x] for x in self.bad_token_ids or ())]
        if self.embedding_bias is not None:
            request.embedding_bias = self.embedding_bias
        if self._processors:
            request.logits_post_processor = in_turn(self._processors)
        if self.apply_batched_logits_processor:
            request.logits_post_processor_name = Request.BATCHED_POST_PROCESSOR_NAME

    @classmethod
    def _modernize(cls, kwargs: dict[str, Any]) -> None:
        drop_unless_set(kwargs, REFUSED)

    @property
    def _processors(self) -> list[Any]:
        given = self.logits_processor
        return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def in_turn(processors: list[Callable[..., Any]]) -> Callable[..., None]:
    """Returns a callback that calls each processor. These expect None, not 0, where there is no CUDA stream."""

    def callback(request_id: Any, logits: Any, token_ids: Any, stream: int, client_id: Any) -> None:
        for processor in processors:
            processor(request_id, logits, token_ids, stream or None, client_id)

    return callback


def _count(logprobs: int | bool | None) -> int | None:
    """Returns how many of the likeliest tokens to report. True is one, and False no log probs at all."""
    return None if logprobs is None or logprobs is False else int(logprobs)
