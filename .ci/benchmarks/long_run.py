"""A long scripted run in a small window. Its cost must grow with its steps, and no faster."""

import resource
from itertools import count

from harness import INSTALLED, OURS, Cost, Json, compare, expect, run_process, side_by_side, write_files
from model import ask, reply, say, scripted_model


def children_ms() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return (used.ru_utime + used.ru_stime) * 1000


def measure(name: str) -> Cost:
    numbers, steps = count(), int(name)

    def answer(_: Json) -> list[bytes]:
        if (number := next(numbers)) == steps - 1:
            return say("Read them all.")
        arguments = f'{{"path": "{number}.txt"}}'
        return reply({"type": "function_call", "call_id": f"c{number}", "name": "read", "arguments": arguments})

    with scripted_model(answer) as base_url:
        before = children_ms()
        output = run_process([*OURS[INSTALLED], *ask(base_url), "--context", "8000", "--max-steps", name])[1]
    expect("Read them all." in output, output[-900:])
    return Cost(children_ms() - before)


def run() -> None:
    """CPU time of an agent that reads 4 kB a step in an 8,000-token window"""
    write_files({f"{number}.txt": f"line of file {number:06}\n" * 200 for number in range(200)})
    costs = side_by_side(measure, ["50", "200"], runs=3)
    compare(f"CPU: 200 steps / 50 steps, {INSTALLED}", costs["200"].ms, costs["50"].ms, "ms", 5)
