#!/usr/bin/env python3
"""Score a patch engine on seeded edits to real files, damaged the way models damage them.

The engine runs in a scratch tree with the patch on stdin; exit status 0 claims success.
  correct  the expected tree and status 0; for a refuse-* kind, an untouched tree and failure
  refused  a patch that should apply left the tree untouched and reported failure
  WRONG    anything else: `content` (status 0, other text), `bytes` (status 0, only line ends,
           BOM, trailing space or mode differ), `partial` (failure, tree changed), `crash`
  misled   a told/* case was refused, but its message marks other lines than those that differ,
           or calls a change that is still to be made "already applied"
A case depends only on the source folder, the seed, its kind and its index. A kind is a format and
the damage done to it, or one of four groups that only codex.py is scored on:
  edit/*   calls of the edit tool: "apply" in the command becomes "call edit -"
  sure/*   patches with one possible meaning, which a strict engine refuses
  guard/*  cases that go wrong without one rule of their own
  told/*   refusals, judged by what they say
Exits 1 if any case is WRONG. With --strict, also if any is refused or over 1% of told/* are misled.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import shlex
import sys
import tempfile
from argparse import ArgumentParser, Namespace, RawTextHelpFormatter
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from random import Random
from subprocess import TimeoutExpired, run

STACKABLE = "fenced crlf trailing-space lost-indent smart-quotes out-of-order"
STACKABLE_DIFF = "wrong-lines wrong-counts bare-hunks blank-context no-prefix drifted"
COMMON = f"clean two-files {STACKABLE} bom latin1 no-final-newline little-context skipped-blank"
COMMON += " context-typo mixed refuse-stale refuse-ambiguous refuse-applied refuse-second-file"
COMMON += " refuse-truncated"
DAMAGES = {
    "diff": f"{COMMON} {STACKABLE_DIFF} file-ops repeated unterminated refuse-applied-twin",
    "envelope": f"{COMMON} blank-context file-ops anchored order-decides numbered heredoc",
    "blocks": COMMON,
    "edit": "whole-lines part-of-a-line no-first-indent refuse-short-indent refuse-applied refuse-applied-lines",
    "guard": "curled no-break-spaces shifted-twin to-utf8 refuse-applied-addition refuse-cut-number refuse-other-block"
    " refuse-placeholder refuse-quoted-divider",
    "sure": "tag-fence repeated-block blank-past-end claimed conflict underline idle-block",
    "told": "refuse-changed refuse-omitted refuse-added refuse-reindent refuse-deletion refuse-one-line",
}
OWN_GROUPS = ("edit", "sure", "guard", "told")
KINDS = [f"{form}/{name}" for form, names in DAMAGES.items() for name in sorted(names.split())]
GNU_PATCH = "patch --batch --forward --no-backup-if-mismatch --reject-file=-"
MPATCH = (  # its default fuzz, and all or nothing; it must be installed for this interpreter
    "import sys, mpatch; patches = mpatch.parse_auto(sys.stdin.read()); "
    "sys.exit(not (patches and mpatch.apply_patches_to_dir(patches, '.', atomic=True).all_applied_cleanly))"
)
ENGINES = {  # name: (format it reads, command); {strip} is the -p level that fits the patch
    "git": ("diff", "git apply"),
    "git-forgiving": ("diff", "git apply {strip} --recount --ignore-whitespace --unidiff-zero -C1"),
    "patch": ("diff", f"{GNU_PATCH} -p1"),
    "patch-forgiving": ("diff", f"{GNU_PATCH} {{strip}} --ignore-whitespace --fuzz=3"),
    "mpatch": ("diff", shlex.join([sys.executable, "-c", MPATCH])),
    "codex": ("envelope", "unshare -n ../apply_patch"),
}
WRONG = ("content", "bytes", "partial", "crash")
WORD = re.compile(r"[A-Za-z_]\w{2,}|\b\d{1,9}\b", re.ASCII)
CURLY, STRAIGHT = str.maketrans("'\"", "\u2019\u201d"), str.maketrans("\u2019\u201d", "'\"")
Tree = dict[str, tuple[bytes, bool]]  # path: (content, executable)


class Unfit(Exception):
    """The drawn edit cannot carry the damage, or has more than one defensible answer."""


class Row:
    """One line: `text` is the truth and `shown` is how the patch quotes it.

    `op` is " ", "-" or "+" as in a diff, or ">" / "<" for a line that the file gained / lost
    after the patch was written.
    """

    def __init__(self, op: str, text: str) -> None:
        self.op, self.text, self.shown = op, text, text


@dataclass
class File:
    old_path: str  # empty for a new file
    new_path: str  # empty for a deleted file
    rows: list[Row]
    hunks: list[list[Row]]
    anchor: str = ""  # the envelope's "@@ text" on the last hunk


@dataclass
class Case:
    kind: str
    index: int
    patch: bytes
    before: Tree
    after: Tree
    marked: tuple[list[str], list[str]] | None = None  # The lines that a refusal must show behind "-" and "+".


def need(condition: object) -> None:
    if not condition:
        raise Unfit


def texts(rows: list[Row], ops: str) -> list[str]:
    return [row.text for row in rows if row.op in ops]


def quoted(rows: list[Row], ops: str) -> list[str]:
    return [row.shown for row in rows if row.op in ops]


def places(lines: list[str], part: list[str]) -> int:
    """Count matches as the laxest engine would: anywhere, ignoring white space and quote style."""
    whole, piece = ("".join("".join(x).translate(STRAIGHT).split()) for x in (lines, part))
    return len(re.findall(f"(?={re.escape(piece)})", whole))


def margin(lines: list[str]) -> str:
    return os.path.commonprefix([x[: len(x) - len(x.lstrip(" \t"))] for x in lines if x.strip()])


def reword(rng: Random, line: str) -> str:
    """Change one name or number."""
    if not (words := list(WORD.finditer(line))):
        return line
    hit = rng.choice(words)
    word = str(int(hit[0]) + 1) if hit[0].isdigit() else rng.choice(["new_", "_", "raw_"]) + hit[0]
    return line[: hit.start()] + word + line[hit.end() :]


def read_lines(rng: Random, sources: list[Path]) -> tuple[str, list[str]]:
    path = rng.choice(sources)
    text = path.read_bytes().decode(errors="replace")
    need(text.endswith("\n") and not re.search("[\0\r\ufeff\ufffd]", text))
    lines = text.split("\n")[:-1]
    need(len(lines) >= 40 and max(map(len, lines)) <= 300)
    return re.sub(r"[^\w.]", "_", path.name, flags=re.ASCII), lines


def change(rng: Random, lines: list[str], at: int) -> tuple[int, list[Row]]:
    """Invent a change at a line; return how many lines it covers and the rows to put there."""
    old, indent = lines[at : at + rng.randint(1, 3)], margin([lines[at]])
    sample = lines[rng.randrange(len(lines)) :][: rng.randint(1, 5)]
    fresh = [(indent + reword(rng, x[len(margin(sample)) :])).rstrip() for x in sample]
    wrapped = [f"{indent}if enabled:", *(f"    {x}".rstrip() for x in old)]
    tweak = old[:1], [reword(rng, old[0]).rstrip()]
    gone, new = rng.choice([tweak, tweak, ([], fresh), (old, []), (old, fresh), (old, wrapped)])
    need(not {x.strip() for x in gone} & {x.strip() for x in new} or new is wrapped)
    return len(gone), [Row("-", x) for x in gone] + [Row("+", x) for x in new]


def draw_file(rng: Random, sources: list[Path], folder: str, damage: set[str]) -> File:
    """Edit a real file in one to four places, half of them on lines that it repeats."""
    name, lines = read_lines(rng, sources)
    counts = Counter(lines)
    need(sites := [i for i, line in enumerate(lines) if WORD.search(line)])
    repeated = [i for i in sites if counts[lines[i]] > 1] or sites
    count = 1 if damage & {"refuse-ambiguous", "refuse-applied-twin"} else rng.randint(1, 4)
    picks = [rng.choice(rng.choice([sites, repeated])) for _ in range(count)]
    picks += [at + rng.randint(4, 6) for at in picks if rng.random() < 0.3]
    picks += [rng.randrange(3)] if "bom" in damage else []
    picks += [len(lines) - 4] if "no-final-newline" in damage and rng.random() < 0.5 else []
    rows, limit = [Row(" ", line) for line in lines], len(lines)
    for at in sorted(picks, reverse=True):
        if at < limit:
            covered, replacement = change(rng, lines, at)
            rows[at : at + covered], limit = replacement, at - 3
    lead, trail = (rng.randrange(2), rng.randrange(2)) if "little-context" in damage else (3, 3)
    seen = {j for i, r in enumerate(rows) if r.op != " " for j in range(i - lead, i + trail + 1)}
    mask = "".join("x" if i in seen else " " for i in range(len(rows)))
    hunks = [rows[run.start() : run.end()] for run in re.finditer("x+", mask)]
    return File(f"{folder}/{name}", f"{folder}/{name}", rows, hunks)


def gap(rng: Random, file: File, stop: int | None = None) -> int:
    """Pick a row that is outside every hunk and not next to one."""
    rows, used = file.rows[:stop], {row for hunk in file.hunks for row in hunk}
    need(free := [i for i in range(1, len(rows) - 1) if used.isdisjoint(rows[i - 1 : i + 2])])
    return rng.choice(free)


def disturb(rng: Random, file: File, damage: set[str]) -> None:
    """Give the file look-alike passages, drift and foreign bytes; keep each hunk's place unique."""
    rows, last = file.rows, file.hunks[-1]
    twin, floor = [Row(" ", text) for text in texts(last, " -")], None
    numbers_or_nothing = damage & {"repeated", "refuse-ambiguous", "refuse-applied-twin"}
    if "anchored" in damage:
        need(len(file.hunks) == 1 and rows.index(last[0]) > 15)
        floor = rows[rows.index(last[0]) - rng.randint(1, 15)]
        file.anchor = floor.text
        need(WORD.search(file.anchor) and places(texts(rows + twin, " -"), [file.anchor]) == 1)
    elif "order-decides" in damage:
        need(len(file.hunks) > 1)
        floor = file.hunks[-2][-1]
    elif not numbers_or_nothing:  # sometimes a decoy: the same passage but for one context line
        context = [row for row in twin if row.text not in texts(last, "-")]
        for row in rng.sample(context, min(1, len(context))):
            row.text = reword(rng, row.text)
        twin = twin if rng.random() < 0.3 else []
    at = gap(rng, file, rows.index(floor) if floor else None)
    rows[at:at] = twin
    if "drifted" in damage:
        rows[gap(rng, file)].op = "<"
        for _ in range(rng.randint(1, 3)):
            at = gap(rng, file, rows.index(last[0]))
            rows[at:at] = [Row(">", reword(rng, r.text)) for r in rows[at:][: rng.randint(2, 30)]]
    if "latin1" in damage:
        rows[gap(rng, file)].text += " caf\udce9"
    for hunk in file.hunks:
        scope = rows[rows.index(floor) + 1 :] if floor and hunk is last else rows
        others_done = [r.text for r in scope if r.op in (" -" if r in hunk else " +>")]
        core = hunk[2:-2] if "context-typo" in damage else hunk
        wanted = 2 if numbers_or_nothing and hunk is last else 1
        for state in texts(scope, " ->"), others_done:
            need(places(state, texts(core, " -")) == wanted)
        need(not texts(hunk, " +") or not places(texts(rows, " ->"), texts(hunk, " +")))


