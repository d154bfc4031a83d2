"""Each entry point against float64, with FlashInfer's conventions."""

import itertools
import math

import pytest
import torch

import oracle
from foveal.compat import flashinfer

WORKSPACE = torch.empty(0, dtype=torch.uint8)
PAGE = 4
HEADS = (6, 2, 16)
SLOPES = [2**-2, 2**-4, 2**-6, 2**-8, 2**-1, 2**-3]
VARIANTS = [
    ({}, {}),
    (
        {"window_left": 3, "logits_soft_cap": 2.0, "sm_scale": 0.4},
        {"left": 3, "cap": 2, "scale": 0.4},
    ),
    (
        {"pos_encoding_mode": "ROPE_LLAMA", "rope_scale": 2, "rope_theta": 100},
        {"rotary": {"scale": 2, "theta": 100}},
    ),
    ({"pos_encoding_mode": "ALIBI", "logits_soft_cap": 3.0}, {"slopes": SLOPES, "cap": 3}),
]
variants = pytest.mark.parametrize(("theirs", "meaning"), VARIANTS)
layouts = pytest.mark.parametrize("layout", ["NHD", "HND"])


def indptr(counts):
    return torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32)


def arrange(tensor, layout):
    return tensor if layout == "NHD" else tensor.transpose(-2, -3).contiguous()


class Batch:
    """Random requests, appended to a cache of NaN through FlashInfer's own functions."""

    def __init__(self, queries, lengths=(13, 4, 22), layout="NHD"):
        self.queries, self.lengths = queries, lengths
        self.q = torch.randn(sum(queries), 6, 16).half()
        self.k, self.v = torch.randn(2, sum(lengths), 2, 16).half()
        self.cache = arrange(torch.full((30, 2, PAGE, 2, 16), torch.nan).half(), layout)
        pages = indptr(math.ceil(length / PAGE) for length in lengths)
        last = (torch.tensor(lengths).int() - 1) % PAGE + 1
        self.table = (pages, torch.randperm(30).int(), last)
        self.places = flashinfer.get_batch_indices_positions(
            indptr(lengths), flashinfer.get_seq_lens(pages, last, PAGE), sum(lengths)
        )
        flashinfer.append_paged_kv_cache(
            self.k, self.v, *self.places, self.cache, self.table[1], pages, last, layout
        )

    def check(self, result, masks=None, **meaning):
        parts = zip(
            self.q.split(self.queries),
            self.k.split(self.lengths),
            self.v.split(self.lengths),
            masks or [None] * len(self.lengths),
            strict=True,
        )
        wanted = [
            oracle.attention(*(x.transpose(0, 1) for x in part), mask=mask, **meaning)
            for *part, mask in parts
        ]
        out, lse = result if isinstance(result, tuple) else (result, None)
        assert out.is_contiguous()
        oracle.assert_close(out, torch.cat([one[0] for one in wanted], 1).transpose(0, 1))
        if lse is not None:
            oracle.assert_same_lse(lse, torch.cat([one[1] for one in wanted], 1).T / math.log(2))


@variants
@layouts
def test_single_decode_and_prefill(theirs, meaning, layout):
    one, many = Batch([1], [13]), Batch([5], [13])
    out, lse = flashinfer.single_decode_with_kv_cache(
        one.q[0], arrange(one.k, layout), arrange(one.v, layout), layout, return_lse=True, **theirs
    )
    one.check((out[None], lse[None]), **meaning)
    result = flashinfer.single_prefill_with_kv_cache_return_lse(
        many.q,
        arrange(many.k, layout),
        arrange(many.v, layout),
        causal=True,
        kv_layout=layout,
        **theirs,
    )
    many.check(result, causal=True, **meaning)


