"""From a file's bytes to the pixels that a person sees."""

import io

from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from foveal._images.parts import Source

MOST_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP", "TIFF")
"""Pillow has more, but hands some to other programs."""


def decode(source: Source) -> Image.Image:
    """Upright, in RGB, and on white. Of several frames, the first."""
    try:
        image = (
            Image.open(io.BytesIO(source), "r", FORMATS) if isinstance(source, bytes) else source
        )
        if image.width * image.height <= MOST_PIXELS:
            return _in_rgb(ImageOps.exif_transpose(image))
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        pass
    except UnidentifiedImageError:
        raise ValueError(f"an image is damaged, or is none of {', '.join(FORMATS)}") from None
    except MemoryError:
        raise
    except Exception as error:  # each of Pillow's readers has its own types
        raise ValueError(f"an image is damaged: {error}") from None
    raise ValueError(f"an image may have at most {MOST_PIXELS:,} pixels")


def _in_rgb(image: Image.Image) -> Image.Image:
    if not image.width or not image.height:
        raise ValueError("it has no pixels")
    if image.mode.startswith("I"):  # 16 bits of grey, which converting would clip to white
        image = image.convert("I").point(lambda level: level / 257 + 0.5).convert("L")
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        screen = ImageCms.createProfile("sRGB")
        return (
            ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB") or image
        )
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image.convert("RGBA")
    paper = Image.new("RGB", image.size, "white")
    paper.paste(image, mask=image)
    return paper
