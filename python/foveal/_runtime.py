"""The process-wide choices of instruction set and thread count."""

from foveal import _native
from foveal._scalars import integer


def instruction_set() -> str:
    """The best CPU instruction set present, or the one that FOVEAL_ISA names."""
    return _native.instruction_set()


def threads() -> int:
    """How many CPU threads a call may use."""
    return _native.threads()


def set_threads(n: int | None) -> None:
    """Sets the thread count of later calls and plans. None restores the default."""
    _native.set_threads(0 if n is None else integer("threads", n, 1, _native.MAX_THREADS))
