"""The life of the processes that check symbolic math."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from rollwise.data.problem import Problem
from rollwise.rewards.scorer import Response, RewardError, Scorer
from rollwise.rewards.settings import RewardSettings

RIGHT = Response(Problem("", r"\sqrt{12}"), r"\boxed{2\sqrt{3}}")
WRONG = Response(Problem("", r"\sqrt{12}"), r"\boxed{3\sqrt{2}}")
ENDLESS = Response(Problem("", "81"), r"\boxed{\frac{7^{7^{7^{7}}}-1}{6}}")


@pytest.fixture
def workers():
    """Lists the child processes that have started since the test began."""
    before = set(psutil.Process().children())
    return lambda: list(set(psutil.Process().children()) - before)


def test_workers_start_on_demand_and_again_after_closing(workers):
    scorer = Scorer(["math"], RewardSettings())
    assert scorer.score([Response(Problem("", "43.0"), "He has 43 left and")])[0].correct
    assert not workers()
    for _ in range(2):
        with scorer:
            assert scorer.score([RIGHT])[0].correct
            [worker] = workers()
            assert sys.platform != "linux" or "libtorch" not in Path(f"/proc/{worker.pid}/maps").read_text()
        assert not workers()


def test_a_hang_is_counted_apart_and_never_stops_the_run():
    with Scorer(["math"], RewardSettings(workers=1, worker_seconds=1, patience=1, failure_share=0)) as scorer:
        scores = scorer.score([ENDLESS, RIGHT, WRONG])
    assert [(score.reward, score.failure) for score in scores] == [(0, "timeout"), (1, None), (0, None)]
    assert scorer.take_metrics() == {
        "rewards/math/mean": 1 / 3,
        "rewards/math/timeouts": 1,
        "rewards/math/errors": 0,
    }


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_memory_is_limited(workers):
    with Scorer(["math"], RewardSettings(workers=1, worker_gb=0.5)) as scorer:
        assert scorer.score([RIGHT])[0].correct
        assert workers()[0].rlimit(psutil.RLIMIT_AS) == (2**29, 2**29)


def test_a_worker_ignores_ctrl_c_and_is_replaced_when_killed(workers):
    with Scorer(["math"], RewardSettings(workers=1, worker_seconds=600)) as scorer:
        scorer.score([RIGHT])
        [worker] = workers()
        worker.send_signal(signal.SIGINT)
        assert scorer.score([RIGHT])[0].correct
        assert workers() == [worker]
        threading.Timer(0.3, worker.kill).start()
        assert [(s.correct, s.failure) for s in scorer.score([ENDLESS, RIGHT])] == [
            (False, "error"),
            (True, None),
        ]


def test_an_interrupt_does_not_wait_for_the_check(workers):
    with Scorer(["math"], RewardSettings(worker_seconds=3600)) as scorer:
        scorer.score([RIGHT])
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            scorer.score([ENDLESS])
        assert not workers()
        assert scorer.score([RIGHT])[0].correct


def test_a_worker_that_cannot_start_stops_the_run(tmp_path, monkeypatch):
    (tmp_path / "math_verify.py").write_text("raise ImportError('broken')")
    monkeypatch.syspath_prepend(tmp_path)
    with Scorer(["math"], RewardSettings()) as scorer, pytest.raises(RewardError, match="did not start"):
        scorer.score([RIGHT])


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a busy worker lives until its time is up")
def test_a_busy_worker_dies_with_an_unguarded_script(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from rollwise.rewards.scorer import Response, Scorer\n"
        "from rollwise.rewards.settings import RewardSettings\n"
        "from rollwise.data.problem import Problem\n"
        "scorer = Scorer(['math'], RewardSettings(workers=1, worker_seconds=120))\n"
        f"print(scorer.score([Response({RIGHT.problem!r}, {RIGHT.text!r})])[0].correct, flush=True)\n"
        f"scorer.score([Response({ENDLESS.problem!r}, {ENDLESS.text!r})])\n"
    )
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) as parent:
        try:
            assert parent.stdout.readline() == "True\n"
            [worker] = psutil.Process(parent.pid).children()
            time.sleep(0.5)
        finally:
            parent.kill()
    assert any(has_ended(worker) or time.sleep(0.1) for _ in range(300))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
