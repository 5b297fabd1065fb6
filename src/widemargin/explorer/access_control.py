"""Admit only requests that carry the token and come from the Explorer's own page."""

import re
import secrets
from dataclasses import dataclass

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

MAX_UPLOAD_BYTES = 10**9
UPLOAD_LIMIT = f"{MAX_UPLOAD_BYTES / 1e9:g} GB"
UPLOAD_SIZE_ERROR = f"The upload limit is {UPLOAD_LIMIT}. Open a larger file by its path."
_FORM_OVERHEAD_BYTES = 2**14  # The multipart boundaries and headers of an upload.

# This prevents DNS rebinding. Any port matches, because an SSH tunnel may use a different one.
_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?", re.IGNORECASE)
_SECURITY_HEADERS = {
    # Vue compiles its templates in the page, which requires inline scripts and eval.
    "Content-Security-Policy": "default-src 'self' 'unsafe-inline' 'unsafe-eval'; "
    "img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}


@dataclass(frozen=True)
class AccessControlMiddleware:
    """ASGI middleware that checks every HTTP and websocket request to `app`.

    `token` must be the first path segment. A cookie would leak, because browsers send it to every
    port of a host, including other users' servers.
    """

    app: ASGIApp
    token: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        handler = self.app
        if scope["type"] != "lifespan" and (error := self._check_request(scope)):
            handler = PlainTextResponse(*error) if scope["type"] == "http" else WebSocketClose()
        await handler(scope, receive, send_with_headers)

    def _check_request(self, scope: Scope) -> tuple[str, int] | None:
        """Return the message and status of an error response, or None to admit the request."""
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        if not _LOOPBACK_HOST.fullmatch(host):
            return "The Explorer is served only at 127.0.0.1 and localhost.", 403
        if headers.get("origin") not in (None, f"http://{host}"):
            return "The Explorer rejects cross-origin requests.", 403
        token = scope["path"].removeprefix("/").partition("/")[0]
        if not secrets.compare_digest(token.encode(), self.token.encode()):
            return "Use the full URL that `widemargin explore` printed.", 403
        if "transfer-encoding" in headers:
            return "An upload needs a Content-Length header.", 411
        if int(headers.get("content-length", 0)) > MAX_UPLOAD_BYTES + _FORM_OVERHEAD_BYTES:
            return UPLOAD_SIZE_ERROR, 413
        return None
