"""A `visp serve` on a free loopback port, and a way to hold its model up."""

import base64
import io
import time
from contextlib import closing, contextmanager
from threading import Event

from PIL import Image

from visp_trl.serving.access import Listener
from visp_trl.serving.server import running

MODEL = "runs/mine/model"


@contextmanager
def served(generator, feedback=None, api_key=None, port=0):
    """Yields the server's address."""
    with closing(Listener(port=port, api_key=api_key)) as listener, running(generator, MODEL, listener, feedback):
        yield listener.url


def data_url(image):
    """For a file, or for a square of a colour."""
    if isinstance(image, str | tuple):
        Image.new("RGB", (32, 32), image).save(file := io.BytesIO(), "PNG")
        image = file.getvalue()
    return (
        f"data:image/png;base64,{base64.b64encode(image if isinstance(image, bytes) else image.read_bytes()).decode()}"
    )


class Gate:
    """Holds a generator up while it is closed. `rows` are those that it began, and `ended` those that it finished."""

    def __init__(self, generator):
        self.is_open, self.rows, self.ended = Event(), [], []
        self.is_open.set()
        generate = generator.generate

        def held_up(rows, *arguments, on_progress=None, **options):
            def wait(progress):
                on_progress(progress)
                while progress.ids is not None and not self.is_open.wait(0.005):
                    on_progress(progress)

            self.rows += rows
            result = generate(rows, *arguments, on_progress=on_progress and wait, **options)
            self.ended += rows
            return result

        generator.generate = held_up


def wait_until(condition, pause=time.sleep):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        pause(0.01)
