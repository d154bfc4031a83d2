import struct

import gguf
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


@pytest.mark.parametrize("kind", [Type.F16, Type.BF16, *BLOCK_TYPES], ids=str)
def test_each_type_decodes_as_the_gguf_package_does(kind, tmp_path):
    """Random bytes are the embedding of a model whose logits are that, normalized."""
    model = random_model(
        hidden_size=512, vocab_size=512, num_attention_heads=8, num_hidden_layers=1
    )
    stored = random_blocks(kind, 512, 512)

    def encode(name, values):
        if name == "token_embd.weight":
            return stored, kind
        if name == "output.weight":
            return np.eye(512, dtype=np.float32), None
        return np.full_like(values, name == "output_norm.weight"), None

    got = foveal.LLM(write_gguf(model, tmp_path / "model.gguf", encode)).logits(range(512))
    wanted = gguf.dequantize(stored, kind).astype(np.float64)
    wanted /= np.sqrt((wanted**2).mean(-1, keepdims=True) + model.config.rms_norm_eps)
    np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-6)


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
        return (np.zeros((72, 66), np.uint8), Type.IQ2_XXS) if "down" in name else None

    with pytest.raises(ValueError, match=r"ffn_down\.weight: has type IQ2_XXS"):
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
