"""Models that are damaged, unsupported, or saved a little differently."""

import json

import numpy as np
import pytest
import safetensors.numpy

import foveal
from checkpoints import edit_json, random_model

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 269060552\n"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "architecture 'mamba' is not supported"),
        ({"model_type": None}, "model_type is missing"),
        ({"hidden_size": "72"}, 'hidden_size is "72", but must be an integer'),
        ({"vocab_size": 10**18}, "vocab_size is 1000000000000000000"),
        ({"vocab_size": 300}, r"embed_tokens.weight: has shape \[301, 72\], but .* \[300, 72\]"),
        ({"num_hidden_layers": 3}, "lack the tensor model.layers.2"),
        ({"num_key_value_heads": 4}, "multiple of num_key_value_heads"),
        ({"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "rotary scheme 'spiral'"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "'bitsandbytes' is not .* awq"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "bits is 3"),
        ({"quantization_config": {"quant_method": "awq", "version": "GEMV"}}, "'GEMV' is not"),
        ({"quantization": {"bits": 4, "group_size": 48}}, "group_size is 48"),
    ],
)
def test_bad_config(changes, message, folder):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        foveal.LLM(folder)


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("model.safetensors", lambda data: data[:-9], "is truncated"),
        ("model.safetensors", lambda data: data[:99], "is truncated"),
        ("model.safetensors", lambda data: b"", "is truncated"),
        ("model.safetensors", lambda data: LFS_POINTER, "Git LFS pointer"),
        ("model.safetensors", lambda data: b"<html>Not found</html>", "not a safetensors file"),
        ("model.safetensors", lambda data: data[:9] + b"\xff" + data[10:], "not valid"),
        ("model.safetensors", lambda data: data.replace(b'"F32"', b'"I32"'), "has type I32"),
        ("model.safetensors", lambda data: data.replace(b'"F32"', b'"F16"'), "its shape needs"),
        ("config.json", lambda data: data[:-9], "not valid"),
        ("config.json", lambda data: data.decode().encode("utf-16"), "UTF-8"),
        ("config.json", lambda data: b"[" * 10**6 + b"]" * 10**6, "needs an object"),
        ("generation_config.json", lambda data: b'{"top_p": 7}', "top_p is 7"),
        ("tokenizer.json", lambda data: data[:-9], "not a valid tokenizer"),
        ("tokenizer_config.json", lambda data: data[:-9], "not valid JSON"),
    ],
)
def test_damaged_file_is_named(file, damage, cause, folder):
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    with pytest.raises(ValueError, match=f"{file}.*{cause}"):
        foveal.LLM(folder)


def test_overlapping_tensors_are_refused(folder):
    tensor = {"dtype": "F32", "shape": [1000], "data_offsets": [0, 4000]}
    header = json.dumps(dict.fromkeys("abc", tensor)).encode()
    data = len(header).to_bytes(8, "little") + header + bytes(4000)
    (folder / "model.safetensors").write_bytes(data)
    with pytest.raises(ValueError, match="b: is among tensors that overlap"):
        foveal.LLM(folder)


def test_flags_take_any_truth_value(tiny_model):
    assert foveal.LLM(tiny_model, deterministic="yes", lock=None).context == 1024


def test_missing_or_foreign_shard_is_named(tmp_path):
    random_model().save_pretrained(tmp_path, max_shard_size="100KB")
    shard = max(tmp_path.glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(ValueError, match=f"{shard.name}: No such file"):
        foveal.LLM(tmp_path)
    edit_json(tmp_path / "model.safetensors.index.json", weight_map={"a": "../other"})
    with pytest.raises(ValueError, match="not in the model's own folder"):
        foveal.LLM(tmp_path)


def test_files_saved_on_windows(folder, llm):
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    chat = [{"role": "user", "content": "hi"}]
    assert foveal.LLM(folder).generate(chat, max_tokens=5) == llm.generate(chat, max_tokens=5)


def test_weights_that_hold_nan(folder):
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    weights["model.norm.weight"] = np.full(72, np.nan, np.float32)
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    with pytest.raises(FloatingPointError, match="not finite"):
        foveal.LLM(folder).generate([1])


def test_context_is_the_models_or_what_the_cache_holds(tiny_model):
    assert foveal.LLM(tiny_model).context == 1024
    assert foveal.LLM(tiny_model, cache_bytes=150 * 512).context == 128
    assert foveal.LLM(tiny_model, cache_bytes=150 * 512, kv_dtype="f16").context == 320


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": 0}, "context is 0"),
        ({"context": 2000}, "context is 2000, but the model has only 1024"),
        ({"context": 64, "cache_bytes": 9}, "cache_bytes is 9 bytes, but .* needs 28672"),
        ({"kv_dtype": "int32"}, "kv_dtype is int32"),
        ({"quantize": "q3"}, "quantize is 'q3'"),
        ({"ring": 4}, "keep is 4, but must be from 0 to one less than the ring"),
        ({"ring": 2000}, "ring is 2000, but the model has only 1024"),
        ({"context": 1.5}, "context is '1.5', but must be an integer"),
        ({"cache_bytes": 2**70}, "cache_bytes is '1180591620717411303424'"),
        ({"draft": "medusa"}, "draft is 'medusa'"),
        ({"device": "tpu"}, "device is 'tpu'"),
    ],
)
def test_bad_option(options, message, tiny_model):
    with pytest.raises((ValueError, TypeError), match=message):
        foveal.LLM(tiny_model, **options)
