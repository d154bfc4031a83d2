"""Merging attention states, and attention over shared prefixes."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

import foveal
from foveal.compat.flashinfer._conventions import LOG2_E, DType, PagedCache, Result, Variant
from foveal.compat.flashinfer._wrapper import Wrapper, page_table


def _merge(states: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    out, lse = foveal.merge_states((v, s.float() / LOG2_E) for v, s in states)
    return out, lse.mul_(LOG2_E)


def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    return _merge([(v_a, s_a), (v_b, s_b)])


def merge_state_in_place(
    v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None = None
) -> None:
    rows = slice(None) if mask is None else mask.bool()
    v[rows], s[rows] = merge_state(v[rows], s[rows], v_other[rows], s_other[rows])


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
        super().__init__(kv_layout, use_cuda_graph)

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
            Variant(
                causal,
                pos_encoding_mode,
                window_left,
                logits_soft_cap,
                sm_scale,
                rope_scale,
                rope_theta,
            ),
            None,
            prefixes=[
                foveal.SharedPrefix(_as_requests(rows, innermost), table)
                for rows, table in zip(outer, shared, strict=True)
            ],
        )

    def run(self, q: Tensor, paged_kv_cache: PagedCache) -> Result:
        return self._run_paged(q, paged_kv_cache)

    begin_forward = plan
    forward = run


def _as_requests(rows: Tensor, innermost: Tensor) -> Tensor:
    if not torch.isin(rows, innermost).all() or rows[-1] != innermost[-1]:
        raise ValueError(
            f"qo_indptr_arr has a level {rows}, which the last, {innermost}, must divide"
        )
    requests = torch.searchsorted(innermost.contiguous(), rows.contiguous())
    requests[-1] = len(innermost) - 1
    return requests
