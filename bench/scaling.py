"""Time and extra memory at each workload's length, and at ten times that (Linux only)."""

import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

import foveal
from bench import ours
from bench.workloads import WORKLOADS, Workload


def _resident(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return 1024 * int(found[1])


def measure(workload: Workload) -> tuple[float, float]:
    """Seconds, and the rise in peak memory beyond the inputs and the output."""
    run = ours.dense(workload, workload.inputs())
    foveal.attention(*torch.ones(3, 1, 1, 1, 8))
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _resident("VmRSS")
    output = run().nbytes
    extra = _resident("VmHWM") - before - output
    start = time.perf_counter()
    run()
    return time.perf_counter() - start, extra


def main() -> None:
    print("| Workload | ms | Extra MB | ms at 10x | Extra MB at 10x |\n| --- |" + " ---: |" * 4)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as fresh_process:
        for workload in WORKLOADS:
            queries = workload.queries * (10 if workload.queries == workload.keys else 1)
            longer = replace(workload, queries=queries, keys=10 * workload.keys)
            results = fresh_process.map(measure, (workload, longer))
            cells = (f"{1e3 * seconds:.0f} | {extra / 1e6:.1f}" for seconds, extra in results)
            print(f"| {workload.name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
