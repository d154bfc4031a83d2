"""The small ops around attention."""

from collections.abc import Iterable
from dataclasses import dataclass

from foveal import _native
from foveal._arrays import Array, ArrayT, export, view
from foveal._scalars import number, optional_number
from foveal._tracing import untraced


@dataclass(frozen=True)
class TiledMask:
    """A mask and its classification. Pass it as `mask` for as long as the mask is unchanged."""

    mask: Array
    tiles: Array
    """uint8, one for each 16 queries and 64 keys: 0 is removed, 1 is mixed, 2 is all zero."""


@untraced
def classify_mask(mask: Array) -> TiledMask:
    """Classifies the tiles of a boolean or additive mask [..., Q, K] once, for many calls."""
    source = view("mask", mask)
    shape = source.shape
    if len(shape) >= 2:
        shape[-2] = -(-shape[-2] // _native.MASK_TILE_QUERIES)
        shape[-1] = -(-shape[-1] // _native.MASK_TILE_KEYS)
    tiles = _native.empty_beside(source, shape, "uint8")
    _native.classify_mask(source, tiles)
    return TiledMask(mask, export(tiles, mask))


@untraced
def merge_states(
    states: Iterable[tuple[ArrayT, ArrayT]], *, out: tuple[ArrayT, ArrayT] | None = None
) -> tuple[ArrayT, ArrayT]:
    """Joins (output [..., Dv], log-sum-exp [...]) pairs over separate keys into one over all.

    `out` may be one of the states.
    """
    states = list(states)
    if not states:
        raise ValueError("states is empty, but needs at least one state")
    views = [
        (view(f"states[{index}].out", values), view(f"states[{index}].lse", lse))
        for index, (values, lse) in enumerate(states)
    ]
    if out is not None:
        _native.merge_states(views, view("out", out[0], True), view("lse", out[1], True))
        return out
    first = views[0][0]
    values = _native.empty_beside(first, first.shape, first.dtype)
    lse = _native.empty_beside(first, first.shape[:-1], "float32")
    _native.merge_states(views, values, lse)
    return export(values, states[0][0]), export(lse, states[0][0])


def _result_like(source: _native.View, out: Array | None) -> _native.View:
    if out is None:
        return _native.empty_beside(source, source.shape, source.dtype)
    return view("out", out, True)


@untraced
def softcap(x: ArrayT, cap: float, *, out: ArrayT | None = None) -> ArrayT:
    """cap * tanh(x / cap), computed in float32. `out` may be `x`."""
    source = view("x", x)
    result = _result_like(source, out)
    _native.softcap(source, number("cap", cap), result)
    return export(result, x) if out is None else out


@untraced
def gated_delta_rule(
    q: Array,
    k: Array,
    v: ArrayT,
    log_decay: Array,
    beta: Array,
    state: Array,
    *,
    scale: float | None = None,
    normalize: bool = False,
    out: ArrayT | None = None,
) -> ArrayT:
    """The recurrence of Gated DeltaNet. Gives [B, H, T, Dv], and updates `state` in place.

    For each token in turn: state *= exp(log_decay); state += beta k^T (v - k state); out = q state.

    Args:
        q: [B, Hk, T, D], as is `k`. H is a multiple of Hk.
        v: [B, H, T, Dv].
        log_decay: [B, H, T], as is `beta`.
        state: Float32 [B, H, D, Dv]; zeros before a sequence's first token.
        scale: Multiplies q. Default: 1 / sqrt(D).
        normalize: First divides q and k by sqrt(their sum of squares + 1e-6).
    """
    values = view("v", v)
    result = _result_like(values, out)
    gates = view("log_decay", log_decay), view("beta", beta)
    options = optional_number("scale", scale), bool(normalize)
    _native.gated_delta_rule(
        view("q", q), view("k", k), values, *gates, view("state", state, True), result, *options
    )
    return export(result, v) if out is None else out
