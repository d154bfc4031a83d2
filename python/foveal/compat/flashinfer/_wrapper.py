"""What the batch wrappers share."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import foveal
from foveal.compat.flashinfer._conventions import (
    DType,
    PagedCache,
    Result,
    Variant,
    check_layout,
    check_rest,
    paged,
    product,
    split_cache,
    with_lse,
)
from foveal.compat.flashinfer._masks import dense_mask
from foveal.compat.flashinfer.page import get_seq_lens


def page_table(
    indptr: Tensor, indices: Tensor, lengths: Tensor, page_size: int
) -> foveal.PageTable:
    """A copy, since `forward` may plan again after the caller has reused its buffers."""
    indptr, indices, lengths = (x.to("cpu", copy=True) for x in (indptr, indices, lengths))
    return foveal.PageTable(indptr, indices, lengths, page_size)


class Workspace:
    """foveal keeps its own scratch memory. For CUDA graphs, each wrapper has a plan buffer."""

    def __init__(self, buffer: Tensor, use_cuda_graph: bool) -> None:
        self.is_cuda_graph_enabled = use_cuda_graph
        self._plan_buffer = None
        if use_cuda_graph and getattr(buffer, "is_cuda", False):
            self._plan_buffer = torch.empty(8 << 20, dtype=torch.uint8, device=buffer.device)

    def _padded_items(self, qo_indptr: Tensor, query_heads: int, kv_heads: int) -> int | None:
        """The same for any lengths, with a thousand to spare for splitting keys."""
        if self._plan_buffer is None:
            return None
        return 1024 + len(qo_indptr) * kv_heads + int(qo_indptr[-1]) * query_heads // 16

    def reset_workspace_buffer(
        self, float_workspace_buffer: object, int_workspace_buffer: object = None, **buffers: object
    ) -> None:
        pass

    def end_forward(self) -> None:
        pass


class Wrapper(Workspace):
    def __init__(self, buffer: Tensor, kv_layout: str, use_cuda_graph: bool) -> None:
        super().__init__(buffer, use_cuda_graph)
        self._layout = check_layout(kv_layout)
        self._variant: Variant | None = None

    def _plan(
        self,
        qo_indptr: Tensor,
        keys: foveal.PageTable | foveal.RaggedKeys,
        heads: tuple[int, int, int, int | None],
        variant: Variant,
        o_data_type: DType,
        masks: tuple[Tensor | None, Tensor | None] = (None, None),
        prefixes: Sequence[foveal.SharedPrefix] = (),
    ) -> None:
        self._variant = None
        masked = any(mask is not None for mask in masks)
        if masked and self._plan_buffer is not None:
            raise ValueError("a custom mask is set, but foveal's CUDA graphs do not support one")
        qo_indptr = qo_indptr.to("cpu", copy=True)
        padded_items = self._padded_items(qo_indptr, *heads[:2])
        layout = self._layout
        longest = sum(
            max(_lengths(each).tolist(), default=0) for each in (keys, *(p.keys for p in prefixes))
        )

        @functools.cache  # the older interface gives the variant at each run
        def plan_for(variant: Variant) -> foveal.AttentionPlan:
            options = variant.options(masked, longest)
            options["prefixes"] = prefixes
            options["padded_items"] = padded_items
            return foveal.AttentionPlan(
                qo_indptr,
                keys,
                query_heads=heads[0],
                kv_heads=heads[1],
                head_size=heads[2],
                value_size=heads[3],
                layout=layout,
                scale=variant.sm_scale,
                **options,
            )

        plan = plan_for(variant)
        if self._plan_buffer is not None:
            plan.upload(self._plan_buffer)
        self._mask = None
        if masked and (mask := dense_mask(*masks, qo_indptr.diff(), _lengths(keys))) is not None:
            self._mask = foveal.classify_mask(mask)
        self._plan_for = plan_for
        self._query_heads = heads[0]
        self._o_data_type = o_data_type
        self._variant = variant

    def _planned(self) -> Variant:
        if self._variant is None:
            raise ValueError("there is no plan to run; call plan() first")
        return self._variant

    def _run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        variant: Variant | None = None,
        *,
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        window_left: int | None = None,
        sinks: Tensor | None = None,
        **rest: object,
    ) -> Result:
        check_rest(**rest)
        planned = self._planned()
        variant = variant or planned
        if window_left is not None:
            variant = replace(variant, window_left=window_left)
        if self._plan_buffer is not None and variant != planned:
            raise ValueError("with use_cuda_graph, a run must have the options of its plan()")
        result = self._plan_for(variant).run(
            q,
            k,
            v,
            mask=self._mask,
            alibi_slopes=variant.slopes(self._query_heads, q.device),
            sinks=sinks,
            k_scale=product(q_scale, k_scale),
            v_scale=product(v_scale),
            out=out,
            out_dtype=self._o_data_type if out is None else None,
            return_lse=True,
            plan_buffer=self._plan_buffer,
        )
        return with_lse(result, return_lse, lse)

    def _run_paged(
        self, q: Tensor, cache: PagedCache, variant: Variant | None = None, **options: Any
    ) -> Result:
        k, v = (paged(part, self._layout) for part in split_cache(cache))
        return self._run(q, k, v, variant, **options)


def _lengths(keys: Any) -> Tensor:
    if isinstance(keys, foveal.RaggedKeys):
        return Tensor.diff(keys.indptr).cpu()  # type: ignore[arg-type]
    return get_seq_lens(keys.indptr, keys.last_page_lengths, keys.page_size)
