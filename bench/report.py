"""A run's table, JSON and chart."""

import json
import platform
import re
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

import foveal
from bench.timing import Timing
from bench.workloads import WORKLOADS, Workload

COLORS = {
    "foveal": "#c2410c",
    "vLLM": "#1e293b",
    "PyTorch": "#64748b",
    "ik_llama.cpp": "#94a3b8",
    "ggml": "#cbd5e1",
    "llama.cpp": "#475569",
    "OpenVINO": "#0e7490",
}


@dataclass(frozen=True)
class Row:
    workload: Workload
    timing: Timing

    def best(self) -> dict[str, float]:
        """Seconds for each library's fastest variant."""
        slowest_first = sorted(self.timing.seconds.items(), key=lambda item: -item[1])
        return {name.partition(":")[0]: seconds for name, seconds in slowest_first}

    def share(self, name: str = "foveal") -> float:
        return self.timing.limit / self.best()[name]

    def speedup(self) -> float | None:
        peers = [seconds for name, seconds in self.best().items() if not name.startswith("foveal")]
        return min(peers) / self.best()["foveal"] if peers else None

    def summary(self) -> str:
        timing = self.timing
        times = "; ".join(f"{name} {1e3 * seconds:.2f}" for name, seconds in timing.seconds.items())
        ceilings = f"{timing.peak / 1e9:.0f} GFLOP/s, {timing.bandwidth / 1e9:.1f} GB/s"
        return f"{self.workload.name}: {self.share():.1%} of the limit ({ceilings}); ms: {times}"


def markdown(lines: list[list[str]]) -> str:
    rule = ["---", *["---:"] * (len(lines[0]) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (lines[0], rule, *lines[1:]))


def table(rows: list[Row]) -> str:
    names = [name for name in COLORS if any(name in row.best() for row in rows)]
    lines = [["Workload", *names, "Limit", "Over the best peer", "Share of limit"]]
    for row in rows:
        times = [f"{1e3 * row.best()[name]:.1f}" if name in row.best() else "" for name in names]
        speedup = f"{ratio:.1f}\N{MULTIPLICATION SIGN}" if (ratio := row.speedup()) else ""
        share = f"{row.share():.0%}"
        lines.append([row.workload.name, *times, f"{1e3 * row.timing.limit:.1f}", speedup, share])
    paged = [
        f"- {row.workload.name}, {name.removeprefix('foveal, ')}: {1e3 * seconds:.1f} ms,"
        f" {seconds / row.best()['foveal'] - 1:+.0%}"
        for row in rows
        for name, seconds in sorted(row.best().items())
        if name.startswith("foveal, ")
    ]
    return "\n".join([markdown(lines), "", *paged])


def chart(rows: list[Row], title: str, path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import, so only after the timing

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes = figure.subplots()
    names = [name for name in COLORS if any(name in row.best() for row in rows)]
    width = 0.84 / len(names)
    for slot, name in enumerate(names):
        present = {place: row for place, row in enumerate(rows) if name in row.best()}
        places = [place + (slot - (len(names) - 1) / 2) * width for place in present]
        shares = [100 * row.share(name) for row in present.values()]
        bars = axes.bar(places, shares, width, color=COLORS[name], label=name)
        axes.bar_label(bars, fmt="%.0f", fontsize=7)
    axes.set_xticks(range(len(rows)), [row.workload.name for row in rows], fontsize=9)
    axes.set_ylabel("% of the hardware's limit")
    axes.set_ylim(0, 105)
    axes.set_title(title, fontsize=10, loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(names), frameon=False)
    figure.savefig(path, dpi=130)


def machine() -> str:
    description = Path("/proc/cpuinfo")
    found = description.exists() and re.search(r"model name\s*: (.*)", description.read_text())
    processor = found[1] if found else platform.machine()
    return f"{processor}, {foveal.instruction_set()}, {foveal.threads()} threads"


def write(rows: list[Row], folder: Path) -> str:
    """Returns the table."""
    record = {
        "machine": machine(),
        "versions": {"foveal": foveal.__version__, "torch": torch.__version__},
        "workloads": {row.workload.name: asdict(row.timing) for row in rows},
    }
    text = f"Milliseconds on {machine()}\n\n{table(rows)}\n"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "attention.json").write_text(json.dumps(record, indent=2))
    (folder / "attention.md").write_text(text, encoding="utf-8")
    charted = {workload.name for workload in WORKLOADS}
    headline = [row for row in rows if row.workload.name in charted] or rows
    chart(headline, f"Attention on {machine()}", folder / "attention.png")
    return text