@variants
@layouts
def test_batch_decode(theirs, meaning, layout):
    batch = Batch([1] * 4, (13, 0, 4, 22), layout)
    wrapper = flashinfer.decode.BatchDecodeWithPagedKVCacheWrapper(
        WORKSPACE, layout, use_tensor_cores=True
    )
    wrapper.plan(*batch.table, *HEADS, PAGE, disable_split_kv=True, **theirs)
    batch.check(wrapper.run_return_lse(batch.q, batch.cache), **meaning)
    sinks = torch.randn(6)
    batch.check(wrapper.run(batch.q, batch.cache.unbind(1), sinks=sinks), sinks=sinks, **meaning)

    wrapper.reset_workspace_buffer(WORKSPACE, WORKSPACE)
    wrapper.begin_forward(*batch.table, *HEADS, PAGE)
    batch.check(wrapper.forward_return_lse(batch.q, batch.cache, **theirs), **meaning)
    wrapper.end_forward()


@variants
@layouts
def test_batch_prefill(theirs, meaning, layout):
    batch = Batch([5, 0, 9], layout=layout)
    paged = flashinfer.prefill.BatchPrefillWithPagedKVCacheWrapper(WORKSPACE, layout, backend="fa2")
    paged.plan(indptr(batch.queries), *batch.table, *HEADS, PAGE, causal=True, **theirs)
    out, lse = torch.empty_like(batch.q), torch.empty(14, 6)
    paged.run(batch.q, batch.cache, out=out, lse=lse, return_lse=True)
    batch.check((out, lse), causal=True, **meaning)
    batch.check(paged.forward(batch.q, batch.cache))

    ragged = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(WORKSPACE, layout)
    ragged.plan(indptr(batch.queries), indptr(batch.lengths), *HEADS, causal=True, **theirs)
    k, v = arrange(batch.k, layout), arrange(batch.v, layout)
    batch.check(ragged.run_return_lse(batch.q, k, v), causal=True, **meaning)
    batch.check(ragged.forward_return_lse(batch.q, k, v, True, **theirs), causal=True, **meaning)


@pytest.mark.parametrize("packed", [False, True])
def test_custom_mask_replaces_causal_but_not_the_window(packed):
    def argument(masks):
        flat = torch.cat([mask.flatten() for mask in masks])
        if not packed:
            return {"custom_mask": flat}
        sizes = indptr(mask.numel() for mask in masks)
        return {"packed_custom_mask": flashinfer.segment_packbits(flat, sizes, "little")[0]}

    batch, one = Batch([5, 1, 9]), Batch([5], [13])
    masks = [torch.rand(shape) > 0.4 for shape in zip(batch.queries, batch.lengths, strict=True)]
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(WORKSPACE)
    wrapper.plan(
        indptr(batch.queries),
        *batch.table,
        *HEADS,
        PAGE,
        causal=True,
        window_left=6,
        **argument(masks),
    )
    batch.check(wrapper.run_return_lse(batch.q, batch.cache), masks, left=6)
    one.check(
        flashinfer.single_prefill_with_kv_cache(
            one.q, one.k, one.v, causal=True, **argument(masks[:1])
        ),
        masks[:1],
    )


def test_fp8_scales():
    one = Batch([1], [13])
    q, k, v = (x.to(torch.float8_e4m3fn) for x in (one.q, one.k, one.v))
    one.q, one.k, one.v = q.half(), k.double() * 0.15, v.double() * 3
    one.check(
        flashinfer.single_decode_with_kv_cache(one.q[0], k, v, q_scale=0.5, k_scale=0.3, v_scale=3)[
            None
        ]
    )
    per_q, per_k, per_v = torch.rand(6), torch.rand(2), torch.rand(2)
    one.q, one.k, one.v = (
        x.double() * scale[:, None] for x, scale in ((q, per_q), (k, per_k), (v, per_v))
    )
    one.check(flashinfer.single_prefill_with_kv_cache(q, k, v, per_q, per_k, per_v, torch.float16))


