"""Each parser as a function of bytes, with inputs to start from. None of them runs a command or writes a file."""

from __future__ import annotations

import base64
import hashlib
import io
import json
import os
import re
import stat
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import MappingProxyType, SimpleNamespace

import codex

FILE, FOLDER = stat.S_IFREG | 0o644, stat.S_IFDIR | 0o755
TREE = {
    "a.py": codex.Blob(b"def f(a):\n    one\n\n    two\n    one\n\ndef g():\n    three\n", FILE),
    "d": codex.Blob(b"", FOLDER),
    "d/b": codex.Blob(b"\xef\xbb\xbfone\r\ntwo\r\ncaf\xe9", FILE),
    "wide": codex.Blob("\ufeffone\ntwo\n".encode("utf-16-le"), FILE),
    "empty": codex.Blob(b"", FILE),
    "link": codex.Blob(b"a.py", stat.S_IFLNK | 0o777),
}


@cache
def toolbox() -> codex.Toolbox:
    os.makedirs("workspace", exist_ok=True)
    return codex.open_toolbox(root=["workspace"], tools="all", widgets=True)


class MemoryTree(codex.Workspace):
    """The real path check, over files that exist only here."""

    def read(self, path: str) -> codex.Blob | None:
        return TREE.get(path)

    def children(self, path: str) -> list[str]:
        return [name for name in TREE if os.path.dirname(name) == path]

    def lookalikes(self, path: str) -> list[str]:
        return []


def patch(data: bytes) -> None:
    planner = codex.Planner(MemoryTree(toolbox().policy.roots[0], toolbox().policy), 0o644)
    codex.plan_patch(planner, codex.decode_saved(data))
    codex.plan_diff(planner.finish())


class BareGround:
    """A host with no sandbox, where the rules have the most to check, and with no files."""

    root = "/workspace"
    variables = MappingProxyType({"PWD": root, "HOME": "/home", "TMPDIR": "/scratch", "PATH": "/bin"})
    confined = fenced = private_network = False
    resolve = staticmethod(os.path.normpath)

    def __getattr__(self, _: str) -> Callable[..., list[str]]:
        return lambda *_: []  # Nothing is there, and nothing is amiss.


def shell(data: bytes) -> None:
    """The default rules, those with a denied name, and the strict subset, whose rebuilt script must pass again."""
    codex.MAX_TRACE_WORK = 20_000  # Instrumented, the real limit would look like a hang.
    text = codex.to_text(data).replace("\0", "")
    for allow, deny in ((), ()), (("*",), ("rm",)), (("cat", "env", "sh", "cd", "echo", "find", "xargs"), ("*",)):
        policy = toolbox().policy._replace(allow=allow, deny=deny)
        lacks, script, _ = codex.Permissions(policy, BareGround()).check_script(text)
        if not lacks and script != text and codex.Permissions(policy, BareGround()).check_script(script).denials:
            raise AssertionError(f"the rebuilt script is refused: {script!r}")


class ArgumentsOnly:
    """A toolbox that reads a call's arguments, and stops there."""

    def __getattr__(self, name: str) -> object:
        return getattr(toolbox(), name)

    def call(self, name: str, arguments: object, **_: object) -> codex.Result:
        tool = codex.TOOLS.get(name)
        return codex.Result(codex.dumps(codex.read_arguments(tool.params if tool else (), arguments or {})))


def rpc(data: bytes) -> None:
    server, crashes = codex.McpServer(ArgumentsOnly()), []

    def serve(request: codex.Request) -> codex.Json:
        try:
            return server.serve(request, codex.Client())
        except Exception as error:  # The peer would hide it in a reply.
            crashes.extend([] if isinstance(error, codex.Error) else [error])
            raise

    peer = codex.Peer(lambda reply: codex.dumps(reply).encode(), serve, lambda *_: None, is_slow=lambda _: False)
    for line in codex.LineSplitter(1000).feed(data + b"\n"):
        peer.receive(line)
    if crashes:
        raise crashes[0]


def events(data: bytes) -> None:
    chunks = [data[at : at + 97] for at in range(0, len(data), 97)]
    for wire in codex.WIRES.values():
        with suppress(codex.Error):
            reply = wire.assemble(codex.server_events(chunks), str.upper)
            history = wire.without_signed_reasoning(reply.items) + wire.results(
                [codex.CallResult(call, "done") for call in reply.calls]
            )
            codex.dumps(wire.request(codex.RequestOptions("model", "system", [], 1), history)).encode()


def front_matter(data: bytes) -> None:
    codex.dumps(codex.front_matter(codex.decode_saved(data))).encode()


