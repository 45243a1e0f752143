"""Confined commands through MCP."""

import time
from statistics import median

from client import SERVERS, connect, result_of, text_of
from harness import INSTALLED, RIVAL, Cost, compare, expect, report, side_by_side, usage


def run_true(name: str) -> Cost:
    with connect(SERVERS[name]) as client:
        return Cost(median(client.timed("exec_command", "code 0", cmd="true") for _ in range(20)))


def run() -> None:
    """commands through MCP"""
    costs = side_by_side(run_true, [INSTALLED, RIVAL], runs=3)
    compare(f"a confined `true` / {RIVAL}", costs[INSTALLED].ms, costs[RIVAL].ms, "ms", 0.2)
    with connect([*SERVERS[INSTALLED], "--sandbox", "require"]) as client:
        print("  sandbox:", client.call("exec_command", cmd="true")["structuredContent"]["sandbox"]["level"])
        before = usage(client.pid).peak_mib
        result = client.call("exec_command", cmd="head -c 1073741824 /dev/zero", yieldTimeMs=30_000)
        expect(result["structuredContent"]["outputTruncated"], result)
        report("memory added by 1 GiB of output", usage(client.pid).peak_mib - before, "MiB", 10)

        steps = [client.timed("exec_command", ">>>", cmd="python3", tty=True)]
        number = int(text_of(client.call("write_stdin")).split()[0])
        for chars, wanted in ("1+1\n", "\n2\n"), ("\x03", "KeyboardInterrupt"):
            steps.append(client.timed("write_stdin", wanted, sessionId=number, chars=chars))
        client.call("write_stdin", sessionId=number, kill=True)
        report("a Python REPL: the slowest of open, `1+1`, Ctrl-C", max(steps) / 1000, "s", 0.5)

        began = time.perf_counter()
        for _ in [client.start("exec_command", cmd="sleep 0.5") for _ in range(50)]:
            result_of(client.receive())
        report("50 concurrent `sleep 0.5`", time.perf_counter() - began, "s", 2)
