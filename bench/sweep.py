"""Looks for cliffs: shapes that reach under half of their limit. python -m bench.sweep"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from bench import ours
from bench.peers import Contender, measure
from bench.workloads import Workload
from foveal._plans import Layout

_DECODE = Workload("", query_heads=32, kv_heads=8, head_size=128, queries=1, keys=16384)
_CHUNK = replace(_DECODE, queries=64, keys=2048)

Case = tuple[object, Workload, Contender]


def rows() -> Iterator[Case]:
    for count in (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 13, 16, 17, 24, 25, 32, 33, 48, 64):
        yield count, replace(_DECODE, query_heads=8, queries=count), ours.dense


def groups() -> Iterator[Case]:
    for size in (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 16):
        yield size, replace(_DECODE, query_heads=8 * size), ours.dense


def head_sizes(base: Workload) -> Iterator[Case]:
    for size in (32, 40, 48, 64, 72, 80, 96, 112, 120, 128, 160, 192, 256, 320, 512, 576):
        yield size, replace(base, head_size=size), ours.dense


def page_sizes(layout: Layout) -> Iterator[Case]:
    for size in (1, 2, 4, 8, 16, 32, 64, 128, 256):
        yield size, _DECODE, partial(ours.paged, layout=layout, page_size=size)


def lengths() -> Iterator[Case]:
    for length in (257, 333, 511, 777, 1025):
        yield length, replace(_DECODE, queries=length, keys=length), ours.dense
    for length in (131, 257, 1001):
        yield f"1x{length}", replace(_DECODE, keys=length, batch=16384 // length), ours.dense


SWEEPS: dict[str, Callable[[], Iterator[Case]]] = {
    "rows": rows,
    "groups": groups,
    "decode-head-sizes": partial(head_sizes, _DECODE),
    "prefill-head-sizes": partial(head_sizes, _CHUNK),
    "nhd-page-sizes": partial(page_sizes, "NHD"),
    "hnd-page-sizes": partial(page_sizes, "HND"),
    "lengths": lengths,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="*", help=f"default: {' '.join(SWEEPS)}")
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    torch.manual_seed(0)
    for name in flags.sweeps or SWEEPS:
        print(f"{name}:", end="")
        for label, workload, contender in SWEEPS[name]():
            timing = measure(workload, {"foveal": contender}, flags.rounds)
            share = timing.limit / timing.seconds["foveal"]
            print(f" {label}={share:.0%}{'!' if share < 0.5 else ''}", end="", flush=True)
        print()


if __name__ == "__main__":
    main()
