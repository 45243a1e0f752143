"""What a client pays before its first call."""

import json
import time

from client import SERVERS, connect
from harness import INSTALLED, PEERS, RIVAL, SCRIPT, Cost, compare, report, side_by_side, usage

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
TARGETS = {SCRIPT: (1.0, 32), INSTALLED: (0.4, 16)}  # Times the rival's time, and MiB.


def run() -> None:
    """from spawn to the tool list"""
    sizes = {}

    def measure(name: str) -> Cost:
        began = time.perf_counter()
        with connect(PROGRAMS[name]) as client:
            tools = client.request("tools/list", {})
            cost = Cost((time.perf_counter() - began) * 1000, usage(client.pid).peak_mib)
        sizes[name] = len(json.dumps(tools, separators=(",", ":")))
        return cost

    costs = side_by_side(measure, list(PROGRAMS), runs=15)
    for name, cost in costs.items():
        ratio, mib = TARGETS.get(name, (None, None))
        if name != RIVAL:
            compare(f"{name} / {RIVAL}", cost.ms, costs[RIVAL].ms, "ms", ratio)
        report(f"{name}, peak memory", cost.mib, "MiB", mib)
    report("our tool list", sizes[INSTALLED], "B", 14_000)
    report(f"{RIVAL}'s tool list", sizes[RIVAL], "B")
