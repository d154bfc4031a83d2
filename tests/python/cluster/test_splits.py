"""Several ranks against one."""

import json
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch

import foveal
import rank
from checkpoints import random_tokens
from draft_heads import Mtp
from families import FAMILIES, family_model
from gguf_files import write_gguf
from launcher import launch
from oracle import relative_error

pytestmark = pytest.mark.cluster

TOKENS = random_tokens(150)
BLOCKS = {"hidden_size": 256, "intermediate_size": 1280, "num_hidden_layers": 2, "spread": 0.05}
WIDE = BLOCKS | {"num_attention_heads": 10, "num_key_value_heads": 1, "head_dim": 128}


def saved(name, **changes):
    def write(path):
        family_model(name, **changes).save_pretrained(path)
        return path

    return write


def as_gguf(name, kind=None, **changes):
    def encode(tensor, values):
        quantizes = kind and values.ndim > 1 and "inp" not in tensor
        return (gguf.quantize(values, kind), kind) if quantizes else None

    return lambda path: write_gguf(family_model(name, **changes), path, encode)


def in_float8(path):
    tensors = safetensors.torch.load_file(saved("mistral", **WIDE)(path) / "model.safetensors")
    for name, tensor in [item for item in tensors.items() if "proj" in item[0]]:
        tensors[name] = tensor.to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.rand([size // 128 for size in tensor.shape]) + 0.5
    safetensors.torch.save_file(tensors, path / "model.safetensors")
    return path


# With 6 heads in 2 groups, 4 ranks get parts of groups, and unequal ones.
CASES = {name: (saved(name), {}) for name in FAMILIES} | {
    "biases": (saved("llama2", attention_bias=True, mlp_bias=True), {}),
    "three-groups": (saved("llama2", num_key_value_heads=3), {}),
    "tiled-heads": (as_gguf("qwen3_5_moe"), {}),
    "ring": (saved("llama2"), {"ring": 100}),
    "deterministic": (saved("deepseek_v3"), {"deterministic": True}),
    "draft-head": (lambda path: Mtp("qwen3_5").save(path), {"draft": "auto"}),
    "draft-model": (saved("deepseek_v3"), {"draft": "itself"}),
    "float8": (in_float8, {"kv_dtype": "float32"}),
    "q4_k": (saved("mistral", **WIDE), {"quantize": "q4_k", "kv_dtype": "float32"}),
    "q8_0": (
        as_gguf(
            "deepseek_v3",
            gguf.GGMLQuantizationType.Q8_0,
            v_head_dim=32,
            n_shared_experts=5,
            **BLOCKS,
        ),
        {"kv_dtype": "float32"},
    ),
}
ROUNDED = ("float8", "q4_k", "q8_0")  # whose activations a last bit can round another way


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {name: write(folder / name) for name, (write, _) in CASES.items()}


def options_of(name, path):
    return {key: str(path) if each == "itself" else each for key, each in CASES[name][1].items()}


def run_jobs(models, folder, ranks, before=()):
    jobs = [
        {
            "model": str(path),
            "options": options_of(name, path),
            "tokens": TOKENS,
            "out": str(folder / name),
        }
        for name, path in models.items()
    ]
    (folder / "jobs.json").write_text(json.dumps(jobs))
    result = launch("-n", ranks, sys.executable, rank.__file__, folder / "jobs.json", before=before)
    assert result.returncode == 0, result.stderr
    return result.stdout, {name: np.load(folder / f"{name}.npz") for name in models}


@pytest.fixture(scope="module", params=[2, 4])
def split(request, models, tmp_path_factory):
    before = ["env", "FOVEAL_DRAFT_DEPTH=3"]
    return run_jobs(models, tmp_path_factory.mktemp("split"), request.param, before)[1]


@pytest.mark.parametrize("name", CASES)
def test_ranks_match_one(name, models, split):
    alone = foveal.LLM(models[name], **options_of(name, models[name]))
    got, wanted = split[name]["logits"], rank.logits_of(alone, TOKENS)
    if name in ROUNDED:
        errors = [relative_error(*rows) for rows in zip(got, wanted, strict=True)]
        assert min(errors) < 1e-5
        assert np.median(errors) < 0.02
        assert split[name]["bytes"] < 0.65 * alone._model.engine.footprint.weight_bytes
    else:
        assert relative_error(got, wanted) < 2e-4


@pytest.mark.parametrize("name", ["draft-head", "draft-model"])
def test_ranks_verify_draft_trees(name, models, split, monkeypatch):
    accepted, *tokens = split[name]["stepwise"]
    plain = foveal.LLM(models[name], draft=None)
    assert tokens == plain.generate(TOKENS[:40], max_tokens=60, repetition_penalty=0.1).token_ids
    monkeypatch.setenv("FOVEAL_DRAFT_DEPTH", "3")
    alone = foveal.LLM(models[name], **options_of(name, models[name]))
    reply = alone.generate(TOKENS[:40], max_tokens=60, repetition_penalty=0.1)
    assert accepted == reply.accepted_draft_tokens > (10 if name == "draft-model" else 0)


def test_deterministic_whatever_the_size_of_a_step(split):
    own = split["deterministic"]
    np.testing.assert_array_equal(own["stepwise"], own["logits"][:20])


def test_over_tcp_between_network_namespaces(models, tmp_path):
    isolated = ["unshare", "--map-root-user", "--net"]
    cable = [*isolated, "ip", "link", "add", "type", "veth"]
    if refusal := subprocess.run(cable, capture_output=True, text=True).stderr:
        pytest.skip(f"needs network namespaces: {refusal}")
    some = {name: models[name] for name in ("llama3", "deepseek_v3")}
    hosts = Path(__file__).with_name("two_hosts.sh")
    received, split = run_jobs(some, tmp_path, 2, [*isolated, hosts])
    assert int(received) > 1_000_000
    for name, path in some.items():
        wanted = rank.logits_of(foveal.LLM(path), TOKENS)
        assert relative_error(split[name]["logits"], wanted) < 2e-4
