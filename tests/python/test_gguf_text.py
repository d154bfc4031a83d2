"""The tokenizers of GGUF files, against those that they were made from."""

import io
import json
from pydoc_data.topics import topics

import pytest
import sentencepiece
import transformers
from hypothesis import given
from hypothesis import strategies as st

import foveal
from checkpoints import random_model
from foveal._text.parser import Syntax, continuing
from gguf_files import write_gguf
from texts import chat_tokens, parse

SAMPLES = [
    "Grüße aus Köln! Привет, мир. 你好，世界。こんにちは 🙂👩‍🔬 नमस्ते مرحبا",  # noqa: RUF001
    "def f(x):\n\tif x >= 1234567:\r\n        return x**2  # it's 3.14\n\n\n",
    *(" " * count + "a" + " " * count + "b" + "\n " * count for count in (1, 2, 3, 17, 40)),
    topics["execmodel"][:3000],
]


def with_tokenizer(path, kind, tokens, types, **fields):
    def extra(writer):
        writer.add_tokenizer_model(kind)
        writer.add_token_list(tokens)
        writer.add_token_types(types)
        for name, value in fields.items():
            getattr(writer, f"add_{name}")(value)

    model = random_model(vocab_size=len(tokens), hidden_size=12)
    return foveal.LLM(write_gguf(model, path, extra=extra))


def test_byte_level_with_its_chat_template(default_model, tmp_path):
    original = transformers.AutoTokenizer.from_pretrained(default_model)
    definition = json.loads((default_model / "tokenizer.json").read_text())
    added = original.added_tokens_decoder
    llm = with_tokenizer(
        tmp_path / "model.gguf",
        "gpt2",
        original.convert_ids_to_tokens(range(len(original))),
        [3 if index in added else 1 for index in range(len(original))],
        tokenizer_pre="smollm",
        token_merges=definition["model"]["merges"],
        eos_token_id=original.eos_token_id,
        chat_template=original.chat_template,
    )
    folder = foveal.LLM(default_model)._model.tokenizer
    for text in SAMPLES:
        assert llm._model.tokenizer.encode(text) == folder.encode(text)
        assert llm._model.tokenizer.decode(folder.encode(text)) == text
    chat = [{"role": "user", "content": "Hi there"}]
    wanted = original.apply_chat_template(chat, add_generation_prompt=True).input_ids
    assert chat_tokens(llm._model.tokenizer, chat) == wanted
    assert original.eos_token_id in llm._model.end_tokens


@pytest.mark.parametrize("prefix", [True, False])
def test_sentence_piece(prefix, tmp_path):
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*SAMPLES[:2], *topics["specialnames"].splitlines()]),
        model_writer=trained,
        model_type="bpe",
        vocab_size=1500,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        add_dummy_prefix=prefix,
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    ids = range(len(original))
    ours = with_tokenizer(
        tmp_path / "model.gguf",
        "llama",
        [original.id_to_piece(index) for index in ids],
        [2, 3, 3, *(6 if original.is_byte(index) else 1 for index in ids[3:])],
        token_scores=[original.get_score(index) for index in ids],
        bos_token_id=1,
        add_space_prefix=prefix,
    )._model.tokenizer

    def check(text):
        assert ours.encode(text) == [1, *original.encode(text)]
        assert ours.decode(ours.encode(text)) == text
        assert parse(ours, Syntax(), text) == [("text", text)]
        # After byte tokens, a word keeps the space that the first of a text would lose.
        after = parse(ours, continuing(ours, ours.encode("世世")), text)
        assert after == [("text", " " * prefix + text)]

    for text in SAMPLES:
        check(text)
    given(st.text("the  \n*_-é世", min_size=1))(check)()


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        ("gpt2", {"tokenizer_pre": "viking"}, "pre-tokenizer 'viking' is not supported"),
        ("rwkv", {}, "tokenizer 'rwkv' is not supported"),
        ("gpt2", {"tokenizer_pre": "qwen2"}, "malformed.*merges"),
    ],
)
def test_other_tokenizer_is_refused_by_name(kind, fields, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        with_tokenizer(tmp_path / "model.gguf", kind, ["a", "b"], [1, 1], **fields)


def test_gemma4_has_bos_and_markers_whatever_its_file_says(tmp_path):
    marker = "<|tool_response>"
    tokens = ["<bos>", marker, "ab", *sorted({*"ab", *marker})]
    llm = with_tokenizer(
        tmp_path / "model.gguf",
        "gemma4",
        tokens,
        [3, 4] + [1] * (len(tokens) - 2),
        token_merges=["a b"],
        bos_token_id=0,
        add_bos_token=False,
        add_space_prefix=False,
        chat_template="{{ messages[0].content }}",
    )
    assert llm._model.tokenizer.encode(f"ab{marker}") == [0, 2, 1]
    spelled = chat_tokens(llm._model.tokenizer, [{"role": "user", "content": marker}])
    assert spelled == [tokens.index(letter) for letter in marker]
