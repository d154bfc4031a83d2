"""foveal, called as a user would call it."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

import foveal
from bench.workloads import Inputs, Run, Workload
from foveal._plans import Layout

Place: TypeAlias = Callable[[Tensor], Any]
"""Puts an array where the call is to run."""
Call: TypeAlias = Callable[[], Any]


def _on_cpu(array: Tensor) -> Tensor:
    return array


def dense(workload: Workload, inputs: Inputs, place: Place = _on_cpu) -> Call:
    q, k, v = map(place, inputs)
    if workload.latent_size:
        v = k[..., : workload.latent_size]
    if workload.documents:
        mask = place(workload.mask())
        return lambda: foveal.attention(q, k, v, mask=mask)
    window = (workload.window - 1, 0) if workload.window else None
    return lambda: foveal.attention(q, k, v, causal=True, window=window, softcap=workload.softcap)


def paged(workload: Workload, inputs: Inputs, layout: Layout = "NHD", page_size: int = 16) -> Run:
    run = paged_rows(workload, inputs, layout, page_size)
    return lambda: run()[:, :, None]


def paged_rows(
    workload: Workload,
    inputs: Inputs,
    layout: Layout = "NHD",
    page_size: int = 16,
    place: Place = _on_cpu,
) -> Call:
    """Decode over shuffled pages, which gives [B, Hq, Dv]. Planning is inside the time."""
    q, k, v = inputs
    batch = workload.batch
    pages = workload.keys // page_size
    order = torch.randperm(batch * pages)

    def paginate(dense: Tensor) -> Any:
        tokens = dense.transpose(1, 2).reshape(batch * pages, page_size, workload.kv_heads, -1)
        tokens = tokens if layout == "NHD" else tokens.transpose(1, 2)
        cache = torch.empty(tokens.shape, dtype=dense.dtype)
        cache[order] = tokens
        return place(cache)

    requests = torch.arange(batch + 1)
    table = foveal.PageTable(requests * pages, order, torch.full([batch], page_size), page_size)
    rows = place(q[:, :, 0])
    if size := workload.latent_size:
        parts = rows[..., :size], rows[..., size:], paginate(v), paginate(k[..., size:])
        return lambda: foveal.LatentAttentionPlan(
            requests,
            table,
            query_heads=workload.query_heads,
            latent_size=size,
            rope_size=workload.head_size - size,
            scale=workload.head_size**-0.5,
        ).run(*parts)
    keys, values = paginate(k), paginate(v)
    return lambda: foveal.AttentionPlan(
        requests,
        table,
        query_heads=workload.query_heads,
        kv_heads=workload.kv_heads,
        head_size=workload.head_size,
        layout=layout,
    ).run(rows, keys, values)
