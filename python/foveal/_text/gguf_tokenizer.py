"""The vocabulary in a GGUF file, as the tokenizer.json and the settings that it was made from."""

import base64
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
_KINDS = ("gpt2", "llama", "gemma4", "bert", "t5")
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


@dataclass(frozen=True)
class _ByteLevel:
    """What a file leaves to the name of its pre-tokenizer."""

    splits: tuple[str, ...]
    whole_words: bool = False  # a word that is a token needs no merges
    normalizer: str | None = None
    adds_bos: bool = False


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_EAST_ASIAN = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_CASED = (  # DeepSeek's list of letters is these, with a few gaps
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^"
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\ua7fa\uab30-\uab68"
    "\U00010570-\U000105bc\U00016e40-\U0001df2a]]"
)


def _words(digits: str, letters: str = r"\p{L}") -> str:
    others = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}|{others}|{_SPACES}"


def _cased_words(ending: str, digits: str) -> str:
    return (
        rf"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}|{digits}"
        rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
    )


_GPT4 = (_words(r"\p{N}{1,3}"),)
_PRE_TOKENIZERS = {  # by the names that llama.cpp's converter gives them
    "deepseek-coder": _ByteLevel((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EAST_ASIAN, r"\p{N}")),
    "deepseek-llm": _ByteLevel(
        (
            r"[\r\n]",
            rf"\s?{_CASED}+",
            "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+$",
            _EAST_ASIAN,
            r"\p{N}",
        )
    ),
    "deepseek-v3": _ByteLevel(
        (
            r"\p{N}{1,3}",
            "[\u4e00-\u9fa5\u3040-\u30ff]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
            rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
        )
    ),
    "dbrx smaug-bpe": _ByteLevel(_GPT4),
    "falcon": _ByteLevel((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "glm4 glm5": _ByteLevel(_GPT4, whole_words=True),
    "gpt-2 granite-docling phi-2 roberta-bpe": _ByteLevel((_GPT2,)),
    "gpt-4o llama4": _ByteLevel(
        (_cased_words(f"{_CONTRACTION}?", r"\p{N}{1,3}"),), whole_words=True
    ),
    "falcon3 lfm2 llama-bpe llama-v3 llama3": _ByteLevel(_GPT4, whole_words=True, adds_bos=True),
    "modern-bert mpt olmo": _ByteLevel((_GPT2,), normalizer="NFC"),
    "deepseek-r1-qwen qwen2": _ByteLevel((_words(r"\p{N}"),), normalizer="NFC"),
    "qwen35": _ByteLevel((_words(r"\p{N}", r"\p{L}\p{M}"),), normalizer="NFC"),
    "command-r refact smollm starcoder": _ByteLevel((r"\p{N}", _GPT2)),
    "pixtral tekken": _ByteLevel((_cased_words("", r"\p{N}"),), whole_words=True, adds_bos=True),
}
_BY_NAME = {name: scheme for names, scheme in _PRE_TOKENIZERS.items() for name in names.split()}
# Converters have marked these as ordinary text, which would let a message end a turn.
_MARKERS = re.compile(
    r"<\|(end|end_of_text|endoftext|eo[mt]_id|im_end|im_start|return|call)\|>|<(start|end)_of_turn>"
    r"|<(start|end)_of_image>|<\|image\|?>|<image\|>"
    r"|<eos>|<\|(turn|channel|tool|tool_call|tool_response)>"
    r'|<(turn|channel|tool|tool_call|tool_response)\|>|<\|"\|>'
)


def translate(metadata: Mapping[str, Any], source: str) -> tuple[Json, Json] | None:
    """None if the file has no vocabulary."""
    try:
        return _translate(metadata)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
    except (LookupError, TypeError) as error:
        raise ValueError(f"{source}: its tokenizer is malformed: {error!r}") from None


def _translate(metadata: Mapping[str, Any]) -> tuple[Json, Json] | None:
    fields = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    kind = fields.get("model", "none")
    if kind in ("none", "no_vocab"):
        return None
    if kind not in _KINDS:
        raise ValueError(
            f"the tokenizer {kind!r} is not supported; foveal reads {', '.join(_KINDS)}"
        )
    tokens: list[str] = fields["tokens"]
    types: list[int] = fields.get("token_type", [_NORMAL] * len(tokens))
    vocabulary: dict[str, int] = {}
    for index, (token, token_type) in enumerate(zip(tokens, types, strict=True)):
        if token_type != _UNUSED:
            vocabulary.setdefault(token, index)

    if kind in ("bert", "t5"):
        definition = _word_piece(fields, vocabulary, types) if kind == "bert" else _unigram(fields)
        adds_bos = True
    else:
        definition, adds_bos = (
            _byte_level(fields) if kind == "gpt2" else _sentence_piece(fields, vocabulary, types)
        )
        definition["model"] |= {"type": "BPE", "vocab": vocabulary}
    plain = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
    # The files do not say that Phi-3's markers swallow the space after them.
    strips = kind == "llama" and metadata.get("general.architecture") == "phi3"
    definition["added_tokens"] = [
        {
            "id": index,
            "content": token,
            "special": types[index] != _USER_DEFINED or bool(_MARKERS.fullmatch(token)),
            "rstrip": strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
            **plain,
        }
        for token, index in vocabulary.items()
        if types[index] in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]
    settings = {"chat_template": metadata.get("tokenizer.chat_template")}
    for ours, theirs in (("bos", "bos"), ("eos", "eos"), ("pad", "padding"), ("unk", "unknown")):
        if 0 <= (index := fields.get(f"{theirs}_token_id", -1)) < len(tokens):
            settings[f"{ours}_token"] = tokens[index]
    # Gemma 4 needs one, though its first files say otherwise.
    opens = (kind == "gemma4" or fields.get("add_bos_token", adds_bos)) and "bos_token" in settings
    opening = [fields["bos_token_id"]] if opens else []
    architecture = metadata.get("general.architecture")
    if architecture in ("bert", "nomic-bert", "modern-bert"):
        definition["post_processor"] = _as_for_bert(
            fields, architecture == "bert" and kind != "bert"
        )
    else:
        pools = architecture == "gemma-embedding" or f"{architecture}.pooling_type" in metadata
        closing = [fields["eos_token_id"]] if pools and fields.get("add_eos_token") else []
        if opening or closing:
            definition["post_processor"] = _template(opening, closing, [], 0)
    return definition, settings


def _byte_level(fields: Json) -> tuple[Json, bool]:
    name = fields.get("pre", "default")
    if name not in _BY_NAME:
        known = ", ".join(sorted(_BY_NAME))
        raise ValueError(f"the pre-tokenizer {name!r} is not supported; foveal has {known}")
    scheme = _BY_NAME[name]
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in scheme.splits
    ]
    to_bytes = {"type": "ByteLevel"} | dict.fromkeys(
        ("add_prefix_space", "trim_offsets", "use_regex"), False
    )
    definition = {
        "normalizer": scheme.normalizer and {"type": scheme.normalizer},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
        "decoder": to_bytes,
        "model": {"merges": fields["merges"], "ignore_merges": scheme.whole_words},
    }
    return definition, scheme.adds_bos


def _merges(scores: list[float], vocabulary: dict[str, int], types: list[int]) -> list[Any]:
    """It joins the pair whose token scores best; of those, the leftmost, which is the longest."""
    ranked = sorted(
        (-scores[index], -cut, index, token[:cut], token[cut:])
        for token, index in vocabulary.items()
        if types[index] == _NORMAL
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    )
    return [merge[3:] for merge in ranked]


def _sentence_piece(
    fields: Json, vocabulary: dict[str, int], types: list[int]
) -> tuple[Json, bool]:
    listed = fields["model"] == "gemma4"
    merges = fields["merges"] if listed else _merges(fields["scores"], vocabulary, types)
    normalizers: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if fields.get("add_space_prefix", True):
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    definition = {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"merges": merges, "byte_fallback": True},
    }
    return definition, True