def ignore(data: bytes) -> None:
    text = codex.to_text(data)
    paths = ["a", "src/a.py", "a/" * 30 + "b", "a" * 200, text[-30:]]
    files = [codex.IgnoreFile(text, "", any_case=False)]
    for path in paths:
        for is_folder in False, True:
            codex.is_ignored(files, path, path.rpartition("/")[2], is_folder)
    list(map(codex.Globs(text.partition("\n")[0]).selects, paths))


def git_files(data: bytes) -> None:
    list(codex.config_entries(codex.to_text(data)))
    codex.parse_index(data, 20)
    codex.parse_index(data, 32)


def reftable(data: bytes) -> None:
    """Whatever is read from a table must also be read from the one that an undo would put after it."""
    records = dict(codex.reftable_records(data))
    refs = {name: value for name, value in records.items() if re.fullmatch("refs/[ -~]+", name) and len(value) == 40}
    refs = {name: value for name, value in refs.items() if not value.startswith("ref: ")}
    if refs and data.startswith(b"REFT\1"):
        assert dict(codex.reftable_records(codex.next_reftable(data, refs)[1])) == refs


def repository(data: bytes) -> None:
    """A repository's folder, as a name and a content after each "==> ", read and told as new and as removed."""
    parts = (part.partition(b"\n") for part in data.split(b"==> "))
    blobs = {".git/" + codex.to_text(name): codex.Blob(content, FILE) for name, _, content in parts if name}
    files = {path: codex.state_of(blob) for path, blob in blobs.items() if "\0" not in path}
    saved = {state: blobs[path].data for path, state in files.items()}
    facts = codex.git_facts(SimpleNamespace(contents=saved), ".git", files)
    for values in ("", "{}"), ("{}", ""), ("{}", "1{}"):
        changes = {path: [form.format(value) for form in values] for path, value in facts.items()}
        codex.dumps(codex.git_words(changes)).encode()
    codex.is_harmed(".git", [codex.Change(path, state, None, False) for path, state in files.items()])


def outline(data: bytes) -> None:
    text = codex.as_latin1(codex.to_text(data))
    for language in codex.LANGUAGES:
        for one in codex.outline("a" + language.endings.split()[0], text).definitions:
            assert 1 <= one.first <= one.line <= one.last <= text.count("\n") + 1, (language.name, one)


def binary_patch(kind: str, payload: bytes) -> str:
    packed = zlib.compress(payload)
    row = chr(ord("A") + len(packed) - 1) + base64.b85encode(packed, pad=True).decode()
    old, new = (hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest() for data in (b"", b"ab"))
    return f"diff --git a/empty b/empty\nindex {old}..{new}\nGIT binary patch\n{kind} {len(payload)}\n{row}\n\n"


def reftable_of(refs: bytes, logs: bytes) -> bytes:
    """A table with one block of each kind, which have no restart points."""
    header = b"REFT\1" + bytes(19)
    ref_block = b"r" + (len(header) + len(refs) + 6).to_bytes(3, "big") + refs + b"\0\0"
    return header + ref_block + b"g" + (len(logs) + 6).to_bytes(3, "big") + zlib.compress(logs + b"\0\0", 0) + header


def stream(*payloads: object) -> str:
    return "".join(f"data: {json.dumps(payload)}\n\n" for payload in payloads)


def request(method: str, **params: object) -> str:
    return json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}) + "\n"


