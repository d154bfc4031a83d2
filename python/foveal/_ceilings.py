"""What this machine can do at best, to report speed against."""

import functools

import numpy as np
from numpy.typing import NDArray

from foveal import _native


@functools.cache
def _beyond_caches() -> NDArray[np.uint8]:
    return np.ones(1 << 30, np.uint8)


def peak(dtype: str) -> float:
    """Operations per second of the dot instruction that serves `dtype`."""
    return max(_native.measure_peak(dtype) for _ in range(3))


def bandwidth() -> float:
    """Bytes per second read from memory."""
    return max(_native.measure_bandwidth(_beyond_caches()) for _ in range(3))
