"""Five steps of GRPO that reward short answers, with TRL as the trainer and Tokenloom for the rollouts.

It needs the extra "trl":

python examples/grpo.py [MODEL]
"""

import sys
import tempfile

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import tokenloom as tl
from tokenloom.bindings.trl import Rollouts


def brevity(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [-float(len(ids)) for ids in completion_ids]


model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
questions = [f"What is the capital of {country}?" for country in ("France", "Kenya", "Peru", "Japan")]
dataset = Dataset.from_list([{"prompt": [{"role": "user", "content": question}]} for question in questions])

with tl.LLM(model, device="cpu") as llm, tempfile.TemporaryDirectory() as folder:
    sizes = {"max_steps": 5, "per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 24}
    config = GRPOConfig(folder, **sizes, learning_rate=1e-5, logging_steps=1, use_cpu=True, bf16=False)
    GRPOTrainer(model, brevity, config, dataset, rollout_func=Rollouts(llm)).train()
