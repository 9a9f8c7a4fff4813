"""Run requests one at a time, in the order of their arrival, within limits on their size and their number."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, StreamingResponse
from starlette.types import Receive, Scope, Send

from visp_trl.serving.refusals import Refusal, as_refusal

MAX_REQUESTS = 32
MAX_REQUEST_BYTES = 50_000_000
MAX_UPLOAD_SECONDS = 120

Job = Callable[["Client"], Any]
"""The work for one request. It returns the reply's JSON, or sends its client a stream of events in its place."""


class Client:
    """A job's line to whoever asked for it. The job calls it from the queue's thread."""

    def __init__(self, job: Job) -> None:
        self._job: Job | None = job
        self._loop = asyncio.get_running_loop()
        self.events: asyncio.Queue[Any] = asyncio.Queue()
        """What the job has sent, and then None."""

    def send(self, event: Any) -> None:
        self._loop.call_soon_threadsafe(self.events.put_nowait, event)

    def check_is_waiting(self) -> None:
        """End the job if nobody is left to take its result."""
        if self._job is None:
            raise ClientDisconnect

    def run_job(self) -> Any:
        return (job := self._job) and job(self)

    def leave(self) -> None:
        self._job = None  # the thread's own queue holds the client until its turn, and need not hold its images


class WorkQueue:
    """One thread, and the count of the requests that are arriving for it, waiting for it or running on it."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1, "visp-serve")
        self.requests = 0

    def close(self) -> None:
        self.thread.shutdown(cancel_futures=True)


@dataclass(eq=False)
class QueuedEndpoint:
    """An ASGI endpoint whose work is done on a queue. `prepare` checks a request's body at once, and gives its job."""

    queue: WorkQueue
    prepare: Callable[[bytes], Job]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.queue.requests += 1
        try:
            if self.queue.requests > MAX_REQUESTS:
                raise Refusal(f"The queue is full, at {MAX_REQUESTS} requests. Try again.", 429, code="queue_full")
            with suppress(ClientDisconnect):
                await self._answer(
                    Client(self.prepare(await _read_body(Request(scope, receive)))), scope, receive, send
                )
        except Exception as error:
            await as_refusal(error).response()(scope, receive, send)
        finally:
            self.queue.requests -= 1

    async def _answer(self, client: Client, scope: Scope, receive: Receive, send: Send) -> None:
        result = asyncio.wrap_future(self.queue.thread.submit(client.run_job))
        result.add_done_callback(lambda _: client.events.put_nowait(None))
        disconnection = asyncio.ensure_future(receive())  # after the body, nothing else can come
        disconnection.add_done_callback(lambda _: result.cancel())
        try:
            # The status waits for the first event, so that a refused stream has its refusal's.
            if (first := await client.events.get()) is not None:
                stream = _server_sent_events(first, client, result)
                headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
                await StreamingResponse(stream, media_type="text/event-stream", headers=headers).stream_response(send)
            elif not result.cancelled():
                await JSONResponse(result.result())(scope, receive, send)
        finally:
            client.leave()
            disconnection.cancel()


async def _read_body(request: Request) -> bytes:
    def check_size(size: int) -> None:
        if size > MAX_REQUEST_BYTES:
            message = f"The request is over the limit of {MAX_REQUEST_BYTES // 10**6} MB. Send smaller images."
            raise Refusal(message, 413, code="request_too_large")

    check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(MAX_UPLOAD_SECONDS):
            async for chunk in request.stream():
                body += chunk
                check_size(len(body))
    except TimeoutError:
        raise Refusal(f"The request did not arrive within {MAX_UPLOAD_SECONDS} seconds.", 408) from None
    return bytes(body).removeprefix(b"\xef\xbb\xbf")  # Windows' editors begin a file with this mark


async def _server_sent_events(event: Any, client: Client, result: asyncio.Future[Any]) -> AsyncIterator[str]:
    while event is not None:
        yield f"data: {json.dumps(event)}\n\n"
        event = await client.events.get()
    error = None if result.cancelled() else result.exception()
    yield f"data: {json.dumps(as_refusal(error).body) if error else '[DONE]'}\n\n"
