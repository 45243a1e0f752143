"""What a client pays before its first call."""

import json
import os
import subprocess
import time
from pathlib import Path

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
    source_tree,
    usage,
    write_files,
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
CONFIGURED = "as setup writes it"
TARGETS = {CONFIGURED: (0.40, 25), SCRIPT: (None, 25)}  # Times the rival's time, and MiB.


def configured() -> list[str]:
    _, printed = run_process([*OURS[SCRIPT], "setup", "claude-code"])
    entry = json.loads(Path(".mcp.json").read_text())["mcpServers"]["codex-py"]
    expect(any(os.environ["HOME"] in word for word in entry["args"]), f"no cache is used: {printed}")
    return [entry["command"], *entry["args"]]


def two_hooks() -> Cost:
    """The time of the hooks before and after a call that changes one file, as the client's shell runs them."""
    (group,) = json.loads(Path(".claude/settings.local.json").read_text())["hooks"]["Stop"]
    call, ms = {"tool_name": "Bash", "tool_input": {"command": "date > f"}, "tool_use_id": str(time.time_ns())}, 0.0
    for event in "PreToolUse", "PostToolUse":
        if event == "PostToolUse":
            Path("f").write_text(call["tool_use_id"])
        given = json.dumps({**call, "hook_event_name": event}).encode()
        began = time.perf_counter()
        done = subprocess.run(group["hooks"][0]["command"], shell=True, input=given, capture_output=True, check=True)
        ms += (time.perf_counter() - began) * 1000
        expect(json.loads(done.stdout) == {}, done.stdout)
    return Cost(ms)


def run() -> None:
    """from spawn to the tool list"""
    write_files(source_tree(1000, 10))
    sizes, programs = {}, {**PROGRAMS, CONFIGURED: configured()}

    def measure(name: str) -> Cost:
        if name == "hooks":
            return two_hooks()
        began = time.perf_counter()
        with connect(programs[name]) as client:
            tools = client.request("tools/list", {})
            cost = Cost((time.perf_counter() - began) * 1000, usage(client.pid).peak_mib)
        sizes[name] = len(json.dumps(tools, separators=(",", ":")))
        return cost

    costs = side_by_side(measure, [*programs, "hooks"], runs=31)
    compare("two hooks in 1,000 files / the start", costs.pop("hooks").ms, costs[CONFIGURED].ms, "ms", 3)
    for name, cost in costs.items():
        ratio, mib = TARGETS.get(name, (None, None))
        if name != RIVAL:
            compare(f"{name} / {RIVAL}", cost.ms, costs[RIVAL].ms, "ms", ratio)
        report(f"{name}, memory", cost.mib, "MiB", mib)
    report("our tool list", sizes[INSTALLED], "B", 14_000)
    report(f"{RIVAL}'s tool list", sizes[RIVAL], "B")
