"""The prompt cache on disk. A new LLM stands for a new process, but where one is killed."""

import contextlib
import random
import resource
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path

import pytest
import safetensors.torch
import xxhash

import foveal
from checkpoints import random_model, random_tokens
from draft_heads import Mtp
from families import FAMILIES, family_model

PROMPT = random_tokens(700)
ASKED = {"max_tokens": 20, "logprobs": 3, "end_tokens": []}


def reply_of(model, folder, prompt=PROMPT, asked=(), **engine):
    """Replies are equal only if their log-probabilities have the same bits."""
    with foveal.LLM(model, cache_dir=folder, deterministic=True, **engine) as llm:
        return llm.generate(prompt, **ASKED | dict(asked))


def entries(folder):
    return sorted((folder / "foveal-prompts").iterdir())


def assert_restored(model, folder, **engine):
    first = reply_of(model, folder, asked={"max_tokens": 150}, **engine)
    again = reply_of(model, folder, asked={"max_tokens": 150}, **engine)
    assert (again, first.cached_tokens, again.cached_tokens) == (first, 0, 640)
    # Another question after the same beginning, and the next turn.
    for prompt, least in ((PROMPT[:530] + PROMPT[:99], 512), (PROMPT + first.token_ids, 832)):
        reply = reply_of(model, folder, prompt, **engine)
        assert (reply, reply.cached_tokens) == (reply_of(model, None, prompt, **engine), least)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_resumes_with_the_same_bits(name, tmp_path):
    family_model(name).save_pretrained(tmp_path / "model")
    assert_restored(tmp_path / "model", tmp_path)


@pytest.mark.parametrize(
    "engine", [{"kv_dtype": "int8"}, {"kv_dtype": "int4"}, {"ring": 200}, {"draft": "mtp"}]
)
def test_in_bytes_in_a_ring_and_with_draft_trees(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("FOVEAL_DRAFT_DEPTH", "3")
    assert_restored(Mtp("qwen3_5").save(tmp_path / "model"), tmp_path, **engine)


@pytest.mark.any_device
def test_on_any_device(tiny_model, tmp_path):
    first, again = (reply_of(tiny_model, tmp_path, PROMPT[:70], {"max_tokens": 2}) for _ in "12")
    assert (again, again.cached_tokens) == (first, 64)


def test_many_requests_short_of_pages(tmp_path):
    family_model("qwen3_5").save_pretrained(tmp_path / "model")
    prompts = [PROMPT[: 100 * (seed % 3)] + random_tokens(150, seed) for seed in range(8)]
    roomy = foveal.LLM(tmp_path / "model")
    wanted = roomy.generate_batch(prompts, **ASKED | {"max_tokens": 90})
    room = roomy._model.engine.footprint.cache_bytes(512) * 3 // 2
    for _ in range(2):
        with foveal.LLM(tmp_path / "model", cache_dir=tmp_path, cache_bytes=room) as llm:
            replies = llm.generate_batch(prompts, **ASKED | {"max_tokens": 90})
            assert (replies, llm._model.engine.load().used_pages) == (wanted, 0)
    assert all(reply.cached_tokens >= 128 for reply in replies)


def test_other_weights_or_settings_find_nothing(folder, tmp_path):
    reply_of(folder, tmp_path)
    for engine in ({"kv_dtype": "float16"}, {"quantize": "q8_0"}, {"ring": 512}):
        assert reply_of(folder, tmp_path, **engine).cached_tokens == 0
    assert reply_of(folder, tmp_path, cache_bytes=1 << 24, draft=None).cached_tokens == 640
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][200, 5] += 1  # which neither a sample nor the probe reads
    (folder / "model.safetensors").write_bytes(safetensors.torch.save(tensors))
    assert reply_of(folder, tmp_path).cached_tokens == 0


def test_files_are_private_and_as_the_format_says(tiny_model, tmp_path):
    reply_of(tiny_model, tmp_path)
    assert len(entries(tmp_path)) == 11
    assert all(
        not each.stat().st_mode & 0o077
        for each in [tmp_path / "foveal-prompts", *entries(tmp_path)]
    )
    for data in map(Path.read_bytes, entries(tmp_path)):
        magic, version, _, _, tokens, words = struct.unpack_from("<8sIIQQQ", data)
        assert (magic, version, len(data)) == (b"foveal-p", 1, 48 + 4 * (tokens + words))
        assert list(struct.unpack_from(f"<{tokens}i", data, 40))[:700] == PROMPT[:tokens]
        checksum = 0
        for part in (data[:40], data[40 : 40 + 4 * tokens], data[40 + 4 * tokens : -8]):
            checksum = xxhash.xxh64_intdigest(part, checksum)
        assert struct.pack("<Q", checksum) == data[-8:]


