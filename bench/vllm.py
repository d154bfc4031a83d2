"""vLLM 0.36's CPU attention, from an extension library that the user has built."""

import torch
from torch import Tensor

import foveal
from bench.workloads import Inputs, Run, Workload

_PAGE_SIZE = 128
_UNSCALED = (1.0, 1.0, "auto")


def supports(workload: Workload) -> bool:
    return not workload.documents and not workload.latent_size


def paged(workload: Workload, inputs: Inputs) -> Run:
    """Its cache is packed as it is written, which is outside the time. Planning is inside."""
    ops = torch.ops._C
    has_amx = foveal.instruction_set() == "amx"
    kernels = "amx" if has_amx and workload.dtype == torch.bfloat16 else "vec"
    q, k, v = (array.transpose(1, 2).flatten(0, 1).contiguous() for array in inputs)
    batch, size = workload.batch, workload.head_size
    pages = torch.arange(len(k) // _PAGE_SIZE, dtype=torch.int32).view(batch, -1)
    caches = torch.empty(2, pages.numel(), workload.kv_heads, _PAGE_SIZE, size, dtype=k.dtype)
    ops.cpu_attn_reshape_and_cache(k, v, *caches, torch.arange(len(k)), kernels, *_UNSCALED)
    lengths = torch.full([batch], workload.keys, dtype=torch.int32)
    starts = torch.arange(batch + 1, dtype=torch.int32) * workload.queries
    window = workload.window or -1
    out = torch.empty_like(q)

    def run() -> Tensor:
        shape = (batch, workload.query_heads, workload.kv_heads, size)
        plan = ops.get_scheduler_metadata(
            *shape, lengths, q.dtype, starts, True, window, kernels, True, None, "auto"
        )
        scoring = (size**-0.5, True, None, window, pages, float(workload.softcap or 0))
        ops.cpu_attention_with_kv_cache(
            q, *caches, out, starts, lengths, *scoring, plan, None, None, *_UNSCALED
        )
        return out.view(batch, -1, *out.shape[1:]).transpose(1, 2)

    return run
