"""A bare MCP client on stdio."""

from __future__ import annotations

import json
import os
import select
import signal
import subprocess
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count

from harness import INSTALLED, OURS, PEERS, RIVAL, Json, expect

HANDSHAKE = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "bench", "version": "1"}}
SERVERS = {name: [*argv, "serve-mcp"] for name, argv in OURS.items()}
SERVERS[RIVAL] = [f"{PEERS}/rivals/bin/coding-tools-mcp", "--stdio"]


def result_of(reply: Json) -> Json:
    """A reply's result, which must be no error, nor that of a command that failed or still runs."""
    result = reply.get("result")
    expect(isinstance(result, dict) and not result.get("isError"), reply)
    facts = result.get("structuredContent", {})
    expect(facts.get("exitCode", 0) == facts.get("exit_code", 0) == 0, reply)
    expect(not facts.get("running") and not facts.get("signal"), reply)
    return result


def text_of(result: Json) -> str:
    return str(result["content"][0]["text"])


class Client:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self.pid, self.stdin, self.stdout = process.pid, process.stdin, process.stdout
        self.buffer, self.numbers = bytearray(), count(1)

    def write(self, chunks: Iterable[bytes]) -> None:
        self.stdin.writelines(chunks)
        self.stdin.write(b"\n")
        self.stdin.flush()

    def notify(self, method: str, params: Json) -> None:
        self.write([json.dumps({"jsonrpc": "2.0", "method": method, "params": params}).encode()])

    def send(self, method: str, params: Json) -> int:
        number = next(self.numbers)
        self.write([json.dumps({"jsonrpc": "2.0", "id": number, "method": method, "params": params}).encode()])
        return number

    def start(self, tool: str, **arguments: object) -> int:
        return self.send("tools/call", {"name": tool, "arguments": arguments})

    def receive(self) -> Json:
        """The next reply. Notifications are passed over."""
        while True:
            searched = 0
            while (end := self.buffer.find(b"\n", searched)) < 0:
                expect(select.select([self.stdout], [], [], 120)[0], "no reply within 120 s")
                searched, chunk = len(self.buffer), os.read(self.stdout.fileno(), 65536)
                expect(chunk, "the server closed its output")
                self.buffer += chunk
            message = json.loads(self.buffer[:end])
            del self.buffer[: end + 1]
            if "method" not in message:
                return message

    def request(self, method: str, params: Json) -> Json:
        number, reply = self.send(method, params), self.receive()
        expect(reply.get("id") == number, reply)
        return result_of(reply)

    def call(self, tool: str, **arguments: object) -> Json:
        return self.request("tools/call", {"name": tool, "arguments": arguments})

    def timed(self, tool: str, wanted: str, **arguments: object) -> float:
        """The milliseconds of one call, whose text must hold `wanted`."""
        began = time.perf_counter()
        result = self.call(tool, **arguments)
        ms = (time.perf_counter() - began) * 1000
        expect(wanted in text_of(result), f"{tool} did not say {wanted!r}: {result}")
        return ms


@contextmanager
def running(argv: Sequence[str], **streams: object) -> Iterator[subprocess.Popen[bytes]]:
    """Start a server in a process group of its own, and end that group afterwards."""
    process = subprocess.Popen(argv, start_new_session=True, **streams)
    try:
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired, OSError):
            process.communicate(timeout=5)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def connect(argv: Sequence[str] = SERVERS[INSTALLED]) -> Iterator[Client]:
    with running(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        client = Client(process)
        client.request("initialize", HANDSHAKE)
        client.notify("notifications/initialized", {})
        yield client
