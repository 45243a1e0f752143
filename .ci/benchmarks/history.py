"""What history costs a command, in time, memory and disk."""

import ctypes
import os
import re
import shutil
import stat
import struct
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from client import SERVERS, Client, connect, text_of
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
LOOSE_OBJECTS = 5000
NAMES: dict[str, Callable[[int], str]] = {"1, 2, 3...": str, "in Chinese": lambda number: f"文件{chr(0x4E00 + number)}"}


def state_folder() -> Path:
    return Path(os.environ["HOME"], ".local/state/codex-py")


def write_distinct(count: int, lines: int) -> None:
    """No two files are the same, so that each has to be saved."""
    write_files({name: f"# {name}\n{text}" for name, text in source_tree(count, lines).items()})
    time.sleep(0.1)  # A file from the same clock tick as a look is read twice.


def git(*words: str, stdin: str = "") -> str:
    """With a low threshold for big files, `add` writes one pack and no loose blob."""
    settings = ["user.name=Bench", "user.email=bench@example.invalid", "gc.auto=0", "core.bigFileThreshold=1"]
    options = [word for setting in [*settings, "core.compression=0"] for word in ("-c", setting)]
    return subprocess.run(["git", *options, *words], input=stdin, text=True, check=True, capture_output=True).stdout


def commit_packed() -> None:
    git("init", "-q")
    git("add", "-A")
    git("commit", "-qm", "first")


def add_loose_objects() -> None:
    blobs = "".join(f"blob\ndata 8\n{number:08}\n" for number in range(LOOSE_OBJECTS))
    git("repack", "-dq")
    git("-c", f"fastimport.unpackLimit={LOOSE_OBJECTS + 1}", "fast-import", "--quiet", stdin=blobs)
    expect((count := git("count-objects")).startswith(f"{LOOSE_OBJECTS} objects"), count)
    time.sleep(0.1)


def run_true(client: Client) -> float:
    return client.timed("exec_command", "code 0.", cmd="true")


def bare_pass() -> float:
    """One `stat` of each name that history looks at, so of those in .git too."""
    began, pending = time.perf_counter(), ["."]
    while pending:
        with os.scandir(pending.pop()) as entries:
            for entry in entries:
                entry.stat(follow_symlinks=False)
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
    return (time.perf_counter() - began) * 1000


def idle_command(files: str, most_mib: int | None = None) -> None:
    """The time and the memory that history adds in a repository with loose objects."""
    commit_packed()
    add_loose_objects()
    with connect(ON) as on, connect(OFF) as off:
        jobs = {"on": lambda: run_true(on), "off": lambda: run_true(off), "bare": bare_pass}
        costs = side_by_side(lambda name: Cost(jobs[name]()), list(jobs), runs=9)
        expect("true" in text_of(on.call("history")), "history did not list the command")
        added_ms = costs["on"].ms - costs["off"].ms
        compare(f"added to `true` in {files} files / a bare pass", added_ms, costs["bare"].ms, "ms", 3)
        without = usage(off.pid).peak_mib
        report(f"memory added with {files} files", usage(on.pid).peak_mib - without, "MiB", most_mib)
        on.timed("exec_command", "Added: new", cmd="echo > new && git add new", yieldTimeMs=30_000)
        report("the same, after a `git add`", usage(on.pid).peak_mib - without, "MiB", most_mib)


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
        for folder in set(os.listdir()) - {".git"}:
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
    """What the state folder adds to the disk. A file with a second link, in the project, adds nothing."""
    infos = [path.lstat() for path in state_folder().rglob("*")]
    return sum(info.st_blocks for info in infos if info.st_nlink == 1 or stat.S_ISDIR(info.st_mode)) * 512 / MIB


def many_small_changes() -> None:
    with connect() as client:
        run_true(client)
        before = disk_mib()
        for number in range(1000):
            client.timed("exec_command", "Changed: ", cmd=f"echo '# {number}' >> pkg0/mod{number % 100}.py")
    report("disk added by 1,000 small commands", disk_mib() - before, "MiB", 20)


