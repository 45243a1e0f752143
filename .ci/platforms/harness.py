"""What the checks share: a scratch project, a bare MCP client, and the count of failures. It runs on every host.

CODEX_FOLDER holds codex.py and README.md. Scratch folders are made in the working directory.
"""

import json
import os
import queue
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

WINDOWS = os.name == "nt"
CODEX_FOLDER = Path(os.environ["CODEX_FOLDER"])
PYTHON = "python" if WINDOWS else "python3"
PATIENCE_SECS = 240  # For an emulator on a loaded machine. Only a failure waits this long.
# Termux's Python calls itself android and has no os.link. What would look for Android's libraries is loaded first.
AS_TERMUX = (
    "import ctypes, os, socket, subprocess, sysconfig; "
    "sys.platform, sys.getandroidapilevel = 'android', lambda: 24; del os.link; "
)
PRELUDE = AS_TERMUX if "TERMUX_VERSION" in os.environ else ""
START = f"import sys; sys.path.insert(0, {str(CODEX_FOLDER)!r}); {PRELUDE}import codex; sys.exit(codex.main())"
CODEX = [sys.executable, "-I", "-S", "-c", START]


def until(condition):
    deadline = time.monotonic() + PATIENCE_SECS
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)


class Project:
    """A workspace and a home folder of their own."""

    def __init__(self, parent="."):
        self.top = Path(os.urandom(4).hex()).absolute()
        self.home = self.top / "home"
        self.root = Path(parent, self.top.name, "project").absolute()
        self.home.mkdir(parents=True)
        self.root.mkdir(parents=True)
        self.env = {**os.environ, "HOME": str(self.home), "USERPROFILE": str(self.home)}
        self.env |= {"CODEX_BASE_URL": "http://127.0.0.1:9/v1", "PYTHONDONTWRITEBYTECODE": "1"}

    def write(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_bytes(text.encode())

    def read(self, name):
        return (self.root / name).read_bytes().decode()

    def tree(self):
        paths = (path for path in self.root.rglob("*") if ".git" not in path.parts)
        return {path: path.is_file() and path.read_bytes() for path in paths}

    def run(self, *argv, may_fail=False):
        how = {"cwd": self.root, "env": self.env, "timeout": PATIENCE_SECS}
        done = subprocess.run(argv, input=b"", capture_output=True, **how)
        assert may_fail or not done.returncode, done
        return done.stdout.decode()


class Server:
    """`codex.py serve-mcp` in a project."""

    def __init__(self, project, *flags):
        argv = [*CODEX, "serve-mcp", "--tools", "all", *flags]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(argv, cwd=project.root, env=project.env, **pipes)
        self.replies = queue.Queue()
        threading.Thread(target=self.listen, daemon=True).start()

    def listen(self):
        for line in self.process.stdout:
            self.replies.put(json.loads(line))
        self.replies.put("the server has ended")

    def call(self, tool, **arguments):
        message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool, "arguments": arguments}}
        self.process.stdin.write(json.dumps(message).encode() + b"\n")
        self.process.stdin.flush()
        reply = self.replies.get(timeout=PATIENCE_SECS)
        assert "result" in reply, reply
        return reply["result"]

    def text(self, tool, error=False, **arguments):
        result = self.call(tool, **arguments)
        assert result["isError"] == error, result
        return result["content"][0]["text"]

    def expect(self, wanted, tool, **arguments):
        text = self.text(tool, **arguments)
        assert wanted in text, f"{wanted!r} is not in {text!r}"
        return text

    def shell(self, command, wanted=""):
        return self.expect(wanted, "bash", command=command, timeout=PATIENCE_SECS)

    def start(self, cmd, **arguments):
        return self.call("exec_command", cmd=cmd, yieldTimeMs=0, **arguments)["structuredContent"]["sessionId"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.stdin.close()
        self.process.wait(PATIENCE_SECS)


def run_checks(checks, *arguments):
    """Run each, whatever became of the others. Gives how many failed."""
    failures = 0
    for check in checks:
        began, outcome = time.monotonic(), "ok"
        try:
            check(*arguments)
        except Exception:
            traceback.print_exc(file=sys.stdout)
            failures, outcome = failures + 1, "FAILED"
        print(f"{outcome} {check.__name__} ({time.monotonic() - began:.1f} s)", flush=True)
    return failures
