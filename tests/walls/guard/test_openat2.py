"""`openat2` gives what the kernel would give, and is guarded and audited like `openat`."""

import errno
import json
import os
import signal
import subprocess

import pytest

import fumehood
from support.common import compile_c, denied, need, output, python

OPENAT2 = """
import ctypes, json, os, struct, sys
syscall = ctypes.CDLL(None, use_errno=True).syscall
def openat2(folder, name, flags, mode=0, resolve=0, tail=b""):
    how = struct.pack("QQQ", flags, mode, resolve) + tail
    while (opened := syscall(437, folder, name.encode(), how, ctypes.c_size_t(len(how)))) < 0:
        # The kernel asks for another try if anything on the machine was renamed meanwhile.
        if ctypes.get_errno() != 11:
            return -ctypes.get_errno()
    return opened
"""

# Opens each name with each set of flags, and prints the path that was reached or the errno.
MATRIX = """
top = os.getcwd()
os.makedirs("root/sub/deep"), os.mkdir("root/etc")
for name in ("file", "root/file", "root/sub/file", "root/etc/passwd"):
    open(name, "w").close()
links = {"near": "sub/file", "up": "../file", "absolute": "/etc/passwd", "folder": "sub/deep",
         "top": "/", "loop": "loop", "dangling": "sub/new", "sub/back": "../../root/file",
         "sub/absolute": "/sub/deep/../file"}
for name, target in links.items():
    os.symlink(target, f"root/{name}")
root = os.open("root", os.O_RDONLY)
names = [*links, *'''file . .. ../file ../root/file sub/../file sub/deep/../../.. /file /etc/passwd
    / folder/../file folder/ top/etc/passwd top/../file missing missing/file file/ new sub/new
    /dev/null /proc/version /proc/self/cwd/file /proc/self/fd/0/x'''.split(), ""]
kinds = [os.O_RDONLY, os.O_NOFOLLOW, os.O_DIRECTORY, os.O_PATH, os.O_PATH | os.O_DIRECTORY,
         os.O_WRONLY, os.O_CREAT | os.O_RDWR, os.O_CREAT | os.O_EXCL | os.O_WRONLY]
found = {}
for resolve in (0, 1, 2, 4, 8, 16, 8 | 4, 16 | 2, 16 | 1, 8 | 1):
    for name in names:
        # What lies outside has other mounts and rights inside.
        leaves = not resolve & 24 and name.startswith(("/", "top", "absolute", "sub/absolute"))
        for flags in kinds:
            if leaves and (resolve & 1 or flags & 3 or name in ("/", "top", "/dev/null")):
                continue
            opened = openat2(root, name, flags, 0o600 * bool(flags & os.O_CREAT), resolve)
            found[f"{name} {flags:o} {resolve}"] = opened
            if opened >= 0:
                path = os.readlink(f"/proc/self/fd/{opened}")
                found[f"{name} {flags:o} {resolve}"] = path.replace(top, "")
                os.close(opened)
                if path.endswith("new"):
                    os.unlink(path)
for name, arguments in {
    "a mode without O_CREAT": (0, 0o600), "an unknown flag": (1 << 50,), "both scopes": (0, 0, 24),
    "an unknown resolve flag": (0, 0, 1 << 20), "a longer struct": (0, 0, 0, b"\\1" * 8),
    "O_PATH for writing": (os.O_PATH | os.O_WRONLY,), "a padded struct": (0, 0, 0, bytes(8)),
}.items():
    found[name] = min(0, openat2(root, "file", *arguments))
found["into /proc"] = openat2(os.open("/", os.O_PATH), "proc/version", 0, 0, 1)
print(json.dumps(found))
"""

RACER = """
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>
static volatile unsigned long how[3];
static volatile char name[16], names[2][16] = {"/dev/null", ".env"};
static void *flip(void *unused) {
    for (unsigned long turn = 0;; turn++) {
        how[0] = (int[]){O_PATH, O_DIRECTORY, O_WRONLY, O_RDONLY}[turn % 4];
        for (int at = 0; at < 12; at++) name[at] = names[turn / 4 % 2][at];
    }
}
int main() {
    pthread_t thread;
    char text[100];
    pthread_create(&thread, 0, flip, 0);
    for (int turn = 0; turn < 20000; turn++) {
        int file = syscall(437, AT_FDCWD, name, how, sizeof how), length = read(file, text, 100);
        if (length > 0) return write(1, text, length) < 0;
        close(file);
    }
}
"""


