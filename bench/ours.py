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
    padded_items: int | None = None,
) -> Call:
    """Over shuffled pages, which gives [B Q, Hq, Dv].

    Planning is inside the time, unless the plan is uploaded for `padded_items`.
    """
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
    rows = place(q.transpose(1, 2).flatten(0, 1))
    query_indptr = requests * workload.queries
    options: Any = {
        "query_heads": workload.query_heads,
        "causal": True,
        "padded_items": padded_items,
    }
    kind: Any = foveal.AttentionPlan
    if size := workload.latent_size:
        kind = foveal.LatentAttentionPlan
        arrays = [rows[..., :size], rows[..., size:], paginate(v), paginate(k[..., size:])]
        head = workload.head_size
        options |= {"latent_size": size, "rope_size": head - size, "scale": head**-0.5}
    else:
        arrays = [rows, paginate(k), paginate(v)]
        options |= {
            "kv_heads": workload.kv_heads,
            "head_size": workload.head_size,
            "layout": layout,
        }
    if padded_items is None:
        return lambda: kind(query_indptr, table, **options).run(*arrays)
    plan, buffer = kind(query_indptr, table, **options), place(torch.zeros(1 << 20).byte())
    plan.upload(buffer)
    return lambda: plan.run(*arrays, plan_buffer=buffer)
