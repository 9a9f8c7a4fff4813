"""The table of preference pairs that the page adds to, and the images kept beside it."""

import json
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from visp_trl.data.images import SUFFIXES
from visp_trl.data.tables.cells import MAX_CELL_LENGTH, is_blank, plain_spaces, trimmed, whole_characters
from visp_trl.data.tables.json_files import read_json_table
from visp_trl.data.tables.reading import read_text
from visp_trl.errors import UserError
from visp_trl.jobs.outputs import check_outputs
from visp_trl.storage import atomic, file_digest, json_lines

_PAIR = ("chosen", "rejected")


class FeedbackFile:
    """A JSON Lines table of rows with `chosen` and `rejected`. Making one checks the file, and creates nothing."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        if self.path.suffix.lower() != ".jsonl":
            raise UserError(f"--feedback writes JSON Lines. Name a .jsonl file, such as feedback.jsonl, not `{path}`.")
        self.images = self.path.with_name(f"{self.path.stem}_pictures")
        check_outputs([self.path], [self.images], inputs=(), flag="--feedback")
        if self.path.exists() and (text := read_text(self.path)).strip():
            self._check_lines(text)

    def check_fields(self, fields: Collection[str]) -> None:
        """Refuse a prompt whose fields clash with the table's columns."""
        if taken := [name for name in fields if name in (*_PAIR, "split")]:
            raise UserError(
                f"This model's prompt has a field `{taken[0]}`, which means something else in a table of preferences. "
                "Serve it without --feedback."
            )

    def add(self, row: Mapping[str, Any], chosen: str, rejected: str) -> None:
        """Append a preference pair, and keep a copy of the row's image if it has one."""
        line = self._line(row, chosen, rejected)
        with self._locked("saved"):
            if "image" in row:
                self._copy_image(Path(row["image"]))
            self._append(line)

    def remove(self, row: Mapping[str, Any], chosen: str, rejected: str) -> None:
        """Take back the last pair that `add` wrote for these arguments. The image stays, as other lines may name it."""
        line = self._line(row, chosen, rejected).rstrip()
        with self._locked("undone"):
            lines = self.path.read_bytes().splitlines(keepends=True)
            if not (equal := [index for index, stored in enumerate(lines) if stored.rstrip() == line]):
                raise UserError(f"Not undone, since {self.path.name} no longer has that pair as it was saved.")
            del lines[equal[-1]]
            with atomic(self.path.resolve()) as scratch:
                scratch.write_bytes(b"".join(lines))
                shutil.copymode(self.path, scratch)

    def _line(self, row: Mapping[str, Any], chosen: str, rejected: str) -> bytes:
        chosen, rejected = as_stored(chosen), as_stored(rejected)
        if not (chosen and rejected) or chosen == rejected:
            raise UserError("A pair needs two different comments, and neither may be empty.")
        cells = {name: cell for name, cell in row.items() if name != "target" or not is_blank(cell)}
        cells |= {"chosen": chosen, "rejected": rejected}
        if overlong := [name for name, cell in cells.items() if len(str(cell)) > MAX_CELL_LENGTH]:
            raise UserError(f"`{overlong[0]}` is over the limit of {MAX_CELL_LENGTH:,} characters. Shorten it.")
        if "image" in row:
            cells["image"] = f"{self.images.name}/{self._kept(Path(row['image'])).name}"
        return json_lines([cells]).encode()

    @contextmanager
    def _locked(self, outcome: str) -> Iterator[None]:
        try:
            self.images.mkdir(parents=True, exist_ok=True)
            with FileLock(self.images / ".lock"):  # two servers may share the file
                yield
        except OSError as error:
            raise UserError(f"Not {outcome}, since {self.path} cannot be written: {error.strerror}.") from None

    def _check_lines(self, text: str) -> None:
        advice = "Name another --feedback."
        for place, row in read_json_table(self.path, text):
            if missing := [name for name in _PAIR if name not in row]:
                raise UserError(f"{self.path} {place} has no `{missing[0]}`, so it is not a preference. {advice}")
            if not is_blank(row.get("split")):  # a table must have it in every row or in none
                raise UserError(f"{self.path} {place} has a `split`, which new lines would lack. {advice}")
        if not _is_object(text.strip().partition("\n")[0]):
            raise UserError(f"{self.path} is JSON, but not one object a line, so no line can be added. {advice}")

    def _kept(self, image: Path) -> Path:
        """Where an upload's bytes are stored, once however often it is used."""
        suffix = image.suffix.lower()
        return self.images / (file_digest(image) + (suffix if suffix in SUFFIXES else ""))

    def _copy_image(self, image: Path) -> None:
        kept = self._kept(image)
        if not kept.exists() or file_digest(kept) != file_digest(image):
            with atomic(kept) as scratch:
                shutil.copyfile(image, scratch)

    def _append(self, line: bytes) -> None:
        with self.path.open("a+b", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - 1, 0))
            if file.read(1) not in (b"", b"\n"):
                line = b"\n" + line
            try:
                while line:
                    line = line[file.write(line) :]
                os.fsync(file.fileno())
            except OSError:
                file.truncate(size)  # half a line would make the whole table unreadable
                raise


def as_stored(text: str) -> str:
    """Normalise typed text to what reading the table would give back."""
    return trimmed(plain_spaces(whole_characters(text)))


def _is_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except ValueError:
        return False
