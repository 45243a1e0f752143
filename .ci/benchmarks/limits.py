"""Past each limit: a refusal that is quick and names the cause, from a program that cannot grow beyond 512 MiB."""

from __future__ import annotations

import base64
import json
import re
import socket
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import repeat

from client import SERVERS, Client, connect, text_of
from harness import INSTALLED, MIB, expect, report, run_process, write_files
from model import ask, scripted_model
from remote import PORT, TOKEN, http_server

CAP = ["prlimit", f"--data={512 * MIB}"]
EDITS = [{"oldText": "a", "newText": "b"}]


@contextmanager
def refusal(label: str, cause: str, most_secs: float = 2) -> Iterator[list[str]]:
    """Times the block, which must add what was said to the list."""
    said: list[str] = []
    began = time.perf_counter()
    yield said
    expect(re.search(cause, said[0]), f"{label}: expected {cause!r} in: {said[0]}")
    report(label, time.perf_counter() - began, "s", most_secs)


def binary_bomb() -> str:
    """A git binary patch of about 1 MB that holds 1 GiB."""
    packer = zlib.compressobj(9)
    data = b"".join([*map(packer.compress, repeat(bytes(MIB), 1024)), packer.flush()])
    data += bytes(-len(data) % 52)
    rows = "".join(f"z{base64.b85encode(data[at : at + 52]).decode()}\n" for at in range(0, len(data), 52))
    head = f"diff --git a/x b/x\nnew file mode 100644\nindex {'0' * 40}..{'1' * 40}\nGIT binary patch\n"
    return f"{head}literal {1024 * MIB}\n{rows}\n"


def past_tool_limits(client: Client) -> None:
    for name, start in ("huge.txt", b"text\n" * 10_000), ("huge.png", b"\x89PNG\r\n\x1a\n"):
        with open(name, "wb") as file:
            file.write(start)
            file.truncate(2560 * MIB)  # Sparse.
    write_files({"slow.txt": "a" * 100 + "!\n"})
    for label, cause, tool, arguments in [
        ("edit of a 2.5 GiB file", "256 MiB", "edit", {"path": "huge.txt", "edits": EDITS}),
        ("2,000 edits in one call", "200 edits", "edit", {"path": "slow.txt", "edits": EDITS * 2000}),
        ("a 2.5 GiB image", "MiB", "read", {"path": "huge.png"}),
        ("grep in a 2.5 GiB file", "256 MiB", "grep", {"pattern": "text", "path": "huge.txt"}),
        ("a binary patch that holds 1 GiB", "MiB", "apply_patch", {"patch": binary_bomb()}),
        ("a command of 1,200,000 characters", "120000", "exec_command", {"cmd": "true " * 240_000}),
        ("a command in 1,000 wrappers", "32 levels", "exec_command", {"cmd": "env " * 1000 + "true"}),
        ("a path of 40,000 characters", "4096", "read", {"path": "a/" * 20_000}),
        ("a glob of 10,000 characters", "1000", "glob", {"pattern": "a*" * 5000}),
        ("a glob with 2^100 alternatives", "(?i)brace|alternatives", "glob", {"pattern": "{a,b}" * 100}),
    ]:
        with refusal(label, cause) as said:
            client.start(tool, **arguments)
            said.append(text_of(client.receive()["result"]))
    with refusal("a regex that never ends", "over 20 s", most_secs=21) as said:
        client.start("grep", pattern="(a+)+$", path="slow.txt")
        said.append(text_of(client.receive()["result"]))


def past_message_limits(client: Client) -> None:
    ping = b'{"jsonrpc":"2.0","id":0,"method":"ping","params":{"x":'
    rows: list[tuple[str, str, Iterable[bytes]]] = [
        ("a message of 640 MiB", "64 MiB", repeat(b"x" * MIB, 640)),
        ("100,000 levels of nesting", "200 levels", [ping, b"[" * 100_000, b"]" * 100_000, b"}}"]),
        ("an integer of 5,000,000 digits", "digits", [ping, b"9" * 5_000_000, b"}}"]),
        ("a batch of 40,000 requests", "4096", [b"[", b",".join([ping + b"0}}"] * 40_000), b"]"]),
    ]
    for label, cause, chunks in rows:
        with refusal(label, cause, most_secs=5) as said:  # Sending all of it takes most of the time.
            client.write(chunks)
            said.append(json.dumps(client.receive()["error"]))


def past_process_limit(client: Client) -> None:
    for _ in range(64):
        client.start("exec_command", cmd="sleep 100", yieldTimeMs=1)
        expect("Process running" in (text := text_of(client.receive()["result"])), text)
    with refusal("a 65th process", "64 processes") as said:
        client.start("exec_command", cmd="true")
        said.append(text_of(client.receive()["result"]))


def past_http_limits() -> None:
    def post(path: str, header: str) -> str:
        head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1:{PORT}\r\nAuthorization: Bearer {TOKEN}\r\n{header}\r\n\r\n"
        with socket.create_connection(("127.0.0.1", PORT), timeout=10) as connection:
            connection.sendall(head.encode())
            return connection.recv(65536).decode()

    with http_server(CAP):
        for label, cause, path, header in [
            ("HTTP headers of 64 KiB", " 431 ", "/mcp", "X-Long: " + "x" * 65536),
            ("an HTTP body of 640 MiB", " 413 ", "/mcp", f"Content-Length: {640 * MIB}"),
            ("an OAuth form of 1 MiB", " 413 ", "/token", f"Content-Length: {MIB}"),
        ]:
            with refusal(label, cause) as said:
                said.append(post(path, header))
    # Each thread's stack counts against the cap though it is never touched, so the stacks are made smaller.
    with http_server([*CAP, f"--stack={MIB}"]), ExitStack() as idle:
        for _ in range(500):
            idle.enter_context(socket.create_connection(("127.0.0.1", PORT), timeout=10))
        with refusal("an answer beside 500 idle connections", "HTTP/1.1 (400|503) ") as said:
            said.append(post("/mcp", "Content-Length: 0"))


def run() -> None:
    """time to a clear refusal, under a memory cap of 512 MiB"""
    for check in past_tool_limits, past_message_limits, past_process_limit:
        with connect([*CAP, f"--stack={2 * MIB}", *SERVERS[INSTALLED]]) as client:
            check(client)
            client.request("ping", {})
    past_http_limits()
    with refusal("apply of 2.5 GiB", "64 MiB") as said:
        said.append(run_process([*CAP, INSTALLED, "apply", "huge.txt"], status=1)[1])
    endless = scripted_model(lambda _: repeat(b"data: " + b"x" * MIB + b"\n", 640))
    with endless as base_url, refusal("a model reply of 640 MiB", "64 MiB") as said:
        said.append(run_process([*CAP, INSTALLED, *ask(base_url)], status=1)[1])
