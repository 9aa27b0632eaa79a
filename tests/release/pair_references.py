"""What transformers makes of the matrix's requests, with the same window, callback and guide."""

import zlib

import torch

import tokenloom as tl

from helpers import reference_logits
from toys import byte_tokenizer

WINDOW = 24
# The guide has the model copy some of its prompt, which prompt lookup can guess, and then leaves it a choice.
COPIED = "abcdefghij"
CHOICES = [*COPIED, *["qrstuvwxyz"] * 10]
GUIDE = tl.GuidedDecodingParams(tl.GuidedDecodingParams.GuideType.REGEX, f"[{']['.join(CHOICES)}]")
TOKENIZER = byte_tokenizer()
GUESS = TOKENIZER.encode("abc?")  # under the guide, right but for its end


def prompt_for(features):
    """Returns a prompt that shares only its first block with the others, so that their requests fill a small pool."""
    return [*TOKENIZER.encode("Copy"), zlib.crc32(str(sorted(features)).encode()) % 256, *TOKENIZER.encode(COPIED)]


def nudge(request_id, logits, ids, *_):
    """A logits callback that depends on each beam's own tokens."""
    for row, tokens in zip(logits[0], ids, strict=True):
        row[sum(tokens) % 7 :: 7] += 2


def narrow_to_window(model):
    """Has every attention layer of a transformers model see only the latest WINDOW positions."""

    def give_mask(module, args, kwargs):
        allowed = torch.ones(2 * [kwargs["hidden_states"].shape[1]]).tril().triu(1 - WINDOW)
        return args, kwargs | {"attention_mask": allowed.log()[None, None]}

    for module in model.modules():
        if type(module).__name__.endswith("Attention"):
            module.register_forward_pre_hook(give_mask, with_kwargs=True)


def expected_log_probs(model, request, tokens):
    """Returns the log probs [tokens, vocab] from which each token of a request's output should have been drawn."""
    prompt = request.input_token_ids
    logits = reference_logits(model, prompt + tokens[:-1], request.encoder_input_token_ids)[len(prompt) - 1 :]
    for position, row in enumerate(logits):
        if request.logits_post_processor:
            request.logits_post_processor(0, row[None, None], [prompt + tokens[:position]])
        if request.guided_decoding_params:
            allowed = torch.tensor(TOKENIZER.encode(CHOICES[position]))
            row += torch.zeros_like(row).index_fill(0, allowed, 1).log()
    return logits.log_softmax(1)


@torch.no_grad()
def expected_vector(model, request):
    """Returns the last token's final hidden state."""
    return model(torch.tensor([request.input_token_ids]), output_hidden_states=True).hidden_states[-1][0, -1]
