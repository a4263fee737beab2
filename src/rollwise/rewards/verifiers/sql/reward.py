"""1 for a query whose result is that of the gold query, and 0 for any other."""

import json
from collections.abc import Sequence
from pathlib import Path

from rollwise.data.problem import Problem
from rollwise.errors import RollwiseError
from rollwise.execution.sandbox.base import Run
from rollwise.execution.sandbox.settings import SandboxSettings
from rollwise.execution.sandbox.unconfined import Unconfined
from rollwise.rewards.base import Failed, Outcome, Response, Reward, TrainerState, require_golds
from rollwise.rewards.verifiers.sql import query
from rollwise.rewards.verifiers.sql.extract import extract_query
from rollwise.rewards.verifiers.sql.results import Expected, ordering

Query = tuple[Path | None, str]


class Sql(Reward):
    """SQLite itself keeps a query to reading, so it needs no sandbox. A process for each sets the limits."""

    def __init__(self, settings: SandboxSettings) -> None:
        self._processes = Unconfined(settings)
        self._program = self._processes.embedded(query)

    def check(self, problems: Sequence[Problem]) -> None:
        require_golds("sql", problems)
        if lacking := [problem for problem in problems if problem.database is None]:
            raise RollwiseError(
                f"The reward 'sql' needs a database, and {len(lacking)} of {len(problems)} problems have none (first: "
                f"{lacking[0].where}). Name it in a column 'db_id', and its folder in --dataset.databases."
            )

    def unreadable(self, problems: Sequence[Problem]) -> list[bool]:
        golds = self._golds(problems)
        return [isinstance(golds[_gold(problem)], Failed) for problem in problems]

    def score(self, responses: Sequence[Response], state: TrainerState) -> list[Outcome]:
        problems = [response.problem for response in responses]
        self.check(problems)
        golds = self._golds(problems)
        asked = [(_gold(r.problem), extract_query(r.answering, r.truncated)) for r in responses]
        outcomes = self._processes.map_distinct(lambda pair: self._judge(pair[0], golds[pair[0]], pair[1]), asked)
        return [outcomes[pair] for pair in asked]

    def _golds(self, problems: Sequence[Problem]) -> dict[Query, Expected | Failed]:
        return self._processes.map_distinct(self._expected, map(_gold, problems))

    def _expected(self, gold: Query) -> Expected | Failed:
        database, text = gold
        run = self._run("print_rows", database, query=text, most=None)
        if not run.ok:
            why = f"it broke the limit on {run.limit}" if run.limit else run.stderr.strip().rpartition("\n")[2]
            return Failed("error", f"The gold query {text!r:.100} failed: {why}.", by_response=False)
        result = json.loads(run.stdout)
        width = result["width"]
        rows = result["rows"]
        if not rows or not (order := ordering(text)):
            return Expected(width, [(len(rows), rows)])
        unlimited, start = order
        run = self._run("print_ties", database, query=unlimited, width=width, start=start, stop=start + len(rows))
        if run.ok and (tied := Expected(width, json.loads(run.stdout))).admits(width, rows):
            return tied
        return Expected(width, [(1, [row]) for row in rows])  # its ties are too many to list, or its order is random

    def _judge(self, gold: Query, expected: Expected | Failed, text: str) -> Outcome:
        if isinstance(expected, Failed):
            return expected.outcome()
        if not text:
            return Outcome(0.0)
        run = self._run("print_rows", gold[0], query=text, most=expected.length + 1)
        if run.limit == "time":
            seconds = self._processes.settings.seconds
            return Failed("timeout", f"A query took over {seconds:g} s (--sandbox.seconds).").outcome()
        return Outcome(float(run.ok and expected.admits(**json.loads(run.stdout))))

    def _run(self, function: str, database: Path | None, **request: object) -> Run:
        request["database"] = database and database.as_uri()
        return self._processes.run(f"{self._program}\n{function}()", json.dumps(request))


def _gold(problem: Problem) -> Query:
    return problem.database, problem.answer or ""
