"""The workloads on a GPU, with their arrays already there."""

import contextlib
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import foveal
from bench import ours, pytorch
from bench.report import markdown
from bench.workloads import BOUNDS, PEER_BOUND, Inputs, Workload
from foveal import DeviceArray, _native

_COPIED_BYTES = 128 << 20


def measure(workloads: list[Workload], device: str, rounds: int) -> str:
    source, copy = (DeviceArray.zeros([_COPIED_BYTES // 4], device=device) for _ in range(2))
    copying = partial(copy.__setitem__, ..., source)
    bandwidth = 2 * _COPIED_BYTES / _medians({"copy": copying}, device, rounds)["copy"]
    lines = [["Workload", "ms", "GFLOP/s", "GB/s", "Share of bandwidth"]]
    for workload in workloads:
        inputs = workload.inputs()
        runs = _variants(workload, inputs, device)
        for name, run in runs.items():
            error = workload.error(inputs, _on_host(run(), workload))
            if not error <= BOUNDS[workload.dtype]:
                sys.exit(f"{name} has an error of {error:.2g}")
        if device == "cuda" and torch.cuda.is_available():
            runs |= _pytorch(workload, inputs)
        for name, seconds in _medians(runs, device, rounds).items():
            rate = workload.bytes() / seconds
            figures = (seconds * 1e3, workload.operations() / seconds / 1e9, rate / 1e9)
            lines.append([name, *(f"{each:.2f}" for each in figures), f"{rate / bandwidth:.0%}"])
    adapter = _native.device_name(device)
    return f"On {adapter}, where a copy moves {bandwidth / 1e9:.1f} GB/s\n\n{markdown(lines)}"


def _on_host(out: Any, workload: Workload) -> torch.Tensor:
    """[B, Hq, Q, Dv]"""
    if isinstance(out, DeviceArray):
        out = out.copy_to(torch.empty(out.shape, dtype=workload.dtype))
    host: torch.Tensor = out.cpu()
    return (
        host if host.ndim == 4 else host.view(workload.batch, -1, *host.shape[1:]).transpose(1, 2)
    )


def _pytorch(workload: Workload, inputs: Inputs) -> dict[str, ours.Call]:
    """Each backend that takes the workload, and gets it right."""
    q, k, v = (array.cuda() for array in inputs)
    fused = pytorch.fused(workload, (q, k, v))
    peers = {
        "cuDNN": sdpa_kernel(SDPBackend.CUDNN_ATTENTION),
        "flash": sdpa_kernel(SDPBackend.FLASH_ATTENTION),
    }
    runs: dict[str, ours.Call] = {name: only(fused) for name, only in peers.items()}
    if workload.softcap or workload.documents:
        runs["flex"] = pytorch.flex(workload, (q, k, v))
    right = {}
    for name, run in runs.items():
        with contextlib.suppress(RuntimeError):
            if workload.error(inputs, run().cpu()) <= PEER_BOUND:
                right[f"{workload.name}, PyTorch's {name}"] = run
    return right


def _variants(workload: Workload, inputs: Inputs, device: str) -> dict[str, ours.Call]:
    place: ours.Place = partial(DeviceArray, device=device)
    if device == "cuda" and torch.cuda.is_available():
        place = torch.Tensor.cuda  # whose results are allocated with no wait
    runs = {workload.name: ours.dense(workload, inputs, place)}
    if workload.queries <= 16 and not workload.window and not workload.documents:
        items = 2048 if device == "cuda" else None
        runs[f"{workload.name}, paged"] = ours.paged_rows(
            workload, inputs, place=place, padded_items=items
        )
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
