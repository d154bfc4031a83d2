"""Attention over dense arrays."""

from collections.abc import Sequence
from typing import Any, Literal, Unpack, overload

from foveal import _native
from foveal._arrays import Array, ArrayT, Indices, export, optional_indices, view
from foveal._call import Call, RunOptions
from foveal._device import checked_device
from foveal._ops import TiledMask
from foveal._options import Rotary, Window, native_options
from foveal._scalars import integer
from foveal._tracing import untraced


class _Options(RunOptions, total=False):
    scale: float | None
    causal: bool
    window: Window | None
    softcap: float | None
    query_offset: Indices | None
    key_lengths: Indices | None
    device: str | None
    rotary: Rotary | None


@overload
def attention(
    q: ArrayT, k: Array, v: Array, *, return_lse: Literal[False] = ..., **options: Unpack[_Options]
) -> ArrayT: ...
@overload
def attention(
    q: ArrayT, k: Array, v: Array, *, return_lse: Literal[True], **options: Unpack[_Options]
) -> tuple[ArrayT, ArrayT]: ...
@overload
def attention(
    q: ArrayT, k: Array, v: Array, *, return_lse: bool, **options: Unpack[_Options]
) -> ArrayT | tuple[ArrayT, ArrayT]: ...
@untraced
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: Window | None = None,
    mask: Array | TiledMask | None = None,
    softcap: float | None = None,
    alibi_slopes: Sequence[float] | Array | None = None,
    sinks: Sequence[float] | Array | None = None,
    query_offset: Indices | None = None,
    key_lengths: Indices | None = None,
    return_lse: bool = False,
    out: Array | None = None,
    device: str | None = None,
    rotary: Rotary | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    out_dtype: object = None,
    key_indices: Array | None = None,
) -> Any:
    """Exact attention of q [B, Hq, Q, D] over k [B, Hkv, K, D] and v [B, Hkv, K, Dv].

    Takes any DLPack arrays, with any strides, and returns the kind that q is: the output
    [B, Hq, Q, Dv] and, with `return_lse`, the natural log-sum-exp [B, Hq, Q] in float32.

    Args:
        scale: Multiplies q·k. Default: 1 / sqrt(D).
        causal: A query at position p sees no key after p.
        window: (left, right) keys around p. None leaves a side open.
        mask: Boolean (true keeps a key) or additive, broadcast to [B, Hq, Q, K].
        softcap: Scores become softcap * tanh(score / softcap), before any bias.
        alibi_slopes: [Hq]. Adds -slope * |p - j| for key j.
        sinks: [Hq] logits that join the softmax's denominator.
        query_offset: The position of the first query, for all requests or each. Default: K - Q.
        key_lengths: [B]. Keys past a request's length are never read.
        out: Receives the output, and is returned.
        device: Where to run. Default: where the arrays live. "cuda" or "webgpu" uploads those
            on the host, and brings the result back if q is one of them.
        rotary: Rotates q and k on the fly.
        k_scale: Multiplies the stored keys, as fp8 needs; `v_scale` likewise.
        out_dtype: Default: that of q, or bfloat16 for an fp8 q.
        key_indices: Integers [B, Hkv or 1, Q, N]: each query sees only these keys, and its time
            follows N. -1 is padding. A key must be within its request's length, and listed once.
    """
    options = native_options(scale, causal, window, softcap, query_offset, rotary)
    call = Call(
        q,
        view("k", k),
        view("v", v),
        return_lse,
        (None, None),
        mask,
        alibi_slopes,
        sinks,
        k_scale,
        v_scale,
        out,
        out_dtype,
        "auto" if device is None else checked_device(device),
        key_indices,
    )
    _native.attention(call.tensors, options, optional_indices("key_lengths", key_lengths))
    return call.results()


@untraced
def select_keys(
    q: ArrayT,
    k: Array,
    top_k: int,
    *,
    weights: Array | None = None,
    causal: bool = False,
    window: Window | None = None,
    query_offset: Indices | None = None,
    key_lengths: Indices | None = None,
) -> ArrayT:
    """The indexer of sparse attention: `key_indices` [B, 1, Q, top_k] from q [B, H, Q, D].

    A key of k [B, 1, K, D] scores the sum over heads of weights [B, H, Q] times max(q·k, 0). Among
    equals the earlier wins. The chosen keys are in order, and then come any -1s.
    """
    queries = view("q", q)
    shape = [*queries.shape[:1], 1, *queries.shape[2:3], integer("top_k", top_k, 1)]
    out = _native.empty_beside(queries, shape, "int32")
    _native.select_keys(
        queries,
        view("k", k),
        None if weights is None else view("weights", weights),
        out,
        native_options(None, causal, window, None, query_offset, None),
        optional_indices("key_lengths", key_lengths),
    )
    return export(out, q)
