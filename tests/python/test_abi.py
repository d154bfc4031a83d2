"""The C headers against those of the first release, by libabigail.

Each set of headers becomes a library of empty functions. tests/package.sh checks that the real
libraries define them all, and runs the released examples.
"""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("abidiff"), reason="needs libabigail")

ROOT = Path(__file__).parents[2]
# All that a report may hold, beside fields that are added past a struct's released size.
HARMLESS = re.compile(
    r"|.* summary: 0 Removed, 0 Changed.*|Leaf changes summary.*|Changed leaf types summary.*"
    r"|'struct \w+' changed:|type size changed from \d+ to \d+ .*|\d+ data member insertions?:"
)


def stubs_of(include, library):
    text = "".join((include / "foveal" / name).read_text() for name in ("foveal.h", "engine.h"))
    functions = re.findall(r"^FOVEAL_API ([^;]+);", text, re.MULTILINE)
    functions += [f"void use_{name}(enum {name} x)" for name in re.findall(r"enum (\w+) \{", text)]
    source = library.with_suffix(".c")
    source.write_text("#include <foveal/engine.h>\n" + "".join(f"{f} {{}}\n" for f in functions))
    flags = ["-g", "-w", "-shared", "-fPIC", f"-I{include}"]
    subprocess.run(["cc", *flags, source, "-o", library], check=True)
    return library


def breaks_in(include, folder):
    old = stubs_of(ROOT / "tests/released/include", folder / "old.so")
    flags = ["--no-added-syms", "--no-show-locs", "--leaf-changes-only", "--no-default-suppression"]
    command = ["abidiff", *flags, old, stubs_of(include, folder / "new.so")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode & 3 == 0, result.stderr  # its own failures
    breaks, released_bits = [], None
    for line in map(str.strip, result.stdout.splitlines()):
        if line.startswith("'struct"):
            released_bits = None
        if grown := re.match(r"type size changed from (\d+)", line):
            released_bits = int(grown[1])
        added = re.fullmatch(r"'.*', at offset (\d+) \(in bits\)", line)
        if not (
            released_bits and int(added[1]) >= released_bits if added else HARMLESS.fullmatch(line)
        ):
            breaks.append(line)
    return breaks


def test_the_headers_only_extend_the_released_ones(tmp_path):
    assert breaks_in(ROOT / "include", tmp_path) == []


@pytest.mark.parametrize(
    ("header", "old", "new"),
    [
        ("engine.h", "int32_t finish;", "int32_t finish, in_the_padding;"),
        ("engine.h", "  int64_t max_tokens;", "  int32_t max_tokens;"),
        ("engine.h", "  int64_t ring;", "  int64_t first, ring;"),
        ("engine.h", "foveal_engine_cancel", "foveal_engine_abort"),
        ("engine.h", "FOVEAL_Q8_0, FOVEAL_Q4_K", "FOVEAL_Q4_K, FOVEAL_Q8_0"),
        ("foveal.h", "bool normalize;", "bool normalize, in_the_padding;"),
        ("foveal.h", "foveal_set_threads(int32_t", "foveal_set_threads(int64_t"),
    ],
)
def test_a_break_is_found(header, old, new, tmp_path):
    path = shutil.copytree(ROOT / "include", tmp_path / "include") / "foveal" / header
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    assert breaks_in(tmp_path / "include", tmp_path)
