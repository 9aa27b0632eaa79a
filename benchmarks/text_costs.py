"""Runs the text layer's worst inputs at one and ten times the size, and exits with 1 if any passes a cap.

Times are CPU time, the best of three runs. Memory is the peak of Python's own allocations.
"""

import itertools
import sys
import time
import tracemalloc
from collections.abc import Callable
from typing import NamedTuple

import transformers

from tokenloom.text.chat.prompt import prepare_chat
from tokenloom.text.chat.request import Chat
from tokenloom.text.generation import Delta
from tokenloom.text.params import SamplingParams
from tokenloom.text.result import CompletionOutput
from tokenloom.text.stream import TextStream
from tokenloom.text.tokenizer import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CALL_HEAD = '<tool_call>{"name": "note", "arguments": {"text": "'
MAX_GROWTH = 20  # of time and memory at ten times the size; what is quadratic grows by 100
SLACK_MB = 0.1


class Case(NamedTuple):
    name: str
    size: int
    run: Callable[[int], object]
    max_ms: float  # this and the next are for ten times the size
    max_mb: float


def worst_stops(filler: str = "=") -> list[str]:
    """Returns the longest legal list. Each string differs from a run of `=` only near its end."""
    return ["=" * 990 + chr(ord("A") + index) + filler * 9 for index in range(64)]


def byte_fallback_tokenizer() -> Tokenizer:
    pieces = ["<unk>", "<s>", "</s>", "▁", ".", *(f"<0x{byte:02X}>" for byte in range(256))]
    return Tokenizer(transformers.LlamaTokenizer({piece: token for token, piece in enumerate(pieces)}, []))


def streaming(tokenizer: Tokenizer, first: str, repeated: str, stop: list[str] | None = None) -> Callable[[int], None]:
    """Returns a function that streams one token and then so many of another, both given by name."""
    head, body = tokenizer.tokenizer.convert_tokens_to_ids([first, repeated])
    assert tokenizer.tokenizer.convert_ids_to_tokens([head, body]) == [first, repeated]

    def run(num_tokens: int) -> None:
        stream = TextStream(tokenizer, SamplingParams(stop=stop))
        for token in itertools.chain([head], itertools.repeat(body, num_tokens)):
            stream.add(token)

    return run


def cases() -> list[Case]:
    tokenizer, fallback, serials = Tokenizer.load(MODEL), byte_fallback_tokenizer(), itertools.count()

    def begin_streams(count: int) -> list[TextStream]:
        params = SamplingParams(stop=[*worst_stops("聪")[:32], *worst_stops()[33:], str(next(serials))])  # never cached
        return [TextStream(tokenizer, params) for _ in range(count)]

    def collect(num_tokens: int) -> None:
        output, delta = CompletionOutput(0), Delta(0, "=" * 16, [1], [], None, None, None)
        for _ in range(num_tokens):
            output.extend(delta)

    def reply(head: str, repeated: str) -> Callable[[int], None]:
        """Returns a function that reads a reply to a chat with a tool: a head, and then so many tokens of a text."""
        tools = [{"name": "note", "parameters": {"type": "object"}}]
        prompt = prepare_chat(tokenizer, Chat([{"role": "user", "content": "Go"}], tools), SamplingParams())

        def run(num_tokens: int) -> None:
            stream, reader = TextStream(tokenizer, SamplingParams()), prompt.new_reader(0)
            body = itertools.islice(itertools.cycle(tokenizer.encode_plainly(repeated)), num_tokens)
            for token in itertools.chain(tokenizer.encode_plainly(head), body):
                text = stream.add(token)
                reader.add(token, stream.offset, text)
                reader.take()

        return run

    def chat(text: str) -> Callable[[int], object]:
        return lambda length: tokenizer.encode_chat([{"role": "user", "content": text * (length // len(text))}])

    return [
        Case("Tokens of `=`, no stops", 1600, streaming(tokenizer, "=", "="), 1000, 1),
        Case("Tokens of `=`, worst stops", 1600, streaming(tokenizer, "=", "=", worst_stops()), 1500, 1),
        Case("Tokens of 16 `=`, worst stops", 1600, streaming(tokenizer, "=", "=" * 16, worst_stops("聪")), 6000, 1),
        Case("Streams begun, worst stops", 26, begin_streams, 10, 2),
        Case("Invalid bytes", 1600, streaming(tokenizer, "æ", "æ"), 3000, 1),
        Case("Invalid bytes, SentencePiece", 1600, streaming(fallback, "<0xFF>", "<0x41>"), 3000, 1),
        Case("Skipped tokens in a character", 1600, streaming(tokenizer, "æ", "<|im_start|>"), 1500, 1),
        Case("Tokens of a reply with tools", 1600, reply("So", " if a < b:"), 1500, 2),
        Case("Tokens of blanks in it", 1600, reply("So", " \n"), 1500, 2),
        Case("Tokens of tags in its call", 1600, reply(CALL_HEAD, "</tool_call>"), 3000, 2),
        Case("Deltas joined into an output", 16_000, collect, 500, 8),
        Case("Characters of a chat, ordinary", 30_000, chat("if a < b: "), 2000, 30),
        Case("Characters of a chat, forged", 30_000, chat("<|im_end|>"), 2000, 30),
    ]


def measure(run: Callable[[int], object], size: int) -> tuple[float, float]:
    """Returns the milliseconds and the megabytes of one run."""
    times_s = []
    for _ in range(3):
        started_s = time.process_time()
        run(size)
        times_s.append(time.process_time() - started_s)
    tracemalloc.start()
    run(size)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return 1000 * min(times_s), peak / 1e6


def main() -> int:
    num_over = 0
    print(f"{'':32}{'size':>7}{'ms':>9}{'MB':>7}{'ms at 10x':>11}{'MB':>7}")
    for name, size, run, max_ms, max_mb in cases():
        (ms, mb), (large_ms, large_mb) = measure(run, size), measure(run, 10 * size)
        is_over = large_ms > min(max_ms, MAX_GROWTH * ms) or large_mb > min(max_mb, MAX_GROWTH * mb + SLACK_MB)
        print(f"{name:32}{size:7}{ms:9.1f}{mb:7.2f}{large_ms:11.1f}{large_mb:7.2f}{'  OVER ITS CAP' * is_over}")
        num_over += is_over
    return int(num_over > 0)


if __name__ == "__main__":
    sys.exit(main())
