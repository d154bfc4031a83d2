"""What holds for every layer of a step."""

from dataclasses import dataclass
from typing import TypeAlias

from foveal import _native
from foveal._arrays import Indices, optional_indices
from foveal._scalars import number, optional_integer, optional_number

Window: TypeAlias = tuple[int | None, int | None]


@dataclass(frozen=True, kw_only=True)
class Rotary:
    """Rotary embedding applied on the fly to unrotated queries and keys.

    Pair d of a vector of size D at position p turns by p / scale * theta ** (-2 * d / D). Pairs
    are (d, d + D/2), or (2d, 2d + 1) if interleaved. The offsets, one integer or one per request,
    are added to positions for the rotation alone.
    """

    theta: float = 10000.0
    scale: float = 1.0
    interleaved: bool = False
    query_offset: Indices | None = None
    key_offset: Indices | None = None


def native_options(
    scale: float | None,
    causal: bool,
    window: Window | None,
    softcap: float | None,
    query_offset: Indices | None,
    rotary: Rotary | None,
) -> _native.Options:
    left = right = None
    if window is not None:
        if not isinstance(window, tuple | list) or len(window) != 2:
            raise TypeError(f"window is {window!r}, but must be a pair (left, right)")
        left = optional_integer("the left side of window", window[0])
        right = optional_integer("the right side of window", window[1])
    options = _native.Options(
        optional_number("scale", scale),
        bool(causal),
        left,
        right,
        optional_number("softcap", softcap),
        optional_indices("query_offset", query_offset),
    )
    if rotary is not None:
        if not isinstance(rotary, Rotary):
            raise TypeError(f"rotary is {rotary!r}, but must be a foveal.Rotary")
        options.set_rotary(
            number("rotary.theta", rotary.theta),
            number("rotary.scale", rotary.scale),
            bool(rotary.interleaved),
            optional_indices("rotary.query_offset", rotary.query_offset),
            optional_indices("rotary.key_offset", rotary.key_offset),
        )
    return options
