"""What dense and planned attention share: the arrays of one call, and its results."""

from collections.abc import Sequence
from typing import Any, TypedDict

from foveal import _native
from foveal._arrays import Array, dtype_name, export, per_head, view
from foveal._native import View
from foveal._ops import TiledMask
from foveal._scalars import number

# Among the arguments of _native.Tensors.
_OUTPUTS = (3, 4)
_PER_HEAD = (7, 8)


class RunOptions(TypedDict, total=False):
    """What may differ from layer to layer."""

    mask: Array | TiledMask | None
    key_indices: Array | None
    alibi_slopes: Sequence[float] | Array | None
    sinks: Sequence[float] | Array | None
    k_scale: float
    v_scale: float
    out: Array | None
    out_dtype: object


def _narrowed(host: View) -> View:
    """A device has no int64. An index that is out of range stays so."""
    if host.dtype != "int64":
        return host
    return view("key_indices", host.numpy().clip(-2, 2**31 - 1).astype("int32"))


class Call:
    __slots__ = ("_downloads", "_like", "_lse", "_out", "_result", "tensors")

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
        device: str = "auto",
        key_indices: Array | None = None,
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
        self._lse = (
            _native.empty_beside(queries, queries.shape[:-1], "float32") if return_lse else None
        )
        self._downloads: list[tuple[View, View]] = []
        arrays = [
            queries,
            k,
            v,
            result,
            self._lse,
            None if mask is None else view("mask", mask),
            tiles,
            None if alibi_slopes is None else per_head("alibi_slopes", alibi_slopes),
            None if sinks is None else per_head("sinks", sinks),
            *rope,
            None if key_indices is None else view("key_indices", key_indices),
        ]
        if device != "auto" or queries.device != "cpu":
            self._place(arrays, device, queries.device)
        scales = number("k_scale", k_scale), number("v_scale", v_scale)
        self.tensors = _native.Tensors(*arrays, *scales)  # type: ignore[call-arg, arg-type]

    def _place(self, arrays: list[View | None], asked: str, of_queries: str) -> None:
        """Unasked, only the slopes and the sinks move: they are few, and may be lists."""
        if asked == "cpu" != of_queries:
            raise ValueError(f"q is on device {of_queries}, but device is 'cpu'")
        device = of_queries if asked == "auto" else asked
        if device == "cpu":
            return
        for index in _PER_HEAD if asked == "auto" else range(len(arrays)):
            host = arrays[index]
            if host is None or host.device != "cpu":
                continue
            if index in _OUTPUTS:
                arrays[index] = twin = _native.empty(host.shape, host.dtype, device)
                self._downloads.append((twin, host))
            else:
                arrays[index] = _native.upload(_narrowed(host), device)

    def results(self) -> Any:
        for twin, host in self._downloads:
            _native.synchronize(twin.device)  # the call may be on a stream of PyTorch's
            _native.copy(twin, host)
        out = export(self._result, self._like) if self._out is None else self._out
        return out if self._lse is None else (out, export(self._lse, self._like))
