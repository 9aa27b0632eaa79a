"""Reads the keywords of a runner's `generate`, and makes the executor's requests of them."""

import re
from types import SimpleNamespace
from typing import Annotated, Any, Self

from msgspec import Meta, field
from msgspec.structs import asdict

from tokenloom.api import request as executor_api
from tokenloom.api.errors import InvalidArgumentError, unknown_keyword
from tokenloom.api.extensions import ExternalDraftTokensConfig, LoraConfig
from tokenloom.api.request import OutputConfig, Request, Tokens
from tokenloom.api.validation import Positive, Validated
from tokenloom.bindings.upstream.refusals import drop_unless_set, not_mirrored
from tokenloom.bindings.upstream.word_lists import unpacked

SAMPLING_FIELDS = {name: name for name in executor_api.SamplingConfig.__struct_fields__} | {
    "num_beams": "beam_width",
    "random_seed": "seed",
    "min_length": "min_tokens",
}
NO_EFFECT = "use_beam_hyps", "mm_embedding_offloading", "fail_fast_on_attention_window_too_large"
REFUSED = (
    *("prompt_table", "prompt_tasks", "input_token_extra_ids", "mrope_params", "language_adapter_uids"),
    *("encoder_input_features", "encoder_output_lengths", "cross_attention_masks", "skip_cross_attn_blocks"),
    *("lookahead_config", "medusa_choices", "eagle_choices", "draft_logits_list"),
    *("stopping_criteria", "logits_processor", "sink_token_length", "beam_width_array"),
)
BY_ROW = (
    *("encoder_input_ids", "position_ids", "stop_words_list", "bad_words_list"),
    *("lora_uids", "logits_processor_names", "draft_tokens_list"),
)
PYTHON_SESSION_DEFAULTS: dict[str, Any] = {
    "max_new_tokens": 20,
    "num_beams": 1,
    "top_k": 1,
    "top_p": 0.0,
    "temperature": 1.0,
    "length_penalty": 1.0,
    "repetition_penalty": 1.0,
    "min_length": 1,
    "random_seed": None,
}


class SamplingConfig(SimpleNamespace):
    """`tensorrt_llm.runtime.SamplingConfig`, which holds keywords of `generate` for many calls."""

    def __init__(self, end_id: int | None = None, pad_id: int | None = None, **keywords: Any) -> None:
        super().__init__(end_id=end_id, pad_id=pad_id, **PYTHON_SESSION_DEFAULTS | keywords)

    def __getattr__(self, name: str) -> None:
        """Returns None for a keyword that has not been set."""
        if name not in (*SAMPLING_FIELDS, *KEYWORDS, *NO_EFFECT, *REFUSED):
            raise AttributeError(not_mirrored(f"SamplingConfig.{name}"))

    def update(self, **keywords: Any) -> Self:
        vars(self).update(keywords)
        return self


