"""How many short programs the reward `code` checks in a second of one core.

    python benchmarks/sandbox.py [HumanEval.jsonl.gz]

The time is CPU time, user and system, of this process and all below it. It includes starting the sandbox.
"""

import os
import sys

from rollwise.data.load import load_problems
from rollwise.data.problem import Problem
from rollwise.data.settings import DataSettings
from rollwise.execution.sandbox.settings import SandboxSettings
from rollwise.rewards.scorer import Response, Scorer
from rollwise.rewards.settings import RewardSettings

COUNT = 100
PROGRAM = "def double(n):\n    return 2 * n\nif __name__ == '__main__':\n    print(double(int(input())))\n"
TESTS = {
    "three assertions": [f"assert double({n}) == {2 * n}" for n in range(3)],
    "one call": {"fn_name": "double", "inputs": [[2]], "outputs": [4]},
    "one input": {"inputs": ["2"], "outputs": ["4"]},
}


def measure(name, responses):
    start = sum(os.times()[:4])
    with Scorer(["code"], RewardSettings(), sandbox=SandboxSettings(workers=1)) as scorer:
        passed = sum(score.correct for score in scorer.score(responses))
    each = (sum(os.times()[:4]) - start) / len(responses)  # a child's time counts once it has ended
    print(f"{name:<18} {passed:>3} of {len(responses)} pass {1000 * each:5.1f} ms each {1 / each:5.0f} a second")


if __name__ == "__main__":
    for name, tests in TESTS.items():
        problem = Problem("double", columns={"tests": tests})
        measure(name, [Response(problem, f"{PROGRAM}# {n}") for n in range(COUNT)])  # equal ones would run once
    for path in sys.argv[1:]:
        problems = load_problems(path, DataSettings())
        measure("HumanEval", [Response(problem, problem.columns["canonical_solution"]) for problem in problems])
        measure("HumanEval, emptied", [Response(problem, "    pass") for problem in problems])