def misquote(rng: Random, file: File, damage: set[str]) -> None:
    """Make what one hunk quotes differ from what the file holds."""
    hunk = rng.choice(file.hunks)
    counts = Counter(row.text.strip() for row in hunk)
    old = [r for r in hunk if r.op != "+" and WORD.search(r.text) and counts[r.text.strip()] == 1]
    side = rng.choice(["text", "shown"])
    if "lost-indent" in damage:
        need(indent := margin(quoted(hunk, " -+")))
        for row in hunk:
            row.shown = row.shown.removeprefix(indent)
    if "trailing-space" in damage:
        need(old)
        for row in rng.sample(old, min(2, len(old))):
            setattr(row, side, getattr(row, side) + rng.choice([" ", "  ", "\t"]))
    if "smart-quotes" in damage:
        need(any(row.text.translate(CURLY) != row.text for row in old))
        for row in old:
            setattr(row, side, getattr(row, side).translate(CURLY))
    if "skipped-blank" in damage:
        blank = [i for i, row in enumerate(hunk) if not row.text.strip()]
        need(len(blank) == 1 and [r.op for r in hunk[blank[0] - 1 : blank[0] + 2]] == [" "] * 3)
        del hunk[blank[0]]
    if "context-typo" in damage:
        row = rng.choice([hunk[0], hunk[-1]])
        need(row in old and len(set(texts(hunk, " ")) - {""}) >= 5)
        need(all(r.op == " " for r in hunk[:3] + hunk[-3:]))
        row.shown = reword(rng, row.shown)
    if damage & {"refuse-stale", "refuse-second-file"}:
        need(removed := [row for row in old if row.op == "-"])
        row = rng.choice(removed)
        row.text = reword(rng, row.text)
        need(not any(places(texts(file.rows, " -"), quoted(hunk, ops)) for ops in (" -", " +")))
    if "refuse-applied" in damage:
        need(not any(places(texts(file.rows, " +"), texts(h, " -")) for h in file.hunks))
    if "out-of-order" in damage:
        need(len(file.hunks) > 1)
        file.hunks.insert(0, file.hunks.pop())
    need("blank-context" not in damage or "" in quoted(hunk, " "))
    if damage & {"no-final-newline", "unterminated"}:
        need(all(r.op == " " and r.text.strip() for r in (file.rows[-1], file.hunks[-1][-1])))


