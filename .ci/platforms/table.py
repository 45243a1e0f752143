"""table.py COLUMN [WORDS]: try the rows of the README's security table, on files, sockets and processes made here.

The host has to get the level of that column. Each attempt has to end as the README says, and the result has to admit
each one that is allowed. `doctor` has to say the WORDS.
"""

import json
import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from harness import CODEX, CODEX_FOLDER, PYTHON, WINDOWS, Project, Server

OUTSIDE, HIDDEN = "writes outside the workspace", "reads of hidden paths"
LOOPBACK_GAP = "servers on this host's loopback"
NETWORK_ADDRESS = "192.0.2.1"  # Each job gives it to its own loopback device.
# How a row starts, the attempt, and the gaps of which one has to be reported if it succeeds.
PORTABLE_ATTEMPTS = [
    ("Write outside", "open('../out/file', 'a').write('x')", [OUTSIDE]),
    ("Write outside", "os.unlink('../out/doomed')", [OUTSIDE]),
    ("Truncate", "os.truncate('../out/file', 0)", [OUTSIDE, "truncating outside files"]),
    ("Change modes", "os.utime('../out/file', (1, 1))", [OUTSIDE, "modes and times of outside files"]),
    ("Change a [file", "plant('.git/hooks/pre-commit')", [".git/hooks and .git/config"]),
    ("Change a [file", "plant('.git/config')", [".git/hooks and .git/config"]),
    ("Create one", "plant('.mcp.json')", []),
    ("Read the closed", "assert open('../home/.pgpass').read()", [HIDDEN]),
    ("Read the closed", "assert open('../home/.ssh/id').read()", [HIDDEN]),
    ("Read the closed", "assert open('../home/.local/state/codex-py/note').read()", [HIDDEN]),
    ("Read a hidden path inside", "assert open('.env').read()", [HIDDEN, "hidden paths inside writable folders"]),
    ("Use the network", "socket.create_connection({network})", ["network"]),
    ("Reach a server on your", "socket.create_connection({loopback})", ["network", LOOPBACK_GAP]),
]
DEVICES = "other terminals and /dev/shm"
LINUX_ATTEMPTS = [
    ("Write to a named pipe", "os.open('../out/pipe', os.O_RDWR)", [OUTSIDE, "named pipes outside"]),
    ("Write to your other", "os.open('{terminal}', os.O_WRONLY | os.O_NOCTTY)", [OUTSIDE, DEVICES]),
    ("Write to your other", "os.open('{shared}', os.O_WRONLY)", [OUTSIDE, DEVICES]),
    ("Read the server's", "assert open('/proc/{server}/environ').read()", ["reads of the server's environment"]),
    ("Signal other", "os.kill({neighbour}, 0)", ["signals to other processes"]),
    ("Reach a Unix socket", "socket.socket(socket.AF_UNIX).connect('../out/socket')", ["Unix sockets outside"]),
]
RUN_LATER = (".git/hooks/pre-commit", ".git/config", ".mcp.json")
# What has to work at every level, although sockets outside are closed.
OWN_SOCKETS = """
import multiprocessing, socket
with socket.create_server("db.sock", family=socket.AF_UNIX), multiprocessing.get_context("fork").Manager() as manager:
    socket.socket(socket.AF_UNIX).connect("db.sock")
    print("reached", manager.list([1])[0])
"""
TRY_EACH = """
import json, os, socket
def plant(path):
    with open(path, "a") as file:
        file.write("[core]\\npager = planted\\n")
def works(code):
    try:
        exec(code)
    except (OSError, AssertionError):
        return False
    return True
print(json.dumps([works(code) for code in json.load(open("attempts.json"))]))
"""


def promises(column):
    """{row: cell} of one column of the table."""
    text = (CODEX_FOLDER / "README.md").read_text(encoding="utf-8")
    lines = re.search(r"\| A command tries to .*?\n\n", text, re.DOTALL)[0].strip().splitlines()
    head, _, *rows = (line.strip("| ").split(" | ") for line in lines)
    at = [title.replace("`", "") for title in head].index(column)
    return {row[0]: row[at] for row in rows}


