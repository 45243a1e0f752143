"""Drive one of fuzz_targets.py with atheris, in the working directory: `PARSER fuzz SECONDS` or `PARSER shrink`."""

from __future__ import annotations

import re
import signal
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from random import Random

import atheris

with atheris.instrument_imports(include=["codex"]):
    import codex
from fuzz_targets import TARGETS

HANG_SECS = 5
TOKEN = re.compile(rb"(?s)\w+|.")


def mutator(seeds: list[bytes]) -> Callable[[bytes, int, int], bytes]:
    """Coverage cannot see into a regex or the JSON parser, so whole lines, words and values are changed too."""
    lines = [line for seed in seeds for line in seed.splitlines(keepends=True)]
    words = sorted({word for seed in seeds for word in TOKEN.findall(seed)} | {b"9" * 30, b"\xff", b"\0", b"\r"})
    values = [b"null", b"true", b"-1", b"1.5", b"1e308", b'""', b'"\\ud800"', b"[]", b"[[]]", b"[{}]", b"{}"]

    def mutate(data: bytes, max_size: int, seed: int) -> bytes:
        rng = Random(seed)
        choice = rng.randrange(4)
        if not choice or not data:
            return bytes(atheris.Mutate(data, max_size))
        scalars = list(re.finditer(rb'(?<=": )(?:"(?:[^"\\]|\\.)*"|\w+|\{[^{}]*\}|\[[^][]*\])', data))
        if choice == 1 and scalars:
            start, end = rng.choice(scalars).span()
            return (data[:start] + rng.choice([*values, rng.choice(scalars)[0]]) + data[end:])[:max_size]
        parts, pool = (data.splitlines(keepends=True), lines) if choice == 2 else (TOKEN.findall(data), words)
        at = rng.randrange(len(parts))
        repeated = parts[at : at + rng.randint(1, 3)] * (40 if rng.random() < 0.1 else 2)
        parts[at : at + rng.randrange(3)] = rng.choice([[], [rng.choice(pool)], [rng.choice(parts)], repeated])
        return b"".join(parts)[:max_size]

    return mutate


def fuzz(name: str, secs: str) -> None:
    target, seeds = TARGETS[name]
    Path(name).mkdir()
    for number, seed in enumerate(seeds):
        Path(name, str(number)).write_bytes(seed)

    def attempt(data: bytes) -> None:
        with suppress(codex.Error):
            target(data)

    flags = [f"-max_total_time={secs}", f"-timeout={HANG_SECS}", f"-exact_artifact_path={name}.finding"]
    atheris.Setup([sys.argv[0], name, "-max_len=1200", *flags], attempt, custom_mutator=mutator(seeds))
    atheris.Fuzz()


def shrink(name: str) -> None:
    """Drop ever smaller pieces of the finding for as long as it fails in the same way."""

    def hang(*_: object) -> None:
        raise TimeoutError

    def failure(data: bytes) -> type[Exception] | None:
        signal.setitimer(signal.ITIMER_REAL, 1)
        try:
            with suppress(codex.Error):
                TARGETS[name][0](data)
        except Exception as error:
            return type(error)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
        return None

    signal.signal(signal.SIGALRM, hang)
    data = Path(f"{name}.finding").read_bytes()
    kind, size = failure(data), len(data) // 2
    while kind and size > (len(data) // 16 if kind is TimeoutError else 0):  # Each try at a hang costs a second.
        for at in reversed(range(0, len(data), size)):
            if failure(shorter := data[:at] + data[at + size :]) is kind:
                data = shorter
        size //= 2
    print(f"{name}: {kind.__name__ if kind else 'does not fail alone'}: {data!r}")


if __name__ == "__main__":
    warnings.simplefilter("error", FutureWarning)  # A regex that Python will come to read differently.
    {"fuzz": fuzz, "shrink": shrink}[sys.argv[2]](sys.argv[1], *sys.argv[3:])
