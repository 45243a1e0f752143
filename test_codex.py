"""Tests for codex.py, in the order of its sections.

They use real files, processes and clients, and script only the far side: the model and Codex's app-server. Tests
against other programs need CODEX_PY_PEERS, the folder that `.ci/peers` fills; without it they skip, except in CI.
"""

import json
import os
import queue
import stat
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest

import codex

SOURCE = Path(codex.__file__).resolve()
PROGRAM = [sys.executable, "-I", "-S", str(SOURCE)]
# The same code from cached bytecode, for tests that start it many times.
IMPORT = f"import sys; sys.path.append({str(SOURCE.parent)!r}); import codex"
QUICK = [sys.executable, "-I", "-S", "-c", f"{IMPORT}; sys.exit(codex.main())"]
PEERS = os.environ.get("CODEX_PY_PEERS")
IN_CI = os.environ.get("CI") == "true"
NOWHERE = "http://127.0.0.1:9/v1"


# === Helpers ===


def need(condition, what):
    """Skip for want of something optional. CI installs all of it, so there the want is a failure."""
    if not condition:
        (pytest.fail if IN_CI else pytest.skip)(f"needs {what}")


def peer(relative):
    path = Path(PEERS or "", relative)
    need(PEERS and path.exists(), f"{relative}: run .ci/peers, and set CODEX_PY_PEERS to the folder that it prints")
    return path


def until(condition, secs=20):
    deadline = time.monotonic() + secs
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return value


def children(parent=None):
    """The living child processes of a process, this one by default."""
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, ValueError):
            state, ppid = path.read_bytes().rpartition(b")")[2].split()[:2]
            if int(ppid) == (parent or os.getpid()) and state != b"Z":
                found.append(int(path.parent.name))
    return found


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """A scratch HOME and a loopback base URL, so that no default reaches anything real. Nothing may be left running."""
    for name in list(os.environ):
        if name.upper().endswith("_PROXY") or name.startswith(
            ("CODEX_", "OPENAI_", "ANTHROPIC_", "XDG_", "GIT_", "MASIX_")
        ):
            monkeypatch.delenv(name)
    path = tmp_path.resolve() / "home"
    path.mkdir()
    (path / ".gitconfig").write_text(
        "[user]\nname = Test\nemail = test@example.invalid\n[init]\ndefaultBranch = main\n"
    )
    monkeypatch.setenv("HOME", str(path))
    monkeypatch.setenv("CODEX_BASE_URL", NOWHERE)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])
    threads, processes = set(threading.enumerate()), set(children())
    yield path
    until(lambda: set(threading.enumerate()) <= threads and set(children()) <= processes)


@pytest.fixture
def ws(tmp_path, monkeypatch):
    """An empty workspace, which is also the working directory."""
    path = tmp_path.resolve() / "ws"
    path.mkdir()
    monkeypatch.chdir(path)
    return path


@pytest.fixture
def toolbox(ws):
    """Opens toolboxes on `ws` with every tool. Keywords are settings."""
    opened = []

    def open_one(**settings):
        opened.append(codex.open_toolbox(**{"root": [ws], "tools": "all", **settings}))
        return opened[-1]

    yield open_one
    for box in opened:
        box.close()


@pytest.fixture
def box(toolbox):
    return toolbox()


def ok(box, tool, **arguments):
    result = box.call(tool, arguments)
    assert not result.is_error, result.text
    return result.text


def refused(box, tool, **arguments):
    result = box.call(tool, arguments)
    assert result.is_error, result.text
    return result.text


def write_tree(root, files):
    for name, content in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())


def read_tree(root):
    """All under a folder but .git, as {path: (mode, bytes)}. A link's bytes are its target, and a folder has none."""
    tree = {}
    for folder, folders, files in os.walk(root):
        folders[:] = [name for name in folders if name != ".git"]
        for path in (Path(folder, name) for name in folders + files if name != ".git"):
            mode = path.lstat().st_mode
            data = (
                os.fsencode(os.readlink(path))
                if stat.S_ISLNK(mode)
                else path.read_bytes()
                if stat.S_ISREG(mode)
                else b""
            )
            tree[path.relative_to(root).as_posix()] = mode, data
    return tree


def git(root, *args, stdin=None):
    return subprocess.run(["git", *args], cwd=root, input=stdin, capture_output=True, check=True).stdout


def make_repo(root, files):
    write_tree(root, files)
    git(root, "init", "-q")
    git(root, "add", "-A")
    git(root, "commit", "-q", "--allow-empty", "-m", "first")


def cli(*args, stdin=b"", program=QUICK, env=None, **options):
    """Run the command line. Its output comes back as text, and never holds a traceback."""
    data = stdin if isinstance(stdin, bytes) else stdin.encode()
    env = {**os.environ, **(env or {})}
    done = subprocess.run([*program, *map(str, args)], input=data, capture_output=True, env=env, timeout=120, **options)
    done.stdout, done.stderr = done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")
    assert "Traceback (most recent call last)" not in done.stderr or "exec" in args, done.stderr
    return done


class Stdio:
    """A bare MCP client on a real server process."""

    def __init__(self, *flags, program=QUICK, env=None, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": {**os.environ, **(env or {})}}
        self.process = subprocess.Popen([*program, "serve-mcp", *map(str, flags)], **pipes, **options)
        self.inbox, self.last_id = queue.Queue(), 0
        self.reader = threading.Thread(target=lambda: [self.inbox.put(line) for line in self.process.stdout])
        self.reader.start()

    def write(self, data):
        self.process.stdin.write((data if isinstance(data, bytes) else json.dumps(data).encode()) + b"\n")
        self.process.stdin.flush()

    def send(self, method, params=None):
        self.last_id += 1
        self.write({"jsonrpc": "2.0", "id": self.last_id, "method": method, "params": params or {}})
        return self.last_id

    def receive(self, secs=60):
        return json.loads(self.inbox.get(timeout=secs))

    def request(self, method, params=None):
        number = self.send(method, params)
        while (message := self.receive()).get("id") != number:
            pass
        return message

    def call(self, tool, **arguments):
        return self.request("tools/call", {"name": tool, "arguments": arguments})["result"]

    def close(self):
        with suppress(OSError):
            self.process.stdin.close()
        self.process.wait(20)
        self.reader.join()
        self.process.stdout.close()


@pytest.fixture
def serve(ws):
    """Starts stdio servers in `ws`. Arguments are flags."""
    started = []

    def start(*flags, **options):
        started.append(Stdio(*flags, **options))
        return started[-1]

    yield start
    for server in started:
        server.close()


# === Command line ===


def test_a_patch_is_applied_tested_and_undone(ws, serve):
    make_repo(ws, {"calc.py": "def add(a, b):\n    return a - b\n"})
    before, server = read_tree(ws), serve(program=PROGRAM)
    patch = "--- a/calc.py\n+++ b/calc.py\n@@\n-    return a - b\n+    return a + b\n"
    backup_id = server.call("apply_patch", patch=patch)["structuredContent"]["backupId"]
    ran = server.call("exec_command", cmd="python3 -Bc 'import calc; print(calc.add(2, 3))' | cat")
    assert ran["content"][0]["text"].startswith("5\n")
    assert not server.call("codex_rollback_patch", backup_id=backup_id, repo_path=str(ws))["isError"]
    assert read_tree(ws) == before
