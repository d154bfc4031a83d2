"""What dense and planned attention share: the arrays of one call, and its results."""

from collections.abc import Sequence
from typing import Any, TypedDict

from foveal import _native
from foveal._arrays import Array, dtype_name, export, per_head, view
from foveal._native import View
from foveal._ops import TiledMask
from foveal._scalars import number


class RunOptions(TypedDict, total=False):
    """What may differ from layer to layer."""

    mask: Array | TiledMask | None
    alibi_slopes: Sequence[float] | Array | None
    sinks: Sequence[float] | Array | None
    k_scale: float
    v_scale: float
    out: Array | None
    out_dtype: object


class Call:
    __slots__ = ("_like", "_lse", "_out", "_result", "tensors")

    def __init__(
        self,
        q: Array,
        k: View,
        v: View,
        return_lse: bool,
        rope: tuple[View, View] | tuple[None, None] = (None, None),
        mask: Array | TiledMask | None = None,
        alibi_slopes: Sequence[float] | Array | None = None,
        sinks: Sequence[float] | Array | None = None,
        k_scale: float = 1.0,
        v_scale: float = 1.0,
        out: Array | None = None,
        out_dtype: object = None,
    ) -> None:
        queries = view("q", q)
        dtype = None if out_dtype is None else dtype_name(out_dtype)
        if out is None:
            result = _native.empty_output(queries, v, dtype)
        else:
            result = view("out", out, True)
            if dtype not in (None, result.dtype):
                raise TypeError(f"out has type {result.dtype}, but out_dtype is {dtype}")
        tiles = None
        if isinstance(mask, TiledMask):
            mask, tiles = mask.mask, view("mask.tiles", mask.tiles)
        self._like = q
        self._out = out
        self._result = result
        self._lse = _native.empty(queries.shape[:-1], "float32") if return_lse else None
        self.tensors = _native.Tensors(
            queries,
            k,
            v,
            result,
            self._lse,
            None if mask is None else view("mask", mask),
            tiles,
            None if alibi_slopes is None else per_head("alibi_slopes", alibi_slopes),
            None if sinks is None else per_head("sinks", sinks),
            rope[0],
            rope[1],
            number("k_scale", k_scale),
            number("v_scale", v_scale),
        )

    def results(self) -> Any:
        out = export(self._result, self._like) if self._out is None else self._out
        return out if self._lse is None else (out, export(self._lse, self._like))
