"""What both GPU backends do: placement beside the CPU, sampling, and the 8-bit cache."""

import json
import os
import random
import shutil

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import foveal
from checkpoints import edit_json, random_model, random_tokens
from draft_heads import Assistant, Mtp
from families import FAMILIES, family_model
from foveal._cli import app
from oracle import relative_error
from stepping import decoded_logits
from test_drafts import save_with_draft
from vision import ask, noise

TOKENS = random_tokens(90)
EACH_KIND = ["gpt_oss", "qwen3_5_moe", "gemma4_moe", "glm_moe_dsa", "deepseek_v4"]  # of layer


@pytest.fixture(
    params=[pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("cuda", "webgpu")]
)
def gpu(request):
    return request.param


def load(path, device, **options):
    return foveal.LLM(path, device=device, **{"context": 128} | options)


def division_of(llm):
    info = llm._model.info
    return info.gpu_layers, info.cpu_experts


def device_bytes(llm):
    own = llm._model.engine.footprint.on_device()
    return own.weight_bytes + own.working_bytes + own.cache_bytes(128)


def logits_of(llm, prompt=9):
    return decoded_logits(llm, TOKENS[: prompt + 2], prompt)


@pytest.mark.filterwarnings("ignore:the last layers share")
@pytest.mark.parametrize("name", FAMILIES if os.environ.get("THOROUGH") else EACH_KIND)
def test_every_placement_matches_the_cpu(name, gpu, tmp_path):
    model = family_model(name)
    model.save_pretrained(tmp_path)
    plain = load(tmp_path, "cpu")
    layers, wanted, seen = plain._model.info.layers, logits_of(plain, 5), {(0, 0)}
    assert layers == model.config.num_hidden_layers
    for gpu_layers in range(1, layers + 1):
        for cpu_experts in range(layers + 1):
            llm = load(tmp_path, gpu, gpu_layers=gpu_layers, cpu_experts=cpu_experts)
            assert division_of(llm)[0] <= gpu_layers
            if division_of(llm) not in seen:
                assert relative_error(logits_of(llm, 5), wanted) < 2e-4, division_of(llm)
            seen.add(division_of(llm))
    assert len(seen) > 1


@pytest.mark.parametrize("name", ["qwen3_5_moe", "deepseek_v3", "gemma2"])
def test_a_divided_model_keeps_prompts_in_memory_and_on_disk(name, gpu, tmp_path):
    family_model(name).save_pretrained(tmp_path / "model")
    wanted = load(tmp_path / "model", "cpu").generate(TOKENS[:70], max_tokens=4).token_ids
    for cached in ([0, 64], [64, 64]):
        options = {"gpu_layers": 2, "cpu_experts": 2, "cache_dir": tmp_path / "cache"}
        llm = load(tmp_path / "model", gpu, **options)
        replies = [llm.generate(TOKENS[:70], max_tokens=4) for _ in cached]
        assert [each.token_ids for each in replies] == [wanted, wanted]
        assert [min(each.cached_tokens, 64) for each in replies] == cached
        llm.close()


def test_by_default_experts_leave_first_and_then_layers(gpu, tmp_path):
    family_model("mixtral").save_pretrained(tmp_path)
    whole = load(tmp_path, gpu)
    assert division_of(whole) == (3, 0)
    assert division_of(load(tmp_path, gpu, cpu_experts=True)) == (3, 3)
    room, wanted = device_bytes(whole), logits_of(load(tmp_path, "cpu"))
    for division in [(3, 0), (3, 1), (3, 2), (3, 3), (2, 3), (1, 3)]:
        llm = load(tmp_path, gpu, gpu_bytes=room)
        assert division_of(llm) == division
        assert relative_error(logits_of(llm), wanted) < 2e-4
        assert device_bytes(llm) <= room
        room = device_bytes(llm) - 1
    with pytest.warns(UserWarning, match="not even the last layers fit"):
        assert load(tmp_path, gpu, gpu_bytes=room)._model.info.device == "cpu"
    with pytest.raises(MemoryError, match="the model needs"):
        load(tmp_path, gpu, gpu_layers=-1, gpu_bytes=1000)


