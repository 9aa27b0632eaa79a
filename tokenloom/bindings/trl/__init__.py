"""Makes the rollouts of TRL's GRPO trainer: `GRPOTrainer(..., rollout_func=Rollouts(llm))`. It does not import TRL."""

from tokenloom.bindings.trl.rollouts import Rollouts

__all__ = ["Rollouts"]
