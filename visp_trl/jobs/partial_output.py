"""A JSON Lines output that is written as the work goes, and taken up again after a stop or a kill."""

import json
import logging
import os
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from tqdm.auto import tqdm

from visp_trl.errors import UserError
from visp_trl.storage import STAMP, DamagedFile, digest, json_lines, read_json, write_json, writing

logger = logging.getLogger(__name__)

# A result can depend on the rows beside it, so a resumed job must meet the same parts: they are never cut by time.
PART_SIZE = 64
_SECONDS_BETWEEN_SYNCS = 1

Work = Callable[[slice, int], list[dict[str, Any]]]
"""From the places of some rows and the job's seed, a line with an `id` for each."""


def parts(count: int, size: int, done: int = 0) -> Iterator[slice]:
    with tqdm(total=count, initial=done, unit="row", delay=2) as progress:
        for start in range(done, count, size):
            yield slice(start, start + size)
            progress.update(min(size, count - start))


class PartialOutput:
    """Lines go to `OUTPUT.partial`, which becomes the output once it is whole."""

    def __init__(self, output: Path, overwrite: bool) -> None:
        self.output, self.overwrite = output, overwrite
        self._lines = output.parent / f"{output.name}.partial"
        self._record, self._lock = (output.parent / f".{output.name}.{kind}" for kind in ("job", "lock"))
        self.files = (output, self._lines, self._record, self._lock)

    def refuse_finished(self) -> None:
        if self.output.exists() and not self.overwrite:
            raise UserError(f"{self.output} exists. Name a new file, or pass --overwrite.")

    def write(
        self, ids: Sequence[str], job: Mapping[str, object], work: Work, size: int, seed: int | None = None
    ) -> None:
        """`size` rows at a time. `job` names all that the lines depend on. A drawn seed is kept for a resume."""
        facts = {name: digest(value) for name, value in {**job, "--seed": seed}.items()}
        with self._locked():
            self.refuse_finished()
            if record := self._matching_record(facts):
                done = self._keep_whole_parts(ids, size)
                logger.info("Going on after row %d of %d, from %s.", done, len(ids), self._lines)
            else:
                done, record = 0, {**STAMP, "facts": facts, "seed": secrets.randbits(32) if seed is None else seed}
                self._lines.unlink(missing_ok=True)
                write_json(self._record, record)
            self._append(work(part, record["seed"]) for part in parts(len(ids), size, done))
            self._lines.replace(self.output)
            self._record.unlink()

    def _matching_record(self, facts: Mapping[str, str]) -> dict[str, Any] | None:
        """None if the job starts from its first row."""
        if not self._lines.exists():
            return None
        try:
            record = read_json(self._record)
            changed = [name for name in {**record["facts"], **facts} if record["facts"].get(name) != facts.get(name)]
            if not changed:
                return record
            cause = f"it was started with a difference in {', '.join(changed)}"
        except (FileNotFoundError, DamagedFile):
            cause = f"its record, {self._record.name}, is missing or damaged"
        if not self.overwrite:
            raise UserError(
                f"Cannot go on from {self._lines}: {cause}. Name another --output, or pass --overwrite to start again."
            )
        logger.warning("Starting %s again: %s.", self._lines, cause)
        return None

    def _keep_whole_parts(self, ids: Sequence[str], size: int) -> int:
        """Cut off what a kill left half written, and count the rows before it."""
        done = kept = read = 0
        with self._lines.open("rb+") as file:
            for count, (line, row_id) in enumerate(zip(file, ids, strict=False), 1):
                if not _is_whole(line, row_id):
                    break
                read += len(line)
                if count % size == 0:
                    done, kept = count, read
            file.truncate(kept)
        return done

    def _append(self, finished: Iterable[list[dict[str, Any]]]) -> None:
        """Each part outlives a kill. Waiting for the disk, against a power cut, would cost more than a quick part."""
        synced = time.monotonic()
        for lines in finished:
            with writing(self._lines), self._lines.open("ab") as file:
                file.write(json_lines(lines).encode())
            if time.monotonic() - synced > _SECONDS_BETWEEN_SYNCS:
                self._sync()
                synced = time.monotonic()
        self._sync()

    def _sync(self) -> None:
        with writing(self._lines), self._lines.open("ab") as file:
            os.fsync(file.fileno())

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self.output.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self._lock).acquire(blocking=False)
        except Timeout:
            raise UserError(f"Another command is writing {self.output}. Wait, or name another --output.") from None
        with lock:
            try:
                yield
            finally:
                with suppress(OSError):  # Windows removes it on release, and not before
                    self._lock.unlink()


def _is_whole(line: bytes, row_id: str) -> bool:
    try:
        return line.endswith(b"\n") and json.loads(line)["id"] == row_id
    except (ValueError, TypeError, KeyError):
        return False
