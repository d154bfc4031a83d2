"""MLX's mx.fast.scaled_dot_product_attention, on the CPU. It evaluates its inputs."""

import mlx.core as mx

import foveal

__all__ = ["scaled_dot_product_attention"]


def scaled_dot_product_attention(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    *,
    scale: float,
    mask: str | mx.array | None = None,
    sinks: mx.array | None = None,
    force_fused: bool = False,
    stream: object = None,
) -> mx.array:
    """[B, heads, tokens, size]. `mask` is an array, or "causal", which aligns bottom-right."""
    causal = isinstance(mask, str)
    if causal and mask != "causal":
        raise ValueError(f"mask is {mask!r}, but must be 'causal' or an array")
    return foveal.attention(
        q,
        k,
        v,
        scale=scale,
        causal=causal,
        mask=None if causal else mask,
        sinks=sinks,
        out_dtype=q.dtype if q.dtype == k.dtype == v.dtype else mx.float32,
    )
