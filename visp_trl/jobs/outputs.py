"""Check a command's outputs before its work starts."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from visp_trl.errors import UserError

PathLike = str | Path


def check_outputs(
    files: Iterable[PathLike] = (),
    folders: Iterable[PathLike] = (),
    *,
    inputs: Iterable[PathLike | None],
    flag: str = "--output_dir",
) -> None:
    """Refuse outputs that would replace an input, under any of its names, or that cannot be written. Creates nothing.

    Args:
        files: The files that the command writes or removes.
        folders: The folders that it replaces whole.
        inputs: What it reads. A folder stands for all that is in it. What is not on this disk, such as a Hub id, is
            passed over.
        flag: The flag that a refusal tells the user to change.
    """
    outputs = {Path(file): False for file in files} | {Path(folder): True for folder in folders}
    for output, is_folder in outputs.items():
        try:
            problem = _problem(output, is_folder)
        except OSError as error:
            problem = str(error.strerror).lower()
        if problem:
            raise UserError(f"Cannot write {output}: {problem}. Name another {flag}.")
    replaced = {identity: output for output in outputs for _, identity in _contents(output)}
    for source in dict.fromkeys(filter(None, inputs)) if replaced else ():
        for path, identity in _contents(Path(os.path.expanduser(source))):  # noqa: PTH111, as Path's raises for `~name`
            if identity in replaced:
                raise UserError(
                    f"Writing {replaced[identity]} would replace {path}, which is an input of this command. "
                    f"Name another {flag}."
                )


def _contents(path: Path) -> Iterator[tuple[Path, tuple[int, int]]]:
    """Yield the path and all below it, each with the device and inode that its links share."""
    waiting, seen = [path], set()
    while waiting:
        path = waiting.pop()
        try:
            status = path.stat()
            identity = (status.st_dev, status.st_ino)
            if identity not in seen:
                seen.add(identity)
                yield path, identity
                waiting += path.iterdir() if path.is_dir() else ()
        except (OSError, ValueError):  # what cannot be reached holds nothing to lose
            continue


def _problem(output: Path, is_folder: bool) -> str | None:
    if output.exists():
        if not (output.is_dir() if is_folder else output.is_file()):
            return "it is a folder" if output.is_dir() else f"it is not a {'folder' if is_folder else 'plain file'}"
        if not os.access(output, os.W_OK):
            return "it is read-only"
    nearest = next(folder for folder in output.absolute().parents if os.path.lexists(folder))
    if not nearest.is_dir():
        return f"{nearest} is not a folder"
    with tempfile.TemporaryFile(dir=output if output.is_dir() else nearest):
        return None
