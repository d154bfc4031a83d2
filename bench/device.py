"""The workloads on a GPU, with their arrays already there."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial

import torch

import foveal
from bench import ours
from bench.report import markdown
from bench.workloads import BOUNDS, Inputs, Workload
from foveal import DeviceArray, _native

_COPIED_BYTES = 128 << 20


def measure(workloads: list[Workload], device: str, rounds: int) -> str:
    source, copy = (DeviceArray.zeros([_COPIED_BYTES // 4], device=device) for _ in range(2))
    copying = partial(copy.__setitem__, ..., source)
    bandwidth = 2 * _COPIED_BYTES / _medians({"copy": copying}, device, rounds)["copy"]
    lines = [["Workload", "ms", "GFLOP/s", "GB/s", "Share of bandwidth"]]
    for workload in workloads:
        inputs = workload.inputs()
        runs = _variants(workload, inputs, partial(DeviceArray, device=device))
        for name, run in runs.items():
            out = run().copy_to(torch.empty(run().shape, dtype=workload.dtype))
            error = workload.error(inputs, out.view(*inputs[0].shape[:3], -1))
            if not error <= BOUNDS[workload.dtype]:
                sys.exit(f"{name} has an error of {error:.2g}")
        for name, seconds in _medians(runs, device, rounds).items():
            rate = workload.bytes() / seconds
            figures = (seconds * 1e3, workload.operations() / seconds / 1e9, rate / 1e9)
            lines.append([name, *(f"{each:.2f}" for each in figures), f"{rate / bandwidth:.0%}"])
    adapter = _native.device_name(device)
    return f"On {adapter}, where a copy moves {bandwidth / 1e9:.1f} GB/s\n\n{markdown(lines)}"


def _variants(workload: Workload, inputs: Inputs, place: ours.Place) -> dict[str, ours.Call]:
    runs = {workload.name: ours.dense(workload, inputs, place)}
    if workload.queries == 1:
        runs[f"{workload.name}, paged"] = ours.paged_rows(workload, inputs, place=place)
    if workload.documents:
        mask = workload.mask()
        all_mixed = torch.ones_like(foveal.classify_mask(mask).tiles)
        runs[f"{workload.name}, no tile skipped"] = partial(
            foveal.attention,
            *map(place, inputs),
            mask=foveal.TiledMask(place(mask), place(all_mixed)),
        )
    return runs


def _medians(
    runs: Mapping[str, Callable[[], object]], device: str, rounds: int
) -> dict[str, float]:
    """In each round, each run is queued often enough to hide the wait at the end."""

    def timed(run: Callable[[], object], count: int) -> float:
        foveal.synchronize(device)
        start = time.perf_counter()
        for _ in range(count):
            run()
        foveal.synchronize(device)
        return (time.perf_counter() - start) / count

    samples = {name: [timed(run, 1)] for name, run in runs.items()}
    for _ in range(rounds):
        for name, run in runs.items():
            samples[name].append(timed(run, int(0.05 / samples[name][-1]) + 1))
    return {name: statistics.median(times[1:]) for name, times in samples.items()}
