"""A model behind an OpenAI-compatible endpoint, which serves as a judge or a teacher."""

import base64
import io
import logging
import os
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from threading import Event
from typing import Any, NamedTuple

import httpx2
from PIL import Image

from visp_trl.data.messages import Message, text_of
from visp_trl.errors import UserError
from visp_trl.scoring.llm.replies import Reply
from visp_trl.settings.reward_options import EndpointOptions

logger = logging.getLogger(__name__)

DEFAULT_KEY_VARIABLE = "VISP_JUDGE_API_KEY"

_LONGEST_WAIT = 60.0
# Some servers ignore one of these names and some refuse one, so both are sent until one is refused.
_LIMITS = ("max_tokens", "max_completion_tokens")
_TOKENS, _TOKENS_WITH_REASONING = 1024, 16384


class Request(NamedTuple):
    """A conversation for the model to continue."""

    messages: Sequence[Message]
    """As `messages_of` gives them, with a bare part for each image."""
    images: Sequence[Image.Image]
    fields: Mapping[str, Any] = {}
    """Further fields of this request alone. The user's `request` beats them."""


class Endpoint:
    """Gets answers from a server, several at once, and retries what may pass.

    Args:
        model: The server's name for the model.
        options: Where it is, and how it is asked.
        role: What messages call it, such as "judge".
        is_greedy: Whether to ask for a temperature of 0, unless the user chose one.
    """

    def __init__(self, model: str, options: EndpointOptions, role: str, *, is_greedy: bool) -> None:
        self.model, self.options, self.role, self.url = model, options, role, _chat_url(str(options.url), role)
        # The last entry sets aside the caches of earlier releases, which took a cut answer for a rating.
        self.fingerprint = (str(self.url), model, options.request, "whole answers")
        limits = dict.fromkeys(_LIMITS, _TOKENS) if options.request.keys().isdisjoint(_LIMITS) else {}
        self._defaults = {"temperature": 0, **limits} if is_greedy and "temperature" not in options.request else limits
        """The fields that the user did not choose, as the server last took them."""
        self._said: set[str] = set()

    def answers(self, requests: Sequence[Request]) -> Iterator[tuple[int, str | None]]:
        """Each request's index and whole answer, or None, as they arrive. After a failure, those in flight still do."""
        key, stop = self._key(), Event()
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        failure: UserError | None = None
        limits = httpx2.Limits(max_connections=self.options.concurrency)
        client = httpx2.Client(headers=headers, timeout=self.options.timeout, limits=limits, follow_redirects=False)
        with client, ThreadPoolExecutor(self.options.concurrency) as pool:
            try:
                futures = [pool.submit(self._answer, client, request, stop) for request in requests]
                indices = {future: index for index, future in enumerate(futures)}
                for future in as_completed(indices):
                    try:
                        yield indices[future], future.result()
                    except CancelledError:
                        continue
                    except UserError as error:
                        failure = failure or error
            finally:
                stop.set()
        if failure:
            raise failure

    def _key(self) -> str:
        """Read the API key anew, so that no object holds it. Errors name no variable: a key may stand in its place."""
        key = os.environ.get(self.options.api_key_env or DEFAULT_KEY_VARIABLE, "").strip()
        if self.options.api_key_env and not key:
            raise UserError(
                f"The environment variable that the {self.role}'s `api_key_env` names is not set. Export the key under "
                "that name; the option takes the name, never the key."
            )
        if not re.fullmatch(r"[!-~]*", key):
            raise UserError(f"The {self.role}'s key holds a space or a character that no key has. Export it again.")
        return key

    def _answer(self, client: httpx2.Client, request: Request, stop: Event) -> str | None:
        try:
            reply = self._ask(client, request, stop)
            if not reply.why_unanswered and reply.status != 200:
                advice = self._advice(reply, request)
                raise UserError(f"The {self.role} at {self.url} {self._problem(reply)}. {advice}")
        except UserError:
            stop.set()
            raise
        if reply.why_unanswered:
            self._say_once(f"The {self.role} left a question unanswered: {reply.why_unanswered}.")
            return None
        return reply.answer

    def _ask(self, client: httpx2.Client, request: Request, stop: Event) -> Reply:
        """Send a request; again without a default that the server refuses, or with more room after long reasoning."""
        defaults = self._defaults
        while True:
            reply = self._post(client, self._body(request, defaults), stop)
            limits = [name for name in _LIMITS if name in defaults]
            if refused := _refused_field(reply, defaults):
                defaults = {name: value for name, value in defaults.items() if name != refused}
            elif reply.is_cut_while_reasoning and limits and defaults[limits[0]] < _TOKENS_WITH_REASONING:
                defaults = defaults | dict.fromkeys(limits, _TOKENS_WITH_REASONING)
            else:
                break
        if reply.status == 200:
            if "temperature" in self._defaults.keys() - defaults.keys():
                self._say_once(
                    f"The {self.role} refuses `temperature: 0`, so it samples as it sees fit: answers may vary."
                )
            self._defaults = defaults
        return reply

    def _post(self, client: httpx2.Client, body: dict[str, Any], stop: Event) -> Reply:
        wait, problem, reply = 0.0, "", None
        for attempt in range(self.options.retries + 1):
            if stop.wait(min(wait, _LONGEST_WAIT)):
                raise CancelledError  # another request has failed
            # The jitter leaves the run's random state alone.
            wait = self.options.backoff * 2**attempt * secrets.SystemRandom().uniform(1, 1.25)
            try:
                response = client.post(self.url, json=body)
            except httpx2.RequestError as error:
                problem, reply = f"gave no answer ({type(error).__name__})", None
                continue
            if not (reply := Reply.of(response)).may_pass:
                return reply
            problem, asked = self._problem(reply), response.headers.get("Retry-After", "")
            wait = max(wait, float(asked)) if re.fullmatch(r"[0-9]+(\.[0-9]+)?", asked) else wait
        if reply and reply.why_unanswered:
            return reply
        raise UserError(
            f"The {self.role} at {self.url} {problem}, in {self.options.retries + 1} tries. Check that it runs, or "
            "change its `retries`, `timeout` or `concurrency` in --reward_options."
        )

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.warning(message)

    def _body(self, request: Request, defaults: Mapping[str, Any]) -> dict[str, Any]:
        images = iter(request.images)
        messages = [{"role": turn["role"], "content": _content(turn, images)} for turn in request.messages]
        body = {**defaults, **request.fields, **self.options.request, "model": self.model, "messages": messages}
        return {name: value for name, value in body.items() if value is not None}

    def _problem(self, reply: Reply) -> str:
        """Describe a failure in the server's words, without any that may repeat a part of the key."""
        key, text = self._key(), " ".join(reply.error.split())
        pieces = [key[start : start + 4] for start in range(max(len(key) - 3, 1))] if key else []
        if not text or reply.status in (401, 403):
            return f"answered {reply.status}"
        words = ["***" if any(piece in word for piece in pieces) else word for word in text[:300].split()]
        return f"answered {reply.status} ({' '.join(filter(str.isprintable, words))})"

    def _advice(self, reply: Reply, request: Request) -> str:
        if reply.status < 400:
            return "A redirect is not followed, since the key and the images would go with it. Give the final `url`."
        if reply.status in (401, 403):
            return f"Export its key as {DEFAULT_KEY_VARIABLE}, or name your own variable in the option `api_key_env`."
        if reply.refuses_images:
            return "It reads no images. Serve a model with its vision part, or set the option `picture: false`."
        blind = " If the model reads no images, set `picture: false`." if request.images else ""
        return f"Check its `url`, which most often ends in /v1, and the model's name, `{self.model}`.{blind}"


