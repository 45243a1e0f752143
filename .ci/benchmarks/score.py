"""The patch score table. All engines get the same unified diffs, since not all of them read the other formats."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from harness import INSTALLED, expect

SCORER = Path(__file__).resolve().parent.parent / "patchscore.py"
CASES = os.environ["BENCH_CASES"]
OURS = ["--command", shlex.join([shutil.which(INSTALLED) or INSTALLED, "apply"])]
ENGINES = {
    "git apply": ["--engine", "git"],
    "git apply, forgiving flags": ["--engine", "git-forgiving"],
    "GNU patch": ["--engine", "patch"],
    "GNU patch, forgiving flags": ["--engine", "patch-forgiving"],
    "mpatch": ["--engine", "mpatch"],
    "codex.py": [*OURS, "--kinds", "diff/*"],
    "codex.py, the other two formats": [*OURS, "--kinds", "envelope/*,blocks/*"],
    "codex.py, edit and certain cases": [*OURS, "--kinds", "edit/*,sure/*,guard/*"],
}


def run_scorer(flags: list[str]) -> bytes:
    done = subprocess.run([sys.executable, SCORER, "--json", "--cases", CASES, *flags], capture_output=True)
    expect(done.stdout, done.stderr.decode())
    return done.stdout


def run() -> None:
    """seeded edits to Python's own library, damaged the way models damage them"""
    print(f"  {'':34}{'cases':>7}{'should apply: landed':>24}{'must refuse: refused':>24}{'WRONG':>8}")
    for name, flags in ENGINES.items():
        score = json.loads(run_scorer(flags))
        rows = score["kinds"]["should-apply"], score["kinds"]["must-refuse"]
        landed, refused = (row["correct"] / (row["correct"] + row["refused"] + row["wrong"]) for row in rows)
        expect(landed, f"{name} landed nothing: is it installed?")
        print(f"  {name:34}{score['cases']:7}{landed:24.1%}{refused:24.1%}{score['total']['wrong']:8}", flush=True)
    told = json.loads(run_scorer([*OURS, "--kinds", "told/*"]))
    print(f"  refusals that say just what differs: {told['total']['correct']} of {told['cases']}")
