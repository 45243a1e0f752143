"""Reading and searching through MCP."""

import re
from statistics import median

from client import SERVERS, connect, text_of
from harness import (
    INSTALLED,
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
    write_files,
)


def read_small_file(name: str) -> Cost:
    with connect(SERVERS[name]) as client:
        tool = "read_file" if name == RIVAL else "read"
        return Cost(median(client.timed(tool, "needle_0", path="pkg0/mod0.py") for _ in range(200)))


def race_grep(label: str, pattern: str, most: float) -> None:
    with connect() as client:

        def search(name: str) -> Cost:
            if name == INSTALLED:
                return Cost(client.timed("grep", "needle_9500", pattern=pattern))
            return run_process(["grep", "-rnE", pattern, "."])[0]

        found = re.findall(r"needle_\d+ = 1", text_of(client.call("grep", pattern=pattern)))
        expect(len(found) == 20, f"grep found {len(found)} of 20 lines")
        costs = side_by_side(search, [INSTALLED, "grep"], runs=7)
    compare(f"grep for {label} in 10,000 files / grep -r", costs[INSTALLED].ms, costs["grep"].ms, "ms", most)


def run() -> None:
    """reading and searching through MCP"""
    write_files(source_tree(10_000, lines=80))
    costs = side_by_side(read_small_file, [INSTALLED, RIVAL], runs=5)
    compare(f"read of a small file / {RIVAL}", costs[INSTALLED].ms, costs[RIVAL].ms, "ms", 1)
    race_grep("a literal", "needle_", 1.2)
    race_grep("a literal-led regex", "needle_[0-9]+ = [0-9]", 1.5)
    with project():
        write_files({**source_tree(100_000, lines=1), "pkg999/AGENTS.md": "Be brief.\n"})
        make_repository()
        with connect() as client:
            opening = client.timed("open_workspace", "pkg999/AGENTS.md", path=".")
            report("open_workspace on 100,000 files", opening / 1000, "s", 2)
            report("the first write after it", client.timed("write", "new", path="new", content="x") / 1000, "s")
