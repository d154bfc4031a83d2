"""PyTorch's scaled_dot_product_attention, for inference."""

import math

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant

from foveal.compat._torch_op import attend

__all__ = ["scaled_dot_product_attention"]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As in torch.nn.functional: [..., heads, tokens, size], and `is_causal` aligns top-left."""
    if dropout_p != 0:
        raise ValueError(f"dropout_p is {dropout_p}, but must be 0: foveal's attention is exact")
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if tensor.ndim < 2:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but needs at least 2 axes")
    offset = 0 if is_causal else None
    if isinstance(attn_mask, CausalBias):
        lower_right = attn_mask.variant == CausalVariant.LOWER_RIGHT
        offset = key.shape[-2] - query.shape[-2] if lower_right else 0
        attn_mask = None

    rank = max(query.ndim, key.ndim, value.ndim)
    q, k, v = (_with_rank(tensor, max(rank, 4)) for tensor in (query, key, value))
    heads = q.shape[-3] if q.shape[-3] != 1 else max(k.shape[-3], v.shape[-3])
    for name, tensor in (("key", k), ("value", v)):
        if not enable_gqa and tensor.shape[-3] not in (1, heads):
            raise ValueError(
                f"{name} has {tensor.shape[-3]} heads, but needs 1 or {heads} without enable_gqa"
            )
    if k.shape[-3] != v.shape[-3]:
        k, v = (tensor.repeat_interleave(heads // tensor.shape[-3], -3) for tensor in (k, v))

    batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])  # type: ignore[no-untyped-call]

    def flatten(tensor: Tensor) -> Tensor:
        return tensor.expand(*batch, *tensor.shape[-3:]).reshape(
            math.prod(batch), *tensor.shape[-3:]
        )

    if attn_mask is not None and attn_mask.ndim > 3:
        attn_mask = flatten(attn_mask)
    q = flatten(q).expand(-1, heads, -1, -1)
    out = attend(q, flatten(k), flatten(v), mask=attn_mask, scale=scale, causal_offset=offset)
    return out.view((*batch, *out.shape[1:])[-rank:])


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor[(None,) * (rank - tensor.ndim)]
