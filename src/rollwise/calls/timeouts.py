"""One call of the retriever."""

from typing import Any

from rollwise.calls.executor import Call, Executor
from rollwise.calls.faults import Failure


def run_one(call: Call, seconds: float) -> Any:
    result = Executor(seconds, concurrency=1).run(call)
    if isinstance(result, Failure):
        raise result.error
    return result
