#!/usr/bin/env python3
"""Runs clang-tidy on all C and C++, in parallel, with the flags of the builds in build/.

Most of its time goes to headers, so it reads files in the builds' batches. With THOROUGH=1 it reads
each alone, which also finds missing includes and unused using-declarations.
"""

import functools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ("bindings", "src", "tests")
BUILDS = ("macos", "windows", "cuda", "python", "release")  # the last that has a file checks it
FLAGS = ("-I", "-D", "-m", "-std", "-isystem", "/")


class Compilation(NamedTuple):
    source: Path  # one file, or a batch that includes several
    flags: tuple[str, ...]


@functools.cache
def target_flags(zig: str, target: str) -> list[str]:
    """Zig's headers for another system, less Clang's own, which clang-tidy brings."""
    command = [zig, "c++", "-target", target, "-###", "-c", str(ROOT / "cmake/native.cpp")]
    with tempfile.TemporaryDirectory() as folder:  # where it leaves an empty object
        said = subprocess.run(command, capture_output=True, text=True, cwd=folder).stderr
    flags = ["--target=" + re.findall(r"^Target: (.*)", said, re.MULTILINE)[0], "-nostdlibinc"]
    for flag, value in re.findall(r'"(-isystem|-D)" "([^"]*)"', said):
        if not value.endswith("/lib/include"):
            flags += ["-idirafter" if "/libc/" in value else flag, value]
    return flags


def compilations(build: Path) -> Iterator[tuple[Path, Compilation]]:
    for entry in json.loads((build / "compile_commands.json").read_text()):
        compiler, *words, _ = shlex.split(entry["command"])
        flags = [word for word in words if word.startswith(FLAGS) and word != "-mtls-dialect=gnu2"]
        if "-target" in words:
            flags += target_flags(compiler, words[words.index("-target") + 1])
        files = [source := Path(entry["file"])]
        if source.parent.name == "Unity":
            files = re.findall(r'#include "(.*)"', source.read_text())
        yield from ((Path(file).resolve(), Compilation(source, tuple(flags))) for file in files)


def compilation_by_file() -> dict[Path, Compilation]:
    """A kernel is compiled for each instruction set; the last, and richest, is the one checked."""
    unbuilt = {
        "examples/*.cpp": ["-std=c++20", f"-I{ROOT}/include"],
        "examples/*.c": [f"-I{ROOT}/include"],
    }
    if shutil.which("mpicc"):
        flags = subprocess.check_output(["mpicc", "--showme:compile"], text=True)
        unbuilt["tests/python/cluster/*.c"] = flags.split()
    found = {
        path: Compilation(path, tuple(flags))
        for pattern, flags in unbuilt.items()
        for path in ROOT.glob(pattern)
    }
    for build in filter(Path.exists, (ROOT / "build" / name for name in BUILDS)):
        for path, compilation in compilations(build):
            is_own = path.exists() and any(path.is_relative_to(ROOT / name) for name in FOLDERS)
            if is_own and path.suffix != ".cu":  # for which nvcc's warnings stand in
                found[path] = compilation
    return found


def is_clean(compilation: Compilation, files: list[Path]) -> bool:
    *others, last = files
    includes = [f"--include={path}" for path in others]
    checks = ["--checks=-bugprone-suspicious-include"] if others else []
    command = ["clang-tidy", "--quiet", *checks, str(last), "--", *compilation.flags, *includes]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


batches: dict[Compilation, list[Path]] = {}
for file, batch in compilation_by_file().items():
    key = batch._replace(source=file) if os.environ.get("THOROUGH") else batch
    batches.setdefault(key, []).append(file)
with ThreadPoolExecutor(os.cpu_count()) as pool:
    clean = list(pool.map(is_clean, batches, batches.values()))
sys.exit(not all(clean))
