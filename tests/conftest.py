# ruff: noqa: E402 (some settings have to precede the imports)
import gc
import os
import signal
import socket
from contextlib import closing
from pathlib import Path

gc.set_threshold(50_000)  # imports make a million objects, and little garbage
os.environ["OMP_NUM_THREADS"] = "1"  # also for NumPy, and for the processes that tests start

import forks
import pytest
import tiny
import torch

os.environ["TRITON_INTERPRET"] = "0" if torch.cuda.is_available() else "1"  # before transformers imports Triton

from rollwise.backends.cpu.native.library import compiled
from rollwise.backends.kv_cache import KVShape
from rollwise.execution.sandbox.base import SandboxUnavailable
from rollwise.execution.sandbox.local import LocalSandbox
from rollwise.execution.sandbox.settings import SandboxSettings

torch.set_num_threads(1)  # tiny models gain nothing from more, and tests run side by side
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # read on import, which TRL does too


@pytest.fixture(autouse=True, scope="module")
def _lasting_objects_are_not_searched_for_garbage():
    """Every evaluation collects garbage, and a search of all imported libraries would be most of its time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _studies_use_the_tests_fork_server(monkeypatch):
    monkeypatch.setattr("multiprocessing.forkserver.set_forkserver_preload", lambda _: forks.start_server())


@pytest.fixture(autouse=True)
def _ctrl_c_interrupts():
    """A script's background job starts with SIGINT ignored, and so would every process that a test starts."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


@pytest.fixture(autouse=True)
def _no_pause_before_a_retry(monkeypatch):
    monkeypatch.setattr("rollwise.rewards.calls._FIRST_PAUSE", 0)


@pytest.fixture(autouse=True)
def _charts_are_drawn_only_where_they_are_tested(request, monkeypatch):
    """Drawing them is most of a tiny run's time."""
    if request.node.get_closest_marker("chart_layout"):
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    elif not request.node.get_closest_marker("charts"):
        monkeypatch.setattr("rollwise.runs.report.charts.Chart.svg", lambda _: "")


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr("rollwise.training.recorder.write_run_report", lambda folder: None)


@pytest.fixture
def loopback_only(monkeypatch):
    """Fails a test in which a library looks up any other host. The look-up does not take place."""
    others, look_up = [], socket.getaddrinfo

    def guarded(host, *args, **kwargs):
        if host != "127.0.0.1":
            others.append(host)
            raise socket.gaierror(f"{host} is not on this machine")
        return look_up(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    monkeypatch.setenv("no_proxy", "*")
    yield
    assert others == []


@pytest.fixture(scope="session")
def public_data():
    folder = os.environ.get("ROLLWISE_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("ROLLWISE_TEST_DATA does not name a folder of public data")
    return Path(folder)


@pytest.fixture(scope="session")
def landlock():
    """For tests that need the sandbox on this machine. In CI they fail without it."""
    try:
        with closing(LocalSandbox(SandboxSettings())) as sandbox:
            sandbox.check()
    except SandboxUnavailable as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """Returns the folder of a tiny random model of the given family."""
    root = tmp_path_factory.mktemp("models")

    def folder(family="llama"):
        if not (root / family).exists():
            tiny.save_model(family, root / family)
        return str(root / family)

    return folder


@pytest.fixture
def library():
    return compiled([KVShape(2, 8, 8)]) or pytest.skip("there is no C compiler with OpenMP")


@pytest.fixture
def updates(monkeypatch):
    """The terms of every update."""
    from rollwise.learner.learner import Learner

    seen, accumulate = [], Learner.accumulate
    monkeypatch.setattr(Learner, "accumulate", lambda self, terms: seen.append(terms) or accumulate(self, terms))
    return seen
