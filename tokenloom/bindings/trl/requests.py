"""Turns a GRPO trainer's prompts and settings into requests."""

from typing import Any

from tokenloom.api.errors import UnsupportedError
from tokenloom.api.request import OutputConfig, Request, SamplingConfig

# By transformers' names, which `GRPOConfig.generation_kwargs` uses.
SAMPLING_FIELDS = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "no_repeat_ngram_size")},
    "min_new_tokens": "min_tokens",
}
OTHER_FIELDS = "max_new_tokens", "eos_token_id", "do_sample", "suppress_tokens", "bad_words_ids"
WITHOUT_EFFECT = "pad_token_id", "bos_token_id", "use_cache", "cache_implementation"


def settings_of(trainer: Any) -> dict[str, Any]:
    """Returns the trainer's generation settings under transformers' names, or refuses one that cannot be obeyed."""
    args = trainer.args
    for name, is_used in {"use_vllm": args.use_vllm, "tools": trainer.tools}.items():
        if is_used:
            raise UnsupportedError(f"The trainer's {name} does not go with Tokenloom's rollouts")
    settings = {name: getattr(args, name, None) for name in SAMPLING_FIELDS}
    settings |= {"max_new_tokens": args.max_completion_length, "eos_token_id": trainer.eos_token_ids}
    for name, value in (args.generation_kwargs or {}).items():
        if name not in (*SAMPLING_FIELDS, *OTHER_FIELDS, *WITHOUT_EFFECT):
            known = ", ".join([*SAMPLING_FIELDS, *OTHER_FIELDS])
            raise UnsupportedError(f"generation_kwargs has {name}={value!r}, and only these are supported: {known}")
        settings[name] = value
    return settings


def token_ids(prompt: str | list[dict[str, Any]], trainer: Any) -> list[int]:
    """Tokenizes a text or a conversation as the trainer itself would."""
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    if isinstance(prompt, str):
        is_rendered = tokenizer.bos_token and prompt.startswith(tokenizer.bos_token)
        return list(tokenizer(prompt, add_special_tokens=not is_rendered)["input_ids"])
    parts = (part for message in prompt if isinstance(message.get("content"), list) for part in message["content"])
    if kind := next((part["type"] for part in parts if part["type"] != "text"), None):
        raise UnsupportedError(f"A prompt has content of type {kind!r}, and only text is supported")
    template = trainer.chat_template or trainer.processing_class.chat_template
    options = {"chat_template": template, "add_generation_prompt": True, **trainer.chat_template_kwargs}
    return list(tokenizer.apply_chat_template(prompt, tokenize=True, return_dict=True, **options)["input_ids"])


def request_for(prompt: list[int], count: int, seed: int, settings: dict[str, Any], max_seq_len: int) -> Request:
    """Returns the request for `count` completions of a prompt, which use the seeds from `seed` on."""
    # transformers takes None and 0 for "off". Here, a request without top_k and top_p would be greedy.
    sampling = {ours: settings[name] for name, ours in SAMPLING_FIELDS.items() if settings[name]}
    sampling.setdefault("top_p", 1.0)
    if not settings.get("do_sample", True) or settings["temperature"] == 0:
        sampling |= {"top_k": 1, "temperature": 1.0}
    banned = [[token] for token in settings.get("suppress_tokens") or ()] + (settings.get("bad_words_ids") or [])
    return Request(
        prompt,
        settings["max_new_tokens"] or max_seq_len,
        sampling_config=SamplingConfig(**sampling, seed=seed, num_return_sequences=count),
        output_config=OutputConfig(return_log_probs=True, exclude_input_from_output=True),
        end_id=settings["eos_token_id"],
        bad_words=banned or None,
    )
