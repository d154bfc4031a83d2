"""From the block tables of flash-attn and FlashMLA to foveal's page tables."""

import torch
from torch import Tensor

import foveal


def offsets_of(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


def page_table(block_table: Tensor, lengths: Tensor, page_size: int) -> foveal.PageTable:
    """Of the pages in [requests, most pages] that the lengths fill."""
    block_table, lengths = block_table.cpu(), lengths.cpu().long()
    if block_table.ndim != 2 or lengths.shape != block_table.shape[:1]:
        raise ValueError(
            f"block_table has shape {list(block_table.shape)}, but needs a row for each of"
            f" {lengths.numel()} lengths"
        )
    room = block_table.shape[1] * page_size
    if ((lengths < 0) | (lengths > room)).any():
        raise RuntimeError(  # as those libraries do
            f"the lengths are {lengths.tolist()}, but the cache or block_table holds 0 to {room}"
        )
    counts = (lengths + page_size - 1) // page_size
    used = torch.arange(block_table.shape[1]) < counts[:, None]
    return foveal.PageTable(
        offsets_of(counts), block_table[used], (lengths - 1) % page_size + 1, page_size
    )
