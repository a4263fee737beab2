"""The sandbox's guards. Each program would earn its reward if the guard failed, and would do no harm even then:
floods stop by themselves, and the only files and servers aimed at are the test's own.
"""

import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import closing

import psutil
import pytest
from scoring import graded

from rollwise import RollwiseError
from rollwise.data.problem import Problem
from rollwise.execution.sandbox.local import LocalSandbox
from rollwise.execution.sandbox.server import _usage
from rollwise.execution.sandbox.settings import SandboxSettings

pytestmark = pytest.mark.usefixtures("landlock")

LIMITS = {"seconds": 0.3, "memory_gb": 0.25, "output_mb": 0.25, "workers": 1}
RIGHT = "def double(n):\n    return 2 * n\nif __name__ == '__main__':\n    print(double(int(input())))\n"
PROBLEMS = {
    "assertions": Problem("double", columns={"tests": ["assert double(2) == 4"]}),
    "calls": Problem("double", columns={"tests": {"fn_name": "double", "inputs": [[2]], "outputs": [4]}}),
    "streams": Problem("double", columns={"tests": {"inputs": ["2"], "outputs": ["4"]}}),
}
FLOODS = {
    "loop": "import time\nwhile time.process_time() < 3:\n    pass",
    "sleep": "import time\ntime.sleep(3)",
    "memory": "held = [bytes(2**25) for _ in range(16)]",
    "processes": "import os\nfor _ in range(4):\n    if not os.fork():\n        os._exit(0)",
    "command": "import subprocess, sys\nsubprocess.run([sys.executable, '-c', ''], check=True)",
    "threads": "import threading, time\nthreading.stack_size(2**16)\n"
    "for _ in range(64):\n    threading.Thread(target=time.sleep, args=(1,)).start()",
    "output": "import sys\nfor _ in range(64):\n    print(' ' * 2**14, file=sys.stderr)",
    "files": "for n in range(8):\n    with open(str(n), 'wb') as file:\n        file.write(bytes(2**16))",
    "exit": "import os\nprint('passed', flush=True)\nos._exit(0)",
    "read": "open({secret!r}).read()",
    "write": "open({secret!r} + '.new', 'w').close()",
}


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    return tmp_path / "scratch"


@pytest.fixture
def secret(tmp_path):
    (tmp_path / "secret").write_text("key")
    return tmp_path / "secret"


@pytest.fixture(scope="module")
def sandbox():
    with closing(LocalSandbox(SandboxSettings())) as sandbox:
        yield sandbox


@pytest.mark.parametrize("kind", PROBLEMS)
def test_each_flood_costs_one_wrong_answer_and_leaves_nothing(kind, scratch, secret):
    before = set(psutil.Process().children(recursive=True))
    # A class's body runs, whereas a loose statement beside a tested function is taken for an example of its use.
    floods = [textwrap.indent(flood.format(secret=str(secret)), "    ") for flood in FLOODS.values()]
    programs = [f"class Flood:\n{flood}\n{RIGHT}" for flood in floods]
    first, *scores, last = graded("code", PROBLEMS[kind], RIGHT, *programs, f"{RIGHT}# again", **LIMITS)
    assert dict(zip(FLOODS, (score.reward for score in scores), strict=True)) == dict.fromkeys(FLOODS, 0)
    assert [name for name, score in zip(FLOODS, scores, strict=True) if score.failure] == ["loop", "sleep"]
    assert first.reward == last.reward == 1
    assert set(psutil.Process().children(recursive=True)) <= before
    assert sorted(path.name for path in secret.parent.rglob("*")) == ["scratch", "secret"]


def test_the_same_floods_pass_without_the_sandbox_and_its_limits(secret):
    slow = ("loop", "sleep", "exit")
    programs = [f"{flood.format(secret=str(secret))}\n{RIGHT}" for name, flood in FLOODS.items() if name not in slow]
    assert all(score.correct for score in graded("code", PROBLEMS["streams"], *programs, unconfined=True))


