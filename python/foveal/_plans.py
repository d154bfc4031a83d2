"""Batched attention over ragged, paged and latent caches: plan per step, run per layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypedDict, Unpack, overload

from foveal import _native
from foveal._arrays import Array, ArrayT, Indices, export, indices, view
from foveal._call import Call, RunOptions
from foveal._options import Rotary, Window, native_options
from foveal._scalars import integer, number
from foveal._tracing import untraced

Layout: TypeAlias = Literal["NHD", "HND"]


@dataclass(frozen=True)
class RaggedKeys:
    """Request b owns the tokens indptr[b] to indptr[b + 1] of k and v."""

    indptr: Indices


@dataclass(frozen=True)
class PageTable:
    """Request b owns the pages indices[indptr[b]:indptr[b + 1]], all full but the last."""

    indptr: Indices
    indices: Indices
    last_page_lengths: Indices
    page_size: int


@dataclass(frozen=True)
class SharedPrefix:
    """Keys that come before the requests' own, in the same cache, and are read once per group.

    Group g is the requests request_indptr[g] to request_indptr[g + 1]; `keys` has one entry each.
    """

    request_indptr: Indices
    keys: RaggedKeys | PageTable


class PlanOptions(TypedDict, total=False):
    """The first five are as for `foveal.attention`."""

    causal: bool
    window: Window | None
    softcap: float | None
    query_offset: Indices | None
    rotary: Rotary | None
    prefixes: Sequence[SharedPrefix]
    """Outermost first; each level divides the one before it."""
    split_kv: bool
    """May the keys of one request go to several threads? Default: yes."""
    chunk_size: int | None
    """Keys that are summed before a merge. Default: chosen for each request."""
    padded_items: int | None
    """Fixes the number of work items, making it up with invalid ones."""
    threads: int | None


def _native_keys(name: str, keys: RaggedKeys | PageTable) -> _native.Keys:
    if isinstance(keys, RaggedKeys):
        return _native.Keys.ragged(indices(f"{name}.indptr", keys.indptr))
    if not isinstance(keys, PageTable):
        raise TypeError(f"{name} is a {type(keys).__name__}, but must be a PageTable or RaggedKeys")
    return _native.Keys.paged(
        indices(f"{name}.indptr", keys.indptr),
        indices(f"{name}.indices", keys.indices),
        indices(f"{name}.last_page_lengths", keys.last_page_lengths),
        integer(f"{name}.page_size", keys.page_size),
    )


def _heads_first(layout: Layout) -> bool:
    if layout not in ("NHD", "HND"):
        raise ValueError(f"layout is {layout!r}, but must be 'NHD' or 'HND'")
    return layout == "HND"


class _Plan:
    def __init__(
        self,
        query_indptr: Indices,
        keys: RaggedKeys | PageTable,
        heads: _native.Heads,
        layout: Layout,
        scale: float | None,
        *,
        causal: bool = False,
        window: Window | None = None,
        softcap: float | None = None,
        query_offset: Indices | None = None,
        rotary: Rotary | None = None,
        prefixes: Sequence[SharedPrefix] = (),
        split_kv: bool = True,
        chunk_size: int | None = None,
        padded_items: int | None = None,
        threads: int | None = None,
    ) -> None:
        levels = [
            (
                indices(f"prefixes[{level}].request_indptr", prefix.request_indptr),
                _native_keys(f"prefixes[{level}].keys", prefix.keys),
            )
            for level, prefix in enumerate(prefixes)
        ]
        schedule = _native.Schedule(
            bool(split_kv),
            0 if chunk_size is None else integer("chunk_size", chunk_size, 1),
            0 if padded_items is None else integer("padded_items", padded_items, 1),
            0 if threads is None else integer("threads", threads, 1, _native.MAX_THREADS),
        )
        self._plan = _native.Plan(
            indices("query_indptr", query_indptr),
            _native_keys("keys", keys),
            levels,
            _heads_first(layout),
            heads,
            native_options(scale, causal, window, softcap, query_offset, rotary),
            schedule,
        )

    def upload(self, plan_buffer: Array) -> None:
        """Queues a copy of a padded plan to a uint8 array on CUDA.

        A graph that has captured `run(..., plan_buffer=)` follows the plan that is there when it
        is replayed. The two may differ only in their index arrays, with as many queries in all.
        """
        self._plan.upload(view("plan_buffer", plan_buffer, True))

    def _run(self, call: Call, plan_buffer: Array | None) -> Any:
        self._plan.run(
            call.tensors, None if plan_buffer is None else view("plan_buffer", plan_buffer)
        )
        return call.results()

    def work_items(self) -> list[_native.WorkItem]:
        """In the order in which they are handed to threads."""
        return self._plan.work_items()


class AttentionPlan(_Plan):
    """Attention for a batch that may mix prefill and decode. Immutable, so threads may share it.

    Request b owns the rows query_indptr[b] to query_indptr[b + 1] of q.
    """

    @untraced
    def __init__(
        self,
        query_indptr: Indices,
        keys: RaggedKeys | PageTable,
        *,
        query_heads: int,
        kv_heads: int,
        head_size: int,
        value_size: int | None = None,
        layout: Layout = "NHD",
        scale: float | None = None,
        **options: Unpack[PlanOptions],
    ) -> None:
        heads = _native.Heads(
            integer("query_heads", query_heads),
            integer("kv_heads", kv_heads),
            integer("head_size", head_size),
            0 if value_size is None else integer("value_size", value_size, 1),
            0,
        )
        super().__init__(query_indptr, keys, heads, layout, scale, **options)

    @overload
    def run(
        self,
        q: ArrayT,
        k: Array,
        v: Array,
        *,
        return_lse: Literal[False] = ...,
        plan_buffer: Array | None = None,
        **options: Unpack[RunOptions],
    ) -> ArrayT: ...
    @overload
    def run(
        self,
        q: ArrayT,
        k: Array,
        v: Array,
        *,
        return_lse: Literal[True],
        plan_buffer: Array | None = None,
        **options: Unpack[RunOptions],
    ) -> tuple[ArrayT, ArrayT]: ...
    @untraced
    def run(
        self,
        q: Array,
        k: Array,
        v: Array,
        *,
        return_lse: bool = False,
        plan_buffer: Array | None = None,
        **options: Unpack[RunOptions],
    ) -> Any:
        """q [N, Hq, D] gives out [N, Hq, Dv] and lse [N, Hq].

        k and v are [pages, page size, Hkv, size] or, if ragged, [tokens, Hkv, size]; HND puts the
        heads before the tokens. A mask broadcasts to [Hq, N, longest key length].
        `key_indices` is [Hkv or 1, N, any size], and counts a request's keys, its prefixes first.
        """
        call = Call(q, view("k", k), view("v", v), return_lse, **options)
        return self._run(call, plan_buffer)

    @untraced
    def select_keys(
        self, q: ArrayT, k: Array, top_k: int, *, weights: Array | None = None
    ) -> ArrayT:
        """As `foveal.select_keys`, with one KV head. weights [N, Hq] give indices [1, N, top_k]."""
        queries = view("q", q)
        shape = [1, *queries.shape[:1], integer("top_k", top_k, 1)]
        out = _native.empty_beside(queries, shape, "int32")
        gains = None if weights is None else view("weights", weights)
        self._plan.select_keys(queries, view("k", k), gains, out)
        return export(out, q)


class LatentAttentionPlan(_Plan):
    """Multi-head latent attention, which reads each latent once as both key and value.

    `scale` has no default: models take it from the size of a head before absorption.
    """

    @untraced
    def __init__(
        self,
        query_indptr: Indices,
        keys: RaggedKeys | PageTable,
        *,
        query_heads: int,
        latent_size: int,
        rope_size: int,
        scale: float,
        **options: Unpack[PlanOptions],
    ) -> None:
        heads = _native.Heads(
            integer("query_heads", query_heads),
            1,
            integer("latent_size", latent_size),
            0,
            integer("rope_size", rope_size, 0),
        )
        self._has_rope = rope_size > 0
        super().__init__(query_indptr, keys, heads, "NHD", number("scale", scale), **options)

    @overload
    def run(
        self,
        q: ArrayT,
        q_rope: Array,
        latent: Array,
        k_rope: Array,
        *,
        return_lse: Literal[False] = ...,
        plan_buffer: Array | None = None,
        **options: Unpack[RunOptions],
    ) -> ArrayT: ...
    @overload
    def run(
        self,
        q: ArrayT,
        q_rope: Array,
        latent: Array,
        k_rope: Array,
        *,
        return_lse: Literal[True],
        plan_buffer: Array | None = None,
        **options: Unpack[RunOptions],
    ) -> tuple[ArrayT, ArrayT]: ...
    @untraced
    def run(
        self,
        q: Array,
        q_rope: Array,
        latent: Array,
        k_rope: Array,
        *,
        return_lse: bool = False,
        plan_buffer: Array | None = None,
        **options: Unpack[RunOptions],
    ) -> Any:
        """q [N, Hq, latent size] and q_rope [N, Hq, rope size] give out [N, Hq, latent size].

        latent and k_rope are [pages, page size, size] or, if ragged, [tokens, size].
        """
        cache = view("latent", latent)
        rope = (view("q_rope", q_rope), view("k_rope", k_rope)) if self._has_rope else (None, None)
        call = Call(q, cache, cache, return_lse, rope, **options)
        return self._run(call, plan_buffer)


@untraced
def append_kv(
    k: Array,
    v: Array,
    k_cache: Array,
    v_cache: Array,
    indptr: Indices,
    pages: PageTable,
    *,
    layout: Layout = "NHD",
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> None:
    """Stores rows indptr[b] to indptr[b + 1] of k and v [N, Hkv, size] as request b's last tokens.

    `pages` describes the cache after the append. Values are divided by their scale and rounded to
    the cache's type. For a latent cache, pass the latent and the rotary keys, each [N, size].
    """
    if not isinstance(pages, PageTable):
        raise TypeError(f"pages is a {type(pages).__name__}, but must be a PageTable")
    _native.append_kv(
        view("k", k),
        view("v", v),
        view("k_cache", k_cache, True),
        view("v_cache", v_cache, True),
        number("k_scale", k_scale),
        number("v_scale", v_scale),
        indices("indptr", indptr),
        _native_keys("pages", pages),
        _heads_first(layout),
    )
