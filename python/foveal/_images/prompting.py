"""Puts images into a rendered prompt."""

import functools
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass

from foveal import _native
from foveal._images.decoding import decode
from foveal._images.parts import Source, Unseen
from foveal._images.processors import PROCESSORS, TILE, Processor
from foveal._text.tokenizer import PromptTooLong, Tokenizer

# Of all the images of a conversation.
MOST_GIVEN_PIXELS = 2_000_000_000
MOST_RESIZED_PIXELS = 1 << 27

_RECENT_FILES = 16  # each turn of a chat brings its earlier images again


@dataclass(frozen=True)
class _Prepared:
    markup: list[str]
    """Before, between and after the tiles."""
    tiles: list[tuple[_native.Image, int]]
    """With their numbers of tokens."""
    given_pixels: int


def _whole_if_it_is(text: str) -> float:
    """Some editors save 2048 as 2048.0."""
    number = float(text)
    return int(number) if number.is_integer() else number


class ImagePrompter:
    def __init__(self, tokenizer: Tokenizer, settings: str, vocabulary: int) -> None:
        """`settings` are the engine's."""
        own = json.loads(settings, parse_float=_whole_if_it_is)
        kind = PROCESSORS[own["model_type"]]
        if tokenizer.token_id(kind.PLACEHOLDER) is None:
            raise Unseen(f"the model reads only text, since it has no token {kind.PLACEHOLDER}")
        self._tokenizer = tokenizer
        self.placeholder = kind.PLACEHOLDER
        self.markup = kind.PLACEHOLDER.join(kind.AROUND)
        """For a message in which the template writes none."""
        token = tokenizer.token_id(kind.TOKEN) or 0  # GGUF files may lack Gemma 3's
        self._token = token if token < vocabulary else 0
        self._token_size = own["token_size"]
        processor = kind(own["image_processor"], self._token_size, own["image_size"])
        self._prepare = functools.partial(_prepare, processor, self._token_size)
        self._prepare_file = functools.lru_cache(_RECENT_FILES)(self._prepare)

    def encode(
        self, text: str, sources: Sequence[Source], context: int
    ) -> tuple[list[int], dict[int, _native.Image]]:
        """The text has a placeholder for each source. Gives tokens, and tiles by their first."""
        pending, *texts = text.split(self.placeholder)
        if len(texts) != len(sources):
            raise ValueError(f"the chat template shows {len(texts)} of {len(sources)} images")
        tokens: list[int] = []
        tiles = {}
        given_pixels = image_tokens = 0
        for source, following in zip(sources, texts, strict=True):
            if len(tokens) > context:
                raise PromptTooLong(len(tokens), context, len(text))
            image = (self._prepare_file if isinstance(source, bytes) else self._prepare)(source)
            for markup, (tile, count) in zip(image.markup, image.tiles, strict=False):
                tokens += self._tokenizer.encode_rendered(pending + markup, context)
                tiles[len(tokens)], pending = tile, ""
                tokens += [self._token] * count
                image_tokens += count
            pending = image.markup[-1] + following
            given_pixels += image.given_pixels
            if (
                given_pixels > MOST_GIVEN_PIXELS
                or image_tokens * self._token_size**2 > MOST_RESIZED_PIXELS
            ):
                raise ValueError(
                    f"a conversation's images may have at most {MOST_GIVEN_PIXELS:,} pixels,"
                    f" and {MOST_RESIZED_PIXELS:,} once they are resized"
                )
        return tokens + self._tokenizer.encode_rendered(pending, context), tiles


def _prepare(processor: Processor, token_size: int, source: Source) -> _Prepared:
    image = decode(source)
    markup, tiles = processor.split(image)
    own = []
    for tile in tiles:
        pixels = tile.tobytes()
        native = _native.Image(*tile.size, pixels, hashlib.sha256(pixels).hexdigest())
        own.append((native, (tile.width // token_size) * (tile.height // token_size)))
    return _Prepared(markup.split(TILE), own, image.width * image.height)
