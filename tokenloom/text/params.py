"""`SamplingParams`, the settings of a generation."""

from typing import Annotated, Any

from msgspec import Meta, structs

from tokenloom.api.config import BeamWidth
from tokenloom.api.enums import GuideType
from tokenloom.api.request import NumSequences, NumTopLogProbs
from tokenloom.api.validation import INT32_MAX, Count, Factor, Finite, NonNegative, PositiveShare, Share, Validated

GUIDES = {
    "guided_json": GuideType.JSON_SCHEMA,
    "guided_regex": GuideType.REGEX,
    "guided_grammar": GuideType.EBNF_GRAMMAR,
    "guided_choice": GuideType.EBNF_GRAMMAR,
}

Word = Annotated[str, Meta(min_length=1)]


class SamplingParams(Validated):
    """Says how to sample, when to stop and what to report. Names and meanings are vLLM's."""

    max_tokens: Annotated[int, Meta(ge=1)] | None = 16  # None runs to the model's limit
    temperature: NonNegative = 1.0  # 0 is greedy
    top_k: Annotated[int, Meta(ge=-1, le=INT32_MAX)] = 0  # 0 and -1 keep all
    top_p: PositiveShare = 1.0
    min_p: Share = 0.0
    seed: int | None = None
    n: NumSequences = 1
    repetition_penalty: Factor = 1.0  # counts the prompt too
    presence_penalty: Finite = 0.0  # this and the next count the output only
    frequency_penalty: Finite = 0.0
    stop: Word | list[Word] | None = None
    stop_token_ids: list[int] | None = None
    bad_words: list[Word] | None = None
    min_tokens: Count = 0
    ignore_eos: bool = False
    logprobs: NumTopLogProbs | None = None  # how many of the likeliest tokens to report beside the chosen one
    prompt_logprobs: NumTopLogProbs | None = None
    beam_width: BeamWidth = 1  # above 1, a beam search that returns its best `n`
    length_penalty: NonNegative = 1.0
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    detokenize: bool = True
    logit_bias: dict[int, Finite] | None = None  # by token id
    guided_json: dict[str, Any] | str | None = None  # a JSON schema
    guided_regex: str | None = None
    guided_grammar: str | None = None  # GBNF or Lark
    guided_choice: Annotated[list[str], Meta(min_length=1)] | None = None
    allowed_token_ids: Annotated[list[int], Meta(min_length=1)] | None = None  # all others are banned, even EOS
    cache_salt: Word | None = None  # cached prefixes are shared only among requests with the same salt

    def __post_init__(self) -> None:
        self._check_uint64("seed")
        if 1 < self.beam_width < self.n:
            raise self.invalid("n", f"more than beam_width={self.beam_width}")
        if self.beam_width > 1 and self.stop and self.min_tokens:
            raise self.invalid("min_tokens", "it cannot hold off the stop strings of a beam search")
        if self.stop and not self.detokenize:
            raise self.invalid("stop", "strings cannot be matched with detokenize=False")
        guides = [name for name in GUIDES if getattr(self, name) is not None]
        if len(guides) > 1:
            raise self.invalid(guides[-1], f"does not go with {guides[0]}")
        if guides and self.beam_width > 1:
            raise self.invalid(guides[0], "does not go with beam_width")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise self.invalid("min_tokens", f"more than max_tokens={self.max_tokens}")

    @classmethod
    def _modernize(cls, kwargs: dict[str, Any]) -> None:
        """Puts TensorRT-LLM's `end_id` and `use_beam_search`, with its `best_of`, in these fields' terms."""
        if (end_id := kwargs.pop("end_id", None)) is not None and not kwargs.get("ignore_eos"):
            stops = cls._convert("stop_token_ids", kwargs.get("stop_token_ids")) or []
            kwargs |= {"ignore_eos": True, "stop_token_ids": stops + ([] if end_id == -1 else [end_id])}
        if kwargs.pop("use_beam_search", False):
            kwargs["beam_width"] = kwargs.pop("best_of", None) or kwargs.get("beam_width") or kwargs.get("n")
            if kwargs["beam_width"] in (None, 1):  # a lone beam is greedy
                kwargs["temperature"] = 0

    @classmethod
    def _convert(cls, name: str, value: Any) -> Any:
        """Returns a field's value. None stands for the default, except in `max_tokens`."""
        is_unset = value is None and name != "max_tokens"
        return super()._convert(name, _DEFAULTS.get(name) if is_unset else value)

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


_DEFAULTS = {field.name: field.default for field in structs.fields(SamplingParams)}
