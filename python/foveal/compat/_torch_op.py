"""Attention as a PyTorch custom op, so that torch.compile can trace through a call."""

import torch
from torch import Tensor

import foveal


def _allocate(q: Tensor, v: Tensor, tokens_first: bool) -> Tensor:
    batch, heads, queries, _ = q.shape
    if tokens_first:
        return q.new_empty(batch, queries, heads, v.shape[-1]).transpose(1, 2)
    return q.new_empty(batch, heads, queries, v.shape[-1])


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    scale: float | None,
    softcap: float | None,
    causal_offset: int | None,
    tokens_first: bool,
) -> Tensor:
    if q.is_cuda and q.device.index != torch.cuda.current_device():
        with torch.cuda.device(q.device):
            return _attend(q, k, v, mask, sinks, scale, softcap, causal_offset, tokens_first)
    return foveal.attention(
        q.detach(),
        k.detach(),
        v.detach(),
        mask=None if mask is None else mask.detach(),
        sinks=None if sinks is None else sinks.detach(),
        scale=scale,
        softcap=softcap,
        causal=causal_offset is not None,
        query_offset=causal_offset,
        out=_allocate(q, v, tokens_first),
    )


_op = torch.library.custom_op(
    "foveal::attention", _attend, mutates_args=(), device_types=("cpu", "cuda")
)
_op.register_fake(lambda q, k, v, *rest: _allocate(q, v, rest[-1]))


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    mask: Tensor | None,
    scale: float | None,
    causal_offset: int | None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    tokens_first: bool = False,
) -> Tensor:
    """[B, Hq, Q, Dv], lying in memory as [B, Q, Hq, Dv] if `tokens_first`. If there is a
    `causal_offset`, query i sees the keys up to i + causal_offset."""
    inputs = {"query": query, "key": key, "value": value, "the mask": mask, "sinks": sinks}
    for name, tensor in inputs.items():
        if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires gradients, which foveal does not compute; run under"
                " torch.no_grad() or torch.inference_mode()"
            )
    run = _op if torch.compiler.is_compiling() else _attend  # dispatch costs more than a tiny call
    out: Tensor = run(query, key, value, mask, sinks, scale, softcap, causal_offset, tokens_first)
    return out
