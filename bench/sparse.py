"""Sparse attention beside dense attention and the hardware's limit: python -m bench.sparse"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import foveal
from bench.report import machine, markdown
from foveal import _ceilings

KEYS, CHOSEN, PAGE = 131072, 2048, 64
HEADS, LATENT, ROPE = 64, 512, 64
INDEX_SIZE = 128


@dataclass(frozen=True)
class Case:
    name: str
    operations: float
    bytes_read: float
    runs: Sequence[Callable[[], object]]
    """They take turns, so that none finds its keys in the processor's cache."""


def noise(*shape: int) -> Tensor:
    return torch.randn(shape).bfloat16()


def scattered(queries: int, heads: int = 1, run: int = 1) -> Tensor:
    """[heads, queries, CHOSEN], in order, in runs of neighbours."""
    starts = torch.rand(heads, queries, KEYS // run).topk(CHOSEN // run).indices.sort().values
    return (starts[..., None] * run + torch.arange(run)).flatten(2).int()


def shuffled_pages() -> foveal.PageTable:
    return foveal.PageTable([0, KEYS // PAGE], torch.randperm(KEYS // PAGE), [PAGE], PAGE)


def latent_cases() -> Iterator[Case]:
    cache = noise(KEYS // PAGE, PAGE, LATENT + ROPE)

    def case(name: str, queries: int, lists: Sequence[Tensor | None]) -> Case:
        plan = foveal.LatentAttentionPlan(
            [0, queries],
            shuffled_pages(),
            query_heads=HEADS,
            latent_size=LATENT,
            rope_size=ROPE,
            scale=0.07,
        )
        arrays = (
            noise(queries, HEADS, LATENT),
            noise(queries, HEADS, ROPE),
            *cache.tensor_split([LATENT], -1),
        )
        keys = queries * (KEYS if lists[0] is None else CHOSEN)
        runs = [partial(plan.run, *arrays, key_indices=each) for each in lists]
        return Case(name, 2 * keys * HEADS * (2 * LATENT + ROPE), 2 * keys * (LATENT + ROPE), runs)

    yield case("latent decode, dense", 1, [None])
    yield case("latent decode", 1, [scattered(1) for _ in range(64)])
    yield case("latent prefill of 128", 128, [scattered(128)])


def grouped_cases() -> Iterator[Case]:
    """32 query heads and 8 KV heads of 128, in a batch of one."""
    k, v = noise(2, KEYS // PAGE, PAGE, 8, 128)
    q = noise(1, 32, 128)
    work = 4 * CHOSEN * 32 * 128, 4 * CHOSEN * 8 * 128
    plan_of = partial(foveal.AttentionPlan, [0, 1], query_heads=32, kv_heads=8, head_size=128)
    tables = [
        foveal.PageTable(
            [0, CHOSEN // PAGE], scattered(1, run=PAGE)[0, 0, ::PAGE] // PAGE, [PAGE], PAGE
        )
        for _ in range(64)
    ]
    yield Case(
        "GQA decode, a table of as many pages",
        *work,
        [partial(plan_of(t).run, q, k, v) for t in tables],
    )
    plan = plan_of(shuffled_pages())
    for name, run in (("GQA decode, runs of 64", PAGE), ("GQA decode, single keys", 1)):
        lists = [scattered(1, run=run) for _ in range(64)]
        yield Case(name, *work, [partial(plan.run, q, k, v, key_indices=each) for each in lists])


def indexer_cases() -> Iterator[Case]:
    k = noise(1, 1, KEYS, INDEX_SIZE)
    for name, queries in (("indexer, decode", 1), ("indexer, prefill of 32", 32)):
        q, weights = noise(1, HEADS, queries, INDEX_SIZE), noise(1, HEADS, queries)
        run = partial(foveal.select_keys, q, k, CHOSEN, weights=weights, causal=True)
        yield Case(name, 2 * queries * HEADS * k.numel(), 2 * k.numel(), [run])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    torch.manual_seed(0)
    cases = [*latent_cases(), *grouped_cases(), *indexer_cases()]
    samples: list[list[float]] = [[] for _ in cases]
    ceilings = []
    for _ in range(rounds):
        ceilings.append((_ceilings.peak("bfloat16"), _ceilings.bandwidth()))
        for case, times in zip(cases, samples, strict=True):
            end = time.perf_counter() + 0.1
            while (start := time.perf_counter()) < end:
                case.runs[len(times) % len(case.runs)]()
                times.append(time.perf_counter() - start)
    peak, bandwidth = map(statistics.median, zip(*ceilings, strict=True))
    seconds = [statistics.median(times) for times in samples]
    lines = [["Call", "ms", "Share of the limit"]]
    for case, own in zip(cases, seconds, strict=True):
        limit = max(case.operations / peak, case.bytes_read / bandwidth)
        lines.append([case.name, f"{1e3 * own:.2f}", f"{limit / own:.0%}"])
    print(f"{CHOSEN} keys of {KEYS}, in bfloat16, on {machine()}\n\n{markdown(lines)}\n")
    print(f"Sparse latent decode is {seconds[0] / seconds[1]:.0f} times as fast as dense.")


if __name__ == "__main__":
    main()