def _word_piece(fields: Json, vocabulary: dict[str, int], types: list[int]) -> Json:
    """The converter marks the pieces that begin a word, where WordPiece marks the others."""
    pieces = {
        token if types[index] == _CONTROL else f"##{token}".removeprefix(f"##{_SPACE}"): index
        for token, index in vocabulary.items()
    }
    normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": True,
        "lowercase": fields.get("normalizer.lowercase", True),
        "strip_accents": fields.get("normalizer.strip_accents"),
    }
    model = {
        "type": "WordPiece",
        "vocab": pieces,
        "unk_token": fields["tokens"][fields.get("unknown_token_id", 100)],
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    }
    return {"normalizer": normalizer, "pre_tokenizer": {"type": "BertPreTokenizer"}, "model": model}


def _unigram(fields: Json) -> Json:
    table = base64.b64encode(bytes(each % 256 for each in fields.get("precompiled_charsmap", [])))
    scheme = "always" if fields.get("add_space_prefix", True) else "never"
    splits = [
        {"type": "WhitespaceSplit"},
        {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme},
    ]
    scored = list(zip(fields["tokens"], fields["scores"], strict=True))
    return {
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": table.decode()}
        if table
        else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splits},
        "model": {"type": "Unigram", "vocab": scored, "unk_id": fields.get("unknown_token_id", 3)},
    }


def _as_for_bert(fields: Json, is_roberta: bool) -> Json:
    """RoBERTa has two separators between the texts of a pair, and one type of token."""
    ids = {"bos_token_id": 101, "eos_token_id": 102} | fields
    first = ids.get("cls_token_id", ids["bos_token_id"])
    last = fields.get("seperator_token_id", ids["eos_token_id"])  # as the files spell it
    return _template([first], [last], [last] * is_roberta, int(not is_roberta))


def _template(opening: list[int], closing: list[int], between: list[int], second: int) -> Json:
    """`second` is the type of the tokens in the second text of a pair."""

    def special(tokens: list[int], kind: int) -> list[Json]:
        return [{"SpecialToken": {"id": str(token), "type_id": kind}} for token in tokens]

    single = [*special(opening, 0), {"Sequence": {"id": "A", "type_id": 0}}, *special(closing, 0)]
    rest = [{"Sequence": {"id": "B", "type_id": second}}, *special(closing, second)]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, *special(between, 0), *rest],
        "special_tokens": {
            str(token): {"id": str(token), "ids": [token], "tokens": [str(token)]}
            for token in opening + closing
        },
    }
