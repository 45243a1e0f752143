"""A long mixed session, after which the server must hold no more than it did early on."""

from __future__ import annotations

import time
from random import Random

from client import Client, connect, result_of
from harness import Json, Usage, compare, make_repository, source_tree, usage, write_files

BATCH = 20  # Calls in flight together, two of which are cancelled.


def draw(rng: Random) -> tuple[str, Json]:
    name, word = f"notes/{rng.randrange(20)}.txt", f"{rng.getrandbits(64):x}"
    patch = f"*** Begin Patch\n*** Add File: {name}\n+{word}\n*** End Patch\n"
    weighted: list[tuple[float, str, Json]] = [
        (40, "read", {"path": f"pkg0/mod{rng.randrange(30)}.py"}),
        (10, "ls", {"path": "pkg0"}),
        (10, "glob", {"pattern": f"*{{{word},1}}.py"}),
        (10, "grep", {"pattern": word, "path": "pkg0"}),
        (0.5, "grep", {"pattern": rf"[a-z]+_\d+ = 1|{word}", "path": "pkg0"}),
        (4, "write", {"path": name, "content": word}),
        (4, "apply_patch", {"patch": patch}),
        (5, "codex_patch_preview", {"diff": patch, "repo_path": "."}),
        (4, "exec_command", {"cmd": f"echo {word}"}),
        (1, "exec_command", {"cmd": f"echo {word} | cat", "tty": True}),
        (2, "codex_exec_command", {"command": "true"}),
        (2, "codex_status", {}),
        (0.3, "show_changes", {}),
        (0.2, "open_workspace", {"path": "."}),
    ]
    return rng.choices(weighted, [row[0] for row in weighted])[0][1:]


def work(client: Client, rng: Random, calls: int) -> Usage:
    for _ in range(calls // BATCH):
        sleeper = client.start("exec_command", cmd="sleep 100", yieldTimeMs=30_000)
        hasty, *rest = [client.start(tool, **arguments) for tool, arguments in map(draw, [rng] * (BATCH - 1))]
        client.notify("notifications/cancelled", {"requestId": hasty})
        waiting = set(rest)
        while waiting:  # A call may be answered before its cancellation arrives, but never with an error.
            reply = client.receive()
            result_of(reply)
            waiting.discard(reply["id"])
        client.notify("notifications/cancelled", {"requestId": sleeper})
    time.sleep(2)
    return usage(client.pid)


def run() -> None:
    """after 20,000 mixed calls, a tenth of them cancelled / after the first 4,000; with all descendants"""
    write_files(source_tree(30, lines=40))
    make_repository()
    rng = Random(1)
    with connect() as client:
        before, after = work(client, rng, 4000), work(client, rng, 16_000)
    compare("memory", after.mib, before.mib, "MiB", 1.1)
    for name in "threads", "descriptors", "processes":
        compare(name, getattr(after, name), getattr(before, name), "", 1)