def test_layers_that_share_a_cache_stay_together(gpu, tmp_path):
    """The last two read the caches of the two before. All read embeddings that the first makes."""
    sizes = {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3}
    family_model("gemma4", **sizes).save_pretrained(tmp_path)
    llm = load(tmp_path, gpu, gpu_layers=4)
    assert division_of(llm) == (4, 0)
    assert relative_error(logits_of(llm), logits_of(load(tmp_path, "cpu"))) < 2e-4
    with pytest.warns(UserWarning, match="the last layers share what they store"):
        assert division_of(load(tmp_path, gpu, gpu_layers=3)) == (0, 0)


def test_cache_bytes_counts_both_sides(gpu, tmp_path):
    family_model("llama2").save_pretrained(tmp_path)
    room = load(tmp_path, "cpu")._model.engine.footprint.cache_bytes(256)
    assert load(tmp_path, gpu, gpu_layers=1, context=None, cache_bytes=room).context == 256


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_images_reach_both_sides(name, gpu, seeing, tmp_path):
    folder = shutil.copytree(seeing(name).folder, tmp_path / "model")
    edit_json(
        folder / "processor_config.json", image_processor={"max_soft_tokens": 12, "min_pixels": 64}
    )
    plain = load(folder, "cpu")
    divided = load(folder, gpu, gpu_layers=plain._model.info.layers - 1)
    assert division_of(divided)[0] > 0
    got, wanted = (
        llm.generate([ask(noise(40, 24), "?")], max_tokens=1, logprobs=301).logprobs[0].top
        for llm in (divided, plain)
    )
    assert got == pytest.approx(wanted, abs=1e-3)


def test_commands_show_the_placement(gpu, tmp_path):
    family_model("mixtral").save_pretrained(tmp_path)
    flags = [str(tmp_path), "--device", gpu, "-ngl", "2", "--cpu-experts", "-1"]
    facts = json.loads(CliRunner().invoke(app, ["info", *flags, "--json"]).stdout)
    assert (facts["layers"], facts["gpu_layers"], facts["cpu_experts"]) == (3, 2, 3)
    assert 0 < facts["gpu_weight_bytes"] < facts["weight_bytes"] - facts["expert_bytes"]
    result = CliRunner().invoke(app, ["bench", *flags, "--prompt", "2", "--generate", "0"])
    assert "2 of 3 layers on the GPU; the experts of the first 3 on the CPU" in result.output


def test_placement_needs_a_gpu(tiny_model):
    assert load(tiny_model, "cuda", gpu_layers=0)._model.info.device == "cpu"
    with pytest.raises(ValueError, match="gpu_layers needs a GPU"):
        load(tiny_model, "auto", gpu_layers=3)
    with pytest.raises(ValueError, match="cpu_experts is -2, but must be"):
        load(tiny_model, "cpu", cpu_experts=-2)


def some_sampling(chance):
    options = {
        "temperature": chance.choice([0, 1e-9, 0.3, 1, 1, 4, 1e6]),
        "seed": chance.randrange(1000),
        "top_k": chance.choice([0, 0, 1, 5, 300, 10**12]),
        "top_p": chance.choice([1, 0.95, 0.5, 0.01]),
        "min_p": chance.choice([0, 0, 0.05, 1]),
    }
    if chance.random() < 0.5:
        options |= {
            "repetition_penalty": chance.choice([0.3, 1, 2]),
            "presence_penalty": chance.choice([0, -4]),
            "frequency_penalty": chance.choice([0, 2]),
            "logit_bias": {chance.randrange(9001): chance.choice([6, -100]) for _ in range(4)},
        }
    return options


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_seed_draws_what_it_does_on_the_cpu(family, gpu, tmp_path):
    """Many tokens have the same logit, and Gemma's are capped."""
    sizes = {"hidden_size": 24, "head_dim": 4, "vocab_size": 9001, "num_hidden_layers": 1}
    cap = {"final_logit_softcapping": 2.0} if family == "gemma2" else {}
    model = random_model(family, spread=0.4, **sizes | cap)
    with torch.no_grad():
        model.lm_head.weight[4000:8000] = model.lm_head.weight[:4000]
    model.save_pretrained(tmp_path)
    chance = random.Random(family)
    prompts = [chance.choices(range(9001), k=3) for _ in range(24)]
    each = [some_sampling(chance) for _ in prompts]
    got, wanted = (
        load(tmp_path, device, draft=None).generate_batch(prompts, each, max_tokens=3)
        for device in (gpu, "cpu")
    )
    for options, own, other in zip(each, got, wanted, strict=True):
        assert own.token_ids == other.token_ids, options


