"""Between text or chat messages and token ids."""

import functools
import json
import re
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import tokenizers

from foveal import _gguf_tokenizer, _native
from foveal._files import read_json, read_text
from foveal._template import compile_template, render

_NAMED_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")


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
    if (folder / "chat_template.jinja").exists():
        settings["chat_template"] = read_text(folder / "chat_template.jinja")
    return Tokenizer(path, read_text(path), settings)


def _from_gguf(path: Path) -> "Tokenizer | None":
    metadata = json.loads(_native.gguf_metadata(path))
    try:
        translated = _gguf_tokenizer.translate(metadata)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    except (LookupError, TypeError) as error:
        raise ValueError(f"{path}: its tokenizer is malformed: {error!r}") from None
    return None if translated is None else Tokenizer(path, json.dumps(translated[0]), translated[1])


class Tokenizer:
    def __init__(self, source: Path, definition: str, settings: Mapping[str, Any]) -> None:
        """The text of a tokenizer.json, and the contents of a tokenizer_config.json."""
        self._source = source
        self._definition = definition
        self._settings = settings
        self._tokenizer = self._build()
        self._named = {
            name: str(token.get("content") if isinstance(token, dict) else token)
            for name in _NAMED_TOKENS
            if (token := self._settings.get(name))
        }
        end = self._tokenizer.token_to_id(self._named.get("eos_token", ""))
        self.end_tokens: list[int] = [] if end is None else [end]

    def encode(self, text: str) -> list[int]:
        """Raw text, in which special tokens count as such, with one BOS if the model has any."""
        has_bos = "bos_token" in self._named and text.startswith(self._named["bos_token"])
        return _encode(self._tokenizer, text, add_special_tokens=not has_bos)

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=True))

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], arguments: Mapping[str, Any]
    ) -> list[int]:
        """Only the template can write special tokens: in a message, they stay text."""
        if self.template is None:
            raise ValueError(f"{self._source} has no chat template, so it takes only raw prompts")
        mark = uuid.uuid4().hex
        text = render(self.template, self._defuse(messages, mark), {**self._named, **arguments})
        if mark not in text:
            return _encode(self._tokenizer, text)
        token_ids = []
        for index, part in enumerate(self._special.split(text)):
            tokenizer = self._tokenizer if index % 2 else self._literal_tokenizer
            token_ids += _encode(tokenizer, part.replace(mark, ""))
        return token_ids

    @functools.cached_property
    def template(self) -> jinja2.Template | None:
        source = self._settings.get("chat_template")
        if isinstance(source, list):
            named = (entry for entry in source if isinstance(entry, dict))
            source = {entry.get("name"): entry.get("template") for entry in named}.get("default")
        return compile_template(source) if isinstance(source, str) else None

    @functools.cached_property
    def _special(self) -> re.Pattern[str]:
        added = self._tokenizer.get_added_tokens_decoder().values()
        texts = sorted((token.content for token in added if token.special), key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, texts)) or '(?!)'})")

    @functools.cached_property
    def _literal_tokenizer(self) -> tokenizers.Tokenizer:
        tokenizer = self._build()
        tokenizer.encode_special_tokens = True
        return tokenizer

    def _build(self) -> tokenizers.Tokenizer:
        try:
            tokenizer = tokenizers.Tokenizer.from_str(self._definition)
        except Exception as error:  # the library raises no narrower type
            raise ValueError(f"{self._source} is not a valid tokenizer: {error}") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def _defuse(self, value: Any, mark: str) -> Any:
        """Breaks each special token in `value` by putting `mark` inside it."""
        if isinstance(value, str):
            return self._special.sub(lambda found: found[0][0] + mark + found[0][1:], value)
        if isinstance(value, Mapping):
            return {
                self._defuse(key, mark): self._defuse(item, mark) for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self._defuse(item, mark) for item in value]
        return value


def _encode(
    tokenizer: tokenizers.Tokenizer, text: str, add_special_tokens: bool = False
) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the prompt is not valid Unicode at character {error.start}") from None
    return list(tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)
