"""A description that stands in for an image.

It is kept as a card: a PNG that shows the words, and holds them in its metadata. So splits, caches and reports treat it
as any image, while a vision-language model reads the words in place of the pixels.
"""

import random
import textwrap

from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo

from visp_trl.data.images import DESCRIPTION
from visp_trl.storage import atomic, cache_dir, digest

_SIZE, _TILES = 256, 8


def description_card(description: str) -> str:
    """The path of the description's card, which is drawn on first use."""
    path = cache_dir("descriptions") / f"{digest(description)[:16]}.png"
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
