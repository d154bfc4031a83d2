"""Between text or chat messages and token ids."""

import functools
import json
import re
import uuid
from collections.abc import Iterable, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

import jinja2
import tokenizers

from foveal import _native
from foveal._files import read_json, read_text
from foveal._text import gguf_tokenizer
from foveal._text.template import compile_template, render

_LONG_TEXT = 20_000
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
        translated = gguf_tokenizer.translate(metadata)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    except (LookupError, TypeError) as error:
        raise ValueError(f"{path}: its tokenizer is malformed: {error!r}") from None
    return None if translated is None else Tokenizer(path, json.dumps(translated[0]), translated[1])


class Tokenizer:
    def __init__(self, source: Path, definition: str, settings: Mapping[str, Any]) -> None:
        """The text of a tokenizer.json, and the contents of a tokenizer_config.json."""
        self._source = source
        self.definition = definition
        self._mark = uuid.uuid4().hex
        self._settings = settings
        self._tokenizer = self._build()
        self._named = {
            name: str(token.get("content") if isinstance(token, dict) else token)
            for name in _NAMED_TOKENS
            if (token := self._settings.get(name))
        }
        self.size: int = self._tokenizer.get_vocab_size()
        end = self._tokenizer.token_to_id(self._named.get("eos_token", ""))
        self.end_tokens: list[int] = [] if end is None else [end]

    def encode(self, text: str) -> list[int]:
        """Raw text, in which special tokens count as such, with one BOS if the model has any."""
        has_bos = "bos_token" in self._named and text.startswith(self._named["bos_token"])
        return _encode(self._tokenizer, text, add_special_tokens=not has_bos)

    def decode(self, token_ids: Sequence[int], shown: Set[int] = frozenset()) -> str:
        """Without the special tokens, except those that are `shown`."""
        if shown:
            token_ids = [t for t in token_ids if t in shown or t not in self._special_ids]
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=not shown))

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], arguments: Mapping[str, Any]
    ) -> list[int]:
        """Only the template can write special tokens: in a message, they stay text."""
        return self.encode_rendered(self.render_chat(messages, arguments))

    def render_chat(
        self, messages: Sequence[Mapping[str, Any]], arguments: Mapping[str, Any]
    ) -> str:
        if self.template is None:
            raise ValueError(f"{self._source} has no chat template, so it takes only raw prompts")
        return render(self.template, self.defuse(messages), self._named | self.defuse(arguments))

    def encode_rendered(self, text: str) -> list[int]:
        mark = self._mark
        if mark not in text:
            return _encode(self._tokenizer, text)
        token_ids = []
        for index, part in enumerate(self._special.split(text)):
            tokenizer = self._tokenizer if index % 2 else self._literal_tokenizer
            token_ids += _encode(tokenizer, part.replace(mark, ""))
        return token_ids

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
    def added_tokens(self) -> dict[str, int]:
        added = self._tokenizer.get_added_tokens_decoder()
        return {token.content: index for index, token in added.items()}

    @functools.cached_property
    def _special_ids(self) -> set[int]:
        added = self._tokenizer.get_added_tokens_decoder()
        return {index for index, token in added.items() if token.special}

    @functools.cached_property
    def _special(self) -> re.Pattern[str]:
        return any_of(text for text, t in self.added_tokens.items() if t in self._special_ids)

    @functools.cached_property
    def _literal_tokenizer(self) -> tokenizers.Tokenizer:
        tokenizer = self._build()
        tokenizer.encode_special_tokens = True
        return tokenizer

    def _build(self) -> tokenizers.Tokenizer:
        try:
            tokenizer = tokenizers.Tokenizer.from_str(self.definition)
        except Exception as error:  # the library raises no narrower type
            raise ValueError(f"{self._source} is not a valid tokenizer: {error}") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def defuse(self, value: Any) -> Any:
        """Breaks each special token in `value` with a mark, which encoding takes out again."""
        if isinstance(value, str):
            return self._special.sub(lambda found: found[0][0] + self._mark + found[0][1:], value)
        if isinstance(value, Mapping):
            return {self.defuse(key): self.defuse(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.defuse(item) for item in value]
        return value


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest, as one group."""
    choices = "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))
    return re.compile(f"({choices or '(?!)'})")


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
