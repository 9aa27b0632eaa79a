"""Options of TensorRT-LLM that do nothing here, because they tuned TensorRT or belong to a feature that is not built.

Programs often construct them whether they need them or not, so that always succeeds. An option that would change
results is refused later, when an executor is given it.
"""

import math
from typing import Any, ClassVar, Literal

from tokenloom.api.validation import Count, Positive, Size, Validated


class DynamicBatchConfig(Validated):
    enable_batch_size_tuning: bool
    enable_max_num_tokens_tuning: bool
    dynamic_batch_moving_average_window: Count


class ExtendedRuntimePerfKnobConfig(Validated):
    multi_block_mode: bool = True
    enable_context_fmha_fp32_acc: bool = False
    cuda_graph_mode: bool = False
    cuda_graph_cache_size: Count = 0


class DebugConfig(Validated):
    debug_input_tensors: bool = False
    debug_output_tensors: bool = False
    debug_tensor_names: list[str] | None = None
    debug_tensors_max_iterations: Count = 0

    _unbuilt = ("debug_input_tensors", "debug_output_tensors", "debug_tensor_names")


class CacheTransceiverConfig(Validated):
    backend: Any = None
    max_tokens_in_buffer: Size | None = None

    _unbuilt = ("backend",)


class AdditionalModelOutput(Validated):
    name: str
    gather_context: bool = False


class AdditionalOutput(Validated):
    name: str
    output: Any


class SpeculativeDecodingFastLogitsInfo(Validated):
    draft_request_id: Size = 0
    draft_participant_id: Count = 0


class LookaheadDecodingConfig(Validated):
    max_window_size: Positive
    max_ngram_size: Positive
    max_verification_set_size: Count


class EagleConfig(Validated):
    eagle_choices: list[list[int]] | None = None
    greedy_sampling: bool = True
    posterior_threshold: float | None = None
    use_dynamic_tree: bool = False
    dynamic_tree_max_topK: Count | None = None


class DecodingMode(Validated):
    """Names a way of decoding. `DecodingMode.TopK()` makes one and `mode.isTopK()` tests it, and so for each name."""

    name: Literal[
        "Auto", "TopK", "TopP", "TopKTopP", "BeamSearch", "Medusa", "Lookahead", "ExplicitDraftTokens", "Eagle"
    ]

    SPECULATIVE: ClassVar = ("Medusa", "Lookahead", "ExplicitDraftTokens", "Eagle")

    def isTopK(self) -> bool:
        return self.name in ("TopK", "TopKTopP")

    def isTopP(self) -> bool:
        return self.name in ("TopP", "TopKTopP")

    def isTopKorTopP(self) -> bool:
        return self.isTopK() or self.isTopP()

    def isTopKandTopP(self) -> bool:
        return self.name == "TopKTopP"


for _name in ("Auto", "TopK", "TopP", "TopKTopP", "BeamSearch", *DecodingMode.SPECULATIVE):
    setattr(DecodingMode, _name, staticmethod(lambda name=_name: DecodingMode(name)))
for _name in ("Auto", "BeamSearch", *DecodingMode.SPECULATIVE):
    setattr(DecodingMode, f"is{_name}", lambda self, name=_name: self.name == name)


class DecodingConfig(Validated):
    decoding_mode: DecodingMode | None = None
    lookahead_decoding_config: LookaheadDecodingConfig | None = None
    medusa_choices: list[list[int]] | None = None
    eagle_config: EagleConfig | None = None

    _modes: ClassVar = {"lookahead_decoding_config": "Lookahead", "medusa_choices": "Medusa", "eagle_config": "Eagle"}
    _unbuilt = tuple(_modes)

    def __setattr__(self, name: str, value: Any) -> None:
        """Assigns a field. As in TensorRT-LLM, assigning a mode's settings also chooses that mode."""
        super().__setattr__(name, value)
        if value and name in self._modes:
            self.decoding_mode = getattr(DecodingMode, self._modes[name])()

    def refuse_unbuilt(self) -> None:
        super().refuse_unbuilt()
        if self.decoding_mode and self.decoding_mode.name in DecodingMode.SPECULATIVE:
            raise self.unsupported("decoding_mode")


class PromptTuningConfig(Validated):
    embedding_table: Any
    input_token_extra_ids: list[int] | None = None


class MultimodalInput(Validated):
    multimodal_hashes: list[list[int]]
    multimodal_positions: list[int]
    multimodal_lengths: list[int]


class MropeConfig(Validated):
    mrope_rotary_cos_sin: Any
    mrope_position_deltas: int

    @classmethod
    def _convert(cls, name: str, value: Any) -> Any:
        is_tensor_of_one = name == "mrope_position_deltas" and math.prod(getattr(value, "shape", [0])) == 1
        return super()._convert(name, value.item() if is_tensor_of_one else value)


class ContextPhaseParams(Validated):
    first_gen_tokens: list[int]
    req_id: int
    opaque_state: bytes | None = None
    draft_tokens: list[int] | None = None
