"""Try a request again when the Hub is busy, slow or at fault. Its client does not do so for a commit."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

import httpx2
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import parse_ratelimit_headers

from visp_trl.errors import first_line

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

RETRY_SECONDS = (1, 2, 4, 8, 16)
_WINDOW_SECONDS = 300
_CUT_OFF = (httpx2.TimeoutException, httpx2.ReadError, httpx2.WriteError, httpx2.RemoteProtocolError)


def retried(request: Callable[[], Result]) -> Result:
    """The result of `request`, which is repeated after each of `RETRY_SECONDS`, or when the Hub says."""
    for pause in RETRY_SECONDS:
        try:
            return request()
        except Exception as error:
            if (seconds := _wait_after(error, pause)) is None:
                raise
            logger.info("The Hub failed: %s Trying again in %d s.", first_line(error), seconds)
            time.sleep(seconds)
    return request()


def _wait_after(error: BaseException | None, pause: int) -> int | None:
    """The seconds to wait before another try, or None if that would fail alike."""
    if error is None:
        return None
    if isinstance(error, _CUT_OFF):
        return pause
    if not isinstance(error, HfHubHTTPError):
        return _wait_after(error.__cause__, pause)  # the client wraps the failure of a file's transfer
    status, headers = error.response.status_code, error.response.headers
    if status not in (408, 429) and status < 500:
        return None
    asked = [int(after)] if (after := headers.get("Retry-After", "")).isdecimal() else []
    if status == 429 and (limit := parse_ratelimit_headers(headers)) and not limit.remaining:
        asked.append(limit.reset_in_seconds)
    if asked:
        return min(max(asked), _WINDOW_SECONDS) + 1  # the Hub rounds to seconds
    return 10 * pause if status == 429 else pause  # together these outlast a window
