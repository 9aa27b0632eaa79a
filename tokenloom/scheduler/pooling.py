"""Plans pooled requests, which run their prompts like any other, and then end with a vector in place of a token."""

from tokenloom.api.config import ExecutorConfig
from tokenloom.messages.limits import Limits
from tokenloom.messages.step import Step
from tokenloom.scheduler.state import Sequence


def config_in_effect(config: ExecutorConfig, limits: Limits) -> ExecutorConfig:
    """Returns the config, with chunks and reuse off for an encoder, in which each token shapes every other's keys."""
    if limits.model.is_encoder_only:
        config = config.snapshot()
        config.enable_chunked_context = config.kv_cache_config.enable_block_reuse = False
    return config


class PooledEntries:
    """Tells the ranks which of a step's entries are pooled, in a model that gives embeddings or scores."""

    def __init__(self, limits: Limits) -> None:
        self._is_used, self._has_types = limits.model.pooling is not None, limits.model.is_encoder_only

    def add_to(self, step: Step, sequences: list[Sequence]) -> None:
        """Moves the pooled entries out of `step.sampled`. What they pool always lies in their last chunk."""
        if not self._is_used:
            return
        poolings = [sequence.request.job.decoding.output.pooling for sequence in sequences]
        for entry in step.sampled:
            if pooling := poolings[entry]:
                start, stop = pooling.span
                step.pooled[entry] = start - step.starts[entry], stop - step.starts[entry]
        step.sampled = [entry for entry in step.sampled if entry not in step.pooled]
        if self._has_types:
            step.token_types = [pooling.token_types if pooling else [] for pooling in poolings]
