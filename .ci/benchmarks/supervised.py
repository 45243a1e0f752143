"""Everyday work at the level `supervised`, beside the same work unconfined."""

import os
import shutil
import subprocess
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from client import SERVERS, Client, connect, text_of
from harness import INSTALLED, Cost, compare, expect, make_repository, side_by_side, source_tree, write_files

GIT_WORK = """
set -e; git clone -q ../origin work; cd work; git config user.name Bench; git config user.email bench@example.invalid
git checkout -qb side
for n in $(seq 20); do echo "side = $n" >> pkg0/mod$n.py; git commit -qam "side $n"; done
git checkout -q -; echo "main = 1" >> pkg1/mod100.py; git commit -qam main; git rebase -q @ side
git log --oneline | wc -l
"""
# Each job's command, what it has to print, and its target. It runs beside a new, empty folder "work".
JOBS = {
    "pytest on click": ("cd ../suite && python3 -m pytest -q", " passed", 1.15),
    "make, 20 C files": ("make -s -C work -f ../../c/Makefile && work/program && echo built", "built", 1.15),
    "git: clone 500 files, 21 commits, rebase": (GIT_WORK, "22", 1.7),
    "tar: unpack 10,000 files": ("tar -xf ../files.tar -C work && ls work | wc -l", "100", None),
}


def helpers_ms(server: int) -> float:
    """The CPU time of all that a server's launchers have run, their keepers included. The server's own is left out."""
    table = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            fields = path.read_text(errors="replace").rpartition(")")[2].split()
            table[int(path.parent.name)] = int(fields[1]), sum(map(int, fields[11:15]))
    family = [server]
    for pid in family:
        family += [child for child, row in table.items() if row[0] == pid]
    return sum(table[pid][1] for pid in family[1:]) * 1000 / os.sysconf("SC_CLK_TCK")


def measure(clients: dict[str, Client], command: str, wanted: str, level: str) -> Cost:
    client = clients[level]
    shutil.rmtree("work", ignore_errors=True)
    os.mkdir("work")
    before = helpers_ms(client.pid)
    result = client.call("bash", command=command, timeout=120)
    expect(wanted in text_of(result), result)
    time.sleep(0.1)  # The keeper exits after its report.
    return Cost(helpers_ms(client.pid) - before)


def prepare() -> None:
    """Make what the jobs read, beside the workspace."""
    os.mkdir("../suite")
    subprocess.run(["tar", "-xf", os.environ["BENCH_SUITE"], "-C", "../suite", "--strip-components=1"], check=True)
    line = 'int f{0}_{1}(char *s) {{ int n = 0; while (*s) n = n * {1} + *s++; return printf("%d", n); }}\n'
    sources = {
        f"../c/u{n}.c": "#include <stdio.h>\n" + "".join(line.format(n, k) for k in range(30)) for n in range(19)
    }
    objects = " ".join(f"u{n}.o" for n in range(19))
    rules = f"VPATH = ../../c\nCFLAGS = -O2\nprogram: main.o {objects}\n\t$(CC) -o $@ $^\n"
    write_files({**sources, "../c/main.c": "int main(void) { return 0; }\n", "../c/Makefile": rules})
    write_files({f"../origin/{name}": text for name, text in source_tree(500, 100).items()})
    os.chdir("../origin")
    make_repository()
    os.chdir("../project")
    write_files({f"../files/{name}": text for name, text in source_tree(10_000, 10).items()})
    subprocess.run(["tar", "-cf", "../files.tar", "-C", "../files", "."], check=True)


def run() -> None:
    """CPU time at the level supervised, with the keeper's / unconfined"""
    prepare()
    argv = [
        *SERVERS[INSTALLED],
        "--tools",
        "all",
        "--allow",
        "*",
        "--writable",
        os.path.abspath("../suite"),
        "--sandbox",
    ]
    with connect([*argv, "supervised"]) as supervised, connect([*argv, "off"]) as unconfined:
        clients = {"supervised": supervised, "none": unconfined}
        for level, client in clients.items():
            client.timed("bash", f"[sandbox: {level}", command="true")
        for label, (command, wanted, target) in JOBS.items():
            costs = side_by_side(partial(measure, clients, command, wanted), list(clients), runs=5)
            compare(label, costs["supervised"].ms, costs["none"].ms, "ms", target)
