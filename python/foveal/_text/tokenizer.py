"""Between text and token ids."""

import dataclasses
import functools
import itertools
import json
import re
import uuid
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import jinja2
import tokenizers

from foveal import _native
from foveal._files import read_json, read_text
from foveal._text import gguf_tokenizer
from foveal._text.template import compile_template, render

T = TypeVar("T")

_LONG_TEXT = 20_000
_SLICE = 1 << 16  # characters of a long text that are counted at a time
_TOKENS_PER_CUT = 16  # more than cutting a text in two adds
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_NAMED_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")


class PromptTooLong(ValueError):
    def __init__(self, tokens: int, context: int, characters: int | None = None) -> None:
        """With `characters`, the tokens are only as many as were counted."""
        size = f"{characters} characters and over {context}" if characters else tokens
        super().__init__(f"the prompt has {size} tokens, but the context holds only {context}")
        self.tokens, self.context, self.characters = tokens, context, characters


def load_tokenizer(model: Path) -> "Tokenizer | None":
    """Of a folder or a GGUF file, if it has one."""
    return _from_folder(model) if model.is_dir() else _from_gguf(model)


def _from_folder(folder: Path) -> "Tokenizer | None":
    path = folder / "tokenizer.json"
    if not path.exists():
        return None
    settings: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        if (folder / name).exists():
            settings |= {k: v for k, v in read_json(folder / name).items() if v is not None}
    if "chat_template" not in settings and (folder / "chat_template.json").exists():
        settings |= read_json(folder / "chat_template.json")  # a processor's
    if (folder / "chat_template.jinja").exists():
        settings["chat_template"] = read_text(folder / "chat_template.jinja")
    return Tokenizer(path, read_text(path), settings)


def _from_gguf(path: Path) -> "Tokenizer | None":
    translated = gguf_tokenizer.translate(json.loads(_native.gguf_metadata(path)), str(path))
    return None if translated is None else Tokenizer(path, json.dumps(translated[0]), translated[1])