@pytest.mark.parametrize("drafter", ["model", "head", "assistant"])
def test_draft_trees_are_sampled_on_the_device(drafter, gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("FOVEAL_DRAFT_DEPTH", "3")
    model, draft = tmp_path / "model", tmp_path / "draft"
    if drafter == "model":
        save_with_draft(family_model("mixtral", num_hidden_layers=2), tmp_path)
    elif drafter == "head":
        model, draft = Mtp("qwen3_5_moe").save(model), "mtp"
    else:
        head = Assistant("gemma4_moe")
        head.whole.save_pretrained(model)
        head.own.save_pretrained(draft)
    llm = load(model, gpu, draft=draft, gpu_layers=3 if drafter != "head" else 2, cpu_experts=-1)
    options = {"max_tokens": 12, "temperature": 2, "seed": 1, "frequency_penalty": 1, "top_k": 200}
    reply = llm.generate(TOKENS[:5], **options)
    assert (
        reply.token_ids == load(model, "cpu", draft=None).generate(TOKENS[:5], **options).token_ids
    )
    assert llm._model.info.gpu_layers > 0
    assert reply.accepted_draft_tokens > 0


def test_logits_that_are_not_finite_are_noticed(gpu, tmp_path):
    model = random_model(num_hidden_layers=1)
    with torch.no_grad():
        model.lm_head.weight[200] = torch.nan
    model.save_pretrained(tmp_path)
    with pytest.raises(FloatingPointError):
        load(tmp_path, gpu).generate([1, 2], max_tokens=1, temperature=1)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama2", {"head_dim": 64}),
        ("llama2", {"head_dim": 42}),
        ("gemma4", {}),
        ("deepseek_v3", {}),
    ],
    ids=str,
)
def test_the_8_bit_cache_is_as_close_as_the_cpus(name, changes, gpu, tmp_path):
    family_model(name, **changes).save_pretrained(tmp_path)
    exact = logits_of(load(tmp_path, "cpu"), 66)
    own, other = (logits_of(load(tmp_path, each, kv_dtype="int8"), 66) for each in (gpu, "cpu"))
    errors = [
        [relative_error(*rows) for rows in zip(each, exact, strict=True)] for each in (own, other)
    ]
    assert 1e-4 < np.median(errors[0]) < 1.5 * np.median(errors[1])
    assert np.mean(errors[0][-2:]) < 3 * np.quantile(errors[1], 0.9)


def assert_passes_the_check(device):
    result = CliRunner().invoke(app, ["check", "--device", device, "--seconds", "0"])
    assert result.exit_code == 0, result.output
    assert result.output.count(" ok\n") >= 11
    assert all(unit in result.output for unit in ("GFLOP/s", "GB/s", "tokens/s"))


def test_a_gpu_passes_the_check(gpu):
    assert_passes_the_check(gpu)


def test_the_check_passes_on_the_cpu_and_notices_a_wrong_result(monkeypatch):
    assert_passes_the_check("cpu")
    attention = foveal.attention
    monkeypatch.setattr(
        foveal, "attention", lambda *given, **named: attention(*given, **named) * 1.01
    )
    result = CliRunner().invoke(app, ["check"])
    assert (result.exit_code, result.output.count("FAILED")) == (1, 7)
