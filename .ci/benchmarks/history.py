"""What history costs a command, in time, memory and disk."""

import ctypes
import os
import shutil
import struct
import subprocess
import time
from pathlib import Path
from statistics import median

from client import SERVERS, Client, connect
from harness import (
    INSTALLED,
    MIB,
    RIVAL,
    Cost,
    compare,
    expect,
    make_repository,
    project,
    report,
    run_process,
    side_by_side,
    source_tree,
    usage,
    write_files,
)

ON = SERVERS[INSTALLED]
OFF = [*ON, "--history-size", "0"]


def state_folder() -> Path:
    return Path(os.environ["HOME"], ".local/state/codex-py")


def write_distinct(count: int, lines: int) -> None:
    """No two files are the same, so that each has to be saved."""
    write_files({name: f"# {name}\n{text}" for name, text in source_tree(count, lines).items()})
    time.sleep(0.1)  # A file from the same clock tick as a look is read twice.


def run_true(client: Client) -> float:
    return client.timed("exec_command", "code 0.", cmd="true")


def bare_pass() -> float:
    began, pending = time.perf_counter(), ["."]
    while pending:
        with os.scandir(pending.pop()) as entries:
            for entry in entries:
                entry.stat(follow_symlinks=False)
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
    return (time.perf_counter() - began) * 1000


def idle_command(files: str) -> float:
    """Reports the time, and gives the memory that history added."""
    with connect(ON) as on, connect(OFF) as off:
        jobs = {"on": lambda: run_true(on), "off": lambda: run_true(off), "bare": bare_pass}
        costs = side_by_side(lambda name: Cost(jobs[name]()), list(jobs), runs=11)
        expect("History is off" not in str(on.call("exec_command", cmd="true")), "history turned itself off")
        added_ms = costs["on"].ms - costs["off"].ms
        compare(f"added to `true` in {files} files / a bare pass", added_ms, costs["bare"].ms, "ms", 3)
        return usage(on.pid).peak_mib - usage(off.pid).peak_mib


def first_save(name: str) -> Cost:
    for folder in state_folder(), "../empty.git":
        shutil.rmtree(folder, ignore_errors=True)
    os.sync()  # Neither is to pay for what the other left unwritten.
    if name == INSTALLED:
        with connect() as client:
            return Cost(run_true(client))
    subprocess.run(["git", "init", "-q", "--bare", "../empty.git"], check=True)
    return run_process(["git", "--git-dir=../empty.git", "--work-tree=.", "add", "-A"])[0]


def files_opened(client: Client) -> int:
    """How many of the tree's files are opened during one command, as inotify tells it."""
    libc, is_folder = ctypes.CDLL(None), 0x40000000
    with open(libc.inotify_init1(os.O_NONBLOCK), "rb", buffering=0) as events:
        for folder in os.listdir():
            expect(libc.inotify_add_watch(events.fileno(), folder.encode(), 0x20) >= 0, "no inotify watch")  # OPEN
        run_true(client)
        data, opened = events.read(16 * MIB), 0
    expect(data, "inotify saw no look")
    while data:
        _, mask, _, length = struct.unpack_from("iIII", data)
        opened += not mask & is_folder
        data = data[16 + length :]
    return opened


def disk_mib() -> float:
    return sum(path.lstat().st_blocks for path in state_folder().rglob("*")) * 512 / MIB


def many_small_changes() -> None:
    tree_mib = sum(path.stat().st_size for path in Path().glob("*/*.py")) / MIB
    with connect() as client:
        for number in range(1000):
            client.timed(
                "exec_command", "Backup: ", cmd=f"echo '# {number}' >> pkg{number % 100}/mod{number % 100 * 100}.py"
            )
    report("disk after 1,000 small commands, less the tree", disk_mib() - tree_mib, "MiB", 20)


def large_rewrite() -> None:
    for number in range(10):
        Path(f"data{number}").write_bytes(os.urandom(50 * MIB))
    Path("rewrite.py").write_text("import os\nfor n in range(10): open(f'data{n}', 'wb').write(os.urandom(50 << 20))")
    peaks = []
    for argv, wanted in (OFF, "History is off"), (ON, "Backup: "):
        with connect(argv) as client:
            client.timed("exec_command", wanted, cmd="python3 rewrite.py", yieldTimeMs=30_000)
            peaks.append(usage(client.pid).peak_mib)
            if argv is ON:
                client.timed("undo", "Restored: data0, data1, data2, data3, data4 and 5 more")
                undo_mib = usage(client.pid).peak_mib - peaks[0]
    report("memory added when a command rewrites 500 MiB", peaks[1] - peaks[0], "MiB", 150)
    report("the same, with its undo", undo_mib, "MiB")


def in_small_repository(name: str) -> Cost:
    with connect(SERVERS[name]) as client:
        return Cost(median(client.timed("exec_command", "code 0", cmd="true") for _ in range(20)))


def run() -> None:
    """what history costs"""
    with project():
        write_distinct(250, lines=80)
        make_repository()
        costs = side_by_side(in_small_repository, [INSTALLED, RIVAL], runs=3)
        compare(f"a confined `true` in 250 files / {RIVAL}", costs[INSTALLED].ms, costs[RIVAL].ms, "ms", 0.35)
    with project():
        write_distinct(10_000, lines=80)
        costs = side_by_side(first_save, [INSTALLED, "git"], runs=5)
        compare("the first command in 10,000 files / git add -A", costs[INSTALLED].ms, costs["git"].ms, "ms", 0.5)
        idle_command("10,000")
        with connect() as client:
            report("files read by the first command after a restart", files_opened(client), "", 0)
        many_small_changes()
    with project():
        write_distinct(100_000, lines=1)
        report("memory added with 100,000 files", idle_command("100,000"), "MiB", 80)
    with project():
        large_rewrite()
