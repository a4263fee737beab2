"""Users' reward functions, called as TRL or verl would call them."""

import copy
import functools
import inspect
import math
import numbers
import re
import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollwise.errors import RollwiseError, suggest
from rollwise.rewards.base import Failed, Log, Outcome, Response, RewardError, TrainerState
from rollwise.rewards.calls import Caller
from rollwise.tasks.problem import Message, Problem

_TRL_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
_VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
_MESSAGE_LISTS = re.compile(r"(?:(?:typing\.)?list\[){2}[^|]*\]\]", re.IGNORECASE)


@dataclass(frozen=True)
class _Function:
    name: str
    function: Callable[..., Any]
    caller: Caller
    log: Log

    def unreadable(self, problems: Sequence[Problem]) -> list[bool]:
        return [False] * len(problems)

    @functools.cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    def _require(self, offered: Collection[str]) -> None:
        for name, parameter in self._parameters.items():
            variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if parameter.default is parameter.empty and not variadic and name not in offered:
                raise RollwiseError(
                    f"The reward '{self.name}' requires the argument '{name}', which no column of the data "
                    f"gives.{suggest(name, offered)} It can have: {', '.join(offered)}."
                )

    def _bind(self, arguments: Mapping[str, Any]) -> Callable[[], Any]:
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in self._parameters}
        return functools.partial(self.function, **arguments)

    def _outcome(self, value: Any, response: Response) -> Outcome:
        if value is None:
            return Outcome(None)
        try:
            number = math.nan if isinstance(value, str | bytes) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not math.isfinite(number):
            where = f" to {response.problem.where}" if response.problem.where else ""
            raise self._broken(
                f"{reprlib.repr(value)} for the response {reprlib.repr(response.text)}{where}. "
                "A reward is a finite number, or None to skip the response"
            )
        return Outcome(number)

    def _broken(self, returned: str) -> RewardError:
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        source = f" ({code.co_filename}, line {code.co_firstlineno})" if code else ""
        return RewardError(f"The reward '{self.name}'{source} returned {returned}.")


@dataclass(frozen=True)
class TrlFunction(_Function):
    """Called once a batch, by keyword, with one list entry a response."""

    _columns: set[str] = field(default_factory=set)
    """All that were seen, since a batch may lack a column that only some rows have."""

    def check(self, problems: Sequence[Problem]) -> None:
        if problems:
            names = _column_names(problems)
            self._require([*_TRL_ARGUMENTS, *names])
            self._columns.update(names)

    def score(self, responses: Sequence[Response], state: TrainerState) -> list[Outcome]:
        problems = [response.problem for response in responses]
        self._columns.update(_column_names(problems))
        arguments: dict[str, Any] = {
            name: [_column(problem, name) for problem in problems] for name in sorted(self._columns)
        }
        arguments.update(
            prompts=[copy.deepcopy(problem.prompt) for problem in problems],
            completions=[self._completion(response) for response in responses],
            completion_ids=[list(response.token_ids) for response in responses],
            trainer_state=state,
            log_metric=self.log.metric,
            log_extra=self.log.extra,
        )
        [values] = self.caller.run([self._bind(arguments)])
        if isinstance(values, Failed):
            return [values.outcome()] * len(responses)
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple):
            raise self._broken(f"{reprlib.repr(values)}, not a list with one value for each completion")
        if len(values) != len(responses):
            raise self._broken(f"a list of length {len(values)} for {len(responses)} completions")
        return [self._outcome(value, response) for value, response in zip(values, responses, strict=True)]

    def _completion(self, response: Response) -> str | list[Message]:
        """Text for a text prompt, as in TRL, unless the function's annotation admits messages alone."""
        parameter = self._parameters.get("completions")
        wants_messages = parameter and _MESSAGE_LISTS.fullmatch(str(parameter.annotation))
        if isinstance(response.problem.prompt, str) and not wants_messages:
            return response.whole
        return [
            *(copy.deepcopy(dict(message)) for message in response.earlier),
            {"role": "assistant", "content": response.text},
        ]


class VerlFunction(_Function):
    """Called once a response. It returns a number, or a dict of `score` and metrics."""

    def check(self, problems: Sequence[Problem]) -> None:
        self._require(_VERL_ARGUMENTS)

    def score(self, responses: Sequence[Response], state: TrainerState) -> list[Outcome]:
        results = self.caller.run([self._bind(_verl_arguments(response)) for response in responses])
        return [self._read(result, response) for result, response in zip(results, responses, strict=True)]

    def _read(self, result: Any, response: Response) -> Outcome:
        if isinstance(result, Failed):
            return result.outcome()
        if not isinstance(result, Mapping):
            return self._outcome(result, response)
        if "score" not in result:
            raise self._broken(f"a dict without the key 'score': {reprlib.repr(result)}")
        for key, value in result.items():
            number = value.item() if getattr(value, "ndim", None) == 0 else value
            if key != "score" and isinstance(number, numbers.Real):
                self.log.metric(f"rewards/{self.name}/{key}", float(number))
        return self._outcome(result["score"], response)


def adapt(name: str, function: Callable[..., Any], caller: Caller, log: Log) -> TrlFunction | VerlFunction:
    style = VerlFunction if "solution_str" in inspect.signature(function).parameters else TrlFunction
    return style(name, function, caller, log)


def _column_names(problems: Sequence[Problem]) -> list[str]:
    names = [str(name) for problem in problems for name in problem.columns]
    if any(problem.answer is not None for problem in problems):
        names += ["answer", "solution"]
    return list(dict.fromkeys(names))


def _column(problem: Problem, name: str) -> Any:
    return problem.columns.get(name, problem.answer if name in ("answer", "solution") else None)


def _verl_arguments(response: Response) -> dict[str, Any]:
    columns = response.problem.columns
    model = columns.get("reward_model")
    holder = model if isinstance(model, Mapping) else columns
    return {
        "data_source": columns.get("data_source", ""),
        "solution_str": response.whole,
        "ground_truth": holder.get("ground_truth", response.problem.answer),
        "extra_info": copy.copy(columns.get("extra_info") or {}),
    }
