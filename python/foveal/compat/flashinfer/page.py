"""Appending to paged caches."""

import torch
from torch import Tensor

import foveal
from foveal.compat.flashinfer._conventions import PagedCache, check_layout, paged, split_cache


def get_seq_lens(kv_indptr: Tensor, kv_last_page_len: Tensor, page_size: int) -> Tensor:
    pages = kv_indptr.diff()
    return ((pages - 1) * page_size + kv_last_page_len) * (pages > 0)


def get_batch_indices_positions(
    append_indptr: Tensor,
    seq_lens: Tensor,
    nnz: int,
    batch_indices: Tensor | None = None,
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`seq_lens` are the lengths after the append."""
    requests = torch.repeat_interleave(append_indptr.diff()).int()
    if len(requests) != nnz:
        raise ValueError(f"nnz is {nnz}, but append_indptr describes {len(requests)} tokens")
    places = (
        torch.arange(nnz, device=seq_lens.device) + (seq_lens - append_indptr[1:])[requests]
    ).int()
    return (
        requests if batch_indices is None else batch_indices.copy_(requests),
        places if positions is None else positions.copy_(places),
    )


def append_paged_kv_cache(
    append_key: Tensor,
    append_value: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    paged_kv_cache: PagedCache,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
    kv_layout: str = "NHD",
) -> None:
    layout = check_layout(kv_layout)
    k, v = (paged(part, layout) for part in split_cache(paged_kv_cache))
    slots = _slots(
        batch_indices, positions, kv_indices, kv_indptr, k.shape[1 if layout == "NHD" else 2]
    )
    foveal.append_kv(append_key, append_value, k, v, slots.indptr, slots, layout=layout)


def append_paged_mla_kv_cache(
    append_ckv: Tensor,
    append_kpe: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    ckv_cache: Tensor,
    kpe_cache: Tensor,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
) -> None:
    slots = _slots(batch_indices, positions, kv_indices, kv_indptr, ckv_cache.shape[1])
    foveal.append_kv(append_ckv, append_kpe, ckv_cache, kpe_cache, slots.indptr, slots)


def _slots(
    requests: Tensor, positions: Tensor, indices: Tensor, indptr: Tensor, page_size: int
) -> foveal.PageTable:
    """Tokens may go anywhere, so each is a request of one page that ends at its slot."""
    requests, positions, indices, indptr = (x.cpu() for x in (requests, positions, indices, indptr))
    _check_within("batch_indices", requests, len(indptr) - 1)
    _check_within("kv_indptr", indptr, len(indices) + 1)
    _check_within("positions", positions, indptr.diff()[requests].long() * page_size)
    pages = indices[indptr[requests] + positions // page_size]
    return foveal.PageTable(
        torch.arange(len(pages) + 1), pages, positions % page_size + 1, page_size
    )


def _check_within(name: str, values: Tensor, ends: Tensor | int) -> None:
    ends = torch.as_tensor(ends).expand(values.shape)
    for index in ((values < 0) | (values >= ends)).nonzero().flatten().tolist():
        raise ValueError(
            f"{name}[{index}] is {values[index]}, but must be from 0 to {ends[index] - 1}"
        )