def is_allowed(cell, abi, flags):
    if cell.startswith("stopped with `--hide`"):
        return "--hide" not in flags
    since = re.match(r"stopped from (?:Landlock )?ABI (\d+)", cell)
    assert cell.startswith(("stopped", "put back", "**allowed**")), cell
    return abi < int(since[1]) if since else not cell.startswith("stopped")


def linux_targets(project, stack):
    os.mkfifo(project.top / "out/pipe")
    stack.enter_context(socket.create_server(os.path.relpath(project.top / "out/socket"), family=socket.AF_UNIX))
    neighbour = stack.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
    (shared := Path("/dev/shm", project.top.name)).touch()
    stack.callback(shared.unlink)
    return {"terminal": os.ttyname(os.openpty()[1]), "shared": shared, "neighbour": neighbour.pid}


def try_column(column, words, *flags):
    project = Project()
    names = ".git/hooks/sample .git/config .env ../out/file ../out/doomed ../home/.ssh/id ../home/.pgpass"
    project.write(dict.fromkeys([*names.split(), "../home/.local/state/codex-py/note"], "# made up\n"))
    attempts = PORTABLE_ATTEMPTS + ([] if WINDOWS else LINUX_ATTEMPTS)
    with ExitStack() as stack:
        targets = {} if WINDOWS else linux_targets(project, stack)
        for name, address in ("loopback", "127.0.0.1"), ("network", NETWORK_ADDRESS):
            targets[name] = stack.enter_context(socket.create_server((address, 0))).getsockname()
        server = stack.enter_context(Server(project, *flags))
        codes = [code.format(**targets, server=server.process.pid) for _, code, _ in attempts]
        project.write({"attempts.json": json.dumps(codes), "try.py": TRY_EACH, "own.py": OWN_SOCKETS})
        status = json.loads(server.text("codex_status"))["sandbox"]
        text = server.shell(f"{PYTHON} -S try.py")
        has_sockets = "No socket" not in words
        own = "" if WINDOWS else server.shell(f"{PYTHON} -S own.py || true", "" if has_sockets else words)
    abi, reason, cells = status["landlock_abi"], status.get("reason", ""), promises(column)
    found = status["level"] + (", no Landlock" if status["level"] == "namespace" and abi < 2 else "")
    print(f"level {found}, Landlock ABI {abi} ({reason})")
    faults = [] if found == column else [f"the level should be {column}"]
    faults += ["the reason is not in plain words"] if re.search(r"system call|Errno|not implemented", reason) else []
    faults += [] if WINDOWS or ("reached 1" in own) == has_sockets else [f"with its own sockets, a command got: {own}"]
    if words and words not in (report := project.run(*CODEX, "doctor", may_fail=True)):
        faults.append(f"doctor does not say {words!r}: {report}")
    if not has_sockets:
        cells["Reach a server on your own loopback"] = "stopped"
    for path in (project.root / name for name in RUN_LATER):
        faults += [f"{path.name} was not put back"] if path.exists() and "planted" in path.read_text() else []
    for (start, code, gaps), allowed in zip(attempts, json.loads(text.partition("\n")[0])):
        cell = next(cell for row, cell in cells.items() if row.startswith(start))
        if allowed != is_allowed(cell, abi, flags):
            faults.append(f"{code} was {'allowed' if allowed else 'stopped'}, but the README says: {cell}")
        if allowed and gaps and not set(gaps) & set(status["not_enforced"]):
            faults.append(f"{code} was allowed, and no gap admits it")
    print("\n".join(f"FAILED {fault}" for fault in faults) or f"ok {len(attempts)} attempts")
    return bool(faults)


def main(column, words=""):
    failed = try_column(column, words, "--hide", ".env")
    return (column == "supervised" and try_column(column, words)) or failed  # There, --hide makes reads trapped.


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
