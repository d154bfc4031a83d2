#!/usr/bin/env python3
"""Counts what the hot CUDA kernels take, from their machine code, and holds them to budgets.

These are counts, never speeds. They leave out latency, caches, and instructions that take more
than one issue slot. Run it after `cmake --build --preset cuda`.
"""

import argparse
import importlib.metadata
import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

WARPS = 4  # in every block
MOST_PER_WEIGHT = 3
LEAST_TENSOR_SHARE = 0.7
LEAST_BLOCKS = 2


@dataclass(frozen=True)
class Device:
    """From NVIDIA's data sheets, and its table of compute capabilities."""

    name: str
    architecture: int
    code: int  # the architecture whose machine code it runs
    multiprocessors: int
    gigahertz: float
    gigabytes_per_second: int
    shared_kilobytes: int  # of an SM, as the next two
    warps: int
    multiplies: int  # in a clock of the tensor cores: dense, 16 bits, with sums in float32

    def blocks(self, registers: int, shared_bytes: int) -> int:
        """Registers go to a warp 256 at a time, and a block takes 1 KB beyond its own."""
        by_registers = 65536 // (-(-registers // 8) * 256) // WARPS
        by_memory = self.shared_kilobytes * 1024 // (-(-shared_bytes // 128) * 128 + 1024)
        return min(by_registers, by_memory, self.warps // WARPS)

    @property
    def slots_per_mma(self) -> float:
        """Each of an SM's four schedulers issues once in a clock. An MMA is 16 by 8 by 16."""
        return 16 * 8 * 16 / (self.multiplies / 4)

    def slots_per_weight(self, bits: float) -> float:
        """A thread's, in the time that memory takes to give it a weight."""
        return self.multiprocessors * 128 * self.gigahertz / (self.gigabytes_per_second * 8 / bits)


DEVICES = [
    Device("A100 80GB SXM", 80, 80, 108, 1.41, 2039, 164, 64, 1024),
    Device("RTX A6000", 86, 80, 84, 1.8, 768, 100, 48, 512),
    Device("RTX 6000 Ada", 89, 80, 142, 2.505, 960, 100, 48, 512),
    Device("H100 SXM", 90, 90, 132, 1.98, 3350, 228, 64, 2048),
    Device("RTX PRO 6000", 120, 120, 188, 2.617, 1792, 100, 48, 512),
]
FORMATS = {1: "float16", 2: "bfloat16", 5: "Q8_0", 6: "Q4_0", 12: "Q4_K", 13: "Q5_K", 14: "Q6_K"}
BITS = {"Q8_0": 8.5, "Q4_0": 4.5, "Q4_K": 4.625, "Q5_K": 5.625, "Q6_K": 6.5625}  # with the scales


@dataclass
class Kernel:
    name: str
    registers: int
    lines: list[str]

    @property
    def shared_bytes(self) -> int:
        """Its last template argument."""
        return int(re.findall(r"(\d+)>\(", self.name)[0])

    def inner_loop(self, opcode: str) -> tuple[int, int]:
        """Of the shortest loop that has this instruction: all it has, and how many of these."""
        labels: dict[str, int] = {}
        opcodes: list[str] = []
        loops = []
        for line in self.lines:
            if label := re.match(r"(\.L_\w+):", line):
                labels[label[1]] = len(opcodes)
            elif found := re.match(r"\s+/\*[0-9a-f]+\*/\s+(?:@\S+ )?(\w+)", line):
                opcodes.append(found[1])
                if (jump := re.search(r"BRA.*`\((\.L_\w+)\)", line)) and jump[1] in labels:
                    loops.append(opcodes[labels[jump[1]] :])
        loop = min((each for each in loops if opcode in each), key=len)
        return len(loop), loop.count(opcode)


@dataclass
class Count:
    kernel: str
    blocks: int
    loop: str = ""
    bound: str = ""
    is_within_budget: bool = True


def disassemble(cubin: Path) -> list[Kernel]:
    files = importlib.metadata.files("nvidia-cuda-nvdisasm") or []
    program = str(next(each for each in files if each.name == "nvdisasm").locate())
    text = subprocess.check_output([program, cubin], text=True)
    registers = dict(
        re.findall(r"EIATTR_REGCOUNT.*?index@\((\S+)\)\s+\S+\s+\.word\s+(\w+)", text, re.DOTALL)
    )
    sections = re.findall(r"\.section\s+\.text\.(\w+)(.*?)(?=\n//-{9}|\Z)", text, re.DOTALL)
    names = subprocess.check_output(["c++filt", *(name for name, _ in sections)], text=True)
    return [
        Kernel(name, int(registers[mangled], 16), body.splitlines())
        for name, (mangled, body) in zip(names.splitlines(), sections, strict=True)
    ]


def count_gemv(kernel: Kernel, device: Device, weights: str, blocks: int) -> Count:
    """Three dot products take four weights. A 16-bit weight takes one FMA."""
    in_bytes = weights in BITS
    length, products = kernel.inner_loop("IDP" if in_bytes else "FFMA")
    each = length / (products * 4 / 3 if in_bytes else products)
    allowed = device.slots_per_weight(BITS.get(weights, 16))
    bound = f"{each:.2f} a weight; bandwidth leaves {allowed:.1f}"
    return Count(f"GEMV, {weights}", blocks, str(length), bound, each < MOST_PER_WEIGHT)


def count_prefill(kernel: Kernel, device: Device, title: str, blocks: int) -> Count:
    length, products = kernel.inner_loop("HMMA")
    share = min(device.slots_per_mma * products / length, 1)
    bound = f"{length / products:.2f} an MMA; allows {share:.0%} of the tensor cores"
    holds = share >= LEAST_TENSOR_SHARE and blocks >= LEAST_BLOCKS
    return Count(title, blocks, str(length), bound, holds)


def count(kernel: Kernel, device: Device) -> Count | None:
    name = kernel.name
    blocks = device.blocks(kernel.registers, kernel.shared_bytes) if ">(" in name else 0
    if found := re.search(r"gemv<.*Format\)(\d+)>, 1>", name):
        return count_gemv(kernel, device, FORMATS[int(found[1])], blocks)
    if found := re.search(r"quantized_gemm<.*Format\)(\d+)>", name):
        return count_prefill(kernel, device, f"GEMM, {FORMATS[int(found[1])]}", blocks)
    if found := re.search(r"prefill<__(\w+), (\d+),", name):
        element = "float16" if found[1] == "half" else "bfloat16"
        return count_prefill(kernel, device, f"Prefill attention, {element}, {found[2]}", blocks)
    if found := re.search(r"Loop<__nv_bfloat16, .*Split\)(\d), (\d+)>", name):
        kind, size = ["General prefill", "Decode", "Latent"][int(found[1])], 64 * int(found[2])
        return Count(f"{kind} attention, {size}", blocks, is_within_budget=blocks >= LEAST_BLOCKS)
    return None


def counts_on(device: Device, cubins: dict[Path, list[Kernel]]) -> Iterator[tuple[Count, Kernel]]:
    for path, kernels in cubins.items():
        for kernel in kernels if re.search(rf"_{device.code}\.", path.name) else []:
            if found := count(kernel, device):
                yield found, kernel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cubins", nargs="?", type=Path, default=Path("build/cuda/cubins"))
    folder = parser.parse_args().cubins
    sources = ("attention", "prefill", "gemv", "quantized_gemm")
    paths = [path for source in sources for path in folder.glob(f"{source}.*cubin")]
    with ThreadPoolExecutor(2) as pool:
        cubins = dict(zip(paths, pool.map(disassemble, paths), strict=True))

    failures = []
    for device in DEVICES:
        print(f"\n## sm_{device.architecture}, as {device.name}\n")
        print("| Kernel | Registers | Shared KB | Blocks | Occupancy | Inner loop | Instructions |")
        print("| --- | ---: | ---: | ---: | ---: | ---: | --- |")
        rows = sorted(counts_on(device, cubins), key=lambda row: row[0].kernel)
        for found, kernel in rows:
            print(
                f"| {found.kernel} | {kernel.registers} | {kernel.shared_bytes / 1024:.1f}"
                f" | {found.blocks} | {found.blocks * WARPS / device.warps:.0%}"
                f" | {found.loop} | {found.bound} |"
            )
        wrong = [found.kernel for found, _ in rows if not found.is_within_budget]
        titles = "\n".join(found.kernel for found, _ in rows)
        wanted = ("GEMV, Q4_K", "GEMV, Q6_K", "GEMV, Q8_0", "GEMM", "Prefill attention", "Decode")
        wrong += [f"{each} is missing" for each in wanted if each not in titles]
        failures += [f"sm_{device.architecture}: {each}" for each in wrong]
    if failures:
        sys.exit("\n".join(["Over budget:", *failures]))


if __name__ == "__main__":
    main()
