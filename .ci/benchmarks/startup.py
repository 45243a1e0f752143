"""What a client pays before its first call."""

import json
import os
import time

from client import SERVERS, connect
from harness import (
    INSTALLED,
    OURS,
    PEERS,
    RIVAL,
    SCRIPT,
    Cost,
    compare,
    expect,
    report,
    run_process,
    side_by_side,
    usage,
)

FLOOR = """import json, sys
for message in map(json.loads, sys.stdin):
    if "id" in message:
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": {}}), flush=True)
"""
PROGRAMS = {
    "a bare Python JSON loop": ["python3", "-c", FLOOR],
    "server-filesystem": ["node", f"{PEERS}/rivals-js/node_modules/.bin/mcp-server-filesystem", "."],
    **SERVERS,
}
CONFIGURED = "as mcp-config prints it"
TARGETS = {CONFIGURED: (0.33, 16), INSTALLED: (0.33, 16)}  # Times the rival's time, and MiB.


def configured() -> list[str]:
    _, printed = run_process([*OURS[SCRIPT], "mcp-config", "claude-code"])
    entry = json.loads(printed[printed.index("{") :])["mcpServers"]["codex-py"]
    expect(any(word.startswith(os.environ["HOME"]) for word in entry["args"]), f"no cache is used: {printed}")
    return [entry["command"], *entry["args"]]


def run() -> None:
    """from spawn to the tool list"""
    sizes, programs = {}, {**PROGRAMS, CONFIGURED: configured()}

    def measure(name: str) -> Cost:
        began = time.perf_counter()
        with connect(programs[name]) as client:
            tools = client.request("tools/list", {})
            cost = Cost((time.perf_counter() - began) * 1000, usage(client.pid).peak_mib)
        sizes[name] = len(json.dumps(tools, separators=(",", ":")))
        return cost

    costs = side_by_side(measure, list(programs), runs=15)
    for name, cost in costs.items():
        ratio, mib = TARGETS.get(name, (None, None))
        if name != RIVAL:
            compare(f"{name} / {RIVAL}", cost.ms, costs[RIVAL].ms, "ms", ratio)
        report(f"{name}, peak memory", cost.mib, "MiB", mib)
    report("our tool list", sizes[INSTALLED], "B", 14_000)
    report(f"{RIVAL}'s tool list", sizes[RIVAL], "B")
