"""Errors in OpenAI's form, for the API and the page alike."""

import logging
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from starlette.requests import Request
from starlette.responses import JSONResponse

from visp_trl.errors import UserError, first_line

logger = logging.getLogger(__name__)

_HEADERS = {401: {"WWW-Authenticate": 'Basic realm="visp serve", charset="UTF-8"'}, 429: {"Retry-After": "1"}}
_TYPES = {429: "rate_limit_error", 500: "server_error"}


class Refusal(UserError):
    """A request that is not served, with its HTTP status, and OpenAI's `code` and `param` for the cause."""

    def __init__(self, message: str, status: int = 400, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, _HEADERS.get(self.status))


def as_refusal(error: BaseException) -> Refusal:
    """What a client is told of an error. One that is no mistake of theirs is also logged."""
    if isinstance(error, ValidationError):
        return _invalid(error.errors(include_input=False)[0])
    if isinstance(error, UserError):
        return error if isinstance(error, Refusal) else Refusal(str(error))
    logger.error("A request failed.", exc_info=error)
    return Refusal(f"The server failed: {first_line(error)}", 500)


def unknown_route(request: Request, error: Any) -> JSONResponse:
    """Starlette's handler for a path or a method that no route has."""
    routes = "POST /v1/chat/completions, GET /v1/models and GET /health"
    message = f"There is no {request.method} {request.url.path}. The API has {routes}, so its base URL ends in /v1."
    return Refusal(message, error.status_code, code="unknown_url").response()


def _invalid(problem: Mapping[str, Any]) -> Refusal:
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in problem["loc"]).removeprefix(".")
    if problem["type"] == "extra_forbidden":
        message = f"`{param}` is not supported, and would have no effect. Leave it out."
        return Refusal(message, code="unsupported_parameter", param=param)
    reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
    return Refusal(f"`{param}`: {reason}." if param else f"The request cannot be read. {reason}.", param=param or None)
