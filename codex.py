#!/usr/bin/env python3
"""codex.py: safe hands on a code base for any AI agent, in one file.

It is an MCP server, a patch engine with backups, an allowlisted and confined executor, an agent over HTTP model APIs,
and a client for OpenAI Codex's app-server. It needs Python 3.9 and nothing else. Start with `python3 codex.py --help`.

The file reads from the bottom layer up: each section has one job and uses only what is above it.

Copyright (c) 2026 The codex.py authors. SPDX-License-Identifier: MIT
"""

from __future__ import annotations

import sys

if __name__ == "__main__" and not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
    del sys.path[0]  # Else a json.py or queue.py beside this file would be imported in place of the standard one.

import errno
import json
import marshal
import os
import re
import stat
import threading
import time
from bisect import bisect_left
from collections import Counter, deque, namedtuple
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property, lru_cache
from itertools import chain, compress, count, groupby, islice, product, takewhile
from operator import attrgetter
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, BinaryIO, Callable, Literal, NoReturn, Protocol, TypeVar, Union, cast

if TYPE_CHECKING:
    import argparse
    import ast
    import http.client
    import io
    import socket
    from io import BufferedReader

__version__ = "0.1.0"
__all__ = [
    "Cancel",
    "Error",
    "Param",
    "Result",
    "Runtime",
    "RuntimePool",
    "Tool",
    "main",
    "open_session",
    "open_toolbox",
]


# === Foundations ===
# Errors, cancellation, text and JSON: what every other section leans on.

Json = dict[str, Any]
T = TypeVar("T")

MIB = 1 << 20
MAX_MESSAGE_BYTES = 64 * MIB
MAX_JSON_DEPTH = 200
# Only the main thread runs signal handlers, and nothing wakes it for a signal that another thread happened to take.
SIGNAL_POLL_SECS = 0.25
ANDROID = hasattr(sys, "getandroidapilevel")
WINDOWS = os.name == "nt"
WARNINGS_LOCK = threading.Lock()


class RecordType(type):
    """Builds what `typing.NamedTuple` would. That one compiles each annotation, a fifth of an installed start."""

    def __new__(cls, name: str, bases: tuple[type, ...], body: Json) -> Any:
        if not bases:
            return super().__new__(cls, name, bases, body)
        fields = list(body["__annotations__"])
        record = namedtuple(name, fields, defaults=[body.pop(key) for key in fields if key in body])  # type: ignore[misc]
        for key, value in body.items():
            setattr(record, key, value)
        return record


if TYPE_CHECKING:
    from typing import NamedTuple
else:
    NamedTuple = RecordType("NamedTuple", (), {})


class Error(Exception):
    """A refusal or failure. Programs branch on `code`; the message tells a person or a model what to do next."""

    def __init__(self, code: str, message: str, **details: Any) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.details = details


def explain(error: BaseException) -> str:
    """Any exception as one sentence, without Python's decoration."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if isinstance(error.filename, str) else error.strerror
    return str(error) if isinstance(error, (Error, OSError, ValueError)) else f"{type(error).__name__}: {error}"


class Cancel:
    """A request to stop, which any thread may make and which wakes whatever is waiting."""

    def __init__(self) -> None:
        self.cancelled = False
        self._lock = threading.Lock()
        self._callbacks: list[Callable[[], object]] = []

    def set(self) -> None:
        with self._lock:
            self.cancelled = True
            callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            callback()

    def check(self) -> None:
        if self.cancelled:
            raise Error("cancelled", "Cancelled.")

    @contextmanager
    def calling(self, callback: Callable[[], object]) -> Iterator[None]:
        """Call back if cancelled before or during the block."""
        with self._lock:
            already = self.cancelled
            self._callbacks.append(callback)
        try:
            if already:
                callback()
            yield
        finally:
            with self._lock, suppress(ValueError):
                self._callbacks.remove(callback)

    def wait(self, changed: threading.Condition, ready: Callable[[], object], timeout_secs: float | None) -> bool:
        """Wait on a condition until `ready()`. False when time ran out; raises when cancelled."""

        def wake() -> None:
            with changed:
                changed.notify_all()

        with self.calling(wake), changed:
            deadline = time.monotonic() + (float("inf") if timeout_secs is None else timeout_secs)
            while not (ready() or self.cancelled) and (left := deadline - time.monotonic()) > 0:
                changed.wait(min(left, SIGNAL_POLL_SECS))
            self.check()
            return bool(ready())

    def sleep(self, secs: float) -> None:
        self.wait(threading.Condition(), lambda: False, secs)


def background(work: Callable[..., object], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=work, args=args, daemon=True)
    thread.start()
    return thread


def detached(work: Callable[[], T], cancel: Cancel, timeout_secs: float | None = None) -> T | None:
    """Wait for work that nothing can wake, on a thread of its own. None when time ran out."""
    changed, outcome = threading.Condition(), list[Any]()

    def run() -> None:
        result: object
        try:
            result = work()
        except Exception as error:
            result = error
        with changed:
            outcome.append(result)
            changed.notify_all()

    background(run)
    cancel.wait(changed, lambda: outcome, timeout_secs)
    if outcome and isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0] if outcome else None


def log(message: str) -> None:
    with suppress(OSError, ValueError):  # A closed stderr is no reason to fail.
        sys.stderr.write(f"codex.py: {printable(message)}\n")
        sys.stderr.flush()


@contextmanager
def silenced_warnings() -> Iterator[None]:
    """For compiling somebody else's code or pattern. The filters are global, hence the lock."""
    import warnings

    with WARNINGS_LOCK, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def new_id(prefix: str) -> str:
    return f"{prefix}_{os.urandom(12).hex()}"


def sha256(data: bytes) -> str:
    import hashlib

    return hashlib.sha256(data).hexdigest()


def to_text(data: bytes) -> str:
    """Decode so that `to_bytes` gives the same bytes back, whatever they were."""
    return data.decode("utf-8", "surrogateescape")


def to_bytes(text: str) -> bytes:
    try:
        return text.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        raise Error("invalid_input", "The text holds half of a surrogate pair, which is not a character.") from None


def marked_encoding(data: bytes) -> str | None:
    """The UTF-16 codec that a byte order mark announces."""
    return {b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be"}.get(data[:2])


def decode_saved(data: bytes) -> str:
    """Text as editors and shells save it: UTF-8 or UTF-16, with or without a byte order mark."""
    encoding = marked_encoding(data)
    if not encoding and len(data) >= 8 and all(data[0:8:2]) and not any(data[1:8:2]):
        encoding = "utf-16-le"
    return (data.decode(encoding, "replace") if encoding else to_text(data)).removeprefix("\ufeff")


def as_latin1(text: str) -> str:
    """Show each byte that was not UTF-8 as the Latin-1 character that it most likely is."""
    return text if text.isascii() else re.sub("[\udc80-\udcff]", lambda byte: chr(ord(byte[0]) - 0xDC00), text)


def well_formed(text: str) -> str:
    return text if text.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", text)


def strip_escapes(text: str) -> str:
    if "\x1b" not in text:
        return text
    return re.sub(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]P_^][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-Z\\-~])", "", text)


def printable(text: str) -> str:
    """Text from a file, a model or a command, made unable to steer a terminal."""
    text = strip_escapes(text).replace("\r\n", "\n")
    return re.sub("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]", "\ufffd", text)


def clip(text: str, limit: int, advice: str = "") -> str:
    """Keep the head and the tail, and say how much went."""
    if len(text) <= limit:
        return text
    half = limit // 2
    gap = f"\n... output truncated ({len(text) - 2 * half} characters omitted{advice}) ...\n"
    return text[:half] + gap + text[len(text) - half :]


def shorten(text: str, limit: int = 200) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def plural(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def finite(text: str) -> float:
    number = float(text)
    if number - number != 0:  # True of NaN and the infinities alone, and it saves importing math.
        raise ValueError(f"{shorten(text, 20)} is not a finite number")
    return number


def loads(data: bytes | str) -> Any:
    """Parse JSON from outside. Whatever this returns can be written out again."""
    try:
        text = data.decode() if isinstance(data, bytes) else data
        value = json.loads(text, parse_constant=finite, parse_float=finite)
        level = [value] if text.count("[") + text.count("{") > MAX_JSON_DEPTH else []
        for _ in range(MAX_JSON_DEPTH + 1):
            if not level:
                return value
            groups = (item.values() if isinstance(item, dict) else item for item in level if type(item) in (dict, list))
            level = [child for group in groups for child in group]
        raise RecursionError
    except RecursionError:
        cause = f"nested more than {MAX_JSON_DEPTH} levels deep"
    except UnicodeDecodeError as error:
        cause = f"invalid UTF-8 at byte {error.start}"
    except ValueError as error:
        cause = "an integer has too many digits" if "integer string" in str(error) else str(error)
    raise Error("invalid_json", f"Invalid JSON: {cause}")


def dumps(value: Any, indent: int | None = None) -> str:
    """JSON that every client can read: one lone surrogate or NaN leaves Codex waiting for ever."""
    separators = (",", ": " if indent else ":")
    return well_formed(json.dumps(value, ensure_ascii=False, allow_nan=False, indent=indent, separators=separators))


def field(source: Any, key: str, kind: type[T]) -> T:
    """A value of outside JSON, or its type's empty value when it is absent or something else."""
    value = source.get(key) if isinstance(source, dict) else None
    return value if type(value) is kind else kind()


def objects(source: Any, key: str) -> list[Json]:
    return [item for item in field(source, key, list) if isinstance(item, dict)]


def present(**fields: Any) -> Json:
    """An object without the fields that have no value: strict clients reject a null."""
    return {key: value for key, value in fields.items() if value is not None}


class Lines:
    """Splits a byte stream at LF alone. A line over the limit comes out as None, and is never held whole."""

    def __init__(self, max_bytes: int = MAX_MESSAGE_BYTES) -> None:
        self.max_bytes = max_bytes
        self.held = bytearray()
        self.skipping = False

    def feed(self, chunk: bytes) -> Iterator[bytes | None]:
        pieces = chunk.split(b"\n")
        for number, piece in enumerate(pieces, 1):
            if not self.skipping:
                self.held += piece
            if len(self.held) > self.max_bytes:
                self.held, self.skipping = bytearray(), True
                yield None
            if number < len(pieces):
                line, skipped = bytes(self.held), self.skipping
                self.held, self.skipping = bytearray(), False
                if not skipped:
                    yield line


# === State files ===
# Our own records: private to the user, replaced whole, and stamped with the format version of their kind. Locks and
# leases end with the process that holds them.

LOCK_SECS = 120
LEASE_FORMAT = 1
O_BINARY: int = getattr(os, "O_BINARY", 0)
THREAD_LOCKS: dict[str, threading.Lock] = {}


def private_folder(*parts: str) -> str:
    for depth in range(len(parts)):
        path = os.path.join(*parts[: depth + 1])
        try:
            os.makedirs(path, 0o700, exist_ok=True)
        except OSError as error:
            raise Error(
                "state_dir", f"Cannot keep state ({explain(error)}). Choose a folder with --state-dir."
            ) from None
    return path


def names_in(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


def sync_path(path: str, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_folder(path: str) -> None:
    with suppress(OSError):  # Windows and some Android file systems cannot.
        sync_path(path, os.O_RDONLY)


def write_private(path: str, chunks: Iterable[bytes], draft_folder: str = "") -> None:
    """Replace a file in one step, and return once it is on the disk."""
    folder, name = os.path.split(path)
    draft = os.path.join(draft_folder or folder, f"{name}.{os.urandom(4).hex()}.tmp")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL | O_BINARY, 0o600), "wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft)
        raise
    sync_folder(folder)


def record_line(record: Json, version: int) -> bytes:
    """A record is one line of JSON, then any raw bytes that it describes."""
    return json.dumps({"format": version, **record}).encode() + b"\n"


def write_record(path: str, record: Json, attachments: Iterable[bytes] = (), version: int = 1) -> None:
    write_private(path, [record_line(record, version), *attachments])


def damaged(path: str) -> Error:
    return Error("damaged", f"{path} is damaged and is left alone. Move it away to go on.")


def parse_record(line: bytes, path: str, newest_version: int) -> Json:
    try:
        record = json.loads(line)
    except ValueError:
        record = None
    version = field(record, "format", int)
    if version > newest_version:
        raise Error("newer_format", f"{path} was written by a newer codex.py and is left alone. Upgrade to use it.")
    if not version:
        raise damaged(path)
    return dict(record)


def read_record(path: str, newest_version: int = 1) -> Json | None:
    try:
        with open(path, "rb") as file:
            return parse_record(file.readline(), path, newest_version)
    except (FileNotFoundError, NotADirectoryError):
        return None


def try_flock(descriptor: int, shared: bool = False) -> bool | None:
    """Whether the lock was taken, or None where the system or the file system has no flock."""
    try:
        import fcntl

        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except (ImportError, OSError):
        return None
    return True


def try_claim(path: str) -> bool:
    """The lock of last resort: a file that names its owner, and is void once the owner has died."""
    try:
        with open(path, "x", encoding="ascii") as file:
            file.write(str(os.getpid()))
        return True
    except FileExistsError:
        with suppress(OSError), open(path, encoding="ascii") as file:
            owner = file.read()
            try:
                if owner and not WINDOWS:  # On Windows, signal 0 is a real signal.
                    os.kill(int(owner), 0)
                elif time.time() - os.path.getmtime(path) > 30:
                    raise ProcessLookupError
            except ProcessLookupError:
                file.close()
                os.unlink(path)
        return False


@contextmanager
def state_lock(
    folder: str, timeout_secs: float = LOCK_SECS, cancel: Cancel | None = None, shared: bool = False, name: str = "lock"
) -> Iterator[None]:
    """One holder at a time among threads and processes, or any number with `shared` where there is flock."""
    path, deadline = os.path.join(private_folder(folder), name), time.monotonic() + timeout_secs

    def check_patience() -> None:
        if cancel:
            cancel.check()
        if time.monotonic() > deadline:
            raise Error("busy", f"Another codex.py has held {path} for {timeout_secs:g} s. Try again.")

    with ExitStack() as stack:
        if not shared:  # Threads queue here, which is quicker than polling the file.
            turn = THREAD_LOCKS.setdefault(path, threading.Lock())
            while not turn.acquire(timeout=0.05):
                check_patience()
            stack.callback(turn.release)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        stack.callback(os.close, descriptor)
        while not (taken := try_flock(descriptor, shared)):
            if taken is None and try_claim(path + ".owner"):
                stack.callback(os.unlink, path + ".owner")
                break
            check_patience()
            time.sleep(0.005)
        yield


@contextmanager
def named_lock(
    state_dir: str, name: str, cancel: Cancel | None = None, shared: bool = False, timeout_secs: float = LOCK_SECS
) -> Iterator[None]:
    """Each thing has a lock of its own, so that slow work on one holds up no other."""
    with state_lock(private_folder(state_dir, "locks"), timeout_secs, cancel, shared, name):
        yield


class Lease:
    """A file that tells other processes that this one is at work. If it dies, the file stays, and shows that."""

    def __init__(self, folder: str, record: Json) -> None:
        self.name = f"{time.time_ns()}_{os.urandom(4).hex()}"
        self.path = os.path.join(private_folder(folder), self.name)
        self.descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | O_BINARY, 0o600)
        try:
            try_flock(self.descriptor)
            write_all(self.descriptor, record_line({**record, "pid": os.getpid()}, LEASE_FORMAT))
        except BaseException:
            self.close()
            raise

    def close(self, remove: bool = True) -> None:
        os.close(self.descriptor)
        with suppress(OSError):
            if remove:
                os.unlink(self.path)
            else:
                os.replace(self.path, self.path + ".over")


def read_lease(path: str) -> tuple[Json, bool]:
    """Its record, and whether its holder is still at work."""
    record: Json = {}
    free: bool | None = True
    with suppress(FileNotFoundError, Error), open(path, "rb") as file:
        free = try_flock(file.fileno())
        record = parse_record(file.readline(), path, LEASE_FORMAT)
    if free is not None or path.endswith(".over") or not record:
        return record, free is False
    try:
        if WINDOWS:
            os.rename(path, path)  # It fails while the file is open anywhere.
        else:
            os.kill(record["pid"], 0)
    except OSError as error:
        return record, isinstance(error, PermissionError)
    return record, not WINDOWS


# === Settings ===
# One table gives the flags, the variables, the config keys and the help. A flag beats a variable, which beats the
# config file. The result is a ceiling: callers may narrow it, and nothing widens it.

MAX_PATH_CHARS = 4096
DEFAULT_HISTORY_BYTES = 1024 * MIB
ACCESS = ("read_only", "workspace_write", "full_access")
HOME_SECRETS = (
    ".ssh .gnupg .aws .kube .docker .config/gh .config/gcloud .netrc .git-credentials .codex/auth.json .config/codex-py"
)
HOST_AND_PORT = r"((?:\*\.)?[a-z0-9_-]{1,63}(?:\.[a-z0-9_-]{1,63}){0,30}|\[[0-9a-f:.]{2,45}\])\.?(?::([0-9]{1,5}))?"
WEB_PORTS = (80, 443)


class Setting(NamedTuple):
    key: str  # The config key and the library's keyword. With hyphens, it is the flag.
    variable: str
    kind: str  # "text", "path", "number", "size" or "switch"; or the lists "names" and "paths".
    help: str
    choices: tuple[str, ...] = ()

    @property
    def flag(self) -> str:
        return "--" + self.key.replace("_", "-")


PROVIDERS = ("openai", "anthropic", "openai-compatible")
SANDBOXES = ("auto", "require", "landlock", "off")
SETTINGS = (
    Setting("root", "CODEX_PY_ROOTS", "paths", "a folder that tools may work in (default: the working directory)"),
    Setting("access", "CODEX_PY_ACCESS", "text", "the most that a caller may do (default: workspace_write)", ACCESS),
    Setting("network", "CODEX_PY_NETWORK", "switch", "let commands use the network (default: only under full_access)"),
    Setting(
        "allow_host", "CODEX_PY_ALLOW_HOSTS", "names", "let commands reach NAME[:PORT] although the network is off"
    ),
    Setting("allow", "CODEX_PY_ALLOW", "names", "admit a program; '*' admits any that is not denied by name"),
    Setting("deny", "CODEX_PY_DENY", "names", "refuse a program; '*' empties the allowlist and limits shell syntax"),
    Setting("ask", "CODEX_PY_ASK", "switch", "ask the user for a program or a host that a command lacks"),
    Setting("writable", "CODEX_PY_WRITABLE", "paths", "another folder that commands may write"),
    Setting("hide", "CODEX_PY_HIDE", "paths", "a path that tools and commands may not read, besides the home secrets"),
    Setting("keep_env", "CODEX_PY_KEEP_ENV", "names", "pass a variable to commands although it looks like a secret"),
    Setting(
        "sandbox", "CODEX_PY_SANDBOX", "text", "kernel confinement (default: auto, the best that works)", SANDBOXES
    ),
    Setting("tools", "CODEX_PY_TOOLS", "names", "tool sets or tool names to offer (default: masix,workspace)"),
    Setting("skill_path", "CODEX_PY_SKILL_PATHS", "paths", "another folder to search for skills"),
    Setting("state_dir", "CODEX_PY_STATE_DIR", "path", "backups and records (default: ~/.local/state/codex-py)"),
    Setting(
        "history_size",
        "CODEX_PY_HISTORY_SIZE",
        "size",
        "disk for undoing commands, per workspace (default: 1G; 0 is off)",
    ),
    Setting("config", "CODEX_PY_CONFIG", "path", "settings file (default: ~/.config/codex-py/config.toml or .json)"),
    Setting("provider", "CODEX_PROVIDER", "text", "whose model the agent uses (default: openai)", PROVIDERS),
    Setting("base_url", "CODEX_BASE_URL", "text", "the model server, such as http://127.0.0.1:11434/v1"),
    Setting("model", "CODEX_MODEL", "text", "the model's name (default: the provider's, or the server's only one)"),
    Setting("api", "CODEX_PY_API", "text", "the wire format (default: by provider)", ("responses", "messages", "chat")),
    Setting("effort", "CODEX_PY_EFFORT", "text", "reasoning effort, such as low or high (default: not sent)"),
    Setting("max_tokens", "CODEX_PY_MAX_TOKENS", "number", "the longest reply, in tokens (default: 16000)"),
    Setting("idle_timeout", "CODEX_TIMEOUT_SECS", "number", "seconds that a model may stay silent (default: 300)"),
    Setting("runtimes_file", "CODEX_PY_RUNTIMES_FILE", "path", "read [app_runtimes] from here, such as Codex's config"),
    Setting("http", "CODEX_PY_HTTP", "text", "serve-mcp: listen on [HOST:]PORT in place of stdio"),
    Setting("public_url", "CODEX_PY_PUBLIC_URL", "text", "serve-mcp: the address of your tunnel"),
    Setting("redirect_host", "CODEX_PY_REDIRECT_HOSTS", "names", "serve-mcp: another host for OAuth callbacks"),
    Setting("widgets", "CODEX_PY_WIDGETS", "switch", "serve-mcp: offer the review card to MCP Apps hosts"),
)


class Policy(NamedTuple):
    """What callers may do. Every path in it is absolute and resolved."""

    roots: tuple[str, ...]
    access: str
    network: bool
    allow: tuple[str, ...]
    deny: tuple[str, ...]
    writable: tuple[str, ...]
    hidden: tuple[str, ...]
    sandbox: str
    state_dir: str
    history_bytes: int
    hosts: tuple[str, ...]  # As `parse_host` spells them.
    ask: bool

    @property
    def worktrees_dir(self) -> str:
        return self.state_dir + "-worktrees"  # Beside the state folder, because that one is hidden from tools.

    def permits(self, access: str) -> bool:
        return ACCESS.index(access) <= ACCESS.index(self.access)

    def require(self, access: str, what: str) -> None:
        if not self.permits(access):
            raise Error("policy", f"Policy violation: {what} needs --access {access}, but access is {self.access}.")

    def narrowed(self, access: str) -> Policy:
        self.require(access, f"mode {access}")
        return self._replace(access=access)


class Settings(NamedTuple):
    policy: Policy
    values: Json  # The settings that somebody set, by key, checked and converted.
    env: Mapping[str, str]
    home: str
    runtimes: Any  # The config file's [app_runtimes] table, checked when it is used.


def real_path(path: str, base: str = "") -> str:
    if "\0" in path or len(path) > MAX_PATH_CHARS:
        raise Error(
            "bad_path", f"A path has at most {MAX_PATH_CHARS} characters and no NUL, unlike {shorten(path, 60)!r}."
        )
    try:
        return os.path.realpath(os.path.join(base, os.path.expanduser(path)))
    except (OSError, UnicodeError) as error:
        raise Error("bad_path", f"Cannot resolve '{shorten(path)}': {explain(error)}") from None


def parse_size(text: str) -> int | None:
    """Bytes, from 0 or such as 500M. A small bare number was surely meant in some unit, so it is none."""
    size = re.fullmatch(r"(\d{1,15}(?:\.\d{1,9})?) ?(?:([kmgt])(?:i?b)?)?", text.lower(), re.ASCII)
    if not size:
        return None
    number = int(float(size[1]) * 1024 ** " kmgt".index(size[2] or " "))
    return number if number >= 1024 or not float(size[1]) else None


def convert_setting(setting: Setting, value: Any, origin: str, base: str = "") -> Any:
    """Check one value. `base` is the folder that relative paths start from."""
    if setting.kind in ("names", "paths"):
        items = value if isinstance(value, (list, tuple)) else [value]
        if all(isinstance(item, (str, os.PathLike)) for item in items):
            if setting.kind == "names":
                return tuple(filter(None, (name.strip() for item in items for name in os.fspath(item).split(","))))
            items = value.split(os.pathsep) if isinstance(value, str) else items  # In a list, each path is whole.
            return tuple(real_path(os.fspath(item), base) for item in items if item)
    elif type(value) in (str, int, bool) or isinstance(value, os.PathLike):
        text = str(value).strip()
        if setting.kind == "switch" and text.lower() in ("1", "true", "yes", "on", "0", "false", "no", "off"):
            return text.lower() in ("1", "true", "yes", "on")
        if setting.kind == "number" and re.fullmatch("[0-9]{1,9}", text) and int(text):
            return int(text)
        if setting.kind == "size" and (size := parse_size(text)) is not None:
            return size
        if setting.choices:
            for choice in setting.choices:
                if choice.replace("-", "_") == text.lower().replace("-", "_"):
                    return choice
        elif setting.kind in ("text", "path") and not isinstance(value, bool):
            return real_path(text, base) if setting.kind == "path" else text
    kinds = {"switch": "true or false", "number": "a whole number above 0", "text": "text", "path": "a path"}
    kinds["size"] = "0 or a size with its unit, such as 500M"
    wanted = " or ".join(setting.choices) or kinds.get(setting.kind, "a list of strings")
    raise Error("config", f"{origin} must be {wanted}, not {shorten(repr(value), 60)}.")


def read_config(path: str) -> Json:
    try:
        with open(path, "rb") as file:
            text = decode_saved(file.read(MIB + 1))
        if len(text) > MIB:
            raise ValueError("it is larger than 1 MiB")
        if not text.strip():
            return {}
        if path.lower().endswith(".json") or text.lstrip().startswith("{"):
            config = loads(text)
        else:
            import tomllib

            config = tomllib.loads(text)
    except ImportError:
        raise Error("config", f"Reading {path} needs Python 3.11. Write the same keys as JSON instead.") from None
    except (OSError, ValueError, RecursionError, Error) as error:
        raise Error("config", f"Cannot read {path}: {explain(error)}") from None
    if not isinstance(config, dict):
        raise Error("config", f"{path} must hold an object of settings.")
    return config


def config_values(path: str, config: Json) -> Json:
    known = {setting.key: setting for setting in SETTINGS if setting.key != "config"}
    values = {}
    for spelled, value in config.items():
        key = {"roots": "root"}.get(spelled, spelled.replace("-", "_"))
        if key not in known:
            raise Error("config", f"{path}: unknown setting '{spelled}'. The settings are: {', '.join(known)}.")
        if value is not None:
            values[key] = convert_setting(known[key], value, f"{path}: {spelled}", os.path.dirname(path))
    return values


def account_home() -> str:
    """For when HOME is unset or empty. `expanduser` would take an empty one for the root folder."""
    try:
        import pwd

        return pwd.getpwuid(os.getuid()).pw_dir
    except (ImportError, KeyError):
        return os.path.expanduser("~") if WINDOWS else ""


def default_state_dir(env: Mapping[str, str], home: str) -> str:
    if os.path.isabs(env.get("XDG_STATE_HOME", "")):
        return os.path.join(env["XDG_STATE_HOME"], "codex-py")
    usual = os.path.join(home, ".local", "state", "codex-py")
    if WINDOWS or (os.path.isabs(home) and (os.access(usual, os.W_OK) or os.access(home, os.W_OK))):
        return usual
    import tempfile

    spare = os.path.join(tempfile.gettempdir(), f"codex-py-{os.getuid()}")
    if os.lstat(private_folder(spare)).st_uid != os.getuid():  # Anyone can plant a folder of that name.
        raise Error("state_dir", f"There is no home folder, and {spare} belongs to another user. Set --state-dir.")
    return os.path.join(spare, "state")


def parse_host(text: str) -> tuple[str, ...]:
    """NAME[:PORT] in the one spelling that is compared: "name:port", once for each port that it stands for."""
    spelled = text.strip().lower()
    if not spelled.isascii():
        name, colon, port = spelled.partition(":")
        with suppress(UnicodeError):
            spelled = name.encode("idna").decode() + colon + port
    parts = re.fullmatch(HOST_AND_PORT, spelled)
    if not parts or not 0 < int(parts[2] or 1) < 1 << 16:
        forms = "example.org, example.org:8443, *.example.org or [::1]:8080, without a scheme or a path"
        raise Error("invalid_input", f"{shorten(text, 80)!r} is not a host. Write it as {forms}.")
    return tuple(f"{parts[1]}:{port}" for port in ([int(parts[2])] if parts[2] else WEB_PORTS))


def host_allowed(patterns: Iterable[str], host: str) -> bool:
    """Whether a host is among some. Both sides are as `parse_host` gives them."""
    return any(host.endswith(pattern[1:]) if pattern.startswith("*.") else host == pattern for pattern in patterns)


def allowed_hosts(names: Sequence[str]) -> tuple[str, ...]:
    if "*" in names:
        raise Error("config", "--allow-host takes names. To allow every host, use --network.")
    try:
        return tuple(dict.fromkeys(host for name in names for host in parse_host(name)))
    except Error as error:
        raise Error("config", f"--allow-host: {error}") from None


def make_policy(values: Json, env: Mapping[str, str], home: str, config_path: str) -> Policy:
    for key in ("root", "writable"):
        for folder in values.get(key, ()):
            if not os.path.isdir(folder):
                raise Error("config", f"--{key} {folder} is not an existing folder.")
    # A guard that was mistyped would guard nothing, and nobody would notice.
    for path in values.get("hide", ()):
        if re.search("[*?,]", os.path.basename(path)) and not os.path.lexists(path):
            raise Error("config", f"--hide takes a path, not a pattern or a list: {path}. Repeat it for each.")
    for name in values.get("deny", ()):
        if " " in name and not os.path.lexists(name):
            raise Error("config", f"--deny takes a program's name, without arguments: '{name}'.")
    roots = values.get("root")
    if not roots:
        here = real_path(".")
        roots = () if here == os.path.dirname(here) else (here,)
    access = values.get("access", "workspace_write")
    state_dir = values.get("state_dir") or real_path(default_state_dir(env, home))
    secrets = [real_path(name, home) for name in HOME_SECRETS.split()] if os.path.isabs(home) else []
    hidden = (*values.get("hide", ()), *secrets, state_dir, *([config_path] if config_path else []))
    return Policy(
        roots=tuple(dict.fromkeys(roots)),
        access=access,
        network=values.get("network", access == "full_access"),
        allow=values.get("allow", ()),
        deny=values.get("deny", ()),
        writable=values.get("writable", ()),
        hidden=tuple(dict.fromkeys(hidden)),
        sandbox=values.get("sandbox", "auto"),
        state_dir=state_dir,
        history_bytes=values.get("history_size", DEFAULT_HISTORY_BYTES),
        hosts=allowed_hosts(values.get("allow_host", ())),
        ask=values.get("ask", False),
    )


def load_settings(given: Json, env: Mapping[str, str], named_folder: str | None = None) -> Settings:
    """Merge flags, variables and the config file. A folder named on the command line becomes the first root."""
    if unknown := given.keys() - {setting.key for setting in SETTINGS}:
        raise Error("config", f"Unknown setting: {', '.join(sorted(unknown))}.")
    values = {}
    for setting in SETTINGS:
        if given.get(setting.key) is not None:
            values[setting.key] = convert_setting(setting, given[setting.key], setting.flag)
        elif env.get(setting.variable, "").strip():
            values[setting.key] = convert_setting(setting, env[setting.variable], setting.variable)
    home = env.get("HOME") or account_home()
    usual = (os.path.join(home, ".config", "codex-py", name) for name in ("config.toml", "config.json"))
    path = values.get("config") or next((real_path(p) for p in usual if os.path.isabs(p) and os.path.exists(p)), "")
    config = read_config(path) if path else {}
    runtimes = config.pop("app_runtimes", {})
    values = {**config_values(path, config), **values}
    if named_folder is not None:
        if not os.path.isdir(real_path(named_folder)):
            raise Error("not_found", f"'{named_folder}' is not an existing folder.")
        values["root"] = (real_path(named_folder), *values.get("root", ()))
    return Settings(make_policy(values, env, home, path), values, dict(env), home, runtimes)


# === Workspaces ===
# The one path check. A path that passed it is relative, has no links among its folders, and is opened without
# following any, so a command that swaps a folder for a link in the meantime gains nothing.

WORKSPACE_FORMAT = 1
MAX_FILE_BYTES = 256 * MIB
NOTHING_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG)
O_NOFOLLOW: int = getattr(os, "O_NOFOLLOW", 0)
O_READ: int = os.O_RDONLY | O_NOFOLLOW | O_BINARY | getattr(os, "O_NONBLOCK", 0)  # A FIFO must not block the open.


Owner = tuple[int, int]  # The user and the group.
SHARED_VALUES: dict[Any, Any] = {}


def shared_value(value: T) -> T:
    """One object for equal values. A large tree has few modes and owners, and its index is kept in memory."""
    known: T = SHARED_VALUES.setdefault(value, value)
    return known


def owner_of(info: os.stat_result) -> Owner:
    return shared_value((info.st_uid, info.st_gid))


class Blob(NamedTuple):
    """What stands at a path: a file, a link (the data is its target) or a folder (no data)."""

    data: bytes
    mode: int
    owner: Owner | None = None  # None for what is new.


class Node(Protocol):
    @property
    def mode(self) -> int: ...


N = TypeVar("N", bound=Node)


def is_dir(node: Node | None) -> bool:
    return node is not None and stat.S_ISDIR(node.mode)


def file_only(node: N | None) -> N | None:
    return None if is_dir(node) else node


def within(path: str, folder: str) -> bool:
    if sys.platform in ("darwin", "win32"):  # Their file systems usually ignore case.
        path, folder = path.lower(), folder.lower()
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def within_any(path: str, folders: Iterable[str]) -> bool:
    return any(within(path, folder) for folder in folders)


def parents(path: str) -> Iterator[str]:
    """The folders above a relative path, nearest first, without the root."""
    while path := path.rpartition("/")[0]:
        yield path


def workspace_id(root: str) -> str:
    return "ws_" + sha256(os.fsencode(root))[:12]


class Author(NamedTuple):
    """The session on whose behalf a workspace is used, if any."""

    id: str
    warnings: list[str]  # Of what history could not cover for it.


class Workspace:
    """A folder that tools work in. No path that it gives or opens lies outside it, or is hidden."""

    def __init__(self, root: str, policy: Policy, author: str = "") -> None:
        self.root = root
        self.policy = policy
        self.author = Author(author, [])
        self.hidden = tuple(self.relative(path) for path in policy.hidden if within(path, root))

    @property
    def id(self) -> str:
        return workspace_id(self.root)

    def relative(self, absolute: str) -> str:
        return absolute[len(self.root) :].lstrip(os.sep).replace(os.sep, "/")

    def absolute(self, path: str) -> str:
        return os.path.join(self.root, path) if path else self.root

    def hides(self, path: str) -> bool:
        return any(within(path.replace("/", os.sep), hidden.replace("/", os.sep)) for hidden in self.hidden)

    def locate(self, path: str, *, write: bool = False, follow: bool = True) -> str:
        """Check a caller's path and give it relative to the root. Without `follow`, a final link is kept as it is."""
        folder, name = os.path.split(path)
        if follow or name in ("", ".", "..") or "\0" in name or len(path) > MAX_PATH_CHARS:
            absolute = real_path(path, self.root)
        else:
            absolute = os.path.join(real_path(folder, self.root), name)
        if not within(absolute, self.root):
            raise self.outside(path)
        relative = self.relative(absolute)
        if self.hides(relative):
            raise Error("hidden_path", f"Path '{path}' is hidden from tools: it holds secrets or codex.py's own state.")
        # Windows and FAT drop final dots and spaces from a name, and know .git as git~1 too.
        if write and re.search(r"(?i)(?:^|[/\\])(?:\.git|git~1)[. ]*(?:[/\\:]|$)", absolute):
            raise Error("git_path", f"Path '{path}' is inside .git, which these tools never write. Use a git command.")
        return relative

    def outside(self, path: str, advice: str = "") -> Error:
        cause = f"Path security violation: Path '{real_path(path, self.root)}' is outside workspace root '{self.root}'"
        return Error("outside_workspace", f"Path '{path}' violates workspace bounds: {cause}{advice}")

    def locate_folder(self, path: str) -> str:
        relative = self.locate(path)
        if not os.path.isdir(self.absolute(relative)):
            raise Error("not_found", f"'{path}' is not an existing folder in {self.root}.")
        return relative

    @contextmanager
    def folder(self, path: str) -> Iterator[tuple[int | None, str]]:
        """Open a folder. Gives a `dir_fd` and a prefix for names: the prefix is for systems that have no `dir_fd`."""
        if WINDOWS:
            yield None, os.path.join(self.absolute(path), "")
            return
        descriptor = os.open(self.absolute(""), os.O_RDONLY | os.O_DIRECTORY)
        try:
            for name in filter(None, path.split("/")):
                outer, descriptor = descriptor, os.open(name, O_READ | os.O_DIRECTORY, dir_fd=descriptor)
                os.close(outer)
            yield descriptor, ""
        finally:
            os.close(descriptor)

    @contextmanager
    def at(self, path: str) -> Iterator[tuple[int | None, str]]:
        """The `dir_fd` and the name by which to reach a located path."""
        folder, _, name = path.rpartition("/")
        try:
            with self.folder(folder) as (descriptor, prefix):
                yield descriptor, prefix + (name or ".")
        except OSError as error:
            error.filename = path
            raise

    def stat(self, path: str) -> os.stat_result | None:
        try:
            with self.at(path) as (folder, name):
                return os.lstat(name, dir_fd=folder)
        except OSError as error:
            if error.errno not in NOTHING_THERE:
                raise
            return None

    def has_folder(self, path: str) -> bool:
        info = self.stat(path)
        return info is not None and stat.S_ISDIR(info.st_mode)

    def read(self, path: str) -> Blob | None:
        try:
            with self.at(path) as (folder, name):
                info = os.lstat(name, dir_fd=folder)
                if stat.S_ISDIR(info.st_mode):
                    return Blob(b"", info.st_mode, owner_of(info))
                if stat.S_ISLNK(info.st_mode):
                    return Blob(os.fsencode(os.readlink(name, dir_fd=folder)), stat.S_IFLNK | 0o777, owner_of(info))
                if not stat.S_ISREG(info.st_mode):
                    raise Error("not_a_file", f"{path} is a pipe, socket or device, not a file.")
                if info.st_size > MAX_FILE_BYTES:
                    raise Error("too_large", f"{path} is over {MAX_FILE_BYTES // MIB} MiB. Use a command on it.")
                with open(os.open(name, O_READ, dir_fd=folder), "rb", buffering=0) as file:
                    return Blob(file.readall(), info.st_mode, owner_of(info))
        except OSError as error:
            if error.errno not in NOTHING_THERE:
                raise
            return None

    def children(self, path: str) -> list[str]:
        return [f"{path}/{name}" for name in names_in(self.absolute(path))]

    def lookalikes(self, path: str) -> list[str]:
        """Files that a missing path may have meant: those of its name, in a short search."""
        found, name = [], path.rpartition("/")[2].lower()
        for folder, folders, files in islice(os.walk(self.root), 1000):
            folders[:] = sorted(f for f in folders if f[0] != "." and f != "node_modules")
            found += [self.relative(os.path.join(folder, file)) for file in files if file.lower() == name]
        found = [other for other in found if not self.hides(other)]
        return sorted(found, key=lambda other: not (other.endswith(path) or path.endswith(other)))[:3]


def new_file_mode() -> int:
    """The permissions that the user's umask leaves."""
    mask = os.umask(0o077)  # The only portable way to read it. A racing thread gets a stricter mask, never a laxer.
    os.umask(mask)
    return 0o777 & ~mask


def workspace_record(policy: Policy, key: str) -> Json | None:
    if not re.fullmatch("ws_[0-9a-f]{12}", key):
        return None
    return read_record(os.path.join(policy.state_dir, "workspaces", key), WORKSPACE_FORMAT)


def save_workspace(workspace: Workspace, **fields: Any) -> Json:
    folder = private_folder(workspace.policy.state_dir, "workspaces")
    with named_lock(workspace.policy.state_dir, f"record-{workspace.id}"):
        record = {**(workspace_record(workspace.policy, workspace.id) or {}), "root": workspace.root, **fields}
        write_record(os.path.join(folder, workspace.id), record, version=WORKSPACE_FORMAT)
    return record


def origins(policy: Policy, root: str) -> list[str]:
    """The folders that a workspace counts as. In a managed worktree those are the repository that it came from, and a
    root that was given inside that worktree."""
    if not within(root, policy.worktrees_dir):
        return [root]
    name = root[len(policy.worktrees_dir) :].strip(os.sep).partition(os.sep)[0]
    worktree = Workspace(os.path.join(policy.worktrees_dir, name), policy)
    record = workspace_record(policy, worktree.id)
    sources = field(record, "source", str) or root, field(field(record, "worktree", dict), "sourceRoot", str)
    given = [folder for folder in policy.roots if within(root, folder) and within(folder, worktree.root)]
    return [*filter(None, sources), *given]


def admit(policy: Policy, path: str | None = None) -> Workspace:
    """The workspace at a path, or the first root."""
    if not policy.roots:
        raise Error("no_root", "No folder is open to tools: the working directory is /. Start with --root DIR.")
    root = real_path(path, policy.roots[0]) if path else policy.roots[0]
    workspace = Workspace(root, policy)
    if not any(within_any(origin, policy.roots) for origin in origins(policy, root)):
        roots = ", ".join(policy.roots)
        raise Error("outside_roots", f"Path is outside allowed roots: {path or root}. The roots (--root) are: {roots}")
    if within_any(root, policy.hidden):
        raise Error("hidden_path", f"{root} is hidden from tools: it holds secrets or codex.py's own state.")
    if not os.path.isdir(root):
        raise Error("not_found", f"Workspace resolution failed: '{path or root}' is not an existing folder.")
    return workspace


# === Ignore rules ===
# Pure. Git's patterns as regular expressions that cannot backtrack without bound.

POSIX_CLASSES = {
    "alnum": "a-zA-Z0-9",
    "alpha": "a-zA-Z",
    "blank": r" \t",
    "cntrl": r"\0-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r"\s",
    "upper": "A-Z",
    "xdigit": "0-9a-fA-F",
}
GLOB_TOKEN = r"(?s)\\.|\*+|\[[!^]?\]?(?:\[:\w+:\]|\\.|[^\]\\\[]|\[(?!:\w+:\]))*\]|."
GROUP_NUMBERS = count()


def class_regex(token: str) -> str:
    negation, out = "^" if token[1] in "!^" else "", ""
    for name, low, high in re.findall(r"(?s)\[:(\w+):\]|(\\.|.)(?:-(\\.|.))?", token[1 + len(negation) : -1]):
        if name:
            out += POSIX_CLASSES.get(name, "")
        else:
            out += re.escape(low[-1]) + (f"-{re.escape(high[-1])}" if high and high[-1] > low[-1] else "")
    return f"(?!/)[{negation}{out}]" if out else "(?!)"


def join_with_gaps(pieces: list[str], gap: str) -> str:
    """The earliest match of a middle piece is always as good as any, so commit to it. `re` got atomic groups only in
    3.11; a look-ahead with a back-reference does the same."""
    out = pieces[0]
    for piece in pieces[1:-1]:
        name = f"g{next(GROUP_NUMBERS)}"
        out += f"(?=(?P<{name}>{gap}?{piece}))(?P={name})"
    return out + gap + pieces[-1] if len(pieces) > 1 else out


def name_regex(tokens: list[str], classes: bool) -> str:
    """One name of a pattern. Without `classes`, brackets stand for themselves."""
    pieces = [""]
    for token in tokens:
        if token[0] == "*":
            pieces.append("")
        elif token[0] == "[" and not classes:
            pieces[-1] += re.escape(token)
        elif token in ("[", "\\", "?"):
            pieces[-1] += "[^/]" if token == "?" else "(?!)"  # To git, an open bracket matches nothing.
        else:
            pieces[-1] += class_regex(token) if token[0] == "[" else re.escape(token[-1])
    return join_with_gaps(pieces, "[^/]*") + "/"


def glob_regex(pattern: str, plain_brackets: bool = False) -> str:
    """`*` and `?` stay within a name, and `**` crosses folders. The result is matched against the path plus "/".

    With `plain_brackets`, `[id]` also matches a name that is spelled so, as web frameworks name their folders.
    """
    names: list[list[str]] = [[]]
    for token in re.findall(GLOB_TOKEN, pattern):
        if token in ("/", "\\/"):
            names.append([])
        else:
            names[-1].append(token)
    runs = [""]
    for index, tokens in enumerate(names):
        if len(tokens) == 1 and tokens[0].startswith("**"):
            runs.append("[^/]+/" if index == len(names) - 1 else "")
        elif plain_brackets and any(token[0] == "[" for token in tokens):
            # The look-ahead keeps a name that fits both ways from being tried twice.
            plain = name_regex(tokens, classes=False)
            runs[-1] += f"(?:{plain}|(?!{name_regex(tokens, classes=False)}){name_regex(tokens, classes=True)})"
        else:
            runs[-1] += name_regex(tokens, classes=True)
    return join_with_gaps(runs, "(?:[^/]+/)*")


def expand_braces(pattern: str) -> list[str]:
    done, pending = [], [pattern]
    while pending:
        text = pending.pop()
        if group := re.search(r"\{([^{}]*,[^{}]*)\}", text):
            pending += [text[: group.start()] + choice + text[group.end() :] for choice in group[1].split(",")]
        else:
            done.append(text)
        if len(done) + len(pending) > 256:
            raise Error("invalid_input", "A glob's braces may give 256 alternatives at most.")
    return done


class Globs:
    """A caller's choice of files: a glob with {a,b}, or a list in which each `!glob` leaves files or folders out.

    A glob matches at any depth, unless it starts with / or ./
    """

    def __init__(self, text: str) -> None:
        if len(text) > 1000:
            raise Error("invalid_input", "A glob may have 1000 characters at most.")
        is_list = re.search(r"(?:^|[\s,])!", text)
        listed = re.split(r"[\s,]+(?![^{]*\})", text) if is_list else [text]
        patterns = [pattern for item in filter(None, listed) for pattern in expand_braces(item)]
        wanted = [pattern for pattern in patterns if not pattern.startswith("!")]
        unwanted = [pattern[1:] for pattern in patterns if pattern.startswith("!")]
        if not is_list and not unwanted and len(wanted) > 1:
            wanted.append(text)  # A name can have braces too.
        self.wanted = self.compiled(wanted or ["*"]).fullmatch
        self.unwanted = self.compiled(unwanted).match
        # Whoever spells out a name means it, even if it is ignored or a link.
        names = (name for pattern in wanted for name in pattern.split("/") if "*" not in name)
        self.names = {re.sub(r"\\(.)", r"\1", name) for name in names}
        self.by_place = any("/" in pattern.removeprefix("**/") for pattern in wanted)

    @staticmethod
    def compiled(patterns: list[str]) -> re.Pattern[str]:
        rooted = [re.sub(r"^\.?/", "", p) if p.startswith(("/", "./")) else "**/" + p for p in patterns]
        whole = [pattern + "**" if pattern.endswith("/") else pattern for pattern in rooted]
        return re.compile("|".join(glob_regex(pattern, plain_brackets=True) for pattern in whole) or "(?!)")

    def rules_out(self, path: str, start: str) -> bool:
        return bool(self.unwanted(path[len(start) :].lstrip("/") + "/") or (start and self.unwanted(path + "/")))

    def selects(self, path: str, start: str = "") -> bool:
        """A glob may be written from the root, or from the folder in which a search starts."""
        found = self.wanted(path + "/") or (start and self.wanted(path[len(start) + 1 :] + "/"))
        return bool(found) and not self.rules_out(path, start)


class IgnoreFile:
    """The rules of one file. The last that matches a path decides."""

    def __init__(self, text: str, base: str, any_case: bool) -> None:
        self.base = base  # The file's folder, from the repository's top, with a final slash.
        self.flags = re.IGNORECASE if any_case else 0
        self.rules: list[tuple[str, bool, bool, bool]] = []  # Regex, has a slash, folders only, ignores.
        for line in text.replace("\r\n", "\n").split("\n"):
            trimmed = line.rstrip(" ")
            backslashes = len(trimmed) - len(trimmed.rstrip("\\"))
            line = line[: len(trimmed) + backslashes % 2]  # An escaped space stays.
            pattern = line.removeprefix("!").removesuffix("/")
            if pattern and not line.startswith("#") and len(pattern) <= 1000:
                regex = glob_regex(pattern.removeprefix("/"))
                self.rules.append((regex, "/" in pattern, line.endswith("/"), not line.startswith("!")))
        # Most paths match no rule, and one search for names and one for paths shows that.
        groups = ("|".join(rule[0] for rule in self.rules if rule[1] == slash) or "(?!)" for slash in (False, True))
        self.any_name, self.any_path = (re.compile(group, self.flags).fullmatch for group in groups)

    def verdict(self, path: str, name: str, is_folder: bool) -> bool | None:
        subjects = name + "/", path[len(self.base) :] + "/"
        if self.any_name(subjects[0]) or self.any_path(subjects[1]):
            for regex, has_slash, folders_only, ignores in reversed(self.rules):
                if (is_folder or not folders_only) and re.fullmatch(regex, subjects[has_slash], self.flags):
                    return ignores
        return None


@lru_cache(maxsize=64)
def ignore_file(data: bytes, base: str, any_case: bool) -> IgnoreFile:
    """Compiling a usual .gitignore takes longer than walking a usual project, so the result is kept."""
    return IgnoreFile(decode_saved(data), base, any_case)


def is_ignored(files: Sequence[IgnoreFile], path: str, name: str, is_folder: bool) -> bool:
    for file in reversed(files):
        if (verdict := file.verdict(path, name, is_folder)) is not None:
            return verdict
    return False


# === Git's files ===
# Pure. Git's configuration and index, read without git: it may be missing, and it blocks on a FIFO.

CONFIG_LINE = (
    r"""(?m)^[ \t]*(?:\[(?P<section>[\w.-]+)(?:[ \t]+"(?P<subsection>(?:[^"\\\n]|\\.)*)")?\][ \t]*)?"""
    r"(?:(?P<key>[A-Za-z][\w-]*)[ \t]*(?:=(?P<value>(?:[^\\\n]|\\[\s\S])*))?)?"
)
CONFIG_ESCAPES = {"\n": "", "n": "\n", "t": "\t", "b": "\b"}
INDEX_STAT_BYTES = 40  # What an entry holds before its hash.
INDEX_EXTENDED_FLAG = 0x40


def config_value(raw: str) -> str:
    """Without quotes, escapes, a comment, and the blanks at its ends."""
    value, blanks, quoted = "", "", False
    for token in re.findall(r"\\[\s\S]|.", raw):
        if token in "#;" and not quoted:
            break
        if token.isspace() and not quoted:
            blanks += " " if value else ""
            continue
        value, blanks = value + blanks, ""
        if token == '"':
            quoted = not quoted
        else:
            value += CONFIG_ESCAPES.get(token[1], token[1]) if len(token) == 2 else token
    return value


def config_entries(text: str) -> Iterator[tuple[str, str]]:
    """Each key and value, in order, as `git config --list` spells them. A key with no value is true."""
    section = ""
    for line in re.finditer(CONFIG_LINE, text.replace("\r\n", "\n")):
        if line["section"]:
            section = line["section"].lower() + "."
            if line["subsection"] is not None:
                section += re.sub(r"\\(.)", r"\1", line["subsection"]) + "."
        if line["key"]:
            yield section + line["key"].lower(), "true" if line["value"] is None else config_value(line["value"])


def config_is_true(value: str) -> bool:
    return value.lower() not in ("", "false", "no", "off", "0")


def index_number(data: bytes, at: int) -> tuple[int, int]:
    """A number of variable length, as version 4 writes it, and where it ends."""
    number = data[at] & 0x7F
    while data[at] & 0x80 and number < len(data):
        at += 1
        number = (number + 1) << 7 | data[at] & 0x7F
    return number, at + 1


def parse_index(data: bytes, hash_bytes: int) -> tuple[list[bytes], str]:
    """The paths of an index, and for a split one the hash of its shared part. Damage ends the list."""
    version = int.from_bytes(data[4:8], "big")
    if data[:4] != b"DIRC" or version not in (2, 3, 4):
        return [], ""
    paths: list[bytes] = []
    path, at = b"", 12
    with suppress(IndexError, ValueError):
        for _ in range(int.from_bytes(data[8:12], "big")):
            flags = at + INDEX_STAT_BYTES + hash_bytes
            start = flags + (4 if data[flags] & INDEX_EXTENDED_FLAG else 2)
            if version == 4:  # A path is told by how it differs from the one before.
                dropped, start = index_number(data, start)
                end = data.index(0, start)
                path = (path[: len(path) - dropped] + data[start:end])[:MAX_PATH_CHARS]
                at = end + 1
            else:
                end = data.index(0, start)
                path = data[start:end]
                at += (end - at) // 8 * 8 + 8
            paths.append(path)
    while at + 8 + hash_bytes < len(data):  # Extensions: each has a name and a size.
        if data[at : at + 4] == b"link":
            return paths, data[at + 8 : at + 8 + hash_bytes].hex()
        at += 8 + int.from_bytes(data[at + 4 : at + 8], "big")
    return paths, ""


# === Walk ===
# What is in a workspace, and what git would ignore there. No process is started, no link is followed, and nothing
# blocks on a FIFO.

MAX_WALK_ENTRIES = 500_000
MAX_CONFIG_FILES = 50  # They can include each other.
SEARCH_SECS = 20
VERSION_CONTROL = (".git", ".hg", ".svn")


def read_small(path: str, folder: int | None = None, limit: int = MIB) -> bytes:
    """The start of a regular file, or nothing."""
    try:
        descriptor = os.open(path, O_READ, dir_fd=folder)
    except OSError:
        return b""
    try:
        info = os.fstat(descriptor)
        return os.read(descriptor, min(info.st_size, limit)) if stat.S_ISREG(info.st_mode) else b""
    finally:
        os.close(descriptor)


def read_linked(path: str) -> bytes:
    """Like `read_small`, for the files that git reads through links, as dotfile managers make them."""
    return b"" if "\0" in path else read_small(os.path.realpath(path))


def repository_top(root: str) -> str | None:
    while not os.path.exists(os.path.join(root, ".git")):
        if (parent := os.path.dirname(root)) == root:
            return None
        root = parent
    return root


def git_folders(root: str) -> tuple[str, str] | None:
    """The own and the common git folder of a linked worktree or a submodule, which lie outside it. Commands can rewrite
    `.git`, so the link back must agree."""
    marker = os.path.join(root, ".git")
    if not os.path.isfile(marker) or not (own := own_git_folder(root)) or within(own, root):
        return None
    common = os.path.dirname(os.path.dirname(own))
    with suppress(Error):
        if os.path.dirname(own) == os.path.join(common, "worktrees") and os.path.isfile(os.path.join(common, "HEAD")):
            if real_path(os.fsdecode(read_small(os.path.join(own, "gitdir")).strip()), own) == marker:
                return own, common
        texts = (os.fsdecode(read_small(os.path.join(own, name))) for name in ("config", "config.worktree"))
        work_tree = dict(chain.from_iterable(map(config_entries, texts))).get("core.worktree")
        if work_tree and real_path(work_tree, own) == root and os.path.isdir(os.path.join(own, "objects")):
            return own, own
    return None


def own_git_folder(top: str) -> str | None:
    """Where a repository, submodule or linked worktree keeps its HEAD and index. None if the folder is none of them."""
    folder = os.path.join(top, ".git")
    if (pointer := read_linked(folder)).startswith(b"gitdir:"):
        folder = os.path.join(top, os.fsdecode(pointer.removeprefix(b"gitdir:").strip()))
    return os.path.realpath(folder) if os.path.lexists(os.path.join(folder, "HEAD")) else None


@lru_cache(maxsize=8)
def indexed_paths(index: str, version: object, hash_bytes: int, any_case: bool) -> list[bytes]:
    """The tracked paths, sorted. `version` only tells the cache when the file has changed."""
    paths, shared = parse_index(read_small(index, limit=MAX_FILE_BYTES), hash_bytes)
    if shared:  # It may still list a few paths that are no longer tracked, which errs toward showing a file.
        rest = os.path.join(os.path.dirname(index), f"sharedindex.{shared}")
        paths += parse_index(read_small(rest, limit=MAX_FILE_BYTES), hash_bytes)[0]
    return sorted(map(bytes.lower, paths) if any_case else paths)


class Repository:
    """What git would know at the top of a work tree. A folder that is no repository gets the user's settings alone."""

    def __init__(self, top: str, home: str, env: Mapping[str, str]) -> None:
        self.top, self.home = top, home
        self.own = own_git_folder(top)
        self.common = self.own
        if self.own and (common := read_linked(os.path.join(self.own, "commondir")).strip()):
            self.common = os.path.join(self.own, os.fsdecode(common))
        self.user_folder = os.path.join(env.get("XDG_CONFIG_HOME") or os.path.join(home, ".config"), "git")
        self.files_read = 0
        self.config = dict(chain.from_iterable(map(self.read_config, self.config_files(env))))
        self.any_case = config_is_true(self.config.get("core.ignorecase", ""))
        self.paths: list[bytes] | None = None

    def config_files(self, env: Mapping[str, str]) -> Iterator[str]:
        """The weakest first."""
        if not config_is_true(env.get("GIT_CONFIG_NOSYSTEM", "")):
            yield env.get("GIT_CONFIG_SYSTEM", "/etc/gitconfig")
        if "GIT_CONFIG_GLOBAL" in env:
            yield env["GIT_CONFIG_GLOBAL"]
        else:
            yield os.path.join(self.user_folder, "config")
            yield os.path.join(self.home, ".gitconfig")
        if self.own and self.common:
            yield os.path.join(self.common, "config")
            yield os.path.join(self.own, "config.worktree")

    def read_config(self, path: str) -> Iterator[tuple[str, str]]:
        self.files_read += 1
        if self.files_read > MAX_CONFIG_FILES:
            return
        folder = os.path.dirname(path)
        for key, value in config_entries(decode_saved(read_linked(path))):
            conditional = re.fullmatch(r"includeif\.(.*)\.path", key)
            if key == "include.path" or (conditional and self.meets(conditional[1], folder)):
                yield from self.read_config(self.expand(value, folder))
            else:
                yield key, value

    def meets(self, condition: str, folder: str) -> bool:
        """Whether an `includeIf` holds. Those on the repository's place and on its branch are understood."""
        kind, _, pattern = condition.partition(":")
        if not self.own or kind not in ("gitdir", "gitdir/i", "onbranch") or len(pattern) > 1000:
            return False
        pattern += "**" if pattern.endswith("/") else ""
        if kind == "onbranch":
            subject = os.fsdecode(read_small(os.path.join(self.own, "HEAD")).strip()).removeprefix("ref: refs/heads/")
        else:
            subject = self.own.replace(os.sep, "/")
            rooted = pattern.startswith(("~/", "./")) or os.path.isabs(pattern)
            pattern = self.expand(pattern.removeprefix("./"), folder) if rooted else "**/" + pattern
        regex = glob_regex(pattern.replace(os.sep, "/").lstrip("/"))
        return bool(re.fullmatch(regex, subject.lstrip("/") + "/", re.IGNORECASE if kind == "gitdir/i" else 0))

    def expand(self, path: str, folder: str) -> str:
        return os.path.join(self.home, path[2:]) if path.startswith("~/") else os.path.join(folder, path)

    def rule_files(self) -> list[str]:
        """The sources of rules other than .gitignore, the weakest first."""
        users = self.expand(self.config.get("core.excludesfile", os.path.join(self.user_folder, "ignore")), self.top)
        return [users, os.path.join(self.common, "info", "exclude")] if self.common else [users]

    def tracked(self) -> list[bytes]:
        if self.paths is None:
            self.paths = []
            if self.own:
                hash_bytes = 32 if self.config.get("extensions.objectformat") == "sha256" else 20
                with suppress(OSError):
                    info = os.stat(index := os.path.join(self.own, "index"))
                    version = info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns
                    self.paths = indexed_paths(index, version, hash_bytes, self.any_case)
        return self.paths

    def tracks(self, path: str, is_folder: bool) -> bool:
        """Whether the index holds this file or submodule, or anything in this folder."""
        paths = self.tracked()
        name = os.fsencode(path).lower() if self.any_case else os.fsencode(path)

        def first_from(start: bytes) -> bytes:
            at = bisect_left(paths, start)
            return paths[at] if at < len(paths) else b""

        return first_from(name) == name or (is_folder and first_from(name + b"/").startswith(name + b"/"))


class Scope(NamedTuple):
    """The rules that hold in one folder."""

    repository: Repository
    prefix: str  # The folder, from the repository's top, with a final slash.
    files: tuple[IgnoreFile, ...]
    excluded: bool = False  # A rule matched this folder or one above it, so only what is tracked counts here.

    def matches(self, name: str, is_folder: bool) -> bool:
        return self.excluded or is_ignored(self.files, self.prefix + name, name, is_folder)

    def ignores(self, name: str, is_folder: bool) -> bool:
        return self.matches(name, is_folder) and not self.repository.tracks(self.prefix + name, is_folder)

    def with_own_rules(self) -> Scope:
        data = b"" if self.excluded else read_small(os.path.join(self.repository.top, self.prefix, ".gitignore"))
        if not data:
            return self
        return self._replace(files=(*self.files, ignore_file(data, self.prefix, self.repository.any_case)))


class Ignores:
    """Tells what git would ignore in a workspace, whether or not there is a repository or a git program.

    Each folder's rules are read once, when first needed, so make a new one to see rules that have changed. A nested
    repository or submodule starts afresh, unless it is itself ignored.
    """

    def __init__(self, workspace: Workspace, home: str, env: Mapping[str, str] | None = None) -> None:
        self.workspace, self.home = workspace, home
        self.env = os.environ if env is None else env
        self.scopes: dict[str, Scope] = {}

    def ignored(self, path: str, is_folder: bool) -> bool:
        """True if rules match the path or a folder above it, and it neither is nor holds a tracked file."""
        folder, _, name = path.rpartition("/")
        return bool(name) and self.scope(folder).ignores(name, is_folder)

    def scope(self, folder: str) -> Scope:
        if folder not in self.scopes:
            if not self.scopes:
                self.scopes[""] = self.root_scope()
            unknown = list(takewhile(lambda path: path not in self.scopes, chain([folder], parents(folder))))
            for path in reversed(unknown):
                above, _, name = path.rpartition("/")
                self.scopes[path] = self.below(self.scopes[above], name)
        return self.scopes[folder]

    def root_scope(self) -> Scope:
        root = self.workspace.root
        top = repository_top(root) or root
        scope = self.top_scope(top)
        for name in filter(None, root[len(top) :].split(os.sep)):
            scope = self.below(scope, name)
        # A repository of dotfiles in HOME ignores everything, and has no say in the projects under it.
        return self.top_scope(root) if scope.excluded else scope

    def top_scope(self, top: str) -> Scope:
        repository = Repository(top, self.home, self.env)
        sources = filter(None, map(read_linked, repository.rule_files()))
        return Scope(
            repository, "", tuple(ignore_file(data, "", repository.any_case) for data in sources)
        ).with_own_rules()

    def below(self, outer: Scope, name: str, names: Container[str] = (".git", ".gitignore")) -> Scope:
        """The scope of a subfolder. A caller that has listed it saves two looks at the disk by giving its `names`."""
        if ".git" in names and not outer.ignores(name, True):
            folder = os.path.join(outer.repository.top, outer.prefix, name)
            if os.path.lexists(os.path.join(folder, ".git")) and own_git_folder(folder):
                return self.top_scope(folder)
        scope = Scope(outer.repository, f"{outer.prefix}{name}/", outer.files, outer.matches(name, True))
        return scope.with_own_rules() if ".gitignore" in names else scope


FileKind = Literal["file", "folder", "other"]  # The last is for links and devices.


class Entry(NamedTuple):
    path: str
    kind: FileKind
    dir_fd: int | None  # With `name`, reaches the entry until the walk moves on.
    name: str


class Unlisted(NamedTuple):
    """A folder that a walk has yet to list."""

    path: str
    real: str  # The same, unless the walk came through a link.
    outer: Scope | None  # That of the folder above, where it is at hand.


def kind_of(entry: os.DirEntry[str]) -> FileKind:
    if entry.is_file(follow_symlinks=False):
        return "file"
    return "folder" if entry.is_dir(follow_symlinks=False) else "other"


class Walk:
    """The entries under a folder that git would not ignore: each folder's own in order, then its subfolders'.

    It keeps account of all that it passes over, so that a result can say what it does not cover.
    """

    def __init__(self, workspace: Workspace, settings: Settings, cancel: Cancel, secs: float = SEARCH_SECS) -> None:
        self.workspace, self.cancel = workspace, cancel
        self.ignores = Ignores(workspace, settings.home, settings.env)
        self.deadline = time.monotonic() + secs
        self.with_ignored = False
        self.named: set[str] = set()  # Entries of these names are wanted although they are ignored, or are links.
        self.followed: set[str] = set()
        self.partial = False
        self.ignored: list[str] = []  # A folder has a final slash.
        self.links: list[str] = []
        self.unreadable: list[str] = []

    def entries(self, start: str, skip: Iterable[str] = (), recurse: bool = True) -> Iterator[Entry]:
        pending, seen = [Unlisted(start, start, None)], 0
        skipped = {*VERSION_CONTROL, *skip} - self.named
        while pending:
            self.cancel.check()
            if seen > MAX_WALK_ENTRIES or time.monotonic() > self.deadline:
                self.partial = True
                return
            folder, below = pending.pop(), list[Unlisted]()
            with ExitStack() as stack:
                try:
                    descriptor, prefix = stack.enter_context(self.workspace.folder(folder.real))
                    with os.scandir(prefix if descriptor is None else descriptor) as scan:
                        found = {entry.name: entry for entry in islice(scan, MAX_WALK_ENTRIES + 1)}
                except OSError:
                    if folder.path == start:
                        raise
                    self.unreadable.append(folder.path + "/")
                    continue
                seen += len(found)
                self.partial |= len(found) > MAX_WALK_ENTRIES
                for path, kind, name in self.sift(folder, found, skipped, below):
                    yield Entry(path, kind, descriptor, prefix + name)
            if recurse:
                pending += reversed(below)

    def sift(
        self, folder: Unlisted, found: Mapping[str, os.DirEntry[str]], skipped: set[str], below: list[Unlisted]
    ) -> list[tuple[str, FileKind, str]]:
        """The path, kind and name of what counts in a folder. The folders among that are added to `below`."""
        scope = self.scope_of(folder, found)
        ignores = scope.ignores if scope and (scope.files or scope.excluded) else None
        base, real_base = (path + "/" if path else "" for path in (folder.path, folder.real))
        kept = []
        for name in sorted(found.keys() - skipped):
            path, kind = base + name, kind_of(found[name])
            if self.workspace.hidden and self.workspace.hides(real_base + name):
                continue
            if ignores and name not in self.named and ignores(name, kind == "folder"):
                self.ignored.append(path + "/" if kind == "folder" else path)
                continue
            kept.append((path, kind, name))
            if kind == "folder":
                below.append(Unlisted(path, real_base + name, scope))
            elif kind == "other" and found[name].is_symlink():
                if name in self.named and (target := self.follow(path)) is not None:
                    below.append(Unlisted(path, target, None))
                else:
                    self.links.append(path)
        return kept

    def scope_of(self, folder: Unlisted, names: Container[str]) -> Scope | None:
        """None where nothing is left out: whoever names an ignored folder wants to see into it."""
        name = folder.real.rpartition("/")[2]
        if self.with_ignored:
            return None
        if folder.outer and name not in self.named:
            return self.ignores.below(folder.outer, name, names)
        if not (scope := self.ignores.scope(folder.real)).excluded:
            return scope
        absolute = self.workspace.absolute(folder.real)
        return self.ignores.top_scope(absolute) if ".git" in names and own_git_folder(absolute) else None

    def follow(self, link: str) -> str | None:
        """The folder in the workspace that a link leads to. Each link is followed once, since links can rule a loop."""
        with suppress(Error):
            if (itself := self.workspace.locate(link, follow=False)) not in self.followed:
                self.followed.add(itself)
                return self.workspace.locate_folder(link)
        return None


# === Languages ===
# Pure. What an outline knows of each language, as patterns. A comment or string that is never closed runs to the end of
# the text, since a pattern that failed there would be tried again at each later opening, in quadratic time.
#
# A rule sees a statement's head: no comments or decorators, every string and bracket emptied, and a space only between
# two words. So `static <T> List<T> of(T item) throws E { ... }` arrives as `static<>List<>of()throws E{}`.

# Where a statement stands: in a file or namespace, among a type's members, in a block of code, in round or square
# brackets, or in one of Go's `type (...)` groups.
Standing = Literal["top", "type", "code", "list", "group"]
DefinitionKind = Literal["function", "type", "module", "heading", "variable"]
IN_BRACES: tuple[Standing, ...] = ("top", "type", "code")
OUTSIDE_CODE: tuple[Standing, ...] = ("top", "type")
MAX_COMMENT_NESTING = 3


class Rule(NamedTuple):
    """One form of definition. Without a name it is a mere wrapper, such as `extern "C" {}`, and is not listed."""

    kind: DefinitionKind  # A variable is listed only if there are definitions in it.
    head: str  # Its group `name` is the name, and `alias` another by which it is known.
    places: tuple[Standing, ...] = IN_BRACES
    naming: str = ""  # For a name that lies in brackets: this is searched in the source, and its groups are joined.
    inside: Standing | None = None  # What its body is, where the kind does not tell.


class Language(NamedTuple):
    """With a `separator`, a definition ends where its brackets close. Without, where the lines under it end."""

    name: str
    endings: str
    comment: str
    literal: str
    rules: tuple[Rule, ...]
    template: str = ""  # A quote, and what opens code inside such a string.
    separator: str = ""  # Between two statements, whose brackets have been emptied.
    decorator: str = "(?!)"
    generics: bool = False  # Whether < and > can be brackets.
    directive: str = "(?!)"  # A line for the preprocessor. Its group `macro` is a definition's name.
    rank: str = r"(?m)^(?P<rank>[ \t]*)(?=\S)"  # A line is under those before it whose group `rank` is shorter.
    goes_on: str = "(?!)"  # A line that belongs to a definition although it is not under it.
    closer: str = ""  # If there is such a word, it alone ends a definition, on a line that is not under it.


def in_line(quote: str) -> str:
    """A string that closes on its line. A quote that does not, as in JSX's `Don't`, is left alone."""
    return rf"{quote}(?<!\\{quote})[^{quote}\\\n]*(?:\\[\s\S][^{quote}\\\n]*)*{quote}"


def over_lines(quote: str) -> str:
    return rf"{quote}[^{quote}\\]*(?:\\[\s\S][^{quote}\\]*)*{quote}?"


def up_to(start: str, end: str) -> str:
    return rf"{start}[\s\S]*?(?:{end}|\Z)"


def nesting_comment(depth: int = MAX_COMMENT_NESTING) -> str:
    inner = nesting_comment(depth - 1) + "|" if depth else ""
    return rf"/\*(?:[^*/]+|{inner}/|\*(?!/))*(?:\*/)?"


SHORT_STRING = in_line('"') + "|" + in_line("'")
C_COMMENT = r"//.*|" + up_to(r"/\*", r"\*/")
NESTING_COMMENT = r"//.*|" + nesting_comment()
TEXT_BLOCK = r'"""(?:[^"\\]+|\\[\s\S]|"(?!""))*(?:""")?'
HERE_DOCUMENT = r"""[ \t]*["'\\]?(?P<word>\w+)\b.*(?:\n(?![ \t]*(?P=word)\b{}).*)*(?:\n[ \t]*(?P=word))?"""
ANNOTATION = r"@(?!interface\b)[\w$.:]+(?:<>)?(?:\(\))?"
DIRECTIVE = (
    r"(?m:^)[ \t]*#[ \t]*(?:define[ \t]+(?P<macro>\w+)(?=\()|(?P<branch>if|el|endif))?"
    rf"(?:[^\\\n/\"']+|\\\r?[\s\S]|{C_COMMENT}|{SHORT_STRING}|.)*"
)
AFTER_BLOCK = r"(?<=\{\})(?!\s*[,=.;])"
DEFINED = r"(?P<name>[\w$]+)"
MODIFIERS = r"(?:\w+ )*?"
NOT_A_STATEMENT = (
    r"(?!(?:if|else|for|foreach|while|do|switch|case|try|catch|return|throw|yield|await|assert|synchronized(?=\()"
    r"|using|lock|fixed|goto|function|sizeof|static_assert|_Static_assert|typedef|friend)\b)"
)

PYTHON = Language(
    "Python",
    ".py .pyi .pyw",
    comment="#.*",
    literal="|".join([TEXT_BLOCK, TEXT_BLOCK.replace('"', "'"), SHORT_STRING]),
    rules=(Rule("function", rf"(?:async )?def {DEFINED}"), Rule("type", rf"class {DEFINED}")),
    decorator="@.*",
    goes_on=r"[)\]}]",
)

JS_NAME = r'(?P<name>#?[\w$]+|\[\]|"")'
JS_TYPED = r"[?!]?(?::(?:[^=]|=>)*)?"
JS_FUNCTION = r"(?:async ?)?(?:function\b|(?:<>)?\(\)(?::[^=]*)?=>|[\w$]+=>)"
JS_VARIABLE = rf"(?:export )?(?:const|let|var) {DEFINED}{JS_TYPED}="
JS_MODIFIERS = r"(?:(?:public|private|protected|static|abstract|override|readonly|declare|async|get|set)\b ?)*\*?"
JS_METHOD = rf"{JS_MODIFIERS}{JS_NAME}\??(?:<>)?\(\)"
JS_TYPE = r"(?:void|string|number|boolean|any|unknown|never|[A-Z][\w.]*)(?:<>|\[\]|[|&][\w.]+)*"
JS_EXPORT = r"(?:(?:export|default|declare|abstract|const|return) )*"
JAVASCRIPT = Language(
    "JavaScript and TypeScript",
    ".js .jsx .mjs .cjs .ts .tsx .mts .cts",
    comment=rf"(?<!http:)(?<!https:)(?:{C_COMMENT})",
    literal="|".join(
        [
            SHORT_STRING,
            # A slash opens a regex where no value has come before it.
            r"(?:(?<=[(,=:\[&|?;])|(?<=[\s(]!)|(?<==>)|(?<=\breturn)|(?m:^)(?=[ \t]*/\S))[ \t]*/(?![/*>])"
            r"(?:[^/\\\[\n]+|\\.|\[(?:[^\]\\\n]+|\\.)*\]?)*/?",
        ]
    ),
    template="`${",
    rules=(
        Rule("function", rf"{JS_EXPORT}!?(?:async )?function[ *]{DEFINED}", (*IN_BRACES, "list")),
        Rule("function", rf"export (?P<name>default) ?{JS_FUNCTION}"),
        Rule("type", r"export (?P<name>default) class(?:\{| extends )"),
        Rule("type", rf"{JS_EXPORT}(?:class|interface|enum) (?!extends ){DEFINED}.*\{{\}}"),
        Rule("type", rf"{JS_EXPORT}type {DEFINED}(?:<>)?="),
        Rule("module", rf'{JS_EXPORT}(?:(?:namespace|module)\b ?|(?=global))(?P<name>[\w$.]+|"")\{{\}}'),
        Rule("function", rf"{JS_VARIABLE}(?:{JS_FUNCTION}|(?:React\.)?(?:memo|forwardRef|useCallback)\b)"),
        Rule("type", rf"{JS_VARIABLE}class\b"),
        Rule("variable", JS_VARIABLE, ("top",)),
        Rule("function", rf"{JS_MODIFIERS}{JS_NAME}{JS_TYPED}={JS_FUNCTION}", ("type",)),
        Rule("function", rf"(?:this\.)?(?P<name>[\w$.]+)={JS_FUNCTION}"),
        Rule("type", r"(?P<name>[\w$.]+)=class\b"),
        Rule("function", rf"(?!new\(){JS_METHOD}(?:[:{{]|$)", ("type",)),
        Rule(
            "function", rf"(?!(?:if|for|while|switch|catch|with|function|await)\(){JS_METHOD}(?::.*)?\{{\}}$", ("code",)
        ),
        # In braces, `name: () => void` declares a type and defines nothing.
        Rule("function", rf"{JS_NAME}:(?!(?:<>)?\(\)=>{JS_TYPE}$){JS_FUNCTION}", ("code",)),
    ),
    separator=(
        r";|,(?!(?:\s*[\w$.]+(?:<>)?\s*,){0,20}\s*[\w$.]+(?:<>)?\s*\{\})"  # Not in `implements A, B {}`.
        r"|(?<=\{\})(?=[ \t]*[\w$#*@])(?![ \t]*(?:as|satisfies|extends) )"
        r"|(?<=\{\})(?=[^\S\n]*\n\s*\{)"
        r'|(?<=[\w$)\]}">!])(?<!=>)(?<!\bextends)(?<!\bimplements)[^\S\n]*\n'
        r"(?!\s*(?:[-+.?:|&=/%{,;>]|\* |(?:extends|implements|as|satisfies|instanceof)\s))"
    ),
    decorator=ANNOTATION,
    generics=True,
)

GO = Language(
    "Go",
    ".go",
    comment=C_COMMENT,
    literal=SHORT_STRING + "|`[^`]*`?",
    rules=(
        Rule("function", rf"func {DEFINED}", ("top",)),
        Rule("function", r"func\(\)\w+\(\)", ("top",), naming=r"(\w+)(?:\[[^\[\]]*\])?\s*\)\s*(\w+)"),
        Rule("type", rf"type {DEFINED}"),
        Rule("module", r"type\(\)", inside="group"),
        Rule("type", DEFINED, ("group",)),
        Rule("function", rf"{DEFINED}\(\)(?<!func\(\))", ("type",)),
    ),
    separator=r';|(?<=[\w)\]}"])[^\S\n]*\n',
)

RUST_MODIFIERS = r'(?:(?:pub|default|const|async|unsafe|safe|auto|extern)\b(?: |\(\)|""|\[\])?)*'
RUST = Language(
    "Rust",
    ".rs",
    comment=NESTING_COMMENT,
    literal="|".join(
        [up_to(r'\b[bc]?r(?P<hashes>#*)"', '"(?P=hashes)'), over_lines('"'), r"'(?:\\.[^'\n]{0,9}|[^'\\])'"]
    ),
    rules=(
        Rule("function", rf"{RUST_MODIFIERS}fn (?:r#)?(?P<name>\w+)"),
        Rule("type", rf"{RUST_MODIFIERS}(?:struct|enum|union|trait|type) (?P<name>\w+)"),
        Rule("module", rf"{RUST_MODIFIERS}mod (?P<name>\w+)"),
        Rule(
            "type",
            rf"{RUST_MODIFIERS}impl\b(?:<>)?(?:.*?\bfor\b(?!<>[\w&]))?(?:[ &*]|'\w+|(?:mut|const|dyn)\b|\w*::)*"
            r"(?P<name>[\w$]+|\[\]|\(\)|!)",
        ),
        Rule("function", rf"(?:macro_rules!|{RUST_MODIFIERS}macro )(?P<name>\w+)"),
    ),
    separator=r";|#!\[\]|" + AFTER_BLOCK,
    decorator=r"#\[\]",
    generics=True,
)

C_ATTRIBUTE = r"(?:[A-Z_][A-Z_\d]*|__attribute__|__declspec|alignas|decltype|noexcept|requires|explicit)\(\)"
C_NAME = r"(?P<name>(?:\w+(?:<>)?::)*(?:operator\b(?:\(\))?[^(]*|~?\w+))(?:<>)?\(\)"
C_BEFORE_NAME = rf"(?:{C_ATTRIBUTE}|\"\"|\[\]|[\w :<>*&])*?(?:(?<![\w:~])|(?=~))(?!{C_ATTRIBUTE})"
C_AFTER_NAME = r"(?:$|[{:=&,A-Z_-]|\[\].|(?:const|volatile|noexcept|throw|override|final|requires|try|asm)\b)"
C_TAG = rf"(?:struct|union|enum|class)\b(?:{C_ATTRIBUTE}|\[\]| |class |struct |[A-Z_\d]+(?: (?!final)|\[\]))*"
C_FAMILY = Language(
    "C and C++",
    ".c .h .cc .cpp .cxx .c++ .hh .hpp .hxx .h++ .inl .cu .cuh .ino",
    comment=C_COMMENT,
    literal="|".join(
        [up_to(r'R"(?P<fence>[^\s()"]{0,16})\(', r'\)(?P=fence)"'), r"(?!(?<=[\da-fA-F])'\w\w)(?:" + SHORT_STRING + ")"]
    ),
    rules=(
        Rule("module", r'(?:\w+ )?extern""\{\}|namespace\{\}'),
        Rule("module", rf"{MODIFIERS}namespace (?P<name>[\w:]+).*\{{\}}"),
        Rule("type", r"typedef\b[^{]*\(\)\(\)", naming=r"(\w+)\s*\)\s*\("),
        Rule(
            "type",
            rf"typedef {MODIFIERS}{C_TAG}(?P<alias>\w*)(?::[^{{]*)?\{{\}}(?:{C_ATTRIBUTE}|\w+ |\*)*(?P<name>\w+)",
        ),
        Rule("type", rf"typedef\b[^,]*?\b(?P<name>\w+)(?:\[\]|\(\))*?(?:{C_ATTRIBUTE})?(?:,|$)"),
        Rule("type", r"(?:template<>)?using (?P<name>\w+)="),
        Rule("type", rf"(?:\w+(?: |\(\)|<>))*?{C_TAG}(?P<name>\w+(?:::\w+)*)(?:<>)? ?(?:final)?(?::[^{{]*)?\{{\}}"),
        Rule("function", r"[\w *]*[ *](?P<name>\w+) (?:OF|__P|PARAMS)\(\)$", ("top",)),  # A prototype from before ANSI.
        Rule("function", rf"(?=\w+(?:<>)?::){C_NAME}(?:.*\{{\}}|.*=default)", ("top",)),
        Rule(
            "function",
            rf"(?:friend\b(?=.*\{{\}})|{NOT_A_STATEMENT}){C_BEFORE_NAME}(?<=.){C_NAME}{C_AFTER_NAME}",
            OUTSIDE_CODE,
        ),
        Rule("function", rf"(?!{C_ATTRIBUTE}|[a-z_]+\(\)$){NOT_A_STATEMENT}{C_NAME}{C_AFTER_NAME}", ("type",)),
        Rule("function", r"[\w *]+\(\)\(\)\{\}", ("top",), naming=r"\([\s*]*(\w+)"),
        # The likes of TEST(Suite, Case) { ... }
        Rule("function", r"[A-Z_\d]+\(\)\{\}", ("top",), naming=r"\(\s*(\w+)(?:,\s*(\w+)\s*\))?"),
        Rule("function", rf"{NOT_A_STATEMENT}{C_BEFORE_NAME}{C_NAME}.*\{{\}}", OUTSIDE_CODE),
        Rule("function", rf"{NOT_A_STATEMENT}[\w *&]*?\b(?P<name>\w+)\(\)(?:const)?\{{\}}", OUTSIDE_CODE),
    ),
    separator=(
        r";(?!(?:[^;{}=]{1,80};){0,12}\s*\{\})"  # Not after the parameters of a K&R function.
        rf"|{AFTER_BLOCK}(?!\s*\{{)"  # Not after the initialisers of a constructor.
        rf"(?!\s*(?:{C_ATTRIBUTE}\s*|[A-Z_]+ )?\**\w+(?:\[\])*\s*[,;=])"  # Not in `struct {} name;`.
        r"|\b(?:public|private|protected|signals|slots)\s*:(?!:)"
        r"|(?<=[A-Z)])[ \t]*\n[ \t\r]*\n(?!\s*[{:])"  # After a macro that needs no semicolon.
    ),
    generics=True,
    directive=DIRECTIVE,
)

JAVA_TYPE = Rule(
    "type", rf"[\w @-]*?\b(?:class|interface|enum|struct|record(?! class| struct)) @?{DEFINED}(?:[ :<({{]|$)"
)
JAVA_METHOD = rf"{NOT_A_STATEMENT}[\w$ .<>\[\]?*]*?(?<=[ >\]?*]){DEFINED}(?:<>)?\(\)"
JAVA = Language(
    "Java",
    ".java",
    comment=C_COMMENT,
    literal=TEXT_BLOCK + "|" + SHORT_STRING,
    rules=(
        JAVA_TYPE,
        Rule("function", JAVA_METHOD, OUTSIDE_CODE),
        Rule("function", rf"(?!new ){JAVA_METHOD}(?:throws [^{{]*)?\{{\}}", ("code",)),  # In an anonymous class.
        Rule("function", rf"(?![A-Z_\d]{{2,}}\(){DEFINED}\(\)(?:throws [^{{]*)?\{{\}}$", ("type",)),
        Rule("function", r"(?:public |private )?(?P<name>[A-Z]\w*[a-z]\w*)\{\}$", ("type",)),  # A record's constructor.
    ),
    separator=";|" + AFTER_BLOCK,
    decorator=ANNOTATION,
    generics=True,
)

CSHARP_TYPED = r"(?:[\w .<>?*]|(?<=[\w>])\(\)(?=\w)|^\(\))*?(?<=[ >?*).])"
CSHARP = Language(
    "C#",
    ".cs .csx",
    comment=C_COMMENT,
    literal="|".join([up_to('(?P<quotes>"{3,})', "(?P=quotes)"), r'@\$?"(?:[^"]+|"")*"?', SHORT_STRING]),
    rules=(
        Rule("module", r"namespace (?P<name>[\w.]+)\{\}"),
        Rule("type", rf"{MODIFIERS}delegate\b.*?\b{DEFINED}(?:<>)?\(\)$", OUTSIDE_CODE),
        JAVA_TYPE._replace(places=OUTSIDE_CODE),
        Rule("function", r"[^={]*?\b(?P<name>operator\b[^(]*)\(\)", ("type",)),
        Rule("function", rf"(?:{CSHARP_TYPED})?(?P<name>~?\w+)(?:<>)?\(\)(?:$|[:{{]|=>|where )", ("type",)),
        Rule("function", rf"{CSHARP_TYPED}{DEFINED}(?:\{{\}}|=>)", ("type",)),  # A property.
        Rule("function", rf"(?!new\b){JAVA_METHOD}(?:\{{\}}|=>)", ("top", "code")),
    ),
    separator=";|" + AFTER_BLOCK,
    decorator=r"\[\]",
    generics=True,
    directive=DIRECTIVE,
)

KOTLIN = Language(
    "Kotlin",
    ".kt .kts",
    comment=NESTING_COMMENT,
    literal="|".join([up_to('"""', '"{3,}'), in_line("'"), in_line("`")]),
    template='"${',
    rules=(
        Rule("type", rf"{MODIFIERS}(?:class|interface|object|typealias) {DEFINED}"),
        Rule("type", rf"{MODIFIERS}(?P<name>companion) object\b"),
        Rule("function", rf'{MODIFIERS}fun\b[^=:{{]*?(?P<name>\b\w+|"")\(\)'),
        Rule("function", rf"{MODIFIERS}(?P<name>constructor)\(\)", ("type",)),
    ),
    separator=(
        r';|(?:(?<=[\w)\]}">?!])|(?<=\.\*))(?<!->)(?<!\belse)(?<!\bwhere)(?<!\bif \(\))[^\S\n]*\n'
        r"(?!\s*(?:[.?:={,&|]|(?:where|by|else|catch|finally|as)\b))"
        r"(?!(?<=[\w>]\n)\s*(?:@\w+\s+)?(?:(?:public|private|internal|protected) )?constructor\b)"
    ),
    decorator=ANNOTATION,
    generics=True,
)

RUBY = Language(
    "Ruby",
    ".rb .rake .gemspec .ru Rakefile Gemfile",
    comment="#.*|" + up_to("(?m:^)=begin", r"\n=end"),
    literal="|".join(
        [
            r"<<(?:[-~]|(?=[A-Z'\"]))(?![ \t])" + HERE_DOCUMENT.format(r"\r?\n"),
            r"""\$['"`]|(?<=[\s(,\[])\?\\?[^\w\s]""",  # A variable such as $', and a character such as ?".
            over_lines("'"),
            in_line("`"),
            r"(?:(?<=[(\[,=~|&!])|(?<=\bwhen)|(?<=\bif))[ \t]*" + over_lines("/"),
            r"%[qQrwWi]?(?:\{[^{}]*\}|\([^()]*\)|\[[^\[\]]*\])|%[qQr](?P<fence>[!|/'\"]).*?(?:(?P=fence)|(?=\n))",
        ]
    ),
    rules=(
        Rule("function", rf"{MODIFIERS}def\b ?(?:[@$]*\w+(?:\.|::))?(?P<name>\w+(?:[?!]|=(?=\())?|[^\w(;]+)"),
        Rule("type", r"(?:class|module)\b ?(?P<name>[\w:]+)"),
    ),
    template='"#{',
    closer=r"end\b",
)

PHP = Language(
    "PHP",
    ".php .phtml",
    comment=r"#(?!\[).*|" + C_COMMENT,
    literal="|".join(
        [
            over_lines('"'),
            over_lines("'"),
            "<<<" + HERE_DOCUMENT.format(""),
            r"(?:\A|\?>)[\s\S]*?(?:<\?(?:php)?|\n(?=\n\Z))",  # The page around the code.
        ]
    ),
    rules=(
        Rule("function", rf'(?:"")?{MODIFIERS}function[ &]{DEFINED}'),
        Rule("type", rf'(?:"")?(?!new |return ){MODIFIERS}(?:class|interface|trait|enum) {DEFINED}.*\{{\}}'),
        Rule("module", r'(?:"")?namespace (?P<name>[\w\\]+)\{\}'),
    ),
    separator=r';|"\s*"|(?<=\{\})',
    decorator=r"#\[\]",
)

SH_FUNCTION_NAME = r"(?P<name>[\w:.+@/-]+)"
SHELL_SCRIPT = Language(
    "shell",
    ".sh .bash .zsh .ksh .bats .bashrc .zshrc .profile",
    comment=r"(?<![^\s;(])#.*",
    literal="|".join(
        [
            r"\\[\s\S]|\(\([^()\n]*\)\)",  # The second may hold a shift, which is no here-document.
            r"(?<!<)<<-?(?![ \t]*\d)" + HERE_DOCUMENT.format(r"\r?\n"),
            r"\$" + over_lines("'"),
            "'[^']*'?",
        ]
    ),
    template='"$(',
    rules=(
        Rule("function", rf"(?:then |else |do )?function {SH_FUNCTION_NAME}", (*IN_BRACES, "list")),
        Rule("function", rf"(?:then |else |do )?{SH_FUNCTION_NAME}\(\)[{{(]", (*IN_BRACES, "list")),
    ),
    separator=r";|&&|\|\||(?<=\S)[^\S\n]*\n(?!\s*\{\})(?!(?<=\(\)\n)\(\))",
)

MARKDOWN = Language(
    "Markdown",
    ".md .markdown .mdx",
    comment="(?!)",
    literal="|".join(
        [
            r"(?m:^)[ \t]*(?P<fence>`{3,}(?!`)(?!.*`)|~{3,}).*(?:\n(?![ \t]*(?P=fence)[`~]*[ \t\r]*\n).*)*(?:\n.*)?",
            r"\A---\r?\n[\s\S]*?\n---",
            up_to("(?m:^)<!--", "-->"),
        ]
    ),
    rules=(Rule("heading", "", naming=r"\A[ \t]*(.*?)(?:[ \t]+#+)?[ \t\r]*(?:\n|$)"),),
    rank=r"(?m)^ {0,3}(?:(?P<rank>#{1,6})[ \t]"
    r"|(?<![^\n\r]\n)(?<![^\n]\r\n)(?=\w.*\n(?:(?P<first>=+)|--+)[ \t\r]*$))",
)
LANGUAGES = (PYTHON, JAVASCRIPT, GO, RUST, C_FAMILY, JAVA, KOTLIN, CSHARP, RUBY, PHP, SHELL_SCRIPT, MARKDOWN)
INTERPRETERS = {
    r"python[\d.]*": PYTHON,
    "node|deno|bun": JAVASCRIPT,
    "ruby": RUBY,
    "php": PHP,
    "(?:ba|da|[akz])?sh": SHELL_SCRIPT,
}


def language_of(filename: str, text: str) -> Language | None:
    """By the name's ending, or else by a first line that names an interpreter."""
    name = filename.rpartition("/")[2]
    ending = name[name.rfind(".") :].lower() if "." in name else name
    for language in LANGUAGES:
        if ending in language.endings.split():
            return language
    first_line = text[:200].partition("\n")[0] if text.startswith(("#!", "\ufeff#!")) else ""
    for program, language in INTERPRETERS.items():
        if re.search(rf"[/ ](?:{program})\b", first_line):
            return language
    return None


# === Outlines ===
# Pure. The definitions in a text, in time linear in its size. Comments and strings are masked, what is left is cut
# into statements, and a language's rules say which of those define something. Python that parses goes through `ast`.

MAX_OUTLINE_CHARS = 16 * MIB
MAX_AST_CHARS = MIB  # A syntax tree takes a hundred times the memory of its text.
MAX_NAMED_CHARS = 2 * MIB  # Where an outline is a courtesy, which nobody asked to wait for.
MAX_HEAD_CHARS = 300
MAX_SIGNATURE_CHARS = 120
# Masks keep every offset. Each of these counts as white space.
COMMENT_MASK = "\f"
BRANCH_MASKS = {"if": "\x1c", "el": "\x1d", "endif": "\x1e"}
CLOSING_BRACKETS = {"(": ")", "[": "]", "{": "}", "<": ">"}
BRACKET = r"[(){}\[\]\x1c-\x1e]"
ANGLE_BRACKET = r"<(?<!<<)(?<!operator<)(?![<=])(?:(?<=\w<)|(?<=template <)|(?! ))|>(?<![=-]>)|;"
AFTER_SIGNATURE = r"(?<==>)|\s=\s(?!0|default|delete)|\swhere\s|\s:\s[\w:]+(?:<>)?(?:\(\)|\{\}[,\s])"
ONE_LINER = r"[\s;)]end\s*$|\bdef [^\s(]+(?:\([^()]*\) ?| )=\s"  # Ruby has these two.
BODY_PLACES: dict[DefinitionKind, Standing] = {"type": "type", "module": "top"}


class Definition(NamedTuple):
    """Lines count from 1."""

    name: str  # With those of the definitions around it, as in Class.method.
    kind: DefinitionKind
    signature: str
    depth: int
    first: int  # With its decorators and the comment above them.
    line: int
    last: int
    alias: str = ""


class Outline(NamedTuple):
    definitions: list[Definition]  # In the order of the text.
    caveat: str = ""  # Why some may be missing or end on the wrong line.


class Extent(NamedTuple):
    """A definition by its offsets in the text."""

    lead: int  # Where its decorators start.
    start: int
    end: int
    name: str
    kind: DefinitionKind
    signature: str
    alias: str = ""


class MaskedText:
    """A text, and a copy of the same length in which comments are blank and strings are empty."""

    def __init__(self, text: str, language: Language) -> None:
        self.language = language
        # After the added line ends, only a string or a comment that is never closed can reach the end of the text.
        self.text = re.sub(r"[\f\x1c-\x1e]", " ", text.removeprefix("\ufeff")) + "\n\n"
        self.line_ends = [found.start() for found in re.finditer("\n", self.text)]
        self.line_count = text.count("\n") + (not text.endswith("\n"))
        self.macros: list[Extent] = []
        self.sound = True
        self.code = "".join(self.masked()) + "\n"

    def masked(self) -> Iterator[str]:
        language, at = self.language, 0
        opener = language.template[0] if language.template else "(?!)"
        hidden = f"(?P<comment>{language.comment})|(?P<directive>{language.directive})|{language.literal}"
        next_hidden = re.compile(f"{hidden}|(?P<template>{opener})").search
        while found := next_hidden(self.text, at):
            yield self.text[at : found.start()]
            at = self.template_end(found.end()) if found["template"] else found.end()
            self.sound &= at < len(self.text)
            yield self.mask(found, at - found.start())
        yield self.text[at:]

    def template_end(self, at: int) -> int:
        """Where a string ends that has code in it, which can hold such strings in turn."""
        language = self.language
        quote, hole = language.template[0], language.template[1:]
        left, right = hole[-1], CLOSING_BRACKETS[hole[-1]]
        in_string = re.compile(rf"\\[\s\S]|{quote}|{re.escape(hole)}")
        in_code = re.compile(f"{language.comment}|{language.literal}|[{quote}{left}{right}]")
        awaited = [quote]
        while awaited and (found := (in_string if awaited[-1] == quote else in_code).search(self.text, at)):
            at = found.end()
            if found[0] == awaited[-1]:
                awaited.pop()
            elif found[0] in (quote, hole, left):
                awaited.append(quote if found[0] == quote else right)
        return len(self.text) if awaited else at

    def mask(self, found: re.Match[str], size: int) -> str:
        if found["comment"]:
            return COMMENT_MASK * size
        if found["directive"]:
            if found["macro"]:
                signature = self.signature(found.start(), found.start() + found[0].find(")") + 1, self.text)
                self.macros.append(Extent(found.start(), *found.span(), found["macro"], "function", signature))
            return BRANCH_MASKS.get(found["branch"], "").ljust(size)
        return '"'.ljust(size - 1) + '"' if size > 1 else " " * size

    def line_at(self, offset: int) -> int:
        return bisect_left(self.line_ends, offset) + 1

    def line_start(self, line: int) -> int:
        return self.line_ends[line - 2] + 1 if line > 1 else 0

    def with_comment(self, offset: int) -> int:
        """The line of an offset, or the first line of the comment that stands right above it."""
        line = first = self.line_at(offset)
        if offset - self.line_start(line) > MAX_HEAD_CHARS or self.code[self.line_start(line) : offset].strip():
            return line
        while line > 1:
            line -= 1
            start = self.line_start(line)
            above = self.code[start : self.line_start(line + 1)]
            if above.strip() or COMMENT_MASK not in above or self.text.startswith("#!/", start):
                break
            if not start or self.code[start - 1] != COMMENT_MASK:  # Else the comment began further up.
                first = line
        return first

    def signature(self, start: int, end: int, code: str = "") -> str:
        """A stretch of the text on one line, without its comments."""
        end = min(end, start + 10 * MAX_SIGNATURE_CHARS)
        text, code = self.text[start:end], (code or self.code)[start:end]
        if COMMENT_MASK in code:
            text = " ".join(text[kept.start() : kept.end()] for kept in re.finditer(f"[^{COMMENT_MASK}]+", code))
        text = " ".join(text.split())
        return shorten(re.sub(r"(?<=[(\[]) |,? (?=[)\]])", "", text), MAX_SIGNATURE_CHARS)


def pair_brackets(source: MaskedText) -> dict[int, int]:
    """Where each bracket closes. A brace outranks the others, and a < that nothing closes was a comparison."""
    code, pairs = source.code, {}
    opened: list[int] = []
    braces = 0
    for at in bracket_offsets(source, opened):
        char = code[at]
        if char in CLOSING_BRACKETS:
            opened.append(at)
            braces += char == "{"
            continue
        while opened and char != ">" and code[opened[-1]] == "<":
            opened.pop()
        while char == "}" and braces and code[opened[-1]] != "{":
            source.sound &= code[opened.pop()] == "<"
        if opened and CLOSING_BRACKETS[code[opened[-1]]] == char:
            pairs[opened.pop()] = at
            braces -= char == "}"
        elif char == "}":
            source.sound = False
    unclosed = [at for at in opened if code[at] != "<"]
    source.sound &= not unclosed
    return {**pairs, **{at: len(code) - 1 for at in unclosed if code[at] == "{"}}


def bracket_offsets(source: MaskedText, opened: Sequence[int]) -> Iterator[int]:
    """If a branch of an #if changes what is open, the other branches would do so again, and are passed over."""
    depths: list[int] = []
    passing = 0  # The level of the #if whose other branches are being passed over.
    for found in re.finditer(f"{BRACKET}|{ANGLE_BRACKET}" if source.language.generics else BRACKET, source.code):
        char = found[0]
        if char == BRANCH_MASKS["if"]:
            depths.append(len(opened))
        elif char == BRANCH_MASKS["el"]:
            if depths and not passing and depths[-1] != len(opened):
                passing = len(depths)
        elif char == BRANCH_MASKS["endif"]:
            passing = 0 if passing == len(depths) else passing
            del depths[-1:]
        elif not passing:
            yield found.start()


class Bracketed:
    """What lies between two brackets, with the brackets inside it emptied."""

    def __init__(self, code: str, pairs: dict[int, int], start: int, end: int) -> None:
        self.start = start
        self.inner: list[int] = []  # Where each inner bracket opens in the code.
        self.marks: list[int] = []  # Where it opens in the flat text.
        self.pairs = pairs
        pieces, size = [], 0
        next_bracket, at = re.compile(r"[(\[{<]").search, start
        while found := next_bracket(code, at, end):
            at = found.end()
            if found.start() in pairs:
                pieces.append(code[start:at])
                size += at - start
                self.inner.append(found.start())
                self.marks.append(size - 1)
                at = start = pairs[found.start()]
        self.flat = "".join(pieces) + code[start:end]

    def offset(self, at: int) -> int:
        """From a place in the flat text to that in the code."""
        before = bisect_left(self.marks, at) - 1
        return self.start + at if before < 0 else self.pairs[self.inner[before]] + at - self.marks[before] - 1

    def statements(self, language: Language) -> Iterator[tuple[int, int, int]]:
        """For each: where its decorators start, where it starts, and where it ends."""
        decorators = re.compile(rf"\s*()(?:(?:{language.decorator})\s*)*").match
        separators = (found.span() for found in re.finditer(language.separator, self.flat))
        at, lead = 0, None
        for end, after in (*separators, (len(self.flat), 0)):
            if prefix := decorators(self.flat, at, end):
                if lead is None and prefix.start(1) < end:
                    lead = prefix.start(1)
                if lead is not None and prefix.end() < end:
                    closed = self.flat[end:after] == ";"
                    yield lead, prefix.end(), after if closed else at + len(self.flat[at:end].rstrip())
                    lead = None
            at = after


def statement_head(statement: str, language: Language) -> str:
    """A statement as the rules see it. A long one loses its middle, which bounds the time that a rule can take."""
    words = re.sub(language.decorator, " ", statement).split()
    head = re.sub(r" (?:(?![\w$])|(?<![\w$] ))", "", " ".join(words)).removesuffix(";")
    return head if len(head) <= MAX_HEAD_CHARS else head[: MAX_HEAD_CHARS - 40] + head[-40:]


@lru_cache(maxsize=64)
def rules_in(name: str, place: Standing) -> list[tuple[Rule, re.Pattern[str]]]:
    language = next(language for language in LANGUAGES if language.name == name)
    return [(rule, re.compile(rule.head)) for rule in language.rules if place in rule.places]


def recognise(source: MaskedText, statement: str, start: int, place: Standing) -> tuple[Rule, str, str] | None:
    """The first rule that fits a statement, and the name and alias that it gives."""
    rules = rules_in(source.language.name, place)
    head = statement_head(statement, source.language) if rules else ""
    for rule, pattern in rules:
        if found := pattern.match(head):
            groups = found.groupdict("")
            name, naming = groups.get("name", ""), rule.naming
            if name in ('""', "[]"):
                naming = r"""(?:"([^"]*)|'([^']*)|`([^`]*))""" if name == '""' else r"(\[[^\[\]]*\])"
            if naming:
                parts = re.search(naming, source.text[start : start + MAX_HEAD_CHARS])
                name = ".".join(filter(None, parts.groups())) if parts else name
            return rule, re.sub(r"(?:<>)?::|\.prototype\.", ".", name), groups.get("alias", "")
    return None


def block_signature(source: MaskedText, block: Bracketed, start: int, end: int, kind: DefinitionKind) -> str:
    """A statement without its body, its value, or the constraints that follow its parameters."""
    statement, after = block.flat[start:end].rstrip(";"), ""
    size = len(statement.removesuffix("{}"))
    if statement.startswith("typedef") and (body := statement.rfind("{}")) >= 0:
        size, after = body, " {...} " + " ".join(statement[body + 2 :].split())
    elif kind == "variable":
        size = statement.find("=")
    elif kind == "function" and (rest := re.compile(AFTER_SIGNATURE).search(statement, statement.find("()") + 1)):
        size = min(size, rest.start())
    return shorten(source.signature(block.offset(start), block.offset(start + size)) + after, MAX_SIGNATURE_CHARS)


def by_brackets(source: MaskedText, cancel: Cancel) -> Iterator[Extent]:
    code, pairs = source.code, pair_brackets(source)
    braces = sorted(at for at in pairs if code[at] == "{")
    pending: list[tuple[int, int, Standing]] = [(0, len(code), "top")]
    while pending:
        cancel.check()
        opening, closing, place = pending.pop()
        block = Bracketed(code, pairs, opening, closing)
        places: dict[int, Standing] = {}
        for lead, start, end in block.statements(source.language):
            if not (known := recognise(source, block.flat[start:end], block.offset(start), place)):
                continue
            rule, name, alias = known
            for at in block.inner[bisect_left(block.marks, start) : bisect_left(block.marks, end)]:
                if code[at] == "{" or rule.inside:
                    places[at] = rule.inside or BODY_PLACES.get(rule.kind, "code")
            if name:
                offsets = block.offset(lead), block.offset(start), block.offset(end - 1) + 1
                yield Extent(*offsets, name, rule.kind, block_signature(source, block, start, end, rule.kind), alias)
        for at in block.inner:
            holds_braces = bisect_left(braces, at) < bisect_left(braces, pairs[at])
            if (holds_braces or at in places) and pairs[at] - at > 3:
                pending.append((at + 1, pairs[at], places.get(at, "code" if code[at] == "{" else "list")))


def ranked_lines(source: MaskedText) -> Iterator[tuple[int, int, int, int]]:
    """Each line that counts: its rank, and where it starts, its words start, and it ends."""
    for line in re.finditer(source.language.rank, source.code):
        # Markdown's other kind of heading is underlined, with = for the first level and - for the second.
        rank = len(line["rank"].expandtabs()) if line["rank"] is not None else 1 if line["first"] else 2
        yield rank, line.start(), line.end(), source.code.index("\n", line.end())


def by_rank(source: MaskedText) -> Iterator[Extent]:
    """For languages that nest by indentation or by the level of a heading."""
    code, language = source.code, source.language
    decorator, goes_on = re.compile(language.decorator).match, re.compile(language.goes_on).match
    closer = re.compile(language.closer or "(?!)").match
    unclosed: list[tuple[int, Extent]] = []
    lead = None
    for rank, margin, start, end in ranked_lines(source):
        if goes_on(code, start):
            continue
        while unclosed and unclosed[-1][0] >= rank and not language.closer:
            yield unclosed.pop()[1]._replace(end=last_code(code, margin))
        if closer(code, start):
            while unclosed and unclosed[-1][0] > rank:  # Its own closer was not where it belongs.
                yield unclosed.pop()[1]._replace(end=last_code(code, margin))
            if unclosed and unclosed[-1][0] == rank:
                yield unclosed.pop()[1]._replace(end=end)
        lead = start if lead is None else lead
        if decorator(code, start):
            continue
        if known := recognise(source, code[start:end], start, "top"):
            rule, name, _ = known
            found = Extent(lead, start, end, name, rule.kind, line_signature(source, margin, end))
            if language.closer and re.search(ONE_LINER, code[start:end]):
                yield found
            else:
                unclosed.append((rank, found))
        lead = None
    end = last_code(code, len(code))
    yield from (found._replace(end=end) for _, found in unclosed)


def last_code(code: str, before: int) -> int:
    """Where the code ends, without the blanks and comments that come before an offset."""
    while before and code[before - 1].isspace():
        before -= 1
    return before


def line_signature(source: MaskedText, start: int, end: int) -> str:
    """A definition's first line, and the lines that its brackets run into."""
    depth = 0
    for mark in re.finditer(r"[()\[\]:\n]", source.code[start : start + 10 * MAX_SIGNATURE_CHARS]):
        depth += (mark[0] in "([") - (mark[0] in ")]") if source.language is not MARKDOWN else 0
        if depth <= 0 and (mark[0] == "\n" or (mark[0] == ":" and source.language is PYTHON)):
            return source.signature(start, start + mark.start())
    return source.signature(start, end)


def python_tree(text: str) -> ast.Module:
    import ast

    text = well_formed(re.sub(r"\r(?!\n)", " ", text.removeprefix("\ufeff")))  # Only LF ends a line here.
    with silenced_warnings():
        if sys.version_info < (3, 11):  # There `ast` crashes on a very deep tree, which this refuses.
            import symtable

            symtable.symtable(text, "<outline>", "exec")
        return ast.parse(text)


def by_syntax_tree(source: MaskedText, tree: ast.Module) -> Iterator[Extent]:
    import ast

    pending: list[ast.AST] = [tree]
    while pending:
        node = pending.pop()
        for part in "body", "orelse", "finalbody", "handlers", "cases":
            pending += getattr(node, part, ())
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            lead = source.line_start(min(part.lineno for part in (node, *node.decorator_list)))
            start, end = source.line_start(node.lineno), source.line_ends[(node.end_lineno or node.lineno) - 1]
            kind: DefinitionKind = "type" if isinstance(node, ast.ClassDef) else "function"
            yield Extent(lead, start, end, node.name, kind, line_signature(source, start, end))


def nest_definitions(source: MaskedText, found: Iterable[Extent]) -> list[Definition]:
    ordered = sorted(found, key=lambda one: (one.start, -one.end))
    definitions: list[Definition] = []
    around: list[tuple[int, str]] = []  # The end and the name of each definition that is still open.
    for index, one in enumerate(ordered, 1):
        if one.kind == "variable" and (index == len(ordered) or ordered[index].start >= one.end):
            continue
        while around and around[-1][0] <= one.start:
            around.pop()
        name = f"{around[-1][1]}.{one.name}"[-MAX_HEAD_CHARS:] if around else one.name
        last = min(source.line_at(one.end - 1), source.line_count)
        lines = source.with_comment(one.lead), source.line_at(one.start), last
        definitions.append(Definition(name, one.kind, one.signature, len(around), *lines, one.alias))
        around.append((one.end, name))
    return definitions


def outline(filename: str, text: str, cancel: Cancel | None = None) -> Outline | None:
    """The definitions in a file's text. None if its language is not known."""
    if not (language := language_of(filename, text)):
        return None
    if len(text) > MAX_OUTLINE_CHARS:
        return Outline([], f"it is over {MAX_OUTLINE_CHARS // MIB} MiB, too large to outline")
    source, caveat = MaskedText(text, language), ""
    if language is PYTHON and len(text) <= MAX_AST_CHARS:
        try:
            return Outline(nest_definitions(source, by_syntax_tree(source, python_tree(text))))
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            where = f" at line {error.lineno}" if isinstance(error, SyntaxError) and error.lineno else ""
            version = "{}.{}".format(*sys.version_info)
            caveat = f"Python {version} cannot parse it{where}, so this goes by indentation"
    found = by_brackets(source, cancel or Cancel()) if language.separator else by_rank(source)
    definitions = nest_definitions(source, [*source.macros, *found])
    if not source.sound:
        caveat = "its brackets or quotes do not seem to pair up, so definitions may be missing or end wrongly"
    return Outline(definitions, caveat)


def definitions_named(definitions: Sequence[Definition], symbol: str) -> list[Definition]:
    """The definitions that a caller means: by a whole name or its last parts, in any language's spelling."""
    symbol = symbol.strip().removesuffix("()")
    spellings = {
        symbol,
        symbol.lstrip("# "),
        re.sub(r"::|->|(?<=\w)#|\.prototype\.", ".", re.sub(r"[(*)]", "", symbol)),
    }
    endings = tuple("." + spelling for spelling in spellings)
    found = [one for one in definitions if one.name in spellings or one.name.endswith(endings) or one.alias == symbol]
    # The name of a class does not mean its constructors, and a qualified one means itself before any longer one.
    types = {one.name for one in found if one.kind == "type"}
    found = [one for one in found if one.name.rpartition(".")[0] not in types]
    return [one for one in found if one.name in spellings and "." in one.name] or found


def enclosing(definitions: Sequence[Definition], line: int) -> Definition | None:
    """The innermost definition that holds a line."""
    return next((one for one in reversed(definitions) if one.first <= line <= one.last), None)


def enclosing_names(filename: str, data: bytes, lines: Iterable[int]) -> list[str]:
    """For each line, the name of the definition around it, or nothing."""
    found = outline(filename, as_latin1(decode_saved(data))) if len(data) <= MAX_NAMED_CHARS else None
    around = (enclosing(found.definitions if found else (), line) for line in lines)
    return [one.name if one else "" for one in around]


# === Patch parsing ===
# Pure. Text in any format becomes `Edit`s. Prose around a patch is skipped; a line that may belong to one never is.

NO_FILE = "/dev/null"
HUNK_HEADER = r"@@ -(\d{1,12})(?:,(\d{1,12}))? \+(\d{1,12})(?:,(\d{1,12}))? ?(?:@@(.*)|$)"
MAIL_START = r"From [0-9a-f]{40,64} "
BLOCK_OPEN = r"(?:<{5,9} SEARCH>?|-{3,} SEARCH)\s*$"
BLOCK_CLOSE = r"(?:>{5,9}|\+{3,}) REPLACE\s*$"
# The first line of a patch, behind any indentation or mail quoting.
OPENER = r"(?m)^([ \t>]*)(?:\*\*\* Begin Patch|<{5,9} SEARCH|-{3,} SEARCH|diff --git |--- .*\n\1\+\+\+ )"
# A removed or added line, as against an item of a list, a rule or a number in prose.
CHANGED_LINE = r"[-+](?:[^-+>\s\d]|\t| {4})|\+  "
# Lines that tools and wrappers put directly after a hunk.
AFTER_HUNK = (
    r"diff |Index: |={5}|Only in |Binary files |Common subdirectories|commit [0-9a-f]{7}|From |-- ?$|```|~~~"
    r"|\*\*\* (?:End|Begin)|</\w+>\s*$|[A-Z_]{1,12}\s*$|base-commit: |Submodule |Property changes on: "
)
# "```python", or the "<source>python" and "<pre>" that aider asks for when the code itself holds backticks.
FENCE = r"(?:```+|~~~+|</?\w+>)[\w+#-]*"
MAX_EDITS = 200
Form = Literal["diff", "envelope", "blocks"]
Action = Literal["update", "create", "delete", "move", "copy"]
Split = tuple[list[str], list[str]]  # A block's old and new lines.


class Hunk(NamedTuple):
    lines: list[str]  # Each starts with " ", "-" or "+".
    start: int | None = None  # Where the old side is said to be, counted from 0.
    new_start: int | None = None
    anchors: tuple[str, ...] = ()
    at_end: bool = False
    old_open: bool = False  # The old side's last line has no line end.
    new_open: bool = False
    maybe_cut: bool = False  # The patch stops here, short of the counts, so it is whole only at the file's end.
    spare: int = 0  # How many final lines may be prose or padding, to be dropped if the hunk fits nowhere with them.

    @property
    def toggles_line_end(self) -> bool:
        """Whether it adds or removes the final line end, which it can do only at the end of the file."""
        return self.old_open != self.new_open

    def side(self, skip: str) -> list[str]:
        return [line[1:] for line in self.lines if line[0] != skip]


class Edit(NamedTuple):
    """One operation on one file."""

    form: Form
    action: Action
    names: tuple[str, ...]  # The path. A plain diff can leave several readings, of which the tree picks one.
    source: str = ""
    hunks: Sequence[Hunk] = ()
    blocks: Sequence[list[Split]] = ()  # Per block, each way to split it into old and new.
    mode: int = 0  # Git's mode for the result, where stated.
    binary: tuple[str, bytes] | None = None
    blob_ids: tuple[str, str] = ("", "")
    series: int = 0  # Which mail or commit this is from.
    from_git: bool = False  # It has a `diff --git` line, so its paths may start at the top of the repository.
    from_diff: bool = False  # `diff -r` printed it, from two real files.


class Patch(NamedTuple):
    edits: list[Edit]
    notes: list[str]


def tidy_patch(text: str, notes: list[str]) -> list[str]:
    """Undo what saving, mailing or pasting did to a patch, and split it into lines."""
    text = text.removeprefix("\ufeff")
    # `git diff --color=always`, or a copy from a terminal.
    coloured = re.search(r"(?m)^[ \t>]*\x1b\[[0-9;]*m(?:diff |--- |@@ |\*\*\* )", text)
    if coloured and not re.search(OPENER, text[: coloured.start()]):  # After a plain header, colour is content.
        text = re.sub(r"\x1b\[[0-9;]*[mK]", "", text)
        notes.append("removed colour codes from the patch")
    if "\n" not in text.rstrip("\n") and "\r" in text:  # Pasted through a terminal, which sends CR for each line end.
        text = text.replace("\r", "\n")
    openers = list(re.finditer(OPENER, text))
    first = next((opener for opener in openers if not opener[1]), openers[0] if openers else None)
    if first is None:
        return text.split("\n")
    # A diff of a CRLF file has CR on its body lines only. On a header, it came from saving the patch.
    if text[first.start() :].partition("\n")[0].endswith("\r"):
        text = text.replace("\r\n", "\n").removesuffix("\r")
    lines, margin = text.split("\n"), first[1]  # "> " in a reply to a mail, or four spaces in a list.
    if not margin:
        return lines
    if "Begin Patch" in first[0] and not margin.strip():
        inside = text[text.index(first[0]) :].partition("*** End Patch")[0].split("\n")
        if not all(line.startswith(margin) or not line.strip() for line in inside):
            return lines  # Only its markers are indented, which the format allows.
    notes.append("removed the indentation or quoting in front of the patch")
    return [without_margin(line, margin) for line in lines]


def without_margin(line: str, margin: str) -> str:
    """A line that lacks the margin gets a NUL in front, so that it cannot pass for a line of the patch."""
    if line.startswith(margin):
        return line[len(margin) :]
    return "" if line.rstrip() in ("", margin.rstrip()) else "\0" + line


def unquote_name(text: str) -> str:
    """A file name from a diff header, without git's quoting or a timestamp."""
    if quoted := re.match(r'"((?:[^"\\]|\\.)*)"', text):
        letters = dict(zip(b"abtnvfr", b"\a\b\t\n\v\f\r"))

        def unescape(match: re.Match[bytes]) -> bytes:
            return bytes([int(match[1], 8) if len(match[1]) == 3 else letters.get(match[1][0], match[1][0])])

        return to_text(re.sub(rb"\\([0-3][0-7]{2}|.)", unescape, to_bytes(quoted[1])))
    name, tab, _ = text.partition("\t")
    name = re.sub(r"^([ab])\\", r"\1/", name)  # "a\src\f", as written on Windows. The planner sees to the rest.
    # "f 2024-01-02 10:00", where the tab has become a space.
    return name if tab else re.sub(r" \d{4}-\d\d-\d\d \d\d:\d\d[\d:. +-]*$", "", name).rstrip()


def header_name(text: str) -> str:
    if re.search(r"\s\((?:nonexistent|revision 0)\)\s*$", text):  # Subversion's names for the absent side.
        return NO_FILE
    # `diff -N` dates the absent side at the epoch, in local time.
    epoch = re.search(r"\s(19(?:70-01-01|69-12-31)) (\d\d):(\d\d):00(?:\.0+)? ?(?:([+-]\d\d)(\d\d))?\s*$", text)
    if epoch:
        local = int(epoch[2]) * 60 + int(epoch[3]) - (1440 if epoch[1].startswith("1969") else 0)
        if not epoch[4] or local == int(epoch[4]) * 60 + int(epoch[4][0] + epoch[5]):
            return NO_FILE
    return unquote_name(text)


def split_git_names(text: str) -> tuple[str, str]:
    """The two names of a `diff --git` line. Spaces are not quoted, so split where the halves name one file."""
    if quoted := re.fullmatch(r'("(?:[^"\\]|\\.)*"|[^"]+) ("(?:[^"\\]|\\.)*")', text):
        return unquote_name(quoted[1]), unquote_name(quoted[2])
    for space in islice(re.finditer(" ", text), 200):
        old, new = text[: space.start()], text[space.end() :].rstrip()
        if old == new or ("/" in old and old.partition("/")[2] == new.partition("/")[2]):
            return old, new
    return "", ""


def name_readings(old: str, new: str) -> tuple[str, ...]:
    """The paths that a pair of header names can mean, the likeliest first."""
    separator = "/" if "/" in old + new else "\\"  # "old\f" and "new\f", from diff on Windows.
    (old_top, _, old_rest), (new_top, _, new_rest) = old.partition(separator), new.partition(separator)
    if NO_FILE in (old, new) or old == new:
        name = old if new == NO_FILE else new
        return (name[2:], name) if name[:2] in ("a/", "b/") else (name,)
    if old_rest and old_rest == new_rest and old_top:  # "i/f" and "w/f" from git, or "old/f" and "new/f" from diff -r.
        is_prefix = len(old_top) == len(new_top) == 1 or ".." in (old_top, new_top)
        return (new_rest,) if is_prefix else (new_rest, new)
    return new, old  # "f.orig" and "f", or "f" and "f.new".


def inflate(lines: list[str], size: int) -> bytes:
    import base64
    import zlib

    if size > MAX_FILE_BYTES:
        raise ValueError(f"it is over {MAX_FILE_BYTES // MIB} MiB")
    lengths = "?ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
    packed = b"".join(base64.b85decode(line[1:])[: lengths.index(line[0])] for line in lines)
    inflater = zlib.decompressobj()
    with suppress(zlib.error):
        data = inflater.decompress(packed, size + 1)
        if len(data) == size and inflater.eof:
            return data
    raise ValueError("it does not unpack to its stated size")


def read_hunk_body(body: list[str]) -> Hunk:
    """Take the `\\ No newline` markers out of a hunk's lines, and give empty lines their space."""
    lines: list[str] = []
    opened = ""
    for line in body:
        if line.startswith("\\"):
            opened += lines[-1][0].replace(" ", "-+") if lines else ""
        else:
            lines.append(line if line.rstrip("\r") else " " + line)  # Editors and models strip that lone space.
            if opened:  # Only the last line of a side can lack its end.
                opened = "" if lines[-1][0] == " " else opened.replace(lines[-1][0], "")
    return Hunk(lines, old_open="-" in opened, new_open="+" in opened)


def without_padding(body: list[str]) -> list[str]:
    """Empty lines at the end of a hunk most often just set it apart from what follows."""
    end = len(body)
    while end and not body[end - 1]:
        end -= 1
    return body[:end]


def counted_length(body: list[str], old_count: int, new_count: int) -> int | None:
    """How many lines of a body its counts cover, or None if no number does."""
    for length, line in enumerate(body):
        if line[:1] != "\\":
            if old_count == new_count == 0:
                return length
            old_count -= line[:1] != "+"
            new_count -= line[:1] != "-"
            if old_count < 0 or new_count < 0:
                return None
    return len(body) if old_count == new_count == 0 else None


class PatchParser:
    """Reads a text from top to bottom, once. It gives every edit in it, or raises: it never gives only some."""

    def __init__(self, text: str, default_path: str = "") -> None:
        self.notes: list[str] = []
        self.lines = tidy_patch(text, self.notes)
        self.terminated = not self.lines[-1]
        if self.terminated:
            self.lines.pop()
        self.at = 0
        self.edits: list[Edit] = []
        self.block_path = default_path
        self.blocks: dict[str, list[list[Split]]] = {}  # By path, since the last edit in another format.
        self.fence: int | None = None  # The line of the code fence that is open.
        self.series = 0

    def peek(self, ahead: int = 0) -> str:
        """A line, or past the end one that opens and continues nothing."""
        return self.lines[self.at + ahead] if self.at + ahead < len(self.lines) else "\0"

    def fail(self, reason: str, code: str = "invalid_patch") -> NoReturn:
        raise Error(code, f"Invalid patch: line {min(self.at + 1, len(self.lines))}: {reason}")

    def truncated(self, sign: str) -> NoReturn:
        self.fail(f"the patch looks truncated: {sign}. Send it again, whole.", "truncated_patch")

    def parse(self) -> Patch:
        while self.at < len(self.lines):
            line = self.peek()
            # An indented marker opens a patch only at first. Later it is more likely a diff's context line.
            if line.strip() == "*** Begin Patch" and (line[0] == "*" or not self.edits):
                self.envelope()
            elif re.match(BLOCK_OPEN, line):
                self.block()
            elif line.startswith("diff --git ") or self.at_file_header():
                self.section()
            elif line.startswith("@@") and self.edits and self.edits[-1].form == "diff":
                self.later_hunks()
            else:
                self.prose(line)
        if not self.edits:
            wanted = "a unified diff with ---/+++ headers, a *** Begin Patch envelope, or SEARCH/REPLACE blocks"
            raise Error("invalid_patch", f"Invalid patch: no change was found in it. Send {wanted}.")
        if self.fence is not None and self.edits[-1].form != "envelope":
            self.truncated(f"the code fence of line {self.fence + 1} is never closed")
        if self.edits[-1].form == "blocks" and self.lines[-1].startswith("<<<"):
            self.truncated("it stops inside a SEARCH marker")
        return Patch(self.edits, self.notes)

    def prose(self, line: str) -> None:
        last = self.edits[-1] if self.edits else None
        if fence := re.match(r" {0,3}(?:```+|~~~~?)([^`~]*)$", line):
            self.fence = self.at if self.fence is None or fence[1].strip() else None
        elif line[:1] == "-" and self.fence is not None and re.search(r"sh(?:ell)?\s*$", self.lines[self.fence]):
            pass  # "-k name", an option of a command in a "```sh" block.
        elif last and last.form == "diff" and last.series == self.series and re.match(CHANGED_LINE, line):
            self.fail(f"{shorten(line, 80)!r} is outside any hunk. Does a line above it lack its space, '+' or '-'?")
        elif re.match(MAIL_START, line):
            self.skip_mail_message()
        elif re.match(r"commit [0-9a-f]{40}", line):
            self.series += 1
        elif re.match(r"diff --(?:cc|combined) |@@@ ", line):
            self.fail("combined diffs of a merge cannot be applied. Diff against one parent.")
        elif re.match(r"\*{15}", line) and self.peek(1).startswith("*** "):
            self.fail("context diffs (diff -c) are not supported. Use diff -u.")
        elif re.match(r"Binary files .* differ", line):
            self.fail("a binary change has no data. Make the patch with git diff --binary.")
        elif re.match(r"\*\*\* (?:Add|Update|Delete) File: ", line):
            self.fail("this operation is outside *** Begin Patch and *** End Patch.")
        elif re.match(BLOCK_CLOSE, line):
            self.fail("this REPLACE marker has no <<<<<<< SEARCH line before it.")
        elif re.match(HUNK_HEADER, line):
            self.fail("this hunk has no file. Put '--- a/PATH' and '+++ b/PATH' lines before it.")
        elif re.match(OPENER, f"{line.lstrip(chr(0))}\n{self.peek(1).lstrip(chr(0))}"):
            if not self.series and ">" not in line.partition("-")[0]:  # Only mails and logs quote other patches.
                self.fail("this patch is not indented like the rest. Start all of them in the same column.")
            self.notes.append(f"ignored the indented or quoted patch on line {self.at + 1}")
        elif line.startswith("Only in "):
            self.notes.append(f"'{shorten(line)}' has no content, so it was skipped; use diff -N")
        elif line.startswith("Property changes on: ") and self.peek(1).startswith("____"):
            self.skip_properties()
        elif (
            line.startswith("Index: ") and self.peek(1).startswith("====") and self.peek(2)[:4] not in ("--- ", "diff")
        ):
            self.notes.append(f"'{shorten(line)}' may have no content, as for an empty or binary file: check it")
        self.at += 1

    def skip_properties(self) -> None:
        """Subversion prints "+*" and the like for properties, which are not lines of the file."""
        self.notes.append(f"skipped '{shorten(self.peek())}'; set them with svn")
        while self.at + 1 < len(self.lines) and not re.match("Index: |diff |```", self.peek(1)):
            if self.at_file_header(1):
                return
            self.at += 1

    def skip_mail_message(self) -> None:
        """A commit message may quote a patch, so go on from the `---` line that ends it."""
        self.series += 1
        for index in range(self.at + 1, len(self.lines)):
            if coded := re.match(r"(?i)Content-Transfer-Encoding: (quoted-printable|base64)", self.lines[index]):
                self.fail(f"this mail is encoded as {coded[1]}. Decode it first, with git mailinfo.")
            if self.lines[index] == "---":
                self.at = index
            if self.lines[index] == "---" or re.match(MAIL_START + "|diff --git ", self.lines[index]):
                return

    def at_file_header(self, ahead: int = 0) -> bool:
        return self.peek(ahead).startswith("--- ") and self.peek(ahead + 1).startswith("+++ ")

    def at_own_header(self, headers: dict[str, str]) -> bool:
        """A git section that needs no hunk may be followed by the plain header of another file."""
        names = (self.peek(ahead)[4:].partition("\t")[0].strip('" ').rpartition("/")[2] for ahead in (0, 1))
        whole = len(headers) > 1 and "index" not in headers
        return self.at_file_header() and (not whole or any(name in headers["diff --git"] for name in names))

    def git_headers(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        known = r"(diff --git|(?:old|new|new file|deleted file) mode|(?:rename|copy) \w+|(?:\w+ )?index) (.*)"
        while (match := re.match(known, self.peek())) and (match[1] == "diff --git") != bool(headers):
            headers[match[1].replace("rename old", "rename from").replace("rename new", "rename to")] = match[2]
            self.at += 1
        return headers

    def section(self) -> None:
        command = self.lines[self.at - 1] if self.at else ""
        from_diff = bool(re.match(r"diff -.*(?<=\s)-\w*r|diff -\w*r", command) and re.search(r"\t\d{4}-", self.peek()))
        headers = self.git_headers()
        index = re.match(r"([0-9a-f]+)\.\.([0-9a-f]+)(?: (\d+))?", headers.get("index", ""))
        stated = [headers.get(key, "").strip() for key in ("new mode", "new file mode", "deleted file mode")]
        mode = next(filter(None, stated), "") or (index and index[3]) or "0"
        if mode == "160000":
            self.fail("submodule changes cannot be applied. Use git submodule.")
        if not re.fullmatch("0|100[0-7]{3}|120000", mode):
            self.fail(f"'{shorten(mode, 20)}' is not a file mode.")
        edit = self.section_names(headers)._replace(mode=int(mode, 8), series=self.series)
        blob_ids = (index[1], index[2]) if index else ("", "")
        edit = edit._replace(blob_ids=blob_ids, from_git=bool(headers), from_diff=from_diff)
        lacks_content = False
        if self.peek() == "GIT binary patch":
            edit = edit._replace(binary=self.binary())
        elif self.at_own_header(headers):
            self.at += 2
            edit = edit._replace(hunks=self.hunks())
            lacks_content = edit.action == "update" or (edit.action == "create" and not headers)
        elif not self.peek().startswith("Binary files "):
            empty = re.match("0+$|e69de29|473a0f4", max(edit.blob_ids))  # Git's ids of no content.
            rewritten = edit.blob_ids[0] != edit.blob_ids[1] and not empty
            lacks_content = rewritten or (edit.action == "update" and "new mode" not in headers)
        edited = headers.get("similarity index", "100%") != "100%" and not self.peek().startswith("Binary files ")
        if (lacks_content or edited) and not (edit.hunks or edit.binary):
            self.truncated(f"there is no hunk for {edit.names[0]}")
        if not any(stated) and not stat.S_ISLNK(edit.mode):
            edit = edit._replace(mode=0)  # The mode on an index line is no request to change it.
        self.edits.append(edit)

    def section_names(self, headers: dict[str, str]) -> Edit:
        for word in "rename", "copy":
            if f"{word} from" in headers and f"{word} to" in headers:
                source, target = (unquote_name(headers[f"{word} {end}"]) for end in ("from", "to"))
                return Edit("diff", "copy" if word == "copy" else "move", (target,), source)
        git_old, git_new = old, new = split_git_names(headers.get("diff --git", ""))
        created, deleted = "new file mode" in headers, "deleted file mode" in headers
        if self.at_own_header(headers):
            created = created or header_name(self.peek()[4:]) == NO_FILE
            deleted = deleted or header_name(self.peek(1)[4:]) == NO_FILE
            old, new = unquote_name(self.peek()[4:]), unquote_name(self.peek(1)[4:])
            if git_old and old in (git_old, NO_FILE) and new in (git_new, NO_FILE):
                old, new = git_old, git_new
        if not old or not new or (created and deleted):
            self.fail("cannot tell which file this section is for.")
        action: Action = "create" if created else "delete" if deleted else "update"
        if action == "update" and (old[:2], new[:2]) == ("a/", "b/") and old[2:] != new[2:]:
            # A model's rename has just "--- a/old" and "+++ b/new". But "a/f.orig" is the copy that was compared.
            is_backup = re.fullmatch(re.escape(new[2:]) + r"(?:\.orig|\.old|\.bak|~)", old[2:])
            return Edit("diff", "update", (new[2:],)) if is_backup else Edit("diff", "move", (new[2:],), old[2:])
        names = name_readings(old, new)
        if headers and old == git_old and new == git_new:
            names = (new,) if old == new else names[:1]  # Git gave both names, which shows whether they have prefixes.
        return Edit("diff", action, names)

    def binary(self) -> tuple[str, bytes]:
        self.at += 1
        blocks = []
        while head := re.fullmatch(r"(literal|delta) (\d{1,12})", self.peek()):
            first = self.at = self.at + 1
            while self.at < len(self.lines) and self.peek():
                self.at += 1
            blocks.append((head[1], self.lines[first : self.at], int(head[2])))
            self.at += 1
        if not blocks:
            self.truncated("the binary data is missing")
        try:
            return blocks[0][0], inflate(*blocks[0][1:])
        except ValueError as error:
            self.fail(f"the binary data is damaged: {error}.")

    def hunks(self) -> list[Hunk]:
        hunks = []
        if self.peek()[:1] in ("+", "-", " ") and not self.at_file_header():  # Lines right below "+++", with no "@@".
            hunks.append(self.hunk(None))
        while not self.peek() and self.peek(1)[:2] in ("", "@@"):  # An empty line between "+++" and "@@".
            self.at += 1
        while self.peek().startswith("@@") and not self.peek().startswith("@@@"):
            header = re.match(HUNK_HEADER, self.peek())  # None for "@@", "@@ ... @@" and "@@ -X,Y +X,Y @@".
            if self.at == len(self.lines) - 1 and self.peek().startswith("@@ -"):
                self.truncated("it stops in the header of a hunk")
            self.at += 1
            hunks.append(self.hunk(header))
        return [hunk for hunk in hunks if hunk.lines]

    def later_hunks(self) -> None:
        """Hunks that prose parts from their file's header, as when each has a fence of its own."""
        if self.peek().startswith("@@@"):
            self.prose("@@@ ")
        named = self.path_above("").rpartition("/")[2]
        if re.fullmatch(r"[\w.-]+\.[A-Za-z]+", named) and not self.edits[-1].names[0].endswith(named):
            self.fail(f"is this hunk for {named}? Put '--- a/PATH' and '+++ b/PATH' lines before it.")
        self.edits[-1] = self.edits[-1]._replace(hunks=[*self.edits[-1].hunks, *self.hunks()])

    def body_end(self, start: int) -> int:
        """Where the run of hunk lines stops, going by their look alone."""
        lines, end = self.lines, start
        while end < len(lines) and (lines[end][:1] in " +-" or lines[end].startswith("\\ ") or lines[end] == "\r"):
            if lines[end].startswith("--- ") and self.at_file_header(end - self.at):
                if self.peek(end - self.at + 2).startswith("@@"):
                    break
            end += 1
        return end

    def hunk(self, header: re.Match[str] | None) -> Hunk:
        counts = (int(header[2] or 1), int(header[4] or 1)) if header else (-1, -1)
        end = self.body_end(self.at)
        body = self.lines[self.at : end]
        length = counted_length(body, *counts)
        if length is None and self.at_file_header(len(body)):
            # Removing "-- x" and adding "++ y" looks like a header. If the counts need both lines, it is none;
            # but counts that are one too large are far more common than such lines that name one file.
            longer = self.lines[self.at : end + 2]
            old, new = (unquote_name(line[4:]).rpartition("/")[2] for line in longer[-2:])
            if counted_length(longer, *counts) == len(longer) and old != new and "null" not in (old, new):
                body, length = longer, len(longer)
        self.at += len(body)
        if body[-1:] == ["-- "] and length != len(body) and re.match(r"\d+\.\d", self.peek()):
            body.pop()  # The signature of a mail.
            self.at += 1
        rest = without_padding([line.strip() and line for line in body[length:]]) if length is not None else []
        if length is not None and rest in ([], ["--"], ["-- "], ["---"]):  # A signature or a rule below a whole hunk.
            hunk = read_hunk_body(body[:length])
            self.check_end(fits=True, padded=length < len(body))
        else:
            hunk = self.miscounted_hunk(body, counts, length)
        if not header:
            return hunk
        starts = [max(0, int(header[side]) - bool(hunk.side(skip))) for side, skip in ((1, "+"), (3, "-"))]
        return hunk._replace(start=starts[0], new_start=starts[1])

    def miscounted_hunk(self, body: list[str], counts: tuple[int, int], length: int | None) -> Hunk:
        """Models cannot count: "@@ -1,3 +1,3 @@" may head any number of lines. The lines are believed."""
        kept = without_padding(body)
        hunk, whole = read_hunk_body(kept), read_hunk_body(body)
        short = len(whole.side("+")) < counts[0] or len(whole.side("-")) < counts[1]
        last = self.at >= len(self.lines)
        ends_on_change = bool(body) and body[-1][:1] in ("+", "-")
        if last and short and (not body or (ends_on_change and not self.terminated)):
            self.truncated("its last hunk stops short of its line counts")
        self.check_end(fits=False, padded=len(kept) < len(body))
        # A list after an empty line reads as context and removed lines. Only the file can tell which it is.
        first = len(kept)
        while first and (not kept[first - 1] or re.match(r"- \S|---+$", kept[first - 1])):
            first -= 1
        if self.fence is None and first < len(kept) and not kept[first] and length in (None, first):
            hunk = hunk._replace(spare=len(kept) - first)
        note = "line counts were wrong; the hunks' lines were used"
        if counts[0] >= 0 and not hunk.spare and note not in self.notes:
            self.notes.append(note)
        return hunk._replace(maybe_cut=last and short and ends_on_change and body[0][:1] in ("", " "))

    def check_end(self, fits: bool, padded: bool) -> None:
        """Refuse a line without a marker in the midst of a hunk: skipping it would drop the lines that follow."""
        line = self.peek()
        if self.at >= len(self.lines) or line.startswith("@@") or self.at_file_header():
            return
        ahead = 1
        while ahead < 50 and self.peek(ahead)[:1] not in "+- \0" and not re.match("@@|diff |```", self.peek(ahead)):
            ahead += 1
        goes_on = self.peek(ahead)[:1] in ("+", "-", " ") and not self.at_file_header(ahead)
        if re.match(AFTER_HUNK, line) and not (goes_on and re.match(r"[A-Z_]+\s*$", line)):
            return
        goes_on = goes_on and not (padded and re.match(r"- \S|---+$| +[-*\d]", self.peek(ahead)))
        if (goes_on and not (fits and padded)) or (not fits and (self.fence is not None or not padded)):
            text = shorten(line.lstrip("\0"), 80)
            self.fail(f"{text!r} is inside a hunk, so it must start with a space, '+' or '-'.")

    def envelope(self) -> None:
        ends = (i for i in range(self.at, len(self.lines)) if self.lines[i].strip() == "*** End Patch")
        first_end = next(ends, None)
        if first_end is None:
            self.at = len(self.lines)
            self.truncated("there is no '*** End Patch' line")
        end = first_end
        if self.lines[end][0] != "*":  # An indented marker is context when a plain one follows.
            end = next((index for index in ends if self.lines[index][0] == "*"), end)
        self.at += 1
        while self.at < end:
            line = self.peek().strip()
            header = re.fullmatch(r"\*\*\* (Add|Update|Delete) File: *(\S.*)", line)
            if not header and line and not line.startswith("*** Environment ID:"):  # Newer Codex versions add that.
                self.fail(f"expected '*** Add File:', '*** Update File:' or '*** Delete File:', not {shorten(line)!r}.")
            self.at += 1
            if header:
                self.edits.append(self.operation(header[1], header[2], end))
        self.at = end + 1

    def operation(self, verb: str, path: str, end: int) -> Edit:
        if verb == "Delete":
            return Edit("envelope", "delete", (path,))
        if verb == "Add":
            first = self.at
            while self.at < end and not self.peek().startswith("*** "):
                if self.peek()[:1] not in "+" and not self.peek().startswith("\\ "):
                    self.fail(f"each line of an added file must start with '+', unlike {shorten(self.peek(), 80)!r}.")
                self.at += 1
            body = [
                line or "+" for line in without_padding(self.lines[first : self.at])
            ]  # An empty line lacks its "+".
            if self.peek().rstrip() == "*** End of File":  # It belongs to updates, but models end new files with it.
                self.at += 1
            return Edit("envelope", "create", (path,), hunks=[read_hunk_body(body)] if body else [])
        if move := re.fullmatch(r"\*\*\* Move to: *(\S.*)", self.peek().strip()):
            self.at += 1
        if self.at_file_header() and self.peek(2).startswith("@@"):  # A whole unified diff inside the envelope.
            self.at += 2
        chunks = list(self.chunks(end))
        if move:
            return Edit("envelope", "move", (move[1],), path, chunks)
        if not chunks:
            self.fail(f"the update of {path} has no lines.")
        return Edit("envelope", "update", (path,), hunks=chunks)

    def chunks(self, end: int) -> Iterator[Hunk]:
        while self.at < end and not self.peek().startswith("*** "):
            anchors, numbers = [], None
            while self.peek().startswith("@@"):
                if not (numbers := re.match(HUNK_HEADER, self.peek())):  # "@@ -8,6 +8,7 @@" is no anchor.
                    anchors.append(self.peek()[2:].strip().removesuffix("@@").strip())
                self.at += 1
            first = self.at
            while self.at < end and not self.peek().startswith(("@@", "*** ")):
                if self.peek()[:1] not in " +-" and not self.peek().startswith("\\ "):
                    self.fail(f"{shorten(self.peek(), 80)!r} must start with a space, '+' or '-'.")
                self.at += 1
            body = self.lines[first : self.at]
            if at_end := self.peek().rstrip() == "*** End of File":
                self.at += 1
                while not self.peek():
                    self.at += 1
            hunk = read_hunk_body(body if at_end else without_padding(body))
            if numbers and not hunk.side("+") and not at_end:  # They are all that says where these lines go.
                hunk = hunk._replace(start=int(numbers[1]))
            if hunk.lines:
                # A last line of one space may only set the chunk apart. "@@ ..." is no anchor either.
                spare = int(hunk.lines[-1] == " " and len(hunk.side("+")) > 1)
                yield hunk._replace(anchors=tuple(a for a in anchors if a.strip(".")), at_end=at_end, spare=spare)

    def path_above(self, default: str) -> str:
        """The path that is named above this line, with only fences and empty lines between."""
        for index in range(self.at - 1, max(self.at - 6, -1), -1):
            line = self.lines[index].lstrip("\0").strip()
            if re.match(BLOCK_CLOSE, line):
                break
            if line and not re.fullmatch(FENCE, line):
                line = re.sub(r"^<\w+>|</\w+>$", "", line).lstrip("`~")  # "<path>f</path>", or "```f.py".
                name = line.strip("#*`: ")  # "### **f.py**:"
                name = re.sub(r"(?i)^(?:(?:file(?:name)?|path):|//) +", "", name)  # "File: f.py", or "// f.js".
                name = re.sub(r"^.* \**`(?=[^\s`]+\.\w+$)", "", name).strip("*` ")  # As in "Then, in `a.py`:".
                # A sentence is no path. A path with spaces shows itself by its folder or its extension.
                if name and not name.endswith((".", "!", "?")) and (" " not in name or re.search(r"/|\.\w+$", name)):
                    return name
                break
        return default

    def block(self) -> None:
        self.block_path = self.path_above(self.block_path)  # Models name a file once, for several blocks.
        if not self.block_path:
            self.fail("this SEARCH block names no file. Put the path alone on the line above it.")
        divider = r"={5,9}\s*$" if self.peek().startswith("<") else r"={3,}\s*$"
        first = self.at = self.at + 1
        while not re.match(BLOCK_CLOSE, self.peek()):
            if self.at >= len(self.lines) or re.match(BLOCK_OPEN, self.peek()):
                self.truncated(f"the block of line {first} has no '>>>>>>> REPLACE' line")
            if self.peek().startswith("\0"):
                self.fail("this line lacks the indentation or quoting that the rest of its block has.")
            self.at += 1
        body = self.lines[first : self.at]
        dividers = [index for index, line in enumerate(body) if re.match(divider, line)]
        if not 0 < len(dividers) <= 32:
            self.fail(f"the block of line {first} has {len(dividers)} '=======' lines; it needs one.")
        self.at += 1
        splits = [(body[:index], body[index + 1 :]) for index in dividers]
        if self.edits and self.edits[-1].form != "blocks":
            self.blocks = {}
        if self.block_path not in self.blocks:
            self.blocks[self.block_path] = []
            self.edits.append(Edit("blocks", "update", (self.block_path,), blocks=self.blocks[self.block_path]))
        self.blocks[self.block_path].append(splits)


def parse_patch(text: str, default_path: str = "") -> Patch:
    if len(text) > MAX_MESSAGE_BYTES:
        raise Error("too_large", f"Invalid patch: it is over {MAX_MESSAGE_BYTES // MIB} MiB. Send it in parts.")
    return PatchParser(text, default_path).parse()


# === Line diffs ===
# Pure. Which lines two texts share, and the difference as git would print it.

MAX_DIFF_STEPS = 1500


Operation = Literal["add", "update", "delete", "move"]


def operation_between(before: Node | None, after: Node | None) -> Operation | None:
    """What happens to a file. None when only a folder comes, goes or changes."""
    if file_only(after):
        return "update" if file_only(before) else "add"
    return "delete" if file_only(before) else None


class Change(NamedTuple):
    """One path, from one state to another. None means that nothing is there."""

    path: str
    before: Blob | None
    after: Blob | None

    @property
    def operation(self) -> Operation | None:
        return operation_between(self.before, self.after)


class Changing(Protocol):
    @property
    def path(self) -> str: ...
    @property
    def operation(self) -> Operation | None: ...


class FileChange(NamedTuple):
    """One file of a report. Every list of changed files, whoever changed them, is made of these."""

    path: str
    operation: Operation
    previous: str = ""  # Where a moved file was.

    def facts(self) -> Json:
        return present(path=self.path, previousPath=self.previous or None, operation=self.operation)

    def row(self) -> str:
        return f"{self.operation:6} " + " -> ".join(map(quote_name, filter(None, (self.previous, self.path))))


def changed_files(changes: Iterable[Changing], moves: Mapping[str, str] | None = None) -> list[FileChange]:
    """`moves` leads from each new path to the old one, and the two then count as one file."""
    moves = moves or {}
    sources, files = set(moves.values()), []
    for change in changes:
        if change.path in moves and change.operation in ("add", "update"):
            files.append(FileChange(change.path, "move", moves[change.path]))
        elif change.operation and change.path not in sources:
            files.append(FileChange(change.path, change.operation))
    return files


def lines_with_ends(text: str) -> list[str]:
    """Split at LF alone, unlike `str.splitlines`."""
    return re.findall("[^\n]*\n|[^\n]+", text)


def common_prefix(one: Sequence[object], other: Sequence[object]) -> int:
    return next((i for i, (a, b) in enumerate(zip(one, other)) if a != b), min(len(one), len(other)))


def common_ends(one: Sequence[object], other: Sequence[object]) -> tuple[int, int]:
    """The lengths of the shared head, and of the shared tail of what is left."""
    head = common_prefix(one, other)
    return head, common_prefix(one[head:][::-1], other[head:][::-1])


def shortest_edit(old: list[str], new: list[str]) -> list[tuple[int, int]]:
    """Myers's search for shared lines. Texts too far apart share none: the diff is then longer, but still right."""
    if set(old).isdisjoint(new):
        return []
    trail = [{1: 0}]
    for depth in range(MAX_DIFF_STEPS):
        last, reach = trail[-1], {}
        for k in range(max(-depth, depth - 2 * len(new)), min(depth, 2 * len(old) - depth) + 1, 2):
            x = last[k + 1] if k == -depth or (k != depth and last[k - 1] < last[k + 1]) else last[k - 1] + 1
            while x < len(old) and x - k < len(new) and old[x] == new[x - k]:
                x += 1
            reach[k] = x
            if x >= len(old) and x - k >= len(new):
                return retrace(trail, x, k)
        trail.append(reach)
    return []


def retrace(trail: list[dict[int, int]], x: int, k: int) -> list[tuple[int, int]]:
    pairs = []
    for last in reversed(trail):
        down = k - 1 not in last or (k + 1 in last and last[k - 1] < last[k + 1])
        start = last[k + 1] if down else last[k - 1] + 1
        pairs += [(i, i - k) for i in range(x - 1, start - 1, -1)]
        k += 1 if down else -1
        x = last[k]
    return pairs[::-1]


def landmarks(old: list[str], new: list[str]) -> list[tuple[int, int]]:
    """The longest run, in order, of lines that occur once in each text. They cut a big problem into small ones."""
    places: tuple[dict[str, int], dict[str, int]] = ({}, {})
    for seen, lines in zip(places, (old, new)):
        for index, line in enumerate(lines):
            seen[line] = -1 if line in seen else index
    tops: list[int] = []
    chains: list[Any] = []
    for line, i in places[0].items():
        if i >= 0 and (j := places[1].get(line, -1)) >= 0:
            pile = bisect_left(tops, j)
            tops[pile : pile + 1] = [j]
            chains[pile : pile + 1] = [(i, j, chains[pile - 1] if pile else None)]
    pairs, link = [], chains[-1] if chains else None
    while link:
        pairs.append(link[:2])
        link = link[2]
    return pairs[::-1]


def diff_lines(old: list[str], new: list[str]) -> list[str]:
    """Both texts as one list, each line behind " ", "-" or "+"."""
    head, tail = common_ends(old, new)
    a, b = old[head : len(old) - tail], new[head : len(new) - tail]
    pairs, i, j = [], 0, 0
    for x, y in [*(landmarks(a, b) if len(a) + len(b) > 200 else []), (len(a), len(b))]:
        if x > i and y > j:
            pairs += [(i + p, j + q) for p, q in shortest_edit(a[i:x], b[j:y])]
        pairs.append((x, y))
        i, j = x + 1, y + 1
    out, i, j = [" " + line for line in old[:head]], 0, 0
    for x, y in pairs:
        if x > i or y > j:
            out += ["-" + line for line in a[i:x]] + ["+" + line for line in b[j:y]]
        if x < len(a):
            out.append(" " + a[x])
        i, j = x + 1, y + 1
    return out + [" " + line for line in old[len(old) - tail :]]


def render_hunks(old: str, new: str) -> Iterator[str]:
    lines = diff_lines(lines_with_ends(old), lines_with_ends(new))
    marks = "".join([line[0] for line in lines])
    old_at = new_at = done = 0
    for run in re.finditer("[-+]+(?: {1,6}[-+]+)*", marks):
        first, last = max(run.start() - 3, 0), run.end() + 3
        old_at, new_at = old_at + first - done, new_at + first - done
        done, part = last, marks[first:last]
        old_count, new_count = len(part) - part.count("+"), len(part) - part.count("-")
        yield f"@@ -{old_at + bool(old_count)},{old_count} +{new_at + bool(new_count)},{new_count} @@\n"
        for line in lines[first:last]:
            yield line if line.endswith("\n") else line + "\n\\ No newline at end of file\n"
        old_at, new_at = old_at + old_count, new_at + new_count


def quote_name(name: str) -> str:
    if not re.search('["\\\\\0-\x1f\x7f\udc80-\udcff]', name):
        return name
    return '"' + "".join(chr(b) if 31 < b < 127 and b not in b'"\\' else f"\\{b:03o}" for b in to_bytes(name)) + '"'


def git_mode(blob: Blob) -> str:
    return "120000" if stat.S_ISLNK(blob.mode) else "100755" if blob.mode & 0o100 else "100644"


def render_change(change: Change, source: str = "") -> str:
    """One file's section of a git diff. `source` is the path that it was moved from."""
    before, after = file_only(change.before), file_only(change.after)
    if before and after and stat.S_IFMT(before.mode) != stat.S_IFMT(after.mode):
        return render_change(change._replace(after=None)) + render_change(change._replace(before=None))
    old, new = quote_name(f"a/{source or change.path}"), quote_name(f"b/{change.path}")
    out = []
    if before and after and git_mode(before) != git_mode(after):
        out.append(f"old mode {git_mode(before)}\nnew mode {git_mode(after)}\n")
    elif (only := before or after) and not (before and after):
        out.append(f"{'deleted' if before else 'new'} file mode {git_mode(only)}\n")
    elif before and stat.S_ISLNK(before.mode) and before != after:
        out.append("index 0000000..0000000 120000\n")
    if source:
        out.append(f"rename from {quote_name(source)}\nrename to {quote_name(change.path)}\n")
    data = [blob.data if blob else b"" for blob in (before, after)]
    names = (old if before else NO_FILE, new if after else NO_FILE)
    if data[0] != data[1] and any(b"\0" in side[:8000] and not marked_encoding(side) for side in data):
        out.append(f"Binary files {names[0]} and {names[1]} differ\n")
    elif data[0] != data[1]:
        texts = [decode_saved(side) if marked_encoding(side) else to_text(side) for side in data]
        out += [f"--- {names[0]}\n+++ {names[1]}\n", *render_hunks(*texts)]
    return f"diff --git {old} {new}\n" + "".join(out) if out else ""


def count_lines(diff: str) -> tuple[int, int]:
    """Lines added and removed in a diff that `render_change` made."""
    headers = len(re.findall(r"(?m)^diff --git .*\n(?:[a-z].*\n)*--- ", diff))
    return diff.count("\n+") - headers, diff.count("\n-") - headers


# === File text ===
# Pure. A file as lines: finding some, and putting others in their place. Untouched bytes stay, and no file is left in
# two encodings. Lines are made a block at a time, since a list of them all would be several times the file's size.

EXACT, TRAILING, FOLDED, SHIFTED, SPACED = range(5)
FOLDS = {
    **{0xDC00 + byte: chr(byte) for byte in range(0x80, 0x100)},  # A Latin-1 file, quoted as `read` shows it.
    **dict.fromkeys([*range(0x2010, 0x2016), 0x2212], "-"),
    **dict.fromkeys(range(0x2018, 0x201C), "'"),
    **dict.fromkeys(range(0x201C, 0x2020), '"'),
    **dict.fromkeys([0xA0, 0xDCA0, *range(0x2002, 0x200B), 0x202F, 0x205F, 0x3000], " "),
}
UTF8_MARK = b"\xef\xbb\xbf"
NOT_ASCII = "[^\0-\x7f]+"
STRAY_BYTE = "[\udc80-\udcff]"  # How `to_text` keeps a byte that is not UTF-8.
BLOCK_BYTES = 64 * 1024
MAX_CACHED_BLOCKS = 128
MAX_COMPARED_LINES = 200_000_000
MAX_LOOSELY_COMPARED_LINES = 10_000_000


def fold(text: str) -> str:
    return text if text.isascii() else text.translate(FOLDS)


def loosen(lines: list[str], step: int) -> list[str]:
    if step == EXACT:
        return lines
    if step == TRAILING:
        return [line.rstrip() for line in lines]
    if step == FOLDED:
        return [fold(line).rstrip() for line in lines]
    return [fold(line).strip() for line in lines]


def bare_lines(lines: list[str]) -> list[str]:
    """Lines without what never prevents a match: a CR, or a byte order mark."""
    lines = [line.removesuffix("\r") for line in lines]
    if lines:
        lines[0] = lines[0].removeprefix("\ufeff")
    return lines


def indentation(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


def codec_name(encoding: str) -> str:
    """Python's own name for an encoding that a caller gave."""
    import codecs

    try:
        "a".encode(encoding)  # Unlike the look-up, this refuses codecs that are not for text, such as hex.
    except (LookupError, ValueError):
        advice = "Give one of Python's, such as cp1252, shift_jis or gb18030."
        raise Error("invalid_input", f"Unknown encoding {shorten(encoding, 40)!r}. {advice}") from None
    return codecs.lookup(encoding).name


def file_codec(data: bytes, encoding: str) -> str:
    """The codec for a file that starts so: the caller's, in the byte order that the file announces. "" is UTF-8."""
    marked, given = marked_encoding(data) or "", encoding and codec_name(encoding)
    if not given or (given == "utf-16" and marked):
        return marked
    return "utf-8" if given == "utf-8-sig" and data else given


def encode_text(text: str, codec: str) -> bytes:
    try:
        return text.encode(codec)
    except UnicodeError as error:
        what = ascii(error.object[error.start]) if isinstance(error, UnicodeEncodeError) else "this text"
        advice = "Leave it out, or write the whole file with encoding utf-8."
        raise Error("encoding", f"{codec} cannot hold {what}. {advice}") from None


def transcode(data: bytes, codec: str) -> bytes:
    """A file as UTF-8, if its codec can give the very same bytes back."""
    try:
        text = data.decode(codec)
        if not data or text.encode(codec) == data:
            return text.encode()
        cause = "would change bytes that the edit does not touch"
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        cause = f"cannot decode line {line}"
    raise Error("encoding", f"{codec} {cause}. Give the file's own encoding, or none to change ASCII text alone.")


class Rows:
    """The lines of some bytes, split at LF. Only the blocks that were used last are held as text."""

    def __init__(self, data: bytes, top: int) -> None:
        self.data = data
        self.offsets = [top]  # Where each block starts, and where the last ends.
        self.firsts = [0]  # The line at each of those places.
        self.cache: dict[int, list[str]] = {}
        while (start := self.offsets[-1]) < len(data):
            end = data.find(b"\n", start + BLOCK_BYTES) + 1 or len(data)
            self.offsets.append(end)
            self.firsts.append(self.firsts[-1] + data.count(b"\n", start, end - 1) + 1)

    def view(self, index: int) -> memoryview:
        """A block's bytes, without its last LF."""
        start, end = self.offsets[index : index + 2]
        return memoryview(self.data)[start : end - self.data.endswith(b"\n", start, end)]

    def block(self, index: int) -> list[str]:
        if index not in self.cache:
            if len(self.cache) >= MAX_CACHED_BLOCKS:
                self.cache.clear()
            self.cache[index] = str(self.view(index), "utf-8", "surrogateescape").split("\n")
        return self.cache[index]

    def blocks(self) -> Iterator[list[str]]:
        return map(self.block, range(len(self.firsts) - 1))

    def between(self, start: int, end: int) -> list[str]:
        firsts = self.firsts
        lines: list[str] = []
        index = bisect_left(firsts, start + 1) - 1
        while start < end and start < firsts[-1]:
            lines += self.block(index)[start - firsts[index] : end - firsts[index]]
            index += 1
            start = firsts[index]
        return lines

    def copy(self, out: bytearray, start: int, end: int) -> None:
        """Add lines to `out`, each with an LF."""
        index = bisect_left(self.firsts, start + 1) - 1
        while start < end:
            first, following = self.firsts[index : index + 2]
            if start == first and end >= following:
                out += self.view(index)
            else:
                out += to_bytes("\n".join(self.block(index)[start - first : end - first]))
            out += b"\n"
            start = following
            index += 1

    def offset(self, row: int) -> int:
        """Where a line starts in the bytes."""
        index = bisect_left(self.firsts, row + 1) - 1
        if row == self.firsts[index]:
            return self.offsets[index]
        return self.offsets[index] + len(to_bytes("\n".join(self.between(self.firsts[index], row)))) + 1


class Finder:
    """Where lines are, going by their loosest form. One pass over the file serves all the lines that were expected."""

    def __init__(self, rows: Rows, expected: Iterable[str]) -> None:
        self.rows = rows
        self.expected = expected
        self.places: dict[str, Sequence[int]] = {}
        self.runs: dict[int, dict[tuple[str, ...], list[int]]] = {}
        self.spent = 0  # How many places it has handed out to be checked.

    def keys(self) -> Iterator[list[str]]:
        plain = self.rows.data.isascii()
        for block in self.rows.blocks():
            yield list(map(str.strip, block if plain else map(fold, block)))

    def lookup(self, keys: list[str]) -> list[Sequence[int]]:
        """The lines that hold each key."""
        if missing := set(keys).difference(self.places):
            from array import array

            missing.update(loosen(list(self.expected), SHIFTED))
            self.expected = ()
            found = {key: array("i") for key in missing}
            for first, block in zip(self.rows.firsts, self.keys()):
                for at in compress(count(), map(found.__contains__, block)):
                    found[block[at]].append(first + at)
            self.places.update(found)
        return [self.places[key] for key in keys]

    def lookup_runs(self, keys: list[str], width: int) -> list[Sequence[int]]:
        """Like `lookup`, for each run of `width` keys. Blank lines of the file are passed over."""
        if width not in self.runs:
            index = self.runs[width] = {}
            window: deque[str] = deque(maxlen=width)
            starts: deque[int] = deque(maxlen=width)
            for at, key in enumerate(chain.from_iterable(self.keys())):
                if key:
                    window.append(key)
                    starts.append(at)
                    index.setdefault(tuple(window), []).append(starts[0])
        return [self.runs[width].get(tuple(keys[at : at + width]), []) for at in range(len(keys) - width + 1)]

    def rarest(self, keys: list[str]) -> tuple[int, Sequence[int]]:
        """The key that is the best place to start looking for them all, and the lines to look at."""
        places = self.lookup(keys)
        if self.spent > self.rows.firsts[-1] and len(keys) > 1:  # Single lines are too common to narrow anything.
            places = self.lookup_runs(keys, min(len(keys), 8))
        sizes = list(map(len, places))
        self.spent += min(sizes)
        best = sizes.index(min(sizes))
        return best, places[best]


class Text:
    """A file's lines, and the means to give its bytes back unchanged. `expected` are lines that will be looked for."""

    def __init__(self, data: bytes, encoding: str = "", expected: Iterable[str] = ()) -> None:
        self.original = data
        self.codec = file_codec(data, encoding)
        try:
            self.data = transcode(data, self.codec) if self.codec else data
        except Error:
            if encoding:
                raise
            self.codec, self.data = "", data  # It only starts as UTF-16 would.
        self.mark = "\ufeff" if self.data.startswith(UTF8_MARK) else ""
        self.top = len(self.mark.encode())
        self.rows = Rows(self.data, self.top)
        self.size = self.rows.firsts[-1]
        self.terminated = self.data.endswith(b"\n") or not self.size
        self.has_cr = b"\r" in self.data
        ended_lines = self.size - (not self.terminated)
        self.cr = "\r" if self.has_cr and self.data.count(b"\r\n") * 2 > ended_lines else ""
        self.finder = Finder(self.rows, expected)
        self.found: dict[tuple[int, tuple[str, ...]], list[int]] = {}

    def lines(self, start: int, end: int) -> list[str]:
        """Lines without their ends."""
        lines = self.rows.between(start, end)
        return [line.removesuffix("\r") for line in lines] if self.has_cr else lines

    def line_at(self, offset: int) -> int:
        return self.data.count(b"\n", 0, offset)

    def holds(self, at: int | None, wanted: list[str], step: int = EXACT) -> bool:
        if at is None or not 0 <= at <= self.size - len(wanted):
            return False
        lines = self.lines(at, at + len(wanted))
        return lines == wanted or (step > EXACT and loosen(lines, step) == loosen(wanted, step))

    def find(self, wanted: list[str], step: int = EXACT) -> list[int]:
        """Where a run of lines starts."""
        search = step, tuple(wanted)
        if wanted and search not in self.found:
            keys = loosen(wanted, SHIFTED)
            offsets = list(compress(count(), keys)) or [0]
            best, places = self.finder.rarest([keys[offset] for offset in offsets])
            if len(places) * len(wanted) > (MAX_LOOSELY_COMPARED_LINES if step else MAX_COMPARED_LINES):
                raise Error("too_large", "the file repeats too much to search for so long a hunk. Use shorter hunks.")
            starts = (at - offsets[best] for at in places)
            self.found[search] = [at for at in starts if self.holds(at, wanted, step)]
        return self.found.get(search, [])

    def filled(self, row: int, direction: int) -> Iterator[tuple[int, str]]:
        """The lines that are not blank, from a row up or down, in their loosest form."""
        while 0 <= row < self.size:
            if key := fold(self.rows.between(row, row + 1)[0]).strip():
                yield row, key
            row += direction

    def resembling(self, wanted: list[str]) -> Iterator[range]:
        """The passages that are these lines, but for indentation and blank lines."""
        keys = list(filter(None, loosen(wanted, SHIFTED)))
        best, places = self.finder.rarest(keys) if keys else (0, [])
        for at in places if len(places) * len(keys) <= MAX_LOOSELY_COMPARED_LINES // 10 else []:
            first, _ = next(islice(self.filled(at, -1), best, None), (self.size, ""))
            same = [row for key, (row, line) in zip(keys, self.filled(first, 1)) if key == line]
            if len(same) == len(keys):
                yield range(first, same[-1] + 1)

    @cached_property
    def stray_line(self) -> int:
        """The first line, from 1, with a byte that is not UTF-8. 0 if there is none."""
        for index in range(0 if self.data.isascii() else len(self.rows.firsts) - 1):
            try:
                str(self.rows.view(index), "utf-8")
            except UnicodeDecodeError as error:
                return self.line_at(self.rows.offsets[index] + error.start) + 1
        return 0

    @cached_property
    def spellings(self) -> dict[str, set[str]]:
        """Each stretch of text outside ASCII, as `read` shows it, with the ways in which the file writes it."""
        runs = set(self.mark)
        for block in self.rows.blocks():
            runs.update(re.findall(NOT_ASCII, "\n".join(block)))
        spellings: dict[str, set[str]] = {}
        for run in runs:
            spellings.setdefault(as_latin1(run), set()).add(run)
        return spellings

    @cached_property
    def is_latin1(self) -> bool:
        """Whether all that is outside ASCII is bytes that Latin-1 has letters and signs for."""
        return all(re.fullmatch("[\udca0-\udcff]+", run) for runs in self.spellings.values() for run in runs)

    @cached_property
    def seems_utf8(self) -> bool:
        """Whether a file for which another encoding was given has text outside ASCII, and all of that is UTF-8."""
        return not (self.codec.startswith("utf") or self.original.isascii() or Text(self.original).stray_line)

    def native(self, text: str) -> str:
        """New text as this file writes it. Raises if that would put a second encoding into it."""
        if text.isascii():
            return text
        if self.codec:
            if self.seems_utf8:
                raise Error("encoding", f"the file is UTF-8, so {self.codec} would be a second encoding. Give none.")
            return text
        has_bytes = re.search(STRAY_BYTE, text)
        if has_bytes and not self.stray_line and not self.data.isascii():
            raise Error("encoding", "the file is UTF-8, and the new text is not. Save the patch as UTF-8.")
        return re.sub(NOT_ASCII, self.respell, text) if self.stray_line and not has_bytes else text

    def respell(self, run: re.Match[str]) -> str:
        if len(known := self.spellings.get(run[0], set())) == 1:
            return min(known)
        if self.is_latin1 and re.fullmatch("[\xa0-\xff]+", run[0]):
            return run[0].encode("latin-1").decode("ascii", "surrogateescape")
        raise Error(
            "encoding",
            f"line {self.stray_line} is not UTF-8, so adding {shorten(run[0], 20)!r} could leave two encodings in the "
            "file. Use read and edit with its encoding, such as cp1252 or shift_jis; or write it with encoding utf-8.",
        )

    def encode(self, data: bytes | bytearray) -> bytes:
        """From the UTF-8 that is used here to the file's own encoding."""
        return encode_text(data.decode("utf-8", "surrogateescape"), self.codec) if self.codec else bytes(data)


# === Placeholders ===
# Pure. Text that only stands for other text: "// ... rest unchanged", or what `read` puts around a file's lines.
# Wording alone proves little, so the less sure the wording is, the more code must vanish where the remark appears.

COMMENT_OPEN = r"""(?:#+|//+|\{?/\*+|\{#|<!--|--|;+|%+|\(\*|REM\b|\"{3}|'{3}|[*'] )"""
COMMENT_CLOSE = r"""(?:\*+/\}?|#\}|-->|\*\)|\"{3}|'{3})"""
DOTS = "(?:\\.{3,}|\\. \\. \\.|[\u2026\u22ef\u22ee]+)"
SAME_WORDS = "unchanged unmodified untouched intact omitted elided snip snipped truncated brevity"
STAYING_WORDS = "same remain remains stay stays before kept preserved continues continue shown skipped changes change"
EARLIER_WORDS = "rest remainder remaining existing previous original other others old earlier prior more everything"
CODE_WORDS = (
    "code implementation logic body content contents function functions method methods class classes module component "
    "components imports tests test cases definitions declarations fields properties props members handlers routes "
    "helper helpers styles markup html css jsx config configuration settings script lines section sections stuff file"
)
FILLER_WORDS = (
    "the of your my all is are as and for in from to a this here goes go keep no not else above below it was unless "
    "exactly previously defined etc follows with many several"
)
NUMBERED_LINE = r"(?=[ \d]{6}\t) *(\d+)\t|\s*(\d+)(?: ?[:|\u2192\u2502] ?|\t)"
PAGE_NOTE = r"\[.*\b(?:offset=\d+|encoding to).*\]\s*$"
Wording = Literal["sure", "likely", "possible", "plain"]


def remark_in(line: str) -> tuple[str, bool] | None:
    """The words of a comment or an aside, and whether they are the whole line."""
    line = line.strip()
    if len(line) > 200:
        return None
    if comment := re.match(COMMENT_OPEN, line):
        return re.sub(COMMENT_CLOSE + "$", "", line[comment.end() :]).strip(" -=*"), True
    prose = r"[\w .,'\u2026-]"
    # Not "...rest," or "[...items]", which are JavaScript; nor "(a, b)".
    if re.fullmatch(rf"[(\[<]?{DOTS}(?: {prose}*|{prose}*{DOTS})[)\]>]?|[(\[<]\w+ {prose}*[)\]>]", line):
        return line, True
    if trailing := re.search(r"\s(?:#|//|/\*) (.*?)(?:\*/.*)?$", line):
        return trailing[1].strip(), False
    return None


def wording_of(remark: str) -> Wording:
    """How much a remark sounds like "more code belongs here". A real comment has words of its own."""
    words = re.findall(r"[^\W\d]\w*", remark.lower())
    vocabulary = SAME_WORDS, STAYING_WORDS, EARLIER_WORDS, CODE_WORDS, FILLER_WORDS
    same, staying, earlier, code, filler = (sum(map(kind.split().count, words)) for kind in vocabulary)
    own = len(words) - (same + staying + earlier + code + filler)
    opens = re.match(rf"[(\[<]? ?{DOTS}", remark)
    closes = re.search(rf"{DOTS} ?[)\]>]?$", remark)
    rest_of = "rest of" in remark.lower()
    signs = bool(same) + bool(same or staying) + bool(earlier) + bool(code) + bool(opens or closes) + rest_of
    if (same or staying or earlier) and signs >= 3 + max(own - bool(opens), 0):
        return "sure"
    if (opens and (closes or own <= 1)) or (signs >= 2 + own // 2 and own <= 3) or (closes and not own):
        return "likely"
    return "possible" if opens or closes or same or (signs >= 2 and own <= 5) else "plain"


def is_placeholder(line: str) -> bool:
    """Whether a line reads like one, wherever it is."""
    remark = remark_in(line)
    return bool(re.fullmatch(rf"\s*{DOTS}\s*", line) or (remark and wording_of(remark[0]) in ("sure", "likely")))


def is_code(line: str) -> bool:
    return bool(re.search(r"\w", line)) and not re.match(rf"\s*{COMMENT_OPEN}", line)


def changed_stretches(lines: list[str]) -> Iterator[list[str]]:
    """The runs of changed lines in a diff. A shared blank line or brace is chance, and does not end one."""
    for changed, group in groupby(lines, lambda line: line[0] != " " or not re.search(r"\w", line)):
        if changed:
            yield list(group)


class StandIn(NamedTuple):
    """A new remark, in a change that removes code."""

    line: str
    lost: int  # How many more lines of code go than come, where it is.
    refused: bool


def stand_ins(lines: list[str]) -> Iterator[StandIn]:
    """The remarks that a diff puts in the place of code."""
    if not any(line[0] == "+" and remark_in(line[1:]) for line in lines):
        return
    if not any(line[0] == "-" and is_code(line[1:]) for line in lines):
        return
    for stretch in changed_stretches(lines):
        lost = sum({"-": 1, "+": -1}[line[0]] for line in stretch if line[0] != " " and is_code(line[1:]))
        new = [line[1:] for line in stretch if line[0] != "-"]
        added = {line[1:] for line in stretch if line[0] == "+"}
        for above, line, below in zip(["", *new], new, [*new[1:], ""]):
            if line in added and (remark := remark_in(line)):
                # A real comment comes with the code or the paragraph that it belongs to.
                in_paragraph = any(other.strip()[:2] == line.strip()[:2] for other in (above, below))
                alone = remark[1] and not in_paragraph and not (below in added and is_code(below))
                least_lost = {"sure": -len(lines), "likely": 1, "possible": 4} if alone else {"sure": 1, "likely": 12}
                wording = wording_of(remark[0])
                refused = wording in least_lost and lost >= least_lost[wording]
                if refused or (alone and lost > 0):
                    yield StandIn(line.strip(), lost, refused)


def has_line_numbers(text: Text, added: list[str]) -> bool:
    """Whether lines carry counting numbers in front: in `read`'s own layout, or before lines that the file has bare."""
    filled = [line for line in added if line.strip()]
    numbered = [match for line in filled if (match := re.match(NUMBERED_LINE, line))]
    if len(numbered) < max(2, len(filled) // 2):
        return False
    numbers = [int((match[1] or match[2])[:12]) for match in numbered]
    if sum(b == a + 1 for a, b in zip(numbers, numbers[1:])) * 2 < len(numbers):
        return False
    if any(re.match(NUMBERED_LINE, line) for line in text.lines(0, 50)):
        return False  # Such is the file.
    # Numbering a list or a table is an edit too, so other layouts count only where they spoil indented code.
    indented = [rest for match in numbered if indentation(rest := match.string[match.end() :]) and rest.strip()]
    return bool(numbered[-1][1]) or any(text.finder.lookup(loosen(indented, SHIFTED)))


def refuse_placeholders(text: Text, lines: list[str]) -> list[StandIn]:
    """Refuse a diff that adds a stand-in which the file does not have. Gives the remarks that are merely suspect."""
    added = [line[1:] for line in lines if line[0] == "+"]
    if len(added) > 1 and has_line_numbers(text, added):
        raise Error("elision", "its lines start with line numbers, as read shows them. Send the text without those.")
    for line in added:
        if line[:1] == "[" and re.match(PAGE_NOTE, line[:400]) and not text.find([line], SHIFTED):
            advice = "Leave it out. If there were more pages, use edit, or read them all first."
            raise Error("elision", f"{shorten(line.strip())!r} is a note from read, not part of the file. {advice}")
    found = list(stand_ins(lines))
    for stand_in in found:
        if stand_in.refused and not text.find([stand_in.line], SHIFTED):
            advice = "Write that code out in full. If it is a real comment, add it in an edit of its own."
            raise Error("elision", f"{shorten(stand_in.line)!r} stands for code. {advice}")
    return found


# === Near misses ===
# Pure. The passage that a quote was meant to be, and how the two differ, so that the next try is right.

MAX_EXCERPTS = 20
MAX_EXCERPT_LINES = 80
MAX_ALIGNED_PAIRS = 200_000
MAX_SKIPPED_LINES = 40
# What each slip costs an alignment. Leaving lines out is the commonest, and a long omission is still one slip.
OMITTED_COST, FURTHER_OMITTED_COST = 45, 4
INVENTED_COST, INVENTED_BLANK_COST = 100, 48
UNLIKE_COST, ALIKE_COST, RESPACED_COST = 98, 60, 5


class Alignment(NamedTuple):
    """A quote laid against a file, up to some line of each."""

    cost: float
    pair: tuple[int, int] | None = None  # The last line of the quote that has a line of the file, and that line.
    before: Any = None  # The alignment up to that pair.

    def pairs(self) -> list[tuple[int, int]]:
        pairs, link = [], self
        while link.pair:
            pairs.append(link.pair)
            link = link.before
        return pairs[::-1]


def tokens_of(line: str) -> set[str]:
    return set(re.findall(r"[^\W_]+|\S", line[:500]))


def likeness(one: set[str], other: set[str]) -> float:
    return len(one & other) / (len(one | other) or 1)


def align(text: Text, quote: list[str], start: int) -> Alignment:
    """The cheapest way to lay a quote on the lines near `start`: an edit distance, free at both ends of the file."""
    reach = max(2, min(MAX_SKIPPED_LINES, MAX_ALIGNED_PAIRS // len(quote) // 2))
    top = max(start - reach, 0)
    lines = text.lines(top, start + len(quote) + reach)
    keys, tokens = loosen(lines, SHIFTED), list(map(tokens_of, lines))
    best = dict.fromkeys(range(len(lines) + 1), Alignment(0))  # By how many of `lines` are used up.
    for number, (quoted, key) in enumerate(zip(quote, loosen(quote, SHIFTED))):
        own = tokens_of(quoted)
        invented = INVENTED_COST if re.search(r"\w", key) else INVENTED_BLANK_COST
        above, best, omitting = best, {}, Alignment(float("inf"))
        middle = min(start - top + number + 1, len(lines))
        for used in range(max(middle - reach, 0), min(middle + reach, len(lines)) + 1):
            ways = []
            if way := above.get(used - 1):
                if keys[used - 1] == key:
                    cost: float = RESPACED_COST * (lines[used - 1] != quoted)
                else:
                    cost = UNLIKE_COST - (UNLIKE_COST - ALIKE_COST) * likeness(own, tokens[used - 1])
                ways.append(Alignment(way.cost + cost, (number, top + used - 1), way))
            if way := above.get(used):
                ways.append(Alignment(way.cost + invented, way.pair, way.before))
            here = best[used] = min(*ways, omitting, key=cost_of) if ways else omitting
            cost = here.cost + OMITTED_COST
            if omitting.cost + FURTHER_OMITTED_COST < cost:
                here, cost = omitting, omitting.cost + FURTHER_OMITTED_COST
            omitting = Alignment(cost, here.pair, here.before)
    return min(best.values(), key=cost_of)


def cost_of(alignment: Alignment) -> float:
    return alignment.cost


def likely_starts(text: Text, quote: list[str], stated: int) -> list[int]:
    """Where most of the quoted lines are, each weighed by its rarity. The best place is first."""
    keys, votes = loosen(quote, SHIFTED), dict[int, float]()
    for offset, (key, places) in enumerate(zip(keys, text.finder.lookup(keys))):
        near = max(bisect_left(places, stated) - 50, 0)
        for at in places[near : near + 100] if key else []:
            start = max(at - offset, 0)
            votes[start] = votes.get(start, 0) + bool(re.search(r"\w", key)) + 1 / len(places)
    return sorted(votes, key=lambda start: (-votes[start], abs(start - stated)))


def most_alike(text: Text, quote: list[str], stated: int) -> list[int]:
    """For a quote with no line right: where it would start if its longest line is the one most like it."""
    offset, longest = max(enumerate(quote), key=lambda pair: len(pair[1].strip()))
    own, top = tokens_of(longest), max(stated - 10_000, 0) if stated < text.size else 0
    scores = [likeness(own, tokens_of(line)) for line in text.lines(top, top + 20_000)]
    if not scores or (max(scores) <= 0.1 and text.size >= 20):
        return []
    return [max(top + scores.index(max(scores)) - offset, 0)]


def nearest_passage(text: Text, quote: list[str], stated: int) -> list[tuple[int, int]]:
    """Pairs of a quoted line and the file's line that it was meant to be. None, if the file has nothing like it."""
    starts = likely_starts(text, quote, stated)[: 4 if len(quote) < 200 else 1]
    alignments = [align(text, quote, start) for start in starts]
    if not alignments or min(map(cost_of, alignments)) >= ALIKE_COST * len(quote) / 2:
        starts += most_alike(text, quote, stated)
        alignments += [align(text, quote, start) for start in starts[len(alignments) :]]
    if not alignments:
        return []
    beside = [(number, starts[0] + number) for number in range(min(len(quote), text.size - starts[0]))]
    return min(alignments, key=cost_of).pairs() or beside


def visible(line: str, around: int = 0) -> str:
    """A line with a name for each character that cannot be seen. Of a long one, the part around a column."""
    line = as_latin1(line)
    if len(line) > 200 and around > 120:
        line = "..." + line[around - 80 :]
    return "".join(char if char.isprintable() or char == "\t" else f"<U+{ord(char):04X}>" for char in shorten(line))


def describe_spaces(spaces: str) -> str:
    names = {" ": "space", "\t": "tab"}
    runs = (plural(len(list(run)), names.get(char) or f"<U+{ord(char):04X}>") for char, run in groupby(spaces))
    return shorten(" and ".join(runs), 80) or "nothing"


def describe_character(char: str) -> str:
    import unicodedata

    return f"U+{ord(char):04X} {unicodedata.name(char, '')}".strip() if char else "nothing"


def hard_to_see(quoted: str, actual: str) -> str:
    """A difference between two lines in words, if the eye would miss it."""
    column = common_prefix(quoted, actual)
    if indentation(quoted) != indentation(actual) and quoted.strip() == actual.strip():
        where, sides = "the indentation", [describe_spaces(indentation(line)) for line in (quoted, actual)]
    elif quoted.split() == actual.split():
        column = len(quoted[:column].rstrip())
        where = "the line's end" if quoted.rstrip() == actual.rstrip() else f"column {column + 1}"
        sides = [describe_spaces(indentation(line[column:])) for line in (quoted, actual)]
    elif not (quoted[column : column + 2] + actual[column : column + 2]).isascii():
        column += quoted[column : column + 1] == actual[column : column + 1]
        where, sides = f"column {column + 1}", [describe_character(s[column : column + 1]) for s in (quoted, actual)]
    else:
        return ""
    return f"at {where}, the patch has {sides[0]} and the file has {sides[1]}"


class Difference(NamedTuple):
    """One line of a comparison. A line that only one side has is None on the other."""

    row: int
    quoted: str | None
    actual: str | None

    def render(self, hints: set[str]) -> list[str]:
        """As lines of a diff. A hint that is in `hints` was given before."""
        if self.quoted == self.actual:
            return [" " + visible(self.actual or "")]
        column = common_prefix(self.quoted or "", self.actual or "")
        sides = ("-", self.quoted), ("+", self.actual)
        lines = [mark + visible(line, column) for mark, line in sides if line is not None]
        hint = hard_to_see(self.quoted, self.actual) if self.quoted is not None and self.actual is not None else ""
        if hint and hint not in hints:
            hints.add(hint)
            lines.append("? " + hint)
        return lines


def differences(text: Text, quote: list[str], pairs: list[tuple[int, int]]) -> Iterator[Difference]:
    number, row = 0, pairs[0][1]
    for next_number, next_row in pairs:
        yield from (Difference(row, quoted, None) for quoted in quote[number:next_number])
        for at, line in enumerate(text.lines(row, next_row + 1), row):
            yield Difference(at, as_latin1(quote[next_number]) if at == next_row else None, as_latin1(line))
        number, row = next_number + 1, next_row + 1
    yield from (Difference(row, quoted, None) for quoted in quote[number:])


def compare_quote(text: Text, quote: list[str], pairs: list[tuple[int, int]]) -> str:
    """A quote against a passage of the file: the first difference, then all of them as a diff."""
    rows = list(differences(text, quote, pairs))
    wrong = [index for index, row in enumerate(rows) if row.quoted != row.actual]
    start, end = pairs[0][1], pairs[-1][1] + 1
    if not wrong:
        return f"The nearest passage starts at line {start + 1}."
    first = rows[wrong[0]]
    quoted, actual = ("(no such line)" if line is None else repr(shorten(line)) for line in first[1:])
    shown = {index + step for index in wrong for step in range(-3, 4)} if len(rows) > 30 else range(len(rows))
    diff, hints = [], set[str]()
    for is_shown, group in groupby(range(len(rows)), shown.__contains__):
        indexes = list(group)
        if is_shown:
            diff += [line for index in indexes[: MAX_EXCERPT_LINES + 1] for line in rows[index].render(hints)]
        else:
            diff.append(f"@@ {plural(len(indexes), 'line')} alike @@")
    if len(diff) > MAX_EXCERPT_LINES:
        diff[MAX_EXCERPT_LINES:] = [f"@@ and more: read lines {start + 1}-{end} again @@"]
    report = [
        f"The nearest passage starts at line {start + 1} and differs at line {first.row + 1}:",
        f"  the patch has: {quoted}",
        f"  the file has:  {actual}",
        f"@@ -1,{len(quote)} +{start + 1},{end - start} @@ '-' is only in the patch, '+' only in the file",
    ]
    return "\n".join(report + diff)


def near_miss(text: Text, quote: list[str], stated: int, detailed: bool) -> str:
    """What to tell whoever quoted lines that are not in the file."""
    if not detailed:
        starts = likely_starts(text, quote, stated)
        return f"The nearest passage starts near line {starts[0] + 1}." if starts else "Read the file again."
    if pairs := nearest_passage(text, quote, stated):
        return compare_quote(text, quote, pairs)
    return f"Nothing in the file is like {shorten(quote[0])!r}. Read the file again."


# === Splicing ===
# Pure. What a hunk makes of the place that it was given: context stays as the file has it, and added lines take on the
# file's indentation, line ends and encoding.


class Spot(NamedTuple):
    start: int
    end: int
    step: int = EXACT
    note: str = ""


def spaced_rows(text: Text, hunk: Hunk, start: int) -> list[int] | None:
    """The file's line for each old line of a hunk, passing over blank lines between two context lines."""
    rows, at, previous = [], start, ""
    for line in hunk.lines:
        if line[0] == previous == " " and line.strip():
            at, _ = next(text.filled(at, 1), (text.size, ""))
        if line[0] != "+":
            if not text.holds(at, bare_lines([line[1:]]), SHIFTED):
                return None
            rows.append(at)
            at += 1
        previous = line[0]
    return rows


def indent_shift(text: Text, hunk: Hunk, rows: Sequence[int]) -> tuple[str, str] | None:
    """The indentation to take from and to put before the hunk's lines, if one pair fits them all."""
    shifts, lines = set(), text.lines(rows[0], rows[-1] + 1)
    for quoted, row in zip(bare_lines(hunk.side("+")), rows):
        if quoted.strip():
            theirs, ours = indentation(fold(quoted)), indentation(fold(lines[row - rows[0]]))
            shared = min(len(theirs), len(ours))
            if not (ours.endswith(theirs) or theirs.endswith(ours)):
                return None
            shifts.add((theirs[: len(theirs) - shared], ours[: len(ours) - shared]))
    if len(shifts) != 1:
        return None
    take, put = shifts.pop()
    added = [fold(line[1:]) for line in hunk.lines if line[0] == "+" and line[1:].strip()]
    if (take, put) == ("", " ") and len(ours) % 2 == 0 and not any(line[0] == "-" for line in hunk.lines):
        # "  a" for the context "   a": a line that lacks its marker loses one space. Added lines lost none.
        put = put * (len(indentation(added[0] if added else "")) % 2)
    return (take, put) if all(line.startswith(take) for line in added) else None


def forgiven_spaces(quoted: str, actual: str) -> dict[int, str]:
    """The odd spaces that a quote has for the file's plain ones, as a web page leaves them. New text has them too."""
    if quoted.isascii():
        return {}
    return {ord(char): " " for char in set(quoted) - set(actual) if FOLDS.get(ord(char)) == " "}


def in_style(text: Text, line: str, spaces: Mapping[int, str]) -> str:
    """A line of a hunk. If it is added, then in the file's encoding, and with plain spaces for these `spaces`."""
    return line if line[0] != "+" or line.isascii() else text.native(line.translate(spaces))


def rewrite(text: Text, hunk: Hunk, spot: Spot, spaces: Mapping[int, str]) -> list[str]:
    """The lines for a spot."""
    rows: Sequence[int] = range(spot.start, spot.end)
    if spot.step == SPACED:
        rows = spaced_rows(text, hunk, spot.start) or rows
    shift = indent_shift(text, hunk, rows) if spot.step >= SHIFTED else None
    take, put = shift or ("", "")
    near = min(spot.start, text.size - (1 if text.terminated else 2))
    cr = "\r" if text.has_cr and near >= 0 and text.rows.between(near, near + 1)[0].endswith("\r") else ""
    there = text.rows.between(spot.start, spot.end)
    out, done, old_rows = [], spot.start, iter(rows)
    for line in hunk.lines:
        if line[0] == "+":
            added = in_style(text, line, spaces)[1:].removesuffix("\r").removeprefix(text.mark if done == 0 else "")
            out.append((put + added[len(take) :] if added.strip() else added) + cr)
            continue
        row = next(old_rows)
        if line[0] == " ":
            out += there[done - spot.start : row + 1 - spot.start]
            if row == text.size - 1 and not text.terminated:
                out[-1] += cr
        done = row + 1
    return out


def spaces_to_fold(text: Text, placed: Iterable[tuple[Spot, Hunk]]) -> dict[int, str]:
    spaces = {}
    for spot, hunk in placed:
        if spot.step:
            spaces.update(forgiven_spaces("".join(hunk.side("+")), "".join(text.lines(spot.start, spot.end))))
    return spaces


def is_verbatim(text: Text, hunk: Hunk, spot: Spot, trusted: bool) -> bool:
    """Whether the old side is the file's very bytes, line ends and byte order mark included."""
    lines = text.rows.between(spot.start, spot.end)
    if not lines:
        return not text.size or any(line.endswith("\r") for line in hunk.lines) or trusted
    if spot.start == 0:
        lines[0] = text.mark + lines[0]
    unterminated = spot.end == text.size and not text.terminated
    return lines == hunk.side("+") and hunk.old_open == unterminated


def converts(text: Text, hunks: Iterable[Hunk]) -> bool:
    """Whether a diff removes every byte outside ASCII, as one does that takes a file to another encoding."""
    removed = to_bytes("".join(line for hunk in hunks for line in hunk.lines if line[0] == "-"))
    plain = bytes(range(128))
    return not removed.isascii() and len(removed.translate(None, plain)) == len(text.data.translate(None, plain))


def splice(
    text: Text, placed: list[tuple[Spot, Hunk]], literal: bool = False, trusted: bool = False, generated: bool = False
) -> bytes:
    """The file with the hunks applied. With `literal`, a hunk that matches byte for byte is written so too.

    Its encoding is still checked, unless it is `trusted` to be made from this file, or `generated` from two real ones.
    """
    out, done = bytearray(), 0
    mark, terminated = text.mark, text.terminated
    spaces = spaces_to_fold(text, placed)
    as_given = trusted or generated or text.data.isascii() or converts(text, (hunk for _, hunk in placed))
    for spot, hunk in sorted(placed, key=lambda pair: pair[0][:2]):
        text.rows.copy(out, done, spot.start)
        done, last = spot.end, spot.end == text.size
        if literal and is_verbatim(text, hunk, spot, trusted):
            lines = hunk.side("-")
            if spaces or not as_given:
                lines = hunk._replace(lines=[in_style(text, line, spaces) for line in hunk.lines]).side("-")
            out += to_bytes("\n".join([*lines, ""]))
            mark = "" if spot.start == 0 < spot.end else mark
            terminated = not hunk.new_open if last else terminated
            continue
        if last and spot.start == spot.end and out and not terminated:
            out[-1:] = text.cr.encode() + b"\n"
        out += to_bytes("\n".join([*rewrite(text, hunk, spot, spaces), ""]))
        if last and hunk.toggles_line_end:
            terminated = hunk.old_open
        if last and not terminated and out.endswith(b"\r\n"):
            del out[-2]
    text.rows.copy(out, done, text.size)
    if not terminated:
        del out[-1:]
    out[:0] = mark.encode()
    return text.encode(out)


# === Merges ===
# Pure. Two changes to one text as one, and which new text is an old one that was moved and edited.

MAX_LINE_OWNERS = 4  # A line that more of the deleted files have says nothing about which of them moved.


class Splice(NamedTuple):
    start: int
    end: int
    lines: tuple[str, ...]

    def reach(self, base: list[str]) -> tuple[int, int]:
        """Where it could as well have been. Among repeated lines, an insertion or a deletion has several places."""
        if self.lines and self.start < self.end:
            return self.start, self.end
        block, back, ahead = self.lines or base[self.start : self.end], 0, 0
        while back < self.start and base[self.start - back - 1] == block[(-back - 1) % len(block)]:
            back += 1
        while self.end + ahead < len(base) and base[self.end + ahead] == block[ahead % len(block)]:
            ahead += 1
        return self.start - back, self.end + ahead


def splices(base: list[str], changed: list[str]) -> Iterator[Splice]:
    at = 0
    for is_same, group in groupby(diff_lines(base, changed), lambda line: line[0] == " "):
        lines = list(group)
        added = tuple(line[1:] for line in lines if line[0] == "+")
        start, at = at, at + len(lines) - len(added)
        if not is_same:
            yield Splice(start, at, added)


def merge_lines(base: list[str], one: list[str], other: list[str]) -> list[str] | None:
    """Both changes of a text, or None if any two of their parts overlap or touch without being the same."""
    sides = set(splices(base, one)), set(splices(base, other))
    reached = [-1, -1]  # How far each side's parts so far may have gone.
    own = ((splice.reach(base), side) for side in (0, 1) for splice in sides[side] - sides[1 - side])
    for (start, end), side in sorted(own):
        if start <= reached[1 - side]:
            return None
        reached[side] = max(reached[side], end)
    merged, done = list[str](), 0
    for splice in sorted(sides[0] | sides[1]):
        merged += [*base[done : splice.start], *splice.lines]
        done = splice.end
    return merged + base[done:]


def similar_pairs(gone: Mapping[str, set[int]], new: Iterable[tuple[str, set[int]]]) -> dict[str, str]:
    """From each new file to the deleted one that it shares half its lines with. Files come as their lines' hashes."""
    owners: dict[int, list[str]] = {}
    for path, lines in gone.items():
        for line in lines:
            owners.setdefault(line, []).append(path)
    scores = []
    for path, lines in new:
        votes = Counter(old for line in lines if len(found := owners.get(line, ())) <= MAX_LINE_OWNERS for old in found)
        for old, _ in votes.most_common(MAX_LINE_OWNERS):
            scores.append((len(lines & gone[old]) / max(len(lines), len(gone[old])), path, old))
    pairs: dict[str, str] = {}
    taken = set()
    for score, path, old in sorted(scores, reverse=True):
        if score >= 0.5 and path not in pairs and old not in taken:
            pairs[path] = old
            taken.add(old)
    return pairs


# === Hunk placement ===
# Pure. Where a hunk goes in a text, or why it goes nowhere. Matching runs from strict to loose; the first step that
# finds anything decides, and two candidates with nothing to choose between them are a refusal.

LENIENCIES = (
    "",
    "ignored trailing spaces",  # "a" for the file's "a  ": models cannot see them, and editors strip them.
    "matched typographic quotes, dashes or spaces with plain ones",  # "it's" for a curly one, or the other way round.
    "adjusted the indentation",  # A method quoted from column 0.
    "kept blank lines that the patch left out",  # Two functions quoted without the gap between them.
)
MAX_CANDIDATES = 8


class Anchoring(NamedTuple):
    """What a hunk's `@@` lines say of its place."""

    floors: list[int]  # The lines that they can lead to.
    adrift: bool  # The last of them is not in the file, so they narrow the place but do not choose it.


class Options(NamedTuple):
    hunk: Hunk  # As it has to be read to fit.
    spots: list[Spot]  # In file order.


class Placement(NamedTuple):
    """By hunk number: the spot of each hunk that changes something, and the refusal of each that has none."""

    placed: dict[int, tuple[Spot, Hunk]]
    errors: dict[int, Error]


def applied_error(at: int, advice: str = "Leave this hunk out.") -> Error:
    return Error("already_applied", f"already applied: the file has its result at line {at + 1}. {advice}")


def ambiguity(starts: Sequence[int], advice: str = "Add surrounding lines to pick one.", total: int = 0) -> Error:
    rows = list(starts[:MAX_CANDIDATES])
    more = max(total, len(starts)) - len(rows)
    where = ", ".join(str(at + 1) for at in rows) + (f" and {more} more" if more else "")
    return Error("ambiguous_match", f"ambiguous: it fits at lines {where}. {advice}", rows=rows)


def starts_of(spots: list[Spot]) -> list[int]:
    return [spot.start for spot in spots[:MAX_CANDIDATES]]


def first_from(spots: list[Spot], row: int) -> int:
    """The index of the first spot that starts at a row or below it."""
    return bisect_left(spots, (row,))


def spot_at(spots: list[Spot], row: int) -> Spot | None:
    index = first_from(spots, row)
    return spots[index] if index < len(spots) and spots[index].start == row else None


def adds_substance(hunk: Hunk) -> bool:
    """Whether it brings any line that it does not also take away, white space apart."""
    removed, added = (set(loosen([line[1:] for line in hunk.lines if line[0] == mark], SHIFTED)) for mark in "-+")
    return bool(added - removed - {""})


def is_distinctive(hunk: Hunk) -> bool:
    """Whether finding the new side means anything. A deletion's one-sided context is there before and after."""
    marks = "".join(line[0] for line in hunk.lines)
    adds = any(line[0] == "+" and line[1:].strip() for line in hunk.lines)
    return adds or ("-" in marks and marks[0] == marks[-1] == " ")


def touched_points(hunk: Hunk, spot: Spot) -> set[int]:
    """What a hunk changes at a spot. Line N is the point 2N + 1, and the gap above it is 2N."""
    points, row, previous = set(), spot.start, " "
    for line in hunk.lines:
        if line[0] == "-" or (line[0], previous) == ("+", " "):
            points.add(2 * row + (line[0] == "-"))
        row += line[0] != "+"
        previous = line[0]
    return points


def without_blank_end(hunk: Hunk) -> Hunk | None:
    """A hunk whose last context lines are blank, read as if the file ended above them."""
    kept = len(hunk.lines)
    while kept and hunk.lines[kept - 1] in (" ", " \r"):
        kept -= 1
    shorter = hunk._replace(lines=hunk.lines[:kept], at_end=True, spare=0, old_open=False, new_open=False)
    return shorter if kept < len(hunk.lines) and shorter.side("+") else None


class Placer:
    """Places hunks in one text. It keeps nothing between calls but the searches that it has made."""

    def __init__(self, text: Text, form: Form, trusted: bool = False) -> None:
        self.text = text
        self.form = form
        self.trusted = trusted  # Whether the patch proves that it was made from this very file.
        self.searches: dict[tuple[int, tuple[str, ...]], list[Spot]] = {}

    def matches(self, hunk: Hunk, step: int) -> list[Spot]:
        old = bare_lines(hunk.side("+"))
        key = step, tuple(old if step < SHIFTED else hunk.lines)
        if key not in self.searches:
            self.searches[key] = list(self.search(hunk, old, step))
        if hunk.at_end or hunk.toggles_line_end:
            return [spot for spot in self.searches[key][-1:] if spot.end == self.text.size]
        return self.searches[key]

    def search(self, hunk: Hunk, old: list[str], step: int) -> Iterator[Spot]:
        if step < SPACED:
            for at in self.text.find(old, step):
                if step < SHIFTED or indent_shift(self.text, hunk, range(at, at + len(old))):
                    yield Spot(at, at + len(old), step)
            return
        blanks = next(compress(count(), loosen(old, SHIFTED)), 0)
        for passage in self.text.resembling(old):
            rows = spaced_rows(self.text, hunk, passage.start - blanks)
            if rows and indent_shift(self.text, hunk, rows):
                yield Spot(rows[0], rows[-1] + 1, step)

    def options(self, hunk: Hunk, detailed: bool = True) -> Options:
        """Every place where the hunk could go. Raises if there is none, `detailed` or in a line."""
        # "a\n".split("\n") has an empty last line, which a model or its script then quotes as context.
        ending = without_blank_end(hunk)
        past_end = "dropped its last, blank, context line, which is past the end of the file"
        if ending and hunk.start == self.text.size - len(old := bare_lines(ending.side("+"))):
            if self.text.holds(hunk.start, old):
                return Options(ending, [Spot(self.text.size - len(old), self.text.size, note=past_end)])
        readings = [(hunk, "")]
        if hunk.spare:  # A list such as "- keeps the old name", below a diff that has no fence.
            readings.append((hunk._replace(lines=hunk.lines[: -hunk.spare], spare=0), "took its last lines for prose"))
        quoted = readings[-1][0]
        for reading, note in [*readings, (ending, past_end)] if ending else readings:
            if spots := self.candidates(reading, detailed):
                return Options(reading, [spot._replace(note=note) for spot in spots] if note else spots)
        raise self.miss(quoted, detailed)

    def candidates(self, hunk: Hunk, detailed: bool) -> list[Spot]:
        text, old = self.text, bare_lines(hunk.side("+"))
        if not old:
            return [self.insertion(hunk)]
        if hunk.start is not None and text.holds(hunk.start, old):
            if not hunk.toggles_line_end or hunk.start + len(old) == text.size:
                return [Spot(hunk.start, hunk.start + len(old))]
        new = bare_lines(hunk.side("-"))
        loosely_there = text.holds(hunk.start, old, SHIFTED)
        for stated in hunk.new_start, hunk.start:
            if stated is not None and new and text.holds(stated, new) and not (loosely_there and len(new) < len(old)):
                raise self.result_found(hunk, stated, detailed)
        anchoring = self.anchoring(hunk)
        for step in range(len(LENIENCIES)):
            if spots := self.after(self.matches(hunk, step), anchoring, hunk):
                if step > EXACT and is_distinctive(hunk) and (done := text.find(new)):
                    raise self.result_found(hunk, done[0], detailed)
                return self.narrowed(spots, hunk.start if loosely_there else None, anchoring)
        if new != old and any(map(str.strip, new)) and is_distinctive(hunk):
            if done := text.find(new) or starts_of(self.matches(Hunk([" " + line for line in new]), SHIFTED)):
                raise self.result_found(hunk, done[0], detailed)
        spot = self.misquoted_edge(hunk, old, new)
        return self.after([spot], anchoring, hunk) if spot else []

    @staticmethod
    def narrowed(spots: list[Spot], stated: int | None, anchoring: Anchoring) -> list[Spot]:
        """`stated` is a line that holds the old side loosely, and so rules out every other."""
        if stated is not None:
            if not (spot := spot_at(spots, stated)):
                advice = "The stated line differs in white space or quotes: quote it exactly."
                raise ambiguity([stated, *starts_of(spots)], advice, len(spots) + 1)
            return [spot]
        if anchoring.adrift and len(spots) == 1:  # "@@ the retry loop", which describes the place.
            return [spots[0]._replace(note=spots[0].note or "placed by content: its anchor is not in the file")]
        return spots

    def insertion(self, hunk: Hunk) -> Spot:
        size = self.text.size
        if hunk.anchors and not hunk.at_end:  # "@@ class A:" and added lines alone: they go below that line.
            floors = self.anchoring(hunk).floors
            if not floors:
                raise Error("no_match", f"its anchor {shorten(hunk.anchors[-1])!r} is not in the file.")
            if len(floors) > 1:
                raise ambiguity(floors, "Use an anchor that occurs once, or add context lines.")
            return Spot(floors[0] + 1, floors[0] + 1)
        if (self.form == "envelope" and hunk.start is None) or not size:  # A bare "@@" appends, as it does in Codex.
            return Spot(size, size)
        if hunk.start is None or hunk.start > size:
            raise Error("no_match", "it has no context lines and no usable line number. Quote the lines around it.")
        return Spot(hunk.start, hunk.start)

    def anchoring(self, hunk: Hunk) -> Anchoring:
        """Each anchor narrows the one before it, as "@@ class B" and then "@@ def m" do."""
        floors: list[int] = []
        found: list[int] = []
        for anchor in loosen(list(hunk.anchors), SHIFTED):
            found = self.text.find([anchor], SHIFTED)
            if not found:  # "@@ def run", for "def run(self):".
                keys = chain.from_iterable(self.text.finder.keys())
                found = [at for at, key in enumerate(keys) if key.startswith(anchor)]
            if floors and found:
                following = {bisect_left(found, floor + 1) for floor in floors}
                found = [found[index] for index in sorted(following) if index < len(found)]
            floors = found or (floors if hunk.side("+") else [])
        return Anchoring(floors, bool(hunk.anchors and not found))

    def after(self, spots: list[Spot], anchoring: Anchoring, hunk: Hunk) -> list[Spot]:
        """The first spot after each floor. One that repeats the anchor as its context counts as after it."""
        floors = anchoring.floors
        if not floors or not spots:
            return spots
        reach = len(hunk.side("+")) - 1
        firsts = {first_from(spots, floor - reach) for floor in floors}
        if anchoring.adrift:
            return spots[min(firsts) :]
        chosen = [spots[index] for index in sorted(firsts) if index < len(spots)]
        if len(floors) == 1 and chosen:
            # The passage that the anchor means may be nearer: already changed, or quoted a little wrongly.
            stop = chosen[0].start
            for skip in "-+" if is_distinctive(hunk) else "+":
                places = self.text.find(bare_lines(hunk.side(skip)), FOLDED)
                index = bisect_left(places, floors[0] - reach)
                if index < len(places) and (at := places[index]) < stop:
                    raise self.result_found(hunk, at, True) if skip == "-" else ambiguity([at, stop])
        return chosen

    def misquoted_edge(self, hunk: Hunk, old: list[str], new: list[str]) -> Spot | None:
        """The last resort, for a word misremembered in an outermost context line, if no other place is as close."""
        margins = common_prefix(old, new), common_prefix(old[::-1], new[::-1])
        if min(margins) < 3 or hunk.lines[0][0] + hunk.lines[-1][0] != "  " or hunk.at_end or hunk.old_open:
            return None
        text, keys, half = self.text, loosen(old, SHIFTED), len(old) // 2
        # With one line wrong, one half of the hunk is right.
        first, second = text.find(old[:half], SHIFTED), text.find(old[half:], SHIFTED)
        if len(first) + len(second) > 1000:
            return None

        def lines_right(at: int) -> int:
            return sum(map(str.__eq__, keys, loosen(text.lines(at, at + len(old)), SHIFTED)))

        starts = {at for at in (*first, *(at - half for at in second)) if at >= 0}
        near = [at for at in starts if lines_right(at) >= len(old) - 1]
        if len(near) != 1 or near[0] + len(old) > text.size:
            return None
        at = near[0]
        for edge, rest, offset in (0, old[1:], 1), (len(old) - 1, old[:-1], 0):
            if text.holds(at + offset, rest, FOLDED) and not is_placeholder(old[edge]):
                return Spot(at, at + len(old), FOLDED, f"kept line {at + edge + 1}, which the patch misquotes")
        return None

    def result_found(self, hunk: Hunk, at: int, detailed: bool) -> Error:
        """The refusal of a hunk whose new side is in the file. A model drops what is "already applied", so be sure."""
        text, old, new = self.text, bare_lines(hunk.side("+")), bare_lines(hunk.side("-"))
        result = range(at, at + len(new))
        # The result of an addition holds the old side for ever. Any other match means that the change may be to come.
        grows = sum(map(bool, loosen(new, SHIFTED))) > sum(map(bool, loosen(old, SHIFTED)))
        passages = (rows for rows in text.resembling(old) if not (grows and rows[0] in result and rows[-1] in result))
        if (passage := next(passages, None)) is None:
            return applied_error(at) if self.is_done(hunk, result, detailed) else self.miss(hunk, detailed)
        row = passage.start + 1
        pinned = at in (hunk.start, hunk.new_start) or hunk.anchors
        if pinned and adds_substance(hunk) and text.find(old) and (passage.stop <= at or passage.start >= result.stop):
            return applied_error(at, f"If it is meant for the like passage at line {row}, say so by line or context.")
        facts = f"the file has its new lines at line {at + 1}, and its old lines at line {row}"
        if text.find(old):
            return Error("ambiguous_match", f"{facts}. If those are to change, give that line or more context.")
        comparison = compare_quote(text, old, align(text, old, passage.start).pairs()) if detailed else ""
        advice = "If those are still to change, quote them exactly."
        return Error("no_match", f"{facts} but for white space or quotes. {advice} {comparison}".rstrip())

    def is_done(self, hunk: Hunk, result: range, detailed: bool) -> bool:
        """Whether a new side that is in the file shows the hunk's work, and not a misquote beside common lines."""
        text, marks = self.text, "".join(line[0] for line in hunk.lines)
        closed_above = marks[0] == " " or result.start == 0
        closed_below = marks[-1] == " " or result.stop == text.size
        if closed_above and closed_below and " " in marks and (result.start == hunk.new_start or "+" in marks):
            return True
        kept = set(loosen(hunk.side("-"), SHIFTED))
        removed = [key for key in loosen(hunk.side("+"), SHIFTED) if key not in kept and re.search(r"\w", key)]
        if not (closed_above and closed_below):
            if not adds_substance(hunk) or any(text.finder.lookup(removed)):
                return False
        pairs = nearest_passage(text, bare_lines(hunk.side("+")), result.start) if detailed and removed else []
        return not any(
            row not in result and any(likeness(tokens_of(line), tokens_of(key)) > 0.5 for key in removed[:100])
            for _, row in pairs
            for line in text.lines(row, row + 1)
        )

    def miss(self, hunk: Hunk, detailed: bool) -> Error:
        old = bare_lines(hunk.side("+"))
        if (hunk.anchors or hunk.at_end) and (elsewhere := self.text.find(old)):
            where = "at the end of the file" if hunk.at_end else f"after the anchor {shorten(hunk.anchors[-1])!r}"
            return Error("no_match", f"its lines are at line {elsewhere[0] + 1}, not {where}.")
        stated = hunk.start or next(iter(self.anchoring(hunk).floors), 0)
        return Error("no_match", f"its lines are not in the file. {near_miss(self.text, old, stated, detailed)}")

    def choose(self, found: dict[int, Options]) -> dict[int, Spot]:
        """Settle hunks with several spots, where line numbers, file order or the other hunks leave no doubt."""
        chosen = {number: spots[0] for number, (_, spots) in found.items() if len(spots) == 1}
        if self.form == "envelope" and len(chosen) < len(found):  # Codex's format lists chunks in file order.
            earliest, latest = self.in_order(found, False), self.in_order(found, True)
            chosen.update({number: spot for number, spot in earliest.items() if latest.get(number) == spot})
        located = ((found[number].hunk.start, spot) for number, spot in chosen.items() if spot.end > spot.start)
        offsets = {spot.start - stated for stated, spot in located if stated is not None}
        for number, (hunk, spots) in found.items():
            if hunk.start is None:
                continue
            if spots[0].start == spots[0].end and offsets - {0}:
                del chosen[number]  # It has nothing but its number, and the other hunks show that numbers are off.
            elif len(spots) > 1 and len(offsets) == 1 and spots[0].step == EXACT:
                if spot := spot_at(spots, hunk.start + min(offsets)):  # The file gained lines above all the hunks.
                    chosen[number] = spot
        for _ in range(MAX_CANDIDATES):
            if len(chosen) == len(found) or not (more := self.by_elimination(found, chosen)):
                break
            chosen.update(more)
        return chosen

    def in_order(self, found: dict[int, Options], backwards: bool) -> dict[int, Spot]:
        """Place each hunk as early (or as late) as file order allows. Where both ways agree, there is no other."""
        placed, cursor = {}, self.text.size if backwards else 0
        for number in sorted(found, reverse=backwards):
            spots = found[number].spots
            index = first_from(spots, cursor + 1) - 1 if backwards else first_from(spots, cursor)
            while backwards and index >= 0 and spots[index].end > cursor:
                index -= 1
            if not 0 <= index < len(spots):
                return {}
            placed[number] = spots[index]
            cursor = spots[index].start if backwards else spots[index].end
        return placed

    @staticmethod
    def by_elimination(found: dict[int, Options], chosen: dict[int, Spot]) -> dict[int, Spot]:
        """One hunk sent N times, for the N places that no other hunk changes. N is most often 1."""
        claimed = {point for number, spot in chosen.items() for point in touched_points(found[number].hunk, spot)}
        alike: dict[tuple[object, ...], list[int]] = {}
        for number, (hunk, spots) in found.items():
            if number not in chosen and len(spots) > 1:
                alike.setdefault((*hunk.lines, hunk.anchors), []).append(number)
        settled: dict[int, Spot] = {}
        for numbers in alike.values():
            hunk, spots = found[numbers[0]]
            unclaimed = (
                spot
                for spot in spots
                if claimed.isdisjoint(range(2 * spot.start + 1, 2 * spot.end))
                and claimed.isdisjoint(touched_points(hunk, spot))
            )
            free = list(islice(unclaimed, len(numbers) + 1))
            if len(free) == len(numbers):
                note = "placed where no other hunk goes" if len(free) == 1 else "sent once for each of its places"
                settled.update(zip(numbers, (spot._replace(note=spot.note or note) for spot in free)))
        return settled

    def check(self, hunk: Hunk, spot: Spot) -> None:
        """Refuse a hunk that has a place, but would do harm there."""
        text, old, new = self.text, bare_lines(hunk.side("+")), bare_lines(hunk.side("-"))
        if hunk.maybe_cut and spot.end < text.size:
            raise Error("truncated_patch", "the patch looks truncated: it stops short of its counts. Send it whole.")
        if spot.step > TRAILING:
            old = text.lines(spot.start, spot.end)
            new = bare_lines(rewrite(text, hunk, spot, spaces_to_fold(text, [(spot, hunk)])))
        # An old side that lies within the new one matches for ever, so look for the new side around it.
        one_sided = hunk.start != spot.start or "+" in (hunk.lines[0][0], hunk.lines[-1][0])
        if len(new) > len(old) and one_sided and not self.trusted:
            ends = [0, len(new)] if hunk.start is None else [0]
            offsets = (
                at for at in range(len(new) - len(old) + 1) if new[at] == old[0] and new[at : at + len(old)] == old
            )
            for offset in offsets if old else ends:
                if text.holds(spot.start - offset, new, TRAILING):
                    raise applied_error(spot.start - offset)
        end_is_done = hunk.toggles_line_end and hunk.old_open == text.terminated
        if old == new and spot.end == text.size and end_is_done:
            raise applied_error(spot.start)
        if not self.trusted and len(old) > 0:
            refuse_placeholders(text, hunk.lines)

    def place(self, hunks: Mapping[int, Hunk], excerpts: int = MAX_EXCERPTS) -> Placement:
        """Place hunks that all quote this one text. The first `excerpts` refusals are told in full."""
        found, errors = dict[int, Options](), dict[int, Error]()
        for number, hunk in hunks.items():
            try:
                found[number] = self.options(hunk, len(errors) < excerpts)
            except Error as error:
                errors[number] = error
        chosen, placed = self.choose(found), {}
        for number, (hunk, spots) in found.items():
            if all(line[0] == " " for line in hunk.lines):
                continue  # Context alone only says where the next hunk is.
            try:
                if number not in chosen and spots[0].start == spots[0].end:
                    raise Error("no_match", "it has no context, and the patch's line numbers are off. Add context.")
                if number not in chosen:
                    raise ambiguity(starts_of(spots), total=len(spots))
                self.check(hunk, chosen[number])
                placed[number] = chosen[number], hunk
            except Error as error:
                errors[number] = error
        end = previous = 0
        for number, (spot, _) in sorted(placed.items(), key=lambda item: item[1][0][:2]):
            if spot.start < end:
                errors[number] = Error("overlap", f"it overlaps hunk {previous} at line {spot.start + 1}. Merge them.")
            if spot.end > end:
                end, previous = spot.end, number
        return Placement({number: pair for number, pair in placed.items() if number not in errors}, errors)


def leniencies(hunk: Hunk, spot: Spot) -> Iterator[str]:
    if spot.note or spot.step:
        yield spot.note or LENIENCIES[spot.step]
    if hunk.start is not None and hunk.start != spot.start:
        yield "placed by content, not at the stated line"


def quoted_lines(hunks: Iterable[Hunk]) -> Iterator[str]:
    """All that placing these hunks may look for."""
    for hunk in hunks:
        yield from hunk.anchors
        yield from (line[1:] for line in hunk.lines)


# === Blocks ===
# Pure. SEARCH/REPLACE blocks as hunks. Each sees the result of the last.


def append_advice(text: Text, old_side: str, new_side: str) -> str:
    last = next(text.filled(text.size - 1, -1), None)
    if not last:
        return "Use write."
    line = shorten(as_latin1(text.lines(last[0], last[0] + 1)[0]))
    return f"To append, put its last lines in {old_side}, and those and the new ones in {new_side}. It ends: {line!r}"


def divide(placer: Placer, splits: list[Split]) -> Split:
    """An underline or a merge conflict has a line like the divider. The longest SEARCH that matches is meant."""
    text = placer.text
    fitting = [at for at, (old, new) in enumerate(splits) if old and placer.matches(Hunk(diff_lines(old, new)), SPACED)]
    index = max(fitting, default=0)
    if index + 1 < len(splits) and (old := splits[index][0]):
        in_conflict = sum(line.startswith("<<<<<<<") - line.startswith(">>>>>>>") for line in old) > 0
        if text.find(splits[-1][0][: len(old) + 1], SHIFTED) or (in_conflict and not fitting):
            index += 1  # The file has this line too, so what follows it is misquoted.
    old, new = splits[index]
    if new and re.fullmatch("={5,9}", new[-1]) and new[-1] not in old and len("".join(new[-2:-1])) != len(new[-1]):
        raise Error("invalid_patch", "it has a second '=======' line just before its REPLACE marker. Remove that.")
    return old, new


def block_hunk(placer: Placer, splits: list[Split]) -> Hunk:
    old, new = divide(placer, splits) if len(splits) > 1 else splits[0]
    if not any(map(str.strip, old)):
        if placer.text.size:
            advice = append_advice(placer.text, "SEARCH", "REPLACE")
            raise Error(
                "no_match", f"its SEARCH part is empty, but the file is not. Quote the lines to replace. {advice}"
            )
        old = []
    return Hunk(diff_lines(old, new))


def changes_nothing(splits: list[Split]) -> bool:
    """Models send such a block to show that they looked at a passage, and often misquote it."""
    return any(old == new and any(map(str.strip, old)) for old, new in splits)


class BlockRun:
    """Applies a file's blocks in order. Those that provably cannot meet wait, and share one pass over the file."""

    def __init__(self, data: bytes, blocks: Sequence[list[Split]]) -> None:
        self.pending = {number: splits for number, splits in enumerate(blocks, 1) if not changes_nothing(splits)}
        self.expected = {line for splits in blocks for side in splits[0] for line in side}
        self.start_from(data)

    def start_from(self, data: bytes) -> None:
        self.placer = Placer(Text(data, expected=self.expected), "blocks")
        self.waiting: list[tuple[Spot, Hunk]] = []
        self.taken: set[int] = set()  # The lines that the waiting blocks quote.
        self.added: set[str] = set()  # The lines that they add.

    def result(self) -> bytes:
        return splice(self.placer.text, self.waiting)

    def stands_apart(self, splits: list[Split]) -> bool:
        """Whether waiting blocks cannot change where this one goes: it has a line that is unique, before and after."""
        text, old = self.placer.text, bare_lines(splits[0][0])
        keys = loosen(old, SHIFTED)
        unique = any(len(at) == 1 and key and key not in self.added for key, at in zip(keys, text.finder.lookup(keys)))
        if len(splits) > 1 or not unique:
            return False
        return any(self.taken.isdisjoint(range(at, at + len(old))) for at in text.find(old, SHIFTED))

    def place_next(self, number: int, excerpts: int) -> Placement:
        """Place one block, or with it the later ones that are the same. Their spots are in `placer.text`."""
        splits = self.pending.pop(number)
        if self.waiting and not self.stands_apart(splits):
            self.start_from(self.result())
        try:
            hunk = block_hunk(self.placer, splits)
        except Error as error:
            return Placement({}, {number: error})
        placement = self.placer.place({number: hunk}, excerpts)
        if excerpts > 0 and any(error.code == "ambiguous_match" for error in placement.errors.values()):
            placement = self.place_among_later(number, hunk, splits) or placement
        for spot, hunk in placement.placed.values():
            self.waiting.append((spot, hunk))
            self.taken.update(range(spot.start, spot.end))
            self.added.update(loosen([line[1:] for line in hunk.lines if line[0] == "+"], SHIFTED))
        return placement

    def place_among_later(self, number: int, hunk: Hunk, splits: list[Split]) -> Placement | None:
        """A block with several places has just one if the later blocks need all the others."""
        twins = {number: hunk, **{later: hunk for later, other in self.pending.items() if other == splits}}
        nearby = islice(self.pending.items(), MAX_EDITS)
        others = {later: Hunk(diff_lines(*other[0])) for later, other in nearby if len(other) == 1 and other[0][0]}
        placed = self.placer.place({**others, **twins}, excerpts=0).placed
        if not placed.keys() >= twins.keys():
            return None
        for twin in twins:
            self.pending.pop(twin, None)
        return Placement({twin: placed[twin] for twin in twins}, {})


# === Replacements ===
# Pure. "This text for that", as the edit tool gives it. A quote may be part of a line, and is held to the same checks
# as a hunk all the same.

REPLACE_ADVICE = "Add surrounding text to pick one, or set replaceAll."
# Lines that may well stand further left than the one above them.
BLOCK_END = r"\s*(?:[)\]}]|</|#|(?:else|elif|elsif|except|catch|finally|case|default|when|end\w*|fi|done|esac)\b)"


class Replacement(NamedTuple):
    old: str
    new: str
    everywhere: bool = False


class Swap(NamedTuple):
    """New bytes for a span of `Text.data`."""

    start: int
    end: int
    new: bytes
    note: str = ""


def quote_pattern(text: Text, old: str, folded: bool) -> bytes:
    """A regex for a quote. Folding the file instead would take a second copy of it."""
    forms = {char: [to_bytes(char)] for char in set(fold(old) if folded else old)}
    for point, plain in FOLDS.items() if folded else ():
        if plain in forms and (point < 0xDC00 or text.stray_line) and to_bytes(chr(point)) in text.data:
            forms[plain].append(to_bytes(chr(point)))
    pieces = {char: b"|".join(map(re.escape, ways)) for char, ways in forms.items()}
    pieces.update({char: b"(?:%s)" % pieces[char] for char, ways in forms.items() if len(ways) > 1})
    if text.has_cr:
        pieces["\n"] = b"\r?\n"
    return b"".join(map(pieces.__getitem__, fold(old) if folded else old))


def occurrences(text: Text, old: str) -> tuple[list[tuple[int, int]], str]:
    """The spans that hold a quote, and the leniency that it took. If there is one, also a second that overlaps it."""
    for folded in (False,) if old.isascii() and text.data.isascii() else (False, True):
        pattern = re.compile(quote_pattern(text, old, folded))
        spans = [match.span() for match in pattern.finditer(text.data, text.top)]
        if text.stray_line:
            spans = [span for span in spans if is_whole(text, *span)]
        if len(spans) == 1:  # "aa" is in "aaa" twice.
            start, end = spans[0]
            twin = pattern.search(text.data, start + 1 + text.data.startswith(b"\r\n", start), 3 * end - 2 * start + 8)
            spans += [twin.span()] if twin and twin.start() < end else []
        if spans:
            return spans, LENIENCIES[FOLDED] if folded else ""
    return [], ""


def is_whole(text: Text, start: int, end: int) -> bool:
    """Whether a span of a file that is not all UTF-8 leaves the characters at its ends in one piece."""
    parts = text.data[max(start - 3, 0) : start], text.data[start:end], text.data[end : end + 3]
    if "".join(map(to_text, parts)) != to_text(b"".join(parts)):
        return False
    # In Shift-JIS, GBK and Big5, the second byte of a character can be that of a letter or a backslash.
    return text.is_latin1 or not (re.search(STRAY_BYTE + "$", to_text(parts[0])) and b"@" <= parts[1][:1] <= b"~")


def margin_before(text: Text, start: int) -> str:
    """The white space between the start of a line and a place in it. "" if there is anything else."""
    above = text.data[max(start - 400, text.top) : start]
    margin = above[len(above.rstrip(b" \t")) :]
    at_line_start = start - len(margin) == text.top or above.endswith(b"\n" + margin)
    return margin.decode() if at_line_start else ""


def indent_later_lines(text: str, margin: str) -> str:
    return re.sub(r"\n(?=.*\S)", "\n" + margin, text) if margin else text


def lost_margin(text: Text, end: int, old: str, new: str, margin: str) -> bool:
    """Whether a quote that starts `margin` into its line's indentation has lost as much on the lines of `new`.

    Models also leave out the first line's indentation alone, and write the lines below it in full.
    """
    first, _, quoted_below = old.partition("\n")
    below = [line for line in new.split("\n")[1:] if line.strip()]
    if not (below and first.strip()):
        return False
    moved_down = first in below and not new.startswith(first + "\n")
    advice = f"oldText leaves out its line's indentation ({describe_spaces(margin)}). Give it, in newText too."
    if quoted_below:  # These lines matched, so they have theirs.
        if moved_down and first not in quoted_below.split("\n"):
            raise Error("ambiguous_match", advice)
        return False
    if own := indentation(first):  # One space too few is a slip on that line alone.
        return not (margin == " " and len(own) % 2 and len(indentation(below[0])) % 2 == 0)
    if moved_down:
        return True
    if indentation(below[0]) or not new.split("\n")[1].strip() or re.match(BLOCK_END, below[0]):
        return False
    # A line at column 0, right below an indented one. If the block goes on after it, that cannot be meant.
    following = re.compile(rb"\n([ \t]*)\S").search(text.data, end - old.endswith("\n"))
    if following and following[1] and not indentation(below[-1]):
        return True
    raise Error("ambiguous_match", advice)


def has_result(text: Text, start: int, end: int, old: str, new: str) -> bool:
    """Whether a match of `old` is part of `new`, as it is for ever once "retries = 3" has become "retries = 30"."""
    offsets = [match.start() for match in islice(re.finditer(re.escape(old), new), 2)] if old in new else []
    if not offsets or not new.replace(old, "").strip():  # Doubling a quote or a blank line can well be done twice.
        return False
    reach = 8 * len(new) + 400
    above, below = (
        fold(to_text(part)).replace("\r\n", "\n")
        for part in (text.data[max(start - reach, text.top) : start], text.data[end : end + reach])
    )
    depth = indentation(above.rpartition("\n")[2] + old)
    for offset in offsets:
        head, tail = fold(new[:offset]), fold(new[offset + len(old) :])
        stated = indentation(head.rpartition("\n")[2] + old)
        for margin in {"", depth.removesuffix(stated)}:
            # The "x" stands for the quote, which is the text of the line that it starts.
            before, after = indent_later_lines(head + "x", margin)[:-1], indent_later_lines(tail, margin)
            if above.endswith(before) and below.startswith(after):
                outside = above[: len(above) - len(before)][::-1], below[len(after) :]
                if ends_there(before[::-1], outside[0]) and ends_there(after, outside[1]):
                    return True
    return False


def ends_there(added: str, rest: str) -> bool:
    """Whether added text that the file has is not merely the start of a longer word or line."""
    if "\n" in added and added.rpartition("\n")[2].strip():
        return not rest.partition("\n")[0].strip()
    return not re.fullmatch(r"\w\w", added[-1:] + rest[:1])


def cut_word(text: Text, start: int, end: int, old: str, new: str) -> str:
    """The word that a quote of several cuts in two, where the change is: "x = 1" is in "max = 1" and "x = 15"."""
    edges = (start, old[:1] != new[:1]), (end, not new.endswith(old[-1]) or new.startswith(old))
    for at, changed in edges if len(old.split()) > 1 else ():
        if changed and at and re.fullmatch(rb"\w\w", text.data[at - 1 : at + 1]):
            left, right = re.split(rb"\W", text.data[max(at - 40, 0) : at]), re.split(rb"\W", text.data[at : at + 40])
            return (left[-1] + right[0]).decode()
    return ""


def restyle(text: Text, start: int, end: int, pieces: list[str], cr: str) -> bytes:
    """A span with a diff of its quote applied. What is shared keeps the file's quotes and line ends."""
    actual = to_text(text.data[start:end])
    spaces = forgiven_spaces("".join(piece for piece in pieces if piece[0] != "+"), actual)
    found, out = iter(re.findall(r"(?s)\r\n|.", actual) if "\r" in actual else actual), []
    for piece in pieces:
        if piece[0] == "+":
            out.append(in_style(text, piece, spaces)[1:].replace("\n", cr + "\n"))
        else:
            matched = "".join(islice(found, len(piece) - 1))
            out.append(matched if piece[0] == " " else "")
    return to_bytes("".join(out))


def diff_quote(old: str, new: str) -> list[str]:
    """Like `diff_lines`, but what the two share at their ends need not be whole lines."""
    head, tail = common_ends(old, new)
    while head and not old[head - 1].isascii():  # Text outside ASCII is respelled a stretch at a time.
        head -= 1
    while tail and not old[-tail].isascii():
        tail -= 1
    middles = (lines_with_ends(side[head : len(side) - tail]) for side in (old, new))
    return [" " + old[:head], *diff_lines(*middles), " " + old[len(old) - tail :]]


def swap_spans(text: Text, spans: list[tuple[int, int]], edit: Replacement, leniency: str) -> Iterator[Swap]:
    old, new, line_end = edit.old, edit.new, -1
    diffs: dict[tuple[str, str], list[str]] = {}
    for start, end in spans:
        margin, sides, note = margin_before(text, start), (old, new), leniency
        if (
            margin
            and old.strip()
            and indentation(new).endswith(margin + indentation(old))
            and old.strip() == new.strip()
        ):
            facts = f"line {text.line_at(start) + 1} is indented by {describe_spaces(margin + indentation(old))}"
            if indentation(new) == margin + indentation(old):
                raise Error("no_match", f"{facts}, as newText is. To indent it further, quote all its indentation.")
        if margin and lost_margin(text, end, old, new, margin):
            sides, note = (old, indent_later_lines(new, margin)), LENIENCIES[SHIFTED]
        if margin and "\n" in old and (not new or new[0] == "\n") and old.endswith("\n"):
            start, sides = start - len(margin), (margin + old, sides[1])  # Else the next line would gain the margin.
        if word := cut_word(text, start, end, old, new):
            fact = f"its oldText ends or starts inside {word!r}, on line {text.line_at(start) + 1}"
            if word.isdigit():
                raise Error("no_match", f"{fact}. Quote the whole number.")
            note = f"warning: {fact}"
        if text.has_cr and line_end < start:
            line_end = text.data.find(b"\n", start) % (len(text.data) + 1)
        cr = text.cr  # For a last line that has no end to go by.
        if 0 <= line_end < len(text.data):
            cr = "\r" if text.data.endswith(b"\r", 0, line_end) else ""
        if sides not in diffs:
            diffs[sides] = diff_quote(*sides)
        yield Swap(start, end, restyle(text, start, end, diffs[sides], cr), note)


def swap_lines(text: Text, edit: Replacement, times: int, detailed: bool) -> Iterator[Swap]:
    """Text that is not in the file as it is quoted may still fit as whole lines, the way that a hunk does."""
    old_lines, new_lines = edit.old.split("\n"), edit.new.split("\n")
    if not old_lines[-1]:
        old_lines.pop()
        if not new_lines[-1]:
            new_lines.pop()
    placer = Placer(text, "blocks")
    hunk, spots = placer.options(Hunk(diff_lines(old_lines, new_lines)), detailed)
    if len(spots) not in (1, times) and not edit.everywhere:
        raise ambiguity(starts_of(spots), REPLACE_ADVICE, len(spots))
    for spot in spots:
        placer.check(hunk, spot)
        lines = "".join(line + "\n" for line in rewrite(text, hunk, spot, spaces_to_fold(text, [(spot, hunk)])))
        if spot.end == text.size and not text.terminated:
            lines = lines.removesuffix(text.cr + "\n")
        note = "; ".join(leniencies(hunk, spot))
        yield Swap(text.rows.offset(spot.start), text.rows.offset(spot.end), to_bytes(lines), note)


def find_swaps(text: Text, edit: Replacement, times: int, others: Sequence[Swap], detailed: bool) -> list[Swap]:
    """What an edit does that was sent so many `times`. It keeps clear of the `others`, if that settles its place."""
    if not edit.old:
        advice = append_advice(text, "oldText", "newText")
        raise Error("invalid_input", f"oldText is empty. Quote the text to replace, or use write. {advice}")
    spans, leniency = occurrences(text, edit.old)
    if not spans:
        return list(swap_lines(text, edit, times, detailed))
    if edit.everywhere:
        spans = spans[:1] if len(spans) == 2 and spans[1][0] < spans[0][1] else spans
    elif len(spans) > 1:
        unclaimed = (span for span in spans if not any(claims(text, other, *span) for other in others))
        if len(free := list(islice(unclaimed, times + 1))) != times:
            rows = [text.line_at(start) for start, _ in spans[:MAX_CANDIDATES]]
            raise ambiguity(rows, REPLACE_ADVICE, len(spans))
        spans, leniency = free, "placed where no other edit goes" if times == 1 else "sent once for each of its places"
    to_do = [span for span in spans if not has_result(text, *span, edit.old, edit.new)]
    if not to_do:
        raise applied_error(text.line_at(spans[0][0]), "Leave this edit out, or quote all of that result.")
    if len(to_do) < len(spans):
        leniency = f"left {plural(len(spans) - len(to_do), 'place')} where the file has newText already"
    refuse_placeholders(text, diff_lines(edit.old.split("\n"), edit.new.split("\n")))
    return list(swap_spans(text, to_do, edit, leniency))


def claims(text: Text, swap: Swap, start: int, end: int) -> bool:
    """Whether a swap changes something within a span, and does not just quote it."""
    if swap.start >= end or swap.end <= start:
        return False
    head, tail = common_ends(text.data[swap.start : swap.end], swap.new)
    first, last = swap.start + head, swap.end - tail
    return (first <= end and last >= start) if first == last else (first < end and last > start)


def replace_text(
    text: Text, edits: Sequence[Replacement], excerpts: int
) -> tuple[list[tuple[Swap, int]], dict[int, Error]]:
    """The swaps in file order, each with the number of its edit, and the refusals by number."""
    numbers: dict[Replacement, list[int]] = {}
    for number, edit in enumerate(edits, 1):
        old, new = (side.removeprefix(text.mark).replace("\r\n", "\n") for side in edit[:2])
        if old != new or not old:
            numbers.setdefault(Replacement(old, new, edit.everywhere), []).append(number)
    swaps, errors = list[tuple[Swap, int]](), dict[int, Error]()
    for second_try in False, True:
        others = [swap for swap, _ in swaps]
        for edit, (number, *again) in numbers.items():
            if second_try and not (others and number in errors and errors[number].code == "ambiguous_match"):
                continue
            errors.pop(number, None)
            try:
                found = find_swaps(text, edit, 1 + len(again), others, len(errors) < excerpts)
            except Error as error:
                errors[number] = error
                continue
            swaps += [(swap, number) for swap in found]
            if again and (len(found) == 1 or edit.everywhere):
                errors[again[0]] = Error("overlap", f"it overlaps edit {number}, which is the same. Send it once.")
    swaps.sort()
    for (above, previous), (swap, number) in zip(swaps, swaps[1:]):
        if swap.start < above.end:
            errors[number] = Error("overlap", f"it overlaps edit {previous}. Merge them.")
    return swaps, errors


def apply_swaps(text: Text, swaps: Iterable[Swap]) -> bytes:
    pieces: list[bytes | memoryview] = []
    data, done = memoryview(text.data), 0
    for swap in swaps:
        pieces += [data[done : swap.start], swap.new]
        done = swap.end
    return text.encode(b"".join([*pieces, data[done:]]))


# === Patch planning ===
# Pure, over a tree that it only reads. `Edit`s become `Change`s, all in memory; below here, formats do not exist.

MAX_CHECKED_JSON_BYTES = 16 * MIB  # Notebooks hold their pictures.
JSON_SUFFIXES = (".json", ".ipynb", ".geojson", ".webmanifest")
MIN_SUSPECT_LOSS = 10


class Tree(Protocol):
    def locate(self, path: str, *, write: bool = False, follow: bool = True) -> str: ...
    def read(self, path: str) -> Blob | None: ...
    def children(self, path: str) -> list[str]: ...
    def lookalikes(self, path: str) -> list[str]: ...


class Plan(NamedTuple):
    changes: list[Change]
    moves: dict[str, str]  # From each new path to the old one.
    notes: list[str]  # Leniencies used, and warnings.


def blob_matches(blob_id: str, data: bytes) -> bool:
    """Models invent blob ids, so one that differs proves nothing. One that agrees proves which file this is."""
    if len(blob_id) < 7:
        return False
    import hashlib

    framed = b"blob %d\0" % len(data) + data
    return hashlib.sha1(framed).hexdigest().startswith(blob_id) or sha256(framed).startswith(blob_id)


def apply_delta(source: bytes, delta: bytes) -> bytes:
    stream, sizes, out = iter(delta), [0, 0], bytearray()
    for index in range(2):
        for shift in range(0, 70, 7):
            byte = next(stream, 0)
            sizes[index] |= (byte & 0x7F) << shift
            if byte < 0x80:
                break
    for op in stream:
        if op & 0x80:
            offset = sum(next(stream, 0) << 8 * bit for bit in range(4) if op >> bit & 1)
            size = sum(next(stream, 0) << 8 * bit for bit in range(3) if op >> (4 + bit) & 1)
            out += source[offset : offset + (size or 0x10000)]
        else:
            out += bytes(islice(stream, op))
        if not op or len(out) > min(sizes[1], MAX_FILE_BYTES):
            break
    else:
        if sizes == [len(source), len(out)]:
            return bytes(out)
    raise Error("invalid_patch", "the binary delta is damaged.")


def apply_binary(edit: Edit, kind: str, payload: bytes, data: bytes) -> bytes:
    old_id, new_id = edit.blob_ids
    if edit.action != "create" and not blob_matches(old_id, data):
        if blob_matches(new_id, data):
            raise Error("already_applied", "already applied: the file has the patch's result.")
        raise Error("no_match", "the file is not the one that this binary patch was made from.")
    result = apply_delta(data, payload) if kind == "delta" else payload
    if edit.action != "delete" and not blob_matches(new_id, result):
        raise Error("invalid_patch", "the binary data does not give the file that its index line names.")
    return result


def parse_python(data: bytes) -> None:
    with silenced_warnings():
        compile(data, "<edit>", "exec", dont_inherit=True)


def parse_toml(data: bytes) -> None:
    with suppress(ImportError):
        import tomllib

        tomllib.loads(decode_saved(data))


def syntax_error(path: str, data: bytes) -> str | None:
    """Why a Python, JSON or TOML file does not parse. None for a file of another kind, or too large to try."""
    suffix = os.path.splitext(path)[1].lower()
    try:
        if suffix in JSON_SUFFIXES and len(data) <= MAX_CHECKED_JSON_BYTES:
            json.loads(data)
        elif suffix in (".py", ".pyi", ".pyw", ".toml") and len(data) <= MIB:
            (parse_toml if suffix == ".toml" else parse_python)(data)
    except (SyntaxError, json.JSONDecodeError) as error:
        return f"line {error.lineno or 1}: {error.msg}"
    except (ValueError, RecursionError, MemoryError) as error:
        return explain(error)
    return None


def odd_indentation(data: bytes) -> int:
    """The first line, from 1, that is indented with no-break spaces. 0 if there is none."""
    found = b"\xc2\xa0" in data and re.search(b"(?m)^[ \t]*\xc2\xa0[ \t\xc2]", data)
    return data.count(b"\n", 0, found.start()) + 1 if found else 0


def syntax_warnings(changes: list[Change]) -> Iterator[str]:
    for path, before, after in changes:
        if not after or not stat.S_ISREG(after.mode):
            continue
        problem = syntax_error(path, after.data)
        if problem and not (before and syntax_error(path, before.data)):
            yield f"{path}: warning: it does not parse after this edit: {problem}"
        if (line := odd_indentation(after.data)) and not (before and odd_indentation(before.data)):
            yield f"{path}: warning: line {line} is indented with no-break spaces (U+00A0)"


def whole_file(text: Text, content: str) -> bytes:
    """New content for a file, with its byte order mark, line ends and encoding."""
    if text.cr and "\r" not in content:
        content = content.replace("\n", "\r\n")
    return text.encode(to_bytes(text.mark + text.native(content.removeprefix(text.mark))))


def restated(data: bytes, encoding: str) -> Text:
    """A file that is about to be replaced in some encoding, which need not be its own."""
    with suppress(Error):
        text = Text(data, encoding)
        if not text.seems_utf8 and (text.codec.startswith("utf") or not marked_encoding(data)):
            return text
    plain = decode_saved(data).encode("ascii", "replace").decode()  # Enough to go by for line ends and lost code.
    return Text(encode_text(plain, codec_name(encoding)), encoding)


class Planner:
    """A draft of the tree. Operations run on it in order, and what fails is collected so that all of it is told."""

    def __init__(
        self,
        tree: Tree,
        permissions: int,
        overwrite: bool = True,
        enclosing: Callable[[str, bytes, list[int]], list[str]] | None = None,
        subfolder: Callable[[], str] = str,
    ) -> None:
        self.tree = tree
        self.enclosing = enclosing  # Names the definition around each of some lines of a file.
        self.subfolder = subfolder  # Gives the tree's place in its repository, such as "src/".
        self.permissions = permissions  # For new files and folders.
        self.overwrite = overwrite  # Whether an envelope may replace a file: only with a backup.
        self.original: dict[str, Blob | None] = {}
        self.draft: dict[str, Blob | None] = {}
        self.moves: dict[str, str] = {}
        self.notes: list[str] = []
        self.problems: list[Error] = []
        self.sources: dict[str, Blob | None] = {}  # What this commit moves or copies, as it was before the commit.
        self.leaving: set[str] = set()  # The paths that this commit moves away, until something lands there.

    def read(self, path: str) -> Blob | None:
        if path not in self.original:
            self.original[path] = self.tree.read(path)
        return self.draft.get(path, self.original[path])

    def put(self, path: str, blob: Blob | None) -> None:
        self.read(path)
        self.draft[path] = blob

    def locate(self, name: str, follow: bool) -> str:
        """Check a path against the draft, where links may have come or gone."""
        if name.endswith("/"):
            raise Error("bad_path", f"'{name}' names a folder. Folders come and go with the files in them.")
        plain = os.path.normpath(name).replace(os.sep, "/")
        for folder in parents(plain):
            if (folder in self.draft or folder in self.leaving) and ".." not in name.split("/"):
                return self.tree.locate(folder, write=True, follow=False) + self.beneath(plain, folder)
        path = self.tree.locate(name, write=True, follow=False)
        if not path:
            raise Error("bad_path", "this is the workspace itself, not a file.")
        blob = self.read(path)
        if follow and blob and stat.S_ISLNK(blob.mode):
            if path in self.draft:
                raise Error("bad_path", "the same patch makes this a symbolic link. Name the file that it points to.")
            return self.tree.locate(name, write=True)
        return path

    def beneath(self, path: str, folder: str) -> str:
        """The rest of a path under what is no folder yet, checked as if it stood alone."""
        self.tree.locate(path[len(folder) + 1 :].replace("/", "\\"), write=True, follow=False)
        return path[len(folder) :]

    def existing(self, names: Sequence[str], follow: bool) -> tuple[str, Blob]:
        found, refusals = {}, []
        for name in names:
            try:
                path = self.locate(name, follow)
            except Error as error:
                refusals.append(error)
            else:
                if blob := self.read(path):
                    found[path] = blob
        if len(found) > 1 and names[1].endswith("/" + names[0]):
            raise Error("ambiguous_match", f"the header can mean {' or '.join(found)}. Use a/ and b/ prefixes.")
        if not found and len(refusals) == len(names):
            raise refusals[0]
        if not found:
            others = self.tree.lookalikes(names[0]) if len(self.problems) < MAX_EXCERPTS else []
            hint = f" There is {', '.join(others)}: was the patch made from another folder?" if others else ""
            raise Error("not_found", f"File {names[0]} does not exist.{hint}")
        path, blob = next(iter(found.items()))
        if is_dir(blob):
            raise Error("not_a_file", f"{path} is a folder, not a file.")
        return path, blob

    def refuse(self, path: str, error: Error, part: str = "") -> None:
        lead = f"Failed to apply to {path}: {part}"  # In MasiX's words, where it has any.
        lead = {"outside_workspace": "", "not_found": lead + "Tool execution failed: "}.get(error.code, lead)
        self.problems.append(Error(error.code, lead + error.message))

    def with_slashes(self, name: str, generated: bool = False) -> str:
        """Take "src\\new.txt" for a Windows path, unless a file has that name or a program is the patch's author."""
        if "\\" not in name or not re.fullmatch(r'[^"<>|?*]*[^"<>|?*\\]', name):
            return name
        path = name.replace("\\", "/")
        if self.exists(name) or (generated and not self.exists(path.rpartition("/")[0])):
            return name
        self.notes.append(f"took {name} for {path}")
        return path

    def exists(self, name: str) -> bool:
        with suppress(Error):
            return bool(self.read(self.locate(name, follow=False)))
        return False

    def from_the_top(self, edits: list[Edit]) -> str:
        """The folder to take off a git diff's paths: made in src/, it still names "src/new.txt". Else ""."""
        paths = [(edit.source or edit.names[0], edit.action != "create") for edit in edits if edit.from_git]
        if not (paths and (prefix := self.subfolder())):
            return ""
        inside = [(path, must_exist) for path, must_exist in paths if path.startswith(prefix)]
        if not inside or any(must_exist and self.exists(path) for path, must_exist in paths):
            return ""
        if not self.exists(prefix[:-1]):
            return prefix
        # There is a src/src too. The reading wins under which the patch's files, or their folders, are there.
        needed = [path if must_exist else path.rpartition("/")[0] for path, must_exist in inside]
        is_clear = any(self.exists(path[len(prefix) :]) and not self.exists(path) for path in needed)
        return prefix if is_clear else ""

    def respelled(self, edit: Edit, prefix: str) -> Edit:
        """An edit with its paths as this tree has them."""

        def respell(name: str) -> str:
            name = self.with_slashes(
                name, edit.from_diff or bool(edit.blob_ids[0]) or (edit.from_git and not edit.hunks)
            )
            if prefix and edit.from_git and not name.startswith(prefix):
                raise Error("bad_path", f"{name} is outside {prefix}. Apply the patch at the top of the repository.")
            return name[len(prefix) :] if edit.from_git else name

        return edit._replace(names=tuple(map(respell, edit.names)), source=edit.source and respell(edit.source))

    def run(self, given: list[Edit]) -> None:
        edits = []
        if prefix := self.from_the_top(given):
            self.notes.append(f"took the patch's paths from the top of the repository, where this folder is {prefix}")
        for edit in given:
            try:
                edits.append(self.respelled(edit, prefix))
            except Error as error:
                self.refuse(edit.source or edit.names[0], error)
        for _, group in groupby(edits, lambda edit: edit.series):
            self.begin_commit(together := list(group))
            for edit in together:
                try:
                    self.apply(edit)
                except Error as error:
                    self.refuse(edit.source or edit.names[0], error)

    def begin_commit(self, edits: list[Edit]) -> None:
        """In a git diff, moves and copies all read the tree as it was, so that swaps and chains work."""
        self.sources, self.leaving = {}, set()
        for edit in edits:
            if edit.form == "diff" and edit.source:
                with suppress(Error):
                    path = self.locate(edit.source, follow=False)
                    self.sources[path] = file_only(self.read(path))
                    if edit.action == "move":
                        self.leaving.add(path)

    def apply(self, edit: Edit) -> None:
        if edit.action == "update" and len(edit.hunks) == 1 and edit.hunks[0].start == 0:
            if not edit.hunks[0].side("+") and not any(self.read(self.locate(name, True)) for name in edit.names):
                edit = edit._replace(action="create")  # "@@ -0,0" says so, as it does to git, without /dev/null.
        if edit.blocks:
            self.apply_blocks(edit)
        elif edit.action == "create":
            self.create(edit)
        elif edit.action == "delete":
            self.delete(edit)
        elif edit.source:
            self.transfer(edit)
        else:
            self.update(edit)

    def create(self, edit: Edit) -> None:
        path, hunks = self.locate(edit.names[0], follow=edit.form == "envelope"), []
        for hunk in edit.hunks:
            lines = hunk.lines[: len(hunk.lines) - hunk.spare]
            if any(line[0] != "+" and line.strip() for line in lines):
                raise Error("invalid_patch", "each line of a new file must start with '+'.")
            hunks.append(hunk._replace(lines=["+" + line[1:] for line in lines], start=0))
        blob = self.edited(edit._replace(hunks=hunks), path, self.blank(path))
        if edit.form == "envelope" and (was := file_only(self.original[path])):  # Deleted first or not, it is replaced.
            self.check_rewrite(path, Text(was.data), to_text(blob.data))
        self.land(edit, path, blob)

    def delete(self, edit: Edit) -> None:
        path, blob = self.existing(edit.names, follow=False)
        unquoted = edit.form == "envelope" or (not edit.hunks and blob_matches(edit.blob_ids[0], blob.data))
        known = len(self.problems)
        if not unquoted and decode_saved(self.edited(edit, path, blob).data) and known == len(self.problems):
            raise Error("no_match", "the file holds more than the patch deletes. Quote all of it.")
        self.put(path, None)

    def update(self, edit: Edit) -> None:
        link = stat.S_ISLNK(edit.mode)
        path, blob = self.existing(edit.names, follow=not link)
        if link != stat.S_ISLNK(blob.mode):
            raise Error("no_match", "the patch is for a symbolic link, and this is a file.")
        self.put(path, edited := self.edited(edit, path, blob))
        if blob.data and not edited.data and edit.form == "diff" and not edit.from_git:
            self.notes.append(f"{path}: it is empty now. To delete a file, a diff needs '+++ {NO_FILE}'")
        if path in self.leaving:
            self.sources[path] = self.draft[path]

    def blank(self, path: str) -> Blob:
        """An empty file to start from. One that replaces a file keeps that file's mode and owner."""
        blob = self.read(path)
        if blob and stat.S_ISREG(blob.mode):
            return blob._replace(data=b"")
        return Blob(b"", stat.S_IFREG | self.permissions & 0o666)

    def transfer(self, edit: Edit) -> None:
        source, target = self.locate(edit.source, follow=False), self.locate(edit.names[0], follow=False)
        if source == target:
            self.apply(edit._replace(action="update", source=""))
            return
        earlier = self.sources.get(source) if edit.form == "diff" else None
        blob = earlier or self.existing([edit.source], follow=False)[1]
        if stat.S_ISLNK(blob.mode) and edit.form == "envelope" and file_only(self.read(target)):
            raise Error("exists", f"{target} exists, and this is a symbolic link that may point to it.")
        if stat.S_ISLNK(blob.mode) and edit.hunks and not stat.S_ISLNK(edit.mode):
            advice = "Move it, and edit the file that it points to, separately."
            raise Error("bad_path", f"this is a symbolic link. {advice}")
        self.land(edit, target, self.edited(edit, source, blob))
        if edit.action == "move":
            self.moves[target] = source
            if not earlier or source in self.leaving:
                self.put(source, None)

    def land(self, edit: Edit, path: str, blob: Blob) -> None:
        """Put a created, moved or copied file in its place."""
        there = file_only(self.read(path))
        if there and path not in self.leaving:
            if edit.form == "diff" and there.data == blob.data and edit.action == "create":
                raise Error("already_applied", "already applied: the file exists with this content.")
            if edit.form == "diff" or not self.overwrite:
                advice = "Patch it, or delete it first." if edit.form == "diff" else "Replacing it needs a backup."
                raise Error("exists", f"{path} already exists. {advice}")
            self.notes.append(f"{path}: overwrote the existing file, which is in the backup")
        self.leaving.discard(path)
        self.put(path, blob)

    def edited(self, edit: Edit, path: str, blob: Blob) -> Blob:
        data, mode, owner = blob
        if data == b"\xef\xbb\xbf" and edit.hunks and edit.hunks[0].lines[0] == "-\ufeff":
            # An empty file as Visual Studio saves it. To git, its byte order mark is a line.
            rest = edit.hunks[0]._replace(lines=edit.hunks[0].lines[1:], old_open=False)
            data, edit = b"", edit._replace(hunks=[rest] if rest.lines else [])
        if edit.binary:
            data = apply_binary(edit, *edit.binary, data)
        elif edit.hunks:
            if edit.action == "update" and edit.blob_ids[0] != edit.blob_ids[1]:
                if blob_matches(edit.blob_ids[1], data):
                    raise Error("already_applied", "already applied: the file has the patch's result.")
            text = Text(data, expected=quoted_lines(edit.hunks))
            trusted = blob_matches(edit.blob_ids[0], data)
            placement = Placer(text, edit.form, trusted).place(dict(enumerate(edit.hunks, 1)), self.excerpts)
            self.record(path, text, placement, "hunk")
            literal = edit.form == "diff" or edit.action == "create"
            data = splice(text, list(placement.placed.values()), literal, trusted, edit.from_diff)
            if not (trusted or edit.from_diff):
                self.note_encoding(path, text)
        if stat.S_ISLNK(edit.mode):
            if edit.action != "delete" and (not data or b"\0" in data):
                raise Error("invalid_patch", "a symbolic link needs a target.")
            mode = stat.S_IFLNK | 0o777
        elif edit.mode and stat.S_ISREG(mode) and (edit.mode ^ mode) & stat.S_IXUSR:
            for_readers = (mode & 0o444) >> 2  # Whoever may read it may run it.
            mode = mode | for_readers if edit.mode & stat.S_IXUSR else mode & ~0o111
        return Blob(data, mode, owner)

    @property
    def excerpts(self) -> int:
        """How many more refusals are worth telling in full."""
        return MAX_EXCERPTS - len(self.problems)

    def refuse_parts(self, path: str, text: Text, errors: dict[int, Error], noun: str) -> None:
        for number, error in sorted(errors.items()):
            rows = error.details.get("rows")
            if rows and self.enclosing and self.excerpts > 0:
                names = self.enclosing(path, text.data, [row + 1 for row in rows])
                places = [f"  line {row + 1}: in {name}" for row, name in zip(rows, names) if name]
                error = Error(error.code, "\n".join([error.message, *places]))
            self.refuse(path, error, f"{noun} {number}: ")

    def note_parts(self, path: str, used: Iterable[tuple[int, str]], noun: str) -> None:
        """One note for each leniency, with the numbers of the parts that needed it."""
        numbers: dict[str, list[str]] = {}
        for number, note in sorted(set(used)):
            numbers.setdefault(note, []).append(str(number))
        self.notes += [
            f"{path}: {noun} {shorten(', '.join(parts), 60)}: {note}" for note, parts in numbers.items() if note
        ]

    def note_encoding(self, path: str, text: Text) -> None:
        if text.stray_line:
            self.notes.append(
                f"{path}: line {text.stray_line} is not UTF-8. Such bytes were taken as Latin-1, and kept"
            )

    def record(self, path: str, text: Text, placement: Placement, noun: str) -> None:
        """Keep the refusals and the leniencies of a placement."""
        self.refuse_parts(path, text, placement.errors, noun)
        used = ((n, note) for n, (spot, hunk) in placement.placed.items() for note in leniencies(hunk, spot))
        self.note_parts(path, used, noun)

    def apply_blocks(self, edit: Edit) -> None:
        idle = [number for number, splits in enumerate(edit.blocks, 1) if changes_nothing(splits)]
        self.note_parts(edit.names[0], ((n, "skipped: its SEARCH and REPLACE are the same") for n in idle), "block")
        if len(idle) == len(edit.blocks):
            return
        path = self.locate(edit.names[0], follow=True)
        fresh = not self.read(path) and not any(map(str.strip, edit.blocks[0][0][0]))
        blob = self.blank(path) if fresh else self.existing(edit.names, follow=True)[1]
        run = BlockRun(blob.data, edit.blocks)
        for number in list(run.pending):
            if number in run.pending:
                placement = run.place_next(number, self.excerpts)
                self.record(path, run.placer.text, placement, "block")
        self.note_encoding(path, run.placer.text)
        self.put(path, blob._replace(data=run.result()))

    def check_rewrite(self, path: str, text: Text, content: str) -> None:
        """Refuse a whole new file that only stands for parts of the old one."""
        new = bare_lines(content.split("\n"))
        if len(text.data) > MAX_MESSAGE_BYTES or not text.size:
            lines = ["+" + line for line in new]
        else:
            lines = diff_lines([as_latin1(line) for line in text.lines(0, text.size)], new)
        for line, lost, refused in refuse_placeholders(text, lines):
            if lost >= MIN_SUSPECT_LOSS and not refused:
                self.notes.append(f"{path}: warning: {shorten(line, 80)!r} is where {lost} lines of code were")

    def write(self, name: str, content: str, encoding: str = "") -> str:
        """Replace a whole file, keeping its byte order mark, line ends and, unless one is given, its encoding."""
        path = self.locate(self.with_slashes(name), follow=True)
        blob = self.read(path) or self.blank(path)
        if is_dir(blob):
            raise Error("not_a_file", f"{path} is a folder, not a file.")
        text = restated(blob.data, encoding) if encoding else Text(blob.data)
        try:
            self.check_rewrite(path, text, content)
            self.put(path, blob._replace(data=whole_file(text, content)))
        except Error as error:
            self.refuse(path, error)
        if not content.isascii():
            self.note_encoding(path, text)
        return path

    def replace(self, name: str, edits: Sequence[Replacement], encoding: str = "") -> str:
        """Apply replacements, each matched against the file as it is now."""
        if len(edits) > MAX_EDITS:  # Each is a search of the whole file.
            raise Error("too_large", f"One call takes {MAX_EDITS} edits at most. Use apply_patch.")
        path, blob = self.existing([self.with_slashes(name)], follow=True)
        expected = (line for edit in edits for line in f"{edit.old}\n{edit.new}".split("\n"))
        try:
            text = Text(blob.data, encoding, expected)
            swaps, errors = replace_text(text, edits, self.excerpts)
            self.refuse_parts(path, text, errors, "edit")
            if not errors:
                self.put(path, blob._replace(data=apply_swaps(text, (swap for swap, _ in swaps))))
        except Error as error:
            self.refuse(path, error)
            return path
        idle = [(n, "skipped: its oldText and newText are the same") for n, e in enumerate(edits, 1) if e.old == e.new]
        self.note_parts(path, [*idle, *((number, swap.note) for swap, number in swaps)], "edit")
        self.note_encoding(path, text)
        return path

    def settle_folders(self) -> None:
        """Make the folders that new files need, and drop those that the changes empty."""
        for path in [path for path, blob in self.draft.items() if blob and blob != self.original[path]]:
            for folder in parents(path):
                if file_only(blob := self.read(folder)):
                    self.refuse(path, Error("bad_path", f"{folder} is a file or a link, so nothing can be put in it."))
                if blob:
                    break
                was = self.original[folder]
                self.put(folder, was if is_dir(was) else Blob(b"", stat.S_IFDIR | self.permissions))
        needed = {folder for path, blob in self.draft.items() if blob for folder in parents(path)}
        emptied = {folder for path, blob in self.draft.items() if not blob for folder in parents(path)}
        for folder in sorted(emptied - needed - self.draft.keys(), reverse=True):
            if self.is_emptied(folder):
                self.put(folder, None)
        for path, blob in list(self.draft.items()):
            if is_dir(self.original[path]) and file_only(blob) and not self.is_emptied(path):
                self.refuse(path, Error("not_a_file", f"{path} is a folder with files in it."))

    def is_emptied(self, folder: str) -> bool:
        return all(self.draft.get(child, True) is None for child in self.tree.children(folder))

    def finish(self) -> Plan:
        self.settle_folders()
        if self.problems:
            messages = [problem.message for problem in self.problems]
            raise Error(self.problems[0].code, "\n".join([*messages, "Nothing was changed."]), problems=messages)
        changes = [Change(path, self.original[path], b) for path, b in self.draft.items() if b != self.original[path]]
        if not changes:
            raise Error("no_change", "Nothing to change: the result is the same as what is there.")
        gone = {change.path for change in changes if not change.after}
        made = {change.path for change in changes if change.after}
        moves = {target: source for target, source in self.moves.items() if source in gone and target in made}
        return Plan(changes, moves, [*self.notes, *syntax_warnings(changes)])


def plan_patch(planner: Planner, text: str, default_path: str = "") -> None:
    patch = parse_patch(text, default_path)
    planner.notes += patch.notes
    planner.run(patch.edits)


# === Transactions ===
# Every write to a workspace happens here, as `Delta`s. They name contents by their hashes, so one file at a time is in
# memory, and whoever holds the list and those contents can take back a change that stopped at any point.

UNREAD = "~"  # Starts the digest of what was not read. Its size, time and inode then stand for its content.
EXCLUDED = "!"  # Starts the digest of what history leaves out: `.git`, and folders that a tool rebuilds.
ContentOf = Callable[["Version"], bytes]


class Version(NamedTuple):
    """What stands at a path, without its data."""

    mode: int
    size: int
    digest: str  # The SHA-256 of a file, or of a link's target. A folder has none.
    owner: Owner | None = None

    @property
    def hashed(self) -> bool:
        return self.digest[:1] not in ("", UNREAD, EXCLUDED)

    @property
    def excluded(self) -> bool:
        return self.digest[:1] == EXCLUDED

    @property
    def opaque(self) -> bool:
        """Whether nothing is known of what it holds. It can be moved, but not made again."""
        return self.digest[:1] in (UNREAD, EXCLUDED)


class Delta(NamedTuple):
    """A `Change` without its data."""

    path: str
    before: Version | None
    after: Version | None
    ignored: bool = False  # By git's rules, at the time. Never set for a tool's own edit.

    @property
    def operation(self) -> Operation | None:
        return None if self.excluded else operation_between(self.before, self.after)

    @property
    def excluded(self) -> bool:
        return all(version.excluded for version in self.versions)

    @property
    def versions(self) -> list[Version]:
        return [version for version in (self.before, self.after) if version]


def version_of(blob: Blob | None) -> Version | None:
    if blob is None:
        return None
    return Version(blob.mode, len(blob.data), "" if is_dir(blob) else sha256(blob.data), blob.owner)


def unread_version(info: os.stat_result) -> Version:
    identity = f"{UNREAD}{info.st_size}:{info.st_mtime_ns}:{info.st_ino}"  # All three survive a rename.
    return Version(info.st_mode, info.st_size, identity, owner_of(info))


def excluded_version(info: os.stat_result) -> Version:
    return Version(info.st_mode, 0, f"{EXCLUDED}{info.st_ino}", owner_of(info))


def same_content(one: Version | None, other: Version | None) -> bool:
    """Type and content. Not permissions: some file systems ignore them, which would look like an edit."""
    if not one or not other:
        return one is other
    if stat.S_IFMT(one.mode) != stat.S_IFMT(other.mode):
        return False
    return is_dir(one) or one.digest == other.digest or (one.excluded and other.excluded)


def same_state(one: Version | None, other: Version | None) -> bool:
    """Content, permissions and, where both are known, owners."""
    if not one or not other:
        return one is other
    same_owner = one.owner == other.owner or not (one.owner and other.owner)
    return same_content(one, other) and one.mode == other.mode and same_owner


def survey(workspace: Workspace, path: str, known: Sequence[Version]) -> Version | None:
    """What stands at a path now, in terms that can be compared with the versions that are known of it."""
    info = workspace.stat(path)
    if not info:
        return None
    if any(version.excluded and stat.S_IFMT(version.mode) == stat.S_IFMT(info.st_mode) for version in known):
        return excluded_version(info)
    unread = unread_version(info)
    if all(version.digest != unread.digest for version in known):
        with suppress(Error, PermissionError):  # Too large, no file, or closed to us.
            return version_of(workspace.read(path))
    return unread


def opaque_moves(deltas: Iterable[Delta]) -> dict[str, str]:
    """From the new path to the old one, for each opaque thing that left one place and came to another."""
    left: dict[tuple[str, str], str] = {}
    came: dict[tuple[str, str], str] = {}
    for delta in deltas:
        version, *others = delta.versions
        if version.opaque and not others:
            # A new folder often gets the inode of one that was just removed, so its name has to agree too.
            name = delta.path.rpartition("/")[2] if version.excluded or is_dir(version) else ""
            (left if delta.before else came)[version.digest, name] = delta.path
    return {path: left[identity] for identity, path in came.items() if identity in left}


def planned_deltas(plan: Plan) -> tuple[list[Delta], dict[str, bytes]]:
    """A plan's changes, and their contents by digest."""
    deltas, data = [], {}
    for path, *blobs in plan.changes:
        before, after = versions = [version_of(blob) for blob in blobs]
        data.update({v.digest: blob.data for v, blob in zip(versions, blobs) if v and blob and v.hashed})
        deltas.append(Delta(path, before, after))
    return deltas, data


def draft_paths(backup_id: str, deltas: Sequence[Delta]) -> dict[str, str]:
    """Where each path's new content waits: in the nearest folder that this change neither makes nor removes."""
    changing = {delta.path for delta in deltas if not (is_dir(delta.before) and is_dir(delta.after))}
    drafts = {}
    for number, delta in enumerate(deltas):
        folder = next((folder + "/" for folder in parents(delta.path) if folder not in changing), "")
        drafts[delta.path] = f"{folder}.{backup_id}.{number}.tmp"
    return drafts


def give_attributes(descriptor: int, mode: int, owner: Owner | None) -> None:
    """Set the owner and the mode, as far as this user and this file system can."""
    if owner:
        for user in owner[0], -1:  # Only root can give a file away, but a member of its group can keep that.
            with suppress(OSError, AttributeError):
                os.fchown(descriptor, user, owner[1])
                break
    if stat.S_ISREG(mode) and mode & (stat.S_ISUID | stat.S_ISGID) and owner_of(os.fstat(descriptor)) != owner:
        mode &= ~(stat.S_ISUID | stat.S_ISGID)  # It would run with the rights of somebody who never agreed to that.
    with suppress(OSError, AttributeError):  # Android's shared storage has no modes.
        os.fchmod(descriptor, stat.S_IMODE(mode))


def inherited_owner(folder: int | None) -> Owner | None:
    """What root makes in somebody's folder is theirs."""
    return owner_of(os.fstat(folder)) if folder is not None and os.geteuid() == 0 else None


class Writer:
    """Carries one list of deltas out. No file is ever seen half written, and none is removed before all are in."""

    def __init__(self, workspace: Workspace, deltas: Sequence[Delta], drafts: dict[str, str]) -> None:
        self.workspace = workspace
        self.deltas = sorted(deltas, key=lambda delta: delta.path)
        self.drafts = drafts
        self.moves = opaque_moves(deltas)

    def carry_out(self, content_of: ContentOf, restoring: bool) -> None:
        """With `restoring`, a folder that is about to change is written to even if its mode forbids that."""
        for path, before, _, _ in self.deltas:
            if restoring and before and is_dir(before) and not before.opaque and before.mode & 0o700 != 0o700:
                self.set_attributes(path, before._replace(mode=before.mode | 0o700))
        for delta in self.deltas:  # All new content is written aside first, where a full disk harms nothing.
            if delta.after and delta.after.hashed:
                self.stage(delta, delta.after, content_of(delta.after))
        for delta in self.in_order():
            if delta.after:
                self.install(delta, delta.after)
            elif delta.before:
                self.remove(delta.path, delta.before)
        for path, before, after, _ in reversed(self.deltas):  # Last, since a folder's mode may forbid filling it.
            is_done = path in self.moves or (after and not before and after.mode & 0o700 == 0o700)
            if after and not after.hashed and not is_done:
                self.set_attributes(path, after)

    def in_order(self) -> list[Delta]:
        """Folders before what goes into them, and removals last, unless a file is to take their folder's place."""
        puts = [delta for delta in self.deltas if delta.after]
        files = {delta.path for delta in puts if not is_dir(delta.after)}
        moved = set(self.moves.values())
        removals = [delta for delta in reversed(self.deltas) if not delta.after and delta.path not in moved]
        in_the_way = [delta for delta in removals if not files.isdisjoint(parents(delta.path))]
        return [*in_the_way, *puts, *(delta for delta in removals if files.isdisjoint(parents(delta.path)))]

    def stage(self, delta: Delta, version: Version, data: bytes) -> None:
        owner = version.owner or (delta.before.owner if delta.before and not is_dir(delta.before) else None)
        mode = version.mode if owner else version.mode & ~(stat.S_ISUID | stat.S_ISGID)
        try:
            with self.workspace.at(self.drafts[delta.path]) as (folder, name):
                owner = owner or inherited_owner(folder)
                if stat.S_ISLNK(mode):
                    os.symlink(os.fsdecode(data), name, dir_fd=folder)
                    with suppress(OSError, AttributeError):
                        os.chown(name, *(owner or (-1, -1)), dir_fd=folder, follow_symlinks=False)
                    return
                descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL | O_BINARY, mode & 0o777, dir_fd=folder)
            try:
                write_all(descriptor, data)
                give_attributes(descriptor, mode, owner)
            finally:
                os.close(descriptor)
        except OSError as error:
            error.filename = delta.path
            raise

    def install(self, delta: Delta, version: Version) -> None:
        if delta.before and is_dir(delta.before) != is_dir(version):
            self.remove(delta.path, delta.before)
        source = self.drafts[delta.path] if version.hashed else self.moves.get(delta.path)
        with self.workspace.at(delta.path) as (folder, name):
            if source:
                with self.workspace.at(source) as (source_folder, source_name):
                    os.replace(source_name, name, src_dir_fd=source_folder, dst_dir_fd=folder)
            elif is_dir(version) and not is_dir(delta.before):
                os.mkdir(name, stat.S_IMODE(version.mode) | 0o700, dir_fd=folder)
                self.set_attributes(
                    delta.path, version._replace(mode=version.mode | 0o700)
                )  # Its owner is handed down.

    def remove(self, path: str, version: Version) -> None:
        with self.workspace.at(path) as (folder, name):
            try:
                (os.rmdir if is_dir(version) else os.unlink)(name, dir_fd=folder)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # A folder that gained a file stays.
                    raise

    def set_attributes(self, path: str, version: Version) -> None:
        """For what is changed where it stands: a folder, or a file that was not read."""
        with suppress(OSError, NotImplementedError, ValueError), self.workspace.at(path) as (folder, name):
            try:
                descriptor = os.open(name, O_READ, dir_fd=folder)
            except PermissionError:
                os.chmod(name, version.mode & 0o777, dir_fd=folder, follow_symlinks=False)
                return
            try:
                is_new = not version.owner and version.mode == stat.S_IFDIR | new_file_mode()
                mode = os.fstat(descriptor).st_mode if is_new else version.mode  # It keeps what its parent gave it.
                give_attributes(descriptor, mode, version.owner or inherited_owner(folder))
            finally:
                os.close(descriptor)


def discard_drafts(workspace: Workspace, drafts: Iterable[str]) -> None:
    for draft in drafts:
        if workspace.stat(draft):  # On a read-only file system, unlinking fails even for a missing name.
            with workspace.at(draft) as (folder, name):
                os.unlink(name, dir_fd=folder)


def blocked_paths(workspace: Workspace, deltas: Sequence[Delta]) -> set[str]:
    """What cannot go back: its folder was removed or replaced, or a folder that took its place has gained files."""
    going = {delta.path for delta in deltas if not delta.after}
    folders, blocked = {""}, set()
    for path, now, wanted, _ in sorted((delta for delta in deltas if delta.after), key=lambda delta: delta.path):
        folder = path.rpartition("/")[0]
        if folder not in folders and workspace.has_folder(folder):
            folders.add(folder)
        inside = workspace.children(path) if is_dir(now) and not is_dir(wanted) else []
        for child in inside:
            if child in going and workspace.has_folder(child):
                inside += workspace.children(child)
        if folder not in folders or not going.issuperset(inside):
            blocked.add(path)
        elif is_dir(wanted):
            folders.add(path)
    return blocked


def take_back(workspace: Workspace, backup_id: str, deltas: Sequence[Delta], content_of: ContentOf) -> list[str]:
    """Put back what an unfinished change touched. Gives the files that were edited since, which are left alone."""
    drafts = draft_paths(backup_id, deltas)
    discard_drafts(workspace, drafts.values())
    back, edited = [], []
    for delta in deltas:
        path, before, after, _ = delta
        now = survey(workspace, path, delta.versions)
        if same_state(now, before):
            continue
        # Between a file and a folder of one name, there is a moment with neither.
        between = not now and before and after and is_dir(before) != is_dir(after)
        if same_content(now, after) or between or (is_dir(now) and is_dir(before)):
            back.append(Delta(path, now, before))
        elif not same_content(now, before):
            edited.append(path)
    blocked = blocked_paths(workspace, back)
    back = [delta for delta in back if delta.path not in blocked]
    moves = opaque_moves(back)
    paired = {*moves, *moves.values()}
    halves = {d.path for d in back if len(d.versions) == 1 and d.versions[0].opaque and d.path not in paired}
    Writer(workspace, [delta for delta in back if delta.path not in halves], drafts).carry_out(content_of, True)
    return edited + sorted(blocked | halves)


@contextmanager
def tree_lock(workspace: Workspace, cancel: Cancel | None = None) -> Iterator[None]:
    """One writer at a time in a folder. Workspaces can nest, so a writer also takes a share in each folder above."""
    state_dir, above = workspace.policy.state_dir, [workspace.root]
    while (parent := os.path.dirname(above[0])) != above[0]:
        above.insert(0, parent)
    with ExitStack() as stack:
        stack.enter_context(state_lock(state_dir, cancel=cancel, shared=True))  # Version 0.1.0 takes this one whole.
        for folder in above:
            shared = folder != workspace.root
            stack.enter_context(named_lock(state_dir, f"tree-{workspace_id(folder)}", cancel, shared=shared))
        yield


def preview(workspace: Workspace, decide: Callable[[Planner], object], keep: bool = True) -> Plan:
    planner = Planner(workspace, new_file_mode(), overwrite=keep, enclosing=enclosing_names)
    decide(planner)
    return planner.finish()


# === Saved contents ===
# The contents of one workspace's files, once each, by their hashes. A pack is a row of batches, and a batch is a record
# that lists hashes and sizes, followed by those bytes. So a pack describes itself, and a torn end costs one batch.

CONTENTS_FORMAT = 1
BATCH_BYTES = 4 * MIB
BATCH_ITEMS = 2000
PACK_BYTES = 16 * MIB
WASTE_SHARE = 0.05  # A pack is rewritten when more of it than this is no longer needed.


class Place(NamedTuple):
    path: str
    offset: int
    size: int


def read_batches(path: str, start: int) -> Iterator[tuple[dict[str, Place], int]]:
    """Each whole batch of a pack from an offset on, with the offset of its end."""
    with open(path, "rb") as file:
        length = os.fstat(file.fileno()).st_size
        while start < length:
            file.seek(start)
            try:
                record = parse_record(file.readline(MIB), path, CONTENTS_FORMAT)
            except Error as error:
                if error.code == "damaged":
                    return
                raise
            start, places = file.tell(), {}
            for digest, size in field(record, "sizes", dict).items():
                places[digest] = Place(path, start, size)
                start += size
            if start <= length:
                yield places, start


class Contents:
    """Gives back exactly what it was given, or says that it cannot. The caller holds the workspace's history lock."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.places: dict[str, Place] = {}
        self.borrowed: dict[str, Place] = {}  # In a backup of format 1, or in the store of a project that has moved.
        self.sizes: dict[str, int] = {}  # Of each pack.
        self.ends: dict[str, int] = {}  # Where its last whole batch ends.
        self.batch: dict[str, bytes] = {}
        self.batch_bytes = 0
        self.losses = 0  # Goes up whenever something that was here may be gone.

    @property
    def size(self) -> int:
        return sum(self.sizes.values()) + self.batch_bytes

    def refresh(self) -> None:
        """Learn what other processes have added or removed, and forget what was added here but never flushed."""
        self.batch, self.batch_bytes = {}, 0
        packs = (os.path.join(self.folder, name) for name in names_in(self.folder))
        self.sizes = {path: os.path.getsize(path) for path in packs}
        if any(self.sizes.get(path, 0) < end for path, end in self.ends.items()):
            self.places, self.ends = {}, {}
            self.losses += 1
        for path, size in self.sizes.items():
            if size > self.ends.get(path, 0):
                for places, end in read_batches(path, self.ends.get(path, 0)):
                    self.places.update(places)
                    self.ends[path] = end

    def owns(self, digest: str) -> bool:
        return digest in self.places or digest in self.batch

    def has(self, version: Version) -> bool:
        return self.owns(version.digest) or version.digest in self.borrowed

    def get(self, version: Version) -> bytes:
        return self.fetch(version.digest)

    def fetch(self, digest: str) -> bytes:
        if digest in self.batch:
            return self.batch[digest]
        place = self.places.get(digest) or self.borrowed.get(digest)
        if place:
            with suppress(FileNotFoundError), open(place.path, "rb") as file:
                file.seek(place.offset)
                if sha256(data := file.read(place.size)) == digest:
                    return data
            self.places.pop(digest, None)  # So that the next look saves it again, if the tree still has it.
            self.losses += 1
        where = place.path if place else self.folder
        raise Error("damaged", f"A saved file in {where} is damaged or gone, so nothing was restored from it.")

    def add(self, digest: str, data: bytes) -> None:
        if not self.owns(digest):
            self.batch[digest] = data
            self.batch_bytes += len(data)
            if self.batch_bytes >= BATCH_BYTES or len(self.batch) >= BATCH_ITEMS:
                self.flush()

    def flush(self) -> None:
        """Append the batch to the newest pack, or to a new one if that is full or torn."""
        if not self.batch:
            return
        path = max(self.sizes, default="")
        if not path or self.sizes[path] >= PACK_BYTES or self.sizes[path] != self.ends.get(path):
            path = self.new_pack()
        start = self.sizes.setdefault(path, 0)
        sizes = {digest: len(data) for digest, data in self.batch.items()}
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | O_BINARY, 0o600), "wb", MIB) as file:
            file.write(head := record_line({"sizes": sizes}, CONTENTS_FORMAT))
            file.writelines(self.batch.values())
        start += len(head)
        for digest, size in sizes.items():
            self.places[digest] = Place(path, start, size)
            start += size
        self.sizes[path] = self.ends[path] = start
        self.batch, self.batch_bytes = {}, 0

    def new_pack(self) -> str:
        """Names sort by age, and none is used twice: another process may still remember a pack that has gone."""
        newest = os.path.basename(max(self.sizes, default="")).partition("_")[0]
        number = int(newest) + 1 if newest.isdigit() else 0
        return os.path.join(private_folder(self.folder), f"{number:08d}_{os.urandom(4).hex()}")

    @contextmanager
    def adding(self) -> Iterator[Callable[[], None]]:
        """Gives a function that puts what was added on the disk. If the block fails to write, none of it stays."""
        earlier = dict(self.sizes)

        def sync() -> None:
            self.flush()
            for path, size in self.sizes.items():
                if size != earlier.get(path):
                    sync_path(path, os.O_WRONLY)
            if self.sizes.keys() - earlier.keys():
                sync_folder(self.folder)

        try:
            yield sync
        except OSError:
            for path in self.sizes:
                with suppress(OSError):
                    if path in earlier:
                        os.truncate(path, earlier[path])
                    else:
                        os.unlink(path)
            raise

    def retain(self, needed: set[str]) -> None:
        """Free the rest. A pack goes only when what is needed of it is safe in another, and the emptiest go first."""
        useful: dict[str, list[str]] = {path: [] for path in self.sizes}
        for digest in needed & self.places.keys():
            useful[self.places[digest].path].append(digest)
        weights = {path: sum(self.places[digest].size for digest in digests) for path, digests in useful.items()}
        wasteful = [path for path, size in self.sizes.items() if weights[path] <= size * (1 - WASTE_SHARE)]
        for path in wasteful:
            self.ends[path] = 0  # Nothing more is appended to it.
        try:
            for path in sorted(wasteful, key=weights.__getitem__):
                self.copy_out(useful[path])
                os.unlink(path)
        finally:
            self.places, self.ends = {}, {}
            self.losses += 1
            self.refresh()

    def copy_out(self, digests: list[str]) -> None:
        with self.adding() as sync:
            for digest in digests:
                with suppress(Error):  # What is damaged is not worth moving.
                    data = self.fetch(digest)
                    del self.places[digest]
                    self.add(digest, data)
            sync()


# === Entries ===
# The files of a history, one for each entry. An entry that we are about to carry out first reaches the disk in
# `pending/`, after the contents that it names. Moving it to its workspace's folder is the commit; whoever finds one
# left behind takes it back. Format 1, in `backups/`, held the old contents itself, and is read where it lies.

ENTRY_FORMAT = 2
BACKUP_ID = r"backup_\d{13}_[0-9a-f]{6}"
NAMES_SHOWN = 5
# A "run" is a set of other entries. An "upgrade" holds what changed since a mark of version 0.1.0, for that mark alone.
EntryKind = Literal["edit", "command", "outside", "undo", "run", "upgrade", "unreadable"]


class HistoryEntry(NamedTuple):
    """An entry without its deltas."""

    id: str
    kind: EntryKind
    label: str
    author: str = ""  # The session that made it.
    commands: Sequence[str] = ()  # The leases of the commands that report it.
    shared: bool = False  # Whether other commands were running too.
    members: Sequence[str] = ()  # The entries that it stands for. It then has no deltas of its own.
    undoes: Sequence[str] = ()
    old_head: str = ""  # The commit that git's HEAD left meanwhile.
    names: Sequence[str] = ()  # The first few of its files, and the number of them all.
    files: int = 0
    deltas: int = 0

    @property
    def time(self) -> int:
        return int(self.id[7:17])

    @property
    def is_step(self) -> bool:
        """Whether it is itself a step from one state of the tree to the next."""
        return self.kind in ("edit", "command", "outside", "undo") and not self.members


def history_folder(policy: Policy, root: str) -> str:
    return os.path.join(policy.state_dir, "history", workspace_id(root))


def entry_folders(state_dir: str, key: str) -> tuple[str, str]:
    """For the workspace with this id: where entries go, and where those of format 1 lie."""
    return os.path.join(state_dir, "history", key, "entries"), os.path.join(state_dir, "backups", key)


def entry_paths(policy: Policy, root: str) -> dict[str, str]:
    """By id, oldest first."""
    is_id = re.compile(BACKUP_ID).fullmatch
    folders = entry_folders(policy.state_dir, workspace_id(root))
    return dict(
        sorted((name, folder + os.sep + name) for folder in folders for name in names_in(folder) if is_id(name))
    )


def backup_id_after(newest: str) -> str:
    """Ids sort by time, also within a millisecond and when the clock is set back. None ends in zeros by chance."""
    millisecond = max(time.time_ns() // 10**6, int(newest[7:20] or 0) + 1)
    return f"backup_{millisecond:013d}_{int.from_bytes(os.urandom(3), 'big') or 1:06x}"


def named_paths(deltas: Iterable[Delta]) -> list[str]:
    """The files among deltas. Only where there is none, the folders."""
    shown = [delta for delta in deltas if not delta.excluded]
    return [delta.path for delta in shown if delta.operation] or [delta.path + "/" for delta in shown]


def described(entry: HistoryEntry, deltas: Sequence[Delta]) -> HistoryEntry:
    names = named_paths(deltas)
    return entry._replace(names=names[:NAMES_SHOWN], files=len(names))


def write_entry(path: str, root: str, entry: HistoryEntry, deltas: Sequence[Delta], draft_folder: str) -> None:
    record = {**entry._replace(deltas=len(deltas))._asdict(), "root": root}
    lines = (json.dumps(delta, separators=(",", ":")).encode() + b"\n" for delta in deltas)
    write_private(path, chain([record_line(record, ENTRY_FORMAT)], lines), draft_folder)


def parse_version(row: Any) -> Version | None:
    if row is None:
        return None
    mode, size, digest, owner = row
    return Version(shared_value(int(mode)), int(size), digest, owner and shared_value((owner[0], owner[1])))


def read_entry(path: str) -> HistoryEntry:
    """Never fails: what cannot be read is an entry that says why."""
    backup_id = os.path.basename(path)
    try:
        record = read_record(path, ENTRY_FORMAT) or {}
        if record["format"] == 1:
            return described(format_1_entry(backup_id, record), format_1_deltas(path, record, {}))
        return HistoryEntry(backup_id, *(record[key] for key in HistoryEntry._fields[1:]))
    except (Error, OSError) as error:
        return HistoryEntry(backup_id, "unreadable", explain(error))
    except (KeyError, TypeError, ValueError):
        return HistoryEntry(backup_id, "unreadable", damaged(path).message)


def read_deltas(path: str, contents: Contents) -> list[Delta]:
    with open(path, "rb") as file:
        record = parse_record(file.readline(), path, ENTRY_FORMAT)
        with suppress(KeyError, TypeError, ValueError):
            if record["format"] == 1:
                return format_1_deltas(path, record, contents.borrowed, file.tell())
            rows = map(json.loads, file)
            deltas = [Delta(name, parse_version(old), parse_version(new), ignored) for name, old, new, ignored in rows]
            if len(deltas) == record["deltas"]:
                return deltas
    raise damaged(path)


def format_1_entry(backup_id: str, record: Json) -> HistoryEntry:
    """That format had no kinds: only the label tells."""
    label = record["label"]
    if rolled_back := re.fullmatch(f"rollback of ({BACKUP_ID})", label):
        return HistoryEntry(backup_id, "undo", label, undoes=[rolled_back[1]])
    return HistoryEntry(backup_id, "run" if label == "agent run" else "edit", label)


def format_1_deltas(path: str, record: Json, places: dict[str, Place], offset: int = 0) -> list[Delta]:
    """Also notes in `places` where the old contents lie, which follow the record in its order."""

    def version(side: Json | None) -> Version | None:
        if not side:
            return None
        digest = "" if stat.S_ISDIR(side["mode"]) else side["print"].partition(":")[2]
        return Version(side["mode"], side.get("size", 0), digest)

    deltas = [Delta(row["path"], version(row["before"]), version(row["after"])) for row in record["entries"]]
    for before in (delta.before for delta in deltas if delta.before and delta.before.hashed):
        places[before.digest] = Place(path, offset, before.size)
        offset += before.size
    return deltas


def unfinished_changes(workspace: Workspace) -> list[tuple[str, Workspace]]:
    """The pending entries that touch a workspace, each with its own workspace. Some may still be under way."""
    policy, found = workspace.policy, []
    pending = os.path.join(policy.state_dir, "pending")
    for name in names_in(pending):
        if re.fullmatch(BACKUP_ID, name):
            path = os.path.join(pending, name)
            try:
                root = field(read_record(path, sys.maxsize), "root", str)
            except Error:  # It names no workspace, so it must not stop any.
                with suppress(FileNotFoundError):
                    os.replace(path, aside := os.path.join(private_folder(policy.state_dir, "damaged"), name))
                    log(f"The record of an interrupted change is damaged, and was set aside as {aside}")
                continue
            if os.path.isdir(root) and (within(root, workspace.root) or within(workspace.root, root)):
                found.append((path, Workspace(root, policy)))
    return found


def keep_entry(workspace: Workspace, pending: str) -> None:
    folder = private_folder(history_folder(workspace.policy, workspace.root), "entries")
    os.replace(pending, os.path.join(folder, os.path.basename(pending)))


def recover_change(workspace: Workspace, pending: str) -> None:
    contents = Contents(os.path.join(history_folder(workspace.policy, workspace.root), "contents"))
    contents.refresh()
    backup_id = os.path.basename(pending)
    if edited := take_back(workspace, backup_id, read_deltas(pending, contents), contents.get):
        keep_entry(workspace, pending)
        log(f"Undid an interrupted change, except in {', '.join(edited)}: edited since. Backup: {backup_id}")
    else:
        os.unlink(pending)
        log(f"Undid an interrupted change in {workspace.root}.")


def recover(workspace: Workspace, cancel: Cancel | None = None) -> Workspace:
    """Make the workspace whole before it is used. This also waits out a commit that is under way."""
    for pending, owner in unfinished_changes(workspace):
        with tree_lock(owner, cancel):
            if os.path.exists(pending):
                recover_change(owner, pending)
    return workspace


@contextmanager
def writing(workspace: Workspace, cancel: Cancel) -> Iterator[None]:
    """Hold a whole tree, so that no other codex.py can change what a plan is made from."""
    workspace.policy.require("workspace_write", "changing files")
    while True:
        with tree_lock(workspace, cancel):
            if not unfinished_changes(workspace):
                yield
                return
        recover(workspace, cancel)


def commit(workspace: Workspace, pending: str, deltas: Sequence[Delta], content_of: ContentOf, keep: bool) -> None:
    """Carry out the entry that waits at `pending`, or leave the tree as it was."""
    backup_id = os.path.basename(pending)
    try:
        restoring = read_entry(pending).kind == "undo"
        Writer(workspace, deltas, draft_paths(backup_id, deltas)).carry_out(content_of, restoring)
        if keep:
            keep_entry(workspace, pending)
        else:
            os.unlink(pending)
    except BaseException as error:
        state = "Nothing was changed."
        try:
            if os.path.exists(pending):
                take_back(workspace, backup_id, deltas, content_of)
                os.unlink(pending)
        except (Error, OSError):
            state = "The old files come back when codex.py next uses this workspace."
        if isinstance(error, OSError):
            raise Error("write_failed", f"Cannot write ({explain(error)}). {state}") from None
        raise


# === Index ===
# What the tree was at the last look. Its file is a header, a snapshot, and a line for each look since, so a small
# change costs a small write, and another process reads only what is new.

INDEX_FORMAT = 1
ROWS_A_LINE = 2000
UNTRUSTED = 0  # A stamp that makes the next look read the file again.
ASSUMED = 1  # The same, for what we wrote ourselves: the file system may have given it another owner.
stamp_fields = attrgetter("st_size", "st_mtime_ns", "st_ctime_ns", "st_ino", "st_mode")


class Listing(NamedTuple):
    """One folder of the index."""

    stamps: dict[str, int]  # The hash of each name's `stamp_fields`.
    versions: dict[str, Version]
    subfolders: set[str]  # Those that are walked.


class Index:
    """The tree as of the entry `newest`. A process that fails to save it reads it anew, so the file is the truth."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.forget()

    def forget(self) -> None:
        self.folders: dict[str, Listing] = {}
        self.header = b""  # Empty while there is no index. Each snapshot has its own.
        self.offset = 0
        self.appended = 0  # Rows since the snapshot.
        self.newest = ""
        self.head = ""  # The commit that git's HEAD named.
        self.unsaved_rows: set[str] | None = set()  # None when only a snapshot will do.
        self.saved_facts = ("", "")
        self.audited: int | None = None  # The `losses` of the contents when `lacking` was worked out.
        self.lacking: set[str] = set()  # Files that are small enough to save, but are not saved.

    def listing(self, folder: str) -> Listing:
        return self.folders.get(folder) or self.folders.setdefault(folder, Listing({}, {}, set()))

    def row(self, path: str) -> tuple[int, Version | None]:
        folder, _, name = path.rpartition("/")
        listing = self.folders.get(folder)
        return (listing.stamps.get(name, UNTRUSTED), listing.versions.get(name)) if listing else (UNTRUSTED, None)

    def version(self, path: str) -> Version | None:
        return self.row(path)[1]

    def walks(self, folder: str) -> bool:
        version = self.version(folder)
        return not folder or (version is not None and not version.digest)

    def below(self, folder: str) -> Iterator[tuple[str, Version]]:
        pending = [folder]
        while pending:
            folder = pending.pop()
            base, listing = folder + "/" if folder else "", self.folders.get(folder)
            if listing:
                yield from ((base + name, version) for name, version in listing.versions.items())
                pending += [base + name for name in listing.subfolders]

    def put(self, path: str, stamp: int, version: Version | None) -> None:
        folder, _, name = path.rpartition("/")
        listing = self.listing(folder) if version else self.folders.get(folder)
        if listing and version:
            listing.stamps[name], listing.versions[name] = stamp, version
        elif listing and name in listing.stamps:
            del listing.stamps[name], listing.versions[name]
        if listing and version and not version.digest:
            listing.subfolders.add(name)
        elif listing and name in listing.subfolders:
            self.drop_folder(path)
            listing.subfolders.remove(name)
        if self.unsaved_rows is not None:
            self.unsaved_rows.add(path)
            if len(self.unsaved_rows) > ROWS_A_LINE:
                self.unsaved_rows = None

    def drop_folder(self, path: str) -> None:
        for folder in [path, *(inner for inner, version in self.below(path) if not version.digest)]:
            self.folders.pop(folder, None)

    def load(self) -> bool:
        """Read what is new in the file. False if it is damaged: there is then no index, until the next look."""
        try:
            with open(self.path, "rb") as file:
                self.read_lines(file)
        except FileNotFoundError:
            self.forget()
        except (Error, KeyError, TypeError, ValueError) as error:
            self.forget()
            if isinstance(error, Error) and error.code != "damaged":
                raise
            return False
        return True

    def read_lines(self, file: BinaryIO) -> None:
        header, snapshot_rows = file.readline(), 0
        if header != self.header or os.fstat(file.fileno()).st_size < self.offset:
            self.forget()
            snapshot_rows = parse_record(header, self.path, INDEX_FORMAT)["rows"]
            self.header, self.offset, self.appended = header, len(header), -snapshot_rows
        file.seek(self.offset)
        self.unsaved_rows, torn = None, False
        for line in file:
            if torn := not line.endswith(b"\n"):
                break
            self.newest, self.head, rows = json.loads(line)
            for path, stamp, version in rows:
                self.put(path, stamp, parse_version(version))
            self.offset += len(line)
            self.appended += len(rows)
            self.audited = None
        if self.appended < 0:
            raise damaged(self.path)
        self.unsaved_rows = None if torn else set()
        self.saved_facts = self.newest, self.head

    def line(self, paths: Iterable[str]) -> bytes:
        rows = [[path, *self.row(path)] for path in paths]
        return json.dumps([self.newest, self.head, rows], separators=(",", ":")).encode() + b"\n"

    def save(self) -> None:
        changed = self.unsaved_rows
        if self.header and changed == set() and self.saved_facts == (self.newest, self.head):
            return
        total = sum(len(listing.versions) for listing in self.folders.values())
        if not self.header or changed is None or self.appended > total + ROWS_A_LINE:
            self.write_snapshot(total)
        else:
            with open(self.path, "ab") as file:
                file.write(line := self.line(sorted(changed)))
            self.offset += len(line)
            self.appended += len(changed)
        self.unsaved_rows = set()
        self.saved_facts = self.newest, self.head

    def write_snapshot(self, total: int) -> None:
        header = record_line({"rows": total, "id": new_id("index")}, INDEX_FORMAT)
        paths = (path for path, _ in self.below(""))
        lines = (self.line(islice(paths, ROWS_A_LINE)) for _ in range(total // ROWS_A_LINE + 1))
        write_private(self.path, chain([header], lines))
        self.header, self.offset, self.appended = header, os.path.getsize(self.path), 0


# === Looks ===
# Comparing the tree with the index, and saving what differs. No link is followed. What could not be seen before is
# never taken for new, since an undo would remove it.

MAX_SAVED_FILE_BYTES = 64 * MIB
MAX_LOOK_DEPTH = 100
UNSEEN = UNREAD  # The whole digest of what could not even be listed or examined.
FINE_TICK_NS = 20_000_000  # Longer than the kernel's clock tick, and than exFAT's.
COARSE_TICK_NS = 2_000_000_000  # FAT's. It is assumed of any time that is a whole second.
ALWAYS_REBUILT = {"node_modules", "__pycache__"}
REBUILT_MARKS = ("pyvenv.cfg", "CACHEDIR.TAG")
REBUILT_IF_IGNORED = set(
    """build _build dist target obj .tox .nox .venv venv .eggs .gradle .next .nuxt .svelte-kit .turbo .parcel-cache
    .angular .dart_tool .zig-cache zig-out .stack-work dist-newstyle .build DerivedData Pods htmlcov""".split()
)


class Unread(NamedTuple):
    """A file whose stamp differs from the index's."""

    path: str
    size: int
    adopted: bool  # It is taken into the index as it is, and counts as no change.


def is_recent(info: os.stat_result, now_ns: int) -> bool:
    """Whether the file could be written again without its times showing it."""
    tick = FINE_TICK_NS if info.st_mtime_ns % 10**9 else COARSE_TICK_NS
    return abs(now_ns - info.st_mtime_ns) < tick or abs(now_ns - info.st_ctime_ns) < FINE_TICK_NS


def read_with_status(name: str, folder: int | None, max_bytes: int) -> tuple[os.stat_result, bytes | None]:
    """A file or a link, with its status from before the reading. The data is None if it is too long, or closed."""
    try:
        descriptor = os.open(name, O_READ, dir_fd=folder)
    except OSError:
        info = os.lstat(name, dir_fd=folder)
        return info, os.fsencode(os.readlink(name, dir_fd=folder)) if stat.S_ISLNK(info.st_mode) else None
    try:
        info = os.fstat(descriptor)
        if not stat.S_ISREG(info.st_mode) or info.st_size > max_bytes:
            return info, None
        data = os.read(descriptor, info.st_size)
        while len(data) < info.st_size and (more := os.read(descriptor, info.st_size - len(data))):
            data += more
        return info, data
    except OSError:
        return os.fstat(descriptor), None
    finally:
        os.close(descriptor)


class Look:
    """One pass over the tree. It brings the index up to date in memory, and collects the deltas."""

    def __init__(
        self, workspace: Workspace, index: Index, contents: Contents, ignores: Ignores, cancel: Cancel, at_work: bool
    ) -> None:
        self.workspace = workspace
        self.index = index
        self.contents = contents
        self.ignores = ignores
        self.cancel = cancel
        self.at_work = at_work  # Whether a command of ours has been running.
        self.deadline = float("inf")
        self.deltas: list[Delta] = []
        self.unread: list[Unread] = []
        self.adopted = set() if index.header else {""}  # Folders that are seen for the first time, but are not new.

    def absorb(self, deltas: Sequence[Delta]) -> list[Delta]:
        """Take an entry that is newer than the index into it. Gives what had happened at its paths before, unseen."""
        index, paths = self.index, {delta.path for delta in deltas}
        for folder in sorted({folder for path in paths for folder in parents(path)} - paths):
            if not index.version(folder) and index.walks(folder.rpartition("/")[0]):
                if (info := self.workspace.stat(folder)) and stat.S_ISDIR(info.st_mode):
                    self.compare(folder, info, False)
        for path, before, after, _ in deltas:
            known = index.version(path)
            if index.walks(path.rpartition("/")[0]) and not (known and known.opaque):
                if not same_content(known, before):
                    self.note(path, known, before)
                if not is_dir(after) and path in index.folders:
                    for inner in {f"{path}/{name}" for name in index.folders[path].versions} - paths:
                        self.settle(inner, UNTRUSTED, None)
        for path, _, after, _ in sorted(deltas, key=lambda delta: delta.path):
            stays_closed = is_dir(after) and is_dir(index.version(path)) and not index.walks(path)
            if index.walks(path.rpartition("/")[0]) and not stays_closed:
                index.put(path, ASSUMED, after)
        unseen, self.deltas = self.deltas, []
        return unseen

    def scan(self, limit_secs: float) -> None:
        self.deadline = time.monotonic() + limit_secs
        with self.workspace.folder("") as (descriptor, _):
            self.visit("", descriptor, "" in self.adopted)

    def visit(self, folder: str, descriptor: int | None, adopting: bool) -> None:
        self.cancel.check()
        if time.monotonic() > self.deadline:
            raise Error("too_large", "the look took too long")
        base, listing, names = folder + "/" if folder else "", self.index.listing(folder), []
        stamps = listing.stamps
        with os.scandir(self.workspace.absolute(folder) if descriptor is None else descriptor) as entries:
            for entry in entries:  # All that a command which changes nothing costs is in this loop.
                name = entry.name
                try:
                    info = entry.stat(follow_symlinks=False)
                except FileNotFoundError:
                    continue
                except OSError:
                    self.pass_over(base + name, stat.S_IFREG)
                else:
                    if stamps.get(name) != hash(stamp_fields(info)):
                        self.compare(base + name, info, adopting)
                names.append(name)
        for name in sorted(stamps.keys() - names):
            self.settle(base + name, UNTRUSTED, None)
        for name in list(listing.subfolders):
            self.descend(base + name, name, descriptor, adopting)

    def descend(self, path: str, name: str, parent: int | None, adopting: bool) -> None:
        if self.workspace.hidden and self.workspace.hides(path):
            return
        descriptor = None
        try:
            if path.count("/") >= MAX_LOOK_DEPTH:
                raise OSError(errno.ENAMETOOLONG, "too deep")
            if parent is not None:
                descriptor = os.open(name, O_READ | os.O_DIRECTORY, dir_fd=parent)
            self.visit(path, descriptor, adopting or path in self.adopted)
        except OSError:  # It costs only itself: what the index has of it stays.
            if not self.index.listing(path).versions and (version := self.index.version(path)):
                self.index.put(path, UNTRUSTED, version._replace(digest=UNSEEN))
        finally:
            if descriptor is not None:
                os.close(descriptor)

    def pass_over(self, path: str, mode: int) -> None:
        if not self.index.version(path):
            self.index.put(path, UNTRUSTED, Version(mode, 0, UNSEEN))

    def compare(self, path: str, info: os.stat_result, adopting: bool) -> None:
        if self.workspace.hidden and self.workspace.hides(path):
            return
        old, name = self.index.version(path), path.rpartition("/")[2]
        adopting = adopting or (old is not None and old.digest == UNSEEN and not is_dir(old))
        if name == ".git" or (stat.S_ISDIR(info.st_mode) and self.is_rebuilt(path, name)):
            self.settle(path, hash(stamp_fields(info)), excluded_version(info), adopting)
        elif stat.S_ISDIR(info.st_mode):
            if old and old.opaque and (is_dir(old) or old.digest == UNSEEN):
                self.adopted.add(path)
            self.settle(path, hash(stamp_fields(info)), Version(info.st_mode, 0, "", owner_of(info)), adopting)
        elif stat.S_ISREG(info.st_mode) or stat.S_ISLNK(info.st_mode):
            self.unread.append(Unread(path, info.st_size, adopting))
        elif old:  # A pipe, a socket or a device holds nothing.
            self.settle(path, UNTRUSTED, None)

    def is_rebuilt(self, path: str, name: str) -> bool:
        if name in ALWAYS_REBUILT:
            return True
        if self.at_work and self.index.walks(path) and self.index.listing(path).versions:
            return False  # A command cannot take files out of history by marking their folder.
        if name in REBUILT_IF_IGNORED and self.ignores.ignored(path, True):
            return True
        return any(os.path.lexists(self.workspace.absolute(f"{path}/{mark}")) for mark in REBUILT_MARKS)

    def settle(self, path: str, stamp: int, new: Version | None, adopted: bool = False) -> None:
        """Put what was found in the index, and note how it differs."""
        old_stamp, old = self.index.row(path)
        if is_dir(old) and not is_dir(new):
            for inner, version in list(self.index.below(path)):
                self.note(inner, version, None)
        if old and new and old_stamp == ASSUMED:
            old = old._replace(owner=None, mode=old.mode | new.mode & stat.S_ISGID)
        if not adopted and not same_state(old, new):
            self.note(path, old, new)
        if (stamp, new) != (old_stamp, old):
            self.index.put(path, stamp, new)

    def note(self, path: str, old: Version | None, new: Version | None) -> None:
        delta = Delta(path, old, new)
        if not (delta.excluded and old and new) and not self.workspace.hides(path):
            self.deltas.append(delta._replace(ignored=self.ignores.ignored(path, is_dir(new or old))))

    def retry_lacking(self, room: float) -> None:
        """Also read the files that an earlier look could not save, as far as there is room for them now."""
        lacking = self.index.lacking
        if lacking and room > 0:
            for path in sorted(lacking - {file.path for file in self.unread}):
                version = self.index.version(path)
                if not version or is_dir(version) or version.excluded or self.workspace.hides(path):
                    lacking.discard(path)
                elif version.size <= room:
                    room -= version.size
                    self.unread.append(Unread(path, version.size, False))

    def read(self, chosen: Container[str] | None) -> None:
        """Read the files that differ, and save the chosen ones; with None, all that are small enough."""
        for folder, files in groupby(self.unread, lambda file: file.path.rpartition("/")[0]):
            with ExitStack() as stack:
                try:
                    descriptor, prefix = stack.enter_context(self.workspace.folder(folder))
                except OSError:
                    continue
                for file in files:
                    self.cancel.check()
                    saves = file.size <= MAX_SAVED_FILE_BYTES and (chosen is None or file.path in chosen)
                    self.read_file(file, prefix + file.path.rpartition("/")[2], descriptor, saves)
        self.unread = []

    def read_file(self, file: Unread, name: str, folder: int | None, saves: bool) -> None:
        old, began_ns = self.index.version(file.path), time.time_ns()
        max_bytes = MAX_SAVED_FILE_BYTES if saves else -1
        if old and old.hashed and old.size == file.size:
            max_bytes = max(max_bytes, old.size)  # Only its hash can tell whether it changed.
        try:
            info, data = read_with_status(name, folder, max_bytes)
        except OSError as error:
            if isinstance(error, FileNotFoundError):
                self.settle(file.path, UNTRUSTED, None)
            return
        if not (stat.S_ISREG(info.st_mode) or stat.S_ISLNK(info.st_mode)):
            return  # It was replaced a moment ago, which the next look will see.
        if data is None:
            new = unread_version(info)
        else:
            new = Version(shared_value(info.st_mode), len(data), sha256(data), owner_of(info))
            if saves:
                self.contents.add(new.digest, data)
        if self.contents.owns(new.digest) or info.st_size > MAX_SAVED_FILE_BYTES:
            self.index.lacking.discard(file.path)
        else:
            self.index.lacking.add(file.path)
        was_unread = old is not None and old.opaque and same_state(old, unread_version(info))
        stamp = UNTRUSTED if is_recent(info, began_ns) else hash(stamp_fields(info))
        self.settle(file.path, stamp, new, file.adopted or was_unread)


def head_commit(root: str) -> str:
    """The commit that git's HEAD names, read without git. Empty if there is none, or its refs are not in files."""
    top = repository_top(root)
    if not top:
        return ""
    own, common = git_folders(top) or (own_git_folder(top) or top,) * 2
    head = os.fsdecode(read_small(os.path.join(own, "HEAD"), limit=4096)).strip()
    if ref := re.fullmatch(r"ref: (refs/(?:[^\s./\0][^\s/\0]*/?)+)", head):
        head = os.fsdecode(read_small(os.path.join(common, ref[1]), limit=100)).strip()
        if not head:
            packed = read_small(os.path.join(common, "packed-refs"), limit=16 * MIB)
            line_start, found, _ = packed.partition(os.fsencode(f" {ref[1]}\n"))
            head = os.fsdecode(line_start.rpartition(b"\n")[2]) if found else ""
    return head if re.fullmatch("[0-9a-f]{40,64}", head) else ""


# === History store ===
# One workspace's contents, entries and index, under one lock and one budget.

MAX_ENTRIES = 5000
STORE_DAYS = 30
FILL_SHARE = 0.9  # Making room stops here, so that the next changes fit without more of it.
PAST_SHARE = 0.25  # Recent entries get this much before the tree as it is gets any.
FULL_DISK_BYTES = 64 * MIB  # With less free than this, old entries are not given up for new ones.
SMALL_FILE_BYTES = MIB  # An ignored file up to this size, such as .env, is kept as long as its entry is.


class Budget(NamedTuple):
    used: int
    limit: int
    free: int  # On the disk.


class Store:
    """All that is kept for one workspace. Only `entries` and `deltas` may be used outside `locked`."""

    def __init__(self, policy: Policy, root: str) -> None:
        self.policy = policy
        self.root = root
        self.folder = history_folder(policy, root)
        self.contents = Contents(os.path.join(self.folder, "contents"))
        self.index = Index(os.path.join(self.folder, "index"))
        self.paths: dict[str, str] = {}
        self.known: dict[str, HistoryEntry] = {}
        self.sizes: dict[str, int] = {}

    @contextmanager
    def locked(self, cancel: Cancel) -> Iterator[None]:
        with named_lock(self.policy.state_dir, f"history-{workspace_id(self.root)}", cancel):
            os.utime(private_folder(self.policy.state_dir, "history", workspace_id(self.root)))
            recover(Workspace(self.root, self.policy), cancel)
            for name in names_in(self.folder):
                if name.endswith(".tmp"):  # We hold the lock, so its writer has died.
                    os.unlink(os.path.join(self.folder, name))
            self.contents.refresh()
            self.paths = entry_paths(self.policy, self.root)
            yield

    @property
    def newest(self) -> str:
        return next(reversed(self.paths), "")

    def entry(self, backup_id: str) -> HistoryEntry:
        entry = self.known.get(backup_id) or read_entry(self.paths[backup_id])
        if entry.kind != "unreadable":
            self.known[backup_id] = entry
        return entry

    def entries(self, after: str = "") -> list[HistoryEntry]:
        """Oldest first."""
        return [self.entry(backup_id) for backup_id in self.paths if backup_id > after]

    def deltas(self, entry: HistoryEntry) -> list[Delta]:
        return read_deltas(self.paths[entry.id], self.contents)

    def draft(self, entry: HistoryEntry, deltas: Sequence[Delta], folder: str) -> str:
        """Write an entry into a folder, and give its path."""
        path = os.path.join(private_folder(folder), entry.id)
        write_entry(path, self.root, entry if entry.members else described(entry, deltas), deltas, self.folder)
        return path

    def add(self, entry: HistoryEntry, deltas: Sequence[Delta] = ()) -> None:
        """Record what has already happened."""
        self.draft(entry, deltas, os.path.join(self.folder, "entries"))
        self.count_in()

    def count_in(self) -> None:
        self.paths = entry_paths(self.policy, self.root)
        with suppress(OSError):  # The entry is made, and must not be reported as failed.
            self.drop(list(self.paths)[:-MAX_ENTRIES])

    def drop(self, backup_ids: Iterable[str]) -> None:
        """Remove entries. How far that went is recorded first, so that a view can say what it lacks."""
        readable = [backup_id for backup_id in backup_ids if self.entry(backup_id).kind != "unreadable"]
        if readable:
            write_record(os.path.join(self.folder, "pruned"), {"through": max(readable)}, version=INDEX_FORMAT)
        for backup_id in readable:
            os.unlink(self.paths.pop(backup_id))
        self.known = {key: entry for key, entry in self.known.items() if key in self.paths}

    def lacks_after(self, backup_id: str) -> bool:
        """Whether entries that came after this one are gone."""
        with suppress(Error):
            if pruned := read_record(os.path.join(self.folder, "pruned"), INDEX_FORMAT):
                return field(pruned, "through", str) > backup_id
        return bool(backup_id) and backup_id not in self.paths

    def entry_sizes(self) -> dict[str, int]:
        """Those of format 1 are left out: they were kept under limits of their own, and do not grow."""
        own = (pair for pair in self.paths.items() if pair[1].startswith(self.folder))
        self.sizes = {key: self.sizes.get(key) or os.path.getsize(path) for key, path in own}
        return self.sizes

    def budget(self) -> Budget:
        import shutil

        used, free = self.contents.size + sum(self.entry_sizes().values()), shutil.disk_usage(self.folder).free
        # With command history off, the backups of edits still need a bound.
        return Budget(used, min(self.policy.history_bytes or DEFAULT_HISTORY_BYTES, (free + used) // 4), free)


class Keeper:
    """Decides what a full store keeps: the latest change, then recent entries, the tree as it is, and older entries."""

    def __init__(self, store: Store, ignores: Ignores, limit: int) -> None:
        self.store = store
        self.ignores = ignores
        self.limit = limit
        self.digests: set[str] = set()
        self.size = 0

    def take(self, versions: Iterable[Version], share: float, extra: int = 0) -> bool:
        """Keep all of these contents, if the total then stays within a share of the budget."""
        places = self.store.contents.places
        fresh = {version.digest for version in versions if version.digest in places} - self.digests
        cost = extra + sum(places[digest].size for digest in fresh)
        if self.size + cost > self.limit * share:
            return False
        self.digests |= fresh
        self.size += cost
        return True

    def take_entries(self, entries: deque[HistoryEntry], share: float) -> Iterator[Version]:
        """Keep entries from the newest back, while they fit. Gives what large ignored files would add to them."""
        while entries:
            essential, optional = list[Version](), list[Version]()
            for delta in self.readable_deltas(entries[-1]):
                for version in delta.versions:
                    (optional if delta.ignored and version.size > SMALL_FILE_BYTES else essential).append(version)
            if not self.take(essential, share, self.store.sizes.get(entries[-1].id, 0)):
                return
            entries.pop()
            yield from optional

    def readable_deltas(self, entry: HistoryEntry) -> list[Delta]:
        try:
            return self.store.deltas(entry)
        except Error as error:
            if error.code != "damaged":  # A newer version's entry may need any of the contents.
                raise
            return []

    def rank(self, path: str, size: int) -> tuple[bool, float]:
        """Unignored before ignored. Then size times age, which puts the newest and the smallest first."""
        age_hours = 0.0
        with suppress(OSError):
            age_hours = max(time.time() - os.lstat(os.path.join(self.store.root, path)).st_mtime, 0) / 3600
        return self.ignores.ignored(path, False), (size + 1) * (age_hours + 1)

    def take_tree(self, unread: Sequence[Unread]) -> set[str]:
        """Keep the saved files that rank highest. Gives the unread ones that have a place among them."""
        index, chosen = self.store.index, set()
        waiting = {file.path: file.size for file in unread if file.size <= MAX_SAVED_FILE_BYTES}
        saved = {path: version.size for path, version in index.below("") if self.store.contents.owns(version.digest)}
        for path, size in sorted({**saved, **waiting}.items(), key=lambda pair: self.rank(*pair)):
            if path not in waiting:
                self.take(filter(None, [index.version(path)]), FILL_SHARE)
            elif self.take((), FILL_SHARE, size):
                chosen.add(path)
        return chosen

    def fill_rest(self, used: int, unread: Sequence[Unread]) -> set[str]:
        """Give nothing up. Gives the files that fit beside it all."""
        self.digests, self.size = set(self.store.contents.places), used
        return self.take_tree(unread)

    def make_room(self, replaced: Sequence[Version], unread: Sequence[Unread]) -> set[str]:
        """Free what does not fit. `replaced` is what undoing the change at hand needs. Gives the files to save."""
        entries, everything = deque(self.store.entries()), float("inf")
        self.take(replaced, everything)
        while entries:  # The newest change of ours stays, whatever it takes.
            newest = entries.pop()
            self.take((d.before for d in self.readable_deltas(newest) if d.before), everything)
            if newest.is_step and newest.kind != "outside":
                break
        optional = list(self.take_entries(entries, self.size / max(self.limit, 1) + PAST_SHARE))
        chosen = self.take_tree(unread)
        for version in [*optional, *self.take_entries(entries, FILL_SHARE)]:
            self.take([version], FILL_SHARE)
        self.store.drop([entry.id for entry in entries if entry.id in self.store.sizes])
        self.store.contents.retain(self.digests)
        return chosen


def drop_unused_stores(policy: Policy, but: str) -> None:
    top = os.path.join(policy.state_dir, "history")
    if names_in(os.path.join(policy.state_dir, "pending")):
        return  # An interrupted change still needs its contents.
    for name in set(names_in(top)) - {but}:
        folder = os.path.join(top, name)
        with suppress(Error, OSError):
            if time.time() - os.path.getmtime(folder) > STORE_DAYS * 24 * 3600:
                import shutil

                with named_lock(policy.state_dir, f"history-{name}", timeout_secs=0):
                    refuse_newer_store(folder)
                    shutil.rmtree(folder)


def refuse_newer_store(folder: str) -> None:
    entries = os.path.join(folder, "entries")
    newest = [(os.path.join(entries, name), ENTRY_FORMAT) for name in names_in(entries)[-1:]]
    for path, version in [(os.path.join(folder, "index"), INDEX_FORMAT), *newest]:
        try:
            read_record(path, version)
        except Error as error:
            if error.code != "damaged":
                raise


# === Timeline ===
# The one history of a workspace. An edit writes its own entry. Whatever else changes the files is found by a look, and
# belongs to a command if one holds a lease, even one whose process has died; otherwise it came from outside.

SLOW_LOOK_SECS = 3
PAUSE_SECS = 300  # After a look that took too long. A cold cache or a busy machine can cause one, so it is tried again.
MAX_TIMELINES = 8  # Kept in memory, each with its index.
MAX_LABEL_CHARS = 1000


class Outcome(NamedTuple):
    plan: Plan
    backup_id: str | None


class Holder(NamedTuple):
    """A command that holds a lease on a timeline."""

    lease: str
    label: str
    author: str
    live: bool


class Timeline:
    """Records each change of a workspace's files once, in order. Any number of threads and processes may share it."""

    def __init__(self, workspace: Workspace, settings: Settings) -> None:
        self.workspace = workspace
        self.settings = settings
        self.store = Store(workspace.policy, workspace.root)
        self.leases = os.path.join(self.store.folder, "running")
        self.attended: set[str] = set()  # The leases of the commands that a caller is waiting for.
        self.remarks: dict[str, list[str]] = {}  # By lease: what its looks found that no entry tells.
        self.looked_at = 0.0  # When the last look began.
        self.changed = threading.Condition()
        self.ahead = 0  # Work in the background that everything else has to follow.

    @contextmanager
    def locked(self, cancel: Cancel) -> Iterator[Store]:
        self.wait(cancel)
        with self.store.locked(cancel):
            yield self.store

    def wait(self, cancel: Cancel) -> None:
        cancel.wait(self.changed, lambda: not self.ahead, None)

    def do_first(self, work: Callable[[], object], cancel: Cancel) -> None:
        """Do some work under the lock, in the background, but before anything that is asked for from now on."""

        def run() -> None:
            try:
                with suppress(Error, OSError), self.store.locked(cancel):  # Whoever comes next meets the same fault.
                    work()
            finally:
                with self.changed:
                    self.ahead -= 1
                    self.changed.notify_all()

        with self.changed:
            self.ahead += 1
        background(run)

    def newest(self) -> str:
        return max(entry_paths(self.workspace.policy, self.workspace.root), default="")

    def ignores(self) -> Ignores:
        return Ignores(self.workspace, self.settings.home, self.settings.env)

    def why_off(self) -> str:
        """Why what commands do is not recorded, or nothing if it is."""
        policy = self.workspace.policy
        if not policy.permits("workspace_write"):
            return "access is read_only"
        if not policy.history_bytes:
            return "--history-size is 0"
        with suppress(OSError):
            if abs(time.time() - os.path.getmtime(os.path.join(self.store.folder, "paused"))) < PAUSE_SECS:
                return f"listing this folder takes over {SLOW_LOOK_SECS:g} s (open a smaller one)"
        return ""

    def holders(self, claimant: str) -> list[Holder]:
        """The first is the likeliest cause of a change: the one that asks, or one that was cut off, or the newest."""
        holders = []
        for name in reversed(names_in(self.leases)):
            record, live = read_lease(os.path.join(self.leases, name))
            holders.append(Holder(name, field(record, "label", str), field(record, "author", str), live))
        return sorted(holders, key=lambda holder: (holder.lease != claimant, holder.live))

    def look(self, cancel: Cancel, claimant: str = "", limit_secs: float = float("inf")) -> list[str]:
        """Record what has changed since the last look. Gives warnings. If it fails, it is as if it had not begun."""
        store, index, began = self.store, self.store.index, time.monotonic()
        holders, warnings = self.holders(claimant), []
        if not index.load():
            warnings.append("History's index was damaged, and has been made anew. It missed what changed just before.")
        try:
            look = Look(self.workspace, index, store.contents, self.ignores(), cancel, at_work=bool(holders))
            self.absorb_entries(look, holders)
            look.scan(limit_secs)
            chosen = self.files_to_save(look)
            with store.contents.adding() as sync:
                look.read(chosen)
                sync()
                self.record(sorted(look.deltas, key=lambda delta: delta.path), holders)
                if not index.header:
                    index.save()
        except BaseException:
            index.forget()
            raise
        try:
            index.save()
        except OSError:
            index.forget()  # The entry is made, and the next look takes it into the older index.
        for holder in holders:
            if not holder.live:
                os.unlink(os.path.join(self.leases, holder.lease))
            elif holder.lease in self.remarks:
                self.remarks[holder.lease] += warnings
        self.looked_at = began
        return warnings

    def absorb_entries(self, look: Look, holders: list[Holder]) -> None:
        """Edits leave the index alone, so that they never wait for it to be read."""
        store = self.store
        for entry in store.entries(store.index.newest) if store.index.header else ():
            with suppress(Error):  # What a damaged entry did is found by the look.
                unseen = look.absorb(store.deltas(entry)) if entry.is_step else []
                if unseen and entry.kind in ("edit", "undo"):
                    store.add(self.attributed(f"{entry.id[:-6]}000000", holders), unseen)  # Just before it.

    def attributed(self, backup_id: str, holders: list[Holder]) -> HistoryEntry:
        if not holders:
            return HistoryEntry(backup_id, "outside", "changes from outside")
        first = holders[0]
        beside = [h.lease for h in holders[1:] if h.lease in self.attended and h.author == first.author]
        return HistoryEntry(backup_id, "command", first.label, first.author, [first.lease, *beside], len(holders) > 1)

    def files_to_save(self, look: Look) -> set[str] | None:
        """Make room if need be. None means all of them."""
        store, index = self.store, self.store.index
        if index.audited != store.contents.losses:
            files = ((path, version) for path, version in index.below("") if version.size <= MAX_SAVED_FILE_BYTES)
            index.lacking = {path for path, v in files if v.size and not store.contents.owns(v.digest)}
            index.audited = store.contents.losses
        if not look.unread and not index.lacking:
            return None
        budget = store.budget()
        wanted = sum(file.size for file in look.unread if file.size <= MAX_SAVED_FILE_BYTES)
        if budget.used + wanted <= budget.limit or not wanted:
            look.retry_lacking(budget.limit * FILL_SHARE - budget.used - wanted)
            return None
        keeper = Keeper(store, look.ignores, budget.limit)
        if budget.free < FULL_DISK_BYTES:
            return keeper.fill_rest(budget.used, look.unread)
        replaced = [*(delta.before for delta in look.deltas), *(index.version(file.path) for file in look.unread)]
        return keeper.make_room(list(filter(None, replaced)), look.unread)

    def record(self, deltas: list[Delta], holders: list[Holder]) -> None:
        store, index, head = self.store, self.store.index, head_commit(self.workspace.root)
        entry = self.attributed(backup_id_after(max(store.newest, index.newest)), holders)
        if named_paths(deltas):
            store.add(entry._replace(old_head=index.head if index.head != head else ""), deltas)
        else:  # An entry for a cache that came or went would only stand in the way of `undo`.
            for lease in self.remarks.keys() & set(entry.commands):
                self.remarks[lease] += loss_warnings(store.contents, deltas)
        index.newest, index.head = store.newest, head

    def look_first(self, cancel: Cancel, asked_at: float) -> list[str]:
        """The look before something of ours. One that began since this one was asked for does as well."""
        if not self.why_off() and self.looked_at < asked_at:
            try:
                return self.look(cancel, limit_secs=SLOW_LOOK_SECS)
            except Error as error:
                if error.code != "too_large":
                    raise
                write_private(os.path.join(self.store.folder, "paused"), [])
        if cause := self.why_off():
            raise Error("history_off", cause)
        return []

    def catch_up(self, cancel: Cancel, begin: bool = False) -> list[str]:
        """Look before a view or an undo, and give warnings. Without `begin`, only if there has been a look before."""
        if not (begin or os.path.exists(self.store.index.path)):
            return []
        try:
            return self.look_first(cancel, time.monotonic())
        except (Error, OSError) as error:
            cancel.check()
            return [
                f"Only the tools' own edits are covered here, not the latest work of commands: {why_failed(error)}."
            ]

    def unsaved(self, paths: Sequence[str], cancel: Cancel) -> list[str]:
        """What at or below these paths would be lost for good. Raises, with the reason, if history is off."""
        with self.locked(cancel) as store:
            self.look_first(cancel, time.monotonic())
            store.index.load()
            rows = [row for path in paths for row in ((path, store.index.version(path)), *store.index.below(path))]
            found = [path for path, version in rows if version and is_lost(store.contents, path, version)]
        return found + [hidden for hidden in self.workspace.hidden if {hidden, *parents(hidden), ""} & set(paths)]

    def edit(
        self, workspace: Workspace, decide: Callable[[Planner], object], label: str, cancel: Cancel, keep: bool = True
    ) -> Outcome:
        """Plan a change and commit it, as the workspace's author. Without `keep`, it leaves no entry."""
        workspace.policy.require("workspace_write", "changing files")
        with self.locked(cancel) as store, writing(workspace, cancel):
            plan = preview(workspace, decide, keep)
            deltas, data = planned_deltas(plan)
            entry = HistoryEntry(backup_id_after(store.newest), "edit", label, workspace.author.id)
            self.carry_out(workspace, entry, deltas, data.items(), lambda version: data[version.digest], keep)
        return Outcome(plan, entry.id if keep else None)

    def carry_out(
        self,
        workspace: Workspace,
        entry: HistoryEntry,
        deltas: Sequence[Delta],
        to_save: Iterable[tuple[str, bytes]],
        content_of: ContentOf,
        keep: bool = True,
    ) -> None:
        """Save the contents of both sides, whatever the budget, and then change the tree."""
        store = self.store
        try:
            with store.contents.adding() as sync:
                for digest, data in to_save:
                    store.contents.add(digest, data)
                sync()
                pending = store.draft(entry, deltas, os.path.join(workspace.policy.state_dir, "pending"))
        except OSError as error:
            if error.errno == errno.EFBIG and deltas:
                error.filename = max(deltas, key=lambda delta: max(version.size for version in delta.versions)).path
            raise Error("write_failed", f"Cannot write a backup: {why_failed(error)}. Nothing was changed.") from None
        commit(workspace, pending, deltas, content_of, keep)
        with suppress(Error, OSError):  # The change is made, and must not be reported as failed.
            store.count_in()
            budget = store.budget()
            if budget.used > budget.limit and budget.free >= FULL_DISK_BYTES:
                store.index.load()
                Keeper(store, self.ignores(), budget.limit).make_room((), ())

    def group(
        self, kind: EntryKind, label: str, author: str, members: Sequence[HistoryEntry], deltas: list[Delta]
    ) -> str:
        """One id for several entries, which come to these deltas. It is no step, so nothing is counted twice."""
        entry = HistoryEntry(backup_id_after(self.store.newest), kind, label, author, members=[m.id for m in members])
        self.store.add(described(entry, deltas))
        return entry.id

    def content(self, path: str, version: Version) -> bytes | None:
        """From the store, or from the tree if it is still there."""
        with suppress(Error, OSError):
            if self.store.contents.has(version):
                return self.store.contents.get(version)
            blob = self.workspace.read(path) if version.hashed else None
            if blob and sha256(blob.data) == version.digest:
                return blob.data
        return None


def why_failed(error: Error | OSError) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"the state folder's disk is full ({error.strerror})"
    return explain(error).rstrip(".")


def is_lost(contents: Contents, path: str, version: Version) -> bool:
    """Whether neither an undo nor a tool could make this again."""
    if version.excluded:
        return path.rpartition("/")[2] == ".git"
    return bool(version.digest) and not contents.has(version)


def unrestorable(contents: Contents, deltas: Sequence[Delta]) -> list[tuple[str, Version]]:
    """What these deltas replaced or removed without its being saved. A Python cache is not worth the mention."""
    moved, found = set(opaque_moves(deltas).values()), []
    for path, before, after, _ in deltas:
        if before and before.digest and not contents.has(before) and not same_content(before, after):
            if path not in moved and path.rpartition("/")[2] != "__pycache__":
                found.append((path, before))
    return found


def some_of(names: Sequence[str], total: int | None = None) -> str:
    """A few names, then a count."""
    shown = [quote_name(shorten(name)) for name in names[:NAMES_SHOWN]]
    rest = (len(names) if total is None else total) - len(shown)
    return ", ".join(shown) + (f" and {rest} more" if rest else "")


def why_unsaved(path: str, version: Version) -> str:
    if version.excluded:
        return "history leaves .git out" if path.rpartition("/")[2] == ".git" else "a tool rebuilds it"
    if version.size > MAX_SAVED_FILE_BYTES:
        return f"over {MAX_SAVED_FILE_BYTES // MIB} MiB"
    return "unreadable, or past --history-size or a quarter of the disk's free space"


def unsaved_warnings(lost: Iterable[tuple[str, Version]]) -> list[str]:
    by_cause: dict[str, list[str]] = {}
    for path, version in lost:
        by_cause.setdefault(why_unsaved(path, version), []).append(path)
    return [f"Not saved ({cause}), so undo cannot bring back: {some_of(paths)}" for cause, paths in by_cause.items()]


def loss_warnings(contents: Contents, deltas: Sequence[Delta]) -> list[str]:
    return unsaved_warnings(unrestorable(contents, deltas))


class History:
    """The timelines of one server's workspaces."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.timelines: dict[str, Timeline] = {}
        self.lock = threading.Lock()
        self.closing = Cancel()  # Ends work in the background. The next look, in any process, takes it up.

    def of(self, workspace: Workspace) -> Timeline:
        root, policy = workspace.root, self.settings.policy
        with self.lock:
            is_first = not self.timelines
            timeline = self.timelines.pop(root, None) or Timeline(Workspace(root, policy), self.settings)
            idle = [key for key, known in self.timelines.items() if not (known.ahead or known.remarks)]
            for key in idle[: max(len(self.timelines) + 1 - MAX_TIMELINES, 0)]:
                del self.timelines[key]
            self.timelines[root] = timeline
        if is_first and policy.permits("workspace_write"):
            drop_unused_stores(policy, but=workspace.id)
        return timeline

    def wait(self) -> None:
        for timeline in list(self.timelines.values()):
            timeline.wait(Cancel())

    def close(self) -> None:
        self.closing.set()


# === Views ===
# Any range or set of entries as one change: its files, and its diff. `show_changes`, `history`, a command's result and
# a run's record are all made here.

MAX_DIFF_FILE_BYTES = 16 * MIB
MAX_DIFF_CHARS = 32 * MIB
MAX_RENAME_BYTES = 32 * MIB  # Of the deleted files, and of the new ones, that are compared to find renames.
MAX_BACKUPS_LISTED = 500
PRUNED = "Older entries have been dropped from history (see --history-size), so some of the changes may be missing."
SHARED = "Other commands ran at the same time, so some of these changes may be theirs."


class Review(NamedTuple):
    files: list[FileChange]
    diff: str
    counts: dict[str, tuple[int, int]]  # Lines added and removed, for each file that is in the diff.
    warnings: list[str]


def merged_version(timeline: Timeline, delta: Delta, now: Version | None) -> Version | None:
    """A text file as it is `now`, less what the delta did to it. None unless that leaves the later lines alone."""
    texts = []
    for version in delta.after, now, delta.before:
        is_small_file = version and stat.S_ISREG(version.mode) and version.size <= MAX_DIFF_FILE_BYTES
        data = timeline.content(delta.path, version) if version and is_small_file else None
        if data is None or b"\0" in data:
            return None
        texts.append(lines_with_ends(to_text(data)))
    lines = merge_lines(*texts)
    if lines is None or not now:
        return None
    data = to_bytes("".join(lines))
    timeline.store.contents.add(digest := sha256(data), data)
    return now._replace(size=len(data), digest=digest)


def net_deltas(timeline: Timeline, entries: Sequence[HistoryEntry], warnings: list[str]) -> list[Delta]:
    """What entries come to together. Lines that others changed between two of them are left out where they can be."""
    net: dict[str, Delta] = {}
    for entry in reversed(entries):
        try:
            deltas = timeline.store.deltas(entry)
        except Error as error:
            warnings.append(error.message)
            continue
        for delta in deltas:
            if later := net.get(delta.path):
                follows = same_content(later.before, delta.after)
                before = delta.before if follows else merged_version(timeline, delta, later.before) or delta.before
                delta = Delta(delta.path, before, later.after, delta.ignored and later.ignored)
            net[delta.path] = delta
    changed = (delta for _, delta in sorted(net.items()) if not same_state(delta.before, delta.after))
    return [delta for delta in changed if not timeline.workspace.hides(delta.path)]


def pair_off(
    gone: dict[str, Version], new: dict[str, Version], key: Callable[[str, Version], object]
) -> dict[str, str]:
    """Match new files with deleted ones of the same key, in order, and take both out. A key of None matches nothing."""
    waiting: dict[object, deque[str]] = {}
    for path, version in gone.items():
        waiting.setdefault(key(path, version), deque()).append(path)
    waiting.pop(None, None)
    pairs = {path: sources.popleft() for path, v in new.items() if (sources := waiting.get(key(path, v)))}
    for target, source in pairs.items():
        del new[target], gone[source]
    return pairs


def line_sets(timeline: Timeline, files: dict[str, Version]) -> Iterator[tuple[str, set[int]]]:
    room = MAX_RENAME_BYTES
    for path, version in files.items():
        if stat.S_ISREG(version.mode) and version.size <= min(room, MAX_DIFF_FILE_BYTES):
            room -= version.size
            yield path, set(map(hash, (timeline.content(path, version) or b"").splitlines()))


def find_renames(timeline: Timeline, deltas: Sequence[Delta]) -> dict[str, str]:
    """From each new path to the old one: for the same content, or else for at least half of the same lines."""
    gone = {delta.path: delta.before for delta in deltas if delta.before and delta.operation == "delete"}
    new = {delta.path: delta.after for delta in deltas if delta.after and delta.operation == "add"}
    renames = pair_off(gone, new, lambda path, v: (v.digest, stat.S_IFMT(v.mode), path.rpartition("/")[2]))
    renames |= pair_off(gone, new, lambda _, v: (v.digest, stat.S_IFMT(v.mode)) if v.size else None)
    if gone and new:
        renames |= similar_pairs(dict(line_sets(timeline, gone)), line_sets(timeline, new))
    return renames


def render_delta(timeline: Timeline, delta: Delta, source: str) -> str | None:
    """None if a side is not at hand, or is too large."""
    blobs: list[Blob | None] = []
    for path, version in (source or delta.path, delta.before), (delta.path, delta.after):
        if not version or is_dir(version):
            blobs.append(None)
        elif same_content(delta.before, delta.after):
            blobs.append(Blob(b"", version.mode))
        elif version.size <= MAX_DIFF_FILE_BYTES and (data := timeline.content(path, version)) is not None:
            blobs.append(Blob(data, version.mode))
        else:
            return None
    return render_change(Change(delta.path, blobs[0], blobs[1]), source)


def ignored_line(deltas: Iterable[Delta]) -> list[str]:
    names = [delta.path for delta in deltas if delta.ignored and delta.operation]
    return [f"Changed, but ignored by git and so in no diff: {some_of(names)}"] if names else []


def review(timeline: Timeline, deltas: Sequence[Delta], renames: bool = True) -> Review:
    shown = {delta.path: delta for delta in deltas if not delta.ignored}
    files = changed_files(shown.values(), find_renames(timeline, list(shown.values())) if renames else {})
    sections, counts, left_out, room = [], {}, [], MAX_DIFF_CHARS
    for file in files:
        delta = shown[file.path]._replace(before=shown[file.previous or file.path].before)
        if room > 0 and (section := render_delta(timeline, delta, file.previous)) is not None:
            sections.append(section)
            counts[file.path] = count_lines(section)
            room -= len(section)
        else:
            left_out.append(file.path)
    warnings = [f"Not in the diff, being too large or not saved: {some_of(left_out)}"] if left_out else []
    return Review(files, "".join(sections), counts, [*warnings, *ignored_line(deltas)])


def review_lines(found: Review) -> Iterator[str]:
    """For a reader: the totals, a line for each file if there are several, the warnings, and the diff."""
    added, removed = (sum(pair[side] for pair in found.counts.values()) for side in (0, 1))
    if found.files:
        yield f"Changed {plural(len(found.files), 'file')} (+{added} -{removed})."
    for file in found.files if len(found.files) > 1 else ():
        counts = found.counts.get(file.path)
        yield file.row() + (f" (+{counts[0]} -{counts[1]})" if counts else "")
    yield from found.warnings
    yield from (shorten(line, 2000) for line in as_latin1(found.diff).split("\n")[:-1])


def under(folder: str, path: str) -> bool:
    return not folder or path == folder or path.startswith(folder + "/")


def undone_ids(entries: Sequence[HistoryEntry]) -> set[str]:
    """Which of a timeline's entries are undone. An undo that was itself undone counts for nothing."""
    undone: set[str] = set()
    for entry in reversed(entries):
        if entry.id not in undone:
            undone.update(entry.undoes)
    return undone | {entry.id for entry in entries if entry.members and undone.issuperset(entry.members)}


def steps_of(store: Store, entry: HistoryEntry) -> list[HistoryEntry]:
    """The entries that hold the deltas behind an id, as far as they are still there."""
    return [store.entry(key) for key in entry.members if key in store.paths] if entry.members else [entry]


def listing(timeline: Timeline, path: str, cancel: Cancel) -> list[Json]:
    """The entries that touch a path, newest first."""
    with timeline.locked(cancel) as store:
        timeline.catch_up(cancel)
        entries = [entry for entry in store.entries() if entry.kind != "upgrade"]
        undone = undone_ids(entries)
        if path:
            touching: set[str] = set()
            for entry in entries:
                with suppress(Error):
                    if touching.intersection(entry.members) or any(under(path, d.path) for d in store.deltas(entry)):
                        touching.add(entry.id)
            entries = [entry for entry in entries if entry.id in touching]
    return [entry_facts(entry, entry.id in undone) for entry in reversed(entries)]


def entry_facts(entry: HistoryEntry, undone: bool) -> Json:
    facts = {"id": entry.id, "time": entry.time, "kind": entry.kind, "label": entry.label, "undone": undone}
    return {**facts, "files": list(entry.names), "file_count": entry.files}


def entry_row(facts: Json) -> str:
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(facts["time"]))
    label = shorten(" ".join(facts["label"].split()), 80)
    names = some_of(facts["files"], facts["file_count"]) or "no files"
    return f"{facts['id']}  {when}  {facts['kind']:7} {'(undone) ' * facts['undone']}{label}: {names}"


def is_backup(entry: HistoryEntry) -> bool:
    """Whether `backups` and a bare `rollback` see it."""
    return entry.kind in ("edit", "run", "undo", "unreadable")


def list_backups(timeline: Timeline, cancel: Cancel) -> list[Json]:
    """Newest first, each with all of its files. One that cannot be read is listed with the reason."""
    rows = []
    with timeline.locked(cancel) as store:
        for entry in islice(filter(is_backup, reversed(store.entries())), MAX_BACKUPS_LISTED):
            deltas = net_deltas(timeline, steps_of(store, entry), []) if entry.members else []
            with suppress(Error):
                deltas = deltas or store.deltas(entry)
            files = [delta.path for delta in deltas if delta.operation and not delta.ignored]
            rows.append({"id": entry.id, "time": entry.time, "label": entry.label, "files": files})
    return rows


def run_changes(timeline: Timeline, author: Author, after: str, backup: bool, renames: bool = False) -> Json:
    """What a session changed after an entry, and nobody else did. With `backup`, also one id for all of it."""
    with timeline.locked(cancel := Cancel()) as store:
        warnings = timeline.catch_up(cancel) if names_in(timeline.leases) else []
        entries = store.entries(after)
        undone = undone_ids(entries)
        steps = [entry for entry in entries if entry.author == author.id and not entry.members]
        steps = [entry for entry in steps if entry.id not in undone]
        deltas = net_deltas(timeline, steps, warnings)
        found = review(timeline, deltas, renames)
        report: Json = {"patch": found.diff or None, "files_changed": [file.path for file in found.files]}
        if backup:
            wanted = named_paths(deltas)
            report["backup_id"] = timeline.group("run", "agent run", author.id, steps, deltas) if wanted else None
        warnings += [*author.warnings, *loss_warnings(store.contents, deltas), *found.warnings]
        warnings += [PRUNED] * store.lacks_after(after) + [SHARED] * any(step.shared for step in steps)
    ignored = [delta.path for delta in deltas if delta.ignored and delta.operation]
    return {**report, **present(ignored_files_changed=ignored or None, note="\n".join(dict.fromkeys(warnings)) or None)}


def no_history(workspace: Workspace, what: str) -> str:
    """Says so, and points to a folder above that has one."""
    folder = workspace.root
    while (parent := os.path.dirname(folder)) != folder:
        folder = parent
        if entry_paths(workspace.policy, folder):
            return f"{what} The folder above it, {folder}, has a history: name that one."
    return what


# === Watches ===
# A command's hold on a timeline, from the look before it to the look after it, and what it is told of them.


class Changed(NamedTuple):
    """What a command did to the files since it was last asked."""

    backup_id: str | None = None
    files: Sequence[str] = ()
    warnings: Sequence[str] = ()

    def lines(self) -> list[str]:
        """To end a result with."""
        names = [f"Changed: {some_of(self.files)}"] if self.files else []
        return [*self.warnings, *names, *([f"Backup: {self.backup_id}"] if self.backup_id else [])]


class Watch:
    """Makes what a command changes its own entry, even if this process dies. Where it cannot, the command is told."""

    def __init__(self, timeline: Timeline, workspace: Workspace, label: str, cancel: Cancel) -> None:
        self.timeline = timeline
        self.author = workspace.author
        self.label = shorten(label, MAX_LABEL_CHARS)
        self.lease: Lease | None = None
        self.key = self.cursor = ""
        self.entries: list[HistoryEntry] = []  # Not reported yet.
        self.warnings: list[str] = []
        if workspace.policy.permits("workspace_write"):
            try:
                self.begin(cancel)
            except (Error, OSError) as error:
                cancel.check()
                self.warn(f"History is off, so what this changes cannot be undone: {why_failed(error)}.")

    def warn(self, warning: str) -> None:
        self.warnings.append(warning)
        self.author.warnings.append(warning)

    def begin(self, cancel: Cancel) -> None:
        timeline, asked_at = self.timeline, time.monotonic()
        if cause := timeline.why_off():
            raise Error("history_off", cause)
        with timeline.locked(cancel) as store:
            self.warnings += timeline.look_first(cancel, asked_at)
            self.lease = Lease(timeline.leases, {"label": self.label, "author": self.author.id})
            self.key, self.cursor = self.lease.name, store.newest
            timeline.remarks[self.key] = []
            self.attend(True)

    def attend(self, waiting: bool) -> None:
        """Commands that callers wait for together report the same entries. One in the background reports its own."""
        if waiting and self.lease:
            self.timeline.attended.add(self.key)
        else:
            self.timeline.attended.discard(self.key)

    def has_company(self) -> bool:
        return len(names_in(self.timeline.leases)) > 1

    def look(self, cancel: Cancel, last: bool = False, idle: bool = False) -> None:
        """One that is known to have been `idle` claims nothing: what changed meanwhile is somebody else's."""
        timeline, asked_at = self.timeline, time.monotonic()
        if not self.lease:
            return
        try:
            with timeline.locked(cancel) as store:
                if self.lease:
                    if timeline.looked_at < asked_at and not idle:
                        timeline.look(cancel, self.key)
                    self.entries += [entry for entry in store.entries(self.cursor) if self.key in entry.commands]
                    self.cursor = store.newest
                    for remark in timeline.remarks[self.key]:
                        self.warn(remark)
                    timeline.remarks[self.key] = []
                if last:
                    self.release()
        except (Error, OSError) as error:
            if not last:
                cancel.check()
            self.warnings.append(f"What it changed is not in history yet: {why_failed(error)}. The next look adds it.")
        finally:
            if last:
                self.release(abandon=True)

    def release(self, abandon: bool = False) -> None:
        """With `abandon`, the next look still takes what it finds for this command's."""
        lease, self.lease = self.lease, None
        if lease:
            lease.close(remove=not abandon)
            self.attend(False)
            self.timeline.remarks.pop(self.key, None)

    def report(self, cancel: Cancel) -> Changed:
        changed = Changed()
        if self.entries:
            try:
                with self.timeline.locked(cancel):
                    changed = self.summarize()
            except (Error, OSError) as error:
                cancel.check()
                self.warnings.append(f"It changed files, which history could not list: {why_failed(error)}.")
        warnings, self.warnings = self.warnings, []
        return changed._replace(warnings=[*warnings, *changed.warnings])

    def summarize(self) -> Changed:
        store, warnings = self.timeline.store, list[str]()
        entries, self.entries = [entry for entry in self.entries if entry.id in store.paths], []
        deltas = net_deltas(self.timeline, entries, warnings)
        if not named_paths(deltas):
            return Changed(warnings=warnings)
        warnings += loss_warnings(store.contents, deltas)
        if any(entry.shared for entry in entries):
            warnings.append(SHARED)
        backup_id = entries[0].id
        if len(entries) > 1:
            backup_id = self.timeline.group("command", self.label, self.author.id, entries, deltas)
        apart = ignored_line(deltas)
        files = named_paths(delta for delta in deltas if not (delta.ignored and apart))
        return Changed(backup_id, files, [*warnings, *apart])


# === Undo ===
# Taking entries back, newest first and all or nothing. Only what an entry is known to have made is removed, later work
# is never replaced unless that is forced, and whatever is replaced or removed is saved first.

RESTLESS_SECS = 0.3  # A file that changes again within this is being rewritten by some program.


class UndoOrder(NamedTuple):
    backup_id: str | None = None
    since: str | None = None
    path: str = ""  # Relative to the workspace.
    force: bool = False
    author: str = ""  # With no id, take back this session's latest run.
    rollback: bool = False  # The older verb: it has its own default, and goes round later lines only for a given id.

    @property
    def verb(self) -> str:
        return "Rollback" if self.rollback else "Undo"

    @property
    def merges(self) -> bool:
        return not self.rollback or (self.backup_id is not None and not self.force)

    def refusal(self, code: str, reason: str) -> Error:
        return Error(code, f"{self.verb} failed: {reason}")


class Undone(NamedTuple):
    entry: HistoryEntry  # The one that was asked for.
    backup_id: str  # Of the undoing.
    files: list[FileChange]
    warnings: list[str]


def restored(version: Version | None, now: Version | None, after: Version | None) -> Version | None:
    """An old version to put back. Its mode and owner come back only if the entry changed them."""
    if not (version and now and after) or stat.S_IFMT(version.mode) != stat.S_IFMT(now.mode):
        return version
    mode = now.mode if version.mode == after.mode else version.mode
    changed_hands = version.owner and after.owner and version.owner != after.owner
    return version._replace(mode=mode, owner=version.owner if changed_hands else now.owner)


class Reversal:
    """Works out the deltas that take some entries back, from the tree as it is now."""

    def __init__(self, timeline: Timeline, workspace: Workspace, order: UndoOrder, cancel: Cancel) -> None:
        self.timeline = timeline
        self.contents = timeline.store.contents
        self.workspace = workspace
        self.order = order
        self.cancel = cancel
        self.chains: dict[str, list[Delta]] = {}  # What happened to each path, newest first.
        self.spared: set[Delta] = set()  # They may hold the only copy of something that was lost.
        self.deltas: dict[str, Delta] = {}
        self.conflicts: list[str] = []
        self.lost: dict[str, Version] = {}
        self.left: dict[str, list[str]] = {}  # Paths, by the reason why they stay as they are.

    def add(self, deltas: Sequence[Delta]) -> None:
        """Take an entry's deltas, older than those so far."""
        if not self.order.force and unrestorable(self.contents, deltas):
            moves = opaque_moves(deltas)
            for delta in deltas:
                if delta.after and not is_dir(delta.after) and delta.path not in moves:
                    if not file_only(delta.before) or delta.after.opaque:
                        self.spared.add(delta)
        for delta in deltas:
            if under(self.order.path, delta.path):
                self.chains.setdefault(delta.path, []).append(delta)

    def leave(self, path: str, reason: str) -> None:
        self.left.setdefault(reason, []).append(path)

    def plan(self) -> list[Delta]:
        for path, history in self.chains.items():
            self.cancel.check()
            self.check_path(path, history)
            now = survey(self.workspace, path, [version for delta in history for version in delta.versions])
            wanted = self.walk_back(history, now)
            if not same_state(now, wanted):
                self.deltas[path] = Delta(path, now, wanted, all(delta.ignored for delta in history))
        self.pass_over_restless()
        if not self.conflicts:
            self.drop_impossible()
            self.settle_folders()
        return list(self.deltas.values())

    def check_path(self, path: str, history: list[Delta]) -> None:
        for folder in parents(path):
            if any(stat.S_ISLNK(v.mode) for delta in self.chains.get(folder, ()) for v in delta.versions):
                return  # That link is taken back too, and nothing is ever written through one.
        is_moved_whole = all(delta.excluded for delta in history)
        if self.workspace.locate(path, write=not is_moved_whole, follow=False) != path:
            raise self.order.refusal("drift", f"a folder above {path} has become a symbolic link.")

    def walk_back(self, history: list[Delta], now: Version | None) -> Version | None:
        """What a path is to become."""
        if same_content(now, history[-1].before):
            return restored(history[-1].before, now, history[0].after or now)
        state = now
        for delta in history:
            path, before, after, ignored = delta
            if delta in self.spared and state:
                self.leave(path, "since it may hold what was not saved (force removes it)")
                break
            if same_content(state, after) or same_content(state, before):
                state = restored(before, state, after or state)
            elif delta.excluded or (is_dir(before) and is_dir(after)):
                continue
            elif ignored and not (self.order.force and self.order.path):
                self.leave(path, "since it is ignored by git and has changed again (force with its path goes on)")
                return now
            elif (
                self.order.merges and not ignored and before and (merged := merged_version(self.timeline, delta, state))
            ):
                state = restored(before._replace(size=merged.size, digest=merged.digest), state, after)
            elif self.order.force:
                state = restored(before, state, after)
            else:
                self.conflicts.append(path)
                return now
        return state

    def pass_over_restless(self) -> None:
        """A file that some program keeps rewriting would stand in the way for ever."""

        def stamps() -> list[object]:
            return [(info := self.workspace.stat(path)) and stamp_fields(info) for path in self.conflicts]

        if self.conflicts:
            earlier = stamps()
            self.cancel.sleep(RESTLESS_SECS)
            restless = {path for path, one, other in zip(self.conflicts, earlier, stamps()) if one != other}
            for path in sorted(restless):
                self.leave(path, "since another program keeps rewriting it")
            self.conflicts = [path for path in self.conflicts if path not in restless]

    def drop_impossible(self) -> None:
        """Give up on what cannot be made again, and on what cannot be saved before it goes."""
        moves = opaque_moves(self.deltas.values())
        for path, now, wanted, _ in list(self.deltas.values()):
            if path in moves or (same_content(now, wanted) and now and not now.hashed):
                continue
            if wanted and wanted.digest and not same_content(now, wanted) and not self.contents.has(wanted):
                self.lost[path] = wanted
                del self.deltas[path]
        for path in self.deltas.keys() - {*moves, *moves.values()}:
            _, now, wanted, _ = delta = self.deltas[path]
            if now and now.opaque and not same_content(now, wanted):
                now = now if now.excluded else survey(self.workspace, path, ())
                self.deltas[path] = delta._replace(before=now)
                if now and now.opaque:
                    del self.deltas[path]
                    if not now.excluded:
                        self.leave(path, "since it is too large to save, or cannot be read")

    def settle_folders(self) -> None:
        """Keep the folders that are not emptied, and make those that are needed."""
        moved = set(opaque_moves(self.deltas.values()).values())
        for path, now, wanted, _ in sorted(self.deltas.values(), key=lambda delta: delta.path, reverse=True):
            if is_dir(now) and not is_dir(wanted) and path not in moved:
                if any(child not in self.deltas or self.deltas[child].after for child in self.workspace.children(path)):
                    if wanted:
                        raise self.order.refusal("drift", f"{path} has become a folder with files in it. Move it away.")
                    del self.deltas[path]
                    self.leave(path + "/", "since it holds other files")
        for folder in {folder for delta in self.deltas.values() if delta.after for folder in parents(delta.path)}:
            planned = self.deltas.get(folder)
            if planned and is_dir(planned.after) or (not planned and self.workspace.has_folder(folder)):
                continue
            if planned and planned.after or (not planned and self.workspace.stat(folder)):
                raise self.order.refusal("drift", f"{folder} is no longer a folder. Move it away.")
            self.deltas[folder] = Delta(
                folder, planned and planned.before, Version(stat.S_IFDIR | new_file_mode(), 0, "")
            )

    def to_save(self) -> Iterator[tuple[str, bytes]]:
        """Both sides of each delta, where the store lacks them: what goes must be there for a redo."""
        for delta in self.deltas.values():
            for version in delta.versions:
                if version.hashed and not self.contents.owns(version.digest):
                    self.cancel.check()
                    if (data := self.timeline.content(delta.path, version)) is None:
                        cause = "has just changed" if version is delta.before else "has a damaged backup"
                        raise self.order.refusal("drift", f"{delta.path} {cause}. Nothing was changed.")
                    yield version.digest, data

    def warnings(self) -> list[str]:
        left = [f"Left as it is, {reason}: {some_of(paths)}" for reason, paths in self.left.items()]
        lost = ((path, version) for path, version in self.lost.items() if not path.endswith("__pycache__"))
        return [*unsaved_warnings(lost), *left]


def adopt_moved(timeline: Timeline, order: UndoOrder, backup_id: str) -> None:
    """Borrow the entries of the workspace that has this id, if its folder is gone: the project has then moved here."""
    store, state_dir = timeline.store, timeline.workspace.policy.state_dir
    keys = {key for top in ("history", "backups") for key in names_in(os.path.join(state_dir, top))}
    for folder in (folder for key in sorted(keys) for folder in entry_folders(state_dir, key)):
        if record := read_record(os.path.join(folder, backup_id), ENTRY_FORMAT):
            root = field(record, "root", str)
            if os.path.isdir(root):
                raise order.refusal("not_found", f"backup {backup_id} belongs to {root}. Name that folder.")
            other = Store(store.policy, root)
            other.contents.refresh()
            store.contents.borrowed.update(other.contents.places)
            wanted = {backup_id, *field(record, "members", list)}
            store.paths.update({key: path for key, path in entry_paths(store.policy, root).items() if key in wanted})


def find_entry(timeline: Timeline, order: UndoOrder, backup_id: str) -> HistoryEntry:
    store = timeline.store
    if backup_id not in store.paths and re.fullmatch(BACKUP_ID, backup_id):
        adopt_moved(timeline, order, backup_id)
    if backup_id not in store.paths:
        raise order.refusal("not_found", f"IO error: Backup {shorten(backup_id, 80)} not found")
    return store.entry(backup_id)


def default_entry(timeline: Timeline, order: UndoOrder, undone: set[str]) -> HistoryEntry:
    """For `rollback`, the newest backup. For `undo`, the newest edit or command that still stands."""
    store, workspace = timeline.store, timeline.workspace
    for entry in reversed(store.entries()):
        if order.rollback:
            fits = is_backup(entry)
        elif order.author:
            fits = entry.kind == "run" and entry.author == order.author and entry.id not in undone
        elif entry.is_step and entry.kind in ("edit", "command") and entry.id not in undone:
            fits = not order.path or any(under(order.path, delta.path) for delta in store.deltas(entry))
        else:
            fits = entry.kind == "unreadable"  # Nobody can tell what it is, so it is not passed over in silence.
        if fits:
            return entry
    lack = f"there are no backups of {workspace.root}." if order.rollback else "there is nothing to undo."
    raise order.refusal("not_found", lack if store.paths else no_history(workspace, lack))


def steps_since(store: Store, first: HistoryEntry) -> list[HistoryEntry]:
    """An entry and every later one of ours. An undo and what it undid cancel out."""
    start = min([first.id, *first.members])
    later = {entry.id: entry for entry in store.entries() if entry.id >= start and entry.id != first.id}
    steps = {key: entry for key, entry in later.items() if entry.kind == "unreadable" or entry.is_step}
    steps = {key: entry for key, entry in steps.items() if entry.kind != "outside"}
    if not first.members:
        steps[first.id] = first
    for key in sorted(steps, reverse=True):
        if key in steps and steps[key].undoes and steps.keys() >= set(steps[key].undoes):
            for cancelled in (*steps[key].undoes, key):
                del steps[cancelled]
    return [steps[key] for key in sorted(steps)]


def later_entries(store: Store, steps: Sequence[HistoryEntry], paths: Iterable[str]) -> str:
    """Names the other entries that have touched these paths since the first step."""
    own, wanted, found = {step.id for step in steps}, set(paths), []
    for entry in store.entries(steps[0].id):
        with suppress(Error):
            if entry.is_step and entry.id not in own and not wanted.isdisjoint(d.path for d in store.deltas(entry)):
                found.append(f"{entry.id} ({shorten(' '.join(entry.label.split()), 60)})")
    more = f" and {len(found) - NAMES_SHOWN} more" if len(found) > NAMES_SHOWN else ""
    return ", ".join(found[::-1][:NAMES_SHOWN]) + more


def check_reversal(reversal: Reversal, entry: HistoryEntry, steps: Sequence[HistoryEntry], is_undone: bool) -> None:
    """Refuse an undo that would harm later work, or that can do nothing."""
    order, store = reversal.order, reversal.timeline.store
    if reversal.conflicts:
        later = later_entries(store, steps, reversal.conflicts)
        advice = f"Take the later changes back first{f' ({later})' * bool(later)}, or force it"
        names = shorten(", ".join(reversal.conflicts), 2000)
        reason = f"changed since {entry.id}: {names}. {advice}: what is there now is then backed up too."
        raise order.refusal("drift", reason)
    if reversal.deltas:
        return
    if is_undone:
        raise order.refusal("no_change", f"{entry.id} is already rolled back.")
    if any(is_lost(store.contents, path, version) for path, version in reversal.lost.items()):
        told = " ".join(f"{warning}." for warning in reversal.warnings())
        raise order.refusal("not_saved", f"nothing of {entry.id} can be taken back. {told} An earlier id still can.")
    if not reversal.chains:
        raise order.refusal("no_change", f"{entry.id} changed nothing{f' in {order.path}' * bool(order.path)}.")
    # A bare `undo` has to get past an entry that leaves it nothing to do.
    if (order.rollback or order.backup_id or order.since) and not reversal.warnings():
        later = later_entries(store, steps, reversal.chains)
        cause = f"A later change did that, and can itself be undone: {later}." if later else "Something else did that."
        raise order.refusal("no_change", f"the files of {entry.id} are already as they were before it. {cause}")


def undo(timeline: Timeline, workspace: Workspace, order: UndoOrder, cancel: Cancel) -> Undone:
    """Take back what the order names, with an entry of its own."""
    workspace.policy.require("workspace_write", "changing files")
    if order.backup_id is not None and order.since is not None:
        raise Error("invalid_input", "Invalid input: give an id or since, not both.")
    with timeline.locked(cancel) as store:
        warnings = timeline.catch_up(cancel)
        backup_id, undone = backup_id_after(store.newest), undone_ids(store.entries())
        named = order.since if order.backup_id is None else order.backup_id
        entry = default_entry(timeline, order, undone) if named is None else find_entry(timeline, order, named)
        if missing := [key for key in entry.members if key not in store.paths]:
            if not order.force:
                lack = (
                    f"{len(missing)} of the {len(entry.members)} entries of {entry.id} have been dropped from history"
                )
                raise order.refusal("not_saved", f"{lack}. Force takes the others back.")
            warnings.append(PRUNED)
        steps = steps_since(store, entry) if order.since else steps_of(store, entry)
        if entry.members and not order.since:
            steps = [step for step in steps if step.id not in undone] or steps
        reversal = Reversal(timeline, workspace, order, cancel)
        for step in reversed(steps):
            reversal.add(store.deltas(step))
        with writing(workspace, cancel):
            deltas = reversal.plan()
            check_reversal(reversal, entry, steps, entry.id in undone)
            label = f"{order.verb.lower()} {'since' if order.since else 'of'} {entry.id}"
            whole = [step.id for step in steps if all(under(order.path, d.path) for d in store.deltas(step))]
            record = HistoryEntry(backup_id, "undo", label + f" in {order.path}" * bool(order.path), undoes=whole)
            timeline.carry_out(workspace, record, deltas, reversal.to_save(), store.contents.get)
    if old_head := next((step.old_head for step in steps if step.old_head), ""):
        warnings.append(f"Git's HEAD was {old_head} before. Files are restored, but not git's refs, index or stash.")
    files = changed_files(sorted(deltas, key=lambda delta: delta.path))
    return Undone(entry, backup_id, files, [*warnings, *reversal.warnings()])


# === Shell scanning ===
# Pure. Reads bash's grammar into steps and blocks, and judges nothing. It may accept what bash rejects. It never
# passes over text that bash would run: what it cannot read is an error.

MAX_COMMAND_CHARS = 120_000  # Linux takes at most 128 KiB in one argument.
MAX_SHELL_DEPTH = 32
SHELL_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
JOINED = r"(?:\\\n)*"  # A backslash and a newline vanish, even inside an operator.
BLANKS = r"(?:[ \t]|\\\n)*(?:#[^\n]*)?"
WORD_END = rf"(?={JOINED}(?:[ \t\n;&|()]|[<>](?!\()|\Z))"
OPENING_WORDS = ("if", "while", "until", "for", "select", "case", "function", "coproc", "{", "[[", "!")
CLOSING_WORDS = ("then", "elif", "else", "fi", "do", "done", "esac", "}")
OPENING = rf"(?:{'|'.join(map(re.escape, OPENING_WORDS))}){WORD_END}|\("
CLOSING = rf"(?:{'|'.join(CLOSING_WORDS)}){WORD_END}|\)|;[;&]|\Z"
REDIRECTION = rf"(?:([0-9]+|\{{{SHELL_NAME}\}}){JOINED})?(<<<|<<-?|<[&>]|>[>&|]|[<>](?!\())|(&>>?)"
UNQUOTED_TEXT = r"""(?:[^ \t\n;&|<>()'"\\$`]|\\\n)+"""
C_ESCAPE = r"(?s)\\(?:([0-7]{1,3})|x([0-9a-fA-F]{1,2})|u([0-9a-fA-F]{1,4})|U([0-9a-fA-F]{1,8})|(c?.))"


class Piece(NamedTuple):
    """A part of a word. A "number" is unknown but for being one, and a "pipe" is the name that `<(...)` gives."""

    kind: Literal["text", "variable", "number", "pipe", "computed"]
    text: str  # The text itself, or the variable's name.
    quoted: bool = False
    source: str = ""  # How an expansion was spelled.


class Word(NamedTuple):
    pieces: Sequence[Piece]
    source: str


class Redirection(NamedTuple):
    descriptor: str
    operator: str
    target: Word
    body: list[Piece]  # Of a here-document. It is filled in when the line ends.


class Document(NamedTuple):
    """A here-document's text, as it was written."""

    delimiter: str
    quoted: bool
    body: str
    closed: bool


class Step(NamedTuple):
    """One simple command."""

    words: Sequence[Word] = ()
    assignments: Sequence[Word] = ()
    redirections: Sequence[Redirection] = ()
    tested: bool = False  # Whether && or || follows, so that its failure is seen to.


class Block(NamedTuple):
    """Steps that do not simply run once, in order, in this shell.

    "apart" is a subshell. Of "maybe", any leading part may run. Of "either", just one item runs.
    """

    kind: Literal["apart", "maybe", "either", "loop", "function"]
    items: list[Step | Block]
    name: str = ""  # Of a function, or of a loop's variable.
    words: Sequence[Word] = ()  # What that variable goes through.


class Script(NamedTuple):
    items: list[Step | Block]
    tokens: list[str | Word | Redirection | Document]  # The outermost text in order, less blanks and comments.


def shell_quote(text: str) -> str:
    return text if re.fullmatch(r"[\w@%+=:,./-]+", text, re.ASCII) else "'" + text.replace("'", "'\\''") + "'"


def literal_word(text: str) -> Word:
    return Word([Piece("text", text, quoted=True)], text)


def computed_word(source: str) -> Word:
    return Word([Piece("computed", "", source=source)], source)


def is_assignment(word: Word) -> bool:
    first = word.pieces[0]
    return first.kind == "text" and not first.quoted and bool(re.match(rf"{SHELL_NAME}\+?=", first.text))


def overwriting(names: Iterable[str]) -> Step:
    """Stands for whatever gives these variables values that the text does not show."""
    unknown = Piece("computed", "", source="...")
    return Step(assignments=[Word([Piece("text", f"{name}="), unknown], name) for name in names])


def c_string(body: str) -> str:
    """The value of $'...', which ends at a NUL."""
    letters = dict(zip("abeEfnrtv\\'\"?", "\a\b\x1b\x1b\f\n\r\t\v\\'\"?"))

    def character(escape: re.Match[str]) -> str:
        if escape[1] or escape[2]:
            return to_text(bytes([int(escape[1], 8) & 255 if escape[1] else int(escape[2], 16)]))
        if digits := escape[3] or escape[4]:
            return chr(min(int(digits, 16), 0x10FFFF))
        return chr(ord(escape[5][1]) & 31) if len(escape[5]) == 2 else letters.get(escape[5], escape[0])

    return re.sub(C_ESCAPE, character, body).partition("\0")[0]


def shell_refusal(token: str, advice: str) -> Error:
    return Error("shell_syntax", f"Policy violation: {shorten(token, 40)!r} is not accepted here. {advice}")


def too_deep() -> Error:
    advice = "Put it in a script file in the workspace, and run that."
    return Error("too_large", f"The command nests or repeats too much to check ({MAX_SHELL_DEPTH} levels). {advice}")


class ShellScanner:
    """Reads one text by recursive descent. What a word runs, as in `$(...)`, is listed before the word's step."""

    def __init__(self, text: str, depth: int = 0) -> None:
        self.text = text
        self.depth = depth
        self.at = 0
        self.items: list[Step | Block] = []
        self.tokens: list[str | Word | Redirection | Document] = []
        self.documents: list[tuple[Redirection, Block]] = []  # Here-documents whose bodies are still to come.
        self.in_substitution = False
        self.rereading = 4 * len(text)  # How much may be read again, after `((` turned out to be two subshells.

    def sees(self, pattern: str) -> re.Match[str] | None:
        return re.compile(pattern).match(self.text, self.at)

    def take(self, pattern: str) -> re.Match[str] | None:
        match = self.sees(pattern)
        if match:
            self.at = match.end()
        return match

    def token(self, pattern: str) -> str:
        """Take an operator or a reserved word, if it comes next."""
        self.take(BLANKS)
        match = self.take(pattern)
        if match:
            self.tokens.append(match[0])
        return match[0] if match else ""

    def keyword(self, words: str) -> str:
        return self.token(f"(?:{words}){WORD_END}")

    def expect(self, closer: str) -> None:
        if not (self.token(r"\)") if closer == ")" else self.keyword(closer)):
            raise self.unexpected(f"A {closer!r} is missing.")

    def unexpected(self, advice: str) -> Error:
        rest = self.text[self.at : self.at + 40].split() or self.text[-40:].split()[-1:]
        return shell_refusal(rest[0] if rest else "(nothing)", advice)

    @contextmanager
    def deeper(self) -> Iterator[None]:
        self.depth += 1
        if self.depth > MAX_SHELL_DEPTH:
            raise too_deep()
        yield
        self.depth -= 1

    def gather(self, mark: int) -> list[Step | Block]:
        """Take out the items that came since there were `mark` of them."""
        items = self.items[mark:]
        del self.items[mark:]
        return items

    def scan(self) -> Script:
        self.commands()
        if self.at < len(self.text):
            raise self.unexpected("Nothing is open that it could close. If it is text, quote it.")
        for redirection, block in self.documents:
            self.document(redirection, block)
        return Script(self.items, self.tokens)

    # Lists and pipelines

    def newlines(self) -> None:
        while self.token(r"\n"):
            documents, self.documents = self.documents, []
            for redirection, block in documents:
                self.document(redirection, block)

    def commands(self) -> None:
        """Up to whatever closes a construct, which the caller takes."""
        self.newlines()
        while not self.sees(CLOSING):
            mark = len(self.items)
            self.and_or()
            separator = self.token(r"&|;(?![;&])")
            if separator == "&":
                self.items.append(Block("apart", self.gather(mark)))
            elif not separator and not self.sees(rf"\n|{CLOSING}"):
                raise self.unexpected("If it is text, quote it.")
            self.newlines()

    def body(self) -> Block:
        mark = len(self.items)
        self.commands()
        return Block("maybe", self.gather(mark))

    def and_or(self) -> None:
        self.pipeline()
        previous, chained = "", Block("maybe", [])
        while operator := self.token(r"&&|\|\|"):
            if (previous, operator) != ("&&", "&&"):  # Only in a run of && does each step follow all before it.
                chained = Block("maybe", [])
                self.items.append(chained)
            self.newlines()
            mark, previous = len(self.items), operator
            self.pipeline()
            chained.items.extend(self.gather(mark))

    def pipeline(self) -> None:
        mark = len(self.items)
        # Before a simple command, `time` is read as the program of that name.
        while self.keyword("!") or self.token(rf"time(?:[ \t]+-p)?(?:[ \t]|\\\n)*(?=(?<!\w)(?:{OPENING})|\()"):
            pass
        self.command()
        piped = False
        while self.token(r"\|&|\|(?!\|)"):
            self.items.append(Block("apart", self.gather(mark)))
            self.newlines()
            mark, piped = len(self.items), True
            self.command()
        if piped:
            self.items.append(Block("apart", self.gather(mark)))

    # Commands

    def command(self) -> None:
        opener = self.token(OPENING)
        if not opener:
            self.simple()
            return
        mark = len(self.items)
        with self.deeper():
            self.compound(opener)
        inside, redirections = self.gather(mark), []
        while redirection := self.redirection():
            redirections.append(redirection)
        if redirections:  # They are opened first.
            self.items.append(Step(redirections=redirections))
        self.items += inside

    def compound(self, opener: str) -> None:
        if opener == "(":
            if not self.arithmetic():
                self.items.append(Block("apart", self.body().items))
                self.expect(")")
        elif opener == "{":
            self.commands()
            self.expect("}")
        elif opener in ("while", "until"):
            self.loop(self.body().items)
        elif opener in ("for", "select"):
            self.for_loop()
        elif opener == "if":
            self.branches()
        elif opener == "case":
            self.case()
        elif opener == "[[":
            self.condition()
        elif opener == "function":
            self.function(self.required_word())
        elif opener == "coproc":
            self.token(rf"{SHELL_NAME}[ \t]+(?={OPENING})")
            mark = len(self.items)
            self.command()
            self.items.append(Block("apart", self.gather(mark)))
        else:
            raise shell_refusal(opener, "Put it at the start of the pipeline.")

    def loop(self, head: list[Step | Block], name: str = "", words: Sequence[Word] = ()) -> None:
        self.newlines()
        opener = self.keyword("do|{")
        if not opener:
            raise self.unexpected("A 'do' is missing.")
        self.items.append(Block("loop", head + self.body().items, name, words))
        self.expect("done" if opener == "do" else "}")

    def for_loop(self) -> None:
        mark = len(self.items)
        if self.token(r"\(") and self.arithmetic():
            self.token(";")
            self.loop(self.gather(mark))
            return
        name, words = self.required_word().source.replace("\\\n", ""), [computed_word('"$@"')]
        self.newlines()
        if self.keyword("in"):
            words = list(iter(self.word, None))
        self.token(";")
        self.loop([], name, words)

    def branches(self) -> None:
        self.commands()
        self.expect("then")
        arms: list[Step | Block] = [self.body()]
        while self.keyword("elif"):
            self.items.append(self.body())
            self.expect("then")
            arms.append(self.body())
        arms.append(self.body() if self.keyword("else") else Block("maybe", []))
        self.expect("fi")
        self.items.append(Block("either", arms))

    def case(self) -> None:
        self.required_word()
        self.newlines()
        self.expect("in")
        self.newlines()
        while not self.keyword("esac"):
            self.token(r"\(")
            self.required_word()
            while self.token(r"\|"):
                self.required_word()
            self.expect(")")
            self.items.append(self.body())
            if not self.token(r";;&?|;&"):
                self.expect("esac")
                return
            self.newlines()

    def condition(self) -> None:
        words = [literal_word("test")]
        self.newlines()
        while not self.keyword(r"\]\]"):
            if self.keyword("=~"):
                self.take(r"(?:[ \t]|\\\n)*")
                while self.take(r"\|") or self.pieces() or self.group():  # In a regex, | and ( are no operators.
                    pass
            elif not self.token(r"&&|\|\||[()]|[<>](?!\()"):
                words.append(self.required_word("A ']]' is missing."))
            self.newlines()
        self.items.append(Step(words))

    def function(self, name: Word) -> None:
        self.token(r"\([ \t]*\)")
        self.newlines()
        if not self.sees(OPENING):
            raise self.unexpected("A function needs a body in braces. If this is text, quote it.")
        mark = len(self.items)
        self.command()
        self.items.append(Block("function", self.gather(mark), name.source))

    def simple(self) -> None:
        words: list[Word] = []
        assignments: list[Word] = []
        redirections = []
        mark = 0
        if self.sees(CLOSING):
            raise self.unexpected("A command is missing.")
        while True:
            if redirection := self.redirection():
                redirections.append(redirection)
            elif not words and (element := self.element()):
                assignments.append(element)
            elif not (word := self.word()):
                break
            elif words or not is_assignment(word):
                words.append(word)
            else:
                assignments.append(word)
            if assignments and not mark:
                mark = len(self.items) + 1
        if len(words) == 1 and self.sees(r"\([ \t]*\)"):
            self.function(words[0])
            return
        if not (words or assignments or redirections):
            raise self.unexpected("Put a command before it.")
        if mark:  # In `a=1 b=$($a)`, the substitution comes first here, but runs after `a` has changed.
            stale = overwriting(re.split(r"\W", word.source)[0] for word in assignments)
            for block in self.items[mark - 1 :]:
                if isinstance(block, Block):
                    block.items.insert(0, stale)
        self.items.append(Step(words, assignments, redirections, tested=bool(self.sees(r"&&|\|\|"))))

    def element(self) -> Word | None:
        """An assignment such as `a[i + 1]=x`, whose subscript may hold blanks and operators."""
        start = self.at
        name = self.take(rf"({SHELL_NAME}){JOINED}\[")
        if not name:
            return None
        self.enclosed("]")
        if not self.take(r"\+?="):
            raise shell_refusal(self.text[start : self.at], "Name the program to run in full, without patterns.")
        pieces = [Piece("text", f"{name[1]}="), Piece("computed", "", source=name[0]), *self.pieces()]
        self.tokens.append(word := Word(pieces, self.text[start : self.at]))
        return word

    # Redirections

    def redirection(self) -> Redirection | None:
        self.take(BLANKS)
        match = self.take(REDIRECTION)
        if not match:
            return None
        target = self.required_word(f"Name a file after {match[0]}.")
        redirection = Redirection(match[1] or "", match[2] or match[3], target, [])
        self.tokens[-1] = redirection
        if redirection.descriptor.startswith("{"):
            self.items.append(overwriting([redirection.descriptor[1:-1]]))
        if redirection.operator in ("<<", "<<-"):
            if any(piece.source for piece in target.pieces):
                raise shell_refusal(target.source, "Use a plain delimiter, such as <<'EOF'.")
            self.items.append(block := Block("maybe", []))
            self.documents.append((redirection, block))
        return redirection

    def document(self, redirection: Redirection, block: Block) -> None:
        """Read a here-document's body, which the end of the text also closes."""
        delimiter = "".join(piece.text for piece in redirection.target.pieces)
        quoted = any(piece.quoted for piece in redirection.target.pieces)
        lines, closed = [], False
        while self.at < len(self.text):
            self.take(r"\t*" if redirection.operator == "<<-" else "")
            start = self.at
            self.take(r"[^\n]*\n?" if quoted else r"(?s)(?:[^\\\n]|\\.?)*\n?")
            line = self.text[start : self.at]
            joined = line if quoted else line.replace("\\\n", "")
            if joined.removesuffix("\n") == delimiter:
                closed = True
                break
            if self.in_substitution and joined.startswith(delimiter) and ")" in joined[len(delimiter) :]:
                self.at = start + len(delimiter)  # As in "$(cat <<EOF ... EOF)", which bash takes with a warning.
                break
            lines.append(line)
        body, mark = "".join(lines), len(self.items)
        self.tokens.append(Document(delimiter, quoted, body, closed))
        redirection.body.extend([Piece("text", body, quoted=True)] if quoted else self.expansions_in(body))
        block.items.extend(self.gather(mark))

    def expansions_in(self, text: str) -> list[Piece]:
        """Read a text in which quotes are ordinary characters."""
        with self.deeper():
            inner = ShellScanner(text, self.depth)
            pieces = inner.quoted_pieces(closer="")
        self.items += inner.items
        return pieces

    # Words

    def required_word(self, advice: str = "A word is missing.") -> Word:
        if not (word := self.word()):
            raise self.unexpected(advice)
        return word

    def word(self) -> Word | None:
        self.take(BLANKS)
        start, pieces = self.at, self.pieces()
        if not pieces:
            return None
        self.tokens.append(word := Word(pieces, self.text[start : self.at]))
        return word

    def pieces(self) -> list[Piece]:
        pieces: list[Piece] = []
        while True:
            start = self.at
            if match := self.take(UNQUOTED_TEXT):
                if text := match[0].replace("\\\n", ""):
                    pieces += self.unquoted(text, first=not pieces)
            elif match := self.take(r"(?s)'([^']*)'|\\(.)"):
                pieces.append(Piece("text", match[1] or match[2] or "", quoted=True))
            elif self.take('"'):
                pieces += self.quoted_pieces(closer='"')
            elif self.take(r"[<>]\("):
                self.substitution(")")
                pieces.append(Piece("pipe", "", source=self.text[start : self.at]))
            elif self.sees("[$`]"):
                pieces += self.expansion(quoted=False)
            elif self.sees("'"):
                raise self.unexpected("Close the quote.")
            elif self.take(r"\\"):
                pieces.append(Piece("text", "\\", quoted=True, source="\\"))
            else:
                return pieces

    def unquoted(self, text: str, first: bool) -> list[Piece]:
        """Plain text, with the array's items or the extended pattern that it may open."""
        start = self.at
        if first and re.fullmatch(rf"{SHELL_NAME}\+?=", text) and self.take(r"\("):
            with self.deeper():
                self.newlines()
                while self.word():
                    self.newlines()
            self.expect(")")
            return [Piece("text", text), Piece("computed", "", source=self.text[start : self.at])]
        if text[-1] in "?*+@!" and not self.sees(r"\([ \t]*\)") and self.group():
            return [Piece("text", text[:-1] + "*", source=text[-1] + self.text[start : self.at])]
        return [Piece("text", text)]

    def group(self) -> bool:
        if not self.take(r"\("):
            return False
        self.enclosed(")", pipes=True)
        return True

    def quoted_pieces(self, closer: str) -> list[Piece]:
        """The inside of double quotes. With no closer, that of a here-document."""
        pieces, start = [Piece("text", "", quoted=True)], self.at - len(closer)
        while not self.take(closer or r"\Z"):
            if match := self.take(rf"\\\n|\\([$`\\{closer}])|([^$`\\{closer}]+|\\)"):
                pieces.append(Piece("text", match[1] or match[2] or "", quoted=True))
            elif self.at < len(self.text):
                pieces += self.expansion(quoted=True, closer=closer)
            else:
                raise shell_refusal(self.text[start:], "Close the quote.")
        return pieces

    def expansion(self, quoted: bool, closer: str = "") -> list[Piece]:
        """What starts with a dollar or a backtick."""
        start = self.at
        kind, text = self.dollar(quoted) if self.take(rf"\${JOINED}") else self.backticks(closer)
        source = self.text[start : self.at]
        if kind == "text" and source.replace("\\\n", "") == "$":
            if not quoted and self.sees('"'):  # $"..." is a string to translate.
                return [Piece("text", "", quoted=True, source=source)]
            return [Piece("text", "$", quoted)]
        is_list = "@" in source and not source.startswith(("$(", "`"))  # "$@" is many words, though quoted.
        return [Piece(kind, text, kind == "text" or (quoted and not is_list), source)]

    def dollar(self, quoted: bool) -> tuple[Literal["text", "variable", "number", "computed"], str]:
        if match := self.take(rf"\{{({SHELL_NAME})\}}|((?:{SHELL_NAME}{JOINED})(?:[A-Za-z0-9_]|\\\n)*)"):
            name = (match[1] or match[2]).replace("\\\n", "")
            return "number" if name == "RANDOM" else "variable", name
        if self.take(r"[?$#!]"):
            return "number", ""
        if not quoted and self.sees("'"):
            if not (match := self.take(r"(?s)'((?:[^'\\]|\\.)*)'")):
                raise self.unexpected("Close the quote.")
            return "text", c_string(match[1])
        if self.take(r"\("):
            if self.arithmetic():
                return "number", ""
            self.substitution(")")
        elif self.take(r"\["):
            self.changed_by(self.enclosed("]"))
        elif self.take(r"\{(?:\||(?=[ \t\n]))"):  # Bash 5.3 runs ${ commands; } in the shell itself.
            self.substitution("}")
        elif self.take(r"\{"):
            self.parameter(self.enclosed("}", pipes=True).replace("\\\n", ""))
        elif not self.take(r"[0-9@*-]"):
            return "text", ""
        return "computed", ""

    def parameter(self, inside: str) -> None:
        if inside.endswith("@P"):  # Its value is expanded as a prompt, substitutions and all.
            self.items.append(Step([computed_word(f"${{{inside}}}")]))
        self.changed_by(inside)

    def changed_by(self, expression: str) -> None:
        """Any variable that is named beside an assigning operator may be assigned."""
        if re.search(r"=|\+\+|--", expression):
            self.items.append(overwriting(dict.fromkeys(re.findall(SHELL_NAME, expression))))

    def arithmetic(self) -> bool:
        """After one parenthesis, read the rest of `((...))`. False for a subshell, such as `((a); b)`."""
        start, mark = self.at, len(self.items)
        if not self.take(rf"{JOINED}\("):
            return False
        expression = self.enclosed(")")
        if self.take(rf"{JOINED}\)"):
            self.changed_by(expression)
            return True
        self.rereading -= self.at - start
        if self.rereading < 0:
            raise too_deep()
        self.at = start
        self.gather(mark)
        return False

    def enclosed(self, closer: str, pipes: bool = False) -> str:
        """Read up to a closing bracket. Single quotes hide a bracket there, but not always a substitution."""
        start, opened, opener = self.at, 1, {")": "(", "]": "["}.get(closer)
        with self.deeper():
            while opened:
                if match := self.take(r"'([^']*)'"):
                    self.expansions_in(match[1])
                elif self.take('"'):
                    self.quoted_pieces(closer='"')
                elif self.sees("[$`]"):
                    self.expansions_in("".join(piece.text for piece in self.expansion(quoted=False)))
                elif pipes and self.take(r"[<>]\("):
                    self.substitution(")")
                elif match := self.take(r"(?s)[\w ]+|\\.|[^']"):
                    opened += (match[0] == opener) - (match[0] == closer)
                else:
                    raise shell_refusal(self.text[start - 1 :], f"A {closer!r} or a quote is missing.")
        return self.text[start : self.at - 1]

    def substitution(self, closer: str) -> None:
        outer = self.tokens, self.documents, self.in_substitution
        self.tokens, self.documents, self.in_substitution = [], [], True
        with self.deeper():
            self.items.append(Block("apart" if closer == ")" else "maybe", self.body().items))
        if self.documents:
            raise self.unexpected("End the here-document before this, on a line of its own.")
        if not self.take(re.escape(closer)):
            raise self.unexpected(f"A {closer!r} is missing.")
        self.tokens, self.documents, self.in_substitution = outer

    def backticks(self, closer: str) -> tuple[Literal["computed"], str]:
        advice = "Backticks run what is between them. If they are text, put them in single quotes or after <<'EOF'."
        if not (match := self.take(r"(?s)`((?:[^`\\]|\\.)*)`")):
            raise self.unexpected(advice)
        text = re.sub(rf"\\\n|\\([$`\\{closer}])", lambda escape: escape[1] or "", match[1])
        try:
            with self.deeper():
                self.items.append(Block("apart", ShellScanner(text, self.depth).scan().items))
        except Error as error:
            raise shell_refusal(match[0], advice) if error.code == "shell_syntax" else error from None
        return "computed", ""


# === Shell words ===
# Pure. The arguments that a word becomes, as far as they are certain before the command runs.

MAX_VALUES = 64  # With more possible values than this, a variable or a word counts as computed.
FOLDER_KEY, PUSHED_KEY = ".", ".."  # The working directory and pushd's last one, kept among the variables.
USUAL_IFS = " \t\n"

ArgKind = Literal["fixed", "glob", "listed", "one", "many"]
ARG_KINDS: tuple[ArgKind, ...] = ("fixed", "glob", "listed", "one", "many")


class Arg(NamedTuple):
    """What a word becomes.

    With a computed part it is "one" unknown argument or "many", or is "listed" if find or xargs fills that part in.
    """

    text: str  # With each unknown part as it was spelled.
    pattern: str  # A glob for all that it may be.
    kind: ArgKind = "fixed"

    @property
    def is_computed(self) -> bool:
        return self.kind not in ("fixed", "glob")


Known = dict[str, tuple[Arg, ...]]  # The values that each variable may have. One that is absent may have any.


def fixed_arg(text: str) -> Arg:
    return Arg(text, re.sub(r"[*?[]", r"[\g<0>]", text))


def glob_arg(text: str) -> Arg:
    if not re.search(r"[*?[]", text):
        return fixed_arg(text)
    return Arg(text, re.sub(r"\[[!^]?\[:\w+:\]\]", "?", text).replace("[^", "[!"), "glob")


def joined_args(parts: Sequence[Arg]) -> Arg:
    kind = max((part.kind for part in parts), key=ARG_KINDS.index, default=ARG_KINDS[0])
    return Arg("".join(part.text for part in parts), "".join(part.pattern for part in parts), kind)


def only_value(known: Known, name: str) -> Arg | None:
    values = known.get(name, ())
    return values[0] if len(values) == 1 else None


def only_text(known: Known, name: str) -> str | None:
    value = only_value(known, name)
    return value.text if value and value.kind == "fixed" else None


def brace_expansions(pieces: Sequence[Piece]) -> list[list[Piece]] | None:
    """The words that `a{b,c}` stands for, or None if they are too many. A range becomes a pattern."""
    levels: list[list[list[list[Piece]]]] = [[[[]]]]  # For each open brace, its choices; for each, its words.

    def extend(endings: list[list[Piece]]) -> None:
        words = levels[-1][-1]
        if len(endings) == 1:
            for word in words:
                word += endings[0]
        else:
            words[:] = [word + ending for word in words for ending in endings[: MAX_VALUES + 1]]

    for piece in pieces:
        plain = piece.kind == "text" and not piece.quoted
        parts = re.findall(r"\{-?\w+\.\.-?\w+(?:\.\.-?\d+)?\}|[{,}]|[^{,}]+", piece.text) if plain else [""]
        for part in parts:
            if part == "{":
                levels.append([[[]]])
            elif part == "," and levels[1:]:
                levels[-1].append([[]])
            elif part == "}" and levels[1:]:
                choices = levels.pop()
                words = list(chain.from_iterable(choices))
                extend(words if choices[1:] else [[Piece("text", "{"), *word, Piece("text", "}")] for word in words])
            elif part.startswith("{"):
                extend([[Piece("number" if re.match(r"\{-?\d", part) else "text", "?", source=part)]])
            else:
                extend([[piece._replace(text=part) if plain else piece]])
            if len(levels[-1][-1]) > MAX_VALUES or len(levels) > MAX_SHELL_DEPTH:
                return None
    if levels[1:]:  # A brace is left open.
        return None if any(level[1:] or level[0][1:] for level in levels) else [list(pieces)]
    return levels[0][0]


def with_home(pieces: Sequence[Piece]) -> Sequence[Piece]:
    """With a leading tilde as the variable that it stands for."""
    if not pieces or pieces[0].quoted or not pieces[0].text.startswith("~"):
        return pieces
    user, slash, rest = pieces[0].text.partition("/")
    is_home = user == "~" and (slash or not pieces[1:])
    home = Piece("variable" if is_home else "computed", "HOME", quoted=True, source=user)
    return [home, Piece("text", slash + rest), *pieces[1:]]


def piece_value(piece: Piece, known: Known) -> Arg:
    if piece.kind == "text":
        return fixed_arg(piece.text)
    if piece.kind == "number":
        return Arg(piece.source, "[0-9]*", "glob")
    name = piece.text if piece.kind == "variable" else ""
    if piece.source in ("$(pwd)", "`pwd`") and "pwd()" not in known:
        name = FOLDER_KEY
    return only_value(known, name) or Arg(piece.source, "*", "one" if piece.quoted or piece.kind == "pipe" else "many")


def value_of(pieces: Sequence[Piece], known: Known) -> Arg:
    """A word where nothing is split or matched, as in an assignment."""
    return joined_args([piece_value(piece._replace(quoted=True), known) for piece in with_home(pieces)])


def fields_of(pieces: Sequence[Piece], known: Known) -> list[Arg]:
    """The arguments that a word without braces is split into."""
    fields: list[list[Arg]] = [[]]
    for piece in with_home(pieces):
        value = piece_value(piece, known)
        if piece.quoted or value.kind != "fixed":
            fields[-1].append(value)
        elif piece.kind != "text" and only_text(known, "IFS") != USUAL_IFS:
            fields[-1].append(Arg(piece.source, "*", "many"))
        else:
            first, *others = re.split(f"[{USUAL_IFS}]+", value.text)
            fields[-1] += [glob_arg(first)] if first else []
            fields += [[glob_arg(text)] if text else [] for text in others]
    args = [joined_args(parts) for parts in fields if parts]
    return [fixed_arg("[") if arg.text == "[" else arg for arg in args]


def args_of(word: Word, known: Known) -> list[Arg]:
    braces = sum(piece.text.count("{") for piece in word.pieces if not piece.quoted)
    words = brace_expansions(word.pieces) if 0 < braces <= MAX_VALUES else None if braces else [word.pieces]
    if words is None:
        return [Arg(word.source, "*", "many")]
    return [arg for pieces in words for arg in fields_of(pieces, known)]


# === Shell flow ===
# Pure. Goes through a script's blocks, loops and functions without running it, and keeps the values that each variable
# may have. It errs towards too many values, or none known, so no command that could run is missed.

MAX_VARIABLES = 256
MAX_TRACE_DEPTH = 100
MAX_TRACE_WORK = 25 * MAX_COMMAND_CHARS  # In characters. Loops and functions are read more than once.
STEP_WORK = 20
INHERITED = (FOLDER_KEY, "PWD", "HOME", "TMPDIR", "PATH", "IFS")
SET_BY_THE_SHELL = r"_|REPLY|MAPFILE|OPT(?:ARG|IND)|PIPESTATUS|FUNCNAME|LINENO|SECONDS|DIRSTACK|COPROC|BASH.*"
EXPANDED_LATER = ("PS0", "PS1", "PS2", "PS4", "ENV", "BASH_ENV")
CODE_IN_SUBSCRIPT = r"\w\[[^][]*(?:\$\(|`)"  # Arithmetic on a value such as 'a[$(id)]' runs it.
DECLARERS = ("export", "declare", "typeset", "local", "readonly")


class Opening(NamedTuple):
    target: Arg
    folder: str | None
    writes: bool


class Doubt(NamedTuple):
    """A place where the text may start something that cannot be named."""

    token: str
    advice: str
    slight: bool = False  # It would take a value that was made for the purpose, such as a file named `-exec`.


class ShellFlow:
    """Hands `run` every list of arguments that a script could come to. Work and depth are bounded."""

    def __init__(self) -> None:
        self.openings: list[Opening] = []
        self.doubts: list[Doubt] = []
        self.assigned: list[tuple[str, Arg]] = []
        self.names_by_variable = False  # Whether a variable may have given a program's name.
        self.writes: list[tuple[str, tuple[Arg, ...]]] = []  # In this shell so far. No values means any.
        self.frozen: set[str] = set()  # Variables that an assignment no longer settles; "*" for all.
        self.functions: dict[str, list[Block]] = {}  # One that is surely defined is also the variable "NAME()".
        self.called: set[int] = set()
        self.calling: list[str] = []
        self.postponed: list[tuple[Block, Known, int]] = []  # With what was known, and how many writes there were.
        self.input: Arg | None = None  # The current step's here-document.
        self.depth = 0
        self.work = 0

    def run(self, args: Sequence[Arg], known: Known, tested: bool = False) -> None:
        raise NotImplementedError

    def spend(self, work: int) -> None:
        self.work += work
        if self.work > MAX_TRACE_WORK:
            raise too_deep()

    @contextmanager
    def deeper(self) -> Iterator[None]:
        self.depth += 1
        if self.depth > MAX_TRACE_DEPTH:
            raise too_deep()
        yield
        self.depth -= 1

    # Variables

    def write(self, known: Known, name: str, values: Iterable[Arg] = ()) -> None:
        kept = tuple(dict.fromkeys(values))
        unsure = self.frozen & {name, "*"} and name != FOLDER_KEY and not name.endswith("()")
        crowded = len(kept) > MAX_VALUES or (name not in known and len(known) >= MAX_VARIABLES)
        if unsure or crowded or re.fullmatch(SET_BY_THE_SHELL, name) or any(value.is_computed for value in kept):
            kept = ()
        self.spend(1)
        self.writes.append((name, kept))
        if kept:
            known[name] = kept
        else:
            known.pop(name, None)

    def forget(self, known: Known, keep: Sequence[str] = INHERITED) -> None:
        for name in [name for name in known if name not in keep and not name.endswith("()")]:
            self.write(known, name)

    def freeze_all(self, known: Known) -> None:
        self.frozen.add("*")
        self.forget(known, keep=[FOLDER_KEY])

    def widen(self, known: Known, mark: int, keep: Sequence[str] = ()) -> None:
        """Let each variable also have any value that it was given since the mark."""
        self.spend(len(self.writes) - mark)
        for name, values in self.writes[mark:]:
            if name in known and name not in keep:
                known[name] = tuple(dict.fromkeys(known[name] + values))
                if not values or len(known[name]) > MAX_VALUES:
                    del known[name]

    def assign(self, known: Known, name: str, value: Arg) -> None:
        self.spend(len(value.text))
        if name.endswith("+"):
            name = name[:-1]
            value = joined_args([only_value(known, name) or Arg("", "*", "one"), value])
        self.assigned.append((name, value))
        if re.match("BASH_(?:CMDS|ALIASES|FUNC_)", name):
            self.doubts.append(Doubt(name, "It changes what a name runs. Name the program itself."))
        if name in EXPANDED_LATER or re.search(CODE_IN_SUBSCRIPT, value.text):
            self.embedded(value)
        self.write(known, name, [value])

    def assign_word(self, known: Known, word: Word) -> str:
        name, _, start = word.pieces[0].text.partition("=")
        self.assign(known, name, self.whole([Piece("text", start), *word.pieces[1:]], known))
        return name.rstrip("+")

    def embedded(self, value: Arg) -> None:
        """Follow the substitutions in a text that bash may come to expand."""
        if value.kind != "fixed":
            return
        scanner = ShellScanner("")
        self.spend(len(value.text))
        try:
            scanner.expansions_in(value.text)
        except Error:
            self.doubts.append(Doubt(value.text, "Bash may run a part of it. Keep it in a file.", slight=True))
        self.block(Block("apart", scanner.items), {})

    # Blocks

    def walk(self, items: Sequence[Step | Block], known: Known) -> None:
        with self.deeper():
            for item in items:
                self.spend(STEP_WORK)
                if isinstance(item, Step):
                    self.step(item, known)
                else:
                    self.block(item, known)

    def block(self, block: Block, known: Known) -> None:
        mark = len(self.writes)
        if block.kind == "apart":
            with self.subshell(known) as inner:
                self.walk(block.items, inner)
        elif block.kind == "maybe":
            self.walk(block.items, dict(known))
            self.widen(known, mark)
        elif block.kind == "either":
            outcomes = [dict(known) for _ in block.items]
            for arm, outcome in zip(block.items, outcomes):
                self.walk(arm.items if isinstance(arm, Block) else [arm], outcome)
            self.merge(known, outcomes, mark)
        elif block.kind == "loop":
            self.loop(block, known)
        else:
            self.define(block, known)

    @contextmanager
    def subshell(self, known: Known) -> Iterator[Known]:
        """Changes stay inside. At its end come the traps, and the functions that nothing was seen to call."""
        mark, waiting = len(self.writes), len(self.postponed)
        yield dict(known)
        while len(self.postponed) > waiting:
            block, then, since = self.postponed.pop()
            if id(block) not in self.called:
                self.widen(then, since)
                self.called.add(id(block) if block.name else 0)
                self.walk(block.items, then)
        del self.writes[mark:]

    def merge(self, known: Known, outcomes: Sequence[Known], mark: int) -> None:
        names = dict.fromkeys(name for name, _ in self.writes[mark:])
        self.spend(len(self.writes) - mark + len(names) * len(outcomes))
        for name in names:
            values = tuple(dict.fromkeys(value for outcome in outcomes for value in outcome.get(name, ())))
            if len(values) <= MAX_VALUES and all(name in outcome for outcome in outcomes):
                known[name] = values
            else:
                known.pop(name, None)

    def leave(self, known: Known, inner: Known, mark: int) -> None:
        """After a body that may end at any point. One that went back to the folder that it began in always does."""
        came_back = inner.get(FOLDER_KEY) == known.get(FOLDER_KEY)
        self.widen(known, mark, keep=(FOLDER_KEY, "PWD") if came_back else ())

    def loop(self, block: Block, known: Known) -> None:
        """Go round until nothing new is learnt. What still changes after a second round counts as computed."""
        values = [arg for word in block.words for arg in self.expand(word, known)]
        for rounds in count(1):
            before, inner, mark, functions = dict(known), dict(known), len(self.writes), len(self.postponed)
            if block.name:
                self.write(inner, block.name, values)
            self.walk(block.items, inner)
            self.leave(known, inner, mark)
            changed = [name for name in before if known.get(name) != before[name] and name != block.name]
            if not changed and (rounds > 1 or functions == len(self.postponed)):
                return
            for name in changed if rounds > 1 else ():
                self.write(known, name)

    def define(self, block: Block, known: Known) -> None:
        bodies = self.functions.setdefault(block.name, [])
        self.spend(len(bodies))
        if not any(body is block for body in bodies):
            bodies.append(block)
        self.write(known, f"{block.name}()", [fixed_arg("")])
        self.postponed.append((block, dict(known), len(self.writes)))
        if block.name == "command_not_found_handle":  # Bash calls it unasked.
            self.postponed.append((block._replace(name=""), {}, 0))

    def call(self, name: str, known: Known) -> None:
        if self.calling.count(name) > 1:
            return
        if name in self.calling:  # Once more, knowing nothing, stands for every deeper call.
            self.forget(known, keep=[FOLDER_KEY, "IFS"])
        self.calling.append(name)
        for body in list(self.functions[name]):
            inner, mark = dict(known), len(self.writes)
            self.called.add(id(body))
            self.walk(body.items, inner)
            self.leave(known, inner, mark)
        self.calling.pop()

    # Steps

    def expand(self, word: Word, known: Known) -> list[Arg]:
        copies = MAX_VALUES if re.search(r"\{[^{]*,", word.source[:MAX_PATH_CHARS]) and word.pieces[1:] else 1
        values = (only_value(known, piece.text) for piece in word.pieces if piece.kind == "variable")
        self.spend(copies * sum(len(value.text) for value in values if value))
        args = args_of(word, known)
        self.spend(sum(1 + len(arg.text) for arg in args))
        return args

    def step(self, step: Step, known: Known) -> None:
        """Follow it once for each way in which the variables that it uses may stand."""
        words = [*step.words, *step.assignments, *(redirection.target for redirection in step.redirections)]
        used = [piece.text for word in words for piece in word.pieces if piece.kind == "variable"]
        names = [name for name in dict.fromkeys([FOLDER_KEY, "PATH", *used]) if len(known.get(name, ())) > 1]
        ways = list(islice(product(*(known[name] for name in names)), MAX_VALUES + 1))
        if not names or len(ways) > MAX_VALUES:
            self.simple(step, known)
            return
        mark = len(self.writes)
        outcomes = [{**known, **{name: (value,) for name, value in zip(names, way)}} for way in ways]
        for outcome in outcomes:
            self.spend(STEP_WORK)
            self.simple(step, outcome)
        self.merge(known, outcomes, mark)

    def simple(self, step: Step, known: Known) -> None:
        declares = bool(step.words) and step.words[0].source in DECLARERS
        args = []
        for word in step.words:
            args += [self.declared(word, known)] if declares and is_assignment(word) else self.expand(word, known)
        self.input = None
        for redirection in step.redirections:
            self.redirect(redirection, known)
        if step.words and any(piece.kind == "variable" for piece in step.words[0].pieces):
            self.names_by_variable = True
        if not args or not step.assignments:
            for word in step.assignments:
                self.assign_word(known, word)
            self.run(args, known, step.tested)
            return
        # The assignments hold for this command alone, though in some shells they outlast some builtins.
        inner, mark = dict(known), len(self.writes)
        names = [self.assign_word(inner, word) for word in step.assignments]
        del self.writes[mark:]
        self.run(args, inner, step.tested)
        self.merge(known, [inner], mark)
        for name in names:
            if name not in INHERITED:
                self.write(known, name)

    def declared(self, word: Word, known: Known) -> Arg:
        name, equals, start = word.pieces[0].text.partition("=")
        return joined_args([fixed_arg(name + equals), self.whole([Piece("text", start), *word.pieces[1:]], known)])

    def whole(self, pieces: Sequence[Piece], known: Known) -> Arg:
        self.spend(sum(len(piece_value(piece, known).text) for piece in pieces))
        return value_of(pieces, known)

    def redirect(self, redirection: Redirection, known: Known) -> None:
        operator, target = redirection.operator, redirection.target
        if operator.startswith("<") and redirection.descriptor in ("", "0"):
            self.input = None
        if operator.startswith("<<"):
            if redirection.descriptor in ("", "0"):
                self.input = self.whole(target.pieces if operator == "<<<" else redirection.body, known)
            return
        if [piece.kind for piece in target.pieces] == ["pipe"]:
            return
        for arg in self.expand(target, known):
            if not (operator in ("<&", ">&") and re.fullmatch(r"[0-9]*-?", arg.text)):
                self.openings.append(Opening(arg, only_text(known, FOLDER_KEY), ">" in operator))


# === Shell tracing ===
# Pure. Follows each command through wrappers, shells and builtins to every program that it could start. Where it
# cannot tell, it records a doubt and never guesses.

BASH_ONLY = r"(?<!\$)\(\(|\[\[ |\$['\[]|&>"  # Another shell may find commands in these.
SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "ash")
SHELL_OPTION = r"[-+][a-zA-Z]+|--(?:login|noprofile|norc|posix|verbose)?"
READERS = ("read", "mapfile", "readarray", "getopts", "unset", "let")  # They change the variables that they name.
# Builtins, and their options that run a text or give a name to another program.
RUNNING_OPTIONS = {"hash": "p", "mapfile": "C", "readarray": "C", "jobs": "x", "compgen": "CFW", "enable": "fn"}
FINDERS = {"find": ("-exec", "-execdir", "-ok", "-okdir"), "fd": ("-x", "-X", "--exec", "--exec-batch")}
FINDERS["fdfind"] = FINDERS["fd"]
FIND_TESTS = r"-i?(?:name|path|regex|wholename)|-(?:newer|type|size|[acm](?:time|min)|m(?:ax|in)depth)"


class Wrapper(NamedTuple):
    """A program that runs the one named after its own options."""

    alone: str = ""  # Options without a value.
    valued: str = ""
    operands: int = 0
    setting: str = "(?!)"  # How a word starts that sets a variable for the program.


WRAPPERS = {
    "env": Wrapper("- -i -0 -v --ignore-environment --null", "-u -C --unset --chdir", setting=r"[^=$`*?[]+="),
    "timeout": Wrapper("-v --verbose --foreground --preserve-status", "-s -k --signal --kill-after", 1),
    "xargs": Wrapper(
        "-0 -r -t -x -i --null --no-run-if-empty --verbose --replace",
        "-n -I -P -L -d -s -a -E --max-args --max-procs --delimiter --arg-file",
    ),
    "nice": Wrapper(" ".join(f"-{digit}" for digit in range(10)), "-n --adjustment"),
    "nohup": Wrapper(),
    "setsid": Wrapper("-f -w --fork --wait"),
    "time": Wrapper("-p -v -l --verbose --portability", "-f --format", setting=f"{SHELL_NAME}="),
    "stdbuf": Wrapper(valued="-i -o -e --input --output --error"),
    "command": Wrapper("-p -v -V"),
    "builtin": Wrapper(),
    "exec": Wrapper("-c -l"),
}


class Start(NamedTuple):
    """A program or builtin that may start, a script that a shell may read, or a shell that reads unseen input."""

    args: Sequence[Arg]
    folder: str | None  # None when it is computed.
    search_path: str | None
    how: Literal["program", "script", "input"] = "program"


def split_options(wrapper: Wrapper, args: Sequence[Arg]) -> tuple[dict[str, str], int]:
    """A wrapper's options with their values, and where they end. One that is not known is under "?"."""
    alone, valued = wrapper.alone.split(), wrapper.valued.split()
    options: dict[str, str] = {}
    at = 0
    while at < len(args) and args[at].text.startswith("-"):
        word, at = args[at].text, at + 1
        if word == "--":
            break
        key, joiner, value = word.partition("=") if word.startswith("--") else (word[:2], word[2:], word[2:])
        while key in alone and value and key != "-i" and len(key) == 2 and len(options) < MAX_VALUES:
            options[key] = ""  # One of a cluster, such as -0rn1.
            key, joiner, value = f"-{value[0]}", value[1:MAX_PATH_CHARS], value[1:MAX_PATH_CHARS]
        if key in valued and not joiner:
            value, at = "".join(arg.text for arg in args[at : at + 1]), at + 1
        elif key not in valued and (key not in alone or (value and "--replace" not in alone)):
            return {"?": word}, at
        options[key] = value
    return options, at


def with_marker(arg: Arg, marker: str) -> Arg:
    """An argument in which find or xargs puts each name in place of a marker."""
    if marker not in arg.text:
        return arg
    kind = arg.kind if arg.is_computed else "listed"
    return Arg(arg.text.replace(marker, "${input}"), arg.text.partition(marker)[0] + "*", kind)


def program_name(spelled: str) -> str:
    return re.sub(r"(?i)\.exe$", "", os.path.basename(spelled))


class Trace(ShellFlow):
    """All that a command could do, gathered by `script` or `argv`."""

    def __init__(self, is_folder: Callable[[str], bool], unread_shells: Sequence[str] = ()) -> None:
        super().__init__()
        self.is_folder = is_folder
        self.unread_shells = unread_shells  # Those whose here-documents need no following.
        self.starts: list[Start] = []
        self.scripts: list[Script] = []  # The text itself, then those given to `sh -c` and the like.
        self.entered: list[tuple[Sequence[Arg], str | None]] = []  # The arguments of each cd, and where it leads.
        self.shell_options: set[str] = set()
        self.exported: set[str] = set()
        self.made: set[str] = set()

    def script(self, text: str, variables: Mapping[str, str], shell: str = "bash") -> None:
        known = self.first_known(variables)
        with self.subshell(known) as inner:
            self.follow(text, inner, shell)

    def argv(self, words: Sequence[str], variables: Mapping[str, str]) -> None:
        with self.subshell(self.first_known(variables)) as inner:
            self.run([fixed_arg(word) for word in words], inner)

    @staticmethod
    def first_known(variables: Mapping[str, str]) -> Known:
        given = {**variables, FOLDER_KEY: variables["PWD"], "IFS": USUAL_IFS}
        return {name: (fixed_arg(given[name]),) for name in INHERITED if name in given}

    def parse(self, text: str, shell: str = "bash") -> list[Step | Block]:
        self.spend(STEP_WORK + len(text))
        if shell != "bash" and (special := re.search(BASH_ONLY, text)):
            self.doubts.append(Doubt(special[0], f"It may mean something else to {shell}. Use bash.", slight=True))
        self.scripts.append(ShellScanner(text).scan())
        return self.scripts[-1].items

    def follow(self, text: str, known: Known, shell: str = "bash") -> None:
        self.walk(self.parse(text, shell), known)

    def start(self, args: Sequence[Arg], known: Known, how: Literal["program", "script", "input"] = "program") -> None:
        self.spend(len(args))
        self.starts.append(Start(args, only_text(known, FOLDER_KEY), only_text(known, "PATH"), how))

    def run(self, args: Sequence[Arg], known: Known, tested: bool = False, functions: bool = True) -> None:
        if not args:
            return
        first, rest = args[0], args[1:]
        name = program_name(first.text)
        if first.kind != "fixed" and not (first.kind == "glob" and "/" in first.text):
            advice = "Name the program to run in full, or set its variable to plain text earlier in this command."
            self.doubts.append(Doubt(first.text, advice))
            return
        if first.text in OPENING_WORDS + CLOSING_WORDS:
            self.doubts.append(Doubt(first.text, "Write a shell keyword plainly, at the start of a command."))
            return
        if functions and first.text in self.functions:
            self.call(first.text, known)
            if f"{first.text}()" in known:
                return
        self.start(args, known)
        with self.deeper():
            if name in WRAPPERS:
                self.unwrap(first.text, rest, known, tested)
            elif name in SHELLS:
                self.shell(args, known)
            elif name in FINDERS:
                self.finder(FINDERS[name], rest, known)
            elif first.text in ("cd", "pushd", "popd"):
                self.change_folder(first.text, rest, known, tested)
            else:
                self.builtin(first.text, rest, known)

    # Programs that run others

    def unwrap(self, spelled: str, args: Sequence[Arg], known: Known, tested: bool) -> None:
        name = program_name(spelled)
        options, end = split_options(WRAPPERS[name], args)
        if options.get("?") in ("--version", "--help") or (name == "command" and options.keys() & {"-v", "-V"}):
            return
        if "?" in options:
            self.doubts.append(Doubt(f"{name} {options['?']}", "With this option, what it runs cannot be told."))
            return
        operands = args[end : end + WRAPPERS[name].operands]
        rest = args[end + len(operands) :]
        settings = list(takewhile(lambda arg: re.match(WRAPPERS[name].setting, arg.text), rest))
        inner = list(rest[len(settings) :])
        # These could be more words than one, or an option, and so move the program's name.
        loose = [arg for arg in args[:end] if arg.kind in ("glob", "many")]
        loose += [arg for arg in operands if arg.kind != "fixed"] + [arg for arg in settings if arg.kind == "many"]
        self.doubts += [Doubt(arg.text, "Quote it, or write its value out.", slight=True) for arg in loose]
        if name == "xargs" and inner:
            inner = self.with_input(inner, options)
        if spelled in ("command", "builtin", "time") and not settings:
            self.run(inner, known, tested, functions=spelled == "time")
            return
        with self.subshell(known) as apart:
            if options.keys() & {"-C", "--chdir"}:
                self.write(apart, FOLDER_KEY)
            for setting in settings:
                self.assign_arg(apart, setting)
            self.run(inner, apart, functions=False)
        if spelled == "time":  # It may have been the keyword, before a builtin.
            self.forget(known)

    @staticmethod
    def with_input(args: list[Arg], options: Mapping[str, str]) -> list[Arg]:
        """The arguments as xargs makes them. Its input could name a program to a wrapper."""
        markers = [options[key] or "{}" for key in ("-I", "-i", "--replace") if key in options]
        if not markers:
            return [*args, Arg("(the input of xargs)", "*", "many")]
        return [with_marker(arg, markers[-1]) for arg in args]

    def finder(self, actions: Sequence[str], args: Sequence[Arg], known: Known) -> None:
        from fnmatch import fnmatchcase

        at = 0
        while at < len(args):
            arg, at = args[at], at + 1
            action, _, attached = arg.text.partition("=")
            if action in actions:
                end = at
                while (
                    end < len(args)
                    and args[end].text != ";"
                    and [a.text for a in args[end - 1 : end + 1]] != ["{}", "+"]
                ):
                    end += 1
                inner = [
                    with_marker(word, "{}") for word in [fixed_arg(attached)] * bool(attached) + list(args[at:end])
                ]
                with self.subshell(known) as apart:
                    if action.endswith("dir"):
                        self.write(apart, FOLDER_KEY)
                    self.run(inner + [Arg("{}", "*", "many")] * ("-x" in actions), apart, functions=False)
                at = end
            elif arg.kind != "fixed" and not (arg.kind == "one" and re.fullmatch(FIND_TESTS, args[at - 2].text)):
                if arg.kind == "many" or any(fnmatchcase(action, arg.pattern[:100]) for action in actions):
                    advice = 'It could be taken for an option. Quote it, or write ./* or "./$name".'
                    self.doubts.append(Doubt(arg.text, advice, slight=True))

    def shell(self, args: Sequence[Arg], known: Known) -> None:
        name, flags, at = program_name(args[0].text), "", 1
        while at < len(args) and args[at].kind == "fixed" and re.fullmatch(SHELL_OPTION, option := args[at].text):
            flags += option if re.match(r"-\w", option) else ""
            at += 1 + (0 if option.startswith("--") else len(re.findall("[oO]", option)))
            if option == "--":
                break
        self.shell_options.update(arg.text for arg in args[1:at])
        operand = args[at] if at < len(args) else None
        if [arg.text for arg in args[1:]] in (["--version"], ["--help"]) or (at == 2 and flags == "-n"):
            return
        if operand and operand.text.startswith(("-", "+")) or any(arg.kind != "fixed" for arg in args[1:at]):
            self.start(args, known, "input")
        elif operand and "c" in flags:
            self.child_shell(name, operand, known)
        elif operand and "s" not in flags:
            self.script_file(operand, known)
        elif self.input and self.input.kind == "fixed" and name not in self.unread_shells:
            self.child_shell(name, self.input, known)
        else:
            self.start(args, known, "input")

    def child_shell(self, name: str, text: Arg, known: Known) -> None:
        if text.kind != "fixed":
            advice = f"""Put the script in single quotes, and pass values after it: {name} -c 'ls "$1"' _ "$x"."""
            self.doubts.append(Doubt(text.text, advice, slight=text.kind in ("glob", "listed")))
            if not self.doubts[-1].slight:
                return
        passed = {key: values for key, values in known.items() if key in INHERITED or key in self.exported}
        with self.subshell({**passed, "IFS": (fixed_arg(USUAL_IFS),)}) as inner:
            self.follow(text.text, inner, name)

    def script_file(self, file: Arg, known: Known) -> None:
        if file.is_computed or re.match("/dev/(?!shm/)|/proc/", os.path.normpath(file.text)):
            self.doubts.append(Doubt(file.text, "Save the script in the workspace, and name that file."))
        else:
            self.start([file if os.path.isabs(file.text) else joined_args([fixed_arg("./"), file])], known, "script")

    # Builtins

    def change_folder(self, name: str, args: Sequence[Arg], known: Known, tested: bool) -> None:
        here = only_text(known, FOLDER_KEY)
        operands = [arg for arg in args if arg.text not in ("--", "-L", "-P")]
        target: str | None = operands[0].text if len(operands) == 1 and operands[0].kind == "fixed" else None
        if name == "popd" or not operands:
            target = only_text(known, {"cd": "HOME", "popd": PUSHED_KEY}.get(name, ""))
        elif target and target.startswith(("-", "+")):
            target = only_text(known, "OLDPWD") if target == "-" else None
        places = []
        if target is not None and (here or os.path.isabs(target)):
            places = [os.path.normpath(os.path.join(here or "", target))]
            self.spend(len(places[0]))
            if here and not (tested or places[0] in self.made or self.is_folder(places[0])):
                places.append(here)  # It may fail, and the next command run here.
        self.entered += [(args, place) for place in places[:1]] or [(args, None)]
        self.write(known, "OLDPWD", known.get(FOLDER_KEY, ()))
        if name != "cd":
            self.write(known, PUSHED_KEY, known.get(FOLDER_KEY, ()) if name == "pushd" else ())
        for key in FOLDER_KEY, "PWD":
            self.write(known, key, map(fixed_arg, places))

    def builtin(self, name: str, args: Sequence[Arg], known: Known) -> None:
        texts = [arg.text for arg in args]
        flags = "".join(text for text in texts if re.fullmatch(r"[-+]\w+", text))
        if set(RUNNING_OPTIONS.get(name, "")) & set(flags):
            self.doubts.append(Doubt(f"{name} {flags}", "With this option, what it runs cannot be told."))
        if name in (*READERS, *DECLARERS, "test", "[") or (name == "printf" and "v" in flags):
            for arg in args:
                if re.search(CODE_IN_SUBSCRIPT, arg.text) or (name in DECLARERS and "=(" in arg.text):
                    self.embedded(arg)
        if name in DECLARERS:
            self.declare(name, flags, args, known)
        elif name in READERS or (name, "v" in flags, "p" in flags) in (("printf", True, False), ("wait", False, True)):
            self.overwrite(args[:2] if name == "printf" else args, known, functions=name == "unset")
        elif name in ("eval", "trap", "alias"):
            self.evaluate(name, args[1:] if texts[:1] == ["--"] else args, known)
        elif name in (".", "source") and args:
            self.source(args[0], known)
        elif name == "shopt":
            self.shell_options.update(texts)
            if "lastpipe" in texts:
                self.freeze_all(known)
        elif name == "mkdir" and (here := only_text(known, FOLDER_KEY)):
            self.made.update(os.path.normpath(os.path.join(here, text)) for text in texts)

    def overwrite(self, args: Sequence[Arg], known: Known, functions: bool) -> None:
        if any(arg.kind != "fixed" for arg in args):
            self.forget(known)
        for arg in args:
            for name in re.findall(SHELL_NAME, arg.text[2:] if arg.text.startswith("-") else arg.text):
                self.write(known, name)
            if functions:
                self.write(known, f"{arg.text}()")

    def assign_arg(self, known: Known, arg: Arg) -> None:
        name, _, text = arg.text.partition("=")
        self.assign(known, name, Arg(text, arg.pattern.partition("=")[2], arg.kind))

    def declare(self, name: str, flags: str, args: Sequence[Arg], known: Known) -> None:
        operands = [arg for arg in args if not arg.text.startswith(("-", "+"))]
        if "f" in flags:
            self.exported.update(f"{arg.text}()" for arg in operands)
            return
        if "n" in flags and name != "export":  # A reference: assigning one variable now changes another.
            self.freeze_all(known)
        for arg in operands:
            variable = re.match(rf"({SHELL_NAME})(\+?=|\[|$)", arg.text)
            if not variable:
                self.forget(known)
                continue
            if set(flags) - set("-rxg") or (name == "local" and not self.calling):
                self.frozen.add(variable[1])
            if "=" in variable[2]:
                self.assign_arg(known, arg)
            elif name not in ("export", "readonly"):
                self.write(known, variable[1])
            if name == "readonly" or "r" in flags:
                self.frozen.add(variable[1])

    def evaluate(self, name: str, args: Sequence[Arg], known: Known) -> None:
        """The builtins that take commands as text."""
        code = args[:1] if name == "trap" else args
        self.names_by_variable = True
        if unknown := [arg for arg in code if arg.kind != "fixed"]:
            slight = name == "trap"  # As in: trap "kill $pid" EXIT
            advice = "Put it in single quotes." if slight else "Run the inner command first, then write its output out."
            self.doubts.append(Doubt(f"{name} {unknown[0].text}", advice, slight))
            if not slight:
                return
        texts = [arg.text for arg in code]
        if name == "eval":
            self.follow(" ".join(texts), known)
        elif name == "alias":
            for text in texts:
                self.postpone(f'{text.partition("=")[2] or ":"} "$@"', known)
            self.freeze_all(known)
        elif args[1:] and not texts[0].startswith("-"):
            self.postpone(texts[0], known)
            if not all(re.fullmatch("0|(?:SIG)?(?:EXIT|INT|TERM|HUP)", arg.text.upper()) for arg in args[1:]):
                if re.search(r"=|\b(?:read|eval|printf|for)\b", texts[0]) or self.functions:
                    self.freeze_all(known)  # It may run between any two steps.

    def postpone(self, text: str, known: Known) -> None:
        self.postponed.append((Block("apart", self.parse(text)), dict(known), len(self.writes)))

    def source(self, file: Arg, known: Known) -> None:
        self.script_file(file, known)
        here, path = only_text(known, FOLDER_KEY), only_text(known, "PATH")
        if os.path.basename(file.text) != "activate":
            self.forget(known)
        elif path is not None and (here or os.path.isabs(file.text)):  # A virtual environment puts its folder first.
            folder = os.path.dirname(os.path.normpath(os.path.join(here or "", file.text)))
            self.write(known, "PATH", [fixed_arg(folder + os.pathsep + path)])
            self.write(known, "VIRTUAL_ENV", [fixed_arg(os.path.dirname(folder))])


# === Strict subset ===
# Pure. Under `--deny '*'` the operator's list may be a real boundary. There a script may hold only what is certain
# beforehand, and it is rebuilt from the checked words: the original never runs.

# Variables that decide which program a name means, or that make a shell, the loader or git run something else.
STEERING_VARIABLES = (
    r"PATH|CDPATH|IFS|ENV|PS4|SHELLOPTS|BASHOPTS|BASH_.*|LD_.*|DYLD_.*"
    r"|GIT_(?!(?:AUTHOR|COMMITTER)_|SSL_CA|TERMINAL_PROMPT$).*"
)
HARMLESS_SETTING = r"GIT_(?:PAGER|(?:SEQUENCE_)?EDITOR)=(?:cat|true|:|)"
SUBSET_ADVICE = {
    "$": "Write the value out, or put the text in single quotes.",
    "`": "Run the inner command first and use its output, or put the text in single quotes.",
    "(": "Run the commands one after another, or quote the parenthesis.",
    "&": "Leave it out: exec_command keeps a long-lived program running and returns a sessionId.",
    "{": "Write each word out, or quote the braces.",
    "~": "Write the full path.",
    **dict.fromkeys("<>", "Use a file in the workspace, or a here-document such as <<'EOF'."),
}


def is_strict(policy: Policy) -> bool:
    return "*" in policy.deny and "*" not in policy.allow


def beyond_subset(token: str, advice: str = "") -> Error:
    return shell_refusal(token, advice or SUBSET_ADVICE.get(token[:1], "Quote it."))


def rebuilt_word(word: Word) -> str:
    """A word of the subset, in a spelling that every shell reads alike."""
    spelled, unquoted = [], []
    for piece in word.pieces:
        unquoted.append("_" if piece.quoted or piece.source else piece.text)
        if piece.source == "$?":
            spelled.append('"$?"' if piece.quoted else "$?")
        elif piece.source or "$" in unquoted[-1]:
            raise beyond_subset(piece.source or word.source, SUBSET_ADVICE.get((piece.source or "$")[0], ""))
        elif piece.quoted:
            spelled.append(shell_quote(piece.text))
        else:
            parts = re.findall(r"[*?\[\]]|[^*?\[\]]+", piece.text)
            spelled += [part if re.fullmatch(r"[*?\[\]]|[!^][\w.-]*", part) else shell_quote(part) for part in parts]
    if odd := re.search(r"^~|^\w+=(?:.*:)?~|^[{}]$|\{[^{}]*(?:,|\.\.)", "".join(unquoted)):
        raise beyond_subset(word.source, SUBSET_ADVICE["~" if "~" in odd[0] else "{"])
    return "'!'" if spelled == ["!"] else "".join(spelled)


def rebuilt_redirection(redirection: Redirection) -> str:
    descriptor, operator, target, body = redirection
    spelled = rebuilt_word(target)
    arg = fields_of(target.pieces, {})[0]
    if descriptor not in ("", "0", "1", "2") or arg.kind != "fixed":
        raise beyond_subset(descriptor + operator + target.source, SUBSET_ADVICE["<"])
    if operator in ("<<", "<<-"):
        if not re.fullmatch(r"[\w.-]+", arg.text):
            raise beyond_subset(arg.text, "Use a plain delimiter, such as <<'EOF'.")
        return f"{descriptor}<<'{arg.text}'"
    if operator in ("&>", "&>>"):  # Only bash knows these.
        return f"{operator[1:]} {spelled} 2>&1"
    if operator in ("<", ">", ">>") or (operator == ">&" and target.source in ("0", "1", "2")):
        return descriptor + operator + spelled
    raise beyond_subset(operator + target.source, SUBSET_ADVICE["<"])


def rebuilt_document(document: Document) -> str:
    opener = f"<<{document.delimiter}"
    if not document.closed:
        raise beyond_subset(opener, f"End it with a line that is just {document.delimiter}.")
    if not document.quoted and re.search(r"[$`\\]", document.body):
        raise beyond_subset(opener, f"Quote the delimiter: <<'{document.delimiter}'.")
    return f"{document.body}{document.delimiter}\n"


def rebuilt_script(script: Script) -> str:
    """The script from its checked words alone. Whatever is not known to be in the subset is refused."""
    parts = []
    for token in script.tokens:
        if isinstance(token, Word):
            parts.append(rebuilt_word(token) + " ")
        elif isinstance(token, Redirection):
            parts.append(rebuilt_redirection(token) + " ")
        elif isinstance(token, Document):
            parts.append(rebuilt_document(token))
        elif token in ("&&", "||", "|", ";", "\n"):
            parts.append(token if token == "\n" else token + " ")
        else:
            raise beyond_subset(token, SUBSET_ADVICE.get(token, "Use &&, || or ; in place of shell keywords."))
    if not script.items:
        raise beyond_subset("(nothing)", "A command is missing.")
    return "".join(parts)


def check_subset(trace: Trace) -> None:
    for script in trace.scripts:
        rebuilt_script(script)
    for name, value in trace.assigned:
        if re.fullmatch(STEERING_VARIABLES, name) and not re.fullmatch(HARMLESS_SETTING, f"{name}={value.text}"):
            raise beyond_subset(f"{name}=", "It changes which programs run. Name the program by its path instead.")
    for args, place in trace.entered:
        if len(args) != 1 or args[0].text.startswith("-") or not place:
            raise beyond_subset("cd", "Give it one folder of the workspace.")
    for first, *rest in (start.args for start in trace.starts):
        if first.kind != "fixed":
            raise beyond_subset(first.text, "Name the program to run in full, without patterns.")
        if first.text == "export" and not all(re.match(rf"{SHELL_NAME}\+?=", arg.text) for arg in rest):
            raise beyond_subset("export", "Write export NAME=value.")


# === Permissions ===
# Pure. Says what a command lacks, as data. By default the lists are a guard rail against slips: python and make are
# on them, and they run anything. The kernel and history are what protect. A name given to `--deny` always holds.

SHELL_BUILTINS = """
    . : alias bg break builtin caller cd command compgen continue deactivate declare dirs disown eval exec exit export
    fg getopts hash help history jobs kill let local logout mapfile popd pushd read readarray readonly return set shift
    shopt source suspend time times trap type typeset ulimit umask unalias unset wait
"""
DEFAULT_ALLOW = f"""
    {SHELL_BUILTINS} [ echo false printf pwd test true sh bash dash ./*

    awk base32 base64 basename bat bc cal cat cksum clear cmp column comm cp csplit cut date dc diff diff3 dirname
    dos2unix du egrep envsubst exa expand expr eza fd fdfind fgrep file find fmt fold gawk grep head hexdump iconv
    install join jq less ln ls md5sum mkdir mkfifo mktemp more mv nl numfmt od paste patch readlink realpath rev rg
    sdiff sed seq sha*sum shuf sleep sort split stat strings sync tac tail tee tomlq touch tput tr tree truncate tsort
    unexpand uniq unix2dos uuidgen wc xmllint xxd yes yq ag cloc tokei ctags openssl sqlite3
    bunzip2 bzcat bzip2 gunzip gzip tar unxz unzip unzstd xz xzcat zcat zgrep zip zipinfo zstd
    arch df free getconf groups hostname id locale lscpu lsof netstat nproc pgrep pidof printenv ps pstree ss stty
    sw_vers tty uname uptime whereis which whoami
    env nice nohup setsid stdbuf timeout xargs git git-lfs pre-commit activate nvm.sh conda.sh os-release

    python python2 python3 python3.* pypy pypy3 pip pip3 pip3.* pip-compile pip-sync pipenv pipx poetry pdm hatch uv uvx
    conda mamba micromamba pixi pyenv virtualenv pytest py.test nosetests tox nox coverage ruff mypy pyright pyre ty
    black isort flake8 pylint pyflakes pycodestyle pydocstyle autopep8 yapf bandit codespell cython maturin pydoc pydoc3
    sphinx-* mkdocs pdoc jupyter ipython flask django-admin uvicorn gunicorn hypercorn fastapi streamlit celery alembic

    node npm npx yarn pnpm corepack nvm bun bunx deno tsc tsx ts-node eslint prettier biome oxlint stylelint jest vitest
    mocha ava nyc c8 playwright cypress vite webpack rollup esbuild parcel babel next nuxt astro ng turbo nx lerna gulp
    nodemon http-server serve sass tailwindcss typedoc jsdoc prisma markdownlint

    cargo cargo-* rustc rustdoc rustfmt rustup clippy wasm-pack mdbook
    go gofmt gofumpt goimports golangci-lint gopls staticcheck gotestsum govulncheck dlv hugo
    cc c++ gcc gcc-* g++ g++-* clang clang++ clang-* cpp gfortran as ld ar ranlib nasm nm objcopy objdump readelf size
    strip ldd addr2line c++filt make gmake cmake ctest cpack ninja meson bazel bazelisk scons just task autoconf
    automake autoreconf libtool pkg-config bison flex m4 ccache cppcheck gcov gcovr lcov genhtml llvm-* doxygen
    gdb lldb valgrind strace ltrace perf hyperfine xvfb-run
    java javac javadoc javap jar jshell mvn gradle ant kotlin kotlinc ktlint scala scalac sbt groovy clojure lein
    dotnet msbuild ruby gem bundle bundler rake rspec rails rubocop jekyll php composer phpunit phpstan phpcs psalm
    perl prove swift swiftc swiftlint xcodebuild dart flutter zig nim elixir mix erl rebar3 ghc cabal stack ocaml dune
    lua luajit luarocks R Rscript julia shellcheck shfmt bats yamllint actionlint hadolint protoc buf
    pandoc asciidoctor dot latexmk pdflatex typst msgfmt
"""
DEFAULT_DENY = """
    rm rmdir dd mkfs fdisk parted shutdown reboot halt poweroff init systemctl service apt apt-get yum dnf pacman brew
    snap flatpak chown chmod chgrp passwd su sudo doas pkexec gksudo kdesu nc ncat netcat telnet ssh scp sftp rsync
    curl wget aria2c tcpdump wireshark tshark nmap masscan iptables ip6tables nft ufw firewall-cmd
"""
UNDOABLE = ("rm", "rmdir", "chmod")
FETCHERS = ("curl", "wget")
SYSTEM_CHANGERS = r"su|sudo|doas|pkexec|apt|apt-get|yum|dnf|pacman|brew|snap|flatpak"
NETWORK_CLIENTS = r"curl|wget|aria2c|ssh|scp|sftp|telnet|nc|ncat|netcat"
# Programs that start one of their arguments in ways that are not followed. `--deny` is held against those arguments.
CARRIERS = """
    sudo doas su busybox toybox coreutils watch flock ionice taskset chrt chroot unshare nsenter setpriv script parallel
    gdb lldb valgrind strace ltrace perf hyperfine xvfb-run ccache
"""
RUNNERS = r"(?:uv|poetry|pipenv|pdm|hatch|conda|mamba|micromamba|pixi) run|(?:bundle|npm|pnpm|yarn|pyenv) exec|npx"
DEVICES = r"/dev/(?:null|zero|full|u?random|tty|std(?:in|out|err)|fd/[0-9]+)"
GIT_FOLDER = r"(?i)(?:^|/)\.git(?:/|$)"
FILE_MODE = r"[0-7]+|(?:[ugoa]*(?:[-+=][rwxXstugo]*)+,?)+"


class Lack(NamedTuple):
    """One reason why a command may not run."""

    code: str
    message: str
    grant: str = ""  # The program or the host that the user could grant to remove it.


class Verdict(NamedTuple):
    lacks: list[Lack]
    script: str = ""  # What a shell is to run.
    argv: Sequence[str] = ()  # In its place, when no shell is needed.


class Ground(Protocol):
    """What the rules need to know of the place where a command would run. Paths are absolute."""

    root: str
    variables: Mapping[str, str]  # The command's environment.
    confined: bool
    fenced: bool  # Whether the kernel keeps it from changing the system.
    private_network: bool  # Whether it has a loopback of its own, and no other network but the proxy.

    def resolve(self, path: str) -> str: ...
    def is_folder(self, path: str) -> bool: ...
    def is_file(self, path: str) -> bool: ...
    def matches(self, pattern: str, options: set[str]) -> list[str]: ...
    def is_scratch(self, path: str) -> bool: ...
    def is_own(self, path: str) -> bool: ...  # In the workspace, or among what commands made in the scratch space.
    def check_path(self, path: str, writes: bool) -> None: ...
    def history_gap(self) -> str: ...  # Why what commands do cannot be undone, if it cannot.
    def unsaved(self, paths: Sequence[str]) -> list[str]: ...  # What at or below them would be lost for good.


def plain_argv(script: Script) -> list[str]:
    """The arguments of a script that is one program with literal words, and so needs no shell."""
    words = [token for token in script.tokens if isinstance(token, Word)]
    if not words or len(words) < len(script.tokens) or is_assignment(words[0]):
        return []
    for piece in chain.from_iterable(word.pieces for word in words):
        if piece.source or not (piece.quoted or re.fullmatch(r"[^*?[{~]*", piece.text)):
            return []
    argv = ["".join(piece.text for piece in word.pieces) for word in words]
    return [] if argv[0] in SHELL_BUILTINS.split() or "/" in argv[0] else argv


def listed(patterns: Sequence[str], *names: str) -> bool:
    from fnmatch import fnmatchcase

    if any(name in patterns for name in names):
        return True
    globs = [pattern for pattern in patterns if "*" in pattern and pattern != "./*"]
    return any(fnmatchcase(name, glob) for name in names for glob in globs)


def path_operands(args: Sequence[Arg]) -> list[Arg]:
    """What rm, rmdir or chmod would act on."""
    texts = [arg.text for arg in args]
    end = texts.index("--") if "--" in texts else len(args)
    operands = [arg for arg in args[1:end] if not arg.text.startswith("-")] + list(args[end + 1 :])
    has_mode = program_name(texts[0]) == "chmod" and operands and re.fullmatch(FILE_MODE, operands[0].text[:40])
    return operands[1:] if has_mode else operands


class Permissions:
    """Judges one command. It gathers everything that is lacking, so that one refusal or one question tells it all."""

    def __init__(self, policy: Policy, ground: Ground, granted: Iterable[str] = (), masix: bool = False) -> None:
        self.policy = policy
        self.ground = ground
        self.granted = set(granted)
        self.denied = [name for name in policy.deny if name != "*"]
        self.anything = "*" in policy.allow
        self.strict = is_strict(policy)
        self.as_listed = masix or self.strict  # The default deny list has no exceptions.
        self.defaults = [] if "*" in policy.deny else DEFAULT_ALLOW.split()
        self.trace = Trace(ground.is_folder, [] if self.denied else [s for s in SHELLS if self.admits(s)])
        self.lacks: dict[Lack, None] = {}
        self.removed: list[str] = []
        self.identities: dict[tuple[str, str | None, str | None], tuple[str, str]] = {}

    def lack(self, code: str, message: str, grant: str = "") -> None:
        grant = "" if "*" in self.policy.deny else grant
        self.lacks[Lack(code, f"Policy violation: {message}", grant)] = None

    @contextmanager
    def noting(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            if error.code == "cancelled":
                raise
            self.lacks[Lack(error.code, error.message)] = None

    def admits(self, *names: str) -> bool:
        """Whether the operator or the user let it in by name."""
        return listed(self.policy.allow, *names) or bool(self.granted.intersection(names))

    def check_argv(self, argv: Sequence[str]) -> Verdict:
        if self.denied or not self.anything:
            with self.noting():
                self.trace.argv(argv, self.ground.variables)
            self.judge()
        return Verdict(list(self.lacks), argv=argv)

    def check_script(self, text: str, shell: str = "bash") -> Verdict:
        if self.anything and not self.denied:
            return Verdict([], text)
        with self.noting():
            self.trace.script(text, self.ground.variables, "bash" if self.strict else shell)
        self.judge()
        if self.lacks or self.anything:
            return Verdict(list(self.lacks), text)
        script = self.trace.scripts[0]
        return Verdict([], rebuilt_script(script) if self.strict else text, plain_argv(script))

    def judge(self) -> None:
        if self.strict:
            with self.noting():
                check_subset(self.trace)
            if self.lacks:
                return
        for start in self.trace.starts:
            with self.noting():
                self.check_start(start)
        if self.removed:
            with self.noting():
                self.check_losses()
        for doubt in self.trace.doubts:
            if self.strict or self.denied or not doubt.slight:
                self.lacks[Lack("shell_syntax", shell_refusal(doubt.token, doubt.advice).message)] = None
        if self.denied and self.trace.names_by_variable and not self.lacks:
            # An error can make bash skip an assignment, so no variable is trusted to have lost a denied name.
            self.check_denied(value.text.partition(" ")[0] for _, value in self.trace.assigned)
        if self.anything:
            return
        for opening in dict.fromkeys(self.trace.openings):
            with self.noting():
                self.check_opening(opening)
        for _, place in self.trace.entered:
            if place and (self.strict or not self.ground.confined):
                with self.noting():
                    self.check_place(place, writes=False)

    # Programs

    def identify(self, start: Start) -> tuple[str, str]:
        """What a program counts as: "./*", a bare name or a path. And the file behind any links, if there is one."""
        key = (start.args[0].text, start.folder, start.search_path)
        if key not in self.identities:
            find = self.identify_path if os.path.dirname(key[0]) else self.identify_name
            self.identities[key] = find(*key)
        return self.identities[key]

    def on_path(self, name: str, folder: str | None, search_path: str | None) -> tuple[list[str], str]:
        """The folders that are searched for a name, and the file that is found."""
        entries = (search_path or "").split(os.pathsep)[:MAX_VALUES] if search_path else []
        folders = [os.path.join(folder or self.ground.root, entry) for entry in entries]
        paths = (os.path.join(folder, name) for folder in folders)
        return folders, next(filter(self.ground.is_file, paths), "")

    def identify_name(self, name: str, folder: str | None, search_path: str | None) -> tuple[str, str]:
        folders, found = self.on_path(name, folder, search_path)
        if found:
            is_own = self.ground.is_own(self.ground.resolve(os.path.dirname(found)))
        else:  # An earlier step may install it.
            is_own = any(self.ground.is_own(self.ground.resolve(folder)) for folder in folders)
        return "./*" if is_own and not self.as_listed else program_name(name), found and self.ground.resolve(found)

    def identify_path(self, spelled: str, folder: str | None, _: str | None) -> tuple[str, str]:
        if folder is None and not os.path.isabs(spelled):
            return spelled if self.strict else "./*", ""
        path = os.path.normpath(os.path.join(folder or "", spelled))
        parent, name = os.path.split(path)
        parent = self.ground.resolve(parent)
        real = self.ground.resolve(path) if self.ground.is_file(path) else ""
        if within(parent, self.ground.root) or (not self.strict and self.ground.is_own(os.path.join(parent, name))):
            return "./*", real
        if self.strict:  # Only the very file that PATH leads to.
            usual = self.on_path(name, None, self.ground.variables.get("PATH"))[1]
            return name if usual and self.ground.resolve(usual) == real else path, real
        return program_name(name) if real else path, real

    def check_denied(self, names: Iterable[str]) -> None:
        for name in names:
            if listed(self.denied, name, program_name(name)):
                self.lack("denied", f"Command '{name}' is in denylist")

    def check_start(self, start: Start) -> None:
        first = start.args[0]
        if start.how == "input":
            self.check_input(program_name(first.text))
            return
        if first.kind == "glob":  # As in: for test in tests/*.sh; do bash $test; done
            if self.denied and start.how == "program":
                raise shell_refusal(first.text, "Name the program to run in full, without patterns.")
            for path in self.paths(first, start.folder)[:MAX_VALUES]:
                self.check_program(start._replace(args=[fixed_arg(path), *start.args[1:]]))
        if self.denied:
            self.check_denied(carried_names(start.args))
        if self.denied or first.text not in self.defaults:  # Most commands need no look at the disk.
            self.check_program(start)

    def check_program(self, start: Start) -> None:
        spelled = start.args[0].text
        known, real = self.identify(start)
        name, linked = program_name(spelled), program_name(real)
        if listed(self.denied, *filter(None, (name, known, spelled, real, linked))):
            self.lack("denied", f"Command '{spelled}' is in denylist")
            return
        if listed(self.policy.allow, known, spelled):
            return
        # The project's own `./service` is not the system's, but a link to the system's is.
        is_projects = known == "./*" and not self.as_listed and bool(real or os.path.dirname(spelled))
        if is_projects and real and not self.ground.is_own(real):
            name, is_projects = linked, linked not in DEFAULT_DENY.split()
        is_reader = spelled in (".", "source") and len(start.args) > 1  # The file that it reads is judged.
        if name in DEFAULT_DENY.split() and not is_projects:
            self.check_guarded(name, start)
        elif not (is_reader or listed(self.defaults, known) or known in self.granted):
            advice = other_way(start, installed=bool(real)) + operator_advice(known)
            if " " in spelled and not real:
                advice = "Give the program alone, and its arguments apart from it."
            self.lack("not_allowed", f"Command '{spelled}' not in allowlist. {advice}", known)

    def check_input(self, shell: str) -> None:
        """A shell that would read its commands from a pipe or a terminal."""
        if self.denied or not self.admits(shell):
            advice = f"What this shell would run cannot be checked. Use {shell} -c '...'"
            advice += "." if self.denied else f", or ask for --allow {shell}."
            self.lack("shell_syntax", f"{shell!r} is not accepted here. {advice}", "" if self.denied else shell)

    def check_guarded(self, name: str, start: Start) -> None:
        """A program of the default deny list, which runs where it can do no lasting harm."""
        why, is_harmless = "", False
        if name in UNDOABLE and not self.as_listed:
            why = history_is_off(self.ground.history_gap()) or self.check_operands(name, start)
            is_harmless = not why
        elif name in FETCHERS and not self.as_listed:
            is_harmless = self.ground.private_network
        if not (is_harmless or self.admits(name)):
            advice = f"{why} {self.guarded_advice(name, start)}".strip()
            self.lack("denied", f"Command '{start.args[0].text}' is in denylist. {advice}", name)
        if name == "rm" and not self.strict:
            self.check_removal(start, relies_on_history=is_harmless)

    def guarded_advice(self, name: str, start: Start) -> str:
        if re.fullmatch(SYSTEM_CHANGERS, name) and self.ground.fenced:
            return "The sandbox lets no command change the system. Do without it, or ask the user to run it."
        if name in UNDOABLE and not self.policy.permits("workspace_write"):
            return "Nothing in the workspace can be changed."
        advice = operator_advice(name)
        if re.fullmatch(NETWORK_CLIENTS, name) and self.ground.confined and not self.policy.network:
            return f"{advice} Other machines also take --network."
        operands = path_operands(start.args)
        if name == "rm" and operands and not any(arg.is_computed for arg in operands):
            paths = [path for arg in operands for path in self.paths(arg, start.folder)]
            if paths and all(self.ground.is_file(path) and self.is_editable(path) for path in paths):
                return f"Delete files with a patch. {advice}"
        if name == "chmod" and any(re.fullmatch(r"[ua]?\+x|7[05][05]", arg.text) for arg in start.args):
            return f"A script needs no mode to run as: bash FILE. {advice}"
        return advice

    # Paths

    def paths(self, arg: Arg, folder: str | None) -> list[str]:
        """The paths that an argument names, with its glob expanded. There are none if that cannot be told."""
        if arg.is_computed or (folder is None and not os.path.isabs(arg.text)):
            return []
        literal = os.path.join(folder or "", arg.text)
        if arg.kind == "fixed":
            return [literal]
        pattern = os.path.join(fixed_arg(folder or "").pattern, arg.pattern)
        return [*self.ground.matches(pattern, self.trace.shell_options), literal]

    def entry(self, path: str) -> str:
        """Where a path leads, short of a link at its end, which rm removes and does not follow."""
        folder, name = os.path.split(path)
        return self.ground.resolve(path) if name in ("", ".", "..") else os.path.join(self.ground.resolve(folder), name)

    def is_editable(self, path: str) -> bool:
        with suppress(Error):
            self.ground.check_path(path, True)
            return within(self.ground.resolve(path), self.ground.root)
        return False

    def check_place(self, path: str, writes: bool) -> None:
        if self.strict or not self.ground.is_scratch(self.ground.resolve(path)):
            self.ground.check_path(path, writes)

    def check_opening(self, opening: Opening) -> None:
        target, folder, writes = opening
        if re.fullmatch(DEVICES, target.text):
            return
        is_socket = bool(re.match("/dev/(?:tcp|udp)/", target.text))
        if is_socket and self.ground.private_network and not self.strict:
            return
        paths = self.paths(target, folder)
        if not paths and (self.strict or (not self.ground.confined and (writes or is_socket))):
            advice = 'With no sandbox here, write the path out, or build it from "$TMPDIR", "$PWD" and plain text.'
            raise shell_refusal(target.text, advice if folder or target.is_computed else "Give cd a literal folder.")
        for path in paths:
            if writes or is_socket or self.strict or within_any(self.ground.resolve(path), self.policy.hidden):
                self.check_place(path, writes)

    def check_operands(self, name: str, start: Start) -> str:
        """Why rm, rmdir or chmod could reach what history does not cover, if it could."""
        for arg in path_operands(start.args):
            paths = self.paths(arg, start.folder)
            if not paths and not self.ground.confined:
                return f"With no sandbox here, it takes only literal paths and globs, not {shorten(arg.text, 60)!r}."
            for path in map(self.ground.resolve if name == "chmod" else self.entry, paths):
                if not (within(path, self.ground.root) or self.ground.is_scratch(path)):
                    return f"{shorten(path)} is outside the workspace, where nothing can be undone."
        return ""

    def check_removal(self, start: Start, relies_on_history: bool) -> None:
        """What rm may not name, even if the user granted it."""
        recursive = any(arg.is_computed or re.match("-[a-zA-Z]*[rR]|--r", arg.text) for arg in start.args[1:])
        for arg in path_operands(start.args):
            paths = [self.entry(path) for path in self.paths(arg, start.folder)]
            if why := self.never_removed(arg, paths):
                self.lack("denied", f"rm may not remove {shorten(arg.text, 80)!r}: {why}")
            elif relies_on_history:
                inside = (path for path in paths if within(path, self.ground.root))
                self.removed += [path for path in inside if recursive or not self.ground.is_folder(path)]

    def never_removed(self, arg: Arg, paths: list[str]) -> str:
        root = self.ground.root
        if any(within(root, path) for path in paths):
            return "that is the workspace itself, or holds it. Name what is to go inside it."
        names = [path[len(root) :] for path in paths if within(path, root)] if paths else [arg.text]
        if any(re.search(GIT_FOLDER, name) for name in names):
            return "history does not save .git. Use a git command, or ask the user."
        return ""

    def check_losses(self) -> None:
        """History is asked once, for all that would be removed, since it has to look at the tree."""
        try:
            lost = self.ground.unsaved(self.removed)
        except Error as error:
            if error.code != "history_off":
                raise
            if not self.admits("rm"):
                self.lack(
                    "denied",
                    f"Command 'rm' is in denylist. {history_is_off(error.message)} {operator_advice('rm')}",
                    "rm",
                )
            return
        if lost:
            names = ", ".join(lost[:3]) + (f" and {len(lost) - 3} more" if lost[3:] else "")
            advice = "so that could not be undone. Leave it out, or ask the user to remove it."
            self.lack("denied", f"rm may not remove {names}: history has not saved it, {advice}")


def history_is_off(cause: str) -> str:
    return cause and f"It runs only while history is on, but {cause}."


def host_lacks(hosts: Sequence[str], can_open: bool) -> list[Lack]:
    """What a command lacks for hosts that nobody has allowed yet."""
    if hosts and not can_open:
        advice = "Single hosts take the sandbox level namespace. The operator can allow all with --network."
        return [Lack("host", f"Policy violation: {hosts[0]} cannot be reached. {advice}")]
    advice = "is not allowed. The operator can admit it with --allow-host"
    return [Lack("host", f"Policy violation: Host {host} {advice} {host}.", host) for host in hosts]


def carried_names(args: Sequence[Arg]) -> list[str]:
    """The arguments that a program such as `sudo` or `uv run` may start."""
    texts = [program_name(args[0].text), *(arg.text for arg in args[1:] if not arg.text.startswith("-"))]
    if texts[0] in CARRIERS.split():
        return [text.partition(" ")[0] for text in texts[1:]]
    return [texts[at] for at in (1, 2) if texts[at:] and re.fullmatch(RUNNERS, " ".join(texts[:at]))]


def operator_advice(name: str) -> str:
    return f"The operator can admit it with --allow {shell_quote(name)}."


def other_way(start: Start, installed: bool) -> str:
    name = program_name(start.args[0].text)
    if name in ("pkill", "killall"):
        return "End a running command with write_stdin and kill. "
    if name in ("vi", "vim", "nano", "emacs"):
        return "Change files with the edit tools. "
    return "" if installed or start.search_path is None else "No such program was found. "


# === Asking ===
# With --ask, the user can grant what a command lacks. Only a person's "once" or "session" grants anything, and no
# grant outlives the process.

ASK_SECS = 600
ANSWERS = ("once", "session", "no")
Ask = Callable[[str, Cancel], object]  # Shows a question, and gives the answer. It may raise only when cancelled.


class Grants(NamedTuple):
    programs: set[str]
    hosts: set[str]

    def add(self, lacks: Iterable[Lack]) -> None:
        for lack in lacks:
            (self.hosts if lack.code == "host" else self.programs).add(lack.grant)

    def copy(self) -> Grants:
        return Grants(self.programs.copy(), self.hosts.copy())


class User(NamedTuple):
    """The person behind a call: how to reach them, if they can be reached, and what they have granted for good."""

    ask: Ask | None
    grants: Grants


def new_user(ask: Ask | None = None) -> User:
    return User(ask, Grants(set(), set()))


def spelled_out(text: str) -> str:
    """Text with nothing left out and nothing invisible: what a person approves must be what runs."""
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)


def permission_question(command: str, folder: str, lacks: Sequence[Lack]) -> str:
    """Each line of the command is set in, so that none can pass for a line of ours."""
    shown = "    " + spelled_out(command).replace("\n", "\n    ")
    needs = dict.fromkeys(f"the {'host' if lack.code == 'host' else 'program'} {lack.grant!a}" for lack in lacks)
    return (
        f"Run this command in {folder!r}?\n\n{shown}\n\nIt needs what is not allowed yet: {', '.join(needs)}.\n"
        "Allow that once, for this session, or not?"
    )


def lacks_error(lacks: Sequence[Lack], preface: str = "") -> Error:
    return Error(lacks[0].code, preface + "\n".join(lack.message for lack in lacks))


def obtain_grants(user: User, lacks: Sequence[Lack], question: str, cancel: Cancel) -> Grants:
    """The user's grants with all that is lacking, or else the refusal. Nobody is asked where a yes would not do."""
    if not user.ask or not all(lack.grant for lack in lacks):
        raise lacks_error(lacks)
    answer = user.ask(question, cancel)
    cancel.check()
    if answer not in ("once", "session"):
        raise lacks_error(lacks, "The user was asked, and did not allow this command. Do not try it another way.\n")
    if answer == "session":
        user.grants.add(lacks)
    grants = user.grants.copy()
    grants.add(lacks)
    return grants


# === Confinement ===
# What the kernel is told, in the launcher and its children: namespaces, mounts, Landlock and seccomp. These functions
# travel there as code objects (see `shipped`). So they use only each other, LAUNCHER_CONSTANTS, os, sys, marshal and
# suppress, and have no default arguments.

# Per machine: seccomp's architecture, and the number of socket().
SECCOMP_TABLES = {"x86_64": (0xC000003E, 41), "aarch64": (0xC00000B7, 198)}
# Landlock's file rights by the ABI that brought them, less EXECUTE and READ_DIR, which stay unrestricted.
LANDLOCK_RIGHTS = {1: 0x1FF6, 2: 1 << 13, 3: 1 << 14, 5: 1 << 15, 9: 1 << 16}


def libc_call(libc: Any, name: str, *args: int | bytes | None) -> int:
    import ctypes

    result = int(getattr(libc, name)(*[ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args]))
    if result < 0:
        what = f"system call {args[0]!r}" if name == "syscall" else name
        raise OSError(ctypes.get_errno(), f"{what}: {os.strerror(ctypes.get_errno())}")
    return result


def enter_shared_namespaces(libc: Any, network: bool) -> None:
    """Done once, in the launcher: its commands share one loopback, so a dev server is there for the next command."""
    import _socket
    import struct

    user, group = os.geteuid(), os.getegid()
    kinds = 0x20000 | (0x10000000 if user else 0) | (0 if network else 0x40000000)  # NEWNS, NEWUSER, NEWNET
    libc_call(libc, "unshare", kinds)
    if user:
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, content in maps.items():
            with open(f"/proc/self/{name}", "wb", buffering=0) as file:
                file.write(content.encode())
    libc_call(libc, "mount", None, b"/", None, 0x84000, None)  # REC, SLAVE: the host's mounts come in, ours stay here.
    if not network:
        handle = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
        libc_call(libc, "ioctl", handle.fileno(), 0x8914, struct.pack("16sH22x", b"lo", 0x41))  # SIOCSIFFLAGS: up
        handle.close()


def mount_overlay(libc: Any, folder: bytes, store: bytes) -> int:
    """Mount a copy-on-write view of a folder at `store/view`, and open it. What changes goes to `store/upper`."""
    work = b"work-%d" % os.getpid()  # That of a volatile mount serves only once, and a launcher may be the second.
    for name in b"upper", b"view", work:
        os.makedirs(os.path.join(store, name), exist_ok=True)
    lower = os.open(folder, os.O_PATH)
    try:
        os.chdir(store)  # Options are split at commas and colons, so no path of the user's may be among them.
        os.chmod("upper", os.fstat(lower).st_mode & 0o7777 | 0o700)
        # Without `volatile`, the unmounting syncs the whole disk, for files that are about to be deleted.
        options = b"lowerdir=/proc/self/fd/%d,upperdir=upper,workdir=%s,userxattr,index=off,volatile" % (lower, work)
        libc_call(libc, "mount", b"overlay", b"view", b"overlay", 6, options)  # NOSUID, NODEV
        if not os.access("view", os.W_OK):
            raise OSError("the file system of TMPDIR cannot hold an overlay's changes")
        return os.open("view", os.O_PATH)
    finally:
        os.close(lower)
        os.chdir("/")


def is_under(path: bytes, folders: Iterable[bytes]) -> bool:
    return any((path + b"/").startswith(folder.rstrip(b"/") + b"/") for folder in folders)


def mount_points() -> dict[bytes, bool]:
    """Where something is mounted, and whether it is writable."""
    with open("/proc/self/mountinfo", "rb") as file:
        rows = [line.split(None, 6) for line in file]
    return {row[4].decode("unicode_escape").encode("latin-1"): row[5].startswith(b"rw") for row in rows}


def bind_mount(libc: Any, source: bytes, target: bytes) -> None:
    libc_call(libc, "mount", source, target, None, 0x5000, None)  # BIND, REC


def set_read_only(libc: Any, path: bytes, on: bool) -> None:
    """Setting it takes in the mounts below, and clearing it does not."""
    import struct

    flags = 0x8000 if on else 0  # AT_RECURSIVE
    libc_call(libc, "syscall", 442, -100, path, flags, struct.pack("4Q", on, not on, 0, 0), 32)  # mount_setattr


def mount_layers(libc: Any, layers: dict[bytes, bytes], real: list[bytes]) -> None:
    """Cover folders with their copy-on-write views, and bring back what has to stay real inside them."""
    for view in layers.values():
        # An overlay remembers every name that it has looked up, and would miss what the user has installed since.
        libc_call(libc, "mount", None, view, None, 0x26, None)  # REMOUNT, NOSUID, NODEV
    sources = {path: os.open(layers.get(path, path), os.O_PATH) for path in (*layers, *real)}
    for path in sorted(sources):
        if not os.path.exists(path):  # It came into being after a command had removed the folder above it.
            os.makedirs(path)
        if os.path.realpath(path) != path:
            raise OSError(0, f"a command has put a link in the place of {os.fsdecode(path)}")
        bind_mount(libc, b"/proc/self/fd/%d" % sources[path], path)
        os.close(sources[path])


def mount_devices(libc: Any, request: Json, stdin: int) -> None:
    """Shared memory and terminals of the command's own."""
    needed = [*request["writable"], request["cwd"]]
    if os.path.isdir("/dev/shm") and not any(is_under(path, [b"/dev/shm"]) for path in needed):
        libc_call(libc, "mount", b"tmpfs", b"/dev/shm", b"tmpfs", 6, None)  # NOSUID, NODEV
    with suppress(OSError):  # The private devpts covers our own terminal's name; ttyname() finds it here.
        bind_mount(libc, os.fsencode(os.ttyname(stdin)), b"/dev/console")
    libc_call(libc, "mount", b"devpts", b"/dev/pts", b"devpts", 0, b"newinstance,ptmxmode=0666")
    bind_mount(libc, b"/dev/pts/ptmx", b"/dev/ptmx")


def guard_paths(libc: Any, request: Json, guarded: Container[bytes]) -> None:
    """Make the protected paths read-only and cover the hidden ones, except those that are `guarded` already."""
    for path in request["protected"]:
        if path not in guarded and os.path.exists(path):
            bind_mount(libc, path, path)
            set_read_only(libc, path, True)
    for path in map(os.path.realpath, filter(os.path.exists, request["hidden"])):
        if path in guarded or path == b"/proc":  # A link may lead there, and the keeper cannot do without it.
            continue
        if os.path.isdir(path):
            libc_call(libc, "mount", b"tmpfs", path, b"tmpfs", 1, None)  # RDONLY
        else:
            bind_mount(libc, b"/dev/null", path)


def mount_view(libc: Any, request: Json, stdin: int) -> None:
    """A view of the file system that is read-only but for the writable roots and layers, and lacks the hidden paths."""
    libc_call(libc, "unshare", 0x20000)  # NEWNS
    libc_call(libc, "mount", None, b"/", None, 0x44000, None)  # REC, PRIVATE
    roots, layers = request["writable"], request["layers"]
    if b"/" not in roots:
        mount_layers(libc, layers, request["real"])
        for path in sorted({*roots, *request["pinned"]}.difference(request["real"])):
            bind_mount(libc, path, path)
        points = mount_points()
        set_read_only(libc, b"/", True)
        for point, was_writable in points.items():
            if was_writable and (point in layers or is_under(point, roots)) and os.path.exists(point):
                set_read_only(libc, point, False)
        mount_devices(libc, request, stdin)
    guard_paths(libc, request, ())


def readable_around(hidden: list[bytes]) -> Iterator[bytes]:
    """Landlock can only grant, so hiding a path means granting each sibling of it and of its ancestors."""
    ancestors = {b"/"}
    for path in hidden:
        while (path := os.path.dirname(path)) not in ancestors:
            ancestors.add(path)
    for folder in ancestors:
        if not is_under(folder, hidden):
            with suppress(OSError), os.scandir(folder) as entries:
                others = (entry for entry in entries if entry.path not in ancestors and entry.path not in hidden)
                yield from (entry.path for entry in others if not entry.is_symlink())


def restrict_files(libc: Any, abi: int, request: Json) -> None:
    import struct

    read, on_files, make_devices = 1 << 2, 0x1C006, 1 << 6 | 1 << 11
    unreadable = request["unreadable"]
    handled = sum(rights for since, rights in LANDLOCK_RIGHTS.items() if since <= abi) & ~(0 if unreadable else read)
    scoped = 3 if abi >= 6 else 0  # Signals and abstract sockets stay inside the sandbox.
    ruleset = libc_call(libc, "syscall", 444, struct.pack("3Q", handled, 0, scoped), 24, 0)

    def grant(descriptor: int, rights: int) -> None:
        if rights & ~on_files and os.fstat(descriptor).st_mode & 0o170000 != 0o040000:
            rights &= on_files
        libc_call(libc, "syscall", 445, ruleset, 1, struct.pack("=Qi", rights & handled, descriptor), 0)

    devices = [b"/dev/" + name for name in b"null zero full tty ptmx pts shm".split()]
    writable = (*request["writable"], *request["layers"], *devices)
    rules = [(path, ~make_devices & ~(read if path == b"/" else 0)) for path in writable]
    if unreadable:
        rules += [(path, read) for path in readable_around(unreadable)]
    for path, rights in rules:
        try:
            descriptor = os.open(path, os.O_PATH | (os.O_NOFOLLOW if rights == read else 0))
        except OSError:
            continue  # What cannot be opened is not granted.
        grant(descriptor, rights)
        os.close(descriptor)
    for descriptor in filter(os.isatty, range(3)):
        grant(descriptor, on_files)
    libc_call(libc, "prctl", 38, 1, 0, 0, 0)  # NO_NEW_PRIVS
    libc_call(libc, "syscall", 446, ruleset, 0)
    # With its capabilities, root could read other processes and undo the mounts. It keeps those for others' files.
    kept = 0 if os.geteuid() else 0x1B
    with open("/proc/self/status", "rb") as file:
        kept &= int(file.read().partition(b"CapPrm:")[2].split()[0], 16)
    libc_call(libc, "capset", struct.pack("Ii", 0x20080522, 0), struct.pack("6I", kept, kept, 0, 0, 0, 0))


def restrict_sockets(libc: Any, families: list[int]) -> None:
    """A seccomp filter: socket() works for these families only, and io_uring, which can open others, not at all."""
    import ctypes
    import struct

    architecture, socket_call = SECCOMP_TABLES[os.uname().machine]
    load, equal, at_least, answer, size = 0x20, 0x15, 0x35, 0x06, len(families)
    program = [(load, 0, 0, 4), (equal, 1, 0, architecture), (answer, 0, 0, 0x80000000), (load, 0, 0, 0)]
    program += [(at_least, size + 5, 0, 0x40000000)]  # The x32 numbers.
    program += [(equal, size + 4 - index, 0, 425 + index) for index in range(3)]
    program += [(equal, 0, size + 2, socket_call), (load, 0, 0, 16)]
    program += [(equal, size - index, 0, family) for index, family in enumerate(families)]
    program += [(answer, 0, 0, 0x00050001), (answer, 0, 0, 0x7FFF0000)]  # EPERM; allow.
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    libc_call(libc, "prctl", 22, 2, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0)


# === Launcher ===
# What runs in other processes. The server has threads, so it never forks and never confines itself. It starts one
# small launcher, which forks a keeper per command, which forks the command. Only the command is confined. The keeper
# outlives it, adopts its orphans, and ends them all when the command exits or the server hangs up, or dies. If a keeper
# is killed, the launcher does that in its place. These functions travel as those above do.

LAUNCHER_CONSTANTS = {"SECCOMP_TABLES": SECCOMP_TABLES, "LANDLOCK_RIGHTS": LANDLOCK_RIGHTS}


def become_command(libc: Any, abi: int, request: Json, streams: Sequence[int]) -> None:
    import signal

    os.setsid()
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
    if request["terminal"]:
        import fcntl
        import termios

        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    for name in "SIGPIPE", "SIGXFSZ", "SIGQUIT":  # Python or a shell ignores these, and exec would keep that.
        signal.signal(getattr(signal, name), signal.SIG_DFL)
    if request["level"] != "none":
        restrict_files(libc, abi, request)
        if request["filter"]:
            restrict_sockets(libc, [1, 2, 10, 16] if request["level"] == "namespace" else [1])
    os.chdir(request["cwd"])  # After the mounts, or it would stay on the read-only one.
    if not request["argv"]:  # The probe: the parent folder is not granted, so writing there has to fail.
        with suppress(OSError), open(b"../probe", "wb"):
            os._exit(1)
        os._exit(0)
    os.execve(request["program"], request["argv"], request["env"])


def parent_pids() -> dict[int, int]:
    """The parent of every process."""
    found = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            found[int(name)] = int(file.read().rpartition(b")")[2].split()[1])
    return found


def kill_children(spared: Container[int]) -> list[int]:
    """An unreaped child keeps its pid, so no stranger can be hit."""
    own = os.getpid()
    victims = [pid for pid, parent in parent_pids().items() if parent == own and pid not in spared]
    for pid in victims:
        with suppress(PermissionError):  # A setuid program; all we can do is wait.
            os.kill(pid, 9)
    return victims


def sweep() -> int:
    """Kill and reap every descendant."""
    killed = 0
    with suppress(ChildProcessError):
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for pid in kill_children(()) or [-1]:
                    killed += os.WIFSIGNALED(os.waitpid(pid, 0)[1])
    return killed


def signal_pipe() -> int:
    """A pipe that gets the number of each signal that this process handles."""
    import signal

    wake, alarm = os.pipe()
    os.set_blocking(alarm, False)
    signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
    return wake


def watch_command(libc: Any, request: Json, pid: int, control: int, wake: int) -> int:
    """Wait for the command. A byte from the server is a signal to pass on. Its hanging up ends the command, and so
    does a signal that asks the keeper to stop."""
    import select
    import signal
    import time

    def send(number: int) -> None:
        with suppress(OSError):
            os.killpg(pid, number)

    # The kernel drops the mount on a file when somebody outside replaces it, as `git config` and most editors do.
    # That wakes a watcher of this table. A hidden path that is new wakes nothing, hence the look every second.
    mounts = [os.open("/proc/self/mountinfo", os.O_RDONLY)] if request["level"] == "namespace" else []
    deadline = None
    while True:
        while (exited := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) and exited.si_pid != pid:
            os.waitpid(exited.si_pid, 0)
        if exited or (deadline and time.monotonic() > deadline):
            if not exited:
                send(9)
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        patience_secs = 0.05 if deadline else 1 if mounts else None
        ready, _, changed = select.select([wake] if deadline else [wake, control], [], mounts, patience_secs)
        if mounts and (changed or not ready):
            with suppress(OSError):
                guard_paths(libc, request, mount_points())
        stop = wake in ready and any(number != signal.SIGCHLD for number in os.read(wake, 512))
        if control in ready:
            order = b""
            with suppress(OSError):
                order = os.read(control, 1)
            if order:
                send(order[0])
            stop = stop or not order
        if stop and not deadline:
            send(15)
            deadline = time.monotonic() + 0.5  # Time for git to remove its locks.


def failure_text(error: BaseException) -> bytes:
    return (getattr(error, "strerror", None) or str(error) or repr(error)).encode(errors="replace")


def keep(libc: Any, abi: int, descriptors: Sequence[int]) -> None:
    """The keeper. It reports `started PID OWN-PID` or `failed WHY`, and then `exited STATUS LEFTOVERS`."""
    *streams, control = descriptors
    wake = signal_pipe()
    with open(control, "rb", closefd=False) as file:
        request = marshal.loads(file.read(int(file.readline())))
    try:
        if request["level"] == "namespace":  # The keeper shares the view, so that it can mend it.
            mount_view(libc, request, streams[0])
    except OSError as error:
        os.write(control, b"failed %s\n" % failure_text(error))
        return
    failures, report = os.pipe()  # Closed by exec, so a failed set-up never looks like the command's own status.
    pid = os.fork()
    if not pid:
        try:
            become_command(libc, abi, request, streams)
        except BaseException as error:
            os.write(report, failure_text(error))
        finally:
            os._exit(127)
    try:
        for descriptor in (report, *streams):
            os.close(descriptor)
        failure = os.read(failures, 1000)
        os.write(control, b"failed %s\n" % failure if failure else b"started %d %d\n" % (pid, os.getpid()))
        status = watch_command(libc, request, pid, control, wake)
    finally:
        leftovers = sweep()
        with suppress(OSError):  # Without a subreaper, the group is all that we can reach.
            if not request["adopts"]:
                os.killpg(pid, 9)
    os.write(control, b"exited %d %d\n" % (status, leftovers))


def await_command(libc: Any, abi: int, adopts: bool, taken: int) -> None:
    """A keeper is forked ahead of its command, which takes that fork off the caller's wait."""
    import _socket
    import struct

    if adopts:
        libc_call(libc, "prctl", 36, 1, 0, 0, 0)  # CHILD_SUBREAPER
    channel = _socket.socket(fileno=os.dup(0))
    ancillary = []
    with suppress(ConnectionError):
        ancillary = channel.recvmsg(1, 64, _socket.MSG_CMSG_CLOEXEC)[1]
    channel.close()
    os.dup2(1, 0)  # The null device. Holding the channel would hide the launcher's death from the server.
    os.write(taken, b"more" if ancillary else b"done")
    os.close(taken)
    if ancillary:
        keep(libc, abi, struct.unpack("4i", ancillary[0][2]))


def reap_keepers(keepers: set[int], wake: int) -> None:
    """Wait for a signal. What a killed keeper has left behind is the launcher's child by then, and ends too."""
    os.read(wake, 512)
    with suppress(OSError):
        while (exited := os.waitpid(-1, os.WNOHANG))[0]:
            pid, status = exited
            orderly = pid in keepers and not status
            keepers.discard(pid)
            if not orderly:
                with suppress(OSError):
                    kill_children(keepers)


def fork_keepers(libc: Any, abi: int, adopts: bool) -> None:
    """Have one keeper ready until the server hangs up, and then wait for the last."""
    import select
    import signal

    # Whoever stops a service signals all its processes at once. Dying of that, we would leave the commands behind.
    for number in signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
        signal.signal(number, lambda *_: None)
    wake, keepers, word = signal_pipe(), set[int](), b""
    while word != b"done":
        answer, taken = os.pipe()
        if not (pid := os.fork()):
            try:
                await_command(libc, abi, adopts, taken)
            finally:
                os._exit(0)
        keepers.add(pid)
        os.close(taken)
        while answer not in select.select([answer, wake], [], [])[0]:
            reap_keepers(keepers, wake)
        word = os.read(answer, 4)
        os.close(answer)
    while keepers:
        reap_keepers(keepers, wake)
    sweep()


def remove_scratch(folder: str) -> None:
    """Remove a tree, even with folders that are closed to their owner: an overlay makes such, and so does Go."""
    import shutil

    for parent, names, _ in os.walk(folder):
        for path in (os.path.join(parent, name) for name in names):
            with suppress(OSError):
                if not os.path.islink(path) and not os.access(path, os.R_OK | os.W_OK | os.X_OK):
                    os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)


def listen_inside(address: str, port: int) -> int:
    """A listening socket on the commands' loopback, for the server to accept from."""
    import _socket

    listener = _socket.socket(_socket.AF_INET6 if ":" in address else _socket.AF_INET)
    listener.bind((address, port))
    listener.listen(128)
    return listener.detach()


def announce(libc: Any, plan: Json, facts: Json) -> None:
    """Open the layers and listeners that the plan asks for, and hand the server those that could be had."""
    import _socket
    import struct

    opened, failures = {}, {}
    for folder, store in plan["layers"].items():
        try:
            opened[folder] = mount_overlay(libc, os.fsencode(folder), os.fsencode(store))
        except OSError as error:
            failures[folder] = failure_text(error).decode()
    for address in plan["listeners"]:
        with suppress(OSError):
            opened[address] = listen_inside(*address)
    rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack(f"{len(opened)}i", *opened.values()))]
    channel = _socket.socket(fileno=os.dup(0))
    channel.sendmsg([marshal.dumps({**facts, "opened": list(opened), "failures": failures})], rights if opened else [])
    channel.close()
    for descriptor in opened.values():
        os.close(descriptor)


def launcher(plan: Json) -> None:
    """Standard input is a socket to the server, which first hears what works, or why the plan's level `failed`."""
    for name in "_socket", "select", "signal", "struct", "time":  # Once here, not once for each command.
        __import__(name)
    libc, abi, adopts = None, 0, False
    try:
        import ctypes

        libc = ctypes.CDLL(None, use_errno=True)
        libc.syscall.restype = ctypes.c_long
        with suppress(OSError):
            adopts = not libc_call(libc, "prctl", 36, 1, 0, 0, 0) and os.path.exists("/proc/self/stat")
        if plan["level"] != "none":
            abi = libc_call(libc, "syscall", 444, None, 0, 1)
        if plan["level"] == "namespace":
            enter_shared_namespaces(libc, plan["network"])
    except (ImportError, OSError, AttributeError) as error:
        if plan["level"] != "none":
            os.write(0, marshal.dumps({"failed": failure_text(error).decode()}))
            return
    announce(libc, plan, {"abi": abi, "adopts": adopts})
    fork_keepers(libc, abi, adopts)
    for store in plan["layers"].values():  # The server was killed before it could tidy up.
        with suppress(OSError):
            libc_call(libc, "umount2", os.fsencode(store) + b"/view", 2)  # DETACH
    remove_scratch(plan["scratch"])


LAUNCHER_CODE: tuple[Callable[..., object], ...] = (
    *(launcher, announce, listen_inside, remove_scratch, fork_keepers, reap_keepers, await_command, keep, failure_text),
    *(watch_command, signal_pipe, sweep, kill_children, parent_pids, become_command, restrict_sockets, restrict_files),
    *(readable_around, mount_view, guard_paths, mount_devices, mount_layers, set_read_only, bind_mount, mount_points),
    *(is_under, mount_overlay, enter_shared_namespaces, libc_call),
)
BOOTSTRAP = (
    "import marshal, os, sys; from contextlib import suppress; code, constants, args = marshal.load(sys.stdin.buffer); "
    "globals().update(constants, **{c.co_name: type(lambda: 0)(c, globals()) for c in code}); "
    "globals()[code[0].co_name](*args)"
)


def shipped(functions: Sequence[Callable[..., object]], constants: Json, *args: object) -> bytes:
    """What a `python -c BOOTSTRAP` needs to call the first function. It comes from memory: a command may have
    rewritten this file, and compiling all of it again would be slow."""
    return marshal.dumps(([function.__code__ for function in functions], constants, args))  # type: ignore[arg-type]


# === Scratch space ===
# Where commands may write without changing anything of the user's. At level `namespace`, /tmp and the caches are
# layers: copy-on-write views that all commands share. The file tools reach what is private in them, and nothing real.

SHARED_TMP = os.sep + "tmp"  # Only level `namespace` relies on it. Termux has none.
MAX_LINKS = 40
# Caches below the home folder, and the variables that move each.
CACHES = {".cache": "XDG_CACHE_HOME", ".npm": "npm_config_cache", ".cargo": "CARGO_HOME", "go": "GOPATH"}
CACHES |= {".gradle": "GRADLE_USER_HOME", ".m2": "MAVEN_USER_HOME"}
OTHER_CACHES = ".yarn .bun/install/cache .local/share/pnpm/store .nuget .ivy2"
OTHER_CACHE_VARIABLES = """
    NPM_CONFIG_CACHE YARN_CACHE_FOLDER DENO_DIR GOCACHE GOMODCACHE PIP_CACHE_DIR UV_CACHE_DIR POETRY_CACHE_DIR
    PRE_COMMIT_HOME CCACHE_DIR COMPOSER_CACHE_DIR NUGET_PACKAGES
"""
# Many programs fail unless they can write these two. The others hold settings and programs, and serve read-only too.
NEEDED_WRITABLE = (".cache", ".npm")


class Layer(NamedTuple):
    """A folder that commands see copy-on-write."""

    folder: str
    store: str  # Holds the changes in `upper`, and in the launcher's namespace the mount `view`.
    descriptor: int  # Of that mount, which the server has no other way to reach.


class View(NamedTuple):
    """The file system as confined commands see it. Paths are absolute, and but for `resolve` have no links."""

    layers: tuple[Layer, ...] = ()
    real: tuple[str, ...] = ()  # What stays real inside a layer.

    def layer_of(self, path: str) -> Layer | None:
        if within_any(path, self.real):
            return None
        return next((layer for layer in self.layers if within(path, layer.folder)), None)

    def reach(self, path: str) -> str:
        """The server's own path to what commands find at this one."""
        layer = self.layer_of(path)
        return f"/proc/self/fd/{layer.descriptor}/.{path[len(layer.folder) :]}" if layer else path

    def resolve(self, path: str) -> str:
        """Like `real_path`, with the links that commands have made and without those that they have removed."""
        outside = real_path(path)  # It checks the path's form, too.
        if not self.layers:
            return outside
        resolved, pending, links = "/", path.split("/")[::-1], 0
        while pending and links <= MAX_LINKS:
            step = os.path.normpath(os.path.join(resolved, pending.pop()))
            try:
                target = os.readlink(self.reach(step))
            except OSError:
                resolved = step
            else:
                resolved, links = "/" if os.path.isabs(target) else resolved, links + 1
                pending += target.split("/")[::-1]
        if pending:
            raise Error("bad_path", f"Cannot resolve '{shorten(path)}': it leads through too many links.")
        return resolved


def outermost(paths: Iterable[str]) -> list[str]:
    chosen: list[str] = []
    for path in sorted(paths):
        if not within_any(path, chosen):
            chosen.append(path)
    return chosen


def layer_folders(policy: Policy, env: Mapping[str, str], home: str) -> list[str]:
    """The folders to make copy-on-write, none inside another."""
    names = [*CACHES, *OTHER_CACHES.split()]
    for variable in (*CACHES.values(), *OTHER_CACHE_VARIABLES.split()):
        names += filter(os.path.isabs, env.get(variable, "").split(os.pathsep))
    places = (os.path.join(home, name) for name in names)
    caches = {real_path(place) for place in places if os.path.isabs(place) and os.path.isdir(place)}
    # GOPATH is often the home folder itself, and a write there has to fail rather than vanish.
    wanted = {real_path(SHARED_TMP), *(cache for cache in caches if not within(real_path(home), cache))}
    excluded = (*policy.roots, *policy.writable, *policy.hidden)
    return outermost(folder for folder in wanted if os.path.isdir(folder) and not within_any(folder, excluded))


def real_folders(policy: Policy) -> set[str]:
    """What no layer may cover: a commit into a copy of a root's repository would seem to work, and be lost."""
    folders = {*policy.roots, *policy.writable, policy.worktrees_dir}
    for top in filter(None, map(repository_top, policy.roots)):
        folders.add(top)
        if linked := git_folders(top):
            folders.add(linked[1].removesuffix("/.git"))
    return folders | set(map(os.fsdecode, mount_points()))  # An overlay leaves out what is mounted below it.


def layered_view(layers: tuple[Layer, ...], real: Iterable[str]) -> View:
    folders = [layer.folder for layer in layers]
    return View(layers, tuple(outermost(path for path in real if path not in folders and within_any(path, folders))))


def moved_caches(env: Mapping[str, str], home: str, is_writable: Callable[[str], bool]) -> dict[str, str]:
    """The caches that are of no use to commands where they are: {name below home: present place}."""
    moved = {}
    for name, variable in CACHES.items():
        place = env.get(variable) or env.get(variable.upper()) or os.path.join(home, name)
        place = place.partition(os.pathsep)[0]
        if (name in NEEDED_WRITABLE or not os.path.isdir(place)) and not is_writable(real_path(place)):
            moved[name] = place
    return moved


def with_java_options(env: Mapping[str, str], options: str) -> dict[str, str]:
    """For Maven and Gradle. JAVA_TOOL_OPTIONS would reach every JVM, but each would announce it on stderr."""
    return {name: f"{env.get(name, '')} {options}".strip() for name in ("MAVEN_OPTS", "GRADLE_OPTS")}


def cache_variables(env: Mapping[str, str], moved: Collection[str], temporary: str) -> dict[str, str]:
    variables = {CACHES[name]: os.path.join(temporary, name) for name in moved}
    if ".m2" in moved and len(temporary.split()) == 1:  # Maven takes this from no variable of its own.
        variables |= with_java_options(env, f"-Dmaven.repo.local={temporary}/.m2/repository")
    return variables


class PrivateTmp(Workspace):
    """The commands' /tmp, as far as it is theirs: the files that they wrote, and the folders that they made."""

    def __init__(self, view: View, layer: Layer, policy: Policy) -> None:
        super().__init__(layer.folder, policy)
        self.view, self.layer = view, layer

    def absolute(self, path: str) -> str:
        return self.view.reach(super().absolute(path))

    def is_private(self, path: str, write: bool) -> bool:
        real = os.path.join(self.root, path)
        if os.path.lexists(real):
            replaces = write and "/" not in path and not os.path.isdir(real)
            return replaces or os.path.isfile(os.path.join(self.layer.store, "upper", path))
        new = [folder for folder in parents(path) if not os.path.lexists(os.path.join(self.root, folder))]
        first_new = new[-1] if new else path
        # A new name in a real folder is more likely a slip, such as a path beside the workspace, than a scratch file.
        return "/" not in first_new or os.path.lexists(self.absolute(first_new))

    def locate(self, path: str, *, write: bool = False, follow: bool = True) -> str:
        resolved = self.view.resolve(os.path.join(self.root, path))
        relative = self.relative(resolved)
        if self.view.layer_of(resolved) != self.layer or self.hides(relative) or not self.is_private(relative, write):
            reach = "reach only new files and folders, and what commands have written"
            raise Error("outside_workspace", f"In {self.root}, the file tools {reach}")
        return relative

    def lookalikes(self, path: str) -> list[str]:
        return []


# === Proxy ===
# The commands' only way out of their network namespace. It listens on their loopback, and is served from here. It
# reads the head of a request and no TLS. A name is resolved once, and an address that was judged is the one dialled.

MAX_PROXY_CONNECTIONS = 256  # More wait their turn.
MAX_PROXY_HEAD_BYTES = 65536
MAX_REFUSED_HOSTS = 10  # Named in one result.
PROXY_WAIT_SECS = 30  # For a request's head, for a connection, and for the rest of an answer once its client is silent.
PROXY_ADDRESS = ("127.0.0.1", 0)
PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")
OWN_LOOPBACK = "localhost,127.0.0.1,::1,0.0.0.0,.localhost"
PROXY_REQUEST = r"(?i)CONNECT (\S+) HTTP/1\.[01]|([A-Z-]+) http://(?:[^\s/?#@]*@)?([^\s/?#]+)(\S*) (HTTP/1\.[01])"
HOP_HEADERS = r"(?i)(?:connection|keep-alive|proxy-[\w-]+)\s*:"
# They take a refusal for a passing fault, and would try again for 8 to 70 s.
FEW_RETRIES = dict.fromkeys(("PIP_RETRIES", "UV_HTTP_RETRIES", "CARGO_NET_RETRY", "npm_config_fetch_retries"), "1")
FEW_RETRIES["npm_config_fetch_retry_mintimeout"] = "100"


class Visitor(Protocol):
    """A command, as the proxy knows it."""

    granted: tuple[str, ...]
    refused: dict[str, Error]  # By host, until a result has named them.


def is_loopback(host: str) -> bool:
    return bool(re.fullmatch(r"(?i)(?:.+\.)?localhost|127(?:\.\d+){3}|\[?::1\]?|0\.0\.0\.0", host))


def proxy_for(scheme: str, host: str, env: Mapping[str, str]) -> str:
    def variable(name: str) -> str:
        return env.get(name) or env.get(name.upper(), "")

    exempt = (re.sub(r"^\*?\.|:\d+$", "", name.strip().lower()) for name in variable("no_proxy").split(","))
    if is_loopback(host) or any(name and (name in ("*", host) or host.endswith("." + name)) for name in exempt):
        return ""
    proxy = variable(f"{scheme}_proxy") or variable("all_proxy")
    return proxy if "://" in proxy or not proxy else "http://" + proxy


def upstream_proxy(scheme: str, host: str, env: Mapping[str, str]) -> tuple[str, dict[str, str]]:
    """The operator's own proxy for a host, if there is one: its HOST:PORT, and the headers that it wants."""
    import base64
    from urllib.parse import unquote, urlsplit

    proxy = urlsplit(proxy_for(scheme, host, env))
    if proxy.scheme not in ("", "http"):
        raise Error("config", f"A {proxy.scheme} proxy is not supported. Set {scheme}_proxy to an http:// one.")
    login = base64.b64encode(unquote(f"{proxy.username}:{proxy.password or ''}").encode()).decode()
    address = f"{proxy.netloc.rpartition('@')[2]}{'' if proxy.port else ':80'}" if proxy.netloc else ""
    return address, {"Proxy-Authorization": f"Basic {login}"} if proxy.username else {}


def split_host(host: str) -> tuple[str, int]:
    name, _, port = host.rpartition(":")
    return name.strip("[]"), int(port)


def is_public(address: str) -> bool:
    """Whether an IP address is on the internet, and not this machine's or its network's in any spelling."""
    from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

    parsed = ip_address(address.partition("%")[0])
    if isinstance(parsed, IPv6Address):
        translated = IPv4Address(parsed.packed[12:]) if parsed in ip_network("64:ff9b::/96") else None
        if inner := parsed.ipv4_mapped or parsed.sixtofour or translated:
            return is_public(str(inner))
        if parsed not in ip_network("2000::/3"):
            return False
    return parsed.is_global and not parsed.is_multicast


def forwarded_ports(hosts: Iterable[str]) -> dict[tuple[str, int], str]:
    """Commands reach their own loopback without the proxy. So an allowed port of the real one gets a listener there."""
    forwards = {}
    for host in hosts:
        name, port = split_host(host)
        if is_loopback(name) and "*" not in name:
            forwards[name if name == "::1" or name.startswith("127.") else "127.0.0.1", port] = host
    return forwards


def proxy_variables(env: Mapping[str, str], port: int, any_host: bool) -> dict[str, str]:
    """What sends commands to the proxy. With `any_host` to reach, also the programs that ignore the usual names."""
    ours = [name for name in env if re.fullmatch("(?i)npm_config_(?:https_)?proxy|pip_proxy", name)]
    names = (*PROXY_VARIABLES, *map(str.upper, PROXY_VARIABLES), *ours)
    variables = dict.fromkeys(names, f"http://127.0.0.1:{port}") | dict.fromkeys(("no_proxy", "NO_PROXY"), OWN_LOOPBACK)
    variables |= {name: value for name, value in FEW_RETRIES.items() if name not in env and name.upper() not in env}
    if any_host:
        options = [f"-D{scheme}.proxyHost=127.0.0.1 -D{scheme}.proxyPort={port}" for scheme in ("http", "https")]
        variables |= with_java_options(env, " ".join([*options, "-Daether.connector.http.useSystemProperties=true"]))
    return variables


def keeper_behind(client: socket.socket, keepers: Container[int]) -> int | None:
    """The keeper whose descendant holds the other end of a connection. The kernel says so, and no token can be lent."""
    import socket

    def spelled(address: tuple[str, int]) -> str:  # An IPv6 socket's row ends the same way.
        return f"{int.from_bytes(socket.inet_aton(address[0]), sys.byteorder):08X}:{address[1]:04X}"

    ends = spelled(client.getpeername()), spelled(client.getsockname())
    parent_of, tables = parent_pids(), dict[str, set[str]]()
    for pid in parent_of:
        line = [pid]
        while (parent := parent_of.get(line[-1])) and parent not in keepers and parent not in line:
            line.append(parent)
        if parent and parent in keepers:
            with suppress(OSError):
                if (network := os.readlink(f"/proc/{parent}/ns/net")) not in tables:
                    tables[network] = sockets_between(parent, *ends)
                if not tables[network].isdisjoint(open_files(pid)):
                    return parent
    return None


def sockets_between(pid: int, local: str, remote: str) -> set[str]:
    """The TCP sockets with these ends in a process's network, named as a descriptor's link names them."""
    for table in "tcp", "tcp6":
        with suppress(OSError), open(f"/proc/{pid}/net/{table}", encoding="ascii") as file:
            rows = (row for row in map(str.split, file) if row[1].endswith(local) and row[2].endswith(remote))
            if found := {f"socket:[{row[9]}]" for row in rows}:
                return found
    return set()


def open_files(pid: int) -> Iterator[str]:
    with suppress(OSError):
        for number in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                yield os.readlink(f"/proc/{pid}/fd/{number}")


def read_head(stream: BufferedReader) -> list[str]:
    """The first line and the headers of an HTTP message."""
    lines: list[str] = []
    room = MAX_PROXY_HEAD_BYTES
    while (line := stream.readline(room)) not in (b"\r\n", b"\n") or not lines:
        room -= len(line)
        lines.append(line.decode("latin-1").rstrip("\r\n"))
        if not line.endswith(b"\n") or "\r" in lines[-1]:
            raise Error("bad_message", "the head of an HTTP message is malformed, cut short or too long")
    return lines


def head_bytes(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\r\n" for line in (*lines, "")).encode("latin-1", "replace")


def closing_head(lines: Sequence[str], extra: Iterable[str] = ()) -> bytes:
    """A head that ends the connection with its message. A client would send its next request there, for any host."""
    kept = (line for line in lines[1:] if not re.match(HOP_HEADERS, line))
    return head_bytes([lines[0], *kept, *extra, "Connection: close"])


def body_size(head: Sequence[str]) -> int | None:
    """The length of a request's body, or None if it comes in chunks."""
    framing = [line for line in head[1:] if re.match(r"(?i)\s*(?:content-length|transfer-encoding)\s*:", line)]
    stated = re.fullmatch(
        r"(?i)(?:content-length: *([0-9]{1,18}) *|transfer-encoding: *(chunked) *)?", "\n".join(framing)
    )
    if not stated:
        raise Error("bad_message", "the length of the request's body is unclear")
    return None if stated[2] else int(stated[1] or 0)


def pass_on(source: BufferedReader, target: socket.socket, size: int = sys.maxsize) -> None:
    while size and (chunk := source.read1(min(size, 65536))):
        target.sendall(chunk)
        size -= len(chunk)


def pass_chunks(source: BufferedReader, target: socket.socket) -> None:
    """Pass on a chunked body, without its trailers."""
    while size := int(source.readline(1000).partition(b";")[0], 16):
        target.sendall(b"%x\r\n" % abs(size))
        pass_on(source, target, abs(size) + 2)
    target.sendall(b"0\r\n\r\n")


def hang_up(connection: socket.socket, how: int = 2) -> None:
    """Wakes whatever waits on it, as closing would not. With 1, only our sending ends."""
    with suppress(OSError):
        connection.shutdown(how)


class Proxy:
    """Lets commands reach the operator's hosts, and each command those that were granted to it. It refuses any other
    at once, and notes that on the command."""

    def __init__(
        self,
        listeners: Mapping[int, str],  # Descriptors, each with the one host that it leads to; the proxy's with none.
        hosts: Sequence[str],
        env: Mapping[str, str],
        visitor_of: Callable[[socket.socket], Visitor | None],
    ) -> None:
        import socket

        self.hosts, self.env, self.visitor_of = hosts, env, visitor_of
        self.listeners = {socket.socket(fileno=descriptor): host for descriptor, host in listeners.items()}
        self.port: int = next(listener for listener, host in self.listeners.items() if not host).getsockname()[1]
        self.slots = threading.Semaphore(MAX_PROXY_CONNECTIONS)
        self.lock = threading.Lock()
        self.connections: set[socket.socket] = set()
        self.closed = False
        self.threads = [background(self.accept, listener) for listener in self.listeners]

    def accept(self, listener: socket.socket) -> None:
        while not self.closed:
            try:
                client = listener.accept()[0]
            except OSError:  # We are closed, or short of descriptors.
                time.sleep(0 if self.closed else 0.1)
                continue
            self.slots.acquire()
            background(self.serve, client, self.listeners[listener])

    @contextmanager
    def holding(self, connection: socket.socket) -> Iterator[socket.socket]:
        """Own a socket for a while, so that `close` can end the wait on it."""
        with connection:
            with self.lock:
                if self.closed:
                    raise OSError("codex.py is shutting down")
                self.connections.add(connection)
            try:
                yield connection
            finally:
                with self.lock:
                    self.connections.discard(connection)

    def serve(self, client: socket.socket, forwards_to: str) -> None:
        with suppress(OSError, ValueError), ExitStack() as stack:
            stack.callback(self.slots.release)
            stack.enter_context(self.holding(client))
            visit = Visit(self, client, stack, forwards_to)
            try:
                visit.forward() if forwards_to else visit.proxy_request()
            except Error as error:
                visit.refuse(error)

    def close(self) -> None:
        with self.lock:
            self.closed = True
            for connection in (*self.listeners, *self.connections):
                hang_up(connection)
        self.slots.release(len(self.threads))
        for thread in self.threads:
            thread.join()
        for listener in self.listeners:
            listener.close()


class Visit:
    """One connection to the proxy, and the one that it leads to. `stack` closes both."""

    def __init__(self, proxy: Proxy, client: socket.socket, stack: ExitStack, host: str) -> None:
        self.proxy, self.client, self.stack, self.host = proxy, client, stack, host
        self.speaks_http = not host
        self.requests = self.reader(client)

    def reader(self, connection: socket.socket) -> BufferedReader:
        connection.setsockopt(6, 1, 1)  # TCP_NODELAY: what we pass on has been gathered once already.
        return self.stack.enter_context(connection.makefile("rb"))

    def forward(self) -> None:
        server = self.dial("")[0]
        self.relay(server, self.reader(server), None)

    def proxy_request(self) -> None:
        self.client.settimeout(PROXY_WAIT_SECS)
        head = read_head(self.requests)
        self.client.settimeout(None)
        request = re.fullmatch(PROXY_REQUEST, head[0])
        if not request or "*" in (request[1] or request[3]):
            raise Error("bad_message", "this proxy takes CONNECT HOST:PORT, or a request for an http:// address")
        if request[1]:
            self.host = parse_host(request[1])[-1]
            self.tunnel()
        else:
            self.fetch(request[2], request[3], "/" + request[4].removeprefix("/"), request[5], head)

    def tunnel(self) -> None:
        server, for_upstream = self.dial("http" if self.host.endswith(":80") else "https")
        answers = self.reader(server)
        if for_upstream is None:
            self.client.sendall(head_bytes(["HTTP/1.1 200 Connection established"]))
        else:
            server.sendall(head_bytes([f"CONNECT {self.host} HTTP/1.1", f"Host: {self.host}", *for_upstream]))
            answer = read_head(answers)[0]
            if not re.match(r"HTTP/\S+ 2", answer):
                raise Error("unreachable", f"the operator's proxy answered {shorten(printable(answer), 80)}")
            self.client.sendall(head_bytes([answer]))
        self.relay(server, answers, None)

    def fetch(self, method: str, authority: str, path: str, version: str, head: Sequence[str]) -> None:
        size, self.host = body_size(head), parse_host(authority)[0]
        server, for_upstream = self.dial("http")
        target = path if for_upstream is None else f"http://{authority}{path}"
        headers = (line for line in head[1:] if not re.match(r"(?i)host\s*:", line))
        server.sendall(
            closing_head([f"{method} {target} {version}", f"Host: {authority}", *headers], for_upstream or ())
        )

        def send_body() -> None:
            pass_chunks(self.requests, server) if size is None else pass_on(self.requests, server, size)
            while self.requests.read1(65536):  # A second request has not been judged, so it goes nowhere.
                pass

        self.relay(server, self.reader(server), send_body)

    def dial(self, scheme: str) -> tuple[socket.socket, list[str] | None]:
        """Judge the host, and connect to it. If that is to the operator's proxy instead, its headers come too."""
        if not host_allowed(self.proxy.hosts, self.host):
            visitor = self.proxy.visitor_of(self.client)
            if not (visitor and host_allowed(visitor.granted, self.host)):
                raise Error("host_refused", "the sandbox does not allow this host")
        try:
            upstream, headers = upstream_proxy(scheme, split_host(self.host)[0], self.proxy.env) if scheme else ("", {})
            if not upstream:
                return self.connect(self.judged_addresses()), None
            if self.host not in self.proxy.hosts:
                with suppress(OSError):  # Often only the operator's proxy can resolve names.
                    self.judged_addresses()
            return self.connect(resolve_host(upstream)), [f"{name}: {value}" for name, value in headers.items()]
        except (OSError, ValueError) as error:
            raise Error("unreachable", explain(error)) from None

    def judged_addresses(self) -> list[Any]:
        addresses = resolve_host(self.host)
        if self.host not in self.proxy.hosts and not all(is_public(address[0]) for *_, address in addresses):
            raise Error("host_private", "it has a private address, which takes its exact name in --allow-host")
        return addresses

    def connect(self, addresses: Sequence[Any]) -> socket.socket:
        import socket

        failure = OSError("it has no address")
        for family, *_, address in addresses:
            try:
                server = self.stack.enter_context(self.proxy.holding(socket.socket(family)))
                server.settimeout(PROXY_WAIT_SECS / min(len(addresses), 6))  # A dead IPv6 route must leave time.
                server.connect(address)
                server.settimeout(None)
                return server
            except OSError as error:
                failure = error
        raise failure

    def relay(self, server: socket.socket, answers: BufferedReader, send_body: Callable[[], None] | None) -> None:
        """Copy both ways until both are done: anything at all, or with `send_body` one request and its answer."""

        def pass_answer() -> None:
            with suppress(OSError, Error):
                if send_body:
                    while re.match(r"HTTP/\S+ 1", (head := read_head(answers))[0]):  # Such as 100 Continue.
                        self.client.sendall(head_bytes(head))
                    self.client.sendall(closing_head(head))
                pass_on(answers, self.client)
            hang_up(self.client, 1)

        answering = background(pass_answer)
        with suppress(OSError, ValueError):
            send_body() if send_body else pass_on(self.requests, server)
        hang_up(server, 1)
        answering.join(PROXY_WAIT_SECS)
        hang_up(server)
        hang_up(self.client)
        answering.join()

    def refuse(self, error: Error) -> None:
        """The command's note comes first: once it has the answer, it may exit at any moment."""
        visitor = self.proxy.visitor_of(self.client) if self.host else None
        if visitor and len(visitor.refused) < MAX_REFUSED_HOSTS:
            visitor.refused[self.host] = error
        if self.speaks_http:
            status = 400 if not self.host else 403 if error.code.startswith("host_") else 502
            reason = " ".join(f"codex.py: {self.host or 'bad request'}: {error}".split())
            body = f"{reason}\n".encode()
            head = [f"HTTP/1.1 {status} {reason}", "Content-Type: text/plain", f"Content-Length: {len(body)}"]
            self.client.sendall(closing_head(head) + body)
            hang_up(self.client, 1)
            self.client.settimeout(1)
            while self.requests.read1(65536):  # Closing with unread input would reset the connection, answer and all.
                pass


def resolve_host(host: str) -> list[Any]:
    import socket

    return socket.getaddrinfo(*split_host(host), type=socket.SOCK_STREAM)


# === Command output ===
# What a program prints is bounded while it is read. A result shows it as a terminal would, and whatever the result has
# no room for goes to a file.

KEPT_BYTES = MIB // 2  # Of each end of a command's output, in memory.
MAX_SAVED_BYTES = 16 * MIB  # Of one output's start, in a file. Its end is kept as well.
MAX_SAVED_FILES = 50
MAX_SAVED_TOTAL_BYTES = 128 * MIB
LIVE_ROWS = 200  # How far up a program can still redraw.
LIVE_CHARS = 100_000
MAX_COLUMNS = 1000
# What moves the cursor or erases, in the forms that progress bars and prompts use. Other escapes are dropped.
CURSOR_CONTROL = r"(\r|\x08|\x1b[78]|\x1b\[[0-9;]{0,12}[A-HJKPfsu])"
UNFINISHED_ESCAPE = r"\x1b(?:\[[0-?]*[ -/]*|[\]P_^][^\x07\x1b\n]*\x1b?|[ -/]*)\Z"


def whole_characters(data: bytes) -> int:
    """The length of `data` without a UTF-8 sequence that stops short at its end."""
    cut = re.search(rb"(?:[\xc2-\xdf]|[\xe0-\xef][\x80-\xbf]?|[\xf0-\xf4][\x80-\xbf]{0,2})\Z", data[-3:])
    return len(data) - (len(cut[0]) if cut else 0)


class Output:
    """The first and the last bytes of a stream, and the count of those between. Given a folder, it saves those too."""

    def __init__(self, head_bytes: int, tail_bytes: int = 0, folder: Callable[[], str] | None = None) -> None:
        self.head_bytes, self.tail_bytes, self.folder = head_bytes, tail_bytes, folder
        self.head, self.tail = bytearray(), bytearray()
        self.dropped = 0
        self.saved: SavedOutput | None = None

    def add(self, chunk: bytes) -> None:
        if len(self.head) + len(self.tail) + len(chunk) > self.head_bytes + self.tail_bytes:
            self.save()
        if self.saved:
            self.saved.add(chunk)
        room = self.head_bytes - len(self.head)
        self.head += chunk[:room]
        self.tail += chunk[room:]
        if (excess := len(self.tail) - self.tail_bytes) > 0:
            del self.tail[:excess]
            self.dropped += excess

    def save(self) -> None:
        if self.folder and not self.saved:
            self.saved = SavedOutput(self.folder)
            self.saved.add(bytes(self.head + self.tail))

    def take(self) -> tuple[str, str, int]:
        """The head, the tail if anything was dropped, and how many bytes were."""
        head, tail = bytes(self.head), bytes(self.tail)
        if not self.dropped:
            return (head + tail).decode(errors="replace"), "", 0
        head, tail = head[: whole_characters(head)], re.sub(rb"\A[\x80-\xbf]{1,3}", b"", tail)
        return head.decode(errors="replace"), tail.decode(errors="replace"), self.dropped

    def whereabouts(self) -> str:
        """Save all that has arrived, and say where it is. This ends the output."""
        self.save()
        return self.saved.finish() if self.saved else "the rest was not kept"


class SavedOutput:
    """A bounded file in a folder that keeps only the newest. A failure to write it costs nothing but the file."""

    def __init__(self, folder: Callable[[], str]) -> None:
        self.size = 0
        self.overflow = Output(0, KEPT_BYTES)
        self.path = self.failure = ""
        try:
            self.path = os.path.join(folder(), f"{time.time_ns()}-{os.urandom(2).hex()}.txt")
            prune_saved_output(os.path.dirname(self.path))
            os.close(os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        except (OSError, Error) as error:
            self.failure = explain(error)

    def write(self, data: bytes) -> None:
        try:
            if data and not self.failure:
                with open(os.open(self.path, os.O_WRONLY | os.O_APPEND | O_NOFOLLOW | O_BINARY), "ab") as file:
                    file.write(data)
        except OSError as error:
            self.failure = explain(error)

    def add(self, chunk: bytes) -> None:
        room = max(MAX_SAVED_BYTES - self.size, 0)
        self.size += len(chunk)
        self.write(chunk[:room])
        self.overflow.add(chunk[room:])

    def finish(self) -> str:
        dropped = self.overflow.dropped
        self.write((b"\n... %d bytes omitted ...\n" % dropped if dropped else b"") + self.overflow.tail)
        if self.failure:
            return f"the rest could not be saved: {self.failure}"
        part = f"its first {MAX_SAVED_BYTES // MIB} MiB and its end are" if dropped else "all of it is"
        return f"for read and grep, {part} in {self.path}"


def prune_saved_output(folder: str) -> None:
    total = 0
    for age, name in enumerate(reversed(names_in(folder)), 1):
        with suppress(OSError):
            total += os.path.getsize(path := os.path.join(folder, name))
            if age >= MAX_SAVED_FILES or total > MAX_SAVED_TOTAL_BYTES:
                os.unlink(path)


class Screen:
    """The last rows of a terminal, which a program can still redraw. Older ones go to `commit`.

    A row is a line as it was printed, however often it wraps. `columns` only tells where the cursor goes.
    """

    def __init__(self, commit: Callable[[str], object], columns: int) -> None:
        self.commit, self.columns = commit, columns
        self.rows = [""]
        self.row = self.column = 0
        self.home: int | None = None  # The row from which absolute positions count.
        self.mark: tuple[int, int] | None = None  # Where the cursor was saved.
        self.returned_from = 0  # Where a terminal's cursor would be after the carriage return that came last.

    def feed(self, text: str) -> None:
        if "\r" in text:
            text = text.replace("\r\n", "\n")
        redraws = "\r" in text or "\x08" in text or "\x1b" in text
        for index, piece in enumerate(re.split(CURSOR_CONTROL, text) if redraws else [text]):
            if index % 2:
                self.obey(piece)
            elif piece := strip_escapes(piece):
                self.write(piece)
        self.scroll(len(self.rows) - LIVE_ROWS)
        if sum(map(len, self.rows)) > LIVE_CHARS:
            self.scroll(len(self.rows) - 1)
            if len(self.rows[0]) > LIVE_CHARS // 2:
                self.flush()

    def write(self, text: str) -> None:
        self.returned_from = 0
        while text and (self.row, self.column) != (len(self.rows) - 1, len(self.rows[-1])):
            line, newline, text = text.partition("\n")
            if line:
                old = self.rows[self.row].ljust(self.column)
                self.rows[self.row] = old[: self.column] + line + old[self.column + len(line) :]
                self.column += len(line)
            if newline:
                self.go(self.row + 1, 0)
        if text:  # Nearly all output comes this way, so only the lines that stay live are split off.
            first, *others = text.rsplit("\n", LIVE_ROWS)
            self.rows[-1] += first
            self.rows += others
            self.row, self.column = len(self.rows) - 1, len(self.rows[-1])
            if len(others) == LIVE_ROWS:
                self.scroll(len(self.rows) - LIVE_ROWS)

    def go(self, row: int, column: int) -> None:
        self.row = max(row, 0)
        self.rows += [""] * (self.row + 1 - len(self.rows))
        self.column = max(min(column, max(len(self.rows[self.row]), MAX_COLUMNS)), 0)

    def margin(self) -> int:
        """Where in its row the cursor's line of the terminal begins. A full line wraps only at the next character."""
        column = max(self.column - (self.column >= len(self.rows[self.row])), 0)
        return column - column % self.columns if self.columns else 0

    def go_up(self, lines: int) -> None:
        self.column = self.returned_from or self.column
        margin = self.margin()
        offset = self.column - margin
        for _ in range(lines):
            if margin:
                margin -= self.columns
            elif self.row:
                self.go(self.row - 1, len(self.rows[self.row - 1]))
                margin = self.margin()
        self.go(self.row, margin + offset)

    def carriage_return(self) -> None:
        """To the start of the row, so that a bar that is wider than the terminal still redraws itself."""
        margin = self.margin()
        forced_wrap = margin and self.rows[self.row][margin:] == " "  # readline's way to begin the next line.
        self.column, self.returned_from = margin if forced_wrap else 0, margin

    def fixed_home(self) -> int:
        """A program that takes the whole screen gets a fresh one, below what was printed before."""
        if self.home is None:
            self.home = len(self.rows) - (not self.rows[-1])
        return self.home

    def erase(self, whole_screen: bool, part: int) -> None:
        line, margin = self.rows[self.row], self.margin()
        if part == 0:
            self.rows[self.row] = line[: self.column]
            if whole_screen:
                del self.rows[self.row + 1 :]
        elif part == 1:
            self.rows[self.row] = line[:margin].ljust(self.column + 1) + line[self.column + 1 :]
        elif not whole_screen:
            self.rows[self.row] = line[:margin]
        elif part == 2:
            self.go(self.fixed_home(), 0)
            self.rows[self.row :] = [""]

    def obey(self, control: str) -> None:
        if control == "\r":
            self.carriage_return()
            return
        first, second, *_ = (int(number or 0) for number in f"{control[2:-1]};".split(";"))
        action, steps = control[-1], max(first, 1)
        if action in "AF":
            self.go_up(min(steps, LIVE_ROWS))
        elif action in "BE":
            self.go(min(self.row + steps, len(self.rows)), self.column)
        elif action in "CD\x08":
            self.go(self.row, self.column + (steps if action == "C" else -steps))
        elif action in "Hf":
            self.go(self.fixed_home() + min(steps, LIVE_ROWS // 2) - 1, second - 1)
        elif action in "JK":
            self.erase(action == "J", first)
        elif action == "P":
            self.rows[self.row] = self.rows[self.row][: self.column] + self.rows[self.row][self.column + steps :]
        elif action in "s7":
            self.mark = self.row, self.column
        elif action in "u8" and self.mark:
            self.go(*self.mark)
        if action in "EFG":
            self.go(self.row, self.margin() + (steps - 1 if action == "G" else 0))
        if action not in "JK":
            self.returned_from = 0

    def scroll(self, rows: int) -> None:
        if rows > 0:
            self.commit("\n".join(self.rows[:rows]) + "\n")
            del self.rows[:rows]
            self.row = max(self.row - rows, 0)
            self.home = self.home - rows if self.home is not None and self.home >= rows else None
            self.mark = (self.mark[0] - rows, self.mark[1]) if self.mark and self.mark[0] >= rows else None

    def flush(self) -> None:
        """Commit everything, and begin a new screen."""
        while len(self.rows) > self.row + 1 and not self.rows[-1]:
            self.rows.pop()
        self.commit("\n".join(self.rows))
        self.rows, self.home, self.mark = [""], None, None
        self.row = self.column = self.returned_from = 0


class Transcript:
    """A command's output as a terminal would show it, since it was last taken. A cut says where the rest is."""

    def __init__(self, folder: Callable[[], str], columns: int = 0) -> None:
        self.folder = folder
        self.output = Output(KEPT_BYTES, KEPT_BYTES, folder)
        self.screen = Screen(lambda text: self.output.add(text.encode()), columns)
        self.unfinished = b""  # The rest of this character or escape sequence is still to come.
        self.ending = b""  # The last bytes as they came, by which a prompt is told. Empty when nothing is new.
        self.last_arrival = 0.0

    def add(self, chunk: bytes) -> None:
        data = self.unfinished + chunk
        escape = re.compile(UNFINISHED_ESCAPE.encode()).search(data, max(len(data) - 2048, 0))
        end = escape.start() if escape else whole_characters(data)
        self.screen.feed(data[:end].decode(errors="replace"))
        self.unfinished, self.ending = data[end:], (self.ending + chunk[-200:])[-200:]
        self.last_arrival = time.monotonic()

    def take(self, final: bool = True) -> Output:
        if final:
            self.screen.feed(self.unfinished.decode(errors="replace"))
            self.unfinished = b""
        self.screen.flush()
        taken, self.output, self.ending = self.output, Output(KEPT_BYTES, KEPT_BYTES, self.folder), b""
        return taken

    def text(self, limit: int, final: bool = True) -> tuple[str, bool]:
        """Take it as text of about `limit` characters at most, from both ends, and say whether it was cut."""
        output = self.take(final)
        head, tail, dropped = output.take()
        if not dropped and len(head) <= limit:
            return head, False
        first, last = head[: limit // 2], (tail or head)[-(limit // 2) :]
        dropped += len(head) + len(tail) - len(first) - len(last)
        return f"{first}\n... output truncated ({dropped} characters omitted; {output.whereabouts()}) ...\n{last}", True


# === Processes ===
# The only spawner, and the owner of the launchers and the scratch folder. A process is finished when it exits, not at
# end of file.

SECRET_VARIABLES = r"(?i).*(?:KEY|SECRET|TOKEN|PASSWORD|PASSWD|CREDENTIAL).*|SSH_AUTH_SOCK"
UNSAFE_VARIABLES = r"BASH_ENV|ENV|BASH_FUNC_.*|CDPATH|GIT_(?!(?:AUTHOR|COMMITTER)_|SSL_CA|EXEC_PATH$).*"
# They name programs that wait for a person, and would be preferred to the quiet ones below.
WAITING_VARIABLES = r"VISUAL|(?:HG|[A-Z]+_)EDITOR|(?:MAN|[A-Z]+_)PAGER|(?:SSH|SUDO)_ASKPASS.*"
OWN_SECRETS = ("CODEX_API_KEY", "CODEX_PY_TOKEN")
QUIET_VARIABLES = {
    **dict.fromkeys(("PAGER", "GIT_PAGER", "GH_PAGER"), "cat"),
    "EDITOR": "true",
    "GIT_EDITOR": ":",
    # Not GIT_SEQUENCE_EDITOR, which would also beat the editor that a command names with `git -c` or GIT_EDITOR.
    "GIT_CONFIG_PARAMETERS": r"""'sequence.editor=sh -c "${GIT_EDITOR:-:} \"\$@\"" sh'""",
    "GIT_ASKPASS": "",
    "GIT_TERMINAL_PROMPT": "0",
    "GCM_INTERACTIVE": "never",
    "NO_COLOR": "1",
    "TERM": "dumb",
    "CODEX_CI": "1",
}
MAX_TYPED_LINE_BYTES = 4000 if sys.platform in ("linux", "android") else 1000  # Just under what a terminal holds.
LINE_ENDING_KEYS = b"\r\n\x03\x04\x15"  # Enter, and Ctrl-C, Ctrl-D and Ctrl-U.
NO_HOSTS = "--allow-host has no effect, since it takes the sandbox level namespace"
MAX_LISTENERS = 200  # A message between processes carries at most 253 descriptors.
MAX_PROCESSES = 4 if ANDROID else 64  # Android kills an app's children beyond 32, and each of ours has a keeper.
Sink = Callable[[bytes], object]
Stdin = Union[str, tuple[int, int]]  # "null", "pipe" or "inherit"; or the columns and rows of a terminal.


class Limits(NamedTuple):
    """What the kernel is asked to enforce on one command."""

    writable: tuple[str, ...]
    hidden: tuple[str, ...]
    network: bool
    hosts: tuple[str, ...] = ()  # Granted by the user for this command alone, as "name:port".
    can_ask: bool = False  # Whether its caller could ask the user for other hosts.
    layered: bool = False  # Whether it sees /tmp and the caches copy-on-write, where that can be had.


def can_list_around(paths: Iterable[str]) -> bool:
    """Whether every folder above these paths can be listed. Landlock hides a path by granting all that is beside it."""
    folders = {folder or "/" for path in paths for folder in ("", *parents(path))}
    return all(os.access(folder, os.R_OK) or not os.path.exists(folder) for folder in folders)


class Sandbox(NamedTuple):
    """What this host can enforce."""

    level: str  # "namespace", "landlock" or "none".
    abi: int = 0
    adopts: bool = False  # Whether keepers can find the descendants that left the process group.
    reason: str = ""  # Why the level is not a higher one.

    def gaps(self, limits: Limits) -> list[str]:
        """What a command under these limits can still do."""
        landlock, confined, fenced = self.level == "landlock", self.level != "none", "/" not in limits.writable
        exposed = any(within(h, w) and os.path.lexists(h) for h in limits.hidden for w in limits.writable if w != "/")
        filtered = self.level == "namespace" or (landlock and can_filter_sockets())
        mounted = self.level == "namespace" and fenced  # A mount is lost with its file, until the keeper mends it.
        repository = mounted and any(os.path.lexists(f"{root}/.git") for root in limits.writable)
        gaps = {
            "writes outside the workspace": not confined and fenced,
            "reads of hidden paths": not confined,
            "reads of the server's environment": not confined,
            "network": not limits.network and not filtered,
            "truncating outside files": landlock and fenced and self.abi < 3,
            "modes and times of outside files": landlock and fenced,
            "other terminals and /dev/shm": landlock and fenced,
            ".git/hooks and .git/config": not confined or not fenced or (landlock and bool(limits.writable)),
            "hidden paths inside writable folders": (confined and not fenced) or (landlock and exposed),
            ".git/config just after the user replaces it": repository,
            "hidden paths just after the user replaces them": mounted
            and (exposed or not can_list_around(limits.hidden)),
            "signals to other processes": self.abi < 6,
            "Unix sockets outside": self.abi < 9 or not fenced,
            "ending detached descendants": not self.adopts,
        }
        return [gap for gap, is_open in gaps.items() if is_open]

    def report(self, limits: Limits) -> Json:
        return {"level": self.level, "not_enforced": self.gaps(limits)}


def can_launch() -> bool:
    return sys.platform in ("linux", "android") and hasattr(os, "fork")


def can_filter_sockets() -> bool:
    return not WINDOWS and os.uname().machine in SECCOMP_TABLES and sys.maxsize > 1 << 32


def command_environment(settings: Settings) -> dict[str, str]:
    kept = settings.values.get("keep_env", ())
    dropped = re.compile(f"{SECRET_VARIABLES}|(?-i:{UNSAFE_VARIABLES}|{WAITING_VARIABLES})")
    env = {k: v for k, v in settings.env.items() if k not in OWN_SECRETS and (k in kept or not dropped.fullmatch(k))}
    # A relative entry would let a file in the workspace pose as an allowed program.
    env["PATH"] = os.pathsep.join(filter(os.path.isabs, env.get("PATH", os.defpath).split(os.pathsep)))
    return {"LANG": "C.UTF-8", **env, **QUIET_VARIABLES}


def find_program(name: str, env: Mapping[str, str], cwd: str = "", seen: Callable[[str], str] = str) -> str | None:
    """`seen` gives the path at which to look in place of each candidate."""
    folders = [cwd] if os.path.dirname(name) else env.get("PATH", os.defpath).split(os.pathsep)
    for folder in folders:
        for suffix in ("", ".exe", ".com") if WINDOWS else ("",):
            path = os.path.join(folder, name + suffix)
            if os.path.isabs(path) and os.path.isfile(file := seen(path)) and os.access(file, os.X_OK):
                return path
    return None


def edits_lines(terminal: int) -> bool:
    """Whether a terminal holds back what is typed until the line ends, as it does unless a program reads keys."""
    import termios

    try:
        return bool(termios.tcgetattr(terminal)[3] & termios.ICANON)
    except termios.error:
        return False


class Child(Protocol):
    def signal(self, number: int) -> None: ...
    def end(self) -> None: ...
    def wait(self) -> tuple[int, int]: ...


def kill_group(pid: int, number: int) -> None:
    with suppress(OSError):
        os.killpg(pid, number)


class KeptChild:
    """A command under a keeper, reached through their control socket."""

    def __init__(self, control: socket.socket, request: Json) -> None:
        self.control, self.replies = control, control.makefile("rb")
        payload, answer = marshal.dumps(request), b""
        with suppress(OSError):
            control.sendall(b"%d\n%s" % (len(payload), payload))
            answer = self.replies.readline()
        if not answer.startswith(b"started "):
            self.release()
            raise OSError(answer.decode(errors="replace").removeprefix("failed ").strip() or "its keeper died")
        self.pid, self.keeper = map(int, answer.split()[1:])

    def signal(self, number: int) -> None:
        with suppress(OSError):
            self.control.send(bytes([number]))

    def end(self) -> None:
        with suppress(OSError):
            self.control.shutdown(1)

    def wait(self) -> tuple[int, int]:
        words = []
        with suppress(OSError):
            words = self.replies.readline().split()
        self.release()
        if len(words) == 3:
            return int(words[1]), int(words[2])
        kill_group(self.pid, 9)  # Someone killed the keeper.
        return -9, 0

    def release(self) -> None:
        self.replies.close()
        self.control.close()


class PlainChild:
    """A process with no keeper: our own short helpers, and commands where there can be no launcher."""

    def __init__(self, argv: Sequence[str], cwd: str, env: Mapping[str, str], streams: Sequence[int]) -> None:
        import subprocess

        stdin, stdout, stderr = streams
        self.popen = subprocess.Popen(
            argv, cwd=cwd, env=env, stdin=stdin, stdout=stdout, stderr=stderr, start_new_session=not WINDOWS
        )
        self.exited = threading.Event()

    def signal(self, number: int) -> None:
        import subprocess

        if self.exited.is_set():
            return
        if WINDOWS:
            subprocess.run(["taskkill", "/T", "/F", "/PID", str(self.popen.pid)], capture_output=True, check=False)
        else:
            kill_group(self.popen.pid, number)

    def end(self) -> None:
        def insist() -> None:
            self.exited.wait(0.5)
            self.signal(9)

        self.signal(15)
        background(insist)

    def wait(self) -> tuple[int, int]:
        status = self.popen.wait()
        if not WINDOWS:
            self.signal(9)
        self.exited.set()
        return status, 0


class Process:
    """A running program. Threads feed its output to sinks under `changed`, which is also notified when it is done."""

    def __init__(self, child: Child, stdin: int | None, outputs: dict[int, Sink], terminal: bool) -> None:
        self.child, self.stdin, self.terminal = child, stdin, terminal
        self.changed = threading.Condition()
        self.writing = threading.Lock()
        self.began = time.monotonic()
        self.finished = 0.0
        self.status: int | None = None  # Negative for a signal.
        self.leftovers = 0
        self.ended_by_us = False
        self.granted: tuple[str, ...] = ()
        self.refused: dict[str, Error] = {}
        self.line_bytes = 0  # Typed at its terminal since the last line end.
        self.pumps = [background(self.pump, *pair) for pair in outputs.items()]

    def pump(self, descriptor: int, sink: Sink) -> None:
        import select

        with suppress(OSError):  # A terminal reports its end as EIO.
            while True:
                try:
                    chunk = os.read(descriptor, 65536)
                except BlockingIOError:
                    select.select([descriptor], [], [])
                    continue
                if not chunk:
                    break
                with self.changed:
                    sink(chunk)
                    self.changed.notify_all()
        os.close(descriptor)

    def reap(self) -> None:
        status, self.leftovers = self.child.wait()
        deadline = time.monotonic() + 1  # Without a keeper, a detached grandchild may hold a pipe open for ever.
        for pump in self.pumps:
            pump.join(max(deadline - time.monotonic(), 0))
        self.finished = time.monotonic()
        self.release_stdin()
        with self.changed:
            self.status = status
            self.changed.notify_all()

    def write(self, data: bytes, timeout_secs: float, cancel: Cancel) -> int:
        """How many bytes the program took before it stopped reading, or time ran out."""
        import select

        deadline, done = time.monotonic() + timeout_secs, 0
        if not self.writing.acquire(timeout=timeout_secs):
            return 0
        try:
            while self.stdin is not None and done < len(data) and not (cancel.cancelled or self.finished):
                try:
                    done += (self.type_in if self.terminal else os.write)(self.stdin, data[done : done + 65536])
                except BlockingIOError:
                    if time.monotonic() > deadline or self.ended_by_us:
                        break
                    select.select([], [self.stdin], [], 0.05)
        except OSError:
            pass
        finally:
            self.writing.release()
        return done

    def type_in(self, terminal: int, data: bytes) -> int:
        """Write some of the data. A terminal drops the rest of a long line, unless Ctrl-D passes it on in parts."""
        if not edits_lines(terminal):
            self.line_bytes = 0
            return os.write(terminal, data)
        if self.line_bytes >= MAX_TYPED_LINE_BYTES and data[0] not in LINE_ENDING_KEYS:
            os.write(terminal, b"\x04")
            self.line_bytes = 0
        done = os.write(terminal, data[: max(MAX_TYPED_LINE_BYTES - self.line_bytes, 1)])
        last_end = max(data.rfind(key, 0, done) for key in LINE_ENDING_KEYS)
        self.line_bytes = self.line_bytes + done if last_end < 0 else done - last_end - 1
        return done

    def release_stdin(self) -> None:
        with self.writing:
            if self.stdin is not None:
                os.close(self.stdin)
                self.stdin = None

    def wait(self, timeout_secs: float | None, cancel: Cancel) -> bool:
        return cancel.wait(self.changed, lambda: self.status is not None, timeout_secs)

    def end(self) -> None:
        if not self.finished:
            self.ended_by_us = True
            self.child.end()

    def close(self) -> None:
        self.end()
        self.wait(5, Cancel())

    def finish(self, timeout_secs: float | None, cancel: Cancel) -> bool:
        """Wait for the exit, and end it at the limit or on a cancel. False when time ran out."""
        try:
            return self.wait(timeout_secs, cancel)
        finally:
            self.close()


def set_terminal_size(descriptor: int, columns: int, rows: int) -> None:
    import fcntl
    import struct
    import termios

    fcntl.ioctl(descriptor, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))


def open_streams(
    stdin: Stdin, sinks: Sequence[Sink], theirs: ExitStack, ours: ExitStack
) -> tuple[list[int], int | None, dict[int, Sink]]:
    """The child's three descriptors, and our ends: the one to write, and those to read. One sink takes both outputs."""

    def pair(make: Callable[[], tuple[int, int]], mine: int) -> tuple[int, int]:
        ends = make()
        ours.callback(os.close, ends[mine])
        theirs.callback(os.close, ends[1 - mine])
        return ends[mine], ends[1 - mine]

    if stdin == "inherit":
        return [0, 1, 2], None, {}
    if isinstance(stdin, tuple):
        try:
            master, slave = pair(os.openpty, 0)
            set_terminal_size(master, *stdin)
        except (AttributeError, ImportError):
            raise Error("unsupported", "This system has no pseudo-terminals. Run it without tty.") from None
        os.set_blocking(master, False)
        ours.callback(os.close, writer := os.dup(master))
        return [slave] * 3, writer, {master: sinks[0]}
    pipes = [pair(os.pipe, 0) for _ in sinks]
    feed, source = pair(os.pipe, 1) if stdin == "pipe" else (None, os.open(os.devnull, os.O_RDONLY))
    if feed is None:
        theirs.callback(os.close, source)
    elif not WINDOWS:
        os.set_blocking(feed, False)
    return [source, pipes[0][1], pipes[-1][1]], feed, {pipe[0]: sink for pipe, sink in zip(pipes, sinks)}


def helper_argv() -> list[str]:
    if not sys.executable or getattr(sys, "frozen", False):
        raise Error("unsupported", "There is no Python interpreter to start a helper process with.")
    return [sys.executable, "-I", "-S", "-c", BOOTSTRAP]


class Launcher:
    """The server's end of a launcher. `opened` has the descriptors that it handed over, which the caller owns."""

    def __init__(self, plan: Json, env: Mapping[str, str]) -> None:
        import socket

        self.channel, far = socket.socketpair()
        try:
            with far, open(os.devnull, "wb") as null:
                self.child = PlainChild(helper_argv(), "/", env, [far.fileno(), null.fileno(), null.fileno()])
        except BaseException:
            self.channel.close()
            raise
        facts, rights = {"failed": "the system killed the attempt"}, list[Any]()
        with suppress(OSError, EOFError):
            self.channel.settimeout(30)
            self.channel.sendall(shipped(LAUNCHER_CODE, LAUNCHER_CONSTANTS, plan))
            answer, rights, *_ = self.channel.recvmsg(MIB // 8, 2048, socket.MSG_CMSG_CLOEXEC)
            facts = marshal.loads(answer)
        if "failed" in facts:
            self.close()
            raise OSError(facts["failed"])
        self.facts: Json = facts
        self.opened: dict[Any, int] = dict(zip(facts["opened"], memoryview(rights[0][2] if rights else b"").cast("i")))
        self.view = View()
        self.proxy: Proxy | None = None

    def start(self, request: Json, streams: Sequence[int]) -> KeptChild:
        import socket

        control, far = socket.socketpair()
        with far, suppress(OSError):  # If this fails, the control socket shows it.
            socket.send_fds(self.channel, [b"."], [*streams, far.fileno()])
        return KeptChild(control, {**request, "adopts": self.facts["adopts"]})

    def close(self) -> None:
        """Running commands go on under their keepers. The launcher goes first, so that it leaves the scratch folder."""
        self.child.popen.kill()
        self.child.popen.wait()
        self.channel.close()


def guarded_git_paths(root: str) -> Iterator[str]:
    """What decides the programs that git runs, in a writable checkout or git folder."""
    names = [".git/hooks", ".git/config"] if os.path.isdir(root + "/.git") else [".git"]
    if os.path.isfile(root + "/HEAD"):
        names += ["hooks", "config"] if os.path.isdir(root + "/objects") else ["commondir", "gitdir"]
    for name in names:
        if os.path.realpath(path := os.path.join(root, name)) == path:
            if path.endswith("/hooks"):
                with suppress(OSError):  # Only what exists can be guarded.
                    os.mkdir(path)
            if os.path.exists(path):
                yield path


def unreadable_paths(level: str, limits: Limits, layers: Sequence[str]) -> list[str]:
    """The hidden paths that Landlock is to close. Unlike a mount, it holds when the user replaces or creates one."""
    if "/" in limits.writable:  # A command could not read what it has just made beside a hidden path.
        return [path for path in limits.hidden if level == "landlock" and os.path.lexists(path)]
    paths = [path for path in limits.hidden if not within_any(path, (*limits.writable, *layers))]
    return paths if level == "landlock" or can_list_around(paths) else []


def confinement_request(level: str, limits: Limits, view: View) -> Json:
    """Limits as the launcher wants them. A pinned folder cannot be renamed, which would free what is guarded in it."""
    roots = limits.writable if level == "namespace" and "/" not in limits.writable else ()
    layers = {layer.folder: f"{layer.store}/view" for layer in view.layers if limits.layered}
    stores = {os.path.dirname(layer.store) for layer in view.layers}  # The views there hide nothing.
    hidden, pinned = [*limits.hidden, *stores], set[str]()
    protected = [path for root in roots for path in guarded_git_paths(root)]
    for root in roots:
        for path in (*protected, *hidden):
            if within(path, root) and os.path.lexists(path):
                pinned.update(os.path.join(root, folder) for folder in parents(path[len(root) + 1 :]))
    real = outermost(path for path in (*view.real, *roots) if within_any(path, layers) and os.path.exists(path))
    paths = {"writable": limits.writable, "hidden": hidden, "protected": protected, "pinned": pinned, "real": real}
    paths["unreadable"] = unreadable_paths(level, limits, list(layers))
    request: Json = {key: [os.fsencode(path) for path in group] for key, group in paths.items()}
    request["layers"] = {os.fsencode(folder): os.fsencode(mount) for folder, mount in layers.items()}
    return {"level": level, "filter": not limits.network and can_filter_sockets(), **request}


class Processes:
    """Starts every process, and ends those that remain."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.policy = settings, settings.policy
        self.env = command_environment(settings)
        self.lock = threading.RLock()
        self.launchers: dict[tuple[str, bool], Launcher] = {}
        self.handed_over = ExitStack()  # What launchers opened. Commands use it even after their launcher has died.
        self.starting: set[threading.Event] = set()
        self.running: set[Process] = set()
        self.probed: Sandbox | None = None
        self.scratch_dir = ""
        self.closed = False

    def scratch(self, name: str = "") -> str:
        """A private temporary folder, or one in it. Nothing there outlasts us."""
        with self.lock:
            if not self.scratch_dir:
                places = [self.env.get(key, "") for key in ("TMPDIR", "TEMP")]
                if not (top := next((p for p in places if os.path.isabs(p) and os.access(p, os.W_OK)), "")):
                    import tempfile

                    top = tempfile.gettempdir()
                os.mkdir(path := os.path.join(real_path(top), f"codex-py-{os.urandom(4).hex()}"), 0o700)
                self.scratch_dir = path
            return private_folder(self.scratch_dir, name).rstrip(os.sep)

    def temporary(self) -> str:
        """The commands' TMPDIR. Termux's own is private to it already, and its programs meet there."""
        if ANDROID and os.path.isdir(own := self.env.get("TMPDIR", "")):
            return real_path(own)
        return self.scratch("t")  # Short, since a socket's path must be.

    def output_folder(self) -> str:
        return self.scratch("output")

    def commands_launcher(self) -> Launcher | None:
        level = self.sandbox().level
        return self.launcher(level, self.policy.network) if level == "namespace" else None

    def view(self) -> View:
        """What callers' commands see. Under full_access they have the real /tmp and caches."""
        launcher = self.commands_launcher()
        return launcher.view if launcher and self.policy.access != "full_access" else View()

    def seen(self, path: str) -> str:
        """Where the server finds what commands see at an absolute path."""
        view = self.view()
        return view.reach(view.resolve(path))

    def is_scratch(self, path: str) -> bool:
        """Whether commands can write a resolved path without changing anything of the user's."""
        if within_any(path, self.policy.hidden):
            return False
        is_root = any(within(path, root) and not within(self.temporary(), root) for root in self.policy.roots)
        return not is_root and (within(path, self.temporary()) or bool(self.view().layer_of(path)))

    def moved_caches(self, limits: Limits) -> dict[str, str]:
        if self.sandbox().level == "none" or "/" in limits.writable:
            return {}
        launcher = self.commands_launcher()
        view = launcher.view if launcher else View()

        def is_writable(path: str) -> bool:
            return within_any(path, limits.writable) or bool(view.layer_of(path))

        return moved_caches(self.env, self.settings.home, is_writable)

    def surroundings(self, limits: Limits) -> tuple[dict[str, str], Limits]:
        """The environment and the limits of a caller's command, with scratch space, caches and the proxy."""
        env, launcher = dict(self.env), self.commands_launcher()
        if launcher and launcher.proxy:
            env |= proxy_variables(env, launcher.proxy.port, bool(self.policy.hosts or limits.hosts))
        env["TMPDIR"] = temporary = self.temporary()
        if "/" in limits.writable:
            return env, limits
        env |= cache_variables(env, self.moved_caches(limits), temporary)
        return env, limits._replace(writable=(*limits.writable, temporary), layered=True)

    def launcher(self, level: str, network: bool) -> Launcher:
        key = (level, network and level == "namespace")
        with self.lock:
            if self.closed:
                raise Error("cancelled", "codex.py is shutting down.")
            if key in self.launchers and self.launchers[key].child.popen.poll() is not None:
                self.launchers.pop(key).close()
            if key not in self.launchers:
                self.launchers[key] = self.launch(*key)
            return self.launchers[key]

    def launch(self, level: str, network: bool) -> Launcher:
        """Start a launcher. The one that runs callers' commands has the layers, and with the network off the proxy."""
        stores: dict[str, str] = {}
        forwards: dict[tuple[str, int], str] = {}
        if level == "namespace" and network == self.policy.network:
            for folder in layer_folders(self.policy, self.env, self.settings.home):
                stores[folder] = os.path.join(self.scratch("layers"), folder.replace("/", "%")[-200:])
            if not network:
                forwards = {
                    **dict(islice(forwarded_ports(self.policy.hosts).items(), MAX_LISTENERS)),
                    PROXY_ADDRESS: "",
                }
        plan = {"level": level, "network": network, "scratch": self.scratch()}
        launcher = Launcher({**plan, "layers": stores, "listeners": list(forwards)}, self.env)
        opened = launcher.opened
        if layers := tuple(
            Layer(folder, store, opened[folder]) for folder, store in stores.items() if folder in opened
        ):
            for layer in layers:
                self.handed_over.callback(os.close, layer.descriptor)
            launcher.view = layered_view(layers, {*real_folders(self.policy), self.temporary()})
        if PROXY_ADDRESS in opened:
            listeners = {opened[address]: host for address, host in forwards.items() if address in opened}
            launcher.proxy = Proxy(listeners, self.policy.hosts, self.settings.env, self.visitor_of)
            self.handed_over.callback(launcher.proxy.close)
        return launcher

    def visitor_of(self, client: socket.socket) -> Process | None:
        """The command that made a connection to the proxy."""
        for started in list(self.starting):  # It may be quicker than our own note of its start.
            started.wait(5)
        kept = {child.keeper: p for p in list(self.running) if isinstance(child := p.child, KeptChild)}
        keeper = keeper_behind(client, kept)
        return kept[keeper] if keeper else None

    def probe(self, level: str) -> Launcher:
        """Run the real set-up, and see that a write outside its limits fails."""
        launcher = self.launcher(level, self.policy.network)
        if level != "none":
            inside = self.temporary()
            limits = Limits((inside,), (self.scratch("hidden"),), network=False, layered=True)
            real = (*launcher.view.real, self.scratch())  # In a layer, the write would succeed.
            request = confinement_request(level, limits, launcher.view._replace(real=real))
            request.update(argv=[], cwd=os.fsencode(inside), terminal=False)
            with open(os.devnull, "r+b") as null:
                status = launcher.start(request, [null.fileno()] * 3).wait()[0]
            if status:
                raise OSError("the system killed the attempt" if status < 0 else "it did not stop a write")
        return launcher

    def sandbox(self) -> Sandbox:
        with self.lock:
            if not self.probed:
                self.probed = self.find_level()
                if self.policy.hosts and not self.policy.network and self.probed.level != "namespace":
                    log(f"{NO_HOSTS} ({self.probed.reason}).")
            return self.probed

    def find_level(self) -> Sandbox:
        if not can_launch():
            return Sandbox("none", reason=f"codex.py has no kernel confinement on {sys.platform}")
        levels, reasons = ["namespace", "landlock", "none"], []
        if self.policy.sandbox == "off" or ANDROID:  # Android kills a process that so much as asks for Landlock.
            levels, reasons = ["none"], ["Android offers apps none" if ANDROID else "--sandbox is off"]
        elif self.policy.sandbox == "landlock":
            levels, reasons = levels[1:], ["--sandbox is landlock"]
        for level in levels:
            try:
                facts = self.probe(level).facts
                return Sandbox(level, facts["abi"], facts["adopts"], "; ".join(reasons))
            except (OSError, Error) as error:
                reasons.append(f"{'launcher' if level == 'none' else level}: {explain(error)}")
                self.close_launchers()
        return Sandbox("none", reason="; ".join(reasons))

    def start_kept(self, request: Json, limits: Limits | None, streams: Sequence[int]) -> Child | None:
        """Start under a keeper, if this host can have one."""
        if limits:
            sandbox = self.sandbox()
            if sandbox.level == "none" and not self.launchers:
                return None
            # Our own folders must exist to be hidden, or a command could plant a journal or settings in them.
            private_folder(self.policy.state_dir)
            for path in limits.hidden:
                if path.endswith("/codex-py") and within_any(path, limits.writable):
                    with suppress(Error):
                        private_folder(path)
            launcher = self.launcher(sandbox.level, limits.network)
            return launcher.start({**request, **confinement_request(sandbox.level, limits, launcher.view)}, streams)
        if not can_launch():
            return None
        try:
            launcher = self.launcher("none", True)
        except (OSError, Error):
            return None
        return launcher.start({**request, "level": "none"}, streams)

    def locate_program(self, name: str, env: Mapping[str, str], cwd: str, limits: Limits | None) -> str:
        """An earlier command may have built or installed it in a layer."""
        seen = self.seen if limits and limits.layered else str
        if program := find_program(name, env, cwd) or find_program(name, env, cwd, seen):
            return program
        exists = os.path.dirname(name) and os.path.exists(seen(os.path.join(cwd, name)))
        raise OSError("it is not executable" if exists else "no such program")

    def spawn(
        self,
        argv: Sequence[str],
        cwd: str,
        sinks: Sequence[Sink],
        *,
        stdin: Stdin = "null",
        env: Mapping[str, str] | None = None,
        limits: Limits | None = None,
        kept: bool = False,  # Limits imply a keeper.
        on_exit: Callable[[Process], object] = lambda _: None,
    ) -> Process:
        env = self.env if env is None else env
        self.starting.add(started := threading.Event())
        try:
            program = self.locate_program(argv[0], env, cwd, limits)
            with ExitStack() as theirs, ExitStack() as ours:
                streams, feed, outputs = open_streams(stdin, sinks, theirs, ours)
                request: Json = {"program": os.fsencode(program), "argv": [to_bytes(word) for word in argv]}
                request.update(cwd=os.fsencode(cwd), terminal=isinstance(stdin, tuple))
                request.update(env={os.fsencode(name): os.fsencode(value) for name, value in env.items()})
                child = self.start_kept(request, limits, streams) if limits or kept else None
                child = child or PlainChild([program, *argv[1:]], cwd, env, streams)
                process = Process(child, feed, outputs, request["terminal"])
                process.granted = limits.hosts if limits else ()
                self.running.add(process)
                ours.pop_all()
        except (OSError, ValueError) as error:
            raise Error("spawn", f"Tool execution failed: Failed to spawn '{argv[0]}': {explain(error)}") from None
        finally:
            self.starting.discard(started)
            started.set()

        def reap() -> None:
            process.reap()
            self.running.discard(process)
            on_exit(process)

        background(reap)
        if self.closed:
            process.end()
        return process

    def close_launchers(self) -> None:
        while self.launchers:
            self.launchers.popitem()[1].close()
        self.handed_over.close()

    def close(self) -> None:
        self.closed = True
        running = list(self.running)
        for process in running:
            process.end()
        for process in running:
            process.close()
        with self.lock:
            self.close_launchers()
            if self.scratch_dir:
                remove_scratch(self.scratch_dir)


# === Hints ===
# What a command's caller cannot see for itself, above all where the sandbox was the cause. A hint says only what holds
# at this level, and a next move that works. Programs often exit 0 after such a failure, so clear signs count even then.

OFFLINE_SIGNS = (
    r"(?i)network is unreachable|resolve host|name resolution|getaddrinfo|eai_again|unknownhost|listen eperm"
    r"|socket(?s:.{0,2000})not permitted|connect eperm|couldn't connect to server|connection.{0,100}not permitted"
)
REFUSED_SIGNS = r"(?i)connection refused|econnrefused|couldn't connect to server"
LOOPBACK_PORT = r"\b(localhost|127\.0\.0\.1)(?::| port |', port=)(\d{1,5})\b"
GUARD_SIGNS = "(?i:read-only file system|(?:device or )?resource busy)"
GIT_CONFIG_SIGNS = rf"(?m)^\w+: could not (?:write|lock) config file .{{0,500}}\.git/config: {GUARD_SIGNS}"
GIT_HOOK_SIGNS = rf"\.git/(?:hooks|config)\b.{{0,200}}{GUARD_SIGNS}|{GUARD_SIGNS}.{{0,200}}\.git/(?:hooks|config)\b"
SIGNAL_SIGNS = r"(?m)^.{0,200}\bp?kill(?:all)?: .{0,100}Operation not permitted$"
SOCKET_SIGNS = r"(?i)\.sock\b.{0,100}permission denied"
CACHE_SIGNS = r"(?i)poetry|pre-commit|pipenv|\.cache\b|\.npm\b|offline"
READ_ONLY_SIGNS = r"(?m)(?:: |\] |: EROFS: )[Rr]ead-only file system\b|\(Read-only file system\)"
DENIED_SIGNS = r"(?i)permission denied(?! \(publickey)|eacces"
# How programs complain when a hidden path is gone, without naming it.
SECRET_SIGNS = {
    ".ssh": r"(?i)couldn't load public key|couldn't get agent socket|permission denied \(publickey|host key verif",
    ".gnupg": r"(?i)gpg failed to sign|no secret key|gpg: .*keyblock resource",
    ".aws": r"(?i)unable to locate credentials|config profile .* could not be found",
    ".kube": r"(?i)current-context is not set|no configuration has been provided",
    ".config/gh": r"gh auth login",
    ".config/gcloud": r"gcloud auth login",
    ".git-credentials": r"could not read (?:Username|Password) for",
    ".netrc": r"could not read (?:Username|Password) for",
}


class Hints:
    """The hints for one result of a command. `text` is the command, and `output` what the result shows of it."""

    def __init__(self, processes: Processes, limits: Limits, text: str, process: Process, output: str) -> None:
        self.processes, self.limits, self.text, self.process = processes, limits, text, process
        self.output = output if len(output) <= 20_000 else f"{output[:5000]}\n{output[-15_000:]}"
        self.level, self.policy = processes.sandbox().level, processes.policy
        self.failed = bool(process.status) and not process.ended_by_us

    def all(self) -> list[str]:
        hints = list(self.of_process())
        if self.level != "none":
            hints += list(self.of_hosts()) or self.of_network()
            hints += list(self.of_hidden_paths()) or self.of_writes()
            hints += self.of_neighbours()
            hints += self.of_caches()
        return hints

    def shows(self, signs: str) -> bool:
        return bool(self.output and re.search(signs, self.output))

    def of_process(self) -> Iterator[str]:
        process = self.process
        if process.leftovers and not process.ended_by_us:
            yield f"Ended {plural(process.leftovers, 'leftover background program')}."
        if process.status == -9 and not process.ended_by_us:
            cause = "Android's limit on child processes (see Developer options)" if ANDROID else "a lack of memory"
            yield f"Something else killed it, perhaps {cause}."
        if process.status == 126 and self.shows("Permission denied"):
            yield "If the file is not executable, give it to its interpreter, as in: bash FILE"
        rebased = process.status == 0 and re.search(r"\brebase\b.{0,200} -(?:i|-interactive)\b", self.text)
        if rebased and not re.search("(?i)editor|autosquash|--exec| -x ", self.text):
            example = "GIT_SEQUENCE_EDITOR=\"sed -i '2s/pick/fixup/'\""
            yield f"No editor opens here, so the rebase took its list unchanged. To edit that, set {example}."

    def of_hosts(self) -> Iterator[str]:
        refused = self.process.refused
        noted = {host: refused.pop(host) for host in list(refused)}
        if lacking := [host for host, error in noted.items() if error.code == "host_refused"]:
            advice = f"The operator can allow that with --allow-host {','.join(lacking)}."
            if self.limits.can_ask:
                advice = f"To ask the user for that, run it again with hosts={dumps(lacking)}. {advice}"
            yield f"The sandbox refused the connection to {', '.join(lacking)}. {advice}"
        yield from (f"Could not reach {host}: {error}." for host, error in noted.items() if host not in lacking)

    def of_network(self) -> Iterator[str]:
        if self.limits.network or not self.failed:
            return
        if self.level != "namespace":
            if self.shows(OFFLINE_SIGNS) or self.shows(REFUSED_SIGNS):
                advice = "The operator can allow it with --network." + (f" {NO_HOSTS}." if self.policy.hosts else "")
                yield f"The sandbox keeps the network off, loopback too. {advice}"
        elif self.shows(REFUSED_SIGNS):
            named = re.search(LOOPBACK_PORT, f"{self.output}\n{self.text}")
            flags = f"--allow-host {':'.join(named.groups()) if named else 'localhost:PORT'}, or --network"
            yield f"Commands share a loopback of their own. A server that none of them started takes {flags}."
        elif self.shows(OFFLINE_SIGNS):
            way = "Only programs that use $HTTPS_PROXY can reach a host that --allow-host names."
            yield f"The sandbox keeps the network off. {way} The operator can allow all of it with --network."

    def of_hidden_paths(self) -> Iterator[str]:
        home = real_path(self.processes.settings.home) + os.sep
        searched = self.text + (self.output if self.failed else "")
        hidden = [path for path in self.limits.hidden if self.concerns(path, home, searched) and os.path.lexists(path)]
        if hidden:
            names = ", ".join(f"~/{path[len(home) :]}" if path.startswith(home) else path for path in hidden)
            advice = "Leave this step to the user."
            if self.failed and self.shows("failed to write commit object|unable to sign the tag"):
                advice = "Leave the signing to the user, or go without it: git commit --no-gpg-sign, git tag --no-sign."
            yield f"The sandbox hides {names} from commands, so what is there seems empty, missing or closed. {advice}"

    def concerns(self, path: str, home: str, searched: str) -> bool:
        """Whether the command or its failure names a hidden path, or is what a program says for want of it."""
        if self.failed and path.startswith(home) and self.shows(SECRET_SIGNS.get(path[len(home) :], "(?!)")):
            return True
        if os.path.basename(path) not in searched:
            return False
        in_writable = within_any(path, (folder for folder in self.limits.writable if folder != "/"))
        if in_writable and self.level == "landlock":
            return False  # It is not hidden there, as the sandbox's line says.
        spellings = [path, *(path[len(root) + 1 :] for root in self.policy.roots if within(path, root))]
        spellings += [f"{start}/{path[len(home) :]}" for start in ("~", "$HOME") if path.startswith(home)]
        return bool(re.search(rf"(?<![\w./-])(?:{'|'.join(map(re.escape, spellings))})(?![\w.-])", searched))

    def of_writes(self) -> Iterator[str]:
        if "/" in self.limits.writable:
            return
        guarded = self.level == "namespace" and self.limits.writable
        if guarded and self.shows(GIT_CONFIG_SIGNS):
            advice = "Name the remote and the branch in each command, and give settings as git -c NAME=VALUE."
            yield (
                f"The sandbox keeps .git/config read-only, so no setting, remote or upstream was saved. {advice} "
                "Changing it takes --access full_access."
            )
        elif guarded and self.shows(GIT_HOOK_SIGNS):
            yield "The sandbox keeps .git/hooks and .git/config read-only. Changing them takes --access full_access."
        elif self.shows(READ_ONLY_SIGNS) if self.level == "namespace" else self.failed and self.shows(DENIED_SIGNS):
            places = f"{'the workspace and ' if self.limits.writable else ''}$TMPDIR ({self.processes.temporary()})"
            flag = "--writable DIR" if self.limits.writable else "--access workspace_write"
            yield f"The sandbox may have refused a path. Commands can write in {places}. Anything else takes {flag}."
        elif self.failed and self.shows("(?i)invalid cross-device link|exdev"):
            yield (
                "In the sandbox no rename or hard link leads from one writable folder to another, and no folder that "
                "was in /tmp or a cache beforehand can be renamed. Use mv or cp, which copy."
            )

    def of_neighbours(self) -> Iterator[str]:
        abi = self.processes.sandbox().abi
        if abi >= 6 and self.shows(SIGNAL_SIGNS):
            yield "A command can signal only what it started itself. End another command with write_stdin and kill."
        if abi >= 9 and self.failed and "/" not in self.limits.writable and self.shows(SOCKET_SIGNS):
            yield "The sandbox closes Unix sockets outside, such as Docker's. They take --access full_access."

    def of_caches(self) -> Iterator[str]:
        """A program that keeps environments in its cache finds none in an empty one, and does not say so."""
        if not self.failed or not re.search(CACHE_SIGNS, self.text + self.output):
            return
        caches = self.processes.moved_caches(self.limits)
        if moved := {name: place for name, place in caches.items() if os.path.isdir(place)}:
            variables, flags = " and ".join(CACHES[name] for name in moved), " --writable ".join(moved.values())
            yield (
                f"The sandbox has no copy-on-write caches here, so it points {variables} into $TMPDIR, where nothing "
                f"that the user installed is found. The operator can open the real ones with --writable {flags}."
            )


# === Command checks ===
# From what a caller asks for to a command that may run: the rules are given the real disk and history, and the user
# is asked for what is lacking.

PROFILES = ("workspace_locked", "workspace_plus_roots", "system_unlocked")
MAX_GLOB_NAMES = 500_000
MAX_ASKED_HOSTS = 20


class Command(NamedTuple):
    """A command that has passed the rules."""

    argv: list[str]
    cwd: str
    limits: Limits
    workspace: Workspace
    text: str  # As the caller gave it.


def command_limits(workspace: Workspace, profile: str | None, level: str) -> Limits:
    policy = workspace.policy
    if profile == "system_unlocked" or (profile is None and policy.access == "full_access"):
        policy.require("full_access", "the profile system_unlocked")
        return Limits(("/",), policy.hidden, policy.network)
    writable = [workspace.root, *policy.writable, *(policy.roots if profile == "workspace_plus_roots" else ())]
    if linked := git_folders(workspace.root):
        # Only a mount can guard the hooks and the config inside a writable folder. Else grant just enough to commit.
        own, common = linked
        shared = [common] if level == "namespace" else [f"{common}/{name}" for name in ("objects", "refs", "logs")]
        writable += [own, *(path for path in shared if os.path.isdir(path) and not os.path.islink(path))]
    return Limits(tuple(writable) if policy.permits("workspace_write") else (), policy.hidden, policy.network)


class Site:
    """The `Ground` of one command: the disk as that command will see it, and its workspace's history."""

    def __init__(
        self, processes: Processes, timeline: Timeline, workspace: Workspace, limits: Limits, cwd: str, cancel: Cancel
    ) -> None:
        self.processes = processes
        self.timeline = timeline
        self.workspace = workspace
        self.limits = limits
        self.cancel = cancel
        self.root = workspace.root
        level, unfenced = processes.sandbox().level, "/" in limits.writable
        self.confined = level != "none"
        self.fenced = self.confined and not unfenced
        self.private_network = level == "namespace" and not limits.network
        self.view = View() if unfenced else processes.view()
        scratch = {} if unfenced else {"TMPDIR": processes.temporary()}
        self.variables: Mapping[str, str] = {**processes.env, **scratch, "PWD": cwd}
        self.names_left = MAX_GLOB_NAMES

    def resolve(self, path: str) -> str:
        self.cancel.check()
        return self.view.resolve(path)

    def seen(self, path: str) -> str:
        return self.view.reach(self.resolve(path))

    def is_folder(self, path: str) -> bool:
        return len(path) <= MAX_PATH_CHARS and os.path.isdir(self.seen(path))

    def is_file(self, path: str) -> bool:
        return len(path) <= MAX_PATH_CHARS and os.path.isfile(self.seen(path))

    def is_scratch(self, path: str) -> bool:
        return self.processes.is_scratch(path) and not within(path, self.root)

    def is_own(self, path: str) -> bool:
        if within_any(path, (self.root, self.processes.temporary())):
            return True
        return self.is_scratch(path) and not os.path.lexists(path)

    def names(self, folder: str) -> list[str]:
        try:
            names = sorted(os.listdir(self.seen(folder)))
        except OSError:
            names = []
        self.names_left -= 1 + len(names)
        if self.names_left < 0:
            raise Error("too_large", f"Its globs cover more than {MAX_GLOB_NAMES} names. Narrow them.")
        return names

    def matches(self, pattern: str, options: set[str]) -> list[str]:
        """What bash's globbing would give, under its options."""
        from fnmatch import fnmatchcase

        first, *parts = pattern.split("/")
        fold = str.lower if "nocaseglob" in options else str
        paths = [first + "/"]
        for part in parts:
            if part == "**" and "globstar" in options:
                for path in paths:  # The list grows as it is read.
                    names = [] if os.path.islink(path) else self.names(path)
                    paths += [os.path.join(path, name) for name in names if name[0] != "." or "dotglob" in options]
            elif re.search(r"[*?[]", part):
                dots = part.startswith(".") or "dotglob" in options
                found = ((path, name) for path in paths for name in self.names(path) if dots or name[0] != ".")
                paths = [os.path.join(path, name) for path, name in found if fnmatchcase(fold(name), fold(part))]
            else:
                paths = [os.path.join(path, part) for path in paths]
        return paths

    def check_path(self, path: str, writes: bool) -> None:
        resolved = self.resolve(path)
        home = next((root for root in (self.root, *self.limits.writable) if within(resolved, root)), self.root)
        if not within(resolved, home):
            advice = "Use a path inside it."
            if "*" not in self.workspace.policy.deny:
                advice = (
                    f"Use a path inside it, or in the scratch folder $TMPDIR, which is {self.processes.temporary()}"
                )
            raise Error("outside_workspace", f"Policy violation: '{path}' is outside workspace root '{home}'. {advice}")
        Workspace(home, self.workspace.policy).locate(resolved, write=writes)

    def history_gap(self) -> str:
        return self.timeline.why_off() if self.workspace.policy.permits("workspace_write") else "access is read_only"

    def unsaved(self, paths: Sequence[str]) -> list[str]:
        return self.timeline.unsaved([self.workspace.relative(path) for path in paths], self.cancel)


class Order(NamedTuple):
    """A command as a caller gave it: a shell string, or a program and its arguments."""

    command: str | Sequence[str]
    folder: str = ""
    profile: str | None = None
    hosts: Sequence[str] | None = None  # Those that it asks for. None where the caller has no way to name any.
    masix: bool = False  # Whether MasiX's deny list holds whole.

    @property
    def text(self) -> str:
        return self.command if isinstance(self.command, str) else " ".join(map(shell_quote, self.command))


def working_folder(workspace: Workspace, order: Order) -> str:
    policy = workspace.policy
    reaches = {"workspace_plus_roots": policy.roots, "system_unlocked": (os.path.abspath(os.sep),)}
    reach = reaches.get(order.profile or "", ())
    home = next((root for root in reach if within(real_path(order.folder, workspace.root), root)), workspace.root)
    outer = Workspace(home, policy)
    return outer.absolute(outer.locate_folder(os.path.join(workspace.root, order.folder) if reach else order.folder))


def check_runnable(order: Order, policy: Policy, sandbox: Sandbox) -> None:
    spelled = "".join(order.command)
    if not spelled.strip() or "\0" in spelled or len(spelled) > MAX_COMMAND_CHARS:
        raise Error("invalid_input", f"A command must have 1 to {MAX_COMMAND_CHARS} characters, none of them NUL.")
    if order.hosts and (len(order.hosts) > MAX_ASKED_HOSTS or "*" in "".join(order.hosts)):
        raise Error("invalid_input", f"Invalid input: hosts takes at most {MAX_ASKED_HOSTS} names, each without a *.")
    if sandbox.level == "none" and (policy.access == "read_only" or policy.sandbox in ("require", "landlock")):
        demand = "read_only access" if policy.access == "read_only" else f"--sandbox {policy.sandbox}"
        raise Error("unconfined", f"No command runs: {demand} needs kernel confinement ({sandbox.reason}).")


def judge_order(order: Order, site: Site, grants: Grants, shell: str) -> Verdict:
    policy = site.workspace.policy
    permissions = Permissions(policy, site, grants.programs, order.masix)
    if isinstance(order.command, str):
        verdict = permissions.check_script(order.command, shell or "sh")
    else:
        verdict = permissions.check_argv(order.command)
    wanted = dict.fromkeys(host for name in order.hosts or () for host in parse_host(name))
    if site.confined and not site.limits.network:
        missing = [host for host in wanted if not host_allowed((*policy.hosts, *grants.hosts), host)]
        verdict.lacks.extend(host_lacks(missing, can_open=site.private_network))
    return verdict


def prepare_command(
    processes: Processes, timeline: Timeline, workspace: Workspace, order: Order, user: User, cancel: Cancel
) -> Command:
    """Check a command, ask the user for what it lacks, and decide where and how it runs."""
    sandbox = processes.sandbox()
    limits, cwd = command_limits(workspace, order.profile, sandbox.level), working_folder(workspace, order)
    check_runnable(order, workspace.policy, sandbox)
    shell = next((name for name in ("bash", "sh") if find_program(name, processes.env)), "")

    def judge(grants: Grants) -> Verdict:
        return judge_order(order, Site(processes, timeline, workspace, limits, cwd, cancel), grants, shell)

    grants = user.grants.copy()
    verdict = judge(grants)
    if verdict.lacks:
        grants = obtain_grants(user, verdict.lacks, permission_question(order.text, cwd, verdict.lacks), cancel)
        verdict = judge(grants)  # The tree may have changed while the question stood.
    if verdict.lacks:
        raise lacks_error(verdict.lacks)
    argv = list(verdict.argv) or shell_argv(shell, verdict.script)
    limits = limits._replace(hosts=tuple(sorted(grants.hosts)), can_ask=bool(user.ask) and order.hosts is not None)
    return Command(argv, cwd, limits, workspace, order.text)


def shell_argv(shell: str, script: str) -> list[str]:
    if not shell:
        raise Error("unsupported", "There is no sh on PATH, so run one program at a time, without shell syntax.")
    # Debian's bash reads ~/.bashrc even with -c when it believes that sshd started it.
    options = ["--norc", "-c"] if shell == "bash" else ["-c"]
    return [shell, *options, *["--"] * script.startswith(("-", "+")), script]


# === Commands ===
# A caller's command under the policy. Whichever tool or verb it comes from, it is checked against the rules, counted
# against one cap, started inside its limits between two looks at the tree, and ends in one record.

LAST_LOOK_SECS = 5
UNREAD_EXIT_SECS = 300
QUIET_SECS = 0.1
# An unfinished line that ends as prompts do, and is not a test runner's or a download's progress.
PROMPT = r"(?:\A|[\r\n])(?![^\r\n]*(?:\.py::|\d%\]? ?\Z))(?:[^\r\n]*[>$#:?%)\]]|\.\.\.) ?\Z"


def start_command(processes: Processes, command: Command, sinks: Sequence[Sink], stdin: Stdin = "null") -> Process:
    env, limits = processes.surroundings(command.limits)
    env["PWD"] = command.cwd
    if isinstance(stdin, tuple):  # Python's newer prompt redraws its line at each key, which reads badly as text.
        env.update(TERM="xterm-256color", PYTHON_BASIC_REPL="1")
    return processes.spawn(command.argv, command.cwd, sinks, stdin=stdin, env=env, limits=limits)


def signal_name(number: int) -> str:
    import signal

    return next((known.name for known in signal.Signals if known == number), f"SIG{number}")


def sandbox_line(processes: Processes, limits: Limits) -> str:
    sandbox = processes.sandbox()
    gaps = ", ".join(sandbox.gaps(limits))
    return f"[sandbox: {sandbox.level}; not enforced: {gaps}]" if gaps else f"[sandbox: {sandbox.level}]"


def worktree_users(policy: Policy, root: str) -> str | None:
    """The folder of leases on the managed worktree that a path lies in, if it lies in one."""
    if not within(root, policy.worktrees_dir):
        return None
    name = root[len(policy.worktrees_dir) :].strip(os.sep).partition(os.sep)[0]
    return os.path.join(policy.state_dir, "occupied", name)


@contextmanager
def occupying(workspace: Workspace, who: str) -> Iterator[None]:
    """Keep any codex.py from removing the managed worktree that something is at work in."""
    with ExitStack() as stack:
        if users := worktree_users(workspace.policy, workspace.root):
            with state_lock(users):
                if not os.path.isdir(workspace.root):
                    raise Error("not_found", f"The worktree {workspace.root} has just been closed.")
                stack.callback(Lease(os.path.join(users, "leases"), {"who": who}).close)
        yield


class Exit(NamedTuple):
    """How a command stands, or how it ended."""

    status: int | None  # None while it runs. Negative for a signal.
    secs: float
    changed: Changed
    timed_out: bool = False

    @property
    def code(self) -> int | None:
        return self.status if self.status is not None and self.status >= 0 else None

    @property
    def signal(self) -> str | None:
        return signal_name(-self.status) if self.status and self.status < 0 else None


class Running:
    """A command from its start until the look after it. It lets go of what it holds by itself, asked or not."""

    def __init__(self, command: Command, process: Process, watch: Watch, held: ExitStack) -> None:
        self.command = command
        self.process = process
        self.watch = watch
        self.over = False
        background(self.conclude, held)

    def conclude(self, held: ExitStack) -> None:
        try:
            with held:
                self.process.wait(None, Cancel())
        finally:
            with self.process.changed:
                self.over = True
                self.process.changed.notify_all()

    def check(self, cancel: Cancel) -> Exit:
        """How it stands, with what it has changed since it was last asked."""
        process, status = self.process, self.process.status
        if status is None:
            self.watch.look(cancel)
            self.watch.attend(False)
        else:
            cancel.wait(process.changed, lambda: self.over, None)
        return Exit(status, (process.finished or time.monotonic()) - process.began, self.watch.report(cancel))

    def finish(self, timeout_secs: float | None, cancel: Cancel, progress: Callable[[str], object] = len) -> Exit:
        """Wait for the exit, with a sign of life each second. It is ended at the limit, or on a cancel."""
        process = self.process
        deadline = time.monotonic() + (float("inf") if timeout_secs is None else timeout_secs)
        try:
            while not (ended := process.wait(min(deadline - time.monotonic(), 1), cancel)):
                if time.monotonic() >= deadline:
                    break
                progress(f"running for {time.monotonic() - process.began:.0f} s")
        finally:
            process.close()
        return self.check(cancel)._replace(timed_out=not ended)

    def hints(self, processes: Processes, output: str) -> Hints:
        return Hints(processes, self.command.limits, self.command.text, self.process, output)

    def close(self) -> None:
        self.process.close()
        Cancel().wait(self.process.changed, lambda: self.over, LAST_LOOK_SECS)


class Commands:
    """The one owner of a server's commands. None runs uncounted, or unseen by history without saying so."""

    def __init__(self, processes: Processes, history: History) -> None:
        self.processes = processes
        self.history = history
        self.changed = threading.Condition()
        self.slots: list[bool] = []  # For each open command, whether it may stay for good.

    def prepare(self, workspace: Workspace, order: Order, user: User, cancel: Cancel) -> Command:
        return prepare_command(self.processes, self.history.of(workspace), workspace, order, user, cancel)

    @contextmanager
    def slot(self, lasting: bool, cancel: Cancel) -> Iterator[None]:
        """A place under the cap. It is worth waiting for only while some command has a time limit."""
        with self.changed:
            cancel.wait(self.changed, lambda: len(self.slots) < MAX_PROCESSES or all(self.slots), None)
            if len(self.slots) >= MAX_PROCESSES:
                advice = "End one with write_stdin and kill, or list them with write_stdin alone."
                raise Error("busy", f"{MAX_PROCESSES} processes are running already. {advice}")
            self.slots.append(lasting)
            self.changed.notify_all()
        try:
            yield
        finally:
            with self.changed:
                self.slots.remove(lasting)
                self.changed.notify_all()

    def start(
        self, command: Command, sinks: Sequence[Sink], cancel: Cancel, stdin: Stdin = "null", lasting: bool = False
    ) -> Running:
        with ExitStack() as stack:
            stack.enter_context(self.slot(lasting, cancel))
            stack.enter_context(occupying(command.workspace, "a command"))
            watch = Watch(self.history.of(command.workspace), command.workspace, command.text, cancel)
            stack.callback(watch.look, self.history.closing, last=True)
            process = start_command(self.processes, command, sinks, stdin)
            return Running(command, process, watch, stack.pop_all())

    def close(self) -> None:
        """End what still runs, and give the last looks a moment. One that is cut off is made up for by the next."""
        self.processes.close()
        Cancel().wait(self.changed, lambda: not self.slots, LAST_LOOK_SECS)
        self.history.close()


class Job(NamedTuple):
    """A command that callers come back to."""

    number: int
    running: Running
    output: Transcript

    @property
    def process(self) -> Process:
        return self.running.process

    @property
    def command(self) -> Command:
        return self.running.command

    def settle(self, window_secs: float, cancel: Cancel, progress: Callable[[str], object], eager: bool) -> None:
        """Wait for the exit, the window's end, or silence at a prompt. With `eager`, silence after any output."""
        deadline, process, output = time.monotonic() + window_secs, self.process, self.output
        for tick in count(1):
            if process.status is not None or (left := deadline - time.monotonic()) <= 0:
                return
            if tick % 40 == 0:
                progress(f"running for {time.monotonic() - process.began:.0f} s")
            with process.changed:
                seen, last = output.last_arrival, output.ending
            waiting = last and (eager or re.search(PROMPT, strip_escapes(last.decode(errors="replace"))))
            if waiting and time.monotonic() - seen >= QUIET_SECS:
                return
            process.wait(min(left, QUIET_SECS / 4), cancel)


class Jobs:
    """One toolbox's jobs, by number. Those that have exited stay for a while, until their status is read."""

    def __init__(self, commands: Commands) -> None:
        self.commands = commands
        self.table: dict[int, Job] = {}
        self.numbers = count(1)
        self.lock = threading.Lock()

    def start(self, command: Command, size: tuple[int, int] | None, cancel: Cancel) -> Job:
        output = Transcript(self.commands.processes.output_folder, size[0] if size else 0)
        # Given no path and an open pipe, ripgrep would search the pipe.
        stdin = size or ("null" if re.search(r"(?:^|[;&\n])\s*rg\s", command.text) else "pipe")
        running = self.commands.start(command, [output.add], cancel, stdin, lasting=True)
        with self.lock:
            finished = sorted((job.process.finished, job.number) for job in self.table.values() if job.process.finished)
            for age, (when, number) in enumerate(reversed(finished)):
                if age >= MAX_PROCESSES or when < time.monotonic() - UNREAD_EXIT_SECS:
                    del self.table[number]
            job = Job(next(self.numbers), running, output)
            self.table[job.number] = job
        return job

    def forget(self, job: Job) -> None:
        with self.lock:
            self.table.pop(job.number, None)

    def of(self, root: str | None = None) -> list[Job]:
        with self.lock:
            return [job for job in self.table.values() if root in (None, job.command.workspace.root)]

    def close(self) -> None:
        for job in self.of():
            job.process.end()
        for job in self.of():
            job.running.close()
            self.forget(job)


# === Git ===
# Plain git runs programs that a repository's configuration names, and commands may have written that configuration.
# So every call is hardened.

GIT_HARDENING = (
    "core.fsmonitor=false core.hooksPath=/dev/null diff.autoRefreshIndex=false safe.bareRepository=explicit "
    "log.showSignature=false protocol.allow=never gc.auto=0 maintenance.auto=false submodule.recurse=false"
)


class Git(NamedTuple):
    processes: Processes
    folder: str
    options: tuple[str, ...] = ()
    variables: Mapping[str, str] = {}
    limits: Limits | None = None

    def run(self, *args: str, feed: bytes = b"", quiet: bool = False) -> bytes:
        """Git's output. A failure raises, or with `quiet` gives nothing."""
        if not find_program("git", self.processes.env):
            raise Error("no_git", "This needs git, which is not installed.")
        config = [part for pair in (*GIT_HARDENING.split(), *self.options) for part in ("-c", pair)]
        env = {**self.processes.env, "GIT_ALLOW_PROTOCOL": "", "GIT_NO_LAZY_FETCH": "1", "LC_ALL": "C"}
        env.update(self.variables)
        argv, out, errors = ["git", "--no-pager", "--no-optional-locks", *config, *args], bytearray(), Output(2000)
        sinks: list[Sink] = [out.extend, errors.add]
        process = self.processes.spawn(argv, self.folder, sinks, stdin="pipe", env=env, limits=self.limits)
        process.write(feed, 300, Cancel())
        process.release_stdin()
        process.finish(300, Cancel())
        if process.status and not quiet:
            raise Error("git", f"git {args[0]} failed: {errors.take()[0].strip() or 'it took too long'}")
        return b"" if process.status else bytes(out)

    def line(self, *args: str, quiet: bool = False) -> str:
        return os.fsdecode(self.run(*args, quiet=quiet)).removesuffix("\n")

    def for_content(self) -> Git:
        """For calls that read or write checked-out files: no filters, and confined in case one is added meanwhile."""
        keys = self.line("config", "--null", "--name-only", "--get-regexp", r"^filter\.", quiet=True).split("\0")
        names = {key.rpartition(".")[0] for key in keys if key}
        if any("=" in name for name in names):
            raise Error("git", "This repository has a filter with '=' in its name, which cannot be switched off.")
        blanks = (f"{name}.{key}" for name in names for key in ("clean=", "smudge=", "process=", "required=false"))
        common = real_path(self.line("rev-parse", "--git-common-dir"), self.folder)
        writable = (common, private_folder(self.processes.policy.worktrees_dir))
        return self._replace(options=tuple(blanks), limits=Limits(writable, self.processes.policy.hidden, False))


# === Marks ===
# Places in a timeline that a view counts from. Version 0.1.0 kept each as a tree in a git repository of its own. Such a
# mark is carried over when it is first used: what differs from it then becomes an entry that only it knows.

MarkName = Literal["workspace_open", "last_shown", "unfinished", "pages"]


class Mark(NamedTuple):
    after: str  # The newest entry that it already includes.
    upgrade: str = ""  # The entry that leads from an old mark up to there.
    through: str = ""  # Where a diff that is read in pages ends.


class OldMark(NamedTuple):
    tree: str  # Empty if there was no git: then only the backups tell what changed.
    time_ns: int
    backup: str  # The newest backup that it already includes.
    left_out: Sequence[str] = ()


def stored_marks(workspace: Workspace) -> dict[str, Mark | OldMark]:
    record = workspace_record(workspace.policy, workspace.id) or {}
    old: dict[str, OldMark] = {
        name: OldMark(*record[name]) for name in ("workspace_open", "last_shown") if name in record
    }
    return {**old, **{name: Mark(*mark) for name, mark in field(record, "marks", dict).items() if mark}}


def save_marks(workspace: Workspace, marks: Mapping[MarkName, Mark | None]) -> None:
    """The caller holds the history lock."""
    kept = field(workspace_record(workspace.policy, workspace.id), "marks", dict)
    save_workspace(workspace, marks={**kept, **marks})


def mark_opening(timeline: Timeline, again: bool, cancel: Cancel) -> None:
    """Mark, in the background, that a workspace is opened. Unless it is opened `again`, earlier marks stand."""

    def work() -> None:
        timeline.catch_up(cancel, begin=True)
        now, known = Mark(timeline.store.newest), stored_marks(timeline.workspace)
        marks: dict[MarkName, Mark | None] = {"workspace_open": now} if "last_shown" in known else {}
        save_marks(timeline.workspace, marks or {"workspace_open": now, "last_shown": now})

    if again or not (timeline.ahead or "last_shown" in stored_marks(timeline.workspace)):
        timeline.do_first(work, cancel)


def steps_from(store: Store, mark: Mark, warnings: list[str]) -> list[HistoryEntry]:
    if store.lacks_after(mark.after) or (mark.upgrade and mark.upgrade not in store.paths):
        warnings.append(PRUNED)
    entries = [entry for entry in store.entries(mark.after) if not mark.through or entry.id <= mark.through]
    steps = [entry for entry in entries if entry.is_step or entry.kind == "unreadable"]
    return [store.entry(mark.upgrade), *steps] if mark.upgrade in store.paths else steps


def old_tree(processes: Processes, timeline: Timeline, mark: OldMark) -> Iterator[tuple[str, Blob | None]]:
    """Each path that differs from an old mark's tree, as that has it."""
    workspace, index = timeline.workspace, timeline.store.index
    folder = os.path.join(workspace.policy.state_dir, "checkpoints", workspace.id)
    git = Git(processes, workspace.root, variables={"GIT_DIR": folder, "GIT_CONFIG_GLOBAL": os.devnull})
    rows = (row.partition(b"\t") for row in git.run("ls-tree", "-r", "-z", "--full-tree", mark.tree).split(b"\0")[:-1])
    saved = {os.fsdecode(name): facts.decode().split() for facts, _, name in rows}
    for path, (mode_digits, _, blob_id) in saved.items():
        now, mode = None, int(mode_digits, 8)
        with suppress(Error, OSError):
            now = file_only(workspace.read(path))
        if now and git_mode(now) == mode_digits:
            if blob_matches(blob_id, now.data):
                continue
            mode = now.mode  # Git knows the executable bit; the other bits are taken as they are.
        yield path, Blob(git.run("cat-file", "blob", blob_id), mode | 0o777 if stat.S_ISLNK(mode) else mode)
    ignores, folders = timeline.ignores(), {folder for path in saved for folder in parents(path)}
    for path, version in list(index.below("")):
        if path in saved or path in folders or version.opaque or ignores.ignored(path, is_dir(version)):
            continue
        # That tree left out nested repositories, and files that were ignored at the time. Neither is new.
        nested = any(index.version(f"{folder}/.git") for folder in (path, *parents(path)))
        if not nested and (info := workspace.stat(path)) and info.st_ctime_ns >= mark.time_ns - FINE_TICK_NS:
            yield path, None


def upgrade_mark(processes: Processes, timeline: Timeline, old: OldMark, author: str, warnings: list[str]) -> Mark:
    """The caller holds the history lock, and has just looked."""
    store, workspace = timeline.store, timeline.workspace
    if not workspace.policy.permits("workspace_write"):
        return Mark(old.backup)
    before: dict[str, Version | None] = {}
    for delta in net_deltas(timeline, steps_from(store, Mark(old.backup), []), warnings):
        if not delta.ignored:
            before[delta.path] = delta.before
    with store.contents.adding() as sync:
        try:
            for path, blob in old_tree(processes, timeline, old) if old.tree else ():
                before[path] = version = version_of(blob)
                if blob and version:
                    store.contents.add(version.digest, blob.data)
        except Error as error:
            warnings.append(f"A mark of version 0.1.0 can be read only in part, so changes may be missing: {error}")
        deltas = [Delta(path, version, survey(workspace, path, ())) for path, version in before.items()]
        deltas = [delta for delta in deltas if not same_state(delta.before, delta.after)]
        for delta in deltas:
            for version in delta.versions:
                if version.hashed and (data := timeline.content(delta.path, version)) is not None:
                    store.contents.add(version.digest, data)
        sync()
        entry = HistoryEntry(backup_id_after(store.newest), "upgrade", "changes since a mark of version 0.1.0", author)
        store.add(entry, deltas)
    return Mark(entry.id, entry.id)


# === Worktrees ===
# Linked git worktrees that we make, and remove only when no work would be lost.

WORKTREE_IDLE_SECS = 3 * 24 * 3600
SUBMODULE_MODE = "160000"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\n"


def tracked_entries(git: Git, *pathspecs: str) -> Iterator[tuple[str, str, str]]:
    """The mode, the object and the path of each."""
    for row in filter(None, git.line("ls-files", "--stage", "-z", "--", *pathspecs).split("\0")):
        facts, _, path = row.partition("\t")
        mode, blob_id, _ = facts.split()
        yield mode, blob_id, path


def lfs_pointer(path: str) -> tuple[str, bytes] | None:
    """The mode and the pointer that Git LFS would commit for a file."""
    import hashlib

    with suppress(OSError), open(os.open(path, O_READ), "rb") as file:
        if stat.S_ISREG(mode := os.fstat(file.fileno()).st_mode):
            digest = hashlib.sha256()
            while piece := file.read(MIB):
                digest.update(piece)
            pointer = LFS_POINTER + f"oid sha256:{digest.hexdigest()}\nsize {file.tell()}\n".encode()
            return git_mode(Blob(b"", mode)), pointer
    return None


def uncommitted(git: Git, *options: str) -> Iterator[str]:
    """The rows of `git status`. With its filter off, git takes an LFS file for changed once its time stamp has."""
    rows = git.line("status", "--porcelain=v1", "-z", "--no-renames", *options).split("\0")[:-1]
    modified = any(row.startswith(" M") for row in rows)
    lfs = {path: facts for *facts, path in tracked_entries(git, ":(attr:filter=lfs)")} if modified else {}
    for row in rows:
        state, path = row[:2], row[3:]
        now = lfs_pointer(os.path.join(git.folder, path)) if state == " M" and path in lfs else None
        if not (now and now[0] == lfs[path][0] and blob_matches(lfs[path][1], now[1])):
            yield f"{state} {quote_name(path)}"


def worktree_gaps(processes: Processes, workspace: Workspace) -> Iterator[str]:
    """What a worktree lacks, since making it runs no filter and fetches nothing."""
    git = Git(processes, workspace.root)
    modules = (path for mode, _, path in tracked_entries(git) if mode == SUBMODULE_MODE)
    if empty := [path for path in modules if not names_in(workspace.absolute(path))]:
        advice = "`git submodule update --init` fills them, if commands may reach their remotes"
        yield f"Submodules are empty in this worktree: {some_of(empty)}. {advice}."
    lfs = [path for _, _, path in tracked_entries(git, ":(attr:filter=lfs)")]
    if pointers := [path for path in lfs if read_small(workspace.absolute(path), limit=100).startswith(LFS_POINTER)]:
        advice = "`git lfs checkout` fills in those that the source has"
        yield f"Git LFS files hold pointers in place of their content: {some_of(pointers)}. {advice}."
    unfiltered = (":(exclude,attr:!filter)", ":(exclude,attr:-filter)", ":(exclude,attr:filter=lfs)")
    if others := [path for _, _, path in tracked_entries(git, ".", *unfiltered)]:
        yield f"Files were checked out as git stores them, without their filter: {some_of(others)}."


def top_of_repository(processes: Processes, folder: str) -> str:
    try:
        return Git(processes, folder).line("rev-parse", "--show-toplevel")
    except Error as error:
        if error.code != "git":
            raise
        if not repository_top(folder):
            raise Error("git", f"{folder} is not in a git repository. Open it as a checkout.") from None
        # Such as for safe.directory, where git's own words say what the user can do.
        raise Error("git", f"Git refuses the repository of {folder}. Open it as a checkout. {error}") from None


def create_worktree(processes: Processes, source: Workspace, base_ref: str) -> Workspace:
    policy = source.policy
    policy.require("workspace_write", "a worktree")
    checkout = admit(policy, top_of_repository(processes, source.root))
    top = checkout.root
    git = Git(processes, top).for_content()
    if not git.line("rev-parse", "--verify", "-q", "HEAD", quiet=True):
        raise Error("git", f"{top} has no commits yet. Commit once, or open it as a checkout.")
    query = ("rev-parse", "--verify", "-q", base_ref + "^{commit}")
    if base_ref.startswith("-") or not (sha := git.line(*query, quiet=True)):
        raise Error("git", f"baseRef '{base_ref}' is not a commit, branch or tag of {top}.")
    dirty = any(uncommitted(git, "--ignore-submodules"))
    name = re.sub(r"[^A-Za-z0-9._-]", "-", os.path.basename(top))[:80]
    workspace = Workspace(os.path.join(policy.worktrees_dir, f"{name}-{os.urandom(4).hex()}"), policy)
    # For relative paths git would add an extension to the repository's config, which it may not write.
    git = git._replace(options=(*git.options, "worktree.useRelativePaths=false"))
    git.run("worktree", "add", "--detach", workspace.root, sha)
    facts = {"path": workspace.root, "baseRef": base_ref, "baseSha": sha, "dirtySource": dirty, "sourceRoot": top}
    source_root = field(workspace_record(policy, checkout.id), "source", str) or top
    save_workspace(workspace, source=source_root, worktree={**facts, "detached": True, "managed": True})
    return workspace


def refuse_uncommitted(git: Git, keep_ignored: bool, place: str = "The worktree") -> None:
    """`git status` would run a submodule's filters, so it is kept out of them, and each is asked by itself."""
    ignored = ["--ignored"] if keep_ignored else []
    if changed := "\n".join(uncommitted(git, "--untracked-files=all", "--ignore-submodules=dirty", *ignored)):
        raise Error("dirty", f"{place} has uncommitted work, so it stays:\n{clip(changed, 2000)}")
    for mode, _, name in tracked_entries(git):
        if mode == SUBMODULE_MODE and names_in(folder := os.path.join(git.folder, name)):
            place = f"The worktree's submodule {name}"
            if not own_git_folder(folder):
                raise Error("dirty", f"{place} is not checked out but holds files, so it stays.")
            inner = Git(git.processes, folder).for_content()._replace(limits=git.limits)
            refuse_uncommitted(inner, keep_ignored, place)
            # Its repository lies inside the worktree's own, so only what is on a remote would survive.
            if inner.line("rev-list", "-1", "--all", "--not", "--remotes"):
                raise Error("dirty", f"{place} has commits or stashes that no remote holds, so it stays.")


def refuse_occupied(leases: str) -> None:
    for name in names_in(leases):
        record, live = read_lease(os.path.join(leases, name))
        if live:
            advice = "Wait for it, or end it first: a command with write_stdin, an agent with codex_session_stop."
            raise Error("busy", f"Processes are running in this worktree: {field(record, 'who', str)}. {advice}")


def close_worktree(processes: Processes, workspace: Workspace, keep_ignored: bool = False) -> None:
    """Remove a managed worktree, unless it is in use or work would be lost. Its history stays until it is old."""
    import shutil

    policy, record = workspace.policy, workspace_record(workspace.policy, workspace.id)
    policy.require("workspace_write", "closing a worktree")
    worktree, users = field(record, "worktree", dict), worktree_users(policy, workspace.root)
    if not worktree or not users:
        raise Error("invalid_input", f"{workspace.root} is not a managed worktree, so there is nothing to close.")
    with state_lock(users), tree_lock(workspace):
        refuse_occupied(os.path.join(users, "leases"))
        git = Git(processes, workspace.root).for_content()
        refuse_uncommitted(git, keep_ignored)
        if git.line("rev-list", "-1", "HEAD", "--not", "--branches", "--tags", "--remotes", worktree["baseSha"]):
            raise Error("dirty", "The worktree has commits that no branch holds, so it stays. Run: git branch NAME")
        git._replace(folder=field(record, "source", str)).run("worktree", "remove", "--force", workspace.root)
        os.unlink(os.path.join(policy.state_dir, "workspaces", workspace.id))
    for folder in users, os.path.join(policy.state_dir, "checkpoints", workspace.id):
        shutil.rmtree(folder, ignore_errors=True)


def prune_worktrees(processes: Processes, policy: Policy) -> None:
    """Nobody asked for this, so even ignored files keep a worktree. Using a workspace touches its record."""
    for name in names_in(policy.worktrees_dir):
        with suppress(Error, OSError):
            workspace = admit(policy, os.path.join(policy.worktrees_dir, name))
            used = os.path.getmtime(os.path.join(policy.state_dir, "workspaces", workspace.id))
            if time.time() - used > WORKTREE_IDLE_SECS:
                close_worktree(processes, workspace, keep_ignored=True)


# === Browsing ===
# Reading a workspace. Nothing here follows a link out, and whatever is cut says how to get the rest.

PAGE_CHARS = 35_000  # Clients pass a result of this size to the model whole.
PAGE_LINES = 2000
SHORT_FILE_LINES = 100
SHORTCUT = "[outline=true lists its definitions, and symbol=NAME reads one.] "
MAX_IMAGE_BYTES = 4 * MIB + MIB // 2
IMAGE_TYPES = {rb"\x89PNG\r\n": "png", rb"\xff\xd8\xff": "jpeg", rb"GIF8[79]a": "gif", rb"(?s)RIFF....WEBP": "webp"}


class NextPage(str):
    """The last line of a page that was cut."""


def paged(lines: Iterable[str], noun: str, offset: int, limit: int, max_chars: int) -> list[str]:
    """One page of results, counted from 1, and a note on how to get the next."""
    page: list[str] = []
    for line in islice(lines, offset - 1, None):
        max_chars -= len(line) + 1
        if page and (len(page) >= limit or max_chars < 0):
            last = offset + len(page) - 1
            advice = f"\n[Showing {noun} {offset}-{last}; there are more. Use offset={last + 1} to continue.]"
            return [*page, NextPage(advice)]
        page.append(line)
    return [f"[There are fewer than {offset} {noun}.]"] if offset > 1 and not page else page


def is_cut(page: Sequence[str]) -> bool:
    return bool(page) and isinstance(page[-1], NextPage)


def with_notes(page: Sequence[str], notes: Iterable[str]) -> str:
    """The advice on how to get the next page stays last."""
    end = len(page) - is_cut(page)
    return "\n".join([*page[:end], *notes, *page[end:]])


def walk_notes(walk: Walk) -> list[str]:
    """What went wrong in a walk."""
    notes = []
    if walk.unreadable:
        notes.append(f"[Not searched, since they could not be read: {some_of(walk.unreadable)}.]")
    if walk.partial:
        notes.append("[The search stopped early: this folder is very large. Give a narrower path.]")
    return notes


def list_folder(walk: Walk, path: str, offset: int, max_chars: int) -> str:
    entries = walk.entries(walk.workspace.locate_folder(path), recurse=False)
    names = [entry.path.rpartition("/")[2] + ("/" if entry.kind == "folder" else "") for entry in entries]
    page = paged(sorted(names, key=str.lower), "entries", offset, 500, max_chars) or ["(empty)"]
    if walk.ignored:
        page.append(f"[{len(walk.ignored)} more ignored by git. They can be read or listed by name.]")
    return "\n".join([*page, *walk_notes(walk)])


class Page(NamedTuple):
    offset: int = 0  # The start, where a caller gave none.
    limit: int | None = None
    column: int = 1
    numbered: bool = False
    max_chars: int = PAGE_CHARS
    has_outline: bool = False


def read_lines(file: Any, page: Page, cancel: Cancel) -> str:
    """A page of a text stream, which is read in pieces, since the file or one line of it may be huge."""
    row, held, deadline = 1, "", time.monotonic() + SEARCH_SECS
    column, wanted = page.column - 1, page.max_chars + 2
    while len(held) < wanted and (piece := file.read(65536)):
        if cancel.cancelled or time.monotonic() > deadline:
            raise Error("timeout", f"Line {page.offset} is too far into this file to reach. Use a command on it.")
        if row < page.offset:
            *passed, piece = piece.split("\n", page.offset - row)
            row += len(passed)
            held = piece or (held if not passed else "")
            if row < page.offset:
                held = held[:1]  # Only to know whether the file ends in the midst of a line.
                continue
            held = ""
        skipped = min(column, len(piece.partition("\n")[0]))
        column = 0 if "\n" in piece else column - skipped
        held += piece[skipped:]
    if row < page.offset or (not held and page.offset > 1):
        total = row - (not held)
        raise Error("invalid_input", f"Offset {page.offset} is beyond end of file ({total} lines total)")
    total, last = row - 1 + held.count("\n"), held[-1:]
    for _ in range(1024):  # The total is worth reading 64 MiB for, and no more.
        if not (piece := file.read(65536)):
            break
        total, last = total + piece.count("\n"), piece[-1]
    return render_page(held, page, None if piece else total + (last not in ("", "\n")))


def render_page(held: str, page: Page, total: int | None) -> str:
    whole = total and page.offset == 1 and total <= min(page.limit or PAGE_LINES, PAGE_LINES)
    if whole and held and len(held) + PAGE_LINES < page.max_chars and not page.numbered:
        return held.replace("\r\n", "\n")
    lines = [line.removesuffix("\r") for line in held.removesuffix("\n").split("\n")]
    shown, room = [], page.max_chars
    for row, line in enumerate(lines[: min(page.limit or PAGE_LINES, PAGE_LINES)], page.offset):
        line = f"{row:>6}\t{line}" if page.numbered else line
        room -= len(line) + 2
        if room < 0:
            break
        shown.append(line)
    last = page.offset + len(shown) - 1
    is_short = total and total <= SHORT_FILE_LINES and len(shown) == page.limit
    shortcut = SHORTCUT if page.has_outline and not is_short else ""
    if not shown:
        size = page.max_chars - 10
        more = f"Use offset={page.offset} and column={page.column + size} to continue"
        return f"{lines[0][:size]}\n\n{shortcut}[Line {page.offset} is longer than a page. {more}.]"
    if not held:
        return "(empty file)"
    if last == total:
        return "\n".join(shown) + ("\n" if held.endswith("\n") else "")
    if len(shown) == page.limit and total:
        note = f"{total - last} more lines in file"
    else:
        note = f"Showing lines {page.offset}-{last} of {total or 'many'}"
    return "\n".join(shown) + f"\n\n{shortcut}[{note}. Use offset={last + 1} to continue.]"


def open_to_read(workspace: Workspace, path: str) -> io.BufferedReader:
    """A regular file of the workspace, or an error that says what is there in its place."""
    located = workspace.locate(path)
    try:
        with workspace.at(located) as (folder, name):
            info = os.lstat(name, dir_fd=folder)
            if not stat.S_ISREG(info.st_mode):
                what = "a folder. Use ls" if stat.S_ISDIR(info.st_mode) else "a pipe, socket or device, not a file"
                raise Error("not_a_file", f"{path} is {what}.")
            return open(os.open(name, O_READ, dir_fd=folder), "rb")
    except (FileNotFoundError, NotADirectoryError):
        others = ", ".join(workspace.lookalikes(located))
        hint = f" There is {others}." if others else ""
        raise Error("not_found", f"File {path} does not exist.{hint}") from None


def read_tail(stream: io.TextIOWrapper[Any], page: Page, cancel: Cancel) -> str:
    """A negative offset counts lines from the end."""
    start, deadline = stream.tell(), time.monotonic() + SEARCH_SECS
    total, last = 0, "\n"
    while piece := stream.read(65536):
        if cancel.cancelled or time.monotonic() > deadline:
            raise Error("timeout", "The end of this file is too far to reach. Run tail as a command.")
        total, last = total + piece.count("\n"), piece[-1]
    total += last != "\n"
    stream.seek(start)
    first = max(total + page.offset + 1, 1)
    heading = f"[offset={page.offset} counts from the end: this starts at line {first} of {total}.]\n"
    return heading + read_lines(stream, page._replace(offset=first), cancel)


def read_file(workspace: Workspace, path: str, page: Page, cancel: Cancel) -> tuple[str, tuple[str, bytes] | None]:
    """A page of a file as text; for an image, a note and its media type and bytes."""
    import io

    with open_to_read(workspace, path) as file:
        info = os.fstat(file.fileno())
        head = file.peek(8192)[:8000]
        if kind := next((kind for magic, kind in IMAGE_TYPES.items() if re.match(magic, head)), None):
            if info.st_size > MAX_IMAGE_BYTES:
                return f"{path} is a {kind} image of {info.st_size} bytes, over the 4.5 MiB limit. Scale it down.", None
            return f"Read image file [image/{kind}]", (f"image/{kind}", file.read(MAX_IMAGE_BYTES))
        wide = marked_encoding(head)
        if b"\0" in head and not wide:
            return f"{path} is a binary file of {info.st_size} bytes. Use a command such as file or od on it.", None
        if wide or head.startswith(b"\xef\xbb\xbf"):
            file.seek(2 if wide else 3)  # Past the byte order mark.
        stream = io.TextIOWrapper(file, wide or "utf-8", "replace" if wide else "surrogateescape", newline="\n")
        known = language_of(path, to_text(head[:200])) and info.st_size <= MAX_OUTLINE_CHARS
        page = page._replace(offset=page.offset or 1, has_outline=bool(known))
        return as_latin1((read_tail if page.offset < 0 else read_lines)(stream, page, cancel)), None


# === Searching ===
# glob and grep. A search that finds nothing says what it passed over and how to search that. One that finds something
# still says so where a caller could not know: for what was unreadable, too large, or behind a link in the workspace.

MAX_GREP_FILE_BYTES = 32 * MIB
MAX_LINE_CHARS = 500
MAX_MATCH_LINES = 40
MAX_LINKS_EXAMINED = 200
NAMING_SECS = 3  # For outlining the files of one page of matches.
REGEX_SIGNS = r"[\\.^$*+?{}\[\]|()]"


class Selection:
    """The files under a folder that some globs choose, and an account of those that a walk could not offer."""

    def __init__(self, walk: Walk, start: str, patterns: Iterable[str]) -> None:
        self.walk, self.start = walk, start
        self.patterns = [pattern for pattern in patterns if pattern]
        self.globs = [Globs(pattern.replace(walk.workspace.root + "/", "/")) for pattern in self.patterns]
        self.folders: list[str] = []  # Those that the globs match, as a caller may have meant what is in them.
        self.any_file = False
        walk.named = {name for globs in self.globs for name in globs.names}

    def selects(self, path: str) -> bool:
        return all(globs.selects(path, self.start) for globs in self.globs)

    def files(self) -> Iterator[Entry]:
        workspace = self.walk.workspace
        if os.path.isfile(workspace.absolute(self.start)):
            self.any_file = True
            with workspace.at(self.start) as (folder, name):
                yield Entry(self.start, "file", folder, name)
            return
        for entry in self.walk.entries(workspace.locate_folder(self.start)):
            if self.globs and not self.selects(entry.path):
                continue
            if entry.kind == "folder":
                self.folders.append(entry.path)
            else:
                self.any_file = True
                yield entry

    def could_matter(self, path: str, is_folder: bool) -> bool:
        return not any(globs.rules_out(path, self.start) for globs in self.globs) if is_folder else self.selects(path)

    def covers(self, target: str, is_folder: bool) -> bool:
        """Whether the place that a link leads to was searched under its own name."""
        under_start = not self.start or (target + "/").startswith(self.start + "/")
        if not under_start or (not self.walk.with_ignored and self.walk.ignores.ignored(target, is_folder)):
            return False
        return not any(globs.by_place for globs in self.globs) if is_folder else self.selects(target)

    def link_notes(self, empty: bool, linked_files: bool) -> Iterator[str]:
        workspace, inside, outside = self.walk.workspace, [], []
        kinds = ((link, os.path.isdir(workspace.absolute(link))) for link in self.walk.links)
        links = [pair for pair in kinds if (pair[1] or linked_files) and self.could_matter(*pair)]
        for link, is_folder in links[:MAX_LINKS_EXAMINED]:
            try:
                if os.path.exists(workspace.absolute(link)) and not self.covers(workspace.locate(link), is_folder):
                    inside.append(link)
            except Error as error:
                if error.code == "outside_workspace":
                    outside.append(link)
        if inside := inside + [link for link, _ in links[MAX_LINKS_EXAMINED:]]:
            yield f"[Links not followed: {some_of(inside)}. Give one as path to search it.]"
        if outside and empty:
            yield f"[Links not followed out of the workspace: {some_of(outside)}. A command can search them.]"

    def slips(self) -> Iterator[str]:
        """Why the globs may have chosen no file."""
        if self.folders:
            yield f"[Only folders match: {some_of(self.folders)}. For the files in one, add /** to its name.]"
        for pattern in self.patterns:
            if re.fullmatch(r"[^{!]*(?:,| \*)[^!]*", pattern):
                yield "[For several globs, write *.{py,md}.]"
            if re.search(r"\\[\w*]", pattern):
                yield "[Separate folders with /, not with a backslash.]"
            if pattern.startswith(("/", "~/", "../")) and not pattern.startswith(self.walk.workspace.root):
                yield f"[A glob reaches only what is under {self.walk.workspace.absolute(self.start)}.]"

    def notes(self, empty: bool, linked_files: bool = False) -> Iterator[str]:
        if empty and not self.any_file:
            yield from self.slips()
        ignored = [path for path in self.walk.ignored if empty and self.could_matter(path.rstrip("/"), path[-1] == "/")]
        if ignored:
            shown = some_of(sorted(ignored, key=lambda path: path.count("/", 0, -1)))
            yield f"[Skipped as ignored by git: {shown}. Give one as path, or set includeIgnored.]"
        yield from self.link_notes(empty, linked_files)
        yield from walk_notes(self.walk)


def find_files(walk: Walk, pattern: str, path: str, offset: int, max_chars: int) -> str:
    selection = Selection(walk, walk.workspace.locate_folder(path), [pattern])
    page = paged((entry.path for entry in selection.files()), "files", offset, 1000, max_chars)
    return with_notes(page or ["No files found matching pattern"], selection.notes(not page))


def grep_selection(walk: Walk, path: str, include: str) -> Selection:
    """The path may be a folder, a file or a glob."""
    start = walk.workspace.locate(path)
    if not os.path.exists(walk.workspace.absolute(start)) and re.search(r"[*?\[{]", path):
        return Selection(walk, "", [start, include])
    return Selection(walk, start, [include])


def regex_worker(pattern: str, flags: int) -> None:
    """Runs in a process of its own, since one slow match holds every thread of an interpreter and cannot be stopped.

    For each text it answers with the first row, the last row and the column of each match.
    """
    import re

    if os.name == "posix":  # It has no keeper. `re` lets signal handlers run, so it can notice the server's death.
        signals, server = __import__("_signal"), os.getppid()
        signals.signal(signals.SIGALRM, lambda *_: os.getppid() == server or os._exit(1))
        signals.setitimer(signals.ITIMER_REAL, 0.2, 0.2)
    search = re.compile(pattern, flags).search

    def in_lines(text: str) -> list[list[int]]:
        return [[row, row, found.start()] for row, found in enumerate(map(search, text.split("\n"))) if found]

    def across_lines(text: str) -> list[list[int]]:
        spans, at, row = [], 0, 0
        while at < len(text) and (found := search(text, at)) and found.start() < len(text):
            start, end = found.start(), max(found.start(), found.end() - 1)
            first = row + text.count("\n", at, start)
            row = first + text.count("\n", start, end) + 1
            spans.append([first, row - 1, start - text.rfind("\n", 0, start) - 1])
            at = text.index("\n", end) + 1  # No line is shown twice.
        return spans

    with suppress(EOFError):
        while True:
            texts = marshal.loads(marshal.load(sys.stdin.buffer))
            sys.stdout.write(f"{list(map(across_lines if flags & re.MULTILINE else in_lines, texts))}\n")
            sys.stdout.flush()


def required_text(pattern: str) -> str:
    """Plain text that every match of a regex starts with. Files and lines without it need no closer look."""
    lead = re.match(r"(?:\^|\\b)?((?:[^\\.^$*+?{}\[\]|()]|\\\W)*)", pattern)
    if not lead or "|" in re.sub(r"\([^()]*\)", "", re.sub(r"\\.|\[[^\]]*\]", "", pattern)):
        return ""
    text = re.sub(r"\\(.)", r"\1", lead[1])
    return text[:-1] if pattern[lead.end() : lead.end() + 1] in ("*", "?", "{") else text


def read_listed(name: str, folder: int | None) -> bytes:
    """A file that a walk has just seen to be one. Most fit one read, which saves asking for their size."""
    descriptor = os.open(name, O_READ, dir_fd=folder)
    try:
        data = os.read(descriptor, 65536)
    finally:
        os.close(descriptor)
    return data if len(data) < 65536 else read_small(name, folder, MAX_GREP_FILE_BYTES + 1)


class Query(NamedTuple):
    """What a grep looks for."""

    pattern: str
    literal: bool = False
    ignore_case: bool = False
    multiline: bool = False

    @property
    def names_line_end(self) -> bool:
        """Such a pattern could match no single line. `[^\\n]` does not count."""
        outside_classes = re.findall(r"(?s)\\.|\[\^?\]?(?:\\.|[^\]\\])*\]?|.", self.pattern)
        return "\n" in self.pattern if self.literal else "\n" in outside_classes or r"\n" in outside_classes

    @property
    def flags(self) -> int:
        """A pattern that spells out its line ends keeps the dot for the rest of a line."""
        flags = re.IGNORECASE if self.ignore_case else 0
        if self.names_line_end:
            return int(flags | re.MULTILINE)
        return int(flags | re.MULTILINE | re.DOTALL if self.multiline else flags)

    def regex(self) -> str | None:
        """None where a search for plain text does as well."""
        if self.literal or not re.search(REGEX_SIGNS, self.pattern):
            return re.escape(self.pattern.replace("\r\n", "\n")) if self.names_line_end else None
        pattern = re.sub(r"\[:(\w+):\]", lambda name: POSIX_CLASSES.get(name[1], name[0]), self.pattern)
        if self.names_line_end:
            pattern = re.sub(r"(?<!\\)\\r(?=\\n)", "", pattern)  # Lines are searched without their CR.
        try:
            with silenced_warnings():
                re.compile(pattern)
        except (re.error, RecursionError, OverflowError) as error:
            raise Error("invalid_input", f"Invalid regex: {error}. Escape it, or set literal to true.") from None
        return pattern

    def slips(self) -> Iterator[str]:
        """Why it may have matched nothing."""
        if self.literal:
            return
        if r"\|" in self.pattern:
            yield "[Alternatives are a|b here, without the backslash.]"
        if re.search(r"\\<\w|\w\\>", self.pattern):
            yield r"[The edge of a word is \b here.]"
        if re.search(r"\(\?[a-z]*s[a-z]*[):]|\[\\s\\S\]", self.pattern) and not self.flags & re.MULTILINE:
            yield "[Each line was searched alone. Set multiline for a match to span lines.]"


class Hit(NamedTuple):
    """A match. Rows and the column count from 0."""

    path: str
    lines: list[str]
    row: int
    last: int
    column: int


class Search:
    """One grep. Plain text is found here; the lines that a regex must judge go to a worker in batches."""

    def __init__(self, processes: Processes, selection: Selection, query: Query) -> None:
        self.selection, self.walk, self.query = selection, selection.walk, query
        self.spans_lines = bool(query.flags & re.MULTILINE)
        self.too_large: list[str] = []
        self.binary: list[str] = []
        self.shown: list[Hit] = []
        self.answers = bytearray()
        self.worker: Process | None = None
        needle = re.split("[\r\n]", query.pattern if query.literal else required_text(query.pattern))[0]
        self.needle = needle.lower() if query.ignore_case else needle
        if (regex := query.regex()) is not None:
            sinks: list[Sink] = [self.answers.extend, len]
            self.worker = processes.spawn(helper_argv(), self.walk.workspace.root, sinks, stdin="pipe")
            self.worker.write(shipped([regex_worker], {}, regex, query.flags), SEARCH_SECS, self.walk.cancel)

    def candidates(self) -> Iterator[tuple[str, list[str], Sequence[int]]]:
        """Each text file that may match, as its lines and the rows that hold the needle."""
        needle, ignore_case = self.needle, self.query.ignore_case
        quick = needle.encode() if needle.isascii() else b""
        for path, kind, folder, name in self.selection.files():
            try:
                data = read_listed(name, folder) if kind == "file" else b""
            except OSError:
                self.walk.unreadable.append(path)
                continue
            wide = data[:1] >= b"\xfe" and marked_encoding(data)
            if len(data) > MAX_GREP_FILE_BYTES:
                self.too_large.append(path)
            elif not wide and quick not in (data.lower() if ignore_case else data):
                continue
            elif not wide and b"\0" in data[:8000]:
                self.binary.append(path)
            elif data:
                lines = as_latin1(decode_saved(data)).replace("\r\n", "\n").removesuffix("\n").split("\n")
                subjects = map(str.lower, lines) if ignore_case else lines
                if rows := [row for row, line in enumerate(subjects) if needle in line]:
                    yield path, lines, range(len(lines)) if self.spans_lines else rows

    def judge(self, worker: Process, texts: list[str]) -> list[list[list[int]]]:
        left = max(self.walk.deadline - time.monotonic(), 1)
        worker.write(marshal.dumps(marshal.dumps(texts)), left, self.walk.cancel)
        self.walk.cancel.wait(worker.changed, lambda: self.answers.endswith(b"\n") or worker.finished, left)
        if not self.answers.endswith(b"]\n"):
            raise Error("timeout", f"The regex took over {SEARCH_SECS} s. Avoid nested repetition such as (a+)+.")
        spans: list[list[list[int]]] = json.loads(self.answers)
        self.answers.clear()
        return spans

    def hits(self) -> Iterator[Hit]:
        files = self.candidates()
        if not self.worker:
            for path, lines, rows in files:
                for row in rows:
                    line = lines[row].lower() if self.query.ignore_case else lines[row]
                    yield Hit(path, lines, row, row, line.find(self.needle))
            return
        ending = "\n" if self.spans_lines else ""
        while True:
            batch, size = [], 0
            for file in files:
                batch.append(file)
                size += len(file[1]) + 50
                if size > 20_000:
                    break
            if not batch:
                return
            texts = ["\n".join([lines[row] for row in rows]) + ending for _, lines, rows in batch]
            for (path, lines, rows), spans in zip(batch, self.judge(self.worker, texts)):
                yield from (Hit(path, lines, rows[first], rows[last], column) for first, last, column in spans)

    def blocks(self, context: int, offset: int) -> Iterator[str]:
        """A block per match. Context stops short of the next match, so that no line is shown twice."""
        hits, shown = self.hits(), ("", -1)
        following = next(hits, None)
        for number in count(1):
            if not following:
                return
            hit, following = following, next(hits, None)
            first = max(hit.row - context, shown[1] + 1 if shown[0] == hit.path else 0)
            stop = following.row if following and following.path == hit.path else len(hit.lines)
            last = min(hit.last + context, stop - 1)
            gap = ["--"] if context and shown[0] and shown != (hit.path, first - 1) else []
            if number >= offset:
                self.shown.append(hit)
            yield "\n".join([*gap, *match_rows(hit, first, last)])
            shown = hit.path, last

    def page(self, output: str, context: int, offset: int, limit: int, max_chars: int) -> str:
        if output == "content":
            # A tenth of the page is kept for the names of definitions.
            page = paged(self.blocks(context, offset), "matches", offset, limit, max_chars - max_chars // 10)
            shown = self.shown[: len(page) - is_cut(page)]
            room = max_chars - sum(map(len, page)) - len(page)
            notes = list(definition_notes(shown, room, self.walk.cancel))
        else:
            files = groupby(self.hits(), lambda hit: hit.path)
            rows = (f"{path}:{sum(1 for _ in hits)}" if output == "count" else path for path, hits in files)
            page, notes = paged(rows, "files", offset, limit, max_chars), []
        return with_notes(page or ["No matches found"], [*notes, *self.notes(not page)])

    def notes(self, empty: bool) -> Iterator[str]:
        if empty:
            yield from self.query.slips()
        if empty and self.selection.globs and not self.selection.any_file:
            yield f"[No file was searched, since none fits {' and '.join(self.selection.patterns)}.]"
        if empty and self.binary:
            yield f"[Not searched, being binary: {some_of(self.binary)}. Run grep -a as a command.]"
        if self.too_large:
            size = MAX_GREP_FILE_BYTES // MIB
            yield f"[Not searched, being over {size} MiB: {some_of(self.too_large)}. Run grep as a command.]"
        yield from self.selection.notes(empty, linked_files=True)

    def close(self) -> None:
        if self.worker:
            self.worker.end()


def match_rows(hit: Hit, first: int, last: int) -> Iterator[str]:
    """A match and its context. Of a long line it shows the part that matched, and of a long match its start."""
    for row in range(first, last + 1):
        if hit.row + MAX_MATCH_LINES <= row <= hit.last:
            if row == hit.last:
                yield f"[The match goes on to line {row + 1}; use read.]"
            continue
        line, mark = hit.lines[row], ":" if hit.row <= row <= hit.last else "-"
        if len(line) > MAX_LINE_CHARS:
            start = max(hit.column - 100, 0) if row == hit.row else 0
            end = min(start + MAX_LINE_CHARS, len(line))
            line = f"{line[start:end]} [characters {start + 1}-{end} of {len(line)}; use read]"
        yield f"{hit.path}{mark}{row + 1}{mark} {line}"


def definition_notes(hits: Sequence[Hit], room: int, cancel: Cancel) -> Iterator[str]:
    """For each file, which definitions its matches lie in. They follow the rows, which thus stay plain grep's."""
    deadline = time.monotonic() + NAMING_SECS
    for path, group in groupby(hits, lambda hit: hit.path):
        in_file = list(group)
        if not language_of(path, in_file[0].lines[0]):
            continue
        note = definition_note(in_file, cancel) if time.monotonic() < deadline else None
        room -= len(note or "") + 1
        if note is None or room < 0:
            yield f"[From {path} on, the definitions around matches are not named. Ask for fewer matches.]"
            return
        if note:
            yield note


def definition_note(hits: Sequence[Hit], cancel: Cancel) -> str:
    path, lines = hits[0].path, hits[0].lines
    if sum(map(len, lines)) > MAX_NAMED_CHARS:
        return f"[{path} is too large for its definitions to be named here. Use read with outline.]"
    found = outline(path, "\n".join(lines), cancel)
    lines_in: dict[Definition, list[str]] = {}
    for hit in hits:
        # A long line may hold many definitions, and its number does not tell which is meant.
        around = found and len(lines[hit.row]) <= 4 * MAX_LINE_CHARS and enclosing(found.definitions, hit.row + 1)
        if around:
            lines_in.setdefault(around, []).append(str(hit.row + 1))
    parts = [f"{', '.join(numbers)} in {one.name} ({one.line}-{one.last})" for one, numbers in lines_in.items()]
    return f"[{path}: {'; '.join(parts)}]" if parts else ""


# === Reading by definition ===
# Outlines and single definitions of a workspace's files.

MAX_TOP_NAMES = 40
FILES_PER_OUTLINE = 200


def outline_file(workspace: Workspace, path: str, cancel: Cancel) -> tuple[str, Outline]:
    with open_to_read(workspace, path) as file:
        data = file.read(MAX_OUTLINE_CHARS + 1)
    if len(data) > MAX_OUTLINE_CHARS:
        raise Error("too_large", f"{path} is over {MAX_OUTLINE_CHARS // MIB} MiB, too large to outline. Use grep.")
    text = as_latin1(decode_saved(data))
    if (found := outline(path, text, cancel) or outline(workspace.locate(path), text, cancel)) is None:
        known = ", ".join(language.name for language in LANGUAGES)
        raise Error("unsupported", f"No outline for the language of {path}. Use read or grep. Outlines know {known}.")
    return text, found


def outline_notes(path: str, found: Outline) -> list[str]:
    return [f"[{path}: {found.caveat}.]"] if found.caveat else []


def outline_page(path: str, found: Outline, definitions: Sequence[Definition], page: Page) -> str:
    rows = (f"{' ' * min(one.depth, 20)}{one.line}-{one.last} {one.signature}" for one in definitions)
    shown = paged(rows, "definitions", max(page.offset, 1), page.limit or PAGE_LINES, page.max_chars)
    return with_notes(shown or [f"No functions or types were found in {path}."], outline_notes(path, found))


def find_symbol(path: str, found: Outline, symbol: str) -> list[Definition]:
    if matches := definitions_named(found.definitions, symbol):
        return matches
    from difflib import get_close_matches

    by_last_part = {one.name.rpartition(".")[2].lower(): one.name for one in found.definitions[:5000]}
    near = get_close_matches(shorten(symbol).rpartition(".")[2].lower(), by_last_part)
    hint = f" There is {', '.join(by_last_part[name] for name in near)}." if near else ""
    advice = "Use outline to list them, or grep for a variable or an import."
    message = f"{path} has no function or type named {shorten(symbol)}.{hint} {advice}"
    raise Error("not_found", "\n".join([message, *outline_notes(path, found)]))


def read_outline(workspace: Workspace, path: str, symbol: str, page: Page, cancel: Cancel) -> str:
    """With a symbol, the outline of that alone."""
    found = outline_file(workspace, path, cancel)[1]
    definitions = found.definitions
    if symbol:
        names = {one.name for one in find_symbol(path, found, symbol)}
        prefixes = tuple(name + "." for name in names)
        definitions = [one for one in definitions if one.name in names or one.name.startswith(prefixes)]
    return outline_page(path, found, definitions, page)


def read_symbol(workspace: Workspace, path: str, symbol: str, page: Page, cancel: Cancel) -> str:
    """One definition. The offset is a line of the file: it picks among several, and goes on in a long one."""
    import io

    text, found = outline_file(workspace, path, cancel)
    matches = find_symbol(path, found, symbol)
    picked = matches[0] if len(matches) == 1 else enclosing(matches, page.offset)
    if not picked:
        heading = f"[{len(matches)} definitions fit {symbol}. Give a fuller name, or a line of one as offset.]"
        rows = "\n".join(f"{one.line}-{one.last} {one.name}: {one.signature}" for one in matches)
        return "\n".join([heading, clip(rows, page.max_chars, "; use outline"), *outline_notes(path, found)])
    start = page.offset if picked.line < page.offset <= picked.last else picked.first
    up_to_its_end = io.StringIO("\n".join(text.split("\n", picked.last)[: picked.last]), newline="\n")
    heading = f"[{picked.name}: lines {picked.first}-{picked.last} of {path}]"
    body = read_lines(up_to_its_end, page._replace(offset=start), cancel)
    return "\n".join([heading, *outline_notes(path, found), body])


def top_level_names(definitions: Iterable[Definition]) -> list[str]:
    """A namespace that wraps a whole file says nothing, so what is in a module counts too."""
    names, depth = [], 0
    for one in definitions:
        if one.depth <= depth:
            depth = one.depth + (one.kind == "module")
            names.append(one.name if not one.depth else one.name.rpartition(".")[2])
    return list(dict.fromkeys(names))


class FolderOutline:
    """The definitions of the source files under a folder."""

    def __init__(self, walk: Walk, path: str) -> None:
        self.walk = walk
        self.selection = Selection(walk, walk.workspace.locate_folder(path), [])
        self.others: list[str] = []  # Files that have no outline.

    def texts(self) -> Iterator[tuple[str, str]]:
        for path, kind, folder, name in self.selection.files():
            self.walk.cancel.check()
            if time.monotonic() > self.walk.deadline:
                self.walk.partial = True
                return
            if kind != "file":
                continue
            try:
                may_be_known = language_of(path, "") or "." not in path.rpartition("/")[2]
                text = as_latin1(decode_saved(read_listed(name, folder))) if may_be_known else ""
            except OSError:
                self.walk.unreadable.append(path)
                continue
            if language_of(path, text):
                yield path, text
            else:
                self.others.append(path)

    def row(self, path: str, text: str) -> str:
        found = outline(path, text, self.walk.cancel) or Outline([])
        names = top_level_names(found.definitions)
        shown = ", ".join(shorten(name, 80) for name in names[:MAX_TOP_NAMES]) or "(none)"
        more = f" and {len(names) - MAX_TOP_NAMES} more" if len(names) > MAX_TOP_NAMES else ""
        return f"{path}: {shown}{more}" + (f" [{found.caveat}]" if found.caveat else "")

    def names(self, page: Page) -> str:
        offset = max(page.offset, 1)
        rows = (self.row(*file) if number >= offset else "" for number, file in enumerate(self.texts(), 1))
        shown = paged(rows, "files", offset, page.limit or FILES_PER_OUTLINE, page.max_chars)
        return with_notes(shown or ["No source files were found."], self.notes(not shown))

    def places_of(self, symbol: str) -> Iterator[str]:
        word = (re.findall(r"\w+", symbol) or [""])[-1]
        for path, text in self.texts():
            if word in text and (found := outline(path, text, self.walk.cancel)):
                for one in definitions_named(found.definitions, symbol):
                    yield f"{path}:{one.line}-{one.last} {one.name}: {one.signature}"

    def places(self, symbol: str, page: Page) -> str:
        shown = paged(self.places_of(symbol), "definitions", max(page.offset, 1), page.limit or 100, page.max_chars)
        return with_notes(shown or [f"No function or type named {symbol} was found."], self.notes(not shown))

    def notes(self, empty: bool) -> Iterator[str]:
        if self.others:
            yield f"[No outline for the language of {some_of(self.others)}.]"
        yield from self.selection.notes(empty, linked_files=True)


# === Instructions and skills ===
# What a project tells an agent: AGENTS.md or CLAUDE.md, and folders with a SKILL.md.

INSTRUCTION_NAMES = ("AGENTS.md", "AGENTS.MD", "CLAUDE.md", "CLAUDE.MD")
UNSEARCHED = ("node_modules", "dist", "build", ".next", ".turbo", ".cache", ".devspace")
MAX_INSTRUCTION_CHARS = 32_000
MAX_SKILLS = 200
MAX_SKILL_DEPTH = 4
MAX_SKILL_ENTRIES = 1000
BESIDE_SKILLS = r"(?i:readme|licen[cs]e|changelog|contributing|index)\b|[A-Z_]+$"  # Papers that are no skills.


class Skill(NamedTuple):
    name: str
    description: str
    path: str


def scalar(first: str, rest: list[str]) -> str:
    """A YAML value that is text: plain, quoted, or a block, on one line or several."""
    if re.fullmatch(r"[>|][+\-\d]*\s*(?:#.*)?", first):
        return ("\n" if first[0] == "|" else " ").join(line for line in rest if line or first[0] == "|").strip()
    text = " ".join(filter(None, [first, *rest]))
    if quoted := re.fullmatch(r"""'((?:[^']|'')*)'\s*(?:#.*)?|"((?:[^"\\]|\\.)*)"\s*(?:#.*)?""", text):
        if quoted[2] is None:
            return quoted[1].replace("''", "'")
        with suppress(ValueError):
            return str(json.loads(f'"{quoted[2]}"', strict=False))
        return quoted[2]
    return " ".join(filter(None, (re.split(r"(?:^|[ \t])#", line)[0].rstrip() for line in [first, *rest])))


def front_matter(text: str) -> dict[str, str]:
    lines = [line.rstrip() for line in re.split(r"\r\n|\r|\n", text.lstrip())]
    if lines[0] != "---":
        return {}
    end = next((index for index, line in enumerate(lines) if index and line in ("---", "...")), 0)
    values: dict[str, tuple[str, list[str]]] = {}
    rest: list[str] = []
    for line in lines[1:end]:
        if pair := re.match(r"""["']?([\w-]+)["']?[ \t]*:(.*)""", line):
            rest = []
            values[pair[1].lower()] = pair[2].strip(), rest
        elif not line.startswith("#"):
            rest.append(line.strip())
    return {key: scalar(*value) for key, value in values.items()}


def project_folders(workspace: Workspace) -> list[Workspace]:
    """The workspace and the folders above it, nearest first, up to the repository's top and inside the roots."""
    top, folders = repository_top(workspace.root), [workspace]
    while (folder := folders[-1].root) not in (top, os.path.dirname(folder)):
        try:
            folders.append(admit(workspace.policy, os.path.dirname(folder)))
        except Error:
            break
    return folders


def shown_path(workspace: Workspace, path: str) -> str:
    return workspace.relative(path) if within(path, workspace.root) else path


def skill_files(folder: str, depth: int = 0) -> Iterator[tuple[str, str]]:
    """Each skill's file, or a place that is passed over and why. Loose Markdown files count at the top only."""
    try:
        names = [name for name in names_in(folder) if name[0] != "." and name != "node_modules"]
    except OSError as error:
        yield folder, f"it cannot be read ({error.strerror})"
        return
    if "SKILL.md" in names:  # A folder with one is one skill.
        yield os.path.join(folder, "SKILL.md"), ""
        return
    for name in names[:MAX_SKILL_ENTRIES]:
        path = os.path.join(folder, name)
        if os.path.islink(path) and not os.path.exists(path):
            yield path, "it is a link to nothing"
        elif depth == 0 and name.endswith(".md"):
            yield path, ""
        elif name.lower() == "skill.md":
            yield path, "its name must be SKILL.md"
        elif os.path.isdir(path) and depth and os.path.islink(path):
            yield path, "a link is followed only at the top of a skills folder"
        elif os.path.isdir(path):
            yield from skill_files(path, depth + 1) if depth < MAX_SKILL_DEPTH else [(path, "it lies too deep")]
    if len(names) > MAX_SKILL_ENTRIES:
        yield (
            os.path.join(folder, names[MAX_SKILL_ENTRIES]),
            f"it and what follows come after {MAX_SKILL_ENTRIES} other entries",
        )


class Skills:
    """The skills that a model may use, and what is wrong with the others. The first of a name wins."""

    def __init__(self, settings: Settings, workspace: Workspace) -> None:
        self.workspace = workspace
        self.by_name: dict[str, Skill | None] = {}  # None for one that is meant for people only.
        self.diagnostics: list[Json] = []
        project = project_folders(workspace)
        own, codex = (os.path.join(settings.home, name, "skills") for name in (".agents", ".codex"))
        shared = [folder.absolute(".agents/skills") for folder in project]
        for folder in dict.fromkeys([own, *shared, codex, *settings.values.get("skill_path", ())]):
            # The user may link their own skills from anywhere. A project's may not lead out of it.
            of_project = within(folder, workspace.root) or (folder in shared and folder != own)
            self.search(folder, project[-1].root if of_project else None)
        self.usable = [skill for skill in self.by_name.values() if skill]

    def warn(self, path: str, message: str, kind: str = "warning") -> None:
        self.diagnostics.append({"type": kind, "message": message, "path": path})

    def search(self, folder: str, bound: str | None) -> None:
        if bound and not within(real_path(folder), bound):  # Not even the names in it are told.
            self.warn(folder, f"it is a link that leads out of {bound}, so its skills are left out")
            return
        for number, (found, problem) in enumerate(skill_files(folder)):
            path = real_path(found)
            if number == MAX_SKILLS:
                self.warn(folder, f"it has over {MAX_SKILLS} skills, so those from {found} on are left out")
                return
            if within_any(path, self.workspace.policy.hidden):
                problem = "it is hidden from tools"
            elif bound and not within(path, bound) and not problem:
                problem = f"a link leads out of {bound} (to use it, give its folder as --skill-path)"
            if problem:
                self.warn(found, f"{problem}, so it is left out")
            else:
                self.add(found, path)

    def add(self, found: str, path: str) -> None:
        fields = front_matter(as_latin1(decode_saved(read_small(path, limit=65536))))
        is_loose = not found.endswith("SKILL.md")
        default = os.path.basename(found[:-3] if is_loose else os.path.dirname(found))
        name, description = shorten(fields.get("name") or default, 100), fields.get("description", "")
        if is_loose and not description and re.match(BESIDE_SKILLS, default):
            return
        well_named = len(name) <= 64 and re.fullmatch("[a-z0-9]+(?:-[a-z0-9]+)*", name)
        if not description:
            self.warn(path, "it has no description in its front matter, so it is left out")
        if len(description) > 1024:
            self.warn(path, "its description is over 1024 characters")
        if not well_named:
            self.warn(path, "a name has up to 64 of a-z, 0-9 and single inner hyphens")
        if description and name in self.by_name:
            self.warn(path, f"an earlier skill is named {name}", "collision")
        elif description:
            skill = Skill(name, shorten(description, 1024), shown_path(self.workspace, path))
            self.by_name[name] = None if fields.get("disable-model-invocation", "").lower() == "true" else skill


class Instructions:
    """The user's own instructions, then the project's from the top down. In a folder, the first usable name wins."""

    def __init__(self, settings: Settings, workspace: Workspace) -> None:
        self.settings, self.workspace = settings, workspace
        self.problems: list[str] = []
        self.heard: set[str] = set()  # The nested folders whose instructions have been given.
        project = project_folders(workspace)
        self.bound = project[-1].root
        own = self.of_folder(os.path.join(settings.home, ".codex"), users=True)
        self.loaded = list(filter(None, [own, *(self.of_folder(folder.root) for folder in reversed(project))]))

    def of_folder(self, folder: str, users: bool = False) -> Json | None:
        """The user may link their own file from anywhere. A project's may not lead out of it."""
        for found in (os.path.join(folder, name) for name in INSTRUCTION_NAMES):
            if not os.path.lexists(found):
                continue
            path, shown = real_path(found), shown_path(self.workspace, found)
            if within_any(path, self.workspace.policy.hidden):
                problem = "it is hidden from tools"
            elif not users and not within(path, self.bound):
                problem = f"it is a link that leads out of {self.bound}"
            elif not os.path.isfile(path) or not os.access(path, os.R_OK):
                problem = "it is not a file that can be read"
            else:
                text = as_latin1(decode_saved(read_small(path))).replace("\r\n", "\n")
                content = clip(text, MAX_INSTRUCTION_CHARS, "; read the file for them")
                return {"path": shown if within(path, self.workspace.root) and not users else path, "content": content}
            self.problems.append(f"{shown} was not loaded: {problem}.")
        return None

    def nested(self, paths: Iterable[str]) -> Iterator[Json]:
        """The instructions that hold for some paths and have not been given yet. Those of dependencies never are."""
        ignores = Ignores(self.workspace, self.settings.home, self.settings.env)
        for path in paths:
            try:
                located = self.workspace.locate(path)
            except Error:
                continue
            for folder in reversed([located, *parents(located)]):
                if folder.rpartition("/")[2] in UNSEARCHED or ignores.ignored(folder, True):
                    break
                if folder and folder not in self.heard and (file := self.of_folder(self.workspace.absolute(folder))):
                    self.heard.add(folder)
                    yield file


# === JSON-RPC ===
# One peer for both of our roles: MCP server, and client of Codex's app-server. The reader only sorts messages; a
# request that may take time runs on a worker, and gets exactly one reply unless it is cancelled.

MAX_WORKERS = 64
MAX_QUEUED_CALLS = 4096


def rpc_error(number: int, message: str, data: Json | None = None) -> Error:
    return Error("rpc", message, number=number, data=data)


class Request(NamedTuple):
    id: str | int
    method: str
    params: Json
    peer: Peer
    cancel: Cancel
    afterwards: list[Callable[[], object]]  # To do once the reply is written.


class Workers:
    """A bounded pool of threads that exist only while there is work."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.queue: deque[Callable[[], object]] = deque()
        self.threads = 0
        self.spare = False  # Whether a thread lingers for the next call: starting one costs as much as a small call.
        self.requests: dict[object, Request] = {}  # Those that can be cancelled.
        # Our own requests, by scope and number. Over HTTP, a reply comes to another peer than the one that waits.
        self.replies: dict[tuple[str, object], Json | None] = {}
        self.replied = threading.Condition()
        self.numbers = count(1)

    def submit(self, work: Callable[[], object]) -> None:
        with self.changed:
            if len(self.queue) >= MAX_QUEUED_CALLS:
                raise rpc_error(-32603, f"Busy: {MAX_QUEUED_CALLS} calls are waiting already.")
            self.queue.append(work)
            if self.spare and len(self.queue) == 1:
                self.changed.notify_all()
            elif self.threads < MAX_WORKERS:
                background(self.drain)
                self.threads += 1

    def drain(self) -> None:
        while True:
            with self.changed:
                if not self.queue and not self.spare:
                    self.spare = True
                    self.changed.wait(0.02)
                    self.spare = False
                if not self.queue:
                    self.threads -= 1
                    self.changed.notify_all()
                    return
                work = self.queue.popleft()
            with suppress(Error, OSError):  # The other side has gone.
                work()

    def wait(self, timeout_secs: float) -> bool:
        return Cancel().wait(self.changed, lambda: not self.threads, timeout_secs)

    def cancel(self, key: object = None) -> None:
        """Cancel one request, or with no key all of them."""
        if key is None:
            for request in list(self.requests.values()):
                request.cancel.set()
        elif named := self.requests.get(key):
            named.cancel.set()


class Peer:
    def __init__(
        self,
        write: Callable[[Any], object],
        serve: Callable[[Request], Json],
        notice: Callable[[str, Json], object],
        *,
        is_slow: Callable[[str], bool] = lambda _: True,
        strict: bool = True,  # Codex sends no "jsonrpc" member, and wants no answer to a broken line.
        workers: Workers | None = None,
        scope: str = "",  # Tells clients apart when they share workers: their ids collide.
    ) -> None:
        self.write, self.serve, self.notice, self.is_slow = write, serve, notice, is_slow
        self.strict, self.workers, self.scope = strict, workers or Workers(), scope
        self.changed = self.workers.replied
        self.replies = self.workers.replies
        self.failure: str | None = None

    def framed(self, **members: Any) -> Json:
        return {"jsonrpc": "2.0", **members} if self.strict else members

    def error_reply(self, error: Error, request_id: object = None) -> Json:
        """With no readable id it is left out, since the TypeScript clients raise on a null."""
        body = present(code=error.details.get("number", -32603), message=error.message, data=error.details.get("data"))
        return self.framed(**present(id=request_id), error=body)

    def notify(self, method: str, params: Json | None = None) -> None:
        self.write(self.framed(method=method, **present(params=params)))

    def request(self, method: str, params: Json, timeout_secs: float, cancel: Cancel | None = None) -> Any:
        """Errors of code `connection_lost` say in `write_state` whether the request may have arrived."""
        cancel, number = cancel or Cancel(), next(self.workers.numbers)
        cancel.check()
        if self.failure:
            raise Error("connection_lost", self.failure, write_state="before_write")
        key = self.scope, number
        self.replies[key] = None
        try:
            self.write(self.framed(id=number, method=method, params=params))
            cancel.wait(self.changed, lambda: self.replies[key] or self.failure, timeout_secs)
        finally:
            with self.changed:
                reply = self.replies.pop(key)
            if self.strict and not reply:  # So that an MCP client takes its question off the screen.
                self.notify("notifications/cancelled", {"requestId": number})
        if not reply:
            cause = self.failure or f"No answer to {method} within {timeout_secs:g} s."
            raise Error("connection_lost", cause, write_state="possible_write")
        if "error" in reply:
            raise rpc_error(field(reply["error"], "code", int), field(reply["error"], "message", str))
        return reply["result"]

    def fail(self, cause: str) -> None:
        with self.changed:
            self.failure = self.failure or cause
            self.changed.notify_all()
        self.workers.cancel()

    def receive(self, line: bytes | None) -> None:
        """Take one line, or None for one that was too long."""
        try:
            if line is None:
                raise Error("too_large", f"the message is over the limit of {MAX_MESSAGE_BYTES // MIB} MiB")
            if not line.strip():
                return
            message = loads(line.removeprefix(b"\xef\xbb\xbf"))
        except Error as error:
            if self.strict:
                self.write(self.error_reply(rpc_error(-32700, f"Parse error: {error}")))
        else:
            self.dispatch(message)

    def dispatch(self, message: Any, done: Callable[[], object] = lambda: None) -> None:
        """Act on a message or a batch. `done` follows the reply, or stands in for it when there is none."""
        is_batch = isinstance(message, list) and 0 < len(message) <= MAX_QUEUED_CALLS
        steps = [step for step in map(self.sort, message if is_batch else [message]) if step]
        requests = [step for step in steps if isinstance(step, Request)]

        def respond() -> None:
            try:
                replies = list(filter(None, (self.answer(s) if isinstance(s, Request) else s for s in steps)))
                if replies:
                    self.write(replies if is_batch else replies[0])
            finally:
                done()
                for request in requests:
                    for action in request.afterwards:
                        action()

        if not any(self.is_slow(request.method) for request in requests):
            respond()
            return
        self.workers.requests.update({(self.scope, request.id): request for request in requests})
        try:
            self.workers.submit(respond)
        except Error as error:
            steps[:] = [self.error_reply(error, step.id) if isinstance(step, Request) else step for step in steps]
            for request in requests:
                self.workers.requests.pop((self.scope, request.id), None)
            respond()

    def sort(self, message: Any) -> Request | Json | None:
        """A request to serve, or a ready reply to a malformed one. The rest is dealt with here."""
        method, params = field(message, "method", str), field(message, "params", dict)
        request_id = message.get("id") if isinstance(message, dict) else None
        request_id = request_id if type(request_id) in (str, int) else None
        if isinstance(message, dict) and "method" not in message and message.keys() & {"result", "error"}:
            with self.changed:
                if (self.scope, request_id) in self.replies:
                    self.replies[self.scope, request_id] = message
                    self.changed.notify_all()
        elif method and "id" not in message:
            if method == "notifications/cancelled" and type(params.get("requestId")) in (str, int):
                self.workers.cancel((self.scope, params["requestId"]))
            self.notice(method, params)
        elif not method or request_id is None or (self.strict and message.get("jsonrpc", "2.0") != "2.0"):
            fault = "it needs a method, and a string or an integer as its id"
            if isinstance(message, list):
                fault = f"a batch holds 1 to {MAX_QUEUED_CALLS} messages"
            error = rpc_error(-32600, f"Invalid request: {fault}.")
            return self.error_reply(error, request_id) if self.strict else None
        elif not isinstance(message.get("params") or {}, dict):
            return self.error_reply(rpc_error(-32602, "Invalid params: they must be an object."), request_id)
        else:
            return Request(request_id, method, params, self, Cancel(), [])
        return None

    def answer(self, request: Request) -> Json | None:
        try:
            request.cancel.check()
            reply = self.framed(id=request.id, result=self.serve(request))
        except Error as error:
            reply = self.error_reply(error, request.id)
        except Exception as error:  # One bad call must not end the process.
            reply = self.error_reply(rpc_error(-32603, f"Internal error: {explain(error)}"), request.id)
        if self.workers.requests.get((self.scope, request.id)) is request:
            self.workers.requests.pop((self.scope, request.id), None)
        return None if request.cancel.cancelled else reply


# === Tool model ===
# A tool is declared once, as data, and `Toolbox.call` is the only way to it.

SHELL_HELP = "Programs must be on an allowlist. Keep scratch files in $TMPDIR; /tmp is private, where it is writable."
SUBSET_HELP = "Programs must be on an allowlist. Pipes, && and redirection work; $VAR, $(), loops and & do not."


class Param(NamedTuple):
    """One input of a tool."""

    name: str
    kind: str = "string"  # A JSON Schema type. An array holds strings, or objects made of `items`.
    help: str = ""
    default: Any = None
    required: bool = False
    bounds: tuple[float, float] | None = None  # A number outside them is clamped.
    choices: tuple[str, ...] = ()
    items: tuple[Param, ...] = ()
    expert: bool = False  # Left out of the schemas that our own agent sends, which must fit a small window.


class Result(NamedTuple):
    """What a tool gives back. The text alone is always the whole answer."""

    text: str
    is_error: bool = False
    structured: Json | None = None
    image: tuple[str, bytes] | None = None  # Media type and bytes.
    diff: str | None = None  # For people: the review card and the terminal.


MAX_INPUTS_NAMED = 50
# Inputs are spelled here as `plain_key` gives them. Clients add these for their own use, and no result depends on them.
CLIENTS_INPUTS = (
    "description explanation justification reason intent thought waitforprevious taskprogress toolcallid toolaction "
    "toolsummary chatinput randomstring"
)
# What other agents' tools call an input. The first word of each advice is the name that it has here.
OTHER_TOOLS_INPUTS = {
    "path": "file filepath filename targetfile absolutepath dir dirpath directory targetdirectory folder root paths",
    "offset": "start startline line linenumber from fromline skip page",
    "offset and limit": "end endline to toline range linerange viewrange lines",
    "offset with a negative number": "tail",
    "limit": "head headlimit max maxresults maxcount maxmatches maxlines numlines nlines m",
    "ignoreCase": "i case caseinsensitive casesensitive nocase",
    "include": "glob globs g type filetype filepattern includepattern files ext extension",
    "include with !glob": "exclude excludes excludepattern excludedir ignore",
    "pattern": "query regex regexp search text glob globpattern name e",
    "pattern with !glob": "exclude excludes excludepattern excludepatterns ignore",
    "context": "a b c before after aftercontext beforecontext",
    "output": "outputmode mode l count filesonly fileswithmatches namesonly",
    "literal": "f fixed fixedstrings isregex isregexp useregex",
    "multiline": "u dotall",
    "includeIgnored": "noignore ignored all respectgitignore",
    "lineNumbers": "n numbered",
    "symbol": "function method class name",
    "oldText": "oldstring oldstr old search find",
    "newText": "newstring newstr new replace replacement",
    "edits": "oldstring oldstr oldtext newstring newstr newtext",
    "content": "text contents filetext data",
    "patch": "diff input",
    "diff": "patch",
    "cmd": "command",
    "command": "cmd",
    "chars": "input stdin text",
    "yieldTimeMs": "timeout timeoutms timeoutsecs",
    "workspaceId": "repopath workspace",
    "repo_path": "path root workspace",
}


class JsonResult(Result):
    """A result whose text is one JSON object. Programs parse that, so a note can join it only as a field."""

    value: Json
    indent: int | None


def json_result(value: Json, is_error: bool = False, indent: int | None = 2) -> Result:
    result = JsonResult(dumps(value, indent), is_error)
    result.value, result.indent = value, indent
    return result


class Tool(NamedTuple):
    """A function that a model can call, with what the model is told of it."""

    name: str
    description: str
    params: tuple[Param, ...]
    run: Callable[[Call], Result]
    effect: str = "unknown"  # Ours are "none", "reads", "adds", "writes" or "runs". Gives hints, and who may call it.

    def under(self, policy: Policy) -> Tool:
        """With a description that is true of the shell that this policy gives."""
        return (
            self._replace(description=self.description.replace(SHELL_HELP, SUBSET_HELP)) if is_strict(policy) else self
        )

    def schema(self, expert: bool = True) -> Json:
        return object_schema(self.params, expert)

    def declaration(self, schema_key: str) -> Json:
        """For the model of one of our sessions. Each API has its own name for the schema."""
        return {"name": self.name, "description": self.description, schema_key: self.schema(expert=False)}


def object_schema(params: Sequence[Param], expert: bool) -> Json:
    properties = {}
    for param in params:
        if param.expert and not expert:
            continue
        schema = present(type=param.kind, description=param.help or None, enum=list(param.choices) or None)
        if param.kind == "array":
            schema["items"] = object_schema(param.items, expert) if param.items else {"type": "string"}
        if expert:
            low, high = (None if abs(bound) == sys.maxsize else bound for bound in param.bounds or (sys.maxsize,) * 2)
            schema.update(present(default=param.default, minimum=low, maximum=high))
        properties[param.name] = schema
    required = [param.name for param in params if param.required]
    closed = None if params else False
    return present(type="object", properties=properties, required=required or None, additionalProperties=closed)


def choose(value: str, choices: Sequence[str], name: str) -> str:
    """MasiX's spellings: case and separators do not matter, and a mode may be just "write"."""
    wanted = re.sub("[-_ ]", "", value.lower())
    for choice in choices:
        if choice.replace("_", "") in (wanted, "workspacewrite" if wanted == "write" else wanted):
            return choice
    raise Error("invalid_input", f"Invalid input: {name} must be {' or '.join(choices)}, not {shorten(value, 40)!r}.")


def read_value(param: Param, value: Any) -> Any:
    """Clients send "5" for 5, and an array as a string of JSON."""
    if isinstance(value, str) and param.kind != "string":
        with suppress(Error):
            value = loads(value.lower() if param.kind == "boolean" else value)
    if param.kind == "string" and type(value) in (str, int):
        return choose(str(value), param.choices, param.name) if param.choices else str(value)
    if param.kind in ("integer", "number") and type(value) in (int, float):
        value = min(max(value, param.bounds[0]), param.bounds[1]) if param.bounds else value
        if param.kind == "number":
            return value
        if value == int(value):
            return int(value)
    if (param.kind, type(value)) in (("boolean", bool), ("object", dict)):
        return value
    if param.kind == "array" and param.items and isinstance(value, (list, dict)):
        return [read_arguments(param.items, item) for item in (value if isinstance(value, list) else [value])]
    if param.kind == "array" and isinstance(value, (list, tuple)):
        return [read_value(Param(f"each of {param.name}"), item) for item in value]
    shown = shorten(repr(value), 60)
    raise Error("invalid_input", f"Invalid input: {param.name} must be of type {param.kind}: {shown}")


def plain_key(key: object) -> str:
    """An input's name without case or separators."""
    return str(key).lower().replace("_", "").replace("-", "")


def respelled(given: Json) -> Json:
    """A `workspace_id` that was ignored would send an edit to the wrong folder."""
    keys = {plain_key(key): value for key, value in given.items() if value is not None}
    return {"workingdirectory": keys.get("workdir", keys.get("cwd")), **keys}


def nearest_input(key: str, params: Sequence[Param]) -> str:
    """What a caller may have meant by an input that a tool does not have, as advice."""
    from difflib import get_close_matches

    names = {plain_key(param.name): param.name for param in params}
    for advice, others in OTHER_TOOLS_INPUTS.items():
        if key in others.split() and advice.partition(" ")[0] in names.values():
            return advice
    close = get_close_matches(key[:100], names, 1, 0.75) or [name for name in names if name in key]
    return names[close[0]] if close else ""


def ignored_inputs(params: Sequence[Param], given: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each input that had no effect, with the right one where that is near."""
    known = {plain_key(param.name): param for param in params}
    for key, value in given.items() if isinstance(given, dict) else ():
        plain = plain_key(key)
        param = known.get("workingdirectory" if plain in ("workdir", "cwd") else plain)
        if param and param.items:
            for item in value if isinstance(value, list) else [value]:
                yield from ignored_inputs(param.items, item, f"{param.name}[].")
        elif not (param or value in (None, "") or plain in CLIENTS_INPUTS.split() or str(key).startswith("_")):
            yield prefix + shorten(str(key), 40), nearest_input(plain, params)


def input_notes(tool: Tool, given: Any, refused: bool) -> Iterator[str]:
    """How a call differs from what was asked. Else its result would pass for the answer to another question.

    A refusal is no such answer, so it stays as it is unless a misnamed input may be its cause.
    """
    ignored = dict(islice(ignored_inputs(tool.params, given), MAX_INPUTS_NAMED))
    if refused and not any(ignored.values()):
        return
    if ignored:
        names = ", ".join(f"{name} (use {advice})" if advice else name for name, advice in ignored.items())
        inputs = ", ".join(param.name for param in tool.params) or "none"
        yield f"Ignored input: {names}. The inputs of {tool.name} are: {inputs}."
    if tool.effect == "reads" and isinstance(given, dict):  # A command's time limit is told when it is reached.
        for param in tool.params:
            value = str(respelled(given).get(plain_key(param.name)))
            if (
                param.bounds
                and re.fullmatch(r"-?[1-9][0-9]{0,17}|0", value)
                and (param.name, int(value)) != ("offset", 0)
            ):
                if (used := read_value(param, value)) != int(value):
                    yield f"{param.name}={value} is out of bounds, so {used} was used."


def with_input_notes(result: Result, notes: list[str]) -> Result:
    """They come first, where they are read, except that an error and JSON keep their form."""
    if not notes:
        return result
    if isinstance(result, JsonResult):
        return json_result({**result.value, "input_notes": notes}, result.is_error, result.indent)
    lines = [f"[{note}]" for note in notes]
    text = "\n".join([result.text, *lines] if result.is_error else [*lines, result.text])
    structured = result.structured and {**result.structured, "inputNotes": notes}
    if structured and "result" in structured:
        structured["result"] = text
    return result._replace(text=text, structured=structured)


def read_arguments(params: Sequence[Param], given: Any) -> Json:
    """Every input, checked or at its default. A null counts as absent, and unknown keys are ignored."""
    if not isinstance(given, dict):
        raise Error("invalid_input", f"Invalid input: expected an object with {', '.join(p.name for p in params)}.")
    arguments, loose = {}, respelled(given)
    for param in params:
        value = given.get(param.name, loose.get(plain_key(param.name)))
        absent = value is None or (value == "" and (param.kind != "string" or param.choices))
        if absent and param.required:
            raise Error("invalid_input", f"Invalid input: missing field `{param.name}`")
        arguments[param.name] = param.default if absent else read_value(param, value)
    return arguments


class Call(NamedTuple):
    """What a tool's function is given."""

    box: Toolbox
    args: Json
    cancel: Cancel
    progress: Callable[[str], object]
    context: Json  # For Codex's dynamic tools: the session's ids, the actor, and the raw arguments.
    user: User

    def workspace(self) -> Workspace:
        return self.box.workspace(self.args.get("repo_path"), self.args.get("workspaceId"))

    def timeline(self, workspace: Workspace) -> Timeline:
        return self.box.history.of(workspace)

    def prepare(self, workspace: Workspace, order: Order) -> Command:
        return self.box.commands.prepare(workspace, order, self.user, self.cancel)


class Toolbox:
    """Tools under one policy, and the owner of everything that they start. Make one with `open_toolbox`."""

    def __init__(self, settings: Settings, tools: Iterable[Tool], parent: Toolbox | None = None) -> None:
        self.settings, self.policy, self.parent = settings, settings.policy, parent
        self.declared = {tool.name: tool.under(self.policy) for tool in tools}
        self.processes: Processes = parent.processes if parent else Processes(settings)
        self.history: History = parent.history if parent else History(settings)
        self.commands: Commands = parent.commands if parent else Commands(self.processes, self.history)
        self.jobs = Jobs(self.commands)
        self.user = new_user()  # For a call that names none.
        self.opened: set[str] = set()  # The roots of the workspaces that were opened or changed.
        self.pinned: Workspace | None = None
        self.page_chars = PAGE_CHARS
        self.parts: dict[object, Any] = {}
        self.lock = threading.RLock()

    def __enter__(self) -> Toolbox:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def within(self, workspace: Workspace, tools: Iterable[Tool]) -> Toolbox:
        """Other tools, for one workspace and under its policy. Closing them ends the jobs that they started."""
        box = Toolbox(self.settings._replace(policy=workspace.policy), tools, self)
        box.pinned = workspace
        return box

    def part(self, kind: Callable[[Toolbox], T]) -> T:
        """This toolbox's one instance of a class from a higher section. It is closed with the toolbox."""
        with self.lock:
            if kind not in self.parts:
                self.parts[kind] = kind(self)
            part: T = self.parts[kind]
            return part

    def refusal(self, tool: Tool) -> str | None:
        level = self.settings.env.get("MASIX_CALLER_PERMISSION_LEVEL", "").strip().lower()
        if level not in ("", "admin", "administrator") and tool.effect != "none":
            level = "readonly" if level in ("read-only", "read_only") else level
            cause = f"Policy violation: Admin privileges required. User 'unknown' has level '{level}'"
            return cause if tool.name == "codex_run" else f"Admin policy failed: {cause}"
        if tool.effect == "writes" and not self.policy.permits("workspace_write"):
            return f"Policy violation: {tool.name} changes files, but access is read_only."
        return None

    @property
    def tools(self) -> list[Tool]:
        """The tools that the policy allows."""
        return [tool for tool in self.declared.values() if not self.refusal(tool)]

    def workspace(self, path: str | None = None, workspace_id: str | None = None) -> Workspace:
        if self.pinned:
            return recover(self.pinned)
        if workspace_id:
            path = field(workspace_record(self.policy, workspace_id), "root", str)
            if not path:
                raise Error("not_found", f"Unknown workspaceId: {shorten(workspace_id)}. Call open_workspace first.")
            with suppress(OSError):
                os.utime(os.path.join(self.policy.state_dir, "workspaces", workspace_id))
        return recover(admit(self.policy, path))

    def call(
        self,
        name: str,
        arguments: Json | None = None,
        *,
        cancel: Cancel | None = None,
        progress: Callable[[str], object] = lambda _: None,
        context: Json | None = None,
        user: User | None = None,
    ) -> Result:
        """Run a tool. A refusal or failure is a result with `is_error`; only an unknown name raises."""
        if name not in self.declared:
            known = ", ".join(tool.name for tool in self.tools)
            raise Error("unknown_tool", f"Unknown tool: {shorten(name, 80)}. The tools are: {known}.")
        tool = self.declared[name]
        try:
            if refusal := self.refusal(tool):
                raise Error("policy", refusal)
            args = read_arguments(tool.params, {} if arguments is None else arguments)
            if tool.effect in ("writes", "runs") and respelled(arguments or {}).get("dryrun") in (True, "true"):
                raise Error("invalid_input", f"Invalid input: {name} has no dry run, so nothing was done.")
            result = tool.run(Call(self, args, cancel or Cancel(), progress, context or {}, user or self.user))
            changes = tool.effect == "writes" or "workingDirectory" in args
            if changes and args.get("workspaceId", "") is None:
                result = self.with_place(result)
        except (Error, OSError, UnicodeError) as error:
            if tool.effect == "unknown":  # A caller's own function: its session decides what the model may learn.
                raise
            refused = Result(f"Error: {clip(explain(error), PAGE_CHARS)}", is_error=True)
            return with_input_notes(refused, list(input_notes(tool, arguments, refused=True)))
        if tool.effect == "unknown":  # It is given the raw arguments too, so none of them is known to be ignored.
            return result
        return with_input_notes(result, list(input_notes(tool, arguments, refused=False)))

    def with_place(self, result: Result) -> Result:
        """Say where a call without a workspaceId worked, if that may be a slip: a worktree has the same files."""
        if self.pinned or self.opened <= set(self.policy.roots[:1]):
            return result
        text = f"[In {self.policy.roots[0]}, since no workspaceId was given.]\n{result.text}"
        return result._replace(text=text, structured=result.structured and {**result.structured, "result": text})

    def close(self) -> None:
        with ExitStack() as stack:
            if not self.parent:
                stack.callback(self.commands.close)
            for part in sorted(self.parts.values(), key=lambda part: hasattr(part, "closes_first")):
                stack.callback(part.close)
            stack.callback(self.jobs.close)


# === Event log ===
# What happened in a session, in order. Inside, an event is a record; `wire_event` gives the object that callers see.

MAX_EVENTS = 4096
MAX_EVENT_CHARS = 16_000
MAX_EVENT_ITEMS = 500

SessionState = Literal["idle", "running", "waiting_for_user_input", "stopping", "stopped", "failed"]
SessionOutcome = Literal["stopped", "failed"]
TurnStatus = Literal["completed", "interrupted", "failed"]


class StateChanged(NamedTuple):
    state: SessionState


class SkillsUpdated(NamedTuple):
    skills: list[Json]


class SessionEnded(NamedTuple):
    reason: SessionOutcome
    detail: str | None = None
    error: str | None = None


class TurnStarted(NamedTuple):
    turn_id: str


class TurnEnded(NamedTuple):
    turn_id: str
    actor: Literal["main"]
    status: TurnStatus
    reason: str | None = None
    error: str | None = None
    open_request_ids: list[str] | None = None


class StepStarted(NamedTuple):
    turn_id: str | None


class MessageDelta(NamedTuple):
    delta: str


class ItemStarted(NamedTuple):
    turn_id: str | None
    item: Json
    command_id: str | None = None  # These three are set when the item echoes a prompt.
    origin: str | None = None
    author: str | None = None


class ItemCompleted(NamedTuple):
    turn_id: str | None
    item: Json
    command_id: str | None = None
    origin: str | None = None
    author: str | None = None


class PromptDropped(NamedTuple):
    turn_id: str
    command_id: str
    origin: str
    author: str | None


class InputRequested(NamedTuple):
    request_id: str
    questions: list[Json]
    blocking: bool


class InputResolved(NamedTuple):
    request_id: str  # The answer is left out, since it may be secret.
    withdrawn: Literal[True] | None = None


class Trouble(NamedTuple):
    message: str
    fatal: bool = False
    source: Literal["provider"] = "provider"


Event = Union[
    StateChanged,
    SkillsUpdated,
    SessionEnded,
    TurnStarted,
    TurnEnded,
    StepStarted,
    MessageDelta,
    ItemStarted,
    ItemCompleted,
    PromptDropped,
    InputRequested,
    InputResolved,
    Trouble,
]
EVENT_TYPES: dict[type[Event], str] = {
    StateChanged: "session.state.changed",
    SkillsUpdated: "session.skills.updated",
    SessionEnded: "session.ended",
    TurnStarted: "turn.started",
    TurnEnded: "turn.ended",
    StepStarted: "step.started",
    MessageDelta: "message.delta",
    ItemStarted: "item.started",
    ItemCompleted: "item.completed",
    PromptDropped: "prompt.dropped",
    InputRequested: "user_input.requested",
    InputResolved: "user_input.resolved",
    Trouble: "error",
}


def camel_case(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(map(str.capitalize, rest))


def wire_event(event: Event, **envelope: Any) -> Json:
    """A field without a value is left out, but for the turn's id, which is null outside a turn."""
    fields = event._asdict().items()
    payload = {camel_case(name): value for name, value in fields if value is not None or name == "turn_id"}
    return {"type": EVENT_TYPES[type(event)], **envelope, **payload}


class EventLog:
    """The newest events, numbered from 1, with no long string and no key in them. Its condition guards a session."""

    def __init__(self, secret: str) -> None:
        self.secret = secret
        self.changed = threading.Condition()
        self.entries: deque[tuple[int, Event]] = deque(maxlen=MAX_EVENTS)
        self.cursor = 0  # The number of the newest event.
        self.sealed = False  # The session is ending, and its backend is no longer heard.
        self.closed = False  # The last event is in.

    def redact(self, text: str) -> str:
        return text.replace(self.secret, "[key]") if self.secret else text

    def bounded(self, value: Any) -> Any:
        """A copy that is fit to keep."""
        if isinstance(value, str):
            return clip(self.redact(value), MAX_EVENT_CHARS)
        if isinstance(value, dict):
            return {key: self.bounded(item) for key, item in value.items()}
        return [self.bounded(item) for item in value[:MAX_EVENT_ITEMS]] if isinstance(value, list) else value

    def append(self, event: Event) -> None:
        with self.changed:
            self.cursor += 1
            self.entries.append((self.cursor, type(event)(*map(self.bounded, event))))
            self.changed.notify_all()

    def emit(self, event: Event) -> None:
        """Append, unless the log is sealed."""
        with self.changed:
            if not self.sealed:
                self.append(event)

    def warn(self, message: str) -> None:
        self.emit(Trouble(message))

    def read(self, after: int, wait_secs: float, cancel: Cancel) -> list[tuple[int, Event]]:
        """The events above a cursor, waiting for one if need be."""
        cancel.wait(self.changed, lambda: self.cursor > after or self.closed, wait_secs)
        with self.changed:
            return list(islice(reversed(self.entries), max(self.cursor - after, 0)))[::-1]


# === Turns ===
# Where a session stands: its turn, the prompts on their way, and its open questions. A backend reports here, and never
# sees the session. All of it is guarded by the log's condition.

ANNOUNCE_SECS = 30
FATAL_REASONS = ("connection_lost", "codex_auth_refresh_failed")  # The session fails next, so it is never idle.


class UserPrompt(NamedTuple):
    """What a caller sent to the agent."""

    text: str
    command_id: str
    origin: str = "user"
    author: str | None = None
    attachments: Sequence[Json] = ()

    @property
    def message_id(self) -> str:
        return "msg_" + sha256(to_bytes(self.command_id))

    @property
    def for_model(self) -> str:
        """The author goes into the text, because only one of the APIs has a field for it."""
        name = " ".join((self.author or "").split())
        return f"[From {name}]\n{self.text}" if name else self.text


PERMISSION_ID = "codex-py/allow"


class Question:
    """What the user was asked. With a `reply`, a running turn waits for it; otherwise the answer starts a turn."""

    def __init__(self, reply: Callable[[str], object] | None) -> None:
        self.reply = reply
        self.permission = ""  # The whole text of one that only a person may answer.
        self.announced = False
        self.delivered = False


class Usage(NamedTuple):
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0  # The part of the input that the server had cached.


class Meter:
    """What a session has spent, and what its present task may still spend."""

    def __init__(self) -> None:
        self.usage = Usage()
        self.steps_left = sys.maxsize
        self.deadline = float("inf")

    def add(self, usage: Usage) -> None:
        self.usage = Usage(*(old + new for old, new in zip(self.usage, usage)))

    def since(self, earlier: Usage) -> Usage:
        return Usage(*(now - then for now, then in zip(self.usage, earlier)))

    @property
    def secs_left(self) -> float:
        return max(self.deadline - time.monotonic(), 0)

    @contextmanager
    def limited(self, max_steps: int, timeout_secs: float) -> Iterator[None]:
        self.steps_left, self.deadline = max_steps, time.monotonic() + timeout_secs
        try:
            yield
        finally:
            self.steps_left, self.deadline = sys.maxsize, float("inf")


class Turns:
    """The state of a session, and the events that follow from it. At most one turn is active."""

    def __init__(self, log: EventLog) -> None:
        self.log = log
        self.meter = Meter()
        self.state: SessionState = "idle"
        self.starting = False  # A start is on its way to the backend, and counts as a turn.
        self.active: str | None = None
        self.announced: str | None = None
        self.ended: deque[str] = deque(maxlen=64)
        self.interrupting: set[str] = set()
        self.prompts: dict[str, UserPrompt] = {}  # By message id, until the echo is complete.
        self.steered: dict[str, str | None] = {}  # By message id, until the echo begins: the turn that took it.
        self.questions: dict[str, Question] = {}

    @property
    def busy(self) -> bool:
        return bool(self.active or self.starting)

    def check_live(self) -> None:
        if self.log.sealed:
            raise Error("state", "The session has ended. Start another, or resume it.")

    def enter(self, state: SessionState) -> None:
        with self.log.changed:
            if state != self.state:
                self.state = state
                self.log.append(StateChanged(state))

    def settle(self) -> None:
        """Enter the state that the turn and the questions amount to."""
        if self.log.sealed:
            return
        asked = self.open_questions().values()
        if any(question.reply or not self.active for question in asked):
            self.enter("waiting_for_user_input")
        else:
            self.enter("running" if self.active else "idle")

    def await_announcement(self, cancel: Cancel) -> None:
        """Codex rejects a steer or an interrupt that comes before it has announced the turn."""

        def is_ready() -> bool:
            return self.log.sealed or (not self.starting and self.active in (None, self.announced))

        cancel.wait(self.log.changed, is_ready, ANNOUNCE_SECS)

    def open_questions(self) -> dict[str, Question]:
        return {request_id: question for request_id, question in self.questions.items() if not question.delivered}

    def ask(self, questions: list[Json], reply: Callable[[str], object] | None = None) -> str:
        with self.log.changed:
            self.check_live()
            request_id = new_id("request")
            self.questions[request_id] = Question(reply)
            self.log.emit(InputRequested(request_id, questions, blocking=bool(reply)))
            self.settle()
        return request_id

    def ask_permission(self, text: str, cancel: Cancel) -> str:
        """Hold a command until whoever follows the events has put its question to the user."""
        answers: list[str] = []
        question = {"id": PERMISSION_ID, "question": text, "options": [{"label": answer} for answer in ANSWERS]}
        with self.log.changed:
            request_id = self.ask([question], answers.append)
            self.questions[request_id].permission = text
        try:
            cancel.wait(self.log.changed, lambda: answers or self.log.sealed, ASK_SECS)
        finally:
            self.withdraw(request_id)
        return answers[0] if answers else "no"

    def open_permissions(self) -> dict[str, str]:
        with self.log.changed:
            return {key: question.permission for key, question in self.open_questions().items() if question.permission}

    def withdraw(self, request_id: str) -> None:
        with self.log.changed:
            if request_id in self.open_questions() and not self.log.sealed:
                del self.questions[request_id]
                self.log.emit(InputResolved(request_id, withdrawn=True))
                self.settle()

    def forget(self, message_id: str) -> None:
        self.prompts.pop(message_id, None)
        self.steered.pop(message_id, None)

    def report_dropped(self) -> None:
        """A steer that was never echoed is lost with its turn."""
        for message_id, turn in list(self.steered.items()):
            if turn and turn in self.ended:
                prompt = self.prompts[message_id]
                self.log.emit(PromptDropped(turn, prompt.command_id, prompt.origin, prompt.author))
                self.forget(message_id)

    def on_turn_started(self, turn: str) -> None:
        with self.log.changed:
            if turn not in self.ended and not self.log.sealed:
                self.active = self.announced = turn
                self.log.emit(TurnStarted(turn))
                self.settle()

    def on_step(self) -> bool:
        """Count a step. False when there is none left."""
        self.meter.steps_left -= 1
        if self.meter.steps_left >= 0:
            self.log.emit(StepStarted(self.active))
        return self.meter.steps_left >= 0

    def on_item(self, kind: type[ItemStarted | ItemCompleted], item: Json) -> None:
        with self.log.changed:
            message_id = field(item, "clientId", str)
            prompt = self.prompts.get(message_id)
            self.steered.pop(message_id, None)
            if kind is ItemCompleted:
                self.forget(message_id)
            sender = (prompt.command_id, prompt.origin, prompt.author) if prompt else ()
            self.log.emit(kind(self.active, item, *sender))

    def on_turn_ended(self, turn: str, status: TurnStatus, reason: str | None = None, error: str | None = None) -> None:
        with self.log.changed:
            if turn in self.ended or self.log.sealed:
                return
            for request_id, question in self.open_questions().items():
                if question.reply:
                    self.withdraw(request_id)
            self.ended.append(turn)
            self.report_dropped()
            self.log.emit(TurnEnded(turn, "main", status, reason, error, list(self.open_questions()) or None))
            if self.active in (turn, None):
                self.active = None
                self.interrupting.clear()
                if reason not in FATAL_REASONS:
                    self.settle()


# === Sessions ===
# The commands that both agent backends take, and a session's end. A backend is never called with the log's condition
# held.

SESSION_FORMAT = 1
MAX_SESSIONS = 32
MAX_TRANSCRIPTS = 200
KEPT_CLOSED_SESSIONS = 4  # So that their last events can still be read.


class Backend(Protocol):
    """What runs a session's turns. It refuses a steer for a turn that cannot take one with the code `no_turn`."""

    thread_id: str

    def start(self, prompt: UserPrompt, cancel: Cancel) -> str: ...
    def steer(self, turn_id: str, prompt: UserPrompt) -> str: ...
    def interrupt(self, turn_id: str) -> None: ...
    def end_commands(self) -> None: ...


class Lifetime:
    """Ends a session once, by a stop or by a failure, and closes what the session owns."""

    def __init__(self, turns: Turns, on_stop: Callable[[], object]) -> None:
        self.turns = turns
        self.log = turns.log
        self.on_stop = on_stop
        self.owned = ExitStack()
        self.finisher: threading.Thread | None = None

    def fail(self, reason: str, message: str, fatal: bool = True) -> None:
        """The backend cannot go on."""
        with self.log.changed:
            if self.log.sealed:
                return
            self.log.emit(Trouble(message, fatal))
            if self.turns.active:
                self.turns.on_turn_ended(self.turns.active, "failed", reason, message)
            self.turns.enter("failed")
            self.log.sealed = True
        self.finish(SessionEnded("failed", error=message))

    def stop(self, reason: str | None = None) -> None:
        """A second caller waits for the first."""
        with self.log.changed:
            if self.log.sealed:
                self.log.changed.wait_for(lambda: self.log.closed or self.finisher is threading.current_thread(), 60)
                return
            self.log.sealed = True
            self.turns.enter("stopping")
        self.finish(SessionEnded("stopped", detail=reason))

    def finish(self, end: SessionEnded) -> None:
        self.finisher = threading.current_thread()
        try:
            with self.owned:
                if end.reason == "stopped":
                    self.on_stop()
        finally:
            with self.log.changed:
                self.log.append(end)
                self.turns.enter(end.reason)
                self.turns.active = None
                self.log.closed = True
                self.log.changed.notify_all()


def transcript_path(policy: Policy, session_id: str) -> str:
    if not re.fullmatch("session_[0-9a-f]{24}", session_id):
        raise Error("not_found", f"Unknown session: {shorten(session_id, 60)}")
    return os.path.join(policy.state_dir, "sessions", session_id)


class Seat(NamedTuple):
    """A session as its backend sees it: where it works, and what it reports to."""

    provider: str
    workspace: Workspace
    timeline: Timeline
    began: str  # The newest entry of history before the session's own.
    interactive: bool
    turns: Turns
    lifetime: Lifetime
    user: User  # Whoever started it.

    @property
    def id(self) -> str:
        return self.workspace.author.id

    @property
    def log(self) -> EventLog:
        return self.turns.log

    def identity(self, thread_id: str) -> Json:
        return {"provider": self.provider, "sessionId": self.id, "providerSessionId": thread_id}

    def save(self, **fields: Any) -> None:
        """Store what a later process needs to resume."""
        policy = self.workspace.policy
        record = {"backend": self.provider, "root": self.workspace.root, "mode": policy.access, "began": self.began}
        private_folder(policy.state_dir, "sessions")
        write_record(transcript_path(policy, self.id), {**record, **fields}, version=SESSION_FORMAT)


@contextmanager
def delivering() -> Iterator[None]:
    """Say of a lost connection whether the command can be sent again."""
    try:
        yield
    except Error as error:
        if error.code != "connection_lost":
            raise
        if error.details["write_state"] == "before_write":
            recovery = {"kind": "retry", "reason": "provider_connection_lost"}
            raise Error("not_accepted", f"Not accepted: {error}", recovery=recovery) from error
        raise Error("delivery_unknown", f"It may or may not have arrived, so do not resend it: {error}") from error


class Session:
    """A conversation with an agent, read through a cursor on its event log."""

    def __init__(self, seat: Seat, backend: Backend) -> None:
        self.seat = seat
        self.backend = backend
        self.id = seat.id
        self.provider = seat.provider
        self.thread_id = backend.thread_id
        self.workspace = seat.workspace
        self.turns = seat.turns
        self.log = seat.log

    def __enter__(self: T) -> T:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def state(self) -> SessionState:
        return self.turns.state

    @property
    def usage(self) -> Json:
        return self.turns.meter.usage._asdict()

    def identity(self) -> Json:
        return self.seat.identity(self.thread_id)

    def numbered(self, seq: int, event: Event) -> Json:
        return {"seq": seq, **wire_event(event, **self.identity())}

    def events(self, after: int = 0, wait_secs: float = 0, cancel: Cancel | None = None) -> list[Json]:
        """The events whose `seq` is above a cursor, waiting for one if need be. A gap in `seq` means they were lost."""
        return [self.numbered(*entry) for entry in self.log.read(after, wait_secs, cancel or Cancel())]

    def check_target(self, target: Json | None) -> None:
        if target is not None and any(target.get(key) != value for key, value in self.identity().items()):
            raise Error("state", f"That command is addressed to another session, not to {self.id}.")

    def check_live(self, target: Json | None, cancel: Cancel) -> None:
        cancel.check()
        self.check_target(target)
        self.turns.check_live()

    def send(
        self,
        text: str,
        mode: str = "next",
        *,
        command_id: str | None = None,
        origin: str = "user",
        author: str | None = None,
        attachments: Sequence[Json] = (),
        target: Json | None = None,
        cancel: Cancel | None = None,
    ) -> Json:
        """Start a turn. During one, a "next" prompt is deferred (send it again later) and a "steer" joins it."""
        mode = choose(mode, ("next", "steer"), "mode")
        origin = choose(origin, ("user", "supervisor"), "origin")
        prompt = UserPrompt(text, command_id or new_id("command"), origin, author, attachments)
        turns, cancel = self.turns, cancel or Cancel()
        with self.log.changed:
            self.check_live(target, cancel)
            if not text.strip():
                raise Error("invalid_input", "Invalid input: the prompt is empty.")
            if mode == "steer":
                turns.await_announcement(cancel)
                turns.check_live()
            turn = turns.active
            if turns.busy and (mode == "next" or not turn):
                return {"outcome": "deferred"}
            turns.prompts[prompt.message_id] = prompt
            if turn:
                turns.steered[prompt.message_id] = None
            else:
                turns.starting = True
        try:
            with delivering():
                return self.steer(turn, prompt) if turn else self.start(prompt, cancel)
        except Error as error:
            if error.code != "delivery_unknown":
                with self.log.changed:
                    turns.forget(prompt.message_id)
            if error.code == "no_turn":
                return {"outcome": "deferred", "cause": error.message}
            raise

    def start(self, prompt: UserPrompt, cancel: Cancel) -> Json:
        turns, turn = self.turns, None
        try:
            turn = self.backend.start(prompt, cancel)
        finally:
            with self.log.changed:
                turns.starting = False
                if turn and turn not in turns.ended and not self.log.sealed:
                    turns.active = turn
                self.log.changed.notify_all()
        return {"outcome": "accepted", "placement": "started", "turnId": turn}

    def steer(self, turn: str, prompt: UserPrompt) -> Json:
        turn = self.backend.steer(turn, prompt)
        with self.log.changed:
            if prompt.message_id in self.turns.steered:
                self.turns.steered[prompt.message_id] = turn
                self.turns.report_dropped()
        return {"outcome": "accepted", "placement": "steered", "turnId": turn}

    def interrupt(
        self, turn_id: str | None = None, *, target: Json | None = None, cancel: Cancel | None = None
    ) -> None:
        """End a turn, the active one by default. The session goes on."""
        turns, cancel = self.turns, cancel or Cancel()
        with self.log.changed:
            self.check_live(target, cancel)
            turns.await_announcement(cancel)
            turn = turn_id or turns.active
            if not turn or turn in turns.ended or turn in turns.interrupting:
                return
            turns.interrupting.add(turn)
        with delivering():
            try:
                self.backend.interrupt(turn)
            except Error as error:
                turns.interrupting.discard(turn)
                # A refusal can overtake the news that the turn is over.
                refused = error.code != "connection_lost"
                if not (refused and Cancel().wait(self.log.changed, lambda: turn in turns.ended, 0.2)):
                    raise

    def ask(self, questions: list[Json], reply: Callable[[str], object] | None = None) -> str:
        """Put questions to the user. Gives the request id that `answer` takes."""
        return self.turns.ask(questions, reply)

    def pass_on_permissions(self, ask: Ask, cancel: Cancel) -> None:
        for request_id, text in self.turns.open_permissions().items():
            answer = ask(text, cancel)
            cancel.check()
            with suppress(Error):  # It may have been withdrawn meanwhile.
                self.answer(request_id, str(answer))

    def answer(self, request_id: str, text: str, *, command_id: str | None = None, target: Json | None = None) -> Json:
        """Answer a question, once. The answer goes to the turn that waits for it, or else starts one."""
        with self.log.changed:
            self.check_live(target, Cancel())
            question = self.turns.questions.get(request_id)
            if not question:
                raise Error("state", f"There is no open question {shorten(request_id, 60)}.")
            if question.delivered:
                return {"outcome": "already_delivered"}
            if not question.reply and self.turns.busy:
                return {"outcome": "deferred"}
            if not question.announced:
                question.announced = True
                self.log.emit(InputResolved(request_id))
            if question.reply:
                question.delivered = True
                question.reply(text)
                self.turns.settle()
                return {"outcome": "submitted"}
        if self.send(text, command_id=command_id)["outcome"] == "deferred":
            return {"outcome": "deferred"}
        with self.log.changed:
            question.delivered = True
            self.turns.settle()
        return {"outcome": "submitted"}

    def stop(self, reason: str | None = None, *, target: Json | None = None) -> None:
        """End the session and what it started. Safe to call again, and from any thread."""
        self.check_target(target)
        self.seat.lifetime.stop(reason)

    def changes(self, mark: str | None = None, backup: bool = False, *, renames: bool = False) -> Json:
        """What this session has changed, in all or after a backup id. With `backup`, also one id that undoes that."""
        if not self.workspace.policy.permits("workspace_write"):
            return {"patch": None, "files_changed": [], **({"backup_id": None} if backup else {})}
        since = self.seat.began if mark is None else mark
        return run_changes(self.seat.timeline, self.workspace.author, since, backup, renames)


def stop_quietly(session: Session, reason: str | None = None) -> None:
    try:
        session.stop(reason)
    except Error as error:
        log(f"While stopping {session.id}: {error}")


def prune_transcripts(policy: Policy) -> None:
    folder = os.path.join(policy.state_dir, "sessions")
    paths = [os.path.join(folder, name) for name in names_in(folder)]
    if len(paths) <= MAX_TRANSCRIPTS:
        return
    with suppress(OSError):
        for path in sorted(paths, key=os.path.getmtime)[:-MAX_TRANSCRIPTS]:
            with suppress(Error):  # One from a newer version stays.
                if path.endswith(".tmp") or read_record(path, SESSION_FORMAT):
                    os.unlink(path)


class Sessions:
    """The bounded table of a toolbox's sessions."""

    closes_first = True  # Before the Codex processes that they run on.

    def __init__(self, box: Toolbox) -> None:
        self.policy = box.policy
        self.table: dict[str, Session] = {}
        self.opening: set[str] = set()
        self.reports: dict[str, Json] = {}  # The changes that a stop reported, so that a second one repeats them.
        self.lock = threading.Lock()

    @contextmanager
    def reserving(self, session_id: str) -> Iterator[None]:
        """Hold a place while a session is being opened."""
        with self.lock:
            live = self.opening | {key for key, known in self.table.items() if not known.log.sealed}
            if session_id in live:
                raise Error("busy", f"Session {session_id} is still open here. Send to it, or stop it first.")
            if len(live) >= MAX_SESSIONS:
                raise Error("busy", f"{MAX_SESSIONS} sessions are open. Stop one first.")
            self.opening.add(session_id)
        try:
            prune_transcripts(self.policy)
            yield
        finally:
            with self.lock:
                self.opening.remove(session_id)

    def add(self, session: Session) -> None:
        with self.lock:
            closed = [key for key, known in self.table.items() if known.log.closed]
            for key in (*closed[:-KEPT_CLOSED_SESSIONS], session.id):
                self.table.pop(key, None)
                self.reports.pop(key, None)
            self.table[session.id] = session

    def get(self, session_id: str) -> Session:
        if session := self.table.get(session_id):
            return session
        advice = "To go on with one from before a restart, give its id as `resume` to codex_session_start."
        raise Error("not_found", f"Unknown session: {shorten(session_id, 60)}. {advice}")

    def close(self) -> None:
        for thread in [background(stop_quietly, session) for session in list(self.table.values())]:
            thread.join(10)


# === Tasks ===
# One task in a session, carried to its end: its turns, its limits, its verification, and its record in MasiX's shape.

MAX_LOG_ENTRIES = 1000
MAX_VERIFY_ROUNDS = 5
INTERRUPT_SECS = 10


class TaskEnd(NamedTuple):
    reason: str
    error: str = ""


class TaskRecord:
    """What a task's events add up to."""

    def __init__(self) -> None:
        self.logs: list[str] = []
        self.events: list[Json] = []
        self.steps = 0
        self.summary = ""

    def note(self, event: str, **fields: Any) -> None:
        self.events.append({"event": event, "timestamp": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()), **fields})

    def add(self, event: Event) -> None:
        if isinstance(event, StepStarted):
            self.steps += 1
            self.note("iteration", iteration=self.steps)
        elif isinstance(event, (ItemStarted, ItemCompleted)) and "tool" in event.item:
            self.add_call(event.item, done=isinstance(event, ItemCompleted))
        elif isinstance(event, ItemCompleted) and event.item.get("type") == "agentMessage":
            self.summary = field(event.item, "text", str)
        elif isinstance(event, Trouble) and not event.fatal:
            self.logs.append(f"[warning] {event.message}")

    def add_call(self, item: Json, done: bool) -> None:
        names = {"tool": item["tool"], "tool_call_id": item.get("id")}
        if not done:
            self.note("tool_call", **names, data={"args_preview": dumps(item.get("arguments"))[:200]})
            return
        output = field(item, "output", str)
        status = "success" if item.get("success") else "error"
        self.logs.append(f"[{item['tool']}] {clip(output, 2000)}")
        self.note("tool_result", **names, status=status, data={"output_preview": output[:200]})

    def conclude(self, end: TaskEnd, timeout_secs: float) -> Json:
        """The summary and the exit status, in MasiX's words."""
        endings = {
            "done": ("success", "success", self.summary or "Task completed"),
            "deadline": ("timeout", "timeout", f"Timeout after {timeout_secs:g}s"),
            "steps": ("max_iterations", "max_iterations", "Max iterations exceeded"),
            "log_limit": ("error: Log limit", "log_limit", "Log limit exceeded"),
            "question": ("error: Waiting for an answer", "question", self.summary or "Waiting for an answer"),
        }
        error = end.error or end.reason.capitalize()
        status, final, summary = endings.get(end.reason, (f"error: {error}", end.reason, error))
        self.note("final", status=final, data={"summary": summary})
        return {"summary": summary, "exit_status": status}


def task_end(event: Event, cut_by: str | None) -> TaskEnd | None:
    """How an event ends the wait for a turn, if it does. `cut_by` is the limit for which we interrupted it."""
    if isinstance(event, TurnEnded) and event.status == "completed":
        return TaskEnd("question" if event.open_request_ids else "done")
    if isinstance(event, TurnEnded):
        return TaskEnd(
            cut_by or event.reason or ("error" if event.status == "failed" else "interrupted"), event.error or ""
        )
    if isinstance(event, SessionEnded):
        return TaskEnd(cut_by or ("error" if event.reason == "failed" else "interrupted"), event.error or "")
    return None


class Task:
    """Drives a session until a task is done or a limit is reached. However it ends, there is a record."""

    def __init__(
        self, session: Session, commands: Commands, on_event: Callable[[Json], object], cancel: Cancel
    ) -> None:
        self.session = session
        self.commands = commands
        self.on_event = on_event
        self.cancel = cancel
        self.meter = session.turns.meter
        self.cursor = session.log.cursor
        self.record = TaskRecord()
        self.verdict: Json | None = None

    def limit_reached(self) -> str | None:
        if self.cancel.cancelled:
            return "interrupted"
        if not self.meter.secs_left:
            return "deadline"
        if len(self.record.logs) >= MAX_LOG_ENTRIES:
            return "log_limit"
        return "steps" if self.meter.steps_left < 0 else None

    def turn(self, text: str, origin: str) -> TaskEnd:
        """Run a turn to its end."""
        session = self.session
        waiting = next(iter(session.turns.open_questions()), None)
        sent = session.answer(waiting, text) if waiting else session.send(text, origin=origin, cancel=self.cancel)
        if sent["outcome"] == "deferred":
            raise Error("busy", "A turn is running in this session. Wait for it, or interrupt it.")
        cut_by, patience = None, float("inf")
        while time.monotonic() < patience:
            for seq, event in session.log.read(self.cursor, 0.05, Cancel()):
                self.cursor = seq
                self.record.add(event)
                self.on_event(session.numbered(seq, event))
                if end := task_end(event, cut_by):
                    return end
            if not cut_by and (cut_by := self.limit_reached()):
                patience = time.monotonic() + INTERRUPT_SECS
                with suppress(Error):
                    session.interrupt()
        return TaskEnd(cut_by or "error")

    def check(self, command: Command, text: str) -> str | None:
        """Run the verifying command. Gives its output if it fails."""
        output = Transcript(self.commands.processes.output_folder)
        running = self.commands.start(command, [output.add], self.cancel)
        status = running.finish(self.meter.secs_left, self.cancel).status
        shown = self.session.log.bounded(output.text(4000)[0])
        self.verdict = {"command": text, "passed": status == 0, "exit_code": status, "output": shown}
        item: Json = {"id": new_id("verify"), "tool": "verify", "arguments": {"cmd": text}}
        item.update(success=status == 0, output=shown)
        for event in ItemStarted(None, item), ItemCompleted(None, item):
            self.record.add(event)
            self.on_event(wire_event(event))
        return None if status == 0 else f"{shown}\n(exit status {status})"

    def pursue(self, text: str, verify: str | None) -> TaskEnd:
        """The model hears of `verify` only when it fails: told at once, a small one writes a plan and calls nothing."""
        origin = "user"
        seat = self.session.seat
        command = self.commands.prepare(seat.workspace, Order(verify), seat.user, self.cancel) if verify else None
        for _ in range(MAX_VERIFY_ROUNDS):
            end = self.turn(text, origin)
            if end.reason != "done" or not (command and verify):
                return end
            try:
                failure = self.check(command, verify)
            except Error as problem:
                return TaskEnd(self.limit_reached() or "error", problem.message)
            if failure is None:
                return end
            if limit := self.limit_reached():
                return TaskEnd(limit)
            text, origin = f"`{verify}` failed:\n{failure}\nFix the cause with the tools.", "supervisor"
        return TaskEnd("verify_failed", f"`{verify}` still fails after {MAX_VERIFY_ROUNDS} tries")

    def starting_point(self) -> str:
        """What an earlier task's commands have written since, or the user has saved beside them, is not this one's."""
        timeline = self.session.seat.timeline
        self.session.workspace.author.warnings.clear()
        if names_in(timeline.leases):
            with suppress(Error, OSError), timeline.locked(self.cancel):
                timeline.catch_up(self.cancel)
        return timeline.newest()

    def changes(self, mark: str) -> Json:
        try:
            return self.session.changes(mark, backup=True)
        except (Error, OSError) as problem:
            return {"patch": None, "note": f"No diff or backup of the whole run: {explain(problem)}"}

    def run(self, text: str, verify: str | None, timeout_secs: float, max_steps: int, end_commands: bool) -> Json:
        session, record = self.session, self.record
        session.check_live(None, self.cancel)
        mark, spent = self.starting_point(), self.meter.usage
        record.note("start", data={"repo_path": session.workspace.root})
        try:
            with self.meter.limited(max_steps, timeout_secs):
                end = self.pursue(text, verify)
        except Error as problem:
            if not record.steps and problem.code not in ("delivery_unknown", "cancelled"):
                raise
            end = TaskEnd("interrupted") if problem.code == "cancelled" else TaskEnd("error", problem.message)
        conclusion = record.conclude(end, timeout_secs)
        if end_commands:
            with suppress(Error):
                session.backend.end_commands()
        changes = self.changes(mark)
        return {
            **conclusion,
            "patch": changes.pop("patch"),
            "logs": record.logs[:MAX_LOG_ENTRIES],
            "events": record.events,
            "reason": end.reason,
            **changes,
            "usage": self.meter.since(spent)._asdict(),
            "steps": record.steps,
            "session_id": session.id,
            **present(verify=self.verdict),
        }


class TaskSession(Session):
    """A session that can also carry a task through. Make one with `open_session`."""

    def __init__(self, seat: Seat, backend: Backend, commands: Commands) -> None:
        super().__init__(seat, backend)
        self.commands = commands

    def run(
        self,
        text: str,
        *,
        verify: str | None = None,
        timeout_secs: float = 300,
        max_steps: int = 50,
        on_event: Callable[[Json], object] = lambda _: None,
        cancel: Cancel | None = None,
        end_commands: bool = True,
    ) -> Json:
        """Carry one task through, and give its record. However it ends, `backup_id` undoes what it changed.

        Commands that it left running are ended first, since what they wrote later would stand in the way of that.
        """
        task = Task(self, self.commands, on_event, cancel or Cancel())
        return task.run(text, verify, timeout_secs, max_steps, end_commands)


# === Model wires ===
# Pure. Per API: build a request, and assemble a reply. History stays in the API's own form, unknown fields included,
# because reasoning is signed and a changed prefix is refused. Nothing optional is sent unasked.

MAX_REPLY_BYTES = 64 * MIB
OVERFLOW = (
    r"(?i)context_length_exceeded|exceed_context_size|prompt is too long|exceeds the context window|request_too_large"
    r"|maximum (?:context|prompt) length|exceeds the maximum number of tokens|reduce the length of the messages"
    r"|greater than the context length"
)


class Prompt(NamedTuple):
    model: str
    system: str
    tools: list[Json]  # Each has name, description and parameters.
    max_tokens: int
    effort: str | None = None
    official: bool = False  # OpenAI or Azure, which spell the output cap another way.


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: Json | None  # None when they were not a whole JSON object.


class Reply(NamedTuple):
    items: list[Json]  # What goes into the history.
    text: str
    calls: list[ToolCall]
    end: str  # "done", "cut", "refusal" or "pause".
    input_tokens: int
    output_tokens: int


def server_events(chunks: Iterable[bytes]) -> Iterator[Json]:
    """The JSON events of a server-sent stream. Chat's `[DONE]` comes out as an event of type "done"."""
    lines, data, size = Lines(), [], 0
    for chunk in chain(chunks, [b"\n\n"]):  # Some servers leave out the empty line after the last event.
        size += len(chunk)
        if size > MAX_REPLY_BYTES:
            raise Error("model", f"The model's reply is over {MAX_REPLY_BYTES // MIB} MiB.")
        for line in lines.feed(chunk):
            line = (line or b"").removesuffix(b"\r").removeprefix(b"\xef\xbb\xbf")
            if line.startswith(b"data:"):
                data.append(line[5:].strip())
            elif not line and data:
                payload, data = b"\n".join(data), []
                try:
                    event = {"type": "done"} if payload == b"[DONE]" else payload and loads(payload)
                except Error:
                    raise cut_stream() from None
                if isinstance(event, dict):
                    yield event


def cut_stream() -> Error:
    return Error("model", "The model's reply broke off before its end. Check the server at --base-url.", retry=True)


def model_error(body: Any, status: int = 200) -> Error:
    """A server's complaint, which may come inside a 200. The status then stands in its `code`, or not at all."""
    body = body[0] if isinstance(body, list) and body else body
    inner = (body.get("error") or body) if isinstance(body, dict) else body
    text = field(inner, "message", str) or (inner if isinstance(inner, str) else dumps(inner))
    kind = f"{field(inner, 'code', str)} {field(inner, 'type', str)}"
    if status == 200:
        status = field(inner, "code", int) or 200
    if re.match(r"(?i)\s*<(?:!doctype|html|head|\?xml)", text):
        title = re.search(r"(?is)<title>([^<]*)", text)
        titled = f" titled {title[1].strip()!r}" if title else ""
        text = f"a web page{titled}, not a model API; check --base-url"
        if status == 200:
            kind += " invalid_request"  # Asking again would fetch the same page.
    lead = "API error:" if status == 200 else f"API error: HTTP {status}:"
    said = f"{lead} {shorten(' '.join(text.split()), 400).rstrip('.')}"
    if status == 413 or re.search(OVERFLOW, f"{kind} {text}"):
        return Error("overflow", f"{said}; use a model with a larger context (--model), or lower --max-tokens.")
    advice = {
        **dict.fromkeys((401, 403), "check CODEX_API_KEY and --provider"),
        **dict.fromkeys((400, 404, 405, 422), "check --model, --base-url and --api"),
        **dict.fromkeys((402, 429), "wait, or check the credit and limits of the account behind CODEX_API_KEY"),
    }.get(status, "try again later, or check the server at --base-url")
    lasting = re.search("insufficient_quota|invalid_|authentication|permission|not_found|billing", kind)
    retry = (status in (200, 408, 409, 429) and not lasting) or status >= 500
    return Error("model", f"{said}; {advice}.", retry=retry)


def parse_arguments(raw: Any) -> Json | None:
    """Strictly: JSON that was cut is never repaired."""
    if raw is None or isinstance(raw, str):
        with suppress(Error):
            raw = loads((raw or "").strip() or "{}")
    return raw if isinstance(raw, dict) else None


def echoed_arguments(raw: Any, arguments: Json | None) -> str:
    """Broken or empty arguments in the history would fail every later request."""
    return raw if arguments and isinstance(raw, str) else dumps(arguments or {})


def ending(reason: str, endings: Mapping[str, str]) -> str:
    for end, reasons in endings.items():
        if reason in reasons.split():
            return end
    raise Error("model", f"Invalid response: the model stopped for an unknown reason, {reason!r}; check --api.")


class Wire(Protocol):
    path: str

    def request(self, prompt: Prompt, history: list[Json]) -> Json: ...
    def results(self, results: list[tuple[ToolCall, str, bool]]) -> list[Json]: ...
    def assemble(self, events: Iterable[Json], on_text: Callable[[str], object]) -> Reply: ...


class ChatWire:
    path = "/chat/completions"

    def request(self, prompt: Prompt, history: list[Json]) -> Json:
        return present(
            model=prompt.model,
            stream=True,
            stream_options={"include_usage": True},
            reasoning_effort=prompt.effort,
            tools=[{"type": "function", "function": tool} for tool in prompt.tools],
            messages=[{"role": "system", "content": prompt.system}, *history],
            **{"max_completion_tokens" if prompt.official else "max_tokens": prompt.max_tokens},
        )

    def results(self, results: list[tuple[ToolCall, str, bool]]) -> list[Json]:
        return [{"role": "tool", "tool_call_id": call.id, "content": text} for call, text, _ in results]

    @staticmethod
    def add_call(calls: list[Json], piece: Json) -> None:
        """Gemini sends no index, so a new id starts a new call."""
        same = (call for call in reversed(calls) if piece.get("index") in (None, call["index"]))
        call, call_id, function = next(same, None), field(piece, "id", str), field(piece, "function", dict)
        whole = call and call["name"] and function.get("name") and not call_id and piece.get("index") is None
        if not call or whole or (call_id and call["id"] and call_id != call["id"]):
            calls.append(call := {"index": piece.get("index"), "id": "", "name": "", "arguments": [], "extra": None})
        call.update(id=call["id"] or call_id, name=call["name"] or field(function, "name", str))
        call["extra"] = piece.get("extra_content") or call["extra"]
        arguments = function.get("arguments") or ""
        call["arguments"].append(arguments if isinstance(arguments, str) else dumps(arguments))

    def assemble(self, events: Iterable[Json], on_text: Callable[[str], object]) -> Reply:
        texts: dict[str, list[str]] = {"content": [], "refusal": [], "reasoning_content": [], "reasoning": []}
        details: list[Any] = []
        pieces: list[Json] = []
        usage: Json = {}
        reason = ""
        for event in events:
            choice = next(iter(objects(event, "choices")), {})
            if event.get("error") or choice.get("finish_reason") == "error":
                raise model_error(event if event.get("error") else choice)
            delta = field(choice, "delta", dict) or field(choice, "message", dict)
            for key, parts in texts.items():
                parts.append(field(delta, key, str))
            if texts["content"][-1]:
                on_text(texts["content"][-1])
            for piece in objects(delta, "tool_calls"):
                self.add_call(pieces, piece)
            details += field(delta, "reasoning_details", list)
            usage = field(event, "usage", dict) or usage
            reason = field(choice, "finish_reason", str) or reason
            if event.get("type") == "done" or ("message" in choice and "delta" not in choice):
                break
        else:
            raise cut_stream()
        if not reason:
            raise cut_stream()
        joined = {key: text for key, parts in texts.items() if (text := "".join(parts))}
        message: Json = {"role": "assistant", "content": None, **joined, **present(reasoning_details=details or None)}
        calls = []
        for piece in pieces:
            raw = "".join(piece["arguments"])
            calls.append(call := ToolCall(piece["id"] or new_id("call"), piece["name"], parse_arguments(raw)))
            function = {"name": call.name, "arguments": echoed_arguments(raw, call.arguments)}
            entry = present(id=call.id, type="function", function=function, extra_content=piece["extra"])
            message.setdefault("tool_calls", []).append(entry)
        ends = {"done": "stop tool_calls function_call", "cut": "length", "refusal": "content_filter"}
        end = "refusal" if "refusal" in joined else ending(reason, ends)
        tokens = field(usage, "prompt_tokens", int), field(usage, "completion_tokens", int)
        return Reply([message], joined.get("refusal") or joined.get("content", ""), calls, end, *tokens)


class ResponsesWire:
    path = "/responses"

    def request(self, prompt: Prompt, history: list[Json]) -> Json:
        return present(
            model=prompt.model,
            stream=True,
            store=False,
            include=["reasoning.encrypted_content"],
            instructions=prompt.system,
            max_output_tokens=prompt.max_tokens,
            reasoning=prompt.effort and {"effort": prompt.effort},
            tools=[{"type": "function", "strict": False, **tool} for tool in prompt.tools],
            input=history,
        )

    def results(self, results: list[tuple[ToolCall, str, bool]]) -> list[Json]:
        return [{"type": "function_call_output", "call_id": call.id, "output": text} for call, text, _ in results]

    def assemble(self, events: Iterable[Json], on_text: Callable[[str], object]) -> Reply:
        items = []
        for event in events:
            kind = field(event, "type", str)
            if kind == "error" or event.get("error"):
                raise model_error(event)
            if kind == "response.output_text.delta":
                on_text(field(event, "delta", str))
            elif kind == "response.output_item.done":  # An item is whole only here, its encrypted content above all.
                items.append(field(event, "item", dict))
            elif kind in ("response.completed", "response.incomplete", "response.failed"):
                response = {"status": kind[9:], **field(event, "response", dict)}
                return self.finish(response, items or objects(response, "output"))
            elif "output" in event and not kind:
                return self.finish(event, objects(event, "output"))
        raise cut_stream()

    def finish(self, response: Json, items: list[Json]) -> Reply:
        if response.get("status") == "failed":
            raise model_error(response.get("error") or "the response failed")
        calls = []
        for item in items:
            if item.get("type") == "function_call":
                call_id, raw = field(item, "call_id", str) or new_id("call"), item.get("arguments")
                calls.append(call := ToolCall(call_id, field(item, "name", str), parse_arguments(raw)))
                item.update(call_id=call_id, arguments=echoed_arguments(raw, call.arguments))
        parts = [part for item in items if item.get("type") == "message" for part in objects(item, "content")]
        text = "".join(field(part, "text", str) or field(part, "refusal", str) for part in parts)
        reason = field(response.get("incomplete_details"), "reason", str) or field(response, "status", str)
        end = ending(reason, {"done": "completed", "cut": "max_output_tokens", "refusal": "content_filter"})
        if any(part.get("type") == "refusal" for part in parts):
            end = "refusal"
        usage = response.get("usage")
        return Reply(items, text, calls, end, field(usage, "input_tokens", int), field(usage, "output_tokens", int))


class MessagesWire:
    path = "/messages"

    def request(self, prompt: Prompt, history: list[Json]) -> Json:
        tools = [
            {"name": t["name"], "description": t["description"], "input_schema": t["parameters"]} for t in prompt.tools
        ]
        return present(
            model=prompt.model,
            stream=True,
            max_tokens=prompt.max_tokens,
            system=prompt.system,
            cache_control={"type": "ephemeral"},
            output_config=prompt.effort and {"effort": prompt.effort},
            tools=tools,
            messages=history,
        )

    def results(self, results: list[tuple[ToolCall, str, bool]]) -> list[Json]:
        blocks = [{"type": "tool_result", "tool_use_id": c.id, "content": t, "is_error": bad} for c, t, bad in results]
        return [{"role": "user", "content": blocks}]

    def assemble(self, events: Iterable[Json], on_text: Callable[[str], object]) -> Reply:
        blocks: dict[int, Json] = {}
        pieces: dict[tuple[int, str], list[str]] = {}
        usage, final = {}, {}
        for event in events:
            kind, index, delta = event.get("type"), field(event, "index", int), field(event, "delta", dict)
            if kind == "error" or event.get("error"):
                raise model_error(event)
            counts = field(event.get("message"), "usage", dict) or field(event, "usage", dict)
            usage.update(present(**counts))
            if kind == "message":
                return self.finish(objects(event, "content"), event, usage)
            if kind == "content_block_start":
                blocks[index] = field(event, "content_block", dict)
            elif kind == "content_block_delta" and index in blocks:
                for key in delta.keys() & {"text", "thinking", "partial_json"}:
                    pieces.setdefault((index, key), [field(blocks[index], key, str)]).append(field(delta, key, str))
                blocks[index].update(present(signature=delta.get("signature")))
                if field(delta, "text", str):
                    on_text(delta["text"])
            elif kind == "message_delta":
                final = delta
            elif kind == "message_stop":
                for (index, key), parts in pieces.items():
                    blocks[index]["input" if key == "partial_json" else key] = "".join(parts)
                return self.finish(list(blocks.values()), final, usage)
        raise cut_stream()

    def finish(self, blocks: list[Json], final: Json, usage: Json) -> Reply:
        calls = []
        for block in blocks:
            if block.get("type") == "tool_use":
                call_id = field(block, "id", str) or new_id("call")
                calls.append(call := ToolCall(call_id, field(block, "name", str), parse_arguments(block.get("input"))))
                block.update(id=call_id, input=call.arguments or {})
        blocks = [block for block in blocks if block.get("type") != "text" or field(block, "text", str).strip()]
        text = "".join(field(block, "text", str) for block in blocks)
        ends = {"done": "end_turn tool_use stop_sequence", "refusal": "refusal", "pause": "pause_turn"}
        ends["cut"] = "max_tokens model_context_window_exceeded schema_enforcement_failed"
        end = ending(field(final, "stop_reason", str), ends)
        text = text or field(final.get("stop_details"), "explanation", str)
        sizes = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
        tokens = sum(field(usage, key, int) for key in sizes), field(usage, "output_tokens", int)
        return Reply([{"role": "assistant", "content": blocks}], text, calls, end, *tokens)


WIRES: dict[str, Wire] = {"chat": ChatWire(), "responses": ResponsesWire(), "messages": MessagesWire()}


# === Model transport ===
# One connection per request, to the configured endpoint and nowhere else: no redirect is followed, since the key would
# go along, and loopback never goes through a proxy.

DEFAULT_MODELS = {"openai": "gpt-6.2-sol", "anthropic": "claude-opus-5-6", "openai-compatible": "default"}
HOSTED = {"openai": "https://api.openai.com/v1", "anthropic": "https://api.anthropic.com/v1"}
BASE_URL = r"(https?://(?:[\w.-]+|\[[0-9a-fA-F:]+\])(?::\d{1,5})?)(/[!-~]*?)??/*(\?[!-~]*)?"  # Origin, path, query.
MODEL_RETRIES = 4
MIN_KEY_CHARS = 8  # Local servers take "x" or "none", which are no secrets.


class Endpoint(NamedTuple):
    provider: str
    api: str
    base: str  # Without the query.
    query: str
    key: str
    idle_secs: int

    @property
    def official(self) -> bool:
        return bool(re.match(r"https://(?:api\.openai\.com|[^/]+\.azure\.com)(?:/|$)", self.base))

    def headers(self) -> dict[str, str]:
        headers = {"Content-Type": "application/json", "User-Agent": f"codex.py/{__version__}"}
        if self.api == "messages":
            headers["anthropic-version"] = "2026-10-21"
        if self.key and (self.api == "messages" or "api-version=" in self.query):
            headers["x-api-key" if self.api == "messages" else "api-key"] = self.key
        elif self.key:
            headers["Authorization"] = f"Bearer {self.key}"
        return headers


def model_key(settings: Settings) -> tuple[str, str]:
    """The key, and the provider's usual variable for it."""
    usual = "ANTHROPIC_API_KEY" if settings.values.get("provider") == "anthropic" else "OPENAI_API_KEY"
    return settings.env.get("CODEX_API_KEY", "").strip() or settings.env.get(usual, "").strip(), usual


def model_endpoint(settings: Settings) -> Endpoint:
    provider, (key, usual) = settings.values.get("provider", "openai"), model_key(settings)
    url = settings.values.get("base_url") or settings.env.get(usual.replace("API_KEY", "BASE_URL"), "").strip()
    if not url and provider not in HOSTED:
        raise Error("config", f"The provider {provider} needs a server. Set --base-url or CODEX_BASE_URL.")
    parts = re.fullmatch(BASE_URL, url or HOSTED[provider])
    if not parts or any(int(port) > 65535 for port in re.findall(r":(\d+)$", parts[1])):
        raise Error("config", "--base-url must look like http://127.0.0.1:11434/v1, with no user name or password.")
    path = re.sub(r"/(?:chat/completions|responses|messages)$", "", parts[2] or "")
    base = parts[1] + (path if re.search(r"/v\d|/deployments/", path) else path + "/v1")
    if not key and base in HOSTED.values():
        if "CODEX_API_KEY" in settings.env or usual in settings.env:
            raise Error("no_key", f"Backend init failed: API key not configured. CODEX_API_KEY or {usual} is empty.")
        raise Error("no_key", f"No API key found. Set CODEX_API_KEY or {usual}, or --base-url for a local server.")
    if not re.fullmatch("[!-~]*", key):
        raise Error("no_key", "The API key holds a space or a character that no key has. Set CODEX_API_KEY again.")
    usual_api = "messages" if provider == "anthropic" else "responses" if base == HOSTED["openai"] else "chat"
    api, idle_secs = settings.values.get("api", usual_api), settings.values.get("idle_timeout", 300)
    return Endpoint(provider, api, base, parts[3] or "", key, idle_secs)


def open_connection(url: str, env: Mapping[str, str]) -> tuple[http.client.HTTPConnection, str, dict[str, str]]:
    """A connection, the target to request on it, and any headers for a proxy."""
    import http.client
    from urllib.parse import urlsplit

    parts = urlsplit(url)
    proxy, headers = upstream_proxy(parts.scheme, parts.hostname or "", env)
    address = proxy or parts.netloc
    target = url[len(parts.scheme) + 3 + len(parts.netloc) :]
    if parts.scheme == "http":
        return http.client.HTTPConnection(address, timeout=10), url if proxy else target, headers
    try:
        import ssl
    except ImportError:
        raise Error("unsupported", "This Python has no ssl module, so --base-url must start with http://.") from None
    try:
        context = ssl.create_default_context(cafile=env.get("SSL_CERT_FILE") or None)
    except OSError as error:
        raise Error("config", f"Cannot read SSL_CERT_FILE ({explain(error)}).") from None
    connection = http.client.HTTPSConnection(address, timeout=10, context=context)
    if proxy:
        connection.set_tunnel(parts.hostname or "", parts.port or 443, headers)
    return connection, target, {}


def retry_after(headers: Mapping[str, str]) -> float | None:
    from email.utils import parsedate_to_datetime

    for name, unit in ("retry-after-ms", 0.001), ("retry-after", 1):
        with suppress(KeyError, ValueError):
            return max(finite(headers[name]) * unit, 0)
    with suppress(KeyError, ValueError, TypeError):
        return max(parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(), 0)
    return None


def response_events(response: http.client.HTTPResponse, key: str) -> Iterator[Json]:
    headers = {name.lower(): value for name, value in response.getheaders()}
    if 300 <= response.status < 400:
        place = shorten(headers.get("location", "?"))
        raise Error("model", f"API error: the server redirects to {place}, which is not followed; set --base-url.")
    if response.status == 200 and not re.search("json|html", headers.get("content-type", "")):
        yield from server_events(iter(lambda: response.read1(65536), b""))
        return
    body: Any = response.read(MAX_REPLY_BYTES if response.status == 200 else 65536).decode(errors="replace")
    body = body.replace(key, "[key]") if len(key) >= MIN_KEY_CHARS else body  # Before it is shortened.
    with suppress(Error):
        body = loads(body)
    if response.status == 200 and isinstance(body, dict):
        yield body
        return
    error = model_error(body or response.reason, response.status)
    if "x-should-retry" in headers and error.code == "model":
        error.details["retry"] = headers["x-should-retry"] == "true"
    error.details.update(wait_secs=retry_after(headers), status=response.status)
    raise error


def exchange(
    endpoint: Endpoint,
    env: Mapping[str, str],
    path: str,
    body: Json | None,
    read: Callable[[Iterator[Json]], T],
    cancel: Cancel,
) -> T:
    """One request. It runs detached, because nothing can wake a name lookup or a connect."""
    import http.client
    import socket

    sockets: list[socket.socket] = []

    def attempt() -> T:
        connection, target, headers = open_connection(endpoint.base + path + endpoint.query, env)
        with ExitStack() as stack:
            stack.callback(connection.close)
            connection.connect()
            sockets.append(connection.sock)
            cancel.check()
            connection.sock.settimeout(endpoint.idle_secs)
            payload = None if body is None else dumps(body).encode()
            connection.request("POST" if payload else "GET", target, payload, {**endpoint.headers(), **headers})
            return read(response_events(stack.enter_context(connection.getresponse()), endpoint.key))

    try:
        return cast(T, detached(attempt, cancel))  # With no time limit, it gives what `attempt` gave.
    except socket.timeout:
        silence = f"was silent for {endpoint.idle_secs} s; raise --idle-timeout" if sockets else "did not answer"
        message = f"HTTP request failed: {endpoint.base} {silence}, or check --base-url."
        raise Error("model", message, retry=True) from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        advice = "SSL_CERT_FILE" if "CERTIFICATE" in str(error) else "--base-url, and that the server runs"
        message = f"HTTP request failed: {endpoint.base}: {explain(error)}; check {advice}."
        raise Error("model", message, retry=not isinstance(error, ValueError)) from None
    finally:
        for open_socket in sockets:  # Closing would not wake a blocked read.
            with suppress(OSError):
                socket.socket.shutdown(open_socket, socket.SHUT_RDWR)


def choose_model(settings: Settings, endpoint: Endpoint, cancel: Cancel) -> str:
    if "model" in settings.values or endpoint.base in HOSTED.values():
        return str(settings.values.get("model") or DEFAULT_MODELS[endpoint.provider])
    listing: Json = {}
    with suppress(Error):  # What is wrong with the server will show at the first request, which is retried.
        impatient = endpoint._replace(idle_secs=10)
        listing = exchange(impatient, settings.env, "/models", None, lambda events: next(events, {}), cancel)
    names = [field(model, "id", str) for model in objects(listing, "data")]
    if len(names) > 1:
        raise Error("config", f"The server has several models. Set --model to one of: {shorten(', '.join(names), 400)}")
    return names[0] if names else DEFAULT_MODELS[endpoint.provider]


# === HTTP agent ===
# The loop: ask the model, run its calls, and go round. Output is cut once, as it is made, so history only ever grows;
# when it outgrows the model, a new one starts from a digest.

# Asked for a summary or for steps, a 3B model narrates calls in place of making them.
SYSTEM_PROMPT = (
    "You are a coding agent. Act only through tool calls; text alone changes nothing. Paths are relative to the "
    "project folder. Read a file before you edit it, and quote its text exactly. Make the smallest change that fixes "
    "the cause, and run the tests where you can. If a tool fails, read its error and try another way. Claim only "
    "what you did."
)
AGENT_PAGE_CHARS = 16_000
MAX_STRIKES = 3
MASIX_TOOL_NAMES = {"read_file": "read", "list_dir": "ls", "write_file": "write"}
CORRECTIONS = {
    "cut": "Your reply was cut off at the output limit, and nothing in it ran. Make one small tool call at a time.",
    "empty": "Your reply was empty. Call a tool, or say what you did.",
    "call as text": "You wrote a tool call as text, so it did not run. Make one real tool call, with no other text.",
    "loop": "You are repeating the same calls with the same results. Do something else, or stop and say why.",
}


def system_prompt(settings: Settings, workspace: Workspace) -> str:
    names = list_folder(Walk(workspace, settings, Cancel()), "", 1, PAGE_CHARS).split("\n")
    parts = [SYSTEM_PROMPT, f"The folder holds: {shorten(' '.join(n for n in names if n[:1] not in '[.'), 500)}"]
    if not workspace.policy.permits("workspace_write"):
        parts.append("You may read and run, but not change files.")
    for file in Instructions(settings, workspace).loaded:
        parts.append(f"Instructions from {file['path']}:\n{file['content']}")
    if skills := Skills(settings, workspace).usable:
        parts.append("Skills. Read one's file when it fits the task:")
        parts += [f"- {skill.path}: {shorten(skill.description, 300)}" for skill in skills]
    return "\n".join(parts)


def reply_fault(reply: Reply, max_tokens: int, tools: Iterable[str]) -> str | None:
    # Local servers report a reply that hit the cap as complete.
    if reply.end == "cut" or reply.output_tokens >= max_tokens:
        return "cut"
    if reply.calls or reply.end == "pause":
        return None
    names = "|".join(map(re.escape, (*tools, *MASIX_TOOL_NAMES)))
    as_text = rf'<tool_call>|<function[=_]|"name"\s*:\s*"(?:{names})"\s*,\s*"(?:arguments|parameters|input)"'
    if re.search(as_text, reply.text):
        return "call as text"
    return None if reply.text.strip() else "empty"


def paths_worked_on(call: ToolCall, result: Result) -> list[str]:
    """Of a command, any word may be a path. One that is not has no instructions."""
    given = respelled(call.arguments or {})
    folder = field(given, "workingdirectory", str)
    words = re.findall(r"[^\s'\";|&<>()=]+", field(given, "cmd", str))[:50]
    files = [field(file, "path", str) for file in objects(result.structured, "files")]
    return [field(given, "path", str), folder, *files, *(os.path.join(folder, word) for word in words)]


def is_looping(acts: Sequence[object]) -> bool:
    """The same call with the same result three times over, alone or in turn with others. Polling changes results."""
    return any(list(acts[-3 * size :]) == list(acts[-size:]) * 3 for size in (1, 2, 3) if len(acts) >= 3 * size)


class HttpAgent:
    def __init__(self, seat: Seat, box: Toolbox, stored: Json, cancel: Cancel) -> None:
        settings = box.settings
        self.seat, self.turns, self.box, self.thread_id = seat, seat.turns, box, seat.id
        self.endpoint = model_endpoint(settings)
        self.wire = WIRES[self.endpoint.api]
        tools = [tool.declaration("parameters") for tool in box.tools]
        self.prompt = Prompt(
            model=choose_model(settings, self.endpoint, cancel),
            system=self.redact(field(stored, "system", str) or system_prompt(settings, seat.workspace)),
            tools=tools,
            max_tokens=settings.values.get("max_tokens", 16_000),
            effort=settings.values.get("effort"),
            official=self.endpoint.official,
        )
        self.instructions = Instructions(settings, seat.workspace)
        self.history = objects(stored, "history")
        self.digest: list[list[str]] = field(stored, "digest", list)  # [who, what], for a fresh start.
        bound_to = {"api": self.endpoint.api, "model": self.prompt.model, "tools": tools}
        if stored and any(stored.get(key) != value for key, value in bound_to.items()):
            self.restart(AGENT_PAGE_CHARS)  # The old history is bound to its API, its model and its tools.
        box.page_chars = AGENT_PAGE_CHARS
        self.lock = threading.Lock()
        self.inbox: list[UserPrompt] | None = None  # Prompts for the running turn. None when there is no turn.
        self.cancel = Cancel()
        self.thread: threading.Thread | None = None
        self.asked = self.warned_of_window = False
        self.save()
        seat.lifetime.owned.callback(self.close)

    def redact(self, text: str) -> str:
        return self.seat.log.redact(text)

    def save(self) -> None:
        fields = {"api": self.endpoint.api, "model": self.prompt.model, "system": self.prompt.system}
        text, secret = (
            json.dumps({"history": self.history, "digest": self.digest}),
            json.dumps(self.seat.log.secret)[1:-1],
        )
        fields.update(json.loads(text.replace(secret, "[key]") if secret else text))
        self.seat.save(**fields, tools=self.prompt.tools)

    def start(self, prompt: UserPrompt, cancel: Cancel) -> str:
        if prompt.attachments:
            raise Error("unsupported", "Attachments need the codex backend.")
        turn = new_id("turn")
        with self.lock:
            self.turns.check_live()  # A stop that came since the session checked would miss the new Cancel.
            self.inbox, self.cancel = [prompt], Cancel()
            self.thread = background(self.run_turn, turn)
        return turn

    def steer(self, turn_id: str, prompt: UserPrompt) -> str:
        with self.lock:
            if prompt.attachments:
                raise Error("unsupported", "Attachments need the codex backend.")
            if self.inbox is None:
                raise Error("no_turn", "There is no active turn to steer.")
            self.inbox.append(prompt)
        return turn_id

    def interrupt(self, turn_id: str) -> None:
        if turn_id != self.turns.active:
            raise Error("no_turn", "There is no such turn to interrupt.")
        self.cancel.set()

    def end_commands(self) -> None:
        self.box.jobs.close()

    def close(self) -> None:
        with self.lock:
            self.cancel.set()
        if self.thread and self.thread is not threading.current_thread():
            self.thread.join(10)

    def run_turn(self, turn: str) -> None:
        self.turns.on_turn_started(turn)
        status: TurnStatus = "completed"
        reason, message = None, None
        try:
            self.loop()
        except Exception as error:
            code = error.code if isinstance(error, Error) else "error"
            status = "interrupted" if code == "cancelled" else "failed"
            reason = code if code in ("steps", "loop", "refusal", "overflow", "unusable_replies") else None
            message = None if code == "cancelled" else explain(error)
        with self.lock:
            self.inbox = None
        try:
            self.save()
        except (Error, OSError) as error:
            self.seat.log.warn(f"The transcript was not saved: {explain(error)}")
        self.turns.on_turn_ended(turn, status, reason, message)

    def tell(self, text: str) -> None:
        self.history.append({"role": "user", "content": text})

    def take_prompts(self, last: bool = False) -> bool:
        """Move waiting prompts into the history. With `last` and none waiting, the turn takes no more."""
        with self.lock:
            prompts = self.inbox or []
            self.inbox = None if last and not prompts else []
        for prompt in prompts:
            text, message_id = prompt.for_model, prompt.message_id
            self.tell(self.redact(text))
            self.digest.append(["user", text])
            item = {"type": "userMessage", "clientId": message_id, "content": [{"type": "text", "text": text}]}
            self.turns.on_item(ItemCompleted, item)
        return bool(prompts)

    def loop(self) -> None:
        acts: list[object] = []
        strikes, loop_warned, self.asked = 0, False, False
        while True:
            self.take_prompts()
            self.save()
            if not self.turns.on_step():
                raise Error("steps", "Max iterations exceeded")
            reply = self.ask_within_window()
            if reply.end == "refusal":
                raise Error("refusal", f"The model refused: {shorten(reply.text, 400) or 'it gave no reason'}")
            fault = reply_fault(reply, self.prompt.max_tokens, self.box.declared)
            broken = fault or (reply.calls and all(call.arguments is None for call in reply.calls))
            strikes = strikes + 1 if broken else 0
            if not fault:  # A bad reply stays out of the history, where a small model would copy it.
                self.accept(reply)
                acts += self.run_calls(reply.calls)
            self.cancel.check()
            if strikes >= MAX_STRIKES:
                advice = "raise --max-tokens" if fault == "cut" else "try another --model"
                raise Error("unusable_replies", f"{strikes} bad replies in a row ({fault or 'broken JSON'}); {advice}.")
            if fault:
                self.tell(CORRECTIONS[fault])
            elif is_looping(acts):
                if loop_warned:
                    advice = "reword the task, or try another --model"
                    raise Error("loop", f"The model keeps repeating the same calls; {advice}.")
                self.tell(CORRECTIONS["loop"])
                acts, loop_warned = [], True
            elif (self.asked or (not reply.calls and reply.end == "done")) and not self.take_prompts(last=True):
                return

    def accept(self, reply: Reply) -> None:
        self.history += reply.items
        if reply.text.strip():
            self.digest.append(["you", clip(reply.text, 1000)])
            self.turns.on_item(ItemCompleted, {"type": "agentMessage", "id": new_id("item"), "text": reply.text})

    def run_calls(self, calls: list[ToolCall]) -> list[object]:
        """Every call gets exactly one result, also when the turn is interrupted. Gives the acts for `is_looping`."""
        results, acts = [], list[object]()
        for call in calls:
            item = {"type": "toolCall", "id": call.id, "tool": call.name, "arguments": call.arguments}
            self.turns.on_item(ItemStarted, item)
            result = self.run_call(call)
            text = self.redact(clip(result.text, self.box.page_chars + 500, "; ask for less at once")) or "(no output)"
            text += self.redact("".join(self.new_instructions(call, result)))
            outcome = present(success=not result.is_error, output=text, diff=result.diff)
            self.turns.on_item(ItemCompleted, {**item, **outcome})
            self.digest.append(["tool", f"{call.name} {shorten(dumps(call.arguments))} gave: {clip(text, 1000)}"])
            results.append((call, text, result.is_error))
            if call.name != "write_stdin" or "running" not in text:  # Waiting for a silent process is no loop.
                # Ids and times differ each time without anything having changed.
                acts.append((call.name, call.arguments, re.sub(rf"{BACKUP_ID}|\d+\.\d+ ?s\b", "", text)))
        if results:
            self.history += self.wire.results(results)
        self.digest[:-200] = [entry for entry in self.digest[:-200] if entry[0] == "user"]
        return acts

    def new_instructions(self, call: ToolCall, result: Result) -> Iterator[str]:
        """A folder's AGENTS.md comes with the result of the first call that works there."""
        for file in self.instructions.nested(paths_worked_on(call, result)):
            if not (call.name == "read" and file["content"] in result.text):
                content = clip(file["content"], self.box.page_chars // 2, "; read the file for them")
                yield f"\n\nInstructions from {file['path']}, for work in its folder:\n{content}"

    def run_call(self, call: ToolCall) -> Result:
        if call.arguments is None:
            return Result("Error: the arguments were not one whole JSON object, so nothing ran. Send them again.", True)
        name = call.name if call.name in self.box.declared else MASIX_TOOL_NAMES.get(call.name, call.name)
        try:
            self.cancel.check()
            result = self.box.call(name, call.arguments, cancel=self.cancel)
        except Error as error:
            return Result(f"Error: {error}", is_error=True)
        except Exception:  # A caller's own function; its details may be private.
            return Result("The tool could not be executed.", is_error=True)
        self.asked = self.asked or (name == "ask_user" and not result.is_error)
        return result

    def restart(self, room: int) -> None:
        """Begin a new history: the user's prompts, and as much of the latest work as fits in `room` characters."""
        lines: list[str] = []
        for who, what in reversed(self.digest):
            if who == "user" and lines and room < 0 and what is not self.digest[0][1]:
                what = clip(what, 2000)  # Only the task and the latest prompt stay whole, whatever the room.
            room -= len(what)
            if who == "user" or room >= 0:
                lines.append(f"[{who}] {what}")
        self.instructions.heard.clear()  # They go with the old history.
        opening = "The conversation was shortened. This is the task and the latest work on it. Go on from here."
        self.history = [{"role": "user", "content": self.redact("\n".join([opening, *reversed(lines)]))}]

    def ask_within_window(self) -> Reply:
        for shrunk in range(3):
            size = len(dumps(self.history))
            try:
                return self.ask()
            except Error as error:
                if error.code != "overflow":
                    raise
            self.seat.log.warn("The conversation outgrew the model's context, and was shortened.")
            self.restart(min(size // 4, 2 * AGENT_PAGE_CHARS))
            self.box.page_chars = max(min(self.box.page_chars, size // 4), 2000)
            if shrunk:  # Some servers count the room for the reply as part of the prompt.
                cap = 4096 if shrunk == 1 else 1024
                self.prompt = self.prompt._replace(max_tokens=min(self.prompt.max_tokens, cap))
        return self.ask()

    def ask(self) -> Reply:
        def show(text: str) -> None:
            cancel.check()
            self.seat.log.emit(MessageDelta(text))

        def read(events: Iterator[Json]) -> Reply:
            return self.wire.assemble(events, show)

        cancel, attempt = self.cancel, 0
        while True:
            body = self.wire.request(self.prompt, self.history)
            try:
                reply = exchange(self.endpoint, self.box.settings.env, self.wire.path, body, read, cancel)
            except Error as error:
                if re.search(r"Item with id 'rs_.*not found", error.message) and any("id" in i for i in self.history):
                    # Some gateways lose the reasoning items.
                    kept = (item for item in self.history if item.get("type") != "reasoning")
                    self.history = [{key: value for key, value in item.items() if key != "id"} for item in kept]
                    continue
                if (wait_secs := error.details.get("wait_secs")) is None:
                    jitter = 1 - os.urandom(1)[0] / 1024
                    wait_secs = min(0.5 * 2**attempt, 8) * jitter
                attempt += 1
                too_late = wait_secs > min(self.turns.meter.secs_left, 600)
                if not error.details.get("retry") or attempt > MODEL_RETRIES or too_late:
                    raise
                self.seat.log.warn(f"{error} Trying again in {wait_secs:.1f} s.")
                cancel.sleep(wait_secs)
            else:
                self.count_tokens(reply, len(dumps(body)))
                return reply

    def count_tokens(self, reply: Reply, request_chars: int) -> None:
        self.turns.meter.add(Usage(reply.input_tokens, reply.output_tokens))
        # Ollama cuts a long prompt without a word, and the count then sticks at its window.
        if 1000 < reply.input_tokens < request_chars / 8 and not (self.warned_of_window or self.endpoint.official):
            self.warned_of_window = True
            sign = f"The server read only {reply.input_tokens} tokens"
            self.seat.log.warn(f"{sign}, so it may be cutting the prompt; raise num_ctx.")


# === Codex wire ===
# Pure. A policy becomes a request and the echo that we expect of it. Codex merges its own configuration into ours and
# can end up wider than we asked, so what it reports is checked field by field before any turn runs.

READ_ONLY_PROFILE = "codexpy_read_only_network"
WRITE_PROFILE = "codexpy_workspace_write"
SANDBOX_FLAGS = {
    "readOnly": ("networkAccess",),
    "workspaceWrite": ("networkAccess", "excludeTmpdirEnvVar", "excludeSlashTmp"),
    "dangerFullAccess": (),
    "externalSandbox": (),
}
TOOL_ITEMS = ("commandExecution", "fileChange", "dynamicToolCall", "mcpToolCall")
TURN_STATUSES: dict[str, TurnStatus] = {
    "completed": "completed",
    "interrupted": "interrupted",
}  # Any other is a failure.
CODEX_REFUSAL = -32600


class ThreadPolicy(NamedTuple):
    params: Json  # For thread/start and thread/resume.
    sandbox: Json
    extends: str | None

    @property
    def confined(self) -> bool:
        return bool(self.sandbox["type"] != "dangerFullAccess")


def thread_policy(
    cwd: str, roots: Sequence[tuple[str, bool]], mode: str, network: bool, has_tools: bool, approvals: str = "never"
) -> ThreadPolicy:
    """Each root is an absolute path, and whether it is writable."""
    cwd, paths = os.path.normpath(cwd), list(dict.fromkeys(os.path.normpath(path) for path, _ in roots))
    obstacles = {
        "the working folder must be one of its roots": cwd not in paths or not all(map(os.path.isabs, paths)),
        "a path is not valid UTF-8": any(well_formed(path) != path for path in paths),
        "full_access always has the network; add --network": mode == "full_access" and not network,
        "workspace_write cannot have a read-only root": mode == "workspace_write" and not all(w for _, w in roots),
        "dynamic tools run outside its sandbox, so they need full_access": has_tools and mode != "full_access",
    }
    for obstacle, found in obstacles.items():
        if found:
            raise Error("unsupported", f"Codex cannot express this policy: {obstacle}.")
    config: Json = {"features.multi_agent": False, "features.multi_agent_v2": False}
    config.update(present(suppress_unstable_features_warning=True, web_search=None if network else "disabled"))
    sandbox: Json = {"type": "readOnly", "networkAccess": network}
    profile, extends = (READ_ONLY_PROFILE, ":read-only") if network else (":read-only", None)
    if mode == "full_access":
        profile, extends, sandbox = ":danger-full-access", None, {"type": "dangerFullAccess"}
    elif mode == "workspace_write":
        profile, extends = WRITE_PROFILE, ":workspace"
        sandbox.update(type="workspaceWrite", excludeTmpdirEnvVar=True, excludeSlashTmp=True)
        sandbox["writableRoots"] = [path for path in paths if path != cwd]
        config.update({f"permissions.{profile}.filesystem.{name}": "read" for name in (":tmpdir", ":slash_tmp")})
    if extends:
        config.update({"default_permissions": profile, f"permissions.{profile}.extends": extends})
        config[f"permissions.{profile}.network.enabled"] = network
    params = {"cwd": cwd, "runtimeWorkspaceRoots": paths, "permissions": profile, "config": config}
    return ThreadPolicy({**params, "approvalPolicy": approvals}, sandbox, extends)


def expect(condition: object, what: str) -> None:
    if not condition:
        raise Error("protocol", f"Codex sent a malformed {what}.")


def is_clean(value: object) -> bool:
    return isinstance(value, str) and value != "" and value == value.strip()


def is_strings(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


class Binding(NamedTuple):
    """What makes a thread ours."""

    id: str
    cwd: str
    tag: str | None


def decode_binding(result: Any, from_read: bool = False) -> Binding:
    thread = field(result, "thread", dict)
    expect(is_clean(thread.get("id")), "thread id")
    cwd = (thread if from_read else result).get("cwd")
    parent, tag = thread.get("parentThreadId", ""), thread.get("threadSource")
    expect(isinstance(cwd, str) and cwd, "cwd")
    expect(parent is None or is_clean(parent), "parentThreadId")
    expect(tag is None or is_clean(tag), "threadSource")
    if parent:
        raise Error("invalid_state", f"Thread {thread['id']} belongs to a sub-agent.")
    return Binding(thread["id"], str(cwd), tag)


def decode_sandbox(sandbox: Any) -> Json:
    expect(field(sandbox, "type", str), "sandbox")
    kind = sandbox["type"]
    if kind not in SANDBOX_FLAGS:
        raise Error("unsupported", f"Codex reports a sandbox of the unknown type {shorten(kind, 40)!r}.")
    decoded = {"type": kind, **{flag: sandbox.get(flag, False) for flag in SANDBOX_FLAGS[kind]}}
    expect(all(type(decoded[flag]) is bool for flag in SANDBOX_FLAGS[kind]), "sandbox flag")
    if kind == "externalSandbox":
        expect(sandbox.get("networkAccess", "restricted") in ("restricted", "enabled"), "networkAccess")
    if kind == "workspaceWrite":
        decoded["writableRoots"] = sandbox.get("writableRoots", [])
        expect(is_strings(decoded["writableRoots"]), "writableRoots")
    return decoded


def verify_thread(result: Json, policy: ThreadPolicy) -> Binding:
    def same(what: str, found: object, wanted: object) -> None:
        if found != wanted:
            advice = f"Look for [permissions.{policy.params['permissions']}] in Codex's config.toml."
            raise Error("invalid_state", f"Codex set {what} to {dumps(found)}, not {dumps(wanted)}. {advice}")

    binding, profile = decode_binding(result), result.get("activePermissionProfile")
    if profile is not None:
        named = isinstance(profile, dict) and isinstance(profile.get("id"), str)
        expect(named and isinstance(profile.get("extends"), (str, type(None))), "activePermissionProfile")
    same("cwd", binding.cwd, policy.params["cwd"])
    expect(is_strings(result.get("runtimeWorkspaceRoots")), "runtimeWorkspaceRoots")
    sandbox = decode_sandbox(result.get("sandbox"))
    same("the roots", result["runtimeWorkspaceRoots"], policy.params["runtimeWorkspaceRoots"])
    same("the sandbox", sandbox, policy.sandbox)
    wanted = [policy.params["permissions"], policy.extends]
    same("the permission profile", profile and [profile["id"], profile.get("extends")], wanted)
    same("approvalPolicy", result.get("approvalPolicy"), policy.params["approvalPolicy"])
    return binding


def verify_features(features: list[Json]) -> None:
    expect(all(is_clean(entry.get("name")) and type(entry.get("enabled")) is bool for entry in features), "feature")
    for name in "multi_agent", "multi_agent_v2":
        states = [entry["enabled"] for entry in features if entry["name"] == name]
        expect(len(states) == 1, f"feature list: {name} is in it {len(states)} times")
        if states[0]:
            raise Error("unsupported", f"Codex keeps the feature {name} on, and sub-agents would work unseen.")


def refuse_lost_thread(threads: list[Json], cwd: str) -> NoReturn:
    """The answer to thread/start was lost, and these threads carry its tag. None of them can be verified."""
    bindings = [decode_binding({"thread": thread}, from_read=True) for thread in threads]
    if len(threads) > 1 or bindings[0].cwd != cwd or threads[0].keys() & {"sandbox", "runtimeWorkspaceRoots"}:
        message = "Codex's answer to thread/start was lost, and the threads with our tag are not ours."
        raise Error("invalid_state", message)
    raise Error("unsupported", f"Codex started thread {bindings[0].id}, but never showed its policy. Try again.")


def neutral_item(item: Json) -> Json:
    """Give Codex's tool items the fields that those of the HTTP backend have."""
    kind, done = item.get("type"), item.get("status") == "completed"
    if kind == "commandExecution":
        output, arguments = field(item, "aggregatedOutput", str), {"cmd": item.get("command")}
        return {**item, "tool": "exec_command", "arguments": arguments, "output": output, "success": done}
    if kind == "fileChange":
        paths = [field(change, "path", str) for change in objects(item, "changes")]
        diff = "".join(field(change, "diff", str) for change in objects(item, "changes"))
        facts = {"arguments": {"path": " ".join(paths)}, "output": "\n".join(paths), "diff": diff}
        return {**item, "tool": "apply_patch", "success": done, **facts}
    if kind in TOOL_ITEMS:
        output = "\n".join(field(part, "text", str) for part in objects(item, "contentItems"))
        return {"tool": kind, **item, "output": output, "success": done and item.get("success") is not False}
    return item


def catalog_skills(result: Any, roots: Sequence[str]) -> list[Json]:
    """Codex calls skills from extra roots the user's. Those under a repository's roots are the repository's."""
    expect(isinstance(result, dict) and isinstance(result.get("data"), list), "skill list")
    skills = []
    for skill in chain.from_iterable(objects(entry, "skills") for entry in objects(result, "data")):
        path, scope = field(skill, "path", str), field(skill, "scope", str)
        if scope == "repo" or (scope == "user" and within_any(path, roots)):
            scope = "repository"
        if skill.get("enabled") is True:
            texts = {key: field(skill, key, str) for key in ("name", "description")}
            digest = sha256(b"codex-skill\0" + well_formed(path).encode())
            skills.append({"id": f"skill_{digest}", **texts, "scope": scope})
    return skills


# === Codex runtimes ===
# Named ways to start Codex, the connection to one, and the pool that owns the processes.

CODEX_MISSING = "Install it with `npm install -g @openai/codex`, or set `binary` under [app_runtimes.NAME]."
CODEX_REQUEST_SECS = 60


class Runtime(NamedTuple):
    """How to start Codex. What is None is taken from the pool's defaults."""

    name: str = "default"
    binary: str | None = None
    code_home: str | None = None
    current_dir: str | None = None
    mirror_stdio: bool | None = None
    startup_timeout_ms: int | None = None
    env: Mapping[str, str] = {}
    description: str | None = None
    tags: Sequence[str] = ()
    metadata: Any = None

    @property
    def program(self) -> str:
        """A name to look up on PATH, or an absolute path."""
        binary = os.path.expanduser(self.binary or "codex")
        return os.path.abspath(binary) if os.path.dirname(binary) else binary

    def summary(self) -> Json:
        # TOML has dates and NaN, which JSON has not.
        metadata = json.loads(json.dumps(self.metadata, default=str), parse_constant=str)
        return {"name": self.name, "description": self.description, "tags": list(self.tags), "metadata": metadata}


def read_runtime(name: str, table: Any) -> Runtime:
    checks: dict[str, Callable[[Any], bool]] = {
        **dict.fromkeys(("binary", "code_home", "current_dir", "description"), lambda value: isinstance(value, str)),
        "mirror_stdio": lambda value: isinstance(value, bool),
        "startup_timeout_ms": lambda value: type(value) is int and value >= 0,
        "env": lambda value: isinstance(value, dict) and is_strings(list(value.values())),
        "tags": is_strings,
        "metadata": lambda _: True,
    }
    if not isinstance(table, dict):
        raise Error("config", f"app_runtimes.{name} must be a table.")
    for key, value in table.items():
        if key not in checks or not checks[key](value):
            fault = "has the wrong type" if key in checks else f"is unknown. The keys are: {', '.join(checks)}"
            raise Error("config", f"app_runtimes.{name}.{key} {fault}.")
    return Runtime(name, **table)


def configured_runtimes(settings: Settings) -> dict[str, Runtime]:
    path, runtimes = settings.values.get("runtimes_file", ""), {}
    from_file = read_config(path).get("app_runtimes", {}) if os.path.exists(path) else {}
    for tables in from_file, settings.runtimes:
        if not isinstance(tables, dict):
            raise Error("config", "app_runtimes must be a table of tables, one for each runtime.")
        runtimes.update({name: read_runtime(name, table) for name, table in tables.items()})
    return runtimes


class Listener(Protocol):
    def on_notice(self, method: str, params: Json) -> None: ...
    def on_request(self, request: Request) -> Json: ...
    def on_failure(self, reason: str, message: str, fatal: bool) -> None: ...
    def refresh_auth(self, params: Json) -> Json | None: ...


class AppServer:
    """One Codex process, and the connection to it."""

    def __init__(self, box: Toolbox, runtime: Runtime, analytics: bool = False, client: Json | None = None) -> None:
        self.runtime, self.version, self.auth_failed = runtime, "", False
        self.listeners: dict[str, Listener] = {}
        self.announced: deque[Json] = deque(maxlen=64)
        self.lines, self.errors = Lines(), Output(0, 4096)
        self.peer = Peer(self.write, self.serve, self.notice, strict=False)
        env = {**{k: v for k, v in box.settings.env.items() if k not in OWN_SECRETS}, **runtime.env}
        cwd, argv = real_path(runtime.current_dir or os.sep), [runtime.program, "app-server"]
        if analytics:
            argv.append("--analytics-default-enabled")
        failed = f"Cannot start the Codex runtime '{runtime.name}'"
        if not find_program(argv[0], env):
            raise Error("start", f"{failed}: {argv[0]} was not found. {CODEX_MISSING}", name=runtime.name)
        if not os.path.isdir(cwd):
            raise Error("start", f"{failed}: its current_dir, {cwd}, is not a folder.", name=runtime.name)
        spawn, sinks = box.processes.spawn, [self.feed, self.feed_errors]
        with ExitStack() as stack:
            try:
                self.process = spawn(argv, cwd, sinks, stdin="pipe", env=env, kept=True, on_exit=self.lost)
                stack.callback(self.process.close)
                self.handshake(client or {"name": "codex_py", "version": __version__})
            except Error as error:
                stack.close()
                tail = "" if self.stderr_tail() in error.message else f" Its last words: {self.stderr_tail()}"
                raise Error("start", f"{failed}: {error}{tail}", name=runtime.name) from error
            stack.pop_all()

    def handshake(self, client: Json) -> None:
        limit_ms = 30_000 if self.runtime.startup_timeout_ms is None else self.runtime.startup_timeout_ms
        params = {"clientInfo": client, "capabilities": {"experimentalApi": True}}
        agent = field(self.peer.request("initialize", params, limit_ms / 1000), "userAgent", str)
        self.version = agent.partition("/")[2].partition(" ")[0]
        self.peer.notify("initialized")

    def stderr_tail(self) -> str:
        return printable(bytes(self.errors.tail[-1000:]).decode(errors="replace")).strip()

    def feed(self, chunk: bytes) -> None:
        for line in self.lines.feed(chunk):
            try:
                if line is None:
                    raise Error("protocol", f"it sent a line of over {MAX_MESSAGE_BYTES // MIB} MiB")
                if self.runtime.mirror_stdio:
                    log(f"codex> {shorten(line.decode(errors='replace'), 2000)}")
                self.peer.receive(line)
            except Exception as error:
                self.peer.fail(f"The connection to Codex failed: {explain(error)}.")
                background(self.close)

    def feed_errors(self, chunk: bytes) -> None:
        self.errors.add(chunk)
        if self.runtime.mirror_stdio:
            log(f"codex: {chunk.decode(errors='replace').rstrip()}")

    def write(self, message: Json) -> None:
        data = dumps(message).encode() + b"\n"
        if (written := self.process.write(data, CODEX_REQUEST_SECS, Cancel())) < len(data):
            self.process.end()  # Half a line would garble all that follows.
            state = "possible_write" if written else "before_write"
            raise Error("connection_lost", "Codex has stopped reading.", write_state=state)

    def lost(self, process: Process) -> None:
        status = process.status
        how = f"was killed by {signal_name(-status)}" if status and status < 0 else f"exited with status {status}"
        self.peer.fail(f"Codex {how}. {self.stderr_tail()}".strip())
        self.fail_listeners("connection_lost", self.peer.failure or "", fatal=True)

    def fail_listeners(self, reason: str, message: str, fatal: bool) -> None:
        for listener in list(self.listeners.values()):
            background(listener.on_failure, reason, message, fatal)

    def notice(self, method: str, params: Json) -> None:
        if method == "thread/started":
            self.announced.append(field(params, "thread", dict))
        for_all = method == "skills/changed" and "threadId" not in params
        for thread_id, listener in list(self.listeners.items()):
            if for_all or params.get("threadId") == thread_id:
                listener.on_notice(method, params)

    def serve(self, request: Request) -> Json:
        listeners = list(self.listeners.values())
        if request.method == "account/chatgptAuthTokens/refresh":
            if tokens := next(filter(None, (listener.refresh_auth(request.params) for listener in listeners)), None):
                return tokens
            message = "Codex auth refresh failed."
            request.afterwards.append(lambda: self.fail_listeners("codex_auth_refresh_failed", message, fatal=False))
            if not listeners:  # Otherwise the sessions close it as they fail.
                request.afterwards.append(self.close)
            self.auth_failed = True
            raise rpc_error(-32603, message)
        # A thread that we do not know is a sub-agent's. With one session on this process, it is that session's.
        sole = listeners[0] if len(listeners) == 1 else None
        listener = self.listeners.get(field(request.params, "threadId", str), sole)
        return listener.on_request(request) if listener else decline(request.method)

    def request(self, method: str, params: Json, cancel: Cancel | None = None) -> Any:
        return self.peer.request(method, params, CODEX_REQUEST_SECS, cancel)

    def inventory(self, method: str, params: Json, cancel: Cancel | None = None) -> list[Json]:
        entries: list[Json] = []
        cursors: list[str] = []
        cursor = None
        while True:
            page = self.request(method, {**params, "limit": 100, **present(cursor=cursor)}, cancel)
            data, cursor = (page.get("data"), page.get("nextCursor")) if isinstance(page, dict) else (None, None)
            expect(isinstance(data, list) and len(data) == len(objects(page, "data")) <= 100, f"page of {method}")
            entries += objects(page, "data")
            if cursor is None:
                return entries
            expect(is_clean(cursor) and cursor not in cursors and len(cursors) < 1023, f"cursor of {method}")
            cursors.append(cursor)

    @property
    def alive(self) -> bool:
        return not (self.peer.failure or self.process.finished or self.auth_failed)

    def close(self) -> None:
        """End of input makes Codex kill its terminals and exit. If it does not, it is ended."""
        background(self.process.release_stdin)
        self.process.finish(2, Cancel())
        if self.process.status is None:
            raise Error("stop", f"The Codex runtime '{self.runtime.name}' did not stop.", name=self.runtime.name)


def decline(method: str) -> Json:
    refusals: dict[str, Json] = {
        "item/commandExecution/requestApproval": {"decision": "decline"},
        "item/fileChange/requestApproval": {"decision": "decline"},
        "item/permissions/requestApproval": {"permissions": {}},
        "mcpServer/elicitation/request": {"action": "decline"},
        "item/tool/requestUserInput": {"answers": {}},
        "item/tool/call": {
            "success": False,
            "contentItems": [{"type": "inputText", "text": "The tool could not be executed."}],
        },
    }
    if method not in refusals:
        raise rpc_error(-32601, f"Method not found: {method}")
    return refusals[method]


class RuntimePool:
    """At most one running Codex for each named runtime, shared by the sessions that use it."""

    def __init__(self, box: Toolbox, defaults: Runtime | None = None, analytics: bool = False) -> None:
        self.box, self.defaults, self.analytics = box, defaults or Runtime(), analytics
        self.runtimes = configured_runtimes(box.settings)
        self.servers: dict[str, AppServer] = {}
        self.lock = threading.Lock()
        self.era = 0  # Counts `stop_all`, so that a start can tell that it was overtaken.

    def available(self) -> list[Json]:
        return [self.runtimes[name].summary() for name in sorted(self.runtimes)]

    def prepare(self, name: str | None = None) -> Runtime:
        """A runtime merged with the defaults. With no name: the only one, the one named "default", or plain `codex`."""
        from copy import deepcopy

        name = name or (next(iter(self.runtimes)) if len(self.runtimes) == 1 else "default")
        if name not in self.runtimes and (self.runtimes or name != "default"):
            known = ", ".join(sorted(self.runtimes)) or "none; define [app_runtimes.NAME] in the config file"
            raise Error("not_found", f"There is no Codex runtime named '{shorten(name, 60)}'. The runtimes: {known}.")
        runtime = self.runtimes.get(name, Runtime())
        keys = ("binary", "code_home", "current_dir", "mirror_stdio", "startup_timeout_ms")
        inherited = {key: getattr(self.defaults, key) for key in keys if getattr(runtime, key) is None}
        runtime = runtime._replace(**inherited)
        home = present(CODEX_HOME=runtime.code_home and real_path(runtime.code_home))
        return deepcopy(runtime._replace(env={**home, **self.defaults.env, **runtime.env}))

    def launch(self, name: str | None = None, client: Json | None = None) -> AppServer:
        """A new process outside the pool. The caller closes it."""
        return AppServer(self.box, self.prepare(name), self.analytics, client)

    def start(self, name: str | None = None) -> AppServer:
        name = self.prepare(name).name
        with self.lock:
            era, running = self.era, self.servers.get(name)
        if running and running.alive:
            return running
        fresh = self.launch(name)  # With no lock held, so that runtimes start side by side.
        with self.lock:
            winner = self.servers.get(name)
            if era == self.era and not (winner and winner.alive):
                self.servers[name] = fresh
                return fresh
        fresh.close()
        if era != self.era or not winner:
            raise Error("start", f"The Codex runtime '{name}' was stopped while it started.", name=name)
        return winner

    def running(self) -> list[Json]:
        with self.lock:
            self.servers = {name: server for name, server in sorted(self.servers.items()) if server.alive}
            return [{**server.runtime.summary(), "version": server.version} for server in self.servers.values()]

    def stop(self, name: str) -> None:
        with self.lock:
            server = self.servers.pop(name, None)
        if not server:
            raise Error("not_found", f"The Codex runtime '{name}' is not running.")
        server.close()

    def stop_all(self) -> None:
        with self.lock:
            servers, self.servers, self.era = self.servers, {}, self.era + 1
        errors = []
        for server in servers.values():
            try:
                server.close()
            except Error as error:
                errors.append(error)
        if errors:
            raise errors[0]

    close = stop_all


# === Codex backend ===
# One verified thread as a session's backend. The sandbox is set when the thread starts or resumes, and never on a
# turn, where it would replace the verified one for good.


class CodexOptions(NamedTuple):
    runtime: str | None = None
    pool: RuntimePool | None = None
    repositories: Sequence[str] | None = None  # Whose skills to offer. Setting this takes a private process.
    approve: Callable[[str, Json], str] | None = None  # (method, params) -> "accept", "decline" or "cancel".
    refresh_auth: Callable[[Json], Json] | None = None
    reconcile: Callable[[list[str]], object] | None = None  # Told the new repositories before one is added.


def skill_roots(repositories: Iterable[str]) -> list[str]:
    return [os.path.join(root, ".agents", "skills") for root in sorted(set(repositories))]


def policy_for_codex(box: Toolbox, workspace: Workspace, options: CodexOptions) -> ThreadPolicy:
    """Codex runs its own commands, so whatever of our ceiling it cannot enforce is a refusal."""
    policy, values = workspace.policy, box.settings.values
    roots = [workspace.root, *(policy.writable if policy.permits("workspace_write") else ())]
    if values.get("hide") or values.get("deny"):
        raise Error("unsupported", "Codex cannot enforce --hide or --deny. Use the http backend, or drop them.")
    if policy.access == "workspace_write" and within_any(policy.state_dir, roots):
        raise Error("unsupported", f"Codex could write our backups in {policy.state_dir}. Choose a narrower folder.")
    approvals, writable = "on-request" if options.approve else "never", [(root, True) for root in roots]
    wanted = thread_policy(workspace.root, writable, policy.access, policy.network, bool(box.tools), approvals)
    # Codex itself may need these keys, but its commands do not. `exclude` would leak them through a login shell.
    for name in box.settings.env.keys() & {"OPENAI_API_KEY", "ANTHROPIC_API_KEY"}:
        wanted.params["config"][f"shell_environment_policy.set.{name}"] = ""
    return wanted


class SkillCatalog:
    """Keeps a session's skill list current. Requests coalesce: any number during a refresh cause one more."""

    def __init__(self, events: EventLog, server: AppServer, cwd: str, repositories: Iterable[str]) -> None:
        self.log, self.server, self.cwd = events, server, cwd
        self.repositories = sorted(set(repositories))
        self.lock = threading.Lock()
        self.prepared = self.wanted = self.working = False
        self.last: list[Json] | None = None

    def request(self) -> None:
        with self.lock:
            self.wanted = self.prepared and not self.log.sealed
            if self.wanted and not self.working:
                self.working = True
                background(self.work)

    def work(self) -> None:
        retry = False  # A failure earns one more try.
        while True:
            with self.lock:
                self.working = (self.wanted or retry) and not self.log.sealed
                self.wanted = False
                if not self.working:
                    return
            try:
                self.refresh()
                retry = False
            except Error:
                retry = not retry
                self.log.warn("Codex skills catalog refresh failed.")

    def refresh(self) -> None:
        result = self.server.request("skills/list", {"cwds": [self.cwd], "forceReload": True})
        repositories = self.repositories
        reported = [field(entry, "cwd", str) or self.cwd for entry in objects(result, "data")]
        relative = [os.path.relpath(root, self.cwd) for root in repositories]
        rebased = [os.path.normpath(os.path.join(cwd, path)) for cwd in reported for path in relative]
        roots = skill_roots([*repositories, *rebased])
        skills = catalog_skills(result, [*roots, *(os.path.realpath(root) for root in roots if os.path.exists(root))])
        if skills != self.last:
            self.last = skills
            self.log.emit(SkillsUpdated(skills))


class TurnWatch:
    """Codex changes files by itself, so history counts each turn as a command, until its last command has ended."""

    def __init__(self, seat: Seat, has_commands: Callable[[], object]) -> None:
        self.seat = seat
        self.has_commands = has_commands
        self.watch: Watch | None = None
        self.lock = threading.RLock()
        self.acted = False  # If it used no tool, whatever changed meanwhile is somebody else's.
        self.open_items: set[str] = set()
        self.lingering = Cancel()

    def begin(self, prompt: str, cancel: Cancel) -> None:
        seat = self.seat
        with self.lock:
            self.lingering.set()
            if self.watch:
                return
        watch = Watch(seat.timeline, seat.workspace, f"Codex: {seat.log.redact(prompt)}", cancel)
        with self.lock:
            self.watch, self.acted = watch, False

    def on_tool(self, item_id: str, done: bool) -> None:
        with self.lock:
            self.acted = True
            (self.open_items.discard if done else self.open_items.add)(item_id)
            if done and self.watch and self.watch.has_company():
                self.watch.look(Cancel())  # Or a command that ends before this turn does would claim it.

    def on_turn_ended(self, completed: bool) -> None:
        """A turn that is cut off may have started a command that Codex had not yet told of."""
        with self.lock:
            self.acted = self.acted or not completed
            if completed and not self.open_items:
                self.end()
            elif self.watch:
                self.watch.look(Cancel())
                self.lingering = Cancel()
                background(self.linger, self.lingering)

    def linger(self, cancel: Cancel) -> None:
        with suppress(Error):
            cancel.sleep(1)
            while self.has_commands():
                cancel.sleep(1)
        with self.lock:
            if not cancel.cancelled:
                self.end()

    def end(self, unheard: bool = False) -> None:
        """With `unheard`, the turn may have done things that were never reported."""
        with self.lock:
            self.lingering.set()
            self.open_items.clear()
            if self.watch:
                self.watch.look(Cancel(), last=True, idle=not (self.acted or unheard))
            self.watch = None


class CodexAgent:
    """Runs a session's turns on a Codex thread whose policy has been verified."""

    def __init__(self, seat: Seat, box: Toolbox, stored: Json, options: CodexOptions, cancel: Cancel) -> None:
        self.seat, self.turns, self.box, self.options = seat, seat.turns, box, options
        self.policy = policy_for_codex(box, seat.workspace, options)
        repositories = [admit(box.policy, path).root for path in options.repositories or ()]
        pool, name = options.pool or (box.parent or box).part(RuntimePool), options.runtime or stored.get("runtime")
        self.private = options.repositories is not None  # Skill roots belong to the process, not to a thread.
        self.server = pool.launch(name) if self.private else pool.start(name)
        self.thread_id, self.cwd = "", seat.workspace.root
        self.catalog = SkillCatalog(seat.log, self.server, self.cwd, repositories)
        self.roots_lock = threading.Lock()
        self.watch = TurnWatch(seat, lambda: self.terminals(self.thread_id))
        self.questions: dict[object, str] = {}  # From Codex's request id to ours.
        self.cancel = Cancel()
        try:
            self.refuse_mcp_servers({}, cancel)
            binding = self.resume(Binding(*stored["binding"]), cancel) if stored else self.create(cancel)
            seat.save(binding=binding, runtime=self.server.runtime.name)
        except BaseException:
            with suppress(Error):
                self.close()
            raise
        seat.lifetime.owned.callback(self.close)
        self.server.listeners[self.thread_id] = self

    def refuse_mcp_servers(self, params: Json, cancel: Cancel) -> None:
        if not self.policy.confined:
            return
        names: list[str] = []
        if not params:  # Listing their status would start them, so look at the configuration first.
            config = field(self.server.request("config/read", {"cwd": self.cwd}, cancel), "config", dict)
            names = list(field(config, "mcp_servers", dict))
        query = {**params, "detail": "toolsAndAuthOnly"}
        names = names or [field(e, "name", str) for e in self.server.inventory("mcpServerStatus/list", query, cancel)]
        if names:
            raise Error(
                "unsupported",
                f"Codex has MCP servers configured ({', '.join(names)}), and its sandbox does not confine them. Give "
                'it a home without them: put [app_runtimes.default] and code_home = "~/.codex-clean" in '
                "~/.config/codex-py/config.toml, then run:\n"
                "  mkdir ~/.codex-clean && CODEX_HOME=~/.codex-clean codex login",
            )

    def verify(self, result: Json, wanted: Binding, cancel: Cancel, resumed: bool = False) -> Binding:
        binding, thread = verify_thread(result, self.policy), {"threadId": self.thread_id}
        read = self.server.request("thread/read", {**thread, "includeTurns": False}, cancel)
        seen = decode_binding(read, from_read=True)
        if resumed and seen.tag is None:  # 0.145.0 reads the tag only from threads that it started itself.
            seen = seen._replace(tag=wanted.tag)
        if binding != wanted or seen != wanted:
            raise Error("invalid_state", f"Codex's thread {binding.id} is not the one that we asked for.")
        verify_features(self.server.inventory("experimentalFeature/list", thread, cancel))
        self.refuse_mcp_servers(thread, cancel)
        return binding

    def create(self, cancel: Cancel) -> Binding:
        tag, model = new_id("codexpy"), self.box.settings.values.get("model")
        tools = [{"type": "function", **tool.declaration("inputSchema")} for tool in self.box.tools]
        params = {**self.policy.params, **present(threadSource=tag, model=model, dynamicTools=tools or None)}
        try:
            result = self.server.request("thread/start", params, cancel)
        except Error as error:
            threads = [thread for thread in list(self.server.announced) if thread.get("threadSource") == tag]
            if error.code == "connection_lost" and threads:
                refuse_lost_thread(threads, self.cwd)
            raise
        self.thread_id = decode_binding(result).id
        binding = self.verify(result, Binding(self.thread_id, self.cwd, tag), cancel)
        name = f"codex.py {self.seat.id}"  # A thread with neither a name nor a turn is forgotten at exit.
        self.server.request("thread/name/set", {"threadId": self.thread_id, "name": name}, cancel)
        return binding

    def resume(self, binding: Binding, cancel: Cancel) -> Binding:
        deadline = time.monotonic() + CODEX_REQUEST_SECS
        params = {"threadId": binding.id, "excludeTurns": True, **self.policy.params}
        self.unsubscribe(binding.id)  # On a loaded thread, the policy would be ignored without a word.
        self.thread_id = binding.id
        while True:
            try:
                result = self.server.request("thread/resume", params, cancel)
                return self.verify(result, binding, cancel, resumed=True)
            except Error as error:
                if "is closing; retry" not in error.message or time.monotonic() > deadline:
                    raise
            cancel.sleep(0.025)

    def unsubscribe(self, thread_id: str) -> None:
        status = field(self.server.request("thread/unsubscribe", {"threadId": thread_id}), "status", str)
        expect(status in ("unsubscribed", "notSubscribed", "notLoaded"), "answer to thread/unsubscribe")

    def message(self, prompt: UserPrompt) -> Json:
        content = [{"type": "text", "text": prompt.for_model}, *prompt.attachments]
        return {"threadId": self.thread_id, "input": content, "clientUserMessageId": prompt.message_id}

    def start(self, prompt: UserPrompt, cancel: Cancel) -> str:
        self.cancel = Cancel()
        values, approvals = self.box.settings.values, self.policy.params["approvalPolicy"]
        params = present(cwd=self.cwd, model=values.get("model"), effort=values.get("effort"), approvalPolicy=approvals)
        params.update(self.message(prompt), summary="auto")
        try:
            self.watch.begin(prompt.text, cancel)
            turn = field(field(self.server.request("turn/start", params), "turn", dict), "id", str)
        except Error as error:
            if error.details.get("write_state") != "possible_write":
                self.watch.on_turn_ended(completed=True)
            raise
        expect(is_clean(turn), "turn id")
        return turn

    def steer(self, turn_id: str, prompt: UserPrompt) -> str:
        params = {**self.message(prompt), "expectedTurnId": turn_id}
        try:
            turn = field(self.server.request("turn/steer", params), "turnId", str)
        except Error as error:
            if error.details.get("number") == CODEX_REFUSAL:
                raise Error("no_turn", error.message) from error
            raise
        expect(is_clean(turn), "turn id")
        return turn

    def interrupt(self, turn_id: str) -> None:
        self.server.request("turn/interrupt", {"threadId": self.thread_id, "turnId": turn_id})

    def terminals(self, thread_id: str) -> list[Json]:
        return self.server.inventory("thread/backgroundTerminals/list", {"threadId": thread_id})

    def clean_terminals(self, thread_id: str | None = None) -> None:
        """End the commands that outlived their turn, as one does when its turn is interrupted."""
        thread, deadline = {"threadId": thread_id or self.thread_id}, time.monotonic() + 2
        self.server.request("thread/backgroundTerminals/clean", thread)
        while self.terminals(thread["threadId"]):
            if time.monotonic() > deadline:
                raise Error("busy", f"Commands of Codex's thread {thread['threadId']} are still running.")
            time.sleep(0.05)

    def end_commands(self) -> None:
        try:
            self.clean_terminals()
        finally:
            self.watch.end(unheard=True)

    def release(self) -> None:
        if turn := self.turns.active:
            with suppress(Error):
                self.server.peer.request("turn/interrupt", {"threadId": self.thread_id, "turnId": turn}, 5)
        below = self.server.inventory("thread/list", {"ancestorThreadId": self.thread_id})
        for entry in below:
            tag = entry.get("threadSource")
            expect(is_clean(entry.get("id")) and (tag is None or is_clean(tag)), "thread")
        for thread_id in (*(entry["id"] for entry in below), self.thread_id):
            self.clean_terminals(thread_id)
            self.unsubscribe(thread_id)

    def close(self) -> None:
        self.cancel.set()
        with ExitStack() as stack:
            stack.callback(self.watch.end, unheard=True)
            if self.private or self.server.auth_failed:
                stack.callback(self.server.close)
            stack.callback(self.server.listeners.pop, self.thread_id, None)
            try:
                if self.thread_id and self.server.alive:
                    self.release()
            except Error as error:
                if error.code != "connection_lost":
                    raise

    def prepare_workspace(self, cancel: Cancel | None = None) -> None:
        """Tell Codex the repositories' skill roots, once. A failure stops the session."""
        with self.roots_lock:
            if self.catalog.prepared:
                return
            self.turns.check_live()
            try:
                self.set_roots(self.catalog.repositories, cancel)
            except Error as error:
                with suppress(Error):
                    self.seat.lifetime.stop(
                        f"workspace_preparation_{'aborted' if error.code == 'cancelled' else 'failed'}"
                    )
                raise
            self.catalog.prepared = True
        self.catalog.request()

    def set_roots(self, repositories: list[str], cancel: Cancel | None) -> None:
        self.server.request("skills/extraRoots/set", {"extraRoots": skill_roots(repositories)}, cancel)

    def add_repository(self, path: str, cancel: Cancel | None = None) -> None:
        """Offer another repository's skills. It grants no write access: that takes a resume under a new policy."""
        (cancel or Cancel()).check()
        self.turns.check_live()
        if not self.private:
            raise Error("unsupported", "This session shares its Codex process. Open it with repositories=[...].")
        with self.roots_lock:
            repositories = sorted({*self.catalog.repositories, admit(self.box.policy, path).root})
            if repositories == self.catalog.repositories:
                return
            if self.options.reconcile:
                self.options.reconcile(list(repositories))
            self.set_roots(repositories, cancel)
            self.catalog.repositories = repositories
        self.catalog.request()

    def on_notice(self, method: str, params: Json) -> None:
        turns, turn, item = self.turns, field(params, "turn", dict), field(params, "item", dict)
        if method == "turn/started" and is_clean(turn.get("id")):
            turns.on_turn_started(turn["id"])
            turns.on_step()
        elif method == "turn/completed" and is_clean(turn.get("id")):
            self.cancel.set()
            self.watch.on_turn_ended(completed=turn.get("status") == "completed")
            error = field(turn.get("error"), "message", str)
            turns.on_turn_ended(
                turn["id"], TURN_STATUSES.get(field(turn, "status", str), "failed"), error=error or None
            )
        elif method == "item/agentMessage/delta":
            turns.log.emit(MessageDelta(field(params, "delta", str)))
        elif method in ("item/started", "item/completed"):
            if item.get("type") in TOOL_ITEMS:
                self.watch.on_tool(field(item, "id", str), done=method == "item/completed")
            turns.on_item(ItemCompleted if method == "item/completed" else ItemStarted, neutral_item(item))
            if method == "item/completed" and item.get("type") in TOOL_ITEMS:
                turns.on_step()  # Codex does not say when it asks its model, but it does so after each tool.
        elif method == "error":
            turns.log.warn(field(params.get("error"), "message", str))
        elif method == "thread/tokenUsage/updated" and turns.active:
            last = field(params.get("tokenUsage"), "last", dict)
            turns.meter.add(
                Usage(*(field(last, key, int) for key in ("inputTokens", "outputTokens", "cachedInputTokens")))
            )
        elif method == "serverRequest/resolved":
            turns.withdraw(self.questions.pop(dumps(params.get("requestId")), ""))
        elif method == "skills/changed":
            self.catalog.request()

    def on_failure(self, reason: str, message: str, fatal: bool) -> None:
        with suppress(Error):
            self.seat.lifetime.fail(reason, message, fatal)

    def refresh_auth(self, params: Json) -> Json | None:
        if refresh := self.options.refresh_auth:
            with suppress(Exception):  # Its text may hold a token.
                tokens = detached(lambda: refresh(params), Cancel(), 9.5)  # Codex gives up after 10 s.
                return tokens if isinstance(tokens, dict) and tokens.get("accessToken") else None
        return None

    def on_request(self, request: Request) -> Json:
        if request.method == "item/tool/call":
            return self.call_tool(request.params)
        if request.method == "item/tool/requestUserInput" and self.seat.interactive:
            return self.ask_user(request)
        refusal = decline(request.method)
        if "decision" in refusal and self.options.approve:
            with suppress(Exception):
                decision = self.options.approve(request.method, request.params)
                if decision in ("accept", "acceptForSession", "cancel"):
                    return {"decision": decision}
        return refusal

    def call_tool(self, params: Json) -> Json:
        import base64

        name, actor = field(params, "tool", str), "main" if params.get("threadId") == self.thread_id else "subagent"
        if name not in self.box.declared:
            return decline("item/tool/call")
        try:
            context = {**self.seat.identity(self.thread_id), "actor": actor, "arguments": params.get("arguments")}
            result = self.box.call(name, params.get("arguments"), cancel=self.cancel, context=context)
            items = [{"type": "inputText", "text": result.text}]
        except Error:
            raise
        except Exception:  # A caller's own function; its details may be private.
            return decline("item/tool/call")
        if result.image:
            url = f"data:{result.image[0]};base64,{base64.b64encode(result.image[1]).decode()}"
            items.append({"type": "inputImage", "imageUrl": url})
        return {"success": not result.is_error, "contentItems": items}

    def ask_user(self, request: Request) -> Json:
        """The turn waits for this reply. With several questions, each line of the answer goes to one."""
        turns, questions, answers = self.turns, objects(request.params, "questions"), list[str]()
        with turns.log.changed:
            request_id = self.questions[dumps(request.id)] = turns.ask(questions, answers.append)
            turns.log.changed.wait_for(lambda: answers or turns.log.sealed or request_id not in turns.questions)
        lines = [line for answer in answers for line in answer.split("\n")]
        each = lines if len(lines) == len(questions) else answers * len(questions)
        return {"answers": {field(question, "id", str): {"answers": [text]} for question, text in zip(questions, each)}}


# === Workspace tools ===
# DevSpace's names and inputs, as thin handlers over the sections above.

HISTORY_PAGE = 50
UNBOUNDED = (1, sys.maxsize)
WORKSPACE_ID = Param("workspaceId", expert=True)
INCLUDE_IGNORED = Param("includeIgnored", "boolean", expert=True)
OFFSET = Param("offset", "integer", default=1, bounds=UNBOUNDED, expert=True)
REPLACEMENT = (Param("oldText", required=True), Param("newText", required=True), Param("replaceAll", "boolean"))
HOSTS = Param("hosts", "array", "NAME[:PORT] to ask the user for, after a refusal named them", expert=True)
JOB_PARAMS = (
    Param("yieldTimeMs", "integer", "Longest wait", bounds=(0, 30_000)),
    Param("maxOutputTokens", "integer", default=10_000, bounds=(1, 100_000), expert=True),
    Param("columns", "integer", bounds=(1, 1000), expert=True),
    Param("rows", "integer", bounds=(1, 1000), expert=True),
    WORKSPACE_ID,
)
SCRATCH_NOTE = "This is scratch space for commands: it has no history, and does not outlast the server."
WORKSPACE_INSTRUCTION = (
    "Reuse this workspaceId. Read a nested instruction file before working in its folder, and a skill's file when the "
    "skill fits. Whatever changes files, a command too, returns a backup id; undo takes it back."
)


def plan_diff(plan: Plan) -> str:
    before = {change.path: change.before for change in plan.changes}
    moves = {target: source for target, source in plan.moves.items() if not before[target]}
    sources, sections = set(moves.values()), []
    for change in plan.changes:
        if source := moves.get(change.path):
            sections.append(render_change(change._replace(before=before[source]), source))
        elif change.path not in sources:
            sections.append(render_change(change))
    return "".join(sections)


def place_of(call: Call, path: str, use: Literal["read", "edit", "write"]) -> tuple[Workspace, str]:
    """Where a tool's path leads, and the path to use there: the workspace, or scratch space as commands spell it."""
    processes, workspace = call.box.processes, call.workspace()
    if variable := re.match(r"\$(?:TMPDIR|\{TMPDIR\})(?=/|$)", path):
        path = processes.temporary() + path[variable.end() :]
    spelled = os.path.normpath(path)
    if not os.path.isabs(path) or within(spelled, workspace.root) or within(real_path(path), workspace.root):
        return workspace, path
    if use == "read" and processes.scratch_dir and within(spelled, processes.output_folder()):
        return Workspace(processes.output_folder(), workspace.policy), path
    if (processes.scratch_dir or ANDROID) and within(spelled, processes.temporary()) and processes.is_scratch(spelled):
        return Workspace(processes.temporary(), workspace.policy), path
    if within(spelled, SHARED_TMP):
        try:
            return private_tmp(processes, path, replaces=use == "write"), path
        except Error as lack:
            raise workspace.outside(path, f". {lack}") from None
    return workspace, path


def private_tmp(processes: Processes, path: str, replaces: bool) -> PrivateTmp:
    view = processes.view()
    layer = view.layer_of(real_path(SHARED_TMP))
    if not layer:
        raise Error("outside_workspace", f"The scratch folder is $TMPDIR, which is {processes.temporary()}")
    place = PrivateTmp(view, layer, processes.policy)
    place.locate(path, write=replaces)
    return place


def change_scratch(call: Call, place: Workspace, decide: Callable[[Planner], object]) -> Outcome:
    with state_lock(call.box.processes.scratch()):
        plan = preview(place, decide)
        deltas, data = planned_deltas(plan)
        writer = Writer(place, deltas, draft_paths(new_id("draft"), deltas))
        writer.carry_out(lambda version: data[version.digest], restoring=False)
    return Outcome(plan, None)


def change_files(
    call: Call, label: str, decide: Callable[[Planner], object], place: Workspace | None = None
) -> tuple[Outcome, str]:
    """Commit a change for one of the workspace tools, in the workspace or the `place_of` a path. Gives its diff too."""
    if place and place.root != call.workspace().root:
        outcome = change_scratch(call, place, decide)
    else:
        workspace = reviewed_workspace(call)
        outcome = call.timeline(workspace).edit(workspace, decide, label, call.cancel)
    return outcome, plan_diff(outcome.plan)


def reviewed_workspace(call: Call) -> Workspace:
    """Nobody has to open the first root, so it is marked before the first thing that may change it."""
    box, workspace = call.box, call.workspace()
    if "show_changes" in box.declared and workspace.root not in box.opened:
        with box.lock:
            mark_opening(call.timeline(workspace), False, box.history.closing)
            box.opened.add(workspace.root)
    return workspace


def change_result(summary: str, outcome: Outcome, diff: str, structured: Json | None = None) -> Result:
    text = clip("\n".join([summary, *outcome.plan.notes]), PAGE_CHARS)
    text += f"\nBackup: {outcome.backup_id}" if outcome.backup_id else f"\n{SCRATCH_NOTE}"
    extra = {"result": text, "backupId": outcome.backup_id}
    return Result(text, structured=structured and {**extra, **structured}, diff=diff)


def write_tool(call: Call) -> Result:
    place, path = place_of(call, call.args["path"], "write")
    content = call.args["content"]
    outcome, diff = change_files(call, "write", lambda planner: planner.write(path, content), place)
    written, blob = next((c.path, c.after) for c in outcome.plan.changes if c.after and file_only(c.after))
    summary = f"Successfully wrote {len(blob.data)} bytes to {os.path.join(place.root, written)}"
    return change_result(summary, outcome, diff)


def edit_tool(call: Call) -> Result:
    place, path = place_of(call, call.args["path"], "edit")
    everywhere = call.args["replaceAll"]
    edits = [Replacement(e["oldText"], e["newText"], bool(e["replaceAll"] or everywhere)) for e in call.args["edits"]]
    if not edits:
        raise Error("invalid_input", "Invalid input: edits is empty. Give at least one oldText and newText.")
    outcome, diff = change_files(call, "edit", lambda planner: planner.replace(path, edits), place)
    return change_result("Edited {} (+{} -{}).".format(path, *count_lines(diff)), outcome, diff)


def apply_patch_tool(call: Call) -> Result:
    text, path = call.args["patch"], call.args.get("path") or ""
    outcome, diff = change_files(call, "apply_patch", lambda planner: plan_patch(planner, text, path))
    files = [file.facts() for file in changed_files(outcome.plan.changes, outcome.plan.moves)]
    additions, removals = count_lines(diff)
    summary = f"Applied patch to {len(files)} file(s): {', '.join(file['path'] for file in files)}"
    return change_result(summary, outcome, diff, {"additions": additions, "removals": removals, "files": files})


def advertised_place(box: Toolbox, workspace: Workspace, path: str) -> Workspace | None:
    """Outside the workspace, `read` reaches what we advertise: skills and instructions."""
    skills = (skill.path for skill in Skills(box.settings, workspace).usable if os.path.isabs(skill.path))
    places = [os.path.dirname(file) if file.endswith("SKILL.md") else file for file in skills]
    places += [file["path"] for file in Instructions(box.settings, workspace).loaded if os.path.isabs(file["path"])]
    place = next((place for place in places if within(path, place)), None)
    return Workspace(place if os.path.isdir(place) else os.path.dirname(place), workspace.policy) if place else None


def readable_place(call: Call, path: str) -> tuple[Workspace, str]:
    """The workspace and the path in it, or else the place outside it that a reading tool may reach."""
    box, workspace = call.box, call.workspace()
    try:
        found = place_of(call, path, "read")
        found[0].locate(found[1])
    except Error as error:
        if error.code != "outside_workspace":
            raise
        absolute = real_path(path, workspace.root)
        if place := advertised_place(box, workspace, absolute):
            return place, absolute
        if within_any(absolute, workspace.policy.hidden) or not any(tool.effect == "runs" for tool in box.tools):
            raise
        advice = "search it" if os.path.isdir(absolute) else f"print it: cat {shell_quote(absolute)}"
        raise Error(error.code, f"{error}. A command can {advice}") from None
    return found


def start_walk(call: Call, workspace: Workspace) -> Walk:
    walk = Walk(workspace, call.box.settings, call.cancel)
    walk.with_ignored = bool(call.args.get("includeIgnored"))
    return walk


def read_tool(call: Call) -> Result:
    args, (workspace, path) = call.args, readable_place(call, call.args["path"])
    page = Page(args["offset"] or 0, args["limit"], args["column"], bool(args["lineNumbers"]), call.box.page_chars)
    symbol = (args["symbol"] or "").strip()
    if not (symbol or args["outline"]):
        text, image = read_file(workspace, path, page, call.cancel)
        return Result(text, image=image)
    if page.offset < 0:
        raise Error("invalid_input", "Invalid input: a negative offset does not go with outline or symbol.")
    if os.path.isdir(workspace.absolute(workspace.locate(path))):
        folder = FolderOutline(start_walk(call, workspace), path)
        return Result(folder.places(symbol, page) if symbol else folder.names(page))
    return Result((read_outline if args["outline"] else read_symbol)(workspace, path, symbol, page, call.cancel))


def ls_tool(call: Call) -> Result:
    place, path = place_of(call, call.args["path"] or "", "read")
    return Result(list_folder(start_walk(call, place), path, call.args["offset"], call.box.page_chars))


def glob_tool(call: Call) -> Result:
    args = call.args
    place, path = place_of(call, args["path"] or "", "read")
    return Result(find_files(start_walk(call, place), args["pattern"], path, args["offset"], call.box.page_chars))


def grep_tool(call: Call) -> Result:
    args, (workspace, path) = call.args, readable_place(call, call.args["path"] or "")
    selection = grep_selection(start_walk(call, workspace), path, args["include"] or "")
    query = Query(args["pattern"], bool(args["literal"]), bool(args["ignoreCase"]), bool(args["multiline"]))
    with closing(Search(call.box.processes, selection, query)) as search:
        return Result(search.page(args["output"], args["context"], args["offset"], args["limit"], call.box.page_chars))


def open_workspace_tool(call: Call) -> Result:
    box, args = call.box, call.args
    workspace, notes = box.workspace(args["path"]), []
    if args["close"]:
        call.timeline(workspace).wait(call.cancel)
        close_worktree(box.processes, workspace)
        return Result(f"Closed and removed the worktree {workspace.root}")
    if args["baseRef"] and args["mode"] != "worktree":
        notes.append("baseRef was ignored: it goes with the mode worktree.")
    if args["mode"] == "worktree":
        prune_worktrees(box.processes, box.policy)
        workspace = create_worktree(box.processes, workspace, args["baseRef"] or "HEAD")
    worktree = save_workspace(workspace).get("worktree")
    instructions, skills = Instructions(box.settings, workspace), Skills(box.settings, workspace)
    walk, loaded = Walk(workspace, box.settings, call.cancel, secs=1.5), instructions.loaded
    found = (entry.path for entry in walk.entries("", UNSEARCHED) if entry.name.endswith(INSTRUCTION_NAMES))
    nested = sorted({p for p in found if os.path.basename(p) in INSTRUCTION_NAMES} - {f["path"] for f in loaded})
    notes += [*(worktree_gaps(box.processes, workspace) if worktree else ()), *instructions.problems]
    box.opened.add(workspace.root)
    if "show_changes" in box.declared:
        mark_opening(call.timeline(workspace), True, box.history.closing)
    instruction = WORKSPACE_INSTRUCTION
    if walk.partial or len(nested) > 200:
        instruction += " The list of nested instruction files is partial: glob for AGENTS.md where you work."
    facts = present(workspaceId=workspace.id, root=workspace.root, mode="worktree" if worktree else "checkout")
    facts.update(present(sourceRoot=worktree and worktree["sourceRoot"], worktree=worktree), agentsFiles=loaded)
    facts.update(availableAgentsFiles=[{"path": path} for path in nested[:200]])
    facts.update(skills=[skill._asdict() for skill in skills.usable], skillDiagnostics=skills.diagnostics)
    facts.update(present(instruction=instruction, notes=notes or None))
    return Result(describe_workspace(facts), structured=facts)


def describe_workspace(facts: Json) -> str:
    lines = [f"Opened workspace {facts['workspaceId']}", f"Root: {facts['root']}", f"Mode: {facts['mode']}"]
    for title, key, name in (
        ("Loaded project instructions", "agentsFiles", "path"),
        ("Available nested instructions", "availableAgentsFiles", "path"),
        ("Available skills", "skills", "name"),
    ):
        if facts[key]:
            lines.append(f"{title}: {', '.join(item[name] for item in facts[key])}")
    lines.append(facts["instruction"])
    if field(facts.get("worktree"), "dirtySource", bool):
        lines.append(f"{facts['sourceRoot']} has uncommitted changes, which are not in this worktree.")
    lines += facts.get("notes", ())
    lines += [f"Skill {skill['name']} ({skill['path']}): {skill['description']}" for skill in facts["skills"]]
    lines += [f"Skill problem in {fault['path']}: {fault['message']}" for fault in facts["skillDiagnostics"]]
    return "\n".join(lines + [f"\n--- {file['path']} ---\n{file['content']}" for file in facts["agentsFiles"]])


def narrowing_path(call: Call, workspace: Workspace) -> str:
    """It need not exist: what was deleted is in history too."""
    return workspace.locate(call.args["path"], follow=False) if call.args["path"] else ""


def mark_to_show(call: Call, timeline: Timeline, warnings: list[str]) -> Mark:
    """Later pages and single files belong to the diff that was cut, although the mark has moved past it."""
    args, marks = call.args, stored_marks(timeline.workspace)
    if args["since"] not in marks:
        raise Error("state_dir", f"No mark could be kept in {call.box.policy.state_dir}. Check --state-dir.")
    mark = marks[args["since"]]
    if args["offset"] > 1:
        mark = marks.get("pages", mark)
    elif args["path"] and args["since"] == "last_shown":
        mark = marks.get("unfinished", mark)
    if isinstance(mark, OldMark):
        mark = upgrade_mark(call.box.processes, timeline, mark, "", warnings)
        if mark.upgrade:
            save_marks(timeline.workspace, {args["since"]: mark})
    return mark


def show_changes_tool(call: Call) -> Result:
    args, workspace = call.args, reviewed_workspace(call)
    timeline, path = call.timeline(workspace), narrowing_path(call, workspace)
    with timeline.locked(call.cancel) as store:
        warnings = timeline.catch_up(call.cancel, begin=True)
        mark = mark_to_show(call, timeline, warnings)
        deltas = net_deltas(timeline, steps_from(store, mark, warnings), warnings)
        found = review(timeline, [delta for delta in deltas if under(path, delta.path)])
        lines = list(review_lines(found._replace(warnings=[*warnings, *found.warnings])))
        if not found.files:
            start = "last shown changes" if args["since"] == "last_shown" else "workspace open"
            lines.insert(0, f"No changes{f' in {path}' * bool(path)} since {start}.")
        page = paged(lines, "diff lines", args["offset"], sys.maxsize, PAGE_CHARS)
        if args["offset"] == 1:
            is_cut = page != lines
            marks: dict[MarkName, Mark | None] = {"pages": mark._replace(through=store.newest) if is_cut else None}
            if args["markReviewed"] and not path:
                marks.update({"last_shown": Mark(store.newest), "unfinished": mark if is_cut else None})
            save_marks(workspace, marks)
    return Result("\n".join(page), diff=as_latin1(found.diff))


def entry_review(timeline: Timeline, backup_id: str, path: str, cancel: Cancel) -> tuple[Json, Review]:
    with timeline.locked(cancel) as store:
        if backup_id not in store.paths:
            lack = f"There is no entry {shorten(backup_id, 80)} in the history of {timeline.workspace.root}."
            raise Error("not_found", lack if store.paths else no_history(timeline.workspace, lack))
        entry = store.entry(backup_id)
        steps = steps_of(store, entry)
        warnings = [PRUNED] * (len(steps) < len(entry.members))
        deltas = [delta for delta in net_deltas(timeline, steps, warnings) if under(path, delta.path)]
        found = review(timeline, deltas)
        warnings += [*loss_warnings(store.contents, deltas), *found.warnings]
        return entry_facts(entry, entry.id in undone_ids(store.entries())), found._replace(warnings=warnings)


def listing_lines(workspace: Workspace, rows: list[Json], path: str) -> list[str]:
    if path:
        return [entry_row(row) for row in rows] or [f"No entry touches {path}."]
    return [entry_row(row) for row in rows] or [no_history(workspace, "This folder has no history.")]


def history_tool(call: Call) -> Result:
    args, workspace = call.args, call.workspace()
    timeline, path = call.timeline(workspace), narrowing_path(call, workspace)
    if not args["id"]:
        lines = listing_lines(workspace, listing(timeline, path, call.cancel), path)
        return Result("\n".join(paged(lines, "entries", args["offset"], HISTORY_PAGE, PAGE_CHARS)))
    facts, found = entry_review(timeline, args["id"], path, call.cancel)
    lines = [entry_row(facts), *review_lines(found)]
    return Result("\n".join(paged(lines, "diff lines", args["offset"], sys.maxsize, PAGE_CHARS)))


def undone_lines(undone: Undone, since: bool) -> list[str]:
    entry = undone.entry
    lines = [f"Undid {entry.id} ({shorten(' '.join(entry.label.split()), 80)}){' and all of ours since' * since}."]
    for verb, operations in ("Restored", ("add", "update")), ("Removed", ("delete",)):
        if names := [file.path for file in undone.files if file.operation in operations]:
            lines.append(f"{verb}: {some_of(names)}")
    return [*lines, *["No file had to change."] * (not undone.files), *undone.warnings, f"Backup: {undone.backup_id}"]


def undo_tool(call: Call) -> Result:
    args, workspace = call.args, reviewed_workspace(call)
    order = UndoOrder(args["id"] or None, args["since"] or None, narrowing_path(call, workspace), bool(args["force"]))
    undone = undo(call.timeline(workspace), workspace, order, call.cancel)
    return Result("\n".join(undone_lines(undone, bool(order.since))))


def job_result(call: Call, job: Job, note: str = "") -> Result:
    process, processes = job.process, call.box.processes
    limit = max(256, call.args["maxOutputTokens"] * 4)
    if call.box.pinned:
        limit = min(limit, call.box.page_chars)
    end = job.running.check(call.cancel)
    with process.changed:
        text, truncated = job.output.text(limit, final=end.status is not None)
    facts: Json = {"running": end.status is None, "wallTimeMs": round(end.secs * 1000)}
    if end.status is None:
        facts["sessionId"], closing = job.number, f"Process running with session ID {job.number}."
    elif end.signal:
        facts["signal"], closing = end.signal, f"Process exited after signal {end.signal}."
    else:
        facts["exitCode"], closing = end.code, f"Process exited with code {end.code}."
    if end.status is not None:
        call.box.jobs.forget(job)
    notes = [*job.running.hints(processes, text).all(), sandbox_line(processes, job.command.limits)]
    text = "\n".join([*filter(None, [note, text.removesuffix("\n")]), *notes, closing, *end.changed.lines()])
    facts.update(outputTruncated=truncated, sandbox=processes.sandbox().report(job.command.limits))
    return Result(text, structured={"result": text, **facts, **present(backupId=end.changed.backup_id)})


def resize(job: Job, args: Json) -> bool:
    if not (args["columns"] or args["rows"]):
        return False
    with job.process.writing:  # Else its exit could close the descriptor, and another terminal take the number.
        if job.process.stdin is None:
            return False
        if not job.process.terminal:
            raise Error("invalid_input", f"Process session {job.number} has no terminal to resize. Start it with tty.")
        size = os.get_terminal_size(job.process.stdin)
        set_terminal_size(job.process.stdin, args["columns"] or size.columns, args["rows"] or size.lines)
    with job.process.changed:
        job.output.screen.columns = args["columns"] or size.columns
    return True


def shell_order(text: str, args: Json) -> Order:
    return Order(text, args["workingDirectory"] or "", hosts=args["hosts"] or ())


def exec_command_tool(call: Call) -> Result:
    args, jobs = call.args, call.box.jobs
    if re.match(r"\s*apply_patch\s*<<", args["cmd"]):  # Models trained on Codex expect this to be a program.
        raise Error("invalid_input", "apply_patch is a tool here, not a program. Call it with the patch as `patch`.")
    size = (args["columns"] or 80, args["rows"] or 24) if args["tty"] else None
    command = call.prepare(reviewed_workspace(call), shell_order(args["cmd"], args))
    job = jobs.start(command, size, call.cancel)
    window_ms = 10_000 if args["yieldTimeMs"] is None else args["yieldTimeMs"]
    try:
        job.settle(window_ms / 1000, call.cancel, call.progress, eager=False)
        return job_result(call, job)
    except Error:  # The caller will never learn its id.
        job.process.close()
        jobs.forget(job)
        raise


def write_stdin_tool(call: Call) -> Result:
    args, workspace, note = call.args, call.workspace(), ""
    if args["sessionId"] is None:
        jobs = call.box.jobs.of(workspace.root)
        rows = [f"{j.number}\t{'exited' if j.process.finished else 'running'}\t{shorten(j.command.text)}" for j in jobs]
        return Result("\n".join(rows) or "No process sessions.")
    job = call.box.jobs.table.get(args["sessionId"])
    if not job:
        raise Error("not_found", f"Unknown process session: {args['sessionId']}")
    if job.command.workspace.root != workspace.root:
        raise Error("not_found", f"Process session {job.number} does not belong to workspace {workspace.id}.")
    process, data = job.process, to_bytes(args["chars"] or "")
    job.running.watch.attend(bool(data))
    acted = resize(job, args) or data or args["closeStdin"]
    if b"\x03" in data and not (process.terminal and isinstance(process.child, KeptChild)):
        process.child.signal(2)  # With no controlling terminal, nothing else would turn the byte into a signal.
        data = data.replace(b"\x03", b"")
    if args["closeStdin"] and process.terminal:
        data += b"\x04" * (1 if data[-1:] in b"\r\n" else 2)  # In the midst of a line, the first only flushes it.
    if (taken := process.write(data, 5, call.cancel)) < len(data) and not process.finished:
        note = f"The program took only {taken} of {len(data)} bytes: it is not reading its input."
    if args["closeStdin"] and not process.terminal:
        process.release_stdin()
    if args["kill"]:
        process.close()
    if (window_ms := args["yieldTimeMs"]) is None:
        window_ms = 250 if acted else 5000
    if acted or not job.output.ending:
        job.settle(window_ms / 1000, call.cancel, call.progress, eager=not acted)
    return job_result(call, job, note)


def last_page(output: Output) -> str:
    """The end of a command's output, and if there is more, where that is."""
    head, tail, dropped = output.take()
    text = (tail or head).removesuffix("\n")
    lines = text[-(PAGE_CHARS - 1000) :].split("\n")[-PAGE_LINES:]
    page, total = "\n".join(lines), text.count("\n") + 1
    if page == text and not dropped:
        return page or "(no output)"
    rest = output.whereabouts()
    if dropped or not output.saved or output.saved.failure:
        return f"{page}\n\n[Showing the last {plural(len(lines), 'line')}; {rest}]"
    return f"{page}\n\n[Showing lines {total - len(lines) + 1}-{total} of {total}. Full output: {output.saved.path}]"


def bash_tool(call: Call) -> Result:
    args, processes = call.args, call.box.processes
    output = Transcript(processes.output_folder)
    command = call.prepare(reviewed_workspace(call), shell_order(args["command"], args))
    running = call.box.commands.start(command, [output.add], call.cancel)
    end = running.finish(args["timeout"], call.cancel, call.progress)
    with running.process.changed:
        page = last_page(output.take())
    parts = [page, *running.hints(processes, page).all(), sandbox_line(processes, command.limits)]
    if end.timed_out:
        parts.append(f"Command timed out after {args['timeout']:g} seconds")
    elif end.status:
        parts.append(
            f"Command exited after signal {end.signal}" if end.signal else f"Command exited with code {end.code}"
        )
    return Result("\n".join([*parts, *end.changed.lines()]), is_error=end.status != 0 or end.timed_out)


WORKSPACE_TOOLS = (
    Tool(
        "open_workspace",
        "Open a project folder, or a new git worktree of it. Returns its instructions, its skills, and a workspaceId "
        "for the other tools, which use the first root without one.",
        (
            Param("path", required=True),
            Param("mode", default="checkout", choices=("checkout", "worktree")),
            Param("baseRef", help="For a worktree; default HEAD"),
            Param("close", "boolean", "Remove the worktree at path, if no work would be lost"),
        ),
        open_workspace_tool,
        "adds",
    ),
    Tool(
        "read",
        "Read a text file or an image. Long files come in pages: in big code, get the outline, then a symbol.",
        (
            Param("path", required=True),
            Param("offset", "integer", "First line, from 1", bounds=(-sys.maxsize, sys.maxsize)),
            Param("limit", "integer", "Number of lines", bounds=UNBOUNDED),
            Param("outline", "boolean", "List the definitions of a file or folder"),
            Param("symbol", help="Read one, such as Class.method"),
            Param("column", "integer", default=1, bounds=UNBOUNDED, expert=True),
            Param("lineNumbers", "boolean", expert=True),
            WORKSPACE_ID,
        ),
        read_tool,
        "reads",
    ),
    Tool(
        "grep",
        "Search file contents by regex (Python syntax), line by line. Skips ignored files.",
        (
            Param("pattern", required=True),
            Param("path", help="Folder, file or glob"),
            Param("include", help="Glob, such as *.py, or *.py !tests"),
            Param("literal", "boolean"),
            Param("ignoreCase", "boolean"),
            Param("context", "integer", "Lines around each match", 0, bounds=(0, 20)),
            Param("output", default="content", choices=("content", "files", "count")),
            Param("multiline", "boolean", "Let a match span lines", expert=True),
            INCLUDE_IGNORED,
            Param("limit", "integer", default=100, bounds=(1, 2000), expert=True),
            OFFSET,
            WORKSPACE_ID,
        ),
        grep_tool,
        "reads",
    ),
    Tool(
        "glob",
        "Find files by name, such as *.py or src/**/*.{ts,tsx}. Skips ignored files.",
        (Param("pattern", required=True), Param("path"), INCLUDE_IGNORED, OFFSET, WORKSPACE_ID),
        glob_tool,
        "reads",
    ),
    Tool("ls", "List a folder.", (Param("path"), OFFSET, WORKSPACE_ID), ls_tool, "reads"),
    Tool(
        "edit",
        "Replace text in a file. Each oldText must occur once in the file as it is now, unless replaceAll is set.",
        (
            Param("path", required=True),
            Param("edits", "array", required=True, items=REPLACEMENT),
            Param("replaceAll", "boolean", expert=True),
            WORKSPACE_ID,
        ),
        edit_tool,
        "writes",
    ),
    Tool(
        "write",
        "Create a file, or replace all of it. For scratch files use $TMPDIR/NAME, which is private.",
        (Param("path", required=True), Param("content", required=True), WORKSPACE_ID),
        write_tool,
        "writes",
    ),
    Tool(
        "apply_patch",
        "Change, add, move or delete files, all or nothing. Takes a unified diff, a *** Begin Patch envelope, or "
        "SEARCH/REPLACE blocks.",
        (Param("patch", required=True), Param("path", help="For blocks that name no file", expert=True), WORKSPACE_ID),
        apply_patch_tool,
        "writes",
    ),
    Tool(
        "exec_command",
        f"Run a bash command. {SHELL_HELP} One that still runs after 10 s, or waits at a prompt, returns a sessionId "
        "for write_stdin.",
        (
            Param("cmd", required=True),
            Param("workingDirectory"),
            Param("tty", "boolean", "Give it a terminal"),
            HOSTS,
            *JOB_PARAMS,
        ),
        exec_command_tool,
        "runs",
    ),
    Tool(
        "write_stdin",
        "Send input to a running command, or with no chars poll it. \\u0003 is Ctrl-C. No sessionId lists them.",
        (
            Param("sessionId", "integer"),
            Param("chars"),
            Param("closeStdin", "boolean"),
            Param("kill", "boolean"),
            *JOB_PARAMS,
        ),
        write_stdin_tool,
        "runs",
    ),
    Tool(
        "show_changes",
        "Show the diff of the workspace, including what commands changed and new files.",
        (
            Param("since", default="last_shown", choices=("last_shown", "workspace_open")),
            Param("markReviewed", "boolean", "Move the last_shown mark", True),
            Param("path"),
            OFFSET,
            WORKSPACE_ID,
        ),
        show_changes_tool,
        "reads",
    ),
    Tool(
        "history",
        "List what edits, commands and others changed, newest first. With an id, show its diff.",
        (Param("id"), Param("path"), OFFSET, WORKSPACE_ID),
        history_tool,
        "reads",
    ),
    Tool(
        "undo",
        "Take back the last edit or command, or the entry of a backup id. Later work by others stays.",
        (
            Param("id"),
            Param("since", help="An id: undo it and all of ours after it"),
            Param("path", help="Only this file or folder"),
            Param("force", "boolean", "Replace later changes too"),
            WORKSPACE_ID,
        ),
        undo_tool,
        "writes",
    ),
)
BASH_TOOL = Tool(
    "bash",
    f"Run a bash command to its end. {SHELL_HELP}",
    (
        Param("command", required=True),
        Param("workingDirectory"),
        Param("timeout", "number", "Seconds; default 30, at most 300", 30, bounds=(0.01, 300)),
        HOSTS,
        WORKSPACE_ID,
    ),
    bash_tool,
    "runs",
)


# === Agent tools ===
# Opening a session on either backend, and the tools that reach sessions.

AGENT_TOOL_NAMES = ("read", "grep", "glob", "ls", "edit", "write", "apply_patch", "exec_command", "write_stdin")
MAX_FILES_REPORTED = 1000
SESSION_CALL_SECS = 45  # Clients give up on a call after 60 s.
SESSION_ID = Param("sessionId", required=True)
BACKENDS = ("http", "codex")
MODE = Param("mode", default="read_only", choices=ACCESS)
BACKEND_PARAMS = (
    Param("backend", help="http (a model API; default) or codex", choices=BACKENDS),
    Param("runtime", help="Which configured Codex to use"),
)


def choose_backend(backend: str | None, runtime: str | None) -> str:
    return choose(backend or ("codex" if runtime else "http"), BACKENDS, "backend")


def flat_edit_tool(call: Call) -> Result:
    """Small models garble a list of objects, so the agent is shown one replacement a call. Both forms work."""
    if not call.args["edits"] and None in (call.args["oldText"], call.args["newText"]):
        raise Error("invalid_input", "Invalid input: give both oldText and newText.")
    return edit_tool(call._replace(args={**call.args, "edits": call.args["edits"] or [call.args]}))


def flattened(edit: Tool) -> Tool:
    path, edits = edit.params[:2]
    singles = (param._replace(required=False) for param in edits.items)
    description = "Replace oldText with newText in a file. oldText must occur once, unless replaceAll is set."
    params = (path, *singles, edits._replace(required=False, expert=True))
    return edit._replace(description=description, params=params, run=flat_edit_tool)


def showing_hosts(tool: Tool) -> Tool:
    return tool._replace(params=tuple(p._replace(expert=False) if p is HOSTS else p for p in tool.params))


def session_tools(seat: Seat, tools: Sequence[Tool | str] | None) -> list[Tool]:
    def ask_user(call: Call) -> Result:
        seat.turns.ask([{"id": "question", "question": call.args["question"]}])
        return Result("Asked. The answer comes as the user's next message.")

    known = {tool.name: tool for tool in (*WORKSPACE_TOOLS, BASH_TOOL)}
    del known["undo"]  # It would let an agent take back what others did, outside of its own run's backup.
    known["edit"] = flattened(known["edit"])
    if seat.workspace.policy.ask:
        known = {name: showing_hosts(tool) for name, tool in known.items()}
    if tools is None:
        tools = AGENT_TOOL_NAMES if seat.provider == "http" else ()
    chosen = [known.get(tool) if isinstance(tool, str) else tool for tool in tools]
    if not all(tool and re.fullmatch(r"(?!mcp__)[a-zA-Z0-9_-]{1,64}", tool.name) for tool in chosen):
        names = ", ".join(known)
        raise Error("invalid_input", f"A tool is a Tool named in letters, digits, _ and -, or one of: {names}")
    if seat.interactive and seat.provider == "http":
        description = "Ask the user, if you cannot go on without an answer."
        chosen.append(Tool("ask_user", description, (Param("question", required=True),), ask_user, "reads"))
    return list(filter(None, chosen))


def session_beginning(box: Toolbox, workspace: Workspace, stored: Json, cancel: Cancel) -> str:
    """The newest entry before a session's own. One that 0.1.0 stored first gets an entry for its work so far."""
    timeline = box.history.of(workspace)
    if "began" in stored:
        return field(stored, "began", str)
    if not stored.get("mark") or not workspace.policy.permits("workspace_write"):
        return timeline.newest()
    with timeline.locked(cancel) as store:
        workspace.author.warnings.extend(timeline.catch_up(cancel, begin=True))
        began = store.newest
        upgrade_mark(box.processes, timeline, OldMark(*stored["mark"]), *workspace.author)
    return began


def agents_user(seat: Seat, is_named: bool) -> User:
    """An interactive session's questions go among its events, if somebody is there to pass them on.

    That is a caller who names a user that can be asked, or a program that set `ask` and gave no function for it.
    """
    user = seat.user
    by_events = bool(user.ask) if is_named else seat.workspace.policy.ask and not user.ask
    return user._replace(ask=seat.turns.ask_permission) if seat.interactive and by_events else user


def open_session(
    box: Toolbox,
    folder: str | None = None,
    *,
    mode: str | None = None,
    backend: str | None = None,
    resume: str | None = None,
    tools: Sequence[Tool | str] | None = None,
    interactive: bool = False,
    on_stop: Callable[[], object] = lambda: None,
    cancel: Cancel | None = None,
    user: User | None = None,
    **codex_options: Any,
) -> TaskSession:
    """Start an agent session in a folder, or resume a stored one by its id.

    `mode` is read_only unless given. `tools` replaces the agent's tools; for Codex they are dynamic tools.
    `interactive` lets the model ask questions. Setting `cancel` stops the session. Codex also takes the fields of
    `CodexOptions`.
    """
    stored = read_record(transcript_path(box.policy, resume), SESSION_FORMAT) if resume else {}
    if stored is None:
        raise Error("not_found", f"Unknown session: {resume}")
    options, cancel = CodexOptions(**codex_options), cancel or Cancel()
    backend = choose_backend(stored.get("backend") or backend, options.runtime)
    if backend == "http" and options != CodexOptions():
        raise Error("invalid_input", "A runtime and the other Codex options need the codex backend.")
    policy = box.policy.narrowed(choose(mode or stored.get("mode") or "read_only", ACCESS, "mode"))
    root = box.workspace(stored.get("root") or (folder and os.fspath(folder))).root
    workspace = Workspace(root, policy, author=resume or new_id("session"))
    key = model_key(box.settings)[0]
    turns = Turns(EventLog(key if len(key) >= MIN_KEY_CHARS else ""))
    began = session_beginning(box, workspace, stored, cancel)
    lifetime = Lifetime(turns, on_stop)
    seat = Seat(backend, workspace, box.history.of(workspace), began, interactive, turns, lifetime, user or box.user)
    sessions, owned = box.part(Sessions), seat.lifetime.owned
    with sessions.reserving(seat.id), ExitStack() as on_failure:
        on_failure.push(owned)
        owned.enter_context(occupying(workspace, "an agent"))
        own = owned.enter_context(box.within(workspace, session_tools(seat, tools)))
        own.user = agents_user(seat, is_named=user is not None)
        agent: Backend = (
            HttpAgent(seat, own, stored, cancel)
            if backend == "http"
            else CodexAgent(seat, own, stored, options, cancel)
        )
        session = TaskSession(seat, agent, box.commands)
        sessions.add(session)
        on_failure.pop_all()
    owned.enter_context(cancel.calling(lambda: background(stop_quietly, session, "aborted")))
    if isinstance(session.backend, CodexAgent) and session.backend.private:
        session.backend.prepare_workspace(cancel)
    return session


def in_time(handler: Callable[[Call], Result]) -> Callable[[Call], Result]:
    """Make a tool answer before the client gives up, however long Codex takes."""

    def run(call: Call) -> Result:
        own = Cancel()
        with call.cancel.calling(own.set):
            result = detached(lambda: handler(call._replace(cancel=own)), call.cancel, SESSION_CALL_SECS)
        if result is None:
            own.set()
            advice = "It may still happen: check before you retry."
            raise Error("timeout", f"No answer within {SESSION_CALL_SECS} s. {advice}")
        return result

    return run


def session_start_tool(call: Call) -> Result:
    args = call.args
    options = {key: args[key] for key in ("mode", "backend", "runtime", "resume")}
    session = open_session(call.box, args["repo_path"], interactive=True, cancel=call.cancel, user=call.user, **options)
    sent = session.send(args["instructions"]) if args["instructions"] else {}
    return json_result({**session.identity(), "mode": session.workspace.policy.access, **sent})


def called_session(call: Call) -> Session:
    return call.box.part(Sessions).get(call.args["sessionId"])


def session_send_tool(call: Call) -> Result:
    session, args = called_session(call), call.args
    if args["requestId"] in session.turns.open_permissions():
        raise Error("policy", "Only the user can answer that. Call codex_session_events, which puts it to them.")
    if args["requestId"]:
        return json_result(session.answer(args["requestId"], args["text"]))
    return json_result(session.send(args["text"], args["mode"], cancel=call.cancel))


def session_events_tool(call: Call) -> Result:
    """Waits for the turn's end rather than for the next event, and joins text deltas: each poll costs a model turn."""
    session, after = called_session(call), call.args["cursor"]

    ask = call.user.ask if call.user.grants is session.seat.user.grants else None  # Only its starter is asked.
    deadline = time.monotonic() + call.args["waitMs"] / 1000

    def has_news() -> bool:
        asks = session.log.cursor > after and session.state == "waiting_for_user_input"
        return asks or not session.turns.busy or bool(ask and session.turns.open_permissions())

    call.cancel.wait(session.log.changed, has_news, deadline - time.monotonic())
    while ask and session.turns.open_permissions():
        session.pass_on_permissions(ask, call.cancel)
        call.cancel.wait(session.log.changed, has_news, deadline - time.monotonic())
    events, page, room = session.events(after), list[Json](), PAGE_CHARS
    for event in events:
        event = {key: value for key, value in event.items() if key not in session.identity()}
        joins = page and event["type"] == page[-1]["type"] == "message.delta"
        room -= len(event["delta"]) if joins else len(dumps(event))
        if page and room < 0:
            break
        page.append({**event, "delta": page.pop()["delta"] + event["delta"]} if joins else event)
    cursor = page[-1]["seq"] if page else after
    missed = events[0]["seq"] - after - 1 if events else 0
    facts = present(state=session.state, cursor=cursor, more=cursor < session.log.cursor, missed=missed or None)
    return json_result({**session.identity(), **facts, "usage": session.usage, "events": page}, indent=None)


def session_interrupt_tool(call: Call) -> Result:
    session = called_session(call)
    session.interrupt(cancel=call.cancel)
    call.cancel.wait(session.log.changed, lambda: not session.turns.active, 10)
    return json_result({"state": session.state})


def fit_for_a_client(record: Json) -> Json:
    """A run's record, with its patch and its lists of files cut to what a client passes on."""
    rest = f"the history tool with the id {record.get('backup_id')} gives all of it"
    cut: Json = {}
    if len(record["patch"] or "") > PAGE_CHARS:
        cut.update(patch=clip(record["patch"], PAGE_CHARS, f"; {rest}"), patch_truncated=True)
    for key in "files_changed", "ignored_files_changed":
        if len(files := record.get(key, ())) > MAX_FILES_REPORTED:
            cut[key] = files[:MAX_FILES_REPORTED]
            cut[f"{key}_truncated"] = f"These are {MAX_FILES_REPORTED} of {len(files)}; {rest}."
    return {**record, **cut}


def session_stop_tool(call: Call) -> Result:
    session = called_session(call)
    session.stop()
    reports = call.box.part(Sessions).reports
    if session.id not in reports:
        reports[session.id] = session.changes(backup=True)
    return json_result({"state": session.state, **fit_for_a_client(reports[session.id]), "usage": session.usage})


def runtimes_report(box: Toolbox) -> Json:
    pool = box.part(RuntimePool)
    report: Json = {"available": pool.available(), "running": pool.running()}
    if not pool.runtimes:
        report["note"] = f"Codex was not found. {CODEX_MISSING}"
        if found := find_program("codex", box.settings.env):
            report["note"] = f"None is configured, so {found} is used."
    return report


def runtimes_tool(call: Call) -> Result:
    pool, action, name = call.box.part(RuntimePool), call.args["action"], call.args["name"]
    if action == "start":
        pool.start(name)
    elif action == "stop":
        pool.stop(pool.prepare(name).name)
    elif action == "stop_all":
        pool.stop_all()
    return json_result(runtimes_report(call.box))


SESSION_TOOLS = (
    Tool(
        "codex_session_start",
        "Start a coding agent that works in the background, or resume one. Follow it with codex_session_events.",
        (
            Param("repo_path"),
            Param("instructions", help="The first prompt"),
            MODE._replace(default=None, help="Default read_only"),
            Param("resume", help="The sessionId of an earlier session"),
            *BACKEND_PARAMS,
        ),
        in_time(session_start_tool),
        "runs",
    ),
    Tool(
        "codex_session_send",
        "Prompt a session, or answer its question. During a turn, next is deferred (send it later) and steer joins in.",
        (
            SESSION_ID,
            Param("text", required=True),
            Param("mode", default="next", choices=("next", "steer")),
            Param("requestId", help="The question that this answers"),
        ),
        in_time(session_send_tool),
        "runs",
    ),
    Tool(
        "codex_session_events",
        "Wait for the turn to end, then return the events after a cursor, and the next cursor.",
        (
            SESSION_ID,
            Param("cursor", "integer", default=0, bounds=(0, sys.maxsize)),
            Param("waitMs", "integer", "Longest wait", 20_000, bounds=(0, SESSION_CALL_SECS * 1000)),
        ),
        session_events_tool,
        "reads",
    ),
    Tool(
        "codex_session_interrupt",
        "End the running turn. The session goes on.",
        (SESSION_ID,),
        in_time(session_interrupt_tool),
        "adds",
    ),
    Tool(
        "codex_session_stop",
        "End a session. Returns its diff, and one backup id that undoes all of it.",
        (SESSION_ID,),
        in_time(session_stop_tool),
        "adds",
    ),
    Tool(
        "codex_runtimes",
        "List, start or stop the configured Codex runtimes.",
        (Param("action", default="list", choices=("list", "start", "stop", "stop_all")), Param("name")),
        in_time(runtimes_tool),
        "runs",
    ),
)


# === MasiX tools ===
# The eight tools of MasiX's codex-tools plugin. Fields may be added to their results, but never changed.

MASIX_LIMITS = {"default_timeout_secs": 300, "max_output_bytes": MIB, "max_log_entries": MAX_LOG_ENTRIES}
REPO_PATH = Param("repo_path", help="The project folder", required=True)
DIFF = Param("diff", help="A unified diff, *** Begin Patch envelope, or SEARCH/REPLACE blocks", required=True)
RUN_PARAMS = (
    REPO_PATH,
    Param("instructions", required=True),
    MODE,
    Param("timeout_secs", "integer", default=300, bounds=(10, 3600)),
    Param("max_steps", "integer", default=50, bounds=(1, 200)),
    Param("verify", help="A command that must pass for the run to succeed"),
    *BACKEND_PARAMS,
)


def run_task(box: Toolbox, args: Json, user: User, cancel: Cancel, on_event: Callable[[Json], object]) -> Json:
    options = {key: args[key] for key in ("mode", "backend", "runtime")}
    opening = Cancel()  # Once it is open, a cancel must interrupt the task and leave the session to report.
    with cancel.calling(opening.set):
        session = open_session(box, args["repo_path"], cancel=opening, user=user, **options)
    try:
        limits = {key: args[key] for key in ("verify", "timeout_secs", "max_steps")}
        return session.run(args["instructions"], on_event=on_event, cancel=cancel, **limits)
    finally:
        stop_quietly(session)


def describe_call(item: Json) -> str:
    arguments = field(item, "arguments", dict)
    subject = next((arguments[key] for key in ("cmd", "pattern", "path", "question") if arguments.get(key)), "")
    return shorten(" ".join(f"{item.get('tool')} {subject}".split()), 160)


def run_tool(call: Call) -> Result:
    def report(event: Json) -> None:
        if event["type"] == "step.started" or (event["type"] == "item.started" and "tool" in event["item"]):
            call.progress(describe_call(event["item"]) if "item" in event else "asking the model")

    return json_result(present(**fit_for_a_client(run_task(call.box, call.args, call.user, call.cancel, report))))


def dry_run_tool(call: Call) -> Result:
    box, values, args, problem = call.box, call.box.settings.values, call.args, None
    backend, root = choose_backend(args["backend"], args["runtime"]), call.workspace().root
    try:
        box.policy.narrowed(args["mode"])
        if backend == "http":
            model_endpoint(box.settings)
        elif not find_program(box.part(RuntimePool).prepare(args["runtime"]).program, box.settings.env):
            problem = f"Codex was not found. {CODEX_MISSING}"
    except Error as error:
        problem = error.message
    facts = present(
        backend=backend,
        provider_type=values.get("provider", "openai"),
        base_url=values.get("base_url"),
        model=values.get("model"),
        timeout_secs=args["timeout_secs"],
        mode=args["mode"].replace("_", "-"),
        repo_path=root,
        policy_allowed=not problem,
        requires_admin=True,
        problem=problem,
    )
    return json_result(facts)


def sandbox_status(box: Toolbox) -> Json:
    sandbox, policy = box.processes.sandbox(), box.policy
    writable = {"read_only": (), "workspace_write": (*policy.roots, *policy.writable), "full_access": ("/",)}
    report = sandbox.report(Limits(writable[policy.access], policy.hidden, policy.network))
    report["copy_on_write"] = [layer.folder for layer in box.processes.view().layers]
    launcher = box.processes.commands_launcher()
    report["hosts"] = list(policy.hosts) if launcher and launcher.proxy else []
    failures = launcher.facts["failures"].items() if launcher else ()
    notes = [f"{folder} is not copy-on-write ({why})" for folder, why in failures]
    notes += [NO_HOSTS] if policy.hosts and not (policy.network or report["hosts"]) else []
    return {**report, "landlock_abi": sandbox.abi, **present(reason=sandbox.reason or None, notes=notes or None)}


def status_tool(call: Call) -> Result:
    policy = call.box.policy
    return json_result(
        {
            "module_id": "codex-tools",
            "module_version": __version__,
            "backend_version": __version__,
            "provider_mode": call.box.settings.values.get("provider", "openai"),
            "limits": MASIX_LIMITS,
            "safety": dict.fromkeys(("path_traversal_guard", "symlink_escape_guard", "output_truncation"), True),
            "policy": {"roots": policy.roots, "access": policy.access, "network": policy.network},
            "sandbox": sandbox_status(call.box),
        }
    )


def platform_name() -> str:
    """In Rust's words, as MasiX has it."""
    machine = (os.environ.get("PROCESSOR_ARCHITECTURE", "") if WINDOWS else os.uname().machine).lower()
    aliases = {"amd64": "x86_64", "arm64": "aarch64", "armv7l": "arm", "armv8l": "arm", "i686": "x86"}
    machine = aliases.get(machine, machine)
    system = {"darwin": "macos", "win32": "windows"}.get(sys.platform, sys.platform)
    return f"android-{machine}-termux" if ANDROID else f"{system}-{machine}"


def capabilities_tool(_: Call) -> Result:
    names = [tool.name for tool in MASIX_TOOLS]
    return json_result({"tools": names, "limits": MASIX_LIMITS, "platform": platform_name(), "requires_admin": True})


def exec_tool(call: Call) -> Result:
    args, processes, workspace = call.args, call.box.processes, reviewed_workspace(call)
    command = call.prepare(
        workspace, Order([args["command"], *args["args"]], args["cwd"] or "", args["profile"], masix=True)
    )
    outputs = [Output(args["max_output_bytes"], 0, processes.output_folder) for _ in range(2)]
    running = call.box.commands.start(command, [output.add for output in outputs], call.cancel)
    end = running.finish(args["timeout_secs"], call.cancel, call.progress)
    taken = [output.take() for output in outputs]
    stdout, stderr = (f"{head}\n...[OUTPUT TRUNCATED]" if dropped else head for head, _, dropped in taken)
    fallback = "default_root" if "root" in call.box.settings.values else "runtime_workdir"
    facts = {
        "command": args["command"],
        "args": args["args"],
        "exit_code": None if end.timed_out else end.code,
        "stdout": stdout,
        "stderr": stderr,
        "timed_out": end.timed_out,
        "output_truncated": any(dropped for _, _, dropped in taken),
        "duration_ms": round(end.secs * 1000),
        "workspace_root": workspace.root,
        "workspace_source": "explicit_repo_path" if args["repo_path"] else fallback,
        "profile": args["profile"],
        "sandbox": processes.sandbox().report(command.limits),
    }
    hints = running.hints(processes, f"{stdout[-10_000:]}\n{stderr[-9000:]}").all()
    hints += [f"{name} was cut; {cut.whereabouts()}" for name, cut in zip(("stdout", "stderr"), outputs) if cut.dropped]
    facts.update(present(signal=end.signal, hints=hints or None))
    facts.update(present(changes=end.changed.lines() or None, backup_id=end.changed.backup_id))
    return json_result(facts, is_error=end.status != 0 and not end.timed_out)


def files_by_kind(plan: Plan) -> Json:
    files, kinds = (
        changed_files(plan.changes),
        {"files_modified": "update", "files_created": "add", "files_deleted": "delete"},
    )
    return {key: [file.path for file in files if file.operation == kind] for key, kind in kinds.items()}


def problems_of(error: Error | OSError) -> list[str]:
    return list(error.details.get("problems", [error.message]) if isinstance(error, Error) else [explain(error)])


def preview_tool(call: Call) -> Result:
    workspace, plan, errors = call.workspace(), Plan([], {}, []), []
    try:
        plan = preview(workspace, lambda planner: plan_patch(planner, call.args["diff"]))
    except (Error, OSError) as error:
        errors = problems_of(error)
    added, removed = count_lines(plan_diff(plan))
    warnings = []
    if added + removed > 1000:
        warnings.append("Large patch: more than 1000 lines changed")
    if len(changed_files(plan.changes, plan.moves)) > 50:
        warnings.append("Many files affected: more than 50 files")
    warnings += plan.notes
    counts = {"lines_added": added, "lines_removed": removed}
    return json_result({**files_by_kind(plan), **counts, "warnings": warnings, "valid": not errors, "errors": errors})


def apply_tool(call: Call) -> Result:
    workspace, outcome, errors = reviewed_workspace(call), Outcome(Plan([], {}, []), None), []
    diff, backup = call.args["diff"], call.args["create_backup"]
    try:
        timeline = call.timeline(workspace)
        outcome = timeline.edit(
            workspace, lambda plan: plan_patch(plan, diff), "codex_apply_patch", call.cancel, backup
        )
    except (Error, OSError) as error:
        errors = problems_of(error)
    files = files_by_kind(outcome.plan)
    added = {"files_deleted": files.pop("files_deleted"), "warnings": outcome.plan.notes}
    facts = {"success": not errors, "backup_id": outcome.backup_id, **files, "errors": errors, **added}
    return json_result(facts, is_error=bool(errors))


def rollback_report(undone: Undone) -> Json:
    files = [f"{file.path} (removed)" if file.operation == "delete" else file.path for file in undone.files]
    report = {"backup_id": undone.entry.id, "restored_files": files, "success": True}
    return {**report, "undo_backup_id": undone.backup_id, **present(warnings=undone.warnings or None)}


def rollback_tool(call: Call) -> Result:
    workspace, order = (
        call.workspace(),
        UndoOrder(call.args["backup_id"], force=bool(call.args["force"]), rollback=True),
    )
    return json_result(rollback_report(undo(call.timeline(workspace), workspace, order, call.cancel)))


MASIX_TOOLS = (
    Tool(
        "codex_run",
        "Hand a coding task to an agent and wait for it. Returns its summary, the diff, and one backup id for it all.",
        RUN_PARAMS,
        run_tool,
        "runs",
    ),
    Tool(
        "codex_dry_run",
        "Show how codex_run would be set up, without running it.",
        tuple(param._replace(bounds=None, help="") for param in RUN_PARAMS),
        dry_run_tool,
        "none",
    ),
    Tool("codex_status", "Show versions, limits, the policy, and what the sandbox enforces.", (), status_tool, "none"),
    Tool("codex_capabilities", "List the codex_* tools, limits and the platform.", (), capabilities_tool, "none"),
    Tool(
        "codex_exec_command",
        "Run one allowlisted program in the sandbox, without a shell, and wait for it.",
        (
            Param("command", help="The program alone", required=True),
            Param("args", "array", default=()),
            Param("cwd"),
            Param("timeout_secs", "integer", "Default 60, at most 300", 60, bounds=(1, 300)),
            Param("max_output_bytes", "integer", default=MIB, bounds=(1024, 10 * MIB)),
            Param("profile", default=PROFILES[0], choices=PROFILES),
            REPO_PATH._replace(required=False),
        ),
        exec_tool,
        "runs",
    ),
    Tool(
        "codex_patch_preview",
        "Try a patch in memory and report what it would do.",
        (DIFF, REPO_PATH),
        preview_tool,
        "reads",
    ),
    Tool(
        "codex_apply_patch",
        "Apply a patch, all or nothing, with a backup.",
        (DIFF, REPO_PATH, Param("create_backup", "boolean", default=True)),
        apply_tool,
        "writes",
    ),
    Tool(
        "codex_rollback_patch",
        "Undo the change behind a backup id from any tool.",
        (Param("backup_id", required=True), REPO_PATH, Param("force", "boolean", "Even if the files changed since")),
        rollback_tool,
        "writes",
    ),
)


# === Tool sets ===

TOOLS = {tool.name: tool for tool in (*MASIX_TOOLS, *WORKSPACE_TOOLS, BASH_TOOL, *SESSION_TOOLS)}
REVIEW_TOOLS = ("show_changes", "history", "undo")
TOOL_SETS = {
    "masix": [tool.name for tool in MASIX_TOOLS],
    "workspace": [tool.name for tool in WORKSPACE_TOOLS],
    "sessions": [tool.name for tool in SESSION_TOOLS],
    "minimal": ["open_workspace", "read", "write", "edit", "bash", *REVIEW_TOOLS],
    "full": ["open_workspace", "read", "write", "edit", "bash", "grep", "glob", "ls", *REVIEW_TOOLS],
    "codex": ["open_workspace", "read", "apply_patch", "exec_command", "write_stdin", *REVIEW_TOOLS],
    "all": list(TOOLS),
}


def make_toolbox(settings: Settings, default: Sequence[str] = ("masix", "workspace")) -> Toolbox:
    names: set[str] = set()
    for word in settings.values.get("tools") or default:
        if word not in TOOL_SETS and word not in TOOLS:
            raise Error("config", f"--tools: '{word}' is no tool, and none of the sets {', '.join(TOOL_SETS)}.")
        names.update(TOOL_SETS.get(word, [word]))
    return Toolbox(settings, (tool for tool in TOOLS.values() if tool.name in names))


def open_toolbox(*, env: Mapping[str, str] | None = None, **settings: Any) -> Toolbox:
    """The library's way in. Keywords are the settings, and beat both `env` (default: the real one) and the file.

    `ask` may be a function, which is given a question for the user and returns "once", "session" or "no".
    """
    ask = settings["ask"] if callable(settings.get("ask")) else None
    box = make_toolbox(
        load_settings({**settings, "ask": True} if ask else settings, os.environ if env is None else env)
    )
    if ask:
        box.user = new_user(lambda question, _: ask(question))
    return box


# === Elicitation ===
# A permission question in MCP's terms. The stateless revision has no requests from the server: there a call stops at
# its question, and goes on when the client repeats it with the answer.

MAX_PAUSED_CALLS = 64
ANSWER_FIELD = {
    "type": "string",
    "title": "Allow",
    "description": "once: this command. session: until the server ends. no: refuse it.",
    "enum": list(ANSWERS),
}


def can_elicit(capabilities: Json) -> bool:
    """An empty declaration means forms. One that names only the URL mode does not."""
    declared = capabilities.get("elicitation")
    return isinstance(declared, dict) and ("form" in declared or "url" not in declared)


def elicitation(question: str) -> Json:
    schema = {"type": "object", "properties": {"allow": ANSWER_FIELD}, "required": ["allow"]}
    return {"method": "elicitation/create", "params": {"message": question, "requestedSchema": schema}}


def elicited_answer(reply: Any) -> str:
    return field(field(reply, "content", dict), "allow", str) if field(reply, "action", str) == "accept" else "no"


def ask_by_request(peer: Peer) -> Ask:
    def ask(question: str, cancel: Cancel) -> str:
        request = elicitation(question)
        try:
            return elicited_answer(peer.request(request["method"], request["params"], ASK_SECS, cancel))
        except Error:
            return "no"

    return ask


class PausedCall:
    """A call on a thread of its own, so that it can outlast the request that began it."""

    def __init__(self, subject: object, work: Callable[[PausedCall], Json]) -> None:
        self.subject = subject  # The client and its arguments. Only the same again can answer.
        self.work = work
        self.cancel = Cancel()
        self.progress: Callable[[str], object] = lambda _: None
        self.changed = threading.Condition()
        self.one_at_a_time = threading.Lock()
        self.question: tuple[str, str] | None = None  # Its unguessable state, and its text.
        self.answers: dict[str, str] = {}
        self.outcome: Json | Exception | None = None
        self.unattended = False  # Whether the client let a question lapse.

    def run(self) -> None:
        outcome: Json | Exception
        try:
            outcome = self.work(self)
        except Exception as error:
            outcome = error
        with self.changed:
            self.outcome = outcome
            self.changed.notify_all()

    def report(self, message: str) -> None:
        self.progress(message)

    def ask(self, question: str, cancel: Cancel) -> str:
        with self.one_at_a_time:
            state = new_id("question")
            with self.changed:
                self.question = None if self.unattended else (state, question)
                self.changed.notify_all()
            try:
                cancel.wait(self.changed, lambda: state in self.answers or self.unattended, ASK_SECS)
            finally:
                with self.changed:
                    self.question = None
                    self.unattended = state not in self.answers
            return self.answers.pop(state, "no")

    def answer(self, state: str, answer: str) -> None:
        with self.changed:
            self.unattended = False
            if self.question and self.question[0] == state:
                self.answers[state], self.question = answer, None
                self.changed.notify_all()

    def attend(self, cancel: Cancel, progress: Callable[[str], object]) -> tuple[str, str] | None:
        """Stay until the call ends, or until it has a question, which is given."""
        self.progress = progress
        try:
            with cancel.calling(self.cancel.set), self.changed:
                self.changed.wait_for(lambda: self.question or self.outcome is not None)
                return self.question
        finally:
            self.progress = lambda _: None


class PausedCalls:
    """The calls that wait for an answer. A state is good once, and is worth nothing outside this table."""

    def __init__(self) -> None:
        self.table: dict[str, PausedCall] = {}
        self.lock = threading.Lock()

    def resume(self, subject: object, params: Json) -> PausedCall:
        state = field(params, "requestState", str)
        with self.lock:
            if state not in self.table or self.table[state].subject != subject:
                advice = "Nothing was granted. Call the tool again without it."
                raise rpc_error(-32602, f"Invalid params: requestState is spent, or is not of this call. {advice}")
            call = self.table.pop(state)
        call.answer(state, elicited_answer(field(params, "inputResponses", dict).get("allow")))
        return call

    def serve(
        self, request: Request, client: str, progress: Callable[[str], object], work: Callable[[PausedCall], Json]
    ) -> Json:
        subject = client, request.params.get("name"), request.params.get("arguments")
        if request.params.get("requestState") is None:
            background((call := PausedCall(subject, work)).run)
        else:
            call = self.resume(subject, request.params)
        if question := call.attend(request.cancel, progress):
            state, text = question
            self.keep(state, call)
            return {
                "resultType": "input_required",
                "inputRequests": {"allow": elicitation(text)},
                "requestState": state,
            }
        if isinstance(call.outcome, Exception):
            raise call.outcome
        return call.outcome or {}

    def keep(self, state: str, call: PausedCall) -> None:
        with self.lock:
            self.table[state] = call
            oldest = self.table.pop(next(iter(self.table))) if len(self.table) > MAX_PAUSED_CALLS else None
        if oldest:
            oldest.cancel.set()

    def close(self) -> None:
        for call in list(self.table.values()):
            call.cancel.set()


# === MCP ===
# One dispatcher for all five revisions. Each request shows its own era, so none needs a handshake before it.

LEGACY_REVISIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
MODERN_REVISION = "2026-07-28"
REVISIONS = (MODERN_REVISION, *reversed(LEGACY_REVISIONS))
META = "io.modelcontextprotocol/"
MAX_CLIENTS_WITH_GRANTS = 1000
SERVER_INFO = {"name": "codex.py", "version": __version__}
CARD_URI = "ui://codex-py/review.html"
CARD_TYPE = "text/html;profile=mcp-app"
CARD_TOOLS = ("show_changes", "edit", "write", "apply_patch")
CARD = """<!doctype html><html lang="en"><meta charset="utf-8"><title>Changes</title>
<meta name="viewport" content="width=device-width,initial-scale=1">
<style>
:root{color-scheme:light dark}
body{margin:0;font:14px system-ui,sans-serif;background:Canvas;color:CanvasText}
p{margin:10px 12px;white-space:pre-wrap;overflow-wrap:anywhere}
summary{padding:6px 12px;background:#8882;cursor:pointer;overflow-wrap:anywhere;border-top:1px solid #8884}
pre{margin:0;font:12px/1.5 ui-monospace,monospace;max-height:420px;overflow:auto}
pre div{padding:0 12px 0 calc(12px + 2ch);text-indent:-2ch;white-space:pre-wrap;overflow-wrap:anywhere}
.add{background:#2ea04338}.cut{background:#f8514938}.at{background:#388bfd22}
</style><p id="title">Waiting for the result...</p><main id="files"></main>
<script>
const send = (message) => parent.postMessage({jsonrpc: "2.0", ...message}, "*");
const add = (to, tag, textContent = "", className = "") =>
  to.appendChild(Object.assign(document.createElement(tag), {textContent, className}));
const visible = (line) => line.replace(/\\r$/, "").replace(/[\\r\\x1b\\u202a-\\u202e\\u2066-\\u2069]/g, "\\ufffd");
const theme = (context) => { if (context?.theme) document.documentElement.style.colorScheme = context.theme; };
function show(result) {
  const card = result._meta?.card, files = document.getElementById("files");
  document.getElementById("title").textContent = card?.title ?? result.content?.[0]?.text ?? "";
  files.replaceChildren();
  for (const section of (card?.payload.patch ?? "").split(/(?:^|\\n)diff --git /).slice(1)) {
    const [head, ...lines] = section.replace(/\\n$/, "").split("\\n"), box = add(files, "details");
    const hunks = lines.findIndex((line) => line.startsWith("@@"));
    box.open = true;
    add(box, "summary", head.replace(/^a\\/(.*) b\\/(.*)$/, (_, a, b) => a === b ? a : `${a} \\u2192 ${b}`));
    const pre = add(box, "pre"), kinds = {"+": "add", "-": "cut", "@": "at"};
    for (const [at, line] of lines.entries())
      if (at >= hunks || !/^(---|[+]{3}) /.test(line)) add(pre, "div", visible(line), kinds[line[0]]);
  }
}
addEventListener("message", ({source, data}) => {
  if (source !== parent) return;
  if (data.id === 1 && data.result) { theme(data.result.hostContext); send({method: "ui/notifications/initialized"}); }
  else if (data.method === "ui/notifications/tool-result") show(data.params);
  else if (data.method === "ui/notifications/host-context-changed") theme(data.params);
  else if (data.method && "id" in data) send({id: data.id, result: {}});
});
new ResizeObserver(() => send({method: "ui/notifications/size-changed",
  params: {height: Math.ceil(document.documentElement.getBoundingClientRect().height)}})).observe(document.body);
send({id: 1, method: "ui/initialize",
  params: {appInfo: {name: "codex.py", version: "1"}, appCapabilities: {}, protocolVersion: "2026-01-26"}});
</script></html>
"""


def is_modern(method: str, params: Json) -> bool:
    return method == "server/discover" or META + "protocolVersion" in field(params, "_meta", dict)


def modern_version(params: Json) -> str:
    meta = field(params, "_meta", dict)
    if not field(meta, META + "protocolVersion", str) or not isinstance(meta.get(META + "clientCapabilities"), dict):
        raise rpc_error(-32602, f"Invalid params: _meta needs {META}protocolVersion and {META}clientCapabilities.")
    return str(meta[META + "protocolVersion"])


def check_version(version: str) -> None:
    if version not in REVISIONS:
        data = {"supported": list(REVISIONS), "requested": shorten(version)}
        raise rpc_error(-32022, "Unsupported protocol version", data)


class Client(NamedTuple):
    """Who sent a request, as far as the transport can tell."""

    name: str = ""  # What is granted under one name holds for no other.
    elicits: bool = False  # Whether it said at `initialize` that it can put a question to its user.


class McpServer:
    def __init__(self, box: Toolbox, remembers: bool = True) -> None:
        self.box = box
        self.remembers = remembers  # On stdio there is one client, so what it negotiated can be kept.
        self.revision = ""
        self.widgets = box.settings.values.get("widgets", False)
        self.workers = Workers()
        self.client = Client()  # The one on stdio.
        self.grants: dict[str, Grants] = {}  # By client, with the one that called last at the end.
        self.lock = threading.Lock()
        self.paused = PausedCalls()

    def peer(self, write: Callable[[Any], object], scope: str = "", client: Client | None = None) -> Peer:
        def serve(request: Request) -> Json:
            return self.serve(request, client or self.client)

        return Peer(write, serve, lambda *_: None, is_slow="tools/call".__eq__, workers=self.workers, scope=scope)

    def user(self, client: Client, ask: Ask) -> User:
        with self.lock:
            grants = self.grants[client.name] = self.grants.pop(client.name, new_user().grants)
            if len(self.grants) > MAX_CLIENTS_WITH_GRANTS:
                del self.grants[next(iter(self.grants))]
        return User(ask, grants)

    def serve(self, request: Request, client: Client) -> Json:
        if modern := is_modern(request.method, request.params):
            check_version(modern_version(request.params))
        result = self.call(request, client, modern) if request.method == "tools/call" else self.answer(request, modern)
        if not modern:
            return result
        cache = {} if request.method == "tools/call" else {"ttlMs": 60_000, "cacheScope": "private"}
        meta = {**result.get("_meta", {}), META + "serverInfo": SERVER_INFO}
        return {"resultType": "complete", **result, **cache, "_meta": meta}

    def answer(self, request: Request, modern: bool) -> Json:
        method, params = request.method, request.params
        if method == "tools/list":
            if params.get("cursor"):
                raise rpc_error(-32602, "Invalid params: the tool list has one page, so there is no cursor.")
            for_masix = not modern and self.revision == "2024-11-05"
            return {"tools": [self.listing(tool, for_masix) for tool in self.box.tools]}
        if method == "server/discover":
            return {"supportedVersions": list(REVISIONS), **self.introduction()}
        if method == "initialize" and not modern:
            asked = params.get("protocolVersion")
            revision = str(asked) if asked in LEGACY_REVISIONS else LEGACY_REVISIONS[-1]
            if self.remembers:
                self.revision = revision
                self.client = Client(elicits=can_elicit(field(params, "capabilities", dict)))
            return {"protocolVersion": revision, "serverInfo": SERVER_INFO, **self.introduction()}
        if method == "ping" and not modern:
            return {}
        if self.widgets and method in ("resources/list", "resources/templates/list", "resources/read"):
            return self.resources(method, params)
        raise rpc_error(-32601, f"Method not found: {shorten(method, 80)}")

    def introduction(self) -> Json:
        policy = self.box.policy
        instructions = (
            f"Coding tools for: {', '.join(policy.roots) or 'no folder yet (start the server with --root)'}. Access is "
            f"{policy.access}, and commands have {'the' if policy.network else 'no'} network. Open a project once with "
            "open_workspace, if it is listed, to get its instructions. The edit and patch tools never half apply. "
            "Whatever changes files, a command too, returns a backup id that undoes the change."
        )
        return {"capabilities": present(tools={}, resources={} if self.widgets else None), "instructions": instructions}

    def listing(self, tool: Tool, for_masix: bool) -> Json:
        harmless = tool.effect in ("none", "reads")
        hints = {"readOnlyHint": harmless, "destructiveHint": tool.effect in ("writes", "runs")}
        entry = {"name": tool.name, "description": tool.description, "inputSchema": tool.schema()}
        entry["annotations"] = {**hints, "openWorldHint": tool.effect == "runs"}
        if for_masix:  # The MasiX host reads this spelling only.
            entry["input_schema"] = entry["inputSchema"]
        if self.widgets and tool.name in CARD_TOOLS:
            entry["_meta"] = {"ui": {"resourceUri": CARD_URI, "visibility": ["model"]}, "ui/resourceUri": CARD_URI}
        return entry

    @staticmethod
    def resources(method: str, params: Json) -> Json:
        card = {"uri": CARD_URI, "mimeType": CARD_TYPE}
        if method == "resources/list":
            return {"resources": [{**card, "name": "Review card"}]}
        if method == "resources/templates/list":
            return {"resourceTemplates": []}
        if params.get("uri") != CARD_URI:
            raise rpc_error(-32602, "Resource not found", {"uri": shorten(field(params, "uri", str))})
        meta: Json = {"ui": {"csp": {"connectDomains": [], "resourceDomains": []}}}
        return {"contents": [{**card, "text": CARD, "_meta": meta}]}

    def call(self, request: Request, client: Client, modern: bool) -> Json:
        meta, ticks = field(request.params, "_meta", dict), count(1)
        token = meta.get("progressToken")

        def progress(message: str) -> None:
            if type(token) in (str, int) and not request.cancel.cancelled:
                params = {"progressToken": token, "progress": next(ticks), "message": message}
                request.peer.notify("notifications/progress", params)

        def pausing(call: PausedCall) -> Json:
            return self.run_tool(request.params, self.user(client, call.ask), call.cancel, call.report)

        elicits = can_elicit(field(meta, META + "clientCapabilities", dict)) if modern else client.elicits
        if not (elicits and self.box.policy.ask):
            return self.run_tool(request.params, new_user(), request.cancel, progress)
        if modern:
            return self.paused.serve(request, client.name, progress, pausing)
        return self.run_tool(request.params, self.user(client, ask_by_request(request.peer)), request.cancel, progress)

    def run_tool(self, params: Json, user: User, cancel: Cancel, progress: Callable[[str], object]) -> Json:
        name, arguments = field(params, "name", str), params.get("arguments")
        if isinstance(arguments, str):
            with suppress(Error):
                arguments = loads(arguments)
        if not isinstance(arguments, (dict, type(None))):
            raise rpc_error(-32602, "Invalid params: arguments must be an object.")
        try:
            result = self.box.call(name, arguments, cancel=cancel, progress=progress, user=user)
        except Error as error:
            raise rpc_error(-32602, error.message) from None
        return self.wire_result(name, result)

    def wire_result(self, name: str, result: Result) -> Json:
        content: list[Json] = [{"type": "text", "text": result.text}]
        if result.image:
            import base64

            kind, data = result.image[0], base64.b64encode(result.image[1]).decode()
            masix = {"mime_type": kind} if self.revision == "2024-11-05" else {}
            content.append({"type": "image", "data": data, "mimeType": kind, **masix})
        reply = present(content=content, isError=result.is_error, structuredContent=result.structured)
        if self.widgets and result.diff is not None:
            summary = dict(zip(("additions", "removals"), count_lines(result.diff)))
            card = {"title": result.text.partition("\n")[0], "payload": {"patch": clip(result.diff, MIB // 2)}}
            reply["_meta"] = {"tool": name, "card": {**card, "summary": summary}}
        return reply

    def close(self) -> None:
        """Children first; then give a commit that is under way the moment it needs."""
        self.workers.cancel()
        self.paused.close()
        for process in list(self.box.processes.running):
            process.end()
        self.workers.wait(1)


def is_abandoned(source: int, writing: threading.Lock) -> bool:
    """Whether the client has closed our input and reads no more. Stuck in a reply, our reader never sees the end."""
    import select

    if not hasattr(select, "poll"):
        return False
    watch = select.poll()
    watch.register(source, getattr(select, "POLLRDHUP", 0))  # For a socket. A pipe's end is reported unasked.
    if not any(events != select.POLLNVAL for _, events in watch.poll(0)):
        return False
    if not writing.acquire(timeout=1):
        return True
    writing.release()
    return False


def serve_stdio(box: Toolbox) -> None:
    # Keep the protocol's descriptors to ourselves, so that no child and no stray print can touch them.
    source, wire, lock, server = os.dup(0), os.dup(1), threading.Lock(), McpServer(box)
    with open(os.devnull, "rb") as null:
        os.dup2(null.fileno(), 0)
    with suppress(OSError):
        os.dup2(2, 1)
    if sys.platform == "win32":
        import msvcrt

        for descriptor in source, wire:
            msvcrt.setmode(descriptor, O_BINARY)
    over = threading.Event()

    def write(message: Any) -> None:
        data = dumps(message).encode() + b"\n"
        try:
            with lock:
                write_all(wire, data)
        except OSError:
            over.set()

    def read() -> None:
        peer, lines = server.peer(write), Lines()
        try:
            with suppress(OSError):
                for chunk in chain(iter(lambda: os.read(source, 65536), b""), [b"\n"]):
                    for line in lines.feed(chunk):
                        peer.receive(line)
            server.workers.wait(0.5)  # So that `echo REQUEST | codex.py serve-mcp` gets its answer.
        finally:
            over.set()

    try:
        background(read)
        while not (over.wait(SIGNAL_POLL_SECS) or is_abandoned(source, lock)):
            pass
    finally:
        server.close()


# === HTTP server ===
# Just enough HTTP/1.1 for MCP and OAuth. `http.server` times each read and not the request, so a client that drips
# could hold it for ever; here every request has a deadline, and a full house gives up its idlest connection.

MAX_CONNECTIONS = 128
MAX_HEADER_BYTES = 32 * 1024
MAX_FORM_BYTES = 16 * 1024
HEADER_SECS = 30
BODY_SECS = 120


def http_error(status: int, message: str) -> Error:
    return Error("http", message, status=status)


class Response(NamedTuple):
    status: int
    body: Json | list[Json] | str | None = None  # A string is a page.
    headers: Mapping[str, str] = {}
    note: str = ""  # For the log. Never a token.


class Connection:
    """One client's socket, and the request that is being read from it."""

    def __init__(self, client: socket.socket) -> None:
        self.socket = client
        self.buffer = bytearray()
        self.deadline = 0.0
        self.method = self.path = self.query = ""
        self.headers: dict[str, str] = {}
        self.unread = False  # Whether a body is still on the wire, so that the connection cannot be used again.
        self.idle_since: float | None = time.monotonic()  # None while it serves the owner.

    def fill(self) -> None:
        self.socket.settimeout(max(self.deadline - time.monotonic(), 0.001))
        if time.monotonic() > self.deadline or not (chunk := self.socket.recv(65536)):
            raise ConnectionError
        self.buffer += chunk

    def take(self, size: int) -> bytes:
        while len(self.buffer) < size:
            self.fill()
        data = bytes(self.buffer[:size])
        del self.buffer[:size]
        return data

    def take_until(self, end: bytes) -> str:
        while (at := self.buffer.find(end, 0, MAX_HEADER_BYTES)) < 0:
            if len(self.buffer) >= MAX_HEADER_BYTES:
                raise http_error(431, f"The headers are over {MAX_HEADER_BYTES // 1024} KiB.")
            self.fill()
        return self.take(at + len(end))[:at].decode("latin-1")

    def read_head(self) -> None:
        self.deadline = time.monotonic() + HEADER_SECS
        self.unread, self.method, self.path = True, "-", "-"
        first, *lines = self.take_until(b"\r\n\r\n").lstrip("\r\n").split("\r\n")
        start = re.fullmatch(r"([A-Z]{1,10}) (/[!->@-~]*)(?:\?([!-~]*))? HTTP/1\.([01])", first)
        pairs = [re.fullmatch(r"([!-9;-~]+):([^\0\r\n]*)", line) for line in lines]
        if not start or not all(pairs):
            raise http_error(400, "That is not an HTTP/1.1 request.")
        self.method, self.path, self.query, self.headers = start[1], start[2], start[3] or "", {}
        for pair in filter(None, pairs):
            name, value = pair[1].lower(), pair[2].strip()
            self.headers[name] = f"{self.headers[name]}, {value}" if name in self.headers else value
        if start[4] == "0":
            self.headers["connection"] = "close"
        self.unread = "transfer-encoding" in self.headers or self.headers.get("content-length", "0") != "0"

    def read_body(self, limit: int) -> bytes:
        self.deadline = time.monotonic() + (BODY_SECS if self.idle_since is None else HEADER_SECS)
        body = bytearray()
        length, coding = self.headers.get("content-length", "0"), self.headers.get("transfer-encoding", "").lower()
        chunked = coding == "chunked" and length == "0"
        if not re.fullmatch("[0-9]{1,18}", length) or (coding and not chunked):
            raise http_error(400, "The length of the body is unclear.")

        def add(size: int) -> None:
            if len(body) + size > limit:
                raise http_error(413, f"The body is over the limit of {limit} bytes.")
            if self.headers.pop("expect", "").lower() == "100-continue":
                self.send(b"HTTP/1.1 100 Continue\r\n\r\n")
            body.extend(self.take(size))

        add(int(length))
        while chunked:
            if not (size := re.fullmatch(r"([0-9a-fA-F]{1,12})(?:;.*)?", self.take_until(b"\r\n"))):
                raise http_error(400, "A chunk of the body has no size.")
            add(int(size[1], 16))
            while self.take_until(b"\r\n"):  # Only the last chunk, which is empty, may have trailers.
                if int(size[1], 16):
                    raise http_error(400, "A chunk of the body is longer than its size.")
            chunked = int(size[1], 16) > 0
        self.unread = False
        return bytes(body)

    def send(self, data: bytes) -> None:
        self.socket.settimeout(BODY_SECS)
        self.socket.sendall(data)

    def send_head(self, status: int, headers: Mapping[str, object], body: bytes = b"") -> None:
        from http import HTTPStatus

        usual = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
        fields = "".join(f"{name}: {value}\r\n" for name, value in {**usual, **headers}.items())
        head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n{fields}\r\n"
        self.send(head.encode("latin-1") + (b"" if self.method == "HEAD" else body))

    def respond(self, response: Response) -> bool:
        """Whether the connection can take another request."""
        status, content, extra, _ = response
        body = b"" if content is None else (content if isinstance(content, str) else dumps(content)).encode()
        kind = "text/html; charset=utf-8" if isinstance(content, str) else "application/json"
        again = not self.unread and "close" not in self.headers.get("connection", "").lower()
        headers = {"Content-Type": kind if body else None, "Connection": None if again else "close", **extra}
        self.send_head(status, {**present(**headers), "Content-Length": len(body)}, body)
        return again

    def has_gone(self) -> bool:
        import socket

        self.socket.setblocking(False)
        try:
            return not self.socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return not isinstance(error, BlockingIOError)

    def close(self) -> None:
        """Closing with a body unread resets the connection, which can destroy our reply. So listen a moment more."""
        with suppress(OSError):
            self.socket.shutdown(1)
            self.deadline = time.monotonic() + 1
            while self.unread:
                self.buffer.clear()
                self.fill()
        self.socket.close()


class HttpServer:
    def __init__(self, host: str, port: int) -> None:
        import socket

        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self.listener = socket.create_server((host, port), family=family, backlog=MAX_CONNECTIONS)
        except (OSError, OverflowError) as error:
            raise Error("config", f"Cannot listen on {host}:{port}: {explain(error)}. Change --http.") from None
        self.listener.settimeout(SIGNAL_POLL_SECS)
        self.port: int = self.listener.getsockname()[1]
        self.connections: set[Connection] = set()

    def serve_forever(self, handle: Callable[[Connection], Response]) -> NoReturn:
        import socket

        while True:
            try:
                client = self.listener.accept()[0]
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            except OSError as error:  # Nobody came, the client left already, or we are out of descriptors.
                time.sleep(0 if isinstance(error, socket.timeout) else 0.05)
                continue
            if len(self.connections) < MAX_CONNECTIONS or self.evict():
                self.connections.add(connection := Connection(client))
                background(self.converse, connection, handle)
            else:
                with client, suppress(OSError):
                    Connection(client).respond(Response(503, {"error": "Too many connections."}, {"Retry-After": "1"}))

    def evict(self) -> bool:
        idle = [(since, id(c), c) for c in list(self.connections) if (since := c.idle_since) is not None]
        if idle:
            self.connections.discard(idlest := min(idle)[2])
            with suppress(OSError):
                idlest.socket.shutdown(2)
        return bool(idle)

    def converse(self, connection: Connection, handle: Callable[[Connection], Response]) -> None:
        try:
            with suppress(OSError):
                while self.exchange(connection, handle):
                    connection.idle_since = time.monotonic()
        finally:
            connection.close()
            self.connections.discard(connection)

    @staticmethod
    def exchange(connection: Connection, handle: Callable[[Connection], Response]) -> bool:
        import socket

        try:
            connection.read_head()
            response = handle(connection)
        except (ConnectionError, socket.timeout):
            return False
        except Exception as error:
            status = error.details.get("status", 500) if isinstance(error, Error) else 500
            message = str(error) if status != 500 else "The server failed. Its log says why."
            body = {"jsonrpc": "2.0", "error": {"code": -32600 if status != 500 else -32603, "message": message}}
            response = Response(status, body, note=explain(error))
        # The query is left out, since codes and tokens may be in it. Status 0 means that the reply was streamed.
        note = " ".join(shorten(response.note, 300).split())
        log(f"{connection.method} {shorten(connection.path, 80)} {response.status or 'streamed'} {note}".rstrip())
        return bool(response.status) and connection.respond(response)


# === OAuth ===
# One owner, who proves it with the owner token: as a bearer token, or as the password on the consent page. Only hashes
# of issued tokens are stored. A grant is one consent; using a code or a refresh token twice revokes all of its grant.

OAUTH_FORMAT = 1
ACCESS_TOKEN_SECS = 3600
REFRESH_TOKEN_SECS = 30 * 24 * 3600
CODE_SECS = 300
MAX_CLIENTS = 100
MAX_TOKENS = 2000
GUESSES_A_MINUTE = 10
REGISTRATIONS_A_MINUTE = 30
REDIRECT_HOSTS = ("chatgpt.com", "chat.openai.com", "claude.ai", "claude.com")
PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'; base-uri 'none'",
    "X-Frame-Options": "DENY",
    "Referrer-Policy": "same-origin",  # With no-referrer, a browser would post the form with the Origin "null".
}
PAGE = """<!doctype html><html lang="en"><meta charset="utf-8"><title>codex.py</title>
<meta name="viewport" content="width=device-width,initial-scale=1">
<style>
:root{color-scheme:light dark}
body{font:17px/1.5 system-ui,sans-serif;max-width:30em;margin:2em auto;padding:0 1em;overflow-wrap:anywhere}
h1{font-size:1.4em}.problem{border-left:4px solid #d33;padding-left:.7em}
input,button{font:inherit;box-sizing:border-box;width:100%%;padding:.6em;margin:.3em 0}
button:not([name]){background:#1f6feb;color:#fff;border:0;border-radius:4px}
</style>%s</html>"""
CONSENT = """<h1>Let <bdi>{name}</bdi> use this machine?</h1>
<p>The client chose that name itself. If you allow it, you are sent on to <b>{host}</b>.</p>
<p>It will be able to {powers} in:</p><ul>{folders}</ul>
<p>Commands can also read other files of this account and, where there is no sandbox, change them.</p>{problem}
<form method="post" action="/authorize">{fields}<label>Owner token (the server's start-up message says how to see it)
<input type="password" name="owner_token" autocomplete="current-password" required autofocus></label>
<button>Allow</button><button name="deny" value="1" formnovalidate>Deny</button></form>"""


def new_token() -> str:
    import secrets

    return secrets.token_urlsafe(32)


def same_secret(one: str, other: str) -> bool:
    import hmac

    return hmac.compare_digest(sha256(well_formed(one).encode()), sha256(well_formed(other).encode()))


def owner_token(settings: Settings) -> tuple[str, str]:
    """The token, and how its owner can see it."""
    token, origin = settings.env.get("CODEX_PY_TOKEN", "").strip(), "It is the value of CODEX_PY_TOKEN."
    if not token:
        path = os.path.join(settings.policy.state_dir, "owner-token")
        with named_lock(settings.policy.state_dir, "oauth"):
            if not os.path.exists(path):
                write_private(path, [new_token().encode() + b"\n"])
        token, origin = decode_saved(read_small(real_path(path))).strip(), f"To see it: cat {shell_quote(path)}"
    if not re.fullmatch("[!-~]{16,}", token):
        raise Error("config", f"The owner token needs 16 or more ASCII characters, and no spaces. {origin}")
    return token, origin


class RateLimit:
    """Counts for everybody together: behind a tunnel, all clients have one address."""

    def __init__(self, per_minute: int) -> None:
        self.times: deque[float] = deque(maxlen=per_minute)
        self.lock = threading.Lock()

    def admits(self, is_free: Callable[[], bool]) -> bool | None:
        """None past the limit. Otherwise the result of an attempt, which counts unless it is true."""
        with self.lock:
            if len(self.times) == self.times.maxlen and self.times[0] > time.monotonic() - 60:
                return None
            if not (free := is_free()):
                self.times.append(time.monotonic())
            return free


def oauth_error(code: str, description: str, status: int = 400) -> Response:
    headers = {"Retry-After": "60"} if status == 429 else {}
    return Response(status, {"error": code, "error_description": description}, headers, f"{code}: {description}")


def read_form(text: str) -> dict[str, str]:
    from urllib.parse import parse_qsl

    pairs = parse_qsl(text)
    if len(dict(pairs)) < len(pairs):
        raise http_error(400, "A parameter is given twice.")
    return dict(pairs)


def redirect_host(uri: object) -> str:
    """The host of a callback that is HTTPS or loopback, and spelled so that every parser sees that same host."""
    pattern = r"(https?)://([A-Za-z0-9.-]+|\[::1\])(?::[0-9]{1,5})?(?:[/?][!\"$-\[\]-~]*)?"
    match = re.fullmatch(pattern, uri) if isinstance(uri, str) and len(uri) <= 2000 else None
    return match[2].lower() if match and (match[1] == "https" or is_loopback(match[2])) else ""


def names_resource(form: dict[str, str], base: str) -> bool:
    """Whether a request is for us. Clients name the endpoint, the origin, or nothing."""
    return form.get("resource", base).rstrip("/") in (base, base + "/mcp")


class OAuth:
    def __init__(self, settings: Settings) -> None:
        self.policy = settings.policy
        self.owner, self.owner_hint = owner_token(settings)
        self.hosts = (*REDIRECT_HOSTS, *(host.lower() for host in settings.values.get("redirect_host", ())))
        self.path = os.path.join(self.policy.state_dir, "oauth")
        self.codes: dict[str, Json] = {}
        self.guesses, self.bearer_guesses = RateLimit(GUESSES_A_MINUTE), RateLimit(GUESSES_A_MINUTE)
        self.registrations = RateLimit(REGISTRATIONS_A_MINUTE)
        self.cache: tuple[object, Json] = None, {}
        self.stored()

    def stored(self) -> Json:
        """Clients and tokens, read again whenever the file changed: another server may share it."""
        stamp = None
        with suppress(FileNotFoundError):
            info = os.stat(self.path)
            stamp = info.st_ino, info.st_mtime_ns, info.st_size
        if not stamp or stamp != self.cache[0]:
            record = read_record(self.path, OAUTH_FORMAT)
            self.cache = stamp, {key: field(record, key, dict) for key in ("clients", "tokens")}
        return self.cache[1]

    @contextmanager
    def changing(self) -> Iterator[Json]:
        with named_lock(self.policy.state_dir, "oauth"):
            record = {key: dict(table) for key, table in self.stored().items()}
            yield record
            live = [pair for pair in record["tokens"].items() if pair[1]["expires"] > time.time()]
            live.sort(key=lambda pair: pair[1]["kind"] != "spent")  # The spent ones go first when room runs out.
            write_record(self.path, {**record, "tokens": dict(live[-MAX_TOKENS:])}, version=OAUTH_FORMAT)

    def seal(self, token: str) -> str:
        """The owner token goes into the hash, so changing it signs every client out."""
        return sha256(well_formed(f"{self.owner} {token}").encode())

    def bearer_name(self, header: str) -> str:
        """Whose token passed `check_bearer`. The name outlasts a refresh, and is another for each sign-in."""
        known = self.stored()["tokens"].get(self.seal(header.partition(" ")[2].strip()))
        return str(known["grant"]) if known else "owner"

    def check_bearer(self, header: str, base: str) -> Response | None:
        """A refusal, or None for the owner."""
        scheme, _, token = header.partition(" ")
        token = token.strip() if scheme.lower() == "bearer" else ""
        cause = "no token"
        if known := self.stored()["tokens"].get(self.seal(token)):
            live = known["kind"] == "access" and known["expires"] > time.time()
            if live and known["resource"] == base + "/mcp":
                return None
            cause = "the token is for another address" if live else "the token has expired"
        elif token:
            # A long token cannot be guessed, so strangers' guesses must not lock its owner out.
            right = same_secret(token, self.owner)
            verdict = right if len(self.owner) >= 32 else self.bearer_guesses.admits(lambda: right)
            if verdict:
                return None
            if verdict is None:
                return oauth_error("slow_down", "Too many wrong tokens. Wait a minute.", 429)
            cause = "the token is wrong or revoked"
        fault = 'error="invalid_token", ' if token else ""
        challenge = f'Bearer {fault}resource_metadata="{base}/.well-known/oauth-protected-resource/mcp", scope="mcp"'
        return oauth_error("invalid_token", cause, 401)._replace(headers={"WWW-Authenticate": challenge})

    @staticmethod
    def metadata(path: str, base: str) -> Response | None:
        if path.removesuffix("/mcp") == "/.well-known/oauth-protected-resource":
            resource = {"resource": base + "/mcp", "authorization_servers": [base], "scopes_supported": ["mcp"]}
            return Response(200, resource)
        if path != "/.well-known/oauth-authorization-server":
            return None
        paths = {"authorization": "authorize", "token": "token", "registration": "register", "revocation": "revoke"}
        server = {
            "issuer": base,
            **{f"{name}_endpoint": f"{base}/{path}" for name, path in paths.items()},
            "scopes_supported": ["mcp"],
            "response_types_supported": ["code"],
            "grant_types_supported": ["authorization_code", "refresh_token"],
            "code_challenge_methods_supported": ["S256"],
            "token_endpoint_auth_methods_supported": ["none"],
            "revocation_endpoint_auth_methods_supported": ["none"],
            "authorization_response_iss_parameter_supported": True,
        }
        return Response(200, server)

    def register(self, body: bytes) -> Response:
        try:
            asked = loads(body)
        except Error as error:
            return oauth_error("invalid_client_metadata", error.message)
        uris = field(asked, "redirect_uris", list)
        for host in map(redirect_host, uris if 0 < len(uris) <= 10 else [None]):
            if not host:
                return oauth_error("invalid_redirect_uri", "Give 1 to 10 redirect_uris, each HTTPS or loopback.")
            if host not in self.hosts and not is_loopback(host):
                return oauth_error("invalid_redirect_uri", f"The owner has to allow it with --redirect-host {host}")
        if self.registrations.admits(lambda: False) is None:
            return oauth_error("slow_down", "Too many registrations. Wait a minute.", 429)
        client_id, name = new_id("client"), shorten(" ".join(printable(field(asked, "client_name", str)).split()), 80)
        client = {"client_name": name or "A client", "redirect_uris": uris, "client_id_issued_at": int(time.time())}
        with self.changing() as record:
            unused = [key for key in record["clients"] if all(t["client"] != key for t in record["tokens"].values())]
            if len(record["clients"]) >= MAX_CLIENTS:
                if not unused:
                    return oauth_error("slow_down", f"{MAX_CLIENTS} clients are signed in already.", 429)
                del record["clients"][unused[0]]
            record["clients"][client_id] = client
        fixed = {"grant_types": ["authorization_code", "refresh_token"], "response_types": ["code"], "scope": "mcp"}
        answer = {"client_id": client_id, **client, **fixed, "token_endpoint_auth_method": "none"}
        return Response(201, answer, note=f"registered {client['client_name']}")

    def authorize(self, form: dict[str, str], base: str, posted: bool) -> Response:
        from urllib.parse import urlencode

        client, uri = self.stored()["clients"].get(form.get("client_id")), form.get("redirect_uri", "")
        if not client or uri not in client["redirect_uris"]:
            fault = "its redirect address is not the one it registered" if client else "it is not registered here"
            page = PAGE % f"<h1>This client cannot sign in</h1><p>{fault.capitalize()}. Add the connector again.</p>"
            return Response(400, page, PAGE_HEADERS, f"refused the client: {fault}")

        def back(**answer: str) -> Response:
            query = urlencode(present(**answer, state=form.get("state"), iss=base))
            note = answer.get("error_description", "approved")
            return Response(302, None, {"Location": f"{uri}{'&' if '?' in uri else '?'}{query}"}, note)

        if form.get("response_type") != "code":
            return back(error="unsupported_response_type", error_description="response_type must be code")
        challenge = form.get("code_challenge", "")
        if form.get("code_challenge_method") != "S256" or not re.fullmatch("[A-Za-z0-9_-]{43}", challenge):
            return back(error="invalid_request", error_description="PKCE with S256 is required")
        if not names_resource(form, base):
            return back(error="invalid_target", error_description=f"resource must be {base}/mcp")
        if not posted:
            return self.consent(client, form, 200, "")
        if "deny" in form:
            return back(error="access_denied", error_description="the owner said no")
        verdict = self.guesses.admits(lambda: same_secret(form.get("owner_token", "").strip(), self.owner))
        if verdict is None:
            return self.consent(client, form, 429, "Too many wrong tokens. Wait a minute.")
        if not verdict:
            return self.consent(client, form, 401, "That is not the owner token.")
        code, grant = new_token(), {"client": form["client_id"], "grant": new_id("grant"), "resource": base + "/mcp"}
        proof = {"uri": uri, "challenge": challenge, "expires": time.time() + CODE_SECS, "used": False}
        with named_lock(self.policy.state_dir, "oauth"):
            self.codes = {**dict(list(self.codes.items())[-99:]), self.seal(code): {**grant, **proof}}
        return back(code=code)

    def consent(self, client: Json, form: dict[str, str], status: int, problem: str) -> Response:
        from html import escape

        carried = "response_type client_id redirect_uri state code_challenge code_challenge_method resource".split()
        powers = {
            "read_only": "read files, and run commands that change nothing,",
            "workspace_write": "read and change files, and run commands,",
            "full_access": "run commands <b>with full access to this account</b>, and read and change files",
        }
        content = CONSENT.format(
            name=escape(client["client_name"]),
            host=escape(redirect_host(form["redirect_uri"])),
            powers=powers[self.policy.access],
            folders="".join(f"<li>{escape(well_formed(root))}</li>" for root in self.policy.roots),
            problem=f'<p class="problem" role="alert">{problem}</p>' if problem else "",
            fields="".join(f'<input type="hidden" name="{k}" value="{escape(form[k])}">' for k in carried if k in form),
        )
        note = problem or f"asked the owner about {client['client_name']}"
        return Response(status, PAGE % content, PAGE_HEADERS, note)

    def token(self, form: dict[str, str], base: str) -> Response:
        by_code = form.get("grant_type") == "authorization_code"
        if not by_code and form.get("grant_type") != "refresh_token":
            return oauth_error("unsupported_grant_type", "Use authorization_code or refresh_token.")
        if form.get("client_id") not in self.stored()["clients"]:
            return oauth_error("invalid_client", "Register again.", 401)  # A 401 is what makes Claude do so.
        key = self.seal(form.get("code" if by_code else "refresh_token", ""))
        if key not in self.codes and key not in self.stored()["tokens"]:  # Strangers must not make us write.
            return oauth_error("invalid_grant", "It is unknown, expired or revoked.")
        with self.changing() as record:
            grant, fault = self.redeem_code(key, form, record) if by_code else self.redeem_refresh(key, record)
            if not fault and (grant["client"] != form["client_id"] or grant["expires"] < time.time()):
                fault = "It has expired, or belongs to another client."
            if fault:
                return oauth_error("invalid_grant", fault)
            if grant["resource"] != base + "/mcp" or not names_resource(form, base):
                return oauth_error("invalid_target", "It was issued for another resource.")
            if key in record["tokens"]:
                record["tokens"][key] = {**grant, "kind": "spent"}
            tokens, owner = {}, {name: grant[name] for name in ("client", "grant", "resource")}
            for kind, secs in ("access", ACCESS_TOKEN_SECS), ("refresh", REFRESH_TOKEN_SECS):
                token = tokens[f"{kind}_token"] = new_token()
                record["tokens"][self.seal(token)] = {**owner, "kind": kind, "expires": time.time() + secs}
        answer = {**tokens, "token_type": "Bearer", "expires_in": ACCESS_TOKEN_SECS, "scope": "mcp"}
        return Response(200, answer, note=f"issued tokens for {form['grant_type']}")

    def redeem_code(self, key: str, form: dict[str, str], record: Json) -> tuple[Json, str]:
        import base64

        code = self.codes.get(key, {"used": True, "grant": None})
        if code["used"]:
            self.revoke_grant(record, code["grant"])
            return code, "The code was used before."
        code["used"] = True
        digest = bytes.fromhex(sha256(well_formed(form.get("code_verifier", "")).encode()))
        if not same_secret(base64.urlsafe_b64encode(digest).decode().rstrip("="), code["challenge"]):
            return code, "The code_verifier is wrong."
        return code, "" if form.get("redirect_uri") == code["uri"] else "The redirect_uri is not the one authorized."

    def redeem_refresh(self, key: str, record: Json) -> tuple[Json, str]:
        token = record["tokens"].get(key, {})
        if token.get("kind") == "spent":
            self.revoke_grant(record, token["grant"])
            return token, "The refresh token was used before."
        return token, "" if token.get("kind") == "refresh" else "That is no refresh token."

    @staticmethod
    def revoke_grant(record: Json, grant: object) -> None:
        record["tokens"] = {key: token for key, token in record["tokens"].items() if token["grant"] != grant}

    def revoke(self, form: dict[str, str]) -> Response:
        if token := self.stored()["tokens"].get(self.seal(form.get("token", ""))):
            with self.changing() as record:
                self.revoke_grant(record, token["grant"])
        return Response(200, {}, note="revoked a grant" if token else "")


# === MCP over HTTP ===
# Streamable HTTP on the dispatcher that stdio uses. A legacy session id is only a random name, under which that
# client's cancellations and answers find its calls. Nothing is kept per client but what its user has granted.

ELICITS_MARK = ".asks"  # It ends the session id of a client that can be asked, so that need not be stored.


def check_modern_headers(message: Json, headers: Mapping[str, str]) -> None:
    import base64

    method, params = field(message, "method", str), field(message, "params", dict)
    version, name = modern_version(params), headers.get("mcp-name", "")
    if encoded := re.fullmatch(r"=\?base64\?(.*)\?=", name):
        with suppress(ValueError):
            name = base64.b64decode(encoded[1], validate=True).decode()
    if headers.get("mcp-protocol-version") != version:
        raise rpc_error(-32020, "The MCP-Protocol-Version header must equal the version in _meta.")
    check_version(version)
    subject = {"tools/call": "name", "resources/read": "uri"}.get(method)
    if headers.get("mcp-method") != method or (subject and name != params.get(subject)):
        raise rpc_error(-32020, "The Mcp-Method and Mcp-Name headers must match the body.")


class McpEndpoint:
    def __init__(self, box: Toolbox, host: str, port: int) -> None:
        self.server, self.oauth = McpServer(box, remembers=False), OAuth(box.settings)
        public = box.settings.values.get("public_url", "").rstrip("/").removesuffix("/mcp")
        if public and not (redirect_host(public) and re.fullmatch(r"https?://[^/?]+", public)):
            raise Error("config", "--public-url must be a tunnel's address with no path, such as https://me.example.")
        self.public = public.lower().removesuffix(":443")
        names = {"localhost", "127.0.0.1", "[::1]", f"[{host}]" if ":" in host else host.lower()} - {"0.0.0.0", "[::]"}
        self.local = {f"{name}:{port}" for name in names} | (names if port == 80 else set())

    def base_url(self, headers: Mapping[str, str]) -> str:
        """Our address as this client knows it. A page from elsewhere, or that calls us otherwise, is refused."""
        host, origin = headers.get("host", "").lower().removesuffix(":443"), headers.get("origin")
        if host not in self.local and host != (self.public.partition("://")[2] or None):
            raise http_error(403, f"The Host {shorten(host, 80)!r} is not ours. Behind a tunnel, set --public-url.")
        origins = [self.public or None, *(f"http://{name}" for name in self.local)]
        if origin is not None and origin.lower() not in origins:
            raise http_error(403, f"The Origin {shorten(origin, 80)!r} is not ours.")
        return self.public or f"http://{host}"

    def handle(self, connection: Connection) -> Response:
        base, route = self.base_url(connection.headers), (connection.method, connection.path)
        if connection.path.rstrip("/") == "/mcp":
            if refusal := self.oauth.check_bearer(connection.headers.get("authorization", ""), base):
                return refusal
            connection.idle_since = None
            return self.post(connection) if connection.method == "POST" else Response(405, None, {"Allow": "POST"})
        if route == ("GET", "/healthz"):
            return Response(200, {"ok": True, "name": "codex.py"})
        if route == ("GET", "/authorize"):
            return self.oauth.authorize(read_form(connection.query), base, posted=False)
        if route == ("POST", "/register"):
            return self.oauth.register(connection.read_body(MAX_FORM_BYTES))
        if connection.method == "POST" and connection.path in ("/authorize", "/token", "/revoke"):
            form = read_form(connection.read_body(MAX_FORM_BYTES).decode("latin-1"))
            if connection.path == "/authorize":
                return self.oauth.authorize(form, base, posted=True)
            return self.oauth.token(form, base) if connection.path == "/token" else self.oauth.revoke(form)
        if connection.method == "GET" and (metadata := self.oauth.metadata(connection.path, base)):
            return metadata
        raise http_error(404, "Nothing is here. The MCP endpoint is /mcp.")

    def client(self, headers: Mapping[str, str], session_id: str | None, params: Json) -> Client:
        """A stateless request has no session, so its client is known by its sign-in and the name that it gives."""
        if not self.server.box.policy.ask:
            return Client()
        info = field(field(params, "_meta", dict), META + "clientInfo", dict)
        name = [self.oauth.bearer_name(headers["authorization"]), session_id or field(info, "name", str)]
        streams = "text/event-stream" in headers.get("accept", "")
        return Client(sha256(dumps(name).encode()), streams and (session_id or "").endswith(ELICITS_MARK))

    def post(self, connection: Connection) -> Response:
        from queue import SimpleQueue

        body, headers, outbox = connection.read_body(MAX_MESSAGE_BYTES), connection.headers, SimpleQueue[Any]()
        try:
            message = loads(body)
        except Error as error:
            fault = {"code": -32700, "message": f"Parse error: {error}"}
            return Response(400, {"jsonrpc": "2.0", "error": fault}, note=error.message)
        method, params = field(message, "method", str), field(message, "params", dict)
        stated = headers.get("mcp-protocol-version", LEGACY_REVISIONS[1])
        modern = is_modern(method, params) or (method != "initialize" and stated not in LEGACY_REVISIONS)
        modern_request = modern and method and type(message.get("id")) in (str, int)
        note = f"{method} {field(params, 'name', str)}".strip() or "message"
        session_id = None if modern else headers.get("mcp-session-id")
        peer = self.server.peer(outbox.put, session_id or new_id("post"), self.client(headers, session_id, params))
        if modern_request:
            try:
                check_modern_headers(message, headers)
            except Error as error:
                return Response(400, peer.error_reply(error, message["id"]), note=f"{note}: {error}")
        peer.dispatch(message, lambda: outbox.put(None))
        try:
            reply = self.relay(connection, outbox)
        except OSError:
            if modern_request:
                self.server.workers.cancel((peer.scope, message["id"]))  # In this era, hanging up is how one cancels.
            return Response(0, note=f"{note}: the client hung up")
        if isinstance(reply, Response):
            return reply._replace(note=note)
        code = field(field(reply, "error", dict), "code", int)
        status = 404 if modern and code == -32601 else 400 if code == -32600 else 200
        mark = ELICITS_MARK if can_elicit(field(params, "capabilities", dict)) else ""
        session = {"Mcp-Session-Id": new_token() + mark} if method == "initialize" and not code else {}
        return Response(status, reply, session, f"{note}: error {code}" if code else note)

    @staticmethod
    def relay(connection: Connection, outbox: Any) -> Any:
        """The reply, if it comes first and soon. Otherwise all is streamed, with signs of life for tunnels."""
        from queue import Empty

        can_stream = "text/event-stream" in connection.headers.get("accept", "")
        streaming, last = False, time.monotonic()
        while True:
            try:
                message = outbox.get(timeout=0.1)
            except Empty:
                if connection.has_gone():
                    raise ConnectionError from None
                if time.monotonic() - last < 15:
                    continue
                message = ""
            is_reply = bool(message) and "method" not in message
            if not streaming and (is_reply or message is None):
                return message or Response(202)
            if message is None:
                return Response(0)
            if can_stream and not streaming:
                streaming = True
                headers = {"Content-Type": "text/event-stream", "X-Accel-Buffering": "no", "Connection": "close"}
                connection.send_head(200, headers)
            if streaming:
                connection.send(f"data: {dumps(message)}\n\n".encode() if message else b":\n\n")
            last = time.monotonic()


def serve_http(box: Toolbox, address: str) -> None:
    parts = re.fullmatch(r"(?:\[([0-9a-fA-F:]+)\]:|([\w.-]*):)?(\d{1,5})", address)
    if not parts:
        raise Error("config", f"--http takes PORT or HOST:PORT, not '{address}'.")
    host = parts[1] or parts[2] or "127.0.0.1"
    server = HttpServer(host, int(parts[3]))
    with server.listener:
        endpoint = McpEndpoint(box, host, server.port)
        local = f"http://{f'[{host}]' if ':' in host else host}:{server.port}"
        addresses = " and ".join(f"{base}/mcp" for base in (local, endpoint.public) if base)
        log(f"Serving {', '.join(box.policy.roots)} at {addresses}")
        log(f"Clients sign in with the owner token. {endpoint.oauth.owner_hint}")
        try:
            server.serve_forever(endpoint.handle)
        finally:
            endpoint.server.close()


# === Terminal ===
# Printing for people. Whatever came from a file, a model or a command passes through `printable`.

COLOURS = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}


class Terminal:
    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self.is_tty = bool(stream and stream.isatty())
        self.coloured = self.is_tty and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        self.midline = False
        self.streamed = False  # Whether the model's current message has been shown piece by piece.

    def raw(self, data: bytes) -> None:
        if hasattr(self.stream, "buffer"):  # Bytes, so that a C locale cannot make printing fail.
            self.stream.flush()
            self.stream.buffer.write(data)
        else:
            self.stream.write(data.decode(errors="replace"))
        self.stream.flush()

    def write(self, text: str, colour: str = "") -> None:
        text = printable(text)
        self.midline = not text.endswith("\n") if text else self.midline
        self.raw((f"\x1b[{COLOURS[colour]}m{text}\x1b[0m" if colour and self.coloured else text).encode())

    def end_line(self) -> None:
        if self.midline:
            self.write("\n")

    def line(self, text: str = "", colour: str = "") -> None:
        self.end_line()
        self.write(text, colour)
        self.write("\n")

    def json(self, value: object) -> None:
        text = re.sub("[\x7f-\x9f\u202a-\u202e\u2066-\u2069]", lambda c: f"\\u{ord(c[0]):04x}", dumps(value, indent=2))
        self.raw(text.encode() + b"\n")

    def diff(self, diff: str) -> None:
        """Exact bytes into a pipe or a file, so that the output is a patch."""
        if not self.is_tty:
            self.raw(to_bytes(diff))
            return
        for line in as_latin1(diff).replace("\r\n", "\n").removesuffix("\n").split("\n"):
            header = line.startswith(("diff --git ", "--- a/", "+++ b/", "--- /dev/null", "+++ /dev/null"))
            self.line(line, "bold" if header else {"+": "green", "-": "red", "@": "cyan"}.get(line[:1], ""))

    def ask(self, question: str, cancel: Cancel) -> str:
        """Put a permission question to whoever sits at the terminal."""
        import select

        self.line(question, "bold")
        self.write(f"{' / '.join(ANSWERS)} > ")
        deadline = time.monotonic() + ASK_SECS
        while not (WINDOWS or select.select([0], [], [], SIGNAL_POLL_SECS / 2)[0]):
            if cancel.cancelled or time.monotonic() > deadline:
                self.end_line()
                return "no"
        self.midline = False
        return os.read(0, 4096).decode(errors="replace").strip().lower()

    def event(self, event: Json) -> None:
        """Show a session as it goes."""
        kind, item = event["type"], field(event, "item", dict)
        if kind == "message.delta":
            self.write(event["delta"])
            self.streamed = True
        elif kind == "item.completed" and item.get("type") == "agentMessage":
            self.write("" if self.streamed else field(item, "text", str))
            self.end_line()
            self.streamed = False
        elif kind == "item.started" and "tool" in item:
            self.line(f"* {describe_call(item)}", "cyan")
        elif kind == "item.completed" and item.get("diff"):
            self.end_line()
            self.diff(printable(item["diff"]))
        elif kind == "item.completed" and "tool" in item:
            lines = [line for line in field(item, "output", str).strip().split("\n") if not line.startswith("[sandbox")]
            if item["tool"] in ("read", "ls", "glob", "grep") and item.get("success"):
                lines = [plural(len(lines), "line")]
            elif not any(lines):
                lines = ["ok" if item.get("success") else "failed"]
            if len(lines) > 8:
                lines = [*lines[:3], f"... {len(lines) - 7} more lines", *lines[-4:]]
            for line in lines:
                self.line(f"  {shorten(line, 160)}", "dim" if item.get("success") else "red")
        elif kind == "error":
            self.line(event["message"], "yellow")
        elif kind == "user_input.requested":
            for question in event["questions"]:
                choices = " / ".join(field(option, "label", str) for option in objects(question, "options"))
                self.line(f"? {field(question, 'question', str)} {choices}", "bold")


@contextmanager
def on_signals(action: Callable[[int], object]) -> Iterator[None]:
    """Handle the signals that ask us to stop. Only the main thread can."""
    import signal

    names = ("SIGINT", "SIGTERM", "SIGHUP") if threading.current_thread() is threading.main_thread() else ()
    with ExitStack() as stack:
        for number in (getattr(signal, name) for name in names if hasattr(signal, name)):
            if number != getattr(signal, "SIGHUP", None) or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                stack.callback(signal.signal, number, signal.signal(number, lambda caught, _: action(caught)))
        yield


# === Verbs ===
# What each verb does. Results go to stdout, progress and errors to stderr.


class Invocation(NamedTuple):
    box: Toolbox
    args: argparse.Namespace
    out: Terminal
    err: Terminal

    def report(self, value: object, lines: Iterable[str]) -> int:
        if self.args.json:
            self.out.json(value)
        else:
            for line in lines:
                self.out.line(line)
        return 0


def serve_verb(run: Invocation) -> int:
    with suppress(KeyboardInterrupt):  # For a server, a signal is the usual way to be stopped.
        if address := run.box.settings.values.get("http"):
            serve_http(run.box, address)
        elif run.args.public_url:
            raise Error("config", "--public-url needs --http PORT.")
        else:
            if os.isatty(0):
                log("Waiting for an MCP client on standard input. To set one up, see mcp-config --help.")
            serve_stdio(run.box)
    return 0


def read_input(path: str) -> str:
    with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
        if file.isatty():
            log("Reading from the terminal. End with Ctrl-D.")
        data = file.read(MAX_MESSAGE_BYTES + 1)
    if len(data) > MAX_MESSAGE_BYTES:
        raise Error("too_large", f"The input is over {MAX_MESSAGE_BYTES // MIB} MiB. Send it in parts.")
    return decode_saved(data)


def apply_verb(run: Invocation) -> int:
    text, workspace = read_input(run.args.patch), run.box.workspace()

    def decide(planner: Planner) -> None:
        plan_patch(planner, text)

    if run.args.check:
        plan, backup_id = preview(workspace, decide), None
    else:
        plan, backup_id = run.box.history.of(workspace).edit(workspace, decide, "apply", Cancel())
    files = changed_files(plan.changes, plan.moves)
    if run.args.json:
        diff = present(diff=plan_diff(plan) if run.args.check else None)
        facts = [file.facts() for file in files]
        return run.report({"success": True, "backup_id": backup_id, "files": facts, "notes": plan.notes, **diff}, ())
    if plan.notes:
        run.err.line("\n".join(plan.notes), "yellow")
    if run.args.check:
        run.out.diff(plan_diff(plan))
        return 0
    return run.report(None, ["\n".join([*(file.row() for file in files), f"Backup: {backup_id}"])])


def backups_verb(run: Invocation) -> int:
    workspace = run.box.workspace()
    backups = list_backups(run.box.history.of(workspace), Cancel())
    times = (time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(backup["time"])) for backup in backups)
    rows = [f"{b['id']}  {when}  {b['label']}: {shorten(' '.join(b['files']), 80)}" for b, when in zip(backups, times)]
    return run.report(backups, rows or [no_history(workspace, "No backups of this folder.")])


def rollback_verb(run: Invocation) -> int:
    workspace, order = run.box.workspace(), UndoOrder(run.args.id, force=run.args.force, rollback=True)
    undone = undo(run.box.history.of(workspace), workspace, order, Cancel())
    report = rollback_report(undone)
    closing = f"Rolled back {undone.entry.id}. To redo it, roll back {undone.backup_id}."
    return run.report(report, [*(f"restored {name}" for name in report["restored_files"]), *undone.warnings, closing])


def history_verb(run: Invocation) -> int:
    workspace = run.box.workspace()
    timeline, path = run.box.history.of(workspace), workspace.locate(run.args.path or "", follow=False)
    if not run.args.id:
        rows = listing(timeline, path, Cancel())
        return run.report(rows, listing_lines(workspace, rows, path))
    facts, found = entry_review(timeline, run.args.id, path, Cancel())
    if run.args.json:
        changes = [file.facts() for file in found.files]
        return run.report({**facts, "changes": changes, "diff": found.diff, "warnings": found.warnings}, ())
    run.out.line("\n".join([entry_row(facts), *review_lines(found._replace(diff=""))]))
    run.out.diff(found.diff)
    return 0


def undo_verb(run: Invocation) -> int:
    args, workspace = run.args, run.box.workspace()
    order = UndoOrder(args.id, args.since, workspace.locate(args.path or "", follow=False), args.force)
    undone = undo(run.box.history.of(workspace), workspace, order, Cancel())
    report = {"success": True, "undone": undone.entry.id, "backup_id": undone.backup_id}
    report.update(files=[file.facts() for file in undone.files], warnings=undone.warnings)
    return run.report(report, undone_lines(undone, bool(order.since)))


def names_private_tmp(processes: Processes, command: Command) -> bool:
    paths = re.findall(rf"""(?<![\w./]){SHARED_TMP}(?![\w.-])[^\s'";&|<>)]{{0,1000}}""", command.text)
    return any(processes.view().layer_of(real_path(path)) for path in paths)


def exec_verb(run: Invocation) -> int:
    words, processes = run.args.command, run.box.processes
    if words[0] == "--":
        words = words[1:]
    try:
        # One word with spaces or operators in it is a shell string.
        is_script = len(words) == 1 and re.search(r"[\s;|&<>$`(]", words[0]) and not os.path.exists(words[0])
        order, user = Order(words[0] if is_script else words), new_user() if run.args.check else run.box.user
        command = run.box.commands.prepare(run.box.workspace(), order, user, Cancel())
        if run.args.check:
            return 0
        if processes.sandbox().level == "none" and run.box.policy.sandbox != "off":
            run.err.line(sandbox_line(processes, command.limits), "yellow")
        if names_private_tmp(processes, command):
            advice = "Write in the workspace, or give --writable DIR"
            run.err.line(
                f"Note: {SHARED_TMP} is private to this command, and its changes there are lost. {advice}.", "yellow"
            )
        running = run.box.commands.start(command, [], Cancel(), "inherit")
    except Error as error:
        run.err.line(f"Error: {error}", "red")
        return 126
    end = running.finish(run.args.timeout, Cancel())
    for line in running.hints(processes, "").of_hosts():
        run.err.line(line, "yellow")
    for line in end.changed.lines():
        run.err.line(line, "yellow" if line in end.changed.warnings else "dim")
    if end.timed_out:
        run.err.line(f"Error: timed out after {run.args.timeout:g} s.", "red")
        return 124
    status = end.status or 0
    if status and run.err.is_tty and processes.sandbox().level != "none":
        run.err.line("It ran in the sandbox. If that was the cause, see --allow-host, --network and --writable.", "dim")
    return status if status >= 0 else 128 - status


def run_verb(run: Invocation) -> int:
    args, cancel = run.args, Cancel()
    given = {**vars(args), "repo_path": run.box.workspace().root, "timeout_secs": args.timeout}
    with on_signals(lambda _: background(cancel.set)):  # From a thread: this one may hold the lock that it takes.
        result = run_task(run.box, given, run.box.user, cancel, run.err.event if run.err.is_tty else lambda _: None)
    status = result["exit_status"]
    spelled = {"success": "Success", "timeout": "Timeout", "max_iterations": "MaxIterations"}
    record = {**dict.fromkeys(("patch", "summary", "logs")), **result}  # These come first, as in MasiX.
    record["exit_status"] = spelled.get(status) or {"Error": status.removeprefix("error: ")}
    run.err.end_line()
    run.out.json(record)
    if args.mode == "read_only" and run.err.is_tty:
        run.err.line("This run was read_only. To let it edit, add --mode workspace_write.", "dim")
    if status == "success":
        return 0
    return 130 if cancel.cancelled else 1


def call_verb(run: Invocation) -> int:
    text = run.args.arguments
    result = run.box.call(run.args.tool, loads(read_input("-") if text == "-" else text))
    run.box.history.wait()
    if run.args.json:
        run.out.json(McpServer(run.box).wire_result(run.args.tool, result))
    elif (stream := run.err if result.is_error and not result.text.startswith("{") else run.out).is_tty:
        stream.line(result.text.removesuffix("\n"))
    else:
        stream.raw(well_formed(result.text).removesuffix("\n").encode() + b"\n")
    if (scratch := run.box.processes.scratch_dir) and names_in(os.path.join(scratch, "output")):
        run.err.line("The saved output goes with this call. For all of it, use the verb exec.", "yellow")
    if run.box.jobs.of():
        run.err.line("The command ends with this call. To let it finish, use the verb exec.", "yellow")
    return int(result.is_error)


def runtimes_verb(run: Invocation) -> int:
    report = runtimes_report(run.box)
    rows = [f"{r['name']}  {r['description'] or ''}  {' '.join(r['tags'])}".rstrip() for r in report["available"]]
    return run.report(report, rows or [report["note"]])


# === Chat ===
# A session in the terminal.

CHAT_HELP = (
    "/diff shows what changed, /undo takes back the last turn's changes, /quit leaves. Ctrl-C interrupts a turn."
)


class Chat:
    def __init__(self, run: Invocation, session: TaskSession) -> None:
        self.args, self.out, self.session = run.args, run.out, session
        self.undone = False

    def ask(self, prompt: str = "> ") -> str:
        self.out.end_line()
        return input(prompt if sys.stdin.isatty() else "").strip()

    def command(self, text: str) -> None:
        if text == "/diff":
            changes = self.session.changes(renames=True)
            self.out.diff(changes["patch"] or "Nothing has changed.\n")
            if "note" in changes:
                self.out.line(changes["note"], "dim")
        elif text == "/undo":
            self.undo_turn()
        else:
            self.out.line(CHAT_HELP)

    def undo_turn(self) -> None:
        session = self.session
        try:
            undone = undo(session.seat.timeline, session.workspace, UndoOrder(author=session.id), Cancel())
        except Error as error:
            if error.code not in ("not_found", "policy"):
                raise
            self.out.line("There is nothing to undo.")
            return
        self.undone = True
        if undone.files:
            self.out.line(f"Restored {shorten(', '.join(rollback_report(undone)['restored_files']), 1000)}")
        for warning in undone.warnings:
            self.out.line(warning, "yellow")

    def show(self, event: Json, cancel: Cancel) -> None:
        if event["type"] == "user_input.requested" and PERMISSION_ID in (q.get("id") for q in event["questions"]):
            with suppress(Error):  # The turn learns of a cancel by itself.
                self.session.pass_on_permissions(self.out.ask, cancel)
            return
        self.out.event(event)
        if event["type"] == "user_input.requested" and event["blocking"]:
            self.session.answer(event["requestId"], self.ask("? "))

    def turn(self, text: str) -> bool:
        """False if a signal other than Ctrl-C came, which means leave."""
        cancel, caught = Cancel(), []
        if self.undone:
            text, self.undone = f"(I undid your last changes to the files.)\n{text}", False
        limits = {"verify": self.args.verify, "timeout_secs": self.args.timeout, "max_steps": self.args.max_steps}

        def interrupt(number: int) -> None:
            caught.append(number)
            background(cancel.set)

        with on_signals(interrupt):
            result = self.session.run(
                text, on_event=lambda event: self.show(event, cancel), cancel=cancel, end_commands=False, **limits
            )
        if result["reason"] not in ("done", "question"):
            self.out.line(result["summary"], "yellow")
        if "note" in result:
            self.out.line(result["note"], "yellow")
        if result.get("backup_id"):
            names = result["files_changed"] or result.get("ignored_files_changed") or ["folders"]
            self.out.line(f"Changed {shorten(', '.join(names))}. /undo takes it back.", "dim")
        return all(number == 2 for number in caught)

    def loop(self) -> None:
        while not self.session.log.sealed:
            try:
                text = self.ask()
                if text in ("/quit", "/exit"):
                    return
                if re.fullmatch(r"/\w*", text):
                    self.command(text)
                elif text and not self.turn(text):
                    return
            except Error as error:
                self.out.line(f"Error: {error}", "red")
            except KeyboardInterrupt as interrupt:
                if interrupt.args != (2,):
                    raise
                self.out.line("\n(/quit or Ctrl-D leaves)", "dim")
            except EOFError:
                self.out.write("\n" if self.out.is_tty else "")
                return


def chat_verb(run: Invocation) -> int:
    if run.out.is_tty:
        with suppress(ImportError):
            __import__("readline")  # Importing it gives input() editing and history.
    args = run.args
    mode = args.mode or (None if args.resume else min(run.box.policy.access, "workspace_write", key=ACCESS.index))
    options = {"backend": args.backend, "runtime": args.runtime, "resume": args.resume}
    with open_session(run.box, mode=mode, interactive=True, user=run.box.user, **options) as session:
        run.out.line(f"{session.workspace.root} ({session.workspace.policy.access})\n{CHAT_HELP}", "dim")
        Chat(run, session).loop()
        failed = session.state == "failed"
    run.out.line(f"To go on later: chat --resume {session.id}", "dim")
    return int(failed)


# === Set-up verbs ===
# What helps somebody begin: what works on this host, and what to tell a client.

MCP_CLIENTS = {
    "claude-code": ".mcp.json in your project",
    "claude-desktop": "claude_desktop_config.json (Settings, Developer, Edit Config)",
    "codex": "~/.codex/config.toml",
    "cursor": ".cursor/mcp.json or ~/.cursor/mcp.json",
    "gemini": "~/.gemini/settings.json",
    "vscode": ".vscode/mcp.json",
    "masix": "MasiX's config.toml",
}


def warn_of_wide_root(run: Invocation) -> None:
    if within_any(real_path(run.box.settings.home or os.sep), run.box.policy.roots):
        run.err.line("Your home folder is in a root, so commands can rewrite your dotfiles. Use a project's.", "yellow")


def doctor_checks(box: Toolbox) -> dict[str, Callable[[], tuple[bool, str]]]:
    """Each check says whether all is well, and what it found or what to do. One that raises has failed."""
    settings, policy = box.settings, box.policy

    def roots() -> tuple[bool, str]:
        for root in policy.roots or [""]:
            box.workspace(root)
        return True, f"{', '.join(policy.roots)} ({policy.access}, network {'on' if policy.network else 'off'})"

    def state() -> tuple[bool, str]:
        with named_lock(policy.state_dir, "doctor"):
            probe = os.path.join(policy.state_dir, "probe")
            write_private(probe, [bytes(65536)])  # Only a write shows a full disk.
            os.unlink(probe)
        return True, policy.state_dir

    def history() -> tuple[bool, str]:
        timeline = box.history.of(box.workspace())
        if cause := timeline.why_off():
            return False, f"what commands change cannot be undone: {cause}."
        with timeline.locked(Cancel()) as store:
            budget, is_sound = store.budget(), store.index.load()
        text = f"{budget.used / MIB:.1f} of {budget.limit / MIB:.1f} MiB used for {store.root}."
        if budget.limit < policy.history_bytes:
            text += " That is a quarter of the disk's free space."
        if not is_sound:
            text += " Its index is damaged; the next command makes it anew."
        return is_sound and budget.free >= FULL_DISK_BYTES, text

    def sandbox() -> tuple[bool, str]:
        status = sandbox_status(box)
        text = status["level"]
        text += f", Landlock ABI {status['landlock_abi']}" if status["landlock_abi"] else ""
        text += f" ({status['reason']})" if "reason" in status else ""
        text += f". Not enforced: {', '.join([*status['not_enforced'], 'CPU, memory, disk and process counts'])}."
        for title, key in ("Copy-on-write", "copy_on_write"), ("Hosts", "hosts"):
            text += f" {title}: {', '.join(status[key])}." if status[key] else ""
        text += "".join(f" {note}." for note in status.get("notes", ()))
        if status["level"] == "none":
            text += " Commands can do all that you can. Confinement takes Linux 5.13 with Landlock, or a container."
        return status["level"] != "none", text

    def git() -> tuple[bool, str]:
        if not find_program("git", box.processes.env):
            return False, "not found. Install it if you want worktrees."
        return True, Git(box.processes, os.sep).line("--version")

    def model() -> tuple[bool, str]:
        endpoint = model_endpoint(settings)
        open_connection(endpoint.base, settings.env)[0].close()
        return True, f"{endpoint.api} API at {endpoint.base}, {'with a' if endpoint.key else 'no'} key (not contacted)"

    def codex() -> tuple[bool, str]:
        pool = box.part(RuntimePool)
        binaries = [pool.prepare(name).program for name in pool.runtimes or ["default"]]
        found = [find_program(binary, settings.env) for binary in binaries]
        if None in found:
            return False, f"{binaries[found.index(None)]} not found; only --backend codex needs it. {CODEX_MISSING}"
        return True, ", ".join(map(str, found))

    def python() -> tuple[bool, str]:
        from importlib.util import find_spec

        needs = {"_ssl": "https", "_ctypes": "confinement", "termios": "terminals", "tomllib": "TOML config (use JSON)"}
        lacks = "".join(f"; no {module}, so no {use}" for module, use in needs.items() if not find_spec(module))
        return not lacks, f"{sys.version.split()[0]} on {platform_name()}, codex.py {__version__}{lacks}"

    return {check.__name__: check for check in (python, roots, state, history, sandbox, git, model, codex)}


def doctor_verb(run: Invocation) -> int:
    report = {}
    for name, check in doctor_checks(run.box).items():
        try:
            ok, detail = check()
        except (Error, OSError) as error:
            ok, detail = False, explain(error) + (" Only the agent needs a model." if name == "model" else "")
        report[name] = {"ok": ok, "detail": detail}
    warn_of_wide_root(run)
    run.report(report, (f"{'ok' if c['ok'] else '--'}  {name:8} {c['detail']}" for name, c in report.items()))
    return int(not (report["roots"]["ok"] and report["state"]["ok"]))


def server_command(run: Invocation) -> tuple[str, list[str], dict[str, str]]:
    """The program that serves with this command line's settings, and those both as arguments and as variables."""
    values, args, env = run.box.settings.values, ["serve-mcp"], {}
    chosen = {s.key: values[s.key] for s in SETTINGS if getattr(run.args, s.key) is not None}
    chosen.setdefault("root", run.box.policy.roots)
    if values.get("ask", True):
        chosen["ask"] = True
    for setting in SETTINGS:
        if (value := chosen.get(setting.key)) is None:
            continue
        items = [str(item) for item in (value if isinstance(value, tuple) else [value])]
        env[setting.variable] = (os.pathsep if setting.kind == "paths" else ",").join(items)
        for item in items:
            args += [setting.flag] if setting.kind == "switch" else [setting.flag, item]
    if __name__ != "__main__" and os.path.basename(sys.argv[0]).startswith("codex-py"):
        return os.path.abspath(sys.argv[0]), args, env  # Installed, it starts from cached bytecode.
    return sys.executable, [os.path.abspath(__file__), *args], env


def mcp_config_verb(run: Invocation) -> int:
    if run.args.http:
        raise Error("config", "mcp-config sets up stdio. For --http, give the client the URL and the owner token.")
    client = run.args.client
    command, args, env = server_command(run)
    warn_of_wide_root(run)
    run.err.line(f"Put this in {MCP_CLIENTS[client]}:", "dim")
    entry = f"command = {dumps(command)}\nargs = {dumps(args)}"
    if client == "codex":
        run.out.line(f"[mcp_servers.codex_py]\n{entry}\ntool_timeout_sec = 1800")
        run.out.line("# Without this, `codex exec` refuses every tool that writes.")
        run.out.line('default_tools_approval_mode = "approve"')
    elif client == "masix":  # A plugin sync resets the command and its arguments, and keeps the environment.
        install = f"--file {shell_quote(os.path.abspath(__file__))} --plugin codex-tools --version {__version__}"
        run.out.line(f"# masix plugin install-file {install} --package-type mcp_binary")
        run.out.line("# masix plugin enable codex-tools && masix restart")
        run.out.line(f'[[mcp.servers]]\nname = "plugin_codex_tools"\n{entry}\ntimeout_secs = 1800')
        run.out.line(f"env = {{ {', '.join(f'{name} = {dumps(value)}' for name, value in env.items())} }}")
    else:
        server = present(type="stdio" if client in ("claude-code", "vscode") else None, command=command, args=args)
        run.out.json({"servers" if client == "vscode" else "mcpServers": {"codex-py": server}})
    return 0


def manifest_verb(run: Invocation) -> int:
    capabilities = ["http_client", "file_read", "file_write", "command_exec", "patch_apply"]
    identity = {"id": "codex-tools", "name": "MasiX Codex Tools", "version": __version__, "tools": TOOL_SETS["masix"]}
    run.out.json({**identity, "capabilities": capabilities, "requires_admin": True, "backend_version": __version__})
    return 0


# argparse puts the names of these three into its messages: "invalid mode value".
# === Command line ===
# Arguments and exit statuses: 0 done, 1 refused or failed, 2 usage, 130 interrupted. Never a traceback.


def positive(text: str) -> float:
    if not 0 < (number := finite(text)) < 1e6:
        raise ValueError(text)
    return number


def steps(text: str) -> int:
    return int(positive(str(int(text))))


def mode(text: str) -> str:
    try:
        return choose(text, ACCESS, "mode")
    except Error:
        raise ValueError(text) from None


class Verb(NamedTuple):
    run: Callable[[Invocation], int]
    help: str
    arguments: Mapping[str, Json] = {}  # For `add_argument`, by their spellings.


FOLDER: Json = {"-C": {"dest": "folder", "metavar": "DIR", "help": "work in this folder"}}
NARROWING: Json = {"--path": {"metavar": "P", "help": "only this file or folder"}}
AS_JSON: Json = {"--json": {"action": "store_true", "help": "print JSON"}}
AGENT_ARGUMENTS: Json = {
    "--max-steps": {"type": steps, "default": 50, "metavar": "N", "help": "most model requests (default: 50)"},
    "--verify": {"metavar": "CMD", "help": "succeed only when this command passes"},
    "--backend": {"choices": BACKENDS, "help": "a model API (the default), or OpenAI's Codex"},
    "--runtime": {"metavar": "NAME", "help": "which configured Codex to use"},
}
VERBS = {
    "serve-mcp": Verb(serve_verb, "serve the tools over MCP: on stdio, or with --http [HOST:]PORT"),
    "apply": Verb(
        apply_verb,
        "apply a unified diff, a *** Begin Patch envelope or SEARCH/REPLACE blocks, all or nothing",
        {
            "patch": {"nargs": "?", "default": "-", "help": "a file (default: standard input)"},
            "--check": {"action": "store_true", "help": "change nothing; show the diff that it would make"},
            **FOLDER,
            **AS_JSON,
        },
    ),
    "history": Verb(
        history_verb,
        "list all that changed this folder, newest first, or show one entry's diff",
        {"id": {"nargs": "?", "help": "a backup id"}, **NARROWING, **FOLDER, **AS_JSON},
    ),
    "undo": Verb(
        undo_verb,
        "take back the last edit or command; again, the one before it",
        {
            "id": {"nargs": "?", "help": "take back this entry; the id of an undo redoes"},
            "--since": {"metavar": "ID", "help": "take back this entry and every later edit and command"},
            "--force": {"action": "store_true", "help": "even over later changes, which are then saved too"},
            **NARROWING,
            **FOLDER,
            **AS_JSON,
        },
    ),
    "backups": Verb(backups_verb, "list this folder's edits, runs and rollbacks, newest first", {**FOLDER, **AS_JSON}),
    "rollback": Verb(
        rollback_verb,
        "undo a change; the undoing has a backup too",
        {
            "id": {"nargs": "?", "help": "a backup id (default: the newest, so a second rollback redoes)"},
            "--force": {"action": "store_true", "help": "even if the files changed since"},
            **FOLDER,
            **AS_JSON,
        },
    ),
    "exec": Verb(
        exec_verb,
        "run a command under the policy; exits as it did, 124 if it timed out, 126 if refused",
        {
            "--timeout": {"type": positive, "metavar": "S", "help": "seconds (default: no limit)"},
            "--check": {"action": "store_true", "help": "run nothing; exit 0, or 126 with all that it lacks"},
            "command": {"nargs": "...", "help": "after --: a program and its arguments, or one shell string"},
            **FOLDER,
        },
    ),
    "run": Verb(
        run_verb,
        "give an agent one task, and print its record as JSON",
        {
            "-r -C --repo": {"dest": "folder", "metavar": "DIR", "required": True, "help": "the project folder"},
            "-i --instructions": {"metavar": "TEXT", "required": True, "help": "the task"},
            "--mode": {"type": mode, "default": "read_only", "help": f"{', '.join(ACCESS)} (default: read_only)"},
            "--timeout": {"type": positive, "default": 300, "metavar": "S", "help": "seconds (default: 300)"},
            **AGENT_ARGUMENTS,
        },
    ),
    "chat": Verb(
        chat_verb,
        "talk to an agent in the terminal",
        {
            "--mode": {"type": mode, "help": f"{', '.join(ACCESS)} (default: workspace_write)"},
            "--timeout": {"type": positive, "default": 3600, "metavar": "S", "help": "seconds a turn (default: 3600)"},
            "--resume": {"metavar": "ID", "help": "go on with a stored session"},
            **AGENT_ARGUMENTS,
            **FOLDER,
        },
    ),
    "call": Verb(
        call_verb,
        "call any tool once",
        {
            "tool": {"metavar": "TOOL", "help": f"one of: {', '.join(TOOLS)}"},
            "arguments": {"nargs": "?", "default": "{}", "metavar": "JSON", "help": "its arguments; - reads them"},
            **FOLDER,
            **AS_JSON,
        },
    ),
    "runtimes": Verb(runtimes_verb, "list the configured Codex runtimes", AS_JSON),
    "doctor": Verb(doctor_verb, "say what works on this host, and how to fix what does not", AS_JSON),
    "mcp-config": Verb(mcp_config_verb, "print a client's configuration", {"client": {"choices": tuple(MCP_CLIENTS)}}),
    "manifest": Verb(manifest_verb, "print the MasiX plugin manifest"),
}


def usage(program: str) -> str:
    verbs = "\n".join(f"  {name:11} {verb.help}" for name, verb in VERBS.items())
    return f"""usage: {program} VERB [OPTIONS]

Safe hands on a code base for any AI agent: edits that never land in the wrong place and can be undone,
and commands that the kernel confines where it can.

{verbs}

`{program} VERB --help` lists a verb's options and all settings. To begin:
  {program} doctor
  {program} mcp-config claude-code
  git diff | {program} apply -C ../other-checkout"""


def parse_command_line(program: str, name: str, words: list[str]) -> Any:
    """Only the chosen verb gets a parser, and the way that clients start the server needs none: it saves a tenth."""
    flags, roots = words[0::2], words[1::2]
    if name == "serve-mcp" and flags == ["--root"] * len(roots) and all(map(os.path.isdir, roots)):
        unset = dict.fromkeys(("folder", "json", *(setting.key for setting in SETTINGS)))
        return SimpleNamespace(**{**unset, "root": roots or None})
    import argparse

    named = ((key.upper(), options) for key, options in VERBS[name].arguments.items() if key[0] != "-")
    operands = [f"[{key}]" if options.get("nargs") == "?" else key for key, options in named]
    parser = argparse.ArgumentParser(
        prog=f"{program} {name}",
        usage=" ".join(["%(prog)s [OPTIONS]", *operands]),
        description=VERBS[name].help,
        epilog="Secrets are variables only: CODEX_API_KEY for the model, CODEX_PY_TOKEN for --http. "
        f"Tool sets: {', '.join(TOOL_SETS)}.",
        formatter_class=lambda prog: argparse.HelpFormatter(prog, width=100),
        allow_abbrev=False,
    )
    parser.set_defaults(folder=None, json=False)
    for spellings, options in VERBS[name].arguments.items():
        parser.add_argument(*spellings.split(), **options)
    group = parser.add_argument_group("settings (a flag beats its variable, which beats the config file)")
    for setting in SETTINGS:
        how: Json = {"action": "store_const", "const": True}
        if setting.kind != "switch":
            how = {"action": "append" if setting.kind in ("names", "paths") else "store"}
            how["metavar"] = "|".join(setting.choices) or setting.kind.upper().removesuffix("S")
        group.add_argument(setting.flag, help=f"{setting.help} [{setting.variable}]", **how)
    args = parser.parse_args(words)
    if name == "exec" and args.command in ([], ["--"]):
        parser.error("give the command after --")
    try:
        for setting in SETTINGS:
            if (value := getattr(args, setting.key)) is not None:
                convert_setting(setting, value, setting.flag)
    except Error as error:
        parser.error(error.message)
    return args


def verb_index(words: list[str]) -> int | None:
    """Settings may stand before the verb."""
    valued = {setting.flag for setting in SETTINGS if setting.kind != "switch"} | {"-C"}
    return next((i for i, word in enumerate(words) if word[:1] != "-" and (not i or words[i - 1] not in valued)), None)


def dispatch(words: list[str], out: Terminal, err: Terminal) -> int:
    program = os.path.basename(sys.argv[0] if __name__ != "__main__" and "codex" in sys.argv[0] else __file__)
    at = verb_index(words)
    if at is None or words[at] not in VERBS:
        if "--version" in words or {"-h", "--help", "help"}.intersection(words):
            out.line(f"codex.py {__version__}" if "--version" in words else usage(program))
            return 0
        err.line(usage(program) if at is None else f"Error: there is no verb '{words[at]}'. See {program} --help.")
        return 2
    args = parse_command_line(program, words[at], words[:at] + words[at + 1 :])
    try:
        given = {setting.key: getattr(args, setting.key) for setting in SETTINGS}
        settings = load_settings(given, os.environ, args.folder)
        if "-C" in VERBS[words[at]].arguments and not (args.folder or args.root) and "root" in settings.values:
            # The roots come from a file or a variable, and whoever types a verb means the folder that they are in.
            if within_any(real_path("."), settings.policy.roots):
                settings = load_settings(given, os.environ, ".")
            elif err.is_tty:
                err.line(f"Working in {''.join(settings.policy.roots[:1])}. For another folder, use -C.", "dim")
        at_terminal = os.isatty(0) and (out if words[at] == "chat" else err).is_tty
        if words[at] == "chat" and at_terminal and "ask" not in settings.values:
            settings = settings._replace(policy=settings.policy._replace(ask=True))
        with make_toolbox(settings, ("all",) if words[at] == "call" else ("masix", "workspace")) as box:
            if at_terminal and box.policy.ask:
                box.user = new_user(err.ask)
            return VERBS[words[at]].run(Invocation(box, args, out, err))
    except (Error, OSError) as error:
        if args.json and not isinstance(error, BrokenPipeError):
            out.json({"success": False, "code": getattr(error, "code", "os"), "errors": problems_of(error)})
        raise


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and give its exit status."""
    out, err = Terminal(sys.stdout), Terminal(sys.stderr)
    words = list(sys.argv[1:] if argv is None else argv)
    at, deaf_until = verb_index(words), 0.0

    def interrupt(number: int) -> None:
        # Claude Code sends SIGINT and, 0.1 s later, SIGTERM. The second must not break off the clean-up of the first.
        nonlocal deaf_until
        if time.monotonic() > deaf_until:
            if at is None or words[at] != "chat":  # There, Ctrl-C is not the end.
                deaf_until = time.monotonic() + 3
            raise KeyboardInterrupt(number)

    try:
        with on_signals(interrupt):
            return dispatch(words, out, err)
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        with open(os.devnull, "wb") as null:  # Or Python would complain as it flushes at exit.
            os.dup2(null.fileno(), 1)
        return 1
    except Exception as error:
        with suppress(OSError, AttributeError):
            err.line(f"Error: {explain(error)}", "red")
        return 1


if __name__ == "__main__":
    sys.exit(main())
