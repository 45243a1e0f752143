"""refusing.py HOST COMMAND...: run a command under an x86-64 seccomp filter that refuses what such a host does."""

import ctypes
import errno
import os
import struct
import sys

ALLOW, TRAP, FAIL = 0x7FFF0000, 0x30000, 0x50000
LOAD, IF_EQUAL, ANSWER = 0x20, 0x15, 0x06
LANDLOCK = [444, 445, 446]
MOUNTS = [155, 165, 166, *range(428, 434), 442]
IO_URING, PIDFD, LINKS = [425, 426, 427], [424, 434, 438], [86, 265]
UNSHARE, SETNS, SECCOMP, CLONE3, OPENAT2, PIDFD_GETFD, FACCESSAT2 = 272, 308, 317, 435, 437, 438, 439
SET_MODE_FILTER, NEW_LISTENER = 1, 8


def failing(code, *calls):
    return dict.fromkeys(calls, FAIL | code)


DOCKER = failing(errno.EPERM, *MOUNTS, *IO_URING, UNSHARE, SETNS, PIDFD_GETFD) | failing(errno.ENOSYS, CLONE3)
ANDROID = dict.fromkeys([*LANDLOCK, *MOUNTS, *IO_URING, OPENAT2], TRAP) | failing(errno.EACCES, *LINKS)
ANDROID |= failing(errno.EINVAL, UNSHARE) | failing(errno.ENOSYS, CLONE3, FACCESSAT2)  # glibc tries the last two.
HOSTS = {
    "docker": DOCKER,
    "old-docker": DOCKER | failing(errno.EPERM, *LANDLOCK),
    "android-11": ANDROID | dict.fromkeys(PIDFD, TRAP),
    "android-12": ANDROID,
    "listener-taken": ANDROID,  # Its filter has the one listener that a process can be under.
}


def main(host, *argv):
    steps = [(LOAD, 0, 0, 0)]
    for call, answer in HOSTS[host].items():
        steps += [(IF_EQUAL, 0, 1, call), (ANSWER, 0, 0, answer)]
    steps.append((ANSWER, 0, 0, ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    libc, word, flags = ctypes.CDLL(None), ctypes.c_long, NEW_LISTENER * (host == "listener-taken")
    libc.prctl(38, *map(word, (1, 0, 0, 0)))  # NO_NEW_PRIVS
    if (listener := libc.syscall(*map(word, (SECCOMP, SET_MODE_FILTER, flags)), program)) < 0:
        sys.exit("The filter was refused.")
    if flags:
        os.set_inheritable(listener, True)
    os.execvp(argv[0], argv)


if __name__ == "__main__":
    main(*sys.argv[1:])
