"""Each family that sees against transformers, and what images mean for the engine."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import foveal
from checkpoints import edit_json, mean_divergence
from mmproj_files import write_mmproj, write_text_model
from oracle import worst_row_error
from vision import SEEING, Seeing, ask, drawing, logits_before_each, noise, processed

# The second is more than one chunk of patches for Qwen, and the unified Gemma does not resize it.
WIDE, LARGE, TALL = noise(120, 84), noise(168, 60, 1), noise(84, 120, 2)
CHAT = [
    {"role": "system", "content": "Look closely at all that you are shown, and be brief."},
    ask(WIDE, "What is this?"),
    {"role": "assistant", "content": "Noise."},
    ask("And", LARGE, TALL, "these?"),
]
OPTIONS = {"max_tokens": 6, "temperature": 0, "logprobs": 301, "end_tokens": []}
# No image token may be sampled, which transformers would look for an image for.
OPTIONS["logit_bias"] = dict.fromkeys(range(256, 301), -np.inf)
KINDS = ["idefics3", "qwen3_vl", "qwen3_5", "gemma3", "gemma4_moe"]


def logprobs(reply):
    return np.array([[each.top[token] for token in range(301)] for each in reply.logprobs])


def error_of(reply, model, messages):
    wanted, got = model.logprobs(messages, reply.token_ids).numpy(), logprobs(reply)
    return worst_row_error(*(each - each.mean(-1, keepdims=True) for each in (got, wanted)))


def tower_runs(llm, messages):
    """How often it does, and the reply."""
    engine, before = llm._model.engine, llm._model.engine.load().encoded_images
    reply = llm.generate(messages, **OPTIONS)
    return engine.load().encoded_images - before, reply


@pytest.mark.any_device
@pytest.mark.parametrize("name", SEEING)
def test_several_images_match_transformers(name, seeing):
    model = seeing(name)
    llm = foveal.LLM(model.folder)
    assert llm.tokenize(CHAT) == model.inputs(CHAT)["input_ids"][0].tolist()
    assert error_of(llm.generate(CHAT, **OPTIONS), model, CHAT) < 2e-4


@pytest.mark.parametrize("name", SEEING)
def test_gguf_with_its_mmproj(name, tmp_path):
    model = Seeing(name, tmp_path / "folder", padding=0)
    if name.startswith("gemma4"):
        model.processor.image_processor.max_soft_tokens = 280  # which the files cannot change
    chat = [ask(noise(240, 168), "?")]  # and so Gemma 4 leaves its size
    mmproj = write_mmproj(
        model, tmp_path / "mmproj-F32.gguf", swapped=name in ("smolvlm", "gemma3")
    )
    if name == "gemma4_unified":
        llm = foveal.LLM(model.folder, mmproj=mmproj)
    else:
        llm = foveal.LLM(write_text_model(model, tmp_path / "tiny-F32.gguf"))
    assert error_of(llm.generate(chat, **OPTIONS), model, chat) < 2e-4


def test_an_mmproj_that_is_missing_damaged_or_of_another_model(seeing, tmp_path):
    path, chat = write_text_model(seeing("idefics3"), tmp_path / "tiny.gguf"), [ask(WIDE)]
    with pytest.raises(ValueError, match="mmproj file is not beside it"):
        foveal.LLM(path).generate(chat)
    with pytest.raises(FileNotFoundError):
        foveal.LLM(path, mmproj=tmp_path / "none.gguf")
    with pytest.raises(ValueError, match="is no mmproj"):
        foveal.LLM(path, mmproj=path).generate(chat)
    mmproj = write_mmproj(seeing("qwen3_vl"), tmp_path / "mmproj.gguf")
    with pytest.raises(ValueError, match="for another model"):
        foveal.LLM(path).generate(chat)
    whole = write_mmproj(seeing("idefics3"), mmproj).read_bytes()
    mmproj.write_bytes(whole[:-1000])
    llm = foveal.LLM(path)
    with pytest.raises(ValueError, match="truncated"):
        llm.generate(chat)
    assert llm.generate([ask("Text.")], max_tokens=2).token_ids


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma3", "gemma4"])
@pytest.mark.parametrize("size", [(2, 2), (5, 700), (333, 7), (47, 49), (640, 481)])
def test_any_size_is_resized_as_transformers_does(name, size, seeing):
    model, chat = seeing(name), [ask(noise(*size), "?")]
    assert error_of(foveal.LLM(model.folder).generate(chat, **OPTIONS), model, chat) < 2e-4


@pytest.mark.parametrize("name", KINDS)
def test_the_same_bits_whatever_the_batch_the_cache_or_the_drafts(name, seeing):
    folder = seeing(name).folder
    chats = [CHAT, CHAT[:2], [ask("x" * 450, TALL, "?")], [ask("No image.")], [ask(TALL, WIDE)]]
    options = OPTIONS | {"max_tokens": 20}
    alone = [foveal.LLM(folder, draft=None).generate(chat, **options) for chat in chats]
    llm = foveal.LLM(folder, draft=folder)
    for _ in range(2):
        for got, wanted in zip(llm.generate_batch(chats, **options), alone, strict=True):
            np.testing.assert_array_equal(logprobs(got), logprobs(wanted))
    assert llm.generate(CHAT, **options).cached_tokens > 0


@pytest.mark.parametrize("name", KINDS)
def test_requests_that_lose_their_pages_still_finish(name, seeing):
    folder = seeing(name).folder
    chats = [[ask("x" * 10 * seed, noise(60, 40, seed), "?")] for seed in range(6)]
    options = OPTIONS | {"max_tokens": 70, "logprobs": None}
    roomy = foveal.LLM(folder)
    least = roomy._model.engine.footprint.cache_bytes
    cramped = foveal.LLM(folder, context=320, cache_bytes=least(320) + 2 * least(1))
    assert cramped.generate_batch(chats, **options) == roomy.generate_batch(chats, **options)


@pytest.mark.parametrize("name", KINDS)
def test_the_cache_knows_an_image_by_its_content(name, seeing, tmp_path):
    folder = seeing(name).folder
    changed = WIDE.copy()
    changed.paste((0, 0, 0), (0, 0, 3, 3))
    first, second = ([ask(WIDE, "-" * 70 + text)] for text in ("What?", "Why?"))
    other = [ask(changed, "-" * 70 + "What?")]
    wanted = [logprobs(foveal.LLM(folder).generate(chat, **OPTIONS)) for chat in (second, other)]
    with foveal.LLM(folder, cache_dir=tmp_path) as llm:
        assert tower_runs(llm, first)[0] > 0
        assert tower_runs(llm, [ask("A new start.", WIDE.copy())])[0] == 0
    for llm in (foveal.LLM(folder, cache_dir=tmp_path), in_memory := foveal.LLM(folder)):
        if llm is in_memory:
            llm.generate(first, **OPTIONS)
        runs, reply = tower_runs(llm, second)
        assert runs == 0
        assert reply.cached_tokens >= 64
        assert tower_runs(llm, [ask("Another start.", WIDE)])[0] == 0
        np.testing.assert_array_equal(logprobs(reply), wanted[0])
        runs, reply = tower_runs(llm, other)
        assert runs > 0
        assert reply.cached_tokens == 0
        np.testing.assert_array_equal(logprobs(reply), wanted[1])


def test_a_damaged_file_of_embeddings_is_computed_again(seeing, tmp_path):
    folder, chat = seeing("qwen3_vl").folder, [ask(noise(32, 32), "?")]
    with foveal.LLM(folder, cache_dir=tmp_path) as llm:
        wanted = llm.generate(chat, **OPTIONS)
    (file,) = tmp_path.glob("*/*-image.page")
    file.write_bytes(file.read_bytes()[:-100] + bytes(100))
    assert tower_runs(foveal.LLM(folder, cache_dir=tmp_path), chat) == (1, wanted)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_a_ring_that_holds_all_changes_nothing(name, seeing):
    model, chat = seeing(name), [ask(WIDE, "?")]
    llm = foveal.LLM(model.folder, ring=512, keep=20)
    assert error_of(llm.generate(chat, **OPTIONS), model, chat) < 2e-4


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl_moe", "gemma3", "gemma4"])
@pytest.mark.parametrize("form", ["bfloat16", "float16", "q8_0", "int8"])
def test_narrow_weights(name, form, seeing, tmp_path):
    model, chat = seeing(name), [ask(WIDE, "?")]
    folder = shutil.copytree(model.folder, tmp_path / "model")
    if "float" in form:
        tensors = safetensors.torch.load_file(folder / "model.safetensors")
        tensors = {key: value.to(getattr(torch, form)) for key, value in tensors.items()}
        safetensors.torch.save_file(tensors, folder / "model.safetensors")
    llm = foveal.LLM(folder, quantize=None if "float" in form else form)
    reply = llm.generate(chat, **OPTIONS)
    assert mean_divergence(model.logprobs(chat, reply.token_ids), logprobs(reply)) < 0.02


def test_a_draft_head_keeps_the_positions_after_an_image(seeing, tmp_path, monkeypatch):
    monkeypatch.setenv("FOVEAL_DRAFT_DEPTH", "3")
    folder = shutil.copytree(seeing("qwen3_5").folder, tmp_path / "model")
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    head = {
        key.partition("layers.1.")[2]: tensors[key] for key in tensors if "model.layers.1." in key
    }
    head = {f"layers.0.{key}": value.clone() for key, value in head.items()}
    norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    head |= {f"{name}.weight": torch.zeros(96) for name in norms} | {
        "fc.weight": torch.eye(96, 192)
    }
    head = {f"mtp.{key}": value for key, value in head.items()}
    safetensors.torch.save_file(tensors | head, folder / "model.safetensors")
    options = OPTIONS | {"max_tokens": 40}
    plain, drafted = (
        foveal.LLM(folder, draft=it).generate(CHAT, **options) for it in (None, "mtp")
    )
    assert drafted.draft_tokens > 0
    np.testing.assert_array_equal(logprobs(drafted), logprobs(plain))


def test_the_tower_is_read_only_at_the_first_image(seeing, tmp_path):
    folder = shutil.copytree(seeing("gemma3").folder, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    edit_json(folder / "config.json", vision_config=config["vision_config"] | {"patch_size": 6})
    llm, answer = foveal.LLM(folder), {"role": "assistant", "content": "Yes."}
    with pytest.raises(ValueError, match=r"vision tower cannot be used.*patch"):
        llm.generate([ask(WIDE)])
    assert "image left out" in llm.detokenize(llm.tokenize([ask(WIDE), answer, ask("Go on.")]))
    (folder / "processor_config.json").unlink()
    with pytest.raises(ValueError, match="foveal pull"):
        llm.generate([ask(WIDE)])


def test_a_span_longer_than_a_step_is_refused(seeing, tmp_path):
    folder = shutil.copytree(seeing("gemma4_moe").folder, tmp_path / "model")
    edit_json(folder / "processor_config.json", image_processor={"max_soft_tokens": 560})
    with pytest.raises(ValueError, match="max_soft_tokens"):
        foveal.LLM(folder).generate([ask(WIDE)])


def test_smolvlm_on_real_weights(smolvlm):
    chat = [ask(drawing("triangle", "green", (800, 190)), "Describe the image in detail.")]
    llm = foveal.LLM(smolvlm)
    inputs = processed(transformers.AutoProcessor.from_pretrained(smolvlm, backend="pil"), chat)
    assert llm.tokenize(chat) == inputs["input_ids"][0].tolist()
    (request,) = llm._model.prepare(chat, {"max_tokens": 48, "temperature": 0})
    request._generation.logits_from = request.prompt_tokens - 1
    steps = list(llm._model.engine.run(request._generation))
    reply = [each.token for each in steps if each.token is not None]
    got = np.concatenate([each.take_logits() for each in steps]).reshape(len(reply), -1)
    model = transformers.AutoModelForImageTextToText.from_pretrained(smolvlm, dtype=torch.float32)
    assert "green triangle" in llm.detokenize(reply)
    assert mean_divergence(logits_before_each(model, inputs, reply), got) < 1e-3
