"""Two ranks of one thread beside one process of two: their speed, and the memory of each."""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

from bench.report import machine, markdown

_MPIRUN = ["mpirun", "--allow-run-as-root", "-n", "2"]
_LAUNCHERS = {
    "One process": [],
    "Two ranks": _MPIRUN,
    "Two ranks, over TCP": [
        *_MPIRUN,
        *("--mca", "pml", "ob1", "--mca", "btl", "tcp,self", "--mca", "btl_tcp_if_include", "lo"),
    ],
}
# Apart from `foveal bench`, whose test of bandwidth takes a gigabyte.
_MEMORY = """
import os, resource, sys
from foveal._cli import options, ranks
ask = ranks.shared(lambda model, loading: loading.load(model).logits(range(8)))
ask(model=sys.argv[1], loading=options.Loading())
os.write(1, b"%d\\n" % resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def measure(launcher: list[str], model: Path) -> list[float]:
    """Tokens per second of prefill and decode, and the gigabytes of the largest process."""

    def output(*words: object) -> str:
        command = [*launcher, sys.executable, *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    tests = output("-m", "foveal", "bench", model, "--json", "--threads", 1 if launcher else 2)
    kibibytes = max(map(int, output("-c", _MEMORY, model).split()))
    return [*(test["tokens_per_second"] for test in json.loads(tests)), kibibytes * 1024 / 1e9]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    rounds = [
        [measure(each, flags.model) for each in _LAUNCHERS.values()] for _ in range(flags.rounds)
    ]
    medians = [
        [statistics.median(column) for column in zip(*runs, strict=True)]
        for runs in zip(*rounds, strict=True)
    ]
    lines = [["", "Prefill 512, tokens/s", "Decode, tokens/s", "Peak memory, GB"]]
    for name, own in zip(_LAUNCHERS, medians, strict=True):
        pairs = zip(own, medians[0], strict=True)
        lines.append([name, *(f"{value:.3g} ({value / one:.0%})" for value, one in pairs)])
    print(f"{flags.model.stem} on {machine()}\n\n{markdown(lines)}")


if __name__ == "__main__":
    main()
