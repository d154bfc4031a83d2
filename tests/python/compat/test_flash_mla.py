"""FlashMLA's calls against float64."""

import pytest
import torch

import oracle
from foveal.compat import flash_mla


def listed(q, keys, lists, **options):
    """q [Q, H, D] over keys [K, D], of which 512 features are the value."""
    mask = oracle.mask_of(lists.where((lists >= 0) & (lists < len(keys)), -1), len(keys))
    out, lse = oracle.attention(
        q.transpose(0, 1), keys[None], keys[None, :, :512], mask=mask, **options
    )
    return out.transpose(0, 1), lse


def in_float8(pages, size):
    """A cache of pages of 4 tokens in FlashMLA's bytes, and the values that it stands for."""
    groups, width = (4, 128) if size == 576 else (7, 64)
    codes = torch.randn(pages, 4, groups, width).to(torch.float8_e4m3fn)
    exponents, rope = torch.randint(-2, 1, (pages, 4, 8)), torch.randn(pages, 4, 64).bfloat16()
    scales = 2.0 ** exponents[..., :groups]
    values = torch.cat([(codes.float() * scales[..., None]).flatten(2), rope], -1)
    codes, scales, rope = (x.view(torch.uint8) for x in (codes.flatten(2), scales, rope))
    if size == 576:
        stored = torch.cat([codes, scales, rope], -1)
    else:
        parts = torch.cat([codes, rope], -1), (exponents + 127).to(torch.uint8)
        stored = torch.cat([part.flatten(1) for part in parts], 1)
    return stored.view(pages, 4, 1, -1), values.flatten(0, 1)


def test_dense_decode():
    q, cache = torch.randn(2, 2, 8, 576).bfloat16(), torch.randn(5, 4, 1, 576).bfloat16()
    table, lengths = torch.tensor([[4, 0, 2], [1, 99, 99]]).int(), torch.tensor([10, 3]).int()
    out, lse = flash_mla.flash_mla_with_kvcache(
        q, cache, table, lengths, 512, *flash_mla.get_mla_metadata(), causal=True
    )
    for request, pages in enumerate(([4, 0, 2], [1])):
        keys = cache[pages].flatten(0, 2)[: lengths[request]]
        wanted = listed(q[request], keys, torch.arange(len(keys)), causal=True)
        oracle.assert_close(out[request], wanted[0])
        oracle.assert_same_lse(lse[request], wanted[1], torch.bfloat16)


@pytest.mark.parametrize("size", [576, 512])
def test_sparse_decode_over_two_float8_caches(size):
    (cache, keys), (extra, extra_keys) = in_float8(6, size), in_float8(3, size)
    q, sinks = torch.randn(1, 2, 8, size).bfloat16(), torch.randn(8)
    lists, extra_lists = (torch.rand(1, 2, count).argsort().int()[..., :7] for count in (24, 12))
    out, _ = flash_mla.flash_mla_with_kvcache(
        *(q, cache, None, None, 512),
        is_fp8_kvcache=True,
        indices=lists,
        attn_sink=sinks,
        extra_k_cache=extra,
        extra_indices_in_kvcache=extra_lists,
        topk_length=torch.tensor([5]).int(),
    )
    both = torch.cat([keys, extra_keys]), torch.cat([lists[0, :, :5], extra_lists[0] + 24], -1)
    oracle.assert_close(out[0], listed(q[0], *both, sinks=sinks)[0])


def test_sparse_prefill_takes_any_index_out_of_range_for_padding():
    q, keys = torch.randn(5, 8, 576).bfloat16(), torch.randn(30, 576).bfloat16()
    lists = torch.rand(5, 40).argsort().int()[:, :16] - 5
    out, largest, lse = flash_mla.flash_mla_sparse_fwd(q, keys[:, None], lists[:, None], 0.05)
    wanted = listed(q, keys, lists, scale=0.05)
    oracle.assert_close(out, wanted[0])
    oracle.assert_same_lse(lse.T, wanted[1], torch.bfloat16)
    sharp = listed(q, keys, lists, scale=0.05 * 1e9)[1] / 1e9
    oracle.assert_same_lse(largest.T, sharp, torch.bfloat16)
