"""From flash-attn's way of saying things to foveal's."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import foveal


def checked(name: str, tensor: Tensor, axes: int) -> Tensor:
    """A parameter of a model may be read while gradients are off."""
    if tensor.ndim != axes:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but needs {axes} axes")
    return tensor if torch.is_grad_enabled() else tensor.detach()


@dataclass(frozen=True)
class Variant:
    dropout_p: float
    softmax_scale: float | None
    causal: bool
    window_size: tuple[int, int]
    softcap: float
    alibi_slopes: Tensor | None

    def __post_init__(self) -> None:
        if self.dropout_p != 0:
            raise ValueError(
                f"dropout_p is {self.dropout_p}, but must be 0: foveal's attention is exact"
            )

    def options(self) -> dict[str, Any]:
        return {
            "scale": self.softmax_scale,
            "causal": self.causal,
            "window": tuple(None if side < 0 else int(side) for side in self.window_size),
            "softcap": self.softcap if self.softcap > 0 else None,
        }

    def differs_by_request(self, requests: int) -> bool:
        slopes = self.alibi_slopes
        if slopes is not None and slopes.ndim == 2 and len(slopes) != requests:
            raise ValueError(
                f"alibi_slopes has {len(slopes)} rows, but there are {requests} requests"
            )
        return slopes is not None and slopes.ndim == 2

    def of_request(self, request: int) -> "Variant":
        slopes = self.alibi_slopes
        return (
            self
            if slopes is None or slopes.ndim < 2
            else replace(self, alibi_slopes=slopes[request])
        )


def with_empty_rows_marked(lse: Tensor) -> Tensor:
    """These libraries give a row with no keys plus infinity."""
    return lse.masked_fill(lse == -torch.inf, torch.inf).contiguous()


def attend_dense(q: Tensor, k: Tensor, v: Tensor, variant: Variant) -> tuple[Tensor, Tensor]:
    """q [B, Q, Hq, D] gives out [B, Q, Hq, Dv] and lse [B, Hq, Q]."""
    if variant.differs_by_request(len(q)):
        return attend_singly(q, list(k), list(v), variant)
    out = q.new_empty(*q.shape[:3], v.shape[3])
    _, lse = foveal.attention(
        *(each.transpose(1, 2) for each in (q, k, v)),
        alibi_slopes=variant.alibi_slopes,
        out=out.transpose(1, 2),
        return_lse=True,
        **variant.options(),
    )
    return out, lse


def attend_singly(
    q: Tensor, k: list[Tensor], v: list[Tensor], variant: Variant
) -> tuple[Tensor, Tensor]:
    """Likewise, with the keys [K, Hkv, D] of each request."""
    results = [
        attend_dense(own_q[None], own_k[None], own_v[None], variant.of_request(request))
        for request, (own_q, own_k, own_v) in enumerate(zip(q, k, v, strict=True))
    ]
    return torch.cat([out for out, _ in results]), torch.cat([lse for _, lse in results])


def _keys_of(keys: Any, request: int) -> foveal.PageTable | foveal.RaggedKeys:
    own = replace(keys, indptr=keys.indptr[request : request + 2])
    if isinstance(own, foveal.PageTable):
        return replace(own, last_page_lengths=keys.last_page_lengths[request : request + 1])
    return foveal.RaggedKeys(own.indptr)


def attend_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_indptr: Tensor,
    keys: foveal.PageTable | foveal.RaggedKeys,
    variant: Variant,
) -> tuple[Tensor, Tensor]:
    """q [N, Hq, D] gives out [N, Hq, Dv] and lse [N, Hq]. Rows past the last request's are 0."""
    bounds = query_indptr.tolist()
    if variant.differs_by_request(len(bounds) - 1):
        results = [
            attend_packed(
                q[begin:end],
                k,
                v,
                torch.tensor([0, end - begin]),
                _keys_of(keys, request),
                variant.of_request(request),
            )
            for request, (begin, end) in enumerate(itertools.pairwise(bounds))
        ]
        out, lse = (torch.cat(parts) for parts in zip(*results, strict=True))
    else:
        plan = foveal.AttentionPlan(
            query_indptr,
            keys,
            query_heads=q.shape[1],
            kv_heads=k.shape[-2],
            head_size=q.shape[2],
            value_size=v.shape[-1],
            **variant.options(),
        )
        out, lse = plan.run(
            q[: bounds[-1]], k, v, alibi_slopes=variant.alibi_slopes, return_lse=True
        )
    if spare := len(q) - len(out):
        out, lse = (
            torch.cat([each, each.new_zeros(spare, *each.shape[1:])]) for each in (out, lse)
        )
    return out, lse


def rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """x [B, T, H, D] at positions [B, T or 1], by tables [positions, pairs]."""
    if positions.numel() > 0 and int(positions.max()) >= len(cos):
        raise ValueError(
            f"rotary_cos has {len(cos)} positions, but needs {int(positions.max()) + 1}"
        )
    size = 2 * cos.shape[1]
    first, second = (
        (slice(0, size, 2), slice(1, size, 2))
        if interleaved
        else (slice(size // 2), slice(size // 2, size))
    )
    cos, sin = (table[positions.to(table.device)][:, :, None].float() for table in (cos, sin))
    out = x.clone()
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., second] * cos + x[..., first] * sin
    return out
