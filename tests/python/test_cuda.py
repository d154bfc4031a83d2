"""Models and arrays on CUDA, at sizes that the stand-in runs in seconds."""

import shutil

import gguf
import numpy as np
import pytest
import torch

import foveal
import oracle
from checkpoints import edit_json, random_model, random_tokens
from families import FAMILIES, family_model
from foveal import DeviceArray
from foveal.compat import flashinfer
from foveal.compat.torch import scaled_dot_product_attention
from gguf_files import BLOCK_TYPES, random_blocks, write_gguf
from oracle import relative_error
from stepping import decoded_logits
from vision import ask, noise

pytestmark = pytest.mark.cuda
with_torch = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")

TOKENS = random_tokens(90)


def in_steps(llm, prompt, decoded, chunks):
    """After the first, prompts resume from its page in the prefix cache, for one small chunk."""
    runs = [(TOKENS[: prompt + decoded], prompt, 0)]
    runs += [(TOKENS[: 64 + size], 64 + size, 64) for size in chunks]
    return np.concatenate([decoded_logits(llm, *run) for run in runs])


def on_both(path, steps=(70, 9, (8, 3)), **options):
    models = (foveal.LLM(path, device=name, context=128, **options) for name in ("cuda", "cpu"))
    return [in_steps(llm, *steps) for llm in models]


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_matches_the_cpu(name, tmp_path):
    family_model(name).save_pretrained(tmp_path)
    got, wanted = on_both(tmp_path)
    assert relative_error(got, wanted) < 2e-4
    assert relative_error(got[-1], wanted[-1]) < 2e-4


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma3", "gemma4", "gemma4_moe"])
def test_images_match_the_cpu(name, seeing, tmp_path):
    folder = shutil.copytree(seeing(name).folder, tmp_path / "model")
    small = {"max_soft_tokens": 12, "do_image_splitting": False, "min_pixels": 64}
    edit_json(folder / "processor_config.json", image_processor=small)
    chat, rows = [ask(noise(40, 24), "?")], []
    for device in ("cuda", "cpu"):
        reply = foveal.LLM(folder, device=device, context=128).generate(
            chat, max_tokens=2, logprobs=301
        )
        rows.append([[each.top[token] for token in range(301)] for each in reply.logprobs])
    assert np.abs(np.subtract(*rows)).max() < 1e-3


def test_a_ring_matches_the_cpu(tmp_path):
    family_model("llama3", num_hidden_layers=1).save_pretrained(tmp_path)
    assert relative_error(*on_both(tmp_path, ring=40)) < 2e-4


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float16, 4e-3), (torch.bfloat16, 3e-2)])
@pytest.mark.parametrize("deterministic", [False, True])
def test_16_bit_weights_and_cache(dtype, bound, deterministic, tmp_path):
    random_model(attention_bias=True).to(dtype).save_pretrained(tmp_path)
    assert relative_error(*on_both(tmp_path, (20, 3, ()), deterministic=deterministic)) < bound


@pytest.mark.parametrize("kind", BLOCK_TYPES, ids=str)
def test_each_block_format_in_each_kernel(kind, tmp_path):
    """Random bytes are the embedding and the head of a model whose layer adds nothing."""
    model = random_model(
        hidden_size=512, vocab_size=258, num_attention_heads=8, num_hidden_layers=1, head_dim=4
    )
    stored = random_blocks(kind, 258, 512, largest=10.0)

    def encode(name, values):
        if name in ("token_embd.weight", "output.weight"):
            return stored, kind
        return np.full_like(values, name == "output_norm.weight"), None

    llm = foveal.LLM(write_gguf(model, tmp_path / "model.gguf", encode), device="cuda", context=64)
    got = np.concatenate([llm.logits(each) for each in (TOKENS[:6], TOKENS[6:9], TOKENS[9:10])])
    weights = gguf.dequantize(stored, kind).astype(np.float64)
    x = weights[TOKENS[:10]]
    wanted = x / np.sqrt((x**2).mean(-1, keepdims=True) + model.config.rms_norm_eps) @ weights.T
    assert relative_error(got[:6], wanted[:6]) < 1e-3  # in float16
    assert relative_error(got[6:9], wanted[6:9]) < 1e-5
    assert relative_error(got[9], wanted[9]) < 1e-5