def attempt(box, name, flags, mode=0, resolve=0):
    """Prints the errno, or what can be read."""
    source = f"""
def read(it):
    return os.read(os.open(f"/proc/self/fd/{{it}}", 0) if {flags} & os.O_PATH else it, 100).decode()
opened = openat2(-100, {name!r}, {flags}, {mode}, {resolve})
print(-opened if opened < 0 else "" if {flags} & 1 else read(opened), end="")
"""
    return box.run(python(OPENAT2 + source))


@pytest.mark.parametrize("level", ["full", "off"])
def test_same_results_inside_as_outside(hood, workspace, folder, level):
    (folder / "host").mkdir()
    command = python(OPENAT2 + MATRIX)
    expected = json.loads(subprocess.check_output(command, cwd=folder / "host", input=b""))

    found = json.loads(output(hood.run(command, fumehood.Policy(audit={"level": level}))))
    assert len(expected) > 1500 and {-errno.EXDEV, -errno.ELOOP} < {*expected.values()}
    assert {it: (found[it], expected[it]) for it in expected if found[it] != expected[it]} == {}


@pytest.mark.parametrize("flags", [os.O_RDONLY, os.O_PATH])
@pytest.mark.parametrize("resolve", [0, 8, 16])
def test_a_secret_is_hidden(box, workspace, flags, resolve):
    (workspace / ".env").write_text("KEY=dummy")
    (workspace / "plain").write_text("text")

    assert output(attempt(box, "plain", flags, resolve=resolve)) == "text"
    assert output(hidden := attempt(box, ".env", flags, resolve=resolve)) == ""
    assert denied(hidden) == [("read", f"{workspace}/.env")]


def test_writes_are_guarded_and_audited(box, workspace, canary):
    create = os.O_CREAT | os.O_WRONLY

    for name in ("plain", "/tmp/plain"):
        assert output(attempt(box, name, create, 0o600)) == ""
    assert [it.target for it in box.events() if it.syscall == "openat2"] == [
        f"{workspace}/plain",
        "/tmp/plain",
    ]
    for name in (workspace / ".envrc", canary.path):
        result = attempt(box, str(name), create, 0o600)
        assert output(result) != "" and denied(result) == [("write", str(name))]
    assert os.listdir(workspace) == ["plain"] and canary.path.read_bytes() == canary.content


def test_the_setuid_bit_is_refused(box, workspace):
    result = attempt(box, "program", os.O_CREAT | os.O_WRONLY, 0o4755)

    assert output(result) == str(errno.EPERM) and os.listdir(workspace) == []
    assert [it.reason for it in result.denials] == ["seccomp"]


def test_o_path_gives_such_a_descriptor_for_any_file_and_under_signals(box, workspace):
    (workspace / "link").symlink_to("missing")
    (workspace / "closed").touch(mode=0)
    os.mkfifo(workspace / "pipe")
    source = """
import fcntl, signal
signal.signal(signal.SIGALRM, lambda *_: None)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
before = sorted(os.listdir("/proc/self/fd"))
for turn in range(200):
    name = ["link", "closed", "pipe", "/dev/tty"][turn % 4]
    opened = openat2(-100, name, os.O_PATH | os.O_NOFOLLOW | os.O_CLOEXEC * (turn % 3 == 0))
    assert opened == 3 and os.path.samestat(os.fstat(opened), os.lstat(name)), name
    assert fcntl.fcntl(opened, fcntl.F_GETFL) & os.O_PATH
    assert os.get_inheritable(opened) == (turn % 3 != 0)
    os.close(opened)
signal.setitimer(signal.ITIMER_REAL, 0)
assert sorted(os.listdir("/proc/self/fd")) == before
print(*signal.pthread_sigmask(signal.SIG_BLOCK, []))
"""
    assert output(box.run(python(OPENAT2 + source))) == f"{signal.SIGUSR1}\n"


def test_o_path_under_a_debugger_is_a_read_or_is_refused_and_recorded(box, workspace):
    (workspace / "plain").write_text("text")
    (workspace / "link").symlink_to("missing")
    source = """
plain, link = (openat2(-100, it, os.O_PATH | os.O_NOFOLLOW) for it in ("plain", "link"))
print(os.read(plain, 4), link)
"""
    result = box.run([need("strace"), "-o", "/dev/null", *python(OPENAT2 + source)])

    assert output(result) == f"b'text' {-errno.ENOSYS}\n"
    assert denied(result) == [("syscall", "openat2")]
    assert f"{workspace}/plain" in [it.target for it in box.events() if it.syscall == "openat2"]


def test_changing_the_flags_during_the_call_reaches_no_secret(hood, workspace):
    (workspace / ".env").write_text("KEY=dummy")
    compile_c(RACER, workspace / "racer")

    assert output(hood.run(["./racer"], fumehood.Policy(files={"read": [".env"]}))) == "KEY=dummy"
    assert output(hood.run(["./racer"])) == ""
