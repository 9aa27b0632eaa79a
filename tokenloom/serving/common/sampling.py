"""The fields that shape a generation, as OpenAI and vLLM name them. Completions and every kind of chat take them."""

from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct

from tokenloom.api.errors import InvalidArgumentError, UnsupportedError
from tokenloom.api.validation import refuse_if_set
from tokenloom.serving.common.service import Service
from tokenloom.text.guide_fields import Guide, ResponseFormat, StructuredOutputs, only_guide
from tokenloom.text.params import GUIDES, SamplingParams

MAX_BAD_WORDS, MAX_BAD_WORD_LENGTH = 1024, 128

Penalty = Annotated[float, Meta(ge=-2, le=2)]


class SamplingBody(Struct, kw_only=True):
    """Holds the fields that these calls share. As in vLLM, unknown ones are ignored."""

    model: str | None = None
    stream: bool | None = None

    # SamplingParams' own
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: Annotated[int, Meta(ge=-(2**63))] | None = None
    n: int | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: float | None = None
    length_penalty: float | None = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: (
        Annotated[list[Annotated[str, Meta(max_length=MAX_BAD_WORD_LENGTH)]], Meta(max_length=MAX_BAD_WORDS)] | None
    ) = None
    stop: str | list[str] | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=1024)] | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    cache_salt: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_grammar: str | None = None
    guided_choice: list[str] | None = None

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    use_beam_search: bool | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None  # keeps the last; -1 keeps as many as fit
    truncation_side: str | None = None

    # These would change the output, and are not built.
    logits_processors: Any = None
    prompt_embeds: Any = None
    structural_tag: Any = None
    guided_whitespace_pattern: Any = None
    repetition_detection: Any = None
    logprob_token_ids: Any = None
    watermarking: Any = None
    kv_transfer_params: Any = None
    vllm_xargs: Any = None
    refused: ClassVar[tuple[str, ...]] = (
        "logits_processors",
        "prompt_embeds",
        "structural_tag",
        "guided_whitespace_pattern",
        "repetition_detection",
        "logprob_token_ids",
        "watermarking",
        "kv_transfer_params",
        "vllm_xargs",
    )

    def to_params(self, service: Service, **decided: Any) -> SamplingParams:
        """Checks the body and returns its params. It overrides the server's defaults, and `decided` overrides it."""
        service.require_ready()
        service.adapter_of(self.model)
        refuse_if_set(self, self.refused)
        for name in "stop_token_ids", "logit_bias", "allowed_token_ids":
            service.check_ids(name, list(getattr(self, name) or ()))
        names = (name for name in SamplingBody.__struct_fields__ if name in SamplingParams.__struct_fields__)
        given = {name: x for name in names if name not in GUIDES and (x := getattr(self, name)) not in (None, "")}
        given |= only_guide(self.guides())
        if (self.seed or 0) < 0:
            given["seed"] += 2**64
        if self.top_p == 0:  # only the likeliest token is left
            given |= {"top_p": 1, "top_k": 1}
        if self.use_beam_search:
            if self.stream:
                raise UnsupportedError("use_beam_search does not go with stream")
            given |= {"beam_width": self.n or 1, "top_k": 1, "top_p": 1, "min_p": 0}
        return SamplingParams(**service.settings.defaults | given | decided)

    def guides(self) -> list[Guide]:
        """Returns every guide that the body has. A protocol adds those of its own fields."""
        own = [(name, name, value) for name in GUIDES if (value := getattr(self, name)) not in (None, "")]
        own += self.response_format.guides("response_format") if self.response_format else []
        return own + (self.structured_outputs.guides() if self.structured_outputs else [])

    def num_kept(self, service: Service, max_tokens: int | None) -> int | None:
        """Returns how many of a prompt's last tokens to keep, or None to keep all."""
        if self.truncate_prompt_tokens is None:
            return None
        if self.truncate_prompt_tokens == 0:
            raise InvalidArgumentError("truncate_prompt_tokens=0: expected a positive number, or -1")
        if self.truncation_side not in (None, "left"):
            raise UnsupportedError(f"truncation_side={self.truncation_side!r:.100}: only a prompt's end can be kept")
        if self.truncate_prompt_tokens == -1:
            return max(1, service.model.max_seq_len - (max_tokens or 1))
        return min(self.truncate_prompt_tokens, service.model.max_seq_len + 1)
