"""Multi-head latent attention over a paged, compressed cache."""

from functools import partialmethod

import torch
from torch import Tensor

import foveal
from foveal._scalars import integer
from foveal.compat.flashinfer._conventions import (
    LOG2_E,
    DType,
    Result,
    check_rest,
    product,
    with_lse,
)
from foveal.compat.flashinfer._wrapper import Workspace


class BatchMLAPagedAttentionWrapper(Workspace):
    def __init__(
        self,
        float_workspace_buffer: Tensor,
        use_cuda_graph: bool = False,
        qo_indptr: Tensor | None = None,
        kv_indptr: Tensor | None = None,
        kv_indices: Tensor | None = None,
        kv_len_arr: Tensor | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(float_workspace_buffer, use_cuda_graph)
        self._plan: foveal.LatentAttentionPlan | None = None

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        kv_len_arr: Tensor,
        num_heads: int,
        head_dim_ckv: int,
        head_dim_kpe: int,
        page_size: int,
        causal: bool,
        sm_scale: float,
        q_data_type: DType,
        kv_data_type: DType,
        use_profiler: bool = False,
    ) -> None:
        self._plan = None
        self._plan = foveal.LatentAttentionPlan(
            qo_indptr,
            _pages_in_use(
                kv_indptr.cpu(),
                kv_indices.cpu(),
                kv_len_arr.cpu(),
                integer("page_size", page_size, 1),
            ),
            query_heads=num_heads,
            latent_size=head_dim_ckv,
            rope_size=head_dim_kpe,
            scale=sm_scale,
            causal=causal,
            padded_items=self._padded_items(qo_indptr, num_heads, 1),
        )
        if self._plan_buffer is not None:
            self._plan.upload(self._plan_buffer)

    def run(
        self,
        q_nope: Tensor,
        q_pe: Tensor,
        ckv_cache: Tensor,
        kpe_cache: Tensor,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        profiler_buffer: Tensor | None = None,
        kv_len: Tensor | None = None,
        page_table: Tensor | None = None,
        return_lse_base_on_e: bool = False,
        *,
        ckv_scale: float | None = None,
        ckv_scale_arr: Tensor | None = None,
        kpe_scale: float | None = None,
        **rest: object,
    ) -> Result:
        check_rest(kv_len=kv_len, page_table=page_table, ckv_scale_arr=ckv_scale_arr, **rest)
        if self._plan is None:
            raise ValueError("there is no plan to run; call plan() first")
        scale = product(ckv_scale)
        if product(kpe_scale) != scale:
            q_pe = q_pe.float() * (product(kpe_scale) / scale)
        result = self._plan.run(
            q_nope,
            q_pe,
            ckv_cache,
            kpe_cache,
            k_scale=scale,
            v_scale=scale,
            out=out,
            return_lse=True,
            plan_buffer=self._plan_buffer,
        )
        return with_lse(result, return_lse, lse, 1 if return_lse_base_on_e else LOG2_E)

    begin_forward = plan
    run_return_lse = partialmethod(run, return_lse=True)


def _pages_in_use(
    indptr: Tensor, indices: Tensor, lengths: Tensor, page_size: int
) -> foveal.PageTable:
    """A request may own more pages than its length fills."""
    indptr = indptr[: len(lengths) + 1]  # a longer buffer is fine
    if len(indptr) != len(lengths) + 1:
        raise ValueError(
            f"kv_indptr has {len(indptr)} entries, but needs {len(lengths) + 1} for kv_len_arr"
        )
    if indptr[0] < 0 or (indptr.diff() < 0).any() or indptr[-1] > len(indices):
        raise ValueError(
            f"kv_indptr is {indptr}, but must rise within the {len(indices)} kv_indices"
        )
    counts = (lengths.long() + page_size - 1) // page_size
    if (lengths < 0).any() or (counts > indptr.diff()).any():
        raise ValueError(
            f"kv_len_arr is {lengths}, but must fit {indptr.diff()} pages of {page_size}"
        )
    used = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    places = torch.arange(int(used[-1])) + (indptr - used)[:-1].repeat_interleave(counts)
    return foveal.PageTable(used, indices[places], (lengths - 1) % page_size + 1, page_size)
