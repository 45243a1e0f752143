"""Run the named benchmarks. A wrong or failed answer stops the run; a missed target is only marked."""

import argparse
import socket
import sys
import time

import agent
import browsing
import commands
import growth
import history
import limits
import long_run
import outlines
import patches
import remote
import score
import soak
import startup
import supervised
from harness import Failure, project

BENCHMARKS = {
    "start": startup.run,
    "patch": patches.run,
    "exec": commands.run,
    "supervised": supervised.run,
    "history": history.run,
    "browse": browsing.run,
    "outline": outlines.run,
    "agent": agent.run,
    "long": long_run.run,
    "http": remote.run,
    "growth": growth.run,
    "limits": limits.run,
    "soak": soak.run,
    "score": score.run,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="bash .ci/bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"no benchmark {', '.join(sorted(unknown))}; there are {', '.join(BENCHMARKS)}")
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        parser.error("peers may run only where loopback is the sole network")
    for name in names:
        began = time.monotonic()
        print(f"\n{name}: {BENCHMARKS[name].__doc__}", flush=True)
        try:
            with project():
                BENCHMARKS[name]()
        except (Failure, OSError) as error:
            sys.exit(f"{name} FAILED: {error}")
        print(f"  ({time.monotonic() - began:.0f} s)", flush=True)


main()
