"""The attention contract in float64."""

import math

import torch

BOUNDS = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 5e-3}


def rotate(x, first, theta=1e4, scale=1.0):
    half = x.shape[-1] // 2
    positions = torch.arange(first, first + x.shape[-2], dtype=torch.float64)
    angles = positions[:, None] / scale * theta ** (-torch.arange(half, dtype=torch.float64) / half)
    a, b = x[..., :half], x[..., half:]
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)


def attention(
    q,
    k,
    v,
    *,
    scale=None,
    causal=False,
    left=None,
    cap=None,
    slopes=None,
    sinks=None,
    mask=None,
    rotary=None,
):
    """q [..., Hq, Q, D] gives the output and the natural log-sum-exp."""
    q, k, v = (x.double() for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    queries, keys = q.shape[-2], k.shape[-2]
    if rotary is not None:
        q, k = rotate(q, keys - queries, **rotary), rotate(k, 0, **rotary)
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if cap:
        scores = cap * torch.tanh(scores / cap)
    distance = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    if slopes is not None:
        scores = scores - torch.as_tensor(slopes).double()[:, None, None] * distance.abs()
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if causal:
        scores = scores.masked_fill(distance < 0, -math.inf)
    if left is not None:
        scores = scores.masked_fill(distance > left, -math.inf)
    lse = scores.logsumexp(-1)
    if sinks is not None:
        lse = lse.logaddexp(torch.as_tensor(sinks).double()[:, None])
    return (scores - lse[..., None]).exp().nan_to_num() @ v, lse


def mask_of(key_indices, keys):
    return (key_indices[..., None] == torch.arange(keys)).any(-2)


def relative_error(got, wanted):
    got, wanted = torch.as_tensor(got).double(), torch.as_tensor(wanted).double()
    assert got.shape == wanted.shape
    return float((got - wanted).norm() / wanted.norm())


def worst_row_error(got, wanted):
    return max(relative_error(*rows) for rows in zip(got, wanted, strict=True))


def assert_close(got, wanted):
    assert relative_error(got, wanted) <= BOUNDS[got.dtype]


def assert_same_lse(got, wanted, dtype=torch.float32):
    assert got.dtype == torch.float32
    torch.testing.assert_close(got.double(), wanted, rtol=BOUNDS[dtype], atol=BOUNDS[dtype])
