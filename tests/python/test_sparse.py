"""The Python front of sparse attention. The kernels' own suite is in tests/attention."""

import numpy as np
import pytest
import torch

import foveal
import oracle
from oracle import mask_of

TABLE = foveal.PageTable([0, 3, 4], [4, 0, 2, 1], [2, 3], page_size=4)
TOKENS = [16, 17, 18, 19, 0, 1, 2, 3, 8, 9], [4, 5, 6]


def best_keys(q, k, weights, top_k):
    """Of causal queries [H, Q, D] among keys [K, D]."""
    scores = ((q.double() @ k.double().T).relu() * weights[..., None]).sum(0)
    chosen = []
    for last, row in enumerate(scores, len(k) - q.shape[1]):
        best = sorted(row[: last + 1].argsort(descending=True, stable=True)[:top_k].tolist())
        chosen.append(best + [-1] * (top_k - len(best)))
    return chosen


@pytest.mark.parametrize("device", ["cpu", pytest.param("webgpu", marks=pytest.mark.webgpu)])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_lists_for_each_head(device, dtype):
    q, (k, v) = torch.randn(2, 4, 9, 32), torch.randn(2, 2, 2, 70, 32)
    lists = torch.rand(2, 2, 9, 71).argsort()[..., :20].to(dtype) - 1
    out = foveal.attention(q, k, v, causal=True, key_indices=lists, device=device)
    mask = mask_of(lists, 70).repeat_interleave(2, 1)
    oracle.assert_close(out, oracle.attention(q, k, v, causal=True, mask=mask)[0])


def test_the_indexer_feeds_attention():
    q, k, weights = torch.randn(1, 3, 40, 16), torch.randn(1, 1, 45, 16), torch.randn(1, 3, 40)
    lists = foveal.select_keys(q.numpy(), k.numpy(), 8, weights=weights.numpy(), causal=True)
    assert lists.dtype == np.int32
    assert lists[0, 0].tolist() == best_keys(q[0], k[0, 0], weights[0], 8)
    wanted, _ = oracle.attention(q, k, k, mask=mask_of(torch.tensor(lists), 45))
    oracle.assert_close(foveal.attention(q, k, k, key_indices=lists), wanted)


def test_over_pages_of_latents():
    cache, q, weights = torch.randn(5, 4, 40), torch.randn(3, 16, 40), torch.randn(3, 16)
    shape = {"query_heads": 16, "causal": True}
    indexer = foveal.AttentionPlan([0, 2, 3], TABLE, kv_heads=1, head_size=40, **shape)
    plan = foveal.LatentAttentionPlan(
        [0, 2, 3], TABLE, latent_size=32, rope_size=8, scale=0.1, **shape
    )
    lists = indexer.select_keys(q, cache[:, :, None], 4, weights=weights)
    out = plan.run(*q.split(32, -1), *cache.split(32, -1), key_indices=lists)
    for rows, tokens in zip((slice(2), slice(2, 3)), TOKENS, strict=True):
        own, keys = q[rows].transpose(0, 1), cache.flatten(0, 1)[None, tokens]
        assert lists[0, rows].tolist() == best_keys(own, keys[0], weights[rows].T, 4)
        mask = mask_of(lists[:, rows], len(tokens))
        wanted, _ = oracle.attention(own, keys, keys[..., :32], scale=0.1, mask=mask)
        oracle.assert_close(out[rows].transpose(0, 1), wanted)


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        (torch.full((1, 1, 2, 3), 5), "key_indices holds 5"),
        (torch.full((1, 1, 2, 3), -2), "key_indices holds -2"),
        (torch.full((1, 1, 2, 3), 2**32), "key_indices holds 4294967296"),
        (torch.zeros(1, 1, 3, 3).int(), "key_indices"),
        (torch.zeros(1, 1, 2, 3), "key_indices"),
    ],
)
def test_wrong_lists_are_named(lists, message):
    q, k = torch.randn(1, 1, 2, 8), torch.randn(1, 1, 5, 8)
    with pytest.raises((ValueError, TypeError), match=message):
        foveal.attention(q, k, k, key_indices=lists)