def _content(turn: Message, images: Iterator[Image.Image]) -> str | list[dict[str, Any]]:
    """A turn's content in OpenAI's form. Without an image it is a plain text, which every server takes."""
    if all(part["type"] == "text" for part in turn["content"]):
        return text_of([turn])
    return [part if part["type"] == "text" else _image_part(next(images)) for part in turn["content"]]


def _image_part(image: Image.Image) -> dict[str, Any]:
    image.copy().save(buffer := io.BytesIO(), "JPEG", quality=90)  # threads share the original
    url = f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _refused_field(reply: Reply, defaults: Mapping[str, Any]) -> str | None:
    """The first default that an error names. A server with no room for the limit may give only its value."""
    if reply.status not in (400, 422):
        return None
    words = re.findall(r"\w+", reply.error)
    named = [name for name in defaults if name in words]
    return next(iter(named or [name for name in _LIMITS if str(defaults.get(name, "")) in words]), None)


def _chat_url(text: str, role: str) -> httpx2.URL:
    try:
        url = httpx2.URL(text)
    except httpx2.InvalidURL:
        url = httpx2.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise UserError(f"The {role}'s `url` must be a whole address, such as http://localhost:8000/v1.")
    if url.userinfo or url.query or url.fragment:
        raise UserError(
            f"The {role}'s `url` may be saved or shown, so it may hold no password and no query. "
            f"Export the key as {DEFAULT_KEY_VARIABLE}."
        )
    return url.copy_with(path=url.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions")
