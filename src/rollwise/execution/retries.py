"""Repeating a request to a server, until the client is closed."""

import threading

import tenacity


def retrying(
    on: type[Exception], stop: tenacity.stop.stop_base, wait: tenacity.wait.wait_base, closed: threading.Event
) -> tenacity.Retrying:
    """Raises the last error at `stop`, or as soon as `closed` is set during a pause."""

    def pause(state: tenacity.RetryCallState) -> None:
        if state.outcome and closed.wait(state.upcoming_sleep):
            state.outcome.result()  # raises

    # tenacity always tries again after its own sleep, so the pause is taken just before that.
    retry = tenacity.retry_if_exception_type(on)
    return tenacity.Retrying(retry=retry, stop=stop, wait=wait, before_sleep=pause, sleep=lambda _: None, reraise=True)
