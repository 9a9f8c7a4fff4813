"""A judge behind an OpenAI-compatible endpoint."""

import base64
import io
import os
import re
import secrets
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from threading import Event
from typing import Any

import httpx2

from visp_trl.errors import UserError
from visp_trl.scoring.llm.rubric import Question, read_rating
from visp_trl.settings.reward_options import JudgeOptions

DEFAULT_KEY_VARIABLE = "VISP_JUDGE_API_KEY"

_PASSING = (408, 409, 425, 429)
_LONGEST_WAIT = 60.0
_FILTERED = re.compile(r'"code":\s*"content_(filter|policy_violation)"')


class _NoAnswer(Exception):
    """The reply holds no model's answer, so there is nothing to remember."""


class Endpoint:
    sees_pictures = True
    reserved = ()

    def __init__(self, model: str, options: JudgeOptions) -> None:
        self.model, self.options, self.url = model, options, _chat_url(str(options.url))
        self.fingerprint = (str(self.url), model, options.request)

    def ratings(self, questions: Sequence[Question]) -> Iterator[tuple[int, float | None]]:
        """Each question's place and rating, as they arrive. After a failure, those in flight still do."""
        key, stop = self._key(), Event()
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        failure: UserError | None = None
        limits = httpx2.Limits(max_connections=self.options.concurrency)
        with (
            httpx2.Client(
                headers=headers, timeout=self.options.timeout, limits=limits, follow_redirects=False
            ) as client,
            ThreadPoolExecutor(self.options.concurrency) as pool,
        ):
            try:
                places = {pool.submit(self._rating, client, one, stop): at for at, one in enumerate(questions)}
                for future in as_completed(places):
                    try:
                        yield places[future], future.result()
                    except _NoAnswer:
                        continue
                    except UserError as error:
                        failure = failure or error
            finally:
                stop.set()
        if failure:
            raise failure

    def _key(self) -> str:
        """It is read at each use, so no object holds it. The variable is not named: a key may stand in its place."""
        key = os.environ.get(self.options.api_key_env or DEFAULT_KEY_VARIABLE, "").strip()
        if self.options.api_key_env and not key:
            raise UserError(
                "The environment variable that the judge's `api_key_env` names is not set. Export the key under that "
                "name; the option takes the name, never the key."
            )
        if not re.fullmatch(r"[!-~]*", key):
            raise UserError("The judge's key holds a space or a character that no key has. Export it again.")
        return key

    def _rating(self, client: httpx2.Client, question: Question, stop: Event) -> float | None:
        try:
            response = self._post(client, question, stop)
        except UserError:
            stop.set()
            raise
        try:
            content = response.json()["choices"][0]["message"]["content"] or ""
            answer = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise _NoAnswer from None
        return read_rating(answer, self.options.scale)

    def _post(self, client: httpx2.Client, question: Question, stop: Event) -> httpx2.Response:
        wait, problem = 0.0, ""
        for attempt in range(self.options.retries + 1):
            if stop.wait(min(wait, _LONGEST_WAIT)):
                raise _NoAnswer
            # The jitter leaves the run's random state alone.
            wait = self.options.backoff * 2**attempt * secrets.SystemRandom().uniform(1, 1.25)
            try:
                response = client.post(self.url, json=self._body(question))
            except httpx2.RequestError as error:
                problem = f"gave no answer ({type(error).__name__})"
                continue
            if response.is_success:
                return response
            if _FILTERED.search(response.text):  # one comment must not stop a run
                raise _NoAnswer
            problem = f"answered {response.status_code}{self._reason(response)}"
            if response.status_code < 500 and response.status_code not in _PASSING:
                raise UserError(f"The judge at {self.url} {problem}. {self._advice(response, question)}")
            asked = response.headers.get("Retry-After", "")
            wait = max(wait, float(asked)) if re.fullmatch(r"[0-9]+(\.[0-9]+)?", asked) else wait
        raise UserError(
            f"The judge at {self.url} {problem}, in {self.options.retries + 1} tries. Check that it runs, or change "
            "its `retries`, `timeout` or `concurrency` in --reward_options."
        )

    def _body(self, question: Question) -> dict[str, Any]:
        content: Any = question.text
        if question.picture:
            question.picture.copy().save(buffer := io.BytesIO(), "JPEG", quality=90)  # threads share the original
            url = f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
            content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question.text}]
        own = {"model": self.model, "messages": [{"role": "user", "content": content}]}
        body = {"temperature": 0, **self.options.request, **own}
        return {name: value for name, value in body.items() if value is not None}

    def _reason(self, response: httpx2.Response) -> str:
        """The server's words, unless they may repeat the key, or a part of it."""
        key, text = self._key(), " ".join(response.text.split())
        pieces = [key[start : start + 4] for start in range(max(len(key) - 3, 1))] if key else []
        if not text or response.status_code in (401, 403):
            return ""
        words = ["***" if any(piece in word for piece in pieces) else word for word in text[:300].split()]
        return f" ({' '.join(filter(str.isprintable, words))})"

    def _advice(self, response: httpx2.Response, question: Question) -> str:
        if response.status_code < 400:
            return "A redirect is not followed, since the key and the pictures would go with it. Give the final `url`."
        if response.status_code in (401, 403):
            return f"Export its key as {DEFAULT_KEY_VARIABLE}, or name your own variable in the option `api_key_env`."
        blind = " If the model reads no pictures, set `picture: false`." if question.picture else ""
        return f"Check its `url`, which most often ends in /v1, and the model's name, `{self.model}`.{blind}"


def _chat_url(text: str) -> httpx2.URL:
    try:
        url = httpx2.URL(text)
    except httpx2.InvalidURL:
        url = httpx2.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise UserError("The judge's `url` must be a whole address, such as http://localhost:8000/v1.")
    if url.userinfo or url.query or url.fragment:
        raise UserError(
            "The judge's `url` is saved with the run, so it may hold no password and no query. "
            f"Export the key as {DEFAULT_KEY_VARIABLE}."
        )
    return url.copy_with(path=url.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions")
