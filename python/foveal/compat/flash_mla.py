"""FlashMLA's dense and sparse calls, for PyTorch tensors. A key's first features are its value."""

from typing import Any

import torch
from torch import Tensor

import foveal
from foveal.compat._tables import page_table
from foveal.compat.flash_attn._attend import Variant, attend_packed, checked, with_empty_rows_marked

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
]

State = tuple[Tensor, Tensor]


class FlashMLASchedMeta:
    """Holds nothing: each call plans for itself."""


def get_mla_metadata(*arguments: Any, **options: Any) -> tuple[FlashMLASchedMeta, None]:
    return FlashMLASchedMeta(), None


def _valid(indices: Tensor, keys: int, counts: Tensor | None) -> Tensor:
    """FlashMLA takes any index out of range for padding, and all after the first `counts`."""
    kept = (indices >= 0) & (indices < keys)
    if counts is not None:
        kept &= torch.arange(indices.shape[-1], device=indices.device) < counts[:, None, None]
    return indices.where(kept, -1)


def _dequantized(cache: Tensor, indices: Tensor, size: int) -> Tensor:
    """The listed tokens of a float8 cache, as bfloat16 [..., size]."""
    pages = cache.view(torch.uint8).flatten(1)
    page_size, token_bytes = cache.shape[1], cache.shape[3]
    page, slot = indices.clamp(min=0).long() // page_size, indices.clamp(min=0).long() % page_size
    if (size, token_bytes) == (576, 656):  # V3.2: codes, a float32 scale for each 128, RoPE
        codes, scales, rope = pages.view(len(pages), page_size, -1)[page, slot].split_with_sizes(
            [512, 16, 128], -1
        )
        scales = scales.contiguous().view(torch.float32)
    elif (size, token_bytes) == (
        512,
        584,
    ):  # V4: codes and RoPE; exponents for each 64 end the page
        tokens, exponents = (
            part.view(len(pages), page_size, -1)[page, slot]
            for part in pages.split_with_sizes([576 * page_size, 8 * page_size], 1)
        )
        codes, rope = tokens.split_with_sizes([448, 128], -1)
        scales = torch.exp2(exponents[..., :7].float() - 127)
    else:
        raise ValueError(
            f"a float8 token has {token_bytes} bytes for {size} features,"
            " but needs 656 for 576, or 584 for 512"
        )
    plain = (
        codes.view(torch.float8_e4m3fn)
        .float()
        .reshape(*scales.shape, codes.shape[-1] // scales.shape[-1])
        * scales[..., None]
    )
    return torch.cat([plain.flatten(-2).bfloat16(), rope.contiguous().view(torch.bfloat16)], -1)


def _attend_listed(
    q: Tensor, keys: Tensor, indices: Tensor, size: int, scale: float | None, dtype: torch.dtype
) -> State:
    """q [B, Q, H, D], keys [B, K, Hkv, D] and indices [B, Q, Hkv, N] give out and lse."""
    out = q.new_empty(*q.shape[:3], size, dtype=dtype)
    _, lse = foveal.attention(
        *(each.transpose(1, 2) for each in (q, keys, keys[..., :size])),
        scale=scale,
        key_indices=indices.transpose(1, 2),
        out=out.transpose(1, 2),
        return_lse=True,
    )
    return out, lse.transpose(1, 2)


def _attend_cache(
    q: Tensor, cache: Tensor, indices: Tensor, counts: Tensor | None, is_fp8: bool, *rest: Any
) -> State:
    """Indices [B, Q, N] count the slots of the whole cache."""
    indices = _valid(checked("indices", indices, 3), cache.shape[0] * cache.shape[1], counts)
    rows = q.flatten(0, 1)[:, None]
    indices = indices.flatten(0, 1)
    if is_fp8:
        keys = _dequantized(cache, indices, q.shape[3])[:, :, None]
        indices = torch.arange(indices.shape[1], device=indices.device).where(indices >= 0, -1)
    else:
        keys = cache.flatten(0, 1).expand(len(rows), -1, -1, -1)
    out, lse = _attend_listed(rows, keys, indices[:, None, None], *rest)
    return out.view(*q.shape[:3], -1), lse.reshape(q.shape[:3])


def _after_sink(out: Tensor, lse: Tensor, sink: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The sink may be infinite, and stays out of the log-sum-exp."""
    if sink is not None:
        out *= torch.sigmoid(with_empty_rows_marked(lse) - sink).nan_to_num(0)[..., None]
    return out.to(dtype)


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: object = None,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> State:
    """q [B, Q, H, D] over pages [pages, page size, Hkv, D]. Gives out, and lse [B, H, Q]."""
    q, k_cache = checked("q", q, 4), checked("k_cache", k_cache, 4)
    if (extra_k_cache is None) != (extra_indices_in_kvcache is None):
        raise ValueError("extra_k_cache and extra_indices_in_kvcache must be given together")
    if indices is None:
        if (
            block_table is None
            or cache_seqlens is None
            or is_fp8_kvcache
            or extra_k_cache is not None
        ):
            raise ValueError(
                "with no indices, it needs block_table, cache_seqlens and one cache of floats"
            )
        rows = attend_packed(
            q.flatten(0, 1),
            k_cache,
            k_cache[..., :head_dim_v],
            torch.arange(len(q) + 1) * q.shape[1],
            page_table(block_table, cache_seqlens, k_cache.shape[1]),
            Variant(0, softmax_scale, causal, (-1, -1), 0, None),
        )
        out, lse = (each.view(*q.shape[:2], *each.shape[1:]) for each in rows)
    elif causal:
        raise ValueError("causal is set, but with indices must not be")
    else:
        is_final = attn_sink is None and extra_k_cache is None
        rest = is_fp8_kvcache, head_dim_v, softmax_scale, q.dtype if is_final else torch.float32
        out, lse = _attend_cache(q, k_cache, indices, topk_length, *rest)
        if extra_k_cache is not None and extra_indices_in_kvcache is not None:
            extra = _attend_cache(
                q, extra_k_cache, extra_indices_in_kvcache, extra_topk_length, *rest
            )
            out, lse = foveal.merge_states([(out, lse), extra])
    return _after_sink(out, lse, attn_sink, q.dtype), with_empty_rows_marked(lse.transpose(1, 2))


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """q [Q, H, D] over kv [K, Hkv, D], with indices [Q, Hkv, N]. Gives out, max_logits and lse."""
    sharpness = 2.0**30  # at which the log-sum-exp is the largest logit
    q, kv = checked("q", q, 3), checked("kv", kv, 3)
    arrays = q[None], kv[None], _valid(checked("indices", indices, 3), len(kv), topk_length)[None]
    out, lse = _attend_listed(
        *arrays, d_v, sm_scale, q.dtype if attn_sink is None else torch.float32
    )
    _, sharp = _attend_listed(*arrays, 1, sm_scale * sharpness, q.dtype)
    return (
        _after_sink(out[0], lse[0], attn_sink, q.dtype),
        (sharp[0] / sharpness).contiguous(),
        with_empty_rows_marked(lse[0]),
    )
