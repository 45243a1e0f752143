"""Outlines of real packages, beside what other parsers find in them."""

from __future__ import annotations

import os
import random
import runpy
import zipfile
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from statistics import median
from typing import Any

from client import Client, connect, text_of
from harness import PEERS, compare, report, write_files
from oracles import Truth, from_ctags, from_tree_sitter, last_word

FILES_PER_LANGUAGE = 300
MAX_FILE_BYTES = 400_000
RUST = "sources-conda/lib/rustlib/src/rust/library"
TYPESCRIPT = ("rxjs", "zod", "tldraw")
PACKAGES = {
    "Python": ["sources-pypi/django/**/*.py"],
    "TypeScript": [f"sources-npm/{name}/src/**/*.{ending}" for name in TYPESCRIPT for ending in ("ts", "tsx")],
    "Go": [f"sources-conda/go/src/{name}/**/*.go" for name in ("net", "go", "runtime")],
    "Rust": [f"{RUST}/{name}/src/**/*.rs" for name in ("alloc", "core", "std")],
    "C": ["sources-npm/nodegit/vendor/**/*.[ch]", "sources-npm/zstd-napi/deps/**/*.[ch]"],
    "Java": ["sources-conda/lib/jvm/lib/src.zip"],
    "JavaScript": ["sources-npm/eslint/lib/**/*.js"],
    "C++": [f"sources-npm/react-native/ReactCommon/**/*.{ending}" for ending in ("cpp", "h")],
    "Kotlin": ["sources-npm/react-native/**/*.kt"],
    "C#": ["sources-npm/com.cysharp.unitask/**/*.cs"],
    "Ruby": ["sources-conda/lib/ruby/3.*/**/*.rb"],
}
JAVA_PACKAGES = ("java.base/java/util/", "java.net.http/")
MINIFIED = 'function f(a,b){return a<b?/[{"]/:`${a}`}class C{m(){}static n(){}}var g=()=>{},h={k:function(){}};'
REPEATED = {
    "minified JavaScript": ("a.js", MINIFIED),
    "Python": ("a.py", "class A:\n    @b\n    def f(self, x):  # y\n        return 'z'\n"),
    "braces that never close": ("a.java", "class A { void f() { "),
    "comments that never close": ("a.rs", "fn f() {} /* "),
    "one endless statement": ("a.c", "static int a<b, c"),
}


def sources(language: str) -> Iterator[tuple[str, bytes]]:
    for path in sorted(path for pattern in PACKAGES[language] for path in PEERS.glob(pattern) if path.is_file()):
        if path.suffix != ".zip":
            yield path.suffix, path.read_bytes()
            continue
        with zipfile.ZipFile(path) as archive:
            names = (name for name in archive.namelist() if name.startswith(JAVA_PACKAGES) and name.endswith(".java"))
            yield from ((".java", archive.read(name)) for name in sorted(names))


def sample(language: str) -> list[tuple[str, bytes]]:
    files = [(ending, data) for ending, data in sources(language) if 0 < len(data) <= MAX_FILE_BYTES]
    return random.Random(1).sample(files, min(len(files), FILES_PER_LANGUAGE))


def fits(ours: Any, truth: Truth) -> bool:
    """A truth without a name, such as an `impl`, fits what starts on its line."""
    if not truth.name:
        return ours.first <= truth.line <= ours.line
    return ours.first <= truth.line <= ours.last and truth.name in (last_word(ours.name), ours.alias)


def score(definitions: list[Any], truths: list[Truth], unseen: list[range]) -> Counter[str]:
    counts, confirmed = Counter[str](), set()
    for truth in truths:
        candidates = [ours for ours in definitions if fits(ours, truth)]
        counts["wanted"] += truth.required
        if not candidates:
            continue
        ours = max(candidates, key=lambda one: (one.line <= truth.line, one.line, one not in confirmed))
        confirmed.add(ours)
        counts["found"] += truth.required
        if truth.required and truth.last:
            counts.update(ranges=1, wrong_ends=truth.last != ours.last)
    listed = [ours for ours in definitions if not any(ours.line in lines for lines in unseen)]
    counts.update(listed=len(listed), false=sum(ours not in confirmed for ours in listed))
    return counts


def measure(client: Client, outline: Any, language: str) -> list[float]:
    """Report one language, and give the size of each outline as a share of its file."""
    counts, sizes = Counter[str](), []
    for ending, data in sample(language):
        (path := Path("file" + ending)).write_bytes(data)
        sizes.append(100 * len(text_of(client.call("read", path=str(path), outline=True)).encode()) / len(data))
        if language in ("C", "C++"):
            truth = list(from_ctags(PEERS / "ctags/bin/ctags", path, language)), []
        else:
            truth = from_tree_sitter(data, ending)
        if truth:
            counts += score(outline(path.name, data.decode(errors="replace")).definitions, *truth) + Counter(files=1)
    missed, judged = counts["wanted"] - counts["found"], f"{counts['files']} of {len(sizes)} files"
    report(f"{language}: missed, in {judged}", 100 * missed / counts["wanted"], "%", 5, f"of {counts['wanted']:,}")
    report("  false", 100 * counts["false"] / counts["listed"], "%", 2, f"of {counts['listed']:,}")
    report(
        "  ending on a wrong line", 100 * counts["wrong_ends"] / counts["ranges"], "%", 5, f"of {counts['ranges']:,}"
    )
    report("  median size, of the file", median(sizes), "%")
    return sizes


def growth(client: Client) -> None:
    for label, (name, piece) in REPEATED.items():
        times = []
        for size in 100_000, 1_000_000:
            write_files({name: piece * (size // len(piece))})
            times.append(min(client.timed("read", "", path=name, outline=True) for _ in range(3)))
        compare(f"outline of {label}: 1 MB / 100 kB", times[1], times[0], "ms", 14)


def run() -> None:
    """outlines of real packages beside tree-sitter, and Universal Ctags for C and C++; files they reject are skipped"""
    outline = runpy.run_path(os.environ["BENCH_SCRIPT"])["outline"]
    with connect() as client:
        sizes = [measure(client, outline, language) for language in PACKAGES]
        report("median size in the first six languages, of the file", median(chain(*sizes[:6])), "%", 10)
        report("median size in all, of the file", median(chain(*sizes)), "%")
        growth(client)
