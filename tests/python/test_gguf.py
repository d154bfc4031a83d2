import struct

import gguf
import ml_dtypes
import numpy as np
import pytest

import foveal
from checkpoints import logits_of, random_model, random_tokens
from families import ALL_EXPERTS, FAMILIES, family_model
from gguf_files import BLOCK_TYPES, random_blocks, write_gguf
from oracle import relative_error, worst_row_error

TOKENS = random_tokens(200)
Type = gguf.GGMLQuantizationType


@pytest.mark.parametrize("name", FAMILIES)
def test_family_matches_its_original(name, tmp_path):
    model = family_model(name)
    llm = foveal.LLM(write_gguf(model, tmp_path / "model.gguf"))
    assert worst_row_error(llm.logits(TOKENS), logits_of(model, TOKENS)) < 2e-4


def check_embedding(folder, stored, kind, wanted, extra=lambda writer: None):
    """The bytes are the embedding of a model whose logits are that, normalized."""
    model = random_model(
        hidden_size=512, vocab_size=512, num_attention_heads=8, num_hidden_layers=1
    )

    def encode(name, values):
        if name == "token_embd.weight":
            return stored, kind
        if name == "output.weight":
            return np.eye(512, dtype=np.float32), None
        return np.full_like(values, name == "output_norm.weight"), None

    got = foveal.LLM(write_gguf(model, folder / "model.gguf", encode, extra)).logits(range(512))
    wanted = wanted.astype(np.float64)
    wanted /= np.sqrt((wanted**2).mean(-1, keepdims=True) + model.config.rms_norm_eps)
    np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("kind", [Type.F16, Type.BF16, *BLOCK_TYPES], ids=lambda kind: kind.name)
def test_each_type_decodes_as_the_gguf_package_does(kind, tmp_path):
    stored = random_blocks(kind, 512, 512)
    check_embedding(tmp_path, stored, kind, gguf.dequantize(stored, kind))


@pytest.mark.parametrize(("number", "bits", "levels"), [(41, 1, [-1, 1]), (42, 2, [-1, 0, 1, 2])])
def test_q1_0_and_q2_0_which_are_newer_than_the_package(
    number, bits, levels, tmp_path, monkeypatch
):
    monkeypatch.setitem(gguf.GGML_QUANT_SIZES, number, (128 // bits, 18))
    random = np.random.default_rng(0)
    scales = random.normal(size=(2048 * bits, 1)).astype(np.float16)
    packed = random.integers(256, size=(len(scales), 16), dtype=np.uint8)
    codes = packed[..., None] >> np.arange(0, 8, bits) & (len(levels) - 1)
    wanted = scales.astype(np.float64) * np.take(levels, codes).reshape(len(scales), -1)
    stored = np.hstack([scales.view(np.uint8), packed]).reshape(512, -1)
    check_embedding(tmp_path, stored, number, wanted.reshape(512, 512))


def test_float8_which_is_newer_than_the_package(tmp_path, monkeypatch):
    monkeypatch.setitem(gguf.GGML_QUANT_SIZES, 43, (1, 1))
    weights = np.random.default_rng(0).normal(size=(512, 512)).astype(ml_dtypes.float8_e4m3fn)
    check_embedding(tmp_path, weights.view(np.uint8), 43, weights)


@pytest.mark.any_device
def test_nvfp4_takes_the_scale_of_each_tensor_and_expert(tmp_path):
    model = family_model(
        "qwen3_moe",
        hidden_size=128,
        head_dim=64,
        moe_intermediate_size=64,
        **ALL_EXPERTS["qwen3_moe"],
    )
    factors = {}

    def quantized(name, values):
        if values.ndim == 1 or "inp" in name:
            return None
        stored = random_blocks(Type.NVFP4, values.size // 64, 64).reshape(*values.shape[:-1], -1)
        factors[name] = np.linspace(2e-3, 4e-3, values[..., 0, 0].size, dtype=np.float32)
        return stored, Type.NVFP4

    def decoded(name, values):
        stored = quantized(name, values)
        return stored and (
            gguf.dequantize(*stored) * factors[name].reshape(*values.shape[:-2], 1, 1),
            None,
        )

    def add_factors(writer):
        for name, values in factors.items():
            writer.add_tensor(name.replace(".weight", ".scale"), values)

    wanted = foveal.LLM(write_gguf(model, tmp_path / "twin.gguf", decoded)).logits(TOKENS)
    got = foveal.LLM(write_gguf(model, tmp_path / "model.gguf", quantized, add_factors)).logits(
        TOKENS
    )
    assert worst_row_error(got, wanted) < 5e-2


@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v3"])
@pytest.mark.any_device
def test_mixed_quantized_types_match_their_decoded_twin(name, tmp_path):
    def quantized(name, values):
        kind = Type.Q5_1 if "_up" in name or "_k" in name else Type.Q8_0
        return (
            (gguf.quantize(values, kind), kind) if values.ndim > 1 and "inp" not in name else None
        )

    def decoded(name, values):
        return (stored := quantized(name, values)) and (gguf.dequantize(*stored), None)

    model = family_model(name, spread=0.08, **ALL_EXPERTS[name])
    got, wanted = (
        foveal.LLM(write_gguf(model, tmp_path / f"{encode.__name__}.gguf", encode)).logits(TOKENS)
        for encode in (quantized, decoded)
    )
    assert np.median([relative_error(*rows) for rows in zip(got, wanted, strict=True)]) < 3e-2
    assert worst_row_error(got, wanted) < 5e-2


def test_split_files_load_from_any_part_and_a_missing_one_is_named(tmp_path):
    model = random_model()
    write_gguf(model, tmp_path / "model.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    for path in (first, second, tmp_path):
        assert worst_row_error(foveal.LLM(path).logits(TOKENS), logits_of(model, TOKENS)) < 2e-4
    third.write_bytes(third.read_bytes()[:-99])
    with pytest.raises(ValueError, match=f"{third.name}: is truncated"):
        foveal.LLM(first)
    third.unlink()
    with pytest.raises(ValueError, match=f"{third.name}: No such file"):
        foveal.LLM(first)


def test_other_type_is_refused_by_name(tmp_path):
    def encode(name, values):
        return (np.zeros((72, 292), np.uint8), Type.Q8_K) if "down" in name else None

    with pytest.raises(ValueError, match=r"ffn_down\.weight: has type Q8_K"):
        foveal.LLM(write_gguf(random_model(), tmp_path / "model.gguf", encode))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "is truncated"),
        (lambda data: data[:200], "is truncated"),
        (lambda data: data[:-99], "is truncated"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"<html>Not found</html>", "not a GGUF file"),
        (lambda data: data[:4] + struct.pack(">I", 3) + data[8:], "little-endian"),
        (lambda data: data[:8] + struct.pack("<Q", 2**60) + data[16:], "tensors; the limit is"),
        (lambda data: data[:24] + struct.pack("<Q", 2**40) + data[32:], "bytes in a name"),
        (lambda data: data.replace(b"llama", b"mamba"), "architecture 'mamba' is not supported"),
    ],
)
def test_damaged_file_is_named(damage, cause, tmp_path):
    path = write_gguf(random_model(), tmp_path / "model.gguf")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"model.gguf: .*{cause}"):
        foveal.LLM(path)
