"""Many clients on MCP over HTTP."""

from __future__ import annotations

import json
import secrets
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection

from client import HANDSHAKE, SERVERS, result_of, running, text_of
from harness import INSTALLED, Json, compare, expect, report, usage, write_files

PORT = 8765  # The network namespace is ours alone.
TOKEN = secrets.token_hex(24)
HEADERS = {
    "Authorization": f"Bearer {TOKEN}",
    "Content-Type": "application/json",
    "Accept": "application/json, text/event-stream",
}


@contextmanager
def http_server(wrapper: Sequence[str] = ()) -> Iterator[int]:
    """Gives the server's process id, once it listens."""
    argv = [*wrapper, "env", f"CODEX_PY_TOKEN={TOKEN}", *SERVERS[INSTALLED], "--http", str(PORT)]
    with running(argv, stderr=subprocess.DEVNULL) as process:
        deadline = time.monotonic() + 20
        while True:
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", PORT)):
                    break
            expect(time.monotonic() < deadline and process.poll() is None, "the server did not start")
            time.sleep(0.05)
        yield process.pid


def one_client(calls: int) -> None:
    headers = dict(HEADERS)

    def post(number: int, method: str, params: Json) -> Json:
        message = {"jsonrpc": "2.0", "id": number, "method": method, "params": params}
        connection.request("POST", "/mcp", json.dumps(message).encode(), headers)
        response = connection.getresponse()
        body = response.read()
        expect(response.status == 200, f"HTTP {response.status}: {body!r}")
        if session := response.getheader("Mcp-Session-Id"):
            headers["Mcp-Session-Id"] = session
        return result_of(json.loads(body))

    with closing(HTTPConnection("127.0.0.1", PORT, timeout=60)) as connection:
        post(0, "initialize", HANDSHAKE)
        for number in range(1, calls + 1):
            result = post(number, "tools/call", {"name": "read", "arguments": {"path": "a.txt"}})
            expect("hello" in text_of(result), result)


def crowd(calls: int) -> float:
    """Share the calls among 32 clients. Gives the seconds taken, and then lets the server come to rest."""
    began = time.perf_counter()
    with ThreadPoolExecutor(32) as pool:
        list(pool.map(one_client, [len(range(client, calls, 32)) for client in range(32)]))
    secs = time.perf_counter() - began
    time.sleep(1)
    return secs


def run() -> None:
    """32 clients make 10,000 calls on loopback"""
    write_files({"a.txt": "hello\n" * 50})
    with http_server() as pid:
        crowd(2000)
        before, secs, after = usage(pid), crowd(10_000), usage(pid)
    report("calls a second, with no error", 10_000 / secs, "")
    compare("memory afterwards / after a warm-up", after.mib, before.mib, "MiB", 1.1)
    compare("threads", after.threads, before.threads, "", 1)
    compare("descriptors", after.descriptors, before.descriptors, "", 1)
