import json
import os
import select
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
import torch

from checkpoints import mean_divergence, random_model
from command import assert_refused, foveal
from families import family_model
from foveal import LLM, __version__, get_include
from gguf_files import write_gguf
from scripted import write_scripted


def test_run_gives_text_on_stdout_and_speed_on_stderr(tiny_model, llm):
    result = foveal(
        "run",
        tiny_model,
        "-p",
        "[b]hi",
        "-n",
        30,
        "--system",
        "Be brief.",
        "--temperature",
        1,
        "--seed",
        2,
        "--template-arg",
        "enable_thinking=False",
    )
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "[b]hi"}]
    wanted = llm.generate(
        messages,
        max_tokens=30,
        temperature=1,
        seed=2,
        template_arguments={"enable_thinking": False},
    )
    assert (result.returncode, result.stdout) == (0, wanted.text + "\n")
    assert all(words in result.stderr for words in ("context 1024", "tokens/s", "GB/s"))


def test_prompt_file_as_editors_save_it(tiny_model, llm, tmp_path):
    saved = "\ufeffcafé\r\nau lait\r\n".encode()
    (tmp_path / "prompt").write_bytes(saved)
    wanted = llm.generate("café\nau lait", max_tokens=20).text + "\n"
    for file in (tmp_path / "prompt", "-"):
        assert (
            foveal("run", tiny_model, "--raw", "-n", 20, "-f", file, stdin=saved).stdout == wanted
        )


def test_chat_keeps_its_history_until_cleared(tiny_model, llm):
    messages, replies = [], []
    for line in ("one", "two"):
        messages.append({"role": "user", "content": line})
        replies.append(llm.generate(messages, max_tokens=9).text)
        messages.append({"role": "assistant", "content": replies[-1]})
    result = foveal("chat", tiny_model, "-n", 9, stdin=b"one\n\ntwo\n/clear\none\n")
    assert result.stdout == "".join(f"{reply}\n" for reply in [*replies, replies[0]])


def test_pipes_are_utf8_whatever_the_code_page(tiny_model, llm):
    windows = {"PYTHONIOENCODING": "cp1252"}
    reply = llm.generate([{"role": "user", "content": "é模型"}], max_tokens=9).text
    result = foveal("chat", tiny_model, "-n", 9, stdin="é模型\r\n".encode("utf-8-sig"), **windows)
    assert result.stdout == f"{reply}\n"
    assert_refused(foveal("run", "./é模型", **windows), "é模型")


def test_bench(tiny_model):
    result = foveal(
        "bench",
        tiny_model,
        "--prompt",
        "8,600",
        "--generate",
        4,
        "--depth",
        "0,50",
        "--batch",
        2,
        "--json",
    )
    rows = json.loads(result.stdout)
    assert [(row["test"], row["tokens"], row["depth"], row["batch"]) for row in rows] == [
        ("prefill", 8, 0, 2),
        ("prefill", 600, 0, 2),
        ("decode", 4, 0, 2),
        ("decode", 4, 50, 2),
    ]
    assert all(row["tokens_per_second"] > 0 and row["share_of_limit"] > 0 for row in rows)


def test_bench_counts_the_steps_that_fit_the_context(tiny_model):
    flags = ("--context", 100, "--prompt", 0, "--depth", 90, "--generate", 10, "--json")
    (row,) = json.loads(foveal("bench", tiny_model, *flags).stdout)
    assert (row["tokens"], row["depth"]) == (9, 90)


def test_bench_profile_names_the_ops(tiny_model):
    result = foveal("bench", tiny_model, "--prompt", 8, "--generate", 2, "--repeat", 1, "--profile")
    assert all(
        result.stdout.count(f"  {op} ") >= 2 for op in ("attention", "gate and up", "logits")
    )
    assert result.stdout.count("% on 64 cores") == 2


