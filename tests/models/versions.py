"""Two versions of one tiny model, and ways to catch a worker between them."""

import os
import signal

import torch

import tokenloom as tl

from helpers import Gate, request, responses_of, tiny_model
from toys import EOS, byte_tokenizer

PROMPT = [5, 6, 7]


def save_version(folder, version, **options):
    """Saves a model whose weights, vocabulary and chat template all depend on the version, but not their sizes."""
    model, tokenizer = tiny_model(vocab_size=EOS + 2, eos_token_id=EOS), byte_tokenizer()
    with torch.no_grad():
        model.lm_head.weight.copy_(model.lm_head.weight.roll(version, 0))
    model.save_pretrained(folder, **options)
    tokenizer.add_tokens([f"<v{version}>"])
    tokenizer.chat_template = f"v{version}:{{{{ messages[0].content }}}}"
    tokenizer.save_pretrained(folder)
    return folder


def version_of(tokenizer):
    """Returns the version of one of our tokenizers, after checking that its template and vocabulary agree."""
    version = int(tokenizer.tokenizer.chat_template[1])
    assert tokenizer.spell(EOS + 1) == f"<v{version}>"
    return version


def change_a_byte(path):
    """Changes a file's last byte in place, and hides that as well as a program can: the size and times stay."""
    status, content = path.stat(), path.read_bytes()
    with path.open("r+b") as file:
        file.write(content[:-1] + bytes([content[-1] ^ 1]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def stream_across_a_kill(executor, meanwhile=None, **options):
    """Streams 40 tokens. At the 20th it calls `meanwhile`, if given, and kills rank 0. Returns the tokens or error."""
    with Gate(num_free=20) as gate:
        request_id = executor.enqueue_request(
            request(PROMPT, 40, streaming=True, logits_post_processor=gate, **options)
        )
        gate.wait()
        if meanwhile:
            meanwhile()
            os.kill(executor.worker_pids[0], signal.SIGKILL)
    responses = responses_of(executor, request_id)
    if responses[-1].has_error():
        return responses[-1].error_msg
    return [token for response in responses for token in response.result.output_token_ids[0]]


def guided():
    return request(
        PROMPT, guided_decoding_params=tl.GuidedDecodingParams(tl.GuidedDecodingParams.GuideType.REGEX, "a+")
    )
