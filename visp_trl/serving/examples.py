"""Pictures to try, from the files that scikit-image installs."""

from importlib.resources import files
from pathlib import Path
from typing import NamedTuple


class Example(NamedTuple):
    file: str
    shows: str
    target: str
    credit: str

    @property
    def path(self) -> Path:
        return Path(str(files("skimage") / "data" / self.file))


EXAMPLES = (
    Example("coffee.png", "A cup of coffee", "the size of this coffee", "Rachel Michetti, CC0"),
    Example("chelsea.png", "A cat", "the cat's enthusiasm", "Stefan van der Walt, CC0"),
    Example("rocket.jpg", "A rocket", "another delayed launch", "SpaceX, public domain"),
)
