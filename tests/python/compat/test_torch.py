import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as theirs

import oracle
from foveal.compat.torch import scaled_dot_product_attention as ours

PLAIN = ((2, 4, 9, 16), (2, 4, 20, 16), (2, 4, 20, 24))
EMPTY_ROWS = torch.arange(180).view(9, 20) % 50 < 25


@pytest.mark.parametrize("dtype", oracle.BOUNDS)
@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        (PLAIN, {}),
        (PLAIN, {"is_causal": True, "scale": 0.3}),
        (PLAIN, {"attn_mask": EMPTY_ROWS}),
        (PLAIN, {"attn_mask": torch.arange(40).view(2, 1, 1, 20) / 8}),
        (PLAIN, {"attn_mask": causal_lower_right(9, 20)}),
        (((2, 4, 30, 16), (2, 2, 7, 16), (2, 2, 7, 16)), {"enable_gqa": True, "is_causal": True}),
        (((2, 6, 1, 16), (2, 2, 7, 16), (2, 3, 7, 16)), {"enable_gqa": True}),
        (((9, 16), (20, 16), (20, 8)), {"attn_mask": EMPTY_ROWS}),
        (((3, 9, 16), (1, 20, 16), (1, 20, 8)), {}),
        (
            ((2, 3, 1, 9, 16), (3, 4, 20, 16), (1, 1, 4, 20, 8)),
            {"attn_mask": EMPTY_ROWS[None, None]},
        ),
    ],
)
def test_agrees_with_pytorch(shapes, options, dtype):
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    out = ours(*inputs, **options)
    assert out.dtype == dtype
    oracle.assert_close(out, theirs(*(x.float() for x in inputs), **options))


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_with_no_graph_break(dynamic):
    def layer(attention, q, k, v, mask):
        return attention(2 * q, k, v, mask) + attention(q, k, v, is_causal=True)

    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic)
    inputs = [*(torch.randn(shape) for shape in PLAIN), EMPTY_ROWS]
    oracle.assert_close(compiled(ours, *inputs), layer(theirs, *inputs))


def test_custom_op_is_well_formed():
    inputs = [torch.randn(shape) for shape in PLAIN]
    for tokens_first in (False, True):
        report = torch.library.opcheck(
            torch.ops.foveal.attention, (*inputs, None, None, None, 5.0, 0, tokens_first)
        )
        assert set(report.values()) == {"SUCCESS"}


def test_refusals():
    q, k, v = (torch.randn(shape) for shape in PLAIN)
    with pytest.raises(ValueError, match="dropout_p"):
        ours(q, k, v, dropout_p=0.1)
    with pytest.raises(ValueError, match="enable_gqa"):
        ours(q, k[:, :2], v[:, :2])
    with pytest.raises(ValueError, match="key requires gradients"):
        ours(q, k.requires_grad_(), v)
    with torch.no_grad():
        oracle.assert_close(ours(q, k, v), theirs(q, k, v))
