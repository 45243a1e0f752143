"""smoke.py [FOLDER]: the daily work of codex.py, through one real server. The project is made in FOLDER."""

import shutil
import sys
import time

from harness import PATIENCE_SECS, PYTHON, WINDOWS, Project, Server, run_checks, until

FILES = {
    "calc.py": "def add(a, b):\n    return a - b\n",
    "check.py": "import calc\nprint('sum', calc.add(2, 3))\n",
    "deep/er/crlf.txt": "one\r\ntwo\r\n",
    "deep/er/still/kept.txt": "kept\n",
    "wreck.py": """
import shutil
shutil.rmtree("deep")
open("calc.py", "w").write("lost")
open("new.cmd", "w").close()
""",
    # It leaves a daemon, which keeps a file growing. On Linux that is undumpable, as ssh-agent is.
    "daemon.py": """
import os, subprocess, sys, time
name, role = sys.argv[1:]
if role == "daemon":
    if os.name == "posix":
        __import__("ctypes").CDLL(None).prctl(4, 0, 0, 0, 0)
    for _ in range(6000):
        with open(name, "a") as file:
            file.write(".")
        time.sleep(0.05)
else:
    subprocess.Popen([sys.executable, "-S", __file__, name, "daemon"], start_new_session=True)
    while not os.path.exists(name):
        time.sleep(0.05)
    time.sleep(300 if role == "stay" else 0)
""",
}
FIX = "*** Begin Patch\n*** Update File: calc.py\n@@\n-    return a - b\n+    return a + b\n*** Add File: a/b/c\n+c\n"


def is_still(path):
    size = path.stat().st_size
    time.sleep(1)
    return path.stat().st_size == size


def reading(project, server):
    server.expect("a - b", "read", path="calc.py")
    server.expect("calc.py:2:", "grep", pattern="return a")
    server.expect("deep/er/crlf.txt:2: two", "grep", pattern=r"^t\w+$")
    server.expect("deep/er/still/kept.txt", "glob", pattern="**/*.txt")


def edits_are_undone(project, server):
    before = project.tree()
    server.text("edit", path="deep/er/crlf.txt", edits=[{"oldText": "two", "newText": "2"}])
    server.text("apply_patch", patch=FIX + "*** End Patch\n")
    assert (project.read("deep/er/crlf.txt"), project.read("a/b/c")) == ("one\r\n2\r\n", "c\n")
    server.shell(f"{PYTHON} -S check.py", "sum 5")
    server.text("undo")
    server.text("undo")
    assert project.tree() == before


def a_command_is_undone(project, server):
    before = project.tree()
    server.shell(f"{PYTHON} -S wreck.py", "Backup: ")
    server.expect("wreck.py", "history")
    server.expect("deep/er/still/kept.txt", "show_changes")
    server.text("undo")
    assert project.tree() == before


def the_shell_is_real(project, server):
    before = project.tree()
    server.shell('x=6; f() { echo "$1:$((x * 7))"; }; for n in a "b c"; do f "$n"; done > out', "Added: out")
    assert project.read("out") == "a:42\nb c:42\n"
    if not WINDOWS:  # Wine cannot run the fork() of Git's and MSYS2's shell.
        server.shell('cat <<E | grep -c 42 && rm -r deep out\n$(cat out)\nE\necho x > "$TMPDIR/x"', "2\n")
        assert not (project.root / "deep").exists()
        server.text("undo")
    server.text("undo")
    assert project.tree() == before
    server.expect("denylist", "bash", command="true && dd --version", error=True)
    server.expect("rm may not", "bash", command="rm -rf .", error=True)


def git_moves_and_commits(project, server):
    project.run("git", "init", "-q")
    project.run("git", "add", "-A")
    server.shell("git mv check.py deep && git -c user.name=A -c user.email=a@example.invalid commit -m moved", "moved")


def a_repository_is_undone(project, server):
    before = project.tree()
    server.shell("git branch idea", "new branch idea")
    server.shell("rm -rf .git/objects .git/refs", "deleted branch idea")
    server.text("undo")
    server.shell("git fsck && git branch", "idea")
    server.text("undo")
    assert project.tree() == before


def a_terminal_takes_keys(project, server):
    number = server.start("test -t 0 && read -r line && echo $line$line", tty=True)
    server.expect("abab", "write_stdin", sessionId=number, chars="ab\n", yieldTimeMs=30_000)


def daemons_end_with_their_command(project, server):
    server.shell(f"{PYTHON} -S daemon.py left leave")
    assert is_still(project.root / "left")


def daemons_end_with_a_killed_command(project, server):
    number = server.start(f"{PYTHON} -S daemon.py killed stay")
    until((project.root / "killed").exists)
    server.expect("SIGTERM", "write_stdin", sessionId=number, kill=True, yieldTimeMs=PATIENCE_SECS * 1000)
    assert is_still(project.root / "killed")
    server.expect("timed out", "bash", command=f"{PYTHON} -Sc 'import time; time.sleep(300)'", timeout=1, error=True)


def daemons_end_with_a_killed_server(project, server):
    server.start(f"{PYTHON} -S daemon.py orphaned stay")
    until((project.root / "orphaned").exists)
    server.process.kill()
    until(lambda: is_still(project.root / "orphaned"))


def main():
    checks = [reading, edits_are_undone, a_command_is_undone, the_shell_is_real]
    checks += [] if WINDOWS else [a_terminal_takes_keys]
    checks += [git_moves_and_commits, a_repository_is_undone] if shutil.which("git") and not sys.argv[1:] else []
    checks += [daemons_end_with_their_command, daemons_end_with_a_killed_command, daemons_end_with_a_killed_server]
    project = Project(*sys.argv[1:])
    project.write(FILES)
    with Server(project) as server:
        server.text("open_workspace", path=".")
        return run_checks(checks, project, server)


if __name__ == "__main__":
    sys.exit(main())
