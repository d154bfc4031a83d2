"""Interleaved timing: on a shared machine, only what was measured together can be compared."""

import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bench.workloads import Run, Workload
from foveal import _ceilings

_SETTLE = 0.02  # seconds, for the idle threads of the contender before to stop spinning


@dataclass(frozen=True)
class Timing:
    seconds: dict[str, float]
    peak: float
    bandwidth: float
    limit: float


def interleave(
    workload: Workload, contenders: Mapping[str, Sequence[Run]], rounds: int, turn: float = 0.06
) -> Timing:
    """Medians over rounds. In each, the ceilings and then every contender get a turn, in which
    the contender rotates through its runs for at least `turn` seconds."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    peaks, bandwidths = [], []
    for _ in range(rounds):
        time.sleep(_SETTLE)
        bandwidths.append(_ceilings.bandwidth())
        peaks.append(_ceilings.peak(workload.dtype_name))
        for name, runs in contenders.items():
            # The ceilings run on foveal's own threads. Going straight on keeps those threads on
            # the cores whose bandwidth was just measured.
            if not name.startswith("foveal"):
                time.sleep(_SETTLE)
            end = time.perf_counter() + turn
            while (start := time.perf_counter()) < end:
                runs[len(samples[name]) % len(runs)]()
                samples[name].append(time.perf_counter() - start)
            if name == "foveal":  # a host that sped up meanwhile must not flatter it
                peaks[-1] = max(peaks[-1], _ceilings.peak(workload.dtype_name))
    peak, bandwidth = statistics.median(peaks), statistics.median(bandwidths)
    seconds = {name: statistics.median(times) for name, times in samples.items()}
    return Timing(seconds, peak, bandwidth, workload.limit(peak, bandwidth))
