"""Hub ids with a subfolder and a revision: owner/name[/subfolder][@revision]."""

import re
from pathlib import Path
from typing import NamedTuple, Self

_PART = r"\w[\w.-]*"
_FOLDERS = rf"(?:/{_PART})"
_REPO = rf"(?P<repo>{_PART}(?:/{_PART})?)"
# The first is the Hub's own order, as in hf:// paths. In the second, a branch's name may hold a slash.
_FORMS = (
    re.compile(rf"{_REPO}@(?P<revision>refs/pr/\d+|{_PART})(?P<subfolder>{_FOLDERS}*)/?"),
    re.compile(rf"{_REPO}(?P<subfolder>{_FOLDERS}*)/?(?:@(?P<revision>{_PART}{_FOLDERS}*))?"),
)


class HubId(NamedTuple):
    repo: str
    subfolder: str = ""
    revision: str | None = None

    @classmethod
    def parse(cls, name: str | Path) -> Self | None:
        """Parse a Hub id, or return None for a path: any name that starts in a local folder, even if mistyped."""
        found = next(filter(None, (form.fullmatch(str(name)) for form in _FORMS)), None)
        if not found or Path(name).exists():
            return None
        if found["subfolder"] and Path(found["repo"]).parent.is_dir():
            return None
        return cls(found["repo"], found["subfolder"].strip("/"), found["revision"])

    def __str__(self) -> str:
        place = f"{self.repo}/{self.subfolder}".rstrip("/")
        return f"{place}@{self.revision}" if self.revision else place
