"""Parts of TensorRT-LLM's API that are only data here: they tuned TensorRT, or belong to what is not built.

Programs often build these unconditionally, so they can all be made. Those that would change results are refused
when a request or an executor is given one.
"""

from typing import Any, ClassVar, Literal

from tokenloom.api.validation import Checked, Count, Positive, Size


class DynamicBatchConfig(Checked):
    enable_batch_size_tuning: bool
    enable_max_num_tokens_tuning: bool
    dynamic_batch_moving_average_window: Count


class ExtendedRuntimePerfKnobConfig(Checked):
    multi_block_mode: bool = True
    enable_context_fmha_fp32_acc: bool = False
    cuda_graph_mode: bool = False
    cuda_graph_cache_size: Count = 0


class DebugConfig(Checked):
    debug_input_tensors: bool = False
    debug_output_tensors: bool = False
    debug_tensor_names: list[str] | None = None
    debug_tensors_max_iterations: Count = 0

    _unbuilt = ("debug_input_tensors", "debug_output_tensors", "debug_tensor_names")


class CacheTransceiverConfig(Checked):
    backend: Any = None
    max_tokens_in_buffer: Size | None = None

    _unbuilt = ("backend",)


class AdditionalModelOutput(Checked):
    name: str
    gather_context: bool = False


class LookaheadDecodingConfig(Checked):
    max_window_size: Positive
    max_ngram_size: Positive
    max_verification_set_size: Count


class EagleConfig(Checked):
    eagle_choices: list[list[int]] | None = None
    greedy_sampling: bool = True
    posterior_threshold: float | None = None
    use_dynamic_tree: bool = False
    dynamic_tree_max_topK: Count | None = None


class DecodingMode(Checked):
    """Made by `DecodingMode.TopK()` and its siblings, and read by `isTopK()` and its."""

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


class DecodingConfig(Checked):
    decoding_mode: DecodingMode | None = None
    lookahead_decoding_config: LookaheadDecodingConfig | None = None
    medusa_choices: list[list[int]] | None = None
    eagle_config: EagleConfig | None = None

    _unbuilt = ("lookahead_decoding_config", "medusa_choices", "eagle_config")

    def refuse_unbuilt(self) -> None:
        super().refuse_unbuilt()
        if self.decoding_mode and self.decoding_mode.name in DecodingMode.SPECULATIVE:
            raise self.unsupported("decoding_mode")


class PromptTuningConfig(Checked):
    embedding_table: Any
    input_token_extra_ids: list[int] | None = None


class MultimodalInput(Checked):
    multimodal_hashes: list[list[int]]
    multimodal_positions: list[int]
    multimodal_lengths: list[int]


class MropeConfig(Checked):
    mrope_rotary_cos_sin: Any
    mrope_position_deltas: int


class ContextPhaseParams(Checked):
    first_gen_tokens: list[int]
    req_id: int
    opaque_state: bytes | None = None
    draft_tokens: list[int] | None = None
