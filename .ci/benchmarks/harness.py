"""What the benchmarks share: scratch projects, clocks, memory readings and the lines of the report."""

from __future__ import annotations

import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

Json = dict[str, Any]

MIB = 1 << 20
PEERS = Path(os.environ["CODEX_PY_PEERS"])
SCRIPT, INSTALLED, RIVAL = "python3 codex.py", "codex-py", "coding-tools-mcp"
OURS = {SCRIPT: ["python3", os.environ["BENCH_SCRIPT"]], INSTALLED: ["codex-py"]}


class Failure(Exception):
    """A wrong answer, or none. It stops the run, so that a fast failure never counts as speed."""


class Cost(NamedTuple):
    ms: float
    mib: float = 0


class Usage(NamedTuple):
    """Sums over a process and its living descendants."""

    mib: float
    peak_mib: float
    threads: int
    descriptors: int
    processes: int


def expect(condition: object, problem: object) -> None:
    if not condition:
        raise Failure(str(problem)[:1000])


@contextmanager
def project() -> Iterator[None]:
    """Work in an empty folder, with an empty HOME beside it."""
    folder, home = os.getcwd(), os.environ.get("HOME", "")
    with tempfile.TemporaryDirectory() as scratch:
        for name in "home", "project":
            Path(scratch, name).mkdir()
        os.environ["HOME"] = f"{scratch}/home"
        os.chdir(f"{scratch}/project")
        try:
            yield
        finally:
            os.chdir(folder)
            os.environ["HOME"] = home


def write_files(files: Mapping[str, str]) -> None:
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def source_tree(count: int, lines: int) -> dict[str, str]:
    """Files in folders of 100. One in 500 holds the word needle."""
    body = "".join(f"def handler_{n}(request, value={n}): return request.send(value)\n" for n in range(lines))
    return {f"pkg{n // 100}/mod{n}.py": body + f"needle_{n} = 1\n" * (n % 500 == 0) for n in range(count)}


def make_repository() -> None:
    identity = ["-c", "user.name=Bench", "-c", "user.email=bench@example.invalid", "-c", "gc.auto=0"]
    for words in ["init", "-q"], ["add", "-A"], ["commit", "-qm", "first"]:
        subprocess.run(["git", *identity, *words], check=True, capture_output=True)


def run_process(argv: Sequence[str], stdin: bytes = b"", status: int = 0) -> tuple[Cost, str]:
    """The wall time of a whole program, the peak memory of its largest process, and its output."""
    with tempfile.NamedTemporaryFile("r") as peak:
        # Through GNU time, because a direct child's peak would start from our own.
        command = ["time", "-q", "-f", "%M", "-o", peak.name, "timeout", "120", *argv]
        began = time.perf_counter()
        done = subprocess.run(command, input=stdin, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        ms, output = (time.perf_counter() - began) * 1000, done.stdout.decode(errors="replace")
        problem = f"{' '.join(argv)} exited with {done.returncode}: {output[-700:]}"
        expect(done.returncode == status and "Traceback (most recent" not in output, problem)
        return Cost(ms, int(peak.read()) / 1024), output


def usage(root: int) -> Usage:
    table = {}
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            fields = dict(line.split(":", 1) for line in (path / "status").read_text(errors="replace").splitlines())
            numbers = [int(fields.get(key, "0").split()[0]) for key in ("PPid", "VmRSS", "VmHWM", "Threads")]
            table[int(path.name)] = *numbers, len(os.listdir(path / "fd"))
    family = [root]
    for pid in family:
        family += [child for child, row in table.items() if row[0] == pid]
    _, kib, peak_kib, threads, descriptors = map(sum, zip(*(table[pid] for pid in family)))
    return Usage(kib / 1024, peak_kib / 1024, threads, descriptors, len(family))


def side_by_side(measure: Callable[[str], Cost], names: Sequence[str], runs: int) -> dict[str, Cost]:
    """Medians, after one discarded round. The order rotates, so that drift favours nobody."""
    samples: dict[str, list[Cost]] = {name: [] for name in names}
    for run in range(runs + 1):
        shift = run % len(names)
        for name in *names[shift:], *names[:shift]:
            samples[name].append(measure(name))
    return {name: Cost(*map(median, zip(*costs[1:]))) for name, costs in samples.items()}


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def report(label: str, value: float, unit: str, most: float | None = None, basis: str = "") -> None:
    verdict = "" if most is None else f"at most {f'{most:g} {unit}':11}{'ok' if value <= most else 'MISS'}"
    print(f"  {label:58}{basis:>22}{figure(value):>8} {unit:5}{verdict}".rstrip(), flush=True)


def compare(label: str, ours: float, theirs: float, unit: str, most: float | None = None) -> None:
    report(label, ours / theirs, "x", most, f"{figure(ours)} / {figure(theirs)} {unit}")