def test_bench_projects_that_a_tiny_model_cannot_fill_many_cores(tiny_model):
    flags = ("--prompt", 0, "--generate", 2, "--repeat", 1, "--profile", "--json")
    (row,) = json.loads(foveal("bench", tiny_model, *flags).stdout)
    assert [each["cores"] for each in row["projections"]] == [16, 64]
    assert all(0 < each["efficiency"] < 0.5 for each in row["projections"])
    largest = {op["name"]: op["largest_item_seconds"] for op in row["profile"]}
    assert largest["gate and up"] > 0


def test_perplexity_and_divergence(tiny_model, llm):
    text = "Some text, in more than one step and more than one window. " * 7
    flags = ("--window", 300, "--reference", tiny_model, "--kv-dtype", "int8", "--json")
    facts = json.loads(
        foveal("perplexity", tiny_model, "-f", "-", *flags, stdin=text.encode()).stdout
    )
    opening, *tokens = llm._model.tokenizer.encode(text)
    windows = [[opening, *tokens[:298]], [opening, *tokens[299:-1]]]
    exact, narrow = (
        torch.cat([torch.from_numpy(model.logits(window)) for window in windows])
        for model in (llm, LLM(tiny_model, kv_dtype="int8"))
    )
    assert facts["tokens"] == len(tokens)
    for name, logits in (("perplexity", narrow), ("reference_perplexity", exact)):
        wanted = torch.nn.functional.cross_entropy(logits, torch.tensor(tokens)).exp()
        assert facts[name] == pytest.approx(float(wanted), rel=1e-4)
    assert facts["mean_kl"] == pytest.approx(mean_divergence(exact, narrow), rel=1e-2)


def test_passkey_is_found_unless_the_ring_has_lost_it(default_model):
    flags = ("--tokens", 400, "--position", "20,95", "--ring", 200, "--json")
    rows = json.loads(foveal("passkey", default_model, *flags).stdout)
    assert [row["found"] for row in rows] == [False, True]
    assert all(330 < row["tokens"] < 400 for row in rows)


def test_info_counts_only_the_routed_experts(tmp_path):
    model = family_model("qwen3_moe", head_dim=16, hidden_size=128, moe_intermediate_size=64)
    model.save_pretrained(tmp_path)
    facts = json.loads(foveal("info", tmp_path, "--context", 128, "--json").stdout)
    expert = 3 * 3 * 128 * 64 * 4
    embedding = 320 * 128 * 4  # in whole panels
    assert (facts["parameters"], facts["expert_bytes"]) == (model.num_parameters(), 6 * expert)
    assert facts["active_bytes_per_token"] == facts["weight_bytes"] - 4 * expert - embedding
    assert facts["memory_bytes"] > facts["weight_bytes"] + facts["cache_bytes"]


def test_info():
    facts = json.loads(foveal("info", "--json", "--threads", 3, FOVEAL_ISA="portable").stdout)
    assert (facts["instruction_set"], facts["threads"]) == ("portable", 3)
    assert facts["devices"][0] == "cpu"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["-p", ""], ["prompt is empty"]),
        (["-p", "a" * 2000, "--raw"], ["2001", "1024"]),
        (["-f", "/no/such/file"], ["/no/such/file"]),
        (["-f", "-"], ["standard input", "UTF-8"]),
        (["-p", "two", "words"], ["second prompt"]),
        (["-p", "a", "--top-p", 2], ["top_p is 2"]),
        (["-p", "a", "--threads", 0], ["threads is 0"]),
        (["--template-arg", "thinking"], ["NAME=VALUE"]),
    ],
)
def test_refusal_is_one_line(flags, words, tiny_model):
    assert_refused(foveal("run", tiny_model, *flags, stdin="hi".encode("utf-16")), *words)


def test_mistyped_folder(tmp_path):
    assert_refused(foveal("run", tmp_path / "absent"), "no model folder", "absent")
    assert_refused(foveal("run", r"models\absent"), "no model folder")
    assert_refused(foveal("run", tmp_path), "config.json", "No such file")


def test_several_ranks_need_a_build_with_mpi(tiny_model):
    result = foveal("run", tiny_model, "-n", 1, PMI_SIZE="2", PMI_RANK="0")
    if "split among" in result.stderr:
        pytest.skip("this build has MPI")
    assert_refused(result, "rank 0", "FOVEAL_MPI=ON")


