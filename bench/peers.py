"""Every workload, for foveal and each peer that is present: python -m bench.peers --help."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import foveal
from bench import device, ours, pytorch, report, vllm
from bench.ggml import Ggml
from bench.llama_tools import float_caches
from bench.timing import Timing, interleave
from bench.workloads import (
    BOUNDS,
    LARGE_GPU,
    OTHER_TYPES,
    PEER_BOUND,
    WORKLOADS,
    Inputs,
    Run,
    Workload,
)

Contender = Callable[[Workload, Inputs], Run]


def contenders(workload: Workload, libraries: dict[str, Ggml], alone: bool) -> dict[str, Contender]:
    """A peer's variants are named "peer: variant", and the fastest counts."""
    found: dict[str, Contender] = {"foveal": ours.dense}
    if workload.queries == 1:
        found["foveal, paged NHD"] = ours.paged
        if workload.kv_heads > 1:
            found["foveal, paged HND"] = partial(ours.paged, layout="HND")
    if alone:
        return found
    if not workload.softcap:
        found["PyTorch: fused"] = pytorch.fused
    if workload.softcap or workload.documents:
        found["PyTorch: flex"] = pytorch.flex
    if hasattr(torch.ops._C, "cpu_attention_with_kv_cache") and vllm.supports(workload):
        found["vLLM"] = vllm.paged
    for name, library in libraries.items() if workload.dtype == torch.bfloat16 else ():
        for cache in float_caches():
            dtype = torch.float16 if cache == "f16" else torch.bfloat16
            found[f"{name}: {cache}"] = partial(library.prepare, dtype)
    return found


def measure(workload: Workload, entrants: dict[str, Contender], rounds: int) -> Timing:
    copies = workload.copies(workload.inputs())
    checked = {}
    for name, prepare in entrants.items():
        runs = [prepare(workload, inputs) for inputs in copies]
        error = workload.error(copies[0], runs[0]())
        is_ours = name.startswith("foveal")
        if error <= (BOUNDS[workload.dtype] if is_ours else PEER_BOUND):
            checked[name] = runs
        elif is_ours:
            sys.exit(f"{name} has an error of {error:.2g} on {workload.name}")
        else:
            print(
                f"left out: {name} has an error of {error:.2g} on {workload.name}", file=sys.stderr
            )
    return interleave(workload, checked, rounds)


def main() -> None:
    known = {workload.name: workload for workload in WORKLOADS + OTHER_TYPES + LARGE_GPU}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {' '.join(known)}")
    parser.add_argument("--ggml", type=Path, help="ggml's libggml-cpu.so")
    parser.add_argument("--ik", type=Path, help="ik_llama.cpp's libggml.so")
    parser.add_argument("--vllm", help="the library of vLLM's CPU operators")
    parser.add_argument("--alone", action="store_true", help="run no peers")
    parser.add_argument("--device", choices=["cpu", "cuda", "webgpu"], default="cpu")
    parser.add_argument(
        "--shrink", type=int, choices=[1, 2, 4, 8, 16], default=1, help="divides lengths"
    )
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    flags = parser.parse_args()
    if unknown := set(flags.workloads) - set(known):
        parser.error(f"there is no workload {min(unknown)}")

    torch.manual_seed(0)
    usual = WORKLOADS + (LARGE_GPU if flags.device == "cuda" else OTHER_TYPES)
    chosen = [known[name] for name in flags.workloads] or usual
    workloads = [workload.shrunk(flags.shrink) for workload in chosen]
    if flags.device != "cpu":
        print(device.measure(workloads, flags.device, flags.rounds))
        return
    torch.set_num_threads(foveal.threads())
    if flags.vllm:
        torch.ops.load_library(flags.vllm)  # type: ignore[no-untyped-call]
    paths = {"ggml": flags.ggml, "ik_llama.cpp": flags.ik}
    libraries = {name: Ggml(path, foveal.threads()) for name, path in paths.items() if path}
    rows = []
    for workload in workloads:
        timing = measure(workload, contenders(workload, libraries, flags.alone), flags.rounds)
        rows.append(report.Row(workload, timing))
        print(rows[-1].summary(), file=sys.stderr)
    print(report.write(rows, flags.output))


if __name__ == "__main__":
    main()
