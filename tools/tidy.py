#!/usr/bin/env python3
"""Runs clang-tidy on all C and C++, in parallel. Reads build/release, python and cuda."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ("bindings", "src", "tests")
FLAGS = ("-I", "-D", "-m", "-std", "-isystem", "/")


def flags_by_file() -> dict[Path, list[str]]:
    """A kernel is compiled for each instruction set; the last, and richest, is the one checked."""
    found = {path: ["-std=c++20", f"-I{ROOT}/include"] for path in ROOT.glob("examples/*.cpp")}
    found |= {path: [f"-I{ROOT}/include"] for path in ROOT.glob("examples/*.c")}
    if shutil.which("mpicc"):
        flags = subprocess.check_output(["mpicc", "--showme:compile"], text=True).split()
        found |= dict.fromkeys(ROOT.glob("tests/python/cluster/*.c"), flags)
    for build in (
        name for name in ("cuda", "python", "release") if (ROOT / "build" / name).exists()
    ):
        for entry in json.loads((ROOT / "build" / build / "compile_commands.json").read_text()):
            path = Path(entry["file"]).resolve()
            if path.suffix == ".cu":  # nvcc's warnings stand in
                continue
            words = shlex.split(entry["command"])[1:-1]
            if path.exists() and any(path.is_relative_to(ROOT / name) for name in FOLDERS):
                found[path] = [
                    word
                    for word in words
                    if word.startswith(FLAGS) and word != "-mtls-dialect=gnu2"
                ]
    return found


def is_clean(path: Path, flags: list[str]) -> bool:
    command = ["clang-tidy", "--quiet", str(path), "--", *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


files = flags_by_file()
with ThreadPoolExecutor(os.cpu_count()) as pool:
    clean = list(pool.map(is_clean, files, files.values()))
sys.exit(not all(clean))
