"""PyTorch's two fused attentions."""

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from bench.workloads import Inputs, Run, Workload


def fused(workload: Workload, inputs: Inputs) -> Run:
    q, k, v = inputs
    if workload.queries == 1:
        # A group of query heads as rows reads each key once.
        rows = q.reshape(workload.batch, workload.kv_heads, -1, workload.head_size)
        return lambda: scaled_dot_product_attention(rows, k, v).reshape(*q.shape[:3], -1)
    if workload.queries == workload.keys and not workload.documents:
        return lambda: scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    mask = workload.mask().to(q.device)
    return lambda: scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


def flex(workload: Workload, inputs: Inputs) -> Run:
    """Compiled, and its block mask made, outside the time."""
    first = workload.first_keys().to(inputs[0].device)
    cap = workload.softcap or 0

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key >= first[query]) & (key <= query)

    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return cap * torch.tanh(score / cap)

    blocks = create_block_mask(
        sees, None, None, workload.queries, workload.keys, device=first.device
    )
    compiled = torch.compile(flex_attention, dynamic=False)
    change = capped if cap else None
    return lambda: compiled(*inputs, score_mod=change, block_mask=blocks, enable_gqa=True)
