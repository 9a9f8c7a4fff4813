"""Listen on a port, and serve a model's API and its page there."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from threading import Event, Thread

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.responses import JSONResponse
from starlette.routing import Route

from visp_trl.errors import UserError
from visp_trl.generation.generator import SarcasmGenerator
from visp_trl.serving.access import Guard, Listener
from visp_trl.serving.api import ChatApi
from visp_trl.serving.feedback import FeedbackFile
from visp_trl.serving.page import Page
from visp_trl.serving.refusals import as_refusal, unknown_route
from visp_trl.serving.work_queue import WorkQueue


def serve(generator: SarcasmGenerator, name: str, listener: Listener, feedback: FeedbackFile | None = None) -> None:
    """Serve until Ctrl-C, `kill` or the closing of the terminal. The arguments are those of `running`."""
    with suppress(KeyboardInterrupt), _stopping_as_on_ctrl_c(), running(generator, name, listener, feedback):
        print(f"Open {listener.url} in a browser. Ctrl-C stops the server.")
        print(f'For an OpenAI client: base_url="{listener.url}/v1", model="{name}"', flush=True)
        stop = Event()
        while not stop.wait(0.5):  # a signal that another thread receives does not end a wait
            pass


@contextmanager
def running(
    generator: SarcasmGenerator, name: str, listener: Listener, feedback: FeedbackFile | None = None
) -> Iterator[None]:
    """Serve in the background for the length of the block.

    Args:
        generator: The model.
        name: What the API calls it.
        listener: The open port, and its key.
        feedback: Where the page saves preferences. None collects none.
    """
    # The page's previews and saves have a queue of their own, so that they never wait for the model.
    with closing(WorkQueue()) as model_queue, closing(WorkQueue()) as page_queue:
        app = Starlette(
            routes=[
                Route("/health", JSONResponse({"status": "ok"})),
                *ChatApi(generator, name).routes(model_queue),
                *Page(generator, feedback).routes(model_queue, page_queue),
            ],
            middleware=[Middleware(Guard, api_key=listener.api_key)],
            exception_handlers={HTTPException: unknown_route, UserError: lambda _, error: as_refusal(error).response()},
        )
        config = uvicorn.Config(app, ws="none", lifespan="off", log_config=None, timeout_graceful_shutdown=0)
        server = uvicorn.Server(config)
        thread = Thread(target=server.run, args=([listener.socket],), daemon=True)
        thread.start()
        try:
            yield
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def _stopping_as_on_ctrl_c() -> Iterator[None]:
    with ExitStack() as restore:
        for number in (known for known in signal.Signals if known.name in ("SIGTERM", "SIGHUP")):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                restore.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        yield
