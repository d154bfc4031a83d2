"""From FlashInfer's way of saying things to foveal's."""

import functools
import math
from dataclasses import dataclass, fields
from typing import Any, TypeAlias

import torch
from torch import Tensor

import foveal
from foveal._plans import Layout, PlanOptions

DType: TypeAlias = str | torch.dtype | None
PagedCache: TypeAlias = Tensor | tuple[Tensor, Tensor]
Result: TypeAlias = Any
"""The output or, with `return_lse`, the output and the base-2 log-sum-exp."""

LOG2_E = math.log2(math.e)

_HINTS = frozenset({
    "backend", "block_tables", "disable_split_kv", "enable_pdl", "fixed_split_size",
    "global_override_indptr_cpu", "max_sequence_kv", "max_token_per_sequence", "non_blocking",
    "seq_lens", "seq_lens_q", "use_fp16_softmax",
})  # fmt: skip


def check_rest(**arguments: object) -> None:
    """Takes tuning hints, and refuses other arguments that are set: they change the result."""
    for name, value in arguments.items():
        unset = value is None or (isinstance(value, int | tuple) and not value)
        if name not in _HINTS and not unset:
            raise ValueError(f"{name} is set, but foveal does not support it")


def check_layout(kv_layout: str) -> Layout:
    if kv_layout not in ("NHD", "HND"):
        raise ValueError(f"kv_layout is {kv_layout!r}, but must be 'NHD' or 'HND'")
    return "NHD" if kv_layout == "NHD" else "HND"


def split_cache(cache: PagedCache) -> tuple[Tensor, Tensor]:
    if not isinstance(cache, Tensor):
        return cache[0], cache[1]
    if cache.ndim not in (4, 5) or cache.shape[1] != 2:
        raise ValueError(
            f"paged_kv_cache has shape {list(cache.shape)}, but needs 5 axes: [pages, 2, ...]"
        )
    return cache[:, 0], cache[:, 1]


def paged(cache: Tensor, layout: Layout) -> Tensor:
    """Pages of one token may lack that axis."""
    return cache.unsqueeze(1 if layout == "NHD" else 2) if cache.ndim == 3 else cache


def product(*scales: float | None) -> float:
    return math.prod(float(scale) for scale in scales if scale is not None)


def with_lse(
    result: tuple[Tensor, Tensor],
    return_lse: bool,
    lse: Tensor | None = None,
    factor: float = LOG2_E,
) -> Result:
    """Puts the log-sum-exp in base 2, and into `lse` if there is one."""
    out, natural = result
    if lse is not None and (lse.shape != natural.shape or lse.dtype != natural.dtype):
        raise ValueError(
            f"lse is {lse.dtype} {list(lse.shape)}, but needs to be float32 {list(natural.shape)}"
        )
    if return_lse or lse is not None:
        lse = torch.mul(natural, factor, out=natural if lse is None else lse)
    return (out, lse) if return_lse else out


def alibi_slopes(heads: int) -> list[float]:
    """As in the ALiBi paper: heads past a power of two fall between the others."""
    whole = 2 ** (heads.bit_length() - 1)
    steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (heads - whole), 2)]
    return [2 ** (-4 * step / whole) for step in steps]


@functools.cache
def _slopes_on(device: torch.device, heads: int) -> Tensor:
    return torch.tensor(alibi_slopes(heads), dtype=torch.float32, device=device)


@dataclass(frozen=True)
class Variant:
    causal: bool
    pos_encoding_mode: str
    window_left: int
    logits_soft_cap: float | None
    sm_scale: float | None
    rope_scale: float | None
    rope_theta: float | None

    @classmethod
    def among(cls, arguments: dict[str, Any]) -> "Variant":
        """FlashInfer's calls all have these names. Its decode calls lack `causal`, and are so."""
        given: dict[str, Any] = {"causal": True} | arguments
        return cls(*(given[field.name] for field in fields(cls)))

    def options(self, masked: bool, keys: int) -> PlanOptions:
        """A custom mask replaces `causal`. No request has more than so many keys."""
        mode = self.pos_encoding_mode
        causal = self.causal and not masked
        if mode not in ("NONE", "ROPE_LLAMA", "ALIBI"):
            raise ValueError(
                f"pos_encoding_mode is {mode!r}, but must be NONE, ROPE_LLAMA or ALIBI"
            )
        # FlashInfer's bias rises with a key's position, as foveal's does for a later query.
        is_after = mode == "ALIBI" and not causal
        if is_after and self.window_left >= 0:
            raise ValueError(
                "pos_encoding_mode ALIBI with a window needs causal=True and no custom mask"
            )
        rotary = foveal.Rotary(
            theta=1e4 if self.rope_theta is None else self.rope_theta,
            scale=1 if self.rope_scale is None else self.rope_scale,
        )
        return {
            "causal": causal,
            "query_offset": keys if is_after else None,
            "window": (self.window_left, None) if self.window_left >= 0 else None,
            "softcap": self.logits_soft_cap or None,
            "rotary": rotary if mode == "ROPE_LLAMA" else None,
        }

    def slopes(self, heads: int, device: torch.device) -> Tensor | None:
        return _slopes_on(device, heads) if self.pos_encoding_mode == "ALIBI" else None
