import threading

import pytest
from tenacity import stop_after_attempt, wait_exponential

from rollwise.execution.retries import retrying


@pytest.mark.parametrize(("closes_at", "expected"), [(None, [1, 2, 4]), (2, [1, 2])])
def test_pauses_double_and_closing_ends_them_without_another_try(closes_at, expected):
    pauses = []
    tries = []

    class Closed(threading.Event):
        def wait(self, timeout=None):
            pauses.append(timeout)
            return timeout == closes_at

    def request():
        tries.append(len(tries))
        raise ConnectionError(len(tries))

    with pytest.raises(ConnectionError) as raised:
        retrying(ConnectionError, stop_after_attempt(4), wait_exponential(1), Closed())(request)
    assert pauses == expected
    assert raised.value.args == (closes_at or 4,)
