"""A scripted model on loopback, which speaks the Responses API."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness import Json


def event(kind: str, **fields: object) -> bytes:
    return f"data: {json.dumps({'type': kind, **fields})}\n\n".encode()


def reply(item: Json) -> list[bytes]:
    return [event("response.output_item.done", item=item), event("response.completed", response={"id": "r1"})]


def say(text: str) -> list[bytes]:
    content = [{"type": "output_text", "text": text}]
    return reply({"type": "message", "role": "assistant", "id": "m1", "content": content})


def ask(base_url: str) -> list[str]:
    """The arguments with which codex.py runs a task against this model."""
    endpoint = ["--provider", "openai-compatible", "--api", "responses", "--model", "mock", "--base-url", base_url]
    return ["run", "-r", ".", "-i", "Fix add.", "--mode", "workspace_write", *endpoint]


@contextmanager
def scripted_model(answer: Callable[[Json], Iterable[bytes]]) -> Iterator[str]:
    """Serve `answer(request)` as an event stream. Gives the base URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path != "/v1/responses":
                self.send_error(404)
                return
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.writelines(answer(json.loads(body)))

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
