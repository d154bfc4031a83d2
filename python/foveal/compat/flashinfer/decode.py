"""One new query for each request."""

from functools import partialmethod
from typing import Any

import torch
from torch import Tensor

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
from foveal.compat.flashinfer._wrapper import Wrapper, page_table


def single_decode_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_tensor_cores: bool = False,
    q_scale: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    return_lse: bool = False,
) -> Result:
    if q.ndim != 2:
        raise ValueError(f"q has shape {list(q.shape)}, but needs 2 axes: [heads, size]")
    variant = Variant.among(locals())
    out, lse = _single.attend(
        q[None],
        k,
        v,
        kv_layout,
        variant,
        k_scale=product(q_scale, k_scale),
        v_scale=product(v_scale),
    )
    return with_lse((out[0], lse[0]), return_lse)


class BatchDecodeWithPagedKVCacheWrapper(Wrapper):
    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        use_tensor_cores: bool = False,
        paged_kv_indptr_buffer: Tensor | None = None,
        paged_kv_indices_buffer: Tensor | None = None,
        paged_kv_last_page_len_buffer: Tensor | None = None,
        backend: str = "auto",
        jit_args: object = None,
    ) -> None:
        check_rest(jit_args=jit_args)
        super().__init__(float_workspace_buffer, kv_layout, use_cuda_graph)
        self.use_tensor_cores = use_tensor_cores

    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        pos_encoding_mode: str = "NONE",
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        q_data_type: DType = "float16",
        kv_data_type: DType = None,
        o_data_type: DType = None,
        data_type: DType = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
        *,
        q_len_per_req: int = 1,
        **rest: object,
    ) -> None:
        check_rest(**rest)
        self._queries = (len(indptr) - 1) * q_len_per_req
        self._plan(
            torch.arange(len(indptr)) * q_len_per_req,
            page_table(indptr, indices, last_page_len, page_size),
            (num_qo_heads, num_kv_heads, head_dim, None),
            Variant.among(locals()),
            o_data_type,
        )

    def run(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        *,
        q_len_per_req: int | None = None,
        **options: Any,
    ) -> Result:
        """Takes q_scale, k_scale, v_scale, out, lse, return_lse, window_left and sinks."""
        self._planned()
        if len(q) != self._queries:
            raise ValueError(
                f"q has {len(q)} rows, but requests times q_len_per_req is {self._queries}"
            )
        return self._run_paged(q, paged_kv_cache, **options)

    def forward(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        pos_encoding_mode: str = "NONE",
        q_scale: float | None = None,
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
            q,
            paged_kv_cache,
            variant,
            q_scale=q_scale,
            k_scale=k_scale,
            v_scale=v_scale,
            return_lse=return_lse,
        )

    begin_forward = plan
    run_return_lse = partialmethod(run, return_lse=True)
    forward_return_lse = partialmethod(forward, return_lse=True)


def fast_decode_plan(
    self: BatchDecodeWithPagedKVCacheWrapper, *arguments: Any, **options: Any
) -> None:
    """As `plan`, in whose place it is often put."""
    BatchDecodeWithPagedKVCacheWrapper.plan(self, *arguments, **options)


class CUDAGraphBatchDecodeWithPagedKVCacheWrapper(BatchDecodeWithPagedKVCacheWrapper):
    def __init__(
        self,
        workspace_buffer: Tensor,
        indptr_buffer: Tensor,
        indices_buffer: Tensor,
        last_page_len_buffer: Tensor,
        kv_layout: str = "NHD",
        use_tensor_cores: bool = False,
    ) -> None:
        super().__init__(workspace_buffer, kv_layout, True, use_tensor_cores)
