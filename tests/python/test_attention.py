"""The Python front of attention. The kernels' own suite is in tests/attention."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch

import foveal
import oracle


def inputs(dtype=torch.float32, queries=9, keys=70):
    return [
        torch.randn(2, heads, tokens, 32).to(dtype)
        for heads, tokens in ((4, queries), (2, keys), (2, keys))
    ]


@pytest.mark.parametrize("dtype", oracle.BOUNDS)
def test_all_options_together(dtype):
    q, k, v = inputs(dtype)
    mask, sinks, slopes = torch.randn(2, 1, 9, 70), torch.randn(4), [0.5, 0.25, 0.125, 0.0]
    out, lse = foveal.attention(
        q,
        k,
        v,
        scale=0.2,
        causal=True,
        window=(30, None),
        mask=mask,
        softcap=5,
        alibi_slopes=slopes,
        sinks=sinks,
        rotary=foveal.Rotary(theta=500, scale=2),
        return_lse=True,
        device="cpu",
    )
    wanted, wanted_lse = oracle.attention(
        q,
        k,
        v,
        scale=0.2,
        causal=True,
        left=30,
        mask=mask,
        cap=5,
        slopes=slopes,
        sinks=sinks,
        rotary={"theta": 500, "scale": 2},
    )
    assert out.dtype == dtype
    oracle.assert_close(out, wanted)
    oracle.assert_same_lse(lse, wanted_lse, dtype)


def test_key_lengths_and_query_offset():
    q, k, v = inputs()
    k[0, :, 20:] = math.nan
    out = foveal.attention(
        q, k, v, causal=True, key_lengths=[20, 70], query_offset=np.array([11, 0])
    )
    oracle.assert_close(out[0], oracle.attention(q[0], k[0, :, :20], v[0, :, :20], causal=True)[0])
    oracle.assert_close(out[1], oracle.attention(q[1], k[1, :, :9], v[1, :, :9], causal=True)[0])


@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_numpy_gives_what_torch_gives(name):
    tensors = inputs(getattr(torch, name))
    arrays = [
        x.float().numpy().astype(getattr(ml_dtypes, name, name))[..., ::-1][..., ::-1]
        for x in tensors
    ]
    arrays[1].flags.writeable = False
    out = foveal.attention(*arrays, k_scale=0.5, v_scale=2)
    assert isinstance(out, np.ndarray)
    assert out.flags.writeable
    wanted = foveal.attention(*tensors, k_scale=0.5, v_scale=2)
    assert np.array_equal(out.astype(np.float32), wanted.float().numpy())
    oracle.assert_close(
        wanted, oracle.attention(tensors[0], tensors[1].float() / 2, tensors[2].float() * 2)[0]
    )


def test_inputs_are_not_copied():
    keys = np.broadcast_to(np.float32(1), (1, 1, 2**40, 64))
    out = foveal.attention(keys[:, :, :1], keys, keys, window=(3, 0))
    assert (out == 1).all()


def test_out_is_filled_and_returned():
    q, k, v = inputs()
    out = torch.empty(2, 9, 4, 32, dtype=torch.float16).transpose(1, 2)
    assert foveal.attention(q, k, v, out=out) is out
    assert torch.equal(out, foveal.attention(q, k, v, out_dtype=torch.float16))
    oracle.assert_close(out, oracle.attention(q, k, v)[0])


def test_empty_axes():
    assert foveal.attention(*inputs(queries=0)).shape == (2, 4, 0, 32)
    assert not foveal.attention(*inputs(keys=0)).any()


def test_classified_mask_is_reusable():
    q, k, v = inputs(queries=17, keys=130)
    mask = (torch.arange(130) >= 100).expand(17, 130)
    tiled = foveal.classify_mask(mask)
    assert tiled.tiles.tolist() == [[0, 1, 2]] * 2
    assert torch.equal(foveal.attention(q, k, v, mask=tiled), foveal.attention(q, k, v, mask=mask))


def test_merged_parts_equal_the_whole():
    q, k, v = inputs()
    parts = [
        foveal.attention(q, k[:, :, part], v[:, :, part], return_lse=True)
        for part in (slice(20), slice(0), slice(20, None))
    ]
    out, lse = foveal.merge_states(parts)
    wanted, wanted_lse = oracle.attention(q, k, v)
    oracle.assert_close(out, wanted)
    oracle.assert_same_lse(lse, wanted_lse)
    assert torch.equal(foveal.merge_states(parts, out=parts[0])[0], out)


@pytest.mark.parametrize("dtype", oracle.BOUNDS)
def test_softcap(dtype):
    x = (40 * torch.randn(5, 77)).to(dtype).T
    oracle.assert_close(foveal.softcap(x, 30), 30 * torch.tanh(x.double() / 30))


Q, K, V = inputs()
READ_ONLY = np.zeros(Q.shape, np.float32)
READ_ONLY.flags.writeable = False


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": Q[0]}, r"q has shape \[4, 9, 32\], but needs 4 axes"),
        ({"q": Q[:, :3]}, "q has 3 heads, but needs a multiple of the 2"),
        ({"k": K[..., :16]}, r"k has shape \[2, 2, 70, 16\], but needs \[2, 2, 70, 32\]"),
        ({"v": V[:, :, :5]}, r"v has shape \[2, 2, 5, 32\], but needs \[2, 2, 70, 32\]"),
        ({"k": K.double()}, "k has type torch.float64, but needs float32"),
        ({"v": V.int()}, "v has type int32, but needs float32"),
        ({"q": Q.numpy().astype(">f4")}, "q has type >f4"),
        ({"k": [1.0]}, r"k is \[1.0\], but needs to be a DLPack array"),
        ({"v": None}, "v is None"),
        ({"k": K.to("meta")}, "k is on device meta, but needs to be on cpu"),
        ({"v": V.clone().requires_grad_()}, "v requires gradients"),
        ({"out": READ_ONLY}, "out is read-only"),
        ({"out": Q}, "out overlaps q"),
        ({"out": torch.zeros(1).expand(Q.shape)}, "overlap its own elements"),
        ({"out": torch.zeros(2, 4, 9, 31)}, r"out has shape \[2, 4, 9, 31\], but needs"),
        ({"out_dtype": "float64"}, "out_dtype is float64"),
        ({"scale": math.nan}, "scale is nan, but must be a finite"),
        ({"scale": "1"}, "scale is '1', but must be a number"),
        ({"softcap": 0}, "softcap is 0, but must be a positive"),
        ({"softcap": math.inf}, "softcap is inf"),
        ({"window": 4}, "window is 4, but must be a pair"),
        ({"window": (-1, 0)}, "left side of window is -1"),
        ({"mask": torch.zeros(9, 69)}, r"mask has shape \[9, 69\], but must broadcast"),
        ({"mask": foveal.TiledMask(torch.zeros(9, 70), torch.zeros(1, 1).byte())}, "mask_tiles"),
        ({"sinks": [1, 2]}, r"sinks has shape \[2\], but needs \[4\]"),
        ({"key_lengths": [1, 71]}, r"key_lengths\[1\] is 71, but must be from 0 to 70"),
        ({"query_offset": 1.5}, "query_offset is 1.5, but needs 64-bit integers"),
        ({"device": "tpu"}, "device is 'tpu'"),
    ],
)
def test_bad_argument_is_named_and_nothing_is_written(change, message):
    out = torch.full(Q.shape, 7.0)
    with pytest.raises((ValueError, TypeError), match=message):
        foveal.attention(**{"q": Q, "k": K, "v": V, "out": out} | change)
    assert (out == 7).all()
