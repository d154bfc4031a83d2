"""Merging attention states, and attention over shared prefixes."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

import foveal
from foveal.compat.flashinfer._conventions import LOG2_E, DType, PagedCache, Result, Variant
from foveal.compat.flashinfer._wrapper import Wrapper, page_table
from foveal.compat.flashinfer.prefill import single_prefill_with_kv_cache_return_lse


def _merge(states: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    out, lse = foveal.merge_states((v, s.float() / LOG2_E) for v, s in states)
    return out, lse.mul_(LOG2_E)


def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    return _merge([(v_a, s_a), (v_b, s_b)])


def merge_state_in_place(
    v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None = None
) -> None:
    for own, merged in zip((v, s), merge_state(v, s, v_other, s_other), strict=True):
        rows = None if mask is None else mask.bool().view(-1, *[1] * (own.ndim - 1))
        own.copy_(merged if rows is None else torch.where(rows, merged, own))


def merge_states(v: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """v [rows, states, heads, size] and s [rows, states, heads]."""
    if v.shape[1] == 0:
        return v.sum(1), s.logsumexp(1)
    return _merge(zip(v.unbind(1), s.unbind(1), strict=True))


class MultiLevelCascadeAttentionWrapper(Wrapper):
    """Positions run on from level to level, so the result is that of flat attention."""

    def __init__(
        self,
        num_levels: int,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf_arr: object = None,
        paged_kv_indptr_buf_arr: object = None,
        paged_kv_indices_buf_arr: object = None,
        paged_kv_last_page_len_buf_arr: object = None,
    ) -> None:
        super().__init__(float_workspace_buffer, kv_layout, use_cuda_graph)

    def plan(
        self,
        qo_indptr_arr: Sequence[Tensor],
        paged_kv_indptr_arr: Sequence[Tensor],
        paged_kv_indices_arr: Sequence[Tensor],
        paged_kv_last_page_len: Sequence[Tensor],
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        sm_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: DType = "float16",
        kv_data_type: DType = None,
    ) -> None:
        levels = zip(paged_kv_indptr_arr, paged_kv_indices_arr, paged_kv_last_page_len, strict=True)
        *shared, own = (page_table(*level, page_size) for level in levels)
        *outer, innermost = qo_indptr_arr
        self._plan(
            innermost,
            own,
            (num_qo_heads, num_kv_heads, head_dim, None),
            Variant.among(locals()),
            None,
            prefixes=[
                foveal.SharedPrefix(_as_requests(rows.cpu(), innermost.cpu()), table)
                for rows, table in zip(outer, shared, strict=True)
            ],
        )

    def run(self, q: Tensor, paged_kv_cache: PagedCache) -> Result:
        return self._run_paged(q, paged_kv_cache)

    begin_forward = plan
    forward = run


class _SharedPrefixWrapper(Wrapper):
    """One prefix, outside the paged cache, for every request."""

    def __init__(self, float_workspace_buffer: Tensor, kv_layout: str = "NHD") -> None:
        super().__init__(float_workspace_buffer, kv_layout, False)

    def _begin(
        self, qo_indptr: Tensor, table: foveal.PageTable, heads: tuple[int, int, int]
    ) -> None:
        variant = Variant(False, "NONE", -1, None, None, None, None)
        self._plan(qo_indptr, table, (*heads, None), variant, torch.float32)

    def forward(
        self,
        q: Tensor,
        k_shared: Tensor,
        v_shared: Tensor,
        unique_kv_cache: PagedCache,
        causal: bool = False,
        use_fp16_qk_reduction: bool = False,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Tensor:
        variant = replace(self._planned(), causal=causal, sm_scale=sm_scale)
        shared = single_prefill_with_kv_cache_return_lse(
            q, k_shared, v_shared, o_dtype=torch.float32, kv_layout=self._layout, sm_scale=sm_scale
        )
        own = self._run_paged(q, unique_kv_cache, variant, return_lse=True)
        return _merge([shared, own])[0].to(q.dtype)


class BatchDecodeWithSharedPrefixPagedKVCacheWrapper(_SharedPrefixWrapper):
    def begin_forward(
        self,
        unique_kv_indptr: Tensor,
        unique_kv_indices: Tensor,
        unique_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        data_type: DType = "float16",
    ) -> None:
        table = page_table(unique_kv_indptr, unique_kv_indices, unique_kv_last_page_len, page_size)
        self._begin(
            torch.arange(len(unique_kv_indptr)), table, (num_qo_heads, num_kv_heads, head_dim)
        )


class BatchPrefillWithSharedPrefixPagedKVCacheWrapper(_SharedPrefixWrapper):
    def begin_forward(
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
    ) -> None:
        table = page_table(paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, page_size)
        self._begin(qo_indptr, table, (num_qo_heads, num_kv_heads, head_dim))


def _as_requests(rows: Tensor, innermost: Tensor) -> Tensor:
    if not torch.isin(rows, innermost).all() or rows[-1] != innermost[-1]:
        raise ValueError(
            f"qo_indptr_arr has a level {rows}, which the last, {innermost}, must divide"
        )
    requests = torch.searchsorted(innermost.contiguous(), rows.contiguous())
    requests[-1] = len(innermost) - 1
    return requests
