"""A JSON Lines output that is written as the work goes, and taken up again after a stop or a kill."""

import json
import logging
import os
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from visp_trl.errors import UserError
from visp_trl.jobs.folder import JobFolder, differences
from visp_trl.storage import DamagedFile, digest, json_lines, writing

logger = logging.getLogger(__name__)

# A result can depend on the rows beside it, so a resumed job must meet the same parts: they are never cut by time.
PART_SIZE = 64
_SECONDS_BETWEEN_SYNCS = 1

Work = Callable[[slice, int], list[dict[str, Any]]]
"""Takes a slice of the rows and the job's seed, and returns a line with an `id` for each of those rows."""


def parts(count: int, size: int, done: int = 0) -> Iterator[slice]:
    """Cut `count` rows into slices of `size`, from row `done` on, and show the progress."""
    with tqdm(total=count, initial=done, unit="row", delay=2) as progress:
        for start in range(done, count, size):
            yield slice(start, start + size)
            progress.update(min(size, count - start))


class PartialOutput:
    """An output file that can be resumed. Lines go to `OUTPUT.partial`, which becomes the output once it is whole."""

    def __init__(self, output: Path, overwrite: bool) -> None:
        self.output, self.overwrite = output, overwrite
        self._lines = output.parent / f"{output.name}.partial"
        self._job = JobFolder(
            output.parent,
            "job",
            record_name=f".{output.name}.job",
            end_mark=output.name,
            lock_name=f".{output.name}.lock",
            busy=f"Another command is writing {output}. Wait, or name another --output.",
        )
        self.files = (output, self._lines, self._job.record_file, output.parent / self._job.lock_name)

    def refuse_finished(self) -> None:
        """Refuse to replace a finished output, unless that was asked for."""
        if self._job.is_finished() and not self.overwrite:
            raise UserError(f"{self.output} exists. Name a new file, or pass --overwrite.")

    def write(
        self, ids: Sequence[str], job: Mapping[str, object], work: Work, size: int, seed: int | None = None
    ) -> None:
        """Write the output, from the first row or from where the same job stopped.

        Args:
            ids: The id of each row, in order.
            job: All that the lines depend on, by the name that a refusal gives it.
            work: Makes the lines of a part.
            size: The number of rows in a part.
            seed: By default one is drawn, and kept for a resume.
        """
        hashes = {name: digest(value) for name, value in {**job, "--seed": seed}.items()}
        with self._job.locked():
            self.refuse_finished()
            if record := self._matching_record(hashes):
                done = self._keep_whole_parts(ids, size)
                logger.info("Going on after row %d of %d, from %s.", done, len(ids), self._lines)
            else:
                done, record = 0, {"facts": hashes, "seed": secrets.randbits(32) if seed is None else seed}
                self._lines.unlink(missing_ok=True)
                self._job.write_record(**record)
            self._append(work(part, record["seed"]) for part in parts(len(ids), size, done))
            self._lines.replace(self.output)
            self._job.record_file.unlink()

    def _matching_record(self, hashes: Mapping[str, str]) -> dict[str, Any] | None:
        """Return the record of the stopped job to resume, or None to start from the first row."""
        if not self._lines.exists():
            return None
        cause = f"its record, {self._job.record_name}, is missing or damaged"
        with suppress(DamagedFile):
            if record := self._job.read_record("facts", "seed"):
                if not (changed := differences(record["facts"], hashes)):
                    return record
                cause = f"it was started with a difference in {', '.join(changed)}"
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
        """Append each part as it ends. A sync after each would cost more than a quick part does."""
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


def _is_whole(line: bytes, row_id: str) -> bool:
    try:
        return line.endswith(b"\n") and json.loads(line)["id"] == row_id
    except (ValueError, TypeError, KeyError):
        return False