@pytest.mark.parametrize("causal", [False, True])
def test_mla(causal):
    batch = Batch([2, 1, 3])
    batch.k = batch.k[:, :1]
    batch.v = batch.k[..., :12]
    pages, indices, last = indptr([5, 1, 9]), *batch.table[1:]  # more pages than the lengths fill
    ckv, kpe = torch.full((30, PAGE, 16), torch.nan).half().split([12, 4], -1)
    flashinfer.append_paged_mla_kv_cache(
        *batch.k[:, 0].split([12, 4], -1), *batch.places, ckv, kpe, indices, pages, last
    )
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(WORKSPACE)
    wrapper.plan(
        indptr(batch.queries),
        pages,
        indices,
        torch.tensor(batch.lengths),
        6,
        12,
        4,
        PAGE,
        causal,
        0.3,
        torch.half,
        torch.half,
    )
    arguments = (*batch.q.split([12, 4], -1), ckv, kpe)
    batch.check(wrapper.run(*arguments, return_lse=True), causal=causal, scale=0.3)
    out, natural = wrapper.run(*arguments, return_lse=True, return_lse_base_on_e=True)
    batch.check((out, natural / math.log(2)), causal=causal, scale=0.3)


@variants
def test_cascade_equals_flat_attention(theirs, meaning):
    batch = Batch([2, 3], (13, 4, 22))
    pages, indices, last = batch.table
    wrapper = flashinfer.cascade.MultiLevelCascadeAttentionWrapper(2, WORKSPACE)
    wrapper.plan(
        [indptr([5]), indptr([2, 3])],
        [pages[:2], pages[1:]],
        [indices] * 2,
        [last[:1], last[1:]],
        *HEADS,
        PAGE,
        causal=True,
        **theirs,
    )
    flat = [*range(17), *range(13), *range(17, 39)]
    batch.k, batch.v, batch.lengths = batch.k[flat], batch.v[flat], (17, 35)
    batch.check(wrapper.run(batch.q, batch.cache), causal=True, **meaning)


@pytest.mark.parametrize("queries", [[1, 1], [2, 3]])
def test_shared_prefix_wrappers(queries):
    batch = Batch(queries, (4, 22))
    k, v = torch.randn(2, 9, 2, 16).half()
    if queries == [1, 1]:
        wrapper = flashinfer.BatchDecodeWithSharedPrefixPagedKVCacheWrapper(WORKSPACE)
        wrapper.begin_forward(*batch.table, *HEADS, PAGE)
    else:
        wrapper = flashinfer.BatchPrefillWithSharedPrefixPagedKVCacheWrapper(WORKSPACE)
        wrapper.begin_forward(indptr(queries), *batch.table, *HEADS, PAGE)
    batch.k, batch.v = (
        torch.cat([shared, own[:4], shared, own[4:]])
        for shared, own in ((k, batch.k), (v, batch.v))
    )
    batch.lengths = (13, 31)
    batch.check(wrapper.forward(batch.q, k, v, batch.cache, causal=True), causal=True)


def test_merges():
    v, s = torch.randn(5, 2, 6, 16), 9 * torch.randn(5, 2, 6)
    s[0] = -math.inf
    lse = s.double().exp2().sum(1).log2()
    out = ((s - lse[:, None]).exp2().nan_to_num()[..., None] * v).sum(1)
    states = (v[:, 0], s[:, 0], v[:, 1], s[:, 1])
    for got, got_lse in (flashinfer.merge_states(v, s), flashinfer.merge_state(*states)):
        oracle.assert_close(got, out)
        oracle.assert_same_lse(got_lse, lse)
    out[3], lse[3] = v[3, 0], s[3, 0]
    flashinfer.merge_state_in_place(*states, mask=torch.arange(5) != 3)
    oracle.assert_close(v[:, 0], out)
    oracle.assert_same_lse(s[:, 0], lse)


@pytest.mark.parametrize("heads", [3, 5, 6, 7, 12])
def test_alibi_slopes_are_the_papers(heads):
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    slopes = build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1]
    q, k, v = torch.randn(heads, 8), *torch.randn(2, 40, 1, 8)
    wanted, _ = oracle.attention(q[:, None], k.transpose(0, 1), v.transpose(0, 1), slopes=slopes)
    oracle.assert_close(
        flashinfer.single_decode_with_kv_cache(q, k, v, "NHD", "ALIBI"), wanted[:, 0]
    )