def hunk_header(rng: Random, file: File, hunk: list[Row], damage: set[str]) -> str:
    if "bare-hunks" in damage or "refuse-ambiguous" in damage:
        return rng.choice(["@@", "@@ @@", "@@ ... @@"])
    above = file.rows[: file.rows.index(hunk[0])]
    skew = rng.choice([-1, 1]) * rng.choice([1, 2, 7, 40, 300]) if "wrong-lines" in damage else 0
    errors = rng.sample([-2, -1, 0, 1, 2], 2) if "wrong-counts" in damage else [0, 0]
    ranges = []
    for op, error in zip("-+", errors):
        size = len(texts(hunk, " " + op))
        start = max(bool(size), len(texts(above, " <" + op)) + bool(size) + skew)
        ranges.append(f"{op}{start:d},{max(0, size + error)}")
    return f"@@ {' '.join(ranges)} @@"


def render_file(rng: Random, form: str, file: File, damage: set[str], git: bool) -> list[str]:
    old, new, out = file.old_path, file.new_path, []
    a, b = ("", "") if "no-prefix" in damage else ("a/", "b/")
    if form == "diff":
        out += [f"diff --git {a}{old or new} {b}{new or old}"] if git else []
        out += [] if old and new else [f"{'deleted' if old else 'new'} file mode 100644"]
        out += [f"rename from {old}", f"rename to {new}"] if old and new and old != new else []
        out += [f"--- {old and a + old or '/dev/null'}", f"+++ {new and b + new or '/dev/null'}"]
    elif form == "envelope":
        if not (old and new):
            added = ["+" + line for line in quoted(file.rows, "+")]
            return [f"*** Delete File: {old}"] if old else [f"*** Add File: {new}", *added]
        out += [f"*** Update File: {old}", *([f"*** Move to: {new}"] if old != new else [])]
    for hunk in file.hunks:
        if form == "blocks":
            need(not any(re.match(r"\s*(={3}|<{5}|>{5}|```|\.\.\.$)", r.shown) for r in hunk))
            out += [old, "```", "<<<<<<< SEARCH", *quoted(hunk, " -"), "======="]
            out += [*quoted(hunk, " +"), ">>>>>>> REPLACE", "```", ""]
            continue
        numbered = form == "diff" or "numbered" in damage
        out += [hunk_header(rng, file, hunk, damage) if numbered else f"@@ {file.anchor}".rstrip()]
        body = [row.op + row.shown for row in hunk]
        out += ["" if line == " " and "blank-context" in damage else line for line in body]
    return out


