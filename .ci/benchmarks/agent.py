"""One scripted task (read, patch, check) beside `codex exec`."""

import json
from pathlib import Path

from harness import (
    INSTALLED,
    OURS,
    PEERS,
    Cost,
    Json,
    compare,
    expect,
    make_repository,
    run_process,
    side_by_side,
    write_files,
)
from model import ask, reply, say, scripted_model

CODEX = "codex exec"
PATCH = "*** Begin Patch\n*** Update File: calc.py\n@@\n-    return a - b\n+    return a + b\n*** End Patch\n"
CHECK = "python3 -Bc 'import calc; print(\"sum\", calc.add(2, 3))'"
CONFIG = """model = "mock-model"
model_provider = "mock"
check_for_update_on_startup = false
web_search = "disabled"
cli_auth_credentials_store = "file"
chatgpt_base_url = "URL/backend-api/"
analytics.enabled = false
feedback.enabled = false
otel = { exporter = "none", trace_exporter = "none", metrics_exporter = "none" }
features = { plugins = false, remote_plugin = false, apps = false, unbounded_connection_retries = false }
[model_providers.mock]
name = "mock"
base_url = "URL"
wire_api = "responses"
request_max_retries = 0
stream_max_retries = 0
supports_websockets = false
"""


def answer(request: Json) -> list[bytes]:
    """The next step, with the tools that this agent has. The last reply says whether the steps worked."""
    outputs = [str(item["output"]) for item in request["input"] if item.get("type") == "function_call_output"]
    if any(tool.get("name") == "read" for tool in request["tools"]):
        steps = [("read", {"path": "calc.py"}), ("apply_patch", {"patch": PATCH}), ("exec_command", {"cmd": CHECK})]
    else:
        lines = "cat calc.py", f"apply_patch <<'EOF'\n{PATCH}EOF", CHECK
        steps = [("exec_command", {"cmd": line, "login": False}) for line in lines]
    if len(outputs) == len(steps):
        return say("It works." if "a - b" in outputs[0] and "sum 5" in outputs[2] else f"It failed: {outputs}")
    name, arguments = steps[len(outputs)]
    call = {"call_id": f"c{len(outputs)}", "name": name, "arguments": json.dumps(arguments)}
    return reply({"type": "function_call", **call})


def codex_command(base_url: str) -> list[str]:
    home = Path.home() / ".codex"
    write_files({f"{home}/config.toml": CONFIG.replace("URL", base_url)})
    native = next(PEERS.glob("codex-new/node_modules/@openai/codex-linux-*/vendor/*/bin/codex"))
    temporary = Path.home() / "tmp"  # Codex makes no apply_patch alias when its home is under TMPDIR.
    temporary.mkdir(exist_ok=True)
    task = ["exec", "--json", "--sandbox", "workspace-write", "Fix add."]
    return ["env", "SHELL=/bin/bash", f"TMPDIR={temporary}", str(native), *task]


def run() -> None:
    """read, patch and check with a scripted model; memory is that of the largest process"""
    files = {"calc.py": "def add(a, b):\n    return a - b\n"}
    with scripted_model(answer) as base_url:
        write_files(files)
        make_repository()
        programs = {CODEX: codex_command(base_url), **{name: [*OURS[name], *ask(base_url)] for name in OURS}}

        def measure(name: str) -> Cost:
            write_files(files)
            cost, output = run_process(programs[name])
            expect("It works." in output, f"{name}: {output[-900:]}")
            return cost

        costs = side_by_side(measure, list(programs), runs=7)
    for name in OURS:
        compare(f"time: {name} / {CODEX}", costs[name].ms, costs[CODEX].ms, "ms", 0.5 if name == INSTALLED else None)
        compare(
            f"memory: {name} / {CODEX}", costs[name].mib, costs[CODEX].mib, "MiB", 0.3 if name == INSTALLED else None
        )
