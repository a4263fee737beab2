"""The rewards that go by a name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rollwise.data.generated import task_function, tasks_with
from rollwise.data.problem import Problem
from rollwise.errors import RollwiseError
from rollwise.execution.sandbox.base import Sandbox
from rollwise.rewards.adapters import EnvironmentReward
from rollwise.rewards.base import Outcome, Response, Reward, TrainerState, require_golds
from rollwise.rewards.verifiers import calculator, choice, text
from rollwise.rewards.verifiers.code.reward import Code
from rollwise.rewards.verifiers.gym import Gym
from rollwise.rewards.verifiers.maths import Math
from rollwise.rewards.verifiers.normalise import normalise, normalise_as_squad
from rollwise.rewards.verifiers.pool import Pool
from rollwise.rewards.verifiers.sql.reward import Sql


@dataclass(frozen=True, slots=True)
class Rule(Reward):
    """A reward that is a quick function of a problem, a response's text and whether that was cut off."""

    grade: Callable[[Problem, str, bool], float]
    read_gold: Callable[[str], str | None] | None = None
    """Gives nothing for a gold that is of no use. A rule without it needs no gold."""
    extract: Callable[[Problem, str, bool], str | None] = lambda problem, text, cut: None

    def check(self, problems: Sequence[Problem]) -> None:
        if self.read_gold:
            require_golds(self.grade.__name__.replace("_", "-"), problems)

    def unreadable(self, problems: Sequence[Problem]) -> list[bool]:
        return [self.read_gold is not None and not self.read_gold(p.answer or "") for p in problems]

    def score(self, responses: Sequence[Response], state: TrainerState) -> list[Outcome]:
        self.check([response.problem for response in responses])
        # Short answers to one problem are often the same, and each different one is graded once.
        keys = [(id(response.problem), response.answering, response.truncated) for response in responses]
        problems = {key: response.problem for key, response in zip(keys, responses, strict=True)}
        outcomes = {key: self._outcome(problem, *key[1:]) for key, problem in problems.items()}
        return [outcomes[key] for key in keys]

    def _outcome(self, problem: Problem, text: str, cut: bool) -> Outcome:
        return Outcome(float(self.grade(problem, text, cut)), self.extract(problem, text, cut))


@dataclass(frozen=True, slots=True)
class StyleRule(Reward):
    """A reward for how a response is written, whatever it answers."""

    grade: Callable[[Response], float]

    def score(self, responses: Sequence[Response], state: TrainerState) -> list[Outcome]:
        return [Outcome(float(self.grade(response))) for response in responses]


RULES: dict[str, Reward] = {
    "calculator": Rule(calculator.calculator, calculator.gold_value, calculator.answer_value),
    "choice": Rule(choice.choice, choice.option, choice.chosen_option),
    "exact": Rule(text.exact, normalise, text.short_answer),
    "f1": Rule(text.f1, normalise, text.short_answer),
    "squad-exact": Rule(text.squad_exact, normalise_as_squad, text.squad_answer),
    "squad-f1": Rule(text.squad_f1, normalise_as_squad, text.squad_answer),
    "format": StyleRule(text.well_formed),
    "environment": EnvironmentReward(),
}
NAMES = ("math", "code", "sql", "length", "reasoning-gym", *RULES, *tasks_with("reward"))


def builtin(name: str, pool: Pool, sandbox: Sandbox, max_tokens: int | None) -> Reward:
    match name:
        case "math":
            return Math(pool)
        case "code":
            return Code(sandbox)
        case "sql":
            return Sql(sandbox.settings)
        case "reasoning-gym":
            return Gym(pool)
        case "length" if max_tokens:
            return StyleRule(lambda response: -min(1.0, len(response.token_ids) / max_tokens))
        case "length":
            raise RollwiseError("The reward 'length' needs tokens and a length limit, as in training or evaluation.")
    if name in RULES:
        return RULES[name]
    reward = task_function(name, "reward")  # the whole reply is its solution, so one that was cut off is none
    return Rule(lambda problem, text, cut: 0.0 if cut else reward(problem, text))
