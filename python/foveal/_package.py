"""The C and C++ headers and libraries that are installed with the package."""

from pathlib import Path

from foveal import _native

_ROOT = Path(_native.__file__).parent  # in an editable install, not that of this file


def get_include() -> str:
    """The folder to give a compiler, so that it finds <foveal/foveal.h>."""
    return str(_ROOT / "include")


def cmake_dir() -> Path:
    return _ROOT / "lib" / "cmake" / "foveal"
