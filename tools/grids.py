#!/usr/bin/env python3
"""Prints src/formats/grids.inc, from the tables of the gguf package."""

import textwrap
from typing import Any

import numpy as np
from gguf import quants

GRIDS: dict[str, Any] = {
    "kIq1Grid": quants.IQ1_S,
    "kIq2XxsGrid": quants.IQ2_XXS,
    "kIq2XsGrid": quants.IQ2_XS,
    "kIq2SGrid": quants.IQ2_S,
    "kIq3XxsGrid": quants.IQ3_XXS,
    "kIq3SGrid": quants.IQ3_S,
}
HEADING = """\
// Written by tools/grids.py. These codebooks define llama.cpp's IQ types, which are the work of
// Iwan Kawrakow. They come from its gguf package (MIT licence, copyright the ggml authors).
"""


def source() -> str:
    parts = [HEADING]
    for name, kind in GRIDS.items():
        kind.init_grid()
        codes = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape))
        weights = np.arange(codes.shape[1])
        points = (codes << 8 * (weights % 4) + 4 * (weights // 4)).sum(-1)
        words = ", ".join(f"{point:#010x}" for point in points)
        lines = textwrap.fill(words, 100, initial_indent="    ", subsequent_indent="    ")
        parts.append(f"const uint32_t {name}[] = {{\n{lines}}};\n")
    return "\n".join(parts)


if __name__ == "__main__":
    print(source(), end="")