PATCHES = [
    "--- a/a.py\n+++ b/a.py\n@@ -1,4 +1,4 @@\n def f(a):\n     one\n\n-    two\n+    2\n@@ -8,0 +9 @@ def g():\n+x\n",
    "```diff\n--- d/b\t2020-01-01\n+++ d/b\n@@\n two\n-caf\xe9\n\\ No newline at end of file\n+x\n```\nDone.\n",
    "diff --git a/a.py b/c.py\nold mode 100644\nnew mode 100755\nrename from a.py\nrename to c.py\n",
    'diff --git a/wide "b/\\303\\251"\ncopy from wide\ncopy to "\\303\\251"\n@@ -1 +1 @@\n-one\n+1\n',
    "diff --git a/link b/link\ndeleted file mode 120000\n--- a/link\n+++ /dev/null\n@@ -1 +0,0 @@\n-a.py\n",
    f"From {'0' * 40} Mon Sep 17 00:00:00 2001\nSubject: [PATCH] x\n\n---\ndiff --git a/n/m b/n/m\n"
    "new file mode 100644\nindex 0000000..587be6b\n--- /dev/null\n+++ b/n/m\n@@ -0,0 +1 @@\n+x\n-- \n2.39\n",
    "> --- a/wide\n> +++ b/wide\n> @@ -1 +1 @@\n> -one\n> +1\n",
    "\x1b[1m--- a/wide\x1b[m\r\n+++ b/wide\r\n\x1b[36m@@ -1 +1 @@\x1b[m\r\n\x1b[31m-one\x1b[m\r\n+1\r\n",
    binary_patch("literal", b"ab"),
    binary_patch("delta", b"\0\2\2ab"),
    "*** Begin Patch\n*** Update File: a.py\n*** Move to: d/c.json\n@@ def g():\n-    three\n+    3\n"
    "*** End of File\n*** Add File: new\n+x\n*** Delete File: d/b\n*** End Patch\n",
    "a.py\n```python\n<<<<<<< SEARCH\n  one\n\n  two\n=======\n3\n>>>>>>> REPLACE\n```\n",
    "new\n<<<<<<< SEARCH\n=======\nx\n=======\n>>>>>>> REPLACE\n",
]
SCRIPTS = [
    'cd src && A=1 pytest -k \'a b\' "c $? \\"" *.py 2>&1 | tail -n 3 >>out || true; ls <in &>/dev/null # x\n',
    "cat <<'EOF' >a\n$x\nEOF\ncat <<-E \\\n b\n\tx\n\tE\n",
    "env -u A B=1 timeout -s KILL 5 xargs -I {} sh -ec 'echo a'; export A=1; . ./x; command -v ls\n",
    "find . -name '*.c' -exec bash -o pipefail -c 'nice -n 1 cat' {} \\; ; [ ! -f x ]\n",
    "echo ~/x {a,b}{1..3} $(x) `y \\`z\\`` $'\\x61' ${a:-<(b)} $((1 + $[2])) @(a|b) &\n",
    'f() { local a=$1; eval "$b"; }; b=ls; for a in *.c d; do f $a || break; done >"$TMPDIR/x"; rm -r a/{b,.c}\n',
    "if [[ a =~ (b|c) ]]; then ((i++)); elif ! a; then (b); else time { c; }; fi; case a in a|b) c;; esac\n",
    "trap 'rm x' EXIT; a=(1 2) b[1]=2; while read -r l; do pushd $l; popd; done < <(ls); bash <<E\n$(id)\nE\n",
]
META = {f"{codex.META}protocolVersion": "2026-07-28", f"{codex.META}clientCapabilities": {}, "progressToken": 1}
MESSAGES = [
    request("initialize", protocolVersion="2024-11-05", capabilities={}) + request("tools/list", cursor=None),
    request("server/discover", _meta=META) + request("resources/read", uri=codex.CARD_URI),
    request("tools/call", name="edit", arguments={"path": "a", "edits": [{"oldText": "a", "newText": "b"}]}),
    request("tools/call", name="codex_exec_command", arguments={"command": "a", "args": "[1]", "timeout_secs": "5"}),
    request("tools/call", name="bash", arguments={"command": "a", "timeout": 1.5}, _meta=META),
    request("tools/call", name="grep", arguments='{"pattern": "a", "literal": "true", "context": 2}'),
    '[{"method": "notifications/cancelled", "params": {"requestId": 1}}, {"id": "a", "result": {}}]\n',
]
FUNCTION = {"name": "read", "arguments": '{"path": "a"}'}
USAGE = {"prompt_tokens": 1, "input_tokens": 1, "output_tokens": 1}
STREAMS = [
    stream(
        {"choices": [{"delta": {"content": "a", "reasoning_details": [], "refusal": None}}]},
        {"choices": [{"delta": {"tool_calls": [{"index": 0, "id": "c", "function": FUNCTION}]}}]},
        {"choices": [{"delta": {}, "finish_reason": "tool_calls"}], "usage": USAGE},
    )
    + ": comment\r\ndata: [DONE]\r\n\r\n",
    stream(
        {"type": "response.output_text.delta", "delta": "a"},
        {"type": "response.output_item.done", "item": {"type": "function_call", "call_id": "c", **FUNCTION}},
        {"type": "response.output_item.done", "item": {"type": "message", "content": [{"type": "x", "text": "a"}]}},
        {"type": "response.completed", "response": {"status": "completed", "usage": USAGE, "output": []}},
    ),
    stream(
        {"type": "message_start", "message": {"usage": USAGE}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"text": "a", "signature": "s"}},
        {"type": "content_block_start", "index": 1, "content_block": {"type": "tool_use", "id": "c", "input": {}}},
        {"type": "content_block_delta", "index": 1, "delta": {"partial_json": "{}"}},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": USAGE},
        {"type": "message_stop"},
    ),
    stream({"type": "message", "content": [{"type": "text", "text": "a"}], "stop_reason": "end_turn"}),
    stream({"type": "error", "error": {"code": 429, "type": "x", "message": "<html><title>a"}}),
]
SKILLS = ["---\nname: 'a''b' # c\ndescription: >-\n  one\n\n  two\n\"k\": \"a\\n\\u00e9\"\r\nl: |\n  x\n---\nbody\n"]
GIT_FILES = ['[a "b"]\nc = "d;" \\\n e # f\n', "DIRC\0\0\0\4\0\0\0\1" + "\0" * 63 + "a\0link\0\0\0\24" + "b" * 40]
HASH = bytes(range(1, 21))
REFTABLE = reftable_of(
    b"\0\x23HEAD\0\x0crefs/heads/a\0\x61refs/heads/a\0%b\5\x32tags/v\0%b\x0a\x08w\0" % (HASH, HASH * 2),
    b"\0\x80\x19refs/stash\0%b%b\1a\1b\1\0\0\3WIP\x12\x08\xfe" % (b"\xff" * 8, HASH * 2),
)
REPOSITORIES = [
    f"==> HEAD\nref: refs/heads/a\n==> refs/heads/a\n{HASH.hex()}\n==> packed-refs\n# c\n{HASH.hex()} refs/tags/v\n^1\n"
    f"==> logs/refs/stash\n0 {HASH.hex()} a <b> 1 +0000\tWIP\n==> config\nsha256\n==> index\n{GIT_FILES[1]}",
    "==> modules/a/b/worktrees/c/HEAD\n1\n==> rebase-merge/done\nx\n==> objects/pack/a.pack\n==> index.lock\n",
    b"==> HEAD\nref: refs/heads/.invalid\n==> reftable/tables.list\na.ref\nb.ref\n==> reftable/a.ref\n" + REFTABLE,
]
SOURCES = [
    "# a\n@b\nclass A:\n  def f(x):\n    ''' <<~E\nE\n  end\n```\n",
    "/* a */\n#if b\nclass A<T> { void f() { g(`${h}`, /}/); } }\n#else\nfunc (a A) f() {}\nfn g() {}\n#endif\n",
]
RULES = ["**/a/**/*.{py,c}\n!/src/\n# c\n\\#a\\ \n[a-z][!0-9][[:alpha:]]?*\r\n[]-a]\\\n"]


