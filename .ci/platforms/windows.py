"""What only Windows gets wrong."""

import os
import re
import shutil
import stat
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from harness import PATIENCE_SECS, Project, Server, run_checks


def writers_take_turns(project, server):
    project.write({"shared.txt": "end\n"})

    def add_lines(writer):
        with Server(project) as own:
            for number in range(5):
                own.text("edit", path="shared.txt", edits=[{"oldText": "end", "newText": f"{writer}{number}\nend"}])

    with ThreadPoolExecutor() as pool:
        list(pool.map(add_lines, "abc"))
    assert len(set(project.read("shared.txt").split())) == 16


def a_file_that_is_open_for_a_moment_is_replaced(project, server):
    project.write({"held.txt": "old"})
    with open(project.root / "held.txt") as file:
        threading.Timer(0.3, file.close).start()
        server.text("write", path="held.txt", content="new")
    assert project.read("held.txt") == "new"


def a_read_only_file_is_undone(project, server):
    before = project.tree()
    server.shell(f"""python -c "import os; open('fixed', 'w').close(); os.chmod('fixed', {stat.S_IREAD})" """)
    server.text("undo")
    assert project.tree() == before


def the_mode_that_a_name_suggests_is_no_change(project, server):
    server.text("write", path="build.cmd", content="@echo built %1 %2\r\n")
    assert "Backup" not in server.shell(r".\build.cmd 'a&b' c", 'built "a&b" c')
    assert "build.cmd" in server.text("history").splitlines()[0]
    server.text("undo")
    assert not (project.root / "build.cmd").exists()


def npm_is_found(project, server):
    text = server.shell("npm --version")
    assert re.search(r"(?m)^\d+\.\d+\.\d+\s*$", text), text
    server.expect("its own syntax", "bash", command="npm run '%PATH%'", error=True)


def a_backslash_separates_folders(project, server):
    project.write({"sub/t.py": "print('right: \u2713 \u00e9')", "subt.py": "print('wrong')"})
    server.shell(r"python sub\t.py", "right: \u2713 \u00e9")
    server.shell(r"echo hello > sub\out", "Added: sub/out")


def the_shell_gets_its_script_unaltered(project, server):
    scripts = {
        r"""printf '%s|' 'a\\b' "c\"d" 'e\' > out""": r'a\\b|c"d|e\|',
        "printf>out\t'*'": "*",
        r"""printf %s '{a,b}' > out""": "{a,b}",
        r""" : ; printf %s "\\\"" > out""": '\\"',  # It starts as a drive's name would.
    }
    for script, wanted in scripts.items():
        server.shell(script)
        assert project.read("out") == wanted, project.read("out")


def input_that_nobody_reads_does_not_block(project, server):
    number = server.start("python -c 'import time; time.sleep(600)'")
    server.expect("it is not reading", "write_stdin", sessionId=number, chars="x" * 2_000_000)
    server.expect("SIGTERM", "write_stdin", sessionId=number, closeStdin=True, kill=True)


def large_input_arrives_whole(project, server):
    number = server.start("python -c 'import sys; print(len(sys.stdin.buffer.read()))'")
    how = {"sessionId": number, "closeStdin": True, "yieldTimeMs": PATIENCE_SECS * 1000}
    server.expect("300000", "write_stdin", chars="x\n" * 150_000, **how)


def gits_shell_is_preferred_to_wsls(project, server):
    """Copies of Python stand in for the programs: only the choice among them is checked."""
    other = Project()
    for name in "Windows/System32/bash.exe", "WindowsApps/bash.exe", "Git/cmd/git.exe", "Git/bin/bash.exe":
        (other.top / name).parent.mkdir(parents=True)
        shutil.copy(sys.executable, other.top / name)
    sys.path.insert(0, os.environ["CODEX_FOLDER"])
    from codex import find_program

    folders = [str(other.top / name) for name in ("Windows/System32", "WindowsApps", "Git/cmd")]
    for count, wanted in (3, str(other.top / "Git/bin/bash.exe")), (2, None):
        env = {"PATH": os.pathsep.join(folders[:count]), "SYSTEMROOT": str(other.top / "Windows")}
        assert find_program("bash", env) == wanted


CHECKS = [
    writers_take_turns,
    a_file_that_is_open_for_a_moment_is_replaced,
    a_read_only_file_is_undone,
    the_mode_that_a_name_suggests_is_no_change,
    npm_is_found,
    a_backslash_separates_folders,
    the_shell_gets_its_script_unaltered,
    input_that_nobody_reads_does_not_block,
    large_input_arrives_whole,
    gits_shell_is_preferred_to_wsls,
]

if __name__ == "__main__":
    with Server(project := Project()) as server:
        sys.exit(run_checks(CHECKS, project, server))
