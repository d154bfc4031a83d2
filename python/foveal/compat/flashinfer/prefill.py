"""Any number of new queries for each request."""

from functools import partial, partialmethod
from typing import Any

import torch
from torch import Tensor

import foveal
from foveal.compat.flashinfer import _single
from foveal.compat.flashinfer._conventions import (
    DType,
    PagedCache,
    Result,
    Variant,
    check_rest,
    product,
    with_lse,
)
from foveal.compat.flashinfer._masks import dense_mask, items_mask
from foveal.compat.flashinfer._wrapper import Wrapper, page_table
from foveal.compat.flashinfer.page import get_seq_lens


def single_prefill_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale_q: Tensor | None = None,
    scale_k: Tensor | None = None,
    scale_v: Tensor | None = None,
    o_dtype: DType = None,
    custom_mask: Tensor | None = None,
    packed_custom_mask: Tensor | None = None,
    causal: bool = False,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_fp16_qk_reduction: bool = False,
    sm_scale: float | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    backend: str = "auto",
    return_lse: bool = False,
    kv_cache_sf: object = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
) -> Result:
    check_rest(kv_cache_sf=kv_cache_sf)
    keys = k.shape[0 if kv_layout == "NHD" else 1]
    mask = dense_mask(custom_mask, packed_custom_mask, torch.tensor([len(q)]), torch.tensor([keys]))
    variant = Variant.among(locals())
    attend = partial(
        _single.attend,
        kv_layout=kv_layout,
        variant=variant,
        mask=mask,
        k_scale=product(k_scale),
        v_scale=product(v_scale),
    )
    if scale_q is None and scale_k is None and scale_v is None:
        return with_lse(attend(q, k, v, dtype=o_dtype), return_lse)

    # A scale for each head folds into the queries and the output, in float32.
    of_q, of_k, of_v = (_single.per_query_head(each, q) for each in (scale_q, scale_k, scale_v))
    out, lse = attend(q.float() * of_q * of_k, k, v)
    return with_lse(((out * of_v).to(_single.output_dtype(q, o_dtype)), lse), return_lse)


single_prefill_with_kv_cache_return_lse = partial(single_prefill_with_kv_cache, return_lse=True)


class BatchPrefillWithPagedKVCacheWrapper(Wrapper):
    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        paged_kv_indptr_buf: Tensor | None = None,
        paged_kv_indices_buf: Tensor | None = None,
        paged_kv_last_page_len_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        **rest: object,
    ) -> None:
        check_rest(**rest)
        super().__init__(float_workspace_buffer, kv_layout, use_cuda_graph)

    def plan(
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        page_size: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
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
        o_data_type: DType = None,
        non_blocking: bool = True,
        prefix_len_ptr: Tensor | None = None,
        token_pos_in_items_ptr: Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: Tensor | None = None,
        **rest: object,
    ) -> None:
        check_rest(**rest)
        if prefix_len_ptr is not None:
            if (
                custom_mask is not None
                or packed_custom_mask is not None
                or token_pos_in_items_ptr is None
            ):
                raise ValueError("prefix_len_ptr needs token_pos_in_items_ptr, and no custom mask")
            lengths = get_seq_lens(paged_kv_indptr, paged_kv_last_page_len, page_size)
            custom_mask = items_mask(
                prefix_len_ptr,
                token_pos_in_items_ptr,
                token_pos_in_items_len,
                qo_indptr.diff(),
                lengths,
            )
        self._plan(
            qo_indptr,
            page_table(paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, page_size),
            (num_qo_heads, num_kv_heads, head_dim_qk, head_dim_vo),
            Variant.among(locals()),
            o_data_type,
            (custom_mask, packed_custom_mask),
        )

    def run(self, q: Tensor, paged_kv_cache: PagedCache, **options: Any) -> Result:
        """Takes q_scale, k_scale, v_scale, out, lse, return_lse, window_left and sinks."""
        return self._run_paged(q, paged_kv_cache, **options)

    def forward(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        k_scale: float | None = None,
        v_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        *,
        return_lse: bool = False,
    ) -> Result:
        variant = Variant.among(locals())
        return self._run_paged(
            q, paged_kv_cache, variant, k_scale=k_scale, v_scale=v_scale, return_lse=return_lse
        )

    begin_forward = plan
    run_return_lse = partialmethod(run, return_lse=True)
    forward_return_lse = partialmethod(forward, return_lse=True)


class BatchPrefillWithRaggedKVCacheWrapper(Wrapper):
    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        kv_indptr_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        **rest: object,
    ) -> None:
        check_rest(**rest)
        super().__init__(float_workspace_buffer, kv_layout, use_cuda_graph)

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: DType = "float16",
        kv_data_type: DType = None,
        o_data_type: DType = None,
        non_blocking: bool = True,
        **rest: object,
    ) -> None:
        check_rest(**rest)
        self._plan(
            qo_indptr,
            foveal.RaggedKeys(kv_indptr.clone()),
            (num_qo_heads, num_kv_heads, head_dim_qk, head_dim_vo),
            Variant.among(locals()),
            o_data_type,
            (custom_mask, packed_custom_mask),
        )

    def run(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Result:
        """Takes q_scale, k_scale, v_scale, out, lse, return_lse, window_left and sinks."""
        return self._run(q, k, v, **options)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        *,
        return_lse: bool = False,
    ) -> Result:
        variant = Variant.among(locals())
        return self._run(q, k, v, variant, return_lse=return_lse)

    begin_forward = plan
    run_return_lse = partialmethod(run, return_lse=True)
    forward_return_lse = partialmethod(forward, return_lse=True)