class RunnerCall(Validated):
    """Holds the arguments of one call of `generate`. A list has an entry for each row of the batch."""

    batch_input_ids: Annotated[list[Tokens], Meta(min_length=1)]
    sampling: dict[str, Any] = field(default_factory=dict)  # fields of the executor's SamplingConfig
    max_new_tokens: Positive = 1
    end_id: int | None = None
    pad_id: int | None = None
    max_attention_window_size: Positive | list[Positive] | None = None

    encoder_input_ids: list[Tokens] | None = None
    position_ids: list[list[int]] | None = None
    stop_words_list: list[list[Tokens] | None] | None = None
    bad_words_list: list[list[Tokens] | None] | None = None
    lora_uids: list[str | int] | None = None  # places in `lora_dir`; -1 is no adapter
    logits_processor_names: list[str | None] | None = None
    draft_tokens_list: list[list[int]] | None = None

    streaming: bool = False
    return_dict: bool = False
    return_all_generated_tokens: bool = False
    output_sequence_lengths: bool = False
    output_log_probs: bool = False
    output_cum_log_probs: bool = False
    output_context_logits: bool = False
    output_generation_logits: bool = False

    def __post_init__(self) -> None:
        for name in BY_ROW:
            if (rows := getattr(self, name)) is not None and len(rows) != len(self.batch_input_ids):
                raise self.invalid(name, f"it has {len(rows)} entries for {len(self.batch_input_ids)} inputs")

    @classmethod
    def of(cls, batch_input_ids: Any, keywords: dict[str, Any]) -> Self:
        """Sorts a call's keywords, which override its `sampling_config`. None leaves any keyword unset."""
        base = keywords.pop("sampling_config", None) or SimpleNamespace()
        if not isinstance(base, SimpleNamespace | executor_api.SamplingConfig):
            raise InvalidArgumentError(f"sampling_config={base!r:.100}: expected a SamplingConfig")
        stored = vars(base) if isinstance(base, SimpleNamespace) else asdict(base)
        given = {name: x for each in (stored, keywords) for name, x in each.items() if x is not None}
        drop_unless_set(given, REFUSED)
        sampling, fields = {}, {}
        for name, value in given.items():
            if name in SAMPLING_FIELDS:
                sampling[SAMPLING_FIELDS[name]] = value
            elif name in KEYWORDS:
                fields[name] = unpacked(name, value) if name.endswith("_words_list") else value
            elif name not in NO_EFFECT:
                raise unknown_keyword(name, value, [*SAMPLING_FIELDS, *KEYWORDS])
        return cls(batch_input_ids, sampling, **fields)

    def requests(self, adapters: list[LoraConfig]) -> list[Request]:
        output = OutputConfig(
            return_log_probs=self.output_log_probs or self.output_cum_log_probs,
            return_context_logits=self.return_dict and self.output_context_logits,
            return_generation_logits=self.return_dict and self.output_generation_logits,
            exclude_input_from_output=True,
        )
        return [self._request(row, output, adapters) for row in range(len(self.batch_input_ids))]

    def _request(self, row: int, output: OutputConfig, adapters: list[LoraConfig]) -> Request:
        of_row = {name: rows[row] if (rows := getattr(self, name)) else None for name in BY_ROW}
        draft = of_row["draft_tokens_list"]
        return Request(
            self.batch_input_ids[row],
            self.max_new_tokens,
            streaming=self.streaming,
            sampling_config=self._sampling_config(row),
            output_config=output,
            end_id=self.end_id,
            encoder_input_token_ids=of_row["encoder_input_ids"],
            position_ids=of_row["position_ids"],
            stop_words=of_row["stop_words_list"],
            bad_words=of_row["bad_words_list"],
            lora_config=self._adapter(of_row["lora_uids"], adapters),
            logits_post_processor_name=of_row["logits_processor_names"],
            external_draft_tokens_config=ExternalDraftTokensConfig(draft) if draft else None,
        )

    def _sampling_config(self, row: int) -> executor_api.SamplingConfig:
        """Returns a row's config. A tensor has a value for each row, or one for all. A `top_p` of 0 is off."""
        fields = dict(self.sampling)
        for name, value in self.sampling.items():
            if getattr(value, "ndim", 0):
                if len(value) not in (1, len(self.batch_input_ids)) or name in ("beam_width", "num_return_sequences"):
                    raise self.invalid("sampling", f"{name} has {len(value)} values")
                fields[name] = value[row % len(value)]
        if not fields.get("top_p"):
            fields.pop("top_p", None)
        return executor_api.SamplingConfig(**fields)

    def _adapter(self, uid: str | int | None, adapters: list[LoraConfig]) -> LoraConfig | None:
        if uid in (None, -1, "-1"):
            return None
        if not re.fullmatch("[0-9]{1,9}", str(uid)) or int(str(uid)) >= len(adapters):
            raise self.invalid("lora_uids", f"{uid!r} is not -1, nor a place among the {len(adapters)} of lora_dir")
        return adapters[int(str(uid))]


KEYWORDS = [name for name in RunnerCall.__struct_fields__ if name not in ("batch_input_ids", "sampling")]
