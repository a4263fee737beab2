import shutil
from pathlib import Path

import pytest

from rollwise.training.state import State

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Go into a copy of one folder of tests/stored."""
    return lambda name: monkeypatch.chdir(shutil.copytree(STORED / name, tmp_path / "moved"))


@pytest.fixture
def restored(tmp_path, monkeypatch):
    """A dict that receives, by file, the tensors of a run's state as soon as it has been restored."""
    files, restore = {}, State.restore

    def watched(self, checkpoint):
        restore(self, checkpoint)
        for file, tensors in self.tensors(tmp_path).items():
            files[file] = {key: tensor.clone() for key, tensor in tensors.items()}

    monkeypatch.setattr(State, "restore", watched)
    return files