def test_the_longest_unused_go_first_and_the_end_of_a_prompt_before_its_start(tiny_model, tmp_path):
    reply_of(tiny_model, tmp_path)
    limit = int(2.6 * sum(each.stat().st_size for each in entries(tmp_path)))
    (other := tmp_path / "foveal-prompts" / "notes.txt").write_text("not ours")
    unused, newest = random_tokens(700, 1), random_tokens(700, 2)
    for prompt in (unused, PROMPT, newest):
        reply_of(tiny_model, tmp_path, prompt, cache_dir_bytes=limit)
    assert other.exists()
    assert sum(each.stat().st_size for each in entries(tmp_path)) <= limit
    cached = [
        reply_of(tiny_model, tmp_path, each).cached_tokens for each in (PROMPT, newest, unused)
    ]
    assert cached[:2] == [640, 640]
    assert 0 < cached[2] < 640


def test_a_full_disk_costs_only_time(tiny_model, tmp_path):
    wanted, limits = reply_of(tiny_model, None), resource.getrlimit(resource.RLIMIT_FSIZE)
    with foveal.LLM(tiny_model, cache_dir=tmp_path, deterministic=True) as llm:
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
        try:
            reply = llm.generate(PROMPT, **ASKED)
            llm.close()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (reply, entries(tmp_path)) == (wanted, [])


def test_a_folder_that_cannot_be_made_is_refused(tiny_model):
    with pytest.raises((ValueError, OSError), match="cache_dir"):
        foveal.LLM(tiny_model, cache_dir=tiny_model / "config.json")


def test_a_token_with_bad_weights_spoils_no_other_prompt(tmp_path):
    model = random_model()
    model.model.embed_tokens.weight.data[299] = float("nan")
    model.save_pretrained(tmp_path / "model")
    with pytest.raises(FloatingPointError):
        reply_of(tmp_path / "model", tmp_path, [*PROMPT[:200], 299, *PROMPT])
    assert not entries(tmp_path)


WRITER = """
import itertools, sys, foveal
llm = foveal.LLM(sys.argv[1], cache_dir=sys.argv[2], deterministic=True, cache_dir_bytes=20 << 20)
print(flush=True)
for turn in itertools.count():
    llm.generate(eval(sys.argv[3])[: 100 * (turn % 8)] + [turn % 256] * 200, max_tokens=2)
"""


def damage(chance, path, other):
    data = bytearray(path.read_bytes()) or bytearray(1)
    place = chance.randrange(min(len(data), chance.choice([48, 1 << 30])))
    match chance.randrange(5):
        case 0:
            data[place] ^= 1 << chance.randrange(8)
        case 1:
            del data[place:]
        case 2:
            data[place:] = bytes(len(data) - place)
        case 3:
            data = other.read_bytes()  # which is whole, but of other tokens
        case 4:
            return path.unlink()
    return path.write_bytes(data)


@pytest.mark.parametrize("name", ["gemma2", "deepseek_v3", "qwen3_5"])
def test_kills_and_damage_never_give_other_tokens(name, tmp_path):
    model, chance, hits = tmp_path / "model", random.Random(name), 0
    family_model(name).save_pretrained(model)
    prompts = [PROMPT[:length] for length in (130, 520, 700)]
    wanted = [reply_of(model, None, prompt) for prompt in prompts]
    for _ in range(4):
        command = [sys.executable, "-c", WRITER, model, tmp_path, str(PROMPT)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
            try:
                writer.stdout.readline()
                assert reply_of(model, tmp_path) == wanted[2]  # while the other writes and evicts
                time.sleep(chance.random() / 10)
            finally:
                writer.kill()
        assert writer.returncode == -signal.SIGKILL
        for index in chance.choices(range(3), k=5):
            files = entries(tmp_path)
            for path in chance.sample(files, len(files) // 8):
                with contextlib.suppress(FileNotFoundError):
                    damage(chance, path, chance.choice(files))
            reply = reply_of(model, tmp_path, prompts[index])
            assert reply == wanted[index]
            hits += reply.cached_tokens > 0
    assert hits > 3
    reply_of(model, tmp_path)
    assert reply_of(model, tmp_path).cached_tokens == 640  # what was damaged has been replaced
