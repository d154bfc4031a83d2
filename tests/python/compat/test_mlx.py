import numpy as np
import pytest

from oracle import relative_error

mx = pytest.importorskip("mlx.core")
from foveal.compat.mlx import scaled_dot_product_attention as ours  # noqa: E402


@pytest.mark.parametrize(
    ("dtype", "bound"), [(mx.float32, 1e-5), (mx.float16, 1e-3), (mx.bfloat16, 5e-3)]
)
@pytest.mark.parametrize("kind", ["none", "causal", "boolean", "additive"])
@pytest.mark.parametrize("with_sinks", [False, True])
def test_agrees_with_mlx(dtype, bound, kind, with_sinks):
    mx.random.seed(0)
    q, k, v = (
        mx.random.normal((2, tokens, heads, 32)).astype(dtype).swapaxes(1, 2)
        for tokens, heads in ((9, 4), (50, 2), (50, 2))
    )
    noise = mx.random.normal((2, 1, 9, 50)).astype(dtype)
    options = {
        "scale": 0.2,
        "mask": {"none": None, "causal": "causal", "boolean": noise > 0, "additive": noise}[kind],
        "sinks": mx.random.normal((4,)).astype(dtype) if with_sinks else None,
    }
    out = ours(q, k, v, **options)
    assert isinstance(out, mx.array)
    assert out.dtype == dtype
    wanted = mx.fast.scaled_dot_product_attention(
        *(x.astype(mx.float32) for x in (q, k, v)), **options
    )
    assert relative_error(np.array(out.astype(mx.float32)), np.array(wanted)) <= bound


def test_unknown_mask_is_named():
    x = mx.ones((1, 1, 1, 8))
    with pytest.raises(ValueError, match="mask is 'casual'"):
        ours(x, x, x, scale=1, mask="casual")
