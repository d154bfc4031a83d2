"""Packing boolean masks into bits."""

import itertools
from typing import Literal

import numpy as np
import torch
from torch import Tensor


def packbits(x: Tensor, bitorder: Literal["big", "little"] = "big") -> Tensor:
    return torch.from_numpy(np.packbits(x.bool().numpy(force=True), bitorder=bitorder)).to(x.device)


def segment_packbits(
    x: Tensor, indptr: Tensor, bitorder: Literal["big", "little"] = "big"
) -> tuple[Tensor, Tensor]:
    """Each segment begins at a new byte. Returns the bytes and their indptr."""
    parts = [packbits(x[begin:end], bitorder) for begin, end in itertools.pairwise(indptr.tolist())]
    offsets = list(itertools.accumulate(map(len, parts), initial=0))
    return torch.cat([packbits(x[:0]), *parts]), indptr.new_tensor(offsets)
