"""The comments that a report has written so far, so that none is written twice."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from visp_trl.storage import DamagedFile, read_json, write_json


class Written:
    """Without a `path`, nothing is kept. What was kept under another `key` is from another model or other posts."""

    def __init__(self, path: Path | None = None, key: str = "") -> None:
        self.path, self.values = path, {"key": key}
        with suppress(DamagedFile):
            if path and path.exists() and (saved := read_json(path)).get("key") == key:
                self.values = saved

    def get(self, name: str, write: Callable[[], Any]) -> Any:
        if name not in self.values:
            self.values[name] = write()
            if self.path:
                write_json(self.path, self.values)
        return self.values[name]