def terminal(data: bytes) -> None:
    for step in 3, len(data) + 1:
        transcript = codex.Transcript(str, columns=10)
        for at in range(0, len(data), step):
            transcript.add(data[at : at + step])
        assert not re.search("[\r\b]", transcript.take().take()[0])


def proxy_request(data: bytes) -> None:
    head = codex.read_head(io.BufferedReader(io.BytesIO(data)))
    assert codex.closing_head(head).count(b"\r\n\r\n") == 1 or not head[0]
    assert (codex.body_size(head) or 0) >= 0
    if request := re.fullmatch(codex.PROXY_REQUEST, head[0]):
        for host in codex.parse_host(request[1] or request[3]):
            assert codex.parse_host(host) == (host,)


OUTPUTS = ["1%\r2%\r\n\x1b[1A\x1b[2Kdone \b|\n", "\x1b[H\x1b[2J\x1b7a\x1b[3;4Hé\x1b8\x1b]0;title\x07\x1b[2P\x1b[5G"]
PROXY_REQUESTS = [
    "CONNECT [::1]:443 HTTP/1.1\r\nHost: a\r\n\r\n",
    "POST http://me@a.example:81/x?y HTTP/1.1\r\nContent-Length: 1\r\nProxy-Connection: keep-alive\r\n\r\nx",
]


TARGETS: dict[str, tuple[Callable[[bytes], None], list[bytes]]] = {
    target.__name__: (target, [seed.encode() if isinstance(seed, str) else seed for seed in seeds])
    for target, seeds in [
        (patch, PATCHES),
        (shell, SCRIPTS),
        (rpc, MESSAGES),
        (events, STREAMS),
        (front_matter, SKILLS),
        (ignore, RULES),
        (git_files, GIT_FILES),
        (reftable, [REFTABLE]),
        (repository, REPOSITORIES),
        (outline, SOURCES),
        (terminal, OUTPUTS),
        (proxy_request, PROXY_REQUESTS),
    ]
}
