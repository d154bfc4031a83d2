"""How each family resizes an image and marks it up, as its processor in transformers does."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from PIL.Image import Image, Resampling

from foveal._scalars import integer

TILE = "{}"
"""In markup, where the tokens of the next tile go."""


class Processor:
    PLACEHOLDER: ClassVar[str]
    """The token that a chat template writes for an image."""
    AROUND: ClassVar = ("", "")
    """What else it writes."""
    TOKEN: ClassVar[str]
    """That each of the image's embeddings replaces."""
    RESAMPLING: ClassVar = Resampling.BICUBIC

    def __init__(self, settings: Mapping[str, Any], token_size: int, image_size: int) -> None:
        """Sizes are the sides, in pixels, of a token and of any tile that the tower demands."""
        sizes = settings.get("size")
        self._settings = {**(sizes if isinstance(sizes, Mapping) else {}), **settings}
        self._resampling = Resampling(self._setting("resample", self.RESAMPLING, 0, 5))
        self._token_size = token_size
        self._image_size = image_size

    def split(self, image: Image) -> tuple[str, list[Image]]:
        """The text that replaces the placeholder, and its tiles."""
        raise NotImplementedError

    def _setting(self, name: str, default: int, least: int = 1, most: int = 1 << 26) -> int:
        value = self._settings.get(name)
        return default if value is None else integer(f"the processor's {name}", value, least, most)

    def _resized(self, image: Image, width: int, height: int) -> Image:
        return image.resize((width, height), self._resampling)


class SmolVlm(Processor):
    """Tiles of an enlarged image, and then the whole as one more."""

    PLACEHOLDER = TOKEN = "<image>"
    RESAMPLING = Resampling.LANCZOS

    def split(self, image: Image) -> tuple[str, list[Image]]:
        side, fence = self._image_size, "<fake_token_around_image>"
        if self._settings.get("do_resize") is not False:
            longest = min(self._setting("longest_edge", 4 * side), 4096)
            image = self._resized(image, *_with_longest_side(image, longest, 2, least=1))
        markup, tiles = "", []
        if self._settings.get("do_image_splitting") is not False:
            longest = _round_up(min(max(image.size), 4096), side)
            image = self._resized(image, *_with_longest_side(image, longest, side, least=side))
            for row in range(image.height // side if longest > side else 0):
                for column in range(image.width // side):
                    left, top = column * side, row * side
                    tiles.append(image.crop((left, top, left + side, top + side)))
                    markup += f"{fence}<row_{row + 1}_col_{column + 1}>{TILE}"
                markup += "\n"
        markup += "\n" * bool(tiles) + f"{fence}<global-img>{TILE}{fence}"
        return markup, [*tiles, self._resized(image, side, side)]


class Qwen(Processor):
    """As near its own size as whole tokens and a range of areas allow."""

    PLACEHOLDER = TOKEN = "<|image_pad|>"
    AROUND = ("<|vision_start|>", "<|vision_end|>")

    def split(self, image: Image) -> tuple[str, list[Image]]:
        if max(image.size) > 200 * min(image.size):
            raise ValueError("with this model, an image may be at most 200 times as long as wide")
        step, area = self._token_size, image.width * image.height
        least = self._setting("min_pixels", self._setting("shortest_edge", 64 * step**2))
        most = self._setting("max_pixels", self._setting("longest_edge", 4096 * step**2))
        columns, rows = (round(side / step) for side in image.size)
        if columns * rows * step**2 > most:
            shrinking = math.sqrt(area / most)
            columns, rows = (max(math.floor(side / shrinking / step), 1) for side in image.size)
        elif columns * rows * step**2 < least:
            growth = math.sqrt(least / area)
            columns, rows = (math.ceil(side * growth / step) for side in image.size)
        return TILE, [self._resized(image, columns * step, rows * step)]


class Gemma3(Processor):
    PLACEHOLDER, TOKEN = "<start_of_image>", "<image_soft_token>"
    RESAMPLING = Resampling.BILINEAR

    def split(self, image: Image) -> tuple[str, list[Image]]:
        square = self._resized(image, self._image_size, self._image_size)
        return f"\n\n<start_of_image>{TILE}<end_of_image>\n\n", [square]


class Gemma4(Processor):
    """As large as a budget of tokens allows."""

    PLACEHOLDER = TOKEN = "<|image|>"

    def split(self, image: Image) -> tuple[str, list[Image]]:
        step, budget = self._token_size, self._setting("max_soft_tokens", 280, 1, 4096)
        growth = math.sqrt(budget * step**2 / (image.width * image.height))
        columns, rows = (math.floor(growth * side / step) for side in image.size)
        if not columns or not rows:
            length = min(max(image.size) // min(image.size), budget)
            columns, rows = (length, 1) if columns else (1, length)
        return f"<|image>{TILE}<image|>", [self._resized(image, columns * step, rows * step)]


PROCESSORS: Mapping[str, type[Processor]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), SmolVlm),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), Qwen),
    "gemma3": Gemma3,
    **dict.fromkeys(("gemma4", "gemma4_unified"), Gemma4),
}
"""By model_type."""


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _with_longest_side(image: Image, longest: int, multiple: int, least: int) -> tuple[int, int]:
    ratio = image.width / image.height
    other = int(longest / ratio) if ratio >= 1 else int(longest * ratio)
    other = max(_round_up(other, multiple), least)
    return (longest, other) if ratio >= 1 else (other, longest)
