import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import foveal
import oracle

TABLE = foveal.PageTable([0, 2, 3], [4, 0, 2], [1, 3], page_size=4)  # lengths 5 and 3
HEADS = {"query_heads": 4, "kv_heads": 2, "head_size": 16}


def heads_first(*tensors):
    return [tensor.transpose(0, 1) for tensor in tensors]


def test_append_then_mixed_prefill_and_decode_with_a_shared_prefix():
    cache = torch.full((2, 6, 4, 2, 16), torch.nan)
    k, v = torch.randn(2, 11, 2, 16)
    prefix = foveal.PageTable([0, 1], [5], [3], 4)
    foveal.append_kv(k[:3], v[:3], *cache, [0, 3], prefix)
    foveal.append_kv(k[3:], v[3:], *cache, [0, 5, 8], TABLE)
    q = torch.randn(4, 4, 16)
    plan = foveal.AttentionPlan(
        [0, 3, 4], TABLE, **HEADS, causal=True, prefixes=[foveal.SharedPrefix([0, 2], prefix)]
    )
    out, lse = plan.run(q, *cache, return_lse=True)
    for rows, tokens in ((slice(3), [*range(8)]), (slice(3, 4), [0, 1, 2, 8, 9, 10])):
        wanted, wanted_lse = oracle.attention(
            *heads_first(q[rows], k[tokens], v[tokens]), causal=True
        )
        oracle.assert_close(out[rows].transpose(0, 1), wanted)
        oracle.assert_same_lse(lse[rows].T, wanted_lse)


def test_latent_append_and_run():
    cache = torch.full((5, 4, 40), torch.nan)
    tokens, q = torch.randn(8, 40), torch.randn(2, 16, 40)
    foveal.append_kv(
        tokens[:, :32], tokens[:, 32:], cache[..., :32], cache[..., 32:], [0, 5, 8], TABLE
    )
    plan = foveal.LatentAttentionPlan(
        [0, 0, 2], TABLE, query_heads=16, latent_size=32, rope_size=8, scale=0.1, causal=True
    )
    out = plan.run(q[..., :32], q[..., 32:], cache[..., :32], cache[..., 32:])
    wanted, _ = oracle.attention(
        q.transpose(0, 1), tokens[None, 5:], tokens[None, 5:, :32], scale=0.1, causal=True
    )
    oracle.assert_close(out.transpose(0, 1), wanted)


def test_padded_plan_marks_its_valid_items():
    items = foveal.AttentionPlan([0, 1, 2], TABLE, **HEADS, padded_items=5).work_items()
    assert [item.valid for item in items] == [True, True, False, False, False]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"keys": replace(TABLE, indices=[4, -1, 2])}, r"keys.indices\[1\] is -1"),
        ({"keys": replace(TABLE, indices=[5, 0, 2])}, "page index 5, but k has only 5 pages"),
        ({"keys": replace(TABLE, indices=[4, 0])}, "ends at 3, but keys.indices has only 2"),
        ({"keys": replace(TABLE, indptr=[0, 3, 2])}, "keys.indptr runs backwards from 3 to 2"),
        ({"keys": replace(TABLE, last_page_lengths=[0, 3])}, r"last_page_lengths\[0\] is 0"),
        ({"keys": replace(TABLE, page_size=8)}, r"k has shape \[5, 4, 2, 16\], but needs \[5, 8,"),
        ({"keys": replace(TABLE, page_size=0)}, "page_size is 0"),
        ({"keys": foveal.RaggedKeys([0, 1, 2])}, "k has shape .* but needs 3 axes"),
        ({"keys": [0, 1]}, "keys is a list, but must be a PageTable"),
        ({"query_indptr": [0, 2, 1]}, "query_indptr runs backwards"),
        ({"query_indptr": [0, 2]}, "keys.indptr has 3 entries, but needs 2"),
        ({"query_indptr": [0, 1, 3]}, r"q has shape \[2, 4, 16\], but needs \[3, 4, 16\]"),
        ({"layout": "HND"}, r"needs \[5, 2, 4, 16\]"),
        ({"layout": "nhd"}, "layout is 'nhd'"),
        ({"chunk_size": 0}, "chunk_size is 0"),
        ({"prefixes": [foveal.SharedPrefix([0, 1], TABLE)]}, "request_indptr lacks 2"),
    ],
)
def test_bad_batch_is_named(change, message):
    cache = torch.zeros(5, 4, 2, 16)
    with pytest.raises((ValueError, TypeError), match=message):
        foveal.AttentionPlan(**{"query_indptr": [0, 1, 2], "keys": TABLE, **HEADS} | change).run(
            torch.zeros(2, 4, 16), cache, cache
        )


def test_refused_append_writes_nothing():
    keys, values, tokens = torch.zeros(5, 4, 2, 16), torch.zeros(4, 4, 2, 16), torch.ones(8, 2, 16)
    with pytest.raises(ValueError, match="page index 4, but v_cache has only 4 pages"):
        foveal.append_kv(tokens, tokens, keys, values, [0, 5, 8], TABLE)
    assert not keys.any()


def test_the_documented_example():
    root = Path(__file__).parents[2]
    example = root / "examples/paged_decode.py"
    assert example.read_text().partition("\n\n")[2] in (root / "docs/reference.md").read_text()
    names = runpy.run_path(str(example))
    q, k, v, out = (torch.from_numpy(names[name]) for name in ("q", "k_cache", "v_cache", "out"))
    oracle.assert_close(out[1], oracle.attention(*heads_first(q[1:], k[7, :9], v[7, :9]))[0][:, 0])


def test_attention_and_plans_run_under_torch_compile():
    def layer(q, k, v):
        keys = foveal.RaggedKeys([0, 4])
        plan = foveal.AttentionPlan([0, 4], keys, query_heads=2, kv_heads=2, head_size=8)
        out, lse = plan.run(q * 2, k, v, return_lse=True)
        dense = foveal.attention(*(each.transpose(0, 1)[None] for each in (q * 2, k, v)))
        return foveal.softcap(out, 5.0) + lse[..., None], dense[0].transpose(0, 1) - out

    compiled = torch.compile(layer, backend="aot_eager")
    for _ in range(2):
        inputs = torch.randn(3, 4, 2, 8)
        torch.testing.assert_close(compiled(*inputs), layer(*inputs))
