"""The engine beside llama.cpp, ik_llama.cpp and OpenVINO GenAI, on the same GGUF files."""

import argparse
import json
import statistics
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import foveal
from bench.llama_tools import LlamaTools, Test, float_caches
from bench.openvino_pipeline import OpenVino
from bench.report import COLORS, machine, markdown
from foveal._hub import find_model
from foveal._speed import SpeedTest

Peer = tuple[str, LlamaTools | OpenVino, str]  # with its name and the type of its KV cache

_REAL_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct-GGUF:Q8_0"
_DECODED = 32
_HOPELESS = 0.7  # of the best peer's speed; a variant below it gets no further round


@dataclass(frozen=True)
class Row:
    test: Test
    speeds: dict[str, float]
    """Tokens per second: the median of each library's fastest variant."""
    share_of_limit: float


def measure(model: Path, ours: SpeedTest, test: Test, peers: list[Peer], rounds: int) -> Row:
    shares = []
    samples: dict[tuple[str, str], list[float]] = defaultdict(list)
    for _ in range(rounds):
        if test.generate:
            speed = ours.decode(test.generate, test.prompt, test.batch)
        else:
            speed = ours.prefill(test.prompt)
        samples["foveal", ""].append(speed.tokens_per_second)
        shares.append(speed.share_of_limit or 0)
        latest = []
        for name, tools, cache in peers:
            try:
                latest.append(tools.tokens_per_second(model, cache, test))
                samples[name, cache].append(latest[-1])
            except subprocess.CalledProcessError:
                print(f"left out: {name} fails with a {cache} cache", file=sys.stderr)
                latest.append(0)
        peers = [
            peer for peer, each in zip(peers, latest, strict=True) if each > _HOPELESS * max(latest)
        ]
    medians = sorted((statistics.median(each), name) for (name, _), each in samples.items())
    row = Row(test, {name: speed for speed, name in medians}, statistics.median(shares))
    print(row, file=sys.stderr)
    return row


def table(rows: list[Row]) -> str:
    names = [name for name in COLORS if any(name in row.speeds for row in rows)]
    lines = [["Test", *names, "Over the best peer", "Share of limit"]]
    for row in rows:
        best = max((speed for name, speed in row.speeds.items() if name != "foveal"), default=0)
        speeds = [f"{row.speeds[name]:.1f}" if name in row.speeds else "" for name in names]
        ratio = f"{row.speeds['foveal'] / best:.2f}\N{MULTIPLICATION SIGN}" if best else ""
        lines.append([str(row.test), *speeds, ratio, f"{row.share_of_limit:.0%}"])
    return markdown(lines)


def chart(rows: list[Row], title: str, path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import, so only after the timing

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    figure.suptitle(title, fontsize=10, x=0.01, horizontalalignment="left")
    panels = {"Prefill: tokens in the prompt": False, "Decode: tokens in the cache": True}
    for axes, (label, decodes) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        own = [row for row in rows if bool(row.test.generate) == decodes and row.test.batch == 1]
        for name, color in COLORS.items():
            if points := {row.test.prompt: row.speeds[name] for row in own if name in row.speeds}:
                axes.plot(list(points), list(points.values()), "o-", color=color, label=name)
        axes.set(xlabel=label, ylabel="tokens per second", ylim=0)
        axes.set_xticks([row.test.prompt for row in own])
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=[_REAL_MODEL], help="GGUF files, or NAME:QUANT"
    )
    parser.add_argument("--llama", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("--ik", type=Path, help="the folder of ik_llama.cpp's programs")
    parser.add_argument("--prompts", nargs="*", type=int, default=[512, 4096])
    parser.add_argument("--depths", nargs="*", type=int, default=[0, 4096])
    parser.add_argument("--batches", nargs="*", type=int, default=[], help="at a depth of 256")
    parser.add_argument("--int8", action="store_true", help="8-bit caches instead of 16-bit ones")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    flags = parser.parse_args()

    tests = [Test(prompt) for prompt in flags.prompts]
    tests += [Test(depth, _DECODED) for depth in flags.depths]
    tests += [Test(256, _DECODED, batch) for batch in flags.batches]
    caches = ["q8_0"] if flags.int8 else float_caches()
    peers: list[Peer] = [("OpenVINO", OpenVino(), cache) for cache in caches]
    peers += [
        (name, LlamaTools(programs, name != "llama.cpp"), cache)
        for name, programs in {"llama.cpp": flags.llama, "ik_llama.cpp": flags.ik}.items()
        for cache in caches
        if programs
    ]
    flags.output.mkdir(parents=True, exist_ok=True)
    for model in map(find_model, flags.models):
        ours = SpeedTest(foveal.LLM(model, kv_dtype="int8" if flags.int8 else None)._model)
        rows = [measure(model, ours, test, peers, flags.rounds) for test in tests]
        name = model.stem + ("-int8" if flags.int8 else "")
        print(f"Tokens per second of {name} on {machine()}\n\n{table(rows)}\n", flush=True)
        record = {
            str(row.test): row.speeds | {"share_of_limit": row.share_of_limit} for row in rows
        }
        (flags.output / f"{name}.json").write_text(json.dumps(record, indent=2))
        chart(rows, f"{name} on {machine()}", flags.output / f"{name}.png")


if __name__ == "__main__":
    main()
