"""Trains a tiny model with TRL's own GRPO trainer in several ways, and prints what came of each as JSON."""

import json
import sys
import tempfile

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

import tokenloom as tl
from tokenloom.bindings.trl import Rollouts

TEMPERATURE = 0.8
TEXTS = ["a cat", "a cat", "Paris is", "b"]  # the same prompt twice must get other completions too


def even_tokens(completion_ids, **_):
    return [float(sum(token % 2 == 0 for token in ids)) for ids in completion_ids]


@torch.no_grad()
def largest_error(model, rollout):
    """Compares the rollout's log probs with those of the policy as it is now."""
    errors = []
    for prompt, tokens, found in zip(
        *(rollout[key] for key in ("prompt_ids", "completion_ids", "logprobs")), strict=True
    ):
        logits = model(torch.tensor([prompt + tokens]), use_cache=False).logits[0, len(prompt) - 1 : -1] / TEMPERATURE
        errors.append((logits.log_softmax(-1)[range(len(tokens)), tokens] - torch.tensor(found)).abs().max().item())
    return max(errors)


def train(model, prompts=TEXTS, peft=None, sleeps=False, num_threads=None, **fields):
    calls, errors = [], []
    with tl.LLM(model, num_threads=num_threads) as llm, tempfile.TemporaryDirectory() as folder:
        rollouts = Rollouts(llm, sleeps=sleeps)

        def recorded(prompts, trainer):
            calls.append(rollout := rollouts(prompts, trainer))
            assert llm.is_sleeping == sleeps and rollout["prompt_ids"] == trainer._tokenize_prompts(prompts)[0]
            errors.append(largest_error(trainer.model, rollout))
            return rollout

        sizes = {"max_steps": 5, "per_device_train_batch_size": 16, "num_generations": 4, "max_completion_length": 30}
        quiet = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}
        options = sizes | quiet | {"learning_rate": 1e-2, "temperature": TEMPERATURE} | fields
        config = GRPOConfig(folder, use_cpu=True, bf16=False, gradient_checkpointing=False, **options)
        dataset = Dataset.from_dict({"prompt": prompts})
        trainer = GRPOTrainer(model, even_tokens, config, dataset, rollout_func=recorded, peft_config=peft)
        try:
            trainer.train()
        except tl.UnsupportedError as error:
            return str(error)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return {"calls": calls, "errors": errors, "losses": losses}


model = sys.argv[1]
chats = [[{"role": "user", "content": text}] for text in TEXTS]
lora = LoraConfig(
    r=2, target_modules=["q_proj", "up_proj"], modules_to_save=["lm_head"], trainable_token_indices=[5, 6]
)
outcomes = {
    "first": train(model),
    "second": train(model, sleeps=True, num_threads=1),
    "other seed": train(model, max_steps=1, seed=7),
    "lora on chats": train(model, chats, lora, max_steps=3),
    "constrained": train(model, max_steps=1, generation_kwargs={"min_new_tokens": 30, "suppress_tokens": [9, 10]}),
    "refused": train(model, generation_kwargs={"typical_p": 0.5}),
}
print(json.dumps(outcomes))
