"""Run the page on loopback, and leave nothing of it behind."""

import os
import signal
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Event

import gradio as gr

from visp_trl.data.images import MAX_BYTES
from visp_trl.errors import UserError
from visp_trl.generation.generator import SarcasmGenerator
from visp_trl.serving.feedback import FeedbackFile
from visp_trl.serving.page import Page
from visp_trl.serving.views import asset

_UPLOADS_VARIABLE = "GRADIO_TEMP_DIR"


def serve(generator: SarcasmGenerator, port: int, feedback: FeedbackFile | None = None) -> None:
    """Serve the page until Ctrl-C, `kill` or the closing of the terminal."""
    with suppress(KeyboardInterrupt), _stopping_as_on_ctrl_c(), running(generator, port, feedback) as address:
        print(f"Open {address} in a browser. Ctrl-C stops the server.", flush=True)
        stop = Event()
        while not stop.wait(0.5):  # a signal that another thread receives does not end a wait
            pass


@contextmanager
def running(generator: SarcasmGenerator, port: int, feedback: FeedbackFile | None = None) -> Iterator[str]:
    """Serve the page in the background for the length of the block, and yield its address."""
    with _private_uploads() as uploads:
        blocks = Page(generator, feedback, uploads).build()
        try:
            blocks.launch(
                server_name="127.0.0.1",
                server_port=port,
                share=False,
                ssr_mode=False,
                quiet=True,
                footer_links=[],
                run_history=False,  # or the browser would store each image and completion
                max_file_size=MAX_BYTES,
                theme=gr.themes.Base(font=["sans-serif"], font_mono=["monospace"]),  # the default fetches web fonts
                css=asset("page.css"),
                prevent_thread_lock=True,
            )
        except OSError:
            raise UserError(f"Cannot listen on port {port}. Choose another --port.") from None
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            blocks.close(verbose=False)


@contextmanager
def _private_uploads() -> Iterator[Path]:
    """Give Gradio a temporary folder: its usual one is shared between users and programs, and outlives them."""
    before = os.environ.get(_UPLOADS_VARIABLE)
    with tempfile.TemporaryDirectory(prefix="visp-serve-") as folder:
        os.environ[_UPLOADS_VARIABLE] = folder
        try:
            yield Path(folder).resolve()
        finally:
            del os.environ[_UPLOADS_VARIABLE]
            if before is not None:
                os.environ[_UPLOADS_VARIABLE] = before


@contextmanager
def _stopping_as_on_ctrl_c() -> Iterator[None]:
    with ExitStack() as restore:
        for number in (known for known in signal.Signals if known.name in ("SIGTERM", "SIGHUP")):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                restore.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        yield
