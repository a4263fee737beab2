"""Asking an environment for one answer, without a model."""

from rollwise.data.problem import Problem
from rollwise.environments.base import Episode


def respond(environment, turn, stop_token=""):
    return finish(environment.act(Episode(Problem("?")), [turn], stop_token))


def finish(coroutine):
    try:
        while True:
            coroutine.send(None).exception(30)
    except StopIteration as stop:
        return stop.value
