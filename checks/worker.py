"""One child process that runs calls in turn, so that a crash or a hang costs one call and imports are paid once."""

import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any


class Failed(Exception):
    """A call raised, crashed its process or ran out of time."""


class Worker:
    """Runs calls in a child process, whose output goes to `log`."""

    def __init__(self, log: Path) -> None:
        self._log = log
        self._process: subprocess.Popen | None = None

    def call(self, function: Callable[[], Any], seconds: float) -> Any:
        """Run a picklable function in the child and return its result, or raise `Failed`.

        After a failure the next call gets a new process, since a CUDA error spoils all that follows it.
        """
        process = self._process = self._process or self._start()
        try:
            self._pipe.send(function)
            error, result = self._pipe.recv() if self._pipe.poll(seconds) else ("the time ran out", None)
        except (EOFError, ConnectionError):
            error = f"its process ended with status {process.wait()}"
        if error:
            self.stop()
            raise Failed(error)
        return result

    def stop(self) -> None:
        """Kill the child and all that it started."""
        if self._process:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # a benchmark's own children too
            self._process.wait()
            self._pipe.close()
            self._process = None

    def _start(self) -> subprocess.Popen:
        self._pipe, child_end = Pipe()
        with child_end, self._log.open("a") as log:
            return subprocess.Popen(
                [sys.executable, "-u", __file__, str(child_end.fileno())],
                stdout=log,
                stderr=log,
                pass_fds=[child_end.fileno()],
                start_new_session=True,
            )


def call_by_name(module: str, function: str, *arguments: Any) -> Any:
    """Call a function by its name, so that only the worker has to import its module."""
    return getattr(import_module(module), function)(*arguments)


def _serve(pipe: Connection) -> None:
    os.set_inheritable(pipe.fileno(), False)
    with suppress(EOFError):
        while True:
            function = pipe.recv()
            try:
                pipe.send((None, function()))
            except Exception as error:
                traceback.print_exc()
                pipe.send((f"{type(error).__name__}: {error}", None))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
