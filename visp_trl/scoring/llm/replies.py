"""What an OpenAI-compatible server's reply means, in the many ways that servers say it."""

import json
import re
from typing import Any, NamedTuple, Self

import httpx2

_PASSING = (408, 409, 425, 429)
_OF_THE_ACCOUNT_OR_ADDRESS = (401, 402, 404)
_MODERATED = re.compile(
    r"content.?(filter|policy|management|exists risk)|invalid_prompt|data.?inspection.?failed|inappropriate content"
    r"|requires moderation|moderation_blocked|(was|been) flagged|flagged_input|request blocked:",
    re.IGNORECASE,
)
_TOO_LONG = re.compile(
    r"context.?(length|size|window|limit)|(prompt|input|request|string) (is )?too (long|large)|string_above_max_length"
    r"|maximum (model|prompt) length|input (length|token count)|max_new_tokens` must be",
    re.IGNORECASE,
)
_BLIND = re.compile(r"image.{0,40}(not|only) supported|not support (image|vision)|not a multimodal", re.IGNORECASE)
_CUT = re.compile(r"length|max_tokens|context", re.IGNORECASE)
_STOPPED = re.compile(r"filter|safety|sensitive|refusal|prohibited|recitation|abort|insufficient", re.IGNORECASE)


class Reply(NamedTuple):
    """A server's answer to one question, or its error."""

    status: int
    """An error that came with status 200 has its own code here, or else 400."""
    error: str = ""
    answer: str = ""
    finish_reason: str = ""

    @classmethod
    def of(cls, response: httpx2.Response) -> Self:
        if not response.is_success:
            return cls(response.status_code, response.text)
        try:
            body = response.json()
            choice = (body.get("choices") or [{}])[0]
            if error := body.get("error") or choice.get("error"):
                return cls(_status_in(error), json.dumps(error, ensure_ascii=False))
            if choice.get("finish_reason") == "error":
                return cls(502, "the model failed in mid-answer")
            content = choice["message"].get("content") or ""
            answer = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
        except (ValueError, LookupError, TypeError, AttributeError):
            return cls(200)
        return cls(200, "", answer, str(choice.get("finish_reason")))

    @property
    def may_pass(self) -> bool:
        """Whether the same request may succeed later. llama.cpp refuses an image with 500."""
        return (self.status >= 500 or self.status in _PASSING) and not self.refuses_images

    @property
    def refuses_images(self) -> bool:
        return bool(_BLIND.search(self.error))

    @property
    def is_cut(self) -> bool:
        return bool(_CUT.search(self.finish_reason))

    @property
    def is_cut_while_reasoning(self) -> bool:
        return self.is_cut and (not self.answer.strip() or self.answer.count("<think>") > self.answer.count("</think>"))

    @property
    def why_unanswered(self) -> str | None:
        """Why this one question got no whole answer, if the cause lies with it alone and so must not stop a run."""
        if self.status in (*_OF_THE_ACCOUNT_OR_ADDRESS, *_PASSING):
            return None
        if _MODERATED.search(self.error) or _STOPPED.search(self.finish_reason):
            return "the server's moderation refused it, or stopped the answer"
        if self.status == 413 or _TOO_LONG.search(self.error):
            return "the question is longer than the model's context"
        return "the answer was cut at the token limit, which `request` can raise" if self.is_cut else None


def _status_in(error: Any) -> int:
    code = str(error.get("code")) if isinstance(error, dict) else ""
    return int(code) if re.fullmatch(r"[45]\d\d", code) else 400