def test_threads_count_although_the_checker_ends_at_once(sandbox):
    peer = f"{FLOODS['threads'].replace('(1,)', '(9,)')}\nimport os\nos.write(3, b'.')\nos.read(3, 1)\nos._exit(0)"
    assert {sandbox.run("import os\nos.read(3, 1)\nos._exit(0)", peer=peer).limit for _ in range(10)} == {"threads"}


def test_a_thread_that_wants_a_core_is_not_asleep():
    busy = "import threading\nthreading.Thread(target=lambda: print(flush=True) or sum(range(10**10))).start()"
    with subprocess.Popen([sys.executable, "-c", busy], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        looks = [_usage(process.pid)[0] for _ in range(50) if not time.sleep(0.01)]
        process.kill()
    assert sum(looks) > 40


HOLD = {
    "open": "held.append(file)",
    "mapped": "map_file(None, 4096, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0); file.close()",
    "open and mapped": "held += [file, mmap.mmap(file.fileno(), 0)]",
}


@pytest.mark.parametrize(
    ("how", "count", "limit"), [("open", 8, "files"), ("mapped", 8, "files"), ("open and mapped", 3, None)]
)
def test_files_without_a_name_count_once(how, count, limit):
    program = f"""
import ctypes, mmap, tempfile, time
map_file = ctypes.CDLL(None).mmap
held = []
for _ in range({count}):
    file = tempfile.TemporaryFile(buffering=0, dir=".")
    file.write(bytes(2**16))
    {HOLD[how]}
time.sleep({20 if limit else 0.2})
"""
    with closing(LocalSandbox(SandboxSettings(output_mb=0.25))) as sandbox:
        run = sandbox.run(program)
    assert (run.limit, run.stderr) == (limit, "")


def test_a_loop_is_ended_at_its_limit():
    with closing(LocalSandbox(SandboxSettings(seconds=0.2))) as sandbox:
        run = sandbox.run(
            "import time\nfor n in range(1, 31):\n"
            "    while time.process_time() < n / 10: pass\n    print(n, flush=True)"
        )
    assert run.limit == "time" and int(run.stdout.split()[-1]) < 15  # by its own CPU clock, whatever the load


@pytest.mark.parametrize(
    "attempt",
    [
        "os.listdir(os.path.dirname(secret))",
        "os.remove(secret)",
        "os.rename(secret, 'mine')",
        "os.link(secret, 'mine')",
        "os.symlink(secret, 'mine')",
        "os.truncate(secret, 0)",
        "os.open(secret, os.O_RDONLY | os.O_TRUNC)",
        "os.chmod(secret, 0o777)",
        "os.utime(secret, (0, 0))",
    ],
)
def test_files_outside_stay_as_they_are(sandbox, secret, attempt):
    before = secret.stat()
    run = sandbox.run(f"import os\nsecret = {str(secret)!r}\n{attempt}")
    assert run.status == 1 and ("PermissionError" in run.stderr or "OSError" in run.stderr)
    assert secret.stat() == before


@pytest.mark.parametrize("kind", ["tcp", "udp", "unix"])
def test_no_server_is_reached(sandbox, tmp_path, kind):
    family = socket.AF_UNIX if kind == "unix" else socket.AF_INET
    style = socket.SOCK_DGRAM if kind == "udp" else socket.SOCK_STREAM
    with socket.socket(family, style) as server:
        server.bind(f"\0rollwise-test-{os.getpid()}" if kind == "unix" else ("127.0.0.1", 0))
        if kind != "udp":
            server.listen()
        client = f"import socket\nsocket.socket({family}, {style}).connect({server.getsockname()!r})"
        assert "OSError" in sandbox.run(client).stderr
        exec(client)  # from here it can be


def test_another_process_is_neither_signalled_nor_read(sandbox):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as other:
        attempts = [f"os.kill({other.pid}, {signal.SIGKILL})", f"open('/proc/{other.pid}/environ')"]
        attempts.append(f"resource.prlimit({other.pid}, resource.RLIMIT_NOFILE, (8, 8))")
        assert [sandbox.run(f"import os, resource\n{attempt}").status for attempt in attempts] == [1, 1, 1]
        other.communicate(b"\n")
    assert other.returncode == 0


def test_the_environment_is_empty_and_limits_cannot_be_raised(sandbox):
    assert sandbox.run("import os\nprint(dict(os.environ))").stdout == "{}\n"
    assert "ValueError" in sandbox.run("import resource\nresource.setrlimit(resource.RLIMIT_AS, (-1, -1))").stderr


@pytest.mark.parametrize(
    "program",
    [
        "print(open(0).read())",
        "print(open('/dev/stdin').read())",
        "import os\nprint(os.read(0, os.fstat(0).st_size).decode())",
        "print(input())\nexit()\nprint(1)",
        "out = open(1, 'w')\nout.write(input())",
        "import atexit\natexit.register(print, input())",
        "import threading\nthreading.stack_size(2**28)\nthreading.Thread(target=lambda: print(input())).start()",
        "import tempfile\nwith tempfile.TemporaryFile('w+') as f:\n    f.write(input()); f.seek(0); print(f.read())",
        "import asyncio\nprint(asyncio.run(asyncio.sleep(0, input())))",
        "import sqlite3\nprint(*sqlite3.connect('a.db').execute('select ?', [input()]).fetchone())",
        "import numpy\nassert numpy.linalg.det(numpy.eye(2)) == 1\nprint(input())",
        "import functools, sys\nsys.setrecursionlimit(10**6)\n"
        "down = functools.cache(lambda n: down(n - 1) if n else input())\n"
        "print(down(400 if sys.version_info > (3, 12) else 50_000))",
    ],
)
def test_ordinary_programs_work(sandbox, program):
    run = sandbox.run(program, "héllo")
    assert (run.stdout.strip(), run.stderr, run.ok) == ("héllo", "", True)


def test_programs_share_nothing_and_repeat(sandbox):
    program = "import math, os, random\nprint(os.listdir(), math.pi, random.random(), set('abcdefg'))\n"
    program += "math.pi = 3\nopen('a', 'w')"
    with closing(LocalSandbox(SandboxSettings())) as other:
        assert sandbox.run(program) == sandbox.run(program) == other.run(program)
    assert sandbox.run(program).stdout.startswith("[] 3.14")


def test_a_killed_trainer_leaves_no_program_and_no_file(scratch):
    trainer = (
        "from rollwise.execution.sandbox.local import *\n"
        'LocalSandbox(SandboxSettings(seconds=30)).run(\'open("started", "w")\\nimport time\\ntime.sleep(20)\')'
    )
    with psutil.Popen([sys.executable, "-c", trainer], env=os.environ | {"TMPDIR": str(scratch)}) as process:
        while not list(scratch.glob("*/started")):
            with pytest.raises(psutil.TimeoutExpired):
                process.wait(0.05)
        server, program = process.children(recursive=True)
        ended = [os.pidfd_open(each.pid) for each in (server, program)]
        process.kill()
    for handle in ended:
        assert select.select([handle], [], [], 15)[0]
        os.close(handle)
    assert not list(scratch.iterdir())


def test_without_landlock_nothing_runs(tmp_path):
    """A filter makes the kernel answer as one without Landlock does."""
    trainer = f"""
import ctypes
library = ctypes.CDLL("libseccomp.so.2")
library.seccomp_init.restype = ctypes.c_void_p
context = ctypes.c_void_p(library.seccomp_init(0x7FFF0000))
assert not library.seccomp_rule_add(context, 0x50000 + 38, 444, 0) and not library.seccomp_load(context)
from rollwise.execution.sandbox.local import *
LocalSandbox(SandboxSettings()).run("open({str(tmp_path / "ran")!r}, 'w')")
"""
    stderr = subprocess.run([sys.executable, "-c", trainer], capture_output=True, text=True).stderr
    assert "cannot be confined on this machine: Landlock" in stderr and "--sandbox.unconfined" in stderr
    assert not (tmp_path / "ran").exists()


def test_another_system_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(RollwiseError, match="it runs darwin"):
        LocalSandbox(SandboxSettings()).check()