def test_prompt_from_words_files_and_pipe_in_llama_cpps_spellings(tiny_model, llm, tmp_path):
    (tmp_path / "a").write_text("one\n")
    (tmp_path / "b").write_text("two\n")
    wanted = llm.generate("one\n\ntwo\n\nand so", max_tokens=20).text + "\n"
    flags = ("--raw", "--temp", 0, "-t", 1, "--cache-bytes", "1.5M")
    files = ("-f", tmp_path / "a", "-f", tmp_path / "b")
    piped = foveal(
        "run", "-m", tiny_model, "and", "so", "-c", "1k", "-n", 20, *flags, stdin=b"one\n\ntwo\n"
    )
    assert (piped.stdout, "unread" in piped.stderr) == (wanted, False)
    assert "context 1024" in piped.stderr
    unread = foveal(
        "run", tiny_model, *files, "-p", "and so", "-c", 37, "-n", -1, *flags, stdin=b"x"
    )
    assert (unread.stdout, "-f - reads it" in unread.stderr) == (wanted, True)


def test_version():
    assert foveal("--version").stdout == f"foveal {__version__}\n"


def test_cmake_dir_and_headers():
    assert Path(foveal("--cmake-dir").stdout.strip(), "fovealConfig.cmake").is_file()
    assert Path(get_include(), "foveal/engine.h").is_file()


def test_a_file_goes_by_its_own_quantization_and_is_not_quantized_again(folder):
    path = folder / "tiny-UD-Q8_K_XL.gguf"
    q8_0 = gguf.GGMLQuantizationType.Q8_0
    write_gguf(
        random_model(hidden_size=96, intermediate_size=64, head_dim=16),
        path,
        lambda _, values: (gguf.quantize(values, q8_0), q8_0) if values.ndim == 2 else None,
    )
    result = foveal("info", path, "--quantize", "q4_k", XDG_RUNTIME_DIR="")
    assert "quantization: UD-Q8_K_XL" in result.stdout
    (line,) = result.stderr.splitlines()
    assert "quantize did nothing" in line
    assert not foveal("info", folder, "--quantize", "q8_0").stderr


def test_chat_on_a_terminal(tmp_path):
    model = write_scripted(tmp_path / "model", ["Fine."])
    ours, theirs = os.openpty()
    environment = {"XDG_CONFIG_HOME": str(tmp_path), "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    command = [sys.executable, "-m", "foveal", "chat", model]
    process = subprocess.Popen(
        command, stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | environment
    )
    os.close(theirs)

    def press(keys):
        """Gives what is shown until the next prompt, which turns on bracketed paste."""
        os.write(ours, keys)
        shown = b""
        while b"\x1b[?2004h" not in shown:
            assert select.select([ours], [], [], 60)[0], shown
            shown += os.read(ours, 4096)
        return shown.decode(errors="replace")

    try:
        press(b"")
        assert "/clear" in press(b"/help\r")
        assert "no command" in press(b"/nonsense\r")
        assert "Fine." not in press(b"half a line\x03")
        # The template adds one token to the text.
        assert "prefill: 4 tokens" in press(b'"""a\rb"""\r')
        press(b"/clear\r")
        assert "prefill: 6 tokens" in press(b"ab\x1b\rcd\r")
        os.write(ours, b"/bye\r")
        assert process.wait(60) == 0
    finally:
        process.kill()
        process.wait()
        os.close(ours)
    history = tmp_path / "foveal" / "history"
    assert "+ab\n+cd\n" in history.read_text()
    assert history.stat().st_mode & 0o077 == 0


def test_run_has_written_its_prompt_when_it_exits(tiny_model, tmp_path):
    flags = ("--raw", "-n", 1, "--cache-dir", tmp_path)
    first, again = (foveal("run", tiny_model, "a" * 999, *flags) for _ in range(2))
    assert (again.stdout, "40 tokens after 960 cached" in again.stderr) == (first.stdout, True)
