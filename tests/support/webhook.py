"""A stand-in for whatever `notify` posts to. It keeps the requests, and can fail or hang.

with Webhook() as hook:
    ...  # notify: hook.url
    (message,) = hook.wait_for("done")
"""

from __future__ import annotations

import contextlib
import http.server
import json
import threading
from typing import NamedTuple

from tests.support.helpers import wait_until

TOKEN = "T0k3nOfTheWebhook"  # to look for wherever the address must not be


def holders_of(text, *folders):
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return [path for path in files if text.encode() in path.read_bytes()]


class Request(NamedTuple):
    path: str
    headers: dict[str, str]
    body: bytes


class Webhook:
    """`status` is what it answers. With None it answers nothing, until it is closed."""

    def __init__(self, host: str = "127.0.0.1", status: int | None = 200) -> None:
        self.status = status
        self.taken: list[Request] = []
        self.refused: list[Request] = []  # or left hanging
        self._closed = threading.Event()
        hook = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                body, status = self.rfile.read(int(self.headers["Content-Length"])), hook.status
                request = Request(self.path, dict(self.headers), body)
                (hook.taken if status == 200 else hook.refused).append(request)
                if status is None:
                    hook._closed.wait()
                    return
                with contextlib.suppress(ConnectionError):
                    self.send_response(status)
                    self.send_header("Location", "/elsewhere")
                    self.send_header("Content-Length", "2")
                    self.end_headers()
                    self.wfile.write(b"ok")

            def log_message(self, *_) -> None:
                pass

        self._server = http.server.ThreadingHTTPServer((host, 0), Handler)
        self.place = f"{host}:{self._server.server_port}"
        self.url = f"http://{self.place}/hooks/{TOKEN}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def __enter__(self) -> Webhook:
        return self

    def __exit__(self, *_) -> None:
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def messages(self, event: str | None = None) -> list[dict]:
        """The JSON bodies that it has taken."""
        bodies = [json.loads(request.body) for request in list(self.taken)]
        return [body for body in bodies if event in (None, body.get("event"))]

    def wait_for(self, event: str, count: int = 1) -> list[dict]:
        wait_until(lambda: len(self.messages(event)) >= count)
        return self.messages(event)
