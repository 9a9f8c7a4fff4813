"""A description that stands in for an image.

It is kept as a card: a PNG that shows the words, and holds them in its metadata. So splits, caches and reports treat it
as any image, while a vision-language model reads the words in place of the pixels.
"""

import random
import textwrap
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo

from visp_trl.data.images import DESCRIPTION
from visp_trl.storage import atomic, cache_dir, digest, file_digest

_SIZE, _TILES = 256, 8
_FOLDER = "descriptions"


def description_card(description: str) -> str:
    """The path of the description's card, which is drawn on first use."""
    path = cache_dir(_FOLDER) / f"{digest(description)[:16]}.png"
    if not path.exists():
        # Without a pattern of its own, every card would be the same image by its perceptual hash.
        shades = bytes(random.Random(description).choices((190, 250), k=_TILES**2))
        card = Image.frombytes("L", (_TILES, _TILES), shades).resize((_SIZE, _SIZE), Image.Resampling.NEAREST)
        ImageDraw.Draw(card).text((12, 12), textwrap.fill(description, 24), fill=0, font=ImageFont.load_default(18))
        metadata = PngInfo()
        metadata.add_itxt(DESCRIPTION, description)
        with atomic(path) as scratch:
            card.save(scratch, "PNG", pnginfo=metadata)
    return str(path)


def is_card(image: str) -> bool:
    return Path(image).parent.name == _FOLDER and Path(image).parent == cache_dir(_FOLDER)


def portable_digest(image: str) -> str:
    """Hash an image's file, but a card's description: its bytes depend on the Pillow that drew it."""
    return Path(image).stem if is_card(image) else file_digest(image)
