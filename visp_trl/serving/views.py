"""The parts of the page that are our own HTML. The templates escape all that they are given."""

import base64
import io
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from visp_trl.data.images import load_image

_TEMPLATES = Environment(
    loader=PackageLoader("visp_trl.serving", "assets"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)


def render(name: str, **values: Any) -> str:
    return _TEMPLATES.get_template(f"{name}.html.jinja").render(**values)


def asset(name: str) -> str:
    return (files("visp_trl.serving") / "assets" / name).read_text(encoding="utf-8")


def preview(path: Path, side: int) -> str:
    """The picture as the model gets it, in an address that any browser shows."""
    picture, content = load_image(path), io.BytesIO()
    picture.thumbnail((side, side))
    picture.save(content, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
