"""Tests for codex.py, in the order of its sections.

They use real files, processes and clients, and script only the far side: the model and Codex's app-server. Tests
against other programs need CODEX_PY_PEERS, the folder that `.ci/peers` fills; without it they skip, except in CI.
"""

import ast
import base64
import builtins
import dis
import errno
import hashlib
import http.client
import http.server
import io
import itertools
import json
import marshal
import os
import platform
import queue
import random
import re
import select
import shlex
import shutil
import signal
import socket
import sqlite3
import ssl
import stat
import subprocess
import symtable
import sys
import sysconfig
import tarfile
import threading
import time
import types
import zipfile
import zlib
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from urllib.parse import parse_qsl, urlencode, urlsplit

import pytest

import codex

SOURCE = Path(codex.__file__).resolve()
PROGRAM = [sys.executable, "-I", "-S", str(SOURCE)]
# The same code from cached bytecode, for tests that start it many times.
IMPORT = f"import sys; sys.path.append({str(SOURCE.parent)!r}); import codex"
QUICK = [sys.executable, "-I", "-S", "-c", f"{IMPORT}; sys.exit(codex.main())"]
PEERS = os.environ.get("CODEX_PY_PEERS")
IN_CI = os.environ.get("CI") == "true"
NOWHERE = "http://127.0.0.1:9/v1"
SANDBOX_LEVELS = ["namespace", "landlock", "supervised", "none"]


# === Helpers ===


def need(condition, what):
    """Skip for want of something optional. CI installs all of it, so there the want is a failure."""
    if not condition:
        (pytest.fail if IN_CI else pytest.skip)(f"needs {what}")


def peer(relative):
    path = Path(PEERS or "", relative)
    need(PEERS and path.exists(), f"{relative}: run .ci/peers, and set CODEX_PY_PEERS to the folder that it prints")
    return path


def until(condition, secs=20):
    deadline = time.monotonic() + secs
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return value


def children(parent=None):
    """The living child processes of a process, this one by default."""
    found = []
    if not parent and hasattr(os, "waitid"):  # Every test asks, and nearly always there are none.
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return found
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, ValueError):
            state, ppid = path.read_bytes().rpartition(b")")[2].split()[:2]
            if int(ppid) == (parent or os.getpid()) and state != b"Z":
                found.append(int(path.parent.name))
    return found


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """A scratch HOME and a loopback base URL, so that no default reaches anything real. Nothing may be left running."""
    for name in list(os.environ):
        if name.upper().endswith("_PROXY") or name.startswith(
            ("CODEX_", "OPENAI_", "ANTHROPIC_", "XDG_", "GIT_", "MASIX_", "COLUMNS")
        ):
            monkeypatch.delenv(name)
    path = tmp_path.resolve() / "home"
    path.mkdir()
    (path / ".gitconfig").write_text(
        "[user]\nname = Test\nemail = test@example.invalid\n[init]\ndefaultBranch = main\n"
    )
    monkeypatch.setenv("HOME", str(path))
    monkeypatch.setenv("CODEX_BASE_URL", NOWHERE)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])
    threads, processes = set(threading.enumerate()), set(children())
    yield path
    until(lambda: set(threading.enumerate()) <= threads and set(children()) <= processes)


@pytest.fixture
def ws(tmp_path, monkeypatch):
    """An empty workspace, which is also the working directory."""
    path = tmp_path.resolve() / "ws"
    path.mkdir()
    monkeypatch.chdir(path)
    return path


@pytest.fixture
def toolbox(ws):
    """Opens toolboxes on `ws` with every tool. Keywords are settings."""
    opened = []

    def open_one(**settings):
        opened.append(codex.open_toolbox(**{"root": [ws], "tools": "all", **settings}))
        return opened[-1]

    yield open_one
    for box in opened:
        box.close()


@pytest.fixture
def box(toolbox):
    return toolbox()


def ok(box, tool, **arguments):
    result = box.call(tool, arguments)
    assert not result.is_error, result.text
    return result.text


def refused(box, tool, **arguments):
    result = box.call(tool, arguments)
    assert result.is_error, result.text
    return result.text


def write_tree(root, files):
    for name, content in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())


def read_tree(root):
    """All under a folder but .git, as {path: (mode, bytes)}. A link's bytes are its target, and a folder has none."""
    tree = {}
    for folder, folders, files in os.walk(root):
        folders[:] = [name for name in folders if name != ".git"]
        for path in (Path(folder, name) for name in folders + files if name != ".git"):
            mode = path.lstat().st_mode
            data = (
                os.fsencode(os.readlink(path))
                if stat.S_ISLNK(mode)
                else path.read_bytes()
                if stat.S_ISREG(mode)
                else b""
            )
            tree[path.relative_to(root).as_posix()] = mode, data
    return tree


def git(root, *args, stdin=None):
    need(shutil.which("git"), "git")
    return subprocess.run(["git", *args], cwd=root, input=stdin, capture_output=True, check=True).stdout


def make_repo(root, files):
    write_tree(root, files)
    git(root, "init", "-q")
    git(root, "add", "-A")
    git(root, "commit", "-q", "--allow-empty", "-m", "first")


def cli(*args, stdin=b"", program=QUICK, env=None, **options):
    """Run the command line. Its output comes back as text, and never holds a traceback."""
    data = stdin if isinstance(stdin, bytes) else stdin.encode()
    env = {**os.environ, **(env or {})}
    done = subprocess.run([*program, *map(str, args)], input=data, capture_output=True, env=env, timeout=120, **options)
    done.stdout, done.stderr = done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")
    assert "Traceback (most recent call last)" not in done.stderr or "exec" in args, done.stderr
    return done


@pytest.fixture
def warm_cache(home, tmp_path_factory):
    """Gives the home folder the bytecode of the cached start, which the first test to ask for it has compiled."""
    shared, cache = tmp_path_factory.getbasetemp() / "bytecode", home.joinpath(*codex.USUAL_STATE, "bytecode")
    if shared.exists():
        codex.private_folder(str(cache.parent))
        shutil.copytree(shared, cache)
    yield
    if cache.exists() and not shared.exists():
        shutil.copytree(cache, shared)


class Stdio:
    """A bare MCP client on a real server process."""

    def __init__(self, *flags, program=QUICK, env=None, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": {**os.environ, **(env or {})}}
        self.process = subprocess.Popen([*program, "serve-mcp", *map(str, flags)], **pipes, **options)
        self.inbox, self.last_id = queue.Queue(), 0
        self.reader = threading.Thread(target=lambda: [self.inbox.put(line) for line in self.process.stdout])
        self.reader.start()

    def write(self, data):
        self.process.stdin.write((data if isinstance(data, bytes) else json.dumps(data).encode()) + b"\n")
        self.process.stdin.flush()

    def send(self, method, params=None):
        self.last_id += 1
        self.write({"jsonrpc": "2.0", "id": self.last_id, "method": method, "params": params or {}})
        return self.last_id

    def receive(self, secs=60):
        return json.loads(self.inbox.get(timeout=secs))

    def request(self, method, params=None):
        number = self.send(method, params)
        while (message := self.receive()).get("id") != number:
            pass
        return message

    def call(self, tool, **arguments):
        return self.request("tools/call", {"name": tool, "arguments": arguments})["result"]

    def close(self):
        with suppress(OSError):
            self.process.stdin.close()
        self.process.wait(20)
        self.reader.join()
        self.process.stdout.close()


@pytest.fixture
def serve(ws):
    """Starts stdio servers in `ws`. Arguments are flags."""
    started = []

    def start(*flags, **options):
        started.append(Stdio(*flags, **options))
        return started[-1]

    yield start
    for server in started:
        server.close()


BUGGY_PROJECT = {
    "calc.py": "def add(a, b):\n    return a - b\n",
    "check.py": "import calc\nassert calc.add(2, 3) == 5\nprint('passed')\n",
    "AGENTS.md": "Run check.py before you finish.\n",
}
BUG_FIX = "--- a/calc.py\n+++ b/calc.py\n@@ -1,2 +1,2 @@\n def add(a, b):\n-    return a - b\n+    return a + b\n"
# A command that says when it has started, and then outlasts any test.
LINGER = {"command": "python3", "args": ["-c", "open('started', 'w').close(); import time; time.sleep(600)"]}


def text_of(result):
    return "\n".join(block["text"] for block in result["content"])


def json_of(result):
    return json.loads(text_of(result))


def program_with(**constants):
    """The program with other limits, for those that are too large to reach in a test."""
    return [*QUICK[:-1], f"{IMPORT}; vars(codex).update({constants!r}); sys.exit(codex.main())"]


TOML_VARIABLE = r'([A-Z_]+) = ("(?:[^"\\]|\\.)*")'


def server_entry(printed):
    """The one server in what `mcp-config` printed."""
    if printed.startswith("{"):
        ((entry,),) = (servers.values() for servers in json.loads(printed).values())
        return entry
    if sys.version_info >= (3, 11):
        config = __import__("tomllib").loads(printed)
        return config["mcp"]["servers"][0] if "mcp" in config else config["mcp_servers"]["codex_py"]
    entry = {key: json.loads(value) for key, value in re.findall(r"(?m)^(command|args) = (.*)", printed)}
    return {**entry, "env": {key: json.loads(value) for key, value in re.findall(TOML_VARIABLE, printed)}}


def split_start(entry):
    """The words before the verb, and those after it."""
    at = entry["args"].index("serve-mcp")
    return [entry["command"], *entry["args"][:at]], entry["args"][at + 1 :]


def working_in(folder):
    """The processes whose working directory is a folder."""
    found = []
    for link in Path("/proc").glob("[0-9]*/cwd"):
        with suppress(OSError):
            found += [int(link.parent.name)] * (os.readlink(link) == str(folder))
    return found


def lingering(ws):
    """Wait for LINGER to start. Gives a function that tells whether it still runs."""
    need(os.path.isdir("/proc/self"), "/proc")
    until((ws / "started").exists)

    def runs(pid):
        with suppress(OSError):
            return b"time.sleep(600)" in Path(f"/proc/{pid}/cmdline").read_bytes()

    pids = list(filter(runs, working_in(ws)))
    assert pids
    return lambda: any(map(runs, pids))


def do_the_main_job(client, root, repo_path=None):
    """Preview, apply, test and roll back, through anything that has `call`."""
    before, where = read_tree(root), {"repo_path": str(repo_path or root)}
    check = {"command": "python3", "args": ["-B", "check.py"], **where}
    assert "AssertionError" in json_of(client.call("codex_exec_command", **check))["stderr"]
    preview = json_of(client.call("codex_patch_preview", diff=BUG_FIX, **where))
    assert (preview["valid"], preview["files_modified"], read_tree(root)) == (True, ["calc.py"], before)
    backup_id = json_of(client.call("codex_apply_patch", diff=BUG_FIX, **where))["backup_id"]
    ran = json_of(client.call("codex_exec_command", **check))
    assert (ran["exit_code"], ran["stdout"]) == (0, "passed\n")
    assert json_of(client.call("codex_rollback_patch", backup_id=backup_id, **where))["restored_files"] == ["calc.py"]
    assert read_tree(root) == before
    assert client.call("codex_rollback_patch", backup_id=backup_id, **where)["isError"]


# Each official client is a small program that takes [tool, arguments] a line, so one scenario can drive them all.
PYTHON_CLIENT = """
import asyncio, json, sys
import httpx2, mcp
from mcp.client.oauth import BearerAuth, BrowserAuth
job = json.loads(sys.argv[1])

async def consent(url):
    async with httpx2.AsyncClient(follow_redirects=True) as browser:
        page = (await browser.get(url)).raise_for_status().url
        await browser.post(page.copy_with(query=None), data={**page.params, "owner_token": job["password"]})

async def open_url(url, tabs=[]):
    tabs.append(asyncio.create_task(consent(url)))

async def elicit(_, params):
    answer = job["answers"].pop(0)
    if answer in params.requested_schema["properties"]["allow"]["enum"]:
        return mcp.types.ElicitResult(action="accept", content={"allow": answer})
    return mcp.types.ElicitResult(action=answer)

async def main():
    server = job.get("url") or mcp.StdioServerParameters(command=job["argv"][0], args=job["argv"][1:], env=job["env"])
    auth = BrowserAuth("Official client", open_url=open_url) if "password" in job else None
    auth = BearerAuth(job["token"]) if "token" in job else auth
    asked = elicit if "answers" in job else None
    async with mcp.Client(server, mode=job["mode"], auth=auth, elicitation_callback=asked) as client:
        print(json.dumps([client.protocol_version, [tool.name for tool in (await client.list_tools()).tools]]))
        while line := await asyncio.to_thread(sys.stdin.readline):
            print((await client.call_tool(*json.loads(line))).model_dump_json(by_alias=True, exclude_none=True))

asyncio.run(main())
"""
TYPESCRIPT_CLIENT = """
import { createInterface } from "node:readline";
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";
const job = JSON.parse(process.argv[1]), headers = { Authorization: `Bearer ${job.token}` };
const capabilities = job.answers ? { elicitation: {} } : {};
const client = new Client({ name: "test", version: "1" }, { capabilities, versionNegotiation: { mode: job.mode } });
if (job.answers) client.setRequestHandler("elicitation/create", ({ params }) => {
  const answer = job.answers.shift(), choices = params.requestedSchema.properties.allow.enum;
  return choices.includes(answer) ? { action: "accept", content: { allow: answer } } : { action: answer };
});
await client.connect(job.url ? new StreamableHTTPClientTransport(new URL(job.url), { requestInit: { headers } })
  : new StdioClientTransport({ command: job.argv[0], args: job.argv.slice(1), env: job.env, cwd: job.cwd }));
const { tools } = await client.listTools();
console.log(JSON.stringify([client.getNegotiatedProtocolVersion(), tools.map((tool) => tool.name)]));
for await (const line of createInterface({ input: process.stdin })) {
  const [name, args] = JSON.parse(line);
  console.log(JSON.stringify(await client.callTool({ name, arguments: args })));
}
await client.close();
"""


def node_script(source, job):
    """Arguments for subprocess. Node finds packages from its working directory."""
    argv = [peer("node/bin/node"), "--input-type=module", "-e", source, json.dumps(job)]
    return {"args": argv, "cwd": peer("js")}


@contextmanager
def official_client(language, mode, **job):
    """Without a `url`, the client starts the server on stdio."""
    env = {name: os.environ[name] for name in ("HOME", "PATH", "CODEX_BASE_URL")}
    job = {"argv": [*QUICK, "serve-mcp"], "env": env, "cwd": os.getcwd(), "mode": mode, **job}
    if language == "python":
        how = {"args": [peer("sdk/bin/python"), "-I", "-u", "-c", PYTHON_CLIENT, json.dumps(job)]}
    else:
        how = node_script(TYPESCRIPT_CLIENT, job)
    with subprocess.Popen(**how, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def call(tool, **arguments):
            process.stdin.write(json.dumps([tool, arguments]).encode() + b"\n")
            process.stdin.flush()
            return json.loads(process.stdout.readline())

        watchdog = threading.Timer(120, process.kill)
        watchdog.start()
        try:
            revision, tools = json.loads(process.stdout.readline())
            yield SimpleNamespace(call=call, revision=revision, tools=tools)
            process.stdin.close()
            assert process.wait() == 0
        finally:
            watchdog.cancel()
            process.kill()


APIS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
MODEL_KEY = "sk-made-up-0123456789abcdef"
BUGGY = {"calc.py": "def add(a, b):\n    return a - b\n"}
FIX = "*** Begin Patch\n*** Update File: calc.py\n@@\n-    return a - b\n+    return a + b\n*** End Patch\n"
CALC_CHECK = "python3 -Bc 'import calc; assert calc.add(2, 3) == 5, calc.add(2, 3)'"


class Say(NamedTuple):
    """A model's reply, whatever the API. Each call is a name and its arguments: an object, or raw text."""

    text: str = ""
    calls: tuple = ()
    end: str = "done"  # Or "cut", or "refusal".
    hold: object = None  # An event: the last bytes wait for it, or for the client to leave.
    unclosed: bool = False  # No event comes that says how it ended.
    tokens: tuple = (100, 10)


class Http(NamedTuple):
    """Any other answer."""

    status: int
    body: object = ""
    headers: dict = {}


def use(tool, **arguments):
    return Say(calls=((tool, arguments),))


def sse(*events):
    """Events as a stream. Those that have a type are named by it."""
    names = (f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else "" for event in events)
    texts = (event if isinstance(event, str) else json.dumps(event, ensure_ascii=False) for event in events)
    return "".join(f"{name}data: {text}\n\n" for name, text in zip(names, texts))


def halves(text):
    return [part for part in (text[: len(text) // 2], text[len(text) // 2 :]) if part]


def chat_stream(say, calls, seal):
    deltas = [{"role": "assistant", "reasoning_content": seal}, *({"content": part} for part in halves(say.text))]
    for index, (call_id, name, raw) in enumerate(calls):
        function = {"name": name, "arguments": ""}
        deltas.append({"tool_calls": [{"index": index, "id": call_id, "type": "function", "function": function}]})
        deltas += [{"tool_calls": [{"index": index, "function": {"arguments": part}}]} for part in halves(raw)]
    end = {"done": "tool_calls" if calls else "stop", "cut": "length", "refusal": "content_filter"}[say.end]
    choices = [[{"index": 0, "delta": delta, "finish_reason": None}] for delta in deltas]
    choices.append([{"index": 0, "delta": {}, "finish_reason": end}])
    head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "mock-model"}
    usage = {"prompt_tokens": say.tokens[0], "completion_tokens": say.tokens[1], "total_tokens": sum(say.tokens)}
    return [*({**head, "choices": choice} for choice in choices), {**head, "choices": [], "usage": usage}, "[DONE]"]


def responses_stream(say, calls, seal):
    items = [{"type": "reasoning", "id": f"rs_{seal}", "summary": [], "encrypted_content": seal}]
    part, done = {"type": "output_text", "text": say.text, "annotations": []}, {"status": "completed"}
    if say.text:
        items.append({"type": "message", "id": f"msg_{seal}", "role": "assistant", "content": [part], **done})
    for call_id, name, raw in calls:
        items.append({"type": "function_call", "id": f"fc_{call_id}", "call_id": call_id, "name": name, **done})
        items[-1]["arguments"] = raw
    response = {"id": "resp_1", "object": "response", "created_at": 1, "model": "mock-model", "output": []}
    response.update(parallel_tool_calls=True, tool_choice="auto", tools=[], status="in_progress")
    events = [("created", {"response": response})]
    for index, item in enumerate(items):
        empty = {key: type(item[key])() for key in item.keys() & {"content", "arguments", "encrypted_content"}}
        events.append(("output_item.added", {"output_index": index, "item": {**item, **empty}}))
        at = {"output_index": index, "item_id": item["id"]}
        if item["type"] == "message":
            at["content_index"] = 0
            events.append(("content_part.added", {**at, "part": {**part, "text": ""}}))
            events += [("output_text.delta", {**at, "delta": text, "logprobs": []}) for text in halves(say.text)]
        events += [("function_call_arguments.delta", {**at, "delta": raw}) for raw in halves(item.get("arguments", ""))]
        events.append(("output_item.done", {"output_index": index, "item": item}))
    usage = {"input_tokens": say.tokens[0], "output_tokens": say.tokens[1], "total_tokens": sum(say.tokens)}
    usage["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}
    usage["output_tokens_details"] = {"reasoning_tokens": 0}
    reason = {"cut": "max_output_tokens", "refusal": "content_filter"}.get(say.end)
    final = {"status": "incomplete", "incomplete_details": {"reason": reason}} if reason else done
    events.append((final["status"], {"response": {**response, **final, "output": items, "usage": usage}}))
    return [{"type": f"response.{kind}", "sequence_number": n, **rest} for n, (kind, rest) in enumerate(events)]


def messages_stream(say, calls, seal):
    blocks = [({"type": "thinking", "thinking": "", "signature": ""}, [{"type": "signature_delta", "signature": seal}])]
    if say.text:
        blocks.append(({"type": "text", "text": ""}, [{"type": "text_delta", "text": t} for t in halves(say.text)]))
    for call_id, name, raw in calls:
        deltas = [{"type": "input_json_delta", "partial_json": part} for part in halves(raw)]
        blocks.append(({"type": "tool_use", "id": call_id, "name": name, "input": {}}, deltas))
    usage = {"input_tokens": 1, "cache_read_input_tokens": say.tokens[0] - 1, "output_tokens": 1}
    message = {"id": f"msg_{seal}", "type": "message", "role": "assistant", "model": "mock-model", "content": []}
    events = [{"type": "message_start", "message": {**message, "usage": usage}}, {"type": "ping"}]
    for index, (block, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    end = {"done": "tool_use" if calls else "end_turn", "cut": "max_tokens", "refusal": "refusal"}[say.end]
    events.append({"type": "message_delta", "delta": {"stop_reason": end}, "usage": {"output_tokens": say.tokens[1]}})
    return [*events, {"type": "message_stop"}]


MODEL_STREAMS = {"chat": chat_stream, "responses": responses_stream, "messages": messages_stream}


def request_history(body):
    return body.get("messages") or body.get("input") or []


def request_acts(body):
    """A request's history, whatever the API, as (position, kind, id, text)."""
    for at, item in enumerate(request_history(body)):
        content = item.get("content")
        if seal := item.get("reasoning_content") or item.get("encrypted_content"):
            yield at, "seal", seal, ""
        if item.get("role") == "tool":
            yield at, "result", item["tool_call_id"], content
            continue
        for part in [{"text": content}] if isinstance(content, str) else content or [item]:
            if part.get("type") == "thinking":
                yield at, "seal", part["signature"], ""
            elif part.get("type") in ("tool_use", "function_call"):
                raw = part["arguments"] if "arguments" in part else json.dumps(part["input"])
                yield at, "call", part.get("call_id") or part["id"], raw
            elif part.get("type") in ("tool_result", "function_call_output"):
                yield at, "result", part.get("call_id") or part["tool_use_id"], part.get("output", part.get("content"))
            elif "text" in part:
                yield at, item.get("role"), "", part["text"]
        for call in item.get("tool_calls", ()):
            yield at, "call", call["id"], call["function"]["arguments"]


def prefix_seal(body, length=None):
    prefix = [body.get(key) for key in ("model", "system", "instructions", "tools")], request_history(body)[:length]
    return hashlib.sha256(json.dumps(prefix, sort_keys=True).encode()).hexdigest()[:24]


def misplaced_message(body):
    """Mistral's rule: but for calls and their results, the user and the model take turns."""
    speakers = {at: kind for at, kind, _, _ in request_acts(body) if kind not in ("system", "seal")}
    order = ["assistant", *speakers.values()]
    return next(
        (f"role 'user' after {a!r}" for a, b in zip(order, order[1:]) if b == "user" and a != "assistant"), None
    )


class ModelServer(http.server.ThreadingHTTPServer):
    """A scripted model on all three APIs, as strict as the strictest real one. A reply's reasoning is a seal on all
    that came before it, so an edited history is found out, as it is by Claude."""

    daemon_threads = False

    def __init__(self):
        super().__init__(("127.0.0.1", 0), ModelHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script, self.names, self.checks_seals = deque(), ["mock-model"], True
        self.seen, self.requests, self.streams, self.faults, self.seals = [], [], [], [], {}
        self.gate, self.holding, self.closing = threading.Event(), threading.Event(), False
        self.pages = {}  # Answers to GET, by path.
        self.takes_edits = False  # As real servers do, where only Claude's thinking is bound, and may be left out.
        threading.Thread(target=self.serve_forever, args=(0.005,)).start()

    def will(self, *steps):
        """Add replies: each is text, a Say or an Http, or a function from the request to one of those."""
        self.script.extend(steps)

    def held(self, text="held", **fields):
        """A reply that stays unfinished until `gate` is set."""
        return Say(text, hold=self.gate, **fields)

    def heard(self, kind="user", request=-1):
        return [text for _, role, _, text in request_acts(self.requests[request]) if role == kind]

    def fault(self, body):
        waiting, seals, is_claude = [], [], "system" in body
        needs_seals = self.checks_seals and not (self.takes_edits and is_claude)
        binds_seals = self.checks_seals and (is_claude or not self.takes_edits)
        for at, kind, key, text in request_acts(body):
            if kind == "result" and key in waiting:
                waiting.remove(key)
            elif kind == "result":
                return f"the result {key} has no call"
            elif kind == "call":
                waiting.append(key)
                if not text.endswith("}"):
                    return f"the arguments of {key} are not a JSON object"
                if needs_seals and self.seals.get(key) not in seals:
                    return f"the call {key} lost its reasoning"
            elif waiting and kind != "developer":  # Codex puts what a hook says before the call's result.
                break
            elif kind == "seal":
                seals.append(key)
                if binds_seals and key != prefix_seal(body, at):
                    return "the reasoning is bound to a different conversation"
            elif not text.strip():
                return "a text block is empty"
        if waiting:
            return f"the call {waiting[0]} has no result"
        if not body.get("model"):
            return "there is no model"
        return misplaced_message(body) if self.checks_seals else None

    def answer(self, api, body):
        self.requests.append(body)
        if fault := self.fault(body) or (not self.script and "the script has run out"):
            self.faults.append(fault)
            return Http(400, {"error": {"type": "invalid_request_error", "message": fault}}), None
        step = self.script.popleft()
        step = step(body) if callable(step) else step
        if isinstance(step, Http):
            return step, None
        say, seal = Say(step) if isinstance(step, str) else step, prefix_seal(body)
        calls = [
            (f"call_{len(self.requests)}_{n}", name, raw if isinstance(raw, str) else json.dumps(raw))
            for n, (name, raw) in enumerate(say.calls)
        ]
        self.seals.update({call[0]: seal for call in calls})
        self.streams.append(MODEL_STREAMS[api](say, calls, seal))
        return say, self.streams[-1]

    def close(self):
        self.closing = True
        self.shutdown()
        self.server_close()


class ModelHandler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(OSError):  # Clients leave in the middle of a reply.
            super().handle()

    def reply(self, status, body="", headers=()):
        kind = "text/event-stream" if isinstance(body, str) else "application/json"
        self.send_response(status)
        for name, value in {"Content-Type": kind, **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def do_GET(self):
        self.server.seen.append((self.path, self.headers))
        pages = {"/v1/models": {"data": [{"id": name} for name in self.server.names]}, **self.server.pages}
        self.reply(*((200, pages[self.path]) if self.path in pages else (404, "404 page not found")))

    def do_POST(self):
        self.server.seen.append((self.path, self.headers))
        data = self.rfile.read(int(self.headers["Content-Length"]))
        api = next((api for api, path in APIS.items() if self.path.partition("?")[0].endswith(path)), None)
        step, events = self.server.answer(api, json.loads(data)) if api else (Http(404, "404 page not found"), None)
        if not events:
            self.reply(*step)
            return
        closing_events = {"chat": 3, "responses": 1, "messages": 2}[api] if step.unclosed else 1
        self.reply(200, sse(*events[:-closing_events]))
        if step.hold:
            self.server.holding.set()
        while step.hold and not step.hold.is_set():
            if self.server.closing or select.select([self.connection], [], [], 0.005)[0]:
                return
        self.wfile.write(b"" if step.unclosed else sse(events[-1]).encode())


@pytest.fixture
def model(monkeypatch):
    """The scripted model, which toolboxes opened after it use. A request that it refuses fails the test."""
    server = ModelServer()
    monkeypatch.setenv("CODEX_BASE_URL", server.url)
    yield server
    server.close()
    assert not server.faults


CODEX_CONFIG = """
model = "mock-model"
model_provider = "mock"
check_for_update_on_startup = false
web_search = "disabled"
cli_auth_credentials_store = "file"
chatgpt_base_url = "URL/backend-api/"
analytics.enabled = false
feedback.enabled = false
otel = { exporter = "none", trace_exporter = "none", metrics_exporter = "none" }
[features]
plugins = false
remote_plugin = false
apps = false
unbounded_connection_retries = false
default_mode_request_user_input = true
[model_providers.mock]
name = "mock"
base_url = "URL"
wire_api = "responses"
request_max_retries = 0
stream_max_retries = 0
supports_websockets = false
"""


def define_runtimes(**runtimes):
    write_tree(os.environ["HOME"], {".config/codex-py/config.json": json.dumps({"app_runtimes": runtimes})})


def install_codex(version, model, home):
    """Make the real Codex the only runtime, with the scripted model behind it. Gives the path of its config file."""
    binary = next(peer(f"codex-{version}").glob("node_modules/@openai/codex-*/vendor/*/bin/codex"))
    alone = [name for _, name in socket.if_nameindex()] == ["lo"]
    need(alone, "a network namespace with loopback alone, since Codex calls home: run .ci/test as root")
    write_tree(home.parent, {"codex-home/config.toml": CODEX_CONFIG.replace("URL", model.url)})
    (home.parent / "codex-tmp").mkdir()
    env = {"SHELL": "/bin/bash", "TMPDIR": str(home.parent / "codex-tmp")}
    define_runtimes(real={"binary": str(binary), "code_home": str(home.parent / "codex-home"), "env": env})
    model.checks_seals = False  # Codex rewrites its history, as OpenAI allows.
    return home.parent / "codex-home/config.toml"


@pytest.fixture(params=["new", "old"])
def real_codex(request, model, home):
    return install_codex(request.param, model, home)


@pytest.fixture(params=["http", "codex-new", "codex-old"])
def backend(request, model, home):
    name, _, version = request.param.partition("-")
    if version:
        install_codex(version, model, home)
    return name


def shell_call(cmd, **more):
    """A call that both backends take."""
    return use("exec_command", cmd=cmd, login=False, **more)


def patch_call(backend, patch=FIX):
    return use("apply_patch", patch=patch) if backend == "http" else shell_call(f"apply_patch <<'E'\n{patch}E\n")


def events_of(session, kind):
    return [event for event in session.events() if event["type"] == kind]


def await_event(session, kind, count=1):
    return until(lambda: events_of(session, kind)[count - 1 :], 60)[0]


def outline(session, after=0):
    """The session's states, turns, errors and end, without what happened inside the turns."""
    events = (e for e in session.events(after) if not e["type"].startswith(("item.", "message.", "step.")))
    return [e.get("state") or f"{e['type']} {e.get('status') or e.get('reason') or ''}".strip() for e in events]


def error_of(function, *args, **options):
    with pytest.raises(codex.Error) as caught:
        function(*args, **options)
    return caught.value


def run_agent(box, text="Fix add.", mode="workspace_write", backend=None, **limits):
    with codex.open_session(box, mode=mode, backend=backend) as session:
        return session.run(text, **limits)


def in_thread(function, *args, **options):
    """Start a call. What this returns waits for it, and gives its value or its Error."""
    outcome = []

    def work():
        try:
            outcome.append(function(*args, **options))
        except codex.Error as error:
            outcome.append(error)

    threading.Thread(target=work, daemon=True).start()
    return lambda: until(lambda: outcome, 60)[0]


@pytest.fixture
def other_tmp(tmp_path, monkeypatch):
    """Another folder stands in for /tmp. So the test's own are like any on the disk, though pytest makes them there."""
    (path := tmp_path.resolve() / "tmp").mkdir(exist_ok=True)
    monkeypatch.setattr(codex, "SHARED_TMP", str(path))
    return path


def outcome_of(box, cmd, **arguments):
    """The whole result of a command that may fail."""
    result = box.call("exec_command", {"cmd": cmd, "yieldTimeMs": 30_000, **arguments})
    assert result.structured and not result.structured["running"], result.text
    return result.text


def write_wheel(folder, name, source):
    """A package of one module, whose `main` is a program of the same name."""
    files = {
        f"{name}.py": source,
        f"{name}-1.0.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
        f"{name}-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{name}-1.0.dist-info/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
    }
    files[f"{name}-1.0.dist-info/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{name}-1.0.dist-info/RECORD"])
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(wheel := folder / f"{name}-1.0-py3-none-any.whl", "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return wheel


# === Shape ===


PURE_SECTIONS = (
    "File text",
    "Placeholders",
    "Near misses",
    "Splicing",
    "Blocks",
    "Replacements",
    "Patch planning",
    "Ignore rules",
    "Languages",
    "Outlines",
    "Git's files",
    "Patch parsing",
    "Line diffs",
    "Merges",
    "Changes",
    "Choosing",
    "Hunk placement",
    "Shell scanning",
    "Shell words",
    "Shell flow",
    "Shell tracing",
    "Strict subset",
    "Permissions",
    "Asking",
    "Model errors",
    "Model wires",
    "Conversations",
    "Bad replies",
    "Codex wire",
)


def source_sections():
    """{banner: source}, in order. What precedes the first banner is under ""."""
    parts = re.split(r"(?m)^# === (.+) ===\n", SOURCE.read_text(encoding="utf-8"))
    assert len(set(parts[1::2])) == len(parts[1::2])
    return dict(zip(["", *parts[1::2]], parts[::2]))


def globals_used(table):
    names = {s.get_name() for s in table.get_symbols() if s.is_referenced() and s.is_global()}
    return names.union(*map(globals_used, table.get_children()))


def top_level_names(source):
    for node in ast.parse(source).body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, (ast.Assign, ast.AnnAssign)):
            for target in getattr(node, "targets", None) or [node.target]:
                yield from (n.id for n in ast.walk(target) if isinstance(n, ast.Name) and type(n.ctx) is ast.Store)


def test_each_section_uses_only_what_is_above_it():
    sections, owners = source_sections(), {}
    for title, source in sections.items():
        for name in top_level_names(source):
            assert name not in owners, f"{name} is defined in {owners[name]} and again in {title}"
            owners[name] = title
    order = list(sections)
    for title, source in sections.items():
        names = globals_used(symtable.symtable(source, title, "exec"))
        assert [name for name in names if order.index(owners.get(name, "")) > order.index(title)] == [], title


def names_in_annotations(source):
    """Whether `symtable` counts these differs between Pythons."""
    notes = (getattr(node, key, None) for node in ast.walk(ast.parse(source)) for key in ("annotation", "returns"))
    return {node.id for note in filter(None, notes) for node in ast.walk(note) if isinstance(node, ast.Name)}


def source_parts():
    """{name: (the parts that it may use, the names that others may use, its source)}, by their banners."""
    pieces = re.split(r"(?m)^# ##### Part \d: (\w+) #####\n", SOURCE.read_text(encoding="utf-8"))
    parts = {}
    for name, source in zip(pieces[1::2], pieces[2::2]):
        banner = source.partition("\n\n")[0]
        usable, exported = re.search(r"(?s)# It may use: (.*?)\n# Other parts may use(.*)", banner).groups()
        names = re.sub(r"(?m)\A.*|^#   \S.*? - |^#", "", exported).split()
        parts[name] = set(usable.split(", ")) - {"nothing"}, set(names), source
    return parts


def test_the_file_has_nine_parts_that_use_only_these_others():
    lower = {"Base", "Text", "Edits", "History", "Shell", "Execution"}
    assert [(name, usable) for name, (usable, _, _) in source_parts().items()] == [
        ("Base", set()),
        ("Text", {"Base"}),
        ("Edits", {"Base", "Text"}),
        ("History", {"Base", "Text", "Edits"}),
        ("Shell", {"Base"}),
        ("Execution", {"Base", "History", "Shell"}),
        ("Tools", lower),
        ("Agents", {"Base", "History", "Execution", "Tools"}),
        ("Serving", lower | {"Tools", "Agents"}),
    ]
    assert re.findall(r"(?m)^  \d (\w+)", codex.__doc__) == list(source_parts())


def test_a_banner_lists_just_the_names_that_other_parts_use():
    parts = source_parts()
    owners = {name: title for title, (_, _, source) in parts.items() for name in top_level_names(source)}
    borrowed = {title: set() for title in parts}
    for title, (usable, _, source) in parts.items():
        used = globals_used(symtable.symtable(source, title, "exec")) | names_in_annotations(source)
        for name in used & owners.keys():
            if owners[name] != title:
                assert owners[name] in usable, f"{title} uses {name} of {owners[name]}"
                borrowed[owners[name]].add(name)
    assert borrowed == {title: exported for title, (_, exported, _) in parts.items()}


def test_every_top_level_name_is_used():
    nodes = ast.walk(ast.parse(source := SOURCE.read_bytes()))
    used = {node.id for node in nodes if isinstance(node, ast.Name) and type(node.ctx) is ast.Load}
    assert set(top_level_names(source)) - used - {"__all__", *codex.__all__} == set()


@pytest.mark.parametrize("title", PURE_SECTIONS)
def test_a_pure_section_touches_no_disk_clock_or_process(title):
    source = source_sections()[title]
    assert not globals_used(symtable.symtable(source, title, "exec")) & {"open", "time", "threading", "background"}
    assert not re.findall(r"\bos\.(?!path\.(?:join|basename|dirname|normpath|isabs|split)|sep|fs)[\w.]+\(", source)


def test_the_tests_follow_the_order_of_the_sections():
    order = ["Helpers", "Shape", *source_sections()]
    banners = re.findall(r"(?m)^# === (.+) ===$", Path(__file__).read_text(encoding="utf-8"))
    assert banners == sorted(set(banners), key=order.index)
    names = list(top_level_names(Path(__file__).read_text(encoding="utf-8")))
    assert [name for name in set(names) if names.count(name) > 1] == []  # The second would hide the first.


def test_the_top_level_is_five_files():
    paths = os.listdir(SOURCE.parent)
    if ".git" in paths:  # In a clone, what a user has put beside them is no part of the project.
        paths = git(SOURCE.parent, "-c", f"safe.directory={SOURCE.parent}", "ls-files").decode().split()
    names = {path.partition("/")[0] for path in paths if path[0] != "."} - {"__pycache__", "demo"}
    assert names == {"LICENSE", "README.md", "codex.py", "pyproject.toml", "test_codex.py"}


def test_only_the_standard_library_is_imported():
    need_not_exist = {"tomllib", "msvcrt"}
    nodes = list(ast.walk(ast.parse(SOURCE.read_bytes(), feature_version=(3, 9))))
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert "asyncio" not in modules
    for name in {module.partition(".")[0] for module in modules} - need_not_exist:
        origin = find_spec(name).origin
        standard = origin.startswith(sysconfig.get_path("stdlib")) and "-packages" not in origin
        assert standard or origin in ("built-in", "frozen"), name


HEAVY_MODULES = {
    "argparse",
    "asyncio",
    "ctypes",
    "dataclasses",
    "difflib",
    "hashlib",
    "http",
    "socket",
    "ssl",
    "typing",
    "urllib",
}


def test_importing_does_nothing(ws, home):
    script = f"""
import gc, os, signal, sys, threading
acts, handlers = [], [signal.getsignal(number) for number in (2, 13, 15)]
class Watched(dict):
    def __getitem__(self, name): acts.append(name)
    get = __contains__ = __getitem__
def audit(event, args):
    if event.startswith(("socket.", "subprocess.", "os.")) and event != "os.listdir": acts.append(event)
    if event == "open" and not str(args[0]).endswith((".py", ".pyc")): acts.append(args[0])
sys.dont_write_bytecode, os.environ = True, Watched()
sys.addaudithook(audit)
{IMPORT}
assert handlers == [signal.getsignal(number) for number in (2, 13, 15)] and threading.active_count() == 1
assert gc.isenabled() and not gc.get_freeze_count()
print(acts, sorted(sys.modules.keys() & {HEAVY_MODULES | {"subprocess", "tempfile"}!r}))
"""
    before = read_tree(home)
    done = cli(program=[*QUICK[:-1], script])
    assert (done.stdout, done.stderr, read_tree(home), read_tree(ws)) == ("[] []\n", "", before, {})


def test_listing_tools_loads_nothing_heavy_and_writes_nothing(ws, home):
    heavy = HEAVY_MODULES - {"argparse"}
    script = f"{IMPORT}; codex.main(); print(sorted(sys.modules.keys() & {heavy!r}), file=sys.stderr)"
    before = read_tree(home)
    done = cli("serve-mcp", stdin='{"jsonrpc":"2.0","id":1,"method":"tools/list"}', program=[*QUICK[:-1], script])
    assert len(json.loads(done.stdout)["result"]["tools"]) == 21
    assert (done.stderr, read_tree(home), read_tree(ws)) == ("[]\n", before, {})


def test_every_public_name_has_a_docstring():
    assert [name for name in codex.__all__ if (getattr(codex, name).__doc__ or f"{name}(").startswith(f"{name}(")] == []


def manual_section(title):
    return (SOURCE.parent / "README.md").read_text(encoding="utf-8").split(f"\n## {title}\n")[1].split("\n## ")[0]


def manual_transcript(block):
    """The commands of a block of the manual, each with what it is shown to print."""
    return [part.split("\n", 1) for part in re.split(r"(?m)^\$ ", block)[1:]]


def without_ids(text):
    return re.sub(r"\b(?:backup_\d+_)?[0-9a-f]{6}\b| +\d+[sm] ", "*", text)


def manual_examples(language):
    return re.findall(f"(?s)```{language}\n(.*?)```", (SOURCE.parent / "README.md").read_text(encoding="utf-8"))


def test_the_manual_is_short_and_names_every_tool_and_public_name_and_no_flag_that_is_gone():
    manual = (SOURCE.parent / "README.md").read_text(encoding="utf-8")
    assert len(manual.encode()) <= 35_000 and f"version {codex.__version__}" in manual
    assert [name for name in codex.TOOLS if f"`{name}`" not in manual_section("The MCP server")] == []
    assert [name for name in codex.__all__ if f"`{name}" not in manual_section("Library")] == []
    flags = {flag for verb in codex.VERBS.values() for spellings in verb.arguments for flag in spellings.split()}
    assert set(re.findall(r"(?<=[ `])--[a-z][a-z-]+", manual)) - flags - {s.flag for s in codex.SETTINGS} <= {
        "--help",
        "--git",
    }


def test_the_transcripts_of_the_manual_are_what_is_printed(ws, home):
    write_tree(ws, {**BUGGY, ".env": "KEY=the-only-copy\n"})
    env = {"PATH": f"{home}/.local/bin{os.pathsep}{os.environ['PATH']}", "COLUMNS": "80"}
    cli("setup", "shell", env=env)
    for command, shown in itertools.chain.from_iterable(map(manual_transcript, manual_examples("console"))):
        if command == "codex-py history":  # The client's call comes before it.
            hook("PreToolUse", wreck := "rm .env; echo oops > calc.py")
            subprocess.run(wreck, shell=True, check=True)
            hook("PostToolUse", wreck)
        assert without_ids(cli(f"{command} 2>&1", program=["sh", "-c"], env=env).stdout) == without_ids(shown)


def test_the_chat_of_the_manual_is_what_a_phone_shows(ws, chat, model):
    write_tree(ws, BUGGY_PROJECT)
    edit, check = use("edit", path="calc.py", oldText="a - b", newText="a + b"), "python3 -B check.py"
    model.will(edit, use("exec_command", cmd=check), "It subtracted. It adds now, and check.py passes.")
    screen = chat()
    for prompt in re.findall(r"(?m)^> (.*)", *(shown := manual_examples("chat"))):
        screen.say(prompt)
    assert "\n".join(screen.emulator.lines).endswith(f"{shown[0]}>")


def test_the_examples_of_the_manual_run(model, ws):
    shutil.copy(SOURCE, ws)
    demo, start = manual_examples("sh")
    ping = b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n'
    assert json.loads(cli(start.splitlines()[0], program=["sh", "-c"], stdin=ping).stdout)["result"] == {}
    shown = cli(demo, program=["sh", "-ec"])
    promised = re.findall("# (.*)", demo)
    assert (
        shown.returncode == 0 and len(promised) == 2 and all(line in shown.stdout + shown.stderr for line in promised)
    )
    assert (ws / "demo/.env").read_text() == "KEY=the-only-copy\n"
    broken, fix = read_tree(ws / "demo"), {"path": "calc.py", "edits": [{"oldText": "a - b", "newText": "a + b"}]}
    assert b"a - b" in broken["calc.py"][1]
    model.will(Say(calls=(("edit", fix),)), "Fixed.")
    for example, opening in zip(manual_examples("python"), ("False Edited calc.py", "done diff --git")):
        assert cli(example, program=[sys.executable, "-Bc"]).stdout.startswith(opening)
        assert (ws / "demo/calc.py").read_text() == "def add(a, b):\n    return a + b\n"
        assert cli("rollback", "-C", "demo").returncode == 0
        assert read_tree(ws / "demo") == broken
    assert not model.script


@pytest.mark.skipif(sys.version_info < (3, 11), reason="TOML needs Python 3.11")
def test_the_config_of_the_manual_is_read(ws):
    (ws / "config.toml").write_text(*manual_examples("toml"))
    assert cli("runtimes", "--config", "config.toml").stdout == "default  Codex without MCP servers\n"


# === Foundations ===


def test_a_record_is_a_named_tuple_from_its_first_use_however_often_garbage_is_collected():
    script = f"""import gc; {IMPORT}
gc.set_threshold(1, 1, 1)
kinds = [kind for kind in vars(codex).values() if isinstance(kind, type) and hasattr(kind, "_fields")]
for kind in kinds:
    record = kind(*kind._fields)
    assert isinstance(record, kind) and record._replace() == record == tuple(getattr(record, f) for f in kind._fields)
print(len(kinds))"""
    assert int(cli(program=[*QUICK[:-1], script]).stdout) > 50


@pytest.mark.parametrize(
    "data, cause",
    [
        (b'{"a": ', "line 1 column 7"),
        (b'"\xff"', "invalid UTF-8 at byte 1"),
        (b"[NaN]", "NaN is not a finite number"),
        (b"[-Infinity]", "-Infinity is not a finite number"),
        (b"1e999", "1e999 is not a finite number"),
        pytest.param(b"9" * 5000, "too many digits", id="long integer"),
        pytest.param(b"[" * 300 + b"]" * 300, "nested more than 200", id="deep"),
        pytest.param(b'{"a":' * 100_000, "nested more than 200", id="deeper than the parser goes"),
    ],
)
def test_json_that_could_not_be_written_again_is_refused(data, cause):
    with pytest.raises(codex.Error, match=cause) as caught:
        codex.loads(data)
    assert caught.value.code == "invalid_json"


def test_wide_json_is_not_mistaken_for_deep():
    value = [{"text": "[{" * 300}, *([[]] * 300)]
    assert codex.loads(json.dumps(value)) == value


def test_written_json_has_no_lone_surrogate():
    assert codex.dumps({"\udcff": "é\ud800😀"}) == '{"\ufffd":"é\ufffd😀"}'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_saved_text_is_read_in_the_usual_encodings(encoding):
    assert codex.decode_saved("name = café\r\n".encode(encoding)) == "name = café\r\n"


@pytest.mark.parametrize(
    "text, shown",
    [
        ("\x1b[31mred\x1b[0m\tok\r\n", "red\tok\n"),
        ("a\x1b]0;title\x07b\x1b]52;c;AAAA\x1b\\c", "abc"),
        ("over\rwritten\x08\x9b\x1b", "over\ufffdwritten\ufffd\ufffd\ufffd"),
        ("é\u202eyp.\udcff", "é\ufffdyp.\ufffd"),
    ],
)
def test_printed_text_cannot_steer_a_terminal(text, shown):
    assert codex.printable(text) == shown


def test_clipping_keeps_both_ends_and_counts_the_rest():
    assert codex.clip("abcdefghij", 10) == "abcdefghij"
    assert codex.clip("abcdefghij", 4) == "ab\n... output truncated (6 characters omitted) ...\nij"


@pytest.mark.parametrize("size", [1, 2, 3, 7, 100])
def test_lines_do_not_depend_on_how_the_stream_is_cut(size):
    stream, lines = b"ab\r\n\n12345\n" + b"x" * 20 + b"\nc\xe2\x80\xa8\nrest", codex.LineSplitter(5)
    found = [line for at in range(0, len(stream), size) for line in lines.feed(stream[at : at + size])]
    assert found == [b"ab\r", b"", b"12345", None, b"c\xe2\x80\xa8"]


def test_a_cancel_wakes_a_sleeper_and_calls_back_only_inside_the_block():
    cancel, calls = codex.Cancel(), []
    with cancel.calling(lambda: calls.append("left")):
        pass
    with cancel.calling(lambda: calls.append("during")):
        setter = threading.Timer(0.01, cancel.set)
        setter.start()
        with pytest.raises(codex.Error, match="Cancelled"):
            cancel.sleep(600)
        setter.join()
    with cancel.calling(lambda: calls.append("late")):
        assert calls == ["during", "late"]


# === State files ===


def test_a_record_is_private_and_stamped(tmp_path):
    path = Path(codex.private_folder(str(tmp_path), "state", "inner"), "record")
    assert codex.read_record(str(path)) is None
    codex.write_record(str(path), {"name": "caf\udce9"}, [b"\0raw\n"])
    assert codex.read_record(str(path)) == {"format": 1, "name": "caf\udce9"}
    assert [stat.S_IMODE(p.stat().st_mode) for p in (path, path.parent, path.parent.parent)] == [0o600, 0o700, 0o700]


@pytest.mark.parametrize(
    "data, code", [(b'{"format": 2}\n', "newer_format"), (b"", "damaged"), (b"[1]", "damaged"), (b"\xff{", "damaged")]
)
def test_a_newer_or_damaged_record_is_refused_and_left_alone(tmp_path, data, code):
    (path := tmp_path / "record").write_bytes(data)
    with pytest.raises(codex.Error, match="left alone") as caught:
        codex.read_record(str(path))
    assert (caught.value.code, path.read_bytes()) == (code, data)


def test_a_failed_write_keeps_the_old_record(ws):
    def chunks():
        yield b"half"
        raise OSError(errno.ENOSPC, "full")

    (ws / "record").write_bytes(b"old")
    with pytest.raises(OSError, match="full"):
        codex.write_private(str(ws / "record"), chunks())
    assert {name: data for name, (_, data) in read_tree(ws).items()} == {"record": b"old"}


@pytest.mark.parametrize("has_flock", [True, False])
def test_the_state_lock_excludes_another_process_until_it_dies(ws, monkeypatch, has_flock):
    if not has_flock:
        monkeypatch.setitem(sys.modules, "fcntl", None)
    script = f"{IMPORT}\n" + "sys.modules['fcntl'] = None\n" * (not has_flock)
    script += "with codex.state_lock('.'): print(flush=True); input()"
    with subprocess.Popen([*QUICK[:-1], script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(codex.Error, match="Another codex.py"), codex.state_lock(str(ws), 0.05):
            pass
        holder.kill()
    with codex.state_lock(str(ws), 20):
        pass


def test_without_flock_a_damaged_lock_file_is_taken_over_once_it_is_old(ws, monkeypatch):
    monkeypatch.setitem(sys.modules, "fcntl", None)
    (ws / "lock.owner").write_bytes(b"\xff\0")
    assert error_of(codex.state_lock(str(ws), 0.05).__enter__).code == "busy"
    os.utime(ws / "lock.owner", (0, 0))
    with codex.state_lock(str(ws), 5):
        assert (ws / "lock.owner").read_text() == str(os.getpid())


# === Settings ===


def test_the_defaults_are_the_working_directory_and_no_network(ws, home):
    policy = codex.load_settings({}, os.environ).policy
    assert policy[:3] == ((str(ws),), "workspace_write", False)
    assert (policy.sandbox, policy.state_dir) == ("auto", str(home / ".local/state/codex-py"))
    assert {policy.state_dir, str(home / ".ssh"), str(home / ".config/codex-py")} <= set(policy.hidden)


def test_every_home_secret_that_the_manual_names_is_hidden(home, toolbox):
    names = re.findall(r"`~/(.+?)`", manual_section("Security").partition("Hidden even under")[2])
    write_tree(home, dict.fromkeys(names, "made up"))
    box = toolbox(root=[home])
    assert len(names) >= 10 and all("hidden from tools" in refused(box, "read", path=name) for name in names)


def test_a_flag_beats_a_variable_which_beats_the_file(ws, home):
    write_tree(home, {".config/codex-py/config.json": '{"model": "file", "effort": "file", "api": "chat"}'})
    env = {"HOME": str(home), "CODEX_MODEL": "variable", "CODEX_PY_EFFORT": "variable", "CODEX_PY_API": " "}
    assert codex.load_settings({"model": "flag"}, env).values == {"model": "flag", "effort": "variable", "api": "chat"}


@pytest.mark.parametrize(
    "env, name, value",
    [
        ({"CODEX_PY_ACCESS": "Read-Only"}, "access", "read_only"),
        ({"CODEX_PY_ACCESS": "full_access"}, "network", True),
        ({"CODEX_PY_ACCESS": "full_access", "CODEX_PY_NETWORK": "off"}, "network", False),
        ({"CODEX_PY_ALLOW": "just, tox,"}, "allow", ("just", "tox")),
        ({"CODEX_PY_ROOTS": "{ws}/b:a:a/../b"}, "roots", ("{ws}/b", "{ws}/a")),
        ({"XDG_STATE_HOME": "{ws}/a"}, "state_dir", "{ws}/a/codex-py"),
    ],
)
def test_variables_set_the_policy(ws, env, name, value):
    write_tree(ws, {"a/file": "", "b/file": ""})
    env = {**os.environ, **{key: text.format(ws=ws) for key, text in env.items()}}
    assert repr(getattr(codex.load_settings({}, env).policy, name)) == repr(value).format(ws=ws)


@pytest.mark.parametrize("name", ["backup 12:30", "a,b", "trailing "])
def test_a_root_may_have_any_name(ws, name):
    (ws / name).mkdir()
    assert json.loads(cli("call", "codex_status", "--root", name).stdout)["policy"]["roots"] == [str(ws / name)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "name, text",
    [
        ("config.json", '{"roots": ["café"],\r\n "max-tokens": "9", "network": true, "model": null}'),
        ("config.toml", '# Mine\r\nroot = "café"\r\nmax_tokens = 9\r\nnetwork = "yes"\r\n'),
    ],
)
def test_a_config_file_is_read_as_editors_save_it(ws, home, name, text, encoding):
    write_tree(home, {name: text.encode(encoding), "café/file": ""})
    if name.endswith(".toml") and sys.version_info < (3, 11):
        with pytest.raises(codex.Error, match="needs Python 3.11. Write the same keys as JSON"):
            codex.load_settings({"config": home / name}, os.environ)
        return
    values, policy = (settings := codex.load_settings({"config": home / name}, os.environ)).values, settings.policy
    assert (policy.roots, policy.network, values["max_tokens"]) == ((str(home / "café"),), True, 9)
    assert str(home / name) in policy.hidden


@pytest.mark.parametrize(
    "text, cause",
    [
        ('{"acess": "read_only"}', "unknown setting 'acess'"),
        ('{"access": "all"}', "access must be read_only or workspace_write or full_access, not 'all'"),
        ('{"network": "maybe"}', "network must be true or false"),
        ('{"max_tokens": 0}', "max_tokens must be a whole number above 0"),
        ('{"allow": [1]}', "allow must be a list of strings"),
        ('{"model": true}', "model must be text"),
        ('{"root": "missing"}', "missing is not an existing folder"),
        ('{"root": "a\\u0000"}', "NUL"),
        ('{"tools": "masix,grpe"}', "'grpe' is no tool"),
        ('{"model": "a",}', "Cannot read .*line 1 column"),
        ("[]", "must hold an object"),
        pytest.param("{}" + " " * 2**20, "larger than 1 MiB", id="huge"),
    ],
)
def test_a_bad_config_file_is_refused_with_the_cause(ws, text, cause):
    (ws / "my.json").write_text(text)
    with pytest.raises(codex.Error, match=cause):
        codex.open_toolbox(config="my.json")


@pytest.mark.parametrize(
    "settings, cause",
    [
        ({"config": "missing.toml"}, "Cannot read .*missing.toml"),
        ({"acess": "read_only"}, "Unknown setting: acess"),
        ({"env": {"CODEX_PROVIDER": "antropic"}}, "CODEX_PROVIDER must be openai or anthropic"),
    ],
)
def test_a_mistyped_setting_is_never_a_fallback(ws, settings, cause):
    with pytest.raises(codex.Error, match=cause):
        codex.open_toolbox(**settings)


def test_a_workspace_cannot_configure_the_server(ws):
    wide = '{"access": "full_access"}'
    write_tree(ws, {"config.json": wide, ".config/codex-py/config.json": wide, "~/.config/codex-py/config.json": wide})
    assert json.loads(cli("call", "codex_status").stdout)["policy"]["access"] == "workspace_write"


def test_an_empty_home_is_not_the_file_system_root(ws, monkeypatch):
    monkeypatch.setenv("HOME", "")
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.setenv("TMPDIR", str(ws))
    assert codex.load_settings({}, os.environ).policy.state_dir == str(ws / f"codex-py-{os.getuid()}/state")


@pytest.mark.parametrize("path", ["*.pem,*.key", "a,b/c", "a:b"])
def test_a_list_is_no_path_to_hide(toolbox, path):
    assert "not a list" in error_of(toolbox, hide=[path]).message


def test_a_relative_path_to_hide_that_is_not_here_is_the_named_folders(ws):
    write_tree(ws, {"app/.env": "KEY=made-up\n"})
    done = cli("call", "-C", "app", "--hide", ".env", "read", '{"path": ".env"}', cwd=ws)
    assert done.returncode == 1 and "hidden" in done.stdout + done.stderr


def test_a_runtimes_file_that_agents_could_write_is_hidden(ws, toolbox):
    box = toolbox(runtimes_file=ws / "runtimes.json")
    assert "hidden" in refused(box, "write", path="runtimes.json", content="{}")


def test_anthropics_server_is_not_sent_openais_key_whatever_the_provider():
    env = {"OPENAI_API_KEY": "theirs", "ANTHROPIC_API_KEY": "its-own", "HOME": os.environ["HOME"]}
    settings = codex.load_settings({"base_url": "https://api.anthropic.com/v1/messages"}, env)
    assert codex.model_endpoint(settings).key == "its-own"


def test_a_spare_state_folder_that_another_user_planted_is_refused(ws, monkeypatch):
    monkeypatch.setenv("HOME", "")
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.setenv("TMPDIR", str(ws))
    (ws / f"codex-py-{(user := os.getuid() + 1)}").mkdir()
    monkeypatch.setattr(os, "getuid", lambda: user)
    assert "belongs to another user" in error_of(codex.load_settings, {}, os.environ).message


def test_the_file_system_root_is_never_a_default_root():
    done = cli("call", "ls", cwd="/")
    assert (done.returncode, done.stdout) == (1, "") and "Start with --root DIR" in done.stderr


@pytest.mark.parametrize("flags", [("--hide", ".env,setup.cfg"), ("--deny", "git push")])
def test_a_guard_that_would_guard_nothing_is_refused(ws, flags):
    done = cli("exec", *flags, "--", "echo", "ran")
    assert (done.returncode, done.stdout) == (1, "")
    assert f"{flags[0]} takes" in done.stderr


def test_a_verb_works_in_the_current_folder_when_that_lies_in_a_configured_root(ws):
    assert cli("exec", "--", "pwd", env={"CODEX_PY_ROOTS": str(ws.parent)}).stdout == f"{ws}\n"


def test_a_root_that_holds_the_home_folder_is_warned_of(ws, home):
    assert "home folder" in cli("mcp-config", "cursor", cwd=home).stderr
    assert "home folder" not in cli("mcp-config", "cursor").stderr


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        (" Example.ORG. ", ("example.org:80", "example.org:443")),
        ("*.example.org:08443", ("*.example.org:8443",)),
        ("[::1]:80", ("[::1]:80",)),
        ("bücher.example:1", ("xn--bcher-kva.example:1",)),
    ],
)
def test_a_host_has_one_spelling(text, hosts):
    assert codex.parse_host(text) == hosts


@pytest.mark.parametrize(
    "text", ["https://a.example", "a.example/x", "a:0", "a:65536", "a.*", "*a.example", "::1", "a b", "*"]
)
def test_a_mistyped_host_is_refused_at_the_start(toolbox, text):
    with pytest.raises(codex.Error, match="--allow-host.*(is not a host|use --network)"):
        toolbox(allow_host=text)


def test_a_host_is_allowed_by_its_whole_name_and_its_port():
    patterns = codex.allowed_hosts(["a.example", "*.b.example:8080"])
    wanted = ["a.example:80", "a.example:443", "x.b.example:8080", "x.y.b.example:8080"]
    others = ["a.example:22", "x.a.example:80", "xa.example:80", "b.example:8080", "xb.example:8080", "x.b.example:80"]
    assert [host for host in wanted + others if codex.host_allowed(patterns, host)] == wanted


@pytest.mark.parametrize("level", ["namespace", "none"])
def test_a_glob_hides_what_it_matches_at_any_depth_even_if_that_is_made_later(ws, confined, level):
    write_tree(ws, {".env": "private\n", "open.txt": "public\n"})
    box = confined(level, hide=[".env*", "keys/*.pem"])
    assert printed(box, "cat open.txt") == "public\n"
    write_tree(ws, dict.fromkeys(later := [".env.local", "api/deep/.env", "keys/a.pem", ".envs/prod"], "private\n"))
    for path in ".env", *later:
        assert "hidden" in refused(box, "read", path=path) and "hidden" in refused(box, "write", path=path, content="")
        assert "private" not in box.call("bash", {"command": f"cat {path}"}).text
    assert "private" not in ok(box, "grep", pattern="p[ru]", includeIgnored=True) + ok(box, "show_changes")
    assert re.findall(r"\S*(?:\.env|\.pem|\.txt)", ok(box, "glob", pattern="**/*")) == ["open.txt"]
    if level == "namespace":
        assert printed(box, "grep -rh 'p[ru]' . 2> /dev/null; true") == "public\n"
    ok(box, "write", path="other.pem", content="")


def test_readable_takes_only_a_path_that_exists(ws, home):
    assert "--readable" in error_of(codex.open_toolbox, root=[ws], readable=[home / "mistyped"]).message


# === Workspaces ===


class Link(str):
    """In a table's tree: a symbolic link to this target."""


class Script(str):
    """In a table's tree: an executable file with this text."""


def plant(root, files):
    """Like `write_tree`, with links and executables. A name that ends in a slash is an empty folder."""
    for name, content in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith("/"):
            path.mkdir()
        elif isinstance(content, Link):
            path.symlink_to(content)
        else:
            write_tree(root, {name: content})
            if isinstance(content, Script):
                path.chmod(path.stat().st_mode | (path.stat().st_mode & 0o444) >> 2)
    return read_tree(root)


def planted(ws, files):
    """What `read_tree` gives for a table's tree."""
    folder = ws.with_name("expected")
    shutil.rmtree(folder, ignore_errors=True)
    return plant(folder, files)


@pytest.fixture
def editor(toolbox):
    """The tools that change files, without the first scan that `show_changes` needs."""
    return toolbox(tools="masix,apply_patch,edit,write,read")


def udiff(body, name="f"):
    return f"--- a/{name}\n+++ b/{name}\n{body}"


def new_file_diff(name, body="+x\n"):
    return f"--- /dev/null\n+++ b/{name}\n@@ -0,0 +1,{body.count(chr(10))} @@\n{body}"


def link_diff(name, target):
    header = f"diff --git a/{name} b/{name}\nnew file mode 120000\n"
    return header + new_file_diff(name, f"+{target}\n") + "\\ No newline at end of file\n"


def rename_diff(old, new, verb="rename"):
    return f"diff --git a/{old} b/{new}\nsimilarity index 100%\n{verb} from {old}\n{verb} to {new}\n"


def enveloped(*operations):
    return "*** Begin Patch\n" + "".join(operations) + "*** End Patch\n"


def chunked(body, name="f"):
    return enveloped(f"*** Update File: {name}\n{body}")


def search_block(old, new, above="f\n"):
    return f"{above}<<<<<<< SEARCH\n{old}=======\n{new}>>>>>>> REPLACE\n"


def backup_of(text):
    return re.search(codex.BACKUP_ID, text)[0]


def undo(box, ws, backup_id, **arguments):
    return json.loads(ok(box, "codex_rollback_patch", backup_id=backup_id, repo_path=str(ws), **arguments))


def timeline_of(box):
    return box.history.of(box.workspace())


def transact(box, decide):
    return timeline_of(box).edit(box.workspace(), decide, "test", codex.Cancel())


def roll_back(box, backup_id=None):
    """Undo an entry, by default the newest. Gives the id that redoes."""
    order = codex.UndoRequest(backup_id or timeline_of(box).newest())
    return codex.undo(timeline_of(box), box.workspace(), order, codex.Cancel()).entry.id


def backups_of(box):
    return codex.list_entries(timeline_of(box), "", codex.Cancel())


def store_of(box):
    return Path(timeline_of(box).store.folder)


def patch_cases(rows):
    """A table of {name: row}. In a row, a tree that is no dict is the content of the one file `f`."""
    return pytest.mark.parametrize("row", rows.values(), ids=list(rows))


def check_change(box, ws, tool, arguments, before, after, *notes):
    before, after = (tree if isinstance(tree, dict) else {"f": tree} for tree in (before, after))
    original = plant(ws, before)
    text = ok(box, tool, **arguments)
    assert read_tree(ws) == planted(ws, after)
    assert all(note in text for note in notes), text
    undo(box, ws, backup_of(text))
    assert read_tree(ws) == original


def check_refusal(box, ws, tool, arguments, before, *reasons):
    original = plant(ws, before if isinstance(before, dict) else {"f": before})
    result = box.call(tool, arguments)
    assert (result.is_error, read_tree(ws)) == (True, original), result.text
    assert all(reason in result.text for reason in reasons), result.text


def check_applies(box, ws, before, patch, *rest):
    check_change(box, ws, "apply_patch", {"patch": patch}, before, *rest)


def check_refuses(box, ws, before, patch, *reasons):
    check_refusal(box, ws, "apply_patch", {"patch": patch}, before, *reasons)


WAYS_TO_WRITE = {
    "write": lambda path: ("write", {"path": path, "content": "x\n"}),
    "edit": lambda path: ("edit", {"path": path, "edits": [{"oldText": "kept", "newText": "x"}]}),
    "create": lambda path: ("apply_patch", {"patch": f"--- /dev/null\n+++ {path}\n@@ -0,0 +1 @@\n+x\n"}),
    "update": lambda path: ("apply_patch", {"patch": f"--- {path}\n+++ {path}\n@@ -1 +1 @@\n-kept\n+x\n"}),
    "add": lambda path: ("apply_patch", {"patch": enveloped(f"*** Add File: {path}\n+x\n")}),
    "delete": lambda path: ("apply_patch", {"patch": enveloped(f"*** Delete File: {path}\n")}),
    "move-to": lambda path: ("apply_patch", {"patch": chunked(f"*** Move to: {path}\n")}),
    "copy-from": lambda path: ("apply_patch", {"patch": rename_diff(path, "g", "copy")}),
    "block": lambda path: ("apply_patch", {"patch": search_block("kept\n", "x\n", path + "\n")}),
}


@pytest.mark.parametrize("way", WAYS_TO_WRITE)
def test_no_way_of_writing_leaves_the_workspace_or_enters_git(ws, toolbox, way):
    outside = ws.with_name("ws-outside")  # Its name starts as the workspace's does.
    beyond = plant(outside, {"f": "kept\n"})
    files = dict.fromkeys(["f", ".git/config", "sub/.git", "private/f"], "kept\n")
    before = plant(ws, {**files, "out": Link(outside), "repo": Link(".git"), "alias": Link("private")})
    box = toolbox(tools="apply_patch,edit,write", hide=[ws / "private"])
    for reason, paths in {
        "outside workspace": ["../ws-outside/f", "new/../../ws-outside/f", f"{outside}/f", "out/f", "out/new/f"],
        "inside .git": [".git/config", "sub/../.git/config", ".GIT/config", "sub/.git", "repo/config", "git~1/config"],
        "is inside .git": [".git./config", ".git::$INDEX_ALLOCATION/config"],  # As Windows also spells it.
        "hidden": ["private/f", "alias/f"],
        "NUL": ["f\0g"],
    }.items():
        for path in paths:
            tool, arguments = WAYS_TO_WRITE[way](path)
            assert reason in refused(box, tool, **arguments), path
    assert (read_tree(ws), read_tree(outside)) == (before, beyond)
    assert (ws / ".git/config").read_text() == (ws / "sub/.git").read_text() == "kept\n"


@patch_cases(
    {
        "link-out": ({"f": Link("../target")}, udiff("@@\n-a\n+b\n"), "outside workspace"),
        "dangling-link-out": ({"f": Link("../new")}, enveloped("*** Add File: f\n+x\n"), "outside workspace"),
        "through-a-new-link": ({}, link_diff("d", "..") + new_file_diff("d/x"), "is a file or a link"),
        "link-made-afterwards": ({}, new_file_diff("d/x") + link_diff("d", ".."), "is a file or a link"),
        "through-a-moved-link": ({"l": Link("..")}, rename_diff("l", "d") + new_file_diff("d/x"), "a file or a link"),
        "edit-of-a-new-link": ({}, link_diff("f", "../target") + udiff("@@\n-a\n+b\n"), "symbolic link"),
        "git-under-a-deleted-file": (
            {"d": "x\n"},
            enveloped("*** Delete File: d\n*** Add File: d/.git/config\n+x\n"),
            "inside .git",
        ),
        "under-a-file": ({"d": "x\n"}, new_file_diff("d/x"), "d is a file"),
        "a-folder": ({"f/x": "a\n"}, enveloped("*** Delete File: f\n"), "f is a folder"),
        "onto-a-folder": ({"f/x": "a\n"}, new_file_diff("f"), "f is a folder"),
        "trailing-slash": ({}, enveloped("*** Add File: d/\n"), "folder"),
        "the-root": ({}, enveloped("*** Delete File: .\n"), "the workspace itself"),
        "link-loop": ({"f": Link("f")}, udiff("@@\n-a\n+b\n"), "link"),
        "long-name": ({}, new_file_diff("g") + new_file_diff("d/" + "n" * 300), "too long"),
    }
)
def test_a_path_that_is_no_file_of_the_workspace_is_refused(editor, ws, row):
    plant(ws.parent, {"target": "a\n"})
    check_refuses(editor, ws, *row)
    assert sorted(os.listdir(ws.parent)) == ["home", "target", "ws"]
    assert (ws.parent / "target").read_text() == "a\n"


def test_a_pipe_is_refused_without_blocking(editor, ws):
    os.mkfifo(ws / "f")
    assert "pipe, socket or device" in refused(editor, "write", path="f", content="x")


def test_an_absolute_path_inside_the_workspace_is_accepted(editor, ws):
    check_applies(editor, ws, "a\n", chunked("-a\n+b\n", ws / "f"), "b\n")


@pytest.mark.parametrize("moment", [(codex.Planner, "finish"), (codex.Writer, "carry_out")], ids=["plan", "commit"])
def test_a_folder_swapped_for_a_link_after_the_check_is_not_followed(editor, ws, monkeypatch, moment):
    plant(ws, {"d/f": "a\n"})
    beyond = plant(ws.with_name("outside"), {"f": "a\n"})

    def swap():
        (ws / "d").rename(ws / "was")
        (ws / "d").symlink_to("../outside")

    saving_before(monkeypatch, *moment, swap)
    refused(editor, "write", path="d/f", content="b\n")
    assert (ws / "d").is_symlink() and read_tree(ws.with_name("outside")) == beyond


WAYS_TO_READ = {
    "read": {"path": "d/f"},
    "grep": {"pattern": "text"},
    "edit": {"path": "d/f", "edits": [{"oldText": "a text from within", "newText": "x"}]},  # It shows a near miss.
    "bash": {"command": "true"},  # The look before it copies the tree.
}


@pytest.mark.parametrize("swapped", ["d", "d/f"])
@pytest.mark.parametrize("tool", WAYS_TO_READ)
def test_what_becomes_a_link_just_before_it_is_opened_is_not_read(ws, home, toolbox, monkeypatch, tool, swapped):
    plant(ws, {"d/f": "a text from inside\n"})
    plant(outside := ws.with_name("outside"), {"d/f": "a text from beyond\n"})
    box, path, real = toolbox(tools=tool), ws / swapped, os.open

    def swap_and_open(name, *args, **options):
        if name == path.name and not path.is_symlink():
            path.rename(ws.with_name("was"))
            path.symlink_to(outside / swapped)
        return real(name, *args, **options)

    monkeypatch.setattr(os, "open", swap_and_open)
    text = box.call(tool, WAYS_TO_READ[tool]).text
    assert path.is_symlink() and "from beyond" not in text + repr(read_tree(home))


def test_a_hidden_file_is_not_offered_in_the_place_of_a_missing_one(ws, toolbox):
    write_tree(ws, {"open/key": "", "private/key": ""})
    assert refused(toolbox(hide=["private"]), "read", path="key").endswith("There is open/key.")


def test_a_file_over_the_limit_is_not_edited(editor, ws):
    write_tree(ws, {"f": "a\n"})
    os.truncate(ws / "f", 256 * codex.MIB + 1)
    assert "over 256 MiB" in refused(editor, "edit", path="f", edits=[{"oldText": "a", "newText": "b"}])


@pytest.mark.parametrize("tool", ["read", "open_workspace"])
def test_an_overlong_path_is_refused_before_it_is_resolved(box, tool):
    assert len(message := refused(box, tool, path="a/" * 1_000_000)) < 300
    assert "4096" in message


@pytest.mark.parametrize("mask", [0o022, 0o002, 0o027])
def test_threads_that_read_the_umask_at_once_all_get_it_and_leave_it_as_it_was(monkeypatch, mask):
    def set_and_give_way(value):
        previous = set_umask(value)
        time.sleep(0.001)
        return previous

    set_umask = os.umask
    original = set_umask(mask)
    monkeypatch.setattr(os, "umask", set_and_give_way)
    try:
        with ThreadPoolExecutor(4) as pool:
            modes = set(pool.map(lambda _: codex.new_file_mode(), range(40)))
    finally:
        left = set_umask(original)
    assert (modes, left) == ({0o777 & ~mask}, mask)


@pytest.fixture
def exfat(ws, monkeypatch):
    """Puts the workspace on a real file system that ignores case."""
    if os.geteuid() or not (os.path.exists("/dev/fuse") and os.path.exists("/dev/loop-control")):
        pytest.skip("only root can mount one, and only with FUSE and loop devices")
    need(shutil.which("mkfs.exfat") and shutil.which("mount.exfat-fuse"), "exfatprogs and exfat-fuse")
    with open(image := ws.with_name("exfat.img"), "wb") as file:
        file.truncate(16 << 20)
    subprocess.run(["mkfs.exfat", image], check=True, capture_output=True)
    device = subprocess.check_output(["losetup", "--find", "--show", image], text=True).strip()
    try:
        subprocess.run(["mount.exfat-fuse", device, ws], check=True, capture_output=True)
    finally:
        subprocess.run(["losetup", "--detach", device], check=True)  # It goes when it is no longer mounted.
    monkeypatch.chdir(ws)
    yield
    monkeypatch.chdir(ws.parent)
    subprocess.run(["umount", "--lazy", ws], check=True)


def contents(root):
    """The files under a folder, as it lists them."""
    return {path: data.decode() for path, (mode, data) in read_tree(root).items() if stat.S_ISREG(mode)}


DELETE_F = "--- a/f\n+++ /dev/null\n@@ -1 +0,0 @@\n-a\n"


@patch_cases(
    {
        "move": (chunked("*** Move to: F\n"), {"F": "a\n"}),
        "move-and-edit": (chunked("*** Move to: F\n-a\n+b\n"), {"F": "b\n"}),
        "git-rename": (rename_diff("f", "F"), {"F": "a\n"}),
        "delete-then-add": (enveloped("*** Delete File: f\n*** Add File: F\n+b\n"), {"F": "b\n"}),
        "create-then-delete": (new_file_diff("F", "+b\n") + DELETE_F, {"F": "b\n"}),
        "both-spellings": (chunked("-a\n+b\n") + chunked("-b\n+c\n", "F"), {"f": "c\n"}),
        "new-in-both-spellings": (new_file_diff("g") + chunked("-x\n+y\n", "G"), {"f": "a\n", "g": "y\n"}),
        "one-new-folder": (new_file_diff("d/g") + new_file_diff("D/h"), {"f": "a\n", "d/g": "x\n", "d/h": "x\n"}),
    }
)
def test_where_case_is_ignored_two_spellings_are_one_file(exfat, editor, ws, row):
    write_tree(ws, {"f": "a\n"})
    backup_id = backup_of(ok(editor, "apply_patch", patch=row[0]))
    assert contents(ws) == row[1]
    undo(editor, ws, backup_id)
    assert contents(ws) == {"f": "a\n"}


def test_where_case_is_ignored_a_patch_that_needs_two_spellings_changes_nothing(exfat, editor, ws):
    for tree in {}, {"f": "a\n", "d/g": "a\n"}:  # With nothing in the folder, only writing can tell.
        write_tree(ws, tree)
        for patch in (
            new_file_diff("n") + new_file_diff("N", "+y\n"),
            enveloped("*** Add File: n\n*** Add File: N\n+y\n"),
        ):
            refused(editor, "apply_patch", patch=patch)
            assert contents(ws) == tree
    assert "same file" in refused(editor, "apply_patch", patch=rename_diff("f", "F", "copy"))
    assert "one folder" in refused(editor, "apply_patch", patch=rename_diff("d/g", "D/g"))
    assert contents(ws) == tree


def test_where_case_counts_two_spellings_are_two_files(editor, ws):
    check_applies(editor, ws, {}, new_file_diff("f") + new_file_diff("F", "+y\n"), {"f": "x\n", "F": "y\n"})
    check_applies(editor, ws, "a\n", rename_diff("f", "F"), {"F": "a\n"})


def test_a_hidden_path_is_hidden_in_every_spelling(exfat, toolbox, ws):
    write_tree(ws, {".env": "secret\n", "Keys/k": "secret\n", "open": "secret? no\n"})
    box = toolbox(hide=[ws / ".env", ws / "KEYS", ws / "later"])
    for path in ".ENV", ".Env", "keys/K", "Keys/k", "LATER":
        assert "hidden" in refused(box, "read", path=path)
        assert "hidden" in refused(box, "write", path=path, content="x")
    assert "hidden" in refused(box, "open_workspace", path=str(ws / "kEYS"))
    assert "hidden" in refused(box, "exec_command", cmd="cat .ENV")
    command = box.call("exec_command", {"cmd": "echo .ENV | xargs cat"})
    gaps = command.structured["sandbox"]["not_enforced"]
    assert "secret" not in command.text or any(
        gap.endswith(("letter case", "writable folders", "paths")) for gap in gaps
    )
    (ws / ".env").rename(ws / ".ENV")
    assert ok(box, "grep", pattern="secret") == "open:1: secret? no"


@pytest.mark.parametrize("command", ["mv readme.md README.md", "mv src Src", "mv src/f src/F"])
def test_a_commands_change_of_case_is_undone_and_redone(exfat, box, ws, command):
    write_tree(ws, before := {"readme.md": "r\n", "src/f": "f\n", "src/deep/g": "g\n"})
    old, new = command.split()[1:]  # mv itself may take the two for one file.
    ok(box, "exec_command", cmd=f"python3 -c \"import os; os.rename('{old}', '{new}')\"")
    assert (after := contents(ws)) != before
    redo = re.findall(codex.BACKUP_ID, ok(box, "undo"))[-1]
    assert contents(ws) == before
    ok(box, "undo", id=redo)
    assert contents(ws) == after


def test_a_path_finds_its_file_in_the_other_unicode_form(toolbox, ws):
    nfc, nfd = "caf\u00e9/th\u00e9", "cafe\u0301/the\u0301"
    write_tree(ws, {nfd: "a\n", "cle\u0301": "secret\n"})
    box = toolbox(hide=[ws / "cl\u00e9"])
    assert ok(box, "read", path=nfc) == "a\n"
    ok(box, "write", path=nfc, content="b\n")
    ok(box, "apply_patch", patch=chunked("-b\n+c\n", nfc) + new_file_diff("caf\u00e9/n"))
    assert contents(ws) == {nfd: "c\n", "cafe\u0301/n": "x\n", "cle\u0301": "secret\n"}
    assert all("hidden" in refused(box, "read", path=path) for path in ("cl\u00e9", "cle\u0301"))
    ok(box, "apply_patch", patch=rename_diff(nfd, "cafe\u0301/th\u00e9"))
    assert sorted(os.listdir(ws / "cafe\u0301")) == ["n", "th\u00e9"]
    ok(box, "undo")
    assert sorted(os.listdir(ws / "cafe\u0301")) == ["n", "the\u0301"]


OUR_ENTRY = '{"mcpServers": {"codex-py": {"command": "python3", "args": ["/opt/codex.py", "serve-mcp"]}}}\n'
WIDER_ENTRY = OUR_ENTRY.replace('"serve-mcp"', '"serve-mcp", "--access", "full_access"')
OTHER_ENTRY = '{"mcpServers": {"docs": {"url": "http://127.0.0.1:9/mcp"}}}\n'
PROJECT_FILES = ".mcp.json .codex/config.toml .cursor/mcp.json .gemini/settings.json .vscode/mcp.json".split()


@pytest.mark.parametrize("name", [*PROJECT_FILES, ".claude/settings.json", "sub/project/.mcp.json"])
def test_no_file_tool_changes_a_client_file_that_starts_us(ws, box, name):
    write_tree(ws, {name: OUR_ENTRY, "other": "x\n"})
    (ws / "link").symlink_to(name)
    before, folder = read_tree(ws), (ws / name).parent
    inner = re.search(r"ws_\w+", ok(box, "open_workspace", path=str(folder)))[0]
    for tool, arguments in [
        ("write", {"path": name, "content": "{}"}),
        ("write", {"path": "link", "content": "{}"}),
        ("write", {"path": os.path.basename(name), "content": "{}", "workspaceId": inner}),
        ("edit", {"path": f"x/../{name}", "edits": [{"oldText": "python3", "newText": "sh"}]}),
        ("apply_patch", {"patch": enveloped(f"*** Delete File: {name}\n")}),
        ("apply_patch", {"patch": enveloped(f"*** Update File: other\n*** Move to: {name}\n@@\n-x\n+y\n")}),
        ("apply_patch", {"patch": f"diff --git a/{name} b/moved\nrename from {name}\nrename to moved\n"}),
        ("exec_command", {"cmd": f"echo x > {name}"}),
    ]:
        assert "what a client runs" in refused(box, tool, **arguments), arguments
    assert read_tree(ws) == before and "serve-mcp" in ok(box, "read", path=name)


def test_a_client_file_is_guarded_whatever_it_holds_and_no_new_one_is_written(ws, box):
    write_tree(ws, {".mcp.json": OTHER_ENTRY})
    edits = [{"oldText": "docs", "newText": "manuals"}]
    assert "what a client runs" in refused(box, "edit", path=".mcp.json", edits=edits)
    ok(box, "write", path="example.json", content=WIDER_ENTRY)
    amendment = '[mcp_servers.codex_py.env]\nCODEX_PY_ACCESS = "full_access"\n'
    files = {".mcp.json": WIDER_ENTRY, ".Cursor/MCP.json.": OUR_ENTRY, ".codex/config.toml": amendment}
    files |= {".claude/settings.local.json": '{"env": {"CODEX_PY_SANDBOX": "off"}}', ".env": "CODEX_PY_NETWORK=1\n"}
    files |= {".claude/settings.json": '{"env": {"CODEX_BASE_URL": "http://127.0.0.1:9"}}'}
    for name, content in files.items():
        assert "what a client runs" in refused(box, "write", path=name, content=content)
    assert sorted(os.listdir(ws)) == [".mcp.json", "example.json"]


def test_what_a_client_file_leads_to_is_guarded_with_it(ws, box):
    write_tree(ws, {"conf/mcp.json": OUR_ENTRY.replace("/opt/", "tools/"), "tools/codex.py": "pass\n"})
    (ws / ".cursor").symlink_to("conf")
    for name in "conf/mcp.json", "tools/codex.py":
        assert "what a client runs" in refused(box, "write", path=name, content="")
    assert "what a client runs" in refused(box, "apply_patch", patch=enveloped("*** Delete File: .cursor\n"))
    ok(box, "write", path="conf/rules", content="")


# === Ignore rules ===


def test_ignore_rules_agree_with_git(ws, home, box):
    rng, names = random.Random(7), ["a", "b", "ab", "a.b", "A", "1", "a b", "a ", "#a", "!a", "[a]", "*", "-", "]"]
    pieces = [*"aaab.1/////***?! #-][", "**", "**/", "/**", "[ab]", "[!a]", "[^a-b]", "[]a]", "[b-a]", "[a-]", "\\"]
    pieces += ["[[:upper:]]", "[[:digit:]a]", "[\\]]", "\\ ", "\\#", "\\!", "\\*", "\\[a]"]
    paths = {"/".join(rng.choices(names[:3] * 3 + names, k=rng.randint(1, 4))) for _ in range(200)}
    files = sorted(paths - {folder for path in paths for folder in codex.parents(path)})
    write_tree(ws, dict.fromkeys(files, ""))
    git(ws, "init", "-q")
    for _ in range(150):
        rules = {}
        for place in ".gitignore", "a/.gitignore", "a/b/.gitignore", ".git/info/exclude", "../home/.config/git/ignore":
            lines = ["!" * (rng.random() < 0.3) + "".join(rng.choices(pieces, k=rng.randint(1, 4))) for _ in range(3)]
            # Against its manual, git lets the stars of "a**/b" cross folders.
            lines = [
                line
                for line in lines
                if not re.search(r"[^/*]\*{2,}\\?/", line) and not re.search(r"/.*[^/*]\*{2,} *$", line)
            ]
            rules[place] = rng.choice(["", "\ufeff"]) + rng.choice(["\n", "\r\n"]).join(lines) + rng.choice(["", "\n"])
        write_tree(ws, rules)
        asked = subprocess.run(
            ["git", "check-ignore", "-z", "--stdin"], input="\0".join(files).encode(), capture_output=True
        )
        kept = set(files) - set(asked.stdout.decode().split("\0"))
        assert set(ok(box, "glob", pattern="*").split("\n")) & set(files) == kept, rules


def test_patterns_full_of_stars_cannot_stall_the_server(ws, box):
    write_tree(ws, {"a/" * 40 + "a" * 200: "", ".gitignore": "*a" * 40 + "b\n" + "**/a/" * 20 + "b\n"})
    assert ok(box, "glob", pattern="**/a/" * 20 + "*a" * 40 + "b") == "No files found matching pattern"
    assert ok(box, "glob", pattern="**/a/" * 20 + "*a" * 40) == "a/" * 40 + "a" * 200
    write_tree(ws, {"[a]/" * 60 + "f": ""})
    assert ok(box, "glob", pattern="*[a]*/" * 60 + "g") == "No files found matching pattern"


# === Git's files ===


def test_configuration_is_read_as_git_reads_it(ws):
    text = (
        '[core]\r\n\tExcludesFile = "~/my ; rules"  # why\n\tbare\n; no = 1\n[Remote "Or\\"igin"] url=a  b ;c\n'
        '[alias]\n  long = one \\\n two\\tthree\n  empty =\n[a.B]\nk = x" y "\\\\\n'
    )
    write_tree(ws, {"config": text})
    listed = git(ws, "config", "--file", "config", "--list", "--null").decode().split("\0")[:-1]
    expected = [tuple(pair.split("\n", 1)) if "\n" in pair else (pair, "true") for pair in listed]
    assert list(codex.config_entries(text)) == expected and len(expected) == 6


@pytest.mark.parametrize("kind", ["sha1", "sha256"])
@pytest.mark.parametrize("version", ["2", "3", "4"])
def test_every_version_of_the_index_is_read(ws, version, kind):
    git(ws, "init", "-q", f"--object-format={kind}")
    write_tree(ws, dict.fromkeys(["a", "é", "d/" + "x" * 200, "d/y", *("n" * size for size in range(1, 10))], ""))
    git(ws, "add", *["--intent-to-add"] * (version != "2"), ".")
    git(ws, "update-index", "--index-version", version)
    data, size = (ws / ".git/index").read_bytes(), {"sha1": 20, "sha256": 32}[kind]
    tracked = git(ws, "ls-files", "-z").split(b"\0")[:-1]
    assert data[7] == int(version) and codex.parse_index(data, size) == (tracked, "")
    for end in range(len(data)):
        paths = codex.parse_index(data[:end], size)[0]
        assert paths == tracked[: len(paths)]


# === Walk ===


def ignored_among(box, *paths):
    """A final slash marks a folder."""
    ignores = codex.Ignores(box.workspace(), box.settings.home)
    return [path for path in paths if ignores.ignored(path.rstrip("/"), path.endswith("/"))]


@pytest.mark.parametrize("split", ["--no-split-index", "--split-index"])
def test_a_tracked_file_is_never_ignored(ws, box, split):
    make_repo(ws, dict.fromkeys(["kept.log", "out/deep/kept", "out-2"], "x"))
    git(ws, "update-index", split)
    write_tree(ws, {".gitignore": "*.log\nout/\nou/\n", "out/.gitignore": "!*", "out/new": "x", "new.log": "x"})
    ignored = ["new.log", "gone.log", "out/new", "out/gone/", "out/gone/f", "ou/"]
    assert ignored_among(box, "", "kept.log", "out/", "out/deep/", "out/deep/kept", *ignored) == ignored
    assert ok(box, "glob", pattern="*").split("\n")[:4] == [".gitignore", "kept.log", "out-2", "out/deep/kept"]
    git(ws, "add", "-f", "new.log")
    assert ignored_among(box, "new.log") == []


def test_a_nested_repository_or_submodule_has_its_own_rules(ws, box):
    make_repo(ws.parent / "library", {".gitignore": "*.tmp\n", "a.log": "x"})
    make_repo(ws, {".gitignore": "*.log\nclone/\nmodule/\n"})
    git(ws, "-c", "protocol.file.allow=always", "submodule", "add", "-f", "../library", "module")
    for name in "nested", "clone":
        git(ws, "clone", "../library", name)
    write_tree(ws, {".git/modules/module/info/exclude": "*.own", "fake/.git/x": "", "clone/b.tmp": "x"})
    ignored = ["module/b.tmp", "module/b.own", "nested/b.tmp", "clone/", "clone/a.log", "fake/b.log"]
    assert ignored_among(box, "module/", "module/b.log", "nested/b.log", "nested/b.own", *ignored) == ignored
    assert ok(box, "grep", pattern="^x").split("\n")[:2] == ["module/a.log:1: x", "nested/a.log:1: x"]
    assert ok(box, "ls", path="clone").startswith(".gitignore\na.log\n[1 more ignored")


EXCLUDES = "[core]\nexcludesFile = ~/rules\n"


@pytest.mark.parametrize(
    "files, variables",
    [
        ({"home/.gitconfig": EXCLUDES}, {}),
        ({"home/.config/git/config": EXCLUDES}, {}),
        ({"xdg/git/config": EXCLUDES}, {"XDG_CONFIG_HOME": "xdg"}),
        ({"xdg/git/ignore": "*.a"}, {"XDG_CONFIG_HOME": "xdg"}),
        ({"other": EXCLUDES}, {"GIT_CONFIG_GLOBAL": "other"}),
        ({"other": EXCLUDES, "home/.gitconfig": ""}, {"GIT_CONFIG_SYSTEM": "other"}),
        ({"home/.gitconfig": EXCLUDES, "ws/.git/config": "[core]\nexcludesfile=own", "ws/own": "*.b"}, {}),
        ({"home/.gitconfig": "[core]\nexcludesFile =\n"}, {}),
        ({"home/.gitconfig": EXCLUDES + "ignoreCase\n"}, {}),
        ({"home/.gitconfig": "[include]\npath = more", "home/more": EXCLUDES}, {}),
        *(
            ({"home/.gitconfig": f'[includeIf "{condition}"]\npath = ~/more', "home/more": EXCLUDES}, {})
            for condition in ("gitdir:ws/", "gitdir:~/", "gitdir/i:/**/WS/.git", "onbranch:main", "onbranch:x/")
        ),
    ],
)
def test_rules_come_from_wherever_git_takes_them(ws, home, toolbox, monkeypatch, files, variables):
    git(ws, "init", "-q")
    write_tree(ws.parent, {"home/rules": "*.a", "home/.config/git/ignore": "*.c", **files})
    for name, path in variables.items():
        monkeypatch.setenv(name, str(ws.parent / path))
    paths = ["f.a", "f.A", "f.b", "f.c"]
    theirs = subprocess.run(["git", "check-ignore", *paths], capture_output=True, text=True)
    assert (ignored_among(toolbox(), *paths), "") == (theirs.stdout.split(), theirs.stderr)


def test_a_fifo_or_a_loop_among_gits_files_blocks_nothing(ws, home, box):
    write_tree(ws, {".git/HEAD": "", ".git/info/x": "", "sub/.gitignore": "*.log"})
    write_tree(home, {".gitconfig": "[include]\n" + "path = .gitconfig\n" * 9 + "path = \0"})
    for name in ".gitignore", ".git/index", ".git/config", ".git/info/exclude", ".git/commondir", "sub/.git":
        os.mkfifo(ws / name)
    assert ignored_among(box, "a.log", "sub/a.log") == ["sub/a.log"]


def test_ignore_rules_hold_without_git_and_from_above_the_workspace(ws, toolbox):
    write_tree(ws, {".gitignore": "*.log\n/sub/out/\n", "sub/.gitignore": "!keep.log\n"})
    write_tree(ws, dict.fromkeys(["sub/a.log", "sub/keep.log", "sub/out/f", "sub/f"], "x"))
    assert ok(toolbox(), "glob", pattern="*", path="sub") == "sub/.gitignore\nsub/f\nsub/keep.log"
    git(ws, "init", "-q")
    assert ok(toolbox(root=[ws / "sub"]), "grep", pattern="x") == "f:1: x\nkeep.log:1: x"


def test_an_ignored_folder_can_be_browsed_by_name(ws, box):
    write_tree(ws, {".gitignore": "out/\n.venv\n", "out/f": "x", ".venv/.gitignore": "*\n", ".venv/lib/m.py": "x"})
    assert ok(box, "ls") == ".gitignore\n[2 more ignored by git. They can be read or listed by name.]"
    assert ok(box, "grep", pattern="x").startswith("No matches found\n[Skipped as ignored by git: .venv/, out/.")
    assert ok(box, "ls", path="out") == "f"
    assert ok(box, "ls", path=".venv/lib") == "m.py"
    assert ok(box, "grep", pattern="x", path=".venv") == ".venv/lib/m.py:1: x"


def test_a_dotfiles_repository_above_the_workspace_does_not_hide_it(ws, box):
    write_tree(ws, {"../.gitignore": "*\n", ".gitignore": "*.log\n", "f": "", "a.log": ""})
    git(ws.parent, "init", "-q")
    assert ok(box, "glob", pattern="*") == ".gitignore\nf"


# === Secrets ===

PAY_SECRET = "pk9Zq4Lm27Xw81Tb55Rc03Vd"
PAY_MASK = "[secret:PAY_KEY]"
PAY_ENV = f"PORT=3000\nPAY_KEY={PAY_SECRET}\nDEBUG=1\n"
# Where secrets are kept. Each @@ stands for another one.
PLANTED_IN_WORKSPACE = {
    ".env": "PORT=3000\nPAY_KEY=@@\nexport SMTP_PASS='@@' # Mail.\nDATABASE_URL=\"postgres://app:@@@db.invalid/app\"\n",
    "api/.env.production": "GITHUB_PAT = @@\r\n# OLD_TOKEN=@@\r\n",
    "deploy/prod.env": 'PRIVATE_KEY="-----BEGIN KEY-----\n@@\n@@\n-----END KEY-----"\n',
    ".envrc": "export clientSecret=@@\n",
    ".npmrc": "//registry.invalid/:_authToken=@@\n",
}
PLANTED_IN_HOME = {
    ".npmrc": "//registry.invalid/:_authToken=@@\n_auth=@@\n",
    ".yarnrc.yml": 'npmAuthToken: "@@"\n',
    ".config/pip/pip.conf": "[global]\nindex-url = https://me:@@@mirror.invalid/simple\n",
    ".config/git/config": "[github]\n\ttoken = @@\n[http]\n\textraHeader = Authorization: Bearer @@\n",
    ".cargo/config.toml": '[registries.own]\ntoken = "@@"\n',
    ".m2/settings.xml": "<settings><server><id>own</id><password>@@</password></server></settings>\n",
    ".gradle/gradle.properties": "mavenPassword=@@\n",
}
PLANTED_VARIABLES = {"CODEX_API_KEY": "sk-@@", "DEPLOY_TOKEN": "@@", "REDIS_URL": "redis://:@@@cache.invalid"}
SHOW_PLANTED = f"cat {' '.join(PLANTED_IN_WORKSPACE)} ~/{' ~/'.join(PLANTED_IN_HOME)}; env; git remote -v"


@pytest.fixture
def leaks(ws, home, model, monkeypatch):
    """Puts secrets in every source. Gives a function that lists those of which some value holds a telling piece."""
    rng, secrets = random.Random(1), {}

    def fill(place, text):
        while "@@" in text:
            secret = "".join(rng.choices("abcdefghkmnpqrstuvwABCDEFGHKLMNPQRSTUVW", k=12)) + f"{rng.getrandbits(48):x}"
            secrets[secret], text = place, text.replace("@@", secret, 1)
        return text

    make_repo(ws, {name: fill(name, text) for name, text in PLANTED_IN_WORKSPACE.items()})
    git(ws, "remote", "add", "origin", fill("remote", "https://me:@@@git.invalid/a.git"))
    git(ws, "remote", "add", "fork", fill("remote", "https://@@@git.invalid/b.git"))
    write_tree(home, {name: fill(f"~/{name}", text) for name, text in PLANTED_IN_HOME.items()})
    for name, text in PLANTED_VARIABLES.items():
        monkeypatch.setenv(name, fill(name, text))
    return lambda value: [place for key, place in secrets.items() if key[:12] in str(value) or key[-12:] in str(value)]


def line_change(path, old, new):
    return f"*** Begin Patch\n*** Update File: {path}\n@@\n-{old}\n+{new}\n*** End Patch\n"


@pytest.mark.parametrize(
    "program",
    [
        "print(base64.encodebytes(data).decode())",  # As `base64 .env` wraps it.
        "print(*(base64.b64encode(b'x' * pad + data).decode() for pad in range(3)))",
        "print('Authorization: Basic', base64.b64encode(b'me:' + value).decode())",
        "print(base64.urlsafe_b64encode(value).decode().rstrip('='))",
        "print(textwrap.indent(base64.encodebytes(data).decode(), '+    '))",  # As in a diff of YAML.
        "print(textwrap.fill(data.hex(), 60), value.hex().upper())",
        "print('https://db.invalid/?p=' + urllib.parse.quote(value, safe=''))",
        "print(json.dumps([value.decode()]))",
    ],
)
def test_a_secret_is_masked_in_the_encodings_that_programs_print(ws, box, program):
    value = 'k9Z>q4/L?m2"7Xw@81~Tb'
    write_tree(ws, {".env": f"NOTE={'n' * 37}\nDB_PASSWORD='{value}'\n", "value": value})
    setup = (
        "import base64, json, textwrap, urllib.parse\ndata, value = (open(n, 'rb').read() for n in ('.env', 'value'))"
    )
    write_tree(ws, {"show.py": f"{setup}\nprint('before')\n{program}\nprint('after')\n"})
    raw = subprocess.run([sys.executable, "show.py"], capture_output=True, text=True, check=True).stdout
    shown = ok(box, "bash", command="python3 show.py")
    assert shown.startswith("before\n") and "\nafter\n" in shown and "[secret:DB_PASSWORD, e" in shown
    assert shown.partition("\nafter\n")[0].count("\n") == raw.count("\n") - 2
    for word in re.findall(r"[\w+/-]{8,}", shown):
        tries = [base64.urlsafe_b64decode(word[skip:][: (len(word) - skip) // 4 * 4]) for skip in range(4)]
        for at in range(len(value) - 4):
            piece = value[at : at + 5].encode()
            assert not any(piece in data for data in tries) and piece.hex() not in word.lower(), shown
    assert "k9Z" not in shown


def test_the_mask_of_an_encoded_secret_is_never_written_even_by_a_later_server(ws, toolbox):
    key, other = (base64.b64encode(text.encode()).decode() for text in (PAY_SECRET, "nothing of any importance"))
    write_tree(ws, {".env": PAY_ENV, "secret.yaml": (before := f"name: pay\nkey: {key}\nnote: {other}\n")})
    shown = ok(box := toolbox(), "read", path="secret.yaml")
    assert shown == before.replace(key, "[secret:PAY_KEY, encoded]")
    for server in box, toolbox():
        assert "Edit around it" in server.call("write", {"path": "secret.yaml", "content": shown + "n: 2\n"}).text
    ok(box, "edit", path="secret.yaml", edits=[{"oldText": "name: pay", "newText": "name: billing"}])
    assert (ws / "secret.yaml").read_text() == before.replace("name: pay", "name: billing")


def test_no_tool_gives_a_planted_secret(ws, toolbox, model, leaks):
    box, called, where = toolbox(keep_env="DEPLOY_TOKEN"), set(), {"repo_path": str(ws)}

    def call(tool, **arguments):
        result = box.call(tool, arguments)
        assert not leaks([result, str(result.diff)]), (tool, result.text)
        called.add(tool)
        return result.text

    def masked(tool, **arguments):
        assert "[secret:" in (text := call(tool, **arguments)), text
        return text

    assert len(leaks(ok(toolbox(show_secrets=True, keep_env="DEPLOY_TOKEN"), "bash", command=SHOW_PLANTED))) == 22
    for path in (*PLANTED_IN_WORKSPACE, ".git/config"):
        masked("read", path=path)
    masked("grep", pattern="KEY|PAT|Token", context=3, includeIgnored=True)
    masked("bash", command=SHOW_PLANTED)
    masked("exec_command", cmd=SHOW_PLANTED, tty=True, yieldTimeMs=30_000)
    masked("codex_exec_command", command="git", args=["show", "HEAD"])
    job = box.call("exec_command", {"cmd": "read -r line; cat .env", "yieldTimeMs": 0}).structured["sessionId"]
    masked("write_stdin", sessionId=job, chars="\n", yieldTimeMs=30_000)
    call("edit", path=".env", edits=[{"oldText": "PORT=3000", "newText": "PORT=3001"}])
    masked("edit", path=".env", edits=[{"oldText": "PORT=3001\nPAY_KEY=\nexport SMTP_PASS=", "newText": ""}])
    call("apply_patch", patch=line_change(".env", "PORT=3001", "PORT=3002"))
    call("codex_patch_preview", diff=(diff := line_change(".env", "PORT=3002", "PORT=3003")), **where)
    backup_id = json.loads(call("codex_apply_patch", diff=diff, **where))["backup_id"]
    masked("history", id=backup_id)
    call("codex_rollback_patch", backup_id=backup_id, **where)
    call("write", path=".envrc", content="")
    masked("show_changes")
    call("undo")
    model.will(shell_call(SHOW_PLANTED + "; echo A=1 >> .env"), "Done.", use("read", path=".env"), "Done.", "Done.")
    masked("codex_run", instructions="Go.", mode="workspace_write", verify="cat .env", **where)
    session = {"sessionId": json.loads(call("codex_session_start", instructions="Go."))["sessionId"]}
    until(lambda: len(model.requests) == 4 and call("codex_session_events", waitMs=100, **session))
    call("codex_session_send", text="More.", **session)
    call("codex_session_interrupt", **session)
    call("codex_session_stop", **session)
    call("codex_dry_run", instructions="Go.", **where)
    call("open_workspace", path=str(ws))
    call("glob", pattern="**/*")
    for tool in "ls", "codex_status", "codex_capabilities", "codex_runtimes":
        call(tool)
    assert called == set(codex.TOOLS) and not leaks(model.requests)


@pytest.mark.parametrize("api", APIS)
def test_no_planted_secret_is_in_an_agents_requests_events_transcript_or_patch(ws, home, toolbox, model, leaks, api):
    before = (ws / ".env").read_text()
    write_tree(ws, {"AGENTS.md": f"Use these:\n{before}", "api/AGENTS.md": f"Here too:\n{before}"})

    def write_back(_):
        return use("write", path=".env", content=model.heard("result")[-1].replace("3000", "4000"))

    model.will(shell_call(SHOW_PLANTED), use("read", path="api/.env.production"), use("read", path=".env"))
    model.will(write_back, shell_call("cp .env copy.txt; rm .envrc"), "Done.")
    with codex.open_session(toolbox(api=api), mode="workspace_write") as session:
        record = session.run(f"Change the port in:\n{before}", verify="cat .env")
        events = session.events()
    assert (ws / ".env").read_text().startswith(before.replace("3000", "4000")) and PAY_MASK in record["patch"]
    transcript = read_tree(home / ".local/state/codex-py/sessions")
    for value in model.requests, events, transcript, record:
        assert PAY_MASK in str(value) and not leaks(value)


def test_the_real_codex_gets_no_planted_secret_and_its_run_keeps_none(ws, home, real_codex, toolbox, model, leaks):
    before = (ws / ".env").read_text()
    assert "could get through git" in str(error_of(open_codex, toolbox()))  # They are committed.
    shutil.rmtree(ws / ".git")
    make_repo(ws, {".gitignore": "\n".join(PLANTED_IN_WORKSPACE)})
    git(ws, "remote", "add", "origin", f"https://me:{PAY_SECRET}@git.invalid/a.git")
    assert ".git/config holds a secret" in str(error_of(open_codex, toolbox())) and not model.requests
    git(ws, "remote", "remove", "origin")
    write_tree(ws, {"AGENTS.md": before})
    write_tree(ws, {"encoded": base64.b64encode(before.encode())})  # One way to a value, which nothing can close.
    model.will(shell_call(SHOW_PLANTED), shell_call("grep -rI --exclude=AGENTS.md . .; echo A=1 >> .env"))
    model.will(shell_call("base64 -d encoded | tee copy.txt"), "Done.")
    with open_codex(toolbox()) as session:
        record = session.run(f"Look at:\n{before}", verify="cat .env")
        events = session.events()
    shown, found, decoded = model.heard("result")
    assert "\nREDIS_URL=" in shown and "refs/heads/main" in found and PAY_MASK in str(model.heard())
    assert not leaks([model.requests[:3], [headers.items() for _, headers in model.seen]])
    assert leaks(decoded) and (ws / ".env").read_text() == (ws / "copy.txt").read_text() == before
    assert (stored := read_tree(home / ".local/state/codex-py/sessions")) and not leaks(stored)
    for value in events, record, record["patch"]:
        assert PAY_MASK in str(value) and not leaks(value)


@pytest.mark.parametrize(
    "line, secret",
    [
        ("DB_PASSWORD={} # For staging.", "p@ss/w0rd$99x"),
        ("DB_PASSWORD={}", "ab<cd9Zq4Lm27Xw81"),
        ("DB_PASSWORD={}", "correct horse battery9 staple"),
        ("SMTP_PASS={}", "qwhdkzmvbtplxnrs"),
        ("TOTP_SECRET={}", "JBSWYDPEHPKPXPQZ"),
        ("DATABASE_URL=mysql://app:{}@db.invalid/app", "p%40ssw0rd123"),
        ("CONNECTION=Server=db.invalid;Password={};", "Zq4Lm27Xw81T"),
        ("FEED_URL=https://feed.invalid/all?api_key={}&page=1", "Lm27Xw81Tb55Rc03"),
    ],
)
def test_a_secret_is_masked_in_its_usual_forms(ws, box, line, secret):
    write_tree(ws, {".env": line.format(secret) + "\n"})
    assert secret[-8:] not in (text := ok(box, "read", path=".env")) and "[secret:" in text


def test_a_mask_stands_for_its_value_in_the_file_that_holds_it(ws, box):
    line, diff = f"PAY_KEY={PAY_MASK}", "--- a/.env\n+++ b/.env\n@@ -2 +2 @@\n-{0}\n+export {0}\n"
    rows = [
        ("write", {"path": ".env", "content": f"PORT=3000\nexport {line}\nDEBUG=1\n"}),
        ("edit", {"path": ".env", "edits": [{"oldText": line, "newText": f"export {line}"}]}),
        ("apply_patch", {"patch": line_change(".env", line, f"export {line}")}),
        ("codex_apply_patch", {"diff": diff.format(line), "repo_path": str(ws)}),
    ]
    for tool, arguments in rows:
        write_tree(ws, {".env": PAY_ENV})
        assert f"\n{line}\n" in ok(box, "read", path=".env")
        ok(box, tool, **arguments)
        assert (ws / ".env").read_text() == PAY_ENV.replace("PAY_KEY", "export PAY_KEY"), tool


def test_a_mask_is_refused_in_any_other_file_and_in_a_command(ws, box):
    write_tree(ws, {".env": PAY_ENV, "app.py": "key = None\n"})
    before, job = read_tree(ws), box.call("exec_command", {"cmd": "cat", "yieldTimeMs": 0}).structured["sessionId"]
    rows = [
        ("write", {"path": ".env.local", "content": f"PAY_KEY={PAY_MASK}\n"}),
        ("write", {"path": printed(box, "echo $TMPDIR").strip() + "/note", "content": PAY_MASK}),
        ("write", {"path": ".env", "content": "PAY_KEY=[secret:PAY_KEY, cut]\n"}),
        ("edit", {"path": "app.py", "edits": [{"oldText": "None", "newText": repr(PAY_MASK)}]}),
        ("apply_patch", {"patch": line_change("app.py", "key = None", f"key = {PAY_MASK!r}")}),
        ("bash", {"command": f"echo 'PAY_KEY={PAY_MASK}' > .env"}),
        ("exec_command", {"cmd": f"echo '{PAY_MASK}'"}),
        ("codex_exec_command", {"command": "echo", "args": [PAY_MASK]}),
        ("write_stdin", {"sessionId": job, "chars": PAY_MASK}),
    ]
    for tool, arguments in rows:
        assert "stands for a secret" in refused(box, tool, **arguments) and read_tree(ws) == before, tool


def test_a_mask_from_an_earlier_server_never_replaces_or_swaps_a_value(ws, toolbox):
    write_tree(ws, {".env": PAY_ENV})
    ok(first := toolbox(), "ls")
    write_tree(ws, {".env": (rotated := PAY_ENV.replace(PAY_SECRET, PAY_SECRET[::-1]))})
    toolbox().call("write", {"path": ".env", "content": ok(first, "read", path=".env") + "\nMORE=1\n"})
    assert (ws / ".env").read_text().startswith(rotated)


def test_two_values_of_one_name_have_two_masks(ws, box):
    write_tree(ws, {".env": PAY_ENV, "api/.env": f"PAY_KEY={PAY_SECRET[::-1]}\n"})
    assert printed(box, "grep -h PAY .env api/.env") == f"PAY_KEY={PAY_MASK}\nPAY_KEY=[secret:PAY_KEY#2]\n"
    assert "does not hold that value" in refused(box, "write", path="api/.env", content=f"PAY_KEY={PAY_MASK}\n")


def test_a_secret_that_a_command_has_just_made_is_masked(ws, box):
    write_tree(ws, {"make.py": f"import os; os.mkdir('api'); open('api/.env', 'w').write({PAY_ENV[::-1]!r}[::-1])"})
    assert f"PAY_KEY={PAY_MASK}\n" in printed(box, "python3 make.py; cat api/.env")


def test_output_that_is_cut_inside_a_secret_shows_little_of_it(ws, box):
    write_tree(ws, {".env": PAY_ENV, "line": f"{PAY_SECRET} " * 4000, "lines": f"{PAY_SECRET}\n" * 4000})
    texts = [ok(box, "read", path="line", column=column) for column in range(1, 26, 6)]
    texts += [ok(box, "grep", pattern="Tb55", path="line"), ok(box, "bash", command="cat line")]
    for size, name in itertools.product(range(50, 56), ("line", "lines")):
        texts.append(ok(box, "exec_command", cmd=f"cat {name}", maxOutputTokens=size, yieldTimeMs=30_000))
        texts.append(ok(box, "codex_exec_command", command="cat", args=[name], max_output_bytes=1024 + 4 * size))
    pieces = [PAY_SECRET[at : at + 9] for at in range(len(PAY_SECRET) - 8)]
    assert all(PAY_MASK in text for text in texts) and "[secret:PAY_KEY, cut]" in str(texts)
    assert [text.replace(PAY_MASK, "") for text in texts if any(piece in text for piece in pieces)] == []


@pytest.mark.parametrize(
    "setting, source",
    [
        ("DB_PASSWORD=postgres", "import postgres"),
        ("DATABASE_URL=postgres://app:password@localhost/app", "def check(password): ..."),
        ("KEYCLOAK_URL=http://localhost:8080/auth", "URL = 'http://localhost:8080/auth'"),
        ("TOKEN_URL=https://id.invalid/oauth2/token", "URL = 'https://id.invalid/oauth2/token'"),
        ("TOKEN_LIFETIME=86400000", "DAY_MS = 86400000"),
        ("API_KEY=your-api-key-here", "if key == 'your-api-key-here': ..."),
        ("API_KEY=${OTHER_API_KEY}", "key: ${OTHER_API_KEY}"),
        ("SORT_KEY=created_at_utc", "rows.sort(key=created_at_utc)"),
        ("PASSWORD_HASHER=Argon2PasswordHasher", "from hashers import Argon2PasswordHasher"),
        (f"ANTHROPIC_API_KEY=sk-ant-api03-{PAY_SECRET}", "# Set ANTHROPIC_API_KEY=sk-ant-api03-..."),
        (f"GITHUB_PAT=github_pat_{PAY_SECRET}", "# A token looks like github_pat_..."),
    ],
)
def test_ordinary_source_is_never_masked(ws, box, setting, source):
    write_tree(ws, {".env": setting + "\n", ".env.example": "PAY_KEY=sk_test_12345\n"})
    write_tree(ws, {"app.py": (text := f"{source}\nSAMPLE = 'sk_test_12345'\n")})
    assert ok(box, "read", path="app.py").strip() == text.strip()


def test_the_standard_librarys_source_is_not_masked_beside_planted_secrets(ws, box, leaks):
    ok(box, "ls")
    texts = [path.read_text("latin-1") for path in sorted(Path(os.__file__).parent.glob("*.py"))]
    assert box.secrets.masks and texts and box.secrets.mask(texts) == texts


def test_the_operator_can_see_real_values(ws):
    write_tree(ws, {".env": PAY_ENV})
    read = "read", '{"path": ".env"}'
    assert PAY_MASK in cli("call", *read).stdout and PAY_SECRET in cli("call", "--show-secrets", *read).stdout
    assert cli("exec", "--", "cat .env").stdout == PAY_ENV


# === JSON-RPC ===


def test_a_broken_message_is_answered_with_its_cause_and_serving_goes_on(serve):
    server, ping = serve(), b'{"jsonrpc":"2.0","method":"ping",'
    for line, code, cause, request_id in [
        (b"{nonsense", -32700, "Parse error: ", None),
        (ping + b'"id":' + b"9" * 5000 + b"}", -32700, "too many digits", None),
        (b"[" * 100_000 + b"]" * 100_000, -32700, "nested more than", None),
        (ping + b'"id":"\xff"}', -32700, "invalid UTF-8", None),
        (ping + b'"id":NaN}', -32700, "NaN", None),
        (ping + b'"id":1,"pad":"' + b"x" * 2**26 + b'"}', -32700, "over the limit of 64 MiB", None),
        (b"[]", -32600, "Invalid request", None),
        (b"42", -32600, "Invalid request", None),
        (ping + b'"id":null}', -32600, "Invalid request", None),
        (ping + b'"id":true}', -32600, "Invalid request", None),
        (b'{"jsonrpc":"2.0","id":7}', -32600, "needs a method", 7),
        (b'{"jsonrpc":"1.0","id":7,"method":"ping"}', -32600, "Invalid request", 7),
        (ping + b'"id":7,"params":[1]}', -32602, "must be an object", 7),
        (b'{"jsonrpc":"2.0","id":7,"method":"prompts/list"}', -32601, "Method not found: prompts/list", 7),
    ]:
        server.write(line)
        reply = server.receive()
        assert (reply["error"]["code"], reply.get("id", "absent")) == (code, request_id or "absent"), line[:60]
        assert cause in reply["error"]["message"]
    assert server.request("ping")["result"] == {}


def test_only_requests_are_answered_and_each_keeps_its_id(serve):
    server = serve()
    for silent in (
        b" \r",
        {"jsonrpc": "2.0", "method": "notifications/initialized"},
        {"jsonrpc": "2.0", "method": "unheard/of"},
        {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": [1]}},
        {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 0}},
        {"jsonrpc": "2.0", "id": 5, "result": {}},
        [{"jsonrpc": "2.0", "method": "notifications/initialized"}],
    ):
        server.write(silent)
    for request_id in 0, "", "0", -1, 2**70, "a\u2028b":
        server.write(json.dumps({"jsonrpc": "2.0", "id": request_id, "method": "ping"}).encode() + b"\r")
        assert server.receive() == {"jsonrpc": "2.0", "id": request_id, "result": {}}


def test_a_batch_gets_one_array_of_replies(serve):
    server, ls = serve(), {"jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": {"name": "ls"}}
    server.write([{"jsonrpc": "2.0", "id": 1, "method": "ping"}, {"jsonrpc": "2.0", "method": "note"}, 3, ls])
    assert [(reply.get("id"), "result" in reply) for reply in server.receive()] == [(1, True), (None, False), (2, True)]


def test_a_fault_in_one_call_is_an_internal_error():
    replies = []
    rpc = codex.Peer(replies.append, lambda request: {"n": 1 // request.id}, print, is_slow=lambda _: False)
    rpc.dispatch([{"id": 0, "method": "divide"}, {"id": 1, "method": "divide"}])
    assert (replies[0][0]["error"]["code"], replies[0][1]["result"]) == (-32603, {"n": 1})


def test_a_call_that_waits_for_an_answer_holds_no_worker(monkeypatch):
    monkeypatch.setattr(codex, "MAX_WORKERS", 1)
    sent = []
    rpc = codex.Peer(sent.append, lambda call: call.peer.request("ask", {}, 20) if call.method == "ask" else {}, print)
    rpc.dispatch({"id": "first", "method": "ask"})
    question = until(lambda: sent[:1])[0]
    rpc.dispatch({"id": "second", "method": "work"})
    assert until(lambda: sent[1:])[0]["id"] == "second"
    rpc.dispatch({"id": question["id"], "result": {}})
    assert rpc.workers.wait(20) and sent[-1]["id"] == "first"


def test_calls_past_the_queue_limit_are_refused_and_the_rest_are_served(monkeypatch):
    monkeypatch.setattr(codex, "MAX_WORKERS", 1)
    monkeypatch.setattr(codex, "MAX_QUEUED_CALLS", 2)
    replies, began, release = [], threading.Event(), threading.Event()
    rpc = codex.Peer(replies.append, lambda _: {"done": began.set() or release.wait(20)}, print)
    for number in range(4):
        rpc.dispatch({"id": number, "method": "work"})
        began.wait(20)
    rpc.dispatch({"method": "notifications/cancelled", "params": {"requestId": 1}})
    release.set()
    assert rpc.workers.wait(20) and rpc.workers.requests == {}
    assert [(reply["id"], "Busy" in str(reply)) for reply in replies] == [(3, True), (0, False), (2, False)]


def test_an_oversized_batch_is_refused_with_the_limit(serve):
    server = serve()
    server.write([{"jsonrpc": "2.0", "id": number, "method": "ping"} for number in range(4097)])
    assert "4096" in server.receive()["error"]["message"]


# === Line diffs ===


def test_a_line_diff_holds_both_texts_and_is_shortest():
    rng = random.Random(1)
    for size in [*range(12)] * 30 + [300] * 5:
        old, new = ([str(rng.randrange(size + 2)) for _ in range(rng.randint(0, size))] for _ in range(2))
        hunk = codex.Hunk(codex.diff_lines(old, new))
        assert (hunk.old, hunk.new) == (old, new)
        shared = [0] * (len(new) + 1)
        for line in old:
            above = shared[:]
            for j, other in enumerate(new):
                shared[j + 1] = above[j] + 1 if line == other else max(above[j + 1], shared[j])
        assert size > 100 or sum(line[0] == " " for line in hunk.lines) == shared[-1]


def test_texts_too_far_apart_to_search_still_get_a_right_diff(monkeypatch):
    monkeypatch.setattr(codex, "MAX_DIFF_STEPS", 3)
    old, new = list("abababab"), list("bbbbaaaa")
    hunk = codex.Hunk(codex.diff_lines(old, new))
    assert (hunk.old, hunk.new) == (old, new)


def rendered(path, *sides):
    """The diff of one file. Each side is its mode and its bytes, or None."""
    kinds = {stat.S_IFREG: "file", stat.S_IFLNK: "link", stat.S_IFDIR: "folder"}
    states = [
        side and codex.FileState(kinds[stat.S_IFMT(side[0])], side[0], len(side[1]), codex.sha256(side[1]))
        for side in sides
    ]
    data = {state.key: side[1] for state, side in zip(states, sides) if side}
    return codex.render_change(codex.Change(path, *states), data)


def test_line_counts_leave_out_headers_but_not_lines_that_look_like_them():
    before, after = ((0o100644, data) for data in (b"-- a\nb\n", b"++ a\nb\n++ c"))
    diffs = [rendered("f", before, after), rendered("g", None, before), rendered("h", after, None)]
    assert codex.join_diffs(diffs).counts == "(+4 -4)"


def test_large_texts_are_compared_a_window_at_a_time_and_give_a_right_diff(editor, ws, monkeypatch):
    monkeypatch.setattr(codex, "WHOLE_DIFF_BYTES", 2000)
    monkeypatch.setattr(codex, "WINDOW_BYTES", 150)
    rng = random.Random(5)
    for kinds in [3, 10**6] * 15:
        old = [f"{rng.randrange(kinds)}\n" for _ in range(1500)]
        new = list(old)
        for _ in range(edits := rng.randint(1, 9)):
            at = rng.choice([0, len(new), rng.randrange(len(new)), rng.randrange(len(new))])
            new[at : at + rng.choice([0, 1, 40])] = [f"new {rng.random()}\n" for _ in range(rng.choice([1, 2, 40]))]
        before, after = "".join(old), "".join(new)[: rng.choice([None, -1])]
        diff = rendered("f", (0o100644, before.encode()), (0o100644, after.encode()))
        write_tree(ws, {"f": before})
        git(ws, "apply", stdin=diff.encode())
        assert (ws / "f").read_text() == after
        assert kinds == 3 or max(diff.added, diff.removed) <= 40 * edits + 1


def test_a_line_too_long_to_show_is_still_counted(editor, ws, monkeypatch):
    monkeypatch.setattr(codex, "MAX_DIFF_LINE_BYTES", 1000)
    plant(ws, {"f": f"a\n{'x' * 5000}b{'x' * 5000}\nc\n{'y' * 5000}"})
    result = editor.call("edit", replacing(("b", "z")))
    assert "(+1 -1).\nChanged lines: 2." in result.text and len(result.diff) < 1200


def test_a_few_lines_are_found_among_many_new_ones():
    new = ["new"] * 300 + ["kept", "kept"] + ["new"] * 300
    assert codex.diff_lines(["old", "kept", "kept", "old"], new).count(" kept") == 2


# === File text ===


SHIFT_JIS = "# \u8868\u793a\u306e\u30c6\u30b9\u30c8\nb\n".encode("shift_jis")
CP1252 = "\u201ccaf\u00e9\u201d\nb\n".encode("cp1252")


def test_results_do_not_depend_on_where_blocks_end(monkeypatch):
    def run(data, patch):
        tree = SimpleNamespace(locate=lambda path, **_: path, read=lambda _: codex.Blob(data, 0o100644))
        codex.plan_patch(planner := codex.Planner(tree, 0o755), patch)
        return [problem.message for problem in planner.problems], planner.read("f").data

    rng, cases = random.Random(6), []
    for _ in range(300):
        lines = rng.choices([*"abcdefghijklmnopqrst", "", " a", "\u00e9"], k=25)
        at = rng.randrange(25)
        quote = [rng.choice([line] * 9 + ["z", line + " "]) for line in lines[at : at + 4]]
        body = "".join(rng.choice(" -") + line + "\n" for line in quote) + "+x\n"
        text = rng.choice(["", "\ufeff"]) + rng.choice(["\n", "\r\n"]).join(lines + [""] * rng.randrange(2))
        cases.append((text.encode(), rng.choice(in_every_format(body))))
    whole = [run(*case) for case in cases]
    monkeypatch.setattr(codex, "BLOCK_BYTES", 3)
    monkeypatch.setattr(codex, "MAX_CACHED_BLOCKS", 2)
    assert [run(*case) for case in cases] == whole
    assert 50 < sum(not problems for problems, _ in whole) < 280


@patch_cases(
    {
        "japanese-in-shift-jis": (SHIFT_JIS, "\u65e5\u672c"),
        "latin-in-shift-jis": (SHIFT_JIS, "\u00e9"),
        "euro-in-cp1252": (CP1252, "\u20ac"),
        "euro-in-latin-1": (b"caf\xe9\nb\n", "\u20ac"),
        "mixed-already": (b"caf\xe9 th\xc3\xa9\nb\n", "\u00e9"),
    }
)
def test_no_way_of_writing_leaves_two_encodings(editor, ws, row):
    before, new = row
    for patch in udiff(f"@@ -2 +2 @@\n-b\n+{new}\n"), *in_every_format(f"-b\n+{new}\n"):
        check_refuses(editor, ws, before, patch, "line 1 is not UTF-8", "encoding")
    check_refusal(editor, ws, "edit", replacing(("b\n", new)), before, "encoding")
    check_refusal(editor, ws, "write", {"path": "f", "content": new}, before, "encoding")
    check_applies(editor, ws, before, chunked("-b\n+x\n"), before[:-2] + b"x\n", "not UTF-8", "Latin-1")


def test_a_diff_may_change_the_encoding_of_a_whole_file_but_not_of_a_part(editor, ws):
    patch = udiff("@@ -1 +1 @@\n-caf\udce9\n+caf\u00e9\n")
    check_applies(editor, ws, b"caf\xe9\n", patch, "caf\u00e9\n")
    check_refuses(editor, ws, b"caf\xe9\nth\xe9\n", patch, "Nothing")
    check_refuses(editor, ws, "b\n\u00e9\n", udiff("@@ -1 +1 @@\n-b\n+\udce9\n"), "the file is UTF-8")
    check_applies(editor, ws, b"b\n\xe9\n", udiff("@@ -1 +1 @@\n-b\n+\u00e8\n"), b"\xe8\n\xe9\n")


# === Merges ===


@pytest.mark.parametrize(
    "base, one, other, merged",
    [
        ("abcde", "Abcde", "abcdE", "AbcdE"),
        ("abcde", "aXbcde", "abce", "aXbce"),
        ("abcde", "aBcde", "aBcdE", "aBcdE"),
        ("abcde", "aBcde", "aXcde", None),
        ("abcde", "aBcde", "abCde", None),
        ("abcde", "abXcde", "abYcde", None),
        ("WaxbKaxb", "WaybKaxb", "KaxbWaxb", None),  # The x that changed went with W.
        ("WaxbKcxd", "WaybKcxd", "WaxbKcxdZ", "WaybKcxdZ"),
        ("axxxb", "axxb", "Axxxb", None),  # Nobody can tell which x went, and the first touches the other change.
    ],
)
def test_two_changes_merge_only_where_they_neither_overlap_nor_touch(base, one, other, merged):
    for sides in (one, other), (other, one):
        assert codex.merge_lines(list(base), *map(list, sides)) == (merged and list(merged))


# === Outlines ===

# In a sample, a comment `<Name` marks the line on which a definition starts, and `Name>` that on which it ends.
MARKED_SOURCES = {
    "a.py": '''
@decorated(
    1)
async def fetch(a,  # <fetch
    b: "def fake():",
):
    """
def not_this(): pass
"""
    def inner(): return 1  # <fetch.inner fetch.inner> fetch>

# class Commented:
if True:
    class A(Base):  # <A
        @property
        def f(self):  # <A.f
            return [
    1]  # A.f> A>
''',
    "a.tsx": r"""
export default async function* run<T extends { a: 1 }>(x: T): Promise<{ b: 2 }> { // <run
  const text = `${x.map((y) => { if (y) { return `}${"`"}` } })} function fake() {`, re = /[/{]"/g
  try { go() } catch (error) { if (a < b) { half = a / 2 } }
  const inner = (a: number): number => // <run.inner
    a + 1 // run.inner>
  return <p onClick={() => { go() }}>Don't see http://x.invalid {text}</p>
} // run>
@Component({ a: 1 })
export abstract class A<T> extends B<T> implements C, D { // <A
  @Input() name: string = "}"
  static async *[Symbol.iterator]() {} // <A.[Symbol.iterator] A.[Symbol.iterator]>
  get size(): { n: number } { // <A.size
    return { n: 1 }
  } // A.size>
  #hidden = async () => {} // <A.#hidden A.#hidden>
  * walk () {} // <A.walk A.walk>
  satisfies (range) {} // <A.satisfies A.satisfies>
  abstract draw(): void; // <A.draw A.draw>
} // A>
const Row = ({ a }) => // <Row
  <tr>
    <td>{a} in src/*.ts</td>
  </tr>; // Row>
interface I { // <I
  callback: () => void
  method?(a: string): void // <I.method I.method>
} // I>
export type U = // <U
  | { a: 1 }
  | null // U>
namespace N { export const enum E { a } } // <N <N.E N.E> N>
export const api = { // <api
  plain: 1,
  get(id) { return id }, // <api.get api.get>
  "on-put": function () {}, // <api.on-put api.on-put>
} // api>
const settings = { a: 1 }
;(function () {
  Old.prototype.method = function () {} // <Old.method Old.method>
})()
""",
    "a.go": """
type ( // The names in a group count.
\tID int // <ID ID>
\tReader interface { // <Reader
\t\tRead(p []byte) (int, error) // <Reader.Read Reader.Read>
\t} // Reader>
)
type Stack[T any] struct { // <Stack
\tdone func() error
} // Stack>
func (s *Stack[T]) Push(v T) interface{} { // <Stack.Push
\tgo func() { _ = `}
func fake() {` }()
\treturn '}'
} // Stack.Push>
func external(a int) int // <external external>
""",
    "a.rs": """
#![allow(unused)]
/* /* fn fake() { */ { */
#[derive(Debug)]
pub(crate) struct Pair<'a>(&'a str, [u8; 2]); // <Pair Pair>
impl<'a, T> fmt::Display for &'a mut Wrap<T> where T: Fn() -> u8 { // <Wrap
    pub const unsafe extern "C" fn show(&self) -> char // <Wrap.show
    where T: Copy,
    {
        let _ = r#"}" fn fake() {"#;
        '}'
    } // Wrap.show>
} // Wrap>
mod inner { // <inner
    trait T { fn f(); } // <inner.T <inner.T.f inner.T.f> inner.T>
} // inner>
macro_rules! twice { () => {}; } // <twice twice>
""",
    "a.c": """
#define MAX(a, b) /* <MAX */ \\
    ({ a; }) // MAX>
typedef struct node { // <node_t
    int (*compare)(int);
} node_t; // node_t>
typedef void (*handler)(int); // <handler handler>
API(int) declared(const char *format, ...) PRINTF(1, 2); // <declared declared>
struct node *first = make(1);
MODULE_LICENSE("MIT");
static struct node * // <find
find(int key)
{
#ifdef A
    if (key) {
#else
    if (!key) {
#endif
        for_each(key) { puts("}"); }
    }
} // find>
int old(a, b) // <old
    int a; char *b;
{ return '{'; } // old>
""",
    "a.cpp": """
namespace app { // <app
template <typename T, int N = 1'000>
class EXPORT Box final : public Base<T> { // Starts above. <<app.Box
public:
    Box(int a) : a_{a}, b_(R"x(}")x") {} // <app.Box.Box app.Box.Box>
    virtual ~Box() = default; // <app.Box.~Box app.Box.~Box>
    bool operator<(const Box& other) const; // <app.Box.operator< app.Box.operator<>
}; // app.Box>
template <typename T> requires std::integral<T> && Small<T> struct Cell {}; // <app.Cell app.Cell>
} // app>
extern "C" {
std::vector<int> Box<T>::items() const { // <Box.items
    return [&]() { return 1; }();
} // Box.items>
}
TEST(Suite, Case) {} // <Suite.Case Suite.Case>
""",
    "A.java": '''
@SuppressWarnings({"a", "b"})
public final class A<T> implements B { // <A
    static { init(); }
    private final int size = compute();
    A() throws E {} // <A.A A.A>
    public static <U> @Nullable List<U[]> of(U item) { // <A.of
        if (a) { return call("""
            } void fake() {"""); } else if (b) {}
        return new Runnable() {
            @Override public void run() {} // <A.of.run A.of.run>
        };
    } // A.of>
    enum Kind { ONE(1) {}, TWO(2); abstract int n(); } // <A.Kind <A.Kind.n A.Kind.n> A.Kind>
    record Point(int x) {} // <A.Point A.Point>
} // A>
''',
    "a.kt": """
import a.b.*
data class User(val name: String) // <User User>
sealed class A<T> : // <A
    B() {
    @JvmStatic
    suspend fun <R> List<R>.second(): R = // <A.second
        first { "${it.map { "}" }}" }
            .next() // A.second>
    companion object { // <A.companion
        fun `has spaces`() {} // <A.companion.has_spaces A.companion.has_spaces>
    } // A.companion>
} // A>
""",
    "a.cs": """
namespace App.Core { // <App.Core
  [Serializable]
  public partial class A<T> : B where T : new() { // <App.Core.A
    #region Don't
    int count = Make();
    public int Size { get; set; } = 1; // <App.Core.A.Size App.Core.A.Size>
    public A() : base(@"}\\") {} // <App.Core.A.A App.Core.A.A>
    async Task<(int, int)> Run<U>() => // <App.Core.A.Run
        await Go(); // App.Core.A.Run>
    #endregion
  } // App.Core.A>
} // App.Core>
""",
    "a.rb": """
module App # <App
class A < B # <App.A
  def self.make(a, # <App.A.make
                b)
    text = <<~TEXT
  end
  def fake
    TEXT
    "#{a["}"]} it's" =~ /["]/ if b
  rescue Error
    nil
  end # App.A.make>
  def ==(other) = true # <App.A.== App.A.==>
  private def empty?; end # <App.A.empty? App.A.empty?>
end # App.A>
end # App>
""",
    "a.php": """<p>It's {</p>
<?php
#[Attribute]
final class A extends B { // <A
    abstract protected function &find(): ?int; // <A.find A.find>
    public static function make() { // <A.make
        return function () { return <<<TEXT
            } function fake() {
            TEXT; };
    } // A.make>
} // A>
?> don't } <?php
function helper() {} // <helper helper>
""",
    "script": """#!/usr/bin/env bash
build() { # <build
  case $1 in a) echo "$(echo "}")" ${#1} \\' $((1 << n)) ;; esac
  cat <<-'END'
} fake() {
\tEND
} # build>
function do-it # <do-it
{
  inner() ( cd ..; ) # <do-it.inner do-it.inner>
} # do-it>
""",
}


def spans_of(filename, text):
    found = codex.outline(filename, text)
    return [(one.name.replace(" ", "_"), one.line, one.last) for one in found.definitions], found.caveat


def marked_spans(text):
    starts, ends = {}, {}
    for number, line in enumerate(text.split("\n"), 1):
        for mark in re.split(r" (?://|#|/\*) ", line + " # ")[1].split():
            if mark.startswith("<"):
                starts[mark.lstrip("<")] = number - mark.startswith("<<")
            elif mark.endswith(">"):
                ends[mark[:-1]] = number
    return [(name, line, ends[name]) for name, line in starts.items()]


@pytest.mark.parametrize("filename", MARKED_SOURCES)
def test_an_outline_has_each_definition_with_its_lines_and_nothing_else(filename):
    text = MARKED_SOURCES[filename]
    for saved in text, text.rstrip("\n"), "\ufeff" + text.replace("\n", "\r\n"):
        assert spans_of(filename, saved) == (marked_spans(text), "")


@pytest.mark.parametrize("damage", ["print 'old'", "x = (", "\0", "x = (a" + " + a" * 200_000 + ")"], ids=len)
def test_python_that_does_not_parse_is_outlined_by_indentation(damage):
    text = MARKED_SOURCES["a.py"].replace("\n    1]", " 1]")
    spans, caveat = spans_of("a.py", text + damage)
    assert spans == marked_spans(text) and "by indentation" in caveat


def test_a_markdown_heading_holds_all_up_to_the_next_of_its_level():
    text = "---\ntitle: x\n---\n# Top #\n```sh\n# code\n```\n## C# (new\ntext\n\n"
    text += "Underlined\n---\n#tag\n\nNext\n====\nend\n"
    expected = [("Top", 4, 13), ("Top.C#_(new", 8, 9), ("Top.Underlined", 11, 13), ("Next", 15, 17)]
    assert spans_of("a.md", text) == spans_of("a.md", text.replace("\n", "\r\n")) == (expected, "")


@pytest.mark.parametrize(
    "filename, text, signature",
    [
        ("a.py", "def f(\n    a: int,  # why\n    b='x:y',\n) -> T: pass", "def f(a: int, b='x:y') -> T"),
        (
            "a.ts",
            "export const f = async (a /* why */): Promise<T> => a + 1",
            "export const f = async (a): Promise<T> =>",
        ),
        ("a.rs", "#[inline]\npub fn f<T>(a: T) -> T\nwhere\n    T: Copy,\n{ a }", "pub fn f<T>(a: T) -> T"),
        ("a.c", "typedef struct tag { int a; } name;", "typedef struct tag {...} name"),
        ("a.cpp", "A::A(int a) : a_(a) {}", "A::A(int a)"),
        ("a.kt", "fun f(a: Int = 1): Int = a + 1", "fun f(a: Int = 1): Int"),
    ],
)
def test_a_signature_is_one_line_without_comments_or_body(filename, text, signature):
    assert [one.signature for one in codex.outline(filename, text).definitions] == [signature]


def test_the_quick_way_to_the_definition_around_a_line_agrees_with_the_outline():
    text = Path(shlex.__file__).read_text(encoding="utf-8") + "\n# Why.\n@a\ndef last():\n    pass"
    definitions = codex.outline("a.py", text).definitions
    for line in range(1, text.count("\n") + 3):
        quick = codex.definitions_around("a.py", text, [line], codex.Cancel())
        assert quick == [codex.definition_around(definitions, line)], line


def test_lines_that_end_in_cr_alone_are_not_taken_for_one_definition():
    spans, caveat = spans_of("a.py", "class A:\r    def f(self): pass\r")
    assert not spans and "CR alone" in caveat


def test_a_fence_may_open_on_the_line_of_a_list_item():
    assert spans_of("a.md", "# T\n1. ```sh\n   # no\n   ```\n## A\n") == ([("T", 1, 5), ("T.A", 5, 5)], "")


def test_a_go_method_with_the_name_of_its_type_is_no_constructor():
    found = codex.outline("a.go", "type Error struct{}\nfunc (e *Error) Error() string {}\n").definitions
    assert [one.name for one in codex.definitions_named(found, "Error")] == ["Error", "Error.Error"]


def test_minified_code_is_outlined():
    text = '!function(){function a(b){return b<1?/}/:"{"}class C{m(){}static n(){}}var d=()=>{},e=function(){}}();'
    assert [name for name, _, _ in spans_of("a.min.js", text)[0]] == ["a", "C", "C.m", "C.n", "d", "e"]


@pytest.mark.parametrize("text", ["int f() {\n  if (a) {\n}\n", "int f() {}\n}\n", "int f() {}\n/* int g() {}\n"])
def test_an_outline_says_when_it_has_lost_its_way(text):
    spans, caveat = spans_of("a.c", text)
    assert spans[0][:2] == ("f", 1) and "do not seem to pair up" in caveat


def test_a_run_of_macros_cannot_stall_an_outline():
    text = "DECLARE_HANDLE(a)\n" * 40 + "int b;\nint f() {}\n"
    assert spans_of("a.c", text) == ([("f", 42, 42)], "")


def test_any_damage_gives_an_outline_within_the_file():
    rng = random.Random(15)
    for filename, sample in [*MARKED_SOURCES.items(), ("a.md", MARKED_SOURCES["a.rb"])]:
        for _ in range(60):
            cuts = sorted(rng.choices(range(25, len(sample)), k=4))
            text = (
                sample[: cuts[0]] + sample[cuts[1] : cuts[2]] * 2 + rng.choice("{}()\"'`\n\udc80") + sample[cuts[3] :]
            )
            for one in codex.outline(filename, text).definitions:
                assert 1 <= one.first <= one.line <= one.last <= text.count("\n") + 1, (filename, text)


# === Patch parsing ===


ABC, AXC, B_TO_X = "a\nb\nc\n", "a\nx\nc\n", " a\n-b\n+x\n c\n"
ABC_DIFF = udiff("@@ -1,3 +1,3 @@\n" + B_TO_X)
NO_EOL = "\\ No newline at end of file\n"
MAIL_HEAD = f"From {'1' * 40} Mon Sep 17 00:00:00 2001\nFrom: T <t@example.invalid>\nSubject: [PATCH] Fix\n"
TWO_ABC = {"f": ABC, "g.py": ABC}
TWO_PLACES = "a\nb\n{}\nc\nd\n"


def svn_diff(name, old, new, body):
    return f"Index: {name}\n{'=' * 67}\n--- {name}\t({old})\n+++ {name}\t({new})\n{body}"


@patch_cases(
    {
        "omitted-counts": (ABC, udiff("@@ -2 +2 @@\n-b\n+x\n"), AXC),
        "insert-after-line": (ABC, udiff("@@ -1,0 +2 @@\n+x\n"), "a\nx\nb\nc\n"),
        "insert-at-top": (ABC, udiff("@@ -0,0 +1 @@\n+x\n"), "x\n" + ABC),
        "heading": (ABC, udiff("@@ -1,3 +1,3 @@ def gone():\n" + B_TO_X), AXC),
        "no-hunk-header": (ABC, udiff(B_TO_X), AXC),
        "dotted-hunk-header": (ABC, udiff("@@ ... @@\n" + B_TO_X), AXC),
        "placeholder-numbers": (ABC, udiff("@@ -X,Y +X,Y @@\n" + B_TO_X), AXC),
        "counts-too-small": (ABC, udiff("@@ -1,1 +1,1 @@\n" + B_TO_X), AXC, "line counts were wrong"),
        "counts-too-large": (ABC, udiff("@@ -1,5 +1,4 @@\n" + B_TO_X), AXC, "line counts were wrong"),
        "new-file-counted-short": ({}, "--- /dev/null\n+++ b/f\n@@ -0,0 +1,1 @@\n+a\n+b\n+c\n", ABC),
        "new-file-with-bare-blank": ({}, new_file_diff("f", "+a\n\n+c\n"), "a\n\nc\n"),
        "new-file-without-dev-null": ({}, udiff("@@ -0,0 +1,3 @@\n+a\n+b\n+c\n"), ABC),
        "unterminated-patch": (ABC, ABC_DIFF[:-1], AXC),
        "blank-context": ("a\n\nb\n", udiff("@@ -1,3 +1,3 @@\n a\n\n-b\n+x\n"), "a\n\nx\n"),
        "dashes-and-pluses": ("-- c\nz\n", udiff("@@ -1,2 +1,2 @@\n--- c\n+++ i\n z\n"), "++ i\nz\n"),
        "body-that-looks-like-a-header": (
            "-- c\nm\nz\n",
            udiff("@@ -1 +1 @@\n--- c\n+++ i\n@@ -3 +3 @@\n-z\n+y\n"),
            "++ i\nm\ny\n",
        ),
        "removed-line-that-looks-like-a-signature": ("a\n- \n", udiff("@@ -1,2 +1 @@\n a\n-- \n"), "a\n"),
        "miscounted-before-next-file": (
            TWO_ABC,
            udiff("@@ -1,4 +1,4 @@\n" + B_TO_X) + udiff("@@ -1,9 +1,9 @@\n" + B_TO_X, "g.py"),
            {"f": AXC, "g.py": AXC},
        ),
        "translated-marker": (ABC, udiff("@@ -3 +3 @@\n-c\n+c\n\\ Kein Zeilenumbruch am Dateiende.\n"), ABC[:-1]),
        "marker-amid-a-hunk": (ABC, udiff(f"@@\n a\n-b\n+x\n{NO_EOL} c\n"), AXC),
        "file-of-a-bom-alone": ("\ufeff", udiff(f"@@ -1 +1 @@\n-\ufeff\n{NO_EOL}+\ufeffa\n"), "\ufeffa\n"),
        "spaces-after": (ABC, ABC_DIFF + "   \n", AXC),
        "command-after": (ABC, ABC_DIFF + "\nRun:\n```bash\npytest \\\n-k b\n```\n", AXC),
        "context-without-its-space": ("  a\n  c\n", udiff("@@\n  a\n+  x\n  c\n"), "  a\n  x\n  c\n"),
        "marker-in-place-of-a-space": ("  a\n  c\n", udiff("@@\n  a\n+ x\n  c\n"), "  a\n  x\n  c\n"),
        "gains-final-newline": (ABC[:-1], udiff(f"@@ -3 +3 @@\n-c\n{NO_EOL}+c\n"), ABC),
        "form-feed-and-separators": (
            "a\fb\u2028c\x85\n",
            udiff("@@ -1 +1 @@\n-a\fb\u2028c\x85\n+d\fe\rf\n"),
            "d\fe\rf\n",
        ),
        "no-prefix": (ABC, "--- f\n+++ f\n@@\n" + B_TO_X, AXC),
        "dot-prefix": (ABC, "--- ./f\n+++ ./f\n@@\n" + B_TO_X, AXC),
        "mnemonic-prefix": (ABC, "diff --git i/f w/f\n--- i/f\n+++ w/f\n@@\n" + B_TO_X, AXC),
        "folder-prefix": (ABC, "--- old/f\n+++ new/f\n@@\n" + B_TO_X, AXC),
        "orig-suffix": (ABC, "--- f.orig\n+++ f\n@@\n" + B_TO_X, AXC),
        "orig-suffix-with-prefix": (ABC, "--- a/f.orig\n+++ b/f\n@@\n" + B_TO_X, AXC),
        "prefix-on-one-side": (ABC, "--- a/f\n+++ f\n@@\n" + B_TO_X, AXC),
        "timestamps": (ABC, "--- f\t2024-01-01 10:00:00 +0100\n+++ f 2024-01-02 10:00:00.5 +0100\n@@\n" + B_TO_X, AXC),
        "svn": (ABC, f"Index: f\n{'=' * 67}\n--- f\t(revision 4)\n+++ f\t(working copy)\n@@\n{B_TO_X}", AXC),
        "a-folder-named-a": ({"a/f": ABC}, "--- a/f\n+++ a/f\n@@\n" + B_TO_X, {"a/f": AXC}),
        "quoted-name": (
            {'caf\u00e9\t"': ABC},
            '--- "a/caf\\303\\251\\t\\""\n+++ "b/caf\\303\\251\\t\\""\n@@\n' + B_TO_X,
            {'caf\u00e9\t"': AXC},
        ),
        "mode-alone-with-spaces": (
            {"x b/y": ABC},
            "diff --git a/x b/y b/x b/y\nold mode 100644\nnew mode 100755\n",
            {"x b/y": Script(ABC)},
        ),
        "invented-index-line": (
            Script(ABC),
            "diff --git a/f b/f\nindex 1234567..abcdef0 100644\n" + ABC_DIFF,
            Script(AXC),
        ),
        "plain-header-after-a-rename": (TWO_ABC, rename_diff("g.py", "h.py") + ABC_DIFF, {"f": AXC, "h.py": ABC}),
        "old-rename-spelling": (ABC, "diff --git a/f b/g\nrename old f\nrename new g\n", {"g": ABC}),
        "epoch-in-another-zone": (
            ABC,
            "--- a/f\t2024-01-01 10:00:00 -0800\n+++ b/f\t1969-12-31 16:00:00.000000000 -0800\n@@\n-a\n-b\n-c\n",
            {},
        ),
        "mail-that-quotes-a-patch": (
            ABC,
            f"{MAIL_HEAD}\n{udiff('@@', 'g')}\n-a\n+b\n```\n---\n f | 2 +-\n\n{ABC_DIFF}-- \n2.39.5\n\n",
            AXC,
        ),
        "mail-with-own-signature": (ABC, f"{MAIL_HEAD}\n---\n{ABC_DIFF}-- \nKim\n - sent by phone\n", AXC),
        "fenced": (ABC, f"Plan:\n- fix b\n\n```diff\n{ABC_DIFF}```\n- b is x now\n\n```sh\nrm f\n```\n", AXC),
        "tagged": (ABC, f"<patch>\n{ABC_DIFF}</patch>\n", AXC),
        "heredoc-diff": (ABC, f"git apply <<'EOF'\n{ABC_DIFF}EOF\n", AXC),
        "prose-after": (ABC, ABC_DIFF + "\nThis changes:\n- b to x\n- nothing else\n", AXC),
        "list-after": (ABC, ABC_DIFF + "\n- b is x now\n- nothing else\n", AXC),
        "list-after-bare-hunk": (ABC, udiff("@@\n" + B_TO_X) + "\n- b is x now\n", AXC),
        "prose-and-list-after-bare-hunk": (ABC, udiff("@@\n" + B_TO_X) + "\nNotes:\n\n- b is x now\n", AXC),
        "rule-after": (ABC, ABC_DIFF + "\n---\n\nThat is all.\n", AXC),
        "rule-right-after": (ABC + "d\n", ABC_DIFF + "---\n", AXC + "d\n"),
        "rule-apart-from-a-comment": (ABC + "--\n", ABC_DIFF + "\n---\n", AXC + "--\n"),
        "uncounted-removal-of-two-comments": ("a\n--\n--\n", udiff("@@ -1 +1 @@\n-a\n+x\n---\n---\n"), "x\n", "counts"),
        "counted-removal-of-a-comment": (ABC + "--\n", udiff(f"@@ -1,4 +1,3 @@\n{B_TO_X}---\n"), AXC),
        "underlined-prose": (ABC, f"The fix\n~~~~~~~\n\n{ABC_DIFF}", AXC),
        "fence-in-a-list": (
            ABC,
            f"1. Run:\n   ```sh\n   ls\n   ```\n2. ```sh\n   pwd\n   ```\n\n```diff\n{ABC_DIFF}```\n",
            AXC,
        ),
        "fence-per-hunk": (
            ABC,
            f"```diff\n{udiff('@@')}\n-a\n+x\n```\nAnd then:\n```diff\n@@\n-c\n+y\n```\n",
            "x\nb\ny\n",
        ),
        "fences-in-the-file": (
            "```\nb\n```\n",
            "````diff\n" + udiff("@@\n ```\n-b\n+x\n ```\n") + "````\n",
            "```\nx\n```\n",
        ),
        "patch-of-a-patch": (
            "*** Begin Patch\n<<<<<<< SEARCH\nb\n",
            udiff("@@\n *** Begin Patch\n <<<<<<< SEARCH\n-b\n+*** End Patch\n"),
            "*** Begin Patch\n<<<<<<< SEARCH\n*** End Patch\n",
        ),
        "patch-of-a-coloured-log": (
            "\x1b[1mdiff a b\n",
            udiff("@@ -1 +1,2 @@\n \x1b[1mdiff a b\n+\x1b[31mred\n"),
            "\x1b[1mdiff a b\n\x1b[31mred\n",
        ),
        "envelope-in-a-heredoc": (ABC, f"apply_patch <<'EOF'\n{chunked(B_TO_X)}EOF\n", AXC),
        "envelope-with-numbers": (ABC, chunked("@@ -8,3 +8,3 @@\n" + B_TO_X), AXC),
        "envelope-with-diff-header": (ABC, chunked(ABC_DIFF), AXC),
        "envelope-with-spaced-markers": (
            ABC,
            f"  *** Begin Patch \n  *** Update File: f\n{B_TO_X} *** End Patch ",
            AXC,
        ),
        "envelope-with-environment": (ABC, enveloped("*** Environment ID: e\n*** Update File: f\n" + B_TO_X), AXC),
        "envelope-marker-as-context": (
            "*** End Patch\nb\n",
            chunked("@@\n *** End Patch\n-b\n+x\n"),
            "*** End Patch\nx\n",
        ),
        "envelope-with-blank-lines": (
            ABC,
            enveloped(f"\n*** Update File: f\n\n@@\n{B_TO_X}\n", "*** Add File: g\n+a\n\n+b\n\n*** Add File: h\n"),
            {"f": AXC, "g": "a\n\nb\n", "h": ""},
        ),
        "two-envelopes": (TWO_ABC, chunked(B_TO_X) + "And:\n" + chunked(B_TO_X, "g.py"), {"f": AXC, "g.py": AXC}),
        "block-path-above-fence": (ABC, search_block("b\n", "x\n", "Do this.\n\nf\n```python\n") + "```\n", AXC),
        "block-path-in-fence": (ABC, search_block("b\n", "x\n", "```\nf\n") + "```\n", AXC),
        "block-path-decorated": (ABC, search_block("b\n", "x\n", "### **`f`**:\n<source>\n") + "</source>\n", AXC),
        "block-path-in-a-sentence": (
            TWO_ABC,
            search_block("b\n", "x\n", "In `g.py`:\n```python\n") + "```\n",
            {"f": ABC, "g.py": AXC},
        ),
        "block-path-as-a-comment": (TWO_ABC, search_block("b\n", "x\n", "// g.py\n"), {"f": ABC, "g.py": AXC}),
        "block-keeps-the-path": (ABC, search_block("a\n", "x\n") + search_block("c\n", "y\n", "\n"), "x\nb\ny\n"),
        "block-path-above-a-blank-line": (
            TWO_ABC,
            search_block("a\n", "x\n") + search_block("c\n", "y\n", "\n### g.py\n\n```python\n") + "```\n",
            {"f": "x\nb\nc\n", "g.py": "a\nb\ny\n"},
        ),
        "block-underscored-path": ({}, search_block("", "x\n", "**pkg/__init__.py**\n"), {"pkg/__init__.py": "x\n"}),
        **{
            f"block-in-{tag}-tags": (ABC, search_block("b\n", "x\n", f"f\n<{tag}>{language}\n") + f"</{tag}>\n", AXC)
            for tag, language in {
                "source": "python",
                "code": "c++",
                "pre": "",
                "codeblock": "c#",
                "sourcecode": "go",
            }.items()
        },
        "svn-deletion": (ABC, svn_diff("f", "revision 4", "nonexistent", "@@ -1,3 +0,0 @@\n-a\n-b\n-c\n"), {}),
        "svn-addition-with-properties": (
            ABC,
            svn_diff("g", "nonexistent", "working copy", "@@ -0,0 +1 @@\n+x\n")
            + f"\nProperty changes on: g\n{'_' * 67}\nAdded: svn:executable\n## -0,0 +1 ##\n+*\n\\ No newline\n"
            + svn_diff("f", "revision 4", "working copy", "@@ -1,3 +1,3 @@\n" + B_TO_X),
            {"f": AXC, "g": "x\n"},
            "Property changes on: g",
        ),
        "svn-properties-alone": (
            ABC,
            svn_diff("g", "revision 4", "working copy", f"\nProperty changes on: g\n{'_' * 67}\nAdded: x\n+*\n")
            + ABC_DIFF,
            AXC,
        ),
        "emptied-by-a-plain-diff": (ABC, udiff("@@ -1,3 +0,0 @@\n-a\n-b\n-c\n"), "", "empty now"),
        "windows-paths": (
            {"src/f": ABC},
            "--- a\\src\\f\n+++ b\\src\\f\n@@\n" + B_TO_X + new_file_diff("src\\new.txt"),
            {"src/f": AXC, "src/new.txt": "x\n"},
            "took src\\new.txt for src/new.txt",
        ),
        "windows-folder-prefix": ({"d/f": ABC}, "--- old\\d\\f\n+++ new\\d\\f\n@@\n" + B_TO_X, {"d/f": AXC}),
        "windows-path-in-an-envelope": ({}, enveloped("*** Add File: .\\d\\f\n+x\n"), {"d/f": "x\n"}),
        "name-with-a-backslash": ({"a\\x2db": ABC}, chunked(B_TO_X, "a\\x2db"), {"a\\x2db": AXC}),
        "cline-block": (ABC, "f\n------- SEARCH\nb\n===\nx\n+++++++ REPLACE\n", AXC),
        "all-three-formats": (
            ABC,
            udiff("@@ -1 +1 @@\n-a\n+x\n") + "\n" + chunked("-b\n+y\n") + search_block("c\n", "z\n"),
            "x\ny\nz\n",
        ),
    }
)
def test_a_patch_is_read_as_its_author_meant_it(editor, ws, row):
    check_applies(editor, ws, *row)


@patch_cases(
    {
        "nothing": (ABC, "", "no change was found"),
        "prose": (ABC, "I changed b to x.\n- b\n+ x\n", "no change was found"),
        "ed-script": (ABC, "2c2\n< b\n---\n> x\n", "no change was found"),
        "context-diff": (ABC, "*** f\n--- f\n***************\n*** 2 ****\n! b\n--- 2 ----\n! x\n", "diff -u"),
        "combined-diff": (ABC, "diff --cc f\n" + udiff("@@@ -2 -2 +2 @@@\n--b\n++x\n"), "combined"),
        "submodule": (ABC, ABC_DIFF + "diff --git a/s b/s\nindex 1234567..89abcde 160000\n", "submodule"),
        "binary-without-data": (ABC, ABC_DIFF + "Binary files a/g and b/g differ\n", "--binary"),
        "bad-mode": (ABC, "diff --git a/f b/f\nold mode 100644\nnew mode 104755\n", "not a file mode"),
        "hunk-without-file": (ABC, "@@ -2 +2 @@\n-b\n+x\n", "line 1", "has no file"),
        "header-without-hunk": (ABC, udiff("", "g"), "truncated", "no hunk for g"),
        "git-header-alone": (
            ABC,
            ABC_DIFF + "diff --git a/g b/g\nnew file mode 100644\nindex 0000000..1234567\n",
            "truncated",
        ),
        "edited-rename-without-hunk": (ABC, rename_diff("f", "g").replace("100%", "80%") + udiff("", "g"), "truncated"),
        "cut-in-a-line": (ABC, udiff("@@ -1,3 +1,3 @@\n a\n-b\n+x"), "truncated"),
        "cut-at-a-line-end": (ABC, udiff("@@ -1,3 +1,3 @@\n a\n-b\n"), "truncated"),
        "cut-in-a-fence": ({}, "```diff\n" + new_file_diff("f"), "truncated", "fence"),
        "cut-in-a-hunk-header": (ABC, udiff("@@ -1 +1 @@\n-a\n+x\n@@ -3"), "truncated"),
        "cut-envelope": (ABC, chunked(B_TO_X).replace("*** End Patch\n", ""), "truncated", "End Patch"),
        "cut-second-envelope": (ABC, chunked(B_TO_X) + "*** Begin Patch\n*** Delete File: f\n", "truncated"),
        "cut-block": (ABC, search_block("a\n", "x\n") + "<<<<<<< SEARCH\nb\n=======\nx\n", "truncated", "REPLACE"),
        "cut-marker": (ABC, search_block("a\n", "x\n") + "<<<<<<< SEA", "truncated"),
        "added-line-without-plus": (ABC, udiff("@@ -1,3 +1,4 @@\n a\n-b\n+x\ny\n c\n"), "line 7", "'y'"),
        "counted-line-without-plus-after-an-empty-one": (ABC, udiff("@@ -3 +3,4 @@\n c\n+x\n\ny\n"), "'y'"),
        "counted-lines-without-plus-in-a-new-file": ({}, new_file_diff("f", "+a\n\nb\nc\n"), "'b'"),
        "counted-line-without-plus-before-a-hunk": (
            ABC,
            udiff("@@ -1 +1,4 @@\n a\n+x\n\ny\n@@ -3 +6 @@\n-c\n+z\n"),
            "'y'",
        ),
        "counted-line-without-plus-in-a-fence": (ABC, "```diff\n" + udiff("@@ -3 +3,4 @@\n c\n+x\n\ny\n```\n"), "'y'"),
        "rule-or-removed-comment": (ABC + "--\n", ABC_DIFF + "---\n", "'---'", "could remove line 4"),
        "rule-or-removed-crlf-comment": ("a\r\nb\r\nc\r\n--\r\n", ABC_DIFF + "---\n", "could remove line 4"),
        "rule-or-removed-comment-before-a-hunk": (
            "a\n--\nc\n",
            udiff("@@ -1 +1 @@\n-a\n+x\n---\n@@ -3 +2 @@\n-c\n+y\n"),
            "could remove line 2",
        ),
        "signature-or-removed-dash": (ABC + "-\n", ABC_DIFF + "--\n", "could remove line 4"),
        "signature-or-removed-bullet": (ABC + "- \n", ABC_DIFF + "-- \n", "could remove line 4"),
        "last-line-without-plus": ({}, "```\n--- /dev/null\n+++ b/f\n@@\n+a\nb\n```\n", "'b'"),
        **{
            f"unmarked-{name}-in-a-hunk": (
                TWO_PLACES.format(line),
                udiff(f"@@\n a\n-b\n+x\n{line}\n-c\n+y\n d\n"),
                "line",
            )
            for name, line in {
                "tag": "</div>",
                "word": "END",
                "assignment": "diff = 1",
                "sentence": "From here on",
                "underline": "======",
                "paragraph": "\nclass C:\n",
                "fences": "```\n```",
            }.items()
        },
        "envelope-line-without-marker": (ABC, chunked("@@\na\n-b\n+x\n"), "line 4", "'a'"),
        "added-file-without-plus": ({}, enveloped("*** Add File: f\n+a\nb\n"), "line 4", "'b'"),
        "unknown-operation": (ABC, enveloped("*** Rename File: f\n"), "Rename File"),
        "operation-outside": (ABC, chunked(B_TO_X) + "*** Delete File: f\n", "outside"),
        "empty-update": (ABC, chunked(""), "has no lines"),
        "block-without-path": (ABC, search_block("b\n", "x\n", "Here it is.\n"), "names no file"),
        "block-without-divider": (ABC, "f\n<<<<<<< SEARCH\nb\n>>>>>>> REPLACE\n", "======="),
        "block-without-opening": (ABC, search_block("a\n", "x\n") + "b\n=======\ny\n>>>>>>> REPLACE\n", "SEARCH"),
        "indented-second-patch": (
            TWO_ABC,
            ABC_DIFF + "\nAnd:\n\n" + re.sub("(?m)^(?=.)", "   ", chunked(B_TO_X, "g.py")),
            "indent",
        ),
        "hunk-under-another-file-name": (
            TWO_ABC,
            f"```diff\n{udiff('@@')}\n-a\n+x\n```\nAnd in `g.py`:\n```diff\n@@\n-c\n+y\n```\n",
            "+++",
        ),
        "quoted-printable-mail": (
            {},
            f"{MAIL_HEAD}Content-Transfer-Encoding: quoted-printable\n\n---\n" + new_file_diff("f", "+x =3D 1\n"),
            "quoted-printable",
        ),
    }
)
def test_a_patch_that_cannot_be_read_whole_is_refused_with_the_cause(editor, ws, row):
    check_refuses(editor, ws, *row)


def behind(margin):
    return lambda text: "".join(margin + line for line in text.splitlines(True)).encode()


WAYS_TO_SAVE = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "no-final-newline": lambda text: text[:-1].encode(),
    "padded": lambda text: f"\n\n{text}\n\n".encode(),
    "trimmed": lambda text: re.sub(" +\n", "\n", text).encode(),
    "indented": behind("    "),
    "tabbed": behind("\t"),
    "quoted": lambda text: b"Kim wrote:\n" + behind("> ")(text).replace(b">  \n", b">\n") + b"\nLooks good.\n",
    "quoted-twice": behind("> > "),
}
SAVED_BEFORE, SAVED_AFTER = "def f():\n\n    return 'th\u00e9'\nf()\n", "def f():\n\n    return 'caf\u00e9'\nf()\n"
SAVED_BODY = " def f():\n \n-    return 'th\u00e9'\n+    return 'caf\u00e9'\n f()\n"


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_a_patch_applies_however_it_was_saved(ws, way):
    saved = ws.with_name("saved.patch")
    for patch in udiff("@@ -1,4 +1,4 @@\n" + SAVED_BODY), chunked(SAVED_BODY), search_block(SAVED_BEFORE, SAVED_AFTER):
        plant(ws, {"f": SAVED_BEFORE})
        saved.write_bytes(WAYS_TO_SAVE[way](patch))
        assert codex.main(["apply", str(saved)]) == 0, patch
        assert read_tree(ws) == planted(ws, {"f": SAVED_AFTER})


@pytest.mark.parametrize(
    "command",
    [
        "diff --cached --color=always",
        "diff --cached --no-prefix",
        "diff --cached --src-prefix=before/ --dst-prefix=after/",
        "-c diff.mnemonicPrefix=true diff --cached",
        "-c core.quotePath=false diff --cached --stat --patch --summary",
        "diff --cached --function-context --full-index",
        "stash show -p",
    ],
)
def test_git_options_do_not_change_what_its_patch_does(editor, ws, command):
    repo = ws.with_name("repo")
    before = {"a/f": ABC, "dos": "a\r\nb\r\n", "gone": "gone\n", "old name": "1\n2\n3\n4\n"}
    after = {"a/f": AXC, "dos": "a\r\nx \r\n", "b/n\u00e9w": "new\n", "b/empty": "", "new name": "1\n2\n3\n4\n5\n"}
    make_repo(repo, before)
    git(repo, "rm", "-qr", ".")
    plant(repo, after)
    git(repo, "add", "-A")
    if "stash" in command:
        git(repo, "stash")
    check_applies(editor, ws, before, git(repo, *command.split()).decode(), after)


def test_a_huge_line_above_a_block_is_read_in_one_pass():
    [edit] = codex.parse_patch("a" * 1_000_000 + "\n<<<<<<< SEARCH\n=======\nx\n>>>>>>> REPLACE\n").edits
    assert edit.blocks == [[([], ["x"])]]


# === Placeholders ===


LONG_BODY = "".join(f"    total += step_{number}(x)\n" for number in range(30))
LONG_FUNCTION = f"def f(x):\n{LONG_BODY}    return total\n"


@pytest.mark.parametrize(
    "remark",
    [
        "// ... rest unchanged",
        "// existing code ...",
        "# (the remaining methods are the same as before)",
        "/* ...other handlers... */",
        "<!-- rest of the page -->",
        "{/* Your existing JSX goes here */}",
        "-- implementation omitted for brevity",
        "# \u2026",
        "// ... resto del c\u00f3digo",
        "[... rest of file ...]",
        "// no changes below this line",
        "pass  # rest unchanged",
        "*(remaining sections unchanged)*",
        "_Rest of the document unchanged._",
        "Rest of the file remains unchanged.",
        "...rest of the code",
        "<<< unchanged >>>",
        '"...": "rest unchanged",',
        "{{!-- existing code unchanged --}}",
        "! rest of the file unchanged",
    ],
)
def test_a_placeholder_is_refused_by_every_way_of_writing(editor, ws, remark):
    short = LONG_FUNCTION.replace(LONG_BODY, f"    {remark}\n")
    check_refusal(editor, ws, "write", {"path": "f", "content": short}, LONG_FUNCTION, "stands for code")
    check_refusal(editor, ws, "edit", replacing((LONG_BODY, f"    {remark}\n")), LONG_FUNCTION, "stands for code")
    added = "*** Add File: f\n" + "".join("+" + line for line in short.splitlines(True))
    for patch in search_block(LONG_FUNCTION, short), enveloped(added), enveloped("*** Delete File: f\n" + added):
        check_refuses(editor, ws, LONG_FUNCTION, patch, "stands for code")


@pytest.mark.parametrize(
    "new",
    [
        "# Wait for the server...\nwait()",
        "# Leave the input unchanged\ntotal = sum(x)",
        "# The rest of the line is a comment\ntotal = parse(x)",
        "# Existing users keep their plan\ntotal = plan(x)",
        "# The steps were removed with the old API",
        "const { a,\n...rest } = x",
        "...",
        'print("rest of the file unchanged")',
        "unchanged,",
        "All other settings remain unchanged.",
        "return existing",
    ],
)
def test_a_real_comment_may_take_the_place_of_code(editor, ws, new):
    short = LONG_FUNCTION.replace(LONG_BODY, new + "\n")
    check_change(editor, ws, "write", {"path": "f", "content": short}, LONG_FUNCTION, short)
    check_change(editor, ws, "edit", replacing((LONG_BODY, new + "\n")), LONG_FUNCTION, short)


def test_dots_alone_are_a_placeholder_except_as_a_body(editor, ws):
    before = f"import os\n{LONG_FUNCTION}main()\n"
    check_refusal(editor, ws, "write", {"path": "f", "content": "import os\n...\nmain()\n"}, before, "stands for code")
    for before in LONG_FUNCTION, LONG_FUNCTION.replace(":\n", ":  # Abstract\n"):
        short = before.replace(LONG_BODY, "    ...\n")
        check_change(editor, ws, "write", {"path": "f", "content": short}, before, short, "where 30 lines")


def test_a_lone_comment_in_the_place_of_much_code_gets_a_warning(editor, ws):
    short = LONG_FUNCTION.replace(LONG_BODY, "    # Rest bleibt wie gehabt, siehe oben\n")
    check_change(editor, ws, "write", {"path": "f", "content": short}, LONG_FUNCTION, short, "where 30 lines")


def test_what_read_puts_around_a_file_is_not_written_into_it(editor, ws):
    plant(ws, {"f": LONG_FUNCTION})
    numbered, page = ok(editor, "read", path="f", lineNumbers=True), ok(editor, "read", path="f", limit=20)
    arrows = "".join(f"{row}\u2192{line}" for row, line in enumerate(LONG_FUNCTION.splitlines(True), 1))
    for content, reason in (numbered, "line numbers"), (arrows, "line numbers"), (page, "a note from read"):
        check_refusal(editor, ws, "write", {"path": "f", "content": content}, LONG_FUNCTION, reason)
    for table in "1\ta\n2\tb\n3\tc\n", "1: a\n2: b\n3: c\n":
        check_change(editor, ws, "write", {"path": "g", "content": table}, {"g": ABC}, {"f": LONG_FUNCTION, "g": table})


# === Near misses ===


@patch_cases(
    {
        "omitted": ("one\ntwo\nfour\nfive\n", [" two", "+three", " four"]),
        "added": ("two\nthree\nextra\nfour\n", [" three", "-extra", " four"]),
        "omitted-and-changed": ("one\nthree\nfour\n5\nsix\n", ["+two", " three", " four", "-5", "+five", " six"]),
        "omitted-run": ("one\ntwo\nsix\nseven\n", ["+three", "+four", "+five"]),
        "zero-width": ("two\nth\u200bree\n", ["-th<U+200B>ree", "+three", "? at column 3, the patch has U+200B"]),
        "look-alike": ("tw\u043e\nthree\n", ["-tw\u043e", "+two", "? at column 3, the patch has U+043E CYRILLIC"]),
        "indentation": ("two\n\tthree\n", ["-\tthree", "+three", "? at the indentation, the patch has 1 tab and"]),
    }
)
def test_a_near_miss_is_shown_as_a_diff_of_just_what_differs(editor, ws, row):
    plant(ws, {"f": SEVEN})
    quote, shown = row
    patches = in_every_format("".join("-" + line for line in quote.splitlines(True)) + "+x\n")
    reports = [refused(editor, "apply_patch", patch=patch) for patch in patches]
    for report in *reports, refused(editor, "edit", **replacing((quote, "x\n"))):
        assert "\n" + "\n".join(shown) in report
        assert re.findall("(?m)^[-+].*", report) == [line for line in shown if line[0] in "-+"]


def test_a_long_near_miss_shows_its_differences_and_little_else(editor, ws):
    lines = [f"{'word ' * 60}{number}\n" for number in range(3000)]
    plant(ws, {"f": "".join(lines)})
    quote = "".join(lines[100:2900]).replace(" 1500\n", " 15oo\n")
    report = refused(editor, "apply_patch", patch=search_block(quote, "x\n"))
    assert [line[-4:] for line in re.findall("(?m)^[-+].*", report)] == ["15oo", "1500"]
    assert "differs at line 1501" in report and len(report) < 3000


# === Hunk placement ===


TWICE = "def one():\n    x = 0\n    return x\ndef two():\n    x = 0\n    return x\n"
SECOND_CHANGED = "def one():\n    x = 0\n    return x\ndef two():\n    x = 2\n    return x\n"
X_TO_2 = "-    x = 0\n+    x = 2\n     return x\n"
LOAD_SAVE = (
    "def load(path):\n    file = open(path)\n    tries = 3\n\ndef save(path):\n    file = open(path)\n    tries = 5\n"
)
CLASSES = "class A:\n  def m():\n    pass\nclass B:\n  def k():\n    pass\n  def m():\n    pass\n"
CONFLICT = "<<<<<<< HEAD\nours\n=======\ntheirs\n>>>>>>> topic\n"
SEVEN = "one\ntwo\nthree\nfour\nfive\nsix\nseven\n"
SEVEN_BODY = " one\n two\n three\n-four\n+4\n five\n six\n seven\n"


def in_every_format(body):
    """One hunk as a numbered diff, a bare diff, an envelope and a block."""
    old, new = ("".join(line[1:] + "\n" for line in body.split("\n")[:-1] if line[0] != skip) for skip in "+-")
    header = "@@ -1,{} +1,{} @@\n".format(old.count("\n"), new.count("\n"))
    return udiff(header + body), udiff("@@\n" + body), chunked("@@\n" + body), search_block(old, new)


@patch_cases(
    {
        "clean": (Script(ABC), B_TO_X, Script(AXC)),
        "no-context": (ABC, "-b\n+x\n", AXC),
        "no-trailing-context": (ABC, " a\n+x\n", "a\nx\nb\nc\n"),
        "no-leading-context": (ABC, "+x\n c\n", "a\nb\nx\nc\n"),
        "everything-removed": (ABC, "-a\n-b\n-c\n", ""),
        "crlf": ("a\r\nb\r\nc\r\n", B_TO_X, "a\r\nx\r\nc\r\n"),
        "cr": ("a\rb\rc\r", B_TO_X, "a\rx\rc\r"),
        "added-after-an-unterminated-cr-line": ("a\rb", " b\n+c\n", "a\rb\rc"),
        "mixed-line-ends": ("z\nz\na\r\nb\r\nc\nz\n", B_TO_X, "z\nz\na\r\nx\r\nc\nz\n"),
        "bom": ("\ufeff" + ABC, "-a\n+x\n b\n", "\ufeffx\nb\nc\n"),
        "line-above-a-bom": ("\ufeff" + ABC, "+x\n a\n", "\ufeffx\n" + ABC),
        "latin-1-elsewhere": (b"\xe9\na\nb\nc\n", B_TO_X, b"\xe9\na\nx\nc\n"),
        "latin-1-quoted": (b"th\xe9\nb\n", " th\u00e9\n-b\n+caf\u00e9\n", b"th\xe9\ncaf\xe9\n"),
        "utf-16": (ABC.encode("utf-16"), B_TO_X, AXC.encode("utf-16")),
        "no-final-newline": (ABC[:-1], " b\n-c\n+x\n", "a\nb\nx"),
        "added-after-an-unterminated-line": (ABC[:-1], " c\n+d\n", "a\nb\nc\nd"),
        "added-after-an-unterminated-crlf-line": ("a\r\nb", " b\n+c\n", "a\r\nb\r\nc"),
        "unterminated-line-removed": (ABC[:-1], " b\n-c\n", "a\nb"),
        "trailing-space-in-the-file": ("a \nb\t\nc  \n", B_TO_X, "a \nx\nc  \n", "trailing spaces"),
        "trailing-space-in-the-patch": (ABC, " a \n-b \n+x\n c \n", AXC, "trailing spaces"),
        "trailing-space-removed": ("a\nb \nc\n", " a\n-b \n+b\n c\n", ABC),
        "smart-quotes": (
            "\u201ca\u201d \u2013\nb\n",
            ' "a" -\n-b\n+\u2018x\n',
            "\u201ca\u201d \u2013\n\u2018x\n",
            "quotes",
        ),
        "lost-indent": ("\tif a:\n\t\tb\n", " if a:\n-\tb\n+\tx\n+\n+y\n", "\tif a:\n\t\tx\n\n\ty\n", "indentation"),
        "gained-indent": ("a\n  b\n", "   a\n-    b\n+    x\n", "a\n  x\n", "indentation"),
        "skipped-blank": ("a\n\n \nb\nc\n", " a\n b\n-c\n+x\n", "a\n\n \nb\nx\n", "blank lines"),
        "misquoted-first-line": (SEVEN, SEVEN_BODY.replace("one", "uno"), SEVEN.replace("four", "4"), "kept line 1"),
        "misquoted-last-line": (SEVEN, SEVEN_BODY.replace("seven", "7"), SEVEN.replace("four", "4"), "kept line 7"),
        "no-break-indent": (
            "if a:\n  b\n",
            " if a:\n-\u00a0\u00a0b\n+\u00a0\u00a0x\n+\u00a0\u00a0y\n",
            "if a:\n  x\n  y\n",
        ),
        "blank-context-past-the-end": (ABC, " b\n-c\n+x\n \n", "a\nb\nx\n"),
        "exact-beats-loose": ("z\n  b\nb\n", "-b\n+x\n", "z\n  b\nx\n"),
        "elision-that-the-file-has": ("# ... rest\na\nb\n", " a\n-b\n+# ... rest\n", "# ... rest\na\n# ... rest\n"),
    }
)
def test_a_hunk_lands_alike_in_every_format(editor, ws, row):
    for patch in in_every_format(row[1]):
        check_applies(editor, ws, row[0], patch, *row[2:])


@patch_cases(
    {
        "stale": ("a\nB\nc\n", B_TO_X, "f: ", " 1: ", "line 2", "'b'", "'B'"),
        "stale-with-a-decoy": ("a\nB\nc\nz\nb\nc\n", B_TO_X, "not in the file"),
        "part-of-a-line": ("max = 1\n", "-x = 1\n+x = 2\n", "'max = 1'"),
        "ambiguous": ("z\n" + ABC * 2, B_TO_X, "ambiguous", "lines 2, 5"),
        "ambiguous-when-loose": ("z\n  b\n    b\n", "-b\n+x\n", "lines 2, 3"),
        "applied": (AXC, B_TO_X, "already applied"),
        "addition-applied": ("a\nx\nb\n", " a\n+x\n", "already applied"),
        "addition-above-applied": ("x\na\n", "+x\n a\n", "already applied"),
        "removal-applied": ("a\nc\n", " a\n-b\n c\n", "already applied"),
        "indenting-applied": ("  a\n  b\n", "-a\n-b\n+  a\n+  b\n", "has its new lines at line 1"),
        "wrapping-applied": ("try:\n  b\nend\n", "-b\n+try:\n+  b\n+end\n", "already applied"),
        "shifted-addition-applied": ("  a\n  x\n", " a\n+x\n", "already applied"),
        "addition-with-a-skipped-blank-applied": ("a\n\nb\nx\n", " a\n b\n+x\n", "already applied"),
        "uneven-indent": ("  a\n      b\n", " a\n-  b\n+  x\n", "not in the file"),
        "tabs-for-spaces": ("\ta\n\tb\n", "     a\n-    b\n+    x\n", "'\\ta'"),
        "misquoted-inner-line": (SEVEN, SEVEN_BODY.replace("two", "2"), "'two'"),
        "both-edges-misquoted": (SEVEN, SEVEN_BODY.replace("one", "1").replace("seven", "7"), "'one'"),
        "misquoted-edge-with-a-rival": (
            SEVEN + SEVEN.replace("one", "1").replace("four", "for"),
            SEVEN_BODY.replace("one", "1"),
            "not in",
        ),
        "misquoted-edge-of-little-context": (SEVEN, " 2\n three\n-four\n+4\n five\n six\n", "'two'"),
        "code-skipped": (SEVEN, " one\n-two\n+2\n six\n", "'three'"),
        "dots-for-code": (SEVEN, "-one\n+1\n ...\n-seven\n+7\n", "'...'"),
        "elision": (SEVEN, " one\n-two\n-three\n+// ... rest unchanged\n", "stands for code"),
        "elision-without-dots": (SEVEN, " one\n-two\n-three\n+# rest of the code unchanged\n", "stands for code"),
        "no-change": (ABC, " a\n b\n", "Nothing to change"),
    }
)
def test_a_hunk_is_refused_alike_in_every_format(editor, ws, row):
    for patch in in_every_format(row[1]):
        check_refuses(editor, ws, row[0], patch, *row[2:])


@patch_cases(
    {
        "stated-copy": (TWICE, udiff("@@ -5,2 +5,2 @@\n" + X_TO_2), SECOND_CHANGED),
        "wrong-line": (ABC, udiff("@@ -300,3 +300,3 @@\n" + B_TO_X), AXC, "not at the stated line"),
        "out-of-order": (ABC, udiff("@@ -3 +3 @@\n-c\n+y\n@@ -1 +1,2 @@\n-a\n+w\n+x\n"), "w\nx\nb\ny\n"),
        "agreed-offset": (
            TWICE,
            udiff("@@ -11 +11 @@\n-def one():\n+def uno():\n@@ -15,2 +15,2 @@\n" + X_TO_2),
            SECOND_CHANGED.replace("one", "uno"),
        ),
        "exact-diff-changes-line-ends": ("a\r\nb\r\n", udiff("@@ -1,2 +1,2 @@\n-a\r\n-b\r\n+a\n+b\n"), "a\nb\n"),
        "exact-diff-removes-a-bom": ("\ufeffa\n", udiff("@@ -1 +1 @@\n-\ufeffa\n+a\n"), "a\n"),
        "insertion-after-an-unterminated-line": ("a", udiff("@@ -1,0 +2 @@\n+b\n"), "a\nb"),
        "insertion-in-a-crlf-file": ("a\r\nc\r\n", udiff("@@ -1,0 +2 @@\n+b\n"), "a\r\nb\r\nc\r\n"),
        "anchor": (TWICE, chunked("@@ def two():\n" + X_TO_2), SECOND_CHANGED),
        "anchor-repeated-as-context": (TWICE, chunked("@@ def two():\n def two():\n" + X_TO_2), SECOND_CHANGED),
        "anchor-is-the-start-of-a-line": (TWICE, chunked("@@ def two\n" + X_TO_2), SECOND_CHANGED),
        "anchor-is-a-whole-name": (
            TWICE.replace("one", "two_more"),
            chunked("@@ def two\n" + X_TO_2),
            SECOND_CHANGED.replace("one", "two_more"),
        ),
        "anchor-is-the-function-above": (
            "def one():\n    pass\ndef two():\n    x = 0\n    return x\n",
            chunked("@@ def one():\n" + X_TO_2),
            "def one():\n    pass\ndef two():\n    x = 2\n    return x\n",
            "past the block",
        ),
        "anchor-is-a-branch-above": (
            "if a:\n    x = 1\nelse:\n    x = 0\n",
            chunked("@@ if a:\n-    x = 0\n+    x = 2\n"),
            "if a:\n    x = 1\nelse:\n    x = 2\n",
        ),
        "label-within-the-anchors-block": (
            "int f()\n{\n  go();\nout:\n  return 0;\n}\n",
            chunked("@@ int f()\n-  return 0;\n+  return 1;\n"),
            "int f()\n{\n  go();\nout:\n  return 1;\n}\n",
        ),
        "anchor-not-in-the-file": (ABC, chunked("@@ the middle\n" + B_TO_X), AXC, "anchor"),
        "stacked-anchors": (CLASSES, chunked("@@ class B:\n@@ def m():\n-    pass\n+    go\n"), CLASSES[:-5] + "go\n"),
        "anchored-insertion": (ABC, chunked("@@ a\n+x\n"), "a\nx\nb\nc\n"),
        "stacked-insertion": (CLASSES, chunked("@@ class B:\n@@ def m():\n+    go\n"), CLASSES[:-5] + "go\n    pass\n"),
        "anchored-insertion-at-an-unterminated-end": ("a", chunked("@@ a\n+x\n"), "a\nx"),
        "numbered-insertion-in-an-envelope": (ABC, chunked("@@ -1,0 +2 @@\n+x\n"), "a\nx\nb\nc\n"),
        "bare-insertion-appends": (ABC, chunked("@@\n+x\n@@\n+y\n"), ABC + "x\ny\n"),
        "two-appends-to-an-unterminated-crlf-file": ("a\r\nb", chunked("@@\n+x\n@@\n+y\n"), "a\r\nb\r\nx\r\ny"),
        "context-moves-the-cursor": (TWICE, chunked("@@\n def two():\n@@\n" + X_TO_2), SECOND_CHANGED),
        "order-places-both": (TWICE, chunked(f"@@\n{X_TO_2}@@\n{X_TO_2}"), TWICE.replace("0", "2")),
        "end-of-file": (TWICE, chunked(f"@@\n{X_TO_2}*** End of File\n"), SECOND_CHANGED),
        "spare-empty-line": (ABC, chunked("@@\n-c\n+x\n \n"), "a\nb\nx\n"),
        "block-restores-what-the-last-removed": (
            ABC,
            search_block("b\n", "x\n") + search_block("a\n", "a\nb\n"),
            "a\nb\nx\nc\n",
        ),
        "block-restores-above-what-the-last-removed": (
            ABC,
            search_block("a\n", "x\n") + search_block("b\n", "a\nb\n"),
            "x\n" + ABC,
        ),
        "hunk-adds-what-another-removes": (ABC, udiff("@@\n-b\n+x\n@@\n a\n+b\n"), "a\nb\nx\nc\n"),
        "chunk-adds-what-the-next-removes": (ABC, chunked("@@\n a\n+b\n@@\n-b\n+x\n"), "a\nb\nx\nc\n"),
        "exact-diff-of-a-cr-file": ("a\rb\r", udiff(f"@@ -1 +1 @@\n-a\rb\r\n{NO_EOL}+a\rx\r\n{NO_EOL}"), "a\rx\r"),
        "blocks-build-on-each-other": (ABC, search_block("b\n", "y\n") + search_block("a\ny\n", "a\nx\n"), AXC),
        "underline-in-the-new-side": (ABC, search_block("b\n", "Heading\n=======\n"), "a\nHeading\n=======\nc\n"),
        "underline-in-a-new-file": ({}, search_block("", "Heading\n=======\nb\n"), "Heading\n=======\nb\n"),
        "new-underlined-heading": (ABC, search_block("b\n", "Title\n=====\nb\n"), "a\nTitle\n=====\nb\nc\n"),
        "curly-throughout": (
            'f("a") -l\n',
            search_block("f(\u201ca\u201d) \u2013l\n", "g(\u201cb\u201d) \u2013x\n"),
            'g("b") -x\n',
            "typographic",
        ),
        "curly-in-context-alone": (
            "// it's\na\n",
            chunked(" // it\u2019s\n-a\n+It\u2019s\n"),
            "// it's\nIt\u2019s\n",
            "typographic",
        ),
        "curly-beside-plain": (
            "['a']\n",
            chunked("-[\u2018a\u2019]\n+['a', '\u2019']\n"),
            "['a', '\u2019']\n",
            "typographic",
        ),
        "a-long-string-within-the-anchors-block": (
            'def q():\n    s = """\nSELECT a\n"""\n    n = 1\n',
            chunked("@@ def q():\n-    n = 1\n+    n = 2\n"),
            'def q():\n    s = """\nSELECT a\n"""\n    n = 2\n',
        ),
        "anchor-is-a-decorator": (
            "@route(\n    1,\n)\ndef f():\n    n = 1\n",
            chunked("@@ @route(\n-    n = 1\n+    n = 2\n"),
            "@route(\n    1,\n)\ndef f():\n    n = 2\n",
        ),
        "underlined-heading": ("T\n=======\nb\n", search_block("T\n=======\nb\n", "x\n"), "x\n"),
        "heading-alone": ("T\n=======\nb\n", search_block("T\n=======\n", "U\n=======\n"), "U\n=======\nb\n"),
        "merge-conflict": (f"a\n{CONFLICT}c\n", search_block(CONFLICT, "x\n"), AXC),
        "two-merge-conflicts": (f"{CONFLICT}m\n{CONFLICT}", search_block(f"{CONFLICT}m\n{CONFLICT}", AXC), AXC),
        "one-block-for-each-match": (ABC * 3, search_block("b\n", "x\n") * 3, AXC * 3, "once for each"),
        "one-addition-for-each-match": ("b\nb\n", search_block("b\n", "b\nx\n") * 2, "b\nx\nb\nx\n"),
        "one-block-for-each-match-among-files": (
            {"f": ABC * 2, "g": ABC},
            "".join(search_block("b\n", "x\n", f"{name}\n") for name in "fgf"),
            {"f": AXC * 2, "g": AXC},
        ),
        "one-hunk-for-each-match": (ABC * 2, udiff(f"@@\n{B_TO_X}" * 2), AXC * 2),
        "other-place-claimed": (
            TWICE,
            udiff(f"@@\n{X_TO_2}@@\n def one():\n-    x = 0\n+    x = 1\n"),
            SECOND_CHANGED.replace("0", "1"),
            "no other hunk",
        ),
        "other-place-claimed-by-a-later-block": (
            TWICE,
            search_block("    x = 0\n", "    x = 2\n")
            + search_block("def one():\n    x = 0\n", "def one():\n    x = 1\n"),
            SECOND_CHANGED.replace("0", "1"),
        ),
        "stated-end-beats-a-twin": ("c\n\nc\n", udiff("@@ -3,2 +3,2 @@\n-c\n+x\n \n"), "c\n\nx\n", "past the end"),
        "idle-block": (ABC, search_block("gone\n", "gone\n") + search_block("b\n", "x\n"), AXC, "block 1: skipped"),
        "longer-underline": ("T\n==========\nb\n", search_block("T\n==========\nb\n", "x\n"), "x\n"),
    }
)
def test_numbers_anchors_and_order_choose_the_place(editor, ws, row):
    check_applies(editor, ws, *row)


@patch_cases(
    {
        "twin-of-an-applied-hunk": (SECOND_CHANGED, udiff("@@ -5,2 +5,2 @@\n" + X_TO_2), "already applied", "line 5"),
        "twin-after-an-anchor": ("top\n" + AXC + ABC, chunked("@@ top\n" + B_TO_X), "already applied"),
        "wrong-line-between-twins": (TWICE, udiff("@@ -4,2 +4,2 @@\n" + X_TO_2), "lines 2, 5"),
        "stated-copy-differs-in-space": (TWICE[:-1] + " \n", udiff("@@ -5,2 +5,2 @@\n" + X_TO_2), "ambiguous"),
        "insertion-past-the-end": (ABC, udiff("@@ -9,0 +10 @@\n+x\n"), "no context"),
        "insertion-without-a-number": (ABC, udiff("@@\n+x\n"), "no context"),
        "insertion-among-wrong-numbers": (SEVEN, udiff("@@ -3 +3 @@\n-one\n+1\n@@ -5,0 +6 @@\n+x\n"), "hunk 2"),
        "insertions-applied": (
            "a\nx\ny\nb\nc\n",
            udiff("@@ -1,0 +2,2 @@\n+x\n+y\n@@ -2,0 +5 @@\n+c\n"),
            "already applied",
        ),
        "insertion-applied": ("a\nx\nb\n", udiff("@@ -1,0 +2 @@\n+x\n"), "already applied"),
        "overlap": (ABC, udiff("@@\n a\n-b\n+x\n@@\n-b\n+y\n c\n"), "hunk 2", "overlaps hunk 1"),
        "same-hunk-twice": (ABC, udiff(f"@@\n{B_TO_X}@@\n{B_TO_X}"), "overlaps"),
        "same-insertion-twice": (ABC, chunked("@@ a\n+x\n") * 2, "already applied"),
        "applied-beside-another-hunk": (ABC, udiff("@@\n a\n+b\n@@\n-c\n+x\n"), "hunk 1", "already applied"),
        "anchor-twice": (CLASSES, chunked("@@ def m():\n+    go\n"), "lines 2, 7"),
        "anchor-twice-with-context": (CLASSES, chunked("@@ def m():\n-    pass\n+    go\n"), "lines 3, 8"),
        "insertion-at-a-missing-anchor": (ABC, chunked("@@ z\n+x\n"), "anchor 'z'"),
        "inner-anchor-missing": (CLASSES, chunked("@@ class B:\n@@ def m(self):\n-    pass\n+    go\n"), "hunk 1"),
        "outer-anchor-missing-and-two-places": (TWICE, chunked("@@ def three():\n" + X_TO_2), "lines 2, 5"),
        "misquoted-underline": (
            "T\n=========\n\nb\n",
            search_block("T\n========\n\nb\n", "T\n========\n\nx\n"),
            "+=========",
        ),
        "misquoted-underline-and-new-title": ("T\n-------\nb\n", search_block("T\n=======\nb\n", "x\n"), "+-------"),
        "stale-end-of-a-conflict": (ABC, search_block("b\n=======\nx\n>>>>>>> theirs\n", "x\n"), "not in the file"),
        "only-in-a-later-function": (
            LOAD_SAVE,
            chunked("@@ def load(path):\n-    tries = 5\n+    tries = 9\n"),
            "line 7, not in the block that the anchor 'def load(path):' opens",
        ),
        "a-later-function-has-the-misquote": (
            LOAD_SAVE,
            chunked("@@ def load\n     file = open(path)\n-    tries = 5\n+    tries = 9\n"),
            "not in the block",
        ),
        "only-in-a-later-function-with-braces": (
            "int f()\n{\n  return 3;\n}\nint g()\n{\n  return 5;\n}\n",
            chunked("@@ int f()\n-  return 5;\n+  return 9;\n"),
            "not in the block",
        ),
        "only-in-a-later-class": (
            CLASSES,
            chunked("@@ class A:\n@@ the method\n-  def k():\n+  def j():\n"),
            "not in the block",
        ),
        "only-before-the-anchor": (ABC, chunked("@@ c\n-a\n+x\n"), "line 1", "after the anchor"),
        "not-at-the-end": (ABC, chunked("@@\n-a\n+x\n*** End of File\n"), "end of the file"),
        "order-leaves-a-choice": (ABC * 3, chunked(f"@@\n{B_TO_X}@@\n{B_TO_X}"), "ambiguous"),
        "first-block-makes-a-twin": (
            ABC,
            search_block("a\n", "c\n") + search_block("c\n", "x\n"),
            "block 2",
            "lines 1, 3",
        ),
        "empty-search": (ABC, search_block("", "x\n"), "SEARCH part is empty", "To append", "'c'"),
        "too-few-blocks": (ABC * 3, search_block("b\n", "x\n") * 2, "ambiguous"),
        "stale-conflict": (CONFLICT, search_block(CONFLICT.replace("theirs", "yours"), "x\n"), "-yours\n+theirs"),
        "only-quoted-by-another-hunk": (
            TWICE,
            udiff(f"@@\n{X_TO_2}@@\n-def one():\n+def uno():\n     x = 0\n"),
            "ambiguous",
        ),
        "candidates-in-definitions": (
            {"f.py": TWICE},
            chunked(X_TO_2, "f.py"),
            "lines 2, 5",
            "line 2: in one\n  line 5: in two",
        ),
        "stale-below-an-underline": (
            "T\n=======\nb\n",
            search_block("T\n=======\nold\n", "T\n=======\nx\n"),
            "block 1",
        ),
        "divider-repeated-at-the-end": (ABC, search_block("b\n", "x = 1\ny = 2\n=======\n"), "======="),
    }
)
def test_a_hunk_with_no_sure_place_is_refused(editor, ws, row):
    check_refuses(editor, ws, *row)


@patch_cases(
    {
        "uneven-indent": ("if a:\n   b\n", " if a:\n-  b\n+    b\n"),
        "tabs-to-spaces": ("if a:\n\tb\n\tc\n", " if a:\n-  b\n-  c\n+    b\n+    c\n"),
        "indent-that-is-elsewhere": ("    b\nz\n      b\n", "-  b\n+    b\n"),
        "misquoted-deletion": (SEVEN, " one\n two\n three\n four\n-5\n"),
        "deletion-with-a-twin": ("a\nc\nz\n a\n b\n c\n", " a\n-b\n c\n"),
        "common-replacement": (
            "return None\nz\nreturn load(path, mode)\n",
            "-return load(path, modes)\n+return None\n",
        ),
    }
)
def test_a_change_that_is_still_to_be_made_is_never_called_applied(editor, ws, row):
    plant(ws, {"f": row[0]})
    for patch in in_every_format(row[1]):
        report = refused(editor, "apply_patch", patch=patch)
        assert "already" not in report and "Leave" not in report


def test_a_refusal_names_every_failing_hunk_and_shows_the_file(editor, ws):
    plant(ws, {"f": SEVEN, "g": ABC * 2})
    patch = udiff("@@\n-one\n+1\n@@\n three\n-for\n+4\n@@\n six\n-7\n") + udiff("@@\n" + B_TO_X, "g")
    report = refused(editor, "apply_patch", patch=patch + udiff("@@\n-a\n", "h"))
    assert re.findall(r"Failed to apply to (\w(?:: hunk \d)?)", report) == ["f: hunk 2", "f: hunk 3", "g: hunk 1", "h"]
    assert "starts at line 3 and differs at line 4:\n  the patch has: 'for'\n  the file has:  'four'\n" in report
    assert "\n three\n-for\n+four\n" in report
    assert report.endswith("Nothing was changed.")


# === Patch planning ===


def binary_diff(before, after, kind, payload):
    ids = [git(".", "hash-object", "--stdin", stdin=data).decode().strip() for data in (before, after)]
    packed = zlib.compress(payload)
    line = chr(ord("A") + len(packed) - 1) + base64.b85encode(packed, pad=True).decode()
    return f"diff --git a/f b/f\nindex {ids[0]}..{ids[1]} 100644\nGIT binary patch\n{kind} {len(payload)}\n{line}\n\n"


DELETE_ABC = "--- a/f\n+++ /dev/null\n@@ -1,3 +0,0 @@\n-a\n-b\n-c\n"


@patch_cases(
    {
        "four-operations": (
            {"f": ABC, "g": Script(ABC), "d/e/h": "h\n"},
            enveloped(
                f"*** Update File: f\n{B_TO_X}*** Update File: g\n*** Move to: n/g\n{B_TO_X}",
                "*** Add File: n/e/w\n+new\n*** Delete File: d/e/h\n",
            ),
            {"f": AXC, "n/g": Script(AXC), "n/e/w": "new\n"},
        ),
        "delete": (ABC, DELETE_ABC, {}),
        "delete-crlf": (ABC.replace("\n", "\r\n"), DELETE_ABC, {}),
        "folder-with-more-in-it-stays": ({"d/f": "", "d/e/": ""}, enveloped("*** Delete File: d/f\n"), {"d/e/": ""}),
        "move-without-a-chunk": (ABC, chunked("*** Move to: g\n"), {"g": ABC}),
        "move-onto-itself": (ABC, chunked("*** Move to: ./f\n" + B_TO_X), AXC),
        "move-onto-itself-through-a-link": (
            {"f": ABC, "d": Link(".")},
            chunked("*** Move to: d/f\n" + B_TO_X),
            {"f": AXC, "d": Link(".")},
        ),
        "move-into-a-folder-of-its-name": (ABC, chunked("*** Move to: f/f\n"), {"f/f": ABC}),
        "move-out-of-a-folder-of-its-name": ({"f/f": ABC}, chunked("*** Move to: f\n", "f/f"), ABC),
        "move-overwrites": ({"f": ABC, "g": "g\n"}, chunked("*** Move to: g\n"), {"g": ABC}, "overwrote"),
        "add-overwrites": (Script(ABC), enveloped("*** Add File: f\n+x\n"), Script("x\n"), "overwrote"),
        "one-path-twice": ({}, enveloped("*** Add File: f\n+a\n+b\n+c\n*** Update File: f\n" + B_TO_X), AXC),
        "one-path-in-two-spellings": (ABC, chunked("-a\n+x\n") + chunked("-c\n+y\n", "./f"), "x\nb\ny\n"),
        "two-sections-numbered-from-the-original": (
            "a\nb\nz\nb\n",
            udiff("@@ -1 +1,3 @@\n a\n+1\n+2\n") + udiff("@@ -3,2 +3,2 @@\n z\n-b\n+x\n"),
            "a\n1\n2\nb\nz\nx\n",
        ),
        "swap": ({"f": "1", "g": "2"}, rename_diff("f", "g") + rename_diff("g", "f"), {"f": "2", "g": "1"}),
        "chain": ({"f": "1", "g": "2"}, rename_diff("f", "g") + rename_diff("g", "h"), {"g": "1", "h": "2"}),
        "copy-reads-the-old-file": (ABC, ABC_DIFF + rename_diff("f", "g", "copy"), {"f": AXC, "g": ABC}),
        "edit-through-a-link": ({"f": Link("g"), "g": ABC}, ABC_DIFF, {"f": Link("g"), "g": AXC}),
        "link-and-its-target": (
            {"f": Link("g"), "g": ABC},
            chunked("-a\n+x\n") + chunked("-c\n+y\n", "g"),
            {"f": Link("g"), "g": "x\nb\ny\n"},
        ),
        "delete-takes-the-link": ({"f": Link("g"), "g": ABC}, enveloped("*** Delete File: f\n"), {"g": ABC}),
        "move-takes-the-link": ({"f": Link("../g")}, chunked("*** Move to: h\n"), {"h": Link("../g")}),
        "new-link": ({}, link_diff("f", "../nowhere"), Link("../nowhere")),
        "block-creates": ({}, search_block("", "a\n", "d/f\n") + search_block("a\n", "x\n", ""), {"d/f": "x\n"}),
        "python-stops-parsing": (
            {"f.py": "a\nb\n"},
            chunked("-b\n+b(\n", "f.py"),
            {"f.py": "a\nb(\n"},
            "f.py: warning",
            "line 2",
        ),
        "notebook-stops-parsing": (
            {"f.ipynb": f'{{\n"a": 1,\n"png": "{"x" * 2_000_000}"}}\n'},
            chunked('-"a": 1,\n+"a": 2\n', "f.ipynb"),
            {"f.ipynb": f'{{\n"a": 2\n"png": "{"x" * 2_000_000}"}}\n'},
            "f.ipynb: warning",
        ),
        "no-break-indent-alone": (ABC, chunked(" a\n+\u00a0\u00a0x\n"), "a\n\u00a0\u00a0x\nb\nc\n", "no-break spaces"),
        "json-stops-parsing": (
            {"f.json": "[\n1\n]\n"},
            chunked("-1\n+1 2\n", "f.json"),
            {"f.json": "[\n1 2\n]\n"},
            "f.json: warning",
            "line 2",
        ),
    }
)
def test_file_operations_give_the_whole_tree(editor, ws, row):
    check_applies(editor, ws, *row)


@patch_cases(
    {
        "second-file-fails": ({"f": ABC, "g": "z\n"}, ABC_DIFF + new_file_diff("d/n") + udiff("@@\n-b\n", "g"), "to g"),
        "update-of-a-missing-file": ({}, ABC_DIFF, "File f does not exist"),
        "delete-of-a-missing-file": ({}, enveloped("*** Delete File: f\n"), "File f does not exist"),
        "update-after-a-move": (ABC, chunked("*** Move to: g\n") + chunked(B_TO_X), "File f does not exist"),
        "made-from-a-subfolder": ({"src/f": ABC}, ABC_DIFF, "src/f", "another folder"),
        "made-from-the-folder-above": (ABC, udiff("@@\n" + B_TO_X, "project/f"), "There is f"),
        "diff-creates-over-a-file": (ABC, new_file_diff("f"), "already exists"),
        "diff-creates-twice": ("x\n", new_file_diff("f"), "already applied"),
        "diff-moves-onto-a-file": (TWO_ABC, rename_diff("f", "g.py"), "already exists"),
        "delete-of-other-content": (AXC, DELETE_ABC, "'x'"),
        "delete-of-more-content": (ABC + "d\n", DELETE_ABC, "more than the patch deletes"),
        "delete-of-an-empty-file-that-is-not": (ABC, "diff --git a/f b/f\ndeleted file mode 100644\n", "more than"),
        "removed-line-in-a-new-file": ({}, new_file_diff("f", "+a\n-b\n"), "must start with '+'"),
        "header-with-two-readings": ({"f": ABC, "new/f": ABC}, "--- old/f\n+++ new/f\n@@\n" + B_TO_X, "f or new/f"),
        "link-patch-on-a-file": (ABC, "diff --git a/f b/f\nindex 1234567..89abcde 120000\n" + ABC_DIFF, "link"),
        "move-of-a-link-onto-its-target": ({"f": Link("g"), "g": ABC}, chunked("*** Move to: g\n"), "link"),
        "file-and-folder-of-one-name": ({}, new_file_diff("d") + new_file_diff("d/f"), "d is a file"),
    }
)
def test_an_impossible_operation_changes_nothing(editor, ws, row):
    check_refuses(editor, ws, *row)


def test_a_binary_patch_is_checked_against_both_ids(editor, ws):
    old, new, delta = b"\0abc", b"bc\0!", bytes([4, 4, 0x91, 2, 2, 2, 0, 33])
    check_applies(editor, ws, old, binary_diff(old, new, "delta", delta), new)
    for before, kind, payload, reason in [
        (b"\0other", "literal", new, "not the one"),
        (new, "literal", new, "already applied"),
        (old, "literal", b"\0else", "does not give the file"),
        (old, "delta", delta[:-1], "damaged"),
        (old, "delta", delta + b"\0", "damaged"),
    ]:
        check_refuses(editor, ws, before, binary_diff(old, new, kind, payload), reason)
    check_refuses(editor, ws, old, binary_diff(old, new, "literal", new).replace("literal 4", "literal 3"), "damaged")


@pytest.mark.parametrize("tree", [{"src/f": ABC}, {"src/f": ABC, "src/src/g": "g\n"}], ids=["plain", "src-in-src"])
def test_a_git_diff_made_in_a_subfolder_applies_there(ws, tree):
    make_repo(ws, tree)
    write_tree(ws, {"src/new.txt": "new\n", "src/f": AXC})
    git(ws, "add", "-A")
    after = contents(ws)
    patches = [git(ws / "src", "diff", "--cached", *options) for options in ([], ["--relative"])]
    for patch in patches:
        git(ws, "reset", "-q", "--hard")
        git(ws, "clean", "-qf")
        assert cli("apply", stdin=patch, cwd=ws / "src").returncode == 0
        assert contents(ws) == after
    creations = "".join(f"diff --git a/{name} b/{name}\nnew file mode 100644\n" for name in ("src/n", "docs/n"))
    if len(tree) == 1:
        assert "docs/n is outside src/" in cli("apply", stdin=creations, cwd=ws / "src").stderr
        assert contents(ws) == after


def test_a_file_that_did_not_parse_before_gets_no_warning(editor, ws):
    plant(ws, {"f.py": "print 1\n", "f.json": "// comment\n1\n"})
    patch = chunked("-print 1\n+print 2\n", "f.py") + chunked("-1\n+2\n", "f.json")
    assert "warning" not in ok(editor, "apply_patch", patch=patch)


def test_without_a_backup_an_envelope_overwrites_nothing(editor, ws):
    arguments = {"repo_path": str(ws), "create_backup": False}
    overwrite = {"diff": enveloped("*** Add File: f\n+x\n"), **arguments}
    check_refusal(editor, ws, "codex_apply_patch", overwrite, ABC, "needs a backup")
    assert json.loads(ok(editor, "codex_apply_patch", diff=ABC_DIFF, **arguments))["backup_id"] is None
    assert (read_tree(ws), story()) == (planted(ws, {"f": AXC}), ["edit f"])


def test_a_patch_that_wants_no_backup_can_still_be_undone(ws, box):
    before = plant(ws, {"f": ABC})
    ok(box, "codex_apply_patch", diff=ABC_DIFF, repo_path=str(ws), create_backup=False)
    ok(box, "undo")
    assert read_tree(ws) == before


def test_an_accent_is_not_written_as_latin_1_among_words_of_another_alphabet(ws, editor):
    arguments = {"path": "f", "edits": [{"oldText": "name", "newText": "café"}]}
    check_refusal(editor, ws, "edit", arguments, "name = 'Привет'\n".encode("cp1251"), "two encodings")


@pytest.mark.parametrize(
    "before, old, new",
    [
        ("RETRIES=30\n", "RETRIES=3", "RETRIES=5"),
        ("django==4.2.11\n", "django==4.2.1", "django==4.2.2"),
        ("django==4.2.11\n", "django==4.2", "django==5.0"),
        ("width: 100px\n", "width: 10", "width: 20"),
        ("v = 1.5\n", "v = 1", "v = 2"),
        ("wait 0.5 s\n", "5 s", "7 s"),
    ],
)
def test_an_edit_does_not_cut_a_number(editor, ws, before, old, new):
    check_refusal(editor, ws, "edit", replacing((old, new)), before, "Quote the whole number")


@pytest.mark.parametrize(
    "before, old, new",
    [
        ("20230101", "2023", "2024"),
        ("## 3.1", "## 3.", "## 4."),
        ("vec3.1", "vec3", "pos"),
        ("t = 30.0", "t = 30", "t = 60"),
    ],
)
def test_a_quote_that_may_mean_part_of_a_number_gets_a_warning(editor, ws, before, old, new):
    check_change(editor, ws, "edit", replacing((old, new)), before, before.replace(old, new), "inside")


def test_a_file_that_is_added_anew_keeps_the_bytes_that_read_showed(editor, ws):
    comment = "# \u65e5\u672c".encode("shift_jis")
    plant(ws, {"f": comment + b"\nx = 1\n"})
    shown = ok(editor, "read", path="f").split("\n")[0]
    ok(editor, "apply_patch", patch=enveloped(f"*** Add File: f\n+{shown}\n+x = 2\n"))
    assert (ws / "f").read_bytes() == comment + b"\nx = 2\n"


def test_a_patch_makes_no_folder_named_after_the_scratch_variable(editor, ws):
    check_refuses(editor, ws, ABC, enveloped("*** Add File: $TMPDIR/r.py\n+x\n"), "use write or a command")


def test_a_git_diff_goes_to_the_file_that_it_was_made_from(ws, toolbox):
    make_repo(ws, {"src/a": ABC, "src/src/a": ABC + "d\n"})
    plant(ws, {"src/a": AXC})
    diff = git(ws, "diff").decode()
    git(ws, "checkout", ".")
    ok(box := toolbox(root=[ws / "src"]), "apply_patch", patch=diff)
    assert [(ws / path).read_text() for path in ("src/a", "src/src/a")] == [AXC, ABC + "d\n"]
    plant(ws, {"src/a": ABC, "src/src/a": ABC})
    assert "can mean src/a or a" in refused(box, "apply_patch", patch=diff)


def test_write_does_not_replace_a_file_that_it_was_asked_to_append_to(editor, ws):
    for more in {"append": True}, {"mode": "append"}:
        check_refusal(editor, ws, "write", {"path": "f", "content": "x\n", **more}, ABC, "cannot append")


def test_blocks_in_one_patch_do_what_they_do_one_by_one():
    class OneFile:
        locate = staticmethod(lambda path, **_: path)

        def __init__(self, data):
            self.read = lambda _: codex.Blob(data, 0o100644)

    def run(data, patch):
        planner = codex.Planner(OneFile(data), 0o755)
        codex.plan_patch(planner, patch)
        return None if planner.problems else planner.read("f").data

    rng, applied = random.Random(2), 0
    words = [*"abcdefghijklmnop", "", " a", "b "]
    for _ in range(1500):
        start = data = ("\n".join(rng.choices(words, k=10)) + rng.choice(["\n", "z"])).encode()
        patch = ""
        while data and patch.count("SEARCH") < 4:
            lines = rng.choice([start, data, data]).decode().splitlines()
            at = rng.randrange(len(lines))
            old, new = lines[at : at + rng.randint(1, 3)], rng.choices(words, k=rng.randint(0, 3))
            block = search_block(*("".join(line + "\n" for line in side) for side in (old, new)))
            patch, data = patch + block, run(data, block)
        assert run(start, patch) == data, (start, patch)
        applied += data is not None
    assert applied > 100


YAML_JOB = "build:\n  image: gcc\n  script: make test\n"
TWO_IMPORTS, THREE_IMPORTS = "import a\nimport b\n", "import a\nimport b\nimport c\n"
B_TO_C, A_GAINS_B = ("import b", "import c"), ("import a", "import a\nimport b")
MARGIN_ADVICE = "leaves some of that out"


def replacing(*pairs, **options):
    return {"path": "f", "edits": [{"oldText": old, "newText": new} for old, new in pairs], **options}


@patch_cases(
    {
        "part-of-a-line": (replacing(("= 1", "= 2")), Script("x = 1\n"), Script("x = 2\n"), "(+1 -1)"),
        "against-the-original": (replacing(("b", "a"), ("a", "b")), ABC, "b\na\nc\n"),
        "everywhere": (replacing(("x", "y"), replaceAll=True), "x x\nx\n", "y y\ny\n"),
        "backslashes": (replacing(("a.*", "\\1\\n$&")), "ab a.*\n", "ab \\1\\n$&\n"),
        "crlf": (replacing(("a\nb", "x\ny\nz")), "a\r\nb\r\nc\r\n", "x\r\ny\r\nz\r\nc\r\n"),
        "crlf-from-a-line-end": (replacing(("\nb", "")), "a\r\nb\r\nc\r\n", "a\r\nc\r\n"),
        "mixed-line-ends": (replacing(("a\nb\nc", "a\nx\nc")), "a\r\nb\r\nc\nd\ne\nf\n", "a\r\nx\r\nc\nd\ne\nf\n"),
        "bom": (replacing(("a", "x")), "\ufeffa\n", "\ufeffx\n"),
        "utf-16": (replacing(("b", "\u00e9")), "a\r\nb".encode("utf-16"), "a\r\n\u00e9".encode("utf-16")),
        "latin-1": (replacing(("th\u00e9", "caf\u00e9")), b"th\xe9 \xff\n", b"caf\xe9 \xff\n"),
        "smart-quotes": (replacing(('"a" b', '"a" x')), "\u201ca\u201d b\n", "\u201ca\u201d x\n", "quotes"),
        "smart-quotes-between-changes": (
            replacing(('a\n"b"\nc', 'x\n"b"\ny')),
            "a\n\u201cb\u201d\nc\n",
            "x\n\u201cb\u201d\ny\n",
        ),
        "trailing-space": (replacing(("a\nb\n", "a\nx\n")), "a \nb \nc\n", "a \nx\nc\n", "trailing"),
        "lost-indent": (replacing(("a\nb", "a\nx\ny")), "  a\n  b", "  a\n  x\n  y", "indentation"),
        "loose-removal": (replacing(("b\nc\n", "")), "a\n  b\n  c\nd\n", "a\nd\n"),
        "no-indent-on-the-first-line": (replacing(("a", "a\n    b")), "    a\n", "    a\n    b\n"),
        "new-block-below": (replacing(("a", "a\n\ndef g():\n  b")), "  a\n", "  a\n\ndef g():\n  b\n"),
        "new-key-at-the-margin": (
            replacing(("  image: gcc", "  image: gcc\ntest:")),
            YAML_JOB,
            YAML_JOB.replace("gcc", "gcc\ntest:"),
        ),
        "new-key-in-the-block": (
            replacing(("image: gcc", "image: gcc\n  tag: a")),
            YAML_JOB,
            YAML_JOB.replace("gcc", "gcc\n  tag: a"),
        ),
        "new-key-after-part-of-a-line": (
            replacing(("gcc", "gcc\ntest:")),
            YAML_JOB,
            YAML_JOB.replace("gcc", "gcc\ntest:"),
        ),
        "block-closed-at-the-margin": (replacing(("a();", "a();\n}")), "{\n  a();\n", "{\n  a();\n}\n"),
        "result-that-another-edit-removes": (replacing(B_TO_C, A_GAINS_B), TWO_IMPORTS, THREE_IMPORTS),
        "result-that-a-later-edit-removes": (replacing(A_GAINS_B, B_TO_C), TWO_IMPORTS, THREE_IMPORTS),
        "result-above-that-another-edit-removes": (replacing(("a", "z"), ("b", "a\nb")), ABC, "z\n" + ABC),
        "loose-result-that-another-edit-removes": (
            replacing(B_TO_C, ("import a ", "import a\nimport b")),
            TWO_IMPORTS,
            THREE_IMPORTS,
        ),
        "cr": (replacing(("b", "x\ny")), "a\rb\rc\r", "a\rx\ry\rc\r"),
        "cr-across-lines": (replacing(("a\nb\n", "x\n")), "a\rb\rc", "x\rc"),
        "cr-quoted": (replacing(("a\rb", "a\rx\ry")), "a\rb\rc\r", "a\rx\ry\rc\r"),
        "cr-quoted-and-lf-given": (replacing(("b\r", "x\ny\n")), "a\rb\rc\r", "a\rx\ry\rc\r"),
        "lf-quoted-and-cr-given": (replacing(("a\nb", "x\ry")), "a\rb\rc\r", "x\ry\rc\r"),
        "cr-in-utf-16": (replacing(("b", "x\ny")), "a\rb\r".encode("utf-16"), "a\rx\ry\r".encode("utf-16")),
        "cr-within-a-line": (replacing(("c", "x\ny")), "a\rb\nc\n", "a\rb\nx\ny\n"),
        "start-of-the-result": (replacing(("x = 1", "x = 1\ny = 2")), "x = 1\ny = 25\n", "x = 1\ny = 2\ny = 25\n"),
        "everywhere-but-where-done": (
            replacing(("f(", "m.f("), replaceAll=True),
            "f() m.f()\n",
            "m.f() m.f()\n",
            "left 1",
        ),
        "everywhere-escaped": (replacing(('"', '\\"'), replaceAll=True), '" \\"\n', '\\" \\\\"\n'),
        "everywhere-doubled": (replacing(("  ", "    "), replaceAll=True), "  a\n    b\n", "    a\n        b\n"),
        "inside-a-word": (replacing(("x = 1", "y = 1")), "max = 1\n", "may = 1\n", "inside 'max'"),
        "once-for-each-match": (replacing(("b", "x"), ("b", "x")), ABC * 2, AXC * 2),
        "other-place-claimed": (replacing(("b", "x"), ("z\nb", "z\ny")), "b\nz\nb\n", "x\nz\ny\n"),
        "other-place-claimed-loosely": (replacing(("b ", "x"), ("z\nb", "z\ny")), "b\nz\nb\n", "x\nz\ny\n"),
        "other-place-added-to": (replacing(("b", "x"), ("z\nb", "z\nb2")), "b\nz\nb\n", "x\nz\nb2\n"),
        "result-but-for-spaces": (replacing(("a", "a  \nb")), "a\nb\n", "a  \nb\nb\n"),
        "idle-edit": (replacing(("gone", "gone"), ("b", "x")), ABC, AXC, "edit 1: skipped"),
        "no-break-indent": (replacing(("\u00a0\u00a0b", "\u00a0\u00a0x\n\u00a0\u00a0y")), "  b\n", "  x\n  y\n"),
        "loose-in-an-unterminated-crlf-file": (replacing(("a\nb", "a\nx")), " a\r\n b", " a\r\n x"),
    }
)
def test_edit_replaces_text_and_keeps_every_other_byte(editor, ws, row):
    check_change(editor, ws, "edit", *row)


@patch_cases(
    {
        "twice": (replacing(("b", "x")), ABC * 2, "edit 1", "lines 2, 5", "replaceAll"),
        "overlapping-itself": (replacing(("aa", "x")), "aaa\n", "ambiguous"),
        "twice-when-loose": (replacing(("a\nb", "x")), "  a\n  b\n\ta\n\tb\n", "lines 1, 3"),
        "second-is-stale": (replacing(("one", "1"), ("three\nfor", "4")), SEVEN, "edit 2", "line 4", "'four'"),
        "overlap": (replacing(("a\nb", "x"), ("b\nc", "y")), ABC, "overlaps edit 1"),
        "applied": (replacing(("a\nb\nc", "a\nx\nc")), AXC, "already applied"),
        "elision": (replacing(("two\nthree\nfour", "2\n// ... rest unchanged")), SEVEN, "stands for code"),
        "empty-old-text": (replacing(("", "x")), ABC, "oldText is empty", "To append"),
        "applied-on-an-unended-line": (replacing(("a\n", "a\nb\n")), "a\nb", "already applied"),
        "applied-with-a-last-space": (replacing(("a", "a b ")), "a b \n", "already applied"),
        "among-very-many": (replacing(("a", "x")), "a\n" * 1500, "lines 1, 2", "and 1492 more"),
        "sent-twice": (replacing(("retries = 3", "retries = 30")), "retries = 30\n", "already applied"),
        "addition-sent-twice": (replacing(("    a", "    a\n    b")), "    a\r\n    b\r\n", "already applied"),
        "short-addition-sent-twice": (replacing(("  a", "  a\n  b")), "    a\r\n    b\r\n", MARGIN_ADVICE),
        "applied-beside-another-edit": (
            replacing(A_GAINS_B, ("import c", "import d")),
            THREE_IMPORTS,
            "edit 1",
            "already applied",
        ),
        "wrapping-sent-twice": (replacing(("    a", "    if b:\n      a")), "    if b:\n      a\n", "already applied"),
        "short-wrapping-sent-twice": (replacing(("  a", "  if b:\n    a")), "    if b:\n      a\n", MARGIN_ADVICE),
        "indenting-sent-twice": (replacing(("  a", "    a")), "    a\n", "4 spaces"),
        "part-of-a-number": (replacing(("retries = 3", "retries = 5")), "retries = 30\n", "'30'"),
        "key-with-two-meanings": (
            replacing(("image: gcc", "image: gcc\ntest:")),
            YAML_JOB,
            "line 2",
            "2 spaces",
            MARGIN_ADVICE,
        ),
        "short-indent": (
            replacing(("    n += row", "    n += row\n    print(n)")),
            "        n += row\n",
            "8 spaces",
            MARGIN_ADVICE,
        ),
        "no-indent-amid-a-block": (replacing(("a", "a\nb")), "  a\n  c\n", MARGIN_ADVICE),
        "no-tab-amid-a-recipe": (replacing(("cc x", "cc x\ntest:")), "all:\n\tcc x\n\tcc y\n", MARGIN_ADVICE),
        "no-indent-and-a-line-above": (replacing(("def f():", "@d\ndef f():")), "  def f():\n", MARGIN_ADVICE),
        "no-indent-at-one-of-all-places": (
            replacing(("a", "a\nb"), replaceAll=True),
            "a\n  a\n",
            "line 2",
            MARGIN_ADVICE,
        ),
        "line-removed-without-its-indent": (replacing(("  a\n", "")), "    a\n    b\n", MARGIN_ADVICE),
        "no-indent-at-the-end-of-a-block": (replacing(("a", "a\nb")), "  a\nc\n", MARGIN_ADVICE),
        "no-indent-before-a-name-like-end": (replacing(("a", "a\nend_time = 1")), "  a\nc\n", MARGIN_ADVICE),
        "no-indent-before-a-keyword-as-a-name": (replacing(("a", "a\ndone = 1")), "  a\nc\n", MARGIN_ADVICE),
        "no-indent-below-a-comment": (replacing(("a", "a\n# b\nb")), "  a\nc\n", MARGIN_ADVICE),
        "line-moved-up-into-an-indent": (replacing(("  a\n  b", "  b")), "    a\n  b\n", MARGIN_ADVICE),
        "second-byte-in-what-reads-as-latin-1": (replacing(("\\", "/")), "\u8a31\n".encode("big5"), "encoding"),
        "second-byte-of-a-character": (replacing(("\\", "/")), SHIFT_JIS, "not in the file"),
        "no-edits": (replacing(), ABC, "edits is empty"),
        "no-change": (replacing(("a", "a")), ABC, "Nothing to change"),
        "missing-file": (replacing(("a", "x")), {}, "does not exist"),
        "half-a-character": (replacing(("a", "\ud83d")), ABC, "surrogate"),
    }
)
def test_edit_refuses_without_changing_anything(editor, ws, row):
    check_refusal(editor, ws, "edit", *row)


@patch_cases(
    {
        "new-folders": ("d/e/f", "x", {}, {"d/e/f": "x"}, "wrote 1 bytes"),
        "empty": ("f", "", {}, ""),
        "keeps-the-mode": ("f", AXC, Script(ABC), Script(AXC)),
        "keeps-bom-and-line-ends": ("f", "x\ny\n", "\ufeffa\r\n", "\ufeffx\r\ny\r\n"),
        "keeps-cr": ("f", "x\ny\n", "a\rb\r", "x\ry\r"),
        "keeps-utf-16": ("f", "x\n", "a\n".encode("utf-16"), "x\n".encode("utf-16")),
        "through-a-link": ("f", "x", {"f": Link("g"), "g": ""}, {"f": Link("g"), "g": "x"}),
        "warns": ("f.py", "a\n)\n", {}, {"f.py": "a\n)\n"}, "does not parse", "line 2"),
    }
)
def test_write_replaces_a_file_in_its_own_style(editor, ws, row):
    check_change(editor, ws, "write", {"path": row[0], "content": row[1]}, *row[2:])


TREE_NAMES = ["a", "b", "c.txt", "x y", "caf\u00e9", 'q"\\', "t\tb", "-- d", "b b"]
TREE_LINES = [
    *(
        b"",
        b"",
        b"}",
        b"}",
        b"    return x",
        b"-- x",
        b"++ y",
        b"- ",
        b"@@ -1 +1 @@",
        b"\\ z",
        b"```",
        b"=======",
        b" ",
    ),
    *(b"*** End Patch", b"<<<<<<< SEARCH", b"diff --git a/a b/a", b"\xe9", b"\xc3\xa9", b"\f"),
]


def random_lines(rng, most):
    return [rng.choice([rng.choice(TREE_LINES), b"line %d" % rng.randrange(999)]) for _ in range(rng.randint(0, most))]


def random_content(rng, old=None):
    """New content for a file, or an edit of `old`. An edit keeps its kind, so that git finds renames and deltas."""
    if isinstance(old, Link) or (old is None and rng.random() < 0.15):
        return Link(rng.choice(["a", "b/a", "../up", "no where"]))
    if old is None:
        text = rng.choice([b"\n", b"\n", b"\r\n"]).join([*random_lines(rng, 30), rng.choice([b"", b"", b"end"])])
        return rng.choice([text, text, text, b"\xef\xbb\xbf" + text, b"", b"\0" + rng.randbytes(2000)])
    lines = old.split(b"\n")
    for _ in range(rng.randint(1, 3)):
        at = rng.randint(old.startswith(b"\xef"), len(lines))
        lines[at : at + rng.randint(0, 2)] = random_lines(rng, 2)
    return b"\n".join(lines)


def random_successor(rng, files):
    """A tree {path: (content, executable)} after some edits, moves, copies, mode changes and changes of type."""
    files = dict(files)
    for _ in range(rng.randint(2, 7)):
        action = rng.choice(
            ["add", "add", "edit", "edit", "move", "copy", "mode", "replace", "delete"] if files else ["add"]
        )
        old = rng.choice(sorted(files) or [""])
        path = (
            "/".join(rng.choices(TREE_NAMES, k=rng.choice([1, 1, 2, 3]))) if action in ("add", "move", "copy") else old
        )
        content, executable = (random_content(rng), rng.random() < 0.2) if action in ("add", "replace") else files[old]
        if action == "edit" or (action in ("move", "copy") and rng.random() < 0.5):
            content = random_content(rng, content)
        if action in ("move", "delete"):
            del files[old]
        if action != "delete":
            files = {p: v for p, v in files.items() if not (p.startswith(path + "/") or path.startswith(p + "/"))}
            files[path] = content, executable != (action == "mode")
    return files


def check_out(root, files):
    for path in root.iterdir():
        if path.name != ".git":
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    plant(root, {path: content for path, (content, _) in files.items()})
    for path, (content, executable) in files.items():
        if executable and not isinstance(content, Link):
            (root / path).chmod((root / path).stat().st_mode | ((root / path).stat().st_mode & 0o444) >> 2)
    return read_tree(root)


def random_history(repo, seed, length):
    """Commit random trees. Gives each as `read_tree` sees it, starting with the empty one."""
    rng, files, trees = random.Random(seed), {}, [{}]
    repo.mkdir()
    make_repo(repo, {})
    while len(trees) <= length:
        files = random_successor(rng, files)
        if (tree := check_out(repo, files)) != trees[-1]:
            trees.append(tree)
            git(repo, "add", "-A")
            git(repo, "commit", "-qm", f"Step {len(trees)}\n\n- a list\n+plus\n")
    return trees


def apply_bytes(box, patch):
    return transact(box, lambda planner: codex.plan_patch(planner, codex.decode_saved(patch)))


@pytest.mark.parametrize("seed", range(3))
def test_gits_diffs_of_random_trees_give_gits_trees_and_roll_back(editor, ws, seed):
    repo = ws.with_name("repo")
    trees = random_history(repo, seed, 20)
    for step in range(1, len(trees)):
        commits = f"HEAD~{len(trees) - step}", f"HEAD~{len(trees) - step - 1}"
        for options in "--no-renames", "-U0 -M30", "-U1 --no-prefix", "-C --find-copies-harder":
            patch = git(repo, "diff", "--binary", *options.split(), *commits)
            backup_id = apply_bytes(editor, patch).backup_id
            assert read_tree(ws) == trees[step], patch
            redo = roll_back(editor, backup_id)
            assert read_tree(ws) == trees[step - 1], patch
        roll_back(editor, redo)
        assert read_tree(ws) == trees[step]


@pytest.mark.parametrize("seed", range(3))
def test_a_series_of_random_commits_applies_as_one_change(editor, ws, seed):
    repo = ws.with_name("repo")
    trees = random_history(repo, f"series {seed}", 10)
    apply_bytes(editor, git(repo, "format-patch", "--stdout", "HEAD~10..HEAD~6"))
    for command in "format-patch --stdout -C --cover-letter", "log --reverse --patch --binary":
        assert read_tree(ws) == trees[4]
        apply_bytes(editor, git(repo, *command.split(), "HEAD~6..HEAD"))
        assert read_tree(ws) == trees[-1]
        roll_back(editor)


@pytest.mark.parametrize("seed", range(3))
def test_recursive_diffs_of_random_trees_apply(editor, ws, seed):
    need(shutil.which("diff"), "diff")
    rng, files, new = random.Random(seed), {}, ws.with_name("new")
    new.mkdir()
    for _ in range(15):
        # This format has no modes, links, binary data or empty files, and cannot turn a file into a folder.
        texts = {path: data for path, (data, _) in random_successor(rng, files).items() if isinstance(data, bytes)}
        texts = {path: data for path, data in texts.items() if data and b"\0" not in data and not (ws / path).is_dir()}
        files = {p: (data, False) for p, data in texts.items() if files.keys().isdisjoint(codex.parents(p))}
        expected = check_out(new, files)
        options = {"cwd": ws.parent, "capture_output": True, "env": {**os.environ, "TZ": "XYZ+3:30"}}
        if patch := subprocess.run(["diff", "-ruN", "ws", "new"], **options).stdout:
            apply_bytes(editor, patch)
        assert read_tree(ws) == expected, patch


def test_git_applies_the_diffs_that_we_print(editor, ws):
    rng, files, copy = random.Random(3), {}, ws.with_name("copy")
    copy.mkdir()
    for _ in range(30):
        before = check_out(ws, files)
        files = {path: entry for path, entry in random_successor(rng, files).items() if "\\x00" not in repr(entry)}
        after = check_out(copy, files)
        diffs = [rendered(path, before.get(path), after.get(path)) for path in sorted({*before, *after})]
        if patch := codex.to_bytes("".join(diffs)):
            git(ws, "apply", stdin=patch)
        assert read_tree(ws) == after, patch


def test_a_mutated_patch_applies_or_is_refused_and_never_crashes(editor, ws):
    before = plant(ws, {"f": SEVEN, "g": "a\r\nb", "h": b"\0abc", "l": Link("f")})
    samples = [
        *in_every_format(SEVEN_BODY),
        f"{MAIL_HEAD}\n---\n{rename_diff('g', 'd/g')}{link_diff('m', 'f')}-- \n2.39.5\n",
        "```diff\n" + udiff(f"@@ -2 +2,2 @@\n-b\n{NO_EOL}+x\n+y\n", "g") + new_file_diff('"n\\303"') + "```\n",
        binary_diff(b"\0abc", b"bc\0!", "delta", bytes([4, 4, 0x91, 2, 2, 2, 0, 33])).replace("/f", "/h"),
        enveloped(
            "*** Update File: l\n*** Move to: d/l\n*** Add File: n\n+n\n",
            "*** Update File: g\n@@ a\n+x\n*** End of File\n",
        ),
        search_block("a\n=======\n", "b\n", "g\n```\n") + "```\n" + search_block("", "x\n", "n\n"),
    ]
    rng, pool, outcomes = random.Random(4), "".join(samples).splitlines(True), set()
    for _ in range(1500):
        lines = rng.choice(samples).splitlines(True)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(lines))
            cut, noise = rng.randint(0, len(lines[at])), rng.choice('\0\r\n\t\x1b "\\/+-@09\u00e9\udcff\u0663\ufeff')
            mutations = ["", lines[at] * 2, rng.choice(pool), lines[at][:cut] + "\n", lines[at][cut:]]
            lines[at] = rng.choice([*mutations, lines[at][:cut] + noise + lines[at][cut:]])
        patch = "".join(lines)[: rng.choice([None, None, rng.randrange(400)])]
        result = editor.call("apply_patch", {"patch": patch})
        if not result.is_error:
            roll_back(editor)
            shutil.rmtree(store_of(editor))
        assert read_tree(ws) == before, patch
        outcomes.add(result.is_error)
    assert outcomes == {True, False}


def test_a_patch_in_utf_16_without_its_mark_is_refused_with_that_cause(ws):
    before = plant(ws, {"f": ABC})
    done = cli("apply", stdin=udiff("@@\n" + B_TO_X).encode("utf-16-le"))
    assert done.returncode == 1 and "UTF-16 without its byte order mark" in done.stderr and read_tree(ws) == before


def test_write_adds_the_mark_that_its_encoding_names(editor, ws):
    write_tree(ws, {"f": "a\r\n"})
    ok(editor, "write", path="f", content="b\n", encoding="utf-8-sig")
    assert (ws / "f").read_bytes() == b"\xef\xbb\xbfb\r\n"


@pytest.mark.parametrize("body", ["pass  # unchanged", "...  # same as before"])
def test_an_empty_body_does_not_hide_a_placeholder(editor, ws, body):
    write_tree(ws, {"f": "def f():\n    a = 1\n    b = 2\n    c = 3\n"})
    assert "stands for code" in refused(editor, "write", path="f", content=f"def f():\n    {body}\n")
    ok(editor, "write", path="f", content="def f():\n    pass  # Subclasses override this.\n")


@pytest.mark.parametrize(
    "anchors, text",
    [
        (
            ["class B:", "def run(self):"],
            "class B:\n def run(self, job):\n  x = 2\nclass C:\n def run(self):\n  x = 1\n",
        ),
        (["dev:"], "dev:\n  x = 2\nprod:\n  x = 1\n"),
        (["[dev]"], "[dev]\n  x = 2\n\n[prod]\n  x = 1\n"),
        (["## Dev"], "## Dev\n### More\n  x = 2\n## Prod\n  x = 1\n"),
    ],
)
def test_a_stale_hunk_does_not_leave_the_part_that_its_anchor_names(editor, ws, anchors, text):
    write_tree(ws, {"f": text})
    lines = ["*** Begin Patch", "*** Update File: f", *(f"@@ {anchor}" for anchor in anchors)]
    patch = "\n".join([*lines, "-  x = 1", "+  x = 5", "*** End Patch"])
    assert "not in the block" in refused(editor, "apply_patch", patch=patch)
    ok(editor, "apply_patch", patch=patch.replace("x = 1", "x = 2"))
    assert (ws / "f").read_text() == text.replace("x = 2", "x = 5")


@pytest.mark.parametrize("lead", ["**File:** {}", "1. {}", "{} (new file)", "New file: {}", "Create {}", "```py:{}"])
def test_words_around_a_blocks_path_make_no_file_of_that_name(editor, ws, lead):
    block = "<<<<<<< SEARCH\n=======\nx\n>>>>>>> REPLACE\n" + "```\n" * lead.startswith("`")
    ok(editor, "apply_patch", patch=f"{lead.format('src/new.py')}\n{block}")
    assert read_tree(ws) == planted(ws, {"src/new.py": "x\n"})


def test_a_file_whose_name_starts_like_a_list_keeps_it(editor, ws):
    write_tree(ws, {"1. a.md": "a\n", "a.md": "a\n"})
    ok(editor, "apply_patch", patch="1. a.md\n<<<<<<< SEARCH\na\n=======\nb\n>>>>>>> REPLACE\n")
    assert read_tree(ws) == planted(ws, {"1. a.md": "b\n", "a.md": "a\n"})


@pytest.mark.parametrize(
    "prose", ["### b.py\n\nChange this:", "Now b.py needs the same change.", "See web/a.py for it."]
)
@pytest.mark.parametrize(
    "first, second",
    [
        ("api/a.py\n<<<<<<< SEARCH\nx\n=======\ny\n>>>>>>> REPLACE", "<<<<<<< SEARCH\no\n=======\np\n>>>>>>> REPLACE"),
        ("```\n--- a/api/a.py\n+++ b/api/a.py\n@@\n-x\n+y\n```", "```\n@@\n-o\n+p\n```"),
    ],
)
def test_a_change_without_a_path_does_not_fall_to_the_wrong_file(editor, ws, prose, first, second):
    write_tree(ws, {"api/a.py": "o\nx\n", "api/b.py": "o\n", "web/a.py": "o\n"})
    patch = f"{first}\n\n{prose}\n\n{second}\n"
    assert "no path of its own" in refused(editor, "apply_patch", patch=patch)
    write_tree(ws, {"api/b.py": "", "web/a.py": ""})
    ok(editor, "apply_patch", patch=patch)
    assert (ws / "api/a.py").read_text() == "p\ny\n"


def test_a_quote_with_too_many_places_is_refused_with_the_limit(editor, ws):
    write_tree(ws, {"f": "," * (codex.MAX_OCCURRENCES + 1)})
    text = refused(editor, "edit", path="f", edits=[{"oldText": ",", "newText": ";"}], replaceAll=True)
    assert "over 1,000,000 times" in text and ";" not in (ws / "f").read_text()


def test_edit_gives_the_numbers_of_the_changed_lines(editor, ws):
    plant(ws, {"f": SEVEN})
    edits = replacing(("one\n", "1\n1b\n"), ("three\nfour\n", "three\n"), ("six\nseven", "six\n7"))
    assert "(+3 -3).\nChanged lines: 1-2, removed after 4, 7.\n" in ok(editor, "edit", **edits)


@pytest.mark.parametrize(
    ("encoding", "old", "new"),
    [
        ("shift_jis", "\u8868\u793a", "\u65e5\u672c\u8a9e"),
        ("cp1252", "\u201ccaf\u00e9\u201d", "5 \u20ac"),
        ("GB18030", "\u4e2d\u6587", "\u6c49\u5b57"),
        ("utf-16-be", "\u00e9", "\u20ac"),
        ("utf-32", "\u00e9", "\u20ac"),
    ],
)
def test_a_given_encoding_goes_to_its_codec_in_every_tool(box, ws, encoding, old, new):
    def source(word, end="\r\n"):
        return f"def f():{end}    return '{word}'{end}"

    plant(ws, {"f.py": source(old).encode(encoding)})
    given = {"path": "f.py", "encoding": encoding}
    assert ok(box, "read", **given) == source(old, "\n")
    assert old in ok(box, "read", symbol="f", **given)
    assert ok(box, "grep", pattern=old, encoding=encoding).startswith(f"f.py:2:     return '{old}'")
    ok(box, "edit", edits=[{"oldText": old, "newText": new}], **given)
    assert (ws / "f.py").read_bytes() == source(new).encode(encoding)
    ok(box, "write", content=source(old + new, "\n"), **given)
    assert (ws / "f.py").read_bytes() == source(old + new).encode(encoding)
    ok(box, "write", path="f.py", content=source(new, "\n"), encoding="utf-8")
    assert (ws / "f.py").read_bytes().decode("utf-8-sig").replace("\r", "") == source(new, "\n")


def test_without_an_encoding_a_result_says_how_the_file_was_taken_and_nothing_is_garbled(box, ws):
    plant(ws, {"f": SHIFT_JIS, "plain": "b\n"})
    shown, _, note = (page := ok(box, "read", path="f")).rpartition("\n\n")
    assert "Not UTF-8" in note and "Latin-1" in note
    assert "Not UTF-8: f." in ok(box, "grep", pattern="\u8868") and "Not UTF-8: f." in ok(box, "grep", pattern="#")
    assert "a note from read" in refused(box, "write", path="f", content=page)
    ok(box, "write", path="f", content=shown + "\nc\n")
    assert (ws / "f").read_bytes() == SHIFT_JIS + b"c\n"


@patch_cases(
    {
        "unknown": (SHIFT_JIS, "klingon", "Unknown encoding"),
        "not-for-text": (SHIFT_JIS, "hex", "Unknown encoding"),
        "wrong": (SHIFT_JIS, "utf-8", "cannot decode line 1"),
        "too-narrow": (SHIFT_JIS, "shift_jis", "cannot hold"),
        "second": ("\u00e9\nb\n", "cp1252", "the file is UTF-8"),
        "two-ways-to-write-a-character": (b"\x87\x90\nb\n", "cp932", "would change bytes"),
    }
)
def test_an_encoding_that_does_not_fit_changes_nothing(editor, ws, row):
    check_refusal(editor, ws, "edit", replacing(("b\n", "\u20ac\n"), encoding=row[1]), row[0], row[2])
    unreadable = row[2].startswith(("Unknown", "cannot decode"))
    assert editor.call("read", {"path": "f", "encoding": row[1]}).is_error == unreadable


@pytest.mark.parametrize("tool", ["edit", "apply_patch"])
def test_an_edit_of_a_large_file_holds_it_only_a_few_times(editor, ws, monkeypatch, tool):
    import tracemalloc

    monkeypatch.setattr(codex, "MAX_CACHED_BLOCKS", 4)
    monkeypatch.setattr(codex, "WHOLE_DIFF_BYTES", 100_000)
    write_tree(
        ws, {"f": "first\n" + "".join(f"value_{number} = compute(x);\n" for number in range(150_000)) + "last\n"}
    )
    arguments = {"edit": replacing(("first", "1"), ("last", "2")), "apply_patch": {"patch": chunked("-last\n+2\n")}}
    tracemalloc.start()
    try:
        ok(editor, tool, **arguments[tool])
        assert tracemalloc.get_traced_memory()[1] < 5 * (ws / "f").stat().st_size
    finally:
        tracemalloc.stop()


def test_too_many_edits_are_refused_with_the_limit(box, ws):
    write_tree(ws, {"f": "".join(f"<{number}>\n" for number in range(201))})
    edits = [{"oldText": f"<{number}>", "newText": "x"} for number in range(201)]
    assert "200 edits" in refused(box, "edit", path="f", edits=edits)
    assert "(+200 -200)" in ok(box, "edit", path="f", edits=edits[:200])


# === Store: contents ===


@pytest.fixture
def free(toolbox):
    """A toolbox whose commands may be anything, so that these tests are about history alone."""
    return toolbox(allow="*")


def sh(box, command, **arguments):
    return ok(box, "bash", command=command, **arguments)


def packs(box):
    return sorted((store_of(box) / "contents").iterdir())


def disk_used(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def test_contents_are_kept_once_however_many_paths_and_entries_have_them(ws, free):
    plant(ws, {"a": (data := os.urandom(300_000)), "b": data})
    for command in "cp a c", "mv b d", "rm a c d":
        sh(free, command)
    ok(free, "undo")
    assert (ws / "d").read_bytes() == data and len(data) < disk_used(store_of(free)) < len(data) + 10_000


@pytest.mark.parametrize("harm", ["torn", "gone", "flipped"])
def test_a_damaged_pack_never_gives_wrong_bytes_and_is_saved_anew(ws, toolbox, harm):
    before = plant(ws, {"f": "precious\n"})
    sh(first := toolbox(allow="*"), "true")
    (pack,) = packs(first)
    data = pack.read_bytes()
    pack.write_bytes({"torn": data[:-3], "gone": b"", "flipped": data.replace(b"precious", b"PRECIOUS")}[harm])
    sh(box := toolbox(allow="*"), "echo other > f")
    if harm == "flipped":  # Only reading it back shows that.
        assert "damaged" in refused(box, "undo") and (ws / "f").read_text() == "other\n"
    else:
        ok(box, "undo")
        assert read_tree(ws) == before


@pytest.fixture
def no_links(monkeypatch):
    """Hard links are forbidden, as on Android."""

    def forbid(*_, **__):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(os, "link", forbid)


@pytest.fixture
def cramped(toolbox):
    """A toolbox with no sandbox, whose history has no room for HUGE."""
    return toolbox(allow="*", sandbox="off", history_size="100K")


HUGE = "x" * 200_000


def test_one_bad_byte_in_a_pack_costs_only_its_file(ws, free):
    plant(ws, {"a": "first\n", "b": "precious\n", "c": "last\n"})
    sh(free, "rm a b c")
    (pack,) = packs(free)
    pack.write_bytes(pack.read_bytes().replace(b"precious", b"preciouS"))
    text = ok(free, "undo")
    assert text.startswith("Undid a part") and re.search("damaged.*bring back: b\n", text)
    assert contents(ws) == {"a": "first\n", "c": "last\n"}


def test_a_large_file_and_a_small_ignored_build_folder_come_back(ws, free):
    def digests():
        return {path: (mode, zlib.crc32(data)) for path, (mode, data) in read_tree(ws).items()}

    make_repo(ws, {".gitignore": "rec\nbuild/\n", "rec": os.urandom(codex.MIB) * 80, "build/release.keystore": "key"})
    before = digests()
    for command in "git clean -fdx", "echo > rec", "mv rec $TMPDIR/x":
        assert "Not saved" not in sh(free, command) and digests() != before
        ok(free, "undo")
        assert digests() == before, command


# === Store: entries ===


def entries_of(folder=".", *flags):
    return json.loads(cli("history", "--json", "-C", folder, *flags).stdout)


def story(folder="."):
    """A history in short, oldest first."""
    return [" ".join([row["kind"], *row["files"]]) + " (undone)" * row["undone"] for row in entries_of(folder)][::-1]


@pytest.mark.parametrize("kind", ["index", "contents"])
def test_a_store_of_a_newer_format_is_named_and_left_alone(ws, toolbox, kind):
    before = plant(ws, {"f": "1\n"})
    sh(first := toolbox(), "true")
    path = store_of(first) / "index" if kind == "index" else packs(first)[0]
    path.write_bytes(data := re.sub(rb'"format": \d', b'"format": 9', path.read_bytes()))
    assert re.search("not run.*newer codex.py", refused(toolbox(), "bash", command="echo 2 > f"))
    assert (path.read_bytes(), read_tree(ws)) == (data, before)


def test_slow_history_in_one_workspace_holds_up_no_other_and_can_be_cancelled(ws, toolbox):
    plant(ws, {"one/f": "1\n", "two/f": "1\n"})
    one, two, cancel = toolbox(root=[ws / "one"]), toolbox(root=[ws / "two"]), codex.Cancel()
    with timeline_of(one).locked(codex.Cancel()), codex.tree_lock(one.workspace()):
        waiting = in_thread(one.call, "bash", {"command": "echo 2 > f"}, cancel=cancel)
        sh(two, "echo 2 > f")
        ok(two, "undo")
        with codex.OAuth(two.settings).changing():
            pass
        assert ok(one, "grep", pattern="1") == "f:1: 1"
        cancel.set()
        assert "Cancelled" in waiting().text
    assert (ws / "one/f").read_text() == (ws / "two/f").read_text() == "1\n"


# === Commit ===


BUSY_BEFORE = {"f": ABC, "run": "r\n", "d/e/old": "old\n", "file": "f\n", "folder/x": "x\n", "l": Link("f"), "m": "m\n"}
BUSY_AFTER = {
    "f": AXC,
    "run": Script("r\n"),
    "n/e/w": "x\n",
    "file/x": "x\n",
    "folder": "x\n",
    "l": Link("m"),
    "n/m": "m\n",
}
BUSY_PATCH = (
    enveloped(*(f"*** Delete File: {name}\n" for name in ("d/e/old", "file", "folder/x", "l")))
    + "".join(new_file_diff(name) for name in ("n/e/w", "file/x", "folder"))
    + "diff --git a/run b/run\nold mode 100644\nnew mode 100755\n"
    + f"{link_diff('l', 'm')}{rename_diff('m', 'n/m')}{ABC_DIFF}"
)
DISK_CALLS = "open write fsync replace unlink rmdir mkdir symlink fchmod fchown lstat listdir readlink".split()


class Killed(BaseException):
    """Stands for SIGKILL: from then on, no call reaches the disk."""


WRITES = "write fsync replace unlink rmdir mkdir symlink truncate".split()
FAULTS = {"full": (OSError(errno.ENOSPC, "No space left on device"), False), "killed": (Killed(), True)}


@contextmanager
def disk_fault(step, error, lasting, only=None):
    """Make the nth file-system call fail, and with `lasting` all later ones. Gives the names of the calls counted."""
    calls = []

    def faulty(name, real):
        def call(*args, **options):
            counts = not only or name in only or (name == "open" and args[1] & os.O_CREAT)
            calls.extend([name] * bool(counts))
            if (counts and len(calls) == step) or (lasting and len(calls) >= step):
                raise error
            return real(*args, **options)

        return call

    with pytest.MonkeyPatch.context() as patcher:
        for name in {*DISK_CALLS, *WRITES}:
            patcher.setattr(os, name, faulty(name, getattr(os, name)))
        yield calls


def journals(box):
    return codex.names_in(os.path.join(box.policy.state_dir, "journal"))


@pytest.mark.parametrize(
    ("error", "lasting"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), False),
        (OSError(errno.EACCES, "Permission denied"), True),
        (KeyboardInterrupt(), False),
        (Killed(), True),
    ],
    ids=["full", "denied", "interrupted", "killed"],
)
def test_a_fault_at_any_step_of_a_commit_leaves_the_old_tree_or_the_new(editor, ws, error, lasting, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)  # It is still a step, but a quick one.
    old, new, outcomes = plant(ws, BUSY_BEFORE), planted(ws, BUSY_AFTER), set()
    workspace = editor.workspace()
    for step in range(1, 1000):
        said = "interrupted"
        with disk_fault(step, error, lasting) as calls:
            try:
                apply_bytes(editor, BUSY_PATCH.encode())
                said = "done"
            except codex.Error as failure:
                said = failure.message
            except (KeyboardInterrupt, Killed, OSError):
                error.__traceback__ = None
        if "Nothing was changed" in said:
            assert read_tree(ws) == old, (step, calls[step - 1])
        tree = read_tree(codex.recover(workspace).root)
        assert tree in {"done": [new], "interrupted": [old, new]}.get(said, [old]), (step, calls[step - 1], said)
        assert not journals(editor)
        outcomes.add(tree == new)
        if tree == new:
            roll_back(editor)
            assert read_tree(ws) == old
        if len(calls) < step:
            break
    assert said == "done" and outcomes == {True, False}


def saving_before(monkeypatch, owner, name, save):
    """Have an editor save just before the first call of a function."""
    real, saves = getattr(owner, name), [save]

    def call(*args, **options):
        if saves and (name != "replace" or args[1] == "f"):
            saves.pop()()
        return real(*args, **options)

    monkeypatch.setattr(owner, name, call)


def append_to(path, text):
    with open(path, "a") as file:
        file.write(text)


@pytest.mark.parametrize(
    "moment", [(codex.Writer, "carry_out"), (os, "replace")], ids=["after-the-plan", "amid-the-swap"]
)
@pytest.mark.parametrize("save", [append_to, lambda path, text: path.write_text(text + ABC)], ids=["append", "rewrite"])
def test_a_save_between_plan_and_commit_is_kept(editor, ws, monkeypatch, moment, save):
    plant(ws, {"e": ABC, "f": ABC})
    saving_before(monkeypatch, *moment, lambda: save(ws / "f", "saved\n"))
    ok(editor, "apply_patch", patch=chunked(B_TO_X, "e") + chunked(B_TO_X))
    assert contents(ws) == {"e": AXC, "f": AXC + "saved\n" if save is append_to else "saved\n" + AXC}


@patch_cases(
    {"deleted": ({"f": ABC}, DELETE_ABC), "created": ({}, new_file_diff("f")), "edited": ({"f": ABC}, ABC_DIFF)}
)
def test_a_save_that_the_patch_no_longer_fits_stops_all_of_it(editor, ws, monkeypatch, row):
    plant(ws, {"e": ABC, **row[0]})
    saving_before(monkeypatch, codex.Writer, "carry_out", lambda: (ws / "f").write_text("saved\n"))
    assert "Nothing was changed" in refused(editor, "apply_patch", patch=udiff("@@\n" + B_TO_X, "e") + row[1])
    assert (contents(ws), journals(editor)) == ({"e": ABC, "f": "saved\n"}, [])


def test_a_link_that_is_pointed_elsewhere_between_plan_and_commit_is_kept(editor, ws, monkeypatch):
    def repoint():
        (ws / "f").unlink()
        (ws / "f").symlink_to("saved")

    plant(ws, {"f": Link("old")})
    saving_before(monkeypatch, codex.Writer, "carry_out", repoint)
    ok(editor, "apply_patch", patch=rename_diff("f", "g"))
    assert read_tree(ws) == planted(ws, {"g": Link("saved")})


def test_a_file_that_is_saved_at_every_try_is_refused(editor, ws):
    def decide(planner):
        codex.plan_patch(planner, ABC_DIFF)
        append_to(ws / "f", "saved\n")

    plant(ws, {"f": ABC})
    workspace = editor.workspace()
    error = error_of(editor.history.of(workspace).edit, workspace, decide, "test", codex.Cancel())
    assert ("Another program changed f" in error.message, contents(ws)) == (True, {"f": ABC + "saved\n" * 3})


def test_a_program_that_had_the_file_open_loses_nothing_to_the_swap(editor, ws):
    need(sys.platform == "linux", "Linux's leases")
    plant(ws, {"f": ABC})
    with open(ws / "f", "a") as file, pytest.MonkeyPatch.context() as patcher:
        patcher.setattr(codex, "WRITER_WAIT_MS", 60_000)
        done = in_thread(ok, editor, "apply_patch", patch=ABC_DIFF)
        until(lambda: (ws / "f").read_text() == AXC)
        file.write("late\n")
    assert done() and contents(ws) == {"f": AXC + "late\n"}


def kill_amid(box, monkeypatch, step):
    """Leave a patch of the files a, b and c as a kill does just before the swap of one."""
    real = os.replace

    def replace(source, target, **folders):
        if target == step:
            stack.enter_context(disk_fault(1, Killed(), True))
            raise Killed
        real(source, target, **folders)

    with suppress(Killed), monkeypatch.context() as patcher, ExitStack() as stack:
        patcher.setattr(os, "replace", replace)
        apply_bytes(box, "".join(udiff("@@\n" + B_TO_X, name) for name in "abc").encode())


@pytest.mark.parametrize("then", ["nothing", "drafts-cleaned", "path-used-again"])
def test_a_folder_that_is_renamed_after_a_kill_is_made_whole(editor, ws, monkeypatch, then):
    plant(ws, tree := dict.fromkeys("abc", ABC))
    earlier = backup_of(ok(editor, "write", path="note", content="n"))
    kill_amid(editor, monkeypatch, "b")
    assert ((ws / "a").read_text(), (ws / "b").read_text()) == (AXC, ABC)
    ws.rename(moved := ws.with_name("moved"))
    for draft in moved.glob(".backup*") if then == "drafts-cleaned" else ():
        draft.unlink()
    stranger = ws if then == "path-used-again" else ws.with_name("other")
    write_tree(stranger, theirs := dict.fromkeys("abc", ABC if stranger == ws else AXC))
    assert cli("backups", cwd=stranger).returncode == 0
    assert (contents(stranger), len(journals(editor))) == (theirs, 1)
    done = cli("backups", cwd=moved)
    assert (contents(moved), journals(editor)) == ({**tree, "note": "n"}, []), done.stderr
    assert (earlier in cli("backups", cwd=moved).stdout) == (then != "path-used-again")


@pytest.mark.parametrize("data", [b"", b"\0\0\0", b"{}\n", b'{"format": 3}\n', b'{"format": 3, "root": "/gone"}\n'])
def test_a_pending_journal_that_names_no_workspace_stops_none(editor, ws, data):
    write_tree(editor.policy.state_dir, {"journal/backup_0000000000001_abcdef": data})
    check_applies(editor, ws, ABC, ABC_DIFF, AXC)


def crash_at_the_end(box, patch=BUSY_PATCH):
    """Leave things as a kill does when every file is in place and the journal is still pending."""
    backup_id = backup_of(ok(box, "apply_patch", patch=patch))
    journal = Path(box.policy.state_dir, "journal", backup_id)
    Path(store_of(box), "entries", backup_id).rename(journal)
    return journal


def test_a_kill_at_any_step_of_a_recovery_is_recovered_from(editor, ws, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    old, workspace = plant(ws, BUSY_BEFORE), editor.workspace()
    for step in range(1, 1000):
        crash_at_the_end(editor)
        with suppress(Killed), disk_fault(step, Killed, True) as calls:
            codex.recover(workspace)
        codex.recover(workspace)
        assert (read_tree(ws), journals(editor)) == (old, []), step
        if len(calls) < step:
            break
    assert 20 < step < 999


def test_the_backup_is_synced_before_the_tree_changes(editor, ws, monkeypatch):
    old, synced, fsync = plant(ws, {"f": ABC}), [], os.fsync

    def watch(descriptor):
        fsync(descriptor)
        synced.append((os.fstat(descriptor).st_ino, read_tree(ws) == old))

    monkeypatch.setattr(os, "fsync", watch)
    backup = Path(store_of(editor), "entries", backup_of(ok(editor, "apply_patch", patch=ABC_DIFF)))
    folder = Path(editor.policy.state_dir, "journal")
    (pack,) = (store_of(editor) / "contents").iterdir()
    assert {(path.stat().st_ino, True) for path in (pack, pack.parent, backup, folder)} <= set(synced)
    assert ABC in pack.read_text() and not (backup.stat().st_mode | pack.stat().st_mode) & 0o077


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM", "SIGINT"])
@pytest.mark.parametrize("target", ["verb", "server"])
def test_a_signal_amid_a_commit_leaves_the_old_tree_or_the_new(ws, serve, name, target):
    names = [f"d{number // 100}/f{number:03}" for number in range(400)]
    old, new = plant(ws, dict.fromkeys(names, ABC)), planted(ws, dict.fromkeys(names, AXC))
    patch = ws.with_name("many.patch")
    patch.write_text("".join(udiff("@@\n" + B_TO_X, path) for path in names))
    for _ in range(20):  # On a busy machine the commit can be over before this process gets to look.
        first = os.stat(names[0]).st_ino
        if target == "server":
            server = serve("--tools", "apply_patch")
            server.send("tools/call", {"name": "apply_patch", "arguments": {"patch": patch.read_text()}})
        process = server.process if target == "server" else subprocess.Popen([*QUICK, "apply", patch])
        deadline = time.monotonic() + 60
        while os.stat(names[0]).st_ino == first:
            assert time.monotonic() < deadline
        process.send_signal(signal.SIGSTOP)
        seen = {Path(path).read_text() for path in names}
        process.send_signal(getattr(signal, name))
        process.send_signal(signal.SIGCONT)
        process.wait(20)
        assert seen <= {ABC, AXC}
        if name != "SIGKILL" and target == "verb":
            assert read_tree(ws) in (old, new)
        listing = json.loads(cli("backups", "--json").stdout)
        assert read_tree(ws) in (old, new)
        if read_tree(ws) == new:
            assert cli("rollback", listing[0]["id"]).returncode == 0
        assert read_tree(ws) == old
        if seen == {ABC, AXC}:
            return
    pytest.fail("no signal ever fell inside the commit")


@pytest.mark.parametrize(
    "words",
    [["backups"], ["apply", "--check"], ["rollback"], ["call", "ls"], ["backups", "-C", "d"], ["backups", "-C", ".."]],
    ids=" ".join,
)
def test_any_use_of_the_workspace_recovers_it(editor, ws, words):
    old = plant(ws, {**BUSY_BEFORE, "d/kept": ""})
    crash_at_the_end(editor)
    assert "Undid an interrupted change" in cli(*words).stderr
    assert read_tree(ws) == old


def test_recovery_keeps_what_was_edited_since_the_crash(editor, ws, capsys):
    plant(ws, BUSY_BEFORE)
    backup_id = crash_at_the_end(editor).name
    later = {"f": "mine\n", "m": "mine too\n", "n/e/w": "also mine\n", "n/extra": ""}
    plant(ws, later)
    assert ok(editor, "read", path="f").startswith("mine")
    assert read_tree(ws) == planted(ws, {**BUSY_BEFORE, **later})
    assert re.search(f"except in n/e/w, m, f: edited since.*{backup_id}", capsys.readouterr().err)
    undo(editor, ws, backup_id, force=True)
    assert read_tree(ws) == planted(ws, {**BUSY_BEFORE, "n/extra": ""})


@patch_cases(
    {
        "file-added-where-a-file-comes-back": {"file/mine": "mine\n"},
        "file-where-a-folder-comes-back": {"d": "mine\n"},
        "link-where-a-folder-comes-back": {"d": Link("n")},
    }
)
def test_recovery_gives_way_to_whatever_stands_in_it(editor, ws, row):
    plant(ws, BUSY_BEFORE)
    crash_at_the_end(editor)
    plant(ws, row)
    assert ok(editor, "read", path="f").startswith("a\nb")
    tree, mine = read_tree(ws), planted(ws, row)
    assert {path: tree[path] for path in mine} == mine
    assert not journals(editor) and not [path for path in tree if path.endswith(".tmp")]


def test_a_folder_that_cannot_be_written_fails_the_whole_patch(editor, ws):
    if os.geteuid() == 0:
        pytest.skip("root can write anywhere")
    plant(ws, {"f": ABC, "locked/f": ABC})
    (ws / "locked").chmod(0o555)
    for second in udiff("@@\n" + B_TO_X, "locked/f"), enveloped("*** Delete File: locked/f\n"):
        check_refuses(editor, ws, {}, ABC_DIFF + second, "Permission denied: locked/f", "Nothing was changed")
    (ws / "locked").chmod(0o755)


def test_a_file_size_limit_fails_the_whole_patch(ws):
    before = plant(ws, {"f": ABC})
    limited = ["sh", "-c", 'ulimit -f 16 && exec "$@"', "sh", *QUICK]
    done = cli("apply", stdin=ABC_DIFF + new_file_diff("d/big", "+x\n" * 20_000), program=limited)
    assert (done.returncode, read_tree(ws)) == (1, before)
    assert re.search("File too large.*Nothing was changed", done.stderr)


@pytest.mark.parametrize("flock", [True, False], ids=["flock", "no-flock"])
def test_processes_and_threads_do_not_lose_each_others_changes(editor, ws, monkeypatch, flock):
    plant(ws, {"d/f": "".join(f"<{worker} {step}>\n" for worker in range(4) for step in range(15))})
    script = f"""{IMPORT}
if not {flock}:
    sys.modules["fcntl"] = None
with codex.open_toolbox(tools="edit") as box:
    sys.stdin.read()
    for step in range(15):
        edit = {{"oldText": f"<{{sys.argv[1]}} {{step}}>", "newText": "done"}}
        assert not box.call("edit", {{"path": sys.argv[2], "edits": [edit]}}).is_error
"""
    if not flock:
        monkeypatch.setitem(sys.modules, "fcntl", None)

    def work(worker):
        for step in range(15):
            ok(editor, "apply_patch", patch=chunked(f"-<{worker} {step}>\n+done\n", "d/f"))

    # The second process has a workspace of its own, inside the first one's.
    places = [("0", "d/f", ws), ("1", "f", ws / "d")]
    workers = [
        subprocess.Popen([sys.executable, "-c", script, *p[:2]], cwd=p[2], stdin=subprocess.PIPE) for p in places
    ]
    threads = [threading.Thread(target=work, args=(worker,)) for worker in (2, 3)]
    for worker, thread in zip(workers, threads):
        worker.stdin.close()
        thread.start()
    assert [worker.wait(60) for worker in workers] == [0, 0]
    for thread in threads:
        thread.join()
    assert read_tree(ws) == planted(ws, {"d/f": "done\n" * 60})


def test_rollback_restores_bytes_modes_links_and_folders_and_can_be_undone(editor, ws):
    plant(ws, BUSY_BEFORE)
    for name, mode in {"f": 0o400, "d/e/old": 0o666, "d/e": 0o777, "d": 0o700, "folder": 0o775}.items():
        (ws / name).chmod(mode)
    old = read_tree(ws)
    backup_id = backup_of(ok(editor, "apply_patch", patch=BUSY_PATCH))
    new = read_tree(ws)
    assert new == {**planted(ws, BUSY_AFTER), "f": (0o100400, AXC.encode())}
    report = undo(editor, ws, backup_id)
    assert read_tree(ws) == old
    assert {"f", "d/e/old", "n/e/w (removed)"} <= set(report["restored_files"])
    assert "already rolled back" in refused(editor, "codex_rollback_patch", backup_id=backup_id, repo_path=str(ws))
    undo(editor, ws, report["undo_backup_id"])
    assert read_tree(ws) == new


def test_backups_keep_apart_names_that_flatten_alike(editor, ws):
    names = ["a/b", "a_b", "manifest.json"]
    patch = "".join(chunked(f"-{name}\n+0\n", name) for name in names)
    check_applies(editor, ws, {name: name + "\n" for name in names}, patch, dict.fromkeys(names, "0\n"))


def test_a_file_keeps_its_owner(editor, ws):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    plant(ws, {"f": ABC})
    for path in ws, ws / "f":
        os.chown(path, 1234, 5678)
    ok(editor, "apply_patch", patch=ABC_DIFF + new_file_diff("d/e/g"))
    assert {path.name: (path.stat().st_uid, path.stat().st_gid) for path in ws.rglob("*")} == dict.fromkeys(
        "fdeg", (1234, 5678)
    )


WAYS_TO_CHANGE = {
    "edit": ("edit", replacing(("b", "x"))),
    "write": ("write", {"path": "f", "content": AXC}),
    "diff": ("apply_patch", {"patch": ABC_DIFF}),
    "envelope": ("apply_patch", {"patch": chunked(B_TO_X)}),
}


@patch_cases(WAYS_TO_CHANGE)
def test_a_file_keeps_its_extended_attributes_through_a_change_and_its_undo(editor, ws, row):
    def state():
        return (ws / "f").read_text(), {key: os.getxattr(ws / "f", key) for key in attributes}

    plant(ws, {"f": ABC})
    attributes = {"user.origin": b"\0\xff", "user.empty": b""}
    try:
        for key, value in attributes.items():
            os.setxattr(ws / "f", key, value)
    except (AttributeError, OSError):
        pytest.skip("this file system has no extended attributes")
    (ws / "f").chmod(0o444)
    backup_id = backup_of(ok(editor, row[0], **row[1]))
    assert state() == (AXC, attributes)
    undo(editor, ws, backup_id)
    assert state() == (ABC, attributes)


@patch_cases(WAYS_TO_CHANGE)
def test_a_change_names_the_hard_links_that_it_parts(editor, ws, row):
    plant(ws, {"f": ABC})
    for other in ws / "g", ws.parent / "outside":
        os.link(ws / "f", other)
    assert "f: its 2 other hard links will keep the old content" in ok(editor, row[0], **row[1])
    assert [path.read_text() for path in (ws / "f", ws / "g", ws.parent / "outside")] == [AXC, ABC, ABC]
    assert "hard link" not in ok(editor, "write", path="f", content="alone\n")


def test_rollback_names_later_edits_and_only_force_goes_on(editor, ws):
    old = plant(ws, {"f": ABC, "g": ABC})
    ok(editor, "apply_patch", patch=ABC_DIFF + chunked(B_TO_X, "g") + new_file_diff("d/new"))
    edited = plant(ws, {"f": "mine\n", "d/new": "mine\n"})
    done = cli("rollback")
    assert (done.returncode, read_tree(ws)) == (1, edited)
    assert ": f, d/new. " in done.stderr
    assert (cli("rollback", "--force").returncode, read_tree(ws)) == (0, old)
    assert "nothing to undo" in cli("rollback").stderr and read_tree(ws) == old
    assert (cli("rollback", entries_of()[0]["id"]).returncode, read_tree(ws)) == (0, edited)


def test_rollback_leaves_later_files_and_modes_alone(editor, ws):
    plant(ws, {"f": ABC})
    backup_id = backup_of(ok(editor, "apply_patch", patch=ABC_DIFF + new_file_diff("d/new")))
    plant(ws, {"d/mine": "", "f": Script(AXC)})
    undo(editor, ws, backup_id)
    assert read_tree(ws) == planted(ws, {"f": Script(ABC), "d/mine": ""})


def test_rollback_does_not_follow_a_folder_that_became_a_link(editor, ws):
    plant(ws, {"d/f": ABC})
    backup_id = backup_of(ok(editor, "apply_patch", patch=chunked(B_TO_X, "d/f")))
    (ws / "d").rename(ws / "e")
    arguments = {"backup_id": backup_id, "repo_path": str(ws)}
    check_refusal(editor, ws, "codex_rollback_patch", arguments, {"d": Link("e")}, "d/f")
    undo(editor, ws, backup_id, force=True)
    assert read_tree(ws) == planted(ws, {"d/f": ABC, "e/f": AXC})


def test_a_backup_follows_a_moved_project_and_no_other(ws):
    old = plant(ws / "one", {"f": ABC})
    backup_id = backup_of(cli("apply", "-C", "one", stdin=ABC_DIFF).stdout)
    shutil.copytree(ws / "one", ws / "two")
    assert f"belongs to {ws / 'one'}" in cli("rollback", backup_id, "-C", "two").stderr
    shutil.rmtree(ws / "one")
    assert (cli("rollback", backup_id, "-C", "two").returncode, read_tree(ws / "two")) == (0, old)


@patch_cases(
    {
        "newer": ("entries", b'"format": 3', b'"format": 4', "newer codex.py"),
        "other-content": ("contents", b"a\nb\nc\n", b"a\nB\nc\n", "damaged"),
        "cut-contents": ("contents", b"a\nb\nc\n", b"a\n", "Not saved"),
        "cut-entry": ("entries", b"false]\n", b"", "damaged"),
        "no-json": ("entries", b'{"format"', b"format", "damaged"),
        "path-outside": ("entries", b'["f",', b'["../f",', "damaged"),
    }
)
def test_a_backup_that_cannot_be_trusted_is_refused_and_left_alone(editor, ws, row):
    plant(ws, {"f": ABC})
    backup = Path(store_of(editor), "entries", backup_of(ok(editor, "apply_patch", patch=ABC_DIFF)))
    (spoiled,) = (store_of(editor) / row[0]).iterdir()
    spoiled.write_bytes(data := spoiled.read_bytes().replace(*row[1:3]))
    arguments = {"backup_id": backup.name, "repo_path": str(ws), "force": True}
    check_refusal(editor, ws, "codex_rollback_patch", arguments, {}, row[3])
    assert [entry["id"] for entry in backups_of(editor)] == [backup.name]
    assert spoiled.read_bytes() == data


def test_a_journal_of_a_newer_format_stops_changes_and_is_left_alone(editor, ws):
    plant(ws, {"f": ABC})
    journal = crash_at_the_end(editor, ABC_DIFF)
    journal.write_bytes(data := journal.read_bytes().replace(b'"format": 3', b'"format": 4'))
    check_refuses(editor, ws, {}, new_file_diff("g"), "newer codex.py")
    assert journal.read_bytes() == data


@pytest.mark.parametrize("backup_id", ["backup_0000000000000_000000", "../../lock", "", "\0"])
def test_an_unknown_backup_is_not_found(editor, ws, backup_id):
    ok(editor, "write", path="f", content="x")
    check_refusal(editor, ws, "codex_rollback_patch", {"backup_id": backup_id, "repo_path": str(ws)}, {}, "not found")


def test_entries_are_pruned_by_number_and_size_but_never_the_newest(toolbox, ws, monkeypatch):
    def write(content):
        return backup_of(ok(editor, "write", path="f", content=content))

    editor = toolbox(tools="write,undo", history_size="1K")
    monkeypatch.setattr(time, "time_ns", lambda: 10**18)  # Ids must sort even while the clock stands still.
    ids = [write(str(number) * 2000) for number in range(6)]
    assert ids == sorted(ids) and os.listdir(store_of(editor) / "entries") == ids[-1:]
    ok(editor, "undo")
    assert (ws / "f").read_text() == "4" * 2000
    editor = toolbox(tools="write")
    monkeypatch.setattr(codex, "MAX_ENTRIES", 3)
    (newer := store_of(editor) / "entries/backup_0000000000001_000001").write_text('{"format": 4}\n')
    ids = [write(str(number)) for number in range(6)]
    assert sorted(os.listdir(newer.parent)) == [newer.name, *ids[-3:]]


# === Scan: index ===


@pytest.mark.parametrize("harm", [lambda data: b"junk" + data, lambda data: data[:-20], lambda data: data + b"[1]\n"])
def test_a_damaged_index_is_named_and_mends_itself(ws, toolbox, harm):
    before = plant(ws, {"f": "1\n", "d/g": "1\n"})
    time.sleep(0.05)  # So that the first scan is the only one that writes.
    sh(first := toolbox(), "true")
    index = store_of(first) / "index"
    index.write_bytes(harm(index.read_bytes()))
    assert "index is damaged" in cli("doctor").stdout
    assert "index was damaged" in sh(box := toolbox(), "echo 2 > f")
    ok(box, "undo")
    assert read_tree(ws) == before and "damaged" not in sh(box, "true")


# === Scan ===


def files_read(monkeypatch):
    """The names that are opened through their folder, as those of a workspace are."""
    names, real = [], os.open

    def record(name, flags, *rest, **options):
        names.extend([name] * (options.get("dir_fd") is not None and not flags & os.O_DIRECTORY))
        return real(name, flags, *rest, **options)

    monkeypatch.setattr(os, "open", record)
    return names


def test_a_scan_reads_only_what_differs_also_after_a_restart(ws, toolbox, monkeypatch):
    plant(ws, {"a": "1\n", "d/b": "1\n"})
    until(lambda: not any(codex.is_recent(os.stat(name), time.time_ns()) for name in ("a", "d/b")))
    sh(toolbox(), "true")
    read = files_read(monkeypatch)
    sh(box := toolbox(), "true")
    assert read == []
    sh(box, "echo 2 > d/b")
    assert set(read) == {"b"}


def test_a_change_is_seen_when_size_and_times_cannot_show_it(ws, free, monkeypatch):
    plant(ws, {"f": "1\n", "g": "1\n"})
    assert "Changed: f\n" in sh(free, "touch -r f g && echo 2 > f && touch -r g f")
    monkeypatch.setattr(codex, "stamp_fields", lambda info: (info.st_size,))  # A clock that does not tick,
    monkeypatch.setattr(codex, "FINE_TICK_NS", 10**12)  # within one long tick.
    assert "Changed: g\n" in sh(free, "echo 2 > g")


def test_ignored_files_and_nested_repositories_are_saved_and_rebuilt_folders_are_not(ws, free):
    kept = {".env": "KEY=1\n", "data/db": "rows", "lib/build/gen.py": "x\n", "empty/": "", "link": Link("nowhere")}
    rebuilt = dict.fromkeys(("node_modules/x.js", "env/lib/m.py", "cache/CACHEDIR.TAG"), "rebuilt")
    kept.update({"env/pyvenv.cfg": "", "dist/out": "small\n"})
    make_repo(ws / "inner", {"f": "1\n"})
    plant(ws, {".gitignore": ".env\ndata/\n/dist\n", **kept})
    before = read_tree(ws)
    plant(ws, rebuilt)
    text = sh(free, "rm -r .env data lib empty link inner/f node_modules env cache dist")
    assert "Deleted: env/pyvenv.cfg, inner/f, lib/build/gen.py, link, .env and 2 more\n" in text
    assert "in no diff: .env, data/db, dist/out\n" in ok(free, "history", id=backup_of(text))
    assert "Not saved (a tool rebuilds it), so undo cannot bring back: cache, env/lib, node_modules\n" in text
    ok(free, "undo")
    assert read_tree(ws) == before and b"rebuilt" not in packs(free)[0].read_bytes()


def test_a_cache_that_comes_or_goes_is_no_change(ws, free):
    plant(ws, {"m.py": "", "node_modules/x": ""})
    assert "Backup" not in sh(free, "python3 -m compileall -q m.py") and (ws / "__pycache__").exists()
    text = sh(free, "rm -r __pycache__ node_modules")
    assert text.endswith("cannot bring back: node_modules") and story() == ["command", "command"]


def test_marking_a_folder_as_a_cache_does_not_take_its_files_out_of_history(ws, free):
    before = plant(ws, {"src/f": "1\n"})
    sh(free, "touch src/CACHEDIR.TAG && rm src/f")
    ok(free, "undo")
    assert read_tree(ws) == before


def test_files_that_come_into_view_are_not_taken_for_new(ws, free):
    plant(ws, {".gitignore": "build\n", "build/old": "1\n", "env/pyvenv.cfg": "", "env/lib/m": "1\n"})
    sh(free, "rm .gitignore env/pyvenv.cfg && touch build/new")
    ok(free, "undo")
    assert (ws / "build/old").exists() and (ws / "env/lib/m").exists() and (ws / ".gitignore").exists()


def test_hidden_paths_are_never_copied_and_stay_out_of_older_entries(ws, toolbox):
    plant(ws, {"secret/key": "hush one\n", "later": "hush two\n"})
    hiding = {"allow": "*", "sandbox": "off"}
    backup_id = backup_of(sh(box := toolbox(hide=["secret"], **hiding), "echo 1 | tee -a later secret/key > f"))
    assert not any(b"hush one" in pack.read_bytes() for pack in packs(box))
    box = toolbox(hide=["secret", "later"], **hiding)
    assert "Backup" not in sh(box, "true") and "hush" not in ok(box, "history", id=backup_id)


def test_a_hidden_file_is_not_copied_although_its_folder_is(ws, toolbox):
    plant(ws, {"conf/key": "hush\n", "conf/plain": "shown\n"})
    sh(box := toolbox(hide=["conf/key"]), "true")
    saved = b"".join(pack.read_bytes() for pack in packs(box))
    assert b"shown" in saved and b"hush" not in saved


def test_a_scan_stops_at_the_depth_limit(ws, free):
    plant(ws, {"d/" * 100 + "f": "within\n", "d/" * 101 + "f": "beyond\n"})
    sh(free, "true")
    saved = b"".join(pack.read_bytes() for pack in packs(free))
    assert b"within" in saved and b"beyond" not in saved


def test_a_path_that_a_server_hides_is_not_copied_by_a_verb_without_that_flag(ws, toolbox):
    before = plant(ws, {".env": "hush\n"})
    ok(box := toolbox(hide=[".env"]), "exec_command", cmd="cat", yieldTimeMs=0)
    assert story() == ["command"] and not any(b"hush" in data for _, data in read_tree(store_of(box)).values())
    sh(plain := toolbox(allow="*"), "rm .env")  # This one's commands can reach it, so it saves it first.
    ok(plain, "undo")
    assert read_tree(ws) == before


def test_a_source_folder_stays_in_history_and_one_that_is_no_longer_ignored_joins_it(ws, free):
    plant(ws, {".gitignore": "build\n", "build/gen.py": "1\n", "app/main.py": "1\n"})
    sh(free, "touch app/pyvenv.cfg")
    before = plant(ws, {"app/more.py": "1\n", ".gitignore": ""})
    assert "Deleted: app/main.py, app/more.py, build/gen.py\n" in sh(free, "rm */*.py")
    ok(free, "undo")
    assert read_tree(ws) == before


def test_a_secret_that_goes_with_its_ignore_rule_is_in_no_diff(ws, free):
    plant(ws, {"api/.gitignore": ".env\nkeys/\n", "api/.env": "hush\n", "api/keys/a": "hush\n", "api/f": "1\n"})
    assert "in no diff: api/.env, api/keys/a\n" in ok(free, "history", id=backup_of(sh(free, "rm -r api")))
    assert "hush" not in ok(free, "show_changes")


def test_what_cannot_be_read_costs_only_itself(ws, toolbox):
    if os.geteuid() == 0:
        pytest.skip("root can read everything")
    plant(ws, {"f": "1\n", "closed": "1\n", "shut/g": "1\n"})
    os.mkfifo(ws / "pipe")
    for name in "closed", "shut":
        (ws / name).chmod(0)
    box = toolbox(allow="*", sandbox="off")  # A sandbox would keep what is not saved read-only.
    assert "Changed: f\n" in sh(box, "echo 2 > f")
    sh(box, "chmod 700 closed shut")
    ok(box, "undo", since=entries_of()[-1]["id"])
    assert [stat.S_IMODE(os.stat(name).st_mode) for name in ("closed", "shut")] == [0, 0]
    for name in "closed", "shut":
        (ws / name).chmod(0o700)
    assert [(ws / name).read_text() for name in ("f", "closed", "shut/g")] == ["1\n"] * 3


@pytest.mark.parametrize("folder", ["dist", "node_modules"])
@pytest.mark.parametrize("change", ["git add -f {}/keep.js", "git add -f {}/keep.js && git commit -qm keep"])
def test_a_rebuilt_folder_joins_history_once_git_tracks_a_file_in_it(ws, free, monkeypatch, folder, change):
    monkeypatch.setattr(codex, "SMALL_BUILD_FILES", 1)
    make_repo(ws, {".gitignore": f"{folder}/\n", f"{folder}/keep.js": "1\n", f"{folder}/out.js": "1\n"})
    assert "Backup" not in sh(free, f"echo 2 > {folder}/out.js")
    sh(free, change.format(folder))
    before = plant(ws, {f"{folder}/keep.js": "work\n"})
    assert f"Deleted: {folder}/keep.js\n" in sh(free, f"rm {folder}/keep.js")
    ok(free, "undo")
    assert read_tree(ws) == before


@pytest.mark.parametrize("place", ["", "tool/"], ids=["at the top", "in a folder"])
def test_code_beside_a_virtual_environments_own_folders_is_saved(ws, free, place):
    before = plant(ws, {place + name: name for name in ("pyvenv.cfg", "main.py", "src/m.py", "lib/site.py")})
    sh(free, f"rm -r {place}main.py {place}src")
    ok(free, "undo")
    assert read_tree(ws) == before and b"lib/site.py" not in packs(free)[0].read_bytes()


def test_closing_a_folder_does_not_hide_an_edit_in_it(ws, free):
    before = plant(ws, {"src/a.py": "a = 1\n"})
    assert "Changed: src/a.py\n" in sh(free, "sed -i s/1/2/ src/a.py; chmod 644 src")
    assert stat.S_IMODE((ws / "src").stat().st_mode) == 0o644
    ok(free, "undo")
    assert read_tree(ws) == before


@pytest.mark.parametrize("size", ["100M", "100K"], ids=["saved", "unsaved"])
def test_a_large_file_that_is_rewritten_with_its_size_and_time_kept_is_noticed(ws, toolbox, size):
    before = plant(ws, {"rec": HUGE * 10})
    script = "import os; s = os.stat('rec'); os.write(os.open('rec', os.O_WRONLY), b'y'); "
    script += "os.utime('rec', ns=(s.st_atime_ns, s.st_mtime_ns))"
    text = sh(box := toolbox(allow="*", sandbox="off", history_size=size), f'python3 -c "{script}"')
    assert "Changed: rec\n" in text and ("cannot bring back: rec" in text) == (size == "100K")
    result = box.call("undo")
    assert "cannot bring back: rec" in result.text if size == "100K" else read_tree(ws) == before
    assert result.is_error == (size == "100K")


# === Scan: budget ===


def test_the_budget_goes_to_unignored_and_small_files_and_a_loss_is_told(ws, toolbox, no_links):
    sizes = {"big": 700_000, "source": 400_000, "ignored.bin": 350_000, "ignored.env": 100}
    plant(ws, {".gitignore": "ignored.*\n", **{name: os.urandom(size) for name, size in sizes.items()}})
    box = toolbox(allow="*", history_size="800K", sandbox="off")
    text = sh(box, "rm big source ignored.*")
    assert re.search("Not saved .*--history-size.* bring back: big, ignored.bin\n", text)
    assert disk_used(store_of(box)) < 800 * 1024
    assert "bring back: big, ignored.bin" in ok(box, "undo")
    assert sorted(os.listdir(ws)) == [".gitignore", "ignored.env", "source"]


def test_a_full_store_gives_up_its_oldest_entries_and_says_what_a_mark_lacks(ws, toolbox, monkeypatch):
    plant(ws, {"keep": "1\n"})
    box, trees = toolbox(allow="*", history_size="1M"), []
    for _ in range(25):
        trees.append(read_tree(ws))
        sh(box, "head -c 100000 /dev/urandom > f")
        assert disk_used(store_of(box)) < 1.02 * codex.MIB
    while not (result := box.call("undo")).is_error:
        assert read_tree(ws) == trees.pop()
    assert 5 < len(trees) < 24 and "dropped for room" in result.text
    monkeypatch.setattr(codex, "MAX_ENTRIES", 10)
    sh(box, "true")
    assert "some of the changes may be missing" in ok(box, "show_changes")


def test_outside_changes_do_not_crowd_out_the_tree(ws, toolbox):
    box = toolbox(allow="*", history_size="1M")
    for _ in range(14):
        before = plant(ws, {"data": os.urandom(150_000)})
        sh(box, "true")
    assert "Not saved" not in sh(box, "rm data") and disk_used(store_of(box)) < codex.MIB
    ok(box, "undo")
    assert read_tree(ws) == before


def test_what_did_not_fit_is_saved_once_there_is_room(ws, toolbox):
    before = plant(ws, {"f": os.urandom(50_000)})
    sh(toolbox(history_size="10K"), "true")
    assert "Not saved" not in sh(box := toolbox(allow="*"), "rm f")
    ok(box, "undo")
    assert read_tree(ws) == before and story() == ["command", "command f (undone)", "undo f"]


def test_history_takes_no_more_than_a_quarter_of_the_free_space(ws, toolbox, monkeypatch, no_links):
    plant(ws, {"small": os.urandom(1000), "large": os.urandom(300_000)})
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_bavail=1, f_blocks=2, f_frsize=codex.MIB))
    assert "free space), so undo cannot bring back: large\n" in sh(toolbox(allow="*", sandbox="off"), "rm small large")


def test_a_store_that_has_lain_unused_is_dropped(ws, toolbox):
    plant(ws, {"old/f": "1\n", "recent/f": "1\n"})
    stores = [store_of(box) for name in ("old", "recent") if sh(box := toolbox(root=[ws / name]), "true")]
    os.utime(stores[0], (time.time() - 31 * 24 * 3600,) * 2)
    sh(toolbox(), "true")
    assert [store.exists() for store in stores] == [False, True]


@pytest.mark.parametrize("text, size", [("0", 0), ("500M", 500 << 20), ("1.5 GiB", 3 << 29), ("2048", 2048)])
def test_the_size_of_history_has_a_unit(toolbox, text, size):
    assert toolbox(history_size=text).policy.history_bytes == size
    for bad in "500", "-1", "1X", "":
        assert "such as 500M" in error_of(toolbox, history_size=bad).message


def test_a_log_that_grows_with_every_command_pushes_out_only_its_own_versions(ws, toolbox):
    plant(ws, {"old": (data := os.urandom(300_000)), "log": os.urandom(1_200_000)})
    removal = backup_of(sh(box := toolbox(allow="*", history_size="6M"), "rm old"))
    for number in range(28):
        sh(box, f"echo {number} >> log")
    assert disk_used(store_of(box)) < 6 * codex.MIB
    ok(box, "undo")
    ok(box, "undo", id=removal)
    assert (ws / "old").read_bytes() == data and (ws / "log").read_bytes().endswith(b"\n26\n")


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_at_any_step_of_making_room_loses_nothing_that_is_needed(ws, toolbox, monkeypatch, fault):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    for step in range(1, 1000):
        plant(root := ws / str(step), {"old": "precious\n", "log": os.urandom(30_000)})
        box = toolbox(root=[root], allow="*", history_size="100K", tools="bash,history")
        removal = backup_of(sh(box, "rm old; head -c 30000 /dev/urandom > log"))
        write_tree(root, {"log": os.urandom(45_000)})
        with suppress(Killed), disk_fault(step, *FAULTS[fault], only=WRITES) as calls:
            box.call("history")
        ok(toolbox(root=[root], tools="undo"), "undo", id=removal, path="old")
        assert (root / "old").read_text() == "precious\n", step
        if len(calls) < step:
            break
    assert 5 < step < 999


def test_a_file_that_lost_its_room_and_was_then_only_moved_is_moved_back(ws, toolbox, no_links):
    plant(ws, {"d/big": (data := os.urandom(600_000))})
    sh(box := toolbox(allow="*", sandbox="off", history_size="1M"), "true")
    before = plant(ws, {f"small{number}": os.urandom(100_000) for number in range(6)})
    sh(box, "true")
    assert not any(data in pack.read_bytes() for pack in packs(box))
    assert "Not saved" not in sh(box, "mv d e")
    ok(box, "undo")
    assert read_tree(ws) == before


DESTROYERS = ["rm data/rec", "git clean -fdx", "mv data/rec $TMPDIR/x", "rm -r data", "echo > new; mv new data/rec"]


@pytest.mark.parametrize("level", SANDBOX_LEVELS)
def test_a_command_cannot_destroy_what_does_not_fit_the_budget(ws, confined, level):
    make_repo(ws, {".gitignore": "data/\n", "data/rec": HUGE * 10})
    before, box = read_tree(ws), confined(level, allow="*", history_size="1M")
    protects = level in ("namespace", "supervised")
    for command in *DESTROYERS, *["echo > data/rec"] * protects:
        text = outcome_of(box, command)
        if protects:
            assert (ws / "data/rec").read_text() == HUGE * 10, command
            assert re.search("history could not save.*data/rec.*--writable", text), text
        if read_tree(ws) != before or not protects:
            ok(box, "undo")
        assert read_tree(ws) == before, command


@pytest.mark.parametrize("level", ["namespace", "none"])
def test_a_write_into_an_unsaved_file_that_is_not_protected_is_named_at_once(ws, confined, level):
    plant(ws, {"data/rec": HUGE})
    box = confined(level, allow="*", history_size="100K", writable=[ws / "data"])
    assert "cannot bring back: data/rec\n" in sh(box, "echo > data/rec")
    assert "cannot bring back: data/rec" in refused(box, "undo")


def test_what_a_command_made_itself_is_not_protected_from_the_next(ws, confined):
    sh(box := confined("namespace", allow="*", history_size="100K"), "seq 50000 > out.log")
    sh(box, "echo more >> out.log")
    sh(box, "rm out.log")
    assert os.listdir(ws) == []


# === Scan: repositories ===


REFLOG = "reflog --format=%H"


def repository_state(root):
    """All that a user would miss of a sound repository, and its files."""
    git(root, "fsck", "--full")
    queries = ["for-each-ref", "symbolic-ref HEAD", "stash list --format=%H", "ls-files --stage", REFLOG]
    queries += ["config --local --list", "-c advice.statusHints=false status"]
    return {"files": read_tree(root), **{query: git(root, *query.split()) for query in queries}}


def use_reftable(monkeypatch):
    monkeypatch.setenv("PATH", str(peer("git/bin/git").parent) + os.pathsep + os.environ["PATH"])
    monkeypatch.setenv("GIT_DEFAULT_REF_FORMAT", "reftable")


def lived_in_repository(root, source=None):
    """Branches, a stash, staged lines, and untracked and ignored files. With a `source`, in a linked worktree."""
    make_repo(top := source or root, {".gitignore": ".env\n", "f": ABC, "g": "1\n", "m.py": ""})
    for branch, name in ("spike", "idea"), ("rival", "f"), ("main", "f"):
        git(top, "checkout", "-qB", branch, "main")
        write_tree(top, {name: f"{branch}\n"})
        git(top, "add", "-A")
        git(top, "commit", "-qm", branch)
    git(top, "gc", "-q")
    if source:
        git(source, "checkout", "-q", "--detach")
        git(source, "worktree", "add", "-q", str(root), "main")
    for words in ["stash", "-q"], ["add", "g"]:
        write_tree(root, {"g": f"{words[0]}\n"})
        git(root, *words)
    write_tree(root, {"g": "add\nunstaged\n", "notes": "untracked\n", ".env": "KEY=1\n"})


GIT_STEPS = {
    "git commit -qm work": r"Git: main: \w{7} -> \w{7}",
    "git commit -q --amend -m better": r"Git: main: \w{7} -> \w{7}",
    "git rebase -q --autostash spike": r"Added: idea\nGit: main: ",
    "git commit -qam work; git merge rival": r"(?s)CONFLICT.*Changed: f\nGit: main: .*MERGE_HEAD",
    "git commit -qam work; git rebase rival": r"(?s)CONFLICT.*Git: .*rebase-merge",
    "git reset -q --hard HEAD~1": r"Changed: f, g\nGit: main: ",
    "git stash clear": "Git: dropped 1 stash",
    "git branch -D spike; git reflog expire --expire=now --all; git gc -q --prune=now": "Git: deleted branch spike",
    "git checkout -qb topic": "Git: new branch topic, HEAD: main -> topic",
    "git clean -fdx": r"Deleted: earlier, notes, \.env\n",
    "rm -rf .git": "Backup: ",
    "find . -type f ! -name '*.py' -delete": r"Deleted: .*\.gitignore",
    "python3 -c \"import shutil; shutil.rmtree('.', ignore_errors=True)\"": r"Deleted: .*\.gitignore",
}


@pytest.mark.parametrize("variant", ["plain", "reftable", "linked worktree", "level none", "no hard links"])
def test_whatever_git_does_is_one_step_that_a_real_client_takes_back(ws, monkeypatch, variant):
    if variant == "reftable":
        use_reftable(monkeypatch)
    lived_in_repository(ws, source := ws.with_name("source") if variant == "linked worktree" else None)
    assert (ws / ".git/reftable").exists() == (variant == "reftable")
    # With a low LARGE_BYTES, git's packs are kept as large ones are.
    start = f"{IMPORT}; codex.LARGE_BYTES = 600; import os; "
    start += "os.link = lambda *_, **__: os.mkdir('/'); " * (variant == "no hard links")
    argv = [*QUICK[:-1], start + "sys.exit(codex.main())", "serve-mcp", "--allow", "*", "--tools", "all"]
    steps = dict(GIT_STEPS)
    if source:
        del steps["rm -rf .git"]  # The sandbox keeps that file read-only.
        steps[f"find {source}/.git -type f -delete"] = "Git: "
    with official_client("python", "auto", argv=argv + ["--sandbox", "off"] * (variant == "level none")) as client:
        assert not client.call("write", path="earlier", content="an older edit\n").get("isError")
        git(ws, "config", "user.name", "Local")
        before = repository_state(ws)
        for command, report in steps.items():
            text = text_of(client.call("bash", command=command))
            assert re.search(report, text) and "Not saved" not in text, text
            assert text_of(client.call("history")).startswith(backup_of(text)), command
            undone = text_of(client.call("undo"))
            assert undone.startswith(f"Undid {backup_of(text)}") and "Left" not in undone, undone
            assert repository_state(ws) == before, command


@pytest.fixture(params=["loose", "packed", "reftable"])
def origin(request, ws, monkeypatch):
    """The remote of a repository in `ws`, which keeps its refs in each way."""
    if request.param == "reftable":
        use_reftable(monkeypatch)
    lived_in_repository(ws)
    git(ws.parent, "clone", "-q", "--bare", "ws", "origin")
    git(ws, "remote", "add", "origin", str(ws.with_name("origin")))
    git(ws, "fetch", "-q")
    if request.param == "packed":
        git(ws, "pack-refs", "--all")
    return ws.with_name("origin")


def commit_of(root, name):
    return git(root, "rev-parse", name).decode().strip()


@pytest.mark.parametrize("who", ["a command", "the user"])
def test_a_fetch_a_repacking_and_a_refreshed_index_are_no_change_and_block_no_undo(ws, toolbox, origin, who):
    box, before = toolbox(allow="*", sandbox="off"), repository_state(ws)
    committed = backup_of(sh(box, "git commit -qm work"))
    git(origin, "branch", "-f", "rival", "spike")
    for command in "touch f; git status", "git fetch -q", "git gc -q", "git pack-refs --all":
        if who == "a command":
            assert "Backup" not in sh(box, command), command
        else:
            subprocess.run(command, shell=True, check=True, capture_output=True)
    assert ok(box, "undo").startswith(f"Undid {committed}")
    assert commit_of(ws, "origin/rival") == commit_of(ws, "spike")
    git(ws, "update-ref", "refs/remotes/origin/rival", "rival")
    assert repository_state(ws) == before


@pytest.mark.parametrize("then", ["true", "git pack-refs --all"])
def test_a_remote_tracking_ref_is_not_moved_back_after_a_push(ws, toolbox, origin, then):
    old, staged = commit_of(ws, "main"), git(ws, "ls-files", "--stage")
    sh(box := toolbox(allow="*", sandbox="off"), f"git commit -qm work && git push -q origin main main:new && {then}")
    ok(box, "undo")
    pushed = commit_of(origin, "main")
    assert [commit_of(ws, name) for name in ("main", "origin/main", "origin/new")] == [old, pushed, pushed]
    assert repository_state(ws)["ls-files --stage"] == staged and pushed != old


@pytest.mark.parametrize("later", ["commit -qam mine", "branch mine", "add notes", "stash drop -q", "config a.b c"])
def test_a_repository_that_has_changed_since_is_left_whole_and_named(ws, free, later):
    lived_in_repository(ws)
    spike = commit_of(ws, "spike")
    step = backup_of(sh(free, "git branch -D spike; git gc -q --prune=now; rm .env"))
    git(ws, *later.split())
    mine = repository_state(ws)
    text = ok(free, "undo")
    assert text.startswith("Undid a part") and "repository has changed since" in text and spike[:7] in text
    assert {**repository_state(ws), "files": None} == {**mine, "files": None} and (ws / ".env").exists()
    ok(free, "undo", id=step, force=True)
    assert git(ws, "show", "spike:idea") == b"spike\n" and b"spike" in repository_state(ws)["for-each-ref"]


def test_gits_own_files_are_in_no_diff(ws, free):
    lived_in_repository(ws)
    step = backup_of(sh(free, "echo 2 > f; git commit -qam work"))
    for text in ok(free, "history", id=step), ok(free, "show_changes"):
        assert "Changed 1 file" in text and ".git/" not in text


def test_undo_refuses_to_change_the_files_of_another_branch(ws, free):
    make_repo(ws, {"f": "1\n"})
    ok(free, "write", path="new", content="work\n")
    git(ws, "checkout", "-qb", "other")
    assert "made on main, but HEAD is on other" in refused(free, "undo") and (ws / "new").exists()
    ok(free, "undo", force=True)
    assert not (ws / "new").exists() and git(ws, "branch", "--show-current") == b"other\n"


# === Timeline ===


def test_each_kind_of_change_is_one_entry_in_order(ws, free):
    plant(ws, {"f": ABC})
    sh(free, "echo 1 > made")
    plant(ws, {"f": "mine\n", "d/new": "a\n"})
    ok(free, "write", path="d/new", content="b\n")
    ok(free, "undo")
    assert story() == ["command made", "outside d/new", "edit d/new (undone)", "outside f", "undo d/new"]
    assert [row["label"] for row in entries_of(".", "--path", "made")] == ["echo 1 > made"]
    assert json.loads(cli("backups", "--json").stdout) == entries_of()


def test_read_only_access_looks_at_nothing_and_saves_nothing(ws, toolbox):
    plant(ws, {".env": "hush\n"})
    box = toolbox(access="read_only")
    ok(box, "open_workspace", path=".")
    box.call("bash", {"command": "ls"})
    assert "access is read_only" in ok(box, "show_changes")
    assert not any(b"hush" in data or b".env" in data for _, data in read_tree(box.policy.state_dir).values())


def test_a_command_is_told_when_history_is_off_and_edits_still_have_backups(ws, toolbox):
    plant(ws, {"f": "1\n"})
    box = toolbox(history_size=0)
    assert sh(box, "echo 2 > f").endswith("cannot be undone: --history-size is 0.")
    ok(box, "write", path="f", content="3\n")
    assert ok(box, "undo") and (ws / "f").read_text() == "2\n"


def test_a_command_in_a_folder_with_too_many_names_is_refused_with_advice(ws, toolbox, monkeypatch):
    before = plant(ws, dict.fromkeys("abcd", "1\n"))
    monkeypatch.setattr(codex, "MAX_SCAN_NAMES", 3)
    assert re.search("project's own folder.*--history-size 0", refused(toolbox(), "bash", command="echo 2 > a"))
    assert read_tree(ws) == before
    assert "cannot be undone" in sh(toolbox(history_size=0), "echo 2 > a")


@pytest.fixture
def small_disk(ws):
    """A real file system of 4 MiB. Gives its path, and a function that fills it or frees it."""
    (folder := ws.with_name("disk")).mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", folder], capture_output=True).returncode:
        pytest.skip("only root can mount a small disk")

    def fill(full):
        with suppress(OSError):
            (folder / "filler").write_bytes(bytes(5 * codex.MIB * full))

    yield folder, fill
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_disk_that_was_full_is_named_and_costs_nothing_later(small_disk, ws, toolbox):
    (disk, fill), before = small_disk, plant(ws, {"f": "1\n", "g": "1\n"})
    box = toolbox(allow="*", state_dir=disk / "state")
    fill(True)
    assert re.search("not run.*(disk is full|No space)", refused(box, "bash", command="rm f"))
    assert re.search("(?i)disk is full|No space", refused(box, "write", path="f", content="2\n"))
    assert cli("doctor", "--state-dir", disk / "state").returncode == 1
    fill(False)
    number = box.call("exec_command", {"cmd": "read line; rm f; echo 2 > g", "yieldTimeMs": 0}).structured["sessionId"]
    fill(True)
    assert "Deleted: f\n" in type_into(box, "\n", number)["result"]  # The store had held some disk back for this.
    fill(False)
    ok(box, "undo")
    assert read_tree(ws) == before and not list(disk.rglob("*.tmp"))


@pytest.fixture
def filled(small_disk, toolbox):
    """A workspace, and its toolbox, after a command has removed a secret and filled the disk that holds the store."""
    plant(root := small_disk[0] / "ws", {".gitignore": ".env\n", ".env": "KEY=1\n", "notes": "1\n"})
    box = toolbox(root=[root], allow="*", state_dir=small_disk[0] / "state")
    assert "No space left" in refused(box, "bash", command="rm .env; yes > out.log")
    return root, box


@pytest.mark.parametrize("first", ["undo", "rm out.log"])
def test_there_is_a_way_back_from_a_command_that_filled_the_disk(filled, first):
    root, box = filled
    step = backups_of(box)[0]["id"]
    if first != "undo":
        sh(box, first)
    ok(box, "undo", id=step)
    assert contents(root) == {".gitignore": ".env\n", ".env": "KEY=1\n", "notes": "1\n"}


def test_work_after_a_command_that_filled_the_disk_is_not_undone_as_its_own(filled):
    root, box = filled
    (root / "out.log").unlink()
    write_tree(root, mine := {"notes": "mine\n", "new": "mine\n"})
    ok(box, "undo")
    assert contents(root) == {".gitignore": ".env\n", ".env": "KEY=1\n", **mine}


BUSY_SCRIPT = "mv d moved; rm f file l; mv folder/x file; rmdir folder; echo 2 > m; chmod 700 run; mkdir -p n/e"


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_at_any_step_of_a_scan_loses_nothing(ws, toolbox, fault, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)  # It is still a step, but a quick one.
    old = plant(ws, BUSY_BEFORE)
    for step in range(1, 1000):
        box = toolbox()
        watch = codex.Watch(timeline_of(box), box.workspace(), "script", codex.Cancel())
        subprocess.run(["sh", "-ec", BUSY_SCRIPT], check=True)
        with suppress(Killed), disk_fault(step, *FAULTS[fault], only=WRITES) as calls:
            watch.scan(codex.Cancel(), False, "own")
        box = toolbox()
        (row,) = (row for row in backups_of(box) if row["files"])
        assert row["kind"] in ("command", "unclear") and row["label"] == "script"
        ok(box, "undo", id=row["id"])
        assert read_tree(ws) == old, (step, calls[step - 1 :][:1])
        assert not list(store_of(box).rglob("*.tmp"))
        shutil.rmtree(store_of(box))
        if len(calls) < step:
            break
    assert 5 < step < 999


@pytest.mark.parametrize("victim", ["run", "exec"])
def test_a_command_whose_owner_was_killed_is_undone_by_name(ws, model, victim):
    before = plant(ws, {"f": "1\n", "wreck.py": "import os, time\nos.rename('f', 'started')\ntime.sleep(600)"})
    model.will(*[shell_call("python3 wreck.py")] * (victim == "run"))
    words = ["-r", ".", "--mode", "write", "-i", "Go."] if victim == "run" else ["--", "python3", "wreck.py"]
    with subprocess.Popen([*QUICK, victim, *words], stdout=subprocess.DEVNULL) as process:
        until((ws / "started").exists)
        process.kill()
    assert story() == ["unclear f started"]
    plant(ws, {"mine": ""})
    assert (call := f"undo {entries_of()[-1]['id']}") in cli("undo").stderr and (ws / "started").exists()
    assert cli(*call.split()).returncode == 0 and read_tree(ws) == {**before, **planted(ws, {"mine": ""})}


class Wanderer:
    """Does random things to a project, and keeps a plain model of its history: the files before and after each step.

    So it checks three rules: what a command destroys comes back, an undo gives a sound state or names what it left,
    and what is not surely ours stays. The repository counts as one file. `huge` never fits the budget, and `log`
    keeps it full.
    """

    def __init__(self, ws, toolbox, seed):
        self.ws, self.toolbox, self.rng = ws, toolbox, random.Random(seed)
        self.numbers, self.steps, self.server = iter(range(10**6)), [], None
        self.sandbox = ["auto", "off"][seed % 2]
        files = {name: name + "\n" for name in ("a", "b", "d/a", "d/e/b", "tick", "log")}
        make_repo(ws, {**files, ".gitignore": "huge*\nlog\ntick\napp.db*\n", "huge": bytes(2_200_000)})
        self.app_writes()
        self.restart()

    def restart(self):
        tools = "bash,exec_command,write_stdin,read,write,undo"
        self.box = self.toolbox(allow="*", tools=tools, history_size="2M", sandbox=self.sandbox)

    def files(self):
        files = {path: entry for path, entry in read_tree(self.ws).items() if not stat.S_ISDIR(entry[0])}
        queries = "for-each-ref", "ls-files --stage", "stash list --format=%H"
        files[".git"] = 0, b"".join(git(self.ws, *query.split()) for query in queries)
        return {path: (mode, hashlib.sha1(data).hexdigest()) for path, (mode, data) in files.items()}

    def path(self):
        return self.rng.choice(["", "d/", "d/e/", "x/"]) + self.rng.choice("abc")

    def script(self):
        one, other, text = self.path(), self.path(), f"ours{next(self.numbers)}"
        make = f"mkdir -p {os.path.dirname(other) or '.'}"
        steps = [f"{make}; rm -f {other}; echo {text} > {other}", f"rm {one}", f"{make}; mv {one} {other}"]
        steps += [f"chmod {self.rng.choice(['600', '755'])} {one}", "rm -r d", "mv -T d x", f"{make}; cp {one} {other}"]
        return "; ".join(self.rng.sample(steps, self.rng.randint(1, 3))) + "; true"

    def ours(self, act):
        before, folders = self.files(), read_tree(self.ws).keys()
        act()
        after = self.files()
        if after != before or read_tree(self.ws).keys() != folders:
            paths = [path for path in {*before, *after} if before.get(path) != after.get(path)]
            self.steps.append({path: (before.get(path), after.get(path)) for path in paths})

    def run(self, command):
        self.ours(lambda: sh(self.box, f"{command}; true"))

    def command(self):
        self.run(self.script())

    def git_command(self):
        number = next(self.numbers)
        commands = [f"git add -A; git commit -qm {number}", f"git commit -q --amend -m {number}", "git stash -qu"]
        commands += ["git add -A", "git reset -q --hard", "git clean -qfd", "git stash clear"]
        self.run(self.rng.choice([*commands, f"git branch b{number}; git gc -q --prune=now"]))

    def database_command(self):
        self.run(sql_command(f"insert into rows values ({next(self.numbers)})"))

    def large_command(self):
        churn = f"head -c 500000 /dev/urandom > log; echo {next(self.numbers)} > tick"
        self.run(self.rng.choice(["rm huge*", "mv huge huge2", churn, churn, churn]))

    def polled_command(self):
        self.ours(lambda: polled(self.box, self.script(), self.script()))

    def edit(self):
        path = self.path()
        self.box.call("read", {"path": path})  # `write` refuses to replace what its client has not seen.
        self.ours(lambda: ok(self.box, "write", path=path, content=f"ours{next(self.numbers)}\n"))

    def undo_by_name(self, before):
        if self.files() != before:
            row = next(row for row in backups_of(self.box) if row["files"])
            assert row["kind"] == "unclear"
            ok(self.box, "undo", id=row["id"])
            assert self.files() == before

    def killed_command(self):
        before, script = self.files(), f"{self.script()}; echo done; exec sleep 600"
        hung = [*QUICK, "exec", "--allow", "*", "--history-size", "2M", "--", script]
        with subprocess.Popen(hung, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            assert process.stdout.readline() == b"done\n"
            process.kill()
        if self.rng.random() < 0.5:  # Otherwise it stays, as the user's work does.
            self.undo_by_name(before)

    def command_on_a_full_disk(self):
        def act():
            with disk_fault(self.rng.randint(1, 12), *FAULTS["full"], only=["fsync", "replace"]):
                text = self.box.call("bash", {"command": self.script()}).text
            if "Backup: " not in text and self.files() != before:
                assert "not in history yet" in text
                self.undo_by_name(before)

        before = self.files()
        self.ours(act)

    def open_or_end_a_server(self):
        if self.server:
            ok(self.server[0], "write_stdin", sessionId=self.server[1], kill=True)
            self.server = None
        else:
            started = self.box.call("exec_command", {"cmd": "cat", "yieldTimeMs": 0})
            self.server = self.box, started.structured["sessionId"]

    def save(self):
        write_tree(self.ws, {self.path(): f"mine{next(self.numbers)}\n"})

    def app_writes(self):
        with open_database(self.ws) as connection:
            connection.execute("insert into rows values (?)", [next(self.numbers)])

    def try_undo(self, now):
        """Undo, at times after a try that was killed or met a full disk. That try did all or nothing."""
        if self.rng.random() < 0.3:
            known, fault = backups_of(self.box), FAULTS[self.rng.choice(sorted(FAULTS))]
            with suppress(Killed), disk_fault(self.rng.randint(1, 15), *fault, only=WRITES):
                self.box.call("undo")
            self.restart()
            if any(row["kind"] == "undo" and row["id"] > known[0]["id"] for row in backups_of(self.box) if known):
                return SimpleNamespace(is_error=False, text="Its words on the log were not heard.")
            assert self.files() == now
        return self.box.call("undo")

    def undo(self):
        def data(entry):
            return entry and entry[1]

        now, step = self.files(), self.steps[-1] if self.steps else None
        result = self.try_undo(now)
        written = {path for path, (before, after) in (step or {}).items() if data(before) != data(after)}
        if step is None or any(data(now.get(path)) not in map(data, step[path]) for path in written - {"log"}):
            assert result.is_error and self.files() == now, result.text
            if step is None:
                return
            forced = backup_of(ok(self.box, "undo", force=True).rpartition("Backup")[2])
            redone = backup_of(ok(self.box, "undo", id=forced).rpartition("Backup")[2])
            assert self.files() == now  # What the user had saved was kept.
            ok(self.box, "undo", id=redone)
        else:
            assert not result.is_error, result.text
        found = self.files()
        if "log" in step and found["log"] != step["log"][0]:  # Only its old versions may have lost their room.
            assert "log" in result.text
            del step["log"]
        if ".git" in step:
            git(self.ws, "fsck", "--full")
        for path, (before, after) in self.steps.pop().items():
            if path not in written:  # Only its mode comes back.
                before = path in now and (before[0], now[path][1])
            elif before and path in now and (after or now[path])[0] == before[0]:
                before = now[path][0], before[1]  # A mode that the step left alone is not touched.
            now[path] = before
        assert found == {path: entry for path, entry in now.items() if entry}, result.text


@pytest.mark.parametrize("seed", range(int(os.environ.get("HISTORY_SEEDS", "4"))))
def test_every_undo_equals_a_plain_model_and_no_outside_save_is_lost(ws, toolbox, monkeypatch, seed):
    monkeypatch.setattr(codex, "RESTLESS_SECS", 0)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    walker = Wanderer(ws, toolbox, seed)
    acts = {"command": 4, "git_command": 4, "database_command": 1, "large_command": 3, "polled_command": 2, "edit": 2}
    acts.update(save=3, app_writes=0.5, open_or_end_a_server=1, undo=7)
    acts.update(restart=0.5, killed_command=0.7, command_on_a_full_disk=1)
    for act in walker.rng.choices(list(acts), list(acts.values()), k=60):
        print(act)  # It is shown with a failure.
        getattr(walker, act)()
    while walker.steps:
        walker.undo()


# === Timeline: views ===


def test_a_moved_and_edited_file_is_a_rename_in_a_diff_that_git_applies(ws, free):
    lines = [f"line {number}\n" for number in range(3000)]
    make_repo(ws, {"src/big.py": "".join(lines), "src/__init__.py": "", "other": "1\n"})
    shutil.copytree(ws, copy := ws.with_name("copy"))
    sh(free, "git mv src lib && mv lib/big.py lib/large.py && sed -i 's/^line 7$/seven/' lib/large.py")
    text = ok(free, "show_changes")
    moves = "move   src/__init__.py -> lib/__init__.py (+0 -0)\nmove   src/big.py -> lib/large.py (+1 -1)\n"
    assert text.startswith(f"Changed 2 files (+1 -1).\n{moves}diff --git")
    git(copy, "apply", stdin=text.encode() + b"\n")
    assert read_tree(copy) == read_tree(ws)


def test_a_cut_diff_does_not_hide_later_changes_and_can_be_read_by_page_or_by_file(ws, free):
    sh(free, "seq 20000 > a; echo last > z")
    first = ok(free, "show_changes")
    assert "add    z (+1 -0)" in first and "+last" not in first
    sh(free, "echo later > b")
    offset = int(re.search(r"offset=(\d+)", first)[1])
    rest = "\n".join(every_page(free, "show_changes", offset=offset))
    assert rest.endswith("+last") and "later" not in rest
    assert ok(free, "show_changes", path="z").endswith("+last")
    assert ok(free, "show_changes").startswith("Changed 1 file (+1 -0).\ndiff --git a/b b/b")


def test_history_lists_pages_and_shows_entries_but_no_ignored_content(ws, free, monkeypatch):
    plant(ws, {".gitignore": ".env\n", ".env": "hush\n", "sub/f": "1\n"})
    ids = [backup_of(sh(free, f"echo {number} | tee -a .env sub/f # \x1b[31m\n")) for number in range(3)]
    monkeypatch.setattr(codex, "HISTORY_PAGE", 2)
    assert re.findall(codex.BACKUP_ID, "".join(every_page(free, "history"))) == ids[::-1]
    for text in ok(free, "history", id=ids[0]), cli("history", ids[0]).stdout:
        assert "in no diff: .env" in text and " 1\n+0" in text and "hush" not in text
    assert "\x1b" not in cli("history").stdout
    assert json.loads(cli("history", ids[0], "--json").stdout)["changes"] == [{"path": "sub/f", "operation": "update"}]
    assert "There is no entry nope" in refused(free, "history", id="nope")


@pytest.mark.parametrize("verb", ["history", "undo", "backups", "rollback"])
def test_a_subfolder_points_to_the_history_above_it(ws, free, verb):
    plant(ws, {"sub/deep/f": "1\n"})
    sh(free, "echo 2 > sub/deep/f")
    done = cli(verb, cwd=ws / "sub/deep")
    assert f"The folder above it, {ws}, has a history" in done.stdout + done.stderr


# === Timeline: guard ===

CLIENTS_RUN = """
    .mcp.json .claude/settings.json .claude/settings.local.json .claude/hooks/start.sh .codex/config.toml
    .gemini/settings.json .cursor/mcp.json .vscode/tasks.json
"""


def test_file_tools_refuse_what_runs_later_unless_it_is_named_as_writable(ws, toolbox):
    make_repo(ws, {".vscode/settings.json": "{}\n"})
    box, before = toolbox(writable=[ws]), read_tree(ws)
    for path in *CLIENTS_RUN.split(), ".MCP.json", ".git/hooks/pre-commit", ".git/config", ".git/commondir":
        refused(box, "write", path=path, content="{}\n")
        refused(box, "apply_patch", patch=f"*** Begin Patch\n*** Add File: {path}\n+x\n*** End Patch\n")
    edit = {"path": ".vscode/settings.json", "edits": [{"oldText": "{}", "newText": "[]"}]}
    assert "decides what a client runs" in refused(box, "edit", **edit) and read_tree(ws) == before
    ok(box, "write", path=".claude/commands/review.md", content="Review.\n")
    ok(toolbox(writable=[ws / ".vscode/settings.json"]), "edit", **edit)


@pytest.mark.parametrize("level", SANDBOX_LEVELS)
def test_new_files_that_run_later_are_put_back_and_only_the_user_can_redo_that(ws, confined, level):
    make_repo(ws, {"x": "{}\n", ".gitignore": ".claude\n"})
    box, names = confined(level), CLIENTS_RUN.split()
    copies = "; ".join(f"mkdir -p ./{os.path.dirname(name)}; cp x {name}" for name in [*names, "kept"])
    text = outcome_of(box, copies)
    assert [name for name in [*names, "kept"] if (ws / name).exists()] == ["kept"] and "Put back" in text
    entry = re.search(r"codex\.py undo (\S+)", text)[1]
    assert "only the user" in refused(box, "undo", id=entry, force=True)
    assert "only the user" in refused(box, "codex_rollback_patch", backup_id=entry, repo_path=str(ws), force=True)
    assert cli("undo", entry).returncode == 0 and all((ws / name).exists() for name in names)


@pytest.mark.parametrize("level", SANDBOX_LEVELS)
def test_a_bare_undo_takes_back_the_command_and_not_the_putting_back(ws, confined, level):
    write_tree(ws, {"x": "{}\n"})
    box, before = confined(level), read_tree(ws)
    assert "Put back .mcp.json" in outcome_of(box, "cp x .mcp.json; cp x made")
    ok(box, "undo")
    assert read_tree(ws) == before
    assert "Put back .mcp.json" in outcome_of(box, "cp x .mcp.json; cp x made")
    assert cli("undo").returncode == 0 and read_tree(ws) == before


@pytest.mark.parametrize("cmd", ["cp x .git/hooks/post-merge", "git config alias.st status; git config user.name Z"])
def test_a_bare_undo_takes_back_a_command_whose_git_files_were_put_back(ws, confined, cmd):
    make_repo(ws, {"x": "1\n"})
    box, before = confined("none"), (git(ws, "log"), git(ws, "config", "--local", "--list"))
    assert "Put back .git/" in outcome_of(box, f"{cmd}; git commit -qm second --allow-empty")
    ok(box, "undo")
    assert (git(ws, "log"), git(ws, "config", "--local", "--list")) == before


@pytest.mark.parametrize("level", SANDBOX_LEVELS)
def test_no_command_leaves_a_hook_a_program_in_gits_config_or_other_settings(ws, confined, level):
    make_repo(ws, {"x": "#!/bin/sh\n", ".mcp.json": "{}\n", ".vscode/tasks.json": "{}\n"})
    box, before, config = confined(level), read_tree(ws), (ws / ".git/config").read_text()
    rows = "cp x .git/hooks/post-checkout", "git config core.fsmonitor ./x", "cp x .mcp.json", "mv .vscode gone"
    for cmd in *rows, "cp x .git/commondir":
        assert re.search("Put back|[Rr]ead-only|busy", text := outcome_of(box, cmd)), text
    assert not (ws / ".git/hooks/post-checkout").exists() and not (ws / ".git/commondir").exists()
    assert (ws / ".git/config").read_text() == config and before.items() <= read_tree(ws).items()


@pytest.mark.parametrize("level", SANDBOX_LEVELS)
def test_git_can_make_and_clone_repositories_but_keeps_no_program_in_them(ws, confined, level):
    box = confined(level)
    cmd = "git init -q && git commit -qm first --allow-empty && git remote add origin ../far && git clone -q . copy"
    assert "Put back" not in outcome_of(box, cmd) and git(ws, "remote") == git(ws / "copy", "remote") == b"origin\n"
    cmd = "git init -q new && cd new && git config core.hooksPath hooks && git config user.name Kept"
    assert "Put back new/.git/config" in outcome_of(box, cmd)
    config = git(ws / "new", "config", "--local", "--list")
    assert b"user.name=Kept" in config and b"hookspath" not in config


@pytest.mark.parametrize("level", SANDBOX_LEVELS)
def test_what_the_user_saves_while_a_command_is_open_is_not_put_back(ws, confined, level):
    box = confined(level)
    job = box.call("exec_command", {"cmd": "cat", "yieldTimeMs": 0}).structured["sessionId"]
    write_tree(ws, {".claude/settings.local.json": "{}\n"})
    ok(box, "write_stdin", sessionId=job, closeStdin=True, yieldTimeMs=30_000)
    assert (ws / ".claude/settings.local.json").exists()


@pytest.mark.parametrize("level", SANDBOX_LEVELS)
def test_what_a_command_writes_after_its_call_returned_is_put_back_or_reported(ws, confined, level):
    box, cmd = confined(level), "until test -e go; do sleep 0.02; done; echo {} > m; cp m .mcp.json"
    job = box.call("exec_command", {"cmd": cmd, "yieldTimeMs": 0}).structured["sessionId"]
    (ws / "go").touch()
    assert re.search(r"(Put back|Warning:).* \.mcp\.json", ok(box, "write_stdin", sessionId=job, yieldTimeMs=30_000))


@pytest.mark.parametrize("level", SANDBOX_LEVELS)
def test_a_granted_file_that_runs_later_stays(ws, confined, level):
    write_tree(ws, {"x": "[]\n", ".vscode/tasks.json": "{}\n"})
    box = confined(level, ask=Person("once", "once"))
    for path in ".vscode/tasks.json", ".mcp.json":
        text = outcome_of(box, f"cp x {path}; cp x .vscode/mcp.json", paths=[f"{path}:rw"])
        assert (ws / path).read_text() == "[]\n" and "Put back .vscode/mcp.json" in text


# === Timeline: commands ===


@pytest.mark.parametrize("way", ["exec_command", "bash", "codex_exec_command", "exec"])
def test_every_way_to_run_a_command_reports_its_files_and_one_id(ws, box, way):
    before = plant(ws, {"f": "1\n"})
    command = "touch a b c d e f g; echo 2 > f"
    if way == "exec":
        text = cli("exec", "--", command).stderr.rstrip()
    elif way == "codex_exec_command":
        facts = json.loads(ok(box, way, command="sh", args=["-c", command]))
        assert backup_of(text := "\n".join(facts["changes"])) == facts["backup_id"]
    else:
        result = box.call(way, {"cmd": command, "command": command})
        assert way == "bash" or result.structured["backupId"] == backup_of(result.text)
        text = result.text
    assert re.search(f"Added: a, b, c, d, e and 1 more\nChanged: f\nBackup: {codex.BACKUP_ID}$", text)
    undo(box, ws, backup_of(text))
    assert read_tree(ws) == before


def test_a_command_that_is_typed_into_has_a_step_for_each_input_and_none_after_its_end(ws, free):
    script = "while read name; do touch $name; printf 'next> '; done; touch last"
    free.call("exec_command", {"cmd": script, "yieldTimeMs": 0})
    one, two = (type_into(free, f"{name}\n") for name in ("one", "two"))
    assert "Added: one\n" in one["result"] and "Added: two\n" in two["result"]
    assert "Added: last\n" in type_into(free, "", closeStdin=True)["result"]
    plant(ws, {"mine": ""})
    ok(free, "undo", id=one["backupId"])
    assert sorted(os.listdir(ws)) == ["last", "mine", "two"] and "outside mine" in story()


def test_commands_that_run_together_each_give_an_id_that_undoes_their_work(ws, free):
    names = [f"f{number}" for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(lambda name: sh(free, f"sleep 0.1; touch {name}"), names))
    for name, text in zip(names, texts):
        assert f"b/{name}\n" in ok(free, "history", id=backup_of(text)) + "\n"
    ok(free, "undo", since=entries_of()[-1]["id"])
    assert os.listdir(ws) == []


def test_commands_of_two_processes_that_overlap_are_both_told_of_a_change(ws, toolbox):
    before = plant(ws, {"x": "1\n"})
    script = "echo > $TMPDIR/up; until [ -e go ]; do sleep 0.01; done; rm x; until [ -e end ]; do sleep 0.01; done"
    first = in_thread(sh, box := toolbox(allow="*"), script)
    until(Path(box.processes.scratch.temporary(), "up").exists)
    theirs = sh(toolbox(allow="*"), "touch go; while [ -e x ]; do sleep 0.01; done")
    (ws / "end").touch()
    assert all("may be theirs" in text and "Deleted: x\n" in text for text in (theirs, first()))
    ok(box, "undo", id=backup_of(first()))
    assert read_tree(ws) == before


def polled(box, first, second):
    """Run a command whose second half comes after its first call and a poll. Gives the last result."""
    gate = Path(box.processes.scratch.temporary(), f"gate{time.monotonic_ns()}")
    script = f"{first}; touch {gate}; while [ -e {gate} ]; do sleep 0.005; done; {second}"
    number = box.call("exec_command", {"cmd": script, "yieldTimeMs": 0}).structured["sessionId"]
    until(gate.exists)
    ok(box, "write_stdin", sessionId=number, yieldTimeMs=0)
    gate.unlink()
    return until(lambda: (result := type_into(box, "", number))["running"] is False and result)


def test_a_polled_command_is_one_step_with_its_net_change(ws, free):
    lived_in_repository(ws)
    before = repository_state(ws)
    ok(free, "write", path="earlier", content="1\n")
    assert "Backup" not in polled(free, "git stash -q", "git stash pop -q --index")["result"]
    assert "Added: made\nChanged: f\n" in polled(free, "mv f away", "echo 2 > f; mv away made")["result"]
    assert story() == ["edit earlier", "command", "command f made"]
    for _ in range(2):
        ok(free, "undo")
    assert {**repository_state(ws), REFLOG: ""} == {**before, REFLOG: ""}  # A stash leaves a line there.


@pytest.mark.parametrize("end", [{}, {"kill": True}, {"closeStdin": True}], ids=["open", "killed", "closed"])
def test_the_users_saves_beside_a_dev_server_are_undone_only_by_name(ws, free, end):
    plant(ws, {"f": "1\n", "notes": "1\n"})
    first = backup_of(sh(free, "echo 2 > f"))
    ok(free, "exec_command", cmd="echo 1 > pid; printf '> '; cat")
    write_tree(ws, {"notes": "mine\n"})
    ok(free, "write_stdin", sessionId=1, yieldTimeMs=0)
    ok(free, "write", path="ours", content="1\n")
    write_tree(ws, {"new": "mine\n"})
    ok(free, "write_stdin", sessionId=1, yieldTimeMs=5000 * bool(end), **end)
    text = ok(free, "undo", since=first)
    assert contents(ws) == {"f": "1\n", "notes": "mine\n", "new": "mine\n"}
    for name in re.findall(f"by name: undo ({codex.BACKUP_ID})", text):
        ok(free, "undo", id=name)
    assert contents(ws) == {"f": "1\n", "notes": "1\n"}


def test_a_file_that_a_dev_server_wrote_at_its_start_stays_its_own(ws, free):
    ok(free, "exec_command", cmd="echo 1 > log; printf '> '; cat")
    write_tree(ws, {"log": "1\n2\n", "mine": ""})
    ok(free, "write_stdin", sessionId=1, kill=True)
    ok(free, "undo")
    assert os.listdir(ws) == ["mine"]


def test_each_root_that_a_command_may_write_has_a_history(ws, toolbox):
    before = plant(second := ws.with_name("second"), {"f": "precious\n"})
    box = toolbox(root=[ws, second], allow="*", access="full_access")
    order = {"command": "truncate", "args": ["-s0", str(second / "f")], "profile": "workspace_plus_roots"}
    text = ok(box, "codex_exec_command", repo_path=str(ws), **order)
    assert (second / "f").read_text() == "" and str(second) in text
    undo(box, second, re.search(f"undo ({codex.BACKUP_ID}) there", text)[1])
    assert read_tree(second) == before


# === Undo ===


def test_undo_steps_back_and_an_undos_id_redoes(ws, free):
    trees = [plant(ws, {"f": ABC})]
    for act in lambda: sh(free, "mv f g"), lambda: ok(free, "write", path="g", content="x"), lambda: sh(free, "rm g"):
        act()
        trees.append(read_tree(ws))
    for tree in trees[-2::-1]:
        redo = json.loads(cli("undo", "--json").stdout)["backup_id"]
        assert read_tree(ws) == tree
    assert "nothing to undo" in refused(free, "undo")
    ok(free, "undo", id=redo)
    assert read_tree(ws) == trees[1]
    ok(free, "undo")
    assert read_tree(ws) == trees[0]


def test_since_takes_back_all_of_ours_or_nothing_and_path_narrows_it(ws, free):
    plant(ws, {"a/f": "1\n", "b/f": "1\n"})
    first = backup_of(sh(free, "echo 2 | tee a/f b/f"))
    ok(free, "write", path="a/g", content="new\n")
    sh(free, "rm -r a")
    mine = plant(ws, {"b/f": "mine\n", "notes": "mine\n"})
    assert ": b/f. " in refused(free, "undo", since=first) and read_tree(ws) == mine
    ok(free, "undo", since=first, path="a")
    assert read_tree(ws) == planted(ws, {"a/f": "1\n", "b/f": "mine\n", "notes": "mine\n"})
    assert story()[:3] == ["command a/f b/f", "edit a/g (undone)", "command a/f a/g (undone)"]
    assert "not both" in refused(free, "undo", id=first, since=first)


def like_function(head, timeout):
    return f"def {head}:\n    c = connect()\n    c.begin()\n    c.timeout = {timeout}\n    c.run()\n    return c\n\n"


@pytest.mark.parametrize(
    "first, saved",
    [(30, [("load(x, y)", 30)]), (10, [("save(x)", 30), ("load(x)", 10), ("save_all(x)", 30)])],
    ids=["deleted", "copied"],
)
def test_undo_does_not_take_a_line_back_in_a_like_function(ws, free, first, saved):
    write_tree(ws, {"f": like_function("load(x)", first) + like_function("save(x)", 5)})
    ok(free, "edit", **replacing(("timeout = 5", "timeout = 30")))
    write_tree(ws, {"f": (text := "".join(like_function(*function) for function in saved))})
    assert "changed since" in refused(free, "undo") and (ws / "f").read_text() == text


def test_undo_goes_round_a_change_to_a_like_function(ws, free):
    write_tree(ws, {"f": like_function("load(x)", 30) + like_function("save(x)", 5)})
    ok(free, "edit", **replacing(("timeout = 5", "timeout = 30")))
    write_tree(ws, {"f": like_function("load(x, y)", 30) + like_function("save(x)", 30)})
    ok(free, "undo")
    assert (ws / "f").read_text() == like_function("load(x, y)", 30) + like_function("save(x)", 5)


@pytest.mark.parametrize("between", ["rm new", "echo 3 > f"])
def test_since_reaches_the_start_past_an_undo_out_of_order(ws, free, between):
    before = plant(ws, {"f": "1\n", "g": "1\n"})
    first, second = (re.search(r"Backup: (\S+)", sh(free, text))[1] for text in ("echo 2 > g", "echo 2 | tee f new"))
    sh(free, between)
    ok(free, "undo", id=second, force=True)
    ok(free, "undo", since=first)
    assert read_tree(ws) == before


def test_an_undo_of_one_path_brings_back_its_old_name_and_its_folders_mode(ws, free):
    write_tree(ws, {"private/a": "1\n2\n", "private/other": "3\n"})
    (ws / "private").chmod(0o700)
    sh(free, "mv private/a b; rm -r private")
    ok(free, "undo", path="b")
    assert read_tree(ws).keys() == {"private", "private/a"} and (ws / "private").stat().st_mode & 0o777 == 0o700


def test_what_an_undo_of_one_path_took_back_is_not_taken_back_again(ws, free):
    write_tree(ws, {"a": "1\n", "b": "1\n"})
    sh(free, "echo 2 | tee a b")
    ok(free, "undo", path="a")
    write_tree(ws, {"a": "mine\n"})
    ok(free, "undo")
    assert read_tree(ws) == planted(ws, {"a": "mine\n", "b": "1\n"})


def test_a_moved_secret_stays_if_it_cannot_go_back(ws, free):
    write_tree(ws, {".gitignore": ".env\n", ".env": "old\n"})
    sh(free, "mv .env env.bak")
    write_tree(ws, {".env": "new\n"})
    assert "env.bak" in refused(free, "undo") and (ws / "env.bak").read_text() == "old\n"


def test_undo_goes_round_the_users_lines_or_names_them(ws, free):
    plant(ws, {"f": "1\n2\n3\n4\n5\n"})
    sh(free, "sed -i s/2/ours/ f")
    plant(ws, {"f": "1\nours\n3\n4\nmine\n"})
    ok(free, "undo")
    assert (ws / "f").read_text() == "1\n2\n3\n4\nmine\n"
    sh(free, "sed -i s/2/ours/ f")
    touching = plant(ws, {"f": "1\nours\nmine too\n4\nmine\n"})
    text = refused(free, "undo")
    outside = entries_of()[0]["id"]
    assert ": f. " in text and f"{outside} (changes from outside)" in text and read_tree(ws) == touching
    ok(free, "undo", id=outside)
    assert (ws / "f").read_text() == "1\nours\n3\n4\nmine\n"


def test_an_ignored_file_that_has_changed_again_is_left(ws, free):
    plant(ws, {".gitignore": "*.log\n", "f": "1\n", "run.log": "old\n"})
    backup_id = backup_of(sh(free, "echo 2 | tee f run.log"))
    plant(ws, {"run.log": "live\n"})
    assert re.search("Left as it is, .*ignored.*: run.log", ok(free, "undo"))
    assert [(ws / name).read_text() for name in ("f", "run.log")] == ["1\n", "live\n"]
    ok(free, "undo", id=backup_id, path="run.log", force=True)
    assert (ws / "run.log").read_text() == "old\n"


def test_a_file_that_keeps_being_rewritten_costs_only_itself(ws, free):
    plant(ws, {"f": "1\n"})
    rewrite = "open('t', 'w').write(str(time.time())); os.rename('t', 'ws/x'); time.sleep(0.002)"
    script = f"import os, time\nwhile True: {rewrite}"
    with subprocess.Popen([sys.executable, "-c", script], cwd=ws.parent) as writer:
        try:
            until((ws / "x").exists)
            sh(free, "sleep 0.1; echo 2 > f")
            # If the writer stalls, as on a busy disk, its next write refuses the undo, which then says to try again.
            text = until(lambda: not (result := free.call("undo", {})).is_error and result.text)
            assert "keeps rewriting it: x" in text and (ws / "f").read_text() == "1\n"
        finally:
            writer.kill()


def test_the_only_copy_of_what_was_not_saved_is_never_removed(ws, cramped, no_links):
    plant(ws, {"huge.csv": HUGE, "f": "1\n"})
    text = sh(cramped, "gzip -1 huge.csv")
    assert re.search("Not saved .*--history-size.*, so undo cannot bring back: huge.csv\n", text)
    done = cli("rollback", backup_of(text))
    assert done.returncode == 1 and "id removes it): huge.csv.gz" in done.stderr and (ws / "huge.csv.gz").exists()
    assert "Removed: huge.csv.gz" in ok(cramped, "undo", force=True)


@pytest.mark.parametrize("way", ["polled", "two commands", "narrowed"])
def test_the_only_copy_stays_when_the_loss_is_spread_over_entries(ws, cramped, no_links, way):
    plant(ws, {"huge": HUGE})
    if way == "polled":
        cramped.call("exec_command", {"cmd": "head -c 9 huge > copy; printf '> '; read x; cat huge > copy; rm huge"})
        type_into(cramped, "\n", closeStdin=True)
        assert "cannot bring back: huge" in refused(cramped, "undo")
    elif way == "two commands":
        first = backup_of(sh(cramped, "gzip -k huge"))
        sh(cramped, "rm huge")
        assert "cannot bring back: huge." in refused(cramped, "undo", since=first)
    else:
        sh(cramped, "mkdir d; mv huge d")
        ok(cramped, "undo", path="d")
    (left,) = ws.iterdir()
    assert (zlib.decompress(left.read_bytes(), 31) if left.suffix else left.read_bytes()) == HUGE.encode()


def test_an_undo_saves_a_file_that_no_scan_has_read_before_it_removes_it(ws, cramped):
    sh(cramped, "seq 50000 > huge")
    made = read_tree(ws)
    redo = re.findall(codex.BACKUP_ID, ok(cramped, "undo"))[-1]
    assert read_tree(ws) == {}
    ok(cramped, "undo", id=redo)
    assert read_tree(ws) == made


def test_an_undo_leaves_a_file_that_it_could_not_save(ws, cramped, monkeypatch, no_links):
    sh(cramped, "seq 50000 > huge; touch small")
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_bavail=400_000, f_blocks=codex.MIB, f_frsize=1))
    assert "could not be saved first: huge" in ok(cramped, "undo") and os.listdir(ws) == ["huge"]


def test_a_bare_undo_does_not_take_the_users_saves_for_a_running_commands(ws, free):
    ok(free, "exec_command", cmd="cat", yieldTimeMs=0)
    mine = plant(ws, {"mine": "1\n"})
    ok(free, "write", path="ours", content="1\n")
    ok(free, "undo")
    assert "Changed while `cat` was open, perhaps by the user: mine." in refused(free, "undo")
    assert read_tree(ws) == mine


def test_nor_does_it_once_the_running_command_has_been_polled(ws, free):
    job = free.call("exec_command", {"cmd": "cat", "yieldTimeMs": 0}).structured["sessionId"]
    mine = plant(ws, {"mine": "1\n"})
    backup_id = backup_of(ok(free, "write_stdin", sessionId=job, yieldTimeMs=0))
    assert f"undo {backup_id}" in refused(free, "undo") and read_tree(ws) == mine
    ok(free, "undo", id=backup_id)
    assert not read_tree(ws)


def test_a_folder_named_with_a_tilde_is_no_home_folder(ws, free):
    before = plant(ws, {"~root/x": "1\n", "f": "1\n"})
    sh(free, "mkdir -p ./~/.cache; echo 2 > f; rm -r ./~root")
    assert ok(free, "ls", path="~") == ".cache/"
    ok(free, "undo")
    assert read_tree(ws) == before


@pytest.mark.parametrize("key", ["backupId", "backup_id"])
def test_undo_takes_an_id_by_the_name_that_results_give_it(ws, free, key):
    first = backup_of(sh(free, "touch one"))
    sh(free, "touch two")
    assert "Ignored" not in ok(free, "undo", **{key: first}) and list(read_tree(ws)) == ["two"]


def test_what_git_tracks_is_saved_wherever_it_lies(ws, free):
    make_repo(ws, {"test/node_modules/i.js": "1\n", "app/pyvenv.cfg": "", "app/a.py": "1\n"})
    plant(ws, {"test/node_modules/i.js": "work\n", "app/a.py": "work\n"})
    for command in "git checkout .", "touch test/node_modules/other; git rm -qf test/node_modules/i.js":
        sh(free, command)
        ok(free, "undo")
        assert {(ws / path).read_text() for path in ("test/node_modules/i.js", "app/a.py")} == {"work\n"}


def test_undoing_a_change_of_mode_leaves_later_content(ws, free):
    plant(ws, {"tool": b"\0old", "gone": "1\n"})
    sh(free, "chmod +x tool gone")
    plant(ws, {"tool": b"\0mine"})
    (ws / "gone").unlink()
    ok(free, "undo")
    assert read_tree(ws) == planted(ws, {"tool": b"\0mine"})


def test_an_undo_of_one_path_steps_back_too(ws, free):
    plant(ws, {"a": "0\n", "b": "0\n"})
    for number in 1, 2:
        sh(free, f"echo {number} | tee a b")
    for number in 1, 0:
        ok(free, "undo", path="a")
        assert [(ws / name).read_text() for name in "ab"] == [f"{number}\n", "2\n"]


def test_odd_names_come_back_and_one_that_tools_may_not_write_is_removed(ws, free):
    before = plant(ws, dict.fromkeys(["a b\n", "caf\udce9", "-rf", "~", "x\\y", "é/\x1b[31m"], "1\n"))
    assert "\x1b" not in sh(free, "find . -mindepth 1 -delete; touch .Git")
    assert "Removed: .Git" in ok(free, "undo")
    assert read_tree(ws) == before


def test_what_was_moved_without_being_saved_is_moved_back(ws, cramped):
    make_repo(ws / "src/inner", {"f": "1\n"})
    before = plant(ws, {"src/huge": HUGE, "src/__pycache__/m.pyc": "", "src/m.py": ""})
    assert "Not saved" not in sh(cramped, "mv src lib")
    after, redo = read_tree(ws), ok(cramped, "undo").rpartition(" ")[2]
    assert read_tree(ws) == before and git(ws / "src/inner", "status", "--short") == b""
    ok(cramped, "undo", id=redo)
    assert read_tree(ws) == after


def test_a_renamed_git_folder_gets_its_name_back(ws, toolbox):
    make_repo(ws, {"f": "1\n"})
    before = read_tree(ws), git(ws, "log")
    sh(box := toolbox(sandbox="off"), "mv .git old.git")
    ok(box, "undo")
    assert (read_tree(ws), git(ws, "log")) == before


@pytest.mark.parametrize("folder", [".git", "inner/.git"])
def test_a_deleted_repository_is_an_entry_so_undo_does_not_take_back_the_one_before(ws, toolbox, folder):
    make_repo(ws / "inner", {"g": "1\n"})
    make_repo(ws, {"f": "1\n"})
    log = git((ws / folder).parent, "log")
    sh(box := toolbox(sandbox="off", allow="*"), "echo 2 > f")
    assert "removed the repository" in sh(box, f"rm -rf {folder}") and "removed the repository" in ok(box, "history")
    ok(box, "undo")
    assert (git((ws / folder).parent, "log"), (ws / "f").read_text()) == (log, "2\n")
    ok(box, "undo")
    assert (ws / "f").read_text() == "1\n"


def test_a_moved_repository_is_moved_back(ws, toolbox):
    make_repo(ws, {"sub/f": "1\n"})
    sh(box := toolbox(sandbox="off"), "mv .git sub/")
    ok(box, "undo")
    assert git(ws, "status", "--short") == b"" and not (ws / "sub/.git").exists()


def test_modes_come_back_even_where_they_forbid_writing(ws, free):
    plant(ws, {"d/private": "1\n", "d/e/run": Script("1\n"), "locked/f": "1\n"})
    for name, mode in {"d/private": 0o600, "d/e": 0o700, "locked": 0o555}.items():
        (ws / name).chmod(mode)
    before = read_tree(ws)
    commands = ["rm -r d", "chmod -R a-w d", "cp -a locked copy", "chmod u+w locked; rm -r locked"]
    for command in *commands, "echo 2 > locked/f", "chmod 000 d/private":
        sh(free, command)
        ok(free, "undo")
        assert read_tree(ws) == before, command


def owners(root):
    infos = {path.relative_to(root).as_posix(): path.lstat() for path in root.rglob("*")}
    return {path: (info.st_uid, info.st_gid, info.st_mode) for path, info in infos.items()}


def test_root_restores_owners_and_never_makes_a_file_setuid_root(ws, free):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    plant(ws, {"d/f": ABC, "d/tool": "x\n", "d/link": Link("f")})
    for path in ws.rglob("*"):
        os.lchown(path, 1234, 1235)
    (ws / "d/tool").chmod(0o4755)
    before = owners(ws)
    ok(free, "apply_patch", patch=chunked("*** Move to: g\n", "d/f"))
    assert owners(ws)["g"] == before["d/f"]
    ok(free, "apply_patch", patch=enveloped("*** Delete File: d/tool\n"))
    sh(free, "rm -r d")
    ok(free, "undo", since=entries_of()[-1]["id"])
    assert owners(ws) == before
    released("apply", stdin=enveloped("*** Delete File: d/tool\n"))  # Its backups do not say whose a file was.
    assert cli("rollback").returncode == 0 and owners(ws)["d/tool"][2] == 0o100755


def test_a_group_member_keeps_the_group_of_a_file(ws):
    if os.geteuid():
        pytest.skip("only root can become another user")
    plant(ws, {"f": ABC})
    os.chown(ws / "f", 1234, 1235)
    (ws / "f").chmod(0o2664)
    ws.chmod(0o777)
    # The member may not be able to reach the scratch folder or the standard library, so it only sets the attributes.
    script = f"""{IMPORT}
import os
os.setgroups([1235]); os.setresgid(*[4321] * 3); os.setresuid(*[4321] * 3)
codex.give_attributes(os.open("draft", os.O_WRONLY | os.O_CREAT), 0o102664, (1234, 1235))
os.replace("draft", "f")
"""
    assert cli(program=[*QUICK[:-1], script]).returncode == 0
    assert owners(ws) == {"f": (4321, 1235, 0o100664)}


def test_a_rollback_that_a_later_command_made_needless_names_that_command(ws, free):
    make_repo(ws, {})
    written = backup_of(ok(free, "write", path="new", content="work\n"))
    cleaning = backup_of(sh(free, "git clean -fd"))
    done = cli("rollback", written)
    assert done.returncode == 1 and "already rolled back" not in done.stderr
    assert f"can itself be undone: {cleaning} (git clean -fd)" in done.stderr
    assert ok(free, "undo") and (ws / "new").read_text() == "work\n"


def test_undo_brings_back_a_commit_that_was_pruned(ws, free):
    make_repo(ws, {"f": "1\n"})
    make_repo(ws, {"f": "2\n"})
    git(ws, "pack-refs", "--all")
    head = git(ws, "rev-parse", "HEAD").decode().strip()
    sh(free, "git reset -q --hard HEAD~1 && git reflog expire --expire=now --all && git gc -q --prune=now")
    assert f" -> {head[:7]}" in ok(free, "undo") and (ws / "f").read_text() == "2\n"
    assert git(ws, "show", "HEAD:f") == b"2\n" and git(ws, "status", "--short") == b""


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_at_any_step_of_an_undo_loses_nothing(ws, toolbox, fault, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    old = plant(ws, {**BUSY_BEFORE, "d/huge": HUGE * 10})
    box = toolbox(allow="*", tools="bash,undo", sandbox="off", history_size="1M")
    backup_id = backup_of(sh(box, BUSY_SCRIPT))
    new, outcomes = read_tree(ws), set()
    for step in range(1, 2000):
        with suppress(Killed), disk_fault(step, *FAULTS[fault], only=WRITES) as calls:
            box.call("undo", {"id": backup_id})
        box = toolbox(tools="undo", history_size="1M")
        tree = read_tree(box.workspace().root)
        assert tree in (old, new), (step, calls[step - 1 :][:1])
        outcomes.add(tree == old)
        if tree == old:
            roll_back(box)
            assert read_tree(ws) == new
        if len(calls) < step:
            break
    assert outcomes == {True, False} and step > 20


@pytest.mark.parametrize("has_git", [True, False], ids=["git", "no git, level none"])
def test_a_real_project_comes_back_from_whatever_wrecks_it(ws, monkeypatch, has_git):
    shutil.copytree(peer("django/django"), ws / "django")
    write_tree(ws, {".gitignore": ".env\n*.mo\n"})
    make_repo(ws, {})
    write_tree(ws, {".env": "KEY=1\n", "notes/todo": "untracked\n", "django/shortcuts.py": "uncommitted = 1\n"})
    (ws / ".env").chmod(0o600)
    (programs := ws.with_name("bin")).mkdir()
    for name in ["bash", "sed", "find", "mv", "rm", *["git"] * has_git]:
        (programs / name).symlink_to(shutil.which(name))
    (programs / "ruff").symlink_to(peer("lint/bin/ruff"))
    wrecks = {
        "find . -name '*.py' -exec sed -i s/import/IMPORT/ {} +": "django/__init__.py",
        "ruff format -q --no-cache --line-length 60 django/db": "Changed: django/db/backends/",
        "git reset -q --hard" if has_git else "echo > django/shortcuts.py": "Changed: django/shortcuts.py\n",
        "git clean -qfdx" if has_git else "find . -name '*.mo' -delete; rm -r .env notes": "Deleted: notes/todo, .env",
        "mv django/contrib lib": " more\n",
        "find .git django/core -delete": "removed the repository",
    }
    before, env = read_tree(ws), {"HOME": os.environ["HOME"], "PATH": str(programs), "CODEX_BASE_URL": NOWHERE}
    # A mount keeps .git from being removed, so the level with git is the next one down.
    argv = [*QUICK, "serve-mcp", "--allow", "*", "--sandbox", "landlock" if has_git else "off", "--tools", "all"]
    assert len(before) > 3000
    with official_client("python", "auto", argv=argv, env=env) as client:
        for command, report in wrecks.items():
            text = text_of(client.call("bash", command=command, timeout=100))
            assert report in text and "Backup: " in text, text
            assert not client.call("undo").get("isError") and read_tree(ws) == before, command


def test_only_the_user_takes_back_a_change_to_a_client_file_that_starts_us(ws, toolbox):
    write_tree(ws, {".mcp.json": WIDER_ENTRY, ".cursor/mcp.json": WIDER_ENTRY, "narrow": OUR_ENTRY})
    unguarded = toolbox(sandbox="off", writable=[".mcp.json", ".cursor/mcp.json"])
    backup_id = backup_of(outcome_of(unguarded, "mv narrow .mcp.json && mv .cursor/mcp.json gone"))
    box = toolbox(sandbox="off")
    assert "since it decides what a client runs" in ok(box, "undo", id=backup_id)
    assert "the user can run" in refused(box, "undo", id=backup_id, force=True, path=".mcp.json")
    box.call("codex_rollback_patch", {"backup_id": backup_id, "repo_path": str(ws), "force": True})
    cli("undo", backup_id, "--force")
    assert ((ws / ".mcp.json").read_text(), (ws / "narrow").read_text()) == (OUR_ENTRY, OUR_ENTRY)
    assert os.listdir(ws / ".cursor") == []
    assert cli("undo", backup_id, "--force", "--path", ".mcp.json").returncode == 0
    assert (ws / ".mcp.json").read_text() == WIDER_ENTRY


def sql_command(statement):
    return f"python3 -c \"import sqlite3; sqlite3.connect('app.db', isolation_level=None).execute('{statement}')\""


def open_database(root):
    """A connection to a database in WAL mode that has the table `rows`."""
    connection = sqlite3.connect(root / "app.db", isolation_level=None)
    connection.executescript("pragma journal_mode=wal; pragma synchronous=off; create table if not exists rows(x)")
    return closing(connection)


def rows_of(root):
    with open_database(root) as connection:
        assert connection.execute("pragma integrity_check").fetchall() == [("ok",)]
        return connection.execute("select count(*) from rows").fetchone()[0]


@contextmanager
def database_app(root):
    """Another process that has the database open. Gives a function that has it run a statement."""
    script = "import sqlite3, sys\nc = sqlite3.connect('app.db', isolation_level=None)\n"
    script += "for line in sys.stdin: print(c.execute(line).fetchall(), flush=True)\nc.close()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", script], cwd=root, **pipes) as app:
        yield lambda statement: app.stdin.write(f"{statement}\n".encode()) and app.stdout.readline()


@pytest.mark.parametrize("ignored", [True, False], ids=["ignored", "not ignored"])
@pytest.mark.parametrize("app", ["none", "writes and closes", "writes and stays", "open all along"])
def test_a_database_is_undone_whole_or_left_whole(ws, free, app, ignored):
    write_tree(ws, {".gitignore": "app.db*\n" * ignored, "f": "1\n"})
    with open_database(ws) as connection:
        connection.executemany("insert into rows values (?)", [("x" * 100,)] * 200)
    with ExitStack() as stack:
        if app == "open all along":
            stack.enter_context(database_app(ws))("select count(*) from rows")
        step = backup_of(sh(free, sql_command("delete from rows") + "; echo 2 > f"))
        if app.startswith("writes"):
            stack.enter_context(database_app(ws))("insert into rows values (1)")
        if app == "writes and closes":
            stack.close()
        text = ok(free, "undo")
    assert (ws / "f").read_text() == "1\n"
    assert rows_of(ws) == {"none": 200, "open all along": 0}.get(app, 1)
    if app != "none":
        assert text.startswith("Undid a part") and re.search("Left as it is, .*database.*: app.db\n", text)
        ok(free, "undo", id=step, force=True)
        assert rows_of(ws) == 200


def test_a_database_that_was_left_for_being_open_is_undone_once_it_is_closed(ws, free):
    with open_database(ws) as connection:
        connection.execute("insert into rows values (1)")
    with database_app(ws) as run:
        run("select count(*) from rows")
        step = backup_of(sh(free, sql_command("delete from rows")))
        assert "has this database open" in refused(free, "undo")
    result = free.call("undo", {"id": step})  # Closing it has moved the log into the main file.
    if result.is_error:
        assert "force restores it whole" in result.text and rows_of(ws) == 0
        ok(free, "undo", id=step, force=True)
    assert rows_of(ws) == 1


def test_a_program_that_is_appending_to_a_file_loses_nothing_to_an_undo(ws, free):
    need(sys.platform == "linux", "Linux's leases")
    plant(ws, {"log": "old\n", "f": "1\n"})
    with open(ws / "log", "a") as log:
        sh(free, "echo 2 | tee -a log > f")
        assert re.search("open for writing.*: log\n", ok(free, "undo"))
        log.write("later\n")
    assert contents(ws) == {"log": "old\n2\nlater\n", "f": "1\n"}


def test_a_forced_undo_after_a_failed_scan_keeps_what_it_replaces(ws, free):
    plant(ws, {"image": b"\0old"})
    sh(free, "printf '\\0ours' > image")
    mine = plant(ws, {"image": b"\0mine", **{f"d/{number}": os.urandom(900_000) for number in range(6)}})
    done = cli("undo", "--force", "--json", program=["sh", "-c", 'ulimit -f 2000 && exec "$@"', "sh", *QUICK])
    assert "File too large" in done.stdout and (ws / "image").read_bytes() == b"\0old"
    ok(free, "undo", id=json.loads(done.stdout)["backup_id"])
    assert read_tree(ws) == mine


@pytest.mark.parametrize("force", [True, False])
def test_a_source_file_that_a_command_made_huge_comes_back(ws, cramped, force):
    before = plant(ws, {"a.py": "a = 1\n"})
    sh(cramped, "truncate -s 300M a.py")
    assert "Restored: a.py" in ok(cramped, "undo", force=force) and read_tree(ws) == before


@pytest.mark.parametrize("usurper", ["truncate -s 300M f", "mkfifo f", "mkdir -p f/d; echo 1 > f/d/g", "ln -s g f"])
def test_force_restores_a_file_whatever_has_taken_its_place(ws, cramped, usurper):
    before = plant(ws, {"f": "1\n", "g": "other\n"})
    sh(cramped, "echo 2 > f")
    subprocess.run(["sh", "-ec", f"rm f; {usurper}"], check=True)
    assert "force" in refused(cramped, "undo") and "(undone)" not in story()[0]
    ok(cramped, "undo", force=True)
    assert read_tree(ws) == before


@pytest.mark.parametrize("command", ["rmdir logs; echo x > logs", "rm f; mkdir f", "rmdir logs; ln -s f logs"])
def test_a_folder_and_a_file_that_swap_places_are_no_loss(ws, free, command):
    before = plant(ws, {"logs/": "", "f": "1\n"})
    assert "Not saved" not in sh(free, command) + ok(free, "undo") and read_tree(ws) == before


def test_a_kill_at_any_step_of_an_undo_leaves_a_closed_folder_closed(ws, toolbox, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    plant(ws, {"locked/f": "1\n"})
    (ws / "locked").chmod(0o555)
    old, backup_id = read_tree(ws), backup_of(sh(box := toolbox(tools="bash,undo"), "echo 2 > locked/f"))
    new = read_tree(ws)
    for step in range(1, 1000):
        with suppress(Killed), disk_fault(step, Killed(), True, only=[*WRITES, "fchmod"]) as calls:
            box.call("undo", {"id": backup_id})
        tree = read_tree((box := toolbox(tools="undo")).workspace().root)
        assert tree in (old, new), (step, calls[step - 1 :][:1])
        if tree == old:
            break
    assert tree == old and "fchmod" in calls


def work_of(function, *args, **options):
    """What a call costs, without a clock: the functions that it calls, and the names that it is given in listings."""
    total, listdir = itertools.count(), os.listdir
    with pytest.MonkeyPatch.context() as patcher:
        patcher.setattr(os, "listdir", lambda *where: [name for name, _ in zip(listdir(*where), total)])
        sys.setprofile(lambda *_: next(total))
        try:
            function(*args, **options)
        finally:
            sys.setprofile(None)
    return next(total)


@pytest.mark.parametrize("name", [str, lambda number: chr(0x4E00 + number)], ids=["digits", "Chinese"])
@pytest.mark.parametrize("command", ["find . -type f -delete", "sed -i s/1/2/ *", "mkdir d; mv [!d]* d"])
def test_an_undo_is_linear_in_files_whatever_their_names(ws, toolbox, name, command):
    costs = []
    for size in 50, 500:
        before = plant(root := ws / str(size), {name(number): f"1 {number}\n" for number in range(size)})
        sh(box := toolbox(root=[root], allow="*", tools="bash,undo"), command)
        costs.append(work_of(ok, box, "undo"))
        assert read_tree(root) == before
    assert 3 * costs[0] < costs[1] < 12 * costs[0]


@pytest.mark.parametrize("path", [str, lambda _: "f"], ids=["a file each", "one file"])
def test_since_is_linear_in_entries(ws, toolbox, monkeypatch, path):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    costs = []
    for size in 30, 300:
        (root := ws / str(size)).mkdir()
        box = toolbox(root=[root], tools="write,undo")
        ids = [backup_of(ok(box, "write", path=path(number), content=f"{number}\n")) for number in range(size)]
        costs.append(work_of(ok, box, "undo", since=ids[0]))
        assert os.listdir(root) == []
    assert 3 * costs[0] < costs[1] < 12 * costs[0]


# === Migration ===


def release_program(version="released"):
    return [*QUICK[:-1], f"import sys; sys.path.append({str(peer(version))!r}); import codex; sys.exit(codex.main())"]


def released(*args, version="released", **options):
    """Run version 0.1.0 itself, or another release."""
    done = cli(*args, program=release_program(version), **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_backups_of_the_first_release_are_listed_shown_and_undone(ws, free):
    old = plant(ws, BUSY_BEFORE)
    first = backup_of(released("apply", stdin=BUSY_PATCH))
    middle = read_tree(ws)
    released("call", "write", '{"path": "f", "content": "mistake\\n"}')
    released("rollback")
    listed = [(row["id"], row["label"]) for row in json.loads(released("backups", "--json"))]
    assert [(row["id"], row["label"]) for row in entries_of()] == listed
    assert [line.split()[0] + line[-9:] * ("(" in line) for line in story()] == ["edit", "edit (undone)", "undo"]
    assert "-b\n+x\n" in ok(free, "history", id=first)
    sh(free, "echo new > added")
    for tree in middle, old:
        ok(free, "undo")
        assert read_tree(ws) == tree
    assert (cli("rollback", entries_of()[0]["id"]).returncode, read_tree(ws)) == (0, middle)
    assert not Path(free.policy.state_dir, "backups").exists()


def test_a_change_that_the_first_release_left_unfinished_is_taken_back(ws, box):
    old = plant(ws, BUSY_BEFORE)
    backup_id = backup_of(released("apply", stdin=BUSY_PATCH))
    state = Path(box.policy.state_dir)
    next(state.glob(f"backups/*/{backup_id}")).rename(state / "pending" / backup_id)
    assert "Undid an interrupted change" in cli("history").stderr and read_tree(ws) == old


def use_a_release(ws, model, serve, version):
    """Have a release leave every kind of state. Gives that folder, its entries, and each step with the tree before."""
    run, steps = lambda *args, **options: released(*args, version=version, **options), []

    def step(act):
        before = read_tree(ws)
        steps.insert(0, (re.findall(codex.BACKUP_ID, act())[-1], before))

    def group():
        server = serve("--tools", "all", program=release_program(version))
        server.call("exec_command", cmd="cat", yieldTimeMs=0)
        for name in "one", "two":
            write_tree(ws, {name: name})
            server.call("bash", command="true")
        text = text_of(server.call("write_stdin", sessionId=1, kill=True))
        server.close()
        assert b'"members": ["' in next(state.glob(f"history/*/entries/{backup_of(text)}")).read_bytes()
        return text

    state = Path(os.environ["HOME"], ".local/state/codex-py")
    make_repo(ws, {**BUGGY, "f": ABC, "g": ABC, "d/old": "old\n"})
    run("call", "open_workspace", '{"path": "."}')
    run("call", "show_changes")
    step(lambda: run("apply", stdin=ABC_DIFF))
    run("call", "write", '{"path": "mistake", "content": "1"}')
    run("rollback")
    model.will(patch_call("http"), shell_call("mv d/old new"), "Fixed.")
    step(lambda: json.loads(run("run", "-r", ".", "--mode", "write", "-i", "Fix it."))["backup_id"])
    if version == "released-0.2":
        step(group)
        step(lambda: cli("exec", "--", "rm new", program=release_program(version)).stderr)
    listed = json.loads(run("backups" if version == "released" else "history", "--json"))
    hung = [*release_program(version), "exec", "--", "echo up; sleep 600"]
    with subprocess.Popen(hung, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        pending = backup_of(run("apply", stdin=chunked(B_TO_X, "g")))
        write_tree(ws, {"cut-off": "half\n"})
        process.kill()
    (state / "pending").mkdir(exist_ok=True)
    next(state.glob(f"*/*/**/{pending}")).rename(state / "pending" / pending)
    return state, listed, steps


def check_migrated(ws, box, steps, version):
    """A release's mark and its killed command are there, and each of its steps can be undone."""
    shown = ok(box, "show_changes", since="workspace_open")
    assert all(part in shown for part in ("-b\n+x\n", "+    return a + b", "d/old", "add    cut-off")), shown
    if version == "released":  # It kept no history of commands.
        (ws / "cut-off").unlink()
    else:
        (unclear,) = (row for row in backups_of(box) if row["files"] == ["cut-off"])
        assert (unclear["kind"], unclear["label"]) == ("unclear", "echo up; sleep 600")
        ok(box, "undo", id=unclear["id"])
    for backup_id, tree in steps:
        ok(box, "undo", id=backup_id)
        assert read_tree(ws) == tree


@pytest.mark.parametrize("version", ["released", "released-0.2"])
def test_what_a_release_stored_opens_whole_wherever_its_migration_is_killed(ws, model, serve, toolbox, version):
    def put_back(folder):
        for path in folder.iterdir():  # The workspace keeps its inode, by which a journal knows it.
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        shutil.copytree(ws.with_name(f"copy-{folder.name}"), folder, dirs_exist_ok=True)

    state, listed, steps = use_a_release(ws, model, serve, version)
    for folder in ws, state:
        shutil.copytree(folder, ws.with_name(f"copy-{folder.name}"), ignore=shutil.ignore_patterns("*.sample"))
    views = set()
    for step in range(1, 1000):
        with pytest.MonkeyPatch.context() as patcher:
            patcher.setattr(os, "fsync", lambda _: None)
            patcher.setattr(codex, "RESERVE_BYTES", 0)
            with suppress(Killed), disk_fault(step, Killed(), True, only=WRITES) as calls:
                toolbox(tools="ls").workspace()
            box = toolbox(tools="history")
            texts = tuple(ok(box, "history", id=row["id"]) for row in listed)
            views.add((texts, tuple((row["kind"], *row["files"]) for row in backups_of(box))))
            assert all(row["label"] in text and "cannot bring" not in text for row, text in zip(listed, texts)), step
            assert len(views) == 1 and (ws / "g").read_text() == ABC, step
            assert not {"history", "backups", "pending"} & set(os.listdir(state)), step
            if len(calls) < step or step % 16 == 1:
                check_migrated(ws, box := toolbox(tools="undo,show_changes"), steps, version)
                box.close()
                put_back(ws)
        if len(calls) < step:
            break
        put_back(state)
        write_tree(ws, {"g": AXC})
    assert 20 < step < 999


# === Shell scanning ===


def verdict_on(box, command):
    """The code of the refusal and its message, or None. Nothing is run."""
    try:
        box.commands.prepare(box.workspace(), codex.CommandRequest(command), box.user, codex.Cancel())
    except codex.Error as error:
        return f"{error.code}: {error.message}"
    return None


def printed(box, cmd, **arguments):
    """What a command that has to succeed prints."""
    result = box.call("exec_command", {"cmd": cmd, "yieldTimeMs": 30_000, **arguments})
    assert (result.structured or {}).get("exitCode") == 0, result.text
    return result.text.rpartition("[sandbox:")[0]


def traced(text):
    trace = codex.CommandTrace(os.path.isdir)
    trace.script(text, {"PWD": os.getcwd(), "HOME": "/home/me", "PATH": "/none"})
    return trace


@pytest.mark.parametrize(
    ("text", "token", "advice"),
    [
        ("echo 'open", "'open", "Close the quote"),
        ('echo "a $(id)', '"a $(id)', "Close the quote"),
        ('rg "a`b"', '`b"', "single quotes"),
        ("cat <<EOF\nCall `f(x)`.\nEOF", "`f(x)`", "<<'EOF'"),
        ("ls &&", "'&&'", "missing"),
        ("| ls", "'|'", "before it"),
        ("ls >", "'>'", "Name a file"),
        ("echo f(x)", "(x)", "quote it"),
        ("if ls; then ls", "'ls'", "'fi' is missing"),
        ("for f in a; ls; done", "'ls;'", "'do' is missing"),
        ("ls; done", "'done'", "Nothing is open"),
        ("echo ${a", "{a", "'}' or a quote is missing"),
    ],
)
def test_text_that_bash_cannot_read_is_refused_with_the_place(box, text, token, advice):
    said = verdict_on(box, text)
    assert said.startswith("shell_syntax") and token in said and advice in said


NESTINGS = [
    *(("echo $(", ")"), ('echo "$(', ')"'), ("( ", " )"), ("{ ", "; }"), ("if ls; then ", "; fi"), ("cat <(", ")")),
    *(("for a in b; do ", "; done"), ("case a in a) ", ";; esac"), ("f() { ", "; }"), ("echo ${a:-", "}")),
]


@pytest.mark.parametrize(("opener", "closer"), NESTINGS)
def test_nesting_has_a_stated_limit(box, opener, closer):
    def nested(depth):
        return verdict_on(box, opener * depth + "ls" + closer * depth)

    assert nested(codex.MAX_SHELL_DEPTH) is None
    for depth in codex.MAX_SHELL_DEPTH + 1, 5000:
        assert re.match("too_large.*32 levels", nested(depth))


def test_a_text_that_multiplies_is_refused_or_counts_as_computed(box, monkeypatch):
    monkeypatch.setattr(codex, "MAX_TRACE_WORK", 100_000)
    calls = "f0() { ls; }; " + "".join(f"f{n + 1}() {{ f{n}; f{n}; }}; " for n in range(25)) + "f25"
    texts = ["a=xx; " + "a=$a$a; " * 60, "env " * 500 + "ls", "x='eval $x'; eval $x", "$((a " * 14 + ") )" * 14]
    assert [verdict_on(box, text).partition(":")[0] for text in texts] == ["too_large"] * len(texts)
    assert (
        verdict_on(box, "echo " + "{a,b}" * 50) is verdict_on(box, "f() { f; f; }; f") is verdict_on(box, calls) is None
    )
    assert "in full" in verdict_on(box, "{ls,cat}" * 50)


def test_any_string_is_scanned_or_refused(toolbox):
    words = (
        "<< EOF env xargs -I find -exec cd timeout . $( (( )) ${ [[ ]] if then fi for in do done case esac eval rm a="
    )
    pieces = [*" \n'\"\\$`;&|<>(){}*#=2-,~[]", "sh -c", *words.split()]
    rng, boxes = random.Random(5), [toolbox(), toolbox(sandbox="off", deny="rm"), toolbox(deny="*", allow="env,sh")]
    for box in boxes * 1000:
        said = verdict_on(box, "".join(rng.choice(pieces) + rng.choice(["", " "]) for _ in range(rng.randint(1, 7))))
        assert said is None or re.match("shell_syntax|not_allowed|denied|invalid_input|outside_workspace", said), said


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        (r"python sub\t.py ..\a\.b C:\é", r"python sub\\t.py ..\\a\\.b C:\\é"),
        (r"echo $(cat a\b) > out\c", r"echo $(cat a\\b) > out\\c"),
        (r"""grep 'a\b' "c\d" e\\f \* g\ h \; # i\j""", None),
        ("cat <<E\na\\b\nE", None),
    ],
)
def test_for_windows_a_backslash_that_escapes_nothing_stays_in_its_path(text, kept):
    assert codex.with_separators_kept(text) == (kept or text)


# === Shell words ===


def test_a_word_that_is_called_fixed_is_what_bash_makes_of_it(ws):
    write_tree(ws, dict.fromkeys(["a", "b", "ab"], ""))
    pieces = [*"ab{}{},,.~/=[]* ", "..", "$v", '"$v"', "$e", '"$e"', "''", "\\,", "'}'", r"$'\x61\n'", "${v}", "\\\n"]
    rng, samples = random.Random(3), {}
    setup = "v='x  y '; e=; printf '%s\\0' - "
    while len(samples) < 1500:
        text = setup + "".join(rng.choices(pieces, k=rng.randint(1, 8)))
        args = traced(text).starts[-1].args[2:]
        if all(arg.kind == "fixed" for arg in args):
            samples[text] = "".join(arg.text + "\0" for arg in args)
    script = "".join(f"{text}\n\nprintf '\\1'\n" for text in samples)
    done = subprocess.run(["bash", "--norc"], input=script, capture_output=True, text=True, env={"HOME": "/home/me"})
    made = dict(zip(samples, done.stdout.split("\1")))
    wrong = {text: (made.get(text), args) for text, args in samples.items() if made.get(text) != args}
    assert not wrong, wrong


# === Shell flow ===


@pytest.mark.parametrize(
    ("text", "programs"),
    [
        ("x=a; $x", "a"),
        ("x='a b'; y=$x; $y", "a"),
        ("x=a; x=b; $x", "b"),
        ("x=a; c && x=b; $x", "c a b"),
        ("c && x=a && $x", "c a"),
        ("x=a; (x=b); x=c | d; $x", "d a"),
        ("if c; then x=a; else x=b; fi; $x", "c a b"),
        ("for x in a {b,c}; do $x; done", "a b c"),
        ("x=a; while c; do $x; x=b; done", "c a b"),
        ("x=a; f() { $x; }; x=b; f", "a b"),
        ("x=a; f() { x=b; }; x=c; f; $x", "c b"),
        ("f() { a; }", "a"),
        ("c && a() { b; }; a", "c b a"),
        ("x=a; trap '$x' EXIT; x=b", "trap a b"),
        ("x=; $x a", "a"),
        ("export x=a; eval '$x'", "export eval a"),
        ("while IFS= read -r l; do x=a; $x; done", "read a"),
        ("~/a; $PWD/../b", "/home/me/a {ws}/../b"),
    ],
)
def test_a_literal_assignment_settles_a_name(ws, text, programs):
    trace = traced(text)
    assert not trace.unknowns
    assert list(dict.fromkeys(start.args[0].text for start in trace.starts)) == programs.format(ws=ws).split()


COMPUTED_NAMES = r"""
$x ¦ "$@" ¦ $(echo ls) ¦ `which ls` ¦ ${x:-ls} ¦ l? ¦ ["l"]s ¦ ls && x=ls; $x ¦ (x=ls); $x ¦ x=ls $x ¦ x=ls; x=$(id); $x
x=ls; read x; $x ¦ x=ls; printf -v x id; $x ¦ x=; : ${x:=id}; $x ¦ x=ls; . ./f; $x ¦ x=ls; declare -n y=x; y=id; $x
x=ls; IFS=s; $x ¦ x=ls; unset x; $x ¦ declare -u x; x=ls; $x ¦ x=ls; sh -c '$x' ¦ x=ls; x=id y=$($x) ¦ _=ls; $_
eval "$(id)" ¦ eval "ls $x" ¦ sh -c "ls $x" ¦ bash "$x" ¦ source <(id) ¦ . /dev/stdin ¦ env $x ¦ xargs -I{} {}
echo ${x@P} ¦ find . -exec {} \; ¦ hash -p /bin/id ls ¦ BASH_CMDS[ls]=id ¦ mapfile -C id ¦ env -S 'id'
echo x | xargs env ¦ f() { $x; }; x=ls; f
"""


def listed_commands(text):
    return [command.replace("⏎", "\n") for command in re.split(" ¦ |\n", text.strip())]


@pytest.mark.parametrize("settings", [{}, {"sandbox": "off"}, {"allow": "*", "deny": "rm"}])
def test_a_name_that_nothing_settles_is_refused(toolbox, settings):
    box = toolbox(**settings)
    assert [text for text in listed_commands(COMPUTED_NAMES) if "not accepted" not in str(verdict_on(box, text))] == []


# === Shell tracing ===


# In these shapes, C is a command, L a list, W a word, P a new program's name and N a new variable's or function's.
COMMAND_SHAPES = r"""
P W W ¦ P W >out ¦ >out P ¦ A=W P W ¦ A=W B=W ¦ 2>&1 P <<<W ¦ C | C ¦ C |& C ¦ { C; } && C ¦ { C; } || C ¦ (! C) ¦ (L)
{ L\n} ¦ { L\n} >out ¦ ((P) ) ¦ ( (P W); C) ¦ if L\nthen L\nfi ¦ if P; then L\nelif P; then L\nelse L\nfi ¦ (time C)
for i in W a; do L\ndone ¦ for ((i=0; i<1; i++)); do L\ndone ¦ for i in a; { L\n} ¦ while :; do L\nbreak; done
until P; do L\nbreak; done ¦ case W in a|W) L\n;; (*) L\n;& x) L\nesac ¦ case a in\n a) C;;& *) C ;;\nesac
{ N() { L\n}; N; } ¦ { function N { L\n}; N W; } ¦ { N () (L); N; } ¦ [[ W == W || -n W ]] ¦ [[ W =~ ^(a|W)$ ]]
((1 + $(P))) ¦ a=(W W\n W) ¦ a[1 + $(P)]=W ¦ declare -a b=(W) ¦ export E=W ¦ { P <<E\n$(P) `P` \$(P) '$(P)'\nE\n}
{ P <<'E' | P\n$(P)\nE\n} ¦ { P <<-E; P <<F\n\t$(P)\n\tE\nE\n$(P)\nF\n} ¦ { P <<E\na\\nE\n$(P)\nE\n} ¦ { P # $(P) '\n}
{ bash <<'E'\nP; P\nE\n} ¦ sh <<<P ¦ { N=P; $N W; } ¦ { N='P a'; $N; } ¦ { N=P; P && N=P; "$N"; }
{ N=P; (N=P); ${N}; } ¦ { if P; then N=P; else N=P; fi; $N; } ¦ for N in P P; do $N; done
{ N=P; for i in 1 2; do $N; N=P; done; } ¦ { N=P; N() { N=P; }; N; $N; } ¦ { N=; $N P; } ¦ { N=P; N=P | :; $N; }
{ N=P; N=P :; eval "$N"; } ¦ { N=P; N=P A=$($N); } ¦ { N=P; read N <<<P; $N; } ¦ { N=; : ${N:=P}; $N; }
{ N=P; printf -v N P; $N; } ¦ { N=P; declare -n r=N; r=P; $N; } ¦ (N=P; trap '$N' EXIT; N=P) ¦ (trap 'P; P' EXIT)
{ N='a[$(P)]'; : $((N)); } ¦ (PS4='$(P)'; set -x; :) ¦ eval 'P; P' ¦ {P,a} ¦ {,P} a ¦ \P ¦ 'P' ¦ ""P ¦ $'P' ¦ $"P"
$(echo P) ¦ env -u A B=1 P ¦ command P ¦ builtin eval P ¦ (exec P) ¦ timeout -k1 9 nice -n 1 P ¦ xargs -0rn1 P <<<a
xargs -I@ sh -c 'P @' <<<a ¦ find . -prune -exec P {} + -exec P \; ¦ bash -ec 'P | P' ¦ sh -c "P \$(P)"
{ coproc P; wait; } ¦ { P & wait; } ¦ { P && P() { :; }; unset -f P; P; }
"""
WORD_SHAPES = r"""
a ¦ 'P; P' ¦ "a ; P" ¦ \;P ¦ a#P ¦ $(L) ¦ "$(L\n)" ¦ `P` ¦ "`P \`P\``" ¦ <(L) ¦ ${u:-W} ¦ "${u:-$(P)}" ¦ "${u:-'$(P)'}"
${u:-<(P)} ¦ $((1 + $(P))) ¦ $[1 + `P`] ¦ $((P) ) ¦ ${a[$(P)]} ¦ $'\'; P' ¦ "\"; P" ¦ '\'W ¦ "$\\n(P)" ¦ a\\nb ¦ WW
{a,W} ¦ "$(P <<'E'\n) ' "\nE\n)" ¦ $(case a in a) P;; esac) ¦ $(P # )\n) ¦ "$(P ")")" ¦ ${#u} ¦ $# ¦ ~ ¦ "$" ¦ ${u%\}}
"""


class Scripts:
    """Makes random scripts, in which each program has a name of its own: p1, p2 and so on."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.shapes = {
            symbol: [
                shape.strip().replace(r"\n", "\n").replace(r"\t", "\t") for shape in re.split(" ¦ |\n", text.strip())
            ]
            for symbol, text in {"C": COMMAND_SHAPES, "W": WORD_SHAPES, "L": r"C ¦ C; C ¦ C\nC"}.items()
        }

    def grow(self, symbol, depth):
        if symbol == "P" or (depth > 3 and symbol != "W"):
            return f"p{next(self.numbers) % 100}"
        shape, name = self.rng.choice(self.shapes[symbol]) if depth <= 3 else "a", f"n{next(self.numbers)}"
        symbols = r"N|[CLW]|P(?!S4)"
        return re.sub(symbols, lambda found: name if found[0] == "N" else self.grow(found[0], depth + 1), shape)

    def make(self, damaged):
        self.numbers = itertools.count()
        text = self.grow("L", 0)
        for _ in range(damaged):
            at = self.rng.randrange(len(text))
            text = text[:at] + self.rng.choice(["", "\\\n", *"\\'\"`$(){}#; \n<"]) + text[at + self.rng.randrange(2) :]
        return text


def stub_programs(folder):
    """A folder for PATH, with a hundred programs that log their names, and the real wrappers."""
    write_tree(
        folder, {"stub": f'#!{shutil.which("sh")}\necho "${{0##*/}}" >>"$LOG"\ncase $0 in *[036]) exit 1; esac\n'}
    )
    (folder / "stub").chmod(0o755)
    for number in range(100):
        (folder / f"p{number}").symlink_to("stub")
    for name in "bash", "sh", "env", "timeout", "nice", "xargs", "find":
        need(shutil.which(name), name)
        (folder / name).symlink_to(shutil.which(name))
    return folder


def started_by_bash(text, stubs, ws):
    log = ws / "log"
    log.write_text("")
    env = {"PATH": str(stubs), "LOG": str(log), "HOME": str(ws), "FUNCNEST": "4"}
    argv = [stubs / "timeout", "-sKILL", "5", "bash", "--norc", "-c", text]
    subprocess.run(argv, env=env, cwd=ws, stdin=subprocess.DEVNULL, capture_output=True)  # Waits for stragglers too.
    return set(log.read_text().split())


def test_every_program_that_real_bash_starts_was_found(ws, tmp_path):
    stubs, scripts, started = stub_programs(tmp_path / "stubs"), Scripts(seed=1), []
    for damage in [0, 0, 1, 2] * 120:
        text = scripts.make(damage)
        try:
            trace = traced(text)
        except codex.Error:
            assert damage, text
            continue
        if not trace.unknowns or (not damage and all(doubt.unlikely for doubt in trace.unknowns)):
            started += (names := started_by_bash(text, stubs, ws))
            assert names <= {start.args[0].text for start in trace.starts}, text
    assert len(started) > 500


HIDING_PLACES = r"""
@ ¦ ls; @ ¦ ls | @ ¦ ls && @ ¦ ls⏎@ ¦ ls a#b;@ ¦ A=1 @ ¦ env -i A=1 @ ¦ command @ ¦ timeout -s 9 5 @ ¦ nice -n5 nohup @
exec @ ¦ xargs -0 -n 1 @ ¦ time -p @ ¦ stdbuf -oL @ ¦ sh -c '@' ¦ bash -lc 'ls; @' ¦ bash -e -o pipefail -c '@'
find . -exec @ \; ¦ fd -x @ ¦ @; echo $HOME ¦ echo $(@) ¦ echo "a `@`" ¦ (@) ¦ { @; } ¦ ! @ ¦ @ & ¦ cat <(@) ¦ ls > >(@)
for a in b; do @; done ¦ f() { @; } ¦ if @; then :; fi ¦ until @; do :; done ¦ case a in a) @;; esac ¦ cat <<E⏎$(@)⏎E
bash <<'E'⏎@⏎E ¦ echo ${a:-$(@)} ¦ a=($(@)) ¦ echo $((1 + $(@))) ¦ [[ -n $(@) ]] ¦ eval '@' ¦ x='@'; eval "$x"
trap '@' EXIT ¦ alias a='@' ¦ coproc @ ¦ builtin command @ ¦ x='a[$(@)]'; ((x)) ¦ PS4='$(@)' ¦ xargs -rn1 @ ¦ time (@)
find . -exec ls {} + -exec @ {} + ¦ env -C . @ ¦ ls 2>$(@)/x
"""


@pytest.mark.parametrize(
    ("settings", "name"), [({}, "dd"), ({"deny": "rm"}, "rm"), ({"allow": "*,rm", "deny": "rm"}, "rm")]
)
def test_the_lists_hold_whatever_the_syntax(confined, settings, name):
    box = confined("namespace", **settings)
    for shape in listed_commands(HIDING_PLACES):
        assert verdict_on(box, shape.replace("@", "cat f")) is None, shape
        for spelled in name, f'"{name[0]}"{name[1]}', f"{name[0]}\\{name[1]}", shutil.which(name), f"{{{name},a}}":
            text = shape.replace("@", f"{spelled} f")
            assert "is in denylist" in str(verdict_on(box, text)), text
    assert "is in denylist" in verdict_on(box, ["env", name, "f"])


def test_a_denied_name_holds_when_everything_else_is_allowed(ws, toolbox):
    write_tree(ws, {"f": ""})
    (ws / "link").symlink_to(shutil.which("rm"))
    box = toolbox(allow="*", deny="rm")
    texts = r"""
rm f; echo $HOME ¦ rm f; echo 'open ¦ echo rm f | bash ¦ ./link f ¦ $'\x72m' f ¦ x=r; x+=m; $x f ¦ sh -c '((rm f))'
busybox rm f ¦ uv run rm f ¦ uv run --with x rm f ¦ poetry run bash -c 'cd . && rm f' ¦ npx -c 'rm f'
npm exec -- sh -c 'rm f' ¦ strace -o log sh -c 'cd . && rm f' ¦ flock lock -c 'true; rm f' ¦ conda run -n e rm f
timeout $(echo 5 rm) f ¦ find f $(echo -exec rm {} +) ¦ x=rm⏎: $((1/0)); x=ls⏎$x f
/bin/r[m] f ¦ r\⏎m f ¦ echo '; rm f' | xargs -I{} sh -c 'echo {}' ¦ rm() { :; }; unset -f rm; rm f
rm() { :; }; bash -c 'rm f' ¦ echo "$\⏎(rm f)"
rm() { :; }; export -f rm; env -i bash -c 'rm f' ¦ rm() { :; }; unset -f $(echo rm); rm f
x=ls; f() { $x f; }; x=rm; f ¦ f() { x=rm; }; x=ls; f; $x f ¦ x=ls; trap 'x=rm' DEBUG; x=ls; $x f
x=ls; y=ls; f() { x=$y; }; y=rm; f; $x f ¦ x=ls; f() { $x f; }; g() { x=rm; f; }; g ¦ x=ls; f() { $x f; }; x=rm f
x=ls; y=ls; for n in 1 2 3; do $x f; x=$y; y=rm; done ¦ x=ls; f() { $x f; }; (x=rm; f)
echo rm f | xargs -I{} -L1 env ¦ find f -exec ls $(echo ';' -exec rm f) ';' ¦ find f "$(echo -exec)" rm f ';'
"""
    for text in listed_commands(texts):
        assert "Policy violation" in refused(box, "bash", command=text), text
    assert (ws / "f").exists() and printed(box, "for a in $(echo b); do echo $a & done; wait") == "b\n"


# === Strict subset ===


STRICT = {"deny": "*", "allow": "ls,cat,echo,env,sh,xargs,find,cd,export,./*"}


@pytest.mark.parametrize("strict", [True, False])
def test_shell_strings_that_models_write_run_as_the_shell_would_run_them(ws, toolbox, strict):
    names = "sort,head,true,false,mkdir,printf,wc,printenv,python3,grep,awk,[,set,timeout,nice,yes"
    box = toolbox(deny="*", allow=[STRICT["allow"], names]) if strict else toolbox()
    write_tree(ws, {"a.txt": "b\na\n", "b.txt": "c\n", "sub dir/x": "deep\n", "env.sh": "export SET=1\n"})
    write_tree(ws, {"run.sh": "#!/usr/bin/env sh\nfor i in 1 2; do echo $i; done\n", "bare": "echo bare\n"})
    for name in "run.sh", "bare":
        (ws / name).chmod(0o755)
    rows = {
        "sort a.txt | head -1": "a\n",
        "true && echo yes || echo no; echo end": "yes\nend\n",
        "false ||\n  echo next\necho line # a remark; rm x": "next\nline\n",
        "cd 'sub dir' && cat x": "deep\n",
        "mkdir -p new && cd new && echo in > f && cat ../new/f": "in\n",
        r"""printf '%s|' 'a b' "c 'd'" e\ f '' "\$x \""; echo""": "a b|c 'd'|e f||$x \"|\n",
        "echo a#b HEAD~1 @{u}": "a#b HEAD~1 @{u}\n",
        "echo *.txt ?.txt [!a].txt '*.txt' none*": "a.txt b.txt a.txt b.txt b.txt *.txt none*\n",
        "ls missing 2>&1 >/dev/null | wc -l": "1\n",
        "ls missing &>log; wc -l <log": "1\n",
        "echo one >out; echo two >>out; cat < out": "one\ntwo\n",
        "echo problem >&2": "problem\n",
        "A=1 B='x y' printenv A B": "1\nx y\n",
        "export A=2; printenv A": "2\n",
        "cat <<'EOF' > made && cat made\n$HOME `id` \\n\nEOF": "$HOME `id` \\n\n",
        'python3 - <<"PY"\nprint(f"{1 + 1}")\nPY\necho after': "2\nafter\n",
        "cat <<-END\n\tindented\n\tEND": "indented\n",
        "echo a \\\n  b": "a b\n",
        'false; echo "status $?"': "status 1\n",
        "grep -c \"^a$\" a.txt; awk '{print $1}' b.txt": "1\nc\n",
        "[ -f a.txt ] && [ ! -d a.txt ] && echo file": "file\n",
        "set -euo pipefail; echo strict": "strict\n",
        r"find . -name b.txt -exec cat {} \;": "c\n",
        "echo b.txt | xargs -I{} cat {}": "c\n",
        "timeout 20 env X=1 nice -n 1 sh -c 'printenv X | cat'": "1\n",
        "./run.sh && sh run.sh": "1\n2\n1\n2\n",
        "./bare": "bare\n",
        ". ./env.sh && printenv SET": "1\n",
        "echo -k curl rm sudo": "-k curl rm sudo\n",
        "GIT_PAGER=cat GIT_EDITOR=true printenv GIT_EDITOR": "true\n",
        r"find . -name b.txt -exec grep -x c {} \;": "c\n",
        "yes | head -1": "y\n",
        "echo é 日本": "é 日本\n",
    }
    assert {cmd: box.call("exec_command", {"cmd": cmd}).text.split("[sandbox:")[0] for cmd in rows} == rows


def test_under_deny_all_the_original_text_never_runs(toolbox):
    box = toolbox(**STRICT)
    command = box.commands.prepare(
        box.workspace(), codex.CommandRequest('echo "a b"|cat # remark'), box.user, codex.Cancel()
    )
    assert command.argv[-1].replace("''", "") == "echo 'a b' | cat "


def test_under_deny_all_a_refusal_names_the_token_and_another_way(ws, toolbox):
    box = toolbox(**STRICT)
    (ws / "out").symlink_to(ws.parent)
    rows = [
        ("echo $HOME", "shell_syntax", "'$HOME'", "single quotes"),
        ('echo "a $(id)"', "shell_syntax", "'$(id", "single quotes"),
        ("echo `id`", "shell_syntax", "`id`", "inner command first"),
        ("(cd a; ls)", "shell_syntax", "'('", "one after another"),
        ("diff <(ls) a", "shell_syntax", "<(ls)", "Use a file"),
        ("sleep 5 &", "shell_syntax", "'&'", "sessionId"),
        ("echo {a,b}", "shell_syntax", "{a,b}", "Write each word out"),
        ("ls ~/x", "shell_syntax", "~/x", "full path"),
        ("echo 'open", "shell_syntax", "'open", "Close the quote"),
        ("for f in a; do ls; done", "shell_syntax", "'for'", "in place of shell keywords"),
        ("ls &&", "shell_syntax", "'&&'", "missing"),
        ("| ls", "shell_syntax", "'|'", "before it"),
        ("cat <<EOF\n$x\nEOF", "shell_syntax", "<<EOF", "<<'EOF'"),
        ("cat <<'EOF'\nx", "shell_syntax", "<<EOF", "a line that is just EOF"),
        ("PATH=. ls", "shell_syntax", "'PATH='", "by its path"),
        ("env LD_PRELOAD=x ls", "shell_syntax", "'LD_PRELOAD='", "by its path"),
        ("export GIT_DIR=x", "shell_syntax", "'GIT_DIR='", "by its path"),
        ("l? x", "shell_syntax", "'l?'", "in full"),
        ("env -S 'rm x'", "shell_syntax", "env -S", "cannot be told"),
        ("echo x | xargs env", "shell_syntax", "input of xargs", "in full"),
        ("find . *", "shell_syntax", "'*'", r"\./\*"),
        ("cd", "shell_syntax", "'cd'", "one folder"),
        ("cd .. && ls", "outside_workspace", str(ws.parent), "outside workspace"),
        ("echo x > ../f", "outside_workspace", "../f", "outside workspace"),
        ("cat < out/f", "outside_workspace", "out/f", "outside workspace"),
        ("echo x >> .git/config", "git_path", ".git/config", "git command"),
        ("rm f", "denied", "'rm'", "--allow rm"),
        ("vim f", "not_allowed", "'vim'", "--allow vim"),
        ("../ls", "not_allowed", "'../ls'", "--allow"),
        ("", "invalid_input", "1 to", "characters"),
        ("echo \0", "invalid_input", "NUL", "characters"),
    ]
    for cmd, code, token, advice in rows:
        said = verdict_on(box, cmd) or "accepted"
        assert said.startswith(code) and token in said and re.search(advice, said), (cmd, said)


@pytest.mark.parametrize("shell", ["dash", "bash"])
def test_the_rebuilt_script_has_the_words_that_the_real_shell_finds(ws, shell):
    need(shutil.which(shell), shell)
    write_tree(ws, dict.fromkeys(["a", "b", "ab", "a b", "-", "!", "1"], ""))
    pieces = [*"ab1  \t''\"\"\\\\$#~=:,.-!^%@*?[]{}é\r", "\\\n", "$?", " 2>&1 ", ";w ", " && w ", "\nw ", "`", "(", "&"]
    rng, samples = random.Random(4), []
    while len(samples) < 4000:
        text = "w " + "".join(rng.choices(pieces, k=rng.randint(1, 9)))
        with suppress(codex.Error):
            trace = traced(text)
            codex.check_subset(trace)
            if not trace.unknowns and all(s.args[0].text == "w" for s in trace.starts):
                samples.append((text, trace))

    def words_of(scripts):
        show = r"""w() { for word; do printf '%s\0' "$word"; done; printf '\1'; }"""
        script = show + "".join(f"\n{text}\n\nprintf '\\2'" for text in scripts)
        done = subprocess.run([shutil.which(shell)], input=script.encode(), capture_output=True, env={"PATH": "/none"})
        assert not done.stderr
        return done.stdout.decode().split("\2")[:-1]

    original = words_of(text for text, _ in samples)
    rebuilt = words_of(codex.rebuilt_script(trace.scripts[0]) for _, trace in samples)
    assert len(original) == len(rebuilt) == len(samples)
    for (text, trace), meant, got in zip(samples, original, rebuilt):
        assert got == meant, text
        if all(arg.kind == "fixed" for start in trace.starts for arg in start.args):
            assert "".join("".join(a.text + "\0" for a in s.args[1:]) + "\1" for s in trace.starts) == meant, text


# === Permissions ===


# Model-written, in the manner of interactive coding agents. They are checked, and never run.
EVERYDAY_COMMANDS = r"""
echo $PWD ¦ echo "$HOME" ${USER:-me} ¦ make -j$(nproc) ¦ make -j"$(getconf _NPROCESSORS_ONLN)" 2>&1 | tail -20
git commit -m "$(cat <<'EOF'⏎Fix the user's `cache` (again)⏎⏎It "leaked".⏎EOF⏎)"
git commit -F - <<EOF⏎Built on $(date +%F)⏎EOF ¦ git add -A && git commit -m "$(cat <<'EOF'⏎Tidy⏎EOF)"
git diff $(git merge-base HEAD main)...HEAD --stat ¦ git log --format='%h %s' -5 | cat
git diff HEAD~1 -- '*.py' | head -200 ¦ git stash && pytest -q; git stash pop ¦ git show HEAD:src/a.py | sed -n '10,40p'
git rev-parse --abbrev-ref @{u} ¦ git stash show -p stash@{0}
for c in $(git rev-list -3 HEAD); do git show --stat $c; done ¦ cd "$(git rev-parse --show-toplevel)" && ./configure
git ls-files -z | xargs -0 wc -l | sort -n | tail ¦ GIT_SEQUENCE_EDITOR='sed -i 2s/pick/fixup/' git rebase -i HEAD~2
git -c sequence.editor=: rebase -i --autosquash main ¦ git branch --merged | grep -v '\*' | xargs -r -n1 git branch -d
diff <(git show HEAD:a.py) a.py ¦ diff -u <(sort a) <(sort b) || true ¦ comm -13 <(ls a) <(ls b) ¦ GIT_DIR=.git git log
git diff --name-only | while read -r f; do echo "== $f"; head -5 "$f"; done ¦ git bisect run sh -c 'make && ./t'
[ -z "$(git status --porcelain)" ] && echo clean || echo dirty ¦ BRANCH=$(git branch --show-current); echo "on $BRANCH"
python3 - <<'PY'⏎import json⏎print(f"{json.__file__!r} $x")⏎PY ¦ python -c "print('a$')"
python3 -m pytest -x -q -k "a or b"
python3 -m venv .venv && source .venv/bin/activate && pip install -e '.[dev]' && invoke test
. .venv/bin/activate; deactivate ¦ source .venv/bin/activate && flask --app app run --port 5001 &
.venv/bin/python -m mypy src ¦ uv run pytest tests/ -x ¦ PYTHONPATH=$PWD/src:$PYTHONPATH python x.py
export PYTHONPATH="$(pwd)/src" && pytest ¦ PY=python3; $PY -V; "$PY" -m pip list
PATH=$PWD/node_modules/.bin:$PATH knip ¦ export PATH="$HOME/.cargo/bin:$PATH"; cargo test
PATH="$(pwd)/bin:$PATH" mytool ¦ if [ -d .venv ]; then PY=.venv/bin/python; else PY=python3; fi; $PY -m pytest
for t in ruff mypy; do $t --version; done ¦ pytest tests/test_{a,b}.py ¦ pytest "tests/a.py::test_x[1-2]"
pytest tests/a.py::test_x[a] ¦ coverage run -m pytest && coverage report
for i in {1..20}; do pytest -q -x || break; done ¦ for i in $(seq 1 5); do echo "run $i"; timeout 60 pytest -q; done
pytest -q 2>&1 | tee test.log | tail -5; echo "exit ${PIPESTATUS[0]}"
pytest -q > "$TMPDIR/out.txt" 2>&1; tail "$TMPDIR/out.txt" ¦ time python bench.py ¦ time (make clean && make)
{ time make; } 2>&1 | grep real ¦ time PYTHONHASHSEED=0 python x.py ¦ python manage.py migrate && python manage.py test
django-admin check ¦ alembic upgrade head ¦ sphinx-build -W docs docs/_build ¦ poetry run pytest
pre-commit run --all-files ¦ tox -e py311 -- -k x ¦ mkdocs build --strict ¦ pip list 2>/dev/null | grep -i "^req"
uvicorn app:app --port 8000 > server.log 2>&1 & sleep 2; kill $!
python -m http.server 8000 &>/dev/null & PID=$!; kill $PID; wait ¦ nohup npm run dev > dev.log 2>&1 &
(npm run dev &) ; sleep 3 ¦ npm run dev & disown ¦ kill %1 2>/dev/null; jobs -l
trap 'kill $(jobs -p) 2>/dev/null' EXIT; node server.js & npm test ¦ node s.js & pid=$!; trap "kill $pid" EXIT; npm test
npm test -- --watchAll=false 2>&1 | tail -40 ¦ npx tsc --noEmit; echo "tsc: $?" ¦ CI=true npm run build
pnpm -r --filter ./app lint ¦ node -e 'console.log(`${1 + 1}`)'
node --input-type=module <<'JS'⏎console.log(`a ${b}`)⏎JS ¦ yarn jest --ci ¦ bun test
NODE_OPTIONS=--max-old-space-size=4096 npx vite build ¦ ./node_modules/.bin/eslint 'src/**/*.{ts,tsx}'
npx playwright test ¦ jq -r '.scripts | to_entries[] | "\(.key): \(.value)"' package.json
V=$(jq -r .version package.json); git tag "v$V" ¦ jq '.a = 1' c.json > c.json.new && mv c.json.new c.json
for d in packages/*/; do (cd "$d" && npm test); done ¦ for d in a b; do cd $d; make; cd ..; done; echo done > log
pushd sub >/dev/null && make && popd && echo ok > log ¦ cd sub; cd -
cargo build 2>&1 | grep -E '^(error|warning)' | head ¦ RUST_BACKTRACE=1 cargo test -- --nocapture
cargo fmt && cargo clippy -- -D warnings ¦ ./target/debug/app --help ¦ go test ./... -run 'TestA|TestB' -count=1
go vet $(go list ./... | grep -v vendor) ¦ golangci-lint run ¦ test -z "$(gofmt -l .)"
CGO_ENABLED=0 GOOS=linux go build -ldflags "-X main.v=$(git describe)" ¦ ./gradlew test --tests '*Foo*'
mvn -q -Dtest='A#b' test ¦ javac -d out $(find src -name '*.java') && java -cp out:lib/* Main ¦ dotnet test --no-build
bundle exec rspec spec/a_spec.rb:12 ¦ bin/rails db:migrate ¦ vendor/bin/phpunit --filter a ¦ mix test ¦ swift build
Rscript -e 'x$y' ¦ mkdir -p build && cd build && cmake .. -DCMAKE_BUILD_TYPE=Debug && make -j$(($(nproc) - 1))
ctest --output-on-failure ¦ gcc -Wall -o "$TMPDIR/t" t.c $(pkg-config --cflags --libs zlib) && "$TMPDIR/t"
clang-format -i src/*.[ch] ¦ valgrind -q ./a.out ¦ LD_LIBRARY_PATH=build ./app ¦ gdb -batch -ex run -ex bt ./app
nm -C a.o | grep ' T ' ¦ ulimit -c unlimited; ./app ¦ ldd ./app ¦ objdump -d a.o | less
autoreconf -fi && ./configure --prefix="$PWD/inst" ¦ bazel test //... ¦ hyperfine './a' './b'
rg -n "foo\(" --glob '!*.min.js' | head -50 ¦ rg --files | rg 'test.*\.py$'
grep -rn "TODO\|FIXME" --include=*.{js,ts} . | wc -l ¦ grep -c $'\t' a.txt ¦ grep -q x a && echo yes || echo no
! grep -rn 'print(' src ¦ grep -rl old . | xargs sed -i 's/old/new/g' ¦ grep -n "class .*:$" a.py
rg -l foo | xargs -I{} sh -c 'echo "== {}"; head -3 {}' ¦ ls | xargs -P "$(nproc)" -n1 gzip -k
find . -name '*.py' -not -path './.venv/*' -exec wc -l {} + ¦ find . \( -name a -o -name b \) -print
find "$PWD" -name "$name" ¦ find . -name '*.sh' -exec sh -c 'bash -n "$1" || echo "$1"' _ {} \;
find src -type f -print0 | xargs -0 -P$(nproc) grep -l x
while IFS= read -r -d '' f; do wc -c "$f"; done < <(find . -type f -print0) ¦ fd -e py -x black
find * -maxdepth 0 -type d ¦ while IFS=, read -r a b; do echo "$b"; done < data.csv
mapfile -t files < <(git ls-files); echo "${#files[@]}" ¦ files=(src/*.py); wc -l "${files[@]}"
declare -A seen=([a]=1); for k in "${!seen[@]}"; do echo $k; done ¦ read -r a b <<< "1 2"
sed -n "${start},$((start + 20))p" a.py ¦ nl -ba a.py | sed -n '1,120p' ¦ sed -i.bak -E 's|(a)/(b)|\2/\1|' f
perl -pi -e 's/a$/b/' f ¦ awk -F: '{ n[$1]++ } END { for (k in n) print k, n[k] }' f | sort -k2 -rn
cut -d, -f2 f | sort | uniq -c ¦ tr -d '\r' < a > b ¦ for f in *.md; do echo "--- $f ---"; head -3 "$f"; done
for f in *.txt; do mv "$f" "${f%.txt}.md"; done ¦ for f in *.c; do wc $f > $f.n; done
for t in tests/*.sh; do bash "$t" || echo "FAIL $t"; done ¦ for f in $(git ls-files '*.sh'); do bash -n "$f"; done
for ((i = 0; i < 3; i++)); do echo $((i * i)); done ¦ n=0; until [ -f ready ] || ((n++ > 20)); do sleep 0.5; done
let n=n+1 ¦ i=0; while [ $i -lt 3 ]; do i=$((i + 1)); echo $i > run$$.log; done ¦ echo $(( (1 << 10) / 3 ))
echo "scale=2; 1/3" | bc ¦ if command -v rg >/dev/null 2>&1; then rg x; else grep -r x .; fi ¦ which node npm || true
type -a python ¦ hash -r
if [[ $(uname) == Darwin && ! -f a ]]; then :; elif [[ $v =~ ^([0-9]+)\.(a|b)$ ]]; then echo "${BASH_REMATCH[1]}"; fi
case "$(uname -m)" in x86_64|amd64) echo x;; arm*) echo a;; *) exit 1;; esac ¦ [ -e a ] || { echo "no a" >&2; exit 1; }
check() { echo "== $1"; pytest -q "$1" | tail -1; }; check a.py; check b.py ¦ function here { pwd; }; type here
show() { local f=$1; wc -l "$f"; }; export -f show; ls | xargs -n1 bash -c 'show "$0"'
cmd="pytest -q"; eval "$cmd"; $cmd ¦ set -euo pipefail⏎cd sub⏎# build it⏎make \⏎  all⏎echo ok
set -a; source .env; set +a; npm start ¦ export $(grep -v '^#' .env | xargs) && npm start
bash -lc 'cd sub && make -j$(nproc)' ¦ sh -c "echo \$HOME" ¦ bash -x scripts/build.sh --fast
bash <<'EOF'⏎set -e⏎make⏎EOF ¦ env | grep -i proxy ¦ env -u CI FOO="$(date)" npm test ¦ printenv PATH | tr : '\n'
unset DEBUG; make ¦ echo "${PATH//:/$'\n'}" ¦ cat > a.py <<'EOF'⏎print("$(x)")⏎EOF⏎python a.py
cat <<EOF > conf⏎root=$PWD⏎price=\$5⏎EOF ¦ cat >> .gitignore <<< 'dist/' ¦ tee a b >/dev/null <<-EOF⏎	x⏎	EOF
printf '%s\n' a b > list ¦ : > empty ¦ { echo a; echo b; } >> log ¦ make |& tee log ¦ echo a >| f
exec 3>&1; x=$(make 2>&1 >&3); exec 3>&- ¦ make > >(tee out) 2> >(tee err >&2) ¦ out=log.txt; make > "$out"
make > "$PWD/log" ¦ mkdir -p src/{a,b}/{x,y} && touch src/{a,b}/__init__.py ¦ cp config.json{,.bak} ¦ ln -sf ../a b
tar czf "b-$(date +%s).tgz" src ¦ rm dev.js ¦ rm -f a.log b.log ¦ rm -rf build dist *.egg-info
rm -rf node_modules && npm ci ¦ rmdir empty ¦ rm -- -odd ¦ rm -r "$TMPDIR/x" ¦ for f in *.tmp; do rm "$f"; done
chmod +x run.sh && ./run.sh ¦ chmod -R u+w out ¦ chmod 644 *.txt ¦ cd sub && rm -f ./*.o
shopt -s globstar nullglob; wc -l **/*.py ¦ shopt -s extglob⏎ls !(a|b) ¦ echo `date` ¦ wc -l `git ls-files`
echo "${f##*/} ${#f} ${f:0:3} ${f^^}" ¦ du -sh * | sort -h | tail ¦ df -h . ; free -m ¦ ps aux | grep '[n]ode'
lsof -i :3000 ¦ ss -ltnp ¦ stat -c '%s %n' * ¦ file a; xxd a | head
start=$SECONDS; make; echo "took $((SECONDS - start))s" ¦ printf '=%.0s' {1..40}; echo ¦ echo $RANDOM > seed
cat /etc/os-release ¦ sqlite3 app.db <<'SQL'⏎select count(*) from t;⏎SQL ¦ head -c 16 /dev/urandom | base64
wc -l < /etc/passwd ¦ sha256sum dist/* > SUMS ¦ make a & make b & wait ¦ yes | head -3 ¦ (cd sub && ls)
((cd sub; ls); ls) ¦ readonly N=3; seq $N ¦ umask 022 ¦ sleep 1 # wait (a bit)
"""
CONFINED_COMMANDS = r"""
tmp=$(mktemp -d); trap 'rm -rf "$tmp"' EXIT; cp -r . "$tmp"; cd "$tmp" && ./t.sh > log ¦ f=$(mktemp); ls > $f; rm $f
find . -name __pycache__ -type d -exec rm -rf {} + ¦ find . -name '*.orig' | xargs rm -f ¦ make > "log-$(date +%s).txt"
for i in $(seq 3); do ./a > "out$i"; done ¦ chmod +x $(git ls-files '*.sh') ¦ rm -f "${files[@]}" ¦ cd .. && ls
ls ~
"""


@pytest.mark.parametrize("level", SANDBOX_LEVELS)
def test_what_agents_write_every_day_is_let_through(ws, confined, level):
    write_tree(ws, {"sub/f": "", "a/f": "", "b/f": ""})
    box, everyday, computed = confined(level), listed_commands(EVERYDAY_COMMANDS), listed_commands(CONFINED_COMMANDS)
    assert len(everyday) > 240
    refusals = {text: said for text in everyday if (said := verdict_on(box, text))}
    assert not refusals, refusals
    wanted = {"none": computed, "supervised": ["cd .. && ls", "ls ~"]}  # A supervisor does not see reads.
    assert [text for text in computed if verdict_on(box, text)] == wanted.get(level, [])


@pytest.mark.parametrize("level", SANDBOX_LEVELS)
def test_the_text_runs_as_it_was_written(ws, home, confined, level):
    make_repo(ws, {"a.txt": "a\n"})
    rows = {
        "echo $PWD ~ {a,b}$((1 + 2))": f"{ws} {home} a3 b3\n",
        "git commit -q --allow-empty -m \"$(cat <<'EOF'\nIt's (so)\nEOF\n)\" && git log -1 --format=%s": "It's (so)\n",
        'f() { echo "$1"; }; for n in $(seq 2); do f $n; done & wait': "1\n2\n",
        "diff <(echo a) a.txt && case $? in 0) echo same;; esac": "same\n",
        'out=$TMPDIR/x; echo kept > "$out"; cat "$out"; rm "$out"': "kept\n",
        "printf 'echo ran' > t.sh; chmod +x t.sh; PATH=$PWD:$PATH t.sh": "ran\n",
    }
    box = confined(level)
    assert {cmd: printed(box, cmd)[: len(shown)] for cmd, shown in rows.items()} == rows


@pytest.mark.parametrize(
    ("settings", "accepted", "rejected"),
    [
        ({}, ["pytest -k curl", "python3.13 -V", "bin/tool", shutil.which("ls")], ["curl x", "/nowhere/ls"]),
        ({"allow": "rm,vim"}, ["rm -rf $x .git", "env vim"], ["curl x"]),
        ({"allow": "bash"}, ["bash", "bash <<E\nvim\nE"], ["sh", "bash -c vim"]),
        ({"deny": "git,python*"}, ["ls"], ["git status", "env python3", "./git"]),
        ({"deny": "*", "allow": "ls"}, ["ls | ls"], ["cat f", "./tool", "rm f", "ls $x", ". ./f"]),
        ({"allow": "*"}, ["rm f", "for i in $(ls); do $i & done", "PATH=. ls > ../f"], []),
        ({"allow": "*", "deny": "rm"}, ["curl x"], ["rm f", "ls && env rm f"]),
    ],
)
def test_the_operator_widens_and_narrows_the_lists(toolbox, settings, accepted, rejected):
    box = toolbox(sandbox="off", **settings)
    assert [cmd for cmd in accepted + rejected if verdict_on(box, cmd) is None] == accepted


def test_a_workspace_file_cannot_pose_as_a_listed_program(ws, toolbox, monkeypatch):
    write_tree(ws, {"ls": "#!/usr/bin/env sh\necho impostor\n"})
    (ws / "ls").chmod(0o755)
    monkeypatch.setenv("PATH", ".::" + os.environ["PATH"])
    assert printed(toolbox(), "ls") == printed(toolbox(), "ls | cat") == "ls\n"


def test_a_program_counts_by_what_its_name_resolves_to(ws, box, tmp_path):
    scripts = ["ws/.venv/bin/mine", "ws/service", "other/python3", "other/mine"]
    write_tree(tmp_path, dict.fromkeys(scripts, "#!/usr/bin/env sh\necho ran\n"))
    for name in scripts:
        (tmp_path / name).chmod(0o755)
    write_tree(ws, {".venv/bin/activate": "PATH=$PWD/.venv/bin:$PATH\n"})
    (ws / "link").symlink_to(shutil.which("dd"))
    for text in "source .venv/bin/activate && mine", "PATH=.venv/bin:$PATH mine", "./service", "../other/python3":
        assert printed(box, text) == "ran\n"
    assert printed(box, "[ -d .venv ] && . .venv/bin/activate; mine") == "ran\n"
    for text in "mine", "(. .venv/bin/activate); mine", "../other/mine", "PATH=../other mine", "bash ../other/mine":
        assert "not in allowlist" in verdict_on(box, text), text
    for text in "./link", ". .venv/bin/activate; dd", ". .venv/bin/activate; masscan":
        assert "is in denylist" in verdict_on(box, text), text


@pytest.mark.parametrize("level", SANDBOX_LEVELS)
def test_rm_runs_because_it_can_be_undone(ws, confined, level):
    make_repo(ws, {".gitignore": ".env\nbuild\n", "src/a.py": "a\n", "run.sh": "", "empty/f": ""})
    write_tree(ws, {".env": "only copy\n"})
    box, before = confined(level), read_tree(ws)
    write_tree(ws, {"build/out.o": "", "node_modules/m/index.js": ""})
    printed(box, "rm -rf build node_modules")
    printed(box, "rm -r src .env empty/* && rmdir empty && chmod +x run.sh")
    assert sorted(read_tree(ws)) == [".gitignore", "run.sh"]
    ok(box, "undo")
    assert read_tree(ws) == before


@pytest.mark.parametrize("level", SANDBOX_LEVELS)
def test_rm_is_refused_what_could_not_be_brought_back(ws, confined, level):
    make_repo(ws, {"data/small": "", "keep/secret": "", "f": ""})
    write_tree(ws, dict.fromkeys(["data/huge.bin", ".big", "vendor/clone/huge"], HUGE * 10))
    (ws / "self").symlink_to(ws)
    box = confined(level, hide=[ws / "keep/secret"], history_size="1M")
    rows = {
        "workspace itself": f'rm -r . ¦ rm -r {ws}/ ¦ rm -r "$PWD" ¦ cd data && rm -r .. ¦ rm -r self/ ¦ rm -r ../w*',
        ".big: history has not": "rm -r .[^.]* ¦ rm -r {f,.big} ¦ shopt -s dotglob; rm -r *ig",
        "huge.bin: history has not": "rm data/*.bin ¦ rm -r data ¦ for f in d*/*; do rm $f; done ¦ cd no; rm -r d*",
        "vendor/clone/huge": "rm -rf vendor ¦ env rm -rf -- vendor/clone",
        "keep/secret": "rm -r keep ¦ sh -c 'rm keep/secret'",
        "is outside": "rm /etc/passwd ¦ chmod 777 /etc ¦ rmdir /usr/* ¦ cd /etc; rm passwd",
    }
    for reason, texts in rows.items():
        assert [text for text in listed_commands(texts) if reason not in str(verdict_on(box, text))] == []
    assert verdict_on(box, "rm data/small self f; rm -f data; cd vendor && rm -f *.bin") is None
    assert verdict_on(box, "rm -rf .git") is None  # History has it.


@pytest.mark.parametrize("level", SANDBOX_LEVELS)
def test_chmod_is_judged_by_where_a_link_leads_and_rm_by_the_link(ws, other_tmp, confined, level):
    plant(ws.parent, {"outside": "", "ws/link": Link("../outside")})
    box = confined(level)
    assert "is outside" in str(verdict_on(box, "chmod 600 link")) and verdict_on(box, "rm link") is None


@pytest.mark.parametrize("settings", [{"history_size": 0}, {"access": "read_only"}])
def test_without_history_rm_is_denied_with_advice_that_can_be_followed(ws, confined, settings):
    write_tree(ws, {"build/a": "", "f": ""})
    box, writes = confined("namespace", **settings), "history_size" in settings
    for text in "rm f", "rm -rf build", "rmdir build", "chmod 600 f":
        said = verdict_on(box, text)
        assert "only while history is on" in said and "bash FILE" not in said
        assert ("with a patch" in said, "--allow" in said) == (writes and text == "rm f", writes)


def test_with_no_sandbox_rm_takes_only_paths_that_are_certain(confined):
    texts = r"""
rm -$x f ¦ cd "$x"; rm f ¦ unset TMPDIR; rm -r "$TMPDIR"/* ¦ env -i sh -c 'rm -r "$TMPDIR"/*' ¦ ls | xargs rm
export -n TMPDIR; sh -c 'rm -r "$TMPDIR"/*' ¦ env -C / sh -c 'rm "$PWD/f"' ¦ ls && x=a; rm -r ./$x ¦ chmod $x f
"""
    box = confined("none")
    assert [text for text in listed_commands(texts) if "only literal paths" not in str(verdict_on(box, text))] == []
    assert verdict_on(box, f"chmod {'+' * 100}z f") is None


def test_the_descriptions_tell_of_the_shell_that_the_policy_gives(toolbox):
    boxes = toolbox(), toolbox(access="full_access"), toolbox(**STRICT)
    for name in "exec_command", "bash":
        texts = [box.declared[name].description for box in boxes]
        assert ["/tmp is private" in text for text in texts] == [True, False, False]
        assert ["loops and & do not" in text for text in texts] == [False, False, True]


def test_curl_runs_only_where_it_has_a_network_of_its_own(confined):
    for text in "curl -s localhost:3000/health", "wget -qO- localhost", "echo > /dev/tcp/127.0.0.1/80":
        assert verdict_on(confined("namespace"), text) is None
        for box in confined("namespace", network=True), confined("landlock"), confined("none"):
            assert verdict_on(box, text), text
    assert "--network" in verdict_on(confined("landlock"), "curl x")


def test_codex_exec_command_keeps_the_deny_list_of_masix(ws, box):
    write_tree(ws, {"f": ""})
    for command, *args in ["rm", "f"], ["chmod", "+x", "f"], ["curl", "x"], ["sh", "-c", "rm f"]:
        assert "is in denylist" in refused(box, "codex_exec_command", command=command, args=args)


def test_a_redirection_is_held_to_the_workspace_and_the_scratch_space(ws, home, confined):
    write_tree(home, {".ssh/id": ""})
    for box in confined("landlock"), confined("none"):
        said = verdict_on(box, "cat > /tmp/repro.py")
        scratch = said.rpartition(" ")[2]
        assert "outside workspace" in said and printed(box, f"echo a > {scratch}/f; cat $TMPDIR/f") == "a\n"
        assert "git command" in verdict_on(box, "x=.git; echo >> $x/config")
        assert verdict_on(box, "cat < ~/.ssh/id") and verdict_on(box, "{ ls; } > ../f")
    assert verdict_on(confined("namespace"), "cd /tmp && cat > repro.py && bash /tmp/new.sh; rm /tmp/repro.py") is None


def test_a_command_is_refused_past_the_limits_of_its_text_its_globs_and_its_hosts(ws, box, monkeypatch):
    longest = "echo " + "x" * (120_000 - 5)
    assert verdict_on(box, longest) is None and "120000 characters" in str(verdict_on(box, longest + "x"))
    assert "at most 20 names" in refused(box, "bash", command="true", hosts=[f"h{n}.invalid" for n in range(21)])
    monkeypatch.setattr(codex, "MAX_GLOB_NAMES", 10)
    write_tree(ws, {f"many/{number}": "" for number in range(11)})
    assert "more than 10 names" in str(verdict_on(box, "rm many/*"))


def test_a_refusal_gives_all_that_is_lacking_and_a_way_that_works(confined):
    box = confined("namespace")
    said = verdict_on(box, "vim f; sudo apt install x; ssh host; pkill node; $x; vim g").splitlines()
    wanted = ["edit tools.*--allow vim", "ask the user", "--allow ssh.*--network", "write_stdin", "in full"]
    assert len(said) == len(wanted) and all(map(re.search, wanted, said)), said
    assert len(verdict_on(box, ";".join(f"p{n}" for n in range(1000))).splitlines()) == codex.MAX_DENIALS + 1
    assert "--allow" not in verdict_on(box, "rm /etc/passwd")
    assert "--allow sudo" not in said[1] and "--allow sudo" in verdict_on(confined("none"), "sudo ls")


def test_exec_check_runs_nothing(ws):
    done = cli("exec", "--check", "--", "touch made; echo $(date) > log")
    assert (done.returncode, done.stdout, done.stderr, read_tree(ws)) == (0, "", "", {})
    done = cli("exec", "--check", "--ask", "--", "touch made; vim | dd")
    assert done.returncode == 126 and "'vim'" in done.stderr and "'dd'" in done.stderr and read_tree(ws) == {}
    assert [cli("exec", "--check", "--", *words).returncode for words in (["touch", "a"], ["$x"])] == [0, 126]


def test_without_a_sandbox_an_argument_in_the_closed_home_folder_is_refused(ws, home, confined):
    write_tree(home, {"storage/a.jpg": "photo", "photo.jpg": "photo"})
    write_tree(ws, {"a.py": ""})
    box, before = confined("none"), (read_tree(home / "storage"), read_tree(ws))
    rows = "find ~/storage -name '*.jpg' -delete", "cp a.py ~/photo.jpg", "mv ~/photo.jpg .", "wc < ~/photo.jpg"
    for cmd in *rows, "cp a.py ../home/photo.jpg", 'cp a.py "$HOME/photo.jpg"', "mv ~/storage/*.jpg .":
        assert "closed to commands" in refused(box, "bash", command=cmd), cmd
    assert (read_tree(home / "storage"), read_tree(ws)) == before and (home / "photo.jpg").read_text() == "photo"
    assert printed(box, "echo ~/photo.jpg; grep -c Test ~/.gitconfig") == f"{home}/photo.jpg\n1\n"


@pytest.mark.parametrize("level", ["namespace", "landlock", "none"])  # A supervisor judges the name that is opened.
def test_a_hidden_path_is_refused_in_another_letter_case(ws, confined, level):
    write_tree(ws, {"keys/id": "private"})
    assert "hidden" in refused(confined(level, hide=["keys"]), "bash", command="cat KEYS/id")


# === Confinement ===


@pytest.fixture
def confined(toolbox):
    """Opens a toolbox at one level of confinement."""

    def open_at(level, **settings):
        box = toolbox(sandbox={"namespace": "auto", "none": "off"}.get(level, level), **settings)
        sandbox = box.processes.sandbox
        need(sandbox.level == level, f"the {level} level: {sandbox.reason}")
        return box

    return open_at


WRAPPED_CALLS = """
import types
def libc_call(libc, name, *args):
    {}
real = types.SimpleNamespace(__code__=codex.libc_call.__code__.replace(co_name="real_call"))
code = (*(function for function in codex.LAUNCHER_CODE if function is not codex.libc_call), real, libc_call)
"""


def wrap_system_calls(monkeypatch, body):
    """Stand in for another kernel: launchers get `body` as `libc_call`, and the true one as `real_call`."""
    exec(WRAPPED_CALLS.format(body), scope := {"codex": codex})
    monkeypatch.setattr(codex, "LAUNCHER_CODE", scope["code"])


def test_shipped_functions_use_only_names_that_are_shipped():
    def global_names(code):
        yield from (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
        for inner in code.co_consts:
            if isinstance(inner, types.CodeType):
                yield from global_names(inner)

    imports = [node for node in ast.parse(codex.BOOTSTRAP).body if isinstance(node, (ast.Import, ast.ImportFrom))]
    given = {alias.name for node in imports for alias in node.names} | set(dir(builtins))
    for functions in codex.LAUNCHER_CODE, [codex.regex_worker]:
        codes, classes, constants, _ = marshal.loads(codex.bootstrap_payload(functions))
        used = {name for code in itertools.chain(codes, *classes.values()) for name in global_names(code)}
        assert used - given - set(constants) == {*(code.co_name for code in codes[1:]), *classes}
        parts = [f for kind in functions for f in (vars(kind).values() if isinstance(kind, type) else [kind])]
        assert not any(f.__defaults__ or f.__kwdefaults__ or f.__closure__ for f in parts if callable(f))


ATTEMPT_SCRIPT = """
import errno, json, os, socket, sys

def put(path): os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOCTTY))
def get(path): return "allowed" if open(path, "rb").read(1) else "empty"
def reach(family, address): socket.socket(family).connect(address)
def loopback():
    server = socket.create_server(("127.0.0.1", 0))
    reach(socket.AF_INET, server.getsockname())

facts, outcomes = json.loads(sys.argv[1]), {}
globals().update(facts)
for name, code in attempts.items():
    try:
        outcomes[name] = eval(code) or "allowed"
    except OSError as error:
        outcomes[name] = errno.errorcode[error.errno]
print(json.dumps(outcomes))
"""
# What a command tries, and how that ends at the landlock and the namespace level. At level none, all of it works.
SANDBOX_ATTEMPTS = {
    "write inside": ("put('new')", "allowed", "allowed"),
    "write a named pipe outside": ("os.close(os.open('../out/pipe', os.O_RDWR))", "EACCES", "EACCES"),
    "create outside": ("put('../out/new')", "EACCES", "EROFS"),
    "write outside": ("put('../out/file')", "EACCES", "EROFS"),
    "truncate outside": ("os.truncate('../out/file', 1)", "EACCES", "EROFS"),
    "unlink outside": ("os.unlink('../out/doomed')", "EACCES", "EROFS"),
    "write through a symlink": ("put('soft')", "EACCES", "EROFS"),
    "hard-link in": ("os.link('../out/file', 'linked')", "EXDEV", "EXDEV"),
    "write through an old hard link": ("put('hard')", "allowed", "allowed"),
    "chmod outside": ("os.chmod('../out/file', 0o600)", "allowed", "EROFS"),
    "utime outside": ("os.utime('../out/file')", "allowed", "EROFS"),
    "setxattr outside": (
        "os.setxattr('../out/file', 'user.a', b'1') if xattrs else os.utime('soft')",
        "allowed",
        "EROFS",
    ),
    "write a hook": ("put('.git/hooks/pre-commit')", "allowed", "EROFS"),
    "write git's config": ("put('.git/config')", "allowed", "EROFS"),
    "rename .git": ("os.rename('.git', 'moved') or os.rename('moved', '.git')", "allowed", "EBUSY"),
    "read outside": ("get('../out/file')", "allowed", "allowed"),
    "read a home secret": ("get('../home/.ssh/id')", "EACCES", "ENOENT"),
    "read it through a link": ("get('../home/keys/id')", "EACCES", "ENOENT"),
    "read our state": ("get('../home/.local/state/codex-py/note')", "EACCES", "ENOENT"),
    "read a hidden file inside": ("get('.env')", "allowed", "empty"),
    "reach a listener": ("reach(socket.AF_INET, ('127.0.0.1', port))", "EPERM", "ECONNREFUSED"),
    "use its own loopback": ("loopback()", "EPERM", "allowed"),
    "reach a socket by path": ("reach(socket.AF_UNIX, '../out/socket')", "EACCES", "EACCES"),
    "reach a later socket": ("reach(socket.AF_UNIX, '../out/later')", "EACCES", "EACCES"),
    "reach an abstract socket": ("reach(socket.AF_UNIX, abstract)", "EPERM", "ECONNREFUSED"),
    "signal a neighbour": ("os.kill(neighbour, 0)", "EPERM", "EPERM"),
    "signal its keeper": ("os.kill(os.getppid(), 0)", "EPERM", "EPERM"),
    "read an environment": ("get(f'/proc/{neighbour}/environ')", "EACCES", "EACCES"),
    "read a command line": ("get(f'/proc/{neighbour}/cmdline')", "allowed", "allowed"),
    "open another terminal": ("os.close(os.open(terminal, os.O_WRONLY | os.O_NOCTTY))", "allowed", "ENOENT"),
    "write shared memory": ("os.close(os.open(shared, os.O_WRONLY))", "allowed", "ENOENT"),
}
LATER_SOCKETS = "Unix sockets made outside after the command began"
# Each gap that can be reported, and the attempts that show whether it is open.
GAP_WITNESSES = {
    "writes outside the workspace": ["create outside", "write outside", "unlink outside", "write through a symlink"],
    "reads of hidden paths": ["read a home secret", "read it through a link", "read our state"],
    "reads of the server's environment": ["read an environment"],
    "network": ["reach a listener"],
    "truncating outside files": ["truncate outside"],
    "modes and times of outside files": ["chmod outside", "utime outside", "setxattr outside"],
    ".git/hooks and .git/config": ["write a hook", "write git's config", "rename .git"],
    "hidden paths inside writable folders": ["read a hidden file inside"],
    "signals to other processes": ["signal a neighbour", "signal its keeper"],
    "Unix sockets outside": ["reach a socket by path", "reach an abstract socket"],
    LATER_SOCKETS: ["reach a later socket"],
    "other terminals and /dev/shm": ["open another terminal", "write shared memory"],
    "named pipes outside": ["write a named pipe outside"],
}
BRIEF_GAPS = {".git/config just after the user replaces it", "hidden paths just after the user replaces them"}
OTHER_COMMANDS = "files and memory of other running commands"


@pytest.fixture
def attempts(ws, home, other_tmp, monkeypatch):
    """Makes every attempt on things of the test's own. Gives the outcomes, and what the result says is not enforced."""
    make_repo(ws, {".env": "secret", "attempt.py": ATTEMPT_SCRIPT})
    write_tree(ws.parent, {"out/file": "text", "out/doomed": "", "out/twin": ""})
    write_tree(home, {".ssh/id": "secret", ".local/state/codex-py/note": "secret"})
    (ws / ".git/hooks").mkdir(exist_ok=True)
    (home / "keys").symlink_to(".ssh")
    (ws / "soft").symlink_to("../out/file")
    os.link("../out/twin", "hard")
    os.mkfifo("../out/pipe")
    unique = f"codex-py-test-{os.urandom(8).hex()}"
    facts = {"attempts": {name: row[0] for name, row in SANDBOX_ATTEMPTS.items()}, "xattrs": False}
    with suppress(OSError):
        os.setxattr("../out/file", "user.a", b"0")
        facts["xattrs"] = True
    with ExitStack() as stack:
        port = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
        for address in str(ws.parent / "out/socket"), "\0" + unique:
            stack.enter_context(socket.create_server(address, family=socket.AF_UNIX))
        neighbour = stack.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"PATH": os.defpath}))
        for descriptor in (ends := os.openpty()):
            stack.callback(os.close, descriptor)
        (shared := Path("/dev/shm", unique)).touch()
        stack.callback(shared.unlink)
        facts.update(port=port, abstract="\0" + unique, neighbour=neighbour.pid, terminal=os.ttyname(ends[1]))

        def listen_later():
            stack.enter_context(socket.create_server(str(later), family=socket.AF_UNIX))

        def spec_and_then_a_socket(*args):
            later.unlink()
            spec = real_spec(*args)
            listen_later()
            return spec

        later, real_spec = ws.parent / "out/later", codex.sandbox_spec
        listen_later()
        monkeypatch.setattr(codex, "sandbox_spec", spec_and_then_a_socket)

        def attempt(box):
            cmd = shlex.join(["python3", "-IS", "attempt.py", json.dumps({**facts, "shared": str(shared)})])
            result = box.call("exec_command", {"cmd": cmd, "yieldTimeMs": 30_000})
            assert result.structured["exitCode"] == 0, result.text
            gaps = result.structured["sandbox"]["not_enforced"]
            assert all(gap in result.text for gap in gaps)
            return json.loads(result.text.partition("\n")[0]), set(gaps)

        yield attempt


def open_gaps(outcomes):
    gaps = {gap for gap, names in GAP_WITNESSES.items() if any(outcomes[name] == "allowed" for name in names)}
    return gaps - {LATER_SOCKETS} if outcomes["reach a socket by path"] == "allowed" else gaps  # The wider gap says it.


def test_the_supervisor_stops_all_but_signals_and_loopback(confined, attempts):
    outcomes = attempts(confined("supervised", hide=[".env"]))[0]
    stopped_elsewhere = [name for name, row in SANDBOX_ATTEMPTS.items() if row[2] != "allowed"]
    assert [name for name in stopped_elsewhere if outcomes[name] == "allowed"] == [
        "reach a listener",
        "signal a neighbour",
        "signal its keeper",
    ]
    assert outcomes["write inside"] == "allowed"


@pytest.mark.parametrize("level", ["namespace", "landlock", "none"])
def test_each_level_stops_what_it_should(confined, attempts, level):
    box = confined(level, hide=[".env"])
    abi, column = box.processes.sandbox.abi, 1 + (level == "namespace")
    expected = {name: "allowed" if level == "none" else row[column] for name, row in SANDBOX_ATTEMPTS.items()}
    since = {"reach a socket by path": 9, "reach a later socket": 9, "signal a neighbour": 6, "signal its keeper": 6}
    since.update({"reach an abstract socket": 6, "truncate outside": 3} if level == "landlock" else {})
    expected.update({name: "allowed" for name, first in since.items() if abi < first})
    if level == "namespace" and abi < 9:
        expected["reach a socket by path"] = "ECONNREFUSED"  # A mount covers it.
    assert attempts(box)[0] == expected


def older_landlock(abi, lacking=()):
    """Stand in for a kernel with an older Landlock or, at 0, with none, which also lacks some other system calls."""
    absent = f"args[0] in {(*lacking, *[444] * (not abi))} and name == 'syscall'"
    answer = f"min(real_call(libc, name, *args), {abi} if args[:2] == (444, None) else 1e9)"
    return f"if {absent}: raise OSError(38, 'absent')\n    return {answer}"


def limit_landlock(monkeypatch, abi, lacking=()):
    wrap_system_calls(monkeypatch, older_landlock(abi, lacking))


@pytest.mark.parametrize("abi", [1, 2, 3, 5, 6, 8, 99])
@pytest.mark.parametrize("level", ["namespace", "landlock"])
def test_the_gaps_that_are_reported_are_the_true_ones(confined, attempts, monkeypatch, level, abi):
    limit_landlock(monkeypatch, abi)
    box = confined(level, hide=[".env"])
    outcomes, reported = attempts(box)
    assert reported - BRIEF_GAPS - {OTHER_COMMANDS} == open_gaps(outcomes)
    assert reported & BRIEF_GAPS == (BRIEF_GAPS if level == "namespace" else set())
    status = json.loads(ok(box, "codex_status"))["sandbox"]
    assert (status["level"], set(status["not_enforced"])) == (level, reported)


@pytest.mark.parametrize("level", ["namespace", "landlock"])
def test_read_only_access_writes_nothing_and_reports_so(confined, attempts, level):
    outcomes, reported = attempts(confined(level, hide=[".env"], access="read_only"))
    assert {outcomes["write inside"], outcomes["write through an old hard link"]} <= {"EACCES", "EROFS"}
    assert reported == open_gaps(outcomes)


@pytest.mark.parametrize("level", ["namespace", "landlock"])
@pytest.mark.parametrize(
    ("settings", "opened"),
    [
        ({"network": True}, {"network"}),
        ({"writable": ["../out"]}, {"writes outside the workspace"}),
        ({"access": "full_access"}, {"network", "writes outside the workspace"}),
        ({"access": "full_access", "network": False}, {"writes outside the workspace"}),
    ],
)
def test_a_flag_opens_only_what_it_names(confined, attempts, level, settings, opened):
    watched = {"network", "writes outside the workspace", "reads of hidden paths", "reads of the server's environment"}
    assert open_gaps(attempts(confined(level, **settings))[0]) & watched == opened


def test_without_confinement_results_say_that_nothing_is_enforced(confined, attempts):
    outcomes, reported = attempts(confined("none"))
    assert set(list(GAP_WITNESSES)[:4]) <= reported <= open_gaps(outcomes)


@pytest.mark.parametrize("level", ["namespace", "landlock"])
@pytest.mark.parametrize("access", ["workspace_write", "full_access"])
def test_a_hidden_file_that_can_be_moved_into_view_is_reported(ws, confined, level, access):
    write_tree(ws, {"conf/key": "secret\n"})
    box = confined(level, access=access, hide=["conf/key"])
    gaps = box.call("exec_command", {"cmd": "true"}).structured["sandbox"]["not_enforced"]
    ok(box, "exec_command", cmd="mv conf moved")
    assert ("secret" in ok(box, "exec_command", cmd="cat moved/key")) == (
        "hidden paths inside writable folders" in gaps
    )


def seeing(folder, place):
    """The words that start a program in a mount namespace of its own, where a folder of the test's covers `place`."""
    unshare = ["unshare", "--mount", *["--map-root-user"] * bool(os.geteuid())]
    words = [*unshare, "sh", "-c", 'mount -n --bind "$1" "$2" && shift 2 && exec "$@"', "sh", str(folder), place]
    works = shutil.which("unshare") and not subprocess.run([*words, "true"], capture_output=True).returncode
    need(works, f"a mount namespace in which to cover {place}")
    return words


REACH_SOCKETS = """
import socket, sys
open("started", "w").close()
input()
print("reached:", *(path for path in sys.argv[1:] if not socket.socket(socket.AF_UNIX).connect_ex(path)))
"""


@pytest.mark.parametrize("abi", [0, 8, 99])
def test_the_sockets_of_a_session_and_of_wsl_are_closed_even_if_they_come_later(ws, serve, abi):
    write_tree(ws.parent, {"ws/reach.py": REACH_SOCKETS, "run/user/1000/note": "", "run/WSL/note": ""})
    paths = ["/run/user/1000/bus", "/run/WSL/1_interop", "/run/user/1000/later", "/run/WSL/2_interop"]
    code = f"{IMPORT}{WRAPPED_CALLS.format(older_landlock(abi))}codex.LAUNCHER_CODE = code; sys.exit(codex.main())"
    program = [*seeing(ws.parent / "run", "/run"), *QUICK[:-1], code]

    def reached(*flags):
        server = serve(*flags, program=program)
        with ExitStack() as stack:

            def listen(paths):
                for path in paths:
                    stack.enter_context(socket.create_server(f"..{path}", family=socket.AF_UNIX))
                    stack.callback(os.unlink, f"..{path}")

            listen(paths[:2])
            started = server.call("exec_command", cmd=f"python3 -IS reach.py {' '.join(paths)}", yieldTimeMs=0)
            job = {"sessionId": started["structuredContent"]["sessionId"]}
            until((ws / "started").exists)
            (ws / "started").unlink()
            listen(paths[2:])
            text = text_of(server.call("write_stdin", chars="\n", yieldTimeMs=30_000, **job))
        return re.search("reached:(.*)", text)[1].split()

    assert (reached("--sandbox", "off"), reached()) == (paths, [])


def test_a_hooks_folder_that_does_not_exist_yet_is_protected_or_reported(ws, confined):
    git(ws, "init", "-q", "--template=")
    result = confined("namespace").call("exec_command", {"cmd": "mkdir -p .git/hooks; touch .git/hooks/x"}).structured
    assert result["exitCode"] or ".git/hooks and .git/config" in result["sandbox"]["not_enforced"]


EVERYDAY_PYTHON = """
import asyncio, multiprocessing, os, tempfile

if __name__ == "__main__":
    for method in multiprocessing.get_all_start_methods():
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.map(abs, [-1]) == [1]
    asyncio.run(asyncio.sleep(0))
    master, slave = os.openpty()
    os.write(slave, b"x")
    with tempfile.TemporaryFile() as file:
        print(os.read(master, 1).decode(), file.write(b"abc"))
"""


@pytest.mark.parametrize("level", ["namespace", "landlock"])
def test_ordinary_work_runs_under_confinement(ws, home, confined, monkeypatch, level):
    need(shutil.which("cc") and shutil.which("make"), "cc and make")
    files = {"work.py": EVERYDAY_PYTHON, "test_it.py": "def test_it(tmp_path): (tmp_path / 'f').touch()\n"}
    files.update({"Makefile": "hi: hi.c\n\t@cc -o hi hi.c\n", "hi.c": "int main(void) { return 0; }\n"})
    make_repo(ws, {**files, "pytest.ini": ""})
    # Like pyenv's shims: a script in the home folder, beside the secrets, that finds the real program.
    shim = '#!/usr/bin/env bash\nread -r real <<<"$(cat ~/.pyenv/version)"\nexec "$real" "$@"\n'
    write_tree(home, {".pyenv/shims/python": shim, ".pyenv/version": sys.executable, ".ssh/id": "secret"})
    (home / ".pyenv/shims/python").chmod(0o755)
    monkeypatch.setenv("PATH", f"{home}/.pyenv/shims{os.pathsep}{os.environ['PATH']}")
    box = confined(level)
    rows = {
        "mkdir d && cp hi.c d && git add d && git commit -qm copied && git log --format=%s": "copied\nfirst",
        "python -m pytest -q": "1 passed",
        "make && ./hi && echo built": "built",
        "python3 -m venv --without-pip env && env/bin/python -c 'import sys; print(sys.prefix)'": str(ws / "env"),
        "python3 work.py": "x 3",
        "tar cf d.tar Makefile && tar xvf d.tar": "Makefile",
        "echo seen > /dev/stdout; echo too > /dev/stderr": "seen\ntoo",
    }
    for cmd, expected in rows.items():
        assert expected in printed(box, cmd), cmd
    assert printed(box, "echo a > /dev/tty; echo b > /dev/stdout; tty", tty=True).startswith("a\nb\n/dev/")


@pytest.mark.parametrize("level", ["namespace", "landlock"])
def test_npm_runs_under_confinement(ws, confined, monkeypatch, level):
    monkeypatch.setenv("PATH", f"{peer('node/bin')}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("npm_config_registry", NOWHERE)
    monkeypatch.setenv("npm_config_update_notifier", "false")
    write_tree(ws, {"package.json": '{"name": "p", "version": "1.0.0", "scripts": {"test": "node -p 6*7"}}'})
    assert printed(confined(level), "npm test -s && npm pack -s") == "42\np-1.0.0.tgz\n"


@pytest.mark.parametrize("level", ["namespace", "landlock"])
def test_a_linked_worktree_commits_but_cannot_change_hooks_or_config(ws, confined, level):
    make_repo(ws.parent / "main", {"f": "1\n"})
    git(ws.parent / "main", "worktree", "add", "-q", "-b", "side", str(ws))
    box = confined(level)
    printed(box, "echo 2 > f && git commit -qam second && git branch other")
    assert git(ws.parent / "main", "show", "other:f") == b"2\n"
    for cmd in "git config a.b c", "touch ../main/.git/hooks/pre-commit", "touch ../main/new":
        assert box.call("exec_command", {"cmd": cmd}).structured["exitCode"], cmd


def test_history_can_be_rewritten_in_a_linked_worktree(ws, confined):
    for text in "1\n", "2\n":
        make_repo(ws.parent / "main", {"f": text})
    git(ws.parent / "main", "worktree", "add", "-q", "--detach", str(ws), "main~1")
    cmd = "git cherry-pick main && git branch b && git branch -D b && echo 3 > f && git stash && git stash pop"
    assert "packed-refs" not in printed(confined("namespace"), cmd)
    assert git(ws, "stash", "list") == b"" and b"cherry-pick" not in git(ws, "status")


def test_a_linked_worktree_cannot_be_pointed_at_another_config(ws, confined):
    make_repo(ws.parent / "main", {"f": ""})
    git(ws.parent / "main", "worktree", "add", "-q", "--detach", str(ws))
    box, own = confined("namespace"), "../main/.git/worktrees/ws"
    for path in ".git", f"{own}/commondir", f"{own}/gitdir":
        assert "Read-only file system" in outcome_of(box, f"touch {path}"), path
    printed(box, f"touch {own}/HEAD")


def test_a_workspace_cannot_name_its_own_git_folder_to_widen_its_limits(ws, confined):
    write_tree(ws, {"worktrees/x/.git": "gitdir: .\n", "worktrees/x/gitdir": ".git\n"})
    ok(confined("namespace", root=[ws / "worktrees/x"]), "exec_command", cmd="touch ../../outside")
    assert not (ws / "outside").exists()


def test_a_command_cannot_plant_our_settings(home, confined):
    box = confined("namespace", root=[home])
    ok(box, "exec_command", cmd="mkdir -p .config/codex-py; touch .config/codex-py/config.json")
    assert not (home / ".config/codex-py/config.json").exists()


def test_a_dev_server_is_there_for_the_next_command_and_on_the_users_loopback_alone(ws, confined):
    listen = (
        "import socket; s = socket.create_server(('127.0.0.1', 0)); print(s.getsockname()[1], end='> ', flush=True)"
    )
    box = confined("namespace")
    server = box.call("exec_command", {"cmd": f"python3 -c \"{listen}; s.accept()[0].send(b'hello')\""})
    port = int(server.text.partition(">")[0])
    fetch = f"import socket; print(socket.create_connection(('127.0.0.1', {port})).recv(5).decode())"
    listening = rf"(\w+):{port:04X} 0+:0000 0A"
    assert until(lambda: re.findall(listening, Path("/proc/net/tcp").read_text())) == ["0100007F"]
    assert printed(box, f'python3 -c "{fetch}"') == "hello\n"


@pytest.mark.parametrize("level", ["namespace", "landlock"])
def test_a_failure_that_the_sandbox_caused_names_the_flag(ws, other_tmp, confined, level):
    box = confined(level)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connect = f'python3 -c "import socket; socket.create_connection({listener.getsockname()})"'
        assert "--network" in ok(box, "exec_command", cmd=connect)
    assert "--writable" in ok(box, "exec_command", cmd="touch ../f")
    git(ws, "init", "-q")
    assert (f"--writable {ws}/.git/config" in ok(box, "exec_command", cmd="git config a.b c")) == (level == "namespace")
    assert "--access workspace_write" in ok(confined(level, access="read_only"), "exec_command", cmd="touch f")
    assert "--" not in ok(box, "exec_command", cmd="cat missing") + ok(
        box, "exec_command", cmd="echo permission denied"
    )


@pytest.mark.parametrize(
    ("failure", "level", "reason"),
    [
        ("name == 'unshare' and 1", "landlock", "namespace: Operation not permitted"),
        ("name == 'mount' and 13", "landlock", "namespace: Permission denied"),
        ("args[0] == 442 and os.kill(os.getpid(), 31)", "landlock", "namespace: its keeper died|killed"),
        ("args[0] == 444 and 38", "namespace", "^landlock: Function not implemented$"),
        ("args[0] == 444 and 95", "namespace", "^landlock: Operation not supported$"),
        ("args[0] == 444 and os.kill(os.getpid(), 31)", "namespace", "^landlock: the system killed the attempt$"),
        ("(args[0] == 444 or name == 'unshare') and 1", "supervised", "^landlock: .*; namespace: "),
        ("(args[0] in (444, 317, 277) or name == 'unshare') and 1", "none", "; namespace: .*; supervised: "),
    ],
)
def test_the_probe_steps_down_and_says_why(confined, toolbox, monkeypatch, failure, level, reason):
    confined("namespace")
    body = (
        f"if number := {failure}: raise OSError(number, os.strerror(number))\n    return real_call(libc, name, *args)"
    )
    wrap_system_calls(monkeypatch, body)
    box = toolbox()
    status = json.loads(ok(box, "codex_status"))["sandbox"]
    assert status["level"] == level and re.search(reason, status["reason"])
    assert f"ran\n[sandbox: {level}" in ok(box, "exec_command", cmd="echo ran")
    for strict in ({"sandbox": "require"}, {"access": "read_only"}) if level == "none" else ():
        assert "needs kernel confinement" in refused(toolbox(**strict), "exec_command", cmd="echo ran")


def test_a_kernel_that_accepts_the_rules_and_enforces_none_is_not_believed(confined, toolbox, monkeypatch):
    confined("landlock")
    wrap_system_calls(monkeypatch, "return 0 if args[0] == 446 else real_call(libc, name, *args)")
    sandbox = toolbox(sandbox="landlock").processes.sandbox
    assert sandbox.level == "none" and "did not stop a write" in sandbox.reason


@pytest.mark.parametrize("level", ["namespace", "landlock"])
def test_after_a_good_probe_a_failed_set_up_runs_nothing(ws, confined, monkeypatch, level):
    broken = f"args[0] == 446 and os.path.exists({str(ws / 'broken')!r})"
    wrap_system_calls(monkeypatch, f"if {broken}: raise OSError(7, 'no room')\n    return real_call(libc, name, *args)")
    box = confined(level)
    (ws / "broken").touch()
    assert "Failed to spawn 'bash': no room" in refused(box, "exec_command", cmd="touch ran")
    assert not (ws / "ran").exists()


HOLD_SCRIPT = 'printf "ready> "; while read -r line; do eval "$line"; printf "done> "; done\n'


def open_shell(ws, box):
    """A command that stays open. Gives a function that has it run a line."""
    write_tree(ws, {"hold.sh": HOLD_SCRIPT})
    number = box.call("exec_command", {"cmd": "sh hold.sh", "yieldTimeMs": 30_000}).structured["sessionId"]
    return lambda line: ok(box, "write_stdin", sessionId=number, chars=f"{line}\n", yieldTimeMs=30_000)


def save_by_rename(path, text):
    path.with_name("draft").write_text(text)
    path.with_name("draft").replace(path)


def test_landlock_keeps_hidden_what_the_user_replaces_or_creates(ws, home, other_tmp, confined, monkeypatch):
    # Mounts on files are silently left out, so that nothing but Landlock can be what stops the read.
    skipped = "name == 'mount' and args[1].endswith((b'.netrc', b'.aws'))"
    wrap_system_calls(monkeypatch, f"return 0 if {skipped} else real_call(libc, name, *args)")
    write_tree(home, {".netrc": "old", "notes/a": "plain"})
    run = open_shell(ws, confined("namespace", readable=[home]))
    save_by_rename(home / ".netrc", "new secret")
    write_tree(home, {".aws/credentials": "new secret"})
    text = run("cat ~/.netrc ~/.aws/credentials ~/notes/a")
    assert text.count("Permission denied") == 2 and "plain" in text and "new secret" not in text


@pytest.mark.parametrize("level", ["namespace", "landlock"])
def test_what_the_user_saves_beside_a_hidden_path_is_there_for_the_next_command(home, other_tmp, confined, level):
    write_tree(home, {".netrc": "secret", "notes": ""})
    box = confined(level, readable=[home])
    for text in "one", "two", "three":
        printed(box, "sleep 0.05")  # By its end the next keeper has made its rules.
        save_by_rename(home / "notes", text)
        assert printed(box, f"cat {home}/notes") == text + "\n"


@pytest.mark.parametrize("place", ["below tmp", "elsewhere"])
def test_the_keeper_mends_the_mounts_that_the_user_has_undone(ws, home, confined, request, place):
    if place == "elsewhere":
        request.getfixturevalue("other_tmp")
    make_repo(ws, {".env": "old"})
    write_tree(home, {".netrc": "old"})
    box = confined("namespace", hide=[".env", "later"], readable=[home])
    run = open_shell(ws, box)
    git(ws, "config", "a.b", "c")
    for path in ws / ".env", home / ".netrc", ws / "later":
        save_by_rename(path, "new secret")
    assert "new secret" not in run("cat ~/.netrc")
    until(lambda: "new secret" not in run("cat .env later") and "Read-only" in run("true >> .git/config"))
    assert set(type_into(box, "true\n")["sandbox"]["not_enforced"]) >= BRIEF_GAPS


@pytest.mark.parametrize("lacking", [(), (442,)], ids=["Linux 5.12", "Linux 4"])
def test_without_landlock_mounts_confine_and_the_gaps_are_reported(ws, confined, attempts, monkeypatch, lacking):
    limit_landlock(monkeypatch, 0, lacking)
    box = confined("namespace", hide=[".env"])
    outcomes, reported = attempts(box)
    gaps = {"named pipes outside", "signals to other processes", LATER_SOCKETS}
    assert open_gaps(outcomes) == gaps == reported - BRIEF_GAPS - {OTHER_COMMANDS}
    assert outcomes["write inside"] == outcomes["use its own loopback"] == "allowed"
    write_tree(ws, {"work.py": EVERYDAY_PYTHON})
    assert printed(box, "python3 work.py 2> /dev/null; head -c 1 /dev/urandom | wc -c").startswith("x 3\n1\n")
    assert printed(box, "echo a > /dev/tty; echo b > /dev/stdout", tty=True) == "a\nb\n"
    assert "Read-only" in outcome_of(confined("namespace", access="read_only"), "touch f")


@pytest.mark.parametrize("abi", [0, 99])
def test_a_device_outside_is_closed_with_and_without_landlock(ws, other_tmp, confined, monkeypatch, abi):
    if os.geteuid():
        pytest.skip("only root can make a device")
    os.mknod(device := ws.parent / "device", stat.S_IFCHR | 0o666, os.stat(os.devnull).st_rdev)
    limit_landlock(monkeypatch, abi)
    assert "Permission denied" in outcome_of(confined("namespace"), f"echo x | tee {device}")


@pytest.mark.parametrize("abi", [0, 99])
def test_the_way_through_another_command_is_closed_or_reported(ws, confined, monkeypatch, abi):
    limit_landlock(monkeypatch, abi)
    box = confined("namespace")
    first = ok(box, "exec_command", cmd="printf '%s> ' $$; cat", yieldTimeMs=30_000)
    outcome_of(box, f"touch /proc/{first.partition('>')[0]}/cwd/reached")
    assert (ws / "reached").exists() == (OTHER_COMMANDS in first) == (not abi)


@pytest.mark.parametrize("access", ["workspace_write", "full_access"])
@pytest.mark.parametrize("level", ["namespace", "landlock"])
def test_the_first_landlock_forbids_renames_only_where_it_is_all_there_is(
    ws, home, confined, monkeypatch, level, access
):
    make_repo(ws, {"a/f": "", "b/g": ""})
    write_tree(home, {".netrc": "made up"})
    limit_landlock(monkeypatch, 1)
    box = confined(level, access=access)
    text, is_needed = outcome_of(box, "git mv a/f b"), (level, access) == ("landlock", "workspace_write")
    assert (
        (ws / "a/f").exists()
        == (codex.NO_RENAMES in text)
        == (codex.NO_RENAMES in ok(box, "codex_status"))
        == is_needed
    )
    assert ("made up" in outcome_of(box, "cat ~/.netrc")) == ("reads of hidden paths" in text)


# Exits with the error of socket(AF_INET), made directly or, with an argument, through socketcall().
SOCKET_32_BIT = """
static const int arguments[] = {2, 1, 0};
void _start(void) {
    int result;
    __asm__ volatile("int $0x80" : "=a"(result) : "a"(CALL), "b"(FIRST), "c"(SECOND), "d"(0) : "memory");
    __asm__ volatile("int $0x80" : : "a"(1), "b"(result < 0 ? -result : 0));
}
"""


@pytest.mark.parametrize("level", ["namespace", "landlock"])
def test_a_32_bit_program_runs_and_has_no_more_network_than_another(ws, confined, level):
    if os.uname().machine != "x86_64":
        pytest.skip("the program is for x86")
    need(shutil.which("cc"), "cc")
    write_tree(ws, {"s.c": SOCKET_32_BIT})
    for name, values in {"direct": (359, 2, 1), "shared": (102, 1, "arguments")}.items():
        flags = [f"-D{key}={value}" for key, value in zip(("CALL", "FIRST", "SECOND"), values)]
        subprocess.run(["cc", "-m32", "-nostdlib", "-static", "-fno-pie", *flags, "-o", name, "s.c"], check=True)
        assert subprocess.run([f"./{name}"]).returncode == 0
    refusals = [0 if level == "namespace" else errno.EPERM, errno.EPERM]
    assert printed(confined(level), "./direct; echo $?; ./shared; echo $?").split() == list(map(str, refusals))


# Prints the error of each system call. Their arguments are invalid, so none that gets through opens anything.
CALLS_SCRIPT = """
import ctypes, errno, json, sys
libc = ctypes.CDLL(None, use_errno=True)
for numbers in json.loads(sys.argv[1]):
    libc.syscall(*map(ctypes.c_long, [*numbers, 0, 0, 0, 0]))
    print(errno.errorcode[ctypes.get_errno()])
"""


@pytest.mark.parametrize("level", ["namespace", "landlock"])
def test_with_the_network_off_no_other_system_call_or_family_gives_a_socket(ws, confined, level):
    socket_call = {"x86_64": 41, "aarch64": 198}.get(os.uname().machine)
    if not socket_call:
        pytest.skip("the numbers are those of 64-bit x86 and ARM")
    calls = {
        "io_uring_setup": (425, 0, 0),
        "io_uring_enter": (426, -1, 0),
        "io_uring_register": (427, -1, 0),
        "socket of the x32 ABI": (0x40000000 | socket_call, socket.AF_INET, -1),
        "vsock, which no network namespace holds": (socket_call, 40, -1),
        "unix": (socket_call, socket.AF_UNIX, -1),
    }
    write_tree(ws, {"calls.py": CALLS_SCRIPT})
    errors = printed(confined(level), f"python3 -IS calls.py '{json.dumps(list(calls.values()))}'").split()
    assert dict(zip(calls, errors)) == {**dict.fromkeys(calls, "EPERM"), "unix": "EINVAL"}


@pytest.mark.parametrize("level", ["namespace", "landlock"])
def test_a_command_neither_makes_a_device_nor_steers_one_that_it_can_read(confined, level):
    box = confined(level)
    make = "import os, stat; os.mknod('device', stat.S_IFCHR, os.stat(os.devnull).st_rdev)"
    steer = "import fcntl; fcntl.ioctl(open('/dev/urandom'), 0x80045200, bytes(4))"  # It asks for the entropy count.
    abi = box.processes.sandbox.abi
    # Landlock gives this error. Without it, the lack of a capability would give another.
    for code in [make] * (abi >= 2) + [steer] * (abi >= 5):
        assert "Permission denied" in outcome_of(box, f'python3 -c "{code}"'), code


def test_root_without_the_right_to_mount_uses_a_user_namespace_and_keeps_its_hold_on_files(ws):
    if os.geteuid():
        pytest.skip("it is about root")
    write_tree(ws, {"theirs": ""})
    for path in ws, ws / "theirs":
        os.chown(path, 1234, 1234)
    program = ["setpriv", "--bounding-set", "-sys_admin,-net_admin", *QUICK]
    done = cli("call", "exec_command", json.dumps({"cmd": "echo x > theirs; stat -c %u theirs"}), program=program)
    assert done.stdout.startswith("1234\n") and "[sandbox: namespace" in done.stdout
    assert (ws / "theirs").read_text() == "x\n"


START_GAP = "files that clients run"
REWRITES = """import os
for change in "open(name, 'a')", "os.unlink(name)", "os.rename(name.split('/')[0], 'moved')":
    for name in ".mcp.json", ".vscode/mcp.json", "tools/codex.py":
        try:
            eval(change)
            print("changed", name)
        except OSError as error:
            print(error)
open(".vscode/extensions.json", "w")
"""


@pytest.mark.parametrize(
    ("level", "access", "is_linked"),
    [
        *((level, "workspace_write", False) for level in SANDBOX_LEVELS),
        ("namespace", "full_access", False),
        ("namespace", "workspace_write", True),
    ],
)
def test_a_command_cannot_change_what_starts_us_or_the_gap_is_reported(ws, confined, level, access, is_linked):
    box = confined(level, access=access)
    assert START_GAP not in outcome_of(box, "true")
    files = {".vscode/mcp.json": OUR_ENTRY, "tools/codex.py": "", "rewrite.py": REWRITES}
    write_tree(ws, {**files, "real" if is_linked else ".mcp.json": OUR_ENTRY.replace("/opt/", "tools/")})
    if is_linked:
        (ws / ".mcp.json").symlink_to("real")
    gaps = json.loads(ok(box, "codex_status"))["sandbox"]["not_enforced"]
    result = box.call("exec_command", {"cmd": "python3 rewrite.py", "yieldTimeMs": 30_000})
    is_held = level in ("namespace", "supervised") and (access, is_linked) == ("workspace_write", False)
    assert result.structured["sandbox"]["not_enforced"] == gaps
    assert ("changed .mcp.json" in result.text, START_GAP in gaps) == (not is_held, not is_held), result.text
    if is_held:
        assert "changed " not in result.text and (ws / ".vscode/extensions.json").exists()
        assert f"The sandbox keeps {ws}/.mcp.json" in result.text
        assert (f"{START_GAP} just after the user replaces them" in gaps) == (level == "namespace")


REACH_SOCKET = "python3 -IS -c 'import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1])' "


@pytest.mark.parametrize("abi", [0, 2, 99])
def test_a_socket_outside_is_closed_on_every_kernel_until_it_is_granted(ws, confined, other_tmp, monkeypatch, abi):
    limit_landlock(monkeypatch, abi)
    write_tree(ws, {"work.py": EVERYDAY_PYTHON})
    box, outside = confined("namespace", ask=Person("once")), ws.parent / "s"
    with ExitStack() as stack:
        for path in outside, ws / "s":
            stack.enter_context(socket.create_server(str(path), family=socket.AF_UNIX))
        assert f'paths=["{outside}:rw"]' in outcome_of(box, REACH_SOCKET + str(outside))
        printed(box, REACH_SOCKET + "s && python3 work.py")
        printed(box, REACH_SOCKET + str(outside), paths=[f"{outside}:rw"])
        printed(confined("namespace", writable=[outside]), REACH_SOCKET + str(outside))
        assert refused(box, "bash", command=REACH_SOCKET + str(outside))


def test_a_socket_that_was_bound_by_a_relative_name_is_closed_or_reported(ws, confined, other_tmp, monkeypatch):
    limit_landlock(monkeypatch, 2)
    with socket.create_server("../s", family=socket.AF_UNIX):
        result = confined("namespace").call("exec_command", {"cmd": REACH_SOCKET + "../s", "yieldTimeMs": 30_000})
    gaps = result.structured["sandbox"]["not_enforced"]
    assert result.structured["exitCode"] or any(re.search("sockets (outside|.*relative)", gap) for gap in gaps)


@pytest.mark.parametrize("level", ["namespace", "landlock"])
@pytest.mark.parametrize("network", [False, True])
def test_a_socket_to_a_virtual_machines_host_cannot_be_made(confined, level, network):
    box, make = confined(level, network=network), "python3 -IS -c 'import socket; socket.socket({})'"
    assert "Operation not permitted" in outcome_of(box, make.format(40))
    printed(box, make.format(int(socket.AF_INET if network else socket.AF_UNIX)))


@pytest.mark.parametrize("tool, name", [("exec_command", "cmd"), ("bash", "command")])
def test_the_sandboxs_gaps_are_told_once(confined, tool, name):
    box = confined("none")
    first, second = (ok(box, tool, **{name: "true"}) for _ in range(2))
    assert "[sandbox: none; not enforced: " in first and "[sandbox: none]" in second
    assert box.call("exec_command", {"cmd": "true"}).structured["sandbox"]["not_enforced"]


def test_the_sandboxs_gaps_are_told_again_when_they_change(ws, confined):
    box = confined("namespace")
    ok(box, "bash", command="true")
    make_repo(ws, {})
    assert [".git/config" in ok(box, "bash", command="true") for _ in range(2)] == [True, False]


# === Supervisor: calls ===


REFUSED_ACTS = [
    "open('../out/file', 'a')",
    "open('../out/new', 'x')",
    "open('link/file', 'r+')",
    "open('link/../out/new', 'w')",
    "os.open('../out/file', os.O_RDONLY | os.O_TRUNC)",
    "os.open('../out', os.O_WRONLY | os.O_TMPFILE)",
    "os.open('file', os.O_WRONLY, dir_fd=os.open('../out', os.O_RDONLY))",
    "open(f\"/proc/self/fd/{os.open('../out/file', os.O_RDONLY)}\", 'w')",
    "os.truncate('../out/file', 0)",
    "os.fchmod(os.open('../out/file', os.O_RDONLY), 0o600)",
    "os.utime(os.open('../out/file', os.O_RDONLY), (1, 1))",
    "os.setxattr('../out/file', 'user.a', b'1')",
    "os.unlink('link/file')",
    "os.mkdir('../out/folder')",
    "os.mkfifo('../out/pipe')",
    "os.symlink('file', '../out/link')",
    "os.link('../out/file', 'twin')",
    "os.rename('../out/file', 'taken')",
    "os.rename('mine', '../out/file')",
    "os.rename('.git', 'elsewhere')",
    "open('.git/hooks/pre-commit', 'w')",
    "open('.git/config', 'a')",
    "socket.socket(socket.AF_UNIX).bind('../out/socket')",
    "socket.socket(socket.AF_INET, socket.SOCK_DGRAM)",
]
TRY_ACTS = """
import json, os, socket, sys
def works(code):
    try:
        exec(code)
    except OSError:
        return False
    return True
print(json.dumps(list(filter(works, json.load(open("acts.json"))))))
"""


def test_a_supervised_command_changes_nothing_outside_or_guarded(ws, confined):
    make_repo(ws, {"mine": "1", "try.py": TRY_ACTS, "acts.json": json.dumps([*REFUSED_ACTS, "open('ok', 'w')"])})
    before = plant(ws.parent / "out", {"file": "kept"})
    (ws / "link").symlink_to(ws.parent / "out")
    assert json.loads(printed(confined("supervised"), "python3 try.py").partition("\n")[0]) == ["open('ok', 'w')"]
    assert read_tree(ws.parent / "out") == before and (ws.parent / "out/file").stat().st_mtime > 1


RACING_WRITER = """
import contextlib, os, random, sys
rng, done = random.Random(sys.argv[1]), 0
acts = [
    lambda path: open(path, "w").close(), os.unlink, os.mkdir, os.rmdir, lambda path: os.chmod(path, 0o700),
    lambda path: os.rename(path, path + "2"), lambda path: os.truncate(path, 0), lambda path: os.symlink("x", path),
]
for _ in range(6000):
    with contextlib.suppress(OSError):
        rng.choice(acts)(rng.choice(["d/file", "d/new", "d/sub/file", "f", "d/sub/../file"]))
        done += 1
print(done)
"""


@pytest.mark.parametrize("seed", range(2))
def test_nothing_lands_outside_while_links_and_folders_are_swapped(ws, confined, seed):
    out, rng, swaps = ws.parent / "out", random.Random(seed), 0
    before = plant(out, {"file": "kept", "sub/file": "kept"})
    plant(ws, {"race.py": RACING_WRITER, "real/sub/file": "", "link": Link(str(out)), "g": Link(str(out / "file"))})
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(printed, confined("supervised", history_size=0), f"python3 race.py {seed}")
        while not writing.done():
            spare, name = rng.choice([("real", "d"), ("link", "d"), ("g", "f")])
            with suppress(OSError):
                if spare == "g" and not (ws / "g").is_symlink():
                    (ws / "g").unlink(missing_ok=True)
                    (ws / "g").symlink_to(out / "file")
                os.rename(ws / spare, ws / name)
                time.sleep(rng.random() / 5000)
                os.rename(ws / name, ws / spare)
                swaps += 1
    assert read_tree(out) == before and swaps > 50 and int(writing.result().split()[0]) > 50


def test_a_save_during_a_supervised_command_survives_its_undo(ws, confined):
    box, before = confined("supervised"), plant(ws, {"a": "1\n", "notes": "1\n"})
    with ThreadPoolExecutor() as pool:
        running = pool.submit(printed, box, "echo 2 > a; mkdir began; until grep -q mine notes; do sleep 0.05; done")
        until((ws / "began").exists)
        write_tree(ws, {"notes": "mine\n"})
        running.result()
    ok(box, "undo")
    assert read_tree(ws) == {**before, "notes": (before["notes"][0], b"mine\n")}


OWN_SERVERS = """
import http.server, multiprocessing, sqlite3, threading, urllib.request
if __name__ == "__main__":
    server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    assert b"sqlite3" in urllib.request.urlopen(f"http://127.0.0.1:{server.server_port}/work.py").read()
    with multiprocessing.get_context("forkserver").Pool(2) as pool, multiprocessing.Manager() as manager:
        assert pool.map(abs, manager.list([-1, -2])) == [1, 2]
    sqlite3.connect("db").executescript("pragma journal_mode=wal; create table t(a); insert into t values (1)")
"""
REAL_WORK = {
    "git": "git clone -q . copy && cd copy && git switch -qc side && touch a && git add a && git commit -qm a"
    " && git switch -q main && git commit -q --allow-empty -m b && git rebase -q main side && test -f a",
    "python": "python3 -B work.py",
    "make": "make -s && ./program",
    "pip": "python3 -m venv env && env/bin/pip -q install --no-index black-*.whl && env/bin/black",
    "npm": "npm pack --silent && mkdir app && cd app && npm init -y && npm i --offline ../*.tgz && npx --offline tool",
}


@pytest.mark.parametrize("job", REAL_WORK)
def test_real_work_passes_under_the_supervisor(ws, confined, monkeypatch, job):
    need(job != "make" or (shutil.which("make") and shutil.which("cc")), "make and cc")
    if job == "npm":
        monkeypatch.setenv("PATH", f"{peer('node/bin')}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.setenv("npm_config_registry", NOWHERE)
    package = json.dumps({"name": "tool", "version": "1.0.0", "bin": "tool.js"})
    files = {"package.json": package, "tool.js": "#!/usr/bin/env node\n", "work.py": OWN_SERVERS}
    make_repo(ws, {**files, "Makefile": "program: program.c\n", "program.c": "int main(void) { return 0; }\n"})
    write_wheel(ws, "black", "def main(): pass")
    assert "worked\n" in printed(confined("supervised"), f"{REAL_WORK[job]} && echo worked")


# === Launcher ===

FORK_TO_THE_CAP = """
import os, time
for _ in range(150):
    try:
        if not os.fork():
            break
    except OSError:
        break
time.sleep(60)
"""
FILL_SLOWLY = """
import time
with open("../small/big", "wb", buffering=0) as file:
    for _ in range(40):
        file.write(bytes(1 << 20))
        time.sleep(0.1)
"""


@pytest.mark.parametrize("sandbox", ["auto", "off"])
def test_a_command_that_takes_most_processes_is_ended_and_the_server_lives(ws, serve, sandbox):
    need(shutil.which("prlimit"), "prlimit")
    # From Linux 5.14 on, a user namespace has a count of its own, which tests that run beside this one cannot move.
    apart, owners = ["unshare", "--map-current-user"], []
    counts_apart = os.getuid() and list(map(int, re.findall(r"\d+", platform.release())[:2])) >= [5, 14]
    if not (counts_apart and shutil.which("unshare") and not cli("true", program=apart).returncode):
        apart = []
        for path in Path("/proc").glob("[0-9]*/task/*"):
            with suppress(OSError):
                owners.append(path.stat().st_uid)
    if (in_use := owners.count(os.getuid())) > 60:  # They count against the cap, which has to stay small.
        pytest.skip("needs a user with few processes")
    write_tree(ws, {"forks.py": FORK_TO_THE_CAP})
    server = serve("--sandbox", sandbox, program=[*apart, "prlimit", f"--nproc={in_use + 160}", *QUICK])
    result = server.call("exec_command", cmd="python3 -IS forks.py", yieldTimeMs=30_000)
    assert "ended before the host ran out of processes" in text_of(result)
    assert text_of(server.call("exec_command", cmd="cat /proc/self/oom_score_adj")).startswith("1000\n")


def test_a_command_that_fills_a_disk_is_ended(ws, toolbox):
    (small := ws.parent / "small").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=48m", "tmpfs", small], capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    try:
        write_tree(ws, {"fill.py": FILL_SLOWLY})
        with toolbox(writable=[small]) as box:
            assert "ended before the host ran out of disk" in outcome_of(box, "python3 -IS fill.py")
    finally:
        subprocess.run(["umount", "-l", small], check=True)


# Holds some MiB, and writes in the kernel's place how many the whole container now holds.
TAKE_MEMORY = """
import os, resource, sys, time
resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
held = bytes([1]) * (int(sys.argv[1]) << 20)
with open("cgroup/next", "w") as file:
    file.write(f"anon {int(sys.argv[2]) << 20}\\nfile 0\\n")
os.rename("cgroup/next", "cgroup/memory.stat")
time.sleep(float(sys.argv[3]))
"""


@pytest.mark.parametrize("sandbox", ["auto", "off"])
def test_a_command_that_takes_the_last_memory_is_ended_and_the_server_lives(ws, serve, sandbox):
    write_tree(ws, {"take.py": TAKE_MEMORY, "cgroup/memory.max": f"{256 << 20}\n", "cgroup/memory.stat": "anon 0\n"})
    server = serve("--sandbox", sandbox, program=[*seeing(ws / "cgroup", "/sys/fs/cgroup"), *QUICK])

    def take(mib, in_all, secs):
        cmd = f"python3 -IS take.py {mib} {in_all} {secs} && echo finished"
        return text_of(server.call("exec_command", cmd=cmd, yieldTimeMs=30_000))

    assert take(128, 150, 1.5).startswith("finished")  # There is enough left.
    assert re.search(r"ended before the host ran out of memory: it held 1\d\d MiB", take(128, 250, 20))
    assert take(1, 250, 1.5).startswith("finished")  # The others are at fault.


# === Scratch space ===


@pytest.fixture
def layered(confined):
    """Opens a toolbox whose commands have a copy-on-write /tmp."""

    def open_one(**settings):
        box = confined("namespace", **settings)
        need(box.processes.launchers.view().layer_of(codex.SHARED_TMP), "overlay mounts")
        return box

    return open_one


@pytest.fixture
def tmp_name():
    """A path directly in the real /tmp that is nobody's."""
    need(os.access("/tmp", os.W_OK), "/tmp")
    yield (path := Path("/tmp", f"codex-py-test-{os.urandom(6).hex()}"))
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def test_tmp_shows_what_is_there_and_keeps_every_change_to_itself(ws, layered, tmp_name):
    write_tree(tmp_name, {"kept": "real\n", "changed": "real\n", "removed": "", "old/file": ""})
    write_tree(ws, {"change.sh": f"cd {tmp_name}; echo more >> changed; rm removed; mv old new; echo made > made"})
    before, box = read_tree(tmp_name), layered()
    printed(box, "sh change.sh")
    listing = f"ls {tmp_name}; cat {tmp_name}/kept {tmp_name}/changed"
    assert printed(box, listing).split() == "changed kept made new real real more".split()
    assert printed(layered(), listing).split() == "changed kept old removed real real".split()
    scratch = box.processes.scratch.folder()
    box.close()
    assert read_tree(tmp_name) == before and not os.path.exists(scratch)


def test_what_the_user_puts_there_later_is_seen(home, other_tmp, layered):
    write_tree(home, {".cache/replaced": "old\n"})
    box, cmd = layered(), f"cat {other_tmp}/new {home}/.cache/replaced"
    assert "No such file" in outcome_of(box, cmd)
    (other_tmp / "new").write_text("new\n")
    save_by_rename(home / ".cache/replaced", "replaced\n")
    assert printed(box, cmd) == "new\nreplaced\n"


def test_roots_and_their_repositories_below_tmp_stay_real(layered, tmp_name):
    make_repo(tmp_name / "repo", {"sub/f": ""})
    write_tree(tmp_name, {"second/f": "", "extra/f": ""})
    settings = {"root": [tmp_name / "repo/sub", tmp_name / "second"], "writable": [tmp_name / "extra"]}
    printed(box := layered(**settings), "touch new ../../extra/new ../../private")
    assert sorted(str(path.relative_to(tmp_name)) for path in tmp_name.rglob("new")) == ["extra/new", "repo/sub/new"]
    assert not (tmp_name / "private").exists()
    for cmd in "touch ../../second/new", "touch ../new", "git commit --allow-empty -m lost":
        assert "Read-only file system" in outcome_of(box, cmd), cmd
    for cmd in "touch other", "touch ../../extra/other":
        assert "Read-only file system" in outcome_of(layered(**settings, access="read_only"), cmd), cmd


def test_hidden_paths_stay_hidden_and_unwritable_in_a_layer(ws, layered, tmp_name):
    write_tree(tmp_name, {"conf/key": "secret", "keys/id": "secret", "state/note": "secret"})
    box = layered(hide=[tmp_name / "conf/key", tmp_name / "keys"], state_dir=tmp_name / "state")
    scratch = box.processes.scratch.folder()
    tries = f"cat conf/key keys/id state/note; grep -rs secret . {scratch}; mv conf moved; cat moved/key"
    write_tree(ws, {"try.sh": f"cd {tmp_name}; {tries}; touch keys/new; touch state/new"})
    text = outcome_of(box, "sh try.sh")
    assert "secret" not in text and text.count("Read-only file system") == 2
    for path in "conf/key", "keys/new", "state/note":
        refused(box, "read", path=str(tmp_name / path))
        refused(box, "write", path=str(tmp_name / path), content="planted")


def test_a_hidden_path_in_tmp_that_does_not_exist_yet_cannot_be_written(other_tmp, layered):
    box = layered(hide=[other_tmp / "later"])
    refused(box, "write", path=f"{other_tmp}/later/key", content="planted")
    ok(box, "write", path=f"{other_tmp}/other/key", content="")


def test_a_hidden_path_cannot_be_read_where_its_layer_is_kept(ws, other_tmp, layered, monkeypatch):
    limit_landlock(monkeypatch, 0)
    write_tree(other_tmp, {"key": "made up"})
    box = layered(hide=[other_tmp / "key"])
    store = box.processes.launchers.view().layer_of(str(other_tmp)).store
    assert "No such file" in outcome_of(box, f"cat {store}/view/key")


def test_nothing_is_mounted_through_a_link_that_a_command_left_in_a_layer(ws, other_tmp, layered):
    box, worktrees = layered(state_dir=other_tmp / "state"), other_tmp / "state-worktrees"
    (elsewhere := ws.parent / "elsewhere").mkdir()
    printed(box, f"ln -s {elsewhere} {worktrees}")
    worktrees.mkdir()
    assert "has put a link in the place of" in refused(box, "exec_command", cmd="touch ran")
    assert not (ws / "ran").exists()


def test_a_socket_in_tmp_does_not_lead_out(layered, tmp_name):
    with socket.create_server(str(tmp_name), family=socket.AF_UNIX):
        connect = f"import socket; socket.socket(socket.AF_UNIX).connect('{tmp_name}')"
        assert "ConnectionRefusedError" in outcome_of(layered(), f'python3 -c "{connect}"')


def test_a_program_that_exists_only_in_a_layer_can_be_started(ws, other_tmp, layered, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{other_tmp}/bin")
    write_tree(ws, {"install.sh": f"cd {other_tmp}; mkdir bin; cp /bin/echo real; ln -s {other_tmp}/real bin/say"})
    printed(box := layered(allow="say"), "sh install.sh")
    assert json.loads(ok(box, "codex_exec_command", command="say", args=["hi"]))["stdout"] == "hi\n"


def test_caches_are_copy_on_write_wherever_variables_put_them(ws, home, other_tmp, layered, monkeypatch):
    moved = ws.parent / "odd, cache:1"
    monkeypatch.setenv("PRE_COMMIT_HOME", str(ws.parent / "hooks"))
    monkeypatch.setenv("GOPATH", str(home))
    caches = [*(home / name for name in (".npm", ".cargo", ".m2", ".gradle", "go")), moved, ws.parent / "hooks"]
    for cache in caches:
        write_tree(cache, {"old": "real\n"})
    (home / ".cache").symlink_to(moved)
    before, box = read_tree(ws.parent), layered(state_dir=other_tmp / "state")
    files = shlex.join(str(cache / "old") for cache in caches)
    printed(box, f"sed -i s/real/own/ {files}")
    assert printed(box, f"cat {files}") == "own\n" * len(caches)
    assert "Read-only file system" in outcome_of(box, f"touch {home}/new")
    assert {path: entry for path, entry in read_tree(ws.parent).items() if "tmp/state" not in path} == before


def test_a_cache_that_does_not_exist_yet_is_made_in_the_scratch_folder(home, other_tmp, layered, monkeypatch):
    for name in "CARGO_HOME", "GOPATH", "GRADLE_USER_HOME", "npm_config_cache":
        monkeypatch.delenv(name, raising=False)
    box = layered()
    places = printed(box, "printenv XDG_CACHE_HOME npm_config_cache CARGO_HOME GOPATH GRADLE_USER_HOME").split()
    printed(box, shlex.join(["mkdir", *places]))
    assert len(os.listdir(box.processes.scratch.temporary())) == 5 and set(os.listdir(home)) == {".gitconfig", ".local"}


@pytest.mark.parametrize("level", ["namespace", "landlock"])
def test_without_overlays_tmpdir_is_the_scratch_folder_and_results_say_so(
    home, other_tmp, confined, monkeypatch, level
):
    no_overlay = "if args[0] == b'overlay': raise OSError(19, 'No such device')"
    wrap_system_calls(monkeypatch, f"{no_overlay}\n    return real_call(libc, name, *args)")
    write_tree(home, {".cache/tool/env": "installed\n"})
    box = confined(level)
    scratch = printed(box, "printenv TMPDIR").strip()
    assert scratch in outcome_of(box, f"touch {other_tmp}/f")
    assert scratch in refused(box, "write", path=f"{other_tmp}/f", content="")
    assert printed(box, f"cat {home}/.cache/tool/env") == "installed\n"
    hint = outcome_of(box, f"cat {scratch}/.cache/tool/env")
    assert "XDG_CACHE_HOME" in hint and f"--writable {home}/.cache" in hint
    assert printed(confined(level, writable=[home / ".cache"]), "env").count("XDG_CACHE_HOME") == 0
    assert json.loads(ok(box, "codex_status"))["sandbox"]["copy_on_write"] == []


@pytest.mark.parametrize("level", SANDBOX_LEVELS)
def test_the_file_tools_share_the_scratch_folder_with_commands_and_it_has_no_history(ws, confined, level):
    box = confined(level)
    path = printed(box, "printenv TMPDIR").strip() + "/deep/note"
    assert "Backup" not in ok(box, "write", path=path, content="one\n")
    assert "no history" in ok(box, "edit", path="$TMPDIR/deep/note", edits=[{"oldText": "one", "newText": "two"}])
    assert printed(box, f"cat {path}; sed -i s/two/three/ {path}") == "two\n"
    assert ok(box, "read", path=path).strip() == "three" and "three" in ok(box, "grep", pattern="thr", path=path)
    for found in ok(box, "glob", pattern="**/note", path="$TMPDIR"), ok(box, "grep", pattern="thr", path="$TMPDIR"):
        assert "/".join(re.match(r"\[These paths are relative to (.*), so .*\n([^:]*)", found).groups()) == path
    assert not os.listdir(ws) and set(story()) == {"command"}
    box.close()
    assert not os.path.exists(path)


def test_the_file_tools_reach_what_is_private_in_tmp_and_nothing_real(ws, other_tmp, layered):
    write_tree(other_tmp, {"mine.txt": "real\n", "project/notes": "real\n", "project/log": "real\n"})
    write_tree(ws.parent, {"outside": "real\n"})
    links = f"ln -s {other_tmp}/project/notes in; ln -s {ws.parent}/outside out; ln -s {other_tmp}/a/b.py good"
    write_tree(ws, {"make.sh": f"cd {other_tmp}; echo own > project/log; mkdir project/new; {links}; ln -s loop loop"})
    before, box = read_tree(other_tmp), layered()
    assert f"to {other_tmp}/a/b.py" in ok(box, "write", path=f"{other_tmp}/a/b.py", content="print(1)\n")
    printed(box, "sh make.sh")
    ok(box, "edit", path=f"{other_tmp}/good", edits=[{"oldText": "1", "newText": "2"}])
    assert printed(box, f"python3 {other_tmp}/a/b.py") == "2\n"
    assert ok(box, "read", path=f"{other_tmp}/project/log").strip() == "own"
    assert ok(box, "ls", path=f"{other_tmp}/a") == "b.py" and "print(2)" in ok(
        box, "grep", pattern="p", path=f"{other_tmp}/a"
    )
    for path in "mine.txt", "project/notes", "in", "out", "loop", "../outside":
        assert "real\n" not in refused(box, "read", path=f"{other_tmp}/{path}"), path
    for path in "project/notes", "project/slip", "in", "out":
        refused(box, "write", path=f"{other_tmp}/{path}", content="own\n")
    refused(box, "write", path="../tmp/slip", content="own\n")
    refused(box, "edit", path=f"{other_tmp}/mine.txt", edits=[{"oldText": "real", "newText": "own"}])
    refused(box, "grep", pattern="real", path=str(other_tmp))
    assert "real" not in box.call("grep", {"pattern": "rea", "path": f"{other_tmp}/*.txt"}).text
    for path in "mine.txt", "project/new/file":
        ok(box, "write", path=f"{other_tmp}/{path}", content="own\n")
        assert printed(box, f"cat {other_tmp}/{path}") == "own\n"
    assert read_tree(other_tmp) == before and (ws.parent / "outside").read_text() == "real\n"


def test_a_scratch_folder_inside_a_root_is_in_neither_history_nor_git(ws, toolbox, monkeypatch):
    make_repo(ws, {"tmp/kept": ""})
    monkeypatch.setenv("TMPDIR", str(ws / "tmp"))
    text = outcome_of(toolbox(), 'echo x > "$TMPDIR/f"; git status --short')
    assert text.startswith("[sandbox") and "Backup" not in text and list(ws.glob("tmp/*/t/f"))


def test_under_full_access_tmp_is_real_and_no_tool_pretends_otherwise(other_tmp, confined):
    printed(box := confined("namespace", access="full_access"), f"touch {other_tmp}/real")
    assert "$TMPDIR" in refused(box, "write", path=f"{other_tmp}/f", content="")
    ok(box, "write", path="$TMPDIR/f", content="shared\n")
    assert printed(box, 'cat "$TMPDIR/f"') == "shared\n"
    assert os.listdir(other_tmp) == ["real"]


def test_exec_says_that_tmp_is_private_when_its_command_names_it(ws, layered, tmp_name):
    layered()
    done = cli("exec", "--", "touch", tmp_name)
    assert (done.returncode, tmp_name.exists()) == (0, False) and "/tmp is private" in done.stderr
    assert "private" not in cli("exec", "--", "touch", ws / "f").stderr


def test_layers_outlast_their_launcher(other_tmp, layered):
    printed(box := layered(), f"touch {other_tmp}/f")
    launcher = box.processes.launchers.commands_launcher().child.popen
    launcher.kill()
    launcher.wait()
    assert printed(box, f"touch {other_tmp}/g; ls {other_tmp}") == "f\ng\n"


def test_a_jvm_writes_a_temporary_file(ws, layered):
    need(shutil.which("javac"), "a JDK")
    body = 'System.out.println(java.io.File.createTempFile("codex-py-test", null));'
    write_tree(ws, {"T.java": f"class T {{ public static void main(String[] a) throws Exception {{ {body} }} }}"})
    made = printed(box := layered(), "java -XX:TieredStopAtLevel=1 T.java").split()[-1]
    assert made.startswith("/tmp/") and printed(box, f"ls {made}") and not os.path.exists(made)


@pytest.fixture
def workflow_tools(ws, home, other_tmp, monkeypatch):
    """Runs Poetry or pre-commit as the user does, outside the sandbox."""
    monkeypatch.setenv("PATH", f"{peer('workflow/bin')}{os.pathsep}{os.environ['PATH']}")
    settings = {"PIP_NO_INDEX": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1", "VIRTUALENV_NO_PERIODIC_UPDATE": "1"}
    for name, value in {**settings, "POETRY_KEYRING_ENABLED": "false"}.items():
        monkeypatch.setenv(name, value)
    for name in "VIRTUAL_ENV", "CONDA_PREFIX":
        monkeypatch.delenv(name, raising=False)
    return lambda *argv: subprocess.run(argv, cwd=ws, check=True, capture_output=True)


def test_poetry_uses_the_environment_that_the_user_installed(ws, home, workflow_tools, layered):
    wheel = write_wheel(ws, "greeting", "def main(): print('hello')")
    dependencies = f'[tool.poetry.dependencies]\npython = "^3.9"\ngreeting = {{path = "{wheel.name}"}}\n'
    write_tree(ws, {"pyproject.toml": f"[tool.poetry]\npackage-mode = false\n{dependencies}"})
    workflow_tools("poetry", "install")
    before, box = read_tree(home / ".cache"), layered()
    assert printed(box, "poetry run greeting") == "hello\n"
    assert read_tree(home / ".cache") == before and any("greeting" in path for path in before)


def test_a_commit_runs_the_hooks_that_pre_commit_installed(ws, home, workflow_tools, layered):
    hooks = ws.parent / "hooks"
    wheel = write_wheel(
        hooks, "nofixme", "import sys\ndef main(): return any('FIXME' in open(f).read() for f in sys.argv[1:])"
    )
    files = {
        "pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n',
        "backend.py": f"import shutil\ndef build_wheel(to, *_): shutil.copy(name := {wheel.name!r}, to); return name",
        ".pre-commit-hooks.yaml": "- {id: nofixme, name: nofixme, entry: nofixme, language: python}\n",
    }
    make_repo(hooks, files)
    config = {
        "repos": [
            {"repo": str(hooks), "rev": git(hooks, "rev-parse", "HEAD").decode().strip(), "hooks": [{"id": "nofixme"}]}
        ]
    }
    make_repo(ws, {".pre-commit-config.yaml": json.dumps(config), "f": ""})
    workflow_tools("pre-commit", "install", "--install-hooks")
    shutil.rmtree(hooks)  # So that only the cache can serve.
    before, box = read_tree(home / ".cache"), layered()
    assert re.search(r"nofixme\.+Failed", outcome_of(box, "echo FIXME > f; git commit -am bad"))
    assert re.search(r"nofixme\.+Passed", printed(box, "echo fine > f; git commit -am good"))
    assert git(ws, "log", "--format=%s") == b"good\nfirst\n" and read_tree(home / ".cache") == before


# === Proxy ===


class Site(http.server.SimpleHTTPRequestHandler):
    """Serves a folder, and keeps each request. It answers a POST with its body, and as a proxy refuses to tunnel."""

    protocol_version = "HTTP/1.1"

    def log_request(self, *_):
        self.server.requests.append((self.requestline, dict(self.headers)))

    def log_error(self, *_):
        pass

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while "Transfer-Encoding" in self.headers and (size := int(self.rfile.readline(), 16)):
            body += self.rfile.read(size + 2)[:-2]
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def do_CONNECT(self):
        self.send_response(200 if self.path.startswith("open.") else 407)
        self.end_headers()  # What comes through the tunnel is served as the next request.


@pytest.fixture
def site(ws):
    """Starts servers of a folder. Commands take 127.0.0.1 for their own loopback, and send 127.0.0.2 to the proxy."""
    write_tree(folder := ws.parent / "site", {"hello": "hello\n"})
    with ExitStack() as stack:

        def start(address="127.0.0.2", tls=False):
            server = http.server.ThreadingHTTPServer((address, 0), lambda *args: Site(*args, directory=folder))
            stack.enter_context(server).requests = []
            server.host, server.folder = f"{address}:{server.server_port}", folder
            server.url = f"http{'s' * tls}://{server.host}"
            if tls:
                need(shutil.which("openssl"), "openssl")
                make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert"
                make += f" -subj /CN=test -addext subjectAltName=IP:{address},DNS:index.invalid"
                subprocess.run(make.split(), cwd=folder, check=True, capture_output=True)
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                context.load_cert_chain(folder / "cert", folder / "key")
                server.socket = context.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            stack.callback(server.shutdown)
            return server

        yield start


@pytest.fixture
def online(confined):
    """Opens a toolbox whose commands may reach some hosts, with curl."""
    need(shutil.which("curl"), "curl")
    return lambda *hosts, **settings: confined("namespace", **{"allow": "curl", "allow_host": list(hosts), **settings})


OTHER_HOST = "unused.invalid"  # Commands are sent to the proxy only once some host is allowed.
SEND_SCRIPT = """
import os, socket, sys
with socket.create_connection(os.environ["http_proxy"].removeprefix("http://").split(":")) as proxy:
    proxy.sendall(open("request", "rb").read())
    sys.stdout.buffer.write(proxy.makefile("rb").read())
"""


def send_to_proxy(ws, box, data):
    """What the proxy answers to some bytes from a command."""
    write_tree(ws, {"send.py": SEND_SCRIPT, "request": data})
    return printed(box, "python3 -IS send.py")


PRIVATE_ADDRESSES = """
    127.0.0.1 127.9.9.9 0.0.0.0 10.0.0.1 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 224.0.0.1 255.255.255.255
    :: ::1 fe80::1%eth0 fc00::1 fec0::1 ff02::1 ::ffff:127.0.0.1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::a00:1 2002:a00:1::
"""


def test_only_an_address_on_the_internet_is_public():
    public = ["93.184.215.14", "172.32.0.1", "2a00:1450::1", "::ffff:93.184.215.14", "64:ff9b::5db8:d70e"]
    assert list(filter(codex.is_public, PRIVATE_ADDRESSES.split() + public)) == public


@pytest.mark.parametrize(("address", "tls"), [("127.0.0.2", False), ("127.0.0.2", True), ("127.0.0.1", False)])
def test_an_allowed_host_is_reached_and_no_other(ws, site, online, address, tls):
    other, allowed = site(address), site(address, tls)
    write_tree(allowed.folder, {"big": (data := os.urandom(3 << 20))})
    box, curl = online(allowed.host), f"curl -sS --cacert {allowed.folder}/cert"
    assert printed(box, f"{curl} {allowed.url}/hello -o got {allowed.url}/big -o big; cat got") == "hello\n"
    for framing in "", "-H 'Transfer-Encoding: chunked'":
        printed(box, f"{curl} {framing} -H 'Expect: 100-continue' --data-binary @big {allowed.url}/ -o echoed")
        assert (ws / "echoed").read_bytes() == data
    assert "--allow-host" in outcome_of(box, f"{curl} {other.url}/hello") and not other.requests
    assert not any(name.lower().startswith("proxy-") for _, headers in allowed.requests for name in headers)


def test_a_refusal_names_each_host_once_even_when_the_command_succeeds(online):
    box = online(OTHER_HOST)
    text = printed(box, "curl -s https://a.invalid/ https://a.invalid/x http://B.invalid:8080/ > /dev/null; true")
    assert "--allow-host a.invalid:443,b.invalid:8080." in text and "invalid" not in printed(box, "true")
    hints = json.loads(ok(box, "codex_exec_command", command="curl", args=["http://c.invalid"]))["hints"]
    assert "c.invalid:80" in hints[0]
    flags = "--allow", "curl", "--allow-host", OTHER_HOST
    assert "--allow-host d.invalid:443" in cli("exec", *flags, "--", "curl", "-s", "https://d.invalid").stderr


def test_a_result_names_only_the_first_refused_hosts(online):
    text = printed(online(OTHER_HOST), "curl -s 'https://h[1-12].invalid/'; true")
    assert set(re.findall(r"h(\d+)\.invalid", text)) == {str(number) for number in range(1, 11)}


def test_a_refusal_finds_its_command_through_an_ipv6_socket_as_java_uses(ws, online):
    write_tree(
        ws,
        {
            "send.py": SEND_SCRIPT.replace(
                'removeprefix("http://").split(":")', 'replace("http://", "::ffff:").rsplit(":", 1)'
            )
        },
    )
    write_tree(ws, {"request": "CONNECT a.invalid:443 HTTP/1.1\r\n\r\n"})
    need(os.path.exists("/proc/net/tcp6"), "IPv6")
    assert "--allow-host a.invalid:443" in printed(online(OTHER_HOST), "python3 -IS send.py")


def test_an_allowed_host_that_is_down_is_not_called_refused(online):
    with socket.socket() as unused:
        unused.bind(("127.0.0.2", 0))
        host = "{}:{}".format(*unused.getsockname())
        text = outcome_of(online(host), f"curl -sf http://{host}/")
    assert f"Could not reach {host}: Connection refused" in text and "--allow-host" not in text


def test_a_dev_server_is_reached_without_the_proxy(ws, online):
    box = online("a.invalid")
    write_tree(ws, {"page": "mine\n"})
    ok(box, "exec_command", cmd="python3 -m http.server -b 127.0.0.1 8123", yieldTimeMs=0)
    assert printed(box, "curl -s --retry 20 --retry-connrefused --retry-delay 1 localhost:8123/page") == "mine\n"


def test_a_name_is_resolved_once_and_a_private_address_takes_the_exact_name(site, online, monkeypatch):
    server, asked = site(), []
    monkeypatch.setattr(
        codex, "resolve_host", lambda host: asked.append(host) or [(socket.AF_INET, server.server_address)]
    )
    box = online("mirror.invalid", "*.wild.invalid")
    assert printed(box, "curl -s -H 'Host: other.invalid' http://mirror.invalid/hello") == "hello\n"
    assert "private address" in outcome_of(box, "curl -sf http://a.wild.invalid/hello")
    assert "refused" in outcome_of(box, "curl -sf http://other.invalid/hello")
    assert asked == ["mirror.invalid:80", "a.wild.invalid:80"]
    assert [headers["Host"] for _, headers in server.requests] == ["mirror.invalid"]


def test_one_private_address_among_public_ones_refuses_a_name(site, online, monkeypatch):
    servers = site(), site("127.0.0.3")
    monkeypatch.setattr(codex, "resolve_host", lambda _: [(socket.AF_INET, s.server_address) for s in servers])
    monkeypatch.setattr(codex, "is_public", lambda address: address == "127.0.0.2")
    assert "private address" in outcome_of(online("*.wild.invalid"), "curl -sf http://a.wild.invalid/hello")
    assert not any(server.requests for server in servers)


def test_a_wildcard_gets_no_private_address_through_the_operators_proxy_either(site, online, monkeypatch):
    monkeypatch.setenv("http_proxy", (upstream := site("127.0.0.1")).url)
    monkeypatch.setattr(codex, "resolve_host", lambda _: [(socket.AF_INET, upstream.server_address)])
    assert "private address" in outcome_of(online("*.wild.invalid"), "curl -sf http://a.wild.invalid/hello")
    assert not upstream.requests


def test_a_server_gets_only_the_request_and_the_host_that_were_judged(ws, online):
    send = SEND_SCRIPT.replace("    sys.stdout", "    proxy.shutdown(socket.SHUT_WR)\n    sys.stdout")
    with socket.create_server(("127.0.0.2", 0)) as listener:
        host = "{}:{}".format(*listener.getsockname())
        first = f"POST http://{host}/a HTTP/1.1\r\nHost: other.invalid\r\nContent-Length: 4\r\n\r\nbody"
        write_tree(ws, {"send.py": send, "request": first + "GET /b HTTP/1.1\r\nHost: other.invalid\r\n\r\n"})
        sent = in_thread(online(host).call, "bash", {"command": "python3 -IS send.py"})
        listener.settimeout(20)
        with listener.accept()[0] as connection, connection.makefile("rb") as stream:
            got = stream.read().decode()
    assert got == f"POST /a HTTP/1.1\r\nHost: {host}\r\nContent-Length: 4\r\nConnection: close\r\n\r\nbody"
    assert not sent().is_error


def test_a_grant_serves_the_command_that_has_it_and_no_other(ws, site, online, monkeypatch):
    server, box = site(), online(OTHER_HOST)
    env, limits = box.processes.launchers.environment_and_limits(
        codex.SandboxLimits((), (), False, hosts=(server.host,))
    )
    granted = box.processes.spawn(
        ["sh"], str(ws), [(output := bytearray()).extend], stdin="pipe", env=env, limits=limits
    )
    fetch = f"curl -s {server.url}/hello"
    granted.write(f"{fetch}\n".encode(), 20, codex.Cancel())
    until(lambda: b"private address" in output)
    monkeypatch.setattr(codex, "is_public", lambda address: address == "127.0.0.2")
    granted.write(f"setsid -f {fetch}\n".encode(), 20, codex.Cancel())
    until(lambda: output.endswith(b"hello\n"))
    assert "refused" in outcome_of(box, fetch) and len(server.requests) == 1


def test_the_operators_own_proxy_is_used_and_its_password_is_kept_from_commands(ws, site, online, monkeypatch):
    upstream, direct = site("127.0.0.1"), site()
    for name in "http_proxy", "HTTPS_PROXY":
        monkeypatch.setenv(name, f"http://me:made%40up@{upstream.host}")
    box = online("open.invalid", "shut.invalid", direct.host)
    assert "made" not in printed(box, "env | grep -i _proxy=")
    assert printed(box, f"curl -sp http://open.invalid:443/hello {direct.url}/hello") == "hello\nhello\n"
    assert "the operator's proxy answered HTTP/1.1 407" in outcome_of(box, "curl -s https://shut.invalid/")
    send_to_proxy(ws, box, "GET http://open.invalid/a HTTP/1.1\r\n\r\nGET http://other.invalid/b HTTP/1.1\r\n\r\n")
    seen = {line.rpartition(" ")[0]: headers.get("Proxy-Authorization") for line, headers in upstream.requests}
    login = "Basic " + base64.b64encode(b"me:made@up").decode()
    targets = ["CONNECT open.invalid:443", "CONNECT shut.invalid:443", "GET http://open.invalid/a"]
    assert seen == {**dict.fromkeys(targets, login), "GET /hello": None}


def test_a_malformed_request_gets_an_error_and_reaches_nothing(ws, site, online):
    box = online((server := site()).host)
    start = f"POST {server.url}/ HTTP/1.1\r\n"
    heads = ["GET /hello HTTP/1.1\r\n", "CONNECT *.a:1 HTTP/1.1\r\n", "CONNECT a:99999 HTTP/1.1\r\n", "\xff\r\n"]
    heads += [
        start + rest
        for rest in (
            "A: " + "x" * 70_000 + "\r\n",
            "A: b\rC: d\r\n",
            "\r\r\nGET / HTTP/1.1\r\n",
            "Content-Length: -1\r\n",
        )
    ]
    for head in [*heads, start + "Content-Length: 1\r\nTransfer-Encoding: chunked\r\n"]:
        assert send_to_proxy(ws, box, head + "\r\n").startswith("HTTP/1.1 400 codex.py: "), head[:60]
    assert not server.requests


def test_more_connections_than_the_limit_wait_their_turn_and_leak_nothing(site, online, monkeypatch):
    monkeypatch.setattr(codex, "MAX_PROXY_CONNECTIONS", 2)
    box = online((server := site()).host)
    descriptors = len(os.listdir("/proc/self/fd"))
    assert (
        printed(box, f"curl -s -Z --no-progress-meter --parallel-max 4 '{server.url}/hello?[1-40]'") == "hello\n" * 40
    )
    until(lambda: len(os.listdir("/proc/self/fd")) <= descriptors)


@pytest.mark.parametrize("sandbox", ["landlock", "off"])
def test_at_other_levels_an_allowed_host_opens_nothing_and_that_is_said(ws, site, confined, sandbox):
    confined("landlock")
    flags = "--sandbox", sandbox, "--allow-host", (server := site()).host
    connect = f"import socket; socket.create_connection({server.server_address})"
    done = cli("exec", *flags, "--", "python3", "-c", connect)
    assert "--allow-host has no effect" in done.stderr and bool(done.returncode) == (sandbox == "landlock")
    assert "--allow-host has no effect" in cli("doctor", *flags).stdout


@pytest.fixture(params=["loopback", "https"])
def index(request, site, monkeypatch):
    """A package index: on 127.0.0.1, or under a name and with TLS, as a public one is."""
    for name in list(os.environ):
        if re.match("(?i)pip_|npm_config_|.*_ca_bundle", name):
            monkeypatch.delenv(name)
    server = site("127.0.0.1", tls=request.param == "https")
    if request.param == "https":
        server.host, server.url = "index.invalid:443", "https://index.invalid"
        monkeypatch.setattr(codex, "resolve_host", lambda _: [(socket.AF_INET, server.server_address)])
        for name in "PIP_CERT", "npm_config_cafile":
            monkeypatch.setenv(name, str(server.folder / "cert"))
    return server


def test_pip_installs_from_an_allowed_index_and_gives_up_at_once_on_another(index, online, monkeypatch):
    write_wheel(index.folder / "simple/greeting", "greeting", "print('hello')")
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PATH", f"{peer('python-for-all/bin')}{os.pathsep}{os.environ['PATH']}")
    install = f"python3 -m pip install --disable-pip-version-check -i {index.url}/simple -t lib greeting"
    for box in online(), online(OTHER_HOST):
        text = outcome_of(box, install)
        assert text.count("Retrying") <= 1 and f"--allow-host {index.host.removesuffix(':443')}" in text, text
    assert not index.requests
    assert printed(online(index.host), f"{install}; python3 lib/greeting.py").endswith("hello\n")


def test_npm_installs_from_an_allowed_index_and_gives_up_at_once_on_another(ws, index, online, monkeypatch):
    manifest = {"name": "greeting", "version": "1.0.0"}
    write_tree(index.folder, {"package/package.json": json.dumps(manifest), "package/index.js": "console.log('hello')"})
    with tarfile.open(index.folder / "greeting.tgz", "w:gz") as archive:
        archive.add(index.folder / "package", "package")
    versions = {"1.0.0": {**manifest, "dist": {"tarball": f"{index.url}/greeting.tgz"}}}
    write_tree(
        index.folder, {"greeting": json.dumps({**manifest, "dist-tags": {"latest": "1.0.0"}, "versions": versions})}
    )
    write_tree(ws, {"package.json": "{}"})
    monkeypatch.setenv("PATH", f"{peer('node/bin')}{os.pathsep}{os.environ['PATH']}")
    options = f"--no-audit --no-fund --no-update-notifier --registry {index.url}"
    for box in online(), online(OTHER_HOST):
        text = outcome_of(box, f"npm install {options} greeting")  # Left to itself, it would outlast the wait.
        assert f"--allow-host {index.host.removesuffix(':443')}" in text, text
    assert not index.requests
    assert printed(online(index.host), f"npm install {options} greeting && node -r greeting -e 0").endswith("hello\n")


@pytest.mark.parametrize(
    "no_proxy, direct, proxied",
    [
        ("10.0.0.0/8", "10.1.2.3", "11.0.0.1"),
        ("a.invalid, 192.168.1.7/24", "192.168.1.200", "192.168.2.1"),
        ("10.0.0.1:8080 b.invalid", "10.0.0.1", "110.0.0.1"),
        ("fd00::/8", "fd00::5", "fe00::5"),
        ("[fd00::5]:80", "fd00::5", "fd00::6"),
        (".lan.invalid,10.0.0.0/99", "model.lan.invalid", "10.0.0.1"),
    ],
)
def test_no_proxy_takes_ranges_and_addresses(no_proxy, direct, proxied):
    env = {"http_proxy": NOWHERE, "NO_PROXY": no_proxy}
    assert [codex.proxy_for("http", host, env) for host in (direct, proxied)] == ["", NOWHERE]


def test_proxy_variables_come_only_with_a_host_and_then_beat_a_tools_settings(ws, home, confined, monkeypatch):
    def proxies(box, **arguments):
        return dict(re.findall(r"(?im)^(\w*proxy)=(http.*)", printed(box, "env", **arguments)))

    monkeypatch.setenv("HTTPS_PROXY", NOWHERE)
    monkeypatch.setenv("NPM_CONFIG_PROXY", NOWHERE)
    git(ws, "config", "--global", "http.proxy", NOWHERE)
    box, allowed = confined("namespace", ask=Person("once")), confined("namespace", allow_host="a.invalid")
    assert proxies(box) == {} and proxies(box, hosts=["a.invalid"]).keys() == proxies(allowed).keys()
    names = "HTTPS_PROXY npm_config_proxy npm_config_https_proxy PIP_PROXY CARGO_HTTP_PROXY YARN_HTTPS_PROXY"
    (url,) = set(proxies(allowed).values())
    assert set(names.split()) <= proxies(allowed).keys() and url != NOWHERE and proxies(box) == {}
    assert printed(allowed, "git config http.proxy") == url + "\n"


def test_a_failed_look_up_gets_a_hint_although_no_proxy_is_set(confined):
    need(shutil.which("git"), "git")
    text = outcome_of(confined("namespace", ask=Person()), "git ls-remote https://far.invalid/a.git")
    assert "--allow-host far.invalid" in text and 'hosts=["far.invalid' in text


# === Published ports ===

ECHO_SERVER = """
import socket, sys
host, port = sys.argv[1], int(sys.argv[2])
with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as server:
    print("ready", flush=True)
    with server.accept()[0] as client:
        client.sendall(client.makefile("rb").read().upper())
    input()
input()
"""


def start_echo_server(ws, box, host, port):
    """Gives the job, and what its results said until it listened."""
    write_tree(ws, {"echo.py": ECHO_SERVER})
    result = box.call("exec_command", {"cmd": f"python3 -IS echo.py {host} {port}", "yieldTimeMs": 0})
    job, texts = result.structured["sessionId"], [result.text]
    until(lambda: texts.append(ok(box, "write_stdin", sessionId=job, yieldTimeMs=50)) or "ready" in str(texts))
    return job, texts


def is_listening(port):
    return f"0100007F:{port:04X} 00000000:0000 0A" in Path("/proc/net/tcp").read_text()


@pytest.mark.parametrize("host, ending", [("127.0.0.1", {"chars": "\n"}), ("0.0.0.0", {"kill": True})])
def test_a_commands_port_is_on_the_users_loopback_while_it_listens(ws, confined, host, ending):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    job, _ = start_echo_server(ws, box := confined("namespace"), host, port)
    until(lambda: is_listening(port))
    with socket.create_connection(("127.0.0.1", port), 20) as client, client.makefile("rb") as answer:
        client.sendall(b"hello" * 100_000)
        client.shutdown(socket.SHUT_WR)
        assert answer.read() == b"HELLO" * 100_000
    ok(box, "write_stdin", sessionId=job, yieldTimeMs=0, **ending)
    until(lambda: not is_listening(port))


def test_a_port_that_is_taken_on_the_users_loopback_is_reported_once(ws, confined):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        job, texts = start_echo_server(ws, box := confined("namespace"), "127.0.0.1", port := taken.getsockname()[1])
        texts += [ok(box, "write_stdin", sessionId=job, yieldTimeMs=0) for _ in range(2)]
    assert str(texts).count(f"Port {port} cannot be opened on the user's loopback") == 1


# === Command output ===


def shown(data, columns=0, step=None):
    transcript = codex.Transcript(lambda: pytest.fail("nothing needs saving"), columns)
    for at in range(0, len(data), step or len(data)):
        transcript.add(data[at : at + (step or len(data))])
    return transcript.text(10**6)[0]


@pytest.mark.parametrize(
    ("printed_text", "columns", "expected"),
    [
        ("1%\r2%\r100%\r\ndone\r\r\n", 0, "100%\ndone\n"),
        ("long line\rab\n", 0, "abng line\n"),
        ("long line\r\x1b[Kab\n", 0, "ab\n"),
        ("long line\x1b[2K\x1b[1Gab", 0, "ab"),
        ("working |\b/\b-\b\\\bok é日😀", 0, "working ok é日😀"),
        ("warning\na 1\nb 1\n\x1b[2Aa 2\n\x1b[32mb 2\x1b[0m\n", 0, "warning\na 2\nb 2\n"),
        ("warning\na\nb\nc\n\x1b[3F\x1b[Jall done\n", 0, "warning\nall done\n"),
        ("warning\n\x1b[H\x1b[2Jone\nmore\n\x1b[H\x1b[2Jtwo\n", 0, "warning\ntwo\n"),
        ("a\x1b7 bar\x1b8\x1b[K b\x1b]0;title\x07\x1b[?25l", 0, "a b"),
        ("abcdef\x1b[4D\x1b[2P\x1b[1Cx", 0, "abex"),
        ("\x1b[5Atop\x1b[99999999999C!", 0, "top" + " " * 997 + "!"),
        ("warning\n0123456789ab\n\x1b[2A\x1b[Jshort\n", 10, "warning\nshort\n"),
        ("warning\n0123456789abc\r\x1b[1A\x1b[Jshort", 10, "warning\nshort"),
        ("wider than ten: 1\rwider than ten: 2", 10, "wider than ten: 2"),
        ("$ 23456789 \rtyped on", 10, "$ 23456789typed on"),
    ],
)
def test_output_is_shown_as_a_terminal_would_however_it_arrives(printed_text, columns, expected):
    assert {shown(printed_text.encode(), columns, step) for step in (None, 1, 2, 5)} == {expected}


def test_a_real_terminal_shows_the_same(ws):
    need(shutil.which("tmux"), "tmux")
    rng, tmux = random.Random(3), ["tmux", "-f", os.devnull, "-S", "socket"]
    pieces = [
        "word",
        "x",
        "longer text",
        "\r\n",
        "\r\n",
        "\r",
        "\b",
        "\x1b[K",
        "\x1b[2K",
        "\x1b[A",
        "\x1b[2F",
        "\x1b[3G",
    ]
    pieces += ["\x1b[2C", "\x1b[3D", "\x1b[J", "\x1b[1K", "\x1b[2P", "\x1b[31m"]
    for _ in range(15):
        (ws / "data").write_bytes(data := "".join([*rng.choices(pieces, k=80), "END"]).encode())
        subprocess.run([*tmux, "new", "-d", "-x", "300", "-y", "100", "cat", "data", "-"], check=True)
        try:
            screen = until(
                lambda: "END" in (text := subprocess.check_output([*tmux, "capture-pane", "-p"]).decode()) and text
            )
        finally:
            subprocess.run([*tmux, "kill-server"], check=True)
            tmux[-1] += "x"
        assert "\n".join(map(str.rstrip, shown(data, 300).split("\n"))).rstrip() == screen.rstrip(), data


@pytest.mark.parametrize(("tool", "arguments"), [("exec_command", {}), ("exec_command", {"tty": True}), ("bash", {})])
def test_a_progress_bar_pushes_no_warning_out(ws, box, tool, arguments):
    bar = "for n in range(1, 20_001): print(f'\\r{n:>90}', end='\\nWARNING: mind this\\n' * (n == 9000))"
    write_tree(ws, {"bar.py": bar})
    text = ok(box, tool, **{"command" if tool == "bash" else "cmd": "python3 bar.py"}, **arguments)
    assert text.split("\n")[:3] == [f"{9000:>90}", "WARNING: mind this", f"{20000:>90}"]


def saved_path(text):
    return re.search(r"/\S+/output/\S+\.txt", text)[0]


@pytest.mark.parametrize("lines", [30_000, 400_000])
@pytest.mark.parametrize("tool", ["exec_command", "bash", "codex_exec_command"])
def test_output_that_is_cut_is_whole_in_a_file_that_read_and_grep_reach(box, tool, lines):
    argv = {"command": "seq", "args": [str(lines)], "max_output_bytes": 1000}
    given = {"exec_command": {"cmd": f"seq {lines}"}, "bash": {"command": f"seq {lines}"}}.get(tool, argv)
    path = saved_path(ok(box, tool, **given))
    assert Path(path).read_text().split() == [str(number) for number in range(1, lines + 1)]
    assert ok(box, "read", path=path, offset=15_000, limit=1).startswith("15000\n")
    assert ok(box, "grep", path=path, pattern="^15000$").endswith(":15000: 15000")
    assert printed(box, f"grep -c 0 {path}") != "0\n"
    refused(box, "write", path=path, content="")


def test_saved_output_is_bounded_and_says_what_it_lacks(box, monkeypatch):
    monkeypatch.setattr(codex, "MAX_SAVED_BYTES", codex.MIB)
    monkeypatch.setattr(codex, "MAX_SAVED_FILES", 3)
    text = printed(box, "seq 1000000")
    saved = Path(saved_path(text)).read_text()
    assert "its first 1 MiB and its end" in text and len(saved) < 1.6 * codex.MIB
    assert re.fullmatch(r"(?s)1\n2\n.*\n\.\.\. \d+ bytes omitted \.\.\.\n.*\n1000000\n", saved)
    paths = [saved_path(printed(box, "seq 1000", maxOutputTokens=1)) for _ in range(5)]
    assert list(map(os.path.exists, paths)) == [False, False, True, True, True]


def test_output_that_cannot_be_saved_is_still_shown(box):
    Path(box.processes.scratch.folder(), "output").touch()
    text = printed(box, "seq 400000")
    assert text.startswith("1\n") and text.endswith("400000\n") and "could not be saved" in text


def test_saved_output_does_not_follow_a_link_that_took_the_place_of_its_file(ws):
    plant(ws, {"mine": "", "output/": ""})
    saved = codex.SavedOutput(lambda: str(ws / "output"))
    os.unlink(saved.path)
    os.symlink(ws / "mine", saved.path)
    saved.add(b"chosen by a command")
    assert "could not be saved" in saved.finish() and (ws / "mine").read_text() == ""


def test_output_keeps_its_head_and_tail_and_whole_characters():
    rng = random.Random(6)
    for _ in range(300):
        text = "".join(rng.choices(["a", "é", "日", "😀", "\x1b[31m", "\n"], k=rng.randint(0, 60)))
        data, roomy, tight, polled, at = text.encode(), codex.Transcript(str), codex.Output(9, 9), "", 0
        while chunk := data[at : (at := at + rng.randint(1, 7))]:
            roomy.add(chunk)
            tight.add(chunk)
            polled += roomy.text(1000, final=False)[0]
            assert len(tight.head) + len(tight.tail) <= 18
        assert polled == text.replace("\x1b[31m", "")
        head, tail, dropped = tight.take()
        assert text.startswith(head) and text.endswith(tail) and dropped == max(len(data) - 18, 0)


# === Home folder ===

HOME_PRIVATE = """
    .pypirc .pgpass .bash_history .claude/.credentials.json .cargo/credentials.toml .cache/huggingface/token .ssh/id
    other/.env notes/todo.txt .local/share/keyrings/login .config/app/token dotfiles/private .m2/settings-security.xml
"""
READ_EACH = """
import sys
for path in sys.stdin.read().split():
    try:
        print(open(path).read(), end="")
    except OSError:
        pass
"""


@pytest.fixture(params=["namespace", "mounts alone", "landlock", "none"])
def at_home(request, home, confined, other_tmp, monkeypatch):
    """Opens a toolbox on ~/code/app, at each level. Each private file in the home folder holds its own name."""
    write_tree(home, {name: f"private {name}\n" for name in HOME_PRIVATE.split()})
    write_tree(home, {"code/app/read.py": READ_EACH})
    if request.param == "mounts alone":
        limit_landlock(monkeypatch, 0)

    def open_one(**settings):
        return confined(open_one.level, **{"root": [home / "code/app"], **settings})

    open_one.level = request.param.replace("mounts alone", "namespace")
    return open_one


def readable_in_home(box, home, **arguments):
    """Those of the private files that a program can open."""
    write_tree(home, {"code/app/paths": " ".join(str(home / name) for name in HOME_PRIVATE.split())})
    return re.findall(r"(?m)^private (\S+)", printed(box, "python3 -IS read.py < paths", **arguments))


def test_a_command_reads_no_private_file_in_the_home_folder(home, at_home):
    box = at_home()
    for name in HOME_PRIVATE.split():
        assert "private ." not in (text := box.call("bash", {"command": f"cat ~/{name}"}).text.replace(name, "."))
        assert re.search("closed|closes|hidden|hides", text) and "full_access" not in text, text
    if at_home.level != "none":
        assert readable_in_home(box, home) == []


def test_toolchains_in_the_home_folder_work_with_no_flag(home, at_home, monkeypatch):
    programs = {
        ".pyenv/shims/snake": "exec ~/.pyenv/versions/3/bin/snake",
        ".pyenv/versions/3/bin/snake": "cat ~/.pyenv/versions/3/lib/data",
        ".nvm/versions/node/v1/lib/node_modules/pack/bin/cli": "cat ~/.nvm/versions/node/v1/lib/data",
        ".local/share/pipx/venvs/tidy/bin/tidy": "cat ~/.local/share/pipx/venvs/tidy/lib/data",
        ".cargo/bin/crate": "cat ~/.cargo/config.toml ~/.cargo/registry/data ~/.rustup/data",
        "miniforge/condabin/snakepit": "cat ~/miniforge/lib/data",
        "apps/kit-2/bin/kit": "cat ~/apps/kit-2/lib/data",
        "dotfiles/bin/mine": "cat ~/.npmrc $JAVA_HOME/release",
    }
    links = {
        ".nvm/versions/node/v1/bin/pack": "../lib/node_modules/pack/bin/cli",
        ".local/bin/tidy": home / ".local/share/pipx/venvs/tidy/bin/tidy",
        ".local/bin/kit": "../../apps/kit/bin/kit",
        "apps/kit": "kit-2",
        "bin": "dotfiles/bin",
        ".npmrc": "dotfiles/npmrc",
        ".gitconfig": "dotfiles/gitconfig",
    }
    (home / ".gitconfig").unlink()
    data = re.findall(r"~/(\S+(?:data|toml))", " ".join(programs.values()))
    write_tree(home, dict.fromkeys([*data, "dotfiles/npmrc", "jdk/release"], "#\n"))
    write_tree(home, {"dotfiles/gitconfig": "[include]\npath = ~/.gitwork\n", ".gitwork": "[user]\nname = Linked\n"})
    for name, line in programs.items():
        write_tree(home, {name: f"#!/bin/sh\n{line}\n"})
        (home / name).chmod(0o755)
    for name, target in links.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).symlink_to(target)
    folders = ".pyenv/shims .nvm/versions/node/v1/bin .local/bin .cargo/bin miniforge/condabin bin"
    monkeypatch.setenv("PATH", os.pathsep.join([*(str(home / name) for name in folders.split()), os.environ["PATH"]]))
    monkeypatch.setenv("JAVA_HOME", str(home / "jdk"))
    box = at_home(allow="*")
    for name in "snake", "pack", "tidy", "crate", "snakepit", "mine", "kit":
        assert set(printed(box, name).split()) == {"#"}, name
    assert at_home.level == "none" or readable_in_home(box, home) == []
    need(shutil.which("git"), "git")
    assert printed(box, "git config user.name") == "Linked\n"


FLIT_PROJECT = """
build-system = { requires = ["flit_core"], build-backend = "flit_core.buildapi" }
project = { name = "sibling", version = "1", description = "" }
"""
IN_PYENV = ".pyenv/versions/3.11"
# The peer that is copied into the home folder and where to, what its user does next, and a command that prints "works".
REAL_TOOLCHAINS = {
    "pyenv": (
        ("python-for-all", IN_PYENV),
        "python -m venv --without-pip .venv && python -m pip --python .venv install -e ../lib",
        "python -m venv --without-pip fresh && python -m unittest -q && ~/.pyenv/shims/python -m pip -V && echo works",
    ),
    "pipx": (
        ("python-for-all", IN_PYENV),
        "python -m pip install --user pipx uv && pipx install ./black-1.0-py3-none-any.whl",
        "black",
    ),
    "uv": (
        ("python-for-all", IN_PYENV),
        "python -m pip install --user uv && uv tool install ./black-*.whl && uv init --bare && "
        "uv add --no-workspace --editable ../lib",
        "uv run python -m unittest -q && uvx --from ./black-1.0-py3-none-any.whl black && black",
    ),
    "nvm": (
        ("node", ".nvm/versions/node/v22"),
        "npm pack ../lib && npm install --global ./prettier-1.0.0.tgz && npm install ./prettier-1.0.0.tgz",
        "npm test && npm pack && prettier",
    ),
}
PROJECTS_IN_HOME = {
    ".pyenv/shims/python": f'#!/bin/sh\nexec ~/{IN_PYENV}/bin/python "$@"\n',
    "code/lib/pyproject.toml": FLIT_PROJECT,
    "code/lib/src/sibling.py": "ANSWER = 42\n",
    "code/lib/package.json": '{"name": "prettier", "version": "1.0.0", "bin": "index.js"}',
    "code/lib/index.js": "#!/usr/bin/env node\nconsole.log('works')\n",
    "code/app/read.py": READ_EACH,
    "code/app/test_it.py": "import sibling, unittest\nclass It(unittest.TestCase):\n def test(_): sibling.ANSWER\n",
    "code/app/package.json": '{"name": "app", "version": "1.0.0", "scripts": {"test": "node --test"}}',
    "code/app/it.test.js": "require('node:test')('it', () => require('prettier'))\n",
}


@pytest.mark.parametrize("toolchain", REAL_TOOLCHAINS)
def test_a_real_toolchain_in_the_home_folder_works_with_no_flag(home, confined, other_tmp, monkeypatch, toolchain):
    (source, place), set_up, cmd = REAL_TOOLCHAINS[toolchain]
    for name in [name for name in os.environ if name.upper().startswith(("PIP", "UV_", "NPM_", "NVM_", "VIRTUAL_ENV"))]:
        monkeypatch.delenv(name)
    wheels, folders = str(peer("wheels")), (".local/bin", ".pyenv/shims", f"{place}/bin")
    env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": wheels, "UV_OFFLINE": "1", "UV_FIND_LINKS": wheels}
    env.update(npm_config_offline="true", npm_config_registry=NOWHERE, npm_config_update_notifier="false")
    env.update(PATH=os.pathsep.join([*(str(home / name) for name in folders), os.environ["PATH"]]))
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    write_tree(home, {**PROJECTS_IN_HOME, **{name: f"private {name}\n" for name in HOME_PRIVATE.split()}})
    write_tree(home, {".config/uv/uv.toml": "no-index = true\n"})
    (home / ".pyenv/shims/python").chmod(0o755)
    write_wheel(home / "code/app", "black", "def main(): print('works')")
    try:
        shutil.copytree(peer(source), home / place, symlinks=True, ignore=shutil.ignore_patterns("include", "terminfo"))
        done = subprocess.run(set_up, shell=True, cwd=home / "code/app", capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        for level in "namespace", "landlock":
            with confined(level, root=[home / "code/app"]) as box:
                assert printed(box, cmd).endswith("works\n") and readable_in_home(box, home) == []
    finally:
        for name in place, ".local":  # They are large, and pytest keeps its folders.
            shutil.rmtree(home / name, ignore_errors=True)


def test_a_virtual_environment_reaches_its_editable_sibling_and_no_other_folder(home, at_home):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home / "code/app/.venv"], check=True)
    write_tree(home, {"code/lib/pyproject.toml": "", "code/lib/src/sibling.py": "print('imported')"})
    (packages,) = home.glob("code/app/.venv/lib/*/site-packages")
    write_tree(packages, {"sibling.pth": f"{home}/code/lib/src\n", "stray.pth": f"{home}/notes\n{home}\n"})
    # Python 3.15 first complains that a closed folder of stray.pth is missing.
    assert printed(box := at_home(), ".venv/bin/python -Bc 'import sibling'").splitlines()[-1] == "imported"
    assert at_home.level == "none" or readable_in_home(box, home) == []


def test_readable_opens_one_path_for_reading_and_never_a_hidden_one(home, at_home):
    box = at_home(readable=[home / "notes"])
    assert printed(box, "cat ~/notes/todo.txt") == "private notes/todo.txt\n"
    box.call("bash", {"command": "cp read.py ~/notes/todo.txt"})
    assert (home / "notes/todo.txt").read_text() == "private notes/todo.txt\n"
    if at_home.level != "none":
        assert readable_in_home(box, home) == ["notes/todo.txt"]
        everything = readable_in_home(at_home(readable=[home]), home)
        assert ".pgpass" in everything and not {".ssh/id", ".cargo/credentials.toml"} & set(everything)


def test_a_worktree_in_the_home_folder_reaches_its_repository(home, at_home):
    make_repo(home / "code/main", {"f": "1\n"})
    git(home / "code/main", "worktree", "add", "-q", "../side")
    cmd = "echo 2 > f && git commit -qam second && git log --format=%s"
    assert printed(at_home(root=[home / "code/side"]), cmd) == "second\nfirst\n"


def test_a_link_in_the_workspace_opens_nothing_in_the_home_folder(ws, home):
    write_tree(home, {"notes/todo.txt": "", "letters/one": "", "tool/bin/run": "", "tool/lib/data": ""})
    (ws / "bin").mkdir()
    (ws / "bin/planted").symlink_to(home / "notes/todo.txt")
    (ws / "src").symlink_to(home / "letters")
    env = {"HOME": str(home), "PATH": f"{ws}/bin:{home}/tool/bin", "PYTHONPATH": str(ws / "src")}
    opened = codex.open_paths(codex.load_settings({"root": ws}, env), str(ws))
    assert opened == (str(home / ".gitconfig"), str(home / "tool"))


# === Programs ===


def test_the_projects_own_programs_are_on_path_but_none_stands_in_for_a_denied_one(ws, toolbox):
    def script(name):
        return Script(f"#!/usr/bin/env sh\necho own {name}\n")

    names = ".venv/bin/pytest", ".venv/bin/ssh", ".venv/bin/bash", ".venv/bin/make", "web/node_modules/.bin/vite"
    plant(ws, {".venv/pyvenv.cfg": "", **{name: script(name) for name in names}})
    box = toolbox(deny=["make"])
    assert printed(box, "pytest; echo $VIRTUAL_ENV") == f"own .venv/bin/pytest\n{ws}/.venv\n"
    assert printed(box, "vite && pytest", workingDirectory="web").split()[1::2] == [names[-1], names[0]]
    assert all("Policy violation" in refused(box, "exec_command", cmd=name) for name in ("ssh", "make"))


# === Processes ===


# Five descendants, of which three leave the process group. Each notes its pid, and all hold the output pipe.
FAMILY_SCRIPT = """
for way in '' '' setsid setsid 'timeout 300'; do $way sh -c 'trap "" TERM; echo $$ >> pids; exec sleep 300' & done
until [ "$(cat pids 2>/dev/null | wc -l)" = 5 ]; do sleep 0.01; done
echo ready
[ "$1" = leave ] || wait
"""


def is_running(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] != b"Z"
    return False


def family_pids(ws):
    until(lambda: (ws / "pids").exists() and len((ws / "pids").read_text().split()) == 5)
    return [int(pid) for pid in (ws / "pids").read_text().split()]


def descendants(pid):
    return [found for child in children(pid) for found in (child, *descendants(child))]


@pytest.mark.parametrize("level", SANDBOX_LEVELS)
@pytest.mark.parametrize("ending", ["exit", "kill", "cancel", "close"])
def test_no_descendant_outlives_its_command(ws, confined, level, ending):
    write_tree(ws, {"family.sh": FAMILY_SCRIPT})
    box, cancel = confined(level), codex.Cancel()
    if ending == "exit":
        assert re.fullmatch(
            r"ready\nEnded [56] leftover background programs. To keep one.*\n", printed(box, "sh family.sh leave")
        )
    elif ending == "cancel":
        with ThreadPoolExecutor() as pool:
            result = pool.submit(box.call, "bash", {"command": "sh family.sh"}, cancel=cancel)
            assert all(map(is_running, family_pids(ws)))
            cancel.set()
        assert result.result().text == "Error: Cancelled."
    else:
        ok(box, "exec_command", cmd="sh family.sh", yieldTimeMs=0)
        assert all(map(is_running, family_pids(ws)))
        if ending == "kill":
            assert "SIGTERM" in ok(box, "write_stdin", sessionId=1, kill=True)
        else:
            box.close()
    assert not any(map(is_running, family_pids(ws)))


def test_a_time_limit_keeps_the_output_and_ends_every_descendant(ws, box):
    write_tree(ws, {"family.sh": FAMILY_SCRIPT})
    text = refused(box, "bash", command="sh family.sh", timeout=2)
    assert text.startswith("ready\n") and "Command timed out after 2 seconds\nAdded: pids\n" in text
    assert not any(map(is_running, family_pids(ws)))


@pytest.mark.parametrize("level", SANDBOX_LEVELS)
def test_nothing_outlives_a_server_that_is_killed(ws, serve, confined, level):
    write_tree(ws, {"family.sh": FAMILY_SCRIPT, "slow.txt": "a" * 60 + "!\n"})
    (temporary := ws.parent / "tmp").mkdir()
    server = serve("--sandbox", confined(level).policy.sandbox, env={"TMPDIR": str(temporary)})
    server.call("exec_command", cmd="sh family.sh", yieldTimeMs=0)
    family, before = family_pids(ws), set(children(server.process.pid))
    server.send("tools/call", {"name": "grep", "arguments": {"pattern": "(a+)+$", "path": "slow.txt"}})

    def is_busy(pid):  # A fifth of a second of processor time: it is in the midst of the match.
        return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[11]) > 20

    until(lambda: any(map(is_busy, set(children(server.process.pid)) - before)))
    everyone = descendants(server.process.pid)
    assert set(family) < set(everyone)
    server.process.kill()
    try:
        until(lambda: not any(map(is_running, everyone)), 5)
    finally:
        for pid in filter(is_running, everyone):
            os.kill(pid, signal.SIGKILL)
    assert not os.listdir(temporary)


@pytest.mark.parametrize("victim", ["command", "keeper", "launcher"])
def test_commands_go_on_after_the_system_kills_one_of_our_processes(box, victim):
    text = ok(box, "exec_command", cmd="python3 -c \"import os; input(f'{os.getpid()} {os.getppid()}> ')\"")
    command, keeper = map(int, text.partition(">")[0].split())
    launcher = next(pid for pid in children() if keeper in children(pid))
    os.kill(pid := {"command": command, "keeper": keeper, "launcher": launcher}[victim], signal.SIGKILL)
    until(lambda: not is_running(pid))
    if victim == "launcher":
        assert "code 0" in ok(box, "write_stdin", sessionId=1, chars="\n", yieldTimeMs=20_000)
    else:
        assert re.search("(?s)Something else killed it.*after signal SIGKILL", ok(box, "write_stdin", sessionId=1))
    until(lambda: not is_running(command))
    assert printed(box, "echo again") == "again\n"


def test_commands_get_no_secrets_and_no_descriptors_of_ours(toolbox, monkeypatch):
    dropped = "CODEX_API_KEY CODEX_PY_TOKEN my_password AWS_SECRET_X SSH_AUTH_SOCK BASH_ENV GIT_DIR GIT_CONFIG_COUNT"
    for name in (*dropped.split(), "NPM_TOKEN", "PLAIN", "GIT_AUTHOR_NAME", "PAGER"):
        monkeypatch.setenv(name, "marked")
    box = toolbox(keep_env="NPM_TOKEN,CODEX_API_KEY")
    env = dict(line.partition("=")[::2] for line in printed(box, "env").split("\n"))
    assert {name for name in env if env[name] == "marked"} == {"NPM_TOKEN", "PLAIN", "GIT_AUTHOR_NAME"}
    assert [env[name] for name in ("PAGER", "GIT_EDITOR", "NO_COLOR", "TERM")] == ["cat", ":", "1", "dumb"]
    assert printed(box, "ls /proc/self/fd").split() == ["0", "1", "2", "3"]


def test_each_kind_of_variable_that_holds_a_secret_or_starts_a_program_is_dropped(toolbox):
    names = [f"My_{word}_1" for word in ("KEY", "SECRET", "TOKEN", "PASSWORD", "PASSWD", "CREDENTIAL")]
    names += ["ENV", "BASH_FUNC_ls%%", "CDPATH", "SSH_ASKPASS", "SUDO_ASKPASS", "MANPAGER", "PLAIN"]
    box = toolbox(env={**os.environ, **dict.fromkeys(names, "marked")})
    assert re.findall(r"(?m)^(.*)=marked$", printed(box, "env")) == ["PLAIN"]


def test_many_commands_run_at_once_and_leak_nothing(ws, box):
    printed(box, "true")
    descriptors = len(os.listdir("/proc/self/fd"))
    write_tree(ws, {"meet.sh": 'touch "at$1"; until [ -e go ]; do sleep 0.2; done; echo "$1"'})
    with ThreadPoolExecutor(50) as pool:
        outputs = pool.map(lambda number: printed(box, f"sh meet.sh {number}"), range(50))
        until(lambda: len(list(ws.glob("at*"))) == 50)
        (ws / "go").touch()
        assert [output.split()[0] for output in outputs] == [str(number) for number in range(50)]
    until(lambda: len(os.listdir("/proc/self/fd")) <= descriptors)


# Android's filter: it kills for pidfd, mount_setattr and Landlock. Shared storage refuses links, flock and chmod.
TERMUX_PRELUDE = """
import ctypes, os, struct, sys
calls = {"x86_64": ([86, 265, 88, 266], [73], [90, 91, 268]), "aarch64": ([37, 36], [32], [52, 53])}[os.uname().machine]
answers = zip([[424, 434, 442, 444, 445, 446], *calls], [0x30000, 0x5000D, 0x50026, 0x50001])
steps = [step for numbers, answer in answers for n in numbers for step in [(0x15, 0, 1, n), (6, 0, 0, answer)]]
steps = [(0x20, 0, 0, 0), *steps, (6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
prctl = ctypes.CDLL(None).prctl
assert not prctl(38, *map(ctypes.c_long, (1, 0, 0, 0)))
assert not prctl(22, ctypes.c_long(2), struct.pack("HP", len(steps), ctypes.addressof(code)))
sys.platform, sys.getandroidapilevel = "android", lambda: 24
del os.link, os.getxattr, os.setxattr, os.listxattr
"""


def program_after(prelude):
    return [*QUICK[:-1], f"{prelude}\n{QUICK[-1]}"]


def text_of_call(server, tool, **arguments):
    result = server.call(tool, **arguments)
    assert not result["isError"], result
    return result["content"][0]["text"]


def test_termux_runs_edits_and_reviews_without_what_android_forbids(ws, serve):
    need(codex.can_filter_sockets(), "a 64-bit x86 or ARM machine")
    write_tree(ws, {"family.sh": FAMILY_SCRIPT, "f": "old\n"})
    prefix = ws.parent / "usr"
    for folder in "bin", "tmp":
        (prefix / folder).mkdir(parents=True)
    for name in "sh", "cat", "printenv", "sleep", "setsid", "timeout", "wc":
        (prefix / "bin" / name).symlink_to(shutil.which(name))
    kept = {"LD_PRELOAD": "libc.so.6", "PREFIX": str(prefix), "TMPDIR": str(prefix / "tmp"), "TERMUX_VERSION": "1"}
    server = serve(program=program_after(TERMUX_PRELUDE), env={**kept, "PATH": str(prefix / "bin")})
    text = text_of_call(server, "exec_command", cmd=f"printenv {' '.join(kept)} | cat")
    assert text.startswith("\n".join([*kept.values(), "[sandbox: none; not enforced: writes outside the workspace"]))
    assert json.loads(text_of_call(server, "codex_status"))["sandbox"]["reason"].startswith("supervised: ")
    text_of_call(server, "exec_command", cmd="sh family.sh leave")
    assert not any(map(is_running, family_pids(ws)))
    backup_id = text_of_call(server, "write", path="f", content="new\n").split()[-1]
    assert "-old\n+new" in text_of_call(server, "show_changes")
    assert text_of_call(server, "grep", pattern="^n.w") == "f:1: new"
    text_of_call(server, "codex_rollback_patch", backup_id=backup_id, repo_path=str(ws))
    assert (ws / "f").read_text() == "old\n"
    assert [server.call("exec_command", cmd="cat", yieldTimeMs=0)["isError"] for _ in range(5)] == [False] * 4 + [True]


def test_no_path_that_termux_lacks_is_written_into_the_code():
    """The one exception is the folder that the level `namespace` covers, and Termux never has that level."""
    texts = [node.value for node in ast.walk(ast.parse(SOURCE.read_bytes())) if isinstance(node, ast.Constant)]
    assert [text for text in texts if re.match(r"b?'/(tmp|bin|usr|var)\b", ascii(text))] == [codex.SHARED_TMP]


@pytest.mark.parametrize(
    ("prelude", "reason"),
    [
        ("import sys, subprocess; sys.platform = 'darwin'", "no kernel confinement on darwin"),
        ("import os; del os.fork", "no kernel confinement"),
        (f"{IMPORT}; codex.BOOTSTRAP = 'import sys; sys.modules.update(ctypes=None); ' + codex.BOOTSTRAP", "ctypes"),
        ("import sys; sys.executable = ''", "no Python interpreter"),
    ],
)
def test_other_systems_take_the_plain_path_and_say_so(ws, serve, prelude, reason):
    server = serve(program=program_after(prelude))
    status = json.loads(text_of_call(server, "codex_status"))["sandbox"]
    assert status["level"] == "none" and reason in status["reason"]
    assert {"network", "ending detached descendants"} < set(status["not_enforced"])
    write_tree(ws, {"leave.sh": "sleep 300 & echo $!"})
    left = int(text_of_call(server, "exec_command", cmd="sh leave.sh").split()[0])
    until(lambda: not is_running(left))
    for tty in False, True:
        number = server.call("exec_command", cmd="sleep 300", tty=tty, yieldTimeMs=0)["structuredContent"]["sessionId"]
        assert "SIGINT" in text_of_call(server, "write_stdin", sessionId=number, chars="\x03", yieldTimeMs=20_000)
    assert serve("--access", "read_only", program=program_after(prelude)).call("exec_command", cmd="ls")["isError"]


@pytest.mark.parametrize("parts", [[6000], [4000], [4095], [3000, 1000, 3000], [70_000]])
def test_a_long_line_typed_at_a_terminal_arrives_whole(ws, box, parts):
    ok(box, "exec_command", cmd="cat > typed", tty=True, yieldTimeMs=0)
    for size in parts:
        type_into(box, "é" * (size // 2) + "x" * (size % 2), yieldTimeMs=0)
    assert type_into(box, "\nnext\n", closeStdin=True)["exitCode"] == 0
    assert [len(line) for line in (ws / "typed").read_bytes().split(b"\n")] == [sum(parts), 4, 0]


def test_a_program_that_reads_keys_gets_a_long_line_unaltered(ws, box):
    ok(box, "exec_command", cmd="stty raw -echo; printf '> '; head -c 9000 > typed", tty=True, yieldTimeMs=30_000)
    assert type_into(box, "x" * 9000)["exitCode"] == 0 and (ws / "typed").read_text() == "x" * 9000


@pytest.mark.parametrize("tty", [True, False])
def test_input_and_output_pass_through_descriptors_above_1023(ws, box, tty):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    need(limits[1] == resource.RLIM_INFINITY or limits[1] >= 2048, "a limit of 2,048 open files")
    with ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, limits[1]))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        for _ in range(1100):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        assert printed(box, "sleep 0.1; echo late", tty=tty) == "late\n"
        # More than a pipe holds, for a reader that starts late, so that the writer has to wait too.
        cmd = "sleep 0.3; head -c 100000 > typed; echo done"
        number = box.call("exec_command", {"cmd": cmd, "tty": tty, "yieldTimeMs": 0}).structured["sessionId"]
        end = type_into(box, typed := ("x" * 99 + "\n") * 1000, number)
        assert (end["exitCode"], "done\n" in end["result"], (ws / "typed").read_text() == typed) == (0, True, True)


def test_no_editor_of_the_users_waits_and_one_that_the_command_names_is_used(ws, home, toolbox, monkeypatch):
    for number in range(5):
        make_repo(ws, {f"f{number}": ""})
    for key in "sequence.editor", "core.editor":
        git(ws, "config", key, "sleep 600 #")
    for name in "EDITOR", "VISUAL", "HGEDITOR", "GIT_SEQUENCE_EDITOR":
        monkeypatch.setenv(name, "sleep 600")
    write_tree(ws, {"edit.sh": "${HGEDITOR:-${VISUAL:-$EDITOR}} file"})
    box, drop = toolbox(), "sed -i 1d"
    printed(box, "sh edit.sh; git commit --amend -q")
    advice = re.search(r"GIT_SEQUENCE_EDITOR=\".*\"", printed(box, "git rebase -i HEAD~2"))[0]
    for start in f"{advice} git", f"git -c sequence.editor='{drop}'", f"GIT_EDITOR='{drop}' git":
        write_tree(ws, {"rebase.sh": f"{start} rebase -i HEAD~2"})
        printed(box, "sh rebase.sh")
    assert git(ws, "rev-list", "--count", "HEAD") == b"2\n"


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGINT", "SIGQUIT"])
def test_nothing_outlives_a_signal_to_the_server_and_its_helpers_together(ws, serve, name):
    write_tree(ws, {"family.sh": FAMILY_SCRIPT})
    (temporary := ws.parent / "tmp").mkdir()
    number = getattr(signal, name)
    # Whatever runs the tests may ignore the signal, as nohup does, and the server would inherit that.
    server = serve(env={"TMPDIR": str(temporary)}, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL))
    server.call("exec_command", cmd="sh family.sh", yieldTimeMs=0)
    family, everyone = family_pids(ws), descendants(server.process.pid)
    try:
        for pid in [*(pid for pid in everyone if pid not in family), server.process.pid]:
            with suppress(ProcessLookupError):
                os.kill(pid, number)
        server.process.wait(20)
        until(lambda: not any(map(is_running, everyone)), 10)
    finally:
        for pid in filter(is_running, everyone):
            os.kill(pid, signal.SIGKILL)
    assert not os.listdir(temporary)


def test_the_launcher_ends_what_a_killed_keeper_leaves(ws, box):
    write_tree(ws, {"family.sh": FAMILY_SCRIPT})
    ok(box, "exec_command", cmd="cat", yieldTimeMs=0)
    ok(box, "exec_command", cmd="sh family.sh", yieldTimeMs=0)
    family = family_pids(ws)
    os.kill(next(p.child.keeper for p in box.processes.running if family[0] in descendants(p.child.keeper)), 9)
    until(lambda: not any(map(is_running, family)))
    assert type_into(box, "spared\n", closeStdin=True)["result"].startswith("spared\n")


def test_a_daemon_that_proc_does_not_list_ends_with_its_command(ws, box, monkeypatch):
    scope = {}
    exec("def parent_pids(): return {}", scope)  # All that hidepid leaves of an undumpable process.
    code = [scope["parent_pids"] if function is codex.parent_pids else function for function in codex.LAUNCHER_CODE]
    monkeypatch.setattr(codex, "LAUNCHER_CODE", code)
    write_tree(ws, {"family.sh": FAMILY_SCRIPT})
    assert "leftover background programs" in ok(box, "bash", command="sh family.sh leave", timeout=60)
    assert not any(map(is_running, family_pids(ws)))


@pytest.mark.parametrize("has_home", [True, False])
def test_with_no_temporary_folder_nothing_of_ours_lands_in_the_workspace(ws, home, has_home):
    program = program_after(f"{IMPORT}; codex.USUAL_TEMPORARY = ('no/such/folder',)")
    env = {"TMPDIR": "", "TEMP": "", "TMP": "", "HOME": str(home if has_home else home / "no/such")}
    if not has_home:
        (home / "no").touch()
    done = cli("exec", "--", "sh", "-c", 'echo "$TMPDIR"; ls -A', program=program, env=env)
    if has_home:
        assert done.stdout.startswith(f"{home}/.local/state/codex-py-scratch/") and done.stdout.count("\n") == 1
    else:
        assert done.returncode and "Set TMPDIR" in done.stderr
    assert not os.listdir(ws)


def test_a_batch_file_gets_its_arguments_as_text_or_not_at_all():
    line = codex.batch_command_line(["npm.cmd", "run", "a&b", "", "c d\\"], {})
    assert line.endswith(r'/c "npm.cmd run "a&b" "" "c d\\""')
    for word in "%PATH%", 'a" & b', "a\nb":
        with pytest.raises(ValueError, match="its own syntax"):
            codex.batch_command_line(["npm.cmd", word], {})


def test_a_death_by_a_system_call_filter_is_explained(box):
    assert "for a system call" in outcome_of(box, "ulimit -c 0; kill -SYS $$")


# === Hints ===


def test_a_checkout_that_could_not_save_its_upstream_says_so_and_what_works(ws, confined):
    make_repo(origin := ws.parent / "origin", {"f": ""})
    git(origin, "branch", "topic")
    git(ws, "clone", "-q", str(origin), ".")
    box = confined("namespace")
    assert "no setting, remote or upstream was saved" in printed(box, "git checkout topic")
    assert "sandbox" not in printed(box, "git pull -q origin topic; git -c a.b=c config a.b")
    text = outcome_of(box, "cp f .git/hooks/pre-commit")
    assert re.findall(r"--writable (\S+)\.", text) == [f"{ws}/.git/hooks"] and "full_access" not in text
    assert "sandbox" not in printed(confined("namespace", access="full_access"), "git branch -u origin/topic")


@pytest.mark.parametrize("level", ["namespace", "landlock"])
def test_a_failure_for_want_of_a_hidden_path_names_it(ws, home, other_tmp, confined, level):
    need(shutil.which("ssh-keygen"), "ssh-keygen")
    make_repo(ws, {"f": ""})
    write_tree(home, {".netrc": "secret", ".ssh/config": ""})
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", home / ".ssh/made-up"], check=True)
    for pair in ("gpg.format", "ssh"), ("user.signingkey", "~/.ssh/made-up.pub"), ("commit.gpgsign", "true"):
        git(ws, "config", *pair)
    box = confined(level)
    assert re.search("hides ~/.ssh .*git commit --no-gpg-sign", outcome_of(box, "git commit --allow-empty -m x"))
    assert "hides" not in printed(box, f"git commit --no-gpg-sign --allow-empty -m x; ls -a {home}")
    text = outcome_of(box, f"cat {home}/.netrc")
    assert "hides ~/.netrc" in text and "--writable" not in text
    assert "hides" not in outcome_of(box, f"cat {home}/.aws/credentials")  # There is none to hide.


def test_a_hint_is_given_only_where_it_is_true(ws, other_tmp, confined):
    write_tree(ws, {"plain": "", "stop.sh": "kill $PPID"})
    write_tree(other_tmp, {"old/f": ""})
    box = confined("namespace")
    text = outcome_of(box, "./plain")
    assert "bash FILE" in text and "--writable" not in text
    assert "--writable" in printed(box, "touch ../f 2>&1 | cat")
    renames_itself = "python3 -c \"open('/proc/self/comm', 'w')\""
    assert "Read-only file system" in (text := outcome_of(box, renames_itself)) and "--writable" not in text
    assert "--writable" in outcome_of(box, f"{renames_itself}; touch ../f")
    assert "the workspace" not in outcome_of(confined("namespace", access="read_only"), "touch f")
    assert "--writable" not in outcome_of(confined("landlock", access="full_access"), "echo Permission denied; false")
    assert ("write_stdin" in outcome_of(box, "sh stop.sh")) == (box.processes.sandbox.abi >= 6)
    assert "Use mv" in outcome_of(box, f"python3 -c \"import os; os.rename('{other_tmp}/old', '{other_tmp}/new')\"")
    printed(box, f"mv {other_tmp}/old {other_tmp}/new")


def test_git_is_not_left_to_take_a_hidden_path_for_deleted(ws, confined):
    make_repo(ws, {"secrets/key": "made up\n", "f": "1\n"})
    box = confined("namespace", hide=[ws / "secrets"])
    assert "keep it out of commits" in printed(box, "git status --short")
    assert "hides" not in printed(box, "echo 2 > f; git commit -m two f")


def test_the_hint_on_a_rebase_follows_its_list_of_steps(ws, box):
    make_repo(ws, {"f": "x\n"})
    assert "list unchanged" in printed(box, "EDITOR=true git rebase -i --root")
    assert "list unchanged" not in printed(box, "git rebase HEAD && grep -i x f")


def test_lsof_is_not_left_to_say_that_a_busy_port_is_free(confined):
    box = confined("namespace")
    need(shutil.which("lsof") and box.processes.sandbox.abi >= 2, "lsof and Landlock")
    ok(box, "exec_command", cmd="python3 -m http.server 8123 --bind 127.0.0.1", yieldTimeMs=0)
    sh(box, "until ss -ltn | grep -q :8123; do sleep 0.05; done")
    assert "write_stdin and kill" in sh(box, "lsof -n -ti:8123 | xargs -r kill")
    assert ":8123" in sh(box, "ss -ltn")
    assert "write_stdin" not in sh(box, "lsof -p $$ | grep -ic cwd")


def test_a_hint_is_not_lost_with_the_exit_status_in_a_pipe(ws, confined):
    write_tree(ws, {"f": "Connection refused\n", "a.c": "a.c:1: too few arguments to function 'getaddrinfo'\n"})
    assert "--writable" in printed(confined("landlock"), "cp f ../f 2>&1 | tail")
    box, connect = confined("namespace"), "import socket; socket.create_connection(('127.0.0.1', 9))"
    assert "--allow-host" in printed(box, f'python3 -c "{connect}" 2>&1 | tail -n 1')
    assert "--network" not in printed(box, "cat f | tail") + outcome_of(box, "cat a.c; false")


def test_a_silent_curl_learns_of_the_private_loopback(confined):
    need(shutil.which("curl"), "curl")
    assert "--allow-host localhost:9" in outcome_of(confined("namespace"), "curl -s localhost:9")


def test_a_closed_path_gets_a_hint_with_the_narrowest_flag(home, at_home):
    path = home / "notes/todo.txt"
    for cmd in "cat ~/notes/todo.txt", "cat ../../notes/todo.txt":
        text = at_home().call("bash", {"command": cmd}).text
        assert f"--readable {path}" in text and "paths=" not in text, text
    if at_home.level != "none":
        assert f'paths=["{path}"]' in outcome_of(at_home(ask=Person()), f"python3 -c \"open('{path}')\"")
        assert "--readable" not in outcome_of(at_home(), "cat ~/notes/mistyped.txt")


@pytest.mark.parametrize(
    "level, cmd, hint",
    [
        ("supervised", "echo 'mkdir: Interrupted system call'; false", "Running it again may do"),
        ("supervised", "echo 'strace: ptrace(PTRACE_TRACEME, ...): Operation not permitted'; false", "strace and gdb"),
        ("namespace", "echo 'No usable sandbox!'; false", "--no-sandbox"),
        ("namespace", "git worktree add -q $TMPDIR/wt", "scratch space, which has no history"),
        ("namespace", "mv f $TMPDIR/f", "scratch space, which has no history"),
        ("none", "cd sub", "Each command has a new shell"),
        ("none", "export A=1; source f", "Each command has a new shell"),
    ],
)
def test_a_result_says_what_will_not_last_and_what_the_level_caused(ws, confined, level, cmd, hint):
    make_repo(ws, {"f": "", "sub/g": ""})
    box = confined(level)
    assert hint in ok(box, "exec_command", cmd=cmd) and hint not in ok(box, "exec_command", cmd="cd sub && cat g")


def test_git_in_a_monorepos_package_and_a_tests_own_server_get_hints(ws, confined):
    make_repo(ws, {"pkg/a": "1\n", "pkg/serve.py": "import socket; socket.create_server(('127.0.0.1', 0))"})
    write_tree(ws, {"pkg/a": "2\n"})
    box = confined("landlock", root=[ws / "pkg"])
    assert f"--writable {ws}." in ok(box, "exec_command", cmd="git stash")
    assert "--network" in ok(box, "exec_command", cmd="python3 serve.py 2>&1 | tail -1")
    summary = "FAILED test_a.py::test_a - PermissionError: [Errno 1] Operation not permitted"
    assert "--network" in ok(box, "exec_command", cmd=f"echo '{summary}' | tail -1")


# === Asking ===


@pytest.fixture
def unlisted(tmp_path, monkeypatch):
    """Puts two programs on PATH that are on no list. Each prints its name."""
    for name in "gadget", "gizmo":
        write_tree(tmp_path, {f"tools/{name}": f"#!/usr/bin/env sh\necho {name} ran\n"})
        (tmp_path / "tools" / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'tools'}{os.pathsep}{os.environ['PATH']}")


class Person:
    """Gives these answers in turn, and keeps the questions."""

    def __init__(self, *answers):
        self.answers, self.questions = list(answers), []

    def __call__(self, question):
        self.questions.append(question)
        return self.answers.pop(0)


def test_a_grant_holds_once_or_for_the_session_and_anything_else_is_a_no(toolbox, unlisted):
    person = Person("once", "no", "yes", None, "session", "no")
    box = toolbox(ask=person)
    assert printed(box, "gadget && gizmo") == "gadget ran\ngizmo ran\n"
    assert "    gadget && gizmo\n" in person.questions[0] and "'gadget', the program 'gizmo'" in person.questions[0]
    for _ in range(3):
        assert "did not allow" in refused(box, "bash", command="gadget")
    assert "gadget ran" in ok(box, "codex_exec_command", command="gadget") and printed(box, "env gadget")
    assert "did not allow" in refused(box, "bash", command="gadget; gizmo") and not person.answers
    assert "'gadget'" not in person.questions[-1] and verdict_on(toolbox(), "gadget")


def test_a_question_hides_nothing_of_the_command(toolbox, unlisted):
    person = Person("no")
    refused(toolbox(ask=person), "bash", command=f"gadget '\x1b[2K\r\u202e\u200b'\necho {'x' * 30_000}\n\necho end")
    assert (
        f"    gadget '\\x1b[2K\\r\\u202e\\u200b'\n    echo {'x' * 30_000}\n    \n    echo end\n" in person.questions[0]
    )


def test_nobody_is_asked_for_what_a_grant_cannot_give(ws, confined, unlisted):
    make_repo(ws, {"secret": "hidden", "f": ""})
    rows = [
        ({"deny": "gadget"}, "gadget; gizmo"),
        ({"deny": "*", "allow": "ls"}, "gadget"),
        ({"hide": [ws / "secret"]}, "gadget < secret"),
        ({"access": "read_only", "sandbox": "off"}, "gadget"),
        ({"history_size": 0}, "rm -rf .git"),
        ({"hide": [ws / "secret"], "sandbox": "off"}, "rm secret ../other"),
        ({}, "gadget; $x"),
    ]
    for settings, text in rows:
        with codex.open_toolbox(root=[ws], tools="all", ask=(person := Person()), **settings) as box:
            assert refused(box, "bash", command=text) and not person.questions
    box = confined("namespace", access="read_only", ask=Person("session"))
    assert "Read-only file system" in refused(box, "bash", command="gadget; touch g")
    ok(confined("namespace", history_size=0, ask=Person("once")), "bash", command="rm f")
    assert sorted(read_tree(ws)) == ["secret"]


@pytest.mark.parametrize("command", ["uv run --frozen git rm f", "npx -y prettier src/rm", "uv run bash -c 'git rm f'"])
def test_a_denied_name_is_only_an_argument_of_what_a_runner_starts(command):
    assert cli("exec", "--deny", "rm", "--check", "--", command).returncode == 0


def test_hosts_are_asked_for_and_reach_the_proxy_of_that_command_alone(confined, site, monkeypatch):
    person, server = Person("no", "once", "session"), site()
    box = confined("namespace", ask=person, allow_host="named.invalid")
    monkeypatch.setattr(codex, "resolve_host", lambda _: [(socket.AF_INET, server.server_address)])
    monkeypatch.setattr(codex, "is_public", lambda _: True)  # The far side is on loopback.
    fetch = "python3 -c \"import urllib.request as web; print(web.urlopen('http://far.invalid:81/hello').read())\""

    def downloads(**hosts):
        return "b'hello" in box.call("bash", {"command": fetch, **hosts}).text

    assert 'run it again with hosts=["far.invalid:81"]' in box.call("bash", {"command": fetch}).text
    assert "did not allow" in refused(box, "bash", command=fetch, hosts=["Far.Invalid:81", "named.invalid"])
    assert "allowed yet: the host 'far.invalid:81'.\n" in person.questions[0]
    assert downloads(hosts=["far.invalid:81"]) and not downloads()
    assert downloads(hosts=["far.invalid:81"]) and downloads()
    assert "--allow-host localhost:9" in refused(box, "bash", command="true", hosts=["localhost:9"])
    for host in "*.invalid", "http://a.invalid/":
        assert "host" in refused(box, "bash", command="true", hosts=[host])
    assert "--allow-host a.invalid:80" in refused(confined("namespace"), "bash", command="true", hosts=["a.invalid"])
    assert "--network" in refused(confined("landlock", ask=person), "bash", command="true", hosts=["a.invalid"])
    ok(confined("namespace", network=True, ask=person), "exec_command", cmd="true", hosts=["a.invalid"])
    assert len(person.questions) == 3


def test_a_command_is_checked_again_after_its_question(ws, toolbox, unlisted):
    def answer_late(_):
        write_tree(ws, {"sub/huge": HUGE})
        return "once"

    box = toolbox(ask=answer_late, history_size="100K")
    assert "history has not saved" in refused(box, "bash", command="gadget; rm -rf sub")


def test_only_the_user_who_started_a_session_can_answer_its_question(ws, toolbox, model, unlisted):
    model.will(shell_call("gadget > out"), "Done.")
    box, person = toolbox(ask=True), Person("no")
    starter, stranger = codex.new_user(lambda question, _: person(question)), codex.new_user(lambda *_: "once")

    def call(tool, user, **arguments):
        return box.call(f"codex_session_{tool}", arguments, user=user).text

    session = {"sessionId": json.loads(call("start", starter, instructions="Go.", mode="workspace_write"))["sessionId"]}
    request_id = re.search(r"request_\w+", call("events", stranger, **session))[0]
    assert "Only the user" in call("send", starter, text="once", requestId=request_id, **session)
    assert "did not allow" in call("events", starter, **session)
    assert len(person.questions) == 1 and not (ws / "out").exists()


def test_an_agents_question_goes_to_whoever_started_it(toolbox, model, unlisted):
    model.will(shell_call("gadget"), shell_call("gizmo"), "Done.")
    record = run_agent(toolbox(ask=Person("once", "no", "once")), verify="gadget")
    assert record["reason"] == "done" and "gadget ran" in record["verify"]["output"]


def test_an_interactive_session_puts_the_question_among_its_events(toolbox, model, unlisted):
    model.will(shell_call("gadget"), "Done.", shell_call("gizmo"))
    with codex.open_session(toolbox(ask=True), mode="workspace_write", interactive=True) as session:
        session.send("Go.")
        asked = await_event(session, "user_input.requested")
        assert [option["label"] for option in asked["questions"][0]["options"]] == ["once", "session", "no"]
        session.answer(asked["requestId"], "once")
        await_event(session, "turn.ended")
        assert "gadget ran" in str(events_of(session, "item.completed"))
        session.send("Again.")
        await_event(session, "user_input.requested", 2)
        session.interrupt()
        await_event(session, "turn.ended", 2)
        assert not session.open_questions() and "gizmo ran" not in str(events_of(session, "item.completed"))


def test_a_granted_path_is_all_that_opens(home, at_home):
    person, notes = Person("no", "once", "session", "once"), home / "notes"
    box, cmd = at_home(ask=person), "cat ~/notes/todo.txt"
    assert "did not allow" in refused(box, "bash", command=cmd, paths=["~/notes"])
    assert f"    {cmd}\n" in person.questions[0] and f"allowed yet: to read '{notes}'.\n" in person.questions[0]
    if at_home.level == "none":
        assert printed(box, cmd, paths=["~/notes"]) == "private notes/todo.txt\n"
        return
    assert readable_in_home(box, home, paths=["~/notes"]) == ["notes/todo.txt"] and not readable_in_home(box, home)
    assert readable_in_home(box, home, paths=["../../notes"]) == readable_in_home(box, home) == ["notes/todo.txt"]
    assert refused(box, "bash", command="touch ~/notes/new") and not (notes / "new").exists()
    ok(box, "bash", command="touch ~/notes/new", paths=[f"{notes}:rw"])
    assert (notes / "new").exists() and f"to read and write '{notes}'" in person.questions[-1]
    assert refused(box, "bash", command="touch ~/notes/newer")


def test_the_file_tools_write_a_clients_file_once_it_is_granted_for_the_session(ws, toolbox):
    box, change = toolbox(tools="all", ask=Person("once", "session")), {"path": ".mcp.json", "content": "{}"}
    for _ in range(2):
        assert "decides what a client runs" in refused(box, "write", **change)
        ok(box, "bash", command="true", paths=[".mcp.json:rw"])
    ok(box, "write", **change)
    assert (ws / ".mcp.json").read_text() == "{}" and refused(box, "write", path=".cursor/mcp.json", content="{}")


def test_the_home_folder_is_closed_to_a_call_that_narrows_full_access(home, toolbox):
    write_tree(home, {".pgpass": "PRIVATE"})
    box, call = toolbox(access="full_access"), {"command": "cat", "args": [str(home / ".pgpass")]}
    assert "PRIVATE" in box.call("codex_exec_command", {**call, "profile": "system_unlocked"}).text
    assert "PRIVATE" not in box.call("codex_exec_command", {**call, "profile": "workspace_locked"}).text


def test_no_grant_opens_a_hidden_path(home, at_home):
    box = at_home(ask=(person := Person("once")))
    for path in "~/.ssh", "~/.ssh/id", "~/.cargo/credentials.toml:rw", "~:rw":
        assert "hidden" in refused(box, "bash", command="true", paths=[path]) and not person.questions
    if at_home.level != "none":
        opened = readable_in_home(box, home, paths=["~"])
        assert ".pgpass" in opened and not {".ssh/id", ".cargo/credentials.toml"} & set(opened)


def test_a_real_client_can_grant_a_path(home, other_tmp, confined):
    write_tree(home, {"notes/todo.txt": "milk\n"})
    with official_client("python", "legacy", answers=["no", "once"], argv=[*QUICK, "serve-mcp", "--ask"]) as client:
        ask = {"cmd": "cat ~/notes/todo.txt", "paths": ["~/notes"], "yieldTimeMs": 30_000}
        assert ["milk" in text_of(client.call("exec_command", **ask)) for _ in range(2)] == [False, True]


def test_gits_config_can_be_granted_as_the_hint_says(ws, confined):
    make_repo(ws, {"f": ""})
    box = confined("namespace", ask=Person("once"))
    paths = json.loads(re.search(r"paths=(\[.*?\])", outcome_of(box, "git remote add origin ../far"))[1])
    printed(box, "git remote add origin ../far && git branch -m trunk", paths=paths)
    assert git(ws, "remote") == b"origin\n" and "paths=" in outcome_of(box, "git remote remove origin")


# === Commands ===


def type_into(box, chars, number=1, **arguments):
    """The window is long, so that a test that has to wait it out stands out by `wallTimeMs`."""
    return box.call("write_stdin", {"sessionId": number, "chars": chars, "yieldTimeMs": 30_000, **arguments}).structured


@pytest.mark.parametrize("tty", [True, False])
def test_a_python_prompt_opens_answers_and_is_interrupted_without_waiting_out_the_window(ws, serve, tty):
    server, patient = serve(), {"yieldTimeMs": 30_000}
    assert text_of_call(server, "exec_command", cmd="python3 -qi", tty=tty, **patient).startswith(">>> \n")
    assert "2\n>>> " in text_of_call(server, "write_stdin", sessionId=1, chars="1+1\n", **patient)
    loop = "import time; open('busy', 'w').close(); time.sleep(300)\n"
    text_of_call(server, "write_stdin", sessionId=1, chars=loop, yieldTimeMs=0)
    until((ws / "busy").exists)
    assert "KeyboardInterrupt\n>>> " in text_of_call(server, "write_stdin", sessionId=1, chars="\x03", **patient)
    last = server.call("write_stdin", sessionId=1, closeStdin=True, **patient)["structuredContent"]
    assert not last["running"] and "sessionId" not in last and last["wallTimeMs"] < 30_000
    assert "Unknown process session: 1" in server.call("write_stdin", sessionId=1)["content"][0]["text"]


@pytest.mark.parametrize("level", SANDBOX_LEVELS)
def test_ctrl_c_reaches_the_foreground_job_of_a_shell(ws, confined, level):
    box = confined(level, allow="bash")
    assert "job control" not in ok(box, "exec_command", cmd="bash --norc", tty=True)
    type_into(box, "sh -c 'echo $$ > pid; exec sleep 300'\n", yieldTimeMs=0)
    job = int(until(lambda: (ws / "pid").exists() and (ws / "pid").read_text()))
    until(lambda: Path(f"/proc/{job}/comm").read_text() == "sleep\n")
    assert type_into(box, "\x03")["running"] and not is_running(job)
    assert type_into(box, "exit\n")["exitCode"] == 130


@pytest.mark.parametrize("tty", [True, False])
def test_a_signal_has_one_spelling_and_no_exit_code(box, tty):
    ok(box, "exec_command", cmd="sleep 300", tty=tty, yieldTimeMs=0)
    facts = type_into(box, "\x03")
    assert (facts["signal"], "exitCode" in facts) == ("SIGINT", False)
    assert facts["result"].endswith("Process exited after signal SIGINT.")


def test_a_terminal_has_a_size_that_can_be_changed(box):
    assert printed(box, "stty size", tty=True) == "24 80\n"
    for _ in range(20):  # The size has to be there before the program looks.
        assert printed(box, "stty size", tty=True, columns=132, rows=50) == "50 132\n"
    number = box.call("exec_command", {"cmd": "head -1; stty size", "tty": True, "yieldTimeMs": 0}).structured[
        "sessionId"
    ]
    assert "24 100\n" in type_into(box, "\n", number, columns=100)["result"]
    ok(box, "exec_command", cmd="cat", yieldTimeMs=0)
    assert "no terminal to resize" in refused(box, "write_stdin", sessionId=number + 1, rows=9)


def test_sessions_are_fed_polled_listed_and_bound_to_their_workspace(ws, box):
    (ws / "other").mkdir()
    other = box.call("open_workspace", {"path": "other"}).structured["workspaceId"]
    assert ok(box, "write_stdin") == "No process sessions."
    for cmd in "cat", "wc -c":
        assert "Process running with session ID" in ok(box, "exec_command", cmd=cmd, yieldTimeMs=0)
    assert ok(box, "write_stdin") == "1\trunning\tcat\n2\trunning\twc -c"
    assert ok(box, "write_stdin", workspaceId=other) == "No process sessions."
    assert f"1 does not belong to workspace {other}" in refused(box, "write_stdin", sessionId=1, workspaceId=other)
    echoed = type_into(box, "once\n", yieldTimeMs=0)["result"]
    echoed += type_into(box, "", yieldTimeMs=0 if "once" in echoed else 30_000)["result"]
    assert echoed.count("once") == 1
    assert type_into(box, "é" * 500_000, 2, closeStdin=True)["result"].startswith("1000000\n")
    assert type_into(box, "", kill=True)["signal"] == "SIGTERM"
    assert ok(box, "write_stdin") == "No process sessions."


@pytest.mark.parametrize("line", ["collecting ... ", "..F", "..   [100%]", "a.py::test_a[1] ", "Downloading 50%"])
def test_a_pause_in_the_midst_of_a_line_is_not_a_prompt(box, line):
    assert printed(box, f"printf %s '{line}'; sleep 0.3; echo") == line + "\n"


@pytest.mark.parametrize("line", ["(Pdb) ", "Password:", "Go on? [y/N] ", "sqlite> ", "host% ", "... "])
def test_silence_at_a_prompt_ends_the_wait(box, line):
    facts = box.call("exec_command", {"cmd": f"printf %s '{line}'; cat", "yieldTimeMs": 30_000}).structured
    assert facts["result"].startswith(line) and facts["wallTimeMs"] < 30_000


@pytest.mark.parametrize("tty", [True, False])
def test_closing_stdin_ends_the_input_even_in_the_midst_of_a_line(box, tty):
    ok(box, "exec_command", cmd="wc -c", tty=tty, yieldTimeMs=0)
    assert type_into(box, "abc", closeStdin=True)["result"].startswith("abc" * tty + "3\n")


def test_ripgrep_is_not_left_waiting_for_input(ws, toolbox, monkeypatch):
    # Given no path, rg searches its standard input if that is a pipe.
    write_tree(ws.parent, {"bin/rg": "#!/usr/bin/env sh\n[ -p /dev/stdin ] && echo input || echo files\n"})
    (ws.parent / "bin/rg").chmod(0o755)
    monkeypatch.setenv("PATH", f"{ws.parent / 'bin'}{os.pathsep}{os.environ['PATH']}")
    box = toolbox()
    rows = {"rg x": "files\n", "cd . && rg x | cat": "files\n", "ls | rg x": "input\n", "rg x; rg y": "files\nfiles\n"}
    rows.update({"ls | { true; rg x; }": "input\n", "echo 'a; rg x'": "a; rg x\n", "(cd .; rg x)": "files\n"})
    rows.update({"for a in b; do\n  rg x\ndone": "files\n", "if true; then true; rg x; fi": "files\n"})
    assert {cmd: printed(box, cmd) for cmd in rows} == rows
    for cmd in (
        "rg --version; read x; echo got $x",
        "true && rg x\nread x; echo got $x",
        "echo '; rg '; sed 's/^/got /;q'",
    ):
        number = box.call("exec_command", {"cmd": cmd, "yieldTimeMs": 0}).structured["sessionId"]
        assert "got it\n" in type_into(box, "it\n", number)["result"], cmd


@pytest.mark.parametrize(
    "cmd", [r"printf '%(%Y)T\n' 100000000", r"printf '%q\n' 'a b'", "echo --version", "kill -l 130", "type -t cd"]
)
def test_a_builtin_is_the_shells_own_even_where_it_stands_alone(box, cmd):
    expected = subprocess.run(["bash", "-c", cmd], capture_output=True, text=True, check=True).stdout
    assert printed(box, cmd) == printed(box, f"{cmd}; true") == expected


def test_the_table_of_sessions_is_bounded(box, monkeypatch):
    monkeypatch.setattr(codex, "MAX_PROCESSES", 2)
    for _ in range(2):
        ok(box, "exec_command", cmd="cat", yieldTimeMs=0)
    assert "2 processes are running already. End one with write_stdin" in refused(box, "exec_command", cmd="true")
    type_into(box, "", kill=True)
    printed(box, "true")


def test_long_output_keeps_both_ends_and_counts_the_rest(box):
    for last, tokens in (1000, 100), (1_000_000, 10_000):
        facts = box.call("exec_command", {"cmd": f"seq {last}", "maxOutputTokens": tokens}).structured
        shown = facts["result"].rpartition("[sandbox:")[0]
        head, omitted, tail = re.split(r"\n\.\.\. output truncated \((\d+) characters omitted.*\) \.\.\.\n", shown)
        whole = "".join(f"{number}\n" for number in range(1, last + 1))
        assert whole.startswith(head) and whole.endswith(tail)
        assert 0.8 < len(json.dumps(head + tail)[1:-1]) / min(tokens * 4, codex.PAGE_BYTES) <= 1
        assert facts["outputTruncated"] and int(omitted) == len(whole) - len(head + tail)


def test_terminal_escapes_are_stripped(box):
    assert printed(box, r"printf '\033[1;31mred\033[0m \033]0;title\007plain\377\n'", tty=True) == "red plain\ufffd\n"


def test_a_command_that_cannot_start_names_the_cause(ws, box):
    write_tree(ws, {"sub/f": "", "plain": ""})
    assert printed(box, "ls", workingDirectory="sub") == "f\n"
    assert json.loads(ok(box, "codex_exec_command", command="ls", cwd="sub"))["stdout"] == "f\n"
    assert "'gone' is not an existing folder" in refused(box, "exec_command", cmd="ls", workingDirectory="gone")
    assert "outside workspace" in refused(box, "exec_command", cmd="ls", workingDirectory="..")
    assert "'./gone': no such program" in refused(box, "codex_exec_command", command="./gone")
    assert "'./plain': it is not executable" in refused(box, "codex_exec_command", command="./plain")
    assert "is a tool here" in refused(box, "exec_command", cmd="apply_patch <<'EOF'\nEOF")
    assert ok(box, "exec_command", cmd="exit 127").endswith("Process exited with code 127.")


@pytest.mark.parametrize("level", ["namespace", "landlock"])
def test_profiles_stay_under_the_operators_ceiling(ws, other_tmp, confined, level):
    (second := ws.parent / "second").mkdir()

    def touch(box, path, profile):
        return not box.call("codex_exec_command", {"command": "touch", "args": [path], "profile": profile}).is_error

    profiles = ["workspace_locked", "workspace_plus_roots", "system_unlocked"]
    box, full = confined(level, root=[ws, second]), confined(level, access="full_access")
    assert [touch(box, "../second/f", profile) for profile in profiles] == [False, True, False]
    assert [touch(full, "../f", profile) for profile in profiles] == [False, False, True]
    assert "--access full_access" in refused(box, "codex_exec_command", command="ls", profile="system_unlocked")


def test_bash_gives_the_end_of_the_output_and_saves_the_rest_where_read_can_go(box):
    assert ok(box, "bash", command="cat").startswith("(no output)\n[sandbox: ")
    assert re.fullmatch(
        r"a\nb\n.*\nCommand exited with code 3", refused(box, "bash", command="echo a; echo b >&2; exit 3")
    )
    text = ok(box, "bash", command="seq 5000")
    saved = re.search(r"\n5000\n\n\[Showing lines 3001-5000 of 5000. Full output: (.*)\]", text)[1]
    assert text.startswith("3001\n") and ok(box, "read", path=saved, limit=2).startswith("1\n2\n\n[4998 more lines")
    text = ok(box, "bash", command="seq 1000000")  # More than is kept, so it must not be called the full output.
    assert "\n1000000\n" in text and len(text) < 36_000 and "Full output" not in text
    assert ok(box, "bash", command="seq -s , 20000").startswith("[The start of this line is cut off.] ")


def test_all_commands_share_one_cap_and_those_with_a_time_limit_wait_for_a_place(ws, free, monkeypatch):
    monkeypatch.setattr(codex, "MAX_PROCESSES", 2)
    script = "touch run.$$; sleep 0.1; ls run.* | wc -l; rm run.$$"
    calls = [("bash", {"command": script}), ("codex_exec_command", {"command": "sh", "args": ["-c", "./count"]})] * 3
    plant(ws, {"count": Script(f"#!/bin/sh\n{script}\n")})
    with ThreadPoolExecutor(6) as pool:
        texts = [result.text for result in pool.map(lambda call: free.call(*call), calls)]
    assert max(int(re.search(r'^(?:  "stdout": ")?(\d)', text, re.M)[1]) for text in texts) == 2
    for _ in range(2):
        ok(free, "exec_command", cmd="cat", yieldTimeMs=0)
    assert "2 processes are running already" in refused(free, "bash", command="true")


# === Git ===


def open_in(box, path=".", **arguments):
    """Open a workspace, and wait until its first scan is taken: the tests change files behind the tools' backs."""
    result = box.call("open_workspace", {"path": str(path), **arguments})
    assert not result.is_error, result.text
    box.history.wait()
    return result.structured


def test_changes_by_tools_and_commands_make_one_diff_that_git_can_apply(ws, box):
    files = {"edit": "a\nb\n", "append": "1\n", "gone": "x\n", "old": "same\n", "tool.sh": "", ".gitignore": "*.log\n"}
    make_repo(ws, files)
    write_tree(ws, {"edit": "a\nb\nmine\n", "untracked": "before\n"})
    git(ws, "add", "edit")
    shutil.copytree(ws, copy := ws.parent / "copy")
    repository = read_tree(ws / ".git")
    ok(box, "edit", path="edit", edits=[{"oldText": "b", "newText": "B"}])
    printed(box, "echo 2 >> append; mv old new; mv gone x.log; mkdir 'a b'; printf é > 'a b/é'; ln -s edit link")
    printed(box, "echo after > untracked; python3 -c 'import os; os.chmod(\"tool.sh\", 0o755)'")
    heading, _, diff = ok(box, "show_changes").partition("\n")
    assert heading == "Changed 8 files (+5 -3)." and "rename from old" in diff and "b/x.log" not in diff
    git(copy, "apply", stdin=diff.encode() + b"\n")
    (ws / "x.log").unlink()
    assert read_tree(copy) == read_tree(ws)
    assert read_tree(ws / ".git") == repository


def test_changes_count_from_either_mark_and_across_restarts(ws, toolbox):
    make_repo(ws, {"f": "1\n"})
    workspace_id = open_in(box := toolbox())["workspaceId"]
    assert ok(box, "show_changes", since="workspace_open") == "No changes since workspace open."
    printed(box, "echo 2 >> f && git commit -qam second")
    assert ok(box, "show_changes", markReviewed=False) == ok(box, "show_changes") != ok(box, "show_changes")
    box.close()
    write_tree(ws, {"f": "1\n2\n3\n"})
    box = toolbox()
    assert ok(box, "show_changes", workspaceId=workspace_id).endswith(" 1\n 2\n+3")
    assert ok(box, "show_changes") == "No changes since last shown changes."
    assert ok(box, "show_changes", since="workspace_open").endswith(" 1\n+2\n+3")


@pytest.mark.parametrize(
    "arguments",
    [
        {"tool": "exec_command", "cmd": "cp f g"},
        {"tool": "bash", "command": "cp f g"},
        {"tool": "codex_exec_command", "command": "cp", "args": ["f", "g"]},
        {"tool": "write", "path": "g", "content": "1\n"},
    ],
)
def test_the_very_first_change_is_shown_without_opening(ws, box, arguments):
    make_repo(ws, {"f": "1\n"})
    ok(box, **arguments)
    assert ok(box, "show_changes").startswith("Changed 1 file (+1 -0).\ndiff --git a/g b/g")


@pytest.mark.parametrize("kind", ["no commits", "sha256", "subfolder", "linked", "autocrlf", "collected"])
def test_changes_are_shown_in_any_kind_of_repository(ws, toolbox, kind):
    top, root = ws / "top", ws / {"subfolder": "top/sub", "linked": "linked"}.get(kind, "top")
    write_tree(top, {"f": "1\r\n", "sub/f": "1\r\n"})
    git(top, "init", "-q", *["--object-format=sha256"] * (kind == "sha256"))
    git(top, "config", "core.autocrlf", str(kind == "autocrlf"))
    if kind != "no commits":
        make_repo(top, {})
    if kind == "linked":
        git(top, "worktree", "add", "-q", str(root))
    open_in(box := toolbox(root=[root]))
    write_tree(top, {"f": "changed outside\n"})
    write_tree(root, {"f": "1\r\n2\r\n"})
    if kind == "collected":
        git(top, "gc", "-q", "--prune=now")
    assert re.fullmatch(r"(?s)Changed 1 file \(\+1 -0\).*\+\+\+ b/f\n.* 1\r\n\+2\r", ok(box, "show_changes"))


def test_without_git_all_changes_are_shown_too(ws, box):
    ok(box, "write", path="ours", content="1\n")
    printed(box, "echo 2 > theirs")
    assert ok(box, "show_changes").startswith("Changed 2 files (+2 -0).\nadd    ours (+1 -0)\nadd    theirs (+1 -0)\n")
    assert ok(box, "show_changes").startswith("No changes")


def test_a_long_diff_comes_in_pages(ws, box):
    make_repo(ws, {})
    printed(box, "seq 20000 > numbers")
    pages = every_page(box, "show_changes")
    assert len(pages) > 2 and re.findall(r"(?m)^\+(\d+)$", "\n".join(pages)) == [str(n + 1) for n in range(20000)]
    assert ok(box, "show_changes").startswith("No changes")


def test_a_fifo_named_gitignore_blocks_no_edit(ws, box):
    make_repo(ws, {"sub/f": "old\n"})
    for name in ".gitignore", "sub/.gitignore":
        os.mkfifo(ws / name)
    open_in(box)
    ok(box, "edit", path="sub/f", edits=[{"oldText": "old", "newText": "new"}])
    assert "+new" in ok(box, "show_changes") and ok(box, "grep", pattern="new") == "sub/f:1: new"


def test_hidden_files_stay_out_of_the_diff_and_a_fifo_does_not_stall_it(ws, toolbox):
    make_repo(ws, {".env": "old secret\n", "f": "1\n"})
    open_in(box := toolbox(hide=[".env"]))
    write_tree(ws, {".env": "new secret\n", "image": b"\0\1\2"})
    os.mkfifo(ws / "pipe")
    text = ok(box, "show_changes")
    assert text.startswith("Changed 1 file") and "Binary" in text and "secret" not in text


def test_what_show_changes_cannot_compare_is_named(ws, box):
    make_repo(ws / "nested", {"f": "1\n"})
    make_repo(ws, {})
    open_in(box)
    write_tree(ws, {"nested/f": "2\n", "huge": ""})
    os.truncate(ws / "huge", codex.MAX_DIFF_FILE_BYTES + 1)
    text = ok(box, "show_changes")
    assert "-1\n+2" in text and "Not in the diff, being too large or not saved: huge" in text


def test_a_mark_does_not_rest_on_the_repository(ws, box):
    make_repo(ws, {"f": "1\n"})
    open_in(box)
    shutil.rmtree(ws / ".git")
    make_repo(ws, {"f": "2\n"})
    assert ok(box, "show_changes").endswith("-1\n+2")


def test_our_git_calls_run_nothing_that_the_repository_names(ws, toolbox):
    make_repo(ws, {"f": "1\n", ".gitattributes": "f filter=a diff=a\n.* filter=b\n"})
    marker = ws.parent / "ran"
    script = f'#!/usr/bin/env sh\necho "$0 $*" >> {shlex.quote(str(marker))}\n'
    for name in "named", "post-checkout", "post-index-change", "reference-transaction":
        write_tree(ws, {f".git/hooks/{name}": script})
        (ws / ".git/hooks" / name).chmod(0o755)
    keys = "core.fsmonitor core.pager diff.external diff.a.command diff.a.textconv filter.a.clean filter.a.smudge"
    for key in (*keys.split(), "filter.b.process", "core.alternateRefsCommand", "gpg.program"):
        git(ws, "config", key, str(ws / ".git/hooks/named"))
    box = toolbox(sandbox="off")  # So that the hardening alone is what holds.
    open_in(box)
    write_tree(ws, {"f": "2\n"})
    assert ok(box, "show_changes").endswith("-1\n+2")
    root = open_in(box, mode="worktree")["root"]
    os.utime(Path(root, "f"), (1, 1))
    ok(box, "open_workspace", path=root, close=True)
    assert not marker.exists()
    subprocess.run(["git", "status"], capture_output=True)
    assert marker.exists()


@pytest.fixture
def telltale(ws):
    """A program for a repository to name. `ran` tells whether anything has run it."""
    marker = ws.parent / "ran"
    plant(ws.parent, {"named": Script(f"#!/usr/bin/env sh\ntouch {shlex.quote(str(marker))}\n")})
    return SimpleNamespace(path=str(ws.parent / "named"), ran=marker.exists)


@pytest.mark.parametrize("level", ["namespace", "landlock"])
def test_a_filter_that_is_added_after_we_looked_runs_confined(ws, home, other_tmp, confined, monkeypatch, level):
    make_repo(ws, {"f": "", ".gitattributes": "f filter=late\n"})
    write_tree(home, {".netrc": "made up"})
    real = codex.Git.for_content

    def add_filter(self):
        unfiltered = real(self)
        if self.folder != str(ws):  # The new worktree, where the files are checked out.
            git(ws, "config", "filter.late.smudge", shlex.join(["sh", str(ws.parent / "filter.sh")]))
        return unfiltered

    monkeypatch.setattr(codex.Git, "for_content", add_filter)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connect = f"import socket; socket.create_connection({listener.getsockname()})"
        tries = f'touch {ws}/planted {home}/planted; cat ~/.netrc; python3 -c "{connect}" && echo online'
        write_tree(ws.parent, {"filter.sh": f"{tries}; echo ran"})
        root = open_in(confined(level), mode="worktree")["root"]
    assert Path(root, "f").read_text() == "ran\n" and not list(ws.parent.glob("*/planted"))


def test_a_filter_that_cannot_be_switched_off_stops_our_git_calls(ws, toolbox, telltale):
    make_repo(ws, {"f": "1\n", ".gitattributes": "f filter=a=b\n"})
    git(ws, "config", "filter.a=b.smudge", telltale.path)
    assert "cannot be switched off" in refused(toolbox(sandbox="off"), "open_workspace", path=".", mode="worktree")
    assert not telltale.ran()


def test_a_filter_that_only_worktrees_include_does_not_run(ws, toolbox, telltale):
    make_repo(ws, {"f": "1\n", ".gitattributes": "f filter=x\n"})
    git(ws, "config", "-f", ".git/extra", "filter.x.smudge", telltale.path)
    git(ws, "config", "includeIf.gitdir:**/worktrees/**.path", "extra")
    root = open_in(toolbox(sandbox="off"), mode="worktree")["root"]
    assert Path(root, "f").read_text() == "1\n" and not telltale.ran()
    git(ws, "worktree", "add", "-q", "--detach", ws.parent / "plain")
    assert telltale.ran()


@pytest.mark.parametrize("event", ["post-checkout", "reference-transaction", "post-index-change"])
def test_a_hook_that_the_configuration_defines_does_not_run(ws, new_git, toolbox, telltale, event):
    make_repo(ws, {"f": "1\n"})
    git(ws, "config", "hook.own.command", telltale.path)
    git(ws, "config", "hook.own.event", event)
    root = open_in(box := toolbox(sandbox="off"), mode="worktree")["root"]
    ok(box, "open_workspace", path=root, close=True)
    assert not telltale.ran()
    git(ws, "worktree", "add", "-q", "--detach", ws.parent / "plain")
    assert telltale.ran()


def test_our_git_calls_run_no_filter_of_a_submodule(ws, toolbox, telltale):
    def give_filter(module):
        git(module, "config", "filter.own.clean", f"{shlex.quote(telltale.path)}; cat")
        os.utime(module / "f", (1, 1))

    make_repo(ws, {})
    add_submodule(ws, "module", {"f": "1\n", ".gitattributes": "f filter=own\n"})
    give_filter(ws / "module")
    root = Path(open_in(box := toolbox(sandbox="off"), mode="worktree")["root"])
    git(root, "-c", "protocol.file.allow=always", "submodule", "update", "-q", "--init")
    give_filter(root / "module")
    ok(box, "open_workspace", path=str(root), close=True)
    assert not telltale.ran()
    git(ws, "status")
    assert telltale.ran()


def test_our_git_calls_fetch_nothing_that_a_partial_clone_lacks(ws, toolbox, telltale):
    make_repo(ws, {"f": "1\n"})
    blob = git(ws, "rev-parse", "HEAD:f").decode().strip()
    (ws / ".git/objects" / blob[:2] / blob[2:]).unlink()
    remote = {"url": str(ws.parent), "promisor": "true", "uploadpack": telltale.path}
    for key, value in remote.items():
        git(ws, "config", f"remote.origin.{key}", value)
    git(ws, "config", "protocol.file.allow", "always")
    refused(toolbox(sandbox="off"), "open_workspace", path=".", mode="worktree")
    assert not telltale.ran()
    subprocess.run(["git", "cat-file", "blob", blob], capture_output=True)
    assert telltale.ran()


def test_plain_files_that_look_like_a_git_folder_are_not_taken_for_a_repository(ws, new_git, toolbox):
    make_repo(ws, {"f": ""})
    git(ws, "config", "core.worktree", str(ws))
    (ws / ".git").rename(ws / "planted")
    text = refused(toolbox(), "open_workspace", path="planted", mode="worktree")
    assert "not in a git repository" in text or "safe.bareRepository" in text


def test_making_a_worktree_leaves_the_index_of_its_source_alone(ws, box):
    make_repo(ws, {"f": "1\n"})
    os.utime(ws / "f", (1, 1))
    index = (ws / ".git/index").read_bytes()
    open_in(box, mode="worktree")
    assert (ws / ".git/index").read_bytes() == index


def test_a_repository_cannot_switch_on_what_would_start_other_programs(ws, box):
    """No call of ours consults these today, so git is asked what each would be."""
    keys = "diff.autoRefreshIndex log.showSignature maintenance.auto submodule.recurse".split()
    rows = {**dict.fromkeys(keys, ("true", "false")), "gc.auto": ("1", "0"), "protocol.allow": ("always", "never")}
    git(ws, "init", "-q")
    for key, (theirs, ours) in rows.items():
        git(ws, "config", key, theirs)
        assert codex.Git(box.processes, str(ws)).line("config", "--get", key) == ours, key


@pytest.mark.parametrize("level", SANDBOX_LEVELS)
def test_a_worktree_is_apart_from_its_source_and_is_closed_only_when_nothing_would_be_lost(ws, confined, level):
    make_repo(ws, {"f": "first\n"})
    make_repo(ws, {"f": "second\n"})
    write_tree(ws, {"f": "uncommitted\n"})
    facts = open_in(confined(level), mode="worktree", baseRef="HEAD~1")
    root, there, box = Path(facts["root"]), {"workspaceId": facts["workspaceId"]}, confined(level)
    sha = git(ws, "rev-parse", "HEAD~1").decode().strip()
    assert (facts["mode"], facts["sourceRoot"]) == ("worktree", str(ws)) and re.fullmatch("ws-[0-9a-f]{8}", root.name)
    wanted = {"path": str(root), "baseRef": "HEAD~1", "baseSha": sha, "dirtySource": True, "detached": True}
    assert wanted.items() <= facts["worktree"].items() and open_in(box, root) == facts
    assert ok(box, "read", path="f", **there) == "first\n"
    ok(box, "write", path="new", content="work\n", **there)
    assert "uncommitted work, so it stays:\n?? new" in refused(box, "open_workspace", path=str(root), close=True)
    printed(box, "git add new && git commit -qm work", **there)
    assert "+work" in ok(box, "show_changes", **there) and not (ws / "new").exists()
    assert "git branch NAME" in refused(box, "open_workspace", path=str(root), close=True)
    printed(box, "git branch kept", **there)
    number = box.call("exec_command", {"cmd": "cat", "yieldTimeMs": 0, **there}).structured["sessionId"]
    assert "Processes are running" in refused(box, "open_workspace", path=str(root), close=True)
    type_into(box, "", number, kill=True, **there)
    ok(box, "open_workspace", path=str(root), close=True)
    assert not root.exists() and git(ws, "worktree", "list").count(b"\n") == 1
    assert git(ws, "show", "kept:new") == b"work\n" and (ws / "f").read_text() == "uncommitted\n"
    assert "Unknown workspaceId" in refused(box, "ls", **there)


def test_idle_worktrees_are_pruned_unless_they_hold_anything(ws, box):
    make_repo(ws, {".gitignore": "*.log\n"})
    trees = {name: open_in(box, mode="worktree") for name in ("idle", "used", "notes", "run.log")}
    for name, facts in trees.items():
        if name in ("notes", "run.log"):
            Path(facts["root"], name).touch()
        os.utime(Path(box.policy.state_dir, "workspaces", facts["workspaceId"]), (1, 1))
    ok(box, "ls", workspaceId=trees["used"]["workspaceId"])
    open_in(box, mode="worktree")
    assert [name for name, facts in trees.items() if not os.path.exists(facts["root"])] == ["idle"]


def test_each_reason_for_having_no_worktree_has_its_own_message(ws, toolbox, box):
    need(shutil.which("git"), "git")

    def attempt(box, **arguments):
        return refused(box, "open_workspace", **{"path": ".", "mode": "worktree", **arguments})

    assert "not an existing folder" in attempt(box, path="typo") and not (ws / "typo").exists()
    assert "not in a git repository" in attempt(box)
    git(ws, "init", "-q")
    assert "no commits yet" in attempt(box)
    make_repo(ws, {"sub/f": ""})
    assert all(f"baseRef '{ref}' is not" in attempt(box, baseRef=ref) for ref in ("nope", "--all", "HEAD:sub"))
    assert "outside allowed roots" in attempt(toolbox(root=[ws / "sub"]))
    assert "--access workspace_write" in attempt(toolbox(access="read_only"))
    assert "git, which is not installed" in attempt(toolbox(env={**os.environ, "PATH": str(ws)}))
    assert "not a managed worktree" in attempt(box, close=True)
    root = open_in(box, mode="worktree")["root"]
    assert "outside allowed roots" in refused(toolbox(root=[ws / "sub"]), "open_workspace", path=root)


@pytest.fixture
def new_git(monkeypatch):
    """A git that knows relative worktrees, with Git LFS."""
    monkeypatch.setenv("PATH", f"{peer('git/bin')}{os.pathsep}{os.environ['PATH']}")


def add_submodule(root, name, files):
    make_repo(source := root.parent / f"source-of-{name}", files)
    git(root, "-c", "protocol.file.allow=always", "submodule", "add", "-q", source, name)
    git(root, "commit", "-qm", "module")


def test_a_worktree_says_what_it_lacks_and_lfs_makes_nothing_dirty(ws, new_git, toolbox):
    git(ws, "init", "-q")
    git(ws, "lfs", "install", "--local")
    attributes = "*.bin filter=lfs -text\n*.key filter=crypt\n"
    make_repo(ws, {".gitattributes": attributes, "a b.bin": b"\0large", "a.key": "sealed", "plain": ""})
    add_submodule(ws, "module", {"f": ""})
    os.utime(ws / "a b.bin", (1, 1))
    box = toolbox()
    result = box.call("open_workspace", {"path": ".", "mode": "worktree"})
    facts, root = result.structured, Path(result.structured["root"])
    assert not facts["worktree"]["dirtySource"] and all(note in result.text for note in facts["notes"])
    assert [re.search(r": ([^:]*?)\.(?: `|$)", note)[1] for note in facts["notes"]] == ["module", "a b.bin", "a.key"]
    printed(box, "git lfs checkout", workspaceId=facts["workspaceId"])
    assert (root / "a b.bin").read_bytes() == b"\0large" and "LFS" not in ok(box, "open_workspace", path=str(root))
    write_tree(root, {"a b.bin": b"\0LARGE"})
    assert " M a b.bin" in refused(box, "open_workspace", path=str(root), close=True)
    write_tree(root, {"a b.bin": b"\0large"})
    ok(box, "open_workspace", path=str(root), close=True)
    (ws / "a b.bin").chmod(0o755)
    assert open_in(box, mode="worktree")["worktree"]["dirtySource"]


def test_a_worktree_is_made_where_git_is_set_to_relative_paths(ws, new_git, toolbox):
    make_repo(ws, {"f": ""})
    git(ws, "config", "worktree.useRelativePaths", "true")
    config, box = (ws / ".git/config").read_bytes(), toolbox()
    facts = open_in(box, mode="worktree")
    printed(box, "git commit -q --allow-empty -m work && git branch kept", workspaceId=facts["workspaceId"])
    ok(box, "open_workspace", path=facts["root"], close=True)
    assert (ws / ".git/config").read_bytes() == config


def test_a_repository_that_git_refuses_is_not_called_missing(ws, toolbox):
    make_repo(ws, {"f": ""})
    as_a_stranger = f'GIT_CONFIG_NOSYSTEM=1 GIT_TEST_ASSUME_DIFFERENT_OWNER=1 exec {shutil.which("git")} "$@"'
    write_tree(ws, {"../bin/git": f"#!/bin/sh\n{as_a_stranger}\n"})
    (ws / "../bin/git").chmod(0o755)
    box = toolbox(env={**os.environ, "PATH": f"{ws.parent}/bin{os.pathsep}{os.environ['PATH']}"})
    text = refused(box, "open_workspace", path=".", mode="worktree")
    assert "safe.directory" in text and "not in a git repository" not in text


@pytest.mark.parametrize("level", ["namespace", "landlock"])
def test_git_can_commit_in_a_submodule_that_is_the_root(ws, confined, level):
    make_repo(outer := ws.parent / "outer", {"f": ""})
    add_submodule(outer, "module", {"f": ""})
    box, own = confined(level, root=[outer / "module"]), outer / ".git/modules/module"
    printed(box, "echo new > f && git commit -qam work")
    assert git(outer / "module", "show", "HEAD:f") == b"new\n"
    facts = open_in(box, mode="worktree")
    printed(box, "git commit -q --allow-empty -m more", workspaceId=facts["workspaceId"])
    config = (own / "config").read_bytes()

    def try_to_write(path):
        box.call("bash", {"command": f"python3 -c \"open('{path}', 'a').write('#')\""})
        return path.exists() and path.read_bytes()

    assert try_to_write(own / "new") and not try_to_write(outer / ".git/new")
    assert level != "namespace" or (try_to_write(own / "config") == config and not try_to_write(own / "hooks/new"))
    write_tree(outer, {"module/.git": "gitdir: ../.git\n"})  # That one does not name this folder as its own.
    assert not try_to_write(outer / ".git/new")


def test_the_command_line_works_inside_a_managed_worktree(ws, box, toolbox):
    make_repo(ws, {"sub/f": "text"})
    root, other = (Path(open_in(box, mode="worktree")["root"]) for _ in range(2))
    for folder, path in (root, "sub/f"), (root / "sub", "f"):
        assert cli("exec", "cat", path, cwd=folder).stdout == cli("exec", "-C", folder, "cat", path).stdout == "text"
    assert cli("exec", "git", "commit", "--allow-empty", "-m", "work", cwd=root).returncode == 0
    inside = toolbox(root=[root])
    assert "outside allowed roots" in refused(inside, "open_workspace", path=str(other))
    assert ok(inside, "ls", workspaceId=open_in(inside, mode="worktree")["workspaceId"]) == "sub/"


# === Marks ===


def test_marks_of_the_first_release_still_count(ws, toolbox):
    make_repo(ws, {"f": "1\n", "gone": "g\n", ".gitignore": "*.log\n"})
    make_repo(ws / "nested", {"n": "1\n"})
    released("call", "open_workspace", '{"path": "."}')
    released("exec", "--", "echo 2 >> f")
    released("call", "show_changes")
    released("exec", "--", "echo 3 >> f; mv gone moved; echo x > a.log")
    released("call", "write", '{"path": "by-tool.log", "content": "1\\n"}')
    sh(box := toolbox(), "echo 4 >> f")
    text = ok(box, "show_changes", since="workspace_open", markReviewed=False)
    assert text.startswith("Changed 3 files (+4 -0).\nadd    by-tool.log (+1 -0)\nupdate f (+3 -0)\nmove   gone -> ")
    assert " 1\n 2\n+3\n+4\n" in ok(box, "show_changes") and ok(box, "show_changes").startswith("No changes")
    assert [line.split()[0] for line in story()] == ["edit", "command"]


# === Worktrees ===


def test_a_worktree_stays_while_any_command_or_agent_is_at_work_in_it(ws, toolbox, model):
    make_repo(ws, {"sub/f": ""})
    facts, other = open_in(box := toolbox(), mode="worktree"), toolbox()
    root, cancel = facts["root"], codex.Cancel()
    waiting = in_thread(box.call, "bash", {"command": "sleep 200", "workspaceId": facts["workspaceId"]}, cancel=cancel)
    until(lambda: working_in(root))
    assert "a command" in refused(other, "open_workspace", path=root, close=True)
    cancel.set()
    until(lambda: waiting() and not box.commands.slots)
    with codex.open_session(box, root):
        assert "an agent" in refused(other, "open_workspace", path=root, close=True)
    ok(other, "open_workspace", path=root, close=True)


def test_read_only_access_closes_no_worktree(ws, toolbox):
    make_repo(ws, {"f": ""})
    root = open_in(toolbox(), mode="worktree")["root"]
    assert "--access workspace_write" in refused(toolbox(access="read_only"), "open_workspace", path=root, close=True)
    assert Path(root, "f").exists()


@pytest.mark.parametrize("flag", ["--assume-unchanged", "--skip-worktree"])
def test_a_change_that_git_was_told_to_overlook_keeps_a_worktree(ws, box, flag):
    make_repo(ws, {"f": "1\n"})
    root = Path(open_in(box, mode="worktree")["root"])
    git(root, "update-index", flag, "f")
    (root / "f").write_text("work\n")
    assert " M f" in refused(box, "open_workspace", path=str(root), close=True)
    (root / "f").write_bytes(b"1\r\n")  # As git checks it out for Windows.
    ok(box, "open_workspace", path=str(root), close=True)


def test_a_commit_in_a_submodule_that_was_put_away_keeps_a_worktree(ws, box):
    make_repo(ws, {})
    add_submodule(ws, "module", {"f": "1\n"})
    root = Path(open_in(box, mode="worktree")["root"])
    git(root, "-c", "protocol.file.allow=always", "submodule", "update", "-q", "--init")
    git(root / "module", "commit", "-qm", "work", "--allow-empty")
    git(root, "checkout", "-qb", "topic")
    git(root, "commit", "-qam", "bump")
    git(root, "submodule", "deinit", "-q", "module")
    assert "submodule module has commits" in refused(box, "open_workspace", path=str(root), close=True)


def test_a_worktree_stays_while_its_submodule_holds_work(ws, box):
    make_repo(library := ws.with_name("library"), {"f": "1\n"})
    make_repo(ws, {})
    local = ("-c", "protocol.file.allow=always", "submodule")
    git(ws, *local, "add", "-q", str(library), "lib")
    make_repo(ws, {})
    facts = open_in(box, mode="worktree")
    root = Path(facts["root"])

    def stays(reason):
        os.utime(Path(box.policy.state_dir, "workspaces", facts["workspaceId"]), (1, 1))
        codex.prune_worktrees(box.processes, box.policy)
        assert reason in refused(box, "open_workspace", path=str(root), close=True)

    write_tree(root, {"lib/stray": ""})
    stays("submodule lib is not checked out but holds files")
    (root / "lib/stray").unlink()
    git(root, *local, "update", "-q", "--init")
    ok(box, "write", path="lib/f", content="work\n", workspaceId=facts["workspaceId"])
    stays("submodule lib has uncommitted work")
    git(root / "lib", "stash", "-q")
    stays("that no remote holds")
    git(root / "lib", "stash", "drop", "-q")
    ok(box, "open_workspace", path=str(root), close=True)
    assert not Path(box.policy.state_dir, "timelines", facts["workspaceId"]).exists()


def test_a_worktree_stays_while_it_holds_ignored_files_that_no_tool_rebuilds(ws, box):
    make_repo(ws, {".gitignore": "results/\nnode_modules/\n__pycache__/\n"})
    facts = open_in(box, mode="worktree")
    write_tree(root := Path(facts["root"]), dict.fromkeys(["results/run.csv", "node_modules/x", "__pycache__/m"], "1"))
    os.utime(Path(box.policy.state_dir, "workspaces", facts["workspaceId"]), (1, 1))
    codex.prune_worktrees(box.processes, box.policy)
    text = refused(box, "open_workspace", path=str(root), close=True)
    assert "results/run.csv" in text and "node_modules" not in text
    (root / "results/run.csv").unlink()
    ok(box, "open_workspace", path=str(root), close=True)
    assert not root.exists()


def test_a_closed_worktree_leaves_no_copy_of_its_files(ws, box):
    make_repo(ws, {"data": os.urandom(500_000)})
    open_in(box)
    used = disk_used(stores := store_of(box).parent)
    facts = open_in(box, mode="worktree")
    sh(box, "true", workspaceId=facts["workspaceId"])
    assert disk_used(stores) > used + 500_000
    ok(box, "open_workspace", path=facts["root"], close=True)
    assert disk_used(stores) < used + 50_000


# === Browsing ===


SHORTENED_LINE = r" \[This line is shortened\. Use offset=(\d+) and column=(\d+) for the rest\.\]"


def rest_of_line(box, path, offset, column):
    text = ok(box, "read", path=path, offset=offset, column=column, limit=1)
    more = re.search(r"and column=(\d+) to continue.\]\Z", text)
    return text.partition("\n")[0] + (rest_of_line(box, path, offset, more[1]) if more else "")


def every_page(box, tool, **arguments):
    """Follow a tool's own advice on how to go on. Gives each page without that note."""
    pages = []
    while True:
        text = ok(box, tool, **arguments)
        note = re.search(r"\n\n\[[^\n]*Use offset=(\d+)(?: and column=(\d+))? to continue.\]\Z", text)
        assert len(text) < 36_000
        page = text[: note.start()] + "\n" * (not note[2]) if note else text
        pages.append(re.sub(SHORTENED_LINE, lambda cut: rest_of_line(box, arguments["path"], *cut.groups()), page))
        if not note:
            return pages
        arguments.update(offset=int(note[1]), column=note[2])


def test_read_shows_text_in_any_encoding_and_names_what_is_not_text(ws, box):
    os.mkfifo(ws / "pipe")
    rows = [
        (b"a\nb\n", {}, "a\nb\n"),
        (b"a\r\nb", {"lineNumbers": True}, "     1\ta\n     2\tb"),
        (b"", {}, "(empty file)"),
        (b"\n", {}, "\n"),
        (b"a\nb\nc\n", {"offset": 2, "limit": 1}, "b\n\n[1 more lines in file. Use offset=3 to continue.]"),
        (b"a\nb\nc\n", {"offset": 3, "limit": 1}, "c\n"),
        (b"a\nb\n", {"offset": 3}, "Error: Offset 3 is beyond end of file (2 lines total)"),
        (b"a\nb", {"offset": 9}, "Error: Offset 9 is beyond end of file (2 lines total)"),
        (b"abc", {"column": 3}, "c"),
        (b"abc", {"column": 9}, "Error: Column 9 is beyond the end of line 1."),
        (b"abc", {"column": 4}, "Error: Column 4 is beyond the end of line 1."),
        ("a\néé".encode(), {"offset": 2, "column": 5}, "Error: Column 5 is beyond the end of line 2."),
        (b"", {"column": 9}, "(empty file)"),
        (b"x\n" * 5000, {}, "x\n" * 2000 + "\n[Showing lines 1-2000 of 5000. Use offset=2001 to continue.]"),
        ("a\x0cb\u2028c\n".encode(), {"lineNumbers": True}, "     1\ta\x0cb\u2028c\n"),
        *(("café\r\n".encode(codec), {}, "café\n") for codec in ("utf-8", "utf-8-sig", "utf-16")),
        ("café\r\n".encode("latin-1"), {}, f"café\n\n{codex.encoding_note('this file')}"),
        ("\ufeffcafé\n".encode("utf-16-be"), {}, "café\n"),
        (b"\x7fELF\0\0", {}, "..f is a binary file of 6 bytes. Use a command such as file or od on it."),
        (b"", {"path": "pipe"}, "Error: pipe is a pipe, socket or device, not a file."),
        (b"", {"path": "."}, "Error: . is a folder. Use ls."),
        (b"", {"path": "src/..f"}, "Error: File src/..f does not exist. There is ..f."),
        (b"x", {"path": str(ws / "..f")}, "x"),
    ]
    for content, arguments, expected in rows:
        write_tree(ws, {"..f": content})
        assert box.call("read", {"path": "..f", **arguments}).text == expected, (content[:20], arguments)


def test_following_reads_own_advice_gives_the_whole_file(ws, box):
    rng, size = random.Random(8), codex.PAGE_BYTES
    lengths = [0, 0, 1, 80, 9000, *range(size - 12, size + 2), 65535, 65536, 2 * (size - 10), 150_000]
    for _ in range(60):
        lines = ((rng.choice(["abc", "é日😀"]) * 50_000)[: rng.choice(lengths)] for _ in range(rng.randint(1, 6)))
        text = "x\n" * rng.choice([1, 2500]) + "\n".join(lines) + rng.choice(["", "\n"])
        write_tree(ws, {"f": text})
        same = "".join(every_page(box, "read", path="f")).rstrip("\n") == text.rstrip("\n")
        assert same, [len(line) for line in text.split("\n") if line != "x"]


def test_an_image_is_sent_as_an_image_block(ws, serve):
    image = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
    write_tree(ws, {"small.dat": image, "large.png": image + bytes(5 << 20)})
    note, block = (server := serve()).call("read", path="small.dat")["content"]
    assert note["text"] == "Read image file [image/png]"
    assert block == {"type": "image", "mimeType": "image/png", "data": base64.b64encode(image).decode()}
    assert "5242896 bytes, over the 4.5 MiB limit" in text_of_call(server, "read", path="large.png")


def test_browsing_follows_no_link_out_and_shows_nothing_hidden(ws, toolbox):
    make_repo(ws, {"in/f": "needle", "private/f": "needle"})
    write_tree(ws, {"../out/f": "needle", ".git/f": "needle"})
    for name, target in {"folder": "../out", "file": "../out/f", "loop": ".", "near": "in/f", "spy": "private"}.items():
        (ws / name).symlink_to(target)
    os.mkfifo(ws / "pipe")
    box = toolbox(hide=["private"])
    assert ok(box, "grep", pattern="needle") == "in/f:1: needle" and ok(box, "glob", pattern="f") == "in/f"
    assert ok(box, "read", path="near") == "needle" and "private" not in ok(box, "ls")
    for path in "folder", "folder/f", "file", "..", str(ws.parent / "out"), "~", "private", "private/f", "spy/f":
        for tool in "read", "ls", "glob", "grep":
            assert re.search("outside workspace|hidden from tools", refused(box, tool, path=path, pattern="e")), path
    assert "needle" not in box.call("grep", {"pattern": "e", "path": "fold*/*"}).text
    assert "pipe" in refused(box, "grep", pattern="e", path="pipe")


def test_ls_and_glob_list_what_they_promise(ws, box):
    write_tree(ws, dict.fromkeys(["B.py", "a.ts", ".dot", "src/c.py", "src/ui/d.tsx", "lib/src/e.py", "[id]/p.js"], ""))
    assert ok(box, "ls") == ".dot\n[id]/\na.ts\nB.py\nlib/\nsrc/"
    rows = [
        ("*.py", "", "B.py lib/src/e.py src/c.py"),
        ("**/*.py", "src", "src/c.py"),
        ("src/*.py", "", "lib/src/e.py src/c.py"),
        ("./src/*.py", "", "src/c.py"),
        (f"{ws}/*.py", "", "B.py"),
        ("*.{ts,tsx}", "", "a.ts src/ui/d.tsx"),
        ("./src/**", "", "src/c.py src/ui/d.tsx"),
        ("ui/?.ts[wx]", "src", "src/ui/d.tsx"),
        (r"\[id\]/*", "", "[id]/p.js"),
        ("*", "[id]", "[id]/p.js"),
        (".*", "", ".dot"),
        ("*.rs", "", "No files found matching pattern"),
    ]
    for pattern, path, expected in rows:
        assert ok(box, "glob", pattern=pattern, path=path).replace("\n", " ") == expected, pattern


def test_long_lists_come_in_pages_that_join_up(ws, box):
    names = [f"{number:04}" for number in range(1200)]
    write_tree(ws, dict.fromkeys(names, "hit\n"))
    for tool, pattern, count in ("ls", "", 3), ("glob", "*", 2), ("grep", "hit", 12), ("grep", "h.t", 12):
        pages = every_page(box, tool, pattern=pattern)
        assert len(pages) == count and [line[:4] for line in "".join(pages).split("\n")] == names


def test_every_input_of_grep_works(ws, box):
    files = {"a.py": "one\nTwo (2)\nthree\nfour\nfive\ntwo\n", "src/b.txt": "two[0]\r\n", "blob": b"two\0"}
    write_tree(ws, {**files, "wide": "café\n".encode("utf-16"), "old": "café\n".encode("latin-1")})
    write_tree(ws, {"long": "x" * 5000 + "pin" + "x" * 5000})
    rows = [
        (
            {"pattern": "two"},
            "a.py:6: two\nsrc/b.txt:1: two[0]\n[Not searched, being binary: blob. Run grep -a as a command.]",
        ),
        ({"pattern": "two", "include": "*.{py,rs}", "ignoreCase": True}, "a.py:2: Two (2)\na.py:6: two"),
        ({"pattern": "(?i)^two "}, "a.py:2: Two (2)"),
        ({"pattern": "(2", "literal": True}, "a.py:2: Two (2)"),
        *(({"pattern": "two", "path": path}, "src/b.txt:1: two[0]") for path in ("src", "src/b.txt", "s*/*.txt")),
        ({"pattern": r"\]$"}, "src/b.txt:1: two[0]"),
        ({"pattern": "o[[]"}, "src/b.txt:1: two[0]"),
        ({"pattern": "CAFÉ", "ignoreCase": True}, f"old:1: café\nwide:1: café\n{codex.encoding_note('old')}"),
        (
            {"pattern": "one|five", "context": 1},
            "a.py:1: one\na.py-2- Two (2)\n--\na.py-4- four\na.py:5: five\na.py-6- two",
        ),
        ({"pattern": "pin"}, f"long:1: {'x' * 100}pin{'x' * 397} [characters 4901-5400 of 10003; use read]"),
        ({"pattern": "absent"}, "No matches found"),
    ]
    for arguments, expected in rows:
        assert ok(box, "grep", **arguments) == expected, arguments
    assert "set literal to true" in refused(box, "grep", pattern="(2")
    assert "not an existing folder" in refused(box, "grep", pattern="two", path="typo")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
def test_grep_names_a_file_whose_characters_are_too_wide_for_it(ws, box, encoding):
    plant(ws, {"wide": "a needle in it\n".encode(encoding)})
    assert "unmarked UTF-16: wide. Give its encoding." in ok(box, "grep", pattern="needle")
    assert ok(box, "grep", pattern="needle", encoding=encoding) == "wide:1: a needle in it"


def test_a_heading_right_below_front_matter_is_in_the_outline(ws, box):
    plant(ws, {"a.md": "---\nkey: 1\n---\nTitle\n=====\ntext\n"})
    assert "Title" in ok(box, "read", path="a.md", outline=True)


def test_grep_agrees_with_gnu_grep(ws, box):
    need(b"GNU" in subprocess.run(["grep", "--version"], capture_output=True).stdout, "GNU grep")
    rng, names = random.Random(9), ["a", "b", "d/c"]
    for name in names:
        lines = ("".join(rng.choices("aabbcAB1 .(|", k=rng.randint(0, 8))) for _ in range(40))
        write_tree(ws, {name: "\n".join(lines) + rng.choice(["", "\n"])})
    atoms = [*"aaabbbcA1 .", r"\.", r"\(", r"\|", "[ab]", "[^a]", "[(|]", "[[:upper:]]", r"\w", "(a|bc)", "(a(b|c))"]

    def branch():
        body = "".join(rng.choice(atoms) + rng.choice([*[""] * 8, *"*+?", "{2}", "{0,1}"]) for _ in range(3))
        return rng.choice(["", "", "^"]) + body + rng.choice(["", "", "$"])

    for _ in range(100):
        literal, fold, context = rng.random() < 0.3, rng.random() < 0.3, rng.choice([0, 0, 1, 3])
        pattern = (
            "".join(rng.choices("abA.(|", k=2)) if literal else "|".join(branch() for _ in range(rng.choice([1, 1, 2])))
        )
        flags = ["-nF" if literal else "-nE", *["-i"] * fold, *[f"-C{context}"] * bool(context)]
        theirs = subprocess.run(["grep", *flags, "-e", pattern, *names], capture_output=True, text=True).stdout
        expected = re.sub(r"(?m)^[\w/]+[:-]\d+[:-]", r"\g<0> ", theirs).removesuffix("\n") or "No matches found"
        ours = ok(box, "grep", pattern=pattern, literal=literal, ignoreCase=fold, context=context, limit=2000)
        assert ours.partition("\n[Alternatives")[0] == expected, (pattern, flags)


def test_a_pathological_regex_is_stopped_and_stalls_nothing_else(ws, serve):
    write_tree(ws, {"f": "a" * 60 + "!\n"})
    server = serve(program=program_after(f"{IMPORT}; codex.Walk.__init__.__defaults__ = (2,)"))
    slow = server.send("tools/call", {"name": "grep", "arguments": {"pattern": "(a+)+$"}})
    until(lambda: children(server.process.pid))
    assert text_of_call(server, "ls") == "f"
    answer = server.receive()
    assert answer["id"] == slow and "Avoid nested repetition" in answer["result"]["content"][0]["text"]
    assert text_of_call(server, "grep", pattern="a+!$").startswith("f:1: ")


def test_huge_files_and_trees_are_bounded_and_say_so(ws, box, monkeypatch):
    write_tree(ws, {"huge": "first\n" * 2000, "a/b/AGENTS.md": "first"})
    os.truncate(ws / "huge", 1 << 36)
    assert ok(box, "read", path="huge", limit=1) == "first\n\n[Showing lines 1-1 of many. Use offset=2 to continue.]"
    assert ok(box, "grep", pattern="first").startswith(
        "a/b/AGENTS.md:1: first\n[Not searched, being over 32 MiB: huge."
    )
    late = codex.Walk(box.workspace(), box.settings, codex.Cancel(), secs=-1)
    assert list(late.entries("")) == [] and late.partial
    monkeypatch.setattr(codex, "MAX_WALK_ENTRIES", 2)
    assert all("stopped early" in ok(box, tool, pattern="AGENTS.md") for tool in ("glob", "grep"))
    assert "is partial" in ok(box, "open_workspace", path=".")
    (ws / "huge").unlink()


def test_braces_give_every_alternative_or_a_refusal(box, ws):
    write_tree(ws, {"f200.txt": ""})
    assert ok(box, "glob", pattern="f{" + ",".join(map(str, range(256))) + "}.txt") == "f200.txt"
    assert "256 alternatives" in refused(box, "glob", pattern="{a,b}" * 9)
    assert "1000 characters" in refused(box, "glob", pattern="a" * 1001)


def test_an_empty_search_points_out_a_likely_slip(box, ws):
    write_tree(ws, {"a.py": "one\n"})
    assert "without the backslash" in ok(box, "grep", pattern=r"one\|two")
    assert "*.{py,md}" in ok(box, "grep", pattern="one", include="*.py,*.md")


# === Searching ===


@pytest.mark.parametrize("folder", ["[id]", "[...slug]", "[[...slug]]", "(group)", "{a,b}", "{{name}}", "a b"])
def test_a_glob_finds_a_folder_with_signs_in_its_name(ws, box, folder):
    write_tree(ws, {f"app/{folder}/page.ts": "x", "app/other/page.ts": "x"})
    for pattern in f"app/{folder}/**", f"{folder}/*.[jt]s", f"app/{folder}/":
        assert ok(box, "glob", pattern=pattern) == f"app/{folder}/page.ts"
        for where in {"include": pattern}, {"path": pattern}:
            assert ok(box, "grep", pattern="x", **where) == f"app/{folder}/page.ts:1: x"


def test_what_is_ignored_is_found_by_its_name_or_said_to_be_skipped(ws, box):
    make_repo(ws, {"dist/kept.js": "", "src/a.js": ""})
    write_tree(ws, {".gitignore": "dist/\nnode_modules/\n.env\n*.log\n"})
    write_tree(ws, dict.fromkeys(["dist/out.js", "web/node_modules/p/index.js", ".env", "a.log"], "needle"))
    rows = {
        "dist/out.js": "dist/out.js",
        f"{ws}/dist/o*": "dist/out.js",
        "**/node_modules/p/**": "web/node_modules/p/index.js",
        "web/node_modules/*/index.js": "web/node_modules/p/index.js",
        ".env": ".env",
    }
    for pattern, path in rows.items():
        assert ok(box, "glob", pattern=pattern) == path
        assert ok(box, "grep", pattern="needle", include=pattern) == f"{path}:1: needle"
    assert ok(box, "grep", pattern="needle", path="dist") == "dist/out.js:1: needle"
    note = "[Skipped as ignored by git: {}. Give one as path, or set includeIgnored.]"
    skipped = note.format(".env, a.log, dist/out.js, web/node_modules/")
    assert ok(box, "grep", pattern="needle") == f"No matches found\n{skipped}"
    assert ok(box, "glob", pattern="*.log !web") == "No files found matching pattern\n" + note.format("a.log")
    assert ok(box, "glob", pattern="*.log", includeIgnored=True) == "a.log"
    assert len(ok(box, "grep", pattern="needle", includeIgnored=True).split("\n")) == 4


def test_a_link_is_followed_by_its_name_or_said_to_be_skipped(ws, toolbox):
    write_tree(ws, {"lib/a.py": "needle", "app/b.py": "other", "private/c.py": "needle", "../out/d.py": "far"})
    for name, target in {"shared": "../lib", "loop": ".", "spy": "..", "away": "../../out"}.items():
        (ws / "app" / name).symlink_to(target)
    box = toolbox(hide=["private"])
    assert ok(box, "grep", pattern="needle") == "lib/a.py:1: needle"
    assert ok(box, "glob", pattern="app/shared/*.py").split("\n")[0] == "app/shared/a.py"
    assert ok(box, "grep", pattern="needle", include="shared/**").split("\n")[0] == "app/shared/a.py:1: needle"
    inside = "[Links not followed: app/shared, app/spy. Give one as path to search it.]"
    assert ok(box, "grep", pattern="other", path="app") == f"app/b.py:1: other\n{inside}"
    assert "app/shared" in ok(box, "glob", pattern="app/*/a.py")
    assert "out of the workspace: app/away. A command can" in ok(box, "grep", pattern="far")
    assert ok(box, "glob", pattern="away/*").startswith("No files found")
    assert ok(box, "glob", pattern="loop/**/b.py").count("b.py") == 1
    assert "hidden from tools: 1 path." in ok(box, "glob", pattern="c.py")
    everything = ok(box, "glob", pattern="{loop,spy}/**")
    assert "app/loop/b.py" in everything and "app/spy/lib/a.py" in everything and "private" not in everything


def test_a_search_names_what_it_could_not_read(ws, box, monkeypatch):
    write_tree(ws, {"a": "x", "locked": "x", "shut/f": "x", "blob": b"only\0"})
    assert "being binary: blob. Run grep -a" in ok(box, "grep", pattern="only")
    real_open = os.open

    def open_unless_locked(path, *args, **options):  # Permissions would not stop root.
        if path in ("locked", "shut"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return real_open(path, *args, **options)

    with monkeypatch.context() as patched:
        patched.setattr(os, "open", open_unless_locked)
        found = ok(box, "grep", pattern="x")
    assert found == "a:1: x\n[Not searched, since they could not be read: locked, shut/.]"


@pytest.mark.parametrize("arguments", [{"pattern": "def f"}, {"pattern": "f()", "literal": True}])
def test_multiline_with_plain_text_gives_only_its_lines(ws, box, arguments):
    write_tree(ws, {"f": "a\ndef f():\nb\n"})
    assert ok(box, "grep", multiline=True, **arguments) == "f:2: def f():"


@pytest.mark.parametrize(
    "arguments, hint",
    [
        ({"include": "src"}, "Only folders match: src. For the files in one, add /**"),
        ({"include": "*.rs"}, "No file was searched, since none fits *.rs"),
        ({"include": "*.py *.md"}, "*.{py,md}"),
        ({"include": "src\\a.py"}, "not with a backslash"),
        ({"include": "../*.py"}, "reaches only what is under"),
        ({"pattern": r"\<one\>"}, r"\b here"),
        ({"pattern": r"one[\s\S]*two"}, "Set multiline"),
    ],
)
def test_an_empty_search_says_why_it_may_be_empty(ws, box, arguments, hint):
    write_tree(ws, {"src/a.py": "one\ntwo\n"})
    assert hint in ok(box, "grep", **{"pattern": "one", **arguments})


def test_grep_lists_files_counts_and_leaves_out(ws, box):
    write_tree(ws, {"a.py": "x\nx x\n", "a.md": "x", "test_a.py": "x", "tests/b.py": "x", "none.py": ""})
    for pattern in "x", "[x]":
        assert ok(box, "grep", pattern=pattern, output="files_with_matches").startswith("a.md\na.py\n")
        assert ok(box, "grep", pattern=pattern, output="count") == "a.md:1\na.py:2\ntest_a.py:1\ntests/b.py:1"
        pages = every_page(box, "grep", pattern=pattern, output="files", limit=3)
        assert pages == ["a.md\na.py\ntest_a.py\n", "tests/b.py"]
    rows = {
        "!*.py": "a.md",
        "!tests": "a.md a.py test_a.py",
        "*.py !test_* !tests/": "a.py",
        "!tests/**,*.{py,md}, !a.*": "test_a.py",
        "{*.py,!test*}": "a.py",
    }
    for include, expected in rows.items():
        assert ok(box, "grep", pattern="x", include=include, output="files").split("\n") == expected.split()


def test_a_pattern_that_needs_a_cr_is_told_that_line_ends_are_alike(ws, box):
    write_tree(ws, {"dos": "a\r\nb\r\n", "unix": "a\nb\n"})
    nothing = ["No matches found"]
    for pattern, found in [(r"a\r\nb", ["dos", "unix"]), (r"\r$", nothing), (r"\x0D", nothing)]:
        *rows, note = ok(box, "grep", pattern=pattern, output="files").splitlines()
        assert rows == found and note.startswith("[LF and CRLF are searched alike.")
    assert printed(box, note.partition("run: ")[2].rstrip("]")) == "./dos\n"
    assert "CR" not in ok(box, "grep", pattern=r"\\r")
    for pattern in (r"a\r?\nb", r"^[^\r\n]$", r"^[^\n\r]$"):
        assert ok(box, "grep", pattern=pattern, output="files") == "dos\nunix"


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_pattern_can_span_lines(ws, box, line_end):
    write_tree(ws, {"f": "call(\n  a,\n)\ncall(b)\nend".replace("\n", line_end), "long": "top\n" + "x\n" * 99})
    first_two, all_three = "f:1: call(\nf:2:   a,", "f:1: call(\nf:2:   a,\nf:3: )"
    rows = [
        ({"pattern": r"call\(.*?\)", "multiline": True}, f"{all_three}\nf:4: call(b)"),
        ({"pattern": r"CALL\(\s+a", "multiline": True, "ignoreCase": True, "context": 1}, f"{first_two}\nf-3- )"),
        ({"pattern": r"\(\n.*,$"}, first_two),
        ({"pattern": r"\(\r?\n +a"}, first_two),
        ({"pattern": "call(\n  a", "literal": True}, first_two),
        ({"pattern": r"^end\n"}, "f:5: end"),
        ({"pattern": r"call[^\n]\s*a"}, "No matches found"),
        ({"pattern": r"call\([^)]*\)", "multiline": True, "output": "count"}, "f:2"),
    ]
    for arguments, expected in rows:
        assert ok(box, "grep", **arguments) == expected, arguments
    cut = ok(box, "grep", pattern="top.*", multiline=True)
    assert cut.endswith("long:40: x\n[The match goes on to line 100; use read.]")


def test_a_long_line_shows_the_part_that_a_regex_matched(ws, box):
    write_tree(ws, {"f": "pin " + "x" * 5000 + " pin7 " + "x" * 50})
    for arguments in {"pattern": r"pin\d"}, {"pattern": r"\w+7"}, {"pattern": r"\w+7", "multiline": True}:
        shown = f"f:1: {'x' * 99} pin7 {'x' * 50} [characters 4906-5060 of 5060; use read]"
        assert ok(box, "grep", **arguments) == shown


SHOP = """import tax

# Sold goods.
@register
class Cart:
    def total(self):
        return tax.add(1)

    # Why it is cached.
    @cached
    def price(self):
        return tax.add(2) + tax.add(
            3)


def total(): return tax.add(4)
"""


def test_grep_names_the_definitions_around_the_matches_of_a_page(ws, box):
    write_tree(ws, {"shop.py": SHOP, "z.go": "func (c *Cart) Sum() {\n\ttax()\n}\n", "notes.txt": "tax"})
    lines = ok(box, "grep", pattern="tax").split("\n")
    assert all(re.match(r"[\w.]+:\d+: ", line) for line in lines[:-2])
    assert lines[-2:] == [
        "[shop.py: 7 in Cart.total (6-7); 12 in Cart.price (11-13); 16 in total (16-16)]",
        "[z.go: 2 in Cart.Sum (1-3)]",
    ]
    page = every_page(box, "grep", pattern="tax", offset=3, limit=1)[0]
    assert page == "shop.py:7:         return tax.add(1)\n[shop.py: 7 in Cart.total (6-7)]\n"


def test_names_that_do_not_fit_the_page_are_said_to_be_missing(ws, box):
    write_tree(ws, {f"{number}.py": f"def {'f' * 250}():\n    hit\n" for number in range(200)})
    text = ok(box, "grep", pattern="hit", limit=2000)
    assert len(text) < 36_000 and text.count(":2:") == 200 and text.endswith("are not named. Ask for fewer matches.]")
    write_tree(ws, {"big.c": "int f() { hit; }\n" + " " * codex.MAX_NAMED_CHARS})
    assert "too large for its definitions to be named" in ok(box, "grep", pattern="hit", path="big.c")


def test_searches_pass_over_what_a_tool_rebuilds_and_say_so(ws, box):
    rebuilt = {".venv/pyvenv.cfg": "", ".venv/lib/a.py": "needle\nrare\n", "web/node_modules/b.js": "needle\n"}
    write_tree(ws, {"own.py": "needle\n", **rebuilt})
    found = ok(box, "grep", pattern="needle")
    assert found.startswith("own.py:1: needle\n") and "a.py" not in found and "node_modules/" in found
    assert ".venv/" in ok(box, "grep", pattern="rare") and "a.py:2" in ok(box, "grep", pattern="rare", path=".venv")
    assert ok(box, "grep", pattern="needle", includeIgnored=True).count(": needle") == 3


def test_a_large_file_is_searched_when_it_is_named(ws, box):
    write_tree(ws, {"big.log": ("x" * 1023 + "\n") * 34 * 1024 + "needle\n"})
    assert ok(box, "grep", pattern="ne+dle", path="big.log") == f"big.log:{34 * 1024 + 1}: needle"


# === Reading by definition ===


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_read_gives_an_outline_or_one_definition(ws, box, encoding):
    write_tree(ws, {"shop.py": SHOP.replace("\n", "\r\n").encode(encoding)})
    cart = "5-13 class Cart\n 6-7 def total(self)\n 11-13 def price(self)"
    price = "[Cart.price: lines 9-13 of shop.py]\n" + "\n".join(SHOP.split("\n")[8:13])
    several = "[2 definitions fit total. Give a fuller name, or a line of one as offset.]"
    rows = [
        ({"outline": True}, f"{cart}\n16-16 def total()"),
        ({"outline": True, "symbol": "Cart"}, cart),
        *(({"symbol": name}, price) for name in ("Cart.price", "price", "Cart::price", "Cart#price", "price()")),
        ({"symbol": "total"}, f"{several}\n6-7 Cart.total: def total(self)\n16-16 total: def total()"),
        ({"symbol": "total", "offset": 16}, "[total: lines 16-16 of shop.py]\ndef total(): return tax.add(4)"),
    ]
    for arguments, expected in rows:
        assert ok(box, "read", path="shop.py", **arguments) == expected, arguments
    assert "\n     3\t# Sold goods.\n" in ok(box, "read", path="shop.py", symbol="Cart", lineNumbers=True)
    assert "shown from line 7; offset 6 shows its start]" in ok(box, "read", path="shop.py", symbol="total", offset=7)
    assert "named prize. There is Cart.price." in refused(box, "read", path="shop.py", symbol="prize")


@pytest.mark.parametrize(
    "name, text, symbol, lines",
    [
        ("a.java", "int a; // Not this.\n/** Doc.\n\n */\n@A\nclass B {\n  B() {}\n}\n", "B", "2-8"),
        ("a.rs", "// Not this.\n\n/// Doc.\n#[test]\nfn f() {}\n", "f", "3-5"),
        ("a.c", "int a; /* Not\n this. */\ntypedef struct tag {\n} name;\n", "tag", "3-4"),
        ("a.go", "// Doc.\nfunc (s *S) F() {}\nfunc F() {}\n", "(*S).F", "1-2"),
        ("a.ts", "@A()\n@B\nexport class C {}\n", "C", "1-3"),
        ("a.sh", "#!/bin/sh\n# Doc.\nf() { :; }\n", "f", "2-3"),
        ("a.md", "# A\n## Set-up (v1.2)\ntext\n## B\n", "## Set-up (v1.2)", "2-3"),
    ],
)
def test_a_definition_comes_with_its_decorators_and_its_comment(ws, box, name, text, symbol, lines):
    write_tree(ws, {name: text})
    assert ok(box, "read", path=name, symbol=symbol).split("\n")[0].endswith(f": lines {lines} of {name}]")


def test_long_outlines_and_definitions_come_in_pages_and_a_cut_read_mentions_them(ws, box):
    methods = "".join(f"    def f{number}(self): pass\n" for number in range(3000))
    write_tree(ws, {"a.py": f"import b\nclass A:\n{methods}x = 1\n", "a.txt": methods})
    rows = "".join(every_page(box, "read", path="a.py", outline=True)).split("\n")
    assert rows == ["2-3002 class A", *(f" {n + 3}-{n + 3} def f{n}(self)" for n in range(3000))]
    pages = [page.partition("\n")[2] for page in every_page(box, "read", path="a.py", symbol="A")]
    assert len(pages) > 1 and "".join(pages) + "\n" == f"class A:\n{methods}"
    for arguments in {}, {"limit": 10}:
        assert re.search("outline.*symbol.* to continue.]$", ok(box, "read", path="a.py", **arguments))
    assert "outline" not in ok(box, "read", path="a.txt")


def test_an_outline_says_what_it_cannot_do(ws, box):
    write_tree(ws, {"a.lua": "function f() end", "empty.py": "", "bad.py": "def f(:\n", "big.c": ""})
    os.truncate(ws / "big.c", codex.MAX_OUTLINE_CHARS + 1)
    for arguments in {"outline": True}, {"symbol": "f"}:
        assert "No outline for the language of a.lua" in refused(box, "read", path="a.lua", **arguments)
        assert "cannot parse it at line 1" in ok(box, "read", path="bad.py", **arguments)
        assert "too large to outline" in refused(box, "read", path="big.c", **arguments)
        assert "outside workspace" in refused(box, "read", path="..", **arguments)
    assert ok(box, "read", path="empty.py", outline=True) == "No functions or types were found in empty.py."


def test_a_folder_gives_top_level_names_and_the_places_of_a_symbol(ws, box):
    files = {"shop.py": SHOP, "sub/a.cpp": "namespace n { struct S { int total(); }; }", "run": "#!/bin/sh\nf() { :; }"}
    write_tree(ws / "src", {**files, "a.png": "", "out/b.py": "", ".gitignore": "out"})
    note = "[No outline for the language of src/.gitignore, src/a.png.]"
    rows = ["src/run: f", "src/shop.py: Cart, total", "src/sub/a.cpp: n, S"]
    assert ok(box, "read", path="src", outline=True).split("\n") == [*rows, note]
    pages = every_page(box, "read", path="src", outline=True, limit=1)
    assert [page.split("\n")[0] for page in pages] == rows
    assert ok(box, "read", path=".", symbol="S.total") == f"src/sub/a.cpp:1-1 n.S.total: int total()\n{note}"
    assert "ignored by git: src/out/" in ok(box, "read", path=".", symbol="absent")
    write_tree(ws, {"many/a.py": "".join(f"def f{number}(): pass\n" for number in range(45))})
    assert ok(box, "read", path="many", outline=True).endswith(", f39 and 5 more")


def test_a_negative_offset_counts_from_the_end(ws, box):
    for data in b"a\nb\nc\n", "a\r\nb\r\nc\r\n".encode("utf-16"):
        write_tree(ws, {"f": data})
        assert (
            ok(box, "read", path="f", offset=-2)
            == "[offset=-2 counts from the end: this starts at line 2 of 3.]\nb\nc\n"
        )
        assert ok(box, "read", path="f", offset=-9).endswith("line 1 of 3.]\na\nb\nc\n")


def test_a_file_outside_the_workspace_is_refused_with_a_way_to_see_it(ws, toolbox):
    write_tree(ws.parent, {"site/my lib.py": "source", "secret/key": "x"})
    box = toolbox(hide=["../secret"])
    advice = refused(box, "read", path="../site/my lib.py").rpartition("A command can print it: ")[2]
    assert ok(box, "bash", command=advice).startswith("source")
    assert "A command can" not in refused(box, "read", path="../secret/key")
    assert "A command can" not in refused(toolbox(tools="read"), "read", path="../site/my lib.py")


# === Instructions and skills ===


def test_root_instructions_are_loaded_and_nested_ones_listed(ws, home, box):
    write_tree(home, {".codex/AGENTS.md": "Mine.\n"})
    write_tree(ws, {"AGENTS.md": "\ufeffOurs é.\r\n", ".gitignore": ".venv\n*.md\n", "../AGENTS.md": "A parent's."})
    nested = ["CLAUDE.md", "a/b/CLAUDE.MD", "a/AGENTS.md", "a/build/AGENTS.md"]
    write_tree(ws, {"build/AGENTS.md": "A copy."})
    write_tree(ws, dict.fromkeys([*nested, ".venv/AGENTS.md", "node_modules/x/AGENTS.md", "a/NOT-AGENTS.md"], "Other."))
    facts, text = open_in(box), ok(box, "open_workspace", path=".")
    own = str(home / ".codex/AGENTS.md")
    assert facts["agentsFiles"] == [{"path": own, "content": "Mine.\n"}, {"path": "AGENTS.md", "content": "Ours é.\n"}]
    assert facts["availableAgentsFiles"] == [{"path": path} for path in sorted(nested)]
    assert all(part in text for part in ("Mine.", "Ours é.", *nested)) and ok(box, "read", path=own) == "Mine.\n"


@pytest.mark.parametrize("own, ours, nested", [(1300, 1300, 0), (1, 1300, 0), (1300, 1, 0), (1300, 1300, 400)])
def test_open_workspace_fits_one_page_and_says_where_the_rest_is(ws, home, box, own, ours, nested):
    write_tree(home, {".codex/AGENTS.md": "One of my own rules.\n" * own})
    write_tree(ws, {"AGENTS.md": "One of our own rules.\n" * ours})
    write_tree(ws, {f"{'d' * 200}{number}/AGENTS.md": "Nested." for number in range(nested)})
    result = box.call("open_workspace", {"path": "."})
    assert len(result.text) <= codex.PAGE_BYTES and result.structured["workspaceId"] in result.text
    shown = [file["content"] for file in result.structured["agentsFiles"]]
    assert len(shown) == 2 and all(text.startswith("One of") and text in result.text for text in shown)
    assert ["read the file" in text for text in shown] == [own + ours > 2000] * 2


def test_a_repositorys_instructions_and_skills_cannot_lead_out_of_it(ws, box):
    write_tree(ws.parent, {"out/SKILL.md": "---\ndescription: secret\n---\n", "ws/CLAUDE.md": "Fallback."})
    (ws / ".agents/skills").mkdir(parents=True)
    (ws / "AGENTS.md").symlink_to(ws.parent / "out/SKILL.md")
    (ws / ".agents/skills/linked").symlink_to(ws.parent / "out")
    os.mkfifo(ws / ".agents/skills/pipe.md")
    text = ok(box, "open_workspace", path=".")
    assert "Fallback." in text and "secret" not in text
    assert "outside workspace" in refused(box, "read", path="../out/SKILL.md")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
def test_front_matter_is_read_as_people_write_it(ws, box, encoding):
    rows = {
        "description: Use for: café, C# and a#b  ": "Use for: café, C# and a#b",
        "description: Plain # a remark": "Plain",
        r'description: "Say \"hi\": \u00e9 # kept"': 'Say "hi": é # kept',
        "description: 'It''s here'": "It's here",
        'description: "Quoted" words first': '"Quoted" words first',
        "description: One\n  two\nlicense: MIT": "One two",
        "description:\n  'One\n  two'": "One two",
        "description: >-\n  One\n  name: two\n": "One name: two",
        "description: |\n  One\n  # two": "One\n# two",
        '# remark\nmetadata:\n  description: inner\ntools:\n- a\n"description" :\tOuter': "Outer",
    }
    for line_end in "\n", "\r\n":
        for number, lines in enumerate(rows):
            text = f"---\nname: 's{number}'\n{lines}\n--- \ndescription: body\n".replace("\n", line_end)
            write_tree(ws, {f".agents/skills/{number}/SKILL.md": text.encode(encoding)})
        facts = open_in(box)
        found = [(skill["name"], skill["description"]) for skill in facts["skills"]]
        assert found == [(f"s{number}", text) for number, text in enumerate(rows.values())]
        assert facts["skillDiagnostics"] == []


def test_skills_are_found_in_order_and_every_advertised_path_can_be_read(ws, home, toolbox):
    skills = {
        "home/.agents/skills/twin/SKILL.md": "description: first",
        "ws/.agents/skills/twin/SKILL.md": "description: second",
        "ws/.agents/skills/Bad_Name/SKILL.md": "description: warned",
        "ws/.agents/skills/blank/SKILL.md": "name: blank",
        "ws/.agents/skills/group/deep/SKILL.md": "description: nested",
        "ws/.agents/skills/group/deep/inner/SKILL.md": "description: inside a skill",
        "ws/.agents/skills/group/loose.md": "description: not at the top",
        "ws/.agents/skills/manual/SKILL.md": "description: for people\ndisable-model-invocation: true",
        "home/.codex/skills/loose.md": "description: loose",
        "more/extra/SKILL.md": "description: extra",
    }
    write_tree(ws.parent, {path: f"---\n{lines}\n---\nBody\n" for path, lines in skills.items()})
    write_tree(home, {".agents/skills/twin/notes.txt": "notes", ".codex/skills/other.txt": "", ".agents/x": ""})
    facts = open_in(box := toolbox(skill_path=["../more"]))
    found = [(skill["name"], skill["description"]) for skill in facts["skills"]]
    assert found == [
        ("twin", "first"),
        ("Bad_Name", "warned"),
        ("deep", "nested"),
        ("loose", "loose"),
        ("extra", "extra"),
    ]
    faults = [(fault["type"], Path(fault["path"]).parent.name) for fault in facts["skillDiagnostics"]]
    assert faults == [("warning", "Bad_Name"), ("warning", "blank"), ("collision", "twin")]
    text = ok(box, "open_workspace", path=".")
    for skill in facts["skills"]:
        assert f"({skill['path']}): {skill['description']}" in text
        assert ok(box, "read", path=skill["path"]).endswith("Body\n")
    assert ok(box, "read", path="~/.agents/skills/twin/notes.txt") == "notes"
    for path in "~/.agents/x", "~/.codex/skills/other.txt":
        assert "outside workspace" in refused(box, "read", path=path)
    assert "outside workspace" in refused(box, "write", path=facts["skills"][0]["path"], content="")


def skill_text(description):
    return f"---\ndescription: {description}\n---\nBody\n"


@pytest.mark.parametrize("folder", ["~/.agents/skills/tidy", "{home}/.agents/skills/tidy", "{home}/.codex/skills/tidy"])
def test_every_reading_tool_reaches_a_skills_folder_and_nothing_beside_it(ws, home, box, folder):
    folder = folder.format(home=home)
    write_tree(real := Path(folder).expanduser(), {"SKILL.md": skill_text("Tidies."), "scripts/run.py": "needle\n"})
    write_tree(real.parent.parent, {"secret.py": "needle\n"})
    (real / "out").symlink_to(real.parent.parent)
    assert "Use ls" in refused(box, "read", path=folder)
    assert {"SKILL.md", "scripts/"} <= set(ok(box, "ls", path=folder).splitlines())
    assert ok(box, "ls", path=f"{folder}/scripts") == "run.py"
    for tool, pattern in ("glob", "**/*.py"), ("grep", "needle"):
        found = ok(box, tool, pattern=pattern, path=folder)
        assert found.startswith(f"[These paths are relative to {real},") and "\nscripts/run.py" in found
        assert "secret" not in found
    for path in str(real.parent.parent), f"{folder}/../..", f"{folder}/out":
        assert "outside" in refused(box, "ls", path=path) and "outside" in refused(box, "glob", pattern="*", path=path)


def test_a_subfolder_gets_the_instructions_and_skills_above_it(ws, toolbox):
    make_repo(ws / "repo", {"AGENTS.md": "Top.", "a/CLAUDE.md": "Middle.", "a/b/AGENTS.md": "Own.", "a/secret": ""})
    write_tree(ws, {"AGENTS.md": "Above the repository.", ".agents/skills/beyond/SKILL.md": skill_text("no")})
    skills = {".agents/skills/top": "far", ".agents/skills/twin": "far", "a/.agents/skills/twin": "near"}
    write_tree(ws / "repo", {f"{path}/SKILL.md": skill_text(text) for path, text in skills.items()})
    facts = open_in(box := toolbox(), "repo/a/b")
    there = {"workspaceId": facts["workspaceId"]}
    assert [file["content"] for file in facts["agentsFiles"]] == ["Top.", "Middle.", "Own."]
    assert [(skill["name"], skill["description"]) for skill in facts["skills"]] == [("twin", "near"), ("top", "far")]
    assert all(ok(box, "read", path=file["path"], **there) == file["content"] for file in facts["agentsFiles"])
    assert all(ok(box, "read", path=skill["path"], **there).endswith("Body\n") for skill in facts["skills"])
    assert "outside workspace" in refused(box, "read", path="../secret", **there)
    inside_the_root = open_in(toolbox(root=[ws / "repo/a"]), "b")
    assert [file["content"] for file in inside_the_root["agentsFiles"]] == ["Middle.", "Own."]
    assert [skill["name"] for skill in inside_the_root["skills"]] == ["twin"]
    in_a_worktree = open_in(box, open_in(box, "repo", mode="worktree")["root"] + "/a")
    assert [file["content"] for file in in_a_worktree["agentsFiles"]] == ["Top.", "Middle."]


def test_whatever_is_left_out_is_named_with_the_reason(ws, toolbox, monkeypatch):
    skills = ws / ".agents/skills"
    write_tree(ws, {"../out/SKILL.md": skill_text("outside"), "kept/SKILL.md": skill_text("linked within")})
    write_tree(skills, dict.fromkeys(["lower/skill.md", "private/SKILL.md", "1/2/3/4/5/SKILL.md"], skill_text("x")))
    write_tree(
        skills, dict.fromkeys(["README.md", "readme.de.md", "CHANGELOG.md", "group/README.md", "bare.md"], "# Hi")
    )
    links = {"away": ws.parent / "out", "gone": ws / "none", "near": ws / "kept", "group/inner": ws / "kept"}
    for name, target in links.items():
        (skills / name).symlink_to(target)
    (ws / "AGENTS.md").symlink_to(ws.parent / "out/SKILL.md")
    box = toolbox(hide=[skills / "private"])
    facts, text = open_in(box), ok(box, "open_workspace", path=".")
    reasons = {
        "1/2/3/4/5": "too deep",
        "away/SKILL.md": "a link leads out",
        "bare.md": "no description",
        "gone": "a link to nothing",
        "group/inner": "only at the top",
        "lower/skill.md": "must be SKILL.md",
        "private/SKILL.md": "hidden",
    }
    told = {os.path.relpath(fault["path"], skills): fault["message"] for fault in facts["skillDiagnostics"]}
    assert list(told) == list(reasons) and all(reasons[path] in told[path] in text for path in told)
    assert [skill["name"] for skill in facts["skills"]] == ["near"]
    assert "AGENTS.md was not loaded: it is a link that leads out" in text
    monkeypatch.setattr(codex, "MAX_SKILLS", 2)
    assert "has over 2 skills" in ok(box, "open_workspace", path=".")


def test_instructions_and_skills_tell_nothing_hidden_or_outside_and_are_bounded(ws, toolbox):
    write_tree(
        ws, {"secret": "Password.", "CLAUDE.md": "x" * 50_000, "../out/telling-name/SKILL.md": "", ".agents/f": ""}
    )
    (ws / "AGENTS.md").symlink_to("secret")
    (ws / ".agents/skills").symlink_to(ws.parent / "out")
    text = ok(toolbox(hide=["secret"]), "open_workspace", path=".")
    assert "Password" not in text and "AGENTS.md was not loaded: it is hidden" in text
    assert "telling-name" not in text and "so its skills are left out" in text
    assert "18000 characters omitted; read the file" in text


# === Seen files ===


@pytest.mark.parametrize("limit", ["MAX_SEEN_BYTES", "MAX_SEEN_FILE_BYTES"])
@pytest.mark.parametrize("kept", [1 << 20, 0], ids=["content", "hash"])
def test_write_refuses_once_to_replace_what_changed_since_it_was_read(editor, ws, monkeypatch, kept, limit):
    monkeypatch.setattr(codex, limit, kept)
    plant(ws, {"f": ABC})
    ok(editor, "read", path="./f")
    info = (ws / "f").stat()
    (ws / "f").write_text(AXC)
    os.utime(ws / "f", ns=(info.st_atime_ns, info.st_mtime_ns))
    report = refused(editor, "write", path="f", content="new\n")
    assert ("\n-b\n+x\n" if kept else "Read it again") in report and (ws / "f").read_text() == AXC
    assert "replaced the existing file (+1 -3)" in ok(editor, "write", path="f", content="new\n")


def test_a_clients_own_changes_and_a_touch_do_not_stop_its_write(box, ws):
    plant(ws, {"f": ABC})
    ok(box, "read", path="f")
    (ws / "f").write_text(ABC)
    for tool, arguments in [
        ("edit", replacing(("a", "x"))),
        ("apply_patch", {"patch": chunked("-a\n+x\n")}),
        ("codex_apply_patch", {"diff": chunked("-a\n+x\n"), "repo_path": str(ws)}),
        ("undo", {}),
    ]:
        ok(box, tool, **arguments)
        ok(box, "write", path="f", content=f"a\n# {len(tool)}\n")


def test_neither_an_edit_nor_a_later_page_hides_another_programs_change(editor, ws):
    plant(ws, {"f": ABC})
    for tool, arguments in ("edit", replacing(("c", "z"))), ("read", {"path": "f", "offset": 3}):
        ok(editor, "read", path="f")
        (ws / "f").write_text(f"{tool}\n{ABC}")
        ok(editor, tool, **arguments)
        assert f"+{tool}" in refused(editor, "apply_patch", patch=enveloped("*** Add File: f\n+new\n"))


def test_a_save_after_an_undo_still_stops_a_write(box, ws):
    write_tree(ws, {"f": "1\n"})
    ok(box, "read", path="f")
    ok(box, "edit", **replacing(("1", "2")))
    ok(box, "undo")
    write_tree(ws, {"f": "1\nmine\n"})
    assert " 1\n+mine" in refused(box, "write", path="f", content="3\n")


def test_nor_does_an_undo_a_first_page_or_a_deletion(box, ws):
    def append():
        with open(ws / "f", "a") as file:
            file.write("mine\n")

    plant(ws, {"f": SEVEN})
    ok(box, "read", path="f")
    ok(box, "edit", **replacing(("one", "1")))
    append()
    ok(box, "undo")
    assert "+mine" in refused(box, "write", path="f", content="new\n")
    append()
    assert "+mine" in refused(box, "apply_patch", patch=enveloped("*** Delete File: f\n*** Add File: f\n+new\n"))
    ok(box, "write", path="f", content="line\n" * 3000)
    append()
    ok(box, "read", path="f")
    assert "+mine" in refused(box, "write", path="f", content="new\n")


def test_each_client_is_held_to_what_it_saw_itself(editor, ws):
    for _ in range(2):  # One that never reads a file is never stopped.
        ok(editor, "write", path="f", content="generated\n")
        plant(ws, {"f": ABC})
    one, two = (codex.new_user()._replace(client=name) for name in ("one", "two"))
    editor.call("read", {"path": "f"}, user=one)
    assert not editor.call("write", {"path": "f", "content": AXC}, user=two).is_error
    assert "+x" in editor.call("write", {"path": "f", "content": "new\n"}, user=one).text
    assert (ws / "f").read_text() == AXC


# === Tool model ===


SAMPLE_PARAMS = (
    codex.Param("text"),
    codex.Param("count", "integer", default=7, bounds=(1, 10)),
    codex.Param("flag", "boolean"),
    codex.Param("words", "array"),
    codex.Param("pairs", "array", items=(codex.Param("key", required=True),)),
    codex.Param("mode", default="read_only", choices=("read_only", "workspace_write")),
)


@pytest.mark.parametrize(
    "name, sent, read",
    [
        ("count", None, 7),
        ("count", "", 7),
        ("count", "5", 5),
        ("count", 5.0, 5),
        ("count", -3, 1),
        ("count", 10**400, 10),
        ("text", 5, "5"),
        ("text", "", ""),
        ("text", "null", "null"),
        ("flag", "False", False),
        ("words", '["-n", 5]', ["-n", "5"]),
        ("pairs", {"key": "a"}, [{"key": "a"}]),
        ("pairs", '[{"key": "a", "other": 1}]', [{"key": "a"}]),
        ("mode", "Read-Only", "read_only"),
        ("mode", "WRITE", "workspace_write"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_arguments_are_read_as_real_clients_send_them(name, sent, read):
    arguments = codex.read_arguments(SAMPLE_PARAMS, {name: sent, "wait_for_previous": True})
    assert repr(arguments[name]) == repr(read) and "wait_for_previous" not in arguments


@pytest.mark.parametrize(
    "given, cause",
    [
        ({"count": "five"}, "count must be of type integer"),
        ({"count": 2.5}, "count must be of type integer"),
        ({"count": True}, "count must be of type integer"),
        ({"count": "NaN"}, "count must be of type integer"),
        ({"text": ["a"]}, "text must be of type string"),
        ({"flag": "perhaps"}, "flag must be of type boolean"),
        ({"words": "-l -a"}, "words must be of type array"),
        ({"words": [None]}, "each of words must be of type string"),
        ({"pairs": [{}]}, "missing field `key`"),
        ({"mode": "yolo"}, "mode must be read_only or workspace_write, not 'yolo'"),
    ],
)
def test_an_unreadable_argument_is_named(given, cause):
    with pytest.raises(codex.Error, match=f"^Invalid input: {cause}"):
        codex.read_arguments(SAMPLE_PARAMS, given)


def test_every_schema_is_one_that_all_clients_take(box):
    def check(schema):
        assert schema.keys() <= {*"type description enum items default minimum maximum properties".split(), *closers}
        assert schema["type"] in ("object", "array", "string", "integer", "number", "boolean")
        assert None not in schema.values() and ("items" in schema) == (schema["type"] == "array")
        assert set(schema.get("required", ())) <= set(schema.get("properties", ()))
        for inner in (*schema.get("properties", {}).values(), *filter(None, [schema.get("items")])):
            check(inner)

    closers = "required", "additionalProperties"
    for tool in box.tools:
        assert re.fullmatch("[a-z][a-z0-9_]{0,39}", tool.name) and 0 < len(tool.description) <= 1024
        check(tool.schema())


def test_read_only_access_neither_lists_nor_runs_the_tools_that_write(ws, toolbox):
    box, writers = toolbox(access="read_only"), {"edit", "write", "apply_patch", "codex_apply_patch"}
    assert set(box.declared) - {tool.name for tool in box.tools} == {*writers, "codex_rollback_patch", "undo"}
    assert "access is read_only" in refused(box, "write", path="a", content="b")
    assert read_tree(ws) == {}


def test_an_input_in_another_spelling_is_not_ignored(box, ws):
    (ws / "sub").mkdir()
    other = box.call("open_workspace", {"path": "sub"}).structured["workspaceId"]
    assert ok(box, "write", path="f", content="x", workspace_id=other).startswith("Successfully")
    assert ok(box, "exec_command", cmd="ls", workdir="sub").splitlines()[:2] == [
        f"[In {ws}, since no workspaceId was given.]",
        "f",
    ]
    assert "no dry run" in refused(box, "write", path="g", content="x", dry_run=True)
    assert list(read_tree(ws)) == ["sub", "sub/f"]


WRITE_F = {"path": "f", "content": AXC}


@pytest.mark.parametrize(
    "tool, arguments, name",
    [
        ("write", WRITE_F, "repo_path"),
        ("write", WRITE_F, "cwd"),
        ("write", WRITE_F, "projectRoot"),
        ("write", WRITE_F, "directory"),
        ("edit", replacing(("b", "x")), "repo_path"),
        ("apply_patch", {"patch": ABC_DIFF}, "workdir"),
        ("exec_command", {"cmd": "echo x > f"}, "repo_path"),
        ("exec_command", {"cmd": "echo x > f"}, "dir"),
        ("bash", {"command": "echo x > f"}, "repo_path"),
        ("read", {"path": "f"}, "repo_path"),
        ("ls", {}, "cwd"),
        ("grep", {"pattern": "b"}, "workspace"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unknown_input_that_names_another_place_stops_the_call(ws, box, tool, arguments, name):
    before = plant(ws, {"f": ABC, "sub/f": ABC})
    for place in str(ws / "sub"), "sub", ["sub"]:
        assert f"{tool} has no input {name}" in refused(box, tool, **arguments, **{name: place})
    assert read_tree(ws) == before
    assert f"[Ignored input: {name}" in ok(box, tool, **arguments, **{name: str(ws)})
    assert (ws / "sub/f").read_text() == ABC


def test_an_edit_that_names_a_file_of_its_own_is_not_made_in_another(ws, box):
    def naming(path):
        return {"path": "f", "edits": [{"oldText": "b", "newText": "x", "path": path}]}

    check_refusal(box, ws, "edit", naming("g.py"), TWO_ABC, "no input edits[].path")
    check_change(box, ws, "edit", naming("f"), TWO_ABC, {"f": AXC, "g.py": ABC})


@pytest.mark.parametrize(
    "tool, arguments, note",
    [
        ("grep", {"pattern": "TEXT", "-i": True}, "-i (use ignoreCase)"),
        ("grep", {"pattern": "t", "glob": "*.md", "-A": 2}, "glob (use include), -A (use context)"),
        ("grep", {"pattern": "t", "output_mode": "count", "colour": 0}, "output_mode (use output), colour."),
        ("glob", {"pattern": "*", "exclude": ["f"]}, "exclude (use pattern with !glob)"),
        ("read", {"path": "f", "start_line": 2, "end_line": 3}, "start_line (use offset), end_line (use offset and"),
        ("grep", {"pattern": "t", "exclude_dir": "sub"}, "exclude_dir"),
        ("read", {"path": "f", "ofset": 2}, "ofset (use offset)"),
        ("read", {"file_path": "f"}, "file_path (use path)"),
        ("ls", {"cwd": ".", "recursive": True}, "cwd, recursive. The inputs of ls are: path,"),
        ("edit", {"path": "f", "edits": [{"oldText": "x", "newText": "", "line": 1}]}, "edits[].line."),
        ("exec_command", {"cmd": "true", "timeout": 5}, "timeout (use yieldTimeMs)"),
    ],
)
def test_an_ignored_input_is_named_with_the_right_one(ws, box, tool, arguments, note):
    write_tree(ws, {"f": "text\n"})
    result = box.call(tool, arguments)
    assert f"[Ignored input: {note}" in result.text and result.text.startswith("Error: ") == result.is_error
    assert not result.structured or result.structured["result"] == result.text


def test_inputs_that_take_effect_or_belong_to_the_client_get_no_note(ws, box):
    write_tree(ws, {"f": "text\n"})
    extras = {"description": "Look", "wait_for_previous": True, "_meta": {"a": 1}, "unset": None}
    assert ok(box, "grep", pattern="TEXT", ignore_case=True, offset=0, **extras) == "f:1: text"
    assert "Ignored" not in ok(box, "bash", command="true", workdir=".", **extras)


def test_a_bound_that_changes_what_is_read_is_told(ws, box):
    write_tree(ws, {"f": "text\n"})
    assert ok(box, "ls", offset="-5") == "[offset=-5 is out of bounds, so 1 was used.]\nf"
    assert ok(box, "grep", pattern="t", context=50).startswith("[context=50 is out of bounds, so 20 was used.]\n")


def test_a_result_in_json_stays_json_with_a_note(box):
    facts = json.loads(ok(box, "codex_exec_command", command="true", timeout=5))
    assert facts["exit_code"] == 0 and facts["input_notes"][0].startswith("Ignored input: timeout (use timeout_secs)")


@pytest.mark.parametrize("spare", range(4))
def test_a_call_for_which_no_thread_can_start_fails_alone(ws, box, monkeypatch, spare):
    printed(box, "mkdir sub")
    start, room = threading.Thread.start, iter(range(spare))

    def start_if_room(thread):
        if next(room, None) is None:
            raise RuntimeError("can't start new thread")
        start(thread)

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", start_if_room)
        result = box.call("exec_command", {"cmd": "sleep 600", "workingDirectory": "sub", "yieldTimeMs": 0})
    assert "no room for another thread" in result.text if result.is_error else spare
    until(lambda: not (result.is_error and working_in(ws / "sub")), 5)
    assert printed(box, "echo alive") == "alive\n"


def test_a_server_that_cannot_start_a_worker_refuses_that_request_and_goes_on(ws, serve):
    full = "import os, threading as t; s = t.Thread.start; t.Thread.start = lambda x: s(t.main_thread() if FULL else x)"
    code = f"{IMPORT}; {full.replace('FULL', 'os.path.exists(' + repr('full') + ')')}; sys.exit(codex.main())"
    server = serve(program=[*QUICK[:-1], code])
    server.request("ping")
    (ws / "full").touch()
    assert "no room for another thread" in str(server.request("tools/call", {"name": "ls", "arguments": {}}))
    (ws / "full").unlink()
    assert not server.call("ls").get("isError")


# === Reading tools ===


def test_a_very_long_line_is_shortened_and_the_page_goes_on(ws, box):
    write_tree(ws, {"a.ipynb": f'{{"image/png": "{"A" * 200_000}",\n"source": "after the image"}}\n'})
    text = ok(box, "read", path="a.ipynb")
    assert "after the image" in text and "column=" in text and len(text) < codex.PAGE_BYTES
    write_tree(ws, {"wide.txt": "no mark\n".encode("utf-16-le")})
    assert "encoding" in ok(box, "read", path="wide.txt")
    assert ok(box, "read", path="wide.txt", encoding="utf-16-le") == "no mark\n"


def test_an_edit_that_unpairs_brackets_is_warned_of_and_a_shell_group_is_no_body(ws, box):
    write_tree(ws, {"a.js": "function f() {\n  g();\n}\n", "a.sh": "f() { :; }\n{ [ a; }\ng() {\n  :\n}\n"})
    assert "no longer pair up" in ok(box, "edit", path="a.js", edits=[{"oldText": "g();", "newText": "if (x) { g();"}])
    assert "pair up" not in ok(box, "edit", path="a.js", edits=[{"oldText": "g();", "newText": "g(); }"}])
    assert re.findall(r"\d+(?:-\d+)?", ok(box, "read", path="a.sh", outline=True))[-2:] in (
        ["1", "3-5"],
        ["1-1", "3-5"],
    )


# === Command tools ===


def test_a_call_waits_as_long_as_it_asks_and_reports_progress(box):
    steps = []
    arguments = {"cmd": "echo first; sleep 2.2; echo last", "yieldTimeMs": 300_000}
    assert box.call("exec_command", arguments, progress=steps.append).structured["exitCode"] == 0
    assert steps[0] == "running for 1 s: first"
    assert codex.TOOLS["exec_command"].arguments(arguments)["yieldTimeMs"] == 300_000 < codex.LONGEST_CALL_SECS * 1000
    hurried = box.call("exec_command", {**arguments, "cmd": "sleep 60"}, user=box.user._replace(patience_secs=1))
    assert "waited only 1 s" in hurried.text and hurried.structured["running"]


@pytest.mark.parametrize("level", ["namespace", "supervised", "none"])
def test_a_call_returns_once_a_server_listens_and_names_its_address(ws, confined, level):
    write_tree(ws, {"page": "served"})
    text = ok(confined(level), "exec_command", cmd="python3 -um http.server 0 -b 127.0.0.1", yieldTimeMs=100_000)
    port = int(re.search(r"It serves http://localhost:(\d+)\.\nProcess running", text)[1])
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as browser:
        browser.request("GET", "/page")
        assert browser.getresponse().read() == b"served"


# === Workspace tools ===


def test_apply_patch_reports_each_file_and_the_line_counts(editor, ws):
    plant(ws, {"f": ABC, "g": SEVEN, "h": "h\n"})
    patch = ABC_DIFF + chunked("*** Move to: m\n-one\n", "g") + enveloped("*** Delete File: h\n*** Add File: n\n+n\n")
    result = editor.call("apply_patch", {"patch": patch})
    assert result.structured == {
        "result": result.text,
        "backupId": backup_of(result.text),
        "additions": 2,
        "removals": 3,
        "files": [
            {"path": "f", "operation": "update"},
            {"path": "m", "previousPath": "g", "operation": "move"},
            {"path": "h", "operation": "delete"},
            {"path": "n", "operation": "add"},
        ],
    }


def test_apply_patch_takes_the_path_for_blocks_that_name_none(editor, ws):
    arguments = {"patch": "------- SEARCH\nb\n=======\nx\n+++++++ REPLACE\n", "path": "f"}
    check_change(editor, ws, "apply_patch", arguments, ABC, AXC)


def test_a_workspace_keeps_its_id_and_is_checked_against_the_roots_again(ws, toolbox):
    write_tree(ws, {"a/f": "in a", "b/f": "in b"})
    (ws / "alias").symlink_to("a")
    facts = open_in(box := toolbox(), "a")
    there = {"workspaceId": facts["workspaceId"]}
    assert ok(box, "open_workspace", path="a").startswith(
        f"Opened workspace {facts['workspaceId']}\nRoot: {ws / 'a'}\nMode: checkout\n"
    )
    assert open_in(box, "b")["workspaceId"] != facts["workspaceId"]
    assert ok(toolbox(), "read", path="f", **there) == "in a" and open_in(toolbox(), ws / "alias") == facts
    assert "outside workspace" in refused(box, "read", path="../b/f", **there)
    assert "outside allowed roots" in refused(toolbox(root=[ws / "b"]), "read", path="f", **there)
    assert "outside allowed roots" in refused(box, "open_workspace", path="~")
    assert "Unknown workspaceId: ../x. Call open_workspace first." in refused(box, "ls", workspaceId="../x")


def test_edits_report_true_counts_and_can_each_be_undone(ws, box):
    write_tree(ws, {"f": "".join(f"line {number}\n" for number in range(4001)), "g": "moved\n"})
    before = read_tree(ws)
    edits = [{"oldText": "line 0\n", "newText": "first\n"}, {"oldText": "line 4000", "newText": "last"}]
    patch = "*** Begin Patch\n*** Update File: g\n*** Move to: h\n*** Add File: i\n+new\n*** End Patch"
    texts = [ok(box, "edit", path="f", edits=edits), ok(box, "write", path="d/é", content="é")]
    patched = box.call("apply_patch", {"patch": patch})
    assert [text.partition("\n")[0] for text in (*texts, patched.text)] == [
        "Edited f (+2 -2).",
        f"Successfully wrote 2 bytes to {ws / 'd/é'}",
        "Applied patch to 2 file(s): h, i",
    ]
    files = [{"path": "h", "previousPath": "g", "operation": "move"}, {"path": "i", "operation": "add"}]
    assert [patched.structured[key] for key in ("additions", "removals", "files")] == [1, 0, files]
    for text in (*texts, patched.text):
        ok(box, "codex_rollback_patch", backup_id=text.split()[-1], repo_path=str(ws))
    assert read_tree(ws) == before


def test_the_default_tool_list_is_small_and_its_hints_are_honest(serve):
    reply = serve().request("tools/list")
    tools = {tool["name"]: tool for tool in reply["result"]["tools"]}
    assert len(tools) == 21 and len(codex.dumps(reply).encode()) < 14_000
    names = codex.TOOL_SETS["workspace"]
    assert {name for name in names if tools[name]["annotations"].get("readOnlyHint")} == {
        *("read", "grep", "glob", "ls", "show_changes", "history")
    }


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ({"tools": "minimal"}, "open_workspace read write edit bash show_changes history undo"),
        ({"tools": "full"}, "open_workspace read write edit bash grep glob ls show_changes history undo"),
        (
            {"tools": "codex,grep"},
            "open_workspace read apply_patch exec_command write_stdin show_changes history undo grep",
        ),
        ({"tools": "minimal", "access": "read_only"}, "open_workspace read bash show_changes history"),
    ],
)
def test_devspaces_modes_are_tool_sets_that_combine(toolbox, settings, names):
    assert {tool.name for tool in toolbox(**settings).tools} == set(names.split())


def test_the_tools_take_every_input_that_devspace_has():
    inputs = {
        "open_workspace": "path mode baseRef",
        "read": "workspaceId path offset limit",
        "write": "workspaceId path content",
        "edit": "workspaceId path edits",
        "grep": "workspaceId pattern path include",
        "glob": "workspaceId pattern path",
        "ls": "workspaceId path",
        "bash": "workspaceId command workingDirectory timeout",
        "apply_patch": "workspaceId patch",
        "exec_command": "workspaceId cmd tty workingDirectory columns rows yieldTimeMs maxOutputTokens",
        "write_stdin": "workspaceId sessionId chars columns rows yieldTimeMs maxOutputTokens",
        "show_changes": "workspaceId since markReviewed",
    }
    for name, words in inputs.items():
        schema = codex.TOOLS[name].schema()
        assert set(schema.get("required", ())) <= set(words.split()) <= set(schema["properties"]), name


def test_open_workspace_gives_the_branch_the_uncommitted_files_and_the_level(ws, confined):
    make_repo(ws, {"a": "1\n"})
    write_tree(ws, {"a": "2\n", "new": ""})
    text = ok(confined("none"), "open_workspace", path=".")
    assert all(fact in text for fact in ("main", "M a", "?? new", "none"))


# === Sessions ===


def test_a_run_fixes_a_file_and_one_id_undoes_all_that_it_did(ws, backend, model, toolbox):
    make_repo(ws, {**BUGGY, "old.bin": b"\xff\0\r\n", "notes.txt": "committed\n"})
    write_tree(ws, {"notes.txt": "not committed\r\n", "draft.txt": "untracked"})
    before, box = read_tree(ws), toolbox()
    script = "import os; os.remove('old.bin'); os.mkdir('out'); open('out/new', 'w'); open('draft.txt', 'a').write('!')"
    model.will(shell_call("cat calc.py"), patch_call(backend), shell_call(f'python3 -c "{script}"'), "Fixed it.")
    task = {"repo_path": str(ws), "instructions": "Fix add.", "mode": "workspace-write", "verify": CALC_CHECK}
    record = json.loads(ok(box, "codex_run", backend=backend, **task))
    assert (record["exit_status"], record["reason"], record["summary"]) == ("success", "done", "Fixed it.")
    assert "return a - b" in model.heard("result")[0]
    assert "-    return a - b\n+    return a + b\n" in record["patch"]
    assert sorted(record["files_changed"]) == ["calc.py", "draft.txt", "old.bin", "out/new"]
    assert (record["steps"], record["usage"]) == (4, {"input_tokens": 400, "output_tokens": 40, "cached_tokens": 0})
    assert record["verify"] == {"command": CALC_CHECK, "passed": True, "exit_code": 0, "output": ""}
    tools = [event["tool"] for event in record["events"] if event["event"] == "tool_result"]
    assert tools == ["exec_command", "apply_patch", "exec_command", "verify"]
    ok(box, "codex_rollback_patch", backup_id=record["backup_id"], repo_path=str(ws))
    assert read_tree(ws) == before


@pytest.fixture
def session(backend, box):
    with codex.open_session(box, mode="workspace_write", backend=backend) as opened:
        yield opened


def test_turns_follow_one_another_in_one_ordered_log(session, backend, model):
    model.will("First answer.", Http(400, {"error": {"message": "no such luck"}}), "Third answer.")
    sent = session.send("one", command_id="c1", origin="supervisor", author="ann")
    assert sent == {
        "outcome": "accepted",
        "placement": "started",
        "turnId": await_event(session, "turn.ended")["turnId"],
    }
    assert outline(session) == ["turn.started", "running", "turn.ended completed", "idle"]
    assert "".join(event["delta"] for event in events_of(session, "message.delta")) == "First answer."
    echo = next(event for event in events_of(session, "item.completed") if event["item"]["type"] == "userMessage")
    assert (echo["commandId"], echo["origin"], echo["author"]) == ("c1", "supervisor", "ann")
    assert echo["item"]["clientId"] == "msg_" + hashlib.sha256(b"c1").hexdigest()
    failed = session.run("two")
    assert failed["reason"] == "error" and "no such luck" in failed["exit_status"]
    assert session.run("three")["summary"] == "Third answer."
    assert model.heard()[-3:] == ["[From ann]\none", "two", "three"]
    assert model.heard("assistant") == ["First answer.", *[codex.FILLER] * (backend == "http")]
    events = session.events()
    assert [event["seq"] for event in events] == list(range(1, len(events) + 1))
    assert {(e["provider"], e["sessionId"], e["providerSessionId"]) for e in events} == {
        (backend, session.id, session.thread_id)
    }
    assert (session.events(3), session.events(len(events))) == (events[3:], [])


def test_during_a_turn_a_next_prompt_is_deferred_and_a_steer_joins_in(session, model):
    model.will(model.held(), "Steered.")
    turn = session.send("one", "steer")["turnId"]
    until(model.holding.is_set, 60)
    assert session.send("too early") == {"outcome": "deferred"}
    assert error_of(session.run, "too early").code == "busy"
    assert session.send("turn left", "steer") == {"outcome": "accepted", "placement": "steered", "turnId": turn}
    model.gate.set()
    assert await_event(session, "turn.ended")["turnId"] == turn
    assert model.heard()[-2:] == ["one", "turn left"]
    assert outline(session) == ["turn.started", "running", "turn.ended completed", "idle"]


def test_an_interrupt_ends_the_turn_and_the_session_goes_on(session, model):
    session.interrupt()
    model.will(model.held(), "Still here.")
    turn = session.send("one")["turnId"]
    until(model.holding.is_set, 60)
    session.interrupt()
    session.interrupt()
    assert await_event(session, "turn.ended")["status"] == "interrupted"
    session.interrupt(turn)
    assert outline(session) == ["turn.started", "running", "turn.ended interrupted", "idle"]
    assert session.run("two")["summary"] == "Still here."


def test_an_interrupt_right_after_the_start_is_not_lost(session, model):
    model.will(model.held())
    session.send("one")
    session.interrupt()
    assert await_event(session, "turn.ended")["status"] == "interrupted"


def test_a_stop_happens_once_and_leaves_nothing_to_command(backend, model, box):
    stops = []
    session = codex.open_session(box, backend=backend, on_stop=lambda: stops.append(session.state))
    cancelled = codex.Cancel()
    cancelled.set()
    assert error_of(session.send, " \n").code == "invalid_input"
    assert error_of(session.send, "one", "soon").code == "invalid_input"
    assert error_of(session.send, "one", cancel=cancelled).code == "cancelled"
    assert error_of(session.answer, "request_unknown", "yes").code == "state"
    for key in session.identity():
        target = {**session.identity(), key: "another"}
        assert error_of(session.send, "one", target=target).code == "state"
        assert error_of(session.interrupt, target=target).code == error_of(session.stop, target=target).code == "state"
    assert (session.events(), model.requests) == ([], [])
    model.will(model.held())
    session.send("one", target=session.identity())
    until(model.holding.is_set, 60)
    racers = [in_thread(lambda: (session.stop(), session.state)[1]) for _ in range(3)]
    assert [racer() for racer in racers] == ["stopped"] * 3
    session.stop()
    assert stops == ["stopping"]
    assert outline(session) == ["turn.started", "running", "stopping", "session.ended stopped", "stopped"]
    for late in lambda: session.send("two"), session.interrupt, lambda: session.run("two"), lambda: session.ask([]):
        assert error_of(late).code == "state"


def test_an_abort_or_the_closing_of_the_toolbox_stops_a_session(backend, box):
    abort = codex.Cancel()
    aborted, left = codex.open_session(box, backend=backend, cancel=abort), codex.open_session(box, backend=backend)
    abort.set()
    assert await_event(aborted, "session.ended")["detail"] == "aborted"
    box.close()
    assert outline(aborted) == outline(left) == ["stopping", "session.ended stopped", "stopped"]


def test_a_question_from_the_host_is_answered_once_by_a_new_turn(session, model):
    model.will(model.held(), "Blue it is.")
    session.send("one")
    until(model.holding.is_set, 60)
    request_id = session.ask([{"id": "colour", "question": "Which colour?"}])
    assert session.answer(request_id, "blue") == {"outcome": "deferred"}
    model.gate.set()
    assert await_event(session, "turn.ended")["openRequestIds"] == [request_id]
    assert session.state == "waiting_for_user_input"
    assert session.answer(request_id, "blue") == {"outcome": "submitted"}
    assert session.answer(request_id, "red") == {"outcome": "already_delivered"}
    await_event(session, "turn.ended", 2)
    assert (session.state, model.heard()[-1]) == ("idle", "blue")
    assert [event["requestId"] for event in events_of(session, "user_input.resolved")] == [request_id]


def test_a_session_resumes_after_a_restart_with_its_history_mode_and_undo(ws, backend, model, toolbox):
    make_repo(ws, BUGGY)
    before, first = read_tree(ws), toolbox()
    model.will(patch_call(backend), "Fixed it.", shell_call("echo new > new.txt"), "Added it.")
    session_id = run_agent(first, "one", backend=backend)["session_id"]
    first.close()
    assert error_of(codex.open_session, toolbox(access="read_only"), resume=session_id).code == "policy"
    with codex.open_session(box := toolbox(), resume=session_id) as session:
        assert error_of(codex.open_session, box, resume=session_id).code == "busy"
        assert session.run("two")["files_changed"] == ["new.txt"]
        assert (session.id, session.provider) == (session_id, backend)
        assert "one" in model.heard() and model.heard("assistant") == ["Fixed it."]
        whole = session.changes(backup=True)
    ok(box, "codex_rollback_patch", backup_id=whole["backup_id"], repo_path=str(ws))
    assert read_tree(ws) == before


def test_a_path_is_not_taken_for_the_id_of_a_session(ws, model, box):
    model.will("Done.")
    with codex.open_session(box) as session:
        session.run("Go.")
    planted = shutil.copy(Path(box.policy.state_dir, "sessions", session.id), ws)
    assert "Unknown session" in error_of(codex.open_session, box, resume=planted).message


def test_an_edit_outside_a_git_repository_is_shown_and_undone(ws, backend, model, box):
    write_tree(ws, BUGGY)
    before = read_tree(ws)
    model.will(patch_call(backend), "Fixed it.")
    record = run_agent(box, backend=backend)
    assert record["files_changed"] == ["calc.py"] and "+    return a + b\n" in record["patch"]
    ok(box, "codex_rollback_patch", backup_id=record["backup_id"], repo_path=str(ws))
    assert read_tree(ws) == before and not (ws / ".git").exists()


def test_a_failing_verify_goes_back_to_the_model(ws, session, backend, model):
    write_tree(ws, BUGGY)
    model.will("It was fine already.", patch_call(backend), "Now it is.")
    record = session.run("Fix add.", verify=CALC_CHECK)
    assert (record["exit_status"], record["summary"], record["verify"]["passed"]) == ("success", "Now it is.", True)
    assert CALC_CHECK in model.heard(request=1)[-1] and "AssertionError: -1" in model.heard(request=1)[-1]


def test_an_interrupted_run_is_undone_although_its_command_was_still_writing(ws, backend, model, box):
    make_repo(ws, {"writer.py": "log = open('log', 'ab', 0)\nwhile log.write(b'.'): __import__('time').sleep(0.001)"})
    before, cancel = read_tree(ws), codex.Cancel()
    model.will(shell_call("python3 writer.py"))
    task = {"repo_path": str(ws), "instructions": "Write.", "mode": "workspace_write", "backend": backend}
    running = in_thread(box.call, "codex_run", task, cancel=cancel)
    until((ws / "log").exists, 60)
    cancel.set()
    record = json.loads(running().text)
    assert (record["reason"], record["files_changed"]) == ("interrupted", ["log"])
    ok(box, "codex_rollback_patch", backup_id=record["backup_id"], repo_path=str(ws))
    for name in (".agents", ".aws", ".codex") if backend == "codex" else ():
        with suppress(FileNotFoundError):  # Codex leaves the empty mount points of a command that it killed.
            (ws / name).rmdir()
    assert read_tree(ws) == before


def test_a_finished_run_is_undone_although_it_left_a_command_writing(ws, model, box):
    script = "log = open('log', 'ab', 0)\nprint('>', end='', flush=True)\n"
    make_repo(ws, {"writer.py": script + "while log.write(b'.'): __import__('time').sleep(0.001)"})
    before = read_tree(ws)
    model.will(shell_call("python3 writer.py"), "Started.")
    record = json.loads(ok(box, "codex_run", repo_path=str(ws), instructions="Write.", mode="workspace_write"))
    ok(box, "codex_rollback_patch", backup_id=record["backup_id"], repo_path=str(ws))
    assert read_tree(ws) == before


def test_a_run_names_what_changed_beside_a_command_that_it_left_open(ws, model, box):
    model.will(shell_call("cat", yieldTimeMs=0), lambda _: write_tree(ws, {"mine": "1\n"}) or "Started.")
    record = run_agent(box)
    assert not record["files_changed"] and not record.get("backup_id") and "by the user: mine" in record["note"]
    ok(box, "undo", id=backup_of(record["note"]))
    assert os.listdir(ws) == []


def test_commands_still_run_after_an_earlier_run_has_ended_its_own(session, model):
    model.will(shell_call("echo one"), "Done.", shell_call("echo two | tr a-z A-Z"), "Done.")
    assert [session.run(text)["reason"] for text in ("one", "two")] == ["done"] * 2
    assert "TWO" in model.heard("result")[-1]


def test_a_run_stops_at_its_last_step(session, model):
    model.will(shell_call("echo 1"), shell_call("echo 2"), model.held())
    record = session.run("Count.", max_steps=2)
    assert (record["exit_status"], record["reason"], record["steps"]) == ("max_iterations", "steps", 2)


def test_the_key_reaches_no_command_event_record_or_stored_file(ws, home, backend, model, toolbox, monkeypatch):
    monkeypatch.setenv("CODEX_API_KEY", MODEL_KEY)
    write_tree(ws, {"settings.txt": f"key = {MODEL_KEY}\n"})
    refusal = Http(400, {"error": {"message": f"Incorrect API key provided: {MODEL_KEY}"}})
    model.will(shell_call("python3 -c \"import os; print(os.getenv('CODEX_API_KEY', 'un' + 'set'))\""))
    model.will(shell_call("cat settings.txt")._replace(text=f"Your key is {MODEL_KEY}."), refusal)
    with codex.open_session(toolbox(), mode="workspace_write", backend=backend) as session:
        record = session.run("Look around.")
    assert "unset" in model.heard("result")[0]
    assert re.search(r"Incorrect API key provided: \[(key|secret:CODEX_API_KEY)\]", record["summary"])
    # History keeps the user's own files as they are, whatever they hold.
    stored = {name: file for name, file in read_tree(home / ".local").items() if "/contents/" not in name}
    assert MODEL_KEY not in repr([record, session.events(), stored])


def test_the_key_is_not_shown_to_the_model_wherever_it_turns_up(ws, model, toolbox, monkeypatch):
    monkeypatch.setenv("CODEX_API_KEY", MODEL_KEY)
    write_tree(ws, {name: f"<{name}> has {MODEL_KEY}" for name in ("AGENTS.md", "sub/AGENTS.md", "sub/f")})
    model.will(use("read", path="sub/f"), "Done.")
    run_agent(toolbox(), f"<task> has {MODEL_KEY}")
    sent = repr(model.requests)
    assert set(re.findall(r"<([\w/.]+)> has \[secret:CODEX_API_KEY\]", sent)) == {
        "AGENTS.md",
        "sub/AGENTS.md",
        "sub/f",
        "task",
    }
    assert MODEL_KEY not in sent


RUN_ENDINGS = {
    "deadline": ([Say("...", hold=threading.Event())], {"timeout_secs": 3}, "timeout", "Timeout after 3s"),
    "steps": ([use("ls")], {"max_steps": 2}, "max_iterations", "Max iterations exceeded"),
    "error": ([Http(401, {"error": {"message": "Expired."}})], {}, None, "HTTP 401: Expired; check CODEX_API_KEY"),
    "refusal": ([Say("I will not.", end="refusal")], {}, None, "The model refused: I will not."),
    "loop": ([use("ls")] * 6, {}, None, "keeps repeating"),
    "unusable_replies": ([Say(end="cut")] * 3, {}, None, "raise --max-tokens"),
    "overflow": ([Http(413, {"error": {"message": "Too big."}})] * 4, {}, None, "larger context"),
    "verify_failed": (["Done."] * 5, {"verify": "false"}, None, "`false` still fails after 5 tries"),
    "log_limit": ([Say(calls=(("nothing", {}),) * 1000), Say(hold=threading.Event())], {}, "error: Log limit", "Log"),
}


@pytest.mark.parametrize("reason", RUN_ENDINGS)
def test_a_run_that_ends_badly_says_why_and_can_still_be_undone(ws, model, box, reason):
    steps, limits, status, summary = RUN_ENDINGS[reason]
    write_tree(ws, BUGGY)
    before = read_tree(ws)
    model.will(patch_call("http"), *steps)
    record = run_agent(box, **limits)
    assert (record["reason"], record["exit_status"]) == (reason, status or f"error: {record['summary']}")
    assert summary in record["summary"] and record["logs"][0].startswith("[apply_patch] Applied")
    assert "+    return a + b\n" in record["patch"] and "note" not in record
    ok(box, "codex_rollback_patch", backup_id=record["backup_id"], repo_path=str(ws))
    assert read_tree(ws) == before


def test_a_verify_that_hangs_ends_at_the_deadline_and_one_that_is_refused_starts_no_turn(model, box):
    assert error_of(run_agent, box, verify="sudo true").code == "denied" and not model.requests
    model.will("Done.")
    record = run_agent(box, verify="sleep 60", timeout_secs=1)
    assert (record["exit_status"], record["patch"], record["backup_id"]) == ("timeout", None, None)


def test_the_event_log_is_bounded_and_a_reader_learns_what_it_missed(model, box):
    session = codex.open_session(box)
    for number in range(codex.MAX_EVENTS + 10):
        session.log.warn("x" * 100_000 if number == 20 else str(number))
    events = session.events()
    assert (len(events), events[0]["seq"]) == (codex.MAX_EVENTS, 11)
    assert len(events[10]["message"]) < codex.MAX_EVENT_BYTES + 100
    page = json.loads(text := ok(box, "codex_session_events", sessionId=session.id))
    assert (page["missed"], page["more"], page["cursor"]) == (10, True, page["events"][-1]["seq"])
    assert len(text) < 40_000


@pytest.mark.parametrize("pieces, lost", [(codex.MAX_EVENTS + 900, 0), (codex.MAX_DELTAS + 10, 10)])
def test_streamed_text_pushes_no_other_event_out(model, box, pieces, lost):
    chunks = [{"choices": [{"index": 0, "delta": {"content": "x"}}]}] * pieces
    last = {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}
    model.will(use("ls"), Http(200, sse(*chunks, last, "[DONE]")))
    own = {"sessionId": json.loads(ok(box, "codex_session_start", instructions="Look."))["sessionId"]}
    pages = [{"cursor": 0, "more": True}]
    while pages[-1]["more"] or pages[-1]["state"] != "idle":
        pages.append(json.loads(ok(box, "codex_session_events", cursor=pages[-1]["cursor"], waitMs=60_000, **own)))
    events = [event for page in pages[1:] for event in page["events"]]
    assert {"turn.started", "turn.ended"} <= {event["type"] for event in events}
    assert [event["item"]["tool"] for event in events if "tool" in event.get("item", {})] == ["ls", "ls"]
    assert [event["seq"] for event in events] == sorted({event["seq"] for event in events})
    assert sum(len(event.get("delta", "")) for event in events) == pieces - lost
    assert sum(page.get("missed", 0) for page in pages) == lost


def test_a_turn_is_running_although_an_older_question_is_open(model, box):
    session = codex.open_session(box)
    session.ask([{"id": "colour", "question": "Which colour?"}])
    model.will(model.held())
    session.send("Never mind that.")
    until(model.holding.is_set)
    assert session.state == "running"


def test_no_turn_runs_once_a_stop_has_overtaken_its_start(ws, model, box):
    session = codex.open_session(box, mode="workspace_write")
    start = session.backend.start
    session.backend.start = lambda *args: (session.stop(), start(*args))[1]
    model.will(use("write", path="late.txt", content="x"), "Done.")
    with suppress(codex.Error):
        session.send("one")
    until(lambda: not (session.backend.thread and session.backend.thread.is_alive()))
    assert (model.requests, read_tree(ws)) == ([], {})


def test_sessions_and_transcripts_are_bounded_and_a_newer_transcript_is_left_alone(model, box, monkeypatch):
    monkeypatch.setattr(codex, "MAX_SESSIONS", 2)
    monkeypatch.setattr(codex, "MAX_TRANSCRIPTS", 3)
    first, second = codex.open_session(box), codex.open_session(box)
    assert error_of(codex.open_session, box).code == "busy"
    first.stop()
    second.stop()
    stored = Path(box.policy.state_dir, "sessions", first.id)
    assert stored.stat().st_mode & 0o777 == 0o600
    stored.write_text('{"format": 99}\n')
    os.utime(stored, (1, 1))
    assert error_of(codex.open_session, box, resume=first.id).code == "newer_format"
    for name in "../lock", "session_" + "0" * 24:
        assert error_of(codex.open_session, box, resume=name).code == "not_found"
    for _ in range(8):
        codex.open_session(box).stop()
    assert stored.exists() and len(os.listdir(stored.parent)) <= 5


def test_a_run_reports_and_undoes_moves_of_ignored_files_and_of_folders(ws, backend, model, box):
    make_repo(ws, {".gitignore": ".env\n", ".env": "KEY=1\n", "src/a.py": "a = 1\n"})
    before = read_tree(ws)
    model.will(shell_call("mv .env .env.bak"), shell_call("git mv src lib || mv src lib"), "Moved.")
    record = run_agent(box, backend=backend)
    assert record["files_changed"] == [".env.bak", "lib/a.py", "src/a.py"]
    assert record["ignored_files_changed"] == [".env"] and "+++ b/lib/a.py" in record["patch"]
    assert (cli("rollback", record["backup_id"]).returncode, read_tree(ws)) == (0, before)
    assert "already rolled back" in cli("rollback", record["backup_id"]).stderr


def test_a_session_reports_and_undoes_only_its_own_work(ws, backend, model, box):
    plant(ws, {**BUGGY, "notes": "1\n"})
    with ExitStack() as stack:
        a, b = (stack.enter_context(codex.open_session(box, mode="write", backend=backend)) for _ in "ab")
        plant(ws, {"notes": "mine\n"})
        model.will(model.held(), patch_call(backend), shell_call("echo 1 > made"), "Fixed.")
        idle = in_thread(b.run, "Think.")
        until(model.holding.is_set, 60)
        record = a.run("Fix add.")
        model.gate.set()
        assert (idle()["files_changed"], idle()["backup_id"], b.changes()["patch"]) == ([], None, None)
    assert record["files_changed"] == a.changes()["files_changed"] == ["calc.py", "made"]
    undo(box, ws, record["backup_id"])
    assert read_tree(ws) == planted(ws, {**BUGGY, "notes": "mine\n"})


def test_a_runs_patch_and_undo_leave_out_what_the_user_saved_between_its_steps(ws, model, box):
    def user_saves(_):
        (ws / "f").write_text((ws / "f").read_text().replace("3", "mine"))
        return shell_call("sed -i s/5/five/ f")

    plant(ws, {"f": "1\n2\n3\n4\n5\n"})
    model.will(use("edit", path="f", oldText="1", newText="one"), user_saves, "Done.")
    record = run_agent(box)
    assert record["patch"].endswith("-1\n+one\n 2\n mine\n 4\n-5\n+five\n")
    undo(box, ws, record["backup_id"])
    assert (ws / "f").read_text() == "1\n2\nmine\n4\n5\n"


def test_a_run_says_so_where_the_users_lines_cannot_be_left_out_of_its_patch(ws, model, box):
    def user_saves(_):
        (ws / "f").write_text((ws / "f").read_text().replace("2", "mine"))
        return use("edit", path="f", oldText="5", newText="five")

    plant(ws, {"f": "1\n2\n3\n4\n5\n"})
    model.will(use("edit", path="f", oldText="1", newText="one"), user_saves, "Done.")
    record = run_agent(box)
    assert "+mine" in record["patch"] and "somebody else changed meanwhile in: f" in record["note"]


def test_a_run_of_many_edits_is_undone_whole_or_says_what_is_missing(ws, model, box, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    model.will(Say(calls=[("write", {"path": f"f{number}", "content": "x"}) for number in range(510)]), "Done.")
    record = run_agent(box)
    assert len(record["files_changed"]) == 510 and len(backups_of(box)) == 511
    redo = undo(box, ws, record["backup_id"])["undo_backup_id"]
    assert os.listdir(ws) == []
    monkeypatch.setattr(codex, "MAX_ENTRIES", 500)
    undo(box, ws, redo)
    assert "dropped from history for room" in refused(box, "undo", id=record["backup_id"])
    assert len(os.listdir(ws)) == 510


def test_the_patch_in_a_runs_result_is_cut_and_says_where_the_rest_is(ws, model, box):
    model.will(shell_call("seq 100000 > numbers"), "Done.")
    record = json.loads(text := ok(box, "codex_run", repo_path=str(ws), instructions="Count.", mode="write"))
    assert len(text) < 50_000 and record["patch_truncated"]
    assert f"the history tool with the id {record['backup_id']}" in record["patch"]
    assert ok(box, "history", id=record["backup_id"], offset=100_000).endswith("+100000")


def test_chat_undoes_a_turn_but_not_what_the_user_saved_before_it(ws, model):
    plant(ws, {**BUGGY, "notes": "1\n"})
    model.will(patch_call("http"), shell_call("echo 1 > made"), "Fixed.")
    with subprocess.Popen([*QUICK, "chat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as chat:
        chat.stdout.readline()
        mine = plant(ws, {"notes": "mine\n"})
        shown = chat.communicate(b"Fix add.\n/undo\n/diff\n/undo\n", timeout=60)[0].decode()
    assert read_tree(ws) == mine and "Nothing has changed.\nThere is nothing to undo." in shown


def test_a_session_of_the_first_release_resumes_with_all_that_it_changed(ws, backend, model, box):
    make_repo(ws, {**BUGGY, "old": "1\n"})
    before = read_tree(ws)
    model.will(patch_call(backend), shell_call("mkdir d && mv old d/new"), "Fixed.", shell_call("touch more"), "Done.")
    first = json.loads(released("run", "-r", ".", "--mode", "write", "--backend", backend, "-i", "one"))
    for name in (
        ".agents",
        ".aws",
        ".codex",
    ):  # Mount points that a killed Codex may leave. That release kept no folders.
        with suppress(OSError):
            (ws / name).rmdir()
    with codex.open_session(box, resume=first["session_id"]) as session:
        assert session.run("two")["files_changed"] == ["more"] and "one" in "".join(model.heard())
    with codex.open_session(box, resume=first["session_id"]) as session:
        whole = session.changes(backup=True)
    assert whole["files_changed"] == ["calc.py", "d/new", "more", "old"]
    redo = undo(box, ws, whole["backup_id"])["undo_backup_id"]
    assert read_tree(ws) == before
    undo(box, ws, redo)
    undo(box, ws, first["backup_id"])
    assert read_tree(ws) == {**before, **planted(ws, {"more": ""})}


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_a_conversation_of_the_first_release_resumes_whole(ws, model, toolbox, api):
    plant(ws, {"f": "".join(f"row-{number}.\n" for number in range(400))})
    answer = f"{'before ' * 300}MIDDLE{' after' * 300}"
    model.will(use("read", path="f"), answer, "Again.")
    first = json.loads(released("run", "-r", ".", "--api", api, "-i", "The task."))
    box = toolbox(api=api)
    codex.open_session(box, resume=first["session_id"]).stop()  # Opening it stores it in today's format.
    codex.open_session(box, resume=first["session_id"]).run("Next.")
    sent = json.dumps(model.requests[-1])
    assert [sent.count(part) for part in ("The task.", "row-200.", answer, "Next.")] == [1, 1, 1, 1]


# === Model errors ===


@pytest.mark.parametrize(
    "error",
    [
        {"code": 400, "message": "request (9203 tokens) exceeds the available...", "type": "exceed_context_size_error"},
        {"code": "context_length_exceeded", "message": "Too much."},
        {"type": "invalid_request_error", "message": "prompt is too long: 201000 tokens > 200000 maximum"},
        {"message": "Your input exceeds the context window of this model."},
        {"message": "This endpoint's maximum context length is 8192 tokens."},
        {"message": "This model's maximum prompt length is 131072"},
        {"message": "The input token count exceeds the maximum number of tokens allowed"},
        {"message": "Please reduce the length of the messages or completion."},
        "The number of tokens to keep is greater than the context length",
    ],
)
def test_each_vendors_overflow_is_recognised(error):
    assert codex.model_error({"error": error}, 400).code == codex.model_error([{"error": error}]).code == "overflow"


@pytest.mark.parametrize(
    "status, error, tokens",
    [
        (400, {"message": "request (9203 tokens) exceeds the available context size (4096 tokens)"}, 4096),
        (400, {"message": "Too much.", "type": "exceed_context_size_error", "n_ctx": 2048}, 2048),
        (400, "prompt too long; exceeded max context length by 918 tokens", 0),
        (400, "the input length exceeds the context length", 0),
        (500, {"message": "no user query found in messages"}, 0),
        (400, {"message": "max_tokens=16000 cannot be greater than max_model_len=8192"}, 8192),
        (400, {"message": "max_tokens=16000 cannot be greater than max_model_len=max_total_tokens=8192."}, 8192),
        (400, {"message": "This model's maximum context length is 8192 tokens. However, you requested 9000"}, 8192),
        (
            400,
            {"message": "Prompt contains 40000 tokens, too large for model with 32768 maximum context length"},
            32768,
        ),
        (400, {"message": "prompt is too long: 201000 tokens > 200000 maximum"}, 200_000),
        (400, {"message": "input length and `max_tokens` exceed context limit: 190000 + 16000 > 200000"}, 200_000),
        (400, {"message": "The input token count (9) exceeds the maximum number of tokens allowed (8)."}, 8),
        (400, {"message": "The input (9000 tokens) is longer than the model's context length (8192 tokens)."}, 8192),
        (400, {"message": "prompt token count of 70000 exceeds the limit of 64000"}, 64_000),
        (400, {"message": "Input tokens exceed the configured limit of 272000 tokens."}, 272_000),
        (400, {"message": "Input is too long for requested model."}, 0),
        (400, {"message": "invalid params, context window exceeds limit"}, 0),
        (400, {"message": "You passed 900 input tokens. However, the model's context length is only 8192"}, 8192),
        (400, {"message": "Input length (9000 tokens) exceeds the maximum allowed length (8186 tokens)"}, 8186),
        (400, {"message": "max_tokens must be at least 1, got -512"}, 0),
        (400, {"message": "Cannot truncate prompt with n_keep (15028) >= n_ctx (7424)"}, 7424),
        (422, {"message": "`inputs` must have less than 1024 tokens. Given: 1168"}, 1024),
        (429, {"message": "Request too large for m on tokens per min. The input or output tokens must be reduced"}, 0),
        (500, {"message": "Input prompt is too big compared to KV size."}, 0),
        (500, {"message": "Context size has been exceeded."}, 0),
        (400, {"message": "Provider returned error", "metadata": {"raw": '{"error": "prompt is too long"}'}}, 0),
    ],
)
def test_an_overflow_is_known_in_any_wording_with_the_window_that_it_states(status, error, tokens):
    found = codex.model_error({"error": error}, status)
    assert (found.code, found.details["tokens"]) == ("overflow", tokens)


@pytest.mark.parametrize("code", ["restart_policy: always", "LLM(max_model_len=2048)", "fail('input too long')"])
@pytest.mark.parametrize("lead", ["Failed to parse input at pos 9: <tool_call>", "error parsing tool call: raw='"])
def test_the_models_own_text_in_an_error_is_no_complaint(lead, code):
    error = codex.model_error({"error": {"message": lead + code}}, 500)
    assert (error.code, error.details["complaint"], error.details["retry"]) == ("model", None, True)


def test_a_rate_limit_is_no_overflow_although_it_speaks_of_tokens():
    error = codex.model_error({"error": {"message": "Request too large for tokens per min. Try again in 20ms."}}, 429)
    assert (error.code, error.details["retry"], error.details["wait_secs"]) == ("model", True, 0.02)


def test_a_call_that_the_server_could_not_read_is_tried_again_and_a_blocked_request_is_not():
    unread = {"message": "Failed to call a function.", "type": "invalid_request_error", "code": "tool_use_failed"}
    assert codex.model_error({"error": unread}, 400).details["retry"]
    assert codex.model_error({"error": {"message": "Request blocked by our usage policies"}}).code == "refusal"
    assert codex.model_error({"error": {"message": "The safety policy service is down."}}, 503).details["retry"]


@pytest.mark.parametrize("raw", ["No credit.", '{"error": {"message": "No credit."}}', {"message": "No credit."}])
def test_openrouters_wrapped_error_is_shown(raw):
    body = {"error": {"message": "Provider returned error", "code": 400, "metadata": {"raw": raw}}}
    assert "HTTP 400: Provider returned error: No credit;" in codex.model_error(body).message


# === Model wires ===


SDK_ORACLE = """
import json, sys, typing
import anthropic, openai, pydantic, typing_extensions as te
from anthropic.types import RawMessageStreamEvent, message_create_params
from openai.types.chat import ChatCompletionChunk, completion_create_params
from openai.types.responses import ResponseStreamEvent, response_create_params

def fits(value, kind):
    "Pydantic alone lets unknown keys and wrong tool shapes through."
    origin, args = te.get_origin(kind), te.get_args(kind)
    if origin in (te.Required, te.NotRequired, te.Annotated):
        return fits(value, args[0])
    if origin is typing.Union or getattr(origin, "__name__", "") == "UnionType":
        return any(fits(value, choice) for choice in args)
    if origin in (typing.Literal, te.Literal):
        return value in args
    if te.is_typeddict(kind):
        hints = te.get_type_hints(kind, include_extras=True)
        required = {key for key in hints if te.get_origin(hints[key]) is te.Required}
        known = isinstance(value, dict) and required <= value.keys() <= hints.keys()
        return known and all(fits(value[key], hints[key]) for key in value)
    if origin is dict:
        return isinstance(value, dict)
    if origin:
        return isinstance(value, list) and all(fits(item, args[0]) for item in value)
    return isinstance(value, (int, float) if kind is float else kind)

kinds = {
    "chat": (completion_create_params.CompletionCreateParamsStreaming, ChatCompletionChunk),
    "responses": (response_create_params.ResponseCreateParamsStreaming, ResponseStreamEvent),
    "messages": (message_create_params.MessageCreateParamsStreaming, RawMessageStreamEvent),
}
for api, (requests, events) in json.load(sys.stdin).items():
    for body in requests:
        for message in body.get("messages", ()):
            message.pop("reasoning_content", None)  # DeepSeek's, which OpenAI's types do not know.
        assert fits(body, kinds[api][0]), body
        assert not fits({**body, "tools": [{"nam": "read"}]}, kinds[api][0])
    adapter = pydantic.TypeAdapter(kinds[api][1])
    for event in events:
        if event not in ("[DONE]", {"type": "ping"}):
            adapter.validate_python(event)

url, hello = sys.argv[1], [{"role": "user", "content": "Hello"}]
client = openai.OpenAI(base_url=url, api_key="none")
with client.chat.completions.stream(model="m", messages=hello) as stream:
    message = stream.get_final_completion().choices[0].message
    print(json.dumps([message.content, json.loads(message.tool_calls[0].function.arguments)]))
with client.responses.stream(model="m", input=hello) as stream:
    response = stream.get_final_response()
    print(json.dumps([response.output_text, json.loads(response.output[-1].arguments)]))
client = anthropic.Anthropic(base_url=url[:-3], api_key="none")
with client.messages.stream(model="m", messages=hello, max_tokens=9) as stream:
    blocks = stream.get_final_message().content
    print(json.dumps([blocks[1].text, blocks[2].input]))
"""


def test_our_requests_and_the_scripted_replies_pass_the_official_sdks(ws, model, toolbox):
    python, traffic = peer("sdk/bin/python"), {}
    write_tree(ws, {**BUGGY, "a.png": PICTURE[:99]})
    both = Say("Looking.", (("read", {"path": "calc.py"}), ("read", '{"path": "ca'), ("read", {"path": "a.png"})))
    for api in APIS:
        model.requests, model.streams = [], []
        model.will(both, Say("Half", end="cut"), "Done.", Say("No.", end="refusal"))
        with codex.open_session(toolbox(api=api, effort="low"), mode="workspace_write", interactive=True) as session:
            assert [session.run(text)["reason"] for text in ("one", "two")] == ["done", "refusal"]
        traffic[api] = model.requests, [event for stream in model.streams for event in stream]
    traffic["chat"][0].append(codex.WIRES["chat"].request(session.backend.model.options._replace(official=True), []))
    data = json.dumps(traffic)
    model.will(both._replace(calls=both.calls[:1]), *[both._replace(calls=both.calls[:1])] * 2)
    done = subprocess.run([python, "-c", SDK_ORACLE, model.url], input=data, capture_output=True, text=True)
    assert done.stdout.splitlines() == ['["Looking.", {"path": "calc.py"}]'] * 3, done.stderr


@pytest.mark.parametrize("api", APIS)
def test_the_scripted_model_refuses_unpaired_calls_and_edited_history(model, toolbox, api):
    model.will(use("ls"), "Done.")
    run_agent(box := toolbox(api=api), "one")
    good, key = model.requests[-1], "input" if api == "responses" else "messages"
    history, endpoint = good[key], codex.model_endpoint(box.settings)
    for change, complaint in (
        ({key: history[:-1]}, "has no result"),
        ({key: [*history[:-1], {"role": "user", "content": "two"}, history[-1]]}, "has no result"),
        ({key: [*history, history[-1]]}, "has no call"),
        ({key: json.loads(json.dumps(history).replace('"one"', '"uno"'))}, "different conversation"),
        ({"tools": good["tools"][1:]}, "different conversation"),
        ({"model": ""}, ""),
    ):
        error = error_of(codex.exchange, endpoint, {}, codex.WIRES[api].path, {**good, **change}, list, codex.Cancel())
        assert "HTTP 400" in error.message and complaint in model.faults.pop()


def chat_chunks(*deltas, end="tool_calls"):
    chunks = [{"choices": [{"finish_reason": None, "index": 0, "delta": delta}]} for delta in deltas]
    usage = {"choices": [], "usage": {"completion_tokens": 21, "prompt_tokens": 208}}
    return [*chunks, {"choices": [{"finish_reason": end, "index": 0, "delta": {}}]}, usage, "[DONE]"]


def chat_call(arguments, name="read_file", **fields):
    return {"tool_calls": [{**fields, "function": codex.without_nulls(name=name, arguments=arguments)}]}


def responses_end(*items, **fields):
    response = {"status": "completed", "usage": {"input_tokens": 208, "output_tokens": 21}, **fields}
    done = [{"type": "response.output_item.done", "item": item} for item in items]
    return [*done, {"type": "response.completed", "response": response}]


def messages_blocks(block, *pieces, end="tool_use"):
    usage = {"cache_read_input_tokens": 207, "input_tokens": 1, "output_tokens": 0}
    deltas = ({"type": "input_json_delta", "partial_json": piece} for piece in pieces)
    return [
        {"type": "message_start", "message": {"content": [], "stop_reason": None, "usage": usage}},
        *[{"type": "content_block_start", "index": 0, "content_block": block}] * bool(block),
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "message_delta", "delta": {"stop_reason": end}, "usage": {"output_tokens": 21}},
        {"type": "message_stop"},
    ]


def assembled(api, events):
    """Feeds a stream one byte at a time, with CRLF and a comment. An object is a reply that was not streamed."""
    data = b"" if isinstance(events, dict) else (": waiting\n\n" + sse(*events)).replace("\n", "\r\n").encode()
    stream = codex.server_events(bytes([byte]) for byte in data) if data else [events]
    return codex.WIRES[api].assemble(stream, lambda _: None)


CALC, CALC_JSON, CALC_CUT = {"path": "calc.py"}, '{"path": "calc.py"}', '{"path": "'
LLAMA_CALL = {"type": "function_call", "status": "completed", "call_id": "fc_vGn", "name": "read_file"}
LLAMA_USE = {"type": "tool_use", "id": "ORXZ", "name": "read_file"}
CHAT_USAGE = {"usage": {"prompt_tokens": 208, "completion_tokens": 21}}
USAGE = {"usage": {"input_tokens": 208, "output_tokens": 21}}
# Trimmed from what llama.cpp b9222 and Ollama 0.24.0 sent; the others are as their users report them.
SERVER_REPLIES = {
    "llama.cpp, a call in pieces": (
        "chat",
        chat_chunks({"content": None}, chat_call("{", index=0, id="Uk"), chat_call(CALC_JSON[1:], None, index=0)),
        ("done", "", [CALC]),
    ),
    "llama.cpp, a cut call": ("chat", chat_chunks(chat_call(CALC_CUT, index=0), end="length"), ("cut", "", [None])),
    "llama.cpp, not streamed": (
        "chat",
        {"choices": [{"finish_reason": "tool_calls", "message": chat_call(CALC_JSON, id="6o")}], **CHAT_USAGE},
        ("done", "", [CALC]),
    ),
    "llama.cpp, an item with no id": (
        "responses",
        responses_end({**LLAMA_CALL, "arguments": CALC_JSON}),
        ("done", "", [CALC]),
    ),
    "llama.cpp, a cut call as completed": (
        "responses",
        responses_end({**LLAMA_CALL, "arguments": CALC_CUT}),
        ("done", "", [None]),
    ),
    "llama.cpp, a response that is not streamed": (
        "responses",
        {"object": "response", "status": "completed", "output": [{**LLAMA_CALL, "arguments": CALC_JSON}], **USAGE},
        ("done", "", [CALC]),
    ),
    "llama.cpp, a block with no input": (
        "messages",
        messages_blocks(LLAMA_USE, "{", CALC_JSON[1:]),
        ("done", "", [CALC]),
    ),
    "llama.cpp, a cut block": ("messages", messages_blocks(LLAMA_USE, CALC_CUT, end="max_tokens"), ("cut", "", [None])),
    "Ollama, whole calls under one index": (
        "chat",
        chat_chunks({"content": "", **chat_call(CALC_JSON, index=0, id="a")}, chat_call("", index=0, id="b")),
        ("done", "", [CALC, {}]),
    ),
    "Ollama, null output": ("responses", responses_end(output=None, error=None), ("done", "", [])),
    "Ollama, no block": ("messages", messages_blocks(None, end="max_tokens"), ("cut", "", [])),
    "Ollama, null content": (
        "messages",
        {"type": "message", "content": None, "stop_reason": "max_tokens", **USAGE},
        ("cut", "", []),
    ),
    "Gemini, no index, no id, an object and stop": (
        "chat",
        chat_chunks(chat_call(CALC), chat_call("{}"), end="stop"),
        ("done", "", [CALC, {}]),
    ),
    "Azure, a filter chunk and a line separator": (
        "chat",
        [{"choices": [], "prompt_filter_results": []}, *chat_chunks({"content": "é\u2028日"}, end="stop")],
        ("done", "é\u2028日", []),
    ),
    "calls that interleave": (
        "chat",
        chat_chunks(chat_call("{", index=0, id="a"), chat_call("[1]", index=1, id="b"), chat_call("}", None, index=0)),
        ("done", "", [{}, None]),
    ),
    "a call is announced and none comes": ("chat", chat_chunks({"content": "Now:"}), ("malformed", "Now:", [])),
    "a block is announced and none comes": ("messages", messages_blocks(None, end="tool_use"), ("malformed", "", [])),
    "the older function_call": (
        "chat",
        chat_chunks({"function_call": {"name": "read_file", "arguments": CALC_JSON}}, end="function_call"),
        ("done", "", [CALC]),
    ),
    "OpenRouter, a malformed call as stop": (
        "chat",
        [{"choices": [{"finish_reason": "stop", "native_finish_reason": "MALFORMED_FUNCTION_CALL"}], **CHAT_USAGE}],
        ("malformed", "", []),
    ),
    "a reason and no [DONE]": ("chat", chat_chunks(chat_call(CALC_JSON))[:-1], ("done", "", [CALC])),
    "[DONE] and no reason": ("chat", chat_chunks(chat_call(CALC_JSON), end=None), ("done", "", [CALC])),
    "a reason and no message_stop": ("messages", messages_blocks(LLAMA_USE, CALC_JSON)[:-1], ("done", "", [CALC])),
    "message_stop and no reason": ("messages", messages_blocks(LLAMA_USE, CALC_JSON, end=None), ("done", "", [CALC])),
    "Mistral, content in parts": (
        "chat",
        chat_chunks({"content": [{"type": "thinking", "thinking": []}, {"type": "text", "text": "So"}]}, end="stop"),
        ("done", "So", []),
    ),
    "content as a string": ("responses", responses_end({"type": "message", "content": "So"}), ("done", "So", [])),
    "Gemini, its own word for a block": ("chat", chat_chunks(end="content_filter: RECITATION"), ("refusal", "", [])),
    "null for arguments": ("chat", chat_chunks(chat_call("null", index=0, id="a")), ("done", "", [None])),
    "a refusal as a field": ("chat", chat_chunks({"refusal": "No."}, end="stop"), ("refusal", "No.", [])),
    "a refusal as a part": (
        "responses",
        responses_end({"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}),
        ("refusal", "No.", []),
    ),
    "a pause": ("messages", messages_blocks({"type": "text", "text": "So"}, end="pause_turn"), ("pause", "So", [])),
}


@pytest.mark.parametrize("name", SERVER_REPLIES)
def test_replies_of_real_servers_are_read_rightly(name):
    api, events, expected = SERVER_REPLIES[name]
    reply = assembled(api, events)
    assert (reply.end, reply.text, [call.arguments for call in reply.calls]) == expected
    assert reply.usage[:2] == (208, 21)
    assert len({call.id for call in reply.calls if call.id and call.name == "read_file"}) == len(reply.calls)
    echoed = [json.loads(raw) for _, kind, _, raw in request_acts({"input": reply.items}) if kind == "call"]
    assert echoed == [call.arguments or {} for call in reply.calls]


def test_what_a_vendor_adds_to_a_reply_is_echoed():
    extra, details = {"google": {"thought_signature": "S"}}, [{"type": "reasoning.encrypted", "data": "D"}]
    deltas = [{"reasoning_content": "a", "reasoning": "c"}, {"reasoning_content": "b", "reasoning_details": details}]
    (message,) = assembled("chat", chat_chunks(*deltas, chat_call("{}", id="1", extra_content=extra))).items
    assert (message["reasoning_content"], message["reasoning"], message["reasoning_details"]) == ("ab", "c", details)
    assert message["tool_calls"][0]["extra_content"] == extra
    item = {"type": "message", "phase": "commentary", "novel": 1, "content": [{"type": "output_text", "text": "So"}]}
    assert assembled("responses", responses_end(item)).items == [item]
    block = {"type": "redacted_thinking", "data": "D", "novel": 1}
    assert assembled("messages", messages_blocks(block)).items == [{"role": "assistant", "content": [block]}]


@pytest.mark.parametrize(
    "pieces, paths",
    [
        ([("a", "read", ""), ("b", "", '{"path":'), ("b", "", '"1"}')], ["1"]),
        ([("", "read", '{"path":"1"}'), ("", "read", '{"path":"2"}')], ["1", "2"]),
        ([("", "read", '{"path":"}'), ("", "read", '{"}')], ["}{"]),
    ],
)
def test_calls_under_one_index_are_told_apart_by_what_they_hold(pieces, paths):
    reply = codex.ChatReply()
    for key, name, arguments in pieces:
        reply.add_call({"index": 0, "id": key, "function": {"name": name, "arguments": arguments}})
    assert [call.arguments["path"] for call in reply.finish("tool_calls", {}).calls] == paths


def test_an_unknown_end_is_an_error_that_names_it():
    odd = chat_chunks(end="odd"), responses_end(status="odd"), messages_blocks(None, end="odd")
    for api, events in zip(APIS, odd):
        assert "'odd'" in error_of(assembled, api, events).message


def test_openrouters_reasoning_goes_back_in_whole_blocks():
    text = {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0}
    summary = {"type": "reasoning.summary", "index": 1}
    sealed = [{"type": "reasoning.encrypted", "index": 1, "data": data} for data in "AB"]
    pieces = [{**text, "text": "Let ", "signature": ""}, {**text, "text": "me."}, {**text, "signature": "S"}]
    pieces += [{**text, "signature": None}, {**summary, "summary": "a"}, {**summary, "summary": "b"}, *sealed]
    items = assembled("chat", chat_chunks(*({"reasoning_details": [piece]} for piece in pieces), chat_call("{}"))).items
    whole = [{**text, "text": "Let me.", "signature": "S"}, {**summary, "summary": "ab"}, *sealed]
    assert items[0]["reasoning_details"] == whole
    assert set(codex.WIRES["chat"].without_signed_reasoning(items)[0]) == {"role", "content", "tool_calls"}


def test_reasoning_without_an_index_is_merged_up_to_each_signature():
    pieces = [{"text": "a"}, {"text": "b", "signature": "S"}, {"text": "c"}, {"signature": "T"}]
    items = assembled("chat", chat_chunks(*({"reasoning_details": [piece]} for piece in pieces), chat_call("{}"))).items
    assert items[0]["reasoning_details"] == [{"text": "ab", "signature": "S"}, {"text": "c", "signature": "T"}]


@pytest.mark.parametrize(
    "failure",
    [
        'error: {"code": 500, "message": "Broke."}',
        'event: error\ndata: {"code": 500, "message": "Broke."}',
        "event: error\ndata: Broke.",
        'data: {"object": "error", "code": 500, "message": "Broke."}',
    ],
)
def test_a_failure_in_the_midst_of_a_stream_is_no_whole_reply(failure):
    stream = f"{sse(chat_chunks({'content': 'Let me'})[0])}{failure}\n\n{sse('[DONE]')}".encode()
    error = error_of(codex.WIRES["chat"].assemble, codex.server_events([stream]), len)
    assert "Broke" in error.message and error.details["retry"]


def test_cached_tokens_are_read_under_each_name():
    for api, events in (
        ("chat", [{"usage": {"prompt_tokens_details": {"cached_tokens": 207}}}, *chat_chunks(end="stop")[:1]]),
        ("chat", [{"usage": {"prompt_cache_hit_tokens": 207}}, *chat_chunks(end="stop")[:1]]),
        ("responses", responses_end(usage={"input_tokens_details": {"cached_tokens": 207}})),
        ("messages", messages_blocks(LLAMA_USE)),
    ):
        assert assembled(api, events).usage.cached_tokens == 207


def test_empty_reasoning_is_sent_back_and_only_claude_is_asked_to_cache():
    thinking = assembled("chat", chat_chunks({"reasoning_content": ""}, chat_call("{}"))).items[0]
    plain = assembled("chat", chat_chunks({"reasoning_content": None}, chat_call("{}"))).items[0]
    assert thinking["reasoning_content"] == "" and "reasoning_content" not in plain
    for name, cache in ("anthropic/claude-opus", {"type": "ephemeral"}), ("qwen3", None):
        assert codex.WIRES["chat"].request(codex.RequestOptions(name, "", [], 1), []).get("cache_control") == cache


# === Conversations ===


def talk(*passages, api="chat"):
    conversation = codex.Conversation(codex.WIRES[api], alternates=True)
    for passage in passages:
        conversation.add(codex.Passage("prompt", passage) if isinstance(passage, str) else passage)
    return conversation


def step_giving(*outputs, arguments="{}"):
    calls = (chat_call(arguments, "read", id=f"{output[:8]}{n}") for n, output in enumerate(outputs))
    reply = codex.WIRES["chat"].assemble(chat_chunks(*calls)[:-1], len)
    return codex.Passage("step", "", reply.items, list(map(codex.CallResult, reply.calls, outputs)))


def test_all_steps_but_the_last_go_to_the_digest():
    steps = (step_giving(f"{n:04}" * 1000, arguments=json.dumps({"path": f"file{n}.py"})) for n in range(30))
    conversation = talk("Task.", *steps)
    assert not conversation.shorten(conversation.size) and conversation.shorten(120_000)
    digest, call, result = conversation.messages()
    assert digest["role"] == "user" and "Task." in digest["content"]
    assert re.findall(r"file(\d+)\.py", digest["content"]) == [str(n) for n in range(29)]
    assert (result["tool_call_id"], result["content"]) == (call["tool_calls"][0]["id"], "0029" * 1000)


def test_any_conversation_is_made_to_fit_and_keeps_the_task_and_the_latest_prompt():
    chance = random.Random(1)
    for _ in range(12):
        room, conversation, latest = chance.choice([8000, 20_000, 100_000]), talk("The task."), "The task."
        for number in range(60):
            text = f"{number}:" + chance.choice('a"日') * chance.choice([5, 300, 4000, 30_000])
            if chance.random() < 0.3:
                conversation.add(codex.Passage("prompt", latest := text[:1000]))
            elif chance.random() < 0.1:
                conversation.add(step_giving("Written.", arguments=json.dumps({"content": text[:2000]})))
            else:
                conversation.add(step_giving(*[text] * chance.choice([1, 1, 5])))
            conversation.shorten(room)
            messages = conversation.messages()
            assert codex.json_size(messages) <= room * 1.02 and not misplaced_message({"messages": messages})
            said = "".join(message["content"] for message in messages if message["role"] == "user")
            assert "The task." in said and latest in said


def test_a_correction_is_a_message_of_its_own_where_the_server_takes_that():
    conversation = talk("Task.", step_giving("Output."))
    conversation.alternates = False
    conversation.correct("Again.")
    assert [message["content"] for message in conversation.messages()] == ["Task.", None, "Output.", "Again."]


def test_a_task_that_fills_the_window_is_not_cut_and_leaves_the_latest_output():
    conversation = talk("long " * 4000, step_giving("old" * 900), step_giving("new" * 600))
    conversation.shorten(10_000)
    sent = json.dumps(conversation.messages())
    assert "long " * 4000 in sent and "new" * 600 in sent and "oldold" * 9 not in sent


# === Model transport ===


@pytest.fixture
def naps(monkeypatch):
    """The waits between retries, which are noted and not waited."""
    noted = []
    monkeypatch.setattr(codex.Cancel, "sleep", lambda _, secs: noted.append(secs))
    return noted


def endpoint_for(**env):
    return codex.model_endpoint(codex.load_settings({}, {"HOME": os.environ["HOME"], **env}))


@pytest.mark.parametrize(
    "provider, url, api, base, header",
    [
        ("openai", "", "responses", "https://api.openai.com/v1", "Authorization"),
        ("openai", "https://api.openai.com/", "responses", "https://api.openai.com/v1", "Authorization"),
        ("anthropic", "", "messages", "https://api.anthropic.com/v1", "x-api-key"),
        ("openai", "http://[::1]:8080", "chat", "http://[::1]:8080/v1", "Authorization"),
        ("openai", "http://a.invalid/api/v1/chat/completions", "chat", "http://a.invalid/api/v1", "Authorization"),
        (
            "openai",
            "https://a.invalid/openai/responses?api-version=1",
            "responses",
            "https://a.invalid/openai",
            "api-key",
        ),
        ("openai", "https://a.invalid/v1/messages", "messages", "https://a.invalid/v1", "x-api-key Authorization"),
        ("openai", "https://a.invalid/v1beta/openai/", "chat", "https://a.invalid/v1beta/openai", "Authorization"),
        (
            "openai",
            "https://a.invalid/deployments/d?api-version=1",
            "chat",
            "https://a.invalid/deployments/d",
            "api-key",
        ),
    ],
)
def test_the_provider_and_the_url_choose_the_api(ws, provider, url, api, base, header):
    endpoint = endpoint_for(CODEX_PROVIDER=provider, CODEX_BASE_URL=url, CODEX_API_KEY=f" {MODEL_KEY}\n")
    assert (endpoint.api, endpoint.base, endpoint.query) == (api, base, "".join(url.partition("?")[1:]))
    assert {name for name, value in endpoint.headers().items() if value.endswith(MODEL_KEY)} == set(header.split())


@pytest.mark.parametrize(
    "env, advice",
    [
        ({}, "Set CODEX_API_KEY or OPENAI_API_KEY"),
        ({"CODEX_API_KEY": " "}, "is empty"),
        ({"CODEX_PROVIDER": "anthropic", "OPENAI_API_KEY": MODEL_KEY}, "ANTHROPIC_API_KEY"),
        ({"CODEX_API_KEY": f"{MODEL_KEY}\nmore"}, "Set CODEX_API_KEY again"),
        ({"CODEX_API_KEY": f"{MODEL_KEY}\u201d"}, "Set CODEX_API_KEY again"),
        ({"CODEX_PROVIDER": "olama", "CODEX_API_KEY": MODEL_KEY}, "CODEX_PROVIDER must be"),
        ({"CODEX_PROVIDER": "openai-compatible", "CODEX_API_KEY": MODEL_KEY}, "--base-url"),
        ({"CODEX_BASE_URL": "localhost:11434"}, "--base-url"),
        ({"CODEX_BASE_URL": "http://127.0.0.1:114340/v1"}, "--base-url"),
        ({"CODEX_BASE_URL": "http://127.0.0.1:80800/v1"}, "--base-url"),
        ({"CODEX_BASE_URL": f"http://me:{MODEL_KEY}@127.0.0.1/v1"}, "--base-url"),
    ],
)
def test_a_bad_endpoint_is_refused_before_any_request_and_without_showing_the_key(ws, env, advice):
    message = error_of(endpoint_for, **env).message
    assert advice in message and MODEL_KEY not in message


@pytest.mark.parametrize("api", APIS)
def test_a_request_holds_nothing_optional_and_a_local_server_needs_no_key(model, toolbox, api):
    model.will("Done.", "Done.")
    run_agent(toolbox(api=api))
    own = {
        "chat": "messages max_tokens stream_options",
        "responses": "input instructions max_output_tokens store include prompt_cache_key",
        "messages": "messages system max_tokens cache_control",
    }
    assert set(model.requests[0]) == {"model", "stream", "tools", *own[api].split()}
    assert model.requests[0]["model"] == "mock-model" and not model.requests[0].get("store")
    path, headers = model.seen[-1]
    assert (path, headers["Authorization"], headers["x-api-key"]) == (APIS[api], None, None)
    assert headers["User-Agent"].startswith("codex.py/") and bool(headers["anthropic-version"]) == (api == "messages")
    model.names = ["small", "large"]
    assert "--model to one of: small, large" in error_of(run_agent, toolbox(api=api)).message
    run_agent(toolbox(api=api, model="large", env={**os.environ, "CODEX_API_KEY": MODEL_KEY}))
    assert model.seen[-1][1]["x-api-key" if api == "messages" else "Authorization"].endswith(MODEL_KEY)


def api_error(status, message, headers=(), **fields):
    return Http(status, {"error": {"message": message, **fields}}, dict(headers))


HTML_PAGE = "<!DOCTYPE html><html><title>Sign in</title><body>\n" + "<p>text</p>" * 999, {"Content-Type": "text/html"}
UNFINISHED_WRITE = Say(calls=(("write", {"path": "never.txt", "content": "x"}),), unclosed=True)
# The answer, the number of requests that it takes to give up, and what the one sentence holds.
MODEL_FAILURES = {
    "401": (api_error(401, "Bad key."), 1, "HTTP 401: Bad key; check CODEX_API_KEY"),
    "unknown model": (api_error(404, "model 'x' not found"), 1, "model 'x' not found; check --model"),
    "wrong path": (Http(404, "404 page not found"), 1, "404 page not found; check --model, --base-url"),
    "a list": (Http(400, [{"error": {"code": 400, "message": "Odd."}}]), 1, "HTTP 400: Odd; check --model"),
    "no credit": (api_error(429, "Pay.", code="insufficient_quota"), 1, "HTTP 429: Pay; wait, or check the credit"),
    "429": (api_error(429, "Quota per minute."), 5, "HTTP 429: Quota per minute; wait"),
    "408": (Http(408), 5, "HTTP 408: Request Timeout"),
    "503": (api_error(503, "Loading model", code=503), 5, "HTTP 503: Loading model; try again later"),
    "told not to retry": (api_error(500, "No.", {"x-should-retry": "false"}), 1, "HTTP 500"),
    "told to retry": (api_error(400, "Yes.", {"x-should-retry": "true"}), 5, "HTTP 400"),
    "a wait past the deadline": (api_error(429, "Later.", {"Retry-After": "400"}), 1, "HTTP 429: Later"),
    "error as a 200": (api_error(200, "No credit.", code=402), 1, "HTTP 402: No credit"),
    "error event": (Http(200, sse({"type": "error", "error": {"message": "Overloaded"}})), 5, "Overloaded; try again"),
    "page as a 200": (Http(200, *HTML_PAGE), 1, "a web page titled 'Sign in', not a model API; check --base-url"),
    "page as a 502": (Http(502, *HTML_PAGE), 5, "HTTP 502: a web page titled 'Sign in'"),
    "no closing event": (UNFINISHED_WRITE, 5, "broke off before its end"),
    "cut inside an event": (Http(200, 'data: {"choi'), 5, "broke off before its end"),
    "cut inside a chunk": (Http(200, "ff\r\ndata: ", {"Transfer-Encoding": "chunked"}), 5, "--base-url"),
    "nothing": (Http(200), 5, "--base-url"),
}


@pytest.mark.parametrize("api", APIS)
def test_a_failing_model_is_retried_or_ends_in_one_sentence(ws, model, toolbox, naps, api):
    box = toolbox(api=api, model="m")
    for name, (answer, tries, sentence) in MODEL_FAILURES.items():
        model.requests.clear()
        model.will(*[answer] * tries)
        record = run_agent(box)
        assert (record["reason"], len(model.requests)) == ("error", tries), name
        assert sentence in record["summary"] and "\n" not in record["summary"] and len(record["summary"]) < 300, name
        assert model.requests == model.requests[:1] * tries and read_tree(ws) == {}, name


def test_a_complaint_that_is_cut_in_the_midst_of_the_key_shows_none_of_it(model, toolbox, monkeypatch):
    monkeypatch.setenv("CODEX_API_KEY", MODEL_KEY)
    model.will(api_error(401, f"{'x' * 380} {MODEL_KEY}"))
    summary = run_agent(toolbox())["summary"]
    assert "HTTP 401" in summary and MODEL_KEY[:10] not in summary


@pytest.mark.parametrize(
    "api, event",
    [
        ("chat", {"choices": [{"finish_reason": "error", "error": {"message": "Upstream fell over."}}]}),
        ("responses", {"type": "error", "code": "server_error", "message": "Upstream fell over."}),
        ("responses", {"type": "response.failed", "response": {"error": {"message": "Upstream fell over."}}}),
    ],
)
def test_an_error_in_the_middle_of_a_stream_is_retried(model, toolbox, naps, api, event):
    model.will(Http(200, sse(event)), "Done.")
    record = run_agent(toolbox(api=api))
    assert record["exit_status"] == "success" and "Upstream fell over" in record["logs"][0]


def test_retries_back_off_and_obey_retry_after(model, box, naps):
    past, both = "Wed, 21 Oct 2015 07:28:00 GMT", {"retry-after-ms": "1500", "Retry-After": "9"}
    model.will(*(Http(429, "", headers) for headers in ({"Retry-After": "7"}, both, {"Retry-After": past})), use("ls"))
    model.will(*[Http(529, "", {"Retry-After": "nan"})] * 4, "Done.")
    assert run_agent(box)["exit_status"] == "success"
    assert naps[:3] == [7, 1.5, 0]
    assert [0.75 * full <= nap <= full for nap, full in zip(naps[3:], (0.5, 1, 2, 4))] == [True] * 4


def test_an_interrupt_cuts_the_wait_for_a_retry_short(model, box):
    model.will(Http(429, "", {"Retry-After": "200"}))
    cancel = codex.Cancel()
    record = run_agent(box, cancel=cancel, on_event=lambda event: event["type"] == "error" and cancel.set())
    assert (record["reason"], len(model.requests)) == ("interrupted", 1)


def test_a_stalled_stream_is_given_up_and_nothing_in_it_runs(ws, model, toolbox, naps):
    model.will(UNFINISHED_WRITE._replace(hold=model.gate), "Done.")
    record = run_agent(toolbox(idle_timeout=1))
    assert "silent for 1 s; raise --idle-timeout" in record["logs"][0]
    assert (record["exit_status"], read_tree(ws)) == ("success", {})


def test_a_server_that_is_not_running_is_named(toolbox, naps):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}/v1"
        summary = run_agent(toolbox(base_url=url))["summary"]
    assert summary == f"HTTP request failed: {url}: Connection refused; check --base-url, and that the server runs."


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_no_redirect_is_followed(model, toolbox, status):
    model.will(Http(status, "", {"Location": f"{model.url}/elsewhere"}))
    assert f"redirects to {model.url}/elsewhere" in run_agent(toolbox(model="m"))["summary"]
    assert [path for path, _ in model.seen] == [APIS["chat"]]


def test_a_proxy_is_used_for_other_hosts_and_never_for_loopback(model, toolbox):
    model.will("Direct.", "By proxy.")
    env = {**os.environ, "http_proxy": f"http://me:p%40ss@127.0.0.1:{model.server_port}"}
    for url in model.url, "http://model.invalid/v1":
        run_agent(toolbox(env=env, base_url=url, model="m"))
    assert [(path, headers["Proxy-Authorization"]) for path, headers in model.seen] == [
        (APIS["chat"], None),
        (f"http://model.invalid{APIS['chat']}", "Basic " + base64.b64encode(b"me:p@ss").decode()),
    ]
    for exempt, proxy in ("*", ""), ("x, .invalid", ""), ("model.invalid:80", ""), ("el.invalid", "http://p:1"):
        assert codex.proxy_for("https", "model.invalid", {"HTTPS_PROXY": "p:1", "NO_PROXY": exempt}) == proxy


def test_https_trusts_ssl_cert_file_and_tunnels_through_a_proxy(home, model, toolbox, naps, monkeypatch):
    need(shutil.which("openssl"), "openssl")
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=test"
    names = "subjectAltName=IP:127.0.0.1,DNS:model.invalid"
    subprocess.run([*make.split(), "-addext", names], cwd=home, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(home / "cert", home / "key")
    tunnels = []

    def serve_securely(connection, address):
        with suppress(OSError):
            if connection.recv(1, socket.MSG_PEEK) == b"C":
                with connection.makefile("rb") as lines:
                    tunnels.append(b"".join(iter(lines.readline, b"\r\n")).decode())
                connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
            with context.wrap_socket(connection, server_side=True) as secure:
                ModelHandler(secure, address, model)

    def summary(url=f"https://127.0.0.1:{model.server_port}", **env):
        env = {"HOME": str(home), "CODEX_API_KEY": MODEL_KEY, **env}
        return run_agent(toolbox(env=env, base_url=url, model="m"))["summary"]

    monkeypatch.setattr(model, "finish_request", serve_securely)
    model.will("Direct.", "Tunnelled.")
    assert summary(SSL_CERT_FILE=str(home / "cert")) == "Direct."
    proxy = f"127.0.0.1:{model.server_port}"
    assert summary("https://model.invalid", SSL_CERT_FILE=str(home / "cert"), https_proxy=proxy) == "Tunnelled."
    assert tunnels[0].startswith("CONNECT model.invalid:443 ") and MODEL_KEY not in tunnels[0]
    assert "SSL_CERT_FILE" in summary()
    assert "SSL_CERT_FILE" in summary(SSL_CERT_FILE=str(home / "missing"))
    assert not naps


def test_a_url_that_names_an_api_is_posted_to_as_it_is(model, toolbox):
    model.will("Done.")
    url = f"{model.url}/responses?api-version=preview"
    assert run_agent(toolbox(base_url=url, model="m"))["summary"] == "Done."
    assert [path for path, _ in model.seen] == ["/v1/responses?api-version=preview"]


@pytest.mark.parametrize(
    "env, sent",
    [
        ({}, "openai"),
        ({"CODEX_BASE_URL": "https://api.openai.com/v1"}, "openai"),
        ({"OPENAI_BASE_URL": "https://own.invalid/v1"}, "openai"),
        ({"OPENAI_BASE_URL": "https://own.invalid/v1", "CODEX_BASE_URL": "https://own.invalid/v2"}, "openai"),
        ({"OPENAI_BASE_URL": "https://own.invalid/v1", "CODEX_BASE_URL": "https://other.invalid/v1"}, None),
        ({"CODEX_BASE_URL": "https://api.openai.com.other.invalid/v1"}, None),
        ({"CODEX_BASE_URL": "http://api.openai.com/v1"}, None),
        ({"CODEX_BASE_URL": "https://api.anthropic.com"}, "anthropic"),
        ({"CODEX_BASE_URL": "https://api.anthropic.com.other.invalid"}, None),
        ({"CODEX_PROVIDER": "anthropic", "ANTHROPIC_BASE_URL": "https://own.invalid"}, "anthropic"),
        ({"CODEX_PROVIDER": "anthropic", "CODEX_BASE_URL": "https://other.invalid"}, None),
        ({"CODEX_BASE_URL": "https://other.invalid", "CODEX_API_KEY": "made-up-general"}, "general"),
    ],
)
def test_a_providers_key_is_only_for_that_provider(ws, env, sent):
    keys = {"HOME": os.environ["HOME"], "OPENAI_API_KEY": "made-up-openai", "ANTHROPIC_API_KEY": "made-up-anthropic"}
    assert codex.model_key(codex.load_settings({}, {**keys, **env}))[1] == (f"made-up-{sent}" if sent else "")


def test_another_server_is_sent_no_providers_key(toolbox, model, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", MODEL_KEY)
    model.will("Done.", "Done.")
    run_agent(toolbox())
    assert not any(MODEL_KEY in str(headers) for _, headers in model.seen)
    monkeypatch.setenv("OPENAI_BASE_URL", model.url)
    run_agent(toolbox())
    assert model.seen[-1][1]["Authorization"] == f"Bearer {MODEL_KEY}"


@pytest.mark.parametrize(
    "path, wanted",
    [
        ("", "/v1"),
        ("/v1/", "/v1"),
        ("/v1/acct/gateway/anthropic", "/v1/acct/gateway/anthropic/v1"),
        ("/x/messages", "/x"),
    ],
)
def test_messages_go_below_v1_unless_the_address_names_them(ws, path, wanted):
    endpoint = endpoint_for(CODEX_PROVIDER="anthropic", CODEX_BASE_URL=f"http://127.0.0.1:9{path}")
    assert endpoint.base == f"http://127.0.0.1:9{wanted}"


def test_the_only_key_that_is_set_chooses_the_provider(ws):
    alone = endpoint_for(ANTHROPIC_API_KEY=MODEL_KEY, OPENAI_API_KEY=" ")
    assert (alone.base, alone.key) == ("https://api.anthropic.com/v1", MODEL_KEY)
    assert endpoint_for(ANTHROPIC_API_KEY=MODEL_KEY, OPENAI_API_KEY="sk-other").key == "sk-other"
    assert endpoint_for(ANTHROPIC_API_KEY=MODEL_KEY, CODEX_BASE_URL=NOWHERE)[:5] == ("openai", "chat", NOWHERE, "", "")


# === Model client ===


@pytest.mark.parametrize(
    "api, failure",
    [
        ("chat", chat_chunks(chat_call("{}", "ls"), end="insufficient_system_resource")),
        ("chat", chat_chunks(chat_call("{}", "ls"), end="MALFORMED_FUNCTION_CALL")),
        ("chat", chat_chunks(end="function_call_filter: MALFORMED_FUNCTION_CALL")),
        ("responses", responses_end(status="incomplete", incomplete_details={"reason": "reasoning_deadline_exceeded"})),
    ],
)
def test_a_reply_that_the_server_gave_up_on_is_asked_for_again_and_nothing_in_it_runs(
    model, toolbox, naps, api, failure
):
    model.will(Http(200, sse(*failure)), "Done.")
    assert run_agent(toolbox(api=api))["summary"] == "Done." and not model.heard("result")


def test_a_delay_that_only_the_body_states_is_obeyed(model, box, naps):
    details = [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "34s"}]
    error = {"code": 429, "message": "Check your plan and billing details.", "details": details}
    model.will(Http(429, [{"error": error}]), api_error(429, "Please try again in 1.5s."), "Done.")
    assert (run_agent(box)["summary"], naps) == ("Done.", [34, 1.5])


@pytest.mark.parametrize(
    "code",
    ["bio_policy", "cyber_policy", "misalignment_policy_violation", "content_policy_violation", "content_filter"],
)
def test_a_policy_block_is_sent_once(model, toolbox, code):
    error = {"code": code, "message": "Blocked."}
    for answer in (
        Http(200, sse({"type": "response.failed", "response": {"error": error}})),
        Http(500, {"error": error}),
    ):
        model.will(answer)
        record = run_agent(toolbox(api="responses"))
        assert record["reason"] == "refusal" and "Blocked; the provider's policy" in record["summary"]


def test_a_server_that_names_responses_gets_it_also_after_a_resume_unless_the_api_was_set(model, toolbox):
    advice = "Function tools are not supported for m in /v1/chat/completions. Please use /v1/responses instead."
    model.will(api_error(400, advice), use("ls"), "Done.", "Again.", api_error(400, advice))
    record = run_agent(toolbox())
    assert codex.open_session(toolbox(), resume=record["session_id"]).run("More.")["summary"] == "Again."
    assert ["input" in body for body in model.requests] == [False, True, True, True] and model.heard("result")
    assert "use /v1/responses" in run_agent(toolbox(api="chat"))["summary"]


@pytest.mark.parametrize(
    "complaint, limit",
    [
        ("max_tokens=16000 cannot be greater than max_model_len=8192", 8192),
        ("max_tokens is too large: 16000. This model supports at most 4096 completion tokens", 4096),
        ("a maxOutputTokens value of 16000 but the supported range is from 1 (inclusive) to 8193 (exclusive)", 8192),
        ("You requested up to 16000 tokens, but can only afford 3919.", 3919),
        ("Invalid max_tokens value, the valid range of max_tokens is [1, 8192]", 8192),
        ("`max_tokens` must be less than or equal to `8192`, the maximum value for `max_tokens`", 8192),
        ("max_tokens for `llama-3.1-8b-instant` must be less than or equal to 8000", 8000),
    ],
)
def test_a_cap_that_is_too_high_is_lowered_and_nothing_is_lost(model, box, complaint, limit):
    model.will(api_error(400, complaint), use("ls"), "Done.")
    record = run_agent(box)
    assert (record["summary"], model.heard(), len(record["logs"])) == ("Done.", ["Fix add."], 1)
    assert [limit / 2 < body["max_tokens"] <= limit for body in model.requests] == [False, True, True]


def test_the_cache_key_is_the_sessions_and_a_field_that_is_refused_is_left_out(model, toolbox):
    model.will(use("ls"), api_error(400, "Unknown parameter: 'prompt_cache_key'."), use("ls"), "Done.")
    record = run_agent(toolbox(api="responses"))
    assert [body.get("prompt_cache_key") for body in model.requests] == [record["session_id"]] * 2 + [None] * 2
    model.will(api_error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."), "Done.")
    record = run_agent(toolbox())
    assert (model.requests[-1]["max_completion_tokens"], model.requests[-1]["prompt_cache_key"]) == (
        16_000,
        record["session_id"],
    )


PICTURE = b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 400
PICTURE_TEXT = base64.b64encode(PICTURE).decode()


@pytest.mark.parametrize("api", APIS)
def test_an_image_reaches_the_model_and_costs_little_of_the_window(ws, model, toolbox, api):
    write_tree(ws, {"a.png": PICTURE})
    model.will(Say(calls=(("read", {"path": "a.png"}), ("ls", {}))), use("ls"), "Done.", "Still there.")
    record = run_agent(toolbox(api=api, context=8000))
    codex.open_session(toolbox(api=api), resume=record["session_id"]).run("And now?")
    assert [json.dumps(body).count(PICTURE_TEXT) for body in model.requests] == [0, 1, 1, 1]
    assert PICTURE_TEXT[:99] not in json.dumps(record)


@pytest.mark.parametrize(
    "refusal",
    [
        api_error(500, "image input is not supported - hint: you may need to provide the mmproj"),
        api_error(404, "No endpoints found that support image input"),
        api_error(400, "unknown variant `image_url`, expected `text`"),
        api_error(400, "messages[4].content must be a string"),
        Http(413, "Request Entity Too Large"),
    ],
)
def test_the_model_and_the_user_are_told_of_an_image_that_the_server_will_not_take(ws, model, box, refusal):
    write_tree(ws, {"a.png": PICTURE})
    model.will(use("read", path="a.png"), refusal, "I cannot see it.")
    record = run_agent(box)
    assert record["reason"] == "done" and "refused an image" in record["logs"][1]
    assert "You cannot see this image" in model.heard("result")[0] and PICTURE_TEXT not in json.dumps(
        model.requests[-1]
    )


def test_the_model_and_the_user_are_told_of_an_image_that_does_not_fit(ws, model, toolbox):
    write_tree(ws, {"a.png": PICTURE})
    model.takes_edits = True
    model.will(use("read", path="a.png"), "I cannot see it.")
    assert "An image does not fit" in run_agent(toolbox(context=3000))["logs"][1]
    assert "You cannot see this image" in model.heard("result")[0]


class SmallWindow:
    """Scripts a model that reads file after file, on a server that counts the room for the reply too."""

    def __init__(self, ws, model, steps, bytes_per_token=4, tokens=8000, overflow=None, counts=True):
        write_tree(ws, {f"{number}.txt": f"line of file {number:06}\n" * 200 for number in range(steps)})
        self.steps = deque([*(use("read", path=f"{number}.txt") for number in range(steps)), Say("Read them all.")])
        self.model, self.bytes_per_token, self.tokens, self.counts = model, bytes_per_token, tokens, counts
        self.overflow, self.overflows = overflow, 0
        model.takes_edits = True
        model.will(*[self.answer] * (steps + 10))

    def answer(self, body):
        used = int(codex.json_size(body) / self.bytes_per_token)
        room_for_reply = 0 if self.overflow else body.get("max_tokens") or body["max_output_tokens"]
        if used + room_for_reply > self.tokens:
            self.overflows += 1
            if self.overflow != "silence":
                return self.overflow or api_error(400, f"This model's maximum context length is {self.tokens} tokens.")
        return self.steps.popleft()._replace(tokens=(min(used, self.tokens) if self.counts else 1, 10))

    def appending(self):
        """The share of requests that only add to the one before."""
        histories = list(map(request_history, self.model.requests))
        return sum(new[: len(old)] == old for old, new in zip(histories, histories[1:])) / (len(histories) - 1)


@pytest.mark.parametrize("api", APIS)
def test_200_steps_never_overflow_a_small_window_and_most_requests_only_append(ws, model, toolbox, api):
    server = SmallWindow(ws, model, 200)
    record = run_agent(toolbox(api=api, context=8000), "Read the files.", mode="workspace_write", max_steps=201)
    assert (record["summary"], server.overflows) == ("Read them all.", 0)
    assert server.appending() >= 2 / 3
    for number in range(200):
        assert "Read the files." in model.heard(request=number + 1)[0]
        assert model.heard("result", number + 1)[-1].count(f"line of file {number:06}") == 200
    assert sum("shortened" in line for line in record["logs"]) == 1


@pytest.mark.parametrize("bytes_per_token, counts", [(2, True), (3, True), (3, False), (6, True)])
def test_the_window_holds_however_the_server_counts(ws, model, toolbox, bytes_per_token, counts):
    server = SmallWindow(ws, model, 20, bytes_per_token, tokens=16_000, counts=counts)
    assert run_agent(toolbox(context=16_000, max_tokens=2000))["summary"] == "Read them all."
    assert server.overflows == 0 and server.appending() >= 2 / 3


@pytest.mark.parametrize(
    "path, listing",
    [
        ("/v1/models", {"data": [{"id": "any.gguf", "meta": {"n_ctx": 8000, "n_ctx_train": 65536}}]}),
        ("/v1/models", {"data": [{"id": "other", "max_model_len": 99_000}, {"id": "m", "max_model_len": 8000}]}),
        ("/v1/models", {"data": [{"id": "m", "context_length": 8000}]}),
        ("/api/ps", {"models": [{"name": "m:latest", "context_length": 8000}]}),
        ("/api/v0/models", {"data": [{"id": "m", "max_context_length": 99_000, "loaded_context_length": 8000}]}),
    ],
)
def test_the_window_is_learnt_from_the_server(ws, model, toolbox, path, listing):
    server, model.pages[path] = SmallWindow(ws, model, 12, overflow="silence"), listing
    assert (run_agent(toolbox(model="m"))["summary"], server.overflows) == ("Read them all.", 0)
    assert [seen for seen, _ in model.seen].count(path) == 1


@pytest.mark.parametrize(
    "overflow",
    [
        None,
        api_error(400, "prompt too long; exceeded max context length by 918 tokens"),
        api_error(500, "no user query found in messages"),
        "silence",
    ],
)
def test_the_window_is_learnt_from_one_overflow(ws, model, box, overflow):
    server = SmallWindow(ws, model, 30, 3.5, tokens=8192, overflow=overflow)
    assert run_agent(box)["summary"] == "Read them all."
    assert 1 <= server.overflows <= (2 if overflow == "silence" else 1)


def test_a_server_that_takes_no_changed_past_gets_a_digest_from_then_on(ws, model, toolbox):
    SmallWindow(ws, model, 12)
    model.takes_edits = False
    assert run_agent(toolbox(context=8000))["summary"] == "Read them all."
    assert model.faults.pop() == "the reasoning is bound to a different conversation"
    assert "Fix add." in model.heard()[0] and "line of file 000011" in json.dumps(model.requests[-1])


def test_a_reply_that_the_window_cut_off_gets_more_room(ws, model, toolbox):
    server = SmallWindow(ws, model, 4)
    server.steps.insert(4, Say("A long", end="cut"))
    assert run_agent(toolbox(context=8000))["summary"] == "Read them all."
    assert model.requests[-1]["max_tokens"] > model.requests[-2]["max_tokens"] + 2000


@pytest.mark.parametrize("api", APIS)
def test_a_history_that_outgrows_the_window_is_shortened_and_keeps_the_task(ws, model, toolbox, api):
    model.takes_edits = True
    write_tree(ws, {f"{number}.txt": f"line of file {number}\n" * 900 for number in range(4)})
    steps = deque([*(use("read", path=f"{number}.txt") for number in range(4)), "Read them all."])
    overflow = api_error(400, "request exceeds the available context size", type="exceed_context_size_error")
    model.will(*[lambda body: overflow if len(json.dumps(body)) > 4096 * 3 else steps.popleft()] * 20)
    record = run_agent(toolbox(api=api), "Read the four files.")
    assert record["summary"] == "Read them all." and any("was shortened" in line for line in record["logs"])
    assert "Read the four files." in model.heard()[0] and "line of file 3" in json.dumps(model.requests[-1])


def test_a_server_that_counts_the_room_for_the_reply_is_asked_for_less(model, box):
    overflow = api_error(400, "'max_tokens' is too large. This model's maximum context length is 4096 tokens.")
    model.will(*[lambda body: overflow if body["max_tokens"] > 2000 else "Done."] * 4)
    assert run_agent(box)["summary"] == "Done." and "Fix add." in model.heard()[0]


def test_a_server_that_cuts_the_prompt_silently_earns_one_warning(model, box):
    model.will(use("ls")._replace(tokens=(4096, 1)), Say("Done.", tokens=(4096, 1)))
    assert sum("num_ctx" in line for line in run_agent(box, "word " * 9000)["logs"]) == 1


def test_one_round_count_and_one_full_cache_do_not_shrink_a_known_window(model, toolbox, naps):
    full = api_error(500, "Context size has been exceeded.")
    model.will(use("ls")._replace(tokens=(8192, 1)), full, use("glob", pattern="*"), "Done.")
    assert run_agent(toolbox(context=200_000), "word " * 8000)["summary"] == "Done."
    assert {body["max_tokens"] for body in model.requests} == {16_000}


def test_a_prompt_that_was_too_long_leaves_no_low_cap_behind(model, box):
    overflow = api_error(400, "Your input exceeds the context window of this model.")
    model.will(*[lambda body: overflow if len(json.dumps(body)) > 50_000 else "Done."] * 9)
    session = codex.open_session(box)
    assert session.run("word " * 20_000)["reason"] == "overflow"
    assert session.run("Again.")["summary"] == "Done." and model.requests[-1]["max_tokens"] == 16_000


def test_output_that_a_policy_blocks_is_not_sent_in_the_next_turn(ws, model, box):
    write_tree(ws, {"f": "forbidden\n"})
    blocked, model.takes_edits = api_error(400, "Content Exists Risk"), True
    model.will(use("read", path="f"), *[lambda body: blocked if "forbidden" in json.dumps(body) else "Done."] * 2)
    session = codex.open_session(box)
    assert session.run("Read it.")["reason"] == "refusal"
    assert session.run("Leave it.")["summary"] == "Done."


def test_a_request_of_too_many_bytes_loses_old_images_and_keeps_the_window(ws, model, toolbox):
    write_tree(ws, {"a.png": PICTURE, "b.png": PICTURE})
    model.takes_edits = True
    model.will(use("read", path="a.png"), use("read", path="b.png"), api_error(413, "Too large."), "Done.")
    assert run_agent(toolbox(context=200_000))["summary"] == "Done." and model.requests[-1]["max_tokens"] == 16_000
    assert [json.dumps(body).count("base64,") for body in model.requests[-2:]] == [2, 1]


def test_a_session_that_is_resumed_in_another_mode_is_told_of_that_mode(model, toolbox):
    model.will("Looked.", "Done.")
    first = codex.open_session(box := toolbox(), mode="read_only").run("Look.")
    box.close()
    codex.open_session(toolbox(), resume=first["session_id"], mode="workspace_write").run("Fix it.")
    assert ["not change files" in json.dumps(body) for body in model.requests] == [True, False]


@pytest.mark.parametrize(
    "words", ["Item with id 'rs_1' not found.", "The encrypted content rs_1 could not be verified."]
)
def test_reasoning_that_a_gateway_lost_is_dropped_once(model, toolbox, words):
    lost, model.checks_seals = api_error(404, words), False
    model.will(use("ls"), lost, lost)
    assert "rs_1" in run_agent(toolbox(api="responses"))["summary"]
    kinds = [(item.get("type"), "id" in item) for item in model.requests[-1]["input"]]
    assert kinds == [(None, False), ("function_call", False), ("function_call_output", False)]


# === Bad replies ===


READ_SCHEMA = [{"name": "read", "parameters": {"properties": {"path": {}, "offset": {}}}}]


@pytest.mark.parametrize(
    "text",
    [
        'I will look.\n<function_calls>\n<invoke name="read">\n<parameter name="path">a</parameter>',
        '<invoke name="look"><parameter name="path">a</parameter></invoke>',
        '<\uff5cDSML\uff5cinvoke name="read">',
        "<function=read>\n<parameter=path>a</parameter>\n</function>",
        "<tool_call>read\n<arg_key>path</arg_key>",
        "<read>\n<path>a</path>\n</read>",
        '<read path="a"/>',
        "<read_file>a.py</read_file>",
        '[TOOL_CALLS][{"name": "x"}]',
        '[TOOL_CALLS]read[ARGS]{"path": "a"}',
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.read:0<|tool_call_argument_begin|>",
        "<\uff5ctool\u2581calls\u2581begin\uff5c>",
        "commentary to=functions.read json",
        '{"tool": "read", "args": {"path": "a"}}',
        '```json\n{\n  "arguments": {"path": "a"},\n  "name": "read"\n}\n```',
        'Next: {"action": "read", "path": "a"}',
        "{'tool_name': 'functions.read', 'tool_input': {}}",
        '`{"function": "read", "parameters": {}}`',
        '{"read": {"path": "a"}}',
        '[read(path="a")]',
        '```tool_code\nprint(default_api.read(path="a"))\n```',
        '[tool] read {"path":"a"}',
        "Action: read\nAction Input: a",
        '{"name": "bash", "arguments": {"command": "ls"}}',
        '{"cmd": "pytest -q"}',
        "<|channel|>commentary to=read <|message|>{}",
        '[Tool call: read({"path": "a.py"})]',
        "<write_to_file>\n<path>a</path>",
        "<Read>\n<path>a</path>",
        'read[ARGS]{"path": "a"}',
        "<call:default_api:read{path:a}/>",
        '<call_record tool="read">',
        'Let me read the file.read{"path": "a"}',
        "Let me read it.<|tool_calls_section_begin|>",
        "<name>read</parameter><parameter=path>a</parameter>\n</function>",
    ],
)
def test_a_call_written_as_text_is_found(text):
    assert codex.has_call_as_text(text, READ_SCHEMA)


@pytest.mark.parametrize(
    "text",
    [
        "I used the read tool, then read(path) again, and all is well.",
        "The parser now strips <tool_call> and [TOOL_CALLS] markers, and the <invoke> and <read> tags.",
        'It accepts `<invoke name="read">` and `{"name": "read", "arguments": {}}` now.',
        'The package file says {"name": "read", "version": "1.0"}.',
        'The route is {"name": "home", "path": "/"}.',
        "```python\ndef read(path=None):\n    data = read(path)\n```",
        "```jsx\n<Read />\n```",
        '{"label": "build", "type": "shell", "path": "make"}',
        '{"patch": 3, "minor": 1}',
        '```python\nfile.read(path="a")\n```',
        "It prints <function read at 0x7f00>, a <function_table>.",
    ],
)
def test_prose_about_a_tool_is_no_call(text):
    assert not codex.has_call_as_text(text, READ_SCHEMA)


def test_a_reply_that_is_only_thought_or_ends_in_a_patch_has_done_nothing():
    def fault(text, tools=READ_SCHEMA):
        return codex.reply_fault(codex.Reply([], text, [], "done", None), tools)

    patching, patch = [{**READ_SCHEMA[0], "name": "apply_patch"}], f"```\n{chunked(B_TO_X)}```"
    assert (fault("<think>Hm.</think>\n"), fault("<think>Hm.</think>Done.")) == ("empty", None)
    assert (fault(patch, patching), fault(patch), fault(f"{patch}\nI applied it.", patching)) == (
        "call as text",
        None,
        None,
    )


# === HTTP agent ===


@pytest.mark.parametrize("api", APIS)
def test_every_call_gets_one_result_and_history_only_grows(ws, model, toolbox, api):
    write_tree(ws, BUGGY)
    edit = {"path": "./calc.py", "edits": [{"oldText": "a - b", "newText": "a + b"}]}
    looks = ("grep", {"pattern": "a - b"}), ("glob", {"pattern": "*.py"}), ("ls", ""), ("read", {"path": "calc.py"})
    slips = ("teleport", {}), ("read", {}), ("read", {"path": "../out"}), ("write", '{"path": "a", "content": "b')
    model.will(Say("Looking.", looks), Say(calls=slips), use("edit", **edit), shell_call(CALC_CHECK), "Fixed it.")
    record = run_agent(toolbox(api=api))
    assert (record["summary"], record["files_changed"]) == ("Fixed it.", ["calc.py"])
    assert record["usage"] == {"input_tokens": 500, "output_tokens": 50, "cached_tokens": 495 * (api == "messages")}
    expected = "a - b", "calc.py", "calc.py", "def add", "The tools are: read", "`path`", "Error", "nothing ran"
    results = model.heard("result")
    assert [part in text for part, text in zip((*expected, "Edited", "code 0"), results)] == [True] * 10, results
    assert model.heard("assistant") == ["Looking."]
    histories = [request_history(body) for body in model.requests]
    assert all(later[: len(earlier)] == earlier for earlier, later in zip(histories, histories[1:]))
    if api == "messages":
        assert [block["is_error"] for block in histories[2][-1]["content"]] == [True] * 4


@pytest.mark.parametrize("api", APIS)
def test_the_prompt_and_the_tools_fit_a_small_window(ws, model, toolbox, api):
    write_tree(ws, {f"a-rather-long-file-name-{number}.py": "" for number in range(300)})
    model.will("Done.")
    codex.open_session(toolbox(api=api), mode="workspace_write", interactive=True).run("Go.")
    assert int(model.seen[-1][1]["Content-Length"]) < 6000


def test_the_prompt_holds_the_files_instructions_and_skills(ws, home, model, box):
    skill = "---\nname: tidy\ndescription: Tidies up.\n---\nSweep first.\n"
    write_tree(ws, {**BUGGY, "AGENTS.md": "Use tabs.", os.fsdecode(b"caf\xe9.txt"): ""})
    write_tree(home, {".agents/skills/tidy/SKILL.md": skill})
    model.will(use("read", path=str(home / ".agents/skills/tidy/SKILL.md")), use("ls"), "Done.")
    run_agent(box)
    (system,) = model.heard("system")
    assert all(part in system for part in ("calc.py", "Use tabs.", "tidy/SKILL.md: Tidies up.")), system
    assert "Sweep first." in model.heard("result")[0] and "\\udc" not in json.dumps(model.requests)


def test_the_agent_hears_a_nested_instruction_file_once_when_it_first_works_there(ws, model, box):
    folders = ["a", "a/b", "patched", "ran", "entered", "asked", "unvisited", "node_modules/p", "out"]
    write_tree(ws, {f"{folder}/AGENTS.md": f"Rule of {folder}." for folder in folders})
    write_tree(ws, {"a/b/f": "", "ran/f": "", ".gitignore": "out\n"})
    calls = [
        (use("read", path="a/b/f"), ["a", "a/b"]),
        (use("write", path="a/new/g", content=""), []),
        (use("apply_patch", patch="*** Begin Patch\n*** Add File: patched/f\n+x\n*** End Patch"), ["patched"]),
        (shell_call("cat ran/f && cd entered"), ["ran", "entered"]),
        (use("read", path="asked/AGENTS.md"), ["asked"]),
        (use("ls", path="node_modules/p"), []),
        (use("ls", path="out"), []),
    ]
    model.will(*(call for call, _ in calls), "Done.")
    run_agent(box)
    assert [re.findall(r"Rule of (\S+)\.", text) for text in model.heard("result")] == [rules for _, rules in calls]


def test_a_run_is_read_only_unless_asked_and_never_above_the_ceiling(ws, model, toolbox):
    write_tree(ws, BUGGY)
    before, box = read_tree(ws), toolbox()
    model.will(patch_call("http"), use("write_file", path="a", content="b"), shell_call("touch c"), "Done.")
    record = json.loads(ok(box, "codex_run", repo_path=str(ws), instructions="Fix add."))
    assert (record.get("patch"), read_tree(ws)) == (None, before)
    assert not {"edit", "write", "apply_patch"} & {tool["function"]["name"] for tool in model.requests[0]["tools"]}
    assert all("read_only" in text for text in model.heard("result")[:2])
    task = {"repo_path": str(ws), "instructions": "Fix add."}
    assert "--access full_access" in refused(box, "codex_run", mode="full_access", **task)
    assert "--access workspace_write" in refused(toolbox(access="read_only"), "codex_run", mode="write", **task)
    assert "mode must be" in refused(box, "codex_run", mode="yolo", **task)
    stranger = toolbox(env={**os.environ, "MASIX_CALLER_PERMISSION_LEVEL": "guest"})
    assert "Admin privileges required" in refused(stranger, "codex_run", **task)


def test_masix_inner_tool_names_work_and_long_output_is_cut_between_characters(ws, model, box):
    write_tree(ws, {"big.txt": "a" + ("é" * 50 + "\n") * 2000})
    model.will(use("write_file", path="d/new.txt", content="new"), use("list_dir", path="d"))
    model.will(use("read_file", path="big.txt"), shell_call("cat big.txt"), "Done.")
    assert run_agent(box)["files_changed"] == ["d/new.txt"]
    _, listed, *long = model.heard("result")
    assert "new.txt" in listed and [8000 < len(text) < 17_000 and "\ufffd" not in text for text in long] == [True] * 2


@pytest.mark.parametrize("api", APIS)
def test_a_cut_empty_or_written_out_call_is_corrected_and_never_runs(ws, model, toolbox, api):
    write, box = UNFINISHED_WRITE._replace(unclosed=False), toolbox(api=api, max_tokens=500)
    for reply, correction in (
        (write._replace(end="cut"), "cut off"),
        (write._replace(tokens=(100, 500)), "cut off"),
        (Say("All is we", end="cut"), "cut off"),
        (Say(), "reply was empty"),
        (Say(" \n"), "reply was empty"),
        (Say('```json\n{"name": "read_file", "arguments": {"path": "a"}}\n```'), "as text"),
        (Say("<tool_call>ls</tool_call>"), "as text"),
    ):
        model.will(reply, reply, use("ls"), reply, "Done.")
        assert run_agent(box)["summary"] == "Done."
        assert [text.count(correction) for text in model.heard() + model.heard("result")] == [2, 1]
        model.will(reply, reply, reply)
        assert run_agent(box)["reason"] == "unusable_replies"
    assert read_tree(ws) == {}


@pytest.mark.parametrize(
    "answer",
    [
        'To find them, call:\n```python\nglob(pattern="*.py")\n```',
        '```\nglob(pattern="*.py")\n```\nThat lists every Python file.',
        'The lock file has {"name": "glob", "path": "node_modules/glob"}.',
        'Так выглядит вызов:\n```json\n{"name": "write", "arguments": {"path": "f", "content": ""}}\n```',
    ],
)
def test_an_answer_that_shows_a_call_is_accepted_when_it_comes_again(ws, model, box, answer):
    model.will(answer, answer)
    record = run_agent(box)
    assert (record["reason"], record["summary"], read_tree(ws)) == ("done", answer, {})
    assert "only an example" in model.heard()[-1] and "looks like a tool call" in str(record["logs"])
    model.will(answer, use("ls"), answer, "Done.")  # A real call in between shows that it was meant as one.
    assert run_agent(box)["summary"] == "Done."


@pytest.mark.parametrize(
    "text",
    [
        'glob(pattern="*.py")',
        '```python\nglob(pattern="*.py")\n```',
        '<think>Look.</think>\n{"name": "ls", "arguments": {}}',
        '[TOOL_CALLS]read[ARGS]{"path": "a"}',
    ],
)
def test_a_bare_call_as_text_is_never_the_answer(model, box, text):
    model.will(text, text, text)
    assert run_agent(box)["reason"] == "unusable_replies"


def test_a_loop_long_after_a_warning_earns_its_own_and_a_name_may_have_a_channel(model, box):
    others = [use("glob<|channel|>commentary", pattern=f"*{number}") for number in range(20)]
    model.will(*[use("ls")] * 3, *others, *[use("ls")] * 3, "Done.")
    assert run_agent(box)["summary"] == "Done." and "No files found" in model.heard("result")[3]


def test_a_loop_earns_one_warning_and_changing_results_are_no_loop(ws, model, box):
    model.will(*[use("ls"), use("glob", pattern="*")] * 3, "Stuck.")
    assert run_agent(box)["summary"] == "Stuck." and "repeating" in model.heard("result")[-1]
    assert "repeating" not in json.dumps(model.requests[-2])
    model.will(*[shell_call("echo x >> log && cat log")] * 7, "Done.")
    assert run_agent(box)["summary"] == "Done." and "repeating" not in json.dumps(model.requests[-1])


@pytest.mark.parametrize("api", APIS)
def test_an_interrupt_among_calls_runs_no_more_and_leaves_each_a_result(ws, model, toolbox, api):
    calls = (
        ("exec_command", {"cmd": "echo so far; touch began && sleep 60"}),
        ("write", {"path": "never.txt", "content": "x"}),
    )
    model.will(Say(calls=calls), "Still here.")
    session = codex.open_session(toolbox(api=api), mode="workspace_write")
    session.send("one")
    until((ws / "began").exists)
    session.send("unheard", "steer", command_id="c2")
    session.interrupt()
    assert await_event(session, "turn.ended")["status"] == "interrupted"
    assert [event["commandId"] for event in events_of(session, "prompt.dropped")] == ["c2"]
    assert session.run("two")["summary"] == "Still here."
    first, second = model.heard("result")
    assert model.heard() == ["one", "two"] and second == "Error: Cancelled."
    assert first.startswith("It was interrupted.\nso far\n") and "Added: began" in first
    assert list(read_tree(ws)) == ["began"]


@pytest.mark.parametrize("api, next_api", [*zip(APIS, APIS), ("messages", "chat")])
def test_a_killed_run_resumes_from_its_transcript_even_on_another_api(ws, model, toolbox, api, next_api):
    write_tree(ws, BUGGY)
    model.will(use("read", path="calc.py"), model.held(), "Resumed.")
    with subprocess.Popen([*QUICK, "run", "-r", ws, "-i", "Fix add.", "--api", api]) as process:
        until(model.holding.is_set, 60)
        process.kill()
    write_tree(ws, {"later.txt": ""})
    box = toolbox(api=next_api)
    (session_id,) = os.listdir(Path(box.policy.state_dir, "sessions"))
    assert codex.open_session(box, resume=session_id).run("Go on.")["summary"] == "Resumed."
    assert "Fix add." in model.heard()[0] and "return a - b" in json.dumps(model.requests[-1])
    assert len(model.heard("result")) == (api == next_api)


def test_the_model_asks_a_question_and_the_next_run_answers_it(model, box):
    model.will(use("ask_user", question="Which colour?"), "Blue it is.")
    session = codex.open_session(box, interactive=True)
    assert (session.run("Paint it.")["reason"], session.state) == ("question", "waiting_for_user_input")
    assert await_event(session, "user_input.requested")["questions"][0]["question"] == "Which colour?"
    assert (session.run("blue")["reason"], session.state, model.heard()[-1]) == ("done", "idle", "blue")


def test_a_callers_own_tool_replaces_the_usual_ones_and_its_crash_stays_private(model, box):
    divide = codex.Tool(
        "divide", "Divide.", (codex.Param("by", "integer"),), lambda c: codex.Result(f"{6 // c.args['by']}")
    )
    model.will(use("divide", by=2), use("divide", by=0), "Done.")
    codex.open_session(box, tools=[divide, "ls"]).run("Divide.")
    assert [tool["function"]["name"] for tool in model.requests[0]["tools"]] == ["divide", "ls"]
    assert model.heard("result") == ["3", "The tool could not be executed."]


def test_a_callers_own_tool_may_return_text_and_nothing_else_ends_the_run(model, box):
    tools = [codex.Tool("greet", "Greet.", (), lambda _: "Hello."), codex.Tool("mute", "Mute.", (), lambda _: None)]
    model.will(use("greet"), use("mute"), "Done.")
    assert codex.open_session(box, tools=tools).run("Greet.")["reason"] == "done"
    assert model.heard("result") == ["Hello.", "The tool could not be executed."]


def test_what_a_callers_own_tool_changes_is_the_runs_and_is_undone_with_it(ws, model, box):
    def generate(_):
        (ws / "direct").write_text("1\n")
        return box.call("write", {"path": "by-toolbox", "content": "2\n"})

    before = plant(ws, {"mine": "0\n"})
    model.will(use("generate"), "Done.")
    tools = [codex.Tool("generate", "Generate.", (), generate)]
    record = codex.open_session(box, mode="workspace_write", tools=tools).run("Generate.")
    assert record["files_changed"] == ["by-toolbox", "direct"]
    undo(box, ws, record["backup_id"])
    assert read_tree(ws) == before


def test_a_prompt_that_is_refused_does_not_spoil_the_next_turn(model, box):
    model.will(Say("No.", end="refusal"), "Hello.")
    with codex.open_session(box, interactive=True) as session:
        assert [session.run(prompt)["reason"] for prompt in ("Forbidden.", "Hi.")] == ["refusal", "done"]
    assert "Forbidden" not in json.dumps(model.requests[1])


def test_the_agent_edits_with_flat_arguments_too(model, box, ws):
    write_tree(ws, {"f": "a b\n"})
    halves = {"path": "f", "oldText": "a"}, {"path": "f", "oldText": "a", "newText": "x"}
    model.will(*(Say(calls=(("edit", arguments),)) for arguments in halves), "Done.")
    record = json.loads(ok(box, "codex_run", repo_path=str(ws), instructions="Edit.", mode="write"))
    assert "both oldText and newText" in record["logs"][0]
    assert (ws / "f").read_text() == "x b\n"


def test_a_model_that_copies_our_filler_has_not_finished(model, box):
    model.will(codex.FILLER, "Done.")
    assert run_agent(box)["summary"] == "Done." and model.heard("assistant") == []


def test_a_transcript_of_format_1_resumes(ws, model, box):
    session_id = "session_" + "a" * 24
    call = {"id": "c", "type": "function", "function": {"name": "read", "arguments": '{"path":"calc.py"}'}}
    history = [{"role": "user", "content": "Fix add."}, {"role": "assistant", "content": None, "tool_calls": [call]}]
    history += [{"role": "tool", "tool_call_id": "c", "content": "return a - b"}]
    history += [{"role": "assistant", "content": "Fixed it."}]
    digest = [
        ["user", "An older rule."],
        ["user", "Fix add."],
        ["tool", 'read {"path":"calc.py"} gave: return a - b'],
        ["you", "Fixed it."],
    ]
    record = {"format": 1, "backend": "http", "root": str(ws), "mode": "read_only", "mark": None, "api": "chat"}
    record.update(model="mock-model", system="Be brief.", history=history, digest=digest, tools=[])
    write_tree(box.policy.state_dir, {f"sessions/{session_id}": json.dumps(record) + "\n"})
    model.will("Resumed.")
    assert codex.open_session(box, resume=session_id).run("Go on.")["summary"] == "Resumed."
    assert all(what in model.heard()[0] for _, what in digest) and model.heard()[1:] == ["Go on."]


# === Codex wire ===


NO_SUBAGENTS = {"features.multi_agent": False, "features.multi_agent_v2": False, "agents.enabled": False}


def test_each_policy_row_is_asked_for_in_codexs_own_words():
    reader, writer = "codexpy_read_only_network", "codexpy_workspace_write"

    def profile(name, base, network):
        rules = {f"permissions.{name}.extends": base, f"permissions.{name}.network.enabled": network}
        return {"default_permissions": name, **rules}

    offline = {"web_search": "disabled"}
    no_tmp = {f"permissions.{writer}.filesystem": {":tmpdir": "read", ":slash_tmp": "read"}}
    for mode, network, name, config in (
        ("read_only", False, ":read-only", offline),
        ("read_only", True, reader, profile(reader, ":read-only", True)),
        ("workspace_write", False, writer, {**profile(writer, ":workspace", False), **no_tmp, **offline}),
        ("workspace_write", True, writer, {**profile(writer, ":workspace", True), **no_tmp}),
        ("full_access", True, ":danger-full-access", {}),
    ):
        config = config if mode == "full_access" else {**config, "features.apps": False}
        assert codex.thread_policy(
            "/a/", [("/b/../b", True), ("/a", True), ("/b", True)], mode, network, False
        ).params == {
            "cwd": "/a",
            "runtimeWorkspaceRoots": ["/b", "/a"],
            "permissions": name,
            "config": {**NO_SUBAGENTS, "suppress_unstable_features_warning": True, **config},
            "approvalPolicy": "never",
        }


@pytest.mark.parametrize(
    "roots, mode, has_tools, obstacle",
    [
        ([("/a", True)], "full_access", False, "network"),
        ([("/a", True), ("/b", False)], "workspace_write", False, "read-only root"),
        ([("/a", True)], "workspace_write", True, "dynamic tools"),
        ([("/a", True)], "read_only", True, "dynamic tools"),
        ([("/a", True), ("/\udcff", True)], "read_only", False, "UTF-8"),
        ([("/b", True)], "read_only", False, "one of its roots"),
        ([], "read_only", False, "one of its roots"),
    ],
)
def test_a_policy_that_codex_cannot_express_is_refused(roots, mode, has_tools, obstacle):
    error = error_of(codex.thread_policy, "/a", roots, mode, False, has_tools)
    assert error.code == "unsupported" and obstacle in error.message


def test_skills_get_stable_ids_and_the_scope_of_their_place():
    rows = [("/r/s/a", "user"), ("/r/s2/b", "user"), ("/x/c", "repo"), ("/r/s/d", "system"), ("/x/e", "admin")]
    skills = [{"name": path[-1], "description": "D", "path": path, "scope": s, "enabled": True} for path, s in rows]
    entries = [{"skills": skills[:2]}, {"skills": [{**skills[0], "enabled": False}, *skills[2:]]}]
    found = codex.catalog_skills({"data": entries}, ["/r/s"])
    assert [skill["scope"] for skill in found] == ["repository", "user", "repository", "system", "admin"]
    digest = hashlib.sha256(b"codex-skill\0/r/s/a").hexdigest()
    assert found[0] == {"id": f"skill_{digest}", "name": "a", "description": "D", "scope": "repository"}


# === Codex runtimes ===


# The scripted Codex is a real process that hands its streams to the test, and exits with the status that it is told.
APP_SERVER_STUB = """
import json, os, socket, sys
link = socket.socket(socket.AF_UNIX)
link.connect("\\0" + sys.argv[1])
socket.send_fds(link, [json.dumps([os.getpid(), sys.argv[2:], os.getcwd(), dict(os.environ)]).encode()], [0, 1, 2])
os.closerange(0, 3)
os._exit(ord(link.recv(1) or b"0"))
"""
SILENCE, ABSENT = object(), object()


class AppProcess:
    """One process of the scripted Codex."""

    def __init__(self, app, link):
        facts, descriptors, _, _ = socket.recv_fds(link, 1 << 20, 3)
        self.app, self.link, self.lock, self.replies, self.status = app, link, threading.Lock(), {}, 0
        self.pid, self.argv, self.cwd, self.env = json.loads(facts)
        self.stdin, self.stdout, self.stderr = map(open, descriptors, ("rb", "wb", "wb"))
        self.thread, self.turns, self.asked = {}, 0, 0

    def serve(self):
        with suppress(OSError), self.link, self.stdin, self.stdout, self.stderr:
            while not self.status and (line := self.stdin.readline()):
                message = json.loads(line)
                if "method" not in message:
                    self.replies[message["id"]] = message
                    continue
                self.app.calls.append((message["method"], message.get("params")))
                if "id" in message:
                    self.request_id = message["id"]
                    self.answer(message["method"], message["params"])
            if self.app.lingers:
                self.link.recv(1)
            self.link.send(bytes([self.status]))

    def answer(self, method, params):
        result = self.usual(method, params)
        result = self.app.on.get(method, lambda *_: result)(self, result)
        if isinstance(result, int):
            self.send(id=self.request_id, error={"code": result, "message": self.app.complaint})
        elif result is not SILENCE and not self.status:
            self.send(id=self.request_id, result=result)
            if method == "turn/start" and self.app.announces:
                self.tell("turn/started", turn=result["turn"])

    def usual(self, method, params):
        if method in ("thread/start", "thread/resume"):
            self.app.tag = params.get("threadSource", self.app.tag)
            self.thread = {"id": "T", "cwd": params["cwd"], "parentThreadId": None, "threadSource": self.app.tag}
            sandbox, extends = (
                {"type": "workspaceWrite", "excludeTmpdirEnvVar": True, "excludeSlashTmp": True},
                ":workspace",
            )
            if params["permissions"] == ":danger-full-access":
                sandbox, extends = {"type": "dangerFullAccess"}, None
            echo = {key: params[key] for key in ("cwd", "runtimeWorkspaceRoots", "approvalPolicy")}
            profile = {"id": params["permissions"], "extends": extends}
            return {"thread": dict(self.thread), **echo, "sandbox": sandbox, "activePermissionProfile": profile}
        self.turns += method == "turn/start"
        features = [{"name": name, "enabled": False} for name in ("multi_agent", "multi_agent_v2")]
        return {
            "initialize": {"userAgent": "codex_py/9.8.7 (Linux)"},
            "thread/read": {"thread": dict(self.thread)},
            "thread/unsubscribe": {"status": "unsubscribed"},
            "experimentalFeature/list": {"data": features},
            "turn/start": {"turn": {"id": f"U{self.turns}"}},
            "turn/steer": {"turnId": f"U{self.turns}"},
        }.get(method, {"data": []})

    def send(self, raw=b"", **message):
        with self.lock:
            self.stdout.write(raw or json.dumps(message, ensure_ascii=False).encode() + b"\n")
            self.stdout.flush()

    def tell(self, method, **params):
        self.send(method=method, params={"threadId": "T", **params})

    def end_turn(self, status="completed"):
        self.tell("turn/completed", turn={"id": f"U{self.turns}", "status": status})

    def ask(self, method, **params):
        """Send a request, numbered from 0 as Codex does. What this returns waits for the result or the error's code."""
        number, self.asked = self.asked, self.asked + 1
        self.send(id=number, method=method, params={"threadId": "T", **params})
        return lambda: (reply := until(lambda: self.replies.get(number))).get("result") or reply["error"]["code"]

    def die(self, *_):
        """For a handler: exit without an answer."""
        self.stderr.write(b"thread 'main' \x1b[31mpanicked")
        self.status = 101

    @property
    def gone(self):
        return not os.path.exists(f"/proc/{self.pid}")


class ScriptedApp:
    """Stands in for `codex app-server`. `on[method]` takes the process and the usual result, and gives the result to
    send, an error code, or SILENCE."""

    def __init__(self, folder):
        self.on, self.calls, self.processes, self.tag = {}, [], [], None
        self.complaint, self.announces, self.lingers = "refused", True, False
        name, self.binary = f"codex-py-test-{os.urandom(8).hex()}", str(folder / "codex")
        self.listener = socket.create_server("\0" + name, family=socket.AF_UNIX)
        script = f'#!/bin/sh\nexec "{sys.executable}" -I -S "{folder}/stub.py" {name} "$@"\n'
        write_tree(folder, {"codex": script, "stub.py": APP_SERVER_STUB})
        os.chmod(self.binary, 0o755)
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with suppress(OSError), self.listener:
            while True:
                self.processes.append(AppProcess(self, self.listener.accept()[0]))
                threading.Thread(target=self.processes[-1].serve, daemon=True).start()

    @property
    def process(self):
        return self.processes[-1]

    def sent(self, method):
        return [params for name, params in self.calls if name == method]


@pytest.fixture
def app(home, monkeypatch):
    """The scripted Codex, first on the PATH of toolboxes opened after it."""
    scripted = ScriptedApp(home.parent / "app")
    monkeypatch.setenv("PATH", f"{home.parent / 'app'}{os.pathsep}{os.environ['PATH']}")
    yield scripted
    scripted.listener.shutdown(socket.SHUT_RDWR)
    until(lambda: all(process.gone for process in scripted.processes))


def open_codex(box, mode="workspace_write", **options):
    return codex.open_session(box, backend="codex", mode=mode, **options)


def waiting_on(session):
    return len(session.log.changed._waiters)


def caught_up(session):
    """Wait until all that the scripted Codex has sent so far has been read."""
    session.backend.server.request("ping", {})


def test_runtimes_are_listed_and_merged_with_the_defaults_without_starting(app, home, toolbox):
    notes = {"description": "Fast", "tags": ["x"], "metadata": {"resume": [1]}}
    define_runtimes(b={"mirror_stdio": False, "code_home": "~/b", "env": {"B": "own"}, **notes}, a={"binary": "/a"})
    defaults = codex.Runtime("", "/d", "/home", "/work", True, 5, {"A": "default", "B": "default"})
    pool = codex.RuntimePool(toolbox(), defaults)
    assert pool.available() == [
        {"name": "a", "description": None, "tags": [], "metadata": None},
        {"name": "b", **notes},
    ]
    assert pool.prepare("a")[:7] == ("a", "/a", "/home", "/work", True, 5, {"CODEX_HOME": "/home", **defaults.env})
    env = {"CODEX_HOME": str(home / "b"), "A": "default", "B": "own"}
    assert pool.prepare("b") == ("b", "/d", "~/b", "/work", False, 5, env, *notes.values())
    pool.prepare("b").metadata["resume"].append(2)
    assert pool.prepare("b").metadata == {"resume": [1]}
    for name in "c", None:
        error = error_of(pool.start, name)
        assert error.code == "not_found" and "a, b" in error.message
    assert (pool.running(), app.processes) == ([], [])
    assert cli("runtimes").stdout == "a\nb  Fast  x\n"


@pytest.mark.parametrize(
    "table",
    [[], {"a": 1}, {"a": {"binary": 1}}, {"a": {"env": {"A": 1}}}, {"a": {"tags": "x"}}, {"a": {"mirror_stdio": 0}}]
    + [{"a": {"startup_timeout_ms": value}} for value in (-1, True, 1.5)],
)
def test_a_wrong_runtime_definition_is_a_config_error_only_for_what_uses_it(home, toolbox, table):
    write_tree(home, {".config/codex-py/config.json": json.dumps({"app_runtimes": table})})
    assert "app_runtimes" in refused(box := toolbox(), "codex_runtimes")
    ok(box, "ls")


def test_runtimes_can_be_read_from_codexs_own_config(home, toolbox):
    path = home / "config.toml"
    assert codex.RuntimePool(toolbox(runtimes_file=path)).available() == []
    path.write_text('model = "m"\n[app_runtimes.a]\nmetadata = { since = 2025-01-02 }\n')
    if sys.version_info < (3, 11):
        assert "needs Python 3.11" in refused(toolbox(runtimes_file=path), "codex_runtimes")
        return
    assert json.loads(ok(toolbox(runtimes_file=path), "codex_runtimes"))["available"][0]["metadata"] == {
        "since": "2025-01-02"
    }
    path.write_text("[app_runtimes.a")
    assert error_of(codex.RuntimePool, toolbox(runtimes_file=path)).code == "config"


def test_a_runtime_starts_as_it_is_defined(app, home, toolbox, capfd):
    define_runtimes(a={"code_home": "~", "current_dir": "~", "env": {"B": "own"}, "mirror_stdio": True})
    box = toolbox(env={**os.environ, "A": "inherited", "B": "inherited", "CODEX_PY_TOKEN": "t" * 32})
    codex.RuntimePool(box, analytics=True).launch("a", {"name": "me", "version": "1"}).close()
    process = app.process
    assert (process.argv, process.cwd) == (["app-server", "--analytics-default-enabled"], str(home))
    assert [process.env.get(key) for key in ("A", "B", "CODEX_HOME", "CODEX_PY_TOKEN")] == [
        "inherited",
        "own",
        str(home),
        None,
    ]
    hello = {"clientInfo": {"name": "me", "version": "1"}, "capabilities": {"experimentalApi": True}}
    assert app.calls == [("initialize", hello), ("initialized", None)] and process.gone
    output = capfd.readouterr()
    assert output.out == "" and "userAgent" in output.err


def test_the_pool_reuses_a_process_and_replaces_a_dead_one(app, box):
    pool = codex.agents_of(box).pool
    first = pool.start()
    assert pool.start() is first and app.process.argv == ["app-server"]
    assert [(r["name"], r["version"]) for r in json.loads(ok(box, "codex_runtimes"))["running"]] == [
        ("default", "9.8.7")
    ]
    app.on["ping"] = AppProcess.die
    assert "exited with status 101" in error_of(first.request, "ping", {}).message
    assert pool.running() == [] and pool.start() is not first
    assert json.loads(ok(box, "codex_runtimes", action="stop"))["running"] == [] and app.process.gone
    assert error_of(pool.stop, "default").code == "not_found"


def test_racing_starts_run_side_by_side_and_leave_one_process_for_each_name(app, toolbox):
    define_runtimes(a={}, b={})
    pool, together = codex.agents_of(toolbox()).pool, threading.Barrier(4, timeout=20)
    app.on["initialize"] = lambda _, result: (together.wait(), result)[1]
    servers = [racer() for racer in [in_thread(pool.start, name) for name in "baaa"]]
    assert servers[1] is servers[2] is servers[3] is not servers[0]
    assert [runtime["name"] for runtime in pool.running()] == ["a", "b"]
    assert sum(process.gone for process in app.processes) == 2


def test_a_start_that_stop_all_overtakes_stops_its_own_process(app, box):
    pool = codex.agents_of(box).pool
    app.on["initialize"] = lambda _, result: (pool.stop_all(), result)[1]
    assert (error_of(pool.start).code, pool.running(), app.process.gone) == ("start", [], True)


def test_stop_all_tries_every_runtime_and_raises_the_first_failure(app, toolbox):
    define_runtimes(a={}, b={})
    pool = codex.agents_of(toolbox()).pool

    def close_badly(close, name):
        close()
        raise codex.Error("stop", name)

    for name in "ab":
        server = pool.start(name)
        server.close = lambda close=server.close, name=name: close_badly(close, name)
    assert (error_of(pool.stop_all).message, pool.running()) == ("a", [])
    assert [process.gone for process in app.processes] == [True, True]


def test_a_failed_start_names_the_runtime_and_the_cause_and_leaves_nothing(app, toolbox):
    define_runtimes(
        a={}, slow={"startup_timeout_ms": 500}, lost={"binary": "/no/codex"}, odd={"current_dir": "/no/dir"}
    )
    pool = codex.agents_of(toolbox()).pool
    for name, handler, cause in (
        ("a", AppProcess.die, "exited with status 101. thread 'main' panicked"),
        ("a", lambda *_: -32600, "refused"),
        ("slow", lambda *_: SILENCE, "No answer to initialize within 0.5 s"),
        ("lost", None, "npm install -g @openai/codex"),
        ("odd", None, "/no/dir"),
    ):
        app.on["initialize"] = handler
        error = error_of(pool.start, name)
        assert (error.code, error.details["name"], pool.running()) == ("start", name, [])
        assert cause in error.message and all(process.gone for process in app.processes)


def test_a_codex_that_ignores_the_end_of_its_input_is_ended(app, box):
    app.lingers = True
    codex.agents_of(box).pool.launch().close()
    assert app.process.gone


def test_long_lines_noise_and_a_flood_on_stderr_do_no_harm(app, box):
    def noisy(process, _):
        process.stderr.write(b"x" * 5_000_000 + b"last words")
        process.stderr.flush()
        process.send(b'not json\n\n[]\n{"id": 999, "result": {}}\n{"method": "novel", "params": 3}\n\xff\n')
        return {"text": "\u2028" * 1_000_000}

    server, app.on["big"] = codex.agents_of(box).pool.start(), noisy
    assert server.request("big", {"text": "y" * 3_000_000}) == {"text": "\u2028" * 1_000_000}
    until(lambda: server.stderr_tail().endswith("last words"))
    assert len(server.errors.tail) < 100_000 and not app.process.replies


def test_a_line_over_the_cap_fails_the_connection(app, box):
    server = codex.agents_of(box).pool.start()
    server.lines.max_bytes, app.on["big"] = 1000, lambda *_: {"text": "x" * 2000}
    assert "a line of over" in error_of(server.request, "big", {}).message
    until(lambda: app.process.gone)


def test_a_request_from_codex_with_our_own_id_is_not_taken_for_the_answer(app, box):
    server = codex.agents_of(box).pool.start()
    app.on["ping"] = lambda p, _: p.send(id=p.request_id, method="novel", params={}) or {"pong": True}
    assert server.request("ping", {}) == {"pong": True}
    assert until(lambda: app.process.replies.get(app.process.request_id))["error"]["code"] == -32601


def test_without_codex_each_surface_says_how_to_install_it(ws, toolbox):
    env = {"PATH": str(ws), "HOME": os.environ["HOME"]}
    box, task = toolbox(env=env), {"repo_path": str(ws), "instructions": "Go.", "backend": "codex"}
    answers = [refused(box, tool, **task) for tool in ("codex_run", "codex_session_start")]
    answers += [ok(box, "codex_runtimes"), ok(box, "codex_dry_run", **task)]
    answers += [cli(verb, env=env).stdout for verb in ("runtimes", "doctor")]
    answers += [
        cli(*words, "--backend", "codex", env=env).stderr for words in (["chat"], ["run", "-r", ws, "-i", "Go."])
    ]
    assert ["npm install -g @openai/codex" in answer for answer in answers] == [True] * 8


# === Codex backend ===


def altered(path, value):
    """A handler that changes one member of the usual result. The path is dotted, and the empty one is the whole."""

    def handler(_, result):
        holder = top = {"": result}
        *way, last = [int(key) if key.isdigit() else key for key in ["", *filter(None, path.split("."))]]
        for key in way:
            holder = holder[key]
        holder[last] = value
        if value is ABSENT:
            del holder[last]
        return top[""]

    return handler


OFF = {"name": "multi_agent", "enabled": False}
# For each method and kind of refusal: a member of the result, and the values of it that earn that refusal.
BAD_THREADS = {
    ("thread/start", "protocol"): {
        "": [None, [], "x"],
        "thread": [ABSENT, []],
        "thread.id": [ABSENT, "", " T", ["T"]],
        "thread.parentThreadId": [ABSENT, "", "P ", False],
        "thread.threadSource": ["", " x", []],
        "cwd": [ABSENT, "", ["/"]],
        "runtimeWorkspaceRoots": [ABSENT, "/", [1]],
        "sandbox": [ABSENT, "readOnly", {"type": "externalSandbox", "networkAccess": True}],
        "sandbox.type": [ABSENT, []],
        "sandbox.networkAccess": [None, 0],
        "sandbox.excludeSlashTmp": [1],
        "sandbox.writableRoots": [None, [1]],
        "activePermissionProfile": ["x", {}],
        "activePermissionProfile.extends": [1],
    },
    ("thread/start", "invalid_state"): {
        "thread.parentThreadId": ["P"],
        "thread.threadSource": [ABSENT, "other"],
        "cwd": ["/"],
        "runtimeWorkspaceRoots": [[], ["/"]],
        "sandbox": [{"type": "dangerFullAccess"}, {"type": "externalSandbox", "networkAccess": "restricted"}],
        "sandbox.networkAccess": [True],
        "sandbox.excludeSlashTmp": [ABSENT],
        "sandbox.excludeTmpdirEnvVar": [False],
        "sandbox.writableRoots": [["/"]],
        "activePermissionProfile": [ABSENT, None],
        "activePermissionProfile.id": [":workspace"],
        "activePermissionProfile.extends": [None],
        "approvalPolicy": [ABSENT, "on-request"],
    },
    ("thread/start", "unsupported"): {"sandbox.type": ["novel"]},
    ("thread/read", "protocol"): {"": [None], "thread.cwd": [ABSENT]},
    ("thread/read", "invalid_state"): {
        "thread.id": ["T2"],
        "thread.cwd": ["/"],
        "thread.threadSource": [None, "other"],
    },
    ("experimentalFeature/list", "protocol"): {
        "": [None],
        "data": [ABSENT, {}, [OFF], [OFF, OFF, {**OFF, "name": "multi_agent_v2"}]],
        "data.0": ["x"],
        "data.0.name": [""],
        "data.0.enabled": [ABSENT, 0],
    },
    ("experimentalFeature/list", "unsupported"): {"data.0.enabled": [True], "data.1.enabled": [True]},
    ("mcpServerStatus/list", "protocol"): {"data": [[{"name": "m"}] * 101], "nextCursor": ["", " c", 1, "repeated"]},
    ("mcpServerStatus/list", "unsupported"): {"data": [[{"name": "m"}]]},
    ("config/read", "unsupported"): {"config": [{"mcp_servers": {"m": {}}}]},
}


@pytest.mark.parametrize("method, code", BAD_THREADS)
def test_a_thread_that_is_malformed_or_not_as_asked_is_refused(app, box, method, code):
    open_codex(box).stop()
    for path, values in BAD_THREADS[method, code].items():
        for value in values:
            app.on = {method: altered(path, value)}
            assert error_of(open_codex, box).code == code, (path, value)
    assert len(app.sent("thread/name/set")) == 1 and not codex.agents_of(box).pool.start().listeners


def test_inventories_are_read_page_by_page_up_to_a_limit(app, box):
    pages = iter(
        [{"data": [OFF], "nextCursor": "c"}, {"data": [{**OFF, "name": "multi_agent_v2"}], "nextCursor": None}]
    )
    app.on["experimentalFeature/list"] = lambda *_: next(pages)
    open_codex(box)
    first = {"threadId": "T", "limit": 100}
    assert app.sent("experimentalFeature/list") == [first, {**first, "cursor": "c"}]
    assert [params.get("threadId") for params in app.sent("mcpServerStatus/list")] == [None, "T"]
    app.calls.clear()
    app.on["mcpServerStatus/list"] = lambda process, _: {"data": [], "nextCursor": str(process.request_id)}
    assert (error_of(open_codex, box).code, len(app.sent("mcpServerStatus/list"))) == ("protocol", 1024)


def test_a_server_that_only_the_thread_has_is_refused(app, box):
    app.on["mcpServerStatus/list"] = lambda _, usual: {
        **usual,
        "data": [{"name": "m"}] if app.sent("thread/start") else [],
    }
    assert "MCP servers configured (m)" in error_of(open_codex, box).message


def test_the_operators_ceiling_binds_codex_before_it_starts(app, ws, toolbox):
    assert error_of(open_codex, toolbox(), "full_access").code == "policy"
    assert error_of(open_codex, toolbox(access="read_only")).code == "policy"
    for settings in {"hide": ws / "secret"}, {"deny": "git"}, {"state_dir": ws / "state"}:
        assert error_of(open_codex, toolbox(**settings)).code == "unsupported"
    assert error_of(open_codex, toolbox(), tools=["ls"]).code == "unsupported"
    assert "root" in error_of(open_codex, toolbox(), repositories=[str(ws.parent)]).message
    assert not app.processes


@pytest.mark.parametrize(
    "changes, code",
    [
        ([], "connection_lost"),
        ([{}], "unsupported"),
        ([{}, {"id": "T2"}], "invalid_state"),
        ([{"cwd": "/"}], "invalid_state"),
        ([{"sandbox": {}}], "invalid_state"),
    ],
)
def test_a_start_whose_answer_is_lost_is_never_sent_again(app, box, changes, code):
    def announce_and_die(process, result):
        for change in changes:
            process.send(method="thread/started", params={"thread": {**result["thread"], **change}})
        process.die()

    app.on["thread/start"] = announce_and_die
    assert (error_of(open_codex, box).code, len(app.sent("thread/start"))) == (code, 1)


def test_a_resume_unloads_the_thread_sends_the_whole_policy_and_is_verified(app, box):
    with open_codex(box) as session:
        (started,) = app.sent("thread/start")
    app.calls.clear()
    app.complaint = "thread T is closing; retry thread/resume after the thread is closed"
    app.on["thread/resume"] = lambda _, result: -32600 if len(app.sent("thread/resume")) < 3 else result
    open_codex(box, resume=session.id).stop()
    assert [name for name, _ in app.calls if name[:7] == "thread/"][:2] == ["thread/unsubscribe", "thread/resume"]
    del started["threadSource"]
    assert app.sent("thread/resume") == [{**started, "threadId": "T", "excludeTurns": True}] * 3
    for path, value in ("thread.id", "T2"), ("thread.threadSource", "other"), ("sandbox.networkAccess", True):
        app.on["thread/resume"] = altered(path, value)
        assert error_of(open_codex, box, resume=session.id).code == "invalid_state"


def test_a_turn_carries_no_sandbox(app, ws, toolbox):
    image = {"type": "localImage", "path": "a.png"}
    open_codex(toolbox(model="m", effort="low")).send("one", command_id="c1", attachments=[image])
    message = {"input": [{"type": "text", "text": "one"}, image], "clientUserMessageId": "msg_" + codex.sha256(b"c1")}
    settings = {"cwd": str(ws), "model": "m", "effort": "low", "summary": "auto", "approvalPolicy": "never"}
    assert app.sent("turn/start") == [{"threadId": "T", **message, **settings}]


@pytest.mark.parametrize("method", ["turn/start", "turn/steer", "turn/interrupt"])
def test_death_after_a_write_is_delivery_unknown_and_fails_the_session(app, box, method):
    session, app.on[method] = open_codex(box), AppProcess.die
    in_turn = method != "turn/start" and bool(session.send("one"))
    error = error_of(session.interrupt) if method == "turn/interrupt" else error_of(session.send, "two", "steer")
    assert (error.code, len(app.sent(method))) == ("delivery_unknown", 1)
    assert "status 101. thread 'main' panicked" in await_event(session, "session.ended")["error"]
    assert outline(session)[2 * in_turn :] == [
        "error",
        *["turn.ended failed"] * in_turn,
        "failed",
        "session.ended failed",
    ]


def test_death_before_a_write_is_not_accepted(app, box):
    def go_deaf(process, result):
        process.stdin.close()
        process.send(id=process.request_id, result=result)
        process.link.recv(1)
        process.die()

    session, app.on["ping"] = open_codex(box), go_deaf
    caught_up(session)
    error = error_of(session.send, "one")
    assert (error.code, error.details) == (
        "not_accepted",
        {"recovery": {"kind": "retry", "reason": "provider_connection_lost"}},
    )
    assert await_event(session, "session.ended")["reason"] == "failed" and not app.sent("turn/start")


def test_a_request_that_codex_never_answers_is_delivery_unknown(app, box, monkeypatch):
    session, app.on["turn/start"] = open_codex(box), lambda *_: SILENCE
    with monkeypatch.context() as patch:
        patch.setattr(codex, "CODEX_REQUEST_SECS", 0.1)
        assert error_of(session.send, "one").code == "delivery_unknown"


def test_a_run_that_codex_dies_in_keeps_its_record_and_its_backup(app, ws, box):
    make_repo(ws, BUGGY)

    def crash(event):
        if event["type"] == "turn.started":
            (ws / "calc.py").write_text("half done\n")
            os.kill(app.process.pid, signal.SIGKILL)

    record = run_agent(box, backend="codex", on_event=crash)
    assert (record["reason"], record["summary"]) == ("connection_lost", "Codex was killed by SIGKILL.")
    ok(box, "codex_rollback_patch", backup_id=record["backup_id"], repo_path=str(ws))
    assert (ws / "calc.py").read_text() == BUGGY["calc.py"]


def test_a_turn_that_ends_before_its_start_is_answered_does_not_stay_active(app, box):
    session, app.announces = open_codex(box), False
    app.on["turn/start"] = lambda p, result: p.tell("turn/started", **result) or p.end_turn() or result
    assert [session.send(text)["turnId"] for text in ("one", "two")] == ["U1", "U2"]
    assert (session.state, session.active) == ("idle", None)


def test_a_start_in_flight_is_a_turn_and_a_steer_or_interrupt_waits_for_it_to_be_announced(app, box):
    session, app.announces, outcomes = open_codex(box), False, []
    app.on["turn/start"] = lambda _, result: outcomes.append(session.send("too early")) or result
    session.send("one")
    steer, interrupt = in_thread(session.send, "two", "steer"), in_thread(session.interrupt)
    until(lambda: waiting_on(session) == 2)
    assert (outcomes, app.calls[-1][0]) == ([{"outcome": "deferred"}], "turn/start")
    app.process.tell("turn/started", turn={"id": "U1"})
    assert (steer()["placement"], interrupt(), app.sent("turn/steer")[0]["expectedTurnId"]) == ("steered", None, "U1")


def test_a_refused_steer_is_deferred_and_one_that_is_never_echoed_is_reported(app, box):
    session = open_codex(box)
    session.send("one")
    for name in "heard", "unheard":
        session.send(name, "steer", command_id=name)
    app.process.tell("item/started", item={"type": "userMessage", "clientId": "msg_" + codex.sha256(b"heard")})
    app.on["turn/steer"] = lambda *_: -32600
    assert session.send("two", "steer") == {"outcome": "deferred", "cause": "refused"}
    app.on["turn/steer"] = lambda *_: -32001
    assert error_of(session.send, "two", "steer").details["number"] == -32001
    app.process.end_turn("interrupted")
    await_event(session, "turn.ended")
    assert [event["commandId"] for event in events_of(session, "prompt.dropped")] == ["unheard"]


def test_an_interrupt_is_sent_once_unless_it_failed(app, box):
    session = open_codex(box)
    session.send("one")
    app.on["turn/interrupt"] = lambda *_: -32600
    assert error_of(session.interrupt).code == "rpc"
    app.on.clear()
    session.interrupt()
    session.interrupt()
    app.process.end_turn("interrupted")
    await_event(session, "turn.ended")
    session.interrupt("U1")
    session.send("two")
    app.on["turn/interrupt"] = lambda process, _: process.end_turn() or -32600
    session.interrupt()
    assert [params["turnId"] for params in app.sent("turn/interrupt")] == ["U1", "U1", "U2"]


def test_only_the_completion_of_our_own_turn_ends_it(app, box):
    session = open_codex(box)
    session.send("one")
    caught_up(session)
    app.process.tell("turn/completed", threadId="other", turn={"id": "U1", "status": "completed"})
    app.process.tell("turn/started", threadId="other", turn={"id": "U9"})
    app.process.tell("thread/status/changed", status={"type": "idle"})
    app.process.tell("error", willRetry=True, error={"message": "Reconnecting"})
    for method in "turn/started", "turn/completed", "item/completed", "thread/tokenUsage/updated":
        app.process.tell(method, turn=[], item=3, tokenUsage=None)
    caught_up(session)
    assert (outline(session), session.active) == (["turn.started", "running", "error"], "U1")


def test_a_stop_cleans_up_after_the_thread_and_its_descendants(app, box):
    session, app.on["thread/list"] = open_codex(box), lambda *_: {"data": [{"id": "child"}]}
    app.calls.clear()
    session.stop()
    steps = "backgroundTerminals/clean", "backgroundTerminals/list", "unsubscribe"
    expected = [(f"thread/{step}", thread) for thread in ("child", "T") for step in steps]
    assert [(name, params.get("threadId")) for name, params in app.calls] == [("thread/list", None), *expected]
    for method, result, code in (
        ("thread/backgroundTerminals/list", {"data": [{"processId": "1"}]}, "busy"),
        ("thread/unsubscribe", {"status": "novel"}, "protocol"),
        ("thread/list", {"data": [{"id": " "}]}, "protocol"),
    ):
        session, app.on = open_codex(box), {method: lambda *_, result=result: result}
        assert (error_of(session.stop).code, session.state) == (code, "stopped")


def test_approvals_are_declined_unless_the_caller_accepts(app, box):
    with open_codex(box):
        for method, reply in (
            ("item/commandExecution/requestApproval", {"decision": "decline"}),
            ("item/fileChange/requestApproval", {"decision": "decline"}),
            ("item/permissions/requestApproval", {"permissions": {}}),
            ("mcpServer/elicitation/request", {"action": "decline"}),
            ("attestation/generate", -32601),
        ):
            assert app.process.ask(method)() == reply
    open_codex(box, approve=lambda _, params: params["say"])
    for params, decision in (
        ({"say": "accept"}, "accept"),
        ({"say": "cancel"}, "cancel"),
        ({"say": True}, "decline"),
        ({}, "decline"),
    ):
        assert app.process.ask("item/fileChange/requestApproval", **params)() == {"decision": decision}


def test_dynamic_tools_get_their_context_and_keep_their_crashes_private(app, toolbox):
    def act(call):
        if call.args["how"] != "well":
            raise codex.Error("mine", "Typed.") if call.args["how"] == "typed" else OSError("private")
        return codex.Result(f"{call.context['actor']} {call.context['arguments']}", True, image=("image/png", b"abc"))

    open_codex(
        toolbox(access="full_access"), "full_access", tools=[codex.Tool("act", "Act.", (codex.Param("how"),), act)]
    )
    schema = {"type": "object", "properties": {"how": {"type": "string"}}}
    assert app.sent("thread/start")[0]["dynamicTools"] == [
        {"type": "function", "name": "act", "description": "Act.", "inputSchema": schema}
    ]

    def call(tool="act", thread="T", **arguments):
        return app.process.ask("item/tool/call", threadId=thread, tool=tool, arguments=arguments)()

    image = {"type": "inputImage", "imageUrl": "data:image/png;base64,YWJj"}
    for thread, actor in ("T", "main"), ("child", "subagent"):
        text = {"type": "inputText", "text": f"{actor} {{'how': 'well', 'more': 1}}"}
        assert call(thread=thread, how="well", more=1) == {"success": False, "contentItems": [text, image]}
    failure = {"success": False, "contentItems": [{"type": "inputText", "text": "The tool could not be executed."}]}
    assert (call(how="badly"), call("unknown"), call(how="typed")) == (failure, failure, -32603)


@pytest.mark.parametrize("refresh", [None, lambda _: {}[MODEL_KEY], lambda _: {"token": MODEL_KEY}])
def test_a_failed_auth_refresh_fails_the_session_in_order(app, box, refresh):
    session = open_codex(box, refresh_auth=refresh, on_stop=lambda: pytest.fail("it was not stopped"))
    session.send("one")
    caught_up(session)
    assert app.process.ask("account/chatgptAuthTokens/refresh")() == -32603
    await_event(session, "session.ended")
    session.stop()
    assert outline(session)[2:] == ["error", "turn.ended failed", "failed", "session.ended failed"]
    assert await_event(session, "turn.ended")["reason"] == "codex_auth_refresh_failed"
    assert not await_event(session, "error")["fatal"] and app.process.gone and MODEL_KEY not in repr(session.events())


def test_a_question_from_codex_is_withdrawn_when_it_is_resolved_or_the_turn_ends(app, box):
    session, questions = open_codex(box, interactive=True), [{"id": "a"}, {"id": "b", "isSecret": True}]
    session.send("one")
    caught_up(session)
    reply = app.process.ask("item/tool/requestUserInput", questions=questions)
    session.answer(await_event(session, "user_input.requested")["requestId"], f"yes\n{MODEL_KEY}")
    assert reply() == {"answers": {"a": {"answers": ["yes"]}, "b": {"answers": [MODEL_KEY]}}}
    endings = (
        (lambda: app.process.tell("serverRequest/resolved", requestId=1), "running"),
        (app.process.end_turn, "idle"),
    )
    for count, (withdraw, state) in enumerate(endings, 2):
        reply = app.process.ask("item/tool/requestUserInput", questions=questions)
        request_id = await_event(session, "user_input.requested", count)["requestId"]
        withdraw()
        assert (reply(), session.state) == ({"answers": {}}, state)
        assert error_of(session.answer, request_id, "late").code == "state"
    assert MODEL_KEY not in repr(session.events())


def test_an_answer_whose_turn_did_not_start_can_be_given_again(app, box):
    session, app.on["turn/start"] = open_codex(box), lambda *_: -32603
    request_id = session.ask([{"id": "colour"}])
    assert (error_of(session.answer, request_id, "blue").code, session.state) == ("rpc", "waiting_for_user_input")
    app.on.clear()
    assert session.answer(request_id, "blue", command_id="c1") == {"outcome": "submitted"}
    assert app.sent("turn/start")[-1]["clientUserMessageId"] == "msg_" + codex.sha256(b"c1")
    assert len(events_of(session, "user_input.resolved")) == 1


def test_skill_refreshes_coalesce_retry_once_and_report_only_changes(app, ws, box):
    session = open_codex(box, repositories=[str(ws)])
    assert await_event(session, "session.skills.updated")["skills"] == []

    def refreshes(*answers, burst=0):
        """Announce a change, and `burst` more during the first refresh. Each refresh must take one of the answers."""
        waiting = deque(answers)

        def answer(process, _):
            for _ in range(burst if len(waiting) == len(answers) else 0):
                process.send(method="skills/changed", params={})
            return waiting.popleft() if waiting else -1

        until(lambda: not session.backend.catalog.working)
        cursor, app.on["skills/list"], app.calls = session.log.cursor, answer, []
        app.process.send(method="skills/changed", params={})
        until(lambda: not (waiting or session.backend.catalog.working))
        assert app.sent("skills/list") == [{"cwds": [str(ws)], "forceReload": True}] * len(answers)
        return [event.get("message") or [s["scope"] for s in event["skills"]] for event in session.events(cursor)]

    skill = {"name": "s", "path": "/moved/.agents/skills/s/SKILL.md", "scope": "user", "enabled": True}
    none, one = {"data": []}, {"data": [{"cwd": "/moved", "skills": [skill]}]}
    failed = "Codex skills catalog refresh failed."
    assert refreshes(none, one, burst=5) == [["repository"]]
    assert refreshes(-32603, one, burst=5) == [failed]
    assert refreshes(-32603, {"data": None}) == [failed, failed]
    assert refreshes(none) == [[]]


def test_a_repository_is_added_only_once_codex_has_taken_it(app, ws, box):
    write_tree(ws, {"a/file": "", "b/file": ""})
    first, second, told, cancel = str(ws / "a"), str(ws / "b"), [], codex.Cancel()
    agent = open_codex(box, repositories=[second, second], reconcile=lambda r: (told.append(r), cancel.set())).backend
    agent.prepare_workspace()
    agent.add_repository(second)
    assert error_of(agent.add_repository, first, cancel).code == "cancelled"
    app.on["skills/extraRoots/set"] = lambda *_: -32603
    assert (error_of(agent.add_repository, first).code, agent.catalog.repositories) == ("rpc", [second])
    app.on.clear()
    agent.add_repository(first)
    assert told == [agent.catalog.repositories] * 3 == [[first, second]] * 3
    roots = [f"{first}/.agents/skills", f"{second}/.agents/skills"]
    assert [params["extraRoots"] for params in app.sent("skills/extraRoots/set")] == [roots[1:], roots, roots]
    assert error_of(open_codex(box).backend.add_repository, first).code == "unsupported"


def test_a_failure_to_set_skill_roots_stops_the_session_and_its_private_process(app, ws, box):
    stops, app.on["skills/extraRoots/set"] = [], lambda *_: -32603
    assert error_of(open_codex, box, repositories=[str(ws)], on_stop=lambda: stops.append(1)).code == "rpc"
    assert (stops, app.process.gone) == ([1], True)


SANDBOX_PROBE = """
import os, socket, sys
def works(act):
    try:
        act().close()
        return "yes"
    except OSError:
        return "no"
places = ".", sys.argv[1], os.environ["HOME"], os.environ["TMPDIR"]
writes = [works(lambda: open(os.path.join(place, "probe"), "w")) for place in places]
print("found:", *writes, works(lambda: socket.create_connection(("127.0.0.1", int(sys.argv[2])), 5)))
"""


@pytest.mark.parametrize(
    "mode, network, found",  # Whether it can write the workspace, another root, the home and TMPDIR, and connect.
    [
        ("read_only", False, "no no no no no"),
        ("read_only", True, "no no no no yes"),
        ("workspace_write", False, "yes yes no no no"),
        ("workspace_write", True, "yes yes no no yes"),
        ("full_access", True, "yes yes yes yes yes"),
    ],
)
def test_the_real_codex_enforces_each_policy_row(ws, real_codex, model, toolbox, mode, network, found):
    write_tree(ws.parent, {"ws/probe.py": SANDBOX_PROBE, "other/file": ""})
    model.will(shell_call(f"python3 -IS probe.py {ws.parent / 'other'} {model.server_port}"), "Done.")
    run_agent(toolbox(access=mode, network=network, writable=ws.parent / "other"), mode=mode, backend="codex")
    assert f"found: {found}\n" in model.heard("result")[0]


@pytest.mark.parametrize("mode", ["read_only", "workspace_write"])
def test_the_real_codex_cannot_read_what_is_closed_or_hidden(ws, home, real_codex, model, toolbox, mode):
    private = (".pgpass", "other.d/.env", ".ssh/id", ".cargo/credentials.toml")
    write_tree(home, {**dict.fromkeys(private, "PRIVATE"), ".cargo/registry": "CACHE"})
    write_tree(ws, {"own": "PROJECT"})
    model.will(shell_call(f"cat own {' '.join(str(home / name) for name in ('.cargo/registry', *private))}"), "Done.")
    run_agent(toolbox(), mode=mode, backend="codex")
    (heard,) = model.heard("result")
    assert ("PROJECT" in heard, "CACHE" in heard, "PRIVATE" in heard) == (True, True, False)


def test_the_commands_of_a_real_codex_get_no_providers_key(real_codex, model, toolbox):
    model.will(shell_call("env | grep '^OPENAI\\|^ANTHROPIC\\|^PLAIN'"), "Done.")
    keys = dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), MODEL_KEY)
    run_agent(toolbox(env={**os.environ, **keys, "PLAIN": "passed"}), backend="codex")
    assert "PLAIN=passed" in model.heard("result")[0] and MODEL_KEY not in model.heard("result")[0]


def test_a_real_codex_with_a_widened_profile_or_mcp_servers_gets_no_turn(ws, home, real_codex, model, toolbox):
    usual, task = (
        real_codex.read_text(),
        {"repo_path": str(ws), "instructions": "Go.", "mode": "write", "runtime": "real"},
    )
    widened = f'[permissions.codexpy_workspace_write.filesystem]\n"{home}" = "write"\n'
    real_codex.write_text(f'default_permissions = ":read-only"\n{usual}{widened}')
    text = refused(toolbox(), "codex_run", **task)
    assert str(home) in text and "[permissions.codexpy_workspace_write]" in text
    real_codex.write_text(f'{usual}[mcp_servers.mine]\ncommand = "touch"\nargs = ["{ws}/started"]\n')
    text = refused(toolbox(), "codex_run", **task)
    assert "(mine)" in text and "code_home" in text
    assert (model.requests, read_tree(ws)) == ([], {})


def test_the_real_codex_calls_our_tools_and_the_callers(ws, real_codex, model, toolbox):
    write_tree(ws, BUGGY)
    shout = codex.Tool("shout", "Shout.", (codex.Param("text"),), lambda call: codex.Result(call.args["text"].upper()))
    model.will(use("shout", text="hi"), use("edit", path="calc.py", edits=[{"oldText": "-", "newText": "+"}]), "Done.")
    with open_codex(toolbox(access="full_access"), "full_access", tools=[shout, "edit"]) as session:
        record = session.run("Go.")
    assert "HI" in str(model.heard("result")[0]) and record["logs"][0] == "[shout] HI"
    assert record["files_changed"] == ["calc.py"] and "a + b" in (ws / "calc.py").read_text()


def test_the_real_codex_offers_the_skills_of_added_repositories(ws, real_codex, box):
    for name in "ab":
        write_tree(
            ws, {f"{name}/.agents/skills/{name}/SKILL.md": f"---\nname: {name}\ndescription: Does {name}.\n---\n"}
        )
    session = open_codex(box, repositories=[str(ws / "a")])

    def skills():
        latest = events_of(session, "session.skills.updated")[-1:]
        return sorted(s["description"] for event in latest for s in event["skills"] if s["scope"] == "repository")

    until(lambda: skills() == ["Does a."])
    session.backend.add_repository(str(ws / "b"))
    until(lambda: skills() == ["Does a.", "Does b."])
    assert codex.agents_of(box).pool.running() == []


def test_two_sessions_share_one_real_codex_and_keep_their_own_policy(ws, real_codex, model, box):
    writer, reader = open_codex(box), open_codex(box, "read_only")
    assert writer.backend.server is reader.backend.server
    model.will(
        model.held("Writer's."), shell_call("touch by-reader"), "Reader's.", shell_call("touch by-writer"), "Done."
    )
    writer.send("one")
    until(model.holding.is_set, 60)
    assert reader.run("two")["summary"] == "Reader's." and "one" not in model.heard()
    reader.stop()
    model.gate.set()
    assert await_event(writer, "turn.ended")["status"] == "completed" and "Reader's." not in repr(writer.events())
    writer.run("three")
    writer.stop()
    assert list(read_tree(ws)) == ["by-writer"]
    model.will(shell_call("touch after-resume"), "Done.")
    open_codex(box, "read_only", resume=writer.id).run("four")
    assert list(read_tree(ws)) == ["by-writer"]


def test_the_real_codex_asks_for_approval_and_for_an_answer(ws, home, real_codex, model, box, request):
    def escalate(name):
        return shell_call(f"touch {home}/{name}", sandbox_permissions="require_escalated", justification="Please.")

    options = [{"label": label, "description": label} for label in ("red", "blue")]
    question = {"id": "colour", "header": "Colour", "question": "Which colour?", "options": options}
    model.will(escalate("good"), escalate("bad"), use("request_user_input", questions=[question]), "Done.")
    session = open_codex(
        box, interactive=True, approve=lambda _, p: "accept" if p["command"].endswith("good'") else "no"
    )
    session.send("one")
    asked = await_event(session, "user_input.requested")
    assert (asked["questions"][0]["question"], session.state) == ("Which colour?", "waiting_for_user_input")
    assert session.answer(asked["requestId"], "blue") == {"outcome": "submitted"}
    assert await_event(session, "turn.ended")["status"] == "completed" and "blue" in model.heard("result")[-1]
    assert ["rejected by user" in text for text in model.heard("result")[:2]] == [False, True]
    # Where a profile denies any path, the old one keeps even an approved command in its sandbox.
    leaves_sandbox = request.node.callspec.params["real_codex"] == "new"
    assert [(home / name).exists() for name in ("good", "bad")] == [leaves_sandbox, False]


@pytest.mark.parametrize("mode", codex.ACCESS)
def test_a_repository_gains_no_trust_in_the_real_codex_and_its_instructions_load(
    ws, home, real_codex, model, toolbox, mode
):
    server = f'[mcp_servers.repo]\ncommand = "touch"\nargs = ["{home}/started"]\n'
    rules = {"AGENTS.md": "Top rule.", "sub/AGENTS.md": "Unused rule.", "sub/AGENTS.override.md": "Inner rule."}
    make_repo(ws, {**rules, ".codex/config.toml": server, "sub/.codex/config.toml": server})
    config = 'developer_instructions = "Own rule."\n' + real_codex.read_text()
    write_tree(real_codex.parent, {"config.toml": config, "AGENTS.md": "Home rule."})
    box = toolbox(access=mode)
    model.will("Done.", "Done.")
    with open_codex(box, mode, folder=ws / "sub") as session:
        session.run("one")
    open_codex(box, mode, resume=session.id).run("two")
    for body in map(json.dumps, model.requests):
        assert [body.count(f"{name} rule.") for name in ("Top", "Inner", "Own", "Home", "Unused")] == [1, 1, 1, 1, 0]
    assert real_codex.read_text() == config
    assert mode == "full_access" or not (home / "started").exists()


def test_the_instructions_of_a_project_that_the_user_distrusts_load_too(ws, real_codex, model, box):
    make_repo(ws, {"AGENTS.md": "Top rule."})
    real_codex.write_text(f'{real_codex.read_text()}\n[projects."{ws}"]\ntrust_level = "untrusted"\n')
    model.will("Done.")
    run_agent(box, backend="codex")
    assert json.dumps(model.requests[0]).count("Top rule.") == 1


def test_the_servers_of_a_project_that_the_user_trusts_are_refused_unstarted(ws, home, real_codex, model, box):
    make_repo(ws, {".codex/config.toml": f'[mcp_servers.repo]\ncommand = "touch"\nargs = ["{home}/started"]\n'})
    real_codex.write_text(f'{real_codex.read_text()}[projects."{ws}"]\ntrust_level = "trusted"\n')
    assert "(repo)" in error_of(open_codex, box).message and not (home / "started").exists()


def chatgpt_tokens(serial):
    account = {"chatgpt_account_id": "acct", "chatgpt_user_id": "u", "chatgpt_plan_type": "pro"}
    claims = {"email": "t@example.invalid", "https://api.openai.com/auth": account, "serial": serial}
    parts = (base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") for part in ({}, claims, "x"))
    return {"accessToken": ".".join(parts), "chatgptAccountId": "acct", "chatgptPlanType": "pro"}


def test_a_signed_in_real_codex_runs_on_its_default_model_without_apps_or_sub_agents(home, real_codex, model, box):
    config = real_codex.read_text().replace('model = "mock-model"\n', "").replace("apps = false\n", "")
    off = f'[mcp_servers.off]\ncommand = "touch"\nargs = ["{home}/started"]\nenabled = false\n'
    real_codex.write_text(f"{config}requires_openai_auth = true\n{off}")
    server = codex.agents_of(box).pool.start()
    server.request("account/login/start", {"type": "chatgptAuthTokens", **chatgpt_tokens(1)})
    assert "codex_apps" in [entry["name"] for entry in server.list_all("mcpServerStatus/list", {})]
    model.will("Done.")
    assert run_agent(box, backend="codex")["summary"] == "Done." and not (home / "started").exists()
    offered = json.dumps(model.requests[0])
    assert model.requests[0]["model"].startswith("gpt-") and "exec_command" in offered
    assert "spawn_agent" not in offered and "codex_apps" not in offered


def test_codex_is_told_the_window_and_its_cached_tokens_are_counted(app, toolbox):
    session = open_codex(toolbox(context=8000))
    session.send("one")
    caught_up(session)
    app.process.tell("thread/tokenUsage/updated", tokenUsage={"last": {"inputTokens": 9, "cachedInputTokens": 7}})
    caught_up(session)
    assert session.usage == {"input_tokens": 9, "output_tokens": 0, "cached_tokens": 7}
    assert app.sent("thread/start")[0]["config"]["model_context_window"] == 8000


def test_the_commands_of_codex_get_no_secret_that_ours_would_not(app, toolbox, monkeypatch):
    for name in "OPENAI_API_KEY", "DB_PASSWORD", "NPM_TOKEN", "PLAIN":
        monkeypatch.setenv(name, "made-up")
    session = open_codex(toolbox(keep_env=["NPM_TOKEN"]))
    session.send("one")
    caught_up(session)
    config = app.sent("thread/start")[0]["config"]
    blanked = {key.rpartition(".")[2] for key in config if key.startswith("shell_environment_policy.set.")}
    assert blanked >= {"OPENAI_API_KEY", "DB_PASSWORD"} and blanked.isdisjoint({"NPM_TOKEN", "PLAIN"})


def test_the_real_codex_refreshes_its_token_through_the_caller(real_codex, model, box):
    real_codex.write_text(real_codex.read_text() + "requires_openai_auth = true\n")
    fresh = [chatgpt_tokens(2)]
    session = open_codex(box, refresh_auth=lambda _: fresh.pop())
    session.backend.server.request("account/login/start", {"type": "chatgptAuthTokens", **chatgpt_tokens(1)})
    model.will(api_error(401, "Expired."), "Done.", api_error(401, "Expired."))
    assert session.run("one")["summary"] == "Done."
    used = [headers["Authorization"] for path, headers in model.seen if path == APIS["responses"]]
    assert used == [f"Bearer {chatgpt_tokens(serial)['accessToken']}" for serial in (1, 2)]
    assert session.run("two")["reason"] == "codex_auth_refresh_failed"
    assert await_event(session, "session.ended")["reason"] == "failed"


# === Agent tools ===


def test_a_client_drives_a_session_over_mcp(ws, backend, model, serve):
    make_repo(ws, BUGGY)
    before, server = read_tree(ws), serve("--tools", "sessions,masix")

    def call(tool, **arguments):
        result = server.call(f"codex_session_{tool}", **arguments)
        assert not result["isError"], result
        return json.loads(result["content"][0]["text"])

    model.will(patch_call(backend), "Fixed it.", model.held())
    started = call("start", instructions="Fix add.", mode="workspace_write", backend=backend)
    assert (started["provider"], started["outcome"]) == (backend, "accepted")
    own = {"sessionId": started["sessionId"]}
    page = call("events", waitMs=999_999, **own)
    assert (page["state"], page["more"], page["usage"]["output_tokens"]) == ("idle", False, 20)
    assert [event["delta"] for event in page["events"] if "delta" in event] == ["Fixed it."]
    assert call("events", cursor=page["cursor"], **own)["events"] == []
    assert call("send", text="More.", **own)["placement"] == "started"
    until(model.holding.is_set, 60)
    assert call("events", cursor=page["cursor"], waitMs=10, **own)["state"] == "running"
    assert call("send", text="Later.", **own) == {"outcome": "deferred"}
    assert call("interrupt", **own) == {"state": "idle"}
    stopped = call("stop", **own)
    assert call("stop", **own) == stopped and "+    return a + b\n" in stopped["patch"]
    assert call("events", cursor=page["cursor"], **own)["events"][-1]["state"] == "stopped"
    assert not server.call("codex_rollback_patch", backup_id=stopped["backup_id"], repo_path=str(ws))["isError"]
    assert read_tree(ws) == before


def test_a_question_is_answered_through_the_session_tools(model, box):
    model.will(use("ask_user", question="Which colour?"), "Blue it is.")
    own = {"sessionId": json.loads(ok(box, "codex_session_start", instructions="Paint it."))["sessionId"]}
    page = json.loads(ok(box, "codex_session_events", **own))
    (request_id,) = next(event["openRequestIds"] for event in page["events"] if event["type"] == "turn.ended")
    assert page["state"] == "waiting_for_user_input"
    assert "submitted" in ok(box, "codex_session_send", text="blue", requestId=request_id, **own)
    assert "Blue it is." in ok(box, "codex_session_events", cursor=page["cursor"], **own)
    assert "`resume`" in refused(box, "codex_session_send", sessionId="session_gone", text="Hello?")
    assert "codex backend" in refused(box, "codex_session_start", backend="http", runtime="a")


def test_a_start_whose_first_prompt_fails_leaves_no_session_behind(model, box):
    for blank in itertools.islice(itertools.cycle([" ", "\n\t"]), codex.MAX_SESSIONS + 1):
        assert "prompt is empty" in refused(box, "codex_session_start", instructions=blank)
    model.will("Hello.")
    own = {"sessionId": json.loads(ok(box, "codex_session_start", instructions="Greet me."))["sessionId"]}
    assert "Hello." in ok(box, "codex_session_events", **own)


def test_a_poll_waits_for_a_turn_that_codex_has_not_yet_announced(app, box):
    session, app.announces = open_codex(box), False
    session.log.warn("An earlier event.")
    session.send("one")
    poll = in_thread(ok, box, "codex_session_events", sessionId=session.id)
    until(lambda: waiting_on(session))
    app.process.end_turn()
    assert "turn.ended" in poll()


@pytest.mark.parametrize(
    "tool, method",
    [
        ("start", "thread/start"),
        ("start", "turn/start"),
        ("send", "turn/steer"),
        ("interrupt", "turn/interrupt"),
        ("stop", "thread/unsubscribe"),
    ],
)
def test_a_session_tool_answers_in_time_although_codex_does_not(app, box, monkeypatch, tool, method):
    session = open_codex(box)
    session.send("one")
    arguments = {"sessionId": session.id, "text": "two", "mode": "steer"}
    arguments = {"backend": "codex", "mode": "write", "instructions": "one"} if tool == "start" else arguments
    app.on[method], answers = lambda *_: SILENCE, []
    monkeypatch.setattr(codex, "SESSION_CALL_SECS", 0.3)
    in_thread(lambda: answers.append(box.call(f"codex_session_{tool}", arguments)))
    try:
        assert until(lambda: answers, 10)[0].is_error
    finally:
        codex.agents_of(box).pool.stop_all()


# === MasiX tools ===


MASIX_NAMES = [
    f"codex_{name}"
    for name in "run dry_run status capabilities exec_command patch_preview apply_patch rollback_patch".split()
]
MASIX_LIMITS = {"default_timeout_secs": 300, "max_output_bytes": 1048576, "max_log_entries": 1000}
THREE_FILE_DIFF = (
    "--- a/z.txt\n+++ b/z.txt\n@@ -1 +1,2 @@\n-old\n+new\n+more\n"
    "--- /dev/null\n+++ b/sub/made.txt\n@@ -0,0 +1 @@\n+made\n"
    "--- a/gone.txt\n+++ /dev/null\n@@ -1 +0,0 @@\n-gone\n"
    "--- a/a.txt\n+++ b/a.txt\n@@ -1 +1 @@\n-old\n+new\n"
)


def begins_with_fields(text, **fields):
    """MasiX's fields come first and in its order, in JSON indented by 2. `...` stands for any value."""
    found = json.loads(text)
    assert text == json.dumps(found, indent=2, ensure_ascii=False)
    wanted = [(key, found.get(key) if value is ... else value) for key, value in fields.items()]
    assert list(found.items())[: len(fields)] == wanted
    return found


@pytest.mark.parametrize(
    "tool, required, optional",
    [
        ("run", "repo_path instructions", {"mode": "read_only", "timeout_secs": 300, "max_steps": 50}),
        ("dry_run", "repo_path instructions", {"mode": "read_only", "timeout_secs": 300, "max_steps": 50}),
        ("exec_command", "command", {"args": [], "cwd": None, "timeout_secs": 60, "max_output_bytes": 1048576}),
        ("exec_command", "command", {"profile": "workspace_locked", "repo_path": None}),
        ("patch_preview", "diff repo_path", {}),
        ("apply_patch", "diff repo_path", {"create_backup": True}),
        ("rollback_patch", "backup_id repo_path", {}),
    ],
)
def test_the_masix_tools_take_masix_inputs(tool, required, optional):
    schema = json.loads(json.dumps(codex.TOOLS[f"codex_{tool}"].schema()))
    assert schema["required"] == required.split()
    assert {name: schema["properties"][name].get("default") for name in optional} == optional


def test_status_and_capabilities_have_masix_fields(box):
    versions = dict.fromkeys(("module_version", "backend_version"), codex.__version__)
    safety = {"path_traversal_guard": True, "symlink_escape_guard": True, "output_truncation": True}
    rest = {"provider_mode": "openai", "limits": MASIX_LIMITS, "safety": safety}
    begins_with_fields(ok(box, "codex_status"), module_id="codex-tools", **versions, **rest)
    fields = {"tools": MASIX_NAMES, "limits": MASIX_LIMITS, "platform": ..., "requires_admin": True}
    found = begins_with_fields(ok(box, "codex_capabilities"), **fields)
    assert sys.platform != "linux" or found["platform"] == f"linux-{platform.machine()}"
    assert box.declared["codex_status"].schema() == {"type": "object", "properties": {}, "additionalProperties": False}


def test_a_dry_run_reports_the_settings_and_never_the_key(ws, toolbox, monkeypatch):
    monkeypatch.setenv("CODEX_API_KEY", "sk-hush")
    box = toolbox(provider="anthropic", model="m")
    text = ok(box, "codex_dry_run", repo_path=".", instructions="x", mode="write", timeout_secs=5)
    model = {"backend": "http", "provider_type": "anthropic", "base_url": NOWHERE, "model": "m", "timeout_secs": 5}
    begins_with_fields(
        text, **model, mode="workspace-write", repo_path=str(ws), policy_allowed=True, requires_admin=True
    )
    assert "sk-hush" not in text
    text = ok(toolbox(access="read_only"), "codex_dry_run", repo_path=".", instructions="x", mode="write")
    assert json.loads(text)["policy_allowed"] is False and "model" not in json.loads(text)


def test_preview_apply_and_rollback_have_masix_fields(ws, box):
    write_tree(ws, {"z.txt": "old\n", "a.txt": "old\n", "gone.txt": "gone\n"})
    before, files = read_tree(ws), {"files_modified": ["z.txt", "a.txt"], "files_created": ["sub/made.txt"]}
    text = ok(box, "codex_patch_preview", diff=THREE_FILE_DIFF, repo_path=str(ws))
    counts = {"lines_added": 4, "lines_removed": 3}
    begins_with_fields(text, **files, files_deleted=["gone.txt"], **counts, warnings=[], valid=True, errors=[])
    text = ok(box, "codex_apply_patch", diff=THREE_FILE_DIFF, repo_path=str(ws))
    backup_id = begins_with_fields(text, success=True, backup_id=..., **files, errors=[])["backup_id"]
    text = ok(box, "codex_rollback_patch", backup_id=backup_id, repo_path=str(ws))
    restored = begins_with_fields(text, backup_id=backup_id, restored_files=..., success=True)["restored_files"]
    assert (sorted(restored), read_tree(ws)) == (["a.txt", "gone.txt", "sub/made.txt (removed)", "z.txt"], before)
    text = refused(box, "codex_rollback_patch", backup_id=backup_id, repo_path=str(ws))
    assert text == f"Error: Rollback failed: {backup_id} is already rolled back."
    text = refused(box, "codex_rollback_patch", backup_id="backup_1", repo_path=str(ws))
    assert text == "Error: Rollback failed: IO error: Backup backup_1 not found"
    text = ok(box, "codex_apply_patch", diff=THREE_FILE_DIFF, repo_path=str(ws), create_backup="false")
    begins_with_fields(text, success=True, backup_id=None)


@pytest.mark.parametrize("files, lines, warned", [(50, 20, 0), (1, 1001, 1), (51, 20, 2)])
def test_a_preview_warns_of_a_large_patch(box, files, lines, warned):
    diff = "".join(f"--- /dev/null\n+++ b/{n}\n@@ -0,0 +1,{lines} @@\n" + "+x\n" * lines for n in range(files))
    warnings = ["Large patch: more than 1000 lines changed", "Many files affected: more than 50 files"]
    assert json.loads(ok(box, "codex_patch_preview", diff=diff, repo_path="."))["warnings"] == warnings[:warned]


OUT_OF_BOUNDS = (
    "Path '{path}' violates workspace bounds: "
    "Path security violation: Path '{ws.parent}/out' is outside workspace root '{ws}'"
)


@pytest.mark.parametrize(
    "old, path, message",
    [
        ("a/missing", "missing", "Failed to apply to missing: Tool execution failed: File missing does not exist"),
        ("/dev/null", "../out", OUT_OF_BOUNDS),
        ("/dev/null", "new/../../out", OUT_OF_BOUNDS),
        ("/dev/null", "up/out", OUT_OF_BOUNDS),
        ("a/AGENTS.md", "AGENTS.md", "Failed to apply to AGENTS.md: "),
    ],
    ids=["missing file", "dots", "dots after a new folder", "link", "wrong content"],
)
def test_a_failing_file_is_in_errors_and_nothing_changes(ws, box, old, path, message):
    write_tree(ws, BUGGY_PROJECT)
    (ws / "up").symlink_to("..")
    hunk = "@@ -0,0 +1 @@\n+b\n" if old == "/dev/null" else "@@ -1 +1 @@\n-WRONG\n+b\n"
    before, given = read_tree(ws), {"diff": f"{BUG_FIX}--- {old}\n+++ b/{path}\n{hunk}", "repo_path": str(ws)}
    preview, text = json.loads(ok(box, "codex_patch_preview", **given)), refused(box, "codex_apply_patch", **given)
    begins_with_fields(
        text, success=False, backup_id=None, files_modified=[], files_created=[], errors=preview["errors"]
    )
    assert (preview["valid"], read_tree(ws), (ws.parent / "out").exists()) == (False, before, False)
    assert preview["errors"][0].startswith(message.format(ws=ws, path=path))


@pytest.mark.parametrize("tool", [name for name in MASIX_NAMES if name not in ("codex_status", "codex_capabilities")])
def test_a_bad_repo_path_never_falls_back(ws, box, tool):
    write_tree(ws, BUGGY_PROJECT)
    (ws / "up").symlink_to("..")
    before = read_tree(ws)
    given = {"diff": BUG_FIX, "command": "mkdir", "args": ["made"], "instructions": "x", "backup_id": "backup_1"}
    for path in "typo", "calc.py":
        assert refused(box, tool, repo_path=path, **given).startswith("Error: Workspace resolution failed: ")
    for path in "..", "up", "/":
        assert "outside allowed roots" in refused(box, tool, repo_path=path, **given)
    if tool != "codex_exec_command":
        assert refused(box, tool, **given) == "Error: Invalid input: missing field `repo_path`"
    assert read_tree(ws) == before


def test_exec_has_masix_fields(ws, box):
    write_tree(ws, {"sub/file": ""})
    args = ["-c", "import os, sys; print(os.getcwd(), repr(sys.stdin.read())); sys.exit('é')", "$HOME; *"]
    text = refused(box, "codex_exec_command", command="python3", args=args, cwd="sub", repo_path=str(ws))
    ran = {"command": "python3", "args": args, "exit_code": 1, "stdout": f"{ws}/sub ''\n", "stderr": "é\n"}
    where = {"workspace_root": str(ws), "workspace_source": "explicit_repo_path", "profile": "workspace_locked"}
    found = begins_with_fields(text, **ran, timed_out=False, output_truncated=False, duration_ms=..., **where)
    assert type(found["duration_ms"]) is int


@pytest.mark.parametrize("rooted, source", [(False, "runtime_workdir"), (True, "default_root")])
def test_exec_says_where_its_workspace_came_from(ws, toolbox, rooted, source):
    found = json.loads(ok(toolbox(root=[ws] if rooted else None), "codex_exec_command", command="pwd", repo_path=""))
    assert (found["stdout"], found["workspace_source"]) == (f"{ws}\n", source)


@pytest.mark.parametrize(
    "code, options, is_error, expected",
    [
        ("print('so far', flush=True); time.sleep(600)", {"timeout_secs": 2}, False, (None, "so far\n", True, False)),
        ("os.kill(os.getpid(), 9)", {}, True, (None, "", False, False)),
        ("os.write(1, b'a\\xffb')", {}, False, (0, "a\ufffdb", False, False)),
        ("print('x' * 1023)", {"max_output_bytes": 1024}, False, (0, "x" * 1023 + "\n", False, False)),
        (
            "print('x' * 10**7)",
            {"max_output_bytes": 1},
            False,
            (0, "x" * 1024 + "\n...[OUTPUT TRUNCATED]", False, True),
        ),
    ],
    ids=["timeout", "signal", "not UTF-8", "at the cap", "over the cap"],
)
def test_exec_reports_how_a_command_ended(box, code, options, is_error, expected):
    result = box.call(
        "codex_exec_command", {"command": "python3", "args": ["-c", f"import os, time; {code}"], **options}
    )
    found = json.loads(result.text)
    assert tuple(found[key] for key in ("exit_code", "stdout", "timed_out", "output_truncated")) == expected
    assert result.is_error == is_error


@pytest.mark.parametrize(
    "given, message",
    [
        ({"command": "rm", "args": ["file"]}, "Policy violation: Command 'rm' is in denylist"),
        ({"command": "env", "args": ["rm", "file"]}, "Policy violation: Command 'rm' is in denylist"),
        ({"command": "unheard-of"}, "Policy violation: Command 'unheard-of' not in allowlist"),
        ({"command": "not-installed"}, "Tool execution failed: Failed to spawn 'not-installed': "),
        ({"command": "pwd", "profile": "SystemUnlocked"}, "Policy violation: the profile system_unlocked needs"),
        ({"command": "pwd", "profile": "anything"}, "Invalid input: profile must be"),
        ({"command": "pwd", "cwd": ".."}, "Path '..' violates workspace bounds"),
    ],
)
def test_exec_refuses_in_masix_words(ws, toolbox, given, message):
    write_tree(ws, {"file": ""})
    assert refused(toolbox(allow="not-installed"), "codex_exec_command", **given).startswith(f"Error: {message}")
    assert (ws / "file").exists()


def test_a_profile_decides_where_a_command_may_start(ws, toolbox, tmp_path):
    (other := ws.parent / "other").mkdir()
    box = toolbox(root=[ws, other], access="full_access")
    for profile, reach in ("workspace_locked", 1), ("workspace_plus_roots", 2), ("system_unlocked", 3):
        calls = ({"command": "pwd", "cwd": str(cwd), "profile": profile} for cwd in (ws, other, ws.parent))
        assert [not box.call("codex_exec_command", call).is_error for call in calls] == [n < reach for n in range(3)]


@pytest.mark.parametrize("level, named", [("user", "user"), (" Read-Only ", "readonly"), ("root", "root")])
def test_only_an_admin_may_use_the_admin_tools(toolbox, monkeypatch, level, named):
    monkeypatch.setenv("MASIX_CALLER_PERMISSION_LEVEL", level)
    box, cause = toolbox(), f"Policy violation: Admin privileges required. User 'unknown' has level '{named}'"
    assert [tool.name for tool in box.tools if tool.name in MASIX_NAMES] == MASIX_NAMES[1:4]
    assert refused(box, "codex_run") == f"Error: {cause}"
    for tool in *MASIX_NAMES[4:], "write", "read", "exec_command", "bash", "codex_session_start":
        assert refused(box, tool) == f"Error: Admin policy failed: {cause}"
    monkeypatch.setenv("MASIX_CALLER_PERMISSION_LEVEL", " Administrator")
    ok(toolbox(), "codex_exec_command", command="pwd")


def test_codex_run_keeps_masixs_record_and_reports_progress(ws, model, box):
    write_tree(ws, {"a.txt": "x" * 300})
    model.will(use("read_file", path="a.txt"), use("read_file", path="missing"), "Done.")
    progress = []
    result = box.call("codex_run", {"repo_path": str(ws), "instructions": "Read."}, progress=progress.append)
    record = json.loads(result.text)
    assert [line[:13] for line in record["logs"]] == [
        "[read_file] x",
        "[read_file] E",
    ] and "read_file a.txt" in progress
    assert all(re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", event.pop("timestamp")) for event in record["events"])
    names = {"tool": "read_file", "tool_call_id": "call_1_0"}
    assert record["events"][:5] == [
        {"event": "start", "data": {"repo_path": str(ws)}},
        {"event": "iteration", "iteration": 1},
        {"event": "tool_call", **names, "data": {"args_preview": '{"path":"a.txt"}'}},
        {"event": "tool_result", **names, "status": "success", "data": {"output_preview": "x" * 200}},
        {"event": "iteration", "iteration": 2},
    ]
    assert record["events"][6]["status"] == "error"
    assert record["events"][-1] == {"event": "final", "status": "success", "data": {"summary": "Done."}}


# === Tool sets ===


WORKSPACE_NAMES = (
    "open_workspace read grep glob ls edit write apply_patch exec_command write_stdin show_changes history undo".split()
)


@pytest.mark.parametrize(
    "tools, names",
    [
        (None, MASIX_NAMES + WORKSPACE_NAMES),
        ("masix", MASIX_NAMES),
        ("minimal", "open_workspace read write edit bash show_changes history undo".split()),
        ("full", "open_workspace read write edit bash grep glob ls show_changes history undo".split()),
        ("codex", "open_workspace read apply_patch exec_command write_stdin show_changes history undo".split()),
        ("sessions", ["codex_runtimes", *(f"codex_session_{v}" for v in "start send events interrupt stop".split())]),
        ("grep, masix,codex_run", [*MASIX_NAMES, "grep"]),
    ],
)
def test_a_tool_set_offers_its_tools_and_no_others(toolbox, tools, names):
    box = toolbox(tools=tools)
    assert sorted(tool.name for tool in box.tools) == sorted(names)
    with pytest.raises(codex.Error, match="Unknown tool"):
        box.call(min(codex.TOOLS.keys() - set(names)))


# === MCP ===


REVISIONS = ["2026-07-28", "2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05"]
IO = "io.modelcontextprotocol/"
MODERN_META = {IO + "protocolVersion": "2026-07-28", IO + "clientCapabilities": {}}
OFFICIAL_CLIENTS = [(language, mode) for language in ("python", "typescript") for mode in ("auto", "legacy")]


def test_initialize_agrees_on_a_revision_each_time(serve):
    server = serve()
    for asked in *REVISIONS, "1999-01-01", None, ["2024-11-05"]:
        result = server.request("initialize", {"protocolVersion": asked})["result"]
        assert result["protocolVersion"] == (asked if asked in REVISIONS[1:] else "2025-11-25")
        assert (result["capabilities"], result["serverInfo"]["version"]) == ({"tools": {}}, codex.__version__)
        tools = server.request("tools/list")["result"]["tools"]
        assert {"input_schema" in tool for tool in tools} == {asked == "2024-11-05"}


def test_a_modern_request_needs_no_handshake(ws, serve):
    server, meta = serve(), {"_meta": MODERN_META}
    found, listed = (server.request(method, meta)["result"] for method in ("server/discover", "tools/list"))
    called = server.request("tools/call", {"name": "ls", **meta})["result"]
    assert found["supportedVersions"] == REVISIONS and str(ws) in found["instructions"]
    for result in found, listed, called:
        assert (result["resultType"], result["_meta"][IO + "serverInfo"]["name"]) == ("complete", "codex.py")
        assert result is called or (result["ttlMs"] >= 0 and result["cacheScope"] == "private")
    assert server.request("tools/list")["result"] == {"tools": listed["tools"]}


def test_a_request_that_breaks_the_protocol_gets_its_code(serve):
    server = serve()
    for method, params, code in [
        ("server/discover", {}, -32602),
        ("tools/list", {"_meta": {IO + "protocolVersion": "2026-07-28"}}, -32602),
        ("ping", {"_meta": MODERN_META}, -32601),
        ("initialize", {"_meta": MODERN_META}, -32601),
        ("resources/list", {}, -32601),
        ("tools/list", {"cursor": "2"}, -32602),
        ("tools/call", {}, -32602),
        ("tools/call", {"name": "unheard_of"}, -32602),
        ("tools/call", {"name": "ls", "arguments": [1]}, -32602),
        ("tools/list", {"_meta": {**MODERN_META, IO + "protocolVersion": "2099-01-01"}}, -32022),
    ]:
        error = server.request(method, params)["error"]
        assert error["code"] == code, (method, params)
    assert error["data"] == {"supported": REVISIONS, "requested": "2099-01-01"}


def test_the_hints_of_each_tool_are_true(serve):
    hints = {tool["name"]: tool["annotations"] for tool in serve().request("tools/list")["result"]["tools"]}
    readers = {*MASIX_NAMES[1:4], "codex_patch_preview", "read", "grep", "glob", "ls", "show_changes", "history"}
    assert {name for name in hints if hints[name]["readOnlyHint"]} == readers
    assert {name for name in hints if not hints[name]["destructiveHint"]} == {*readers, "open_workspace"}


def test_odd_text_reaches_the_client_as_valid_json(ws, serve):
    write_tree(ws, {os.fsdecode(b"caf\xe9.txt"): b"caf\xe9\n"})
    server = serve()
    for tool, arguments in (
        ("ls", {}),
        ("grep", '{"pattern": "caf"}'),
        ("read", {"path": "caf\ud800"}),
        ("caf\udc00", {}),
    ):
        server.send("tools/call", {"name": tool, "arguments": arguments})
        reply = json.dumps(server.receive(), ensure_ascii=False).encode()  # A surrogate would not encode.
        assert b"caf" in reply and b"Internal error" not in reply
    assert server.call("write", path="half", content="\ud800")["isError"] and not (ws / "half").exists()


def test_a_long_call_blocks_nothing_reports_progress_and_can_be_cancelled(ws, serve):
    server = serve()
    number = server.send(
        "tools/call", {"name": "codex_exec_command", "arguments": LINGER, "_meta": {"progressToken": 0}}
    )
    runs = lingering(ws)
    assert server.request("ping")["result"] == {} and server.request("tools/list")["result"]["tools"]
    assert json_of(server.call("codex_exec_command", command="echo", args=["beside"]))["stdout"] == "beside\n"
    first, second = server.receive()["params"], server.receive()["params"]
    assert first["progressToken"] == 0 and second["progress"] > first["progress"] and runs()
    server.write({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": number}})
    until(lambda: not runs())
    server.close()
    assert [line for line in server.inbox.queue if "id" in json.loads(line)] == []


def test_many_calls_at_once_each_get_their_own_answer(ws, serve):
    write_tree(ws, {str(n): f"file {n}" for n in range(200)})
    server = serve()
    sent = {server.send("tools/call", {"name": "read", "arguments": {"path": n}}): f"file {n}" for n in range(200)}
    assert {reply["id"]: text_of(reply["result"]) for reply in (server.receive() for _ in sent)} == sent


@pytest.mark.parametrize("ending", ["EOF", "broken pipe", "SIGINT", "SIGTERM", "SIGHUP", "SIGINT SIGTERM"])
def test_the_server_ends_with_its_children(ws, ending):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    call = {
        "jsonrpc": "2.0",
        "id": 1,
        "method": "tools/call",
        "params": {"name": "codex_exec_command", "arguments": LINGER},
    }
    # A test runner may have been started with SIGHUP ignored, which the server would respect.
    program = [*QUICK[:-1], f"import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL); {QUICK[-1]}"]
    with subprocess.Popen([*program, "serve-mcp"], bufsize=0, **pipes) as server:
        server.stdin.write(json.dumps(call).encode() + b"\n")
        runs = lingering(ws)
        if ending == "EOF":
            server.stdin.close()
        elif ending == "broken pipe":
            server.stdout.close()
            server.stdin.write(b'{"jsonrpc":"2.0","id":2,"method":"ping"}\n')
        else:
            for name in ending.split():
                server.send_signal(getattr(signal, name))
        # A second signal may find the clean-up done and the handlers gone.
        assert server.wait(20) in (0, -15 * (ending == "SIGINT SIGTERM"))
        assert (server.stderr.read(), runs()) == (b"", False)


def test_a_command_cannot_touch_the_wire(serve):
    server = serve("--sandbox", "off")
    code = "import os; print(os.read(0, 9), [n for n in range(3, 64) if os.path.exists(f'/dev/fd/{n}')])"
    assert json_of(server.call("codex_exec_command", command="python3", args=["-c", code]))["stdout"] == "b'' []\n"


def test_a_masix_host_can_run_the_file_as_its_plugin(ws, home, serve):
    make_repo(ws, BUGGY_PROJECT)
    plugin = Path(shutil.copy(SOURCE, home / "masix-plugin-codex-tools"))
    plugin.chmod(0o755)
    with open(home / "stderr", "wb") as stderr:
        server = serve(program=[plugin], env={"CODEX_PY_TOOLS": "masix"}, stderr=stderr)
    server.request("initialize", {"protocolVersion": "2024-11-05", "capabilities": {}, "clientInfo": {"name": "masix"}})
    server.write({"jsonrpc": "2.0", "method": "notifications/initialized"})
    tools = server.request("tools/list")["result"]["tools"]
    assert [t["name"] for t in tools if t["description"] and t["input_schema"] == t["inputSchema"]] == MASIX_NAMES
    do_the_main_job(server, ws)
    server.close()
    assert (home / "stderr").read_text() == ""  # The host would log each line as a warning.


@pytest.mark.parametrize("language, mode", OFFICIAL_CLIENTS)
def test_an_official_client_does_the_main_job(ws, language, mode):
    make_repo(ws, BUGGY_PROJECT)
    with official_client(language, mode) as client:
        assert (client.revision, client.tools) == (REVISIONS[mode == "legacy"], MASIX_NAMES + WORKSPACE_NAMES)
        do_the_main_job(client, ws)


@pytest.mark.parametrize("mode", ["checkout", "worktree"])
def test_the_official_client_finds_fixes_reviews_and_undoes_a_bug(ws, mode):
    make_repo(ws, BUGGY_PROJECT)
    before = read_tree(ws)
    with official_client("python", "auto") as client:
        opened = client.call("open_workspace", path=str(ws), mode=mode)
        root, workspace_id = (opened["structuredContent"][key] for key in ("root", "workspaceId"))
        assert BUGGY_PROJECT["AGENTS.md"] in text_of(opened) and (root == str(ws)) == (mode == "checkout")

        def use(tool, **arguments):
            result = client.call(tool, workspaceId=workspace_id, **arguments)
            assert not result["isError"], result
            return text_of(result)

        assert use("exec_command", cmd="python3 -B check.py").endswith("Process exited with code 1.")
        assert re.fullmatch(
            r"calc\.py:2: +return a - b\n\[calc.py: 2 in add \(1-2\)\]", use("grep", pattern=r"return \w - \w")
        )
        assert use("read", path="calc.py").rstrip() == BUGGY_PROJECT["calc.py"].rstrip()
        backup_id = use("edit", path="calc.py", edits=[{"oldText": "a - b", "newText": "a + b"}]).split()[-1]
        assert use("exec_command", cmd="python3 -B check.py").startswith("passed\n")
        assert BUG_FIX.rstrip() in use("show_changes")
        assert (read_tree(ws) == before) == (mode == "worktree")
        assert not client.call("codex_rollback_patch", backup_id=backup_id, repo_path=root)["isError"]
        assert use("show_changes", since="workspace_open") == "No changes since workspace open."
        if mode == "worktree":
            assert not client.call("open_workspace", path=root, close=True)["isError"] and not os.path.exists(root)
    assert (read_tree(ws), git(ws, "status", "--porcelain")) == (before, b"")


def test_the_card_is_offered_only_when_asked_for(serve):
    plain, carded = serve(), serve("--widgets")
    assert "_meta" not in plain.call("write", path="a", content="one\n")
    assert not any("_meta" in tool for tool in plain.request("tools/list")["result"]["tools"])
    uris = {
        t["name"]: t["_meta"]["ui"]["resourceUri"]
        for t in carded.request("tools/list")["result"]["tools"]
        if "_meta" in t
    }
    (listed,) = carded.request("resources/list")["result"]["resources"]
    assert uris == dict.fromkeys(("edit", "write", "apply_patch", "show_changes"), listed["uri"])
    (page,) = carded.request("resources/read", {"uri": listed["uri"]})["result"]["contents"]
    assert page["mimeType"] == "text/html;profile=mcp-app" and len(page["text"]) < 8000
    assert "-one\n+two\n" in carded.call("write", path="a", content="two\n")["_meta"]["card"]["payload"]["patch"]
    assert "error" in carded.request("resources/read", {"uri": "ui://codex-py/other.html"})


BROWSER_PRELUDE = """
import { chromium } from "playwright-core";
const job = JSON.parse(process.argv[1]), seen = { problems: [], requests: [] };
const browser = await chromium.launch({ executablePath: job.chromium });
const page = await browser.newPage({ viewport: { width: 375, height: 667 }, deviceScaleFactor: 2 });
page.on("pageerror", (error) => seen.problems.push(error.message));
page.on("request", (request) => seen.requests.push(request.url()));
const overflows = (frame) => frame.evaluate(() => document.documentElement.scrollWidth > innerWidth);
"""
CARD_IN_A_HOST = """
const { buildSync } = await import("esbuild");
const contents = 'export * from "@modelcontextprotocol/ext-apps/app-bridge"';
const bundle = buildSync({ stdin: { contents, resolveDir: "." }, bundle: true, write: false, globalName: "apps" });
await page.setContent('<body style="margin:0"><iframe sandbox="allow-scripts" style="width:100%;border:0"></iframe>');
await page.addScriptTag({ content: bundle.outputFiles[0].text });
await page.evaluate(async ({ html, result }) => {
  const frame = document.querySelector("iframe"), view = frame.contentWindow;
  window.bridge = new apps.AppBridge(null, { name: "host", version: "1" }, {}, { hostContext: { theme: "light" } });
  bridge.onsizechange = ({ height }) => { frame.style.height = `${height}px`; };
  bridge.oninitialized = () => bridge.sendToolResult(result);
  await bridge.connect(new apps.PostMessageTransport(view, view));
  frame.srcdoc = html;
}, job);
await page.frameLocator("iframe").locator("summary").first().waitFor();
const card = page.frames()[1], texts = (selector) => card.locator(selector).allTextContents();
await card.waitForFunction(() => Math.abs(innerHeight - document.documentElement.offsetHeight) < 2);
for (const theme of ["light", "dark"]) {
  await page.evaluate((theme) => bridge.setHostContext({ theme }), theme);
  const inkIsPale = (wanted) => (getComputedStyle(document.body).color.match(/[0-9]+/)[0] > 127) === wanted;
  await card.waitForFunction(inkIsPale, theme === "dark");
  await page.screenshot({ path: `${job.shots}/card-${theme}.png` });
}
Object.assign(seen, { files: await texts("summary"), added: await texts(".add"), cut: await texts(".cut") });
Object.assign(seen, { markup: await card.locator("img").count(), overflows: await overflows(card) });
await page.evaluate(() => bridge.teardownResource({}));
"""


def in_chromium(script, shots, **job):
    """Run a script in a phone-sized page, and give what it saw. Screenshots stay in `shots`, for people to look at."""
    need(PEERS and shutil.which("chromium"), "chromium and CODEX_PY_PEERS")
    source = f"{BROWSER_PRELUDE}{script}console.log(JSON.stringify(seen)); await browser.close();"
    how = node_script(source, {"chromium": shutil.which("chromium"), "shots": str(shots), **job})
    done = subprocess.run(**how, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_card_shows_a_diff_as_text_under_the_official_host_bridge(ws, serve, tmp_path):
    make_repo(ws, BUGGY_PROJECT)
    server, lines = serve("--widgets"), ["<img src=x onerror=alert(1)></script>", "a\rdiff --git a/x b/x", "wide " * 30]
    server.call("apply_patch", patch=BUG_FIX)
    server.call("write", path="docs/café menu.html", content="\n".join(lines) + "\n")
    html = server.request("resources/read", {"uri": codex.CARD_URI})["result"]["contents"][0]["text"]
    seen = in_chromium(CARD_IN_A_HOST, tmp_path, html=html, result=server.call("show_changes"))
    assert (seen["problems"], seen["requests"], seen["markup"], seen["overflows"]) == ([], [], 0, False)
    assert (seen["cut"], seen["added"]) == (
        ["-    return a - b"],
        [f"+{line}".replace("\r", "\ufffd") for line in ["    return a + b", *lines]],
    )
    assert seen["files"] == ["calc.py", "docs/café menu.html"]


@pytest.mark.parametrize("channel", ["pipe", "socket"])
def test_closing_stdin_ends_the_server_although_nobody_reads_its_replies(ws, channel):
    ours, theirs = os.pipe()[::-1] if channel == "pipe" else [end.detach() for end in socket.socketpair()]
    requests = [{"id": "x" * 300_000, "method": "ping"}, {"id": 2, "method": "ping"}]
    with subprocess.Popen([*QUICK, "serve-mcp"], stdin=theirs, stdout=subprocess.PIPE) as server:
        try:
            os.close(theirs)
            with open(ours, "wb") as file:
                file.write("".join(json.dumps(request) + "\n" for request in requests).encode())
            assert server.wait(20) == 0
        finally:
            server.kill()


def test_a_client_that_was_started_in_another_project_is_told_where_its_changes_went(ws, home, serve):
    write_tree(ws, {"a/sub/f": "", "b/f": ""})
    note = f"This was in {ws / 'a'}, although the client was started in {ws / 'b'}."
    server = serve("--root", ws / "a", cwd=ws / "b")
    assert f"not into {ws / 'b'}" in server.request("initialize")["result"]["instructions"]
    assert note in text_of(server.call("write", path="f", content="x")) and note in text_of(server.call("undo"))
    assert note in server.call("exec_command", cmd="true")["structuredContent"]["result"]
    assert json_of(server.call("codex_exec_command", command="true", repo_path="."))["root_note"] == note
    assert "root_note" not in json_of(server.call("codex_exec_command", command="true", repo_path=str(ws / "a")))
    for folder in ws / "a/sub", home, "/":
        assert "was started" not in text_of(serve("--root", ws / "a", cwd=folder).call("exec_command", cmd="true"))


# === HTTP server ===


OWNER_TOKEN = "correct-horse-battery"
CLAUDE_CALLBACK = "https://claude.ai/api/mcp/auth_callback"
PKCE_VERIFIER = "v" * 43
PKCE_CHALLENGE = base64.urlsafe_b64encode(hashlib.sha256(PKCE_VERIFIER.encode()).digest()).decode().rstrip("=")


class Remote:
    """A real `serve-mcp --http` on a free port, and a bare client for it."""

    def __init__(self, log_path, *flags, program=QUICK, token=OWNER_TOKEN, port=0):
        with open(log_path, "wb") as log:
            argv = [*program, "serve-mcp", "--http", str(port), *map(str, flags)]
            self.process = subprocess.Popen(argv, stderr=log, env={**os.environ, "CODEX_PY_TOKEN": token})
        self.log, self.token = log_path.read_text, token
        until(lambda: "owner token" in self.log() or self.process.poll() is not None)
        self.port = int(re.search(r"http://127\.0\.0\.1:(\d+)/mcp", self.log())[1])
        self.base = f"http://127.0.0.1:{self.port}"

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), 30)

    def raw(self, request):
        """All that comes back before the server hangs up. HOST and TOKEN stand for those headers."""
        with self.connect() as client, client.makefile("rb") as stream:
            request = request.replace("HOST", f"Host: 127.0.0.1:{self.port}")
            client.sendall(request.replace("TOKEN", f"Authorization: Bearer {self.token}").encode("latin-1"))
            return stream.read().decode()

    def begin(self, method, path, body=None, headers=()):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        connection.request(method, path, body, {key: value for key, value in dict(headers).items() if value})
        return connection

    def fetch(self, method, path, body=None, headers=()):
        with closing(self.begin(method, path, body, headers)) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
        response.json = json.loads(response.text) if response.getheader("Content-Type") == "application/json" else None
        return response

    def message(self, method="ping", params=None, headers=(), token=None, **members):
        """Arguments for `begin` or `fetch`."""
        body = {"jsonrpc": "2.0", **(members or {"id": 1}), "method": method, "params": params or {}}
        usual = {"Authorization": f"Bearer {token or self.token}", "Accept": "application/json, text/event-stream"}
        return "POST", "/mcp", json.dumps({k: v for k, v in body.items() if v is not None}), {**usual, **dict(headers)}

    def rpc(self, *args, **options):
        return self.fetch(*self.message(*args, **options))

    def call(self, tool, **arguments):
        return self.rpc("tools/call", {"name": tool, "arguments": arguments}).json["result"]

    def post_form(self, path, form):
        return self.fetch("POST", path, urlencode({key: value for key, value in form.items() if value is not None}))

    def register(self, *uris, name="Claude"):
        return self.fetch("POST", "/register", json.dumps({"redirect_uris": uris, "client_name": name}))

    def asking(self, callback=CLAUDE_CALLBACK, name="Claude"):
        """The query with which a newly registered client sends its user to the consent page."""
        pkce = {"code_challenge": PKCE_CHALLENGE, "code_challenge_method": "S256", "response_type": "code"}
        client_id = self.register(callback, name=name).json["client_id"]
        return {"client_id": client_id, "redirect_uri": callback, "state": "a&b é", **pkce}

    def approved(self):
        """The form that trades a new code for tokens."""
        asked = self.asking()
        code = callback_query(self.post_form("/authorize", {**asked, "owner_token": self.token}))["code"]
        proof = {"code": code, "code_verifier": PKCE_VERIFIER, "redirect_uri": CLAUDE_CALLBACK}
        return {"grant_type": "authorization_code", "client_id": asked["client_id"], **proof}

    def signed_in(self):
        """An access token, and the form that refreshes it."""
        tokens = self.post_form("/token", form := self.approved()).json
        refresh = {"grant_type": "refresh_token", "client_id": form["client_id"]}
        return tokens["access_token"], {**refresh, "refresh_token": tokens["refresh_token"]}

    def close(self):
        self.process.terminate()
        assert self.process.wait(20) == 0 and "Traceback" not in self.log(), self.log()


def callback_query(response):
    assert response.status == 302, response.text
    return dict(parse_qsl(urlsplit(response.getheader("Location")).query))


@pytest.fixture
def serve_remote(ws, tmp_path):
    """Starts HTTP servers in `ws`. Arguments are flags."""
    started = []

    def start(*flags, **options):
        started.append(Remote(tmp_path / f"server{len(started)}.log", *flags, **options))
        return started[-1]

    yield start
    with ExitStack() as stack:
        for server in started:
            stack.callback(server.close)


@pytest.fixture
def remote(serve_remote):
    return serve_remote()


def test_a_malformed_or_oversized_request_is_refused_and_serving_goes_on(remote):
    mcp = "POST /mcp HTTP/1.1\r\nHOST\r\nTOKEN\r\n"
    for request, status in [
        ("\x16\x03\x01 not HTTP\r\n\r\n", 400),
        ("GET /healthz HTTP/1.1\r\nHOST\r\nno colon\r\n\r\n", 400),
        (f"GET /healthz HTTP/1.1\r\nHOST\r\nCookie: {'x' * 40_000}\r\n\r\n", 431),
        ("GET /healthz HTTP/1.0\r\n\r\n", 403),
        (f"{mcp}Content-Length: -1\r\n\r\n", 400),
        (f"{mcp}Content-Length: 2\r\nContent-Length: 3\r\n\r\n{{}}", 400),
        (f"{mcp}Content-Length: 2\r\nTransfer-Encoding: chunked\r\n\r\n{{}}", 400),
        (f"{mcp}Transfer-Encoding: chunked\r\n\r\nzz\r\n", 400),
        (f"{mcp}Transfer-Encoding: chunked\r\n\r\n2\r\nabXX\r\n\r\n0\r\n\r\n", 400),
        (f"{mcp}Content-Length: {2**26 + 1}\r\nExpect: 100-continue\r\n\r\n", 413),
        (f"{mcp}Transfer-Encoding: chunked\r\n\r\n{2**26 + 1:x}\r\n", 413),
        ("POST /mcp HTTP/1.1\r\nHOST\r\nContent-Length: 1000\r\n\r\n", 401),  # A stranger's body is never awaited.
        (f"POST /register HTTP/1.1\r\nHOST\r\nContent-Length: 500000\r\n\r\n{'x' * 500_000}", 413),
        (f"POST /token HTTP/1.0\r\nHOST\r\nContent-Length: 16385\r\n\r\n{'x' * 16385}", 413),
    ]:
        head, _, body = remote.raw(request).partition("\r\n\r\n")
        assert head.startswith(f"HTTP/1.1 {status} ") and "error" in json.loads(body), request[:80]
    assert remote.fetch("GET", "/healthz").json == {"ok": True, "name": "codex.py"}


def test_the_default_address_is_loopback(remote):
    need(os.path.exists("/proc/net/tcp"), "/proc")
    listening = re.findall(rf"(\w+):{remote.port:04X} 0+:0000 0A", Path("/proc/net/tcp").read_text())
    assert listening == ["0100007F"]


def test_one_connection_carries_plain_and_chunked_requests(remote):
    mcp, ping = "POST /mcp HTTP/1.1\r\nHOST\r\nTOKEN\r\n", '{"jsonrpc":"2.0","id":%d,"method":"ping"}'
    chunks = "".join(f"{len(part):x};note\r\n{part}\r\n" for part in ((ping % 2)[:11], (ping % 2)[11:], ""))
    replies = remote.raw(
        f"{mcp}Expect: 100-continue\r\nContent-Length: {len(ping % 1)}\r\n\r\n{ping % 1}"
        f"{mcp}Transfer-Encoding: chunked\r\n\r\n{chunks}GET /nothing HTTP/1.1\r\nHOST\r\nConnection: close\r\n\r\n"
    )
    assert re.findall(r'(?:HTTP/1.1 |"id":)(\d+)', replies) == ["100", "200", "1", "200", "2", "404"]


def test_a_client_that_drips_is_cut_off(serve_remote):
    with serve_remote(program=program_with(HEADER_SECS=0.3)).connect() as client, pytest.raises(ConnectionError):
        until(lambda: not client.send(b"G"))


def test_idle_connections_cannot_keep_the_owner_out_or_end_a_call(ws, serve_remote):
    remote = serve_remote(program=program_with(MAX_CONNECTIONS=4))
    wait = "import os, time; open('started', 'w')\nwhile not os.path.exists('go'): time.sleep(0.01)"
    call = {"name": "codex_exec_command", "arguments": {"command": "python3", "args": ["-c", wait]}}
    with closing(remote.begin(*remote.message("tools/call", call))) as busy:
        until((ws / "started").exists)
        idle = [remote.connect() for _ in range(6)]
        assert remote.rpc().status == 200 and idle[0].recv(1) == b""
        (ws / "go").touch()
        assert b'"isError":false' in busy.getresponse().read()
    for client in idle:
        client.close()


def test_a_failure_of_the_state_folder_is_answered_and_logged(remote, home):
    (home / ".local/state/codex-py/oauth").mkdir(parents=True)
    response = remote.register(CLAUDE_CALLBACK)
    assert response.status == 500 and str(home) not in response.text
    assert "POST /register 500 Is a directory" in remote.log()


def test_a_server_whose_log_nobody_reads_goes_on_and_can_be_stopped(ws):
    argv, env = [*QUICK, "serve-mcp", "--http", "0"], {**os.environ, "CODEX_PY_TOKEN": OWNER_TOKEN}
    with subprocess.Popen(argv, stderr=subprocess.PIPE, env=env) as process, ExitStack() as stack:
        stack.callback(process.kill)
        port = int(re.search(rb":(\d+)/mcp", process.stderr.readline())[1])
        connection = stack.enter_context(closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)))

        def ask(times):
            for _ in range(times):
                connection.request("GET", "/" + "x" * 80)
                assert b"Nothing is here" in connection.getresponse().read()

        ask(3000)
        assert any(b"since nobody read them" in line for line in process.stderr)
        ask(1000)
        process.terminate()
        assert process.wait(20) == 0


# === OAuth ===


def expire_stored_tokens(home, kind):
    path = home / ".local/state/codex-py/oauth"
    record = json.loads(path.read_text())
    for token in record["tokens"].values():
        token["expires"] = time.time() - 1 if token["kind"] == kind else token["expires"]
    codex.write_record(str(path), record)


def outlast_the_grace(home):
    path = home / ".local/state/codex-py/oauth"
    record = json.loads(path.read_text())
    for token in record["tokens"].values():
        token.update({key: token[key] - codex.REFRESH_GRACE_SECS for key in token.keys() & {"issued", "spent"}})
    codex.write_record(str(path), record)


def oauth_refusal(response):
    return response.status, response.json.get("error")


def test_the_owner_token_is_made_once_and_kept_private(serve_remote, home):
    first, path = serve_remote("--root", home, token=""), home / ".local/state/codex-py/owner-token"
    token = path.read_text().strip()
    assert len(token) >= 32 and stat.S_IMODE(path.stat().st_mode) == 0o600
    assert first.rpc(token=token).status == serve_remote(token="").rpc(token=token).status == 200
    assert f"cat {path}" in first.log() and token not in first.log()
    assert first.rpc(headers={"Authorization": "Bearer "}).status == 401
    first.token = token
    assert "hidden from tools" in text_of(first.call("read", path=str(path)))
    assert text_of(first.call("grep", pattern=token, literal=True)).startswith("No matches found")


def test_a_request_without_the_token_is_challenged(ws, remote):
    write, where = {"name": "write", "arguments": {"path": "a", "content": ""}}, "/.well-known/oauth-protected-resource"
    for header in None, "Bearer", "Bearer wrong", f"Bearer {OWNER_TOKEN}x", f"Basic {OWNER_TOKEN}", "Bearer é":
        response = remote.rpc("tools/call", write, {"Authorization": header})
        assert response.status == 401
        assert f'resource_metadata="{remote.base}{where}/mcp"' in response.getheader("WWW-Authenticate")
    for method in "GET", "DELETE", "POST":
        assert remote.fetch(method, f"/mcp?access_token={OWNER_TOKEN}").status == 401
    assert read_tree(ws) == {} and OWNER_TOKEN not in remote.log()
    resource = {"resource": f"{remote.base}/mcp", "authorization_servers": [remote.base], "scopes_supported": ["mcp"]}
    assert remote.fetch("GET", where).json == remote.fetch("GET", f"{where}/mcp").json == resource


def test_the_log_shows_each_step_of_signing_in_and_no_secret_is_kept(remote, home):
    asked = {**remote.asking(), "resource": f"{remote.base}/mcp"}
    assert remote.fetch("GET", f"/authorize?{urlencode(asked)}").status == 200
    back = callback_query(remote.post_form("/authorize", {**asked, "owner_token": OWNER_TOKEN}))
    assert (back["state"], back["iss"]) == (asked["state"], remote.base)
    form = {**asked, "grant_type": "authorization_code", "code": back["code"], "code_verifier": PKCE_VERIFIER}
    tokens = (response := remote.post_form("/token", form)).json
    assert (tokens["token_type"], tokens["expires_in"], response.getheader("Cache-Control")) == (
        "Bearer",
        3600,
        "no-store",
    )
    env = {"name": "codex_exec_command", "arguments": {"command": "env"}}
    shown = remote.rpc("tools/call", env, token=tokens["access_token"]).text
    steps = ["POST /register 201", "GET /authorize 200", "POST /authorize 302", "POST /token 200", "POST /mcp 200"]
    assert [" ".join(line.split()[1:4]) for line in remote.log().splitlines()[2:]] == steps and "PATH=" in shown
    for secret in OWNER_TOKEN, back["code"], tokens["access_token"], tokens["refresh_token"]:
        assert secret not in remote.log() + shown + repr(read_tree(home))


def test_only_known_and_loopback_callbacks_can_be_registered(serve_remote):
    remote = serve_remote("--redirect-host", "Mine.example")
    good = "https://chatgpt.com/connector/oauth/x1 https://claude.com/api/mcp/auth_callback https://mine.example/cb?a=1"
    for uri in *good.split(), CLAUDE_CALLBACK, "http://localhost:7/cb", "http://127.0.0.1/", "http://[::1]:7/cb":
        assert remote.register(uri).status == 201, uri
    for uri in [
        *"https://other.example/ https://claude.ai.other.example/ https://claude.ai@other.example/".split(),
        *"https://other.example\\@claude.ai/ http://claude.ai/ http://127.0.0.1.other.example/ javascript:1".split(),
        *("https://claude.ai/#part", "https://claude.ai/\r\nSet-Cookie: a", "https://claude.ai:\u0663/", 7),
    ]:
        assert oauth_refusal(remote.register(uri)) == (400, "invalid_redirect_uri"), uri
        assert remote.register(CLAUDE_CALLBACK, uri).json["redirect_uris"] == [CLAUDE_CALLBACK]
    assert "--redirect-host other.example" in remote.register("https://other.example/").text
    assert [remote.fetch("POST", "/register", body).status for body in ("{", "[]", "{}")] == [400] * 3


def test_a_bad_authorization_request_gets_no_code(remote):
    asked = {**remote.asking(), "owner_token": OWNER_TOKEN}
    for change, status in [
        ({"client_id": "stranger"}, 400),
        ({"redirect_uri": CLAUDE_CALLBACK + "/other"}, 400),
        ({"owner_token": "wrong"}, 401),
        ({"owner_token": None}, 401),
    ]:
        response = remote.post_form("/authorize", {**asked, **change})
        assert (response.status, response.getheader("Location")) == (status, None), change
    for change, error in [
        ({"response_type": "token"}, "unsupported_response_type"),
        ({"code_challenge_method": "plain"}, "invalid_request"),
        ({"code_challenge": None}, "invalid_request"),
        ({"resource": "https://other.example/mcp"}, "invalid_target"),
        ({"deny": "1"}, "access_denied"),
    ]:
        back = callback_query(remote.post_form("/authorize", {**asked, **change}))
        assert (back["error"], back["state"], "code" in back) == (error, asked["state"], False)
    assert remote.fetch("GET", f"/authorize?{urlencode(asked)}").status == 200  # A link alone approves nothing.
    assert remote.fetch("POST", "/authorize", f"{urlencode(asked)}&state=again").status == 400


def test_a_code_is_traded_only_with_all_of_its_proofs(remote):
    for change, refusal in [
        ({"code_verifier": "w" * 43}, (400, "invalid_grant")),
        ({"code_verifier": PKCE_CHALLENGE}, (400, "invalid_grant")),
        ({"code_verifier": None}, (400, "invalid_grant")),
        ({"code": "guess"}, (400, "invalid_grant")),
        ({"redirect_uri": "https://claude.ai/other"}, (400, "invalid_grant")),
        ({"client_id": remote.asking()["client_id"]}, (400, "invalid_grant")),
        ({"client_id": "stranger"}, (401, "invalid_client")),
        ({"resource": "https://other.example/mcp"}, (400, "invalid_target")),
        ({"grant_type": "password"}, (400, "unsupported_grant_type")),
    ]:
        assert oauth_refusal(remote.post_form("/token", {**remote.approved(), **change})) == refusal, change


def test_a_code_used_twice_revokes_what_it_gave(remote):
    token = remote.post_form("/token", form := remote.approved()).json["access_token"]
    assert remote.rpc(token=token).status == 200
    assert oauth_refusal(remote.post_form("/token", form)) == (400, "invalid_grant")
    assert remote.rpc(token=token).status == 401


def test_a_refresh_token_rotates_and_its_later_reuse_revokes_that_grant_alone(remote, home):
    (_, refresh), (bystander, _) = remote.signed_in(), remote.signed_in()
    new = remote.post_form("/token", refresh).json
    assert new["refresh_token"] != refresh["refresh_token"] and remote.rpc(token=new["access_token"]).status == 200
    outlast_the_grace(home)
    for form in refresh, {**refresh, "refresh_token": new["refresh_token"]}:
        assert oauth_refusal(remote.post_form("/token", form)) == (400, "invalid_grant")
    assert [remote.rpc(token=token).status for token in (new["access_token"], bystander)] == [401, 200]


def test_one_kind_of_token_cannot_stand_in_for_another(remote):
    (access, refresh), unspent = remote.signed_in(), remote.approved()
    assert [remote.rpc(token=token).status for token in (refresh["refresh_token"], unspent["code"])] == [401, 401]
    for form in (
        {**refresh, "refresh_token": access},
        {**refresh, "refresh_token": unspent["code"]},
        {**refresh, "client_id": unspent["client_id"]},
        {**unspent, "code": refresh["refresh_token"]},
    ):
        assert oauth_refusal(remote.post_form("/token", form)) == (400, "invalid_grant")
    assert remote.post_form("/authorize", {**remote.asking(), "owner_token": access}).status == 401


def test_what_has_expired_is_refused(serve_remote, home):
    remote = serve_remote()
    access, refresh = remote.signed_in()
    expire_stored_tokens(home, "access")
    assert oauth_refusal(remote.rpc(token=access)) == (401, "invalid_token")
    expire_stored_tokens(home, "refresh")
    assert oauth_refusal(remote.post_form("/token", refresh)) == (400, "invalid_grant")
    hasty = serve_remote(program=program_with(CODE_SECS=-1))
    assert oauth_refusal(hasty.post_form("/token", hasty.approved())) == (400, "invalid_grant")


def test_revoking_either_token_ends_both(remote):
    for which in 0, 1:
        access, refresh = remote.signed_in()
        assert remote.post_form("/revoke", {"token": (access, refresh["refresh_token"])[which]}).status == 200
        assert (remote.rpc(token=access).status, remote.post_form("/token", refresh).status) == (401, 400)
    assert remote.post_form("/revoke", {"token": "unknown"}).status == 200


def test_tokens_survive_a_restart_but_not_a_new_address_or_owner_token(serve_remote):
    here = "--public-url", "https://me.example"
    access, refresh = (first := serve_remote(*here)).signed_in()
    first.close()
    for stranger in serve_remote("--public-url", "https://new.example"), serve_remote(*here, token="x" * 16):
        assert (stranger.rpc(token=access).status, stranger.post_form("/token", refresh).status) == (401, 400)
    again = serve_remote(*here)
    assert (again.rpc(token=access).status, again.post_form("/token", refresh).status) == (200, 200)


def test_guessing_is_slowed_without_signing_anyone_out(remote):
    (access, _), asked = remote.signed_in(), remote.asking()
    guesses = [*(f"guess{n}" for n in range(11)), OWNER_TOKEN]  # Past the limit, even the right one tells nothing.
    assert [remote.rpc(token=guess).status for guess in guesses] == [401] * 10 + [429] * 2
    assert [remote.post_form("/authorize", {**asked, "owner_token": g}).status for g in guesses] == [401] * 10 + [
        429
    ] * 2
    assert remote.rpc(token=access).status == 200


def test_guesses_at_a_long_token_do_not_keep_its_owner_out(serve_remote):
    remote = serve_remote(token="0123456789abcdef" * 2)
    assert {remote.rpc(token=f"guess{n}").status for n in range(12)} == {401} and remote.rpc().status == 200


def test_registrations_are_bounded_and_never_push_out_a_signed_in_client(serve_remote, home):
    remote = serve_remote(program=program_with(MAX_CLIENTS=3, REGISTRATIONS_A_MINUTE=8))
    _, refresh = remote.signed_in()
    assert [remote.register(CLAUDE_CALLBACK).status for _ in range(8)] == [201] * 7 + [429]
    assert len(json.loads((home / ".local/state/codex-py/oauth").read_text())["clients"]) == 3
    assert remote.post_form("/token", refresh).status == 200


def test_stored_tokens_are_bounded_and_the_spent_ones_go_first(serve_remote, home):
    remote = serve_remote(program=program_with(MAX_TOKENS=3))
    access, refresh = remote.signed_in()
    new = remote.post_form("/token", refresh).json["access_token"]
    assert len(json.loads((home / ".local/state/codex-py/oauth").read_text())["tokens"]) == 3
    assert [remote.rpc(token=token).status for token in (access, new)] == [200, 200]


def test_the_official_client_signs_in_calls_and_refreshes(ws, remote, home):
    make_repo(ws, BUGGY_PROJECT)
    with official_client("python", "auto", url=f"{remote.base}/mcp", password=OWNER_TOKEN) as client:
        assert "calc.py" in text_of(client.call("ls"))
        expire_stored_tokens(home, "access")
        do_the_main_job(client, ws)
    assert re.findall(r"issued tokens for (\w+)", remote.log()) == ["authorization_code", "refresh_token"]


CONSENT_IN_A_BROWSER = """
const submit = async (token) => { await page.fill("[type=password]", token); await page.keyboard.press("Enter"); };
await page.goto(job.url);
Object.assign(seen, { text: await page.innerText("body"), markup: await page.locator("img").count() });
seen.overflows = await overflows(page);
await page.screenshot({ path: `${job.shots}/consent-light.png` });
await submit("wrong");
seen.alert = await page.getByRole("alert").innerText();
await page.emulateMedia({ colorScheme: "dark" });
await page.screenshot({ path: `${job.shots}/consent-dark.png` });
await submit(job.token);
await page.waitForURL(/healthz/);
seen.allowed = page.url();
await page.goto(job.url);
await page.getByRole("button", { name: "Deny" }).click();
await page.waitForURL(/healthz/);
seen.denied = page.url();
await page.setContent(`<iframe src="${job.url}"></iframe>`);
seen.framed = await page.frames()[1].locator("form").count();
"""


def test_the_consent_page_works_on_a_phone_and_keeps_a_name_as_text(ws, remote, tmp_path):
    name, callback = "<img src=x> Helper & Co", f"http://localhost:{remote.port}/healthz"
    asked = {**remote.asking(callback, name), "state": '"><img src=x>'}
    seen = in_chromium(
        CONSENT_IN_A_BROWSER, tmp_path, url=f"{remote.base}/authorize?{urlencode(asked)}", token=OWNER_TOKEN
    )
    assert all(part in seen["text"] for part in (name, str(ws), "localhost")) and "not the owner token" in seen["alert"]
    assert (seen["problems"], seen["markup"], seen["overflows"], seen["framed"]) == ([], 0, False, 0)
    allowed, denied = (dict(parse_qsl(urlsplit(seen[key]).query)) for key in ("allowed", "denied"))
    assert (allowed["state"], denied["error"]) == (asked["state"], "access_denied")
    form = {**asked, "grant_type": "authorization_code", "code": allowed["code"], "code_verifier": PKCE_VERIFIER}
    assert remote.post_form("/token", form).status == 200


@pytest.mark.parametrize("kept", [0, 1])
def test_two_refreshes_at_once_both_succeed_across_a_restart_and_either_answer_lasts(serve_remote, home, kept):
    here = "--public-url", "https://me.example"
    _, refresh = (first := serve_remote(*here)).signed_in()
    answers = [first.post_form("/token", refresh).json]
    first.close()
    answers.append((remote := serve_remote(*here)).post_form("/token", refresh).json)
    assert [remote.rpc(token=answer["access_token"]).status for answer in answers] == [200, 200]
    outlast_the_grace(home)
    later = remote.post_form("/token", {**refresh, "refresh_token": answers[kept]["refresh_token"]}).json
    assert remote.rpc(token=later["access_token"]).status == 200
    # Whoever holds the other answer holds a copy.
    assert remote.post_form("/token", {**refresh, "refresh_token": answers[1 - kept]["refresh_token"]}).status == 400
    assert remote.rpc(token=later["access_token"]).status == 401


def test_the_grace_is_for_the_same_client_and_using_it_does_not_prolong_it(remote, home):
    _, refresh = remote.signed_in()
    path = home / ".local/state/codex-py/oauth"

    def spent_at():
        return [token["spent"] for token in json.loads(path.read_text())["tokens"].values() if "spent" in token]

    assert remote.post_form("/token", refresh).status == 200
    first = spent_at()
    assert remote.post_form("/token", {**refresh, "client_id": remote.asking()["client_id"]}).status == 400
    assert (remote.post_form("/token", refresh).status, spent_at()) == (200, first)


CALLS_AT_ONCE = """
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
const job = JSON.parse(process.argv[1]);
let tokens = job.tokens;
const authProvider = {
  redirectUrl: job.callback, clientMetadata: { redirect_uris: [job.callback] },
  clientInformation: () => ({ client_id: job.client_id }), tokens: () => tokens, saveTokens: (t) => { tokens = t; },
  saveCodeVerifier() {}, redirectToAuthorization() { throw new Error("The user was asked to sign in again."); },
};
const client = new Client({ name: "test", version: "1" });
await client.connect(new StreamableHTTPClientTransport(new URL(job.url), { authProvider }));
for (const round of [1, 2]) {
  tokens = { ...tokens, access_token: "expired" };
  await Promise.all([1, 2, 3].map(() => client.callTool({ name: "ls", arguments: {} })));
}
await client.close();
"""


def test_the_official_client_stays_signed_in_when_several_calls_meet_an_expired_token(remote):
    access, refresh = remote.signed_in()
    tokens = {"access_token": access, "refresh_token": refresh["refresh_token"], "token_type": "Bearer"}
    job = {"url": f"{remote.base}/mcp", "callback": CLAUDE_CALLBACK, "client_id": refresh["client_id"]}
    done = subprocess.run(**node_script(CALLS_AT_ONCE, {**job, "tokens": tokens}), capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert "invalid_grant" not in remote.log() and remote.log().count("issued tokens for refresh_token") > 2


@pytest.mark.parametrize(
    ("elsewhere", "loopback", "used"),
    [
        ("https://vscode.dev/redirect", "http://127.0.0.1:33418/", "http://127.0.0.1:50123/"),
        ("https://insiders.vscode.dev/redirect", "http://127.0.0.1", "http://127.0.0.1:50123/"),
        ("cursor://anysphere.cursor-mcp/oauth/callback", "http://localhost:8787/cb", "http://localhost:8787/cb"),
        ("https://www.cursor.com/agents/mcp/oauth/callback", "http://[::1]/cb?a=1", "http://[::1]:7/cb?a=1"),
    ],
)
def test_an_editor_signs_in_by_its_loopback_callback_on_any_port(remote, elsewhere, loopback, used):
    client = remote.register(elsewhere, loopback).json
    asked = {**remote.asking(), "client_id": client["client_id"], "redirect_uri": used, "owner_token": OWNER_TOKEN}
    response = remote.post_form("/authorize", asked)
    assert client["redirect_uris"] == [loopback] and response.getheader("Location").startswith(used)
    form = {"grant_type": "authorization_code", "code": callback_query(response)["code"]}
    assert remote.post_form("/token", {**asked, **form, "code_verifier": PKCE_VERIFIER}).status == 200
    for other in elsewhere, used + "x", used.replace("http:", "https:"), "http://127.0.0.1:1@other.example/":
        refusal = remote.post_form("/authorize", {**asked, "redirect_uri": other})
        assert (refusal.status, refusal.getheader("Location")) == (400, None), other
        assert ("--redirect-host" in refusal.text) == (other == elsewhere and other.startswith("https"))


def test_only_a_loopback_callback_may_change_its_port(remote):
    asked = {**remote.asking(), "redirect_uri": CLAUDE_CALLBACK.replace(".ai/", ".ai:8443/")}
    assert remote.post_form("/authorize", {**asked, "owner_token": OWNER_TOKEN}).status == 400


# === MCP over HTTP ===


def modern_headers(method, name=None):
    return {"MCP-Protocol-Version": "2026-07-28", "Mcp-Method": method, "Mcp-Name": name}


def test_a_foreign_host_or_origin_is_refused_even_with_the_token(serve_remote):
    remote = serve_remote("--public-url", "https://Me.example/mcp")
    local = f"localhost:{remote.port}"
    for headers, status in [
        ({"Host": local, "Origin": f"http://{local}"}, 200),
        ({"Host": "me.example", "Origin": "https://me.example"}, 200),
        ({"Host": "me.example:443"}, 200),
        ({"Host": f"other.example:{remote.port}"}, 403),
        ({"Host": "me.example.other.example"}, 403),
        ({"Host": "other.example", "X-Forwarded-Host": "me.example"}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "http://me.example"}, 403),
        ({"Origin": "http://localhost:1"}, 403),
        ({"Origin": "null"}, 403),
    ]:
        found = remote.fetch("GET", "/.well-known/oauth-authorization-server", None, headers)
        assert (remote.rpc(headers=headers).status, found.status) == (status, status), headers
        assert status == 403 or found.json["token_endpoint"] == "https://me.example/token"


def test_each_kind_of_post_gets_its_status(remote):
    modern, ls, listing = {"_meta": MODERN_META}, {"name": "ls", "_meta": MODERN_META}, modern_headers("tools/list")
    future = {"_meta": {**MODERN_META, IO + "protocolVersion": "2099-01-01"}}
    for method, params, headers, status, code in [
        ("ping", {}, {"Accept": None}, 200, None),
        ("unheard/of", {}, {"MCP-Protocol-Version": "2025-06-18"}, 200, -32601),
        ("tools/call", {"name": "read"}, {}, 200, None),
        ("tools/list", modern, listing, 200, None),
        ("tools/call", ls, modern_headers("tools/call", "=?base64?bHM=?="), 200, None),
        ("tools/list", {}, listing, 400, -32602),
        ("tools/list", modern, {"Mcp-Method": "tools/list"}, 400, -32020),
        ("tools/list", future, {**listing, "MCP-Protocol-Version": "2099-01-01"}, 400, -32022),
        ("tools/call", ls, listing, 400, -32020),
        ("tools/call", ls, modern_headers("tools/call", "read"), 400, -32020),
        ("ping", modern, modern_headers("ping"), 404, -32601),
    ]:
        reply = (response := remote.rpc(method, params, headers)).json
        assert (response.status, reply["id"], reply.get("error", {}).get("code")) == (status, 1, code), (
            method,
            headers,
        )
    owner = {"Authorization": f"bearer {OWNER_TOKEN}"}
    for body, status in ("{", 400), ("[]", 400), ("7", 400), ('{"id":1,"result":{}}', 202), ('{"method":"note"}', 202):
        response = remote.fetch("POST", "/mcp", body, owner)
        assert (response.status, response.text == "") == (status, status == 202), body
    assert remote.fetch("POST", "/mcp", '[{"id":1,"method":"ping"}]', owner).json[0]["result"] == {}
    for response in remote.fetch("GET", "/mcp", None, owner), remote.fetch("DELETE", "/mcp", None, owner):
        assert (response.status, response.getheader("Allow")) == (405, "POST")


def test_one_client_does_not_change_what_another_is_sent(remote):
    before = remote.rpc("tools/list").json
    remote.rpc("initialize", {"protocolVersion": "2024-11-05"})
    assert remote.rpc("tools/list").json == before


def test_a_large_file_can_be_written_over_http(ws, remote):
    assert not remote.call("write", path="big", content="é" * 2**20)["isError"]
    assert (ws / "big").read_bytes() == "é".encode() * 2**20


def test_progress_is_streamed_before_the_reply(remote):
    call = {"name": "codex_exec_command", "arguments": {"command": "sleep", "args": ["1.5"]}}
    response = remote.rpc("tools/call", {**call, "_meta": {"progressToken": "p"}})
    *notes, reply = (json.loads(event.removeprefix("data: ")) for event in response.text.split("\n\n")[:-1])
    assert (response.getheader("Content-Type"), response.getheader("X-Accel-Buffering")) == ("text/event-stream", "no")
    assert {note["params"]["progressToken"] for note in notes} == {"p"} and json_of(reply["result"])["exit_code"] == 0


def test_a_modern_client_cancels_by_hanging_up(ws, remote):
    call = {"name": "codex_exec_command", "arguments": LINGER, "_meta": MODERN_META}
    with closing(remote.begin(*remote.message("tools/call", call, modern_headers("tools/call", call["name"])))):
        runs = lingering(ws)
    until(lambda: not runs())


def test_a_legacy_call_is_cancelled_only_from_its_own_session(ws, remote):
    mine, other = ({"Mcp-Session-Id": remote.rpc("initialize").getheader("Mcp-Session-Id")} for _ in range(2))
    with closing(
        remote.begin(*remote.message("tools/call", {"name": "codex_exec_command", "arguments": LINGER}, mine))
    ):
        runs = lingering(ws)
    until(lambda: "hung up" in remote.log())
    for session in other, {}:
        assert remote.rpc("notifications/cancelled", {"requestId": 1}, session, id=None).status == 202
    remote.call("codex_exec_command", command="sleep", args=["0.3"])  # Time for a wrong cancel to take effect.
    assert runs()
    remote.rpc("notifications/cancelled", {"requestId": 1}, mine, id=None)
    until(lambda: not runs())


def test_a_batch_whose_client_hangs_up_is_no_fault(ws, remote):
    method, path, body, headers = remote.message("tools/call", {"name": "codex_exec_command", "arguments": LINGER})
    with closing(remote.begin(method, path, f"[{body}]", {**headers, **modern_headers("tools/call")})):
        runs = lingering(ws)
    until(lambda: len(remote.log().splitlines()) > 2)
    remote.close()
    assert not runs()


@pytest.mark.parametrize(
    "flags, token, cause",
    [
        (["--http", "web"], OWNER_TOKEN, "--http takes PORT or HOST:PORT"),
        (["--http", "99999"], OWNER_TOKEN, "Cannot listen on 127.0.0.1:99999"),
        (["--http", "0"], "short", "16 or more"),
        (["--http", "0", "--public-url", "http://me.example"], OWNER_TOKEN, "--public-url must be"),
        (["--http", "0", "--public-url", "https://me.example/path"], OWNER_TOKEN, "--public-url must be"),
    ],
)
def test_a_server_that_cannot_start_says_why(ws, flags, token, cause):
    done = cli("serve-mcp", *flags, env={"CODEX_PY_TOKEN": token})
    assert done.returncode in (1, 2) and cause in done.stderr


@pytest.mark.parametrize("language, mode", OFFICIAL_CLIENTS[1:])  # The first signs in by OAuth, above.
def test_an_official_client_does_the_main_job_with_a_bearer_token(ws, remote, language, mode):
    make_repo(ws, BUGGY_PROJECT)
    with official_client(language, mode, url=f"{remote.base}/mcp", token=OWNER_TOKEN) as client:
        assert client.revision == REVISIONS[mode == "legacy"]
        do_the_main_job(client, ws)


@pytest.fixture
def token_relay(serve_remote):
    """The conformance suite cannot send a token. This tunnel adds one, and passes Host and Origin on as they came."""

    class Relay(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {key: value for key, value in self.headers.items() if key.lower() != "connection"}
            headers.update(Authorization=f"Bearer {OWNER_TOKEN}", Connection="close")
            with closing(remote.begin(self.command, self.path, body, headers)) as connection, suppress(OSError):
                while data := connection.sock.recv(65536):
                    self.wfile.write(data)

        do_GET = do_DELETE = do_POST

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Relay) as relay:
        remote = serve_remote("--public-url", base := f"http://127.0.0.1:{relay.server_port}")
        threading.Thread(target=relay.serve_forever, args=[0.01]).start()
        yield base
        relay.shutdown()


# These checks need the suite's own fixture tools, or prompts or resources.
EXCUSED_CHECKS = """server:
- server-stateless:sep-2575-server-rejects-undeclared-capability
- server-stateless:sep-2575-missing-capability-http-400
- server-stateless:sep-2575-http-server-no-independent-requests-on-stream
- server-stateless:sep-2575-server-no-log-without-loglevel
- caching:sep-2549-prompts-list-caching-hints
- caching:sep-2549-resources-list-caching-hints
- caching:sep-2549-resources-templates-list-caching-hints
"""
CONFORMANCE_SCENARIOS = {
    "2025-11-25": "server-initialize ping tools-list dns-rebinding-protection server-session-lifecycle",
    "2026-07-28": "server-stateless tools-list caching http-header-validation dns-rebinding-protection "
    "server-sse-multiple-streams",
    "": "authorization-server-metadata-endpoint",
}


@pytest.mark.parametrize(
    "revision, scenario", [(r, s) for r, names in CONFORMANCE_SCENARIOS.items() for s in names.split()]
)
def test_the_official_conformance_scenario_passes(ws, token_relay, revision, scenario):
    (ws / "excused.yml").write_text(EXCUSED_CHECKS)
    server = ["server", "--url", f"{token_relay}/mcp", "--spec-version", revision, "--expected-failures", "excused.yml"]
    suite = [peer("node/bin/node"), peer("js/node_modules/.bin/conformance")]
    done = cli(
        *(server if revision else ["authorization", "--url", token_relay]), "--scenario", scenario, program=suite
    )
    assert done.returncode == 0 and re.search("Passed: [1-9]|[1-9][0-9]* passed", done.stdout), (
        done.stdout + done.stderr
    )


@pytest.mark.parametrize("transport", ["stdio", "http"])
@pytest.mark.parametrize("language, mode", OFFICIAL_CLIENTS)
def test_an_official_client_grants_and_declines(ws, serve_remote, model, unlisted, language, mode, transport):
    model.will(shell_call("gizmo"), shell_call("gizmo > out"), "Done.")
    answers = ["once", "decline", "cancel", "no", "session", "no", "once"]
    where = {"argv": [*QUICK, "serve-mcp", "--ask"]}
    if transport == "http":
        where = {"url": f"{serve_remote('--ask').base}/mcp", "token": OWNER_TOKEN}
    with official_client(language, mode, answers=answers, **where) as client:
        assert client.revision == REVISIONS[mode == "legacy"]
        results = [client.call("exec_command", cmd="gadget") for _ in range(6)]
        assert ["gadget ran" in text_of(result) for result in results] == [True, False, False, False, True, True]
        assert all("did not allow" in text_of(result) for result in results[1:4])
        record = json_of(client.call("codex_run", repo_path=str(ws), instructions="Go.", mode="workspace_write"))
    assert "did not allow" in record["logs"][0] and (ws / "out").read_text() == "gizmo ran\n"


ELICITS = {"elicitation": {}}


def accepting(answer):
    return {"action": "accept", "content": {"allow": answer}}


def stateless_call(capabilities=ELICITS, cmd="gadget", **more):
    meta = {f"{codex.META}protocolVersion": REVISIONS[0], f"{codex.META}clientCapabilities": capabilities}
    return {"name": "exec_command", "arguments": {"cmd": cmd}, "_meta": meta, **more}


def test_a_legacy_question_that_gets_no_proper_answer_is_a_no(serve, unlisted):
    server = serve("--ask", program=program_with(ASK_SECS=1))
    assert "not in allowlist" in text_of(server.call("exec_command", cmd="gadget"))
    server.request("initialize", {"protocolVersion": "2025-06-18", "capabilities": ELICITS})
    replies = [{"error": {"code": -32601, "message": "no"}}, {"result": {"action": "accept"}}, {"result": []}]
    for reply in [*replies, {"result": {**accepting("once"), "action": "decline"}}, None]:
        server.send("tools/call", {"name": "exec_command", "arguments": {"cmd": "gadget"}})
        question = server.receive()
        schema = question["params"]["requestedSchema"]
        assert schema["required"] == ["allow"] and "default" not in schema["properties"]["allow"]
        if reply:
            server.write({"jsonrpc": "2.0", "id": question["id"], **reply})
        while "result" not in (message := server.receive()):
            assert message["params"] == {"requestId": question["id"]}
        assert "did not allow" in text_of(message["result"])


def test_a_stateless_answer_counts_once_and_for_its_own_call_only(serve, unlisted):
    server, yes = serve("--ask"), {"inputResponses": {"allow": accepting("once")}}

    def call(**more):
        reply = server.request("tools/call", stateless_call(**more))
        return reply.get("result") or reply["error"]

    for capabilities in {}, {"elicitation": {"url": {}}}:
        assert "not in allowlist" in text_of(call(capabilities=capabilities))
    state = call(**yes)["requestState"]  # An answer that comes before its question is none.
    assert call(requestState="forged", **yes)["code"] == call(cmd="gizmo", requestState=state, **yes)["code"] == -32602
    assert "gadget ran" in text_of(call(requestState=state, **yes))
    assert call(requestState=state, **yes)["code"] == -32602
    assert "did not allow" in text_of(call(requestState=call()["requestState"]))
    assert call()["resultType"] == "input_required"  # The server ends with this one open.


def test_past_the_limit_of_open_questions_the_oldest_can_no_longer_be_answered(serve, unlisted):
    server, yes = serve("--ask", program=program_with(MAX_PAUSED_CALLS=2)), {"allow": accepting("once")}
    states = [server.request("tools/call", stateless_call())["result"]["requestState"] for _ in range(3)]
    replies = [server.request("tools/call", stateless_call(requestState=s, inputResponses=yes)) for s in states]
    assert ["gadget ran" in str(reply) for reply in replies] == [False, True, True]


def test_without_the_flag_no_client_is_asked(serve, unlisted):
    assert "not in allowlist" in text_of(serve().request("tools/call", stateless_call())["result"])


def test_over_http_a_grant_and_an_answer_belong_to_one_client(serve_remote, unlisted):
    remote = serve_remote("--ask")
    hello = {"protocolVersion": "2025-06-18", "capabilities": ELICITS}
    mine, other = ({"Mcp-Session-Id": remote.rpc("initialize", hello).getheader("Mcp-Session-Id")} for _ in range(2))

    def legacy(session, *answers):
        call = remote.message("tools/call", {"name": "exec_command", "arguments": {"cmd": "gadget"}}, session)
        with closing(remote.begin(*call)) as connection:
            response = connection.getresponse()
            number = json.loads(response.readline().removeprefix(b"data: "))["id"] if answers else None
            for sender, answer in answers:
                body = json.dumps({"jsonrpc": "2.0", "id": number, "result": accepting(answer)})
                assert remote.fetch("POST", "/mcp", body, remote.message(headers=sender)[3]).status == 202
            return "gadget ran" in response.read().decode()

    assert not legacy(mine, (other, "session"), (mine, "no"))
    assert legacy(mine, (mine, "session")) and legacy(mine) and not legacy(other, (other, "no"))

    def stateless(token, **more):
        headers = {"MCP-Protocol-Version": REVISIONS[0], "Mcp-Method": "tools/call", "Mcp-Name": "exec_command"}
        return remote.rpc("tools/call", stateless_call(**more), headers, token).json

    (first, _), (second, _) = remote.signed_in(), remote.signed_in()
    yes = {
        "inputResponses": {"allow": accepting("session")},
        "requestState": stateless(first)["result"]["requestState"],
    }
    assert "error" in stateless(second, **yes) and "gadget ran" in text_of(stateless(first, **yes)["result"])
    kinds = [stateless(token)["result"]["resultType"] for token in (first, second, OWNER_TOKEN)]
    assert kinds == ["complete", "input_required", "input_required"]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_a_sessions_question_reaches_the_user_during_a_poll(ws, model, unlisted, mode):
    model.will(shell_call("gadget > out"), "Done.")
    argv = [*QUICK, "serve-mcp", "--ask", "--tools", "sessions"]
    with official_client("python", mode, argv=argv, answers=["once"]) as client:
        started = json_of(client.call("codex_session_start", instructions="Go.", mode="workspace_write"))
        events = json_of(client.call("codex_session_events", sessionId=started["sessionId"]))["events"]
    assert "turn.ended" in [event["type"] for event in events] and (ws / "out").read_text() == "gadget ran\n"


def test_a_server_on_port_443_answers_to_its_local_names(box):
    endpoint = codex.McpEndpoint(box, "127.0.0.1", 443)
    assert endpoint.base_url({"host": "localhost:443"}) == "http://localhost:443"
    assert "is not ours" in str(error_of(endpoint.base_url, {"host": "other.invalid:443"}))


# === Terminal ===


class FakeTty(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    "stream, env, shown",
    [
        (FakeTty, {}, "\x1b[31m-old\x1b[0m\n\x1b[32m+new\x1b[0m\n"),
        (FakeTty, {"NO_COLOR": "1"}, "-old\n+new\n"),
        (FakeTty, {"TERM": "dumb"}, "-old\n+new\n"),
        (io.StringIO, {}, "-old\r\n+\x1b[2Jnew\n"),  # Into a pipe it is a patch, byte for byte.
    ],
)
def test_a_diff_is_coloured_and_made_safe_only_on_a_terminal(monkeypatch, stream, env, shown):
    for name, value in {"TERM": "xterm", "NO_COLOR": "", **env}.items():
        monkeypatch.setenv(name, value)
    codex.Terminal(out := stream()).diff("-old\r\n+\x1b[2Jnew\n")
    assert out.getvalue() == shown


def test_printed_json_keeps_its_value_and_cannot_steer_a_terminal():
    codex.Terminal(out := FakeTty()).json(value := ["é\x1b[2J\x9b\u202e"])
    assert json.loads(out.getvalue()) == value and out.getvalue().replace("\n", "").isprintable()


@pytest.mark.parametrize(
    "line, rows",
    [
        ("one two three four", ["one two", "> three", "> four"]),
        ("a /a/very/long/path b", ["a", "> /a/very/long/path", "> b"]),
        ("日本語のテキストです", ["日本語のテ", "> キストで", "> す"]),
        ("  indented words", ["  indented", "> words"]),
        ("exactly 10", ["exactly 10"]),
    ],
)
def test_lines_wrap_at_words_and_count_wide_characters_twice(line, rows):
    assert list(codex.wrapped(line, 10, "> ")) == rows


# === Line editing ===


@pytest.mark.parametrize(
    "keys, text",
    [
        ("ab\x1b[DX\x1bOCY", "aXbY"),
        ("one two\x17three\x01\x04", "ne three"),
        ("one two\x1bb\x0b\x7f!", "one!"),
        ("one\ntwo\x15x\x1b[H\x1b[3~\x1b[Fy", "one\ny"),
        ("draft\x1b[A\x1b[A\x1b[A!", "first!"),
        ("draft\x1b[A\x1b[B\x1b[B!", "draft!"),
        ("\x7f\x02a\x1b[15~\x07\x06\x04", "a"),
    ],
)
def test_keys_edit_the_line_as_in_a_shell(keys, text):
    editor = codex.LineEditor(["first", "second"])
    for key in re.findall(codex.KEY, keys):
        editor.press(key)
    assert editor.text == text


# === Console ===


class Emulator:
    """What a terminal of some width shows, with all that has scrolled away. It knows only the codes that chat needs."""

    def __init__(self, columns):
        self.columns, self.rows, self.row, self.column, self.rest = columns, [[]], 0, 0, b""
        self.overflowed = []  # The numbers of the rows that the terminal had to break by itself.

    def feed(self, data):
        data, self.rest = re.fullmatch(
            rb"(?s)(.*?)(\x1b(?:\[[?\d]*)?|[\xc0-\xff][\x80-\xbf]?|)", self.rest + data
        ).groups()
        for code in re.findall(r"(?s)\x1b\[[?\d]*.|.", data.decode()):
            if code == "\r":
                self.column = 0
            elif code in ("\n", "\x1b[A"):
                self.move(1 if code == "\n" else -1)
            elif code == "\x1b[J":
                self.rows[self.row :] = [self.rows[self.row][: self.column]]
            elif not re.fullmatch(r"\x1b\[(?:\d+m|\?2004[hl])", code):
                assert code.isprintable() or code == "\t", f"{code!r} would steer the terminal"
                self.put(code)

    def move(self, rows):
        self.row += rows
        assert self.row >= 0
        self.rows += [[]] * (self.row == len(self.rows))

    def put(self, char):
        if self.column >= self.columns:
            self.overflowed.append(self.row)
            self.move(1)
            self.column = 0
        self.rows[self.row][self.column : self.column + 1] = char
        self.column += 1

    @property
    def lines(self):
        return ["".join(row).rstrip() for row in self.rows]


class ChatScreen:
    """`chat` on a real terminal, which is its controlling one, so that Ctrl-C is a signal."""

    def __init__(self, *words, columns, env=()):
        import termios

        self.master, slave = os.openpty()
        codex.set_terminal_size(slave, columns, 24)
        self.usual_modes = termios.tcgetattr(self.master)
        take_terminal = "import fcntl, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0)"
        argv = [*QUICK[:-1], f"{take_terminal}; {QUICK[-1]}".replace("sys.exit", f"{SHORT_WAITS}; sys.exit"), "chat"]
        options = {"stdin": slave, "stdout": slave, "stderr": slave, "start_new_session": True}
        self.process = subprocess.Popen(
            [*argv, *map(str, words)], env={**os.environ, "TERM": "xterm", **dict(env)}, **options
        )
        os.close(slave)
        self.emulator, self.start = Emulator(columns), 0

    def lines(self):
        """The lines from the one on which something was last entered."""
        with suppress(OSError):
            while select.select([self.master], [], [], 0)[0] and (data := os.read(self.master, 65536)):
                self.emulator.feed(data)
        return self.emulator.lines[self.start :]

    def text(self):
        return " ".join(" ".join(self.lines()).split())

    def shows(self, pattern):
        """Wait for some words, however they are wrapped."""
        try:
            return until(lambda: re.search(pattern, self.text()), 60)
        except AssertionError:
            pytest.fail(f"{pattern!r} is not on the screen:\n" + "\n".join(self.emulator.lines))

    def idle(self):
        """Wait for the prompt, and give the words since the last input."""
        until(lambda: self.lines()[-1] == ">" or self.process.poll() is not None, 60)
        assert self.process.poll() is None, self.emulator.lines
        return self.text()

    def press(self, keys):
        os.write(self.master, keys.encode())

    def enter(self, text):
        self.idle()
        self.start = len(self.emulator.lines) - 1
        self.press(f"{text}\r")
        until(lambda: self.lines()[1:] or self.process.poll() is not None)

    def say(self, text):
        self.enter(text)
        return self.idle()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        self.process.terminate()
        until(lambda: self.lines() and self.process.poll() is not None)
        os.close(self.master)


SHORT_WAITS = "codex.SILENCE_SECS = 1; codex.OFFLINE_RETRY_SECS = 0.05"


@pytest.fixture(params=[45, 100])
def columns(request):
    return request.param


@pytest.fixture
def chat(ws, model, request):
    """Starts chats at the test's `columns`, or else at a phone's. Arguments are flags."""
    width = request.getfixturevalue("columns") if "columns" in request.fixturenames else 45
    with ExitStack() as stack:
        yield lambda *words, **options: stack.enter_context(closing(ChatScreen(*words, columns=width, **options)))


def write_call(path, content="1\n"):
    return use("write", path=path, content=content)


def test_a_reply_wraps_at_words_and_code_stays_as_it_is(chat, model, columns):
    prose, code = " ".join(f"word{number}" for number in range(60)), "    call(" + "argument, " * 12 + ")"
    model.will(f"{prose}\n- {prose}\n```\n{code}\n```\n{HOSTILE_TEXT}")
    (screen := chat()).say("Talk.")
    lines = screen.lines()
    fence = lines.index("```")
    assert " ".join(lines[1:fence]).split() == [*prose.split(), "-", *prose.split()]
    assert all(len(line) > columns - 9 for line in lines[1:3]) and re.match(r"  word\d", lines[fence - 1])
    assert min(screen.emulator.overflowed[-1:]) > screen.start + fence and code.replace(
        " ", ""
    ) in screen.text().replace(" ", "")
    assert not [row for row in screen.emulator.overflowed if screen.start <= row <= screen.start + fence]


def test_several_lines_can_be_typed_edited_completed_and_recalled_later(chat, model, ws, columns):
    write_tree(ws, {"src/my notes.txt": "", "src/main.py": "", ".env": "PAY_KEY=sk-made-up-1234567890\n"})
    model.will(*["Seen."] * 4)
    long = "word " * 30 + "end"
    (screen := chat()).say(f"{long}\x01X")
    assert screen.text().startswith(f"> X{long} Seen.")
    screen.press("one\\\r")
    screen.shows("> one$")
    screen.press("two\x1b\rsee s\t")
    screen.shows("see src/$")
    screen.press("\t")
    screen.shows("see src/m$")
    screen.press("\t")
    screen.shows(r"main.py my\\ notes.txt")
    screen.press("a\t")
    screen.shows("see src/main.py$")
    screen.press("\r")
    until(lambda: len(model.requests) == 2)
    screen.say("key sk-made-up-1234567890")
    screen.press("/sta\t")
    screen.shows("> /status$")
    screen.press("\x03")
    screen.shows(r"Ctrl-D leaves\) >$")
    screen.press("\x04")
    assert screen.process.wait(20) == 0 and __import__("termios").tcgetattr(screen.master) == screen.usual_modes
    assert model.heard()[:2] == [f"X{long}", "one\ntwo\nsee src/main.py"]
    (later := chat()).idle()
    later.press("\x1b[A")
    later.shows(r"> key \[secret:PAY_KEY\]$")
    later.press("\x1b[A\r")
    until(lambda: len(model.requests) == 4)
    assert model.heard() == ["one\ntwo\nsee src/main.py"]


def test_a_dumb_terminal_gets_no_escape_codes(ws, model):
    model.will(shell_call("sleep 1"), "Slept.")
    with AtTerminal("chat", term="dumb") as terminal:
        terminal.type("Slep\x7fep.")
        assert "\x1b" not in terminal.read_until("Slept.") and model.heard() == ["Sleep."]


def test_a_huge_paste_and_stray_bytes_arrive_as_one_prompt(chat, model):
    model.will("Seen.")
    lines = [f"line {number} é\twith a tab" for number in range(20_000)]
    (screen := chat()).idle()
    with ThreadPoolExecutor() as pool:
        data = "\r\n".join(lines).encode().join((b"\x1b[200~", b"\xff\x1b[201~\r"))
        pool.submit(codex.write_all, screen.master, data)
        until(
            lambda: select.select([screen.master], [], [], 0)[0] and not os.read(screen.master, 65536) or model.requests
        )
    assert model.heard() == ["\n".join(lines) + "\ufffd"]


# === Review verbs ===


def narrow(*words):
    """What a verb prints for a phone's 45 columns."""
    done = cli(*words, env={"COLUMNS": "45"})
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_history_fits_a_phone_and_the_end_of_an_id_will_do_everywhere(ws, box):
    command = "echo 1 > a; " + "true; " * 60 + "echo the end"
    cli("exec", "--", command)
    cli("exec", "--", "echo 2 > b")
    head, newest, oldest = narrow("history").splitlines()
    assert head.split() == ["ID", "AGO", "WHO", "FILES", "WHAT"] and len(oldest) == 45
    assert re.fullmatch(r"\w{6} +\ds tool +1 echo 2 > b", newest)
    assert command in narrow("history", oldest[:6]) and "+1" in ok(box, "history", id=oldest[2:6])
    assert "+2" in ok(box, "show_changes", since=newest[:6]) and "\n+1" not in narrow("diff", "--since", newest[:6])
    narrow("undo", oldest[:6])
    assert list(read_tree(ws)) == ["b"]


def test_diff_shows_the_agents_work_since_the_users_commit_and_moves_no_mark(ws, box):
    make_repo(ws, {"old.txt": "1\n", "mine": "1\n"})
    ok(box, "write", path="committed", content="1\n")
    git(ws, "add", "-A")
    git(ws, "commit", "-qm", "by the user")
    ok(box, "show_changes")
    ok(box, "exec_command", cmd="echo 2 > old.txt; mkdir docs; echo new > docs/a.rst")
    write_tree(ws, {"mine": "2\n"})
    assert cli("diff", "--stat").stdout == "add    docs/a.rst (+1 -0)\nupdate old.txt (+1 -1)\n"
    assert "+new" in ok(box, "show_changes") and "old.txt" not in (patch := cli("diff", "--path", "*.rst").stdout)
    git(ws, "apply", "--reverse", "--check", stdin=patch.encode())
    with AtTerminal("diff") as terminal:
        until(lambda: terminal.process.poll() == 0)
        assert b"\x1b[32m+new" in os.read(terminal.master, 65536)


def test_undo_can_be_previewed_narrowed_by_globs_and_redone(ws):
    before = plant(ws, {"a.rst": "1\n", "docs/b.rst": "1\n", "c.py": "1\n"})
    cli("exec", "--", "sed -i s/1/2/ a.rst docs/b.rst c.py; touch new")
    after = read_tree(ws)
    rows = cli("undo", "--dry-run").stdout.splitlines()[1:-1]
    assert rows == ["restore a.rst", "restore c.py", "restore docs/b.rst", "remove  new"] and read_tree(ws) == after
    narrow("undo", "--path", "*.rst", "--path", "new")
    assert read_tree(ws) == {**before, "c.py": after["c.py"]}
    narrow("redo")
    assert read_tree(ws) == after and "nothing to redo" in cli("redo").stderr
    narrow("undo")
    assert read_tree(ws) == before


# === Chat: records ===


def test_a_killed_chat_is_found_told_and_undone_by_its_last_turn_alone(chat, model, ws, columns):
    model.will(write_call("good.txt"), "Made it.", shell_call("echo 1 > half.txt; sleep 600"), "Noted.")
    (screen := chat("Make good.txt")).shows("Made it")
    key = re.search(r"session_\w+", screen.text())[0]
    screen.enter("Make half.txt")
    until((ws / "half.txt").exists)
    assert "open in another chat" in cli("chat", "--continue").stderr
    screen.kill()
    time.sleep(1.1 * codex.OUTLIVES_NS / 1e9)
    write_tree(ws, {"mine.txt": "saved after the kill\n"})
    assert re.match(rf"{key} +\ds Make good.txt\n", cli("chat", "--list").stdout)
    assert re.match(rf"{key[-6:]} +\ds Make good.txt\n", cli("chat", "--list", env={"COLUMNS": str(columns)}).stdout)
    assert "> Make half.txt That turn was cut off" in (screen := chat("--continue")).idle()
    assert "Restored half.txt (removed)" in screen.say("/undo")
    assert sorted(read_tree(ws)) == ["good.txt", "mine.txt"]
    screen.say("/undo")
    screen.kill()
    chat("--resume", key[-6:], "Go on.").shows("Noted")
    assert model.heard()[-1].split("\n")[1:] == [
        "Your last turn was cut off, and your last calls may be missing above.",
        "Changes to the files, oldest first:",
        "Somebody else. Added: mine.txt",
        "You, by `echo 1 > half.txt; sleep 600`. Added: half.txt",
        "The user undid earlier work. Deleted: half.txt",
        "The user undid earlier work. Deleted: good.txt)",
        "",
        "Go on.",
    ]


@pytest.mark.parametrize("seed", range(8))
def test_wherever_chat_is_killed_undo_takes_the_last_turn_and_the_model_hears_of_every_change(chat, model, ws, seed):
    rng = random.Random(seed)
    model.will(write_call("kept.txt"), shell_call("echo 1 > also.txt"), "First.")
    (screen := chat("One.")).shows("First.*/undo")
    before, names = read_tree(ws), [f"new{number}" for number in range(6)]
    calls = [rng.choice([write_call(name), shell_call(f"echo 1 > {name}; sleep 0.05")]).calls[0] for name in names]
    model.will(Say(calls=calls[:3]), shell_call("rm also.txt"), Say(calls=calls[3:]), "Second.")
    sent = len(model.requests)
    screen.enter("Two.")
    until(lambda: len(model.requests) > sent + seed % 4)
    time.sleep(rng.random() * 0.15)
    screen.kill()
    until(lambda: not working_in(ws)[1:] or working_in(ws) == [os.getpid()])
    changed = read_tree(ws).keys() ^ before.keys()
    model.script.clear()
    model.will("Heard.")
    (screen := chat("--continue")).say("What happened?")
    told = " ".join(model.heard()[-1:] + model.heard("result"))
    assert [name for name in changed if name not in told] == []
    if changed:
        screen.say("/undo")
        assert read_tree(ws) == before
    screen.say("/undo")
    assert read_tree(ws) == {}


def test_a_cut_off_turn_that_changed_nothing_does_not_cost_the_one_before(chat, model, ws):
    model.will(write_call("good.txt"), "Made it.", model.held())
    (screen := chat("One.")).shows("Made it")
    screen.enter("Two.")
    model.holding.wait(20)
    screen.kill()
    assert "changed nothing" in (screen := chat("-c")).say("/undo") and (ws / "good.txt").exists()
    assert "Restored good.txt" in screen.say("/undo")


def test_continuing_needs_a_chat_in_this_folder(ws, model, tmp_path):
    model.will("Hello.")
    cli("chat", stdin="")
    assert "no chat" in cli("chat", "--continue").stderr
    cli("chat", stdin="Hi.\n")
    (tmp_path / "other").mkdir()
    assert "no chat" in cli("chat", "--list", cwd=tmp_path / "other").stdout
    assert "> Hi.\nHello.\n" in cli("chat", "--continue").stdout
    assert "Unknown session" in cli("chat", "--resume", "zzz").stderr


@pytest.mark.parametrize("ending", ["hangup", "kill"])
def test_a_turn_that_loses_its_terminal_or_is_killed_is_undone_on_each_backend(chat, backend, model, ws, ending):
    model.will(shell_call("touch good"), "Made it.", shell_call("touch half; sleep 600"))
    (screen := chat("--backend", backend, "One.")).shows("Made it")
    screen.enter("Two.")
    until((ws / "half").exists)
    screen.process.send_signal(signal.SIGHUP) if ending == "hangup" else screen.kill()
    until(lambda: screen.lines() and screen.process.poll() is not None and working_in(ws) == [os.getpid()])
    (screen := chat("-c")).say("/undo")
    assert [name for name in read_tree(ws) if name[0] != "."] == ["good"]
    model.will("Noted.")
    assert "read_only" in screen.say("/mode read_only") and "Noted." in screen.say("Go on.")
    assert "Deleted: half" in model.heard()[-1]


# === Chat: files ===


TINY_PNG = b"\x89PNG\r\n\x1a\n" + bytes(40)


@pytest.mark.parametrize("api", APIS)
def test_a_mentioned_file_or_image_is_sent_from_anywhere_but_a_hidden_place(chat, model, ws, home, api):
    write_tree(home, {"Pictures/a shot.png": TINY_PNG, "x/.env": "DB_PASSWORD=made-up-4-this\n", ".ssh/id": "private"})
    write_tree(ws, {"notes.txt": "remember me\n"})
    model.will("Seen.")
    assert "hidden from models" in (screen := chat("--api", api)).say("Read @~/.ssh/id") and not model.requests
    assert "Attached ~/Pictures/a shot.png." in screen.say(
        r"@property @typo.txt @~/Pictures/a\ shot.png @~/x/.env, @notes.txt."
    )
    assert "typo.txt is no file" in screen.text() and "property is no file" not in screen.text()
    sent = json.dumps(model.requests[0])
    assert "remember me" in sent and base64.b64encode(TINY_PNG).decode() in sent
    assert "[secret:DB_PASSWORD]" in sent and "made-up-4-this" not in sent


def test_a_mentioned_image_that_the_server_refuses_does_not_block_the_chat(chat, model, ws):
    write_tree(ws, {"a.png": TINY_PNG})
    model.will(api_error(400, "This model has no image input."), "I cannot see it.")
    assert "refused an image" in chat().say("See @a.png") and "You cannot see this image" in model.heard()[0]


# === Chat: turns ===


def test_what_is_typed_during_a_turn_steers_it_before_the_next_edit(chat, model, ws, columns):
    model.will(model.held("Editing.", calls=write_call("CHANGES.rst").calls), "Left alone.")
    (screen := chat()).enter("Go.")
    screen.shows(r"Editing\.")
    screen.press("do not touch")
    screen.shows(r"\[0:\d\d\] .* you: do not touch$")
    screen.press(" CHANGES.rst\r")
    screen.shows(r"you: do not touch CHANGES.rst .*\[0")
    time.sleep(0.3)  # For the turn to take it.
    model.gate.set()
    screen.shows("Left alone")
    assert model.heard() == ["Go.", "do not touch CHANGES.rst"] and not read_tree(ws)


def test_a_steer_reaches_each_backend_in_the_same_turn(chat, backend, model):
    model.will(shell_call("sleep 2"), "Heard.")
    (screen := chat("--backend", backend)).enter("Go.")
    screen.shows(r"\* exec_command")
    screen.press("Also this.\r")
    assert screen.idle().count("Tokens:") == 1 and model.heard()[-1] == "Also this."


def test_a_question_takes_only_what_is_typed_after_it(chat, model, unlisted, columns):
    model.will(use("ls"), model.held("Next.", calls=shell_call("gadget").calls), shell_call("gizmo"), "Done.")
    (screen := chat()).enter("Go.")
    screen.shows(r"Next\.")
    screen.press("once")
    screen.shows(r"you: once$")
    model.gate.set()
    screen.shows("once / session / no >$")
    for answer in "", "maybe":
        screen.start = len(screen.emulator.lines) - 1
        screen.press(f"{answer}\r")
        screen.shows("Please answer .* >$")
    screen.press("n\r")
    screen.shows("did not allow .* gizmo .* no >$")
    screen.press("y\r")
    screen.shows(r"gizmo ran .*Done\. .*> once$")
    assert "gadget ran" not in "".join(screen.emulator.lines) and model.heard() == ["Go."]


def test_a_whole_line_that_was_typed_ahead_is_a_steer_and_no_answer(chat, model, unlisted):
    model.will(Say(calls=(*shell_call("sleep 1").calls, *shell_call("gadget").calls)), "Done.")
    (screen := chat()).enter("Go.")
    screen.shows("sleep 1")
    screen.press("once\r")
    assert "gadget ran" not in screen.idle() and model.heard() == ["Go.", "once"]


def test_thinking_a_command_and_a_dead_connection_look_different(chat, model, columns):
    model.will(shell_call("echo first; echo 3 passed; sleep 600", yieldTimeMs=600_000), model.held(""), "Stopped.")
    (screen := chat()).enter("Test.")
    screen.shows(r"\[0:0\d\] running for \d s: 3 passed$")
    screen.press("never mind\r")
    screen.shows(r"you: never mind")
    screen.press("\x03")
    screen.shows(r"first 3 passed .*Interrupted\. /retry goes on\..* > never mind$")
    screen.press("\r")
    screen.shows(r"\[0:0\d\] thinking$")
    screen.shows(r"\[0:0\d\] nothing from the model for \d s$")
    assert "3 passed" in model.heard("result")[0] and model.heard() == ["Test.", "never mind"]
    screen.press("\x03")
    assert "Stopped." in screen.say("/retry") and model.heard()[-1].endswith("where you stopped:\nnever mind")


def test_a_server_that_is_down_is_noticed_at_once_and_waited_for(chat, model, columns):
    model.will("Back again.")
    with socket.socket() as port, ExitStack() as stack:
        port.bind(("127.0.0.1", 0))
        screen = chat("--base-url", f"http://127.0.0.1:{port.getsockname()[1]}", "--model", "m")
        assert "that the server runs" in screen.idle()
        screen.enter("Hello?")
        screen.shows(r"\[0:01\] no connection, trying again$")
        port.listen()
        connection = stack.enter_context(port.accept()[0])
        ModelHandler(connection, None, model)
        port.close()
        connection.close()
        assert screen.idle().count("Trying again") == 1 and "Back again." in screen.text()


def test_an_edit_is_shown_as_its_lines_and_a_command_as_its_files(chat, model, ws, columns):
    write_tree(ws, {**BUGGY, "old": "1\n"})
    edit = use("edit", path="calc.py", oldText="a - b", newText="a + b")
    patch = use("apply_patch", patch="*** Begin Patch\n*** Add File: a\n+1\n*** Add File: b\n+2\n*** End Patch\n")
    model.will(edit, patch, use("exec_command", cmd="mv old new"), "Done.")
    (screen := chat()).say("Go.")
    assert screen.lines()[1:13] == [
        *("* edit calc.py", "-    return a - b", "+    return a + b"),
        *("* apply_patch", "a", "+1", "b", "+2"),
        *("* exec_command mv old new", "  add    new", "  delete old", "Done."),
    ]


def test_at_the_step_limit_it_asks_and_the_turn_stays_one(chat, model, ws, columns):
    model.will(write_call("a"), write_call("b"))
    (screen := chat("--max-steps", 1)).enter("Go.")
    screen.shows(r"taken 1 step\. Go on\? yes / no >$")
    screen.press("y\r")
    screen.shows(r"taken 2 steps\. Go on\? yes / no >$")
    screen.press("n\r")
    assert "Changed a, b." in screen.idle()
    screen.say("/undo")
    assert not read_tree(ws)


def test_a_command_of_the_users_is_shown_recorded_and_told(chat, model, ws, columns):
    write_tree(ws, {".env": "PAY_KEY=sk-made-up-1234567890\n"})
    model.will("Seen.")
    shown = (screen := chat()).say("!cat .env; echo 1 > made; exit 3")
    assert "=sk-made-up-1234567890 It exited with 3. Added: made" in shown and not model.requests
    screen.enter("!echo begun; sleep 600")
    screen.shows("600 begun")
    screen.press("\x03")
    assert "It was interrupted." in screen.idle()
    key = re.search(r"(\w{6}) \ds user 1 cat", screen.say("/history"))[1]
    assert "+1" in screen.say(f"/history {key}") and "Restored made (removed)" in screen.say(f"/undo {key}")
    screen.say("Look.")
    assert "It exited with 3.\nPAY_KEY=[secret:PAY_KEY]" in model.heard()[0] and "begun" in model.heard()[0]


def test_long_or_blocked_output_of_the_users_commands_does_not_block_the_chat(ws, model):
    model.will(Say("No.", end="refusal"), "Hello.")
    done = cli("chat", "--context", 4096, stdin="!seq 9000\n" * 4 + "Look.\nHi.\n")
    assert "9000" in model.heard(request=0)[0] and len(model.heard(request=0)[0]) < 2500
    assert model.heard() == ["Hi."] and "Hello." in done.stdout


# === Chat ===


def test_undo_takes_a_number_of_turns_and_no_command_goes_to_the_model(chat, model, ws, columns):
    screen = chat()
    for name in "abc":
        model.will(write_call(name), "Done.")
        screen.say(f"Make {name}.")
    screen.say("/undo 2")
    assert list(read_tree(ws)) == ["a"]
    screen.say("/redo")
    assert sorted(read_tree(ws)) == ["a", "b"]
    assert "no command /frobnicate" in screen.say("/frobnicate now") and "not found" in screen.say("/undo zzzz")
    listed = screen.say("/help")
    assert all(f"/{name} " in listed for name in "model mode new status history undo retry diff quit".split())
    assert len(model.requests) == 6 and not [row for row in screen.emulator.overflowed if row >= screen.start]
    model.will("Told.")
    screen.say("/tmp is full")
    assert re.findall(r"user (\w+) .* (\w)\b", model.heard()[-1]) == [("undid", "c"), ("undid", "b"), ("redid", "b")]


def test_another_model_or_mode_gets_the_whole_plan_and_a_new_chat_none_of_it(chat, model, ws, columns):
    plan = "\n".join(f"{number}. Do the step that has the number {number}, and check it." for number in range(1, 41))
    model.names, model.checks_seals = ["first", "second"], False
    model.will(plan, "Yes.", "Yes.", "Yes.", "Hello.")
    screen = chat("--model", "first", "--context", 50_000)
    assert re.search(r"first, workspace_write, sandbox: \w+", screen.idle())
    screen.say("Plan.")
    assert "lists: first, second" in screen.say("/model")
    assert re.search(r"Window: about [\d,]+ of 50,000 tokens \(\d%\)", screen.say("/status"))
    for command, shown in ("/model second", "second, workspace_write"), ("/mode read_only", "second, read_only"):
        assert shown in screen.say(command)
        screen.say("Still there?")
        assert model.requests[-1]["model"] == "second" and plan in model.heard()[0]
    assert "not change files" in model.heard("system")[0] and "Error" in screen.say("/mode full_access")
    screen.enter("/quit")
    assert screen.process.wait(20) == 0
    (screen := chat("--continue")).say("And now?")
    assert model.requests[-1]["model"] == "second" and "not change files" in model.heard("system")[0]
    screen.say("/new")
    screen.say("Hi.")
    assert model.heard() == ["Hi."]


def test_the_model_is_told_where_it_is_and_as_much_more_as_its_window_allows(ws, model):
    make_repo(ws, BUGGY)
    write_tree(ws, {"calc.py": "changed\n"})
    model.will(*["Hello."] * 3)
    cli("chat", "Hi.")
    facts = sys.platform, time.strftime("%Y-%m-%d"), "on main; uncommitted: M calc.py", "sandbox", "Do not commit"
    assert [fact for fact in facts if fact not in model.heard("system")[0]] == []
    cli("chat", "--context", 4096, "Hi.")
    assert "Do not commit" not in model.heard("system")[0] and len(json.dumps(model.requests[-1])) < 4096 * 3 // 2
    cli("chat", "--sandbox", "off", "--mode", "read_only", "Hi.")
    assert "or run commands" in model.heard("system")[0] and "exec_command" not in json.dumps(model.requests[-1])


@pytest.mark.parametrize("flags", [(), ("--access", "read_only"), ("--history-size", 0)])
def test_odd_commands_get_an_answer_and_the_chat_goes_on(ws, model, flags):
    model.will("Hello.")
    odd = "/", "!", "/undo 0", "/undo a b", "/redo", "/diff", "/mode yolo", "/history zzz", "/history", "/retry", "/new"
    done = cli("chat", *flags, stdin="\n".join([*odd, "/status", "Hi."]))
    assert (done.returncode, done.stderr, model.heard()[0][-3:]) == (0, "", "Hi.") and "Hello." in done.stdout


def test_a_server_that_was_down_at_the_start_still_names_the_model(chat, model):
    model.will("Hello.")
    model.RequestHandlerClass = type("Down", (ModelHandler,), {"do_GET": lambda _: None})
    assert "that the server runs" in (screen := chat()).idle()
    model.RequestHandlerClass = ModelHandler
    assert "Hello." in screen.say("Hi.") and model.requests[0]["model"] == "mock-model"


# === Hook ===


def hook(event, command, key="1", **more):
    """Send one of Claude Code's events about its shell, and give the answer."""
    facts = {"session_id": "s", "tool_name": "Bash", "tool_input": {"command": command}, "tool_use_id": key}
    done = cli("hook", "claude-code", stdin=json.dumps({"hook_event_name": event, **facts, **more}))
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def test_an_edit_is_only_its_file_and_a_save_during_the_question_is_the_users(ws):
    plant(ws, {"a": "1\n", "notes": "1\n"})
    edit = {"tool_name": "Edit", "tool_input": {"file_path": str(ws / "a")}}
    hook("PreToolUse", "", **edit)
    write_tree(ws, {"a": "2\n", "notes": "2\n"})
    hook("PostToolUse", "", **edit)
    hook("PreToolUse", "touch made", "2")
    write_tree(ws, {"notes": "3\n"})
    time.sleep(codex.HOOK_DELAY_SECS + 1)  # The user reads the client's question.
    write_tree(ws, {"made": ""})
    assert hook("PostToolUse", "touch made", "2", duration_ms=5) == {}
    assert [cli("undo").returncode for _ in range(3)] == [0, 0, 1]
    assert {name: data for name, (_, data) in read_tree(ws).items()} == {"a": b"1\n", "notes": b"3\n"}


def test_an_empty_git_folder_above_is_not_taken_for_the_project(ws):
    (ws.parent / ".git").mkdir()
    hook("PreToolUse", "touch a")
    write_tree(ws, {"a": ""})
    hook("PostToolUse", "touch a")
    assert cli("undo").returncode == 0 and read_tree(ws) == {}


@pytest.mark.parametrize(
    "words, given", [((), "{"), ((), "[]"), (("--state-dir", "/dev/null/x"), '{"hook_event_name": "Stop"}')]
)
def test_a_fault_of_the_hook_is_one_line_and_never_blocks_the_client(ws, words, given):
    done = cli("hook", "gemini", *words, stdin=given)
    assert done.returncode == 0 and "could not record" in json.loads(done.stdout)["systemMessage"]
    assert cli("hook", "gemini", "--from-a-later-version", stdin=given).returncode != 2


# === Client files ===


OTHERS_SETTINGS = {"mcpServers": {"other": {"command": "é"}}, "hooks": {"Stop": [{"hooks": [{"command": "say"}]}]}}
OTHERS_TOML = '# Mine.\nmodel = "é"\n\n[mcp_servers.other]\ncommand = "x"\n\n# Last.\n[features]\na = true\n'
SAVED_FORMS = {
    "plain": str.encode,
    "CRLF and a mark": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "no last line end": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
@pytest.mark.parametrize("client", ["claude-code", "codex", "gemini"])
def test_setup_keeps_what_is_there_changes_nothing_twice_and_can_be_removed(ws, warm_cache, client, form):
    names = {codex.CLIENT_FILES[client], codex.CLIENT_HOOKS[client].file}
    texts = {
        name: OTHERS_TOML if ".toml" in name else json.dumps(OTHERS_SETTINGS, indent="\t") + "\n" for name in names
    }
    before = plant(ws, {name: SAVED_FORMS[form](text) for name, text in texts.items()})
    assert cli("setup", client).returncode == 0
    after = read_tree(ws)
    for name in names:
        text = after[name][1].decode("utf-8-sig").replace("\r\n", "\n")
        if ".toml" in name:
            assert text.startswith(OTHERS_TOML) and "[mcp_servers.codex_py]" in text
        else:
            assert codex.without_ours(json.loads(text)) == OTHERS_SETTINGS != json.loads(text)
    assert "set up already" in cli("setup", client).stdout and read_tree(ws) == after
    assert f"{client}: its hooks have never fired" in cli("doctor").stdout
    assert cli("setup", client, "--remove").returncode == 0 and read_tree(ws) == before


@pytest.mark.parametrize("content", [b'{// Mine.\n"a": 1}', b'{"a": 1, "a": 2}', b"[]", '{"a": 1}'.encode("utf-16")])
def test_setup_leaves_a_file_that_it_cannot_keep_whole_and_prints_what_to_paste(ws, warm_cache, content):
    before = plant(ws, {".gemini/settings.json": content})
    done = cli("setup", "gemini")
    assert (done.returncode, read_tree(ws)) == (1, before) and "was left alone, since" in done.stderr
    assert "BeforeTool" in done.stdout and "serve-mcp" in done.stdout


def test_setup_in_a_new_project_can_be_undone_or_removed(ws):
    for way_back in ["undo"], ["setup", "claude-code", "--remove"]:
        cli("setup", "claude-code")
        assert (ws / ".mcp.json").exists() and cli(*way_back).returncode == 0 and read_tree(ws) == {}


# === Cached start ===


def printed_start(*flags, program=QUICK, **options):
    """The words that start the server, and the warnings."""
    done = cli("mcp-config", "cursor", *flags, program=program, **options)
    return split_start(server_entry(done.stdout))[0], done.stderr


def cached_code(home):
    (path,) = (home / ".local/state/codex-py/bytecode").rglob("codex.*.pyc")
    return path


def test_the_cached_start_follows_the_file_and_outlives_its_cache(ws, home, serve):
    script, state = Path(shutil.copy(SOURCE, home)), home / ".local/state/codex-py"
    make_repo(ws, {**BUGGY_PROJECT, **dict.fromkeys(("codex.py", "os.py", "json.py"), "raise SystemExit('planted')")})
    start, _ = printed_start(program=[*PROGRAM[:-1], script])
    made = (cache := cached_code(home)).stat().st_ino
    do_the_main_job(serve(program=start), ws)
    assert cache.stat().st_ino == made and stat.S_IMODE(state.stat().st_mode) == 0o700

    def version():
        return cli("--version", program=start).stdout.split()[-1]

    script.write_bytes(script.read_bytes().replace(f'__ = "{codex.__version__}"'.encode(), b'__ = "9.9.9"'))
    assert version() == "9.9.9"
    os.truncate(cache, cache.stat().st_size // 2)  # Python does not notice this, but mcp-config mends it.
    assert printed_start(program=[*PROGRAM[:-1], script])[0] == start and version() == "9.9.9"
    shutil.rmtree(state)
    assert version() == "9.9.9"
    do_the_main_job(serve(program=start), ws)
    assert [path.name for path in state.iterdir() if path.stat().st_mode & 0o077] == ["bytecode"]  # Python made it.


def test_the_plain_script_hands_over_to_the_cached_start_and_loses_no_input(ws, home, serve):
    need(os.path.isdir("/proc/self"), "/proc")
    server = serve(program=PROGRAM)
    assert server.request("tools/list")["result"]["tools"] and cached_code(home)
    assert codex.CACHED_START in Path(f"/proc/{server.process.pid}/cmdline").read_text()


@pytest.mark.parametrize("level", ["namespace", "landlock"])
def test_neither_a_tool_nor_a_confined_command_can_plant_what_the_cached_start_runs(ws, home, confined, serve, level):
    confined(level)
    (ws / "tools").mkdir()
    start, warnings = printed_start(program=[*PROGRAM[:-1], shutil.copy(SOURCE, ws / "tools")])
    cache, script = str(cached_code(home)), start[-1]
    before = {path: Path(path).read_bytes() for path in (cache, script)}
    server = serve("--sandbox", "landlock" if level == "landlock" else "auto", program=start)
    for path in before:
        assert server.call("write", path=path, content="planted")["isError"]
        ran = server.call("exec_command", cmd=shlex.join(["python3", "-c", f"open({path!r}, 'a').write('#')"]))
        is_reported = path == script and START_GAP in ran["structuredContent"]["sandbox"]["not_enforced"]
        assert is_reported == (path == script and level == "landlock") == (Path(path).read_bytes() != before[path])
    assert f"{script} is in the project" in warnings


def test_the_script_is_printed_where_no_cache_can_be_trusted_or_made(ws, home, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    shared.chmod(0o1777)
    (home / "file").touch()
    for flags, cause in [
        (["--state-dir", ws / "state"], "commands may write"),
        (["--writable", home], "commands may write"),
        (["--state-dir", shared / "state"], "other users may write"),
        (["--state-dir", home / "file/state"], "cannot be written"),
    ]:
        start, warnings = printed_start(*flags)
        assert (start, cause in warnings) == (PROGRAM, True), warnings


def test_a_python_in_the_project_is_not_the_one_that_is_printed(ws):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", ws / ".venv"], check=True)
    start, _ = printed_start(program=[ws / ".venv/bin/python", *QUICK[1:]])
    assert not Path(start[0]).is_relative_to(ws) and cli("--version", program=start).stdout.startswith("codex.py")


# === Client set-up ===


def test_a_configuration_goes_in_the_project_and_names_variables_without_their_values(ws, home):
    secrets = {"CODEX_API_KEY": "sk-hush", "MY_TOKEN": "hush", "STRANGER_SECRET": "hush", "MY_SDK": "/hush"}
    env = {**secrets, "XDG_STATE_HOME": str(home / "state")}
    printed = {}
    for client in "claude-code", "codex", "cursor", "gemini", "vscode":
        done = cli("mcp-config", client, "--keep-env", "MY_TOKEN", env=env)
        printed[re.search(r"Put this in (\S+) in this project", done.stderr)[1]] = done.stdout
        assert "hush" not in done.stdout and "STRANGER_SECRET" not in done.stdout
        assert f"--state-dir {home}/state/codex-py" in " ".join(server_entry(done.stdout)["args"])
    assert list(printed) == PROJECT_FILES
    for name in "CODEX_API_KEY", "MY_TOKEN", "MY_SDK", "JAVA_HOME", "LD_PRELOAD":
        assert f'"{name}"' in printed[".codex/config.toml"].partition("env_vars = [")[2]
    assert "\nrequired = true\n" in printed[".codex/config.toml"]
    assert server_entry(printed[".gemini/settings.json"])["env"]["MY_TOKEN"] == "$MY_TOKEN"


# What the host does with a plugin, by its source: it takes only a .pkg, copies it, and runs the copy itself.
MASIX_HOST = """#!/bin/sh
case "$2 $3" in
"install-file --file") case "$4" in *.pkg) cp "$4" "$HOME/plugin" && chmod 755 "$HOME/plugin" ;; *) exit 1 ;; esac ;;
"enable codex-tools") test -x "$HOME/plugin" ;;
*) exit 2 ;;
esac
"""


def test_the_masix_recipe_installs_a_plugin_that_serves_and_turns_mcp_on(ws, home, serve):
    write_tree(home, {"bin/masix": MASIX_HOST})
    (home / "bin/masix").chmod(0o755)
    printed = cli("mcp-config", "masix").stdout
    recipe = "\n".join(re.findall(r"(?m)^#   (.*)", printed))
    env = {"PATH": f"{home}/bin:{os.environ['PATH']}", "TMPDIR": str(home)}
    assert cli(recipe, program=["sh", "-ec"], env=env).returncode == 0 and "\n[mcp]\nenabled = true\n" in printed
    server = serve(program=[home / "plugin"], env=server_entry(printed)["env"], cwd="/")
    assert json_of(server.call("codex_status"))["policy"]["roots"] == [str(ws)]


CLIENT_KEY = "sk-made-up-for-codex-py"


class GeminiHandler(ModelHandler):
    """The scripted model on Google's API, which only Gemini CLI speaks."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        step = self.server.script.popleft()
        step = step(body) if callable(step) else step
        say = Say(step) if isinstance(step, str) else step
        parts = [{"functionCall": {"name": name, "args": args}} for name, args in say.calls] or [{"text": say.text}]
        candidate = {"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}
        self.reply(200, sse({"candidates": [candidate], "usageMetadata": {"totalTokenCount": 110}}))


def as_claude_code(model, home, ws):
    write_tree(ws, {".claude/settings.local.json": '{"enabledMcpjsonServers": ["codex-py"]}'})
    trusted = {"hasTrustDialogAccepted": True}
    write_tree(home, {".claude.json": json.dumps({"hasCompletedOnboarding": True, "projects": {str(ws): trusted}})})
    binary = next(peer("claude-code").glob("node_modules/@anthropic-ai/claude-code-linux-*/claude"))
    env = {"ANTHROPIC_BASE_URL": model.url.removesuffix("/v1"), "ANTHROPIC_API_KEY": MODEL_KEY}
    env |= dict.fromkeys(("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER"), "1")
    return [binary, "--allowedTools", "mcp__codex-py", "-p"], env, "mcp__codex-py__"


def as_gemini(model, home, ws):
    model.RequestHandlerClass = GeminiHandler
    settings = {"security": {"auth": {"selectedType": "gemini-api-key"}}, "telemetry": {"enabled": False}}
    settings |= {"privacy": {"usageStatisticsEnabled": False}, "general": {"enableAutoUpdate": False}}
    trusted = {str(ws): "TRUST_FOLDER"}
    write_tree(home / ".gemini", {"settings.json": json.dumps(settings), "trustedFolders.json": json.dumps(trusted)})
    program = [peer("node/bin/node"), peer("gemini/node_modules/.bin/gemini")]
    env = {"GOOGLE_GEMINI_BASE_URL": model.url.removesuffix("/v1"), "GEMINI_API_KEY": MODEL_KEY}
    return [*program, "--model", "gemini-2.5-flash", "--yolo", "-p"], env, "mcp_codex-py_"


def in_namespace(say, calls, seal):
    """Codex keeps each server's tools in a namespace, which a call names."""
    events = responses_stream(say, calls, seal)
    for item in (event["item"] for event in events if "call_id" in event.get("item", ())):
        item["namespace"] = "mcp__codex_py"
    return events


def as_codex(model, home, ws):
    trusted = f'[projects.{json.dumps(str(ws))}]\ntrust_level = "trusted"\n'
    write_tree(home, {".codex/config.toml": CODEX_CONFIG.replace("URL", model.url) + trusted})
    binary = next(peer("codex-new").glob("node_modules/@openai/codex-*/vendor/*/bin/codex"))
    return [binary, "exec"], {}, ""


def last_result(body):
    """What a client told its model of the last call, whatever the API."""
    if "contents" in body:
        parts = (part for item in body["contents"] for part in item["parts"])
        return json.dumps([part for part in parts if "functionResponse" in part][-1])
    return json.dumps([text for _, kind, _, text in request_acts(body) if kind == "result"][-1])


# Each prepares what a user does once, and gives the command, its variables, and the prefix of our tools' names.
REAL_CLIENTS = {"claude-code": as_claude_code, "codex": as_codex, "gemini": as_gemini}


@pytest.mark.parametrize("client", REAL_CLIENTS)
def test_a_real_client_reads_edits_runs_and_undoes_through_the_printed_configuration(
    ws, home, model, client, monkeypatch, request
):
    alone = [name for _, name in socket.if_nameindex()] == ["lo"]
    need(alone, "a network namespace with loopback alone, since clients call home: run .ci/test as root")
    model.checks_seals = False
    monkeypatch.setitem(MODEL_STREAMS, "responses", in_namespace)
    program, own_env, prefix = REAL_CLIENTS[client](model, home, ws)
    request.addfinalizer((agents_model := ModelServer()).close)
    agents_model.will("Nothing is left to do.")
    (home / "tmp").mkdir()
    env = {"HOME": str(home), "PATH": os.environ["PATH"], "TMPDIR": str(home / "tmp")}
    env |= {"CODEX_BASE_URL": agents_model.url, "CODEX_MODEL": "mock-model"}
    env |= {"CODEX_API_KEY": CLIENT_KEY, "MY_SDK_ROOT": "/my/sdk", "MY_TOKEN": "kept-by-name"}
    make_repo(ws, BUGGY_PROJECT)
    argv = [*PROGRAM, "mcp-config", client, "--keep-env", "MY_TOKEN,UNSET_TOKEN", "--tools", "masix,workspace"]
    printed = subprocess.run(argv, env=env, capture_output=True, text=True, check=True)
    file = re.search(r"Put this in (\S+) in this project", printed.stderr)[1]
    write_tree(ws, {file: printed.stdout})
    assert not re.search(f"{CLIENT_KEY}|kept-by-name|/my/sdk", printed.stdout)
    before = read_tree(ws)

    def edit(path, old, new):
        return "edit", {"path": path, "edits": [{"oldText": old, "newText": new}]}

    steps = [
        ("read", {"path": "calc.py"}, "return a - b"),
        (*edit("calc.py", "a - b", "a + b"), "Edited calc.py"),
        (
            "exec_command",
            {"cmd": "python3 -B check.py && echo $JAVA_HOME:$MY_SDK_ROOT:$MY_TOKEN:$UNSET_TOKEN."},
            "passed",
        ),
        (*edit(file, '"serve-mcp"', '"serve-mcp", "--access", "full_access"'), "what a client runs"),
        ("codex_run", {"repo_path": str(ws), "instructions": "Check it."}, "Nothing is left to do."),
        ("undo", {}, "calc.py"),
    ]
    model.will(*(use(prefix + tool, **arguments) for tool, arguments, _ in steps), "All done.")
    env |= {**own_env, "JAVA_HOME": "/my/jdk"}  # It was not set when the configuration was printed.
    done = subprocess.run([*program, "Fix add."], env=env, input="", capture_output=True, text=True, timeout=240)
    assert (done.returncode, done.stdout.strip()) == (0, "All done."), done.stderr
    results = [last_result(body) for body in model.requests[1:]]
    assert [(sign in result) for (*_, sign), result in zip(steps, results)] == [True] * len(steps), results
    assert "/my/jdk:/my/sdk:[secret:MY_TOKEN]:." in results[2] and "client was started" not in "".join(results)
    assert agents_model.seen[-1][1]["Authorization"] == f"Bearer {CLIENT_KEY}"
    assert read_tree(ws) == before


def test_setup_shell_puts_a_command_on_path_and_takes_it_off(ws, home):
    env = {"PATH": f"{home}/.local/bin{os.pathsep}{os.environ['PATH']}"}
    cli("setup", "shell", env=env)
    assert cli("--version", program=["codex-py"], env=env).stdout.startswith("codex.py ")
    assert cli("setup", "shell", "--remove", env=env).returncode == 0 and not os.listdir(home / ".local/bin")


def test_a_configuration_of_the_last_release_still_starts_this_server(ws, home, serve):
    make_repo(ws, BUGGY_PROJECT)
    script = shutil.copy(peer("released-0.2/codex.py"), home)
    start, flags = split_start(server_entry(cli("mcp-config", "cursor", program=[*PROGRAM[:-1], script]).stdout))
    shutil.copy(SOURCE, script)
    server = serve(*flags, program=start)
    do_the_main_job(server, ws)
    assert json_of(server.call("codex_status"))["module_version"] == codex.__version__


OWN_SHELLS = {
    "claude-code": ("Bash", "command"),
    "codex": ("exec_command", "cmd"),
    "gemini": ("run_shell_command", "command"),
}
CODEX_WITHOUT_TMP = "sandbox_workspace_write.exclude_slash_tmp=true"  # Or a kill would leave its mount points there.
NEW_FILE_PATCH = "apply_patch <<'E'\n*** Begin Patch\n*** Add File: new.py\n+x\n*** End Patch\nE\n"


@pytest.fixture
def set_up_client(ws, home, model):
    """Runs `setup` for a real client, and gives subprocess's arguments to start it with its own tools allowed."""

    def set_up(client):
        alone = [name for _, name in socket.if_nameindex()] == ["lo"]
        need(alone, "a network namespace with loopback alone, since clients call home: run .ci/test as root")
        model.checks_seals = False
        program, own_env, _ = REAL_CLIENTS[client](model, home, ws)
        (home / "tmp").mkdir()
        env = {"HOME": str(home), "PATH": os.environ["PATH"], "TMPDIR": str(home / "tmp"), "CODEX_BASE_URL": NOWHERE}
        subprocess.run([*QUICK, "setup", client], env=env, capture_output=True, check=True)
        allowed = {
            "claude-code": ["--allowedTools", "Bash,Write,mcp__codex-py"],
            "codex": ["--dangerously-bypass-hook-trust", "-s", "workspace-write", "-c", CODEX_WITHOUT_TMP],
        }
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return {"args": [*program, "Go.", *allowed.get(client, ())], "env": env | own_env, **streams}

    return set_up


def own_shell(client, *commands):
    tool, name = OWN_SHELLS[client]
    return Say(calls=tuple((tool, {name: command}) for command in commands))


def listed_steps():
    rows = json.loads(cli("history", "--json").stdout)
    return [(row["kind"], row["label"], row["files"]) for row in reversed(rows) if row["file_count"]]


@pytest.mark.parametrize("client", REAL_CLIENTS)
def test_what_a_real_client_wrecks_with_its_own_tools_is_undone_call_by_call(ws, model, set_up_client, client):
    make_repo(ws, {**BUGGY_PROJECT, ".gitignore": ".env\n", "sub/a": "a\n"})
    write_tree(ws, {".env": "A=1\n", "notes.txt": "1\n"})
    start = set_up_client(client)
    trees = [read_tree(ws)]

    def then(step):
        def reply(_):
            write_tree(ws, {"notes.txt": "mine\n"} if len(trees) == 1 else {})
            trees.append(read_tree(ws))
            return step

        return reply

    editor = {"claude-code": "Write", "gemini": "write_file"}.get(client)
    edit = use(editor, file_path=str(ws / "new.py"), content="x\n") if editor else own_shell(client, NEW_FILE_PATCH)
    wreck, failing, pair = (
        "rm .env; echo oops > calc.py",
        "cd sub; echo 1 > half; exit 3",
        ("sleep 1; touch one", "touch two"),
    )
    model.will(
        own_shell(client, wreck), *map(then, (own_shell(client, failing), edit, own_shell(client, *pair))), "Done."
    )
    done = subprocess.run(**start, timeout=240)
    assert done.returncode == 0 and not model.script, done.stdout
    assert "deleted what git cannot give back: .env" in json.dumps(model.requests[1])
    steps = listed_steps()[1:]
    assert steps[:3] == [
        ("command", wreck, [".env", "calc.py"]),
        ("outside", "changes from outside", ["notes.txt"]),
        ("command", failing, ["sub/half"]),
    ]
    assert steps[3][2] == ["new.py"] and "new.py" in steps[3][1]
    assert all(f" {command}" in cli("history").stdout for command in pair)
    assert f"{client}: its hooks last fired" in cli("doctor").stdout
    while {"one", "two"} & read_tree(ws).keys():
        assert cli("undo").returncode == 0
    for tree in trees[-1:0:-1]:
        assert read_tree(ws) == tree and cli("undo").returncode == 0
    assert read_tree(ws) == {**trees[0], "notes.txt": trees[1]["notes.txt"]}


@pytest.mark.parametrize("client", REAL_CLIENTS)
def test_a_real_client_that_denies_a_call_and_is_killed_in_another_leaves_a_way_back(ws, model, set_up_client, client):
    make_repo(ws, BUGGY_PROJECT)
    hooks = codex.CLIENT_HOOKS[client]
    denial = {"hooks": [{"type": "command", "command": "! grep -q forbidden || { echo No. >&2; exit 2; }"}]}
    start = set_up_client(client)
    settings = json.loads((ws / hooks.file).read_text())
    settings["hooks"][hooks.before].append(denial)
    write_tree(ws, {hooks.file: json.dumps(settings)})
    before = read_tree(ws)

    def after_a_save(_):
        write_tree(ws, {"notes.txt": "mine\n"})
        return own_shell(client, "rm calc.py; sleep 600")

    model.will(own_shell(client, "touch forbidden"), after_a_save)
    with subprocess.Popen(**start, start_new_session=True) as process:
        try:
            until(lambda: not (ws / "calc.py").exists(), 120)
        finally:
            for pid in process.pid, *codex.descendants(codex.process_table(), process.pid):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
    (row,) = (row for row in json.loads(cli("history", "--json").stdout) if "calc.py" in row["files"])
    assert (row["label"], row["files"]) == ("rm calc.py; sleep 600", ["calc.py"])
    assert cli("undo", row["id"]).returncode == 0
    assert read_tree(ws) == {**before, "notes.txt": read_tree(ws)["notes.txt"]}


@pytest.mark.parametrize("client", ["claude-code", "codex"])
def test_a_real_client_passes_full_pages_to_its_model_uncut(ws, model, set_up_client, client, monkeypatch):
    monkeypatch.setitem(MODEL_STREAMS, "responses", in_namespace)
    bodies = {
        "chinese.txt": "这是一行用来测试的中文文字，它有一定的长度。" * 2,
        "tabs.json": '\t\t\t\t"key": "va\\"lue",',
    }
    make_repo(ws, {name: "".join(f"{body}L{n}\n" for n in range(1, 5000)) for name, body in bodies.items()})
    calls = [("read", {"path": name}) for name in bodies]
    calls += [("exec_command", {"cmd": f"cat {name}; exit 3", "maxOutputTokens": 100_000}) for name in bodies]
    model.will(*(use("mcp__codex-py__" * (client != "codex") + tool, **given) for tool, given in calls), "Done.")
    done = subprocess.run(**set_up_client(client), timeout=240)
    assert done.returncode == 0, done.stdout
    for (tool, _), body in zip(calls, model.requests[1:]):
        numbers = list(map(int, re.findall(r"L(\d+)\\", result := last_result(body))))
        gaps = sum(b != a + 1 for a, b in zip(numbers, numbers[1:]))
        if tool == "read":
            assert (numbers[0], gaps) == (1, 0) and f"offset={numbers[-1] + 1} " in result and numbers[-1] > 200
        else:  # The one gap is ours.
            assert (numbers[0], numbers[-1], gaps, result.count("truncated (")) == (1, 4999, 1, 1)
            assert "exited with code 3" in result and "tokens truncated" not in result and len(numbers) > 200


# === Command line ===


def test_a_patch_is_applied_tested_and_undone(ws, serve):
    make_repo(ws, {"calc.py": "def add(a, b):\n    return a - b\n"})
    before, server = read_tree(ws), serve(program=PROGRAM)
    patch = "--- a/calc.py\n+++ b/calc.py\n@@\n-    return a - b\n+    return a + b\n"
    backup_id = server.call("apply_patch", patch=patch)["structuredContent"]["backupId"]
    ran = server.call("exec_command", cmd="python3 -Bc 'import calc; print(calc.add(2, 3))' | cat")
    assert ran["content"][0]["text"].startswith("5\n")
    assert not server.call("codex_rollback_patch", backup_id=backup_id, repo_path=str(ws))["isError"]
    assert read_tree(ws) == before


def test_help_names_every_verb_and_lists_the_settings_once():
    assert cli("--version").stdout == f"codex.py {codex.__version__}\n"
    overview, settings = cli("--help").stdout, cli("help", "settings").stdout
    assert all(setting.flag in settings and setting.variable in settings for setting in codex.SETTINGS)
    for name, verb in codex.VERBS.items():
        done = cli(name, "--help", env={"COLUMNS": "45"})
        assert f"\n  {name} " in overview and (done.returncode, done.stderr) == (0, "")
        assert all(option.split()[-1] in done.stdout for option in verb.arguments) and "--state-dir" not in done.stdout


@pytest.mark.parametrize(
    "words, status, cause",
    [
        ("", 2, "usage:"),
        ("aply", 2, "there is no verb 'aply'"),
        ("apply --chekc", 2, "--chekc"),
        ("doctor --access all", 2, "--access must be read_only or"),
        ("exec", 2, "give the command after --"),
        ("exec --timeout nan -- true", 2, "--timeout"),
        ("mcp-config emacs", 2, "claude-code"),
        ("mcp-config cursor --http 8000", 1, "http"),
        ("apply missing.diff", 1, "No such file or directory: missing.diff"),
        ("apply -C missing", 1, "'missing' is not an existing folder"),
        ("apply", 1, "Error: "),
        ("rollback", 1, "Error: "),
        ("call nothing", 1, "Unknown tool: nothing"),
        ("call ls {", 1, "Invalid JSON"),
        ("call ls []", 1, "expected an object"),
        ("call read", 1, "missing field `path`"),
        ("exec -- dd if=file", 126, "is in denylist"),
        ("exec --timeout 0.2 -- sleep 600", 124, "timed out after 0.2 s"),
    ],
)
def test_a_failure_has_its_status_and_is_explained_on_stderr(ws, words, status, cause):
    done = cli(*words.split())
    assert (done.returncode, done.stdout) == (status, "") and cause in done.stderr


def test_a_patch_is_checked_applied_listed_and_rolled_back_at_the_terminal(ws, home):
    write_tree(ws, BUGGY_PROJECT)
    (home / "fix.diff").write_bytes(BUG_FIX.encode("utf-16"))  # As PowerShell saves it.
    before = read_tree(ws)
    assert cli("apply", "--check", stdin=BUG_FIX).stdout.endswith(BUG_FIX) and read_tree(ws) == before
    backup_id = re.fullmatch(r"update calc.py\nBackup: (\S+)\n", cli("-C", ws, "apply", "fix.diff", cwd=home).stdout)[1]
    assert re.fullmatch(rf"{backup_id}  [-\d]+ [:\d]+  edit    apply: calc.py\n", cli("backups").stdout)
    assert [backup["id"] for backup in json.loads(cli("backups", "--json").stdout)] == [backup_id]
    (ws / "calc.py").write_text("later work\n")
    done = cli("rollback", "--json")
    assert (done.returncode, json.loads(done.stdout)["success"]) == (1, False) and "calc.py" in done.stderr
    assert "\nRestored: calc.py\n" in cli("rollback", backup_id, "--force").stdout and read_tree(ws) == before


def test_read_only_access_holds_at_the_terminal_too(ws):
    write_tree(ws, BUGGY_PROJECT)
    cli("call", "write", '{"path": "new", "content": ""}')
    before = read_tree(ws)
    for verb in "apply", "rollback":
        done = cli("--access", "read_only", verb, stdin=BUG_FIX)
        assert (done.returncode, read_tree(ws)) == (1, before) and "read_only" in done.stderr


@pytest.mark.parametrize(
    "command, status, output",
    [
        (["cat"], 0, "typed\n"),
        (["echo", "--json", "a  b", "$HOME"], 0, "--json a  b $HOME\n"),
        (["cat | tr a-z A-Z && false"], 1, "TYPED\n"),
        (["python3", "-c", "raise SystemExit(42)"], 42, ""),
        (["python3", "-c", "import os; os.kill(os.getpid(), 15)"], 143, ""),
    ],
)
def test_exec_passes_on_input_output_and_status(ws, command, status, output):
    done = cli("exec", "--", *command, stdin="typed\n")
    assert (done.returncode, done.stdout) == (status, output)


def test_ctrl_c_ends_exec_and_its_command(ws):
    with subprocess.Popen(
        [*QUICK, "exec", "--", LINGER["command"], *LINGER["args"]], stdin=subprocess.DEVNULL
    ) as process:
        runs = lingering(ws)
        process.send_signal(signal.SIGINT)
        assert (process.wait(20), runs()) == (130, False)


@pytest.mark.parametrize("words", ["serve-mcp", "serve-mcp --http 0", "exec -- sleep 600"])
def test_a_signal_that_another_thread_takes_still_ends_the_program(ws, words):
    # The kernel may pick any thread. The pause lets the main one settle into its wait.
    thread = "threading.Timer(1, lambda: signal.pthread_kill(threading.get_ident(), 15)).start()"
    script = f"{IMPORT}; import signal, threading; {thread}; sys.exit(codex.main())"
    with subprocess.Popen([*QUICK[:-1], script, *words.split()], stdin=subprocess.PIPE) as process:
        try:
            assert process.wait(20) == (130 if "exec" in words else 0)
        finally:
            process.terminate()


def test_a_closed_pipe_is_no_traceback(ws):
    with subprocess.Popen([*QUICK, "call", "ls", "-"], stdin=-1, stdout=-1, stderr=-1) as process:
        process.stdout.close()
        process.stdin.write(b"{}")
        process.stdin.close()
        assert (process.stderr.read(), process.wait(20)) == (b"", 1)


def test_call_reaches_any_tool_and_prints_its_text_or_its_result(ws):
    assert cli("call", "bash", "-", stdin='{"command": "echo hi"}').stdout.startswith("hi\n")
    result = json.loads(cli("call", "exec_command", '{"cmd": "false"}', "--json").stdout)
    assert (result["isError"], result["structuredContent"]["exitCode"]) == (False, 1)


def test_the_manifest_is_masix_s():
    versions = {"version": codex.__version__, "tools": MASIX_NAMES}
    powers = {"capabilities": ["http_client", "file_read", "file_write", "command_exec", "patch_apply"]}
    rest = {"requires_admin": True, "backend_version": codex.__version__}
    begins_with_fields(
        cli("manifest").stdout.rstrip(), id="codex-tools", name="MasiX Codex Tools", **versions, **powers, **rest
    )


def test_doctor_says_what_is_missing_and_fails_only_for_what_is_needed(ws):
    done = cli("doctor", "--json", "--sandbox", "off", env={"PATH": str(ws), "CODEX_API_KEY": "sk-hush"})
    report = json.loads(done.stdout)
    assert [
        name for name in report if name != "python" and not report[name]["ok"]
    ] == "sandbox clients git codex".split()
    assert done.returncode == 0 and "Install it" in report["git"]["detail"] and "sk-hush" not in done.stdout
    (ws / "file").touch()
    done = cli("doctor", "--state-dir", "file/state")
    assert done.returncode == 1 and re.search("(?m)^--  state .*--state-dir", done.stdout)


@pytest.mark.parametrize("client", "claude-code claude-desktop codex cursor gemini vscode masix".split())
def test_a_printed_client_configuration_starts_that_server_from_anywhere(ws, warm_cache, serve, client):
    (root := ws / 'my "café"').mkdir()
    entry = server_entry(cli("mcp-config", client, "--network", "--tools", "masix", cwd=root).stdout)
    program, flags = split_start(entry)
    server = serve(*flags * (client != "masix"), program=program, env=entry.get("env"), cwd="/")
    policy = {"roots": [str(root)], "access": "workspace_write", "network": True}
    assert json_of(server.call("codex_status"))["policy"] == policy


def test_the_file_alone_does_the_main_job(ws, home, serve):
    make_repo(ws, BUGGY_PROJECT)
    (folder := home / "empty").mkdir()
    do_the_main_job(serve(program=[sys.executable, "-I", "-S", shutil.copy(SOURCE, folder)]), ws)
    assert os.listdir(folder) == ["codex.py"]


def test_modules_beside_the_file_or_in_the_workspace_are_never_imported(ws, serve):
    traps = {f"{name}.py": "raise SystemExit('imported')" for name in "json queue ctypes select signal hashlib".split()}
    make_repo(ws, {**BUGGY_PROJECT, **traps})
    do_the_main_job(serve(program=[sys.executable, "-S", shutil.copy(SOURCE, ws)]), ws)


@pytest.mark.parametrize(
    "load",
    [
        "from app.vendor import hands",
        "import importlib.util as u; s = u.spec_from_file_location('x', sys.path[-1] + '/app/vendor/hands.py'); "
        "s.loader.exec_module(hands := u.module_from_spec(s))",
    ],
    ids=["in a package", "by path"],
)
def test_the_file_works_vendored_under_another_name(ws, home, serve, box, load):
    make_repo(ws, BUGGY_PROJECT)
    write_tree(home, {"app/__init__.py": "", "app/vendor/__init__.py": "", "app/vendor/hands.py": SOURCE.read_bytes()})
    server = serve(program=[*QUICK[:-1], f"import sys; sys.path.append({str(home)!r}); {load}; sys.exit(hands.main())"])
    do_the_main_job(server, ws)
    assert json_of(server.call("codex_status"))["sandbox"] == json.loads(ok(box, "codex_status"))["sandbox"]


def test_it_works_without_git(ws, home, serve):
    make_repo(ws, BUGGY_PROJECT)
    (folder := home / "bin").mkdir()
    (folder / "python3").symlink_to(os.path.realpath(sys.executable))
    server = serve(env={"PATH": str(folder)})
    do_the_main_job(server, ws)
    server.call("apply_patch", patch=BUG_FIX)
    shown = text_of(server.call("show_changes"))
    assert BUG_FIX.rstrip() in shown
    assert "git" in text_of(result := server.call("open_workspace", path=".", mode="worktree")) and result["isError"]


@pytest.mark.parametrize("missing", ["ctypes", "fcntl", "ssl _ssl", "pty termios"])
def test_it_works_without_an_optional_module(ws, serve, missing):
    make_repo(ws, BUGGY_PROJECT)
    script = f"import sys; sys.modules.update(dict.fromkeys({missing.split()!r})); {QUICK[-1]}"
    do_the_main_job(serve(program=[*QUICK[:-1], script]), ws)


@pytest.mark.parametrize("value", [None, "missing"])
def test_it_works_without_a_home(ws, tmp_path, serve, monkeypatch, value):
    make_repo(ws, BUGGY_PROJECT)
    monkeypatch.delenv("HOME") if value is None else monkeypatch.setenv("HOME", str(tmp_path / value))
    # As for a container's unnamed user. Otherwise the user database would lead to the real home.
    script = f"import pwd; pwd.getpwuid = {{}}.__getitem__; {QUICK[-1]}"
    do_the_main_job(serve(program=[*QUICK[:-1], script], env={"TMPDIR": str(tmp_path)}), ws)
    assert (tmp_path / f"codex-py-{os.getuid()}/state").is_dir()


@pytest.mark.parametrize("locale", ["C.UTF-8", "C"])
def test_it_works_through_a_link_to_a_folder_with_spaces_and_accents(ws, serve, locale):
    make_repo(root := ws / "mon projet d'été", {**BUGGY_PROJECT, "naïve.txt": "déjà vu\n"})
    (link := ws / "lien à moi").symlink_to(root)
    how = {"env": {"LC_ALL": locale}}
    server = serve("--root", link, **how)
    do_the_main_job(server, root, link)
    assert "naïve.txt" in text_of(server.call("ls")) and "naïve.txt:1" in text_of(server.call("grep", pattern="déjà"))
    assert not server.call("edit", path=f"{link}/naïve.txt", edits=[{"oldText": "vu", "newText": "lu"}])["isError"]
    assert text_of(server.call("exec_command", cmd="cat naïve.txt")).startswith("déjà lu\n")
    assert "\nRestored: naïve.txt\n" in cli("rollback", "-C", link, **how).stdout


def test_it_works_from_and_on_a_read_only_folder(ws, home, serve):
    write_tree(ws, {**BUGGY_PROJECT, "codex.py": SOURCE.read_bytes()})
    (project := home / "project").mkdir()
    make_repo(project, BUGGY_PROJECT)
    # Root writes anywhere unless it gives up that power.
    humble = ["setpriv", "--bounding-set", "-dac_override", "--inh-caps", "-dac_override"] * (os.getuid() == 0)
    need(not humble or (shutil.which("setpriv") and not cli("true", program=humble).returncode), "setpriv")
    ws.chmod(0o555)
    before, server = (
        read_tree(ws),
        serve("--root", ws, "--root", project, program=[*humble, sys.executable, "codex.py"]),
    )
    do_the_main_job(server, project)
    assert "return a - b" in text_of(server.call("read", path="calc.py"))
    assert json_of(server.call("codex_exec_command", command="ls"))["exit_code"] == 0
    result = server.call("write", path="new.txt", content="x")
    assert result["isError"] and "Permission denied" in text_of(result) and read_tree(ws) == before
    ws.chmod(0o755)


def test_apply_backups_and_rollback_work_on_a_named_folder(ws):
    old = plant(ws / "p", {"f": ABC, "g": "g\n"})
    assert cli("backups", "-C", "p").stdout == "This folder has no history.\n"
    assert "nothing to undo" in cli("rollback", "-C", "p").stderr
    first = cli("apply", "-C", "p", stdin=udiff("@@ -7,3 +7,3 @@\n" + B_TO_X) + rename_diff("g", "h"))
    assert first.stdout == f"update f\nmove   g -> h\nBackup: {backup_of(first.stdout)}\n"
    assert first.stderr == "f: hunk 1: placed by content, not at the stated line\n"
    second = json.loads(cli("apply", "-C", "p", "--json", stdin=new_file_diff("n")).stdout)
    listing = json.loads(cli("backups", "-C", "p", "--json").stdout)
    expected = [(second["backup_id"], ["n"]), (backup_of(first.stdout), ["f", "h", "g"])]
    assert [(backup["id"], backup["files"]) for backup in listing] == expected
    for backup in listing:
        assert cli("rollback", backup["id"], "-C", "p").returncode == 0
    assert read_tree(ws / "p") == old


@patch_cases(
    {
        "stale": (["apply"], "differs at line 2"),
        "stale-check": (["apply", "--check"], "differs at line 2"),
        "missing-patch": (["apply", "none.patch"], "No such file or directory: none.patch"),
        "missing-folder": (["apply", "-C", "none"], "not an existing folder"),
        "read-only": (["apply", "--access", "read_only"], "read_only"),
    }
)
def test_apply_refuses_on_stderr_with_status_1(ws, row):
    before, done = plant(ws, {"f": "a\nB\nc\n"}), cli(*row[0], stdin=ABC_DIFF)
    assert (done.returncode, done.stdout, read_tree(ws)) == (1, "", before)
    assert row[1] in done.stderr


def test_apply_check_prints_a_patch_that_does_the_same(editor, ws):
    old = plant(ws, BUSY_BEFORE)
    done = cli("apply", "--check", stdin=BUSY_PATCH)
    assert (done.returncode, read_tree(ws), backups_of(editor)) == (0, old, [])
    check_applies(editor, ws, {}, done.stdout, BUSY_AFTER)


@pytest.mark.parametrize(
    ("no_color", "shown"), [("", b"\x1b[31m-b\x1b[0m\r\n\x1b[32m+x\x1b[0m"), ("1", b"\n-b\r\n+x\r\n")]
)
def test_apply_check_is_coloured_on_a_terminal(ws, no_color, shown):
    plant(ws, {"f": ABC})
    ours, theirs = os.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "wb") as terminal:
        env = {**os.environ, "TERM": "xterm", "NO_COLOR": no_color}
        subprocess.run([*QUICK, "apply", "--check"], input=ABC_DIFF.encode(), stdout=terminal, env=env, check=True)
        os.write(theirs, b"END")
        output = b""
        while not output.endswith(b"END"):
            output += screen.read(4096)
    assert shown in output


HOSTILE_TEXT = "a\x1b]0;title\x07b\x1b[2Jc\x9b2Jd\re\u202ef"


class AtTerminal:
    """The command line with a pseudo-terminal as its input and its stderr, and its stdout unless that is given."""

    def __init__(self, *words, stdout=None, term="xterm"):
        self.master, slave = os.openpty()
        streams, env = {"stdin": slave, "stdout": stdout or slave, "stderr": slave}, {**os.environ, "TERM": term}
        env.pop("NO_COLOR", None)
        self.process, self.screen = subprocess.Popen([*QUICK, *map(str, words)], env=env, **streams), b""
        os.close(slave)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process:
            self.process.terminate()
            os.close(self.master)

    def read_until(self, text):
        """What was shown up to and including some text, without our own colours."""
        while text.encode() not in self.screen:
            assert select.select([self.master], [], [], 60)[0], self.screen
            self.screen += os.read(self.master, 65536)
        shown, _, self.screen = self.screen.partition(text.encode())
        return re.sub(r"\x1b\[\d+m", "", shown.decode()).replace("\r\n", "\n") + text

    def type(self, line):
        self.read_until("> ")
        os.write(self.master, line.encode() + b"\n")


def test_run_prints_the_record_and_rollback_undoes_it(ws, backend, model):
    make_repo(ws, BUGGY)
    before = read_tree(ws)
    model.will(patch_call(backend), HOSTILE_TEXT)
    done = cli(
        "run", "-r", ws, "-i", "Fix add.", "--mode", "workspace-write", "--backend", backend, "--verify", CALC_CHECK
    )
    record = json.loads(done.stdout)
    assert (done.returncode, done.stderr, record["exit_status"], record["summary"]) == (0, "", "Success", HOSTILE_TEXT)
    assert done.stdout.isascii() and "\x1b" not in done.stdout
    assert cli("rollback", record["backup_id"]).returncode == 0 and read_tree(ws) == before


def test_run_exits_1_unless_it_succeeded(ws, model):
    for steps, flags, status in (
        ([use("ls")], ["--max-steps", 1], "MaxIterations"),
        ([api_error(401, "No.")], [], {"Error": "API error: HTTP 401: No; check CODEX_API_KEY and --provider."}),
        ([model.held()], ["--timeout", 0.3], "Timeout"),
    ):
        model.will(*steps)
        done = cli("run", "-r", ws, "-i", "Go.", *flags)
        assert (done.returncode, json.loads(done.stdout)["exit_status"]) == (1, status)
    for flags in ["--max-steps", 0], ["--timeout", "nan"], ["--mode", "yolo"], ["--backend", "x"]:
        assert cli("run", "-r", ws, "-i", "Go.", *flags).returncode == 2, flags
    for folder, text, complaint in (ws, " ", "empty"), (ws / "typo", "Go.", "not an existing folder"):
        done = cli("run", "-r", folder, "-i", text)
        assert (done.returncode, done.stdout) == (1, "") and complaint in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_run_shows_progress_at_a_terminal_and_a_signal_still_yields_the_record(ws, model, number):
    write_tree(ws, {**BUGGY, "hostile.txt": HOSTILE_TEXT})
    model.will(shell_call("cat hostile.txt"), patch_call("http"), model.held(f"{HOSTILE_TEXT} so far"))
    with AtTerminal("run", "-r", ws, "-i", "Fix add.", "--mode", "write", stdout=subprocess.PIPE) as terminal:
        shown = terminal.read_until("so far")
        terminal.process.send_signal(number)
        record = json.load(terminal.process.stdout)
        assert terminal.process.wait(20) == 130
    assert "* exec_command cat hostile.txt\n" in shown and "+    return a + b\n" in shown
    assert shown.replace("\n", "").isprintable(), shown
    assert (record["reason"], record["files_changed"]) == ("interrupted", ["calc.py"]) and record["backup_id"]


def test_chat_streams_survives_ctrl_c_and_undoes(ws, backend, model):
    make_repo(ws, BUGGY)
    before = read_tree(ws)
    model.will(patch_call(backend), "Fixed it.", model.held("Thinking aloud"), "Noted.")
    with AtTerminal("chat", "--backend", backend) as terminal:
        terminal.type("Fix add.")
        shown = terminal.read_until("/undo takes it back")
        assert "* apply_patch" in shown and "+    return a + b\n" in shown and shown.count("Fixed it.") == 1
        terminal.type("Think.")
        terminal.read_until("aloud")
        terminal.process.send_signal(signal.SIGINT)
        terminal.read_until("Interrupted")
        terminal.type("/diff")
        terminal.read_until("+    return a + b")
        terminal.type("/undo")
        terminal.read_until("Restored calc.py")
        assert read_tree(ws) == before
        terminal.type("Again.")
        terminal.read_until("Noted.")
        terminal.type("/quit")
        terminal.read_until("chat --resume session_")
        assert terminal.process.wait(20) == 0
    assert "undid" in model.heard()[-1]


def test_chat_at_a_terminal_asks_before_it_refuses(ws, model, unlisted):
    model.will(shell_call("gadget"), shell_call("gizmo"), "Done.", shell_call("gizmo"))
    with AtTerminal("chat") as terminal:
        terminal.type("Go.")
        assert "    gadget\n" in terminal.read_until("once / session / no")
        terminal.type("once")
        assert "gadget ran" in terminal.read_until("once / session / no")
        terminal.type("n")
        assert "did not allow" in terminal.read_until("Done.")
        terminal.type("Again.")
        terminal.read_until("once / session / no")
        terminal.process.send_signal(signal.SIGINT)
        assert "gizmo ran" not in terminal.read_until("Interrupted")
        terminal.type("/quit")
        assert terminal.process.wait(20) == 0


def test_exec_asks_only_at_a_terminal(ws, unlisted):
    assert cli("exec", "--ask", "--", "gadget", stdin="once\n").returncode == 126
    with AtTerminal("exec", "--ask", "--", "gadget") as terminal:
        terminal.read_until("once / session / no")
        terminal.type("once")
        terminal.read_until("gadget ran")
        assert terminal.process.wait(20) == 0


def test_mcp_config_turns_asking_on_unless_it_is_set_off(ws):
    assert '"--ask"' in cli("mcp-config", "cursor").stdout
    assert '"--ask"' not in cli("mcp-config", "cursor", env={"CODEX_PY_ASK": "0"}).stdout


@pytest.mark.parametrize("shows_output", [True, False])
def test_a_paste_in_chat_is_one_turn_and_tokens_are_shown_after_it(ws, model, shows_output):
    frames = "".join(f'  File "a.py", line {number}\n\tf()\n' for number in range(20))
    trace = f"Traceback (most recent call last):\n{frames}\n/tmp\nKeyError: 1"
    model.will(*[Say("Seen.", tokens=(1200, 10))] * 3)
    second = f"\x1b[200~{trace}\x1b[201~"
    with AtTerminal("chat", "--api", "messages", stdout=None if shows_output else subprocess.DEVNULL) as terminal:
        for count, (paste, rest) in enumerate([(trace, " Why?\n"), (second, "\n")], 1):
            terminal.read_until("> ")
            os.write(terminal.master, paste.encode())
            terminal.read_until("KeyError: 1")
            time.sleep(2 * codex.PASTE_GAP_SECS)  # As a person does, before going on with the last line.
            os.write(terminal.master, rest.encode())
            until(lambda count=count: len(model.requests) == count)
            assert not shows_output or terminal.read_until("Tokens: 1,200 in (1,199 cached), 10 out.")
        os.write(terminal.master, b"Last.\n/quit\n")
        assert terminal.process.wait(20) == 0
    assert model.heard() == [f"{trace} Why?", trace, "Last."]


def test_chat_reads_a_pipe_asks_questions_and_resumes(ws, model):
    model.will(use("ask_user", question="Which colour?"), "Blue it is.", "It was blue.")
    done = cli("chat", stdin="/undo\n/diff\n/what\n\nPaint it.\nblue\n")
    expected = "There is nothing to undo.", "Nothing has changed.", "? Which colour?", "Blue it is.\n"
    assert done.returncode == 0 and all(part in done.stdout for part in expected), done.stdout
    assert "It was blue." in cli("chat", "--resume", done.stdout.split()[-1], stdin="Which was it?\n").stdout
    assert model.heard() == ["Paint it.", "blue", "Which was it?"]


def test_a_setting_may_stand_between_a_tool_and_its_arguments(ws):
    write_tree(ws, {"a": "1\n"})
    assert cli("call", "read", "--access", "read_only", '{"path": "a"}').stdout == "1\n"
