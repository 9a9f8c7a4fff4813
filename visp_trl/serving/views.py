"""The page's own HTML, scripts and images. The templates escape all that they are given."""

import base64
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from visp_trl.data.images import jpeg_thumbnail

_PREVIEW_SIDE = 640
_TEMPLATES = Environment(
    loader=PackageLoader("visp_trl.serving", "assets"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)


class ExampleImage(NamedTuple):
    """An image to try, from the files that scikit-image installs."""

    file: str
    shows: str
    target: str
    credit: str

    @property
    def path(self) -> Path:
        return Path(str(files("skimage") / "data" / self.file))


EXAMPLES = (
    ExampleImage("coffee.png", "A cup of coffee", "the size of this coffee", "Rachel Michetti, CC0"),
    ExampleImage("chelsea.png", "A cat", "the cat's enthusiasm", "Stefan van der Walt, CC0"),
    ExampleImage("rocket.jpg", "A rocket", "another delayed launch", "SpaceX, public domain"),
)


def render(name: str, **values: object) -> str:
    return _TEMPLATES.get_template(f"{name}.html.jinja").render(**values)


def asset(name: str) -> str:
    return (files("visp_trl.serving") / "assets" / name).read_text(encoding="utf-8")


def preview(path: str | Path) -> str:
    """A thumbnail of the image as the model gets it, as a data URL that any browser shows."""
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg_thumbnail(path, _PREVIEW_SIDE, quality=85)).decode()}"