def test_alibi_that_is_not_causal_favours_later_keys():
    batch = Batch([3, 2, 5])
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(WORKSPACE)
    wrapper.plan(indptr(batch.queries), *batch.table, *HEADS, PAGE, pos_encoding_mode="ALIBI")
    biases = [torch.tensor(SLOPES)[:, None, None] * torch.arange(n) for n in batch.lengths]
    batch.check(wrapper.run(batch.q, batch.cache), biases)


def test_multi_item_scoring():
    batch = Batch([7], [7])
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(WORKSPACE)
    wrapper.plan(
        *(indptr([7]), *batch.table, *HEADS, PAGE),
        causal=True,
        prefix_len_ptr=torch.tensor([2]),
        token_pos_in_items_ptr=torch.tensor([0, 1, 2, 0, 1]),
        token_pos_in_items_len=5,
    )
    rows = ["1000000", "1100000", "1100000", "1101000", "1101100", "1100000", "1100001"]
    mask = torch.tensor([[seen == "1" for seen in row] for row in rows])
    batch.check(wrapper.run(batch.q, batch.cache), [mask])


def test_fast_decode_plan():
    batch = Batch([1] * 3)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(WORKSPACE)
    flashinfer.fast_decode_plan(
        wrapper, *batch.table, *HEADS, PAGE, global_override_indptr_cpu=batch.table[0]
    )
    batch.check(wrapper.run(batch.q, batch.cache))


@pytest.mark.parametrize("masked", [False, True])
def test_block_sparse(masked):
    batch = Batch([6], [12])
    blocks = torch.tensor([[1, 0, 1], [0, 1, 0], [0, 1, 1]]).bool()
    inner = torch.rand(5, 2, 4) < (0.7 if masked else 2)
    inner[..., 0] = True
    mask = torch.zeros(3, 3, 2, 4).bool().index_put((blocks,), inner)
    wrapper = flashinfer.BlockSparseAttentionWrapper(WORKSPACE)
    columns = blocks.nonzero()[:, 1].int()
    wrapper.plan(indptr([2, 1, 2]), columns, 6, 12, 2, 4, *HEADS, mask=inner if masked else None)
    result = wrapper.run(batch.q, batch.k, batch.v, return_lse=True)
    batch.check(result, [mask.transpose(1, 2).reshape(6, 12)])


def test_blocks_that_differ_by_head():
    batch = Batch([6], [12])
    blocks = torch.tensor([[[1, 0, 1], [0, 1, 0]], [[0, 1, 1], [1, 0, 0]]]).bool()
    heights, widths = torch.tensor([[1, 5], [4, 2]]), torch.tensor([[3, 4, 5], [7, 1, 4]])
    wrapper = flashinfer.VariableBlockSparseAttentionWrapper(WORKSPACE)
    wrapper.plan(blocks, heights, widths, *HEADS)
    out = wrapper.run(*(x.transpose(0, 1) for x in (batch.q, batch.k, batch.v)))
    masks = [
        own.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
        for own, rows, columns in zip(blocks, heights, widths, strict=True)
    ]
    batch.check(out.transpose(0, 1).contiguous(), [torch.stack(masks).repeat_interleave(3, 0)])


def test_what_cannot_be_honoured_raises():
    batch = Batch([1] * 3)
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(WORKSPACE)
    layout = (indptr(batch.queries), *batch.table, *HEADS, PAGE)
    with pytest.raises(ValueError, match="ALIBI with a window needs causal"):
        wrapper.plan(*layout, pos_encoding_mode="ALIBI", window_left=2)
    with pytest.raises(ValueError, match="prefix_len_ptr"):
        wrapper.plan(*layout, prefix_len_ptr=torch.zeros(3))
    with pytest.raises(ValueError, match="custom_mask has 5 entries, but needs 39"):
        wrapper.plan(*layout, custom_mask=torch.ones(5).bool())
    with pytest.raises(ValueError, match="call plan"):
        wrapper.run(batch.q, batch.cache)
    pages, indices, last = batch.table
    with pytest.raises(ValueError, match=r"positions\[12\] is 16, but must be from 0 to 15"):
        flashinfer.append_paged_kv_cache(
            batch.k,
            batch.v,
            batch.places[0],
            batch.places[1] + 4,
            batch.cache,
            indices,
            pages,
            last,
        )