def write_random(name: str, mib: int) -> None:
    with open(name, "wb") as file:
        file.writelines(os.urandom(MIB) for _ in range(mib))


def large_pack() -> None:
    write_random("data", 500)
    commit_packed()
    os.unlink("data")
    expect(any(path.stat().st_size > 500 * MIB for path in Path(".git/objects/pack").iterdir()), "git made no pack")
    with connect() as client:
        report("the first command beside a 500 MiB pack", run_true(client), "ms")
        report("disk added by it, with the reserve", disk_mib(), "MiB", 10)


def checksum(name: str) -> str:
    return run_process(["cksum", name])[1]


def large_rewrite() -> None:
    write_random("data", 500)
    Path("rewrite.py").write_text("import os\nopen('data', 'wb').writelines(os.urandom(1 << 20) for _ in range(500))")
    rewrite = {"cmd": "python3 rewrite.py", "yieldTimeMs": 30_000}
    with connect(OFF) as client:
        client.timed("exec_command", "History is off", **rewrite)
        without = usage(client.pid).peak_mib
    before = checksum("data")
    with connect() as client:
        client.timed("exec_command", "Changed: data", **rewrite)
        report("memory added when a command rewrites one 500 MiB file", usage(client.pid).peak_mib - without, "MiB", 50)
        client.timed("undo", "Restored: data")
        report("the same, with its undo", usage(client.pid).peak_mib - without, "MiB", 50)
    expect(checksum("data") == before, "the undo gave back another content")


def undo_removal(count: int, name_of: Callable[[int], str]) -> float:
    """The time to bring back the files of one folder."""
    files = {f"data/{name_of(number)}": f"{number}\n" for number in range(1, count + 1)}
    with project():
        write_files(files)
        with connect() as client:
            client.timed("exec_command", "Deleted: ", cmd="rm -r data", yieldTimeMs=30_000)
            os.sync()
            ms = client.timed("undo", "Restored: ")
        expect({str(path): path.read_text() for path in Path("data").iterdir()} == files, "the undo left a mixture")
    return ms


def undo_since(count: int) -> float:
    """The time to take back edits, of which each changes one common file and adds one of its own."""
    patch = "--- a/count\n+++ b/count\n@@ -1 +1 @@\n-{0}\n+{1}\n--- /dev/null\n+++ b/new{1}\n@@ -0,0 +1 @@\n+{1}\n"
    with project():
        write_files({"count": "0\n"})
        with connect() as client:
            results = [text_of(client.call("apply_patch", patch=patch.format(n, n + 1))) for n in range(count)]
            os.sync()
            ms = client.timed("undo", "Restored: count", since=re.findall(r"backup_\w+", results[0])[0])
        expect(os.listdir() == ["count"] and Path("count").read_text() == "0\n", "the undo left a mixture")
    return ms


def against_a_tenth(label: str, measure: Callable[[int], float], size: int) -> None:
    """The small work is the noisier, so it is done before and after the large, and its median counts."""
    first, whole, *later = map(measure, (size // 10, size, size // 10, size // 10))
    compare(f"{label} / a tenth", whole, median([first, *later]), "ms", 12)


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
        write_distinct(100, lines=80)
        many_small_changes()
    with project():
        write_distinct(10_000, lines=80)
        costs = side_by_side(first_save, [INSTALLED, "git"], runs=3)
        compare("the first command in 10,000 files / git add -A", costs[INSTALLED].ms, costs["git"].ms, "ms", 0.5)
        idle_command("10,000")
        with connect() as client:
            report("files read by the first command after a restart", files_opened(client), "", 0)
    with project():
        write_distinct(100_000, lines=1)
        idle_command("100,000", most_mib=80)
    with project():
        large_pack()
    with project():
        large_rewrite()
    for words, name_of in NAMES.items():
        against_a_tenth(f"undo of 10,000 files named {words}", partial(undo_removal, name_of=name_of), 10_000)
    against_a_tenth("undo --since over 3,000 entries", undo_since, 3000)
