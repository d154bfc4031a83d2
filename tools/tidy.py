#!/usr/bin/env python3
"""Runs clang-tidy on all C and C++, in parallel, with the flags of the builds in build/."""

import functools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ("bindings", "src", "tests")
BUILDS = ("macos", "windows", "cuda", "python", "release")  # the last that has a file checks it
FLAGS = ("-I", "-D", "-m", "-std", "-isystem", "/")


@functools.cache
def target_flags(zig: str, target: str) -> list[str]:
    """Zig's headers for another system, less Clang's own, which clang-tidy brings."""
    command = [zig, "c++", "-target", target, "-###", "-c", str(ROOT / "cmake/native.cpp")]
    said = subprocess.run(command, capture_output=True, text=True).stderr
    flags = ["--target=" + re.findall(r"^Target: (.*)", said, re.MULTILINE)[0], "-nostdlibinc"]
    for flag, value in re.findall(r'"(-isystem|-D)" "([^"]*)"', said):
        if not value.endswith("/lib/include"):
            flags += ["-idirafter" if "/libc/" in value else flag, value]
    return flags


def compilations(build: Path) -> Iterator[tuple[Path, list[str]]]:
    for entry in json.loads((build / "compile_commands.json").read_text()):
        compiler, *words, _ = shlex.split(entry["command"])
        flags = [word for word in words if word.startswith(FLAGS) and word != "-mtls-dialect=gnu2"]
        if "-target" in words:
            flags += target_flags(compiler, words[words.index("-target") + 1])
        files = [entry["file"]]
        if Path(files[0]).parent.name == "Unity":
            files = re.findall(r'#include "(.*)"', Path(files[0]).read_text())
        yield from ((Path(file).resolve(), flags) for file in files)


def flags_by_file() -> dict[Path, list[str]]:
    """A kernel is compiled for each instruction set; the last, and richest, is the one checked."""
    found = {path: ["-std=c++20", f"-I{ROOT}/include"] for path in ROOT.glob("examples/*.cpp")}
    found |= {path: [f"-I{ROOT}/include"] for path in ROOT.glob("examples/*.c")}
    if shutil.which("mpicc"):
        flags = subprocess.check_output(["mpicc", "--showme:compile"], text=True).split()
        found |= dict.fromkeys(ROOT.glob("tests/python/cluster/*.c"), flags)
    for build in filter(Path.exists, (ROOT / "build" / name for name in BUILDS)):
        for path, flags in compilations(build):
            is_own = path.exists() and any(path.is_relative_to(ROOT / name) for name in FOLDERS)
            if is_own and path.suffix != ".cu":  # for which nvcc's warnings stand in
                found[path] = flags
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
