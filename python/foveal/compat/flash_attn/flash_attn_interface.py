"""The calls of flash-attn. Tensors have their tokens before their heads."""

from typing import Any, TypeAlias

import torch
from torch import Tensor

import foveal
from foveal.compat._tables import page_table
from foveal.compat.flash_attn._attend import (
    Variant,
    attend_dense,
    attend_packed,
    attend_singly,
    checked,
    rotated,
    with_empty_rows_marked,
)

Result: TypeAlias = Any
"""The output or, if asked for, a tuple that also has the natural log-sum-exp."""


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """q [B, Q, Hq, D] over k and v [B, K, Hkv, D]. `return_attn_probs` gives (out, lse, None)."""
    variant = Variant(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    out, lse = attend_dense(checked("q", q, 4), checked("k", k, 4), checked("v", v, 4), variant)
    return (out, with_empty_rows_marked(lse), None) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Result:
    """q [N, Hq, D] over packed keys or, with a block table, pages [pages, page size, Hkv, D]."""
    variant = Variant(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    axes = 3 if block_table is None else 4
    q, k, v = checked("q", q, 3), checked("k", k, axes), checked("v", v, axes)
    keys = (
        foveal.RaggedKeys(cu_seqlens_k.cpu())
        if block_table is None
        else page_table(block_table, cu_seqlens_k.diff(), k.shape[1])
    )
    out, lse = attend_packed(q, k, v, cu_seqlens_q.cpu(), keys, variant)
    return (out, with_empty_rows_marked(lse.T), None) if return_attn_probs else out


def _unpacked(name: str, packed: Tensor, parts: int) -> tuple[Tensor, ...]:
    if packed.ndim < 4 or packed.shape[-3] != parts:
        raise ValueError(
            f"{name} has shape {list(packed.shape)}, but needs [..., {parts}, heads, size]"
        )
    return packed.unbind(-3)


def flash_attn_qkvpacked_func(qkv: Tensor, *arguments: Any, **options: Any) -> Result:
    """qkv is [B, T, 3, H, D], and the rest as for `flash_attn_func`."""
    q, k, v = _unpacked("qkv", qkv, 3)
    return flash_attn_func(q, k, v, *arguments, **options)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *arguments: Any, **options: Any) -> Result:
    """kv is [B, K, 2, Hkv, D], and the rest as for `flash_attn_func`."""
    k, v = _unpacked("kv", kv, 2)
    return flash_attn_func(q, k, v, *arguments, **options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *arguments: Any, **options: Any
) -> Result:
    """qkv is [N, 3, H, D], and the rest as for `flash_attn_varlen_func`."""
    q, k, v = _unpacked("qkv", qkv, 3)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *arguments, **options
    )


def flash_attn_varlen_kvpacked_func(
    q: Tensor, kv: Tensor, *arguments: Any, **options: Any
) -> Result:
    """kv is [tokens, 2, Hkv, D], and the rest as for `flash_attn_varlen_func`."""
    k, v = _unpacked("kv", kv, 2)
    return flash_attn_varlen_func(q, k, v, *arguments, **options)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Result:
    """Appends any k and v [B, new, Hkv, D] after `cache_seqlens`, in place, and then attends.

    The caches are [entries, tokens, Hkv, D] or, with a block table, [pages, page size, Hkv, D].
    """
    variant = Variant(0, softmax_scale, causal, window_size, softcap, alibi_slopes)
    q, k_cache, v_cache = (
        checked("q", q, 4),
        checked("k_cache", k_cache, 4),
        checked("v_cache", v_cache, 4),
    )
    batch, queries = q.shape[:2]
    if block_table is None:  # each entry is one long page
        block_table = (torch.arange(batch) if cache_batch_idx is None else cache_batch_idx)[:, None]
    elif cache_batch_idx is not None or cache_leftpad is not None:
        raise ValueError("block_table goes with neither cache_batch_idx nor cache_leftpad")
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ValueError("k, v and cache_seqlens must be given together to append")
    if (rotary_cos is None) != (rotary_sin is None) or (rotary_cos is not None and k is None):
        raise ValueError("rotary_cos, rotary_sin and k must be given together to rotate")

    room = block_table.shape[1] * k_cache.shape[1]
    before = (
        torch.as_tensor(room if cache_seqlens is None else cache_seqlens).cpu().long().expand(batch)
    )
    added = 0 if k is None else k.shape[1]
    pages = page_table(block_table, before + added, k_cache.shape[1])
    if k is not None and v is not None:
        k, v = checked("k", k, 4), checked("v", v, 4)
        if rotary_cos is not None and rotary_sin is not None:
            # With neither causality nor a window, all queries are at the first new position.
            moving = queries if causal or max(window_size) >= 0 else 1
            q, k = (
                rotated(
                    x,
                    rotary_cos,
                    rotary_sin,
                    before[:, None] + torch.arange(count),
                    rotary_interleaved,
                )
                for x, count in ((q, moving), (k, added))
            )
        foveal.append_kv(
            k.flatten(0, 1),
            v.flatten(0, 1),
            k_cache,
            v_cache,
            torch.arange(batch + 1) * added,
            pages,
        )

    if cache_leftpad is None:
        rows = attend_packed(
            q.flatten(0, 1), k_cache, v_cache, torch.arange(batch + 1) * queries, pages, variant
        )
        out, lse = (each.view(batch, queries, *each.shape[1:]) for each in rows)
        lse = lse.transpose(1, 2)
    else:
        spans = list(
            zip(
                block_table[:, 0].tolist(),
                cache_leftpad.tolist(),
                (before + added).tolist(),
                strict=True,
            )
        )
        keys, values = (
            [cache[entry, begin:end] for entry, begin, end in spans] for cache in (k_cache, v_cache)
        )
        out, lse = attend_singly(q, keys, values, variant)
    return (out, with_empty_rows_marked(lse)) if return_softmax_lse else out
