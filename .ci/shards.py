"""Share the tests among several runs of pytest, with no other package: shards.py COUNT PYTEST-COMMAND...

A COUNT of 0 is two more than there are cores, since many tests wait. Each run loads this file as a plugin, by which a
test goes to the first run that reaches it. The first run shows its progress, and the others their reports at the end.
"""

import hashlib
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

MOST_BY_DEFAULT = 6


def pytest_configure():
    del os.environ["PYTHONPATH"]  # It served to find this file, and the tests must not inherit it.


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item):
    try:
        Path(os.environ["SHARD_CLAIMS"], hashlib.sha256(item.nodeid.encode()).hexdigest()).touch(exist_ok=False)
    except FileExistsError:
        return True  # Which tells pytest that it has been dealt with.
    return None


def main(count, command):
    if count == 1:
        os.execv(command[0], command)
    with ExitStack() as stack:
        env = {**os.environ, "SHARD_CLAIMS": stack.enter_context(tempfile.TemporaryDirectory())}
        env["PYTHONPATH"] = os.path.dirname(os.path.abspath(__file__))
        command += ["-p", "shards", "-o", "console_output_style=classic"]
        logs = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(count - 1)]
        runs = [stack.enter_context(subprocess.Popen(command, env=env, stdout=log)) for log in (None, *logs)]
        failures = sum(run.wait() != 0 for run in runs)
        for log in logs:
            log.seek(0)
            print(flush=True)
            sys.stdout.buffer.write(log.read())
        tests = len(os.listdir(env["SHARD_CLAIMS"]))
        print(f"\n{tests} tests in {count} runs:", f"{failures} of the runs FAILED" if failures else "none failed")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) or min((os.cpu_count() or 1) + 2, MOST_BY_DEFAULT), sys.argv[2:]))
