"""flash-attn's calls against float64."""

import pytest
import torch

import oracle
from foveal.compat import flash_attn
from foveal.compat.flash_attn import bert_padding

SLOPES = torch.linspace(0, 0.5, 12).view(3, 4)
variants = pytest.mark.parametrize(
    ("theirs", "meaning"),
    [
        ({}, lambda _: {}),
        (
            {"causal": True, "window_size": (5, -1), "softcap": 2.0, "softmax_scale": 0.4},
            lambda _: {"causal": True, "left": 5, "cap": 2, "scale": 0.4},
        ),
        ({"alibi_slopes": SLOPES[1]}, lambda _: {"slopes": SLOPES[1]}),
        ({"alibi_slopes": SLOPES}, lambda request: {"slopes": SLOPES[request]}),
    ],
)


def check(outs, lses, qs, ks, vs, meaning=lambda _: {}):
    """Each holds a tensor for each request, with its tokens first."""
    for request, (out, lse, *arrays) in enumerate(zip(outs, lses, qs, ks, vs, strict=True)):
        wanted = oracle.attention(*(x.transpose(0, 1) for x in arrays), **meaning(request))
        oracle.assert_close(out.transpose(0, 1), wanted[0])
        oracle.assert_same_lse(lse, wanted[1], out.dtype)


@variants
def test_dense_and_packed(theirs, meaning):
    q, kv = torch.randn(3, 7, 4, 16).half(), torch.randn(3, 20, 2, 2, 16).half()
    out, lse, _ = flash_attn.flash_attn_kvpacked_func(q, kv, return_attn_probs=True, **theirs)
    check(out, lse, q, *kv.unbind(2), meaning)
    assert torch.equal(out, flash_attn.flash_attn_func(q, *kv.unbind(2), **theirs))
    qkv = torch.randn(3, 9, 3, 4, 16).bfloat16()
    out, lse, _ = flash_attn.flash_attn_qkvpacked_func(qkv, return_attn_probs=True, **theirs)
    check(out, lse, *qkv.unbind(2), meaning)


@variants
def test_a_padded_batch_through_varlen(theirs, meaning):
    qkv, lengths = torch.randn(3, 9, 3, 4, 16).half(), [9, 2, 6]
    kept = torch.arange(9) < torch.tensor(lengths)[:, None]
    rows, places, offsets, longest, used = bert_padding.unpad_input(qkv, kept)
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 9, 11, 17], 9, lengths)
    out, lse, _ = flash_attn.flash_attn_varlen_qkvpacked_func(
        rows, offsets, longest, return_attn_probs=True, **theirs
    )
    arrays = (part.split(lengths) for part in rows.unbind(1))
    check(out.split(lengths), lse.split(lengths, 1), *arrays, meaning)
    padded = bert_padding.pad_input(out, places, 3, 9)
    assert torch.equal(padded[kept], out)
    assert not padded[~kept].any()


def test_sequences_that_share_a_row():
    states, lengths = torch.arange(8).view(2, 4, 1), torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    rows, _, offsets, longest = bert_padding.unpad_input_for_concatenated_sequences(states, lengths)
    assert (rows[:, 0].tolist(), offsets.tolist()) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7])
    assert longest == 4


@variants
@pytest.mark.parametrize("place", ["block_table", "cache_batch_idx", "cache_leftpad"])
def test_appending_to_a_cache(theirs, meaning, place):
    q, new, cache = torch.randn(3, 2, 4, 16), torch.randn(2, 3, 2, 2, 16), torch.randn(2, 96, 2, 16)
    given, starts, ends = torch.tensor([3, 0, 1]), [0, 0, 0], [7, 23, 14]
    slots, page = torch.arange(96).view(4, 24), 24
    if place == "block_table":
        given, page = torch.randperm(12)[:9].view(3, 3), 8
        slots = slots.view(12, 8)[given].flatten(1)
    elif place == "cache_batch_idx":
        slots = slots[given]
    else:
        starts = given.tolist()
    wanted = cache.clone()
    for request, end in enumerate(ends):
        wanted[:, slots[request, end - 2 : end]] = new[:, request]

    out, lse = flash_attn.flash_attn_with_kvcache(
        q,
        *cache.view(2, -1, page, 2, 16),
        *new,
        cache_seqlens=torch.tensor(ends).int() - 2,
        return_softmax_lse=True,
        **{place: given.int()} | theirs,
    )
    assert torch.equal(cache, wanted)
    k, v = ([part[slots[r, starts[r] : ends[r]]] for r in range(3)] for part in wanted)
    check(out, lse, q, k, v, meaning)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_over_two_steps(interleaved):
    q, k, v = torch.randn(3, 1, 10, 2, 16)
    wanted, _ = oracle.attention(*(x.transpose(1, 2) for x in (q, k, v)), causal=True, rotary={})
    if interleaved:
        q, k = (x.unflatten(-1, (2, 8)).mT.flatten(-2) for x in (q, k))
    angles = torch.arange(12)[:, None] * 1e4 ** (-torch.arange(8) / 8)
    cache = torch.full((2, 1, 12, 2, 16), torch.nan)
    for step in (slice(0, 9), slice(9, 10)):
        out = flash_attn.flash_attn_with_kvcache(
            q[:, step],
            *cache,
            k[:, step],
            v[:, step],
            angles.cos(),
            angles.sin(),
            step.start,
            causal=True,
            rotary_interleaved=interleaved,
        )
        oracle.assert_close(out.transpose(1, 2), wanted[:, :, step])


def test_a_row_with_no_keys():
    q, k = torch.randn(1, 3, 1, 8), torch.randn(1, 2, 1, 8)
    out, lse, _ = flash_attn.flash_attn_func(q, k, k, causal=True, return_attn_probs=True)
    assert not out[0, 0].any()
    assert lse[0, 0, 0] == torch.inf


def test_what_cannot_be_honoured_raises():
    q, cache = torch.randn(1, 3, 1, 8), torch.zeros(2, 1, 4, 1, 8)
    with pytest.raises(ValueError, match=r"dropout_p is 0\.1"):
        flash_attn.flash_attn_func(q, q, q, 0.1)
    with pytest.raises(ValueError, match="needs 4 axes"):
        flash_attn.flash_attn_func(q[0], q, q)
    with pytest.raises(RuntimeError, match="holds 0 to 4"):
        flash_attn.flash_attn_with_kvcache(q, *cache, q, q, cache_seqlens=2)
    assert not cache.any()
