"""What the engine's features gain and cost on the default model: python -m bench.features"""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics

import foveal
from foveal._cli.options import DEFAULT_MODEL

_ROUNDS = 5


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def prefix() -> Iterator[str]:
    llm = foveal.LLM(DEFAULT_MODEL)
    tokens = random.Random(0).choices(range(1000, 40_000), k=4000)
    first, *later = (
        seconds(lambda: llm.generate([*tokens, 1000 + ending], max_tokens=1))  # noqa: B023
        for ending in range(1 + _ROUNDS)
    )
    again = statistics.median(later)
    yield f"4,000 tokens: {first:.2f} s, then {again:.3f} s, {first / again:.0f} times sooner"


_FIRST_TOKEN = """
import random, sys, time, foveal
with foveal.LLM(sys.argv[1], cache_dir=sys.argv[2] or None) as llm:
    tokens = random.Random(0).choices(range(1000, 40_000), k=4000)
    start = time.perf_counter()
    llm.generate(tokens, max_tokens=1)
    print(time.perf_counter() - start)
"""


def disk() -> Iterator[str]:
    """Each in a new process. The files stay in the system's file cache."""

    def first_token_with(folder: str) -> float:
        command = [sys.executable, "-c", _FIRST_TOKEN, DEFAULT_MODEL, folder]
        return float(subprocess.check_output(command))

    rounds = []
    for _ in range(_ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            rounds.append(list(map(first_token_with, ["", folder, folder])))
    plain, writing, restored = map(statistics.median, zip(*rounds, strict=True))
    yield f"4,000 tokens: {plain:.2f} s without it, {writing:.2f} s while writing"
    yield f"then {restored:.3f} s, {plain / restored:.0f} times sooner"


def speculation() -> Iterator[str]:
    models = [foveal.LLM(DEFAULT_MODEL, draft=draft) for draft in (None, "ngram")]
    passage = " ".join(topics["assert"].split())
    prompts: dict[str, str | list[dict[str, str]]] = {
        "copying": f"Text: {passage}\n\nThe same text again: {passage[:40]}",
        "writing": [{"role": "user", "content": "Why is the sky blue?"}],
    }
    for task, prompt in prompts.items():
        ratios = []
        for _ in range(3 * _ROUNDS):
            times = []
            for llm in models:
                stream = iter(llm.stream(prompt, max_tokens=128, temperature=0))
                next(stream)
                times.append(seconds(lambda: list(stream)))  # noqa: B023
            ratios.append(times[0] / times[1])
        yield f"{task}: {statistics.median(ratios):.2f} times as fast with draft tokens"


def first_token() -> Iterator[str]:
    command = ["foveal", "run", "--max-tokens", "1"]
    times = [
        seconds(lambda: subprocess.run(command, input=b"", capture_output=True, check=True))
        for _ in range(_ROUNDS)
    ]
    yield f"{statistics.median(times):.2f} s for the whole command, with one token"


def main() -> None:
    known = {each.__name__: each for each in (prefix, disk, speculation, first_token)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", help=f"default: {' '.join(known)}")
    for name in parser.parse_args().features or known:
        for line in known[name]():
            print(f"{name}: {line}", flush=True)


if __name__ == "__main__":
    main()
