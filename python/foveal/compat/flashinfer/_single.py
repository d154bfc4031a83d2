"""What single decode and single prefill share."""

from typing import Any

import torch
from torch import Tensor

import foveal
from foveal._arrays import dtype_name
from foveal.compat.flashinfer._conventions import DType, Variant, check_layout


def output_dtype(q: Tensor, wanted: DType) -> torch.dtype:
    default = torch.bfloat16 if q.dtype.itemsize == 1 else q.dtype
    dtype: torch.dtype = getattr(torch, dtype_name(wanted or default))
    return dtype


def per_query_head(scale: Tensor | None, q: Tensor) -> Tensor | float:
    """From one for each KV head or query head, to multiply [tokens, Hq, size] by."""
    if scale is None:
        return 1
    return scale.flatten().repeat_interleave(q.shape[1] // scale.numel())[:, None]


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_layout: str,
    variant: Variant,
    *,
    k_scale: float,
    v_scale: float,
    mask: Tensor | None = None,
    dtype: DType = None,
) -> tuple[Tensor, Tensor]:
    """q [Q, Hq, D] gives out [Q, Hq, Dv] and the natural log-sum-exp [Q, Hq]."""
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if tensor.ndim != 3:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but needs 3 axes")
    if check_layout(kv_layout) == "NHD":
        k, v = k.transpose(0, 1), v.transpose(0, 1)
    out = q.new_empty(*q.shape[:2], v.shape[2], dtype=output_dtype(q, dtype))
    options: Any = variant.options(mask is not None, k.shape[1])
    _, lse = foveal.attention(
        q.transpose(0, 1)[None],
        k[None],
        v[None],
        scale=variant.sm_scale,
        mask=mask,
        alibi_slopes=variant.slopes(q.shape[1], q.device),
        k_scale=k_scale,
        v_scale=v_scale,
        out=out.transpose(0, 1)[None],
        return_lse=True,
        **options,
    )
    return out, lse[0].T.contiguous()
