"""The commands under mpirun, and what goes wrong there."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import openai
import pytest
import safetensors.torch

import foveal
from checkpoints import edit_json
from families import family_model
from launcher import FOVEAL, MPIRUN, launch
from serving import serve
from vision import ask, noise

pytestmark = pytest.mark.cluster

RUN = ["--raw", "-p", "Once", "-n", 12]
TWO = [*MPIRUN, "-n", 2]


def test_run_replies_once(tiny_model, llm):
    result = launch("-n", 3, *FOVEAL, "run", tiny_model, *RUN)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == llm.generate("Once", max_tokens=12).text.split()
    assert "split among 3 ranks" in result.stderr


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_the_first_rank_reads_an_image_for_all(name, seeing, tmp_path):
    model, path = seeing(name).folder, tmp_path / "image.png"
    noise(60, 40).save(path)
    result = launch("-n", 2, *FOVEAL, "run", model, "--image", path, "-p", "Why?", "-n", 24)
    assert result.returncode == 0, result.stderr
    wanted = foveal.LLM(model).generate([ask(path, "Why?")], max_tokens=24)
    assert result.stdout.split() == wanted.text.split()


def test_bench_shows_the_collectives(tiny_model):
    flags = ["--prompt", 0, "--generate", 4, "--repeat", 1, "--profile", "--json"]
    (speed,) = json.loads(launch("-n", 2, *FOVEAL, "bench", tiny_model, *flags).stdout)
    assert {"all-reduce", "all-gather"} < {op["name"] for op in speed["profile"]}


def assert_refused(result, *words):
    assert result.returncode != 0
    assert result.stdout == ""
    assert all(word in result.stderr for word in words), result.stderr


def retrain(folder):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"] += 0.01
    safetensors.torch.save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("change", "flags", "reason"),
    [
        (lambda folder: edit_json(folder / "config.json", rms_norm_eps=0.1), [], "model's config"),
        (retrain, [], "values of the model's weights"),
        (lambda folder: None, ["--kv-dtype", "f16"], "disagree on kv_dtype"),
        (lambda folder: (folder / "model.safetensors").unlink(), [], "safetensors"),
    ],
)
def test_ranks_that_disagree(change, flags, reason, tiny_model, folder):
    change(folder)
    first, second = ([*FOVEAL, "run", model, *RUN] for model in (tiny_model, folder))
    assert_refused(launch("-n", 1, *first, ":", "-n", 1, *second, *flags), "rank 1: ", reason)


def test_split_that_the_blocks_forbid(tmp_path):
    family_model("llama2", intermediate_size=256, head_dim=32).save_pretrained(tmp_path)
    result = launch("-n", 2, *FOVEAL, "bench", tmp_path, "--quantize", "q4_k")
    assert_refused(result, "cannot split 256 columns of an MLP among 2 ranks", "use at most 1")


def ranks_of(server):
    pid = server.process.pid
    children = map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
    return sorted(children, key=lambda child: _variable(child, "OMPI_COMM_WORLD_RANK"))


def _variable(pid, name):
    return Path(f"/proc/{pid}/environ").read_text().partition(f"{name}=")[2].partition("\0")[0]


def seconds_worked(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def test_server_replies_rests_and_ends_in_order(tiny_model):
    wanted = foveal.LLM(tiny_model).generate("Once", max_tokens=12).text
    with serve(tiny_model, launcher=TWO) as server:
        reply = server.openai.completions.create(model="", prompt="Once", max_tokens=12, n=2)
        assert [choice.text for choice in reply.choices] == [wanted] * 2
        first, second = ranks_of(server)
        before = seconds_worked(second)
        time.sleep(1)
        assert seconds_worked(second) - before < 0.5
        os.kill(first, signal.SIGTERM)
        assert server.process.wait(60) == 0


@pytest.mark.parametrize("victim", [0, 1])
def test_killed_rank_ends_the_job(victim, tiny_model):
    with serve(tiny_model, "--ring", 128, launcher=TWO) as server:
        stream = server.openai.with_options(timeout=10).completions.create(
            model="", prompt="Once", stream=True, extra_body={"max_tokens": -1, "ignore_eos": True}
        )
        next(stream)
        ranks = ranks_of(server)
        os.kill(ranks[victim], signal.SIGKILL)
        deadline = time.monotonic() + 10
        with pytest.raises(openai.APIError):
            list(stream)
        assert server.process.wait(deadline - time.monotonic()) != 0
        assert not any(Path(f"/proc/{pid}/fd/0").exists() for pid in ranks)


def test_failed_collective_is_answered_and_ends_the_job(tiny_model, tmp_path):
    library, switch = tmp_path / "failing_sum.so", tmp_path / "switch"
    source = Path(__file__).with_name("failing_sum.c")
    subprocess.run(["mpicc", "-shared", "-fPIC", source, "-o", library], check=True)
    launcher = [*TWO, "-x", f"LD_PRELOAD={library}", "-x", f"FAIL_SUMS_IF={switch}"]
    with serve(tiny_model, launcher=launcher, fails=True) as server:
        completions = server.openai.with_options(timeout=10).completions
        completions.create(model="", prompt="Once", max_tokens=2)
        switch.touch()
        with pytest.raises(openai.APIStatusError, match="cannot reach the other ranks"):
            completions.create(model="", prompt="Twice", max_tokens=2)
        assert server.process.wait(10) != 0


def test_a_rank_that_fails_alone_ends_the_job_under_a_lenient_launcher(tiny_model, tmp_path):
    lenient = [
        "--mca",
        "orte_abort_on_non_zero_status",
        0,
        "--mca",
        "orte_allowed_exit_without_sync",
        1,
    ]
    first, second = (
        [*FOVEAL, "run", model, *RUN] for model in (tiny_model, tmp_path / "absent.gguf")
    )
    result = launch(*lenient, "-n", 1, *first, ":", "-n", 1, *second, before=["timeout", 40])
    assert "foveal, rank 1:" in result.stderr
    assert result.returncode != 124, "the first rank waited for ever"
