"""Time and memory at ten times the input."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from client import Client, connect
from harness import INSTALLED, Cost, compare, make_repository, project, run_process, source_tree, usage, write_files
from model import ask, event, say, scripted_model
from patches import Case, apply, blocks, many_files, numbered, one_file, stale, unnumbered

Step = Callable[[Client, int], float]  # Sets up an input of some size, and gives the milliseconds of one call.


def patching(make: Callable[[int], Case], size: int) -> Cost:
    return apply(INSTALLED, make(size))


def calling(step: Step, size: int) -> Cost:
    with project(), connect() as client:
        return Cost(step(client, size), usage(client.pid).peak_mib)


def lines(count: int) -> str:
    return "".join(map(numbered, range(count)))


def read_end(client: Client, size: int) -> float:
    write_files({"big.c": lines(size)})
    return client.timed("read", numbered(size - 1).strip(), path="big.c", offset=size)


def rewrite(client: Client, size: int) -> float:
    write_files({"big.c": lines(size)})
    return client.timed("write", "big.c", path="big.c", content=lines(size).replace("0, scale", "0, other"))


def edit(client: Client, size: int) -> float:
    write_files({"big.c": lines(size)})
    edits = [{"oldText": numbered(at), "newText": f"changed_{at}\n"} for at in range(0, size, size // 100)]
    return client.timed("edit", "big.c", path="big.c", edits=edits)


def grep(client: Client, size: int) -> float:
    write_files(source_tree(size, lines=20))
    return client.timed("grep", "needle_0", pattern=r"[a-z]+_\d+ = 1$")


def glob(client: Client, size: int) -> float:
    write_files({**source_tree(size, lines=1), ".gitignore": "".join(f"*.tmp{n}\n" for n in range(100))})
    return client.timed("glob", "mod0.py", pattern="mod0.*")


def review(client: Client, size: int) -> float:
    write_files(source_tree(size, lines=5))
    make_repository()
    client.call("exec_command", cmd="true")
    write_files(source_tree(size, lines=6))
    return client.timed("show_changes", f"Changed {size} files (+{size} -0)")


def shell(client: Client, size: int) -> float:
    client.call("exec_command", cmd="true")
    return client.timed("exec_command", "code 0", cmd="true 'a b' && " * size + "true")


def streaming(size: int) -> Cost:
    deltas = [event("response.output_text.delta", delta="word ")] * size
    with project(), scripted_model(lambda _: [b"".join(deltas), *say("word " * size)]) as base_url:
        return run_process([INSTALLED, *ask(base_url)])[0]


SHAPES: list[tuple[str, int, Callable[[int], Cost]]] = [
    ("apply, lines", 20_000, partial(patching, one_file)),
    ("apply with wrong numbers, lines", 20_000, partial(patching, partial(one_file, skew=40))),
    ("apply with no numbers, lines", 20_000, partial(patching, unnumbered)),
    ("apply of blocks, lines", 20_000, partial(patching, blocks)),
    ("apply, identical lines", 20_000, partial(patching, partial(one_file, line=lambda _: "same();\n"))),
    ("apply refused, lines", 20_000, partial(patching, stale)),
    ("apply, files", 200, partial(patching, many_files)),
    ("read of the end, lines", 100_000, partial(calling, read_end)),
    ("write, lines", 20_000, partial(calling, rewrite)),
    ("100 edits, lines", 10_000, partial(calling, edit)),
    ("grep, files", 1000, partial(calling, grep)),
    ("glob, files", 2000, partial(calling, glob)),
    ("show_changes, files", 200, partial(calling, review)),
    ("exec_command, commands", 800, partial(calling, shell)),
    ("run, streamed events", 10_000, streaming),
]


def run() -> None:
    """ten times the input, best of two; apply and run as whole processes, the rest as one MCP call"""
    for label, size, measure in SHAPES:
        small, large = (min(measure(count) for _ in range(2)) for count in (size, size * 10))
        compare(f"{label}: {size * 10:,} / {size:,}", large.ms, small.ms, "ms", 12)
        compare("", large.mib, small.mib, "MiB", 12)
