"""foveal, called as a user would call it."""

import torch
from torch import Tensor

import foveal
from bench.workloads import Inputs, Run, Workload
from foveal._plans import Layout


def dense(workload: Workload, inputs: Inputs) -> Run:
    if workload.documents:
        mask = workload.mask()
        return lambda: foveal.attention(*inputs, mask=mask)
    window = (workload.window - 1, 0) if workload.window else None
    return lambda: foveal.attention(*inputs, causal=True, window=window, softcap=workload.softcap)


def paged(workload: Workload, inputs: Inputs, layout: Layout = "NHD", page_size: int = 16) -> Run:
    """Decode over shuffled pages. Planning is inside the time."""
    q, k, v = inputs
    batch = workload.batch
    pages = workload.keys // page_size
    order = torch.randperm(batch * pages)

    def paginate(dense: Tensor) -> Tensor:
        tokens = dense.transpose(1, 2).reshape(batch * pages, page_size, workload.kv_heads, -1)
        tokens = tokens if layout == "NHD" else tokens.transpose(1, 2)
        cache = torch.empty(tokens.shape, dtype=dense.dtype)
        cache[order] = tokens
        return cache

    requests = torch.arange(batch + 1)
    table = foveal.PageTable(requests * pages, order, torch.full([batch], page_size), page_size)
    rows = q[:, :, 0]
    if size := workload.latent_size:
        parts = rows[..., :size], rows[..., size:], paginate(v), paginate(k[..., size:])
        return lambda: foveal.LatentAttentionPlan(
            requests,
            table,
            query_heads=workload.query_heads,
            latent_size=size,
            rope_size=workload.head_size - size,
            scale=workload.head_size**-0.5,
        ).run(*parts)[:, :, None]
    keys, values = paginate(k), paginate(v)
    return lambda: foveal.AttentionPlan(
        requests,
        table,
        query_heads=workload.query_heads,
        kv_heads=workload.kv_heads,
        head_size=workload.head_size,
        layout=layout,
    ).run(rows, keys, values)[:, :, None]
