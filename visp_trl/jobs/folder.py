"""The folder of a long job, which answers "may I start or resume here?" for every command."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from visp_trl.errors import UserError
from visp_trl.storage import STAMP, DamagedFile, check_format, read_json, remove, write_json, write_text

UNFINISHED = ".unfinished"
"""Names the results that are being written, so that a killed job's leftovers are known as its own."""
_SCRATCH = ".result"


@dataclass(frozen=True)
class JobFolder:
    """Locks a job's folder, records its inputs, shows what differs from them, and marks the job's end.

    Args:
        path: The folder. It need not exist yet.
        kind: What messages call the job, such as "baseline".
        record_name: The JSON file that says which job the folder holds.
        end_mark: The result that is written last, and so says that the job is finished.
        advice: What a refusal tells the user to do.
        busy: The refusal while another process holds the lock.
        lock_name: The lock's file. Jobs that share a folder each name their own.

    Example:
        ```python
        job = JobFolder(Path("runs/gpt2"), "baseline", "baseline.json")
        with job.locked():
            if record := job.existing_record("settings"):
                job.refuse_changes(differences(record["settings"], settings, prefix="--").values())
            job.write_record(settings=settings)
            with job.finishing() as scratch:
                model.save_pretrained(scratch)
        ```
    """

    path: Path
    kind: str
    record_name: str = "job.json"
    end_mark: str = "report.json"
    advice: str = "Choose another --output_dir."
    busy: str | None = None
    lock_name: str = ".lock"

    @property
    def record_file(self) -> Path:
        return self.path / self.record_name

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes out, or refuse at once if one is there. A job that writes nothing leaves nothing."""
        lock_file = self.path / self.lock_name
        try:
            new_folders = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(lock_file).acquire(blocking=False)
        except Timeout:
            busy = f"Another command is working in {self.path}. Wait for it, or choose another --output_dir."
            raise UserError(self.busy or busy) from None
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {error.strerror}. Choose another --output_dir.") from None
        with lock:
            try:
                yield
            finally:
                with suppress(OSError):  # Windows removes the lock on release, and a folder that holds work stays
                    lock_file.unlink()
                    for folder in new_folders:
                        folder.rmdir()

    def read_record(self, *keys: str) -> dict[str, Any]:
        """Return the record, or an empty dict if there is none. Raise `DamagedFile` unless it has all the `keys`."""
        if not self.record_file.exists():
            return {}
        record = read_json(self.record_file)
        if isinstance(record, dict) and isinstance(record.get("format_version"), int):
            check_format(record["format_version"], self.path)
            if record.keys() >= set(keys):
                return record
        raise DamagedFile(f"{self.record_file} is not the record of a {self.kind}. Choose another --output_dir.")

    def existing_record(self, *keys: str) -> dict[str, Any]:
        """Return the record as `read_record` does, and refuse a folder that has files but no record."""
        if not (record := self.read_record(*keys)):
            self.refuse_other_files()
        return record

    def write_record(self, **entries: object) -> None:
        """Replace the record by these entries, with the format and release that wrote them."""
        write_json(self.record_file, {**STAMP, **entries})

    def update_record(self, **entries: object) -> None:
        """Set these entries of the record, and keep the others."""
        write_json(self.record_file, self.read_record() | entries)

    def existing_files(self, names: Iterable[str] | None = None) -> list[Path]:
        """Return the named files that exist, by default all visible ones, but for a killed job's leftovers."""
        mark = self.path / UNFINISHED
        leftovers = mark.read_text().split() if mark.exists() else []
        paths = sorted(self.path.glob("[!.]*")) if names is None else [self.path / name for name in names]
        return [path for path in paths if path.exists() and path.name not in leftovers]

    def refuse_other_files(self, names: Iterable[str] | None = None) -> None:
        """Refuse a folder that is not this job's if it holds any of the named files, by default any visible one."""
        if taken := self.existing_files(names):
            raise UserError(
                f"{self.path} is not a {self.kind}'s folder: it holds other files, such as {taken[0].name}. "
                "Choose another --output_dir."
            )

    def refuse_changes(self, changes: Collection[str]) -> None:
        """Refuse to resume if there are any `changes`, which are lines as `differences` makes them."""
        if changes:
            listing = "\n  ".join(changes)
            raise UserError(f"{self.path} holds a {self.kind} with other settings or data:\n  {listing}\n{self.advice}")

    def is_finished(self) -> bool:
        """Whether the end mark has been written."""
        return (self.path / self.end_mark).exists()

    @contextmanager
    def writing_results(self, names: Iterable[str]) -> Iterator[None]:
        """Mark the named files as unfinished until the block, which writes them, succeeds."""
        write_text(self.path / UNFINISHED, " ".join(names))
        yield
        remove(self.path / UNFINISHED)

    @contextmanager
    def finishing(self) -> Iterator[Path]:
        """Yield a scratch folder for the results, and move them into the job's folder if the block succeeds."""
        scratch = self.path / _SCRATCH
        remove(scratch)
        scratch.mkdir()
        try:
            yield scratch
            with self.writing_results(names := self.in_finishing_order(scratch)):
                for name in names:
                    remove(self.path / name)
                    (scratch / name).replace(self.path / name)
        finally:
            remove(scratch)

    def in_finishing_order(self, results: Path) -> list[str]:
        """Name the files in `results`. The config, by which a model loads, and then the end mark come last."""
        names = (path.name for path in results.iterdir())
        return sorted(names, key=lambda name: (name == self.end_mark, name == "config.json"))


def differences(before: Mapping[str, object], now: Mapping[str, object], prefix: str = "") -> dict[str, str]:
    """Compare a job's recorded inputs with today's.

    Args:
        before: The recorded settings or fingerprints, by name.
        now: Those of this command. A name that one side lacks counts as `None` there.
        prefix: What goes before a name in its line, such as "--" for a flag.

    Returns:
        For each name that differs, a line such as "--seed: was 1, now 2".
    """
    changed = [name for name in {**before, **now} if before.get(name) != now.get(name)]
    return {name: f"{prefix}{name}: was {before.get(name)!r}, now {now.get(name)!r}" for name in changed}
