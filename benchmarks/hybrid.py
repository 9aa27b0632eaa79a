"""Times a hybrid model on the CPU: random weights in the shape of Qwen 3.5 0.8B. It takes ten to fifteen minutes."""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

import tokenloom as tl

import bandwidth
from compare import print_table
from engines import in_own_process, through
from gpu_shapes import SHAPES, qwen_3_5, write_checkpoint
from workloads import Workload

NUM_ROUNDS = 5
CONTEXTS = 1000, 10_000
CHAT, REPLY, MESSAGE = 2000, 32, 32  # tokens
WHOLE, RECURRENT_LAYERS = SHAPES["0.8B-hybrid"], qwen_3_5(18, layer_types=["linear_attention"] * 18)


def prompt_of(length: int, seed: int) -> list[int]:
    return Workload(1, length, 0).prompts(seed)[0]


def single(executor: tl.Executor, _: Path) -> None:
    """Prints how near one stream comes to the rate at which the machine can read the weights."""
    print("`single`:", bandwidth.report(executor, WHOLE))


def peers(executor: tl.Executor, folder: Path) -> None:
    engines = {"Tokenloom": through(executor), "transformers": in_own_process("transformers", str(folder / "whole"))}
    print_table(engines, ["prompt"], NUM_ROUNDS)


def token_ms(executor: tl.Executor) -> list[float]:
    """Returns the median time of a token after each of the contexts. They take turns, from the prefix cache."""
    times_ms: dict[int, list[float]] = {length: [] for length in CONTEXTS}
    for length in CONTEXTS * NUM_ROUNDS:
        ends_s = [time.perf_counter() for _ in executor.stream(tl.Request(prompt_of(length, 0), 32))]
        times_ms[length].append(1000 * (ends_s[-1] - ends_s[0]) / (len(ends_s) - 1))
    return list(map(median, times_ms.values()))


def lengths(executor: tl.Executor, folder: Path) -> None:
    """Prints the time of a token in a short context and in a long one, with and without the attention layers."""
    write_checkpoint(RECURRENT_LAYERS, folder / "recurrent", "cpu")
    with tl.Executor(str(folder / "recurrent"), tl.ExecutorConfig(device="cpu")) as recurrent:
        for name, each in ("the recurrent layers alone", recurrent), ("the whole model", executor):
            short, long = token_ms(each)
            print(f"A token of {name}, after {CONTEXTS}: {short:.1f} ms and {long:.1f} ms ({long / short:.2f}x)")


def second_turn(executor: tl.Executor, _: Path) -> None:
    """Prints the time to a second turn's first token, beside that of a new chat of the same length."""

    def first_token_s(prompt: list[int]) -> float:
        started_s = time.perf_counter()
        list(executor.stream(tl.Request(prompt, 1)))
        return time.perf_counter() - started_s

    chat, message = prompt_of(CHAT, 1), prompt_of(MESSAGE, 1)
    reply = [result.output_token_ids[0][-1] for result in executor.stream(tl.Request(chat, REPLY))]
    times_s = {
        "with the reply as it was generated": first_token_s(chat + reply + message),
        "with the reply and the prompt's last two tokens rewritten": first_token_s(chat[:-2] + reply[::-1] + message),
    }
    new_s = first_token_s(prompt_of(CHAT + REPLY + MESSAGE, 2))
    for name, seconds in times_s.items():
        print(f"A second turn {name}: {seconds:.2f} s, against {new_s:.2f} s ({new_s / seconds:.0f}x)")


MEASURES = {measure.__name__: measure for measure in (single, peers, lengths, second_turn)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measures", nargs="+", choices=MEASURES, default=list(MEASURES))
    names = parser.parse_args().measures
    with tempfile.TemporaryDirectory() as scratch:
        write_checkpoint(WHOLE, (folder := Path(scratch)) / "whole", "cpu")
        with tl.Executor(str(folder / "whole"), tl.ExecutorConfig(device="cpu")) as executor:
            for name in names:
                MEASURES[name](executor, folder)


if __name__ == "__main__":
    main()
