"""Block-sparse attention. Each row of blocks is a request, whose pages are its blocks of keys."""

import torch
from torch import Tensor

import foveal
from foveal.compat._tables import offsets_of
from foveal.compat.flashinfer._conventions import DType, Result, Variant, check_rest, with_lse
from foveal.compat.flashinfer._single import output_dtype, per_query_head
from foveal.compat.flashinfer._wrapper import Wrapper


def convert_bsr_mask_layout(mask: Tensor, indptr: Tensor) -> Tensor:
    """From blocks [count, R, C] to each row of blocks as a flat matrix."""
    rows = mask.tensor_split(indptr[1:-1].tolist())
    return torch.cat([row.transpose(0, 1).flatten() for row in rows])


class _SparseWrapper(Wrapper):
    def __init__(self, float_workspace_buffer: Tensor, backend: str = "auto") -> None:
        super().__init__(float_workspace_buffer, "NHD", False)


class BlockSparseAttentionWrapper(_SparseWrapper):
    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        M: int,
        N: int,
        R: int,
        C: int,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        mask: Tensor | None = None,
        packed_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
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
        """A BSR matrix of M by N, in blocks of R by C."""
        check_rest(**rest)
        if C < 1 or N % C != 0:
            raise ValueError(f"N is {N}, but must be a multiple of C, {C}")
        rows = len(indptr) - 1
        self._block_size = C
        self._plan(
            (torch.arange(rows + 1) * R).clamp(max=M),
            foveal.PageTable(
                indptr.to("cpu", copy=True), indices.to("cpu", copy=True), torch.full([rows], C), C
            ),
            (num_qo_heads, num_kv_heads, head_dim, None),
            Variant.among(locals() | {"window_left": -1}),
            o_data_type,
            (None if mask is None else convert_bsr_mask_layout(mask, indptr), packed_mask),
        )

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale_q: Tensor | None = None,
        scale_k: Tensor | None = None,
        scale_v: Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
    ) -> Result:
        """q [M, Hq, D] over k and v [N, Hkv, D]. Each scale has an entry for each head."""
        self._planned()
        k, v = (each.reshape(-1, self._block_size, *each.shape[1:]) for each in (k, v))
        if scale_q is not None or scale_k is not None:
            out = (
                q.new_empty(q.shape, dtype=output_dtype(q, self._o_data_type))
                if out is None
                else out
            )
            q = q.float() * per_query_head(scale_q, q) * per_query_head(scale_k, q)
        result = self._run(q, k, v, out=out, lse=lse, return_lse=return_lse)
        if scale_v is not None:
            (result[0] if return_lse else result).mul_(per_query_head(scale_v, q))
        return result

    begin_forward = plan


class VariableBlockSparseAttentionWrapper(_SparseWrapper):
    """Each KV head has blocks of its own, so the heads are laid end to end as one."""

    def plan(
        self,
        block_mask_map: Tensor,
        block_row_sz: Tensor,
        block_col_sz: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
        q_data_type: DType = "float16",
        kv_data_type: DType = None,
    ) -> None:
        """The map is [Hkv, rows, columns], and the sizes are [Hkv, rows] and [Hkv, columns]."""
        chosen, heights, widths = (
            each.cpu().long() for each in (block_mask_map, block_row_sz, block_col_sz)
        )
        if chosen.shape != (num_kv_heads, *heights.shape[1:], *widths.shape[1:]):
            raise ValueError(
                f"block_mask_map has shape {list(chosen.shape)}, but needs [Hkv, rows, columns]"
            )
        head, _, column = chosen.nonzero(as_tuple=True)
        sizes = widths[head, column]
        starts = offsets_of(widths.flatten())[head * widths.shape[1] + column]
        tokens = torch.arange(int(sizes.sum())) + (
            starts - offsets_of(sizes)[:-1]
        ).repeat_interleave(sizes)
        lengths = (chosen * widths[:, None]).sum(-1).flatten()
        self._kv_heads = num_kv_heads
        self._plan(
            offsets_of(heights.flatten()),
            foveal.PageTable(offsets_of(lengths), tokens, torch.ones_like(lengths), 1),
            (num_qo_heads // num_kv_heads, 1, head_dim, None),
            Variant.among(locals() | {"window_left": -1}),
            None,
        )

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
    ) -> Result:
        """q [Hq, Q, D] over k and v [Hkv, K, D] gives out [Hq, Q, D] and lse [Hq, Q]."""
        self._planned()
        heads, queries = q.shape[:2]
        rows = q.reshape(self._kv_heads, -1, *q.shape[1:]).transpose(1, 2).flatten(0, 1)
        k, v = (each.reshape(-1, 1, 1, each.shape[2]) for each in (k, v))
        values, sums = (
            each.unflatten(0, (self._kv_heads, queries))
            .transpose(1, 2)
            .reshape(heads, queries, *each.shape[2:])
            for each in self._run(rows, k, v, return_lse=True)
        )
        return with_lse((values if out is None else out.copy_(values), sums), return_lse, lse, 1)
