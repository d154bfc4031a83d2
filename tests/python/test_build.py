"""What a build makes of a machine with a GPU."""

import os
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "cmake/find_gpu.cmake"


@pytest.mark.parametrize(
    ("release", "status", "reason"),
    [
        ("11.5", 0, "is release 11.5, where 12.1 or later is needed"),
        ("12.0", 0, "is release 12.0, where 12.1 or later is needed"),
        ("12.4", 1, "fails with: unsupported GNU version"),
        ("12.10", 0, None),
    ],
)
def test_a_toolkit_that_cannot_serve_leaves_the_cpu(release, status, reason, tmp_path):
    programs = {
        "nvidia-smi": "echo 8.6",
        "nvcc": f"""[ "$1" = --version ] && echo "Cuda tools, release {release}, V" && exit
            echo "unsupported GNU version" >&2; exit {status}""",
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "main.cmake").write_text(f'include({SCRIPT})\nmessage("found ${{gpu_found}}")\n')
    result = subprocess.run(
        ["cmake", "-P", "main.cmake"],
        cwd=tmp_path,
        env={"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"},
        capture_output=True,
        text=True,
        check=True,
    )
    said = " ".join(result.stderr.split())
    assert said.endswith("found OFF" if reason else "found ON")
    assert reason is None or reason in said
