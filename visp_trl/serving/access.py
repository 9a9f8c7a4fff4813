"""Who may use the server: this computer's programs, or else whoever has the key, and never another site's page."""

import base64
import re
import secrets
import socket
from dataclasses import dataclass
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from visp_trl.errors import UserError
from visp_trl.serving.refusals import Refusal


class Listener:
    """An open port. Beyond loopback it needs a key, which then guards the API and the page.

    Args:
        host: The address to listen on.
        port: The port; 0 takes a free one.
        api_key: What a client must send, if anything.
    """

    def __init__(self, host: str = "127.0.0.1", port: int = 0, api_key: str | None = None) -> None:
        if api_key is not None and not re.fullmatch("[!-~]+", api_key):
            raise UserError("The key must be of ASCII characters, with no space, and cannot be empty.")
        if not (api_key or _is_loopback(host)):
            raise UserError(
                f"Other computers can reach --host {host}, so it needs a key. Set VISP_API_KEY, or pass --api_key."
            )
        self.api_key, is_ipv6 = api_key, ":" in host
        try:
            self.socket = socket.create_server((host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET)
        except OSError as error:
            reason = str(error.strerror).partition(" (")[0]
            raise UserError(
                f"Cannot listen on {host}, port {port}: {reason}. Choose another --port or --host."
            ) from None
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply's body would wait 40 ms
        self.url = f"http://{f'[{host}]' if is_ipv6 else host}:{self.socket.getsockname()[1]}"

    def close(self) -> None:
        self.socket.close()


@dataclass
class Guard:
    """Middleware that refuses a request by its headers, before its body is read."""

    app: ASGIApp
    api_key: str | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["path"] == "/health" else self._refusal(scope["method"], Headers(scope=scope))
        await (refusal.response() if refusal else self.app)(scope, receive, send)

    def _refusal(self, method: str, headers: Headers) -> Refusal | None:
        if method not in ("GET", "HEAD") and _is_from_another_site(headers):
            return Refusal("Another site's page may not use this server.", 403, code="cross_origin_request")
        if self.api_key:
            if not secrets.compare_digest(_given_key(headers), self.api_key.encode()):
                message = "The key is missing or wrong. Give it as the API key, or in a browser as the password."
                return Refusal(message, 401, code="invalid_api_key")
        # A site can point its own name at 127.0.0.1, and its page would then count as ours.
        elif not _is_loopback(_without_port(headers.get("host", ""))):
            message = "Call this server as 127.0.0.1 or localhost. To use another name, start it with --api_key."
            return Refusal(message, 403, code="unknown_host")
        return None


def _is_loopback(host: str) -> bool:
    """Whether a name or an address can only mean this computer."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _without_port(host: str) -> str:
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]


def _is_from_another_site(headers: Headers) -> bool:
    """Browsers send the first header to HTTPS and loopback, and the second anywhere. Programs send neither."""
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    return "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")


def _given_key(headers: Headers) -> bytes:
    """An API client's bearer token, or the password that a browser asked its user for."""
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return credentials.strip().encode("latin-1")
    try:
        return base64.b64decode(credentials).partition(b":")[2]
    except ValueError:
        return b""
