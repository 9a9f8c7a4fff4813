"""A queue of uploads, which one background thread sends in order."""

import shutil
import tempfile
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self

_WAITING_CHECKPOINTS = 2


class Upload(NamedTuple):
    """One commit: the `contents` of the folder `source`, for a `subfolder` of the repository ("" is its root)."""

    source: Path
    subfolder: str
    contents: dict[str, Path | bytes]
    is_checkpoint: bool = False
    scratch: Path | None = None

    def detached(self, run_folder: Path) -> Self:
        """A copy that holds hard links to the weights, so that training may delete the source."""
        # A run clears folders of this name when it starts, so a kill leaves nothing for long.
        scratch = Path(tempfile.mkdtemp(prefix=".upload.", suffix=".part", dir=run_folder))
        try:
            kept = {
                name: _linked(content, scratch / str(index)) if isinstance(content, Path) else content
                for index, (name, content) in enumerate(self.contents.items())
            }
        except OSError:
            shutil.rmtree(scratch)
            raise
        return self._replace(contents=kept, scratch=scratch)

    def discard(self) -> None:
        """Remove the links that `detached` made."""
        if self.scratch:
            shutil.rmtree(self.scratch, ignore_errors=True)


class Backlog:
    """Calls `send` on each upload in turn, while training goes on."""

    def __init__(self, send: Callable[[Upload], None]) -> None:
        self._send, self._changed = send, threading.Condition()
        self._waiting: deque[Upload] = deque()
        self.is_busy = False

    def add(self, upload: Upload) -> None:
        """Queue an upload. If the network is slower than training, drop the oldest checkpoint to spare the disk."""
        with self._changed:
            self._waiting.append(upload)
            checkpoints = [waiting for waiting in self._waiting if waiting.is_checkpoint]
            if len(checkpoints) > _WAITING_CHECKPOINTS:
                self._waiting.remove(checkpoints[0])
                checkpoints[0].discard()
            if not self.is_busy:
                self.is_busy = True
                # A daemon, so that a user who stops the run does not wait for the network.
                threading.Thread(target=self._work, name="uploads", daemon=True).start()

    def wait(self) -> None:
        """Block until all is sent."""
        with self._changed:
            self._changed.wait_for(lambda: not self.is_busy)

    def abandon(self) -> None:
        """Drop the uploads that have not started."""
        with self._changed:
            while self._waiting:
                self._waiting.pop().discard()

    def _work(self) -> None:
        while upload := self._next():
            self._send(upload)
            upload.discard()

    def _next(self) -> Upload | None:
        with self._changed:
            self.is_busy = bool(self._waiting)
            self._changed.notify_all()
            return self._waiting.popleft() if self._waiting else None


def _linked(source: Path, link: Path) -> Path:
    try:
        link.hardlink_to(source)
    except OSError:  # FAT and some network disks have no hard links
        shutil.copyfile(source, link)
    return link
