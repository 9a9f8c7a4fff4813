"""Time `visp serve` against the Python call, and follow its memory while ten clients send it new pictures."""

import argparse
import base64
import io
import json
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
import torch
from harness import hardware
from openai import OpenAI
from PIL import Image

from visp_trl.generation.saved_model import SavedModel
from visp_trl.runtime import set_threads, tune_allocator
from visp_trl.serving.prompts import as_served, takes_chats

PHOTOS = sorted((Path(__file__).parents[1] / "docs/pictures").glob("*.jpg"))
CLIENTS, MEMORY_READINGS = 10, 4


def photo(number: int) -> bytes:
    """A JPEG of another size for each number, so that no cache has it."""
    Image.open(PHOTOS[number % len(PHOTOS)]).resize((640 + number, 640)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def measure(arguments: argparse.Namespace, client: OpenAI, server: psutil.Process) -> dict[str, Any]:
    """Each request has a number, which gives it its photo and its seed."""
    generator = as_served(SavedModel(arguments.model, torch.device("cpu"), "no")).load()

    def by_api(number: int) -> str | None:
        url = f"data:image/jpeg;base64,{base64.b64encode(photo(number)).decode()}"
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": arguments.text}]
        messages: Any = [{"role": "user", "content": content}]
        reply = client.chat.completions.create(model=arguments.model, messages=messages, seed=number)
        return reply.choices[0].message.content

    def by_python(number: int) -> str | None:
        field = "prompt" if takes_chats(generator.processor) else "target"
        return generator(Image.open(io.BytesIO(photo(number))), seed=number, **{field: arguments.text})

    def timed(call: Callable[[int], str | None], number: int) -> tuple[str | None, float]:
        """The answer, and the processor's seconds here and in the server."""
        before = time.process_time() + sum(server.cpu_times()[:2])
        return call(number), time.process_time() + sum(server.cpu_times()[:2]) - before

    by_python(arguments.requests), by_api(arguments.requests)  # these load what is loaded on first use
    expected, python_seconds = zip(*(timed(by_python, number) for number in range(CLIENTS)), strict=True)
    api_seconds = [timed(by_api, number)[1] for number in range(CLIENTS)]
    answers, megabytes = [], {}
    with ThreadPoolExecutor(CLIENTS) as clients:
        for answer in clients.map(by_api, range(arguments.requests)):
            answers.append(answer)
            if len(answers) % (arguments.requests // MEMORY_READINGS) == 0:
                megabytes[len(answers)] = round(server.memory_info().rss / 1e6)
    return {
        "cpu_seconds": {"python": round(fmean(python_seconds), 3), "api": round(fmean(api_seconds), 3)},
        "own_answers": sum(ours == theirs for ours, theirs in zip(expected, answers, strict=False)),
        "distinct_answers": len(set(expected)),
        "megabytes": megabytes,
        "setup": {"hardware": hardware(torch.device("cpu")), "clients": CLIENTS, "requests": len(answers)},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--text", default="the weather", help="The message's text: a target, or a chat's prompt.")
    parser.add_argument("--requests", type=int, default=200)
    given = parser.parse_args()
    if given.requests < CLIENTS:
        parser.error(f"--requests must be at least {CLIENTS}, one for each client")
    tune_allocator()
    set_threads(1)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    flags = f"--port {port} --api_key none --threads 1 --use_cpu --mixed_precision no".split()
    command = [sys.executable, "-m", "visp_trl", "serve", "--model", given.model, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout and process.stdout.readline(), "the server did not start"
            api = OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
            print(json.dumps(measure(given, api, psutil.Process(process.pid))))
        finally:
            process.terminate()
