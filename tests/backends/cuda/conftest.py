import nogpu
import pytest


@pytest.fixture(autouse=True, scope="module")
def _quick_interpreter():
    pytest.importorskip("triton")
    with nogpu.quick_interpreter():
        yield