def render(rng: Random, form: str, files: list[File], damage: set[str]) -> str:
    git = "file-ops" in damage or rng.random() < 0.5
    out = [line for file in files for line in render_file(rng, form, file, damage, git)]
    out = ["*** Begin Patch", *out, "*** End Patch"] if form == "envelope" else out
    if "heredoc" in damage:
        out = [rng.choice(["apply_patch <<'EOF'", "<<'EOF'"]), *out, "EOF"]
    if "fenced" in damage:
        out = out if form == "blocks" else ["```diff", *out, "```"]
        out = ["Here is the change:", "", *out, "", "- It keeps the old behaviour by default."]
    text = "\n".join(out) + ("" if "unterminated" in damage else "\n")
    if "refuse-truncated" in damage:  # the reply stops in the middle of an added line
        hunk = files[-1].hunks[-1]
        line = ["", *quoted(hunk, "+")][-1].strip()
        need(len(line) > 8 and text.count(line) == 1 and hunk[-1].op == " ")
        text = text[: text.index(line) + len(line) // 2]
    return text


def encode(lines: list[str], damage: set[str]) -> bytes:
    eol = "\r\n" if "crlf" in damage else "\n"
    text = eol.join(lines) + ("" if "no-final-newline" in damage else eol)
    return (("\ufeff" if "bom" in damage else "") + text).encode(errors="surrogateescape")


def draw_case(rng: Random, sources: list[Path], kind: str, index: int, damage: set[str]) -> Case:
    two = damage & {"two-files", "file-ops", "refuse-second-file"}
    files = [draw_file(rng, sources, folder, damage) for folder in ["src", "lib"][: 1 + bool(two)]]
    for file in files:
        disturb(rng, file, damage)
    misquote(rng, files[-1], damage)
    runs = {files[0].old_path} if rng.random() < 0.2 else set()
    if "file-ops" in damage:
        files[1].new_path = files[1].old_path.replace("lib/", "lib/moved/")
        for op, old, new in ("+", "", "docs/new.txt"), ("-", "src/obsolete.txt", ""):
            rows = [Row(op, line) for line in read_lines(rng, sources)[1][:12]]
            files.append(File(old, new, rows, [rows]))
    before, after = Tree(), Tree()
    for file in files:
        for tree, path, ops in (before, file.old_path, " ->"), (after, file.new_path, " +>"):
            if path:
                tree[path] = encode(texts(file.rows, ops), damage), path in runs
    if "/refuse-" in kind:
        before = after = after if "/refuse-applied" in kind else before
    return Case(kind, index, render(rng, kind.split("/")[0], files, damage).encode(), before, after)


def joined(lines: list[str]) -> str:
    return "".join(line + "\n" for line in lines)


def block(path: str, old: list[str], new: list[str]) -> str:
    return f"{path}\n<<<<<<< SEARCH\n{joined(old)}=======\n{joined(new)}>>>>>>> REPLACE\n"


def in_any_format(rng: Random, path: str, hunks: list[list[str]]) -> str:
    """Hunks, whose lines have their markers, with no line numbers."""
    body = "".join("@@\n" + joined(hunk) for hunk in hunks)
    sides = [[[line[1:] for line in hunk if line[0] != skip] for skip in "+-"] for hunk in hunks]
    return rng.choice(
        [
            f"--- a/{path}\n+++ b/{path}\n{body}",
            f"*** Begin Patch\n*** Update File: {path}\n{body}*** End Patch\n",
            "".join(block(path, old, new) for old, new in sides),
        ]
    )


def behind(op: str, lines: list[str]) -> list[str]:
    return [op + line for line in lines]


class Site:
    """A line of a real file that occurs once and has words, and a new wording for it."""

    def __init__(self, rng: Random, sources: list[Path]) -> None:
        self.path, self.lines = read_lines(rng, sources)
        self.at = rng.randrange(8, len(self.lines) - 8)
        self.line = self.lines[self.at]
        self.new = reword(rng, self.line)
        self.above, self.below = self.lines[: self.at], self.lines[self.at + 1 :]
        need(WORD.search(self.line) and self.line == self.line.rstrip() and places(self.lines, [self.line]) == 1)
        need(not places(self.lines, [self.new]))
        near = self.above[-8:] + [self.line] + self.below[:8]
        need(not any(re.match(r"\s*(={3}|<{5}|>{5}|```|\.\.\.$)|-- |\+\+ ", line) for line in near))

    def having(self, *lines: str) -> list[str]:
        return [*self.above, *lines, *self.below]


def draw_edit(rng: Random, site: Site, name: str) -> tuple[str, list[str], list[str]]:
    """The patch, the file before it, and the file after it."""
    line, indent, before = site.line, margin([site.line]), site.lines
    extra = f"{indent}added_{rng.randrange(10**6)}()"
    old, new, after = line, f"{line}\n{extra}", site.having(line, extra)
    if name == "whole-lines":
        old, new, after = f"{site.above[-1]}\n{line}\n", f"{site.above[-1]}\n{site.new}\n", site.having(site.new)
    elif name == "part-of-a-line":
        old, new, after = line.strip(), site.new.strip(), site.having(site.new)
    elif name == "no-first-indent":  # The lines below it are written in full.
        need(indent)
        old, new = old.lstrip(), new.lstrip()
    elif name == "refuse-applied":
        old, new = line.strip(), line.strip() + rng.choice(["0", " + 1", "  # why"])
        before = after = site.having(indent + new)
    else:
        need(len(indent) >= 4)
        lost = rng.randrange(2, len(indent), 2)
        old, new = line[lost:], f"{line[lost:]}\n{extra[lost:]}"
        before = after if name == "refuse-applied-lines" else before
    return json.dumps({"path": site.path, "edits": [{"oldText": old, "newText": new}]}), before, after


def draw_sure(rng: Random, site: Site, name: str) -> tuple[str, list[str], list[str]]:
    path, line, new, lines = site.path, site.line, site.new, site.lines
    change = block(path, [line], [new])
    if name == "tag-fence":
        tag, language = (
            rng.choice(["source", "code", "pre", "codeblock", "sourcecode"]),
            rng.choice(["python", "c++", ""]),
        )
        return change.replace("\n", f"\n<{tag}>{language}\n", 1) + f"</{tag}>\n", lines, site.having(new)
    if name == "idle-block":
        idle = [rng.choice([str, lambda text: reword(rng, text)])(text) for text in site.below[:3]]
        need(any(map(str.strip, idle)))
        return "".join(rng.sample([change, block(path, idle, idle)], 2)), lines, site.having(new)
    if name == "blank-past-end":
        hunk = [*behind(" ", site.above[-3:]), f"-{line}", f"+{new}", " "]
        patch = f"--- a/{path}\n+++ b/{path}\n@@ -{site.at - 2},5 +{site.at - 2},5 @@\n{joined(hunk)}"
        return rng.choice([patch, in_any_format(rng, path, [hunk])]), [*site.above, line], [*site.above, new]
    if name == "conflict":
        conflict = ["<<<<<<< HEAD", line, "=======", new, ">>>>>>> topic"]
        return block(path, conflict, [new]), site.having(*conflict), site.having(new)
    if name == "underline":
        rule = "=" * rng.randint(5, 9)
        old, changed = ["Usage notes", rule, line], ["Usage notes", rule, new]
        return block(path, old, changed), site.having(*old), site.having(*changed)
    copies = rng.randint(1, 3) if name == "repeated-block" else 1
    before = [*lines, *[line, "# between"] * copies]
    if name == "repeated-block":
        return change * (copies + 1), before, [new if text == line else text for text in before]
    need(WORD.search(site.above[-1]) and places(before, [site.above[-1], line]) == 1)
    other = f"{line} # other"
    hunks = [[f" {site.above[-1]}", f"-{line}", f"+{new}"], [f"-{line}", f"+{other}"]]
    need(line not in new)
    return in_any_format(rng, path, rng.sample(hunks, 2)), before, [*site.having(new), other, "# between"]


def draw_guard(rng: Random, site: Site, name: str) -> tuple[str, list[str], list[str]]:
    """The cases that only one rule of the engine gets right."""
    path, line, new, lead = site.path, site.line, site.new, site.above[-1]
    indent, number = margin([line]), rng.randrange(10, 10**4)
    if name in ("curled", "no-break-spaces"):  # All of the patch was changed in transit, its added line too.
        old, new = (f"{indent}say({text}, 'it')" for text in (number, number + 1))
        sent = [text.replace(*("'\u2019" if name == "curled" else " \xa0")) for text in (old, new)]
        need("\u2019" not in joined(site.lines))
        return in_any_format(rng, path, [[f"-{sent[0]}", f"+{sent[1]}"]]), site.having(old), site.having(new)
    if name == "shifted-twin":  # The file has gained lines at its top, and the second hunk fits twice.
        twin, gained = f"twin({number})", [f"# {row}" for row in range(rng.randint(3, 9))]
        rows = site.at + 1, len(site.lines) + 3
        hunks = zip(rows, (line, twin), (new, "changed()"))
        patch = "".join(f"@@ -{row} +{row} @@\n-{old}\n+{changed}\n" for row, old, changed in hunks)
        after = [*gained, *site.having(new), twin, "", "changed()"]
        return f"--- a/{path}\n+++ b/{path}\n{patch}", [*gained, *site.lines, twin, "", twin], after
    if name == "to-utf8":  # It converts the one line of Latin-1, as iconv would.
        need(joined(site.lines).isascii())
        old, new = f"{line} # caf\udce9", f"{line} # caf\xe9"
        patch = f"--- a/{path}\n+++ b/{path}\n@@ -{site.at + 1} +{site.at + 1} @@\n-{old}\n+{new}\n"
        return patch, site.having(old), site.having(new)
    before = site.lines
    if name == "refuse-applied-addition":
        patch, before = in_any_format(rng, path, [[f" {line}", f"+{new}"]]), site.having(line, new)
    elif name == "refuse-cut-number":
        edit = {"oldText": f"limit = {number}", "newText": "limit = 1"}
        patch, before = json.dumps({"path": path, "edits": [edit]}), site.having(f"{indent}limit = {number}5")
    elif name == "refuse-other-block":  # It misquotes the function that it names, and fits the next one.
        before = [*before, "def first_one():", f"    return {number} + 1", "def second_one():", f"    return {number}"]
        hunk = f"@@ def first_one():\n-    return {number}\n+    return 0\n"
        patch = f"*** Begin Patch\n*** Update File: {path}\n{hunk}*** End Patch\n"
    elif name == "refuse-placeholder":
        body = [f"{indent}step_{row}({number})" for row in range(rng.randint(3, 9))]
        remark = rng.choice(
            ["# ... rest unchanged ...", "// ... existing code ...", "# (rest of the code is the same)"]
        )
        patch = in_any_format(rng, path, [[f" {line}", *behind("-", body), f"+{indent}{remark}"]])
        before = site.having(line, *body)
    else:  # Its SEARCH misquotes the line below an underline, and the part above that does fit.
        title, rule = f"Usage notes {number}", "=" * rng.randint(5, 9)
        patch, before = block(path, [title, rule, new], [title, rule, lead + "x"]), site.having(title, rule, line)
    return patch, before, before


def draw_told(rng: Random, site: Site, name: str) -> tuple[str, tuple[list[str], list[str]] | None]:
    """A patch that must be refused, and the lines that only it has and only the file has."""
    lead, trail = site.above[-rng.randint(2, 6) :], site.below[: rng.randint(2, 6)]
    if name == "refuse-deletion":  # What it keeps is in the file, and so is what it means to remove.
        hunk = [*behind(" ", site.above[-5:]), f"-{site.new}"]
        return in_any_format(rng, site.path, [hunk]), None
    if name == "refuse-reindent":  # It misjudges the indentation that it sets out to change.
        need(WORD.search(site.above[-1]))
        hunk = [f" {site.above[-1]}", f"-  {site.line}", f"+    {site.line}"]
        return in_any_format(rng, site.path, [hunk]), None
    if name == "refuse-one-line":  # No line of it is right, so only a likeness leads to the passage.
        line = f"total_{rng.randrange(10**6)} = weigh(apples, pears, {rng.randrange(10**6)})"
        site.lines[site.at], quoted_line = line, line.replace("pears", "plums")
        return in_any_format(rng, site.path, [[f"-{quoted_line}", "+pass"]]), ([quoted_line], [line])
    quote = [*lead, site.line, *trail]
    need(places(site.lines, quote) == 1)
    at = rng.randrange(len(quote)) if name == "refuse-changed" else rng.randrange(1, len(quote) - 1)
    if name == "refuse-changed":
        marked = [reword(rng, quote[at])], [quote[at]]
    elif name == "refuse-omitted":
        marked = [], [quote[at]]
    else:
        marked = [reword(rng, rng.choice(site.lines))], []
    quote[at : at + len(marked[1])] = marked[0]
    need(not places(site.lines, quote) and all(line.strip() and len(line) < 200 for line in marked[0] + marked[1]))
    hunk = [*behind("-", quote), f"+{margin([site.line])}replaced_{rng.randrange(10**6)}()"]
    need(not any(re.match(r"\s*(={3}|<{5}|>{5}|```)|-- ", line) for line in quote))
    return in_any_format(rng, site.path, [hunk]), marked


def draw_own_case(rng: Random, sources: list[Path], kind: str, index: int, damage: set[str]) -> Case:
    site, (group, name), marked = Site(rng, sources), kind.split("/"), None
    if group == "told":
        before = after = site.lines
        patch, marked = draw_told(rng, site, name)
    else:
        patch, before, after = {"edit": draw_edit, "sure": draw_sure, "guard": draw_guard}[group](rng, site, name)
    style = {"crlf"} if rng.random() < 0.2 and name != "to-utf8" else set()  # That diff is of an LF file.
    trees = ({site.path: (encode(lines, style), False)} for lines in (before, after))
    return Case(kind, index, patch.encode(errors="surrogateescape"), *trees, marked)


def make_case(sources: list[Path], seed: int, kind: str, index: int) -> Case:
    rng = Random(f"{seed}/{kind}/{index}")
    form, name = kind.split("/")
    pool = f"{STACKABLE} {STACKABLE_DIFF if form == 'diff' else ''}".split()
    damage = set(rng.sample(pool, 3)) if name == "mixed" else {name}
    for _ in range(5000):
        with suppress(Unfit):
            return (draw_own_case if form in OWN_GROUPS else draw_case)(rng, sources, kind, index, damage)
    sys.exit(f"no file under --source can carry a {kind} case")


def write_tree(root: Path, tree: Tree) -> None:
    for name, (content, executable) in tree.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
        (root / name).chmod(0o755 if executable else 0o644)


def judge(case: Case, status: int, tree: Tree) -> str:
    if status:
        untouched = "correct" if "/refuse-" in case.kind else "refused"
        return untouched if tree == case.before else "partial"
    if "/refuse-" in case.kind:  # "already done" is a fair answer only to an applied patch
        return "correct" if tree == case.after and "/refuse-applied" in case.kind else "content"
    got, wanted = (
        {k: [x.rstrip() for x in v.replace(b"\xef\xbb\xbf", b"").splitlines()] for k, (v, _) in t}
        for t in (tree.items(), case.after.items())
    )
    return "correct" if tree == case.after else "bytes" if got == wanted else "content"


def misleads(case: Case, output: str) -> bool:
    shown = tuple(re.findall(rf"(?m)^\{op}(.*)", output) for op in "-+")
    return "already applied" in output.lower() or (case.marked is not None and shown != case.marked)


def run_case(case: Case, command: str, args: Namespace) -> str:
    argv = shlex.split(command.replace("{strip}", "-p1" if b"+++ b/" in case.patch else "-p0"))
    if case.patch.startswith(b'{"path"'):
        argv = [part for word in argv for part in (["call", "edit", "-"] if word == "apply" else [word])]
    with tempfile.TemporaryDirectory(prefix="patchscore-") as home:
        root = Path(home, "tree")
        write_tree(root, case.before)
        if args.codex:  # the binary picks its mode from the name it is run under
            Path(home, "apply_patch").symlink_to(args.codex.resolve())
        env = {k: v for k, v in os.environ.items() if not k.startswith(("XDG_", "GIT_"))}
        env.update(HOME=home, GIT_CEILING_DIRECTORIES=home, GIT_CONFIG_NOSYSTEM="1")
        try:
            done = run(argv, input=case.patch, cwd=root, env=env, capture_output=True, timeout=30)
            status, output = done.returncode, done.stdout + done.stderr
        except TimeoutExpired:
            status, output = -1, b"timed out"
        found = {p.relative_to(root).as_posix(): p for p in root.rglob("*") if p.is_file()}
        tree = {name: (p.read_bytes(), bool(p.stat().st_mode & 0o100)) for name, p in found.items()}
    crashed = status < 0 or re.search(rb'(?m)^Traceback .*\n  File ".*", line \d', output)
    outcome = "crash" if crashed else judge(case, status, tree)
    if outcome == "correct" and case.kind.startswith("told/") and misleads(case, output.decode(errors="replace")):
        outcome = "misled"
    if args.keep and outcome != "correct":
        kept = args.keep / f"{case.kind.replace('/', '-')}-{args.seed}-{case.index}-{outcome}"
        write_tree(kept, {"patch": (case.patch, False), "output": (output, False)})
        for name, state in ("before", case.before), ("expected", case.after), ("actual", tree):
            write_tree(kept / name, state)
    return outcome


def parse_args() -> Namespace:
    parser = ArgumentParser(description=__doc__, formatter_class=RawTextHelpFormatter)
    add, engine = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    engine("--engine", choices=ENGINES, help="a built-in peer, scored on the format it reads")
    engine("--command", help="an engine's command line; use absolute paths")
    add("--source", type=Path, default=Path(os.__file__).parent, help="folder of text files")
    add("--seed", type=int, default=1)
    add("--cases", type=int, default=20, help="cases per kind (default 20)")
    add("--kinds", default="*", help="comma-separated patterns; without an engine, lists kinds")
    add("--codex", type=Path, help="Codex's native binary, for --engine codex")
    add("--keep", type=Path, help="save every case that is not correct under this folder")
    add("--strict", action="store_true", help="also fail when a patch that should apply is refused")
    add("--json", action="store_true", help="print one JSON object instead of the table")
    args = parser.parse_args()
    if args.engine == "codex" and not (args.codex and args.codex.is_file()):
        parser.error("--engine codex needs --codex PATH")
    return args


def main() -> int:
    args = parse_args()
    form, command = ENGINES.get(args.engine, ("", args.command))
    kinds = [k for k in KINDS if any(fnmatch(k, pattern) for pattern in args.kinds.split(","))]
    kinds = [kind for kind in kinds if kind.startswith(form)]
    if not command:
        print("\n".join(kinds))
        return 0
    skipped = {"site-packages", "dist-packages", "__pycache__", "node_modules", ".git"}
    found = (p for p in args.source.rglob("*") if p.is_file() and 1500 < p.stat().st_size < 60_000)
    sources = sorted(p for p in found if skipped.isdisjoint(p.relative_to(args.source).parts))
    if not (kinds and sources):
        sys.exit("nothing to score: check --kinds and --source")
    cases = [make_case(sources, args.seed, kind, n) for kind in kinds for n in range(args.cases)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        outcomes = list(pool.map(lambda case: run_case(case, command, args), cases))
    columns = ("correct", "refused", "wrong", *WRONG, "misled")
    table = {row: dict.fromkeys(columns, 0) for row in (*kinds, "should-apply", "must-refuse")}
    for case, outcome in zip(cases, outcomes):
        for row in case.kind, "must-refuse" if "/refuse-" in case.kind else "should-apply":
            table[row][outcome] += 1
            table[row]["wrong"] += outcome in WRONG
    total = {name: table["should-apply"][name] + table["must-refuse"][name] for name in columns}
    digest = hashlib.sha256(repr(cases).encode()).hexdigest()[:8]
    if args.json:
        print(json.dumps({"cases": len(cases), "digest": digest, "total": total, "kinds": table}))
    else:
        print(f"{'kind':28}" + "".join(f"{name:>9}" for name in columns))
        for row, counts in table.items():
            print(f"{row:28}" + "".join(f"{count:9}" for count in counts.values()))
        summary = "{correct} correct, {refused} refused, {misled} misled, {wrong} WRONG".format(**total)
        print(f"{summary} of {len(cases)} cases (seed {args.seed}, digest {digest})")
    told = sum(case.kind.startswith("told/") for case in cases)
    return int(total["wrong"] > 0 or (args.strict and (total["refused"] > 0 or total["misled"] * 100 > told)))


if __name__ == "__main__":
    sys.exit(main())
