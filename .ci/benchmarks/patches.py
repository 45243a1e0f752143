"""Large patches, whole process, beside git apply and GNU patch."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from harness import INSTALLED, MIB, OURS, Cost, compare, expect, project, run_process, side_by_side, write_files

ENGINES = {"git apply": ["git", "apply"], "GNU patch": ["patch", "-sp1"]}
ENGINES.update({name: [*argv, "apply"] for name, argv in OURS.items()})


class Case(NamedTuple):
    before: dict[str, str]
    patch: str
    after: dict[str, str]  # The same as `before` when the patch must be refused.


def numbered(number: int) -> str:
    return f"value_{number} = compute({number}, scale);\n"


def one_file(count: int, line: Callable[[int], str] = numbered, skew: int = 0, name: str = "big.c") -> Case:
    """A file of `count` lines, and a hunk for every hundredth. `skew` makes each line number wrong, variously."""
    old = [line(number) for number in range(count)]
    new, patch = list(old), [f"--- a/{name}\n+++ b/{name}\n"]
    for at in range(50, count, 100):
        new[at], start = f"changed_{at} = 0;\n", at - 2 + skew * (1 + at % 7)
        above, below = (" " + " ".join(part) for part in (old[at - 3 : at], old[at + 1 : at + 4]))
        patch.append(f"@@ -{start},7 +{start},7 @@\n{above}-{old[at]}+{new[at]}{below}")
    return Case({name: "".join(old)}, "".join(patch), {name: "".join(new)})


def stale(count: int) -> Case:
    """Every hunk removes a line that is not there."""
    case = one_file(count)
    return Case(case.before, case.patch.replace("\n-value_", "\n-stale_"), case.before)


def unnumbered(count: int) -> Case:
    """No line numbers, and a trailing space on each quoted line."""
    case = one_file(count)
    return case._replace(patch=re.sub(r"(?m)^@@.*", "@@", case.patch).replace("scale);", "scale); "))


def blocks(count: int) -> Case:
    block = "big.c\n<<<<<<< SEARCH\n{}=======\nchanged_{} = 0;\n>>>>>>> REPLACE\n"
    return one_file(count)._replace(patch="".join(block.format(numbered(at), at) for at in range(50, count, 100)))


def many_files(count: int) -> Case:
    cases = [one_file(100, name=f"dir{number // 50}/file{number}.c") for number in range(count)]
    before = {name: text for case in cases for name, text in case.before.items()}
    after = {name: text for case in cases for name, text in case.after.items()}
    return Case(before, "".join(case.patch for case in cases), after)


def apply(engine: str, case: Case) -> Cost:
    with project():
        write_files(case.before)
        os.sync()  # Or an engine that flushes its own writes would pay for these too.
        cost, _ = run_process(ENGINES[engine], case.patch.encode(), status=int(case.after == case.before))
        expect(all(Path(name).read_text() == text for name, text in case.after.items()), f"{engine}: wrong result")
    return cost


def race(case: Case, engines: Sequence[str]) -> dict[str, Cost]:
    return side_by_side(lambda engine: apply(engine, case), engines, runs=11)


def huge_edit(tool: str, arguments: dict[str, object]) -> tuple[float, float]:
    """The peak memory of one call on a file of 100 MB, and that file's size, in MiB."""
    with project():
        with open("big.c", "w") as file:
            file.writelines(map(numbered, range(2_500_000)))
        cost, _ = run_process([INSTALLED, "call", tool, json.dumps(arguments)])
        return cost.mib, os.path.getsize("big.c") / MIB


def run() -> None:
    """whole process; ours includes the backup"""
    exact = race(one_file(200_000), ["git apply", *OURS])
    skewed = race(one_file(200_000, skew=40), list(OURS))
    files = race(many_files(1000), ["GNU patch", *OURS])
    for name in OURS:
        most = 2.5 if name == INSTALLED else None  # The script also pays for being compiled.
        compare(f"2,000 hunks, 200,000 lines: {name} / git apply", exact[name].ms, exact["git apply"].ms, "ms", 1)
        compare(f"every line number wrong / right: {name}", skewed[name].ms, exact[name].ms, "ms", 1.5)
        compare(f"1,000 files: {name} / GNU patch", files[name].ms, files["GNU patch"].ms, "ms", most)
    rows = 5, 2_499_990
    edits = [{"oldText": f"value_{row} =", "newText": "changed ="} for row in rows]
    patch = "--- a/big.c\n+++ b/big.c\n" + "".join(f"@@\n-{numbered(row)}+changed = 0;\n" for row in rows)
    for tool, arguments in ("edit", {"path": "big.c", "edits": edits}), ("apply_patch", {"patch": patch}):
        compare(f"{tool} of a 100 MB file: peak memory / its size", *huge_edit(tool, arguments), "MiB", 5)