class Tokenizer:
    def __init__(self, source: Path, definition: str, settings: Mapping[str, Any]) -> None:
        """The text of a tokenizer.json, and the contents of a tokenizer_config.json."""
        self._source = source
        self.definition = definition
        self._mark = uuid.uuid4().hex
        self._settings = settings
        self._tokenizer = self.copy()
        self.named_tokens = {
            name: str(token.get("content") if isinstance(token, dict) else token)
            for name in _NAMED_TOKENS
            if (token := self._settings.get(name))
        }
        self.size: int = self._tokenizer.get_vocab_size()
        end = self._tokenizer.token_to_id(self.named_tokens.get("eos_token", ""))
        self.end_tokens: list[int] = [] if end is None else [end]
        added = self._tokenizer.get_added_tokens_decoder()
        self.added_tokens: dict[str, int] = {token.content: i for i, token in added.items()}
        self.special_ids = {index for index, token in added.items() if token.special}
        self._bytes: dict[int, bytes] = {}

    def encode(self, text: str, context: int | None = None) -> list[int]:
        """Raw text, in which special tokens count as such, with one BOS if the model has any."""
        self.check_length(text, context)
        has_bos = "bos_token" in self.named_tokens and text.startswith(
            self.named_tokens["bos_token"]
        )
        return _encode(self._tokenizer, text, add_special_tokens=not has_bos)

    def encode_literally(self, text: str) -> list[int]:
        """With no special tokens, whatever it spells."""
        return _encode(self._literal_tokenizer, text)

    def token_id(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)

    @property
    def stated_length(self) -> int | None:
        """transformers writes 1e30 for none."""
        length = self._settings.get("model_max_length")
        return int(length) if isinstance(length, int | float) and 0 < length < 2**31 else None

    def check_length(self, text: str, context: int | None) -> None:
        """Refuses a long text that cannot fit, having tokenized little more than does.

        One of up to four characters for each token of the context is cheap enough to take whole.
        """
        if context is None or len(text) <= min(max(_SLICE, 4 * context), 16 * _SLICE):
            return
        tokens = 0
        for start in range(0, len(text), _SLICE):
            tokens += len(_encode(self._tokenizer, text[start : start + _SLICE])) - _TOKENS_PER_CUT
            if tokens > context:
                raise PromptTooLong(tokens, context, len(text))

    def check_vocabulary_of_draft(self, draft: "Tokenizer") -> None:
        """Padding and added tokens may differ, and GGUF spells a few tokens in its own way."""
        added = {*self.added_tokens.values(), *draft.added_tokens.values()}
        common = [index for index in range(min(self.size, draft.size)) if index not in added]
        own, other = self._tokenizer.id_to_token, draft._tokenizer.id_to_token
        differing = [index for index in common if own(index) != other(index)]
        if 100 * len(differing) > len(common):
            first = differing[0]
            raise ValueError(
                f"the draft model {draft._source} has another vocabulary: its token {first} is"
                f" {other(first)!r}, where the model's is {own(first)!r}"
            )

    def decode(self, token_ids: Sequence[int]) -> str:
        """Without the special tokens."""
        return str(self._tokenizer.decode(token_ids))

    def spell_out(self, token_ids: Sequence[int]) -> str:
        """With the special tokens."""
        if unknown := [token for token in token_ids if not 0 <= token < self.size]:
            raise ValueError(f"token {unknown[0]} is outside the vocabulary of {self.size}")
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=False))

    def bytes_of(self, token: int) -> bytes:
        """As it stands within a text."""
        if token not in self._bytes:
            self._bytes[token] = self._spell(token)
        return self._bytes[token]

    def _spell(self, token: int) -> bytes:
        piece: str = self._tokenizer.id_to_token(token) or ""
        if token in self.special_ids:
            return piece.encode()
        if "ByteLevel" in self._decoders and set(piece) <= _byte_level().keys():
            return bytes(map(_byte_level().__getitem__, piece))
        if "ByteFallback" in self._decoders and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        # The second of two, since the first of a text may lose its space.
        return self.decode([token, token])[len(self.decode([token])) :].encode()

    @functools.cached_property
    def _decoders(self) -> str:
        decoder = self._tokenizer.decoder
        return "" if decoder is None else str(decoder.__getstate__())

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        if self.template is None:
            raise ValueError(f"{self._source} has no chat template, so it takes only raw prompts")
        return render(self.template, messages, {**self.named_tokens, **variables})

    def encode_rendered(self, text: str, context: int | None = None) -> list[int]:
        """Special tokens that were defused stay text."""
        mark = self._mark
        self.check_length(self.restore(text), context)
        if mark not in text:
            return _encode(self._tokenizer, text)
        token_ids = []
        for index, part in enumerate(self.special_pattern.split(text)):
            tokenizer = self._tokenizer if index % 2 else self._literal_tokenizer
            token_ids += _encode(tokenizer, part.replace(mark, ""))
        return token_ids

    def use_template(self, source: str) -> None:
        self.template_source, self.template = source, compile_template(source)

    @functools.cached_property
    def template_source(self) -> str | None:
        source = self._settings.get("chat_template")
        if isinstance(source, list):
            named = (entry for entry in source if isinstance(entry, dict))
            source = {entry.get("name"): entry.get("template") for entry in named}.get("default")
        return source if isinstance(source, str) else None

    @functools.cached_property
    def template(self) -> jinja2.Template | None:
        return None if self.template_source is None else compile_template(self.template_source)

    @functools.cached_property
    def special_pattern(self) -> re.Pattern[str]:
        return any_of(text for text, t in self.added_tokens.items() if t in self.special_ids)

    @functools.cached_property
    def marker_pattern(self) -> re.Pattern[str]:
        """Also added tokens such as <think>, which no text in a grammar stands for."""
        return any_of(
            text
            for text, token in self.added_tokens.items()
            if token in self.special_ids or (text.startswith("<") and text.endswith(">"))
        )

    @functools.cached_property
    def _literal_tokenizer(self) -> tokenizers.Tokenizer:
        tokenizer = self.copy()
        tokenizer.encode_special_tokens = True
        return tokenizer

    def copy(self) -> tokenizers.Tokenizer:
        try:
            tokenizer = tokenizers.Tokenizer.from_str(self.definition)
        except Exception as error:  # the library raises no narrower type
            raise ValueError(f"{self._source} is not a valid tokenizer: {error}") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def defuse(self, value: T) -> T:
        """Breaks each special token in `value` with a mark, which encoding takes out again."""
        return cast(T, self._defuse(value))

    def restore(self, defused: str) -> str:
        return defused.replace(self._mark, "")

    def _defuse(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.special_pattern.sub(lambda it: it[0][0] + self._mark + it[0][1:], value)
        if isinstance(value, Mapping):
            return {self._defuse(key): self._defuse(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._defuse(item) for item in value]
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return dataclasses.replace(value, **self._defuse(vars(value)))
        return value


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest, as one group. It is a trie, so that many texts cost as much as few."""

    def branches(tails: list[str]) -> str:
        if len(tails) == 1:
            return re.escape(tails[0])
        groups = itertools.groupby(filter(None, tails), lambda tail: tail[0])
        ways = [re.escape(head) + branches([each[1:] for each in own]) for head, own in groups]
        return f"(?:{'|'.join(ways)}){'?' * ('' in tails)}"

    ordered = sorted(set(filter(None, texts)))
    return re.compile(f"({branches(ordered) if ordered else '(?!)'})")


@functools.cache
def _byte_level() -> dict[str, int]:
    """GPT-2's spelling: a printable byte is itself, and the others follow from U+0100 on."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    printable = [ord(letter) for letter in alphabet if ord(letter) < 256]
    return dict(zip(alphabet, printable + sorted({*range(256)} - {*printable}), strict=True))


def _encode(
    tokenizer: tokenizers.Tokenizer, text: str, add_special_tokens: bool = False
) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the prompt is not valid Unicode at character {error.start}") from None
    if len(text) > _LONG_TEXT:  # only a batch lets other threads run meanwhile
        return list(tokenizer.encode_batch_fast([text], False, add_special_tokens)[0].ids)
    return list(tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)
