"""Stop on Ctrl-C or SIGTERM at a point from which a run can go on, even while a reward hangs."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SECONDS_TO_UNWIND = 2  # `accelerate launch` kills its child after 5


class Abandoned(BaseException):
    """Raised inside a call that a signal cuts short. `except Exception` in a user's code does not catch it."""


class StopSignals:
    """The first signal sets `requested`. A second Ctrl-C stops at once.

    If an abandoned call does not return, because it is stuck in native code or catches everything, another thread
    calls `rescue` and ends the process.
    """

    def __init__(self, rescue: Callable[[], None] = lambda: None) -> None:
        self.rescue = rescue
        self.requested = False
        self._may_raise = self._in_call = False
        self._leaving = threading.Lock()

    def call(self, function: Callable[[], Result]) -> Result:
        try:
            try:
                self._in_call = self._may_raise = True
                return function()
            finally:
                self._may_raise = False
        finally:
            with self._leaving:
                self._in_call = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        self.requested = False
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        # Python's handler waits for the main thread, but the signal's number reaches this socket at once.
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        done = threading.Event()
        watcher = threading.Thread(target=self._watch, args=(reader, done), daemon=True)
        watcher.start()
        handlers = {number: signal.signal(number, self._handle) for number in _SIGNALS}
        wakeup = signal.set_wakeup_fd(writer.fileno())
        try:
            yield
        finally:
            signal.set_wakeup_fd(wakeup)
            for number, handler in handlers.items():
                signal.signal(number, handler)
            done.set()
            writer.shutdown(socket.SHUT_WR)
            watcher.join()
            reader.close()
            writer.close()

    def _handle(self, number: int, frame: Any) -> None:
        if not self.requested:
            self.requested = True
            logger.warning("Saving a checkpoint, then stopping. Press Ctrl-C again to stop without it.")
        elif number == signal.SIGINT:
            raise KeyboardInterrupt
        if self._may_raise:
            self._may_raise = False
            raise Abandoned

    def _watch(self, reader: socket.socket, done: threading.Event) -> None:
        while (number := reader.recv(1)) and number[0] not in _SIGNALS:
            pass
        while not done.wait(_SECONDS_TO_UNWIND):
            with self._leaving:
                if self._in_call:
                    try:
                        self.rescue()
                    finally:
                        os._exit(130)


def leave_process_group(worker: int) -> None:
    """A launcher signals the whole group, and a loader whose worker dies would end the run before it has saved."""
    if hasattr(os, "setpgrp"):
        os.setpgrp()


def _forget_in_child() -> None:
    """A signal to a worker that a reward forks, as when its pool closes, is no request to stop training."""
    if isinstance(getattr(signal.getsignal(signal.SIGTERM), "__self__", None), StopSignals):
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.SIG_IGN)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
