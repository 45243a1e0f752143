"""Confined commands through MCP."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from client import SERVERS, Client, connect, result_of, text_of
from harness import INSTALLED, RIVAL, Cost, compare, expect, report, side_by_side, usage, write_files


def run_true(name: str) -> Cost:
    with connect([*SERVERS[name], *(["--history-size", "0"] if name == INSTALLED else [])]) as client:
        return Cost(median(client.timed("exec_command", "code 0", cmd="true") for _ in range(20)))


def repl_steps(client: Client) -> Iterator[float]:
    """The seconds that each step takes. Here alone, a command that still runs is the right answer."""
    session = None
    for wanted, chars in (">>>", None), ("\n2\n", "1+1\n"), ("KeyboardInterrupt", "\x03"):
        began = time.perf_counter()
        if chars:
            client.start("write_stdin", sessionId=session, chars=chars)
        else:
            client.start("exec_command", cmd="python3", tty=True)
        result = client.receive()["result"]
        expect(wanted in text_of(result), result)
        session = result["structuredContent"]["sessionId"]
        yield time.perf_counter() - began


def refused_installs(client: Client) -> None:
    write_files({"package.json": "{}"})
    python = Path(os.environ["CODEX_PY_PEERS"], "python-for-all/bin/python")
    Path("python").symlink_to(python)
    installs = {
        "pip": "./python -m pip install -i https://index.invalid/simple",
        "npm": "npm install --registry https://index.invalid",
    }
    for name, install in installs.items():
        times = []
        for _ in range(3):
            began = time.perf_counter()
            client.start("exec_command", cmd=f"{install} greeting")
            result = client.receive()["result"]
            times.append(time.perf_counter() - began)
            expect("--allow-host index.invalid" in text_of(result), result)
        report(f"{name} gives up on a host that is not allowed", median(times), "s", 2)


def run() -> None:
    """commands through MCP"""
    costs = side_by_side(run_true, [INSTALLED, RIVAL], runs=3)
    compare(f"a confined `true`, without history / {RIVAL}", costs[INSTALLED].ms, costs[RIVAL].ms, "ms", 0.2)
    with connect([*SERVERS[INSTALLED], "--sandbox", "require"]) as client:
        print("  sandbox:", client.call("exec_command", cmd="true")["structuredContent"]["sandbox"]["level"])
        before = usage(client.pid).peak_mib
        result = client.call("exec_command", cmd="head -c 1073741824 /dev/zero", yieldTimeMs=30_000)
        expect(result["structuredContent"]["outputTruncated"], result)
        report("memory added by 1 GiB of output", usage(client.pid).peak_mib - before, "MiB", 10)

        report("a Python REPL: the slowest of open, `1+1`, Ctrl-C", max(repl_steps(client)), "s", 0.5)

        began = time.perf_counter()
        for _ in [client.start("exec_command", cmd="sleep 0.5") for _ in range(50)]:
            result_of(client.receive())
        report("50 concurrent `sleep 0.5`", time.perf_counter() - began, "s", 2)

        refused_installs(client)
