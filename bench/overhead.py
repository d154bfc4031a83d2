"""Microseconds for a tiny call from Python: 4 heads of 64, one query, 16 keys."""

import statistics
import timeit
from functools import partial

import torch

import foveal

if __name__ == "__main__":
    q, k = torch.randn(1, 4, 1, 64), torch.randn(1, 4, 16, 64)
    for name, inputs in (("NumPy", (q.numpy(), k.numpy(), k.numpy())), ("PyTorch", (q, k, k))):
        times = timeit.repeat(partial(foveal.attention, *inputs), number=2000, repeat=31)
        print(f"{name}: {statistics.median(times) / 2000 * 1e6:.1f}")
