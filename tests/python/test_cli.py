import json

import pytest

from command import assert_refused, foveal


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


def test_info():
    facts = json.loads(foveal("info", "--json", "--threads", 3, FOVEAL_ISA="portable").stdout)
    assert (facts["instruction_set"], facts["threads"], facts["devices"]) == (
        "portable",
        3,
        ["cpu"],
    )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["-p", ""], ["prompt is empty"]),
        (["-p", "a" * 2000, "--raw"], ["2001", "1024"]),
        (["-f", "/no/such/file"], ["/no/such/file"]),
        (["-f", "-"], ["standard input", "UTF-8"]),
        (["--top-p", 2], ["top_p is 2"]),
        (["--threads", 0], ["threads is 0"]),
        (["--template-arg", "thinking"], ["NAME=VALUE"]),
    ],
)
def test_refusal_is_one_line(flags, words, tiny_model):
    assert_refused(foveal("run", tiny_model, *flags, stdin="hi".encode("utf-16")), *words)


def test_mistyped_folder(tmp_path):
    assert_refused(foveal("run", tmp_path / "absent"), "no model folder", "absent")
    assert_refused(foveal("run", tmp_path), "config.json", "No such file")
