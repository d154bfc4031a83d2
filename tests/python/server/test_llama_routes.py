"""The routes of llama-server."""

import json

import transformers

from foveal._text.infill import infill_prompt
from scripted import write_scripted
from serving import serve
from texts import byte_tokenizer, spelled

MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]


def test_tokens_and_template_are_those_of_transformers(server, tiny_model):
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(tiny_model, eos_token="</s>")
    text = "é</s>"
    plain = reference.encode(text, add_special_tokens=False)
    assert server.json("/tokenize", {"content": text}) == {"tokens": plain}
    assert server.json("/tokenize", {"content": text, "add_special": True})[
        "tokens"
    ] == reference.encode(text)
    assert len(server.json("/tokenize", {"content": text, "parse_special": False})["tokens"]) == 6
    pieces = server.json("/tokenize", {"content": text, "with_pieces": True})["tokens"]
    assert [each["piece"] for each in pieces] == [[0xC3], [0xA9], "</s>"]
    assert server.json("/detokenize", {"tokens": plain}) == {"content": text}
    assert server.call("/detokenize", {"tokens": [10**6]}).status == 400

    chat = [{"role": "user", "content": text}]
    wanted = reference.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    assert server.json("/apply-template", {"messages": chat}) == {"prompt": wanted}
    properties = server.json("/props")
    assert properties["chat_template"] == reference.chat_template
    assert properties["default_generation_settings"]["n_ctx"] == 1024


def test_infill_prompt_keeps_the_latest_files_and_markers_in_code_stay_text():
    tokenizer = byte_tokenizer(special=MARKERS)
    files = [("old", "x" * 90), ("a.py", "1"), ("b.py", "2")]
    tokens = infill_prompt(tokenizer, "<|fim_middle|>", "end", 200, files)
    assert spelled(tokenizer, tokens) == (
        "<|file_sep|>a.py\n1\n<|file_sep|>b.py\n2\n<|file_sep|>current\n"
        "<|fim_prefix|><|fim_middle|><|fim_suffix|>end<|fim_middle|>"
    )
    assert tokens.count(tokenizer.added_tokens["<|fim_middle|>"]) == 1


def test_every_way_to_fill_the_middle(tmp_path):
    script = [" a + b", "<|file_sep|>", "another file"]
    with serve(write_scripted(tmp_path, script, MARKERS[:3])) as server:
        request = {"input_prefix": "ret", "prompt": "urn", "input_suffix": "\n", "n_indent": 4}
        whole = server.json("/infill", request)
        assert (whole["content"], whole["stop_type"], whole["tokens_evaluated"]) == (
            " a + b",
            "eos",
            10,
        )
        events = server.call("/infill", request | {"stream": True}).text.split("data: ")[1:]
        assert [(each["content"], each["stop"]) for each in map(json.loads, events)] == [
            (" a + b", False),
            ("", True),
        ]
        reply = server.openai.completions.create(model="", prompt="return", suffix="\n")
        assert (reply.choices[0].text, reply.usage.prompt_tokens) == (" a + b", 10)
        assert server.ollama.generate("any", "return", suffix="\n").response == " a + b"