@pytest.mark.parametrize("quantize", [None, "q8_0", "q4_k"])
def test_rows_longer_than_a_stretch_of_shared_memory(quantize, tmp_path):
    """The tiled kernels, which a deterministic model takes for any rows, are the reference."""
    random_model(
        spread=0.03,
        hidden_size=256,
        num_attention_heads=4,
        intermediate_size=4352,
        num_hidden_layers=1,
    ).half().save_pretrained(tmp_path)
    direct, tiled = (
        foveal.LLM(tmp_path, device="cuda", context=64, quantize=quantize, deterministic=each)
        for each in (False, True)
    )
    wanted = tiled.logits(TOKENS[:4])
    assert (
        relative_error(
            wanted, foveal.LLM(tmp_path, device="cpu", quantize=quantize).logits(TOKENS[:4])
        )
        < 3e-2
    )
    for count in (1, 4):
        assert relative_error(direct.logits(TOKENS[:count]), wanted[:count]) < 4e-3


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("page_size", [16, 64, 128])
def test_prefill_across_pages_and_a_window(size, page_size):
    dtype, length = torch.bfloat16 if size == 128 else torch.float16, 500
    q = torch.randn(40, 2, size, dtype=dtype)
    cache = torch.randn(512 // page_size, 2, page_size, 1, size, dtype=dtype)
    order = torch.randperm(len(cache))
    table = foveal.PageTable([0, len(cache)], order, [(length - 1) % page_size + 1], page_size)
    k, v = cache[order].permute(1, 3, 0, 2, 4).flatten(2, 3)[:, :, :length]
    there = DeviceArray(cache, "cuda")
    options = {"causal": True, "window": (400, 0), "return_lse": True}
    plan = foveal.AttentionPlan(
        [0, 40], table, query_heads=2, kv_heads=1, head_size=size, causal=True, window=(400, 0)
    )
    out = plan.run(DeviceArray(q, "cuda"), there[:, 0], there[:, 1]).copy_to(torch.empty_like(q))
    wanted = oracle.attention(q.transpose(0, 1), k, v, causal=True, left=400)[0]
    oracle.assert_close(out.transpose(0, 1), wanted)
    q, k, v = (each[None].contiguous() for each in (q.transpose(0, 1), k, v))
    for factor in (1, 9000):  # with the second, the scaled scores are past 2^24
        out, lse = foveal.attention(q * factor, k * factor, v, device="cuda", **options)
        wanted = oracle.attention(q * factor, k * factor, v, causal=True, left=400)
        oracle.assert_close(out, wanted[0])
        oracle.assert_same_lse(lse, wanted[1], dtype)


def test_an_array_on_another_gpu_is_refused():
    array = DeviceArray.zeros([1, 1, 2, 4], device="cuda")
    with pytest.raises(ValueError, match="q is on cuda:1, but the current device is cuda:0"):
        foveal.attention(array._view.dlpack(1), array, array)


def test_quantized_experts_give_the_same_bits_in_any_step_if_deterministic(tmp_path):
    family_model("deepseek_v3", num_hidden_layers=2).bfloat16().save_pretrained(tmp_path)
    llm = foveal.LLM(tmp_path, device="cuda", context=128, quantize="q8_0", deterministic=True)
    got = llm.logits(TOKENS[:70])
    assert np.array_equal(decoded_logits(llm, TOKENS[:70], 67), got)
    assert np.array_equal(decoded_logits(llm, TOKENS[:66], 66, 64), got[64:66])
    assert np.array_equal(llm.logits(TOKENS[:1]), got[:1])
    exact = foveal.LLM(tmp_path, device="cpu").logits(TOKENS[:70])
    assert np.median([relative_error(*rows) for rows in zip(got, exact, strict=True)]) < 0.1


def test_host_arrays_go_up_and_the_result_comes_back():
    q, k, v = torch.randn(3, 1, 2, 40, 32, dtype=torch.bfloat16)
    out = foveal.attention(q, k, v, causal=True, sinks=[1, 2], device="cuda")
    wanted = oracle.attention(q, k, v, causal=True, sinks=torch.tensor([1.0, 2.0]))[0]
    oracle.assert_close(out, wanted)


def test_a_run_follows_the_plan_in_its_buffer():
    q, k = torch.randn(2, 2, 16), torch.randn(50, 2, 16)
    first, second = (
        foveal.AttentionPlan(
            [0, 1, 2],
            foveal.RaggedKeys(ends),
            query_heads=2,
            kv_heads=2,
            head_size=16,
            padded_items=8,
        )
        for ends in ([0, 1, 2], [0, 9, 50])
    )
    buffer = DeviceArray.zeros([1024], "uint8", "cuda")
    second.upload(buffer)
    out = first.run(*(DeviceArray(x, "cuda") for x in (q, k, k)), plan_buffer=buffer)
    oracle.assert_close(torch.from_numpy(out.numpy()), second.run(q, k, k).double())
    with pytest.raises(ValueError, match="plan_buffer must be a contiguous uint8"):
        second.upload(buffer[::2])


def test_mistakes_are_named(tiny_model):
    with pytest.raises(ValueError, match="CUDA_VISIBLE_DEVICES"):
        foveal.LLM(tiny_model, device="cuda:1")
    with pytest.raises(ValueError, match="kv_dtype is int4, but on a GPU"):
        foveal.LLM(tiny_model, device="cuda", kv_dtype="int4")
    with pytest.raises(MemoryError):
        DeviceArray.zeros([1 << 20, 1 << 20], device="cuda")


@with_torch
def test_pytorch_tensors_run_on_the_current_stream():
    q, k, v = torch.randn(3, 2, 4, 300, 64, dtype=torch.float16)
    with torch.cuda.stream(torch.cuda.Stream()):
        out = scaled_dot_product_attention(q.cuda(), k.cuda(), v.cuda(), is_causal=True).cpu()
    oracle.assert_close(out, oracle.attention(q, k, v, causal=True)[0])


@with_torch
def test_flashinfers_graph_follows_each_new_plan():
    q, cache = torch.randn(1, 4, 64).half().cuda(), torch.randn(9, 2, 16, 2, 64).half().cuda()
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(q, use_cuda_graph=True)

    def plan(pages):
        table = (torch.tensor(x, device="cuda") for x in ([0, pages], range(pages), [16]))
        wrapper.plan(*table, 4, 2, 64, 16)

    plan(1)
    wrapper.run(q, cache)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = wrapper.run(q, cache)
    plan(9)
    graph.replay()
    k, v = cache.cpu().permute(1, 3, 0, 2, 4).flatten(2, 3)
    oracle.assert_close(
        out.cpu().transpose(0, 1), oracle.attention(q.cpu().transpose(0, 1), k, v)[0]
    )
